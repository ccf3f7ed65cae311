//! The observe stage for consumers: scans for the consumers of dropped copies. One scan covers all
//! replication sets, and no scan runs unless a plan has requested one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use super::rules::custom_resource_scan::CustomResourceScan;
use super::rules::usage_scan::{UsageScan, UsageScanRequest, UsageScans};
use crate::cluster::api::Api;
use crate::consumers::custom_resources::scan_consumer_groups;
use crate::consumers::rules::groups::ConsumerGroups;
use crate::consumers::rules::rate_limiter::RateLimiter;
use crate::consumers::scan::{self, StopCondition};
use crate::replication::cache::Cache;
use crate::replication::objects::replication_set::ReconcileKey;

const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct UsageScanner {
    /// The scan requests, by key and then by the copy's namespace.
    requests: Mutex<BTreeMap<ReconcileKey, BTreeMap<String, CopyScanRequest>>>,
    requests_changed: Notify,
}

#[derive(Default)]
struct CopyScanRequest {
    last_scan: Option<UsageScan>,
    /// When the next scan is due. `None` until a reconcile has processed `last_scan`.
    due_at: Option<Instant>,
    /// See [`UsageScanRequest::is_copy_due`].
    is_copy_due: bool,
    custom_resource_scan: CustomResourceScan,
}

impl UsageScanner {
    pub fn latest_scans(&self, key: &ReconcileKey) -> UsageScans {
        let requests_by_key = self.requests.lock();
        let copies = requests_by_key.get(key).into_iter().flatten();
        copies
            .filter_map(|(namespace, request)| {
                Some((namespace.clone(), request.last_scan.clone()?))
            })
            .collect()
    }

    /// Replaces the scan requests of `key` with `copies`, which is keyed by the copy's namespace.
    pub fn request_scans(&self, key: &ReconcileKey, copies: BTreeMap<String, UsageScanRequest>) {
        let mut requests_by_key = self.requests.lock();
        let mut requests = requests_by_key.remove(key).unwrap_or_default();
        if copies.is_empty() {
            return;
        }
        requests.retain(|namespace, _| copies.contains_key(namespace));
        for (namespace, UsageScanRequest { scan_at, is_copy_due }) in copies {
            let request = requests.entry(namespace).or_default();
            request.due_at = Some(scan_at.into());
            request.is_copy_due = is_copy_due;
        }
        requests_by_key.insert(key.clone(), requests);
        self.requests_changed.notify_one();
    }

    pub async fn run(&self, api: &Api, cache: &Cache, consumer_groups: &ConsumerGroups) {
        let mut rate_limiter = RateLimiter::default();
        loop {
            let started_at = Instant::now();
            let next_scan_at = self
                .requests
                .lock()
                .values()
                .flat_map(BTreeMap::values)
                .filter_map(|request| request.due_at)
                .min();
            if next_scan_at.is_none_or(|due_at| due_at > started_at) {
                tokio::select! {
                    biased;
                    () = self.requests_changed.notified() => {}
                    () = sleep_until(next_scan_at.unwrap_or(started_at)), if next_scan_at.is_some() => {}
                }
                continue;
            }
            self.scan_all(api, cache, consumer_groups).await;
            rate_limiter.record_scan(started_at.into_std(), started_at.elapsed());
            sleep(rate_limiter.required_delay(Instant::now().into_std()).max(MIN_SCAN_INTERVAL))
                .await;
        }
    }

    /// Scans for every requested copy, including those that are not due yet, because the same list
    /// requests cover all of them.
    async fn scan_all(&self, api: &Api, cache: &Cache, consumer_groups: &ConsumerGroups) {
        let started_at = Instant::now().into_std();
        let mut copies = Vec::new();
        let mut custom_scan_copies = BTreeSet::new();
        let mut requires_custom_scan = false;
        for (key, requests) in &*self.requests.lock() {
            for (namespace, request) in requests {
                let custom_scan = &request.custom_resource_scan;
                requires_custom_scan |= custom_scan.is_required(request.is_copy_due, started_at);
                if custom_scan.is_relevant() {
                    custom_scan_copies.insert(key.in_namespace(namespace));
                }
                copies.push(key.in_namespace(namespace));
            }
        }
        if !requires_custom_scan {
            custom_scan_copies.clear();
        }
        // Pods change most often, so they are listed last.
        let custom_usage =
            scan_consumer_groups(api, consumer_groups, &custom_scan_copies.iter().collect()).await;
        let usage =
            scan::scan_objects(api, &copies.iter().collect(), StopCondition::AllObjectsInUse).await;
        for unread in usage.unread_kinds.iter().chain(&custom_usage.unread_kinds) {
            let error = unread.error.as_deref().unwrap_or("forbidden");
            warn!(error, "cannot list {}, so the dropped copies count as in use", unread.resource);
        }
        let finished_at = Instant::now().into_std();
        let mut requests_by_key = self.requests.lock();
        for copy in &copies {
            let key = ReconcileKey::from_object_key(copy);
            if let Some(request) =
                requests_by_key.get_mut(&key).and_then(|requests| requests.get_mut(&copy.namespace))
            {
                let custom_scan = &mut request.custom_resource_scan;
                let is_partial = !custom_scan_copies.contains(copy);
                if !is_partial {
                    custom_scan.record_result(custom_usage.get_copy_consumers(copy), finished_at);
                }
                let consumers = Arc::new(custom_scan.merge_with(usage.get_copy_consumers(copy)));
                let mut scan =
                    UsageScan::new(request.last_scan.as_ref(), consumers, started_at, finished_at);
                scan.is_partial = is_partial;
                request.last_scan = Some(scan);
                request.due_at = None;
                cache.mark_dirty(key);
            }
        }
    }
}
