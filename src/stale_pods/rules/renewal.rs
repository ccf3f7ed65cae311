//! Estimates from a pod's age whether its projected token predates the re-creation of its
//! ServiceAccount.
//!
//! The kubelet renews a token at a fixed age. No API object records when a token was issued.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::k8s::pod::Pod;

/// The kubelet renews a token at this age at the latest, regardless of the token's lifetime.
const MAX_RENEWAL_PERIOD: Duration = Duration::from_hours(24);
/// The kubelet renews a token early by a random duration of up to this value.
const MAX_JITTER: SignedDuration = SignedDuration::from_secs(10);
/// The kubelet renews a token only at the pod's next sync, which adds up to this delay.
const MAX_SYNC_DELAY: SignedDuration = SignedDuration::from_secs(90);
/// After more renewals than this, accumulated jitter and sync delays make the next renewal time
/// unpredictable.
const MAX_PREDICTABLE_RENEWALS: i32 = 4;

/// The confidence that a pod's projected token is stale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StalenessConfidence {
    /// The pod still has its first token.
    Certain,
    /// At least three quarters of the window in which the renewal can occur remains.
    Likely,
    Possible,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StaleToken {
    pub confidence: StalenessConfidence,
    /// The latest time at which the kubelet renews the token.
    pub renewed_by: Timestamp,
}

/// Returns `None` unless a projected token of `pod` with `lifetime` may, at `now`, still belong to a
/// ServiceAccount that existed before `account_created`.
pub fn detect_stale_token(
    pod: &Pod,
    lifetime: Duration,
    account_created: Timestamp,
    now: Timestamp,
) -> Option<StaleToken> {
    // Both creation timestamps come from the API server's clock, and `pod.started` from the node's.
    // If the pod seems to start before its creation, the node's clock lags by at least that
    // difference.
    let clock_skew = pod.created_at.duration_since(pod.started_at?).max(SignedDuration::ZERO);
    let started = pod.started_at?.checked_add(clock_skew).ok()?;
    if started >= account_created {
        return None;
    }
    let issued_by = match pod.latest_mount_time {
        Some(mounted_by) => mounted_by.checked_add(clock_skew).ok()?.max(started),
        None => started,
    };

    let period = (lifetime / 5 * 4).min(MAX_RENEWAL_PERIOD);
    let period = SignedDuration::try_from(period).ok()?;
    let min_period = (period - MAX_JITTER).max(MAX_JITTER);
    let max_period = period + MAX_SYNC_DELAY;
    // `renewal_number` counts up to the first renewal that must occur after the re-creation.
    let age_at_re_creation = account_created.duration_since(pod.created_at);
    let renewal_number =
        i32::try_from(age_at_re_creation.as_secs() / min_period.as_secs() + 1).ok()?;
    let renewal_deadline = issued_by.checked_add(max_period.checked_mul(renewal_number)?).ok()?;
    let renewed_by = renewal_deadline.min(account_created.checked_add(max_period).ok()?);

    // The preceding renewal may also have occurred after the re-creation. For an old pod, the time
    // of that renewal is unpredictable.
    let previous_deadline = renewal_deadline.checked_sub(max_period).ok()?;
    let is_imminent =
        renewal_number <= MAX_PREDICTABLE_RENEWALS && previous_deadline >= account_created;
    let window_end = if is_imminent { previous_deadline } else { renewed_by };

    let confidence = if issued_by >= account_created {
        // The kubelet may have waited for the new ServiceAccount before it requested the token.
        StalenessConfidence::Possible
    } else if now.duration_since(pod.created_at) < min_period {
        StalenessConfidence::Certain
    } else if now.duration_since(account_created) * 4 < window_end.duration_since(account_created) {
        StalenessConfidence::Likely
    } else {
        StalenessConfidence::Possible
    };
    (now < renewed_by).then_some(StaleToken { confidence, renewed_by })
}

#[cfg(test)]
mod tests {
    use super::StalenessConfidence::*;
    use super::*;
    use crate::testing::{NOW, build_running_pod};

    fn get_timestamp(second: i64) -> Timestamp {
        NOW + SignedDuration::from_secs(second)
    }

    fn build_pod(created: i64, started: i64) -> Pod {
        Pod {
            created_at: get_timestamp(created),
            started_at: Some(get_timestamp(started)),
            ..build_running_pod("p")
        }
    }

    /// Returns the confidence at `second`, for a ServiceAccount that was re-created at second 0.
    fn get_confidence(pod: &Pod, second: i64) -> Option<StalenessConfidence> {
        let token = detect_stale_token(pod, pod.token_lifetime?, NOW, get_timestamp(second))?;
        Some(token.confidence)
    }

    #[test]
    fn young_pod_token_is_stale_until_first_renewal() {
        let young_pod = build_pod(-2400, -2400);
        assert_eq!(
            [0, 469, 470, 569, 570].map(|second| get_confidence(&young_pod, second)),
            [Some(Certain), Some(Certain), Some(Possible), Some(Possible), None]
        );
    }

    #[test]
    fn token_near_renewal_is_not_certainly_stale() {
        assert_eq!(
            [5, 100].map(|second| get_confidence(&build_pod(-2875, -2875), second)),
            [Some(Likely), Some(Possible)]
        );
    }

    #[test]
    fn old_pod_token_may_be_stale_for_full_period() {
        let old_pod = build_pod(-9_000_000, -9_000_000);
        assert_eq!(
            [0, 742, 743, 2969, 2970].map(|second| get_confidence(&old_pod, second)),
            [Some(Likely), Some(Likely), Some(Possible), Some(Possible), None]
        );
        let long_lived = Pod { token_lifetime: Some(Duration::MAX), ..build_pod(-10, -10) };
        assert_eq!(
            [86_479, 86_480].map(|second| get_confidence(&long_lived, second)),
            [Some(Possible), None]
        );
    }

    #[test]
    fn newer_or_unstarted_pod_is_not_stale_despite_clock_skew() {
        for valid_pod in [
            build_pod(0, -2),
            build_pod(1, -3600),
            build_pod(-5, 0),
            Pod { started_at: None, ..build_pod(-5, -5) },
            Pod { token_lifetime: None, ..build_pod(-5, -5) },
        ] {
            assert_eq!(get_confidence(&valid_pod, 10), None, "{valid_pod:?}");
        }
        assert_eq!(
            get_confidence(
                &Pod { latest_mount_time: Some(get_timestamp(-1)), ..build_pod(-5, -7) },
                10
            ),
            Some(Possible)
        );
        assert_eq!(
            get_confidence(
                &Pod { latest_mount_time: Some(get_timestamp(-1)), ..build_pod(-5, -5) },
                10
            ),
            Some(Certain)
        );
    }
}
