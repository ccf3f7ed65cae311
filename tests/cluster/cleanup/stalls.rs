//! A failure that blocks a deletion or a resync is reported, and is retried with exponential
//! backoff.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::REPLICATE_TO;
use crate::support::api::{get_metadata, merge_json};
use crate::support::cluster::{LEGACY_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::{ControlPlane, STEWARD_USER};
use crate::support::doubles::replicator::Replicator;
use crate::support::fixtures::TwoCopiesFixture;
use crate::support::inventory::{
    STEWARD_CONFIG_MAPS_PATH, find_inventory, wait_until_in_inventory,
};
use crate::support::namespace::{Namespace, build_login_secret};
use crate::support::process::{find_free_port, run_with_input};
use crate::support::programs::cli::{assert_contains_in_order, assert_exit_code};
use crate::support::programs::tools::get_current_version;
use crate::support::steward::Steward;
use crate::support::wait::{wait_until, wait_until_eq};

/// Counts secret-steward's writes to `resource` after `since`, excluding dry runs.
fn count_writes(control_plane: &ControlPlane, since: Timestamp, resource: &str) -> u64 {
    let is_write = |request: &&Value| {
        ["create", "update", "patch", "delete"].contains(&request["verb"].as_str().unwrap())
            && request["objectRef"]["resource"] == resource
            && !request["requestURI"].as_str().unwrap().contains("dryRun")
    };
    control_plane.list_steward_requests_since(since).iter().filter(is_write).count() as u64
}

/// Returns how many attempts a backoff of 5 s, 15 s and 45 s allows after `started_at`.
fn get_max_attempts(started_at: Instant) -> u64 {
    [0, 5, 20, 65]
        .into_iter()
        .filter(|offset| Duration::from_secs(*offset) <= started_at.elapsed())
        .count() as u64
}

/// Creates an admission policy that denies secret-steward `operation` on the Secrets in
/// `namespace`. Returns the path of the policy's binding.
fn create_deny_policy(
    control_plane: &ControlPlane,
    operation: &str,
    namespace: &Namespace,
) -> String {
    let api_prefix = "/apis/admissionregistration.k8s.io/v1";
    let metadata = json!({"name": namespace.name});
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": [operation]});
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace.name}});
    let expression = format!("request.userInfo.username != '{STEWARD_USER}'");
    let spec = json!({
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": selector},
        "validations": [{"expression": expression, "message": "frozen"}],
    });
    control_plane
        .api
        .post(
            &format!("{api_prefix}/validatingadmissionpolicies"),
            &json!({"metadata": metadata, "spec": spec}),
        )
        .assert_ok();
    let spec = json!({"policyName": namespace.name, "validationActions": ["Deny"]});
    let bindings = format!("{api_prefix}/validatingadmissionpolicybindings");
    control_plane.api.post(&bindings, &json!({"metadata": metadata, "spec": spec})).assert_ok();
    let steward_api = control_plane.api.with_token(&control_plane.create_steward_token());
    let dry_run_path = namespace.secret_path() + "?dryRun=All";
    wait_until("the policy to apply", || {
        let reply = if operation == "DELETE" {
            steward_api.delete(&dry_run_path)
        } else {
            steward_api.merge_patch(&dry_run_path, &json!({}))
        };
        reply.text.contains("frozen")
    });
    format!("{bindings}/{namespace}")
}

#[test]
fn deletes_copy_dropped_by_two_sources_in_one_apply() {
    let source_namespaces =
        ["one", "two"].map(|prefix| Namespace::new_enforced(&LEGACY_CLUSTER, prefix));
    let team = Namespace::new(&LEGACY_CLUSTER, "team");
    for platform in &source_namespaces {
        platform.replicate_to(&[&team]);
        wait_until_in_inventory(&[&team]);
    }
    let manifests = source_namespaces.each_ref().map(|platform| {
        let mut source = build_login_secret(json!({REPLICATE_TO: ""}));
        source["metadata"]["namespace"] = json!(platform.name);
        source.to_string()
    });
    run_with_input(LEGACY_CLUSTER.kubectl().args(["apply", "-f-"]), &manifests.concat());
    team.wait_until_copy_deleted();
}

#[test]
fn reports_exhausted_config_map_quota_until_it_is_raised() {
    let control_plane = Sandbox::current();
    let steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let release_namespace =
        Namespace { api: control_plane.api.clone(), name: "secret-steward".into() };
    let quota = release_namespace.exhaust_quota("configmaps");
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let team = Namespace::new(&control_plane, "team");
    platform.replicate_to(&[&team]);
    platform.set_targets(&[]);

    let event = platform.wait_for_event_with_reason("CleanupStalled", "exceeded quota");
    assert!(!event.contains("secret-steward-inventory"), "{event}");
    wait_until_eq(|| steward.get_metric("cleanup_overdue"), 1.0);
    assert_contains_in_order(
        &assert_exit_code(1, &control_plane, &["status"]),
        &["failing for", &platform.name, "exceeded quota"],
    );
    assert!(team.find_secret().is_some());
    control_plane.api.delete(&quota).assert_ok();
    team.wait_until_copy_deleted();
    assert!(!assert_exit_code(0, &control_plane, &["status"]).contains("failing for"));
}

#[test]
fn rewrites_corrupt_inventory_and_reports_newer_format() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    let inventory =
        find_inventory(&control_plane.api, get_metadata(&team_a.find_secret().unwrap(), "uid"))
            .unwrap();
    let path = format!("{STEWARD_CONFIG_MAPS_PATH}/{}", get_metadata(&inventory, "name"));
    control_plane.api.merge_patch(&path, &json!({"data": {"inventory": "{damaged"}})).assert_ok();
    platform.set_targets(&[team_b]);
    team_a.wait_until_copy_deleted();

    platform.wait_for_copies(&[team_b]);
    let newer_format = json!({"inventory": r#"{"format":2}"#});
    control_plane.api.merge_patch(&path, &json!({"data": newer_format})).assert_ok();
    platform.set_targets(&[]);
    platform.wait_for_event_with_reason(
        "CleanupStalled",
        "a later release may have written the inventory",
    );
    assert_eq!(
        (control_plane.api.get(&path)["data"].take(), team_b.find_secret().is_some()),
        (newer_format, true)
    );
}

#[test]
fn missing_canary_config_map_stalls_cleanup_of_new_source() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let path = format!("{STEWARD_CONFIG_MAPS_PATH}/secret-steward-canary");
    let canary = merge_json(
        &control_plane.api.get(&path),
        &json!({"metadata": {"resourceVersion": null, "uid": null}}),
    );
    control_plane.api.delete(&path).assert_ok();
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let team = Namespace::new(&control_plane, "team");
    platform.replicate_to(&[&team]);
    platform.set_targets(&[]);
    platform.wait_for_event_with_reason("CleanupStalled", "secret-steward-canary is missing");
    assert!(
        team.find_secret().is_some()
            && platform.list_events_with_reason("InventoryFull").is_empty()
    );
    control_plane.api.post(STEWARD_CONFIG_MAPS_PATH, &canary).assert_ok();
    team.wait_until_copy_deleted();
}

#[test]
fn reports_finalizer_that_blocks_deletion() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, steward, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    let set_finalizers = |finalizers| {
        control_plane
            .api
            .merge_patch(&team_a.secret_path(), &json!({"metadata": {"finalizers": finalizers}}))
            .assert_ok()
    };
    set_finalizers(json!(["example.com/keep"]));
    platform.set_targets(&[team_b]);
    platform.wait_for_event_with_reason(
        "CleanupStalled",
        &format!(r#"a finalizer blocks the deletion of the copy in "{team_a}""#),
    );
    assert_contains_in_order(
        &assert_exit_code(1, &control_plane, &["status"]),
        &["failing for", "a finalizer"],
    );
    wait_until_eq(|| steward.get_metric("cleanup_overdue"), 1.0);
    set_finalizers(Value::Null);
    wait_until_eq(|| steward.get_metric("cleanup_backlog"), 0.0);
}

#[test]
fn reports_admission_policy_that_denies_resync_or_delete() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, steward, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    let bindings = [
        create_deny_policy(&control_plane, "UPDATE", platform),
        create_deny_policy(&control_plane, "DELETE", team_b),
    ];
    let (since, started_at) = (Timestamp::now(), Instant::now());
    control_plane.api.delete(&team_a.secret_path()).assert_ok();
    assert_contains_in_order(
        &platform.wait_for_event_with_reason("CleanupStalled", "Cannot request a resync"),
        &[&format!("Policy '{platform}'")],
    );
    assert!(count_writes(&control_plane, since, "secrets") <= get_max_attempts(started_at));
    assert_eq!(steward.get_metric("copies_missing"), 1.0);
    assert_contains_in_order(
        &assert_exit_code(1, &control_plane, &["status"]),
        &["failing for", "denied request"],
    );

    platform.set_targets(&[team_a]);
    assert_contains_in_order(
        &platform.wait_for_event_with_reason("CleanupStalled", "Cannot delete the copies"),
        &[&format!("Policy '{team_b}'")],
    );
    assert_eq!(steward.get_metric("cleanup_overdue"), 1.0);
    bindings.iter().for_each(|binding| drop(control_plane.api.delete(binding).assert_ok()));
    team_b.wait_until_copy_deleted();
}

#[test]
fn backs_off_when_replicas_revert_each_others_inventory() {
    // `--default-mode=enforce` enrolls every namespace, so the test needs an unused control plane.
    let control_plane = ControlPlane::start(get_current_version());
    let _old_replica = install_and_start(&control_plane, &[], &[]);
    let _new_replica =
        Steward::start(&control_plane, find_free_port(), &["--default-mode=enforce"]);
    let _replicator = Replicator::start(&control_plane);
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&control_plane, prefix));
    let (since, started_at) = (Timestamp::now(), Instant::now());
    platform.replicate_to(&[&team]);
    platform.wait_for_event_with_reason(
        "CleanupStalled",
        "Another replica may have different settings",
    );
    assert!(count_writes(&control_plane, since, "configmaps") <= 2 * get_max_attempts(started_at));
}
