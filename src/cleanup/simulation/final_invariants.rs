//! The invariants of a converged cluster: no copy is orphaned, missing or held without a reason,
//! and the replicas make no more writes.

use std::time::Duration;

use super::blocking::{can_push, must_report_blocked};
use super::cluster_model::ClusterModel;
use super::holds::{HistorySincePush, HoldConditions};
use super::objects::{NAMESPACES, NamespaceName, Secret, TenantCustomization, format_uid};
use super::oracle::{MAX_RESYNCS, fail_if};
use super::state::ClusterState;

const MIN_IDLE_DURATION: Duration = Duration::from_secs(100);

pub fn check_final_invariants(model: &ClusterModel) -> Result<(), String> {
    fail_if(
        model.last_write_at.elapsed() < MIN_IDLE_DURATION,
        "the cluster",
        "the replicas are still writing",
    )?;
    for source_namespace in NAMESPACES
        .into_iter()
        .filter(|source_namespace| model.state().labels[source_namespace].is_enforced)
    {
        for namespace in NAMESPACES {
            if model.state().is_orphan(namespace) {
                check_orphan(model, source_namespace, namespace)?;
            }
            if model.state().source_targets(source_namespace, namespace)
                && model.state().target_spec(source_namespace).is_parsable()
            {
                check_target(model, source_namespace, namespace)?;
            }
        }
    }
    Ok(())
}

/// Returns the namespaces of the orphans that are only in the inventory for `source_namespace`.
/// Returns none if that source is ignored.
pub fn list_inventoried_orphans(
    model: &ClusterModel,
    source_namespace: NamespaceName,
) -> Vec<NamespaceName> {
    let state = model.state();
    let is_remaining = |namespace: &NamespaceName| {
        let inventory_sources = || {
            NAMESPACES
                .into_iter()
                .filter(|candidate| state.is_in_inventory(candidate, &state.secrets[namespace]))
        };
        state.is_orphan(namespace)
            && inventory_sources().eq([source_namespace])
            && !was_ever_ignored(model, source_namespace)
    };
    NAMESPACES.into_iter().filter(is_remaining).collect()
}

/// Whether the source has `ignore`. A deleted source counts as ignored if any version had it.
fn was_ever_ignored(model: &ClusterModel, source_namespace: NamespaceName) -> bool {
    let has_ignore = |state: &ClusterState| {
        state
            .secrets
            .get(source_namespace)
            .is_some_and(|secret| secret.customizations.contains(&TenantCustomization::Ignore))
    };
    match model.state().secrets.get(source_namespace) {
        Some(source) if source.is_source() => has_ignore(model.state()),
        _ => model.states.iter().any(has_ignore),
    }
}

fn check_orphan(
    model: &ClusterModel,
    source_namespace: NamespaceName,
    namespace: NamespaceName,
) -> Result<(), String> {
    let copy = &model.state().secrets[namespace];
    let is_candidate =
        model.state().candidate_owners(namespace).any(|owner| owner == source_namespace);
    let Some(push) = copy.find_origin(source_namespace).filter(|_| is_candidate) else {
        return Ok(());
    };
    let states = &model.states[push.version as usize..];
    let since_push =
        HistorySincePush { policy: &model.policy, states, source_namespace, namespace };
    if list_inventoried_orphans(model, source_namespace).contains(&namespace) {
        let is_used = model.state().used_namespaces.contains(namespace);
        let conditions = HoldConditions {
            is_used,
            has_restored_data: copy.has_restored_data(),
            is_selector_unmatched: model.state().is_selector_unmatched(source_namespace),
        };
        return fail_if(
            !since_push.may_hold(conditions),
            namespace,
            "an orphan is held for no reason",
        );
    }
    if NAMESPACES.into_iter().any(|candidate| model.state().is_in_inventory(candidate, copy)) {
        return Ok(());
    }
    let Some(last_inventoried_version) =
        model.states.iter().rposition(|state| state.is_in_inventory(source_namespace, copy))
    else {
        let is_recorded = copy.pushes.last() == Some(push)
            && since_push.is_fully_recorded()
            && states.iter().any(|state| state.target_spec(source_namespace) != &push.target_spec);
        return fail_if(
            is_recorded,
            namespace,
            "an orphan that the target history covers is in no inventory",
        );
    };
    // An inventory write can be applied several seconds after the reads that it is based on.
    let removed_at = model.states[last_inventoried_version + 1].committed_at;
    let has_reason = model.last_inventory_loss_at >= Some(removed_at)
        || copy.pushes.last() != Some(push)
        || model.states_during(removed_at - Duration::from_secs(22)..=removed_at).iter().any(
            |state| {
                let has_other_source = NAMESPACES.into_iter().any(|candidate| {
                    candidate != source_namespace && state.source_targets(candidate, namespace)
                });
                let last_push =
                    state.secrets.get(namespace).and_then(|secret| secret.pushes.last());
                let owner = state.secrets.get(namespace).and_then(|copy| copy.owner);
                (has_other_source && state.trusted_owner(copy).is_none())
                    || owner.is_some_and(|owner| owner != source_namespace)
                    || last_push.is_some_and(|push| push.source_namespace != source_namespace)
                    || !state.labels[source_namespace].is_enforced
            },
        );
    fail_if(!has_reason, namespace, "a copy was removed from the inventory for no reason")
}

fn check_target(
    model: &ClusterModel,
    source_namespace: NamespaceName,
    namespace: NamespaceName,
) -> Result<(), String> {
    let state = model.state();
    let source = &state.secrets[source_namespace];
    let copy = state.secrets.get(namespace);
    if must_report_blocked(state, source_namespace, namespace) {
        let is_reported = model.reported_blocked.contains(&(format_uid(source.uid), namespace));
        fail_if(!is_reported, namespace, "a copy is blocked, and no CopiesBlocked Event names it")?;
    }
    if !can_push(state, source_namespace, namespace) {
        return Ok(());
    }
    if let Some(copy) = copy.filter(|copy| copy.has_version_of(source)) {
        return fail_if(
            !state.is_in_inventory(source_namespace, copy),
            namespace,
            "a current copy is in no inventory",
        );
    }
    let has_other_owner = copy.is_some_and(|copy| {
        let has_source_version = |candidate: NamespaceName| {
            state.source_targets(candidate, namespace)
                && copy.has_version_of(&state.secrets[candidate])
        };
        copy.customizations.contains(&TenantCustomization::Pull)
            || NAMESPACES.into_iter().any(has_source_version)
    });
    if has_other_owner
        || state.is_source_ignored(source_namespace)
        || source.customizations.contains(&TenantCustomization::Pull)
    {
        return Ok(());
    }
    let resync_count = model.resync_counts.get(source_namespace).copied().unwrap_or(0);
    let has_reason =
        resync_count >= MAX_RESYNCS || may_overwrite_foreign_data(state, source_namespace);
    fail_if(!has_reason, namespace, "a copy is missing, and its source was not resynced")?;
    let is_reported = model.reported_missing.contains_key(source_namespace);
    fail_if(!is_reported, namespace, "a copy is missing, and its source has no CopyMissing Event")
}

/// Whether a push from `source_namespace` could overwrite data that belongs to a tenant or another
/// source.
pub fn may_overwrite_foreign_data(state: &ClusterState, source_namespace: NamespaceName) -> bool {
    let is_foreign = |secret: &Secret| {
        secret.pushes.is_empty()
            || secret.is_source()
            || secret.customizations.contains(&TenantCustomization::AddKey)
            || secret.customizations.contains(&TenantCustomization::Pull)
    };
    // While the generation is unknown, the replicas must assume the legacy anchoring.
    let may_push = |target: &NamespaceName| {
        can_push(state, source_namespace, target)
            || (!state.deployment.is_known_current()
                && state
                    .target_spec(source_namespace)
                    .list_matches_only_by_legacy_anchoring(target))
    };
    NAMESPACES.into_iter().filter(may_push).any(|target| {
        let is_contested = state.candidate_owners(target).any(|candidate| {
            candidate != source_namespace && state.source_targets(candidate, target)
        });
        state.secrets.get(target).is_some_and(|secret| is_contested || is_foreign(secret))
    })
}
