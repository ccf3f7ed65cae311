//! The latest usage scan for a dropped copy, with a summary of the earlier scans.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::consumers::rules::consumers::Consumers;
use crate::replication::evaluate::observed_state::UsageHistory;

/// A copy stops counting as recently used once every scan for this multiple of the cleanup delay,
/// and at least two scans, found no consumer.
const RECENT_USE_DELAY_FACTOR: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct UsageScanRequest {
    pub scan_at: Instant,
    /// The copy is deleted unless the scan finds a consumer, so no earlier result may be reused.
    pub is_copy_due: bool,
}

#[derive(Clone, Debug)]
pub struct UsageScan {
    pub started_at: Instant,
    pub finished_at: Instant,
    pub consumers: Arc<Consumers>,
    /// The custom resources were not listed for this scan, so it permits no deletion.
    pub is_partial: bool,
    /// True if this scan or an earlier scan found a consumer or failed.
    was_used: bool,
    /// When the first of the consecutive scans that found no consumer finished. `None` unless both
    /// this scan and the previous scan found none.
    unused_since: Option<Instant>,
}

/// The latest scan for each copy, by the copy's namespace.
pub type UsageScans = BTreeMap<String, UsageScan>;

impl UsageScan {
    pub fn new(
        previous: Option<&Self>,
        consumers: Arc<Consumers>,
        started_at: Instant,
        finished_at: Instant,
    ) -> Self {
        let was_used = consumers.may_be_in_use() || previous.is_some_and(|scan| scan.was_used);
        let previous_unused =
            previous.filter(|scan| !scan.consumers.may_be_in_use() && !consumers.may_be_in_use());
        let unused_since =
            previous_unused.map(|scan| scan.unused_since.unwrap_or(scan.finished_at));
        Self { started_at, finished_at, consumers, is_partial: false, was_used, unused_since }
    }

    /// Returns whether the copy was used recently, where `delay` is the cleanup delay. Returns
    /// `None` if the scans of this process are inconclusive: a scan before a restart may have found
    /// a consumer.
    pub fn compute_usage_history(&self, delay: Duration) -> Option<UsageHistory> {
        if self
            .unused_since
            .is_some_and(|since| self.started_at >= since + delay * RECENT_USE_DELAY_FACTOR)
        {
            Some(UsageHistory::Ended)
        } else {
            self.was_used.then_some(UsageHistory::Recent)
        }
    }
}
