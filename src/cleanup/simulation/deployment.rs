//! Models the replicator's Deployment: its generation, flags and rollouts, and which of them the
//! replicas have discovered.

use crate::replication::replicator::config::{ReplicatorConfig, ReplicatorFlags};
use crate::replication::replicator::version;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Generation {
    Legacy,
    Current,
}

/// A value of `-push-allowed-source-namespaces` or of `allow-push-from`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourcePattern {
    Any,
    Exact(&'static str),
    /// `*`, which doesn't compile. As a flag it would stop the replicator from starting.
    Invalid,
}

impl SourcePattern {
    pub fn matches(self, source_namespace: &str) -> bool {
        matches!(self, Self::Any) || matches!(self, Self::Exact(name) if name == source_namespace)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Any => ".*",
            Self::Exact(name) => name,
            Self::Invalid => "*",
        }
    }
}

/// Which parts of the running configuration discovery has given to the replicas.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DiscoveredSettings {
    All,
    /// The flags are unknown, as with `$(VAR)` in `args`.
    GenerationOnly,
    /// The generation is unknown, as with a floating image tag.
    FlagsOnly,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deployment {
    pub generation: Generation,
    /// The executable's file name.
    pub field_manager: &'static str,
    /// Always `None` in the legacy generation, which has no such flag.
    pub push_allowed: Option<SourcePattern>,
    /// `-exclude-namespaces`, which matches substrings.
    pub excluded: Option<&'static str>,
    pub discovered: DiscoveredSettings,
}

impl Deployment {
    pub fn new(generation: Generation) -> Self {
        Self {
            generation,
            field_manager: "replicator",
            push_allowed: (generation == Generation::Current).then_some(SourcePattern::Any),
            excluded: None,
            discovered: DiscoveredSettings::All,
        }
    }

    pub fn is_current(self) -> bool {
        self.generation == Generation::Current
    }

    /// Whether the replicas may rely on the current generation's contract.
    pub fn is_known_current(self) -> bool {
        self.is_current()
            && matches!(
                self.discovered,
                DiscoveredSettings::All | DiscoveredSettings::GenerationOnly
            )
    }

    pub fn is_excluded(self, namespace: &str) -> bool {
        self.excluded.is_some_and(|pattern| namespace.contains(pattern))
    }

    /// The legacy generation also deletes in an excluded namespace.
    pub fn is_deletion_excluded(self, namespace: &str) -> bool {
        self.is_current() && self.is_excluded(namespace)
    }

    pub fn is_push_authorized(
        self,
        source_namespace: &str,
        allow_push_from: Option<SourcePattern>,
    ) -> bool {
        let mut patterns = self.push_allowed.into_iter().chain(allow_push_from);
        !self.is_current() || patterns.any(|pattern| pattern.matches(source_namespace))
    }

    /// Returns the configuration that discovery passes to the index.
    pub fn to_config(self) -> ReplicatorConfig {
        let parse = |list: Option<&str>| Some(list.unwrap_or_default().parse().unwrap());
        let flags = match self.discovered {
            DiscoveredSettings::All | DiscoveredSettings::FlagsOnly => ReplicatorFlags {
                exclude_namespaces: parse(self.excluded),
                push_allowed_source_namespaces: parse(self.push_allowed.map(SourcePattern::as_str)),
                ..ReplicatorFlags::default()
            },
            DiscoveredSettings::GenerationOnly | DiscoveredSettings::Nothing => ReplicatorFlags {
                allow_all: None,
                exclude_namespaces: None,
                push_allowed_source_namespaces: None,
                disabled_kinds: None,
            },
        };
        let generation = match (self.discovered, self.generation) {
            (DiscoveredSettings::FlagsOnly | DiscoveredSettings::Nothing, _) => None,
            (_, Generation::Legacy) => Some(version::ReplicatorGeneration::Legacy),
            (_, Generation::Current) => Some(version::ReplicatorGeneration::Current),
        };
        let service_account = Some("system/replicator".into());
        ReplicatorConfig { version: None, generation, flags, service_account }
    }
}

/// One change of the Deployment. The configuration is unknown from before the old pod stops until
/// after the new one has started.
#[derive(Clone, Copy)]
pub enum Rollout {
    Started { next: Deployment },
    PodReplaced,
}
