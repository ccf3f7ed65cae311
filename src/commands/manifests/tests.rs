use serde_json::{Value, json};

use super::files::add_file;
use super::rules::manifest::{Manifest, UNKNOWN_FINGERPRINT, UnlistedKeyPolicy};
use super::rules::set::Manifests;
use crate::k8s::digest::{KeyFingerprints, compute_fingerprint};
use crate::k8s::kind::Kind;
use crate::k8s::names::{
    ALLOW_PUSH_FROM, APPROVE, IGNORE, PRIOR_TARGETS, REPLICATE_TO, REPLICATED_FROM_VERSION,
};
use crate::k8s::object::Labels;
use crate::k8s::object_key::ObjectKey;

const BASE_YAML: &str = "# Source: chart\n---\n---\napiVersion: v1\nkind: Namespace\nmetadata: {name: b, labels: {tier: db, tier: web}}\n\
    ---\napiVersion: v1\nkind: Secret\nmetadata:\n  name: db\n  annotations:\n    replicator.v1.mittwald.de/replicate-to: a,b\n\
    stringData: {password: hunter2}\n";

fn parse_manifests(bytes: impl AsRef<[u8]>) -> Result<Manifests, String> {
    let mut manifests = Manifests::default();
    let result = add_file(&mut manifests, "app.yaml", bytes.as_ref(), "home")
        .and_then(|()| manifests.check_errors(&Manifests::default()));
    result.map(|_| manifests).map_err(|error| format!("{error:#}"))
}

fn build_map(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

#[test]
fn parses_all_kubectl_input_forms_identically() {
    let expected = parse_manifests(BASE_YAML).unwrap();
    let source = &expected.objects[&ObjectKey::new(Kind::Secret, "home", "db")];
    assert_eq!(source.annotations[REPLICATE_TO], "a,b");
    assert_eq!(source.keys["password"], compute_fingerprint(b"hunter2"));
    assert_eq!(expected.namespaces["b"].labels["tier"], "web");

    let metadata = json!({"name": "db", "annotations": {REPLICATE_TO: "a,b"}});
    let untyped = json!({"metadata": metadata, "data": {"password": "aHVudGVy\nMg=="}});
    let typed_list = json!({"apiVersion": "v1", "kind": "SecretList", "items": [untyped]});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "b", "labels": {"tier": "web"}}});
    let list = json!({"kind": "List", "items": [namespace, typed_list]});
    let utf_16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let encodings: Vec<Vec<u8>> = vec![
        BASE_YAML.replace('\n', "\r\n").into(),
        BASE_YAML.trim_end().into(),
        format!("\u{feff}{BASE_YAML}").into(),
        BASE_YAML.replace("---\napi", "---\n\u{feff}api").into(),
        BASE_YAML.replace("---\n", "---# Source: x\n").into(),
        BASE_YAML.replace("---\n", "...\n--- \t\n").into(),
        BASE_YAML.replace("  name: db", "  name: db\n  labels: {commit: 12e03456}").into(),
        BASE_YAML.replace("  name: db", "  <<: {name: other}\n  name: db").into(),
        BASE_YAML.replace("  name: db", "  uid: u\n  <<: [{name: db}, {name: other}]").into(),
        BASE_YAML.replace("  name: db", &format!("{}  name: db", "  # note\n".repeat(99))).into(),
        BASE_YAML
            .replace("stringData", "ports: {80: a, on: b, <<: {x: [1.5, ~, -1]}}\nstringData")
            .into(),
        [BASE_YAML.as_bytes(), b"# caf\xe9"].concat(),
        utf_16(BASE_YAML),
        utf_16(&list.to_string()),
        format!("\u{feff}{list:#}").into(),
        serde_saphyr::to_string(&list).unwrap().into(),
        format!("{namespace}\n{typed_list}").into(),
        format!("{namespace}\n---\n{typed_list} # note\n---\nkind: List\nitems:").into(),
    ];
    for (index, encoded) in encodings.iter().enumerate() {
        assert_eq!(parse_manifests(encoded).as_ref(), Ok(&expected), "form {index}");
    }
}

#[test]
fn rejects_invalid_input_with_location_and_without_values() {
    let with_custom_resource =
        |body: &str| format!("{BASE_YAML}---\napiVersion: example.com/v1\nkind: Chart\n{body}");
    let with_namespace_field =
        |field: &str| BASE_YAML.replace("labels: {tier: db, tier: web}", field);
    let levels = (1..9)
        .map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)));
    let long_value = "hunter2".repeat(5000);
    for (text, cause) in [
        (BASE_YAML.replace("hunter2}", "hunter2"), "at line 8: line 14 is neither"),
        (
            BASE_YAML.replace("a,b", "42"),
            "Secret db: the values in annotations must all be strings",
        ),
        (BASE_YAML.replace("a,b", "12e03456"), "Quote it"),
        (BASE_YAML.replace("stringData", "data"), r#""password" in its data is not base64"#),
        (BASE_YAML.replace("kind: Secret", "kind: secret"), "case-sensitive"),
        (BASE_YAML.replace("name: db", "name: DB"), r#"the name "DB""#),
        (BASE_YAML.replace("  name: db\n", ""), r#"the name """#),
        (BASE_YAML.replace("  name: db", "  name: db\n  <<: {name: x}"), "Put << first"),
        (BASE_YAML.replace("  name: db", "  <<: {name: x}\n  <<: {name: db}"), "Put << first"),
        (BASE_YAML.replace("  name: db", "  <<: {name: x, name: db}"), "or remove one"),
        (BASE_YAML.replace("web}}\n---", "web}}\n..."), "kubectl would skip"),
        (BASE_YAML.replace('\n', "\r"), "kubectl would skip"),
        (BASE_YAML.replace("---\napi", "--- api"), "line 3 has content after ---"),
        (BASE_YAML.replace("chart\n", "chart\u{2028}"), "line separator"),
        (format!("{BASE_YAML}items: []"), "must end in List"),
        ("hunter2".into(), "not part of a Kubernetes object"),
        (r#"["hunter2"]"#.into(), "not a Kubernetes object"),
        ("resources: [db.yaml]".into(), "If it is a kustomization"),
        ("kind: Kustomization".into(), "kubectl kustomize"),
        ("{apiVersion: kustomize.config.k8s.io/v1alpha1, kind: Component}".into(), "kustomize"),
        (
            BASE_YAML.replace("Secret", "ENC[AES256_GCM,data:x]"),
            "SOPS has encrypted the whole document",
        ),
        (
            r#"{"data": "ENC[AES256_GCM,data:x]", "sops": {}}"#.into(),
            "SOPS has encrypted the whole document",
        ),
        (BASE_YAML.replace("a,b", "ENC[AES256_GCM,data:x]"), "SOPS has encrypted the key"),
        (
            with_custom_resource(&format!("values: {{{REPLICATE_TO}: hunter2}}")),
            "line 16: Chart : the document contains",
        ),
        (
            with_custom_resource(r"set: replicator\.v1\.mittwald\.de/replicate-to"),
            "the document contains",
        ),
        (BASE_YAML.replace("annotations", "labels"), "Secret db: the document contains"),
        (
            with_namespace_field(&format!("annotations: {{{REPLICATE_TO}: hunter2}}")),
            "no effect on a Namespace",
        ),
        (
            with_namespace_field(&format!("labels: {{{ALLOW_PUSH_FROM}: hunter2}}")),
            "no effect as a label",
        ),
        (
            with_namespace_field(&format!("annotations: {{{ALLOW_PUSH_FROM}: [hunter2]}}")),
            "must all be strings",
        ),
        (
            with_custom_resource(&format!("a0: &a0 x\n{}", String::from_iter(levels))),
            "the aliases add over",
        ),
        (
            with_custom_resource(&format!("a: &a {long_value}\nb: [{}]", "*a,".repeat(300))),
            "the aliases add over",
        ),
    ] {
        let error = parse_manifests(&text).expect_err(&text);
        assert!(error.contains(cause) && !error.contains("hunter2"), "{cause}: {error}");
    }
    let flux = "{apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization}";
    assert_eq!(parse_manifests(format!("# {REPLICATE_TO}\n{flux}")).unwrap().object_count, 1);
}

#[test]
fn derives_secret_from_operator_resource() {
    let targets = json!({"annotations": {REPLICATE_TO: "a"}});
    let describe_secret = |version: &str, kind: &str, spec: Value| {
        let metadata = json!({"name": "own", "annotations": {REPLICATE_TO: "own"}});
        let resource =
            json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec});
        let (key, manifest) = parse_manifests(resource.to_string())?.objects.pop_first().unwrap();
        let keys = Vec::from_iter(manifest.keys.into_keys()).join(",");
        Ok::<_, String>(format!(
            "{} to {}: {keys} {:?}",
            key.name, manifest.annotations[REPLICATE_TO], manifest.unlisted_keys
        ))
    };
    let certificate = |spec| describe_secret("cert-manager.io/v1", "Certificate", spec);
    let spec = json!({
        "secretName": "tls", "secretTemplate": targets,
        "additionalOutputFormats": [{"type": "DER"}], "keystores": {"jks": {"create": true}},
    });
    assert_eq!(certificate(spec).unwrap(), "tls to a: key.der,keystore.jks,tls.crt,tls.key Keep");
    let misplaced = certificate(json!({"secretName": "tls"})).unwrap_err();
    assert!(misplaced.contains("only from spec.secretTemplate.annotations"));

    let external = |target: Value, data_from: Value| {
        let spec = json!({"target": target, "data": [{"secretKey": "k"}], "dataFrom": data_from});
        describe_secret("external-secrets.io/v1", "ExternalSecret", spec)
            .unwrap_or_else(|error| error)
    };
    let template = json!({"metadata": targets, "data": {"url": "{{ .k }}"}});
    let merging = json!({"metadata": targets, "data": {"url": ""}, "mergePolicy": "Merge"});
    let computed = json!({"metadata": {"annotations": {REPLICATE_TO: "{{ .k }}"}}});
    for (target, data_from, expected) in [
        (json!(null), json!([]), "own to own: k Remove"),
        (json!({"name": "db"}), json!([{}]), "db to own: k Keep"),
        (json!({"creationPolicy": "Merge"}), json!([]), "own to own: k Keep"),
        (json!({"template": {"metadata": targets}}), json!([]), "own to a: k Remove"),
        (json!({"template": template}), json!([{}]), "own to a: url Remove"),
        (json!({"template": merging}), json!([]), "own to a: k,url Remove"),
        (json!({"template": {}}), json!([]), "only from spec.target.template.metadata.annotations"),
        (
            json!({"template": computed}),
            json!([]),
            "is a template, which secret-steward does not render",
        ),
    ] {
        let actual = external(target, data_from);
        assert!(actual.ends_with(expected), "{actual}");
    }

    let spec = json!({"encryptedData": {"k": "AgB"}, "template": template});
    assert_eq!(
        describe_secret("bitnami.com/v1alpha1", "SealedSecret", spec).unwrap(),
        "own to a: k,url Remove"
    );
}

#[test]
fn apply_removes_fields_of_base_or_assumed_base() {
    let stored = [REPLICATE_TO, IGNORE, APPROVE, PRIOR_TARGETS, REPLICATED_FROM_VERSION];
    let stored = build_map(&stored.map(|key| (key, "x")));
    let base = Manifest { annotations: build_map(&[(IGNORE, "x")]), ..Manifest::default() };
    let list_removed = |manifest: &Manifest, base| {
        let remaining = manifest.apply_annotations(&stored, base);
        Vec::from_iter(stored.keys().filter(|key| !remaining.contains_key(*key)).cloned())
    };
    let sealed = Manifest { replaces_annotations: true, ..Manifest::default() };
    assert_eq!(list_removed(&Manifest::default(), Some(&base)), [IGNORE]);
    assert_eq!(list_removed(&Manifest::default(), None), [REPLICATE_TO, IGNORE]);
    assert_eq!(list_removed(&sealed, Some(&base)), [REPLICATE_TO, IGNORE]);

    let keys = build_map(&[("a", "1"), ("b", "2"), ("c", "3")]);
    let base = Manifest { keys: build_map(&[("b", "2")]), ..Manifest::default() };
    let apply = |other_keys, annotations: &Labels, base| -> KeyFingerprints {
        let manifest = Manifest {
            keys: build_map(&[("a", UNKNOWN_FINGERPRINT)]),
            unlisted_keys: other_keys,
            ..Manifest::default()
        };
        manifest.apply_keys(&keys, annotations, base)
    };
    let no_annotations = &Labels::new();
    assert_eq!(
        apply(UnlistedKeyPolicy::RemoveIfManaged, no_annotations, Some(&base)),
        build_map(&[("a", "1"), ("c", "3")])
    );
    assert_eq!(
        apply(UnlistedKeyPolicy::RemoveIfManaged, no_annotations, None),
        build_map(&[("a", "1")])
    );
    assert_eq!(apply(UnlistedKeyPolicy::RemoveIfManaged, &stored, None), keys);
    assert_eq!(
        apply(UnlistedKeyPolicy::Remove, no_annotations, Some(&base)),
        build_map(&[("a", "1")])
    );
    assert_eq!(apply(UnlistedKeyPolicy::Keep, no_annotations, None), keys);
}
