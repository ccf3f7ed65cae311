//! Namespace enrolment: the mode that a namespace's labels select, and the set of known namespaces.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use kube::core::{Expression, SelectorExt};
use serde::{Deserialize, Serialize};

use super::managed_fields::parse_managers;
use super::names::{ALLOW_PUSH_FROM, MODE, REPAIR, is_exempt};
use super::namespace_search::NamespaceSearchIndex;
use super::object::{Labels, Metadata};

/// A namespace's mode. The variants are the values of the `secret-steward.io/mode` label.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Enrolment {
    #[default]
    Off,
    Observe,
    Enforce,
}

impl Enrolment {
    /// Returns the name used in command output and metric labels.
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "none",
            Self::Observe => "observe",
            Self::Enforce => "enforce",
        }
    }
}

/// The rules that decide which namespaces are enrolled. The chart builds the webhooks'
/// `namespaceSelector` from the same values.
#[derive(Clone, Default)]
pub struct EnrolmentRules {
    /// The namespace that secret-steward runs in.
    pub own_namespace: String,
    pub default_mode: Enrolment,
    /// Label requirements that an enrolled namespace must all satisfy.
    pub extra_terms: Vec<LabelSelectorRequirement>,
}

impl EnrolmentRules {
    pub fn evaluate(&self, namespace: &str, labels: &Labels) -> Enrolment {
        if !self.can_enrol(namespace)
            || !self.extra_terms.iter().all(|term| matches_requirement(labels, term))
        {
            return Enrolment::Off;
        }
        match labels.get(MODE).map(String::as_str) {
            None => self.default_mode,
            Some("enforce") => Enrolment::Enforce,
            Some("observe") => Enrolment::Observe,
            Some(_) => Enrolment::Off,
        }
    }

    pub fn is_repair_enabled(&self, namespace: &str, labels: &Labels) -> bool {
        self.evaluate(namespace, labels) == Enrolment::Enforce
            && labels.get(REPAIR).is_some_and(|value| value == "true")
    }

    pub fn can_enrol(&self, namespace: &str) -> bool {
        !is_exempt(namespace, &self.own_namespace)
    }

    /// Returns the reason if the namespace has a mode label other than `off` but is not enrolled.
    pub fn ineffective_label_reason(&self, namespace: &str, labels: &Labels) -> Option<String> {
        let value = labels.get(MODE)?;
        if value == "off" || self.evaluate(namespace, labels) != Enrolment::Off {
            None
        } else if !self.can_enrol(namespace) {
            Some(format!("kube-system and {} cannot be enrolled", self.own_namespace))
        } else if value == "enforce" || value == "observe" {
            Some("webhook.extraNamespaceTerms excludes this namespace".into())
        } else {
            Some("the value must be enforce, observe or off, and any other value means off".into())
        }
    }
}

fn matches_requirement(labels: &Labels, term: &LabelSelectorRequirement) -> bool {
    Expression::try_from(term.clone()).is_ok_and(|expression| expression.matches(labels))
}

/// The cached fields of one namespace.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KnownNamespace {
    pub labels: Labels,
    /// The API server rejects new objects in a terminating namespace.
    pub is_terminating: bool,
    /// The time of the last write by the field manager that owns the mode label. The namespace has
    /// had its mode since at least this time. Without the label, it is the Unix epoch.
    pub mode_since: Timestamp,
    /// The unparsed value of the replicator's `allow-push-from` annotation.
    pub allow_push_from: Option<String>,
}

impl KnownNamespace {
    pub fn from_metadata(namespace: &Metadata) -> Self {
        let label_owners =
            parse_managers(namespace).into_iter().filter(|manager| manager.owns_label(MODE));
        Self {
            labels: namespace.labels(),
            is_terminating: namespace.is_terminating(),
            mode_since: label_owners.filter_map(|manager| manager.time).min().unwrap_or_default(),
            allow_push_from: namespace.annotations.get(ALLOW_PUSH_FROM),
        }
    }
}

/// The known namespaces, and the rules that enrol them.
#[derive(Clone, Default)]
pub struct Namespaces {
    pub rules: EnrolmentRules,
    by_name: BTreeMap<String, KnownNamespace>,
    /// Built lazily, and discarded whenever a namespace changes.
    search_index: OnceLock<Arc<NamespaceSearchIndex>>,
}

impl Namespaces {
    pub fn new(rules: EnrolmentRules) -> Self {
        Self { rules, ..Self::default() }
    }

    pub fn add(&mut self, namespace: &Metadata) {
        self.set(&namespace.name, Some(KnownNamespace::from_metadata(namespace)));
    }

    /// Stores `namespace` under `name`, or removes the entry if `namespace` is `None`.
    pub fn set(&mut self, name: &str, namespace: Option<KnownNamespace>) {
        self.search_index.take();
        match namespace {
            Some(namespace) => self.by_name.insert(name.into(), namespace),
            None => self.by_name.remove(name),
        };
    }

    pub fn get(&self, name: &str) -> Option<&KnownNamespace> {
        self.by_name.get(name)
    }

    /// Returns the stored key equal to `name`, which has the lifetime of `self`.
    pub fn find_name(&self, name: &str) -> Option<&str> {
        self.by_name.get_key_value(name).map(|(name, _)| name.as_str())
    }

    /// Whether a `NotIn` or `DoesNotExist` term excludes the namespace. Only those terms apply to the
    /// webhook entries that need no enrolment.
    pub fn is_excluded_by_terms(&self, name: &str) -> bool {
        let Some(labels) = self.labels(name) else { return false };
        self.rules.extra_terms.iter().any(|term| {
            matches!(term.operator.as_str(), "NotIn" | "DoesNotExist")
                && !matches_requirement(labels, term)
        })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn labels(&self, name: &str) -> Option<&Labels> {
        self.get(name).map(|namespace| &namespace.labels)
    }

    pub fn is_terminating(&self, name: &str) -> bool {
        self.get(name).is_some_and(|namespace| namespace.is_terminating)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    pub fn search_index(&self) -> &NamespaceSearchIndex {
        self.search_index.get_or_init(|| {
            let labelled =
                self.by_name.iter().map(|(name, namespace)| (name.as_str(), &namespace.labels));
            Arc::new(NamespaceSearchIndex::new(labelled))
        })
    }

    pub fn enrolment(&self, name: &str) -> Enrolment {
        match self.labels(name) {
            Some(labels) => self.rules.evaluate(name, labels),
            None => Enrolment::Off,
        }
    }

    pub fn ineffective_label_reason(&self, name: &str) -> Option<String> {
        self.rules.ineffective_label_reason(name, self.labels(name)?)
    }

    pub fn is_enforced(&self, name: &str) -> bool {
        self.enrolment(name) == Enrolment::Enforce
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn extra_terms_override_label_and_label_overrides_default() {
        let terms = json!([{"key": "tier", "operator": "NotIn", "values": ["system"]}]);
        let rules = EnrolmentRules {
            own_namespace: "own".into(),
            default_mode: Enrolment::Enforce,
            extra_terms: serde_json::from_value(terms).unwrap(),
        };
        for (name, labels, expected, expected_reason) in [
            ("a", json!({}), Enrolment::Enforce, ""),
            ("a", json!({REPAIR: "true"}), Enrolment::Enforce, ""),
            ("a", json!({REPAIR: "true", MODE: "observe"}), Enrolment::Observe, ""),
            ("a", json!({MODE: "observe"}), Enrolment::Observe, ""),
            ("a", json!({MODE: "off"}), Enrolment::Off, ""),
            ("a", json!({MODE: "Enforce"}), Enrolment::Off, "the value must be"),
            ("a", json!({"tier": "system"}), Enrolment::Off, ""),
            ("a", json!({"tier": "system", MODE: "enforce"}), Enrolment::Off, "webhook.extra"),
            ("kube-system", json!({}), Enrolment::Off, ""),
            ("own", json!({MODE: "enforce"}), Enrolment::Off, "kube-system and own"),
        ] {
            let labels = serde_json::from_value(labels).unwrap();
            assert_eq!(rules.evaluate(name, &labels), expected, "{name} {labels:?}");
            let expects_repair = expected == Enrolment::Enforce && labels.contains_key(REPAIR);
            assert_eq!(rules.is_repair_enabled(name, &labels), expects_repair, "{labels:?}");
            let reason = rules.ineffective_label_reason(name, &labels).unwrap_or_default();
            assert!(
                reason.starts_with(expected_reason)
                    && reason.is_empty() == expected_reason.is_empty(),
                "{reason}"
            );
        }
    }
}
