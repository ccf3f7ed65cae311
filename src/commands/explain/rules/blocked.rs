//! Reports the copies and pull targets that the replicator would refuse to write after the change.

use super::effects::PreviewEffects;
use super::explanation::CopySummary;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::block::BlockReason;
use crate::replication::objects::owner::{CopyOwner, resolve_owner};
use crate::replication::replicator::matching::Match;

/// `previous` is the status for the same object and source before the change, if there was one.
pub fn report_blocked(
    effects: &mut PreviewEffects,
    source: &ObjectKey,
    previous: Option<&CopyStatus>,
    status: &CopyStatus,
) {
    let CopyStatus { object, state, .. } = status;
    let mut summary = CopySummary::from_status(status, &effects.after);
    let is_written = effects.written.contains_key(source);
    if previous
        .is_some_and(|status| matches!(status.state, CopyState::Blocked(_) | CopyState::Stalled(_)))
    {
        // The copy was already blocked. Report it only if the source is written, because the author
        // of the change expects the update to propagate.
        if is_written {
            effects.preview_mut(source).blocked.push(summary);
        }
        return;
    }
    if status.is_pull() {
        return report_stopped_pull(effects, source, previous, status);
    }
    // No copy was expected in this namespace. The status exists only because another namespace has
    // opted out.
    if previous.is_none()
        && *state == CopyState::Blocked(BlockReason::PushNotAuthorized)
        && !is_written
        && !effects.is_relabelled(&object.namespace)
    {
        return;
    }
    let harm = format!(
        "{} would be blocked in {}: {}",
        source.display_name(),
        object.namespace,
        summary.reason
    );
    match find_blocking_source(effects, source, status) {
        _ if *state == CopyState::Blocked(BlockReason::AwaitingDeletion) => {
            summary.remediation = None
        }
        Some((owner, Match::Yes)) => {
            let warning = format!(
                "{} has the same content and owns copies that this source targets, as expected \
                 during a move. Set replicated-from-source on each blocked copy to this source \
                 before you remove the old source's targets",
                owner.display_name()
            );
            let warnings = &mut effects.preview_mut(source).warnings;
            warnings.extend(Some(warning).filter(|warning| !warnings.contains(warning)));
        }
        Some((owner, Match::Unknown)) => {
            let fact = format!(
                "whether {} has the values of {}, whose copies block the push",
                source.display_name(),
                owner.display_name()
            );
            effects.preview_mut(source).unknown.push(fact);
        }
        Some((_, Match::No)) | None => effects.add_breaking_change(source, harm),
    }
    effects.preview_mut(source).blocked.push(summary);
}

/// Reports a pull target that is `stalled` or `blocked`. An approved revocation is not a harm.
pub fn report_stopped_pull(
    effects: &mut PreviewEffects,
    source: &ObjectKey,
    previous: Option<&CopyStatus>,
    status: &CopyStatus,
) {
    let source = status.pull_source().unwrap_or(source);
    let is_approved = previous.is_some() && effects.approved.contains(source);
    let harm = format!(
        "the pull target {} would no longer be updated: {}",
        status.object.display_name(),
        status.format_reason(&effects.after.kubectl)
    );
    if previous.is_some_and(|status| status.state.is_unknown()) {
        effects.preview_mut(source).unknown.push(format!("whether {harm}"));
    } else {
        effects.add_breaking_change_unless_approved(is_approved, source, harm);
    }
}

/// Returns the source whose copy blocks `status`, and whether `source` has the same content.
fn find_blocking_source(
    effects: &PreviewEffects,
    source: &ObjectKey,
    status: &CopyStatus,
) -> Option<(ObjectKey, Match)> {
    if status.state != CopyState::Blocked(BlockReason::OwnedByAnotherSource) {
        return None;
    }
    let replication_set = effects.after.get_set(source);
    let copy = replication_set.copies.get(&status.object.namespace)?;
    let CopyOwner::Annotated(Some(namespace)) =
        resolve_owner(copy, &effects.after.installation.replicator)
    else {
        return None;
    };
    let owner = source.with_namespace(namespace);
    let is_same = effects.has_same_content(source, &owner);
    replication_set.sources.contains_key(namespace).then_some((owner, is_same))
}
