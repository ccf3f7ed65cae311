//! Tests that the webhooks, the cleanup controller and the commands agree on which namespaces
//! `defaultMode` and `extraNamespaceTerms` enroll.

use serde_json::{Value, json};

use crate::support::api::get_annotation;
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::doubles::replicator::Replicator;
use crate::support::inventory::{INVENTORIES_PATH, wait_until_in_inventory};
use crate::support::namespace::Namespace;
use crate::support::programs::chart::run_helm_template;
use crate::support::programs::cli::assert_exit_code;
use crate::support::{MODE, PRIOR_TARGETS};

#[test]
fn default_mode_skips_off_mistyped_and_excluded_namespaces() {
    let control_plane = Sandbox::current();
    let terms = r#"[{"key":"fleet","operator":"NotIn","values":["no"]}]"#;
    let _steward = install_and_start(
        &control_plane,
        &["--set=defaultMode=enforce", &format!("--set-json=webhook.extraNamespaceTerms={terms}")],
        &["--default-mode=enforce", &format!("--extra-namespace-terms={terms}")],
    );
    let _replicator = Replicator::start(&control_plane);
    let labels = [
        json!({MODE: "off"}),
        json!({MODE: "Enforce"}),
        json!({MODE: "enforce", "fleet": "no"}),
        json!({}),
    ];
    let namespace_pairs = labels.map(|labels| {
        let platform = Namespace::with_labels(&control_plane, "platform", labels);
        let team = Namespace::new(&control_plane, "team");
        platform.replicate_to(&[&team]);
        (platform, team)
    });
    let [unenrolled @ .., (platform, team)] = &namespace_pairs;
    wait_until_in_inventory(&[team]);
    let inventories = control_plane.api.get_response(INVENTORIES_PATH).text;
    for (platform, team) in unenrolled {
        assert!(!inventories.contains(&team.name));
        assert_eq!(get_annotation(&platform.set_targets(&[]).json(), PRIOR_TARGETS), None);
    }
    assert!(get_annotation(&platform.set_targets(&[]).json(), PRIOR_TARGETS).is_some());
    team.wait_until_copy_deleted();
    assert!(unenrolled.iter().all(|(_, team)| team.find_secret().is_some()));

    let listed: Value =
        serde_json::from_str(&assert_exit_code(0, &control_plane, &["list", "-A", "-ojson"]))
            .unwrap();
    let get_mode = |platform: &Namespace| {
        let mut sources = listed["sources"].as_array().unwrap().iter();
        sources.find(|source| source["namespace"] == platform.name).unwrap()["mode"].clone()
    };
    assert_eq!(
        namespace_pairs.each_ref().map(|(platform, _)| get_mode(platform)),
        ["none", "none", "none", "enforce"]
    );
}

#[test]
fn chart_accepts_unquoted_off_and_rejects_default_mode_before_1_21() {
    assert_eq!(
        run_helm_template(&["--set-json=defaultMode=false"]).stdout,
        run_helm_template(&[]).stdout
    );
    let rejected = run_helm_template(&["--set=defaultMode=observe", "--kube-version=1.20.0"]);
    assert!(rejected.stderr.contains("defaultMode needs Kubernetes 1.21"), "{}", rejected.stderr);
}
