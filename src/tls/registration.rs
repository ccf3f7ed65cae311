//! The fields of secret-steward's webhook configurations that certificate management, the canary
//! and the commands use.

use std::collections::BTreeMap;
use std::time::Duration;

use hyper::Uri;
use json_patch::PatchOperation;
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::Patch;
use serde::Deserialize;
use serde_json::json;

use crate::cluster::api::{Api, build_patch_params};
use crate::cluster::error::ApiError;
use crate::cluster::scope::Resource;
use crate::k8s::mutation::build_add_operation;
use crate::k8s::names::APP;

pub struct WebhookRegistration {
    resource: Resource,
    resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// The index of secret-steward's entry in `managedFields`, if there is one.
    pub managed_fields_index: Option<usize>,
    pub entries: Vec<WebhookEntry>,
}

pub struct WebhookEntry {
    /// The host name that the API server expects in the serving certificate.
    pub host: String,
    pub path: String,
    pub ca_bundle: Vec<u8>,
    pub timeout: Duration,
}

/// The fields that mutating and validating webhook entries share.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Webhook {
    client_config: WebhookClientConfig,
    timeout_seconds: Option<i32>,
}

impl WebhookRegistration {
    pub fn find_canary_entry(&self) -> Option<&WebhookEntry> {
        self.entries.iter().find(|entry| entry.path.ends_with("/canary"))
    }

    pub fn has_guard_entry(&self) -> bool {
        self.entries.iter().any(|entry| entry.path.contains("/validate/"))
    }

    pub async fn fetch(api: &Api, resource: Resource) -> Result<Option<Self>, ApiError> {
        #[derive(Deserialize)]
        struct ConfigurationFields {
            metadata: ObjectMeta,
            webhooks: Option<Vec<Webhook>>,
        }

        let Some(stored) =
            api.get::<ConfigurationFields>(resource.cluster_wide().with_name(APP)).await?
        else {
            return Ok(None);
        };
        let managers = stored.metadata.managed_fields.unwrap_or_default();
        Ok(Some(Self {
            resource,
            resource_version: stored.metadata.resource_version.unwrap_or_default(),
            labels: stored.metadata.labels.unwrap_or_default(),
            annotations: stored.metadata.annotations.unwrap_or_default(),
            managed_fields_index: managers
                .iter()
                .position(|entry| entry.manager.as_deref() == Some(APP)),
            entries: stored.webhooks.into_iter().flatten().map(WebhookEntry::from).collect(),
        }))
    }

    /// Applies `changes`. The API server returns a conflict if the configuration has changed since
    /// it was fetched.
    pub async fn patch(&self, api: &Api, changes: Vec<PatchOperation>) -> Result<(), ApiError> {
        let mut operations = vec![build_add_operation(
            ["metadata", "resourceVersion"],
            json!(self.resource_version),
        )];
        operations.extend(changes);
        let patch = Patch::<()>::Json(json_patch::Patch(operations));
        api.raw_api(self.resource.cluster_wide())?
            .patch(APP, &build_patch_params(), &patch)
            .await?;
        Ok(())
    }
}

impl From<Webhook> for WebhookEntry {
    fn from(webhook: Webhook) -> Self {
        let config = webhook.client_config;
        let (host, path) = match config.service {
            Some(service) => (
                format!("{}.{}.svc", service.name, service.namespace),
                service.path.unwrap_or_default(),
            ),
            None => {
                let url: Uri = config.url.and_then(|url| url.parse().ok()).unwrap_or_default();
                (url.host().unwrap_or_default().trim_matches(['[', ']']).into(), url.path().into())
            }
        };
        let ca_bundle = config.ca_bundle.unwrap_or_default().0;
        let seconds = webhook.timeout_seconds.unwrap_or(10).unsigned_abs();
        Self { host, path, ca_bundle, timeout: Duration::from_secs(seconds.into()) }
    }
}
