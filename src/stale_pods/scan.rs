//! Scans one namespace for stale pods, and publishes an Event for each.

use std::time::Duration;

use jiff::Timestamp;

use super::context::RepairContext;
use super::evict::Evictor;
use super::scan_state::{PublishedWarnings, ScanResult, ScanState, read_accounts, read_tokens};
use crate::cluster::api::{Api, ObjectView};
use crate::cluster::error::ApiError;
use crate::cluster::scope::Resource;
use crate::k8s::pod::Pod;

const UNFINISHED_POD_SELECTOR: &str = "status.phase!=Succeeded,status.phase!=Failed";

pub struct ScanRequest {
    pub namespace: String,
    pub may_evict: bool,
    pub had_stale_pods: bool,
    pub published_warnings: PublishedWarnings,
}

pub async fn scan_namespace(
    context: &RepairContext,
    request: ScanRequest,
) -> Result<ScanResult, ApiError> {
    let api = &context.api;
    let namespace = request.namespace.as_str();
    // The eviction log must be read before the pods are listed. Most scans find no stale pod, so
    // the evictor is loaded only if the previous scan found one.
    let evictor = if request.may_evict && request.had_stale_pods {
        Evictor::load(context, namespace).await
    } else {
        Ok(None)
    };
    let pods = list_unfinished_pods(api, namespace).await?;

    let mut scan = ScanState {
        context,
        namespace,
        result: ScanResult::default(),
        previous_warnings: &request.published_warnings,
    };
    let pods_with_tokens: Vec<_> =
        pods.iter().filter(|pod| pod.is_active && pod.has_token_volume()).collect();
    // ServiceAccounts are read after the pods, so that no pod's token is newer than the observed
    // ServiceAccount.
    let account_names = pods_with_tokens.iter().map(|pod| pod.service_account.as_str()).collect();
    scan.result.identities.accounts = read_accounts(api, namespace, account_names).await?;
    for pod in &pods_with_tokens {
        read_tokens(api, namespace, &pod.token_secrets, &mut scan.result.identities).await?;
    }

    let now = Timestamp::now();
    for pod in pods_with_tokens {
        let Some(staleness) = scan.result.identities.find_stale_reason(pod, now) else { continue };
        scan.result.stale_pod_uids.insert(pod.uid.clone());
        scan.publish_warning_once(
            pod,
            "StaleToken",
            staleness.format_event_message(&pod.service_account),
        )
        .await;
        if let Some(recovery_time) = staleness.recovery_time() {
            scan.request_requeue(recovery_time.duration_since(now).unsigned_abs());
        }
    }
    if scan.result.stale_pod_uids.is_empty() {
        return Ok(scan.result);
    }
    // The evictor's error is propagated only here, so that it does not prevent the Events above.
    if let Some(evictor) = evictor? {
        evictor.evict_stale_pods(&mut scan, &pods).await?;
    } else if request.may_evict {
        scan.request_requeue(Duration::ZERO);
    }
    Ok(scan.result)
}

/// Lists the pods in `namespace` that have not succeeded or failed, sorted by name.
async fn list_unfinished_pods(api: &Api, namespace: &str) -> Result<Vec<Pod>, ApiError> {
    let mut pods = Vec::new();
    let add_item = |item: &ObjectView| {
        pods.push(Pod::parse(item.json)?);
        Ok(())
    };
    api.try_list(
        Resource::PODS
            .in_namespace(namespace)
            .with_field_selector(UNFINISHED_POD_SELECTOR)
            .with_full_objects(),
        add_item,
    )
    .await?;
    Ok(pods)
}
