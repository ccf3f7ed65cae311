//! Each keep reason, tested as the only thing that prevents a deletion.

use serde_json::json;

use crate::k8s::kind::Kind;
use crate::k8s::names::*;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::{CopyState, OrphanReason};
use crate::replication::evaluate::evaluation::evaluate;
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::evaluate::observed_state::{CleanupMode, ObservedState};
use crate::replication::objects::keep_reason::KeepReason::{self, *};
use crate::replication::testing::{FakeCluster, SOURCE_NAMESPACE};

/// The copy in `a` is due.
fn build_cluster_with_due_copy() -> FakeCluster {
    let mut cluster = FakeCluster::with_copies("a,b");
    cluster.set_targets("b");
    assert_eq!(cluster.get_state("a"), CopyState::Due);
    cluster
}

fn list_keep_reasons(cluster: &FakeCluster) -> Vec<KeepReason> {
    let statuses = evaluate(&cluster.observed_state()).statuses.into_iter();
    statuses
        .filter_map(
            |status| if let CopyState::Kept(reason) = status.state { Some(reason) } else { None },
        )
        .collect()
}

#[test]
fn keeps_copy_by_own_annotations() {
    for (key, value, reason) in [
        (REPLICATE_TO, "", IsSource),
        (REPLICATE_TO_MATCHING, "x", IsSource),
        (REPLICATE_FROM, "x/y", PullTarget),
        (REPLICATION_ALLOWED, "true", PullSource),
        (IGNORE, "true", Ignored),
        (PROTECT, "true", Protected),
        (REPLICATED_KEYS, "password", Edited),
        ("meta.helm.sh/release-name", "web", Adopted),
    ] {
        let mut cluster = build_cluster_with_due_copy();
        cluster.annotate_without_review("a", json!({key: value}));
        assert_eq!(list_keep_reasons(&cluster), [reason]);
    }
}

#[test]
fn keeps_copy_with_pull_target() {
    let mut cluster = build_cluster_with_due_copy();
    cluster
        .set
        .pull_targets
        .insert("a".into(), [ObjectKey::new(Kind::Secret, "d", "other")].into());
    assert_eq!(list_keep_reasons(&cluster), [PulledFrom]);
}

#[test]
fn keeps_copy_that_another_source_may_target() {
    for (annotations, expected) in [
        (json!({REPLICATE_TO: "a"}), vec![TargetedByAnother]),
        (json!({REPLICATE_TO_MATCHING: "name=a"}), vec![TargetedByAnother]),
        (json!({REPLICATE_TO: r"\Qd\E"}), vec![UnreadableTargets]),
        (json!({REPLICATE_TO_MATCHING: "x\0"}), vec![UnreadableTargets]),
        (json!({REPLICATE_TO: "d,(", REPLICATE_TO_MATCHING: "a: b"}), vec![]),
    ] {
        let mut cluster = build_cluster_with_due_copy();
        cluster.create("other", annotations);
        assert_eq!(list_keep_reasons(&cluster), expected);
        cluster.set_label(SOURCE_NAMESPACE, MODE, "observe");
        assert!(!list_keep_reasons(&cluster).contains(&TargetedByAnother));
    }
}

#[test]
fn keeps_restored_copy_unless_targeted_since() {
    for keeps_managers in [true, false] {
        let mut cluster = FakeCluster::with_copies("a,b");
        cluster.restore("a", keeps_managers);
        assert!(!cluster.get_status("a").has_foreign_data);
        cluster.store_inventories();
        cluster.set_targets("c");
        cluster.store_inventories();
        cluster.restore("b", keeps_managers);
        cluster.store_inventories();
        cluster.restart();
        assert_eq!(
            [cluster.get_state("a"), cluster.get_state("b")],
            [CopyState::Held(HoldReason::Restored), CopyState::Kept(Restored)]
        );
        cluster.annotate_without_review("a", json!({REPLICATED_KEYS: "password"}));
        assert_eq!(cluster.get_state("a"), CopyState::Kept(Edited));
    }
}

#[test]
fn patterns_and_selectors_share_budget_per_set() {
    let mut cluster = build_cluster_with_due_copy();
    let costly = [
        json!({REPLICATE_TO: format!("({}){{64}}", "x".repeat(240))}),
        json!({REPLICATE_TO_MATCHING: "!a,".repeat(5000) + "absent"}),
    ];
    let states = (0..5).map(|index| {
        cluster.create(&format!("tenant-{index}"), costly[index % 2].clone());
        cluster.get_state("a") == CopyState::Due
    });
    assert!(states.eq([true, true, true, true, false]));
}

#[test]
fn unreadable_pattern_keeps_copy_and_its_removal() {
    let mut cluster = FakeCluster::with_copies("a");
    cluster.add_consumer("a");
    cluster.set_targets("");
    cluster.store_inventories();
    let removal = cluster.get_status("a").removal;
    cluster.set_targets(r"\Qa\E");
    assert_eq!(
        (list_keep_reasons(&cluster), cluster.get_status("a").removal),
        (vec![UnreadableTargets], removal)
    );
}

#[test]
fn keeps_copies_of_ignored_source_after_deletion_or_edit() {
    let mut cluster = build_cluster_with_due_copy();
    cluster.annotate_without_review(SOURCE_NAMESPACE, json!({IGNORE: "true"}));
    assert_eq!(list_keep_reasons(&cluster), [SourceIgnored]);
    cluster.delete(SOURCE_NAMESPACE);
    assert_eq!(list_keep_reasons(&cluster), [SourceIgnored; 2]);
    cluster.store_inventories();
    cluster.restart();
    assert_eq!(list_keep_reasons(&cluster), [SourceIgnored; 2]);

    let mut cluster = FakeCluster::with_copies("a");
    cluster.run_during_downtime(|cluster| {
        cluster
            .annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: null, IGNORE: "true"}))
    });
    assert_eq!(list_keep_reasons(&cluster), [SourceIgnored]);
}

#[test]
fn keeps_copy_if_history_has_later_format() {
    let mut cluster = FakeCluster::with_copies("a");
    cluster.annotate_without_review(
        SOURCE_NAMESPACE,
        json!({REPLICATE_TO: "", PRIOR_TARGETS: r#"{"format":2}"#}),
    );
    assert_eq!(list_keep_reasons(&cluster), [NewerHistory]);
}

#[test]
fn copy_dropped_by_two_sources_belongs_to_last_to_push() {
    let mut cluster = FakeCluster::with_copies("a");
    cluster.set_label("other", MODE, "enforce");
    cluster.create("other", json!({REPLICATE_TO: "a"}));
    cluster.push("other");
    cluster.store_inventories();
    let mut missed = cluster.clone();
    for source_namespace in [SOURCE_NAMESPACE, "other"] {
        cluster.annotate_with_review(source_namespace, json!({REPLICATE_TO: "b"}));
    }
    assert_eq!(
        (cluster.get_state("a"), cluster.get_status("a").has_source_in("other")),
        (CopyState::Due, true)
    );

    // The last source to push is now unknown, so the copy is deleted only if both inventories allow
    // it.
    missed.run_during_downtime(|cluster| {
        cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "typo"}));
        cluster.annotate_without_review("other", json!({REPLICATE_TO: "b"}));
    });
    assert_eq!(missed.get_state("a"), CopyState::Held(HoldReason::UnmatchedTarget));
}

#[test]
fn ignored_source_keeps_orphan_with_uncertain_owner() {
    let mut cluster = FakeCluster::default();
    cluster.set_label(SOURCE_NAMESPACE, MODE, "observe");
    cluster.create(SOURCE_NAMESPACE, json!({REPLICATE_TO_MATCHING: "name=a"}));
    cluster.push(SOURCE_NAMESPACE);
    cluster.set_label("a", "name", "renamed");
    cluster.create("other", json!({REPLICATE_TO: "d", IGNORE: "true"}));
    assert_eq!(cluster.get_state("a"), CopyState::Orphaned(OrphanReason::SourceNotEnforced));
    cluster.annotate_without_review(SOURCE_NAMESPACE, json!({"rotated": "1"}));
    assert_eq!(cluster.get_state("a"), CopyState::Kept(SourceIgnored));
}

#[test]
fn without_inventories_only_unenforced_source_has_known_orphans() {
    let get_state = |cluster: &FakeCluster, cleanup| {
        let statuses = evaluate(&ObservedState { cleanup, ..cluster.observed_state() }).statuses;
        statuses.iter().find(|status| status.object.namespace == "a").unwrap().state
    };
    let mut cluster = build_cluster_with_due_copy();
    assert_eq!(get_state(&cluster, CleanupMode::Unknown), CopyState::Untargeted);
    assert_eq!(
        get_state(&cluster, CleanupMode::NotInstalled),
        CopyState::Orphaned(OrphanReason::NotInstalled)
    );
    assert_eq!(
        get_state(&cluster, CleanupMode::DisabledForKind),
        CopyState::Orphaned(OrphanReason::KindNotCleaned)
    );
    cluster.set_label(SOURCE_NAMESPACE, MODE, "observe");
    assert_eq!(
        get_state(&cluster, CleanupMode::Unknown),
        CopyState::Orphaned(OrphanReason::SourceNotEnforced)
    );
    cluster.set.inventories.clear();
    cluster.namespaces.set(SOURCE_NAMESPACE, None);
    assert_eq!(get_state(&cluster, CleanupMode::Unknown), CopyState::Untargeted);
}
