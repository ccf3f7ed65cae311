//! The consumers of one object, the reference that each one has to the object, and the kinds that
//! could not be listed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::{format_count, format_counted_list, join_with_and};

/// The maximum number of consumer kinds that one message names.
const MAX_KINDS: usize = 3;

/// An object that references a Secret, a ConfigMap or a ServiceAccount.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Consumer {
    pub kind: String,
    /// Empty if the consumer is cluster-scoped.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    pub name: String,
}

impl Consumer {
    pub fn from_metadata(kind: &str, object: &Metadata) -> Self {
        Self { kind: kind.into(), namespace: object.namespace.clone(), name: object.name.clone() }
    }
}

impl From<&ObjectKey> for Consumer {
    fn from(key: &ObjectKey) -> Self {
        let ObjectKey { kind, namespace, name } = key.clone();
        Self { kind: kind.name().into(), namespace, name }
    }
}

/// How strongly a consumer depends on an object. If a consumer has several references to the
/// object, the greatest kind applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReferenceKind {
    /// The consumer is a finished pod or Job, a revision that is kept for a rollback, or a custom
    /// resource that contains the name and is no `Mention`. The object is not in use, but `prune` skips it.
    #[default]
    Possible = 0,
    /// The name is in an annotation, a Role or the `spec` of a custom resource in a consumer group,
    /// or a terminating pod references the object. This holds a copy, but is too uncertain for an
    /// admission warning.
    Mention = 1,
    /// A reference that blocks no pod: it is optional, or the consumer is not a workload.
    NonBlocking = 2,
    /// The consumer is a pull target, which references the object in `replicate-from`.
    PullTarget = 3,
    /// An `imagePullSecrets` entry. A pod can start without the Secret, but its image pull may
    /// fail.
    ImagePull = 4,
    /// A pod cannot start without the object.
    Required = 5,
}

impl ReferenceKind {
    pub fn is_certain(self) -> bool {
        !matches!(self, Self::Possible | Self::Mention)
    }
}

/// How one consumer references one object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reference {
    pub kind: ReferenceKind,
    /// The keys that the consumer reads, or `None` if it reads all keys.
    pub keys: Option<BTreeSet<String>>,
    /// True if the consumer accepts only a Secret of a specific type, as an image pull does.
    pub requires_type: bool,
    /// The earliest start time among this pod's containers that currently have the object loaded.
    pub running_since: Option<Timestamp>,
    /// The earliest start time among this pod's containers that read the object only once, and so
    /// see no later update.
    pub read_at: Option<Timestamp>,
    /// The workload that owns the consumer.
    pub owner: Option<Arc<Consumer>>,
    /// The API group of a custom resource that would hold a copy if that group were a consumer group.
    pub unscanned_group: Option<Arc<str>>,
}

impl Reference {
    pub fn with_all_keys(kind: ReferenceKind) -> Self {
        Self { kind, ..Self::default() }
    }

    fn merge(&mut self, other: Self) {
        // An uncertain reference specifies no keys, so it must not widen those of a certain one.
        if !other.kind.is_certain() && self.kind.is_certain() {
            return;
        }
        self.kind = self.kind.max(other.kind);
        self.requires_type |= other.requires_type;
        self.running_since = self.running_since.into_iter().chain(other.running_since).min();
        self.read_at = self.read_at.into_iter().chain(other.read_at).min();
        match (&mut self.keys, other.keys) {
            (Some(keys), Some(other_keys)) => keys.extend(other_keys),
            _ => self.keys = None,
        }
    }
}

/// A resource type that may have consumers and could not be listed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnreadKind {
    /// The name of a resource type or an API group.
    pub resource: String,
    pub location: ConsumerLocation,
    /// The error message, or `None` if the request was forbidden.
    pub error: Option<String>,
}

/// The location of a consumer, relative to the object that it references.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConsumerLocation {
    /// A consumer of a known kind, in the object's namespace.
    SameNamespace,
    /// A consumer of a known kind that is in another namespace or is cluster-scoped.
    CrossNamespace,
    /// A custom resource in one of the consumer groups.
    ConsumerGroup,
    /// A custom resource in any other API group, which the controller does not scan.
    UnscannedGroup,
}

/// Which consumer names a description may reveal.
#[derive(Clone, Copy, PartialEq)]
pub enum NameVisibility<'a> {
    /// For a tenant of the given namespace. Consumers in other namespaces are counted, not named.
    RestrictedTo(&'a str),
    /// For a CLI command, which reads with the caller's own permissions. Consumers outside the
    /// given namespace are named as `NAMESPACE/NAME`.
    RelativeTo(&'a str),
}

/// The consumers of one object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Consumers {
    pub references: BTreeMap<Arc<Consumer>, Reference>,
    pub unread_kinds: BTreeSet<UnreadKind>,
}

/// Serializes the consumers as a list. A [`ReferenceKind::Possible`] consumer gets `possible:
/// true`.
impl Serialize for Consumers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct ListEntry<'a> {
            #[serde(flatten)]
            consumer: &'a Consumer,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            possible: bool,
        }

        serializer.collect_seq(self.references.iter().map(|(consumer, reference)| ListEntry {
            consumer,
            possible: reference.kind == ReferenceKind::Possible,
        }))
    }
}

impl Consumers {
    /// Returns the value for an object whose consumers were not scanned.
    pub fn unknown() -> Self {
        let unread = UnreadKind {
            resource: "its consumers".into(),
            location: ConsumerLocation::SameNamespace,
            error: None,
        };
        Self { unread_kinds: [unread].into(), ..Self::default() }
    }

    pub fn add(&mut self, consumer: Arc<Consumer>, reference: Reference) {
        if let Some(existing) = self.references.get_mut(&consumer) {
            existing.merge(reference);
        } else {
            self.references.insert(consumer, reference);
        }
    }

    pub fn merge(&mut self, other: Self) {
        other
            .references
            .into_iter()
            .for_each(|(consumer, reference)| self.add(consumer, reference));
        self.unread_kinds.extend(other.unread_kinds);
    }

    /// Returns the consumers whose reference satisfies `predicate`.
    pub fn filter_by_reference(&self, predicate: impl Fn(&Reference) -> bool) -> Self {
        let mut consumers = self.clone();
        consumers.references.retain(|_, reference| predicate(reference));
        consumers
    }

    /// Returns the consumers whose reference is stronger than [`ReferenceKind::Possible`].
    pub fn filter_active(&self) -> Self {
        self.filter_by_reference(|reference| reference.kind != ReferenceKind::Possible)
    }

    pub fn is_in_use(&self) -> bool {
        self.references.values().any(|reference| reference.kind != ReferenceKind::Possible)
    }

    /// Whether the object is in use, or any consumer kind could not be listed.
    pub fn may_be_in_use(&self) -> bool {
        self.is_in_use() || !self.unread_kinds.is_empty()
    }

    pub fn max_reference_kind(&self) -> Option<ReferenceKind> {
        self.references.values().map(|reference| reference.kind).max()
    }

    /// Returns the workload to restart for `consumer`: its top-level owner, or `consumer` itself if
    /// it has no owner.
    pub fn find_root_workload<'a>(&'a self, mut consumer: &'a Arc<Consumer>) -> &'a Arc<Consumer> {
        while let Some(owner) =
            self.references.get(consumer).and_then(|reference| reference.owner.as_ref())
        {
            consumer = owner;
        }
        consumer
    }

    /// Formats the consumers, such as `Deployment "web" and 7 pods ("p1" and 6 more)`, with about
    /// `max_bytes` bytes of names. A consumer is omitted if its owner is also a consumer.
    pub fn describe(&self, visibility: NameVisibility, max_bytes: usize) -> String {
        let (NameVisibility::RestrictedTo(viewer_namespace)
        | NameVisibility::RelativeTo(viewer_namespace)) = visibility;
        // The key sorts groups with redacted names last, and otherwise long-lived workloads first.
        let mut groups = BTreeMap::<_, Vec<String>>::new();
        for (consumer, reference) in &self.references {
            if reference.owner.as_ref().is_some_and(|owner| self.references.contains_key(owner)) {
                continue;
            }
            let is_cross_namespace =
                !consumer.namespace.is_empty() && consumer.namespace != viewer_namespace;
            let noun = match consumer.kind.as_str() {
                _ if reference.kind == ReferenceKind::PullTarget => "pull target",
                "Pod" => "pod",
                kind => kind,
            };
            let rank =
                ["pod", "Job", "ReplicaSet"].iter().position(|ranked_noun| *ranked_noun == noun);
            let is_redacted =
                is_cross_namespace && visibility == NameVisibility::RestrictedTo(viewer_namespace);
            let name = if is_cross_namespace {
                format!("{}/{}", consumer.namespace, consumer.name)
            } else {
                consumer.name.clone()
            };
            groups.entry((is_redacted, rank, noun)).or_default().push(name);
        }
        let max_bytes_per_group = max_bytes / groups.len().clamp(1, MAX_KINDS);
        let phrases = groups.iter().take(MAX_KINDS).map(|((is_redacted, _, noun), members)| {
            if *is_redacted {
                format!("{} outside this namespace", format_count(members.len(), noun))
            } else {
                format_counted_list(noun, members.iter().map(String::as_str), max_bytes_per_group)
            }
        });
        let omitted_count: usize = groups.values().skip(MAX_KINDS).map(Vec::len).sum();
        join_with_and(
            phrases.chain((omitted_count > 0).then(|| format!("{omitted_count} more"))).collect(),
        )
    }

    /// Describes the unread kinds for a CLI command. Each message follows the prefix "cannot determine".
    pub fn format_unread_kind_errors(&self) -> Vec<String> {
        let mut forbidden = Self::default();
        let mut messages = Vec::new();
        for unread in &self.unread_kinds {
            if let Some(error) = &unread.error {
                messages.push(format!("whether {} has consumers: {error}", unread.resource));
            } else {
                forbidden.unread_kinds.insert(unread.clone());
            }
        }
        if !forbidden.unread_kinds.is_empty() {
            let kinds = forbidden.describe_unread_kinds();
            let message = format!(
                "whether there are more consumers: you are not allowed to list {kinds} in all namespaces"
            );
            messages.insert(0, message);
        }
        messages
    }

    /// Formats the unread kinds as a list, such as `pods and jobs`.
    pub fn describe_unread_kinds(&self) -> String {
        let resources: BTreeSet<_> =
            self.unread_kinds.iter().map(|unread| unread.resource.clone()).collect();
        let omitted_count = resources.len().checked_sub(MAX_KINDS).filter(|count| *count > 0);
        let suffix = omitted_count.map(|count| format_count(count, "other kind"));
        join_with_and(resources.into_iter().take(MAX_KINDS).chain(suffix).collect())
    }
}
