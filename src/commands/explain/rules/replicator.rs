//! Simulates the replicator's reaction to the writes, except for the deletes that the webhook
//! denies. The replicator watches namespaces and sources separately, so it can observe either change first.

use super::effects::PreviewEffects;
use super::legacy;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::retention::is_retained;
use crate::replication::objects::owner::is_deleted_by_replicator;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::replicator::config::{ReplicatorConfig, ReplicatorSetting};
use crate::replication::replicator::matching::{Match, Targets};

/// `running` is the replicator's configuration before the change.
pub fn simulate_replicator(effects: &mut PreviewEffects, running: &ReplicatorConfig) {
    let installation = effects.after.installation.clone();
    let (before, after) = (&effects.before.installation.namespaces, &installation.namespaces);
    for source in effects.removed.clone() {
        let targets = effects.before.get_targets(&source);
        let mut namespaces = effects.match_namespaces(&targets, after);
        namespaces.extend(legacy::list_unanchored_matches(&source, &targets, &installation));
        for namespace in namespaces {
            delete_copy(effects, &source, namespace, "its source is deleted");
        }
        empty_former_pull_targets(effects, &source);
    }
    if !effects.list_relabelled(after).is_empty() {
        for source in effects.list_sources() {
            for targets in [effects.before.get_targets(&source), effects.after.get_targets(&source)]
            {
                let selector = Targets { replicate_to: None, ..targets };
                let [old, new] = [before, after]
                    .map(|namespaces| effects.match_namespaces(&selector, namespaces));
                for namespace in old.difference(&new) {
                    let cause = "the selector no longer matches its namespace";
                    delete_copy(effects, &source, namespace, cause);
                }
            }
        }
    }
    legacy::report_overwrites(effects, running);
}

/// Reports the pull targets of the removed `source` that the change points elsewhere. The replicator
/// still empties them, unless the webhook denies that.
fn empty_former_pull_targets(effects: &mut PreviewEffects, source: &ObjectKey) {
    let before = effects.before.get_set(source).pull_targets.get(&source.namespace);
    let can_deny = effects.after.installation.replicator.service_account.is_some();
    for target in before.into_iter().flatten() {
        let Some(details) = effects.after.get_details(target) else { continue };
        let current_source = details.pull.as_ref().and_then(|pull| pull.source.as_ref());
        if current_source != Some(source) && !(can_deny && effects.is_guarded(&target.namespace)) {
            let message = format!(
                "the replicator still tracks {} as a pull target of {}, and would empty it unless \
                 restarted first",
                target.display_name(),
                source.display_name()
            );
            let consumers = effects.after.get_consumers(target);
            effects.report_affected_consumers(source, target, &consumers, message);
        }
    }
}

fn delete_copy(effects: &mut PreviewEffects, source: &ObjectKey, namespace: &str, cause: &str) {
    let object = source.with_namespace(namespace);
    let replicator = &effects.after.installation.replicator;
    let replication_set = effects.after.get_set(source);
    let is_deleted = match replication_set.copies.get(namespace) {
        Some(copy) => is_deleted_by_replicator(copy, namespace, &source.namespace, replicator),
        None => legacy::deletes_unmanaged_object(&object, replication_set, replicator),
    };
    let set_key = ReconcileKey::from_object_key(source);
    let observed = effects.after.installation.build_observed_state(&set_key, replication_set);
    let is_denied = effects.is_protected(&object) || is_retained(&observed, namespace);
    if is_deleted == Match::No || object == *source || is_denied {
        return;
    }
    if is_deleted == Match::Unknown {
        let fact = format!(
            "whether the replicator deletes {}: set the chart value {}",
            object.display_name(),
            ReplicatorSetting::ExcludeNamespaces.chart_value()
        );
        return effects.preview_mut(source).unknown.push(fact);
    }
    let reason =
        format!("{cause}, and the copy is not retained, so the replicator deletes it immediately");
    effects.add_dropped_copy(source, &object, CopyState::Due, reason);
    let loss = format!("{} would lose its copy in {namespace} immediately", source.display_name());
    effects.report_affected_consumers(
        source,
        &object,
        &effects.after.usage.get_consumers(&object),
        loss,
    );
    effects.after.remove(&object);
}
