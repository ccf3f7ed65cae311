//! Reads the cluster for one audit and applies the audit rules. The reads are ordered so that a
//! concurrent write causes no false finding.

use std::collections::{BTreeMap, BTreeSet};

use super::inputs;
use super::rules::finding::{Finding, FindingType, PruneBlocker};
use super::rules::leaked_token::TokenPolicy;
use super::rules::missing_secret::build_missing_secret_finding;
use super::rules::namespace_state::NamespaceState;
use super::rules::replication::build_replication_finding;
use super::rules::selection::{AuditSelection, NameFilter};
use super::rules::status_filter::FilteredStatuses;
use crate::cluster::api::ObjectView;
use crate::cluster::error::ApiError;
use crate::commands::connection::Connection;
use crate::commands::installation::load::load_installation;
use crate::commands::installation::rules::Installation;
use crate::commands::snapshot::load::{SnapshotQuery, load_snapshot};
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::consumers::custom_resources::{CustomKinds, GroupSelection};
use crate::consumers::rules::consumers::{Consumers, UnreadKind};
use crate::consumers::rules::references;
use crate::consumers::rules::usage::{ObjectFilter, UsageIndex};
use crate::consumers::scan::{self, StopCondition};
use crate::k8s::kind::Kind;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::pod::Pod;
use crate::replication::objects::source::Source;

#[derive(Default)]
pub struct AuditReport {
    pub findings: Vec<Finding>,
    /// The resources that the caller may not list.
    pub forbidden_resources: BTreeSet<String>,
    /// The kinds that could contain consumers of a finding's object and could not be listed.
    pub unread_kinds: BTreeSet<UnreadKind>,
    /// The objects whose evaluation needs objects in namespaces that the caller may not read.
    pub undecided_objects: Vec<ObjectKey>,
    /// The requested names that match no object and no finding.
    pub unmatched_names: Vec<NameFilter>,
    /// The objects that match a requested name.
    pub named_objects: Vec<ObjectKey>,
    /// The subset of `named_objects` that are sources.
    pub named_sources: Vec<ObjectKey>,
    pub custom_kinds: CustomKinds,
    pub policy: TokenPolicy,
    /// See [`AuditSelection::include_held`].
    pub include_held: bool,
    /// Whether an object with the name in `--source` exists.
    pub source_exists: bool,
}

impl AuditReport {
    /// Returns every resource whose list request was forbidden, including consumer kinds.
    pub fn collect_forbidden_resources(&self) -> BTreeSet<&str> {
        let forbidden = self.unread_kinds.iter().filter(|unread| unread.error.is_none());
        let resources =
            self.forbidden_resources.iter().chain(forbidden.map(|unread| &unread.resource));
        resources.map(String::as_str).collect()
    }
}

/// The results of the list requests that precede the consumer scan.
struct AuditInput {
    /// The state of each namespace, keyed by its name.
    namespaces: BTreeMap<String, NamespaceState>,
    snapshot: ClusterSnapshot,
    /// The Secrets that pods require and that do not exist, with their consumers.
    missing_secrets: BTreeMap<ObjectKey, Consumers>,
    /// Only the references in the annotations of the replicated kinds.
    usage: UsageIndex,
}

/// Audits `namespace`, or all namespaces if it is `None`. Calls `report_progress` with a
/// description of the resources that are being read.
pub async fn build_report(
    connection: &Connection,
    namespace: Option<&str>,
    selection: &AuditSelection,
    policy: TokenPolicy,
    report_progress: impl Fn(&str),
) -> Result<AuditReport, ApiError> {
    let api = &connection.api;
    let types = &selection.types;
    let mut report = AuditReport {
        policy,
        unmatched_names: selection.names.clone(),
        include_held: selection.include_held,
        ..AuditReport::default()
    };
    let AuditInput { namespaces, snapshot, missing_secrets, mut usage } =
        list_inputs(connection, namespace, selection, &mut report, &report_progress).await?;
    if types.contains(&FindingType::LeakedToken) {
        report.policy.is_use_tracked = inputs::is_token_use_tracked(api, policy.now).await?;
    }
    let FilteredStatuses { statuses, undecided_objects: undecided, forbidden_resources } =
        FilteredStatuses::from_snapshot(&snapshot, selection, namespace);
    report.undecided_objects = undecided;
    report.forbidden_resources.extend(forbidden_resources);
    let mut findings = Vec::from_iter(
        namespaces.iter().flat_map(|(namespace, state)| state.find_superseded_tokens(namespace)),
    );
    findings.retain(|finding| selection.matches_finding(finding));

    // Only the objects of findings need a consumer scan, so a cluster without findings has none.
    let mut filter = ObjectFilter::from_iter(statuses.iter().map(|status| &status.object));
    findings.iter().for_each(|finding| filter.add(Kind::Secret, &finding.namespace, &finding.name));
    if types.contains(&FindingType::LeakedToken) {
        for (namespace, state) in &namespaces {
            state.leaked_secret_names().for_each(|name| filter.add(Kind::Secret, namespace, name));
        }
    }
    if !filter.namespaces().is_empty() {
        report_progress("their consumers");
        usage.merge(scan::scan_objects(api, &filter, StopCondition::AllKindsListed).await);
        let consumer_groups = &snapshot.installation.settings.consumer_groups;
        report.custom_kinds =
            CustomKinds::discover(api, consumer_groups, GroupSelection::All).await;
        usage.merge(report.custom_kinds.scan_consumers(api, namespace, &filter).await);
    }
    drop(filter);

    for finding in &mut findings {
        finding.consumers.references =
            finding.key().map_or_default(|key| usage.get_consumers(&key).references);
    }
    let mut replication_findings = Vec::from_iter(statuses.into_iter().filter_map(|status| {
        build_replication_finding(&status, &snapshot, &usage, selection.include_held)
    }));
    for finding in replication_findings
        .iter_mut()
        .filter(|finding| namespace.is_some_and(|audited| audited != finding.namespace))
    {
        finding.block_pruning(PruneBlocker::OtherNamespace);
    }
    for (key, consumers) in missing_secrets {
        // A missing token Secret is reported as a stale pod instead.
        if !namespaces.get(&key.namespace).is_some_and(|state| state.is_mounted_token(&key.name)) {
            findings.push(build_missing_secret_finding(
                &key,
                consumers,
                snapshot.get_set(&key),
                policy.now,
            ));
        }
    }
    // Findings for leaked tokens can use much memory, so drop the snapshot before building them.
    let restricted_kinds = snapshot.restricted_kinds.clone();
    drop(snapshot);
    for (namespace, state) in namespaces {
        state.append_findings(&namespace, &usage, report.policy, &mut findings);
    }
    let all_findings = || findings.iter().chain(&replication_findings);
    report
        .unmatched_names
        .retain(|name| !all_findings().any(|finding| name.matches(finding.kind, &finding.name)));
    findings.retain(|finding| selection.matches_finding(finding));
    findings.append(&mut replication_findings);
    findings.sort_unstable_by(|a, b| {
        (a.r#type, &a.namespace, a.kind, &a.name).cmp(&(b.r#type, &b.namespace, b.kind, &b.name))
    });
    // Any unannotated object may be a former copy. Report that as undecided only for an object that
    // was requested by name.
    for key in report
        .named_objects
        .iter()
        .filter(|key| key.kind.has_keys() && restricted_kinds.contains(&key.kind))
    {
        let has_finding = findings.iter().any(|finding| finding.key().as_ref() == Some(key));
        if selection.includes_replication()
            && !has_finding
            && !report.undecided_objects.contains(key)
        {
            report.undecided_objects.push(key.clone());
        }
    }
    Ok(AuditReport { findings, unread_kinds: usage.unread_kinds, ..report })
}

/// Lists the audit's inputs. Objects that reference Secrets are listed before the Secrets, so that
/// a newly created Secret is not reported as missing.
async fn list_inputs(
    connection: &Connection,
    namespace: Option<&str>,
    selection: &AuditSelection,
    report: &mut AuditReport,
    report_progress: &impl Fn(&str),
) -> Result<AuditInput, ApiError> {
    let api = &connection.api;
    let types = &selection.types;
    let AuditReport {
        unmatched_names,
        named_objects,
        named_sources,
        forbidden_resources,
        policy,
        source_exists,
        ..
    } = report;
    let mut unread_kinds = BTreeSet::new();
    report_progress("ServiceAccounts");
    let accounts = inputs::list_service_accounts(api, namespace).await?;
    unmatched_names.retain(|filter| {
        !accounts
            .values()
            .flat_map(|by_name| by_name.keys())
            .any(|name| filter.matches("ServiceAccount", name))
    });
    let mut namespaces = NamespaceState::build_by_namespace(accounts);
    if types.contains(&FindingType::StalePod) || types.contains(&FindingType::MissingSecret) {
        report_progress("pods");
        let add = |namespace: &str, pod: Pod| {
            unmatched_names.retain(|filter| !filter.matches("Pod", &pod.name));
            namespaces.entry(namespace.into()).or_default().add_pod(pod, *policy);
        };
        unread_kinds.extend(inputs::list_pods(api, namespace, add).await?);
    }
    let mut missing_secrets = BTreeMap::new();
    if types.contains(&FindingType::MissingSecret) {
        report_progress("workloads");
        let usage = scan::scan_workloads(api, namespace).await;
        missing_secrets = usage.find_required_secrets();
        unread_kinds.extend(usage.unread_kinds);
    }
    let mut usage = UsageIndex::default();
    for unread in unread_kinds {
        match unread.error {
            None => forbidden_resources.insert(unread.resource),
            Some(_) => usage.unread_kinds.insert(unread),
        };
    }

    let includes_replication = selection.includes_replication();
    let installation = if includes_replication {
        load_installation(api, namespace).await?
    } else {
        Installation::default()
    };
    let should_list = |kind: &Kind| {
        let is_named = selection.names.iter().any(|name| name.kind == Some(*kind));
        *kind == Kind::Secret || is_named || (includes_replication && selection.matches_kind(*kind))
    };
    let query = SnapshotQuery {
        kinds: Kind::ALL.into_iter().filter(should_list).collect(),
        skip_content: !includes_replication,
        fallback_namespace: namespace,
        ..SnapshotQuery::default()
    };
    report_progress("Secrets and the other replicated kinds");
    let visit = |kind: Kind, item: &ObjectView| {
        usage.add_references(kind.name(), item, references::find_annotation_references(kind, item));
        if namespace.is_some_and(|audited| audited != item.namespace) {
            return;
        }
        unmatched_names.retain(|filter| !filter.matches(kind.name(), &item.name));
        if let Some(source) = &selection.source {
            *source_exists |= source.matches(&ObjectKey::from_metadata(kind, item));
        }
        if selection.is_named_explicitly(kind, &item.name) {
            named_objects.push(ObjectKey::from_metadata(kind, item));
            named_sources
                .extend(Source::from_metadata(item).map(|_| ObjectKey::from_metadata(kind, item)));
        }
        if kind == Kind::Secret {
            missing_secrets.remove(&ObjectKey::from_metadata(kind, item));
            if let Some(state) = namespaces.get_mut(&item.namespace) {
                state.add_secret(item);
            }
        }
    };
    let snapshot = load_snapshot(connection, installation.into(), &query, visit).await?;
    forbidden_resources.extend(snapshot.forbidden_kinds.iter().map(|kind| kind.plural().into()));
    Ok(AuditInput { namespaces, snapshot, missing_secrets, usage })
}
