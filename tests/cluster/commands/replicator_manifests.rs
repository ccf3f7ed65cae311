//! Tests `explain -f` on manifests that change the replicator itself.

use serde_json::{Value, json};

use crate::support::api::merge_json;
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::doubles::replicator::{Generation, Replicator};
use crate::support::git::{
    assert_preview, build_namespace_manifest, build_source_manifest, with_annotations,
    with_namespace,
};
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret};
use crate::support::process::TempDir;
use crate::support::programs::cli::{assert_contains_in_order, assert_exit_code};
use crate::support::wait::wait_until;
use crate::support::{ALLOW_PUSH_FROM, REPLICATE_FROM, REPLICATE_TO};

const CHART: &str = "kubernetes-replicator";

fn build_manifest(api_version: &str, kind: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": "default", "name": "replicator"});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

fn build_deployment(tag: &str, args: &[&str]) -> Value {
    let container = json!({"name": CHART, "image": format!("{CHART}:{tag}"), "args": args});
    let spec = json!({"selector": {}, "template": {"spec": {"containers": [container]}}});
    build_manifest("apps/v1", "Deployment", spec)
}

fn build_release(version: &str, values: Value) -> Value {
    let spec = json!({"chart": {"spec": {"chart": CHART, "version": version}}, "values": values});
    build_manifest("helm.toolkit.fluxcd.io/v2", "HelmRelease", spec)
}

fn build_application(version: &str, helm: Value) -> Value {
    let source = json!({"chart": CHART, "targetRevision": version, "helm": helm});
    build_manifest("argoproj.io/v1alpha1", "Application", json!({"sources": [source]}))
}

#[test]
fn upgrade_fails_without_suggested_chart_value() {
    let control_plane = &Sandbox::current();
    let _steward = install_and_start(control_plane, &[], &[]);
    let mut replicator = Replicator::start_with(control_plane, Generation::Legacy, &[]);
    let [platform, team] = ["platform", "team"].map(|prefix| Namespace::new(control_plane, prefix));
    platform.replicate_to(&[&team]);

    // The control plane may still have sources from other tests, which also need the chart value.
    let temp_dir = TempDir::new();
    let file = temp_dir.write("new.json", build_release("2.12.6", json!({})).to_string());
    let report = assert_exit_code(1, control_plane, &["explain", "-ojson", "-f", &file]);
    let report: Value = serde_json::from_str(&report).unwrap();
    let allowed = &report["replicator"]["pushAllowedSourceNamespaces"];
    let names = Vec::from_iter(allowed.as_array().unwrap().iter().filter_map(Value::as_str));
    assert!(names.contains(&platform.name.as_str()), "{report}");

    let flag = format!("-push-allowed-source-namespaces={}", names.join(","));
    let values = json!({"pushAllowedSourceNamespaces": allowed});
    let parameter =
        json!({"name": "pushAllowedSourceNamespaces", "value": format!("{{{}}}", names.join(","))});
    for [base, unauthorized, authorized] in [
        [("v2.12.4", &[][..]), ("v2.12.6", &[]), ("v2.12.6", &[flag.as_str()])]
            .map(|(tag, args)| build_deployment(tag, args)),
        [("2.12.4", json!({})), ("2.12.6", json!({})), ("2.12.6", values.clone())]
            .map(|(version, values)| build_release(version, values)),
        [
            ("2.12.4", json!({})),
            ("2.12.6", json!({})),
            ("2.12.6", json!({"parameters": [parameter]})),
        ]
        .map(|(version, helm)| build_application(version, helm)),
    ] {
        let stopped_line = format!(r#"Secret {platform}/{LOGIN_SECRET}: namespace "{team}""#);
        let value_line = format!("pushAllowedSourceNamespaces: {allowed}");
        let expected = [
            "Replicator",
            "2.12.6",
            &stopped_line,
            &value_line,
            "Result the change to the replicator",
        ];
        assert_contains_in_order(
            &assert_preview(control_plane, 1, &[&base], &[&unauthorized]),
            &expected,
        );
        assert_contains_in_order(
            &assert_preview(control_plane, 0, &[&base], &[&authorized]),
            &["Would stop nothing"],
        );
        assert!(
            !assert_preview(control_plane, 0, &[&unauthorized], &[&unauthorized])
                .contains("Replicator")
        );
    }

    let ignored =
        build_release("2.12.4", merge_json(&values, &json!({"image": {"tag": "v2.12.6"}})));
    assert_contains_in_order(
        &assert_preview(control_plane, 1, &[], &[&ignored]),
        &["charts before 2.12.5 ignore"],
    );
    let crashing =
        build_release("2.12.6", merge_json(&values, &json!({"image": {"tag": "v2.12.4"}})));
    assert_contains_in_order(
        &assert_preview(control_plane, 1, &[], &[&crashing]),
        &["replicator 2.12.4 exits at start"],
    );

    replicator.upgrade(Generation::Current, &[&flag]);
    platform.set_password("fake-rotated");
    platform.wait_for_copies(&[&team]);
    assert_preview(control_plane, 0, &[], &[&build_release("2.12.6", values)]);
}

#[test]
fn upgrade_lists_patterns_and_pulls_that_no_value_preserves() {
    let control_plane = &Sandbox::current();
    let _steward = install_and_start(control_plane, &[], &[]);
    let _replicator = Replicator::start_with(control_plane, Generation::Legacy, &[]);
    let [platform, team] = ["platform", "team"].map(|prefix| Namespace::new(control_plane, prefix));
    let prefixed = Namespace::with_name(control_plane, &format!("{team}-2"), json!({}));
    platform
        .create_source(json!({REPLICATE_TO: format!("{team}|{platform}")}), &[&team, &prefixed]);
    platform.create("configmaps", &json!({"metadata": {"name": "settings"}, "data": {"a": "b"}}));
    let metadata =
        json!({"name": "pulled", "annotations": {REPLICATE_FROM: format!("{platform}/settings")}});
    team.create("configmaps", &json!({"metadata": metadata}));
    let pull_target = team.path("configmaps/pulled");
    wait_until("the pull target to be filled", || {
        control_plane.api.get(&pull_target)["data"].is_object()
    });

    let release = build_release("2.12.6", json!({"pushAllowedSourceNamespaces": [".*"]}));
    let text = assert_preview(control_plane, 1, &[], &[&release]);
    control_plane.api.delete(&pull_target).assert_ok();
    let pattern_line = format!(r#"Secret {platform}/{LOGIN_SECRET}: namespace "{prefixed}""#);
    assert_contains_in_order(
        &text,
        &[&pattern_line, &format!(r#"ConfigMap {platform}/settings: pull target "{team}/pulled""#)],
    );
    assert!(!text.contains("To authorize"), "{text}");
}

#[test]
fn unknown_configuration_exits_2_unless_result_is_unaffected() {
    let control_plane = &Sandbox::current();
    let _steward = install_and_start(control_plane, &[], &[]);
    let _replicator = Replicator::start_with(control_plane, Generation::Legacy, &[]);
    let [platform, team] = ["platform", "team"].map(|prefix| Namespace::new(control_plane, prefix));
    platform.replicate_to(&[&team]);

    let values_from = json!({"spec": {"valuesFrom": [{"kind": "ConfigMap", "name": "values"}]}});
    let release_with_values_from = merge_json(&build_release("2.12.6", json!({})), &values_from);
    let template = json!({"template": build_application("{{version}}", json!({}))});
    for (manifest, cause) in [
        (
            &build_release("2.x", json!({})),
            r#""2.x" allows both older charts and charts from 2.12.5"#,
        ),
        (
            &release_with_values_from,
            "ConfigMap default/values in valuesFrom is not among the manifests",
        ),
        (&build_application("2.12.6", json!({"valueFiles": ["prod.yaml"]})), r#""prod.yaml""#),
        (&build_deployment("latest", &[]), "has no tag vX.Y.Z"),
        (
            &build_manifest("argoproj.io/v1alpha1", "ApplicationSet", template),
            "kind ApplicationSet",
        ),
    ] {
        assert_contains_in_order(
            &assert_preview(control_plane, 2, &[], &[manifest]),
            &["Unknown", cause],
        );
        assert_preview(control_plane, 0, &[manifest], &[manifest]);
    }

    assert_preview(
        control_plane,
        0,
        &[],
        &[&build_release("2.x", json!({"pushAllowedSourceNamespaces": [".*"]}))],
    );
    let no_secrets = json!({"replicationEnabled": {"secrets": false}});
    assert_preview(control_plane, 1, &[], &[&build_release("2.x", no_secrets)]);
    for (expected_code, text) in [(0, "pushAllowedSourceNamespaces: ['.*']"), (1, "replicas: 1")] {
        let metadata = json!({"namespace": "default", "name": "values"});
        let values = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"values.yaml": text}});
        assert_preview(control_plane, expected_code, &[], &[&release_with_values_from, &values]);
    }
}

#[test]
fn previews_flag_change_together_with_other_manifests() {
    let control_plane = &Sandbox::current();
    let _steward = install_and_start(control_plane, &[], &[]);
    let [platform, other, team, owner] =
        ["platform", "other", "team", "owner"].map(|prefix| Namespace::new(control_plane, prefix));
    let flag = format!("-push-allowed-source-namespaces={platform}");
    let _replicator = Replicator::start_with(control_plane, Generation::Current, &[&flag]);
    platform.replicate_to(&[&team]);
    let build_release_allowing =
        |names: &[&str]| build_release("2.12.6", json!({"pushAllowedSourceNamespaces": names}));
    let base = build_release_allowing(&[&platform.name]);

    let opt_in = with_annotations(
        &build_namespace_manifest(&team.name, json!({})),
        json!({ALLOW_PUSH_FROM: platform.name}),
    );
    assert_preview(control_plane, 1, &[&base], &[&build_release_allowing(&[])]);
    assert_preview(control_plane, 0, &[&base], &[&build_release_allowing(&[]), &opt_in]);

    let source = with_namespace(&other, &build_login_secret(json!({REPLICATE_TO: owner.name})));
    assert_preview(control_plane, 1, &[&base], &[&base, &source]);
    assert_preview(
        control_plane,
        0,
        &[&base],
        &[&build_release_allowing(&[&platform.name, &other.name]), &source],
    );

    let own_source = build_source_manifest(&platform);
    let text = assert_preview(control_plane, 1, &[&base, &own_source], &[&own_source]);
    assert_contains_in_order(&text, &["removed", "all replication would stop"]);

    // The current generation does not write this Secret, but the legacy generation overwrites it
    // after a rollback.
    owner.create("secrets", &build_login_secret(json!({})));
    platform.set_targets(&[&team, &owner]);
    let text = assert_preview(control_plane, 1, &[&base], &[&build_release("2.12.4", json!({}))]);
    assert_contains_in_order(&text, &[&format!("would overwrite Secret {owner}/{LOGIN_SECRET}")]);
}
