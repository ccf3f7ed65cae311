//! Builds the `ReconcilePlan` for one replication set from its evaluation, its grace periods and
//! the backoff of earlier attempts.
//!
//! The planner's state is in memory only. A restart begins every grace period again, which can only
//! postpone a deletion.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::action::{CopyAction, GracePeriod, decide_action};
use super::blocked::BlockedReporter;
use super::events::{EventCollector, PendingEvent, SourceId};
use super::inventory_writes::{InventoryPlanner, InventoryWrite};
use super::reminder::ReminderPeriod;
use super::resync::{ResyncAction, ResyncPlanner, UndeliveredCopies};
use super::retry::{RetryTracker, WriteOperation};
use super::usage_scan::{UsageScanRequest, UsageScans};
use crate::k8s::enrolment::Enrolment;
use crate::k8s::names::STALL_EVENT_INTERVAL;
use crate::k8s::object_key::Revision;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::evaluation::{Evaluation, evaluate};
use crate::replication::evaluate::observed_state::ObservedState;
use crate::replication::evaluate::replicator_deletions::{
    ReplicatorDeletion, find_replicator_deletions,
};
use crate::replication::evaluate::retention::is_retained;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::copy::ReplicatedCopy;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::state::policy::CleanupPolicy;

/// How long a deletion is remembered. A source may have targeted the copy concurrently, and is then
/// resynced even outside `enforce` mode.
const RECENT_DELETION_TTL: Duration = Duration::from_mins(10);

/// The input of [`ReconcilePlanner::plan`].
pub struct PlanInput<'a> {
    pub key: &'a ReconcileKey,
    /// The observed state without consumers. `plan` adds them from `usage_scans`.
    pub observed: ObservedState<'a>,
    pub usage_scans: &'a UsageScans,
    pub policy: &'a CleanupPolicy,
    /// The number of lists that the watches have made. Each can hide a change and its revert.
    pub list_count: u64,
    /// When the replicator last pushed any object.
    pub last_push_at: Instant,
    /// Returns whether the given source namespace has fewer than `MAX_INVENTORIES` inventories.
    pub has_inventory_capacity: &'a dyn Fn(&str) -> bool,
    pub now: Instant,
    pub wall_clock_time: Timestamp,
}

/// A planned delete of the copy in `namespace`.
#[derive(Clone, Debug, PartialEq)]
pub struct PlannedDeletion {
    pub source: SourceId,
    pub namespace: String,
    /// The UID and `resourceVersion` that were evaluated. They are the delete's preconditions.
    pub revision: Revision,
    /// The value of the `approve` annotation that approved the deletion, if any.
    pub approval: Option<String>,
}

/// The writes, Events and usage scans that are due for one replication set.
#[derive(Default)]
pub struct ReconcilePlan {
    pub inventory_writes: Vec<InventoryWrite>,
    /// The copies that the replicator deleted. The replica that removes them from the inventory
    /// publishes their Events.
    pub replicator_deletions: Vec<ReplicatorDeletion>,
    pub deletions: Vec<PlannedDeletion>,
    /// The namespace of each source to resync, with the number of the attempt.
    pub resyncs: Vec<(String, u32)>,
    pub events: Vec<PendingEvent>,
    /// When to scan for each copy's consumers, by the copy's namespace. Each finished scan triggers
    /// a reconcile.
    pub scan_requests: BTreeMap<String, UsageScanRequest>,
    /// When to reconcile again if no watch event arrives first.
    pub requeue_at: Option<Instant>,
    pub counts: GaugeCounts,
}

/// One replication set's contribution to the gauges.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GaugeCounts {
    pub backlog: i64,
    pub overdue: i64,
    pub held: i64,
    pub missing: i64,
    pub blocked: i64,
    pub unaccounted: i64,
}

/// The planning state of one replication set.
#[derive(Default)]
pub struct ReconcilePlanner {
    /// The dropped copies, by namespace.
    dropped_copies: BTreeMap<String, DroppedCopyState>,
    /// When each copy disappeared after its grace period, by namespace. A replica of the controller
    /// is assumed to have deleted it.
    recent_deletions: BTreeMap<String, Instant>,
    /// The deduplication keys of the Events that an earlier plan returned and that still apply.
    published_event_keys: BTreeSet<String>,
    inventory_planner: InventoryPlanner,
    blocked_reporter: BlockedReporter,
    pub resync_planner: ResyncPlanner,
    pub retries: RetryTracker,
}

struct DroppedCopyState {
    grace_period_key: GracePeriodKey,
    /// When the grace period expires.
    expires_at: Instant,
    /// The `resourceVersion` for which the API server has responded to a delete. That version is
    /// not deleted again, and the watch delivers the outcome.
    delete_response_version: Option<String>,
    failure_count: u32,
    /// The namespace of the source that waits to replace the copy.
    successor: Option<String>,
}

/// A copy's grace period restarts if any of these fields changes. An approval or the removal of a
/// consumer does not restart it.
#[derive(PartialEq)]
struct GracePeriodKey {
    copy_uid: String,
    source_uid: Option<String>,
    removal_id: Option<String>,
    /// The copy's state, or `None` if the copy is held or due.
    kept_state: Option<CopyState>,
    /// Part of the key because a user who removes a mistyped target may be about to add the correct
    /// one.
    has_unmatched_target: bool,
    /// See `GracePeriodPhase::NotStarted`.
    has_started: bool,
    /// True if the copy has a `deletionTimestamp` and a finalizer blocks its removal.
    is_terminating: bool,
    list_count: u64,
}

impl ReconcilePlanner {
    /// Evaluates `input.observed` and returns what is due at `input.now`. Each Event is returned
    /// once. A deletion is returned by every plan until
    /// [`record_delete_response`](Self::record_delete_response) is called for it.
    pub fn plan(&mut self, input: &PlanInput) -> ReconcilePlan {
        let PlanInput { observed, usage_scans, policy, now, .. } = *input;
        let consumers = usage_scans
            .iter()
            .map(|(namespace, scan)| (namespace.clone(), scan.consumers.clone()))
            .collect();
        let usage_history = usage_scans
            .iter()
            .filter_map(|(namespace, scan)| {
                Some((namespace.clone(), scan.compute_usage_history(policy.delay)?))
            })
            .collect();
        let evaluation = evaluate(&ObservedState {
            consumers: &consumers,
            usage_history: &usage_history,
            ..observed
        });

        let mut plan = ReconcilePlan {
            requeue_at: self.retries.remove_expired(now),
            ..ReconcilePlan::default()
        };
        let mut events = EventCollector::new(input.key);
        let (inventory_writes, next_write_at) = self.inventory_planner.plan(
            observed.set,
            &evaluation,
            &mut self.retries,
            input.has_inventory_capacity,
            now,
        );
        plan.inventory_writes = inventory_writes;
        plan.requeue_by(next_write_at);
        for source_namespace in &self.inventory_planner.over_limit {
            events.add_inventory_full(&SourceId::from_replication_set(
                observed.set,
                source_namespace,
            ));
        }
        self.plan_dropped_copies(input, &evaluation, &mut plan, &mut events);
        self.plan_resyncs(input, &evaluation, &mut plan, &mut events);
        plan.requeue_by(self.blocked_reporter.plan(
            &observed,
            &evaluation.statuses,
            now,
            input.wall_clock_time,
            &mut events,
        ));

        plan.replicator_deletions = find_replicator_deletions(&observed);
        plan.replicator_deletions
            .retain(|copy| !self.recent_deletions.contains_key(&copy.namespace));
        plan.events = events.into_events();
        let dedup_keys = plan.events.iter().map(|event| event.dedup_key.clone()).collect();
        let published = std::mem::replace(&mut self.published_event_keys, dedup_keys);
        plan.events.retain(|event| !published.contains(&event.dedup_key));
        plan
    }

    fn plan_dropped_copies(
        &mut self,
        input: &PlanInput,
        evaluation: &Evaluation,
        plan: &mut ReconcilePlan,
        events: &mut EventCollector,
    ) {
        let PlanInput { observed, now, .. } = *input;
        let mut previous = std::mem::take(&mut self.dropped_copies);
        for status in evaluation.statuses.iter().filter(|status| status.state.is_dropped()) {
            let namespace = &status.object.namespace;
            let is_accounted_for = status.is_tracked || status.removal.is_some();
            let is_orphan = matches!(status.state, CopyState::Orphaned(_));
            plan.counts.unaccounted += i64::from(is_orphan || !is_accounted_for);
            if is_accounted_for
                && let Some(source_namespace) = status.source_namespace()
                && let Some(copy) = observed.set.copies.get(namespace)
            {
                let grace_period_key =
                    self.build_grace_period_key(input, status, source_namespace, copy);
                let expires_at = now + input.policy.delay;
                let mut dropped = match previous.remove(namespace) {
                    Some(existing) if existing.grace_period_key == grace_period_key => existing,
                    _ => DroppedCopyState {
                        grace_period_key,
                        expires_at,
                        delete_response_version: None,
                        failure_count: 0,
                        successor: None,
                    },
                };
                dropped.successor =
                    status.successor.as_ref().map(|source| source.namespace.clone());
                if dropped.delete_response_version.as_ref() != Some(&copy.revision.resource_version)
                {
                    let source = SourceId::from_replication_set(observed.set, source_namespace);
                    plan.add_dropped_copy(input, status, source, &copy.revision, &dropped, events);
                }
                self.dropped_copies.insert(namespace.clone(), dropped);
            }
        }
        for (namespace, dropped) in previous {
            if dropped.expires_at <= now && dropped.grace_period_key.kept_state.is_none() {
                // The replicator does not notice a deleted copy, so only a resync makes it push the
                // successor's copy.
                if let Some(successor) = &dropped.successor
                    && let Some(source) = observed.set.sources.get(successor)
                    && !observed.set.copies.contains_key(&namespace)
                {
                    self.resync_planner.expedite_resync(successor, source);
                }
                self.recent_deletions.insert(namespace, now);
            }
        }
        self.recent_deletions.retain(|_, deleted_at| now < *deleted_at + RECENT_DELETION_TTL);
        plan.requeue_by(
            self.recent_deletions
                .values()
                .max()
                .map(|deleted_at| *deleted_at + RECENT_DELETION_TTL),
        );

        for deletion in std::mem::take(&mut plan.deletions) {
            match self.retries.next_attempt_at(
                &deletion.source.namespace,
                WriteOperation::Delete,
                now,
            ) {
                None => plan.deletions.push(deletion),
                retry_at => plan.requeue_by(retry_at),
            }
        }
        // Copies with failed deletes go last, so that they can't starve the others.
        plan.deletions.sort_by_key(|deletion| {
            self.dropped_copies.get(&deletion.namespace).map(|dropped| dropped.failure_count)
        });
    }

    fn build_grace_period_key(
        &self,
        PlanInput { observed, list_count, .. }: &PlanInput,
        status: &CopyStatus,
        source_namespace: &str,
        copy: &ReplicatedCopy,
    ) -> GracePeriodKey {
        let kept_state = Some(status.state).filter(|state| !state.awaits_deletion());
        let removal_id = status.removal.as_ref().map(|removal| removal.id.clone());
        let entry =
            observed.set.find_inventory_entry(source_namespace, &status.object.namespace, copy);
        GracePeriodKey {
            copy_uid: copy.revision.uid.clone(),
            is_terminating: copy.is_terminating,
            source_uid: observed
                .set
                .sources
                .get(source_namespace)
                .map(|source| source.revision.uid.clone()),
            has_started: kept_state.is_some()
                || self.inventory_planner.over_limit.contains(source_namespace)
                || entry.is_some_and(|entry| entry.dropped_by == removal_id),
            removal_id,
            kept_state,
            has_unmatched_target: status.unmatched_target.is_some(),
            list_count: *list_count,
        }
    }

    fn plan_resyncs(
        &mut self,
        input: &PlanInput,
        evaluation: &Evaluation,
        plan: &mut ReconcilePlan,
        events: &mut EventCollector,
    ) {
        let PlanInput { observed, now, .. } = *input;
        let mut statuses_by_source = BTreeMap::<_, Vec<_>>::new();
        for status in evaluation.statuses.iter().filter(|status| !status.state.is_dropped()) {
            statuses_by_source
                .entry(status.source_namespace().unwrap_or_default())
                .or_default()
                .push(status);
        }
        let mut undelivered_by_source = BTreeMap::new();
        for (source_namespace, statuses) in &statuses_by_source {
            let undelivered_namespaces =
                statuses.iter().filter(|status| status.state.is_undelivered());
            let undelivered_namespaces: Vec<_> =
                undelivered_namespaces.map(|status| status.object.namespace.as_str()).collect();
            if observed.namespaces.enrolment(source_namespace) != Enrolment::Off {
                plan.counts.missing += i64::try_from(undelivered_namespaces.len()).unwrap_or(0);
                let blocked = statuses.iter().filter(|status| status.block.is_some());
                plan.counts.blocked += i64::try_from(blocked.count()).unwrap_or(0);
            }
            // Outside `enforce` mode, resync only for a copy that the controller itself deleted.
            let is_managed = |namespace: &&str| {
                observed.is_enforced(source_namespace)
                    || self.recent_deletions.contains_key(*namespace)
            };
            let Some(source) = observed.set.sources.get(*source_namespace) else { continue };
            if source.ignored
                || source.is_pull_target
                || !undelivered_namespaces.iter().any(is_managed)
            {
                continue;
            }
            let can_annotate = input.key.kind.supports_resync() && !input.policy.no_resync;
            let inventory_entries =
                observed.set.inventory(source_namespace).map(|inventory| &inventory.copies);
            let was_deleted = |namespace: &&str| {
                inventory_entries.is_some_and(|entries| entries.contains_key(*namespace))
                    && !observed.set.copies.contains_key(*namespace)
            };
            let undelivered = UndeliveredCopies {
                source_namespace,
                source,
                namespaces: &undelivered_namespaces,
                has_deleted_copy: undelivered_namespaces.iter().any(was_deleted),
                would_overwrite: evaluation.overwriting_sources.contains(*source_namespace),
                can_annotate,
                has_due_deletions: !plan.deletions.is_empty(),
            };
            let retry_at =
                self.retries.next_attempt_at(source_namespace, WriteOperation::Resync, now);
            match self.resync_planner.decide_action(&undelivered, input.last_push_at, now) {
                ResyncAction::WaitUntil(due_at) => plan.requeue_by(Some(due_at)),
                ResyncAction::Resync(_) if retry_at.is_some() => plan.requeue_by(retry_at),
                ResyncAction::Resync(attempt) => {
                    plan.resyncs.push((source_namespace.to_string(), attempt))
                }
                ResyncAction::Report(reason) => {
                    let source_id = SourceId::from_replication_set(observed.set, source_namespace);
                    events.add_undelivered_copies(
                        &source_id,
                        source.written_at,
                        &undelivered_namespaces,
                        reason,
                    );
                }
            }
            undelivered_by_source.insert(*source_namespace, undelivered_namespaces);
        }
        let get_write_time = |source_namespace: &str| {
            observed.set.sources.get(source_namespace).map(|source| source.written_at)
        };
        self.resync_planner.remove_obsolete(&undelivered_by_source, get_write_time, now);
    }

    /// Records that the delete succeeded, or returned 404 Not Found or 409 Conflict.
    pub fn record_delete_response(&mut self, deletion: &PlannedDeletion) {
        if let Some(dropped) = self.dropped_copies.get_mut(&deletion.namespace) {
            dropped.delete_response_version = Some(deletion.revision.resource_version.clone());
        }
    }

    pub fn record_delete_failure(&mut self, deletion: &PlannedDeletion) {
        if let Some(dropped) = self.dropped_copies.get_mut(&deletion.namespace) {
            dropped.failure_count = dropped.failure_count.saturating_add(1);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.dropped_copies.is_empty()
            && self.recent_deletions.is_empty()
            && self.published_event_keys.is_empty()
            && self.inventory_planner.is_empty()
            && self.blocked_reporter.is_empty()
            && self.resync_planner.is_empty()
            && self.retries.is_empty()
    }
}

impl ReconcilePlan {
    fn add_dropped_copy(
        &mut self,
        input: &PlanInput,
        status: &CopyStatus,
        source: SourceId,
        copy: &Revision,
        &DroppedCopyState { expires_at, ref grace_period_key, .. }: &DroppedCopyState,
        events: &mut EventCollector,
    ) {
        let PlanInput { now, policy, .. } = *input;
        let namespace = &status.object.namespace;
        let scan = input.usage_scans.get(namespace);
        let grace_period = GracePeriod {
            status,
            scan,
            has_started: grace_period_key.has_started,
            expires_at,
            now,
        };
        let action = decide_action(status.state, grace_period.phase());
        match action {
            CopyAction::Wait => {}
            CopyAction::ReportPending => {
                events.add_pending_deletion(
                    &source,
                    status,
                    is_retained(&input.observed, namespace),
                    input.wall_clock_time + (expires_at - now),
                );
            }
            CopyAction::Delete if grace_period_key.is_terminating => {
                events.add_finalizer_stall(&source, namespace, input.wall_clock_time);
                self.requeue_by(Some(now + STALL_EVENT_INTERVAL));
            }
            CopyAction::Delete => self.deletions.push(PlannedDeletion {
                source,
                namespace: namespace.clone(),
                revision: copy.clone(),
                approval: status.removal.as_ref().and_then(|removal| removal.approval.clone()),
            }),
            CopyAction::ReportHeld => {
                let consumers = scan.map(|scan| &*scan.consumers);
                let stored_copy = input.observed.set.copies.get(namespace);
                let created_at = stored_copy.map_or_default(|copy| copy.created_at);
                let period = ReminderPeriod::from_creation_time(created_at, input.wall_clock_time);
                events.add_held_copy(&source, status, &copy.uid, consumers, period.index);
                self.requeue_by(Some(now + period.remaining));
            }
            CopyAction::ReportKept => events.add_kept_copy(&source, status, &copy.uid),
        }
        if let Some(scan_at) = grace_period.next_scan_at(policy.delay) {
            let is_copy_due = status.state == CopyState::Due;
            self.scan_requests.insert(namespace.clone(), UsageScanRequest { scan_at, is_copy_due });
        }
        self.requeue_by(Some(expires_at).filter(|expires_at| *expires_at > now));

        if action == CopyAction::ReportHeld {
            self.counts.held += 1;
        } else if status.state.awaits_deletion() {
            self.counts.backlog += 1;
            self.counts.overdue += i64::from(expires_at <= now);
        }
    }

    fn requeue_by(&mut self, deadline: Option<Instant>) {
        self.requeue_at = self.requeue_at.into_iter().chain(deadline).min();
    }
}

#[cfg(test)]
mod tests;
