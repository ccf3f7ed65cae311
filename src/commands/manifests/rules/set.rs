//! The data that a preview retains from a set of manifests. A manifest that may affect replication
//! but cannot be interpreted is an error, unless the base has the same document.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::document::{string_at, value_at};
use super::manifest::{Manifest, NamespaceManifest, SOPS_PREFIX};
use super::operators::OPERATORS;
use super::prune_exemption::find_prune_exemption;
use super::replicator::chart::CHART_NAME;
use super::replicator::documents::ReplicatorDocuments;
use crate::consumers::rules::consumers::{Consumer, Reference};
use crate::consumers::rules::kinds::{
    CROSS_NAMESPACE_KINDS, ConsumerKind, is_built_in_group, list_namespaced_kinds,
};
use crate::consumers::rules::references;
use crate::k8s::digest::compute_digest;
use crate::k8s::kind::Kind;
use crate::k8s::names::{APP, LAST_APPLIED, REPLICATOR_PREFIX};
use crate::k8s::object::PartialObject;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::{format_quoted_list, sanitize_line};

const MAX_TITLE_LENGTH: usize = 120;

#[derive(Debug, Default, PartialEq)]
pub struct Manifests {
    /// A later manifest of the same object replaces an earlier one, unless their owning operators
    /// differ. Then the two are merged.
    pub objects: BTreeMap<ObjectKey, Manifest>,
    pub namespaces: BTreeMap<String, NamespaceManifest>,
    /// The manifests that install the replicator itself.
    pub replicator: ReplicatorDocuments,
    /// The objects that workloads and other consumers among the manifests reference.
    pub references: Vec<(ObjectKey, Arc<Consumer>, Reference)>,
    /// The consumers that stay in the cluster if their manifest is removed.
    pub prune_exempt_consumers: BTreeSet<Arc<Consumer>>,
    /// The title and the digest of each custom resource whose effect the preview does not model.
    pub unmodelled_resources: BTreeSet<(String, String)>,
    /// The documents that could not be interpreted, in the order of the input.
    pub errors: Vec<DocumentError>,
    /// The number of objects of any kind, including those in `errors`.
    pub object_count: usize,
}

#[derive(Debug, PartialEq)]
pub struct DocumentError {
    /// Identifies the document's content, regardless of its file and line.
    pub digest: String,
    pub message: String,
}

impl Manifests {
    /// Returns a warning for each document that could not be interpreted, and that `base` also has.
    /// Fails on the first such document that only one of the two sets has.
    pub fn check_errors(&self, base: &Self) -> Result<Vec<String>> {
        for (set, other) in [(self, base), (base, self)] {
            let other_digests = BTreeSet::from_iter(other.errors.iter().map(|error| &error.digest));
            let mut errors = set.errors.iter();
            if let Some(error) = errors.find(|error| !other_digests.contains(&error.digest)) {
                bail!("cannot use {}", error.message);
            }
        }
        let format_warning =
            |error: &DocumentError| format!("skipped an unchanged document in {}", error.message);
        Ok(self.errors.iter().map(format_warning).collect())
    }

    /// Returns a warning if an unmodelled custom resource was added, changed or removed since `base`.
    pub fn describe_unmodelled_changes(&self, base: &Self) -> Option<String> {
        let changed = self.unmodelled_resources.symmetric_difference(&base.unmodelled_resources);
        let titles = BTreeSet::from_iter(changed.map(|(title, _)| title.as_str()));
        (!titles.is_empty()).then(|| {
            let titles = format_quoted_list(titles, MAX_TITLE_LENGTH);
            format!("did not evaluate the objects that an operator generates from {titles}")
        })
    }

    /// `namespace` is the default if `object` has no `metadata.namespace`.
    pub fn add(&mut self, object: &mut Value, namespace: &str) -> Result<()> {
        self.object_count += 1;
        let header = ["/apiVersion", "/kind", "/metadata/name", "/metadata/namespace"];
        let [api_version, kind, name, _] =
            header.map(|path| string_at(object, path).unwrap_or_default());
        let mut values = header.iter().chain(&["/data"]).filter_map(|path| string_at(object, path));
        ensure!(
            !values.any(|value| value.starts_with(SOPS_PREFIX)),
            "SOPS has encrypted the whole document. Decrypt it first, or encrypt only data and \
             stringData"
        );
        ensure!(
            !kind.is_empty() && !api_version.is_empty(),
            "the document has no kind or no apiVersion. If it is a kustomization or a chart, pass \
             the rendered output"
        );
        let title = sanitize_line(&format!("{kind} {name}"), MAX_TITLE_LENGTH);
        let namespace = string_at(object, "/metadata/namespace").unwrap_or(namespace).to_string();
        remove_last_applied(object);
        self.add_object(object, &namespace).context(title.clone())?;
        self.add_references(object, &namespace).map_err(|_| anyhow!("{title} is not valid"))
    }

    fn add_object(&mut self, object: &Value, namespace: &str) -> Result<()> {
        let name = string_at(object, "/metadata/name").unwrap_or_default();
        let (group, kind) = parse_group_and_kind(object);
        let matches_kind = |candidate: &Kind| {
            candidate.name().eq_ignore_ascii_case(kind)
                && parse_api_group(candidate.api_version()) == group
        };
        let operator =
            OPERATORS.iter().find(|operator| (operator.group, operator.kind) == (group, kind));
        let mut declared = None;
        if let Some(known_kind) = Kind::ALL.into_iter().find(matches_kind) {
            ensure!(
                known_kind.name() == kind,
                "kinds are case-sensitive. Write {}",
                known_kind.name()
            );
            if !name.is_empty() || string_at(object, "/metadata/generateName").is_none() {
                declared = Some((
                    ObjectKey::new(known_kind, namespace, name),
                    Manifest::from_object(known_kind, object)?,
                ));
            }
        } else if let Some(operator) = operator {
            let secret = string_at(object, operator.name_pointer).unwrap_or(name);
            let key = ObjectKey::new(Kind::Secret, namespace, secret);
            declared = operator.derive_secret(object, name)?.map(|manifest| (key, manifest));
        } else if (group, kind) == ("", "Namespace") {
            self.namespaces.insert(name.into(), NamespaceManifest::from_object(object)?);
            return Ok(());
        }
        self.replicator.add(group, kind, namespace, object);

        let mut parsed_keys = declared.iter().flat_map(|(_, manifest)| manifest.annotations.keys());
        // secret-steward's webhook configurations name the annotations in their match conditions.
        let is_interpreted = parsed_keys.any(|key| key.starts_with(REPLICATOR_PREFIX))
            || (group == "admissionregistration.k8s.io" && name.starts_with(APP));
        let json = object.to_string();
        if operator.is_none() && !is_built_in_group(group) && !json.contains(CHART_NAME) {
            let title = format!("{kind} {namespace}/{name}");
            self.unmodelled_resources.insert((title, compute_digest(&json, 16)));
        }
        // Helm's --set escapes the dots.
        if !is_interpreted && json.replace('\\', "").contains(REPLICATOR_PREFIX) {
            let Some(operator) = operator else {
                bail!(
                    "the document contains a replicator annotation whose effect is unknown. Pass \
                     the generated objects, or omit the document"
                );
            };
            let path = operator.metadata_pointer.trim_start_matches('/').replace('/', ".");
            bail!("the generated Secret gets a replicator annotation only from {path}.annotations");
        }
        if let Some((key, manifest)) = declared {
            ensure!(key.kind.is_valid_name(&key.name), "the name {:?} is not valid", key.name);
            let manifest = match self.objects.remove(&key) {
                Some(previous) if previous.owner != manifest.owner => previous.merge(manifest),
                _ => manifest,
            };
            self.objects.insert(key, manifest);
        }
        Ok(())
    }

    fn add_references(&mut self, object: &mut Value, namespace: &str) -> serde_json::Result<()> {
        let (group, kind) = parse_group_and_kind(object);
        let matches_kind = |candidate: &ConsumerKind| {
            candidate.name == kind
                && candidate
                    .api_versions
                    .iter()
                    .any(|api_version| parse_api_group(api_version) == group)
        };
        let namespaced_kind =
            list_namespaced_kinds().find(matches_kind).map(|kind| (kind, namespace));
        let cross_namespace_kind =
            CROSS_NAMESPACE_KINDS.into_iter().find(matches_kind).map(|kind| (kind, ""));
        let Some((kind, namespace)) = namespaced_kind.or(cross_namespace_kind) else {
            return Ok(());
        };
        let metadata = value_at(object, "/metadata");
        let is_prune_exempt = find_prune_exemption(metadata).is_some();
        let name = string_at(metadata, "/name")
            .or(string_at(metadata, "/generateName"))
            .unwrap_or_default();
        let identity_patch = json!({"metadata": {"name": name, "namespace": namespace}});
        json_patch::merge(object, &identity_patch);
        let json = object.to_string();
        let PartialObject { metadata } = serde_json::from_str(&json)?;
        let consumer = Arc::new(Consumer::from_metadata(kind.name, &metadata));
        self.prune_exempt_consumers.extend(is_prune_exempt.then(|| consumer.clone()));
        let object_references = references::find_references(kind, &metadata, &json)?;
        self.references.extend(
            object_references
                .into_iter()
                .map(|(key, reference)| (key, consumer.clone(), reference)),
        );
        Ok(())
    }
}

/// Whether `object` configures Kustomize. Its inputs include files that are not manifests, so even an
/// unchanged kustomization can render differently.
pub fn is_kustomization(object: &Value) -> bool {
    let (group, kind) = parse_group_and_kind(object);
    group == "kustomize.config.k8s.io"
        || (kind == "Kustomization" && group != "kustomize.toolkit.fluxcd.io")
}

/// Removes kubectl's last-applied annotation, which is as large as the object.
pub fn remove_last_applied(object: &mut Value) {
    if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
        annotations.remove(LAST_APPLIED);
    }
}

fn parse_group_and_kind(object: &Value) -> (&str, &str) {
    let api_version = string_at(object, "/apiVersion").unwrap_or_default();
    (parse_api_group(api_version), string_at(object, "/kind").unwrap_or_default())
}

fn parse_api_group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}
