//! Tests the warnings for deletes and key removals, and the `protect` annotation.

use serde_json::{Value, json};

use crate::support::api::{ApiResponse, get_metadata, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::workloads::POD_SERVICE_ACCOUNT;
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_service_account,
};
use crate::support::process::run_command;
use crate::support::steward::{build_admission_review, get_ca_bundle};
use crate::support::wait::{wait_until, wait_until_eq, wait_until_some};
use crate::support::{APPROVE, MODE, PROTECT, REPLICATE_FROM, REPLICATE_TO, REPLICATE_TO_MATCHING};

fn create_fixture(control_plane: &ControlPlane, mode: &str) -> Namespace {
    let namespace = Namespace::with_labels(control_plane, "guarded", json!({MODE: mode}));
    namespace.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    namespace.create("secrets", &build_login_secret(json!({})));
    namespace
}

fn build_password_containers(optional: bool) -> Value {
    let source =
        json!({"secretKeyRef": {"name": LOGIN_SECRET, "key": "password", "optional": optional}});
    json!([{"name": "other", "image": "example.invalid/app:1", "env": [{"name": "P", "valueFrom": source}]}])
}

fn dry_run_key_removal(namespace: &Namespace, key: &str) -> ApiResponse {
    namespace
        .api
        .merge_patch(&(namespace.secret_path() + "?dryRun=All"), &json!({"data": {key: null}}))
}

fn dry_run_delete(namespace: &Namespace, path: &str) -> ApiResponse {
    namespace.api.delete(&format!("{path}?dryRun=All"))
}

#[track_caller]
fn assert_denied(reply: ApiResponse, action: &str) {
    let message = serde_json::from_str::<Value>(&reply.text).unwrap()["message"].take();
    assert_eq!(reply.code, 403, "{reply:?}");
    assert!(
        message
            .as_str()
            .unwrap()
            .contains(&format!("is protected, so secret-steward denies the request to {action}.")),
        "{message}"
    );
}

#[test]
fn account_delete_warning_names_five_running_pods_and_counts_rest() {
    let namespace = create_fixture(&CURRENT_CLUSTER, "observe");
    assert_eq!(
        dry_run_delete(&namespace, &namespace.service_account_path(POD_SERVICE_ACCOUNT))
            .assert_ok()
            .warnings,
        [""; 0]
    );
    (0..8).for_each(|index| namespace.create_pod(json!({"name": format!("p{index}")}), json!({})));
    namespace.create_pod(json!({"name": "other"}), json!({"serviceAccountName": "default"}));
    CURRENT_CLUSTER
        .api
        .merge_patch(&namespace.path("pods/p0/status"), &json!({"status": {"phase": "Succeeded"}}))
        .assert_ok();
    let output = run_command(CURRENT_CLUSTER.kubectl().args([
        "delete",
        "sa",
        POD_SERVICE_ACCOUNT,
        "-n",
        &namespace.name,
    ]));
    assert!(
        output.stderr.contains(
            r#"used by 7 pods ("p1", "p2", "p3", "p4", "p5" and 2 more). Its tokens become invalid"#
        ),
        "{}",
        output.stderr
    );
}

#[test]
fn delete_or_key_removal_warns_for_every_reference_kind() {
    let items = json!([{"key": "password", "path": "p"}]);
    let env_from = json!([{"name": "main", "image": "example.invalid/app:1", "envFrom": [{"secretRef": {"name": LOGIN_SECRET}}]}]);
    // `is_required` is true if the pod cannot start without the Secret. `uses_all_keys` is true if
    // the pod also consumes the key `username`.
    for (spec, is_required, uses_all_keys) in [
        (json!({"volumes": [{"name": "v", "secret": {"secretName": LOGIN_SECRET}}]}), true, true),
        (
            json!({"volumes": [{"name": "v", "projected": {"sources": [{"secret": {"name": LOGIN_SECRET, "items": items}}]}}]}),
            true,
            false,
        ),
        (json!({"containers": env_from}), true, true),
        (json!({"imagePullSecrets": [{"name": LOGIN_SECRET}]}), false, true),
        (json!({"containers": build_password_containers(false)}), true, false),
        (json!({"initContainers": build_password_containers(false)}), true, false),
        (json!({"ephemeralContainers": build_password_containers(false)}), true, false),
        (json!({"containers": build_password_containers(true)}), false, false),
    ] {
        let namespace = create_fixture(&CURRENT_CLUSTER, "enforce");
        namespace.create_pod(
            json!({"name": "app"}),
            merge_json(&spec, &json!({"ephemeralContainers": null})),
        );
        if spec["ephemeralContainers"].is_array() {
            CURRENT_CLUSTER
                .api
                .merge_patch(
                    &namespace.path("pods/app/ephemeralcontainers"),
                    &json!({"spec": spec}),
                )
                .assert_ok();
        }
        let has_warning = |reply: ApiResponse, expected: &str| {
            reply.assert_ok().warnings.concat().contains(expected)
        };
        assert!(
            has_warning(
                dry_run_key_removal(&namespace, "password"),
                r#"the key "password", used by pod "app""#
            ),
            "{spec}"
        );
        assert_eq!(
            has_warning(dry_run_key_removal(&namespace, "username"), "username"),
            uses_all_keys,
            "{spec}"
        );
        // The AdmissionReview for a collection delete has no `name`.
        let warning =
            CURRENT_CLUSTER.api.delete(&namespace.path("secrets")).assert_ok().warnings.concat();
        assert!(warning.contains(r#"is used by pod "app"."#), "{spec}: {warning}");
        assert_eq!(
            warning.contains("cannot start until the object is restored"),
            is_required,
            "{spec}"
        );
    }
}

#[test]
fn replace_warning_names_removed_keys() {
    let namespace = create_fixture(&CURRENT_CLUSTER, "enforce");
    assert_eq!(dry_run_key_removal(&namespace, "password").assert_ok().warnings, [""; 0]);
    let reply = CURRENT_CLUSTER
        .api
        .put(
            &namespace.secret_path(),
            &merge_json(&build_login_secret(json!({})), &json!({"data": {"password": null}})),
        )
        .assert_ok();
    assert!(
        matches!(&reply.warnings[..], [warning] if warning.contains(r#"this replace removes the key "password""#)),
        "{reply:?}"
    );
}

#[test]
fn warns_about_misleading_replication_annotation() {
    let namespace = Namespace::new_enforced(&LEGACY_CLUSTER, "guarded");
    let mut source = build_login_secret(json!({REPLICATE_TO: "absent-*"}));
    source["metadata"]["name"] = json!("misleading");
    assert!(
        LEGACY_CLUSTER
            .api
            .post(&namespace.path("secrets"), &source)
            .assert_ok()
            .warnings
            .concat()
            .contains(r#"Write "absent-.*""#)
    );
    for (key, value, expected) in [
        (REPLICATE_TO, "dev|qa", r#"Write "(dev|qa)""#),
        (REPLICATE_TO, "", "Remove the annotation"),
        (REPLICATE_TO, "absent,", "Remove the extra comma"),
        (REPLICATE_TO, "(", "is not a valid regular expression"),
        (REPLICATE_TO, "“dev”", "matches no namespace, because no name can have the quote “"),
        (REPLICATE_FROM, "platform/login", "no copy will be pushed"),
        (REPLICATE_TO_MATCHING, "", "matches every namespace"),
    ] {
        let patch = json!({"metadata": {"annotations": {key: value}}});
        let reply = LEGACY_CLUSTER
            .api
            .merge_patch(&namespace.path("secrets/misleading?dryRun=All"), &patch)
            .assert_ok();
        assert!(reply.warnings.concat().contains(expected), "{reply:?}");
    }
}

#[test]
fn protect_denies_delete_and_key_removal_until_removed() {
    let namespace = create_fixture(&CURRENT_CLUSTER, "enforce");
    let annotate = |argument: &str| {
        run_command(CURRENT_CLUSTER.kubectl().args([
            "annotate",
            "secret/db-login",
            "sa/driver",
            argument,
            "-n",
            &namespace.name,
        ]))
    };
    annotate(&format!("{PROTECT}=true"));
    assert_denied(CURRENT_CLUSTER.api.delete(&namespace.secret_path()), "delete it");
    assert_denied(CURRENT_CLUSTER.api.delete(&namespace.path("secrets")), "delete it");
    assert_denied(
        CURRENT_CLUSTER.api.delete(&namespace.service_account_path(POD_SERVICE_ACCOUNT)),
        "delete it",
    );
    let unprotect_and_remove_key =
        json!({"metadata": {"annotations": {PROTECT: null}}, "data": {"username": null}});
    assert_denied(
        CURRENT_CLUSTER.api.merge_patch(&namespace.secret_path(), &unprotect_and_remove_key),
        r#"drop the key "username""#,
    );
    // Other updates are allowed, and a replace does not remove the `protect` annotation.
    CURRENT_CLUSTER
        .api
        .put(
            &namespace.secret_path(),
            &merge_json(
                &build_login_secret(json!({})),
                &json!({"stringData": {"password": "new", "more": "x"}}),
            ),
        )
        .assert_ok();
    assert_denied(dry_run_key_removal(&namespace, "more"), r#"drop the key "more""#);

    for path in [namespace.secret_path(), namespace.service_account_path(POD_SERVICE_ACCOUNT)] {
        let denial: Value = serde_json::from_str(&CURRENT_CLUSTER.api.delete(&path).text).unwrap();
        CURRENT_CLUSTER.run_suggested_command(denial["message"].as_str().unwrap());
    }
    dry_run_key_removal(&namespace, "more").assert_ok();
    CURRENT_CLUSTER.api.delete(&namespace.secret_path()).assert_ok();
    CURRENT_CLUSTER.api.delete(&namespace.service_account_path(POD_SERVICE_ACCOUNT)).assert_ok();
}

#[test]
fn protect_only_warns_in_observe_mode() {
    let namespace = create_fixture(&CURRENT_CLUSTER, "observe");
    namespace.annotate_secret(json!({PROTECT: "true"}));
    let reply = CURRENT_CLUSTER.api.delete(&namespace.secret_path()).assert_ok();
    assert!(
        reply.warnings.concat().contains("in enforce mode would deny the request to delete it")
    );
}

#[test]
fn guards_do_not_block_replicator_or_cleanup() {
    let [platform, protected, used] = ["platform", "protected", "used"]
        .map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    platform.replicate_to(&[&protected, &used]);
    protected.annotate_secret(json!({PROTECT: "true"}));
    used.create_pod(
        json!({"name": "app"}),
        json!({"serviceAccountName": "default", "containers": build_password_containers(false)}),
    );
    CURRENT_CLUSTER
        .api
        .merge_patch(&platform.secret_path(), &json!({"data": {"username": null}}))
        .assert_ok();
    platform.wait_for_copies(&[&protected, &used]);
    assert!(protected.find_secret().unwrap()["data"]["username"].is_null());
    platform.annotate_secret(json!({REPLICATE_TO: protected.name, APPROVE: "OPS-1"}));
    used.wait_until_copy_deleted();
}

#[test]
fn forged_review_reveals_no_pod_name() {
    let namespace = create_fixture(&CURRENT_CLUSTER, "enforce");
    namespace.create_pod(json!({"name": "hidden"}), json!({}));
    let reveals_pod_name = |uid: &str| {
        let request = json!({"operation": "DELETE", "namespace": namespace.name});
        let review = build_admission_review(
            "serviceaccounts",
            &json!({"metadata": {"name": POD_SERVICE_ACCOUNT, "namespace": namespace.name, "uid": uid}}),
            &Value::Null,
        );
        let client = CURRENT_CLUSTER.steward.build_client(&get_ca_bundle(&CURRENT_CLUSTER));
        client
            .post("/validate/enforce", &merge_json(&review, &json!({"request": request})))
            .assert_ok()
            .text
            .contains("hidden")
    };
    assert_eq!(
        ["", "guessed", get_metadata(&namespace.get_service_account(POD_SERVICE_ACCOUNT), "uid")]
            .map(reveals_pod_name),
        [false, false, true]
    );
}

#[test]
fn allows_write_with_warning_when_usage_scan_fails() {
    let control_plane = Sandbox::current();
    let _steward =
        install_and_start(&control_plane, &["--set=stalePods.action=none"], &["--stale-pods=none"]);
    let namespace = create_fixture(&control_plane, "enforce");
    control_plane.revoke_permission("pods");
    wait_until("the warning", || {
        dry_run_delete(&namespace, &namespace.secret_path())
            .assert_ok()
            .warnings
            .concat()
            .contains("was not checked")
    });
}

/// Asserts that `protect` blocks no delete by the token controller, the garbage collector or the
/// namespace controller.
fn assert_controllers_are_allowed(control_plane: &ControlPlane) {
    let mut steward = install_and_start(control_plane, &[], &[]);
    let protect = |path: &str| {
        control_plane
            .api
            .merge_patch(path, &json!({"metadata": {"annotations": {PROTECT: "true"}}}))
            .assert_ok()
    };
    let [webhook_up, webhook_down] = [(); 2].map(|()| {
        let namespace = create_fixture(control_plane, "enforce");
        protect(&namespace.secret_path());
        protect(&namespace.service_account_path(POD_SERVICE_ACCOUNT));
        assert_denied(dry_run_delete(&namespace, &namespace.secret_path()), "delete it");
        namespace
    });

    let token =
        webhook_up.path(&format!("secrets/{}", webhook_up.create_service_account("deleted-owner")));
    let owner = json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": "deleted-owner", "uid": get_metadata(&webhook_up.get_service_account("deleted-owner"), "uid")});
    webhook_up
        .create("secrets", &json!({"metadata": {"name": "owned", "ownerReferences": [owner]}}));
    let dependents = [token, webhook_up.path("secrets/owned")];
    dependents.iter().for_each(|path| drop(protect(path)));
    control_plane.api.delete(&webhook_up.service_account_path("deleted-owner")).assert_ok();
    wait_until("the ServiceAccount's dependents to be deleted", || {
        dependents.iter().all(|path| control_plane.api.find(path).is_none())
    });

    let delete = |namespace: &Namespace| {
        let path = format!("/api/v1/namespaces/{namespace}");
        control_plane.api.delete(&path).assert_ok();
        wait_until_some("the namespace to be deleted", || {
            control_plane.api.find(&path).is_none().then_some(())
        });
    };
    delete(&webhook_up);
    wait_until_eq(
        || steward.get_metric(r#"reviews_total{rule="guard",mode="enforce",outcome="denied"}"#),
        2.0,
    );
    steward.process.kill();
    delete(&webhook_down);
}

#[test]
fn never_denies_built_in_controllers() {
    assert_controllers_are_allowed(&Sandbox::legacy());
}

#[test]
fn never_denies_controllers_with_custom_username() {
    assert_controllers_are_allowed(&ControlPlane::start_with_controllers_as(
        "1.23",
        "distribution-admin",
    ));
}
