//! Evaluates the targeted namespaces: whether the replicator pushes there, and whether the source's
//! content has arrived.

use std::collections::BTreeSet;

use super::copy_state::{CopyState, UndeliveredReason, UnknownReason};
use super::observed_state::ObservedState;
use super::status::{CopyStatus, StatusBuilder};
use crate::k8s::object_key::parse_resource_version;
use crate::replication::objects::block::{BlockReason, WriteBlock};
use crate::replication::objects::content::ContentDifference;
use crate::replication::objects::details::ContentComparison;
use crate::replication::objects::keep_reason::KeepReason;
use crate::replication::objects::owner::{CopyOwner, resolve_owner};
use crate::replication::objects::push::{PushChecker, PushDecision};
use crate::replication::objects::targeting::Targeting;
use crate::replication::replicator::authorization::PushAuthorizer;
use crate::replication::replicator::matching::Match;

pub struct DeliveryEvaluator<'a> {
    pub observed: &'a ObservedState<'a>,
    pub targeting: &'a Targeting<'a>,
    pub builder: &'a StatusBuilder<'a>,
}

impl DeliveryEvaluator<'_> {
    /// Returns one status per source and targeted namespace.
    pub fn evaluate(&self) -> Vec<CopyStatus> {
        let ObservedState { key, set, namespaces, replicator, .. } = *self.observed;
        let kind = key.kind;
        let authorizer = PushAuthorizer::new(kind, namespaces, replicator);
        let checker = PushChecker { kind, set, replicator, targeting: self.targeting, authorizer };
        let undecided = CopyState::Unknown(UnknownReason::from_config(replicator));
        let mut statuses = Vec::new();
        for (namespace, source_namespaces) in &self.targeting.sources_by_target {
            if namespaces.is_terminating(namespace) {
                continue;
            }
            let candidates = self.list_candidate_owners(namespace, source_namespaces);
            for source_namespace in source_namespaces {
                let evaluate = || self.evaluate_delivery(source_namespace, namespace, &candidates);
                statuses.push(match checker.check(source_namespace, namespace) {
                    PushDecision::Skipped => continue,
                    PushDecision::Allowed => evaluate(),
                    PushDecision::Blocked(block) => {
                        self.evaluate_block(source_namespace, namespace, block)
                    }
                    PushDecision::MayBeBlocked => self.mark_undecided(evaluate()),
                    PushDecision::MayBeSkipped => CopyStatus { state: undecided, ..evaluate() },
                });
            }
        }
        for (namespace, source_namespaces) in &self.targeting.undecided {
            // A copy there is reported as kept.
            if !set.copies.contains_key(*namespace) {
                let unknown_statuses = source_namespaces.iter().map(|source_namespace| {
                    self.builder.build(namespace, Some(source_namespace), undecided)
                });
                statuses.extend(unknown_statuses);
            }
        }
        statuses
    }

    /// Returns the namespaces of the sources whose push may overwrite foreign data. `statuses` comes
    /// from [`evaluate`](Self::evaluate), and omits objects that only one generation would write.
    pub fn list_overwriting_sources(&self, statuses: &[CopyStatus]) -> BTreeSet<String> {
        let overwritten = statuses.iter().filter(|status| status.has_foreign_data);
        let mut sources: BTreeSet<_> =
            overwritten.filter_map(CopyStatus::source_namespace).collect();
        for (namespace, source_namespaces) in &self.targeting.undecided {
            let is_occupied = self.observed.set.occupied.contains(*namespace);
            sources.extend(source_namespaces.iter().filter(|source_namespace| {
                is_occupied || self.has_foreign_data(source_namespace, namespace)
            }));
        }
        sources.into_iter().map(String::from).collect()
    }

    /// Returns those of `source_namespaces` that may have written the copy in `namespace`.
    fn list_candidate_owners<'b>(
        &self,
        namespace: &str,
        source_namespaces: &[&'b str],
    ) -> CandidateOwners<'b> {
        let ObservedState { set, replicator, .. } = self.observed;
        let Some(copy) = set.copies.get(namespace) else { return CandidateOwners::default() };
        let mut source_namespaces = source_namespaces.to_vec();
        if let CopyOwner::Annotated(owner) = resolve_owner(copy, replicator) {
            source_namespaces.retain(|source_namespace| Some(*source_namespace) == owner);
        }
        let has_pushed_version = |source_namespace: &&str| {
            let source = set.sources.get(*source_namespace);
            source.is_some_and(|source| {
                parse_resource_version(&source.revision.resource_version) == copy.pushed_version
            })
        };
        CandidateOwners {
            count: source_namespaces.len(),
            pushed_by: source_namespaces.into_iter().find(has_pushed_version),
        }
    }

    fn evaluate_delivery(
        &self,
        source_namespace: &str,
        namespace: &str,
        candidates: &CandidateOwners,
    ) -> CopyStatus {
        let state = self.evaluate_version(source_namespace, namespace, candidates.pushed_by);
        let mut status = self.builder.build(namespace, Some(source_namespace), state);
        status.has_foreign_data = match state {
            CopyState::Missing(reason) => reason == UndeliveredReason::Occupied,
            CopyState::Contested => true,
            // The copy's older version may come from the other source.
            CopyState::Behind(_) if candidates.count > 1 => true,
            _ => self.has_foreign_data(source_namespace, namespace),
        };
        if state == CopyState::Contested {
            status.conflicting_source =
                candidates.pushed_by.map(|namespace| self.builder.get_source_key(namespace));
        }
        self.apply_content_comparison(source_namespace, &mut status);
        status
    }

    fn evaluate_block(
        &self,
        source_namespace: &str,
        namespace: &str,
        block: WriteBlock,
    ) -> CopyStatus {
        let mut status =
            self.builder.build(namespace, Some(source_namespace), CopyState::Blocked(block.reason));
        if block.reason == BlockReason::OwnedByAnotherSource {
            let copy = self.observed.set.copies.get(namespace);
            let owner = copy.and_then(|copy| copy.source_annotation.namespace());
            status.conflicting_source =
                owner.map(|namespace| self.builder.get_source_key(namespace));
        }
        if let Some(ContentComparison::Differs(difference)) =
            self.compare_content(source_namespace, namespace)
        {
            status.difference = Some(difference.message);
        }
        CopyStatus { block: Some(block), ..status }
    }

    /// Adjusts `status` for a push that may be blocked. Missing content is a problem either way,
    /// but its cause is unknown. Equal content may or may not follow the next rotation. No state
    /// remains whose remediation deletes the object, because the copy might not come back.
    fn mark_undecided(&self, status: CopyStatus) -> CopyStatus {
        use UndeliveredReason::{Immutable, NotPushedYet, Occupied, Undecided};
        let reason = UnknownReason::from_config(self.observed.replicator);
        let state = match status.state {
            CopyState::Current => CopyState::Unknown(reason),
            CopyState::Missing(NotPushedYet | Occupied | Immutable) => {
                CopyState::Missing(Undecided(reason))
            }
            CopyState::Behind(NotPushedYet | Immutable) | CopyState::Differs => {
                CopyState::Behind(Undecided(reason))
            }
            state => state,
        };
        CopyStatus { state, ..status }
    }

    /// Derives the state from `resourceVersion`s. `pushed_by` is the namespace of the source whose
    /// current version the copy has.
    fn evaluate_version(
        &self,
        source_namespace: &str,
        namespace: &str,
        pushed_by: Option<&str>,
    ) -> CopyState {
        let set = self.observed.set;
        let source = set.sources.get(source_namespace);
        let reason = if source.is_some_and(|source| source.is_pull_target) {
            UndeliveredReason::SourceIsPullTarget
        } else {
            UndeliveredReason::NotPushedYet
        };
        let Some(copy) = set.copies.get(namespace) else {
            let is_occupied =
                set.occupied.contains(namespace) || set.sources.contains_key(namespace);
            return CopyState::Missing(match reason {
                _ if is_occupied => UndeliveredReason::Occupied,
                UndeliveredReason::SourceIsPullTarget => reason,
                _ if set.exhausted_quotas.contains(namespace) => UndeliveredReason::QuotaExhausted,
                _ if source.is_some_and(|source| source.propagates_owners)
                    && self.observed.replicator.copies_namespaced_owners() == Match::Yes =>
                {
                    UndeliveredReason::CrossNamespaceOwner
                }
                _ if source.is_some_and(|source| source.propagates_argo_label) => {
                    UndeliveredReason::PrunedByArgoCd
                }
                _ => reason,
            });
        };
        match (pushed_by, copy.keep_reason) {
            (Some(pushed_by), _) if pushed_by != source_namespace => CopyState::Contested,
            (Some(_), Some(KeepReason::Edited)) => CopyState::Edited,
            (Some(_), _) => CopyState::Current,
            (None, Some(KeepReason::PullTarget)) => CopyState::Contested,
            (None, _) => CopyState::Behind(reason),
        }
    }

    /// `None` unless a command has read both objects.
    fn compare_content(
        &self,
        source_namespace: &str,
        namespace: &str,
    ) -> Option<ContentComparison> {
        let details = &self.observed.set.details;
        Some(details.get(namespace)?.compare_with(details.get(source_namespace)?))
    }

    /// If a command has read both objects, the content decides the state, and the version only
    /// gives the cause.
    fn apply_content_comparison(&self, source_namespace: &str, status: &mut CopyStatus) {
        let object = self.observed.set.details.get(&status.object.namespace);
        let Some((object, comparison)) =
            object.zip(self.compare_content(source_namespace, &status.object.namespace))
        else {
            return;
        };
        status.state = match comparison {
            ContentComparison::Skipped => return,
            ContentComparison::Failed => CopyState::Unknown(UnknownReason::Content),
            ContentComparison::Same => CopyState::Current,
            ContentComparison::Differs(ContentDifference { message, requires_recreation }) => {
                status.difference = Some(message);
                match status.state {
                    CopyState::Behind(UndeliveredReason::NotPushedYet) if object.is_immutable() => {
                        CopyState::Behind(UndeliveredReason::Immutable)
                    }
                    CopyState::Missing(_) if object.is_immutable() => {
                        CopyState::Missing(UndeliveredReason::Immutable)
                    }
                    CopyState::Missing(_) if object.is_protected => {
                        CopyState::Missing(UndeliveredReason::Protected)
                    }
                    CopyState::Edited if requires_recreation || object.is_immutable() => {
                        CopyState::Differs
                    }
                    CopyState::Current if requires_recreation || object.is_immutable() => {
                        CopyState::Differs
                    }
                    CopyState::Current => CopyState::Edited,
                    state => state,
                }
            }
        };
    }

    fn has_foreign_data(&self, source_namespace: &str, namespace: &str) -> bool {
        let Some(copy) = self.observed.set.copies.get(namespace) else { return false };
        let entry = self.observed.set.find_inventory_entry(source_namespace, namespace, copy);
        copy.has_foreign_data && !copy.is_accepted_restore(entry)
    }
}

/// The sources that target a copy and may have written it.
#[derive(Default)]
struct CandidateOwners<'a> {
    count: usize,
    /// The namespace of the source whose current version the copy has.
    pushed_by: Option<&'a str>,
}
