//! Property tests: for random cluster states, `explain` and the admission warning predict what the
//! controller does. That applies to both replicator generations and to an unknown generation.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::*;
use crate::commands::explain::rules::explanation::CopySummary;
use crate::commands::explain::rules::replication::SameNamedObjects;
use crate::commands::explain::rules::target_list::preview_target_list;
use crate::k8s::names::{APPROVE, REPLICATED_FROM_SOURCE, REPLICATED_KEYS};
use crate::replication::replicator::version::ReplicatorGeneration;
use crate::replication::testing::build_config;
use crate::testing::build_proptest_config;

const TARGETS: [&str; 4] = ["a", "b", "c", "team-a"];
/// Only the legacy generation accepts `*`, and matches `team-a` with `b|a`.
const LISTS: [&str; 12] = [
    "",
    "a",
    "a,b",
    "b, c",
    "a,b,c,team-a",
    "[a-c]",
    "team-.*,a",
    "typo,a",
    SOURCE_NAMESPACE,
    r"\Qa\E",
    "b|a",
    "*",
];

#[derive(Clone, Debug)]
enum ClusterOperation {
    ReviewedEdit(&'static str, Value),
    UnreviewedEdit(&'static str, Value),
    Create(&'static str, Value),
    Delete(&'static str),
    Push(&'static str),
    Label(&'static str, &'static str, &'static str),
    Mount(&'static str),
    SetGeneration(Option<ReplicatorGeneration>),
    SetPushAllowed(&'static str),
    SetExcluded(&'static str),
    Reconcile,
    Restart,
}

fn edit_strategy() -> impl Strategy<Value = Value> {
    let list = || select(&LISTS[..]);
    prop_oneof![
        8 => list().prop_map(|list| json!({REPLICATE_TO: list})),
        1 => Just(json!({REPLICATE_TO: null})),
        2 => select(vec![json!("tier"), json!("!tier,name!=other"), Value::Null])
            .prop_map(|selector| json!({REPLICATE_TO_MATCHING: selector})),
        1 => (list(), 0..3u8).prop_map(|(list, number)| json!({REPLICATE_TO: list, APPROVE: number.to_string()})),
        1 => (0..3u8).prop_map(|number| json!({APPROVE: number.to_string()})),
        1 => (0..99u8).prop_map(|number| json!({"rotated": number.to_string()})),
    ]
}

fn generation_strategy() -> impl Strategy<Value = ReplicatorGeneration> {
    select(vec![
        ReplicatorGeneration::Current,
        ReplicatorGeneration::Current,
        ReplicatorGeneration::Legacy,
    ])
}

fn operation_strategy() -> impl Strategy<Value = ClusterOperation> {
    let source_namespaces = || {
        select(vec![
            SOURCE_NAMESPACE,
            SOURCE_NAMESPACE,
            SOURCE_NAMESPACE,
            SOURCE_NAMESPACE,
            "other",
        ])
    };
    let target = || select(&TARGETS[..]);
    let customizations = vec![json!({PROTECT: "true"}), json!({REPLICATED_KEYS: "password"})];
    let handover = || json!({REPLICATED_FROM_SOURCE: "other/db-login"});
    prop_oneof![
        6 => (source_namespaces(), edit_strategy()).prop_map(|(source_namespace, edit)| ClusterOperation::ReviewedEdit(source_namespace, edit)),
        3 => (source_namespaces(), edit_strategy()).prop_map(|(source_namespace, edit)| ClusterOperation::UnreviewedEdit(source_namespace, edit)),
        1 => (target(), select(customizations)).prop_map(|(namespace, customization)| ClusterOperation::UnreviewedEdit(namespace, customization)),
        2 => (source_namespaces(), select(&LISTS[..])).prop_map(|(namespace, list)| ClusterOperation::Create(namespace, json!({REPLICATE_TO: list}))),
        1 => prop_oneof![source_namespaces(), target()].prop_map(ClusterOperation::Delete),
        8 => source_namespaces().prop_map(ClusterOperation::Push),
        3 => (target(), select(vec!["web", ""])).prop_map(|(namespace, value)| ClusterOperation::Label(namespace, "tier", value)),
        1 => (source_namespaces(), select(vec!["enforce", "enforce", ""])).prop_map(|(namespace, mode)| ClusterOperation::Label(namespace, MODE, mode)),
        4 => target().prop_map(ClusterOperation::Mount),
        1 => target().prop_map(move |namespace| ClusterOperation::UnreviewedEdit(namespace, handover())),
        3 => prop::option::weighted(0.6, generation_strategy()).prop_map(ClusterOperation::SetGeneration),
        1 => select(vec!["", SOURCE_NAMESPACE, "other"]).prop_map(ClusterOperation::SetPushAllowed),
        1 => target().prop_map(ClusterOperation::SetExcluded),
        6 => Just(ClusterOperation::Reconcile),
        1 => Just(ClusterOperation::Restart),
    ]
}

/// The operations that produce a cluster state. proptest shrinks this value and prints it on
/// failure.
#[derive(Clone, Debug)]
struct OperationHistory {
    initial_generation: ReplicatorGeneration,
    hold_in_use: HoldInUse,
    hold_above: Option<usize>,
    operations: Vec<ClusterOperation>,
}

impl OperationHistory {
    fn build_model(self) -> FakeCluster {
        let mut model = FakeCluster::default();
        model.replicator = build_config(self.initial_generation);
        model.create(SOURCE_NAMESPACE, json!({REPLICATE_TO: "a,b,c"}));
        model.push(SOURCE_NAMESPACE);
        model.store_inventories();
        model.policy.hold_in_use = self.hold_in_use;
        model.policy.hold_above = self.hold_above;
        for operation in self.operations {
            apply_operation(&mut model, operation);
        }
        model.store_inventories();
        model
    }
}

fn history_strategy() -> impl Strategy<Value = OperationHistory> {
    let hold_in_use =
        select(vec![HoldInUse::Always, HoldInUse::Always, HoldInUse::Always, HoldInUse::Never]);
    let hold_above = select(vec![None, None, Some(1)]);
    (
        generation_strategy(),
        hold_in_use,
        hold_above,
        prop::collection::vec(operation_strategy(), 0..16),
    )
        .prop_map(|(initial_generation, hold_in_use, hold_above, operations)| {
            OperationHistory { initial_generation, hold_in_use, hold_above, operations }
        })
}

fn apply_operation(model: &mut FakeCluster, operation: ClusterOperation) {
    match operation {
        ClusterOperation::ReviewedEdit(namespace, _)
        | ClusterOperation::UnreviewedEdit(namespace, _)
        | ClusterOperation::Push(namespace)
            if !model.objects.contains_key(namespace) => {}
        ClusterOperation::ReviewedEdit(source_namespace, edit)
            if model.namespaces.is_enforced(source_namespace) =>
        {
            drop(model.annotate_with_review(source_namespace, edit))
        }
        ClusterOperation::ReviewedEdit(namespace, edit)
        | ClusterOperation::UnreviewedEdit(namespace, edit) => {
            model.annotate_without_review(namespace, edit)
        }
        ClusterOperation::Create(source_namespace, annotations) => {
            model.create(source_namespace, annotations)
        }
        ClusterOperation::Delete(namespace) => model.delete(namespace),
        ClusterOperation::Push(source_namespace) => model.push(source_namespace),
        ClusterOperation::Label(namespace, key, value) => model.set_label(namespace, key, value),
        ClusterOperation::Mount(namespace) => model.add_consumer(namespace),
        ClusterOperation::SetGeneration(generation) => model.replicator.generation = generation,
        ClusterOperation::SetPushAllowed(list) => {
            model.replicator.flags.push_allowed_source_namespaces = list.parse().ok();
        }
        ClusterOperation::SetExcluded(list) => {
            model.replicator.flags.exclude_namespaces = list.parse().ok()
        }
        ClusterOperation::Reconcile => model.store_inventories(),
        ClusterOperation::Restart => model.restart(),
    }
}

/// Runs the controller, and returns each copy's outcome by namespace: `due` if it is deleted,
/// `held` if it gets a `CopyHeld` Event, and otherwise `kept`.
fn simulate_outcomes(model: FakeCluster) -> BTreeMap<String, &'static str> {
    let mut outcomes: BTreeMap<_, _> =
        model.set.copies.keys().map(|namespace| (namespace.clone(), "kept")).collect();
    let mut fixture = PlannerFixture::new(model);
    for second in (0..100).step_by(10) {
        let plan = fixture.reconcile_at(second);
        let held = plan.events.iter().filter(|event| event.reason == "CopyHeld");
        outcomes.extend(held.map(|event| (event.namespace.clone(), "held")));
        for orphan in plan.deletions {
            fixture.cluster.delete(&orphan.namespace);
            outcomes.insert(orphan.namespace, "due");
        }
    }
    outcomes
}

/// Calls `explain` on the state as the CLI reads it, without the controller's in-memory state.
fn with_explain<T>(model: &FakeCluster, explain: impl FnOnce(&SameNamedObjects) -> T) -> T {
    let mut model = model.clone();
    model.restart();
    explain(&SameNamedObjects::from_fake_cluster(&model, SOURCE_NAMESPACE))
}

fn collect_dropped_states(lines: Vec<CopySummary>) -> BTreeMap<String, &'static str> {
    let dropped_lines = lines.into_iter().filter(|line| line.state.is_dropped());
    dropped_lines.map(|line| (line.namespace, line.state.name())).collect()
}

/// Returns each namespace that `warnings` name, with the state that its warning predicts.
fn parse_predicted_states(warnings: &[String]) -> BTreeMap<String, &'static str> {
    let mut predicted = BTreeMap::new();
    for (verb, state) in [("will delete", "due"), ("will hold", "held"), ("will keep", "kept")] {
        for warning in warnings.iter().filter(|warning| warning.contains(verb)) {
            let namespaces =
                warning.split(". To approve").next().unwrap().split('"').skip(1).step_by(2);
            predicted.extend(namespaces.map(|namespace| (namespace.to_string(), state)));
        }
    }
    predicted
}

proptest! {
    // `make test-stress` runs more cases.
    #![proptest_config(build_proptest_config(300))]

    #[test]
    fn explain_matches_controller(history in history_strategy()) {
        let model = history.build_model();
        let explained = with_explain(&model, |objects| objects.explain_source(None, &objects.list_statuses())).and_then(|explanation| explanation.copies);
        let explained = collect_dropped_states(explained.unwrap_or_default());
        let other_source_copies = evaluate(&model.observed_state()).statuses.into_iter().filter(|status| status.has_source_in("other"));
        let other_source_copies: BTreeSet<_> = other_source_copies.filter(|status| status.state.awaits_deletion()).map(|status| status.object.namespace).collect();
        for (namespace, outcome) in simulate_outcomes(model).into_iter().filter(|(namespace, _)| !other_source_copies.contains(namespace)) {
            prop_assert_eq!(explained.get(&namespace).unwrap_or(&"kept"), &outcome, "in {}", namespace);
        }
    }

    #[test]
    fn unknown_generation_deletes_subset_of_each_generation(history in history_strategy()) {
        let model = history.build_model();
        let list_deleted = |generation| {
            let mut model = model.clone();
            model.replicator.generation = generation;
            let deleted = simulate_outcomes(model).into_iter().filter(|(_, outcome)| *outcome == "due");
            deleted.map(|(namespace, _)| namespace).collect::<BTreeSet<_>>()
        };
        let deleted = list_deleted(None);
        for generation in [ReplicatorGeneration::Legacy, ReplicatorGeneration::Current] {
            prop_assert!(deleted.is_empty() || deleted.is_subset(&list_deleted(Some(generation))), "{:?}", generation);
        }
    }

    #[test]
    fn warning_matches_controller(history in history_strategy(), edit in edit_strategy()) {
        let mut model = history.build_model();
        prop_assume!(model.objects.contains_key(SOURCE_NAMESPACE) && model.namespaces.is_enforced(SOURCE_NAMESPACE));
        let outcomes_without_edit = simulate_outcomes(model.clone());
        let predicted = parse_predicted_states(&model.annotate_with_review(SOURCE_NAMESPACE, edit).1);
        let is_released = |namespace: &str| model.get_status(namespace).has_source_in("other");
        for (namespace, outcome) in simulate_outcomes(model.clone()) {
            match predicted.get(&namespace) {
                Some(predicted) => prop_assert_eq!(*predicted, outcome, "in {}", namespace),
                // The warning may omit a copy that the write keeps, or that the write only stops
                // protecting from another source's cleanup.
                None if outcome == "kept" || is_released(&namespace) => {}
                None => prop_assert_eq!(outcomes_without_edit[&namespace], outcome, "in {}", namespace),
            }
        }
    }

    #[test]
    fn preview_matches_warning(history in history_strategy(), list in select(&LISTS[..])) {
        let mut model = history.build_model();
        prop_assume!(model.objects.contains_key(SOURCE_NAMESPACE) && model.namespaces.is_enforced(SOURCE_NAMESPACE));
        let stored = model.objects[SOURCE_NAMESPACE].to_string();
        let preview = with_explain(&model, |objects| preview_target_list(&objects.snapshot, &objects.key, &stored, list).unwrap());
        // If the generations differ, a preview shows one of them and names the chart value to set.
        let mut notes = preview.warnings.iter().chain(&preview.unknown);
        if notes.any(|note| note.contains("replicator.version")) {
            prop_assert_eq!(model.replicator.generation, None);
            return Ok(());
        }
        let mut predictions = [collect_dropped_states(preview.dropped_copies.unwrap()), parse_predicted_states(&model.set_targets(list))];
        // Only the server tracks the previous owner of a copy that another source keeps.
        predictions.iter_mut().for_each(|states| states.retain(|_, state| *state != "kept"));
        prop_assert_eq!(&predictions[0], &predictions[1]);
    }
}
