//! The entry point of the evaluation. The controller, the admission warnings and every command call
//! [`evaluate`], so they can't contradict each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::copy_state::{CopyState, UnknownReason};
use super::delivery::DeliveryEvaluator;
use super::dropped::DroppedCopyEvaluator;
use super::hold::HoldReason;
use super::leftovers;
use super::observed_state::ObservedState;
use super::status::{CopyStatus, StatusBuilder};
use super::tracking::InventoryBuilder;
use crate::replication::objects::block::BlockReason;
use crate::replication::objects::edit_history::EditHistory;
use crate::replication::objects::replication_set::{ReconcileKey, ReplicationSet};
use crate::replication::objects::targeting::Targeting;
use crate::replication::replicator::budget::PatternBudget;
use crate::replication::state::inventory::{Inventory, StoredInventory};

pub struct Evaluation {
    /// One status per source and targeted namespace, and one per dropped copy. Sorted by state,
    /// with problems first.
    pub statuses: Vec<CopyStatus>,
    /// The desired inventories, keyed by source namespace.
    pub inventories: BTreeMap<String, Inventory>,
    /// The namespaces of the sources whose next push may overwrite data that isn't theirs.
    pub overwriting_sources: BTreeSet<String>,
}

impl Evaluation {
    /// Returns the desired inventories as if stored, as the input of a subsequent evaluation.
    pub fn into_unsaved_inventories(self) -> BTreeMap<String, Arc<StoredInventory>> {
        let inventories = self.inventories.into_iter();
        inventories
            .map(|(source_namespace, inventory)| {
                (source_namespace, Arc::new(StoredInventory::new_unsaved(inventory)))
            })
            .collect()
    }

    pub fn filter_by_source<'a>(
        &'a self,
        source_namespace: &'a str,
    ) -> impl Iterator<Item = &'a CopyStatus> {
        self.statuses.iter().filter(move |status| status.has_source_in(source_namespace))
    }
}

pub fn evaluate(observed: &ObservedState) -> Evaluation {
    let ObservedState { key, set, namespaces, replicator, .. } = *observed;
    let targeting = &Targeting::new(set, namespaces, replicator);
    let history = &EditHistory::new(set, namespaces, replicator.generation);
    let builder = &StatusBuilder::new(key, set);

    let inventories = InventoryBuilder { observed, targeting, history }.build();
    let delivery = DeliveryEvaluator { observed, targeting, builder };
    let mut statuses = delivery.evaluate();
    let overwriting_sources = delivery.list_overwriting_sources(&statuses);
    let mut dropped = DroppedCopyEvaluator::new(observed, targeting, history, builder)
        .evaluate(&inventories, &statuses);
    link_successors(&mut dropped, &mut statuses);
    statuses.append(&mut dropped);
    for status in &mut statuses {
        leftovers::assign_source_by_content(observed, builder, status);
    }
    statuses.extend(leftovers::find_former_copies(set, targeting, history, builder));
    statuses.sort_by(|a, b| (a.state, &a.object.namespace).cmp(&(b.state, &b.object.namespace)));
    Evaluation { statuses, inventories, overwriting_sources }
}

/// Returns a status for each source whose targets are unknown or match no namespace, followed by
/// the statuses of [`evaluate`].
pub fn evaluate_with_sources(
    observed: &ObservedState,
    can_list_namespaces: bool,
) -> Vec<CopyStatus> {
    let mut copies = evaluate(observed).statuses;
    let targeted =
        copies.iter().filter(|status| status.state.is_targeted() || status.state.is_unknown());
    let matching_sources: BTreeSet<_> = targeted.filter_map(CopyStatus::source_namespace).collect();
    // This budget equals the evaluation's, so that the same patterns fit it.
    let budget = PatternBudget::default();
    let builder = StatusBuilder::new(observed.key, observed.set);
    let mut statuses = Vec::new();
    for (source_namespace, targets) in observed.set.targets() {
        let state = if !targets.matcher(observed.replicator.generation, &budget).is_readable() {
            CopyState::Unknown(UnknownReason::Targets)
        } else if !can_list_namespaces {
            CopyState::Unknown(UnknownReason::Namespaces)
        } else if !matching_sources.contains(source_namespace.as_str()) {
            CopyState::Unmatched
        } else {
            continue;
        };
        statuses.push(builder.build(source_namespace, Some(source_namespace), state));
    }
    statuses.append(&mut copies);
    statuses
}

/// Returns `Unknown` statuses for a set whose objects the caller may list in only some namespaces.
pub fn evaluate_partial_set(key: &ReconcileKey, set: &ReplicationSet) -> Vec<CopyStatus> {
    let state = CopyState::Unknown(UnknownReason::OtherNamespaces);
    let builder = StatusBuilder::new(key, set);
    let sources =
        set.sources.keys().map(|namespace| builder.build(namespace, Some(namespace), state));
    let copies = set.copies.iter().filter(|(_, copy)| copy.is_plain_copy());
    sources.chain(copies.map(|(namespace, _)| builder.build(namespace, None, state))).collect()
}

/// Links each dropped copy that awaits deletion with a source that waits to replace it.
fn link_successors(dropped: &mut [CopyStatus], deliveries: &mut [CopyStatus]) {
    let pending = dropped.iter_mut().filter(|status| status.state.awaits_deletion());
    let mut by_namespace: BTreeMap<_, _> =
        pending.map(|status| (status.object.namespace.clone(), status)).collect();
    for delivery in deliveries {
        if delivery.state == CopyState::Blocked(BlockReason::OwnedByAnotherSource)
            && let Some(copy) = by_namespace.get_mut(&delivery.object.namespace)
        {
            copy.successor.clone_from(&delivery.source);
            if matches!(copy.state, CopyState::Due | CopyState::Held(HoldReason::RecentlyUsed)) {
                delivery.state = CopyState::Blocked(BlockReason::AwaitingDeletion);
            }
        }
    }
}
