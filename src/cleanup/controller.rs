//! The cleanup controller and its work queue, which decides when each replication set is
//! reconciled.
//!
//! There is no leader election. Every write has preconditions, so if two replicas send the same
//! write, one is a no-op. The simulation runs this code and must be deterministic, so the code uses
//! tokio's clock and every `select!` is biased.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep_until};
use tokio_util::sync::CancellationToken;

use super::apply_delete::MAX_CONCURRENT_DELETES;
use super::context::ReconcileContext;
use super::observe;
use super::publish::report_watch_outage;
use super::reconcile::ReconcileState;
use super::usage_scanner::UsageScanner;
use crate::cluster::api::Api;
use crate::cluster::single_flight::SingleFlight;
use crate::consumers::cache::UsageCache;
use crate::consumers::rules::groups::ConsumerGroups;
use crate::k8s::enrolment::Enrolment;
use crate::replication::cache::Cache;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::state::policy::CleanupPolicy;
use crate::telemetry::metrics::Metrics;

const MAX_CONCURRENT_RECONCILES: usize = 8;
/// How long the cache keeps a source's previous versions, to identify copies that arrive late.
const PAST_VERSION_TTL: Duration = Duration::from_mins(10);
/// Namespace changes within this interval are processed as one batch.
const NAMESPACE_BATCH_INTERVAL: Duration = Duration::from_secs(1);
/// A Warning Event is published once a watch has been disconnected for this long.
const WATCH_OUTAGE_THRESHOLD: Duration = Duration::from_mins(1);

pub struct CleanupController {
    pub api: Api,
    pub cache: Arc<Cache>,
    pub usage_cache: Arc<UsageCache>,
    pub consumer_groups: ConsumerGroups,
    pub policy: CleanupPolicy,
    pub metrics: Arc<Metrics>,
    pub shutdown: CancellationToken,
    /// The runtime for reconciles. It is separate so that matching a tenant's patterns can't delay
    /// the watches.
    pub runtime: Handle,
}

impl CleanupController {
    pub async fn run(self) {
        for kind in &self.cache.kinds {
            // Create the series at 0, because PromQL's `increase()` misses the first increment of a
            // series that was absent.
            drop(self.metrics.copies_deleted.get_or_create(&[("kind", kind.plural())]));
        }
        let context = Arc::new(ReconcileContext {
            api: self.api,
            cache: self.cache,
            policy: self.policy,
            metrics: self.metrics,
            shutdown: self.shutdown,
            usage_scanner: UsageScanner::default(),
            usage_cache: self.usage_cache,
            namespace_reads: SingleFlight::default(),
            delete_permits: Semaphore::new(MAX_CONCURRENT_DELETES),
            earlier_event_names: OnceCell::new(),
        });
        tokio::select! {
            biased;
            () = observe::run_watches(&context.api, &context.cache) => {}
            () = WorkQueue::default().run(&context, &self.runtime) => {}
            () = context.usage_scanner.run(&context.api, &context.cache, &self.consumer_groups) => {}
        }
    }
}

#[derive(Default)]
struct WorkQueue {
    /// The keys to requeue, ordered by due time. A redundant entry is harmless, because a reconcile
    /// with an empty plan sends no request.
    scheduled: BTreeSet<(Instant, ReconcileKey)>,
    /// The state that each key keeps between reconciles, if it is not empty.
    idle_states: BTreeMap<ReconcileKey, Box<ReconcileState>>,
    /// The keys that are being reconciled. The value is true if the key must be reconciled again
    /// immediately afterwards.
    running: BTreeMap<ReconcileKey, bool>,
    tasks: JoinSet<(ReconcileKey, Box<ReconcileState>)>,
    /// The keys that are due for a reconcile, deduplicated.
    ready: BTreeSet<ReconcileKey>,
}

impl WorkQueue {
    async fn run(mut self, context: &Arc<ReconcileContext>, runtime: &Handle) {
        let cache = &context.cache;
        let mut housekeeping = interval(Duration::from_secs(30));
        let mut next_batch_at = Instant::now();
        let mut last_synced_at = Instant::now();
        loop {
            let is_shutting_down = context.shutdown.is_cancelled();
            if is_shutting_down && self.running.is_empty() {
                return;
            }
            if next_batch_at <= Instant::now() && cache.process_dirty_namespaces() {
                next_batch_at = Instant::now() + NAMESPACE_BATCH_INTERVAL;
                update_enrolled_namespaces_gauge(context);
            }
            if is_shutting_down {
                self.scheduled.clear();
            } else {
                self.ready.extend(cache.take_dirty());
                self.start_reconciles(context, runtime);
            }
            context.metrics.cleanup_synced.set(cache.is_synced().into());
            if cache.is_synced() {
                last_synced_at = Instant::now();
            }

            let next_requeue_at = self.scheduled.first().map(|(due_at, _)| *due_at);
            let next_deadline = next_requeue_at
                .into_iter()
                .chain(cache.has_dirty_namespaces().then_some(next_batch_at))
                .min();
            tokio::select! {
                biased;
                Some(joined) = self.tasks.join_next() => match joined {
                    Ok((key, state)) => self.finish_reconcile(key, state),
                    // A reconcile panicked. Returning exits the process, which restarts with empty
                    // state.
                    Err(_) => return,
                },
                _ = housekeeping.tick() => {
                    cache.expire_past_versions(PAST_VERSION_TTL);
                    if last_synced_at.elapsed() >= WATCH_OUTAGE_THRESHOLD {
                        runtime.spawn(report_watch_outage(context.clone()));
                    }
                }
                () = context.shutdown.cancelled(), if !is_shutting_down => {}
                () = sleep_until(next_deadline.unwrap_or_else(Instant::now)), if next_deadline.is_some() => {}
                () = cache.wait_for_change() => {}
            }
        }
    }

    fn start_reconciles(&mut self, context: &Arc<ReconcileContext>, runtime: &Handle) {
        let now = Instant::now();
        while self.scheduled.first().is_some_and(|(due_at, _)| *due_at <= now) {
            self.ready.extend(self.scheduled.pop_first().map(|(_, key)| key));
        }
        while self.running.len() < MAX_CONCURRENT_RECONCILES
            && let Some(key) = self.ready.pop_first()
        {
            if let Some(is_dirty) = self.running.get_mut(&key) {
                *is_dirty = true;
                continue;
            }
            self.running.insert(key.clone(), false);
            let context = context.clone();
            let mut state = self.idle_states.remove(&key).unwrap_or_default();
            // Remove the key's scheduled requeue. Otherwise each reconcile would add an entry.
            if let Some(requeue_at) = state.requeue_at {
                self.scheduled.remove(&(requeue_at, key.clone()));
            }
            let reconcile = async move {
                state.reconcile(&context, &key).await;
                (key, state)
            };
            self.tasks.spawn_on(reconcile, runtime);
        }
    }

    fn finish_reconcile(&mut self, key: ReconcileKey, state: Box<ReconcileState>) {
        if self.running.remove(&key) == Some(true) {
            self.scheduled.insert((Instant::now(), key.clone()));
        }
        self.scheduled.extend(state.requeue_at.map(|due_at| (due_at, key.clone())));
        if !state.is_empty() {
            self.idle_states.insert(key, state);
        }
    }
}

fn update_enrolled_namespaces_gauge(context: &ReconcileContext) {
    let Some(namespaces) = context.cache.namespaces() else { return };
    for mode in [Enrolment::Enforce, Enrolment::Observe] {
        let enrolled = namespaces.names().filter(|name| namespaces.enrolment(name) == mode);
        let count = enrolled.count().try_into().unwrap_or(i64::MAX);
        context.metrics.enrolled_namespaces.get_or_create(&[("mode", mode.name())]).set(count);
    }
}
