//! Dispatches a review to the webhook for its route.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::Sender;
use tokio::time::Instant;
use tracing::debug;

use super::envelope::AdmissionRequest;
use super::mutate::{self, Mutator};
use super::recorder::{EventSeriesKey, PendingReviewEvent};
use super::review_result::ReviewResult;
use super::validate::{self, Guards};
use crate::cluster::api::Api;
use crate::consumers::cache::UsageCache;
use crate::guards::check::DestructiveChangeGuard;
use crate::guards::replication_checks::ReplicationGuard;
use crate::guards::replicator_writes::ReplicatorWriteGuard;
use crate::k8s::kind::Kind;
use crate::k8s::mutation::AdmissionMode;
use crate::k8s::names::is_exempt;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::sanitize_line;
use crate::replication::cache::Cache;
use crate::replication::dry_run_evaluator::DryRunEvaluator;
use crate::replication::state::policy::CleanupPolicy;
use crate::service_accounts::lookup::GeneratedSecretResolver;
use crate::service_accounts::rules::carry_over::CarryOverPolicy;

/// The webhook configuration selects the route by the namespace's mode label, so the server doesn't
/// look up the label.
#[derive(Clone, Copy)]
pub enum ReviewRoute {
    Mutate(AdmissionMode),
    Validate(AdmissionMode),
    /// Deletes of copies, in any namespace.
    Retain,
    Canary,
}

impl ReviewRoute {
    pub fn mode(self) -> AdmissionMode {
        match self {
            Self::Mutate(mode) | Self::Validate(mode) => mode,
            Self::Retain | Self::Canary => AdmissionMode::Enforce,
        }
    }
}

const CREATE_LOOKUP_DELAY: Duration = Duration::from_secs(1);
const MAX_NAME_LENGTH: usize = 253;

pub struct ReviewSettings {
    pub own_namespace: String,
    pub policy: CleanupPolicy,
    pub carry_over: CarryOverPolicy,
    pub lookup_timeout: Duration,
}

pub struct Reviewer {
    own_namespace: String,
    mutator: Mutator,
    guards: Guards,
    pending_events: Sender<PendingReviewEvent>,
}

impl Reviewer {
    /// `api` must be a client that was created on the runtime that handles reviews.
    pub fn new(
        api: Api,
        consumer_lookup: Arc<UsageCache>,
        cache: Arc<Cache>,
        pending_events: Sender<PendingReviewEvent>,
        settings: ReviewSettings,
    ) -> Self {
        let ReviewSettings { own_namespace, policy, carry_over, lookup_timeout } = settings;
        let dry_run_evaluator = Arc::new(DryRunEvaluator::new(
            api.clone(),
            cache.clone(),
            consumer_lookup.clone(),
            policy,
            lookup_timeout,
        ));
        let generated_secrets = Arc::new(GeneratedSecretResolver::new(api.clone(), lookup_timeout));
        let guards = Guards {
            replicator_write: ReplicatorWriteGuard {
                api: api.clone(),
                cache,
                policy,
                timeout: lookup_timeout,
            },
            replication: ReplicationGuard::new(api.clone(), dry_run_evaluator.clone()),
            destructive_change: DestructiveChangeGuard::new(
                api,
                consumer_lookup,
                dry_run_evaluator.clone(),
                generated_secrets.clone(),
            ),
        };
        Self {
            own_namespace,
            mutator: Mutator { carry_over, generated_secrets, dry_run_evaluator, policy },
            guards,
            pending_events,
        }
    }

    pub async fn review(&self, route: ReviewRoute, request: &AdmissionRequest<'_>) -> ReviewResult {
        let result = match route {
            _ if !request.sub_resource.is_empty() => None,
            ReviewRoute::Canary => mutate::review_canary(&self.own_namespace, request),
            ReviewRoute::Retain => {
                Box::pin(validate::review_copy_deletion(&self.guards.replicator_write, request))
                    .await
            }
            // Before Kubernetes 1.21, a webhook configuration can't exclude a namespace by name.
            _ if is_exempt(request.namespace, &self.own_namespace) => None,
            ReviewRoute::Mutate(mode) => self.mutator.review(mode, request).await,
            // This future is much larger than the others. Boxing it keeps every review's future
            // small.
            ReviewRoute::Validate(mode) => {
                Box::pin(validate::validate_request(
                    &self.guards,
                    mode,
                    request,
                    &self.own_namespace,
                ))
                .await
            }
        };
        let mut result = result.unwrap_or_else(ReviewResult::unhandled);
        for (reason, text) in std::mem::take(&mut result.events) {
            self.enqueue_event(request, &result, reason, &text);
        }
        result
    }

    fn enqueue_event(
        &self,
        request: &AdmissionRequest,
        result: &ReviewResult,
        reason: &'static str,
        text: &str,
    ) {
        if request.dry_run == Some(true) {
            return;
        }
        let Some(kind) = Kind::from_plural(request.resource.resource) else { return };
        let Some(old) = request.old_object.as_ref().or(request.object.as_ref()) else { return };
        // The Event is queued in memory, and any client can send a review with names of any length.
        let sanitize = |text| sanitize_line(text, MAX_NAME_LENGTH);
        let old = &old.metadata;
        let user = sanitize(request.username());
        let object = ObjectKey::new(kind, &sanitize(&old.namespace), &sanitize(&old.name));
        let pending = PendingReviewEvent {
            uid: sanitize(&old.uid),
            is_uid_verified: result.is_uid_verified,
            // A new object is not stored yet when it is reviewed.
            not_before: Instant::now()
                + if request.old_object.is_none() { CREATE_LOOKUP_DELAY } else { Duration::ZERO },
            message: format!("On a write by \"{user}\": {text}"),
            key: EventSeriesKey { object, rule: result.rule, reason, user },
        };
        if self.pending_events.try_send(pending).is_err() {
            debug!(reason, "dropped an Event: the queue is full");
        }
    }
}
