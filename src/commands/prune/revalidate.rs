//! Revalidates prune candidates immediately before deletion, with the audit's rules and fresh
//! reads.
//!
//! A change to a candidate itself needs no check here, because its delete has the audited
//! `resourceVersion` as a precondition.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::candidate::PruneCandidate;
use crate::cluster::error::ApiError;
use crate::commands::audit::inputs::list_service_accounts;
use crate::commands::audit::report::AuditReport;
use crate::commands::audit::rules::leaked_token::evaluate_leak;
use crate::commands::audit::rules::replication;
use crate::commands::connection::Connection;
use crate::commands::installation::load::{load_installation, refresh_namespace};
use crate::commands::installation::rules::Installation;
use crate::commands::snapshot::load::{SnapshotQuery, load_snapshot};
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::consumers::rules::rate_limiter::RateLimiter;
use crate::consumers::rules::usage::{ObjectFilter, UsageIndex};
use crate::consumers::scan;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::read::select_list_consistency;

/// The maximum age of a read. A snapshot of one name's sources can serve several batches, and the
/// reads of a namespace serve one batch.
const MAX_READ_AGE: Duration = Duration::from_secs(1);

pub struct PruneRevalidator<'a> {
    connection: &'a Connection,
    report: &'a AuditReport,
    filter: ObjectFilter<'a>,
    snapshot_cache: BTreeMap<ReconcileKey, (Instant, ClusterSnapshot)>,
    has_copies: bool,
    /// This field and `installation` need cluster-wide lists, which `rate_limiter` throttles.
    cluster_wide_usage: UsageIndex,
    installation: Arc<Installation>,
    rate_limiter: RateLimiter,
}

impl<'a> PruneRevalidator<'a> {
    pub fn new(
        connection: &'a Connection,
        report: &'a AuditReport,
        candidates: &[PruneCandidate<'a>],
    ) -> Self {
        let mut filter = ObjectFilter::default();
        for PruneCandidate { finding, target } in candidates {
            let backing_token =
                target.token.as_ref().and_then(|token| token.backing_token.as_ref());
            for name in [&finding.name].into_iter().chain(backing_token) {
                filter.add(target.kind, &finding.namespace, name);
            }
        }
        Self {
            connection,
            report,
            filter,
            snapshot_cache: BTreeMap::new(),
            has_copies: candidates.iter().any(|candidate| candidate.target.token.is_none()),
            cluster_wide_usage: UsageIndex::default(),
            installation: Arc::default(),
            rate_limiter: RateLimiter::default(),
        }
    }

    /// Returns whether each candidate in `batch`, all in one namespace, is still prunable. Stops
    /// when the reads are older than [`MAX_READ_AGE`], so the result may cover only a prefix of
    /// `batch`, but at least one candidate.
    pub async fn revalidate_candidates(
        &mut self,
        batch: &[PruneCandidate<'a>],
    ) -> Result<Vec<bool>, ApiError> {
        let Some(namespace) = batch.first().map(|candidate| candidate.finding.namespace.as_str())
        else {
            return Ok(Vec::new());
        };
        if self.rate_limiter.required_delay(Instant::now()).is_zero() {
            self.refresh_cluster_wide_state().await?;
        }
        if let [candidate] = batch
            && self.report.include_held
            && candidate.finding.state.is_some_and(CopyState::awaits_deletion)
        {
            return Ok(vec![self.is_still_held_or_due(*candidate).await?]);
        }
        let api = &self.connection.api;
        let mut usage = scan::scan_namespace(api, namespace, Some(&self.filter)).await;
        usage.merge(self.cluster_wide_usage.filter_by_namespace(namespace));
        let accounts = list_service_accounts(api, Some(namespace))
            .await?
            .remove(namespace)
            .unwrap_or_default();
        refresh_namespace(api, namespace, Arc::make_mut(&mut self.installation)).await?;
        self.snapshot_cache.retain(|_, (read_at, _)| read_at.elapsed() < MAX_READ_AGE);

        let validated_at = Instant::now();
        let mut decisions = Vec::new();
        for PruneCandidate { finding, target } in batch {
            if !decisions.is_empty() && validated_at.elapsed() >= MAX_READ_AGE {
                break;
            }
            let kind = target.kind;
            let name = finding.name.as_str();
            let current_finding = match &target.token {
                Some(token) => accounts.get(&token.provenance.account).and_then(|account| {
                    evaluate_leak(
                        *token.clone(),
                        namespace,
                        name,
                        account,
                        &usage,
                        self.report.policy,
                    )
                }),
                None => {
                    let copy = ObjectKey::new(kind, namespace, name);
                    let snapshot =
                        self.get_or_load_snapshot(&copy, &target.revision.resource_version).await?;
                    snapshot.usage = usage.filter_by_name(name);
                    snapshot.scanned_objects = [copy.clone()].into();
                    let mut statuses = snapshot.evaluate().into_iter();
                    let status =
                        statuses.find(|status| status.object == copy && status.state.is_dropped());
                    status.and_then(|status| {
                        replication::build_replication_finding(&status, snapshot, &usage, false)
                    })
                }
            };
            decisions.push(current_finding.is_some_and(|finding| finding.prune_target.is_some()));
        }
        Ok(decisions)
    }

    pub fn clear_snapshot_cache(&mut self) {
        self.snapshot_cache.clear();
    }

    /// Revalidates a copy for `--include-held`, whose consumers are irrelevant and are not scanned.
    async fn is_still_held_or_due(
        &mut self,
        PruneCandidate { finding, target }: PruneCandidate<'a>,
    ) -> Result<bool, ApiError> {
        let api = &self.connection.api;
        refresh_namespace(api, &finding.namespace, Arc::make_mut(&mut self.installation)).await?;
        self.snapshot_cache.retain(|_, (read_at, _)| read_at.elapsed() < MAX_READ_AGE);
        let copy = ObjectKey::new(target.kind, &finding.namespace, &finding.name);
        let snapshot = self.get_or_load_snapshot(&copy, &target.revision.resource_version).await?;
        let statuses = snapshot.evaluate();
        Ok(statuses.iter().any(|status| status.object == copy && status.state.awaits_deletion()))
    }

    async fn refresh_cluster_wide_state(&mut self) -> Result<(), ApiError> {
        let api = &self.connection.api;
        let filter = &self.filter;
        let started_at = Instant::now();
        let is_one_namespace = filter.namespaces().len() == 1;
        let single_namespace =
            if is_one_namespace { filter.namespaces().first().copied() } else { None };
        self.cluster_wide_usage = scan::scan_cross_namespace(api, Some(filter)).await;
        self.cluster_wide_usage
            .merge(self.report.custom_kinds.scan_consumers(api, single_namespace, filter).await);
        for kind in filter.kinds() {
            self.cluster_wide_usage
                .merge(scan::scan_pull_targets(api, kind, single_namespace, filter).await);
        }
        if self.has_copies {
            self.installation = load_installation(api, None).await?.into();
        }
        self.rate_limiter.record_scan(started_at, started_at.elapsed());
        Ok(())
    }

    /// Returns a snapshot of the objects with the name of `copy`, from the cache if present.
    /// `audited_version` is the copy's `resourceVersion` at the time of the audit.
    async fn get_or_load_snapshot(
        &mut self,
        copy: &ObjectKey,
        audited_version: &str,
    ) -> Result<&mut ClusterSnapshot, ApiError> {
        let (_, snapshot) = match self.snapshot_cache.entry(ReconcileKey::from_object_key(copy)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let query = SnapshotQuery {
                    names: [entry.key().clone()].into(),
                    names_only_origin: Some(
                        select_list_consistency(&self.connection.api, copy.kind, audited_version)
                            .await?,
                    ),
                    skip_consumers: true,
                    ..SnapshotQuery::default()
                };
                let snapshot =
                    load_snapshot(self.connection, self.installation.clone(), &query, |_, _| {})
                        .await?;
                entry.insert((Instant::now(), snapshot))
            }
        };
        // `self.installation` has the latest labels of the copy's namespace.
        snapshot.installation = self.installation.clone();
        Ok(snapshot)
    }
}
