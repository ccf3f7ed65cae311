//! Tests the load that the cleanup controller puts on the API server and the replicator when there
//! are many sources or copies.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::api::get_annotation;
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::fixtures::start_with_fault_proxy;
use crate::support::inventory::{INVENTORIES_PATH, wait_until_in_inventory};
use crate::support::namespace::{Namespace, build_login_secret, build_named_secret, join_names};
use crate::support::parallel::run_in_parallel;
use crate::support::programs::cli::assert_contains_in_order;
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{REPLICATE_TO, REPLICATE_TO_MATCHING, RESYNC};

#[test]
fn relabel_affecting_100_sources_coalesces_namespace_lists() {
    let control_plane = Sandbox::current();
    let (steward, network) = start_with_fault_proxy(&control_plane, &[]);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let team = Namespace::with_labels(&control_plane, "team", json!({&platform.name: "yes"}));
    run_in_parallel(100, |index| {
        team.create_copy(&platform.create(
            "secrets",
            &build_named_secret(
                &format!("s{index}"),
                json!({REPLICATE_TO_MATCHING: platform.name}),
            ),
        ))
    });
    wait_until_eq(|| control_plane.api.list(INVENTORIES_PATH).len(), 100);
    network.take_requests();
    let started_at = Instant::now();
    team.set_labels(json!({&platform.name: null})).assert_ok();
    wait_until_eq(|| steward.get_metric("copies_deleted_total"), 100.0);
    let list_count = network.count_requests(|request| {
        request.starts_with("GET /api/v1/namespaces?")
            && !request.contains("watch")
            && !request.contains("continue")
    });
    // All reconciles share one list for a second.
    let max_count = started_at.elapsed().as_secs() as usize + 1;
    assert!(
        (1..=max_count).contains(&list_count),
        "{list_count} lists, expected at most {max_count}"
    );

    let is_consistent_list = |request: &str| {
        request.starts_with("GET /api/v1/secrets?")
            && request.contains("metadata.name")
            && !request.contains("resourceVersion")
    };
    assert!(
        network.count_requests(is_consistent_list) >= 100,
        "each reconcile must list the other sources with a consistent read"
    );
    control_plane.api.delete(&platform.path("secrets")).assert_ok();
}

#[test]
fn reverted_edit_causes_no_resync_while_copies_arrive() {
    const COPIES: usize = 40;
    let control_plane = Sandbox::oldest();
    let steward = install_and_start(&control_plane, &[], &[]);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let teams = [(); COPIES].map(|()| Namespace::new(&control_plane, "undone"));
    let source =
        platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: "undone-.*"})));
    run_in_parallel(COPIES, |index| teams[index].create_copy(&source));
    platform.set_targets(&[]);
    wait_until_eq(|| steward.get_metric("copies_deleted_total"), COPIES as f64);

    // Creates the copies at the real replicator's rate, because the test double has no rate limit.
    let source = platform.annotate_secret(json!({REPLICATE_TO: "undone-.*"})).json();
    for team in &teams {
        team.create_copy(&source);
        std::thread::sleep(Duration::from_millis(200));
    }
    assert_eq!(get_annotation(&platform.find_secret().unwrap(), RESYNC), None);
    control_plane.api.delete(&platform.secret_path()).assert_ok();
}

#[test]
fn repeated_dry_runs_share_one_cluster_wide_scan() {
    let control_plane = Sandbox::legacy();
    let _steward =
        install_and_start(&control_plane, &[], &["--stale-pods=none", "--canary-interval=0"]);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let teams = [(); 10].map(|()| Namespace::new(&control_plane, "team"));
    let source = platform.create(
        "secrets",
        &build_login_secret(json!({REPLICATE_TO: join_names(&teams.each_ref())})),
    );
    teams.iter().for_each(|team| team.create_copy(&source));
    wait_until_in_inventory(&teams.each_ref());
    let dry_run = || {
        let emptied = json!({"metadata": {"annotations": {REPLICATE_TO: ""}}});
        control_plane
            .api
            .merge_patch(&(platform.secret_path() + "?dryRun=All"), &emptied)
            .warnings
            .concat()
    };
    wait_until("the first usage scan", || dry_run().contains("no consumer was found"));
    let since = jiff::Timestamp::now();
    for _ in 0..10 {
        assert_contains_in_order(&dry_run(), &["will delete 10 copies", "no consumer was found"]);
    }
    let mut requests = control_plane.list_steward_requests_since(since);
    requests.retain(|request| request["verb"] == "list");
    assert_eq!(requests, [Value::Null; 0]);
    control_plane.api.delete(&platform.secret_path()).assert_ok();
}
