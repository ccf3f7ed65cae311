//! The controller's watch cache of sources, copies, inventories, pull targets and namespaces. Other
//! objects are not stored, unless they have an allow list or a source's name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::evaluate::observed_state::{CleanupMode, ObservedState};
use super::objects::pull::AllowList;
use super::objects::replication_set::{ReconcileKey, ReplicationSet};
use super::replicator::config::ReplicatorConfig;
use super::state::inventory::StoredInventory;
use super::state::policy::CleanupPolicy;
use crate::consumers::rules::references::parse_pull_source;
use crate::k8s::enrolment::{EnrolmentRules, KnownNamespace, Namespaces};
use crate::k8s::kind::Kind;
use crate::k8s::names::CANARY_CONFIG_MAP;
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;

/// The number of earlier `replicate-from` values that are kept for one object.
const MAX_FORMER_SOURCES: usize = 4;

/// A copy-on-write snapshot: the cache clones a part only if it changes while a snapshot holds it.
#[derive(Clone)]
pub struct CacheSnapshot {
    pub key: ReconcileKey,
    pub set: Arc<ReplicationSet>,
    pub namespaces: Arc<Namespaces>,
    /// The UID of the canary's ConfigMap. Empty while that ConfigMap is missing.
    pub release: Arc<str>,
    /// The number of lists so far. Each relist can hide a change and its reversal.
    pub list_count: u64,
    /// When the watch last showed a copy of any name being pushed or deleted.
    pub last_push_at: Instant,
    pub replicator: Arc<ReplicatorConfig>,
}

impl CacheSnapshot {
    pub fn to_observed_state(&self, policy: CleanupPolicy) -> ObservedState<'_> {
        let cleanup = CleanupMode::Enabled { policy, release: &self.release };
        ObservedState::new(&self.key, &self.set, &self.namespaces, &self.replicator, cleanup)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WatchedResource {
    Namespaces,
    Inventories,
    Objects(Kind),
}

pub struct Cache {
    pub kinds: BTreeSet<Kind>,
    pub enrolment: EnrolmentRules,
    state: Mutex<CacheState>,
    changed: Notify,
    /// Notifies all tasks that wait for the watches to sync.
    sync_changed: Notify,
}

pub struct CacheState {
    sets: BTreeMap<ReconcileKey, Arc<ReplicationSet>>,
    namespaces: Arc<Namespaces>,
    release: Arc<str>,
    /// `None` until the first discovery has finished.
    replicator: Option<Arc<ReplicatorConfig>>,
    /// Maps each pull target to its source.
    pulls: BTreeMap<ObjectKey, ObjectKey>,
    /// Maps an object to the sources that its `replicate-from` named earlier, oldest first.
    former_pulls: BTreeMap<ObjectKey, Vec<ObjectKey>>,
    /// Maps the name of an inventory's ConfigMap to its source.
    inventories: BTreeMap<String, ObjectKey>,
    /// The sets that need a reconcile. A list marks none; all are marked when its watch has synced.
    dirty: BTreeSet<ReconcileKey>,
    /// The changed namespaces whose sets have not been marked yet.
    dirty_namespaces: BTreeSet<String>,
    unsynced: BTreeSet<WatchedResource>,
    /// The watches that have synced at least once.
    listed: BTreeSet<WatchedResource>,
    list_count: u64,
    last_push_at: Instant,
}

impl Cache {
    pub fn new(kinds: &BTreeSet<Kind>, enrolment: EnrolmentRules) -> Self {
        let namespaces = Namespaces::new(enrolment.clone());
        let objects = kinds.iter().copied().map(WatchedResource::Objects);
        let state = CacheState {
            sets: BTreeMap::new(),
            namespaces: Arc::new(namespaces),
            release: Arc::default(),
            replicator: None,
            pulls: BTreeMap::new(),
            former_pulls: BTreeMap::new(),
            inventories: BTreeMap::new(),
            dirty: BTreeSet::new(),
            dirty_namespaces: BTreeSet::new(),
            unsynced: objects
                .chain([WatchedResource::Namespaces, WatchedResource::Inventories])
                .collect(),
            listed: BTreeSet::new(),
            list_count: 0,
            last_push_at: Instant::now(),
        };
        Self {
            kinds: kinds.clone(),
            enrolment,
            state: Mutex::new(state),
            changed: Notify::new(),
            sync_changed: Notify::new(),
        }
    }

    pub fn is_synced(&self) -> bool {
        self.state.lock().unsynced.is_empty()
    }

    /// Returns `None` unless every watch is synced, because a partial cache can't justify a
    /// deletion.
    pub fn snapshot(&self, key: &ReconcileKey) -> Option<CacheSnapshot> {
        let state = self.state.lock();
        if state.unsynced.is_empty() { state.build_snapshot(key) } else { None }
    }

    /// Returns a snapshot even while a watch is disconnected, once the namespaces and the
    /// inventories have been listed. Use it only to keep a copy.
    pub fn last_known_snapshot(&self, key: &ReconcileKey) -> Option<CacheSnapshot> {
        let state = self.state.lock();
        let required = [WatchedResource::Namespaces, WatchedResource::Inventories];
        let is_listed = required.iter().all(|watched| state.listed.contains(watched));
        if is_listed { state.build_snapshot(key) } else { None }
    }

    /// Returns the objects that have pulled from `source` since this process started, and that now
    /// name another source or none.
    pub fn list_former_pull_targets(&self, source: &ObjectKey) -> Vec<ObjectKey> {
        let state = self.state.lock();
        let former = state.former_pulls.iter().filter(|(_, sources)| sources.contains(source));
        former.map(|(target, _)| target.clone()).collect()
    }

    /// Stores the UIDs of the Secrets whose type differs from that of the source with `source_uid`.
    pub fn set_type_conflicts(&self, key: &ReconcileKey, source_uid: &str, uids: BTreeSet<String>) {
        self.update(|state| {
            state.update_set(key.clone(), |set| set.set_type_conflicts(source_uid, uids))
        });
    }

    /// `None` until [`set_replicator`](Self::set_replicator) is first called.
    pub fn replicator(&self) -> Option<Arc<ReplicatorConfig>> {
        self.state.lock().replicator.clone()
    }

    /// Stores the replicator's configuration. If it has changed, every set is reconciled.
    pub fn set_replicator(&self, config: ReplicatorConfig) {
        self.update(|CacheState { replicator, sets, dirty, .. }| {
            if replicator.as_deref() != Some(&config) {
                *replicator = Some(Arc::new(config));
                dirty.extend(sets.keys().cloned());
                self.sync_changed.notify_waiters();
            }
        });
    }

    /// Stores the namespaces where a list by name found objects that are not copies. Returns false
    /// if the set has changed since `snapshot`, because the watch may then be ahead of that list.
    pub fn set_occupied(
        &self,
        key: &ReconcileKey,
        snapshot: &CacheSnapshot,
        occupied: BTreeSet<String>,
    ) -> bool {
        self.update(|state| {
            let is_unchanged =
                state.sets.get(key).is_some_and(|set| Arc::ptr_eq(set, &snapshot.set));
            if is_unchanged {
                state.update_set(key.clone(), |set| set.occupied = occupied);
            }
            is_unchanged
        })
    }

    /// Returns `None` while the namespace watch is not synced.
    pub fn namespaces(&self) -> Option<Arc<Namespaces>> {
        let state = self.state.lock();
        (!state.unsynced.contains(&WatchedResource::Namespaces)).then(|| state.namespaces.clone())
    }

    /// Waits until `read` returns `Some`. `read` is retried whenever a watch syncs.
    pub async fn wait_until_synced<T>(&self, read: impl Fn(&Self) -> Option<T>) -> T {
        loop {
            let sync_changed = self.sync_changed.notified();
            if let Some(value) = read(self) {
                return value;
            }
            sync_changed.await;
        }
    }

    pub fn is_unsynced(&self, watched: WatchedResource) -> bool {
        self.state.lock().unsynced.contains(&watched)
    }

    /// The kinds and names that have copies.
    pub fn replicated_names(&self) -> BTreeSet<(Kind, String)> {
        let state = self.state.lock();
        let replicated = state.sets.iter().filter(|(_, set)| !set.copies.is_empty());
        replicated.map(|(key, _)| (key.kind, key.name.clone())).collect()
    }

    /// Counts the sources in `source_namespace` that have an inventory.
    pub fn count_inventories(&self, source_namespace: &str) -> usize {
        self.state
            .lock()
            .inventories
            .values()
            .filter(|source| source.namespace == source_namespace)
            .count()
    }

    pub async fn wait_for_change(&self) {
        self.changed.notified().await;
    }

    /// Requests a reconcile of `key`, for a cause that no watch reports.
    pub fn mark_dirty(&self, key: ReconcileKey) {
        self.update(|state| state.dirty.insert(key));
    }

    pub fn take_dirty(&self) -> BTreeSet<ReconcileKey> {
        std::mem::take(&mut self.state.lock().dirty)
    }

    /// Marks the sets that the latest namespace changes may affect. It scans every set, so it
    /// processes the changes as a batch. Returns whether any namespace had changed.
    pub fn process_dirty_namespaces(&self) -> bool {
        if !self.has_dirty_namespaces() {
            return false;
        }
        let CacheState { sets, dirty, dirty_namespaces, .. } = &mut *self.state.lock();
        let changed = std::mem::take(dirty_namespaces);
        let affected = sets.iter().filter(|(_, set)| set.may_be_affected_by(&changed));
        dirty.extend(affected.map(|(key, _)| key.clone()));
        true
    }

    pub fn has_dirty_namespaces(&self) -> bool {
        let state = self.state.lock();
        !state.dirty_namespaces.is_empty() && !state.unsynced.contains(&WatchedResource::Namespaces)
    }

    pub fn expire_past_versions(&self, max_age: Duration) {
        let now = Instant::now().into_std();
        self.state.lock().sets.retain(|_, set| {
            if !set.past_versions.is_empty() {
                let past_versions = &mut Arc::make_mut(set).past_versions;
                past_versions
                    .retain(|past_version| now.duration_since(past_version.replaced_at) < max_age);
            }
            !set.is_empty()
        });
    }

    /// Every set is reconciled when a watch fails, and again when it has synced. A set that is
    /// emptied in between is not missed, because a reconcile with pending work requeues itself.
    pub fn set_synced(&self, watched: WatchedResource, is_synced: bool) {
        self.update(|CacheState { sets, dirty, unsynced, listed, .. }| {
            listed.extend(is_synced.then_some(watched));
            let has_changed =
                if is_synced { unsynced.remove(&watched) } else { unsynced.insert(watched) };
            if has_changed {
                dirty.extend(sets.keys().cloned());
                self.changed.notify_one();
                self.sync_changed.notify_waiters();
            }
        });
    }

    /// Returns the namespace and name of every cached object of `watched`. The caller removes those
    /// that the list doesn't return, because they were deleted.
    pub fn begin_list(&self, watched: WatchedResource) -> BTreeSet<(String, String)> {
        let state = &mut *self.state.lock();
        state.list_count += u64::from(watched != WatchedResource::Inventories);
        match watched {
            WatchedResource::Namespaces => {
                state.namespaces.names().map(|name| (String::new(), name.into())).collect()
            }
            WatchedResource::Inventories => {
                let names = state.inventories.keys().cloned().chain([CANARY_CONFIG_MAP.into()]);
                names.map(|name| (self.enrolment.own_namespace.clone(), name)).collect()
            }
            WatchedResource::Objects(kind) => {
                let pulls = state.pulls.keys().chain(state.former_pulls.keys());
                let pulls = pulls.filter(|target| target.kind == kind);
                let mut known: BTreeSet<_> =
                    pulls.map(|target| (target.namespace.clone(), target.name.clone())).collect();
                for (key, set) in state.sets.iter().filter(|(key, _)| key.kind == kind) {
                    let namespaces = set.sources.keys().chain(set.copies.keys());
                    let namespaces = namespaces.chain(&set.occupied).chain(set.allow_lists.keys());
                    known.extend(namespaces.map(|namespace| (namespace.clone(), key.name.clone())));
                }
                known
            }
        }
    }

    pub fn update<T>(&self, apply: impl FnOnce(&mut CacheState) -> T) -> T {
        let mut state = self.state.lock();
        let result = apply(&mut state);
        if !state.dirty.is_empty() || !state.dirty_namespaces.is_empty() {
            self.changed.notify_one();
        }
        result
    }
}

impl CacheState {
    /// Applies the current state of the object at `key`. `None` means that it was deleted.
    pub fn set_object(&mut self, key: &ObjectKey, object: Option<&Metadata>) {
        self.set_pull(key, object.and_then(|object| parse_pull_source(key.kind, object)));
        if object.is_none() {
            self.former_pulls.remove(key);
        }
        self.set_allow_list(
            key,
            object.map(AllowList::from_metadata).filter(|list| list.is_declared),
        );
        let set_key = ReconcileKey::from_object_key(key);
        let is_known = self.sets.get(&set_key).is_some_and(|set| {
            set.has_object_in(&key.namespace) || set.inventories.contains_key(&key.namespace)
        });
        if !is_known && !object.is_some_and(ReplicationSet::is_source_or_copy) {
            self.set_plain_object(key, object.is_some());
            return;
        }
        let is_watching = !self.unsynced.contains(&WatchedResource::Objects(key.kind));
        let is_enforced = self.namespaces.is_enforced(&key.namespace);
        let now = Instant::now();
        let has_pushed = self.update_set(set_key, |set| {
            let (source, copy) = set.remove(&key.namespace);
            if let Some(object) = object {
                set.insert(key.kind, object);
            }
            set.update_occupied(&key.namespace, object.is_some());
            if let Some(source) = source
                && is_enforced
            {
                set.record_past_version(&key.namespace, source, now.into_std());
            }
            is_watching && set.record_copy_event(&key.namespace, copy)
        });
        if has_pushed {
            self.last_push_at = now;
        }
    }

    /// `namespace` is `None` if it was deleted. Returns whether the cache changed.
    pub fn set_namespace(&mut self, name: &str, namespace: Option<KnownNamespace>) -> bool {
        if self.namespaces.get(name) == namespace.as_ref() {
            return false;
        }
        Arc::make_mut(&mut self.namespaces).set(name, namespace);
        self.dirty_namespaces.insert(name.into());
        true
    }

    /// Applies the current content of the ConfigMap `name`. `None` means that it holds no
    /// inventory.
    pub fn set_inventory(&mut self, name: &str, parsed: Option<(ObjectKey, StoredInventory)>) {
        if let Some(source) = self.inventories.remove(name) {
            self.update_set(ReconcileKey::from_object_key(&source), |set| {
                let stored = set.inventories.get(&source.namespace);
                if stored.is_some_and(|stored| stored.config_map == name) {
                    set.inventories.remove(&source.namespace);
                }
            });
        }
        if let Some((source, stored)) = parsed {
            self.update_set(ReconcileKey::from_object_key(&source), |set| {
                set.inventories.insert(source.namespace.clone(), Arc::new(stored));
            });
            self.inventories.insert(name.into(), source);
        }
    }

    pub fn set_release(&mut self, uid: &str) {
        if *self.release != *uid {
            self.release = uid.into();
            self.dirty.extend(self.sets.keys().cloned());
        }
    }

    fn build_snapshot(&self, key: &ReconcileKey) -> Option<CacheSnapshot> {
        Some(CacheSnapshot {
            key: key.clone(),
            set: self.sets.get(key).cloned().unwrap_or_default(),
            namespaces: self.namespaces.clone(),
            release: self.release.clone(),
            list_count: self.list_count,
            replicator: self.replicator.clone()?,
            last_push_at: self.last_push_at,
        })
    }

    /// Tracks an object that is neither a source nor a copy, if a source has its name. An object
    /// that existed before the source is found only by [`Cache::set_occupied`].
    fn set_plain_object(&mut self, key: &ObjectKey, exists: bool) {
        let Some(set) = self.sets.get(&ReconcileKey::from_object_key(key)) else { return };
        let is_tracked = set.occupied.contains(&key.namespace);
        let needs_update = if is_tracked { !exists } else { !set.sources.is_empty() };
        if needs_update {
            self.update_set(ReconcileKey::from_object_key(key), |set| {
                set.update_occupied(&key.namespace, exists)
            });
        }
    }

    fn set_allow_list(&mut self, key: &ObjectKey, allow_list: Option<AllowList>) {
        let set_key = ReconcileKey::from_object_key(key);
        let stored = self.sets.get(&set_key).and_then(|set| set.allow_lists.get(&key.namespace));
        if stored != allow_list.as_ref() {
            self.update_set(set_key, |set| match allow_list {
                Some(allow_list) => set.allow_lists.insert(key.namespace.clone(), allow_list),
                None => set.allow_lists.remove(&key.namespace),
            });
        }
    }

    fn set_pull(&mut self, target: &ObjectKey, source: Option<ObjectKey>) {
        if self.pulls.get(target) == source.as_ref() {
            return;
        }
        if let Some(old_source) = self.pulls.remove(target) {
            let former_sources = self.former_pulls.entry(target.clone()).or_default();
            if former_sources.len() == MAX_FORMER_SOURCES {
                former_sources.remove(0);
            }
            former_sources.push(old_source.clone());
            self.update_set(ReconcileKey::from_object_key(&old_source), |set| {
                set.pull_targets.entry(old_source.namespace).or_default().remove(target);
                set.pull_targets.retain(|_, targets| !targets.is_empty());
            });
        }
        if let Some(source) = source {
            if let Some(former_sources) = self.former_pulls.get_mut(target) {
                former_sources.retain(|former_source| *former_source != source);
            }
            self.pulls.insert(target.clone(), source.clone());
            self.update_set(ReconcileKey::from_object_key(&source), |set| {
                set.pull_targets.entry(source.namespace).or_default().insert(target.clone());
            });
        }
    }

    fn update_set<T>(
        &mut self,
        key: ReconcileKey,
        apply: impl FnOnce(&mut ReplicationSet) -> T,
    ) -> T {
        let set = Arc::make_mut(self.sets.entry(key.clone()).or_default());
        let result = apply(set);
        if set.is_empty() {
            self.sets.remove(&key);
        }
        if self.unsynced.is_empty() {
            self.dirty.insert(key);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::names::REPLICATE_TO;
    use crate::testing::{build_source, with_metadata};

    #[test]
    fn unsynced_cache_has_no_snapshot_and_marks_sets_at_transitions() {
        let cache = Cache::new(&BTreeSet::new(), EnrolmentRules::default());
        let key = |name: &str| ReconcileKey::new(Kind::Secret, name);
        let apply_object = |name: &str, exists: bool| {
            with_metadata(&build_source("a", 1, json!({REPLICATE_TO: "b"})), |object| {
                let object = exists.then_some(object);
                cache.update(|state| state.set_object(&key(name).in_namespace("a"), object));
            });
        };
        let take_dirty_names =
            || Vec::from_iter(cache.take_dirty().into_iter().map(|key| key.name));
        cache.set_replicator(ReplicatorConfig::default());
        cache.set_synced(WatchedResource::Inventories, true);
        apply_object("before", true);
        assert!(cache.last_known_snapshot(&key("before")).is_none());
        cache.set_synced(WatchedResource::Namespaces, true);
        assert_eq!(take_dirty_names(), ["before"]);
        assert!(cache.snapshot(&key("before")).is_some());

        cache.set_synced(WatchedResource::Namespaces, false);
        for (name, exists) in
            [("before", false), ("brief", true), ("brief", false), ("after", true)]
        {
            apply_object(name, exists);
        }
        assert!(cache.snapshot(&key("after")).is_none());
        assert!(cache.last_known_snapshot(&key("after")).is_some());
        cache.set_synced(WatchedResource::Namespaces, true);
        assert_eq!(take_dirty_names(), ["after", "before"]);
    }
}
