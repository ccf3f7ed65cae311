//! `make demo`: demonstrates each feature on a local control plane, in an enrolled namespace and in
//! one that isn't enrolled.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Duration;

use serde_json::json;
use support::api::{encode_base64, get_metadata, merge_json};
use support::cluster::install_and_start;
use support::control_plane::ControlPlane;
use support::doubles::replicator::{Generation, Replicator, find_binary};
use support::doubles::workloads::{POD_SERVICE_ACCOUNT, start_fake_kubelet};
use support::inventory::wait_until_in_inventory;
use support::namespace::{Namespace, build_login_secret, join_names};
use support::steward::{Steward, wait_until_webhooks_active};
use support::wait::wait_until;
use support::{APPROVE, MODE, REPAIR, REPLICATE_TO};

const REPLACE_COUNT: usize = 50;
/// Authorizes only the namespaces that have sources.
const PUSH_FLAG: &str = "-push-allowed-source-namespaces=plain,enrolled";

fn main() {
    println!(
        "Starting Kubernetes 1.23, the last version that generates tokens, and installing the chart."
    );
    let cluster = ControlPlane::start("1.23");
    let _replicator = Replicator::start_with(&cluster, Generation::Current, &[PUSH_FLAG]);
    let mut server = install_and_start(&cluster, &["--set=replication.cleanupDelay=1s"], &[]);
    let plain = Namespace::with_name(&cluster, "plain", json!({}));
    let enrolled =
        Namespace::with_name(&cluster, "enrolled", json!({MODE: "enforce", REPAIR: "true"}));
    println!("Namespace `enrolled` has {MODE}=enforce and {REPAIR}=true; `plain` has neither.");
    replace_service_accounts([&plain, &enrolled]);
    demonstrate_target_removal(&cluster, [&plain, &enrolled]);
    hold_and_approve(&cluster, &enrolled);
    edit_while_stopped(&cluster, &mut server, &enrolled);
    delete_source_in_use(&cluster, &enrolled);
    recreate_service_accounts([&plain, &enrolled]);
    run_audit(&cluster);
}

fn replace_service_accounts(namespaces: [&Namespace; 2]) {
    println!("\n1. A client replaces a ServiceAccount from its manifest, {REPLACE_COUNT} times.\n");
    for namespace in namespaces {
        namespace.create_service_account("app");
        namespace.replace_service_account("app", REPLACE_COUNT);
        println!("   {:9} live tokens: {}", namespace.name, namespace.list_tokens("app").len());
    }
    assert_eq!(namespaces[1].list_tokens("app").len(), 1);
}

fn demonstrate_target_removal(cluster: &ControlPlane, [plain, enrolled]: [&Namespace; 2]) {
    println!("\n2. A Secret is replicated to three namespaces, then narrowed to one.");
    println!("   kubernetes-replicator {} runs with {PUSH_FLAG}.", Generation::Current.version());
    if find_binary(Generation::Current).is_none() {
        println!("   (It is a test double. Set REPLICATOR_BIN to use a real 2.12.5 or later.)");
    }
    println!("   `verify` then proves that the other two no longer have the password, or fails.");
    assert_eq!(narrow_targets(cluster, enrolled, true), 1);
    let only_in = ["--only-in", "enrolled-c", "--wait", "1m"];
    run_command(
        cluster,
        &[&["verify", "secret/db-login", "-n", "enrolled"][..], &only_in].concat(),
        0,
    );
    assert_eq!(narrow_targets(cluster, plain, false), 3);
    run_command(cluster, &["verify", "secret/db-login", "-n", "plain"], 1);
}

/// Replicates a Secret to three namespaces, removes two from its targets, and returns the number of
/// remaining copies.
fn narrow_targets(
    cluster: &ControlPlane,
    source_namespace: &Namespace,
    is_enrolled: bool,
) -> usize {
    let targets = ["a", "b", "c"].map(|suffix| {
        Namespace::with_name(cluster, &format!("{source_namespace}-{suffix}"), json!({}))
    });
    let data = json!({"password": encode_base64(format!("password of {source_namespace}")), "username": null});
    let source = |targets: String| {
        merge_json(&build_login_secret(json!({REPLICATE_TO: targets})), &json!({"data": data}))
    };
    source_namespace.create("secrets", &source(join_names(&targets.each_ref())));
    source_namespace.wait_for_copies(&targets.each_ref());
    let reply = cluster
        .api
        .put(&source_namespace.secret_path(), &source(targets[2].name.clone()))
        .assert_ok();
    if is_enrolled {
        wait_until("a cleanup Event", || !source_namespace.list_cleanup_events().is_empty());
    }
    let remaining: Vec<_> = targets
        .iter()
        .filter(|target| target.find_secret().is_some())
        .map(|target| target.name.as_str())
        .collect();
    println!(
        "\n   {:9} copies left: {} ({})",
        source_namespace.name,
        remaining.len(),
        remaining.join(", ")
    );
    print_details(&reply.warnings, &source_namespace.list_cleanup_events());
    remaining.len()
}

fn hold_and_approve(cluster: &ControlPlane, source_namespace: &Namespace) {
    println!("\n3. A pod mounts the last copy, and the source's targets are removed.\n");
    let target = Namespace { api: cluster.api.clone(), name: "enrolled-c".into() };
    target.create_consumer("Pod");
    source_namespace.annotate_secret(json!({REPLICATE_TO: null}));
    let held_event = source_namespace.wait_for_event_with_reason("CopiesHeld", "");
    println!("   dropped   copies in {target}: {}", usize::from(target.find_secret().is_some()));
    print_details(&[], &[held_event]);
    assert!(target.find_secret().is_some());

    source_namespace.annotate_secret(json!({APPROVE: "OPS-1234"}));
    let deleted_event = source_namespace.wait_for_event_with_reason("CopiesDeleted", "OPS-1234");
    println!("   approved  copies in {target}: {}", usize::from(target.find_secret().is_some()));
    print_details(&[], &[deleted_event]);
    assert!(target.find_secret().is_none());
}

fn edit_while_stopped(cluster: &ControlPlane, server: &mut Steward, source_namespace: &Namespace) {
    println!(
        "\n4. The Secret goes to `enrolled-a` again, and is removed from it while secret-steward is stopped.\n"
    );
    let target = Namespace { api: cluster.api.clone(), name: "enrolled-a".into() };
    source_namespace.annotate_secret(json!({REPLICATE_TO: "enrolled-a,enrolled-c"}));
    wait_until_in_inventory(&[&target]);
    let earlier_events = source_namespace.list_cleanup_events();
    server.process.kill();
    source_namespace.annotate_secret(json!({REPLICATE_TO: "enrolled-c"}));
    println!("   stopped   copies in {target}: {}", usize::from(target.find_secret().is_some()));

    *server = Steward::start(cluster, server.port, &[]);
    wait_until("a cleanup Event", || {
        source_namespace.list_cleanup_events().len() > earlier_events.len()
    });
    println!("   started   copies in {target}: {}", usize::from(target.find_secret().is_some()));
    let mut events = source_namespace.list_cleanup_events();
    events.retain(|event| !earlier_events.contains(event));
    print_details(&[], &events);
    assert!(target.find_secret().is_none());
    wait_until_webhooks_active(cluster);
}

fn delete_source_in_use(cluster: &ControlPlane, source_namespace: &Namespace) {
    println!("\n5. The source is deleted while the pod in `enrolled-c` still mounts its copy.");
    println!(
        "   (Before Kubernetes 1.28, that namespace needs a mode label, so it gets `observe`.)\n"
    );
    let target = Namespace { api: cluster.api.clone(), name: "enrolled-c".into() };
    target.set_labels(json!({MODE: "observe"})).assert_ok();
    wait_until_in_inventory(&[&target]);
    wait_until("the server to observe the inventory", || {
        let dry_run = cluster.api.delete(&format!("{}?dryRun=All", source_namespace.secret_path()));
        dry_run.warnings.concat().contains("will be held")
    });
    let warnings = cluster.api.delete(&source_namespace.secret_path()).assert_ok().warnings;
    let held_event = target.wait_for_event_with_reason("CopyHeld", "its source was deleted");
    println!("   deleted   copies in {target}: {}", usize::from(target.find_secret().is_some()));
    print_details(&warnings, &[held_event]);
    assert!(target.find_secret().is_some());

    let prune =
        ["prune", "--source", "enrolled/db-login", "--include-held", "--yes", "--no-backup"];
    run_command(cluster, &prune, 0);
    assert!(target.find_secret().is_none());
    cluster.api.delete(&target.path(&format!("pods/{target}?gracePeriodSeconds=0"))).assert_ok();
}

fn recreate_service_accounts([plain, enrolled]: [&Namespace; 2]) {
    println!("\n6. The ServiceAccount of a Deployment with two pods is deleted and re-created.");
    println!("   (There is no kubelet: a test double marks the pods ready.)");
    let scenarios = [plain, enrolled].map(|namespace| {
        let kubelet = start_fake_kubelet(namespace, Duration::ZERO);
        namespace.create_service_account(POD_SERVICE_ACCOUNT);
        namespace.create_workload("deployments", "app", json!({"replicas": 2}));
        (
            namespace,
            namespace.wait_for_ready_pods(2),
            namespace.recreate_pod_service_account(),
            kubelet,
        )
    });
    enrolled.wait_for_replacement_pods(&scenarios[1].1);

    println!();
    for (namespace, old_pods, warnings, _) in &scenarios {
        let account = namespace.get_service_account(POD_SERVICE_ACCOUNT);
        let pods = namespace.list_pods();
        let stale_pods = pods.iter().filter(|pod| {
            pod["status"]["startTime"].as_str() < Some(get_metadata(&account, "creationTimestamp"))
        });
        println!(
            "   {:9} pods with an invalid token: {} of {}",
            namespace.name,
            stale_pods.count(),
            pods.len()
        );
        print_details(warnings, &namespace.list_pod_events(&old_pods[0]));
    }
}

fn run_audit(cluster: &ControlPlane) {
    println!("\n7. What is left to clean up, all of it from the plain namespace:");
    // Exit code 1 means that there are findings.
    run_command(cluster, &["audit", "-A"], 1);
}

fn run_command(cluster: &ControlPlane, arguments: &[&str], expected_status: i32) {
    println!("\n$ secret-steward {}", arguments.join(" "));
    let status =
        support::programs::cli::build_steward_command(cluster).args(arguments).status().unwrap();
    assert_eq!(status.code(), Some(expected_status));
}

fn print_details(warnings: &[String], events: &[String]) {
    warnings.iter().for_each(|warning| println!("{:13}warning: {warning}", ""));
    events.iter().for_each(|event| println!("{:13}event: {event}", ""));
}
