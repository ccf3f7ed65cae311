//! Reconciles one replication set: takes a snapshot of the cache, evaluates and plans, applies the
//! plan (inventory writes, resyncs, then deletes), and publishes the Events.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::apply_delete::CopyDeleter;
use super::apply_inventory::apply_inventory_write;
use super::apply_resync::apply_resync;
use super::context::ReconcileContext;
use super::observe::read_type_conflicts;
use super::preconditions::{PreconditionChecker, RequeueReason};
use super::publish::publish_events;
use super::rules::events::{self, PendingEvent, SourceId};
use super::rules::plan::{GaugeCounts, PlanInput, ReconcilePlan, ReconcilePlanner};
use super::rules::retry::{FAST_BACKOFF, SLOW_BACKOFF, WriteOperation};
use crate::backoff::BackoffPolicy;
use crate::replication::cache::CacheSnapshot;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::state::inventory::MAX_INVENTORIES;

/// The requeue interval for a key with pending work while a watch is disconnected.
const UNSYNCED_REQUEUE_INTERVAL: Duration = Duration::from_secs(5);
const TYPE_READ_RETRY_INTERVAL: Duration = Duration::from_secs(30);
const MAX_CONCURRENT_INVENTORY_WRITES: usize = 4;
const WRITE_REVERTED_MESSAGE: &str = "the inventory was reverted after an update. Another replica may have different settings, as during an upgrade, or a later release may have written the inventory";

/// The state that one key keeps between reconciles.
#[derive(Default)]
pub struct ReconcileState {
    planner: ReconcilePlanner,
    /// When to reconcile again if no watch event arrives first.
    pub requeue_at: Option<Instant>,
    /// The Events that the current reconcile will publish.
    events: Vec<PendingEvent>,
    /// The values that this key has added to the gauges.
    reported_counts: GaugeCounts,
}

impl ReconcileState {
    pub fn is_empty(&self) -> bool {
        self.planner.is_empty() && self.reported_counts == GaugeCounts::default()
    }

    pub async fn reconcile(&mut self, context: &ReconcileContext, key: &ReconcileKey) {
        let mut deleter = CopyDeleter::default();
        let has_all_types = read_type_conflicts(context, key).await;
        // Each iteration plans again, because a batch can delete only within `MAX_READ_AGE` of
        // reading its source.
        loop {
            let Some(snapshot) = context.cache.snapshot(key) else {
                self.requeue_at =
                    (!self.is_empty()).then(|| Instant::now() + UNSYNCED_REQUEUE_INTERVAL);
                break;
            };
            let checker = PreconditionChecker { context, key, snapshot: &snapshot };
            let planned_at = Instant::now();
            let plan = self.evaluate_and_plan(context, key, &snapshot);
            if context.shutdown.is_cancelled() {
                break;
            }
            self.apply_inventory_writes(checker, &plan).await;
            for (source_namespace, attempt) in &plan.resyncs {
                let result = apply_resync(
                    checker,
                    source_namespace,
                    *attempt,
                    &mut self.planner.resync_planner,
                )
                .await;
                self.record_result(checker, source_namespace, WriteOperation::Resync, result);
            }
            let Some(first_deletion) = plan.deletions.first() else { break };
            let source_namespace = first_deletion.source.namespace.clone();
            let result = deleter
                .delete_batch(
                    checker,
                    &source_namespace,
                    plan.deletions,
                    planned_at,
                    &mut self.planner,
                )
                .await;
            self.record_result(checker, &source_namespace, WriteOperation::Delete, result);
        }
        if !has_all_types {
            self.requeue_by(Instant::now() + TYPE_READ_RETRY_INTERVAL);
        }
        self.events.extend(deleter.build_events());
        publish_events(context, key, std::mem::take(&mut self.events)).await;
    }

    /// Evaluates `snapshot` and returns the plan. Also stores the plan's usage scans, Events,
    /// requeue time and gauge values.
    fn evaluate_and_plan(
        &mut self,
        context: &ReconcileContext,
        key: &ReconcileKey,
        snapshot: &CacheSnapshot,
    ) -> ReconcilePlan {
        let has_inventory_capacity = |source_namespace: &str| {
            context.cache.count_inventories(source_namespace) < MAX_INVENTORIES
        };
        let mut plan = self.planner.plan(&PlanInput {
            key,
            observed: snapshot.to_observed_state(context.policy),
            usage_scans: &context.usage_scanner.latest_scans(key),
            policy: &context.policy,
            list_count: snapshot.list_count,
            last_push_at: snapshot.last_push_at.into_std(),
            has_inventory_capacity: &has_inventory_capacity,
            now: Instant::now().into_std(),
            wall_clock_time: Timestamp::now(),
        });
        context.usage_scanner.request_scans(key, std::mem::take(&mut plan.scan_requests));
        self.events.append(&mut plan.events);
        self.requeue_at = plan.requeue_at.map(Instant::from_std);
        self.update_gauges(context, plan.counts);
        plan
    }

    async fn apply_inventory_writes(
        &mut self,
        checker: PreconditionChecker<'_>,
        plan: &ReconcilePlan,
    ) {
        // Any number of sources can share a name, so their writes share one uncached list.
        let needs_live_list = plan.inventory_writes.iter().any(|write| write.removes_entries);
        let live_set = if needs_live_list { Some(checker.check_all_sources().await) } else { None };
        let (live_set, failure) = match live_set {
            Some(Ok(replication_set)) => (Some(replication_set), None),
            Some(Err(reason)) => (None, Some(reason)),
            None => (None, None),
        };
        let live_set = live_set.as_ref();
        let apply_write = |inventory_write| async move {
            (
                inventory_write,
                apply_inventory_write(
                    checker,
                    inventory_write,
                    live_set,
                    &plan.replicator_deletions,
                )
                .await,
            )
        };
        let writes: Vec<_> = plan.inventory_writes.iter().map(apply_write).collect();
        let mut results = stream::iter(writes).buffered(MAX_CONCURRENT_INVENTORY_WRITES);
        while let Some((write, result)) = results.next().await {
            match result {
                Ok(events) => {
                    self.events.extend(events);
                    // A successful write also starts a backoff, in case the watch does not deliver
                    // it or another replica reverts it.
                    self.record_attempt(
                        checker,
                        &write.source_namespace,
                        WriteOperation::SaveInventory,
                        SLOW_BACKOFF,
                        None,
                    );
                }
                Err(reason) => {
                    let reason =
                        failure.as_ref().filter(|_| write.removes_entries).unwrap_or(&reason);
                    self.record_attempt(
                        checker,
                        &write.source_namespace,
                        WriteOperation::SaveInventory,
                        FAST_BACKOFF,
                        Some(reason),
                    );
                }
            }
        }
    }

    /// Resets the backoff of `operation` if `result` is `Ok`, and otherwise records a failed attempt.
    fn record_result(
        &mut self,
        checker: PreconditionChecker,
        source_namespace: &str,
        operation: WriteOperation,
        result: Result<(), RequeueReason>,
    ) {
        let backoff = if operation == WriteOperation::Resync { SLOW_BACKOFF } else { FAST_BACKOFF };
        match result {
            Ok(()) => self.planner.retries.reset(source_namespace, operation),
            Err(reason) => {
                self.record_attempt(checker, source_namespace, operation, backoff, Some(&reason))
            }
        }
        // Requeue immediately, so that the next plan computes the new requeue time.
        self.requeue_by(Instant::now());
    }

    /// Extends the backoff of `operation`, logs `failure`, and adds a `CleanupStalled` Event if the operation
    /// is stalled. `failure` is `None` for a write that succeeded but may be reverted.
    fn record_attempt(
        &mut self,
        PreconditionChecker { key, snapshot, .. }: PreconditionChecker,
        source_namespace: &str,
        operation: WriteOperation,
        backoff: BackoffPolicy,
        failure: Option<&RequeueReason>,
    ) {
        let now = Instant::now().into_std();
        let is_stalled =
            self.planner.retries.record_attempt(source_namespace, operation, backoff, now);
        let retry_at =
            self.planner.retries.next_attempt_at(source_namespace, operation, now).unwrap_or(now);
        self.requeue_by(retry_at.into());
        let retry_in = retry_at - now;
        let (kind, name) = (key.kind.name(), key.name.as_str());
        match failure {
            None => {}
            Some(RequeueReason::StaleCache) => {
                debug!(kind, namespace = source_namespace, name, ?operation, "requeued the cleanup")
            }
            Some(error) => {
                warn!(kind, namespace = source_namespace, name, ?operation, %error, ?retry_in, "cleanup failed")
            }
        }
        if is_stalled {
            let error = failure.map_or(WRITE_REVERTED_MESSAGE.into(), RequeueReason::to_string);
            let source = SourceId::from_replication_set(&snapshot.set, source_namespace);
            self.events.push(events::build_stalled_event(
                &source,
                operation,
                &error,
                Timestamp::now(),
            ));
        }
    }

    /// Sets `requeue_at` to `deadline`, unless it is already earlier.
    fn requeue_by(&mut self, deadline: Instant) {
        self.requeue_at =
            Some(self.requeue_at.map_or(deadline, |requeue_at| requeue_at.min(deadline)));
    }

    fn update_gauges(
        &mut self,
        ReconcileContext { metrics, .. }: &ReconcileContext,
        counts: GaugeCounts,
    ) {
        let previous = std::mem::replace(&mut self.reported_counts, counts);
        metrics.cleanup_backlog.inc_by(counts.backlog - previous.backlog);
        metrics.cleanup_overdue.inc_by(counts.overdue - previous.overdue);
        metrics.copies_held.inc_by(counts.held - previous.held);
        metrics.copies_missing.inc_by(counts.missing - previous.missing);
        metrics.copies_blocked.inc_by(counts.blocked - previous.blocked);
        metrics.copies_unaccounted.inc_by(counts.unaccounted - previous.unaccounted);
    }
}
