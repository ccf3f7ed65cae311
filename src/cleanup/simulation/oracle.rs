//! Checks each write of a replica against the guarantees in docs/deletions.md, using the model's
//! recorded states.

use std::time::Duration;

use tokio::time::Instant;

use super::blocking::{can_push, would_resync_deliver_copy};
use super::cluster_model::{CACHE_LAG, ClusterModel, MAX_STALL};
use super::deployment::DiscoveredSettings;
use super::holds::{HistorySincePush, HoldConditions};
use super::objects::{
    NAMESPACES, NamespaceName, PushRecord, Secret, TenantCustomization, format_uid,
};
use super::state::ClusterState;

/// The source is read at most this long before a delete is sent.
const MAX_SOURCE_READ_AGE: Duration = Duration::from_secs(1);
/// Other sources and labels are read once per reconcile, and no simulated reconcile takes this
/// long.
const MAX_RECONCILE_DURATION: Duration = Duration::from_secs(20).saturating_add(CACHE_LAG);
/// A usage scan is valid for 10 seconds. The remainder covers the scan itself and the precondition
/// checks before a delete.
const MAX_USAGE_SCAN_AGE: Duration = Duration::from_secs(26);
pub const MAX_RESYNCS: usize = 3;

pub fn fail_if(is_violated: bool, namespace: NamespaceName, violation: &str) -> Result<(), String> {
    if is_violated { Err(format!("in {namespace}, {violation}")) } else { Ok(()) }
}

/// Whether `predicate` was true for the whole `duration` before `sent_at`. A replica can't react to
/// a change before observing it, so only such a lasting condition forbids a write.
pub fn is_true_throughout(
    model: &ClusterModel,
    duration: Duration,
    sent_at: Instant,
    predicate: impl Fn(&ClusterState) -> bool,
) -> bool {
    model.states_during(sent_at - duration..=sent_at).iter().all(predicate)
}

pub fn check_deletion(
    model: &ClusterModel,
    namespace: NamespaceName,
    replica_index: usize,
    sent_at: Instant,
) -> Result<(), String> {
    let copy = model.secret(namespace).unwrap();
    let was_targeted = model.states[copy.uid as usize..].iter().any(|state| {
        NAMESPACES.into_iter().any(|source_namespace| {
            state
                .target_spec(source_namespace)
                .matches_namespace(namespace, state.labels[namespace])
        })
    });
    let is_replicated = copy.is_unmodified_copy() || (copy.is_unmodified_restore() && was_targeted);
    fail_if(
        !is_replicated,
        namespace,
        "a replica deleted a Secret that is not an unmodified copy",
    )?;
    let is_targeted = NAMESPACES.into_iter().any(|source_namespace| {
        let selects = |state: &ClusterState| {
            state.target_spec(source_namespace).has_selector && state.labels[namespace].is_web_tier
        };
        // The flags and the authorization are not checked, because changing them drops no copy.
        is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, |state| {
            may_own(state, source_namespace, &copy)
        }) && (is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, |state| {
            state.is_retained_by_list(source_namespace, namespace, &copy)
        }) || is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, selects))
    });
    fail_if(
        is_targeted,
        namespace,
        "a replica deleted a copy that was targeted throughout the reconcile",
    )?;
    let is_excluded = is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, |state| {
        state.deployment.is_deletion_excluded(namespace)
    });
    fail_if(is_excluded, namespace, "a replica deleted a copy in an excluded namespace")?;
    // A replica observes pull targets only through its watch.
    let is_pulled = !model.has_stalled()
        && is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, |state| {
            state.pulled_namespaces.contains(namespace)
        });
    fail_if(is_pulled, namespace, "a replica deleted a copy that a pull target references")?;

    let is_used = is_true_throughout(model, MAX_USAGE_SCAN_AGE, sent_at, |state| {
        state.used_namespaces.contains(namespace)
    }) || was_recently_in_use(model, namespace, replica_index, sent_at);
    // Several sources may have pushed to the copy. The deletion must be valid for one of them.
    let mut result =
        Err(format!("in {namespace}, a replica deleted a copy that was never in an inventory"));
    for source_namespace in NAMESPACES {
        let has_other_owner = is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, |state| {
            !may_own(state, source_namespace, &copy)
        });
        let push = copy.find_origin(source_namespace).filter(|_| !has_other_owner);
        let was_inventoried =
            model.states.iter().any(|state| state.is_in_inventory(source_namespace, &copy));
        if let Some(push) = push.filter(|_| was_inventoried && result.is_err()) {
            result = check_deletion_for_source(model, namespace, &copy, push, is_used, sent_at);
        }
    }
    result
}

fn may_own(state: &ClusterState, source_namespace: NamespaceName, copy: &Secret) -> bool {
    state.trusted_owner(copy).is_none_or(|owner| owner == source_namespace)
}

/// A copy counts as unused only after no scan has found a consumer for 10 times the cleanup delay.
fn was_recently_in_use(
    model: &ClusterModel,
    namespace: NamespaceName,
    replica_index: usize,
    sent_at: Instant,
) -> bool {
    let uid = format_uid(model.state().secrets[namespace].uid);
    let is_marked_used = |state: &ClusterState| {
        state.inventories.values().any(|inventory| inventory.used_uids.contains(&uid))
    };
    model.consumer_observations.iter().any(|(observed_at, observer_index, consumer_namespace)| {
        (*observer_index, *consumer_namespace) == (replica_index, namespace)
            && (MAX_USAGE_SCAN_AGE..model.policy.delay * 10).contains(&(sent_at - *observed_at))
            && model.states_during(*observed_at..=sent_at).iter().all(is_marked_used)
    })
}

fn check_deletion_for_source(
    model: &ClusterModel,
    namespace: NamespaceName,
    copy: &Secret,
    push: &PushRecord,
    is_used: bool,
    sent_at: Instant,
) -> Result<(), String> {
    let source_namespace = push.source_namespace;
    // The plan can predate the start of a rollout, so only the list must be as recent as
    // `MAX_SOURCE_READ_AGE`.
    let is_listed = is_true_throughout(model, MAX_SOURCE_READ_AGE, sent_at, |state| {
        state.target_spec(source_namespace).list_matches(namespace)
            && !state.target_spec(source_namespace).list_matches_only_by_legacy_anchoring(namespace)
    }) || is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, |state| {
        state.is_retained_by_list(source_namespace, namespace, copy)
    });
    fail_if(is_listed, namespace, "a replica deleted a copy that its source lists")?;
    let is_ignored = is_true_throughout(model, MAX_SOURCE_READ_AGE, sent_at, |state| {
        state.is_source_ignored(source_namespace)
    });
    fail_if(is_ignored, namespace, "a replica deleted a copy of an ignored source")?;
    let is_unenforced = is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, |state| {
        !state.labels[source_namespace].is_enforced
    });
    fail_if(is_unenforced, namespace, "a replica deleted a copy of a source that is not enrolled")?;
    let first_version = copy
        .pushes
        .iter()
        .find(|push| push.source_namespace == source_namespace)
        .unwrap_or(push)
        .version;
    let was_managed =
        model.states[first_version.min(copy.uid - 1) as usize..].iter().any(|state| {
            let is_there =
                state.secrets.get(namespace).is_some_and(|secret| secret.uid == copy.uid);
            state.labels[source_namespace].is_enforced
                && (state
                    .target_spec(source_namespace)
                    .matches_namespace(namespace, state.labels[namespace])
                    || !is_there)
        });
    fail_if(
        !was_managed,
        namespace,
        "a replica deleted a copy that was orphaned before the enrolment",
    )?;

    // A replica observes the labels of a namespace without a copy only through its watch.
    let is_selector_unmatched = !model.has_stalled()
        && is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, |state| {
            state.is_selector_unmatched(source_namespace)
        });
    let has_restored_data = copy.has_restored_data();
    let since_push = &model.states[push.version as usize..];
    let is_held = is_true_throughout(model, MAX_SOURCE_READ_AGE, sent_at, |state| {
        let states = &since_push[..since_push
            .partition_point(|candidate| candidate.committed_at <= state.committed_at)];
        HistorySincePush { policy: &model.policy, states, source_namespace, namespace }
            .must_hold(HoldConditions { is_used, has_restored_data, is_selector_unmatched })
    });
    fail_if(is_held, namespace, "a replica deleted a copy that is held")?;

    let mut states_before_delay =
        since_push.iter().take_while(|state| state.committed_at <= sent_at - model.policy.delay);
    let is_early = !push.target_spec.has_selector
        && states_before_delay
            .all(|state| state.is_retained_by_list(source_namespace, namespace, copy));
    fail_if(is_early, namespace, "a replica deleted a copy before the cleanup delay expired")
}

/// Returns the maximum age of data that a replica takes from its watches and doesn't read again.
pub fn get_max_cache_age(model: &ClusterModel) -> Duration {
    if model.has_stalled() { MAX_RECONCILE_DURATION + MAX_STALL } else { MAX_RECONCILE_DURATION }
}

pub fn check_blocked_event(
    model: &ClusterModel,
    source_namespace: NamespaceName,
    target: NamespaceName,
    sent_at: Instant,
) -> Result<(), String> {
    let is_writable = is_true_throughout(model, get_max_cache_age(model), sent_at, |state| {
        can_push(state, source_namespace, target)
    });
    fail_if(
        is_writable,
        target,
        "a replica reported a copy as blocked that the replicator may write",
    )
}

pub fn check_resync(
    model: &ClusterModel,
    source_namespace: NamespaceName,
    sent_at: Instant,
) -> Result<(), String> {
    let source = &model.state().secrets[source_namespace];
    let exceeds_max_resyncs = source.resyncs_since_written >= MAX_RESYNCS
        && !model.resync_count_resets.contains(source_namespace);
    fail_if(
        exceeds_max_resyncs,
        source_namespace,
        "a replica set resync a fourth time for one write",
    )?;
    // A replica observes `allow-push-from` only through its watch. A selector that it cannot parse
    // may select a namespace that the list is meant to match, but does not.
    let is_ineffective = is_true_throughout(model, get_max_cache_age(model), sent_at, |state| {
        state.deployment.discovered == DiscoveredSettings::All
            && !state.target_spec(source_namespace).is_selector_unparsable
            && !would_resync_deliver_copy(state, source_namespace)
    });
    fail_if(
        is_ineffective,
        source_namespace,
        "a replica set resync although no writable copy is missing or outdated",
    )?;
    let overwrites = NAMESPACES.into_iter().any(|target| {
        is_true_throughout(model, MAX_RECONCILE_DURATION, sent_at, |state| {
            let is_foreign = |secret: &Secret| {
                secret.pushes.is_empty()
                    || secret.customizations.contains(&TenantCustomization::AddKey)
            };
            state.target_spec(source_namespace).is_parsable()
                && state.target_spec(source_namespace).list_matches(target)
                && can_push(state, source_namespace, target)
                && state.secrets.get(target).is_some_and(|secret| is_foreign(secret))
        })
    });
    fail_if(
        overwrites,
        source_namespace,
        "a replica set resync although a target has a tenant's data",
    )
}
