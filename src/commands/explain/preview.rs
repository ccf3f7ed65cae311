//! `explain -f`: takes one snapshot of the objects that the manifests affect, and previews the
//! manifests against it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::rules::account_change::StoredAccount;
use super::rules::apply::ProposedChange;
use super::rules::explanation::ManifestPreviews;
use super::rules::scenarios::evaluate_scenarios;
use crate::cluster::api::{Api, ListConsistency, ObjectView};
use crate::cluster::scope::Resource;
use crate::commands::connection::Connection;
use crate::commands::installation::load::{load_installation, read_guards_presence};
use crate::commands::installation::rules::WebhookPresence;
use crate::commands::manifests::rules::set::{Manifests, remove_last_applied};
use crate::commands::snapshot::load::{
    SnapshotQuery, load_all_custom_resources, load_consumers, load_snapshot,
};
use crate::consumers::rules::consumers::ConsumerLocation;
use crate::k8s::kind::Kind;
use crate::k8s::names::REPLICATE_FROM;
use crate::k8s::object::PartialObject;
use crate::k8s::object_key::ObjectKey;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::service_accounts::lookup::list_long_lived_tokens;

pub async fn preview_manifests(
    connection: &Connection,
    mut manifests: Manifests,
    base: Option<Manifests>,
) -> Result<ManifestPreviews> {
    let api = &connection.api;
    let installation = Arc::new(load_installation(api, None).await?);
    ensure!(
        installation.can_list_namespaces,
        "cannot determine which namespaces the targets match: you are not allowed to list \
         namespaces"
    );
    let has_guards =
        read_guards_presence(api).await? != WebhookPresence::Absent && installation.settings.guards;

    // Read only the kinds that are needed: most charts contain Roles and RoleBindings, but few
    // replicate them.
    let mut kinds = installation.settings.kinds_to_read();
    kinds.insert(Kind::ServiceAccount);
    let declarations =
        manifests.replicator.find_changes(base.as_ref().map(|base| &base.replicator));
    if !declarations.is_empty() {
        kinds.extend(Kind::ALL);
    }
    let mut query = SnapshotQuery { skip_consumers: true, ..SnapshotQuery::default() };
    query.read_all_sources = !declarations.is_empty();
    for set in base.iter().chain([&manifests]) {
        query.read_all_sources |= !set.namespaces.is_empty();
        for (key, manifest) in &set.objects {
            kinds.extend((!manifest.annotations.is_empty()).then_some(key.kind));
            query.names.insert(ReconcileKey::from_object_key(key));
            let pull_source = manifest
                .annotations
                .get(REPLICATE_FROM)
                .and_then(|reference| reference.split_once('/'));
            let pull_source = pull_source.filter(|(_, name)| key.kind.is_valid_name(name));
            query.names.extend(pull_source.map(|(_, name)| ReconcileKey::new(key.kind, name)));
        }
    }
    manifests.objects.retain(|key, _| kinds.contains(&key.kind));
    query.names.retain(|name| kinds.contains(&name.kind));
    query.kinds = kinds;

    let mut stored = BTreeMap::new();
    let store_object = |kind, item: &ObjectView| {
        let key = ObjectKey::from_metadata(kind, item);
        if base.iter().chain([&manifests]).any(|set| set.objects.contains_key(&key)) {
            let mut object = serde_json::from_str(item.json).unwrap_or_default();
            remove_last_applied(&mut object);
            stored.insert(key, object.to_string());
        }
    };
    let mut snapshot = load_snapshot(connection, installation, &query, store_object).await?;
    if let Some(kind) = snapshot.restricted_kinds.first() {
        bail!(
            "cannot locate the copies: you are not allowed to list {} in all namespaces",
            kind.plural()
        );
    }
    let accounts = load_stored_accounts(api, &manifests, base.as_ref()).await?;
    let objects = snapshot.collect_object_keys();
    load_consumers(api, &mut snapshot, objects).await;

    let proposal = ProposedChange {
        manifests: &manifests,
        base: base.as_ref(),
        stored: &stored,
        accounts: &accounts,
    };
    let previews = evaluate_scenarios(&snapshot, &proposal, &declarations, has_guards)?;
    // Listing every custom kind is slow, and affects only a change that involves a dropped copy.
    let mut dropped_copies =
        previews.sources.iter().flat_map(|source| source.preview.dropped_copies.iter().flatten());
    if dropped_copies.next().is_none()
        && !snapshot.evaluate().iter().any(|status| status.state.awaits_deletion())
    {
        return Ok(previews);
    }
    load_all_custom_resources(api, &mut snapshot, None).await;
    // A pipeline's role is not expected to cover the groups that the controller doesn't scan.
    snapshot.usage.unread_kinds.retain(|unread| {
        unread.location != ConsumerLocation::UnscannedGroup || unread.error.is_some()
    });
    evaluate_scenarios(&snapshot, &proposal, &declarations, has_guards)
}

/// Reads the full ServiceAccounts whose manifests differ from `base`.
async fn load_stored_accounts(
    api: &Api,
    manifests: &Manifests,
    base: Option<&Manifests>,
) -> Result<BTreeMap<ObjectKey, StoredAccount>> {
    let is_changed =
        |key: &ObjectKey| manifests.objects.get(key) != base.and_then(|base| base.objects.get(key));
    let mut keys = base.into_iter().chain([manifests]).flat_map(|set| set.objects.keys());
    let mut accounts = BTreeMap::new();
    if !keys.any(|key| key.kind == Kind::ServiceAccount && is_changed(key)) {
        return Ok(accounts);
    }
    let add_account = |item: &ObjectView| {
        let key = ObjectKey::from_metadata(Kind::ServiceAccount, item);
        if is_changed(&key) {
            accounts.insert(
                key,
                StoredAccount { json: item.json.into(), long_lived_tokens: Vec::new() },
            );
        }
    };
    let scope = Resource::from(Kind::ServiceAccount).cluster_wide().with_full_objects();
    api.list(scope, ListConsistency::Storage, add_account).await?;
    for (_, account) in accounts.iter_mut().filter(|(key, _)| !manifests.objects.contains_key(key))
    {
        let PartialObject { metadata } = serde_json::from_str(&account.json)?;
        account.long_lived_tokens = list_long_lived_tokens(api, &metadata).await?;
    }
    Ok(accounts)
}
