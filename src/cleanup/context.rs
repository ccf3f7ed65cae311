//! The dependencies that all reconciles share.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::{OnceCell, Semaphore};
use tokio_util::sync::CancellationToken;

use super::usage_scanner::UsageScanner;
use crate::cluster::api::Api;
use crate::cluster::single_flight::SingleFlight;
use crate::consumers::cache::UsageCache;
use crate::k8s::enrolment::Namespaces;
use crate::replication::cache::Cache;
use crate::replication::state::policy::CleanupPolicy;
use crate::telemetry::metrics::Metrics;

pub struct ReconcileContext {
    pub api: Api,
    pub cache: Arc<Cache>,
    pub policy: CleanupPolicy,
    pub metrics: Arc<Metrics>,
    /// Cancelled at shutdown. No delete request is sent after that.
    pub shutdown: CancellationToken,
    /// Supplies the usage scans that decide whether a copy is held.
    pub usage_scanner: UsageScanner,
    /// Supplies the consumers that an Event names for a copy that the replicator deleted.
    pub usage_cache: Arc<UsageCache>,
    /// Coalesces uncached reads of namespace labels, because one relabel can drop the copies of
    /// many sources. The key is a namespace's name, or `None` for a list of all namespaces.
    pub namespace_reads: SingleFlight<Option<String>, Arc<Namespaces>>,
    /// Limits the concurrent delete requests of all reconciles.
    pub delete_permits: Semaphore,
    /// The names of the Events that existed before this replica published its first one.
    pub earlier_event_names: OnceCell<BTreeSet<String>>,
}
