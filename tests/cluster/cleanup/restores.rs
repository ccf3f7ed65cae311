//! A copy that was restored from a backup is held once it has been targeted, and is kept
//! otherwise.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::APPROVE;
use crate::support::api::{encode_base64, get_metadata, merge_json};
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::Replicator;
use crate::support::fixtures::TwoCopiesFixture;
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::Namespace;
use crate::support::process::run_with_input;

/// Restores `backup` in `namespace`. `method` is a kubectl subcommand, or `velero`, which also
/// restores the original `managedFields`.
fn restore_copy(control_plane: &ControlPlane, namespace: &Namespace, backup: &Value, method: &str) {
    let mut object =
        merge_json(backup, &json!({"metadata": {"uid": null, "resourceVersion": null}}));
    let mut managed_fields =
        object["metadata"].as_object_mut().unwrap().remove("managedFields").unwrap();
    control_plane.api.delete(&namespace.secret_path());
    let command = method.replace("velero", "create") + " -f-";
    run_with_input(control_plane.kubectl().args(command.split(' ')), &object.to_string());
    if method == "velero" {
        managed_fields[0]["time"] =
            json!(format!("{:.0}", Timestamp::now() - SignedDuration::from_hours(1)));
        control_plane
            .api
            .merge_patch(
                &namespace.secret_path(),
                &json!({"metadata": {"managedFields": managed_fields}}),
            )
            .assert_ok();
    }
}

const RESTORE_METHODS: [&str; 4] = ["velero", "create", "apply", "apply --server-side"];

#[test]
fn deletes_restored_copy_only_if_targeted_after_restore() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &["--no-resync"]);
    let _replicator = Replicator::start(&control_plane);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let teams = RESTORE_METHODS.map(|_| Namespace::new(&control_plane, "team"));
    platform.replicate_to(&teams.each_ref());
    let backups = teams.each_ref().map(|team| team.find_secret().unwrap());
    let restore_all = || {
        for ((team, backup), method) in teams.iter().zip(&backups).zip(RESTORE_METHODS) {
            restore_copy(&control_plane, team, backup, method);
        }
    };
    restore_all();
    wait_until_in_inventory(&teams.each_ref());
    platform.set_targets(&[]);
    platform.wait_for_event_with_reason("CopiesHeld", "4 re-created from a backup or an export");
    platform.annotate_secret(json!({APPROVE: "OPS-1"}));
    teams.iter().for_each(Namespace::wait_until_copy_deleted);

    restore_all();
    for team in &teams {
        team.wait_for_event_with_reason("CopyKept", "the copy was restored from a backup");
        assert!(team.find_secret().is_some());
    }
}

#[test]
fn restored_copy_allows_resync_and_is_deleted_after_key_change() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    for method in ["velero", "create"] {
        restore_copy(&control_plane, team_a, &team_a.find_secret().unwrap(), method);
        wait_until_in_inventory(&[team_a]);
        if method == "create" {
            control_plane
                .api
                .merge_patch(
                    &platform.secret_path(),
                    &json!({"data": {"token": encode_base64("new")}}),
                )
                .assert_ok();
            platform.wait_for_copies(&[team_a, team_b]);
        }
        let uid = get_metadata(&team_a.find_secret().unwrap(), "uid").to_string();
        control_plane.api.delete(&team_b.secret_path()).assert_ok();
        platform.wait_for_copies(&[team_a, team_b]);
        assert_eq!(get_metadata(&team_a.find_secret().unwrap(), "uid"), uid);
    }
    platform.set_targets(&[team_b]);
    team_a.wait_until_copy_deleted();
}
