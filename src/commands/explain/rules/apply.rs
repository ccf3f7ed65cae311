//! Applies manifests to a cluster snapshot, and runs the webhook's rules on each write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::account_change::StoredAccount;
use super::effects::PreviewEffects;
use super::immutable::report_immutable_update;
use crate::commands::manifests::rules::account::AccountLinks;
use crate::commands::manifests::rules::document::{read_string_map, value_at};
use crate::commands::manifests::rules::manifest::{Manifest, NamespaceManifest, merge_maps};
use crate::commands::manifests::rules::prune_exemption::find_prune_exemption;
use crate::commands::manifests::rules::set::Manifests;
use crate::consumers::rules::references::ANY_NAMESPACE;
use crate::guards::rules::annotation_lint;
use crate::guards::rules::destructive_change::DestructiveChange;
use crate::guards::rules::protect::{
    ProtectionDecision, evaluate_protection, format_action_denial, format_denial,
};
use crate::guards::rules::warnings::format_empty_value_warning;
use crate::k8s::digest::KeyFingerprints;
use crate::k8s::lint;
use crate::k8s::mutation::{AdmissionMode, build_add_operation};
use crate::k8s::names::{LAST_APPLIED, MODE};
use crate::k8s::object::{Labels, Object};
use crate::k8s::object_key::ObjectKey;
use crate::replication::dry_run::source_edit::{DryRunResult, SourceUpdate};
use crate::replication::objects::details::ObjectDetails;

/// The API server gives every namespace this label.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

pub struct ProposedChange<'a> {
    pub manifests: &'a Manifests,
    /// The manifests from before the change.
    pub base: Option<&'a Manifests>,
    /// The stored metadata, as JSON, of each existing object that is in `manifests` or `base`.
    pub stored: &'a BTreeMap<ObjectKey, String>,
    pub accounts: &'a BTreeMap<ObjectKey, StoredAccount>,
}

impl ProposedChange<'_> {
    pub fn apply(&self, effects: &mut PreviewEffects) -> Result<()> {
        self.apply_namespaces(effects);
        self.lint_allow_push_from(effects);
        self.apply_references(effects);
        self.apply_removals(effects)?;
        let empty_manifest = Manifest::default();
        for (key, manifest) in &self.manifests.objects {
            let base = self.base.map(|base| base.objects.get(key).unwrap_or(&empty_manifest));
            let installation = &effects.after.installation;
            if installation.namespaces.contains(&key.namespace) || !installation.can_list_namespaces
            {
                self.apply_manifest(effects, key, manifest, base)?;
                continue;
            }
            // Without this check, a mistyped `-n` would make every source appear new, and so
            // harmless.
            ensure!(
                self.base.and_then(|base| base.objects.get(key)) == Some(manifest),
                "the namespace {:?} does not exist. If the change creates the namespace, also pass \
                 the Namespace manifest",
                key.namespace
            );
            effects.warnings.push(format!(
                "skipped the unchanged {}: its namespace does not exist",
                key.display_name()
            ));
        }
        Ok(())
    }

    fn apply_namespaces(&self, effects: &mut PreviewEffects) {
        let namespaces = &mut Arc::make_mut(&mut effects.after.installation).namespaces;
        let empty_manifest = NamespaceManifest::default();
        for (name, manifest) in &self.manifests.namespaces {
            let base = self.base.map(|base| base.namespaces.get(name).unwrap_or(&empty_manifest));
            let is_removed = |key: &str| match base {
                Some(base) => base.labels.contains_key(key),
                // Without a base, keep the enrolment labels. Assuming that the namespace leaves
                // `enforce` would hide its holds.
                None => {
                    key != MODE && namespaces.rules.extra_terms.iter().all(|term| term.key != key)
                }
            };
            let mut namespace = namespaces.get(name).cloned().unwrap_or_default();
            let mut labels = merge_maps(&namespace.labels, &manifest.labels, is_removed);
            labels.insert(NAME_LABEL.into(), name.clone());
            namespace.labels = labels;
            let is_managed = base.is_none_or(|base| base.allow_push_from.is_some());
            if is_managed || manifest.allow_push_from.is_some() {
                namespace.allow_push_from.clone_from(&manifest.allow_push_from);
            }
            namespaces.set(name, Some(namespace));
        }
        for name in self.removed_namespaces() {
            let mut namespace = namespaces.get(name).cloned();
            namespace.iter_mut().for_each(|namespace| namespace.is_terminating = true);
            namespaces.set(name, namespace);
        }
    }

    fn lint_allow_push_from(&self, effects: &mut PreviewEffects) {
        let installation = &effects.before.installation;
        for (name, manifest) in &self.manifests.namespaces {
            let stored = installation
                .namespaces
                .get(name)
                .and_then(|namespace| namespace.allow_push_from.as_ref());
            let Some(list) = manifest.allow_push_from.as_ref().filter(|list| Some(*list) != stored)
            else {
                continue;
            };
            let warnings = annotation_lint::format_defect_warnings(
                list,
                "allow-push-from",
                &installation.replicator,
            );
            effects
                .warnings
                .extend(warnings.into_iter().map(|warning| format!("Namespace {name}: {warning}")));
        }
    }

    fn removed_namespaces(&self) -> BTreeSet<&String> {
        let base_namespaces = self.base.iter().flat_map(|base| &base.namespaces);
        let removed = base_namespaces.filter(|(name, manifest)| {
            manifest.prune_exemption.is_none() && !self.manifests.namespaces.contains_key(*name)
        });
        removed.map(|(name, _)| name).collect()
    }

    fn apply_references(&self, effects: &mut PreviewEffects) {
        let snapshot = &mut effects.after;
        let declared = self.manifests.references.iter().map(|(_, consumer, _)| consumer);
        let declared = BTreeSet::from_iter(declared);
        if let Some(base) = self.base {
            for (key, consumer, _) in &base.references {
                if declared.contains(consumer) || !base.prune_exempt_consumers.contains(consumer) {
                    snapshot.usage.remove_reference(key, consumer);
                }
            }
        }
        for (key, consumer, reference) in &self.manifests.references {
            if snapshot.scanned_objects.contains(key) || key.namespace == ANY_NAMESPACE {
                snapshot.usage.add_reference(key.clone(), consumer.clone(), reference.clone());
            }
        }
    }

    /// Removes the objects that only `base` has. An object whose owning operator changes or is
    /// removed is also deleted, and then created again.
    fn apply_removals(&self, effects: &mut PreviewEffects) -> Result<()> {
        for (key, base_manifest) in self.base.iter().flat_map(|base| &base.objects) {
            let is_retained = self
                .manifests
                .objects
                .get(key)
                .is_some_and(|manifest| manifest.owner == base_manifest.owner);
            let Some(stored) = self.stored.get(key).filter(|_| !is_retained) else { continue };
            // Helm, Argo CD and Flux read the exemption from the stored object.
            let exemption = match base_manifest.owner {
                Some(_) => base_manifest.owner_prune_exemption,
                None => find_prune_exemption(value_at(&serde_json::from_str(stored)?, "/metadata")),
            };
            if let Some(exemption) = exemption {
                effects.warnings.push(format!(
                    "{} stays in the cluster although its manifest is removed, because of {exemption}",
                    key.display_name()
                ));
                continue;
            }
            let Object { metadata, .. } = serde_json::from_str(stored)?;
            match &base_manifest.owner {
                // The garbage collector is exempt from `protect`, and deletes only objects with a
                // matching owner reference.
                Some((kind, name)) if metadata.owner_uid(kind, name).is_none() => {}
                None if effects.is_protected(key) => {
                    effects.add_breaking_change(
                        key,
                        format_action_denial(
                            "delete it",
                            key.display_name(),
                            AdmissionMode::Enforce,
                        ),
                    );
                }
                _ => effects.remove_object(key),
            }
        }
        for namespace in self.removed_namespaces() {
            for name in effects.before.replication_sets.keys() {
                effects.remove_object(&name.in_namespace(namespace));
            }
        }
        for (key, account) in self.accounts {
            if effects.removed.contains(key) {
                account.report_deletion(effects, key)?;
            }
        }
        Ok(())
    }

    fn apply_manifest(
        &self,
        effects: &mut PreviewEffects,
        key: &ObjectKey,
        manifest: &Manifest,
        base: Option<&Manifest>,
    ) -> Result<()> {
        let stored = self.stored.get(key).filter(|_| !effects.removed.contains(key));
        if stored.is_some() && manifest.is_written_once {
            if base.is_some_and(|base| base != manifest) {
                effects.warnings.push(format!(
                    "{} is not updated, because its ExternalSecret is never refreshed",
                    key.display_name()
                ));
            }
            return Ok(());
        }
        if let Some((account, links)) = self.accounts.get(key).zip(manifest.account_links.as_ref())
        {
            let no_links = AccountLinks::default();
            let base_links = base.map(|base| base.account_links.as_ref().unwrap_or(&no_links));
            account.report_update(effects, key, links, base_links)?;
        }
        let mut object = match stored {
            Some(text) => serde_json::from_str(text)?,
            None => json!({"metadata": {"namespace": key.namespace, "name": key.name}}),
        };
        let annotations: Labels = read_string_map(value_at(&object, "/metadata"), "annotations")?;
        let old_keys =
            if stored.is_some() { effects.collect_keys(key) } else { KeyFingerprints::new() };
        let keys = manifest.apply_keys(&old_keys, &annotations, base);
        if stored.is_some() && report_immutable_update(effects, key, manifest, base, &keys) {
            return Ok(());
        }
        set_json_field(&mut object, ["data"], json!(old_keys))?;
        let old_text = object.to_string();
        set_json_field(&mut object, ["data"], json!(keys))?;
        let request_annotations = manifest.apply_annotations(&annotations, base);
        set_json_field(&mut object, ["metadata", "annotations"], json!(request_annotations))?;
        let new_text = object.to_string();
        let old: Object = serde_json::from_str(&old_text)?;
        let mut new: Object = serde_json::from_str(&new_text)?;
        if !manifest.replaces_annotations {
            // kubectl, like the field manager that set a control annotation, may remove it.
            new.metadata.field_manager = "kubectl".into();
        }

        let destructive_change = DestructiveChange::from_update(key.kind, &old, &new);
        if let Some(destructive_change) = &destructive_change
            && effects.is_protected(key)
            && evaluate_protection(destructive_change) != ProtectionDecision::Allow
        {
            effects.add_breaking_change(
                key,
                format_denial(destructive_change, AdmissionMode::Enforce),
            );
            return Ok(());
        }
        let empty_value_warning = destructive_change.as_ref().and_then(format_empty_value_warning);
        effects.add_warnings(key, Vec::from_iter(empty_value_warning));
        let update = SourceUpdate { kind: key.kind, old: &old.metadata, new: &new.metadata };
        if stored.is_some() {
            apply_webhook_mutation(effects, key, &update, &mut object)?;
        }
        if keys != old_keys
            || read_string_map(value_at(&object, "/metadata"), "annotations")? != annotations
        {
            // The API server will assign a `resourceVersion` that is later than every existing one.
            set_json_field(
                &mut object,
                ["metadata", "resourceVersion"],
                u64::MAX.to_string().into(),
            )?;
            effects.written.insert(key.clone(), keys);
            effects.add_warnings(
                key,
                lint::lint_annotations(&old.metadata.annotations, &new.metadata.annotations),
            );
            let replicator = &effects.after.installation.replicator;
            let warnings = annotation_lint::lint_replication_annotations(
                Some(&old.metadata),
                &new.metadata,
                replicator,
            );
            effects.add_warnings(key, warnings);
        }
        if let Some(removed_keys) =
            destructive_change.and_then(|destructive_change| destructive_change.key_removal)
        {
            effects.report_removed_keys(key, key, removed_keys.keys().collect());
        }
        store_object(effects, key, object)
    }
}

/// Applies the mutating webhook's patch to `object`.
fn apply_webhook_mutation(
    effects: &mut PreviewEffects,
    key: &ObjectKey,
    update: &SourceUpdate,
    object: &mut Value,
) -> Result<()> {
    let installation = effects.after.installation.clone();
    let now = effects.after.kubectl.now;
    let mut mutation = update.preserve_history();
    if let Some(write) = update.to_source_write() {
        if write.approves_all(now) {
            effects.approved.insert(key.clone());
        }
        let has_inventory = effects.after.get_set(key).inventories.contains_key(&key.namespace);
        let dry_run_result = DryRunResult { has_inventory, ..DryRunResult::default() };
        mutation =
            update.build_mutation(&write, &dry_run_result, &installation.settings.policy(), now);
    }
    if installation.namespaces.is_enforced(&key.namespace) {
        json_patch::patch(object, &mutation.to_patch(&update.new.annotations))?;
    }
    Ok(())
}

/// Stores `object` in the snapshot without its data. [`PreviewEffects::collect_keys`] supplies the
/// data keys instead.
fn store_object(effects: &mut PreviewEffects, key: &ObjectKey, mut object: Value) -> Result<()> {
    // Applying a manifest to a copy adopts the copy.
    set_json_field(&mut object, ["metadata", "annotations", LAST_APPLIED], "".into())?;
    let text = object.to_string();
    let Object { metadata, .. } = serde_json::from_str(&text)?;
    effects.after.remove(key);
    effects.after.insert_full_object(
        key.kind,
        &metadata,
        ObjectDetails::from_metadata(key.kind, &metadata),
    );
    Ok(())
}

fn set_json_field<const N: usize>(object: &mut Value, path: [&str; N], value: Value) -> Result<()> {
    Ok(json_patch::patch(object, &[build_add_operation(path, value)])?)
}
