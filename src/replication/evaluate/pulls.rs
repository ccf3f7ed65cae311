//! Evaluates pull targets.
//!
//! A pull target is current if its source allows the pull, and it has the content of the root of
//! its pull chain. The replicator updates a source's pull targets in random order, and stops at the
//! first that it refuses or can't write. So one such target can block all the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::copy_state::{CopyState, PullProblem, UndeliveredReason, UnknownReason};
use super::status::{CopyStatus, PullDetails, PulledContent};
use crate::consumers::rules::usage::UsageIndex;
use crate::k8s::object_key::ObjectKey;
use crate::replication::objects::block::BlockReason;
use crate::replication::objects::details::{ContentComparison, ObjectDetails};
use crate::replication::objects::pull::{PullAnnotations, PullAuthorizer};
use crate::replication::objects::replication_set::{ReconcileKey, ReplicationSet};
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::replicator::matching::Match;
use crate::replication::replicator::mismatch::MAX_LIST_ITEMS;

pub struct PullEvaluator<'a> {
    pub sets: &'a BTreeMap<ReconcileKey, ReplicationSet>,
    /// The sources that the caller may not read.
    pub forbidden: &'a BTreeSet<ObjectKey>,
    pub replicator: &'a ReplicatorConfig,
    /// The consumers of the pull targets that lack their source's type.
    pub usage: &'a UsageIndex,
}

struct PullTarget<'a> {
    key: ObjectKey,
    details: &'a ObjectDetails,
    pull: &'a PullAnnotations,
}

impl PullEvaluator<'_> {
    /// Returns a status for each pull target. `copies` gives the source of a copy that is pulled
    /// from.
    pub fn evaluate(&self, copies: &[CopyStatus]) -> Vec<CopyStatus> {
        let mut by_source = BTreeMap::<_, Vec<_>>::new();
        for (key, set) in self.sets {
            for (namespace, details) in &set.details {
                let Some(pull) = &details.pull else { continue };
                let target = PullTarget { key: key.in_namespace(namespace), details, pull };
                by_source.entry(pull.source.as_ref()).or_default().push(target);
            }
        }
        let copies = copies.iter().filter(|copy| copy.is_push());
        let sources_by_copy: BTreeMap<_, _> =
            copies.filter_map(|copy| Some((&copy.object, copy.source.as_deref()?))).collect();
        let statuses = by_source.into_iter().map(|(source_key, targets)| {
            self.evaluate_source(source_key, &targets, &sources_by_copy)
        });
        statuses.flatten().collect()
    }

    /// Evaluates all `targets` that pull from `source_key`.
    fn evaluate_source(
        &self,
        source_key: Option<&ObjectKey>,
        targets: &[PullTarget],
        sources_by_copy: &BTreeMap<&ObjectKey, &ObjectKey>,
    ) -> Vec<CopyStatus> {
        let chain_root = source_key.and_then(|source_key| self.find_chain_root(source_key));
        let root = chain_root
            .map(|chain_root| sources_by_copy.get(chain_root).copied().unwrap_or(chain_root));
        let source = source_key.and_then(|source_key| self.find_details(source_key));
        let authorizer = source_key.zip(source).map(|(source_key, details)| {
            details.allow_list.build_authorizer(source_key.kind, self.replicator)
        });
        let reported_source = root.or(source_key).cloned().map(Arc::new);
        let mut statuses = Vec::new();
        for target in targets {
            let mut status =
                CopyStatus::new(target.key.clone(), reported_source.clone(), CopyState::Current);
            status.state = match (source_key, source.zip(authorizer.as_ref()), root) {
                (None, ..) => CopyState::Stalled(PullProblem::InvalidReference),
                (Some(source_key), None, _) if self.forbidden.contains(source_key) => {
                    CopyState::Unknown(UnknownReason::Source)
                }
                (_, None, _) => CopyState::Stalled(PullProblem::SourceNotFound),
                (_, _, None) => CopyState::Stalled(PullProblem::Cycle),
                (_, Some((source, authorizer)), Some(root)) => {
                    status.block = authorizer.find_block(&target.key.namespace);
                    if let Some(block) = &status.block {
                        CopyState::Blocked(block.reason)
                    } else {
                        let (state, difference) =
                            self.evaluate_target(target, source, authorizer, root);
                        status.difference = difference;
                        state
                    }
                }
            };
            let type_mismatch = root.and_then(|root| self.describe_type_mismatch(target, root));
            if status.is_current() && type_mismatch.is_some() && self.requires_type(&target.key) {
                status.state = CopyState::Differs;
            }
            status.pull = Some(Box::new(PullDetails {
                type_mismatch,
                source: source_key.cloned(),
                source_has_allow_list: source.is_some_and(|source| source.allow_list.is_declared),
                content: target.classify_content(),
                suggested_allow_list: None,
                blocking_targets: Arc::default(),
            }));
            statuses.push(status);
        }
        if let Some(source) = source {
            suggest_allow_list(source, &mut statuses);
            attribute_to_blocking_targets(&mut statuses);
        }
        statuses
    }

    /// Returns the state of a target that is not blocked, and how its content differs.
    fn evaluate_target(
        &self,
        target: &PullTarget,
        source: &ObjectDetails,
        authorizer: &PullAuthorizer,
        root: &ObjectKey,
    ) -> (CopyState, Option<String>) {
        let has_source_version =
            target.pull.pulled_version.as_ref() == Some(&source.revision.resource_version);
        let namespace = &target.key.namespace;
        match authorizer.allows(namespace).and(!authorizer.is_disabled(namespace)) {
            Match::No if has_source_version => {
                return (CopyState::Unknown(UnknownReason::AllowAll), None);
            }
            Match::No => return (CopyState::Stalled(PullProblem::NotAllowed), None),
            Match::Unknown => {
                let setting = self.replicator.unknown_settings().next();
                let reason = setting.map_or(UnknownReason::AllowList, UnknownReason::Replicator);
                return (CopyState::Unknown(reason), None);
            }
            Match::Yes => {}
        }
        let root_comparison = self.find_details(root).map(|root| target.details.compare_with(root));
        let (reason, difference) = match (target.details.compare_with(source), root_comparison) {
            (ContentComparison::Failed, _) | (_, Some(ContentComparison::Failed)) => {
                return (CopyState::Unknown(UnknownReason::Content), None);
            }
            (ContentComparison::Differs(difference), _) if target.details.is_immutable() => {
                (UndeliveredReason::Immutable, Some(difference.message))
            }
            (ContentComparison::Differs(difference), _) if has_source_version => {
                (UndeliveredReason::ManuallyEdited, Some(difference.message))
            }
            (ContentComparison::Differs(difference), _) => {
                (UndeliveredReason::NotPushedYet, Some(difference.message))
            }
            (ContentComparison::Same, Some(ContentComparison::Differs(difference))) => {
                (UndeliveredReason::SourceIsBehind, Some(difference.message))
            }
            (ContentComparison::Skipped, _) if !has_source_version => {
                (UndeliveredReason::NotPushedYet, None)
            }
            _ => return (CopyState::Current, None),
        };
        (CopyState::Behind(reason), difference)
    }

    fn describe_type_mismatch(&self, target: &PullTarget, root: &ObjectKey) -> Option<String> {
        let expected = self.find_details(root)?.content.as_ref()?;
        target.details.content.as_ref()?.describe_type_mismatch(expected)
    }

    fn requires_type(&self, target: &ObjectKey) -> bool {
        let consumers = self.usage.get_consumers(target).filter_active();
        consumers.references.values().any(|reference| reference.requires_type)
    }

    /// Returns the object in the chain that pulls from no other. `None` if the chain has a cycle.
    fn find_chain_root<'a>(&'a self, mut object: &'a ObjectKey) -> Option<&'a ObjectKey> {
        let mut seen = BTreeSet::new();
        while seen.insert(object) {
            match self
                .find_details(object)
                .and_then(|details| details.pull.as_ref()?.source.as_ref())
            {
                Some(source) => object = source,
                None => return Some(object),
            }
        }
        None
    }

    fn find_details(&self, object: &ObjectKey) -> Option<&ObjectDetails> {
        self.sets.get(&ReconcileKey::from_object_key(object))?.details.get(&object.namespace)
    }
}

impl PullTarget<'_> {
    fn classify_content(&self) -> PulledContent {
        let is_empty = self.details.content.as_ref().map(|content| content.fingerprints.is_empty());
        match (&self.pull.pulled_version, is_empty) {
            (None, Some(false)) => PulledContent::PossiblyPulled,
            (None, _) => PulledContent::NeverPopulated,
            (Some(_), Some(true)) => PulledContent::Empty,
            (Some(_), _) => PulledContent::LastPulled,
        }
    }
}

/// Suggests one allow list that authorizes all unauthorized pulls in `statuses`, and keeps the
/// items of `source`.
fn suggest_allow_list(source: &ObjectDetails, statuses: &mut [CopyStatus]) {
    let is_unauthorized =
        |status: &CopyStatus| status.state == CopyState::Blocked(BlockReason::PullNotAuthorized);
    let mut items: BTreeSet<_> = source.allow_list.items().collect();
    let unauthorized = statuses.iter().filter(|status| is_unauthorized(status));
    items.extend(unauthorized.map(|status| status.object.namespace.as_str()));
    if items.len() > MAX_LIST_ITEMS {
        return;
    }
    let allow_list = Arc::<str>::from(Vec::from_iter(items).join(","));
    for status in statuses {
        if is_unauthorized(status)
            && let Some(pull) = &mut status.pull
        {
            pull.suggested_allow_list = Some(allow_list.clone());
        }
    }
}

/// Attributes undelivered updates to the pull targets at which the replicator stops. `statuses`
/// covers all pull targets of one source.
fn attribute_to_blocking_targets(statuses: &mut [CopyStatus]) {
    let blocking = statuses.iter().filter(|status| {
        matches!(
            status.state,
            CopyState::Stalled(PullProblem::NotAllowed)
                | CopyState::Behind(UndeliveredReason::Immutable)
                | CopyState::Blocked(BlockReason::PullNotAuthorized | BlockReason::ListMismatch)
        )
    });
    let blocking: Arc<[_]> = blocking.map(|status| (status.object.clone(), status.state)).collect();
    if blocking.is_empty() {
        return;
    }
    for status in statuses {
        if status.state == CopyState::Behind(UndeliveredReason::NotPushedYet)
            && let Some(pull) = &mut status.pull
        {
            status.state = CopyState::Behind(UndeliveredReason::AfterDeniedTarget);
            pull.blocking_targets = blocking.clone();
        }
    }
}
