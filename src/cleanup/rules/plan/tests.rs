mod consistency;

use serde_json::json;

use super::*;
use crate::cleanup::rules::retry::{FAST_BACKOFF, SLOW_BACKOFF};
use crate::cleanup::rules::usage_scan::UsageScan;
use crate::consumers::rules::consumers::Consumers;
use crate::k8s::kind::Kind;
use crate::k8s::names::{APPROVE, IGNORE, MODE, PROTECT, REPLICATE_TO, REPLICATE_TO_MATCHING};
use crate::replication::replicator::version::ReplicatorGeneration;
use crate::replication::state::policy::HoldInUse;
use crate::replication::testing::{FakeCluster, SOURCE_NAMESPACE};
use crate::testing::NOW;

/// Runs the planner on a cluster model. Inventory writes and usage scans complete instantly.
struct PlannerFixture {
    cluster: FakeCluster,
    planner: ReconcilePlanner,
    usage_scans: UsageScans,
    list_count: u64,
    has_inventory_capacity: bool,
    start: Instant,
    /// The reason and message of each planned Event.
    events: Vec<(&'static str, String)>,
}

impl PlannerFixture {
    fn new(cluster: FakeCluster) -> Self {
        Self {
            cluster,
            planner: ReconcilePlanner::default(),
            usage_scans: UsageScans::new(),
            list_count: 0,
            has_inventory_capacity: true,
            start: Instant::now(),
            events: Vec::new(),
        }
    }

    /// Builds a fixture whose source changed its targets from `a,b` to `list` at second 0.
    fn with_edited_targets(list: &str) -> Self {
        let mut fixture = Self::new(FakeCluster::with_copies("a,b"));
        fixture.cluster.set_targets(list);
        assert_eq!(fixture.plan_deletions_at(0), [""; 0]);
        fixture
    }

    fn plan_at(&mut self, second: u64) -> ReconcilePlan {
        let plan = self.planner.plan(&PlanInput {
            key: &ReconcileKey::new(Kind::Secret, "db-login"),
            observed: self.cluster.observed_state(),
            usage_scans: &self.usage_scans,
            policy: &self.cluster.policy,
            list_count: self.list_count,
            last_push_at: self.start,
            has_inventory_capacity: &|_| self.has_inventory_capacity,
            now: self.start + Duration::from_secs(second),
            wall_clock_time: NOW + Duration::from_secs(second),
        });
        for write in &plan.inventory_writes {
            let now = self.start + Duration::from_secs(second);
            self.planner.retries.record_attempt(
                &write.source_namespace,
                WriteOperation::SaveInventory,
                SLOW_BACKOFF,
                now,
            );
        }
        self.events.extend(plan.events.iter().map(|event| (event.reason, event.message.clone())));
        plan
    }

    /// Plans at `second` and applies the inventory writes and usage scans, until none is due.
    /// Returns the last plan, with the Events of all plans.
    fn reconcile_at(&mut self, second: u64) -> ReconcilePlan {
        let now = self.start + Duration::from_secs(second);
        let mut events = Vec::new();
        loop {
            let mut plan = self.plan_at(second);
            events.append(&mut plan.events);
            self.usage_scans.retain(|namespace, _| plan.scan_requests.contains_key(namespace));
            let is_scan_due = plan.scan_requests.values().any(|request| request.scan_at <= now);
            if plan.inventory_writes.is_empty() && !is_scan_due {
                return ReconcilePlan { events, ..plan };
            }
            plan.inventory_writes.into_iter().for_each(|write| {
                self.cluster.store_inventory(&write.source_namespace, write.inventory)
            });
            for namespace in plan.scan_requests.into_keys().filter(|_| is_scan_due) {
                let consumers = self.cluster.consumers[&namespace].clone();
                let scan = UsageScan::new(self.usage_scans.get(&namespace), consumers, now, now);
                self.usage_scans.insert(namespace, scan);
            }
        }
    }

    fn plan_deletions_at(&mut self, second: u64) -> Vec<String> {
        self.reconcile_at(second).deletions.into_iter().map(|deletion| deletion.namespace).collect()
    }

    /// Returns the first of `seconds` at which a deletion is planned.
    fn find_first_deletion(&mut self, mut seconds: std::ops::Range<u64>) -> Option<u64> {
        seconds.find(|second| !self.plan_deletions_at(*second).is_empty())
    }

    fn take_event_reasons(&mut self) -> Vec<&'static str> {
        self.events.drain(..).map(|(reason, _)| reason).collect()
    }
}

#[test]
fn reports_deletion_and_plans_it_until_response() {
    let mut fixture = PlannerFixture::with_edited_targets("b");
    let expected_message = "No longer targeted: 1 copy. Unless held, deletion is due at 2027-01-15T08:00:30Z. To prevent the deletion, revert the change before that time.";
    assert_eq!(fixture.events, [("CopiesPending", expected_message.into())]);
    let counts = [29, 30].map(|second| fixture.reconcile_at(second).counts);
    assert_eq!(counts.map(|counts| (counts.backlog, counts.overdue)), [(1, 0), (1, 1)]);
    let deletion = fixture.reconcile_at(30).deletions.remove(0);
    assert_eq!(fixture.reconcile_at(31).deletions, std::slice::from_ref(&deletion));
    fixture.planner.record_delete_response(&deletion);
    assert_eq!(
        (fixture.plan_deletions_at(32).len(), fixture.reconcile_at(32).counts.backlog),
        (0, 0)
    );

    // The response was a conflict, so the copy's next version is evaluated again.
    fixture.cluster.annotate_without_review("a", json!({"touched": "1"}));
    assert_eq!(fixture.plan_deletions_at(33), ["a"]);
    assert_eq!(fixture.events.len(), 1);
}

#[test]
fn waits_for_stored_change_before_announcing_or_deleting() {
    let mut fixture = PlannerFixture::new(FakeCluster::with_copies("a,b"));
    fixture.cluster.set_targets("b");
    assert_eq!([0, 1, 60].map(|second| fixture.plan_at(second).inventory_writes.len()), [1, 0, 1]);
    let plan = fixture.plan_at(61);
    assert_eq!((plan.deletions.len(), plan.counts.overdue, fixture.events.len()), (0, 1, 0));
    assert_eq!(fixture.find_first_deletion(80..200), Some(110));
}

#[test]
fn backs_off_reverted_writes_and_failed_deletes() {
    let mut fixture = PlannerFixture::new(FakeCluster::with_copies("a"));
    fixture.cluster.set.inventories.clear();
    let write_seconds =
        (0..1000).filter(|second| !fixture.plan_at(*second).inventory_writes.is_empty());
    assert_eq!(Vec::from_iter(write_seconds), [0, 5, 20, 65, 200, 500, 800]);

    let mut fixture = PlannerFixture::with_edited_targets("b");
    let mut attempts = Vec::new();
    for second in 30..130 {
        if !fixture.plan_deletions_at(second).is_empty() {
            let now = fixture.start + Duration::from_secs(second);
            attempts.push((
                second,
                fixture.planner.retries.record_attempt(
                    SOURCE_NAMESPACE,
                    WriteOperation::Delete,
                    FAST_BACKOFF,
                    now,
                ),
            ));
        }
    }
    let stalled = [(42, true), (63, true), (93, true), (123, true)];
    assert_eq!(attempts, [[(30, false), (31, false), (32, false), (35, false)], stalled].concat());
}

#[test]
fn restart_does_not_announce_deletion_of_held_copy() {
    let mut fixture = PlannerFixture::with_edited_targets("b");
    fixture.cluster.add_consumer("a");
    fixture.reconcile_at(30);
    fixture.events.clear();
    fixture.usage_scans.clear();
    fixture.planner = ReconcilePlanner::default();
    fixture.reconcile_at(100);
    assert_eq!(fixture.take_event_reasons(), [""; 0]);
}

#[test]
fn suggests_new_approval_id_after_unreviewed_approval() {
    let mut fixture = PlannerFixture::with_edited_targets("b,typo");
    let get_approval_id = |fixture: &mut PlannerFixture| {
        fixture.reconcile_at(30);
        let (_, message) =
            fixture.events.iter().rfind(|(reason, _)| *reason == "CopiesHeld").unwrap();
        message.split_once("approve=").unwrap().1.replace(" --overwrite", "")
    };
    let first = get_approval_id(&mut fixture);
    fixture.cluster.annotate_without_review(SOURCE_NAMESPACE, json!({APPROVE: first}));
    let second = get_approval_id(&mut fixture);
    assert_eq!(second, format!("{first}.2"));
    fixture.cluster.approve(&second);
    assert_eq!(fixture.plan_deletions_at(31), ["a"]);
}

#[test]
fn delays_inventory_write_for_new_copies_but_not_for_edits() {
    let mut fixture = PlannerFixture::new(FakeCluster::with_copies("a"));
    fixture.cluster.set_targets("a,b,c");
    let source = fixture.cluster.objects[SOURCE_NAMESPACE].clone();
    fixture.cluster.push_to("b", &source);
    fixture.reconcile_at(0);
    fixture.cluster.push_to("c", &source);
    assert_eq!(fixture.plan_at(0).inventory_writes.len(), 0);
    fixture.cluster.set_targets("b,c");
    assert_eq!(fixture.plan_at(0).inventory_writes.len(), 1);
}

#[test]
fn reports_inventory_limit_and_uses_target_history() {
    let mut fixture = PlannerFixture::new(FakeCluster::with_copies("a,b"));
    fixture.cluster.set.inventories.clear();
    fixture.has_inventory_capacity = false;
    fixture.cluster.set_targets("b");
    assert_eq!([fixture.plan_deletions_at(0), fixture.plan_deletions_at(30)], [vec![], vec!["a"]]);
    assert_eq!(fixture.take_event_reasons(), ["InventoryFull", "CopiesPending"]);
    assert!(fixture.cluster.set.inventories.is_empty());
}

#[test]
fn revert_within_grace_period_deletes_nothing() {
    let mut fixture = PlannerFixture::with_edited_targets("b");
    fixture.cluster.set_targets("a,b");
    fixture.cluster.push(SOURCE_NAMESPACE);
    assert_eq!(fixture.find_first_deletion(10..100), None);
    assert!(fixture.planner.is_empty());
}

#[test]
fn restarts_grace_period_on_new_change_source_or_list() {
    let triggers: [fn(&mut PlannerFixture); 3] = [
        |fixture| ["a,b", "b"].iter().for_each(|list| drop(fixture.cluster.set_targets(*list))),
        |fixture| fixture.cluster.create(SOURCE_NAMESPACE, json!({REPLICATE_TO: "b"})),
        |fixture| fixture.list_count += 1,
    ];
    for trigger in triggers {
        let mut fixture = PlannerFixture::with_edited_targets("b");
        trigger(&mut fixture);
        assert_eq!([29, 58, 59].map(|second| fixture.plan_deletions_at(second).len()), [0, 0, 1]);
    }
}

#[test]
fn unrelated_target_edit_keeps_grace_period() {
    let mut fixture = PlannerFixture::with_edited_targets("b");
    fixture.cluster.set_targets("b,c");
    assert_eq!([29, 30].map(|second| fixture.plan_deletions_at(second).len()), [0, 1]);
}

#[test]
fn reports_kept_copy_once_per_reason_and_restarts_grace_period() {
    let mut fixture = PlannerFixture::with_edited_targets("b");
    fixture.cluster.push(SOURCE_NAMESPACE);
    fixture.events.clear();
    for (start, key) in [(0, PROTECT), (100, IGNORE)] {
        fixture.cluster.annotate_without_review("a", json!({key: "true"}));
        let reports = [0, 30, 60].map(|offset| {
            fixture.reconcile_at(start + offset);
            fixture.take_event_reasons()
        });
        assert_eq!(reports, [vec![], vec!["CopyKept", "CopiesKept"], vec![]]);
    }
    fixture.cluster.annotate_without_review("a", json!({PROTECT: null, IGNORE: null}));
    assert_eq!([200, 229, 230].map(|second| fixture.plan_deletions_at(second).len()), [0, 0, 1]);
}

#[test]
fn deletes_unused_copy_only_with_recent_scan_after_grace_period() {
    let mut fixture = PlannerFixture::with_edited_targets("");
    assert_eq!(fixture.plan_at(30).deletions, []);
    fixture.reconcile_at(30);
    assert_eq!([31, 40, 41].map(|second| fixture.plan_at(second).deletions.len()), [2, 2, 0]);
}

#[test]
fn recent_use_ends_after_ten_delays_and_two_empty_scans() {
    let build_unused_since_second_10 = |delay| {
        let mut fixture = PlannerFixture::new(FakeCluster::with_copies("a"));
        fixture.cluster.policy.delay = Duration::from_secs(delay);
        fixture.cluster.add_consumer("a");
        fixture.cluster.set_targets("");
        assert_eq!(fixture.find_first_deletion(0..10), None);
        fixture.cluster.remove_consumers("a");
        fixture
    };
    assert_eq!(build_unused_since_second_10(30).find_first_deletion(10..999), Some(330));
    assert_eq!(build_unused_since_second_10(0).find_first_deletion(10..999), Some(12));

    let mut used_again = build_unused_since_second_10(30);
    assert_eq!(used_again.find_first_deletion(10..300), None);
    used_again.cluster.add_consumer("a");
    used_again.reconcile_at(300);
    used_again.cluster.remove_consumers("a");
    assert_eq!(used_again.find_first_deletion(301..999), Some(630));

    let mut scan_failed = PlannerFixture::new(FakeCluster::with_copies("a"));
    scan_failed.cluster.set_targets("");
    scan_failed.cluster.consumers.insert("a".into(), Consumers::unknown().into());
    assert_eq!(scan_failed.find_first_deletion(0..40), None);
    scan_failed.cluster.remove_consumers("a");
    assert_eq!(scan_failed.find_first_deletion(40..999), Some(360));

    let mut restarted = PlannerFixture::new(build_unused_since_second_10(30).cluster);
    assert_eq!(restarted.find_first_deletion(0..999), Some(300));

    let mut over_limit = PlannerFixture::new(FakeCluster::with_copies("a"));
    over_limit.cluster.set.inventories.clear();
    over_limit.has_inventory_capacity = false;
    over_limit.cluster.add_consumer("a");
    over_limit.cluster.set_targets("");
    over_limit.reconcile_at(0);
    over_limit.cluster.remove_consumers("a");
    assert_eq!(over_limit.find_first_deletion(1..999), Some(330));
}

#[test]
fn hold_in_use_never_skips_usage_scans() {
    let mut fixture = PlannerFixture::new(FakeCluster::with_copies("a"));
    fixture.cluster.policy.hold_in_use = HoldInUse::Never;
    fixture.cluster.set_targets("");
    assert_eq!((fixture.find_first_deletion(0..99), fixture.usage_scans.len()), (Some(30), 0));
}

#[test]
fn removing_unmatched_target_restarts_grace_period() {
    let mut fixture = PlannerFixture::with_edited_targets("b,typo");
    assert_eq!(fixture.find_first_deletion(0..100), None);
    fixture.cluster.set_targets("b");
    assert_eq!(fixture.find_first_deletion(100..200), Some(130));
}

#[test]
fn deletes_copy_dropped_by_two_sources_after_grace_period() {
    for observes_each_edit in [false, true] {
        for source_namespaces in [[SOURCE_NAMESPACE, "other"], ["other", SOURCE_NAMESPACE]] {
            let mut cluster = FakeCluster::with_copies("a");
            cluster.set_label("other", MODE, "enforce");
            cluster.create("other", json!({REPLICATE_TO: "a"}));
            cluster.push("other");
            cluster.store_inventories();
            for source_namespace in source_namespaces {
                if observes_each_edit {
                    cluster.store_inventories();
                }
                cluster.annotate_with_review(source_namespace, json!({REPLICATE_TO: ""}));
            }
            assert_eq!(
                PlannerFixture::new(cluster).find_first_deletion(0..99),
                Some(30),
                "{source_namespaces:?}"
            );
        }
    }
}

#[test]
fn publishes_hold_event_and_republishes_before_expiry() {
    let mut fixture = PlannerFixture::with_edited_targets("b,typo");
    fixture.cluster.push(SOURCE_NAMESPACE);
    fixture.cluster.add_consumer("a");
    fixture.events.clear();
    // Reminders are due every 50 minutes from the copy's creation.
    let created_at = fixture.cluster.set.copies["a"].created_at;
    let due = u64::try_from(created_at.duration_since(NOW).as_secs() + 3000).unwrap();
    let event_counts = [31, 70, due - 1, due].map(|second| {
        let plan = fixture.reconcile_at(second);
        assert_eq!((plan.deletions.len(), plan.counts.held, plan.counts.backlog), (0, 1, 0));
        fixture.take_event_reasons().len()
    });
    assert_eq!(event_counts, [2, 0, 0, 2]);
    fixture.cluster.approve("OPS-1");
    assert_eq!(fixture.plan_deletions_at(due + 1), ["a"]);
}

#[test]
fn suggests_delete_command_for_held_copy_without_source() {
    let mut fixture = PlannerFixture::new(FakeCluster::with_copies("a"));
    fixture.cluster.add_consumer("a");
    fixture.cluster.delete(SOURCE_NAMESPACE);
    fixture.reconcile_at(0);
    fixture.reconcile_at(30);
    for (reason, command) in [
        ("CopyHeld", "kubectl -n a delete secret db-login"),
        ("CopiesHeld", "/db-login --include-held --yes --backup copies.json"),
    ] {
        let (_, message) = fixture.events.iter().find(|event| event.0 == reason).unwrap();
        assert!(message.ends_with(command), "{message}");
    }
    assert_eq!(fixture.take_event_reasons(), ["CopyHeld", "CopiesHeld"]);
}

#[test]
fn attributes_deletion_to_replicator_only_within_grace_period() {
    for (second, expected) in [(1, 1), (31, 0)] {
        let mut fixture =
            PlannerFixture::new(FakeCluster::with_source(json!({REPLICATE_TO_MATCHING: "name=a"})));
        fixture.cluster.set_label("a", "name", "renamed");
        fixture.reconcile_at(0);
        fixture.cluster.delete("a");
        assert!(fixture.plan_at(second).inventory_writes.is_empty());
        let plan = fixture.plan_at(second + 2);
        assert_eq!((plan.inventory_writes.len(), plan.replicator_deletions.len()), (1, expected));
    }
}

#[test]
fn counts_missing_copy_when_enrolled_and_resyncs_only_in_enforce() {
    for (mode, annotations, expected) in [
        ("enforce", json!({}), (1, 1)),
        ("enforce", json!({IGNORE: "true"}), (1, 0)),
        ("observe", json!({}), (1, 0)),
        ("", json!({}), (0, 0)),
    ] {
        let mut fixture = PlannerFixture::new(FakeCluster::with_copies("a"));
        fixture.cluster.set_label(SOURCE_NAMESPACE, MODE, mode);
        fixture.cluster.annotate_without_review(SOURCE_NAMESPACE, annotations);
        fixture.cluster.delete("a");
        assert!(fixture.reconcile_at(0).resyncs.is_empty());
        let plan = fixture.reconcile_at(5);
        assert_eq!((plan.counts.missing, plan.resyncs.len()), expected, "{mode}");
    }
}

#[test]
fn resyncs_recently_deleted_copy_outside_enforce() {
    let mut fixture = PlannerFixture::with_edited_targets("b");
    fixture.cluster.push(SOURCE_NAMESPACE);
    assert_eq!(fixture.plan_deletions_at(30), ["a"]);
    fixture.cluster.create("other", json!({REPLICATE_TO: "a"}));
    fixture.cluster.delete("a");
    fixture.reconcile_at(30);
    assert_eq!(fixture.reconcile_at(35).resyncs, [("other".into(), 1)]);
}

#[test]
fn only_counts_orphan_that_is_in_no_inventory() {
    let mut fixture = PlannerFixture::new(FakeCluster::with_copies("a"));
    fixture.cluster.push_to("b", &json!({"metadata": {"resourceVersion": "1"}}));
    let plans = [0, 100].map(|second| fixture.reconcile_at(second));
    assert!(plans.iter().all(|plan| plan.counts.unaccounted == 1 && plan.deletions.is_empty()));
    assert_eq!(fixture.events, []);
}

#[test]
fn resyncs_successor_after_blocking_copy_is_deleted() {
    let mut cluster = FakeCluster::for_generation(ReplicatorGeneration::Current, "a,b");
    cluster.create("other", json!({REPLICATE_TO: "b"}));
    cluster.set_targets("a");
    cluster.push(SOURCE_NAMESPACE);
    let mut fixture = PlannerFixture::new(cluster);
    assert_eq!(fixture.reconcile_at(0).resyncs, []);
    assert_eq!(fixture.reconcile_at(29).resyncs, []);
    assert_eq!(fixture.plan_deletions_at(30), ["b"]);
    fixture.cluster.delete("b");
    assert_eq!(fixture.reconcile_at(30).resyncs, [("other".into(), 1)]);
}

#[test]
fn reports_block_after_debounce_and_republishes_before_expiry() {
    let mut cluster = FakeCluster::for_generation(ReplicatorGeneration::Current, "a,b");
    cluster.allow_sources("");
    cluster.delete("b");
    let mut fixture = PlannerFixture::new(cluster);
    for (second, expected_count) in [(0, 0), (4, 0), (5, 1), (2999, 1), (3000, 2)] {
        let plan = fixture.reconcile_at(second);
        assert_eq!((plan.counts.blocked, plan.counts.missing, plan.resyncs.len()), (2, 0, 0));
        assert_eq!(fixture.events.len(), expected_count, "at {second} s: {:?}", fixture.events);
    }
    let (reason, message) = &fixture.events[0];
    assert_eq!(*reason, "CopiesBlocked");
    assert!(message.contains(r#"2 copies in "a", "b": namespace "home" is neither"#), "{message}");
}

#[test]
fn scan_without_custom_resources_permits_no_deletion() {
    let mut fixture = PlannerFixture::with_edited_targets("b");
    assert_eq!(fixture.reconcile_at(30).deletions.len(), 1);
    fixture.usage_scans.values_mut().for_each(|scan| scan.is_partial = true);
    let plan = fixture.plan_at(30);
    let request = plan.scan_requests["a"];
    assert!(plan.deletions.is_empty() && request.is_copy_due);
    assert_eq!(request.scan_at, fixture.start + Duration::from_secs(30));
}
