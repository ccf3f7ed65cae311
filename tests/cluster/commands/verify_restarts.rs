//! Tests how `verify` finds the pods that still run with an outdated or revoked value.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::api::merge_json;
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::Replicator;
use crate::support::doubles::workloads::{POD_SERVICE_ACCOUNT, is_ready, start_fake_kubelet};
use crate::support::fixtures::TwoCopiesFixture;
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_named_secret, build_service_account,
};
use crate::support::programs::cli::{
    assert_contains_in_order, assert_exit_code, run_explain, run_verify,
};
use crate::support::wait::wait_until;
use crate::support::{
    APPROVE, REPLICATE_FROM, REPLICATE_TO, REPLICATE_TO_MATCHING, REPLICATION_ALLOWED,
    REPLICATION_ALLOWED_NAMESPACES,
};

fn list_workloads_to_restart(
    control_plane: &ControlPlane,
    source_namespace: &Namespace,
    flags: &[&str],
) -> Vec<String> {
    let report =
        run_verify(0, control_plane, source_namespace, &[flags, &["--wait=1m", "-ojson"]].concat());
    let report: Value = serde_json::from_str(&report).unwrap();
    let workloads = report["needRestart"].as_array().unwrap().iter();
    workloads
        .map(|workload| ["kind", "name"].map(|field| workload[field].as_str().unwrap()).join(" "))
        .collect()
}

/// Separates a Secret write from a container start, since both timestamps have a resolution of one
/// second.
fn wait_for_next_second() {
    let second = jiff::Timestamp::now().as_second();
    wait_until("the next second", || jiff::Timestamp::now().as_second() > second);
}

/// Creates a Deployment named `reference_kind` whose pod reads the password through `env`,
/// `volume`, `init` (an init container) or, for any other name, a `subPath` mount.
fn create_consumer_deployment(namespace: &Namespace, reference_kind: &str) {
    let build_containers = |name: &str, field: &str, value: Value| json!([{"name": name, "image": "app", field: [value]}]);
    let mount = json!({"name": "v", "mountPath": "/v"});
    let env_var = json!({"name": "P", "valueFrom": {"secretKeyRef": {"name": LOGIN_SECRET, "key": "password"}}});
    let mut spec = match reference_kind {
        "env" => json!({"containers": build_containers("main", "env", env_var)}),
        "volume" => json!({"containers": build_containers("main", "volumeMounts", mount)}),
        "init" => json!({"initContainers": build_containers("init", "volumeMounts", mount)}),
        _ => {
            json!({"containers": build_containers("main", "volumeMounts", json!({"name": "v", "mountPath": "/v", "subPath": "password"}))})
        }
    };
    spec["volumes"] = json!([{"name": "v", "secret": {"secretName": LOGIN_SECRET}}]);
    namespace.create_workload("deployments", reference_kind, json!({"template": {"spec": spec}}));
}

#[test]
fn rotation_passes_after_all_consumers_restart() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, .. } = &TwoCopiesFixture::new(&control_plane, "1s");
    team_a.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    let _kubelet = start_fake_kubelet(team_a, Duration::ZERO);
    wait_for_next_second();
    ["env", "volume", "init", "sub-path"]
        .into_iter()
        .for_each(|reference_kind| create_consumer_deployment(team_a, reference_kind));
    team_a.wait_for_ready_pods(4);
    run_verify(0, &control_plane, platform, &["--restarted"]);
    let explanation = run_explain(&control_plane, team_a, &["secret/db-login"]);
    assert_contains_in_order(
        &explanation,
        &[r#"Consumers 4 Deployments ("env", "init", "sub-path", "volume")"#, "\nProtected"],
    );
    assert!(!explanation.contains("ReplicaSet") && !explanation.contains("pod"), "{explanation}");

    platform.set_password("fake-second");
    let outdated = ["Deployment env", "Deployment init", "Deployment sub-path"];
    assert_eq!(list_workloads_to_restart(&control_plane, platform, &[]), outdated);
    assert_contains_in_order(
        &run_verify(0, &control_plane, platform, &[]),
        &["Restart", &format!("Deployment {team_a}/env")],
    );
    let report = run_verify(1, &control_plane, platform, &["--restarted"]);
    assert_contains_in_order(
        &report,
        &[&format!("Deployment {team_a}/env: not-restarted"), "last written", "no: 3 exceptions"],
    );

    wait_for_next_second();
    let mut commands = report.lines().filter(|line| line.contains("rollout restart"));
    control_plane.run_suggested_command(commands.next().unwrap());
    wait_until("the first Deployment to restart", || {
        list_workloads_to_restart(&control_plane, platform, &[]) == outdated[1..]
    });
    std::thread::scope(|scope| {
        scope.spawn(|| run_verify(0, &control_plane, platform, &["--restarted", "--wait=2m"]));
        commands.for_each(|command| control_plane.run_suggested_command(command));
    });
}

#[test]
fn running_pod_in_revoked_namespace_needs_restart() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    team_a.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    let _kubelet = start_fake_kubelet(team_a, Duration::ZERO);
    create_consumer_deployment(team_a, "volume");
    team_a.wait_for_ready_pods(1);
    platform.annotate_secret(json!({REPLICATE_TO: team_b.name, APPROVE: "OPS-1"}));
    team_a.wait_until_copy_deleted();
    assert_eq!(list_workloads_to_restart(&control_plane, platform, &[]), ["Deployment volume"]);
    let report = run_verify(1, &control_plane, platform, &["--restarted"]);
    assert_contains_in_order(
        &report,
        &[&format!("Deployment {team_a}/volume: not-restarted"), "no longer targets its namespace"],
    );
    assert!(!report.contains("rollout restart"), "{report}");

    control_plane
        .api
        .delete(&format!("{}/volume", team_a.workload_path("deployments")))
        .assert_ok();
    run_verify(0, &control_plane, platform, &["--restarted", "--wait=2m"]);
}

#[test]
fn checks_restarts_for_non_source_secret() {
    let control_plane = Sandbox::current();
    let team = Namespace::new(&control_plane, "team");
    team.create("secrets", &build_login_secret(json!({})));
    let _kubelet = start_fake_kubelet(&team, Duration::ZERO);
    wait_for_next_second();
    let env = json!([{"name": "P", "valueFrom": {"secretKeyRef": {"name": LOGIN_SECRET, "key": "password"}}}]);
    let containers = json!([{"name": "main", "image": "app", "env": env}]);
    team.create_pod(
        json!({"name": "bare"}),
        json!({"serviceAccountName": "default", "containers": containers}),
    );
    team.wait_for_ready_pods(1);
    // Only a write to the Secret's data requires a restart.
    let label_patch = json!({"metadata": {"labels": {"touched": "1"}}});
    control_plane
        .api
        .with_field_manager("labeller")
        .merge_patch(&team.secret_path(), &label_patch)
        .assert_ok();
    run_verify(0, &control_plane, &team, &["--restarted"]);

    team.set_password("fake-second");
    assert_contains_in_order(
        &run_verify(1, &control_plane, &team, &["--restarted"]),
        &[&format!("Pod {team}/bare: not-restarted")],
    );
    run_verify(0, &control_plane, &team, &["--restarted", "--key=username"]);
    let running = json!({"running": {"startedAt": format!("{:.0}", jiff::Timestamp::now() + Duration::from_secs(1))}});
    let container_statuses = json!([{"name": "main", "image": "app", "imageID": "app", "ready": true, "restartCount": 1, "state": running}]);
    control_plane
        .api
        .merge_patch(
            &team.path("pods/bare/status"),
            &json!({"status": {"containerStatuses": container_statuses}}),
        )
        .assert_ok();
    run_verify(0, &control_plane, &team, &["--restarted"]);
    control_plane.api.delete(&team.path("pods/bare")).assert_ok();
}

#[test]
fn volume_of_recreated_immutable_secret_needs_restart() {
    let control_plane = Sandbox::current();
    let platform = Namespace::new(&control_plane, "platform");
    let immutable = merge_json(&build_login_secret(json!({})), &json!({"immutable": true}));
    platform.create("secrets", &immutable);
    platform.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    let _kubelet = start_fake_kubelet(&platform, Duration::ZERO);
    wait_for_next_second();
    create_consumer_deployment(&platform, "volume");
    platform.wait_for_ready_pods(1);
    assert_eq!(list_workloads_to_restart(&control_plane, &platform, &[]), [""; 0]);
    control_plane.api.delete(&platform.secret_path()).assert_ok();
    platform.create("secrets", &immutable);
    assert_eq!(list_workloads_to_restart(&control_plane, &platform, &[]), ["Deployment volume"]);
}

#[test]
fn container_that_predates_its_secret_needs_restart() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let [team, other_team] = [(); 2]
        .map(|()| Namespace::with_labels(&CURRENT_CLUSTER, "team", json!({&platform.name: "yes"})));
    // The rule checks the source's name in every namespace, so the name must be unique.
    let name = &format!("login-of-{platform}");
    let selector = json!({REPLICATE_TO_MATCHING: platform.name});
    platform.create("secrets", &build_named_secret(name, selector));
    let copy_path = team.path(&format!("secrets/{name}"));
    let other_copy_path = other_team.path(&format!("secrets/{name}"));
    wait_until("the copies", || {
        [&copy_path, &other_copy_path].iter().all(|path| team.api.find(path).is_some())
    });
    let _kubelet = start_fake_kubelet(&team, Duration::ZERO);
    let start_pod = |pod_name: &str, is_optional: bool| {
        wait_for_next_second();
        let env_from = json!([{"secretRef": {"name": name, "optional": is_optional}}]);
        let containers = json!([{"name": "main", "image": "app", "envFrom": env_from}]);
        let spec = json!({"serviceAccountName": "default", "containers": containers});
        team.create_pod(json!({"name": pod_name}), spec);
        wait_until("the pod to start", || team.list_pods().iter().all(is_ready));
    };
    let delete_pod =
        |pod_name| team.api.delete(&team.path(&format!("pods/{pod_name}"))).assert_ok();
    let verify = |expected_code| {
        let source = format!("secret/{name}");
        let arguments = ["verify", &source, "-n", &platform.name, "--restarted"];
        assert_exit_code(expected_code, &CURRENT_CLUSTER, &arguments)
    };
    start_pod("required", false);
    start_pod("optional", true);
    verify(0);

    team.set_labels(json!({&platform.name: null})).assert_ok();
    team.api.delete(&copy_path);
    assert_contains_in_order(&verify(1), &["/required: not-restarted", "does not exist"]);
    wait_for_next_second();
    team.create("secrets", &json!({"metadata": {"name": name}, "stringData": {"k": "own-value"}}));
    assert_contains_in_order(&verify(1), &["/required: not-restarted", "an earlier object"]);
    delete_pod("required");
    assert_contains_in_order(&verify(2), &[&format!("whether Pod {team}/optional has a value")]);
    delete_pod("optional");
    start_pod("restarted", false);
    verify(0);
}

#[test]
fn consumer_of_deleted_pull_target_is_unknown() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let [platform, team] = ["platform", "team"].map(|name| Namespace::new(&control_plane, name));
    let allow_list =
        json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: team.name});
    platform.create("secrets", &build_login_secret(allow_list));
    let annotations = json!({REPLICATE_FROM: format!("{platform}/{LOGIN_SECRET}")});
    team.create("secrets", &json!({"metadata": {"name": "pulled", "annotations": annotations}}));
    run_verify(0, &control_plane, &platform, &["--wait=1m"]);
    let _kubelet = start_fake_kubelet(&team, Duration::ZERO);
    wait_for_next_second();
    let containers =
        json!([{"name": "main", "image": "app", "envFrom": [{"secretRef": {"name": "pulled"}}]}]);
    let spec = json!({"serviceAccountName": "default", "containers": containers});
    team.create_pod(json!({"name": "web"}), spec);
    team.wait_for_ready_pods(1);
    run_verify(0, &control_plane, &platform, &["--restarted"]);

    platform.annotate_secret(json!({REPLICATION_ALLOWED_NAMESPACES: platform.name}));
    team.api.delete(&team.path("secrets/pulled")).assert_ok();
    run_verify(0, &control_plane, &platform, &[]);
    assert_contains_in_order(
        &run_verify(2, &control_plane, &platform, &["--restarted"]),
        &[&format!("whether Pod {team}/web has a value"), "pulled, which does not exist"],
    );
    team.api.delete(&team.path("pods/web")).assert_ok();
    run_verify(0, &control_plane, &platform, &["--restarted"]);
}
