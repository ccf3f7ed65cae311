//! Tests each condition that prevents the deletion of a dropped copy, in isolation.

use std::sync::Mutex;

use serde_json::{Value, json};

use crate::support::api::{encode_base64, get_annotation, get_metadata, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::{ControlPlane, write_kubeconfig};
use crate::support::doubles::mock_webhook::MockWebhook;
use crate::support::doubles::proxy::TcpProxy;
use crate::support::doubles::replicator::{Generation, Replicator, get_default_generation};
use crate::support::namespace::{Namespace, build_login_secret};
use crate::support::process::{Process, find_free_port, run_command};
use crate::support::programs::chart::create_empty_chart;
use crate::support::programs::cli::list_audit_findings;
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::*;

/// A source with two copies. When both are dropped, the copy in `control` is deleted. The copy in
/// `kept` differs only in the condition under test.
struct Fixture {
    platform: Namespace,
    kept: Namespace,
    control: Namespace,
}

impl Fixture {
    fn without_source(control_plane: &ControlPlane) -> Self {
        let [kept, control] =
            ["saved", "witness"].map(|prefix| Namespace::new(control_plane, prefix));
        Self { platform: Namespace::new_enforced(control_plane, "platform"), kept, control }
    }

    fn with_source(self) -> Self {
        self.platform.replicate_to(&[&self.kept, &self.control]);
        self
    }

    fn new() -> Self {
        Self::without_source(&CURRENT_CLUSTER).with_source()
    }

    /// Drops both copies, and asserts that only the copy in `kept` remains, with an Event that
    /// contains `reason`.
    #[track_caller]
    fn assert_kept_with_reason(&self, reason: &str) {
        let get_uid = || self.kept.find_secret().map(|copy| get_metadata(&copy, "uid").to_string());
        let original_uid = get_uid().unwrap();
        self.platform.set_targets(&[]);
        self.platform.wait_for_event(reason);
        self.control.wait_until_copy_deleted();
        assert_eq!(get_uid(), Some(original_uid));
    }
}

#[test]
fn keeps_copy_with_newer_version_than_source() {
    let fixture = Fixture::without_source(&LEGACY_CLUSTER).with_source();
    // Simulate a push from another source, with the replicator's field manager.
    let patch = json!({"metadata": {"annotations": {REPLICATED_FROM_VERSION: "999999999"}}});
    LEGACY_CLUSTER
        .api
        .with_field_manager("replicator")
        .merge_patch(&fixture.kept.secret_path(), &patch)
        .assert_ok();
    fixture.platform.set_targets(&[]);
    fixture.control.wait_until_copy_deleted();
    assert!(fixture.kept.find_secret().is_some());
}

#[test]
fn keeps_forged_copy_in_never_targeted_namespace() {
    let fixture = Fixture::new();
    let untargeted = Namespace::new(&CURRENT_CLUSTER, "elsewhere");
    let forged_copy =
        build_login_secret(fixture.kept.find_secret().unwrap()["metadata"]["annotations"].clone());
    CURRENT_CLUSTER
        .api
        .with_field_manager("replicator")
        .post(&untargeted.path("secrets"), &forged_copy)
        .assert_ok();
    fixture.platform.set_targets(&[]);
    fixture.platform.wait_for_event("Deleted 2 copies");
    assert!(untargeted.find_secret().is_some());
}

#[test]
fn keeps_copy_targeted_by_unenrolled_source() {
    let fixture = Fixture::without_source(&LEGACY_CLUSTER);
    let other = Namespace::new(&LEGACY_CLUSTER, "other");
    other.replicate_to(&[&fixture.kept]);
    // The enforced source pushes last, so the copy has that source's version.
    let fixture = fixture.with_source();
    fixture.assert_kept_with_reason("another source targets its namespace");
    assert!(!fixture.platform.list_event_messages().concat().contains(&other.name));
}

#[test]
fn keeps_copy_while_a_pattern_is_unsupported() {
    // With the legacy replicator, the pattern blocks every deletion of copies with this name, so
    // the test needs its own control plane.
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start_with(&control_plane, Generation::Legacy, &[]);
    let fixture = Fixture::without_source(&control_plane).with_source();
    let other = Namespace::new(&control_plane, "other");
    other.create("secrets", &build_login_secret(json!({REPLICATE_TO: r"\Qabsent\E"})));
    fixture.platform.set_targets(&[&fixture.control]);
    fixture.platform.wait_for_event(
        "a source with this name has a pattern or selector with unsupported syntax",
    );
    assert!(fixture.kept.find_secret().is_some());
    other.annotate_secret(json!({REPLICATE_TO: "absent"}));
    fixture.kept.wait_until_copy_deleted();
}

#[test]
fn keeps_copy_with_source_pull_ignore_or_protect_annotation() {
    for (annotations, reason) in [
        (json!({REPLICATE_TO: "absent"}), "Kept 1 copy: the copy is itself a source"),
        (json!({REPLICATE_FROM: "absent/db-login"}), "the copy has replicate-from"),
        (json!({IGNORE: "true"}), "the object has secret-steward.io/ignore"),
        (json!({PROTECT: "true"}), "the copy has secret-steward.io/protect"),
    ] {
        let fixture = Fixture::new();
        fixture.kept.annotate_secret(annotations);
        fixture.assert_kept_with_reason(reason);
    }
}

#[test]
fn keeps_source_that_has_copy_annotations() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let control = Namespace::new(&CURRENT_CLUSTER, "witness");
    let selector = format!("kubernetes.io/metadata.name={control}");
    let as_replicator = CURRENT_CLUSTER.api.with_field_manager("replicator");
    let source = build_login_secret(
        json!({REPLICATE_TO_MATCHING: selector, REPLICATED_FROM_VERSION: "1", REPLICATED_KEYS: "password,username"}),
    );
    let source = as_replicator.post(&platform.path("secrets"), &source).json();
    platform.wait_for_copies(&[&control]);
    let annotations = json!({REPLICATE_TO_MATCHING: null, REPLICATED_FROM_VERSION: get_metadata(&source, "resourceVersion")});
    as_replicator
        .merge_patch(&platform.secret_path(), &json!({"metadata": {"annotations": annotations}}))
        .assert_ok();
    platform.wait_for_event("Deleted 1 copy");
    assert!(control.find_secret().is_none() && platform.find_secret().is_some());
}

#[test]
fn keeps_object_overwritten_by_replicator() {
    let fixture = Fixture::without_source(&LEGACY_CLUSTER);
    fixture.kept.create(
        "secrets",
        &merge_json(
            &build_login_secret(json!({})),
            &json!({"data": {"password": "b3du", "username": "b3du"}}),
        ),
    );
    fixture
        .with_source()
        .assert_kept_with_reason("the object existed before the replicator overwrote it");
}

#[test]
fn keeps_copy_with_keys_edited_by_tenant() {
    for data in [
        json!({"own": encode_base64("x")}),
        json!({"password": encode_base64("x")}),
        json!({"password": null}),
    ] {
        let fixture = Fixture::new();
        CURRENT_CLUSTER
            .api
            .merge_patch(&fixture.kept.secret_path(), &json!({"data": data}))
            .assert_ok();
        fixture.assert_kept_with_reason("another client added, changed or removed a key");
    }
}

#[test]
fn keeps_copy_with_string_data_applied_by_tenant() {
    for key in ["own", "password"] {
        let fixture = Fixture::new();
        let applied = merge_json(
            &build_login_secret(json!({})),
            &json!({"data": null, "stringData": {key: "x"}}),
        );
        CURRENT_CLUSTER.api.apply(&fixture.kept.secret_path(), &applied).assert_ok();
        fixture.assert_kept_with_reason("another client added, changed or removed a key");
    }
}

#[test]
fn cleanup_and_prune_keep_copy_adopted_by_helm() {
    let chart = create_empty_chart();
    chart.write("templates/login.yaml", build_login_secret(json!({})).to_string());
    // A server-side apply makes Helm a manager of the keys too, which counts as an edit.
    for (apply_flag, reason) in [
        ("--server-side=false", "another controller has adopted the copy"),
        ("--server-side=true", "another client added, changed or removed a key"),
    ] {
        let fixture = Fixture::new();
        let install_args =
            ["install", "app", &chart.path(""), "--take-ownership", "-n", &fixture.kept.name];
        run_command(CURRENT_CLUSTER.helm().args(install_args).arg(apply_flag));
        fixture.assert_kept_with_reason(reason);
        assert_eq!(
            list_audit_findings(&CURRENT_CLUSTER, &["-n", &fixture.kept.name])[0]["prunable"],
            false
        );
    }
}

#[test]
fn keeps_copy_with_foreign_owner_reference_but_not_with_label_only() {
    let fixture = Fixture::new();
    let owner = fixture.kept.create("configmaps", &json!({"metadata": {"name": "owner"}}));
    let owners = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": get_metadata(&owner, "uid")}]);
    let labels = json!({"app.kubernetes.io/managed-by": "Helm"});
    CURRENT_CLUSTER
        .api
        .merge_patch(&fixture.kept.secret_path(), &json!({"metadata": {"ownerReferences": owners}}))
        .assert_ok();
    CURRENT_CLUSTER
        .api
        .merge_patch(&fixture.control.secret_path(), &json!({"metadata": {"labels": labels}}))
        .assert_ok();
    fixture.assert_kept_with_reason("another controller has adopted the copy");
}

#[test]
fn keeps_copy_while_source_is_ignored() {
    // The ignored source would stop other tests from pruning copies with this name, so the test
    // needs its own control plane.
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let fixture = Fixture::without_source(&control_plane).with_source();
    assert_eq!(
        fixture.platform.annotate_secret(json!({IGNORE: "true", REPLICATE_TO: null})).warnings,
        [""; 0]
    );
    fixture.platform.wait_for_event("its source has secret-steward.io/ignore");
    assert!(fixture.kept.find_secret().is_some());
    fixture.platform.annotate_secret(json!({IGNORE: null}));
    fixture.kept.wait_until_copy_deleted();
}

#[test]
fn reports_kept_copy_once_per_reason() {
    let fixture = Fixture::new();
    fixture.kept.annotate_secret(json!({PROTECT: "true"}));
    fixture.assert_kept_with_reason("the copy has secret-steward.io/protect");
    fixture.platform.annotate_secret(json!({"touched": "1"}));
    fixture.kept.annotate_secret(json!({"touched": "1"}));
    fixture.kept.annotate_secret(json!({IGNORE: "true"}));
    fixture.platform.wait_for_event("the object has secret-steward.io/ignore");
    assert_eq!(fixture.platform.list_cleanup_events().concat().matches("Kept").count(), 2);
    assert_eq!(
        CURRENT_CLUSTER
            .steward
            .find_log_lines(&fixture.kept.name)
            .iter()
            .filter(|line| line.contains("kept a copy"))
            .count(),
        2
    );
}

#[test]
fn keeps_copy_edited_during_delete_request() {
    let fixture = Fixture::new();
    let pending_edit = Mutex::new(Some((CURRENT_CLUSTER.api.clone(), fixture.kept.secret_path())));
    let _hook = MockWebhook::start(&CURRENT_CLUSTER, &fixture.kept, "DELETE", move |_| {
        if let Some((api, path)) = pending_edit.lock().unwrap().take() {
            api.merge_patch(&path, &json!({"data": {"own": encode_base64("x")}})).assert_ok();
        }
        json!({})
    });
    fixture.assert_kept_with_reason("another client added, changed or removed a key");
}

#[test]
fn keeps_copy_when_uncached_read_differs_from_stale_cache() {
    let control_plane = Sandbox::current();
    // `kubectl proxy` serves plain HTTP and forwards secret-steward's token, so the test proxy can
    // identify the watch requests.
    let _webhook = install_and_start(&control_plane, &[], &["--cleanup-delay=1h"]);
    let port = find_free_port();
    let mut kubectl = control_plane.kubectl();
    kubectl.args(["proxy", "--port", &port.to_string()]);
    let kubectl = Process::start(&mut kubectl, control_plane.dir.path("kubectl-proxy.log"));
    wait_until("kubectl proxy", || kubectl.read_log().contains("Starting to serve"));
    let proxy = TcpProxy::start(&[port]);
    let config = write_kubeconfig(
        &control_plane.dir,
        "proxied",
        &format!("http://127.0.0.1:{}", proxy.port),
        &control_plane.create_steward_token(),
    );
    let controller = steward::Steward::start(
        &control_plane,
        find_free_port(),
        &["--kubeconfig", &config, "--cleanup-delay=3s"],
    );
    let replicator = Replicator::start(&control_plane);

    type Retarget = fn(&Fixture, &Namespace) -> Value;
    let mut retargets: Vec<Retarget> = vec![
        |fixture, _| fixture.platform.set_targets(&[&fixture.kept, &fixture.control]).json(),
        |fixture, _| fixture.kept.set_labels(json!({&fixture.platform.name: "yes"})).json(),
    ];
    // Another source prevents the deletion only of a copy without `replicated-from-source`.
    if get_default_generation() == Generation::Legacy {
        retargets.push(|fixture, other| {
            other.create("secrets", &build_login_secret(json!({REPLICATE_TO: fixture.kept.name})))
        });
    }
    for retarget in retargets {
        let fixture = Fixture::without_source(&control_plane).with_source();
        fixture.platform.annotate_secret(json!({REPLICATE_TO_MATCHING: fixture.platform.name}));
        fixture.platform.wait_for_copies(&[&fixture.kept, &fixture.control]);
        let other = Namespace::new(&control_plane, "other");
        let copy = fixture.kept.find_secret();
        // While the replicator is paused the copy does not change, so the delete's preconditions
        // would pass.
        replicator.while_paused(|| {
            fixture.platform.set_targets(&[&fixture.control]);
            fixture.platform.wait_for_event_with_reason("CopiesPending", "");
            wait_until_eq(|| controller.get_metric("cleanup_backlog"), 1.0);
            let requeue_count = controller.find_log_lines("requeued the cleanup").len();
            proxy.with_watches_stalled(|| {
                retarget(&fixture, &other);
                wait_until("the controller to detect the stale cache", || {
                    controller.find_log_lines("requeued the cleanup").len() > requeue_count
                });
            });
            wait_until_eq(|| controller.get_metric("cleanup_backlog"), 0.0);
            assert_eq!(fixture.kept.find_secret(), copy);
        });
        assert_eq!(get_annotation(&fixture.platform.find_secret().unwrap(), RESYNC), None);
    }
    assert_eq!(controller.get_metric("copies_deleted_total"), 0.0);

    // Control case: without a concurrent write, the same replica deletes the copy.
    let fixture = Fixture::without_source(&control_plane).with_source();
    fixture.platform.set_targets(&[&fixture.control]);
    wait_until_eq(|| controller.get_metric("copies_deleted_total"), 1.0);
}
