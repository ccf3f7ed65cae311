//! Golden tests of the chart's values, objects, alerts and settings annotation.

use std::fs;

use serde_json::{Value, json};

use crate::compare::assert_golden;
use crate::support::api::{get_annotation, get_metadata};
use crate::support::get_repo_path;
use crate::support::process::TempDir;
use crate::support::programs::chart::{find_by_kind, render_chart};
use crate::support::steward::get_chart_path;

/// Returns `PATH: VALUE` for each scalar, list and empty map in `value`.
fn flatten_values(path: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Object(fields) if !fields.is_empty() => Vec::from_iter(
            fields.iter().flat_map(|(key, field)| flatten_values(&format!("{path}.{key}"), field)),
        ),
        _ => vec![format!("{path}: {value}")],
    }
}

#[test]
fn default_values_match_golden_file() {
    let text = fs::read_to_string(get_chart_path().join("values.yaml")).unwrap();
    assert_golden("chart-values.txt", flatten_values("", &serde_saphyr::from_str(&text).unwrap()));
}

#[test]
fn object_and_webhook_names_match_golden_file() {
    let mut lines = Vec::new();
    for object in render_chart(&["--set=stalePods.action=evict"]) {
        let line =
            format!("{} {}", object["kind"].as_str().unwrap(), get_metadata(&object, "name"));
        // A webhook's name is the prefix of its annotations in the API server's audit log.
        let webhooks = object["webhooks"].as_array().into_iter().flatten();
        lines.extend(webhooks.map(|webhook| format!("{line} webhook {}", webhook["name"])));
        lines.push(line);
    }
    assert_golden("chart-objects.txt", lines);
}

#[test]
fn alerts_match_golden_file() {
    let rule =
        find_by_kind(&render_chart(&["--set=prometheusRule.enabled=true"]), "PrometheusRule");
    let groups = rule["spec"]["groups"].as_array().unwrap();
    let alerts = groups.iter().flat_map(|group| group["rules"].as_array().unwrap());
    let lines = alerts.map(|alert| {
        format!("{} for={} labels={}", alert["alert"], alert["for"], alert["labels"])
            .replace('"', "")
    });
    assert_golden("alerts.txt", lines);
}

/// A unit test checks that the commands parse the same sample.
#[test]
fn settings_annotation_matches_stored_sample() {
    let text = fs::read_to_string(get_repo_path("tests/golden/stored/settings.json")).unwrap();
    let mut sample: Value = serde_json::from_str(&text).unwrap();
    // The chart rejects `keepAnnotations` without `carryOver`.
    sample["carryOver"] = true.into();
    // The sample predates these fields.
    sample["retention"] = "off".into();
    sample["consumerGroups"] = json!(["example.com"]);
    let values = json!({
        "defaultMode": "observe",
        "guards": {"enabled": false},
        "serviceAccounts": {"keepAnnotations": sample["keepAnnotations"]},
        "webhook": {"extraNamespaceTerms": sample["extraNamespaceTerms"]},
        "replication": {"kinds": sample["kinds"], "cleanupDelay": "5m", "holdInUse": "never", "holdAbove": 7, "consumerGroups": sample["consumerGroups"]},
        "replicator": sample["replicator"],
    });
    let directory = TempDir::new();
    let values_path = directory.write("values.json", values.to_string());
    let objects = render_chart(&["--namespace=security", "--values", &values_path]);
    let configuration = find_by_kind(&objects, "MutatingWebhookConfiguration");
    let settings = get_annotation(&configuration, "secret-steward.io/settings").unwrap();
    assert_eq!(serde_json::from_str::<Value>(settings).unwrap(), sample);
}
