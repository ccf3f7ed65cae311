//! The evaluation's result for one object. A status stores facts, and its methods derive the reason
//! and the remediation from them, so the controller never formats either.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::copy_state::{CopyState, PullProblem, UndeliveredReason};
use super::hold::HoldReason;
use super::remediation::{KubectlFormatter, Remediation, format_prune_held_command};
use crate::consumers::rules::usage::is_usage_detectable;
use crate::k8s::names::{KEEP_OWNER_REFERENCES, STRIP_LABELS};
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::format_count;
use crate::replication::objects::block::{BlockReason, WriteBlock};
use crate::replication::objects::keep_reason::KeepReason;
use crate::replication::objects::replication_set::{ReconcileKey, ReplicationSet};
use crate::replication::state::approval::{format_approve_command, format_git_approval_hint};
use crate::replication::state::target_removal::TargetRemoval;

/// The maximum number of blocking pull targets that one suggested command deletes.
const MAX_DELETES: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct CopyStatus {
    /// A copy or a pull target, or the source itself if the status is about its targets.
    pub object: ObjectKey,
    /// The object that the content originates from, through any number of pulls. For an orphan,
    /// this is a guess or `None`.
    pub source: Option<Arc<ObjectKey>>,
    pub state: CopyState,
    /// The removal that dropped the namespace, if known.
    pub removal: Option<TargetRemoval>,
    /// The message about a new target of the source that matches no namespace.
    pub unmatched_target: Option<String>,
    /// For a held copy whose source exists, the value of `approve` that ends the hold.
    pub approval_id: Option<String>,
    /// The copy is in the source's inventory.
    pub is_tracked: bool,
    /// The copy is dropped because its source was created again with another type.
    pub has_type_conflict: bool,
    /// A push to this namespace could change data that isn't the source's.
    pub has_foreign_data: bool,
    /// The other source whose content a contested or blocked copy has.
    pub conflicting_source: Option<Arc<ObjectKey>>,
    /// For a copy that is held or due, a source that waits to replace it.
    pub successor: Option<Arc<ObjectKey>>,
    /// The details of `CopyState::Blocked`.
    pub block: Option<WriteBlock>,
    /// How the content differs from the source's. Only the commands compare content.
    pub difference: Option<String>,
    /// Set if the object is a pull target. Only the commands evaluate pull targets.
    pub pull: Option<Box<PullDetails>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PullDetails {
    /// Describes the pull target's type, if the root of its pull chain has another.
    pub type_mismatch: Option<String>,
    /// The object that `replicate-from` names, if it is valid.
    pub source: Option<ObjectKey>,
    pub source_has_allow_list: bool,
    pub content: PulledContent,
    /// For an unauthorized pull, an allow list that authorizes every pull from the source.
    pub suggested_allow_list: Option<Arc<str>>,
    /// For `UndeliveredReason::AfterDeniedTarget`, the pull targets at which the replicator stops.
    pub blocking_targets: Arc<[(ObjectKey, CopyState)]>,
}

/// What a pull target contains if it gets no further update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PulledContent {
    NeverPopulated,
    /// The target has values, but no version annotation. A replace removes that annotation, and a
    /// pull that changes no value records none.
    PossiblyPulled,
    Empty,
    LastPulled,
}

/// Builds the statuses of one replication set. The statuses of one source share its key.
pub struct StatusBuilder<'a> {
    key: &'a ReconcileKey,
    /// Keyed by source namespace.
    sources: BTreeMap<&'a str, Arc<ObjectKey>>,
}

impl<'a> StatusBuilder<'a> {
    pub fn new(key: &'a ReconcileKey, set: &'a ReplicationSet) -> Self {
        let namespaces = set.sources.keys().chain(set.inventories.keys());
        let sources =
            namespaces.map(|namespace| (namespace.as_str(), key.in_namespace(namespace).into()));
        Self { key, sources: sources.collect() }
    }

    pub fn build(
        &self,
        namespace: &str,
        source_namespace: Option<&str>,
        state: CopyState,
    ) -> CopyStatus {
        let source = source_namespace.map(|namespace| self.get_source_key(namespace));
        CopyStatus::new(self.key.in_namespace(namespace), source, state)
    }

    pub fn get_source_key(&self, source_namespace: &str) -> Arc<ObjectKey> {
        let shared_key = self.sources.get(source_namespace).cloned();
        shared_key.unwrap_or_else(|| self.key.in_namespace(source_namespace).into())
    }
}

impl CopyStatus {
    pub fn new(object: ObjectKey, source: Option<Arc<ObjectKey>>, state: CopyState) -> Self {
        Self {
            object,
            source,
            state,
            removal: None,
            unmatched_target: None,
            approval_id: None,
            is_tracked: false,
            has_type_conflict: false,
            has_foreign_data: false,
            conflicting_source: None,
            successor: None,
            block: None,
            difference: None,
            pull: None,
        }
    }

    pub fn source_namespace(&self) -> Option<&str> {
        Some(&self.source.as_ref()?.namespace)
    }

    pub fn conflicting_namespace(&self) -> Option<&str> {
        Some(&self.conflicting_source.as_ref()?.namespace)
    }

    /// The object that a pull target's `replicate-from` names.
    pub fn pull_source(&self) -> Option<&ObjectKey> {
        self.pull.as_ref()?.source.as_ref()
    }

    pub fn is_current(&self) -> bool {
        self.state == CopyState::Current
    }

    pub fn is_pull(&self) -> bool {
        self.pull.is_some()
    }

    /// Whether the status is about the source itself.
    pub fn is_source(&self) -> bool {
        !self.is_pull() && self.source.as_deref() == Some(&self.object)
    }

    pub fn is_push(&self) -> bool {
        !self.is_pull() && !self.is_source()
    }

    pub fn has_source_in(&self, source_namespace: &str) -> bool {
        self.source_namespace() == Some(source_namespace)
    }

    /// Whether the object belongs to `source`. A copy with an unknown source matches every source
    /// with its name.
    pub fn belongs_to(&self, source: &ObjectKey) -> bool {
        match self.source.as_deref() {
            Some(root) => root == source || self.pull_source() == Some(source),
            None => {
                self.is_push()
                    && (self.object.kind, &self.object.name) == (source.kind, &source.name)
                    && self.object != *source
            }
        }
    }

    /// Whether the copy is in an inventory and its removal is approved. Only an unmatched target
    /// can then hold the copy.
    pub fn is_approved(&self) -> bool {
        self.is_tracked && self.removal.as_ref().is_some_and(|removal| removal.approved)
    }

    /// Whether the copy is held for an unknown usage that a complete scan would determine.
    pub fn awaits_usage_scan(&self) -> bool {
        self.state == CopyState::Held(HoldReason::UsageUnknown)
            && is_usage_detectable(self.object.kind)
    }

    /// Formats the reason for a command's output. The text may name any namespace.
    pub fn format_reason(&self, kubectl: &KubectlFormatter) -> String {
        if let Some(pull) = &self.pull {
            return self.format_pull_reason(pull, kubectl);
        }
        let mut reason = self.describe_state(kubectl);
        match &self.difference {
            Some(difference) if self.block.is_some() => {
                reason += &format!(". Compared with the source, {difference}");
            }
            Some(difference) if !self.state.is_undelivered() => {
                reason += &format!(": {difference}");
            }
            _ => {}
        }
        if let Some(successor) = &self.successor {
            reason += &format!(
                ". To hand the copy over to {} without deleting it, run: {}",
                successor.display_name(),
                kubectl.format_handover(&self.object, successor)
            );
        }
        reason
    }

    /// The remediation to show in a list. A dropped copy has none unless it is held, because
    /// `prune` decides whether to delete it.
    pub fn build_list_remediation(&self, kubectl: &KubectlFormatter) -> Option<Remediation> {
        if self.state.is_dropped() && !matches!(self.state, CopyState::Held(_)) {
            return None;
        }
        self.build_remediation(kubectl)
    }

    pub fn build_remediation(&self, kubectl: &KubectlFormatter) -> Option<Remediation> {
        match &self.pull {
            Some(pull) => self.build_pull_remediation(pull, kubectl),
            None => self.build_push_remediation(kubectl),
        }
    }

    fn describe_block(&self, reason: BlockReason) -> String {
        let message = self.block.as_ref().map_or("", |block| &block.message);
        match (reason, self.conflicting_namespace()) {
            (BlockReason::AwaitingDeletion, Some(owner)) => format!(
                "the existing copy belongs to the source in {owner}, which has dropped it. The \
                 copy is replaced after its deletion, or immediately by a handover"
            ),
            (_, Some(owner)) => format!("{message}. The other source is in {owner}"),
            (_, None) => message.into(),
        }
    }

    fn describe_state(&self, kubectl: &KubectlFormatter) -> String {
        const LEFT_OVER: &str = "the copy is no longer targeted, and is kept";
        let drop_cause = if self.has_type_conflict {
            "the copy has another type than its re-created source"
        } else {
            "the copy is no longer targeted"
        };
        match self.state {
            CopyState::Blocked(reason) => self.describe_block(reason),
            CopyState::Missing(UndeliveredReason::Undecided(reason)) => {
                format!("the copy is missing, and {}", reason.describe())
            }
            CopyState::Behind(UndeliveredReason::Undecided(reason)) => {
                format!("the copy has an earlier version of the source, and {}", reason.describe())
            }
            CopyState::Missing(reason) => format!("the copy is missing. {}", reason.describe()),
            CopyState::Behind(reason) => {
                format!("the copy has an earlier version of the source. {}", reason.describe())
            }
            CopyState::Held(hold) => {
                let mut text = format!("{drop_cause}, and is held {}", hold.describe());
                if let (HoldReason::UnmatchedTarget, Some(unmatched_target)) =
                    (hold, &self.unmatched_target)
                {
                    text += &format!(": {unmatched_target}");
                }
                if let Some(approval_id) = &self.approval_id {
                    text += &format!(". {}", format_git_approval_hint(approval_id));
                } else if let Some(source) = &self.source {
                    text += &format!(
                        ". To delete all dropped copies of this source: {}{}",
                        format_prune_held_command(source),
                        kubectl.flags
                    );
                }
                text
            }
            CopyState::Due => format!("{drop_cause}, and is due for deletion"),
            CopyState::Kept(reason) => format!("{LEFT_OVER}: {}", reason.message()),
            CopyState::Orphaned(reason) => {
                format!(
                    "{LEFT_OVER}: {}. prune can delete the copy once it has no consumers",
                    reason.describe()
                )
            }
            CopyState::Untargeted => {
                "no source is known to target this namespace. Cannot determine whether the copy is \
                 held or due"
                    .into()
            }
            CopyState::Contested => match self.conflicting_namespace() {
                Some(namespace) => {
                    format!("the copy has the content of another source, in {namespace}")
                }
                None => "the copy has the content of another source".into(),
            },
            CopyState::Edited => format!("since the last push, {}", KeepReason::Edited.message()),
            CopyState::Differs => "a push cannot change a type, an immutable object or a stale binaryData key, so the copy must be re-created".into(),
            CopyState::Stalled(problem) => problem.describe().into(),
            CopyState::Unmatched => {
                "the source has targets, but they match no namespace that the replicator pushes to"
                    .into()
            }
            CopyState::HasValue => {
                "no source targets this namespace, and the replicator did not create the object"
                    .into()
            }
            CopyState::Unknown(reason) => reason.describe().into(),
            CopyState::Current => "the copy is up to date".into(),
        }
    }

    fn format_pull_reason(&self, pull: &PullDetails, kubectl: &KubectlFormatter) -> String {
        const LACKS_CONTENT: &str = "the pull target lacks its source's content";
        let mut reason = match self.state {
            CopyState::Current => {
                return "the pull target has its source's content, and receives the source's updates. The pull target loses that content if the source is deleted".into();
            }
            CopyState::Behind(cause @ UndeliveredReason::AfterDeniedTarget) => {
                let names = pull.format_blocking_targets();
                return format!("{LACKS_CONTENT}. {}: {names}", cause.describe());
            }
            CopyState::Behind(cause) => {
                let difference =
                    self.difference.as_deref().unwrap_or("the pull target has an earlier version");
                format!("{LACKS_CONTENT}: {difference}. {}", cause.describe())
            }
            CopyState::Differs => format!(
                "{}, which an image pull or a Gateway requires. A pull does not change the type, \
                 so set type in the pull target's manifest, and create the pull target again",
                pull.type_mismatch.as_deref().unwrap_or_default()
            ),
            CopyState::Stalled(problem) => {
                format!("{}, and the pull target {}", problem.describe(), pull.content.describe())
            }
            _ => self.describe_state(kubectl),
        };
        if self.state == CopyState::Stalled(PullProblem::NotAllowed) {
            reason +=
                ". If the replicator runs with -allow-all, set the chart's replicator.allowAll";
        }
        // The status is listed under the root of the chain, so it must name the direct source,
        // whose allow list is at fault.
        if let Some(direct_source) = &pull.source
            && self.source.as_deref() != Some(direct_source)
        {
            reason += &format!(". Its source is {}", direct_source.display_name());
        }
        reason
    }

    fn build_push_remediation(&self, kubectl: &KubectlFormatter) -> Option<Remediation> {
        let source = self.source.as_deref();
        let delete = kubectl.format_delete(&self.object);
        Some(match self.state {
            CopyState::Blocked(
                BlockReason::OwnedByAnotherSource | BlockReason::AwaitingDeletion,
            ) => Remediation::Fix(kubectl.format_handover(&self.object, source?)),
            CopyState::Blocked(_) => {
                let sources = self.block.as_ref()?.allow_push_from.as_ref()?;
                Remediation::Fix(kubectl.format_allow_push_from(&self.object.namespace, sources))
            }
            CopyState::Held(_) => match &self.approval_id {
                Some(approval_id) => Remediation::Approve(
                    format_approve_command(source?.display_name(), approval_id) + &kubectl.flags,
                ),
                None => Remediation::Delete(delete),
            },
            CopyState::Missing(reason) | CopyState::Behind(reason) => match reason {
                UndeliveredReason::NotPushedYet | UndeliveredReason::Occupied => {
                    Remediation::Fix(kubectl.format_resync(source?))
                }
                UndeliveredReason::PrunedByArgoCd => Remediation::Fix(
                    kubectl.format_annotate(source?, &format!("{STRIP_LABELS}=true")),
                ),
                UndeliveredReason::CrossNamespaceOwner => Remediation::Fix(
                    kubectl.format_annotate(source?, &format!("{KEEP_OWNER_REFERENCES}-")),
                ),
                UndeliveredReason::Immutable => {
                    Remediation::Fix(format!("{delete} && {}", kubectl.format_resync(source?)))
                }
                _ => return None,
            },
            CopyState::Edited => Remediation::Fix(kubectl.format_resync(source?)),
            CopyState::Differs => {
                Remediation::Fix(format!("{delete} && {}", kubectl.format_resync(source?)))
            }
            // The copy may still be needed, so no deletion is suggested.
            CopyState::Kept(
                KeepReason::TargetedByAnother
                | KeepReason::UnreadableTargets
                | KeepReason::UnknownGeneration
                | KeepReason::IsSource
                | KeepReason::PullTarget,
            ) => return None,
            CopyState::Due
            | CopyState::Kept(_)
            | CopyState::Orphaned(_)
            | CopyState::Untargeted => Remediation::Delete(delete),
            _ => return None,
        })
    }

    fn build_pull_remediation(
        &self,
        pull: &PullDetails,
        kubectl: &KubectlFormatter,
    ) -> Option<Remediation> {
        use UndeliveredReason::{AfterDeniedTarget, Immutable, ManuallyEdited, NotPushedYet};
        let source = pull.source.as_ref()?;
        let delete = kubectl.format_delete(&self.object);
        Some(match self.state {
            // If the source has no allow list, the replicator probably runs with `-allow-all`.
            CopyState::Stalled(PullProblem::NotAllowed) if pull.source_has_allow_list => {
                Remediation::Delete(delete)
            }
            CopyState::Behind(Immutable) => Remediation::Delete(delete),
            CopyState::Behind(NotPushedYet | ManuallyEdited) => {
                Remediation::Fix(kubectl.format_resync(source))
            }
            CopyState::Behind(AfterDeniedTarget) => {
                // Deleting a `Blocked` target would not fix it, and its own status has the
                // remediation.
                let targets = &pull.blocking_targets;
                if targets.iter().any(|(_, state)| matches!(state, CopyState::Blocked(_))) {
                    return None;
                }
                let deletes =
                    targets.iter().take(MAX_DELETES).map(|(key, _)| kubectl.format_delete(key));
                let commands = Vec::from_iter(deletes.chain([kubectl.format_resync(source)]));
                Remediation::Fix(commands.join(" && "))
            }
            CopyState::Blocked(BlockReason::PullNotAuthorized) => Remediation::Fix(
                kubectl.format_allow_pulls(source, pull.suggested_allow_list.as_ref()?),
            ),
            _ => return None,
        })
    }
}

impl PullDetails {
    fn format_blocking_targets(&self) -> String {
        match &*self.blocking_targets {
            [] => String::new(),
            [(only, _)] => only.display_name().to_string(),
            [(first, _), rest @ ..] => {
                format!("{} and {}", first.display_name(), format_count(rest.len(), "other"))
            }
        }
    }
}

impl PulledContent {
    fn describe(self) -> &'static str {
        match self {
            Self::NeverPopulated => "has never been populated",
            Self::PossiblyPulled => "has values that may have been pulled",
            Self::Empty => "is empty",
            Self::LastPulled => "still has the last pulled content",
        }
    }
}
