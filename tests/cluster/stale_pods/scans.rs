//! Tests which pods a scan reports, and how many API requests scans send.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::support::MODE;
use crate::support::api::{extract_names, get_metadata};
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox};
use crate::support::doubles::fault_proxy::Fault;
use crate::support::doubles::workloads::{POD_SERVICE_ACCOUNT, start_fake_kubelet};
use crate::support::fixtures::start_with_fault_proxy;
use crate::support::namespace::{Namespace, build_service_account};
use crate::support::parallel::run_in_parallel;
use crate::support::programs::cli::list_audit_findings;
use crate::support::wait::{wait_until, wait_until_eq};

#[test]
fn reports_only_pods_started_before_account_despite_clock_skew() {
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "skewed");
    let create_pod = |name: &str, phase: &str, clock_lag_seconds: i64| {
        namespace.create_pod(json!({"name": name}), json!({}));
        let path = namespace.path(&format!("pods/{name}"));
        let created: Timestamp =
            get_metadata(&CURRENT_CLUSTER.api.get(&path), "creationTimestamp").parse().unwrap();
        let status = json!({"phase": phase, "startTime": created - SignedDuration::from_secs(clock_lag_seconds)});
        CURRENT_CLUSTER
            .api
            .merge_patch(&format!("{path}/status"), &json!({"status": status}))
            .json()
    };
    namespace.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    let old_pod = create_pod("old", "Running", 0);
    let pending_pod = create_pod("never-ran", "Pending", 0);
    namespace.recreate_pod_service_account();
    let new_pod = create_pod("new", "Running", 30);
    namespace.wait_for_pod_event(
        &old_pod,
        "so the pod's token gets 401 until the kubelet renews it. All of the pod's tokens",
    );
    assert_eq!(
        extract_names(&list_audit_findings(&CURRENT_CLUSTER, &["-n", &namespace.name]).into()),
        ["old"]
    );

    // This scan runs after the new pod started, so a false report for that pod would already exist.
    CURRENT_CLUSTER.api.delete(&namespace.service_account_path(POD_SERVICE_ACCOUNT)).assert_ok();
    namespace.wait_for_pod_event(&new_pod, r#"The ServiceAccount "driver" was deleted"#);
    assert_eq!([&new_pod, &pending_pod].map(|pod| namespace.list_pod_events(pod).len()), [1, 0]);
    wait_until_eq(
        || extract_names(&list_audit_findings(&CURRENT_CLUSTER, &["-n", &namespace.name]).into()),
        ["new", "old"],
    );
}

#[test]
fn scans_once_per_new_pod_and_watches_pods_only_while_enrolled() {
    const PODS: usize = 100;
    let control_plane = Sandbox::current();
    let (steward, network) = start_with_fault_proxy(&control_plane, &[]);
    let namespace = Namespace::new(&control_plane, "busy");
    let _kubelet = start_fake_kubelet(&namespace, Duration::ZERO);
    let add_pod = |index: usize| {
        namespace.create("serviceaccounts", &build_service_account(&format!("a{index}")));
        namespace.create_pod(
            json!({"name": format!("p{index}")}),
            json!({"serviceAccountName": format!("a{index}")}),
        );
    };
    run_in_parallel(PODS, add_pod);
    namespace.wait_for_ready_pods(PODS);
    let count_pod_watches = || {
        let metrics = control_plane.api.get_response("/metrics").text;
        let line = metrics.lines().find(|line| {
            line.starts_with("apiserver_longrunning_requests{")
                && line.contains(r#"resource="pods",scope="cluster""#)
        });
        line.unwrap().rsplit(' ').next().unwrap().parse::<usize>().unwrap()
    };
    let baseline_count = count_pod_watches();
    namespace.set_labels(json!({MODE: "enforce"})).assert_ok();
    wait_until_eq(count_pod_watches, baseline_count + 1);

    let count_first_pages = |substring: &str| {
        network
            .count_requests(|request| request.contains(substring) && !request.contains("continue="))
    };
    let count_scans = || count_first_pages(&namespace.path("pods?"));
    let mut update_count = 0;
    let mut update_pod_statuses = |count| {
        for _ in 0..count {
            update_count += 1;
            control_plane
                .api
                .merge_patch(
                    &namespace.path(&format!("pods/p{}/status", update_count % PODS)),
                    &json!({"status": {"message": update_count.to_string()}}),
                )
                .assert_ok();
            std::thread::sleep(Duration::from_millis(20));
        }
    };
    wait_until("the initial scans to finish", || {
        let before = count_scans();
        update_pod_statuses(75);
        before > 0 && count_scans() == before
    });
    network.take_requests();
    add_pod(PODS);
    wait_until("a scan", || {
        update_pod_statuses(5);
        count_scans() > 0
    });
    update_pod_statuses(150);
    assert_eq!((count_scans(), count_first_pages(&namespace.name)), (1, 2));
    assert_eq!(steward.get_metric("stale_pods"), 0.0);

    namespace.set_labels(json!({MODE: null})).assert_ok();
    wait_until_eq(count_pod_watches, baseline_count);
    control_plane.api.delete(&namespace.path("pods")).assert_ok();
}

#[test]
fn maximum_size_pods_do_not_break_cluster_wide_watch() {
    let control_plane = Sandbox::legacy();
    let (_steward, network) = start_with_fault_proxy(&control_plane, &[]);
    let oversized = Namespace::new(&control_plane, "odd");
    oversized.create_service_account(POD_SERVICE_ACCOUNT);
    // Each pod is 8.5 MiB as JSON.
    let container = json!({"name": "c", "image": "i", "args": ["<".repeat(1450 * 1024)]});
    for name in ["a", "b"] {
        oversized.create_pod(json!({"name": name}), json!({"containers": [container]}));
    }
    let _enrolled = Namespace::new_enforced(&control_plane, "team");
    wait_until("the pods to be listed and watched", || {
        network.count_requests(|request| {
            request.starts_with("GET /api/v1/pods?") && request.contains("watch=true")
        }) > 0
    });
    control_plane.api.delete(&oversized.path("pods")).assert_ok();
}

#[test]
fn failing_pod_lists_share_one_backoff() {
    const NAMESPACES: usize = 60;
    let control_plane = Sandbox::oldest();
    let (steward, network) = start_with_fault_proxy(&control_plane, &[]);
    let is_scan = |request: &str| request.contains("/refused-") && request.contains("/pods?");
    network.set_rule(move |request| is_scan(request).then_some(Fault::Reject(403)));
    let _namespaces = [(); NAMESPACES].map(|()| Namespace::new_enforced(&control_plane, "refused"));
    let started = Instant::now();
    // With a backoff for each namespace, each would be scanned five times in 8 s.
    wait_until("8 s of failed scans", || {
        started.elapsed().as_secs() >= 8
            && !steward.find_log_lines("cannot scan for stale pods").is_empty()
    });
    assert!(
        network.count_requests(is_scan) < NAMESPACES / 3,
        "{}",
        network.count_requests(is_scan)
    );
}
