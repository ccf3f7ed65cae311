//! Field ownership, read from `metadata.managedFields`.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::names::LAST_APPLIED;
use super::object::Metadata;
use super::raw::decode;

/// The kubectl field managers that write a manifest. They are treated as one manager, because a
/// user alternates between these commands. Older kubectl versions and server-side apply use
/// `kubectl`.
const KUBECTL_MANIFEST_MANAGERS: [&str; 4] =
    ["kubectl", "kubectl-create", "kubectl-client-side-apply", "kubectl-replace"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct FieldManager {
    #[serde(rename = "manager")]
    pub name: String,
    /// `Apply` for a server-side apply, and otherwise `Update`.
    operation: String,
    /// The time at which the manager last set a field.
    pub time: Option<Timestamp>,
    #[serde(rename = "fieldsV1")]
    fields: OwnedFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OwnedFields {
    #[serde(rename = "f:type")]
    r#type: Option<IgnoredAny>,
    #[serde(rename = "f:roleRef")]
    role_ref: Option<IgnoredAny>,
    #[serde(rename = "f:subjects")]
    subjects: Option<IgnoredAny>,
    #[serde(rename = "f:secrets")]
    secrets: MapFields,
    #[serde(rename = "f:imagePullSecrets")]
    image_pull_secrets: Option<IgnoredAny>,
    #[serde(rename = "f:data")]
    data: MapFields,
    #[serde(rename = "f:binaryData")]
    binary_data: MapFields,
    /// Server-side apply records ownership of `stringData`, not of the `data` derived from it.
    #[serde(rename = "f:stringData")]
    string_data: MapFields,
    #[serde(rename = "f:metadata")]
    metadata: MetadataFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MetadataFields {
    #[serde(rename = "f:annotations")]
    annotations: MapFields,
    #[serde(rename = "f:labels")]
    labels: MapFields,
    #[serde(rename = "f:ownerReferences")]
    owner_references: MapFields,
}

/// The entries of one map that a manager owns.
#[derive(Default, Deserialize)]
struct MapFields(Option<BTreeMap<String, IgnoredAny>>);

impl MapFields {
    fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(BTreeMap::keys).filter_map(|field| field.strip_prefix("f:"))
    }

    /// Returns whether the manager created the map itself. `managedFields` marks this with the key
    /// `.`, and omits that key if the manager owns no entry of the map.
    fn was_created(&self) -> bool {
        self.0.as_ref().is_some_and(|fields| fields.is_empty() || fields.contains_key("."))
    }
}

/// Returns the field managers of `object`. The result is empty if `managedFields` is absent, or if
/// any entry can't be decoded.
pub fn parse_managers(object: &Metadata) -> Vec<FieldManager> {
    decode(object.managed_fields).unwrap_or_default()
}

/// Returns the `managedFields` of `new`, with ownership of the annotations in `keys` restored from
/// `old`. Returns `None` if no manager owned those annotations.
pub fn restore_annotation_managers(
    old: &Metadata,
    new: &Metadata,
    keys: &[&str],
) -> Option<Vec<Value>> {
    if keys.is_empty() {
        return None;
    }
    let old_entries = parse_entries(old)?;
    let mut new_entries = parse_entries(new)?;
    let mut has_changed = false;
    for mut entry in old_entries {
        let owned = entry.pointer("/fieldsV1/f:metadata/f:annotations").and_then(Value::as_object);
        let mut owned = owned.cloned().unwrap_or_default();
        owned.retain(|field, _| field.strip_prefix("f:").is_some_and(|key| keys.contains(&key)));
        if owned.is_empty() {
            continue;
        }
        let ownership_patch = json!({"fieldsV1": {"f:metadata": {"f:annotations": owned}}});
        let is_same_manager = |other: &&mut Value| {
            ["manager", "operation", "subresource"]
                .iter()
                .all(|field| other.get(field) == entry.get(field))
        };
        if let Some(existing_entry) = new_entries.iter_mut().find(is_same_manager) {
            json_patch::merge(existing_entry, &ownership_patch);
        } else {
            entry.as_object_mut()?.remove("fieldsV1");
            json_patch::merge(&mut entry, &ownership_patch);
            new_entries.push(entry);
        }
        has_changed = true;
    }
    has_changed.then_some(new_entries)
}

/// Decodes the complete `managedFields` entries, for use in a patch. Returns `None` above
/// `MAX_BYTES`, because decoded entries take many times the memory of their JSON.
fn parse_entries(object: &Metadata) -> Option<Vec<Value>> {
    const MAX_BYTES: usize = 64 * 1024;
    match object.managed_fields {
        None => Some(Vec::new()),
        Some(raw) if raw.get().len() <= MAX_BYTES => decode(Some(raw)),
        Some(_) => None,
    }
}

impl FieldManager {
    pub fn owns_type(&self) -> bool {
        self.fields.r#type.is_some()
    }

    pub fn owns_role_ref(&self) -> bool {
        self.fields.role_ref.is_some()
    }

    pub fn owns_subjects(&self) -> bool {
        self.fields.subjects.is_some()
    }

    /// Returns whether the manager owns the entry `name` in a ServiceAccount's `secrets`.
    pub fn owns_secret_entry(&self, name: &str) -> bool {
        let entries = self.fields.secrets.0.as_ref();
        entries.is_some_and(|entries| entries.contains_key(&format!("k:{}", json!({"name": name}))))
    }

    pub fn owns_image_pull_secrets(&self) -> bool {
        self.fields.image_pull_secrets.is_some()
    }

    /// Returns whether the manager removes a field that its next manifest omits, as Helm and both
    /// client-side and server-side apply do.
    pub fn applies_manifests(&self) -> bool {
        self.operation == "Apply"
            || self.name.starts_with("helm")
            || self.owns_annotation(LAST_APPLIED)
    }

    pub fn owns_annotation(&self, key: &str) -> bool {
        self.fields.metadata.annotations.keys().any(|owned| owned == key)
    }

    pub fn owns_label(&self, key: &str) -> bool {
        self.fields.metadata.labels.keys().any(|owned| owned == key)
    }

    pub fn owns_any_owner_reference(&self) -> bool {
        let mut fields = self.fields.metadata.owner_references.0.iter().flat_map(BTreeMap::keys);
        fields.any(|field| field.starts_with("k:"))
    }

    /// Returns the keys that the manager owns in a Secret, or in a ConfigMap's `data`.
    pub fn data_keys(&self) -> impl Iterator<Item = &str> {
        self.fields.data.keys().chain(self.fields.string_data.keys())
    }

    pub fn binary_keys(&self) -> impl Iterator<Item = &str> {
        self.fields.binary_data.keys()
    }

    /// Returns whether the manager wrote a ConfigMap's content, and created every content map that
    /// it wrote to as well as the annotations map.
    pub fn created_all_written_maps(&self) -> bool {
        let content = [&self.fields.data, &self.fields.binary_data];
        content.iter().any(|map| map.was_created())
            && content.iter().all(|map| map.0.is_none() || map.was_created())
            && self.fields.metadata.annotations.was_created()
    }

    pub fn created_any_map(&self) -> bool {
        let OwnedFields { data, binary_data, metadata, .. } = &self.fields;
        [data, binary_data, &metadata.annotations, &metadata.labels]
            .iter()
            .any(|map| map.was_created())
    }
}

/// Decides whether an update's field manager may remove an annotation that the webhook would
/// otherwise restore.
pub struct RequestFieldManager<'a> {
    old: &'a Metadata<'a>,
    new: &'a Metadata<'a>,
    /// The managers of `old`. They are parsed lazily, because few writes omit such an annotation.
    managers: OnceCell<Vec<FieldManager>>,
}

impl<'a> RequestFieldManager<'a> {
    pub fn new(old: &'a Metadata<'a>, new: &'a Metadata<'a>) -> Self {
        Self { old, new, managers: OnceCell::new() }
    }

    /// Returns whether the request's field manager owns the annotation `key` in the old object. An
    /// owner that omits the annotation removes it intentionally.
    pub fn owns_annotation(&self, key: &str) -> bool {
        let managers = self.managers.get_or_init(|| parse_managers(self.old));
        managers
            .iter()
            .any(|manager| self.matches_manager(&manager.name) && manager.owns_annotation(key))
    }

    /// Returns whether the request may remove `ignore`, `protect`, or an annotation that `protect`
    /// guards. A prior read is not sufficient, because many operators read an object and then
    /// replace all of its annotations.
    pub fn may_remove_guarded_annotation(&self, key: &str) -> bool {
        let name = &self.new.field_manager;
        let is_kubectl = name == "kubectl" || name.starts_with("kubectl-");
        !self.new.is_replace() && (is_kubectl || self.owns_annotation(key))
    }

    /// Returns whether `manager` is the request's field manager. A request without a field manager
    /// matches none.
    fn matches_manager(&self, manager: &str) -> bool {
        let name = self.new.field_manager.as_str();
        let are_both_kubectl = [manager, name]
            .iter()
            .all(|manager_name| KUBECTL_MANIFEST_MANAGERS.contains(manager_name));
        !name.is_empty() && (manager == name || are_both_kubectl)
    }
}
