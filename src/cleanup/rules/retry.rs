//! Retry schedules for writes that failed or were reverted, and detection of stalled operations.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::backoff::{Backoff, BackoffPolicy};

/// An operation counts as stalled, and gets an Event, once it has been retried for this long.
const STALL_THRESHOLD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteOperation {
    SaveInventory,
    Resync,
    Delete,
}

/// Backoff from 250 ms to 30 s, for transient failures.
pub const FAST_BACKOFF: BackoffPolicy = BackoffPolicy { factor: 3, ..BackoffPolicy::DEFAULT };
/// Backoff from 5 s to 5 min, for writes that another controller may revert.
pub const SLOW_BACKOFF: BackoffPolicy = BackoffPolicy {
    initial_delay: Duration::from_secs(5),
    max_delay: Duration::from_mins(5),
    factor: 3,
};

/// The backoff state by source namespace and operation. The values are boxed because every source has an
/// entry at the first start, and a `BTreeMap` node preallocates 11 entries.
#[derive(Default)]
pub struct RetryTracker(BTreeMap<(String, WriteOperation), Box<RetryState>>);

#[derive(Clone, Copy)]
struct RetryState {
    first_attempt_at: Instant,
    last_attempt_at: Instant,
    backoff: Backoff,
}

impl RetryTracker {
    /// Records an attempt at `now`, and returns whether `operation` is stalled. A different `policy`
    /// resets the backoff.
    pub fn record_attempt(
        &mut self,
        source_namespace: &str,
        operation: WriteOperation,
        policy: BackoffPolicy,
        now: Instant,
    ) -> bool {
        let initial = RetryState {
            first_attempt_at: now,
            last_attempt_at: now,
            backoff: Backoff::new(policy),
        };
        let state =
            self.0.entry((source_namespace.into(), operation)).or_insert_with(|| Box::new(initial));
        if state.backoff.policy() != policy {
            **state = initial;
        }
        state.last_attempt_at = now;
        state.backoff.next_delay();
        now >= state.first_attempt_at + STALL_THRESHOLD
    }

    pub fn reset(&mut self, source_namespace: &str, operation: WriteOperation) {
        self.0.remove(&(source_namespace.into(), operation));
    }

    /// Returns the earliest time for the next attempt, or `None` if `operation` can run at `now`.
    pub fn next_attempt_at(
        &self,
        source_namespace: &str,
        operation: WriteOperation,
        now: Instant,
    ) -> Option<Instant> {
        let state = self.0.get(&(source_namespace.into(), operation))?;
        Some(state.last_attempt_at + state.backoff.last_delay()).filter(|retry_at| *retry_at > now)
    }

    pub fn contains(&self, source_namespace: &str, operation: WriteOperation) -> bool {
        self.0.contains_key(&(source_namespace.into(), operation))
    }

    /// Removes the entries of operations with no recent attempt. Returns when the last remaining entry
    /// expires.
    pub fn remove_expired(&mut self, now: Instant) -> Option<Instant> {
        let get_expiry = |RetryState { last_attempt_at, backoff, .. }: &RetryState| {
            *last_attempt_at + backoff.last_delay() * backoff.policy().factor + STALL_THRESHOLD
        };
        self.0.retain(|_, state| now < get_expiry(state));
        self.0.values().map(|state| get_expiry(state)).max()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
