//! Races between the cleanup controller, the replicator and clients.

use std::sync::Mutex;

use serde_json::json;

use crate::support::api::{get_annotation, get_metadata};
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::doubles::mock_webhook::MockWebhook;
use crate::support::fixtures::TwoCopiesFixture;
use crate::support::namespace::{Namespace, build_login_secret, join_names};
use crate::support::steward::Steward;
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{MODE, REPLICATE_TO, REPLICATE_TO_MATCHING, RESYNC};

#[test]
fn deletes_copy_that_arrives_after_cleanup() {
    let control_plane = Sandbox::current();
    let late = Namespace::new(&control_plane, "late");
    let TwoCopiesFixture { platform, team_a, team_b, replicator, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    replicator.while_paused(|| {
        platform.set_targets(&[team_a, team_b, &late]);
        platform.set_targets(&[team_b]);
        team_a.wait_until_copy_deleted();
    });
    platform.wait_for_event(&late.name);
    wait_until("both copies to be deleted", || {
        late.find_secret().is_none() && team_a.find_secret().is_none()
    });
    assert!(team_b.find_secret().is_some());
}

#[test]
fn resumes_cleanup_after_kill_during_grace_period() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, steward, .. } =
        &mut TwoCopiesFixture::new(&control_plane, "1h");
    platform.set_targets(&[team_b]);
    steward.process.kill();
    assert!(team_a.find_secret().is_some());
    let _restarted = Steward::start(&control_plane, steward.port, &[]);
    team_a.wait_until_copy_deleted();
    assert!(team_b.find_secret().is_some());
}

#[test]
fn revert_or_leaving_enforce_within_grace_period_deletes_nothing() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, steward, .. } =
        &TwoCopiesFixture::new(&control_plane, "5s");
    let unenforced = Namespace::new_enforced(&control_plane, "left");
    let team_c = Namespace::new(&control_plane, "d");
    unenforced.replicate_to(&[&team_c]);
    let uid = get_metadata(&team_a.find_secret().unwrap(), "uid").to_string();

    unenforced.set_targets(&[]);
    platform.set_targets(&[]);
    wait_until_eq(|| steward.get_metric("cleanup_backlog"), 3.0);
    unenforced.set_labels(json!({MODE: "observe"})).assert_ok();
    platform.set_targets(&[team_a]);
    platform.wait_for_event("Deleted 1 copy");
    assert!(team_b.find_secret().is_none() && team_c.find_secret().is_some());
    assert_eq!(get_metadata(&team_a.find_secret().unwrap(), "uid"), uid);
    assert_eq!(get_annotation(&platform.find_secret().unwrap(), RESYNC), None);
}

#[test]
fn revert_during_delete_resyncs_copy() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, replicator, steward } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    let revert =
        json!({"metadata": {"annotations": {REPLICATE_TO: join_names(&[team_a, team_b])}}});
    let pending_revert = Mutex::new(Some((control_plane.api.clone(), platform.secret_path())));
    let _hook = MockWebhook::start(&control_plane, team_a, "DELETE", move |_| {
        pending_revert
            .lock()
            .unwrap()
            .take()
            .map(|(api, path)| api.merge_patch(&path, &revert).assert_ok());
        json!({})
    });
    replicator.while_paused(|| {
        platform.set_targets(&[team_b]);
        team_a.wait_until_copy_deleted();
        wait_until("a resync", || {
            get_annotation(&platform.find_secret().unwrap(), RESYNC).is_some()
        });
    });
    wait_until("the copy to be restored", || team_a.find_secret().is_some());
    wait_until("resyncs_total to increase", || steward.find_metric("resyncs_total") >= Some(1.0));
}

#[test]
fn deletes_copy_when_source_is_deleted_right_after_narrowing() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, steward, .. } =
        &TwoCopiesFixture::new(&control_plane, "3s");
    platform.set_targets(&[team_b]);
    control_plane.api.delete(&platform.secret_path()).assert_ok();
    // The replicator deletes only the copy in `team_b`, which the source targeted last.
    team_b.wait_until_copy_deleted();
    team_a.wait_until_copy_deleted();
    steward.wait_for_log(&format!("namespace=\"{team_a}\""));
}

#[test]
fn deletes_copy_after_relabel_while_replicator_is_down() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, replicator, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    for target in [team_a, team_b] {
        target.set_labels(json!({&platform.name: "yes"})).assert_ok();
    }
    platform.annotate_secret(json!({REPLICATE_TO: null, REPLICATE_TO_MATCHING: platform.name}));
    platform.wait_for_copies(&[team_a, team_b]);
    replicator.while_paused(|| {
        team_a.set_labels(json!({&platform.name: null})).assert_ok();
        team_a.wait_until_copy_deleted();
        assert!(team_b.find_secret().is_some());
    });
}

#[test]
fn reports_missing_copy_after_revert_when_resync_is_disabled() {
    let control_plane = Sandbox::current();
    let _steward =
        install_and_start(&control_plane, &["--set=replication.resync=false"], &["--no-resync"]);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let team = Namespace::new(&control_plane, "team");
    team.create_copy(
        &platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: team.name}))),
    );
    platform.set_targets(&[]);
    team.wait_until_copy_deleted();
    platform.set_targets(&[&team]);
    platform.wait_for_event_with_reason("CopyMissing", "at its next resync");
    assert_eq!(get_annotation(&platform.find_secret().unwrap(), RESYNC), None);
}
