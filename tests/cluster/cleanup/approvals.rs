//! Which change a value of the `approve` annotation approves, and compatibility with the target
//! histories of earlier releases.

use serde_json::{Value, json};

use crate::support::api::{get_annotation, get_metadata};
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox, install_and_start};
use crate::support::doubles::replicator::Replicator;
use crate::support::fixtures::UsageFixture;
use crate::support::inventory::INVENTORIES_PATH;
use crate::support::namespace::{Namespace, build_login_secret};
use crate::support::programs::cli::{assert_contains_in_order, parse_approval_id};
use crate::support::steward::{Steward, wait_until_webhooks_active};
use crate::support::wait::wait_until_eq;
use crate::support::{APPROVE, PRIOR_TARGETS, REPLICATE_TO};

#[test]
fn new_value_approves_once_and_rollback_approves_nothing() {
    let fixture = UsageFixture::new(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, .. } = &fixture;
    platform.annotate_secret(json!({REPLICATE_TO: ""}));
    fixture.assert_used_copy_held();
    let approval_warnings = platform.annotate_secret(json!({APPROVE: "OPS-1"})).warnings.concat();
    assert_contains_in_order(
        &approval_warnings,
        &["will delete 1 copy", "as approved; 1 is in use"],
    );
    used.wait_until_copy_deleted();

    fixture.restore_targets();
    platform.annotate_secret(json!({REPLICATE_TO: "", APPROVE: "2027-01-15"}));
    used.wait_until_copy_deleted();

    fixture.restore_targets();
    let rollback_warnings =
        platform.annotate_secret(json!({REPLICATE_TO: null, APPROVE: "OPS-1"})).warnings.concat();
    assert_contains_in_order(&rollback_warnings, &["approves nothing", "will hold 1 copy"]);
    fixture.assert_used_copy_held();
}

#[test]
fn value_set_at_creation_approves_nothing() {
    let [used, unused] = ["used", "unused"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let fixture = UsageFixture {
        platform: Namespace::new_enforced(&CURRENT_CLUSTER, "platform"),
        used,
        unused,
    };
    fixture.platform.create("secrets", &build_login_secret(json!({APPROVE: "OPS-1"})));
    fixture.used.create_consumer("Pod");
    fixture.restore_targets();
    fixture.platform.annotate_secret(json!({REPLICATE_TO: "", APPROVE: null}));
    fixture.assert_used_copy_held();
    let repeat_warnings =
        fixture.platform.annotate_secret(json!({APPROVE: "OPS-1"})).warnings.concat();
    assert_contains_in_order(&repeat_warnings, &["approves nothing"]);
}

#[test]
fn approval_id_can_accompany_its_edit_and_covers_no_later_edit() {
    let fixture = UsageFixture::new(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, .. } = &fixture;
    let dry_run = CURRENT_CLUSTER
        .api
        .put(
            &(platform.secret_path() + "?dryRun=All"),
            &build_login_secret(json!({REPLICATE_TO: ""})),
        )
        .assert_ok();
    let warning = dry_run.warnings.concat();
    let committed =
        build_login_secret(json!({REPLICATE_TO: "", APPROVE: parse_approval_id(&warning)}));
    CURRENT_CLUSTER.api.put(&platform.secret_path(), &committed).assert_ok();
    used.wait_until_copy_deleted();

    fixture.restore_targets();
    CURRENT_CLUSTER.api.put(&platform.secret_path(), &committed).assert_ok();
    assert_ne!(parse_approval_id(&fixture.assert_used_copy_held()), parse_approval_id(&warning));
}

#[test]
fn value_written_during_downtime_approves_nothing_and_repeat_warns() {
    let control_plane = Sandbox::current();
    let mut steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let fixture = UsageFixture::new(&control_plane);
    fixture.platform.annotate_secret(json!({REPLICATE_TO: ""}));
    let event = fixture.assert_used_copy_held();
    steward.process.kill();
    control_plane.run_suggested_command(&event);
    let steward = Steward::start(&control_plane, steward.port, &[]);
    wait_until_webhooks_active(&control_plane);
    wait_until_eq(|| steward.get_metric("copies_held"), 1.0);
    let repeat_warnings = fixture
        .platform
        .annotate_secret(json!({APPROVE: parse_approval_id(&event)}))
        .warnings
        .concat();
    assert_contains_in_order(&repeat_warnings, &["was written while the webhook was not called"]);
    fixture.platform.annotate_secret(json!({APPROVE: "today"}));
    fixture.used.wait_until_copy_deleted();
}

/// Removes the source's targets, and writes the target history as the earlier releases without an
/// inventory wrote it.
fn write_legacy_target_history(fixture: &UsageFixture, edit: Option<Value>) {
    let source = fixture.platform.find_secret().unwrap();
    let version = json!({
        "resourceVersion": get_metadata(&source, "resourceVersion"),
        "replacedAt": jiff::Timestamp::now(),
    });
    let mut revision =
        json!({"replicateTo": get_annotation(&source, REPLICATE_TO), "versions": [version]});
    revision.as_object_mut().unwrap().extend(edit.map(|edit| ("edit".into(), edit)));
    let history = json!({"format": 1, "uid": get_metadata(&source, "uid"), "sets": [revision]});
    fixture.platform.annotate_secret(json!({REPLICATE_TO: "", PRIOR_TARGETS: history.to_string()}));
}

#[test]
fn preserves_holds_and_approvals_of_earlier_releases() {
    let control_plane = Sandbox::current();
    let mut steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let [from_release_0_1, held, approval_warnings] =
        [(); 3].map(|()| UsageFixture::new(&control_plane));
    steward.process.kill();
    control_plane.api.delete(INVENTORIES_PATH).assert_ok();
    write_legacy_target_history(&from_release_0_1, None);
    write_legacy_target_history(&held, Some(json!({"doubt": "a typo"})));
    write_legacy_target_history(
        &approval_warnings,
        Some(json!({"doubt": "a typo", "approvedAt": "2026-12-01T08:00:00Z"})),
    );
    let _upgraded = Steward::start(&control_plane, steward.port, &["--hold-in-use=never"]);
    from_release_0_1.used.wait_until_copy_deleted();
    approval_warnings.used.wait_until_copy_deleted();
    held.assert_used_copy_held();
}
