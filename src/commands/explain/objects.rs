//! Reads the objects that share a kind and name, and their consumers, as far as RBAC allows.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::rules::replication::SameNamedObjects;
use crate::cluster::api::ListConsistency;
use crate::cluster::error::{ApiError, ignore_forbidden};
use crate::commands::connection::Connection;
use crate::commands::installation::rules::Installation;
use crate::commands::snapshot::load::{
    SnapshotQuery, load_all_custom_resources, load_consumers, load_snapshot,
};
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;
use crate::replication::objects::pull::AllowList;
use crate::replication::objects::replication_set::ReconcileKey;

/// Finding pull targets requires a list of all objects of the kind. Above this object count, that
/// list is requested only if pull targets affect the result.
const FULL_LIST_THRESHOLD: i64 = 10_000;

/// `object` is the metadata stored under `key`, if the object exists. The second return value lists
/// the facts that could not be determined.
pub async fn load_same_named_objects(
    connection: &Connection,
    installation: &Arc<Installation>,
    key: &ObjectKey,
    object: Option<&Metadata<'_>>,
    is_preview: bool,
) -> Result<(SameNamedObjects, Vec<String>), ApiError> {
    let api = &connection.api;
    let needs_pull_targets =
        is_preview || object.is_some_and(|metadata| AllowList::from_metadata(metadata).is_declared);
    let object_count =
        ignore_forbidden(api.count_objects(key.kind.into()).await)?.flatten().unwrap_or_default();
    let consistency = ListConsistency::CacheNotOlderThan(
        object.map_or("0", |metadata| &metadata.resource_version),
    );
    let mut query = SnapshotQuery {
        names: [ReconcileKey::from_object_key(key)].into(),
        names_only_origin: (object_count > FULL_LIST_THRESHOLD && !needs_pull_targets)
            .then_some(consistency),
        retain_values: true,
        fallback_namespace: Some(&key.namespace),
        ..SnapshotQuery::default()
    };
    loop {
        let mut snapshot =
            load_snapshot(connection, installation.clone(), &query, |_, _| {}).await?;
        // RBAC may allow `get` on the object but not `list`.
        if let Some(object) = object.filter(|_| snapshot.get_details(key).is_none()) {
            snapshot.insert_metadata(key.kind, object);
        }
        let mut objects = SameNamedObjects { key: key.clone(), snapshot };
        let statuses = objects.list_statuses();
        // A pull target prevents the deletion of a dropped copy, so repeat with the full list.
        if statuses.iter().any(|status| status.state.is_dropped())
            && query.names_only_origin.take().is_some()
        {
            continue;
        }
        let keys = statuses.into_iter().map(|status| status.object).chain([key.clone()]);
        let mut keys = BTreeSet::from_iter(keys);
        if is_preview {
            keys.extend(objects.snapshot.collect_object_keys());
        }
        load_consumers(api, &mut objects.snapshot, keys).await;
        load_all_custom_resources(api, &mut objects.snapshot, Some(&key.namespace)).await;
        let unknown = query.names_only_origin.map(|_| {
            format!(
                "whether a pull target reads this object without replication-allowed: that would \
                 require a list of all {object_count} {}",
                key.kind.plural()
            )
        });
        return Ok((objects, Vec::from_iter(unknown)));
    }
}
