//! Golden tests of the public names and stored formats that need no cluster.

#[path = "../../tests/golden/compare.rs"]
mod compare;

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Arg, Command, CommandFactory};
use regex_lite::Regex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::compare::assert_golden;
use crate::canary::rules::CanaryFailure;
use crate::cli::Cli;
use crate::cluster::event::{EventType, InvolvedObject};
use crate::commands::explain::rules::service_account::AccountEntryState;
use crate::commands::installation::rules::ChartSettings;
use crate::k8s::enrolment::Enrolment;
use crate::k8s::kind::Kind;
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::{
    CopyState, OrphanReason, PullProblem, UndeliveredReason, UnknownReason,
};
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::objects::block::BlockReason;
use crate::replication::objects::keep_reason::KeepReason;
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::replicator::version::ReplicatorGeneration;
use crate::replication::state::inventory::Inventory;
use crate::replication::state::policy::HoldInUse;
use crate::replication::state::target_history::TargetHistory;
use crate::replication::state::target_removal::TargetRemoval;
use crate::stale_pods::rules::eviction::EvictionRecord;
use crate::webhook::envelope::RequestRejection;

/// Omits the help text and the value's placeholder, and a positional argument's name.
fn format_argument(argument: &Arg) -> String {
    let mut words = Vec::from_iter(argument.get_index().map(|index| format!("positional-{index}")));
    let longs =
        argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
    words.extend(longs.map(|long| format!("--{long}")));
    words.extend(argument.get_short().map(|short| format!("-{short}")));
    words.extend(argument.get_env().map(|variable| format!("env={}", variable.display())));
    if argument.get_action().takes_values() {
        words.push(format!("{:?}", argument.get_action()).to_lowercase());
        words.extend(argument.get_num_args().map(|range| format!("arity={range}")));
        words.extend(
            argument.get_value_delimiter().map(|delimiter| format!("delimiter={delimiter}")),
        );
        let defaults = argument.get_default_values();
        words.extend((!defaults.is_empty()).then(|| format!("default={defaults:?}")));
        let possible_values = argument.get_possible_values();
        let names =
            Vec::from_iter(possible_values.iter().flat_map(|value| value.get_name_and_aliases()));
        words.extend((!names.is_empty()).then(|| format!("values={}", names.join("|"))));
    }
    words.extend(argument.is_required_set().then(|| "required".into()));
    words.extend(argument.is_global_set().then(|| "global".into()));
    words.join(" ")
}

#[test]
fn flags_match_golden_file() {
    let mut root = Cli::command();
    // This also checks that each `requires` and `conflicts_with` names an existing argument.
    root.build();
    let mut lines = Vec::new();
    let mut add_arguments = |command: &Command, includes_global: bool| {
        let names =
            Vec::from_iter([command.get_name()].into_iter().chain(command.get_all_aliases()));
        for argument in command.get_arguments() {
            if includes_global || !argument.is_global_set() {
                lines.push(format!("{}: {}", names.join("|"), format_argument(argument)));
            }
        }
    };
    add_arguments(&root, true);
    root.get_subcommands().for_each(|command| add_arguments(command, false));
    assert_golden("flags.txt", lines);
}

/// Keeps the order of `values`, so that swapping the names of two variants changes the line.
fn format_values(title: &str, values: impl Serialize) -> String {
    format!("{title}: {}", json!(values))
}

#[test]
fn enum_values_match_golden_file() {
    let states = [
        CopyState::Current,
        CopyState::Blocked(BlockReason::Excluded),
        CopyState::Missing(UndeliveredReason::NotPushedYet),
        CopyState::Behind(UndeliveredReason::NotPushedYet),
        CopyState::Edited,
        CopyState::Differs,
        CopyState::Contested,
        CopyState::Held(HoldReason::InUse),
        CopyState::Due,
        CopyState::Kept(KeepReason::Protected),
        CopyState::Orphaned(OrphanReason::NoSource),
        CopyState::Untargeted,
        CopyState::Stalled(PullProblem::NotAllowed),
        CopyState::HasValue,
        CopyState::Unmatched,
        CopyState::Unknown(UnknownReason::Source),
    ];
    let keep_reasons = [
        KeepReason::SourceIgnored,
        KeepReason::NewerHistory,
        KeepReason::TargetedByAnother,
        KeepReason::UnreadableTargets,
        KeepReason::UnknownGeneration,
        KeepReason::UnknownExclusions,
        KeepReason::Excluded,
        KeepReason::IsSource,
        KeepReason::PullTarget,
        KeepReason::PullSource,
        KeepReason::PulledFrom,
        KeepReason::Ignored,
        KeepReason::Protected,
        KeepReason::NotPushed,
        KeepReason::TakenOver,
        KeepReason::Unprovable,
        KeepReason::Restored,
        KeepReason::Edited,
        KeepReason::Adopted,
    ];
    let canary_failures = [
        CanaryFailure::WriteFailed,
        CanaryFailure::NotRegistered,
        CanaryFailure::NoCaBundle,
        CanaryFailure::Untrusted,
        CanaryFailure::Timeout,
        CanaryFailure::Handshake,
        CanaryFailure::Unreachable,
    ];
    let rejections = [
        RequestRejection::TooLarge,
        RequestRejection::ReadTimeout,
        RequestRejection::Incomplete,
        RequestRejection::InvalidJson(String::new()),
        RequestRejection::InvalidReview(""),
    ];
    let entry_states = [
        AccountEntryState::Dangling,
        AccountEntryState::Unknown,
        AccountEntryState::Manual,
        AccountEntryState::Generated,
    ];
    let modes = [Enrolment::Off, Enrolment::Observe, Enrolment::Enforce];
    let key = ObjectKey::new(Kind::Secret, "platform", "db-login");
    let event_types = [EventType::Normal, EventType::Warning].map(|severity| {
        InvolvedObject::from_key(&key, "uid")
            .build_event(severity, "Reason", String::new(), ())
            .type_
    });
    assert_golden(
        "enum-values.txt",
        [
            format_values("event type", event_types),
            format_values("json defaultMode", modes),
            format_values(
                "json generation",
                [ReplicatorGeneration::Legacy, ReplicatorGeneration::Current],
            ),
            format_values("json holdInUse", [HoldInUse::Always, HoldInUse::Never]),
            format_values("json kind", Kind::ALL),
            format_values("json mode", modes.map(Enrolment::name)),
            format_values("json serviceAccount.entries[].state", entry_states),
            format_values("json state", states),
            format_values(
                "metric canary_checks_total result",
                canary_failures.map(|failure| failure.label_and_message().0),
            ),
            format_values(
                "metric copies_refused_total reason",
                keep_reasons.map(KeepReason::label),
            ),
            format_values("metric kind", Kind::ALL.map(Kind::plural)),
            format_values(
                "metric rejected_requests_total reason",
                rejections.map(|rejection| rejection.status_and_label().1),
            ),
        ],
    );
}

/// Returns the first group of each match of `pattern` in the files under `directory`, except in
/// test code.
fn search_sources(directory: &str, pattern: &str) -> Vec<String> {
    let pattern = Regex::new(pattern).unwrap();
    let is_test_code = |path: &PathBuf| {
        let stem = path.file_stem().unwrap().to_str().unwrap();
        ["tests", "testing", "simulation", "fuzz"].contains(&stem)
    };
    let mut matches = Vec::new();
    let mut paths = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)];
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
            paths.extend(entries.filter(|path| !is_test_code(path)));
        } else {
            let text = fs::read_to_string(path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            matches.extend(pattern.captures_iter(code).map(|captures| captures[1].to_string()));
        }
    }
    matches
}

/// The reasons are string literals with no common type. A reason with a new first word must be added
/// to the pattern.
#[test]
fn event_reasons_match_golden_file() {
    let pattern = r#""((?:Annotation|Cleanup|Cloud|Copies|Copy|Enforce|Inventory|Repair|Stale|Write)[A-Z]\w+|Repaired)""#;
    assert_golden("event-reasons.txt", search_sources("src", pattern));
}

#[test]
fn label_and_annotation_keys_match_golden_file() {
    let rust_keys = search_sources("src", r#""(secret-steward\.io/[\w-]+)""#);
    let chart_keys =
        search_sources("charts/secret-steward/templates", r"(secret-steward\.io/[\w-]+)");
    assert_golden("metadata-keys.txt", rust_keys.into_iter().chain(chart_keys));
}

/// Parses a sample that sets every field. Unlike a golden file, a sample is never regenerated,
/// because clusters store documents in its format.
fn parse_sample<T: DeserializeOwned>(file_name: &str) -> (T, Value) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/stored").join(file_name);
    let text = fs::read_to_string(path).unwrap();
    (serde_json::from_str(&text).unwrap(), serde_json::from_str(&text).unwrap())
}

#[test]
fn target_history_round_trips_every_field() {
    let (record, expected) = parse_sample::<TargetHistory>("prior-targets.json");
    assert_eq!(json!(record), expected);
}

#[test]
fn approval_with_edit_round_trips() {
    let (history, expected) = parse_sample::<TargetHistory>("prior-targets-approved-edit.json");
    assert_eq!(json!(history), expected);
    let (removal, expected) = parse_sample::<TargetRemoval>("removal-approved-edit.json");
    assert_eq!(json!(removal), expected);
}

#[test]
fn eviction_round_trips_every_field() {
    let (eviction, expected) = parse_sample::<EvictionRecord>("eviction.json");
    assert_eq!(json!(eviction), expected);
}

#[test]
fn inventory_round_trips_every_field() {
    let (inventory, expected) = parse_sample::<Inventory>("inventory.json");
    let source = ObjectKey::new(Kind::Secret, "platform", "db-login");
    let config_map = json!(inventory.to_config_map(&source, None));
    let document = config_map["data"]["inventory"].as_str().unwrap();
    assert_eq!(serde_json::from_str::<Value>(document).unwrap(), expected);
    // Replicas of two releases must derive the same name during an upgrade.
    assert_eq!(
        config_map["metadata"]["name"],
        "secret-steward-inventory-bcd1407f544e585bb7cbfc907efec162"
    );
}

/// Every value in the sample differs from its default, which replaces a key that is not recognized.
#[test]
fn settings_annotation_parses_every_field() {
    let (settings, mut sample) = parse_sample::<ChartSettings>("settings.json");
    let policy = settings.policy();
    let enrolment = settings.enrolment_rules();
    let replicator = settings.replicator_overrides().apply(ReplicatorConfig::default());
    assert_eq!(settings.namespace, "security");
    assert!(!settings.guards && !settings.carry_over);
    assert_eq!(enrolment.default_mode, Enrolment::Observe);
    assert_eq!(json!(enrolment.extra_terms), sample["extraNamespaceTerms"]);
    assert!(settings.kinds_to_read().contains(&Kind::RoleBinding));
    assert_eq!(settings.keep_annotations().len(), 1);
    assert_eq!(policy.delay.as_secs(), 300);
    assert_eq!(json!([policy.hold_in_use]), json!(["never"]));
    assert_eq!(policy.hold_above, Some(7));
    // Charts up to 0.5 write no `consumerGroups`.
    assert!(settings.consumer_groups.is_empty());
    let flags = json!({
        "allowAll": true,
        "excludeNamespaces": ["kube-.*"],
        "pushAllowedSourceNamespaces": ["platform"],
        "disabledKinds": ["Role"],
    });
    assert_eq!(
        json!(replicator),
        json!({"version": "2.12.6", "generation": "current", "flags": flags, "serviceAccount": "system/replicator"})
    );

    // Charts up to 0.4 write only the top-level `allowAll` and `excludeNamespaces`.
    sample.as_object_mut().unwrap().remove("replicator");
    let overrides = serde_json::from_value::<ChartSettings>(sample).unwrap().replicator_overrides();
    assert_eq!(
        json!([overrides.allow_all, overrides.exclude_namespaces]),
        json!([true, ["kube-.*"]])
    );
}
