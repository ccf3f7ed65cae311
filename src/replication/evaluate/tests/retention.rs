//! Which of the replicator's deletes are denied, and what then happens to the copy.

use std::collections::BTreeSet;

use serde_json::json;

use crate::k8s::kind::Kind;
use crate::k8s::names::*;
use crate::replication::dry_run::source_deletion::SourceDeletion;
use crate::replication::evaluate::copy_state::CopyState::{Behind, Current, Due, Held, Missing};
use crate::replication::evaluate::copy_state::UndeliveredReason::NotPushedYet;
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::evaluate::observed_state::ObservedState;
use crate::replication::evaluate::retention::is_retained;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::state::policy::{HoldInUse, RetentionScope};
use crate::replication::state::target_removal::RemovalCause;
use crate::replication::testing::{FakeCluster, SOURCE_NAMESPACE};

type ClusterChange = fn(&mut FakeCluster);

/// A pod mounts the copy in `a`, and nothing uses the one in `b`.
fn build_cluster() -> FakeCluster {
    let mut cluster = FakeCluster::with_copies("a,b");
    cluster.add_consumer("a");
    cluster
}

fn is_retained_after(change: ClusterChange) -> bool {
    let mut cluster = build_cluster();
    change(&mut cluster);
    is_retained(&cluster.observed_state(), "a")
}

fn format_deletion_warnings(cluster: &FakeCluster, source_namespace: &str) -> Vec<String> {
    let observed = cluster.observed_state();
    SourceDeletion::evaluate(&observed, source_namespace, &cluster.set.sources[source_namespace])
        .format_warnings(&observed.key.in_namespace(source_namespace), &cluster.consumers)
}

/// Replaces the source with one whose type differs from that of both copies.
fn recreate_with_other_type(cluster: &mut FakeCluster) {
    cluster.delete(SOURCE_NAMESPACE);
    cluster.create(SOURCE_NAMESPACE, json!({REPLICATE_TO: "a,b"}));
    let mut source = (*cluster.set.sources[SOURCE_NAMESPACE]).clone();
    source.created_at = cluster.now();
    cluster.objects.get_mut(SOURCE_NAMESPACE).unwrap()["metadata"]["creationTimestamp"] =
        json!(source.created_at);
    let uid = source.revision.uid.clone();
    cluster.set.sources.insert(SOURCE_NAMESPACE.into(), source.into());
    let copy_uids = cluster.set.copies.values().map(|copy| copy.revision.uid.clone());
    cluster.set.set_type_conflicts(&uid, BTreeSet::from_iter(copy_uids));
}

#[test]
fn retains_tracked_copy_whether_or_not_cache_shows_the_drop() {
    let changes: [ClusterChange; 5] = [
        |_| {},
        |cluster| cluster.delete(SOURCE_NAMESPACE),
        |cluster| cluster.run_during_downtime(|cluster| cluster.delete(SOURCE_NAMESPACE)),
        |cluster| {
            cluster.delete(SOURCE_NAMESPACE);
            cluster.namespaces.set(SOURCE_NAMESPACE, None);
        },
        |cluster| {
            cluster.policy.retention = RetentionScope::Enrolled;
            cluster.set_label("a", MODE, "observe");
        },
    ];
    assert_eq!(changes.map(is_retained_after), [true; 5]);
}

#[test]
fn does_not_retain_exempt_copy() {
    let changes: [(&str, ClusterChange); 9] = [
        ("holdInUse", |cluster| cluster.policy.hold_in_use = HoldInUse::Never),
        ("unknown account", |cluster| cluster.replicator.service_account = None),
        ("not enrolled", |cluster| cluster.policy.retention = RetentionScope::Enrolled),
        ("observe", |cluster| cluster.set_label(SOURCE_NAMESPACE, MODE, "observe")),
        ("no inventory", |cluster| cluster.store_inventory(SOURCE_NAMESPACE, None)),
        ("another UID", |cluster| cluster.restore("a", true)),
        ("keep reason", |cluster| cluster.annotate_without_review("a", json!({IGNORE: "true"}))),
        ("ignored source", |cluster| {
            cluster.annotate_without_review(SOURCE_NAMESPACE, json!({IGNORE: "true"}))
        }),
        ("deleted ignored source", |cluster| {
            cluster.annotate_without_review(SOURCE_NAMESPACE, json!({IGNORE: "true"}));
            cluster.store_inventories();
            cluster.run_during_downtime(|cluster| cluster.delete(SOURCE_NAMESPACE));
        }),
    ];
    for (name, change) in changes {
        assert!(!is_retained_after(change), "{name}");
    }
}

#[test]
fn retains_only_kinds_with_keys() {
    let cluster = build_cluster();
    for (kind, expected) in [(Kind::ConfigMap, true), (Kind::RoleBinding, false)] {
        let key = &ReconcileKey::new(kind, "db-login");
        assert_eq!(is_retained(&ObservedState { key, ..cluster.observed_state() }, "a"), expected);
    }
}

#[test]
fn identifies_replicator_by_exact_username() {
    let replicator = build_cluster().replicator;
    for (username, expected) in [
        ("system:serviceaccount:system:replicator", true),
        ("system:serviceaccount:team:replicator", false),
        ("system:serviceaccount:system:replicator-2", false),
        ("system:replicator", false),
        ("", false),
    ] {
        assert_eq!(replicator.has_username(username), expected, "{username}");
    }
}

#[test]
fn deletion_warning_names_held_copies_and_prune_command() {
    assert_eq!(
        format_deletion_warnings(&build_cluster(), SOURCE_NAMESPACE),
        ["1 copy will be held, in \"a\"; 1 is in use. To delete all copies now: secret-steward \
          prune --source home/db-login --include-held --yes --backup copies.json"]
    );
    let unused = FakeCluster::with_copies("a,b");
    assert_eq!(format_deletion_warnings(&unused, SOURCE_NAMESPACE), [""; 0]);
}

#[test]
fn deletion_warning_names_unretained_copies_in_use() {
    let mut cluster = build_cluster();
    cluster.policy.hold_in_use = HoldInUse::Never;
    assert_eq!(
        format_deletion_warnings(&cluster, SOURCE_NAMESPACE),
        [
            "the replicator will immediately delete or empty 1 copy in use, in \"a\". To restore the \
          content, create the source again"
        ]
    );
}

#[test]
fn unanchored_delete_warns_only_about_unretained_copy() {
    let mut cluster = FakeCluster::with_copies("team-a");
    cluster.create("other", json!({REPLICATE_TO: "a"}));
    assert_eq!(format_deletion_warnings(&cluster, "other"), [""; 0]);

    cluster.store_inventory(SOURCE_NAMESPACE, None);
    let warnings = format_deletion_warnings(&cluster, "other");
    assert!(warnings[0].contains("will also delete 1 copy of another source"), "{warnings:?}");
}

#[test]
fn recreated_source_adopts_surviving_copies() {
    let mut cluster = build_cluster();
    cluster.delete(SOURCE_NAMESPACE);
    cluster.store_inventories();
    assert_eq!(["a", "b"].map(|name| cluster.get_state(name)), [Held(HoldReason::InUse), Due]);

    cluster.create(SOURCE_NAMESPACE, json!({REPLICATE_TO: "a,b"}));
    assert_eq!(cluster.get_state("a"), Behind(NotPushedYet));
    cluster.push(SOURCE_NAMESPACE);
    assert_eq!(["a", "b"].map(|name| cluster.get_state(name)), [Current; 2]);
}

#[test]
fn copy_with_earlier_type_stays_dropped_until_replaced() {
    let mut cluster = build_cluster();
    recreate_with_other_type(&mut cluster);
    cluster.store_inventories();
    let held = cluster.get_status("a");
    assert_eq!((held.state, cluster.get_state("b")), (Held(HoldReason::InUse), Due));
    assert_eq!(held.removal.unwrap().cause, RemovalCause::SourceDeleted);

    // The approval changes the source, and the push that follows must not revert it.
    cluster.approve(&held.approval_id.unwrap());
    cluster.push(SOURCE_NAMESPACE);
    cluster.store_inventories();
    assert_eq!(cluster.get_state("a"), Due);

    cluster.delete("a");
    assert_eq!(cluster.get_state("a"), Missing(NotPushedYet));
    cluster.push(SOURCE_NAMESPACE);
    assert_eq!(cluster.get_state("a"), Current);
}
