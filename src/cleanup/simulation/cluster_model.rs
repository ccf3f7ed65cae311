//! The cluster model: the current state, every earlier state, and the injected faults.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::deployment::{Deployment, Generation, Rollout};
use super::objects::{InventoryConfigMap, Labels, NAMESPACES, NamespaceName, Secret};
use super::state::{ClusterState, WatchStream};
use super::webhook::Webhook;
use crate::replication::cache::Cache;
use crate::replication::state::policy::CleanupPolicy;
use crate::testing::NOW;

/// The maximum staleness of a list that is served from the API server's watch cache.
pub const CACHE_LAG: Duration = Duration::from_secs(2);

/// The maximum time for which a watcher receives no events from a stream.
pub const MAX_STALL: Duration = Duration::from_mins(2);

/// A running replica, to which the API server can send a review. Its cache may lag.
#[derive(Clone)]
pub struct WebhookEndpoint {
    pub cache: Arc<Cache>,
    pub started_at: Instant,
}

/// A component that watches a [`WatchStream`], and can lag behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WatchClient {
    Replica(usize),
    Replicator,
}

/// The fault types to inject. Each history enables a random subset, because a fault that is always
/// enabled masks the bugs that other faults would expose.
#[derive(Clone, Copy, Debug, Default)]
pub struct InjectedFaults {
    pub slow_calls: bool,
    pub failed_calls: bool,
    pub stalls: bool,
    pub watch_disconnects: bool,
    pub crashes: bool,
    pub missed_reviews: bool,
    /// All replicas, including their webhooks, are stopped for a few steps.
    pub downtime: bool,
    pub lost_inventories: bool,
    /// Users edit objects between a replica's read and its delete.
    pub races: bool,
}

pub struct ClusterModel {
    pub rng: Rng,
    pub policy: CleanupPolicy,
    /// Whether the history includes typos, annotation resets, pods and pull targets.
    pub has_hold_scenarios: bool,
    pub faults: InjectedFaults,
    pub rollout: Option<Rollout>,
    /// All states so far, indexed by `resourceVersion`.
    pub states: Vec<ClusterState>,
    pub changed: Arc<Notify>,
    stalled_until: BTreeMap<(WatchClient, WatchStream), Instant>,
    /// A watch ends when this count exceeds the value that it had at the start of the watch.
    pub watch_disconnect_count: u32,
    /// A watch that starts from an earlier version fails with HTTP 410.
    pub compacted_version: u64,
    pub is_down: bool,
    /// Keyed by replica index.
    pub webhook_endpoints: BTreeMap<usize, WebhookEndpoint>,
    /// The number of the replicator's deletes that were denied.
    pub retention_count: usize,
    pub deletion_count: usize,
    /// The time of a replica's last write, excluding Events.
    pub last_write_at: Instant,
    pub last_inventory_loss_at: Option<Instant>,
    /// The time of the last `CopyMissing` Event, keyed by source namespace.
    pub reported_missing: BTreeMap<NamespaceName, Instant>,
    /// The source's UID and the target, for each target that a `CopiesBlocked` has named.
    pub reported_blocked: BTreeSet<(String, NamespaceName)>,
    /// The namespaces of the sources that may restart their `resync-count`, because a replica has
    /// deleted a copy in one of their targets.
    pub resync_count_resets: BTreeSet<NamespaceName>,
    pub deletes_fail_until: Instant,
    /// The number of `CopiesHeld` Events.
    pub hold_count: usize,
    /// The number of resyncs, keyed by source namespace.
    pub resync_counts: BTreeMap<NamespaceName, usize>,
    /// The time, the replica index and the namespace of each consumer that a list has returned.
    pub consumer_observations: Vec<(Instant, usize, NamespaceName)>,
    pub has_raced: bool,
    pub trace: Vec<String>,
    pub violation: Option<String>,
}

#[derive(Clone)]
pub struct SharedModel(Arc<Mutex<ClusterModel>>);

impl SharedModel {
    pub fn new(rng: Rng, policy: CleanupPolicy, has_hold_scenarios: bool) -> Self {
        let labels = NAMESPACES.map(|name| (name, Labels::default())).into();
        let change = (WatchStream::Namespaces, NAMESPACES[0]);
        let (secrets, inventories, used, pulled) = Default::default();
        let since = Instant::now();
        Self(Arc::new(Mutex::new(ClusterModel {
            rng,
            policy,
            has_hold_scenarios,
            faults: InjectedFaults::default(),
            rollout: None,
            states: vec![ClusterState {
                committed_at: since,
                change,
                deployment: Deployment::new(Generation::Legacy),
                deployment_version: 0,
                labels,
                secrets,
                inventories,
                used_namespaces: used,
                pulled_namespaces: pulled,
            }],
            changed: Arc::default(),
            stalled_until: BTreeMap::new(),
            watch_disconnect_count: 0,
            compacted_version: 0,
            is_down: false,
            webhook_endpoints: BTreeMap::new(),
            retention_count: 0,
            deletion_count: 0,
            last_write_at: since,
            last_inventory_loss_at: None,
            reported_missing: BTreeMap::new(),
            reported_blocked: BTreeSet::new(),
            resync_count_resets: BTreeSet::new(),
            deletes_fail_until: Instant::now(),
            hold_count: 0,
            resync_counts: BTreeMap::new(),
            consumer_observations: Vec::new(),
            has_raced: false,
            trace: Vec::new(),
            violation: None,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, ClusterModel> {
        self.0.lock().unwrap()
    }

    pub async fn sleep_random(&self, milliseconds: RangeInclusive<u64>) {
        let duration = Duration::from_millis(self.lock().rng.u64(milliseconds));
        tokio::time::sleep(duration).await;
    }

    /// Waits until `watcher` receives the first change of `stream` after `version`, and returns the
    /// version of that change. Returns `None` once `watch_disconnect_count` exceeds
    /// `disconnect_count`.
    pub async fn wait_for_change(
        &self,
        (watcher, stream): (WatchClient, WatchStream),
        version: u64,
        disconnect_count: Option<u32>,
    ) -> Option<u64> {
        let changed = self.lock().changed.clone();
        loop {
            let next = {
                let model = &mut *self.lock();
                if disconnect_count
                    .is_some_and(|disconnect_count| disconnect_count < model.watch_disconnect_count)
                {
                    return None;
                }
                let lag = Duration::from_millis(model.rng.u64(1..=30));
                let stalled_until = model.stalled_until.get(&(watcher, stream));
                let mut later_states = (0..).zip(&model.states).skip(version as usize + 1);
                let is_delivered = |changed| match changed {
                    WatchStream::PullTargets => {
                        stream == WatchStream::Secrets && watcher != WatchClient::Replicator
                    }
                    _ => changed == stream,
                };
                later_states.find(|(_, state)| is_delivered(state.change.0)).map(
                    |(version, state)| {
                        (
                            version,
                            (state.committed_at + lag)
                                .max(*stalled_until.unwrap_or(&state.committed_at)),
                        )
                    },
                )
            };
            let Some((version, delivered_at)) = next else {
                changed.notified().await;
                continue;
            };
            // Wake on every change, because a watch can be disconnected while it is stalled.
            if tokio::time::timeout_at(delivered_at, changed.notified()).await.is_err() {
                return Some(version);
            }
        }
    }
}

impl ClusterModel {
    pub fn state(&self) -> &ClusterState {
        self.states.last().unwrap()
    }

    pub fn version(&self) -> u64 {
        self.states.len() as u64 - 1
    }

    /// The simulated time, truncated to seconds as in the API server's timestamps.
    pub fn time(&self) -> Timestamp {
        NOW + Duration::from_secs(self.states[0].committed_at.elapsed().as_secs())
    }

    pub fn secret(&self, namespace: NamespaceName) -> Option<Secret> {
        self.state().secrets.get(namespace).map(|secret| Secret::clone(secret))
    }

    /// Returns every state that was current at some time in `interval`.
    pub fn states_during(&self, interval: RangeInclusive<Instant>) -> &[ClusterState] {
        let first = self
            .states
            .partition_point(|state| state.committed_at < *interval.start())
            .saturating_sub(1);
        &self.states[first
            ..self.states.partition_point(|state| state.committed_at <= *interval.end()).max(first)]
    }

    /// Records the error in `result`, unless the history already has a violation.
    pub fn record_violation(&mut self, result: Result<(), String>) {
        if let (Err(violation), None) = (result, &self.violation) {
            self.append_trace("INVARIANT VIOLATED HERE");
            self.violation = Some(violation);
        }
    }

    pub fn sample_probability(&mut self, percent: u8) -> bool {
        self.rng.u8(0..100) < percent
    }

    pub fn append_trace(&mut self, message: impl Display) {
        let seconds = self.states[0].committed_at.elapsed().as_secs_f64();
        self.trace.push(format!("{seconds:8.3} s  v{:<3} {message}", self.version()));
    }

    pub fn has_stalled(&self) -> bool {
        !self.stalled_until.is_empty()
    }

    pub fn stall_random_stream(&mut self, watcher: WatchClient) {
        let streams = [
            WatchStream::Secrets,
            WatchStream::Secrets,
            WatchStream::Namespaces,
            WatchStream::Inventories,
        ];
        let stream = self.rng.choice(streams).unwrap();
        self.stall_stream(watcher, stream);
    }

    pub fn stall_stream(&mut self, watcher: WatchClient, stream: WatchStream) {
        let duration = Duration::from_secs(self.rng.u64(1..MAX_STALL.as_secs()));
        self.stalled_until.insert((watcher, stream), Instant::now() + duration);
        self.append_trace(format_args!(
            "{watcher:?} receives no {stream:?} events for {duration:?}"
        ));
    }

    /// Disconnects all watches. If `should_compact` is true, the watchers can't resume and must
    /// relist.
    pub fn disconnect_watches(&mut self, should_compact: bool) {
        self.watch_disconnect_count += 1;
        if should_compact {
            self.compacted_version = self.version();
        }
        self.changed.notify_waiters();
        self.append_trace(format!(
            "watches disconnect; v{} is the oldest retained version",
            self.compacted_version
        ));
    }

    pub fn set_labels(&mut self, namespace: NamespaceName, mut labels: Labels) {
        let old = self.state().labels[namespace];
        labels.mode_since =
            if labels.is_enforced == old.is_enforced { old.mode_since } else { self.time() };
        self.commit_change((WatchStream::Namespaces, namespace), |state| {
            state.labels.insert(namespace, labels);
        });
    }

    pub fn set_deployment(&mut self, deployment: Deployment) {
        let version = self.version() + 1;
        self.commit_change((WatchStream::Deployment, NAMESPACES[0]), |state| {
            state.deployment_version = version;
            state.deployment = deployment;
        });
        self.append_trace(format_args!("the replicator is now {deployment:?}"));
    }

    pub fn create_secret(&mut self, namespace: NamespaceName, secret: Secret) {
        let now = self.time();
        self.store_secret(
            namespace,
            Secret { uid: self.version() + 1, created_at: now, written_at: now, ..secret },
        );
    }

    pub fn toggle_consumer(&mut self, namespace: NamespaceName) {
        self.commit_change((WatchStream::Pods, namespace), |state| {
            toggle_membership(&mut state.used_namespaces, namespace)
        });
        self.append_trace(format_args!(
            "the Secret is now used in {:?}",
            self.state().used_namespaces.clone()
        ));
    }

    pub fn toggle_pull_target(&mut self, namespace: NamespaceName) {
        self.commit_change((WatchStream::PullTargets, namespace), |state| {
            toggle_membership(&mut state.pulled_namespaces, namespace)
        });
        self.append_trace(format_args!(
            "the Secret is now pulled from {:?}",
            self.state().pulled_namespaces.clone()
        ));
    }

    /// Applies a write by a user or the replicator. A no-op write creates no new version.
    pub fn update_secret(&mut self, namespace: NamespaceName, new: Secret) {
        let old = self.secret(namespace).unwrap();
        let new = self.admit_update(namespace, new);
        if new.to_json(namespace) != old.to_json(namespace) {
            self.store_secret(
                namespace,
                Secret { written_at: self.time(), resyncs_since_written: 0, ..new },
            );
        }
    }

    pub fn resync_source(&mut self, source_namespace: NamespaceName, count: Option<String>) {
        let mut source = self.secret(source_namespace).unwrap();
        source.resync_times.push(self.time());
        if count.as_deref() == Some("1") && self.resync_count_resets.remove(source_namespace) {
            source.resyncs_since_written = 0;
        }
        source.resyncs_since_written += 1;
        source.resync_count = count;
        let source = self.admit_update(source_namespace, source);
        self.store_secret(source_namespace, source);
        *self.resync_counts.entry(source_namespace).or_default() += 1;
    }

    fn admit_update(&mut self, namespace: NamespaceName, new: Secret) -> Secret {
        let is_missed = self.is_down || (self.faults.missed_reviews && self.sample_probability(15));
        let is_called = !is_missed && self.state().labels[namespace].is_enforced;
        let has_cluster_data =
            is_called && !(self.faults.slow_calls && self.sample_probability(30));
        let webhook = Webhook {
            state: self.state(),
            policy: self.policy,
            now: self.time(),
            is_called,
            has_cluster_data,
        };
        webhook.admit(namespace, new)
    }

    /// Stores the inventory for `source_namespace`, or deletes it if `config_map` is `None`.
    pub fn store_inventory(&mut self, source_namespace: NamespaceName, config_map: Option<Value>) {
        let stored = config_map.map(|mut json| {
            let version = (self.version() + 1).to_string();
            let uid = self
                .state()
                .inventories
                .get(source_namespace)
                .map(|inventory| inventory.json["metadata"]["uid"].clone());
            json["metadata"]["uid"] = uid.unwrap_or(json!(version));
            json["metadata"]["resourceVersion"] = json!(version);
            let document = parse_inventory(&json);
            let copies = || document["copies"].as_object().unwrap().values();
            let uid = |entry: &Value| entry["uid"].as_str().unwrap().to_string();
            let used = copies().filter(|entry| entry["used"] == true).map(uid).collect();
            Arc::new(InventoryConfigMap {
                json,
                uids: copies().map(uid).collect(),
                used_uids: used,
            })
        });
        self.commit_change((WatchStream::Inventories, source_namespace), |state| {
            state.inventories.remove(source_namespace);
            state.inventories.extend(stored.map(|inventory| (source_namespace, inventory)));
        });
    }

    pub fn delete_secret(&mut self, namespace: NamespaceName) {
        self.commit_change((WatchStream::Secrets, namespace), |state| {
            drop(state.secrets.remove(namespace))
        });
    }

    fn store_secret(&mut self, namespace: NamespaceName, secret: Secret) {
        let version = self.version() + 1;
        let same_spec =
            self.state().secrets.get(namespace).filter(|old| old.target_spec == secret.target_spec);
        let spec_version = same_spec.map_or(version, |old| old.spec_version);
        let is_spec_reviewed =
            same_spec.map_or(secret.review.is_some(), |old| old.is_spec_reviewed);
        let has_had_spec =
            || self.states.iter().any(|state| *state.target_spec(namespace) == secret.target_spec);
        let is_spec_repeated = same_spec.map_or_else(has_had_spec, |old| old.is_spec_repeated);
        let secret = Arc::new(Secret {
            version,
            spec_version,
            is_spec_reviewed,
            is_spec_repeated,
            ..secret
        });
        self.commit_change((WatchStream::Secrets, namespace), |state| {
            drop(state.secrets.insert(namespace, secret))
        });
    }

    fn commit_change(
        &mut self,
        change: (WatchStream, NamespaceName),
        apply: impl FnOnce(&mut ClusterState),
    ) {
        let mut state =
            ClusterState { committed_at: Instant::now(), change, ..self.state().clone() };
        apply(&mut state);
        self.states.push(state);
        self.changed.notify_waiters();
    }
}

fn toggle_membership(set: &mut BTreeSet<NamespaceName>, namespace: NamespaceName) {
    if !set.remove(namespace) {
        set.insert(namespace);
    }
}

pub fn parse_inventory(config_map: &Value) -> Value {
    serde_json::from_str(config_map["data"]["inventory"].as_str().unwrap()).unwrap()
}
