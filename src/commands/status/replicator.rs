//! Renders the replicator's configuration as text.

use super::rules::ReplicatorStatus;
use crate::commands::describe::DescribeOutput;
use crate::k8s::text::{join_with_and, shell_quote};
use crate::replication::discovery::rules::overrides::SERVICE_ACCOUNT_VALUE;
use crate::replication::discovery::rules::resolve::UnknownSettings;
use crate::replication::replicator::arguments::{
    ALLOW_ALL, EXCLUDE_NAMESPACES, PUSH_ALLOWED_SOURCE_NAMESPACES, kind_flag,
};
use crate::replication::replicator::config::{ReplicatorConfig, ReplicatorFlags};
use crate::replication::replicator::namespace_patterns::NamespacePatterns;
use crate::replication::replicator::version::{ReplicatorGeneration, ReplicatorVersion};

const LABEL: &str = "Replicator";

/// Formats each unknown setting as a clause that follows "cannot determine".
pub fn format_unknown(status: &ReplicatorStatus) -> impl Iterator<Item = String> {
    status.origin.unknown.iter().map(|UnknownSettings { chart_values, cause }| {
        let values = join_with_and(chart_values.clone());
        format!(
            "how the replicator is configured: {cause}. Set secret-steward's chart value {values}"
        )
    })
}

pub fn add_replicator(output: &mut DescribeOutput, status: &ReplicatorStatus) {
    add_version(output, LABEL, &status.config);
    output.add_line(LABEL, format!("flags: {}", format_flags(&status.config.flags)));
    let unknown_account = format!("unknown, unless {SERVICE_ACCOUNT_VALUE} is set");
    let service_account = status.config.service_account.as_ref().unwrap_or(&unknown_account);
    output.add_line(LABEL, format!("ServiceAccount: {service_account}"));
    output.add_line(LABEL, format_origin(status));
}

fn format_origin(ReplicatorStatus { origin, published, .. }: &ReplicatorStatus) -> String {
    let mut origins =
        Vec::from_iter(origin.deployments.iter().map(|key| format!("Deployment {key}")));
    if !origin.chart_values.is_empty() {
        origins.push(format!("the chart's {}", origin.chart_values.join(", ")));
    }
    let origins = if origins.is_empty() { "no Deployment".into() } else { join_with_and(origins) };
    let reader = if *published { "the server" } else { "this command" };
    format!("from {origins}, as read by {reader}")
}

pub fn add_version(output: &mut DescribeOutput, label: &str, config: &ReplicatorConfig) {
    let version = match (config.version, config.generation) {
        (Some(version), _) => version.to_string(),
        (None, Some(ReplicatorGeneration::Current)) => "2.12.5 or later".into(),
        (None, Some(ReplicatorGeneration::Legacy)) => "2.12.4 or earlier".into(),
        (None, None) => "unknown".into(),
    };
    output.add_line(label, format!("version {version}"));
    let tested = ReplicatorVersion::NEWEST_TESTED;
    if config.version > Some(tested) {
        let warning = format!(
            "{version} is newer than any tested version, and is assumed to behave like {tested}"
        );
        output.add_line(label, warning);
    }
}

/// Formats the flags that differ from the replicator's defaults, in command-line syntax.
fn format_flags(flags: &ReplicatorFlags) -> String {
    let format_patterns = |name: &str, patterns: &Option<NamespacePatterns>| {
        let Some(patterns) = patterns else { return Some(format!("-{name}=<unknown>")) };
        let list = Vec::from_iter(patterns.items()).join(",");
        (!list.is_empty()).then(|| format!("-{name}={}", shell_quote(&list)))
    };
    let mut arguments = Vec::new();
    arguments.extend(format_patterns(
        PUSH_ALLOWED_SOURCE_NAMESPACES,
        &flags.push_allowed_source_namespaces,
    ));
    arguments.extend(format_patterns(EXCLUDE_NAMESPACES, &flags.exclude_namespaces));
    match flags.allow_all {
        None => arguments.push(format!("-{ALLOW_ALL}=<unknown>")),
        Some(is_set) => arguments.extend(is_set.then(|| format!("-{ALLOW_ALL}"))),
    }
    match &flags.disabled_kinds {
        None => arguments.push("-replicate-*=<unknown>".into()),
        Some(kinds) => {
            arguments.extend(kinds.iter().map(|kind| format!("-{}=false", kind_flag(*kind))))
        }
    }
    if arguments.is_empty() { "the defaults".into() } else { arguments.join(" ") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::installation::rules::Installation;
    use crate::replication::discovery::rules::resolve::ReplicatorOrigin;
    use crate::replication::replicator::deployment::derive_config;

    #[test]
    fn prints_flags_origin_and_untested_version_warning() {
        let args = ["-exclude-namespaces=^kube-,b", "-allow-all=$(A)", "-replicate-roles=0"];
        let installation = Installation {
            replicator: derive_config("v9.0.0", args),
            replicator_origin: ReplicatorOrigin {
                deployments: vec!["system/replicator".into()],
                chart_values: vec!["replicator.version".into()],
                unknown: Vec::new(),
            },
            is_replicator_published: true,
            ..Installation::default()
        };
        let mut output = DescribeOutput::default();
        add_replicator(&mut output, &ReplicatorStatus::from(&installation));
        let tested = ReplicatorVersion::NEWEST_TESTED;
        let expected = format!(
            "\
Replicator  version 9.0.0
            9.0.0 is newer than any tested version, and is assumed to behave like {tested}
            flags: -exclude-namespaces='^kube-,b' -allow-all=<unknown> -replicate-roles=false
            ServiceAccount: unknown, unless replicator.serviceAccount is set
            from Deployment system/replicator and the chart's replicator.version, as read by the server
"
        );
        assert_eq!(output.to_string(), expected);
    }
}
