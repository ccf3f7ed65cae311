//! Tests which requests the chart's admission policies deny to secret-steward's ServiceAccount.
//! The policies also apply in every other test on Kubernetes 1.34.

use serde_json::{Value, json};

use crate::support::api::{ApiResponse, encode_base64};
use crate::support::cluster::CURRENT_CLUSTER;
use crate::support::inventory::STEWARD_CONFIG_MAPS_PATH;
use crate::support::namespace::{Namespace, build_login_secret};
use crate::support::steward::{CERTIFICATE_SECRET_PATH, WEBHOOK_CONFIGURATION_PATH};
use crate::support::wait::wait_until;
use crate::support::{APPROVE, IGNORE, MODE, PROTECT, REPAIR, REPLICATE_TO, RESYNC};

fn with_dry_run(path: &str) -> String {
    format!("{path}?dryRun=All")
}

#[track_caller]
fn assert_forbidden(reply: ApiResponse, expected_message: &str) {
    assert!(reply.code == 403 && reply.text.contains(expected_message), "{reply:?}");
}

fn build_annotation_patch(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

#[test]
fn policies_allow_only_required_writes() {
    let steward_api = CURRENT_CLUSTER.api.with_token(&CURRENT_CLUSTER.create_steward_token());
    let [platform, team, protected, owner] = ["platform", "team", "guarded", "owner"]
        .map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    platform.replicate_to(&[&team, &protected]);
    protected.annotate_secret(json!({PROTECT: "true"}));
    owner.create("secrets", &build_login_secret(json!({})));
    wait_until("the policy to apply", || {
        steward_api.delete(&with_dry_run(&owner.secret_path())).code == 403
    });

    steward_api.delete(&with_dry_run(&team.secret_path())).assert_ok();
    for namespace in [&owner, &platform, &protected] {
        assert_forbidden(
            steward_api.delete(&with_dry_run(&namespace.secret_path())),
            "only what the replicator pushed",
        );
    }

    let source_path = with_dry_run(&platform.secret_path());
    let resync_patch = json!({"metadata": {"annotations": {RESYNC: "now", "stamp": "1"}, "labels": {"stamp": "1"}}});
    steward_api.merge_patch(&source_path, &resync_patch).assert_ok();
    for patch in [
        json!({"data": {"password": encode_base64("ours")}}),
        build_annotation_patch(json!({REPLICATE_TO: "kube-system"})),
        build_annotation_patch(json!({REPLICATE_TO: null})),
        build_annotation_patch(json!({APPROVE: "ours"})),
        build_annotation_patch(json!({IGNORE: "true"})),
    ] {
        assert_forbidden(
            steward_api.merge_patch(&source_path, &patch),
            "only its resync annotations",
        );
    }
    let aws_auth_path = owner.path("configmaps/aws-auth");
    owner.create("configmaps", &json!({"metadata": {"name": "aws-auth"}}));
    for path in [&aws_auth_path, &owner.secret_path(), &team.secret_path()] {
        assert_forbidden(
            steward_api
                .merge_patch(&with_dry_run(path), &build_annotation_patch(json!({RESYNC: "now"}))),
            "only its own objects, and sources",
        );
    }

    let create_config_map = |metadata| {
        steward_api.post(&with_dry_run(STEWARD_CONFIG_MAPS_PATH), &json!({"metadata": metadata}))
    };
    create_config_map(json!({"name": "secret-steward-inventory-1"})).assert_ok();
    assert_forbidden(create_config_map(json!({"name": "aws-auth"})), "only its own objects");
    let replicated_metadata =
        json!({"name": "secret-steward-inventory-1", "annotations": {REPLICATE_TO: "kube-system"}});
    assert_forbidden(create_config_map(replicated_metadata), "its own objects replicated");
    assert_forbidden(
        steward_api.merge_patch(
            &with_dry_run(CERTIFICATE_SECRET_PATH),
            &build_annotation_patch(json!({REPLICATE_TO: ".*"})),
        ),
        "its own objects replicated",
    );
}

/// A policy that matched these requests could fail any client's create in a newly created
/// namespace.
#[test]
fn rbac_denies_create_outside_release_namespace_without_policy() {
    let steward_api = CURRENT_CLUSTER.api.with_token(&CURRENT_CLUSTER.create_steward_token());
    let team = Namespace::new(&CURRENT_CLUSTER, "team");
    let build_object =
        |kind| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "planted"}});
    let kinds = [("secrets", "Secret"), ("configmaps", "ConfigMap")];
    wait_until("the policy to apply", || {
        steward_api.post(&with_dry_run(STEWARD_CONFIG_MAPS_PATH), &build_object("ConfigMap")).code
            == 403
    });
    for (resource, kind) in kinds {
        let collection_path = team.path(resource);
        assert_forbidden(
            steward_api.post(&collection_path, &build_object(kind)),
            "cannot create resource",
        );
        // The ServiceAccount may patch, and a server-side apply is a patch that can create.
        assert_forbidden(
            steward_api.apply(&format!("{collection_path}/planted"), &build_object(kind)),
            "is forbidden",
        );
        assert!(CURRENT_CLUSTER.api.find(&format!("{collection_path}/planted")).is_none());
    }

    let metadata = json!({"name": "creator"});
    let rule =
        json!({"apiGroups": [""], "resources": ["secrets", "configmaps"], "verbs": ["create"]});
    team.create("roles", &json!({"metadata": metadata, "rules": [rule]}));
    let subject =
        json!({"kind": "ServiceAccount", "namespace": "secret-steward", "name": "secret-steward"});
    let role = json!({"kind": "Role", "name": "creator"});
    team.create(
        "rolebindings",
        &json!({"metadata": metadata, "subjects": [subject], "roleRef": role}),
    );
    for (resource, kind) in kinds {
        wait_until("the create to succeed", || {
            steward_api.post(&with_dry_run(&team.path(resource)), &build_object(kind)).code == 201
        });
    }
}

#[test]
fn policies_restrict_evictions_and_webhook_patches() {
    let steward_api = CURRENT_CLUSTER.api.with_token(&CURRENT_CLUSTER.create_steward_token());
    let evict_pod = |labels| {
        let namespace = Namespace::with_labels(&CURRENT_CLUSTER, "pods", labels);
        let pod = namespace.create_consumer("Pod");
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": namespace.name}});
        steward_api.post(&with_dry_run(&format!("{pod}/eviction")), &eviction)
    };
    let patch_webhook_configuration = |path: &str, value: Value| {
        steward_api.json_patch(
            &with_dry_run(WEBHOOK_CONFIGURATION_PATH),
            &json!([{"op": "add", "path": path, "value": value}]),
        )
    };
    wait_until("the policy to apply", || {
        patch_webhook_configuration("/webhooks/0/namespaceSelector", json!({})).code == 403
    });

    evict_pod(json!({MODE: "enforce", REPAIR: "true"})).assert_ok();
    for labels in [
        json!({MODE: "enforce"}),
        json!({MODE: "observe", REPAIR: "true"}),
        json!({REPAIR: "true"}),
    ] {
        assert_forbidden(evict_pod(labels), "only where repair is asked for");
    }
    patch_webhook_configuration(
        "/webhooks/0/clientConfig/caBundle",
        json!(encode_base64("another")),
    )
    .assert_ok();
    for (path, value) in [
        ("/webhooks/0/rules/0/resources", json!(["*"])),
        ("/webhooks/0/clientConfig/url", json!("https://127.0.0.1:1/")),
        ("/webhooks/0/failurePolicy", json!("Fail")),
        ("/metadata/annotations/note", json!("ours")),
    ] {
        assert_forbidden(patch_webhook_configuration(path, value), "only caBundle");
    }
}
