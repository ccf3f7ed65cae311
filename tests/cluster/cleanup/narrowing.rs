//! Removing targets from a source deletes exactly the copies in those namespaces.

use serde_json::json;

use crate::support::api::{encode_base64, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER};
use crate::support::namespace::{Namespace, build_login_secret};
use crate::support::scenarios::assert_narrowing_deletes_copies;
use crate::support::wait::wait_until_eq;
use crate::support::{REPLICATE_TO, REPLICATE_TO_MATCHING};

#[test]
fn deletes_copy_when_list_is_narrowed() {
    assert_narrowing_deletes_copies(
        &CURRENT_CLUSTER,
        json!({REPLICATE_TO: "@b,@c"}),
        json!({REPLICATE_TO: "@c"}),
        "c",
    );
    assert_narrowing_deletes_copies(
        &LEGACY_CLUSTER,
        json!({REPLICATE_TO: "@b,@c"}),
        json!({REPLICATE_TO: "@c"}),
        "c",
    );
}

#[test]
fn deletes_copies_when_list_is_replaced() {
    assert_narrowing_deletes_copies(
        &CURRENT_CLUSTER,
        json!({REPLICATE_TO: "@b,@c"}),
        json!({REPLICATE_TO: "@d"}),
        "d",
    );
}

#[test]
fn deletes_copies_when_list_is_emptied() {
    assert_narrowing_deletes_copies(
        &CURRENT_CLUSTER,
        json!({REPLICATE_TO: "@b,@c"}),
        json!({REPLICATE_TO: ""}),
        "",
    );
}

#[test]
fn deletes_copies_when_list_is_removed() {
    assert_narrowing_deletes_copies(
        &CURRENT_CLUSTER,
        json!({REPLICATE_TO: "@b,@c"}),
        json!({}),
        "",
    );
}

#[test]
fn deletes_copies_when_pattern_is_narrowed_or_removed() {
    assert_narrowing_deletes_copies(
        &CURRENT_CLUSTER,
        json!({REPLICATE_TO: "@[bc]"}),
        json!({REPLICATE_TO: "@[^b]"}),
        "cd",
    );
    assert_narrowing_deletes_copies(
        &CURRENT_CLUSTER,
        json!({REPLICATE_TO: "@(b|c)"}),
        json!({}),
        "",
    );
}

#[test]
fn deletes_copies_when_selector_is_narrowed_or_removed() {
    assert_narrowing_deletes_copies(
        &CURRENT_CLUSTER,
        json!({REPLICATE_TO_MATCHING: "@tier in (b,c)"}),
        json!({REPLICATE_TO_MATCHING: "@tier,@tier!=b"}),
        "cd",
    );
    assert_narrowing_deletes_copies(
        &CURRENT_CLUSTER,
        json!({REPLICATE_TO_MATCHING: "@tier in (b,c)"}),
        json!({}),
        "",
    );
}

#[test]
fn targets_union_of_list_and_selector() {
    assert_narrowing_deletes_copies(
        &CURRENT_CLUSTER,
        json!({REPLICATE_TO: "@b,@c"}),
        json!({REPLICATE_TO: "@d", REPLICATE_TO_MATCHING: "@tier=c"}),
        "cd",
    );
}

#[test]
fn deletes_all_dropped_copies_after_rapid_edits_with_rotations() {
    let platform = Namespace::new_enforced(&LEGACY_CLUSTER, "platform");
    let targets: Vec<_> = (0..=20).map(|_| Namespace::new(&LEGACY_CLUSTER, "step")).collect();
    platform.replicate_to(&[&targets[0]]);
    for target in &targets[1..] {
        let rotated = merge_json(
            &build_login_secret(json!({REPLICATE_TO: target.name})),
            &json!({"data": {"password": encode_base64(&target.name)}}),
        );
        LEGACY_CLUSTER.api.put(&platform.secret_path(), &rotated).assert_ok();
    }
    platform.wait_for_copies(&[&targets[20]]);
    wait_until_eq(
        || {
            targets
                .iter()
                .filter(|target| target.find_secret().is_some())
                .map(|target| &target.name)
                .collect::<Vec<_>>()
        },
        [&targets[20].name],
    );
}
