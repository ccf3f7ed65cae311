//! The mutation for an update of a replicated kind: the new target history, and the client's
//! warnings.

use jiff::Timestamp;

use super::edit_warning::{add_affected_copy_warnings, add_removed_targets_warning};
use super::source_write::SourceWrite;
use crate::k8s::annotations::MAX_ANNOTATIONS_BYTES;
use crate::k8s::kind::Kind;
use crate::k8s::mutation::{Mutation, NoteAudience};
use crate::k8s::names::{APPROVE, IGNORE, PRIOR_TARGETS};
use crate::k8s::object::Metadata;
use crate::k8s::object_name::ObjectName;
use crate::k8s::text::format_quoted_list;
use crate::replication::evaluate::observed_state::ConsumersByNamespace;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::source::Source;
use crate::replication::replicator::matching::Targets;
use crate::replication::state::approval::{parse_removal_id, split_values};
use crate::replication::state::policy::CleanupPolicy;
use crate::replication::state::target_history::StoredHistory;

const MAX_VALUE_LENGTH: usize = 40;

pub struct SourceUpdate<'a> {
    pub kind: Kind,
    pub old: &'a Metadata<'a>,
    pub new: &'a Metadata<'a>,
}

/// The result of a write's dry run. It is partial if the review timed out.
#[derive(Default)]
pub struct DryRunResult {
    /// The messages of `TargetEdit::describe_unmatched_targets`.
    pub unmatched_targets: Vec<String>,
    /// The result of `evaluate_write`. `None` if it did not finish.
    pub affected_copies: Option<Vec<CopyStatus>>,
    pub consumers: ConsumersByNamespace,
    /// An inventory shows that the object was a source, even if it has no source annotation now.
    pub has_inventory: bool,
}

impl SourceUpdate<'_> {
    /// Returns `None` unless the update edits the targets or the approval, or removes `ignore`.
    pub fn to_source_write(&self) -> Option<SourceWrite> {
        if self.is_too_large() {
            return None;
        }
        let stored = &self.old.annotations;
        let sent = &self.new.annotations;
        let targets = Targets::from_annotations(sent);
        let may_resume = stored.is_true(IGNORE) && !sent.is_true(IGNORE);
        let has_same_approval = sent.get(APPROVE) == stored.get(APPROVE);
        if targets == Targets::from_annotations(stored) && has_same_approval && !may_resume {
            return None;
        }
        let before = Source::from_any_object(self.old);
        if before.target_history == StoredHistory::Newer {
            return None;
        }
        let mutation = Mutation::with_control_annotations(self.old, self.new);
        Some(SourceWrite {
            source_namespace: self.old.namespace.clone(),
            before,
            targets,
            ignored: sent.is_true(IGNORE) || mutation.changes_annotation(IGNORE),
            stored_approval: stored.get(APPROVE).unwrap_or_default(),
            sent_approval: sent.get(APPROVE).unwrap_or_default(),
            max_history_bytes: mutation.max_value_bytes(sent, PRIOR_TARGETS),
        })
    }

    /// Restores the stored target history, for an update that is not a [`SourceWrite`].
    pub fn preserve_history(&self) -> Mutation {
        if self.is_too_large() {
            return Mutation::default();
        }
        let mut mutation = Mutation::with_control_annotations(self.old, self.new);
        // The value is kept byte for byte, because any change to a source makes the replicator
        // rewrite every copy.
        let stored = self.old.annotations.get(PRIOR_TARGETS);
        mutation.set_annotation(&self.new.annotations, PRIOR_TARGETS, stored);
        if mutation.changes_annotation(PRIOR_TARGETS) {
            mutation
                .add_note(NoteAudience::AuditLogOnly, format!("leave {PRIOR_TARGETS} unchanged"));
        }
        if self.has_unrecorded_approval() {
            mutation.add_warning(format!(
                "this {APPROVE} was written while the webhook was not called, and approves \
                 nothing. To approve the held copies, set a new value, such as the current date"
            ));
        }
        mutation
    }

    pub fn build_mutation(
        &self,
        write: &SourceWrite,
        result: &DryRunResult,
        policy: &CleanupPolicy,
        now: Timestamp,
    ) -> Mutation {
        let is_source =
            write.before.is_declared() || write.targets.are_declared() || result.has_inventory;
        let has_new_approval =
            !write.sent_approval.is_empty() && write.sent_approval != write.stored_approval;
        // A target history would make a copy look like a source, which is never deleted.
        if !is_source {
            let mut mutation = self.preserve_history();
            if has_new_approval {
                mutation.add_warning(format!(
                    "this {APPROVE} approves nothing: it must be on the source"
                ));
            }
            return mutation;
        }

        let mut mutation = Mutation::with_control_annotations(self.old, self.new);
        let target_history = write.build_history(policy.hold_above, now);
        let replaced = &self.old.resource_version;
        let last_edit =
            target_history.as_ref().and_then(|target_history| target_history.edits.last());
        let is_recorded =
            last_edit.is_some_and(|edit| edit.versions().any(|version| version == replaced));
        mutation.set_annotation(
            &self.new.annotations,
            PRIOR_TARGETS,
            target_history.map(|history| history.to_json()),
        );
        if is_recorded {
            mutation.add_note(
                NoteAudience::AuditLogOnly,
                format!("record the targets of version {replaced}"),
            );
        }
        if write.ignored {
            return mutation;
        }
        if !is_recorded && !write.edit().removed_targets().is_empty() {
            mutation.add_warning(format!(
                "{PRIOR_TARGETS} would exceed 16 KiB or the object's annotation limit, so this \
                 edit is not recorded"
            ));
        }
        // An approval also counts for a copy that another source still targets, because it applies
        // once that source drops the copy.
        let is_approved =
            |status: &CopyStatus| status.removal.as_ref().is_none_or(|removal| removal.approved);
        let approves_nothing = result
            .affected_copies
            .as_ref()
            .is_some_and(|affected| !affected.iter().any(is_approved));
        if has_new_approval && approves_nothing {
            mutation.add_warning(format_ineffective_approval_warning(write));
        }
        self.add_warnings(write, result, policy, &mut mutation);
        mutation
    }

    fn add_warnings(
        &self,
        write: &SourceWrite,
        result: &DryRunResult,
        policy: &CleanupPolicy,
        mutation: &mut Mutation,
    ) {
        let source = ObjectName::from_metadata(self.kind.name(), self.old);
        let removed = write.edit().removed_targets();
        for message in &result.unmatched_targets {
            mutation.add_warning(message.clone());
        }
        match &result.affected_copies {
            Some(affected) => {
                add_affected_copy_warnings(mutation, source, affected, &result.consumers, policy)
            }
            None if removed.is_empty() => {}
            None => add_removed_targets_warning(mutation, &removed, policy),
        }
    }

    /// The API server checks the annotations' size after the webhook, and will reject such a write.
    fn is_too_large(&self) -> bool {
        let size =
            |object: &Metadata| object.annotations.size_excluding(|key| key == PRIOR_TARGETS);
        size(self.old) > MAX_ANNOTATIONS_BYTES || size(self.new) > MAX_ANNOTATIONS_BYTES
    }

    /// Whether an approval ID was written while the webhook was bypassed. Without a warning, the
    /// user would repeat the same command with no effect.
    fn has_unrecorded_approval(&self) -> bool {
        if !self.old.annotations.contains_key(APPROVE) {
            return false;
        }
        let source = Source::from_any_object(self.old);
        let Some(target_history) = source.target_history.current() else { return false };
        let ids: Vec<_> =
            source.approval_ids.iter().filter_map(|value| parse_removal_id(value)).collect();
        let mut removals =
            target_history.edits.iter().map(|edit| target_history.build_removal(edit));
        removals.any(|removal| !removal.approved && ids.contains(&removal.id.as_str()))
    }
}

fn format_ineffective_approval_warning(write: &SourceWrite) -> String {
    let value = split_values(&write.sent_approval).last().unwrap_or_default();
    let approvals =
        write.before.target_history.current().map(|target_history| &target_history.approvals);
    let reason = if approvals.is_some_and(|approvals| approvals.has_used(value)) {
        "the value was used before. Set a new value"
    } else if parse_removal_id(value).is_some() {
        "the value refers to a change with no held copy. To approve all held copies, set any other \
         value"
    } else {
        "no copy of this source is held"
    };
    format!(
        "{APPROVE}={} approves nothing, because {reason}",
        format_quoted_list([value], MAX_VALUE_LENGTH)
    )
}

#[cfg(test)]
mod tests;
