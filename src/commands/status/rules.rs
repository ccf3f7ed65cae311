//! The result types of `status`. They define the JSON output, and the text output is rendered from
//! them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use crate::commands::installation::rules::{ChartSettings, Installation};
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::k8s::enrolment::{Enrolment, Namespaces};
use crate::k8s::object_key::ObjectKey;
use crate::replication::discovery::rules::resolve::ReplicatorOrigin;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::remediation::Remediation;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::replicator::version::ReplicatorVersion;
use crate::replication::state::policy::{HoldInUse, RetentionScope};

/// A field that could not be determined is `null` or absent, and `unknown` gives the cause.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusReport {
    pub installed: Option<bool>,
    /// The namespace of the Helm release.
    pub namespace: Option<String>,
    /// The version that the server reports, or the chart's version if the server does not respond.
    pub version: Option<String>,
    #[serde(rename = "called")]
    pub is_called: Option<bool>,
    /// The reason why the API server does not call the webhook.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<&'static str>,
    pub policy: Option<EffectivePolicy>,
    pub replicator: Option<ReplicatorStatus>,
    pub namespaces: Option<EnrolledNamespaces>,
    #[serde(flatten)]
    pub replication: Option<ReplicationSummary>,
    /// Facts that could not be determined, each as a clause that follows "cannot determine".
    pub unknown: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicationSummary {
    pub held: Vec<CopyGroup>,
    pub pending: Vec<CopyGroup>,
    pub missing: Vec<CopyGroup>,
    pub blocked: Vec<CopyGroup>,
    pub stalled: Vec<StalledSource>,
    /// The copies in any other state except `current`, `kept` and `orphaned`.
    pub others: Vec<CopyGroup>,
    pub unenrolled_sources: Vec<ObjectKey>,
    /// The number of copies that no source targets, and that only `prune` deletes.
    #[serde(rename = "orphans")]
    pub orphan_count: usize,
    /// The number of dropped copies that the controller does not delete, including orphans.
    #[serde(rename = "kept")]
    pub kept_count: usize,
    /// True if every object of every enrolled source could be evaluated.
    #[serde(skip)]
    pub is_complete: bool,
    /// True if any group in `missing` or `blocked` belongs to a source in an enrolled namespace.
    #[serde(skip)]
    pub has_failed_delivery: bool,
}

/// The cleanup policy in effect. The fields have the names of the chart values.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EffectivePolicy {
    pub default_mode: Enrolment,
    pub cleanup_delay: String,
    pub hold_in_use: HoldInUse,
    pub hold_above: Option<usize>,
    /// The namespaces in which the replicator's deletes of copies are denied.
    pub retention: RetentionScope,
    /// True if `retention` is `off` only because the replicator's ServiceAccount is unknown.
    #[serde(skip)]
    pub lacks_replicator_account: bool,
}

impl EffectivePolicy {
    pub fn new(settings: &ChartSettings, replicator: &ReplicatorConfig) -> Self {
        let policy = settings.policy();
        let retention = policy.effective_retention(replicator);
        Self {
            default_mode: settings.default_mode,
            cleanup_delay: humantime::format_duration(policy.delay).to_string(),
            hold_in_use: policy.hold_in_use,
            hold_above: policy.hold_above,
            retention,
            lacks_replicator_account: retention != policy.retention
                && replicator.service_account.is_none(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicatorStatus {
    #[serde(flatten)]
    pub config: ReplicatorConfig,
    pub newer_than_tested: bool,
    pub origin: ReplicatorOrigin,
    /// False if this command ran the discovery itself.
    pub published: bool,
}

impl From<&Installation> for ReplicatorStatus {
    fn from(installation: &Installation) -> Self {
        Self {
            config: installation.replicator.clone(),
            newer_than_tested: installation.replicator.version
                > Some(ReplicatorVersion::NEWEST_TESTED),
            origin: installation.replicator_origin.clone(),
            published: installation.is_replicator_published,
        }
    }
}

#[derive(Default, Serialize)]
pub struct EnrolledNamespaces {
    pub enforce: Vec<String>,
    /// The subset of `enforce` in which stale pods are evicted.
    pub repair: Vec<String>,
    pub observe: Vec<String>,
    /// The namespaces whose mode label has no effect.
    pub mislabelled: Vec<String>,
}

/// A source whose cleanup is failing, according to the server's latest Event.
#[derive(Serialize)]
pub struct StalledSource {
    pub source: ObjectKey,
    pub time: Timestamp,
    pub reason: String,
}

/// The copies of one source that have the same state, reason and remediation.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CopyGroup {
    pub source: ObjectKey,
    /// The namespaces of the copies.
    pub copies: Vec<String>,
    pub state: CopyState,
    pub reason: String,
    #[serde(flatten)]
    pub remediation: Option<Remediation>,
}

impl EnrolledNamespaces {
    pub fn from_namespaces(namespaces: &Namespaces) -> Self {
        let mut enrolled = Self::default();
        for name in namespaces.names() {
            match namespaces.enrolment(name) {
                Enrolment::Off if namespaces.ineffective_label_reason(name).is_some() => {
                    enrolled.mislabelled.push(name.into())
                }
                Enrolment::Off => {}
                Enrolment::Observe => enrolled.observe.push(name.into()),
                Enrolment::Enforce => enrolled.enforce.push(name.into()),
            }
            if namespaces
                .labels(name)
                .is_some_and(|labels| namespaces.rules.is_repair_enabled(name, labels))
            {
                enrolled.repair.push(name.into());
            }
        }
        enrolled
    }
}

impl ReplicationSummary {
    pub fn from_statuses(snapshot: &ClusterSnapshot, statuses: &[CopyStatus]) -> Self {
        let namespaces = &snapshot.installation.namespaces;
        let is_enrolled = |namespace: &str| namespaces.enrolment(namespace) != Enrolment::Off;
        let mut summary =
            Self { is_complete: snapshot.restricted_kinds.is_empty(), ..Self::default() };
        for (key, replication_set) in &snapshot.replication_sets {
            let source_namespaces = replication_set
                .targets()
                .map(|(namespace, _)| namespace)
                .filter(|namespace| !is_enrolled(namespace));
            summary
                .unenrolled_sources
                .extend(source_namespaces.map(|namespace| key.in_namespace(namespace)));
        }
        summary.unenrolled_sources.sort();

        let mut groups = BTreeMap::<_, Vec<String>>::new();
        for status in statuses {
            match (status.state, status.source.as_deref()) {
                (CopyState::Orphaned(_) | CopyState::Kept(_), _) => {
                    summary.kept_count += 1;
                    summary.orphan_count +=
                        usize::from(matches!(status.state, CopyState::Orphaned(_)));
                }
                (CopyState::Current, _) | (_, None) => {}
                (state, Some(source)) => {
                    let mut reason = status.format_reason(&snapshot.kubectl);
                    if status.pull_source().is_some() {
                        reason = format!(
                            "{} pulls from this source, and {reason}",
                            status.object.display_name()
                        );
                    }
                    let group_key = (
                        state.name(),
                        source,
                        state,
                        reason,
                        status.build_list_remediation(&snapshot.kubectl),
                    );
                    groups.entry(group_key).or_default().push(status.object.namespace.clone());
                }
            }
        }
        for ((_, source, state, reason, remediation), copies) in groups {
            if is_enrolled(&source.namespace) {
                summary.has_failed_delivery |= state.is_targeted();
                summary.is_complete &= !state.is_unknown();
            }
            let list = match state {
                CopyState::Held(_) => &mut summary.held,
                CopyState::Due => &mut summary.pending,
                CopyState::Blocked(_) => &mut summary.blocked,
                _ if state.is_targeted() => &mut summary.missing,
                _ => &mut summary.others,
            };
            list.push(CopyGroup { source: source.clone(), copies, state, reason, remediation });
        }
        summary
    }
}
