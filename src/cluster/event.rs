//! Builds and publishes Kubernetes Events. An Event's name is derived from what it reports, so a
//! second replica gets a conflict instead of creating a duplicate.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde::Serialize;
use tracing::warn;

use super::api::{Api, ListConsistency, ObjectView, build_post_params};
use super::error::ApiError;
use super::scope::Resource;
use crate::k8s::digest::compute_json_digest;
use crate::k8s::names::APP;
use crate::k8s::object_key::ObjectKey;

/// An Event's `type`. The variant names are the values that are sent.
#[derive(Clone, Copy, Debug)]
pub enum EventType {
    Normal,
    Warning,
}

#[derive(Clone, Copy)]
pub struct InvolvedObject<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
}

impl<'a> InvolvedObject<'a> {
    pub fn from_key(ObjectKey { kind, namespace, name }: &'a ObjectKey, uid: &'a str) -> Self {
        Self { api_version: kind.api_version(), kind: kind.name(), namespace, name, uid }
    }

    /// Builds an Event for this object. `dedup_key` distinguishes the Event from others with the
    /// same `reason`.
    pub fn build_event(
        self,
        event_type: EventType,
        reason: &str,
        message: String,
        dedup_key: impl Serialize,
    ) -> Event {
        let name = format!("{APP}.{}", compute_json_digest(&(self.uid, reason, dedup_key)));
        let now = Some(Time(jiff::Timestamp::now()));
        Event {
            metadata: ObjectMeta { name: Some(name), ..Default::default() },
            involved_object: ObjectReference {
                api_version: Some(self.api_version.into()),
                kind: Some(self.kind.into()),
                namespace: Some(self.namespace.into()),
                name: Some(self.name.into()),
                uid: Some(self.uid.into()),
                ..Default::default()
            },
            type_: Some(format!("{event_type:?}")),
            reason: Some(reason.into()),
            message: Some(message),
            source: Some(EventSource { component: Some(APP.into()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        }
    }
}

/// Creates `event`. Returns false if the request failed and the Event is still needed.
pub async fn publish_event(api: &Api, event: &Event) -> bool {
    let Err(error) = create_event(api, event).await else { return true };
    // Another replica created the Event first, or the involved object's namespace was deleted.
    if error.is_conflict() || error.is_not_found() || error.is_namespace_terminating() {
        return true;
    }
    warn!(%error, "cannot create an Event");
    false
}

/// Returns the names of secret-steward's Events in all namespaces. After an error the result is
/// incomplete, which only causes requests that end in a conflict.
pub async fn list_event_names(api: &Api) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let field_selector = format!("source={APP}");
    let scope = Resource::EVENTS.cluster_wide().with_field_selector(&field_selector);
    let add_name = |event: &ObjectView| names.extend([event.name.clone()]);
    if let Err(error) = api.list(scope, ListConsistency::Storage, add_name).await {
        warn!(%error, "cannot list the existing Events");
    }
    names
}

pub async fn create_event(api: &Api, event: &Event) -> Result<(), ApiError> {
    build_events_api(api, event).create(&build_post_params(), event).await?;
    Ok(())
}

/// Returns the Events API for the namespace of `event`'s involved object. The API server sets
/// `metadata.namespace` from the request path.
pub fn build_events_api(api: &Api, event: &Event) -> kube::Api<Event> {
    let namespace = event.involved_object.namespace.as_deref().unwrap_or_default();
    kube::Api::namespaced(api.client(), namespace)
}
