//! The result types of `explain`. They define the JSON output, and the text output is rendered from
//! them.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Serialize;

use super::replicator_change::ReplicatorPreview;
use super::service_account::ServiceAccountExplanation;
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::consumers::rules::consumers::Consumers;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::remediation::Remediation;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::replicator::matching::Targets;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub exists: bool,
    /// The mode of the object's namespace: `enforce`, `observe` or `none`. `None` if unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<&'static str>,
    /// `None` if the object does not exist, or if `protect` is neither set nor applicable to its
    /// kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protection: Option<ProtectionStatus>,
    pub ignored: bool,
    /// Warnings about misspelled or ineffective labels and annotations.
    pub warnings: Vec<String>,
    #[serde(rename = "users")]
    pub consumers: Consumers,
    /// For a copy, the source that its `replicated-from-source` names, as `NAMESPACE/NAME`. `None`
    /// unless the replicator is known to honor that annotation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// The same-named sources that push to the object's namespace, did so before, or would with
    /// other targets.
    pub sources: Vec<SourceStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<SourceExplanation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull: Option<SourceStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_account: Option<ServiceAccountExplanation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preview: Option<ObjectPreview>,
    /// True if sources and copies could be listed in every namespace.
    #[serde(skip)]
    pub can_list_all_objects: bool,
    /// Facts that could not be determined, each as a clause that follows "cannot determine".
    pub unknown: Vec<String>,
    /// secret-steward's Events for the object, newest first.
    pub events: Vec<EventSummary>,
    /// True if the object's namespace can never be enrolled.
    #[serde(skip)]
    pub is_exempt: bool,
}

#[derive(Serialize)]
pub struct EventSummary {
    pub time: Timestamp,
    pub reason: String,
    pub message: String,
}

/// The result of `explain -f`.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ManifestPreviews {
    /// One entry for each affected source, and for any other object whose change is harmful.
    pub sources: Vec<SourcePreview>,
    /// Present if the manifests change the replicator itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicator: Option<ReplicatorPreview>,
    pub harmful: bool,
    /// Harms that occur under only some of the possible replicator configurations. `unknown` names
    /// the deciding setting.
    pub possible_harms: Vec<String>,
    pub warnings: Vec<String>,
    /// Facts that could not be determined, each as a clause that follows "cannot determine".
    pub unknown: Vec<String>,
    pub has_base: bool,
}

impl ManifestPreviews {
    pub fn harms(&self) -> impl Iterator<Item = &String> {
        let source_harms = self.sources.iter().flat_map(|source| &source.preview.harms);
        self.replicator.iter().flat_map(|preview| &preview.harms).chain(source_harms)
    }

    /// Facts that could not be determined, each as a clause that follows "cannot determine".
    pub fn unknown_facts(&self) -> impl Iterator<Item = &String> {
        self.unknown.iter().chain(self.sources.iter().flat_map(|source| &source.unknown))
    }

    pub fn add_unknown_cause(&mut self, cause: &str) {
        let fact = format!("whether the change is harmful: {cause}");
        if !self.unknown.contains(&fact) {
            self.unknown.push(fact);
        }
    }
}

#[derive(Serialize)]
pub struct SourcePreview {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub exists: bool,
    pub removed: bool,
    pub mode: &'static str,
    pub preview: ObjectPreview,
    /// Facts that could not be determined, each as a clause that follows "cannot determine".
    pub unknown: Vec<String>,
}

#[derive(Serialize)]
pub struct ProtectionStatus {
    pub protected: bool,
    pub reason: &'static str,
}

/// The status of the object with respect to one source.
#[derive(Default, Serialize)]
pub struct SourceStatus {
    /// The source's namespace. `None` for a copy whose source was not found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The `replicate-from` value of a pull target, which has no `namespace` here.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "from")]
    pub replicate_from: Option<String>,
    /// The name of the copy's state, or `dropped` or `not-targeted` if there is no copy.
    pub state: &'static str,
    pub reason: String,
    #[serde(flatten)]
    pub remediation: Option<Remediation>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SourceExplanation {
    pub targets: Vec<TargetItem>,
    /// Warnings about annotations that the replicator interprets unexpectedly.
    pub warnings: Vec<String>,
    /// Unhealthy copies come first. `None` if unknown.
    pub copies: Option<Vec<CopySummary>>,
    #[serde(rename = "earlierTargets")]
    pub prior_targets: Vec<PriorTargetsSummary>,
    /// The items of the source's pull allow list. `None` if neither allow-list annotation is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_namespaces: Option<Vec<String>>,
    /// Direct and transitive pull targets, including those that pull from a copy.
    pub pull_targets: Vec<CopySummary>,
}

/// An item of `replicate-to`, or the selector.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TargetItem {
    pub text: String,
    pub is_selector: bool,
    /// The matching namespaces. `None` if unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub matches: Option<Vec<String>>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CopySummary {
    pub namespace: String,
    /// Set only for a pull target, because a copy has the name of its source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub state: CopyState,
    pub reason: String,
    pub in_use: bool,
    #[serde(rename = "users")]
    pub consumers: Consumers,
    #[serde(flatten)]
    pub remediation: Option<Remediation>,
}

impl CopySummary {
    pub fn from_status(status: &CopyStatus, snapshot: &ClusterSnapshot) -> Self {
        let consumers = snapshot.get_consumers(&status.object);
        Self {
            namespace: status.object.namespace.clone(),
            name: status.is_pull().then(|| status.object.name.clone()),
            state: status.state,
            reason: status.format_reason(&snapshot.kubectl),
            remediation: status.build_list_remediation(&snapshot.kubectl),
            in_use: consumers.is_in_use(),
            consumers,
        }
    }
}

#[derive(Serialize)]
pub struct PriorTargetsSummary {
    #[serde(flatten)]
    pub targets: Targets,
    /// True if the list exceeded the size limit of the target history, which then stores only the
    /// items that the edit dropped.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "abridged")]
    pub truncated: bool,
    #[serde(rename = "until")]
    pub replaced_at: Timestamp,
    pub approved: bool,
}

/// The predicted effects of a change to one object.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectPreview {
    pub replicate_to: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicate_to_matching: Option<String>,
    pub targets: Vec<TargetItem>,
    pub warnings: Vec<String>,
    /// The namespaces that would receive a new copy. `None` if unknown.
    #[serde(rename = "gains")]
    pub added_namespaces: Option<Vec<String>>,
    /// The newly targeted namespaces that already have an object with the source's name.
    pub overwrites: Vec<String>,
    /// The copies that the replicator would refuse to write after the edit.
    pub blocked: Vec<CopySummary>,
    /// The dropped copies, each with its state after the edit. `None` if unknown.
    #[serde(rename = "loses")]
    pub dropped_copies: Option<Vec<CopySummary>>,
    /// One message for each harm. A harm that the change itself approves is in `approved` instead.
    pub harms: Vec<String>,
    pub approved: Vec<String>,
    /// Facts that could not be determined, each as a clause that follows "cannot determine".
    #[serde(skip)]
    pub unknown: Vec<String>,
}

impl ObjectPreview {
    pub fn has_findings(&self) -> bool {
        !self.harms.is_empty() || !self.unknown.is_empty()
    }

    /// Turns into warnings the findings that applying the base again also has, because the change
    /// does not cause them.
    pub fn subtract_baseline(&mut self, baseline: &Self) {
        let baseline_harms = BTreeSet::from_iter(&baseline.harms);
        for harm in self.harms.extract_if(.., |harm| baseline_harms.contains(harm)) {
            self.warnings.push(format!("also without this change, {harm}"));
        }
        // An unknown fact does not name the dropped copies that it affects.
        let list_dropped = |preview: &Self| {
            let copies = preview.dropped_copies.iter().flatten();
            BTreeSet::from_iter(copies.map(|copy| copy.namespace.clone()))
        };
        if list_dropped(self).is_subset(&list_dropped(baseline)) {
            for fact in self.unknown.extract_if(.., |fact| baseline.unknown.contains(fact)) {
                self.warnings.push(format!("also without this change, cannot determine {fact}"));
            }
        }
    }
}
