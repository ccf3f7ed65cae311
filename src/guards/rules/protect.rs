//! The `protect` annotation, which is the only reason for the webhook to deny a write by a client
//! other than the replicator. It prevents accidents, and is not a security boundary.

use std::collections::BTreeSet;

use super::destructive_change::{DestructiveChange, KeyRemoval};
use super::warnings::format_key_list;
use crate::consumers::rules::references::parse_pull_source;
use crate::k8s::kind::Kind;
use crate::k8s::mutation::AdmissionMode;
use crate::k8s::names::{APP, PROTECT, REPLICATED_FROM_VERSION, REPLICATED_KEYS};
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::object_name::ObjectName;

#[derive(Debug, PartialEq)]
pub enum ProtectionDecision {
    Allow,
    Deny,
    /// Deny the write unless the given source was deleted. The replicator empties a pull target
    /// whose source is deleted, and its patch is indistinguishable from any other client's.
    DenyIfSourceExists(ObjectKey),
}

/// Whether `protect` applies to `kind`. Roles and RoleBindings are excluded, because denying their
/// deletion would block the revocation of a permission.
pub fn can_be_protected(kind: Kind) -> bool {
    matches!(kind, Kind::Secret | Kind::ConfigMap | Kind::ServiceAccount)
}

pub fn is_protected(kind: Kind, object: &Metadata) -> bool {
    can_be_protected(kind) && object.annotations.is_true(PROTECT)
}

pub fn evaluate_protection(change: &DestructiveChange) -> ProtectionDecision {
    let old = &change.old.metadata;
    if !is_protected(change.kind, old) {
        return ProtectionDecision::Allow;
    }
    let Some(key_removal @ KeyRemoval { new, .. }) = &change.key_removal else {
        return ProtectionDecision::Deny;
    };
    let old_annotations = &old.annotations;
    let new_annotations = &new.metadata.annotations;
    let replicated_keys = old_annotations.get(REPLICATED_KEYS).unwrap_or_default();
    let replicated_keys: BTreeSet<_> = replicated_keys.split(',').collect();
    // The replicator may remove the keys that it replicated. Denying that would keep a revoked
    // credential in place.
    if !key_removal.previously_non_empty.iter().all(|key| replicated_keys.contains(key)) {
        return ProtectionDecision::Deny;
    }
    let Some(version) = new_annotations.get(REPLICATED_FROM_VERSION) else {
        return ProtectionDecision::Deny;
    };
    let is_push = !old_annotations.has_value(REPLICATED_FROM_VERSION, &version);
    // When a source is deleted, the replicator removes the keys together with the `replicated-keys`
    // annotation.
    let is_source_cleanup = !new_annotations.contains_key(REPLICATED_KEYS);
    match parse_pull_source(change.kind, old) {
        _ if is_push || is_source_cleanup => ProtectionDecision::Allow,
        Some(source) => ProtectionDecision::DenyIfSourceExists(source),
        None => ProtectionDecision::Deny,
    }
}

/// Formats the denial of `change` in `enforce` mode, or the equivalent warning in `observe` mode.
pub fn format_denial(change: &DestructiveChange, mode: AdmissionMode) -> String {
    let action = change.key_removal.as_ref().map_or("delete it".into(), |key_removal| {
        format!("drop {}", format_key_list(key_removal.keys()))
    });
    format_action_denial(&action, change.object_name(), mode)
}

pub fn format_action_denial(action: &str, object: ObjectName, mode: AdmissionMode) -> String {
    let verb = if mode == AdmissionMode::Enforce {
        "denies the request"
    } else {
        "in enforce mode would deny the request"
    };
    let annotate_command = object.format_kubectl_command("annotate");
    format!(
        "{object} is protected, so {APP} {verb} to {action}. To allow this: {annotate_command} {PROTECT}-"
    )
}
