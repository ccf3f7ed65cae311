//! Ownership and blocked pushes under replicator 2.12.5 and later, across an upgrade, and while the
//! generation is unknown.

use serde_json::json;

use crate::k8s::kind::Kind;
use crate::k8s::names::*;
use crate::replication::evaluate::copy_state::{
    CopyState, OrphanReason, UndeliveredReason, UnknownReason,
};
use crate::replication::evaluate::evaluation::evaluate;
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::evaluate::observed_state::ObservedState;
use crate::replication::evaluate::remediation::KubectlFormatter;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::block::BlockReason;
use crate::replication::objects::keep_reason::KeepReason;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::replicator::config::ReplicatorSetting;
use crate::replication::replicator::version::ReplicatorGeneration::{Current, Legacy};
use crate::replication::testing::{FakeCluster, SOURCE_NAMESPACE};

const OTHER: &str = "other";
const UNAUTHORIZED: CopyState = CopyState::Blocked(BlockReason::PushNotAuthorized);
const MISMATCHED: CopyState = CopyState::Blocked(BlockReason::ListMismatch);
const MISSING: CopyState = CopyState::Missing(UndeliveredReason::NotPushedYet);
const UNKNOWN_VERSION: UnknownReason = UnknownReason::Replicator(ReplicatorSetting::Version);

fn find_status(
    cluster: &FakeCluster,
    source_namespace: &str,
    namespace: &str,
) -> Option<CopyStatus> {
    evaluate(&cluster.observed_state())
        .filter_by_source(source_namespace)
        .find(|status| status.object.namespace == namespace)
        .cloned()
}

fn find_state(cluster: &FakeCluster, source_namespace: &str, namespace: &str) -> Option<CopyState> {
    find_status(cluster, source_namespace, namespace).map(|status| status.state)
}

/// The source in `SOURCE_NAMESPACE` has copies in `a` and `b`. The source in `OTHER` also targets
/// `b`.
fn build_two_sources() -> FakeCluster {
    let mut cluster = FakeCluster::for_generation(Current, "a,b");
    cluster.set_label(OTHER, MODE, "enforce");
    cluster.create(OTHER, json!({REPLICATE_TO: "b"}));
    cluster.push(OTHER);
    cluster.store_inventories();
    cluster
}

/// `team-a` has a copy that `team|b` matches only with the legacy anchoring.
fn upgrade_with_partial_match() -> FakeCluster {
    let mut cluster = FakeCluster::for_generation(Legacy, "team|b");
    cluster.replicator.generation = Some(Current);
    cluster.push(SOURCE_NAMESPACE);
    cluster
}

#[test]
fn unknown_generation_may_overwrite_object_in_partially_matched_namespace() {
    let mut cluster = FakeCluster::for_generation(Legacy, "team|b");
    cluster.replicator.generation = None;
    let list_sources =
        |cluster: &FakeCluster| evaluate(&cluster.observed_state()).overwriting_sources;
    assert!(list_sources(&cluster).is_empty());

    cluster.delete("team-a");
    cluster.set.occupied.insert("team-a".into());
    assert!(list_sources(&cluster).contains(SOURCE_NAMESPACE));
}

#[test]
fn owner_drops_copy_despite_other_targeting_source() {
    let mut cluster = build_two_sources();
    let blocked = find_status(&cluster, OTHER, "b").unwrap();
    assert_eq!(blocked.state, CopyState::Blocked(BlockReason::OwnedByAnotherSource));
    assert_eq!(blocked.conflicting_namespace(), Some(SOURCE_NAMESPACE));

    let warnings = cluster.set_targets("a");
    assert!(warnings.concat().contains("A handover avoids the gap"), "{warnings:?}");
    assert!(!warnings.concat().contains("other/"), "{warnings:?}");
    let dropped = find_status(&cluster, SOURCE_NAMESPACE, "b").unwrap();
    let successor = dropped.successor.as_ref().map(|source| source.namespace.as_str());
    assert_eq!((dropped.state, successor), (CopyState::Due, Some(OTHER)));
    assert_eq!(
        find_state(&cluster, OTHER, "b"),
        Some(CopyState::Blocked(BlockReason::AwaitingDeletion))
    );

    cluster.allow_sources(SOURCE_NAMESPACE);
    let dropped = find_status(&cluster, SOURCE_NAMESPACE, "b").unwrap();
    assert_eq!((dropped.state, dropped.successor), (CopyState::Due, None));
}

#[test]
fn edit_of_blocked_source_affects_no_copy() {
    let mut cluster = build_two_sources();
    cluster.add_consumer("b");
    cluster.set_targets("a");
    cluster.store_inventories();
    let (affected, _) = cluster.annotate_with_review(OTHER, json!({REPLICATE_TO: "c"}));
    assert_eq!(affected, []);
}

#[test]
fn handover_moves_held_copy_to_new_inventory() {
    let mut cluster = build_two_sources();
    cluster.add_consumer("b");
    cluster.set_targets("a");
    cluster.store_inventories();
    assert_eq!(
        find_state(&cluster, SOURCE_NAMESPACE, "b"),
        Some(CopyState::Held(HoldReason::InUse))
    );

    cluster.annotate_without_review("b", json!({REPLICATED_FROM_SOURCE: "other/db-login"}));
    cluster.store_inventories();
    assert_eq!(find_state(&cluster, SOURCE_NAMESPACE, "b"), None);
    assert!(cluster.set.inventory(OTHER).unwrap().copies.contains_key("b"));
    let status = find_status(&cluster, OTHER, "b").unwrap();
    assert_eq!(status.state, CopyState::Behind(UndeliveredReason::NotPushedYet));
    assert!(!status.has_foreign_data);
}

#[test]
fn source_annotation_alone_never_authorizes_deletion() {
    for value in ["other/db-login", "home/another-name", "b/db-login", "\u{1b}/db-login", ""] {
        let mut cluster = build_two_sources();
        cluster.annotate_with_review(OTHER, json!({REPLICATE_TO: "c"}));
        cluster.annotate_without_review("b", json!({REPLICATED_FROM_SOURCE: value}));
        let statuses = evaluate(&cluster.observed_state()).statuses;
        assert!(statuses.iter().all(|status| !status.state.awaits_deletion()), "{value:?}");
    }
}

#[test]
fn stale_annotation_is_ignored_after_rollback_and_keeps_copy_if_generation_unknown() {
    let mut cluster = build_two_sources();
    cluster.replicator.generation = Some(Legacy);
    cluster.push(OTHER);
    cluster.set_targets("a");
    cluster.store_inventories();
    assert_eq!(find_state(&cluster, OTHER, "b"), Some(CopyState::Current));

    cluster.annotate_with_review(OTHER, json!({REPLICATE_TO: "c"}));
    assert_eq!(find_state(&cluster, OTHER, "b"), Some(CopyState::Due));
    cluster.replicator.generation = None;
    assert_eq!(
        find_state(&cluster, OTHER, "b"),
        Some(CopyState::Kept(KeepReason::UnknownGeneration))
    );
}

#[test]
fn unknown_generation_deletes_only_if_both_generations_agree() {
    let mut cluster = build_two_sources();
    cluster.replicator.generation = None;
    cluster.set_targets("c");
    assert_eq!(find_state(&cluster, SOURCE_NAMESPACE, "a"), Some(CopyState::Due));
    let kept = find_status(&cluster, SOURCE_NAMESPACE, "b").unwrap();
    assert_eq!(kept.state, CopyState::Kept(KeepReason::UnknownGeneration));
    assert!(kept.format_reason(&KubectlFormatter::default()).contains("replicator.version"));
}

#[test]
fn rollout_preserves_removal_and_approval() {
    let mut cluster = build_two_sources();
    cluster.add_consumer("b");
    cluster.annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "a", APPROVE: "OPS-1"}));
    cluster.store_inventories();
    let expected = find_status(&cluster, SOURCE_NAMESPACE, "b").unwrap();
    for generation in [None, Some(Current)] {
        cluster.replicator.generation = generation;
        cluster.store_inventories();
    }
    assert_eq!(find_status(&cluster, SOURCE_NAMESPACE, "b").unwrap(), expected);
    assert_eq!(expected.state, CopyState::Due);
}

#[test]
fn revoked_authorization_blocks_copy_and_edit_still_drops_it() {
    let mut cluster = FakeCluster::for_generation(Legacy, "a,b");
    cluster.replicator.generation = Some(Current);
    cluster.allow_sources("");
    cluster.store_inventories();
    let blocked = cluster.get_status("a");
    assert_eq!(blocked.state, UNAUTHORIZED);
    assert!(
        blocked.format_reason(&KubectlFormatter::default()).contains("pushAllowedSourceNamespaces")
    );

    cluster.replicator.generation = None;
    assert_eq!(cluster.get_state("a"), CopyState::Unknown(UNKNOWN_VERSION));
    cluster.replicator.generation = Some(Current);
    cluster.set_targets("a");
    assert_eq!(cluster.get_state("b"), CopyState::Due);
}

#[test]
fn wide_pattern_expects_copies_only_in_opted_in_namespaces() {
    let mut cluster = FakeCluster::for_generation(Current, "a");
    cluster.allow_sources("");
    cluster.set_targets("[a-c],d");
    assert_eq!(["a", "b", "c", "d"].map(|name| cluster.get_state(name)), [UNAUTHORIZED; 4]);

    cluster.allow_push_from("a", "x, y");
    cluster.allow_push_from("b", "ho.*");
    let states = ["a", "b", "c", "d"].map(|name| find_state(&cluster, SOURCE_NAMESPACE, name));
    assert_eq!(states, [Some(UNAUTHORIZED), Some(MISSING), None, Some(UNAUTHORIZED)]);
    assert_eq!(cluster.get_status("a").block.unwrap().allow_push_from.unwrap(), "x,y,home");

    let key = &ReconcileKey::new(Kind::RoleBinding, "db-login");
    let observed = ObservedState { key, ..cluster.observed_state() };
    assert!(evaluate(&observed).statuses.iter().all(|status| status.state == UNAUTHORIZED));
}

#[test]
fn ignored_list_blocks_copies_without_dropping_them() {
    let many_names = Vec::from_iter((0..255).map(|index| format!("n{index}"))).join(",");
    for list in ["*".into(), format!("a,b,{many_names}")] {
        let mut cluster = FakeCluster::for_generation(Current, "a,b");
        cluster
            .annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: list, APPROVE: "OPS-1"}));
        cluster.store_inventories();
        assert_eq!([cluster.get_state("a"), cluster.get_state("b")], [MISMATCHED; 2]);

        cluster.set_targets("a");
        let dropped = cluster.get_status("b");
        assert_eq!(dropped.state, CopyState::Due);
        assert!(!dropped.is_approved());
    }
}

#[test]
fn edit_to_alternation_drops_partial_match() {
    for is_recorded in [true, false] {
        let mut cluster = FakeCluster::for_generation(Current, "team-a,b");
        if is_recorded {
            cluster.set_targets("team|b");
        } else {
            cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "team|b"}));
        }
        cluster.push(SOURCE_NAMESPACE);
        for generation in [Some(Current), None, Some(Current)] {
            cluster.replicator.generation = generation;
            cluster.store_inventories();
        }
        assert_eq!(cluster.get_state("team-a"), CopyState::Due);
    }
}

#[test]
fn upgrade_blocks_partial_match_until_targets_change() {
    let mut cluster = upgrade_with_partial_match();
    cluster.annotate_without_review(SOURCE_NAMESPACE, json!({"rotated": "1"}));
    cluster.push(SOURCE_NAMESPACE);
    cluster.store_inventories();
    assert_eq!(cluster.get_state("team-a"), MISMATCHED);
    cluster.store_inventory(SOURCE_NAMESPACE, None);
    assert_eq!(cluster.get_state("team-a"), MISMATCHED);

    let mut cluster = upgrade_with_partial_match();
    cluster.add_consumer("team-a");
    let warnings = cluster
        .annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "team|b,c", APPROVE: "OPS-1"}))
        .1;
    assert!(warnings.concat().contains(r#"delete 1 copy created for "team-a""#), "{warnings:?}");
    assert_eq!(cluster.get_state("team-a"), CopyState::Due);
}

#[test]
fn annotated_partial_match_of_unenforced_source_is_orphaned() {
    let mut cluster = FakeCluster::for_generation(Current, "team-a,b");
    cluster.set_label(SOURCE_NAMESPACE, MODE, "");
    cluster.store_inventories();
    cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "team|b"}));
    assert_eq!(cluster.get_state("team-a"), CopyState::Orphaned(OrphanReason::SourceNotEnforced));
}

#[test]
fn keeps_copy_in_excluded_namespace() {
    let mut cluster = FakeCluster::for_generation(Current, "a,b");
    cluster.replicator.flags.exclude_namespaces = "^[bc]$".parse().ok();
    assert_eq!(cluster.get_state("b"), CopyState::Blocked(BlockReason::Excluded));
    cluster.set_targets("a,c");
    assert_eq!(find_state(&cluster, SOURCE_NAMESPACE, "c"), None);
    for (generation, expected) in [
        (Some(Current), CopyState::Kept(KeepReason::Excluded)),
        (None, CopyState::Kept(KeepReason::UnknownGeneration)),
        (Some(Legacy), CopyState::Due),
    ] {
        cluster.replicator.generation = generation;
        assert_eq!(cluster.get_state("b"), expected);
    }
    cluster.replicator.generation = Some(Current);
    cluster.replicator.flags.exclude_namespaces = None;
    assert_eq!(cluster.get_state("b"), CopyState::Kept(KeepReason::UnknownExclusions));
}

#[test]
fn foreign_object_blocks_only_its_namespace() {
    let mut cluster = FakeCluster::for_generation(Current, "a,b");
    cluster.delete("a");
    cluster.delete("b");
    cluster.set.update_occupied("b", true);
    assert_eq!(cluster.get_state("a"), MISSING);
    assert_eq!(cluster.get_state("b"), CopyState::Blocked(BlockReason::ForeignObject));
    assert!(
        evaluate(&cluster.observed_state()).statuses.iter().all(|status| !status.has_foreign_data)
    );

    cluster.replicator.generation = None;
    let undecided = cluster.get_status("b");
    assert_eq!(undecided.state, CopyState::Missing(UndeliveredReason::Undecided(UNKNOWN_VERSION)));
    assert!(undecided.has_foreign_data);
}

#[test]
fn disabled_kind_blocks_every_copy() {
    let mut cluster = FakeCluster::for_generation(Legacy, "a");
    cluster.replicator.flags.disabled_kinds = Some([Kind::Secret].into());
    assert_eq!(cluster.get_state("a"), CopyState::Blocked(BlockReason::KindDisabled));
}

#[test]
fn reports_excluded_copy_with_stale_owner_after_rollback() {
    let mut cluster = FakeCluster::for_generation(Legacy, "a,b");
    cluster.annotate_without_review("b", json!({REPLICATED_FROM_SOURCE: "other/db-login"}));
    cluster.replicator.flags.exclude_namespaces = "b".parse().ok();
    assert_eq!(
        find_state(&cluster, SOURCE_NAMESPACE, "b"),
        Some(CopyState::Blocked(BlockReason::Excluded))
    );
}

#[test]
fn unrecorded_legacy_edit_drops_no_copy_after_upgrade() {
    for (first_generation, list) in [(Legacy, "team-a"), (Legacy, "b"), (Current, "team-a")] {
        let mut cluster = FakeCluster::for_generation(first_generation, "team-a,b");
        cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: list}));
        cluster.store_inventories();
        cluster.run_during_downtime(|cluster| {
            cluster.replicator.generation = Some(Legacy);
            cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "team|b"}));
            cluster.push(SOURCE_NAMESPACE);
            cluster.replicator.generation = Some(Current);
            cluster.annotate_without_review(SOURCE_NAMESPACE, json!({"rotated": "1"}));
        });
        assert_eq!(cluster.get_state("team-a"), MISMATCHED, "{first_generation:?}, {list}");
    }
}

#[test]
fn undoing_edit_blocks_partial_match_again() {
    let mut cluster = upgrade_with_partial_match();
    for (list, expected) in [("team|b,c", CopyState::Due), ("team|b", MISMATCHED)] {
        cluster.set_targets(list);
        cluster.store_inventories();
        assert_eq!(cluster.get_state("team-a"), expected);
    }
}

#[test]
fn blocked_source_does_not_hide_unannotated_orphan_of_another() {
    let mut cluster = FakeCluster::for_generation(Legacy, "a,b");
    cluster.set_label(SOURCE_NAMESPACE, MODE, "");
    cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "a"}));
    cluster.store_inventories();
    cluster.restart();
    cluster.replicator.generation = Some(Current);
    cluster.allow_sources(SOURCE_NAMESPACE);
    cluster.create(OTHER, json!({REPLICATE_TO: "b"}));
    let mut statuses = evaluate(&cluster.observed_state()).statuses;
    statuses.retain(|status| status.object.namespace == "b");
    let actual =
        Vec::from_iter(statuses.iter().map(|status| (status.state, status.source_namespace())));
    let kept = CopyState::Kept(KeepReason::TargetedByAnother);
    assert_eq!(actual, [(UNAUTHORIZED, Some(OTHER)), (kept, None)]);
}

#[test]
fn copy_with_stale_annotation_is_kept_after_second_upgrade() {
    let mut cluster = build_two_sources();
    cluster.replicator.generation = Some(Legacy);
    cluster.push(OTHER);
    cluster.set_targets("a");
    cluster.store_inventories();
    cluster.replicator.generation = Some(Current);
    let kept = CopyState::Kept(KeepReason::TargetedByAnother);
    assert_eq!(find_state(&cluster, SOURCE_NAMESPACE, "b"), Some(kept));
}
