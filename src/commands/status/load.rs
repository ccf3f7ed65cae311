//! Reads the cluster state that `status` reports. The only write request is a dry run.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;

use super::replicator::format_unknown;
use super::rules::{
    EffectivePolicy, EnrolledNamespaces, ReplicationSummary, ReplicatorStatus, StalledSource,
    StatusReport,
};
use crate::canary::check::ping_webhook;
use crate::canary::rules::{CanaryFailure, diagnose_failure};
use crate::cluster::api::{Api, ListConsistency, ObjectView};
use crate::cluster::error::{ApiError, ignore_forbidden};
use crate::cluster::scope::Resource;
use crate::commands::connection::Connection;
use crate::commands::installation::load::{load_installation, read_guards_presence};
use crate::commands::installation::rules::WebhookPresence;
use crate::commands::snapshot::load::{SnapshotQuery, load_snapshot};
use crate::k8s::names::{APP, CANARY_CONFIG_MAP, CLEANUP_STALLED, STALL_EVENT_INTERVAL};
use crate::k8s::object_key::ObjectKey;

/// A client cannot distinguish an invalid certificate from a Service without endpoints.
const UNREACHABLE_MESSAGE: &str = "the API server received no response. If a pod is ready, the canary entries in the pod's log show the likely cause";
const GUARDS_MISSING_MESSAGE: &str = "the ValidatingWebhookConfiguration secret-steward is missing, so protect is not enforced. Run helm upgrade to restore it";

pub async fn load_status_report(connection: &Connection) -> Result<StatusReport, ApiError> {
    let api = &connection.api;
    let installation = load_installation(api, None).await?;
    let mut report =
        StatusReport { version: installation.version.clone(), ..StatusReport::default() };
    report.unknown.extend(installation.format_unknown_settings());
    let replicator = ReplicatorStatus::from(&installation);
    report.unknown.extend(format_unknown(&replicator));
    report.replicator = Some(replicator);
    match installation.presence {
        WebhookPresence::Absent => {
            report.installed = Some(false);
            report.is_called = Some(false);
        }
        WebhookPresence::Forbidden => {}
        WebhookPresence::Installed => {
            report.installed = Some(true);
            report.namespace = Some(installation.settings.namespace.clone());
            report.policy =
                Some(EffectivePolicy::new(&installation.settings, &installation.replicator));
            check_canary(api, &installation.settings.namespace, &mut report).await?;
            if installation.settings.guards && report.is_called == Some(true) {
                check_guards(api, &mut report).await?;
            }
        }
    }
    if !installation.can_list_namespaces {
        report.unknown.push(
            "which namespaces are enrolled, or the state of the copies: you are not allowed to \
             list namespaces"
                .into(),
        );
        return Ok(report);
    }
    report.namespaces = Some(EnrolledNamespaces::from_namespaces(&installation.namespaces));
    let kinds = installation.settings.kinds_to_read();
    let query = SnapshotQuery { kinds, ..SnapshotQuery::default() };
    match load_snapshot(connection, installation.into(), &query, |_, _| {}).await {
        Ok(snapshot) => {
            let statuses = snapshot.evaluate();
            let mut summary = ReplicationSummary::from_statuses(&snapshot, &statuses);
            match ignore_forbidden(
                list_stalled_sources(api, &snapshot.installation.settings.namespace, &summary)
                    .await,
            )? {
                Some(stalled) => summary.stalled = stalled,
                None => report.unknown.push(
                    "whether the cleanup is stalled: you are not allowed to list events in all \
                     namespaces"
                        .into(),
                ),
            }
            report.replication = Some(summary);
            report.unknown.extend(snapshot.describe_unknowns(&statuses));
        }
        Err(error) if error.is_forbidden() => {
            report.unknown.push(
                "the state of the copies: you are not allowed to list secrets in all namespaces"
                    .into(),
            );
        }
        Err(error) => return Err(error),
    }
    Ok(report)
}

async fn check_guards(api: &Api, report: &mut StatusReport) -> Result<(), ApiError> {
    match read_guards_presence(api).await? {
        WebhookPresence::Installed => {}
        WebhookPresence::Absent => {
            report.is_called = Some(false);
            report.cause = Some(GUARDS_MISSING_MESSAGE);
        }
        WebhookPresence::Forbidden => {
            report.is_called = None;
            report.unknown.push(
                "whether the validating webhook is called: you are not allowed to get its \
                 ValidatingWebhookConfiguration"
                    .into(),
            );
        }
    }
    Ok(())
}

async fn check_canary(
    api: &Api,
    namespace: &str,
    report: &mut StatusReport,
) -> Result<(), ApiError> {
    let failure = match ping_webhook(api, namespace, |_| true).await {
        Ok(Ok(version)) => {
            report.version = Some(version);
            None
        }
        Ok(Err(observation)) => Some(diagnose_failure(&observation)),
        Err(error) if error.is_not_found() => Some(CanaryFailure::NotRegistered),
        Err(error) if error.is_forbidden() => {
            let fact = format!(
                "whether the webhook is called: you are not allowed to patch the ConfigMap \
                 {namespace}/secret-steward-canary, even as a dry run"
            );
            report.unknown.push(fact);
            return Ok(());
        }
        Err(error) => return Err(error),
    };
    report.is_called = Some(failure.is_none());
    report.cause = failure.map(|failure| {
        if failure == CanaryFailure::Unreachable {
            UNREACHABLE_MESSAGE
        } else {
            failure.label_and_message().1
        }
    });
    Ok(())
}

/// Returns the latest stall Event for each source that has due or missing copies. Only the
/// server knows the cause of a stall.
async fn list_stalled_sources(
    api: &Api,
    release_namespace: &str,
    summary: &ReplicationSummary,
) -> Result<Vec<StalledSource>, ApiError> {
    let pending_sources =
        Vec::from_iter(summary.pending.iter().chain(&summary.missing).map(|group| &group.source));
    if pending_sources.is_empty() {
        return Ok(Vec::new());
    }
    // The server reports a persistent stall again within twice the reminder interval, so older
    // Events are obsolete.
    let cutoff = Timestamp::now() - STALL_EVENT_INTERVAL * 2;
    let mut latest = BTreeMap::<&ObjectKey, StalledSource>::new();
    let add_event = |item: &ObjectView| {
        let Ok(event) = serde_json::from_str::<Event>(item.json) else { return };
        let object = &event.involved_object;
        let name = object.name.as_deref().unwrap_or_default();
        let time = item.creation_timestamp();
        for source in &pending_sources {
            let is_for_source = object.kind.as_deref() == Some(source.kind.name())
                && (item.namespace.as_str(), name) == (&source.namespace, &source.name);
            let is_for_all_sources =
                name == CANARY_CONFIG_MAP && item.namespace == release_namespace;
            let is_latest = time > latest.get(source).map_or(cutoff, |stalled| stalled.time);
            if (is_for_source || is_for_all_sources) && is_latest {
                let reason = event.message.clone().unwrap_or_default();
                latest.insert(source, StalledSource { source: (*source).clone(), time, reason });
            }
        }
    };
    let field_selector = format!("source={APP},reason={CLEANUP_STALLED}");
    api.list(
        Resource::EVENTS.cluster_wide().with_field_selector(&field_selector).with_full_objects(),
        ListConsistency::Storage,
        add_event,
    )
    .await?;
    Ok(latest.into_values().collect())
}
