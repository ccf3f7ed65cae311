//! Runs histories on every core, until one fails.

use std::ops::Range;
use std::sync::Mutex;

use super::history;

#[derive(Default)]
pub struct SearchSummary {
    /// The first invariant violation with its seed, and the trace of that history.
    pub failure: Option<(String, Vec<String>)>,
    pub deletion_count: usize,
    pub resync_count: usize,
    pub hold_count: usize,
    pub block_count: usize,
    pub retention_count: usize,
}

pub fn search_for_violation(seeds: Range<u64>) -> SearchSummary {
    let seeds = Mutex::new(seeds);
    let summary = Mutex::new(SearchSummary::default());
    let next_seed = || seeds.lock().unwrap().next();
    let run_worker = || {
        while let Some(seed) = next_seed() {
            let outcome = std::panic::catch_unwind(|| history::run_history(seed))
                .unwrap_or_else(|_| panic!("SIMULATION_SEEDS={seed} panics"));
            let summary = &mut *summary.lock().unwrap();
            summary.deletion_count += outcome.deletion_count;
            summary.resync_count += outcome.resync_count;
            summary.hold_count += outcome.hold_count;
            summary.block_count += outcome.block_count;
            summary.retention_count += outcome.retention_count;
            if let Some(violation) = outcome.violation {
                let failure = format!("SIMULATION_SEEDS={seed} fails: {violation}");
                summary.failure.get_or_insert((failure, outcome.trace));
            }
            if summary.failure.is_some() {
                return;
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(run_worker);
        }
    });
    summary.into_inner().unwrap()
}
