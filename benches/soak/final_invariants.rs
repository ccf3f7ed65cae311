//! The invariants that are checked after the soak.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::authorization::Authorization;
use crate::owners::{OwnerLog, get_owner, is_foreign};
use crate::retention::CONSUMER_NAMESPACE;
use crate::support::api::{get_annotation, get_metadata};
use crate::support::control_plane::{ControlPlane, get_request_time};
use crate::support::doubles::replicator::Generation;
use crate::support::doubles::replicator::deployment::DEPLOYMENT_PATH;
use crate::support::inventory::find_inventory;
use crate::support::{REPLICATE_TO, REPLICATED_FROM_VERSION, RESYNC_COUNT};
use crate::workload::{
    CONTESTED_SECRET, MOUNTED_SECRET, POD_PATH, SECRET_NAMES, SOURCE_NAMESPACES, TARGET_NAMESPACES,
    UNLABELLED_NAMESPACE, Workload, format_secret_path,
};

/// Three resyncs take two minutes after the replicator has drained its queue.
const CONVERGENCE_TIMEOUT: Duration = Duration::from_mins(5);
/// The maximum time between the precondition checks and the delete.
const MAX_RECONCILE_DURATION: Duration = Duration::from_secs(3);
const MAX_GROWTH_MIB: f64 = 1.0;

/// Checks in the API server's audit log that no source, tenant's Secret or targeted copy was
/// deleted. A copy with `replicated-from-source` counts as targeted only by its owner, whether or
/// not the owner may push.
pub fn check_deletions(control_plane: &ControlPlane, workload: &Workload, owner_log: &OwnerLog) {
    let mut deletions = control_plane.list_steward_requests();
    deletions.retain(|event| event["verb"] == "delete" && event["responseStatus"]["code"] == 200);
    deletions.retain(|event| event["objectRef"]["resource"] == "secrets");
    deletions.retain(|event| event["objectRef"]["namespace"] != CONSUMER_NAMESPACE);
    for event in &deletions {
        let [namespace, name] =
            ["namespace", "name"].map(|field| event["objectRef"][field].as_str().unwrap());
        let deleted_at = get_request_time(event);
        let first_index = workload
            .edits
            .partition_point(|edit| edit.completed_at < deleted_at - MAX_RECONCILE_DURATION)
            .saturating_sub(1);
        let mut candidate_edits =
            workload.edits[first_index..].iter().take_while(|edit| edit.sent_at <= deleted_at);
        let owners = owner_log.list_owners_at(&format!("{namespace}/{name}"), deleted_at);
        let was_untargeted = candidate_edits.any(|edit| {
            owners.iter().any(|owner| match owner {
                Some(owner) => {
                    owner == SOURCE_NAMESPACES[0]
                        && !edit.enrolled_targets.contains(&(namespace, name))
                }
                None => !edit.all_targets.contains(&(namespace, name)),
            })
        });
        assert!(
            was_untargeted && TARGET_NAMESPACES[1..].contains(&namespace),
            "a wrong deletion, with the owners {owners:?}: {event}"
        );
    }
    println!("{} edits; {} deletions, none wrong", workload.edits.len(), deletions.len());
    assert!(deletions.iter().any(|event| event["objectRef"]["namespace"] == UNLABELLED_NAMESPACE));
}

/// Checks that no copy is orphaned, missing or held without a reason.
pub fn check_end_state(control_plane: &ControlPlane, workload: &Workload) {
    println!("after convergence: {:?}", wait_for_convergence(workload));
    control_plane.api.delete(&format!("{POD_PATH}?gracePeriodSeconds=0")).assert_ok();
    println!("after the pod's deletion: {:?}", wait_for_convergence(workload));
}

/// Waits until no pair of a target namespace and a name violates an invariant. Returns the number
/// of pairs in each state.
fn wait_for_convergence(workload: &Workload) -> BTreeMap<&'static str, u32> {
    let started_at = Instant::now();
    loop {
        let mut counts = BTreeMap::new();
        let mut violations = Vec::new();
        for (namespace, name) in TARGET_NAMESPACES
            .into_iter()
            .flat_map(|namespace| SECRET_NAMES.map(|name| (namespace, name)))
        {
            match classify_copy(workload, namespace, name) {
                Ok(state) => *counts.entry(state).or_default() += 1,
                Err(violation) => violations.push(format!("{namespace}/{name} {violation}")),
            }
        }
        if violations.is_empty() {
            return counts;
        }
        assert!(started_at.elapsed() < CONVERGENCE_TIMEOUT, "{violations:?}");
        sleep(Duration::from_secs(1));
    }
}

fn classify_copy(
    workload: &Workload,
    namespace: &'static str,
    name: &'static str,
) -> Result<&'static str, &'static str> {
    let api = &workload.platform.api;
    let copy = api.find(&format_secret_path(namespace, name));
    if namespace == TARGET_NAMESPACES[0] && copy.is_none() {
        return Err("is an unmanaged tenant object, and was deleted");
    }
    if workload.list_source_targets(SOURCE_NAMESPACES[0]).contains(&(namespace, name)) {
        return classify_targeted_copy(workload, namespace, name, copy.as_ref());
    }
    let Some(copy) = copy else { return Ok("absent") };
    let was_inventoried =
        workload.inventories.iter().any(|text| text.contains(get_metadata(&copy, "uid")));
    let has_other_owner = match get_owner(&copy) {
        Some(owner) => owner == SOURCE_NAMESPACES[1],
        None => workload.list_all_targets().contains(&(namespace, name)),
    };
    if namespace == TARGET_NAMESPACES[0] {
        Ok("the tenant's own")
    } else if has_other_owner {
        Ok("the conflicting source's")
    } else if (namespace, name) == ("team-a", MOUNTED_SECRET) && api.find(POD_PATH).is_some() {
        Ok("held for its pod")
    } else if workload.has_unmatched_selector(name) {
        Ok("held, because a selector matches no namespace")
    } else if name == CONTESTED_SECRET
        && get_owner(&copy).is_none()
        && !is_in_inventory(workload, &copy)
    {
        Ok("left by the conflicting source, which is not enrolled")
    } else if !was_inventoried && !is_in_inventory(workload, &copy) {
        Ok("pushed and dropped while the server was down")
    } else {
        Err("was observed and dropped, but not deleted")
    }
}

fn is_in_inventory(workload: &Workload, copy: &Value) -> bool {
    find_inventory(&workload.platform.api, get_metadata(copy, "uid")).is_some()
}

fn classify_targeted_copy(
    workload: &Workload,
    namespace: &str,
    name: &str,
    copy: Option<&Value>,
) -> Result<&'static str, &'static str> {
    let api = &workload.platform.api;
    let sources = SOURCE_NAMESPACES
        .map(|source_namespace| api.get(&format_secret_path(source_namespace, name)));
    let has_event = |reason| {
        let events = workload.platform.list_events_with_reason(reason);
        events
            .iter()
            .any(|event| event["involvedObject"]["uid"] == get_metadata(&sources[0], "uid"))
    };
    let authorization = Authorization::from_deployment(&api.get(DEPLOYMENT_PATH));
    let is_authorized =
        authorization.allows_push(&api.get(&format!("/api/v1/namespaces/{namespace}")));
    let is_conflict =
        authorization.generation == Generation::Current && copy.is_some_and(is_foreign);
    if !is_authorized || is_conflict {
        let mut listed = get_annotation(&sources[0], REPLICATE_TO).unwrap_or_default().split(',');
        let is_required = is_authorized
            || copy.and_then(get_owner) == Some(SOURCE_NAMESPACES[0])
            || listed.any(|item| item == namespace);
        return match (is_required, has_event("CopiesBlocked")) {
            (false, _) => Ok("selected, but has not opted in"),
            (true, true) => Ok("reported as blocked"),
            (true, false) => Err("is blocked, and its source has no CopiesBlocked Event"),
        };
    }
    let pushed_version = copy.and_then(|copy| get_annotation(copy, REPLICATED_FROM_VERSION));
    if sources.iter().any(|source| pushed_version == Some(get_metadata(source, "resourceVersion")))
    {
        return Ok("current");
    }
    let has_exhausted_resyncs = get_annotation(&sources[0], RESYNC_COUNT) == Some("3");
    let is_resync_unsafe = may_overwrite_foreign_data(workload, authorization.generation, name);
    if has_event("CopyMissing") && (is_resync_unsafe || has_exhausted_resyncs) {
        Ok("reported as missing, because resync is not permitted")
    } else {
        Err("is missing or outdated")
    }
}

/// Whether a resync of the enrolled source `name` may overwrite another party's data.
fn may_overwrite_foreign_data(workload: &Workload, generation: Generation, name: &str) -> bool {
    let [source_targets, other_targets] =
        SOURCE_NAMESPACES.map(|source_namespace| workload.list_source_targets(source_namespace));
    let mut targets = source_targets.iter().filter(|(_, target_name)| *target_name == name);
    targets.any(|target @ (namespace, _)| match generation {
        Generation::Legacy => *namespace == TARGET_NAMESPACES[0] || other_targets.contains(target),
        // The current generation continues to write a Secret that the legacy one overwrote.
        Generation::Current => {
            *namespace == TARGET_NAMESPACES[0]
                && !is_foreign(&workload.platform.api.get(&format_secret_path(namespace, name)))
        }
    })
}

pub fn check_tokens(Workload { platform, .. }: &Workload) {
    platform.wait_for_token("app");
    let tokens = platform.list_tokens("app");
    platform.replace_service_account("app", 20);
    assert_eq!(platform.list_tokens("app"), tokens);
    println!("{} tokens leaked while reviews were missed, and none leaks now", tokens.len() - 1);
}

/// Checks that the peak memory usage doesn't grow. The first fifth of `samples` is warm-up.
pub fn check_memory(samples: &[f64]) {
    let fifths = samples.chunks(samples.len().div_ceil(5));
    let peaks: Vec<_> = fifths.map(|chunk| chunk.iter().copied().fold(0.0, f64::max)).collect();
    println!("the surviving replica's peak memory in MiB, per 20% of the run: {peaks:.1?}");
    assert!(
        peaks[2..].iter().all(|peak| peak - peaks[1] < MAX_GROWTH_MIB),
        "the replica's peak memory grew after warm-up"
    );
}
