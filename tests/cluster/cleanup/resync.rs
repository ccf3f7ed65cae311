//! A targeted copy is restored by a resync, unless that would cause a write loop with another
//! controller or overwrite foreign data.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::api::get_annotation;
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::{
    Generation, Replicator, ReplicatorDeployment, get_default_generation,
};
use crate::support::fixtures::TwoCopiesFixture;
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{Namespace, build_login_secret, join_names};
use crate::support::process::{run_command, run_with_input};
use crate::support::programs::cli::assert_contains_in_order;
use crate::support::programs::tools::get_current_version;
use crate::support::wait::wait_until;
use crate::support::{REPLICATE_TO, RESYNC, RESYNC_COUNT};

#[test]
fn restores_copy_deleted_by_tenant() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, .. } = &TwoCopiesFixture::new(&control_plane, "1s");
    control_plane.api.delete(&team_a.secret_path()).assert_ok();
    platform.wait_for_copies(&[team_a]);
    assert_eq!(get_annotation(&platform.find_secret().unwrap(), RESYNC_COUNT), Some("1"));
}

#[test]
fn restores_copies_after_source_is_force_replaced_or_moved() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    let manifest = build_login_secret(json!({REPLICATE_TO: join_names(&[team_a, team_b])}));
    let replace = ["replace", "--force", "-f-", "-n", &platform.name];
    run_with_input(control_plane.kubectl().args(replace), &manifest.to_string());
    platform.wait_for_copies(&[team_a, team_b]);

    // Helm creates the new source first. The legacy replicator overwrites the copies, which are then
    // retained. The current one needs a resync after the old copies are deleted.
    let new_platform = Namespace::new_enforced(&control_plane, "new-platform");
    new_platform.create("secrets", &manifest);
    if get_default_generation() == Generation::Legacy {
        new_platform.wait_for_copies(&[team_a, team_b]);
    }
    control_plane.api.delete(&platform.secret_path()).assert_ok();
    if get_default_generation() == Generation::Current {
        wait_until("a resync", || {
            get_annotation(&new_platform.find_secret().unwrap(), RESYNC).is_some()
        });
    }
    new_platform.wait_for_copies(&[team_a, team_b]);
}

#[test]
fn warns_of_unanchored_delete_and_restores_other_sources_copy() {
    // On Kubernetes 1.23, retention doesn't cover a copy in a namespace that is not enrolled.
    let control_plane = Sandbox::legacy();
    let TwoCopiesFixture { platform, team_a, .. } =
        &TwoCopiesFixture::with_generation(&control_plane, "1s", Generation::Legacy);
    let preprod = Namespace::with_name(&control_plane, &format!("pre{team_a}"), json!({}));
    let other_source_namespace = Namespace::new_enforced(&control_plane, "other");
    other_source_namespace.replicate_to(&[&preprod]);
    wait_until_in_inventory(&[&preprod]);
    let warnings = control_plane.api.delete(&platform.secret_path()).assert_ok().warnings.concat();
    assert_contains_in_order(
        &warnings,
        &["the replicator will also delete 1 copy of another source"],
    );
    wait_until("a resync", || {
        get_annotation(&other_source_namespace.find_secret().unwrap(), RESYNC).is_some()
    });
    other_source_namespace.wait_for_copies(&[&preprod]);
}

#[test]
fn warns_of_unanchored_delete_of_unreplicated_role_binding() {
    let control_plane = Sandbox::current();
    let kinds = "secrets,rolebindings";
    let values = format!("--set=replication.kinds={{{kinds}}}");
    let _steward = install_and_start(&control_plane, &[&values], &["--replication-kinds", kinds]);
    let _deployment = ReplicatorDeployment::create(&control_plane, Generation::Legacy, &[]);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let prod = Namespace::new(&control_plane, "prod");
    Namespace::with_name(&control_plane, &format!("pre{prod}"), json!({}));
    let role =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"});
    let metadata = json!({"name": "viewers", "annotations": {REPLICATE_TO: prod.name}});
    platform.create("rolebindings", &json!({"metadata": metadata, "roleRef": role}));
    let delete_args = ["delete", "rolebinding/viewers", "--dry-run=server", "-n", &platform.name];
    wait_until("the warning", || {
        let warning = run_command(control_plane.kubectl().args(delete_args)).stderr;
        warning.contains("any RoleBinding with this name in 1 other namespace")
    });
    control_plane.api.delete(&platform.path("rolebindings/viewers")).assert_ok();
}

#[test]
fn skips_resync_while_another_copy_is_edited() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    let source = platform.find_secret();
    team_b.set_password("own");
    control_plane.api.delete(&team_a.secret_path()).assert_ok();
    platform.wait_for_event_with_reason("CopyMissing", "would overwrite an unmanaged object");
    assert_eq!(platform.find_secret(), source);
}

#[test]
#[ignore = "takes two minutes of resync backoff; run with make test-tools"]
fn stops_after_three_resyncs_when_neighbours_prune_copy() {
    let control_plane = ControlPlane::start(get_current_version());
    let _steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let pruned = Namespace::new(&control_plane, "pruned");
    platform.replicate_to(&[&pruned]);
    // Delete the copy repeatedly, as Argo CD prunes an object that is not in Git.
    let started_at = Instant::now();
    while platform.list_events_with_reason("CopyMissing").is_empty() {
        assert!(
            started_at.elapsed() < Duration::from_secs(240),
            "no CopyMissing Event within 240 s"
        );
        control_plane.api.delete(&pruned.secret_path());
        std::thread::sleep(Duration::from_millis(500));
    }
    platform.wait_for_event_with_reason("CopyMissing", "Three resyncs had no effect");
    assert_eq!(get_annotation(&platform.find_secret().unwrap(), RESYNC_COUNT), Some("3"));

    // A write within `REACTIVE_WRITE_WINDOW` of a resync does not reset the attempt count.
    std::thread::sleep(Duration::from_secs(10));
    platform.set_password("new");
    platform.wait_for_copies(&[&pruned]);
    control_plane.api.delete(&pruned.secret_path()).assert_ok();
    platform.wait_for_copies(&[&pruned]);
}
