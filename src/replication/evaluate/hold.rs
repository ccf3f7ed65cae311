//! The hold rule, for a dropped copy that is in an inventory and has no keep reason.
//!
//! The copy is due, and is deleted after `cleanupDelay`, unless one of these holds applies:
//!
//! - Its removal dropped more copies than `holdAbove`.
//! - Its source has a new target that matches no namespace, as a typo does.
//! - The copy was re-created from a backup or an export, and has had no push since.
//! - `holdInUse` applies to its removal, and the copy has a consumer, recently had one, or its
//!   consumers are unknown.
//!
//! An approval of the removal ends every hold, except the one for an unmatched target that was
//! added in the same write as the approval or after that write.

use crate::replication::state::policy::HoldPolicy;
use crate::replication::state::target_removal::TargetRemoval;

/// What is known about a dropped copy's consumers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UsageState {
    InUse,
    /// The consumers were not scanned, or the scan failed.
    Unknown,
    /// The last scan found no consumer, but an earlier scan since the drop found one, whose pod may
    /// be restarting. This state ends once consecutive scans have found none for 10 ×
    /// `cleanupDelay`.
    RecentlyUsed,
    Unused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HoldReason {
    InUse,
    UsageUnknown,
    RecentlyUsed,
    /// The source has a new target that matches no namespace, as a typo does.
    UnmatchedTarget,
    /// The copy was re-created from a backup or an export, and may have a team's own values.
    Restored,
    /// The removal dropped more copies than this `holdAbove` limit.
    AboveLimit(usize),
}

/// The facts about a dropped copy that can cause a hold.
#[derive(Clone, Copy)]
pub struct HoldConditions {
    /// The source has a new target that matches no namespace, and that no approval covers.
    pub has_unmatched_target: bool,
    /// The copy was restored, and the replicator has not written its data since.
    pub has_restored_data: bool,
    pub usage: UsageState,
}

/// Returns why a copy that `removal` dropped is held. `None` means that the copy is due.
pub fn find_hold_reason(removal: &TargetRemoval, conditions: HoldConditions) -> Option<HoldReason> {
    let HoldConditions { has_unmatched_target, has_restored_data, usage } = conditions;
    match (removal.hold_policy, usage) {
        _ if removal.approved => has_unmatched_target.then_some(HoldReason::UnmatchedTarget),
        (Some(HoldPolicy::HoldAbove(limit)), _) => Some(HoldReason::AboveLimit(limit)),
        _ if has_unmatched_target => Some(HoldReason::UnmatchedTarget),
        _ if has_restored_data => Some(HoldReason::Restored),
        (Some(HoldPolicy::HoldInUse), UsageState::InUse) => Some(HoldReason::InUse),
        (Some(HoldPolicy::HoldInUse), UsageState::Unknown) => Some(HoldReason::UsageUnknown),
        (Some(HoldPolicy::HoldInUse), UsageState::RecentlyUsed) => Some(HoldReason::RecentlyUsed),
        (Some(HoldPolicy::HoldInUse), UsageState::Unused) => None,
        // `holdInUse` is `never`.
        (None, _) => None,
    }
}

impl HoldReason {
    /// Returns the text that follows "it is held" in a message.
    pub fn describe(self) -> String {
        match self {
            Self::InUse => "while it is in use".into(),
            Self::UsageUnknown => "while its usage is unknown".into(),
            Self::RecentlyUsed => {
                "until it has had no consumer for 10 times replication.cleanupDelay".into()
            }
            Self::UnmatchedTarget => {
                "while its source has a new target that matches no namespace".into()
            }
            Self::Restored => "because it was re-created from a backup or an export, and may \
                               have values that its source lacks"
                .into(),
            Self::AboveLimit(limit) => {
                format!(
                    "because a change that drops more copies than replication.holdAbove ({limit}) \
                     needs approval"
                )
            }
        }
    }
}
