//! Compares the desired inventories with the stored inventories, and decides when to write them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::retry::{RetryTracker, WriteOperation};
use crate::k8s::digest::compute_json_digest;
use crate::replication::evaluate::evaluation::Evaluation;
use crate::replication::objects::replication_set::ReplicationSet;
use crate::replication::state::inventory::{Inventory, MAX_COPIES};
use crate::replication::state::target_removal::RemovalCause;

/// The delay after a write, for each copy in the inventory. It batches 1,000 pushes into about 100
/// writes. An edit of the source's targets is written without this delay.
const WRITE_DELAY_PER_COPY: Duration = Duration::from_millis(2);
/// How long a deleted copy stays in the inventory. The delay lets the watches show whether the
/// source or the namespace's label was removed first, and batches concurrent removals into one
/// write.
const REMOVAL_DELAY: Duration = Duration::from_secs(2);

/// A planned write of the inventory of the source in `source_namespace`.
pub struct InventoryWrite {
    pub source_namespace: String,
    /// The desired inventory. `None` deletes the ConfigMap.
    pub inventory: Option<Inventory>,
    /// The namespaces whose entries the write adds, changes or removes.
    pub changed_namespaces: Vec<String>,
    /// True if the write removes a copy, or the change that dropped a copy. That can end a hold.
    pub removes_entries: bool,
}

/// The state of the inventory writes. Each collection is keyed by source namespace.
#[derive(Default)]
pub struct InventoryPlanner {
    last_writes: BTreeMap<String, Box<LastInventoryWrite>>,
    removal_pending_since: BTreeMap<String, Instant>,
    /// The sources whose inventory exceeds `MAX_COPIES` or `MAX_INVENTORIES`. Their copies are
    /// evaluated from the target history and the observed objects.
    pub over_limit: BTreeSet<String>,
}

struct LastInventoryWrite {
    /// The `resourceVersion` of the ConfigMap that the write was to replace.
    replaced_version: Option<String>,
    content_digest: String,
    next_write_at: Instant,
}

impl InventoryPlanner {
    /// Returns the writes that are due at `now`, and when the next write is due.
    /// `has_inventory_capacity` returns whether a source namespace is below `MAX_INVENTORIES`.
    pub fn plan(
        &mut self,
        replication_set: &ReplicationSet,
        evaluation: &Evaluation,
        retries: &mut RetryTracker,
        has_inventory_capacity: impl Fn(&str) -> bool,
        now: Instant,
    ) -> (Vec<InventoryWrite>, Option<Instant>) {
        self.last_writes.retain(|source_namespace, _| {
            retries.contains(source_namespace, WriteOperation::SaveInventory)
        });
        self.over_limit.clear();
        let mut previous_removals = std::mem::take(&mut self.removal_pending_since);
        let mut due_writes = Vec::new();
        let mut due_times = Vec::new();
        for source_namespace in BTreeSet::from_iter(
            replication_set.inventories.keys().chain(evaluation.inventories.keys()),
        ) {
            let stored = replication_set.inventory(source_namespace);
            let desired = evaluation.inventories.get(source_namespace);
            if stored == desired {
                continue;
            }
            let copy_count = desired.map_or(0, |inventory| inventory.copies.len());
            if copy_count > MAX_COPIES
                || (stored.is_none() && !has_inventory_capacity(source_namespace))
            {
                self.over_limit.insert(source_namespace.clone());
                continue;
            }
            let write = LastInventoryWrite {
                replaced_version: replication_set
                    .inventories
                    .get(source_namespace)
                    .map(|stored| stored.revision.resource_version.clone()),
                content_digest: compute_json_digest(&desired),
                next_write_at: now + WRITE_DELAY_PER_COPY * u32::try_from(copy_count).unwrap_or(0),
            };
            let mut earliest = None;
            if let Some(last_write) = self.last_writes.get(source_namespace) {
                if last_write.replaced_version == write.replaced_version
                    || last_write.content_digest == write.content_digest
                {
                    // The last write has failed, has not reached the cache yet, or was reverted.
                    earliest = retries.next_attempt_at(
                        source_namespace,
                        WriteOperation::SaveInventory,
                        now,
                    );
                } else if has_new_edit(stored, desired) || last_write.next_write_at <= now {
                    retries.reset(source_namespace, WriteOperation::SaveInventory);
                } else {
                    earliest = Some(last_write.next_write_at);
                }
            }
            if is_removal_only(stored, desired) {
                let since = previous_removals.remove(source_namespace).unwrap_or(now);
                self.removal_pending_since.insert(source_namespace.clone(), since);
                earliest = earliest.max(Some(since + REMOVAL_DELAY));
            }
            match earliest {
                Some(due_at) if due_at > now => due_times.push(due_at),
                _ => {
                    self.last_writes.insert(source_namespace.clone(), Box::new(write));
                    due_writes.push(InventoryWrite::new(source_namespace, stored, desired));
                }
            }
        }
        (due_writes, due_times.into_iter().min())
    }

    pub fn is_empty(&self) -> bool {
        self.last_writes.is_empty()
            && self.removal_pending_since.is_empty()
            && self.over_limit.is_empty()
    }
}

impl InventoryWrite {
    fn new(
        source_namespace: &str,
        stored: Option<&Inventory>,
        desired: Option<&Inventory>,
    ) -> Self {
        let empty = Inventory::default();
        let before = &stored.unwrap_or(&empty).copies;
        let after = &desired.unwrap_or(&empty).copies;
        let all_namespaces = BTreeSet::from_iter(before.keys().chain(after.keys()));
        let changed_namespaces = all_namespaces
            .into_iter()
            .filter(|namespace| before.get(*namespace) != after.get(*namespace));
        let removes_entries = before.iter().any(|(namespace, entry)| match after.get(namespace) {
            Some(desired_entry) if desired_entry.uid == entry.uid => {
                entry.dropped_by.is_some() && desired_entry.dropped_by != entry.dropped_by
            }
            _ => true,
        });
        Self {
            source_namespace: source_namespace.into(),
            inventory: desired.cloned(),
            changed_namespaces: changed_namespaces.cloned().collect(),
            removes_entries: removes_entries || desired.is_none(),
        }
    }
}

fn has_new_edit(stored: Option<&Inventory>, desired: Option<&Inventory>) -> bool {
    let mut changes = desired.iter().flat_map(|inventory| &inventory.removals);
    changes.any(|change| {
        change.cause == RemovalCause::Edit
            && stored.is_none_or(|inventory| inventory.find_removal(&change.id).is_none())
    })
}

fn is_removal_only(stored: Option<&Inventory>, desired: Option<&Inventory>) -> bool {
    let Some(desired) = desired else { return true };
    let Some(stored) = stored else { return false };
    stored.ignored == desired.ignored
        && desired
            .copies
            .iter()
            .all(|(namespace, entry)| stored.copies.get(namespace) == Some(entry))
        && desired.removals.iter().all(|change| stored.removals.contains(change))
        && desired.copies.len() < stored.copies.len()
}
