//! Loads a [`ClusterSnapshot`]. The number of requests does not grow with the number of sources.
//!
//! 1. List the metadata of each kind, because a pull target can have any name.
//! 2. Read the full objects for the requested names, and for names whose metadata is inconclusive.
//! 3. List the ResourceQuotas if a copy is missing, and the consumers of copies that may be held.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::rules::ClusterSnapshot;
use crate::cluster::api::{Api, ListConsistency, ObjectView};
use crate::cluster::error::{ApiError, ignore_forbidden};
use crate::cluster::scope::{Resource, Scope};
use crate::commands::connection::Connection;
use crate::commands::installation::rules::Installation;
use crate::consumers::custom_resources::{CustomKinds, GroupSelection, scan_consumer_groups};
use crate::consumers::rules::usage::ObjectFilter;
use crate::consumers::scan::{self, StopCondition};
use crate::k8s::kind::Kind;
use crate::k8s::names::SERVICE_ACCOUNT_NAME;
use crate::k8s::object_key::{ObjectKey, parse_resource_version};
use crate::k8s::quota::is_quota_exhausted;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::remediation::KubectlFormatter;
use crate::replication::objects::details::ObjectDetails;
use crate::replication::objects::replication_set::{ReconcileKey, ReplicationSet};

/// Up to this many names get one list request each. Above that, one list of the kind is cheaper.
const MAX_PER_NAME_REQUESTS: usize = 20;

#[derive(Default)]
pub struct SnapshotQuery<'a> {
    /// The kinds to load for all names.
    pub kinds: BTreeSet<Kind>,
    /// The names to read as full objects, together with their direct and transitive pull targets.
    pub names: BTreeSet<ReconcileKey>,
    /// Whether to read the full objects for every name of `kinds` that has a source.
    pub read_all_sources: bool,
    /// If set, skips step 1 and lists `names` from this origin. Pull targets with another name are
    /// then not found.
    pub names_only_origin: Option<ListConsistency<'a>>,
    /// Whether to retain the data values of every object. Otherwise they are retained only for the
    /// names that may have a former copy, and all other objects have only fingerprints.
    pub retain_values: bool,
    /// Whether to skip steps 2 and 3.
    pub skip_content: bool,
    /// Whether to skip step 3.
    pub skip_consumers: bool,
    /// The namespace to list if a cluster-wide list is forbidden.
    pub fallback_namespace: Option<&'a str>,
}

/// Loads the objects that `query` selects. Calls `visit` with the metadata of each object in step
/// 1.
pub async fn load_snapshot(
    Connection { api, flags, .. }: &Connection,
    installation: Arc<Installation>,
    query: &SnapshotQuery<'_>,
    mut visit: impl FnMut(Kind, &ObjectView),
) -> Result<ClusterSnapshot, ApiError> {
    let kubectl = KubectlFormatter { flags: flags.clone(), now: Timestamp::now() };
    let mut loader = SnapshotLoader {
        api,
        query,
        snapshot: ClusterSnapshot { installation, kubectl, ..ClusterSnapshot::default() },
        latest_versions: BTreeMap::new(),
        inconclusive_names: BTreeSet::new(),
        names_with_unannotated_object: BTreeSet::new(),
        interned_values: BTreeSet::new(),
    };
    let mut kinds = query.kinds.clone();
    if query.names_only_origin.is_none() {
        kinds.extend(query.names.iter().map(|name| name.kind));
    }
    for kind in kinds {
        loader.list_metadata(kind, &mut visit).await?;
    }
    if !query.skip_content {
        loader.read_full_objects().await?;
        if !query.skip_consumers {
            load_consumers_and_quotas(api, &mut loader.snapshot).await?;
        }
    }
    Ok(loader.snapshot)
}

/// Scans the known kinds for all consumers of `objects`, and replaces the consumers in `snapshot`
/// with the result.
pub async fn load_consumers(
    api: &Api,
    snapshot: &mut ClusterSnapshot,
    objects: BTreeSet<ObjectKey>,
) {
    snapshot.usage =
        scan::scan_objects(api, &ObjectFilter::from_iter(&objects), StopCondition::AllKindsListed)
            .await;
    snapshot.scanned_objects = objects;
}

/// Adds the custom resources of every API group that name one of the scanned objects. Lists
/// `fallback_namespace` if a cluster-wide list fails.
pub async fn load_all_custom_resources(
    api: &Api,
    snapshot: &mut ClusterSnapshot,
    fallback_namespace: Option<&str>,
) {
    let consumer_groups = &snapshot.installation.settings.consumer_groups;
    let kinds = CustomKinds::discover(api, consumer_groups, GroupSelection::All).await;
    let filter = ObjectFilter::from_iter(&snapshot.scanned_objects);
    snapshot.usage.merge(kinds.scan_consumers(api, fallback_namespace, &filter).await);
}

/// Adds the custom resources that hold those of `copies` that are otherwise unused.
pub async fn load_holding_custom_resources(
    api: &Api,
    snapshot: &mut ClusterSnapshot,
    mut copies: BTreeSet<ObjectKey>,
) {
    copies.retain(|copy| !snapshot.usage.get_copy_consumers(copy).is_in_use());
    let consumer_groups = &snapshot.installation.settings.consumer_groups;
    let usage = scan_consumer_groups(api, consumer_groups, &ObjectFilter::from_iter(&copies)).await;
    snapshot.usage.merge(usage);
}

struct SnapshotLoader<'a> {
    api: &'a Api,
    query: &'a SnapshotQuery<'a>,
    snapshot: ClusterSnapshot,
    /// The highest `resourceVersion` of each kind in step 1. Step 2 reads no older state.
    latest_versions: BTreeMap<Kind, u64>,
    inconclusive_names: BTreeSet<ReconcileKey>,
    /// The names that have both a source and an object without the replicator's annotations.
    names_with_unannotated_object: BTreeSet<ReconcileKey>,
    /// Interned data values, so that objects with equal content share memory.
    interned_values: BTreeSet<Arc<[u8]>>,
}

impl SnapshotLoader<'_> {
    async fn list_metadata(
        &mut self,
        kind: Kind,
        visit: &mut impl FnMut(Kind, &ObjectView),
    ) -> Result<(), ApiError> {
        let api = self.api;
        let fallback_namespace = self.query.fallback_namespace;
        let mut unannotated_names = BTreeSet::new();
        let mut add_item = |item: &ObjectView| {
            self.snapshot.insert_metadata(kind, item);
            let latest_version = self.latest_versions.entry(kind).or_default();
            *latest_version = parse_resource_version(&item.resource_version).max(*latest_version);
            if ObjectDetails::needs_content(kind, item) {
                self.inconclusive_names.insert(ReconcileKey::new(kind, &item.name));
            } else if !ReplicationSet::is_source_or_copy(item)
                && !item.annotations.contains_key(SERVICE_ACCOUNT_NAME)
            {
                unannotated_names.insert(item.name.clone());
            }
            visit(kind, item);
        };
        let resource = Resource::from(kind);
        let mut list_result =
            api.list(resource.cluster_wide(), ListConsistency::Storage, &mut add_item).await;
        if list_result.as_ref().is_err_and(ApiError::is_forbidden) {
            if let Some(namespace) = fallback_namespace {
                list_result = api
                    .list(resource.in_namespace(namespace), ListConsistency::Storage, add_item)
                    .await;
            }
            self.snapshot.restricted_kinds.insert(kind);
            // A query over whole kinds has no useful result without Secrets.
            let is_required = kind == Kind::Secret && !self.query.kinds.is_empty();
            match list_result {
                Err(error) if error.is_forbidden() && !is_required => {
                    self.snapshot.forbidden_kinds.push(kind)
                }
                result => result?,
            }
        } else {
            list_result?;
            // After a source is deleted, its name may exist only in an inventory.
            let inventories = self.snapshot.installation.inventories.by_name.keys();
            for key in Vec::from_iter(inventories.filter(|key| key.kind == kind).cloned()) {
                self.snapshot.get_or_insert_set(&key);
            }
        }
        for (key, set) in self.snapshot.replication_sets.iter().filter(|(key, _)| key.kind == kind)
        {
            // An unannotated object with the name of a source may be a former copy.
            let has_unannotated_object =
                unannotated_names.contains(&key.name) && !set.sources.is_empty();
            if kind.has_keys() && (has_unannotated_object || set.has_suspect_copy()) {
                self.inconclusive_names.insert(key.clone());
            }
            if has_unannotated_object {
                self.names_with_unannotated_object.insert(key.clone());
            }
        }
        Ok(())
    }

    async fn read_full_objects(&mut self) -> Result<(), ApiError> {
        let query = self.query;
        let mut pending = self.expand_pull_targets(query.names.clone());
        let is_requested_kind = |key: &ReconcileKey| query.kinds.contains(&key.kind);
        self.snapshot
            .replication_sets
            .retain(|key, _| is_requested_kind(key) || pending.contains(key));
        if !query.kinds.is_empty() {
            let not_current =
                self.snapshot.evaluate().into_iter().filter(|status| !status.is_current());
            pending.extend(not_current.map(|status| ReconcileKey::from_object_key(&status.object)));
            pending.extend(
                self.inconclusive_names.iter().filter(|key| is_requested_kind(key)).cloned(),
            );
        }
        if query.read_all_sources {
            let with_source =
                self.snapshot.replication_sets.iter().filter(|(_, set)| !set.sources.is_empty());
            pending.extend(with_source.map(|(key, _)| key.clone()));
        }
        // An object that was just read can pull from another name, so repeat until no name is new.
        let mut completed = BTreeSet::new();
        while !pending.is_empty() {
            for kind in Kind::ALL {
                let names = pending.iter().filter(|key| key.kind == kind);
                self.reload_names(kind, names.map(|key| key.name.as_str()).collect()).await?;
            }
            completed.append(&mut pending);
            pending =
                self.collect_pull_sources().iter().map(ReconcileKey::from_object_key).collect();
            pending.retain(|key| !completed.contains(key));
        }
        // A caller who may not list cluster-wide may still have access to a source's namespace.
        for source in self.collect_pull_sources() {
            let is_in_other_namespace = Some(source.namespace.as_str()) != query.fallback_namespace;
            if self.snapshot.restricted_kinds.contains(&source.kind) && is_in_other_namespace {
                let request = self.list_full_objects(
                    source.kind,
                    Scope::from(&source),
                    ListConsistency::Storage,
                    None,
                );
                if ignore_forbidden(request.await)?.is_none() {
                    self.snapshot.forbidden_sources.insert(source);
                }
            }
        }
        Ok(())
    }

    fn expand_pull_targets(&self, mut names: BTreeSet<ReconcileKey>) -> BTreeSet<ReconcileKey> {
        let mut unvisited = Vec::from_iter(names.clone());
        while let Some(name) = unvisited.pop() {
            let Some(set) = self.snapshot.replication_sets.get(&name) else { continue };
            for target in set.pull_targets.values().flatten().map(ReconcileKey::from_object_key) {
                if names.insert(target.clone()) {
                    unvisited.push(target);
                }
            }
        }
        names
    }

    fn collect_pull_sources(&self) -> BTreeSet<ObjectKey> {
        let objects = self.snapshot.replication_sets.values().flat_map(|set| set.details.values());
        objects.filter_map(|details| details.pull.as_ref()?.source.clone()).collect()
    }

    /// Reads the full objects with `names`, and replaces what step 1 stored for those names.
    async fn reload_names(&mut self, kind: Kind, names: BTreeSet<&str>) -> Result<(), ApiError> {
        for name in &names {
            self.snapshot.get_or_insert_set(&ReconcileKey::new(kind, name)).clear_objects();
        }
        let resource = Resource::from(kind);
        if !self.snapshot.restricted_kinds.contains(&kind) {
            if ignore_forbidden(self.list_by_names(kind, resource.cluster_wide(), &names).await)?
                .is_some()
            {
                return Ok(());
            }
            self.snapshot.restricted_kinds.insert(kind);
        }
        if let Some(namespace) = self.query.fallback_namespace {
            ignore_forbidden(
                self.list_by_names(kind, resource.in_namespace(namespace), &names).await,
            )?;
        }
        Ok(())
    }

    async fn list_by_names(
        &mut self,
        kind: Kind,
        scope: Scope<'_>,
        names: &BTreeSet<&str>,
    ) -> Result<(), ApiError> {
        if names.len() > MAX_PER_NAME_REQUESTS {
            return self
                .list_full_objects(kind, scope, ListConsistency::Storage, Some(names))
                .await;
        }
        let latest_version =
            self.latest_versions.get(&kind).copied().unwrap_or_default().to_string();
        let origin = self
            .query
            .names_only_origin
            .unwrap_or(ListConsistency::CacheNotOlderThan(&latest_version));
        for name in names {
            self.list_full_objects(kind, scope.with_name(name), origin, None).await?;
        }
        Ok(())
    }

    /// Lists the full objects in `scope`. Stores those whose name is in `names`, or all if `names`
    /// is `None`.
    async fn list_full_objects(
        &mut self,
        kind: Kind,
        scope: Scope<'_>,
        origin: ListConsistency<'_>,
        names: Option<&BTreeSet<&str>>,
    ) -> Result<(), ApiError> {
        let add_item = |item: &ObjectView| {
            if names.is_none_or(|names| names.contains(item.name.as_str())) {
                let mut details = ObjectDetails::parse(kind, item, item.json);
                if let Some(content) = &mut details.content {
                    let key = ReconcileKey::new(kind, &item.name);
                    if self.query.retain_values || self.names_with_unannotated_object.contains(&key)
                    {
                        content.intern_values(&mut self.interned_values);
                    } else {
                        content.values.clear();
                    }
                }
                self.snapshot.insert_full_object(kind, item, details);
            }
        };
        self.api
            .list(if kind.has_keys() { scope.with_full_objects() } else { scope }, origin, add_item)
            .await
    }
}

/// Runs step 3: scans for the consumers of held copies and of pull targets that lack their source's
/// type, and finds the exhausted ResourceQuotas that block missing copies.
async fn load_consumers_and_quotas(
    api: &Api,
    snapshot: &mut ClusterSnapshot,
) -> Result<(), ApiError> {
    let mut missing_by_namespace = BTreeMap::<_, Vec<_>>::new();
    let mut held_copies = BTreeSet::new();
    let mut mistyped_pull_targets = BTreeSet::new();
    for status in snapshot.evaluate() {
        match status.state {
            CopyState::Missing(_) => missing_by_namespace
                .entry(status.object.namespace.clone())
                .or_default()
                .push(status.object),
            CopyState::Held(_) => held_copies.extend([status.object]),
            _ if status.pull.is_some_and(|pull| pull.type_mismatch.is_some()) => {
                mistyped_pull_targets.insert(status.object);
            }
            _ => {}
        }
    }
    // One consumer decides a hold, but any consumer of a pull target may require its source's type.
    let stop_condition = if mistyped_pull_targets.is_empty() {
        StopCondition::AllObjectsInUse
    } else {
        StopCondition::AllKindsListed
    };
    snapshot.scanned_objects = &held_copies | &mistyped_pull_targets;
    snapshot.usage = scan::scan_objects(
        api,
        &ObjectFilter::from_iter(&snapshot.scanned_objects),
        stop_condition,
    )
    .await;
    load_holding_custom_resources(api, snapshot, held_copies).await;
    if !missing_by_namespace.is_empty() {
        let add_quota = |quota: &ObjectView| {
            let copies = missing_by_namespace.get(&quota.namespace).into_iter().flatten();
            for copy in copies.filter(|copy| is_quota_exhausted(quota.json, copy.kind)) {
                snapshot
                    .get_or_insert_set(&ReconcileKey::from_object_key(copy))
                    .exhausted_quotas
                    .insert(copy.namespace.clone());
            }
        };
        let quotas = Resource::new("v1", "resourcequotas").cluster_wide().with_full_objects();
        ignore_forbidden(api.list(quotas, ListConsistency::Storage, add_quota).await)?;
    }
    Ok(())
}
