//! The webhook denies the replicator's delete of a tracked copy, which is then held or deleted like
//! any dropped copy.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::api::{decode_base64, encode_base64, get_metadata, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER, Sandbox};
use crate::support::control_plane::{ControlPlane, write_kubeconfig};
use crate::support::doubles::proxy::TcpProxy;
use crate::support::doubles::replicator::Replicator;
use crate::support::fixtures::UsageFixture;
use crate::support::inventory::{find_inventory, wait_until_in_inventory};
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_named_secret, join_names,
};
use crate::support::process::{Process, TempDir, find_free_port};
use crate::support::programs::cli::{
    assert_contains_in_order, assert_exit_code, read_backup_names, run_verify,
};
use crate::support::release::install_release;
use crate::support::steward::{Steward, wait_until_webhooks_active};
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{
    MODE, REPLICATE_FROM, REPLICATE_TO, REPLICATE_TO_MATCHING, REPLICATION_ALLOWED,
    REPLICATION_ALLOWED_NAMESPACES,
};

fn get_copy_uid(namespace: &Namespace) -> String {
    get_metadata(&namespace.find_secret().unwrap(), "uid").into()
}

/// Waits until the server's cache has the inventories, by a dry run of the source's deletion.
fn wait_for_hold_warning_at(platform: &Namespace, source_path: &str) {
    wait_until("a warning about held copies", || {
        let response = platform.api.delete(&format!("{source_path}?dryRun=All"));
        response.warnings.concat().contains("will be held")
    });
}

fn wait_for_hold_warning(platform: &Namespace) {
    wait_for_hold_warning_at(platform, &platform.secret_path());
}

fn create_retained_fixture(control_plane: &ControlPlane) -> UsageFixture {
    let fixture = UsageFixture::new(control_plane);
    wait_for_hold_warning(&fixture.platform);
    fixture
}

fn assert_only_used_copy_remains(fixture: &UsageFixture, uid: &str, cause: &str) {
    fixture.used.wait_for_event_with_reason("CopyHeld", cause);
    fixture.unused.wait_for_event_with_reason("CopyDeleted", "This copy was deleted");
    assert_eq!(get_copy_uid(&fixture.used), uid);
}

fn get_password(namespace: &Namespace) -> Option<String> {
    let secret = namespace.find_secret()?;
    secret["data"]["password"].is_string().then(|| decode_base64(&secret["data"]["password"]))
}

fn create_pull_source(namespace: &Namespace, password: &str, allowed: &[&Namespace]) {
    let annotations =
        json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: join_names(allowed)});
    let data = json!({"data": {"password": encode_base64(password)}});
    namespace.create("secrets", &merge_json(&build_login_secret(annotations), &data));
}

#[test]
fn deleted_source_holds_copy_in_use_until_pruned() {
    let fixture = create_retained_fixture(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, .. } = &fixture;
    let uid = get_copy_uid(used);
    let source = format!("{platform}/{LOGIN_SECRET}");
    let prune = ["prune", "--source", &source, "--include-held", "--yes"];
    let directory = TempDir::new();
    let backup = directory.path("copies.json");
    let output = assert_exit_code(1, &CURRENT_CLUSTER, &[&prune[..], &["--no-backup"]].concat());
    assert!(output.contains("has no dropped copy"), "{output}");

    let warning = fixture.run_kubectl(&CURRENT_CLUSTER, &["delete", "secret", LOGIN_SECRET]);
    let held = format!(r#"1 copy will be held, in "{used}"; 1 is in use"#);
    assert_contains_in_order(&warning, &[&held, &prune.join(" ")]);
    assert_only_used_copy_remains(&fixture, &uid, "because its source was deleted");
    platform.wait_for_event_with_reason("CopiesHeld", &prune.join(" "));
    assert!(CURRENT_CLUSTER.steward.get_metric("copies_held") >= 1.0);

    let output = run_verify(1, &CURRENT_CLUSTER, platform, &[]);
    assert_contains_in_order(&output, &[&format!("{used}/db-login: held"), &prune.join(" ")]);
    let list = assert_exit_code(0, &CURRENT_CLUSTER, &["list", "-n", &platform.name, "-ojson"]);
    let summary = &serde_json::from_str::<Value>(&list).unwrap()["sources"][0];
    assert_eq!(
        (&summary["exists"], &summary["copies"]),
        (&json!(false), &json!({"held": [used.name]}))
    );

    let without_held = ["prune", "--source", &source, "--yes", "--no-backup"];
    let output = assert_exit_code(1, &CURRENT_CLUSTER, &without_held);
    assert!(output.contains("the copy is held") && used.find_secret().is_some(), "{output}");
    assert_exit_code(0, &CURRENT_CLUSTER, &[&prune[..], &["--backup", &backup]].concat());
    assert_eq!((used.find_secret(), read_backup_names(&backup)), (None, vec![LOGIN_SECRET.into()]));

    wait_until("the inventory to be deleted", || find_inventory(&used.api, &uid).is_none());
    let output = run_verify(2, &CURRENT_CLUSTER, platform, &[]);
    assert!(output.contains("does not exist, and has no copies"), "{output}");
    let output = assert_exit_code(2, &CURRENT_CLUSTER, &without_held);
    assert!(output.contains("does not exist, and has no copies"), "{output}");
}

#[test]
fn copy_outlasts_namespace_of_its_source_until_unused() {
    let fixture = create_retained_fixture(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, .. } = &fixture;
    let uid = get_copy_uid(used);
    let namespace_path = format!("/api/v1/namespaces/{platform}");
    CURRENT_CLUSTER.api.delete(&namespace_path).assert_ok();
    assert_only_used_copy_remains(&fixture, &uid, "because its source was deleted");
    wait_until("the namespace to be deleted", || used.api.find(&namespace_path).is_none());
    assert_contains_in_order(&run_verify(1, &CURRENT_CLUSTER, platform, &[]), &["held"]);

    used.api.delete(&used.path(&format!("pods/{used}"))).assert_ok();
    used.wait_until_copy_deleted();
}

#[test]
fn copy_outlasts_owner_of_its_source() {
    let fixture = create_retained_fixture(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, .. } = &fixture;
    let uid = get_copy_uid(used);
    let owner = platform.create("configmaps", &json!({"metadata": {"name": "owner"}}));
    let reference = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": get_metadata(&owner, "uid")});
    let patch = json!({"metadata": {"ownerReferences": [reference]}});
    platform.api.merge_patch(&platform.secret_path(), &patch).assert_ok();
    platform.api.delete(&platform.path("configmaps/owner")).assert_ok();
    assert_only_used_copy_remains(&fixture, &uid, "because its source was deleted");

    // Any other client may delete the copy.
    used.api.delete(&used.secret_path()).assert_ok();
}

#[test]
fn copy_outlasts_removed_namespace_label() {
    let fixture = create_retained_fixture(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, unused } = &fixture;
    let uid = get_copy_uid(used);
    for namespace in [used, unused] {
        namespace.set_labels(json!({&platform.name: "true"}));
    }
    platform.annotate_secret(json!({REPLICATE_TO: null, REPLICATE_TO_MATCHING: platform.name}));
    platform.wait_for_copies(&[used, unused]);
    for namespace in [used, unused] {
        namespace.set_labels(json!({&platform.name: null}));
    }
    assert_only_used_copy_remains(&fixture, &uid, "labels stopped matching");
}

#[test]
fn recreated_source_updates_surviving_copy_in_place() {
    let fixture = create_retained_fixture(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, .. } = &fixture;
    let uid = get_copy_uid(used);
    let source = build_login_secret(json!({REPLICATE_TO: used.name}));
    let source = merge_json(&source, &json!({"data": {"password": encode_base64("fake-new")}}));
    let directory = TempDir::new();
    let manifest = directory.write("source.json", source.to_string());
    fixture.run_kubectl(&CURRENT_CLUSTER, &["replace", "--force", "-f", &manifest]);
    platform.wait_for_copies(&[used]);
    assert_eq!((get_copy_uid(used), get_password(used)), (uid, Some("fake-new".into())));
}

#[test]
fn copy_with_earlier_type_is_dropped_and_replaced() {
    const NEW_TYPE: &str = "kubernetes.io/basic-auth";
    let fixture = create_retained_fixture(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, unused } = &fixture;
    // `creationTimestamp` has whole seconds, and must show that the copies are older.
    std::thread::sleep(Duration::from_secs(1));
    platform.api.delete(&platform.secret_path()).assert_ok();
    let source = build_login_secret(json!({REPLICATE_TO: join_names(&[used, unused])}));
    platform.create("secrets", &merge_json(&source, &json!({"type": NEW_TYPE})));
    let get_type =
        |namespace: &Namespace| namespace.find_secret().unwrap_or_default()["type"].take();

    let event = platform.wait_for_event_with_reason("CopiesHeld", "an earlier source's type");
    let output = run_verify(1, &CURRENT_CLUSTER, platform, &[]);
    assert!(output.contains("another type than its re-created source, and is held"), "{output}");
    assert_eq!(get_type(used), "Opaque");
    CURRENT_CLUSTER.run_suggested_command(&event);
    wait_until_eq(|| [used, unused].map(get_type), [NEW_TYPE; 2]);
}

#[test]
fn retains_config_map_copy() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let team = Namespace::new(&CURRENT_CLUSTER, "team");
    let metadata = json!({"name": "ca-bundle", "annotations": {REPLICATE_TO: team.name}});
    platform.create("configmaps", &json!({"metadata": metadata, "data": {"ca.crt": "pem"}}));
    let volumes = json!([{"name": "ca", "configMap": {"name": "ca-bundle"}}]);
    team.create_pod(
        json!({"name": "web"}),
        json!({"serviceAccountName": "default", "volumes": volumes}),
    );
    let [source, copy] = [&platform, &team].map(|namespace| namespace.path("configmaps/ca-bundle"));
    wait_for_hold_warning_at(&platform, &source);

    platform.api.delete(&source).assert_ok();
    team.wait_for_event_with_reason("CopyHeld", "because its source was deleted");
    assert_eq!(team.api.get(&copy)["data"]["ca.crt"], "pem");
}

#[test]
fn lagging_replica_retains_copy_and_stopped_replica_does_not() {
    let control_plane = Sandbox::current();
    // `kubectl proxy` serves plain HTTP, so the test proxy can identify the watch requests.
    let kubectl_port = find_free_port();
    let mut kubectl = control_plane.kubectl();
    kubectl.args(["proxy", "--port", &kubectl_port.to_string()]);
    let kubectl = Process::start(&mut kubectl, control_plane.dir.path("kubectl-proxy.log"));
    wait_until("kubectl proxy", || kubectl.read_log().contains("Starting to serve"));
    let proxy = TcpProxy::start(&[kubectl_port]);
    let port = install_release(&control_plane, &[]);
    let url = format!("http://127.0.0.1:{}", proxy.port);
    let token = control_plane.create_steward_token();
    let kubeconfig = write_kubeconfig(&control_plane.dir, "proxied", &url, &token);
    let mut steward = Steward::start(&control_plane, port, &["--kubeconfig", &kubeconfig]);
    wait_until_webhooks_active(&control_plane);
    let output = assert_exit_code(0, &control_plane, &["status"]);
    let hint = "Set the chart value replicator.serviceAccount";
    assert_contains_in_order(&output, &["retention is off", hint]);

    let _replicator = Replicator::start(&control_plane);
    let fixture = create_retained_fixture(&control_plane);
    let UsageFixture { platform, used, .. } = &fixture;
    let uid = get_copy_uid(used);
    proxy.with_watches_stalled(|| {
        platform.api.delete(&platform.secret_path()).assert_ok();
        wait_until_eq(|| steward.find_log_lines("retains this copy").len(), 2);
        assert_eq!(steward.get_metric("cleanup_backlog"), 0.0);
    });
    assert_only_used_copy_remains(&fixture, &uid, "because its source was deleted");
    assert_contains_in_order(
        &assert_exit_code(0, &control_plane, &["status"]),
        &["retention is on", &format!("Held Secret {platform}/db-login"), "--include-held"],
    );

    platform.replicate_to(&[used]);
    steward.process.kill();
    platform.api.delete(&platform.secret_path()).assert_ok();
    used.wait_until_copy_deleted();
}

#[test]
fn replicator_empties_edited_copy_and_warning_names_it() {
    let fixture = create_retained_fixture(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, .. } = &fixture;
    let patch = json!({"data": {"own": encode_base64("fake-own")}});
    used.api.merge_patch(&used.secret_path(), &patch).assert_ok();
    let expected = format!(r#"will immediately delete or empty 1 copy in use, in "{used}""#);
    wait_until("the warning", || {
        let response = platform.api.delete(&format!("{}?dryRun=All", platform.secret_path()));
        response.warnings.concat().contains(&expected)
    });
    platform.api.delete(&platform.secret_path()).assert_ok();
    wait_until_eq(|| used.find_secret().unwrap()["data"].take(), patch["data"].clone());
}

#[test]
fn retains_only_in_enrolled_namespaces_before_kubernetes_1_28() {
    let platform = Namespace::new_enforced(&LEGACY_CLUSTER, "platform");
    let observed = Namespace::with_labels(&LEGACY_CLUSTER, "observed", json!({MODE: "observe"}));
    let unenrolled = Namespace::new(&LEGACY_CLUSTER, "unenrolled");
    platform.replicate_to(&[&observed, &unenrolled]);
    for namespace in [&observed, &unenrolled] {
        namespace.create_consumer("Pod");
    }
    wait_until_in_inventory(&[&observed, &unenrolled]);
    wait_for_hold_warning(&platform);

    let warnings = platform.api.delete(&platform.secret_path()).assert_ok().warnings.concat();
    let held = format!(r#"1 copy will be held, in "{observed}""#);
    let deleted = format!(r#"delete or empty 1 copy in use, in "{unenrolled}""#);
    assert_contains_in_order(&warnings, &[&held, &deleted]);
    unenrolled.wait_until_copy_deleted();
    observed.wait_for_event_with_reason("CopyHeld", "because its source was deleted");
    assert_eq!(observed.list_events_with_reason("WriteWarning"), [Value::Null; 0]);
}

#[test]
fn retains_copy_of_another_source_in_legacy_substring_delete() {
    let [platform, other] =
        ["platform", "other"].map(|prefix| Namespace::new_enforced(&LEGACY_CLUSTER, prefix));
    let target = Namespace::new(&LEGACY_CLUSTER, "prod");
    let labels = json!({MODE: "enforce"});
    let bystander = Namespace::with_name(&LEGACY_CLUSTER, &format!("pre{target}"), labels);
    platform.replicate_to(&[&bystander]);
    other.replicate_to(&[&target]);
    bystander.create_consumer("Pod");
    wait_for_hold_warning(&platform);
    let uid = get_copy_uid(&bystander);

    other.api.delete(&other.secret_path()).assert_ok();
    wait_until("the delete to be denied", || {
        let denials = LEGACY_CLUSTER.steward.find_log_lines("retains this copy");
        denials.iter().any(|line| line.contains(&bystander.name))
    });
    assert_eq!(get_copy_uid(&bystander), uid);
}

#[test]
fn repointed_pull_target_outlasts_old_source_if_enforced() {
    let [old_source, new_source, enforced] =
        ["old", "new", "enforced"].map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    let [unenrolled, unchanged] =
        ["unenrolled", "unchanged"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let targets = [&enforced, &unenrolled, &unchanged];
    // Equal values, because the replicator keeps copying the old source to a repointed target.
    create_pull_source(&old_source, "fake-password", &targets);
    create_pull_source(&new_source, "fake-password", &targets);
    for target in targets {
        let annotations = json!({REPLICATE_FROM: format!("{old_source}/{LOGIN_SECRET}")});
        let empty =
            merge_json(&build_named_secret(LOGIN_SECRET, annotations), &json!({"data": null}));
        target.create("secrets", &empty);
        wait_until("the pull", || get_password(target).is_some());
    }
    unchanged.create_consumer("Pod");
    for target in [&enforced, &unenrolled] {
        target.annotate_secret(json!({REPLICATE_FROM: format!("{new_source}/{LOGIN_SECRET}")}));
    }
    let emptied = format!(r#"will immediately empty 1 pull target in use, in "{unchanged}""#);
    wait_until("both warnings", || {
        let response = old_source.api.delete(&format!("{}?dryRun=All", old_source.secret_path()));
        let warnings = response.warnings.concat();
        warnings.contains("will empty 1 object that pulled from this object earlier")
            && warnings.contains(&emptied)
    });

    old_source.api.delete(&old_source.secret_path()).assert_ok();
    enforced.wait_for_event_with_reason("WriteRefused", "the replicator's request to empty");
    wait_until_eq(|| get_password(&unchanged), None::<String>);
    assert!(get_password(&enforced).is_some());

    new_source.api.delete(&new_source.secret_path()).assert_ok();
    wait_until_eq(|| get_password(&enforced), None::<String>);
}
