//! Custom resources as consumers of a dropped copy. One test covers the whole feature, because a
//! CRD needs a sandbox.

use serde_json::{Value, json};

use crate::support::api::merge_json;
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::consumers::create_crd;
use crate::support::doubles::replicator::Replicator;
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret, join_names};
use crate::support::process::TempDir;
use crate::support::programs::chart::render_chart;
use crate::support::programs::cli::{
    assert_contains_in_order, assert_exit_code, list_audit_findings, run_explain,
};
use crate::support::{APPROVE, REPLICATE_TO};

/// Creates the CRD for `kind`, and a resource named `main` in `namespace`. Returns the resource's
/// path.
fn create_resource(
    control_plane: &ControlPlane,
    (group, kind): (&str, &str),
    namespace: &Namespace,
    spec: Value,
) -> String {
    let type_meta = create_crd(&control_plane.api, group, kind, "Namespaced");
    let path = format!("/apis/{group}/v1/namespaces/{namespace}/{}s", kind.to_lowercase());
    let resource = merge_json(&type_meta, &json!({"metadata": {"name": "main"}, "spec": spec}));
    control_plane.api.post(&path, &resource).assert_ok();
    path + "/main"
}

#[test]
fn custom_resource_in_consumer_group_holds_copy() {
    const ISSUER: (&str, &str) = ("cert-manager.io", "Issuer");
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &["--review-deadline=4s"]);
    let _replicator = Replicator::start(&control_plane);
    let [local, remote, unscanned, unused] =
        ["local", "remote", "unscanned", "unused"].map(|name| Namespace::new(&control_plane, name));
    let platform = Namespace::new_enforced(&control_plane, "platform");
    platform.replicate_to(&[&local, &remote, &unscanned, &unused]);
    wait_until_in_inventory(&[&local, &remote, &unscanned, &unused]);
    let reference = json!({"ca": {"secretName": LOGIN_SECRET}});
    let issuer_path = create_resource(&control_plane, ISSUER, &local, reference.clone());
    create_resource(&control_plane, ("holds.example.com", "Keyring"), &unscanned, reference);
    let reference = json!({"secretRef": {"name": LOGIN_SECRET, "namespace": remote.name}});
    create_resource(&control_plane, ISSUER, &platform, reference);

    let directory = TempDir::new();
    let run_preview = |expected_code, annotations| {
        let type_meta =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": platform.name}});
        let manifest = merge_json(&build_login_secret(annotations), &type_meta);
        let path = directory.write("source.json", manifest.to_string());
        assert_exit_code(expected_code, &control_plane, &["explain", "-f", &path])
    };
    let preview = run_preview(1, json!({REPLICATE_TO: join_names(&[&remote, &unscanned])}));
    assert_contains_in_order(&preview, &[r#"in use by Issuer "main". The copy is held"#]);
    let preview = run_preview(1, json!({REPLICATE_TO: join_names(&[&local, &remote])}));
    assert_contains_in_order(&preview, &[r#"named by Keyring "main""#, "holds.example.com"]);
    run_preview(0, json!({REPLICATE_TO: join_names(&[&local, &remote, &unscanned])}));
    run_preview(0, json!({REPLICATE_TO: "", APPROVE: "OPS-1"}));

    let dry_run = control_plane.api.delete(&(platform.secret_path() + "?dryRun=All")).assert_ok();
    assert_contains_in_order(&dry_run.warnings.concat(), &["2 copies will be held"]);
    let warnings = platform.set_targets(&[&unused]).warnings.concat();
    assert_contains_in_order(&warnings, &["hold 2 copies", "2 are in use", "delete 1 copy"]);
    unscanned.wait_until_copy_deleted();
    local.wait_for_event_with_reason("CopyHeld", r#"It is used by Issuer "main"."#);
    remote.wait_for_event_with_reason("CopyHeld", "1 Issuer outside this namespace");
    let secret = format!("secret/{LOGIN_SECRET}");
    let verify_arguments = ["verify", &secret, "-n", &platform.name];
    let findings = list_audit_findings(&control_plane, &["-n", &local.name]);
    for output in [
        run_explain(&control_plane, &local, &[&secret]),
        assert_exit_code(1, &control_plane, &verify_arguments),
        json!(findings).to_string(),
    ] {
        assert_contains_in_order(&output, &["held while it is in use"]);
    }

    control_plane.api.delete(&issuer_path).assert_ok();
    local.wait_until_copy_deleted();

    control_plane.revoke_permission("*");
    platform.set_targets(&[]);
    unused.wait_for_event_with_reason("CopyHeld", "Cannot list issuers.cert-manager.io");
    assert!(remote.find_secret().is_some() && unused.find_secret().is_some());
    platform.annotate_secret(json!({APPROVE: "OPS-1"}));
    remote.wait_until_copy_deleted();
    unused.wait_until_copy_deleted();
    // The next test in this sandbox may expect no API group of custom resources.
    for name in ["issuers.cert-manager.io", "keyrings.holds.example.com"] {
        let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}");
        control_plane.api.delete(&path).assert_ok();
    }
}

#[test]
fn rbac_rules_and_flag_follow_consumer_groups() {
    let rule = json!({"apiGroups": ["a.io", "b.io"], "resources": ["*"], "verbs": ["list"]});
    for (groups, expected_rules, expected_flag) in [
        (r#"["a.io","b.io"]"#, vec![&rule; 2], "--consumer-groups=a.io,b.io"),
        ("[]", vec![], "--consumer-groups="),
    ] {
        let objects = render_chart(&[&format!("--set-json=replication.consumerGroups={groups}")]);
        let roles = objects.iter().filter(|object| object["kind"] == "ClusterRole");
        let rules = roles.flat_map(|role| role["rules"].as_array().unwrap());
        let wildcard_rules = Vec::from_iter(rules.filter(|rule| rule.to_string().contains('*')));
        assert_eq!(wildcard_rules, expected_rules);
        assert!(json!(objects).to_string().contains(&format!("{expected_flag:?}")));
    }
}
