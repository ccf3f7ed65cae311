//! Runs one history: random edits and faults, then a fault-free period in which the cluster
//! converges.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::cluster_model::{InjectedFaults, SharedModel, WatchClient, WebhookEndpoint};
use super::deployment::Generation;
use super::objects::{Approval, NAMESPACES, TargetItem, TargetSpec, TenantCustomization};
use super::oracle::fail_if;
use super::remediations::{self, RESTORE_TIMEOUT};
use super::rollout::{advance_rollout, choose_deployment, start_rollout};
use super::state::WatchStream;
use super::{api_server, final_invariants, race_injection, replicator, user_actions};
use crate::cleanup::controller::CleanupController;
use crate::cluster::api::Api;
use crate::cluster::layer::RequestSettings;
use crate::consumers::cache::UsageCache;
use crate::consumers::rules::groups::ConsumerGroups;
use crate::k8s::kind::Kind;
use crate::replication::cache::Cache;
use crate::replication::state::policy::HoldInUse::{Always, Never};
use crate::replication::state::policy::{CleanupPolicy, RetentionScope};
use crate::telemetry::metrics::Metrics;

/// Exceeds the sum of the maximum injected stall, the maximum backoff delay, and the time for
/// which a recently used copy is held.
const SETTLE_DURATION: Duration = Duration::from_secs(900);

pub struct HistoryOutcome {
    pub violation: Option<String>,
    pub trace: Vec<String>,
    pub deletion_count: usize,
    pub resync_count: usize,
    pub hold_count: usize,
    pub block_count: usize,
    pub retention_count: usize,
}

pub fn run_history(seed: u64) -> HistoryOutcome {
    // Seed the thread-local generator, which the controller uses for jitter.
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(simulate_history(Rng::with_seed(seed), seed.is_multiple_of(3)))
}

/// Holds postpone deletions, so histories without `has_hold_scenarios` exercise the other deletion
/// conditions far more often.
async fn simulate_history(mut rng: Rng, has_hold_scenarios: bool) -> HistoryOutcome {
    let delay_ms = rng.choice([0, 5, 30]).unwrap() * 1000;
    let policy = CleanupPolicy {
        delay: Duration::from_millis(delay_ms),
        hold_in_use: rng.choice([Always, Always, Always, Never]).unwrap(),
        hold_above: (has_hold_scenarios && rng.u8(0..4) == 0).then(|| rng.usize(1..=2)),
        no_resync: false,
        retention: RetentionScope::All,
    };
    let model = SharedModel::new(rng.fork(), policy, has_hold_scenarios);
    let step_count = rng.usize(3..25);
    let generations = GenerationSchedule::choose(&mut rng, step_count);
    let deployment = choose_deployment(&mut model.lock(), generations.initial);
    model.lock().set_deployment(deployment);
    let mut components = RunningComponents {
        replicas: (0..rng.usize(1..=2))
            .map(|replica_index| Replica::start(&model, replica_index, 0))
            .collect(),
        replicator: tokio::spawn(replicator::run_replicator(model.clone())),
        model: model.clone(),
    };
    user_actions::initialize_cluster(&mut model.lock());
    sleep(Duration::from_secs(1)).await;

    let faults = InjectedFaults {
        slow_calls: rng.bool(),
        failed_calls: rng.bool(),
        stalls: rng.bool(),
        watch_disconnects: rng.u8(0..3) == 0,
        crashes: rng.u8(0..3) == 0,
        missed_reviews: rng.u8(0..3) == 0,
        downtime: rng.bool(),
        lost_inventories: rng.u8(0..8) == 0,
        races: rng.bool(),
    };
    model.lock().faults = faults;
    model.lock().append_trace(format_args!(
        "{policy:?}, {} replicas, {faults:?}",
        components.replicas.len()
    ));
    // A later edit makes the replicator push again, which would mask a copy that a race deleted
    // wrongly.
    let stops_after_race = rng.bool();
    for step in 0..step_count {
        if stops_after_race && model.lock().has_raced {
            break;
        }
        if let Some(generation) = generations.rollout_at(step) {
            components.finish_rollout();
            if generation == Generation::Current && rng.bool() {
                components.upgrade_after_alternation(faults).await;
            } else {
                start_rollout(&mut model.lock(), generation);
            }
        }
        user_actions::change_authorization(&mut model.lock());
        user_actions::change_hold_inputs(&mut model.lock());
        user_actions::apply_random_action(&mut model.lock());
        race_injection::inject_race(&model).await;
        // The third range makes the next step coincide with the deletions of this step.
        let pause_ranges =
            [0..=50, 0..=2000, delay_ms.saturating_sub(500)..=delay_ms + 500, 0..=60_000];
        for _ in 0..2 {
            components.inject_fault(faults, &mut rng);
        }
        model.sleep_random(rng.choice(pause_ranges).unwrap()).await;
        if rng.u8(0..3) > 0 {
            components.advance_rollout();
        }
    }
    // Keep the faults enabled during the deletions that the last edit causes.
    model.sleep_random(delay_ms + 5000..=delay_ms + 5000).await;

    model.lock().faults = InjectedFaults::default();
    components.start_replicas();
    components.finish_rollout();
    model.lock().append_trace("faults stop");
    sleep(SETTLE_DURATION).await;
    let mut result = final_invariants::check_final_invariants(&model.lock());
    if result.is_ok() {
        result = components.check_random_remediation(&mut rng).await;
    }
    let has_ended = components.replicas.iter().any(|replica| replica.task.is_finished());
    let model = &mut *model.lock();
    model.record_violation(result.and(fail_if(
        has_ended,
        "a replica",
        "the cleanup controller exited",
    )));
    HistoryOutcome {
        violation: model.violation.take(),
        trace: std::mem::take(&mut model.trace),
        deletion_count: model.deletion_count,
        resync_count: model.resync_counts.values().sum(),
        hold_count: model.hold_count,
        block_count: model.reported_blocked.len(),
        retention_count: model.retention_count,
    }
}

/// Which generation of the replicator runs at each step of a history.
struct GenerationSchedule {
    initial: Generation,
    /// The steps at which the generation changes: an upgrade, a rollback, and a second upgrade.
    rollout_steps: Vec<usize>,
}

impl GenerationSchedule {
    fn choose(rng: &mut Rng, step_count: usize) -> Self {
        let (initial, rollout_count) = match rng.u8(0..20) {
            0..9 => (Generation::Current, 0),
            9..13 => (Generation::Legacy, 0),
            13..18 => (Generation::Legacy, 1),
            _ => (Generation::Legacy, rng.usize(2..=3)),
        };
        let mut rollout_steps = rng.choose_multiple(0..step_count, rollout_count);
        rollout_steps.sort_unstable();
        Self { initial, rollout_steps }
    }

    fn rollout_at(&self, step: usize) -> Option<Generation> {
        let index = self.rollout_steps.binary_search(&step).ok()?;
        Some(if index.is_multiple_of(2) { Generation::Current } else { Generation::Legacy })
    }
}

struct Replica {
    task: JoinHandle<()>,
    shutdown_token: CancellationToken,
}

impl Replica {
    fn start(model: &SharedModel, replica_index: usize, start_delay_ms: u64) -> Self {
        let metrics = Arc::new(Metrics::new());
        let shutdown_token = CancellationToken::new();
        let api = Api::new(
            api_server::build_client(model.clone(), replica_index),
            RequestSettings::new(metrics.clone()),
        );
        let index =
            Arc::new(Cache::new(&[Kind::Secret].into(), crate::testing::build_enrolment_rules()));
        let cleanup = CleanupController {
            usage_cache: Arc::new(UsageCache::new(api.clone(), Handle::current())),
            api,
            cache: index.clone(),
            consumer_groups: ConsumerGroups::chart_default(),
            policy: model.lock().policy,
            metrics,
            shutdown: shutdown_token.clone(),
            runtime: Handle::current(),
        };
        let discovery = run_discovery(model.clone(), replica_index, index.clone());
        model.lock().webhook_endpoints.remove(&replica_index);
        let model = model.clone();
        let task = tokio::spawn(async move {
            sleep(Duration::from_millis(start_delay_ms)).await;
            let endpoint = WebhookEndpoint { cache: index, started_at: Instant::now() };
            model.lock().webhook_endpoints.insert(replica_index, endpoint);
            tokio::select! { biased; () = discovery => {}, () = cleanup.run() => {} }
        });
        Self { task, shutdown_token }
    }
}

/// Passes each configuration of the replicator to the replica's `index`.
async fn run_discovery(model: SharedModel, replica: usize, index: Arc<Cache>) {
    let subscription = (WatchClient::Replica(replica), WatchStream::Deployment);
    let mut next_version = Some(model.lock().version());
    while let Some(version) = next_version {
        let deployment = model.lock().states[version as usize].deployment;
        index.set_replicator(deployment.to_config());
        next_version = model.wait_for_change(subscription, version, None).await;
    }
}

struct RunningComponents {
    model: SharedModel,
    replicas: Vec<Replica>,
    replicator: JoinHandle<()>,
}

impl RunningComponents {
    fn inject_fault(&mut self, faults: InjectedFaults, rng: &mut Rng) {
        let replica_index = rng.usize(0..self.replicas.len());
        let is_down = self.model.lock().is_down;
        match rng.u8(0..100) {
            80.. if is_down => self.start_replicas(),
            0..20 if faults.stalls => {
                let watcher = if rng.u8(0..4) == 0 {
                    WatchClient::Replicator
                } else {
                    WatchClient::Replica(replica_index)
                };
                self.model.lock().stall_random_stream(watcher);
            }
            20..28 if faults.watch_disconnects => self.model.lock().disconnect_watches(rng.bool()),
            28..34 if faults.crashes && !is_down => self.restart_replica(replica_index, rng),
            34..37 if faults.crashes => self.restart_replicator(),
            37..45 if faults.downtime && !is_down => self.stop_replicas(),
            45..50 if faults.lost_inventories => {
                user_actions::delete_inventories(&mut self.model.lock())
            }
            _ => {}
        }
    }

    fn restart_replicator(&mut self) {
        self.replicator.abort();
        self.replicator = tokio::spawn(replicator::run_replicator(self.model.clone()));
        self.model.lock().append_trace("the replicator restarts");
    }

    fn advance_rollout(&mut self) {
        if advance_rollout(&mut self.model.lock()) {
            self.restart_replicator();
        }
    }

    fn finish_rollout(&mut self) {
        while self.model.lock().rollout.is_some() {
            self.advance_rollout();
        }
    }

    /// Upgrades the replicator just after the legacy one has pushed a list that only its anchoring
    /// matches with `team-a-2`. A rotation then leaves that copy with an outdated version.
    async fn upgrade_after_alternation(&mut self, faults: InjectedFaults) {
        let model = self.model.clone();
        let source_namespace = NAMESPACES[0];
        for (item, is_unobserved) in
            [(TargetItem::TeamPattern, false), (TargetItem::Alternation, faults.downtime)]
        {
            if is_unobserved {
                self.stop_replicas();
            }
            let target_spec = TargetSpec { items: vec![item], ..TargetSpec::default() };
            user_actions::set_target_spec(&mut model.lock(), source_namespace, target_spec);
            model.sleep_random(2000..=3000).await;
        }
        start_rollout(&mut model.lock(), Generation::Current);
        self.finish_rollout();
        user_actions::rotate_source(&mut model.lock(), source_namespace);
        self.start_replicas();
        let delay = model.lock().policy.delay;
        sleep(delay * 2).await;
    }

    fn stop_replicas(&mut self) {
        self.replicas.iter().for_each(|replica| replica.task.abort());
        self.model.lock().is_down = true;
        self.model.lock().webhook_endpoints.clear();
        self.model.lock().append_trace("all replicas stop");
    }

    fn start_replicas(&mut self) {
        if !self.model.lock().is_down {
            return;
        }
        self.replicas = (0..self.replicas.len())
            .map(|replica_index| Replica::start(&self.model, replica_index, 0))
            .collect();
        self.model.lock().is_down = false;
        self.model.lock().append_trace("all replicas start");
    }

    /// Applies one random remediation. Each must work in a converged cluster after any history.
    async fn check_random_remediation(&mut self, rng: &mut Rng) -> Result<(), String> {
        let model = self.model.clone();
        let source_namespace = NAMESPACES[0];
        let state = model.lock().state().clone();
        let Some(source) = state
            .secrets
            .get(source_namespace)
            .filter(|_| state.labels[source_namespace].is_enforced)
        else {
            return Ok(());
        };
        let others_have_unmatched_target =
            NAMESPACES[1..].iter().any(|namespace| state.has_unmatched_target(namespace));
        let mut timeout = RESTORE_TIMEOUT;
        let violation = match rng.u8(0..4) {
            0 if source.is_source() => {
                user_actions::set_approval(
                    &mut model.lock(),
                    source_namespace,
                    Approval::Ticket(100),
                );
                "a copy still exists after an approval"
            }
            1 if model.lock().policy.hold_above.is_none() && !others_have_unmatched_target => {
                self.stop_replicas();
                state
                    .used_namespaces
                    .iter()
                    .for_each(|namespace| model.lock().toggle_consumer(namespace));
                timeout += model.lock().policy.delay * 12;
                if rng.bool() {
                    user_actions::delete_secret(&mut model.lock(), source_namespace);
                } else {
                    user_actions::set_target_spec(
                        &mut model.lock(),
                        source_namespace,
                        TargetSpec::default(),
                    );
                }
                model.sleep_random(0..=5000).await;
                self.start_replicas();
                "an unused copy still exists after a change during downtime"
            }
            _ if source.customizations.contains(&TenantCustomization::Pull)
                || state.is_source_ignored(source_namespace) =>
            {
                return Ok(());
            }
            2 if state.deployment.is_current() => {
                return remediations::check_replacement_by_other_source(&model).await;
            }
            _ => return remediations::check_deleted_copy_is_restored(&model).await,
        };
        sleep(timeout).await;
        let remaining_orphans =
            final_invariants::list_inventoried_orphans(&model.lock(), source_namespace);
        remaining_orphans.first().map_or(Ok(()), |namespace| fail_if(true, namespace, violation))
    }

    fn restart_replica(&mut self, replica_index: usize, rng: &mut Rng) {
        let successor = Replica::start(&self.model, replica_index, rng.u64(0..20_000));
        let old_replica = std::mem::replace(&mut self.replicas[replica_index], successor);
        let is_killed = rng.bool();
        if is_killed {
            old_replica.task.abort()
        } else {
            old_replica.shutdown_token.cancel()
        }
        self.model.lock().append_trace(format_args!(
            "replica {replica_index} is {}",
            if is_killed { "killed" } else { "stopped" }
        ));
    }
}
