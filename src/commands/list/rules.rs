//! The report of `list`. The JSON output serializes it, and the table is rendered from it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::replicator::matching::Targets;

pub type NamesByState = BTreeMap<&'static str, Vec<String>>;

#[derive(Serialize)]
pub struct SourceList {
    pub sources: Vec<SourceSummary>,
    /// The unknown facts, each as a clause that follows "cannot determine" in the output.
    pub unknown: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SourceSummary {
    #[serde(flatten)]
    pub source: ObjectKey,
    /// False for a deleted source whose copies or pull targets still exist.
    pub exists: bool,
    /// The mode of the source's namespace: `enforce`, `observe` or `none`.
    pub mode: &'static str,
    #[serde(flatten)]
    pub targets: Targets,
    /// The state of the source's targets if it is `unmatched` or `unknown`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<&'static str>,
    /// The namespaces of the copies, by state.
    pub copies: NamesByState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_namespaces: Option<Vec<String>>,
    /// The pull targets as `NAMESPACE/NAME`, by state.
    pub pull_targets: NamesByState,
}

impl SourceList {
    pub fn from_snapshot(snapshot: &ClusterSnapshot) -> Self {
        let statuses = snapshot.evaluate();
        let mut by_name = BTreeMap::<_, BTreeMap<&str, SourceSummary>>::new();
        for (key, set) in &snapshot.replication_sets {
            let pull_sources =
                set.details.iter().filter(|(_, details)| details.allow_list.is_declared);
            for source_namespace in
                set.sources.keys().chain(pull_sources.map(|(source_namespace, _)| source_namespace))
            {
                let summary = SourceSummary::new(&key.in_namespace(source_namespace), snapshot);
                by_name.entry(key.clone()).or_default().insert(source_namespace, summary);
            }
        }
        for status in &statuses {
            for source in BTreeSet::from_iter(
                status.source.as_deref().into_iter().chain(status.pull_source()),
            ) {
                let summaries = by_name.entry(ReconcileKey::from_object_key(source)).or_default();
                summaries
                    .entry(&source.namespace)
                    .or_insert_with(|| SourceSummary::new(source, snapshot))
                    .add_status(status);
            }
        }
        for status in statuses.iter().filter(|status| status.source.is_none()) {
            for (source_namespace, summary) in
                by_name.entry(ReconcileKey::from_object_key(&status.object)).or_default()
            {
                if status.belongs_to(&status.object.with_namespace(source_namespace)) {
                    summary.add_status(status);
                }
            }
        }
        let mut sources = Vec::from_iter(by_name.into_values().flat_map(BTreeMap::into_values));
        // The sort is stable, and the sources of one kind are already ordered by name.
        sources
            .sort_by_key(|summary| (summary.source.namespace.clone(), summary.source.kind.name()));
        Self { sources, unknown: snapshot.describe_unknowns(&statuses) }
    }
}

impl SourceSummary {
    fn new(key: &ObjectKey, snapshot: &ClusterSnapshot) -> Self {
        let details = snapshot.get_details(key);
        Self {
            source: key.clone(),
            exists: snapshot.get_set(key).sources.contains_key(&key.namespace) || details.is_some(),
            mode: snapshot.installation.mode(&key.namespace).unwrap_or("none"),
            targets: snapshot.get_targets(key),
            state: None,
            copies: NamesByState::new(),
            allowed_namespaces: details.and_then(|details| details.allow_list.declared_items()),
            pull_targets: NamesByState::new(),
        }
    }

    fn add_status(&mut self, status: &CopyStatus) {
        let ObjectKey { namespace, name, .. } = &status.object;
        let state = status.state.name();
        if status.is_pull() {
            self.pull_targets.entry(state).or_default().push(format!("{namespace}/{name}"));
        } else if status.is_source() {
            self.state = Some(state);
        } else {
            self.copies.entry(state).or_default().push(namespace.clone());
        }
    }
}
