//! Checks that cost grows linearly when the number of sources and namespaces grows tenfold.

use std::time::Instant;

use serde_json::json;

use crate::large_cluster::{measure_cpu_seconds, start_synced_server};
use crate::statistics::Target::AtMost;
use crate::statistics::{ROUNDS, Samples};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::{Generation, ReplicatorDeployment};
use crate::support::inventory::INVENTORIES_PATH;
use crate::support::namespace::{Namespace, build_named_secret};
use crate::support::parallel::run_in_parallel;
use crate::support::process::find_free_port;
use crate::support::steward::install_chart_with_port;
use crate::support::wait::wait_until_eq;
use crate::support::{MODE, REPLICATE_TO, REPLICATE_TO_MATCHING};

const SIZES: [usize; 2] = [300, 3000];

struct SourceMeasurements {
    status_cpu: Samples,
    startup_cpu: Samples,
    detection_latency: Samples,
}

pub fn run_benchmark() {
    let control_plane = ControlPlane::start("1.34");
    let _replicator = ReplicatorDeployment::create(
        &control_plane,
        Generation::Current,
        Generation::Current.permissive_flags(),
    );
    let port = find_free_port();
    install_chart_with_port(&control_plane, port, &[]);
    let mut namespaces = Vec::new();
    let [small, large] = SIZES.map(|size| {
        add_sources(&control_plane, &mut namespaces, size);
        println!("\nA pattern or selector source in each of {size} namespaces, in seconds");
        let costs = measure_costs(&control_plane, port, &namespaces);
        costs.status_cpu.print("CPU of status");
        costs.startup_cpu.print("CPU of a start, until copies_missing is right");
        costs.detection_latency.print("from a lost copy to copies_missing");
        costs
    });
    large
        .status_cpu
        .divide_by(&small.status_cpu)
        .print_with_target("growth of status", AtMost(12.0));
    large
        .startup_cpu
        .divide_by(&small.startup_cpu)
        .print_with_target("growth of a start", AtMost(12.0));
}

/// Extends `namespaces` to `size`, with one source in each. Half of the sources have the same name.
/// Each source has one copy, in the next namespace.
fn add_sources(control_plane: &ControlPlane, namespaces: &mut Vec<Namespace>, size: usize) {
    let first_index = namespaces.len();
    for index in first_index..size {
        let labels = json!({MODE: "enforce", "app": index.to_string()});
        namespaces.push(Namespace::with_name(control_plane, &format!("app-{index}"), labels));
    }
    run_in_parallel(size - first_index, |offset| {
        let index = first_index + offset;
        let next_index = first_index + (offset + 1) % (size - first_index);
        let targets = if index % 4 < 2 {
            json!({REPLICATE_TO: format!("app-{next_index}(-.*)?")})
        } else {
            json!({REPLICATE_TO_MATCHING: format!("app={next_index}")})
        };
        let name = if index.is_multiple_of(2) { "login".into() } else { format!("login-{index}") };
        namespaces[next_index]
            .create_copy(&namespaces[index].create("secrets", &build_named_secret(&name, targets)));
    });
}

fn measure_costs(
    control_plane: &ControlPlane,
    port: u16,
    namespaces: &[Namespace],
) -> SourceMeasurements {
    let flags = ["--no-resync", "--stale-pods=none"];
    let first_server = start_synced_server(control_plane, port, &flags);
    wait_until_eq(|| control_plane.api.list(INVENTORIES_PATH).len(), namespaces.len());
    drop(first_server);
    let mut costs = SourceMeasurements {
        status_cpu: Samples::default(),
        startup_cpu: Samples::default(),
        detection_latency: Samples::default(),
    };
    // The deleted copies have the shared name, whose evaluation is the most expensive.
    let restore_copy = |index: usize| {
        namespaces[index + 1]
            .create_copy(&control_plane.api.get(&namespaces[index].path("secrets/login")));
    };
    let delete_copy = |index: usize| {
        drop(control_plane.api.delete(&namespaces[index + 1].path("secrets/login")).assert_ok())
    };
    for _ in 0..ROUNDS {
        delete_copy(0);
        let steward = start_synced_server(control_plane, port, &flags);
        wait_until_eq(|| steward.get_metric("copies_missing"), 1.0);
        costs.startup_cpu.0.push(steward.process.cpu_seconds());
        let started = Instant::now();
        delete_copy(2);
        wait_until_eq(|| steward.get_metric("copies_missing"), 2.0);
        costs.detection_latency.0.push(started.elapsed().as_secs_f64());
        [0, 2].into_iter().for_each(restore_copy);
        costs.status_cpu.0.push(measure_cpu_seconds(control_plane, &["status"], "enforce"));
    }
    costs
}
