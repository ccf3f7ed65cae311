//! Tests the carry-over of the annotations that bind a ServiceAccount to a cloud IAM role.

use serde_json::{Value, json};

use crate::support::api::{get_annotation, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::namespace::{Namespace, build_service_account};
use crate::support::process::{run_command, run_with_input};
use crate::support::programs::chart::create_empty_chart;
use crate::support::programs::cli::assert_contains_in_order;
use crate::support::service_accounts::WriteMethod;
use crate::support::{MODE, PROTECT};

const IDENTITY_ANNOTATIONS: [&str; 6] = [
    "eks.amazonaws.com/role-arn",
    "eks.amazonaws.com/sts-regional-endpoints",
    "iam.gke.io/gcp-service-account",
    "azure.workload.identity/client-id",
    "pod-identity.alibabacloud.com/role-name",
    "tke.cloud.tencent.com/role-arn",
];

fn create_annotated_account(
    control_plane: &ControlPlane,
    mode: &str,
    annotations: Value,
) -> Namespace {
    let namespace = Namespace::with_labels(control_plane, "cloud", json!({MODE: mode}));
    namespace.create(
        "serviceaccounts",
        &merge_json(
            &build_service_account("app"),
            &json!({"metadata": {"annotations": annotations}}),
        ),
    );
    namespace
}

/// Patches the ServiceAccount `app` as OLM does, with the diff between the live object and a
/// manifest. Returns the admission warnings.
fn patch_with_diff(control_plane: &ControlPlane, namespace: &Namespace) -> String {
    let diff = json!({"metadata": {"uid": null, "annotations": null}});
    control_plane
        .api
        .merge_patch(&namespace.service_account_path("app"), &diff)
        .assert_ok()
        .warnings
        .concat()
}

fn replace_account(control_plane: &ControlPlane, namespace: &Namespace) -> String {
    WriteMethod::Replace.write(control_plane, namespace, json!({}))
}

#[test]
fn replace_or_diff_patch_keeps_identity_and_suggests_removal_command() {
    for (key, write) in
        IDENTITY_ANNOTATIONS.into_iter().zip([replace_account, patch_with_diff].into_iter().cycle())
    {
        let namespace = create_annotated_account(&CURRENT_CLUSTER, "enforce", json!({key: "role"}));
        let warning = write(&CURRENT_CLUSTER, &namespace);
        assert_eq!(
            get_annotation(&namespace.get_service_account("app"), key),
            Some("role"),
            "{warning}"
        );
        assert_contains_in_order(&warning, &["will keep", key, "To remove one"]);
        CURRENT_CLUSTER
            .run_suggested_command(&namespace.wait_for_event_with_reason("CloudIdentityKept", key));
        assert_eq!(get_annotation(&namespace.get_service_account("app"), key), None);
        namespace.wait_for_event_with_reason("CloudIdentityLost", &format!("{key}=role"));

        let namespace = create_annotated_account(&CURRENT_CLUSTER, "observe", json!({key: "role"}));
        assert_contains_in_order(
            &write(&CURRENT_CLUSTER, &namespace),
            &[&format!("Removed: {key}=role")],
        );
        assert_eq!(get_annotation(&namespace.get_service_account("app"), key), None);
    }
}

#[test]
fn kubectl_replace_removes_applied_identity_unless_protected() {
    let [role, ..] = IDENTITY_ANNOTATIONS;
    for (protect, expected_role) in [("false", None), ("true", Some("arn:1"))] {
        let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "cloud");
        let run_kubectl = |verb: &str, annotations: Value| {
            let manifest = merge_json(
                &build_service_account("app"),
                &json!({"metadata": {"annotations": annotations}}),
            );
            let arguments = [verb, "-f-", "-n", &namespace.name];
            run_with_input(CURRENT_CLUSTER.kubectl().args(arguments), &manifest.to_string()).stderr
        };
        run_kubectl("apply", json!({role: "arn:1", PROTECT: protect}));
        let warning = run_kubectl("replace", json!({}));
        assert_eq!(
            get_annotation(&namespace.get_service_account("app"), role),
            expected_role,
            "{warning}"
        );
        assert_eq!(
            warning.contains(&format!("Removed: {role}=arn:1")),
            expected_role.is_none(),
            "{warning}"
        );
    }
}

#[test]
fn helm_force_replace_removes_chart_identity_and_keeps_manual_identity() {
    let [role, _, google, ..] = IDENTITY_ANNOTATIONS;
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "cloud");
    let chart = create_empty_chart();
    let upgrade = |annotations: Value| {
        let manifest = merge_json(
            &build_service_account("app"),
            &json!({"metadata": {"annotations": annotations}}),
        );
        chart.write("templates/account.yaml", manifest.to_string());
        let arguments = ["upgrade", "--install", "app", &chart.path("")];
        let replace = ["--force-replace", "--server-side=false"];
        run_command(
            CURRENT_CLUSTER.helm().args(arguments).args(replace).args(["-n", &namespace.name]),
        );
    };
    upgrade(json!({role: "arn:1"}));
    let annotate = ["annotate", "sa/app", &format!("{google}=g"), "-n", &namespace.name];
    run_command(CURRENT_CLUSTER.kubectl().args(annotate));
    upgrade(json!({}));
    let stored = namespace.get_service_account("app");
    assert_eq!([role, google].map(|key| get_annotation(&stored, key)), [None, Some("g")]);
}

#[test]
fn keep_annotations_flag_keeps_keys_until_explicit_removal() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(
        &control_plane,
        &[],
        &["--keep-annotations=eks.amazonaws.com/*, example.com/team"],
    );
    let [role, regional_endpoints, google, ..] = IDENTITY_ANNOTATIONS;
    let kept = json!({role: "r", regional_endpoints: "true", google: "g", "example.com/team": "t"});
    for write in [replace_account, patch_with_diff] {
        let namespace = create_annotated_account(
            &control_plane,
            "enforce",
            merge_json(&kept, &json!({"example.com/other": "o"})),
        );
        write(&control_plane, &namespace);
        assert_eq!(namespace.get_service_account("app")["metadata"]["annotations"], kept);
        let warnings = WriteMethod::MergePatch.write(
            &control_plane,
            &namespace,
            json!({"metadata": {"annotations": null}}),
        );
        assert_contains_in_order(&warnings, &["removes the ServiceAccount's cloud identity"]);
        assert_eq!(namespace.get_service_account("app")["metadata"]["annotations"], Value::Null);
    }
}
