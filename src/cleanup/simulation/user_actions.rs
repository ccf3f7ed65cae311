//! The actions of users on sources, copies and namespaces.

use std::time::Duration;

use tokio::time::Instant;

use super::cluster_model::ClusterModel;
use super::deployment::SourcePattern;
use super::managed_fields::{CREATE_MANAGER, FieldOwners, HANDOVER_MANAGER};
use super::objects::{
    Approval, Labels, NAMESPACES, NamespaceName, PushRecord, SOURCE_NAMESPACE_COUNT, Secret,
    SecretCreator, TargetItem, TargetSpec, TenantCustomization,
};
use super::rollout::start_rollout;

const CUSTOMIZATIONS: [TenantCustomization; 6] = [
    TenantCustomization::Ignore,
    TenantCustomization::Protect,
    TenantCustomization::Pull,
    TenantCustomization::AllowPulls,
    TenantCustomization::AddKey,
    TenantCustomization::Adopt,
];

pub fn initialize_cluster(model: &mut ClusterModel) {
    for (index, namespace) in NAMESPACES.into_iter().enumerate() {
        let is_enforced = index == 0 || model.sample_probability(50);
        let is_web_tier = index >= SOURCE_NAMESPACE_COUNT && model.sample_probability(50);
        let allow_push_from = choose_allow_push_from(model);
        label_namespace(
            model,
            namespace,
            Labels { is_enforced, is_web_tier, allow_push_from, ..Labels::default() },
        );
    }
    for namespace in &NAMESPACES[SOURCE_NAMESPACE_COUNT..] {
        if model.has_hold_scenarios && model.sample_probability(60) {
            model.toggle_consumer(namespace);
        }
    }
    set_random_targets(model, NAMESPACES[0]);
}

/// Randomly changes a consumer, a pull target or an approval. It runs in addition to
/// [`apply_random_action`], so that the other actions keep their frequency.
pub fn change_hold_inputs(model: &mut ClusterModel) {
    let source_namespace = NAMESPACES[usize::from(model.sample_probability(30))];
    let target = NAMESPACES[model.rng.usize(SOURCE_NAMESPACE_COUNT..NAMESPACES.len())];
    match model.rng.u8(0..100) {
        _ if !model.has_hold_scenarios => {}
        0..25 => model.toggle_consumer(target),
        25..28 => model.toggle_pull_target(target),
        28..43 => set_random_approval(model, source_namespace),
        43..50 => edit_targets_with_approval(model, source_namespace),
        _ => {}
    }
}

/// Randomly changes where the replicator may write. It runs in addition to [`apply_random_action`].
pub fn change_authorization(model: &mut ClusterModel) {
    let target = NAMESPACES[model.rng.usize(SOURCE_NAMESPACE_COUNT..NAMESPACES.len())];
    match model.rng.u8(0..100) {
        0..4 => start_rollout(model, model.state().deployment.generation),
        4..12 => {
            let allow_push_from = choose_allow_push_from(model);
            label_namespace(
                model,
                target,
                Labels { allow_push_from, ..model.state().labels[target] },
            );
        }
        12..17 => hand_over_copy(model, target),
        _ => {}
    }
}

fn choose_allow_push_from(model: &mut ClusterModel) -> Option<SourcePattern> {
    match model.rng.u8(0..10) {
        0..3 => Some(SourcePattern::Any),
        3..5 => Some(SourcePattern::Exact(NAMESPACES[model.rng.usize(0..SOURCE_NAMESPACE_COUNT)])),
        5 => Some(SourcePattern::Invalid),
        _ => None,
    }
}

/// Sets `replicated-from-source` on the copy in `target` to the other source, and usually also adds
/// `target` to that source. Without the second step, the annotation is forged.
fn hand_over_copy(model: &mut ClusterModel, target: NamespaceName) {
    let Some(mut copy) = model.secret(target) else { return };
    let Some(old_owner) = copy.owner else { return };
    let new_owner = NAMESPACES[usize::from(old_owner == NAMESPACES[0])];
    let mut target_spec = model.state().target_spec(new_owner).clone();
    copy.owner = Some(new_owner);
    copy.field_owners.from_source = Some(HANDOVER_MANAGER);
    copy.handovers.push(PushRecord {
        source_namespace: new_owner,
        version: model.version(),
        target_spec: target_spec.clone(),
    });
    model.update_secret(target, copy);
    model.append_trace(format_args!("user hands the copy in {target} over to {new_owner}"));
    if model.sample_probability(70) {
        target_spec.items.push(TargetItem::Literal(target));
        set_target_spec(model, new_owner, target_spec);
    }
}

/// Uses only three ticket numbers, so that an earlier ticket often recurs, as after a rollback.
fn set_random_approval(model: &mut ClusterModel, source_namespace: NamespaceName) {
    let mut versions =
        model.states.iter().rev().filter_map(|state| state.secrets.get(source_namespace));
    let last_edit = versions
        .find(|secret| secret.target_spec != *model.state().target_spec(source_namespace))
        .map(|secret| secret.version);
    let approval = match last_edit {
        Some(version) if model.sample_probability(50) => Approval::ApprovalId(version),
        _ => Approval::Ticket(model.rng.u64(0..3)),
    };
    set_approval(model, source_namespace, approval);
}

/// Removes the first item of the list and sets an approval in one write, often with a typo.
fn edit_targets_with_approval(model: &mut ClusterModel, source_namespace: NamespaceName) {
    let Some(source) = model.secret(source_namespace) else { return };
    let mut items = Vec::from_iter(source.target_spec.items.iter().skip(1).copied());
    if !items.contains(&TargetItem::Typo) && model.sample_probability(60) {
        items.push(TargetItem::Typo);
    }
    let approval = match model.rng.bool() {
        true => Approval::ApprovalId(source.version),
        false => Approval::Ticket(model.rng.u64(0..10)),
    };
    let description = format!("writes {items:?} and {approval:?} on");
    edit_secret(model, source_namespace, &description, |source| {
        source.target_spec.items = items;
        source.approval = Some(approval);
    });
}

pub fn set_approval(model: &mut ClusterModel, source_namespace: NamespaceName, approval: Approval) {
    edit_secret(model, source_namespace, &format!("writes {approval:?} on"), |source| {
        source.approval = Some(approval)
    });
}

pub fn apply_random_action(model: &mut ClusterModel) {
    let source_namespace = NAMESPACES[usize::from(model.sample_probability(30))];
    let target = NAMESPACES[model.rng.usize(SOURCE_NAMESPACE_COUNT..NAMESPACES.len())];
    let source_labels = model.state().labels[source_namespace];
    let labels = model.state().labels[target];
    match model.rng.u8(0..100) {
        0..6 if model.has_hold_scenarios => {
            edit_secret(model, source_namespace, "clears the annotations of", |source| {
                (source.target_spec, source.approval, source.target_history) = Default::default();
            })
        }
        0..30 => set_random_targets(model, source_namespace),
        30..34 => recreate_source(model, source_namespace),
        34..36 => clone_source(model, source_namespace),
        36..38 => restore_copy(model, target),
        38..48 => revert_targets(model, source_namespace),
        48..56 => rotate_source(model, source_namespace),
        56..60 => edit_secret(model, source_namespace, "replaces", |source| {
            source.target_history = None;
            source.password += 1;
        }),
        60..63 => edit_secret(model, source_namespace, "toggles ignore on", |source| {
            if !source.customizations.remove(&TenantCustomization::Ignore) {
                source.customizations.insert(TenantCustomization::Ignore);
            }
        }),
        63..65 => move_source(model, source_namespace),
        65..69 => delete_secret(model, source_namespace),
        69..72 => label_namespace(
            model,
            source_namespace,
            Labels { is_enforced: !source_labels.is_enforced, ..source_labels },
        ),
        72..84 => {
            label_namespace(model, target, Labels { is_web_tier: !labels.is_web_tier, ..labels })
        }
        84..89 => customize_secret(model, target),
        89..93 => replace_with_tenant_secret(model, target),
        93..95 => set_random_targets(model, target),
        _ => delete_secret(model, target),
    }
}

pub fn rotate_source(model: &mut ClusterModel, source_namespace: NamespaceName) {
    edit_secret(model, source_namespace, "rotates", |source| source.password += 1);
}

/// Deletes and recreates the source as `kubectl replace --force` does, with the same or fewer
/// targets.
fn recreate_source(model: &mut ClusterModel, source_namespace: NamespaceName) {
    let Some(Secret { mut target_spec, approval, .. }) = model.secret(source_namespace) else {
        return;
    };
    target_spec.items.retain(|_| model.sample_probability(70));
    delete_secret(model, source_namespace);
    model.append_trace(format_args!("user re-creates {source_namespace} with {target_spec:?}"));
    model.create_secret(source_namespace, Secret { target_spec, approval, ..Secret::default() });
}

fn move_source(model: &mut ClusterModel, source_namespace: NamespaceName) {
    let other_namespace = NAMESPACES[usize::from(source_namespace == NAMESPACES[0])];
    let mut target_spec = model.state().target_spec(source_namespace).clone();
    let self_references = [
        TargetItem::Literal(other_namespace),
        TargetItem::Quoted(other_namespace),
        TargetItem::Oversized(other_namespace),
        TargetItem::Wildcard,
    ];
    target_spec.items.retain(|item| !self_references.contains(item));
    set_target_spec(model, other_namespace, target_spec);
    delete_secret(model, source_namespace);
}

pub fn delete_inventories(model: &mut ClusterModel) {
    for source_namespace in Vec::from_iter(model.state().inventories.keys().copied()) {
        model.store_inventory(source_namespace, None);
    }
    model.last_inventory_loss_at = Some(Instant::now());
    model.append_trace("an admin deletes the inventories");
}

/// Makes a random change after which the Secret in `target` must not be deleted.
pub fn reclaim_copy(model: &mut ClusterModel, target: NamespaceName) {
    let source_namespace = NAMESPACES[model.rng.usize(0..SOURCE_NAMESPACE_COUNT)];
    match model.rng.u8(0..6) {
        0 => customize_secret(model, target),
        1 => replace_with_tenant_secret(model, target),
        2 | 3 if !NAMESPACES[..SOURCE_NAMESPACE_COUNT].contains(&target) => {
            label_namespace(
                model,
                target,
                Labels { is_web_tier: true, ..model.state().labels[target] },
            );
        }
        _ if source_namespace != target => {
            let mut target_spec = model.state().target_spec(source_namespace).clone();
            target_spec.items.push(TargetItem::Literal(target));
            set_target_spec(model, source_namespace, target_spec);
        }
        _ => {}
    }
}

pub fn revert_targets(model: &mut ClusterModel, source_namespace: NamespaceName) {
    let mut target_specs =
        model.states.iter().rev().map(|state| state.target_spec(source_namespace));
    if let Some(previous_spec) = target_specs
        .find(|target_spec| *target_spec != model.state().target_spec(source_namespace))
        .cloned()
    {
        set_target_spec(model, source_namespace, previous_spec);
    }
}

fn set_random_targets(model: &mut ClusterModel, source_namespace: NamespaceName) {
    let is_source_namespace = NAMESPACES[..SOURCE_NAMESPACE_COUNT].contains(&source_namespace);
    let mut items = Vec::new();
    for name in NAMESPACES.into_iter().filter(|name| *name > source_namespace) {
        match model.rng.u8(0..100) {
            _ if name == NAMESPACES[1] && model.sample_probability(80) => {}
            0..35 => items.push(TargetItem::Literal(name)),
            35 => items.push(TargetItem::Quoted(name)),
            36 if model.sample_probability(50) => items.push(TargetItem::Oversized(name)),
            _ => {}
        }
    }
    items.extend(
        (is_source_namespace && model.sample_probability(10)).then_some(TargetItem::TeamPattern),
    );
    items.extend(
        (is_source_namespace && model.sample_probability(15)).then_some(TargetItem::Alternation),
    );
    items.extend(
        (source_namespace == NAMESPACES[0] && model.sample_probability(3))
            .then_some(TargetItem::Wildcard),
    );
    items.extend(
        (model.has_hold_scenarios && model.sample_probability(35)).then_some(TargetItem::Typo),
    );
    let has_selector = is_source_namespace && model.sample_probability(30);
    let is_selector_unparsable = has_selector && model.sample_probability(8);
    set_target_spec(
        model,
        source_namespace,
        TargetSpec { items, has_selector, is_selector_unparsable },
    );
}

pub fn set_target_spec(
    model: &mut ClusterModel,
    source_namespace: NamespaceName,
    target_spec: TargetSpec,
) {
    let description = format!("user sets the targets of {source_namespace} to {target_spec:?}");
    match model.secret(source_namespace) {
        Some(source) => model.update_secret(source_namespace, Secret { target_spec, ..source }),
        None => model.create_secret(source_namespace, Secret { target_spec, ..Secret::default() }),
    }
    model.append_trace(description);
}

fn customize_secret(model: &mut ClusterModel, target: NamespaceName) {
    let customization = model.rng.choice(CUSTOMIZATIONS).unwrap();
    edit_secret(model, target, &format!("applies {customization:?} to"), |secret| {
        secret.customizations.insert(customization);
    });
}

/// Replaces the Secret in `target` with a tenant's own Secret, or with a clone of the copy.
fn replace_with_tenant_secret(model: &mut ClusterModel, target: NamespaceName) {
    let cloned = model.secret(target).filter(|_| model.sample_probability(50));
    let Some(Secret { pushes, owner, handovers, .. }) =
        cloned.filter(|copy| !copy.pushes.is_empty())
    else {
        return create_foreign_secret(model, target);
    };
    let field_owners = FieldOwners::from_creator(CREATE_MANAGER, owner.is_some());
    let creator = SecretCreator::Cloner;
    delete_secret(model, target);
    model.create_secret(
        target,
        Secret { creator, pushes, owner, handovers, field_owners, ..Secret::default() },
    );
    model.append_trace(format_args!("{creator:?} creates the Secret in {target}"));
}

/// Replaces the Secret in `target` with one that has no replicator annotations.
pub fn create_foreign_secret(model: &mut ClusterModel, target: NamespaceName) {
    delete_secret(model, target);
    model.create_secret(target, Secret::default());
    model.append_trace(format_args!("a tenant creates their own Secret in {target}"));
}

/// Creates a Secret in `source_namespace` from the other source's YAML, with its target history and
/// without its targets.
pub fn clone_source(model: &mut ClusterModel, source_namespace: NamespaceName) {
    let other_namespace = NAMESPACES[usize::from(source_namespace == NAMESPACES[0])];
    if let Some(Secret { target_history, .. }) = model.secret(other_namespace) {
        delete_secret(model, source_namespace);
        model.create_secret(source_namespace, Secret { target_history, ..Secret::default() });
        model.append_trace(format_args!(
            "user clones the Secret in {other_namespace} into {source_namespace}"
        ));
    }
}

/// Restores into `target` a backup of the latest copy, from any namespace, that was pushed at least
/// 2 seconds ago.
fn restore_copy(model: &mut ClusterModel, target: NamespaceName) {
    let max_pushed_at = model.time() - Duration::from_secs(2);
    let mut copies = model.states.iter().rev().flat_map(|state| state.secrets.values());
    let Some(backup) =
        copies.find(|secret| secret.is_unmodified_copy() && secret.pushed_at <= max_pushed_at)
    else {
        return;
    };
    let restored = Secret { creator: SecretCreator::Restorer, ..Secret::clone(backup) };
    delete_secret(model, target);
    model.create_secret(target, restored);
    model.append_trace(format_args!("user restores a copy into {target}"));
}

fn edit_secret(
    model: &mut ClusterModel,
    namespace: NamespaceName,
    description: &str,
    change: impl FnOnce(&mut Secret),
) {
    if let Some(mut secret) = model.secret(namespace) {
        change(&mut secret);
        model.update_secret(namespace, secret);
        model.append_trace(format_args!("user {description} the Secret in {namespace}"));
    }
}

pub fn delete_secret(model: &mut ClusterModel, namespace: NamespaceName) {
    if model.secret(namespace).is_some() {
        model.delete_secret(namespace);
        model.append_trace(format_args!("user deletes the Secret in {namespace}"));
    }
}

pub fn label_namespace(model: &mut ClusterModel, namespace: NamespaceName, labels: Labels) {
    model.set_labels(namespace, labels);
    let Labels { is_enforced, is_web_tier, allow_push_from, .. } = labels;
    model.append_trace(format_args!(
        "user labels {namespace}: enforced={is_enforced} web={is_web_tier} allow-push-from={allow_push_from:?}"
    ));
}
