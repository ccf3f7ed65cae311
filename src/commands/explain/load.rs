//! Reads the cluster state that explains one object. A forbidden read is reported in
//! `Explanation::unknown`, and is not an error.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Event;

use super::objects::load_same_named_objects;
use super::rules::explanation::{EventSummary, Explanation};
use super::rules::protection::evaluate_protection;
use super::rules::replication::SameNamedObjects;
use super::rules::service_account::{
    AccountEntryState, ServiceAccountExplanation, build_service_account_explanation,
};
use super::rules::target_list::preview_target_list;
use crate::cluster::api::{Api, ListConsistency, ObjectView};
use crate::cluster::error::{ApiError, ignore_forbidden};
use crate::cluster::scope::{Resource, Scope};
use crate::commands::connection::Connection;
use crate::commands::installation::load::{load_installation, read_guards_presence};
use crate::commands::installation::rules::{Installation, WebhookPresence};
use crate::consumers::rules::usage::is_usage_detectable;
use crate::k8s::kind::Kind;
use crate::k8s::lint;
use crate::k8s::names::{APP, IGNORE, PROTECT, is_subdomain};
use crate::k8s::object::Object;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::status::CopyStatus;
use crate::service_accounts::lookup::list_long_lived_tokens;
use crate::service_accounts::rules::carry_over::CarryOverPolicy;

const MAX_CONCURRENT_LOOKUPS: usize = 8;

/// If `replicate_to` is set, the result includes a preview of setting the annotation to that value.
pub async fn explain_object(
    connection: &Connection,
    key: ObjectKey,
    replicate_to: Option<&str>,
) -> Result<Explanation> {
    let api = &connection.api;
    let scope = Scope::from(&key);
    let scope = if key.kind == Kind::ServiceAccount { scope.with_full_objects() } else { scope };
    let stored_json = api.get_with(scope, |json| Ok(json.to_string())).await?;
    let object = stored_json.as_deref().map(parse_object).transpose()?;
    let metadata = object.as_ref().map(|object| &object.metadata);
    ensure!(
        object.is_some() || replicate_to.is_none(),
        "{} does not exist, so there is no edit to preview",
        key.display_name()
    );

    let namespace = &key.namespace;
    let installation = Arc::new(load_installation(api, Some(namespace)).await?);
    let (objects, unknown_facts) =
        load_same_named_objects(connection, &installation, &key, metadata, replicate_to.is_some())
            .await?;

    let statuses = objects.list_statuses();
    let mut preview = None;
    if let Some((stored, target_list)) = stored_json.as_deref().zip(replicate_to) {
        preview = Some(preview_target_list(&objects.snapshot, &key, stored, target_list)?);
    }

    let mode = installation.mode(namespace);
    let mut explanation = Explanation {
        kind: key.kind.name(),
        namespace: namespace.clone(),
        name: key.name.clone(),
        exists: object.is_some(),
        mode,
        is_exempt: !installation.namespaces.rules.can_enrol(namespace),
        can_list_all_objects: objects.can_list_all_objects(),
        warnings: Vec::from_iter(lint::lint_namespace(namespace, &installation.namespaces)),
        consumers: objects.snapshot.get_consumers(&key),
        owner: objects.find_owner(),
        source: objects.explain_source(metadata, &statuses),
        preview,
        events: list_events(api, &key).await?,
        ..Explanation::default()
    };
    if objects.can_list_all_objects() {
        explanation.sources = objects.list_source_statuses(object.is_some(), &statuses);
    }
    if let Some(object) = &object {
        explanation.warnings.extend(lint::lint_object(&object.metadata));
        explanation.ignored = object.metadata.annotations.is_true(IGNORE);
        let guards_presence = read_guards_presence(api).await?;
        explanation.protection =
            evaluate_protection(key.kind, &object.metadata, mode, &installation, guards_presence);
        if guards_presence == WebhookPresence::Forbidden
            && object.metadata.annotations.is_true(PROTECT)
        {
            explanation.unknown.push(
                "whether protect is enforced: you are not allowed to get the \
                 ValidatingWebhookConfiguration secret-steward"
                    .into(),
            );
        }
        explanation.pull = objects.explain_pull_target(&object.metadata, &statuses);
        if key.kind == Kind::ServiceAccount {
            explanation.service_account =
                Some(explain_service_account(api, object, mode, &installation).await?);
        }
    }
    explanation.unknown.extend(find_primary_unknown_fact(&explanation, &objects, &statuses));
    explanation
        .unknown
        .extend(explanation.preview.iter().flat_map(|preview| preview.unknown.clone()));
    explanation.unknown.extend(installation.format_unknown_settings());
    explanation.unknown.extend(unknown_facts);
    explanation.unknown.extend(explanation.consumers.format_unread_kind_errors());
    if !is_usage_detectable(key.kind) {
        explanation.unknown.push(
            "the consumers of a RoleBinding. For a hold, every RoleBinding counts as in use".into(),
        );
    }
    Ok(explanation)
}

/// Returns the first cause that leaves the explanation incomplete, as a clause that follows "can't
/// tell".
fn find_primary_unknown_fact(
    explanation: &Explanation,
    objects: &SameNamedObjects,
    statuses: &[CopyStatus],
) -> Option<String> {
    let is_copy = objects.replication_set().copies.contains_key(&objects.key.namespace)
        && explanation.pull.is_none();
    let question = if explanation.source.is_some() || explanation.preview.is_some() {
        Some("the location or state of the source's copies")
    } else if is_copy {
        Some("the source of this copy, or whether the copy will be deleted")
    } else if !explanation.exists {
        Some("whether a source targets this namespace")
    } else {
        None
    };
    if let Some(question) = question {
        if !objects.can_list_all_objects() {
            let plural = objects.key.kind.plural();
            return Some(format!(
                "{question}: you are not allowed to list {plural} in all namespaces"
            ));
        }
        if !objects.can_list_all_namespaces() {
            return Some("which namespaces a source targets, or which copies will be deleted: you are not allowed to list namespaces".into());
        }
        let lost_copies =
            explanation.preview.iter().flat_map(|preview| preview.dropped_copies.iter().flatten());
        let mut states =
            statuses.iter().map(|status| status.state).chain(lost_copies.map(|copy| copy.state));
        if states.any(|state| state == CopyState::Untargeted) {
            return Some(objects.snapshot.installation.format_unknown_holds());
        }
    }
    explanation.mode.is_none().then(|| {
        "whether the namespace is enrolled: you are not allowed to get the Namespace".into()
    })
}

/// Lists secret-steward's Events for `key`, newest first. Matching by name instead of UID includes
/// the Events of a deleted object.
async fn list_events(api: &Api, key: &ObjectKey) -> Result<Vec<EventSummary>, ApiError> {
    let mut lines = Vec::new();
    let add_event = |item: &ObjectView| {
        let event: Event = serde_json::from_str(item.json).unwrap_or_default();
        if event.involved_object.name.as_ref() == Some(&key.name) {
            lines.push(EventSummary {
                time: event.last_timestamp.map_or(item.creation_timestamp(), |time| time.0),
                reason: event.reason.unwrap_or_default(),
                message: event.message.unwrap_or_default(),
            });
        }
    };
    let field_selector = format!("source={APP},involvedObject.kind={}", key.kind.name());
    let scope = Resource::EVENTS
        .in_namespace(&key.namespace)
        .with_field_selector(&field_selector)
        .with_full_objects();
    ignore_forbidden(api.list(scope, ListConsistency::Storage, add_event).await)?;
    lines.sort_by_key(|line| std::cmp::Reverse(line.time));
    Ok(lines)
}

async fn explain_service_account(
    api: &Api,
    object: &Object<'_>,
    mode: Option<&str>,
    installation: &Installation,
) -> Result<ServiceAccountExplanation> {
    let metadata = &object.metadata;
    let entries = object.secrets.iter().chain(&object.image_pull_secrets);
    let names: BTreeSet<_> =
        entries.map(|entry| entry.name()).filter(|name| is_subdomain(name)).collect();
    let look_up_entry = async |name: &str| {
        let scope = Resource::SECRETS.in_namespace(&metadata.namespace).with_name(name);
        let state = ignore_forbidden(
            api.get_metadata(scope, |secret| AccountEntryState::from_metadata(metadata, secret))
                .await,
        )?;
        Ok::<_, ApiError>((
            name.to_string(),
            state.map_or(AccountEntryState::Unknown, |state| {
                state.unwrap_or(AccountEntryState::Dangling)
            }),
        ))
    };
    let states: BTreeMap<_, _> = stream::iter(names)
        .map(look_up_entry)
        .buffered(MAX_CONCURRENT_LOOKUPS)
        .try_collect()
        .await?;
    let settings = &installation.settings;
    let enforce_policy = CarryOverPolicy::Enabled(settings.keep_annotations());
    let is_enforced = mode == Some("enforce") && installation.presence != WebhookPresence::Absent;
    let active_policy = match (is_enforced, settings.carry_over) {
        (true, true) => Some(&enforce_policy),
        (true, false) if settings.guards => Some(&CarryOverPolicy::Disabled),
        _ => None,
    };
    let account =
        build_service_account_explanation(object, &states, active_policy, &enforce_policy)?;
    Ok(ServiceAccountExplanation {
        long_lived_tokens: ignore_forbidden(list_long_lived_tokens(api, metadata).await)?,
        ..account
    })
}

fn parse_object(stored_json: &str) -> Result<Object<'_>> {
    // The serde error is discarded because its message can quote the object's data.
    serde_json::from_str(stored_json)
        .map_err(|_| anyhow!("the object has a list of over 10,000 entries or 1 MiB, which secret-steward does not process. Run secret-steward audit to read the object"))
}
