//! The cluster state that a command has read. A snapshot can be cloned, modified and evaluated
//! again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use jiff::Timestamp;

use crate::commands::installation::rules::Installation;
use crate::consumers::rules::consumers::Consumers;
use crate::consumers::rules::references::parse_pull_source;
use crate::consumers::rules::usage::UsageIndex;
use crate::k8s::kind::Kind;
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::evaluation::{
    evaluate, evaluate_partial_set, evaluate_with_sources,
};
use crate::replication::evaluate::observed_state::{ConsumersByNamespace, ObservedState};
use crate::replication::evaluate::pulls::PullEvaluator;
use crate::replication::evaluate::remediation::KubectlFormatter;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::details::ObjectDetails;
use crate::replication::objects::replication_set::{ReconcileKey, ReplicationSet};
use crate::replication::replicator::matching::Targets;

static EMPTY_SET: LazyLock<ReplicationSet> = LazyLock::new(ReplicationSet::default);

#[derive(Clone, Default)]
pub struct ClusterSnapshot {
    pub installation: Arc<Installation>,
    pub kubectl: KubectlFormatter,
    pub replication_sets: BTreeMap<ReconcileKey, ReplicationSet>,
    /// The kinds that the caller may not list cluster-wide.
    pub restricted_kinds: BTreeSet<Kind>,
    /// The subset of `restricted_kinds` that the caller may not list in the fallback namespace
    /// either.
    pub forbidden_kinds: Vec<Kind>,
    /// The sources of pull targets that the caller may not read.
    pub forbidden_sources: BTreeSet<ObjectKey>,
    /// The consumers of `scanned_objects`.
    pub usage: UsageIndex,
    pub scanned_objects: BTreeSet<ObjectKey>,
    /// The creation time of every object of one kind. Only `verify --restarted` reads them, for a
    /// source that allows pulls.
    pub creation_times: Option<BTreeMap<ObjectKey, Timestamp>>,
}

impl ClusterSnapshot {
    /// Stores the metadata of `object` if it takes part in replication or its name has an
    /// inventory.
    pub fn insert_metadata(&mut self, kind: Kind, object: &Metadata) {
        let key = ReconcileKey::new(kind, &object.name);
        let has_inventory = self.installation.inventories.by_name.contains_key(&key);
        if ReplicationSet::is_source_or_copy(object) || has_inventory {
            self.get_or_insert_set(&key).insert(kind, object);
        }
        if let Some(source) = parse_pull_source(kind, object) {
            let targets = self
                .get_or_insert_set(&ReconcileKey::from_object_key(&source))
                .pull_targets
                .entry(source.namespace);
            targets.or_default().insert(ObjectKey::from_metadata(kind, object));
        }
    }

    /// Stores `object` with its `details`, whether or not it takes part in replication.
    pub fn insert_full_object(&mut self, kind: Kind, object: &Metadata, details: ObjectDetails) {
        self.insert_metadata(kind, object);
        let set = self.get_or_insert_set(&ReconcileKey::new(kind, &object.name));
        set.insert_listed_object(kind, object);
        set.details.insert(object.namespace.clone(), details);
    }

    pub fn remove(&mut self, object: &ObjectKey) {
        let set = self.get_or_insert_set(&ReconcileKey::from_object_key(object));
        set.remove(&object.namespace);
        set.occupied.remove(&object.namespace);
        if let Some(source) =
            set.details.remove(&object.namespace).and_then(|details| details.pull?.source)
        {
            let targets_by_source =
                &mut self.get_or_insert_set(&ReconcileKey::from_object_key(&source)).pull_targets;
            targets_by_source.retain(|_, targets| {
                targets.remove(object);
                !targets.is_empty()
            });
        }
    }

    /// Applies the pending inventory updates, as the controller does before it acts on a change.
    pub fn update_inventories(&mut self) {
        for (key, set) in &mut self.replication_sets {
            set.inventories = evaluate(&self.installation.build_observed_state(key, set))
                .into_unsaved_inventories();
        }
    }

    pub fn get_or_insert_set(&mut self, key: &ReconcileKey) -> &mut ReplicationSet {
        let inventories = &self.installation.inventories;
        self.replication_sets.entry(key.clone()).or_insert_with(|| inventories.build_empty_set(key))
    }

    /// Returns the replication set of `object`, or an empty set if no object of that kind and name
    /// was read.
    pub fn get_set(&self, object: &ObjectKey) -> &ReplicationSet {
        self.replication_sets.get(&ReconcileKey::from_object_key(object)).unwrap_or(&EMPTY_SET)
    }

    pub fn get_details(&self, object: &ObjectKey) -> Option<&ObjectDetails> {
        self.get_set(object).details.get(&object.namespace)
    }

    /// Returns the keys of all copies and of all objects that were read in full.
    pub fn collect_object_keys(&self) -> BTreeSet<ObjectKey> {
        let mut objects = BTreeSet::new();
        for (key, set) in &self.replication_sets {
            let namespaces = set.details.keys().chain(set.copies.keys());
            objects.extend(namespaces.map(|namespace| key.in_namespace(namespace)));
        }
        objects
    }

    /// Returns the targets of `object`, which are empty unless it is a source.
    pub fn get_targets(&self, object: &ObjectKey) -> Targets {
        let source = self.get_set(object).sources.get(&object.namespace);
        source.map_or_default(|source| source.targets.clone())
    }

    /// Whether all namespaces and all objects of `kind` could be listed. With a partial list, every
    /// target namespace would appear to lack its copy.
    pub fn can_list_cluster_wide(&self, kind: Kind) -> bool {
        self.installation.can_list_namespaces && !self.restricted_kinds.contains(&kind)
    }

    /// Evaluates the snapshot. Returns the statuses of each name's copies, with non-current copies
    /// first, followed by the statuses of the pull targets.
    pub fn evaluate(&self) -> Vec<CopyStatus> {
        let installation = &self.installation;
        let mut statuses = Vec::new();
        for (key, set) in &self.replication_sets {
            if self.restricted_kinds.contains(&key.kind) {
                statuses.extend(evaluate_partial_set(key, set));
            } else {
                let consumers = &self.collect_copy_consumers(key, set);
                let observed =
                    ObservedState { consumers, ..installation.build_observed_state(key, set) };
                statuses.extend(evaluate_with_sources(&observed, installation.can_list_namespaces));
            }
        }
        let pull_targets = PullEvaluator {
            sets: &self.replication_sets,
            forbidden: &self.forbidden_sources,
            replicator: &installation.replicator,
            usage: &self.usage,
        };
        statuses.extend(pull_targets.evaluate(&statuses));
        statuses
    }

    /// Returns the consumers of `object`, or none if it is not in `scanned_objects`.
    pub fn get_scanned_consumers(&self, object: &ObjectKey) -> Consumers {
        if self.scanned_objects.contains(object) {
            self.get_consumers(object)
        } else {
            Consumers::default()
        }
    }

    /// Returns the consumers of `object`, including its pull targets.
    pub fn get_consumers(&self, object: &ObjectKey) -> Consumers {
        let mut consumers = self.usage.get_consumers(object);
        consumers.merge(self.get_set(object).find_pull_consumers(&object.namespace));
        consumers
    }

    fn collect_copy_consumers(
        &self,
        key: &ReconcileKey,
        set: &ReplicationSet,
    ) -> ConsumersByNamespace {
        let copies = set.copies.keys().map(|namespace| key.in_namespace(namespace));
        let scanned_copies = copies.filter(|copy| self.scanned_objects.contains(copy));
        scanned_copies
            .map(|copy| (copy.namespace.clone(), Arc::new(self.usage.get_copy_consumers(&copy))))
            .collect()
    }

    /// Describes the facts that are unknown for `statuses`. Each string is a clause that follows
    /// "cannot determine" in the output.
    pub fn describe_unknowns(&self, statuses: &[CopyStatus]) -> Vec<String> {
        let mut unknowns = Vec::new();
        for kind in self.restricted_kinds.iter().map(|kind| kind.plural()) {
            unknowns.push(format!(
                "the state of {kind}: you are not allowed to list them in all namespaces"
            ));
        }
        if statuses.iter().any(|status| status.state == CopyState::Untargeted) {
            unknowns.push(self.installation.format_unknown_holds());
        }
        let unread =
            Consumers { unread_kinds: self.usage.unread_kinds.clone(), ..Consumers::default() };
        unknowns.extend(unread.format_unread_kind_errors());
        unknowns
    }
}
