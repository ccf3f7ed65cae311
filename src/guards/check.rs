//! Checks a destructive change against the cluster: which consumers it affects, and whether
//! `protect` denies it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::rules::destructive_change::DestructiveChange;
use super::rules::protect::{ProtectionDecision, evaluate_protection, format_denial};
use super::rules::pull_targets::{format_emptied_targets_warning, format_former_targets_warning};
use super::rules::warnings;
use crate::cluster::api::Api;
use crate::cluster::error::ApiError;
use crate::cluster::scope::Resource;
use crate::cluster::single_flight::SingleFlight;
use crate::consumers::cache::UsageCache;
use crate::consumers::rules::consumers::Consumers;
use crate::consumers::rules::usage::is_usage_detectable;
use crate::k8s::generated::has_generated_prefix;
use crate::k8s::kind::Kind;
use crate::k8s::mutation::AdmissionMode;
use crate::k8s::object_key::ObjectKey;
use crate::replication::dry_run_evaluator::DryRunEvaluator;
use crate::replication::evaluate::observed_state::{ConsumersByNamespace, UNSCANNED_CONSUMERS};
use crate::replication::objects::pull::AllowList;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::objects::source::Source;
use crate::replication::replicator::matching::Targets;
use crate::service_accounts::lookup::{GeneratedSecretResolver, list_long_lived_tokens};

/// The result of a guard check. The default value allows the write without warnings.
#[derive(Default)]
pub struct GuardResult {
    /// The denial message, if `protect` forbids the write.
    pub denial: Option<String>,
    /// True if the admission review's object has the UID of the stored object, which shows that the
    /// review is not forged.
    pub is_uid_verified: bool,
    /// The admission warnings, without the `secret-steward` prefix.
    pub warnings: Vec<String>,
    /// An additional warning, set if a read failed or timed out.
    pub incomplete_warning: Option<String>,
}

pub struct DestructiveChangeGuard {
    api: Api,
    usage_cache: Arc<UsageCache>,
    dry_run_evaluator: Arc<DryRunEvaluator>,
    secret_resolver: Arc<GeneratedSecretResolver>,
    /// Limits the number of concurrent single-object reads.
    lookup_permits: Semaphore,
    /// Whether each namespace is terminating. Concurrent deletes in one namespace share a request.
    terminating_namespaces: SingleFlight<String, bool>,
}

impl DestructiveChangeGuard {
    pub fn new(
        api: Api,
        usage_cache: Arc<UsageCache>,
        dry_run_evaluator: Arc<DryRunEvaluator>,
        secret_resolver: Arc<GeneratedSecretResolver>,
    ) -> Self {
        Self {
            api,
            usage_cache,
            dry_run_evaluator,
            secret_resolver,
            lookup_permits: Semaphore::new(32),
            terminating_namespaces: SingleFlight::default(),
        }
    }

    pub async fn check(&self, mode: AdmissionMode, change: &DestructiveChange<'_>) -> GuardResult {
        let deadline = Instant::now() + self.dry_run_evaluator.timeout;
        let mut result = GuardResult::default();
        let protection = evaluate_protection(change);
        if protection != ProtectionDecision::Allow {
            let namespace = &change.old.metadata.namespace;
            if run_with_deadline(deadline, self.is_terminating(namespace)).await == Some(true) {
                return result;
            }
            // A failed read does not lift the protection: the namespace controller retries a denied
            // delete, but an accidental delete cannot be undone.
            let is_source_deleted = match &protection {
                ProtectionDecision::DenyIfSourceExists(source) => {
                    run_with_deadline(deadline, self.is_source_deleted(source, change)).await
                }
                _ => None,
            };
            result.denial = (is_source_deleted != Some(true)).then(|| format_denial(change, mode));
            if result.denial.is_some() {
                if mode == AdmissionMode::Enforce {
                    return result;
                }
                result.is_uid_verified =
                    run_with_deadline(deadline, self.is_stored(change)).await == Some(true);
            }
        }
        result.warnings.extend(warnings::format_empty_value_warning(change));
        let key = ObjectKey::from_metadata(change.kind, &change.old.metadata);
        let (consumers, has_all_consumers) =
            self.find_consumers(&key, change.is_collection_delete, deadline).await;
        let consumers = warnings::find_affected_consumers(change, &consumers);
        let (account_result, has_all_copies) = tokio::join!(
            self.check_service_account(change, deadline),
            self.add_consumer_warnings(change, &consumers, deadline, &mut result)
        );
        result.warnings.extend(account_result.warnings);
        result.is_uid_verified |= account_result.is_uid_verified;
        if !has_all_consumers || !has_all_copies {
            let cause =
                self.api.settings.unauthorized_reason().unwrap_or("the reads failed or timed out");
            result.incomplete_warning = Some(format!(
                "this write was not checked against all consumers of the object: {cause}"
            ));
        }
        result
    }

    /// Warns about the Secret references, cloud identity and tokens that are lost with a deleted
    /// ServiceAccount. The warnings don't depend on consumers, because a pipeline's
    /// ServiceAccount has pods only while the pipeline runs.
    async fn check_service_account(
        &self,
        change: &DestructiveChange<'_>,
        deadline: Instant,
    ) -> GuardResult {
        let mut result = GuardResult::default();
        if change.kind != Kind::ServiceAccount {
            return result;
        }
        let account = &change.old.metadata;
        let secret_names = warnings::list_secret_names(change.old).into_iter();
        let candidates = secret_names
            .filter(|secret| has_generated_prefix(&account.name, secret))
            .map(String::from);
        let lookups =
            self.secret_resolver.look_up_secrets(&account.namespace, account, candidates.collect());
        let tokens = async {
            let _permit = self.lookup_permits.acquire().await;
            list_long_lived_tokens(&self.api, account).await
        };
        let (lookups, tokens) = tokio::join!(lookups, run_with_deadline(deadline, tokens));
        result.warnings = warnings::format_service_account_warnings(change.old, &lookups);
        let token_warning = warnings::format_token_warning(&tokens.unwrap_or_default());
        if token_warning.is_some() || !result.warnings.is_empty() {
            result.is_uid_verified =
                run_with_deadline(deadline, self.is_stored(change)).await == Some(true);
        }
        if result.is_uid_verified {
            result.warnings.extend(token_warning);
        }
        result
    }

    /// Adds warnings about `consumers`, and about a source's copies, to `result`. Returns true if
    /// all reads succeeded before `deadline`.
    async fn add_consumer_warnings(
        &self,
        change: &DestructiveChange<'_>,
        consumers: &Consumers,
        deadline: Instant,
        result: &mut GuardResult,
    ) -> bool {
        let kind = change.kind;
        let old = &change.old.metadata;
        let key = ObjectKey::from_metadata(kind, old);
        let source = if self.dry_run_evaluator.is_enabled_for(kind) {
            Source::from_metadata(old)
        } else {
            None
        };
        let is_deletion = change.key_removal.is_none();
        let former_target_count = if is_deletion {
            self.dry_run_evaluator.count_unguarded_former_pull_targets(&key)
        } else {
            0
        };
        if consumers.references.is_empty() && source.is_none() && former_target_count == 0 {
            return true;
        }
        match run_with_deadline(deadline, self.is_stored(change)).await {
            Some(true) => result.is_uid_verified = true,
            // The admission review is forged, so the response must reveal nothing.
            Some(false) => return true,
            None => return false,
        }
        result.warnings.extend(warnings::format_consumer_warning(change, consumers));
        result.warnings.extend(format_former_targets_warning(former_target_count));
        let Some(update) = &change.key_removal else {
            let ((copy_warnings, has_all_copies), pull_targets) = tokio::join!(
                self.check_source_deletion(&key, source, deadline),
                timeout_at(deadline, self.dry_run_evaluator.find_pull_targets_in_use(&key))
            );
            result.warnings.extend(copy_warnings);
            let Ok(Some(pull_targets)) = pull_targets else { return false };
            let allow_list = AllowList::from_metadata(old);
            result.warnings.extend(format_emptied_targets_warning(&pull_targets, &allow_list));
            return has_all_copies;
        };
        let Some(mut source) = source.filter(|_| is_usage_detectable(kind)) else { return true };
        source.targets = Targets::from_annotations(&update.new.metadata.annotations);
        let copies = self.dry_run_evaluator.find_copy_consumers(&key, source);
        let Ok(Some(copies)) = timeout_at(deadline, copies).await else { return false };
        result.warnings.extend(warnings::format_copy_warning(change, update, &copies));
        is_fully_scanned(&copies)
    }

    /// Returns the warnings about the copies of a deleted `source`, and whether all reads succeeded
    /// before `deadline`.
    async fn check_source_deletion(
        &self,
        key: &ObjectKey,
        source: Option<Source>,
        deadline: Instant,
    ) -> (Vec<String>, bool) {
        let Some(source) = source else { return (Vec::new(), true) };
        let evaluator = &self.dry_run_evaluator;
        let evaluate = async |consumers: &ConsumersByNamespace| {
            let deletion = evaluator.evaluate_deletion(key, source.clone(), consumers.clone());
            timeout_at(deadline, deletion).await.ok().flatten()
        };
        // The first evaluation shows which copies need a usage scan. It is the result if that scan
        // times out.
        let Some(unscanned) = evaluate(&UNSCANNED_CONSUMERS).await else {
            return (Vec::new(), false);
        };
        let unscanned_warnings = unscanned.format_warnings(key, &UNSCANNED_CONSUMERS);
        if !is_usage_detectable(key.kind) {
            return (unscanned_warnings, true);
        }
        let set_key = ReconcileKey::from_object_key(key);
        let scan = evaluator.scan_holding_consumers(&set_key, unscanned.list_affected_namespaces());
        if let Ok(Some(consumers)) = timeout_at(deadline, scan).await
            && let Some(deletion) = evaluate(&consumers).await
        {
            (deletion.format_warnings(key, &consumers), is_fully_scanned(&consumers))
        } else {
            (unscanned_warnings, false)
        }
    }

    /// Returns the consumers of `key` that were found before `deadline`, and whether the result is
    /// complete.
    async fn find_consumers(
        &self,
        key: &ObjectKey,
        is_collection_delete: bool,
        deadline: Instant,
    ) -> (Consumers, bool) {
        if !is_usage_detectable(key.kind) {
            return (Consumers::default(), true);
        }
        let same_namespace = self.usage_cache.scan_namespace(&key.namespace, is_collection_delete);
        // Only pods in the same namespace can run as a ServiceAccount.
        let cross_namespace = async {
            match key.kind {
                Kind::ServiceAccount => Some(Arc::default()),
                _ => self.usage_cache.scan_cross_namespace().await,
            }
        };
        let (same_namespace, cross_namespace) = tokio::join!(
            timeout_at(deadline, same_namespace),
            timeout_at(deadline, cross_namespace)
        );
        let same_namespace =
            same_namespace.ok().flatten().map(|usage| usage.get_consumers_after_rollout(key));
        let cross_namespace = cross_namespace.ok().flatten().map(|usage| usage.get_consumers(key));
        let mut consumers = Consumers::default();
        let mut is_complete = true;
        for partial_consumers in
            [same_namespace, cross_namespace, self.dry_run_evaluator.find_pull_targets(key)]
        {
            is_complete &= partial_consumers
                .as_ref()
                .is_some_and(|consumers| consumers.unread_kinds.is_empty());
            consumers.merge(partial_consumers.unwrap_or_default());
        }
        for unread in &consumers.unread_kinds {
            warn!(
                error = unread.error.as_deref().unwrap_or("forbidden"),
                "cannot list {}", unread.resource
            );
        }
        (consumers, is_complete)
    }

    async fn is_stored(&self, change: &DestructiveChange<'_>) -> Result<bool, ApiError> {
        let _permit = self.lookup_permits.acquire().await;
        self.api.verify_uid(change.kind, &change.old.metadata).await
    }

    async fn is_terminating(&self, namespace: &str) -> Result<bool, ApiError> {
        let read = async {
            let _permit = self.lookup_permits.acquire().await;
            let scope = Resource::NAMESPACES.cluster_wide().with_name(namespace);
            Ok(self.api.get_metadata(scope, |metadata| metadata.is_terminating()).await?
                == Some(true))
        };
        self.terminating_namespaces.get_or_read(namespace.into(), Duration::ZERO, read).await
    }

    /// Whether `source` does not exist. The UID in `change` is verified first, so that a forged
    /// admission review cannot probe which Secrets exist.
    async fn is_source_deleted(
        &self,
        source: &ObjectKey,
        change: &DestructiveChange<'_>,
    ) -> Result<bool, ApiError> {
        let _permit = self.lookup_permits.acquire().await;
        let scope =
            Resource::from(source.kind).in_namespace(&source.namespace).with_name(&source.name);
        Ok(self.api.verify_uid(change.kind, &change.old.metadata).await?
            && self.api.get_metadata(scope, |_| ()).await?.is_none())
    }
}

fn is_fully_scanned(consumers: &ConsumersByNamespace) -> bool {
    consumers.values().all(|consumers| consumers.unread_kinds.is_empty())
}

async fn run_with_deadline<T>(
    deadline: Instant,
    read: impl Future<Output = Result<T, ApiError>>,
) -> Option<T> {
    match timeout_at(deadline, read).await {
        Ok(result) => result.inspect_err(|error| warn!(%error, "a guard's read failed")).ok(),
        Err(_) => {
            warn!("a guard's reads timed out");
            None
        }
    }
}
