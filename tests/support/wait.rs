//! Polling for a condition, with a timeout.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// The timeout is generous, because only a failing test reaches it.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_until_some<T>(description: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    poll_until_ok(DEFAULT_TIMEOUT, || probe().ok_or_else(|| description.to_string()))
}

#[track_caller]
pub fn wait_until(description: &str, mut probe: impl FnMut() -> bool) {
    wait_until_some(description, || probe().then_some(()));
}

/// Like `wait_until` with a custom `timeout`, for a condition that takes minutes by design.
#[track_caller]
pub fn wait_until_with_timeout(
    timeout: Duration,
    description: &str,
    mut probe: impl FnMut() -> bool,
) {
    poll_until_ok(timeout, || probe().ok_or_else(|| description.to_string()));
}

#[track_caller]
pub fn wait_until_eq<T: Debug + PartialEq<U>, U: Debug>(mut probe: impl FnMut() -> T, expected: U) {
    poll_until_ok(DEFAULT_TIMEOUT, || match probe() {
        actual if actual == expected => Ok(()),
        actual => Err(format!("{expected:?}, which is still {actual:?}")),
    });
}

#[track_caller]
fn poll_until_ok<T>(timeout: Duration, mut probe: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match probe() {
            Ok(value) => return value,
            Err(description) => {
                assert!(started.elapsed() < timeout, "timed out waiting for {description}")
            }
        }
        std::thread::sleep(compute_poll_interval(started.elapsed()));
    }
}

/// The tests poll less often than the benchmarks, because most probes send an API request, which
/// takes about 2 ms of CPU time. The benchmarks, which are optimized builds, measure some waits.
fn compute_poll_interval(elapsed: Duration) -> Duration {
    let (divisor, min_ms, max_ms) = if cfg!(debug_assertions) { (3, 25, 400) } else { (5, 5, 200) };
    (elapsed / divisor).clamp(Duration::from_millis(min_ms), Duration::from_millis(max_ms))
}
