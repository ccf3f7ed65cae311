use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::*;
use crate::k8s::mutation::AdmissionMode;
use crate::k8s::names::{PROTECT, REPLICATE_TO, REPLICATE_TO_MATCHING, REPLICATED_KEYS};
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::testing::{FakeCluster, SOURCE_NAMESPACE, admit_update};
use crate::testing::{build_proptest_config, build_source, with_annotation, with_metadata};

fn get_history(object: &Value) -> &Value {
    &object["metadata"]["annotations"][PRIOR_TARGETS]
}

fn build_narrowed_source() -> Value {
    let mut cluster = FakeCluster::with_copies("b,c");
    cluster.set_targets("c");
    cluster.objects[SOURCE_NAMESPACE].clone()
}

fn to_manifest(object: &Value) -> Value {
    let mut manifest = with_annotation(object, PRIOR_TARGETS, Value::Null);
    manifest["metadata"].as_object_mut().unwrap().remove("uid");
    manifest
}

#[test]
fn rotation_preserves_history() {
    for old in [build_source("a", 1, json!({REPLICATE_TO: "b"})), build_narrowed_source()] {
        let mut new = with_annotation(&old, "rotated", "today");
        new["data"]["password"] = json!("bmV3");
        assert!(admit_update(&old, &new).1.is_noop());
    }
}

#[test]
fn client_cannot_forge_edit_or_remove_history() {
    let old = build_narrowed_source();
    for new in [
        with_annotation(&old, PRIOR_TARGETS, "{}"),
        with_annotation(&old, PRIOR_TARGETS, Value::Null),
        to_manifest(&old),
    ] {
        assert_eq!(get_history(&admit_update(&old, &new).0), get_history(&old));
    }
    let plain = build_source("a", 1, json!({}));
    let forged = with_annotation(&plain, PRIOR_TARGETS, get_history(&old).clone());
    assert!(get_history(&admit_update(&plain, &forged).0).is_null());
}

#[test]
fn replaces_foreign_history_and_preserves_newer_format() {
    let clone = build_source(
        "a",
        5,
        json!({REPLICATE_TO: "d", PRIOR_TARGETS: get_history(&build_narrowed_source())}),
    );
    let text = get_history(&admit_update(&clone, &with_annotation(&clone, REPLICATE_TO, "")).0)
        .to_string();
    assert!(text.contains("00000005-a") && !text.contains("b,c"), "{text}");

    let newer = with_annotation(&clone, PRIOR_TARGETS, r#"{"format":2}"#);
    let (result, mutation) =
        admit_update(&newer, &with_annotation(&to_manifest(&newer), REPLICATE_TO, ""));
    assert_eq!(get_history(&result), get_history(&newer));
    assert_eq!(mutation.format_warnings(AdmissionMode::Enforce), [""; 0]);
}

#[test]
fn ignored_source_is_recorded_without_warnings() {
    let old = build_source("a", 1, json!({REPLICATE_TO: "b,c", IGNORE: "true"}));
    let (result, mutation) = admit_update(&old, &json!({"metadata": {"name": "db-login"}}));
    assert!(get_history(&result).is_string());
    assert_eq!(result["metadata"]["annotations"][IGNORE], "true");
    assert_eq!(mutation.format_warnings(AdmissionMode::Enforce), [""; 0]);
}

#[test]
fn warning_lists_deleted_held_and_kept_copies() {
    let mut cluster = FakeCluster::with_copies("a,b,c,d");
    cluster.add_consumer("a");
    cluster.annotate_without_review("b", json!({REPLICATED_KEYS: "password"}));
    cluster.annotate_without_review("d", json!({REPLICATE_TO: "absent"}));
    assert_eq!(
        cluster.set_targets(""),
        [
            r#"secret-steward will hold 1 copy created for "a"; 1 is in use. To approve, annotate the source in Git with secret-steward.io/approve: "0000006d-109", or run: kubectl -n home annotate secret db-login secret-steward.io/approve=0000006d-109 --overwrite"#,
            r#"secret-steward will delete 1 copy created for "c" in 30s; no consumer was found"#,
            "secret-steward will keep 1 copy: the copy is itself a source",
            r#"secret-steward will keep 1 copy created for "b": another client added, changed or removed a key or subject"#,
        ]
    );
    assert_eq!(
        cluster.approve("OPS-1"),
        [
            r#"secret-steward will delete 2 copies created for "a", "c", as approved; 1 is in use"#,
            "secret-steward will keep 1 copy: the copy is itself a source",
            r#"secret-steward will keep 1 copy created for "b": another client added, changed or removed a key or subject. If that changes, this approval allows the deletion, even if in use"#,
        ]
    );
}

#[test]
fn warns_when_hold_starts_or_ends_or_ignore_is_removed() {
    let mut cluster = FakeCluster::with_copies("a,b");
    let warnings = cluster.set_targets("b,typo");
    assert_eq!(warnings[0], r#"secret-steward: the item "typo" matches no namespace"#);
    assert!(warnings[1].contains(r#"hold 1 copy created for "a" while a new target matches no"#));
    let due =
        [r#"secret-steward will delete 1 copy created for "a" in 30s; no consumer was found"#];
    assert_eq!(cluster.set_targets("b"), due);
    assert_eq!(cluster.annotate_with_review(SOURCE_NAMESPACE, json!({IGNORE: "true"})).1, [""; 0]);
    assert_eq!(cluster.annotate_with_review(SOURCE_NAMESPACE, json!({IGNORE: "false"})).1, due);
}

#[test]
fn warning_for_shared_copy_omits_other_source_namespace() {
    let mut cluster = FakeCluster::with_copies("a");
    cluster.add_consumer("a");
    cluster.create("other", json!({REPLICATE_TO: "a"}));
    cluster.set_targets("");
    cluster.store_inventories();
    let warnings = cluster.annotate_with_review("other", json!({REPLICATE_TO: ""})).1;
    assert_eq!(
        warnings,
        [
            r#"secret-steward will hold 1 copy created for "a"; 1 is in use. The copy belongs to another source with this name. Set the approval on that source"#
        ]
    );
}

#[test]
fn warns_of_hold_above_limit_with_command_only_in_enforce_mode() {
    let mut cluster = FakeCluster::with_copies("a,b,c");
    cluster.policy.hold_above = Some(1);
    let warning = cluster.set_targets("c").concat();
    let expected = r#"hold 2 copies created for "a", "b", because a change that drops more copies than replication.holdAbove (1) needs approval; no consumer was found. To approve"#;
    assert!(warning.contains(expected), "{warning}");

    let mut mutation = Mutation::default();
    mutation.add_client_note("hold".into(), Some("To approve".into()));
    assert_eq!(
        mutation.format_warnings(AdmissionMode::Observe),
        ["secret-steward in enforce mode would hold"]
    );
}

#[test]
fn no_warning_if_no_copy_is_dropped() {
    for wider in ["c, b", "b,c,d", "[bc]", ".*"] {
        assert_eq!(FakeCluster::with_copies("b,c").set_targets(wider), [""; 0], "{wider}");
    }
}

#[test]
fn fallback_warning_lists_removed_targets() {
    let old = build_source(
        "a",
        1,
        json!({REPLICATE_TO: r"b, team-\d+ ,c", REPLICATE_TO_MATCHING: "x=y"}),
    );
    let warnings = admit_update(&old, &build_source("a", 1, json!({REPLICATE_TO: "c"})))
        .1
        .format_warnings(AdmissionMode::Enforce);
    assert_eq!(
        warnings,
        [
            r#"secret-steward will delete the copies created for "b", "team-\d+", "x=y" in 30s, except those that are held or still targeted"#,
        ]
    );
}

#[test]
fn approval_of_kept_copy_warns_of_later_deletion() {
    let mut cluster = FakeCluster::with_copies("a");
    cluster.add_consumer("a");
    cluster.annotate_without_review("a", json!({PROTECT: "true"}));
    cluster.set_targets("");
    let warning = r#"secret-steward will keep 1 copy created for "a": the copy has secret-steward.io/protect. If that changes, this approval allows the deletion, even if in use"#;
    assert_eq!(cluster.approve("OPS-1"), [warning]);
    cluster.annotate_without_review("a", json!({PROTECT: null}));
    assert_eq!(cluster.get_state("a"), CopyState::Due);
}

#[test]
fn warns_of_ineffective_approval() {
    let mut cluster = FakeCluster::with_copies("a");
    cluster.add_consumer("a");
    assert!(
        cluster
            .approve("OPS-1")
            .concat()
            .contains("approves nothing, because no copy of this source is held")
    );
    cluster.approve("OPS-2");
    cluster.set_targets("");
    assert!(cluster.approve("OPS-1").concat().contains("because the value was used before"));

    let copy_warnings = cluster.annotate_with_review("a", json!({APPROVE: "OPS-3"})).1;
    assert!(copy_warnings.concat().contains("it must be on the source"));
    assert!(get_history(&cluster.objects["a"]).is_null());

    let approval_id = cluster.get_status("a").removal.unwrap().id;
    cluster.annotate_without_review(SOURCE_NAMESPACE, json!({APPROVE: approval_id}));
    assert!(
        cluster
            .approve(&approval_id)
            .concat()
            .contains("was written while the webhook was not called")
    );
}

#[test]
fn omits_oversized_history_with_warning() {
    let old = build_source(
        "a",
        1,
        json!({REPLICATE_TO: "b,c", "big": "\"".repeat(MAX_ANNOTATIONS_BYTES - 100)}),
    );
    let (result, mutation) = admit_update(&old, &with_annotation(&old, REPLICATE_TO, "c"));
    assert!(get_history(&result).is_null());
    assert!(
        mutation.format_warnings(AdmissionMode::Enforce).concat().contains("would exceed 16 KiB")
    );
}

#[test]
fn skips_object_with_oversized_annotations() {
    let old = build_narrowed_source();
    let too_large =
        with_annotation(&old, REPLICATE_TO_MATCHING, "a,".repeat(MAX_ANNOTATIONS_BYTES));
    assert!(admit_update(&old, &too_large).1.is_noop());
}

fn generate_annotations() -> impl Strategy<Value = Value> {
    let filler = (MAX_ANNOTATIONS_BYTES - 700..MAX_ANNOTATIONS_BYTES - 400)
        .prop_map(|size| ("filler", "x".repeat(size)));
    let annotation = prop_oneof![
        20 => (select(vec![REPLICATE_TO, REPLICATE_TO_MATCHING, PRIOR_TARGETS, APPROVE]), "[a-c,.*(\\\\\n é]{0,12}"),
        6 => (select(vec![IGNORE, PROTECT]), "true"),
        1 => filler,
    ];
    prop::collection::vec(annotation, 0..4).prop_map(|pairs| match pairs.is_empty() {
        true => Value::Null,
        false => pairs.into_iter().collect(),
    })
}

proptest! {
    #![proptest_config(build_proptest_config(500))]

    #[test]
    fn patch_applies_and_is_idempotent(
        first in generate_annotations(),
        edits in prop::collection::vec((generate_annotations(), any::<bool>()), 1..5),
    ) {
        let mut stored = build_source("a", 1, first);
        for (version, (annotations, is_replace)) in (2..).zip(edits) {
            let mut new = build_source("a", 1, annotations);
            if is_replace {
                new["metadata"].as_object_mut().unwrap().remove("uid");
            }
            let (result, mutation) = admit_update(&stored, &new);
            prop_assert!(admit_update(&stored, &result).1.is_noop());
            prop_assert!(with_metadata(&result, |metadata| metadata.annotations.size_excluding(|_| false)) <= MAX_ANNOTATIONS_BYTES);
            for warning in mutation.format_warnings(AdmissionMode::Observe) {
                prop_assert!(warning.len() < 256 && !warning.contains(char::is_control));
            }

            stored = result.clone();
            stored["metadata"]["uid"] = json!("00000001-a");
            stored["metadata"]["resourceVersion"] = json!(version.to_string());
            prop_assert_eq!(admit_update(&stored, &new).0, result);
        }
    }
}
