//! Runs secret-steward's subcommands as a cluster admin, and parses their output.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::api::get_metadata;
use crate::support::control_plane::{ControlPlane, write_kubeconfig};
use crate::support::namespace::{Namespace, build_service_account};
use crate::support::process::{capture_output, run_command};
use crate::support::steward::get_binary_path;
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{APPROVE, REPLICATE_TO};

pub fn build_steward_command(control_plane: &ControlPlane) -> Command {
    let mut command = Command::new(get_binary_path());
    command.env("KUBECONFIG", &control_plane.kubeconfig);
    command
}

/// Runs `audit` with `flags`, checks its exit code, and returns its findings.
#[track_caller]
pub fn list_audit_findings(control_plane: &ControlPlane, flags: &[&str]) -> Vec<Value> {
    let result = capture_output(
        build_steward_command(control_plane).args(["audit", "-o", "json"]).args(flags),
        "",
    );
    let report: Value =
        serde_json::from_str(&result.stdout).unwrap_or_else(|_| panic!("{}", result.stderr));
    let findings = report["findings"].as_array().unwrap().clone();
    assert_eq!(result.code, Some((!findings.is_empty()).into()));
    findings
}

/// Runs `explain` in `namespace`, and returns its stdout with consecutive spaces collapsed.
#[track_caller]
pub fn run_explain(
    control_plane: &ControlPlane,
    namespace: &Namespace,
    arguments: &[&str],
) -> String {
    collapse_spaces(
        &run_command(
            build_steward_command(control_plane)
                .args(["explain", "-n", &namespace.name])
                .args(arguments),
        )
        .stdout,
    )
}

#[track_caller]
pub fn run_explain_json(
    control_plane: &ControlPlane,
    namespace: &Namespace,
    arguments: &[&str],
) -> Value {
    serde_json::from_str(&run_explain(control_plane, namespace, &[arguments, &["-ojson"]].concat()))
        .unwrap()
}

pub fn collapse_spaces(text: &str) -> String {
    regex_lite::Regex::new(" +").unwrap().replace_all(text, " ").into()
}

/// Asserts that `text` contains each of `parts`, in order.
#[track_caller]
pub fn assert_contains_in_order(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        rest = rest
            .split_once(part)
            .unwrap_or_else(|| panic!("{part:?} is missing or out of order in:\n{text}"))
            .1;
    }
}

/// Creates a ServiceAccount that may only get and list `resources` in `namespace`, and returns the
/// path of its kubeconfig.
pub fn create_tenant_kubeconfig(
    control_plane: &ControlPlane,
    namespace: &Namespace,
    resources: &[&str],
) -> String {
    namespace.create("serviceaccounts", &build_service_account("tenant"));
    let token =
        namespace.create("serviceaccounts/tenant/token", &json!({}))["status"]["token"].take();
    let config = write_kubeconfig(
        &control_plane.dir,
        &namespace.name,
        &control_plane.api.url,
        token.as_str().unwrap(),
    );
    let metadata = json!({"name": "reader"});
    let rules = json!([{"apiGroups": [""], "resources": resources, "verbs": ["get", "list"]}]);
    namespace.create("roles", &json!({"metadata": metadata, "rules": rules}));
    let subjects =
        json!([{"kind": "ServiceAccount", "name": "tenant", "namespace": namespace.name}]);
    namespace.create("rolebindings", &json!({"metadata": metadata, "subjects": subjects, "roleRef": {"kind": "Role", "name": "reader"}}));
    let can_list =
        ["--kubeconfig", &config, "-n", &namespace.name, "auth", "can-i", "list", resources[0]];
    wait_until("the role to apply", || {
        capture_output(control_plane.kubectl().args(can_list), "").code == Some(0)
    });
    config
}

/// Creates a source with one copy, then removes its `replicate-to`. Returns the namespaces of the
/// source and of the orphaned copy.
pub fn create_orphan(control_plane: &ControlPlane) -> (Namespace, Namespace) {
    let [platform, team] = ["platform", "team"].map(|prefix| Namespace::new(control_plane, prefix));
    platform.replicate_to(&[&team]);
    // Up to Kubernetes 1.23, a new namespace's token is a finding until its ServiceAccount lists it.
    wait_until_eq(|| list_audit_findings(control_plane, &["-n", &team.name]), [Value::Null; 0]);
    platform.annotate_secret(json!({REPLICATE_TO: null}));
    (platform, team)
}

/// Returns the names of the objects in the backup file at `path`.
pub fn read_backup_names(path: &str) -> Vec<String> {
    let backup: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    backup["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| get_metadata(item, "name").into())
        .collect()
}

/// Returns the value of the `approve` annotation in the kubectl command at the end of `message`.
#[track_caller]
pub fn parse_approval_id(message: &str) -> &str {
    message.split_once(&format!("{APPROVE}=")).expect(message).1.split(' ').next().unwrap()
}

/// Runs secret-steward with `arguments`, and returns its stdout followed by its stderr. Asserts
/// that it exits with `expected_code`, and prints no value of the test Secret.
#[track_caller]
pub fn assert_exit_code(
    expected_code: i32,
    control_plane: &ControlPlane,
    arguments: &[&str],
) -> String {
    let result = capture_output(build_steward_command(control_plane).args(arguments), "");
    let text = collapse_spaces(&(result.stdout + &result.stderr));
    assert_eq!(result.code, Some(expected_code), "{text}");
    assert!(!text.contains("fake-") && !text.contains("ZmFrZS"), "{text}");
    text
}

/// Runs `verify` on the Secret `db-login`, and asserts its exit code.
#[track_caller]
pub fn run_verify(
    expected_code: i32,
    control_plane: &ControlPlane,
    source_namespace: &Namespace,
    flags: &[&str],
) -> String {
    assert_exit_code(
        expected_code,
        control_plane,
        &[&["verify", "secret/db-login", "-n", &source_namespace.name], flags].concat(),
    )
}
