//! Tests how `verify` compares content: which values count as secret, and which differences must
//! fail the verification.

use serde_json::{Value, json};

use crate::support::api::{encode_base64, get_annotation, get_metadata};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER, Sandbox};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::{Generation, Replicator};
use crate::support::namespace::Namespace;
use crate::support::programs::cli::{assert_contains_in_order, assert_exit_code};
use crate::support::wait::wait_until;
use crate::support::{REPLICATE_TO, REPLICATED_FROM_VERSION};

/// Names each object after `source_namespace`, so that concurrent tests use distinct names.
struct Fixture {
    control_plane: &'static ControlPlane,
    source_namespace: Namespace,
    team: Namespace,
    resource: &'static str,
}

impl Fixture {
    fn new(resource: &'static str) -> Self {
        Self::with_control_plane(&CURRENT_CLUSTER, resource)
    }

    fn with_control_plane(control_plane: &'static ControlPlane, resource: &'static str) -> Self {
        let [platform, team] =
            ["platform", "team"].map(|prefix| Namespace::new(control_plane, prefix));
        Self { control_plane, source_namespace: platform, team, resource }
    }

    fn object_path(&self, namespace: &Namespace) -> String {
        namespace.path(&format!("{}/{}", self.resource, self.source_namespace))
    }

    fn create(&self, namespace: &Namespace, annotations: Value, mut fields: Value) -> Value {
        fields["metadata"] =
            json!({"name": self.source_namespace.name, "annotations": annotations});
        namespace.create(self.resource, &fields)
    }

    fn wait_for_copy(&self) {
        wait_until("a current copy", || {
            let copy =
                self.control_plane.api.find(&self.object_path(&self.team)).unwrap_or_default();
            let source = self.control_plane.api.get(&self.object_path(&self.source_namespace));
            get_annotation(&copy, REPLICATED_FROM_VERSION)
                == Some(get_metadata(&source, "resourceVersion"))
        });
    }

    #[track_caller]
    fn run_command(&self, expected_code: i32, command: &str, flags: &[&str]) -> String {
        let name = &self.source_namespace.name;
        assert_exit_code(
            expected_code,
            self.control_plane,
            &[&[command, self.resource, name, "-n", name], flags].concat(),
        )
    }

    /// Asserts that `list` and `audit` report `state` and that `verify` fails. Returns the output
    /// of `verify`.
    #[track_caller]
    fn assert_commands_report_state(&self, state: &str) -> String {
        assert_contains_in_order(
            &assert_exit_code(0, self.control_plane, &["list", "-n", &self.source_namespace.name]),
            &[state],
        );
        assert_contains_in_order(
            &self.run_command(1, "audit", &["-ojson"]),
            &[&format!(r#""state":"{state}""#)],
        );
        self.run_command(1, "verify", &["--wait=1h"])
    }
}

#[test]
fn removed_binary_key_fails_until_copy_is_recreated() {
    let fixture = Fixture::new("configmaps");
    let fields =
        json!({"data": {"a": "1"}, "binaryData": {"keystore": encode_base64("old keystore")}});
    fixture.create(&fixture.source_namespace, json!({REPLICATE_TO: fixture.team.name}), fields);
    fixture.wait_for_copy();
    let local_key_patch = json!({"binaryData": {"own": encode_base64("the team's own")}});
    CURRENT_CLUSTER
        .api
        .merge_patch(&fixture.object_path(&fixture.team), &local_key_patch)
        .assert_ok();
    fixture.run_command(0, "verify", &[]);
    CURRENT_CLUSTER
        .api
        .merge_patch(&fixture.object_path(&fixture.team), &json!({"binaryData": {"own": null}}))
        .assert_ok();

    CURRENT_CLUSTER
        .api
        .merge_patch(&fixture.object_path(&fixture.source_namespace), &json!({"binaryData": null}))
        .assert_ok();
    fixture.wait_for_copy();
    let report = fixture.assert_commands_report_state("differs");
    assert_contains_in_order(&report, &[r#"still has "keystore", which the source no longer has"#]);
    CURRENT_CLUSTER.run_suggested_command(
        report.lines().find(|line| line.contains("to repair the object")).unwrap(),
    );
    fixture.run_command(0, "verify", &["--wait=1m"]);
}

#[test]
fn compares_content_over_4_mib_of_json() {
    let fixture = Fixture::new("configmaps");
    // The API server escapes each `<` as six bytes of JSON.
    let build_page = |suffix: &str| json!({"data": {"page": "<".repeat(900_000) + suffix}});
    let source = fixture.create(&fixture.source_namespace, json!({}), build_page("new"));
    fixture.create(
        &fixture.team,
        json!({REPLICATED_FROM_VERSION: get_metadata(&source, "resourceVersion")}),
        build_page("old"),
    );
    CURRENT_CLUSTER
        .api
        .merge_patch(&fixture.object_path(&fixture.team), &json!({"immutable": true}))
        .assert_ok();
    CURRENT_CLUSTER
        .api
        .merge_patch(
            &fixture.object_path(&fixture.source_namespace),
            &json!({"metadata": {"annotations": {REPLICATE_TO: fixture.team.name}}}),
        )
        .assert_ok();
    assert_contains_in_order(&fixture.assert_commands_report_state("behind"), &[r#"is immutable"#]);
    for namespace in [&fixture.source_namespace, &fixture.team] {
        CURRENT_CLUSTER.api.delete(&fixture.object_path(namespace));
    }
}

#[test]
fn unmatched_targets_fail_and_unsupported_patterns_exit_2() {
    let fixture = Fixture::new("secrets");
    fixture.create(
        &fixture.source_namespace,
        json!({REPLICATE_TO: "teams-.*"}),
        json!({"stringData": {"pin": "4711"}}),
    );
    assert_contains_in_order(
        &fixture.assert_commands_report_state("unmatched"),
        &["match no namespace", r#""teams-.*" matches no"#],
    );
    let unsupported_pattern_patch =
        json!({"metadata": {"annotations": {REPLICATE_TO: r"\Qnowhere\E"}}});
    CURRENT_CLUSTER
        .api
        .merge_patch(&fixture.object_path(&fixture.source_namespace), &unsupported_pattern_patch)
        .assert_ok();
    assert_contains_in_order(&fixture.run_command(2, "verify", &[]), &["unsupported pattern"]);
    assert_contains_in_order(
        &fixture.run_command(1, "audit", &[]),
        &["missing-copy", "unsupported pattern"],
    );
}

#[test]
fn search_finds_trimmed_password_and_registry_login() {
    let fixture = Fixture::new("secrets");
    let password = format!("pw-{}", fixture.team);
    assert!(password.len() < 16);
    let build_registry_login = |user: &str| {
        let auths =
            json!({"registry.example": {"auth": encode_base64(format!("{user}:{password}"))}});
        let config = json!({".dockerconfigjson": json!({"auths": auths}).to_string()});
        json!({"type": "kubernetes.io/dockerconfigjson", "stringData": config})
    };
    let mut own_login = build_registry_login("team");
    own_login["metadata"] = json!({"name": "own-login"});
    fixture.team.create("secrets", &own_login);
    fixture.team.create(
        "secrets",
        &json!({"metadata": {"name": "pasted"}, "stringData": {"pw": password}}),
    );
    for source in [
        json!({"stringData": {"password": format!("{password}\n")}}),
        build_registry_login("robot"),
    ] {
        fixture.create(&fixture.source_namespace, json!({}), source);
        fixture.run_command(0, "verify", &[]);
        let report = fixture.run_command(1, "verify", &["--search"]);
        assert_contains_in_order(
            &report,
            &["own-login: has-value", "pasted: has-value", "no: 2 exceptions"],
        );
        assert!(!report.contains(&password), "{report}");
        CURRENT_CLUSTER.api.delete(&fixture.object_path(&fixture.source_namespace)).assert_ok();
    }
}

#[test]
fn skips_public_values_and_key_flag_selects_secret_values() {
    let fixture = Fixture::new("secrets");
    let build_fields = |password: &str, pin: &str| {
        let shared = json!({"username": "orders-service", "ca.crt": "the one authority", "host": "db.example.com"});
        let mut fields = json!({"stringData": shared});
        fields["stringData"]["password"] =
            json!(format!("{password} of {}", fixture.source_namespace));
        fields["stringData"]["pin"] = json!(pin);
        fields
    };
    fixture.create(&fixture.source_namespace, json!({}), build_fields("prod's", "4711"));
    fixture.create(&fixture.team, json!({}), build_fields("staging's", "4711"));
    let report = fixture.run_command(1, "verify", &[]);
    assert_contains_in_order(
        &report,
        &[r#"but has the value of "host". If that value is not confidential"#, "--key"],
    );
    fixture.run_command(0, "verify", &["--key=password", "--search"]);
    assert_contains_in_order(
        &fixture.run_command(1, "verify", &["--key=password,pin"]),
        &[r#"has the value of "pin""#],
    );
    assert_contains_in_order(
        &fixture.run_command(2, "verify", &["--key=pasword"]),
        &["no value for this key", r#""password""#],
    );

    CURRENT_CLUSTER
        .api
        .merge_patch(&fixture.object_path(&fixture.team), &json!({"data": {"host": null}}))
        .assert_ok();
    assert_contains_in_order(
        &fixture.run_command(0, "verify", &[]),
        &[r#""pin": under 8 bytes"#, r#""ca.crt", "username": public"#],
    );
    CURRENT_CLUSTER
        .api
        .merge_patch(
            &fixture.object_path(&fixture.source_namespace),
            &json!({"data": {"host": null, "password": null}}),
        )
        .assert_ok();
    assert_contains_in_order(
        &fixture.run_command(2, "verify", &["--search"]),
        &["each value is public or shorter than 8 bytes", "--key"],
    );
}

#[test]
fn json_report_has_time_cluster_version_and_flags() {
    let fixture = Fixture::new("secrets");
    let source = fixture.create(
        &fixture.source_namespace,
        json!({}),
        json!({"stringData": {"pin": "4711"}}),
    );
    let started_at = jiff::Timestamp::now();
    let flags = ["--only-in=ci", "--key=pin", "--restarted", "-ojson"];
    let report: Value = serde_json::from_str(&fixture.run_command(0, "verify", &flags)).unwrap();
    let checked_at: jiff::Timestamp = report["checkedAt"].as_str().unwrap().parse().unwrap();
    assert!(started_at <= checked_at && checked_at <= jiff::Timestamp::now());
    let kube_system = CURRENT_CLUSTER.api.get("/api/v1/namespaces/kube-system");
    assert_eq!(
        report["cluster"],
        json!({"server": format!("{}/", CURRENT_CLUSTER.api.url), "id": get_metadata(&kube_system, "uid")})
    );
    for field in ["uid", "resourceVersion"] {
        assert_eq!(report[field], get_metadata(&source, field));
    }
    assert_eq!(
        report["flags"],
        json!({"onlyIn": "ci", "keys": ["pin"], "search": false, "restarted": true})
    );
}

#[test]
fn attributes_copy_to_unenrolled_source() {
    let fixture = Fixture::with_control_plane(&LEGACY_CLUSTER, "secrets");
    let [retained, conflicting] =
        ["stays", "other"].map(|prefix| Namespace::new(&LEGACY_CLUSTER, prefix));
    let build_password_patch = |text: &str| json!({"stringData": {"password": format!("{text} of {}", fixture.source_namespace)}});
    fixture.create(
        &fixture.source_namespace,
        json!({REPLICATE_TO: fixture.team.name}),
        build_password_patch("first"),
    );
    fixture.wait_for_copy();
    let set_targets = |targets: Value| {
        LEGACY_CLUSTER
            .api
            .merge_patch(
                &fixture.object_path(&fixture.source_namespace),
                &json!({"metadata": {"annotations": {REPLICATE_TO: targets}}}),
            )
            .assert_ok()
    };
    let not_enforced = ["kept", "the source's namespace is not in enforce mode"];
    set_targets(Value::Null);
    assert_contains_in_order(&fixture.run_command(1, "verify", &[]), &not_enforced);

    fixture.create(
        &conflicting,
        json!({REPLICATE_TO: ""}),
        build_password_patch("the conflicting source's"),
    );
    assert_contains_in_order(&fixture.run_command(1, "verify", &[]), &not_enforced);
    set_targets(json!(retained.name));
    assert_contains_in_order(&fixture.assert_commands_report_state("kept"), &not_enforced);
    LEGACY_CLUSTER
        .api
        .merge_patch(
            &fixture.object_path(&fixture.source_namespace),
            &build_password_patch("second"),
        )
        .assert_ok();
    assert_contains_in_order(
        &fixture.run_command(1, "verify", &[]),
        &["kept", "which of the sources with this name"],
    );
}

#[test]
fn reports_garbage_collector_as_cause_of_missing_copy() {
    let control_plane = Sandbox::current();
    let _replicator = Replicator::start_with(&control_plane, Generation::Legacy, &[]);
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&control_plane, prefix));
    let owner = platform.create("configmaps", &json!({"metadata": {"name": "owner"}}));
    let owner_references = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": get_metadata(&owner, "uid")}]);
    let annotations =
        json!({REPLICATE_TO: team.name, "replicator.v1.mittwald.de/keep-owner-references": "true"});
    let metadata = json!({"name": "db-login", "annotations": annotations, "ownerReferences": owner_references});
    platform.create(
        "secrets",
        &json!({"metadata": metadata, "stringData": {"password": "fake-password"}}),
    );
    let events_path = team.path("events?fieldSelector=reason%3DOwnerRefInvalidNamespace");
    wait_until("the garbage collector to delete the copy", || {
        !control_plane.api.list(&events_path).is_empty() && team.find_secret().is_none()
    });

    let verify_arguments = ["verify", "secret/db-login", "-n", &platform.name, "--wait=1m"];
    let report = assert_exit_code(1, &control_plane, &verify_arguments);
    for text in [&report, &assert_exit_code(1, &control_plane, &["audit", "-n", &team.name])] {
        assert!(
            text.contains("garbage collector") && !text.contains("has not written the object yet"),
            "{text}"
        );
    }
    control_plane.run_suggested_command(
        report.lines().find(|line| line.contains("to repair the object")).unwrap(),
    );
    assert_exit_code(0, &control_plane, &verify_arguments);
}
