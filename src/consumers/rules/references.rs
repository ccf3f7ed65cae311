//! Finds the Secrets, ConfigMaps and ServiceAccounts that one object references.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::PodStatus;
use serde::Deserialize;
use serde_json::Value;

use super::consumers::{Consumer, Reference, ReferenceKind};
use super::containers::{self, ContainerInput};
use super::kinds::{
    CROSS_NAMESPACE_KINDS, ConsumerKind, INGRESS, POD, ROLE, SERVICE_ACCOUNT, STORAGE_CLASS,
    WORKLOADS,
};
use crate::k8s::kind::Kind;
use crate::k8s::names::{
    OPENSHIFT_PULL_SECRET_REF, OPENSHIFT_TOKEN_SECRET, REPLICATE_FROM, has_only_dns_label_chars,
    is_subdomain,
};
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;

/// The wildcard namespace. A reference with this namespace matches the name in every namespace.
pub const ANY_NAMESPACE: &str = "";

/// The maximum length of a reference of the form `NAMESPACE/NAME`.
const MAX_REFERENCE_LENGTH: usize = 320;
const TEMPLATE_ANNOTATION_PATHS: [&str; 2] =
    ["/template/metadata/annotations", "/jobTemplate/spec/template/metadata/annotations"];

/// The fields of any [`ConsumerKind`] that are needed to find and classify its references.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConsumerFields {
    spec: Value,
    status: ConsumerStatusFields,
    parameters: Value,
    rules: Value,
    secrets: Value,
    image_pull_secrets: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConsumerStatusFields {
    phase: Value,
    conditions: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodWithStatus {
    status: PodStatus,
}

/// Returns the references of an object of a known `kind`. `json` is the full object.
pub fn find_references(
    kind: ConsumerKind,
    object: &Metadata,
    json: &str,
) -> serde_json::Result<Vec<(ObjectKey, Reference)>> {
    let manifest: ConsumerFields = serde_json::from_str(json)?;
    let claim_namespace = manifest.spec.pointer("/claimRef/namespace").and_then(Value::as_str);
    let max_reference_kind = if !WORKLOADS.contains(&kind) {
        ReferenceKind::NonBlocking
    } else if kind == POD && object.is_terminating() {
        // A terminating pod may still be running, and its replacement may need the same objects.
        ReferenceKind::Mention
    } else if is_inactive(kind, object, &manifest) {
        ReferenceKind::Possible
    } else {
        ReferenceKind::Required
    };
    let namespace = claim_namespace.unwrap_or(&object.namespace);
    let mut collector = ReferenceCollector {
        default_namespace: namespace,
        max_reference_kind,
        references: Vec::new(),
    };
    collector.visit_value(&manifest.spec);
    match kind {
        POD if !is_terminal_phase(&manifest.status) => {
            let PodWithStatus { status } = serde_json::from_str(json)?;
            for input in containers::list_inputs(&manifest.spec, &status) {
                collector.visit_container_input(&input);
            }
        }
        SERVICE_ACCOUNT => {
            collector.add_references(Kind::Secret, &manifest.secrets, ReferenceKind::NonBlocking);
            collector
                .add_typed_references(&manifest.image_pull_secrets, ReferenceKind::NonBlocking);
            collector.add_secret_list(object.annotations.get(OPENSHIFT_PULL_SECRET_REF));
        }
        // Ingress controllers also read Secret names from annotations such as `auth-secret`.
        INGRESS => {
            for key in object.annotations.keys().filter(|key| key.contains("secret")) {
                collector.add_secret_list(object.annotations.get(key));
            }
        }
        STORAGE_CLASS => collector.add_storage_class_parameters(&manifest.parameters),
        ROLE => collector.add_resource_names(&manifest.rules),
        _ => {}
    }
    let object_annotations = object
        .annotations
        .keys()
        .filter_map(|key| object.annotations.get_with_limit(key, MAX_REFERENCE_LENGTH));
    let templates = TEMPLATE_ANNOTATION_PATHS
        .iter()
        .filter_map(|path| manifest.spec.pointer(path)?.as_object());
    let template_annotations = templates
        .flat_map(|annotations| annotations.values())
        .filter_map(Value::as_str)
        .map(String::from);
    for value in object_annotations.chain(template_annotations) {
        collector.add_mention(kind, &object.namespace, &value);
    }
    let owner = find_owner_workload(kind, object).map(Arc::new);
    collector.references.iter_mut().for_each(|(_, reference)| reference.owner.clone_from(&owner));
    Ok(collector.references)
}

/// Returns the references in the annotations of an object of a replicated `kind`.
pub fn find_annotation_references(
    kind: Kind,
    object: &Metadata,
) -> impl Iterator<Item = (ObjectKey, Reference)> {
    // An OpenShift pull secret references the token Secret from which it was generated.
    let token =
        if kind == Kind::Secret { object.annotations.get(OPENSHIFT_TOKEN_SECRET) } else { None };
    let token = token.map(|name| ObjectKey::new(kind, &object.namespace, &name));
    let source = parse_pull_source(kind, object)
        .map(|source| (source, Reference::with_all_keys(ReferenceKind::PullTarget)));
    token
        .map(|token| (token, Reference::with_all_keys(ReferenceKind::NonBlocking)))
        .into_iter()
        .chain(source)
}

/// Returns the source in the `replicate-from` annotation of `object`. The reference counts even if
/// the source does not allow the pull, because the replicator may run with `-allow-all`.
pub fn parse_pull_source(kind: Kind, object: &Metadata) -> Option<ObjectKey> {
    let annotation = object.annotations.get(REPLICATE_FROM)?;
    let (namespace, name) =
        annotation.split_once('/').filter(|(namespace, _)| !namespace.is_empty())?;
    Some(ObjectKey::new(kind, namespace, name))
}

/// Whether the workload will start no more containers.
fn is_inactive(
    kind: ConsumerKind,
    object: &Metadata,
    ConsumerFields { spec, status, .. }: &ConsumerFields,
) -> bool {
    match kind.name {
        _ if kind == POD => is_terminal_phase(status),
        "Job" => iterate_items(&status.conditions).any(|condition| {
            matches!(get_string_field(condition, "type"), Some("Complete" | "Failed"))
                && get_string_field(condition, "status") == Some("True")
        }),
        "ReplicaSet" | "ReplicationController" => {
            object.controller().is_some()
                && spec.get("replicas").is_some_and(|replicas| replicas == 0)
        }
        _ => false,
    }
}

fn is_terminal_phase(pod_status: &ConsumerStatusFields) -> bool {
    pod_status.phase == "Succeeded" || pod_status.phase == "Failed"
}

/// Returns the workload that controls `object`. The owner's kind must precede `kind` in
/// [`WORKLOADS`], so owner chains cannot form a cycle.
fn find_owner_workload(kind: ConsumerKind, object: &Metadata) -> Option<Consumer> {
    let kind_index = WORKLOADS.iter().position(|workload| *workload == kind)?;
    let owner = object.controller()?;
    let is_workload = WORKLOADS.iter().take(kind_index).any(|workload| workload.name == owner.kind);
    let namespace = object.namespace.clone();
    is_workload.then_some(Consumer { kind: owner.kind, namespace, name: owner.name })
}

struct ReferenceCollector<'a> {
    /// The namespace of a reference that does not specify one.
    default_namespace: &'a str,
    /// The upper bound on the [`ReferenceKind`] of this object's references.
    max_reference_kind: ReferenceKind,
    references: Vec<(ObjectKey, Reference)>,
}

impl ReferenceCollector<'_> {
    /// Collects the references under `parent` recursively. Matching on field names covers templates
    /// at any depth and every volume type.
    fn visit_value(&mut self, parent: &Value) {
        parent.as_array().into_iter().flatten().for_each(|item| self.visit_value(item));
        for (field, value) in parent.as_object().into_iter().flatten() {
            match field.as_str() {
                // A template's labels and annotations, and selectors, have arbitrary keys that
                // could match the field names below.
                "metadata" | "selector" | "nodeSelector" => {}
                "imagePullSecrets" => self.add_typed_references(value, ReferenceKind::ImagePull),
                "secretName" => self.add_references(Kind::Secret, parent, ReferenceKind::Required),
                "secret" | "secretRef" | "secretKeyRef" => {
                    self.add_references(Kind::Secret, value, ReferenceKind::Required);
                }
                _ if field.ends_with("SecretRef") => {
                    self.add_references(Kind::Secret, value, ReferenceKind::Required);
                }
                "configMap" | "configMapRef" | "configMapKeyRef" => {
                    self.add_references(Kind::ConfigMap, value, ReferenceKind::Required);
                }
                "certificateRefs"
                | "caCertificateRefs"
                | "clientCertificateRef"
                | "parametersRef" => {
                    for reference in iterate_items(value) {
                        let kind = get_string_field(reference, "kind").unwrap_or("Secret");
                        if (field.as_str(), kind) == ("certificateRefs", "Secret") {
                            self.add_typed_references(reference, ReferenceKind::NonBlocking);
                        } else if let Some(kind) =
                            Kind::ALL.into_iter().find(|candidate| candidate.name() == kind)
                        {
                            self.add_references(kind, reference, ReferenceKind::NonBlocking);
                        }
                    }
                }
                "containers" => {
                    let account =
                        get_string_field(parent, "serviceAccountName").unwrap_or("default");
                    self.add_reference(
                        Kind::ServiceAccount,
                        None,
                        account,
                        Reference::with_all_keys(ReferenceKind::Required),
                    );
                    self.visit_value(value);
                }
                _ => self.visit_value(value),
            }
        }
    }

    /// Collects the references in `input`, and records the container's start time on each.
    fn visit_container_input(&mut self, input: &ContainerInput) {
        let previous_count = self.references.len();
        self.visit_value(input.spec);
        for (_, reference) in self.references.iter_mut().skip(previous_count) {
            reference.running_since = Some(input.started_at);
            reference.read_at = input.is_read_once.then_some(input.started_at);
        }
    }

    /// Adds the Secrets in `entries`, for a consumer that checks their type.
    fn add_typed_references(&mut self, entries: &Value, reference_kind: ReferenceKind) {
        let previous_count = self.references.len();
        self.add_references(Kind::Secret, entries, reference_kind);
        for (_, reference) in self.references.iter_mut().skip(previous_count) {
            reference.requires_type = true;
        }
    }

    /// Adds `entries`, which is a single reference object or an array of them.
    fn add_references(&mut self, kind: Kind, entries: &Value, reference_kind: ReferenceKind) {
        for entry in iterate_items(entries) {
            let get_first_field =
                |names: [&str; 2]| names.into_iter().find_map(|name| get_string_field(entry, name));
            let Some(name) = get_first_field(["secretName", "name"]) else { continue };
            let projected = entry.get("items").into_iter().flat_map(iterate_items);
            let keys: BTreeSet<_> = projected
                .chain([entry])
                .filter_map(|item| get_string_field(item, "key"))
                .map(String::from)
                .collect();
            let is_optional = entry.get("optional").is_some_and(|optional| optional == true);
            let reference = Reference {
                kind: if is_optional { ReferenceKind::NonBlocking } else { reference_kind },
                keys: Some(keys).filter(|keys| !keys.is_empty()),
                ..Reference::default()
            };
            self.add_reference(
                kind,
                get_first_field(["secretNamespace", "namespace"]),
                name,
                reference,
            );
        }
    }

    /// Adds each Secret in `list`, a comma-separated list of `NAME` or `NAMESPACE/NAME` items.
    fn add_secret_list(&mut self, list: Option<String>) {
        for item in list.iter().flat_map(|list| list.split(',')).map(str::trim) {
            let (namespace, name) = item.split_once('/').unwrap_or(("", item));
            self.add_reference(
                Kind::Secret,
                Some(namespace),
                name,
                Reference::with_all_keys(ReferenceKind::NonBlocking),
            );
        }
    }

    /// Adds the annotation `value` as a mention of both a Secret and a ConfigMap. Third-party
    /// controllers read Secret names from too many annotation keys to enumerate.
    fn add_mention(&mut self, consumer_kind: ConsumerKind, consumer_namespace: &str, value: &str) {
        // A cluster-scoped consumer has an empty namespace, which equals `ANY_NAMESPACE`.
        let (namespace, name) =
            value.trim().split_once('/').unwrap_or((consumer_namespace, value.trim()));
        // A namespaced scan lists only `CROSS_NAMESPACE_KINDS` in other namespaces, and a
        // cluster-wide scan must return the same consumers.
        let is_in_scope = namespace == consumer_namespace
            || (has_only_dns_label_chars(namespace)
                && CROSS_NAMESPACE_KINDS.contains(&consumer_kind));
        if is_in_scope && is_subdomain(name) {
            let reference =
                Reference::with_all_keys(ReferenceKind::Mention.min(self.max_reference_kind));
            let keys =
                [Kind::Secret, Kind::ConfigMap].map(|kind| ObjectKey::new(kind, namespace, name));
            self.references.extend(keys.map(|key| (key, reference.clone())));
        }
    }

    /// Adds the `resourceNames` in a Role's `rules`. They are the only evidence of an application
    /// that reads an object through the API.
    fn add_resource_names(&mut self, rules: &Value) {
        for rule in iterate_items(rules) {
            let get_strings = |field| {
                rule.get(field).into_iter().flat_map(iterate_items).filter_map(Value::as_str)
            };
            for kind in [Kind::Secret, Kind::ConfigMap] {
                if get_strings("resources")
                    .any(|resource| resource == kind.plural() || resource == "*")
                {
                    get_strings("resourceNames").for_each(|name| {
                        self.add_reference(
                            kind,
                            None,
                            name,
                            Reference::with_all_keys(ReferenceKind::Mention),
                        )
                    });
                }
            }
        }
    }

    /// Adds the Secrets in a StorageClass's `parameters`. The name and the namespace are a pair of
    /// parameters, such as `csi.storage.k8s.io/node-stage-secret-name` and
    /// `csi.storage.k8s.io/node-stage-secret-namespace`.
    fn add_storage_class_parameters(&mut self, parameters: &Value) {
        for (key, name) in parameters.as_object().into_iter().flatten() {
            let normalized_key = key.to_lowercase().replace('-', "");
            let Some(name) = name.as_str() else { continue };
            if normalized_key.ends_with("secretname") || normalized_key.ends_with("secretref") {
                let name_key =
                    key.strip_suffix("Ref").map_or(key.clone(), |prefix| format!("{prefix}Name"));
                // A template such as `${pvc.namespace}` can expand to any namespace.
                let namespace = get_string_field(parameters, &format!("{name_key}space"))
                    .filter(|namespace| !namespace.contains('$'));
                self.add_reference(
                    Kind::Secret,
                    namespace,
                    name,
                    Reference::with_all_keys(ReferenceKind::NonBlocking),
                );
            }
        }
    }

    fn add_reference(
        &mut self,
        kind: Kind,
        namespace: Option<&str>,
        name: &str,
        reference: Reference,
    ) {
        let namespace =
            namespace.filter(|namespace| !namespace.is_empty()).unwrap_or(self.default_namespace);
        let reference =
            Reference { kind: reference.kind.min(self.max_reference_kind), ..reference };
        self.references.push((ObjectKey::new(kind, namespace, name), reference));
    }
}

/// Iterates over the items of `value` if it is an array, and otherwise yields `value` itself.
fn iterate_items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter()
}

fn get_string_field<'a>(object: &'a Value, field: &str) -> Option<&'a str> {
    object.get(field)?.as_str()
}
