//! A snapshot of the simulated cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::deployment::Deployment;
use super::objects::{
    InventoryConfigMap, Labels, NAMESPACES, NamespaceName, PushRecord, Secret, TargetItem,
    TargetSpec, TenantCustomization, format_uid,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WatchStream {
    Secrets,
    Namespaces,
    Inventories,
    /// A replica receives these changes from discovery.
    Deployment,
    /// A replica receives these changes on its Secret watch. The replicator model ignores them.
    PullTargets,
    /// No component watches pods.
    Pods,
}

/// The cluster at one `resourceVersion`.
#[derive(Clone)]
pub struct ClusterState {
    pub committed_at: Instant,
    /// The stream and the namespace of the change that produced this state.
    pub change: (WatchStream, NamespaceName),
    pub deployment: Deployment,
    /// The version at which `deployment` last changed.
    pub deployment_version: u64,
    pub labels: BTreeMap<NamespaceName, Labels>,
    pub secrets: BTreeMap<NamespaceName, Arc<Secret>>,
    /// The inventory ConfigMaps, keyed by source namespace.
    pub inventories: BTreeMap<NamespaceName, Arc<InventoryConfigMap>>,
    /// The namespaces in which a pod or an Issuer references the Secret.
    pub used_namespaces: BTreeSet<NamespaceName>,
    /// The namespaces whose Secret a pull target references.
    pub pulled_namespaces: BTreeSet<NamespaceName>,
}

impl ClusterState {
    pub fn target_spec(&self, namespace: NamespaceName) -> &TargetSpec {
        static EMPTY_SPEC: TargetSpec =
            TargetSpec { items: Vec::new(), has_selector: false, is_selector_unparsable: false };
        self.secrets.get(namespace).map_or(&EMPTY_SPEC, |secret| &secret.target_spec)
    }

    /// Whether the source in `source_namespace` requests a copy in `target`, even if that copy is
    /// blocked. A list that was written since the last rollout has the anchoring of the running
    /// generation.
    pub fn source_targets(&self, source_namespace: NamespaceName, target: NamespaceName) -> bool {
        let Some(secret) = self.secrets.get(source_namespace) else { return false };
        let generation = self.deployment.generation;
        // After an unreviewed or repeated edit, the replicas can't rule out that this list matched
        // the copy before an upgrade: the edit has no recorded time, or the inventory may have the
        // list's digest from its earlier use.
        let is_edit_provable = secret.is_spec_reviewed && !secret.is_spec_repeated;
        if secret.spec_version > self.deployment_version
            && is_edit_provable
            && secret.target_spec.list_matches_only_by_legacy_anchoring(target)
        {
            return secret.target_spec.selects(generation, target, self.labels[target]);
        }
        secret.target_spec.matches_namespace(target, self.labels[target])
    }

    /// Whether the list of the source in `source_namespace` forbids deleting `copy` in `target`.
    /// A match by the legacy anchoring alone does so if the list hasn't changed since the push.
    pub fn is_retained_by_list(
        &self,
        source_namespace: NamespaceName,
        target: NamespaceName,
        copy: &Secret,
    ) -> bool {
        let Some(source) = self.secrets.get(source_namespace) else { return false };
        let is_from_current_list = |push: &PushRecord| {
            push.source_namespace == source_namespace && push.version >= source.spec_version
        };
        if self.deployment.is_known_current()
            && source.target_spec.list_matches_only_by_legacy_anchoring(target)
        {
            return copy.pushes.last().is_some_and(is_from_current_list);
        }
        source.target_spec.list_matches(target)
    }

    /// The namespace in `replicated-from-source`. `None` unless the replicator is known to be of
    /// the current generation, because only that generation maintains the annotation.
    pub fn trusted_owner(&self, copy: &Secret) -> Option<NamespaceName> {
        copy.owner.filter(|_| self.deployment.is_known_current())
    }

    /// The namespaces of the sources whose targets decide whether the copy in `namespace` is kept.
    pub fn candidate_owners(
        &self,
        namespace: NamespaceName,
    ) -> impl Iterator<Item = NamespaceName> + use<> {
        let owner = self.secrets.get(namespace).and_then(|copy| self.trusted_owner(copy));
        NAMESPACES.into_iter().filter(move |name| owner.is_none_or(|owner| owner == *name))
    }

    pub fn is_targeted(&self, target: NamespaceName) -> bool {
        self.candidate_owners(target)
            .any(|source_namespace| self.source_targets(source_namespace, target))
    }

    pub fn is_selector_unmatched(&self, source_namespace: NamespaceName) -> bool {
        NAMESPACES
            .into_iter()
            .all(|namespace| namespace == source_namespace || !self.labels[namespace].is_web_tier)
    }

    pub fn has_unmatched_target(&self, source_namespace: NamespaceName) -> bool {
        let target_spec = self.target_spec(source_namespace);
        target_spec.items.contains(&TargetItem::Typo)
            || (target_spec.has_selector && self.is_selector_unmatched(source_namespace))
    }

    pub fn is_source_ignored(&self, source_namespace: NamespaceName) -> bool {
        self.secrets.get(source_namespace).is_some_and(|source| {
            source.is_source() && source.customizations.contains(&TenantCustomization::Ignore)
        })
    }

    pub fn is_in_inventory(&self, source_namespace: NamespaceName, copy: &Secret) -> bool {
        self.inventories
            .get(source_namespace)
            .is_some_and(|inventory| inventory.uids.contains(&format_uid(copy.uid)))
    }

    /// Whether the copy in `namespace` must be deleted unless it is held.
    pub fn is_orphan(&self, namespace: NamespaceName) -> bool {
        self.secrets.get(namespace).is_some_and(|secret| secret.is_unmodified_copy())
            && !self.is_targeted(namespace)
            && !self.pulled_namespaces.contains(namespace)
            && !self.deployment.is_deletion_excluded(namespace)
            && self
                .candidate_owners(namespace)
                .all(|source_namespace| self.target_spec(source_namespace).is_parsable())
    }
}
