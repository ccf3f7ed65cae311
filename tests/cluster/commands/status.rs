//! Tests `status` before installation, while the server runs and after it has stopped.

use serde_json::{Value, json};

use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::doubles::replicator::{Generation, Replicator};
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret};
use crate::support::process::capture_output;
use crate::support::programs::cli::{
    assert_contains_in_order, assert_exit_code, build_steward_command, collapse_spaces,
    create_tenant_kubeconfig, run_explain,
};
use crate::support::wait::wait_until;
use crate::support::{ALLOW_PUSH_FROM, MODE, PROTECT, REPLICATE_TO};

#[test]
fn reports_installation_webhook_calls_and_pending_copies() {
    let control_plane = Sandbox::current();
    let run_status = |expected_code: i32, flags: &[&str]| {
        let result =
            capture_output(build_steward_command(&control_plane).arg("status").args(flags), "");
        assert_eq!(result.code, Some(expected_code), "{}{}", result.stdout, result.stderr);
        collapse_spaces(&result.stdout)
    };
    assert_contains_in_order(
        &run_status(1, &[]),
        &["Installed no", "Enrolled no namespace has the label"],
    );

    let without_canary = ["--set=canary.enabled=false,replication.cleanupDelay=1h"];
    let mut server = install_and_start(
        &control_plane,
        &without_canary,
        &["--cleanup-delay=1h", "--canary-interval=0"],
    );
    let _replicator = Replicator::start(&control_plane);
    let [used, unused, unenrolled] =
        ["used", "unused", "loose"].map(|prefix| Namespace::new(&control_plane, prefix));
    let [platform, observed, mistyped] = ["enforce", "observe", "Enforce"]
        .map(|mode| Namespace::with_labels(&control_plane, "platform", json!({MODE: mode})));
    platform.replicate_to(&[&used, &unused]);
    unenrolled.replicate_to(&[&observed]);
    used.create_consumer("Pod");
    platform.annotate_secret(json!({REPLICATE_TO: ""}));
    let text = run_status(0, &[]);
    assert_contains_in_order(
        &text,
        &[
            &format!(
                "Installed yes: version {}, in the namespace secret-steward",
                env!("CARGO_PKG_VERSION")
            ),
            "Called yes",
            "Policy a dropped copy is deleted after 1h",
            "the copy is held while it is in use, or a new target matches no namespace",
            &format!(r#"Enrolled enforce: namespace "{platform}""#),
            &format!(r#"observe: namespace "{observed}""#),
            &format!(r#"has no effect: namespace "{mistyped}""#),
            &format!(r#"Held Secret {platform}/{LOGIN_SECRET}: namespace "{used}""#),
            &format!(r#"Due Secret {platform}/{LOGIN_SECRET}: namespace "{unused}""#),
            "Kept ",
            "Not covered",
        ],
    );
    let get_json_status = || serde_json::from_str::<Value>(&run_status(0, &["-ojson"])).unwrap();
    assert!(
        get_json_status()["unenrolledSources"].as_array().unwrap().contains(
            &json!({"kind": "Secret", "namespace": unenrolled.name, "name": LOGIN_SECRET})
        )
    );
    let expected_suffix = format!("--overwrite --kubeconfig {}\n", control_plane.kubeconfig);
    let flag = ["--kubeconfig", &control_plane.kubeconfig];
    assert_contains_in_order(&run_status(0, &flag), &[&expected_suffix]);
    for namespace in [&platform, &used] {
        let arguments = ["secret/db-login", flag[0], flag[1]];
        assert_contains_in_order(
            &run_explain(&control_plane, namespace, &arguments),
            &[&expected_suffix],
        );
    }
    control_plane.run_suggested_command(text.lines().find(|line| line.contains("or run")).unwrap());
    let approved = get_json_status();
    assert_eq!(
        (&approved["held"], &approved["pending"][0]["copies"]),
        (&json!([]), &json!([unused.name, used.name]))
    );

    let kubeconfig = create_tenant_kubeconfig(&control_plane, &unenrolled, &["secrets"]);
    assert_contains_in_order(
        &run_status(2, &["--kubeconfig", &kubeconfig]),
        &["Unknown whether secret-steward is installed", "you are not allowed to list namespaces"],
    );
    platform.annotate_secret(json!({PROTECT: "true"}));
    assert_contains_in_order(
        &run_explain(&control_plane, &platform, &["secret/db-login"]),
        &["Protected yes"],
    );
    let validating_webhooks_path =
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    control_plane.api.delete(&format!("{validating_webhooks_path}/secret-steward")).assert_ok();
    let expected_cause = "ValidatingWebhookConfiguration secret-steward is missing";
    assert_contains_in_order(&run_status(1, &[]), &["Called no", expected_cause]);
    assert_contains_in_order(
        &run_explain(&control_plane, &platform, &["secret/db-login"]),
        &["Protected no", expected_cause],
    );

    server.process.kill();
    assert_contains_in_order(
        &run_status(1, &[]),
        &["Installed yes", "Called no: the API server received no response"],
    );
    control_plane.api.delete(&platform.secret_path()).assert_ok();
}

#[test]
fn reports_missing_copy_when_cleanup_is_disabled() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(
        &control_plane,
        &["--set-json=replication.kinds=[]"],
        &["--replication-kinds="],
    );
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let team = Namespace::new(&control_plane, "team");
    platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: team.name})));
    assert_contains_in_order(
        &assert_exit_code(1, &control_plane, &["status"]),
        &[&format!("Missing Secret {platform}/{LOGIN_SECRET}")],
    );
    assert_contains_in_order(
        &assert_exit_code(0, &control_plane, &["list", "-n", &platform.name]),
        &["1 missing"],
    );
}

#[test]
fn blocked_copy_fails_only_if_source_is_enrolled() {
    let control_plane = Sandbox::current();
    let mut replicator = Replicator::start_with(&control_plane, Generation::Legacy, &[]);
    let _steward = install_and_start(&control_plane, &["--set=webhook.timeoutSeconds=30"], &[]);
    let [platform, team] = ["platform", "team"].map(|hint| Namespace::new(&control_plane, hint));
    platform.replicate_to(&[&team]);
    replicator.upgrade(Generation::Current, &[]);
    let heading = format!(r#"Secret {platform}/{LOGIN_SECRET}: namespace "{team}""#);
    let expected = ["Blocked", &heading, "pushAllowedSourceNamespaces", ALLOW_PUSH_FROM];
    wait_until("the copy to be blocked", || {
        assert_exit_code(0, &control_plane, &["status"]).contains(&heading)
    });

    platform.set_labels(json!({MODE: "observe"})).assert_ok();
    assert_contains_in_order(&assert_exit_code(1, &control_plane, &["status"]), &expected);
    let report: Value =
        serde_json::from_str(&assert_exit_code(1, &control_plane, &["status", "-ojson"])).unwrap();
    let find_batch = |field: &str| {
        let mut batches = report[field].as_array().unwrap().iter();
        batches.find(|batch| batch["source"]["namespace"] == platform.name)
    };
    assert_eq!(find_batch("missing"), None);
    let batch = find_batch("blocked").unwrap();
    assert_eq!((&batch["state"], &batch["copies"]), (&json!("blocked"), &json!([team.name])));

    let opt_in = json!({"metadata": {"annotations": {ALLOW_PUSH_FROM: platform.name}}});
    control_plane.api.merge_patch(&format!("/api/v1/namespaces/{team}"), &opt_in).assert_ok();
    platform.set_password("fake-rotated");
    platform.wait_for_copies(&[&team]);
    assert!(!assert_exit_code(0, &control_plane, &["status"]).contains(&heading));
}
