//! Golden test of the metrics that a running server exposes.

use std::collections::BTreeMap;

use regex_lite::Regex;
use serde_json::json;

use crate::compare::assert_golden;
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::doubles::replicator::Replicator;
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{
    Namespace, build_login_secret, build_named_secret, build_service_account,
};
use crate::support::steward::{build_admission_review, get_ca_bundle};
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{MODE, PROTECT, REPLICATE_TO};

/// The labels of which the test produces every value.
const ENUMERATED_LABELS: [(&str, &str); 7] = [
    ("certificate_expiry_timestamp_seconds", "certificate"),
    ("enrolled_namespaces", "mode"),
    ("evictions_total", "result"),
    ("review_duration_seconds_bucket", "le"),
    ("reviews_total", "mode"),
    ("reviews_total", "outcome"),
    ("reviews_total", "rule"),
];

/// Returns each metric's type, the label names of each series, and the enumerated label values.
fn describe_metrics(exposition: &str) -> Vec<String> {
    let label_pattern = Regex::new(r#"(\w+)="([^"]*)""#).unwrap();
    let mut lines = Vec::new();
    for line in exposition.lines() {
        if let Some(declaration) = line.strip_prefix("# TYPE ") {
            lines.push(declaration.replace(' ', " type "));
        } else if !line.starts_with('#') {
            let name = line.split([' ', '{']).next().unwrap();
            let labels = BTreeMap::from_iter(label_pattern.captures_iter(line).map(|captures| {
                let (_, [label, value]) = captures.extract();
                (label, value)
            }));
            if !labels.is_empty() {
                lines.push(format!(
                    "{name} labels {}",
                    Vec::from_iter(labels.keys().copied()).join(",")
                ));
            }
            for (label, value) in labels {
                if ENUMERATED_LABELS.contains(&(name.trim_start_matches("secret_steward_"), label))
                {
                    lines.push(format!("{name} value {label}={value}"));
                }
            }
        }
    }
    lines
}

#[test]
fn metrics_match_golden_file() {
    let control_plane = Sandbox::current();
    let server = install_and_start(
        &control_plane,
        &["--set=stalePods.action=evict,webhook.timeoutSeconds=30"],
        &["--stale-pods=evict", "--canary-interval=1s"],
    );
    let _replicator = Replicator::start(&control_plane);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let observed = Namespace::with_labels(&control_plane, "observed", json!({MODE: "observe"}));
    let [dev, qa] = ["dev", "qa"].map(|prefix| Namespace::new(&control_plane, prefix));

    // A labelled metric is absent until its first series exists, so each must be triggered.
    platform.replicate_to(&[&dev, &qa]);
    wait_until_in_inventory(&[&dev, &qa]);
    qa.annotate_secret(json!({PROTECT: "true"}));
    platform.set_targets(&[&dev]);
    platform.wait_for_copies(&[&dev]);
    control_plane.api.delete(&dev.secret_path()).assert_ok();

    platform.create("secrets", &build_named_secret("protected", json!({PROTECT: "true"})));
    platform.create("secrets", &build_named_secret("unprotected", json!({})));
    wait_until_eq(
        || control_plane.api.delete(&platform.path("secrets/protected?dryRun=All")).code,
        403,
    );
    let service_account = json!({"metadata": {"name": "app"}, "imagePullSecrets": [{"name": "x"}]});
    observed.create("serviceaccounts", &service_account);
    wait_until("a review in observe mode", || {
        let path = observed.path("serviceaccounts/app?dryRun=All");
        !control_plane.api.put(&path, &build_service_account("app")).assert_ok().warnings.is_empty()
    });
    let client = server.build_client(&get_ca_bundle(&control_plane));
    let source = build_login_secret(json!({REPLICATE_TO: "dev"}));
    client.post("/mutate/enforce", &build_admission_review("pods", &source, &source)).assert_ok();
    assert_eq!(client.post("/mutate/enforce", &json!("not a review")).code, 400);
    for name in ["copies_refused_total", "resyncs_total", "canary_success", "enrolled_namespaces"] {
        wait_until(&format!("a series of {name}"), || server.find_metric(name).is_some());
    }

    // Without the right to list pods, a request fails and the guard's outcome is `unchecked`.
    control_plane.revoke_permission("pods");
    control_plane.api.delete(&platform.path("secrets/unprotected")).assert_ok();
    assert_golden("metrics.txt", describe_metrics(&server.scrape_metrics()));
}
