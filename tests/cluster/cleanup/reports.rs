//! The cleanup controller's Events on sources and copies, and its gauges.

use jiff::Timestamp;
use serde_json::json;

use crate::support::api::{encode_base64, get_metadata};
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox, install_and_start};
use crate::support::doubles::replicator::Replicator;
use crate::support::fixtures::{TwoCopiesFixture, UsageFixture};
use crate::support::inventory::{INVENTORIES_PATH, wait_until_in_inventory};
use crate::support::namespace::Namespace;
use crate::support::programs::cli::assert_contains_in_order;
use crate::support::steward::Steward;
use crate::support::wait::wait_until_eq;
use crate::support::{APPROVE, MODE, PROTECT, REPLICATE_TO, REPLICATE_TO_MATCHING};

#[test]
fn copy_events_omit_source_namespace() {
    let [deleted, kept] =
        ["deleted", "kept"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    platform.replicate_to(&[&deleted, &kept]);
    let copy = deleted.find_secret().unwrap();
    kept.annotate_secret(json!({PROTECT: "true"}));
    platform.set_targets(&[]);
    let events = [
        deleted.wait_for_event_with_reason("CopyDeleted", "no longer targets"),
        kept.wait_for_event_with_reason("CopyKept", "the copy has secret-steward.io/protect"),
    ];
    assert!(!events.concat().contains(&platform.name));
    assert_eq!(
        deleted.list_events_with_reason("CopyDeleted")[0]["involvedObject"]["uid"],
        get_metadata(&copy, "uid")
    );
}

#[test]
fn publishes_pending_deletion_event_and_updates_gauges() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, mut steward, replicator } =
        TwoCopiesFixture::new(&control_plane, "1h");
    let _observed = Namespace::with_labels(&control_plane, "observed", json!({MODE: "observe"}));
    let read_gauges = |steward: &Steward| {
        let names = [
            r#"enrolled_namespaces{mode="enforce"}"#,
            r#"enrolled_namespaces{mode="observe"}"#,
            "copies_missing",
            "cleanup_backlog",
            "cleanup_overdue",
        ];
        names.map(|name| steward.find_metric(name).unwrap_or(-1.0))
    };
    replicator.while_paused(|| {
        control_plane.api.delete(&team_a.secret_path()).assert_ok();
        wait_until_eq(|| read_gauges(&steward), [1.0, 1.0, 1.0, 0.0, 0.0]);
    });
    // Earlier tests may have left unaccounted copies.
    let unaccounted = steward.get_metric("copies_unaccounted");

    platform.set_targets(&[&team_a]);
    let event = platform.wait_for_event_with_reason("CopiesPending", "");
    assert_contains_in_order(
        &event,
        &["Warning No longer targeted: 1 copy. Unless held, deletion is due at "],
    );
    let due_at: Timestamp =
        event.split([' ', '.']).find(|word| word.ends_with('Z')).unwrap().parse().unwrap();
    assert!((3500..=3601).contains(&due_at.duration_since(Timestamp::now()).as_secs()), "{event}");
    wait_until_eq(|| read_gauges(&steward), [1.0, 1.0, 0.0, 1.0, 0.0]);

    platform.set_targets(&[&team_a, &team_b]);
    platform.wait_for_copies(&[&team_a, &team_b]);
    steward.process.kill();
    control_plane.api.delete(INVENTORIES_PATH).assert_ok();
    platform.set_targets(&[&team_a]);
    let steward = Steward::start(&control_plane, steward.port, &[]);
    wait_until_eq(|| steward.get_metric("copies_unaccounted"), unaccounted + 1.0);
}

#[test]
fn warning_names_deleted_and_kept_copies_with_reason() {
    let [deleted, kept, other] =
        ["goes", "stays", "other"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    platform.replicate_to(&[&deleted, &kept]);
    CURRENT_CLUSTER
        .api
        .merge_patch(&kept.secret_path(), &json!({"data": {"own": encode_base64("x")}}))
        .assert_ok();
    let dry_run = json!({"metadata": {"annotations": {REPLICATE_TO: other.name}}});
    let keep_reason = "another client added, changed or removed a key or subject";
    wait_until_eq(
        || {
            CURRENT_CLUSTER
                .api
                .merge_patch(&(platform.secret_path() + "?dryRun=All"), &dry_run)
                .warnings
        },
        [
            format!(
                r#"secret-steward will delete 1 copy created for "{deleted}" in 1s; no consumer was found"#
            ),
            format!(r#"secret-steward will keep 1 copy created for "{kept}": {keep_reason}"#),
        ],
    );
}

#[test]
fn publishes_events_when_replicator_deletes_copies_with_source() {
    // The delay is long because the controller attributes a deletion after the grace period to
    // another replica. On Kubernetes 1.23, retention doesn't cover these copies.
    let control_plane = Sandbox::legacy();
    let _steward = install_and_start(&control_plane, &[], &["--cleanup-delay=1h"]);
    let _replicator = Replicator::start(&control_plane);
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&control_plane);
    control_plane.api.delete(&platform.secret_path()).assert_ok();
    let expected_message =
        "The replicator or another client deleted this copy after its source was deleted.";
    assert_eq!(
        unused.wait_for_event_with_reason("CopyDeleted", ""),
        format!("Normal {expected_message}")
    );
    assert_eq!(
        used.wait_for_event_with_reason("CopyDeleted", ""),
        format!(
            r#"Warning {expected_message} The deleted copy is still referenced by pod "{used}"."#
        )
    );
    platform.wait_for_event_with_reason(
        "CopiesDeleted",
        "Warning The replicator or another client deleted 2 copies (1 in use)",
    );
    assert!(platform.list_events_with_reason("CopiesPending").is_empty());
}

#[test]
fn publishes_events_when_replicator_deletes_copy_after_relabel() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "1h");
    team_a.set_labels(json!({&platform.name: "yes"})).assert_ok();
    platform
        .annotate_secret(json!({REPLICATE_TO: team_b.name, REPLICATE_TO_MATCHING: platform.name}));
    platform.wait_for_copies(&[team_a, team_b]);
    wait_until_in_inventory(&[team_a]);
    team_a.set_labels(json!({&platform.name: null})).assert_ok();
    // The real replicator deletes the copy itself, possibly before this request.
    control_plane.api.delete(&team_a.secret_path());
    team_a.wait_for_event_with_reason("CopyDeleted", "this namespace's labels stopped matching");
    platform.wait_for_event_with_reason("CopiesDeleted", "To restore a copy, restore the label");
    assert!(platform.list_events_with_reason("CopiesPending").is_empty());
}

#[test]
fn restart_sends_no_event_again() {
    let control_plane = Sandbox::current();
    let mut fixture = TwoCopiesFixture::new(&control_plane, "1s");
    fixture.team_a.create_consumer("Pod");
    fixture.platform.set_targets(&[&fixture.team_b]);
    fixture.team_a.wait_for_event_with_reason("CopyHeld", "It is used by");
    fixture.platform.wait_for_event_with_reason("CopiesHeld", "1 in use");

    fixture.while_server_stopped(&control_plane, |_| {});
    let restarted_at = jiff::Timestamp::now();
    fixture.steward.wait_for_log("Holding 1 copy");
    // A reconcile publishes its Events before the next one starts.
    fixture.platform.annotate_secret(json!({APPROVE: "OPS-1"}));
    fixture.team_a.wait_for_event_with_reason("CopyDeleted", "OPS-1");
    let mut requests = control_plane.list_steward_requests_since(restarted_at);
    requests.retain(|request| request["objectRef"]["resource"] == "events");
    let has_code =
        |code: u16| requests.iter().any(|request| request["responseStatus"]["code"] == code);
    assert!(has_code(201) && !has_code(409), "{requests:#?}");
}
