//! How the cluster's replicator is configured, and the behaviour that follows from it.
//!
//! A field that is `None` is unknown. A method then returns `Match::Unknown`, unless every possible
//! value gives the same result.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::matching::Match;
use super::namespace_patterns::NamespacePatterns;
use super::version::{ReplicatorGeneration, ReplicatorVersion};
use crate::k8s::kind::Kind;

/// The default has an unknown generation and the replicator's default flags.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicatorConfig {
    /// For display only. A flag can prove the generation of an image whose tag is not a version.
    pub version: Option<ReplicatorVersion>,
    pub generation: Option<ReplicatorGeneration>,
    pub flags: ReplicatorFlags,
    /// As `NAMESPACE/NAME`.
    pub service_account: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicatorFlags {
    /// `-allow-all`: a pull needs no `replication-allowed`.
    pub allow_all: Option<bool>,
    /// `-exclude-namespaces`.
    pub exclude_namespaces: Option<NamespacePatterns>,
    /// `-push-allowed-source-namespaces`.
    pub push_allowed_source_namespaces: Option<NamespacePatterns>,
    /// The kinds that a flag such as `-replicate-secrets=false` turns off.
    pub disabled_kinds: Option<BTreeSet<Kind>>,
}

/// The replicator's own defaults.
impl Default for ReplicatorFlags {
    fn default() -> Self {
        Self {
            allow_all: Some(false),
            exclude_namespaces: Some(NamespacePatterns::default()),
            push_allowed_source_namespaces: Some(NamespacePatterns::default()),
            disabled_kinds: Some(BTreeSet::new()),
        }
    }
}

impl ReplicatorFlags {
    pub const UNKNOWN: Self = Self {
        allow_all: None,
        exclude_namespaces: None,
        push_allowed_source_namespaces: None,
        disabled_kinds: None,
    };

    pub fn has_unknown(&self) -> bool {
        self.allow_all.is_none()
            || self.exclude_namespaces.is_none()
            || self.push_allowed_source_namespaces.is_none()
            || self.disabled_kinds.is_none()
    }
}

/// A part of the configuration that one chart value sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ReplicatorSetting {
    Version,
    PushAllowedSourceNamespaces,
    ExcludeNamespaces,
    DisabledKinds,
    AllowAll,
}

impl ReplicatorSetting {
    pub fn chart_value(self) -> &'static str {
        match self {
            Self::Version => "replicator.version",
            Self::PushAllowedSourceNamespaces => "replicator.pushAllowedSourceNamespaces",
            Self::ExcludeNamespaces => "replicator.excludeNamespaces",
            Self::DisabledKinds => "replicator.disabledKinds",
            Self::AllowAll => "replicator.allowAll",
        }
    }
}

impl ReplicatorConfig {
    /// The unknown settings that an evaluation can depend on, the most significant first.
    pub fn unknown_settings(&self) -> impl Iterator<Item = ReplicatorSetting> {
        let flags = &self.flags;
        let authorizes_pushes = self.generation != Some(ReplicatorGeneration::Legacy);
        [
            (self.generation.is_none(), ReplicatorSetting::Version),
            (
                authorizes_pushes && flags.push_allowed_source_namespaces.is_none(),
                ReplicatorSetting::PushAllowedSourceNamespaces,
            ),
            (flags.exclude_namespaces.is_none(), ReplicatorSetting::ExcludeNamespaces),
            (flags.disabled_kinds.is_none(), ReplicatorSetting::DisabledKinds),
            (flags.allow_all.is_none(), ReplicatorSetting::AllowAll),
        ]
        .into_iter()
        .filter_map(|(is_unknown, setting)| is_unknown.then_some(setting))
    }

    /// This configuration under each generation that it may have, the current one first.
    pub fn possible_configs(&self) -> impl Iterator<Item = Self> {
        [ReplicatorGeneration::Current, ReplicatorGeneration::Legacy]
            .into_iter()
            .filter(|generation| self.generation.is_none_or(|known| known == *generation))
            .map(|generation| Self { generation: Some(generation), ..self.clone() })
    }

    /// Whether `username` is known to be that of the replicator's ServiceAccount.
    pub fn has_username(&self, username: &str) -> bool {
        let account = self.service_account.as_ref().and_then(|account| account.split_once('/'));
        let caller = username.strip_prefix("system:serviceaccount:");
        account.is_some() && account == caller.and_then(|caller| caller.split_once(':'))
    }

    pub fn is_kind_disabled(&self, kind: Kind) -> Match {
        self.flags.disabled_kinds.as_ref().map(|kinds| kinds.contains(&kind)).into()
    }

    /// Whether a push overwrites an object that is not a copy of the pushing source.
    pub fn overwrites_foreign_objects(&self) -> Match {
        self.select_by_generation(Match::Yes, Match::No)
    }

    /// Whether deleting a source also deletes objects that are not its copies.
    pub fn deletes_foreign_objects(&self) -> Match {
        self.select_by_generation(Match::Yes, Match::No)
    }

    /// Whether an item such as `dev|qa` also matches `dev-2`.
    pub fn matches_partial_names(&self) -> Match {
        self.select_by_generation(Match::Yes, Match::No)
    }

    /// Whether `keep-owner-references` also copies owners that are not cluster-scoped.
    pub fn copies_namespaced_owners(&self) -> Match {
        self.select_by_generation(Match::Yes, Match::No)
    }

    /// Whether objects in `source_namespace` may be pushed without the target's `allow-push-from`.
    pub fn may_push_everywhere(&self, source_namespace: &str) -> Match {
        let allowed = self.flags.push_allowed_source_namespaces.as_ref();
        self.select_by_generation(
            Match::Yes,
            allowed.map(|list| list.matches_full_name(source_namespace)).into(),
        )
    }

    /// Whether any namespace may pull an object of `kind`, whatever the object's allow list says.
    pub fn allows_any_pull(&self, kind: Kind) -> Match {
        let skips_allow_list =
            self.select_by_generation((kind == Kind::ConfigMap).into(), Match::No);
        skips_allow_list.or(self.flags.allow_all.into())
    }

    /// Whether `-exclude-namespaces` stops pushes of `kind` to `namespace`.
    pub fn excludes_pushes(&self, kind: Kind, namespace: &str) -> Match {
        let is_listed = self.is_listed_as_excluded(namespace);
        self.select_by_generation(is_listed.and(kind.has_keys().into()), is_listed)
    }

    /// Whether `-exclude-namespaces` stops every write to `namespace`, pulls and deletes included.
    pub fn excludes_all_writes(&self, namespace: &str) -> Match {
        self.select_by_generation(Match::No, self.is_listed_as_excluded(namespace))
    }

    fn is_listed_as_excluded(&self, namespace: &str) -> Match {
        self.flags.exclude_namespaces.as_ref().map(|list| list.matches_substring(namespace)).into()
    }

    fn select_by_generation(&self, legacy: Match, current: Match) -> Match {
        Match::for_generation(self.generation, legacy, current)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Match::{No, Unknown, Yes};

    /// Returns the results for the legacy, the current and an unknown generation.
    fn query_generations(
        flags: &ReplicatorFlags,
        query: impl Fn(&ReplicatorConfig) -> Match,
    ) -> [Match; 3] {
        [Some(ReplicatorGeneration::Legacy), Some(ReplicatorGeneration::Current), None].map(
            |generation| {
                query(&ReplicatorConfig { generation, flags: flags.clone(), ..Default::default() })
            },
        )
    }

    #[test]
    fn unknown_generation_is_definite_only_if_both_agree() {
        let flags = ReplicatorFlags {
            exclude_namespaces: "kube".parse().ok(),
            push_allowed_source_namespaces: "platform".parse().ok(),
            ..ReplicatorFlags::default()
        };
        let may_push = |name| query_generations(&flags, |config| config.may_push_everywhere(name));
        assert_eq!(may_push("platform"), [Yes, Yes, Yes]);
        assert_eq!(may_push("platform-2"), [Yes, No, Unknown]);

        let excludes =
            |kind| query_generations(&flags, |config| config.excludes_pushes(kind, "kube-system"));
        assert_eq!(excludes(Kind::Secret), [Yes, Yes, Yes]);
        assert_eq!(excludes(Kind::RoleBinding), [No, Yes, Unknown]);

        let allows_pull = |kind| query_generations(&flags, |config| config.allows_any_pull(kind));
        assert_eq!(allows_pull(Kind::Secret), [No, No, No]);
        assert_eq!(allows_pull(Kind::ConfigMap), [Yes, No, Unknown]);
    }

    #[test]
    fn unknown_flag_affects_only_generation_that_applies_it() {
        let flags = ReplicatorFlags { exclude_namespaces: None, ..ReplicatorFlags::default() };
        let results = query_generations(&flags, |config| config.excludes_all_writes("team-a"));
        assert_eq!(results, [No, Unknown, Unknown]);
    }
}
