//! `prune` deletes nothing when a read fails or an argument is ambiguous.

use serde_json::{Value, json};

use crate::support::api::merge_json;
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::consumers::create_crd;
use crate::support::doubles::fault_proxy::{Fault, FaultProxy};
use crate::support::doubles::replicator::Replicator;
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{LOGIN_SECRET, Namespace};
use crate::support::process::find_free_port;
use crate::support::programs::cli::{assert_contains_in_order, assert_exit_code, create_orphan};
use crate::support::steward::WEBHOOK_CONFIGURATION_PATH;
use crate::support::wait::wait_until;
use crate::support::{MODE, REPLICATE_TO, REPLICATED_FROM_VERSION};

#[track_caller]
fn run_prune(
    expected_code: i32,
    control_plane: &ControlPlane,
    target_namespace: &Namespace,
    arguments: &[&str],
) -> String {
    let command = ["prune", "--yes", "--no-backup", "-n", &target_namespace.name];
    assert_exit_code(expected_code, control_plane, &[&command, arguments].concat())
}

#[test]
fn keeps_held_copy_when_settings_are_unreadable() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(
        &control_plane,
        &["--set=defaultMode=enforce,replication.holdAbove=0"],
        &["--default-mode=enforce", "--hold-above=0"],
    );
    let _replicator = Replicator::start(&control_plane);
    // With the chart's default values, `source_namespace` would not be enrolled.
    let source_namespace = Namespace::new(&control_plane, "platform");
    let target_namespace = Namespace::with_labels(&control_plane, "team", json!({MODE: "off"}));
    source_namespace.replicate_to(&[&target_namespace]);
    wait_until_in_inventory(&[&target_namespace]);
    source_namespace.annotate_secret(json!({REPLICATE_TO: null}));
    source_namespace.wait_for_event_with_reason("CopiesHeld", "");

    let proxy = FaultProxy::start(&control_plane);
    proxy.set_rule(|request| {
        request.contains(WEBHOOK_CONFIGURATION_PATH).then_some(Fault::Reject(403))
    });
    let report = run_prune(
        1,
        &control_plane,
        &target_namespace,
        &[LOGIN_SECRET, &proxy.kubeconfig_flag(&control_plane, &control_plane.api.token)],
    );
    assert_contains_in_order(
        &report,
        &[
            "may be holding the copy: you are not allowed to get the MutatingWebhookConfiguration secret-steward",
        ],
    );

    for settings in [json!("{"), Value::Null] {
        let annotations = json!({"secret-steward.io/settings": settings});
        control_plane
            .api
            .merge_patch(
                WEBHOOK_CONFIGURATION_PATH,
                &json!({"metadata": {"annotations": annotations}}),
            )
            .assert_ok();
        let report = run_prune(1, &control_plane, &target_namespace, &[LOGIN_SECRET]);
        assert_contains_in_order(
            &report,
            &["may be holding the copy", "no valid secret-steward.io/settings"],
        );
    }
    assert!(target_namespace.find_secret().is_some());
}

#[test]
fn keeps_copy_when_conversion_webhook_is_down() {
    const DEFINITION: &str =
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/safes.converted.example.com";
    let control_plane = Sandbox::legacy();
    let [source_namespace, target_namespace] =
        ["platform", "team"].map(|prefix| Namespace::new(&control_plane, prefix));
    target_namespace.create_copy(&source_namespace.create_source(json!({}), &[]));
    let manifest = create_crd(&control_plane.api, "converted.example.com", "Safe", "Namespaced");
    let custom_resource =
        merge_json(&manifest, &json!({"metadata": {"name": "s"}, "spec": {"key": LOGIN_SECRET}}));
    let build_list_path = |version| {
        format!("/apis/converted.example.com/{version}/namespaces/{target_namespace}/safes")
    };
    control_plane.api.post(&build_list_path("v1"), &custom_resource).assert_ok();

    let first_version = control_plane.api.get(DEFINITION)["spec"]["versions"][0].take();
    let second_version = merge_json(&first_version, &json!({"name": "v2", "storage": false}));
    let client = json!({"url": format!("https://127.0.0.1:{}/", find_free_port())});
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": client});
    let conversion = json!({"strategy": "Webhook", "webhook": webhook});
    let spec = json!({"versions": [first_version, second_version], "conversion": conversion});
    control_plane.api.merge_patch(DEFINITION, &json!({"spec": spec})).assert_ok();
    wait_until("v2 to be served and its conversion to fail", || {
        control_plane.api.get_response("/apis").text.contains("converted.example.com/v2")
            && control_plane
                .api
                .get_response(&build_list_path("v2"))
                .text
                .contains("conversion webhook")
    });

    let report = run_prune(1, &control_plane, &target_namespace, &[LOGIN_SECRET]);
    assert_contains_in_order(
        &report,
        &["cannot list safes.converted.example.com", "conversion webhook"],
    );
    assert!(target_namespace.find_secret().is_some());

    // The failing conversion webhook would block `prune` in the next test.
    let conversion = json!({"strategy": "None", "webhook": null});
    control_plane
        .api
        .merge_patch(DEFINITION, &json!({"spec": {"conversion": conversion}}))
        .assert_ok();
    wait_until("the v2 list request to succeed", || {
        control_plane.api.get_response(&build_list_path("v2")).code == 200
    });
}

#[test]
fn keeps_copy_on_404_for_discovered_kind() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let (_source_namespace, target_namespace) = create_orphan(&control_plane);
    create_crd(&control_plane.api, "absent.example.com", "Locker", "Namespaced");
    let proxy = FaultProxy::start(&control_plane);
    let flag = proxy.kubeconfig_flag(&control_plane, &control_plane.api.token);
    for (path, unread_resource) in [
        ("/lockers?", "lockers.absent.example.com"),
        ("/deployments?", "deployments"),
        ("/services?", "services"),
        ("/apis/absent.example.com/v1", "absent.example.com"),
    ] {
        proxy.set_rule(move |request| request.contains(path).then_some(Fault::Reject(404)));
        let report = run_prune(1, &control_plane, &target_namespace, &[LOGIN_SECRET, &flag]);
        assert_contains_in_order(
            &report,
            &[&format!("cannot list {unread_resource}, which may reference the object")],
        );
    }
    assert!(target_namespace.find_secret().is_some());
}

#[test]
fn parses_only_first_argument_as_kind() {
    let (_source_namespace, target_namespace) = create_orphan(&CURRENT_CLUSTER);
    for (arguments, error) in [
        (["secret", "secrets"], r#"has the name "secret/secrets""#),
        (["secret", "cm"], r#"has the name "secret/cm""#),
        (["secret", ""], "a NAME argument is empty"),
    ] {
        assert_contains_in_order(
            &run_prune(2, &CURRENT_CLUSTER, &target_namespace, &arguments),
            &[error],
        );
    }
    assert!(target_namespace.find_secret().is_some());
    let plan = assert_exit_code(
        0,
        &CURRENT_CLUSTER,
        &["prune", "cm,secret", LOGIN_SECRET, "-n", &target_namespace.name],
    );
    assert_contains_in_order(
        &plan,
        &[&format!("secret-steward prune cm,secret {LOGIN_SECRET} -n")],
    );
    assert_contains_in_order(
        &run_prune(0, &CURRENT_CLUSTER, &target_namespace, &["cm,secret", LOGIN_SECRET]),
        &["Deleted 1 object"],
    );
}

#[test]
fn prunes_orphaned_role_binding() {
    let target_namespace = Namespace::new(&CURRENT_CLUSTER, "team");
    let metadata = json!({"name": "orphaned", "annotations": {REPLICATED_FROM_VERSION: "1"}});
    let copy = json!({"metadata": metadata, "roleRef": {"kind": "ClusterRole", "name": "view"}});
    CURRENT_CLUSTER
        .api
        .with_field_manager("replicator")
        .post(&target_namespace.path("rolebindings"), &copy)
        .assert_ok();
    assert_contains_in_order(
        &run_prune(0, &CURRENT_CLUSTER, &target_namespace, &["rolebinding/orphaned"]),
        &["Deleted 1 object"],
    );
}

#[test]
fn audit_fails_when_workload_list_fails() {
    let namespace = Namespace::new(&CURRENT_CLUSTER, "unread");
    let proxy = FaultProxy::start(&CURRENT_CLUSTER);
    let flag = proxy.kubeconfig_flag(&CURRENT_CLUSTER, &CURRENT_CLUSTER.api.token);
    let arguments = ["audit", "--type=missing-secret", "-n", &namespace.name, &flag];
    assert_contains_in_order(&assert_exit_code(0, &CURRENT_CLUSTER, &arguments), &["No findings"]);
    proxy.set_rule(|request| request.contains("/deployments").then_some(Fault::Reject(500)));
    assert_contains_in_order(
        &assert_exit_code(2, &CURRENT_CLUSTER, &arguments),
        &["incomplete: cannot list deployments"],
    );
}
