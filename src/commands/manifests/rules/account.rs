//! The Secret references and the cloud identity of a ServiceAccount, and which of them an apply
//! removes.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::Value;

use super::document::{array_items, read_string_map, string_at, value_at};
use crate::k8s::object::Labels;
use crate::service_accounts::rules::annotations::is_cloud_identity;

#[derive(Debug, Default, PartialEq)]
pub struct AccountLinks {
    /// The cloud identity annotations that have a value.
    pub cloud_identity: Labels,
    pub secrets: BTreeSet<String>,
    pub image_pull_secrets: BTreeSet<String>,
}

impl AccountLinks {
    pub fn from_object(account: &Value) -> Result<Self> {
        let mut cloud_identity = read_string_map(value_at(account, "/metadata"), "annotations")?;
        cloud_identity.retain(|key, value| is_cloud_identity(key) && !value.is_empty());
        let list_names = |path| {
            let entries = array_items(value_at(account, path));
            entries.filter_map(|entry| string_at(entry, "/name")).map(String::from).collect()
        };
        Ok(Self {
            cloud_identity,
            secrets: list_names("/secrets"),
            image_pull_secrets: list_names("/imagePullSecrets"),
        })
    }

    /// Returns the links that this stored ServiceAccount loses when `manifest` replaces `base`.
    pub fn subtract_applied(mut self, manifest: &Self, base: &Self) -> Self {
        self.cloud_identity.retain(|key, _| {
            base.cloud_identity.contains_key(key) && !manifest.cloud_identity.contains_key(key)
        });
        self.secrets.retain(|name| base.secrets.contains(name) && !manifest.secrets.contains(name));
        // `imagePullSecrets` has no merge key, so a manifest sets or removes the whole list.
        let sets_list = [manifest, base].iter().any(|links| !links.image_pull_secrets.is_empty());
        self.image_pull_secrets
            .retain(|name| sets_list && !manifest.image_pull_secrets.contains(name));
        self
    }
}
