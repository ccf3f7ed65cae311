//! How the server and the commands learn the replicator's version and flags.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::api::{get_annotation, get_metadata, merge_json};
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::replicator::publication::PUBLICATION_PATH;
use crate::support::doubles::replicator::{Generation, Replicator, ReplicatorDeployment};
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{Namespace, build_login_secret};
use crate::support::process::{capture_output, find_free_port, run_command};
use crate::support::programs::cli::{
    assert_contains_in_order, build_steward_command, collapse_spaces, create_tenant_kubeconfig,
    run_explain,
};
use crate::support::steward::{Steward, install_chart_with_port};
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{MODE, REPLICATE_TO, REPLICATED_FROM_VERSION};

const DEPLOYMENT: &str = "kubernetes-replicator/kubernetes-replicator";
const DEPLOYMENT_PATH: &str =
    "/apis/apps/v1/namespaces/kubernetes-replicator/deployments/kubernetes-replicator";
const CONFIG_MAP_NAME: &str = "secret-steward-replicator";
const RBAC_PATH: &str = "/apis/rbac.authorization.k8s.io/v1";

/// The output of `status`, whatever its exit code: a sandbox has other tests' leftovers.
fn run_status(control_plane: &ControlPlane, flags: &[&str]) -> String {
    collapse_spaces(
        &capture_output(build_steward_command(control_plane).arg("status").args(flags), "").stdout,
    )
}

fn get_reported(control_plane: &ControlPlane) -> Value {
    serde_json::from_str::<Value>(&run_status(control_plane, &["-ojson"])).unwrap()["replicator"]
        .take()
}

fn get_published(control_plane: &ControlPlane) -> Option<Value> {
    serde_json::from_str(control_plane.api.find(PUBLICATION_PATH)?["data"]["replicator"].as_str()?)
        .ok()
}

/// Waits until the published document has `expected` at the JSON pointer `pointer`.
#[track_caller]
fn wait_until_published(control_plane: &ControlPlane, pointer: &str, expected: Value) {
    wait_until_eq(|| get_published(control_plane)?.pointer(pointer).cloned(), Some(expected));
}

fn set_image_tag(control_plane: &ControlPlane, tag: &str) {
    let path = "/spec/template/spec/containers/0/image";
    let patch = json!([{"op": "replace", "path": path, "value": format!("replicator:{tag}")}]);
    control_plane.api.json_patch(DEPLOYMENT_PATH, &patch).assert_ok();
}

fn count_requests(
    control_plane: &ControlPlane,
    since: Timestamp,
    is_counted: impl Fn(&Value) -> bool,
) -> usize {
    control_plane.list_steward_requests_since(since).into_iter().filter(is_counted).count()
}

fn count_config_map_writes(control_plane: &ControlPlane, since: Timestamp) -> usize {
    count_requests(control_plane, since, |request| {
        request["objectRef"]["name"] == CONFIG_MAP_NAME
            && !["list", "watch"].contains(&request["verb"].as_str().unwrap())
    })
}

/// A namespace with Deployments that look like the replicator. Dropping it deletes them.
struct TenantDeployments(Namespace);

impl TenantDeployments {
    fn collection_path(&self) -> String {
        format!("/apis/apps/v1/namespaces/{}/deployments", self.0)
    }

    fn create_deployment(&self, name: &str, tag: &str, args: &[&str], replicas: u32) {
        let image = format!("replicator:{tag}");
        let container = json!({"name": "kubernetes-replicator", "image": image, "args": args});
        let pod = json!({"serviceAccountName": name, "containers": [container]});
        let labels = json!({"app": name});
        let spec = json!({
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        });
        let metadata = json!({"name": name});
        self.0.create("serviceaccounts", &json!({"metadata": metadata}));
        self.0
            .api
            .post(&self.collection_path(), &json!({"metadata": metadata, "spec": spec}))
            .assert_ok();
    }

    /// Binds every ServiceAccount of the namespace to `role`, by a binding in `collection_path`.
    fn bind_role(&self, collection_path: &str, role: &str) {
        let group = json!({"kind": "Group", "name": format!("system:serviceaccounts:{}", self.0)});
        let binding = json!({
            "metadata": {"name": self.0.name},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [group],
        });
        self.0.api.post(collection_path, &binding).assert_ok();
    }
}

impl Drop for TenantDeployments {
    fn drop(&mut self) {
        self.0.api.delete(&self.collection_path());
    }
}

#[test]
fn publishes_deployment_changes_for_commands() {
    let control_plane = Sandbox::current();
    let server = install_and_start(&control_plane, &[], &["--no-resync"]);
    wait_until_published(&control_plane, "/origin/deployments", json!([]));
    assert_contains_in_order(
        &run_status(&control_plane, &[]),
        &["Replicator version unknown", "Unknown", "no Deployment has", "replicator.version"],
    );

    let deployment =
        ReplicatorDeployment::create(&control_plane, Generation::Legacy, &["-allow-all"]);
    wait_until_published(&control_plane, "/version", json!("2.12.4"));
    let expected = json!({
        "version": "2.12.4",
        "generation": "legacy",
        "flags": {
            "allowAll": true,
            "excludeNamespaces": [],
            "pushAllowedSourceNamespaces": [],
            "disabledKinds": [],
        },
        "serviceAccount": DEPLOYMENT,
        "newerThanTested": false,
        "origin": {"deployments": [DEPLOYMENT], "chartValues": [], "unknown": []},
        "published": true,
    });
    assert_eq!(get_reported(&control_plane), expected);

    let platform = Namespace::new_enforced(&control_plane, "platform");
    let team = Namespace::new(&control_plane, "team");
    platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: team.name})));
    wait_until_eq(|| server.get_metric("copies_missing"), 1.0);
    let flags = ["-push-allowed-source-namespaces", &platform.name, "--exclude-namespaces=^team-"];
    deployment.update(Generation::Current, &flags);
    wait_until_eq(|| server.get_metric("copies_missing"), 0.0);
    wait_until_published(&control_plane, "/version", json!("2.12.6"));
    assert_contains_in_order(
        &run_status(&control_plane, &[]),
        &[
            "Replicator version 2.12.6\n",
            &format!(
                "flags: -push-allowed-source-namespaces={platform} -exclude-namespaces='^team-'\n"
            ),
            &format!("ServiceAccount: {DEPLOYMENT}\n"),
            &format!("from Deployment {DEPLOYMENT}, as read by the server\n"),
        ],
    );

    control_plane.while_controllers_paused(|| {
        set_image_tag(&control_plane, "v9.0.0");
        wait_until_published(&control_plane, "/generation", Value::Null);
        let cause = format!("the rollout of Deployment {DEPLOYMENT} is incomplete");
        assert_contains_in_order(
            &run_status(&control_plane, &[]),
            &["version unknown", &platform.name, &cause, "replicator.version"],
        );
    });
    wait_until_published(&control_plane, "/version", json!("9.0.0"));
    assert_contains_in_order(
        &run_status(&control_plane, &[]),
        &["9.0.0 is newer than any tested version"],
    );
    assert_eq!(get_reported(&control_plane)["newerThanTested"], true);
}

#[test]
fn ignores_tenant_deployments_with_few_access_reviews() {
    const LOOK_ALIKE_COUNT: usize = 60;
    let control_plane = Sandbox::current();
    let look_alikes = TenantDeployments(Namespace::new(&control_plane, "a-tenant"));
    look_alikes.bind_role(&look_alikes.0.path("rolebindings"), "cluster-admin");
    for index in 0..LOOK_ALIKE_COUNT {
        look_alikes.create_deployment(&format!("fake-{index}"), "v2.12.4", &["-allow-all"], 0);
    }
    let without_replicator = get_reported(&control_plane);
    assert_eq!(without_replicator["generation"], Value::Null);
    assert_eq!(without_replicator["flags"]["allowAll"], false);

    let _deployment = ReplicatorDeployment::create(&control_plane, Generation::Current, &[]);
    let discovered = get_reported(&control_plane);
    assert_eq!(
        (&discovered["version"], &discovered["published"]),
        (&json!("2.12.6"), &json!(false))
    );
    assert_eq!(discovered["origin"]["deployments"], json!([DEPLOYMENT]));

    let since = Timestamp::now();
    let server = install_and_start(&control_plane, &[], &[]);
    wait_until_published(&control_plane, "/version", json!("2.12.6"));
    assert_eq!(get_reported(&control_plane), merge_json(&discovered, &json!({"published": true})));
    assert_eq!(server.find_log_lines("resolved the replicator's configuration").len(), 1);
    let is_review = |request: &Value| request["objectRef"]["resource"] == "subjectaccessreviews";
    let review_count = count_requests(&control_plane, since, is_review);
    assert!((1..LOOK_ALIKE_COUNT).contains(&review_count), "{review_count}");
}

#[test]
fn trusts_second_deployment_while_authorized_and_running() {
    let control_plane = Sandbox::current();
    let _server = install_and_start(&control_plane, &[], &[]);
    let _first = ReplicatorDeployment::create(&control_plane, Generation::Current, &["-allow-all"]);
    wait_until_published(&control_plane, "/version", json!("2.12.6"));

    let since = Timestamp::now();
    let second = TenantDeployments(Namespace::new(&control_plane, "second"));
    second.create_deployment("old", "v2.12.4", &["-allow-all", "-replicate-secrets=false"], 1);
    let is_review = |request: &Value| request["objectRef"]["resource"] == "subjectaccessreviews";
    wait_until("the review that denies it", || {
        count_requests(&control_plane, since, is_review) > 0
    });
    let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["update"]});
    let role = json!({"metadata": {"name": second.0.name}, "rules": [rule]});
    control_plane.api.post(&format!("{RBAC_PATH}/clusterroles"), &role).assert_ok();
    second.bind_role(&format!("{RBAC_PATH}/clusterrolebindings"), &second.0.name);

    let cause =
        format!("the Deployments {DEPLOYMENT} and {}/old have different configurations", second.0);
    let chart_values = ["replicator.version", "replicator.disabledKinds"];
    wait_until_published(
        &control_plane,
        "/origin/unknown",
        json!([{"chartValues": chart_values, "cause": cause}]),
    );
    assert_contains_in_order(
        &run_status(&control_plane, &[]),
        &[
            "version unknown",
            "-allow-all -replicate-*=<unknown>",
            &cause,
            &chart_values.join(" and "),
        ],
    );

    let scale = json!({"spec": {"replicas": 0}});
    control_plane.api.merge_patch(&format!("{}/old", second.collection_path()), &scale).assert_ok();
    wait_until_published(&control_plane, "/version", json!("2.12.6"));
}

#[test]
fn chart_value_overrides_one_field_with_or_without_server() {
    let control_plane = Sandbox::current();
    let _deployment = ReplicatorDeployment::create(
        &control_plane,
        Generation::Legacy,
        &["-allow-all", "-exclude-namespaces=a"],
    );
    set_image_tag(&control_plane, "latest");
    wait_until("the floating tag", || run_status(&control_plane, &[]).contains("is not vX.Y.Z"));

    let port = find_free_port();
    let values =
        r#"--set-json=replicator={"version":"2.12.6","allowAll":false,"disabledKinds":["roles"]}"#;
    let notes = install_chart_with_port(&control_plane, port, &[values]).stdout;
    let discovered = get_reported(&control_plane);
    let expected_flags = json!({
        "allowAll": false,
        "excludeNamespaces": ["a"],
        "pushAllowedSourceNamespaces": [],
        "disabledKinds": ["Role"],
    });
    assert_eq!(discovered["flags"], expected_flags);
    assert_eq!(
        (&discovered["generation"], &discovered["published"]),
        (&json!("current"), &json!(false))
    );

    let flags =
        Vec::from_iter(notes.split_whitespace().filter(|word| word.starts_with("--replicator-")));
    let _server = Steward::start(&control_plane, port, &flags);
    wait_until_eq(
        || get_reported(&control_plane),
        merge_json(&discovered, &json!({"published": true})),
    );
    let origin =
        "and the chart's replicator.version, replicator.allowAll, replicator.disabledKinds";
    assert_contains_in_order(&run_status(&control_plane, &[]), &[DEPLOYMENT, origin]);
}

#[test]
fn ignores_and_replaces_overwritten_or_stale_config_map() {
    let control_plane = Sandbox::current();
    let _replicator = Replicator::start_with(&control_plane, Generation::Legacy, &[]);
    let server = install_and_start(&control_plane, &[], &[]);
    wait_until_published(&control_plane, "/version", json!("2.12.4"));
    let genuine = control_plane.api.get(PUBLICATION_PATH);
    let forged_data = json!({"replicator": genuine["data"]["replicator"].as_str().unwrap().replace("2.12.4", "1.0.0")});
    let assert_ignored = || {
        let reported = get_reported(&control_plane);
        assert_eq!(
            (&reported["version"], &reported["published"]),
            (&json!("2.12.4"), &json!(false))
        );
    };
    let wait_until_replaced = || {
        wait_until_published(&control_plane, "/version", json!("2.12.4"));
        assert_eq!(get_reported(&control_plane)["published"], true);
    };

    let team = Namespace::new(&control_plane, "team");
    server.process.while_paused(|| {
        let metadata =
            json!({"name": CONFIG_MAP_NAME, "annotations": {REPLICATE_TO: "secret-steward"}});
        team.create("configmaps", &json!({"metadata": metadata, "data": forged_data}));
        wait_until("the push", || {
            get_annotation(&control_plane.api.get(PUBLICATION_PATH), REPLICATED_FROM_VERSION)
                .is_some()
        });
        let unlink = json!({"metadata": {"annotations": null}});
        control_plane
            .api
            .merge_patch(&team.path(&format!("configmaps/{CONFIG_MAP_NAME}")), &unlink)
            .assert_ok();
        assert_ignored();
    });
    wait_until_replaced();

    // The garbage collector would delete it.
    control_plane.while_controllers_paused(|| {
        server.process.while_paused(|| {
            let owner =
                merge_json(&genuine["metadata"]["ownerReferences"][0], &json!({"uid": "earlier"}));
            let stale = json!({"metadata": {"ownerReferences": [owner]}, "data": forged_data});
            control_plane.api.merge_patch(PUBLICATION_PATH, &stale).assert_ok();
            assert_ignored();
        });
        wait_until_replaced();
    });

    control_plane.api.delete(PUBLICATION_PATH).assert_ok();
    wait_until_replaced();
    assert_ne!(
        get_metadata(&control_plane.api.get(PUBLICATION_PATH), "uid"),
        get_metadata(&genuine, "uid")
    );
}

#[test]
fn replicas_write_nothing_when_idle_or_configured_differently() {
    let control_plane = Sandbox::current();
    let _deployment = ReplicatorDeployment::create(&control_plane, Generation::Current, &[]);
    let _first = install_and_start(&control_plane, &[], &[]);
    wait_until_published(&control_plane, "/version", json!("2.12.6"));

    let since = Timestamp::now();
    let equal = Steward::start(&control_plane, find_free_port(), &[]);
    equal.wait_for_log("resolved the replicator's configuration");
    let _differing = Steward::start(&control_plane, find_free_port(), &["--replicator-allow-all"]);
    wait_until_published(&control_plane, "/flags/allowAll", json!(true));
    // Each replica reads the ConfigMap after this edit, and then decides whether to write.
    let edited_at = Timestamp::now();
    control_plane
        .api
        .merge_patch(PUBLICATION_PATH, &json!({"metadata": {"labels": {"edited": "true"}}}))
        .assert_ok();
    let is_read = |request: &Value| {
        request["objectRef"]["name"] == CONFIG_MAP_NAME && request["verb"] == "list"
    };
    wait_until("three reads", || count_requests(&control_plane, edited_at, is_read) >= 3);
    assert_eq!(get_reported(&control_plane)["flags"]["allowAll"], true);
    assert_eq!(count_config_map_writes(&control_plane, since), 1);
}

#[test]
fn forbidden_deployment_list_keeps_last_config_or_yields_unknown() {
    let control_plane = Sandbox::current();
    let _deployment = ReplicatorDeployment::create(&control_plane, Generation::Current, &[]);
    let mut server = install_and_start(&control_plane, &[], &[]);
    wait_until_published(&control_plane, "/version", json!("2.12.6"));
    control_plane.revoke_permission("deployments");
    control_plane.restart_api_server();
    server.wait_for_log("deployments.apps is forbidden");
    assert_eq!(server.find_log_lines("resolved the replicator's configuration").len(), 1);

    server.process.kill();
    let server = Steward::start(&control_plane, server.port, &[]);
    let cause = "discovery requires cluster-wide permission to list deployments";
    wait_until_published(&control_plane, "/origin/unknown/0/cause", json!(cause));
    wait_until_eq(|| server.get_metric("cleanup_synced"), 1.0);

    let kubeconfig = create_tenant_kubeconfig(
        &control_plane,
        &Namespace::new(&control_plane, "team"),
        &["secrets"],
    );
    assert_contains_in_order(
        &run_status(&control_plane, &["--kubeconfig", &kubeconfig]),
        &["-allow-all=<unknown>", cause],
    );
}

#[test]
fn publishes_with_only_guards_enabled_and_uninstall_deletes_config_map() {
    let control_plane = Sandbox::current();
    let _deployment = ReplicatorDeployment::create(&control_plane, Generation::Legacy, &[]);
    let _server = install_and_start(
        &control_plane,
        &["--set-json=replication.kinds=[]"],
        &["--replication-kinds="],
    );
    wait_until_eq(|| get_reported(&control_plane)["published"].take(), true);
    let uninstall = ["uninstall", "secret-steward", "-nsecret-steward"];
    run_command(control_plane.helm().args(uninstall));
    wait_until("the garbage collector", || control_plane.api.find(PUBLICATION_PATH).is_none());
}

#[test]
fn unknown_version_deletes_only_if_both_generations_agree() {
    let control_plane = Sandbox::current();
    let [platform, dropped, excluded] =
        ["platform", "dropped", "excluded"].map(|hint| Namespace::new(&control_plane, hint));
    platform.set_labels(json!({MODE: "enforce"})).assert_ok();
    let mut replicator = Replicator::start_with(&control_plane, Generation::Legacy, &[]);
    let _server = install_and_start(&control_plane, &[], &[]);
    platform.replicate_to(&[&dropped, &excluded]);
    wait_until_in_inventory(&[&dropped, &excluded]);
    replicator.upgrade(Generation::Legacy, &["-exclude-namespaces=^excluded-"]);
    set_image_tag(&control_plane, "latest");
    let cause = format!("the image tag of Deployment {DEPLOYMENT} is not vX.Y.Z");
    wait_until_published(&control_plane, "/origin/unknown/0/cause", json!(cause));
    assert_contains_in_order(
        &run_explain(&control_plane, &dropped, &["secret/db-login"]),
        &["replicator.version"],
    );

    // Only the current generation forbids a deletion in an excluded namespace.
    platform.set_targets(&[]);
    dropped.wait_until_copy_deleted();
    assert_contains_in_order(
        &run_explain(&control_plane, &excluded, &["secret/db-login"]),
        &["replicator.version"],
    );
    assert!(excluded.find_secret().is_some());

    set_image_tag(&control_plane, "v2.12.4");
    excluded.wait_until_copy_deleted();
}
