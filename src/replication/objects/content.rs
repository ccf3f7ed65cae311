//! The content of a Secret or a ConfigMap, and how it differs from its source's. Only the commands
//! read content. No value or hash of a value is ever printed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use crate::k8s::digest::{KeyFingerprints, compute_fingerprint};
use crate::k8s::kind::Kind;
use crate::k8s::managed_fields::parse_managers;
use crate::k8s::names::{REPLICATE_FROM, REPLICATED_FROM_VERSION, REPLICATED_KEYS};
use crate::k8s::object::Metadata;
use crate::k8s::text::format_quoted_list;

const MAX_KEY_LIST_LENGTH: usize = 80;

#[derive(Clone, Default)]
pub struct ObjectContent {
    /// Content is compared by these, so that `values` can be discarded.
    pub fingerprints: KeyFingerprints,
    /// Needed only to search other objects for a value. Empty if the snapshot has discarded them.
    pub values: BTreeMap<String, Arc<[u8]>>,
    /// `None` for a ConfigMap.
    pub secret_type: Option<String>,
    pub is_immutable: bool,
    /// A pull target's owner creates it and chooses its type, so the type matters only if a
    /// consumer requires the source's.
    is_pull_target: bool,
    /// The keys that the replicator wrote, and removes when the source drops them.
    pub listed_keys: BTreeSet<String>,
    /// `binaryData` keys that the replicator wrote but no longer lists. It leaves such a key in
    /// each copy when the source drops it.
    stale_binary_keys: BTreeSet<String>,
}

/// How an object's content differs from its source's. Keys that a team added don't count.
#[derive(Clone, Debug, PartialEq)]
pub struct ContentDifference {
    pub message: String,
    /// No push can fix the difference, so the object must be re-created.
    pub requires_recreation: bool,
}

/// Redacts the content.
impl fmt::Debug for ObjectContent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Content")
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContentFields {
    data: Option<BTreeMap<String, Option<String>>>,
    binary_data: Option<BTreeMap<String, Option<String>>>,
    r#type: Option<String>,
    immutable: Option<bool>,
}

impl ObjectContent {
    /// `json` is the full object. Returns `None` if it doesn't parse as a Secret or a ConfigMap.
    pub fn parse(kind: Kind, object: &Metadata, json: &str) -> Option<Self> {
        let fields: ContentFields = serde_json::from_str(json).ok()?;
        let listed = object.annotations.get(REPLICATED_KEYS).unwrap_or_default();
        let mut content = Self {
            secret_type: (kind == Kind::Secret).then(|| fields.r#type.unwrap_or("Opaque".into())),
            is_immutable: fields.immutable == Some(true),
            is_pull_target: object.annotations.contains_key(REPLICATE_FROM),
            listed_keys: listed.split(',').map(String::from).collect(),
            ..Self::default()
        };
        for (key, text) in fields.data.into_iter().flatten() {
            let text = text.unwrap_or_default();
            let bytes =
                if kind == Kind::Secret { STANDARD.decode(text).ok()? } else { text.into_bytes() };
            content.values.insert(key, bytes.into());
        }
        for (key, text) in fields.binary_data.into_iter().flatten() {
            content
                .values
                .insert(key.clone(), STANDARD.decode(text.unwrap_or_default()).ok()?.into());
            if object.annotations.contains_key(REPLICATED_FROM_VERSION)
                && !content.listed_keys.contains(&key)
            {
                content.stale_binary_keys.insert(key);
            }
        }
        let values = content.values.iter();
        content.fingerprints =
            values.map(|(key, value)| (key.clone(), compute_fingerprint(value))).collect();
        if !content.stale_binary_keys.is_empty() {
            let managers = parse_managers(object);
            let other_managers =
                managers.iter().filter(|manager| !manager.owns_annotation(REPLICATED_FROM_VERSION));
            for foreign_key in other_managers.flat_map(|manager| manager.binary_keys()) {
                content.stale_binary_keys.remove(foreign_key);
            }
        }
        Some(content)
    }

    /// Deduplicates the values against `pool`, so that equal values share one allocation.
    pub fn intern_values(&mut self, pool: &mut BTreeSet<Arc<[u8]>>) {
        for value in self.values.values_mut() {
            match pool.get(value) {
                Some(interned) => *value = interned.clone(),
                None => drop(pool.insert(value.clone())),
            }
        }
    }

    /// The replicator keeps the type of an existing object, and `type` is immutable.
    pub fn describe_type_mismatch(&self, source: &Self) -> Option<String> {
        let (actual, expected) = self.secret_type.as_ref().zip(source.secret_type.as_ref())?;
        (expected != "Opaque" && actual != expected)
            .then(|| format!("the type is {actual}, and not {expected}"))
    }

    pub fn difference_from(&self, source: &Self) -> Option<ContentDifference> {
        let mut changed = Vec::new();
        let mut absent = Vec::new();
        for (key, expected) in &source.fingerprints {
            match self.fingerprints.get(key) {
                None => absent.push(key),
                Some(actual) if actual != expected => changed.push(key),
                Some(_) => {}
            }
        }
        let is_dropped = |key: &&String| {
            self.fingerprints.contains_key(*key) && !source.fingerprints.contains_key(*key)
        };
        let dropped = self.listed_keys.union(&self.stale_binary_keys).filter(is_dropped);
        let dropped: Vec<_> = dropped.collect();

        let mut parts = Vec::new();
        if !changed.is_empty() {
            parts.push(format!("the object has a different value in {}", format_key_list(changed)));
        }
        if !absent.is_empty() {
            parts.push(format!("the object lacks {}", format_key_list(absent)));
        }
        let mut requires_recreation =
            dropped.iter().any(|key| self.stale_binary_keys.contains(*key));
        if !dropped.is_empty() {
            let keys = format_key_list(dropped.iter().copied());
            parts.push(format!("the object still has {keys}, which the source no longer has"));
        }
        if let Some(mismatch) = self.describe_type_mismatch(source).filter(|_| !self.is_pull_target)
        {
            requires_recreation = true;
            parts.push(mismatch);
        }
        if requires_recreation {
            let is_extra =
                |key: &&String| !source.fingerprints.contains_key(*key) && !dropped.contains(key);
            let extra_keys = Vec::from_iter(self.fingerprints.keys().filter(is_extra));
            if !extra_keys.is_empty() {
                parts.push(format!(
                    "first back up {}, which the source does not have",
                    format_key_list(extra_keys)
                ));
            }
        }
        (!parts.is_empty())
            .then(|| ContentDifference { message: parts.join("; "), requires_recreation })
    }
}

pub fn format_key_list<'a>(keys: impl IntoIterator<Item = &'a String>) -> String {
    format_quoted_list(keys.into_iter().map(String::as_str), MAX_KEY_LIST_LENGTH)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::replication::testing::build_content;

    fn compare_content(kind: Kind, source: &Value, object: Value) -> (String, bool) {
        let difference =
            build_content(kind, object).difference_from(&build_content(kind, source.clone()));
        difference.map_or_default(|difference| (difference.message, difference.requires_recreation))
    }

    #[test]
    fn difference_names_keys_and_types_but_no_values() {
        let registry = "kubernetes.io/dockerconfigjson";
        let source = json!({"type": registry, "data": {"a": "MQ==", "b": "Mg=="}});
        let pushed = json!({"annotations": {REPLICATED_KEYS: "a,b,old"}});
        for (mut object, expected, requires_recreation) in [
            (json!({"data": {"a": "MQ==", "b": "Mg==", "own": null}}), "", false),
            (
                json!({"data": {"a": "Mw=="}}),
                r#"the object has a different value in "a"; the object lacks "b""#,
                false,
            ),
            (
                json!({"metadata": pushed, "data": {"a": "MQ==", "b": "Mg==", "old": "Mw=="}}),
                r#"the object still has "old", which the source no longer has"#,
                false,
            ),
            (
                json!({"type": "Opaque", "data": source["data"]}),
                "the type is Opaque, and not kubernetes.io/dockerconfigjson",
                true,
            ),
            (
                json!({"type": "Opaque", "data": {"a": "MQ==", "b": "Mg==", "own": "Mw=="}}),
                r#"the type is Opaque, and not kubernetes.io/dockerconfigjson; first back up "own", which the source does not have"#,
                true,
            ),
        ] {
            object.as_object_mut().unwrap().entry("type").or_insert(json!(registry));
            let actual = compare_content(Kind::Secret, &source, object);
            assert_eq!(actual, (expected.into(), requires_recreation));
        }
    }

    #[test]
    fn unlisted_binary_key_is_stale_unless_another_manager_owns_it() {
        let build_copy = |managers: Value| {
            let annotations = json!({REPLICATED_FROM_VERSION: "1", REPLICATED_KEYS: ""});
            let metadata = json!({"annotations": annotations, "managedFields": managers});
            json!({"metadata": metadata, "binaryData": {"store": "AAE="}})
        };
        let expected = r#"the object still has "store", which the source no longer has"#;
        let compare = |managers| compare_content(Kind::ConfigMap, &json!({}), build_copy(managers));
        assert_eq!(compare(json!([])), (expected.into(), true));
        let team_managers =
            json!([{"manager": "kubectl", "fieldsV1": {"f:binaryData": {"f:store": {}}}}]);
        assert_eq!(compare(team_managers), (String::new(), false));
    }
}
