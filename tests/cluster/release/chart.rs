//! Tests the objects that the chart renders.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::cluster::{CURRENT_CLUSTER, Sandbox};
use crate::support::get_repo_path;
use crate::support::namespace::{Namespace, build_service_account};
use crate::support::process::TempDir;
use crate::support::programs::chart::{find_by_kind, render_chart, run_helm_template};
use crate::support::steward::install_chart;

const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----";

fn render_pod_spec(flags: &[&str]) -> Value {
    find_by_kind(&render_chart(flags), "Deployment")["spec"]["template"]["spec"].take()
}

/// Returns the RBAC grants rendered with `flags`, except those of the verifier role, in the form
/// `get secrets` or `patch configmaps/NAME`.
fn render_rbac_grants(flags: &[&str]) -> BTreeSet<String> {
    let to_strings =
        |list: &Value| -> Vec<String> { serde_json::from_value(list.clone()).unwrap_or_default() };
    let mut grants = BTreeSet::new();
    let mut objects = render_chart(flags);
    objects.retain(|object| object["metadata"]["name"] != "secret-steward-verifier");
    for rule in objects.iter().flat_map(|object| object["rules"].as_array()).flatten() {
        for resource in to_strings(&rule["resources"]) {
            let target = [vec![resource], to_strings(&rule["resourceNames"])].concat().join("/");
            grants.extend(to_strings(&rule["verbs"]).iter().map(|verb| format!("{verb} {target}")));
        }
    }
    grants
}

#[test]
fn rendering_is_deterministic_and_omits_ca_bundle() {
    for mode in ["self", "cert-manager"] {
        let flags = format!(
            "--set=tls.mode={mode},networkPolicy.enabled=true,serviceMonitor.enabled=true,prometheusRule.enabled=true"
        );
        let [first, second] = [(); 2].map(|()| run_helm_template(&[&flags]).stdout);
        assert!(first.contains("kind: ServiceMonitor") && !first.contains("caBundle:"));
        assert_eq!(first, second);
    }
}

#[test]
fn grants_verbs_only_for_enabled_features() {
    let minimal_flags = [
        "--set=tls.mode=cert-manager,canary.enabled=false,guards.enabled=false,stalePods.action=none",
        "--set-json=replication.kinds=[]",
    ];
    let get_added_grants = |feature: &str| {
        render_rbac_grants(&[minimal_flags[0], minimal_flags[1], feature])
            .difference(&render_rbac_grants(&minimal_flags))
            .cloned()
            .collect::<Vec<_>>()
            .join(", ")
    };
    assert_eq!(
        Vec::from_iter(render_rbac_grants(&minimal_flags)),
        ["create events", "get secrets", "get serviceaccounts", "patch events"]
    );
    let discovery_grants = "create configmaps/secret-steward-replicator, create subjectaccessreviews, \
        delete configmaps/secret-steward-replicator, list configmaps/secret-steward-canary, \
        list configmaps/secret-steward-replicator, list deployments, \
        patch configmaps/secret-steward-replicator, update configmaps/secret-steward-replicator, \
        watch configmaps/secret-steward-replicator, watch deployments";
    let with_discovery = |grants: &str| {
        let union = BTreeSet::from_iter(grants.split(", ").chain(discovery_grants.split(", ")));
        Vec::from_iter(union).join(", ")
    };
    assert_eq!(
        get_added_grants("--set=replication.kinds={secrets},replication.holdInUse=never"),
        with_discovery(
            "create configmaps, delete configmaps, delete secrets, get configmaps, list configmaps, \
         list events, list namespaces, list secrets, patch secrets, update configmaps, watch configmaps, \
         watch namespaces, watch secrets"
        )
    );
    assert!(
        !get_added_grants("--set=replication.kinds={secrets,configmaps},replication.resync=false")
            .split(", ")
            .any(|grant| matches!(grant, "patch secrets" | "patch configmaps"))
    );
    assert_eq!(
        Vec::from_iter(render_rbac_grants(&[
            minimal_flags[0],
            minimal_flags[1],
            "--set=serviceAccounts.carryOver=false"
        ])),
        ["create events", "patch events"]
    );
    assert!(render_rbac_grants(&["--set=rbac.create=false"]).is_empty());
    assert_eq!(
        get_added_grants("--set=canary.enabled=true"),
        "get mutatingwebhookconfigurations/secret-steward, patch configmaps/secret-steward-canary"
    );
    let role_binding_grants = get_added_grants("--set=replication.kinds={rolebindings}");
    assert!(
        role_binding_grants.contains("delete rolebindings")
            && !role_binding_grants.contains("patch rolebindings")
            && !role_binding_grants.contains("secrets")
    );
    let consumer_grants = "list backendtlspolicies, list cronjobs, list daemonsets, list deployments, \
        list gateways, list ingresses, list jobs, list listenersets, list persistentvolumes, \
        list pods, list replicasets, list replicationcontrollers, list roles, list secrets, \
        list serviceaccounts, list services, list statefulsets, list storageclasses";
    assert_eq!(
        get_added_grants("--set=guards.enabled=true"),
        with_discovery(&format!("get configmaps, get namespaces, {consumer_grants}"))
    );
    for hold_values in ["holdInUse=always", "holdInUse=never,replication.holdAbove=0"] {
        let granted = get_added_grants(&format!(
            "--set=replication.kinds={{secrets}},replication.{hold_values}"
        ));
        assert!(consumer_grants.split(", ").all(|grant| granted.contains(grant)), "{granted}");
    }
    let report_grants = get_added_grants("--set=stalePods.action=report");
    let evict_grants = get_added_grants("--set=stalePods.action=evict");
    assert!(
        report_grants.contains("watch pods")
            && !report_grants.contains("evict")
            && !report_grants.contains("patch")
    );
    assert!(evict_grants.contains("create pods/eviction") && !evict_grants.contains("delete"));
    assert!(
        get_added_grants("--set=tls.mode=self")
            .split(", ")
            .all(|grant| grant.contains("/secret-steward"))
    );
}

#[test]
fn only_enforce_mutating_webhooks_fail_closed() {
    let list_fail_closed_webhooks = |flags| {
        let objects = render_chart(flags);
        let fail_closed = objects
            .iter()
            .filter_map(|object| object["webhooks"].as_array())
            .flatten()
            .filter(|webhook| webhook["failurePolicy"] != "Ignore");
        fail_closed.map(|webhook| webhook["name"].as_str().unwrap().to_string()).collect::<Vec<_>>()
    };
    assert_eq!(list_fail_closed_webhooks(&[]), [""; 0]);
    assert_eq!(
        list_fail_closed_webhooks(&["--set=webhook.failurePolicy=Fail"]),
        [
            "serviceaccounts.enforce.secret-steward.io",
            "secrets.enforce.secret-steward.io",
            "configmaps.enforce.secret-steward.io"
        ]
    );
}

#[test]
fn rejects_unknown_or_contradictory_values() {
    for (values, expected_message) in [
        ("replicas=3", "replicas"),
        ("webhook.failurPolicy=Fail", "failurPolicy"),
        ("webhook.url=http://example.com", "url"),
        ("replication.kinds={pods}", "kinds"),
        ("replication.cleanupDelay=soon", "cleanupDelay"),
        ("replication.holdInUse=doubtful", "'always', 'never'"),
        ("replication.holdInUse=null", "holdInUse"),
        ("replication.consumerGroups={*}", "consumerGroups"),
        ("replication.consumerGroups={rbac.authorization.k8s.io}", "consumerGroups"),
        ("replication.holdAbove=-1", "holdAbove"),
        ("replicator.version=latest", "version"),
        ("replicator.disabledKinds={pods}", "disabledKinds"),
        ("replicator.serviceAccount=replicator", "serviceAccount"),
        ("serviceAccounts.keepAnnotations={eks.*}", "keepAnnotations"),
        (
            "serviceAccounts.keepAnnotations={a},serviceAccounts.carryOver=false",
            "needs serviceAccounts.carryOver",
        ),
        ("tls.mode=secret", "needs tls.caBundle"),
        (&format!("tls.mode=secret,tls.caBundle={CERTIFICATE}"), "needs tls.secretName"),
        ("tls.secretName=mine", "only for tls.mode=secret"),
        (&format!("tls.clientCA={CERTIFICATE} PRIVATE KEY"), "holds a private key"),
        ("hostNetwork=true", "10250 is the kubelet's"),
        ("admin.port=10250", "must differ"),
    ] {
        let result = run_helm_template(&["--set", values]);
        assert!(
            result.code != Some(0) && result.stderr.contains(expected_message),
            "{values}: {}",
            result.stderr
        );
    }
}

#[test]
fn hold_and_annotation_values_become_flags() {
    let render_flags = |values: &[&str]| {
        let args = render_pod_spec(values)["containers"][0]["args"].take();
        let args = args.as_array().unwrap().iter().map(|arg| arg.as_str().unwrap());
        Vec::from_iter(args.filter(|arg| arg.starts_with("--hold") || arg.starts_with("--keep")))
            .join(" ")
    };
    assert_eq!(render_flags(&[]), "--hold-in-use=always");
    assert_eq!(
        render_flags(&[
            "--set=replication.holdInUse=always,replication.holdAbove=0,serviceAccounts.keepAnnotations={a.io/*,b}"
        ]),
        "--hold-in-use=always --hold-above=0 --keep-annotations=a.io/*,b"
    );
}

#[test]
fn non_null_replicator_values_become_flags() {
    let render_flags = |values: &[&str]| {
        let args = render_pod_spec(values)["containers"][0]["args"].take();
        let args = args.as_array().unwrap().iter().map(|arg| arg.as_str().unwrap());
        Vec::from_iter(args.filter(|arg| arg.contains("replicator"))).join(" ")
    };
    assert_eq!(render_flags(&[]), "");
    assert_eq!(
        render_flags(&["--set-json=replication.kinds=[]", "--set=guards.enabled=false"]),
        "--no-replicator-discovery"
    );
    let values = json!({
        "version": "2.12.6",
        "allowAll": false,
        "excludeNamespaces": [],
        "pushAllowedSourceNamespaces": ["a|b", "c"],
        "disabledKinds": ["roles"],
        "serviceAccount": "system/replicator",
    });
    assert_eq!(
        render_flags(&[&format!("--set-json=replicator={values}")]),
        "--replicator-allow-all=false --replicator-disabled-kinds=roles \
         --replicator-exclude-namespaces= --replicator-push-allowed-source-namespaces=a|b,c \
         --replicator-service-account=system/replicator --replicator-version=2.12.6"
    );
}

#[test]
fn common_values_apply_to_rendered_objects() {
    let values = json!({
        "commonLabels": {"team": "security", "app.kubernetes.io/name": "mine"},
        "serviceAccount": {"annotations": {"a": "b"}},
        "extraArgs": ["--idle-timeout=2m"],
        "extraEnv": [{"name": "TZ", "value": "UTC"}],
        "webhook": {"annotations": {"c": "d"}},
        "serviceAccounts": {"carryOver": false},
        "replication": {"resync": false},
        "serviceMonitor": {"enabled": true, "namespace": "monitoring", "relabelings": [{"action": "labeldrop", "regex": "pod"}]},
        "prometheusRule": {"enabled": true},
        "grafanaDashboard": {"enabled": true},
        "networkPolicy": {"enabled": true},
    });
    let temp_dir = TempDir::new();
    let objects = render_chart(&["--values", &temp_dir.write("values.json", values.to_string())]);
    for labels in objects.iter().map(|object| &object["metadata"]["labels"]) {
        assert!(
            labels["team"] == "security" && labels["app.kubernetes.io/name"] != "mine",
            "{labels}"
        );
    }
    assert_eq!(find_by_kind(&objects, "ServiceAccount")["metadata"]["annotations"]["a"], "b");
    let container =
        find_by_kind(&objects, "Deployment")["spec"]["template"]["spec"]["containers"][0].take();
    assert!(
        ["--no-resync", "--idle-timeout=2m"]
            .iter()
            .all(|flag| container["args"].as_array().unwrap().contains(&json!(flag)))
    );
    assert_eq!(container["env"][1], values["extraEnv"][0]);
    let [mutating, validating] = ["Mutating", "Validating"]
        .map(|kind_prefix| find_by_kind(&objects, &format!("{kind_prefix}WebhookConfiguration")));
    assert_eq!(
        [&mutating, &validating]
            .map(|configuration| &configuration["metadata"]["annotations"]["c"]),
        ["d"; 2]
    );
    assert!(container["args"].as_array().unwrap().contains(&json!("--no-carry-over")));
    let monitor = find_by_kind(&objects, "ServiceMonitor");
    assert_eq!(
        (&monitor["metadata"]["namespace"], &monitor["spec"]["namespaceSelector"]["matchNames"][0]),
        (&json!("monitoring"), &json!("secret-steward"))
    );
    assert_eq!(
        monitor["spec"]["endpoints"][0]["relabelings"],
        values["serviceMonitor"]["relabelings"]
    );
}

#[test]
fn seccomp_profile_can_be_disabled() {
    let has_profile =
        |flag| render_pod_spec(&[flag])["securityContext"]["seccompProfile"].is_object();
    let flags = [
        "--kube-version=1.23",
        "--kube-version=1.18",
        "--set=podSecurityContext.seccompProfile=null",
    ];
    assert_eq!(flags.map(has_profile), [true, false, false]);
}

#[test]
fn pod_mounts_certificate_in_each_tls_mode() {
    let example = get_repo_path("certs/cert-manager-values.yaml");
    let example = ["--values", example.to_str().unwrap()];
    let certificate = find_by_kind(&render_chart(&example), "Certificate");
    assert_eq!(certificate["spec"]["dnsNames"], json!(["secret-steward.secret-steward.svc"]));
    assert_eq!(certificate["spec"]["issuerRef"]["name"], "internal-ca");
    let annotations = &find_by_kind(&render_chart(&example), "MutatingWebhookConfiguration")["metadata"]
        ["annotations"];
    assert_eq!(annotations["cert-manager.io/inject-ca-from"], "secret-steward/secret-steward");

    let secret_mode_flag =
        format!("--set=tls.mode=secret,tls.secretName=mine,tls.caBundle={CERTIFICATE}");
    for (pod, secret) in [
        (render_pod_spec(&example), certificate["spec"]["secretName"].as_str().unwrap()),
        (render_pod_spec(&[&secret_mode_flag]), "mine"),
    ] {
        assert_eq!(pod["volumes"][0]["secret"]["secretName"], secret);
        let container = &pod["containers"][0];
        let flag =
            format!("--tls-dir={}", container["volumeMounts"][0]["mountPath"].as_str().unwrap());
        assert!(container["args"].as_array().unwrap().contains(&json!(flag)));
    }
}

#[test]
fn restricted_pod_security_admits_pod() {
    let namespace = Namespace::with_labels(
        &CURRENT_CLUSTER,
        "restricted",
        json!({"pod-security.kubernetes.io/enforce": "restricted"}),
    );
    namespace.create("serviceaccounts", &build_service_account("secret-steward"));
    let dry_run_create_pod = |spec| {
        CURRENT_CLUSTER
            .api
            .post(
                &namespace.path("pods?dryRun=All"),
                &json!({"metadata": {"name": "p"}, "spec": spec}),
            )
            .code
    };
    assert_eq!(dry_run_create_pod(render_pod_spec(&[])), 201);
    assert_eq!(
        dry_run_create_pod(render_pod_spec(&[&format!(
            "--set=tls.mode=cert-manager,tls.clientCA={CERTIFICATE}"
        )])),
        201
    );
    assert_eq!(dry_run_create_pod(render_pod_spec(&["--set=securityContext=null"])), 403);
}

#[test]
fn host_network_sets_dns_policy_and_custom_port() {
    let control_plane = Sandbox::current();
    let notes = install_chart(
        &control_plane,
        &["--set=hostNetwork=true,webhook.port=10260,networkPolicy.enabled=true"],
    )
    .stdout;
    assert!(notes.contains("kubectl label namespace NAME secret-steward.io/mode=enforce"));
    let deployment =
        control_plane.api.get("/apis/apps/v1/namespaces/secret-steward/deployments/secret-steward");
    let pod = &deployment["spec"]["template"]["spec"];
    assert_eq!(
        (&pod["hostNetwork"], &pod["dnsPolicy"]),
        (&json!(true), &json!("ClusterFirstWithHostNet"))
    );
    assert_eq!(pod["containers"][0]["args"][1], "--listen=:10260");
    assert_eq!(deployment["spec"]["replicas"], 2);
}

#[test]
fn host_network_uses_rolling_update_only_with_spare_node() {
    let control_plane = Sandbox::current();
    let install_and_get_strategy = || {
        install_chart(&control_plane, &["--set=hostNetwork=true,webhook.port=10260"]);
        let path = "/apis/apps/v1/namespaces/secret-steward/deployments/secret-steward";
        control_plane.api.get(path)["spec"]["strategy"]["type"].take()
    };
    // The chart reads only the Node objects, so no kubelet is needed.
    let add_node = |name: &str, is_cordoned: bool| {
        control_plane.api.post("/api/v1/nodes", &json!({"metadata": {"name": name}})).assert_ok();
        let spec = json!({"spec": {"taints": null, "unschedulable": is_cordoned}});
        control_plane.api.merge_patch(&format!("/api/v1/nodes/{name}"), &spec).assert_ok();
    };
    for (name, is_cordoned) in [("a", false), ("b", false), ("cordoned", true)] {
        add_node(name, is_cordoned);
    }
    let without_spare = install_and_get_strategy();
    add_node("spare", false);
    let with_spare = install_and_get_strategy();
    control_plane.api.delete("/api/v1/nodes").assert_ok();
    assert_eq!([without_spare, with_spare], ["Recreate", "RollingUpdate"]);
}

#[test]
fn canary_skips_excluding_namespace_terms_and_has_no_side_effects() {
    let terms = json!([
        {"key": "env", "operator": "In", "values": ["prod"]},
        {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["secret-steward"]},
        {"key": "control-plane", "operator": "DoesNotExist"},
    ]);
    let objects = render_chart(&[&format!("--set-json=webhook.extraNamespaceTerms={terms}")]);
    for kind in ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"] {
        for webhook in find_by_kind(&objects, kind)["webhooks"].as_array().unwrap() {
            let expressions = webhook["namespaceSelector"]["matchExpressions"].as_array().unwrap();
            if webhook["name"] == "canary.secret-steward.io" {
                assert_eq!(
                    (&expressions[..], &webhook["sideEffects"]),
                    (&[terms[2].clone()][..], &json!("None"))
                );
            } else if webhook["name"] == "retention.secret-steward.io" {
                assert_eq!(expressions[..], terms.as_array().unwrap()[1..]);
            } else {
                assert_eq!(
                    (json!(expressions[2..]), &webhook["sideEffects"]),
                    (terms.clone(), &json!("NoneOnDryRun"))
                );
            }
        }
    }
}
