//! Tests that the control annotations `ignore` and `protect` persist until kubectl, or the field
//! manager that set them, removes them.

use serde_json::{Value, json};

use crate::support::api::{ApiResponse, get_annotation, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_service_account,
};
use crate::support::process::{find_free_port, run_command, run_with_input};
use crate::support::programs::chart::create_empty_chart;
use crate::support::programs::cli::{assert_contains_in_order, assert_exit_code, run_explain};
use crate::support::steward::{Steward, install_chart_with_port};
use crate::support::wait::wait_until;
use crate::support::{IGNORE, MODE, PROTECT, REPLICATE_TO};

const ROLE_ANNOTATION: &str = "eks.amazonaws.com/role-arn";

fn build_config_map(name: &str, annotations: Value) -> Value {
    let metadata = json!({"name": name, "annotations": annotations});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"own": "v"}})
}

/// Reads the object at `path` and writes it back with only `annotations`, as the sealed-secrets
/// controller does. Retries on a conflict.
fn replace_annotations(
    control_plane: &ControlPlane,
    path: &str,
    annotations: Value,
) -> ApiResponse {
    loop {
        let mut object = control_plane.api.get(path);
        object["metadata"]["annotations"] = annotations.clone();
        let reply = control_plane.api.with_field_manager("operator").put(path, &object);
        if reply.code != 409 {
            return reply.assert_ok();
        }
    }
}

fn get_control_annotations(control_plane: &ControlPlane, path: &str) -> [bool; 2] {
    let stored = control_plane.api.get(path);
    [IGNORE, PROTECT].map(|key| get_annotation(&stored, key) == Some("true"))
}

#[track_caller]
fn assert_denied(reply: ApiResponse, action: &str) {
    let expected = format!("is protected, so secret-steward denies the request to {action}");
    assert!(reply.code == 403 && reply.text.contains(&expected), "{reply:?}");
}

fn assert_control_annotations_persist(control_plane: &ControlPlane) {
    for (resource, object) in [
        ("secrets", build_login_secret(json!({}))),
        ("configmaps", build_config_map(LOGIN_SECRET, json!({}))),
        ("serviceaccounts", build_service_account(LOGIN_SECRET)),
    ] {
        let namespace = Namespace::new_enforced(control_plane, "markers");
        namespace.create(resource, &object);
        let path = namespace.path(&format!("{resource}/{LOGIN_SECRET}"));
        let assignments = [IGNORE, PROTECT].map(|key| format!("{key}=true"));
        run_command(
            control_plane
                .kubectl()
                .args(["-n", &namespace.name, "annotate", resource, LOGIN_SECRET])
                .args(assignments),
        );

        let warnings =
            replace_annotations(control_plane, &path, json!({"own": "1"})).warnings.concat();
        assert_eq!(get_control_annotations(control_plane, &path), [true; 2], "{resource}");
        assert_denied(control_plane.api.delete(&path), "delete it");
        let event = namespace.wait_for_event_with_reason("AnnotationKept", "To remove them");
        // Kubernetes 1.18 does not forward admission warnings to the client.
        if control_plane.api.get("/version")["minor"] != "18" {
            assert_contains_in_order(
                &warnings,
                &["will keep", IGNORE, PROTECT, "To remove them: kubectl"],
            );
        }
        control_plane.run_suggested_command(&event);
        assert_eq!(get_control_annotations(control_plane, &path), [false; 2], "{resource}");
    }
}

#[test]
fn control_annotations_survive_operator_update() {
    assert_control_annotations_persist(&CURRENT_CLUSTER);
    assert_control_annotations_persist(&LEGACY_CLUSTER);
}

#[test]
fn control_annotations_survive_operator_update_on_1_18() {
    let control_plane = Sandbox::oldest();
    let _steward = install_and_start(&control_plane, &[], &[]);
    assert_control_annotations_persist(&control_plane);
}

#[test]
fn control_annotations_survive_with_cleanup_and_carry_over_disabled() {
    let control_plane = Sandbox::current();
    let port = find_free_port();
    let values = ["--set-json=replication.kinds=[]", "--set=serviceAccounts.carryOver=false"];
    install_chart_with_port(&control_plane, port, &values);
    let _steward =
        Steward::start(&control_plane, port, &["--replication-kinds=", "--no-carry-over"]);
    let namespace = Namespace::new_enforced(&control_plane, "markers");
    let annotations = json!({ROLE_ANNOTATION: "arn:1", PROTECT: "true"});
    let fields =
        json!({"metadata": {"annotations": annotations}, "imagePullSecrets": [{"name": "x"}]});
    namespace.create("serviceaccounts", &merge_json(&build_service_account("app"), &fields));
    let path = namespace.service_account_path("app");
    let dry_run = format!("{path}?dryRun=All");
    wait_until("the API server to call both webhooks", || {
        !control_plane.api.put(&dry_run, &build_service_account("app")).warnings.is_empty()
            && control_plane.api.delete(&dry_run).code == 403
    });
    let explained = assert_exit_code(
        0,
        &control_plane,
        &["explain", "sa/app", "-n", &namespace.name, "-o", "json"],
    );
    let explained: Value = serde_json::from_str(&explained).unwrap();
    assert_eq!(explained["serviceAccount"]["replaceLoses"], json!(["imagePullSecrets/x"]));
    let stored = control_plane.api.put(&path, &build_service_account("app")).json();
    assert_eq!(stored["metadata"]["annotations"], annotations);
    assert_eq!(stored["imagePullSecrets"], Value::Null);
    assert_control_annotations_persist(&control_plane);
}

#[test]
fn protected_account_keeps_cloud_identity_on_operator_update() {
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "markers");
    let annotations =
        json!({"metadata": {"annotations": {ROLE_ANNOTATION: "arn:1", PROTECT: "true"}}});
    namespace.create("serviceaccounts", &merge_json(&build_service_account("app"), &annotations));
    let stored =
        replace_annotations(&CURRENT_CLUSTER, &namespace.service_account_path("app"), json!({}))
            .json();
    assert_eq!(stored["metadata"]["annotations"], annotations["metadata"]["annotations"]);
    CURRENT_CLUSTER.run_suggested_command(
        &namespace.wait_for_event_with_reason("CloudIdentityKept", ROLE_ANNOTATION),
    );
    assert_eq!(get_annotation(&namespace.get_service_account("app"), ROLE_ANNOTATION), None);
}

#[test]
fn ignored_source_stays_ignored_and_protected_copy_is_updated() {
    let [platform, kept, dropped] =
        ["platform", "a", "b"].map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    platform.replicate_to(&[&kept, &dropped]);
    wait_until_in_inventory(&[&kept, &dropped]);
    kept.annotate_secret(json!({PROTECT: "true"}));
    platform.annotate_secret(json!({IGNORE: "true"}));
    let warnings = replace_annotations(
        &CURRENT_CLUSTER,
        &platform.secret_path(),
        json!({REPLICATE_TO: kept.name}),
    )
    .warnings;
    assert!(matches!(&warnings[..], [warning] if warning.contains("will keep")), "{warnings:?}");
    platform.wait_for_copies(&[&kept]);
    assert_eq!(get_control_annotations(&CURRENT_CLUSTER, &kept.secret_path()), [false, true]);
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &dropped, &["secret", LOGIN_SECRET]),
        &["source has", IGNORE],
    );
    assert!(
        dropped.find_secret().is_some()
            && kept.list_events_with_reason("AnnotationKept").is_empty()
    );
}

#[test]
fn server_side_apply_removes_own_annotation_after_restore() {
    for control_plane in [&*CURRENT_CLUSTER, &*LEGACY_CLUSTER] {
        let namespace = Namespace::new_enforced(control_plane, "markers");
        let path = namespace.path("configmaps/app");
        let flux = control_plane.api.with_field_manager("kustomize-controller");
        flux.apply(&path, &build_config_map("app", json!({PROTECT: "true"}))).assert_ok();
        let [_, second, third] =
            [(); 3].map(|()| replace_annotations(control_plane, &path, json!({})).json());
        // The update must be a no-op, or an operator that watches the object would reconcile
        // forever.
        assert_eq!(second, third);
        assert_eq!(get_control_annotations(control_plane, &path), [false, true]);
        assert_eq!(
            flux.apply(&path, &build_config_map("app", json!({}))).assert_ok().warnings,
            [""; 0]
        );
        assert_eq!(get_control_annotations(control_plane, &path), [false; 2]);
    }
}

#[test]
fn helm_removes_own_control_annotation_but_replace_does_not() {
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "markers");
    let path = namespace.path("configmaps/app");
    let chart = create_empty_chart();
    let upgrade = |annotations: Value| {
        chart.write("templates/app.yaml", build_config_map("app", annotations).to_string());
        let arguments = ["upgrade", "--install", "app", &chart.path(""), "-n", &namespace.name];
        run_command(CURRENT_CLUSTER.helm().args(arguments));
    };
    upgrade(json!({PROTECT: "true"}));
    let mut replacement =
        build_config_map("app", CURRENT_CLUSTER.api.get(&path)["metadata"]["annotations"].take());
    replacement = merge_json(&replacement, &json!({"metadata": {"annotations": {PROTECT: null}}}));
    let replace = ["replace", "-f-", "-n", &namespace.name];
    let warning =
        run_with_input(CURRENT_CLUSTER.kubectl().args(replace), &replacement.to_string()).stderr;
    assert_contains_in_order(&warning, &["will keep", PROTECT, "To remove it"]);
    upgrade(json!({}));
    assert_eq!(get_control_annotations(&CURRENT_CLUSTER, &path), [false; 2]);
}

#[test]
fn any_client_can_set_protect_to_false_and_observe_mode_restores_nothing() {
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "markers");
    namespace.create("secrets", &build_login_secret(json!({PROTECT: "true"})));
    let path = namespace.secret_path();
    assert_eq!(
        replace_annotations(&CURRENT_CLUSTER, &path, json!({PROTECT: "false"})).warnings,
        [""; 0]
    );
    CURRENT_CLUSTER.api.delete(&path).assert_ok();

    let namespace = Namespace::with_labels(&CURRENT_CLUSTER, "markers", json!({MODE: "observe"}));
    namespace.create("secrets", &build_login_secret(json!({PROTECT: "true"})));
    let warnings = replace_annotations(&CURRENT_CLUSTER, &namespace.secret_path(), json!({}))
        .warnings
        .concat();
    assert_contains_in_order(&warnings, &["in enforce mode would keep", PROTECT]);
    assert_eq!(get_control_annotations(&CURRENT_CLUSTER, &namespace.secret_path()), [false; 2]);
}

#[test]
fn protect_denies_config_map_key_removal_and_overwrite() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new_enforced(&LEGACY_CLUSTER, prefix));
    let name = format!("settings-{team}");
    let path = team.path(&format!("configmaps/{name}"));
    let own = build_config_map(&name, json!({PROTECT: "true"}));
    team.create("configmaps", &merge_json(&own, &json!({"binaryData": {"blob": "dg=="}})));
    for patch in
        [json!({"data": {"own": null}}), json!({"data": {"own": ""}}), json!({"binaryData": null})]
    {
        assert_denied(LEGACY_CLUSTER.api.merge_patch(&path, &patch), "drop the key");
    }
    assert_denied(LEGACY_CLUSTER.api.delete(&team.path("configmaps")), "delete it");
    LEGACY_CLUSTER.api.merge_patch(&path, &json!({"data": {"own": "new"}})).assert_ok();
    let explained = run_explain(&LEGACY_CLUSTER, &team, &["cm", &name]);
    assert_contains_in_order(
        &explained,
        &["Protected yes: a delete, or the removal of a key, is denied"],
    );

    platform.create("configmaps", &build_config_map(&name, json!({REPLICATE_TO: team.name})));
    team.wait_for_event_with_reason("WriteRefused", "let the replicator overwrite the object");
    assert_eq!(LEGACY_CLUSTER.api.get(&path)["data"]["own"], "new");
    LEGACY_CLUSTER.api.delete(&platform.path(&format!("configmaps/{name}"))).assert_ok();
}

#[test]
fn replicator_may_remove_own_key_from_protected_config_map() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    let name = format!("settings-{team}");
    let [source, copy] =
        [&platform, &team].map(|namespace| namespace.path(&format!("configmaps/{name}")));
    platform.create("configmaps", &build_config_map(&name, json!({REPLICATE_TO: team.name})));
    wait_until("the copy to be created", || CURRENT_CLUSTER.api.find(&copy).is_some());
    CURRENT_CLUSTER
        .api
        .merge_patch(&copy, &json!({"metadata": {"annotations": {PROTECT: "true"}}}))
        .assert_ok();
    CURRENT_CLUSTER
        .api
        .merge_patch(&source, &json!({"data": {"own": null, "new": "v"}}))
        .assert_ok();
    wait_until("the copy to be updated", || {
        CURRENT_CLUSTER.api.get(&copy)["data"] == json!({"new": "v"})
    });
}

#[test]
fn protect_on_role_binding_denies_nothing_and_explain_reports_it() {
    let team = Namespace::new_enforced(&CURRENT_CLUSTER, "team");
    let metadata = json!({"name": "viewers", "annotations": {PROTECT: "true"}});
    let role = json!({"kind": "ClusterRole", "name": "view"});
    team.create("rolebindings", &json!({"metadata": metadata, "roleRef": role}));
    let explained = run_explain(&CURRENT_CLUSTER, &team, &["rolebinding/viewers"]);
    assert_contains_in_order(
        &explained,
        &["Protected no: ", "it applies only to the cleanup controller and prune"],
    );
    CURRENT_CLUSTER.api.delete(&team.path("rolebindings/viewers")).assert_ok();
}
