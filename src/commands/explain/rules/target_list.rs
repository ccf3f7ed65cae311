//! `explain --replicate-to`: previews a write that sets only that annotation.

use std::collections::BTreeMap;

use anyhow::Result;

use super::apply::ProposedChange;
use super::compare::add_targets;
use super::explanation::ObjectPreview;
use super::scenarios::evaluate_scenarios;
use crate::commands::manifests::rules::manifest::Manifest;
use crate::commands::manifests::rules::replicator::documents::ReplicatorDeclarations;
use crate::commands::manifests::rules::set::Manifests;
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::k8s::names::REPLICATE_TO;
use crate::k8s::object_key::ObjectKey;

/// `stored` is the source's JSON, and `replicate_to` is the annotation's new value.
pub fn preview_target_list(
    snapshot: &ClusterSnapshot,
    key: &ObjectKey,
    stored: &str,
    replicate_to: &str,
) -> Result<ObjectPreview> {
    let annotations = [(REPLICATE_TO.into(), replicate_to.into())].into();
    let objects = [(key.clone(), Manifest { annotations, ..Manifest::default() })].into();
    let proposal = ProposedChange {
        manifests: &Manifests { objects, ..Manifests::default() },
        base: Some(&Manifests::default()),
        stored: &[(key.clone(), stored.into())].into(),
        accounts: &BTreeMap::new(),
    };
    let has_guards = snapshot.installation.settings.guards;
    let result =
        evaluate_scenarios(snapshot, &proposal, &ReplicatorDeclarations::new(), has_guards)?;
    let mut sources = result.sources;
    let own_preview = sources
        .extract_if(.., |source| source.namespace == key.namespace && source.name == key.name)
        .next();
    let mut preview = own_preview.map(|source| source.preview).unwrap_or_else(|| {
        let mut unchanged = ObjectPreview::default();
        add_targets(&mut unchanged, key, snapshot, snapshot);
        unchanged
    });
    // The edit can also drop another source's copy, if only the edited source still targeted it.
    if let Some(dropped_copies) = &mut preview.dropped_copies {
        dropped_copies.extend(
            sources.into_iter().filter_map(|source| source.preview.dropped_copies).flatten(),
        );
    }
    preview.warnings.extend(result.warnings);
    preview.unknown = result.unknown;
    Ok(preview)
}
