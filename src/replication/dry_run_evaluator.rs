//! Evaluates a write to a source during admission. It reads the watch cache and the shared usage
//! scans, so no review causes its own cluster-wide list.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::warn;

use super::cache::{Cache, CacheSnapshot};
use super::dry_run::added_targets::AddedTargets;
use super::dry_run::affected_copies::{evaluate_write, list_written_namespaces};
use super::dry_run::source_deletion::SourceDeletion;
use super::dry_run::source_edit::DryRunResult;
use super::dry_run::source_write::SourceWrite;
use super::evaluate::observed_state::{ConsumersByNamespace, ObservedState};
use super::objects::replication_set::ReconcileKey;
use super::objects::source::Source;
use super::replicator::config::ReplicatorConfig;
use super::replicator::matching::Targets;
use super::state::policy::CleanupPolicy;
use crate::cluster::api::{Api, ListConsistency};
use crate::cluster::error::ApiError;
use crate::cluster::scope::Resource;
use crate::consumers::cache::UsageCache;
use crate::consumers::rules::consumers::Consumers;
use crate::k8s::enrolment::Namespaces;
use crate::k8s::kind::Kind;
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;

/// The maximum number of namespaces that one review looks up because the cache lacks them.
const MAX_LOOKUPS: usize = 5;
/// The maximum number of distinct pull target names whose consumers one review scans for.
const MAX_PULL_TARGET_NAMES: usize = 8;

pub struct DryRunEvaluator {
    api: Api,
    cache: Arc<Cache>,
    usage: Arc<UsageCache>,
    policy: CleanupPolicy,
    /// The timeout for all reads of one review together.
    pub timeout: Duration,
    /// Limits the number of reviews that read from the API server concurrently.
    read_permits: Semaphore,
    /// Limits the number of threads that match a tenant's patterns against the namespaces.
    matcher_permits: Arc<Semaphore>,
}

impl DryRunEvaluator {
    pub fn new(
        api: Api,
        cache: Arc<Cache>,
        usage: Arc<UsageCache>,
        policy: CleanupPolicy,
        timeout: Duration,
    ) -> Self {
        let matcher_permits = Arc::new(Semaphore::new(2));
        Self {
            api,
            cache,
            usage,
            policy,
            timeout,
            read_permits: Semaphore::new(8),
            matcher_permits,
        }
    }

    /// Whether cleanup is enabled for `kind`. Otherwise RBAC doesn't allow listing its copies.
    pub fn is_enabled_for(&self, kind: Kind) -> bool {
        self.cache.kinds.contains(&kind)
    }

    /// Returns the effects of `write`. The result is partial if the timeout expires.
    pub async fn evaluate_write(
        &self,
        kind: Kind,
        old: &Metadata<'_>,
        write: &SourceWrite,
    ) -> DryRunResult {
        let mut result = DryRunResult::default();
        if timeout(self.timeout, self.populate_result(kind, old, write, &mut result)).await.is_err()
        {
            warn!(
                namespace = old.namespace,
                name = old.name,
                "timed out evaluating the copies that a write affects"
            );
        }
        result
    }

    /// Returns the consumers of each copy that the replicator pushes `source` to. The caller must
    /// have verified the request's UID.
    pub async fn find_copy_consumers(
        &self,
        key: &ObjectKey,
        source: Source,
    ) -> Option<ConsumersByNamespace> {
        let policy = self.policy;
        let namespaces = self.with_snapshot(key, move |source_namespace, snapshot| {
            let observed = snapshot.to_observed_state(policy);
            list_written_namespaces(&observed, source_namespace, source, false)
        });
        self.scan_consumers(&ReconcileKey::from_object_key(key), namespaces.await?).await
    }

    /// Returns the effect of deleting `source`. A copy without an entry in `consumers` counts as in
    /// use. The caller must have verified the request's UID.
    pub async fn evaluate_deletion(
        &self,
        key: &ObjectKey,
        source: Source,
        consumers: ConsumersByNamespace,
    ) -> Option<SourceDeletion> {
        let policy = self.policy;
        self.with_snapshot(key, move |source_namespace, snapshot| {
            let observed =
                ObservedState { consumers: &consumers, ..snapshot.to_observed_state(policy) };
            SourceDeletion::evaluate(&observed, source_namespace, &source)
        })
        .await
    }

    /// Returns the pull targets of `source` that are in use, among those with the first
    /// `MAX_PULL_TARGET_NAMES` names. The caller must have verified the request's UID.
    pub async fn find_pull_targets_in_use(&self, source: &ObjectKey) -> Option<Vec<ObjectKey>> {
        let Some(snapshot) = self.cache.snapshot(&ReconcileKey::from_object_key(source)) else {
            return (!self.is_enabled_for(source.kind)).then(Vec::new);
        };
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for target in snapshot.set.pull_targets.get(&source.namespace).into_iter().flatten() {
            let key = ReconcileKey::from_object_key(target);
            by_name.entry(key).or_default().push(target.namespace.clone());
        }
        let mut in_use = Vec::new();
        for (key, namespaces) in by_name.into_iter().take(MAX_PULL_TARGET_NAMES) {
            let mut consumers = self.scan_consumers(&key, namespaces).await?;
            consumers.retain(|_, consumers| consumers.is_in_use());
            in_use.extend(consumers.keys().map(|namespace| key.in_namespace(namespace)));
        }
        Some(in_use)
    }

    /// Counts the objects that no longer pull from `source`, and that the replicator empties when it
    /// is deleted. In an enforced namespace, the webhook denies that write.
    pub fn count_unguarded_former_pull_targets(&self, source: &ObjectKey) -> usize {
        let can_deny = self.replicator().service_account.is_some();
        let namespaces = self.cache.namespaces().unwrap_or_default();
        let targets = self.cache.list_former_pull_targets(source);
        let is_unguarded =
            |target: &&ObjectKey| !can_deny || !namespaces.is_enforced(&target.namespace);
        targets.iter().filter(is_unguarded).count()
    }

    pub async fn evaluate_added_targets(
        &self,
        source: &ObjectKey,
        before: Targets,
        after: Targets,
    ) -> Option<AddedTargets> {
        let policy = self.policy;
        self.with_snapshot(source, move |source_namespace, snapshot| {
            AddedTargets::evaluate(
                source_namespace,
                &before,
                &after,
                &snapshot.to_observed_state(policy),
            )
        })
        .await
    }

    /// The replicator's configuration. The generation is unknown until the first discovery has
    /// finished.
    pub fn replicator(&self) -> Arc<ReplicatorConfig> {
        self.cache.replicator().unwrap_or_default()
    }

    /// Returns `None` while the cache is not synced.
    pub fn find_pull_targets(&self, source: &ObjectKey) -> Option<Consumers> {
        if !self.is_enabled_for(source.kind) {
            return Some(Consumers::default());
        }
        Some(
            self.cache
                .snapshot(&ReconcileKey::from_object_key(source))?
                .set
                .find_pull_consumers(&source.namespace),
        )
    }

    async fn populate_result(
        &self,
        kind: Kind,
        old: &Metadata<'_>,
        write: &SourceWrite,
        result: &mut DryRunResult,
    ) -> Option<()> {
        let permit = self.read_permits.acquire().await;
        if !log_error(self.api.verify_uid(kind, old).await)? {
            return None;
        }
        let namespaces = self.load_namespaces(write).await;
        drop(permit);
        let write = Arc::new(write.clone());
        let shared_write = write.clone();
        let shared_namespaces = namespaces.clone();
        let generation = self.replicator().generation;
        result.unmatched_targets = self
            .run_blocking(move || {
                shared_write.edit().describe_unmatched_targets(
                    &shared_write.source_namespace,
                    &shared_namespaces,
                    generation,
                )
            })
            .await?;

        let key = ReconcileKey::new(kind, &old.name);
        let snapshot = self.cache.wait_until_synced(|cache| cache.snapshot(&key)).await;
        let snapshot = CacheSnapshot { namespaces, ..snapshot };
        result.has_inventory = snapshot.set.inventories.contains_key(&write.source_namespace);
        let policy = self.policy;
        let evaluate_with = move |consumers: &ConsumersByNamespace| {
            let observed = ObservedState {
                consumers,
                assume_enforced: Some(&write.source_namespace),
                ..snapshot.to_observed_state(policy)
            };
            evaluate_write(&observed, &write, Timestamp::now())
        };

        // The first evaluation shows which copies need a usage scan. It is the result if that scan
        // times out.
        let evaluate_unscanned = evaluate_with.clone();
        let initial =
            self.run_blocking(move || evaluate_unscanned(&ConsumersByNamespace::new())).await?;
        let pending = initial.iter().filter(|status| status.state.awaits_deletion());
        let pending: Vec<_> = pending.map(|status| status.object.namespace.clone()).collect();
        result.affected_copies = Some(initial);
        if !pending.is_empty() {
            let consumers = self.scan_holding_consumers(&key, pending).await?;
            let (refined, consumers) =
                self.run_blocking(move || (evaluate_with(&consumers), consumers)).await?;
            result.affected_copies = Some(refined);
            result.consumers = consumers;
        }
        Some(())
    }

    /// Returns the cached namespaces, plus those that `write` names and that the watch has not
    /// delivered yet.
    async fn load_namespaces(&self, write: &SourceWrite) -> Arc<Namespaces> {
        let mut namespaces = self.cache.wait_until_synced(Cache::namespaces).await;
        let names = write.edit().added_names().chain([write.source_namespace.as_str()]);
        let unknown = names.filter(|name| !namespaces.contains(name));
        for name in Vec::from_iter(unknown.take(MAX_LOOKUPS)) {
            // RBAC always allows listing namespaces, but not always `get`.
            let scope = Resource::NAMESPACES.cluster_wide().with_name(name);
            let list = self.api.list(scope, ListConsistency::Storage, |namespace| {
                Arc::make_mut(&mut namespaces).add(namespace);
            });
            log_error(list.await);
        }
        namespaces
    }

    /// Returns the consumers of the object with `key` in each of `namespaces`.
    async fn scan_consumers(
        &self,
        key: &ReconcileKey,
        namespaces: Vec<String>,
    ) -> Option<ConsumersByNamespace> {
        let copies: Vec<_> =
            namespaces.iter().map(|namespace| key.in_namespace(namespace)).collect();
        let usage = self.usage.scan_copies(&copies, || self.cache.replicated_names()).await?;
        let entries = copies.into_iter().map(|copy| {
            let mut consumers = usage.get_copy_consumers(&copy);
            consumers.merge(self.find_pull_targets(&copy).unwrap_or_default());
            (copy.namespace, Arc::new(consumers))
        });
        Some(entries.collect())
    }

    /// Returns the consumers that would hold the copy with `key` in each of `namespaces`. These
    /// include the custom resources that name a copy which is otherwise unused.
    pub async fn scan_holding_consumers(
        &self,
        key: &ReconcileKey,
        namespaces: Vec<String>,
    ) -> Option<ConsumersByNamespace> {
        let mut consumers = self.scan_consumers(key, namespaces).await?;
        let unused = consumers.iter().filter(|(_, consumers)| !consumers.may_be_in_use());
        let copies: Vec<_> = unused.map(|(namespace, _)| key.in_namespace(namespace)).collect();
        let usage =
            self.usage.scan_custom_resources(&copies, || self.cache.replicated_names()).await?;
        for copy in copies {
            let custom_resources = Arc::new(usage.get_copy_consumers(&copy));
            consumers.insert(copy.namespace, custom_resources);
        }
        Some(consumers)
    }

    /// Runs `task` on a blocking thread, with the source's namespace and a snapshot of its set.
    async fn with_snapshot<T: Send + 'static>(
        &self,
        source: &ObjectKey,
        task: impl FnOnce(&str, CacheSnapshot) -> T + Send + 'static,
    ) -> Option<T> {
        let snapshot = self
            .cache
            .wait_until_synced(|cache| cache.snapshot(&ReconcileKey::from_object_key(source)))
            .await;
        let source_namespace = source.namespace.clone();
        self.run_blocking(move || task(&source_namespace, snapshot)).await
    }

    /// A blocking task can't be cancelled when the review times out, so it holds its permit until
    /// it finishes.
    async fn run_blocking<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let permit = self.matcher_permits.clone().acquire_owned().await;
        let task = move || {
            let _permit = permit;
            task()
        };
        spawn_blocking(task).await.ok()
    }
}

fn log_error<T>(result: Result<T, ApiError>) -> Option<T> {
    result
        .inspect_err(|error| warn!(%error, "cannot evaluate the effect of a write on the copies"))
        .ok()
}
