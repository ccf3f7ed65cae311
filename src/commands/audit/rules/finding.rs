//! A problem that the audit found, and whether `prune` may delete its object.

use std::borrow::Cow;

use clap::ValueEnum;
use jiff::Timestamp;

use super::generated_secret::GeneratedSecret;
use crate::consumers::rules::consumers::{Consumers, NameVisibility, ReferenceKind, UnreadKind};
use crate::k8s::kind::Kind;
use crate::k8s::object_key::{ObjectKey, Revision};
use crate::replication::evaluate::copy_state::CopyState;

const MAX_CONSUMERS_LENGTH: usize = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum FindingType {
    LeakedToken,
    OrphanedCopy,
    DanglingReference,
    StalePod,
    MissingCopy,
    StalledPull,
    MissingSecret,
}

impl FindingType {
    /// The name that `--type` accepts.
    pub fn name(self) -> String {
        self.to_possible_value().map_or_default(|value| value.get_name().into())
    }
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub r#type: FindingType,
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub created: Timestamp,
    /// The related ServiceAccount, if any.
    pub service_account: Option<String>,
    /// The probable source of a copy, as `NAMESPACE/NAME`.
    pub source: Option<String>,
    /// The replication state of a copy or a pull target.
    pub state: Option<CopyState>,
    /// The reason without consumer names, so that findings can be grouped by it. See
    /// [`Finding::format_reason`].
    pub reason: String,
    pub blocker: Option<PruneBlocker>,
    /// The actual and possible consumers of the object.
    pub consumers: Consumers,
    /// The object to delete, or `None` if the finding is not prunable.
    pub prune_target: Option<PruneTarget>,
}

/// The reason why a finding is not prunable.
#[derive(Clone, Debug, PartialEq)]
pub enum PruneBlocker {
    InUse,
    PossiblyInUse,
    /// The cluster does not record the token's use. `--assume-unused` would make it prunable.
    UseNotTracked,
    /// `prune -n` deletes nothing outside its namespace.
    OtherNamespace,
    Other(Cow<'static, str>),
}

impl PruneBlocker {
    pub fn from_reason(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::Other(reason.into())
    }

    /// Returns the blocker that follows from `consumers`. An unread kind blocks pruning only if
    /// `is_relevant` returns true for it.
    pub fn from_consumers(
        consumers: &Consumers,
        is_relevant: impl Fn(&UnreadKind) -> bool,
    ) -> Option<Self> {
        let mut unread = Consumers::default();
        unread
            .unread_kinds
            .extend(consumers.unread_kinds.iter().filter(|kind| is_relevant(kind)).cloned());
        match consumers.max_reference_kind() {
            Some(ReferenceKind::Possible | ReferenceKind::Mention) => Some(Self::PossiblyInUse),
            Some(_) => Some(Self::InUse),
            None if unread.unread_kinds.is_empty() => None,
            None => {
                let kinds = unread.describe_unread_kinds();
                let has_failed = unread.unread_kinds.iter().any(|kind| kind.error.is_some());
                let prefix =
                    if has_failed { "secret-steward cannot" } else { "you are not allowed to" };
                Some(Self::from_reason(format!(
                    "{prefix} list {kinds}, which may reference the object"
                )))
            }
        }
    }

    fn describe(&self) -> &str {
        match self {
            Self::InUse => "the object is in use",
            Self::PossiblyInUse => "the object may be in use",
            Self::UseNotTracked => {
                "this cluster does not record whether an external client uses the token. If none \
                 does, pass --assume-unused"
            }
            Self::OtherNamespace => "pruning the object requires -A, or -n with its namespace",
            Self::Other(reason) => reason,
        }
    }
}

/// The object revision that `prune` would delete.
#[derive(Clone, Debug)]
pub struct PruneTarget {
    pub kind: Kind,
    pub revision: Revision,
    /// The parsed token Secret, which `prune` evaluates again before the delete.
    pub token: Option<Box<GeneratedSecret>>,
}

impl Finding {
    /// Creates a finding that is not prunable.
    pub fn new(
        r#type: FindingType,
        (kind, namespace, name): (&'static str, &str, &str),
        created: Timestamp,
        reason: String,
    ) -> Self {
        Self {
            r#type,
            kind,
            namespace: namespace.into(),
            name: name.into(),
            created,
            service_account: None,
            source: None,
            state: None,
            reason,
            blocker: None,
            consumers: Consumers::default(),
            prune_target: None,
        }
    }

    /// Whether the object is a leaked token or an orphaned copy, which can be deleted manually.
    pub fn is_leaked_or_orphaned(&self) -> bool {
        matches!(self.r#type, FindingType::LeakedToken | FindingType::OrphanedCopy)
    }

    /// The object's key, or `None` if its kind is not replicated, as for a pod.
    pub fn key(&self) -> Option<ObjectKey> {
        Some(ObjectKey::new(self.replicated_kind()?, &self.namespace, &self.name))
    }

    pub fn replicated_kind(&self) -> Option<Kind> {
        Kind::ALL.into_iter().find(|kind| kind.name() == self.kind)
    }

    /// Returns the reason followed by the names of `consumers`, relative to `namespace`.
    pub fn format_reason(&self, consumers: &Consumers, namespace: &str) -> String {
        let names = consumers.describe(NameVisibility::RelativeTo(namespace), MAX_CONSUMERS_LENGTH);
        match self.blocker {
            Some(PruneBlocker::InUse | PruneBlocker::PossiblyInUse) => {
                format!("{} by {names}", self.reason)
            }
            _ if consumers.references.is_empty() => self.reason.clone(),
            _ if self.r#type == FindingType::MissingSecret => {
                format!("{}; it is used by {names}", self.reason)
            }
            _ => format!("{}; it is referenced by {names}", self.reason),
        }
    }

    /// Makes the finding prunable with `target`, unless `blocker` is set.
    pub fn with_prune_target(mut self, target: PruneTarget, blocker: Option<PruneBlocker>) -> Self {
        self.prune_target = Some(target);
        if let Some(blocker) = blocker {
            self.block_pruning(blocker);
        }
        self
    }

    /// Makes a prunable finding not prunable, and appends `blocker` to its reason. Has no effect on
    /// a finding that is not prunable.
    pub fn block_pruning(&mut self, blocker: PruneBlocker) {
        if self.prune_target.take().is_some() {
            self.reason = format!("{}, but {}", self.reason, blocker.describe());
            self.blocker = Some(blocker);
        }
    }
}
