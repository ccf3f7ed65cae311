//! Decides the action for a dropped copy from its state and its grace period. Only a due copy whose
//! grace period has expired is deleted.

use std::time::{Duration, Instant};

use super::usage_scan::UsageScan;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::state::target_removal::TargetRemoval;

/// No copy is deleted as unused if its latest usage scan is older than this.
const MAX_SCAN_AGE: Duration = Duration::from_secs(10);
/// The interval between usage scans is the cleanup delay, clamped to this minimum and
/// `MAX_RESCAN_INTERVAL`.
const MIN_RESCAN_INTERVAL: Duration = Duration::from_secs(2);
const MAX_RESCAN_INTERVAL: Duration = Duration::from_secs(40);

/// The phase of a dropped copy's grace period. The period restarts after a process restart, a
/// relist or a new change, and when an unmatched target appears or disappears: see `GracePeriodKey`
/// in `plan.rs`. An approval or the removal of a consumer does not restart it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GracePeriodPhase {
    /// The change is not in the stored inventory yet, so another replica might evaluate it
    /// differently. An inventory that exceeds the limits is never stored, and skips this phase.
    NotStarted,
    Running,
    /// The cleanup delay has elapsed, and the copy needs another usage scan.
    AwaitingScan,
    Expired,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CopyAction {
    Wait,
    ReportPending,
    Delete,
    ReportHeld,
    ReportKept,
}

pub fn decide_action(state: CopyState, phase: GracePeriodPhase) -> CopyAction {
    match (state, phase) {
        // A copy whose consumers are not scanned yet may be deleted, so it is announced too.
        (CopyState::Due | CopyState::Held(HoldReason::UsageUnknown), GracePeriodPhase::Running) => {
            CopyAction::ReportPending
        }
        (CopyState::Due, GracePeriodPhase::Expired) => CopyAction::Delete,
        (CopyState::Held(_), GracePeriodPhase::Expired) => CopyAction::ReportHeld,
        (CopyState::Kept(_) | CopyState::Orphaned(_), GracePeriodPhase::Expired) => {
            CopyAction::ReportKept
        }
        _ => CopyAction::Wait,
    }
}

/// The grace period of one dropped copy, as of `now`.
pub struct GracePeriod<'a> {
    pub status: &'a CopyStatus,
    pub scan: Option<&'a UsageScan>,
    pub has_started: bool,
    pub expires_at: Instant,
    pub now: Instant,
}

impl GracePeriod<'_> {
    pub fn phase(&self) -> GracePeriodPhase {
        if !self.has_started {
            GracePeriodPhase::NotStarted
        } else if self.now < self.expires_at {
            GracePeriodPhase::Running
        } else if self.requires_usage_scan() && !self.has_valid_scan() {
            GracePeriodPhase::AwaitingScan
        } else {
            GracePeriodPhase::Expired
        }
    }

    /// Returns when to scan for the copy's consumers, or `None` if consumers can't hold it. The
    /// first scan is due immediately, so that it finds a pod that restarts just as the grace period
    /// expires.
    pub fn next_scan_at(&self, delay: Duration) -> Option<Instant> {
        if !self.requires_usage_scan() {
            return None;
        }
        let Some(scan) = self.scan else { return Some(self.now) };
        let rescan_at = scan.finished_at + delay.clamp(MIN_RESCAN_INTERVAL, MAX_RESCAN_INTERVAL);
        Some(match self.phase() {
            GracePeriodPhase::AwaitingScan => self.now,
            GracePeriodPhase::Running => rescan_at.min(self.expires_at),
            GracePeriodPhase::NotStarted | GracePeriodPhase::Expired => rescan_at,
        })
    }

    fn requires_usage_scan(&self) -> bool {
        self.status.state.awaits_deletion()
            && self.status.removal.as_ref().is_some_and(TargetRemoval::needs_usage_scan)
    }

    /// Returns true if the latest scan started after the grace period expired and, for a due copy,
    /// is complete and no older than `MAX_SCAN_AGE`.
    fn has_valid_scan(&self) -> bool {
        let Some(scan) = self.scan else { return false };
        let permits_deletion = !scan.is_partial && self.now <= scan.finished_at + MAX_SCAN_AGE;
        scan.started_at >= self.expires_at
            && (self.status.state != CopyState::Due || permits_deletion)
    }
}
