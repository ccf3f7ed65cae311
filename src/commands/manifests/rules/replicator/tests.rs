use serde_json::{Value, json};

use super::declaration::{ProposedReplicatorState, ReplicatorDeclaration};
use super::documents::ReplicatorDeclarations;
use crate::commands::manifests::rules::set::Manifests;

fn read_manifests(objects: &[&Value]) -> Manifests {
    let mut manifests = Manifests::default();
    objects.iter().for_each(|object| manifests.add(&mut (*object).clone(), "system").unwrap());
    manifests
}

fn find_changes(base: &[&Value], new: &[&Value]) -> ReplicatorDeclarations {
    read_manifests(new).replicator.find_changes(Some(&read_manifests(base).replicator))
}

#[track_caller]
fn read_declaration(objects: &[&Value]) -> ReplicatorDeclaration {
    let mut changes = find_changes(&[], objects);
    assert_eq!(changes.len(), 1, "{changes:?}");
    changes.pop_first().unwrap().1
}

/// Each proposed state as `VERSION PUSH_ALLOWED`, with `?` for an unknown part.
#[track_caller]
fn format_proposed_states(objects: &[&Value]) -> String {
    let proposed_states =
        read_declaration(objects).proposed_states.into_iter().map(|proposed_state| {
            match proposed_state {
                ProposedReplicatorState::Stopped(_) => "stops".into(),
                ProposedReplicatorState::Running(config) => {
                    let version = config.version.map_or("?".into(), |version| version.to_string());
                    let allowed = config.flags.push_allowed_source_namespaces;
                    let allowed = allowed.map_or("?".into(), |list| Vec::from(list).join(","));
                    format!("{version} [{allowed}]")
                }
            }
        });
    Vec::from_iter(proposed_states).join(" | ")
}

#[track_caller]
fn assert_unknown_cause(objects: &[&Value], expected: &str) {
    let causes = read_declaration(objects).unknown_causes;
    assert!(causes.iter().any(|cause| cause.contains(expected)), "{expected}: {causes:?}");
}

fn build_object(api_version: &str, kind: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "replicator"}, "spec": spec})
}

fn build_release(version: &str, mut spec: Value) -> Value {
    spec["chart"] = json!({"spec": {"chart": "kubernetes-replicator", "version": version}});
    build_object("helm.toolkit.fluxcd.io/v2", "HelmRelease", spec)
}

fn build_application(helm: Value) -> Value {
    let source =
        json!({"chart": "kubernetes-replicator", "targetRevision": "2.12.6", "helm": helm});
    build_object("argoproj.io/v1alpha1", "Application", json!({"source": source}))
}

fn build_values_object(kind: &str, text: &str) -> Value {
    let field = if kind == "Secret" { "stringData" } else { "data" };
    let metadata = json!({"name": "values"});
    json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: {"values.yaml": text}})
}

fn build_deployment(tag: &str, args: Value) -> Value {
    let container =
        json!({"name": "kubernetes-replicator", "image": format!("r:{tag}"), "args": args});
    build_object(
        "apps/v1",
        "Deployment",
        json!({"template": {"spec": {"containers": [container]}}}),
    )
}

#[test]
fn derives_image_and_flags_from_chart_version_and_values() {
    let allowed = json!(["a", "b-.*"]);
    let flag = "-push-allowed-source-namespaces=c";
    for (version, values, expected) in [
        ("2.12.6", json!(null), "2.12.6 []"),
        ("2.12.6", json!({"pushAllowedSourceNamespaces": allowed}), "2.12.6 [a,b-.*]"),
        ("2.12.6", json!({"pushAllowedSourceNamespaces": "a,b"}), "2.12.6 [a,b]"),
        ("2.12.6", json!({"pushAllowedSourceNamespaces": allowed, "args": [flag]}), "2.12.6 [c]"),
        ("2.12.6", json!({"image": {"tag": "v2.12.4"}}), "2.12.4 []"),
        ("2.12.6", json!({"image": {"tag": "v2.12.5@sha256:0a"}}), "2.12.5 []"),
        ("2.12.6", json!({"image": {"tag": "stable"}}), "? []"),
        (
            "2.12.6",
            json!({"image": {"tag": "v2.12.4"}, "pushAllowedSourceNamespaces": allowed}),
            "stops",
        ),
        ("2.12.4", json!({"args": [flag]}), "stops"),
        ("2.12.4", json!({"pushAllowedSourceNamespaces": allowed}), "2.12.4 []"),
        (
            "2.12.4",
            json!({"image": {"tag": "v2.12.6"}, "pushAllowedSourceNamespaces": allowed}),
            "2.12.6 []",
        ),
        ("2.x", json!({"pushAllowedSourceNamespaces": allowed}), "2.12.5 [a,b-.*] | 2.0.0 []"),
        ("2.12.6", json!({"pushAllowedSourceNamespaces": ["${TEAM}"]}), "2.12.6 [] | 2.12.6 [?]"),
    ] {
        let release = build_release(version, json!({"values": values}));
        assert_eq!(format_proposed_states(&[&release]), expected, "{release}");
    }

    let values = json!({"replicationEnabled": {"roles": false, "secrets": true}});
    let proposed_states =
        read_declaration(&[&build_release("2.12.6", json!({"values": values}))]).proposed_states;
    let [ProposedReplicatorState::Running(config)] = proposed_states.as_slice() else {
        panic!("{proposed_states:?}")
    };
    assert_eq!(config.flags.disabled_kinds, Some([crate::k8s::kind::Kind::Role].into()));
}

#[test]
fn resolves_helm_release_references_in_any_order() {
    let reference = |kind| json!({"kind": kind, "name": "replicator"});
    let release = |kind| {
        let values_from = json!([{"kind": "ConfigMap", "name": "values"}]);
        let spec = json!({"chartRef": reference(kind), "valuesFrom": values_from});
        build_object("helm.toolkit.fluxcd.io/v2", "HelmRelease", spec)
    };
    let source = |kind, spec| build_object("source.toolkit.fluxcd.io/v1", kind, spec);
    let oci = |chart: &str| {
        source(
            "OCIRepository",
            json!({"url": format!("oci://mirror/{chart}"), "ref": {"tag": "2.12.6"}}),
        )
    };
    let chart = source("HelmChart", json!({"chart": "kubernetes-replicator", "version": "2.12.5"}));
    let values = build_values_object("ConfigMap", "pushAllowedSourceNamespaces: [a]");
    let (by_oci, repository) = (release("OCIRepository"), oci("kubernetes-replicator"));
    assert_eq!(format_proposed_states(&[&values, &by_oci, &repository]), "2.12.6 [a]");
    assert_eq!(format_proposed_states(&[&chart, &release("HelmChart"), &values]), "2.12.5 [a]");
    assert!(find_changes(&[], &[&by_oci, &oci("database-replicator")]).is_empty());

    assert_unknown_cause(&[&by_oci, &values], "OCIRepository system/replicator of chartRef is not");
    assert_unknown_cause(&[&by_oci, &repository], "ConfigMap system/values in valuesFrom is not");
    assert_unknown_cause(&[&repository], "the HelmRelease is not among the manifests");
}

#[test]
fn inline_values_override_values_from_except_target_path() {
    let release = |reference: Value| {
        let values = json!({"pushAllowedSourceNamespaces": ["inline"]});
        build_release("2.12.6", json!({"valuesFrom": [reference], "values": values}))
    };
    let values = build_values_object("ConfigMap", "pushAllowedSourceNamespaces: [a]");
    let without_target_path = release(json!({"kind": "ConfigMap", "name": "values"}));
    assert_eq!(format_proposed_states(&[&without_target_path, &values]), "2.12.6 [inline]");
    let at_path = |path| release(json!({"kind": "Secret", "name": "values", "targetPath": path}));
    assert_eq!(format_proposed_states(&[&at_path("podLabels.team")]), "2.12.6 [inline]");
    let overridden = at_path("pushAllowedSourceNamespaces[0]");
    assert_eq!(format_proposed_states(&[&overridden]), "2.12.6 [] | 2.12.6 [?]");
}

#[test]
fn detects_secret_values_change_without_retaining_values() {
    let release =
        build_release("2.12.6", json!({"valuesFrom": [{"kind": "Secret", "name": "values"}]}));
    let unrelated = build_values_object("Secret", "podLabels: {token: hunter2}");
    assert_eq!(format_proposed_states(&[&release, &unrelated]), "2.12.6 []");
    let [first, second] = ["hunter2", "hunter3"].map(|name| {
        build_values_object("Secret", &format!("pushAllowedSourceNamespaces: [{name}]"))
    });
    let changes = find_changes(&[&release, &first], &[&release, &second]);
    assert!(changes.len() == 1 && !format!("{changes:?}").contains("hunter"), "{changes:?}");
}

#[test]
fn merges_application_values_in_argo_cd_order() {
    let text = "pushAllowedSourceNamespaces: [a, b]";
    let build_parameters = |name: &str, value: &str| json!([{"name": name, "value": value}]);
    for (helm, expected) in [
        (json!(null), "2.12.6 []"),
        (json!({"values": text}), "2.12.6 [a,b]"),
        (json!({"values": text, "valuesObject": {"image": {"tag": "v2.12.5"}}}), "2.12.5 []"),
        (
            json!({"values": text, "parameters": build_parameters("pushAllowedSourceNamespaces", "{c,d}")}),
            "2.12.6 [c,d]",
        ),
        (
            json!({"values": text, "parameters": build_parameters("pushAllowedSourceNamespaces[1]", "c")}),
            "2.12.6 [a,c]",
        ),
        (json!({"parameters": build_parameters("image.tag", "v2.12.4")}), "2.12.4 []"),
        (json!({"values": text, "valueFiles": ["prod.yaml"]}), "2.12.6 [a,b] | ? [?]"),
        (json!({"values": "args: ["}), "2.12.6 [] | ? [?]"),
    ] {
        assert_eq!(format_proposed_states(&[&build_application(helm.clone())]), expected, "{helm}");
    }
    let chart =
        json!({"repoURL": "oci://mirror/kubernetes-replicator", "targetRevision": "2.12.4"});
    let sources = json!({"sources": [{"repoURL": "https://git.test/ops", "ref": "values"}, chart]});
    let application = build_object("argoproj.io/v1alpha1", "Application", sources);
    assert_eq!(format_proposed_states(&[&application]), "2.12.4 []");
}

#[test]
fn reports_cause_of_unknown_configuration() {
    let template = json!({"template": {"spec": {"source": {"chart": "kubernetes-replicator"}}}});
    let patch = json!([{"kustomize": {"images": [{"name": "r", "newTag": "v2.12.4"}]}}]);
    for (object, cause) in [
        (
            build_release(">=2.9.0", json!({})),
            r#"">=2.9.0" allows both older charts and charts from 2.12.5"#,
        ),
        (build_release("${VERSION}", json!({})), "is neither a version nor a range"),
        (build_release("2.12.6", json!({"postRenderers": patch})), "postRenderers"),
        (build_application(json!({"valueFiles": ["$values/a.yaml"]})), r#""$values/a.yaml""#),
        (build_object("argoproj.io/v1alpha1", "ApplicationSet", template), "ApplicationSet"),
        (build_deployment("latest", json!([])), r#""r:latest" has no tag vX.Y.Z"#),
        (build_deployment("v2.12.6", json!(["$(FLAGS)"])), "$(VAR)"),
    ] {
        assert_unknown_cause(&[&object], cause);
    }
}

#[test]
fn reports_only_declarations_that_differ_from_base() {
    let release = build_release("2.x", json!({}));
    let resized = build_release("2.x", json!({"values": {"resources": {"limits": {"cpu": "1"}}}}));
    assert!(find_changes(&[&release], &[&resized]).is_empty());
    let [old, new] = ["latest", "stable"].map(|tag| build_deployment(tag, json!([])));
    assert!(find_changes(&[&old], &[&old]).is_empty());
    assert_eq!(find_changes(&[&old], &[&new]).len(), 1);
    let removal = find_changes(&[&release], &[]).pop_first().unwrap().1;
    assert!(matches!(removal.proposed_states.as_slice(), [ProposedReplicatorState::Stopped(_)]));
}
