//! Formats the admission warnings for a destructive change. The webhook adds the `secret-steward`
//! prefix to each.

use std::collections::BTreeSet;

use super::destructive_change::{DestructiveChange, KeyRemoval};
use crate::consumers::rules::consumers::{Consumers, NameVisibility, Reference, ReferenceKind};
use crate::k8s::generated::has_generated_name_format;
use crate::k8s::kind::Kind;
use crate::k8s::object::Object;
use crate::k8s::text::{format_count, format_counted_list, format_quoted_list};
use crate::replication::evaluate::observed_state::ConsumersByNamespace;
use crate::service_accounts::rules::annotations::list_cloud_identity_keys;
use crate::service_accounts::rules::lists::SecretLookups;

/// The maximum length in bytes of the list of keys in a warning.
const MAX_KEY_LIST_LENGTH: usize = 50;
/// The maximum length in bytes of the list of consumer or Secret names in a warning.
const MAX_NAME_LIST_LENGTH: usize = 70;

/// Warns if `change` empties a Secret's key or clears all of its values. The warning does not
/// depend on consumers, because an application may read the Secret through the API.
pub fn format_empty_value_warning(change: &DestructiveChange) -> Option<String> {
    if change.kind != Kind::Secret {
        return None;
    }
    let key_removal = change.key_removal.as_ref()?;
    if key_removal.clears_all_values {
        Some(format!(
            "this write leaves the Secret with no values: it removes {}",
            format_key_list(key_removal.keys())
        ))
    } else if !key_removal.emptied.is_empty() {
        Some(format!("this write empties {}", format_key_list(key_removal.emptied.iter().copied())))
    } else {
        None
    }
}

/// Warns if a replace removes keys from a Secret. Only the mutating webhook can detect a replace,
/// because the API server fills in the UID before validation.
pub fn format_replace_warning<'a>(old: &'a Object<'a>, new: &'a Object<'a>) -> Option<String> {
    if !new.metadata.is_replace() {
        return None;
    }
    let key_removal = DestructiveChange::from_update(Kind::Secret, old, new)?.key_removal?;
    (!key_removal.removed.is_empty()).then(|| {
        format!(
            "this replace removes {}, which the manifest omits. To keep keys that other clients \
             added, apply the manifest instead of replacing the Secret",
            format_key_list(key_removal.removed.iter().copied())
        )
    })
}

/// Returns the `consumers` that `change` affects.
pub fn find_affected_consumers(change: &DestructiveChange, consumers: &Consumers) -> Consumers {
    let removed_keys: Option<BTreeSet<_>> =
        change.key_removal.as_ref().map(|key_removal| key_removal.keys().collect());
    filter_by_removed_keys(removed_keys.as_ref(), consumers)
}

/// Returns the `consumers` that read any of `removed_keys`. `None` means that the whole object is
/// deleted. Uncertain references are excluded.
pub fn filter_by_removed_keys(
    removed_keys: Option<&BTreeSet<&str>>,
    consumers: &Consumers,
) -> Consumers {
    let is_affected = |reference: &Reference| match reference.keys.as_ref().zip(removed_keys) {
        Some((keys, removed_keys)) => keys.iter().any(|key| removed_keys.contains(key.as_str())),
        None => true,
    };
    consumers.filter_by_reference(|reference| reference.kind.is_certain() && is_affected(reference))
}

/// Warns that `change` affects `consumers`, which must come from [`find_affected_consumers`].
pub fn format_consumer_warning(
    change: &DestructiveChange,
    consumers: &Consumers,
) -> Option<String> {
    let max_reference_kind = consumers.max_reference_kind()?;
    let object = change.object_name();
    let names = consumers.describe(
        NameVisibility::RestrictedTo(&change.old.metadata.namespace),
        MAX_NAME_LIST_LENGTH,
    );
    let effect = match (&change.key_removal, max_reference_kind) {
        (Some(key_removal), _) => {
            let keys = format_key_list(find_used_keys(key_removal, consumers));
            return Some(format!(
                "this write removes {keys}, used by {names}. Restore the data, or update its \
                 consumers"
            ));
        }
        _ if change.kind == Kind::ServiceAccount => {
            "Its tokens become invalid. If the ServiceAccount is re-created, a projected token \
             recovers at its next renewal"
        }
        (None, ReferenceKind::Required) => {
            "A pod that requires this object cannot start until the object is restored"
        }
        (None, ReferenceKind::ImagePull) => "An image pull that requires this Secret will fail",
        (None, ReferenceKind::PullTarget) => {
            "The replicator empties a pull target whose source is deleted"
        }
        (None, _) => "Restore the object, or update its consumers",
    };
    Some(format!("{object} is used by {names}. {effect}"))
}

/// Warns that `key_removal` propagates to copies that are in use. `copies` has the consumers of each
/// copy. The copies belong to other tenants, so the warning gives only counts.
pub fn format_copy_warning(
    change: &DestructiveChange,
    key_removal: &KeyRemoval,
    copies: &ConsumersByNamespace,
) -> Option<String> {
    let in_use_count = copies
        .values()
        .filter(|consumers| find_affected_consumers(change, consumers).is_in_use())
        .count();
    let subject_and_verb = if copies.len() == 1 { "The copy loses" } else { "The copies lose" };
    (in_use_count > 0).then(|| {
        format!(
            "{} has {} in other namespaces, {in_use_count} in use. {subject_and_verb} {} too",
            change.object_name(),
            format_count(copies.len(), "copy"),
            format_key_list(key_removal.keys())
        )
    })
}

/// Returns the names in the `secrets` and `imagePullSecrets` of `account`.
pub fn list_secret_names<'a>(account: &Object<'a>) -> BTreeSet<&'a str> {
    account.secrets.iter().chain(&account.image_pull_secrets).map(|entry| entry.name()).collect()
}

/// Warns about the manually added Secret references and the cloud identity of `account`, which a
/// re-created ServiceAccount does not get automatically.
pub fn format_service_account_warnings(account: &Object, lookups: &SecretLookups) -> Vec<String> {
    let is_generated = |secret: &&str| {
        let matches_name_pattern = || has_generated_name_format(&account.metadata.name, secret);
        lookups.get(*secret).copied().unwrap_or_else(matches_name_pattern)
    };
    let manual_secrets: Vec<_> =
        list_secret_names(account).into_iter().filter(|secret| !is_generated(secret)).collect();
    let identity_keys: Vec<_> = list_cloud_identity_keys(&account.metadata).collect();
    let categories = [
        ("its references to the Secrets", manual_secrets),
        ("its cloud identity, in", identity_keys),
    ];
    let warnings = categories.into_iter().filter(|(_, names)| !names.is_empty()).map(|(description, names)| {
        let names = format_quoted_list(names, MAX_NAME_LIST_LENGTH);
        format!("deleting this ServiceAccount removes {description} {names}. A re-created ServiceAccount has only the entries in its manifest")
    });
    warnings.collect()
}

/// Warns that deleting a ServiceAccount revokes `tokens`, its manually created token Secrets.
pub fn format_token_warning(tokens: &[String]) -> Option<String> {
    (!tokens.is_empty()).then(|| {
        format!(
            "deleting this ServiceAccount revokes and deletes its long-lived {}. Clients that use \
             such a token get HTTP 401",
            format_counted_list("token", tokens.iter().map(String::as_str), MAX_NAME_LIST_LENGTH)
        )
    })
}

/// Returns the keys in `key_removal` that any of `consumers` reads.
fn find_used_keys<'a>(
    key_removal: &KeyRemoval<'a>,
    consumers: &Consumers,
) -> impl Iterator<Item = &'a str> + Clone {
    let key_sets: Option<Vec<_>> =
        consumers.references.values().map(|reference| reference.keys.as_ref()).collect();
    let referenced_keys: Option<BTreeSet<_>> =
        key_sets.map(|key_sets| key_sets.into_iter().flatten().map(String::as_str).collect());
    key_removal.keys().filter(move |key| {
        referenced_keys.as_ref().is_none_or(|referenced_keys| referenced_keys.contains(key))
    })
}

pub fn format_key_list<'a>(keys: impl Iterator<Item = &'a str> + Clone) -> String {
    let noun = if keys.clone().nth(1).is_some() { "keys" } else { "key" };
    format!("the {noun} {}", format_quoted_list(keys, MAX_KEY_LIST_LENGTH))
}
