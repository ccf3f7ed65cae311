//! The validating webhook. It runs the guards, with the lookups that they need.

use super::envelope::{AdmissionRequest, AdmissionResponse};
use super::review_result::{ReviewResult, build_warning_event};
use crate::guards::check::{DestructiveChangeGuard, GuardResult};
use crate::guards::replication_checks::ReplicationGuard;
use crate::guards::replicator_writes::ReplicatorWriteGuard;
use crate::guards::rules::destructive_change::DestructiveChange;
use crate::guards::rules::protect::is_protected;
use crate::guards::rules::pull_targets::format_emptying_denial;
use crate::guards::rules::replication_warnings::{OverwriteDecision, evaluate_first_overwrite};
use crate::k8s::kind::Kind;
use crate::k8s::lint;
use crate::k8s::mutation::AdmissionMode;
use crate::k8s::names::{APP, REPLICATION_ALLOWED};
use crate::k8s::object::Object;
use crate::k8s::object_key::ObjectKey;
use crate::replication::replicator::matching::Targets;

pub struct Guards {
    pub destructive_change: DestructiveChangeGuard,
    pub replication: ReplicationGuard,
    pub replicator_write: ReplicatorWriteGuard,
}

const RETENTION_DENIAL: &str = "secret-steward retains this copy. If its source no longer targets \
    it, the copy is deleted after the cleanup delay, or held while it is in use";

/// Denies the replicator's delete of a retained copy. The response is the only effect: the cleanup
/// controller publishes the Events.
pub async fn review_copy_deletion(
    guard: &ReplicatorWriteGuard,
    request: &AdmissionRequest<'_>,
) -> Option<ReviewResult> {
    let kind = Kind::from_plural(request.resource.resource)?;
    let copy = request.old_object.as_ref().filter(|_| request.operation == "DELETE")?;
    let is_retained = guard.retains_copy(kind, &copy.metadata, request.username()).await;
    let denial_message = is_retained.then(|| RETENTION_DENIAL.to_string());
    Some(ReviewResult {
        response: AdmissionResponse {
            decision: denial_message.clone(),
            denial_message,
            ..AdmissionResponse::default()
        },
        rule: "retention",
        outcome: if is_retained { "denied" } else { "allowed" },
        ..ReviewResult::unhandled()
    })
}

pub async fn validate_request(
    guards: &Guards,
    mode: AdmissionMode,
    request: &AdmissionRequest<'_>,
    own_namespace: &str,
) -> Option<ReviewResult> {
    let kind = Kind::from_plural(request.resource.resource)?;
    let old = request.old_object.as_ref();
    let new = request.object.as_ref();
    let username = request.username();
    if request.operation == "DELETE"
        && guards.replicator_write.is_known_to_retain(kind, &old?.metadata, username)
    {
        // The retention webhook denies this delete, so it needs no warning.
        return Some(build_result(mode, GuardResult::default()));
    }
    let mut emptying_denial = None;
    if let Some(update) = request.as_update()
        && guards.replicator_write.empties_former_pull_target(kind, update, username).await
    {
        let target = ObjectKey::from_metadata(kind, &update.0.metadata);
        emptying_denial = Some(format_emptying_denial(&target, mode));
    }
    let is_guarded = match kind {
        Kind::Secret | Kind::ServiceAccount => true,
        // These kinds are not credentials, but deleting one that is a source affects its copies and
        // pull targets.
        Kind::ConfigMap | Kind::RoleBinding => old.is_some_and(|Object { metadata, .. }| {
            is_protected(kind, metadata)
                || Targets::from_annotations(&metadata.annotations).are_declared()
                || (new.is_none() && metadata.annotations.contains_key(REPLICATION_ALLOWED))
        }),
        Kind::Role => false,
    };
    let change = match request.operation {
        "DELETE" if is_guarded => {
            DestructiveChange::from_delete(kind, old?, request.caller(), own_namespace)
        }
        "UPDATE" if is_guarded => DestructiveChange::from_update(kind, old?, new?),
        "CREATE" | "UPDATE" | "DELETE" => None,
        _ => return None,
    };
    let change_check = async {
        match &change {
            Some(change) => guards.destructive_change.check(mode, change).await,
            None => GuardResult::default(),
        }
    };
    let (mut guard_result, annotation_warnings) =
        tokio::join!(change_check, check_annotations(guards, kind, old, new));
    match old.zip(new).and_then(|(old, new)| evaluate_first_overwrite(kind, old, new, mode)) {
        Some(OverwriteDecision::Deny(message)) => guard_result.denial = Some(message),
        Some(OverwriteDecision::Warn(message)) => guard_result.warnings.push(message),
        None => {}
    }
    guard_result.denial = guard_result.denial.or(emptying_denial);
    guard_result.warnings.splice(..0, annotation_warnings);
    Some(build_result(mode, guard_result))
}

/// Returns warnings about the annotations of a created or updated object.
async fn check_annotations(
    guards: &Guards,
    kind: Kind,
    old: Option<&Object<'_>>,
    new: Option<&Object<'_>>,
) -> Vec<String> {
    let Some(Object { metadata: new, .. }) = new else { return Vec::new() };
    let old = old.map(|old| &old.metadata);
    // For an update, the mutating webhook has already returned the lint warnings.
    let mut warnings = if old.is_none() { lint::lint_object(new) } else { Vec::new() };
    warnings.extend(guards.replication.check(kind, old, new).await);
    warnings
}

fn build_result(mode: AdmissionMode, guard_result: GuardResult) -> ReviewResult {
    let messages = guard_result.warnings.iter().chain(&guard_result.incomplete_warning);
    let mut response = AdmissionResponse {
        warnings: messages.map(|message| format!("{APP}: {message}")).collect(),
        ..AdmissionResponse::default()
    };
    let mut events = Vec::new();
    match (guard_result.denial, mode) {
        (Some(message), AdmissionMode::Enforce) => {
            events.push(("WriteRefused", message.clone()));
            response.denial_message = Some(message);
        }
        (Some(message), AdmissionMode::Observe) => {
            events.push(("EnforceWouldRefuse", message.clone()));
            response.warnings.push(message);
        }
        (None, _) => {}
    }
    if response.denial_message.is_none() {
        events.extend(build_warning_event(&guard_result.warnings));
    }
    let outcome = match response.denial_message {
        Some(_) => "denied",
        None if guard_result.incomplete_warning.is_some() => "unchecked",
        None if response.warnings.is_empty() => "allowed",
        None => "warned",
    };
    let decision = response.denial_message.clone().unwrap_or_else(|| response.warnings.join("; "));
    if !decision.is_empty() {
        response.decision = Some(decision);
    }
    ReviewResult {
        response,
        rule: "guard",
        outcome,
        events,
        is_uid_verified: guard_result.is_uid_verified,
    }
}
