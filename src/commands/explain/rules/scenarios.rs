//! Runs the preview once for each possible replicator configuration before and after the change. A
//! harm is reported as certain only if every run finds one.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::apply::ProposedChange;
use super::compare::compute_effects;
use super::explanation::{ManifestPreviews, ObjectPreview, SourcePreview};
use super::replicator_change::preview_proposed_state;
use crate::commands::manifests::rules::replicator::declaration::ProposedReplicatorState;
use crate::commands::manifests::rules::replicator::documents::ReplicatorDeclarations;
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::k8s::text::join_with_and;
use crate::replication::replicator::config::{ReplicatorConfig, ReplicatorSetting};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PreviewSeverity {
    Harmless,
    Unknown,
    Harmful,
}

/// `declarations` are the changes of the replicator itself among the manifests.
pub fn evaluate_scenarios(
    snapshot: &ClusterSnapshot,
    proposal: &ProposedChange,
    declarations: &ReplicatorDeclarations,
    has_guards: bool,
) -> Result<ManifestPreviews> {
    let proposed_states = list_proposed_states(declarations);
    let mut by_generation = Vec::new();
    for running in snapshot.installation.replicator.possible_configs() {
        let snapshot = with_config(snapshot, &running);
        let evaluate =
            |proposed_state| evaluate_scenario(&snapshot, proposal, proposed_state, has_guards);
        let mut results = Vec::new();
        if proposed_states.is_empty() {
            results.push(evaluate(None)?);
        }
        for proposed_state in &proposed_states {
            results.push(evaluate(Some(proposed_state))?);
        }
        let cause = describe_unknown(declarations);
        let mut result = merge_results(results, &cause)?;
        if result.replicator.as_ref().is_some_and(|preview| preview.is_unknown) && !result.harmful {
            result.add_unknown_cause(&cause);
        }
        result.replicator.iter_mut().for_each(|preview| preview.add_declarations(declarations));
        by_generation.push(result);
    }
    let cause = format!(
        "the replicator's version is unknown. Set the chart's {}",
        ReplicatorSetting::Version.chart_value()
    );
    let differs = by_generation.array_windows().any(|[left, right]| {
        serde_json::to_value(&left.sources).ok() != serde_json::to_value(&right.sources).ok()
    });
    let mut result = merge_results(by_generation, &cause)?;
    if differs && result.unknown.is_empty() {
        result.warnings.push(format!("these details apply only to some versions: {cause}"));
    }
    Ok(result)
}

/// Returns the distinct proposed states. A state with an unknown generation is expanded into one
/// state for each generation.
fn list_proposed_states(declarations: &ReplicatorDeclarations) -> Vec<ProposedReplicatorState> {
    let mut proposed_states = Vec::new();
    for proposed_state in declarations.values().flat_map(|declaration| &declaration.proposed_states)
    {
        let expanded = match proposed_state {
            ProposedReplicatorState::Running(config) => {
                config.possible_configs().map(ProposedReplicatorState::Running).collect()
            }
            ProposedReplicatorState::Stopped(_) => vec![proposed_state.clone()],
        };
        proposed_states.extend(Vec::from_iter(
            expanded.into_iter().filter(|new| !proposed_states.contains(new)),
        ));
    }
    proposed_states
}

fn describe_unknown(declarations: &ReplicatorDeclarations) -> String {
    let mut causes = Vec::new();
    for (document, declaration) in declarations {
        for cause in &declaration.unknown_causes {
            let cause = format!("in {document}, {cause}");
            causes.extend(Some(cause).filter(|cause| !causes.contains(cause)));
        }
    }
    if declarations.len() > 1 {
        let documents = join_with_and(declarations.keys().map(ToString::to_string).collect());
        causes.push(format!("{documents} each install a replicator"));
    }
    causes.join("; ")
        + ". Pin the version and pass the values, or pass the Deployment that the chart renders"
}

fn with_config<'a>(
    snapshot: &'a ClusterSnapshot,
    config: &ReplicatorConfig,
) -> Cow<'a, ClusterSnapshot> {
    let mut snapshot = Cow::Borrowed(snapshot);
    if snapshot.installation.replicator != *config {
        Arc::make_mut(&mut snapshot.to_mut().installation).replicator = config.clone();
    }
    snapshot
}

/// Evaluates the other manifests under the proposed configuration, then compares the two
/// configurations on the resulting snapshot. One commit can therefore move an authorization between
/// a replicator flag and a manifest without a false harm.
fn evaluate_scenario(
    snapshot: &ClusterSnapshot,
    proposal: &ProposedChange,
    proposed_state: Option<&ProposedReplicatorState>,
    has_guards: bool,
) -> Result<ManifestPreviews> {
    let running = &snapshot.installation.replicator;
    let before = match proposed_state {
        Some(ProposedReplicatorState::Running(proposed)) => with_config(snapshot, proposed),
        Some(ProposedReplicatorState::Stopped(_)) | None => Cow::Borrowed(snapshot),
    };
    let mut effects = compute_effects(&before, running, proposal, has_guards)?;
    let has_findings = effects.previews.values().any(ObjectPreview::has_findings);
    if let Some(base) = proposal.base.filter(|_| has_findings) {
        let reapplied_base = ProposedChange { manifests: base, ..*proposal };
        let baseline = compute_effects(snapshot, running, &reapplied_base, has_guards)?;
        for (key, baseline_preview) in &baseline.previews {
            let is_unchanged = base.objects.get(key) == proposal.manifests.objects.get(key);
            if let Some(preview) = effects.previews.get_mut(key).filter(|_| is_unchanged) {
                preview.subtract_baseline(baseline_preview);
            }
        }
    }
    let replicator = proposed_state.map(|proposed_state| {
        preview_proposed_state(&with_config(&effects.after, running), proposed_state)
    });
    let mut sources = Vec::new();
    for (key, mut preview) in effects.previews {
        sources.push(SourcePreview {
            kind: key.kind.name(),
            exists: snapshot.get_details(&key).is_some(),
            removed: effects.removed.contains(&key) && effects.after.get_details(&key).is_none(),
            mode: effects.after.installation.mode(&key.namespace).unwrap_or("none"),
            namespace: key.namespace,
            name: key.name,
            unknown: std::mem::take(&mut preview.unknown),
            preview,
        });
    }
    let has_base = proposal.base.is_some();
    let mut result = ManifestPreviews {
        sources,
        replicator,
        has_base,
        warnings: effects.warnings,
        ..Default::default()
    };
    result.harmful = result.harms().count() > 0;
    Ok(result)
}

/// Returns the first of the most severe `results`. `cause` explains why there are several.
fn merge_results(results: Vec<ManifestPreviews>, cause: &str) -> Result<ManifestPreviews> {
    let lowest = results.iter().map(classify_severity).min();
    let mut result =
        results.into_iter().rev().max_by_key(classify_severity).context("no scenario")?;
    if lowest == Some(classify_severity(&result)) {
        return Ok(result);
    }
    let source_harms = result.sources.iter_mut().map(|source| &mut source.preview.harms);
    for harms in source_harms.chain(result.replicator.as_mut().map(|preview| &mut preview.harms)) {
        result.possible_harms.append(harms);
    }
    result.harmful = false;
    result.add_unknown_cause(cause);
    Ok(result)
}

fn classify_severity(result: &ManifestPreviews) -> PreviewSeverity {
    let has_unknown_flags = result.replicator.as_ref().is_some_and(|preview| preview.is_unknown);
    if result.harmful {
        PreviewSeverity::Harmful
    } else if has_unknown_flags || result.unknown_facts().next().is_some() {
        PreviewSeverity::Unknown
    } else {
        PreviewSeverity::Harmless
    }
}
