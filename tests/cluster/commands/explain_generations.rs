//! Tests `explain` in the cases where the two replicator generations behave differently.

use std::process::Command;

use serde_json::json;

use crate::support::api::{encode_base64, get_annotation, merge_json};
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::{Generation, Replicator};
use crate::support::fixtures::UsageFixture;
use crate::support::git::{
    Commit, assert_preview, build_namespace_manifest, build_source_manifest, with_annotations,
    with_namespace,
};
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret};
use crate::support::process::run_command;
use crate::support::programs::cli::{assert_contains_in_order, run_explain, run_explain_json};
use crate::support::steward::Steward;
use crate::support::wait::wait_until;
use crate::support::{
    ALLOW_PUSH_FROM, MODE, PROTECT, REPLICATE_TO, REPLICATE_TO_MATCHING, REPLICATED_FROM_SOURCE,
};

const SECRET: &str = "secret/db-login";
const ALLOW_ALL_PUSHES: &str = "-push-allowed-source-namespaces=.*";

/// The fields are dropped in this order, so the sandbox is released last.
struct Fixture {
    replicator: Replicator,
    _steward: Steward,
    control_plane: Sandbox,
}

impl Fixture {
    fn start(generation: Generation, flags: &[&str]) -> Self {
        let control_plane = Sandbox::current();
        let _steward = install_and_start(&control_plane, &[], &[]);
        Self {
            replicator: Replicator::start_with(&control_plane, generation, flags),
            _steward,
            control_plane,
        }
    }
}

/// Runs the kubectl command in each line of `text` that contains `keyword`.
#[track_caller]
fn run_suggested_commands(control_plane: &ControlPlane, text: &str, keyword: &str) {
    let lines = text.lines().filter(|line| line.contains(keyword));
    let commands = Vec::from_iter(lines.filter_map(|line| Some(&line[line.find("kubectl -n")?..])));
    assert!(!commands.is_empty(), "{text}");
    let kubectl = control_plane.kubectl().get_program().to_str().unwrap().to_string();
    for command in commands {
        let script = format!("kubectl() {{ '{kubectl}' \"$@\"; }}; {command}");
        run_command(control_plane.with_kubeconfig(Command::new("/bin/sh")).args(["-c", &script]));
    }
}

#[test]
fn allow_push_from_adds_copy_and_its_removal_blocks_copy() {
    let Fixture { control_plane, .. } = &Fixture::start(Generation::Current, &[]);
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new_enforced(control_plane, prefix));
    platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: team.name})));
    let unannotated = build_namespace_manifest(&team.name, json!({}));
    let [allowing, narrowed] = ["platform-.*", "other"]
        .map(|list| with_annotations(&unannotated, json!({ALLOW_PUSH_FROM: list})));
    assert_contains_in_order(
        &run_explain(control_plane, &team, &[SECRET]),
        &["does not exist", " blocked: ", "allow-push-from"],
    );
    assert_contains_in_order(
        &assert_preview(control_plane, 0, &[&unannotated], &[&allowing]),
        &[&format!(r#"Gains namespace "{team}""#)],
    );

    Commit::new(&[&unannotated], &[&allowing]).apply(control_plane);
    platform.wait_for_copies(&[&team]);
    assert_preview(control_plane, 0, &[], &[&allowing]);
    assert_preview(control_plane, 0, &[&unannotated], &[&unannotated]);
    for (base, new) in
        [(&[&allowing][..], &narrowed), (&[&allowing], &unannotated), (&[], &unannotated)]
    {
        let expected = [&format!(r#"1 blocked: "{team}""#), "Result", "allow-push-from"];
        assert_contains_in_order(&assert_preview(control_plane, 1, base, &[new]), &expected);
    }
    let glob = with_annotations(&unannotated, json!({ALLOW_PUSH_FROM: "*"}));
    assert_contains_in_order(
        &assert_preview(control_plane, 1, &[], &[&glob]),
        &[&format!("Warning Namespace {team}"), r#"Write ".*""#],
    );
    let misplaced = with_annotations(&allowing, json!({REPLICATE_TO: platform.name}));
    assert_contains_in_order(
        &assert_preview(control_plane, 2, &[], &[&misplaced]),
        &["has no effect on a Namespace"],
    );

    // A copy that is already blocked does not fail the preview of a later commit.
    Commit::new(&[&allowing], &[&unannotated]).apply(control_plane);
    assert_preview(control_plane, 0, &[], &[&unannotated, &build_source_manifest(&platform)]);
    let text = run_explain(control_plane, &team, &[SECRET]);
    assert_contains_in_order(
        &text,
        &[&format!("Source {platform}/{LOGIN_SECRET}\n blocked: "), "allow-push-from"],
    );
    assert!(!text.contains("may be down"), "{text}");
    Commit::new(&[&unannotated], &[&allowing]).apply(control_plane);
    platform.set_password("fake-rotated");
    platform.wait_for_copies(&[&team]);
}

#[test]
fn current_generation_never_overwrites_and_deletes_only_own_copies() {
    let flags = [ALLOW_ALL_PUSHES, "-exclude-namespaces=^excluded-"];
    let Fixture { control_plane, .. } = &Fixture::start(Generation::Current, &flags);
    let [platform, conflicting] =
        ["platform", "other"].map(|prefix| Namespace::new_enforced(control_plane, prefix));
    let [team, owner, excluded] =
        ["team", "owner", "excluded"].map(|prefix| Namespace::new(control_plane, prefix));
    let prefixed = Namespace::with_name(control_plane, &format!("{team}-2"), json!({}));
    platform.replicate_to(&[&team]);
    conflicting.replicate_to(&[&prefixed]);
    owner.create("secrets", &build_login_secret(json!({PROTECT: "true"})));
    excluded.create_copy(&platform.find_secret().unwrap());
    excluded.annotate_secret(json!({REPLICATED_FROM_SOURCE: format!("{platform}/{LOGIN_SECRET}")}));
    for namespace in [&prefixed, &excluded] {
        namespace.create_consumer("Deployment");
    }

    let base = build_source_manifest(&platform);
    let widened = with_annotations(&base, json!({REPLICATE_TO: format!("{team},{owner}")}));
    let text = assert_preview(control_plane, 1, &[&base], &[&widened]);
    assert_contains_in_order(&text, &[&format!(r#"1 blocked: "{owner}""#), "Result"]);
    assert!(!text.contains("would overwrite") && !text.contains("Overwrites"), "{text}");

    platform.set_targets(&[&team, &excluded]);
    let text = assert_preview(
        control_plane,
        0,
        &[&build_source_manifest(&platform)],
        &[&build_source_manifest(&conflicting)],
    );
    assert_contains_in_order(
        &text,
        &["is removed", &format!(r#"1 due: "{team}""#), "is due for deletion"],
    );
    assert!(!text.contains(&prefixed.name), "{text}");
}

#[test]
fn label_removal_keeps_copy_of_another_source() {
    let Fixture { control_plane, .. } = &Fixture::start(Generation::Current, &[ALLOW_ALL_PUSHES]);
    let [platform, conflicting] =
        ["platform", "other"].map(|prefix| Namespace::new_enforced(control_plane, prefix));
    let team = Namespace::with_labels(control_plane, "team", json!({&conflicting.name: "yes"}));
    platform.replicate_to(&[&team]);
    conflicting
        .create("secrets", &build_login_secret(json!({REPLICATE_TO_MATCHING: conflicting.name})));
    team.create_consumer("Deployment");
    assert_preview(control_plane, 0, &[], &[&build_namespace_manifest(&team.name, json!({}))]);

    let report = run_explain_json(control_plane, &team, &[SECRET]);
    assert_eq!(report["owner"], format!("{platform}/{LOGIN_SECRET}"));
    let text = run_explain(control_plane, &team, &[SECRET]);
    assert_contains_in_order(
        &text,
        &[
            &format!("Owner {platform}/{LOGIN_SECRET}"),
            &format!("{conflicting}/{LOGIN_SECRET}\n blocked: "),
        ],
    );
}

#[test]
fn source_move_is_previewed_stepwise_and_keeps_copies() {
    let Fixture { control_plane, .. } = &Fixture::start(Generation::Current, &[ALLOW_ALL_PUSHES]);
    let UsageFixture { platform, used, unused } = &UsageFixture::new(control_plane);
    let destination = Namespace::new_enforced(control_plane, "new");
    let old = build_source_manifest(platform);
    let new = with_namespace(&destination, &old);
    let uid = used.find_secret().unwrap()["metadata"]["uid"].clone();

    let with_password = |value: &str| merge_json(&new, &json!({"data": {"password": value}}));
    assert_preview(
        control_plane,
        1,
        &[&old],
        &[&old, &with_password(&encode_base64("fake-other"))],
    );
    assert_preview(control_plane, 2, &[&old], &[&old, &with_password("ENC[AES256_GCM,data:x]")]);
    let first_step_report = assert_preview(control_plane, 0, &[&old], &[&old, &new]);
    assert_contains_in_order(
        &first_step_report,
        &["is new", "Warning", "same content", "blocked", REPLICATED_FROM_SOURCE],
    );
    Commit::new(&[&old], &[&old, &new]).apply(control_plane);

    // Until `replicated-from-source` names the new source, the copy in use belongs to the old
    // source, so dropping it causes a hold.
    let untargeted = with_annotations(&old, json!({REPLICATE_TO: null}));
    let text = assert_preview(control_plane, 1, &[&old, &new], &[&untargeted, &new]);
    assert_contains_in_order(
        &text,
        &[&format!(r#"1 held (1 in use): "{used}""#), REPLICATED_FROM_SOURCE],
    );
    assert_contains_in_order(
        &assert_preview(control_plane, 1, &[&old, &new], &[&new]),
        &[&format!(r#"1 held (1 in use): "{used}""#), "To revoke it"],
    );

    run_suggested_commands(control_plane, &first_step_report, REPLICATED_FROM_SOURCE);
    destination.wait_for_copies(&[used, unused]);
    for (base, manifests) in
        [([&old, &new], &[&untargeted, &new][..]), ([&untargeted, &new], &[&new])]
    {
        assert!(!assert_preview(control_plane, 0, &base, manifests).contains("would lose"));
        Commit::new(&base, manifests).apply(control_plane);
    }
    destination.set_password("fake-rotated");
    destination.wait_for_copies(&[used, unused]);
    assert_eq!(used.find_secret().unwrap()["metadata"]["uid"], uid);
}

#[test]
fn replicated_from_source_annotation_allows_push_to_existing_object() {
    let Fixture { control_plane, .. } = &Fixture::start(Generation::Current, &[ALLOW_ALL_PUSHES]);
    let [platform, team] = ["platform", "team"].map(|prefix| Namespace::new(control_plane, prefix));
    let source = with_namespace(&platform, &build_login_secret(json!({REPLICATE_TO: team.name})));
    let placeholder =
        with_namespace(&team, &merge_json(&build_login_secret(json!({})), &json!({"data": null})));
    let assigned = with_annotations(
        &placeholder,
        json!({REPLICATED_FROM_SOURCE: format!("{platform}/{LOGIN_SECRET}")}),
    );
    assert_preview(control_plane, 1, &[], &[&placeholder, &source]);
    assert!(!assert_preview(control_plane, 0, &[], &[&assigned, &source]).contains("Warning"));
    Commit::new(&[], &[&assigned, &source]).apply(control_plane);
    platform.wait_for_copies(&[&team]);
}

#[test]
fn legacy_copy_survives_source_deletion_after_upgrade() {
    let mut fixture = Fixture::start(Generation::Legacy, &[]);
    let UsageFixture { platform, used, .. } = &UsageFixture::new(&fixture.control_plane);
    fixture.replicator.upgrade(Generation::Current, &[]);
    assert_eq!(get_annotation(&used.find_secret().unwrap(), REPLICATED_FROM_SOURCE), None);
    let remaining = build_namespace_manifest(&used.name, json!({}));
    let text = assert_preview(
        &fixture.control_plane,
        1,
        &[&build_source_manifest(platform), &remaining],
        &[&remaining],
    );
    assert_contains_in_order(&text, &["is removed", &format!(r#"1 held (1 in use): "{used}""#)]);
    assert!(!text.contains("immediately") && !text.contains("gets a new value"), "{text}");
}

#[test]
fn legacy_generation_overwrites_and_deletes_foreign_objects() {
    let Fixture { control_plane, .. } = &Fixture::start(Generation::Legacy, &[]);
    let [platform, conflicting, protected] = ["platform", "other", "guarded"]
        .map(|prefix| Namespace::new_enforced(control_plane, prefix));
    let [team, owner] = ["team", "owner"].map(|prefix| Namespace::new(control_plane, prefix));
    let prefixed = Namespace::with_name(control_plane, &format!("{team}-2"), json!({}));
    platform.replicate_to(&[&team]);
    conflicting.replicate_to(&[&prefixed]);
    conflicting.set_password("fake-conflicting");
    conflicting.wait_for_copies(&[&prefixed]);
    prefixed.create_consumer("Deployment");
    owner.create("secrets", &build_login_secret(json!({})));
    protected.create("secrets", &build_login_secret(json!({PROTECT: "true"})));

    let base = build_source_manifest(&platform);
    for (target, expected) in [
        (&owner, format!("would overwrite Secret {owner}/{LOGIN_SECRET}")),
        (&prefixed, format!("would overwrite the copy of Secret {conflicting}/{LOGIN_SECRET}")),
        (&protected, "denies the request to let the replicator overwrite the object".into()),
    ] {
        let widened = with_annotations(&base, json!({REPLICATE_TO: format!("{team},{target}")}));
        assert_contains_in_order(
            &assert_preview(control_plane, 1, &[&base], &[&widened]),
            &["Overwrites", &expected],
        );
    }
    let remaining = build_namespace_manifest(&team.name, json!({}));
    // The replicator also tries to delete the copy in `prefixed`, which is retained while its own
    // source is enforced.
    let unenrolled = build_namespace_manifest(&conflicting.name, json!({MODE: "off"}));
    let text = assert_preview(control_plane, 1, &[&base, &remaining], &[&remaining, &unenrolled]);
    assert_contains_in_order(&text, &[&format!("in {prefixed} immediately")]);
    let text = assert_preview(control_plane, 0, &[&base, &remaining], &[&remaining]);
    assert!(!text.contains(&prefixed.name), "{text}");
    assert_preview(
        control_plane,
        0,
        &[],
        &[&with_annotations(&remaining, json!({ALLOW_PUSH_FROM: "other"}))],
    );

    // The replicator can see the new label before the narrowed selector.
    platform.annotate_secret(json!({REPLICATE_TO_MATCHING: platform.name}));
    let selected =
        build_namespace_manifest(&owner.name, json!({&platform.name: "yes", "own": "yes"}));
    let narrowed =
        with_annotations(&base, json!({REPLICATE_TO_MATCHING: format!("{platform},!own")}));
    assert_contains_in_order(
        &assert_preview(control_plane, 1, &[], &[&selected, &narrowed]),
        &["would overwrite"],
    );

    conflicting.set_targets(&[&prefixed, &team]);
    conflicting.wait_for_copies(&[&team]);
    let expected = ["1 contested", &format!("another source, in {conflicting}")];
    assert_contains_in_order(&run_explain(control_plane, &platform, &[SECRET]), &expected);
    control_plane
        .api
        .merge_patch(
            &protected.secret_path(),
            &json!({"metadata": {"annotations": {PROTECT: null}}}),
        )
        .assert_ok();
}

#[test]
fn unknown_generation_exits_2_only_when_generations_differ() {
    let control_plane = &Sandbox::current();
    let _steward = install_and_start(control_plane, &[], &[]);
    let replicator = Replicator::start_with(control_plane, Generation::Legacy, &[]);
    let platform = Namespace::new_enforced(control_plane, "platform");
    let [team, owner, new] =
        ["team", "owner", "new"].map(|prefix| Namespace::new(control_plane, prefix));
    platform.replicate_to(&[&team]);
    wait_until_in_inventory(&[&team]);
    owner.create("secrets", &build_login_secret(json!({})));
    drop(replicator);

    let base = build_source_manifest(&platform);
    let add_target = |target: &Namespace| {
        with_annotations(&base, json!({REPLICATE_TO: format!("{team},{target}")}))
    };
    let unauthorized = add_target(&new);
    wait_until("the generation to be unknown", || {
        Commit::new(&[&base], &[&unauthorized]).preview(control_plane).0 != 0
    });
    let text = assert_preview(control_plane, 2, &[&base], &[&unauthorized]);
    assert_contains_in_order(&text, &["Possible", "Unknown", "replicator.version"]);
    assert_contains_in_order(
        &assert_preview(control_plane, 1, &[&base], &[&add_target(&owner)]),
        &["replicator.version", "Result"],
    );
    assert_preview(control_plane, 0, &[&base], &[&base]);
}
