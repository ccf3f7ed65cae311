//! Publishes a reconcile's Events, logs them, and counts the kept copies in `copies_refused_total`.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tracing::{info, warn};

use super::context::ReconcileContext;
use super::rules::events::{EventTarget, PendingEvent, get_stall_period};
use crate::cluster::event::{self, EventType, InvolvedObject};
use crate::cluster::scope::Scope;
use crate::k8s::kind::Kind;
use crate::k8s::names::{CANARY_CONFIG_MAP, CLEANUP_STALLED, IGNORE};
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;
use crate::replication::objects::replication_set::ReconcileKey;

const MAX_CONCURRENT_EVENTS: usize = 8;

pub async fn publish_events(
    context: &ReconcileContext,
    key: &ReconcileKey,
    mut events: Vec<PendingEvent>,
) {
    resolve_uids(context, key, &mut events).await;
    if events.is_empty() {
        return;
    }
    let earlier_names =
        context.earlier_event_names.get_or_init(|| event::list_event_names(&context.api)).await;
    // Publish the Events on sources first, because there can be thousands of Events on copies.
    events.sort_by_key(|pending| pending.target);
    for pending in &events {
        log_event(context, key, pending);
    }
    let publish_event = |pending: PendingEvent| async move {
        let PendingEvent { namespace, uid, reason, is_warning, message, dedup_key, .. } = pending;
        let object = key.in_namespace(&namespace);
        let event_type = if is_warning { EventType::Warning } else { EventType::Normal };
        let event = InvolvedObject::from_key(&object, &uid)
            .build_event(event_type, reason, message, dedup_key);
        if !event.metadata.name.as_ref().is_some_and(|name| earlier_names.contains(name)) {
            event::publish_event(&context.api, &event).await;
        }
    };
    stream::iter(events).map(publish_event).buffered(MAX_CONCURRENT_EVENTS).count().await;
}

/// Reads the UID of each involved object that is not cached, and discards the Event if that object
/// is absent or ignored.
async fn resolve_uids(
    context: &ReconcileContext,
    key: &ReconcileKey,
    events: &mut Vec<PendingEvent>,
) {
    let unresolved = Vec::from_iter(events.extract_if(.., |pending| pending.uid.is_empty()));
    for pending in unresolved {
        let object_key = key.in_namespace(&pending.namespace);
        let get_uid =
            |object: &Metadata| (!object.annotations.is_true(IGNORE)).then(|| object.uid.clone());
        match context.api.get_metadata(Scope::from(&object_key), get_uid).await {
            Ok(uid) => events.extend(uid.flatten().map(|uid| PendingEvent { uid, ..pending })),
            Err(error) => warn!(%error, "cannot get the involved object of an Event"),
        }
    }
}

/// Publishes `CleanupStalled` for a disconnected watch. The affected sources are unknown, so the
/// Event is on the canary ConfigMap.
pub async fn report_watch_outage(context: Arc<ReconcileContext>) {
    let namespace = &context.cache.enrolment.own_namespace;
    let canary = ObjectKey::new(Kind::ConfigMap, namespace, CANARY_CONFIG_MAP);
    let message = "Deletions and resyncs are suspended, because a watch has been failing for a minute. The log of secret-steward names the failing request.";
    let period = get_stall_period(Timestamp::now());
    let event = InvolvedObject::from_key(&canary, "").build_event(
        EventType::Warning,
        CLEANUP_STALLED,
        message.into(),
        period,
    );
    event::publish_event(&context.api, &event).await;
}

fn log_event(context: &ReconcileContext, key: &ReconcileKey, pending: &PendingEvent) {
    let PendingEvent { namespace, reason, message, .. } = pending;
    let kind = key.kind.name();
    let name = &key.name;
    match pending.target {
        EventTarget::Source if pending.is_warning => {
            warn!(kind, namespace, name, reason, "{message}")
        }
        EventTarget::Source => info!(kind, namespace, name, reason, "{message}"),
        EventTarget::KeptCopy(label) => {
            info!(kind, namespace, name, reason = label, "kept a copy. {message}");
            let labels = [("kind", key.kind.plural()), ("reason", label)];
            context.metrics.copies_refused.get_or_create(&labels).inc();
        }
        EventTarget::OtherCopy => {}
    }
}
