//! Computes the desired inventories of a replication set: each copy's entry, and the target removal
//! that dropped it.

use std::collections::BTreeMap;

use super::membership::InventoryMembership;
use super::observed_state::{CleanupMode, ObservedState};
use crate::k8s::object_key::parse_resource_version;
use crate::replication::legacy::owner_inference::SharedCopy;
use crate::replication::objects::copy::ReplicatedCopy;
use crate::replication::objects::edit_history::EditHistory;
use crate::replication::objects::keep_reason::KeepReason;
use crate::replication::objects::owner::{CopyOwner, resolve_owner};
use crate::replication::objects::replication_set::ReplicationSet;
use crate::replication::objects::targeting::Targeting;
use crate::replication::replicator::matching::Match;
use crate::replication::state::inventory::{Inventory, InventoryEntry};
use crate::replication::state::policy::CleanupPolicy;
use crate::replication::state::target_removal::{RemovalCause, TargetRemoval};

pub struct InventoryBuilder<'a, 'b> {
    pub observed: &'b ObservedState<'a>,
    pub targeting: &'b Targeting<'a>,
    pub history: &'b EditHistory<'a>,
}

impl<'a> InventoryBuilder<'a, '_> {
    /// Returns the desired inventories, keyed by source namespace. A source without copies has
    /// none.
    pub fn build(&self) -> BTreeMap<String, Inventory> {
        let CleanupMode::Enabled { policy, release } = self.observed.cleanup else {
            return BTreeMap::new();
        };
        let Self { observed, targeting, history } = *self;
        let membership = InventoryMembership { observed, targeting, history };
        let mut inventories = BTreeMap::new();
        for (source_namespace, copies) in membership.compute_members(release) {
            let mut inventory = self.build_empty_inventory(source_namespace, release);
            self.add_copies(&mut inventory, source_namespace, &copies, policy);
            inventories.insert(source_namespace.into(), inventory);
        }
        inventories
    }

    fn add_copies(
        &self,
        inventory: &mut Inventory,
        source_namespace: &str,
        copies: &BTreeMap<&str, &ReplicatedCopy>,
        policy: CleanupPolicy,
    ) {
        // By ID, each removal with the number of copies that it would delete.
        let mut removals = BTreeMap::<String, (TargetRemoval, usize)>::new();
        // Copies that were dropped since the last reconcile share a removal if they have the same
        // cause and approval.
        let mut unrecorded = BTreeMap::new();
        for (namespace, copy) in copies {
            let mut entry = self.build_entry(source_namespace, namespace, copy);
            let is_targeted = self.targeting.is_targeted_by(source_namespace, namespace);
            let removal = match self.targeting.is_targeted_by_owner(namespace) {
                Match::Yes => None,
                _ if is_targeted == Match::Yes => None,
                // While the generation is unknown, another source's targets may or may not count.
                Match::Unknown if self.targeting.is_targeted_by_any(namespace) == Match::Yes => {
                    self.find_stored_removal(source_namespace, namespace, copy).cloned()
                }
                _ if is_targeted == Match::No => self
                    .find_known_removal(source_namespace, namespace, copy, &entry)
                    .or_else(|| {
                        let new_removal = self.build_unrecorded_removal(
                            source_namespace,
                            namespace,
                            &entry,
                            copies,
                        );
                        Some(
                            unrecorded
                                .entry((new_removal.cause, new_removal.approved))
                                .or_insert(new_removal)
                                .clone(),
                        )
                    }),
                _ => self.find_stored_removal(source_namespace, namespace, copy).cloned(),
            };
            if let Some(removal) = removal {
                entry.dropped_by = Some(removal.id.clone());
                entry.used = Some(self.was_used_since_drop(source_namespace, namespace, copy));
                let is_deletable =
                    copy.keep_reason.is_none() || copy.is_accepted_restore(Some(&entry));
                let (_, count) = removals.entry(removal.id.clone()).or_insert((removal, 0));
                *count += usize::from(is_deletable);
            }
            inventory.copies.insert(namespace.to_string(), entry);
        }
        let target_history = self
            .observed
            .set
            .last_known_source(source_namespace)
            .and_then(|source| source.target_history.current());
        for (mut removal, mut count) in removals.into_values() {
            if let Some(target_history) = target_history {
                target_history.approvals.apply_to(&mut removal);
                if let Some(edit) = target_history
                    .edits
                    .iter()
                    .find(|edit| edit.replaced_version() == removal.version)
                {
                    count = count.max(edit.stored_copy_count());
                    removal.hold_policy = edit.strictest_hold_policy(removal.hold_policy, count);
                }
            }
            removal.hold_policy = policy.strictest_hold_policy(removal.hold_policy, count);
            inventory.removals.push(removal);
        }
    }

    /// Builds the entry with `dropped_by` and `used` unset.
    fn build_entry(
        &self,
        source_namespace: &str,
        namespace: &str,
        copy: &ReplicatedCopy,
    ) -> InventoryEntry {
        let stored = self.observed.set.find_inventory_entry(source_namespace, namespace, copy);
        let is_targeted = self.targeting.is_targeted_by(source_namespace, namespace) == Match::Yes;
        let shared_with = match resolve_owner(copy, self.observed.replicator) {
            CopyOwner::Annotated(_) => None,
            CopyOwner::Inferred | CopyOwner::Unknown(_) => {
                self.build_shared_copy(source_namespace, namespace, copy).find_sharing_source()
            }
        };
        InventoryEntry {
            uid: copy.revision.uid.clone(),
            shared_with,
            restored: stored.is_some_and(|entry| entry.restored)
                || (is_targeted && copy.keep_reason == Some(KeepReason::Restored)),
            ..InventoryEntry::default()
        }
    }

    /// True if a consumer was seen since `dropped_by` was set. `used: None`, as release 0.3 stored
    /// it, counts as true.
    fn was_used_since_drop(
        &self,
        source_namespace: &str,
        namespace: &str,
        copy: &ReplicatedCopy,
    ) -> bool {
        let stored = self.observed.set.find_inventory_entry(source_namespace, namespace, copy);
        stored.is_some_and(|entry| entry.dropped_by.is_some() && entry.used != Some(false))
            || self.observed.consumers.get(namespace).is_some_and(|consumers| consumers.is_in_use())
    }

    fn build_empty_inventory(&self, source_namespace: &str, release: &str) -> Inventory {
        let set = self.observed.set;
        let mut inventory = Inventory { release: release.into(), ..Inventory::default() };
        if let Some(source) = set.last_known_source(source_namespace) {
            inventory.source_uid.clone_from(&source.revision.uid);
            inventory.targets_digest = source.targets.digest();
            inventory.ignored = source.ignored;
        }
        if let Some(stored) = set.inventory(source_namespace)
            && release.is_empty()
        {
            inventory.release.clone_from(&stored.release);
        }
        // Replicas can have different last versions of a deleted source. The stored values win, so
        // that the replicas don't overwrite each other.
        if let Some(stored) = set.inventory(source_namespace)
            && !set.sources.contains_key(source_namespace)
        {
            inventory.source_uid.clone_from(&stored.source_uid);
            inventory.targets_digest.clone_from(&stored.targets_digest);
            inventory.ignored |= stored.ignored;
        }
        inventory
    }

    /// Returns the removal in the stored inventory, unless a later push shows that it was reverted.
    fn find_stored_removal(
        &self,
        source_namespace: &str,
        namespace: &str,
        copy: &ReplicatedCopy,
    ) -> Option<&TargetRemoval> {
        let removal = self
            .observed
            .set
            .inventory(source_namespace)?
            .find_removal_for_copy(namespace, &copy.revision.uid)?;
        // The replicator also pushes to a copy with another type, if the data is valid for that type.
        let is_reverted = copy.pushed_version > removal.version
            && !self.observed.set.has_type_conflict(source_namespace, namespace);
        (!is_reverted).then_some(removal)
    }

    /// Returns the removal that dropped the copy, if the inventory or the target history has it.
    fn find_known_removal(
        &self,
        source_namespace: &str,
        namespace: &str,
        copy: &ReplicatedCopy,
        entry: &InventoryEntry,
    ) -> Option<TargetRemoval> {
        let set = self.observed.set;
        let stored = self.find_stored_removal(source_namespace, namespace, copy);
        // If another source dropped the copy later, this source's earlier edit and approval don't
        // apply.
        let was_shared = set
            .find_inventory_entry(source_namespace, namespace, copy)
            .is_some_and(|stored_entry| stored_entry.shared_with.is_some());
        if entry.shared_with.is_some() && (stored.is_none() || !was_shared) {
            return None;
        }
        // Only an edit after the stored removal can show that the removal was reverted.
        let since = stored.map_or(copy.pushed_version, |removal| removal.version);
        let Some(edit) = self.history.find_dropping_edit(source_namespace, namespace, since) else {
            return stored.cloned();
        };
        let recorded = self.history.build_removal(source_namespace, edit)?;
        // A copy that was pushed late joins the stored removal, with its hold policy and approval.
        let existing = set
            .inventory(source_namespace)
            .and_then(|inventory| inventory.find_removal(&recorded.id));
        Some(existing.cloned().unwrap_or(recorded))
    }

    /// Builds a removal that no recorded edit explains. Its ID uses the copy's UID, because a
    /// recorded edit of the same version uses the source's.
    fn build_unrecorded_removal(
        &self,
        source_namespace: &str,
        namespace: &str,
        entry: &InventoryEntry,
        copies: &BTreeMap<&str, &ReplicatedCopy>,
    ) -> TargetRemoval {
        let set = self.observed.set;
        let cause = if set.has_type_conflict(source_namespace, namespace) {
            RemovalCause::SourceDeleted
        } else {
            infer_unrecorded_cause(set, source_namespace, entry.shared_with.is_some())
        };
        let source = set.last_known_source(source_namespace);
        let last_seen =
            source.map_or(0, |source| parse_resource_version(&source.revision.resource_version));
        let version = copies.values().map(|copy| copy.pushed_version).fold(last_seen, u64::max);
        let mut removal = TargetRemoval::new(cause, &entry.uid, version);
        if cause == RemovalCause::Relabel {
            removal.targets_digest = source.map(|source| source.targets.digest());
        }
        // If two sources dropped the copy, the first edit's hold policy applies, and both edits
        // must be approved.
        if let Some(copy) = copies.get(namespace)
            && let Some(edit) =
                self.history.find_dropping_edit(source_namespace, namespace, copy.pushed_version)
            && let Some(own_removal) = self.history.build_removal(source_namespace, edit)
        {
            removal.hold_policy = edit.strictest_hold_policy(own_removal.hold_policy, 1);
            let later = self.build_shared_copy(source_namespace, namespace, copy).find_later_edit();
            if let Some(later) =
                later.and_then(|(other, edit)| self.history.build_removal(other, edit))
                && own_removal.approved
                && later.approved
            {
                removal.approved = true;
                removal.approval = later.approval;
                removal.approved_targets_digest =
                    own_removal.approved_targets_digest.or(later.approved_targets_digest);
            }
        }
        removal
    }

    /// Builds the queries for a copy whose owner is inferred.
    fn build_shared_copy<'c>(
        &'c self,
        source_namespace: &'c str,
        namespace: &'c str,
        copy: &'c ReplicatedCopy,
    ) -> SharedCopy<'a, 'c> {
        let Self { observed, targeting, history } = *self;
        SharedCopy { set: observed.set, targeting, history, source_namespace, namespace, copy }
    }
}

/// Infers why a copy is dropped if no recorded edit explains it, by comparing the source with
/// its stored inventory. `is_shared` means that another source dropped the copy.
pub fn infer_unrecorded_cause(
    set: &ReplicationSet,
    source_namespace: &str,
    is_shared: bool,
) -> RemovalCause {
    let Some(source) = set.sources.get(source_namespace) else {
        return RemovalCause::SourceDeleted;
    };
    let stored = set.inventory(source_namespace);
    if stored.is_some_and(|inventory| inventory.source_uid != source.revision.uid) {
        return RemovalCause::SourceDeleted;
    }
    let has_same_targets =
        stored.is_none_or(|inventory| inventory.targets_digest == source.targets.digest());
    if has_same_targets && source.targets.has_selector() && !is_shared {
        RemovalCause::Relabel
    } else {
        RemovalCause::UnrecordedEdit
    }
}
