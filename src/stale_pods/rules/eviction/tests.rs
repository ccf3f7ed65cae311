use std::time::Duration;

use serde_json::json;

use super::*;
use crate::stale_pods::rules::staleness::TokenSecret;
use crate::stale_pods::rules::testing::{build_identities, build_workload};
use crate::stale_pods::rules::workload::OwnerKind;
use crate::testing::{NOW, build_running_pod};

fn get_timestamp(seconds: i64) -> Timestamp {
    NOW + SignedDuration::from_secs(seconds)
}

/// A ReplicaSet with three ready pods, whose ServiceAccount was re-created at second 0.
struct Fixture {
    workload: Option<Workload>,
    pods: Vec<Pod>,
    identities: IdentitySnapshot,
    last_eviction: Option<EvictionRecord>,
    generates_tokens: bool,
}

impl Fixture {
    fn new() -> Self {
        Self {
            workload: Some(build_workload(OwnerKind::ReplicaSet, json!({"spec": {"replicas": 3}}))),
            pods: ["a", "b", "c"]
                .map(|name| Pod {
                    token_lifetime: Some(Duration::from_hours(24)),
                    ..build_running_pod(name)
                })
                .into(),
            identities: build_identities(NOW),
            last_eviction: None,
            generates_tokens: false,
        }
    }

    /// Records the eviction that is planned at `second`, and returns the pod's name. If there is no
    /// candidate, returns the block reason of the first pod.
    fn plan_at(&mut self, second: i64) -> Result<String, EvictionBlocker> {
        let owner = OwnerState {
            workload: self.workload.as_ref(),
            manifests: &BTreeMap::new(),
            last_eviction: self.last_eviction.as_ref(),
            identities: &self.identities,
            generates_tokens: self.generates_tokens,
        };
        let EvictionDecision { candidates, blocked } =
            owner.plan_evictions(&self.pods.iter().collect::<Vec<_>>(), get_timestamp(second));
        let (name, eviction) = candidates
            .into_iter()
            .next()
            .map(|(pod, eviction)| (pod.name.clone(), eviction))
            .ok_or_else(|| blocked[0].1)?;
        self.last_eviction = Some(eviction);
        Ok(name)
    }

    fn build_replacement(second: i64, ready: bool) -> Pod {
        Pod {
            created_at: get_timestamp(second),
            started_at: Some(get_timestamp(second)),
            is_ready: ready,
            ..build_running_pod("new")
        }
    }
}

#[test]
fn evicts_next_ready_pod_after_replacement_is_ready() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.plan_at(4), Err(EvictionBlocker::Stabilizing));
    assert_eq!(fixture.plan_at(5), Ok("a".into()));
    assert_eq!(
        fixture.plan_at(6),
        Err(EvictionBlocker::Queued),
        "the eviction may still be in flight"
    );
    fixture.pods[0].is_active = false;
    assert_eq!(
        fixture.plan_at(60),
        Err(EvictionBlocker::Queued),
        "the evicted pod is still terminating"
    );
    fixture.pods.remove(0);
    assert_eq!(
        fixture.plan_at(61),
        Err(EvictionBlocker::Queued),
        "the evicted pod has no replacement"
    );
    fixture.pods.push(Fixture::build_replacement(62, false));
    assert_eq!(
        fixture.plan_at(2000),
        Err(EvictionBlocker::OwnerDegraded),
        "the replacement is not ready"
    );
    fixture.pods[2].is_ready = true;
    assert_eq!(fixture.plan_at(2001), Ok("b".into()));
}

#[test]
fn evicts_old_pod_only_while_token_is_likely_stale() {
    let plan_at = |second| {
        Fixture { pods: ["a", "b", "c"].map(build_running_pod).into(), ..Fixture::new() }
            .plan_at(second)
    };
    assert_eq!([5, 1000].map(plan_at), [Ok("a".into()), Err(EvictionBlocker::MayBeRenewed)]);
}

#[test]
fn retries_recorded_eviction_after_in_flight_timeout() {
    let mut fixture = Fixture::new();
    assert_eq!([5, 20].map(|second| fixture.plan_at(second)), [Ok("a".into()), Ok("a".into())]);
}

#[test]
fn evicts_unready_pods_first_and_ignores_stuck_pod() {
    let mut fixture = Fixture::new();
    fixture.pods[2].is_ready = false;
    assert_eq!(fixture.plan_at(5), Ok("c".into()));
    fixture.pods[2].is_active = false;
    fixture.pods[2].deletion_timestamp = Some(get_timestamp(35));
    assert_eq!(
        fixture.plan_at(6),
        Err(EvictionBlocker::Queued),
        "a replacement may still be created"
    );
    assert_eq!(fixture.plan_at(336), Ok("a".into()));
}

#[test]
fn stale_replacement_blocks_evictions_for_30_minutes() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.plan_at(5), Ok("a".into()));
    fixture.identities.tokens.insert("gone".into(), None);
    fixture.pods[0] =
        Pod { token_secrets: ["gone".into()].into(), ..Fixture::build_replacement(6, true) };
    assert_eq!(
        [20, 1800].map(|second| fixture.plan_at(second)),
        [Err(EvictionBlocker::ReplacementStale), Err(EvictionBlocker::ReplacementStale)]
    );
    assert_eq!(fixture.plan_at(1805), Ok("new".into()));
}

#[test]
fn each_new_account_is_repaired_up_to_repeat_limit() {
    let mut fixture = Fixture::new();
    let mut re_create_account = |second: i64| {
        fixture.pods[0] = Fixture::build_replacement(second - 10, true);
        fixture.identities = build_identities(get_timestamp(second));
        assert_eq!(fixture.plan_at(second + 4), Err(EvictionBlocker::Stabilizing));
        fixture.plan_at(second + 5)
    };
    for minute in 0..10 {
        assert_eq!(re_create_account(minute * 60), Ok("new".into()), "minute {minute}");
    }
    assert_eq!(re_create_account(600), Err(EvictionBlocker::RepeatLimitReached));
    assert_eq!(re_create_account(540 + 1800), Ok("new".into()));
}

#[test]
fn token_with_audience_causes_no_eviction() {
    let mut fixture = Fixture::new();
    for pod in &mut fixture.pods {
        pod.audience_token_lifetime = pod.token_lifetime.take();
    }
    assert_eq!(fixture.plan_at(5), Err(EvictionBlocker::AudienceTokenOnly));
}

#[test]
fn each_block_reason_prevents_eviction() {
    let build_legacy_fixture = || {
        let mut fixture = Fixture::new();
        fixture.pods.truncate(1);
        fixture.pods[0] = Pod {
            is_ready: false,
            token_secrets: ["gone".into()].into(),
            ..build_running_pod("a")
        };
        let valid_token = TokenSecret { account: Some(("app".into(), "new".into())) };
        fixture.identities.tokens =
            [("gone".into(), None), ("live".into(), Some(valid_token))].into();
        Fixture { generates_tokens: true, ..fixture }
    };
    assert_eq!(build_legacy_fixture().plan_at(5), Ok("a".into()));

    fn set_replica_set_spec(fixture: &mut Fixture, spec: Value) {
        fixture.workload = Some(build_workload(OwnerKind::ReplicaSet, json!({"spec": spec})));
    }
    type Edit = fn(&mut Fixture);
    let cases: [(Edit, EvictionBlocker); 7] = [
        (|fixture| fixture.pods[0].is_ignored = true, EvictionBlocker::Ignored),
        (|fixture| fixture.workload = None, EvictionBlocker::NoReplacement),
        (
            |fixture| set_replica_set_spec(fixture, json!({"replicas": 0})),
            EvictionBlocker::NoReplacement,
        ),
        (
            |fixture| drop(fixture.identities.accounts.insert("app".into(), None)),
            EvictionBlocker::NoAccount,
        ),
        (
            |fixture| drop(fixture.identities.tokens.insert("live".into(), None)),
            EvictionBlocker::NoToken,
        ),
        (
            |fixture| {
                set_replica_set_spec(
                    fixture,
                    json!({"replicas": 1, "template": {"spec": {"volumes": [{"secret": {"secretName": "gone"}}]}}}),
                )
            },
            EvictionBlocker::TemplateMountsSecret,
        ),
        (
            |fixture| {
                set_replica_set_spec(
                    fixture,
                    json!({"replicas": 1, "template": {"metadata": {"labels": {"pod-template-hash": "v2"}}}}),
                )
            },
            EvictionBlocker::RevisionMismatch,
        ),
    ];
    for (edit, expected) in cases {
        let mut fixture = build_legacy_fixture();
        edit(&mut fixture);
        assert_eq!(fixture.plan_at(5), Err(expected));
    }
}

#[test]
fn replacement_with_same_secret_blocks_beyond_loop_window() {
    let mut fixture = Fixture::new();
    let with_deleted_secret = |pod| Pod { token_secrets: ["gone".into()].into(), ..pod };
    fixture.identities.tokens.insert("gone".into(), None);
    fixture.pods[0] = with_deleted_secret(build_running_pod("a"));
    assert_eq!(fixture.plan_at(5), Ok("a".into()));
    fixture.pods[0] = with_deleted_secret(Fixture::build_replacement(6, false));
    assert_eq!(fixture.plan_at(7200), Err(EvictionBlocker::ReplacementStale));
}

#[test]
fn misscheduled_daemon_set_blocks_eviction() {
    let status =
        json!({"desiredNumberScheduled": 2, "updatedNumberScheduled": 2, "numberMisscheduled": 1});
    let workload = Some(build_workload(OwnerKind::DaemonSet, json!({"status": status})));
    assert_eq!(
        Fixture { workload, ..Fixture::new() }.plan_at(5),
        Err(EvictionBlocker::Misscheduled)
    );
}

#[test]
fn eviction_record_format_is_stable() {
    let mut fixture = Fixture::new();
    fixture.plan_at(5).unwrap();
    let stored = r#"{"podUid":"a","at":"2027-01-15T08:00:05Z","originalsUntil":"2027-01-15T07:00:00Z","ready":3}"#;
    assert_eq!(serde_json::to_string(&fixture.last_eviction).unwrap(), stored);
    assert_eq!(serde_json::from_str(stored).ok(), fixture.last_eviction);
}
