//! The admission warnings that tell a client what happens to the copies that its write drops or
//! approves.

use std::collections::BTreeMap;

use crate::k8s::mutation::Mutation;
use crate::k8s::object_name::ObjectName;
use crate::k8s::text::{format_count, format_quoted_list};
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::evaluate::observed_state::ConsumersByNamespace;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::keep_reason::KeepReason;
use crate::replication::state::approval::{format_approve_command, format_git_approval_hint};
use crate::replication::state::policy::CleanupPolicy;

/// The maximum length of a list of namespaces or targets in a warning.
pub(super) const MAX_NAME_LIST_LENGTH: usize = 70;

/// `affected` comes from `evaluate_write`, so it names only namespaces that the source has
/// targeted.
pub fn add_affected_copy_warnings(
    mutation: &mut Mutation,
    source: ObjectName,
    affected: &[CopyStatus],
    consumers: &ConsumersByNamespace,
    policy: &CleanupPolicy,
) {
    let mut by_state = BTreeMap::<_, Vec<_>>::new();
    for status in affected {
        let state = match status.state {
            CopyState::Held(HoldReason::UsageUnknown) => CopyState::Held(HoldReason::InUse),
            state => state,
        };
        by_state.entry(state).or_default().push(status);
    }
    for (state, copies) in by_state {
        let count = format_count(copies.len(), "copy");
        let names = format_quoted_list(
            copies.iter().map(|status| status.object.namespace.as_str()),
            MAX_NAME_LIST_LENGTH,
        );
        let subject = format!("{count} created for {names}");
        let usage = format_usage(&copies, consumers);
        let Some(first) = copies.first() else { continue };
        let may_be_deleted = copies.iter().any(|status| status.awaits_usage_scan());
        let action = match state {
            CopyState::Due if first.is_approved() => {
                format!("delete {subject}, as approved; {usage}")
            }
            CopyState::Due => format!("delete {subject} in {}; {usage}", format_delay(policy)),
            CopyState::Held(HoldReason::InUse) if may_be_deleted => format!(
                "hold {subject}, but delete in {} any that is found to be unused; {usage}",
                format_delay(policy)
            ),
            CopyState::Held(HoldReason::InUse) => format!("hold {subject}; {usage}"),
            CopyState::Held(HoldReason::RecentlyUsed) => {
                format!(
                    "hold {subject} until no consumer has been found for 10 times \
                     replication.cleanupDelay"
                )
            }
            CopyState::Held(HoldReason::UnmatchedTarget) if first.is_approved() => format!(
                "hold {subject} while a new target matches no namespace, which requires an \
                 approval in a later write; {usage}"
            ),
            CopyState::Held(HoldReason::UnmatchedTarget) => {
                format!("hold {subject} while a new target matches no namespace; {usage}")
            }
            CopyState::Held(hold @ HoldReason::AboveLimit(_)) => {
                format!("hold {subject}, {}; {usage}", hold.describe())
            }
            CopyState::Held(HoldReason::Restored) => format!(
                "hold {subject}, re-created from a backup or an export since the last push; {usage}"
            ),
            // The warning must not reveal the namespace of another tenant's source.
            CopyState::Kept(reason @ KeepReason::IsSource) => {
                format!("keep {count}: {}", reason.message())
            }
            CopyState::Kept(reason) if copies.iter().any(|status| status.is_approved()) => format!(
                "keep {subject}: {}. If that changes, this approval allows the deletion, even if \
                 in use",
                reason.message()
            ),
            CopyState::Kept(reason) => format!("keep {subject}: {}", reason.message()),
            CopyState::Orphaned(reason) => format!("keep {subject}: {}", reason.describe()),
            _ => continue,
        };
        let remediation = match &first.approval_id {
            Some(approval_id) => Some(format!(
                "{}, or run: {}",
                format_git_approval_hint(approval_id),
                format_approve_command(source, approval_id)
            )),
            None if matches!(state, CopyState::Held(_))
                && !first.has_source_in(source.namespace) =>
            {
                Some(
                    "The copy belongs to another source with this name. Set the approval on that \
                     source"
                        .into(),
                )
            }
            None => None,
        };
        mutation.add_client_note(action, remediation);
    }
    // The warning must not reveal the other source's namespace, so only the CLI prints the
    // commands.
    let replaceable = affected.iter().filter(|status| status.successor.is_some()).count();
    if replaceable > 0 {
        mutation.add_warning(format!(
            "another source will replace {}. A handover avoids the gap between deletion and \
             replacement. For its commands, run: {}",
            format_count(replaceable, "copy"),
            source.format_steward_command("explain")
        ));
    }
}

/// The fallback warning if the evaluation timed out. `removed` has the items as written.
pub fn add_removed_targets_warning(
    mutation: &mut Mutation,
    removed: &[&str],
    policy: &CleanupPolicy,
) {
    let targets = format_quoted_list(removed.iter().copied(), MAX_NAME_LIST_LENGTH);
    let except = "except those that are held or still targeted";
    let action =
        format!("delete the copies created for {targets} in {}, {except}", format_delay(policy));
    mutation.add_client_note(action, None);
}

pub(super) fn format_usage(copies: &[&CopyStatus], consumers: &ConsumersByNamespace) -> String {
    let mut in_use_count = 0;
    for copy in copies {
        match consumers.get(&copy.object.namespace) {
            Some(consumers) if consumers.is_in_use() => in_use_count += 1,
            Some(consumers) if !consumers.may_be_in_use() => {}
            _ => return "usage is unknown".into(),
        }
    }
    match in_use_count {
        0 => "no consumer was found".into(),
        1 => "1 is in use".into(),
        count => format!("{count} are in use"),
    }
}

fn format_delay(policy: &CleanupPolicy) -> humantime::FormattedDuration {
    humantime::format_duration(policy.delay)
}
