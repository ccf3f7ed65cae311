//! The `secret-steward verify` command.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::Args;
use indicatif::ProgressBar;

use super::print::describe_report;
use super::rules::report::{ClusterIdentity, ValueSearch, VerifyOptions, VerifyReport};
use crate::cluster::api::{Api, ListConsistency, ObjectView};
use crate::cluster::flags::{ClusterArgs, parse_duration};
use crate::cluster::scope::Resource;
use crate::commands::common::{ExitStatus, parse_object_arguments};
use crate::commands::connection::Connection;
use crate::commands::describe::{self, DescribeFormat};
use crate::commands::installation::load::load_installation;
use crate::commands::snapshot::load::{
    SnapshotQuery, load_holding_custom_resources, load_snapshot,
};
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::consumers::rules::references::ANY_NAMESPACE;
use crate::consumers::rules::usage::ObjectFilter;
use crate::consumers::scan;
use crate::k8s::object::Metadata;
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::format_count;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::objects::content::format_key_list;
use crate::replication::objects::details::ObjectDetails;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::objects::source::Source;

const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct VerifyArgs {
    /// The source, such as secret/db-login or cm/ca-bundle. It may have no targets, or be deleted
    #[arg(value_name = "KIND/NAME", required = true, num_args = 1..=2)]
    object: Vec<String>,
    #[command(flatten)]
    options: VerifyOptions,
    /// Time to wait for the replicator, the cleanup and restarts; permanent failures exit immediately
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
    wait: Duration,
    /// Output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: DescribeFormat,
}

pub async fn run(cluster: &ClusterArgs, args: &VerifyArgs) -> Result<ExitStatus> {
    let (kind, name) = parse_object_arguments(&args.object)?;
    ensure!(kind.has_keys(), "only a Secret or a ConfigMap has content to verify");
    ensure!(
        args.options
            .build_only_in_matcher(None)
            .is_none_or(|matcher| matcher.find_error().is_none()),
        "--only-in has an invalid or unsupported pattern. Write names, or a pattern like team-.*"
    );
    let connection = Connection::open(cluster)?;
    let source = ObjectKey::new(kind, &connection.namespace, name);
    let report = connection
        .read_with_spinner(async |spinner| verify_source(&connection, &source, args, spinner).await)
        .await?;
    describe::print_report(args.output, &report, describe_report)?;
    match report.verified {
        Some(true) => Ok(ExitStatus::Success),
        Some(false) => Ok(ExitStatus::ProblemsFound),
        None => bail!("found no problem, but cannot determine {}", report.unknown.join("; nor ")),
    }
}

async fn verify_source(
    connection: &Connection,
    source: &ObjectKey,
    VerifyArgs { options, wait, .. }: &VerifyArgs,
    spinner: &ProgressBar,
) -> Result<VerifyReport> {
    let api = &connection.api;

    let deadline = Instant::now() + *wait;
    let mut is_known_source = false;
    let mut snapshot = loop {
        let started_at = Instant::now();
        let mut snapshot = load_source_snapshot(connection, source, options).await?;
        is_known_source = is_known_source || has_source_or_copies(&snapshot, source);
        if !is_known_source {
            connection.ensure_namespace_exists(&source.namespace).await?;
            bail!("{} does not exist, and has no copies", source.display_name());
        }
        if Instant::now() >= deadline {
            break snapshot;
        }
        let search = ValueSearch::new(source, &snapshot, options);
        if options.restarted {
            scan_consumers(api, &mut snapshot, source, &search).await;
        }
        let report = VerifyReport::from_snapshot(source, &snapshot, options, search);
        if !report.has_only_transient_exceptions() {
            break snapshot;
        }
        let pending_objects = format_count(report.exceptions.len(), "object");
        spinner
            .set_message(format!("Waiting for {pending_objects}; {} done", report.current.len()));
        // Sleep at least as long as the poll took, so that reads use at most half of the time in a
        // large cluster.
        let time_left = deadline.saturating_duration_since(Instant::now());
        tokio::time::sleep(started_at.elapsed().max(MIN_POLL_INTERVAL).min(time_left)).await;
    };
    let mut search = ValueSearch::new(source, &snapshot, options);
    if options.search {
        spinner.set_message(format!("Searching all {}", source.kind.plural()));
        let kind = source.kind;
        let check_item = |item: &ObjectView| {
            search.check_object(
                ObjectKey::from_metadata(kind, item),
                &ObjectDetails::parse(kind, item, item.json),
            )
        };
        api.list(
            Resource::from(kind).cluster_wide().with_full_objects(),
            ListConsistency::Storage,
            check_item,
        )
        .await?;
    }
    spinner.set_message("Listing the source's consumers");
    scan_consumers(api, &mut snapshot, source, &search).await;

    let mut identity = ClusterIdentity { server: connection.server.clone(), id: None };
    let kube_system = Resource::NAMESPACES.cluster_wide().with_name("kube-system");
    api.list(kube_system, ListConsistency::Storage, |namespace| {
        identity.id = Some(namespace.uid.clone())
    })
    .await?;
    Ok(VerifyReport {
        cluster: identity,
        ..VerifyReport::from_snapshot(source, &snapshot, options, search)
    })
}

/// Returns false for a mistyped name, which must not pass the verification.
fn has_source_or_copies(snapshot: &ClusterSnapshot, source: &ObjectKey) -> bool {
    snapshot.get_details(source).is_some()
        || snapshot
            .evaluate()
            .iter()
            .any(|status| status.is_push() && status.source.as_deref() == Some(source))
}

/// Whether a pull target, which can have any name, may have had the values of `source`.
fn may_be_pulled(snapshot: &ClusterSnapshot, source: &ObjectKey) -> bool {
    snapshot.get_details(source).is_some_and(|details| details.allow_list.is_declared)
        || snapshot.installation.replicator.flags.allow_all == Some(true)
}

async fn load_source_snapshot(
    connection: &Connection,
    source: &ObjectKey,
    options: &VerifyOptions,
) -> Result<ClusterSnapshot> {
    let installation = load_installation(&connection.api, None).await?;
    ensure!(
        installation.can_list_namespaces,
        "cannot determine the source's target namespaces: you are not allowed to list namespaces"
    );
    let set_key = ReconcileKey::from_object_key(source);
    let query = SnapshotQuery {
        names: [set_key.clone()].into(),
        retain_values: true,
        ..SnapshotQuery::default()
    };
    let mut creation_times = options.restarted.then(BTreeMap::new);
    let add_creation_time = |kind, item: &ObjectView| {
        if let Some(times) = &mut creation_times {
            times.insert(ObjectKey::from_metadata(kind, item), item.creation_timestamp());
        }
    };
    let mut snapshot =
        load_snapshot(connection, installation.into(), &query, add_creation_time).await?;
    snapshot.creation_times = creation_times.filter(|_| may_be_pulled(&snapshot, source));
    ensure!(
        snapshot.restricted_kinds.is_empty(),
        "cannot locate the copies: you are not allowed to list {} in all namespaces",
        source.kind.plural()
    );
    let may_have_left_copies = snapshot
        .evaluate()
        .iter()
        .any(|status| status.state.is_dropped() || matches!(status.state, CopyState::Blocked(_)));
    let set = snapshot.get_or_insert_set(&set_key);
    let object = source.display_name();
    let Some(details) = set.details.get(&source.namespace) else { return Ok(snapshot) };
    let values = details.content.as_ref().map_or_default(|content| content.values.clone());
    for key in &options.keys {
        ensure!(
            values.get(key).is_some_and(|value| !value.trim_ascii().is_empty()),
            "--key {key:?}: {object} has no value for this key. Its keys are {}",
            format_key_list(values.keys())
        );
    }
    if !set.sources.contains_key(&source.namespace) {
        let role = if details.pull.is_some() { "pull target" } else { "copy" };
        ensure!(
            details.pull.is_none() && !set.copies.contains_key(&source.namespace),
            "{object} is a {role}. To find its source: {}",
            object.format_steward_command("explain")
        );
        // Outside the enrolled namespaces, nothing records that an object without replication
        // annotations was a source. Treat the object as a source with no targets.
        if may_have_left_copies {
            let former_source = Source::from_any_object(&Metadata::default());
            set.sources.insert(source.namespace.clone(), Arc::new(former_source));
        }
    }
    Ok(snapshot)
}

/// Scans for the consumers of the source's copies, its pull targets and the matches in `search`.
/// Also scans for the source's name in every namespace, because a pod can outlive its copy.
/// A pod can also outlive a pull target, so with `creation_times` the scan covers every name.
async fn scan_consumers(
    api: &Api,
    snapshot: &mut ClusterSnapshot,
    source: &ObjectKey,
    search: &ValueSearch,
) {
    let mut statuses = snapshot.evaluate();
    statuses.retain(|status| status.belongs_to(source));
    let dropped = statuses.iter().filter(|status| status.state.awaits_deletion());
    let dropped = dropped.map(|status| status.object.clone()).collect();
    snapshot.scanned_objects = statuses
        .into_iter()
        .map(|status| status.object)
        .chain(search.matches.keys().cloned())
        .collect();
    let mut filter = ObjectFilter::from_iter(&snapshot.scanned_objects);
    filter.add(source.kind, ANY_NAMESPACE, &source.name);
    filter.whole_kind = snapshot.creation_times.is_some().then_some(source.kind);
    snapshot.usage = scan::scan_cluster(api, &filter).await;
    load_holding_custom_resources(api, snapshot, dropped).await;
}
