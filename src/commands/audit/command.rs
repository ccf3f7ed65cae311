//! The `secret-steward audit` command. `prune` starts with the same audit.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::{Args, ValueEnum};
use indicatif::ProgressBar;
use jiff::Timestamp;

use super::print;
use super::report::{self, AuditReport};
use super::rules::finding::{FindingType, PruneBlocker};
use super::rules::leaked_token::TokenPolicy;
use super::rules::selection::{AuditSelection, NameFilter, SourceFilter};
use crate::cluster::flags::{ClusterArgs, parse_duration, parse_namespace};
use crate::commands::common::ExitStatus;
use crate::commands::connection::Connection;
use crate::commands::table::TableFormat;
use crate::commands::terminal;
use crate::consumers::rules::consumers::ConsumerLocation;
use crate::k8s::text::{format_count, join_with_and, sanitize_line, shell_quote};

const DEFAULT_MIN_AGE: Duration = Duration::from_hours(1);

#[derive(Args)]
pub struct AuditArgs {
    /// Objects to select, in kubectl's syntax: KIND, KIND NAME..., KIND/NAME, or NAME. Only the first argument can be a kind, or a comma-separated list of kinds
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Select objects in all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Namespaces to exclude, separated by commas
    #[arg(long, alias = "exclude-namespaces", value_name = "NAME", value_delimiter = ',', value_parser = parse_namespace)]
    exclude_namespace: Vec<String>,
    /// Finding types to select, separated by commas
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',')]
    types: Vec<FindingType>,
    /// Select only the dropped copies of this source, in all namespaces. The source may be deleted
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "types")]
    pub source: Option<SourceFilter>,
    /// Minimum age of a prunable leaked token [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
    /// Treat leaked tokens as unused, on a cluster that doesn't record their use
    #[arg(long)]
    assume_unused: bool,
    /// Output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub output: TableFormat,
}

pub async fn run(cluster: &ClusterArgs, args: &AuditArgs) -> Result<ExitStatus> {
    let audit_run = run_audit(cluster, args, false).await?;
    audit_run.print_findings(args.output, "To preview the deletions:", "")?;
    audit_run.ensure_all_evaluated()?;
    Ok(if audit_run.report.findings.is_empty() {
        ExitStatus::Success
    } else {
        ExitStatus::ProblemsFound
    })
}

pub struct AuditRun {
    pub connection: Connection,
    pub report: AuditReport,
    /// The names from the command line.
    pub names: Vec<NameFilter>,
    scope_description: String,
    is_filtered: bool,
    /// The suggested `prune` command for the same cluster, namespace and policy.
    prune_command: String,
    /// `prune_command` with `-A` in place of the namespace.
    prune_all_namespaces_command: String,
}

/// For `include_held`, see [`AuditSelection::include_held`].
pub async fn run_audit(
    cluster: &ClusterArgs,
    args: &AuditArgs,
    include_held: bool,
) -> Result<AuditRun> {
    let types = match args.types.as_slice() {
        _ if args.source.is_some() => &[FindingType::OrphanedCopy],
        [] => FindingType::value_variants(),
        types => types,
    };
    let excluded_namespaces = args.exclude_namespace.iter().cloned().collect();
    let selection =
        AuditSelection::new(&args.names, types.iter().copied().collect(), excluded_namespaces)
            .map_err(|error| anyhow!(error))?;
    let selection = AuditSelection { source: args.source.clone(), include_held, ..selection };

    let connection = Connection::open(cluster)?;

    let is_cluster_wide = args.all_namespaces || args.source.is_some();
    let namespace = if is_cluster_wide { None } else { Some(connection.namespace.as_str()) };
    // A mistyped namespace would produce an empty report, or would exclude nothing.
    for name in namespace.into_iter().chain(args.exclude_namespace.iter().map(String::as_str)) {
        connection.ensure_namespace_exists(name).await?;
    }

    if let Some(name) =
        namespace.filter(|name| args.exclude_namespace.iter().any(|excluded| excluded == name))
    {
        bail!("--exclude-namespace excludes {name}, the only selected namespace");
    }

    let older_than = args.older_than.unwrap_or(DEFAULT_MIN_AGE);
    let policy = TokenPolicy {
        older_than,
        assume_unused: args.assume_unused,
        is_use_tracked: false,
        now: Timestamp::now(),
    };
    let read = async |spinner: &ProgressBar| {
        let report_progress = |resource: &str| spinner.set_message(format!("Reading {resource}"));
        report::build_report(&connection, namespace, &selection, policy, report_progress).await
    };
    let report = connection.read_with_spinner(read).await?;
    check_completeness(&report)?;
    if let Some(source) = &args.source {
        check_source_selection(source, &report)?;
    }
    Ok(AuditRun {
        report,
        names: selection.names,
        scope_description: namespace
            .map_or("any namespace".into(), |name| format!("the namespace {name}")),
        is_filtered: !args.names.is_empty()
            || !args.exclude_namespace.is_empty()
            || args.source.is_some(),
        prune_command: format_prune_command(&connection, args, namespace),
        prune_all_namespaces_command: format_prune_command(&connection, args, None),
        connection,
    })
}

/// Warns about the resources that could not be listed. Fails if the audit found nothing and a
/// required list is missing, because an incomplete audit must not exit with status 0.
fn check_completeness(report: &AuditReport) -> Result<()> {
    let is_empty = report.findings.is_empty();
    let forbidden = Vec::from_iter(report.collect_forbidden_resources()).join(", ");
    let cause = if is_empty && !report.forbidden_resources.is_empty() {
        format!("you are not allowed to list {forbidden}")
    } else {
        warn_about_unread_kinds(report, &forbidden);
        let failed = report.unread_kinds.iter().find(|unread| {
            unread.location == ConsumerLocation::SameNamespace && unread.error.is_some()
        });
        match failed {
            Some(failed) if is_empty => format!("cannot list {}", failed.resource),
            _ => return Ok(()),
        }
    };
    bail!("no findings, but the result is incomplete: {cause}")
}

/// Fails if `--source` matches nothing, as a mistyped name does, or matches sources of several kinds.
fn check_source_selection(source: &SourceFilter, report: &AuditReport) -> Result<()> {
    let kinds: BTreeSet<_> = report.findings.iter().map(|finding| finding.kind).collect();
    let source = source.to_string();
    if kinds.is_empty() && !report.source_exists && report.undecided_objects.is_empty() {
        bail!("--source {source:?}: the source does not exist, and has no copies");
    }
    if let Some(first) = kinds.first().filter(|_| kinds.len() > 1) {
        bail!(
            "--source {source:?} matches sources of the kinds {}. Add one kind as an argument, \
             such as: {}",
            join_with_and(kinds.iter().map(ToString::to_string).collect()),
            first.to_lowercase()
        );
    }
    Ok(())
}

fn warn_about_unread_kinds(report: &AuditReport, forbidden: &str) {
    if !forbidden.is_empty() {
        terminal::print_stderr(format_args!(
            "warning: the result is incomplete: you are not allowed to list {forbidden}"
        ));
    }
    for unread in &report.unread_kinds {
        if let Some(error) = &unread.error {
            let error = sanitize_line(error, 200);
            terminal::print_stderr(format_args!(
                "warning: cannot check {} for consumers: {error}",
                unread.resource
            ));
        }
    }
}

impl AuditRun {
    /// Fails if a requested name matched no object, or if an object could not be evaluated. A
    /// mistyped name or a missing permission would otherwise look like an audit without findings.
    pub fn ensure_all_evaluated(&self) -> Result<()> {
        if let Some(name) = self.report.unmatched_names.first() {
            bail!("no object in {} has the name {:?}", self.scope_description, name.to_string());
        }
        if let Some(first) = self.report.undecided_objects.first() {
            bail!(
                "cannot determine whether replication works for {} in this scope, such as {}: you \
                 are not allowed to list their sources or copies in other namespaces. To exclude \
                 these objects: --type leaked-token,dangling-reference,stale-pod,missing-secret",
                format_count(self.report.undecided_objects.len(), "object"),
                first.display_name(),
            );
        }
        Ok(())
    }

    /// Prints the findings. If any is prunable, a table ends with `heading` and the suggested
    /// `prune` command, with `extra_flags` appended.
    pub fn print_findings(
        &self,
        output: TableFormat,
        heading: &str,
        extra_flags: &str,
    ) -> Result<()> {
        let findings = &self.report.findings;
        terminal::write_stdout(|out| match output {
            TableFormat::Json | TableFormat::Yaml => {
                print::write_structured(out, output, &self.report, |_| None)
            }
            TableFormat::Table | TableFormat::Wide => {
                self.write_table(out, output)?;
                if findings.iter().any(|finding| finding.prune_target.is_some()) {
                    writeln!(out, "{heading}\n  {}{extra_flags}", self.prune_command)?;
                }
                Ok(())
            }
        })
    }

    pub fn write_table(&self, out: &mut dyn Write, output: TableFormat) -> io::Result<()> {
        let AuditReport { findings, policy, .. } = &self.report;
        if findings.is_empty() {
            if self.ensure_all_evaluated().is_err() {
                // The caller reports this error.
                return Ok(());
            }
            let qualifier = if self.is_filtered { " that matches the filters" } else { "" };
            return writeln!(out, "No findings in {}{qualifier}.", self.scope_description);
        }
        let write_findings = if output == TableFormat::Wide {
            print::write_wide_table
        } else {
            print::write_grouped_table
        };
        write_findings(out, findings, policy.now)?;
        let prunable_count =
            findings.iter().filter(|finding| finding.prune_target.is_some()).count();
        writeln!(out, "{}, {prunable_count} prunable.", format_count(findings.len(), "finding"))?;
        let has_blocker =
            |blocker| findings.iter().any(|finding| finding.blocker.as_ref() == Some(&blocker));
        if has_blocker(PruneBlocker::OtherNamespace) {
            writeln!(
                out,
                "To prune the objects in other namespaces:\n  {}",
                self.prune_all_namespaces_command
            )?;
        }
        let needs_assume_unused = has_blocker(PruneBlocker::UseNotTracked);
        let is_untracked = !policy.is_use_tracked
            && findings.iter().any(|finding| finding.r#type == FindingType::LeakedToken);
        if (needs_assume_unused || is_untracked) && !policy.assume_unused {
            writeln!(
                out,
                "Leaked tokens still authenticate, and this cluster does not record their use."
            )?;
        }
        if needs_assume_unused {
            writeln!(
                out,
                "If no external client uses them:\n  {} --assume-unused",
                self.prune_command
            )?;
        }
        Ok(())
    }
}

fn format_prune_command(
    connection: &Connection,
    args: &AuditArgs,
    namespace: Option<&str>,
) -> String {
    let is_plugin = std::env::args_os()
        .next()
        .is_some_and(|path| path.to_string_lossy().ends_with("kubectl-secret_steward"));
    let program = if is_plugin { "kubectl secret-steward" } else { "secret-steward" };
    let mut command = format!("{program} prune");
    command.extend(args.names.iter().map(|name| format!(" {}", shell_quote(name))));
    command += &connection.flags;
    if let Some(namespace) = namespace {
        command += &format!(" -n {}", shell_quote(namespace));
    }
    if !args.exclude_namespace.is_empty() {
        command += &format!(" --exclude-namespace {}", args.exclude_namespace.join(","));
    }
    if !args.types.is_empty() {
        let types: Vec<_> = args.types.iter().map(|finding_type| finding_type.name()).collect();
        command += &format!(" --type {}", types.join(","));
    }
    if let Some(age) = args.older_than {
        let age = humantime::format_duration(age).to_string().replace(' ', "");
        command += &format!(" --older-than {age}");
    }
    if let Some(source) = &args.source {
        command += &format!(" --source {}", shell_quote(&source.to_string()));
    } else if namespace.is_none() {
        command += " -A";
    }
    if args.assume_unused {
        command += " --assume-unused";
    }
    command
}
