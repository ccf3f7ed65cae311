//! The states of a copy or a pull target, and the reasons for them.

use std::borrow::Cow;

use serde::{Serialize, Serializer};

use super::hold::HoldReason;
use crate::replication::objects::block::BlockReason;
use crate::replication::objects::keep_reason::KeepReason;
use crate::replication::replicator::config::{ReplicatorConfig, ReplicatorSetting};

/// The variants are in sort order, with problems first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CopyState {
    /// A targeted copy or a pull target that the replicator will not write, whatever its content.
    Blocked(BlockReason),
    Missing(UndeliveredReason),
    Behind(UndeliveredReason),
    /// A pull target that gets no updates.
    Stalled(PullProblem),
    /// Applies to a source: it has targets, and they match no namespace.
    Unmatched,
    /// Dropped and in an inventory. The controller doesn't delete it until the hold ends.
    Held(HoldReason),
    /// Dropped, in an inventory and not held. The controller deletes it after `cleanupDelay`.
    Due,
    /// Dropped, but neither the controller nor `prune` deletes it.
    Kept(KeepReason),
    /// Dropped and in no inventory. Only `prune` deletes it.
    Orphaned(OrphanReason),
    /// No source is known to target the copy, and the inventories or namespaces can't be read.
    Untargeted,
    /// The copy is targeted, and has the content of another source.
    Contested,
    Edited,
    /// The copy or pull target differs from its source in a way that no push or pull fixes.
    Differs,
    /// The object is not a copy, but has a secret value of the source.
    HasValue,
    /// The object was not read, or could not be compared.
    Unknown(UnknownReason),
    Current,
}

/// Why a targeted namespace or a pull target lacks the source's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum UndeliveredReason {
    NotPushedYet,
    /// The push may be blocked.
    Undecided(UnknownReason),
    SourceIsPullTarget,
    PrunedByArgoCd,
    CrossNamespaceOwner,
    /// An object with the source's name exists, and is not a copy.
    Occupied,
    /// Only the commands read the data for this variant and the following ones.
    QuotaExhausted,
    Immutable,
    Protected,
    /// This variant and the following ones apply only to pull targets.
    AfterDeniedTarget,
    SourceIsBehind,
    ManuallyEdited,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PullProblem {
    InvalidReference,
    SourceNotFound,
    Cycle,
    NotAllowed,
}

/// Why a state is unknown. Each variant names the input that could not be read or evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum UnknownReason {
    Namespaces,
    OtherNamespaces,
    Source,
    Targets,
    AllowList,
    AllowAll,
    AllowPushFrom,
    Replicator(ReplicatorSetting),
    Content,
}

/// Why an orphan is in no inventory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum OrphanReason {
    NotInstalled,
    KindNotCleaned,
    SourceNotEnforced,
    NeverSeenTargeted,
    NoSource,
    SeveralSources,
}

impl Serialize for CopyState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl CopyState {
    /// The name that the commands print, also in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Blocked(_) => "blocked",
            Self::Missing(_) => "missing",
            Self::Behind(_) => "behind",
            Self::Stalled(_) => "stalled",
            Self::Unmatched => "unmatched",
            Self::HasValue => "has-value",
            Self::Unknown(_) => "unknown",
            Self::Held(_) => "held",
            Self::Due => "due",
            Self::Kept(_) | Self::Orphaned(_) => "kept",
            Self::Untargeted => "untargeted",
            Self::Contested => "contested",
            Self::Edited => "edited",
            Self::Differs => "differs",
            Self::Current => "current",
        }
    }

    /// The copy is absent or has an earlier version, where the replicator should push it.
    pub fn is_undelivered(self) -> bool {
        matches!(self, Self::Missing(_) | Self::Behind(_))
    }

    /// Whether the object should have its source's content, by a push or a pull.
    pub fn is_targeted(self) -> bool {
        matches!(
            self,
            Self::Blocked(_)
                | Self::Missing(_)
                | Self::Behind(_)
                | Self::Contested
                | Self::Edited
                | Self::Differs
                | Self::Current
        )
    }

    /// Whether the object is a copy that its source no longer targets.
    pub fn is_dropped(self) -> bool {
        self.awaits_deletion()
            || matches!(self, Self::Kept(_) | Self::Orphaned(_) | Self::Untargeted)
    }

    pub fn is_unknown(self) -> bool {
        matches!(self, Self::Unknown(_))
    }

    pub fn awaits_deletion(self) -> bool {
        matches!(self, Self::Held(_) | Self::Due)
    }
}

impl UndeliveredReason {
    pub fn describe(self) -> &'static str {
        match self {
            Self::NotPushedYet => {
                "The replicator has not written the object yet. If this persists, check the \
                 replicator's log"
            }
            Self::Undecided(_) => "The replicator may deny the write",
            Self::CrossNamespaceOwner => {
                "With keep-owner-references each copy inherits its source's owner, and the garbage \
                 collector deletes a copy whose owner is in another namespace"
            }
            Self::AfterDeniedTarget => {
                "Another pull target is denied or cannot be written, and the replicator stops at \
                 the first such target"
            }
            Self::SourceIsBehind => "Its source is also a pull target, and is outdated too",
            Self::ManuallyEdited => "The pull target was modified after the last pull",
            Self::PrunedByArgoCd => {
                "Copies inherit Argo CD's label from their source, and Argo CD prunes objects that \
                 have that label and are not in Git. Set \
                 replicator.v1.mittwald.de/strip-labels=true on the source"
            }
            Self::QuotaExhausted => {
                "A ResourceQuota in that namespace allows no more objects of this kind"
            }
            Self::Immutable => {
                "The target object is immutable, so the replicator cannot update it until it is \
                 deleted"
            }
            Self::Protected => {
                "The namespace has its own object with this name, and secret-steward.io/protect \
                 prevents the replicator from overwriting it"
            }
            Self::SourceIsPullTarget => {
                "The replicator pushes nothing from a source that has replicate-from"
            }
            Self::Occupied => {
                "An object with this name exists, but is not a copy. The replicator overwrites the \
                 object at the next push"
            }
        }
    }
}

impl PullProblem {
    pub fn describe(self) -> &'static str {
        match self {
            Self::InvalidReference => "replicate-from is not NAMESPACE/NAME",
            Self::SourceNotFound => "the source does not exist",
            Self::Cycle => "the replicate-from chain has a cycle",
            Self::NotAllowed => {
                "the source's replication-allowed and replication-allowed-namespaces do not allow \
                 this namespace"
            }
        }
    }
}

impl UnknownReason {
    /// For a push or pull that `replicator` may or may not permit.
    pub fn from_config(replicator: &ReplicatorConfig) -> Self {
        replicator.unknown_settings().next().map_or(Self::AllowPushFrom, Self::Replicator)
    }

    pub fn describe(self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Replicator(setting) => {
                return Cow::Owned(format!(
                    "whether the replicator writes the object depends on configuration that is \
                     unknown. Unless the replicator is being rolled out, set the chart value {}",
                    setting.chart_value()
                ));
            }
            Self::AllowPushFrom => {
                "the namespace's allow-push-from has a pattern with unsupported syntax"
            }
            Self::Namespaces => {
                "you are not allowed to list the namespaces, which the source's targets are \
                 matched against"
            }
            Self::OtherNamespaces => {
                "you are not allowed to list the object's source or copies in other namespaces"
            }
            Self::Source => "you are not allowed to read the object's source",
            Self::Targets => "the source has an unsupported pattern or selector",
            Self::AllowList => "its source's allow list has an unsupported pattern",
            Self::AllowAll => {
                "the pull target has its source's latest version, although the source does not \
                 allow this namespace. If the replicator runs with -allow-all, set the chart's \
                 replicator.allowAll"
            }
            Self::Content => "the content of the object or of its source cannot be parsed",
        })
    }
}

impl OrphanReason {
    pub fn describe(self) -> &'static str {
        match self {
            Self::NotInstalled => "secret-steward is not installed",
            Self::KindNotCleaned => "the kind is not in replication.kinds",
            Self::SourceNotEnforced => "the source's namespace is not in enforce mode",
            Self::NeverSeenTargeted => {
                "cannot prove that this source created the copy while in enforce mode"
            }
            Self::NoSource => "its source is deleted or unknown",
            Self::SeveralSources => {
                "cannot determine which of the sources with this name created the copy, if any"
            }
        }
    }
}
