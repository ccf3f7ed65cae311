//! The hold rule, and what ends a hold.

use serde_json::{Value, json};

use crate::consumers::rules::consumers::Consumers;
use crate::k8s::enrolment::KnownNamespace;
use crate::k8s::names::*;
use crate::replication::evaluate::copy_state::CopyState::{self, Current, Due, Held};
use crate::replication::evaluate::evaluation::evaluate;
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::evaluate::observed_state::{ObservedState, UsageHistory};
use crate::replication::evaluate::remediation::KubectlFormatter;
use crate::replication::state::policy::HoldInUse;
use crate::replication::state::target_removal::RemovalCause;
use crate::replication::testing::{FakeCluster, SOURCE_NAMESPACE};

const IN_USE: CopyState = Held(HoldReason::InUse);
const UNMATCHED_TARGET: CopyState = Held(HoldReason::UnmatchedTarget);

/// A pod mounts the copy in `a`, and nothing uses the one in `b`.
fn build_cluster(annotations: Value) -> FakeCluster {
    let mut cluster = FakeCluster::with_source(annotations);
    cluster.add_consumer("a");
    cluster
}

fn build_list_cluster() -> FakeCluster {
    build_cluster(json!({REPLICATE_TO: "a,b"}))
}

fn build_selector_cluster() -> FakeCluster {
    let mut cluster = FakeCluster::default();
    ["a", "b"].iter().for_each(|name| cluster.set_label(name, "tier", "web"));
    cluster.create(SOURCE_NAMESPACE, json!({REPLICATE_TO_MATCHING: "tier=web"}));
    cluster.push(SOURCE_NAMESPACE);
    cluster.store_inventories();
    cluster.add_consumer("a");
    cluster
}

fn build_cluster_with_hold() -> FakeCluster {
    let mut cluster = build_list_cluster();
    cluster.set_targets("d");
    cluster.store_inventories();
    cluster
}

/// Returns the states of `a` and `b`, and asserts that storing the inventory and restarting don't
/// change them.
#[track_caller]
fn get_stable_states(cluster: &mut FakeCluster) -> [CopyState; 2] {
    let states = ["a", "b"].map(|namespace| cluster.get_state(namespace));
    cluster.store_inventories();
    cluster.restart();
    assert_eq!(["a", "b"].map(|namespace| cluster.get_state(namespace)), states);
    states
}

#[test]
fn dropped_copy_is_held_only_while_in_use() {
    for (before, after) in [
        ("a,b,c", json!("c")),
        ("a,b", json!("c")),
        ("[ab],c", json!("c")),
        ("a,b", json!("")),
        ("a,b", json!(" , ")),
        ("a,b", Value::Null),
        ("a,b,future", json!("future")),
        ("a,b", json!("team-.*")),
    ] {
        let mut cluster = build_cluster(json!({REPLICATE_TO: before}));
        cluster.set_targets(after.clone());
        assert_eq!(get_stable_states(&mut cluster), [IN_USE, Due], "{before} to {after}");
    }
    for selector in [json!("name=c"), Value::Null] {
        let mut cluster = build_selector_cluster();
        cluster.annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO_MATCHING: selector}));
        assert_eq!(get_stable_states(&mut cluster), [IN_USE, Due]);
    }
}

#[test]
fn unmatched_target_holds_all_copies_under_any_policy() {
    for edit in [
        json!({REPLICATE_TO: "c,typo"}),
        json!({REPLICATE_TO: "c,team-*"}),
        json!({REPLICATE_TO: "c,team-("}),
        json!({REPLICATE_TO: "c,home"}),
        json!({REPLICATE_TO: "c,leaving"}),
        json!({REPLICATE_TO: "c", REPLICATE_TO_MATCHING: "teir=web"}),
        json!({REPLICATE_TO: "c", REPLICATE_TO_MATCHING: "tier: web"}),
    ] {
        for hold_in_use in [HoldInUse::Always, HoldInUse::Never] {
            let mut cluster = build_list_cluster();
            cluster.policy.hold_in_use = hold_in_use;
            let terminating = KnownNamespace { is_terminating: true, ..Default::default() };
            cluster.namespaces.set("leaving", Some(terminating));
            cluster.annotate_with_review(SOURCE_NAMESPACE, edit.clone());
            assert_eq!(
                get_stable_states(&mut cluster),
                [UNMATCHED_TARGET, UNMATCHED_TARGET],
                "{edit}"
            );
        }
    }
}

#[test]
fn unmatched_target_hold_ends_on_fix_namespace_creation_or_approval() {
    type Step = fn(&mut FakeCluster);
    let steps: [(Step, CopyState); 3] = [
        (|cluster| drop(cluster.set_targets("c")), IN_USE),
        (|cluster| cluster.set_label("typo", "name", "typo"), IN_USE),
        (|cluster| drop(cluster.approve("OPS-1")), Due),
    ];
    for (step, expected) in steps {
        let mut cluster = build_list_cluster();
        cluster.set_targets("typo");
        assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET, UNMATCHED_TARGET]);
        step(&mut cluster);
        assert_eq!(get_stable_states(&mut cluster), [expected, Due]);
    }
}

/// Sets `replicate-to` and `approve` in one write, and returns the warnings.
fn edit_with_approval(cluster: &mut FakeCluster, list: &str, approval: &str) -> String {
    let annotations = json!({REPLICATE_TO: list, APPROVE: approval});
    cluster.annotate_with_review(SOURCE_NAMESPACE, annotations).1.concat()
}

#[test]
fn approval_in_same_write_does_not_end_unmatched_target_hold() {
    type Step = fn(&mut FakeCluster);
    let steps: [(Step, [CopyState; 2]); 9] = [
        (|cluster| drop(cluster.approve("OPS-2")), [Due, Due]),
        (|cluster| drop(cluster.approve(&cluster.get_status("a").approval_id.unwrap())), [Due; 2]),
        (|cluster| drop(edit_with_approval(cluster, "ax,c", "OPS-2")), [Due, Due]),
        (|cluster| cluster.set_label("ax", "name", "ax"), [Due, Due]),
        (|cluster| drop(cluster.set_targets("c")), [Due, Due]),
        (|cluster| drop(cluster.set_targets("ay")), [UNMATCHED_TARGET; 2]),
        (|cluster| drop(edit_with_approval(cluster, "ay", "OPS-2")), [UNMATCHED_TARGET; 2]),
        // An ID from another cluster.
        (|cluster| drop(cluster.approve("0a1b2c3d-2")), [UNMATCHED_TARGET; 2]),
        (|cluster| cluster.store_inventory(SOURCE_NAMESPACE, None), [UNMATCHED_TARGET; 2]),
    ];
    let mut dry_run = build_list_cluster();
    dry_run.set_targets("ax");
    let approval_id = dry_run.get_status("a").approval_id.unwrap();
    for approval in ["OPS-1", &approval_id] {
        for (index, (step, expected)) in steps.into_iter().enumerate() {
            let mut cluster = build_list_cluster();
            let warnings = edit_with_approval(&mut cluster, "ax", approval);
            assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET; 2]);
            let suggested_id = cluster.get_status("a").approval_id.unwrap();
            assert!(warnings.contains("requires an approval in a later write"), "{warnings}");
            assert!(warnings.contains(&format!("={suggested_id} ")), "{warnings}");
            step(&mut cluster);
            assert_eq!(get_stable_states(&mut cluster), expected, "{approval}, step {index}");
        }
    }
}

#[test]
fn approval_in_same_write_covers_earlier_unmatched_target() {
    let mut cluster = build_cluster(json!({REPLICATE_TO: "a,b,future"}));
    edit_with_approval(&mut cluster, "c,future", "OPS-1");
    assert_eq!(get_stable_states(&mut cluster), [Due, Due]);
}

#[test]
fn unmatched_target_hold_outlasts_recreation_of_approved_source() {
    let mut cluster = build_list_cluster();
    edit_with_approval(&mut cluster, "ax", "OPS-1");
    cluster.store_inventories();
    cluster.delete(SOURCE_NAMESPACE);
    cluster.create(SOURCE_NAMESPACE, json!({REPLICATE_TO: "ax", APPROVE: "OPS-1"}));
    assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET; 2]);
}

#[test]
fn restored_copy_is_held_until_approval_under_any_policy() {
    for hold_in_use in [HoldInUse::Always, HoldInUse::Never] {
        for keeps_managers in [true, false] {
            let mut cluster = FakeCluster::with_copies("a,b");
            cluster.policy.hold_in_use = hold_in_use;
            cluster.restore("a", keeps_managers);
            cluster.store_inventories();
            let warnings = cluster.set_targets("c").concat();
            assert!(warnings.contains(r#"hold 1 copy created for "a", re-created"#), "{warnings}");
            assert_eq!(get_stable_states(&mut cluster), [Held(HoldReason::Restored), Due]);
            cluster.approve("OPS-1");
            assert_eq!(get_stable_states(&mut cluster), [Due, Due]);
        }
    }
}

#[test]
fn unmatched_target_holds_copy_unless_known_to_predate_drop() {
    let mut cluster = build_list_cluster();
    cluster.set_targets("b,typo");
    cluster.set_targets("typo");
    assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET, Due]);
    cluster.set_targets("typo,other-typo");
    assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET, UNMATCHED_TARGET]);

    let mut cluster = build_cluster(json!({REPLICATE_TO: "a,b,future"}));
    cluster.run_during_downtime(|cluster| {
        cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "future"}))
    });
    assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET, UNMATCHED_TARGET]);

    let mut cluster = build_selector_cluster();
    ["a", "b"].iter().for_each(|name| cluster.set_label(name, "tier", ""));
    assert_eq!(get_stable_states(&mut cluster), [IN_USE, Due]);
    cluster.set_targets("c");
    assert_eq!(get_stable_states(&mut cluster), [IN_USE, Due]);
    cluster.set_targets("typo");
    assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET, UNMATCHED_TARGET]);
}

#[test]
fn earlier_approval_does_not_cover_drop_by_another_source() {
    for mode in ["enforce", ""] {
        let mut cluster = build_list_cluster();
        cluster.set_label("other", MODE, mode);
        cluster.create("other", json!({REPLICATE_TO: "a,b"}));
        cluster
            .annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "c", APPROVE: "OPS-1"}));
        cluster.store_inventories();
        cluster.annotate_without_review("other", json!({REPLICATE_TO: "typo"}));
        assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET, UNMATCHED_TARGET]);
        assert!(
            !cluster.get_status("a").format_reason(&KubectlFormatter::default()).contains("typo")
        );
        cluster.annotate_without_review("other", json!({REPLICATE_TO: "d"}));
        assert_eq!(get_stable_states(&mut cluster), [IN_USE, Due]);
        cluster.approve("OPS-2");
        assert_eq!(get_stable_states(&mut cluster), [Due, Due]);
    }
}

#[test]
fn shared_copy_needs_both_approvals_with_or_without_inventory() {
    for is_stored in [false, true] {
        let mut cluster = build_list_cluster();
        cluster.set_label("other", MODE, "enforce");
        cluster.create("other", json!({REPLICATE_TO: "a,b"}));
        cluster
            .annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "c", APPROVE: "OPS-1"}));
        if is_stored {
            cluster.store_inventories();
        }
        let mut approved = cluster.clone();
        approved.annotate_with_review("other", json!({REPLICATE_TO: "", APPROVE: "OPS-2"}));
        assert_eq!(get_stable_states(&mut approved), [Due, Due]);

        cluster.annotate_with_review("other", json!({REPLICATE_TO: "typo"}));
        assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET, UNMATCHED_TARGET]);
        cluster.set.inventories.clear();
        assert_eq!(get_stable_states(&mut cluster), [UNMATCHED_TARGET, UNMATCHED_TARGET]);
    }
}

#[test]
fn hold_above_survives_policy_change_and_inventory_loss() {
    let mut cluster = build_list_cluster();
    cluster.policy.hold_above = Some(1);
    cluster.set_targets("c");
    cluster.policy.hold_above = None;
    cluster.set.inventories.clear();
    assert_eq!(get_stable_states(&mut cluster), [Held(HoldReason::AboveLimit(1)); 2]);
}

#[test]
fn hold_from_0_3_survives_policy_change_and_one_scan() {
    let mut cluster = build_cluster_with_hold();
    let mut inventory = cluster.set.inventory(SOURCE_NAMESPACE).unwrap().clone();
    inventory.copies.values_mut().for_each(|entry| entry.used = None);
    inventory.removals[0].targets_digest = None;
    cluster.store_inventory(SOURCE_NAMESPACE, Some(inventory));
    cluster.policy.hold_in_use = HoldInUse::Never;
    assert_eq!(get_stable_states(&mut cluster), [IN_USE, Held(HoldReason::RecentlyUsed)]);
}

#[test]
fn holds_used_copy_after_unreviewed_removal() {
    type Step = fn(&mut FakeCluster);
    let relabel: Step =
        |cluster| ["a", "b"].iter().for_each(|name| cluster.set_label(name, "tier", ""));
    let cases: [(FakeCluster, Step, RemovalCause); 6] = [
        (
            build_list_cluster(),
            |cluster| cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "c"})),
            RemovalCause::UnrecordedEdit,
        ),
        (
            build_list_cluster(),
            |cluster| {
                cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: null}))
            },
            RemovalCause::UnrecordedEdit,
        ),
        (
            build_selector_cluster(),
            |cluster| {
                cluster.annotate_without_review(
                    SOURCE_NAMESPACE,
                    json!({REPLICATE_TO_MATCHING: "name=c"}),
                )
            },
            RemovalCause::UnrecordedEdit,
        ),
        (
            build_list_cluster(),
            |cluster| cluster.delete(SOURCE_NAMESPACE),
            RemovalCause::SourceDeleted,
        ),
        (
            build_list_cluster(),
            |cluster| cluster.create(SOURCE_NAMESPACE, json!({REPLICATE_TO: "c"})),
            RemovalCause::SourceDeleted,
        ),
        (build_selector_cluster(), relabel, RemovalCause::Relabel),
    ];
    for (cluster, apply_change, cause) in cases {
        let mut watched = cluster.clone();
        let mut missed = cluster;
        apply_change(&mut watched);
        missed.run_during_downtime(apply_change);
        for mut cluster in [watched, missed] {
            assert_eq!(get_stable_states(&mut cluster), [IN_USE, Due], "{cause:?}");
            let [used, unused] =
                ["a", "b"].map(|namespace| cluster.get_status(namespace).removal.unwrap());
            assert_eq!((used.cause, &used), (cause, &unused));
        }
    }
}

#[test]
fn unrecorded_edit_does_not_inherit_earlier_approval() {
    let mut widened = build_list_cluster();
    widened
        .annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "a,b,c", APPROVE: "OPS-1"}));
    widened.run_during_downtime(|cluster| {
        cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "c"}))
    });
    assert_eq!(get_stable_states(&mut widened), [IN_USE, Due]);

    let mut repeated = build_list_cluster();
    repeated.annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "c", APPROVE: "OPS-1"}));
    repeated.store_inventories();
    repeated.run_during_downtime(|cluster| {
        cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "a,b"}));
        cluster.push(SOURCE_NAMESPACE);
        cluster.annotate_without_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "c"}));
    });
    assert_eq!(get_stable_states(&mut repeated), [IN_USE, Due]);
}

#[test]
fn hold_survives_later_edit_deletion_or_policy_change() {
    let steps: [fn(&mut FakeCluster); 6] = [
        |cluster| drop(cluster.set_targets("c")),
        |cluster| cluster.delete(SOURCE_NAMESPACE),
        |cluster| cluster.create(SOURCE_NAMESPACE, json!({REPLICATE_TO: "c", APPROVE: "OPS-1"})),
        |cluster| cluster.annotate_without_review(SOURCE_NAMESPACE, json!({APPROVE: "OPS-1"})),
        |cluster| cluster.release = "reinstalled",
        |cluster| {
            cluster.policy.hold_in_use = HoldInUse::Always;
            cluster.set.inventories.clear();
            cluster.restart();
        },
    ];
    for step in steps {
        let mut cluster = build_cluster_with_hold();
        cluster.policy.hold_in_use = HoldInUse::Never;
        step(&mut cluster);
        assert_eq!(get_stable_states(&mut cluster), [IN_USE, Due]);
    }
}

#[test]
fn hold_ends_on_revert_or_when_usage_has_ended() {
    let mut cluster = build_cluster_with_hold();
    cluster.consumers.insert("a".into(), Consumers::unknown().into());
    assert_eq!(get_stable_states(&mut cluster), [Held(HoldReason::UsageUnknown), Due]);
    cluster.remove_consumers("a");
    assert_eq!(get_stable_states(&mut cluster), [Held(HoldReason::RecentlyUsed), Due]);
    let usage_history = [("a".into(), UsageHistory::Ended)].into();
    let statuses =
        evaluate(&ObservedState { usage_history: &usage_history, ..cluster.observed_state() })
            .statuses;
    assert!(statuses.iter().any(|status| status.object.namespace == "a" && status.state == Due));

    let mut cluster = build_cluster_with_hold();
    cluster.set_targets("a,b");
    cluster.push(SOURCE_NAMESPACE);
    assert_eq!(get_stable_states(&mut cluster), [Current, Current]);
    assert_eq!(cluster.set.inventory(SOURCE_NAMESPACE).unwrap().removals, []);
}

#[test]
fn revert_and_edit_between_reconciles_count_as_the_edit() {
    let mut cluster = build_cluster_with_hold();
    cluster.set_targets("a,b");
    cluster.annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "c", APPROVE: "OPS-1"}));
    assert_eq!(get_stable_states(&mut cluster), [Due, Due]);
    assert_eq!(cluster.get_status("a").removal.unwrap().approval.unwrap(), "OPS-1");
    cluster.set_targets("a,b");
    cluster.set_targets("");
    assert_eq!(get_stable_states(&mut cluster), [IN_USE, Due]);
}

#[test]
fn new_approval_value_does_not_cover_later_removals() {
    let mut cluster = build_cluster_with_hold();
    cluster.approve("OPS-1");
    assert_eq!(get_stable_states(&mut cluster), [Due, Due]);
    cluster.delete(SOURCE_NAMESPACE);
    assert_eq!(get_stable_states(&mut cluster), [Due, Due]);

    let mut cluster = build_list_cluster();
    cluster.annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: "", APPROVE: "OPS-1"}));
    assert_eq!(get_stable_states(&mut cluster), [Due, Due]);

    let mut cluster = build_selector_cluster();
    cluster.approve("OPS-1");
    cluster.set_label("a", "tier", "");
    assert_eq!(get_stable_states(&mut cluster)[0], IN_USE);
    cluster.approve("OPS-2");
    assert_eq!(get_stable_states(&mut cluster)[0], Due);
}

#[test]
fn approval_id_approves_only_its_removal() {
    let mut cluster = build_selector_cluster();
    cluster.add_consumer("b");
    for namespace in ["a", "b"] {
        cluster.set_label(namespace, "tier", "");
        cluster.store_inventories();
    }
    cluster.approve(&cluster.get_status("b").removal.unwrap().id);
    assert_eq!(get_stable_states(&mut cluster), [IN_USE, Due]);
}

#[test]
fn hold_in_use_never_deletes_used_copy() {
    let mut cluster = build_list_cluster();
    cluster.policy.hold_in_use = HoldInUse::Never;
    cluster.delete(SOURCE_NAMESPACE);
    assert_eq!(get_stable_states(&mut cluster), [Due, Due]);
}

#[test]
fn hold_above_covers_remaining_and_late_copies() {
    let above = Held(HoldReason::AboveLimit(1));
    let mut cluster = build_list_cluster();
    cluster.policy.hold_above = Some(1);
    cluster.delete(SOURCE_NAMESPACE);
    assert_eq!(get_stable_states(&mut cluster), [above, above]);
    cluster.policy.hold_above = None;
    cluster.delete("a");
    assert_eq!(cluster.get_state("b"), above);

    let mut cluster = build_list_cluster();
    cluster.policy.hold_above = Some(1);
    let old_source = cluster.objects[SOURCE_NAMESPACE].clone();
    cluster.delete("b");
    cluster.set_targets("c");
    cluster.store_inventories();
    assert_eq!(cluster.get_state("a"), IN_USE);
    cluster.push_to("b", &old_source);
    assert_eq!(get_stable_states(&mut cluster), [above, above]);
    cluster.policy.hold_above = None;
    ["a", "b"].iter().for_each(|namespace| cluster.delete(namespace));
    cluster.push_to("b", &old_source);
    assert_eq!(cluster.get_state("b"), above);
}

#[test]
fn kept_copy_does_not_count_toward_hold_above() {
    let mut cluster = build_list_cluster();
    cluster.policy.hold_above = Some(1);
    cluster.annotate_without_review("a", json!({PROTECT: "true"}));
    cluster.set_targets("c");
    assert_eq!(get_stable_states(&mut cluster)[1], Due);
}
