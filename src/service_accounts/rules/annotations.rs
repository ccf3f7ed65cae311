//! Preserves a ServiceAccount's cloud identity annotations, and other configured annotations,
//! across a replace (a PUT without a UID).

use std::str::FromStr;

use crate::k8s::managed_fields::RequestFieldManager;
use crate::k8s::mutation::{AdmissionMode, Mutation, NoteAudience};
use crate::k8s::names::{APP, IGNORE, PROTECT, is_label_key};
use crate::k8s::object::Metadata;
use crate::k8s::object_name::ObjectName;
use crate::k8s::text::{format_quoted_list, join_with_and, sanitize_line, shell_quote};

/// The annotations that bind a ServiceAccount to a cloud IAM role. Those of AWS, Google Cloud,
/// Azure and Alibaba Cloud match by prefix. Those of Tencent Cloud match by full key, because
/// unrelated annotations share their prefix.
const CLOUD_IDENTITY_PATTERNS: [&str; 7] = [
    "eks.amazonaws.com/*",
    "iam.gke.io/*",
    "azure.workload.identity/*",
    "pod-identity.alibabacloud.com/*",
    "tke.cloud.tencent.com/role-arn",
    "tke.cloud.tencent.com/audience",
    "tke.cloud.tencent.com/token-expiration",
];
/// The maximum number of annotations to preserve. Preserving one iterates over all annotations.
const MAX_PRESERVED_ANNOTATIONS: usize = 64;
const MAX_KEY_LIST_LENGTH: usize = 90;
/// The maximum number of annotation values in one warning. The API server truncates all warnings
/// once their total size exceeds 4 KiB.
const MAX_REPORTED_VALUES: usize = 4;
const MAX_VALUE_LENGTH: usize = 250;

/// Returns the keys of the cloud identity annotations of `account`.
pub fn list_cloud_identity_keys<'a>(account: &'a Metadata) -> impl Iterator<Item = &'a str> {
    account.annotations.keys().filter(|key| is_cloud_identity(key))
}

pub fn is_cloud_identity(key: &str) -> bool {
    CLOUD_IDENTITY_PATTERNS.iter().any(|pattern| matches_pattern(pattern, key))
}

/// An exact annotation key, or a wildcard of the form `prefix/*`.
#[derive(Clone, Debug)]
pub struct KeyPattern(String);

impl FromStr for KeyPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let sample_key =
            text.strip_suffix("/*").map_or(text.into(), |prefix| format!("{prefix}/name"));
        if !is_label_key(&sample_key) {
            return Err(format!(
                "{text:?} is neither an annotation's key nor PREFIX/*, such as eks.amazonaws.com/*"
            ));
        }
        Ok(Self(text.into()))
    }
}

fn matches_pattern(pattern: &str, key: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == key, |prefix| key.starts_with(prefix))
}

/// Adds to `mutation` the annotations of `old` that a replace omits from `new`: those that match
/// `patterns`, and each cloud identity annotation that the writer's field manager did not set.
///
/// If `old` has `protect`, removing a cloud identity annotation follows the same rule as removing
/// `protect` itself.
pub fn preserve_annotations(
    old: &Metadata,
    new: &Metadata,
    patterns: &[KeyPattern],
    mutation: &mut Mutation,
) {
    let stored = &old.annotations;
    let sent = &new.annotations;
    let is_ignored = stored.is_true(IGNORE) || sent.is_true(IGNORE);
    let is_protected = stored.is_true(PROTECT);
    let writer = RequestFieldManager::new(old, new);
    let mut preserved_keys = Vec::new();
    let mut over_limit_keys = Vec::new();
    for key in stored.keys().filter(|key| !sent.contains_key(key)) {
        let should_preserve = if is_protected && is_cloud_identity(key) {
            !writer.may_remove_guarded_annotation(key)
        } else if is_ignored || !new.is_replace() {
            false
        } else {
            let is_listed = patterns.iter().any(|pattern| matches_pattern(&pattern.0, key));
            is_listed || (is_cloud_identity(key) && !writer.owns_annotation(key))
        };
        if !should_preserve || mutation.changes_annotation(key) {
            continue;
        }
        if preserved_keys.len() < MAX_PRESERVED_ANNOTATIONS
            && mutation.set_annotation(sent, key, stored.get(key))
        {
            preserved_keys.push(key);
        } else if !is_cloud_identity(key) {
            over_limit_keys.push(key);
        }
    }
    if let Some(action) = format_preserve_action(old, &preserved_keys) {
        mutation.add_note(NoteAudience::Client, action);
    }
    if !over_limit_keys.is_empty() {
        let keys = format_quoted_list(over_limit_keys, MAX_KEY_LIST_LENGTH);
        mutation.add_warning(format!(
            "this write removes {keys} from the ServiceAccount: keeping them would exceed 64 \
             preserved annotations or 256 KiB"
        ));
    }
}

/// Returns the reason and message of each Event about a preserved or removed cloud identity. A
/// removal also adds a warning to `mutation`.
pub fn build_identity_events(
    old: &Metadata,
    new: &Metadata,
    mutation: &mut Mutation,
    mode: AdmissionMode,
) -> Vec<(&'static str, String)> {
    let omitted_keys =
        list_cloud_identity_keys(old).filter(|key| !new.annotations.contains_key(key));
    let (preserved_keys, removed_keys): (Vec<_>, Vec<_>) = omitted_keys
        .partition(|key| mode == AdmissionMode::Enforce && mutation.changes_annotation(key));
    let mut events = Vec::new();
    events.extend(
        format_preserve_action(old, &preserved_keys)
            .map(|action| ("CloudIdentityKept", format!("{APP} will {action}"))),
    );
    if !removed_keys.is_empty() {
        // The role name is not sensitive, and it is needed to restore the annotation.
        let format_annotation = |key: &&str| {
            let value = old.annotations.get(key).unwrap_or_default();
            shell_quote(&sanitize_line(&format!("{key}={value}"), MAX_VALUE_LENGTH))
        };
        let mut values: Vec<_> =
            removed_keys.iter().take(MAX_REPORTED_VALUES).map(format_annotation).collect();
        values.extend(
            (removed_keys.len() > MAX_REPORTED_VALUES)
                .then(|| format!("{} more", removed_keys.len() - MAX_REPORTED_VALUES)),
        );
        let message = format!(
            "this write removes the ServiceAccount's cloud identity, so its pods can lose access \
             to the cloud provider. Removed: {}",
            join_with_and(values)
        );
        mutation.add_warning(message.clone());
        events.push(("CloudIdentityLost", message));
    }
    events
}

/// Describes the preservation of `keys` as a verb phrase that follows "secret-steward will".
fn format_preserve_action(account: &Metadata, keys: &[&str]) -> Option<String> {
    let first_key = keys.first().filter(|key| is_label_key(key))?;
    Some(format!(
        "keep {}, which the write omits. To remove one: {} {}-",
        format_quoted_list(keys.iter().copied(), MAX_KEY_LIST_LENGTH),
        ObjectName::from_metadata("ServiceAccount", account).format_kubectl_command("annotate"),
        shell_quote(first_key),
    ))
}

#[cfg(test)]
mod tests;
