//! The oracle's model of holds. A dropped copy is held while it has a consumer or restored data, or
//! while its source has a new target that matches no namespace. An approval releases a hold, except
//! for an unmatched target that is added in the same write.

use super::objects::{Approval, NAMESPACES, NamespaceName, Secret, TargetItem};
use super::state::ClusterState;
use crate::replication::state::policy::{CleanupPolicy, HoldInUse};

/// The cluster states since the source in `source_namespace` had the version that the copy in
/// `namespace` has.
pub struct HistorySincePush<'a> {
    pub policy: &'a CleanupPolicy,
    pub states: &'a [ClusterState],
    pub source_namespace: NamespaceName,
    pub namespace: NamespaceName,
}

/// The current conditions that can cause a hold on the copy.
#[derive(Clone, Copy)]
pub struct HoldConditions {
    pub is_used: bool,
    /// Whether a tenant re-created the copy, and the replicator hasn't pushed to it since.
    pub has_restored_data: bool,
    /// Whether no namespace other than the source's has the label that the selector matches.
    pub is_selector_unmatched: bool,
}

/// Two consecutive states.
type StateTransition<'a> = &'a [ClusterState];

impl<'a> HistorySincePush<'a> {
    /// Whether the copy must be held. If the replicas may have missed a revert, they may act on any
    /// transition that dropped the copy, so each of those must require a hold.
    pub fn must_hold(&self, conditions: HoldConditions) -> bool {
        let is_held = |transition: &StateTransition| {
            let approvals = self.list_approvals(transition);
            if approvals.is_empty() {
                return self.is_held_by_rule(transition, conditions)
                    || self.exceeds_hold_above(transition);
            }
            self.has_unmatched_target_since(transition, conditions)
                && approvals.iter().all(|write| self.leaves_target_unapproved(write, conditions))
        };
        let drops = self.list_drop_transitions();
        match drops.last() {
            Some(last) if self.is_fully_recorded() => is_held(last),
            Some(_) => drops.iter().all(is_held),
            None => false,
        }
    }

    /// Whether the copy may be held. If the history isn't fully recorded, every target counts as
    /// new.
    pub fn may_hold(&self, conditions: HoldConditions) -> bool {
        let Some(last) = self.list_drop_transitions().pop().filter(|_| self.is_fully_recorded())
        else {
            let state = self.states.last().unwrap();
            let has_unmatched_target = NAMESPACES
                .into_iter()
                .any(|source_namespace| state.has_unmatched_target(source_namespace));
            return self.policy.hold_above.is_some()
                || self.is_held_in_use(conditions)
                || has_unmatched_target;
        };
        match self.list_approvals(last).pop() {
            None => self.policy.hold_above.is_some() || self.is_held_by_rule(last, conditions),
            Some(write) => {
                self.has_unmatched_target_since(last, conditions)
                    && self.leaves_target_unapproved(write, conditions)
            }
        }
    }

    fn is_held_by_rule(
        &self,
        drop_transition: StateTransition<'a>,
        conditions: HoldConditions,
    ) -> bool {
        self.is_held_in_use(conditions)
            || conditions.has_restored_data
            || self.has_unmatched_target_since(drop_transition, conditions)
    }

    /// Whether the approving `write` also edited the targets, and the source now has an unmatched
    /// target that it didn't have before `write`.
    fn leaves_target_unapproved(
        &self,
        write: StateTransition<'a>,
        conditions: HoldConditions,
    ) -> bool {
        self.find_reviewed_edit(write).is_some()
            && self.has_unmatched_target_since(write, conditions)
    }

    fn has_unmatched_target_since(
        &self,
        transition: StateTransition<'a>,
        conditions: HoldConditions,
    ) -> bool {
        let old_spec = transition[0].target_spec(self.source_namespace);
        let current_spec = self.states.last().unwrap().target_spec(self.source_namespace);
        let has_new_typo = current_spec.items.contains(&TargetItem::Typo)
            && !old_spec.items.contains(&TargetItem::Typo);
        let has_new_selector = current_spec.has_selector && !old_spec.has_selector;
        has_new_typo || (has_new_selector && conditions.is_selector_unmatched)
    }

    fn is_held_in_use(&self, conditions: HoldConditions) -> bool {
        conditions.is_used && self.policy.hold_in_use == HoldInUse::Always
    }

    /// Whether the webhook reviewed every write, the namespaces and the replicator were unchanged,
    /// and no other source targeted or owned the copy.
    pub fn is_fully_recorded(&self) -> bool {
        self.transitions().all(|transition| {
            let [before, after] = [&transition[0], &transition[1]];
            let is_reviewed = match self.find_source_pair(transition) {
                Some((old, new)) => old.version == new.version || new.review.is_some(),
                None => false,
            };
            let is_shared = |other| {
                other != self.source_namespace && before.source_targets(other, self.namespace)
            };
            let owner = |state: &ClusterState| {
                state.secrets.get(self.namespace).and_then(|copy| copy.owner)
            };
            is_reviewed
                && !before.candidate_owners(self.namespace).any(is_shared)
                && owner(after).is_none_or(|owner| owner == self.source_namespace)
                && before.deployment == after.deployment
                && after.target_spec(self.source_namespace).is_parsable()
                && before.target_spec(self.source_namespace).is_parsable()
                && before.labels[self.source_namespace].is_enforced
                && before.labels[self.namespace].is_web_tier
                    == after.labels[self.namespace].is_web_tier
        })
    }

    fn transitions(&self) -> impl Iterator<Item = StateTransition<'a>> + use<'a> {
        self.states.windows(2)
    }

    /// Returns the transitions that dropped the copy. secret-steward stores no past labels, so an
    /// edit also counts if it would drop the copy under later labels.
    fn list_drop_transitions(&self) -> Vec<StateTransition<'a>> {
        let Self { source_namespace, namespace, .. } = *self;
        let is_drop = |transition: &StateTransition| {
            let later_states =
                self.states.iter().filter(|state| state.committed_at >= transition[1].committed_at);
            let mut later_labels = later_states.map(|state| state.labels[namespace]);
            let [before, after] = [
                transition[0].target_spec(source_namespace),
                transition[1].target_spec(source_namespace),
            ];
            (transition[0].source_targets(source_namespace, namespace)
                && !transition[1].source_targets(source_namespace, namespace))
                || (before != after
                    && later_labels.any(|labels| {
                        before.matches_namespace(namespace, labels)
                            && !after.matches_namespace(namespace, labels)
                    }))
        };
        self.transitions().filter(is_drop).collect()
    }

    /// Returns the source before and after `transition`, if both have the same UID.
    fn find_source_pair(
        &self,
        transition: StateTransition<'a>,
    ) -> Option<(&'a Secret, &'a Secret)> {
        let old = transition[0].secrets.get(self.source_namespace)?;
        let new = transition[1].secrets.get(self.source_namespace)?;
        (old.uid == new.uid).then_some((old, new))
    }

    fn find_reviewed_edit(
        &self,
        transition: StateTransition<'a>,
    ) -> Option<(&'a Secret, &'a Secret)> {
        self.find_source_pair(transition)
            .filter(|(old, new)| old.target_spec != new.target_spec && new.review.is_some())
    }

    /// Whether `transition` dropped more copies than `hold_above`. Only the copies that are
    /// unchanged since that transition count.
    fn exceeds_hold_above(&self, transition: StateTransition<'a>) -> bool {
        let before = &transition[0];
        let is_dropped = |namespace: &NamespaceName| {
            let Some(copy) = before.secrets.get(namespace) else { return false };
            let mut later_states =
                self.states.iter().skip_while(|state| !std::ptr::eq(*state, &transition[1]));
            before.source_targets(self.source_namespace, namespace)
                && before.is_in_inventory(self.source_namespace, copy)
                && copy.has_version_of(&before.secrets[self.source_namespace])
                && later_states.all(|state| {
                    state.is_orphan(namespace)
                        && state.secrets[namespace].version == copy.version
                        && state.labels[namespace].is_web_tier
                            == before.labels[namespace].is_web_tier
                })
        };
        let dropped_count = NAMESPACES.into_iter().filter(is_dropped).count();
        self.is_fully_recorded()
            && self.policy.hold_above.is_some_and(|limit| dropped_count > limit)
    }

    /// Returns the writes that approved `drop_transition`, oldest first.
    fn list_approvals(&self, drop_transition: StateTransition<'a>) -> Vec<StateTransition<'a>> {
        let replaced_version =
            drop_transition[0].secrets.get(self.source_namespace).map(|source| source.version);
        let approval_id = replaced_version
            .filter(|_| self.find_reviewed_edit(drop_transition).is_some())
            .map(Approval::ApprovalId);
        self.transitions()
            .skip_while(|transition| !std::ptr::eq(*transition, drop_transition))
            .filter(|transition| {
                let written = self
                    .find_source_pair(transition)
                    .filter(|(old, new)| old.version != new.version);
                match written.and_then(|(_, new)| new.review?.new_approval) {
                    Some(Approval::Ticket(_)) => true,
                    approval => approval.is_some() && approval == approval_id,
                }
            })
            .collect()
    }
}
