//! The report of `verify`, which the JSON output serializes. Verification fails for each status of
//! the source that is not current, for each other object that contains a secret value, and for each
//! violation of `--only-in` or `--restarted`.

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use jiff::Timestamp;
use serde::Serialize;

use super::exception::VerifyException;
use super::only_in;
use crate::commands::installation::rules::Installation;
use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::consumers::rules::consumers::Consumer;
use crate::k8s::kind::Kind;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::evaluate::restarts::{OutdatedContainers, OutdatedValue, RestartFinder};
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::content::format_key_list;
use crate::replication::objects::details::ObjectDetails;
use crate::replication::objects::secret_values::SecretValues;
use crate::replication::replicator::budget::PatternBudget;
use crate::replication::replicator::edit::describe_all_unmatched_targets;
use crate::replication::replicator::matching::{Match, TargetMatcher};
use crate::replication::replicator::version::ReplicatorGeneration;

const KEY_HINT: &str = "If that value is not confidential, select the confidential keys with --key";

/// The flags that select the checks of `verify`.
#[derive(Args, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VerifyOptions {
    /// Also fail if the source targets any other namespace, or allows one to pull: names or patterns, as in replicate-to
    #[arg(long, value_name = "NAMESPACES")]
    pub only_in: Option<String>,
    /// Also search all other objects of the source's kind for its confidential values
    #[arg(long)]
    pub search: bool,
    /// Keys whose values are confidential, regardless of length [default: all but short and public ones, such as username]
    #[arg(long = "key", value_name = "KEY", value_delimiter = ',')]
    pub keys: Vec<String>,
    /// Also fail while a container may still run with an earlier or a revoked value
    #[arg(long)]
    pub restarted: bool,
}

impl VerifyOptions {
    /// Compiles `--only-in` with the semantics that `replicate-to` has under `generation`.
    pub fn build_only_in_matcher(
        &self,
        generation: Option<ReplicatorGeneration>,
    ) -> Option<TargetMatcher<'_>> {
        Some(TargetMatcher::new(
            self.only_in.as_ref()?,
            None,
            generation,
            &PatternBudget::default(),
        ))
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VerifyReport {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub checked_at: Timestamp,
    pub cluster: ClusterIdentity,
    pub flags: VerifyOptions,
    /// `None` if there are no exceptions but `unknown` is not empty.
    pub verified: Option<bool>,
    /// The copies and the pull targets that have the source's content, as `NAMESPACE/NAME`.
    pub current: Vec<String>,
    pub exceptions: Vec<VerifyException>,
    pub warnings: Vec<String>,
    /// The workloads that may still run with an earlier or a revoked value.
    pub need_restart: Vec<Consumer>,
    /// The keys that the search omits because their values are too short.
    pub short_keys: Vec<String>,
    /// The keys that the search omits because their values are public.
    pub public_keys: Vec<String>,
    /// The unknown facts, each as a clause that follows "cannot determine" in the output.
    pub unknown: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct ClusterIdentity {
    pub server: String,
    /// The UID of `kube-system`, which stays the same when the server's address changes.
    pub id: Option<String>,
}

/// A search for the source's secret values in objects that are not its copies or pull targets.
pub struct ValueSearch {
    values: SecretValues,
    pub matches: BTreeMap<ObjectKey, VerifyException>,
    unreadable: BTreeSet<ObjectKey>,
}

impl ValueSearch {
    /// Creates a search, and checks the objects in `snapshot` that have the source's name.
    pub fn new(source: &ObjectKey, snapshot: &ClusterSnapshot, options: &VerifyOptions) -> Self {
        let content = snapshot.get_details(source).and_then(|details| details.content.clone());
        let values = SecretValues::from_content(&content.unwrap_or_default(), &options.keys);
        let mut search = Self { values, matches: BTreeMap::new(), unreadable: BTreeSet::new() };
        for (namespace, details) in &snapshot.get_set(source).details {
            search.check_object(source.with_namespace(namespace), details);
        }
        search
    }

    pub fn check_object(&mut self, object: ObjectKey, details: &ObjectDetails) {
        let Some(content) = &details.content else {
            self.unreadable.insert(object);
            return;
        };
        let keys = self.values.find_keys_in(content);
        if !keys.is_empty() {
            let keys = format_key_list(keys);
            let reason = format!(
                "the object is not a copy that this source targets, but has the value of {keys}"
            );
            let exception = VerifyException::new(&object, CopyState::HasValue.name(), reason);
            self.matches.insert(
                object,
                VerifyException { is_transient: details.is_terminating, ..exception },
            );
        }
    }
}

impl VerifyReport {
    pub fn from_snapshot(
        source: &ObjectKey,
        snapshot: &ClusterSnapshot,
        options: &VerifyOptions,
        search: ValueSearch,
    ) -> Self {
        let mut statuses = snapshot.evaluate();
        // A `HasValue` status relies on the default choice of secret keys, which `--key` replaces.
        statuses.retain(|status| {
            status.belongs_to(source)
                && (status.state != CopyState::HasValue || options.keys.is_empty())
        });
        let revision =
            snapshot.get_details(source).map_or_default(|details| details.revision.clone());
        let mut report = Self {
            kind: source.kind.name(),
            namespace: source.namespace.clone(),
            name: source.name.clone(),
            uid: revision.uid,
            resource_version: revision.resource_version,
            checked_at: snapshot.kubectl.now,
            flags: options.clone(),
            warnings: collect_warnings(source, snapshot, &statuses, options),
            unknown: snapshot.describe_unknowns(&statuses),
            ..Self::default()
        };
        report.unknown.extend(snapshot.installation.format_unknown_settings());
        statuses.iter().for_each(|status| report.add_status(status, snapshot));
        report.add_search_results(source, snapshot, &statuses, search);
        if let Some(only_in) =
            options.build_only_in_matcher(snapshot.installation.replicator.generation)
        {
            let (exceptions, unknown) =
                only_in::check_only_in(&only_in, source, &statuses, snapshot);
            report.exceptions.extend(exceptions);
            report.unknown.extend(unknown);
        }
        report.add_restarts(source, snapshot, &statuses);
        report.verified = if report.exceptions.is_empty() {
            report.unknown.is_empty().then_some(true)
        } else {
            Some(false)
        };
        report
    }

    fn add_status(&mut self, status: &CopyStatus, snapshot: &ClusterSnapshot) {
        let ObjectKey { namespace, name, .. } = &status.object;
        match status.state {
            CopyState::Current => self.current.push(format!("{namespace}/{name}")),
            CopyState::Unknown(_) => {
                let reason = status.format_reason(&snapshot.kubectl);
                self.unknown.push(format!("the state of {namespace}/{name}: {reason}"));
            }
            _ => self.exceptions.push(VerifyException::from_status(status, snapshot)),
        }
    }

    fn add_search_results(
        &mut self,
        source: &ObjectKey,
        snapshot: &ClusterSnapshot,
        statuses: &[CopyStatus],
        search: ValueSearch,
    ) {
        let linked: BTreeSet<_> =
            statuses.iter().map(|status| &status.object).chain([source]).collect();
        for (object, mut exception) in
            search.matches.into_iter().filter(|(object, _)| !linked.contains(object))
        {
            // A copy in a terminating namespace has no status, because the replicator cannot push
            // to that namespace.
            if snapshot.installation.namespaces.is_terminating(&object.namespace) {
                exception.reason =
                    "the object has a confidential value, until the deletion of its namespace \
                     completes"
                        .into();
                exception.is_transient = true;
            }
            self.exceptions.push(VerifyException {
                consumers: snapshot.get_consumers(&object).filter_active(),
                ..exception
            });
        }
        if self.flags.keys.is_empty() {
            for exception in self.exceptions.iter_mut().filter(|exception| {
                exception.state == CopyState::HasValue.name() && !exception.is_transient
            }) {
                exception.reason += &format!(". {KEY_HINT}");
            }
        }
        for object in search.unreadable {
            self.unknown.push(format!(
                "the values of {}: its content cannot be parsed",
                object.display_name()
            ));
        }
        if self.flags.search && snapshot.get_details(source).is_none() {
            self.unknown
                .push("other occurrences of the source's values: the source is deleted".into());
        } else if self.flags.search && search.values.keys().is_empty() {
            self.unknown.push("other occurrences of the source's values: each value is public or shorter than 8 bytes. Select the confidential keys with --key".into());
        }
        self.short_keys = search.values.short_keys;
        self.public_keys = search.values.public_keys;
    }

    fn add_restarts(
        &mut self,
        source: &ObjectKey,
        snapshot: &ClusterSnapshot,
        statuses: &[CopyStatus],
    ) {
        let ClusterSnapshot { replication_sets, usage, installation, kubectl, .. } = snapshot;
        let restarts = RestartFinder {
            sets: replication_sets,
            namespaces: &installation.namespaces,
            replicator: &installation.replicator,
            usage,
            creation_times: snapshot.creation_times.as_ref(),
        };
        for (workload, OutdatedValue { object, containers, is_certain }) in
            restarts.find_outdated_workloads(source, statuses, &self.flags.keys)
        {
            let reason = containers.format_reason(object.display_name());
            if !is_certain {
                let Consumer { kind, namespace, name } = &workload;
                let fact = format!(
                    "whether {kind} {namespace}/{name} has a value of this source: {reason}"
                );
                self.unknown.extend(self.flags.restarted.then_some(fact));
                continue;
            }
            if self.flags.restarted {
                self.exceptions.push(VerifyException {
                    object: workload.clone(),
                    remediation: containers.build_remediation(&workload, kubectl),
                    is_transient: containers != OutdatedContainers::StartedAnyTime,
                    ..VerifyException::new(&object, "not-restarted", reason)
                });
            }
            self.need_restart.push(workload);
        }
    }

    /// Whether there are exceptions and all of them are transient, so that waiting can succeed.
    pub fn has_only_transient_exceptions(&self) -> bool {
        !self.exceptions.is_empty()
            && self.exceptions.iter().all(|exception| exception.is_transient)
    }
}

fn collect_warnings(
    source: &ObjectKey,
    snapshot: &ClusterSnapshot,
    statuses: &[CopyStatus],
    options: &VerifyOptions,
) -> Vec<String> {
    let targets = snapshot.get_targets(source);
    let Installation { namespaces, replicator, .. } = &*snapshot.installation;
    let mut warnings = describe_all_unmatched_targets(
        &source.namespace,
        &targets,
        namespaces,
        replicator.generation,
    );
    if snapshot.get_details(source).is_none() {
        warnings.push("the source does not exist".into());
    } else if targets.is_empty() && statuses.iter().all(CopyStatus::is_push) {
        warnings.push("the source has no targets and no pull targets".into());
    }
    if source.kind == Kind::ConfigMap
        && options.only_in.is_some()
        && replicator.flags.allow_all != Some(true)
        && replicator.allows_any_pull(source.kind) != Match::No
    {
        warnings.push(
            "up to version 2.12.4, the replicator allows any namespace to pull a ConfigMap".into(),
        );
    }
    warnings
}
