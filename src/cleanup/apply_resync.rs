//! The apply stage for resyncs: annotates a source, because any change to a source makes the
//! replicator push it again.

use jiff::Timestamp;
use kube::api::Patch;
use serde_json::json;
use tokio::time::Instant;
use tracing::info;

use super::preconditions::{PreconditionChecker, RequeueReason, ensure_cache_is_current};
use super::rules::resync::ResyncPlanner;
use crate::cluster::api::build_patch_params;
use crate::cluster::error::ApiError;
use crate::cluster::scope::Resource;
use crate::k8s::names::{RESYNC, RESYNC_COUNT};
use crate::replication::evaluate::evaluation::evaluate;
use crate::replication::evaluate::observed_state::ObservedState;

/// Sets the resync annotations on the source in `source_namespace`, if uncached reads confirm that
/// a copy is undelivered and that a push would overwrite no foreign data. `attempt` starts at 1.
pub async fn apply_resync(
    checker: PreconditionChecker<'_>,
    source_namespace: &str,
    attempt: u32,
    resync_planner: &mut ResyncPlanner,
) -> Result<(), RequeueReason> {
    let PreconditionChecker { context, key, snapshot } = checker;
    let source = snapshot.set.sources.get(source_namespace).ok_or(RequeueReason::StaleCache)?;
    // The cache may lack a tenant's unreplicated object with this name, which a push could
    // overwrite.
    let mut live_set = checker.check_all_sources().await?;
    let has_updated_cache = live_set.occupied != snapshot.set.occupied
        && context.cache.set_occupied(key, snapshot, live_set.occupied.clone());
    live_set.inventories.clone_from(&snapshot.set.inventories);
    live_set.type_conflicts.clone_from(&snapshot.set.type_conflicts);
    let evaluation =
        evaluate(&ObservedState { set: &live_set, ..snapshot.to_observed_state(context.policy) });
    let undelivered_namespaces = evaluation
        .filter_by_source(source_namespace)
        .filter(|status| status.state.is_undelivered());
    let undelivered_namespaces: Vec<_> =
        undelivered_namespaces.map(|status| status.object.namespace.as_str()).collect();
    if undelivered_namespaces.is_empty()
        || evaluation.overwriting_sources.contains(source_namespace)
    {
        // The next plan reaches the same result from the cache, immediately or once the watch has
        // caught up.
        return ensure_cache_is_current(has_updated_cache);
    }
    checker.check_labels(source_namespace, &undelivered_namespaces).await?;
    // The API server returns a conflict if the source's UID or `resourceVersion` has changed.
    let patch = Patch::Merge(json!({"metadata": {
        "uid": source.revision.uid,
        "resourceVersion": source.revision.resource_version,
        "annotations": {RESYNC: Timestamp::now(), RESYNC_COUNT: attempt.to_string()},
    }}));
    let objects = context.api.raw_api(Resource::from(key.kind).in_namespace(source_namespace))?;
    match objects.patch(&key.name, &build_patch_params(), &patch).await.map_err(ApiError::from) {
        Err(error) if error.is_conflict() || error.is_not_found() => Err(RequeueReason::StaleCache),
        Err(error) => Err(error.into()),
        Ok(_) => {
            context.metrics.resyncs.get_or_create(&[("kind", key.kind.plural())]).inc();
            let (kind, name) = (key.kind.name(), &key.name);
            info!(
                kind,
                namespace = source_namespace,
                name,
                count = attempt,
                "requested a resync of missing copies"
            );
            resync_planner.record_attempt(
                source_namespace,
                source,
                attempt,
                Instant::now().into_std(),
            );
            Ok(())
        }
    }
}
