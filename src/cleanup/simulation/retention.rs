//! Passes the replicator's deletes through a replica's retention rule, and checks each decision
//! against the model's recorded states.

use tokio::time::Instant;

use super::cluster_model::{ClusterModel, WebhookEndpoint};
use super::objects::{NAMESPACES, NamespaceName, SECRET_NAME, Secret, TenantCustomization};
use super::oracle::{fail_if, get_max_cache_age, is_true_throughout};
use super::state::ClusterState;
use crate::k8s::kind::Kind;
use crate::replication::evaluate::retention::should_deny_deletion;
use crate::replication::objects::copy::ReplicatedCopy;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::objects::source::Source;
use crate::replication::state::policy::HoldInUse;
use crate::testing::with_metadata;

/// Returns whether the replicator's delete of the Secret in `namespace` is denied.
pub fn review_replicator_delete(model: &mut ClusterModel, namespace: NamespaceName) -> bool {
    let is_missed = model.faults.missed_reviews && model.sample_probability(15);
    let endpoints = Vec::from_iter(model.webhook_endpoints.values().cloned());
    let Some(endpoint) = model.rng.choice(endpoints).filter(|_| !is_missed) else { return false };
    let secret = model.secret(namespace).unwrap();
    let snapshot =
        endpoint.cache.last_known_snapshot(&ReconcileKey::new(Kind::Secret, SECRET_NAME));
    let copy = with_metadata(&secret.to_json(namespace), |metadata| {
        let is_source = Source::from_metadata(metadata).is_some();
        ReplicatedCopy::from_metadata(Kind::Secret, metadata, is_source)
    });
    let is_denied = snapshot.zip(copy).is_some_and(|(snapshot, copy)| {
        should_deny_deletion(&snapshot.to_observed_state(model.policy), namespace, &copy)
    });
    let result = if is_denied {
        model.retention_count += 1;
        fail_if(!may_retain(model, &secret), namespace, "a replica retained an exempt Secret")
    } else {
        let is_required = must_retain(model, &secret, &endpoint);
        fail_if(is_required, namespace, "a replica let the replicator delete a tracked copy")
    };
    model.record_violation(result);
    is_denied
}

fn may_retain(model: &ClusterModel, secret: &Secret) -> bool {
    let was_inventoried = |state: &ClusterState| {
        NAMESPACES.into_iter().any(|namespace| state.is_in_inventory(namespace, secret))
    };
    model.policy.hold_in_use == HoldInUse::Always
        && (secret.is_unmodified_copy() || secret.is_unmodified_restore())
        && model.states.iter().any(was_inventoried)
}

/// Whether the copy has been in an enforced source's inventory for longer than a cache can lag.
fn must_retain(model: &ClusterModel, secret: &Secret, endpoint: &WebhookEndpoint) -> bool {
    let max_age = get_max_cache_age(model);
    let is_tracked_by = |source_namespace| {
        // The inventory keeps the `ignore` of a deleted source.
        let has_ignore = |state: &ClusterState| {
            let source = state.secrets.get(source_namespace);
            source
                .is_some_and(|source| source.customizations.contains(&TenantCustomization::Ignore))
        };
        !model.states.iter().any(has_ignore)
            && is_true_throughout(model, max_age, Instant::now(), |state| {
                state.is_in_inventory(source_namespace, secret)
                    && state.labels[source_namespace].is_enforced
            })
    };
    model.policy.hold_in_use == HoldInUse::Always
        && secret.is_unmodified_copy()
        && endpoint.started_at.elapsed() > max_age
        && NAMESPACES.into_iter().any(is_tracked_by)
}
