//! Which sources of a replication set currently target each namespace, enforced or not.
//!
//! A namespace is targeted as long as the source's annotations request a copy there, whether or not
//! the replicator pushes it. So only an edit of the source, its deletion or a namespace label drops
//! a copy. A change of the replicator's version, flags or authorization never does. A copy stays
//! dropped if its deleted source is created again with another type.

use std::collections::{BTreeMap, BTreeSet};

use super::copy::{ReplicatedCopy, SourceAnnotation};
use super::owner::{CopyOwner, resolve_owner};
use super::replication_set::ReplicationSet;
use crate::k8s::enrolment::Namespaces;
use crate::k8s::object_key::parse_resource_version;
use crate::replication::replicator::budget::PatternBudget;
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::replicator::matching::{Match, TargetMatcher};
use crate::replication::replicator::mismatch::GenerationMismatch;

pub struct Targeting<'a> {
    set: &'a ReplicationSet,
    namespaces: &'a Namespaces,
    replicator: &'a ReplicatorConfig,
    /// Keyed by source namespace.
    matchers: BTreeMap<&'a str, TargetMatcher<'a>>,
    /// By target namespace, the namespaces of the sources that certainly target it.
    pub sources_by_target: BTreeMap<&'a str, Vec<&'a str>>,
    /// By target namespace, the namespaces of the sources that target it under only one generation,
    /// while the generation is unknown.
    pub undecided: BTreeMap<&'a str, Vec<&'a str>>,
    has_unevaluable_source: bool,
    has_selector: bool,
}

impl<'a> Targeting<'a> {
    pub fn new(
        set: &'a ReplicationSet,
        namespaces: &'a Namespaces,
        replicator: &'a ReplicatorConfig,
    ) -> Self {
        let mut targeting = Self {
            set,
            namespaces,
            replicator,
            matchers: BTreeMap::new(),
            sources_by_target: BTreeMap::new(),
            undecided: BTreeMap::new(),
            has_unevaluable_source: false,
            has_selector: set.has_selector(),
        };
        let budget = PatternBudget::default();
        let copies = set.copies.keys().map(String::as_str);
        // The namespace list can lag behind the list of copies, or be forbidden.
        let unlisted: BTreeSet<_> = copies.filter(|name| !namespaces.contains(name)).collect();
        for (source_namespace, source) in &set.sources {
            let matcher = source.targets.matcher(replicator.generation, &budget);
            let mut candidates = matcher.matched_namespaces_in_any_generation(namespaces);
            candidates.extend(&unlisted);
            candidates.remove(source_namespace.as_str());
            targeting.add_source(source_namespace, matcher, candidates);
        }
        targeting
    }

    fn add_source(
        &mut self,
        source_namespace: &'a str,
        matcher: TargetMatcher<'a>,
        candidates: BTreeSet<&'a str>,
    ) {
        self.has_unevaluable_source |= !matcher.is_readable();
        let is_exact = !matcher.depends_on_generation();
        self.matchers.insert(source_namespace, matcher);
        for namespace in candidates {
            let is_targeted = if is_exact
                && self.namespaces.contains(namespace)
                && !self.set.has_type_conflict(source_namespace, namespace)
            {
                Match::Yes
            } else {
                self.is_targeted_by(source_namespace, namespace)
            };
            let sources = match is_targeted {
                Match::Yes => &mut self.sources_by_target,
                Match::Unknown if self.find_mismatch(source_namespace, namespace).is_some() => {
                    &mut self.undecided
                }
                Match::Unknown | Match::No => continue,
            };
            sources.entry(namespace).or_default().push(source_namespace);
        }
    }

    /// Whether the source in `source_namespace` targets `namespace`.
    pub fn is_targeted_by(&self, source_namespace: &str, namespace: &str) -> Match {
        if self.set.has_type_conflict(source_namespace, namespace) {
            return Match::No;
        }
        let is_matched = self.is_matched(source_namespace, namespace);
        if is_matched == Match::Yes {
            return Match::Yes;
        }
        match self.find_mismatch(source_namespace, namespace) {
            Some(GenerationMismatch::PartialMatch(_)) => {
                is_matched.or(self.has_copy_of_live_targets(source_namespace, namespace).into())
            }
            Some(_) => Match::Yes,
            None => is_matched,
        }
    }

    pub fn is_targeted_by_any(&self, namespace: &str) -> Match {
        if self.sources_by_target.contains_key(namespace) {
            Match::Yes
        } else if self.undecided.contains_key(namespace) || self.has_unevaluable_target(namespace) {
            Match::Unknown
        } else {
            Match::No
        }
    }

    /// Whether the copy in `namespace` is targeted by its owner, or by any source that may become
    /// its owner. If it is not, the copy is dropped.
    pub fn is_targeted_by_owner(&self, namespace: &str) -> Match {
        let is_targeted_by = |owner: Option<&str>| {
            owner.map_or(Match::No, |owner| self.is_targeted_by(owner, namespace))
        };
        let copy = self.set.copies.get(namespace);
        match copy.map(|copy| resolve_owner(copy, self.replicator)) {
            None | Some(CopyOwner::Inferred) => self.is_targeted_by_any(namespace),
            Some(CopyOwner::Annotated(owner)) => is_targeted_by(owner),
            Some(CopyOwner::Unknown(owner)) => {
                is_targeted_by(owner).consensus(self.is_targeted_by_any(namespace))
            }
        }
    }

    /// Whether some source has a pattern or selector that can't be evaluated for `namespace`.
    pub fn has_unevaluable_target(&self, namespace: &str) -> bool {
        self.has_unevaluable_source || (self.has_selector && !self.namespaces.contains(namespace))
    }

    /// Whether the running replicator matches the namespace against the source's targets.
    pub fn is_matched(&self, source_namespace: &str, namespace: &str) -> Match {
        match self.matchers.get(source_namespace) {
            Some(matcher) => matcher.matches(namespace, self.namespaces.labels(namespace)),
            None => Match::No,
        }
    }

    pub fn find_mismatch(
        &self,
        source_namespace: &str,
        namespace: &str,
    ) -> Option<GenerationMismatch<'a>> {
        self.matchers.get(source_namespace)?.find_mismatch(namespace)
    }

    pub fn is_listed_by_name(&self, source_namespace: &str, namespace: &str) -> bool {
        self.matchers.get(source_namespace).is_some_and(|matcher| matcher.has_name(namespace))
    }

    /// Whether `namespace` has a copy of the source, whose targets are the same as when they last
    /// reached that copy.
    fn has_copy_of_live_targets(&self, source_namespace: &str, namespace: &str) -> bool {
        let set = self.set;
        let Some((source, copy)) = set.sources.get(source_namespace).zip(set.copies.get(namespace))
        else {
            return false;
        };
        if resolve_owner(copy, self.replicator).is_other_than(source_namespace) == Match::Yes {
            return false;
        }
        let entry = set.find_inventory_entry(source_namespace, namespace, copy);
        let is_stored_as_targeted = entry.is_some_and(|entry| entry.dropped_by.is_none())
            && set
                .inventory(source_namespace)
                .is_some_and(|inventory| inventory.targets_digest == source.targets.digest());
        if is_stored_as_targeted
            || copy.pushed_version == parse_resource_version(&source.revision.resource_version)
        {
            return true;
        }
        let edits = source.target_history.current().map_or(&[][..], |history| &history.edits);
        // The edits since the last push have been undone.
        let first_edit = edits.iter().find(|edit| edit.replaced_version() >= copy.pushed_version);
        if first_edit.is_some_and(|edit| edit.targets == source.targets) {
            return true;
        }
        match edits.last().filter(|edit| edit.resulted_in(&source.targets)) {
            Some(edit) => copy.pushed_version > edit.replaced_version(),
            // Only the current generation annotates a copy, and it never matches these targets here.
            // That misleads after a rollback, so it only decides about a copy in no inventory.
            None if entry.is_none() => copy.source_annotation == SourceAnnotation::Absent,
            None => !self.was_pushed_before_unrecorded_edit(source_namespace, namespace, copy),
        }
    }

    /// Whether the inventory or the watch proves that the targets changed after the last push.
    fn was_pushed_before_unrecorded_edit(
        &self,
        source_namespace: &str,
        namespace: &str,
        copy: &ReplicatedCopy,
    ) -> bool {
        let set = self.set;
        let live_targets = set.sources.get(source_namespace).map(|source| &source.targets);
        let replaced_versions = set
            .past_versions
            .iter()
            .filter(|past_version| {
                past_version.source_namespace == source_namespace
                    && Some(&past_version.source.targets) != live_targets
            })
            .map(|past_version| {
                parse_resource_version(&past_version.source.revision.resource_version)
            });
        let stored_removal = set
            .inventory(source_namespace)
            .and_then(|inventory| inventory.find_removal_for_copy(namespace, &copy.revision.uid));
        replaced_versions
            .chain(stored_removal.map(|removal| removal.version))
            .any(|version| copy.pushed_version <= version)
    }
}
