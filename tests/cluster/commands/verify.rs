//! Tests that `verify` has no false passes, and runs the same cases through `audit`, `status` and
//! `prune`.

use serde_json::{Value, json};

use crate::support::api::{encode_base64, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::{Generation, Replicator};
use crate::support::fixtures::{TwoCopiesFixture, UNMATCHED_PATTERN, UsageFixture};
use crate::support::namespace::{
    Namespace, build_login_secret, build_named_secret, build_service_account, join_names,
};
use crate::support::process::run_command;
use crate::support::programs::cli::{
    assert_contains_in_order, assert_exit_code, create_tenant_kubeconfig, run_explain, run_verify,
};
use crate::support::wait::wait_until;
use crate::support::{
    PROTECT, REPLICATE_FROM, REPLICATE_TO, REPLICATION_ALLOWED, REPLICATION_ALLOWED_NAMESPACES,
};

const SECRET: &str = "secret/db-login";

fn run_remediation(control_plane: &ControlPlane, report: &str) {
    control_plane.run_suggested_command(
        report.lines().find(|line| line.contains(" the object: kubectl ")).expect(report),
    );
}

#[test]
fn rotation_fails_until_all_copies_and_pull_targets_are_current() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, replicator, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    let puller = Namespace::new(&control_plane, "puller");
    platform.annotate_secret(
        json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: puller.name}),
    );
    let pull_target = json!({"metadata": {"name": "pulled", "annotations": {REPLICATE_FROM: format!("{platform}/db-login")}}});
    puller.create("secrets", &pull_target);
    let env = json!([{"name": "P", "valueFrom": {"secretKeyRef": {"name": "db-login", "key": "password"}}}]);
    let containers = json!([{"name": "main", "image": "app", "env": env}]);
    team_a.create_workload(
        "deployments",
        "by-env",
        json!({"template": {"spec": {"containers": containers}}}),
    );
    team_b.create_consumer("Deployment");
    let passed_report = run_verify(0, &control_plane, platform, &["--wait=1m"]);
    assert_contains_in_order(&passed_report, &["in 3 other objects", "Verified yes"]);

    replicator.while_paused(|| {
        platform.set_password("fake-second");
        let failed_report = run_verify(1, &control_plane, platform, &[]);
        assert_contains_in_order(
            &failed_report,
            &[&format!("{team_a}/db-login: behind"), "used by Deployment", "pulled: behind"],
        );
        assert_exit_code(1, &control_plane, &["audit", "-A", SECRET, "--type", "missing-copy"]);
        let stalled_report = assert_exit_code(1, &control_plane, &["audit", "-n", &puller.name]);
        assert_contains_in_order(
            &stalled_report,
            &[
                "stalled-pull",
                r#"lacks its source's content: the object has a different value in "password""#,
            ],
        );
        assert_contains_in_order(
            &assert_exit_code(1, &control_plane, &["status"]),
            &["Behind", &puller.name],
        );
    });
    run_verify(0, &control_plane, platform, &["--wait=1m"]);

    team_a.set_password("fake-password");
    let reverted_report = run_verify(1, &control_plane, platform, &["--wait=1h"]);
    assert_contains_in_order(
        &reverted_report,
        &[&format!("{team_a}/db-login: edited"), r#"a different value in "password""#],
    );
    assert_contains_in_order(
        &assert_exit_code(1, &control_plane, &["audit", "-n", &team_a.name]),
        &["missing-copy"],
    );
    assert_contains_in_order(
        &assert_exit_code(1, &control_plane, &["status"]),
        &["Edited", &team_a.name],
    );
    run_remediation(&control_plane, &reverted_report);
    run_verify(0, &control_plane, platform, &["--wait=1m"]);

    let only_in_report = run_verify(1, &control_plane, platform, &["--only-in", "b-.*,c-.*"]);
    assert_contains_in_order(
        &only_in_report,
        &[&format!("{puller}/pulled: not-allowed"), "no: 1 exception"],
    );
    platform.annotate_secret(json!({REPLICATION_ALLOWED_NAMESPACES: "nobody"}));
    run_remediation(&control_plane, &run_verify(1, &control_plane, platform, &[]));
    run_verify(0, &control_plane, platform, &["--only-in", &join_names(&[team_a, team_b])]);
}

#[test]
fn revocation_fails_while_copy_is_held_or_value_remains() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "3s");
    let other = Namespace::new(&control_plane, "other");
    platform.annotate_secret(json!({REPLICATE_TO: join_names(&[team_a, team_b, &other])}));
    platform.wait_for_copies(&[team_a, team_b, &other]);
    platform.set_targets(&[team_b, &other]);
    assert_contains_in_order(
        &run_verify(1, &control_plane, platform, &[]),
        &[&format!("{team_a}/db-login: due")],
    );
    run_verify(0, &control_plane, platform, &["--wait=1m"]);

    team_b.create_consumer("Pod");
    platform.annotate_secret(json!({REPLICATE_TO: format!("{other}.*")}));
    let held_report = run_verify(1, &control_plane, platform, &["--wait=1h"]);
    assert_contains_in_order(&held_report, &[&format!("{team_b}/db-login: held"), "used by pod"]);
    run_remediation(&control_plane, &held_report);
    run_verify(0, &control_plane, platform, &["--wait=1m"]);

    // The team replaces its copy from a manifest, which removes the replicator's annotations.
    control_plane.api.put(&other.secret_path(), &build_login_secret(json!({}))).assert_ok();
    platform.set_targets(&[team_a]);
    platform.wait_for_copies(&[team_a]);
    assert_contains_in_order(
        &run_verify(1, &control_plane, platform, &[]),
        &[&format!("{other}/db-login: has-value")],
    );
    assert_contains_in_order(
        &assert_exit_code(1, &control_plane, &["audit", "-A", SECRET, "--type=orphaned-copy"]),
        &[&other.name],
    );
    control_plane.api.delete(&other.secret_path()).assert_ok();

    let renamed =
        json!({"metadata": {"name": "stash"}, "data": {"pw": encode_base64("fake-stashed")}});
    other.create("secrets", &renamed);
    let data = json!({"data": {"password": encode_base64("fake-stashed"), "username": encode_base64("admin")}});
    control_plane.api.merge_patch(&platform.secret_path(), &data).assert_ok();
    team_b.create(
        "secrets",
        &merge_json(
            &build_login_secret(json!({})),
            &json!({"data": {"password": null, "username": encode_base64("admin")}}),
        ),
    );
    assert_contains_in_order(
        &run_verify(0, &control_plane, platform, &["--wait=1m"]),
        &[r#"Excluded "username""#],
    );
    let report: Value =
        serde_json::from_str(&run_verify(1, &control_plane, platform, &["--search", "-ojson"]))
            .unwrap();
    let [exception] = &report["exceptions"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!([&exception["name"], &exception["problem"]], ["stash", "has-value"]);
}

#[test]
fn partial_permissions_exit_2_and_verifier_role_suffices() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    // `--search` would find the default values in Secrets that earlier tests left in this sandbox.
    let unique_password_patch =
        json!({"stringData": {"username": "app", "password": format!("only-of-{platform}")}});
    control_plane.api.merge_patch(&platform.secret_path(), &unique_password_patch).assert_ok();
    platform.wait_for_copies(&[team_a, team_b]);
    assert_contains_in_order(
        &assert_exit_code(2, &control_plane, &["verify", "secret/absent", "-n", &platform.name]),
        &["does not exist"],
    );
    assert_contains_in_order(&run_verify(2, &control_plane, team_a, &[]), &["is a copy"]);
    let kubeconfig = create_tenant_kubeconfig(&control_plane, platform, &["secrets"]);
    assert_contains_in_order(
        &run_verify(2, &control_plane, platform, &["--kubeconfig", &kubeconfig]),
        &["you are not allowed to list namespaces"],
    );

    platform.create("serviceaccounts", &build_service_account("ci"));
    let bind_arguments =
        ["create", "clusterrolebinding", &platform.name, "--clusterrole=secret-steward-verifier"];
    run_command(
        control_plane.kubectl().args(bind_arguments).arg(format!("--serviceaccount={platform}:ci")),
    );
    let as_flag = format!("--as=system:serviceaccount:{platform}:ci");
    let can_list = |resource| {
        control_plane
            .kubectl()
            .args(["auth", "can-i", "list", resource, "-A", &as_flag])
            .output()
            .unwrap()
            .status
            .success()
    };
    wait_until("the role to apply", || can_list("pods"));
    run_verify(0, &control_plane, platform, &[&as_flag, "--search"]);

    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/secret-steward-verifier";
    let rules = control_plane.api.get(role)["rules"].take();
    let has_pods = |rule: &Value| rule["resources"].as_array().unwrap().contains(&json!("pods"));
    let index = rules.as_array().unwrap().iter().position(has_pods).unwrap();
    let patch = json!([{"op": "remove", "path": format!("/rules/{index}")}]);
    control_plane.api.json_patch(role, &patch).assert_ok();
    wait_until("the permission to list pods to be revoked", || !can_list("pods"));
    assert_contains_in_order(
        &run_verify(2, &control_plane, platform, &[&as_flag]),
        &["Verified cannot determine", "found no problem"],
    );
}

#[test]
fn reports_unmatched_target_and_password_inside_url() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let password = format!("the-password-of-{platform}");
    let metadata = json!({"name": platform.name, "annotations": {REPLICATE_TO: "typo"}});
    platform
        .create("secrets", &json!({"metadata": metadata, "stringData": {"password": password}}));
    let url = json!({"url": format!("postgres://app:{password}@db/orders")});
    team.create("secrets", &json!({"metadata": {"name": "app"}, "stringData": url}));
    assert_contains_in_order(
        &assert_exit_code(
            1,
            &CURRENT_CLUSTER,
            &["verify", "secret", &platform.name, "-n", &platform.name, "--search"],
        ),
        &[&format!("{team}/app: has-value"), r#"the item "typo" matches no namespace"#],
    );
}

#[test]
fn verifies_config_map() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let metadata = json!({"name": "verified", "annotations": {REPLICATE_TO: team.name}});
    platform
        .create("configmaps", &json!({"metadata": metadata, "data": {"ca.crt": "a certificate"}}));
    let command = ["verify", "cm", "verified", "-n", &platform.name, "--wait=1m"];
    assert_exit_code(0, &CURRENT_CLUSTER, &command);
    CURRENT_CLUSTER
        .api
        .merge_patch(&team.path("configmaps/verified"), &json!({"data": {"ca.crt": "other"}}))
        .assert_ok();
    assert_exit_code(1, &CURRENT_CLUSTER, &command);
}

#[test]
fn audit_selects_by_kind_and_rejects_unknown_name_or_missing_permissions() {
    let UsageFixture { platform, used, .. } = &UsageFixture::new(&CURRENT_CLUSTER);
    platform.annotate_secret(json!({REPLICATE_TO: UNMATCHED_PATTERN}));
    let run_in_used = |expected_code, arguments: &[&str]| {
        assert_exit_code(
            expected_code,
            &CURRENT_CLUSTER,
            &[arguments, &["-n", &used.name]].concat(),
        )
    };
    assert_contains_in_order(&run_in_used(1, &["audit", "secrets"]), &["orphaned-copy"]);
    run_in_used(0, &["audit", "configmaps"]);
    run_in_used(0, &["audit", "sa", "default"]);
    assert_contains_in_order(
        &run_in_used(2, &["audit", "secret/db-logn"]),
        &[r#"has the name "secret/db-logn""#],
    );
    let resources = ["secrets", "serviceaccounts", "pods", "configmaps"];
    let kubeconfig = create_tenant_kubeconfig(&CURRENT_CLUSTER, used, &resources);
    run_in_used(2, &["audit", "secrets", "--type=orphaned-copy", "--kubeconfig", &kubeconfig]);

    let prune_report = run_in_used(1, &["prune", SECRET, "--yes", "--no-backup"]);
    assert_contains_in_order(
        &prune_report,
        &["Deleted 0 objects", "Did not delete Secret", "the copy is held", "To delete it anyway"],
    );
    CURRENT_CLUSTER.run_suggested_command(&prune_report);
    assert!(used.find_secret().is_none());

    let audit_report = run_in_used(1, &["audit", "--type=missing-secret"]);
    assert_contains_in_order(
        &audit_report,
        &["missing-secret", "Secret db-login", "a source with this name", "used by pod"],
    );
}

#[test]
fn reports_observable_cause_of_missing_copy() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &["--no-resync"]);
    let _replicator = Replicator::start_with(&control_plane, Generation::Legacy, &[]);
    let platform = Namespace::new(&control_plane, "platform");
    let [over_quota, immutable, opaque, pruned] =
        ["full", "frozen", "opaque", "pruned"].map(|prefix| Namespace::new(&control_plane, prefix));
    let protected = Namespace::new_enforced(&control_plane, "guarded");
    over_quota.create(
        "resourcequotas",
        &json!({"metadata": {"name": "q"}, "spec": {"hard": {"secrets": "0"}}}),
    );
    // The harness runs no quota controller, so the test sets the status that the API server
    // enforces.
    let quota_status = json!({"status": {"hard": {"secrets": "0"}, "used": {"secrets": "0"}}});
    control_plane
        .api
        .merge_patch(&over_quota.path("resourcequotas/q/status"), &quota_status)
        .assert_ok();
    let build_local_secret = |fields: Value| {
        merge_json(&json!({"metadata": {"name": "db-login"}, "data": {"own": "eA=="}}), &fields)
    };
    immutable.create("secrets", &build_local_secret(json!({"immutable": true})));
    opaque.create("secrets", &build_local_secret(json!({})));
    protected.create(
        "secrets",
        &build_local_secret(json!({"metadata": {"annotations": {PROTECT: "true"}}})),
    );
    let registry = json!({
        "metadata": {
            "name": "db-login",
            "labels": {"argocd.argoproj.io/instance": "platform"},
            "annotations": {REPLICATE_TO: join_names(&[&over_quota, &immutable, &protected, &opaque, &pruned])},
        },
        "type": "kubernetes.io/dockerconfigjson",
        "data": {".dockerconfigjson": encode_base64(r#"{"auths":{}}"#)},
    });
    platform.create("secrets", &registry);
    platform.wait_for_copies(&[&opaque, &pruned]);
    control_plane.api.delete(&pruned.secret_path()).assert_ok();
    let source_reports = [
        run_explain(&control_plane, &platform, &[SECRET]),
        run_verify(1, &control_plane, &platform, &[]),
    ];
    for (namespace, cause) in [
        (&over_quota, "A ResourceQuota in that namespace"),
        (&immutable, "is immutable"),
        (&protected, "secret-steward.io/protect prevents"),
        (&opaque, "the type is Opaque, and not kubernetes.io/dockerconfigjson"),
        (&pruned, "strip-labels"),
    ] {
        let audit_report =
            assert_exit_code(1, &control_plane, &["audit", SECRET, "-n", &namespace.name]);
        for report in source_reports
            .iter()
            .chain([&run_explain(&control_plane, namespace, &[SECRET]), &audit_report])
        {
            assert!(
                report.contains(cause) && !report.contains("has not written the object yet"),
                "no {cause:?} in:\n{report}"
            );
        }
    }
}

#[test]
fn audit_by_name_spans_namespaces_and_prune_does_not() {
    // A sandbox is needed because same-named sources of other tests would make the orphan's
    // source ambiguous.
    let control_plane = Sandbox::current();
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&control_plane, prefix));
    team.create_copy(
        &platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: team.name}))),
    );
    platform.set_targets(&[]);
    let run_in_platform = |expected_code, arguments: &[&str]| {
        assert_exit_code(
            expected_code,
            &control_plane,
            &[arguments, &["-n", &platform.name]].concat(),
        )
    };
    let pull_metadata =
        json!({"name": "pulled", "annotations": {REPLICATE_FROM: format!("{platform}/db-login")}});
    team.create("secrets", &json!({"metadata": pull_metadata}));
    run_in_platform(0, &["audit", "secrets"]);
    let report = run_in_platform(1, &["audit", SECRET, "-owide"]);
    assert_contains_in_order(&report, &[&format!("orphaned-copy {team}"), "requires -A"]);
    assert_contains_in_order(&report, &[&format!("stalled-pull {team} Secret pulled")]);
    let prune_report = run_in_platform(1, &["prune", SECRET, "--yes", "--no-backup"]);
    assert_contains_in_order(
        &prune_report,
        &["To prune the objects in other namespaces", "prune secret/db-login", " -A"],
    );
    assert!(!prune_report.contains("To delete it anyway"), "{prune_report}");
    assert!(team.find_secret().is_some());
}

#[test]
fn prune_of_source_warns_about_its_copies() {
    let platform = Namespace::new(&CURRENT_CLUSTER, "platform");
    platform.create(
        "secrets",
        &build_named_secret("pruned-source", json!({REPLICATE_TO: UNMATCHED_PATTERN})),
    );
    let prune_arguments =
        ["prune", "secret/pruned-source", "-n", &platform.name, "--yes", "--no-backup"];
    assert_contains_in_order(
        &assert_exit_code(1, &CURRENT_CLUSTER, &prune_arguments),
        &["the object is a source", "also drops all its copies"],
    );
}

#[test]
fn tenant_audit_reports_unreadable_facts() {
    let team = Namespace::new(&CURRENT_CLUSTER, "team");
    team.create("secrets", &build_login_secret(json!({})));
    let kubeconfig =
        create_tenant_kubeconfig(&CURRENT_CLUSTER, &team, &["secrets", "serviceaccounts"]);
    let run_audit = |expected_code, arguments: &[&str]| {
        let tenant_arguments = ["audit", "-n", &team.name, "--kubeconfig", &kubeconfig];
        assert_exit_code(expected_code, &CURRENT_CLUSTER, &[&tenant_arguments, arguments].concat())
    };
    run_audit(0, &["secrets", "--type=orphaned-copy"]);
    let unknown_report = run_audit(2, &[SECRET, "--type=orphaned-copy"]);
    assert_contains_in_order(&unknown_report, &["cannot determine whether replication"]);
    assert!(!unknown_report.contains("No findings"), "{unknown_report}");
    assert_contains_in_order(
        &run_audit(2, &["secrets", "--type=missing-copy"]),
        &["secrets in all namespaces"],
    );

    let prune_arguments = ["prune", SECRET, "-n", &team.name, "--yes", "--no-backup"];
    CURRENT_CLUSTER.run_suggested_command(&assert_exit_code(1, &CURRENT_CLUSTER, &prune_arguments));
    assert!(team.find_secret().is_none());
}
