//! Renders the report of `status` as text.

use super::replicator::add_replicator;
use super::rules::{
    CopyGroup, EffectivePolicy, EnrolledNamespaces, ReplicationSummary, StatusReport,
};
use crate::commands::describe::DescribeOutput;
use crate::k8s::enrolment::Enrolment;
use crate::k8s::names::MODE;
use crate::k8s::text::{format_count, format_namespace_list};
use crate::replication::discovery::rules::overrides::SERVICE_ACCOUNT_VALUE;
use crate::replication::evaluate::copy_state::CopyState;
use crate::replication::state::policy::{HoldInUse, RetentionScope};

const MAX_NAMES_LENGTH: usize = 70;

pub fn describe_status(report: &StatusReport) -> DescribeOutput {
    let mut output = DescribeOutput::default();
    let version = report.version.as_deref().unwrap_or("unknown");
    match (report.installed, &report.namespace) {
        (Some(true), Some(namespace)) => output
            .add_line("Installed", format!("yes: version {version}, in the namespace {namespace}")),
        (Some(false), _) => output
            .add_line("Installed", "no: there is no MutatingWebhookConfiguration secret-steward"),
        _ => {}
    }
    match (report.is_called, report.cause) {
        (Some(true), _) => output.add_line("Called", "yes: the webhook received a dry-run request"),
        (_, Some(cause)) => output.add_line("Called", format!("no: {cause}")),
        _ => {}
    }
    if let Some(policy) = &report.policy {
        add_policy(&mut output, policy);
    }
    if let Some(replicator) = &report.replicator {
        add_replicator(&mut output, replicator);
    }
    if let Some(enrolled) = &report.namespaces {
        add_enrolled_namespaces(&mut output, enrolled);
    }
    if let Some(summary) = &report.replication {
        add_replication_summary(&mut output, summary);
    }
    output.add_lines("Unknown", &report.unknown);
    output
}

fn add_policy(output: &mut DescribeOutput, policy: &EffectivePolicy) {
    output.add_line("Policy", format!("a dropped copy is deleted after {}", policy.cleanup_delay));
    let hold_rule = match policy.hold_in_use {
        HoldInUse::Always => {
            "the copy is held while it is in use, or a new target matches no namespace"
        }
        HoldInUse::Never => {
            "the copy is held while a new target matches no namespace. Usage does not cause a hold"
        }
    };
    output.add_line("Policy", hold_rule);
    let retention = match policy.retention {
        RetentionScope::All => "retention is on: this also applies when a source is deleted".into(),
        RetentionScope::Enrolled => {
            "retention is on in enrolled namespaces. Elsewhere, the replicator deletes the copies \
             of a deleted source immediately"
                .into()
        }
        RetentionScope::Off if policy.lacks_replicator_account => format!(
            "retention is off, because the replicator's ServiceAccount is unknown: the replicator \
             deletes the copies of a deleted source immediately. Set the chart value \
             {SERVICE_ACCOUNT_VALUE}"
        ),
        RetentionScope::Off => {
            "retention is off: the replicator deletes the copies of a deleted source immediately"
                .into()
        }
    };
    output.add_line("Policy", retention);
    if let Some(threshold) = policy.hold_above {
        output.add_line(
            "Policy",
            format!("a change that drops more copies than replication.holdAbove ({threshold}) needs approval"),
        );
    }
    match policy.default_mode {
        Enrolment::Off => {}
        Enrolment::Observe => output.add_line(
            "Policy",
            "defaultMode is observe, which applies to namespaces without the mode label",
        ),
        Enrolment::Enforce => output.add_line(
            "Policy",
            "defaultMode is enforce, which applies to namespaces without the mode label",
        ),
    }
}

fn add_enrolled_namespaces(
    output: &mut DescribeOutput,
    EnrolledNamespaces { enforce, repair, observe, mislabelled }: &EnrolledNamespaces,
) {
    if enforce.is_empty() && observe.is_empty() {
        output
            .add_line("Enrolled", format!("no namespace has the label {MODE}=observe or enforce"));
    }
    let mislabelled_label = format!("a {MODE} that has no effect");
    for (mode, names) in [
        ("enforce", enforce),
        ("with repair", repair),
        ("observe", observe),
        (&mislabelled_label, mislabelled),
    ] {
        if !names.is_empty() {
            output.add_line(
                "Enrolled",
                format!("{mode}: {}", format_namespace_list(names, MAX_NAMES_LENGTH)),
            );
        }
    }
}

fn add_replication_summary(output: &mut DescribeOutput, summary: &ReplicationSummary) {
    let ReplicationSummary {
        held,
        pending,
        missing,
        blocked,
        others,
        unenrolled_sources: sources,
        ..
    } = summary;
    for (label, groups) in
        [("Held", held), ("Due", pending), ("Missing", missing), ("Blocked", blocked)]
    {
        if groups.is_empty() {
            output.add_line(label, "none");
        }
        add_copy_groups(output, groups);
    }
    add_copy_groups(output, others);
    output.add_truncated_list_with("Cleanup", &summary.stalled, |output, stalled| {
        output.add_line(
            "Cleanup",
            format!("failing for {}, at {}", stalled.source.display_name(), stalled.time),
        );
        output.add_details("Cleanup", &stalled.reason, None);
    });
    match summary.kept_count {
        0 => output.add_line("Kept", "none"),
        count => output.add_line(
            "Kept",
            format!(
                "{}. For the causes and the prunable copies, run: secret-steward audit -A",
                format_count(count, "dropped copy")
            ),
        ),
    }
    if !sources.is_empty() {
        let explanation =
            "outside the enrolled namespaces. Copies that such a source drops are not deleted";
        output.add_line(
            "Not covered",
            format!("{} {explanation}", format_count(sources.len(), "source")),
        );
        output.add_truncated_list(
            "Not covered",
            sources.iter().map(|source| format!("  {}", source.display_name())),
        );
    }
}

/// Adds each group under the capitalized name of its state.
fn add_copy_groups(output: &mut DescribeOutput, groups: &[CopyGroup]) {
    for same_state in groups.chunk_by(|left, right| left.state.name() == right.state.name()) {
        let Some((initial, rest)) = same_state.first().map(|group| group.state.name().split_at(1))
        else {
            continue;
        };
        let label = &(initial.to_uppercase() + rest);
        output.add_truncated_list_with(label, same_state, |output, group| {
            let mut line = group.source.display_name().to_string();
            if group.copies != [group.source.namespace.as_str()] {
                line += &format!(": {}", format_namespace_list(&group.copies, MAX_NAMES_LENGTH));
            }
            output.add_line(label, line);
            if group.state != CopyState::Due {
                output.add_details(label, &group.reason, group.remediation.as_ref());
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::installation::rules::ChartSettings;
    use crate::commands::snapshot::rules::ClusterSnapshot;
    use crate::replication::testing::FakeCluster;

    #[test]
    fn prints_policy_and_copy_groups_with_remediations() {
        let mut cluster = FakeCluster::with_copies("a,b,c");
        cluster.add_consumer("a");
        cluster.set_targets("[c]");
        let snapshot = ClusterSnapshot::from_model(&cluster);
        let summary = ReplicationSummary::from_statuses(&snapshot, &snapshot.evaluate());
        assert!(summary.has_failed_delivery);
        let report = StatusReport {
            installed: Some(true),
            namespace: Some("secret-steward".into()),
            is_called: Some(true),
            policy: Some(EffectivePolicy::new(&ChartSettings::default(), &cluster.replicator)),
            namespaces: Some(EnrolledNamespaces::from_namespaces(&cluster.namespaces)),
            replication: Some(summary),
            ..StatusReport::default()
        };
        let expected = r#"
Installed  yes: version unknown, in the namespace secret-steward
Called     yes: the webhook received a dry-run request
Policy     a dropped copy is deleted after 30s
           the copy is held while it is in use, or a new target matches no namespace
           retention is on: this also applies when a source is deleted
Enrolled   enforce: namespace "home"
Held       Secret home/db-login: namespace "a"
             the copy is no longer targeted, and is held while it is in use.
             To approve, annotate the source in Git with secret-steward.io/approve: "0000006d-109"
             or run: kubectl -n home annotate secret db-login secret-steward.io/approve=0000006d-109 --overwrite
Due        Secret home/db-login: namespace "b"
Behind     Secret home/db-login: namespace "c"
             the copy has an earlier version of the source.
             The replicator has not written the object yet.
             If this persists, check the replicator's log
             to repair the object: kubectl -n home annotate secret db-login secret-steward.io/resync=2027-01-15T08:00:00Z --overwrite
Blocked    none
Kept       none
"#;
        assert_eq!(describe_status(&report).to_string(), expected.trim_start());
    }
}
