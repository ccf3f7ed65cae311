//! Tests the chart and the manual's settings with real Helm 3, Helm 4, OpenTofu and jq. A managed
//! platform's edits to the webhook configurations are simulated.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::api::{build_references, extract_names, get_annotation, get_metadata};
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::openshift::{self, PULL_SECRET_REF, Release};
use crate::support::manual;
use crate::support::namespace::{LOGIN_SECRET, Namespace};
use crate::support::process::{Output, TempDir, capture_output, find_free_port, run_with_input};
use crate::support::programs::chart::remove_protected_secret_from_release;
use crate::support::programs::tools::install_third_party_tools;
use crate::support::steward::{
    Steward, WEBHOOK_CONFIGURATION_PATH, get_ca_bundle, get_chart_path, wait_until_webhooks_active,
};
use crate::support::wait::wait_until;
use crate::support::{IGNORE, PRIOR_TARGETS, PROTECT, REPLICATE_TO};

fn build_helm_3_command(control_plane: &ControlPlane) -> Command {
    control_plane.with_kubeconfig(Command::new(install_third_party_tools().join("helm")))
}

fn upgrade_release(mut helm: Command, flags: &[&str]) -> Output {
    helm.args(["upgrade", "--install", "secret-steward", "-nsecret-steward", "--create-namespace"])
        .arg(get_chart_path());
    capture_output(helm.args(flags), "")
}

#[track_caller]
fn assert_ok(result: Output) {
    assert_eq!(result.code, Some(0), "{}{}", result.stdout, result.stderr);
}

#[test]
#[ignore = "installs Helm 3: make test-tools"]
fn helm_3_switches_tls_mode_both_ways() {
    assert_tls_mode_changes(build_helm_3_command);
}

#[test]
#[ignore = "installs Helm 3: make test-tools"]
fn helm_3_orphans_removed_protected_secret_and_fails_rollback() {
    let team = Namespace::new_enforced(&CURRENT_CLUSTER, "team");
    let build_helm_command = || build_helm_3_command(&CURRENT_CLUSTER);
    assert_ok(remove_protected_secret_from_release(build_helm_command, &team));
    assert!(team.find_secret().is_some());
    let rollback =
        capture_output(build_helm_command().args(["rollback", "app", "-n", &team.name]), "");
    assert!(
        rollback.code == Some(1) && rollback.stderr.contains(LOGIN_SECRET),
        "{}",
        rollback.stderr
    );
}

#[test]
fn helm_4_switches_tls_mode_both_ways() {
    assert_tls_mode_changes(ControlPlane::helm);
}

fn assert_tls_mode_changes(build_helm_command: fn(&ControlPlane) -> Command) {
    let control_plane = Sandbox::current();
    let port = find_free_port();
    let url_flag = format!("--set=webhook.url=https://127.0.0.1:{port}");
    assert_ok(upgrade_release(build_helm_command(&control_plane), &[&url_flag]));
    let steward = Steward::start(&control_plane, port, &[]);
    wait_until_webhooks_active(&control_plane);
    let get_managed_fields =
        |path: &str| control_plane.api.get(path)["metadata"]["managedFields"].to_string();
    for path in
        [WEBHOOK_CONFIGURATION_PATH, &WEBHOOK_CONFIGURATION_PATH.replace("mutating", "validating")]
    {
        wait_until("caBundle to have no field manager", || {
            !get_managed_fields(path).contains("f:caBundle")
        });
    }
    let self_managed_bundle = get_ca_bundle(&control_plane);
    assert_ok(upgrade_release(
        build_helm_command(&control_plane),
        &[&url_flag, "--set=webhook.timeoutSeconds=6"],
    ));
    assert_eq!(get_ca_bundle(&control_plane), self_managed_bundle);

    let bundle_flag = format!("--set-file=tls.caBundle={}", control_plane.dir.path("ca.crt"));
    assert_ok(upgrade_release(
        build_helm_command(&control_plane),
        &[&url_flag, "--set=tls.mode=secret", &bundle_flag],
    ));
    drop(steward);
    assert!(
        get_ca_bundle(&control_plane).contains(control_plane.authority.to_pem().certificate.trim())
    );
    assert_ok(upgrade_release(build_helm_command(&control_plane), &[&url_flag]));
    let _steward = Steward::start(&control_plane, port, &[]);
    wait_until_webhooks_active(&control_plane);
}

#[test]
fn extra_namespace_terms_avoid_conflict_with_platform_edit() {
    let control_plane = Sandbox::current();
    let temp_dir = TempDir::new();
    let write_example_values =
        |keyword| temp_dir.write("values.yaml", manual::read_example("install.md", keyword));
    let term = manual::read_yaml_example("install.md", "extraNamespaceTerms")["webhook"]["extraNamespaceTerms"]
        [0]
    .take();
    assert_ok(upgrade_release(control_plane.helm(), &[]));
    let paths =
        [WEBHOOK_CONFIGURATION_PATH, &WEBHOOK_CONFIGURATION_PATH.replace("mutating", "validating")];
    let edited = paths.map(|path| {
        let mut configuration = control_plane.api.get(path);
        for webhook in configuration["webhooks"].as_array_mut().unwrap() {
            let terms = &mut webhook["namespaceSelector"]["matchExpressions"];
            *terms = terms.as_array().into_iter().flatten().chain([&term]).cloned().collect();
        }
        control_plane.api.with_field_manager("platform").put(path, &configuration).json()["webhooks"].take()
    });
    assert!(upgrade_release(control_plane.helm(), &[]).stderr.contains("conflict"));
    assert_ok(upgrade_release(
        control_plane.helm(),
        &["--values", &write_example_values("extraNamespaceTerms")],
    ));
    assert_eq!(paths.map(|path| control_plane.api.get(path)["webhooks"].take()), edited);

    assert_ok(upgrade_release(
        control_plane.helm(),
        &["--force-conflicts", "--values", &write_example_values("admissions.enforcer")],
    ));
    assert_eq!(
        get_annotation(
            &control_plane.api.get(WEBHOOK_CONFIGURATION_PATH),
            "admissions.enforcer/disabled"
        ),
        Some("true")
    );
}

#[test]
#[ignore = "installs jq: make test-tools"]
fn argo_cd_expressions_ignore_only_generated_entries() {
    let expressions =
        manual::read_yaml_example("gitops.md", "jqPathExpressions")["spec"]["ignoreDifferences"][0]
            ["jqPathExpressions"]
            .take();
    // Argo CD also wraps each expression in `del()`.
    let filter = Vec::from_iter(
        expressions
            .as_array()
            .unwrap()
            .iter()
            .map(|expression| format!("del({})", expression.as_str().unwrap())),
    )
    .join(" | ");
    let filter_entries = |account_name: &str, entries: &[&str]| {
        let manifest = json!({"metadata": {"name": account_name}, "secrets": build_references(entries), "imagePullSecrets": build_references(entries)});
        let filtered: Value = serde_json::from_str(
            &run_with_input(
                Command::new(install_third_party_tools().join("jq")).arg(&filter),
                &manifest.to_string(),
            )
            .stdout,
        )
        .unwrap();
        assert!(
            extract_names(&filtered["imagePullSecrets"])
                .iter()
                .all(|name| !name.contains("dockercfg"))
        );
        extract_names(&filtered["secrets"])
    };
    let entries =
        ["vault-token-x7k2p", "vault-token-admin", "other-token-x7k2p", "vault-dockercfg-x7k2p"];
    assert_eq!(filter_entries("vault", &entries), ["vault-token-admin", "other-token-x7k2p"]);
    let long_name = "a".repeat(55);
    assert_eq!(filter_entries(&long_name, &[&format!("{long_name}-tox7k2p"), "own"]), ["own"]);
}

#[test]
#[ignore = "installs OpenTofu: make test-tools"]
fn opentofu_converges_and_keeps_control_annotations() {
    let temp_dir = TempDir::new();
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "tofu");
    let team = Namespace::new(&CURRENT_CLUSTER, "team");
    let mirror = install_third_party_tools().join("../plugins");
    let settings = temp_dir.write(
        "tofurc",
        format!("provider_installation {{\n  filesystem_mirror {{ path = {mirror:?} }}\n}}\n"),
    );
    let run_tofu = |arguments: &[&str], targets: &str| {
        let mut command = Command::new(install_third_party_tools().join("tofu"));
        command
            .env("TF_CLI_CONFIG_FILE", &settings)
            .env("KUBE_CONFIG_PATH", &CURRENT_CLUSTER.kubeconfig)
            .env("TF_VAR_targets", targets);
        capture_output(command.current_dir(temp_dir.path("")).args(arguments).arg("-no-color"), "")
    };
    let base_config = format!(
        r#"
        terraform {{
          required_providers {{
            kubernetes = {{ source = "registry.terraform.io/hashicorp/kubernetes" }}
          }}
        }}
        variable "targets" {{}}
        resource "kubernetes_secret_v1" "login" {{
          metadata {{
            name = "{LOGIN_SECRET}"
            namespace = "{namespace}"
            annotations = {{ "{REPLICATE_TO}" = var.targets }}
          }}
          data = {{ password = "fake" }}
        }}
        "#
    );
    let examples = ["ignore_annotations", "ignore_changes", "computed_fields"]
        .map(|keyword| manual::read_example("gitops.md", keyword));
    temp_dir.write("main.tf", base_config + &examples.concat().replace("team-a", &namespace.name));
    assert_ok(run_tofu(&["init"], ""));
    assert_ok(run_tofu(&["apply", "-auto-approve"], &format!("{team},old")));

    let _controller = openshift::start_controller(&namespace, "app", Release::Later);
    wait_until("a pull secret", || {
        get_annotation(&namespace.get_service_account("app"), PULL_SECRET_REF).is_some()
    });
    namespace.annotate_secret(json!({PROTECT: "true", IGNORE: "true"}));
    assert_ok(run_tofu(&["apply", "-auto-approve"], &team.name));
    assert_ok(run_tofu(&["plan", "-detailed-exitcode"], &team.name));
    let secret = namespace.find_secret().unwrap();
    let manifest = CURRENT_CLUSTER.api.get(&namespace.path("configmaps/settings"));
    assert!(
        [PROTECT, IGNORE, PRIOR_TARGETS].iter().all(|key| get_annotation(&secret, key).is_some()),
        "{secret}"
    );
    assert!(
        get_annotation(&manifest, PRIOR_TARGETS).unwrap().contains(get_metadata(&manifest, "uid"))
    );
}
