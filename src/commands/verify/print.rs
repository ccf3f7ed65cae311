//! The text output of `verify`.

use super::rules::exception::VerifyException;
use super::rules::report::VerifyReport;
use crate::commands::describe::DescribeOutput;
use crate::consumers::rules::consumers::{Consumer, NameVisibility};
use crate::k8s::text::format_count;
use crate::replication::objects::content::format_key_list;
use crate::replication::objects::secret_values::MIN_SECRET_LENGTH;

const MAX_LIST_LENGTH: usize = 120;

pub fn describe_report(report: &VerifyReport) -> DescribeOutput {
    let mut output = DescribeOutput::default();
    output.add_line(report.kind, format!("{}/{}", report.namespace, report.name));
    output.add_line(
        "Current",
        format!(
            "the source's content is in {}",
            format_count(report.current.len(), "other object")
        ),
    );
    for exception in &report.exceptions {
        let Consumer { kind, namespace, name } = &exception.object;
        let kind = if kind == report.kind { String::new() } else { format!("{kind} ") };
        let VerifyException { state, reason, .. } = exception;
        output.add_line("Exception", format!("{kind}{namespace}/{name}: {state}: {reason}"));
        if !exception.consumers.references.is_empty() {
            let consumers = exception
                .consumers
                .describe(NameVisibility::RelativeTo(namespace), MAX_LIST_LENGTH);
            output.add_line("Exception", format!("  used by {consumers}"));
        }
        match &exception.remediation {
            Some(remediation) if exception.state == "held" => {
                let command = remediation.command();
                output.add_line(
                    "Exception",
                    format!(
                        "  to keep the copy, target its namespace again; to delete the object: \
                         {command}"
                    ),
                );
            }
            Some(remediation) => output.add_line("Exception", format!("  {remediation}")),
            None => {}
        }
    }
    output.add_lines("Warning", &report.warnings);
    if !report.need_restart.is_empty() && !report.flags.restarted {
        output.add_line(
            "Restart",
            "these workloads may still run with an earlier or a revoked value:",
        );
        let workloads = report.need_restart.iter().map(|workload| {
            format!("  {} {}/{}", workload.kind, workload.namespace, workload.name)
        });
        output.add_truncated_list("Restart", workloads);
    }
    let short_reason = format!("under {MIN_SECRET_LENGTH} bytes");
    for (keys, reason) in
        [(&report.short_keys, short_reason.as_str()), (&report.public_keys, "public")]
    {
        if !keys.is_empty() {
            let hint = "so the comparison covers only copies and pull targets. To search other objects, \
                 use --key";
            output.add_line("Excluded", format!("{}: {reason}, {hint}", format_key_list(keys)));
        }
    }
    output.add_lines("Unknown", &report.unknown);
    match report.verified {
        Some(true) => output.add_line("Verified", "yes"),
        Some(false) => output.add_line(
            "Verified",
            format!("no: {}", format_count(report.exceptions.len(), "exception")),
        ),
        None => output.add_line("Verified", "cannot determine"),
    }
    output
}
