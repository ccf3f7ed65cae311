//! A source: an object that the replicator pushes, or formerly pushed.

use jiff::Timestamp;

use crate::k8s::managed_fields::parse_managers;
use crate::k8s::names::{
    APP, APPROVE, IGNORE, KEEP_OWNER_REFERENCES, PRIOR_TARGETS, REPLICATE_FROM, REPLICATE_TO,
    REPLICATE_TO_MATCHING, RESYNC_COUNT, STRIP_LABELS,
};
use crate::k8s::object::Metadata;
use crate::k8s::object_key::Revision;
use crate::replication::replicator::matching::Targets;
use crate::replication::state::approval;
use crate::replication::state::target_history::StoredHistory;

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub revision: Revision,
    pub targets: Targets,
    pub target_history: StoredHistory,
    /// The values of the `approve` annotation that have the form of a removal ID.
    pub approval_ids: Vec<String>,
    pub ignored: bool,
    /// The replicator pushes nothing from an object that has `replicate-from`.
    pub is_pull_target: bool,
    /// Argo CD tracks the source by a label, which the copies inherit.
    pub propagates_argo_label: bool,
    /// The copies get the source's owner references.
    pub propagates_owners: bool,
    pub created_at: Timestamp,
    /// The latest write by a field manager other than secret-steward.
    pub written_at: Timestamp,
    /// How often the controller has set `resync` since `written_at`.
    pub resync_count: u32,
}

impl Source {
    /// Returns `None` unless `object` has targets or a target history.
    pub fn from_metadata(object: &Metadata) -> Option<Self> {
        let keys = [REPLICATE_TO, REPLICATE_TO_MATCHING, PRIOR_TARGETS];
        if !keys.iter().any(|key| object.annotations.contains_key(key)) {
            return None;
        }
        Some(Self::from_any_object(object)).filter(Self::is_declared)
    }

    /// Also accepts an object that has no targets yet, or has lost all its source annotations.
    pub fn from_any_object(object: &Metadata) -> Self {
        let mut written_at = object.creation_timestamp();
        let mut resynced_at = None;
        let mut is_synced_by_argo = false;
        for manager in parse_managers(object) {
            is_synced_by_argo |= manager.name.starts_with("argocd");
            if manager.name == APP {
                resynced_at = manager.time;
            } else {
                written_at = written_at.max(manager.time.unwrap_or_default());
            }
        }
        let count = object.annotations.get(RESYNC_COUNT).and_then(|count| count.parse().ok());
        let approve = object.annotations.get(APPROVE).unwrap_or_default();
        Self {
            revision: Revision::from_metadata(object),
            targets: Targets::from_annotations(&object.annotations),
            target_history: StoredHistory::from_metadata(object),
            approval_ids: approval::list_approval_ids(&approve),
            ignored: object.annotations.is_true(IGNORE),
            is_pull_target: object.annotations.contains_key(REPLICATE_FROM),
            propagates_argo_label: propagates_argo_label(object, is_synced_by_argo),
            propagates_owners: object.has_owners()
                && object.annotations.is_true(KEEP_OWNER_REFERENCES),
            created_at: object.creation_timestamp(),
            written_at,
            resync_count: if resynced_at >= Some(written_at) { count.unwrap_or(0) } else { 0 },
        }
    }

    /// Whether the object's own annotations show that it is a source.
    pub fn is_declared(&self) -> bool {
        self.targets.are_declared() || self.target_history != StoredHistory::None
    }
}

/// Argo CD's default label counts only if Argo CD is a field manager, because most Helm charts set
/// that label too.
fn propagates_argo_label(source: &Metadata, is_synced_by_argo: bool) -> bool {
    let labels = source.labels();
    let is_tracked = labels.contains_key("argocd.argoproj.io/instance")
        || (is_synced_by_argo && labels.contains_key("app.kubernetes.io/instance"));
    let is_tracked_otherwise = source.annotations.contains_key("argocd.argoproj.io/tracking-id");
    is_tracked && !is_tracked_otherwise && !source.annotations.is_true(STRIP_LABELS)
}
