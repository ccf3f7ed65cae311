//! Cached usage scans for admission warnings. Concurrent admission reviews share a scan, which runs
//! on a separate runtime so that parsing does not block the webhook's thread.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::custom_resources::{CustomKinds, GroupSelection};
use super::rules::custom_resource::{CustomResource, SpecNames};
use super::rules::groups::ConsumerGroups;
use super::rules::rate_limiter::RateLimiter;
use super::rules::references::ANY_NAMESPACE;
use super::rules::usage::{ObjectFilter, UsageIndex};
use super::scan::{self, CLUSTER_WIDE_THRESHOLD};
use crate::cluster::api::Api;
use crate::cluster::single_flight::{CachedRead, SingleFlight};
use crate::k8s::kind::Kind;
use crate::k8s::object_key::ObjectKey;

const MAX_CONCURRENT_SCANS: usize = 4;
/// The maximum duration charged to the rate limiter for a scan in which a list request failed.
/// Without this cap, one timeout would keep an incomplete scan cached for minutes.
const MAX_FAILED_SCAN_COST: Duration = Duration::from_secs(2);
/// The cache TTL of a failed or single-namespace scan. The admission reviews of one
/// `deletecollection` request reuse a scan for this long.
const SHORT_TTL: Duration = Duration::from_secs(2);
/// The cache TTL of a cluster-wide scan. It is long because any tenant can trigger such a scan with
/// a dry-run request.
const CLUSTER_WIDE_TTL: Duration = Duration::from_mins(1);

/// A set of kind and name pairs. Each pair matches objects in any namespace.
pub type ObjectNames = BTreeSet<(Kind, String)>;

/// Selects the consumers that a scan finds. It is also the cache key.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum ScanScope {
    /// The consumers in the given namespace.
    Namespace(String),
    /// The consumers that reference an object from outside the object's namespace.
    CrossNamespace,
    /// All consumers in the cluster, but only those of objects whose kind and name have copies.
    Cluster,
    /// The custom resources in the consumer groups that contain a name that has copies.
    ConsumerGroups,
}

pub struct UsageCache {
    /// An API client that was created on `runtime`.
    api: Api,
    runtime: Handle,
    consumer_groups: ConsumerGroups,
    scan_permits: Arc<Semaphore>,
    scans: SingleFlight<ScanScope, (Arc<CachedScan>, RateLimiter)>,
}

struct CachedScan {
    started_at: Instant,
    /// Until this time the scan can be reused, whatever the state of the rate limiter.
    expires_at: Instant,
    /// If the scope is limited to names, the objects whose consumers the scan recorded.
    names: ObjectNames,
    usage: Arc<UsageIndex>,
    /// For [`ScanScope::ConsumerGroups`], these replace the references in `usage`, because one
    /// resource can name the copies in any number of namespaces.
    custom_resources: Vec<SpecNames>,
}

impl UsageCache {
    pub fn new(api: Api, runtime: Handle) -> Self {
        let scan_permits = Arc::new(Semaphore::new(MAX_CONCURRENT_SCANS));
        let consumer_groups = ConsumerGroups::default();
        Self { api, runtime, consumer_groups, scan_permits, scans: SingleFlight::default() }
    }

    pub fn with_consumer_groups(self, consumer_groups: ConsumerGroups) -> Self {
        Self { consumer_groups, ..self }
    }

    /// Returns the consumers in `namespace`. Runs a new scan unless a burst of admission reviews
    /// has exhausted the [`RateLimiter`], or `is_collection_delete` is true and the cached scan has
    /// not expired.
    pub async fn scan_namespace(
        &self,
        namespace: &str,
        is_collection_delete: bool,
    ) -> Option<Arc<UsageIndex>> {
        let scope = ScanScope::Namespace(namespace.into());
        Some(
            self.get_or_scan(scope, |_| is_collection_delete, ObjectNames::new)
                .await?
                .usage
                .clone(),
        )
    }

    /// Returns the consumers that reference an object from outside the object's namespace.
    pub async fn scan_cross_namespace(&self) -> Option<Arc<UsageIndex>> {
        Some(
            self.get_or_scan(ScanScope::CrossNamespace, |_| true, ObjectNames::new)
                .await?
                .usage
                .clone(),
        )
    }

    /// Returns the consumers of `copies`, which all have the same kind and name.
    /// `list_replicated_names` returns the other names that a cluster-wide scan should also cover.
    pub async fn scan_copies(
        &self,
        copies: &[ObjectKey],
        list_replicated_names: impl FnOnce() -> ObjectNames,
    ) -> Option<Arc<UsageIndex>> {
        let Some(first) = copies.first() else { return Some(Arc::default()) };
        if copies.len() > CLUSTER_WIDE_THRESHOLD {
            let scan = self.get_or_scan_name(ScanScope::Cluster, first, list_replicated_names);
            return Some(scan.await?.usage.clone());
        }
        let namespace_scans =
            join_all(copies.iter().map(|copy| self.scan_namespace(&copy.namespace, false)));
        let (namespace_scans, cross_namespace_scan) =
            tokio::join!(namespace_scans, self.scan_cross_namespace());
        let mut usage = UsageIndex::default();
        for partial_usage in namespace_scans.into_iter().chain([cross_namespace_scan]) {
            usage.merge(partial_usage?.filter_by_name(&first.name));
        }
        Some(Arc::new(usage))
    }

    /// Like [`scan_copies`](Self::scan_copies), for the custom resources in the consumer groups.
    pub async fn scan_custom_resources(
        &self,
        copies: &[ObjectKey],
        list_replicated_names: impl FnOnce() -> ObjectNames,
    ) -> Option<UsageIndex> {
        let Some(first) = copies.first().filter(|_| !self.consumer_groups.is_empty()) else {
            return Some(UsageIndex::default());
        };
        let scan =
            self.get_or_scan_name(ScanScope::ConsumerGroups, first, list_replicated_names).await?;
        let filter = ObjectFilter::from_iter(copies);
        let mut usage = UsageIndex::clone(&scan.usage);
        for resource in &scan.custom_resources {
            resource.add_references(&filter, &mut usage);
        }
        Some(usage)
    }

    /// Returns a cluster-wide scan for `scope` that covers the kind and name of `copy`.
    async fn get_or_scan_name(
        &self,
        scope: ScanScope,
        copy: &ObjectKey,
        list_replicated_names: impl FnOnce() -> ObjectNames,
    ) -> Option<Arc<CachedScan>> {
        let name = (copy.kind, copy.name.clone());
        let list_names = || list_replicated_names().into_iter().chain([name.clone()]).collect();
        let is_reusable = |scan: &CachedScan| scan.names.contains(&name);
        // A rate-limited call returns the cached scan, which may predate the first copy with this
        // name.
        self.get_or_scan(scope, is_reusable, list_names).await.filter(|scan| is_reusable(scan))
    }

    /// Returns the cached scan for `scope`, or runs a new one. `is_reusable` decides whether a
    /// cached scan that has not expired is sufficient.
    async fn get_or_scan(
        &self,
        scope: ScanScope,
        is_reusable: impl FnOnce(&CachedScan) -> bool,
        list_names: impl FnOnce() -> ObjectNames,
    ) -> Option<Arc<CachedScan>> {
        let requested_at = Instant::now();
        let mut cache_entry = self.scans.lock(scope.clone()).await;
        if let Some(CachedRead { value: (cached, rate_limiter), .. }) = &*cache_entry {
            let is_limited_to_names =
                matches!(scope, ScanScope::Cluster | ScanScope::ConsumerGroups);
            let is_fresh = cached.started_at >= requested_at && !is_limited_to_names;
            let is_rate_limited = !rate_limiter.required_delay(Instant::now().into_std()).is_zero();
            if is_fresh
                || is_rate_limited
                || (requested_at < cached.expires_at && is_reusable(cached))
            {
                return Some(cached.clone());
            }
        }
        let api = self.api.clone();
        let consumer_groups = self.consumer_groups.clone();
        let permit = self.scan_permits.clone().acquire_owned().await;
        let names = list_names();
        // The task continues if this admission review times out, so the next review can reuse the
        // result.
        let task = self.runtime.spawn(async move {
            let _permit = permit;
            let scan = CachedScan::from_cluster(&api, &scope, names, &consumer_groups).await;
            let max_cost = if scan.usage.unread_kinds.is_empty() {
                Duration::MAX
            } else {
                MAX_FAILED_SCAN_COST
            };
            let mut rate_limiter = cache_entry.take().map_or_default(|cached| cached.value.1);
            let refilled_at = rate_limiter
                .record_scan(scan.started_at.into_std(), scan.started_at.elapsed().min(max_cost));
            let expires_at = scan.expires_at.max(refilled_at.into());
            let scan = Arc::new(scan);
            *cache_entry = Some(CachedRead { value: (scan.clone(), rate_limiter), expires_at });
            scan
        });
        task.await.ok()
    }
}

impl CachedScan {
    async fn from_cluster(
        api: &Api,
        scope: &ScanScope,
        names: ObjectNames,
        consumer_groups: &ConsumerGroups,
    ) -> Self {
        let started_at = Instant::now();
        let mut custom_resources = Vec::new();
        let usage = match scope {
            ScanScope::Namespace(namespace) => scan::scan_namespace(api, namespace, None).await,
            ScanScope::CrossNamespace => scan::scan_cross_namespace(api, None).await,
            ScanScope::Cluster => {
                let mut filter = ObjectFilter::default();
                names.iter().for_each(|(kind, name)| filter.add(*kind, ANY_NAMESPACE, name));
                scan::scan_cluster(api, &filter).await
            }
            ScanScope::ConsumerGroups => {
                let names = BTreeSet::from_iter(names.iter().map(|(_, name)| name.as_str()));
                let add_resource = |resource: &CustomResource| {
                    custom_resources.extend(resource.to_spec_names(|name| names.contains(name)));
                };
                let kinds =
                    CustomKinds::discover(api, consumer_groups, GroupSelection::ConsumerGroups)
                        .await;
                let mut usage = UsageIndex::default();
                usage.unread_kinds = kinds.list_resources(api, None, add_resource).await;
                usage
            }
        };
        // A forbidden list request will be forbidden again, but any other failure may be transient.
        let has_failed = usage.unread_kinds.iter().any(|unread| unread.error.is_some());
        let has_short_ttl = has_failed || matches!(scope, ScanScope::Namespace(_));
        let expires_at = started_at + if has_short_ttl { SHORT_TTL } else { CLUSTER_WIDE_TTL };
        Self { started_at, expires_at, names, usage: Arc::new(usage), custom_resources }
    }
}
