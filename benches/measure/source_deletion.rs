//! Measures the deletion of a source with 1,000 unused copies, with and without retention.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::large_cluster::{TARGET_COUNT, format_secrets_path, start_synced_server};
use crate::statistics::Samples;
use crate::statistics::Target::AtMost;
use crate::support::REPLICATE_TO;
use crate::support::api::{get_metadata, merge_json};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::{Generation, Replicator, find_binary};
use crate::support::inventory::INVENTORIES_PATH;
use crate::support::namespace::{Namespace, build_named_secret};
use crate::support::parallel::run_in_parallel;
use crate::support::steward::wait_until_webhooks_active;
use crate::support::wait::{wait_until, wait_until_with_timeout};

const NAME: &str = "tls";
const VALIDATING_WEBHOOKS_PATH: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
/// The real replicator sends five requests a second.
const REPLICATOR_TIMEOUT: Duration = Duration::from_mins(10);

pub fn run_benchmark(control_plane: &ControlPlane, port: u16) {
    let generation = Generation::Current;
    let (label, round_count) = match find_binary(generation) {
        Some(_) => ("the replicator alone", 1),
        None => ("the replicator's double alone", 3),
    };
    println!(
        "\nA source with {TARGET_COUNT} unused copies, from its deletion to theirs, in seconds"
    );
    let mut replicator =
        Replicator::start_with(control_plane, generation, generation.permissive_flags());
    let platform = Namespace::new_enforced(control_plane, "deleted");
    let unenrolled = Namespace::new(control_plane, "baseline");
    let mut baseline = Samples::default();
    let mut measured = Samples::default();
    let mut request_counts = Samples::default();
    for _ in 0..round_count {
        baseline.0.push(run_without_validating_webhooks(control_plane, || {
            create_source(&unenrolled);
            time_deletion(&unenrolled)
        }));

        let _steward = start_synced_server(control_plane, port, &["--cleanup-delay=0s"]);
        wait_until_webhooks_active(control_plane);
        let copies = create_source(&platform);
        wait_until("the inventory to have every copy", || {
            let inventories = control_plane.api.get_response(INVENTORIES_PATH).text;
            copies.iter().all(|copy| inventories.contains(get_metadata(copy, "uid")))
        });
        request_counts.0.push(count_review_requests(control_plane, &replicator) as f64);
        measured.0.push(time_deletion(&platform));
        // Discard the deletes that the replicator has not sent yet.
        replicator.restart();
    }
    baseline.print(label);
    measured.print("with secret-steward");
    measured.divide_by(&baseline).print_with_target("with / alone", AtMost(1.5));
    request_counts
        .print_with_target(&format!("API requests for {TARGET_COUNT} reviews"), AtMost(0.0));
}

fn run_without_validating_webhooks<T>(
    control_plane: &ControlPlane,
    action: impl FnOnce() -> T,
) -> T {
    let path = format!("{VALIDATING_WEBHOOKS_PATH}/secret-steward");
    let configuration = control_plane.api.get(&path);
    control_plane.api.delete(&path).assert_ok();
    let result = action();
    let server_fields = json!({"metadata": {"uid": null, "resourceVersion": null}});
    let configuration = merge_json(&configuration, &server_fields);
    control_plane.api.post(VALIDATING_WEBHOOKS_PATH, &configuration).assert_ok();
    result
}

/// Returns the copies, once the replicator has pushed them all.
fn create_source(namespace: &Namespace) -> Vec<Value> {
    namespace.create("secrets", &build_named_secret(NAME, json!({REPLICATE_TO: "target-.*"})));
    wait_until_with_timeout(REPLICATOR_TIMEOUT, "the copies", || {
        sleep(Duration::from_secs(1));
        list_copies(namespace).len() == TARGET_COUNT
    });
    list_copies(namespace)
}

fn list_copies(source_namespace: &Namespace) -> Vec<Value> {
    let path = format!("/api/v1/secrets?resourceVersion=0&fieldSelector=metadata.name%3D{NAME}");
    let mut copies = source_namespace.api.list(&path);
    copies.retain(|secret| get_metadata(secret, "namespace") != source_namespace.name);
    copies
}

fn time_deletion(source_namespace: &Namespace) -> f64 {
    let (sender, event_types) = std::sync::mpsc::channel();
    let path = format!("/api/v1/secrets?fieldSelector=metadata.name%3D{NAME}");
    let _watch = source_namespace.api.watch(&path, move |event_type, _| {
        sender.send(event_type.to_string()).ok();
    });
    // There is one event for each copy, and one for the source.
    let wait_for_events = |expected_type: &str| {
        let received =
            std::iter::repeat_with(|| event_types.recv_timeout(REPLICATOR_TIMEOUT).unwrap());
        received.filter(|event_type| event_type == expected_type).nth(TARGET_COUNT);
    };
    wait_for_events("ADDED");
    let started_at = Instant::now();
    source_namespace.api.delete(&source_namespace.path(&format!("secrets/{NAME}"))).assert_ok();
    wait_for_events("DELETED");
    started_at.elapsed().as_secs_f64()
}

/// Sends a dry-run delete of each copy as the replicator, and counts the server's reads meanwhile.
/// The controller is idle, so only a review can cause one.
fn count_review_requests(control_plane: &ControlPlane, replicator: &Replicator) -> usize {
    let delete_copy =
        |index| replicator.api.delete(&format!("{}/{NAME}?dryRun=All", format_secrets_path(index)));
    wait_until("the server to observe the inventory", || {
        (0..TARGET_COUNT).all(|index| delete_copy(index).code != 200)
    });
    let started_at = jiff::Timestamp::now();
    run_in_parallel(TARGET_COUNT, |index| {
        let response = delete_copy(index);
        assert!(response.text.contains("retains this copy"), "{response:?}");
    });
    let mut requests = control_plane.list_steward_requests_since(started_at);
    requests.retain(|request| {
        request["verb"] != "watch" && request["objectRef"]["name"] != "secret-steward-canary"
    });
    requests.len()
}
