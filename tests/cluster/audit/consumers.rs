//! `audit` and `prune` keep objects that are in use, and name their consumers.

use std::sync::Mutex;

use serde_json::{Value, json};

use crate::support::api::merge_json;
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::consumers::{CONSUMER_KINDS, create_crd};
use crate::support::doubles::mock_webhook::MockWebhook;
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret};
use crate::support::process::{TempDir, capture_output, run_command};
use crate::support::programs::cli::{build_steward_command, create_orphan, list_audit_findings};
use crate::support::wait::wait_until;
use crate::support::{REPLICATE_FROM, REPLICATED_FROM_VERSION, REPLICATED_KEYS};

const PRUNE_ARGUMENTS: [&str; 3] = ["prune", "--yes", "--no-backup"];

/// Creates `N` namespaces, whose names sort in array order, each with an orphaned copy `name`.
fn create_orphans<const N: usize>(control_plane: &ControlPlane, name: &str) -> [Namespace; N] {
    let copy = merge_json(
        &build_login_secret(
            json!({REPLICATED_FROM_VERSION: "1", REPLICATED_KEYS: "password,username"}),
        ),
        &json!({"metadata": {"name": name}}),
    );
    [(); N].map(|()| {
        let namespace = Namespace::new(control_plane, "team");
        control_plane
            .api
            .with_field_manager("replicator")
            .post(&namespace.path("secrets"), &copy)
            .assert_ok();
        namespace
    })
}

fn has_secret(namespace: &Namespace, name: &str) -> bool {
    namespace.api.find(&namespace.path(&format!("secrets/{name}"))).is_some()
}

#[test]
fn keeps_orphan_and_names_consumer_of_every_kind() {
    for kind in CONSUMER_KINDS {
        let [target_namespace] = create_orphans(&CURRENT_CLUSTER, LOGIN_SECRET);
        target_namespace.create_consumer(kind);
        let report =
            run_command(build_steward_command(&CURRENT_CLUSTER).args(PRUNE_ARGUMENTS).args([
                "-n",
                &target_namespace.name,
                "-ojson",
            ]))
            .stdout;
        let finding = &serde_json::from_str::<Value>(&report).unwrap()["findings"][0];
        assert!(
            finding["prunable"] == false && target_namespace.find_secret().is_some(),
            "{finding}"
        );
        let is_expected_consumer = |consumer: &Value| {
            consumer["kind"] == kind && consumer["name"] == target_namespace.name
        };
        assert!(finding["users"].as_array().unwrap().iter().any(is_expected_consumer), "{finding}");
        let reason = finding["reason"].as_str().unwrap();
        assert!(
            reason.contains("but the object is in use by ")
                && reason.contains(&format!(r#""{target_namespace}""#)),
            "{reason}"
        );
    }
}

#[test]
fn denied_pull_target_counts_as_consumer() {
    let (source_namespace, target_namespace) = create_orphan(&CURRENT_CLUSTER);
    assert_eq!(
        list_audit_findings(&CURRENT_CLUSTER, &["-n", &target_namespace.name])[0]["prunable"],
        true
    );
    source_namespace.create(
        "secrets",
        &json!({"metadata": {"name": "pulled", "annotations": {REPLICATE_FROM: format!("{target_namespace}/{LOGIN_SECRET}")}}}),
    );
    let table = capture_output(
        build_steward_command(&CURRENT_CLUSTER).args(["audit", "-n", &target_namespace.name]),
        "",
    )
    .stdout;
    assert!(
        table.contains(&format!(r#"it is referenced by pull target "{source_namespace}/pulled""#)),
        "{table}"
    );
    assert_eq!(
        list_audit_findings(&CURRENT_CLUSTER, &["-n", &target_namespace.name])[0]["prunable"],
        false
    );
}

#[test]
fn custom_resource_or_unavailable_api_group_blocks_pruning() {
    let control_plane = Sandbox::current();
    let [referenced, unreferenced] = create_orphans(&control_plane, "backup-key");
    let manifest = create_crd(&control_plane.api, "backups.example.com", "Vault", "Namespaced");
    let vault = json!({"metadata": {"name": "nightly"}, "spec": {"stores": [{"unlockWith": "backup-key"}]}});
    control_plane
        .api
        .post(
            &format!("/apis/backups.example.com/v1/namespaces/{referenced}/vaults"),
            &merge_json(&manifest, &vault),
        )
        .assert_ok();

    let services = "/apis/apiregistration.k8s.io/v1/apiservices";
    let service = json!({"namespace": "default", "name": "absent"});
    let spec = json!({"group": "broken.example.com", "version": "v1", "service": service, "groupPriorityMinimum": 1, "versionPriority": 1});
    control_plane
        .api
        .post(services, &json!({"metadata": {"name": "v1.broken.example.com"}, "spec": spec}))
        .assert_ok();
    wait_until("discovery to list the API group", || {
        control_plane.api.get_response("/apis").text.contains("broken.example.com")
    });
    let result = capture_output(
        build_steward_command(&control_plane).args(PRUNE_ARGUMENTS).args(["backup-key", "-A"]),
        "",
    );
    // An unavailable APIService would break Helm in the next test.
    control_plane.api.delete(&format!("{services}/v1.broken.example.com")).assert_ok();
    wait_until("discovery to omit the API group", || {
        !control_plane.api.get_response("/apis").text.contains("broken.example.com")
    });

    assert!(
        result.stdout.contains(r#"but the object may be in use by Vault "nightly""#),
        "{}",
        result.stdout
    );
    assert!(
        result.stderr.starts_with("warning: cannot check broken.example.com for consumers"),
        "{}",
        result.stderr
    );
    assert_eq!(
        (
            result.code,
            has_secret(&referenced, "backup-key"),
            has_secret(&unreferenced, "backup-key")
        ),
        (Some(1), true, true)
    );
    assert!(result.stdout.contains("cannot list broken.example.com"), "{}", result.stdout);
    capture_output(
        build_steward_command(&control_plane).args(PRUNE_ARGUMENTS).args(["backup-key", "-A"]),
        "",
    );
    assert_eq!(
        [has_secret(&referenced, "backup-key"), has_secret(&unreferenced, "backup-key")],
        [true, false]
    );
}

#[test]
fn revalidation_detects_consumers_created_after_audit() {
    let control_plane = Sandbox::current();
    let name = "second-look";
    let [first, gateway, custom, pull_source] = create_orphans(&control_plane, name);
    let listeners =
        json!([{"tls": {"certificateRefs": [{"name": name, "namespace": gateway.name}]}}]);
    let new_consumers = [
        ("gateway.networking.k8s.io", "Gateway", &first, json!({"listeners": listeners})),
        ("backups.example.com", "Vault", &custom, json!({"unlockWith": name})),
    ];
    let new_consumers = new_consumers.map(|(group, kind, namespace, spec)| {
        let manifest = create_crd(&control_plane.api, group, kind, "Namespaced");
        let path = format!("/apis/{group}/v1/namespaces/{namespace}/{}s", kind.to_lowercase());
        (path, merge_json(&manifest, &json!({"metadata": {"name": "late"}, "spec": spec})))
    });
    let pull_target = json!({"metadata": {"name": "late", "annotations": {REPLICATE_FROM: format!("{pull_source}/{name}")}}});
    let new_consumers =
        Mutex::new([&new_consumers[..], &[(custom.path("secrets"), pull_target)]].concat());
    let api = control_plane.api.clone();
    let _hook = MockWebhook::start(&control_plane, &first, "DELETE", move |_| {
        new_consumers
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|(path, object)| drop(api.post(&path, &object).assert_ok()));
        json!({})
    });
    let report = capture_output(
        build_steward_command(&control_plane).args(PRUNE_ARGUMENTS).args([name, "-A"]),
        "",
    )
    .stdout;
    assert!(report.contains("Skipped 3"), "{report}");
    assert_eq!(
        [&first, &gateway, &custom, &pull_source].map(|namespace| has_secret(namespace, name)),
        [false, true, true, true]
    );
}

#[test]
fn suggested_command_preserves_names_and_excluded_namespaces() {
    let [selected, excluded] = create_orphans(&CURRENT_CLUSTER, "chosen");
    let [other] = create_orphans(&CURRENT_CLUSTER, "not-chosen");
    let run_prune = |flags: &[&str]| {
        capture_output(
            build_steward_command(&CURRENT_CLUSTER).args(["prune", "-A"]).args(flags),
            "",
        )
    };
    run_prune(&["--exclude-namespace=mistyped-name"])
        .assert_error(r#"the namespace "mistyped-name" does not exist"#);
    for arguments in [&["cm/chosen"][..], &["cm", "chosen"], &["cm", "chosen,not-chosen"]] {
        run_prune(arguments)
            .assert_error(r#"no object in any namespace has the name "configmap/chosen""#);
    }
    let arguments = ["audit", "-n", &selected.name, "--exclude-namespace", &selected.name];
    capture_output(build_steward_command(&CURRENT_CLUSTER).args(arguments), "")
        .assert_error("the only selected namespace");

    // The suggested backup file must not exist yet.
    let temp_dir = TempDir::new();
    temp_dir.write("pruned.json", "");
    let run_prune = |flags: &[&str]| {
        run_command(
            build_steward_command(&CURRENT_CLUSTER)
                .current_dir(temp_dir.path(""))
                .args(["prune", "-A"])
                .args(flags),
        )
    };
    let plan = run_prune(&["secret", "chosen", "--exclude-namespace", &excluded.name]).stdout;
    let command = plan.lines().last().unwrap().split_whitespace().skip(1);
    run_command(
        build_steward_command(&CURRENT_CLUSTER).current_dir(temp_dir.path("")).args(command),
    );
    assert_eq!(
        [
            has_secret(&selected, "chosen"),
            has_secret(&excluded, "chosen"),
            has_secret(&other, "not-chosen")
        ],
        [false, true, true]
    );
}
