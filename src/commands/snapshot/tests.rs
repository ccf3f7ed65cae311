//! Tests that the commands agree with each other for any cluster state, with either replicator
//! generation and with an unknown replicator configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::ValueEnum;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::rules::ClusterSnapshot;
use super::testing::build_login_key;
use crate::commands::audit::rules::finding::FindingType;
use crate::commands::audit::rules::replication::build_replication_finding;
use crate::commands::audit::rules::selection::AuditSelection;
use crate::commands::audit::rules::status_filter::FilteredStatuses;
use crate::commands::list::rules::{SourceList, SourceSummary};
use crate::commands::verify::rules::report::{ValueSearch, VerifyOptions, VerifyReport};
use crate::consumers::rules::consumers::{Consumer, Reference, ReferenceKind};
use crate::k8s::names::*;
use crate::replication::evaluate::copy_state::{CopyState, PullProblem, UndeliveredReason};
use crate::replication::replicator::version::ReplicatorGeneration;
use crate::replication::testing::{FakeCluster, SOURCE_NAMESPACE, build_config};
use crate::testing::{NOW, build_proptest_config, build_source};

const TEAMS: [&str; 4] = ["a", "b", "c", "d"];
const TARGET_LISTS: [&str; 9] = ["a,b", "a,b,c", "b", "[cd]", "", "typo", r"a,\Qb\E", "b|a", "*"];
const ALLOW_LISTS: [&str; 5] = [".*", ".*", "a,b", r"\Qa\E", "*"];
const PULL_SOURCES: [&str; 7] =
    ["home/db-login", "home/db-login", "a/db-login", "a/pull", "b/pull", "home/gone", "no-slash"];

/// Generates a snapshot from a random history of the objects named `db-login`, with random pull
/// targets.
fn generate_snapshot(seed: u64) -> ClusterSnapshot {
    let mut rng = fastrand::Rng::with_seed(seed);
    let generations = [ReplicatorGeneration::Current, ReplicatorGeneration::Legacy];
    let mut model = FakeCluster::default();
    model.replicator = build_config(rng.choice(generations).unwrap());
    model.create(SOURCE_NAMESPACE, json!({REPLICATE_TO: "a,b"}));
    model.push(SOURCE_NAMESPACE);
    model.store_inventories();
    for _ in 0..rng.u8(0..5) {
        let team = rng.choice(TEAMS).unwrap();
        let targets = rng.choice(TARGET_LISTS).unwrap();
        match rng.u8(0..10) {
            0..3 => drop(model.set_targets(targets)),
            3 => model.delete(team),
            4 => model.add_consumer(team),
            5 => model.create(team, json!({})),
            6 => model.create("other", json!({REPLICATE_TO: targets})),
            7 if model.objects.contains_key("other") => model.push("other"),
            8 => model.replicator.generation = rng.choice(generations),
            _ => model.push(SOURCE_NAMESPACE),
        }
        model.store_inventories();
    }
    let mut snapshot = ClusterSnapshot::from_model(&model);
    let installation = Arc::make_mut(&mut snapshot.installation);
    installation.can_list_inventories = rng.u8(0..10) != 0;
    installation.replicator.flags.allow_all = Some(rng.u8(0..4) == 0);
    let excluded = if rng.u8(0..6) == 0 { "b" } else { "" };
    installation.replicator.flags.exclude_namespaces = excluded.parse().ok();
    match rng.u8(0..10) {
        0 | 1 => installation.replicator.generation = None,
        2 => installation.replicator.flags.push_allowed_source_namespaces = None,
        3 => installation.replicator.flags.push_allowed_source_namespaces = "other".parse().ok(),
        _ => {}
    }

    let mut objects = Vec::from_iter(model.objects.into_values());
    for team in TEAMS.into_iter().filter(|_| rng.u8(0..4) == 0).collect::<Vec<_>>() {
        objects.push(build_pull_target(team, rng.choice(PULL_SOURCES).unwrap()));
    }
    for mut object in objects {
        let password = match (object["metadata"]["namespace"].as_str().unwrap(), rng.u8(0..12)) {
            ("other", _) => "conflicting-password",
            (SOURCE_NAMESPACE, _) | (_, 2..) => "the-new-password",
            _ => "the-old-password",
        };
        object["data"] = json!({"password": STANDARD.encode(password)});
        if rng.u8(0..60) == 0 {
            object["data"] = json!({"password": "no base64"});
        }
        if object["metadata"]["namespace"] == SOURCE_NAMESPACE || rng.u8(0..4) == 0 {
            object["metadata"]["annotations"][REPLICATION_ALLOWED] = json!("true");
            object["metadata"]["annotations"][REPLICATION_ALLOWED_IN] =
                json!(rng.choice(ALLOW_LISTS));
        }
        snapshot.insert_secret(&object);
    }
    snapshot
}

fn build_pull_target(namespace: &str, from: &str) -> Value {
    let annotations = json!({REPLICATE_FROM: from, REPLICATED_FROM_VERSION: "1"});
    json!({"metadata": {"namespace": namespace, "name": "pull", "annotations": annotations}})
}

/// Returns the objects of `line` that are not current, each as `NAMESPACE/NAME`.
fn list_non_current_objects(line: &SourceSummary) -> BTreeSet<String> {
    let mut objects = BTreeSet::new();
    for (_, namespaces) in line.copies.iter().filter(|(state, _)| **state != "current") {
        objects
            .extend(namespaces.iter().map(|namespace| format!("{namespace}/{}", line.source.name)));
    }
    for (_, targets) in line.pull_targets.iter().filter(|(state, _)| **state != "current") {
        objects.extend(targets.iter().cloned());
    }
    objects.extend(line.state.map(|_| format!("{}/{}", line.source.namespace, line.source.name)));
    objects
}

fn list_audited_objects(snapshot: &ClusterSnapshot) -> BTreeSet<String> {
    let selection = AuditSelection::new(
        &[],
        FindingType::value_variants().iter().copied().collect(),
        BTreeSet::new(),
    )
    .unwrap();
    let statuses = FilteredStatuses::from_snapshot(snapshot, &selection, None).statuses;
    let findings = statuses
        .iter()
        .filter_map(|status| build_replication_finding(status, snapshot, &snapshot.usage, false));
    findings.map(|finding| format!("{}/{}", finding.namespace, finding.name)).collect()
}

proptest! {
    // `make test-stress` runs more cases.
    #![proptest_config(build_proptest_config(300))]

    #[test]
    fn verify_list_and_audit_agree_on_non_current_objects(seed: u64) {
        let snapshot = generate_snapshot(seed);
        let findings = list_audited_objects(&snapshot);
        for line in SourceList::from_snapshot(&snapshot).sources.iter().filter(|line| line.exists) {
            let source = line.source.clone();
            let options = VerifyOptions::default();
            let non_current = list_non_current_objects(line);
            prop_assert!(non_current.is_subset(&findings), "{non_current:?} {findings:?}");

            // In addition to the copy statuses, `verify` searches unrelated objects for the
            // source's values.
            let base_report = VerifyReport::from_snapshot(&source, &snapshot, &options, ValueSearch::new(&build_login_key("absent"), &ClusterSnapshot::default(), &options));
            prop_assert_eq!(base_report.verified == Some(true), non_current.is_empty(), "{:?} {:?}", source, non_current);
            let full_report = VerifyReport::from_snapshot(&source, &snapshot, &options, ValueSearch::new(&source, &snapshot, &options));
            let search_exceptions = &full_report.exceptions[base_report.exceptions.len()..];
            prop_assert!(search_exceptions.iter().all(|exception| exception.problem == "has-value"));
            prop_assert!(full_report.verified != Some(true) || non_current.is_empty());
        }
        let statuses = snapshot.evaluate().into_iter().filter(|status| !status.is_current());
        let objects = statuses.map(|status| format!("{}/{}", status.object.namespace, status.object.name));
        prop_assert_eq!(findings, objects.collect::<BTreeSet<_>>());
    }
}

#[test]
fn generated_snapshots_cover_every_state_and_healthy_clusters() {
    let mut counts = BTreeMap::<_, u32>::new();
    for snapshot in (0..400).map(generate_snapshot) {
        let statuses = snapshot.evaluate();
        statuses.iter().for_each(|status| *counts.entry(status.state.name()).or_default() += 1);
        *counts.entry("healthy").or_default() +=
            u32::from(statuses.iter().all(|status| status.is_current()));
    }
    let states = "behind blocked contested current due edited has-value healthy held kept missing stalled unknown unmatched untargeted";
    assert_eq!(Vec::from_iter(counts.keys().copied()).join(" "), states);
    assert!(counts["healthy"] > 20, "{counts:?}");
}

#[test]
fn pull_target_is_evaluated_against_chain_root_unless_cyclic() {
    let with_password = |mut object: Value, password: &str| {
        object["data"] = json!({"password": STANDARD.encode(password)});
        object
    };
    let model = FakeCluster::with_copies("a");
    let mut snapshot = ClusterSnapshot::from_model(&model);
    Arc::make_mut(&mut snapshot.installation).replicator.flags.allow_all = Some(true);
    snapshot.insert_secret(&with_password(model.objects[SOURCE_NAMESPACE].clone(), "new"));
    snapshot.insert_secret(&with_password(model.objects["a"].clone(), "old"));
    for (namespace, from) in
        [("a", "a/db-login"), ("b", "a/pull"), ("c", "d/pull"), ("d", "c/pull")]
    {
        snapshot.insert_secret(&with_password(build_pull_target(namespace, from), "old"));
    }
    let mut pull_statuses =
        Vec::from_iter(snapshot.evaluate().into_iter().filter(|status| status.is_pull()));
    pull_statuses.sort_by_key(|status| status.object.clone());
    let behind = (CopyState::Behind(UndeliveredReason::SourceIsBehind), true);
    let cycle = (CopyState::Stalled(PullProblem::Cycle), false);
    let actual = pull_statuses
        .iter()
        .map(|status| (status.state, status.belongs_to(&build_login_key(SOURCE_NAMESPACE))));
    assert_eq!(Vec::from_iter(actual), [behind, behind, cycle, cycle]);
}

fn build_verify_report(snapshot: &ClusterSnapshot, options: &VerifyOptions) -> VerifyReport {
    let source = build_login_key(SOURCE_NAMESPACE);
    VerifyReport::from_snapshot(
        &source,
        snapshot,
        options,
        ValueSearch::new(&source, snapshot, options),
    )
}

#[test]
fn pod_that_read_deleted_copy_needs_restart_despite_replacement_secret() {
    let mut model = FakeCluster::with_copies("a,b");
    model.set_targets("a");
    model.push(SOURCE_NAMESPACE);
    model.delete("b");
    let mut team_secret = build_source("b", 500, json!({}));
    team_secret["metadata"]["creationTimestamp"] = json!(NOW);
    let minute = Duration::from_secs(60);
    for (started_at, expected) in [(NOW - minute, 1), (NOW + minute, 0)] {
        let mut snapshot = ClusterSnapshot::from_model(&model);
        snapshot.insert_secret(&team_secret);
        let pod = Consumer { kind: "Pod".into(), namespace: "b".into(), name: "web".into() };
        let reference = Reference {
            running_since: Some(started_at),
            read_at: Some(started_at),
            ..Reference::with_all_keys(ReferenceKind::Required)
        };
        snapshot.usage.add_reference(build_login_key("b"), pod.into(), reference);
        assert_eq!(
            build_verify_report(&snapshot, &VerifyOptions::default()).need_restart.len(),
            expected
        );
    }
}

#[test]
fn denied_pull_target_names_its_source_and_may_hold_values() {
    let model = FakeCluster::with_copies("a");
    let mut snapshot = ClusterSnapshot::from_model(&model);
    model.objects.values().for_each(|object| snapshot.insert_secret(object));
    let mut target = build_source("b", 500, json!({REPLICATE_FROM: "a/db-login"}));
    target["metadata"]["name"] = json!("pull");
    snapshot.insert_secret(&target);
    let status = snapshot.evaluate().into_iter().find(|status| status.is_pull()).unwrap();
    let reason = status.format_reason(&snapshot.kubectl);
    assert!(reason.contains("the pull target has values that may have been pulled"), "{reason}");
    assert!(reason.ends_with("Its source is Secret a/db-login"), "{reason}");
}

#[test]
fn verify_waits_for_copy_in_terminating_namespace() {
    let mut model = FakeCluster::with_copies("a,b");
    let mut terminating = model.namespaces.get("b").cloned().unwrap();
    terminating.is_terminating = true;
    model.namespaces.set("b", Some(terminating));
    let mut snapshot = ClusterSnapshot::from_model(&model);
    for mut object in model.objects.into_values() {
        object["data"] = json!({"password": STANDARD.encode("the-password")});
        snapshot.insert_secret(&object);
    }
    let report = build_verify_report(&snapshot, &VerifyOptions::default());
    assert!(report.has_only_transient_exceptions());
    assert!(report.exceptions[0].reason.ends_with("its namespace completes"));
}
