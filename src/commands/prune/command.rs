//! The `secret-steward prune` command.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::pin::pin;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

use super::backup::write_backup;
use super::candidate::PruneCandidate;
use super::delete::{DeleteOutcome, delete_candidates};
use crate::cluster::flags::ClusterArgs;
use crate::commands::audit::command::{AuditArgs, AuditRun, run_audit};
use crate::commands::audit::print;
use crate::commands::audit::rules::finding::{Finding, PruneBlocker};
use crate::commands::audit::rules::selection::SourceFilter;
use crate::commands::common::ExitStatus;
use crate::commands::terminal;
use crate::k8s::object_name::ObjectName;
use crate::k8s::text::{format_count, shell_quote};

#[derive(Args)]
pub struct PruneArgs {
    #[command(flatten)]
    audit: AuditArgs,
    /// Also delete the held copies of --source, even those in use
    #[arg(long, requires = "source")]
    include_held: bool,
    /// Perform the deletions; requires --backup or --no-backup
    #[arg(long)]
    yes: bool,
    /// First write the objects to this new file, for `kubectl create -f`
    #[arg(long, value_name = "FILE")]
    backup: Option<PathBuf>,
    /// Delete without a backup
    #[arg(long, conflicts_with = "backup")]
    no_backup: bool,
}

pub async fn run(cluster: &ClusterArgs, args: &PruneArgs) -> Result<ExitStatus> {
    if args.yes {
        ensure!(
            args.backup.is_some() || args.no_backup,
            "--yes requires --backup FILE, or --no-backup"
        );
        if let Some(path) = args.backup.as_ref().filter(|path| path.symlink_metadata().is_ok()) {
            bail!(
                "the backup {} exists, and is never overwritten: specify a new file",
                path.display()
            );
        }
    }
    let audit_run = run_audit(cluster, &args.audit, args.include_held).await?;
    let is_explicit_selection = !audit_run.names.is_empty() || args.audit.source.is_some();
    if is_explicit_selection {
        audit_run.ensure_all_evaluated()?;
    } else if let Err(error) = audit_run.ensure_all_evaluated() {
        terminal::print_stderr(format_args!("warning: {error}"));
    }
    if !args.yes {
        let heading = "Dry run. To delete the prunable objects:";
        let held_flag = if args.include_held { " --include-held" } else { "" };
        audit_run.print_findings(
            args.audit.output,
            heading,
            &format!("{held_flag} --yes --backup {}", find_unused_backup_name()),
        )?;
        return Ok(ExitStatus::Success);
    }
    let skipped_count = execute_prune(&audit_run, args).await?;
    let rejections = match &args.audit.source {
        Some(source) => format_source_rejections(&audit_run, source),
        None => format_name_rejections(&audit_run),
    };
    rejections.iter().for_each(terminal::print_stderr);
    let has_skipped_named_object = skipped_count > 0 && is_explicit_selection;
    Ok(if rejections.is_empty() && !has_skipped_named_object {
        ExitStatus::Success
    } else {
        ExitStatus::ProblemsFound
    })
}

/// Returns a message for each dropped copy of `source` that is not prunable, or one message if
/// `source` has no dropped copy.
fn format_source_rejections(audit_run: &AuditRun, source: &SourceFilter) -> Vec<String> {
    let findings = &audit_run.report.findings;
    if findings.is_empty() {
        let source = source.to_string();
        return vec![format!(
            "Did not delete anything: the source {source:?} has no dropped copy. First delete the \
             source, or remove its targets."
        )];
    }
    let rejected = findings.iter().filter(|finding| finding.prune_target.is_none());
    rejected.map(|finding| format_finding_rejection(audit_run, finding)).collect()
}

/// Returns a message for each object that was requested by name and is not prunable.
fn format_name_rejections(audit_run: &AuditRun) -> Vec<String> {
    let mut rejections = Vec::new();
    for name in &audit_run.names {
        let matching_findings = audit_run
            .report
            .findings
            .iter()
            .filter(|finding| name.matches(finding.kind, &finding.name));
        let leaked_or_orphaned: Vec<_> =
            matching_findings.filter(|finding| finding.is_leaked_or_orphaned()).collect();
        if leaked_or_orphaned.is_empty() {
            let reason = "the object is neither a leaked token nor an orphaned copy";
            let objects = audit_run.report.named_objects.iter();
            let objects: Vec<_> =
                objects.filter(|object| name.matches(object.kind.name(), &object.name)).collect();
            rejections.push(match objects.as_slice() {
                [object] if audit_run.report.named_sources.contains(object) => {
                    let reason = "the object is a source, and has no orphaned copy. Deleting it also drops all its copies";
                    format_rejection(audit_run, object.display_name(), reason)
                }
                [object] => format_rejection(audit_run, object.display_name(), reason),
                _ => format!("Did not delete {name}: {reason}."),
            });
        }
        let rejected = leaked_or_orphaned.iter().filter(|finding| finding.prune_target.is_none());
        rejections.extend(rejected.map(|finding| format_finding_rejection(audit_run, finding)));
    }
    rejections
}

fn format_finding_rejection(audit_run: &AuditRun, finding: &Finding) -> String {
    let Finding { kind, namespace, name, consumers, .. } = finding;
    let object = ObjectName { kind, namespace, name };
    let reason = finding.format_reason(consumers, namespace);
    match finding.blocker {
        // Suggest no kubectl command: `prune -A` also revalidates and writes a backup.
        Some(PruneBlocker::OtherNamespace) => format!("Did not delete {object}: {reason}."),
        _ => format_rejection(audit_run, object, &reason),
    }
}

fn format_rejection(audit_run: &AuditRun, object: ObjectName, reason: &str) -> String {
    let command = object.format_kubectl_command("delete") + &audit_run.connection.flags;
    format!("Did not delete {object}: {reason}. To delete it anyway: {command}")
}

/// Returns a file name that does not exist yet, because a backup is never overwritten.
fn find_unused_backup_name() -> String {
    let mut name = "pruned.json".to_string();
    let mut suffix = 1;
    while std::fs::symlink_metadata(&name).is_ok() {
        suffix += 1;
        name = format!("pruned-{suffix}.json");
    }
    name
}

/// Writes the backup, deletes the prunable objects and prints the result. Returns the number of
/// objects that were skipped.
async fn execute_prune(audit_run: &AuditRun, args: &PruneArgs) -> Result<usize> {
    let AuditRun { connection, report, .. } = audit_run;
    if args.audit.output.is_human_readable() {
        terminal::write_stdout(|out| audit_run.write_table(out, args.audit.output))?;
    }
    let candidates: Vec<_> =
        report.findings.iter().filter_map(PruneCandidate::from_finding).collect();
    let backup = if candidates.is_empty() { None } else { args.backup.as_ref() };
    let spinner = terminal::start_spinner();
    let mut interrupted = pin!(register_signal_handlers()?);
    if let Some(path) = backup {
        spinner.set_message("Writing the backup");
        tokio::select! {
            result = write_backup(&connection.api, &candidates, path) => result?,
            () = &mut interrupted => bail!("interrupted during the backup. Nothing was deleted"),
        }
    }

    fn get_finding_key(finding: &Finding) -> (&str, &str, &str) {
        (finding.kind, &finding.namespace, &finding.name)
    }
    let mut outcomes = BTreeMap::new();
    let mut first_failure = None;
    let record_outcome = |finding, outcome| {
        let label = match outcome {
            DeleteOutcome::Deleted => "deleted",
            DeleteOutcome::Skipped => "skipped",
            DeleteOutcome::Failed(error) => {
                first_failure.get_or_insert(error);
                "failed"
            }
        };
        outcomes.insert(get_finding_key(finding), label);
        spinner.set_message(format!("Deleting: {} of {}", outcomes.len(), candidates.len()));
    };
    let result = tokio::select! {
        result = delete_candidates(connection, report, &candidates, record_outcome) => result.map_err(Into::into),
        () = interrupted => Err(anyhow!("interrupted. Deletes that were in flight may be missing from the count")),
    };
    drop(spinner);

    let count_outcomes = |label| outcomes.values().filter(|outcome| **outcome == label).count();
    terminal::write_stdout(|out| {
        if !args.audit.output.is_human_readable() {
            return print::write_structured(out, args.audit.output, report, |finding| {
                finding.prune_target.as_ref().and(outcomes.get(&get_finding_key(finding)).copied())
            });
        }
        writeln!(out, "Deleted {}.", format_count(count_outcomes("deleted"), "object"))?;
        if count_outcomes("skipped") > 0 {
            writeln!(
                out,
                "Skipped {} that had changed, been deleted or come into use since the audit, or \
                 could no longer be checked.",
                count_outcomes("skipped")
            )?;
        }
        if let Some(path) = backup {
            let file = shell_quote(&path.to_string_lossy());
            writeln!(
                out,
                "To restore the deleted objects: kubectl{} create -f {file}",
                connection.flags
            )?;
        }
        Ok(())
    })?;
    result?;
    if let Some(error) = first_failure {
        bail!(
            "{} failed. The first error: {error}",
            format_count(count_outcomes("failed"), "deletion")
        );
    }
    Ok(count_outcomes("skipped"))
}

/// Installs handlers for SIGINT and SIGTERM, and returns a future that completes on either signal.
/// The command then stops only where it awaits that future, and so never while it persists the
/// backup file.
fn register_signal_handlers() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
