//! Reads the MutatingWebhookConfiguration, the ConfigMaps in the release namespace that it names,
//! and the namespaces.

use super::rules::{ChartSettings, Installation, WebhookPresence};
use crate::cluster::api::{Api, ListConsistency, ObjectView};
use crate::cluster::error::{ApiError, ignore_forbidden};
use crate::cluster::scope::Resource;
use crate::k8s::enrolment::{KnownNamespace, Namespaces};
use crate::k8s::names::SETTINGS;
use crate::replication::discovery::lookup::{discover_once, read_published};
use crate::replication::read::list_inventories;
use crate::tls::registration::WebhookRegistration;

/// If RBAC forbids listing namespaces, the result has only `own_namespace`, provided that it can be
/// read.
pub async fn load_installation(
    api: &Api,
    own_namespace: Option<&str>,
) -> Result<Installation, ApiError> {
    let mut installation = read_registration(api).await?;
    read_replicator(api, &mut installation).await?;
    let mut namespaces = Namespaces::new(installation.settings.enrolment_rules());
    let add_namespace = |namespace: &ObjectView| namespaces.add(namespace);
    let list_result = api
        .list(Resource::NAMESPACES.cluster_wide(), ListConsistency::Storage, add_namespace)
        .await;
    installation.can_list_namespaces = ignore_forbidden(list_result)?.is_some();
    installation.namespaces = namespaces;
    if !installation.can_list_namespaces {
        if let Some(name) = own_namespace {
            refresh_namespace(api, name, &mut installation).await?;
        }
        return Ok(installation);
    }

    if installation.presence != WebhookPresence::Absent {
        let loaded =
            ignore_forbidden(list_inventories(api, &installation.settings.namespace).await)?;
        // If the canary's ConfigMap is missing, this is not the release namespace.
        if let Some(inventories) = loaded.filter(|inventories| !inventories.release.is_empty()) {
            installation.inventories = inventories;
            installation.can_list_inventories = true;
        }
    }
    Ok(installation)
}

/// Prefers the configuration that the server published, so that commands and the controller use the
/// same one.
async fn read_replicator(api: &Api, installation: &mut Installation) -> Result<(), ApiError> {
    let settings = &installation.settings;
    let mut published = None;
    if installation.presence != WebhookPresence::Absent && settings.discovers_replicator() {
        published = read_published(api, &settings.namespace).await?;
    }
    installation.is_replicator_published = published.is_some();
    let replicator = match published {
        Some(replicator) => replicator,
        None => discover_once(api, &settings.replicator_overrides()).await,
    };
    installation.replicator = replicator.config;
    installation.replicator_origin = replicator.origin;
    Ok(())
}

/// Returns an installation with only the fields that the MutatingWebhookConfiguration provides.
pub async fn read_registration(api: &Api) -> Result<Installation, ApiError> {
    let mut installation = Installation::default();
    match ignore_forbidden(WebhookRegistration::fetch(api, Resource::MUTATING_WEBHOOKS).await)? {
        Some(None) => {}
        None => installation.presence = WebhookPresence::Forbidden,
        Some(Some(mut registration)) => {
            let settings = registration.annotations.get(SETTINGS);
            let settings =
                settings.and_then(|text| serde_json::from_str::<ChartSettings>(text).ok());
            installation.presence = WebhookPresence::Installed;
            installation.has_invalid_settings = settings.is_none();
            installation.settings = settings.unwrap_or_default();
            installation.version = registration.labels.remove("app.kubernetes.io/version");
        }
    }
    Ok(installation)
}

/// The guards use a ValidatingWebhookConfiguration, which can be deleted independently of the
/// mutating one.
pub async fn read_guards_presence(api: &Api) -> Result<WebhookPresence, ApiError> {
    Ok(
        match ignore_forbidden(
            WebhookRegistration::fetch(api, Resource::VALIDATING_WEBHOOKS).await,
        )? {
            None => WebhookPresence::Forbidden,
            Some(Some(registration)) if registration.has_guard_entry() => {
                WebhookPresence::Installed
            }
            Some(_) => WebhookPresence::Absent,
        },
    )
}

/// Reads the labels of the namespace `name` again, if RBAC allows it.
pub async fn refresh_namespace(
    api: &Api,
    name: &str,
    installation: &mut Installation,
) -> Result<(), ApiError> {
    let scope = Resource::NAMESPACES.cluster_wide().with_name(name);
    let current =
        ignore_forbidden(api.get_metadata(scope, KnownNamespace::from_metadata).await)?.flatten();
    if current.is_some() && current.as_ref() != installation.namespaces.get(name) {
        installation.namespaces.set(name, current);
    }
    Ok(())
}
