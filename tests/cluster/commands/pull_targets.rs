//! Tests how every command reports pull targets, and the effect of the replicator's flags.

use serde_json::{Value, json};

use crate::support::api::{encode_base64, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::Replicator;
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret, join_names};
use crate::support::programs::cli::{
    assert_contains_in_order, assert_exit_code, run_explain, run_verify,
};
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{
    REPLICATE_FROM, REPLICATE_TO, REPLICATION_ALLOWED, REPLICATION_ALLOWED_NAMESPACES,
};

const SECRET: &str = "secret/db-login";

fn build_allow_pull_annotations(namespaces: &[&Namespace]) -> Value {
    json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: join_names(namespaces)})
}

/// Creates a pull target in `team` with the same name as the source, and waits until the
/// replicator has filled it.
fn create_pull_target(team: &Namespace, source_namespace: &Namespace, annotations: Value) {
    let annotations = merge_json(
        &annotations,
        &json!({REPLICATE_FROM: format!("{source_namespace}/{LOGIN_SECRET}")}),
    );
    team.create(
        "secrets",
        &json!({"metadata": {"name": LOGIN_SECRET, "annotations": annotations}}),
    );
    wait_until("the pull target to be filled", || team.find_secret().unwrap()["data"].is_object());
}

fn wait_for_published_allow_all(control_plane: &ControlPlane, expected: bool) {
    let path = "/api/v1/namespaces/secret-steward/configmaps/secret-steward-replicator";
    wait_until("the published configuration", || {
        let config_map = control_plane.api.find(path).unwrap_or_default();
        let document = config_map["data"]["replicator"].as_str().unwrap_or_default();
        document.contains(&format!(r#""allowAll":{expected}"#))
    });
}

fn find_line_after<'a>(report: &'a str, text: &str) -> &'a str {
    report.lines().skip_while(|line| !line.contains(text)).nth(1).expect(report)
}

#[test]
fn reports_denied_target_that_blocks_rotation() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let [allowed, revoked] =
        ["allowed", "revoked"].map(|prefix| Namespace::new(&control_plane, prefix));
    let short_password_patch =
        json!({"data": {"password": encode_base64("4711"), "username": null}});
    platform.create(
        "secrets",
        &merge_json(
            &build_login_secret(build_allow_pull_annotations(&[&allowed, &revoked])),
            &short_password_patch,
        ),
    );
    [&allowed, &revoked]
        .into_iter()
        .for_each(|team| create_pull_target(team, &platform, json!({})));
    assert_contains_in_order(
        &run_verify(0, &control_plane, &platform, &[]),
        &["in 2 other objects"],
    );
    let list_report = assert_exit_code(0, &control_plane, &["list", "-n", &platform.name]);
    assert_contains_in_order(
        &list_report,
        &["PULL TARGETS MAY PULL", "enforce - 2 current", &allowed.name],
    );
    assert_contains_in_order(
        &run_explain(&control_plane, &platform, &[SECRET]),
        &[
            &format!(r#"Pull targets 2 current: "{allowed}/{LOGIN_SECRET}""#),
            "May pull",
            &revoked.name,
        ],
    );

    let narrowing_patch =
        json!({"metadata": {"annotations": build_allow_pull_annotations(&[&allowed])}});
    wait_until("the warning about the denied target", || {
        let reply = control_plane
            .api
            .merge_patch(&(platform.secret_path() + "?dryRun=All"), &narrowing_patch);
        reply.warnings.concat().contains("skip 1 allowed target")
    });
    platform.annotate_secret(build_allow_pull_annotations(&[&allowed]));
    let report: Value =
        serde_json::from_str(&run_verify(1, &control_plane, &platform, &["-ojson"])).unwrap();
    let [exception] = &report["exceptions"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!([&exception["namespace"], &exception["problem"]], [&revoked.name, "pull-revoked"]);

    // The real replicator updates pull targets in random order, so some rotations reach the
    // allowed target.
    let mut rotations = 0..;
    let mut report = String::new();
    wait_until("the denied target to block a rotation", || {
        platform.set_password(&format!("fake-{}", rotations.next().unwrap()));
        // The replicator handles events in order, so it has processed the rotation once it has
        // filled a pull target that was created later.
        let later = Namespace::new(&control_plane, "later");
        later.create("secrets", &build_login_secret(build_allow_pull_annotations(&[&later])));
        let target = json!({"name": "pulled", "annotations": {REPLICATE_FROM: format!("{later}/{LOGIN_SECRET}")}});
        later.create("secrets", &json!({"metadata": target}));
        wait_until("the pull target to be filled", || {
            control_plane.api.get(&later.path("secrets/pulled"))["data"].is_object()
        });
        control_plane.api.delete(&later.path("secrets/pulled")).assert_ok();
        report = run_verify(1, &control_plane, &platform, &["--wait=1h"]);
        report.contains(&format!("{allowed}/{LOGIN_SECRET}: behind"))
    });
    let blocker_message = format!("at the first such target: Secret {revoked}/{LOGIN_SECRET}");
    let audit_report = assert_exit_code(1, &control_plane, &["audit", "-n", &allowed.name]);
    for text in [&report, &audit_report, &assert_exit_code(1, &control_plane, &["status"])] {
        assert!(
            text.contains(&blocker_message) && !text.contains("has not written the object yet"),
            "{text}"
        );
    }
    control_plane.run_suggested_command(find_line_after(&report, &blocker_message));
    assert_contains_in_order(
        &run_verify(0, &control_plane, &platform, &["--wait=1m"]),
        &["in 1 other object"],
    );
}

#[test]
fn reports_immutable_target_that_blocks_rotation() {
    let control_plane = Sandbox::current();
    let replicator = Replicator::start(&control_plane);
    let [platform, immutable, team] =
        ["platform", "frozen", "team"].map(|prefix| Namespace::new(&control_plane, prefix));
    platform
        .create("secrets", &build_login_secret(build_allow_pull_annotations(&[&immutable, &team])));
    [&immutable, &team]
        .into_iter()
        .for_each(|namespace| create_pull_target(namespace, &platform, json!({})));
    control_plane
        .api
        .merge_patch(&immutable.secret_path(), &json!({"immutable": true}))
        .assert_ok();
    let report = replicator.while_paused(|| {
        platform.set_password("fake-second");
        run_verify(1, &control_plane, &platform, &["--wait=1h"])
    });
    let blocker_message = format!("at the first such target: Secret {immutable}/{LOGIN_SECRET}");
    assert_contains_in_order(&report, &["is immutable", &blocker_message]);
    control_plane.run_suggested_command(find_line_after(&report, &blocker_message));
    run_verify(0, &control_plane, &platform, &["--wait=1m"]);
}

#[test]
fn evaluates_chained_pull_targets() {
    let control_plane = Sandbox::current();
    let _replicator = Replicator::start(&control_plane);
    let [platform, copy, first, second, third] = ["platform", "copy", "first", "second", "third"]
        .map(|prefix| Namespace::new(&control_plane, prefix));
    platform.replicate_to(&[&copy]);
    copy.annotate_secret(build_allow_pull_annotations(&[&first]));
    create_pull_target(&first, &copy, build_allow_pull_annotations(&[&second]));
    create_pull_target(&second, &first, build_allow_pull_annotations(&[&third]));
    create_pull_target(&third, &second, json!({}));
    platform.set_password("fake-second");
    assert_contains_in_order(
        &run_verify(0, &control_plane, &platform, &["--wait=1m"]),
        &["in 4 other objects"],
    );
    assert_contains_in_order(&run_verify(2, &control_plane, &second, &[]), &["is a pull target"]);

    first.annotate_secret(json!({REPLICATION_ALLOWED_NAMESPACES: "nobody"}));
    platform.set_password("fake-third");
    wait_until("the rotation to reach the first pull target", || {
        first.find_secret().unwrap()["data"]["password"] == encode_base64("fake-third")
    });
    assert_contains_in_order(
        &run_verify(1, &control_plane, &platform, &[]),
        &[
            &format!("{second}/{LOGIN_SECRET}: stalled"),
            &format!("{third}/{LOGIN_SECRET}: behind"),
            "is outdated too",
        ],
    );
    let audit_report =
        assert_exit_code(1, &control_plane, &["audit", SECRET, "-n", &platform.name, "-owide"]);
    assert_contains_in_order(
        &audit_report,
        &[&format!("stalled-pull {second}"), &format!("stalled-pull {third}")],
    );
    let list_report = assert_exit_code(0, &control_plane, &["list", "-n", &platform.name]);
    assert_contains_in_order(&list_report, &["1 current 1 current, 1 behind, 1 stalled"]);
}

#[test]
fn only_in_fails_while_another_namespace_may_pull() {
    let control_plane = Sandbox::current();
    let _replicator = Replicator::start(&control_plane);
    let [platform, ci, team] =
        ["platform", "ci", "team"].map(|prefix| Namespace::new(&control_plane, prefix));
    platform.replicate_to(&[&ci]);
    let only_in = ["--only-in", &ci.name, "--wait=1m"];
    for (namespace, allowed_pattern) in
        [(&platform, team.name.as_str()), (&platform, "team-.*"), (&ci, ".*")]
    {
        namespace.annotate_secret(
            json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: allowed_pattern}),
        );
        assert_contains_in_order(
            &run_verify(1, &control_plane, &platform, &only_in),
            &[&format!(
                "{namespace}/{LOGIN_SECRET}: not-allowed: replication-allowed-namespaces allows"
            )],
        );
        namespace.annotate_secret(json!({REPLICATION_ALLOWED_NAMESPACES: ci.name}));
        run_verify(0, &control_plane, &platform, &only_in);
    }
}

#[test]
fn allow_all_target_never_passes_falsely_or_suggests_deletion() {
    let control_plane = Sandbox::current();
    let replicator = Replicator::with_flags(&control_plane, &["-allow-all"]);
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&control_plane, prefix));
    platform.create("secrets", &build_login_secret(json!({})));
    create_pull_target(&team, &platform, json!({}));
    // Simulates a cluster where `-allow-all` cannot be discovered and the chart value is unset.
    let steward = install_and_start(
        &control_plane,
        &["--set=replicator.allowAll=false"],
        &["--replicator-allow-all=false"],
    );
    wait_for_published_allow_all(&control_plane, false);
    let assert_reports_name_allow_all = |expected_code| {
        let report = run_verify(expected_code, &control_plane, &platform, &[]);
        for text in [
            report,
            assert_exit_code(1, &control_plane, &["audit", "-n", &team.name]),
            run_explain(&control_plane, &team, &[SECRET]),
        ] {
            assert!(text.contains("replicator.allowAll") && !text.contains("delete"), "{text}");
        }
    };
    assert_reports_name_allow_all(2);
    replicator.while_paused(|| {
        platform.set_password("fake-second");
        assert_reports_name_allow_all(1);
    });

    drop(steward);
    let _steward = install_and_start(&control_plane, &[], &[]);
    wait_for_published_allow_all(&control_plane, true);
    run_verify(0, &control_plane, &platform, &["--wait=1m"]);
    assert_exit_code(0, &control_plane, &["audit", "-n", &team.name]);
    assert_contains_in_order(
        &run_verify(1, &control_plane, &platform, &["--only-in", &team.name]),
        &["any namespace may pull"],
    );
    replicator.while_paused(|| {
        platform.set_password("fake-third");
        assert_contains_in_order(
            &run_verify(1, &control_plane, &platform, &[]),
            &["behind", "has not written the object yet"],
        );
    });
}

#[test]
fn excluded_namespace_is_skipped_and_existing_copy_is_blocked() {
    let control_plane = Sandbox::current();
    let steward = install_and_start(&control_plane, &[], &["--no-resync"]);
    let _replicator = Replicator::with_flags(&control_plane, &["-exclude-namespaces=clude"]);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let [team, excluded, excluded_with_copy, other] = ["team", "excluded", "excluded", "other"]
        .map(|prefix| Namespace::new(&control_plane, prefix));
    let source = platform.create_source(
        json!({REPLICATE_TO: join_names(&[&team, &excluded, &excluded_with_copy])}),
        &[&team],
    );
    assert_contains_in_order(
        &run_verify(0, &control_plane, &platform, &[]),
        &["in 1 other object"],
    );
    assert_exit_code(0, &control_plane, &["status"]);
    assert_contains_in_order(
        &run_explain(&control_plane, &excluded, &[SECRET]),
        &["the replicator excludes this namespace"],
    );

    // A copy from before the exclusion gets no updates, and the controller doesn't wait for them.
    excluded_with_copy.create_copy(&source);
    let report = run_verify(1, &control_plane, &platform, &["--wait=1h"]);
    assert_contains_in_order(
        &report,
        &[
            &format!("{excluded_with_copy}/{LOGIN_SECRET}: blocked"),
            "-exclude-namespaces",
            "no: 1 exception",
        ],
    );
    platform.set_targets(&[&team, &excluded, &excluded_with_copy, &other]);
    platform.wait_for_copies(&[&team, &other]);
    control_plane.api.delete(&other.secret_path()).assert_ok();
    wait_until_eq(|| steward.get_metric("copies_missing"), 1.0);
    platform.set_targets(&[&team, &excluded, &excluded_with_copy]);
    wait_until_eq(|| steward.get_metric("copies_missing"), 0.0);
    assert!(excluded_with_copy.find_secret().is_some());
}

#[test]
fn verifies_many_pull_target_names_with_one_list() {
    let control_plane = Sandbox::current();
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&control_plane, prefix));
    let source =
        platform.create("secrets", &build_login_secret(build_allow_pull_annotations(&[&team])));
    let names = Vec::from_iter((0..30).map(|index| format!("pulled-{index}")));
    for name in &names {
        let metadata = json!({"name": name, "annotations": {REPLICATE_FROM: format!("{platform}/{LOGIN_SECRET}")}});
        team.create("secrets", &json!({"metadata": metadata, "data": source["data"]}));
    }
    let old_password_patch = json!({"data": {"password": encode_base64("fake-old")}});
    control_plane.api.merge_patch(&team.path("secrets/pulled-17"), &old_password_patch).assert_ok();
    assert_contains_in_order(
        &run_verify(1, &control_plane, &platform, &[]),
        &["in 29 other objects", "pulled-17: behind"],
    );
    assert_contains_in_order(
        &assert_exit_code(0, &control_plane, &["list", "-n", &platform.name]),
        &["29 current, 1 behind"],
    );
    control_plane.api.delete(&team.path("secrets")).assert_ok();
}

#[test]
fn opaque_target_differs_if_image_pull_needs_source_type() {
    let [platform, team] = ["platform", "team"].map(|name| Namespace::new(&CURRENT_CLUSTER, name));
    let source = json!({
        "metadata": {"name": LOGIN_SECRET, "annotations": build_allow_pull_annotations(&[&team])},
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": r#"{"auths": {}}"#},
    });
    platform.create("secrets", &source);
    create_pull_target(&team, &platform, json!({}));
    let get_state = || {
        let arguments = ["explain", SECRET, "-n", &team.name, "-ojson"];
        let report = assert_exit_code(0, &CURRENT_CLUSTER, &arguments);
        serde_json::from_str::<Value>(&report).unwrap()["pull"]["state"].clone()
    };
    team.create_consumer("Pod");
    assert_eq!(get_state(), "current");

    team.create_consumer("ServiceAccount");
    assert_eq!(get_state(), "differs");
    let mismatch = "the type is Opaque, and not kubernetes.io/dockerconfigjson";
    assert_contains_in_order(
        &run_verify(1, &CURRENT_CLUSTER, &platform, &[]),
        &["differs", mismatch],
    );
    let audit = assert_exit_code(1, &CURRENT_CLUSTER, &["audit", "-n", &team.name]);
    assert_contains_in_order(&audit, &[mismatch]);
}
