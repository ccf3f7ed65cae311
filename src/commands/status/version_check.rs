//! `status --replicator-version`: lists the replication that another replicator version would
//! interrupt.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::replicator::{add_replicator, add_version, format_unknown};
use super::rules::ReplicatorStatus;
use crate::commands::connection::Connection;
use crate::commands::describe::DescribeOutput;
use crate::commands::installation::load::load_installation;
use crate::commands::replicator_change::print::add_replicator_change;
use crate::commands::replicator_change::rules::ReplicatorChange;
use crate::commands::snapshot::load::{SnapshotQuery, load_snapshot};
use crate::k8s::kind::Kind;
use crate::k8s::text::format_count;
use crate::replication::discovery::rules::overrides::ReplicatorOverrides;
use crate::replication::replicator::version::ReplicatorVersion;

#[derive(Serialize)]
pub struct VersionCheck {
    replicator: ReplicatorStatus,
    #[serde(flatten)]
    pub change: ReplicatorChange,
    /// Facts that could not be determined, each as a clause that follows "cannot determine".
    unknown: Vec<String>,
    /// True if every source, copy and pull target was evaluated.
    #[serde(skip)]
    pub is_complete: bool,
}

/// Checks every kind and namespace, because the replicator ignores `replication.kinds` and
/// enrolment.
pub async fn check_version(
    connection: &Connection,
    version: ReplicatorVersion,
) -> Result<VersionCheck> {
    let installation = load_installation(&connection.api, None).await?;
    ensure!(
        installation.can_list_namespaces,
        "--replicator-version requires permission to list namespaces"
    );
    let replicator = ReplicatorStatus::from(&installation);
    let overrides =
        ReplicatorOverrides { version: Some(version), ..ReplicatorOverrides::default() };
    let proposed = overrides.apply(installation.replicator.clone());

    let query =
        SnapshotQuery { kinds: Kind::ALL.into(), skip_consumers: true, ..SnapshotQuery::default() };
    let snapshot = load_snapshot(connection, installation.into(), &query, |_, _| {}).await?;
    let change = ReplicatorChange::evaluate(&snapshot, proposed);

    let mut unknown_facts = snapshot.describe_unknowns(&[]);
    if change.unknown_count > 0 {
        let objects = format_count(change.unknown_count, "object");
        unknown_facts.push(format!(
            "the state of {objects} under version {version}. For the causes, run: secret-steward \
             list -A"
        ));
    }
    let is_complete = unknown_facts.is_empty();
    let unknown = format_unknown(&replicator).chain(unknown_facts).collect();
    Ok(VersionCheck { replicator, change, unknown, is_complete })
}

impl VersionCheck {
    pub fn describe(&self) -> DescribeOutput {
        let mut output = DescribeOutput::default();
        add_replicator(&mut output, &self.replicator);
        add_version(&mut output, "Evaluated as", &self.change.proposed);
        add_replicator_change(&mut output, &self.change);
        output.add_lines("Unknown", &self.unknown);
        output
    }
}
