use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::finding::Finding;
use super::generated_secret::GeneratedSecret;
use super::leaked_token::{TokenPolicy, evaluate_leak, has_tracking_period_elapsed};
use super::replication::build_replication_finding;
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::consumers::rules::consumers::{ConsumerLocation, Reference, ReferenceKind, UnreadKind};
use crate::consumers::rules::usage::UsageIndex;
use crate::k8s::kind::Kind;
use crate::k8s::names::*;
use crate::k8s::object_key::ObjectKey;
use crate::replication::testing::FakeCluster;
use crate::stale_pods::rules::testing::build_identities;
use crate::testing::{NOW, build_source, load_fixture, with_annotation, with_metadata};

const POLICY: TokenPolicy = TokenPolicy {
    older_than: Duration::from_hours(1),
    assume_unused: false,
    is_use_tracked: true,
    now: NOW,
};

fn evaluate_token(patch: Value, usage: &UsageIndex, policy: TokenPolicy) -> Option<Finding> {
    let mut secret = json!({"metadata": {
        "name": "app-token-x7k2p",
        "creationTimestamp": NOW - Duration::from_hours(2),
        "annotations": {SERVICE_ACCOUNT_NAME: "app", SERVICE_ACCOUNT_UID: "new"},
        "managedFields": [{"manager": "kube-controller-manager", "fieldsV1": {"f:type": {}}}],
    }});
    json_patch::merge(&mut secret["metadata"], &patch);
    let mut account = build_identities(NOW).account("app").unwrap().clone();
    account.secrets = ["app-token-live1".into()].into();
    with_metadata(&secret, |metadata| {
        evaluate_leak(
            GeneratedSecret::from_metadata(metadata)?,
            "a",
            &metadata.name,
            &account,
            usage,
            policy,
        )
    })
}

/// Returns the text of the finding's blocker, or `None` if the finding is prunable.
fn get_blocker(finding: Option<Finding>) -> Option<String> {
    let finding = finding.unwrap();
    let blocker = finding.reason.split_once(", but ").map(|(_, blocker)| blocker.to_string());
    assert_eq!(finding.prune_target.is_none(), blocker.is_some());
    blocker
}

#[test]
fn ignores_listed_foreign_manual_and_terminating_tokens() {
    for patch in [
        json!({"name": "app-token-live1"}),
        json!({"annotations": {SERVICE_ACCOUNT_UID: "earlier"}}),
        json!({"managedFields": [{"manager": "kubectl-create", "fieldsV1": {"f:type": {}}}]}),
        json!({"deletionTimestamp": NOW}),
    ] {
        assert!(evaluate_token(patch, &UsageIndex::default(), POLICY).is_none());
    }
}

#[test]
fn each_blocker_prevents_pruning_of_leaked_token() {
    let unused = UsageIndex::default();
    let last_used_patch = |date: &str| json!({"labels": {LAST_USED: date}});
    let assume_unused = TokenPolicy { is_use_tracked: false, assume_unused: true, ..POLICY };
    // `NOW` is 2027-01-15.
    for (patch, policy, expected) in [
        (json!({}), POLICY, None),
        (json!({}), assume_unused, None),
        (last_used_patch("2026-12-15"), POLICY, None),
        (
            last_used_patch("2026-12-16"),
            assume_unused,
            Some("the token authenticated in the last 30 days"),
        ),
        (last_used_patch("soon"), POLICY, Some("the token authenticated in the last 30 days")),
        (
            json!({}),
            TokenPolicy { is_use_tracked: false, ..POLICY },
            Some(
                "this cluster does not record whether an external client uses the token. If none \
                 does, pass --assume-unused",
            ),
        ),
        (json!({"creationTimestamp": NOW}), POLICY, Some("the Secret is newer than --older-than")),
        (json!({"managedFields": null}), POLICY, Some("the Secret may have been created manually")),
        (
            json!({"annotations": {PROTECT: "true"}}),
            POLICY,
            Some("the Secret or its ServiceAccount has secret-steward.io/ignore or protect"),
        ),
    ] {
        assert_eq!(
            get_blocker(evaluate_token(patch.clone(), &unused, policy)).as_deref(),
            expected,
            "{patch}"
        );
    }
    let mut forbidden_usage = UsageIndex::default();
    forbidden_usage.unread_kinds.insert(UnreadKind {
        resource: "persistentvolumes".into(),
        location: ConsumerLocation::CrossNamespace,
        error: None,
    });
    assert_eq!(get_blocker(evaluate_token(json!({}), &forbidden_usage, POLICY)), None);
    let mut failed_usage = UsageIndex::default();
    failed_usage.unread_kinds.insert(UnreadKind {
        resource: "vaults.example.com".into(),
        location: ConsumerLocation::UnscannedGroup,
        error: Some("the request timed out".into()),
    });
    assert_eq!(
        get_blocker(evaluate_token(json!({}), &failed_usage, POLICY)).unwrap(),
        "secret-steward cannot list vaults.example.com, which may reference the object"
    );
    forbidden_usage.unread_kinds.insert(UnreadKind {
        resource: "pods".into(),
        location: ConsumerLocation::SameNamespace,
        error: None,
    });
    assert_eq!(
        get_blocker(evaluate_token(json!({}), &forbidden_usage, POLICY)).unwrap(),
        "you are not allowed to list pods, which may reference the object"
    );
    assert_eq!(
        ["2026-12-16", "2026-12-17", ""].map(|since| has_tracking_period_elapsed(since, NOW)),
        [true, false, false]
    );
}

#[test]
fn keeps_pull_secret_if_user_created_or_backing_token_in_use() {
    let build_pull_secret = |manager: &str| {
        let managers = json!([{"manager": manager, "fieldsV1": {"f:type": {}}}]);
        json!({"name": "app-dockercfg-x7k2p", "annotations": {OPENSHIFT_TOKEN_SECRET: "t"}, "managedFields": managers})
    };
    let mut usage = UsageIndex::default();
    assert_eq!(
        get_blocker(evaluate_token(
            build_pull_secret("openshift-controller-manager"),
            &usage,
            POLICY
        )),
        None
    );
    assert!(
        get_blocker(evaluate_token(build_pull_secret("kubectl-create"), &usage, POLICY))
            .unwrap()
            .contains("created manually")
    );
    let token =
        (ObjectKey::new(Kind::Secret, "a", "t"), Reference::with_all_keys(ReferenceKind::Required));
    with_metadata(&json!({"metadata": {"name": "p"}}), |pod| {
        usage.add_references("Pod", pod, [token])
    });
    assert_eq!(
        get_blocker(evaluate_token(
            build_pull_secret("openshift-controller-manager"),
            &usage,
            POLICY
        ))
        .unwrap(),
        "its token is in use"
    );
}

fn find_orphans(snapshot: &ClusterSnapshot) -> impl Iterator<Item = Finding> {
    let dropped = snapshot.evaluate().into_iter().filter(|status| status.state.is_dropped());
    dropped.filter_map(|status| {
        build_replication_finding(&status, snapshot, &UsageIndex::default(), false)
    })
}

fn evaluate_copy(kind: Kind, copy: &Value, sources: &[Value]) -> Option<Finding> {
    let mut snapshot = ClusterSnapshot::default();
    for object in sources.iter().chain([copy]) {
        with_metadata(object, |metadata| snapshot.insert_metadata(kind, metadata));
    }
    find_orphans(&snapshot).last()
}

#[test]
fn held_or_possibly_held_copy_is_not_prunable() {
    let mut world = FakeCluster::with_copies("a,b");
    world.policy.hold_above = Some(1);
    world.set_targets("c");
    let collect_blockers = |world: &FakeCluster, can_read_inventories| {
        let mut snapshot = ClusterSnapshot::from_model(world);
        Arc::make_mut(&mut snapshot.installation).can_list_inventories = can_read_inventories;
        let findings = find_orphans(&snapshot).filter(|finding| finding.namespace == "a");
        Vec::from_iter(
            findings
                .into_iter()
                .map(|finding| (finding.state.unwrap().name(), get_blocker(Some(finding)))),
        )
    };
    assert_eq!(
        collect_blockers(&world, true),
        [(
            "held",
            Some("the copy is held because a change that drops more copies than replication.holdAbove (1) needs approval".into())
        )]
    );
    let unread = collect_blockers(&world, false);
    assert!(
        matches!(&unread[..], [("untargeted", Some(reason))] if reason.contains("inventories"))
    );
    world.approve("OPS-1");
    assert_eq!(collect_blockers(&world, true), [("due", None)]);
}

#[test]
fn only_replicator_created_fixtures_are_prunable() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/replicator");
    let list_files =
        |directory| std::fs::read_dir(directory).unwrap().map(|file| file.unwrap().path());
    let paths = list_files(std::path::PathBuf::from(directory)).flat_map(list_files);
    let mut prunable: Vec<_> = paths
        .filter(|path| {
            let object: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
            let kind = Kind::ALL.into_iter().find(|kind| object["kind"] == kind.name()).unwrap();
            evaluate_copy(kind, &object, &[]).is_some_and(|finding| finding.prune_target.is_some())
        })
        .map(|path| path.file_stem().unwrap().to_str().unwrap().to_string())
        .collect();
    prunable.sort();
    // Both replicator generations have fixtures with these names.
    prunable.dedup();
    let expected = [
        "configmap-copy",
        "rolebinding-copy",
        "secret-copy",
        "secret-dockerconfigjson-copy",
        "secret-edited-copy-added-annotation",
        "secret-handed-over-copy",
        "secret-handed-over-copy-before-push",
        "secret-keep-owner-references-copy",
        "secret-matching-copy",
        "secret-other-manager-name-copy",
        "secret-rolled-back-copy",
        "secret-strip-labels-copy",
        "secret-tls-copy",
        "secret-two-managers-copy",
        "secret-upgraded-copy",
        "secret-upgraded-copy-before",
    ];
    assert_eq!(prunable, expected);
}

#[test]
fn targeted_or_undecidable_copy_is_not_prunable() {
    let copy = load_fixture("replicator/copies/secret-copy.json");
    let evaluate_with_source =
        |annotations| evaluate_copy(Kind::Secret, &copy, &[build_source("other", 1, annotations)]);
    assert!(evaluate_with_source(json!({REPLICATE_TO: "team-.*"})).is_none());
    assert_eq!(get_blocker(evaluate_with_source(json!({REPLICATE_TO: "b"}))), None);
    assert!(
        get_blocker(evaluate_with_source(json!({REPLICATE_TO_MATCHING: "a=b"})))
            .unwrap()
            .contains("unsupported syntax")
    );
    assert!(
        get_blocker(evaluate_with_source(json!({REPLICATE_TO: "b", IGNORE: "true"})))
            .unwrap()
            .contains("source has secret-steward.io/ignore")
    );
    assert!(
        evaluate_copy(Kind::Secret, &with_annotation(&copy, REPLICATE_FROM, "x/y"), &[]).is_none()
    );
}
