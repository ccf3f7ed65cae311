//! Decides which stale pod of one owner to evict next, if any.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::renewal::StalenessConfidence;
use super::staleness::{IdentitySnapshot, StaleReason};
use super::workload::Workload;
use crate::k8s::pod::Pod;

/// The minimum age of a ServiceAccount before its pods are evicted. A ServiceAccount that is
/// re-created in a tight loop never reaches this age.
const MIN_ACCOUNT_AGE: SignedDuration = SignedDuration::from_secs(5);
/// The time that a recorded eviction, possibly by another replica, may take to appear in the pod
/// list.
const IN_FLIGHT_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);
/// For this long after an eviction, a stale replacement pod blocks further evictions.
const LOOP_DETECTION_WINDOW: SignedDuration = SignedDuration::from_mins(30);
/// The maximum number of consecutive repairs that each follow the previous eviction within
/// `LOOP_DETECTION_WINDOW`. It ends the loop of a pod whose start re-creates its ServiceAccount.
const MAX_REPEATED_REPAIRS: u32 = 10;
/// The TTL of an [`EvictionRecord`]. It limits how long a missing replacement pod blocks the next
/// eviction.
const RECORD_TTL: SignedDuration = SignedDuration::from_hours(24);

/// After this timeout, a wait for the owner's other pods is reported, and a terminating pod is
/// assumed to be stuck on an unreachable node.
const POD_WAIT_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);
/// The maximum number of an owner's pods to try in one scan, if PodDisruptionBudgets reject the
/// evictions.
const MAX_CANDIDATES: usize = 5;

/// The last eviction of one owner's pods. All replicas share the record, and write it before they
/// evict.
///
/// The JSON is a stored format, and must stay compatible. A record that fails to parse is ignored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EvictionRecord {
    pod_uid: String,
    #[serde(rename = "at")]
    evicted_at: Timestamp,
    /// The creation time of the owner's newest pod when the repair began. A pod created later is a
    /// replacement.
    #[serde(rename = "originalsUntil")]
    replacement_cutoff: Timestamp,
    /// The number of pods that must be ready again before another ready pod is evicted.
    #[serde(rename = "ready")]
    required_ready_count: usize,
    /// The name of the evicted pod's stale token Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
    /// The number of repairs that began within `LOOP_DETECTION_WINDOW` of the previous eviction,
    /// because the ServiceAccount was re-created again. `None` for a first repair.
    #[serde(rename = "repeats", skip_serializing_if = "Option::is_none")]
    repeat_count: Option<u32>,
}

impl EvictionRecord {
    pub fn is_expired(&self, now: Timestamp) -> bool {
        now.duration_since(self.evicted_at) > RECORD_TTL
    }
}

/// The reason why a stale pod is not evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EvictionBlocker {
    Ignored,
    NoReplacement,
    NoAccount,
    NoToken,
    MayBeRenewed,
    AudienceTokenOnly,
    TemplateMountsSecret,
    RevisionMismatch,
    Misscheduled,
    OwnerDegraded,
    ReplacementStale,
    RepeatLimitReached,
    /// The ServiceAccount is younger than `MIN_ACCOUNT_AGE`, or the owner's status is behind its
    /// spec. This is transient, and is not reported.
    Stabilizing,
    /// The pod waits for the eviction or readiness of another pod. This is transient, and is not
    /// reported.
    Queued,
}

impl EvictionBlocker {
    /// Returns the text for the `RepairHeld` Event, or `None` for a transient reason.
    pub fn message(self) -> Option<&'static str> {
        Some(match self {
            Self::Ignored => {
                "the pod, its owner or its ServiceAccount has secret-steward.io/ignore"
            }
            Self::NoReplacement => {
                "no ReplicaSet, ReplicationController, DaemonSet or StatefulSet would replace the \
                 pod"
            }
            Self::NoAccount => "the pod's ServiceAccount does not exist",
            Self::NoToken => "the pod's ServiceAccount lists no valid token",
            Self::MayBeRenewed => "the pod's token may have been renewed",
            Self::AudienceTokenOnly => {
                "only a token with an audience is stale, and its service may still accept it"
            }
            Self::TemplateMountsSecret => {
                "the owner's pod template names the same Secret, so a replacement would be stale \
                 too"
            }
            Self::RevisionMismatch => {
                "the replacement pod would have another revision of the template, and \
                 secret-steward never starts a rollout"
            }
            Self::Misscheduled => "the DaemonSet has pods on nodes where it would not replace them",
            Self::OwnerDegraded => "the pod's owner has other pods that are missing or not ready",
            Self::ReplacementStale => {
                "a pod that replaced an evicted one is also stale, so eviction has no effect"
            }
            Self::RepeatLimitReached => {
                "the ServiceAccount was re-created after each of the last 10 repairs, so evictions \
                 are suspended for 30 minutes"
            }
            Self::Stabilizing | Self::Queued => return None,
        })
    }

    /// Whether this reason can clear without a watch event for a pod, a ServiceAccount or a token
    /// Secret.
    pub fn needs_polling(self) -> bool {
        !matches!(
            self,
            Self::Ignored
                | Self::NoReplacement
                | Self::NoAccount
                | Self::NoToken
                | Self::MayBeRenewed
                | Self::AudienceTokenOnly
        )
    }
}

/// The inputs of the eviction decision for one owner.
pub struct OwnerState<'a> {
    /// `None` if no controller would replace an evicted pod.
    pub workload: Option<&'a Workload>,
    /// The full pod manifests, keyed by pod UID. Empty unless [`Workload::needs_manifests`] is
    /// true.
    pub manifests: &'a BTreeMap<String, Value>,
    pub last_eviction: Option<&'a EvictionRecord>,
    pub identities: &'a IdentitySnapshot,
    /// True if the cluster generates a token Secret for each ServiceAccount.
    pub generates_tokens: bool,
}

#[derive(Debug, Default)]
pub struct EvictionDecision<'a> {
    /// The pods to try in order, until the API server accepts one eviction. Each has the record to
    /// write before its eviction.
    pub candidates: Vec<(&'a Pod, EvictionRecord)>,
    pub blocked: Vec<(&'a Pod, EvictionBlocker)>,
}

impl OwnerState<'_> {
    /// Decides for each stale pod whether it is a candidate or blocked. `pods` must contain all of
    /// the owner's pods, stale or not, sorted by name.
    pub fn plan_evictions<'p>(&self, pods: &[&'p Pod], now: Timestamp) -> EvictionDecision<'p> {
        let mut stale_pods = Vec::new();
        for pod in pods {
            if let Some(stale_reason) = self.identities.find_stale_reason(pod, now) {
                stale_pods.push((*pod, stale_reason));
            }
        }
        // Evicting an unready pod does not reduce availability, so unready pods come first.
        stale_pods.sort_by_key(|(pod, _)| pod.is_ready);
        let is_looping = stale_pods
            .iter()
            .any(|(pod, stale_reason)| self.is_stale_replacement(pod, stale_reason, now));
        let is_in_flight = self.is_eviction_in_flight(pods, now);
        let is_fully_available = self.is_fully_available(pods, now);
        let newest_pod_time = pods.iter().map(|pod| pod.created_at).max().unwrap_or(now);
        let is_new_fault = stale_pods.iter().any(|(pod, _)| self.has_new_account(pod));
        let (replacement_cutoff, repeat_count) = match self.find_recent_eviction(now) {
            None => (newest_pod_time, None),
            Some(eviction) if is_new_fault => {
                (newest_pod_time, Some(eviction.repeat_count.unwrap_or(0).saturating_add(1)))
            }
            Some(eviction) => (eviction.replacement_cutoff, eviction.repeat_count),
        };

        let mut decision = EvictionDecision::default();
        for (pod, stale_reason) in stale_pods {
            let block_reason = if let Some(reason) = self.find_block_reason(pod, &stale_reason, now)
            {
                Some(reason)
            } else if is_looping {
                Some(EvictionBlocker::ReplacementStale)
            } else if repeat_count >= Some(MAX_REPEATED_REPAIRS) {
                Some(EvictionBlocker::RepeatLimitReached)
            } else if is_in_flight || (pod.is_ready && !is_fully_available) {
                let is_overdue = self.time_since_last_eviction(now) >= POD_WAIT_TIMEOUT;
                Some(if is_overdue {
                    EvictionBlocker::OwnerDegraded
                } else {
                    EvictionBlocker::Queued
                })
            } else if !decision.can_add_candidate(pod) {
                Some(EvictionBlocker::Queued)
            } else {
                None
            };
            if let Some(block_reason) = block_reason {
                decision.blocked.push((pod, block_reason));
                continue;
            }
            let eviction = EvictionRecord {
                pod_uid: pod.uid.clone(),
                evicted_at: now,
                replacement_cutoff,
                required_ready_count: count_ready_pods(pods).max(self.previous_ready_count()),
                secret: stale_reason.secret().map(String::from),
                repeat_count,
            };
            decision.candidates.push((pod, eviction));
        }
        decision
    }

    /// Whether the stale `pod` replaced an evicted pod, which shows that eviction does not fix the
    /// token.
    fn is_stale_replacement(&self, pod: &Pod, stale_reason: &StaleReason, now: Timestamp) -> bool {
        let Some(last_eviction) = self.last_eviction else { return false };
        let is_same_fault = self.find_recent_eviction(now).is_some() && !self.has_new_account(pod);
        // If a replacement mounts the same stale Secret, later replacements will too, so
        // `LOOP_DETECTION_WINDOW` does not apply.
        let is_same_secret = last_eviction.secret.is_some()
            && stale_reason.secret() == last_eviction.secret.as_deref();
        pod.created_at > last_eviction.replacement_cutoff && (is_same_fault || is_same_secret)
    }

    /// Whether the ServiceAccount of `pod` has another UID than at the last eviction. The
    /// ServiceAccount of that eviction was at least `MIN_ACCOUNT_AGE` old.
    fn has_new_account(&self, pod: &Pod) -> bool {
        let account = self.identities.account(&pod.service_account);
        account.zip(self.last_eviction).is_some_and(|(account, last_eviction)| {
            last_eviction.evicted_at.duration_since(account.created_at) < MIN_ACCOUNT_AGE
        })
    }

    fn find_recent_eviction(&self, now: Timestamp) -> Option<&EvictionRecord> {
        self.last_eviction.filter(|_| self.time_since_last_eviction(now) < LOOP_DETECTION_WINDOW)
    }

    fn find_block_reason(
        &self,
        pod: &Pod,
        stale_reason: &StaleReason,
        now: Timestamp,
    ) -> Option<EvictionBlocker> {
        let account =
            self.identities.account(&pod.service_account).filter(|account| !account.is_terminating);
        if pod.is_ignored
            || self.workload.is_some_and(|workload| workload.ignored)
            || account.is_some_and(|account| account.is_ignored)
        {
            return Some(EvictionBlocker::Ignored);
        }
        let Some(workload) = self.workload else { return Some(EvictionBlocker::NoReplacement) };
        let Some(account) = account else { return Some(EvictionBlocker::NoAccount) };
        if !workload.is_generation_observed()
            || now.duration_since(account.created_at) < MIN_ACCOUNT_AGE
        {
            Some(EvictionBlocker::Stabilizing)
        } else if matches!(stale_reason, StaleReason::AccountRecreated(token) if token.confidence == StalenessConfidence::Possible)
        {
            Some(EvictionBlocker::MayBeRenewed)
        } else if matches!(stale_reason, StaleReason::AudienceTokenOutdated(_)) {
            Some(EvictionBlocker::AudienceTokenOnly)
        } else if workload.desired_replicas() == 0 {
            Some(EvictionBlocker::NoReplacement)
        } else if workload.has_misscheduled_pods() {
            Some(EvictionBlocker::Misscheduled)
        } else if self.generates_tokens && !self.identities.has_valid_token(account) {
            Some(EvictionBlocker::NoToken)
        } else if stale_reason.secret().is_some_and(|secret| workload.mounts_secret(secret)) {
            Some(EvictionBlocker::TemplateMountsSecret)
        } else if !workload.keeps_revision(pod, self.manifests.get(&pod.uid)) {
            Some(EvictionBlocker::RevisionMismatch)
        } else {
            None
        }
    }

    /// Whether a replica recently recorded an eviction whose pod is still active in `pods`.
    fn is_eviction_in_flight(&self, pods: &[&Pod], now: Timestamp) -> bool {
        let Some(last_eviction) = self.last_eviction else { return false };
        self.time_since_last_eviction(now) < IN_FLIGHT_TIMEOUT
            && filter_active_pods(pods).any(|pod| pod.uid == last_eviction.pod_uid)
    }

    /// Whether the owner has its desired number of pods, and all of them are ready.
    fn is_fully_available(&self, pods: &[&Pod], now: Timestamp) -> bool {
        // A pod on an unreachable node never finishes terminating, and would block evictions
        // indefinitely. If that pod was ready when it was evicted, the ready count must still
        // return to its previous value.
        let deadlines = pods.iter().filter_map(|pod| pod.deletion_timestamp);
        let stuck_count =
            deadlines.filter(|deadline| now.duration_since(*deadline) > POD_WAIT_TIMEOUT).count();
        filter_active_pods(pods).all(|pod| pod.is_ready)
            && count_ready_pods(pods) >= self.previous_ready_count()
            && count_ready_pods(pods) + stuck_count >= self.desired_replicas()
    }

    fn time_since_last_eviction(&self, now: Timestamp) -> SignedDuration {
        self.last_eviction.map_or(SignedDuration::MAX, |last_eviction| {
            now.duration_since(last_eviction.evicted_at)
        })
    }

    fn desired_replicas(&self) -> usize {
        self.workload.map_or(0, Workload::desired_replicas)
    }

    /// Returns the ready count before the last eviction, capped at the desired replica count.
    fn previous_ready_count(&self) -> usize {
        self.last_eviction.map_or(0, |last_eviction| {
            last_eviction.required_ready_count.min(self.desired_replicas())
        })
    }
}

impl EvictionDecision<'_> {
    fn can_add_candidate(&self, pod: &Pod) -> bool {
        // A PodDisruptionBudget selects by labels, so if it rejects one pod's eviction, it rejects
        // that of every pod with the same labels.
        self.candidates.len() < MAX_CANDIDATES
            && self.candidates.iter().all(|(candidate, _)| candidate.labels != pod.labels)
    }
}

fn filter_active_pods<'p>(pods: &[&'p Pod]) -> impl Iterator<Item = &'p Pod> {
    pods.iter().copied().filter(|pod| pod.is_active)
}

fn count_ready_pods(pods: &[&Pod]) -> usize {
    filter_active_pods(pods).filter(|pod| pod.is_ready).count()
}

#[cfg(test)]
mod tests;
