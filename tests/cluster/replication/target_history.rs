//! Tests the target history in `prior-targets` through the API server.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::support::api::{encode_base64, get_annotation, get_metadata, merge_json};
use crate::support::cluster::CURRENT_CLUSTER;
use crate::support::doubles::mock_webhook::MockWebhook;
use crate::support::namespace::{Namespace, build_login_secret, join_names};
use crate::support::process::run_command;
use crate::support::programs::cli::{assert_contains_in_order, run_explain};
use crate::support::{MODE, PRIOR_TARGETS, REPLICATE_TO};

fn parse_target_history(source: &Value) -> Value {
    serde_json::from_str(get_annotation(source, PRIOR_TARGETS).unwrap_or("null")).unwrap()
}

#[test]
fn target_removal_is_recorded_and_clients_cannot_edit_history() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let [team_b, team_c] = ["b", "c"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let original = platform.replicate_to(&[&team_b, &team_c]);
    let reply = platform.set_targets(&[&team_c]);
    let warning = format!(
        r#"secret-steward will delete 1 copy created for "{team_b}" in 1s; no consumer was found"#
    );
    assert_eq!(reply.warnings, [warning]);
    let narrowed = reply.json();
    let revision = &parse_target_history(&narrowed)["sets"][0];
    assert_eq!(parse_target_history(&narrowed)["uid"], get_metadata(&original, "uid"));
    assert_eq!(revision["replicateTo"], join_names(&[&team_b, &team_c]));
    assert_eq!(
        revision["versions"][0]["resourceVersion"],
        get_metadata(&original, "resourceVersion")
    );

    for reply in [
        platform.annotate_secret(json!({PRIOR_TARGETS: null})),
        platform.annotate_secret(json!({PRIOR_TARGETS: "forged"})),
        CURRENT_CLUSTER
            .api
            .put(&platform.secret_path(), &build_login_secret(json!({REPLICATE_TO: team_c.name}))),
    ] {
        assert_eq!(parse_target_history(&reply.json())["sets"][0], *revision);
    }
}

#[test]
fn rotations_preserve_history_and_explain_shows_previous_targets() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let previous_targets = "absent-a, absent-b,absent-c";
    platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: "absent-a"})));
    let widened = platform.annotate_secret(json!({REPLICATE_TO: previous_targets})).json();
    for number in 0..280 {
        let rotation = json!({"data": {"password": encode_base64(number.to_string())}});
        CURRENT_CLUSTER.api.merge_patch(&platform.secret_path(), &rotation).assert_ok();
    }
    assert_eq!(
        parse_target_history(&platform.find_secret().unwrap()),
        parse_target_history(&widened)
    );
    platform.annotate_secret(json!({REPLICATE_TO: "absent-a,absent-b,absnet-c"}));
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &platform, &["secret/db-login"]),
        &["Earlier", previous_targets],
    );
}

#[test]
fn repeated_replace_is_noop() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: "absent-b"})));
    let replace = || {
        CURRENT_CLUSTER
            .api
            .put(&platform.secret_path(), &build_login_secret(json!({REPLICATE_TO: "absent-c"})))
            .json()
    };
    let first = replace();
    assert!(parse_target_history(&first).is_object());
    assert_eq!([replace(), replace()], [first.clone(), first]);
}

#[test]
fn dry_run_warns_and_changes_nothing() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let team_b = Namespace::new(&CURRENT_CLUSTER, "b");
    let source = platform.replicate_to(&[&team_b]);
    let flags = [
        "annotate",
        "secret/db-login",
        "--dry-run=server",
        "-n",
        &platform.name,
        &format!("{REPLICATE_TO}-"),
    ];
    assert!(
        run_command(CURRENT_CLUSTER.kubectl().args(flags)).stderr.contains("will delete 1 copy")
    );
    assert_eq!(platform.find_secret(), Some(source));
}

#[test]
fn observe_mode_warns_without_recording_history() {
    let platform = Namespace::with_labels(&CURRENT_CLUSTER, "observe", json!({MODE: "observe"}));
    let team = Namespace::new(&CURRENT_CLUSTER, "team");
    platform.replicate_to(&[&team]);
    let reply = platform.annotate_secret(json!({REPLICATE_TO: ""}));
    assert!(reply.warnings.concat().contains("in enforce mode would delete"), "{reply:?}");
    assert!(parse_target_history(&reply.json()).is_null());
}

#[test]
fn targets_are_editable_at_annotation_size_limit() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let padding = "<".repeat(256 * 1024 - "filler".len() - REPLICATE_TO.len() - "absent-b".len());
    let largest =
        json!({"data": {"password": null, "username": encode_base64("x".repeat(1024 * 1024))}});
    platform.create(
        "secrets",
        &merge_json(
            &build_login_secret(json!({REPLICATE_TO: "absent-b", "filler": padding})),
            &largest,
        ),
    );
    assert!(
        platform
            .annotate_secret(json!({REPLICATE_TO: "absent-c"}))
            .warnings
            .concat()
            .contains("would exceed 16 KiB")
    );
    let narrowed = platform
        .annotate_secret(json!({REPLICATE_TO: "absent-d", "filler": padding[500..]}))
        .json();
    assert_eq!(parse_target_history(&narrowed)["sets"][0]["replicateTo"], "absent-c");
}

#[test]
fn later_webhook_restoring_label_causes_no_write_loop() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let [team_b, team_c] = ["b", "c"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    platform.replicate_to(&[&team_b, &team_c]);
    let call_count = Arc::new(AtomicUsize::new(0));
    let counter = call_count.clone();
    let _hook = MockWebhook::start(&CURRENT_CLUSTER, &platform, "UPDATE", move |_| {
        counter.fetch_add(1, Ordering::SeqCst);
        let patch =
            json!([{"op": "add", "path": "/metadata/labels", "value": {"team": "platform"}}]);
        json!({"patchType": "JSONPatch", "patch": encode_base64(patch.to_string())})
    });

    // In secret-steward's first admission call, each of these replaces removes the label.
    let replace = || {
        CURRENT_CLUSTER
            .api
            .put(
                &platform.secret_path(),
                &build_login_secret(json!({REPLICATE_TO: join_names(&[&team_c])})),
            )
            .json()
    };
    let first = replace();
    assert_eq!([replace(), replace()], [first.clone(), first]);
    assert!(call_count.load(Ordering::SeqCst) >= 3);
    team_b.wait_until_copy_deleted();
    platform.wait_for_copies(&[&team_c]);
}
