//! The cluster state before and after a set of writes, and the effects on each object.

use std::collections::{BTreeMap, BTreeSet};

use super::explanation::{CopySummary, ObjectPreview};
use crate::commands::manifests::rules::manifest::UNKNOWN_FINGERPRINT;
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::consumers::rules::consumers::{Consumers, NameVisibility};
use crate::consumers::rules::usage::is_usage_detectable;
use crate::guards::rules::protect::can_be_protected;
use crate::guards::rules::warnings::{filter_by_removed_keys, format_key_list};
use crate::k8s::digest::KeyFingerprints;
use crate::k8s::enrolment::Namespaces;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::format_quoted_list;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::replicator::budget::PatternBudget;
use crate::replication::replicator::matching::{Match, Targets};

const MAX_NAMES_LENGTH: usize = 80;

pub struct PreviewEffects<'a> {
    pub before: &'a ClusterSnapshot,
    pub after: ClusterSnapshot,
    has_guards: bool,
    /// The changed objects, each with its data keys after the write.
    pub written: BTreeMap<ObjectKey, KeyFingerprints>,
    pub removed: BTreeSet<ObjectKey>,
    /// The objects whose `approve` annotation gets a new value.
    pub approved: BTreeSet<ObjectKey>,
    /// Keyed by the object whose change causes the effects.
    pub previews: BTreeMap<ObjectKey, ObjectPreview>,
    /// Warnings about Namespace manifests, and about manifests that have no effect.
    pub warnings: Vec<String>,
}

impl<'a> PreviewEffects<'a> {
    pub fn new(before: &'a ClusterSnapshot, has_guards: bool) -> Self {
        let mut after = before.clone();
        after.update_inventories();
        Self {
            before,
            after,
            has_guards,
            written: BTreeMap::new(),
            removed: BTreeSet::new(),
            approved: BTreeSet::new(),
            previews: BTreeMap::new(),
            warnings: Vec::new(),
        }
    }

    pub fn collect_keys(&self, object: &ObjectKey) -> KeyFingerprints {
        if let Some(keys) = self.written.get(object) {
            return keys.clone();
        }
        let content = self.before.get_details(object).and_then(|details| details.content.as_ref());
        content.map_or_default(|content| content.fingerprints.clone())
    }

    /// Returns `Unknown` if the result depends on an encrypted value. Objects of a kind without
    /// data keys are always equal.
    pub fn has_same_content(&self, left: &ObjectKey, right: &ObjectKey) -> Match {
        let (left, right) = (self.collect_keys(left), self.collect_keys(right));
        let values = left.values().zip(right.values());
        let comparisons = values.map(|(left, right)| match left == right {
            false if left == UNKNOWN_FINGERPRINT || right == UNKNOWN_FINGERPRINT => Match::Unknown,
            is_equal => is_equal.into(),
        });
        comparisons.fold(left.keys().eq(right.keys()).into(), Match::and)
    }

    /// Lists the objects that are sources before or after the change.
    pub fn list_sources(&self) -> BTreeSet<ObjectKey> {
        let replication_sets =
            self.before.replication_sets.iter().chain(&self.after.replication_sets);
        let sources = replication_sets.flat_map(|(key, replication_set)| {
            replication_set.sources.keys().map(|namespace| key.in_namespace(namespace))
        });
        sources.collect()
    }

    /// A newly created namespace counts as relabelled.
    pub fn is_relabelled(&self, namespace: &str) -> bool {
        let [before, after] = [self.before, &self.after].map(|snapshot| &snapshot.installation);
        before.namespaces.labels(namespace) != after.namespaces.labels(namespace)
    }

    pub fn list_relabelled<'n>(&self, namespaces: &'n Namespaces) -> BTreeSet<&'n str> {
        namespaces.names().filter(|name| self.is_relabelled(name)).collect()
    }

    /// Returns the subset of `namespaces` that the replicator matches against `targets`.
    pub fn match_namespaces<'n>(
        &self,
        targets: &Targets,
        namespaces: &'n Namespaces,
    ) -> BTreeSet<&'n str> {
        let generation = self.after.installation.replicator.generation;
        targets.matcher(generation, &PatternBudget::default()).matched_namespaces(namespaces)
    }

    /// Whether the guards deny writes in `namespace`.
    pub fn is_guarded(&self, namespace: &str) -> bool {
        self.has_guards && self.after.installation.namespaces.is_enforced(namespace)
    }

    pub fn is_protected(&self, object: &ObjectKey) -> bool {
        self.is_guarded(&object.namespace)
            && can_be_protected(object.kind)
            && self.after.get_details(object).is_some_and(|details| details.is_protected)
    }

    /// If true, `object` and its consumers are deleted with the namespace, so no harm is reported.
    pub fn is_in_terminating_namespace(&self, object: &ObjectKey) -> bool {
        self.after.installation.namespaces.is_terminating(&object.namespace)
    }

    pub fn preview_mut(&mut self, source: &ObjectKey) -> &mut ObjectPreview {
        self.previews.entry(source.clone()).or_default()
    }

    pub fn add_warnings(&mut self, source: &ObjectKey, warnings: Vec<String>) {
        for warning in warnings {
            self.preview_mut(source).warnings.push(warning);
        }
    }

    pub fn add_breaking_change(&mut self, source: &ObjectKey, message: String) {
        self.preview_mut(source).harms.push(message);
    }

    /// An approved harm, such as an intended revocation, is listed in `approved` instead.
    pub fn add_breaking_change_unless_approved(
        &mut self,
        is_approved: bool,
        source: &ObjectKey,
        message: String,
    ) {
        let preview = self.preview_mut(source);
        if is_approved { preview.approved.push(message) } else { preview.harms.push(message) }
    }

    pub fn remove_object(&mut self, object: &ObjectKey) {
        if self.after.get_details(object).is_some() {
            self.after.remove(object);
            self.removed.insert(object.clone());
            let consumers = filter_by_removed_keys(None, &self.after.usage.get_consumers(object));
            self.report_affected_consumers(
                object,
                object,
                &consumers,
                format!("{} would be deleted", object.display_name()),
            );
        }
    }

    pub fn report_overwrite(&mut self, source: &ObjectKey, object: &ObjectKey) {
        self.preview_mut(source).overwrites.push(object.namespace.clone());
        let (source_name, object_name) = (source.display_name(), object.display_name());
        self.add_breaking_change(
            source,
            format!(
                "{source_name} would overwrite {object_name}, which the replicator did not create"
            ),
        );
    }

    pub fn report_removed_keys(
        &mut self,
        source: &ObjectKey,
        object: &ObjectKey,
        keys: BTreeSet<&str>,
    ) {
        let consumers =
            filter_by_removed_keys(Some(&keys), &self.after.usage.get_consumers(object));
        let keys = format_key_list(keys.iter().copied());
        self.report_affected_consumers(
            source,
            object,
            &consumers,
            format!("{} would lose {keys}", object.display_name()),
        );
    }

    pub fn add_dropped_copy(
        &mut self,
        source: &ObjectKey,
        copy: &ObjectKey,
        state: CopyState,
        reason: String,
    ) {
        let consumers = self.after.get_consumers(copy);
        self.preview_mut(source).dropped_copies.get_or_insert_default().push(CopySummary {
            namespace: copy.namespace.clone(),
            name: None,
            state,
            reason,
            remediation: None,
            in_use: consumers.is_in_use(),
            consumers,
        });
    }

    /// Reports `message` as a harm of `source` if `consumers` shows that `object` is in use.
    pub fn report_affected_consumers(
        &mut self,
        source: &ObjectKey,
        object: &ObjectKey,
        consumers: &Consumers,
        message: String,
    ) {
        let is_approved = self.approved.contains(source);
        if self.is_in_terminating_namespace(object) {
            return;
        }
        if let Some(in_use_clause) = format_in_use_clause(object, consumers)
            .filter(|_| consumers.is_in_use() || object != source)
        {
            self.add_breaking_change_unless_approved(
                is_approved,
                source,
                format!("{message}, {in_use_clause}"),
            );
        } else if let Some(clause) = format_unscanned_clause(object, consumers) {
            self.add_breaking_change_unless_approved(
                is_approved,
                source,
                format!("{message}, {clause}"),
            );
        } else if !is_approved && !consumers.unread_kinds.is_empty() {
            self.preview_mut(source).unknown.extend(consumers.format_unread_kind_errors());
        }
    }
}

/// Returns `None` if `object` is not known to be in use.
pub fn format_in_use_clause(object: &ObjectKey, consumers: &Consumers) -> Option<String> {
    if !is_usage_detectable(object.kind) {
        return Some("and every RoleBinding counts as in use".into());
    }
    let names = consumers
        .filter_active()
        .describe(NameVisibility::RelativeTo(&object.namespace), MAX_NAMES_LENGTH);
    consumers.is_in_use().then(|| format!("in use by {names}"))
}

/// Describes the custom resources that name `object` in their `spec`, and that the controller does
/// not scan. Returns `None` if there are none.
fn format_unscanned_clause(object: &ObjectKey, consumers: &Consumers) -> Option<String> {
    let unscanned = consumers.filter_by_reference(|reference| reference.unscanned_group.is_some());
    let groups: BTreeSet<_> = unscanned
        .references
        .values()
        .filter_map(|reference| reference.unscanned_group.as_deref())
        .collect();
    let names = unscanned.describe(NameVisibility::RelativeTo(&object.namespace), MAX_NAMES_LENGTH);
    (!groups.is_empty()).then(|| {
        format!(
            "named by {names}. A custom resource holds a copy only if the chart's \
             replication.consumerGroups has its API group: {}",
            format_quoted_list(groups, MAX_NAMES_LENGTH)
        )
    })
}
