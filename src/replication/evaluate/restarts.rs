//! Which workloads may still run with an outdated or revoked value of a source.
//!
//! A container that started before the object that it references was created has the value of an
//! earlier object. That finds the consumers of a copy or a pull target that no longer exists.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use jiff::Timestamp;

use super::remediation::{KubectlFormatter, Remediation};
use super::status::CopyStatus;
use crate::consumers::rules::consumers::{Consumer, Reference, ReferenceKind};
use crate::consumers::rules::usage::UsageIndex;
use crate::k8s::enrolment::Namespaces;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::object_name::ObjectName;
use crate::replication::objects::details::ObjectDetails;
use crate::replication::objects::edit_history::EditHistory;
use crate::replication::objects::replication_set::{ReconcileKey, ReplicationSet};
use crate::replication::objects::targeting::Targeting;
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::replicator::matching::Match;

/// Which running containers have an outdated value of one object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutdatedContainers {
    /// Containers that read the value only at startup, and started before this write.
    StartedBefore(Timestamp),
    /// All containers that started before this write, because the kubelet doesn't update the volume
    /// of an immutable object.
    MountedBefore(Timestamp),
    /// All containers that read the value only at startup, because the time of the write is
    /// unknown.
    StartedAnyTime,
    /// Containers that may have read a key that was since removed from the source. Such a write
    /// records no time on the source, but precedes this write to its copies, if it has any.
    ReadRemovedKey(Option<Timestamp>),
    /// All containers, because the object is revoked.
    All,
    /// Containers that started before the object was created at this time, or all containers if the
    /// object does not exist. A container with an optional reference may have no value.
    PredateObject(Option<Timestamp>),
}

/// The object from which a workload has an outdated value.
#[derive(Debug)]
pub struct OutdatedValue {
    pub object: ObjectKey,
    pub containers: OutdatedContainers,
    /// False if the workload may have no value, or a value of another source.
    pub is_certain: bool,
}

/// An object whose consumers may have an outdated value of the source.
struct Candidate {
    object: ObjectKey,
    containers: OutdatedContainers,
    /// Whether an outdated value that these containers have is the source's.
    is_from_source: Match,
    /// Whether to include the containers that may have no outdated value at all.
    includes_uncertain: bool,
}

pub struct RestartFinder<'a> {
    pub sets: &'a BTreeMap<ReconcileKey, ReplicationSet>,
    pub namespaces: &'a Namespaces,
    pub replicator: &'a ReplicatorConfig,
    /// The consumers of the reported objects, and of the source's name in every namespace. With
    /// `creation_times`, the consumers of every object of the source's kind.
    pub usage: &'a UsageIndex,
    /// The creation time of every object of the source's kind, if the source allows pulls.
    pub creation_times: Option<&'a BTreeMap<ObjectKey, Timestamp>>,
}

impl RestartFinder<'_> {
    /// Returns each workload that has or may have an outdated value. If `keys` is not empty, the
    /// workload must reference one of them.
    pub fn find_outdated_workloads(
        &self,
        source: &ObjectKey,
        statuses: &[CopyStatus],
        keys: &[String],
    ) -> BTreeMap<Consumer, OutdatedValue> {
        let linked = statuses.iter().filter(|status| !status.is_source()).map(|status| {
            (&status.object, status.state.is_targeted() || status.state.is_unknown())
        });
        let linked = BTreeMap::from_iter(linked.chain([(source, true)]));
        let mut candidates = self.list_former_copies(source);
        candidates.extend(self.list_former_pull_targets(source));
        candidates.retain(|candidate| {
            !linked.contains_key(&candidate.object)
                || self.find_details(&candidate.object).is_none()
        });
        for (object, gets_updates) in linked {
            candidates.extend(self.build_linked_candidate(object, gets_updates));
        }
        if keys.is_empty() {
            let containers = OutdatedContainers::ReadRemovedKey(self.find_push_time(statuses));
            candidates.push(Candidate::new(source, containers));
        }

        let references_key = |reference: &Reference| match &reference.keys {
            Some(referenced) if !keys.is_empty() => keys.iter().any(|key| referenced.contains(key)),
            _ => true,
        };
        let mut workloads = BTreeMap::<_, OutdatedValue>::new();
        for candidate in &candidates {
            let details = self.find_details(&candidate.object);
            let consumers = self.usage.get_consumers(&candidate.object);
            for (pod, reference) in &consumers.references {
                let is_outdated = candidate.evaluate_reference(reference, details);
                let workload = Consumer::clone(consumers.find_root_workload(pod));
                let is_decided = workloads.get(&workload).is_some_and(|value| value.is_certain);
                if is_outdated != Match::No && references_key(reference) && !is_decided {
                    let value = OutdatedValue {
                        object: candidate.object.clone(),
                        containers: candidate.containers,
                        is_certain: is_outdated == Match::Yes,
                    };
                    workloads.insert(workload, value);
                }
            }
        }
        workloads
    }

    /// `object` is the source, a copy or a pull target. Returns `None` if it does not exist.
    fn build_linked_candidate(&self, object: &ObjectKey, gets_updates: bool) -> Option<Candidate> {
        let details = self.find_details(object)?;
        let containers = match details.written_at {
            _ if !gets_updates => OutdatedContainers::All,
            Some(written) if details.is_immutable() => OutdatedContainers::MountedBefore(written),
            Some(written) => OutdatedContainers::StartedBefore(written),
            None => OutdatedContainers::StartedAnyTime,
        };
        Some(Candidate::new(object, containers))
    }

    /// Returns the earliest write time of a current copy. The source's last change is no later.
    fn find_push_time(&self, statuses: &[CopyStatus]) -> Option<Timestamp> {
        let copies = statuses.iter().filter(|status| status.is_push() && status.is_current());
        copies.filter_map(|copy| self.find_details(&copy.object)?.written_at).min()
    }

    /// Returns the referenced objects with the source's name that the source does not target.
    fn list_former_copies(&self, source: &ObjectKey) -> Vec<Candidate> {
        let key = ReconcileKey::from_object_key(source);
        let Some(set) = self.sets.get(&key) else { return Vec::new() };
        let source_details = self.find_details(source);
        let is_source = set.sources.contains_key(&source.namespace)
            || source_details.is_none_or(|details| details.allow_list.is_declared);
        // Only in an enforced namespace does a former source have a target history.
        let was_source = match self.namespaces.is_enforced(&source.namespace) {
            true => Match::from(is_source),
            false => Match::from(is_source).or(Match::Unknown),
        };
        let targeting = Targeting::new(set, self.namespaces, self.replicator);
        let history = EditHistory::new(set, self.namespaces, self.replicator.generation);
        let mut candidates = Vec::new();
        for object in self.usage.referenced_objects() {
            let namespace = &object.namespace;
            if ReconcileKey::from_object_key(object) != key
                || targeting.is_targeted_by(&source.namespace, namespace) == Match::Yes
            {
                continue;
            }
            let has_dropped = |source_namespace: &String| {
                history.find_dropping_edit(source_namespace, namespace, 0).is_some()
            };
            let replacement = set.details.get(namespace);
            let earlier_object = Candidate::new(
                object,
                OutdatedContainers::PredateObject(replacement.map(|details| details.created_at)),
            );
            if has_dropped(&source.namespace) {
                // The team may also have written its own value into the copy.
                let containers = replacement.map_or(OutdatedContainers::All, |details| {
                    OutdatedContainers::StartedBefore(
                        details.written_at.unwrap_or(details.created_at),
                    )
                });
                candidates.extend([Candidate::new(object, containers), earlier_object]);
            } else if set.sources.keys().any(has_dropped)
                || targeting.is_targeted_by_any(namespace) == Match::Yes
            {
                let is_from_source = was_source.and(Match::Unknown);
                candidates.push(Candidate { is_from_source, ..earlier_object });
            } else {
                candidates.push(Candidate { is_from_source: was_source, ..earlier_object });
            }
        }
        candidates
    }

    /// Returns the referenced objects with another name. Nothing shows whether an earlier object of
    /// such a name was a pull target of `source`.
    fn list_former_pull_targets(&self, source: &ObjectKey) -> Vec<Candidate> {
        let (Some(creation_times), Some(details)) =
            (self.creation_times, self.find_details(source))
        else {
            return Vec::new();
        };
        let allow_list = details.allow_list.matcher(self.replicator);
        let objects = self.usage.referenced_objects();
        let objects =
            objects.filter(|object| object.kind == source.kind && object.name != source.name);
        let candidates = objects.map(|object| Candidate {
            object: object.clone(),
            containers: OutdatedContainers::PredateObject(creation_times.get(object).copied()),
            is_from_source: Match::Unknown,
            // Most clusters have optional references to objects that never existed.
            includes_uncertain: allow_list.matches_name(&object.namespace) != Match::No,
        });
        candidates.collect()
    }

    fn find_details(&self, object: &ObjectKey) -> Option<&ObjectDetails> {
        self.sets.get(&ReconcileKey::from_object_key(object))?.details.get(&object.namespace)
    }
}

impl Candidate {
    fn new(object: &ObjectKey, containers: OutdatedContainers) -> Self {
        Self {
            object: object.clone(),
            containers,
            is_from_source: Match::Yes,
            includes_uncertain: true,
        }
    }

    /// Whether the pod with `reference` has an outdated value of the source. `details` are those of
    /// the referenced object.
    fn evaluate_reference(&self, reference: &Reference, details: Option<&ObjectDetails>) -> Match {
        let is_optional = reference.kind == ReferenceKind::NonBlocking;
        let Some(running_since) = reference.running_since else { return Match::No };
        let has_value = Match::from(!is_optional).or(Match::Unknown);
        // All times are in whole seconds, so a write in the second of the start may be the later.
        let has_read_before = |time| reference.read_at.is_some_and(|started| started <= time);
        let is_outdated = match self.containers {
            OutdatedContainers::StartedBefore(written) => has_read_before(written).into(),
            OutdatedContainers::MountedBefore(written) => (running_since <= written).into(),
            OutdatedContainers::StartedAnyTime => reference.read_at.is_some().into(),
            OutdatedContainers::ReadRemovedKey(pushed_at) => {
                let content = details.and_then(|details| details.content.as_ref());
                let is_absent = |key: &String| {
                    content.is_some_and(|content| !content.fingerprints.contains_key(key))
                };
                let may_read_absent_key = match &reference.keys {
                    Some(keys) => keys.iter().any(is_absent),
                    None => pushed_at.is_some(),
                };
                let has_read = has_read_before(pushed_at.unwrap_or(Timestamp::MAX));
                Match::from(may_read_absent_key && has_read).and(Match::Unknown)
            }
            OutdatedContainers::All => Match::Yes,
            OutdatedContainers::PredateObject(created_at) => {
                match created_at.map(|created_at| running_since.cmp(&created_at)) {
                    None | Some(Ordering::Less) => has_value,
                    Some(Ordering::Equal) => Match::Unknown,
                    Some(Ordering::Greater) => Match::No,
                }
            }
        };
        match is_outdated {
            Match::Unknown if !self.includes_uncertain => Match::No,
            _ => is_outdated.and(self.is_from_source),
        }
    }
}

impl OutdatedContainers {
    pub fn format_reason(self, object: ObjectName) -> String {
        match self {
            Self::StartedBefore(written) | Self::MountedBefore(written) => {
                format!(
                    "a container read a value before {object} was last written, at {written:.0}"
                )
            }
            Self::StartedAnyTime => {
                format!(
                    "a container read a value at startup, and the time when {object} was written \
                     is unknown"
                )
            }
            Self::ReadRemovedKey(_) => format!(
                "a container may have read a key that {object} no longer has. To check only some \
                 keys, pass --key"
            ),
            Self::All => {
                format!(
                    "a container still runs with a value of {object}, which no longer targets its \
                     namespace"
                )
            }
            Self::PredateObject(None) => {
                format!("a container started with a reference to {object}, which does not exist")
            }
            Self::PredateObject(Some(created_at)) => format!(
                "a container started before {object} was created, at {created_at:.0}, so any value \
                 that it has is from an earlier object"
            ),
        }
    }

    /// Returns a `rollout restart` command. `None` after a revocation, because new pods would not
    /// start.
    pub fn build_remediation(
        self,
        Consumer { kind, namespace, name }: &Consumer,
        kubectl: &KubectlFormatter,
    ) -> Option<Remediation> {
        let has_rollouts = matches!(kind.as_str(), "Deployment" | "StatefulSet" | "DaemonSet");
        let can_start = matches!(
            self,
            Self::StartedBefore(_) | Self::MountedBefore(_) | Self::PredateObject(Some(_))
        );
        let command = ObjectName { kind, namespace, name }
            .format_kubectl_command("rollout restart")
            + &kubectl.flags;
        (has_rollouts && can_start).then_some(Remediation::Fix(command))
    }
}
