//! Converts each copy status that is not current into a finding, and decides whether `prune` may
//! delete a dropped copy.

use super::finding::{Finding, FindingType, PruneBlocker, PruneTarget};
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::consumers::rules::consumers::Consumers;
use crate::consumers::rules::usage::UsageIndex;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::keep_reason::KeepReason;

/// Returns the finding type for `status`, or `None` if the object is current.
pub fn get_finding_type(status: &CopyStatus) -> Option<FindingType> {
    match status.state {
        CopyState::Current => None,
        _ if status.is_pull() => Some(FindingType::StalledPull),
        state if state.is_dropped() || state == CopyState::HasValue => {
            Some(FindingType::OrphanedCopy)
        }
        _ => Some(FindingType::MissingCopy),
    }
}

/// Builds the finding for `status`. `usage` must have all possible consumers of the object,
/// including custom resources. With `include_held`, a held or due copy is prunable even if it is in
/// use.
pub fn build_replication_finding(
    status: &CopyStatus,
    snapshot: &ClusterSnapshot,
    usage: &UsageIndex,
    include_held: bool,
) -> Option<Finding> {
    let r#type = get_finding_type(status)?;
    let ObjectKey { kind, namespace, name } = &status.object;
    let set = snapshot.get_set(&status.object);
    let source = status.pull_source().or(status.source.as_deref());
    let copy = set.copies.get(namespace);
    let timestamp = match r#type {
        FindingType::MissingCopy => {
            source.and_then(|key| set.sources.get(&key.namespace)).map(|source| source.written_at)
        }
        _ => copy
            .map(|copy| copy.created_at)
            .or(snapshot.get_details(&status.object).map(|details| details.created_at)),
    };
    let consumers = usage.get_consumers(&status.object);
    let mut finding = Finding {
        source: source.map(|key| format!("{}/{}", key.namespace, key.name)),
        state: Some(status.state),
        consumers: Consumers { references: consumers.references.clone(), ..Consumers::default() },
        ..Finding::new(
            r#type,
            (kind.name(), namespace, name),
            timestamp.unwrap_or_default(),
            status.format_reason(&snapshot.kubectl),
        )
    };
    let Some(copy) = copy.filter(|_| status.state.is_dropped()) else { return Some(finding) };

    finding.reason = "no source targets this namespace".into();
    let mut blocker = match status.state {
        CopyState::Kept(reason) => {
            if reason == KeepReason::TargetedByAnother {
                finding.reason = "the source has dropped this copy".into();
            }
            Some(PruneBlocker::from_reason(reason.message()))
        }
        state if include_held && state.awaits_deletion() && !copy.is_terminating => None,
        CopyState::Held(hold) => {
            Some(PruneBlocker::from_reason(format!("the copy is held {}", hold.describe())))
        }
        _ if copy.is_terminating => {
            Some(PruneBlocker::from_reason("the object is already being deleted"))
        }
        CopyState::Due | CopyState::Orphaned(_) => {
            PruneBlocker::from_consumers(&consumers, |_| true)
        }
        _ => Some(PruneBlocker::from_reason(
            "you are not allowed to read the inventories, which may show that the copy is held",
        )),
    };
    // The release's settings determine which kinds and namespaces have holds, and where the
    // inventories are stored.
    if let (None, Some(cause)) = (&blocker, snapshot.installation.unknown_settings_cause()) {
        finding.state = Some(CopyState::Untargeted);
        blocker = Some(PruneBlocker::from_reason(format!(
            "secret-steward may be holding the copy: {cause}"
        )));
    }
    Some(finding.with_prune_target(
        PruneTarget { kind: *kind, revision: copy.revision.clone(), token: None },
        blocker,
    ))
}
