//! Uncached reads that must match the cache before the controller deletes or writes anything.
//!
//! A watch can lag without disconnecting. On a mismatch the controller does not evaluate the
//! uncached objects. It requeues the key and waits for the watch to catch up.

use std::sync::Arc;
use std::time::Duration;

use super::context::ReconcileContext;
use crate::cluster::api::ListConsistency;
use crate::cluster::error::ApiError;
use crate::cluster::scope::{Resource, Scope};
use crate::k8s::enrolment::Namespaces;
use crate::k8s::names::CANARY_CONFIG_MAP;
use crate::k8s::object_key::parse_resource_version;
use crate::replication::cache::CacheSnapshot;
use crate::replication::objects::replication_set::{ReconcileKey, ReplicationSet};
use crate::replication::objects::source::Source;
use crate::replication::read::{list_replication_set, select_list_consistency};

/// No delete request is sent if the uncached read of the source is older than this.
pub const MAX_READ_AGE: Duration = Duration::from_secs(1);

/// Why a planned write was not applied and is retried later.
#[derive(Debug, thiserror::Error)]
pub enum RequeueReason {
    #[error("the watch cache is stale")]
    StaleCache,
    #[error(
        "the API server's latency is too high: a delete requires a read of the source within the \
         last second, and a scan for consumers within the last 10 seconds"
    )]
    DeadlineExceeded,
    #[error("the ConfigMap {CANARY_CONFIG_MAP} is missing: upgrade the Helm release to restore it")]
    MissingCanaryConfigMap,
    #[error(transparent)]
    Api(#[from] ApiError),
}

/// Compares one snapshot of the cache with uncached reads.
#[derive(Clone, Copy)]
pub struct PreconditionChecker<'a> {
    pub context: &'a ReconcileContext,
    pub key: &'a ReconcileKey,
    pub snapshot: &'a CacheSnapshot,
}

impl PreconditionChecker<'_> {
    /// Checks that the source in `source_namespace` has the cached UID and `resourceVersion`, or is
    /// still absent.
    pub async fn check_source(self, source_namespace: &str) -> Result<(), RequeueReason> {
        let source = self.key.in_namespace(source_namespace);
        let live =
            self.context.api.get_metadata(Scope::from(&source), Source::from_any_object).await?;
        ensure_cache_is_current(match (self.snapshot.set.sources.get(source_namespace), live) {
            (Some(cached), Some(live)) => cached.revision == live.revision,
            (Some(_), None) => false,
            // An object with this name exists. It must be neither a source nor ignored.
            (None, Some(live)) => !live.is_declared() && !live.ignored,
            (None, None) => true,
        })
    }

    /// Checks that every source with this name has the cached targets, and returns the replication
    /// set from the uncached list.
    pub async fn check_all_sources(self) -> Result<ReplicationSet, RequeueReason> {
        let Self { context, key, snapshot } = self;
        let sources = snapshot.set.sources.values().map(|source| &source.revision);
        let revisions = sources.chain(snapshot.set.copies.values().map(|copy| &copy.revision));
        let latest_version = revisions
            .map(|revision| parse_resource_version(&revision.resource_version))
            .max()
            .unwrap_or(0)
            .to_string();
        let consistency = select_list_consistency(&context.api, key.kind, &latest_version).await?;
        let live = list_replication_set(&context.api, key, consistency).await?;
        ensure_cache_is_current(live.targets().eq(snapshot.set.targets()))?;
        Ok(live)
    }

    /// Checks that the cached labels of `source_namespace` are current. If a source has a selector,
    /// also checks the labels of `namespaces`.
    pub async fn check_labels(
        self,
        source_namespace: &str,
        namespaces: &[&str],
    ) -> Result<(), RequeueReason> {
        let Self { context, snapshot, .. } = self;
        let selected = if snapshot.set.has_selector() { namespaces } else { &[] };
        let single_namespace = selected.is_empty().then_some(source_namespace);
        let list_namespaces = async {
            let all_namespaces = Resource::NAMESPACES.cluster_wide();
            let scope =
                single_namespace.map_or(all_namespaces, |name| all_namespaces.with_name(name));
            let mut live = Namespaces::default();
            context
                .api
                .list(scope, ListConsistency::Storage, |namespace| live.add(namespace))
                .await?;
            Ok(Arc::new(live))
        };
        let live = context
            .namespace_reads
            .get_or_read(single_namespace.map(String::from), MAX_READ_AGE, list_namespaces)
            .await?;
        let has_same_labels = |name: &&str| live.labels(name) == snapshot.namespaces.labels(name);
        ensure_cache_is_current(selected.iter().chain([&source_namespace]).all(has_same_labels))
    }
}

/// Returns `RequeueReason::StaleCache` unless `is_current` is true.
pub fn ensure_cache_is_current(is_current: bool) -> Result<(), RequeueReason> {
    if is_current { Ok(()) } else { Err(RequeueReason::StaleCache) }
}
