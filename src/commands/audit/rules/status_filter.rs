//! Filters the copy statuses by an audit's selection.

use std::collections::BTreeSet;

use clap::ValueEnum;

use super::finding::FindingType;
use super::replication::get_finding_type;
use super::selection::AuditSelection;
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::{CopyState, UnknownReason};
use crate::replication::evaluate::status::CopyStatus;

#[derive(Default)]
pub struct FilteredStatuses {
    /// The selected statuses that are not current.
    pub statuses: Vec<CopyStatus>,
    /// The objects whose sources or copies the caller may not read.
    pub undecided_objects: Vec<ObjectKey>,
    /// The resources that the evaluation requires and that the caller may not list.
    pub forbidden_resources: BTreeSet<String>,
}

impl FilteredStatuses {
    /// Filters the statuses for `audited_namespace`, or for all namespaces if it is `None`.
    pub fn from_snapshot(
        snapshot: &ClusterSnapshot,
        selection: &AuditSelection,
        audited_namespace: Option<&str>,
    ) -> Self {
        let mut filtered = Self::default();
        if !selection.includes_replication() {
            return filtered;
        }
        let is_audited =
            |namespace: &str| audited_namespace.is_none_or(|audited| audited == namespace);
        let has_selector = snapshot.replication_sets.values().any(|set| set.has_selector());
        let mut former_copies = BTreeSet::new();
        for status in snapshot.evaluate() {
            let Some(r#type) = get_finding_type(&status) else { continue };
            let ObjectKey { kind, namespace, name } = &status.object;
            let sources = || status.source.as_deref().into_iter().chain(status.pull_source());
            // A pull target can have another name than its source.
            let mut names = sources().map(|source| &source.name).chain([name]);
            let is_selected = names
                .any(|name| selection.matches_object(kind.name(), namespace, name))
                && selection.source.as_ref().is_none_or(|filter| match &status.source {
                    Some(source) => filter.matches(source),
                    // The copy may belong to any source with its name.
                    None => *name == filter.name,
                });
            // A missing copy is reported in both the source and the target namespace.
            let is_reported_for_source = |source: &ObjectKey| {
                is_audited(&source.namespace)
                    && (r#type == FindingType::MissingCopy
                        || selection.is_named_explicitly(*kind, &source.name))
            };
            let is_in_scope = is_audited(namespace) || sources().any(is_reported_for_source);
            match status.state {
                // Without namespace labels, any source's selector may match the audited namespace.
                CopyState::Unknown(UnknownReason::Namespaces) if is_in_scope || has_selector => {
                    filtered.forbidden_resources.insert("namespaces".into());
                }
                _ if !is_selected || !is_in_scope => {}
                CopyState::Unknown(UnknownReason::OtherNamespaces) => {
                    filtered.undecided_objects.push(status.object.clone())
                }
                _ if !selection.types.contains(&r#type) => {}
                CopyState::Unknown(UnknownReason::Source) => {
                    filtered.undecided_objects.push(status.object.clone())
                }
                // A former copy has one status for each source whose value it contains.
                CopyState::HasValue if !former_copies.insert(status.object.clone()) => {}
                _ => filtered.statuses.push(status.clone()),
            }
        }
        // Detecting a missing copy requires its source, which is in another namespace.
        if selection.types.contains(&FindingType::MissingCopy)
            && selection.types.len() < FindingType::value_variants().len()
        {
            for kind in
                snapshot.restricted_kinds.iter().filter(|kind| selection.matches_kind(**kind))
            {
                filtered.forbidden_resources.insert(format!("{} in all namespaces", kind.plural()));
            }
        }
        filtered
    }
}
