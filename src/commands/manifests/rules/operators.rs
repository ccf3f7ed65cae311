//! Derives the Secret that an operator generates from a custom resource, following that operator's
//! code.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::document::{array_items, string_at, value_at};
use super::manifest::{Manifest, UNKNOWN_FINGERPRINT, UnlistedKeyPolicy, read_annotations};
use super::prune_exemption::find_prune_exemption;
use crate::k8s::digest::compute_json_digest;

pub struct SecretOperator {
    pub group: &'static str,
    pub kind: &'static str,
    /// The JSON pointer to the Secret's name. If that field is absent, the Secret has the
    /// resource's name.
    pub name_pointer: &'static str,
    /// The JSON pointer to the object that contains the Secret's `annotations`.
    pub metadata_pointer: &'static str,
    list_keys: fn(&Value) -> (Vec<&str>, UnlistedKeyPolicy),
}

pub const OPERATORS: [SecretOperator; 3] = [
    SecretOperator {
        group: "cert-manager.io",
        kind: "Certificate",
        name_pointer: "/spec/secretName",
        metadata_pointer: "/spec/secretTemplate",
        list_keys: list_certificate_keys,
    },
    SecretOperator {
        group: "external-secrets.io",
        kind: "ExternalSecret",
        name_pointer: "/spec/target/name",
        metadata_pointer: "/spec/target/template/metadata",
        list_keys: list_external_secret_keys,
    },
    SecretOperator {
        group: "bitnami.com",
        kind: "SealedSecret",
        name_pointer: "/metadata/name",
        metadata_pointer: "/spec/template/metadata",
        list_keys: list_sealed_secret_keys,
    },
];

impl SecretOperator {
    /// Returns `None` if `resource` has `creationPolicy: None`.
    pub fn derive_secret(&self, resource: &Value, name: &str) -> Result<Option<Manifest>> {
        let target = value_at(resource, "/spec/target");
        if value_at(target, "/creationPolicy") == "None" {
            return Ok(None);
        }
        ensure_target_is_modelled(target)?;
        let spec = value_at(resource, "/spec");
        let inherits_annotations =
            self.kind == "ExternalSecret" && value_at(target, "/template").is_null();
        let path = if inherits_annotations { "/metadata" } else { self.metadata_pointer };
        let (keys, other_keys) = (self.list_keys)(spec);
        Ok(Some(Manifest {
            annotations: read_annotations(value_at(resource, path))?,
            keys: keys.into_iter().map(|key| (key.into(), UNKNOWN_FINGERPRINT.into())).collect(),
            unlisted_keys: other_keys,
            owner: Some((self.kind, name.into())),
            replaces_annotations: self.kind == "SealedSecret"
                && other_keys == UnlistedKeyPolicy::Remove,
            is_written_once: is_refresh_disabled(spec),
            owner_prune_exemption: find_prune_exemption(value_at(resource, "/metadata")),
            unknown_values_digest: Some(compute_json_digest(
                &["/encryptedData", "/data", "/dataFrom"].map(|path| value_at(spec, path)),
            )),
            secret_type: ["/template/type", "/target/template/type"]
                .into_iter()
                .find_map(|path| string_at(spec, path).map(String::from)),
            ..Manifest::default()
        }))
    }
}

/// Fails if an ExternalSecret's `target` has an option that changes which object is written, or its
/// annotations, in a way that [`SecretOperator::derive_secret`] does not model.
fn ensure_target_is_modelled(target: &Value) -> Result<()> {
    const HINT: &str = "which secret-steward does not model. Pass the generated object instead";
    ensure!(
        value_at(target, "/manifest").is_null(),
        "the document has spec.target.manifest, {HINT}"
    );
    ensure!(
        matches!(
            string_at(target, "/creationPolicy"),
            None | Some("Owner" | "Orphan" | "Merge" | "CreateOrMerge")
        ),
        "the document has a spec.target.creationPolicy {HINT}"
    );
    ensure!(
        array_items(value_at(target, "/template/templateFrom"))
            .filter_map(|template| string_at(template, "/target"))
            .all(|field| ["data", "labels"].contains(&field.to_lowercase().as_str())),
        "the document has a templateFrom whose target is neither Data nor Labels, {HINT}"
    );
    Ok(())
}

/// Whether an ExternalSecret with `spec` leaves its Secret unchanged after the first sync.
fn is_refresh_disabled(spec: &Value) -> bool {
    let is_zero_duration =
        |text: &str| text.contains('0') && !text.contains(|digit| matches!(digit, '1'..='9'));
    match string_at(spec, "/refreshPolicy") {
        Some("CreatedOnce") => true,
        None | Some("Periodic") => {
            string_at(spec, "/refreshInterval").is_some_and(is_zero_duration)
        }
        Some(_) => false,
    }
}

/// The issuer determines whether the Secret also has `ca.crt` and a trust store.
fn list_certificate_keys(spec: &Value) -> (Vec<&str>, UnlistedKeyPolicy) {
    let mut keys = vec!["tls.crt", "tls.key"];
    for (format, key) in [("DER", "key.der"), ("CombinedPEM", "tls-combined.pem")] {
        if array_items(value_at(spec, "/additionalOutputFormats"))
            .any(|output_format| value_at(output_format, "/type") == format)
        {
            keys.push(key);
        }
    }
    for (store, key) in [("jks", "keystore.jks"), ("pkcs12", "keystore.p12")] {
        if value_at(spec, &format!("/keystores/{store}/create")) == true {
            keys.push(key);
        }
    }
    (keys, UnlistedKeyPolicy::Keep)
}

/// A template's keys replace the fetched keys, unless `mergePolicy` is `Merge`.
fn list_external_secret_keys(spec: &Value) -> (Vec<&str>, UnlistedKeyPolicy) {
    let template = value_at(spec, "/target/template");
    let mut keys = Vec::from_iter(iter_map_keys(value_at(template, "/data")));
    let mut has_other_keys = array_items(value_at(template, "/templateFrom")).next().is_some();
    if (keys.is_empty() && !has_other_keys) || value_at(template, "/mergePolicy") == "Merge" {
        keys.extend(
            array_items(value_at(spec, "/data"))
                .filter_map(|entry| value_at(entry, "/secretKey").as_str()),
        );
        has_other_keys |= array_items(value_at(spec, "/dataFrom")).next().is_some();
    }
    has_other_keys |=
        matches!(string_at(spec, "/target/creationPolicy"), Some("Merge" | "CreateOrMerge"));
    (keys, if has_other_keys { UnlistedKeyPolicy::Keep } else { UnlistedKeyPolicy::Remove })
}

/// A null in `template.data` removes the key, even if `encryptedData` has it. A deprecated format
/// encrypts the entire Secret in `spec.data`.
fn list_sealed_secret_keys(spec: &Value) -> (Vec<&str>, UnlistedKeyPolicy) {
    let template_data = value_at(spec, "/template/data");
    let keys = iter_map_keys(value_at(spec, "/encryptedData"))
        .chain(iter_map_keys(template_data))
        .filter(|key| !template_data.get(key).is_some_and(Value::is_null))
        .collect();
    let patch_pointer = "/template/metadata/annotations/sealedsecrets.bitnami.com~1patch";
    let policy = if value_at(spec, patch_pointer) == "true" {
        UnlistedKeyPolicy::KeepAll
    } else if value_at(spec, "/data").is_null() {
        UnlistedKeyPolicy::Remove
    } else {
        UnlistedKeyPolicy::Keep
    };
    (keys, policy)
}

fn iter_map_keys(map: &Value) -> impl Iterator<Item = &str> {
    map.as_object().into_iter().flat_map(|map| map.keys().map(String::as_str))
}
