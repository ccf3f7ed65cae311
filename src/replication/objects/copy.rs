//! A copy: an object that has the replicator's annotations.

use jiff::Timestamp;

use super::keep_reason::KeepReason;
use super::ownership::CopyOwnership;
use crate::k8s::kind::Kind;
use crate::k8s::names::{
    IGNORE, PROTECT, REPLICATE_FROM, REPLICATED_FROM_SOURCE, REPLICATED_FROM_VERSION,
    REPLICATION_ALLOWED, has_only_dns_label_chars,
};
use crate::k8s::object::Metadata;
use crate::k8s::object_key::{Revision, parse_resource_version};
use crate::replication::state::inventory::InventoryEntry;

const MAX_NAMESPACE_LENGTH: usize = 63;

/// The value of a copy's `replicated-from-source`. [`resolve_owner`](super::owner::resolve_owner)
/// decides whether it counts.
#[derive(Clone, Debug, PartialEq)]
pub enum SourceAnnotation {
    Absent,
    /// The annotation names the object with the copy's name in this namespace.
    Namespace(Box<str>),
    /// The annotation names no object that could push the copy, as in a clone with another name.
    Invalid,
}

impl SourceAnnotation {
    fn from_metadata(object: &Metadata) -> Self {
        let Some(value) = object.annotations.get(REPLICATED_FROM_SOURCE) else {
            return Self::Absent;
        };
        match value.split_once('/') {
            Some((namespace, name))
                if name == object.name
                    && namespace != object.namespace
                    && namespace.len() <= MAX_NAMESPACE_LENGTH
                    && has_only_dns_label_chars(namespace) =>
            {
                Self::Namespace(namespace.into())
            }
            _ => Self::Invalid,
        }
    }

    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Namespace(namespace) => Some(namespace),
            Self::Absent | Self::Invalid => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct ReplicatedCopy {
    pub revision: Revision,
    /// The source's `resourceVersion` at the time of the push, or 0 if it records none.
    pub pushed_version: u64,
    pub source_annotation: SourceAnnotation,
    /// Why the object's own metadata forbids deleting it.
    pub keep_reason: Option<KeepReason>,
    /// A push could overwrite data that another field manager wrote.
    pub has_foreign_data: bool,
    /// The replicator has pushed since the object's creator last wrote its content.
    pub has_pushed_data: bool,
    /// The copy has no keep reason other than how it was created.
    is_unaltered: bool,
    pub is_terminating: bool,
    pub created_at: Timestamp,
    /// The controller's watch observed the copy's creation.
    pub was_creation_observed: bool,
}

impl ReplicatedCopy {
    /// Either annotation lets the current generation write the object.
    pub fn has_replicator_annotations(object: &Metadata) -> bool {
        [REPLICATED_FROM_VERSION, REPLICATED_FROM_SOURCE]
            .iter()
            .any(|key| object.annotations.contains_key(key))
    }

    pub fn from_metadata(kind: Kind, object: &Metadata, is_source: bool) -> Option<Self> {
        if !Self::has_replicator_annotations(object) {
            return None;
        }
        let annotations = &object.annotations;
        let pushed_version = annotations
            .get(REPLICATED_FROM_VERSION)
            .map_or(0, |version| parse_resource_version(&version));
        let ownership = CopyOwnership::from_metadata(kind, object);
        let annotation_reason = if is_source {
            Some(KeepReason::IsSource)
        } else if annotations.contains_key(REPLICATE_FROM) {
            Some(KeepReason::PullTarget)
        } else if annotations.contains_key(REPLICATION_ALLOWED) {
            // The replicator copies no annotation, so someone set this one deliberately. It also
            // empties a pull target whose source is deleted.
            Some(KeepReason::PullSource)
        } else if annotations.is_true(IGNORE) {
            Some(KeepReason::Ignored)
        } else if annotations.is_true(PROTECT) {
            Some(KeepReason::Protected)
        } else {
            None
        };
        Some(Self {
            revision: Revision::from_metadata(object),
            pushed_version,
            source_annotation: SourceAnnotation::from_metadata(object),
            keep_reason: annotation_reason.or_else(|| ownership.keep_reason()),
            is_unaltered: annotation_reason.is_none() && ownership.find_alteration().is_none(),
            has_foreign_data: is_source || ownership.may_have_foreign_data(),
            has_pushed_data: ownership.has_pushed_data(),
            is_terminating: object.is_terminating(),
            created_at: object.creation_timestamp(),
            was_creation_observed: false,
        })
    }

    /// Whether the copy was restored from a backup, targeted afterwards and not altered. Such a
    /// copy has no keep reason, but is held unless `has_pushed_data`.
    pub fn is_accepted_restore(&self, entry: Option<&InventoryEntry>) -> bool {
        self.is_unaltered && entry.is_some_and(|entry| entry.restored)
    }

    /// Whether the copy has data or an owner that is not the replicator's.
    pub fn is_edited_or_adopted(&self) -> bool {
        use KeepReason::{Adopted, PullTarget, Restored};
        self.has_foreign_data || matches!(self.keep_reason, Some(Adopted | PullTarget | Restored))
    }

    /// False for a terminating copy, and for a source or a pull target, which can also have the
    /// replicator's annotations.
    pub fn is_plain_copy(&self) -> bool {
        !self.is_terminating
            && !matches!(self.keep_reason, Some(KeepReason::IsSource | KeepReason::PullTarget))
    }
}
