//! Decides when to report the copies and pull targets that the replicator will not write.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::events::{BlockedObjects, EventCollector, SourceId};
use super::reminder::ReminderPeriod;
use crate::k8s::enrolment::Enrolment;
use crate::replication::evaluate::observed_state::ObservedState;
use crate::replication::evaluate::status::CopyStatus;

/// A block is reported once it has been unchanged for this long, because a source and its
/// authorization often arrive in one apply, and ownership is transferred one copy at a time.
const DEBOUNCE: Duration = Duration::from_secs(5);

/// A source's namespace, and the message of one cause.
type CauseKey = (String, String);

#[derive(Default)]
pub struct BlockedReporter {
    /// The blocked objects of each cause, and the time of their last change.
    causes: BTreeMap<CauseKey, (BlockedObjects, Instant)>,
}

impl BlockedReporter {
    /// Adds an Event for each cause that has been unchanged for `DEBOUNCE`, and returns when the
    /// next Event is due.
    pub fn plan(
        &mut self,
        observed: &ObservedState,
        statuses: &[CopyStatus],
        now: Instant,
        wall_clock_time: Timestamp,
        events: &mut EventCollector,
    ) -> Option<Instant> {
        let mut previous = std::mem::take(&mut self.causes);
        let mut due_times = Vec::new();
        for (key, objects) in group_by_cause(observed, statuses) {
            let since = match previous.remove(&key) {
                Some((previous_objects, since)) if previous_objects == objects => since,
                _ => now,
            };
            let first_report_at = since + DEBOUNCE;
            due_times.push(match now.checked_duration_since(first_report_at) {
                None => first_report_at,
                Some(elapsed) => {
                    let (source_namespace, message) = &key;
                    // The cache has no creation time for a source that only has pull targets.
                    let period = match observed.set.sources.get(source_namespace) {
                        Some(source) => {
                            ReminderPeriod::from_creation_time(source.created_at, wall_clock_time)
                        }
                        None => ReminderPeriod::from_elapsed(elapsed),
                    };
                    let source = SourceId::from_replication_set(observed.set, source_namespace);
                    events.add_blocked_objects(&source, &objects, message, period.index);
                    now + period.remaining
                }
            });
            self.causes.insert(key, (objects, since));
        }
        due_times.into_iter().min()
    }

    pub fn is_empty(&self) -> bool {
        self.causes.is_empty()
    }
}

/// Groups the blocked objects by cause, for the sources that are enrolled and not ignored.
fn group_by_cause(
    observed: &ObservedState,
    statuses: &[CopyStatus],
) -> BTreeMap<CauseKey, BlockedObjects> {
    let ObservedState { key: set_key, set: replication_set, namespaces, replicator, .. } =
        *observed;
    let is_reported = |source_namespace: &str| {
        namespaces.enrolment(source_namespace) != Enrolment::Off
            && !replication_set.sources.get(source_namespace).is_some_and(|source| source.ignored)
    };
    let mut causes = BTreeMap::<CauseKey, BlockedObjects>::new();
    for status in statuses {
        if let (Some(source_namespace), Some(block)) = (status.source_namespace(), &status.block)
            && is_reported(source_namespace)
        {
            let key = (source_namespace.into(), block.message.clone());
            causes.entry(key).or_default().copy_namespaces.push(status.object.namespace.clone());
        }
    }
    for (source_namespace, targets) in &replication_set.pull_targets {
        if !is_reported(source_namespace) {
            continue;
        }
        let allow_list =
            replication_set.allow_lists.get(source_namespace).cloned().unwrap_or_default();
        let permission = allow_list.build_authorizer(set_key.kind, replicator);
        for block in targets.iter().filter_map(|target| permission.find_block(&target.namespace)) {
            let key = (source_namespace.clone(), block.message);
            causes.entry(key).or_default().pull_target_count += 1;
        }
    }
    causes
}
