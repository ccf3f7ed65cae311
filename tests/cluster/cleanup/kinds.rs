//! Cleanup, audit and prune for the replicated kinds other than Secret.

use std::sync::Mutex;

use serde_json::{Value, json};

use crate::support::api::{build_references, extract_names, get_annotation, merge_json};
use crate::support::cluster::{LEGACY_CLUSTER, Sandbox, install_and_start};
use crate::support::doubles::mock_webhook::MockWebhook;
use crate::support::doubles::replicator::{Generation, Replicator};
use crate::support::namespace::{Namespace, build_service_account, join_names};
use crate::support::process::run_command;
use crate::support::programs::cli::{build_steward_command, list_audit_findings};
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{
    APPROVE, REPLICATE_TO, REPLICATED_FROM_SOURCE, REPLICATED_FROM_VERSION, RESYNC,
};

/// Returns the resource, a name and sample content for each replicated kind.
fn build_samples() -> [(&'static str, &'static str, Value); 5] {
    let role =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"});
    [
        ("secrets", "shared", json!({"data": {"key": "dg=="}})),
        ("configmaps", "shared", json!({"data": {"key": "v"}, "binaryData": {"logo": "dg=="}})),
        (
            "rolebindings",
            "system:Shared,a=b",
            json!({"roleRef": role, "subjects": [{"kind": "Group", "name": "dev"}]}),
        ),
        (
            "roles",
            "shared",
            json!({"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]}),
        ),
        ("serviceaccounts", "default", json!({"imagePullSecrets": [{"name": "shared"}]})),
    ]
}

fn has_copy(namespace: &Namespace, resource: &str, name: &str) -> bool {
    let copy = namespace.api.find(&namespace.path(&format!("{resource}/{name}")));
    copy.is_some_and(|copy| get_annotation(&copy, REPLICATED_FROM_VERSION).is_some())
}

fn build_object(name: &str, content: &Value, annotations: Value) -> Value {
    merge_json(content, &json!({"metadata": {"name": name, "annotations": annotations}}))
}

#[test]
fn deletes_dropped_copies_of_each_kind_and_keeps_tenant_objects() {
    let control_plane = Sandbox::current();
    let kinds = "secrets,configmaps,rolebindings";
    let _steward = install_and_start(
        &control_plane,
        &[&format!("--set=replication.kinds={{{kinds}}}")],
        &["--replication-kinds", kinds],
    );
    let mut replicator = Replicator::start_with(&control_plane, Generation::Legacy, &[]);
    let edits = [
        json!({"data": {"own": "dg=="}}),
        json!({"binaryData": {"own": "dg=="}}),
        json!({"subjects": [{"kind": "User", "name": "me"}]}),
    ];
    let generations = [Generation::Legacy, Generation::Current];
    let kinds = Vec::from_iter(build_samples().into_iter().zip(edits));
    let cases = generations
        .iter()
        .flat_map(|generation| kinds.iter().map(move |kind| (*generation, kind.clone())));
    for (generation, ((resource, name, content), edit)) in cases {
        // Only the legacy generation overwrites an existing object. After an upgrade, the current
        // generation annotates that object as a copy.
        replicator.upgrade(Generation::Legacy, &[]);
        let platform = Namespace::new_enforced(&control_plane, "platform");
        let [dropped, kept, overwritten, edited] = ["dropped", "kept", "taken", "edited"]
            .map(|prefix| Namespace::new(&control_plane, prefix));
        let targets = [&dropped, &kept, &overwritten, &edited];
        let path = format!("{resource}/{name}");
        overwritten.create(resource, &build_object(name, &content, json!({})));
        platform.create(
            resource,
            &build_object(name, &content, json!({REPLICATE_TO: join_names(&targets)})),
        );
        wait_until("the copies", || targets.iter().all(|target| has_copy(target, resource, name)));
        if generation == Generation::Current {
            replicator.upgrade(generation, generation.permissive_flags());
            wait_until("the source annotations", || {
                let mut copies =
                    targets.iter().map(|target| control_plane.api.get(&target.path(&path)));
                copies.all(|copy| get_annotation(&copy, REPLICATED_FROM_SOURCE).is_some())
            });
        }
        control_plane.api.merge_patch(&edited.path(&path), &edit).assert_ok();

        // Every RoleBinding counts as in use.
        let approval = (resource == "rolebindings").then_some("OPS-1");
        let narrowed =
            merge_json(&json!({REPLICATE_TO: format!("{kept},")}), &json!({APPROVE: approval}));
        let reply = control_plane
            .api
            .put(&platform.path(&path), &build_object(name, &content, narrowed))
            .assert_ok();
        let warns_of_comma = reply.warnings.concat().contains("Remove the extra comma");
        assert_eq!(warns_of_comma, generation == Generation::Legacy, "{reply:?}");
        platform.wait_for_event("Deleted 1 copy");
        assert_eq!(
            targets.map(|target| has_copy(target, resource, name)),
            [false, true, true, true],
            "{resource}"
        );
    }

    // secret-steward can't resync a RoleBinding, so it reports the copy as missing.
    let (resource, _, content) = &build_samples()[2];
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let team_a = Namespace::new(&control_plane, "b");
    let path = platform.path("rolebindings/raced");
    let revert = json!({"metadata": {"annotations": {REPLICATE_TO: team_a.name}}});
    platform.create(resource, &build_object("raced", content, json!({REPLICATE_TO: team_a.name})));
    wait_until("the copy", || has_copy(&team_a, resource, "raced"));
    let pending_revert = Mutex::new(Some((control_plane.api.clone(), path.clone())));
    let _hook = MockWebhook::start(&control_plane, &team_a, "DELETE", move |_| {
        pending_revert
            .lock()
            .unwrap()
            .take()
            .map(|(api, path)| api.merge_patch(&path, &revert).assert_ok());
        json!({})
    });
    replicator.while_paused(|| {
        control_plane
            .api
            .merge_patch(
                &path,
                &json!({"metadata": {"annotations": {REPLICATE_TO: "default", APPROVE: "OPS-1"}}}),
            )
            .assert_ok();
        platform.wait_for_event_with_reason(
            "CopyMissing",
            "secret-steward is not allowed to annotate this source",
        );
    });
    assert_eq!(get_annotation(&control_plane.api.get(&path), RESYNC), None);
}

#[test]
fn audit_reports_all_kinds_and_prune_keeps_overwritten_default_account() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&LEGACY_CLUSTER, prefix));
    [&platform, &team].iter().for_each(|namespace| drop(namespace.wait_for_token("default")));
    for (resource, name, content) in build_samples() {
        let source = build_object(name, &content, json!({REPLICATE_TO: team.name}));
        let path = platform.path(&format!("{resource}/{name}"));
        match resource {
            "serviceaccounts" => drop(LEGACY_CLUSTER.api.merge_patch(&path, &source).assert_ok()),
            _ => drop(platform.create(resource, &source)),
        }
        wait_until("the copy", || has_copy(&team, resource, name));
        LEGACY_CLUSTER
            .api
            .merge_patch(&path, &json!({"metadata": {"annotations": {REPLICATE_TO: null}}}))
            .assert_ok();
    }

    let reported = list_audit_findings(&LEGACY_CLUSTER, &["-n", &team.name]);
    let prunable_by_kind: Vec<_> = reported
        .iter()
        .map(|finding| (finding["kind"].as_str().unwrap(), finding["prunable"] == true))
        .collect();
    // The Secret is in use, because the ServiceAccount's copy references it.
    assert_eq!(
        prunable_by_kind,
        [
            ("ConfigMap", true),
            ("Role", false),
            ("RoleBinding", true),
            ("Secret", false),
            ("ServiceAccount", false)
        ]
    );
    let backup = LEGACY_CLUSTER.dir.path(&format!("{team}.json"));
    run_command(
        build_steward_command(&LEGACY_CLUSTER)
            .args(["prune", "-n", &team.name, "--yes", "--backup", &backup]),
    );
    let list_copy_presence =
        || build_samples().map(|(resource, name, _)| has_copy(&team, resource, name));
    assert_eq!(list_copy_presence(), [true, false, false, true, true]);
    run_command(LEGACY_CLUSTER.kubectl().args(["create", "-f", &backup]));
    assert_eq!(list_copy_presence(), [true; 5]);
}

#[test]
fn carry_over_allows_replicator_to_update_service_account_copy() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new_enforced(&LEGACY_CLUSTER, prefix));
    let build_source = |pull_secrets: Value| {
        build_object(
            "builder",
            &merge_json(
                &build_service_account("builder"),
                &json!({"imagePullSecrets": pull_secrets}),
            ),
            json!({REPLICATE_TO: team.name}),
        )
    };
    platform.create("serviceaccounts", &build_source(json!([{"name": "old"}])));
    wait_until("the copy", || has_copy(&team, "serviceaccounts", "builder"));
    let token = team.wait_for_token("builder");
    for expected in [vec!["new"], vec![]] {
        LEGACY_CLUSTER
            .api
            .merge_patch(
                &platform.service_account_path("builder"),
                &json!({"imagePullSecrets": build_references(&expected)}),
            )
            .assert_ok();
        wait_until_eq(
            || extract_names(&team.get_service_account("builder")["imagePullSecrets"]),
            expected,
        );
    }
    assert_eq!(team.list_tokens("builder"), [token]);
}
