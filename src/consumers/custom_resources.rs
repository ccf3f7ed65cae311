//! Discovers and lists the custom resources that may be consumers. `serve` lists only the consumer
//! groups, for which it has RBAC permission. A command can list every group.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::discovery::verbs;
use parking_lot::Mutex;
use serde_json::json;

use super::rules::consumers::{ConsumerLocation, UnreadKind};
use super::rules::custom_resource::CustomResource;
use super::rules::groups::ConsumerGroups;
use super::rules::kinds::is_built_in_group;
use super::rules::usage::{ObjectFilter, UsageIndex};
use super::scan::build_unread_kind;
use crate::cluster::api::{Api, ListConsistency, ObjectView};
use crate::cluster::error::ApiError;
use crate::cluster::scope::Resource;

const MAX_CONCURRENT_REQUESTS: usize = 8;

/// Which API groups to discover.
#[derive(Clone, Copy, PartialEq)]
pub enum GroupSelection {
    ConsumerGroups,
    All,
}

/// The custom resource kinds that API discovery returned.
#[derive(Default)]
pub struct CustomKinds {
    /// The kinds, keyed by `PLURAL.GROUP`.
    kinds: BTreeMap<String, CustomKind>,
    unread_kinds: BTreeSet<UnreadKind>,
}

struct CustomKind {
    name: String,
    resource: Resource,
    is_namespaced: bool,
    /// The kind's API group, unless that is one of the consumer groups.
    unscanned_group: Option<Arc<str>>,
}

/// Finds the custom resources in `groups` that name an object in `filter`. The number of requests
/// does not grow with the size of `filter`.
pub async fn scan_consumer_groups(
    api: &Api,
    groups: &ConsumerGroups,
    filter: &ObjectFilter<'_>,
) -> UsageIndex {
    if filter.namespaces().is_empty() {
        return UsageIndex::default();
    }
    let kinds = CustomKinds::discover(api, groups, GroupSelection::ConsumerGroups).await;
    kinds.scan_consumers(api, None, filter).await
}

impl CustomKinds {
    /// Runs API discovery. A group in `consumer_groups` that is not installed has no kinds.
    pub async fn discover(
        api: &Api,
        consumer_groups: &ConsumerGroups,
        selection: GroupSelection,
    ) -> Self {
        let mut custom_kinds = Self::default();
        if selection == GroupSelection::ConsumerGroups && consumer_groups.is_empty() {
            return custom_kinds;
        }
        let groups = match api.client().list_api_groups().await {
            Ok(list) => list.groups,
            Err(error) => {
                let location = get_location(!consumer_groups.is_empty());
                let unread = build_unread_kind("API groups", location, &error.into());
                custom_kinds.unread_kinds.insert(unread);
                return custom_kinds;
            }
        };
        let mut requests = Vec::new();
        for group in groups.into_iter().filter(|group| !is_built_in_group(&group.name)) {
            let is_consumer_group = consumer_groups.contains(&group.name);
            if is_consumer_group || selection == GroupSelection::All {
                requests.push(Self::discover_group(api, group, is_consumer_group));
            }
        }
        let mut results = stream::iter(requests).buffered(MAX_CONCURRENT_REQUESTS);
        while let Some(group_kinds) = results.next().await {
            custom_kinds.kinds.extend(group_kinds.kinds);
            custom_kinds.unread_kinds.extend(group_kinds.unread_kinds);
        }
        custom_kinds
    }

    /// Returns each listable kind of `group`, in the first version that serves it. The API server
    /// orders the versions by priority.
    async fn discover_group(api: &Api, group: APIGroup, is_consumer_group: bool) -> Self {
        let mut custom_kinds = Self::default();
        let unscanned_group = (!is_consumer_group).then(|| Arc::from(group.name.as_str()));
        for version in &group.versions {
            let resources =
                match api.client().list_api_group_resources(&version.group_version).await {
                    Ok(list) => list.resources,
                    Err(error) => {
                        let location = get_location(is_consumer_group);
                        let unread = build_unread_kind(&group.name, location, &error.into());
                        custom_kinds.unread_kinds.insert(unread);
                        break;
                    }
                };
            for resource in resources {
                let is_subresource = resource.name.contains('/');
                if is_subresource || !resource.verbs.iter().any(|verb| verb == verbs::LIST) {
                    continue;
                }
                let full_name = format!("{}.{}", resource.name, group.name);
                custom_kinds.kinds.entry(full_name).or_insert_with(|| CustomKind {
                    name: resource.kind,
                    resource: Resource::new(intern(&version.group_version), intern(&resource.name)),
                    is_namespaced: resource.namespaced,
                    unscanned_group: unscanned_group.clone(),
                });
            }
        }
        custom_kinds
    }

    /// Finds the consumers of the objects in `filter`. See [`list_resources`](Self::list_resources)
    /// for `fallback_namespace`.
    pub async fn scan_consumers(
        &self,
        api: &Api,
        fallback_namespace: Option<&str>,
        filter: &ObjectFilter<'_>,
    ) -> UsageIndex {
        let mut usage = UsageIndex::default();
        let add_resource = |resource: &CustomResource| resource.add_references(filter, &mut usage);
        let unread_kinds = self.list_resources(api, fallback_namespace, add_resource).await;
        usage.unread_kinds = unread_kinds;
        usage
    }

    /// Calls `visit` for each custom resource, and returns the kinds that could not be read. Lists
    /// each kind in all namespaces, and in `fallback_namespace` if that request fails.
    pub async fn list_resources(
        &self,
        api: &Api,
        fallback_namespace: Option<&str>,
        visit: impl FnMut(&CustomResource),
    ) -> BTreeSet<UnreadKind> {
        let visit = Mutex::new(visit);
        let mut requests = Vec::new();
        for (full_name, kind) in &self.kinds {
            requests.push(kind.list_with_fallback(api, full_name, fallback_namespace, &visit));
        }
        let mut unread_kinds = self.unread_kinds.clone();
        let mut results = stream::iter(requests).buffer_unordered(MAX_CONCURRENT_REQUESTS);
        while let Some(unread) = results.next().await {
            unread_kinds.extend(unread);
        }
        unread_kinds
    }
}

impl CustomKind {
    /// Returns an [`UnreadKind`] for each request that failed.
    async fn list_with_fallback(
        &self,
        api: &Api,
        full_name: &str,
        fallback_namespace: Option<&str>,
        visit: &Mutex<impl FnMut(&CustomResource)>,
    ) -> Vec<UnreadKind> {
        let Err(error) = self.list(api, None, visit).await else { return Vec::new() };
        let mut errors = vec![error];
        if self.is_namespaced && fallback_namespace.is_some() {
            errors.extend(self.list(api, fallback_namespace, visit).await.err());
        }
        let location = get_location(self.unscanned_group.is_none());
        errors.iter().map(|error| build_unread_kind(full_name, location, error)).collect()
    }

    async fn list(
        &self,
        api: &Api,
        namespace: Option<&str>,
        visit: &Mutex<impl FnMut(&CustomResource)>,
    ) -> Result<(), ApiError> {
        let visit_item = |item: &ObjectView| {
            // A resource that is nested too deeply to parse may still reference any name in its
            // JSON text.
            let full_object =
                serde_json::from_str(item.json).unwrap_or_else(|_| json!({"spec": item.json}));
            visit.lock()(&CustomResource {
                kind: &self.name,
                unscanned_group: self.unscanned_group.as_ref(),
                metadata: item,
                full_object: &full_object,
            });
        };
        let scope = self.resource.in_optional_namespace(namespace).with_full_objects();
        match api.list(scope, ListConsistency::Storage, visit_item).await {
            // The CustomResourceDefinition was deleted after discovery.
            Err(error) if error.is_not_found() && api.is_resource_absent(self.resource).await => {
                Ok(())
            }
            result => result,
        }
    }
}

fn get_location(is_consumer_group: bool) -> ConsumerLocation {
    if is_consumer_group {
        ConsumerLocation::ConsumerGroup
    } else {
        ConsumerLocation::UnscannedGroup
    }
}

/// Returns the `'static` string that [`Resource`] needs. Each distinct `text` is leaked once, so
/// repeated discovery uses no more memory.
fn intern(text: &str) -> &'static str {
    static STRINGS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut strings = STRINGS.lock();
    if let Some(interned) = strings.get(text) {
        return interned;
    }
    let interned: &'static str = String::from(text).leak();
    strings.insert(interned);
    interned
}
