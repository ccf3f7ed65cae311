//! The observe stage: applies watch events to the cache.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use tracing::{trace, warn};

use super::context::ReconcileContext;
use crate::cluster::api::{Api, ObjectView};
use crate::cluster::scope::Resource;
use crate::cluster::watcher::{WatchEvent, list_and_watch};
use crate::k8s::enrolment::KnownNamespace;
use crate::k8s::kind::Kind;
use crate::k8s::names::{CANARY_CONFIG_MAP, MODE};
use crate::k8s::object_key::ObjectKey;
use crate::replication::cache::{Cache, CacheSnapshot, WatchedResource};
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::secret_types::list_type_conflicts;
use crate::replication::state::inventory::StoredInventory;

/// Watches the namespaces, the inventories and each replicated kind. Never returns.
pub async fn run_watches(api: &Api, cache: &Cache) {
    let watch_objects = async {
        // The inventories must sync first: only its inventory identifies a former source that has
        // lost its annotations.
        cache
            .wait_until_synced(|cache| {
                (!cache.is_unsynced(WatchedResource::Inventories)).then_some(())
            })
            .await;
        cache.wait_until_synced(Cache::replicator).await;
        join_all(
            cache.kinds.iter().map(|kind| sync_cache(api, cache, WatchedResource::Objects(*kind))),
        )
        .await;
    };
    let watch_namespaces = sync_cache(api, cache, WatchedResource::Namespaces);
    tokio::join!(biased; watch_namespaces, sync_cache(api, cache, WatchedResource::Inventories), watch_objects);
}

/// Adds the type conflicts of each source that has a surviving copy to the cache, because the watches
/// deliver only metadata. Returns false if a read failed. The copies then count as targeted.
pub async fn read_type_conflicts(context: &ReconcileContext, key: &ReconcileKey) -> bool {
    let snapshot = context.cache.snapshot(key).filter(|_| key.kind == Kind::Secret);
    let Some(CacheSnapshot { set, .. }) = snapshot else { return true };
    let mut is_complete = true;
    for (source_namespace, source) in &set.sources {
        let uid = &source.revision.uid;
        if set.type_conflicts.contains_key(uid) || !set.has_surviving_copy(source_namespace) {
            continue;
        }
        let source_key = key.in_namespace(source_namespace);
        match list_type_conflicts(&context.api, &source_key, &source.revision).await {
            Ok(Some(uids)) => context.cache.set_type_conflicts(key, uid, uids),
            // The watch delivers the source's deletion.
            Ok(None) => {}
            Err(error) if error.is_not_found() => {}
            Err(error) => {
                warn!(namespace = source_namespace, name = key.name, %error, "cannot read the source's type");
                is_complete = false;
            }
        }
    }
    is_complete
}

async fn sync_cache(api: &Api, cache: &Cache, watched: WatchedResource) {
    let scope = match watched {
        WatchedResource::Namespaces => Resource::NAMESPACES.cluster_wide(),
        WatchedResource::Inventories => {
            Resource::CONFIG_MAPS.in_namespace(&cache.enrolment.own_namespace).with_full_objects()
        }
        WatchedResource::Objects(kind) => Resource::from(kind).cluster_wide(),
    };
    // The cached objects that the current list has not returned yet.
    let mut unseen = BTreeSet::new();
    let apply_watch_event = |event: WatchEvent| match event {
        WatchEvent::ListStarted => unseen = cache.begin_list(watched),
        WatchEvent::Listed(object) | WatchEvent::Applied(object) => {
            unseen.remove(&(object.namespace.clone(), object.name.clone()));
            update_cache(cache, watched, &object.namespace, &object.name, Some(object));
            trace!(watch = ?watched, version = object.resource_version, "indexed");
        }
        WatchEvent::Deleted(object) => {
            update_cache(cache, watched, &object.namespace, &object.name, None)
        }
        WatchEvent::ListCompleted => {
            for (namespace, name) in std::mem::take(&mut unseen) {
                update_cache(cache, watched, &namespace, &name, None);
            }
        }
        WatchEvent::Connected => cache.set_synced(watched, true),
        WatchEvent::Disconnected => cache.set_synced(watched, false),
        WatchEvent::Failed(_) => {}
    };
    list_and_watch(api, scope, apply_watch_event).await;
}

/// Stores `object` in `cache`, or removes the entry if `object` is `None`.
fn update_cache(
    cache: &Cache,
    watched: WatchedResource,
    namespace: &str,
    name: &str,
    object: Option<&ObjectView>,
) {
    cache.update(|state| match watched {
        WatchedResource::Objects(kind) => {
            state.set_object(&ObjectKey::new(kind, namespace, name), object.map(|item| &**item));
        }
        WatchedResource::Namespaces => {
            let known = object.map(|item| KnownNamespace::from_metadata(item));
            let reason = known
                .as_ref()
                .and_then(|known| cache.enrolment.ineffective_label_reason(name, &known.labels));
            let has_changed = state.set_namespace(name, known);
            if has_changed && let Some(reason) = reason {
                warn!(namespace = name, "the label {MODE} has no effect here: {reason}");
            }
        }
        WatchedResource::Inventories => {
            if name == CANARY_CONFIG_MAP {
                state.set_release(object.map_or("", |config_map| &config_map.uid));
            }
            let inventory =
                object.and_then(|config_map| StoredInventory::parse(config_map, config_map.json));
            state.set_inventory(
                name,
                inventory.filter(|(source, _)| cache.kinds.contains(&source.kind)),
            );
        }
    });
}
