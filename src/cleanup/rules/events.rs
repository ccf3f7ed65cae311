//! Builds the controller's Events. An Event on a source has counts, and an Event on a copy names
//! the copy's consumers. No Event on a copy names the source's namespace, which belongs to another
//! tenant.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::resync::ResyncSkipReason;
use super::retry::WriteOperation;
use crate::consumers::rules::consumers::{Consumers, NameVisibility};
use crate::k8s::digest::compute_json_digest;
use crate::k8s::names::{CLEANUP_STALLED, STALL_EVENT_INTERVAL};
use crate::k8s::text::{format_count, format_quoted_list, join_with_and};
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::evaluate::remediation::format_prune_held_command;
use crate::replication::evaluate::replicator_deletions::ReplicatorDeletion;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::keep_reason::KeepReason;
use crate::replication::objects::replication_set::{ReconcileKey, ReplicationSet};
use crate::replication::state::approval::{format_approve_command, format_git_approval_hint};
use crate::replication::state::inventory::{INVENTORY_PREFIX, MAX_COPIES, MAX_INVENTORIES};
use crate::replication::state::target_removal::RemovalCause;

const MAX_NAMESPACE_LIST_LENGTH: usize = 64;
const MAX_CONSUMER_LIST_LENGTH: usize = 300;

/// Identifies the source that a deletion or an Event belongs to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceId {
    pub namespace: String,
    pub uid: String,
}

impl SourceId {
    pub fn from_replication_set(replication_set: &ReplicationSet, source_namespace: &str) -> Self {
        let inventory_uid =
            replication_set.inventory(source_namespace).map(|inventory| &inventory.source_uid);
        let uid = replication_set
            .last_known_source(source_namespace)
            .map(|source| &source.revision.uid)
            .or(inventory_uid);
        Self { namespace: source_namespace.into(), uid: uid.cloned().unwrap_or_default() }
    }
}

/// An unpublished Event on the replication set's object in `namespace`.
#[derive(Debug)]
pub struct PendingEvent {
    pub namespace: String,
    /// Empty if the object is not cached, such as a source that only has pull targets.
    pub uid: String,
    pub reason: &'static str,
    pub is_warning: bool,
    pub message: String,
    /// Identifies the Event for deduplication. Every replica computes the same key.
    pub dedup_key: String,
    pub target: EventTarget,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EventTarget {
    Source,
    /// A kept copy, with its `reason` label for `copies_refused_total`.
    KeptCopy(&'static str),
    OtherCopy,
}

impl PendingEvent {
    fn for_source(
        source: &SourceId,
        reason: &'static str,
        message: String,
        dedup_fields: impl Serialize,
    ) -> Self {
        let event = Self::for_copy(&source.namespace, &source.uid, reason, message, dedup_fields);
        Self { target: EventTarget::Source, ..event }
    }

    fn for_copy(
        namespace: &str,
        uid: &str,
        reason: &'static str,
        message: String,
        dedup_fields: impl Serialize,
    ) -> Self {
        Self {
            namespace: namespace.into(),
            uid: uid.into(),
            reason,
            is_warning: true,
            message,
            dedup_key: compute_json_digest(&(uid, reason, dedup_fields)),
            target: EventTarget::OtherCopy,
        }
    }
}

/// The objects of one source that the replicator will not write because of one cause.
#[derive(Default, PartialEq)]
pub struct BlockedObjects {
    pub copy_namespaces: Vec<String>,
    /// Only a count, because the source does not target these namespaces and its owner must not
    /// learn their names.
    pub pull_target_count: usize,
}

/// The held copies of one removal.
struct HeldCopies {
    first_status: CopyStatus,
    namespaces: Vec<String>,
    hold_counts: BTreeMap<HoldReason, usize>,
    reminder_count: u64,
}

#[derive(Serialize)]
struct KeptCopy {
    /// `None` if the namespace must not be disclosed to the source's owner.
    namespace: Option<String>,
    uid: String,
}

/// Collects every Event that currently applies to one replication set. The planner then removes
/// those that it has already returned.
pub struct EventCollector<'a> {
    key: &'a ReconcileKey,
    events: Vec<PendingEvent>,
    /// The number of copies to delete and the due time, by source and removal ID.
    pending: BTreeMap<(SourceId, String), (usize, Timestamp)>,
    held: BTreeMap<(SourceId, String), HeldCopies>,
    /// The kept copies, by source and then by the message of the keep reason.
    kept: BTreeMap<SourceId, BTreeMap<&'static str, Vec<KeptCopy>>>,
}

impl<'a> EventCollector<'a> {
    pub fn new(key: &'a ReconcileKey) -> Self {
        Self {
            key,
            events: Vec::new(),
            pending: BTreeMap::new(),
            held: BTreeMap::new(),
            kept: BTreeMap::new(),
        }
    }

    pub fn add_pending_deletion(
        &mut self,
        source: &SourceId,
        status: &CopyStatus,
        is_retained: bool,
        due_at: Timestamp,
    ) {
        let Some(removal) = &status.removal else { return };
        // After any change but an edit, the replicator immediately deletes a copy that is not
        // retained, which leaves no time to revert the change.
        let is_edit = matches!(removal.cause, RemovalCause::Edit | RemovalCause::UnrecordedEdit);
        if (is_edit || is_retained) && !removal.approved {
            self.pending.entry((source.clone(), removal.id.clone())).or_insert((0, due_at)).0 += 1;
        }
    }

    /// Adds the Events for a held copy. `consumers` is `None` if they were not scanned. The Events
    /// are published again whenever `reminder_count` increases.
    pub fn add_held_copy(
        &mut self,
        source: &SourceId,
        status: &CopyStatus,
        uid: &str,
        consumers: Option<&Consumers>,
        reminder_count: u64,
    ) {
        let CopyStatus { object, state: CopyState::Held(hold), removal: Some(removal), .. } =
            status
        else {
            return;
        };
        let namespace = &object.namespace;
        let cause = if status.has_type_conflict {
            "its source was created again with another type"
        } else {
            describe_cause(removal.cause)
        };
        let mut message = format!(
            "This copy is no longer updated, because {cause}. The copy is held {}.",
            hold.describe()
        );
        match consumers {
            Some(consumers) if consumers.is_in_use() => {
                let consumers = consumers
                    .describe(NameVisibility::RestrictedTo(namespace), MAX_CONSUMER_LIST_LENGTH);
                message += &format!(" It is used by {consumers}.");
            }
            Some(consumers) if consumers.may_be_in_use() => {
                message += &format!(" Cannot list {}.", consumers.describe_unread_kinds());
            }
            Some(_) => message += " No consumer was found.",
            None => {}
        }
        message += &match status.approval_id {
            Some(_) => {
                " The copy is deleted when the hold ends, or when the change is approved.".into()
            }
            None => format!(" To delete the copy now: {}", self.format_delete_command(namespace)),
        };
        let dedup_fields =
            (&removal.id, hold.describe(), status.approval_id.is_some(), reminder_count);
        self.events.push(PendingEvent::for_copy(namespace, uid, "CopyHeld", message, dedup_fields));

        let held_copies =
            self.held.entry((source.clone(), removal.id.clone())).or_insert_with(|| {
                let first_status = status.clone();
                HeldCopies {
                    first_status,
                    namespaces: Vec::new(),
                    hold_counts: BTreeMap::new(),
                    reminder_count,
                }
            });
        held_copies.namespaces.push(namespace.clone());
        *held_copies.hold_counts.entry(*hold).or_default() += 1;
    }

    pub fn add_kept_copy(&mut self, source: &SourceId, status: &CopyStatus, uid: &str) {
        let (label, reason_message) = match status.state {
            CopyState::Kept(reason) => (reason.label(), reason.message()),
            CopyState::Orphaned(reason) => ("unknown_version", reason.describe()),
            _ => return,
        };
        let message = format!(
            "This copy is kept, although its source no longer targets this namespace: \
             {reason_message}."
        );
        let event = PendingEvent::for_copy(
            &status.object.namespace,
            uid,
            "CopyKept",
            message,
            reason_message,
        );
        self.events.push(PendingEvent {
            is_warning: false,
            target: EventTarget::KeptCopy(label),
            ..event
        });
        // The source's owner must not learn the namespace of another tenant's source.
        let is_redacted = status.state == CopyState::Kept(KeepReason::IsSource);
        let namespace = (!is_redacted).then(|| status.object.namespace.clone());
        self.kept
            .entry(source.clone())
            .or_default()
            .entry(reason_message)
            .or_default()
            .push(KeptCopy { namespace, uid: uid.into() });
    }

    /// Adds `CopyMissing`. It is published once for each `written_at`, the time of the last write
    /// to the source by a client other than secret-steward.
    pub fn add_undelivered_copies(
        &mut self,
        source: &SourceId,
        written_at: Timestamp,
        undelivered_namespaces: &[&str],
        skip_reason: ResyncSkipReason,
    ) {
        let cause = match skip_reason {
            ResyncSkipReason::Forbidden => {
                "secret-steward is not allowed to annotate this source, so the replicator pushes \
                 again at its next resync, or when the source next changes."
            }
            ResyncSkipReason::WouldOverwrite => {
                "No resync is requested, because it would overwrite an unmanaged object in a \
                 target namespace."
            }
            ResyncSkipReason::AttemptsExhausted => {
                "Three resyncs had no effect. The resync is retried when the source next changes."
            }
        };
        let message = format!(
            "Missing or outdated: {}, in {}. {cause} For details, run: {}",
            format_count(undelivered_namespaces.len(), "copy"),
            format_namespaces(undelivered_namespaces.iter().copied()),
            self.key
                .in_namespace(&source.namespace)
                .display_name()
                .format_steward_command("explain"),
        );
        self.events.push(PendingEvent::for_source(
            source,
            "CopyMissing",
            message,
            (written_at, cause),
        ));
    }

    /// Adds `CopiesBlocked`. It is published again whenever `reminder_count` increases.
    pub fn add_blocked_objects(
        &mut self,
        source: &SourceId,
        BlockedObjects { copy_namespaces, pull_target_count }: &BlockedObjects,
        cause: &str,
        reminder_count: u64,
    ) {
        let mut objects = Vec::new();
        if !copy_namespaces.is_empty() {
            let names = format_namespaces(copy_namespaces.iter().map(String::as_str));
            objects.push(format!("{} in {names}", format_count(copy_namespaces.len(), "copy")));
        }
        if *pull_target_count > 0 {
            objects.push(format_count(*pull_target_count, "pull target"));
        }
        let message = format!(
            "The replicator will not write {}: {cause}. For the details and commands, run: {}",
            join_with_and(objects),
            self.key
                .in_namespace(&source.namespace)
                .display_name()
                .format_steward_command("explain"),
        );
        let dedup_fields = (message.clone(), reminder_count);
        self.events.push(PendingEvent::for_source(source, "CopiesBlocked", message, dedup_fields));
    }

    pub fn add_finalizer_stall(&mut self, source: &SourceId, namespace: &str, now: Timestamp) {
        let error = format!(
            "a finalizer blocks the deletion of the copy in {namespace:?}, so its content is still \
             readable"
        );
        self.events.push(build_stalled_event(source, WriteOperation::Delete, &error, now));
    }

    pub fn add_inventory_full(&mut self, source: &SourceId) {
        let message = format!(
            "Cannot store an inventory of this source's copies: the limits are {MAX_INVENTORIES} \
             sources in a namespace and {MAX_COPIES} copies of a source. A copy that is dropped \
             while secret-steward is down may be kept until prune removes it."
        );
        self.events.push(PendingEvent::for_source(source, "InventoryFull", message, ()));
    }

    pub fn into_events(mut self) -> Vec<PendingEvent> {
        let mut events = std::mem::take(&mut self.events);
        for ((source, removal_id), (copy_count, due_at)) in &self.pending {
            let message = format!(
                "No longer targeted: {}. Unless held, deletion is due at {due_at:.0}. To prevent \
                 the deletion, revert the change before that time.",
                format_count(*copy_count, "copy")
            );
            events.push(PendingEvent::for_source(source, "CopiesPending", message, removal_id));
        }
        for ((source, _), copies) in &self.held {
            let message = self.format_hold_message(source, copies);
            let dedup_fields = (message.clone(), copies.reminder_count);
            events.push(PendingEvent::for_source(source, "CopiesHeld", message, dedup_fields));
        }
        for (source, by_reason) in &self.kept {
            let messages = by_reason.iter().map(|(reason_message, copies)| {
                let count = format_count(copies.len(), "copy");
                match format_namespaces(copies.iter().filter_map(|copy| copy.namespace.as_deref()))
                {
                    names if names.is_empty() => format!("Kept {count}: {reason_message}."),
                    names => format!("Kept {count} in {names}: {reason_message}."),
                }
            });
            let message = Vec::from_iter(messages).join(" ");
            events.push(PendingEvent::for_source(source, "CopiesKept", message, by_reason));
        }
        events
    }

    fn format_hold_message(&self, source: &SourceId, copies: &HeldCopies) -> String {
        let reasons = copies.hold_counts.iter().map(|(hold, count)| match hold {
            HoldReason::InUse => format!("{count} in use"),
            HoldReason::UsageUnknown => format!("{count} with unknown usage"),
            HoldReason::RecentlyUsed => format!("{count} possibly in use until recently"),
            HoldReason::UnmatchedTarget => {
                copies.first_status.unmatched_target.clone().unwrap_or_default()
            }
            HoldReason::Restored => format!("{count} re-created from a backup or an export"),
            HoldReason::AboveLimit(limit) => {
                format!("a change that drops more copies than replication.holdAbove ({limit}) needs approval")
            }
        });
        let remediation = match &copies.first_status.approval_id {
            Some(approval_id) => format!(
                "{}. {}, or run: {}",
                if copies.first_status.has_type_conflict {
                    "The copies have an earlier source's type, and are replaced after their deletion"
                } else {
                    "To keep the copies, add their namespaces to the targets again"
                },
                format_git_approval_hint(approval_id),
                format_approve_command(
                    self.key.in_namespace(&source.namespace).display_name(),
                    approval_id
                )
            ),
            None => format!(
                "To keep the copies, create the source again. To delete them: {}",
                format_prune_held_command(&self.key.in_namespace(&source.namespace))
            ),
        };
        format!(
            "Holding {} no longer targeted, in {}: {}. {remediation}",
            format_count(copies.namespaces.len(), "copy"),
            format_namespaces(copies.namespaces.iter().map(String::as_str)),
            join_with_and(reasons.collect()),
        )
    }

    fn format_delete_command(&self, namespace: &str) -> String {
        self.key.in_namespace(namespace).display_name().format_kubectl_command("delete")
    }
}

/// Builds the Events for the copies that the controller deleted with one `approval`, or without
/// one. `copies` has each copy's UID by its namespace.
pub fn build_deleted_events(
    source: &SourceId,
    approval: Option<&str>,
    copies: &BTreeMap<String, String>,
) -> Vec<PendingEvent> {
    let approved = approval.map_or_default(|value| format!(" Approved by {value:?}."));
    let namespace_list = format_namespaces(copies.keys().map(String::as_str));
    let message =
        format!("Deleted {} in {namespace_list}.{approved}", format_count(copies.len(), "copy"));
    let summary = PendingEvent::for_source(source, "CopiesDeleted", message, copies);
    let copy_events = copies.iter().map(|(namespace, uid)| {
        let message = format!(
            "This copy was deleted, because its source no longer targets this namespace.{approved}"
        );
        PendingEvent::for_copy(namespace, uid, "CopyDeleted", message, ())
    });
    [PendingEvent { is_warning: false, ..summary }].into_iter().chain(copy_events).collect()
}

/// Builds `CleanupStalled` for an `operation` that keeps failing with `error`.
pub fn build_stalled_event(
    source: &SourceId,
    operation: WriteOperation,
    error: &str,
    now: Timestamp,
) -> PendingEvent {
    let summary = match operation {
        WriteOperation::SaveInventory => {
            "Deletions are suspended, because this source's inventory cannot be stored"
        }
        WriteOperation::Resync => "Cannot request a resync of the missing or outdated copies",
        WriteOperation::Delete => "Cannot delete the copies that are due",
    };
    // The source's owner must not learn an inventory's name.
    let words = error.split(' ').map(|word| {
        if word.contains(INVENTORY_PREFIX) { "(name in the server log)" } else { word }
    });
    let message =
        format!("{summary}: {}. The operation will be retried.", Vec::from_iter(words).join(" "));
    PendingEvent::for_source(source, CLEANUP_STALLED, message, (summary, get_stall_period(now)))
}

/// Returns the index of the `STALL_REMINDER` period that contains `now`. Every replica computes the
/// same index, so a stall is reported once in each period.
pub fn get_stall_period(now: Timestamp) -> u64 {
    now.as_second().unsigned_abs() / STALL_EVENT_INTERVAL.as_secs()
}

/// Builds the Events for the `copies` of `source` that the replicator deleted. Each copy is paired
/// with its consumers.
pub fn build_replicator_deletion_events(
    source: &SourceId,
    copies: &[(&ReplicatorDeletion, Consumers)],
) -> Vec<PendingEvent> {
    let mut events = Vec::new();
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for (copy, consumers) in copies {
        let mut message = format!(
            "The replicator or another client deleted this copy after {}.",
            describe_cause(copy.cause)
        );
        if consumers.is_in_use() {
            let consumers = consumers
                .describe(NameVisibility::RestrictedTo(&copy.namespace), MAX_CONSUMER_LIST_LENGTH);
            message += &format!(" The deleted copy is still referenced by {consumers}.");
        }
        let event = PendingEvent::for_copy(&copy.namespace, &copy.uid, "CopyDeleted", message, ());
        events.push(PendingEvent { is_warning: consumers.may_be_in_use(), ..event });
        by_cause.entry(copy.cause).or_default().push((*copy, consumers));
    }
    for (cause, copies) in by_cause {
        let (reason_message, recovery_step) = match cause {
            RemovalCause::Relabel => ("the selector stopped matching", "restore the label"),
            _ => ("this source was deleted", "create the source again"),
        };
        let message = format!(
            "The replicator or another client deleted {} ({} in use) in {} after {reason_message}. \
             To restore a copy, {recovery_step}.",
            format_count(copies.len(), "copy"),
            copies.iter().filter(|(_, consumers)| consumers.is_in_use()).count(),
            format_namespaces(copies.iter().map(|(copy, _)| copy.namespace.as_str())),
        );
        let uids = Vec::from_iter(copies.iter().map(|(copy, _)| &copy.uid));
        let is_warning = copies.iter().any(|(_, consumers)| consumers.may_be_in_use());
        events.push(PendingEvent {
            is_warning,
            ..PendingEvent::for_source(source, "CopiesDeleted", message, uids)
        });
    }
    events
}

/// Describes `cause` for the copy's owner, as a clause that follows "because" or "after".
fn describe_cause(cause: RemovalCause) -> &'static str {
    match cause {
        RemovalCause::Edit | RemovalCause::UnrecordedEdit => {
            "its source no longer targets this namespace"
        }
        RemovalCause::Relabel => "this namespace's labels stopped matching its source's selector",
        RemovalCause::SourceDeleted => "its source was deleted",
    }
}

fn format_namespaces<'a>(names: impl Iterator<Item = &'a str>) -> String {
    format_quoted_list(names, MAX_NAMESPACE_LIST_LENGTH)
}
