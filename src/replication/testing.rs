//! A fake cluster with one replication set, for unit tests. The source is in the namespace `home`,
//! which is in `enforce` mode.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::dry_run::affected_copies::evaluate_write;
use super::dry_run::source_edit::{DryRunResult, SourceUpdate};
use super::evaluate::copy_state::CopyState;
use super::evaluate::evaluation::evaluate;
use super::evaluate::observed_state::{CleanupMode, ConsumersByNamespace, ObservedState};
use super::evaluate::status::CopyStatus;
use super::objects::content::ObjectContent;
use super::objects::push::find_conflict;
use super::objects::replication_set::{ReconcileKey, ReplicationSet};
use super::replicator::authorization::PushAuthorizer;
use super::replicator::budget::PatternBudget;
use super::replicator::config::ReplicatorConfig;
use super::replicator::matching::{Match, Targets};
use super::replicator::version::ReplicatorGeneration;
use super::state::inventory::{Inventory, StoredInventory};
use super::state::policy::{CleanupPolicy, HoldInUse, RetentionScope};
use crate::consumers::rules::consumers::{Consumer, Consumers, Reference, ReferenceKind};
use crate::k8s::enrolment::Namespaces;
use crate::k8s::kind::Kind;
use crate::k8s::mutation::{AdmissionMode, Mutation};
use crate::k8s::names::{
    APPROVE, MODE, REPLICATE_TO, REPLICATED_FROM_SOURCE, REPLICATED_FROM_VERSION,
};
use crate::k8s::object_key::Revision;
use crate::testing::{
    DELAY, NOW, build_source, load_fixture, run_admission, with_annotation, with_metadata,
};

pub const POLICY: CleanupPolicy = CleanupPolicy {
    delay: DELAY,
    hold_in_use: HoldInUse::Always,
    hold_above: None,
    no_resync: false,
    retention: RetentionScope::All,
};
pub const SOURCE_NAMESPACE: &str = "home";
pub const NAMESPACES: [&str; 7] = [SOURCE_NAMESPACE, "other", "a", "b", "c", "d", "team-a"];

static SET_KEY: LazyLock<ReconcileKey> =
    LazyLock::new(|| ReconcileKey::new(Kind::Secret, "db-login"));

pub fn build_targets(list: &str) -> Targets {
    Targets { replicate_to: Some(list.into()), replicate_to_matching: None }
}

/// Returns a replicator of `generation` that lets every namespace push.
pub fn build_config(generation: ReplicatorGeneration) -> ReplicatorConfig {
    let mut config = ReplicatorConfig { generation: Some(generation), ..Default::default() };
    config.flags.push_allowed_source_namespaces = ".*".parse().ok();
    config.service_account = Some("system/replicator".into());
    config
}

pub fn build_content(kind: Kind, mut object: Value) -> ObjectContent {
    json_patch::merge(&mut object, &json!({"metadata": {}}));
    with_metadata(&object, |metadata| ObjectContent::parse(kind, metadata, &object.to_string()))
        .unwrap()
}

/// Returns the object after the webhook's patch, and the mutation, for a review without a dry-run
/// result.
pub fn admit_update(old: &Value, new: &Value) -> (Value, Mutation) {
    run_admission(old, new, |old, new| {
        let update = SourceUpdate { kind: Kind::Secret, old: &old.metadata, new: &new.metadata };
        match update.to_source_write() {
            Some(write) => update.build_mutation(&write, &DryRunResult::default(), &POLICY, NOW),
            None => update.preserve_history(),
        }
    })
}

#[derive(Clone)]
pub struct FakeCluster {
    pub set: ReplicationSet,
    pub namespaces: Namespaces,
    pub replicator: ReplicatorConfig,
    pub policy: CleanupPolicy,
    pub release: &'static str,
    pub consumers: ConsumersByNamespace,
    pub objects: BTreeMap<String, Value>,
    /// Whether a watch delivers each change to the controller.
    pub is_watching: bool,
    /// The last `resourceVersion`. Each increment also advances the clock by one second.
    version: u64,
}

impl Default for FakeCluster {
    fn default() -> Self {
        let mut cluster = Self {
            set: ReplicationSet::default(),
            namespaces: Namespaces::default(),
            replicator: build_config(ReplicatorGeneration::Legacy),
            policy: POLICY,
            release: "first",
            consumers: NAMESPACES.map(|name| (name.into(), Arc::default())).into(),
            objects: BTreeMap::new(),
            is_watching: true,
            version: 100,
        };
        NAMESPACES.iter().for_each(|name| cluster.set_label(name, "name", name));
        cluster.set_label(SOURCE_NAMESPACE, MODE, "enforce");
        cluster
    }
}

impl FakeCluster {
    /// Creates a source with `replicate-to: list`, its copies and its stored inventory.
    pub fn with_copies(list: &str) -> Self {
        Self::with_source(json!({REPLICATE_TO: list}))
    }

    /// Like `with_copies`, with a replicator of `generation` that lets every namespace push.
    pub fn for_generation(generation: ReplicatorGeneration, list: &str) -> Self {
        let mut cluster = Self { replicator: build_config(generation), ..Self::default() };
        cluster.create(SOURCE_NAMESPACE, json!({REPLICATE_TO: list}));
        cluster.push(SOURCE_NAMESPACE);
        cluster.store_inventories();
        cluster
    }

    /// Sets the replicator's `-push-allowed-source-namespaces`.
    pub fn allow_sources(&mut self, list: &str) {
        self.replicator.flags.push_allowed_source_namespaces = Some(list.parse().unwrap());
    }

    pub fn allow_push_from(&mut self, namespace: &str, list: &str) {
        let mut known = self.namespaces.get(namespace).cloned().unwrap();
        known.allow_push_from = Some(list.into());
        self.namespaces.set(namespace, Some(known));
    }

    pub fn with_source(annotations: Value) -> Self {
        let mut cluster = Self::default();
        cluster.create(SOURCE_NAMESPACE, annotations);
        cluster.push(SOURCE_NAMESPACE);
        cluster.store_inventories();
        cluster
    }

    pub fn now(&self) -> Timestamp {
        NOW + Duration::from_secs(self.version)
    }

    /// An empty `value` removes the label.
    pub fn set_label(&mut self, namespace: &str, key: &str, value: &str) {
        self.version += 1;
        let mut known = self.namespaces.get(namespace).cloned().unwrap_or_default();
        known.labels.insert(key.into(), value.into());
        known.labels.retain(|_, value| !value.is_empty());
        if key == MODE {
            known.mode_since = self.now();
        }
        self.namespaces.set(namespace, Some(known));
    }

    pub fn add_consumer(&mut self, namespace: &str) {
        let pod = Consumer { kind: "Pod".into(), namespace: namespace.into(), name: "web".into() };
        let mut consumers = Consumers::default();
        consumers.add(pod.into(), Reference::with_all_keys(ReferenceKind::Required));
        self.consumers.insert(namespace.into(), consumers.into());
    }

    pub fn remove_consumers(&mut self, namespace: &str) {
        self.consumers.insert(namespace.into(), Arc::default());
    }

    /// Restores the copy as Velero does if `keeps_managers`, and otherwise as `kubectl create`
    /// does.
    pub fn restore(&mut self, namespace: &str, keeps_managers: bool) {
        let mut copy = self.objects[namespace].clone();
        self.delete(namespace);
        copy["metadata"]["uid"] = json!(format!("{:08x}-restored", self.version));
        copy["metadata"]["creationTimestamp"] = json!(self.now() + Duration::from_secs(5));
        if !keeps_managers {
            copy["metadata"]["managedFields"][0]["manager"] = json!("kubectl-create");
        }
        self.store(namespace, Some(copy));
    }

    pub fn create(&mut self, namespace: &str, annotations: Value) {
        self.store(namespace, Some(build_source(namespace, self.version + 1, annotations)));
    }

    pub fn delete(&mut self, namespace: &str) {
        self.store(namespace, None);
    }

    /// Patches the annotations through the webhook. Returns the affected copies and the warnings.
    pub fn annotate_with_review(
        &mut self,
        source_namespace: &str,
        annotations: Value,
    ) -> (Vec<CopyStatus>, Vec<String>) {
        let old = self.objects[source_namespace].clone();
        let mut affected = Vec::new();
        let (stored, mutation) =
            run_admission(&old, &patch_annotations(&old, annotations), |old, new| {
                let update =
                    SourceUpdate { kind: Kind::Secret, old: &old.metadata, new: &new.metadata };
                let Some(write) = update.to_source_write() else {
                    return update.preserve_history();
                };
                let mut result = DryRunResult {
                    unmatched_targets: write.edit().describe_unmatched_targets(
                        source_namespace,
                        &self.namespaces,
                        self.replicator.generation,
                    ),
                    consumers: self.consumers.clone(),
                    has_inventory: self.set.inventories.contains_key(source_namespace),
                    affected_copies: None,
                };
                affected = evaluate_write(&self.observed_state(), &write, self.now());
                result.affected_copies = Some(affected.clone());
                update.build_mutation(&write, &result, &self.policy, self.now())
            });
        if stored != old {
            self.store(source_namespace, Some(stored));
        }
        (affected, mutation.format_warnings(AdmissionMode::Enforce))
    }

    /// Sets the source's `replicate-to` through the webhook. Returns the warnings.
    pub fn set_targets(&mut self, list: impl Into<Value>) -> Vec<String> {
        self.annotate_with_review(SOURCE_NAMESPACE, json!({REPLICATE_TO: list.into()})).1
    }

    pub fn approve(&mut self, value: &str) -> Vec<String> {
        self.annotate_with_review(SOURCE_NAMESPACE, json!({APPROVE: value})).1
    }

    /// Patches the annotations without calling the webhook.
    pub fn annotate_without_review(&mut self, namespace: &str, annotations: Value) {
        self.store(namespace, Some(patch_annotations(&self.objects[namespace], annotations)));
    }

    /// Pushes the source to every target, as the replicator does.
    pub fn push(&mut self, source_namespace: &str) {
        let source = self.objects[source_namespace].clone();
        let targets =
            with_metadata(&source, |metadata| Targets::from_annotations(&metadata.annotations));
        let matcher = targets.matcher(self.replicator.generation, &PatternBudget::default());
        let authorizer = PushAuthorizer::new(Kind::Secret, &self.namespaces, &self.replicator);
        let is_written = |namespace: &&str| {
            *namespace != source_namespace
                && authorizer.may_push(source_namespace, namespace) != Match::No
                && (self.replicator.overwrites_foreign_objects() == Match::Yes
                    || find_conflict(&self.set, source_namespace, namespace).is_none())
        };
        let matched = matcher.matched_namespaces(&self.namespaces).into_iter().filter(is_written);
        let matched: BTreeSet<_> = matched.map(String::from).collect();
        matched.iter().for_each(|namespace| self.push_to(namespace, &source));
    }

    /// A new copy is based on a fixture recorded from the real replicator.
    pub fn push_to(&mut self, namespace: &str, source: &Value) {
        let copy = self.objects.get(namespace).cloned().unwrap_or_else(|| {
            let mut copy = load_fixture("replicator/copies/secret-copy.json");
            let created = json!(self.now() + Duration::from_secs(1));
            let metadata = &mut copy["metadata"];
            metadata["namespace"] = json!(namespace);
            metadata["uid"] = json!(format!("{:08x}-copy", self.version + 1));
            metadata["managedFields"][0]["time"] = created.clone();
            metadata["creationTimestamp"] = created;
            copy
        });
        let version = source["metadata"]["resourceVersion"].clone();
        let mut copy = with_annotation(&copy, REPLICATED_FROM_VERSION, version);
        if self.replicator.generation == Some(ReplicatorGeneration::Current) {
            let [source_namespace, name] =
                [&source["metadata"]["namespace"], &copy["metadata"]["name"]]
                    .map(|value| value.as_str().unwrap());
            let owner = format!("{source_namespace}/{name}");
            copy = with_annotation(&copy, REPLICATED_FROM_SOURCE, owner);
        }
        self.store(namespace, Some(copy));
    }

    pub fn store_inventories(&mut self) {
        let inventories = evaluate(&self.observed_state()).inventories;
        self.set.inventories.clear();
        inventories.into_iter().for_each(|(source_namespace, inventory)| {
            self.store_inventory(&source_namespace, Some(inventory))
        });
    }

    pub fn store_inventory(&mut self, source_namespace: &str, inventory: Option<Inventory>) {
        self.version += 1;
        self.set.inventories.remove(source_namespace);
        let revision =
            Revision { uid: source_namespace.into(), resource_version: self.version.to_string() };
        let stored = inventory.map(|inventory| StoredInventory {
            revision,
            ..StoredInventory::new_unsaved(inventory)
        });
        self.set
            .inventories
            .extend(stored.map(|stored| (source_namespace.into(), Arc::new(stored))));
    }

    /// Discards the controller's in-memory state. A command also sees only what remains.
    pub fn restart(&mut self) {
        let inventories = std::mem::take(&mut self.set.inventories);
        self.set = ReplicationSet { inventories, ..ReplicationSet::default() };
        for object in self.objects.values() {
            with_metadata(object, |metadata| self.set.insert(Kind::Secret, metadata));
        }
        self.is_watching = true;
    }

    /// Runs `apply_changes` while the controller is down, then restarts the controller.
    pub fn run_during_downtime(&mut self, apply_changes: impl FnOnce(&mut Self)) {
        self.is_watching = false;
        apply_changes(self);
        self.restart();
    }

    pub fn observed_state(&self) -> ObservedState<'_> {
        let cleanup = CleanupMode::Enabled { policy: self.policy, release: self.release };
        ObservedState {
            consumers: &self.consumers,
            ..ObservedState::new(&SET_KEY, &self.set, &self.namespaces, &self.replicator, cleanup)
        }
    }

    /// Returns the first status of `namespace`. Problems sort first.
    #[track_caller]
    pub fn get_status(&self, namespace: &str) -> CopyStatus {
        evaluate(&self.observed_state())
            .statuses
            .into_iter()
            .find(|status| status.object.namespace == namespace)
            .unwrap()
    }

    #[track_caller]
    pub fn get_state(&self, namespace: &str) -> CopyState {
        self.get_status(namespace).state
    }

    fn store(&mut self, namespace: &str, mut object: Option<Value>) {
        self.version += 1;
        let (source, copy) = self.set.remove(namespace);
        self.objects.remove(namespace);
        if let Some(object) = &mut object {
            object["metadata"]["resourceVersion"] = json!(self.version.to_string());
            with_metadata(object, |metadata| self.set.insert(Kind::Secret, metadata));
            self.objects.insert(namespace.into(), object.clone());
        }
        if self.is_watching {
            self.set.record_copy_event(namespace, copy);
            if let Some(source) = source.filter(|_| self.namespaces.is_enforced(namespace)) {
                self.set.record_past_version(namespace, source, Instant::now());
            }
        }
    }
}

fn patch_annotations(object: &Value, annotations: Value) -> Value {
    let mut object = object.clone();
    json_patch::merge(&mut object, &json!({"metadata": {"annotations": annotations}}));
    object
}
