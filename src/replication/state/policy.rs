//! The cleanup controller's settings, and the hold policy that they give a target removal.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::replication::replicator::config::ReplicatorConfig;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HoldInUse {
    #[default]
    Always,
    Never,
}

impl FromStr for HoldInUse {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err("the value must be always or never"),
        }
    }
}

/// The namespaces from which the API server sends the replicator's deletes to the webhook.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum RetentionScope {
    All,
    // Before Kubernetes 1.28, a webhook can't select objects by annotation.
    Enrolled,
    #[default]
    Off,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CleanupPolicy {
    pub delay: Duration,
    pub hold_in_use: HoldInUse,
    pub hold_above: Option<usize>,
    /// The controller may not annotate a source to make the replicator push again.
    pub no_resync: bool,
    pub retention: RetentionScope,
}

/// The hold policy of one target removal. It is stored, so that relaxing a setting ends no hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HoldPolicy {
    #[serde(rename = "whileInUse")]
    HoldInUse,
    /// The removal dropped more copies than this limit.
    #[serde(rename = "above")]
    HoldAbove(usize),
}

impl CleanupPolicy {
    /// Retention is off if consumers hold no copy, or if the replicator's requests can't be
    /// identified.
    pub fn effective_retention(&self, replicator: &ReplicatorConfig) -> RetentionScope {
        if self.hold_in_use == HoldInUse::Always && replicator.service_account.is_some() {
            self.retention
        } else {
            RetentionScope::Off
        }
    }

    /// Returns the stricter of the `stored` hold policy and the configured one, for a removal that
    /// drops `copy_count` copies.
    pub fn strictest_hold_policy(
        &self,
        stored: Option<HoldPolicy>,
        copy_count: usize,
    ) -> Option<HoldPolicy> {
        match (stored, self.hold_above) {
            (Some(HoldPolicy::HoldAbove(_)), _) => stored,
            (_, Some(limit)) if copy_count > limit => Some(HoldPolicy::HoldAbove(limit)),
            _ if self.hold_in_use == HoldInUse::Always => Some(HoldPolicy::HoldInUse),
            _ => stored,
        }
    }
}
