use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::consumers::{Consumers, NameVisibility, Reference, ReferenceKind};
use super::kinds::*;
use super::rate_limiter::RateLimiter;
use super::references;
use super::usage::UsageIndex;
use crate::k8s::kind::Kind;
use crate::k8s::object_key::ObjectKey;
use crate::testing::{NOW, load_fixture, with_metadata};

fn find_kind(name: &str) -> ConsumerKind {
    list_namespaced_kinds().chain(CROSS_NAMESPACE_KINDS).find(|kind| kind.name == name).unwrap()
}

/// Adds a consumer of kind `kind_name` to `usage`. The consumer has the name `user` and the
/// namespace `a`, unless `fields` overrides them.
fn add_consumer(usage: &mut UsageIndex, kind_name: &str, fields: Value) {
    let is_namespaced = list_namespaced_kinds().any(|kind| kind.name == kind_name);
    let mut object =
        json!({"metadata": {"name": "user", "namespace": if is_namespaced { "a" } else { "" }}});
    json_patch::merge(&mut object, &fields);
    with_metadata(&object, |metadata| {
        usage.add_references(
            kind_name,
            metadata,
            references::find_references(find_kind(kind_name), metadata, &object.to_string())
                .unwrap(),
        )
    });
}

fn find_consumers(kind_name: &str, fields: Value, referenced_kind: Kind) -> Consumers {
    let mut usage = UsageIndex::default();
    add_consumer(&mut usage, kind_name, fields);
    usage.get_consumers(&ObjectKey::new(referenced_kind, "a", "s"))
}

/// Returns the reference that a consumer with `fields` has to the Secret `a/s`.
fn find_secret_reference(kind_name: &str, fields: Value) -> Option<Reference> {
    find_consumers(kind_name, fields, Kind::Secret).references.into_values().next()
}

#[test]
fn finds_every_secret_reference_in_every_pod_template() {
    let items = json!([{"key": "k", "path": "k"}]);
    let env = json!([{"env": [{"valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]}]);
    let env_from = json!([{"envFrom": [{"secretRef": {"name": "s"}}]}]);
    let build_spec = |volume| json!({"volumes": [volume]});
    let one_key = Reference {
        keys: Some(["k".into()].into()),
        ..Reference::with_all_keys(ReferenceKind::Required)
    };
    let all_keys = Reference::with_all_keys(ReferenceKind::Required);
    for (spec, expected) in [
        (build_spec(json!({"name": "v", "secret": {"secretName": "s"}})), &all_keys),
        (build_spec(json!({"secret": {"secretName": "s", "items": items}})), &one_key),
        (
            build_spec(
                json!({"projected": {"sources": [{"secret": {"name": "s", "items": items}}]}}),
            ),
            &one_key,
        ),
        (build_spec(json!({"csi": {"nodePublishSecretRef": {"name": "s"}}})), &all_keys),
        (build_spec(json!({"azureFile": {"secretName": "s"}})), &all_keys),
        (build_spec(json!({"rbd": {"secretRef": {"name": "s"}}})), &all_keys),
        (json!({"containers": env}), &one_key),
        (json!({"initContainers": env}), &one_key),
        (json!({"ephemeralContainers": env_from}), &all_keys),
        (json!({"containers": env, "initContainers": env_from}), &all_keys),
        (
            build_spec(json!({"secret": {"secretName": "s", "optional": true}})),
            &Reference::with_all_keys(ReferenceKind::NonBlocking),
        ),
        (
            json!({"imagePullSecrets": [{"name": "s"}]}),
            &Reference::with_all_keys(ReferenceKind::ImagePull),
        ),
    ] {
        let template = json!({"spec": {"template": {"spec": spec}}});
        for (kind, object) in [
            ("Pod", json!({"spec": spec})),
            ("Deployment", template.clone()),
            ("CronJob", json!({"spec": {"jobTemplate": template}})),
        ] {
            let Reference { kind: reference_kind, keys, .. } =
                find_secret_reference(kind, object).unwrap();
            assert_eq!((reference_kind, &keys), (expected.kind, &expected.keys), "{kind} {spec}");
        }
    }
}

#[test]
fn records_read_time_unless_kubelet_updates_input() {
    let [pod_start, start] = ["2027-01-01T00:00:00Z", "2027-01-02T00:00:00Z"];
    let env = json!({"name": "c", "envFrom": [{"secretRef": {"name": "s"}}]});
    let mount = json!({"name": "c", "volumeMounts": [{"name": "v"}]});
    let sub_path = json!({"name": "c", "volumeMounts": [{"name": "v", "subPath": "k"}]});
    let sidecar = json!({"name": "c", "restartPolicy": "Always", "volumeMounts": [{"name": "v"}]});
    for (field, container, state, expected) in [
        ("container", &env, "running", (true, Some(start))),
        ("container", &env, "waiting", (false, None)),
        ("container", &env, "terminated", (false, None)),
        ("container", &env, "", (true, Some(pod_start))),
        ("container", &mount, "running", (true, None)),
        ("container", &sub_path, "running", (true, Some(start))),
        ("ephemeralContainer", &env, "running", (true, Some(start))),
        ("initContainer", &mount, "terminated", (true, Some(start))),
        ("initContainer", &sidecar, "running", (true, None)),
    ] {
        let volumes = json!([{"name": "v", "secret": {"secretName": "s"}}]);
        let name = if state.is_empty() { "other" } else { "c" };
        let statuses = json!([{"name": name, "state": {state: {"startedAt": start}}}]);
        let mut pod = json!({
            "spec": {"volumes": volumes, format!("{field}s"): [container]},
            "status": {"startTime": pod_start, format!("{field}Statuses"): statuses},
        });
        let reference = find_secret_reference("Pod", pod.clone()).unwrap();
        let read_at = reference.read_at.map(|time| time.to_string());
        assert_eq!((reference.running_since.is_some(), read_at.as_deref()), expected, "{pod}");
        pod["status"]["phase"] = json!("Succeeded");
        assert!(find_secret_reference("Pod", pod).unwrap().running_since.is_none());
    }
}

#[test]
fn distinguishes_referenced_kinds_and_ignores_labels() {
    let template = json!({"spec": {"template": {
        "metadata": {"labels": {"secretName": "s"}},
        "spec": {"serviceAccountName": "s", "containers": [], "volumes": [{"name": "s", "configMap": {"name": "s"}}]},
    }}});
    let is_used = |referenced_kind| {
        find_consumers("Deployment", template.clone(), referenced_kind).is_in_use()
    };
    assert_eq!(
        [Kind::Secret, Kind::ConfigMap, Kind::ServiceAccount].map(is_used),
        [false, true, true]
    );
}

#[test]
fn finds_secret_references_in_non_workload_kinds() {
    let other_namespace = json!({"namespace": "b"});
    let build_gateway_spec =
        |reference| json!({"listeners": [{"tls": {"certificateRefs": [reference]}}]});
    let name_parameter = "csi.storage.k8s.io/node-stage-secret-name";
    let build_storage_class = |namespace| json!({"parameters": {name_parameter: "s", format!("{name_parameter}space"): namespace}});
    for (kind, object, is_used) in [
        ("ServiceAccount", json!({"secrets": [{"name": "s"}]}), true),
        ("ServiceAccount", json!({"imagePullSecrets": [{"name": "s"}]}), true),
        ("Ingress", json!({"spec": {"tls": [{"secretName": "s"}]}}), true),
        (
            "Ingress",
            json!({"metadata": other_namespace, "spec": {"tls": [{"secretName": "s"}]}}),
            false,
        ),
        (
            "Ingress",
            json!({"metadata": {"namespace": "b", "annotations": {"x/auth-secret": "t, a/s"}}}),
            true,
        ),
        ("Gateway", json!({"spec": build_gateway_spec(json!({"name": "s"}))}), true),
        (
            "Gateway",
            json!({"metadata": other_namespace, "spec": build_gateway_spec(json!({"name": "s", "namespace": "a"}))}),
            true,
        ),
        (
            "Gateway",
            json!({"spec": build_gateway_spec(json!({"name": "s", "kind": "Certificate"}))}),
            false,
        ),
        (
            "PersistentVolume",
            json!({"spec": {"csi": {"nodeStageSecretRef": {"name": "s", "namespace": "a"}}}}),
            true,
        ),
        (
            "PersistentVolume",
            json!({"spec": {"csi": {"nodeExpandSecretRef": {"name": "s", "namespace": "b"}}}}),
            false,
        ),
        (
            "PersistentVolume",
            json!({"spec": {"claimRef": {"namespace": "a"}, "azureFile": {"secretName": "s"}}}),
            true,
        ),
        (
            "PersistentVolume",
            json!({"spec": {"claimRef": other_namespace, "rbd": {"secretRef": {"name": "s"}}}}),
            false,
        ),
        (
            "PersistentVolume",
            json!({"spec": {"azureFile": {"secretName": "s", "secretNamespace": "b"}}}),
            false,
        ),
        ("StorageClass", build_storage_class("a"), true),
        ("StorageClass", build_storage_class("${pvc.namespace}"), true),
        ("StorageClass", build_storage_class("b"), false),
        ("StorageClass", json!({"parameters": {"userSecretName": "s"}}), true),
        ("StorageClass", json!({"parameters": {"secretRef": "s", "secretNamespace": "b"}}), false),
    ] {
        assert_eq!(
            find_secret_reference(kind, object.clone()),
            is_used.then(|| Reference {
                requires_type: ["imagePullSecrets", "certificateRefs"]
                    .iter()
                    .any(|field| object.to_string().contains(field)),
                ..Reference::with_all_keys(ReferenceKind::NonBlocking)
            }),
            "{object}"
        );
    }
}

#[test]
fn inactive_workload_is_only_possible_consumer() {
    let owner = json!([{"apiVersion": "apps/v1", "kind": "Deployment", "name": "d", "uid": "u", "controller": true}]);
    let build_job_status =
        |status| json!({"status": {"conditions": [{"type": "Complete", "status": status}]}});
    for (kind, mut object, is_inactive) in [
        ("Pod", json!({"status": {"phase": "Pending"}}), false),
        ("Pod", json!({"status": {"phase": "Succeeded"}}), true),
        ("Pod", json!({"metadata": {"deletionTimestamp": NOW}}), false),
        ("Job", build_job_status("False"), false),
        ("Job", build_job_status("True"), true),
        (
            "ReplicaSet",
            json!({"metadata": {"ownerReferences": owner}, "spec": {"replicas": 0}}),
            true,
        ),
        ("ReplicaSet", json!({"spec": {"replicas": 0}}), false),
        ("Deployment", json!({"spec": {"replicas": 0}}), false),
    ] {
        object["spec"]["volumes"] = json!([{"secret": {"secretName": "s"}}]);
        let consumers = find_consumers(kind, object.clone(), Kind::Secret);
        assert_eq!(
            (consumers.references.len(), consumers.is_in_use()),
            (1, !is_inactive),
            "{kind} {object}"
        );
    }
}

#[test]
fn pull_target_references_its_source() {
    let mut usage = UsageIndex::default();
    with_metadata(&load_fixture("replicator/copies/secret-pull-target.json"), |metadata| {
        usage.add_references(
            "Secret",
            metadata,
            references::find_annotation_references(Kind::Secret, metadata),
        )
    });
    let consumers = usage.get_consumers(&ObjectKey::new(Kind::Secret, "platform", "pulled"));
    assert_eq!(
        consumers.describe(NameVisibility::RestrictedTo("platform"), 80),
        "1 pull target outside this namespace"
    );
}

#[test]
fn redacts_consumer_names_from_other_namespaces() {
    let mut usage = UsageIndex::default();
    let spec = json!({"secretName": "s", "secretNamespace": "a"});
    for number in 1..=7 {
        add_consumer(
            &mut usage,
            "Pod",
            json!({"metadata": {"name": format!("p{number}")}, "spec": spec}),
        );
    }
    add_consumer(&mut usage, "Deployment", json!({"spec": spec}));
    add_consumer(&mut usage, "Gateway", json!({"metadata": {"namespace": "edge"}, "spec": spec}));
    let consumers = usage.get_consumers(&ObjectKey::new(Kind::Secret, "a", "s"));
    let pods = r#"7 pods ("p1", "p2", "p3", "p4", "p5" and 2 more)"#;
    assert_eq!(
        consumers.describe(NameVisibility::RestrictedTo("a"), 120),
        format!(r#"Deployment "user", {pods} and 1 Gateway outside this namespace"#)
    );
    assert_eq!(
        consumers.describe(NameVisibility::RelativeTo("a"), 120),
        format!(r#"Deployment "user", Gateway "edge/user" and {pods}"#)
    );
}

#[test]
fn only_kubernetes_api_groups_are_built_in() {
    let groups = ["apps", "networking.k8s.io", "gateway.networking.k8s.io", "cert-manager.io"];
    let custom: BTreeSet<_> =
        groups.into_iter().filter(|group| !is_built_in_group(group)).collect();
    assert_eq!(custom, ["cert-manager.io", "gateway.networking.k8s.io"].into());
}

#[test]
fn rate_limiter_converges_to_quarter_duty_cycle() {
    let start = Instant::now();
    let scan_duration = Duration::from_millis(100);
    let mut rate_limiter = RateLimiter::default();
    let mut now = start;
    let mut delays = Vec::new();
    for _ in 0..100 {
        rate_limiter.record_scan(now, scan_duration);
        delays.push(rate_limiter.required_delay(now + scan_duration));
        now += scan_duration + *delays.last().unwrap();
    }
    assert_eq!((delays[15], delays[99]), (Duration::ZERO, 3 * scan_duration));
    assert!(
        (now..=now + Duration::from_secs(6))
            .contains(&rate_limiter.record_scan(now, Duration::ZERO))
    );
}
