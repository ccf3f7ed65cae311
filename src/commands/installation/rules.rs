//! The chart values that the chart stores on the MutatingWebhookConfiguration for the commands.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use serde::Deserialize;

use crate::consumers::rules::groups::ConsumerGroups;
use crate::k8s::enrolment::{Enrolment, EnrolmentRules, Namespaces};
use crate::k8s::kind::Kind;
use crate::k8s::names::APP;
use crate::replication::discovery::rules::overrides::ReplicatorOverrides;
use crate::replication::discovery::rules::resolve::ReplicatorOrigin;
use crate::replication::evaluate::observed_state::{CleanupMode, ObservedState};
use crate::replication::objects::replication_set::{Inventories, ReconcileKey, ReplicationSet};
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::state::policy::{CleanupPolicy, RetentionScope};
use crate::service_accounts::rules::annotations::KeyPattern;

/// The default values equal the chart's defaults.
#[derive(Clone, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ChartSettings {
    pub namespace: String,
    pub guards: bool,
    pub carry_over: bool,
    pub default_mode: Enrolment,
    extra_namespace_terms: Vec<LabelSelectorRequirement>,
    kinds: Vec<String>,
    cleanup_delay: String,
    hold_in_use: String,
    hold_above: Option<usize>,
    /// Empty for a chart up to 0.5, whose server scans no custom resources.
    #[serde(default)]
    pub consumer_groups: ConsumerGroups,
    /// A chart that omits this field has no retention webhook.
    #[serde(default)]
    retention: RetentionScope,
    keep_annotations: Vec<String>,
    replicator: Option<ReplicatorOverrides>,
    /// Charts up to 0.4 write `allow_all` and `exclude_namespaces` instead of `replicator`, even if
    /// the values are not set.
    allow_all: bool,
    exclude_namespaces: Vec<String>,
}

impl Default for ChartSettings {
    fn default() -> Self {
        Self {
            namespace: APP.into(),
            guards: true,
            carry_over: true,
            default_mode: Enrolment::Off,
            extra_namespace_terms: Vec::new(),
            kinds: vec!["secrets".into(), "configmaps".into()],
            cleanup_delay: "30s".into(),
            hold_in_use: "always".into(),
            hold_above: None,
            consumer_groups: ConsumerGroups::chart_default(),
            retention: RetentionScope::All,
            keep_annotations: Vec::new(),
            replicator: None,
            allow_all: false,
            exclude_namespaces: Vec::new(),
        }
    }
}

impl ChartSettings {
    fn kinds(&self) -> impl Iterator<Item = Kind> {
        self.kinds.iter().filter_map(|plural| plural.parse().ok())
    }

    /// Always includes Secrets and ConfigMaps, whose copies can be outdated even if their cleanup
    /// is disabled.
    pub fn kinds_to_read(&self) -> BTreeSet<Kind> {
        self.kinds().chain([Kind::Secret, Kind::ConfigMap]).collect()
    }

    pub fn enrolment_rules(&self) -> EnrolmentRules {
        EnrolmentRules {
            own_namespace: self.namespace.clone(),
            default_mode: self.default_mode,
            extra_terms: self.extra_namespace_terms.clone(),
        }
    }

    pub fn policy(&self) -> CleanupPolicy {
        CleanupPolicy {
            delay: humantime::parse_duration(&self.cleanup_delay).unwrap_or(Duration::ZERO),
            hold_in_use: self.hold_in_use.parse().unwrap_or_default(),
            hold_above: self.hold_above,
            retention: self.retention,
            ..CleanupPolicy::default()
        }
    }

    pub fn replicator_overrides(&self) -> ReplicatorOverrides {
        self.replicator.clone().unwrap_or_else(|| {
            let exclusions = Some(self.exclude_namespaces.clone()).filter(|list| !list.is_empty());
            ReplicatorOverrides {
                allow_all: self.allow_all.then_some(true),
                exclude_namespaces: exclusions.and_then(|list| list.try_into().ok()),
                ..ReplicatorOverrides::default()
            }
        })
    }

    /// The chart turns the server's discovery off if no feature needs it.
    pub fn discovers_replicator(&self) -> bool {
        self.guards || !self.kinds.is_empty()
    }

    pub fn keep_annotations(&self) -> Vec<KeyPattern> {
        self.keep_annotations.iter().filter_map(|pattern| pattern.parse().ok()).collect()
    }
}

/// The default value describes a cluster without secret-steward, before any read.
#[derive(Clone, Default)]
pub struct Installation {
    pub presence: WebhookPresence,
    pub settings: ChartSettings,
    pub replicator: ReplicatorConfig,
    pub replicator_origin: ReplicatorOrigin,
    /// True if `replicator` is the server's result, and false if this command ran the discovery.
    pub is_replicator_published: bool,
    /// True if the MutatingWebhookConfiguration exists, but its settings annotation is missing or
    /// invalid.
    pub has_invalid_settings: bool,
    /// The chart's `appVersion`.
    pub version: Option<String>,
    pub inventories: Inventories,
    pub can_list_inventories: bool,
    pub namespaces: Namespaces,
    pub can_list_namespaces: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum WebhookPresence {
    Installed,
    #[default]
    Absent,
    /// RBAC forbids reading the webhook configuration.
    Forbidden,
}

impl Installation {
    pub fn build_observed_state<'a>(
        &'a self,
        key: &'a ReconcileKey,
        replication_set: &'a ReplicationSet,
    ) -> ObservedState<'a> {
        ObservedState::new(
            key,
            replication_set,
            &self.namespaces,
            &self.replicator,
            self.cleanup_mode(key.kind),
        )
    }

    /// Returns `enforce`, `observe` or `none`, or `None` if `namespace` is unknown.
    pub fn mode(&self, namespace: &str) -> Option<&'static str> {
        self.namespaces.contains(namespace).then(|| self.namespaces.enrolment(namespace).name())
    }

    pub fn cleanup_mode(&self, kind: Kind) -> CleanupMode<'_> {
        if self.presence == WebhookPresence::Absent {
            CleanupMode::NotInstalled
        } else if !self.settings.kinds().any(|enabled_kind| enabled_kind == kind) {
            if self.format_unknown_settings().is_some() {
                CleanupMode::Unknown
            } else {
                CleanupMode::DisabledForKind
            }
        } else if self.can_list_inventories {
            CleanupMode::Enabled {
                policy: self.settings.policy(),
                release: &self.inventories.release,
            }
        } else {
            CleanupMode::Unknown
        }
    }

    /// Returns the reason why `settings` holds only the chart's defaults, if the real settings are
    /// unknown.
    pub fn unknown_settings_cause(&self) -> Option<&'static str> {
        if self.presence == WebhookPresence::Forbidden {
            Some("you are not allowed to get the MutatingWebhookConfiguration secret-steward")
        } else if self.has_invalid_settings {
            Some("the MutatingWebhookConfiguration has no valid secret-steward.io/settings")
        } else {
            None
        }
    }

    /// If the settings are unknown, returns a clause that follows "cannot determine" and states the
    /// assumed defaults.
    pub fn format_unknown_settings(&self) -> Option<String> {
        let cause = self.unknown_settings_cause()?;
        Some(format!(
            "whether secret-steward is installed, and with which settings: {cause}. The defaults \
             are assumed"
        ))
    }

    /// Returns the clause that follows "cannot determine" for a copy in the state `untargeted`.
    pub fn format_unknown_holds(&self) -> String {
        format!(
            "which copies are held or due: that requires permission to list namespaces, and the \
             ConfigMaps in {}",
            self.settings.namespace
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ignores_default_values_of_older_charts() {
        for (settings, expected) in [
            (json!({"allowAll": false, "excludeNamespaces": []}), ""),
            (json!({"allowAll": true, "excludeNamespaces": ["a"]}), "allowAll excludeNamespaces"),
            (json!({"allowAll": false, "replicator": {"allowAll": false}}), "allowAll"),
        ] {
            let overrides = ChartSettings::deserialize(&settings).unwrap().replicator_overrides();
            assert_eq!(overrides.chart_values().join(" ").replace("replicator.", ""), expected);
        }
    }
}
