//! `audit` findings in namespaces that are not enrolled.

use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::REPLICATE_TO;
use crate::support::api::{get_metadata, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER};
use crate::support::doubles::openshift::{self, Release};
use crate::support::doubles::workloads::{POD_SERVICE_ACCOUNT, start_fake_kubelet};
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_service_account, join_names};
use crate::support::process::{TempDir, capture_output, find_free_port, run_command};
use crate::support::programs::cli::{
    assert_contains_in_order, build_steward_command, collapse_spaces, create_orphan,
    create_tenant_kubeconfig, list_audit_findings, read_backup_names,
};
use crate::support::steward::get_binary_path;
use crate::support::wait::wait_until;

#[test]
fn table_groups_tokens_by_service_account_and_suggests_prune() {
    let namespace = Namespace::new(&LEGACY_CLUSTER, "leaky");
    namespace.create_service_account("app");
    namespace.replace_service_account("app", 20);
    let result = capture_output(
        build_steward_command(&LEGACY_CLUSTER).args([
            "audit",
            "-n",
            &namespace.name,
            "--older-than",
            "0s",
        ]),
        "",
    );
    let rows: Vec<_> =
        result.stdout.lines().filter(|line| line.starts_with("leaked-token")).collect();
    assert!(
        matches!(rows[..], [find_row] if find_row.contains("20 Secrets of app") && find_row.contains(" no ")),
        "{}",
        result.stdout
    );
    assert!(result.stdout.contains("does not record whether an external client uses the token"));
    assert!(
        result.stdout.contains(&format!(
            "secret-steward prune -n {namespace} --older-than 0s --assume-unused"
        ))
    );
    assert_eq!(
        (result.code, result.stdout.contains('\x1b'), result.stderr.as_str()),
        (Some(1), false, "")
    );

    let mut child = build_steward_command(&LEGACY_CLUSTER)
        .args(["audit", "-A"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    let result = child.wait_with_output().unwrap();
    assert_eq!((result.status.code(), result.stderr), (Some(1), vec![]));
}

#[test]
fn reports_and_filters_dangling_references_and_stale_pods() {
    let namespace = Namespace::new(&CURRENT_CLUSTER, "team");
    let _kubelet = start_fake_kubelet(&namespace, Duration::ZERO);
    namespace.create(
        "serviceaccounts",
        &merge_json(
            &build_service_account("app"),
            &json!({"imagePullSecrets": [{"name": "absent"}]}),
        ),
    );
    namespace.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    namespace.create_pod(json!({"name": "old"}), json!({}));
    namespace.wait_for_ready_pods(1);
    namespace.recreate_pod_service_account();
    let list_findings = |flags: &[&str]| {
        let format_finding = |finding: &Value| {
            format!(
                "{} {} {} {}",
                finding["type"], finding["kind"], finding["name"], finding["prunable"]
            )
            .replace('"', "")
        };
        list_audit_findings(&CURRENT_CLUSTER, &[&["-n", &namespace.name], flags].concat())
            .iter()
            .map(format_finding)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        list_findings(&[]),
        ["dangling-reference ServiceAccount app false", "stale-pod Pod old false"]
    );
    assert_eq!(list_findings(&["--type", "stale-pod,leaked-token"]), ["stale-pod Pod old false"]);
}

#[test]
fn cross_namespace_ingress_counts_as_consumer() {
    let (source_namespace, target_namespace) = create_orphan(&CURRENT_CLUSTER);
    let metadata = json!({"name": "web", "annotations": {"nginx.ingress.kubernetes.io/auth-secret": format!("{target_namespace}/{LOGIN_SECRET}")}});
    let spec = json!({"defaultBackend": {"service": {"name": "s", "port": {"number": 80}}}});
    CURRENT_CLUSTER
        .api
        .post(
            &format!("/apis/networking.k8s.io/v1/namespaces/{source_namespace}/ingresses"),
            &json!({"metadata": metadata, "spec": spec}),
        )
        .assert_ok();
    assert_eq!(
        list_audit_findings(&CURRENT_CLUSTER, &["-n", &target_namespace.name])[0]["prunable"],
        false
    );
}

#[test]
fn backing_token_of_listed_pull_secret_is_not_leaked() {
    let namespace = Namespace::new(&LEGACY_CLUSTER, "openshift");
    namespace.create_service_account("app");
    let _controller = openshift::start_controller(&namespace, "app", Release::V4_15);
    let wait_until_listed = || {
        wait_until("the ServiceAccount to list both Secrets", || {
            namespace.get_service_account("app")["secrets"]
                .as_array()
                .is_some_and(|secrets| secrets.len() == 2)
        })
    };
    let flags = ["-n", &namespace.name, "--older-than=0s", "--assume-unused"];
    wait_until_listed();
    assert_eq!(list_audit_findings(&LEGACY_CLUSTER, &flags), [Value::Null; 0]);

    LEGACY_CLUSTER
        .api
        .put(&namespace.service_account_path("app"), &build_service_account("app"))
        .assert_ok();
    wait_until_listed();
    let reported = list_audit_findings(&LEGACY_CLUSTER, &flags);
    let kept: Vec<_> = reported
        .iter()
        .filter(|finding| finding["prunable"] == false)
        .map(|finding| finding["reason"].as_str().unwrap())
        .collect();
    let expected_reason = r#"the ServiceAccount no longer lists this Secret, but the object is in use by Secret "app-dockercfg-"#;
    assert!(
        reported.len() == 3 && matches!(kept[..], [reason] if reason.starts_with(expected_reason)),
        "{reported:?}"
    );

    // OpenShift deletes the backing token with its pull secret, so the backup has all three
    // Secrets.
    let backup = LEGACY_CLUSTER.dir.path(&namespace.name);
    run_command(
        build_steward_command(&LEGACY_CLUSTER)
            .args(["prune", "--yes", "--backup", &backup])
            .args(flags),
    );
    assert_eq!(read_backup_names(&backup).len(), 3);
}

#[test]
fn namespace_scoped_user_gets_incomplete_result_error() {
    let (_source_namespace, target_namespace) = create_orphan(&CURRENT_CLUSTER);
    let audit_as_tenant = |config: &str, scope: &str| {
        capture_output(
            build_steward_command(&CURRENT_CLUSTER).args(["audit", scope, "--kubeconfig", config]),
            "",
        )
    };
    let other = Namespace::new(&CURRENT_CLUSTER, "other");
    audit_as_tenant(
        &create_tenant_kubeconfig(&CURRENT_CLUSTER, &other, &["secrets"]),
        &format!("-n{other}"),
    )
    .assert_error("cannot list serviceaccounts");

    let config = create_tenant_kubeconfig(&CURRENT_CLUSTER, &target_namespace, &["*"]);
    let partial = audit_as_tenant(&config, &format!("-n{target_namespace}"));
    partial.assert_error(
        "no findings, but the result is incomplete: you are not allowed to list cronjobs",
    );
    let list_all_rules =
        json!({"rules": [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["list"]}]});
    CURRENT_CLUSTER
        .api
        .merge_patch(&target_namespace.path("roles/reader"), &list_all_rules)
        .assert_ok();
    wait_until("the extended Role to take effect", || {
        !audit_as_tenant(&config, &format!("-n{target_namespace}")).stderr.contains("incomplete")
    });
    audit_as_tenant(&config, &format!("-n{target_namespace}"))
        .assert_error("cannot determine whether replication works for 1 object in this scope");
    assert_eq!(audit_as_tenant(&config, "-A").code, Some(2));
}

#[test]
fn wide_table_shows_source_and_consumers() {
    let [source_namespace, used, unused, kept] = ["platform", "used", "unused", "kept"]
        .map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    // Use a unique name, so that no other test's source can be the probable source.
    let name = source_namespace.name.as_str();
    source_namespace.create("secrets", &json!({"metadata": {"name": name, "annotations": {REPLICATE_TO: join_names(&[&used, &unused, &kept])}}, "data": {"k": "dg=="}}));
    let path = format!("secrets/{name}");
    wait_until("both copies to exist", || {
        [&used, &unused]
            .iter()
            .all(|namespace| CURRENT_CLUSTER.api.find(&namespace.path(&path)).is_some())
    });
    used.create_workload(
        "deployments",
        "web",
        json!({"template": {"spec": {"imagePullSecrets": [{"name": name}]}}}),
    );
    CURRENT_CLUSTER
        .api
        .merge_patch(
            &source_namespace.path(&path),
            &json!({"metadata": {"annotations": {REPLICATE_TO: kept.name}}}),
        )
        .assert_ok();
    let table = collapse_spaces(
        &capture_output(
            build_steward_command(&CURRENT_CLUSTER).args(["audit", "-A", "-owide", name]),
            "",
        )
        .stdout,
    );
    let find_row = |namespace: &Namespace| {
        table
            .lines()
            .find(|line| line.starts_with(&format!("orphaned-copy {namespace} ")))
            .expect(&table)
    };
    assert_contains_in_order(&table, &["TYPE NAMESPACE OBJECT AGE PRUNABLE SOURCE USERS REASON"]);
    assert_contains_in_order(
        find_row(&used),
        &[&format!(r#" no {source_namespace}/{name} Deployment "web""#), "the object is in use"],
    );
    assert_contains_in_order(
        find_row(&unused),
        &[
            &format!("Secret {name}"),
            &format!(" yes {source_namespace}/{name} - no source targets this namespace"),
        ],
    );
}

#[test]
fn superseded_controller_tokens_are_leaked_but_not_prunable() {
    let namespace = Namespace::new(&CURRENT_CLUSTER, "rancher");
    let owner = namespace.create("serviceaccounts", &build_service_account("agent"));
    let token = json!({"type": "kubernetes.io/service-account-token", "metadata": {
        "generateName": "agent-token-",
        "annotations": {"kubernetes.io/service-account.name": "agent"},
        "ownerReferences": [{"apiVersion": "v1", "kind": "ServiceAccount", "name": "agent", "uid": get_metadata(&owner, "uid")}],
    }});
    let create_token = || {
        get_metadata(
            &CURRENT_CLUSTER
                .api
                .with_field_manager("rancher")
                .post(&namespace.path("secrets"), &token)
                .json(),
            "name",
        )
        .to_string()
    };
    let mut token_names = [(); 4].map(|()| create_token());
    CURRENT_CLUSTER
        .api
        .merge_patch(
            &namespace.service_account_path("agent"),
            &json!({"secrets": [{"name": token_names[3]}]}),
        )
        .assert_ok();

    let reported = list_audit_findings(
        &CURRENT_CLUSTER,
        &["-n", &namespace.name, "--older-than=0s", "--assume-unused"],
    );
    token_names[..3].sort();
    assert_eq!(
        Vec::from_iter(reported.iter().map(|finding| finding["name"].as_str().unwrap())),
        token_names[..3]
    );
    assert!(reported.iter().all(|finding| finding["type"] == "leaked-token"
        && finding["prunable"] == false
        && finding["serviceAccount"] == "agent"));
}

#[test]
fn supports_kubeconfig_merging_exec_credentials_and_plugin_mode() {
    let temp_dir = TempDir::new();
    let namespace = Namespace::new(&CURRENT_CLUSTER, "team");
    let admin: Value =
        serde_json::from_slice(&std::fs::read(&CURRENT_CLUSTER.kubeconfig).unwrap()).unwrap();
    let api_version = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": api_version, "kind": "ExecCredential", "status": admin["users"][0]["user"]});
    let build_exec_user = |script: &str| json!({"exec": {"apiVersion": api_version, "command": "sh", "args": ["-c", script], "interactiveMode": "Never"}});
    let build_context = |name, cluster, user| json!({"name": name, "context": {"cluster": cluster, "user": user, "namespace": namespace.name}});
    let kubeconfig = json!({
        "current-context": "plugin",
        "contexts": [build_context("plugin", "local", "plugin"), build_context("down", "down", "admin"), build_context("broken", "local", "broken")],
        "clusters": [{"name": "down", "cluster": merge_json(&admin["clusters"][0]["cluster"], &json!({"server": format!("https://127.0.0.1:{}", find_free_port())}))}],
        "users": [{"name": "plugin", "user": build_exec_user(&format!("echo '{credential}'"))}, {"name": "broken", "user": build_exec_user("echo hunter2; exit 3")}],
    });
    let paths = [
        temp_dir.path("absent"),
        temp_dir.write("first", kubeconfig.to_string()),
        CURRENT_CLUSTER.kubeconfig.clone(),
    ]
    .join(":");
    let run_audit = |flags: &[&str]| {
        capture_output(
            build_steward_command(&CURRENT_CLUSTER)
                .env("KUBECONFIG", &paths)
                .arg("audit")
                .args(flags),
            "",
        )
    };
    assert_eq!(run_audit(&[]).stdout, format!("No findings in the namespace {namespace}.\n"));
    for (flags, cause) in [
        (["--context", "down"], "cannot reach the cluster at https://127.0.0.1"),
        (["--context", "broken"], "exec plugin failed"),
        (["-n", "absent"], r#"the namespace "absent" does not exist"#),
    ] {
        run_audit(&flags).assert_error(cause);
    }

    let (_source_namespace, target_namespace) = create_orphan(&CURRENT_CLUSTER);
    std::os::unix::fs::symlink(get_binary_path(), temp_dir.path("kubectl-secret_steward")).unwrap();
    let plugin = capture_output(
        CURRENT_CLUSTER.kubectl().env("PATH", temp_dir.path("")).args([
            "secret-steward",
            "audit",
            "-n",
            &target_namespace.name,
        ]),
        "",
    );
    assert!(
        plugin.stdout.contains(&format!("kubectl secret-steward prune -n {target_namespace}")),
        "{}",
        plugin.stderr
    );
    assert!(plugin.stdout.contains(get_metadata(&target_namespace.find_secret().unwrap(), "name")));
    assert!(
        run_command(build_steward_command(&CURRENT_CLUSTER).args(["completions", "bash"]))
            .stdout
            .contains("--assume-unused")
    );
}
