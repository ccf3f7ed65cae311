//! Previews the loss of a ServiceAccount's cloud identity, Secret references and long-lived tokens.

use anyhow::Result;

use super::effects::{PreviewEffects, format_in_use_clause};
use crate::commands::manifests::rules::account::AccountLinks;
use crate::k8s::generated::has_generated_name_format;
use crate::k8s::kind::Kind;
use crate::k8s::managed_fields::{FieldManager, parse_managers};
use crate::k8s::object::PartialObject;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::{format_counted_list, format_quoted_list};

const MAX_LIST_LENGTH: usize = 300;

/// An existing ServiceAccount whose manifest is added, changed or removed.
pub struct StoredAccount {
    /// The full object.
    pub json: String,
    /// The names of its manually created token Secrets. Read only if its manifest is removed.
    pub long_lived_tokens: Vec<String>,
}

impl StoredAccount {
    /// Reports the links that applying `manifest` removes. Without a `base`, the links that a
    /// deployment tool owns count as the base.
    pub fn report_update(
        &self,
        effects: &mut PreviewEffects,
        key: &ObjectKey,
        manifest: &AccountLinks,
        base: Option<&AccountLinks>,
    ) -> Result<()> {
        let removed = match base {
            Some(base) => self.parse_links()?.subtract_applied(manifest, base),
            None => self.parse_links()?.subtract_applied(manifest, &self.infer_base()?),
        };
        report_removed_links(effects, key, removed);
        Ok(())
    }

    /// Must be called after the objects that the change removes have been removed from `effects`.
    pub fn report_deletion(&self, effects: &mut PreviewEffects, key: &ObjectKey) -> Result<()> {
        report_removed_links(effects, key, self.parse_links()?);
        // A change that also removes the token's manifest revokes the token intentionally.
        let mut tokens = Vec::from_iter(self.long_lived_tokens.iter().map(String::as_str));
        tokens.retain(|name| {
            !effects.removed.contains(&ObjectKey::new(Kind::Secret, &key.namespace, name))
        });
        if !tokens.is_empty() && !effects.is_in_terminating_namespace(key) {
            let tokens = format_counted_list("token", tokens.into_iter(), MAX_LIST_LENGTH);
            let harm = format!(
                "{} would be deleted, which revokes its long-lived {tokens}",
                key.display_name()
            );
            effects.add_breaking_change(key, harm);
        }
        Ok(())
    }

    fn parse_links(&self) -> Result<AccountLinks> {
        AccountLinks::from_object(&serde_json::from_str(&self.json)?)
    }

    /// Returns the stored links whose field manager applies manifests.
    fn infer_base(&self) -> Result<AccountLinks> {
        let PartialObject { metadata } = serde_json::from_str(&self.json)?;
        let mut managers = parse_managers(&metadata);
        managers.retain(FieldManager::applies_manifests);
        let mut links = self.parse_links()?;
        links
            .cloud_identity
            .retain(|key, _| managers.iter().any(|manager| manager.owns_annotation(key)));
        links.secrets.retain(|name| managers.iter().any(|manager| manager.owns_secret_entry(name)));
        if !managers.iter().any(FieldManager::owns_image_pull_secrets) {
            links.image_pull_secrets.clear();
        }
        Ok(links)
    }
}

/// Each loss is a harm if the ServiceAccount is in use, and otherwise a warning.
fn report_removed_links(effects: &mut PreviewEffects, key: &ObjectKey, removed: AccountLinks) {
    if effects.is_in_terminating_namespace(key) {
        return;
    }
    let identity = removed.cloud_identity.iter().map(|(key, value)| format!("{key}={value}"));
    let categories = [
        ("its cloud identity", Vec::from_iter(identity)),
        ("the secrets", Vec::from_iter(removed.secrets)),
        ("the imagePullSecrets", Vec::from_iter(removed.image_pull_secrets)),
    ];
    let consumers = effects.after.usage.get_consumers(key);
    for (description, mut entries) in categories {
        // A controller adds a generated Secret again.
        entries.retain(|name| !has_generated_name_format(&key.name, name));
        if entries.is_empty() {
            continue;
        }
        let entries = format_quoted_list(entries.iter().map(String::as_str), MAX_LIST_LENGTH);
        let message = format!("{} would lose {description} {entries}", key.display_name());
        if format_in_use_clause(key, &consumers).is_none() {
            effects.add_warnings(key, vec![message.clone()]);
        }
        effects.report_affected_consumers(key, key, &consumers, message);
    }
}
