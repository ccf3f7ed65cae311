//! A target removal: the event that made a source stop targeting some namespaces. Holds and
//! approvals apply per removal.

use serde::{Deserialize, Serialize};

use super::policy::HoldPolicy;
use crate::k8s::text::truncate;

/// Selects the Event text. The cause has no effect on whether a copy is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RemovalCause {
    /// An edit of the targets that is in the target history.
    Edit,
    /// An edit that is not in the target history, or an edit of another source.
    #[serde(rename = "unseenEdit")]
    UnrecordedEdit,
    /// The namespace's labels stopped matching the selector.
    Relabel,
    SourceDeleted,
}

/// Stored in the inventory, so every later release must be able to read this format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TargetRemoval {
    /// The value of the `approve` annotation that approves only this removal.
    pub id: String,
    pub cause: RemovalCause,
    /// Orders the removal among the source's `resourceVersion`s. For a recorded edit, this is the
    /// version that the edit replaced. Otherwise it is the latest version known at detection.
    pub version: u64,
    /// The digest of the source's targets when they last matched the copies, if known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "targets")]
    pub targets_digest: Option<String>,
    #[serde(default, rename = "hold", skip_serializing_if = "Option::is_none")]
    pub hold_policy: Option<HoldPolicy>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub approved: bool,
    /// The annotation value that approved the removal. Releases up to 0.3 did not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<String>,
    /// If the write with the approval also edited the targets, the digest of the targets before that
    /// write. The approval ends no hold for an unmatched target that is not among those.
    #[serde(default, rename = "approvedTargets", skip_serializing_if = "Option::is_none")]
    pub approved_targets_digest: Option<String>,
}

impl TargetRemoval {
    /// The ID combines `uid` and `version`. A version is unique within a cluster, and the UID
    /// distinguishes clusters that share a Git repository.
    pub fn new(cause: RemovalCause, uid: &str, version: u64) -> Self {
        let id = format!("{}-{version}", truncate(uid, 8));
        Self {
            id,
            cause,
            version,
            targets_digest: None,
            hold_policy: None,
            approved: false,
            approval: None,
            approved_targets_digest: None,
        }
    }

    /// Whether the consumers of the dropped copies must be scanned: a hold policy applies, and the
    /// removal is not approved.
    pub fn needs_usage_scan(&self) -> bool {
        self.hold_policy.is_some() && !self.approved
    }
}
