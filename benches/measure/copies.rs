//! Measures the cleanup, `explain` and `verify` for one source with 1,000 copies.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::large_cluster::{
    self, TARGET_COUNT, UNRELATED_SECRET_COUNT, format_secrets_path, measure_command,
    measure_peak_memory, start_synced_server,
};
use crate::source_deletion;
use crate::statistics::Target::AtMost;
use crate::statistics::{ROUNDS, Samples};
use crate::support::api::get_metadata;
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::{Generation, ReplicatorDeployment};
use crate::support::inventory::INVENTORIES_PATH;
use crate::support::namespace::{Namespace, build_login_secret};
use crate::support::parallel::{CONNECTION_COUNT, run_in_parallel};
use crate::support::process::{find_free_port, run_command};
use crate::support::programs::cli::build_steward_command;
use crate::support::wait::wait_until;
use crate::support::{
    REPLICATE_TO, REPLICATED_FROM_SOURCE, REPLICATED_FROM_VERSION, REPLICATED_KEYS,
};

pub fn run_benchmark() {
    let port = find_free_port();
    let control_plane = large_cluster::start_cluster(port);
    let _replicator = ReplicatorDeployment::create(
        &control_plane,
        Generation::Current,
        Generation::Current.permissive_flags(),
    );
    println!("\nBeside {UNRELATED_SECRET_COUNT} unrelated Secrets of 4 KiB");
    measure_peak_memory(&control_plane, port, 5)
        .print_with_target("peak memory in MiB", AtMost(25.0));
    let platform = Namespace::new_enforced(&control_plane, "platform");
    measure_cleanup(&control_plane, port, &platform);
    measure_explain(&control_plane, &platform);
    measure_verify(&control_plane, &platform);
    source_deletion::run_benchmark(&control_plane, port);
}

fn measure_cleanup(control_plane: &ControlPlane, port: u16, platform: &Namespace) {
    println!("\n{TARGET_COUNT} orphans, from the edit to the last deletion, in seconds");
    let steward = start_synced_server(control_plane, port, &["--cleanup-delay=0s"]);
    platform.create("secrets", &build_login_secret(json!({})));
    let push = || {
        create_all_copies(control_plane, platform);
        wait_for_full_inventory(control_plane);
    };
    // The baseline deletes use secret-steward's token, so that they have the same RBAC, confinement
    // policy and audit logging.
    let steward_api = control_plane.api.with_token(&control_plane.create_steward_token());
    let mut baseline = Samples::default();
    let mut measured = Samples::default();
    for _ in 0..ROUNDS {
        push();
        // The server is paused, because processing these deletes' watch events would take CPU time
        // from the baseline.
        steward.process.while_paused(|| {
            let started = Instant::now();
            run_in_parallel(TARGET_COUNT, |index| {
                drop(
                    steward_api
                        .delete(&format!("{}/db-login", format_secrets_path(index)))
                        .assert_ok(),
                )
            });
            baseline.0.push(started.elapsed().as_secs_f64());
        });

        let expected = steward.get_metric("copies_deleted_total") + TARGET_COUNT as f64;
        push();
        let started = Instant::now();
        platform.set_targets(&[]);
        while steward.get_metric("copies_deleted_total") < expected {
            assert!(started.elapsed().as_secs() < 60, "the cleanup did not finish within 60 s");
            sleep(Duration::from_millis(20));
        }
        measured.0.push(started.elapsed().as_secs_f64());
        assert_eq!(
            control_plane.api.list("/api/v1/secrets?fieldSelector=metadata.name%3Ddb-login").len(),
            1
        );
        wait_until("the inventory to be deleted", || {
            control_plane.api.list(INVENTORIES_PATH).is_empty()
        });
    }
    baseline.print(&format!("bare deletes over {CONNECTION_COUNT} connections"));
    measured.print("secret-steward");
    measured.divide_by(&baseline).print_with_target("secret-steward / bare", AtMost(1.5));
    control_plane.api.delete(&platform.secret_path()).assert_ok();
}

fn wait_for_full_inventory(control_plane: &ControlPlane) {
    let copies = control_plane.api.list("/api/v1/secrets?fieldSelector=metadata.name%3Ddb-login");
    // The copies' UIDs distinguish this inventory from that of an earlier round.
    wait_until("the inventory to have every copy", || {
        let inventory = control_plane.api.get_response(INVENTORIES_PATH).text;
        copies.iter().all(|copy| inventory.contains(get_metadata(copy, "uid")))
    });
}

/// Creates a copy in every target namespace, which would take the real replicator 200 s.
fn create_all_copies(control_plane: &ControlPlane, platform: &Namespace) {
    let source = platform.annotate_secret(json!({REPLICATE_TO: "target-.*"})).json();
    let replicator_annotations = json!({
        REPLICATED_FROM_SOURCE: format!("{platform}/db-login"),
        REPLICATED_FROM_VERSION: get_metadata(&source, "resourceVersion"),
        REPLICATED_KEYS: "password,username",
    });
    let copy = build_login_secret(replicator_annotations);
    let replicator = control_plane.api.with_field_manager("replicator");
    run_in_parallel(TARGET_COUNT, |index| {
        drop(replicator.post(&format_secrets_path(index), &copy).assert_ok())
    });
}

fn measure_explain(control_plane: &ControlPlane, platform: &Namespace) {
    println!("\nexplain of a source with {TARGET_COUNT} copies, each mounted by a pod, in seconds");
    platform.create("secrets", &build_login_secret(json!({})));
    create_all_copies(control_plane, platform);
    run_in_parallel(TARGET_COUNT, |index| {
        Namespace { api: control_plane.api.clone(), name: format!("target-{index}") }
            .create_consumer("Pod");
    });
    let time_command = |command: &mut Command, arguments: &str, expected: &str| {
        let started = Instant::now();
        assert!(run_command(command.args(arguments.split(' '))).stdout.contains(expected));
        started.elapsed().as_secs_f64()
    };
    let mut baseline = Samples::default();
    let mut measured = Samples::default();
    for _ in 0..ROUNDS {
        let list_secrets_seconds = time_command(
            &mut control_plane.kubectl(),
            "get secrets -A --field-selector metadata.name=db-login",
            "target-999",
        );
        baseline.0.push(
            list_secrets_seconds
                + time_command(&mut control_plane.kubectl(), "get pods -A", "target-999"),
        );
        let expected_summary = format!("{TARGET_COUNT} current ({TARGET_COUNT} in use)");
        measured.0.push(time_command(
            &mut build_steward_command(control_plane),
            &format!("explain secret/db-login -n {platform}"),
            &expected_summary,
        ));
    }
    baseline.print("kubectl: the Secrets by name, and all pods");
    measured.print("secret-steward");
    measured.divide_by(&baseline).print_with_target("secret-steward / kubectl", AtMost(2.0));
}

/// Measures `verify` for the source that [`measure_explain`] created.
fn measure_verify(control_plane: &ControlPlane, platform: &Namespace) {
    println!("\nverify of that source, in seconds");
    let verify_arguments = ["verify", "secret/db-login", "-n", &platform.name];
    let list_arguments = ["get", "secrets", "-A", "-ojson"];
    let mut baseline = Samples::default();
    let mut measured = Samples::default();
    for _ in 0..3 {
        baseline.0.push(
            measure_command(
                control_plane,
                control_plane.kubectl().args(list_arguments),
                "target-999",
            )
            .seconds,
        );
        measured.0.push(
            measure_command(
                control_plane,
                build_steward_command(control_plane).args(verify_arguments),
                "Verified  yes",
            )
            .seconds,
        );
    }
    baseline.print("kubectl get secrets -A -o json");
    measured.print("secret-steward");
    measured.divide_by(&baseline).print_with_target("secret-steward / kubectl", AtMost(1.0));
}
