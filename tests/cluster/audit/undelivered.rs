//! `audit` findings for missing copies, outdated copies and stalled pull targets.

use serde_json::{Value, json};

use crate::support::api::{encode_base64, get_annotation};
use crate::support::cluster::CURRENT_CLUSTER;
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret};
use crate::support::programs::cli::{assert_contains_in_order, list_audit_findings, run_explain};
use crate::support::wait::wait_until;
use crate::support::{
    REPLICATE_FROM, REPLICATE_TO, REPLICATED_FROM_VERSION, REPLICATION_ALLOWED,
    REPLICATION_ALLOWED_NAMESPACES,
};

fn collect_findings(namespace: &Namespace) -> Vec<String> {
    let format_finding = |finding: Value| {
        assert_eq!(finding["prunable"], false);
        ["type", "namespace", "source", "reason"]
            .map(|field| finding[field].as_str().unwrap_or("-"))
            .join(" ")
    };
    list_audit_findings(&CURRENT_CLUSTER, &["-n", &namespace.name])
        .into_iter()
        .map(format_finding)
        .collect()
}

#[test]
fn reports_missing_and_outdated_copies_in_source_and_target_namespace() {
    let [source_namespace, current_target, missing_target, pulling_source] =
        ["platform", "whole", "lacking", "idle"]
            .map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    source_namespace.replicate_to(&[&current_target, &missing_target]);
    // The replicator does not restore a deleted copy.
    CURRENT_CLUSTER.api.delete(&missing_target.secret_path()).assert_ok();
    // The replicator does not push from a source with `replicate-from`, so its copy stays outdated.
    let outdated_target = Namespace::new(&CURRENT_CLUSTER, "behind");
    pulling_source.replicate_to(&[&outdated_target]);
    pulling_source
        .annotate_secret(json!({REPLICATE_FROM: format!("{source_namespace}/{LOGIN_SECRET}"), REPLICATE_TO: outdated_target.name}));
    pulling_source.set_password("fake-second");
    assert_contains_in_order(
        &collect_findings(&outdated_target).concat(),
        &[
            &format!(
                "missing-copy {outdated_target} {pulling_source}/{LOGIN_SECRET} the copy has an earlier version"
            ),
            "has replicate-from",
        ],
    );
    let [missing_finding] = &collect_findings(&missing_target)[..] else { panic!() };
    assert_contains_in_order(
        missing_finding,
        &[
            &format!(
                "missing-copy {missing_target} {source_namespace}/{LOGIN_SECRET} the copy is missing"
            ),
            "has not written the object yet",
        ],
    );
    assert_eq!(
        (collect_findings(&source_namespace), collect_findings(&current_target)),
        (vec![missing_finding.clone()], vec![])
    );
}

#[test]
fn reports_stalled_pull_when_source_is_missing_or_denies_access() {
    let [source_namespace, target_namespace] =
        ["platform", "team"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let assert_stalled = |reason: &str| {
        assert_contains_in_order(
            &collect_findings(&target_namespace).concat(),
            &[
                &format!("stalled-pull {target_namespace} {source_namespace}/{LOGIN_SECRET} "),
                reason,
            ],
        );
        assert_contains_in_order(
            &run_explain(&CURRENT_CLUSTER, &target_namespace, &["secret", LOGIN_SECRET]),
            &[&format!("Pulls from {source_namespace}/{LOGIN_SECRET}"), "stalled: ", reason],
        );
    };
    target_namespace.create(
        "secrets",
        &json!({"metadata": {"name": LOGIN_SECRET, "annotations": {REPLICATE_FROM: format!("{source_namespace}/{LOGIN_SECRET}")}}}),
    );
    assert_stalled("the source does not exist, and the pull target has never been populated");
    source_namespace.create(
        "secrets",
        &build_login_secret(
            json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: "other"}),
        ),
    );
    assert_stalled("do not allow this namespace");

    source_namespace
        .annotate_secret(json!({REPLICATION_ALLOWED_NAMESPACES: target_namespace.name}));
    wait_until("the pull target to be populated", || {
        get_annotation(&target_namespace.find_secret().unwrap(), REPLICATED_FROM_VERSION).is_some()
    });
    // The replicator does not pull a new version with equal values, and the target stays current.
    source_namespace.annotate_secret(json!({"touched": "1"}));
    assert_eq!(collect_findings(&target_namespace), [""; 0]);
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &target_namespace, &["secret", LOGIN_SECRET]),
        &["Pulls from", "current: "],
    );
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &source_namespace, &["secret", LOGIN_SECRET]),
        &[&format!(r#"Consumers pull target "{target_namespace}/{LOGIN_SECRET}""#)],
    );

    source_namespace.annotate_secret(json!({REPLICATION_ALLOWED: null}));
    assert_stalled(
        "do not allow this namespace, and the pull target still has the last pulled content",
    );
    assert_eq!(
        target_namespace.find_secret().unwrap()["data"]["password"],
        encode_base64("fake-password")
    );
    CURRENT_CLUSTER.api.delete(&source_namespace.secret_path()).assert_ok();
    wait_until("the target to be emptied", || {
        target_namespace.find_secret().unwrap()["data"].is_null()
    });
    assert_stalled("the source does not exist, and the pull target is empty");
    target_namespace.annotate_secret(json!({REPLICATE_FROM: LOGIN_SECRET}));
    assert_contains_in_order(
        &collect_findings(&target_namespace).concat(),
        &["stalled-pull", "is not NAMESPACE/NAME"],
    );
}
