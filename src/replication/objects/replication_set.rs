//! A replication set: all known objects that share a kind and a name.
//!
//! Sources with the same name compete for the same copies, so these objects are evaluated together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::copy::ReplicatedCopy;
use super::details::ObjectDetails;
use super::pull::AllowList;
use super::source::Source;
use crate::consumers::rules::consumers::{Consumers, Reference, ReferenceKind};
use crate::k8s::kind::Kind;
use crate::k8s::names::has_only_dns_label_chars;
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;
use crate::replication::replicator::matching::Targets;
use crate::replication::replicator::required_literal::find_required_literal;
use crate::replication::state::inventory::{Inventory, InventoryEntry, StoredInventory};
use crate::replication::state::target_history::StoredHistory;

const MAX_PAST_VERSIONS: usize = 16;

/// Identifies a [`ReplicationSet`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReconcileKey {
    pub kind: Kind,
    pub name: String,
}

impl ReconcileKey {
    pub fn new(kind: Kind, name: &str) -> Self {
        Self { kind, name: name.into() }
    }

    pub fn from_object_key(object: &ObjectKey) -> Self {
        Self::new(object.kind, &object.name)
    }

    pub fn in_namespace(&self, namespace: &str) -> ObjectKey {
        ObjectKey::new(self.kind, namespace, &self.name)
    }
}

/// A version of a source that has been replaced or deleted. The replicator may still be pushing it.
#[derive(Clone, Debug)]
pub struct PastVersion {
    pub source_namespace: String,
    pub source: Arc<Source>,
    pub replaced_at: Instant,
}

/// Each map is keyed by namespace.
#[derive(Clone, Debug, Default)]
pub struct ReplicationSet {
    pub sources: BTreeMap<String, Arc<Source>>,
    pub copies: BTreeMap<String, ReplicatedCopy>,
    /// Keyed by source namespace. Add the inventories before the objects, because an inventory
    /// shows that an object without annotations used to be a source.
    pub inventories: BTreeMap<String, Arc<StoredInventory>>,
    /// The objects whose `replicate-from` has this name, keyed by the namespace that it names.
    pub pull_targets: BTreeMap<String, BTreeSet<ObjectKey>>,
    /// The namespaces where an object has this name and is not a copy. A list by name populates
    /// this field, and the watch updates it.
    pub occupied: BTreeSet<String>,
    /// The declared allow lists. Only the watch populates this field; a command uses `details`.
    pub allow_lists: BTreeMap<String, AllowList>,
    /// Every object with this name, if a command has read the full objects.
    pub details: BTreeMap<String, ObjectDetails>,
    /// The namespaces whose ResourceQuota allows no more objects of this kind. Only a command
    /// populates this field.
    pub exhausted_quotas: BTreeSet<String>,
    /// By a source's UID, the UIDs of the Secrets that have another type. A type is immutable, so
    /// the controller reads this once for each source. A command uses `details`.
    pub type_conflicts: BTreeMap<String, BTreeSet<String>>,
    /// Oldest first. Only the watch populates this field.
    pub past_versions: Vec<PastVersion>,
}

/// All inventories, as a command has read them.
#[derive(Clone, Default)]
pub struct Inventories {
    /// The UID of the canary's ConfigMap. Empty if that ConfigMap is missing.
    pub release: String,
    pub by_name: BTreeMap<ReconcileKey, BTreeMap<String, Arc<StoredInventory>>>,
}

impl Inventories {
    pub fn build_empty_set(&self, key: &ReconcileKey) -> ReplicationSet {
        let inventories = self.by_name.get(key).cloned().unwrap_or_default();
        ReplicationSet { inventories, ..ReplicationSet::default() }
    }
}

impl ReplicationSet {
    /// Whether `object` is a source or has the replicator's annotations.
    pub fn is_source_or_copy(object: &Metadata) -> bool {
        ReplicatedCopy::has_replicator_annotations(object)
            || Source::from_metadata(object).is_some()
    }

    /// Adds or replaces `object`, which has the set's name.
    pub fn insert(&mut self, kind: Kind, object: &Metadata) {
        let namespace = &object.namespace;
        let mut source = Source::from_metadata(object);
        let copy = ReplicatedCopy::from_metadata(kind, object, source.is_some());
        if source.is_none() && copy.is_none() && self.inventories.contains_key(namespace) {
            source = Some(Source::from_any_object(object));
        }
        self.remove(namespace);
        self.sources.extend(source.map(|source| (namespace.clone(), Arc::new(source))));
        self.copies.extend(copy.map(|copy| (namespace.clone(), copy)));
    }

    /// Like [`insert`](Self::insert), for a list by name, which also returns objects that are not
    /// copies.
    pub fn insert_listed_object(&mut self, kind: Kind, object: &Metadata) {
        self.insert(kind, object);
        self.update_occupied(&object.namespace, true);
    }

    /// Records whether an object with this name `exists` in `namespace`. Call it after
    /// [`insert`](Self::insert).
    pub fn update_occupied(&mut self, namespace: &str, exists: bool) {
        if exists && !self.copies.contains_key(namespace) {
            self.occupied.insert(namespace.into());
        } else {
            self.occupied.remove(namespace);
        }
    }

    /// Removes the objects before a new list by name. Inventories and pull targets remain.
    pub fn clear_objects(&mut self) {
        self.sources.clear();
        self.copies.clear();
        self.occupied.clear();
        self.details.clear();
    }

    /// Returns the removed source and copy. One object can be both.
    pub fn remove(&mut self, namespace: &str) -> (Option<Arc<Source>>, Option<ReplicatedCopy>) {
        (self.sources.remove(namespace), self.copies.remove(namespace))
    }

    /// Records `source` as the version that the latest [`insert`](Self::insert) or
    /// [`remove`](Self::remove) replaced in `source_namespace`.
    pub fn record_past_version(
        &mut self,
        source_namespace: &str,
        mut source: Arc<Source>,
        now: Instant,
    ) {
        if let Some(successor) = self.sources.get(source_namespace) {
            if successor.revision == source.revision {
                return;
            }
            // A target history is large, and only that of the last version is ever read.
            Arc::make_mut(&mut source).target_history = StoredHistory::None;
        }
        if self.past_versions.len() == MAX_PAST_VERSIONS {
            self.past_versions.remove(0);
        }
        self.past_versions.push(PastVersion {
            source_namespace: source_namespace.into(),
            source,
            replaced_at: now,
        });
    }

    /// Updates `was_creation_observed` after a watch event has replaced `before`. Returns whether a
    /// copy was pushed or deleted.
    pub fn record_copy_event(&mut self, namespace: &str, before: Option<ReplicatedCopy>) -> bool {
        let Some(copy) = self.copies.get_mut(namespace) else { return before.is_some() };
        match before {
            Some(before) if before.revision.uid == copy.revision.uid => {
                copy.was_creation_observed = before.was_creation_observed;
                before.pushed_version != copy.pushed_version
            }
            _ => {
                copy.was_creation_observed = true;
                true
            }
        }
    }

    /// Whether a change to any of `namespaces` can alter the set's evaluation.
    pub fn may_be_affected_by(&self, namespaces: &BTreeSet<String>) -> bool {
        let is_member = |name: &String| {
            self.has_object_in(name)
                || self.inventories.contains_key(name)
                || self.pull_targets.contains_key(name)
        };
        let mut items = self.sources.values().flat_map(|source| source.targets.items());
        self.has_selector()
            || namespaces.iter().any(is_member)
            || items.any(|item| {
                if has_only_dns_label_chars(item) {
                    return namespaces.contains(item);
                }
                let text = find_required_literal(item);
                namespaces.iter().any(|name| name.contains(text))
            })
    }

    pub fn inventory(&self, source_namespace: &str) -> Option<&Inventory> {
        self.inventories.get(source_namespace).map(|stored| &stored.inventory)
    }

    /// Returns the entry of `copy`, by UID, in the stored inventory of `source_namespace`.
    pub fn find_inventory_entry(
        &self,
        source_namespace: &str,
        namespace: &str,
        copy: &ReplicatedCopy,
    ) -> Option<&InventoryEntry> {
        self.inventory(source_namespace)?.find_entry(namespace, &copy.revision.uid)
    }

    /// Returns the source in `source_namespace`, or its last version if it was recently deleted.
    pub fn last_known_source(&self, source_namespace: &str) -> Option<&Source> {
        let mut past_versions = self.past_versions.iter().rev();
        let find_last_version = || {
            past_versions
                .find(|past_version| past_version.source_namespace == source_namespace)
                .map(|past_version| &past_version.source)
        };
        self.sources.get(source_namespace).or_else(find_last_version).map(Arc::as_ref)
    }

    /// The non-empty targets of each source, with the source's namespace.
    pub fn targets(&self) -> impl Iterator<Item = (&String, &Targets)> {
        let targets_by_source = self
            .sources
            .iter()
            .map(|(source_namespace, source)| (source_namespace, &source.targets));
        targets_by_source.filter(|(_, targets)| !targets.is_empty())
    }

    /// Returns the pull targets of the object in `namespace` as its consumers.
    pub fn find_pull_consumers(&self, namespace: &str) -> Consumers {
        let mut consumers = Consumers::default();
        for target in self.pull_targets.get(namespace).into_iter().flatten() {
            consumers
                .add(Arc::new(target.into()), Reference::with_all_keys(ReferenceKind::PullTarget));
        }
        consumers
    }

    pub fn has_object_in(&self, namespace: &str) -> bool {
        self.sources.contains_key(namespace) || self.copies.contains_key(namespace)
    }

    /// Whether a copy's content may differ despite its version: the copy has a keep reason, or it
    /// predates the only source and so may have an earlier source's type.
    pub fn has_suspect_copy(&self) -> bool {
        let only_source = self.sources.values().next().filter(|_| self.sources.len() == 1);
        let is_older = |created| only_source.is_some_and(|source| created < source.created_at);
        self.copies.values().any(|copy| copy.keep_reason.is_some() || is_older(copy.created_at))
            || self.sources.keys().any(|namespace| self.has_surviving_copy(namespace))
    }

    /// Whether the source's inventory has a copy that outlasted an earlier source.
    pub fn has_surviving_copy(&self, source_namespace: &str) -> bool {
        let Some(inventory) = self.inventory(source_namespace) else { return false };
        inventory
            .copies
            .keys()
            .any(|namespace| self.find_surviving_copy(source_namespace, namespace).is_some())
    }

    /// Whether the copy in `namespace` outlasted an earlier source, and the current source has
    /// another type. No push changes a Secret's type, so such a copy counts as dropped.
    pub fn has_type_conflict(&self, source_namespace: &str, namespace: &str) -> bool {
        let Some((source, copy)) = self.find_surviving_copy(source_namespace, namespace) else {
            return false;
        };
        let get_type =
            |namespace: &str| self.details.get(namespace)?.content.as_ref()?.secret_type.as_ref();
        match (get_type(source_namespace), get_type(namespace)) {
            (Some(source_type), Some(copy_type)) => source_type != copy_type,
            _ => {
                let conflicts = self.type_conflicts.get(&source.revision.uid);
                conflicts.is_some_and(|uids| uids.contains(&copy.revision.uid))
            }
        }
    }

    /// Also removes the entries of sources that no longer exist.
    pub fn set_type_conflicts(&mut self, source_uid: &str, uids: BTreeSet<String>) {
        self.type_conflicts.insert(source_uid.into(), uids);
        self.type_conflicts
            .retain(|uid, _| self.sources.values().any(|source| source.revision.uid == *uid));
    }

    /// Returns the source and the copy in `namespace`, if the copy is in the source's inventory, is
    /// older than the source, and has no keep reason.
    fn find_surviving_copy(
        &self,
        source_namespace: &str,
        namespace: &str,
    ) -> Option<(&Source, &ReplicatedCopy)> {
        let source = self.sources.get(source_namespace)?;
        let copy = self.copies.get(namespace)?;
        let is_survivor = copy.created_at < source.created_at
            && copy.keep_reason.is_none()
            && self.find_inventory_entry(source_namespace, namespace, copy).is_some();
        is_survivor.then_some((source, copy))
    }

    pub fn has_selector(&self) -> bool {
        self.sources.values().any(|source| source.targets.has_selector())
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
            && self.copies.is_empty()
            && self.inventories.is_empty()
            && self.pull_targets.is_empty()
            && self.allow_lists.is_empty()
            && self.past_versions.is_empty()
    }
}
