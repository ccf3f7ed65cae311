//! A write that edits a source's targets, approval or `ignore` annotation, and the resulting
//! source.

use jiff::Timestamp;

use crate::k8s::object_key::{Revision, parse_resource_version};
use crate::replication::objects::source::Source;
use crate::replication::replicator::edit::TargetEdit;
use crate::replication::replicator::matching::Targets;
use crate::replication::state::approval::list_approval_ids;
use crate::replication::state::target_history::{StoredHistory, TargetHistory};
use crate::replication::state::target_removal::{RemovalCause, TargetRemoval};

#[derive(Clone)]
pub struct SourceWrite {
    pub source_namespace: String,
    pub before: Source,
    pub targets: Targets,
    pub ignored: bool,
    /// The `approve` annotation before and after the write. Empty if it is absent.
    pub stored_approval: String,
    pub sent_approval: String,
    /// The space that the other annotations leave for the target history.
    pub max_history_bytes: usize,
}

impl SourceWrite {
    pub fn edit(&self) -> TargetEdit<'_> {
        TargetEdit { before: &self.before.targets, after: &self.targets }
    }

    /// Builds the new target history from the stored one only, so a client can't forge, edit or
    /// remove it.
    pub fn build_history(
        &self,
        hold_above: Option<usize>,
        now: Timestamp,
    ) -> Option<TargetHistory> {
        let Revision { uid, resource_version: version } = &self.before.revision;
        let mut target_history = self
            .before
            .target_history
            .current()
            .cloned()
            .unwrap_or_else(|| TargetHistory::new(uid));
        let is_edit = self.targets != self.before.targets;
        if is_edit {
            target_history.record_edit(
                &self.before.targets,
                &self.targets,
                version,
                hold_above,
                now,
            );
        }
        target_history.approvals.record_write(
            &self.stored_approval,
            &self.sent_approval,
            parse_resource_version(version),
            is_edit.then(|| self.before.targets.digest()).as_deref(),
        );
        target_history.truncate(self.max_history_bytes, &self.targets)
    }

    /// Whether the write's `approve` value approves every removal up to and including its own.
    pub fn approves_all(&self, now: Timestamp) -> bool {
        let Revision { uid, resource_version: version } = &self.before.revision;
        let mut removal =
            TargetRemoval::new(RemovalCause::Edit, uid, parse_resource_version(version));
        if let Some(target_history) = self.build_history(None, now) {
            target_history.approvals.apply_to(&mut removal);
        }
        removal.approved
    }

    pub fn build_resulting_source(&self, now: Timestamp) -> Source {
        let target_history = match self.build_history(None, now) {
            _ if self.before.target_history == StoredHistory::Newer => StoredHistory::Newer,
            Some(target_history) => StoredHistory::Current(Box::new(target_history)),
            None => StoredHistory::None,
        };
        // The API server has not assigned a version yet. It will be later than any existing one.
        let version = u64::MAX.to_string();
        Source {
            revision: Revision { uid: self.before.revision.uid.clone(), resource_version: version },
            targets: self.targets.clone(),
            target_history,
            approval_ids: list_approval_ids(&self.sent_approval),
            ignored: self.ignored,
            written_at: now,
            ..self.before
        }
    }
}
