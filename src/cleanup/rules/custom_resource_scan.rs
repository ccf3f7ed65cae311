//! When to search the custom resources for a dropped copy. That takes a cluster-wide list of each
//! kind, so a held copy reuses its last result for a time that doubles. A deletion never does.

use std::time::{Duration, Instant};

use crate::consumers::rules::consumers::Consumers;

const MAX_BACKOFF: Duration = Duration::from_mins(5);

#[derive(Default)]
pub enum CustomResourceScan {
    #[default]
    Pending,
    /// A consumer of a known kind holds the copy, whatever the custom resources contain.
    Skipped,
    Finished {
        consumers: Consumers,
        first_finished_at: Instant,
        /// Until this time, `consumers` is reused for a held copy.
        expires_at: Instant,
    },
}

impl CustomResourceScan {
    /// Whether the copy takes part in a scan, even in one that another copy has caused.
    pub fn is_relevant(&self) -> bool {
        !matches!(self, Self::Skipped)
    }

    /// Whether the copy causes a scan at `now`.
    pub fn is_required(&self, is_copy_due: bool, now: Instant) -> bool {
        match self {
            Self::Pending => true,
            Self::Skipped => false,
            Self::Finished { expires_at, .. } => is_copy_due || now >= *expires_at,
        }
    }

    /// Stores the result of a scan that finished at `now`. It is reused for as long as the copy has
    /// been scanned, up to `MAX_BACKOFF`.
    pub fn record_result(&mut self, consumers: Consumers, now: Instant) {
        let first_finished_at = match self {
            Self::Finished { first_finished_at, .. } => *first_finished_at,
            Self::Pending | Self::Skipped => now,
        };
        let expires_at = now + (now - first_finished_at).min(MAX_BACKOFF);
        *self = Self::Finished { consumers, first_finished_at, expires_at };
    }

    /// Returns `known_kind_consumers` with the last result added. Later scans are skipped while one
    /// of `known_kind_consumers` uses the copy.
    pub fn merge_with(&mut self, mut known_kind_consumers: Consumers) -> Consumers {
        match self {
            _ if known_kind_consumers.is_in_use() => *self = Self::Skipped,
            Self::Finished { consumers, .. } => known_kind_consumers.merge(consumers.clone()),
            Self::Pending | Self::Skipped => *self = Self::Pending,
        }
        known_kind_consumers
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consumers::rules::consumers::{Consumer, Reference, ReferenceKind};

    fn build_consumers(kind: &str) -> Consumers {
        let consumer = Consumer { kind: kind.into(), namespace: "a".into(), name: "web".into() };
        let mut consumers = Consumers::default();
        consumers.add(consumer.into(), Reference::with_all_keys(ReferenceKind::Mention));
        consumers
    }

    #[test]
    fn held_copy_backs_off_and_due_copy_does_not() {
        let start = Instant::now();
        let mut scan = CustomResourceScan::default();
        let mut scan_seconds = Vec::new();
        for second in (0..=1200).step_by(30) {
            let now = start + Duration::from_secs(second);
            assert!(scan.is_required(true, now));
            if scan.is_required(false, now) {
                scan.record_result(build_consumers("Issuer"), now);
                scan_seconds.push(second);
            }
            assert_eq!(scan.merge_with(Consumers::default()), build_consumers("Issuer"));
        }
        assert_eq!(scan_seconds, [0, 30, 60, 120, 240, 480, 780, 1080]);
    }

    #[test]
    fn copy_is_not_scanned_while_pod_uses_it() {
        let mut scan = CustomResourceScan::default();
        assert!(scan.merge_with(build_consumers("Pod")).is_in_use());
        assert!(!scan.is_relevant() && !scan.is_required(false, Instant::now()));
        scan.merge_with(Consumers::default());
        assert!(scan.is_required(false, Instant::now()));
    }
}
