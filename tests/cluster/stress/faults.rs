//! Tests against an API server that throttles, fails, stops responding, is restored from a backup
//! or rejects secret-steward's token.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::api::extract_names;
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::fault_proxy::{Fault, FaultProxy};
use crate::support::fixtures::start_with_fault_proxy;
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret, build_named_secret};
use crate::support::parallel::{run_in_parallel, run_on_threads};
use crate::support::process::capture_output;
use crate::support::programs::cli::{assert_contains_in_order, build_steward_command};
use crate::support::programs::tools::get_current_version;
use crate::support::wait::{wait_until, wait_until_eq, wait_until_some};
use crate::support::{PROTECT, REPLICATE_FROM, REPLICATE_TO};

#[test]
fn paginated_list_retries_page_and_restarts_only_on_410() {
    const SECRETS: usize = 510;
    let namespace = Namespace::new(&CURRENT_CLUSTER, "paged");
    let network = FaultProxy::start(&CURRENT_CLUSTER);
    // Each Secret produces a finding, so a duplicated or skipped Secret changes the count.
    run_in_parallel(SECRETS, |index| {
        drop(namespace.create(
            "secrets",
            &build_named_secret(&format!("s{index}"), json!({REPLICATE_FROM: "nowhere"})),
        ))
    });
    let is_page = |request: &str| {
        request.starts_with("GET /api/v1/secrets?") && !request.contains("fieldSelector")
    };
    // With this many pull targets, `audit` lists twice: metadata first, and then full objects.
    for (code, expected_first_pages) in [(429, 2), (503, 2), (410, 3)] {
        let mut is_fault_pending = true;
        network.set_rule(move |request| {
            (is_page(request)
                && request.contains("continue=")
                && std::mem::take(&mut is_fault_pending))
            .then_some(Fault::Reject(code))
        });
        let flags = [
            "audit",
            "-ojson",
            "-n",
            &namespace.name,
            &network.kubeconfig_flag(&CURRENT_CLUSTER, &CURRENT_CLUSTER.api.token),
        ];
        let result = capture_output(build_steward_command(&CURRENT_CLUSTER).args(flags), "");
        let report: Value = serde_json::from_str(&result.stdout).expect(&result.stderr);
        assert_eq!(extract_names(&report["findings"]).len(), SECRETS, "{code}");
        let requests = network.take_requests();
        assert_eq!(
            requests
                .iter()
                .filter(|request| is_page(request) && !request.contains("continue="))
                .count(),
            expected_first_pages,
            "{code}"
        );
    }
    CURRENT_CLUSTER.api.delete(&namespace.path("secrets")).assert_ok();
}

#[test]
fn prune_retries_after_throttling_and_rechecks_consumers() {
    let [platform, unused, used] =
        ["platform", "idle", "required"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let network = FaultProxy::start(&CURRENT_CLUSTER);
    let source = platform.create("secrets", &build_named_secret(&platform.name, json!({})));
    [&unused, &used].iter().for_each(|namespace| namespace.create_copy(&source));
    let mut seen_requests = BTreeSet::new();
    let api = CURRENT_CLUSTER.api.clone();
    let accounts_path = used.path("serviceaccounts");
    let consumer = json!({"metadata": {"name": "app"}, "secrets": [{"name": platform.name}]});
    let used_namespace = used.name.clone();
    network.set_rule(move |request| {
        if request.starts_with("DELETE") && request.contains(&used_namespace) {
            api.post(&accounts_path, &consumer);
        }
        // Throttles the first attempt of each delete and of each list of Secrets.
        let is_throttled = request.starts_with("DELETE") || request.contains("/secrets?");
        (is_throttled && seen_requests.insert(request.to_string())).then_some(Fault::Reject(429))
    });
    let flags = [
        "prune",
        "-A",
        &platform.name,
        "--yes",
        "--no-backup",
        &network.kubeconfig_flag(&CURRENT_CLUSTER, &CURRENT_CLUSTER.api.token),
    ];
    assert_contains_in_order(
        &capture_output(build_steward_command(&CURRENT_CLUSTER).args(flags), "").stdout,
        &["2 prunable", "Deleted 1 object", "Skipped 1"],
    );
    let exists = |namespace: &Namespace| {
        CURRENT_CLUSTER.api.find(&namespace.path(&format!("secrets/{platform}"))).is_some()
    };
    assert_eq!([&unused, &used].map(exists), [false, true]);
}

#[test]
fn protect_survives_failed_reads_and_allows_namespace_deletion() {
    let control_plane = Sandbox::oldest();
    let (_steward, network) = start_with_fault_proxy(&control_plane, &[]);
    let namespace = Namespace::new_enforced(&control_plane, "guarded");
    namespace.create("secrets", &build_login_secret(json!({PROTECT: "true"})));
    wait_until_eq(
        || control_plane.api.delete(&format!("{}?dryRun=All", namespace.secret_path())).code,
        403,
    );
    let faults: [fn() -> Fault; 3] = [|| Fault::Hang, || Fault::Reject(403), || Fault::Reject(429)];
    for fault in faults {
        network.set_rule(move |_| Some(fault()));
        assert_eq!(control_plane.api.delete(&namespace.secret_path()).code, 403);
    }
    control_plane.api.delete(&format!("/api/v1/namespaces/{namespace}")).assert_ok();
    wait_until("the namespace to be deleted", || {
        control_plane.api.find(&format!("/api/v1/namespaces/{namespace}")).is_none()
    });
}

#[test]
fn lookups_recover_after_all_pooled_connections_hang() {
    let control_plane = Sandbox::legacy();
    let (_steward, network) = start_with_fault_proxy(&control_plane, &[]);
    let namespace = Namespace::new_enforced(&control_plane, "silent");
    let token = namespace.create_service_account("app");
    // An explicit update keeps the token only if secret-steward's lookup of the Secret succeeds.
    let keeps_token = || {
        let unlisted = control_plane.api.merge_patch(
            &format!("{}?dryRun=All", namespace.service_account_path("app")),
            &json!({"secrets": null}),
        );
        extract_names(&unlisted.json()["secrets"]) == [token.as_str()]
    };
    const CONCURRENCY: usize = 16;
    run_on_threads(CONCURRENCY, 32, |_| wait_until("the connection pool to fill", keeps_token));
    network.blackhole_connections();
    // An unresponsive connection consumes one attempt and is then closed. Each review makes two
    // attempts.
    let failure_count =
        [(); 2 * CONCURRENCY].map(|()| keeps_token()).iter().filter(|kept| !**kept).count();
    assert!(failure_count <= CONCURRENCY, "{failure_count}");
    assert_eq!([(); 12].map(|()| keeps_token()), [true; 12]);
}

#[test]
fn cleanup_recovers_after_etcd_restore() {
    let control_plane = ControlPlane::start(get_current_version());
    let steward = install_and_start(&control_plane, &[], &[]);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let team = Namespace::new(&control_plane, "team");
    team.create_copy(
        &platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: team.name}))),
    );
    control_plane.restore_etcd_after(|| {
        let other = platform
            .create("secrets", &build_named_secret("other", json!({REPLICATE_TO: team.name})));
        team.create_copy(&other);
        run_in_parallel(500, |index| {
            drop(platform.create("configmaps", &json!({"metadata": {"name": format!("c{index}")}})))
        });
        control_plane
            .api
            .merge_patch(
                &platform.path("secrets/other"),
                &json!({"metadata": {"annotations": {REPLICATE_TO: null}}}),
            )
            .assert_ok();
        wait_until_eq(|| steward.get_metric("copies_deleted_total"), 1.0);
    });
    assert!(control_plane.api.find(&platform.path("secrets/other")).is_none());
    wait_until("the webhook to be called", || {
        !control_plane
            .api
            .merge_patch(
                &format!("{}?dryRun=All", platform.secret_path()),
                &json!({"metadata": {"annotations": {REPLICATE_TO: ""}}}),
            )
            .warnings
            .is_empty()
    });
    platform.set_targets(&[]);
    team.wait_until_copy_deleted();
}

#[test]
fn rejected_own_token_is_reported_with_remediation() {
    const SERVICE_ACCOUNTS_PATH: &str = "/api/v1/namespaces/secret-steward/serviceaccounts";
    let control_plane = Sandbox::current();
    let steward = install_and_start(&control_plane, &[], &[]);
    let namespace = Namespace::new_enforced(&control_plane, "team");
    namespace.create("secrets", &build_login_secret(json!({})));
    let service_account = control_plane.api.get(&format!("{SERVICE_ACCOUNTS_PATH}/secret-steward"));
    control_plane.api.delete(&format!("{SERVICE_ACCOUNTS_PATH}/secret-steward")).assert_ok();
    let [labels, annotations] =
        ["labels", "annotations"].map(|field| &service_account["metadata"][field]);
    control_plane.api.post(SERVICE_ACCOUNTS_PATH, &json!({"metadata": {"name": "secret-steward", "labels": labels, "annotations": annotations}})).assert_ok();

    let remediation = "kubectl -n secret-steward rollout restart deployment/secret-steward";
    let delete_path = namespace.path(&format!("secrets/{LOGIN_SECRET}?dryRun=All"));
    let warning = wait_until_some("the token to be rejected", || {
        control_plane
            .api
            .delete(&delete_path)
            .assert_ok()
            .warnings
            .into_iter()
            .find(|warning| warning.contains(remediation))
    });
    assert_contains_in_order(&warning, &["was not checked", "rejects secret-steward's own token"]);
    steward.wait_for_log(remediation);
    assert_eq!(steward.get_metric("token_rejected"), 1.0);
}
