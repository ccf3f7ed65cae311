//! Runs the real cleanup controller and the webhook's rules through seeded histories in virtual
//! time.
//!
//! The API server, the replicator and the users are models. The oracle checks each write against
//! the recorded states of those models, and shares no code with the rules.

mod api_server;
mod blocking;
mod cluster_model;
mod deployment;
mod final_invariants;
mod history;
mod holds;
mod managed_fields;
mod objects;
mod oracle;
mod race_injection;
mod remediations;
mod replicator;
mod retention;
mod rollout;
mod search;
mod state;
mod user_actions;
mod webhook;

use std::ops::Range;

use self::search::{SearchSummary, search_for_violation};

/// The seeds to run if `SIMULATION_SEEDS` is unset. `make test-stress` runs more.
const DEFAULT_SEEDS: Range<u64> = 0..50;

fn read_seed_range() -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return DEFAULT_SEEDS };
    let parse_seed = |text: &str| text.parse().expect("SIMULATION_SEEDS is SEED or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => parse_seed(first)..parse_seed(end),
        None => parse_seed(&text)..parse_seed(&text) + 1,
    }
}

#[test]
fn random_histories_satisfy_invariants() {
    let seeds = read_seed_range();
    let summary = search_for_violation(seeds.clone());
    if let Some((failure, trace)) = summary.failure {
        panic!("{}\n{failure}", trace.join("\n"));
    }
    let SearchSummary {
        deletion_count: deletions,
        resync_count: resyncs,
        hold_count: holds,
        block_count: blocks,
        retention_count: retentions,
        ..
    } = summary;
    println!(
        "seeds {seeds:?}: {deletions} deletions, {resyncs} resyncs, {holds} holds, {blocks} blocks, \
         {retentions} retentions"
    );
    // Require a minimum of activity, because idle histories satisfy the invariants trivially.
    let seed_count = seeds.count();
    if seed_count >= DEFAULT_SEEDS.count() {
        assert!(deletions > seed_count / 2 && resyncs > seed_count / 3 && holds > seed_count / 5);
        assert!(blocks > seed_count / 5 && retentions > seed_count / 5);
    }
}

#[test]
fn same_seed_produces_same_history() {
    for seed in read_seed_range().step_by(10).take(20) {
        assert_eq!(
            history::run_history(seed).trace,
            history::run_history(seed).trace,
            "seed {seed}"
        );
    }
}
