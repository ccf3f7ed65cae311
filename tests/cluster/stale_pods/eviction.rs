//! Tests that pods with an invalid token are reported, and are evicted if eviction is enabled and
//! safe.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::api::{ApiClient, get_metadata};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::fault_proxy::Fault;
use crate::support::doubles::workloads::{
    POD_SERVICE_ACCOUNT, collect_uids, is_ready, start_fake_kubelet,
};
use crate::support::fixtures::{create_repair_namespace, start_with_fault_proxy};
use crate::support::namespace::{Namespace, build_service_account};
use crate::support::process::find_free_port;
use crate::support::steward::Steward;
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{IGNORE, MODE, REPAIR};

/// Returns the names of the pods in `namespace` that secret-steward evicted, according to the API
/// server's audit log.
fn list_evicted_pods(control_plane: &ControlPlane, namespace: &Namespace) -> Vec<String> {
    let is_eviction = |event: &&Value| {
        let object = &event["objectRef"];
        object["subresource"] == "eviction"
            && object["namespace"] == namespace.name
            && event["responseStatus"]["code"] == 201
    };
    control_plane
        .list_steward_requests()
        .iter()
        .filter(is_eviction)
        .map(|event| event["objectRef"]["name"].as_str().unwrap().into())
        .collect()
}

fn get_mounted_token(pod: &Value) -> &str {
    pod["spec"]["volumes"][0]["secret"]["secretName"].as_str().unwrap()
}

#[test]
fn reports_and_evicts_stale_pods_once_on_1_18() {
    let control_plane = Sandbox::oldest();
    let mut steward = install_and_start(&control_plane, &[], &[]);
    for scenario in ["account re-created", "token deleted", "account re-created during downtime"] {
        let (namespace, _kubelet) = create_repair_namespace(&control_plane);
        namespace.set_labels(json!({REPAIR: null})).assert_ok();
        let token = namespace.wait_for_token(POD_SERVICE_ACCOUNT);
        namespace.create_workload("deployments", "controller", json!({"replicas": 2}));
        namespace.create_workload("daemonsets", "node", json!({}));
        let old_pods = namespace.wait_for_ready_pods(3);

        match scenario {
            "token deleted" => drop(
                control_plane.api.delete(&namespace.path(&format!("secrets/{token}"))).assert_ok(),
            ),
            "account re-created" => drop(namespace.recreate_pod_service_account()),
            _ => {
                steward.process.kill();
                namespace.recreate_pod_service_account();
                wait_until("the old token to be deleted", || {
                    !namespace.list_tokens(POD_SERVICE_ACCOUNT).contains(&token)
                });
                steward = Steward::start(&control_plane, steward.port, &[]);
            }
        }
        for pod in &old_pods {
            namespace.wait_for_pod_event(
                pod,
                &format!("Warning StaleToken The pod mounts the token Secret {token:?}"),
            );
        }
        assert_eq!(
            collect_uids(&namespace.list_pods()),
            collect_uids(&old_pods),
            "{scenario}: no pod may be evicted without the repair label"
        );

        let enabled_at = Instant::now();
        namespace.set_labels(json!({REPAIR: "true"})).assert_ok();
        let new_pods = namespace.wait_for_replacement_pods(&old_pods);
        assert!(enabled_at.elapsed() < Duration::from_secs(30), "{scenario}");
        wait_until_eq(|| steward.get_metric("stale_pods"), 0.0);
        assert_eq!(list_evicted_pods(&control_plane, &namespace).len(), 3, "{scenario}");
        assert!(
            new_pods
                .iter()
                .all(|pod| namespace.list_tokens(POD_SERVICE_ACCOUNT) == [get_mounted_token(pod)]),
            "{scenario}"
        );
    }
}

#[test]
fn skips_eviction_if_account_is_missing_or_template_references_deleted_token() {
    let (namespace, _kubelet) = create_repair_namespace(&LEGACY_CLUSTER);
    let volumes = json!([{"name": "token", "secret": {"secretName": namespace.wait_for_token(POD_SERVICE_ACCOUNT)}}]);
    namespace.create_workload(
        "deployments",
        "pinned",
        json!({"template": {"spec": {"volumes": volumes}}}),
    );
    let pod = &namespace.wait_for_ready_pods(1)[0];
    LEGACY_CLUSTER.api.delete(&namespace.service_account_path(POD_SERVICE_ACCOUNT)).assert_ok();
    namespace.wait_for_pod_event(pod, "the pod's ServiceAccount does not exist");
    namespace.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    namespace.wait_for_pod_event(
        pod,
        "the owner's pod template names the same Secret, so a replacement would be stale too",
    );
    assert_eq!(list_evicted_pods(&LEGACY_CLUSTER, &namespace), [""; 0]);
}

#[test]
fn reports_and_evicts_pod_with_rejected_bound_token_on_1_34() {
    let (namespace, _kubelet) = create_repair_namespace(&CURRENT_CLUSTER);
    namespace.set_labels(json!({REPAIR: null})).assert_ok();
    let find_pod = |prefix: &str| {
        namespace.list_pods().into_iter().find(|pod| get_metadata(pod, "name").starts_with(prefix))
    };
    let create_pod_client = |pod: &Value| {
        let bound_object = json!({"apiVersion": "v1", "kind": "Pod", "name": get_metadata(pod, "name"), "uid": get_metadata(pod, "uid")});
        let token = namespace.create(
            "serviceaccounts/driver/token",
            &json!({"spec": {"boundObjectRef": bound_object}}),
        );
        ApiClient::new(
            CURRENT_CLUSTER.api.url.clone(),
            &CURRENT_CLUSTER.authority.to_pem().certificate,
            token["status"]["token"].as_str().unwrap(),
        )
    };
    namespace.create_workload("deployments", "app", json!({}));
    namespace.create_workload(
        "deployments",
        "tokenless",
        json!({"template": {"spec": {"automountServiceAccountToken": false}}}),
    );
    namespace.wait_for_ready_pods(2);
    let old_pod = find_pod("app").unwrap();
    let client = create_pod_client(&old_pod);
    assert_eq!(client.get_response("/api").code, 200);

    namespace.recreate_pod_service_account();
    namespace.create_workload("deployments", "later", json!({}));
    namespace.wait_for_pod_event(&old_pod, "was re-created after the pod started");
    wait_until_eq(|| client.get_response("/api").code, 401);
    namespace.set_labels(json!({REPAIR: "true"})).assert_ok();
    namespace.wait_for_pod_event(&old_pod, "Normal Repaired");
    wait_until("a replacement pod", || {
        find_pod("app")
            .is_some_and(|pod| get_metadata(&pod, "uid") != get_metadata(&old_pod, "uid"))
    });
    assert_eq!(create_pod_client(&find_pod("app").unwrap()).get_response("/api").code, 200);

    wait_until_eq(
        || list_evicted_pods(&CURRENT_CLUSTER, &namespace),
        [get_metadata(&old_pod, "name")],
    );
    assert!(
        namespace
            .wait_for_ready_pods(3)
            .iter()
            .all(|pod| namespace.list_pod_events(pod).is_empty())
    );
}

#[test]
fn evicts_pods_of_every_owner_kind() {
    let (namespace, _kubelet) = create_repair_namespace(&CURRENT_CLUSTER);
    for resource in ["replicasets", "replicationcontrollers", "statefulsets", "daemonsets"] {
        namespace.create_workload(resource, resource, json!({}));
    }
    // Scaling changes a standalone ReplicaSet's `generation`, but not its pod template.
    CURRENT_CLUSTER
        .api
        .merge_patch(
            &(namespace.workload_path("replicasets") + "/replicasets"),
            &json!({"spec": {"replicas": 2}}),
        )
        .assert_ok();
    let old_pods = namespace.wait_for_ready_pods(5);
    namespace.recreate_pod_service_account();
    namespace.wait_for_replacement_pods(&old_pods);
}

#[test]
fn reports_and_retries_eviction_blocked_by_pdb() {
    let (namespace, _kubelet) = create_repair_namespace(&CURRENT_CLUSTER);
    namespace.create_workload("deployments", "app", json!({}));
    let pdb_path = format!("/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets");
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "app"}}});
    CURRENT_CLUSTER
        .api
        .post(&pdb_path, &json!({"metadata": {"name": "app"}, "spec": spec}))
        .assert_ok();
    let old_pods = namespace.wait_for_ready_pods(1);
    namespace.recreate_pod_service_account();
    namespace.wait_for_pod_event(&old_pods[0], "a PodDisruptionBudget blocks the eviction");
    assert_eq!(collect_uids(&namespace.list_pods()), collect_uids(&old_pods));
    CURRENT_CLUSTER
        .api
        .merge_patch(&format!("{pdb_path}/app"), &json!({"spec": {"minAvailable": 0}}))
        .assert_ok();
    namespace.wait_for_replacement_pods(&old_pods);
}

#[test]
fn distinguishes_throttling_from_pdb_and_suggests_unhealthy_pod_policy() {
    let control_plane = Sandbox::current();
    let (_steward, network) = start_with_fault_proxy(&control_plane, &[]);
    let (namespace, kubelet) = create_repair_namespace(&control_plane);
    namespace.create_workload("deployments", "app", json!({}));
    let old_pods = namespace.wait_for_ready_pods(1);
    drop(kubelet);
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    control_plane
        .api
        .merge_patch(
            &namespace.path(&format!("pods/{}/status", get_metadata(&old_pods[0], "name"))),
            &unready,
        )
        .assert_ok();
    let pdb_path = format!("/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets");
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "app"}}});
    control_plane
        .api
        .post(&pdb_path, &json!({"metadata": {"name": "app"}, "spec": spec}))
        .assert_ok();
    network.set_rule(|request| request.contains("/eviction?").then_some(Fault::Reject(429)));
    namespace.recreate_pod_service_account();
    namespace.wait_for_pod_event(&old_pods[0], "refused by the test (HTTP 429)");
    assert!(!namespace.list_pod_events(&old_pods[0]).concat().contains("Budget"));

    network.set_rule(|_| None);
    namespace.wait_for_pod_event(&old_pods[0], "unhealthyPodEvictionPolicy: AlwaysAllow");
    control_plane
        .api
        .merge_patch(
            &format!("{pdb_path}/app"),
            &json!({"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}}),
        )
        .assert_ok();
    namespace.wait_for_pod_event(&old_pods[0], "Repaired");
}

#[test]
fn pdb_for_one_pod_does_not_block_other_evictions() {
    let (namespace, _kubelet) = create_repair_namespace(&CURRENT_CLUSTER);
    namespace.create_workload("statefulsets", "db", json!({"replicas": 2}));
    let primary = json!({"matchLabels": {"statefulset.kubernetes.io/pod-name": "db-0"}});
    let pdb =
        json!({"metadata": {"name": "primary"}, "spec": {"minAvailable": 1, "selector": primary}});
    CURRENT_CLUSTER
        .api
        .post(&format!("/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"), &pdb)
        .assert_ok();
    let old_pods = namespace.wait_for_ready_pods(2);
    namespace.recreate_pod_service_account();
    namespace.wait_for_pod_event(&old_pods[1], "Repaired");
    wait_until_eq(|| list_evicted_pods(&CURRENT_CLUSTER, &namespace), ["db-1"]);
}

#[test]
fn never_evicts_pod_without_identical_replacement() {
    let (namespace, _kubelet) = create_repair_namespace(&CURRENT_CLUSTER);
    namespace.create_pod(json!({"name": "bare"}), json!({}));
    let node = CURRENT_CLUSTER.api.post("/api/v1/nodes", &json!({"metadata": {"name": "node"}}));
    let node =
        if node.code == 409 { CURRENT_CLUSTER.api.get("/api/v1/nodes/node") } else { node.json() };
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "node", "uid": get_metadata(&node, "uid"), "controller": true});
    namespace.create_pod(json!({"name": "static", "ownerReferences": [owner]}), json!({}));
    namespace.create_workload("jobs", "job", json!({}));
    namespace.create_workload(
        "deployments",
        "ignored",
        json!({"template": {"metadata": {"annotations": {IGNORE: "true"}}}}),
    );
    let non_rolling_resources = ["statefulsets", "daemonsets", "replicasets"];
    for resource in non_rolling_resources {
        namespace.create_workload(
            resource,
            resource,
            json!({"updateStrategy": {"type": "OnDelete"}}),
        );
    }
    let old_pods = namespace.wait_for_ready_pods(7);
    for resource in non_rolling_resources {
        let image_patch = json!([{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "example.invalid/app:2"}]);
        CURRENT_CLUSTER
            .api
            .json_patch(&format!("{}/{resource}", namespace.workload_path(resource)), &image_patch)
            .assert_ok();
    }

    namespace.recreate_pod_service_account();
    for pod in &old_pods {
        let expected_reason = match get_metadata(pod, "name").split('-').next().unwrap() {
            "bare" | "static" | "job" => "would replace the pod",
            "ignored" => "has secret-steward.io/ignore",
            _ => "would have another revision",
        };
        namespace.wait_for_pod_event(pod, expected_reason);
    }
    assert_eq!(collect_uids(&namespace.list_pods()), collect_uids(&old_pods));
}

#[test]
fn never_evicts_in_observed_or_terminating_namespace() {
    let control_plane = Sandbox::current();
    let [
        (observed, _observed_kubelet),
        (terminating, _terminating_kubelet),
        (enforced, _enforced_kubelet),
    ] = [(); 3].map(|()| create_repair_namespace(&control_plane));
    observed.set_labels(json!({MODE: "observe"})).assert_ok();
    let old_pods = [&observed, &terminating, &enforced].map(|namespace| {
        namespace.create_workload("deployments", "app", json!({}));
        let pods = namespace.wait_for_ready_pods(1);
        namespace.recreate_pod_service_account();
        pods
    });
    // The namespace controller is stopped, because it would delete the pod before secret-steward
    // scans the namespace.
    control_plane.while_controllers_paused(|| {
        control_plane.api.delete(&format!("/api/v1/namespaces/{terminating}")).assert_ok();
        let _steward = install_and_start(&control_plane, &[], &[]);
        observed.wait_for_pod_event(&old_pods[0][0], "StaleToken");
        enforced.wait_for_pod_event(&old_pods[2][0], "Repaired");
        assert_eq!([&observed, &terminating].map(|namespace| namespace.list_pods().len()), [1, 1]);
    });
}

#[test]
fn two_replicas_evict_one_ready_pod_per_owner_at_a_time() {
    let control_plane = Sandbox::legacy();
    let replicas = [
        install_and_start(&control_plane, &[], &[]),
        Steward::start(&control_plane, find_free_port(), &[]),
    ];
    let (namespace, instant_kubelet) = create_repair_namespace(&control_plane);
    namespace.create_workload("deployments", "app", json!({"replicas": 4}));
    let old_pods = namespace.wait_for_ready_pods(4);
    drop(instant_kubelet);
    let _slow_kubelet = start_fake_kubelet(&namespace, Duration::from_millis(2500));

    let ready_counts = Arc::new(Mutex::new(Vec::new()));
    let recorded_counts = ready_counts.clone();
    let mut ready_uids = BTreeSet::new();
    let _watch = control_plane.api.watch(&namespace.path("pods"), move |event_type, pod| {
        let uid = get_metadata(&pod, "uid").to_string();
        if event_type != "DELETED" && is_ready(&pod) {
            ready_uids.insert(uid)
        } else {
            ready_uids.remove(&uid)
        };
        recorded_counts.lock().unwrap().push(ready_uids.len());
    });
    wait_until_eq(|| ready_counts.lock().unwrap().len(), 4);
    namespace.recreate_pod_service_account();
    namespace.wait_for_replacement_pods(&old_pods);
    assert_eq!(ready_counts.lock().unwrap()[4..].iter().min(), Some(&3));
    assert_eq!(
        replicas
            .iter()
            .filter_map(|replica| replica.find_metric(r#"evictions_total{result="evicted"}"#))
            .sum::<f64>(),
        4.0
    );
}

#[test]
fn each_stable_account_recreation_causes_one_eviction() {
    let (namespace, _kubelet) = create_repair_namespace(&CURRENT_CLUSTER);
    namespace.create_workload("deployments", "app", json!({}));
    let old_pods = namespace.wait_for_ready_pods(1);
    (0..6).for_each(|_| drop(namespace.recreate_pod_service_account()));
    let new_pods = namespace.wait_for_replacement_pods(&old_pods);
    wait_until_eq(|| list_evicted_pods(&CURRENT_CLUSTER, &namespace).len(), 1);
    namespace.recreate_pod_service_account();
    namespace.wait_for_replacement_pods(&new_pods);
    wait_until_eq(|| list_evicted_pods(&CURRENT_CLUSTER, &namespace).len(), 2);
    assert!(!namespace.list_pod_events(&new_pods[0]).concat().contains("eviction has no effect"));
}

#[test]
fn reports_token_with_audience_without_eviction() {
    let (namespace, _kubelet) = create_repair_namespace(&CURRENT_CLUSTER);
    let token = json!({"path": "token", "audience": "mesh-ca", "expirationSeconds": 43200});
    let volumes =
        json!([{"name": "v", "projected": {"sources": [{"serviceAccountToken": token}]}}]);
    let spec = json!({"automountServiceAccountToken": false, "volumes": volumes});
    namespace.create_workload("deployments", "app", json!({"template": {"spec": spec}}));
    let pods = namespace.wait_for_ready_pods(1);
    let request = json!({"spec": {"audiences": ["mesh-ca"]}});
    let token =
        namespace.create("serviceaccounts/driver/token", &request)["status"]["token"].clone();
    let review_token = || {
        let review = json!({"spec": {"token": token, "audiences": ["mesh-ca"]}});
        let response = namespace.api.post("/apis/authentication.k8s.io/v1/tokenreviews", &review);
        response.json()["status"]["authenticated"] == true
    };

    namespace.recreate_pod_service_account();
    assert!(!review_token());
    // The kubelet renews the token after 80% of its lifetime, at a sync up to 90 seconds later.
    let created_at: jiff::Timestamp = get_metadata(&pods[0], "creationTimestamp").parse().unwrap();
    let renewed_by = created_at + Duration::from_secs(43200 / 5 * 4 + 90);
    namespace.wait_for_pod_event(&pods[0], &format!("renews it, by about {renewed_by}"));
    namespace.wait_for_pod_event(&pods[0], "only a token with an audience is stale");
    assert_eq!(list_evicted_pods(&CURRENT_CLUSTER, &namespace), [""; 0]);
}
