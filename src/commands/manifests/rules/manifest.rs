//! The desired state that a manifest declares for a Namespace or an object of a replicated kind,
//! and the result of applying it to the stored object.

use anyhow::{Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::account::AccountLinks;
use super::document::{OVERFLOWED_NUMBER, read_string_map, string_at, value_at};
use super::prune_exemption::find_prune_exemption;
use crate::k8s::digest::{KeyFingerprints, compute_fingerprint, compute_json_digest};
use crate::k8s::kind::Kind;
use crate::k8s::names::{ALLOW_PUSH_FROM, APP, IGNORE, REPLICATED_FROM_VERSION, REPLICATOR_PREFIX};
use crate::k8s::object::Labels;
use crate::k8s::text::format_quoted_list;

const MAX_KEY_LENGTH: usize = 100;

/// The prefix of every value that SOPS has encrypted. SOPS leaves an empty value unencrypted.
pub const SOPS_PREFIX: &str = "ENC[";
/// The fingerprint of a value that is encrypted or comes from an external store.
pub const UNKNOWN_FINGERPRINT: &str = "?";

#[derive(Debug, Default, PartialEq)]
pub struct Manifest {
    /// Only the annotations of the replicator and secret-steward, and likely misspellings of them.
    pub annotations: Labels,
    pub keys: KeyFingerprints,
    pub unlisted_keys: UnlistedKeyPolicy,
    /// The kind and name of the resource from which an operator generates the object.
    pub owner: Option<(&'static str, String)>,
    /// True if the operator removes all other annotations and sends no field manager.
    pub replaces_annotations: bool,
    /// True if the operator creates the object, and never updates it.
    pub is_written_once: bool,
    /// The annotation or label that keeps the operator's resource if its manifest is removed.
    pub owner_prune_exemption: Option<&'static str>,
    /// The digest of the fields that determine the values with [`UNKNOWN_FINGERPRINT`].
    pub unknown_values_digest: Option<String>,
    /// The `type` of a Secret, if the manifest sets it.
    pub secret_type: Option<String>,
    pub is_immutable: bool,
    /// `None` unless the object is a ServiceAccount.
    pub account_links: Option<AccountLinks>,
}

/// How an apply treats a stored data key that neither the manifest nor its base has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum UnlistedKeyPolicy {
    /// The key is kept unless an earlier manifest had it. Without a base, that is assumed for every
    /// object but a copy.
    #[default]
    RemoveIfManaged,
    Remove,
    /// The key is kept unless the base has it.
    Keep,
    /// The operator removes no key and no annotation, even one that the base has.
    KeepAll,
}

impl Manifest {
    pub fn from_object(kind: Kind, object: &Value) -> Result<Self> {
        let annotations = read_annotations(value_at(object, "/metadata"))?;
        let mut keys = KeyFingerprints::new();
        for field in ["data", "binaryData", "stringData"] {
            let is_base64 = field == "binaryData" || (field == "data" && kind == Kind::Secret);
            for (key, text) in read_string_map(object, field)? {
                let value = if text.starts_with(SOPS_PREFIX) {
                    UNKNOWN_FINGERPRINT.into()
                } else if is_base64 {
                    let bytes = STANDARD.decode(text.replace(['\r', '\n'], ""));
                    compute_fingerprint(
                        &bytes.map_err(|_| anyhow!("{key:?} in its {field} is not base64"))?,
                    )
                } else {
                    compute_fingerprint(text.as_bytes())
                };
                keys.insert(key, value);
            }
        }

        let has_unknown_value = keys.values().any(|value| value == UNKNOWN_FINGERPRINT);
        let content = ["/data", "/binaryData", "/stringData"].map(|path| value_at(object, path));
        let is_account = kind == Kind::ServiceAccount;
        Ok(Self {
            annotations,
            keys,
            unknown_values_digest: has_unknown_value.then(|| compute_json_digest(&content)),
            secret_type: string_at(object, "/type").map(String::from),
            is_immutable: value_at(object, "/immutable") == true,
            account_links: is_account.then(|| AccountLinks::from_object(object)).transpose()?,
            ..Self::default()
        })
    }

    /// Merges two declarations of one Secret: an operator's, and a plain manifest or another
    /// operator's.
    pub fn merge(self, other: Self) -> Self {
        let (mut primary, generated) =
            if other.owner.is_none() { (other, self) } else { (self, other) };
        primary.annotations.extend(generated.annotations);
        primary.keys.extend(generated.keys);
        Self { unlisted_keys: UnlistedKeyPolicy::Keep, replaces_annotations: false, ..primary }
    }

    /// Returns the annotations after applying the manifest to `stored`. Without a `base`, every
    /// annotation that an earlier manifest may have set counts as removed.
    pub fn apply_annotations(&self, stored: &Labels, base: Option<&Self>) -> Labels {
        merge_maps(stored, &self.annotations, |key| match base {
            _ if self.unlisted_keys == UnlistedKeyPolicy::KeepAll => false,
            Some(base) if !self.replaces_annotations => base.annotations.contains_key(key),
            _ => {
                let name = key.strip_prefix(REPLICATOR_PREFIX);
                key == IGNORE || name.is_some_and(|name| !name.starts_with("replicated-"))
            }
        })
    }

    /// Returns the data keys after applying the manifest to `stored`. `annotations` are the stored
    /// annotations. An unknown value counts as unchanged.
    pub fn apply_keys(
        &self,
        stored: &KeyFingerprints,
        annotations: &Labels,
        base: Option<&Self>,
    ) -> KeyFingerprints {
        let mut keys = merge_maps(stored, &self.keys, |key| match (self.unlisted_keys, base) {
            (UnlistedKeyPolicy::Remove, _) => true,
            (UnlistedKeyPolicy::KeepAll, _) => false,
            (_, Some(base)) => base.keys.contains_key(key),
            (UnlistedKeyPolicy::RemoveIfManaged, None) => {
                !annotations.contains_key(REPLICATED_FROM_VERSION)
            }
            (UnlistedKeyPolicy::Keep, None) => false,
        });
        for (key, value) in keys.iter_mut().filter(|(_, value)| *value == UNKNOWN_FINGERPRINT) {
            value.clone_from(stored.get(key).unwrap_or(&UNKNOWN_FINGERPRINT.into()));
        }
        keys
    }
}

pub fn merge_maps(stored: &Labels, new: &Labels, is_removed: impl Fn(&str) -> bool) -> Labels {
    let mut result = stored.clone();
    result.retain(|key, _| !is_removed(key));
    result.extend(new.clone());
    result
}

/// Returns the annotations in `metadata` that a [`Manifest`] retains.
pub fn read_annotations(metadata: &Value) -> Result<Labels> {
    let mut relevant = read_string_map(metadata, "annotations")?;
    relevant.retain(|key, _| ["replicat", "mittwald", APP].iter().any(|word| key.contains(word)));
    for (key, value) in &relevant {
        ensure!(
            !value.starts_with(SOPS_PREFIX),
            "SOPS has encrypted the key {key:?}. Decrypt it first"
        );
        ensure!(
            !value.contains("{{"),
            "the key {key:?} is a template, which secret-steward does not render"
        );
        ensure!(value != OVERFLOWED_NUMBER, "the key {key:?} parses as a number. Quote it");
    }
    Ok(relevant)
}

/// The fields of a Namespace manifest that affect replication.
#[derive(Debug, Default, PartialEq)]
pub struct NamespaceManifest {
    pub labels: Labels,
    pub allow_push_from: Option<String>,
    /// The annotation or label that keeps the Namespace if its manifest is removed.
    pub prune_exemption: Option<&'static str>,
}

impl NamespaceManifest {
    /// Fails on any other key with the replicator's prefix, since the replicator ignores it.
    pub fn from_object(namespace: &Value) -> Result<Self> {
        let metadata = value_at(namespace, "/metadata");
        let labels = read_string_map(metadata, "labels")?;
        ensure!(
            !labels.contains_key(ALLOW_PUSH_FROM),
            "{ALLOW_PUSH_FROM} has no effect as a label. Move it to metadata.annotations"
        );
        let mut annotations = read_annotations(metadata)?;
        let allow_push_from = annotations.remove(ALLOW_PUSH_FROM);
        let mut keys = annotations.keys().chain(labels.keys());
        if let Some(key) = keys.find(|key| key.starts_with(REPLICATOR_PREFIX)) {
            bail!(
                "{} has no effect on a Namespace, where the replicator reads only the annotation {ALLOW_PUSH_FROM}. Correct or remove it",
                format_quoted_list([key.as_str()], MAX_KEY_LENGTH)
            );
        }
        Ok(Self { labels, allow_push_from, prune_exemption: find_prune_exemption(metadata) })
    }
}
