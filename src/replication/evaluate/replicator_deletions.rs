//! Finds the copies that the replicator has deleted, for which the controller publishes Events.

use std::cell::LazyCell;

use super::observed_state::ObservedState;
use super::tracking::infer_unrecorded_cause;
use crate::replication::objects::targeting::Targeting;
use crate::replication::replicator::matching::Match;
use crate::replication::state::target_removal::RemovalCause;

/// A copy in a stored inventory that disappeared with its source or with its namespace's label,
/// and that the controller did not delete. The replicator deletes such a copy unless it is retained.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplicatorDeletion {
    pub source_namespace: String,
    pub namespace: String,
    pub uid: String,
    pub cause: RemovalCause,
}

pub fn find_replicator_deletions(observed: &ObservedState) -> Vec<ReplicatorDeletion> {
    let ObservedState { set, namespaces, replicator, .. } = *observed;
    // Compiling the patterns is expensive, and most inventories have no absent copy.
    let targeting = LazyCell::new(|| Targeting::new(set, namespaces, replicator));
    let mut deletions = Vec::new();
    for (source_namespace, stored) in &set.inventories {
        for (namespace, entry) in &stored.inventory.copies {
            let is_reportable = !set.copies.contains_key(namespace)
                && targeting.is_targeted_by_any(namespace) == Match::No
                && namespaces.get(namespace).is_some_and(|known| !known.is_terminating)
                && observed.is_enforced(source_namespace);
            if !is_reportable {
                continue;
            }
            let cause = match stored.inventory.find_removal_for_copy(namespace, &entry.uid) {
                Some(removal) => removal.cause,
                None => infer_unrecorded_cause(set, source_namespace, entry.shared_with.is_some()),
            };
            if matches!(cause, RemovalCause::SourceDeleted | RemovalCause::Relabel) {
                deletions.push(ReplicatorDeletion {
                    source_namespace: source_namespace.clone(),
                    namespace: namespace.clone(),
                    uid: entry.uid.clone(),
                    cause,
                });
            }
        }
    }
    deletions
}
