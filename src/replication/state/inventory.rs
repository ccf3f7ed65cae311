//! The inventory: the copies, by UID, that the controller has observed for one enforced source, and
//! the target removal that dropped each. The controller deletes only copies that are in an
//! inventory.
//!
//! Each inventory is a ConfigMap in the release namespace, so it survives the source's deletion and
//! controller restarts. Every later release must be able to read this format.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::target_removal::TargetRemoval;
use crate::k8s::digest::compute_digest;
use crate::k8s::kind::Kind;
use crate::k8s::names::{INVENTORY, REPLICATOR_PREFIX};
use crate::k8s::object::Metadata;
use crate::k8s::object_key::{ObjectKey, Revision};

const FORMAT: u64 = 1;
pub const INVENTORY_PREFIX: &str = "secret-steward-inventory-";
const DATA_KEY: &str = "inventory";
/// The limit per source namespace, so that no tenant can fill the release namespace.
pub const MAX_INVENTORIES: usize = 1000;
/// The limit per source. This many entries fit a ConfigMap's 1 MiB even with the longest names.
pub const MAX_COPIES: usize = 5000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Inventory {
    /// The UID of the canary's ConfigMap. It changes at each install, and not at an upgrade.
    pub release: String,
    /// `source_uid`, `targets_digest` and `ignored` describe the source as last observed.
    pub source_uid: String,
    pub targets_digest: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignored: bool,
    /// Keyed by the copy's namespace.
    pub copies: BTreeMap<String, InventoryEntry>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "changes")]
    pub removals: Vec<TargetRemoval>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InventoryEntry {
    pub uid: String,
    /// The ID of the removal that dropped the copy. `None` while a source targets the namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped_by: Option<String>,
    /// Whether a consumer was seen since `dropped_by` was set. Releases up to 0.3 did not store it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used: Option<bool>,
    /// The namespace of another source that targeted the copy after the inventory's source last
    /// did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared_with: Option<String>,
    /// The copy was restored from a backup and targeted afterwards, so it is not kept for
    /// that reason.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restored: bool,
}

/// An inventory, and the ConfigMap that it was read from.
#[derive(Clone, Debug)]
pub struct StoredInventory {
    pub config_map: String,
    pub revision: Revision,
    pub inventory: Inventory,
}

/// The JSON document in the ConfigMap's `inventory` key.
#[derive(Serialize, Deserialize)]
struct InventoryDocument<T> {
    format: u64,
    kind: String,
    namespace: String,
    name: String,
    #[serde(flatten)]
    inventory: T,
}

impl Inventory {
    pub fn find_removal(&self, id: &str) -> Option<&TargetRemoval> {
        self.removals.iter().find(|removal| removal.id == id)
    }

    /// Returns the entry for `namespace`, if the recorded copy has this `uid`.
    pub fn find_entry(&self, namespace: &str, uid: &str) -> Option<&InventoryEntry> {
        self.copies.get(namespace).filter(|entry| entry.uid == uid)
    }

    /// Returns the removal that dropped the copy with `uid` in `namespace`.
    pub fn find_removal_for_copy(&self, namespace: &str, uid: &str) -> Option<&TargetRemoval> {
        self.find_removal(self.find_entry(namespace, uid)?.dropped_by.as_ref()?)
    }

    /// Builds the ConfigMap that replaces `stored`, or a new one if `stored` is `None`.
    pub fn to_config_map(&self, source: &ObjectKey, stored: Option<&StoredInventory>) -> ConfigMap {
        let document = InventoryDocument {
            format: FORMAT,
            kind: source.kind.name().into(),
            namespace: source.namespace.clone(),
            name: source.name.clone(),
            inventory: self,
        };
        let text = serde_json::to_string(&document).unwrap_or_default();
        let name = match stored {
            Some(stored) => stored.config_map.clone(),
            None => self.build_config_map_name(source),
        };
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(name),
                resource_version: stored.map(|stored| stored.revision.resource_version.clone()),
                labels: Some([(INVENTORY.into(), "true".into())].into()),
                ..ObjectMeta::default()
            },
            data: Some([(DATA_KEY.into(), text)].into()),
            ..ConfigMap::default()
        }
    }

    /// Returns a name that every replica computes alike, and that can't be guessed without the
    /// release's UID. The replicator lets a tenant overwrite or delete any ConfigMap whose name
    /// they know.
    fn build_config_map_name(&self, source: &ObjectKey) -> String {
        let ObjectKey { kind, namespace, name } = source;
        let digest_input = format!("{}/{}/{namespace}/{name}", self.release, kind.name());
        format!("{INVENTORY_PREFIX}{}", compute_digest(&digest_input, 16))
    }
}

impl StoredInventory {
    /// Wraps `inventory` for a dry run, which writes no ConfigMap.
    pub fn new_unsaved(inventory: Inventory) -> Self {
        Self { config_map: String::new(), revision: Revision::default(), inventory }
    }

    /// Parses the ConfigMap, whose full object is `json`, into the source's key and its inventory.
    /// Returns `None` if it is not a trusted inventory in the current format.
    pub fn parse(config_map: &Metadata, json: &str) -> Option<(ObjectKey, Self)> {
        if is_written_by_replicator(config_map) || !config_map.labels().contains_key(INVENTORY) {
            return None;
        }
        let document: InventoryDocument<Inventory> =
            serde_json::from_str(&extract_inventory_text(json)?).ok()?;
        if document.format != FORMAT {
            return None;
        }
        let kind = Kind::from_kubectl_name(&document.kind).ok()?;
        let stored = Self {
            config_map: config_map.name.clone(),
            revision: Revision::from_metadata(config_map),
            inventory: document.inventory,
        };
        Some((ObjectKey::new(kind, &document.namespace, &document.name), stored))
    }
}

/// Returns the `resourceVersion` of a ConfigMap that occupies an inventory's name and may be
/// overwritten. Returns `None` for a valid inventory of this or a later release. `json` is the full
/// object.
pub fn find_replaceable_version(config_map: &Metadata, json: &str) -> Option<String> {
    let document =
        extract_inventory_text(json).and_then(|text| serde_json::from_str::<Value>(&text).ok());
    let has_later_format =
        document.and_then(|document| document.get("format")?.as_u64()) > Some(FORMAT);
    let is_inventory = StoredInventory::parse(config_map, json).is_some()
        || (has_later_format && !is_written_by_replicator(config_map));
    (!is_inventory).then(|| config_map.resource_version.clone())
}

fn extract_inventory_text(config_map: &str) -> Option<String> {
    serde_json::from_str::<ConfigMap>(config_map).ok()?.data?.remove(DATA_KEY)
}

/// A tenant can make the replicator push a ConfigMap into the release namespace, but such a
/// ConfigMap always has replicator annotations.
pub fn is_written_by_replicator(config_map: &Metadata) -> bool {
    config_map.annotations.keys().any(|key| key.starts_with(REPLICATOR_PREFIX))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::names::REPLICATED_FROM_VERSION;
    use crate::replication::state::policy::HoldPolicy;
    use crate::testing::{with_annotation, with_metadata};

    /// The exact output of release 0.3. Add samples for later formats; never change this one.
    const FORMAT_1: &str = concat!(
        r#"{"format":1,"kind":"Secret","namespace":"a","name":"db","release":"r","sourceUid":"s","#,
        r#""targetsDigest":"d","ignored":true,"copies":{"b":{"uid":"1"},"#,
        r#""c":{"uid":"2","droppedBy":"s-7"}},"changes":[{"id":"s-7","cause":"edit","version":7,"#,
        r#""doubt":"why","hold":{"above":2}},{"id":"2-9","cause":"sourceDeleted","version":9,"#,
        r#""hold":"whileInUse"},{"id":"3-9","cause":"relabel","version":9,"approved":true},"#,
        r#"{"id":"4-9","cause":"unseenEdit","version":9}]}"#
    );

    fn build_config_map(text: &str) -> Value {
        let metadata = json!({"name": "n", "resourceVersion": "5", "labels": {INVENTORY: "true"}});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"inventory": text}})
    }

    fn parse_config_map(config_map: &Value) -> Option<(ObjectKey, StoredInventory)> {
        with_metadata(config_map, |metadata| {
            StoredInventory::parse(metadata, &config_map.to_string())
        })
    }

    #[test]
    fn format_1_round_trips() {
        let (source, stored) = parse_config_map(&build_config_map(FORMAT_1)).unwrap();
        assert_eq!(source, ObjectKey::new(Kind::Secret, "a", "db"));
        assert_eq!(
            stored.inventory.find_removal_for_copy("c", "2").unwrap().hold_policy,
            Some(HoldPolicy::HoldAbove(2))
        );
        assert_eq!(stored.inventory.find_removal_for_copy("c", "another"), None);
        let written = stored.inventory.to_config_map(&source, Some(&stored));
        assert_eq!(json!(written), build_config_map(&FORMAT_1.replace(r#""doubt":"why","#, "")));
    }

    #[test]
    fn replaces_replicated_or_corrupt_config_map_but_not_later_format() {
        let later = FORMAT_1.replace(r#""format":1"#, r#""format":2"#);
        for (object, is_replaced) in [
            (with_annotation(&build_config_map(FORMAT_1), REPLICATED_FROM_VERSION, "1"), true),
            (with_annotation(&build_config_map(&later), REPLICATED_FROM_VERSION, "1"), true),
            (build_config_map(&later), false),
            (build_config_map("{"), true),
        ] {
            assert!(parse_config_map(&object).is_none());
            let version = with_metadata(&object, |metadata| {
                find_replaceable_version(metadata, &object.to_string())
            });
            assert_eq!(version.is_some(), is_replaced, "{object}");
        }
    }

    #[test]
    fn name_depends_on_release_and_source_key() {
        let build_name = |release: &str, kind, namespace, name| {
            let inventory = Inventory { release: release.into(), ..Inventory::default() };
            inventory.build_config_map_name(&ObjectKey::new(kind, namespace, name))
        };
        let names = std::collections::BTreeSet::from([
            build_name("r", Kind::Secret, "a", "db"),
            build_name("other", Kind::Secret, "a", "db"),
            build_name("r", Kind::ConfigMap, "a", "db"),
            build_name("r", Kind::Secret, "b", "db"),
            build_name("r", Kind::Secret, "a", "other"),
        ]);
        assert_eq!(names.len(), 5);
    }
}
