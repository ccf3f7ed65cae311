//! The effect of a source's deletion on its copies, and the admission warnings about it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::affected_copies::list_written_namespaces;
use super::edit_warning::{MAX_NAME_LIST_LENGTH, format_usage};
use crate::consumers::rules::usage::is_usage_detectable;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::{format_count, format_quoted_list};
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::evaluation::evaluate;
use crate::replication::evaluate::observed_state::{ConsumersByNamespace, ObservedState};
use crate::replication::evaluate::remediation::format_prune_held_command;
use crate::replication::evaluate::retention::is_retained;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::legacy::foreign_objects::find_unanchored_matches;
use crate::replication::objects::source::Source;
use crate::replication::replicator::matching::Match;

#[derive(Clone, Debug, Default)]
pub struct SourceDeletion {
    /// The source's copies that outlast it, each held or due.
    pub remaining: Vec<CopyStatus>,
    /// The namespaces of the targeted copies that the replicator deletes or empties immediately.
    pub unretained: Vec<String>,
    /// The number of untargeted namespaces in which the legacy replicator also deletes an object.
    pub unanchored_count: usize,
}

impl SourceDeletion {
    pub fn evaluate(observed: &ObservedState, source_namespace: &str, source: &Source) -> Self {
        let mut set = observed.set.clone();
        set.sources.insert(source_namespace.into(), Arc::new(source.clone()));
        let before = ObservedState { set: &set, ..*observed };
        let mut unretained =
            list_written_namespaces(&before, source_namespace, source.clone(), true);
        unretained.retain(|namespace| !is_retained(&before, namespace));
        let unanchored_count = count_unanchored_deletes(&before, source_namespace, source);

        // The controller stores these inventories before it observes the deletion.
        set.inventories = evaluate(&before).into_unsaved_inventories();
        for namespace in unretained.iter().map(String::as_str).chain([source_namespace]) {
            set.remove(namespace);
        }
        let mut remaining = evaluate(&ObservedState { set: &set, ..*observed }).statuses;
        remaining.retain(|status| {
            status.has_source_in(source_namespace) && status.state.awaits_deletion()
        });
        Self { remaining, unretained, unanchored_count }
    }

    /// The namespaces of the copies whose consumers the warnings depend on.
    pub fn list_affected_namespaces(&self) -> Vec<String> {
        let remaining = self.remaining.iter().map(|status| &status.object.namespace);
        remaining.chain(&self.unretained).cloned().collect()
    }

    /// The warnings name only namespaces that `source` has targeted.
    pub fn format_warnings(
        &self,
        source: &ObjectKey,
        consumers: &ConsumersByNamespace,
    ) -> Vec<String> {
        let warnings = [
            self.format_hold_warning(source, consumers),
            self.format_unretained_warning(source, consumers),
            self.format_unanchored_warning(source),
        ];
        warnings.into_iter().flatten().collect()
    }

    fn format_hold_warning(
        &self,
        source: &ObjectKey,
        consumers: &ConsumersByNamespace,
    ) -> Option<String> {
        let is_held = |status: &&CopyStatus| matches!(status.state, CopyState::Held(_));
        let held: Vec<_> = self.remaining.iter().filter(is_held).collect();
        let namespaces = held.iter().map(|status| status.object.namespace.as_str());
        let namespaces = format_quoted_list(namespaces, MAX_NAME_LIST_LENGTH);
        (!held.is_empty()).then(|| {
            format!(
                "{} will be held, in {namespaces}; {}. To delete all copies now: {}",
                format_count(held.len(), "copy"),
                format_usage(&held, consumers),
                format_prune_held_command(source)
            )
        })
    }

    fn format_unretained_warning(
        &self,
        source: &ObjectKey,
        consumers: &ConsumersByNamespace,
    ) -> Option<String> {
        let is_in_use = |namespace: &&str| {
            !is_usage_detectable(source.kind)
                || consumers.get(*namespace).is_some_and(|consumers| consumers.is_in_use())
        };
        let in_use: BTreeSet<_> =
            self.unretained.iter().map(String::as_str).filter(is_in_use).collect();
        (!in_use.is_empty()).then(|| {
            format!(
                "the replicator will immediately delete or empty {} in use, in {}. To restore the \
                 content, create the source again",
                format_count(in_use.len(), "copy"),
                format_quoted_list(in_use, MAX_NAME_LIST_LENGTH)
            )
        })
    }

    /// The namespaces belong to other tenants, so the warning gives only their number.
    fn format_unanchored_warning(&self, source: &ObjectKey) -> Option<String> {
        let objects = match self.unanchored_count {
            0 => return None,
            count if source.kind.has_keys() => {
                format!("{} of another source", format_count(count, "copy"))
            }
            count => format!(
                "any {} with this name in {}",
                source.kind.name(),
                format_count(count, "other namespace")
            ),
        };
        Some(format!(
            "the replicator will also delete {objects}: on deletion, an item of replicate-to \
             matches any substring of a name. To avoid that, first write each item as ^NAME$"
        ))
    }
}

fn count_unanchored_deletes(
    observed: &ObservedState,
    source_namespace: &str,
    source: &Source,
) -> usize {
    if observed.replicator.deletes_foreign_objects() == Match::No {
        return 0;
    }
    // For a kind with keys, the replicator skips an object that has keys that it didn't push. For
    // other kinds it deletes every match.
    let is_deleted = |namespace: &&str| {
        (!observed.key.kind.has_keys() || observed.set.copies.contains_key(*namespace))
            && !is_retained(observed, namespace)
    };
    let matched = find_unanchored_matches(source_namespace, &source.targets, observed.namespaces);
    matched.into_iter().filter(is_deleted).count()
}
