//! Measures memory, `audit`, `verify --search` and idle API requests in a cluster with 100,000
//! Secrets.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::large_cluster::{
    self, LAST_APPLIED, TARGET_COUNT, UNRELATED_SECRET_COUNT, build_applied_secret,
    format_secrets_path, measure_command, measure_peak_memory, start_synced_server,
};
use crate::statistics::Samples;
use crate::statistics::Target::AtMost;
use crate::support::api::{encode_base64, get_metadata, merge_json};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::{Generation, ReplicatorDeployment};
use crate::support::inventory::INVENTORIES_PATH;
use crate::support::namespace::{Namespace, build_service_account};
use crate::support::parallel::run_in_parallel;
use crate::support::process::find_free_port;
use crate::support::programs::cli::build_steward_command;
use crate::support::wait::wait_until_eq;
use crate::support::{
    REPLICATE_TO, REPLICATED_FROM_SOURCE, REPLICATED_FROM_VERSION, REPLICATED_KEYS,
};

const SOURCE_COUNT: usize = 1_000;
const COPIES_PER_SOURCE: usize = 10;
const TOTAL_SECRET_COUNT: usize = 100_000;
const LEAKED_TOKEN_COUNT: usize =
    TOTAL_SECRET_COUNT - UNRELATED_SECRET_COUNT - SOURCE_COUNT * (1 + COPIES_PER_SOURCE);
/// This is long enough for each watch to be renewed twice.
const IDLE_DURATION: Duration = Duration::from_secs(100);

pub fn run_benchmark() {
    let port = find_free_port();
    let control_plane = large_cluster::start_cluster(port);
    let _replicator = ReplicatorDeployment::create(
        &control_plane,
        Generation::Current,
        Generation::Current.permissive_flags(),
    );
    let platform = Namespace::new_enforced(&control_plane, "platform");
    add_copies(&control_plane, &platform);
    add_leaked_tokens(&control_plane);
    // The first start writes the inventories, and later starts only read them.
    let first_server = start_synced_server(&control_plane, port, &[]);
    wait_until_eq(|| control_plane.api.list(INVENTORIES_PATH).len(), SOURCE_COUNT);
    let first_start_memory = Samples(vec![first_server.process.peak_memory_mib()]);
    drop(first_server);
    println!(
        "\nBeside {TOTAL_SECRET_COUNT} Secrets, of which {} are copies",
        SOURCE_COUNT * COPIES_PER_SOURCE
    );
    first_start_memory.print_with_target("peak memory in MiB, at the first start", AtMost(30.0));
    measure_peak_memory(&control_plane, port, 3)
        .print_with_target("peak memory in MiB", AtMost(30.0));
    measure_audit(&control_plane);
    measure_search(&control_plane, &platform);
    measure_idle_requests(&control_plane, port, &platform);
}

fn add_annotations(secret: &Value, annotations: Value) -> Value {
    merge_json(secret, &json!({"metadata": {"annotations": annotations}}))
}

fn add_copies(control_plane: &ControlPlane, platform: &Namespace) {
    let replicator = control_plane.api.with_field_manager("replicator");
    run_in_parallel(SOURCE_COUNT, |index| {
        let secret = build_applied_secret(&format!("shared-{index}"));
        let targets: Vec<_> = (0..COPIES_PER_SOURCE)
            .map(|offset| format!("target-{}", (index + offset) % TARGET_COUNT))
            .collect();
        let source = platform
            .create("secrets", &add_annotations(&secret, json!({REPLICATE_TO: targets.join(",")})));
        // The replicator does not copy the last-applied annotation. Padding keeps the copy's
        // metadata as large as the source's.
        let replicator_annotations = json!({
            REPLICATED_FROM_SOURCE: format!("{platform}/shared-{index}"),
            REPLICATED_FROM_VERSION: get_metadata(&source, "resourceVersion"),
            REPLICATED_KEYS: "k",
            LAST_APPLIED: null,
            "example.com/padding": secret["data"]["k"],
        });
        let copy = add_annotations(&secret, replicator_annotations);
        for target in targets {
            replicator.post(&format!("/api/v1/namespaces/{target}/secrets"), &copy).assert_ok();
        }
    });
}

/// Creates leaked token Secrets, which `serve` ignores but `audit` must keep in memory.
fn add_leaked_tokens(control_plane: &ControlPlane) {
    let namespace = Namespace::new(control_plane, "leaky");
    let account = namespace.create("serviceaccounts", &build_service_account("app"));
    let owner = json!({"kubernetes.io/service-account.name": "app", "kubernetes.io/service-account.uid": get_metadata(&account, "uid")});
    let controller = control_plane.api.with_field_manager("kube-controller-manager");
    run_in_parallel(LEAKED_TOKEN_COUNT, |index| {
        let token =
            add_annotations(&build_applied_secret(&format!("app-token-{index:05}")), owner.clone());
        controller.post(&namespace.path("secrets"), &token).assert_ok();
    });
}

fn measure_idle_requests(control_plane: &ControlPlane, port: u16, platform: &Namespace) {
    println!("\nAPI requests in {IDLE_DURATION:?} while nothing changes but one source's data");
    let steward = start_synced_server(control_plane, port, &[]);
    steward.wait_for_log("canary: the API server calls the webhook");
    let since = jiff::Timestamp::now();
    rotate_source(control_plane, platform);
    sleep(IDLE_DURATION);
    let mut counts = BTreeMap::<_, u32>::new();
    for event in control_plane.list_steward_requests_since(since) {
        let [verb, resource, name] =
            [&event["verb"], &event["objectRef"]["resource"], &event["objectRef"]["name"]]
                .map(|part| part.as_str().unwrap_or_default());
        *counts.entry(format!("{verb} {resource} {name}")).or_default() += 1;
    }
    counts.iter().for_each(|(request, count)| println!("  {request:44} {count}"));
    assert!(
        counts.contains_key("patch configmaps secret-steward-canary"),
        "the audit log has no canary request"
    );
    counts.retain(|request, _| {
        !request.starts_with("watch") && !request.ends_with("secret-steward-canary")
    });
    let other_requests = Samples(vec![counts.values().sum::<u32>().into()]);
    other_requests.print_with_target("other than watches and the canary", AtMost(0.0));
}

/// Updates one source's data, and then updates its copies as the replicator would.
fn rotate_source(control_plane: &ControlPlane, platform: &Namespace) {
    let data = json!({"data": {"k": encode_base64("rotated")}});
    let source =
        control_plane.api.merge_patch(&platform.path("secrets/shared-0"), &data).assert_ok().json();
    let copy_patch = add_annotations(
        &data,
        json!({REPLICATED_FROM_VERSION: get_metadata(&source, "resourceVersion")}),
    );
    for target in 0..COPIES_PER_SOURCE {
        control_plane
            .api
            .with_field_manager("replicator")
            .merge_patch(&format!("{}/shared-0", format_secrets_path(target)), &copy_patch)
            .assert_ok();
    }
}

fn measure_audit(control_plane: &ControlPlane) {
    println!("\naudit -A of the same, with {LEAKED_TOKEN_COUNT} findings");
    let mut command = build_steward_command(control_plane);
    command.args(["audit", "-A", "--assume-unused", "--older-than=0s"]);
    let cost = measure_command(
        control_plane,
        &mut command,
        &format!("{LEAKED_TOKEN_COUNT} Secrets of app"),
    );
    Samples(vec![cost.seconds]).print("seconds");
    Samples(vec![cost.peak_memory]).print_with_target("peak memory in MiB", AtMost(100.0));
}

fn measure_search(control_plane: &ControlPlane, platform: &Namespace) {
    println!("\nverify --search over the same cluster, with one matching Secret");
    let data = json!({"password": encode_base64("correct horse battery staple")});
    let source =
        json!({"metadata": {"name": "sought", "annotations": {REPLICATE_TO: ""}}, "data": data});
    platform.create("secrets", &source);
    control_plane
        .api
        .post(&format_secrets_path(0), &json!({"metadata": {"name": "pasted"}, "data": data}))
        .assert_ok();
    let mut command = build_steward_command(control_plane);
    command.args(["verify", "secret/sought", "-n", &platform.name, "--search"]);
    let cost = measure_command(control_plane, &mut command, "pasted");
    Samples(vec![cost.seconds]).print("seconds");
    Samples(vec![cost.peak_memory]).print_with_target("peak memory in MiB", AtMost(100.0));
}
