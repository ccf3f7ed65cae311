//! The model's objects: the ground truth of each, and the JSON that the API server returns for it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::deployment::{Generation, SourcePattern};
use super::managed_fields::{CREATE_MANAGER, FieldOwners};
use crate::k8s::names::*;

pub type NamespaceName = &'static str;

/// A source targets only the namespaces after its own, so two sources never push to each other in
/// an endless loop.
pub const NAMESPACES: [NamespaceName; 6] =
    ["home-a", "home-b", "team-a", "team-a-2", "team-c", "zone"];
/// The consumer in this namespace is a cert-manager Issuer. In every other namespace, it is a pod.
pub const ISSUER_NAMESPACE: NamespaceName = "team-c";
/// The UID of the canary's ConfigMap.
pub const RELEASE_UID: &str = "release";
pub const SOURCE_NAMESPACE_COUNT: usize = 2;
/// The name of every Secret. One name is enough, because Secrets with different names never affect
/// each other.
pub const SECRET_NAME: &str = "db-login";

#[derive(Clone, Copy, Debug, Default)]
pub struct Labels {
    pub is_enforced: bool,
    pub mode_since: Timestamp,
    /// Whether the namespace has the label `tier=web`, which a source's selector matches.
    pub is_web_tier: bool,
    /// The value of the Namespace's `allow-push-from` annotation.
    pub allow_push_from: Option<SourcePattern>,
}

impl Labels {
    pub fn to_json(self, namespace: NamespaceName, version: u64) -> Value {
        let mode = if self.is_enforced { "enforce" } else { "observe" };
        let labels = json!({MODE: mode, "tier": if self.is_web_tier { "web" } else { "db" }});
        let fields = json!({"f:metadata": {"f:labels": {format!("f:{MODE}"): {}}}});
        let mut object = json!({"metadata": {
            "name": namespace,
            "resourceVersion": version.to_string(),
            "labels": labels,
            "managedFields": [{"manager": "admin", "time": self.mode_since, "fieldsV1": fields}],
        }});
        if let Some(pattern) = self.allow_push_from {
            object["metadata"]["annotations"] = json!({ALLOW_PUSH_FROM: pattern.as_str()});
        }
        object
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TargetItem {
    Literal(NamespaceName),
    TeamPattern,
    /// A `\Q...\E` pattern, which Go parses and secret-steward can't.
    Quoted(NamespaceName),
    /// `teams-.*`, which matches nothing.
    Typo,
    /// `team-a|zone`. The legacy generation's `^team-a|zone$` also matches `team-a-2`.
    Alternation,
    /// `*`, which matches everything in the legacy generation, and is skipped in the current one.
    /// Only the source in the first namespace has it.
    Wildcard,
    /// The name repeated 257 times, so that the current generation rejects the whole list.
    Oversized(NamespaceName),
}

impl TargetItem {
    /// Whether the item matches `namespace` with the legacy anchoring, which matches a superset of
    /// the current anchoring.
    fn matches(self, namespace: NamespaceName) -> bool {
        match self {
            Self::Literal(name) | Self::Quoted(name) | Self::Oversized(name) => name == namespace,
            Self::Typo => false,
            Self::TeamPattern => namespace.starts_with("team-"),
            Self::Alternation => namespace.starts_with("team-a") || namespace == "zone",
            Self::Wildcard => namespace != NAMESPACES[0],
        }
    }

    fn matches_only_by_legacy_anchoring(self, namespace: NamespaceName) -> bool {
        self == Self::Alternation && namespace == "team-a-2"
    }
}

/// A source's `replicate-to` list and `replicate-to-matching` selector.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TargetSpec {
    pub items: Vec<TargetItem>,
    pub has_selector: bool,
    /// Whether the selector ends in a NUL, which Go parses and secret-steward can't.
    pub is_selector_unparsable: bool,
}

impl TargetSpec {
    pub fn list_matches(&self, namespace: NamespaceName) -> bool {
        self.items.iter().any(|item| item.matches(namespace))
    }

    /// Whether the list matches `namespace` with the legacy anchoring and not with the current one.
    pub fn list_matches_only_by_legacy_anchoring(&self, namespace: NamespaceName) -> bool {
        let mut matching = self.items.iter().filter(|item| item.matches(namespace));
        self.list_matches(namespace)
            && matching.all(|item| item.matches_only_by_legacy_anchoring(namespace))
    }

    /// Whether the list matches `namespace`, and the current generation rejects either the whole
    /// list or each matching item.
    pub fn is_match_rejected(&self, namespace: NamespaceName) -> bool {
        self.list_matches(namespace)
            && !self.list_matches_only_by_legacy_anchoring(namespace)
            && !self.list_selects(Generation::Current, namespace)
    }

    /// Whether a replicator of `generation` treats `namespace` as a target.
    pub fn selects(
        &self,
        generation: Generation,
        namespace: NamespaceName,
        labels: Labels,
    ) -> bool {
        self.list_selects(generation, namespace) || (self.has_selector && labels.is_web_tier)
    }

    fn list_selects(&self, generation: Generation, namespace: NamespaceName) -> bool {
        if generation == Generation::Legacy {
            return self.list_matches(namespace);
        }
        let is_match = |item: &TargetItem| {
            *item != TargetItem::Wildcard
                && item.matches(namespace)
                && !item.matches_only_by_legacy_anchoring(namespace)
        };
        !self.items.iter().any(|item| matches!(item, TargetItem::Oversized(_)))
            && self.items.iter().any(is_match)
    }

    /// Whether the legacy generation deletes in `namespace` when the source is deleted. The
    /// replicator doesn't anchor the items for a deletion, so `*` doesn't compile.
    pub fn matches_unanchored(&self, namespace: NamespaceName) -> bool {
        self.items.iter().any(|item| match item {
            TargetItem::Literal(name) | TargetItem::Quoted(name) | TargetItem::Oversized(name) => {
                namespace.contains(name)
            }
            TargetItem::Wildcard => false,
            TargetItem::TeamPattern | TargetItem::Typo | TargetItem::Alternation => {
                item.matches(namespace)
            }
        })
    }

    pub fn matches_namespace(&self, namespace: NamespaceName, labels: Labels) -> bool {
        self.list_matches(namespace) || (self.has_selector && labels.is_web_tier)
    }

    pub fn is_parsable(&self) -> bool {
        !self.is_selector_unparsable
            && !self.items.iter().any(|item| matches!(item, TargetItem::Quoted(_)))
    }

    fn format_selector(&self) -> Option<String> {
        self.has_selector
            .then(|| if self.is_selector_unparsable { "tier=web\0" } else { "tier=web" }.into())
    }

    fn format_list(&self) -> Option<String> {
        let format_item = |item: &TargetItem| match item {
            TargetItem::Literal(name) => name.to_string(),
            TargetItem::Typo => "teams-.*".into(),
            TargetItem::TeamPattern => "team-.*".into(),
            TargetItem::Quoted(name) => format!(r"(\Q{name}\E)"),
            TargetItem::Alternation => "team-a|zone".into(),
            TargetItem::Wildcard => "*".into(),
            TargetItem::Oversized(name) => [*name; 257].join(","),
        };
        let items: Vec<_> = self.items.iter().map(format_item).collect();
        (!items.is_empty()).then(|| items.join(","))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SecretCreator {
    Replicator,
    #[default]
    Tenant,
    /// A tenant who applied a copy's YAML, including the replicator's annotations.
    Cloner,
    /// A tenant who restored a copy from a backup, including its `managedFields`.
    Restorer,
    /// A `Cloner` whose Secret the replicator has since pushed to.
    FormerCloner,
}

/// A change by which a tenant takes ownership of a Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TenantCustomization {
    Ignore,
    Protect,
    Pull,
    AllowPulls,
    AddKey,
    /// Adds the annotation that `helm install --take-ownership` adds.
    Adopt,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PushRecord {
    pub source_namespace: NamespaceName,
    pub version: u64,
    pub target_spec: TargetSpec,
}

/// A value of the `approve` annotation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Approval {
    /// The approval ID that secret-steward's messages suggest for the edit that replaced this
    /// version.
    ApprovalId(u64),
    Ticket(u64),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Secret {
    pub uid: u64,
    pub version: u64,
    pub creator: SecretCreator,
    pub created_at: Timestamp,
    /// The time of the last change by a user or the replicator.
    pub written_at: Timestamp,
    pub password: u64,
    pub target_spec: TargetSpec,
    /// The version at which `target_spec` last changed.
    pub spec_version: u64,
    /// Whether the webhook reviewed the write at `spec_version`.
    pub is_spec_reviewed: bool,
    /// Whether the Secret in this namespace has had the same `target_spec` before.
    pub is_spec_repeated: bool,
    pub customizations: BTreeSet<TenantCustomization>,
    /// The pushes to this Secret, oldest first.
    pub pushes: Vec<PushRecord>,
    pub pushed_at: Timestamp,
    /// The namespace in `replicated-from-source`.
    pub owner: Option<NamespaceName>,
    /// For each time that a user set `owner`, the version and the new owner's targets at that time.
    pub handovers: Vec<PushRecord>,
    pub field_owners: FieldOwners,
    /// The times at which a replica set `resync`. `resync_count` is the count that was set last.
    pub resync_times: Vec<Timestamp>,
    pub resync_count: Option<String>,
    pub resyncs_since_written: usize,
    /// The `prior-targets` annotation, which only the production code writes and parses.
    pub target_history: Option<String>,
    pub approval: Option<Approval>,
    /// The tickets that the webhook has seen during the lifetime of `target_history`.
    pub used_tickets: BTreeSet<u64>,
    /// The webhook's review of the write that produced `version`. `None` if it wasn't called.
    pub review: Option<ReviewRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReviewRecord {
    /// The value of `approve`, if it is new in this write and therefore takes effect.
    pub new_approval: Option<Approval>,
}

/// An inventory ConfigMap, with the only parts of its content that the model parses.
pub struct InventoryConfigMap {
    pub json: Value,
    pub uids: BTreeSet<String>,
    /// The UIDs of the copies that the inventory marks as used.
    pub used_uids: BTreeSet<String>,
}

pub fn format_uid(uid: u64) -> String {
    format!("{uid:08x}")
}

/// Builds a Secret with a different name that pulls from the Secret in `namespace`.
pub fn build_pull_target(namespace: NamespaceName, version: u64) -> Value {
    json!({"metadata": {
        "name": format!("from-{namespace}"),
        "namespace": "elsewhere",
        "resourceVersion": version.to_string(),
        "annotations": {REPLICATE_FROM: format!("{namespace}/{SECRET_NAME}")},
    }})
}

pub fn build_pod(namespace: NamespaceName) -> Value {
    let volumes = json!([{"secret": {"secretName": SECRET_NAME}}]);
    json!({"metadata": {"name": "app", "namespace": namespace}, "spec": {"volumes": volumes}})
}

pub fn build_issuer(namespace: NamespaceName) -> Value {
    json!({"metadata": {"name": "ca", "namespace": namespace}, "spec": {"ca": {"secretName": SECRET_NAME}}})
}

impl Secret {
    pub fn is_source(&self) -> bool {
        self.target_spec != TargetSpec::default() || self.target_history.is_some()
    }

    pub fn is_unmodified_copy(&self) -> bool {
        self.creator == SecretCreator::Replicator
            && self.customizations.is_empty()
            && !self.is_source()
    }

    pub fn is_unmodified_restore(&self) -> bool {
        !matches!(self.creator, SecretCreator::Replicator | SecretCreator::Tenant)
            && self.customizations.is_empty()
            && !self.is_source()
    }

    pub fn has_restored_data(&self) -> bool {
        matches!(self.creator, SecretCreator::Cloner | SecretCreator::Restorer)
    }

    pub fn has_version_of(&self, source: &Secret) -> bool {
        self.pushes.last().is_some_and(|push| push.version == source.version)
    }

    /// Whether the current generation lets the source in `source_namespace` overwrite it.
    pub fn accepts_push(&self, source_namespace: NamespaceName) -> bool {
        !self.customizations.contains(&TenantCustomization::Pull)
            && self.target_spec == TargetSpec::default()
            && self.owner.map_or(!self.pushes.is_empty(), |owner| owner == source_namespace)
    }

    /// The last push from `source_namespace`, or else the last handover to it.
    pub fn find_origin(&self, source_namespace: NamespaceName) -> Option<&PushRecord> {
        self.handovers
            .iter()
            .chain(&self.pushes)
            .rfind(|push| push.source_namespace == source_namespace)
    }

    pub fn to_json(&self, namespace: NamespaceName) -> Value {
        let value_if = |customization, value: &str| {
            self.customizations.contains(&customization).then(|| value.to_string())
        };
        let last_push = self.pushes.last();
        let approval = self.approval.map(|approval| match approval {
            Approval::ApprovalId(version) => format!("{}-{version}", format_uid(self.uid)),
            Approval::Ticket(number) => format!("OPS-{number}"),
        });
        let annotations = [
            (REPLICATE_TO, self.target_spec.format_list()),
            (REPLICATE_TO_MATCHING, self.target_spec.format_selector()),
            (REPLICATED_FROM_VERSION, last_push.map(|push| push.version.to_string())),
            (REPLICATED_FROM_SOURCE, self.owner.map(|owner| format!("{owner}/{SECRET_NAME}"))),
            (REPLICATED_KEYS, last_push.map(|_| "password".into())),
            (REPLICATE_FROM, value_if(TenantCustomization::Pull, "elsewhere/other")),
            (REPLICATION_ALLOWED, value_if(TenantCustomization::AllowPulls, "true")),
            (IGNORE, value_if(TenantCustomization::Ignore, "true")),
            (PROTECT, value_if(TenantCustomization::Protect, "true")),
            ("meta.helm.sh/release-name", value_if(TenantCustomization::Adopt, "app")),
            (RESYNC_COUNT, self.resync_count.clone()),
            (APPROVE, approval),
            (PRIOR_TARGETS, self.target_history.clone()),
        ];
        let annotations: Value =
            annotations.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        let mut secret = json!({
            "metadata": {
                "name": SECRET_NAME,
                "namespace": namespace,
                "uid": format_uid(self.uid),
                "resourceVersion": self.version.to_string(),
                "creationTimestamp": self.created_at,
            },
            "data": {"password": self.password},
        });
        secret["metadata"]["annotations"] = annotations;
        secret["metadata"]["managedFields"] = self.build_managed_fields().into();
        if self.customizations.contains(&TenantCustomization::AddKey) {
            secret["data"]["own"] = json!("");
        }
        secret
    }

    fn build_managed_fields(&self) -> Vec<Value> {
        let build_entry = |manager, time, fields| {
            let mut build_entry = json!({"manager": manager, "time": time});
            build_entry["fieldsV1"] = fields;
            build_entry
        };
        let mut managers = Vec::new();
        for (manager, fields) in self.field_owners.group_by_manager() {
            let time = match manager {
                CREATE_MANAGER => self.created_at,
                _ if self.field_owners.replicated_at == Some(manager) => self.pushed_at,
                _ => self.created_at.min(self.pushed_at),
            };
            managers.push(build_entry(manager, time, fields));
        }
        if self.customizations.contains(&TenantCustomization::AddKey) {
            managers.push(build_entry(
                "kubectl-edit",
                self.written_at,
                json!({"f:data": {"f:own": {}}}),
            ));
        } else if self.is_source() {
            managers.push(build_entry("kubectl-edit", self.written_at, json!({})));
        }
        managers.extend(self.resync_times.last().map(|time| build_entry(APP, *time, json!({}))));
        managers
    }
}
