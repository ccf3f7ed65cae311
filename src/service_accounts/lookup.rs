//! Determines which of the Secrets that an update removes from a ServiceAccount's lists were
//! generated for that ServiceAccount.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tracing::warn;

use super::rules::lists::SecretLookups;
use crate::cluster::api::{Api, ListConsistency, ObjectView};
use crate::cluster::error::ApiError;
use crate::cluster::scope::Resource;
use crate::k8s::generated::is_generated;
use crate::k8s::names::{SERVICE_ACCOUNT_NAME, SERVICE_ACCOUNT_UID};
use crate::k8s::object::Metadata;

const MAX_IN_FLIGHT: usize = 32;
const MAX_IN_FLIGHT_PER_REVIEW: usize = 8;

pub struct GeneratedSecretResolver {
    api: Api,
    /// The timeout for all lookups of one admission review together.
    timeout: Duration,
    permits: Semaphore,
}

impl GeneratedSecretResolver {
    pub fn new(api: Api, timeout: Duration) -> Self {
        Self { api, timeout, permits: Semaphore::new(MAX_IN_FLIGHT) }
    }

    /// Looks up whether each Secret in `names` was generated for `account`. The result omits a name
    /// whose lookup failed or timed out.
    pub async fn look_up_secrets(
        &self,
        namespace: &str,
        account: &Metadata<'_>,
        names: BTreeSet<String>,
    ) -> SecretLookups {
        let mut lookups = SecretLookups::new();
        if !names.is_empty() {
            let look_up = |name| self.look_up_secret(namespace, account, name);
            let mut results =
                stream::iter(names).map(look_up).buffer_unordered(MAX_IN_FLIGHT_PER_REVIEW);
            let collect = async {
                while let Some(result) = results.next().await {
                    lookups.extend(result);
                }
            };
            if tokio::time::timeout(self.timeout, collect).await.is_err() {
                warn!(
                    namespace,
                    name = account.name,
                    "timed out looking up a ServiceAccount's Secrets"
                );
            }
        }
        lookups
    }

    /// Reads the Secret `name` from the API server. A stale cache would restore a reference to a
    /// deleted Secret.
    async fn look_up_secret(
        &self,
        namespace: &str,
        account: &Metadata<'_>,
        name: String,
    ) -> Option<(String, bool)> {
        let _permit = self.permits.acquire().await;
        let scope = Resource::SECRETS.in_namespace(namespace).with_name(&name);
        let generated = self.api.get_metadata(scope, |secret| is_generated(account, secret)).await;
        let generated = generated
            .inspect_err(|error| warn!(%error, "cannot get a Secret that the ServiceAccount lists"))
            .ok()?;
        Some((name, generated.unwrap_or(false)))
    }
}

/// Returns the names of the manually created token Secrets of `account`. They need not appear in
/// its `secrets` list.
pub async fn list_long_lived_tokens(
    api: &Api,
    account: &Metadata<'_>,
) -> Result<Vec<String>, ApiError> {
    let mut names = Vec::new();
    let add_item = |secret: &ObjectView| {
        let belongs_to_account = secret.annotations.has_value(SERVICE_ACCOUNT_NAME, &account.name)
            && secret.annotations.get(SERVICE_ACCOUNT_UID).is_none_or(|uid| uid == account.uid);
        if belongs_to_account && !is_generated(account, secret) {
            names.push(secret.name.clone());
        }
    };
    let scope = Resource::SECRETS
        .in_namespace(&account.namespace)
        .with_field_selector("type=kubernetes.io/service-account-token");
    api.list(scope, ListConsistency::Storage, add_item).await?;
    Ok(names)
}
