//! Retention: decides which of the replicator's deletes the webhook denies.
//!
//! The replicator deletes a copy immediately when its source is deleted, or when its namespace stops
//! matching the source's selector. It does not retry a denied delete. A retained copy is therefore
//! an ordinary dropped copy, which `hold.rs` holds or makes due.

use super::observed_state::{CleanupMode, ObservedState};
use crate::k8s::enrolment::Enrolment;
use crate::replication::objects::copy::ReplicatedCopy;
use crate::replication::state::policy::RetentionScope;

/// Returns the namespaces in which the webhook receives the replicator's deletes of this kind and
/// can recognize them. A RoleBinding is never retained, because its permissions must end with its
/// source.
pub fn get_retention_scope(observed: &ObservedState) -> RetentionScope {
    match observed.cleanup {
        CleanupMode::Enabled { policy, .. } if observed.key.kind.has_keys() => {
            policy.effective_retention(observed.replicator)
        }
        _ => RetentionScope::Off,
    }
}

/// Whether the webhook denies the replicator's delete of `copy`, if it receives that delete.
///
/// The source's targets are not checked: the replicator may have observed the source's deletion
/// before this replica has.
pub fn should_deny_deletion(
    observed: &ObservedState,
    namespace: &str,
    copy: &ReplicatedCopy,
) -> bool {
    let set = observed.set;
    let is_managed_by = |source_namespace: &String| {
        let entry = set.find_inventory_entry(source_namespace, namespace, copy);
        let is_ignored = match set.sources.get(source_namespace) {
            Some(source) => source.ignored,
            None => {
                set.last_known_source(source_namespace).is_some_and(|source| source.ignored)
                    || set.inventory(source_namespace).is_some_and(|inventory| inventory.ignored)
            }
        };
        // The controller never deletes a copy with a keep reason, so retaining one would leave a
        // revoked value in place indefinitely.
        let is_deletable = copy.keep_reason.is_none() || copy.is_accepted_restore(entry);
        entry.is_some() && is_deletable && !is_ignored && observed.is_enforced(source_namespace)
    };
    get_retention_scope(observed) != RetentionScope::Off
        && set.inventories.keys().any(is_managed_by)
}

/// Predicts whether the copy in `namespace` would survive the replicator's delete: the API server
/// sends that delete to the webhook, and the webhook denies it.
pub fn is_retained(observed: &ObservedState, namespace: &str) -> bool {
    let namespaces = observed.namespaces;
    let is_in_scope = match get_retention_scope(observed) {
        RetentionScope::All => !namespaces.is_excluded_by_terms(namespace),
        RetentionScope::Enrolled => namespaces.enrolment(namespace) != Enrolment::Off,
        RetentionScope::Off => false,
    };
    let copy = observed.set.copies.get(namespace);
    is_in_scope && copy.is_some_and(|copy| should_deny_deletion(observed, namespace, copy))
}
