//! Runs the published image and chart on a real node, under the `restricted` Pod Security profile.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::api::{ApiClient, extract_names, get_metadata, merge_json};
use crate::support::doubles::replicator::Replicator;
use crate::support::doubles::workloads::{POD_SERVICE_ACCOUNT, is_ready};
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_service_account,
};
use crate::support::node::{NODE, TOOLBOX_IMAGE};
use crate::support::parallel::run_on_threads;
use crate::support::process::{TempDir, run_command};
use crate::support::scenarios::assert_main_features_work;
use crate::support::steward::{build_admission_review, wait_until_webhooks_active};
use crate::support::wait::{wait_until, wait_until_eq, wait_until_some};
use crate::support::{REPAIR, REPLICATE_TO, get_repo_path};

const SHORT_DELAY_FLAG: &str = "--set=replication.cleanupDelay=1s";

fn install_chart(flags: &[&str]) {
    NODE.install(flags);
    wait_until_webhooks_active(&NODE);
}

/// Creates a Deployment of one pod that only sleeps, with `mounted_secret` at `/login`.
fn create_deployment(namespace: &Namespace, name: &str, mounted_secret: Option<&str>) {
    let volume_mounts = mounted_secret.map(|_| json!([{"name": "v", "mountPath": "/login"}]));
    let volumes =
        mounted_secret.map(|secret| json!([{"name": "v", "secret": {"secretName": secret}}]));
    let containers =
        json!([{"name": "main", "image": TOOLBOX_IMAGE, "volumeMounts": volume_mounts}]);
    let spec =
        json!({"containers": containers, "volumes": volumes, "terminationGracePeriodSeconds": 0});
    namespace.create_workload("deployments", name, json!({"template": {"spec": spec}}));
}

fn scrape_metrics(pod: &Value) -> String {
    ApiClient::new(format!("http://{}:8081", pod["status"]["podIP"].as_str().unwrap()), "", "")
        .get_response("/metrics")
        .text
}

#[test]
#[ignore = "needs root and a container runtime: make test-node"]
fn probes_canary_carry_over_and_cleanup_work_through_service() {
    install_chart(&[SHORT_DELAY_FLAG]);
    let _replicator = Replicator::start(&NODE);
    assert_main_features_work(&NODE, false);
    let pods = NODE.list_steward_pods();
    assert_eq!(pods.len(), 2);
    for pod in &pods {
        wait_until("a successful canary check", || {
            scrape_metrics(pod).contains(r#"canary_checks_total{result="ok"}"#)
        });
    }
    assert!(
        NODE.list_steward_pods()
            .iter()
            .all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0)
    );
}

#[test]
#[ignore = "needs root and a container runtime: make test-node"]
fn fail_closed_writes_succeed_across_upgrade_restart_and_renewal() {
    let dir = TempDir::new();
    let renew_certificate = || {
        run_command(Command::new(get_repo_path("certs/generate.sh")).arg(dir.path("tls")));
        let [certificate, key] = ["tls/tls.crt", "tls/tls.key"]
            .map(|file| std::fs::read_to_string(dir.path(file)).unwrap());
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "own"}, "stringData": {"tls.crt": certificate, "tls.key": key}});
        NODE.api.apply("/api/v1/namespaces/secret-steward/secrets/own", &secret).assert_ok();
    };
    renew_certificate();
    let ca_bundle_flag = format!("--set-file=tls.caBundle={}", dir.path("tls/ca.crt"));
    let values =
        ["--set=webhook.failurePolicy=Fail,tls.mode=secret,tls.secretName=own", &ca_bundle_flag];
    install_chart(&values);
    let namespace = Namespace::new_enforced(&NODE, "writer");
    namespace.create(
        "serviceaccounts",
        &merge_json(
            &build_service_account("app"),
            &json!({"imagePullSecrets": [{"name": "registry"}]}),
        ),
    );

    let is_finished = AtomicBool::new(false);
    let (write_count, failures) = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut write_count = 0;
            let mut failures = Vec::new();
            while !is_finished.load(SeqCst) && write_count < 20_000 {
                let reply = NODE
                    .api
                    .put(&namespace.service_account_path("app"), &build_service_account("app"));
                write_count += 1;
                failures.extend(
                    (!reply.text.contains("registry") || reply.code != 200).then_some(reply.text),
                );
                std::thread::sleep(Duration::from_millis(20));
            }
            (write_count, failures)
        });
        NODE.install(&[values[0], values[1], "--set=log.format=json"]);
        run_command(NODE.kubectl().args([
            "-nsecret-steward",
            "rollout",
            "restart",
            "deployment/secret-steward",
        ]));
        NODE.wait_for_rollout();
        let get_expiry_metric = |pod: &Value| {
            scrape_metrics(pod)
                .lines()
                .find(|line| line.starts_with("secret_steward_certificate_expiry"))
                .map(String::from)
        };
        let before: Vec<_> = NODE
            .list_steward_pods()
            .into_iter()
            .map(|pod| (get_expiry_metric(&pod), pod))
            .collect();
        renew_certificate();
        wait_until("both pods to serve the new certificate", || {
            before.iter().all(|(old_expiry, pod)| get_expiry_metric(pod) != *old_expiry)
        });
        is_finished.store(true, SeqCst);
        writer.join().unwrap()
    });
    eprintln!("{write_count} writes");
    assert!(write_count > 100 && failures.is_empty(), "{failures:?}");
    assert_eq!(
        extract_names(&namespace.get_service_account("app")["imagePullSecrets"]),
        ["registry"]
    );
}

#[test]
#[ignore = "needs root and a container runtime: make test-node"]
fn evicts_pod_with_rejected_token_and_keeps_healthy_pod() {
    install_chart(&[SHORT_DELAY_FLAG]);
    let namespace = Namespace::new_enforced(&NODE, "storage");
    namespace.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    run_command(NODE.kubectl().args([
        "-n",
        &namespace.name,
        "create",
        "rolebinding",
        "reader",
        "--clusterrole=view",
        &format!("--serviceaccount={namespace}:{POD_SERVICE_ACCOUNT}"),
    ]));
    let get_api_status =
        |pod: &Value| match NODE.exec(pod, &["/secret-steward", "explain", "sa/driver"]) {
            result if result.code == Some(0) => "200".into(),
            result if result.stderr.contains("HTTP 401") => "401".into(),
            result => result.stderr,
        };
    create_deployment(&namespace, "app", None);
    let old_pod = namespace.wait_for_ready_pods(1).remove(0);
    wait_until_eq(|| get_api_status(&old_pod), "200");

    namespace.recreate_pod_service_account();
    create_deployment(&namespace, "later", None);
    let healthy_pod = namespace.wait_for_ready_pods(2).remove(1);
    namespace.wait_for_pod_event(&old_pod, "gets 401");
    wait_until_eq(|| get_api_status(&old_pod), "401");
    namespace.set_labels(json!({REPAIR: "true"})).assert_ok();
    let pods = wait_until_some("a replacement pod", || {
        Some(namespace.wait_for_ready_pods(2))
            .filter(|pods| get_metadata(&pods[0], "uid") != get_metadata(&old_pod, "uid"))
    });
    assert_eq!([get_api_status(&pods[0]), get_api_status(&pods[1])], ["200", "200"]);
    assert_eq!(
        (get_metadata(&pods[1], "uid"), namespace.list_pod_events(&healthy_pod)),
        (get_metadata(&healthy_pod, "uid"), vec![])
    );
}

#[test]
#[ignore = "needs root and a container runtime: make test-node"]
fn pod_restarts_with_copy_held_after_mistyped_target() {
    install_chart(&[SHORT_DELAY_FLAG]);
    let _replicator = Replicator::start(&NODE);
    let platform = Namespace::new_enforced(&NODE, "platform");
    let [used, unused] = ["used", "unused"].map(|prefix| Namespace::new(&NODE, prefix));
    platform.replicate_to(&[&used, &unused]);
    used.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    create_deployment(&used, "app", Some(LOGIN_SECRET));
    let old_pods = used.wait_for_ready_pods(1);

    platform.annotate_secret(json!({REPLICATE_TO: "usde-.*"}));
    platform.wait_for_event_with_reason("CopiesHeld", "usde");
    assert!(unused.find_secret().is_some());
    NODE.api.delete(&used.path("pods")).assert_ok();
    let new_pods = used.wait_for_replacement_pods(&old_pods);
    assert_eq!(
        NODE.exec(&new_pods[0], &["/busybox", "cat", "/login/password"]).stdout,
        "fake-password"
    );
}

#[test]
#[ignore = "needs root and a container runtime: make test-node"]
fn maximum_size_reviews_stay_within_container_memory_limit() {
    const CLIENT_COUNT: usize = 24;
    install_chart(&[SHORT_DELAY_FLAG]);
    let pod = NODE.list_steward_pods().remove(0);
    let build_source = |targets| {
        merge_json(
            &build_login_secret(json!({REPLICATE_TO: targets})),
            &json!({"data": {"big": "A".repeat(9 << 20)}}),
        )
    };
    let body =
        build_admission_review("secrets", &build_source("b,c"), &build_source("c")).to_string();
    let client = ApiClient::new_insecure(format!(
        "https://{}:10250",
        pod["status"]["podIP"].as_str().unwrap()
    ));
    run_on_threads(CLIENT_COUNT, 2 * CLIENT_COUNT, |_| {
        // A request that is queued for 10 s is rejected, so each client retries.
        wait_until("a response with a patch", || {
            client
                .send("POST", "/mutate/enforce", "application/json", &body)
                .text
                .contains("JSONPatch")
        });
    });

    let container_id = pod["status"]["containerStatuses"][0]["containerID"]
        .as_str()
        .unwrap()
        .trim_start_matches("containerd://");
    let read_cgroup_mib = |[v1_file, v2_file]: [&str; 2]| {
        let find_arguments = [
            "-path",
            &format!("*/{container_id}/*"),
            "(",
            "-name",
            v1_file,
            "-o",
            "-name",
            v2_file,
            ")",
            "-exec",
            "cat",
            "{}",
            ";",
        ];
        run_command(Command::new("find").arg("/sys/fs/cgroup").args(find_arguments))
            .stdout
            .trim()
            .parse::<u64>()
            .unwrap()
            >> 20
    };
    let limit = read_cgroup_mib(["memory.limit_in_bytes", "memory.max"]);
    let peak = read_cgroup_mib(["memory.max_usage_in_bytes", "memory.peak"]);
    eprintln!("the container's memory peaked at {peak} of {limit} MiB");
    assert!(limit == 192 && (18..limit).contains(&peak));
    assert_eq!(NODE.list_steward_pods()[0]["status"]["containerStatuses"][0]["restartCount"], 0);
}

#[test]
#[ignore = "needs root and a container runtime: make test-node"]
fn host_network_upgrade_completes_on_single_node() {
    let set_pod_security = |level: &str| {
        let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
        NODE.api.merge_patch("/api/v1/namespaces/secret-steward", &labels).assert_ok()
    };
    set_pod_security("privileged");
    let values = "--set=hostNetwork=true,webhook.port=10260,replicaCount=1";
    let list_json_log_settings = || {
        let pods = NODE.list_steward_pods().into_iter().filter(is_ready);
        Vec::from_iter(pods.map(|pod| {
            pod["spec"]["containers"][0]["args"].to_string().contains("--log-format=json")
        }))
    };
    install_chart(&[values]);
    NODE.upgrade(&[values, "--set=log.format=json", "--wait"]);
    assert_eq!(
        list_json_log_settings(),
        [true],
        "helm must not report success before the new pod is ready"
    );
    // The second replica is unschedulable, because the only node's host port is in use.
    for (format, is_json) in [("text", false), ("json", true)] {
        NODE.upgrade(&[values, &format!("--set=replicaCount=2,log.format={format}")]);
        wait_until_eq(list_json_log_settings, [is_json]);
    }
    set_pod_security("restricted");
}
