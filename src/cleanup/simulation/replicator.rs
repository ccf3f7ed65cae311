//! The replicator model, with the behaviour that secret-steward depends on: it pushes slowly from a
//! queue, reads from its own cache, never retries, and doesn't detect the deletion of a copy.
//!
//! The legacy generation overwrites and deletes any object with the source's name. The current one
//! needs authorization to push, writes `replicated-from-source`, and changes only objects that name
//! the source.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use super::cluster_model::{SharedModel, WatchClient};
use super::deployment::Deployment;
use super::managed_fields::{CREATE_MANAGER, FieldOwners};
use super::objects::{
    Labels, NAMESPACES, NamespaceName, PushRecord, Secret, SecretCreator, TenantCustomization,
};
use super::retention::review_replicator_delete;
use super::state::WatchStream;

struct Replicator {
    model: SharedModel,
    deployment: Deployment,
    secrets: Mutex<BTreeMap<NamespaceName, Secret>>,
    labels: Mutex<BTreeMap<NamespaceName, Labels>>,
}

/// Pushes every source, as the replicator does at each start, and then watches for changes.
pub async fn run_replicator(model: SharedModel) {
    let (version, state) = {
        let model = model.lock();
        (model.version(), model.state().clone())
    };
    let secrets =
        state.secrets.iter().map(|(name, secret)| (*name, Secret::clone(secret))).collect();
    let replicator = Replicator {
        model,
        deployment: state.deployment,
        secrets: Mutex::new(secrets),
        labels: Mutex::new(state.labels),
    };
    for (source_namespace, source) in &state.secrets {
        replicator.push_to_targets(&NAMESPACES, source_namespace, source).await;
    }
    tokio::join!(replicator.watch_secrets(version), replicator.watch_namespaces(version));
}

impl Replicator {
    async fn watch_secrets(&self, mut last_version: u64) {
        let mut handled_versions = BTreeSet::new();
        let subscription = (WatchClient::Replicator, WatchStream::Secrets);
        while let Some(next_version) =
            self.model.wait_for_change(subscription, last_version, None).await
        {
            last_version = next_version;
            // An informer processes all queued changes of one object together, before those of
            // other objects.
            let changes: Vec<_> = {
                let model = self.model.lock();
                let change = model.states[next_version as usize].change;
                let queued = (0..).zip(&model.states).skip(next_version as usize);
                queued
                    .filter(|(version, state)| {
                        state.change == change && handled_versions.insert(*version)
                    })
                    .map(|(_, state)| (change.1, state.secrets.get(change.1).cloned()))
                    .collect()
            };
            for (source_namespace, secret) in changes {
                let Some(secret) = secret else {
                    let deleted_source = self.secrets.lock().unwrap().remove(source_namespace);
                    self.remove_copies(source_namespace, &deleted_source.unwrap_or_default());
                    continue;
                };
                self.secrets.lock().unwrap().insert(source_namespace, Secret::clone(&secret));
                self.push_to_targets(&NAMESPACES, source_namespace, &secret).await;
            }
        }
    }

    async fn watch_namespaces(&self, mut last_version: u64) {
        let subscription = (WatchClient::Replicator, WatchStream::Namespaces);
        while let Some(next_version) =
            self.model.wait_for_change(subscription, last_version, None).await
        {
            last_version = next_version;
            let state = self.model.lock().states[next_version as usize].clone();
            let target = state.change.1;
            let after = state.labels[target];
            let before = std::mem::replace(&mut *self.labels.lock().unwrap(), state.labels)[target];
            let is_relabelled =
                (before.is_web_tier, before.is_enforced) != (after.is_web_tier, after.is_enforced);
            let is_reauthorized =
                self.deployment.is_current() && before.allow_push_from != after.allow_push_from;
            let sources = self.secrets.lock().unwrap().clone();
            for (source_namespace, source) in &sources {
                if source.target_spec.has_selector && before.is_web_tier && !after.is_web_tier {
                    self.remove_copy(source_namespace, target);
                }
            }
            for (source_namespace, source) in
                sources.iter().filter(|_| is_relabelled || is_reauthorized)
            {
                self.push_to_targets(&[target], source_namespace, source).await;
            }
        }
    }

    fn may_push(
        &self,
        source_namespace: NamespaceName,
        source: &Secret,
        target: NamespaceName,
    ) -> bool {
        let labels = self.labels.lock().unwrap()[target];
        source.target_spec.selects(self.deployment.generation, target, labels)
            && !source.customizations.contains(&TenantCustomization::Pull)
            && !self.deployment.is_excluded(target)
            && self.deployment.is_push_authorized(source_namespace, labels.allow_push_from)
    }

    /// The current generation writes an up-to-date copy once more if it has no owner.
    fn should_update(
        &self,
        source_namespace: NamespaceName,
        source: &Secret,
        existing: &Secret,
    ) -> bool {
        if self.deployment.is_current() {
            existing.accepts_push(source_namespace)
                && (existing.owner.is_none() || !existing.has_version_of(source))
        } else {
            !existing.has_version_of(source)
        }
    }

    async fn push_to_targets(
        &self,
        targets: &[NamespaceName],
        source_namespace: NamespaceName,
        source: &Secret,
    ) {
        let push = PushRecord {
            source_namespace,
            version: source.version,
            target_spec: source.target_spec.clone(),
        };
        for target in
            targets.iter().filter(|target| self.may_push(source_namespace, source, target))
        {
            let cached = self.secrets.lock().unwrap().get(target).cloned();
            if cached
                .as_ref()
                .is_none_or(|existing| self.should_update(source_namespace, source, existing))
            {
                self.model.sleep_random(50..=400).await;
                self.write_copy(target, cached, source.password, push.clone());
            }
        }
    }

    fn write_copy(
        &self,
        target: NamespaceName,
        cached: Option<Secret>,
        password: u64,
        push: PushRecord,
    ) {
        let model = &mut *self.model.lock();
        let description = format!("v{} of {} to {target}", push.version, push.source_namespace);
        let version = |secret: &Option<Secret>| secret.as_ref().map(|stored| stored.version);
        if version(&cached) != version(&model.secret(target)) {
            return model.append_trace(format_args!(
                "replicator fails to push {description}: its cache is stale"
            ));
        }
        let pushed_at = model.time();
        match cached {
            Some(existing) => {
                model.update_secret(
                    target,
                    Secret { pushed_at, ..self.apply_push(existing, password, push) },
                );
            }
            None => {
                let owner = self.deployment.is_current().then_some(push.source_namespace);
                let copy = Secret {
                    creator: SecretCreator::Replicator,
                    password,
                    pushes: vec![push],
                    pushed_at,
                    owner,
                    field_owners: FieldOwners::from_creator(
                        self.deployment.field_manager,
                        owner.is_some(),
                    ),
                    ..Secret::default()
                };
                model.create_secret(target, copy);
            }
        }
        self.secrets.lock().unwrap().extend(model.secret(target).map(|secret| (target, secret)));
        model.append_trace(format_args!("replicator pushes {description}"));
    }

    /// The legacy generation leaves `replicated-from-source` as it is, even if that is now stale.
    fn apply_push(&self, mut copy: Secret, password: u64, push: PushRecord) -> Secret {
        let manager = Some(self.deployment.field_manager);
        let owners = &mut copy.field_owners;
        owners.r#type = owners.r#type.or(Some(CREATE_MANAGER));
        owners.replicated_at = manager;
        if self.deployment.is_current() && copy.owner.is_none() {
            (copy.owner, owners.from_source) = (Some(push.source_namespace), manager);
        }
        if copy.pushes.last().is_none_or(|last| last.version != push.version) {
            owners.from_version = manager;
            if copy.password != password || copy.creator != SecretCreator::Replicator {
                owners.password = manager;
            }
            if copy.creator == SecretCreator::Cloner {
                copy.creator = SecretCreator::FormerCloner;
            }
        }
        // After a push, no field from the backup remains.
        if copy.creator == SecretCreator::Restorer {
            copy.creator = SecretCreator::Replicator;
        }
        copy.password = password;
        copy.pushes.push(push);
        copy
    }

    fn remove_copies(&self, source_namespace: NamespaceName, source: &Secret) {
        for target in NAMESPACES.into_iter().filter(|target| *target != source_namespace) {
            let labels = self.model.lock().state().labels[target];
            let is_match = if self.deployment.is_current() {
                source.target_spec.selects(self.deployment.generation, target, labels)
            } else {
                source.target_spec.matches_unanchored(target)
                    || (source.target_spec.has_selector && labels.is_web_tier)
            };
            if is_match {
                self.remove_copy(source_namespace, target);
            }
        }
    }

    /// Deletes the copy with a probability of 60%, because the real replicator leaves a copy if it
    /// is down at that time or the delete fails.
    fn remove_copy(&self, source_namespace: NamespaceName, target: NamespaceName) {
        let model = &mut *self.model.lock();
        let Some(copy) = model.secret(target).filter(|copy| !copy.pushes.is_empty()) else {
            return;
        };
        let is_own_copy =
            |cached: &Secret| cached.uid == copy.uid && cached.owner == Some(source_namespace);
        let is_deletable = !self.deployment.is_current()
            || self.secrets.lock().unwrap().get(target).is_some_and(is_own_copy);
        if is_deletable
            && !self.deployment.is_deletion_excluded(target)
            && model.sample_probability(60)
        {
            if review_replicator_delete(model, target) {
                model.append_trace(format_args!("a replica retains the copy in {target}"));
            } else {
                model.delete_secret(target);
                model.append_trace(format_args!("replicator deletes the copy in {target}"));
            }
        }
    }
}
