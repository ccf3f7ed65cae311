//! The controller reconciles state, so it also handles changes that the webhook did not review.

use jiff::Timestamp;
use serde_json::json;

use crate::support::api::get_metadata;
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::doubles::replicator::Replicator;
use crate::support::fixtures::TwoCopiesFixture;
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{Namespace, build_login_secret, join_names};
use crate::support::process::run_with_input;
use crate::support::programs::cli::{assert_contains_in_order, list_audit_findings, run_explain};
use crate::support::steward::wait_until_webhooks_active;
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{MODE, REPLICATE_TO};

#[test]
fn missed_edit_deletes_unused_copy_and_holds_copy_in_use() {
    let control_plane = Sandbox::current();
    let mut fixture = TwoCopiesFixture::new(&control_plane, "1s");
    let other = Namespace::new(&control_plane, "other");
    fixture.team_b.create_consumer("Pod");
    fixture.while_server_stopped(&control_plane, |fixture| {
        drop(fixture.platform.set_targets(&[&other]))
    });
    fixture.team_a.wait_until_copy_deleted();
    let event = fixture.platform.wait_for_event_with_reason("CopiesHeld", ": 1 in use.");
    assert!(fixture.team_b.find_secret().is_some());
    wait_until_webhooks_active(&control_plane);
    control_plane.run_suggested_command(&event);
    fixture.team_b.wait_until_copy_deleted();
}

#[test]
fn deletes_unused_copy_of_source_deleted_during_downtime() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, mut steward, mut replicator } =
        TwoCopiesFixture::new(&control_plane, "1s");
    team_b.create_consumer("Pod");
    replicator.stop();
    steward.process.kill();
    control_plane.api.delete(&platform.secret_path()).assert_ok();
    let _restarted = install_and_start(&control_plane, &[], &[]);
    team_a.wait_until_copy_deleted();
    team_b.wait_for_event_with_reason("CopyHeld", "its source was deleted");
    assert_contains_in_order(
        &run_explain(&control_plane, &team_b, &["secret/db-login"]),
        &["held: ", "to delete the object: kubectl"],
    );
}

#[test]
fn deletes_copy_with_unobserved_source_version() {
    let control_plane = Sandbox::current();
    let mut fixture = TwoCopiesFixture::new(&control_plane, "1s");
    let rotate_password = |platform: &Namespace, password: &str| {
        platform.set_password(password);
    };
    fixture.while_server_stopped(
        &control_plane,
        |TwoCopiesFixture { platform, team_a, team_b, .. }| {
            rotate_password(platform, "second");
            platform.wait_for_copies(&[team_a, team_b]);
        },
    );
    let TwoCopiesFixture { platform, team_a, team_b, mut steward, mut replicator } = fixture;
    replicator.stop();
    steward.process.kill();
    rotate_password(&platform, "third");
    let _restarted = install_and_start(&control_plane, &[], &[]);
    assert_contains_in_order(
        &platform.set_targets(&[&team_b]).warnings.concat(),
        &["will delete 1 copy"],
    );
    team_a.wait_until_copy_deleted();
}

#[test]
fn deletes_copy_when_source_is_recreated_with_fewer_targets() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, steward: _steward, mut replicator } =
        TwoCopiesFixture::new(&control_plane, "1s");
    replicator.stop();
    let narrowed = build_login_secret(json!({REPLICATE_TO: team_b.name})).to_string();
    run_with_input(
        control_plane.kubectl().args(["replace", "--force", "-f-", "-n", &platform.name]),
        &narrowed,
    );
    team_a.wait_until_copy_deleted();
    assert!(team_b.find_secret().is_some());
}

#[test]
fn enrolling_keeps_existing_orphans() {
    let control_plane = Sandbox::current();
    let steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let platform = Namespace::with_labels(&control_plane, "platform", json!({MODE: "observe"}));
    let [old, dropped, kept] =
        ["old", "dropped", "kept"].map(|prefix| Namespace::new(&control_plane, prefix));
    platform.replicate_to(&[&old, &dropped, &kept]);
    platform.annotate_secret(json!({REPLICATE_TO: join_names(&[&dropped, &kept])}));
    platform.wait_for_copies(&[&dropped, &kept]);
    platform.set_labels(json!({MODE: "enforce"})).assert_ok();
    wait_until_in_inventory(&[&dropped, &kept]);
    platform.set_targets(&[&kept]);
    dropped.wait_until_copy_deleted();
    wait_until_eq(|| steward.get_metric("cleanup_backlog"), 0.0);
    assert_contains_in_order(
        &run_explain(&control_plane, &old, &["secret/db-login"]),
        &["kept: ", "prune can delete the copy"],
    );
    assert_eq!(list_audit_findings(&control_plane, &["-n", &old.name])[0]["prunable"], true);
}

#[test]
fn keeps_copy_restored_after_source_deletion() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    let late = Namespace::new(&control_plane, "late");
    let mut backup = team_a.find_secret().unwrap();
    let source = platform.set_targets(&[team_a, team_b, &late]).json();
    wait_until_in_inventory(&[&late]);
    control_plane.api.delete(&platform.secret_path()).assert_ok();
    [team_a, team_b, &late].into_iter().for_each(Namespace::wait_until_copy_deleted);

    // Velero creates the object, and then patches the old managedFields back.
    let mut managed_fields = backup["metadata"]["managedFields"].take();
    managed_fields[0]["time"] = json!("2026-01-01T00:00:00Z");
    let annotations = backup["metadata"]["annotations"].take();
    let restored = control_plane
        .api
        .with_field_manager("velero")
        .post(&team_a.path("secrets"), &build_login_secret(annotations))
        .json();
    control_plane
        .api
        .merge_patch(&team_a.secret_path(), &json!({"metadata": {"managedFields": managed_fields}}))
        .assert_ok();
    // The controller deletes a late push, which proves that it has evaluated both copies.
    let enrolled_at: Timestamp = get_metadata(&source, "creationTimestamp").parse().unwrap();
    wait_until("the second after the source's creationTimestamp", || {
        Timestamp::now().as_second() > enrolled_at.as_second()
    });
    late.create_copy(&source);
    late.wait_until_copy_deleted();
    assert_eq!(get_metadata(&team_a.find_secret().unwrap(), "uid"), get_metadata(&restored, "uid"));
    assert_contains_in_order(
        &run_explain(&control_plane, team_a, &["secret/db-login"]),
        &["the copy was restored from a backup"],
    );
}
