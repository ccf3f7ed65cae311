//! The result of one usage scan: the consumers of many objects.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::consumers::{
    Consumer, ConsumerLocation, Consumers, Reference, ReferenceKind, UnreadKind,
};
use super::references::ANY_NAMESPACE;
use crate::k8s::kind::Kind;
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;

/// Whether a scan can show that an object of `kind` is unused. No object references a RoleBinding,
/// yet its subjects may depend on it.
pub fn is_usage_detectable(kind: Kind) -> bool {
    kind != Kind::RoleBinding
}

/// The objects whose consumers a scan records. The scan discards references to all other objects.
#[derive(Default)]
pub struct ObjectFilter<'a> {
    /// Ordered by name, then by namespace, so that a name can be looked up as a range.
    objects: BTreeSet<(&'a str, &'a str, Kind)>,
    namespaces: BTreeSet<&'a str>,
    /// A kind all of whose objects match.
    pub whole_kind: Option<Kind>,
}

impl<'a> ObjectFilter<'a> {
    pub fn add(&mut self, kind: Kind, namespace: &'a str, name: &'a str) {
        self.objects.insert((name, namespace, kind));
        self.namespaces.insert(namespace);
    }

    pub fn namespaces(&self) -> &BTreeSet<&'a str> {
        &self.namespaces
    }

    pub fn kinds(&self) -> BTreeSet<Kind> {
        self.objects.iter().map(|(_, _, kind)| *kind).collect()
    }

    pub fn matches(&self, key: &ObjectKey) -> bool {
        match key.namespace.as_str() {
            _ if self.whole_kind == Some(key.kind) => true,
            ANY_NAMESPACE => self.find_by_name(&key.name).next().is_some(),
            namespace => [namespace, ANY_NAMESPACE]
                .iter()
                .any(|namespace| self.objects.contains(&(&key.name, namespace, key.kind))),
        }
    }

    pub fn find_by_name<'b>(&'b self, name: &'b str) -> impl Iterator<Item = ObjectKey> {
        let objects: &BTreeSet<(&str, &str, Kind)> = &self.objects;
        let matching =
            objects.range((name, "", Kind::Secret)..).take_while(move |entry| entry.0 == name);
        matching.map(|(name, namespace, kind)| ObjectKey::new(*kind, namespace, name))
    }
}

impl<'a> FromIterator<&'a ObjectKey> for ObjectFilter<'a> {
    fn from_iter<I: IntoIterator<Item = &'a ObjectKey>>(keys: I) -> Self {
        let mut filter = Self::default();
        keys.into_iter().for_each(|key| filter.add(key.kind, &key.namespace, &key.name));
        filter
    }
}

/// The consumers of each referenced object, and the kinds that could not be listed.
#[derive(Clone, Default)]
pub struct UsageIndex {
    consumers: BTreeMap<ObjectKey, Consumers>,
    pub unread_kinds: BTreeSet<UnreadKind>,
}

impl UsageIndex {
    pub fn add_references(
        &mut self,
        kind: &str,
        object: &Metadata,
        references: impl IntoIterator<Item = (ObjectKey, Reference)>,
    ) {
        let mut shared_consumer = None;
        for (key, reference) in references {
            let consumer = shared_consumer
                .get_or_insert_with(|| Arc::new(Consumer::from_metadata(kind, object)));
            self.add_reference(key, consumer.clone(), reference);
        }
    }

    pub fn add_reference(&mut self, key: ObjectKey, consumer: Arc<Consumer>, reference: Reference) {
        self.consumers.entry(key).or_default().add(consumer, reference);
    }

    /// Removes the references to `key` by `consumer` and by the objects that `consumer` owns,
    /// because a rollout replaces those objects.
    pub fn remove_reference(&mut self, key: &ObjectKey, consumer: &Arc<Consumer>) {
        let Some(consumers) = self.consumers.get_mut(key) else { return };
        let removed = consumers
            .references
            .keys()
            .filter(|other| *other == consumer || consumers.find_root_workload(other) == consumer);
        for consumer in Vec::from_iter(removed.cloned()) {
            consumers.references.remove(&consumer);
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (key, consumers) in other.consumers {
            self.consumers.entry(key).or_default().merge(consumers);
        }
        self.unread_kinds.extend(other.unread_kinds);
    }

    pub fn filter_by_namespace(&self, namespace: &str) -> Self {
        self.filter_by_key(|key| [namespace, ANY_NAMESPACE].contains(&&*key.namespace))
    }

    pub fn filter_by_name(&self, name: &str) -> Self {
        self.filter_by_key(|key| key.name == name)
    }

    fn filter_by_key(&self, predicate: impl Fn(&ObjectKey) -> bool) -> Self {
        let consumers = self.consumers.iter().filter(|(key, _)| predicate(key));
        let consumers =
            consumers.map(|(key, consumers)| (key.clone(), consumers.clone())).collect();
        Self { consumers, unread_kinds: self.unread_kinds.clone() }
    }

    /// Returns the objects that have consumers. A referenced object may not exist.
    pub fn referenced_objects(&self) -> impl Iterator<Item = &ObjectKey> {
        self.consumers.keys()
    }

    pub fn get_consumers(&self, key: &ObjectKey) -> Consumers {
        let mut consumers =
            Consumers { unread_kinds: self.unread_kinds.clone(), ..Consumers::default() };
        for key in [key, &ObjectKey::new(key.kind, ANY_NAMESPACE, &key.name)] {
            consumers.merge(self.consumers.get(key).cloned().unwrap_or_default());
        }
        consumers
    }

    /// Returns the consumers of `key`, except those that a rollout is replacing: the pods of a
    /// workload that now references another version of the name, such as `db-k9m2` instead of
    /// `db-7g4h`.
    pub fn get_consumers_after_rollout(&self, key: &ObjectKey) -> Consumers {
        let all_consumers = self.get_consumers(key);
        let Some((base_name, _)) = key.name.rsplit_once('-') else { return all_consumers };
        let range_start = ObjectKey::new(key.kind, &key.namespace, &format!("{base_name}-"));
        let versions = self.consumers.range(&range_start..).take_while(|(other, _)| {
            (other.kind, &other.namespace) == (key.kind, &key.namespace)
                && other.name.starts_with(&range_start.name)
        });
        let mut remaining = all_consumers.clone();
        remaining.references.retain(|consumer, _| {
            let workload = all_consumers.find_root_workload(consumer);
            all_consumers.references.contains_key(workload)
                || !versions
                    .clone()
                    .any(|(_, consumers)| consumers.references.contains_key(workload))
        });
        remaining
    }

    /// Returns the consumers that can hold the copy `key`, as the controller finds them. They are
    /// unknown unless [`is_usage_detectable`] is true.
    pub fn get_copy_consumers(&self, key: &ObjectKey) -> Consumers {
        if is_usage_detectable(key.kind) {
            let mut consumers = self.get_consumers(key).filter_active();
            consumers.unread_kinds.retain(|kind| kind.location != ConsumerLocation::UnscannedGroup);
            return consumers;
        }
        let unread = UnreadKind {
            resource: "the consumers of a RoleBinding".into(),
            location: ConsumerLocation::SameNamespace,
            error: None,
        };
        Consumers { unread_kinds: [unread].into(), ..Consumers::default() }
    }

    /// Returns each Secret that a pod requires in order to start, with the consumers that require
    /// it.
    pub fn find_required_secrets(&self) -> BTreeMap<ObjectKey, Consumers> {
        let secrets = self.consumers.iter().filter(|(key, _)| key.kind == Kind::Secret);
        let required = secrets.map(|(key, consumers)| {
            (
                key.clone(),
                consumers
                    .filter_by_reference(|reference| reference.kind == ReferenceKind::Required),
            )
        });
        required.filter(|(_, consumers)| !consumers.references.is_empty()).collect()
    }

    pub fn are_all_in_use(&self, filter: &ObjectFilter) -> bool {
        let mut keys = filter
            .objects
            .iter()
            .map(|(name, namespace, kind)| ObjectKey::new(*kind, namespace, name));
        keys.all(|key| self.get_consumers(&key).is_in_use())
    }
}
