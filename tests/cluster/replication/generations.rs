//! Tests secret-steward with replicator 2.12.5 and later, and across the upgrade to 2.12.5.

use serde_json::{Value, json};

use crate::support::api::{decode_base64, get_annotation, get_metadata};
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::{Generation, Replicator};
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret, join_names};
use crate::support::programs::cli::{
    assert_contains_in_order, assert_exit_code, list_audit_findings,
};
use crate::support::steward::Steward;
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{
    ALLOW_PUSH_FROM, APPROVE, REPLICATE_FROM, REPLICATE_TO, REPLICATED_FROM_SOURCE,
    REPLICATION_ALLOWED, RESYNC, RESYNC_COUNT,
};

const SOURCE: &str = "secret/db-login";
const ALLOW_EVERY_SOURCE: &[&str] = &["-push-allowed-source-namespaces=.*"];

/// An enforced namespace for a source, and two namespaces for its copies.
struct Fixture {
    platform: Namespace,
    dev: Namespace,
    qa: Namespace,
    replicator: Replicator,
    steward: Steward,
    control_plane: Sandbox,
}

impl Fixture {
    fn start(generation: Generation, flags: &[&str]) -> Self {
        let control_plane = Sandbox::current();
        let steward = install_and_start(&control_plane, &[], &[]);
        let replicator = Replicator::start_with(&control_plane, generation, flags);
        let platform = Namespace::new_enforced(&control_plane, "platform");
        let [dev, qa] = ["dev", "qa"].map(|prefix| Namespace::new(&control_plane, prefix));
        Self { platform, dev, qa, replicator, steward, control_plane }
    }

    fn start_with_copies(generation: Generation, flags: &[&str]) -> Self {
        let fixture = Self::start(generation, flags);
        fixture.platform.replicate_to(&[&fixture.dev, &fixture.qa]);
        wait_until_in_inventory(&[&fixture.dev, &fixture.qa]);
        fixture
    }

    #[track_caller]
    fn run_verify(&self, expected_code: i32, source_namespace: &Namespace) -> String {
        let arguments = ["verify", SOURCE, "-n", &source_namespace.name, "--wait=1m"];
        assert_exit_code(expected_code, &self.control_plane, &arguments)
    }
}

fn set_allow_push_from(namespace: &Namespace, sources: impl Into<Value>) {
    let patch = json!({"metadata": {"annotations": {ALLOW_PUSH_FROM: sources.into()}}});
    namespace.api.merge_patch(&format!("/api/v1/namespaces/{namespace}"), &patch).assert_ok();
}

fn get_password(namespace: &Namespace) -> Option<String> {
    Some(decode_base64(&namespace.find_secret()?["data"]["password"]))
}

fn get_uid(namespace: &Namespace) -> String {
    get_metadata(&namespace.find_secret().unwrap(), "uid").into()
}

#[track_caller]
fn assert_rotation_propagates(source_namespace: &Namespace, targets: &[&Namespace]) {
    let password = format!(
        "rotated-{}",
        get_metadata(&source_namespace.find_secret().unwrap(), "resourceVersion")
    );
    source_namespace.set_password(&password);
    for target in targets {
        wait_until_eq(|| get_password(target), Some(password.clone()));
    }
}

/// Runs the remediation that `verify` prints for its first exception.
fn run_remediation(control_plane: &ControlPlane, source_namespace: &Namespace, source: &str) {
    let output = assert_exit_code(
        1,
        control_plane,
        &["verify", source, "-n", &source_namespace.name, "-ojson"],
    );
    let report: Value = serde_json::from_str(&output).unwrap();
    let command = report["exceptions"][0]["command"].as_str().expect(&output);
    command.split(" && ").for_each(|step| control_plane.run_suggested_command(step));
}

#[test]
fn upgrade_without_authorization_blocks_copies_before_rotation() {
    let mut fixture = Fixture::start_with_copies(Generation::Legacy, &[]);
    fixture.replicator.upgrade(Generation::Current, &[]);
    let Fixture { platform, dev, qa, control_plane, steward, .. } = &fixture;
    let cause = "pushAllowedSourceNamespaces";
    assert_contains_in_order(&assert_exit_code(1, control_plane, &["status"]), &["Blocked", cause]);
    assert_contains_in_order(&fixture.run_verify(1, platform), &["blocked", cause]);
    let findings = list_audit_findings(control_plane, &["-n", &dev.name, "--type=missing-copy"]);
    assert_eq!(Vec::from_iter(findings.iter().map(|finding| &finding["state"])), ["blocked"]);
    platform.wait_for_event_with_reason("CopiesBlocked", cause);
    assert_eq!(steward.get_metric("copies_blocked"), 2.0);
    assert_eq!(get_annotation(&platform.find_secret().unwrap(), RESYNC), None);

    // An edit still drops a blocked copy that has no `replicated-from-source`.
    platform.set_targets(&[dev]);
    qa.wait_until_copy_deleted();
    let flag = format!("-push-allowed-source-namespaces={platform}");
    fixture.replicator.upgrade(Generation::Current, &[&flag]);
    assert_rotation_propagates(&fixture.platform, &[&fixture.dev]);
    fixture.run_verify(0, &fixture.platform);
}

#[test]
fn dropped_copy_is_deleted_although_other_source_targets_namespace() {
    let fixture = Fixture::start(Generation::Current, &[]);
    let Fixture { platform, dev, qa, control_plane, .. } = &fixture;
    let other = Namespace::new(control_plane, "other");
    set_allow_push_from(dev, join_names(&[platform, &other]));
    set_allow_push_from(qa, platform.name.as_str());
    platform.replicate_to(&[dev, qa]);
    wait_until_in_inventory(&[dev, qa]);
    dev.create_consumer("Pod");
    qa.create_consumer("Pod");
    other.create("secrets", &build_login_secret(json!({REPLICATE_TO: join_names(&[dev, qa])})));
    other.set_password("of-the-other-source");

    platform.annotate_secret(json!({REPLICATE_TO: null, APPROVE: "OPS-1"}));
    qa.wait_until_copy_deleted();
    wait_until_eq(|| get_password(dev), Some("of-the-other-source".to_string()));
    assert_eq!(get_annotation(&other.find_secret().unwrap(), RESYNC_COUNT), Some("1"));
    assert_eq!(qa.find_secret(), None);
}

#[test]
fn removed_allow_push_from_is_reported_with_remediation() {
    let fixture = Fixture::start(Generation::Current, &[]);
    let Fixture { platform, dev, qa, control_plane, .. } = &fixture;
    set_allow_push_from(dev, platform.name.as_str());
    set_allow_push_from(qa, format!("elsewhere,{platform}"));
    // No other namespace has opted in, which is not an error.
    platform.create_source(json!({REPLICATE_TO: ".*"}), &[dev, qa]);
    fixture.run_verify(0, platform);

    set_allow_push_from(qa, "elsewhere");
    let event = platform.wait_for_event_with_reason("CopiesBlocked", "allow-push-from");
    assert_contains_in_order(&event, &["Warning", &format!("1 copy in \"{qa}\"")]);
    assert_contains_in_order(
        &fixture.run_verify(1, platform),
        &[&qa.name, "blocked", "allow-push-from"],
    );
    run_remediation(control_plane, platform, SOURCE);
    let namespace = control_plane.api.get(&format!("/api/v1/namespaces/{qa}"));
    assert_eq!(
        get_annotation(&namespace, ALLOW_PUSH_FROM).unwrap(),
        format!("elsewhere,{platform}")
    );
    assert_rotation_propagates(platform, &[dev, qa]);
}

#[test]
fn rejected_list_warns_and_blocks_copies() {
    let fixture = Fixture::start_with_copies(Generation::Current, ALLOW_EVERY_SOURCE);
    let Fixture { platform, dev, qa, control_plane, .. } = &fixture;
    let uids = [dev, qa].map(get_uid);
    let padding = Vec::from_iter((0..255).map(|index| format!("absent-{index}"))).join(",");
    for (targets, cause) in [
        ("*".into(), r#"Write ".*""#),
        (format!("{dev},{qa},{padding}"), "has 257 items, over the limit of 256"),
    ] {
        assert_contains_in_order(
            &platform.annotate_secret(json!({REPLICATE_TO: targets})).warnings.concat(),
            &[cause],
        );
        platform.wait_for_event_with_reason("CopiesBlocked", cause);
        assert_contains_in_order(&fixture.run_verify(1, platform), &["blocked", "2.12.5"]);
        assert_exit_code(1, control_plane, &["status"]);
    }
    platform.set_targets(&[dev, qa]);
    assert_rotation_propagates(platform, &[dev, qa]);
    assert_eq!([dev, qa].map(get_uid), uids);
}

#[test]
fn partial_match_is_dropped_by_edit_not_by_upgrade() {
    let mut fixture = Fixture::start(Generation::Legacy, &[]);
    let dev_2 =
        Namespace::with_name(&fixture.control_plane, &format!("{}-2", fixture.dev), json!({}));
    let alternation = format!("{}|{}", fixture.dev, fixture.qa);
    fixture
        .platform
        .create_source(json!({REPLICATE_TO: alternation}), &[&fixture.dev, &dev_2, &fixture.qa]);
    wait_until_in_inventory(&[&dev_2]);
    fixture.replicator.upgrade(Generation::Current, ALLOW_EVERY_SOURCE);
    let Fixture { platform, dev, qa, .. } = &fixture;
    assert_rotation_propagates(platform, &[dev, qa]);
    platform
        .wait_for_event_with_reason("CopiesBlocked", "matches only part of the namespace's name");
    assert!(dev_2.find_secret().is_some());

    platform.set_targets(&[dev, &dev_2, qa]);
    platform.wait_for_copies(&[dev, &dev_2, qa]);
    let warnings = platform.annotate_secret(json!({REPLICATE_TO: alternation})).warnings.concat();
    assert_contains_in_order(&warnings, &[&format!("delete 1 copy created for \"{dev_2}\"")]);
    dev_2.wait_until_copy_deleted();
    fixture.run_verify(0, platform);
}

#[test]
fn deleted_copy_is_restored_despite_conflict_in_other_target() {
    let fixture = Fixture::start(Generation::Current, ALLOW_EVERY_SOURCE);
    let Fixture { platform, dev, qa, control_plane, .. } = &fixture;
    let own_object = qa.create("secrets", &build_login_secret(json!({})));
    let source = build_login_secret(json!({REPLICATE_TO: join_names(&[dev, qa])}));
    let warnings =
        control_plane.api.post(&platform.path("secrets"), &source).assert_ok().warnings.concat();
    assert_contains_in_order(&warnings, &["will not write 1 copy", "has its own Secret"]);
    platform.wait_for_copies(&[dev]);
    platform.wait_for_event_with_reason("CopiesBlocked", "has its own Secret");
    assert_eq!(get_annotation(&platform.find_secret().unwrap(), RESYNC), None);

    control_plane.api.delete(&dev.secret_path()).assert_ok();
    platform.wait_for_copies(&[dev]);
    assert_eq!(qa.find_secret(), Some(own_object));
    assert_contains_in_order(&fixture.run_verify(1, platform), &[&qa.name, "blocked"]);

    control_plane.api.delete(&qa.secret_path()).assert_ok();
    platform.wait_for_copies(&[qa]);
}

#[test]
fn source_move_replaces_unused_copies_and_suggests_handover_for_used() {
    let fixture = Fixture::start_with_copies(Generation::Current, ALLOW_EVERY_SOURCE);
    let Fixture { platform, dev, qa, control_plane, .. } = &fixture;
    dev.create_consumer("Pod");
    let uid = get_uid(dev);
    let destination = Namespace::new_enforced(control_plane, "destination");
    destination
        .create("secrets", &build_login_secret(json!({REPLICATE_TO: join_names(&[dev, qa])})));
    let event =
        destination.wait_for_event_with_reason("CopiesBlocked", "belongs to another source");
    assert!(!event.contains(&platform.name), "{event}");

    let warnings = platform.annotate_secret(json!({REPLICATE_TO: null})).warnings.concat();
    assert_contains_in_order(&warnings, &["A handover avoids the gap"]);
    assert!(!warnings.contains(&destination.name), "{warnings}");
    destination.wait_for_copies(&[qa]);
    let warnings = control_plane.api.delete(&platform.secret_path()).assert_ok().warnings;
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert_contains_in_order(&warnings[0], &[&format!(r#"1 copy will be held, in "{dev}""#)]);

    run_remediation(control_plane, &destination, SOURCE);
    assert_rotation_propagates(&destination, &[dev, qa]);
    fixture.run_verify(0, &destination);
    assert_eq!(get_uid(dev), uid);

    // After the handover, an edit of the new source deletes the copy.
    destination.annotate_secret(json!({REPLICATE_TO: qa.name, APPROVE: "OPS-2"}));
    dev.wait_until_copy_deleted();
}

#[test]
fn dropped_copy_is_kept_in_excluded_namespace() {
    let mut fixture = Fixture::start_with_copies(Generation::Current, ALLOW_EVERY_SOURCE);
    let exclusion = format!("-exclude-namespaces={}", fixture.qa);
    fixture.replicator.upgrade(Generation::Current, &[ALLOW_EVERY_SOURCE[0], &exclusion]);
    let Fixture { platform, dev, qa, control_plane, .. } = &fixture;
    assert_contains_in_order(&fixture.run_verify(1, platform), &["blocked", "-exclude-namespaces"]);
    platform.annotate_secret(json!({REPLICATE_TO: null, APPROVE: "OPS-3"}));
    dev.wait_until_copy_deleted();
    platform.wait_for_event_with_reason("CopiesKept", "-exclude-namespaces");
    assert_exit_code(
        0,
        control_plane,
        &["prune", "-n", &qa.name, "--type=orphaned-copy", "--yes", "--no-backup"],
    );
    let copy = qa.find_secret().unwrap();
    assert_eq!(
        get_annotation(&copy, REPLICATED_FROM_SOURCE).unwrap(),
        format!("{platform}/{LOGIN_SECRET}")
    );
}

#[test]
fn upgrade_blocks_config_map_pull_until_source_allows_it() {
    let mut fixture = Fixture::start(Generation::Legacy, &[]);
    let [source_path, target_path] =
        [&fixture.platform, &fixture.dev].map(|namespace| namespace.path("configmaps/settings"));
    let source = json!({"metadata": {"name": "settings"}, "data": {"level": "1"}});
    fixture.platform.create("configmaps", &source);
    let annotations = json!({REPLICATE_FROM: format!("{}/settings", fixture.platform)});
    let target = json!({"metadata": {"name": "settings", "annotations": annotations}});
    fixture.dev.create("configmaps", &target);
    wait_until("the pull", || {
        fixture.control_plane.api.get(&target_path)["data"] == source["data"]
    });

    fixture.replicator.upgrade(Generation::Current, &[]);
    let Fixture { platform, dev, control_plane, .. } = &fixture;
    let event = platform.wait_for_event_with_reason("CopiesBlocked", "1 pull target");
    assert!(!event.contains(&dev.name), "{event}");
    assert_contains_in_order(
        &assert_exit_code(1, control_plane, &["status"]),
        &["Blocked", "replication-allowed"],
    );
    run_remediation(control_plane, platform, "configmap/settings");
    assert_eq!(
        get_annotation(&control_plane.api.get(&source_path), REPLICATION_ALLOWED),
        Some("true")
    );
    control_plane.api.merge_patch(&source_path, &json!({"data": {"level": "2"}})).assert_ok();
    wait_until_eq(|| control_plane.api.get(&target_path)["data"]["level"].clone(), "2");
    control_plane.api.delete(&target_path).assert_ok();
}
