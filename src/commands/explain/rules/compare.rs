//! Computes the preview: applies the manifests, simulates the replicator, and reports the
//! differences between the evaluations before and after.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::apply::ProposedChange;
use super::blocked::{report_blocked, report_stopped_pull};
use super::effects::{PreviewEffects, format_in_use_clause};
use super::explanation::ObjectPreview;
use super::replication::list_target_items;
use super::replicator;
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::k8s::names::APPROVE;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::evaluate::remediation::KubectlFormatter;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::block::BlockReason;
use crate::replication::objects::copy::ReplicatedCopy;
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::replicator::edit::TargetEdit;
use crate::replication::state::policy::HoldInUse;

/// `running` is the replicator's current configuration. `snapshot` holds the configuration after
/// the change.
pub fn compute_effects<'a>(
    snapshot: &'a ClusterSnapshot,
    running: &ReplicatorConfig,
    proposal: &ProposedChange,
    has_guards: bool,
) -> Result<PreviewEffects<'a>> {
    let mut effects = PreviewEffects::new(snapshot, has_guards);
    proposal.apply(&mut effects)?;
    replicator::simulate_replicator(&mut effects, running);

    let before = group_by_object(snapshot.evaluate());
    for (object, statuses) in group_by_object(effects.after.evaluate()) {
        if effects.is_in_terminating_namespace(&object) {
            continue;
        }
        let before = before.get(&object).map_or(&[][..], Vec::as_slice);
        let handover = describe_handover(&statuses, &snapshot.kubectl);
        for status in &statuses {
            compare_status(&mut effects, before, status, handover.as_deref());
        }
    }
    for source in Vec::from_iter(effects.written.keys().chain(&effects.removed).cloned()) {
        if snapshot.get_targets(&source) != effects.after.get_targets(&source) {
            effects.preview_mut(&source);
        }
    }
    for (source, preview) in &mut effects.previews {
        add_targets(preview, source, snapshot, &effects.after);
    }
    Ok(effects)
}

fn group_by_object(statuses: Vec<CopyStatus>) -> BTreeMap<ObjectKey, Vec<CopyStatus>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for status in statuses {
        groups.entry(status.object.clone()).or_default().push(status);
    }
    groups
}

/// Returns the instruction to transfer the copy in `statuses` to another source, if that copy
/// blocks one.
fn describe_handover(statuses: &[CopyStatus], kubectl: &KubectlFormatter) -> Option<String> {
    let status = statuses
        .iter()
        .find(|status| status.state == CopyState::Blocked(BlockReason::OwnedByAnotherSource))?;
    let successor = status.source.as_ref()?.display_name();
    let remediation = status.build_remediation(kubectl)?;
    Some(format!(
        "To hand the copy over to {successor} without deleting it, run: {}",
        remediation.command()
    ))
}

/// `before` holds the statuses for the same object before the change.
fn compare_status(
    effects: &mut PreviewEffects,
    before: &[CopyStatus],
    status: &CopyStatus,
    handover: Option<&str>,
) {
    let previous_source = before.iter().find_map(|previous| previous.source.as_deref());
    let source = status.source.as_deref().or(previous_source).unwrap_or(&status.object);
    let is_unchanged = before.iter().any(|previous| previous.state == status.state);
    let was_targeted = before.iter().any(|previous| previous.state.is_targeted());
    let is_written = [source, &status.object].iter().any(|key| effects.written.contains_key(key));
    let previous = before.iter().find(|other| match status.is_pull() {
        true => other.is_pull(),
        false => !other.is_pull() && other.source == status.source,
    });
    match status.state {
        CopyState::Blocked(_) => report_blocked(effects, source, previous, status),
        state if state.is_targeted() => {
            let is_newly_delivered = !before
                .iter()
                .any(|previous| is_delivered(previous.state) && previous.source == status.source);
            if is_newly_delivered && status.is_push() {
                effects
                    .preview_mut(source)
                    .added_namespaces
                    .get_or_insert_default()
                    .push(status.object.namespace.clone());
            }
            if status.is_push() && !was_targeted {
                report_overwritten_copy(effects, source, &status.object);
            }
            if is_newly_delivered || is_written {
                compare_keys(effects, source, &status.object);
            }
        }
        CopyState::Held(_) | CopyState::Due if !is_unchanged => {
            report_dropped_copy(effects, source, status, handover)
        }
        state if state.is_dropped() && was_targeted && !is_unchanged => {
            report_dropped_copy(effects, source, status, handover);
        }
        CopyState::Stalled(_) if !is_unchanged => {
            report_stopped_pull(effects, source, previous, status)
        }
        CopyState::Unknown(reason) if is_written || !is_unchanged => {
            let fact =
                format!("the outcome for {}: {}", status.object.display_name(), reason.describe());
            effects.preview_mut(source).unknown.push(fact);
        }
        _ => {}
    }
}

/// A dropped copy that was edited or adopted still has the replicator's annotations, so both
/// replicator generations overwrite it once it is targeted again.
fn report_overwritten_copy(effects: &mut PreviewEffects, source: &ObjectKey, object: &ObjectKey) {
    let copy = effects.before.get_set(object).copies.get(&object.namespace);
    let is_reported = |preview: &ObjectPreview| preview.overwrites.contains(&object.namespace);
    if copy.is_some_and(ReplicatedCopy::is_edited_or_adopted)
        && effects.after.get_details(object).is_some()
        && !effects.previews.get(source).is_some_and(is_reported)
    {
        effects.report_overwrite(source, object);
    }
}

fn is_delivered(state: CopyState) -> bool {
    state.is_targeted() && !matches!(state, CopyState::Blocked(_))
}

/// The replicator removes the keys that it replicated earlier and that `source` no longer has.
fn compare_keys(effects: &mut PreviewEffects, source: &ObjectKey, object: &ObjectKey) {
    let details = effects.before.get_details(object);
    let Some(content) = details.and_then(|details| details.content.as_ref()) else { return };
    let keys = effects.collect_keys(source);
    let is_removed = |key: &&String| match (content.fingerprints.get(*key), keys.get(*key)) {
        (Some(_), None) => true,
        (Some(old), Some(new)) => new.is_empty() && !old.is_empty(),
        (None, _) => false,
    };
    let removed_keys =
        BTreeSet::from_iter(content.listed_keys.iter().filter(is_removed).map(String::as_str));
    if !removed_keys.is_empty() {
        effects.report_removed_keys(source, object, removed_keys);
    }
}

fn report_dropped_copy(
    effects: &mut PreviewEffects,
    source: &ObjectKey,
    status: &CopyStatus,
    handover: Option<&str>,
) {
    let CopyStatus { object, state, .. } = status;
    let consumers = &effects.after.get_scanned_consumers(object);
    let installation = effects.after.installation.clone();
    let message = format!("{} would lose its copy in {}", source.display_name(), object.namespace);
    let in_use_clause = format_in_use_clause(object, consumers)
        .map_or_default(|in_use_clause| format!(", {in_use_clause}"));
    let mut reason = status.format_reason(&effects.after.kubectl);
    effects.preview_mut(source).unknown.extend(installation.format_unknown_settings());
    match state {
        CopyState::Held(hold) => {
            // Omit the status's approval ID. The ID contains a `resourceVersion`, and the real
            // write may replace a different one.
            reason = format!("the copy is no longer targeted, and is held {}", hold.describe());
            reason.extend(handover.map(|handover| format!(". {handover}")));
            match hold {
                // This hold expires without an approval.
                HoldReason::RecentlyUsed => {}
                HoldReason::UnmatchedTarget => {
                    let mut cause =
                        "The copy is held, because a new target matches no namespace".to_string();
                    if status.is_approved() {
                        cause += ". An approval ends this hold only in a later commit";
                    }
                    effects
                        .add_breaking_change(source, format!("{message}{in_use_clause}. {cause}"));
                }
                HoldReason::Restored => effects.add_breaking_change(
                    source,
                    format!("{message}{in_use_clause}. The copy is held {}", hold.describe()),
                ),
                _ if status.awaits_usage_scan() => {
                    effects
                        .preview_mut(source)
                        .unknown
                        .extend(consumers.format_unread_kind_errors());
                }
                _ if effects.after.get_details(source).is_none() => {
                    effects.add_breaking_change(
                        source,
                        format!(
                            "{message}{in_use_clause}. The copy is held {}. To revoke it, first \
                             remove the targets with a new value of {APPROVE}, and remove the \
                             source in a later commit",
                            hold.describe()
                        ),
                    );
                }
                _ => effects.add_breaking_change(
                    source,
                    format!(
                        "{message}{in_use_clause}. The copy is held unless {APPROVE} gets a new \
                         value"
                    ),
                ),
            }
        }
        CopyState::Due if installation.settings.policy().hold_in_use == HoldInUse::Never => {
            effects.report_affected_consumers(source, object, consumers, message);
        }
        // A copy that is in use becomes due only through an approval.
        CopyState::Due if !in_use_clause.is_empty() || effects.approved.contains(source) => {
            effects.preview_mut(source).approved.push(message + &in_use_clause);
        }
        // A custom resource outside the consumer groups may still use the copy.
        CopyState::Due if !status.is_approved() => {
            effects.report_affected_consumers(source, object, consumers, message);
        }
        CopyState::Untargeted => {
            effects.preview_mut(source).unknown.push(installation.format_unknown_holds())
        }
        _ => {}
    }
    effects.add_dropped_copy(source, object, *state, reason);
}

pub fn add_targets(
    preview: &mut ObjectPreview,
    source: &ObjectKey,
    before: &ClusterSnapshot,
    after: &ClusterSnapshot,
) {
    let namespaces = &after.installation.namespaces;
    let targets = after.get_targets(source);
    let is_complete = after.can_list_cluster_wide(source.kind);
    if is_complete {
        let edit = TargetEdit { before: &before.get_targets(source), after: &targets };
        preview.warnings.splice(
            ..0,
            edit.describe_unmatched_targets(
                &source.namespace,
                namespaces,
                after.installation.replicator.generation,
            ),
        );
    }
    preview.added_namespaces =
        is_complete.then(|| preview.added_namespaces.take().unwrap_or_default());
    preview.dropped_copies = is_complete.then(|| preview.dropped_copies.take().unwrap_or_default());
    preview.unknown.sort();
    preview.unknown.dedup();
    preview.targets = list_target_items(after, source);
    preview.replicate_to = targets.replicate_to.unwrap_or_default();
    preview.replicate_to_matching = targets.replicate_to_matching;
}
