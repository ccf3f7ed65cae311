//! Evaluates the copies that their source no longer targets. This file and `hold.rs` decide which
//! copies the controller may delete.
//!
//! 1. A copy that is in no inventory is `Orphaned`, or `Kept` if it has a `KeepReason`. The
//!    controller never deletes it; only `prune` deletes an orphan.
//! 2. A copy in an inventory is `Kept` if it has any `KeepReason`, for example because a team has
//!    edited, adopted or protected it. A copy without `replicated-from-source` is also kept while
//!    another source may target it. No approval overrides a `KeepReason`.
//! 3. Any other copy is `Held` or `Due`, by the table in `hold.rs`. The controller deletes a `Due`
//!    copy once the grace period, `cleanupDelay`, has expired.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::copy_state::{CopyState, OrphanReason};
use super::hold::{HoldConditions, HoldReason, UsageState, find_hold_reason};
use super::observed_state::{CleanupMode, ObservedState, UsageHistory};
use super::status::{CopyStatus, StatusBuilder};
use crate::replication::legacy::owner_inference::OwnerInference;
use crate::replication::objects::copy::ReplicatedCopy;
use crate::replication::objects::edit_history::EditHistory;
use crate::replication::objects::keep_reason::KeepReason;
use crate::replication::objects::owner::{CopyOwner, resolve_owner};
use crate::replication::objects::targeting::Targeting;
use crate::replication::replicator::edit::{TargetEdit, describe_all_unmatched_targets};
use crate::replication::replicator::matching::{Match, Targets};
use crate::replication::state::approval::build_approval_id;
use crate::replication::state::inventory::{Inventory, InventoryEntry};
use crate::replication::state::target_history::StoredHistory;
use crate::replication::state::target_removal::TargetRemoval;

/// A source's namespace, and the digest of targets that the source once had.
type EarlierTargets = (String, Option<String>);

pub struct DroppedCopyEvaluator<'a, 'b> {
    observed: &'b ObservedState<'a>,
    targeting: &'b Targeting<'a>,
    history: &'b EditHistory<'a>,
    builder: &'b StatusBuilder<'a>,
    inference: OwnerInference<'a>,
    /// A cache, because many copies share one result and computing it compiles the patterns.
    unmatched_targets: RefCell<BTreeMap<EarlierTargets, Option<String>>>,
}

impl<'a, 'b> DroppedCopyEvaluator<'a, 'b> {
    pub fn new(
        observed: &'b ObservedState<'a>,
        targeting: &'b Targeting<'a>,
        history: &'b EditHistory<'a>,
        builder: &'b StatusBuilder<'a>,
    ) -> Self {
        let inference = OwnerInference::new(observed.set);
        Self {
            observed,
            targeting,
            history,
            builder,
            inference,
            unmatched_targets: RefCell::default(),
        }
    }

    /// Returns one status per dropped copy. If several inventories list a copy, the most
    /// conservative status applies. `deliveries` are the statuses of the targeted namespaces.
    pub fn evaluate(
        &self,
        inventories: &BTreeMap<String, Inventory>,
        deliveries: &[CopyStatus],
    ) -> Vec<CopyStatus> {
        // By namespace, whether every source that targets it is blocked.
        let mut blocked = BTreeMap::new();
        for status in deliveries {
            *blocked.entry(&status.object.namespace).or_insert(true) &= status.block.is_some();
        }
        let mut entries_by_namespace = BTreeMap::<_, Vec<_>>::new();
        for (source_namespace, inventory) in inventories {
            for (namespace, entry) in &inventory.copies {
                entries_by_namespace.entry(namespace).or_default().push((
                    source_namespace,
                    inventory,
                    entry,
                ));
            }
        }
        let has_ignored_source = self.observed.set.sources.values().any(|source| source.ignored);
        let mut statuses = Vec::new();
        for (namespace, copy) in &self.observed.set.copies {
            let Some(entries) = entries_by_namespace.get(namespace) else {
                let is_blocked = blocked.get(namespace) == Some(&true);
                statuses.extend(self.evaluate_untracked_copy(
                    namespace,
                    copy,
                    has_ignored_source,
                    is_blocked,
                ));
                continue;
            };
            let mut candidates = Vec::new();
            for (source_namespace, inventory, entry) in entries {
                if self.targeting.is_targeted_by(source_namespace, namespace) != Match::Yes {
                    candidates.push(self.evaluate_tracked_copy(
                        source_namespace,
                        inventory,
                        namespace,
                        entry,
                        copy,
                    ));
                }
            }
            statuses.extend(candidates.into_iter().max_by_key(rank_by_strictness));
        }
        statuses
    }

    /// Evaluates a copy that is in `inventory`, and that the inventory's source doesn't certainly
    /// target.
    fn evaluate_tracked_copy(
        &self,
        source_namespace: &str,
        inventory: &Inventory,
        namespace: &str,
        entry: &InventoryEntry,
        copy: &ReplicatedCopy,
    ) -> CopyStatus {
        let source = self.observed.set.sources.get(source_namespace);
        let object_reason =
            if copy.is_accepted_restore(Some(entry)) { None } else { copy.keep_reason };
        let keep_reason = match self.find_keep_reason(namespace, object_reason, inventory.ignored) {
            None if resolve_owner(copy, self.observed.replicator)
                .is_other_than(source_namespace)
                != Match::No =>
            {
                Some(KeepReason::UnknownGeneration)
            }
            None if source.is_some_and(|source| source.target_history == StoredHistory::Newer) => {
                Some(KeepReason::NewerHistory)
            }
            reason => reason,
        };
        let removal = inventory.find_removal_for_copy(namespace, &entry.uid);
        let mut unmatched_target = None;
        let state = match (keep_reason, removal) {
            (Some(reason), _) => CopyState::Kept(reason),
            // The inventory records no removal while some source may still target the copy.
            (None, None) => CopyState::Kept(KeepReason::UnreadableTargets),
            // The copy is already deleted, and only waits for a finalizer, so a hold can't preserve
            // it.
            (None, Some(_)) if copy.is_terminating => CopyState::Due,
            (None, Some(removal)) => {
                let find_since =
                    |digest| self.find_unmatched_target(source_namespace, entry, digest);
                unmatched_target = find_since(&removal.targets_digest);
                let digest = &removal.approved_targets_digest;
                let is_covered_by_approval =
                    || removal.approved && (digest.is_none() || find_since(digest).is_none());
                let conditions = HoldConditions {
                    has_unmatched_target: unmatched_target.is_some() && !is_covered_by_approval(),
                    has_restored_data: entry.restored && !copy.has_pushed_data,
                    usage: self.evaluate_usage(namespace, entry),
                };
                find_hold_reason(removal, conditions).map_or(CopyState::Due, CopyState::Held)
            }
        };
        let approval_id = match (state, removal, source) {
            (CopyState::Held(_), Some(removal), Some(source)) => {
                Some(build_approval_id(removal, &source.approval_ids))
            }
            _ => None,
        };
        let status = self.builder.build(namespace, Some(source_namespace), state);
        CopyStatus {
            removal: removal.cloned(),
            unmatched_target,
            approval_id,
            is_tracked: true,
            has_type_conflict: self.observed.set.has_type_conflict(source_namespace, namespace),
            ..status
        }
    }

    fn evaluate_usage(&self, namespace: &str, entry: &InventoryEntry) -> UsageState {
        let was_used = match self.observed.usage_history.get(namespace) {
            Some(usage_history) => *usage_history == UsageHistory::Recent,
            None => entry.used == Some(true),
        };
        match self.observed.consumers.get(namespace) {
            Some(consumers) if consumers.is_in_use() => UsageState::InUse,
            Some(consumers) if consumers.may_be_in_use() => UsageState::Unknown,
            Some(_) if was_used => UsageState::RecentlyUsed,
            Some(_) => UsageState::Unused,
            // The consumers were not scanned for this evaluation, so the last known result applies.
            None if was_used => UsageState::InUse,
            None => UsageState::Unknown,
        }
    }

    /// Describes a target that matches no namespace, and that is not among the earlier targets with
    /// `digest`. If those targets are unknown, every current target counts.
    fn find_unmatched_target(
        &self,
        source_namespace: &str,
        entry: &InventoryEntry,
        digest: &Option<String>,
    ) -> Option<String> {
        self.find_unmatched_target_since(source_namespace, digest.clone()).or_else(|| {
            self.find_unmatched_target_since(entry.shared_with.as_ref()?, None)?;
            // The message must not reveal another source's targets.
            Some("another source with this name dropped the copy last, and has a target that matches no namespace".into())
        })
    }

    fn find_unmatched_target_since(
        &self,
        source_namespace: &str,
        digest: Option<String>,
    ) -> Option<String> {
        let ObservedState { set, namespaces, replicator, .. } = self.observed;
        let source = set.sources.get(source_namespace)?;
        let compute = |(_, digest): &(String, Option<String>)| {
            let edits = source
                .target_history
                .current()
                .into_iter()
                .flat_map(|target_history| &target_history.edits);
            let mut known_targets = edits.map(|edit| &edit.targets).chain([&source.targets]);
            let earlier =
                known_targets.find(|targets: &&Targets| digest.as_ref() == Some(&targets.digest()));
            let messages = match earlier {
                Some(before) => TargetEdit { before, after: &source.targets }
                    .describe_unmatched_targets(
                        source_namespace,
                        namespaces,
                        replicator.generation,
                    ),
                None => describe_all_unmatched_targets(
                    source_namespace,
                    &source.targets,
                    namespaces,
                    replicator.generation,
                ),
            };
            messages.into_iter().next()
        };
        self.unmatched_targets
            .borrow_mut()
            .entry((source_namespace.into(), digest))
            .or_insert_with_key(compute)
            .clone()
    }

    /// Evaluates a copy that is in no inventory. Returns `None` if its own source targets it, or if
    /// it is terminating, a source or a pull target.
    fn evaluate_untracked_copy(
        &self,
        namespace: &str,
        copy: &ReplicatedCopy,
        has_ignored_source: bool,
        is_blocked: bool,
    ) -> Option<CopyStatus> {
        let owner = resolve_owner(copy, self.observed.replicator);
        let is_targeting = |source_namespace| {
            self.targeting.is_targeted_by(source_namespace, namespace) == Match::Yes
        };
        let pushed_by = self.history.find_sources_by_version(namespace, copy).next();
        let has_targeting_pusher = pushed_by.is_some_and(is_targeting);
        // A blocked source never replaces the copy, so it must not hide another source's content.
        let may_be_left_over = is_blocked
            && owner == CopyOwner::Inferred
            && !has_targeting_pusher
            && self.observed.set.sources.len() > 1;
        let is_targeted = self.targeting.is_targeted_by_owner(namespace) == Match::Yes;
        if !copy.is_plain_copy() || (is_targeted && !may_be_left_over) {
            return None;
        }
        let infer_probable_owner = || {
            let guess = self.inference.infer_probable_owner(self.history, namespace, copy);
            guess.filter(|candidate| !is_targeting(candidate))
        };
        let (source_namespace, certain_owner) = match owner {
            CopyOwner::Annotated(owner) => (owner, owner),
            CopyOwner::Inferred => (infer_probable_owner(), pushed_by),
            CopyOwner::Unknown(owner) => (
                infer_probable_owner().filter(|candidate| Some(*candidate) == owner),
                pushed_by.filter(|candidate| Some(*candidate) == owner),
            ),
        };
        // If the owner is uncertain, the copy may belong to any source that has `ignore`.
        let is_ignored = match certain_owner {
            Some(source_namespace) => self
                .observed
                .set
                .last_known_source(source_namespace)
                .is_some_and(|source| source.ignored),
            None => has_ignored_source,
        };
        let state = match self.find_keep_reason(namespace, copy.keep_reason, is_ignored) {
            Some(reason) => CopyState::Kept(reason),
            // A legacy replicator pushed the copy for another source without updating
            // `replicated-from-source`.
            None if has_targeting_pusher => CopyState::Kept(KeepReason::TargetedByAnother),
            None => self.classify_orphan(source_namespace),
        };
        let removal = source_namespace
            .and_then(|source_namespace| self.find_recorded_removal(source_namespace, namespace));
        Some(CopyStatus { removal, ..self.builder.build(namespace, source_namespace, state) })
    }

    fn classify_orphan(&self, source_namespace: Option<&str>) -> CopyState {
        let is_unenforced = |source_namespace| {
            self.observed.namespaces.contains(source_namespace)
                && !self.observed.is_enforced(source_namespace)
        };
        CopyState::Orphaned(match (self.observed.cleanup, source_namespace) {
            (CleanupMode::NotInstalled, _) => OrphanReason::NotInstalled,
            (CleanupMode::DisabledForKind, _) => OrphanReason::KindNotCleaned,
            (_, Some(source_namespace)) if is_unenforced(source_namespace) => {
                OrphanReason::SourceNotEnforced
            }
            (CleanupMode::Unknown, _) => return CopyState::Untargeted,
            (CleanupMode::Enabled { .. }, Some(_)) => OrphanReason::NeverSeenTargeted,
            (CleanupMode::Enabled { .. }, None) => OrphanReason::NoSource,
        })
    }

    /// Returns the first reason to keep the copy in `namespace`. `object_reason` is the reason in
    /// the copy's own metadata.
    fn find_keep_reason(
        &self,
        namespace: &str,
        object_reason: Option<KeepReason>,
        is_source_ignored: bool,
    ) -> Option<KeepReason> {
        let replicator = self.observed.replicator;
        let is_targeted = self.targeting.is_targeted_by_owner(namespace);
        let is_excluded = replicator.excludes_all_writes(namespace);
        // This check comes first, because `IsSource` is the only reason whose message omits the
        // namespace.
        if object_reason == Some(KeepReason::IsSource) {
            Some(KeepReason::IsSource)
        } else if is_source_ignored {
            Some(KeepReason::SourceIgnored)
        } else if is_targeted == Match::Yes {
            Some(KeepReason::TargetedByAnother)
        } else if is_targeted == Match::Unknown && self.targeting.has_unevaluable_target(namespace)
        {
            Some(KeepReason::UnreadableTargets)
        } else if is_excluded == Match::Yes {
            Some(KeepReason::Excluded)
        } else if is_excluded == Match::Unknown && replicator.flags.exclude_namespaces.is_none() {
            Some(KeepReason::UnknownExclusions)
        } else if is_targeted == Match::Unknown || is_excluded == Match::Unknown {
            Some(KeepReason::UnknownGeneration)
        } else if object_reason.is_some() {
            object_reason
        } else if self.observed.set.pull_targets.contains_key(namespace) {
            Some(KeepReason::PulledFrom)
        } else {
            None
        }
    }

    /// For a copy outside the inventory, returns the removal by an enforced source's recorded edit
    /// that dropped `namespace`.
    fn find_recorded_removal(
        &self,
        source_namespace: &str,
        namespace: &str,
    ) -> Option<TargetRemoval> {
        let is_cleanup_enabled = matches!(self.observed.cleanup, CleanupMode::Enabled { .. });
        if !is_cleanup_enabled || !self.observed.is_enforced(source_namespace) {
            return None;
        }
        let edit = self.history.find_dropping_edit(source_namespace, namespace, 0)?;
        self.history.build_removal(source_namespace, edit)
    }
}

/// Ranks the statuses of a copy that is in several inventories, so that it is deleted only if every
/// inventory allows it. The rank must not depend on the consumers, or each usage scan could restart
/// the grace period.
fn rank_by_strictness(status: &CopyStatus) -> u8 {
    match status.state {
        CopyState::Kept(_) => 3,
        CopyState::Held(
            HoldReason::AboveLimit(_) | HoldReason::UnmatchedTarget | HoldReason::Restored,
        ) => 2,
        _ if status.removal.as_ref().is_some_and(TargetRemoval::needs_usage_scan) => 1,
        _ => 0,
    }
}
