//! Formats the admission warnings for writes that start or stop replication to an object. The
//! webhook adds the `secret-steward` prefix to each.

use std::collections::BTreeSet;

use super::protect::format_action_denial;
use crate::consumers::rules::consumers::Consumers;
use crate::k8s::kind::Kind;
use crate::k8s::mutation::AdmissionMode;
use crate::k8s::names::{PROTECT, REPLICATE_FROM, REPLICATED_FROM_VERSION};
use crate::k8s::object::{Metadata, Object};
use crate::k8s::object_key::ObjectKey;
use crate::k8s::object_name::ObjectName;
use crate::k8s::text::{format_count, format_quoted_list, join_with_and};
use crate::replication::dry_run::added_targets::AddedTargets;
use crate::replication::objects::block::{WriteBlock, format_handover_arguments};
use crate::replication::objects::pull::AllowList;
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::replicator::matching::{Match, Targets};

const MAX_NAME_LIST_LENGTH: usize = 70;

/// The response to the replicator's first overwrite of an object that was not a copy.
#[derive(Debug, PartialEq)]
pub enum OverwriteDecision {
    Deny(String),
    Warn(String),
}

pub fn evaluate_first_overwrite(
    kind: Kind,
    old: &Object,
    new: &Object,
    mode: AdmissionMode,
) -> Option<OverwriteDecision> {
    let stored = &old.metadata.annotations;
    let is_first_push = kind.has_keys()
        && !stored.contains_key(REPLICATED_FROM_VERSION)
        && !stored.contains_key(REPLICATE_FROM)
        && !new.metadata.annotations.contains_key(REPLICATE_FROM)
        && new.metadata.annotations.contains_key(REPLICATED_FROM_VERSION);
    if !is_first_push {
        None
    } else if stored.is_true(PROTECT) {
        let object = ObjectName::from_metadata(kind.name(), &old.metadata);
        Some(OverwriteDecision::Deny(format_action_denial(
            "let the replicator overwrite the object",
            object,
            mode,
        )))
    } else if kind != Kind::Secret || old.has_same_content(new) {
        None
    } else {
        let message = "the replicator overwrites this Secret, which was not a copy, because a source with its name now targets this namespace";
        Some(OverwriteDecision::Warn(message.into()))
    }
}

/// Warns about the namespaces that the new `targets` add to `source`. A warning names only the
/// namespaces that `targets` lists literally.
pub fn format_added_target_warnings(
    source: &ObjectKey,
    targets: &Targets,
    added_targets: &AddedTargets,
    replicator: &ReplicatorConfig,
) -> Vec<String> {
    let AddedTargets { unauthorized, foreign, contested: conflicting, .. } = added_targets;
    let overwrites = replicator.overwrites_foreign_objects();
    if overwrites != Match::No {
        return Vec::from_iter(format_overwrite_warning(
            source.kind,
            targets,
            added_targets,
            overwrites,
        ));
    }
    let describe = |namespaces: &[String], cause: &str| {
        let count = format_count(namespaces.len(), "copy");
        let location = format_location(targets, namespaces.iter());
        (!namespaces.is_empty())
            .then(|| format!("the replicator will not write {count}{location}: {cause}"))
    };
    let handover = format!(
        "the namespace has another source's copy. To hand one over, run: {} {}",
        ObjectName { namespace: "NAMESPACE", ..source.display_name() }
            .format_kubectl_command("annotate"),
        format_handover_arguments(source)
    );
    let warnings = [
        describe(
            unauthorized,
            &WriteBlock::push_not_authorized(source.kind, &source.namespace).message,
        ),
        describe(foreign, &WriteBlock::foreign_object(source.kind).message),
        describe(conflicting, &handover),
    ];
    warnings.into_iter().flatten().collect()
}

fn format_overwrite_warning(
    kind: Kind,
    targets: &Targets,
    AddedTargets { foreign, contested: conflicting, .. }: &AddedTargets,
    overwrites: Match,
) -> Option<String> {
    let mut parts = Vec::new();
    if !foreign.is_empty() {
        parts.push(format!(
            "{} that the replicator did not create",
            format_count(foreign.len(), kind.name())
        ));
    }
    if !conflicting.is_empty() {
        parts.push(format!("{} of another source", format_count(conflicting.len(), "copy")));
    }
    if parts.is_empty() {
        return None;
    }
    let objects =
        join_with_and(parts) + &format_location(targets, foreign.iter().chain(conflicting));
    Some(if overwrites == Match::Yes {
        format!(
            "the replicator will overwrite {objects}. To prevent the overwrite, remove the \
             namespace from the targets, or rename this source"
        )
    } else {
        format!(
            "up to version 2.12.4 the replicator will overwrite {objects}, and from 2.12.5 it \
             skips such objects. The replicator's version is unknown: set the chart value \
             replicator.version"
        )
    })
}

/// Returns a suffix such as `, in "a", "b"` for the `namespaces` that `targets` lists literally.
fn format_location<'a>(targets: &Targets, namespaces: impl Iterator<Item = &'a String>) -> String {
    let items: BTreeSet<_> = targets.items().collect();
    let (named, unnamed): (Vec<_>, Vec<_>) =
        namespaces.map(String::as_str).partition(|name| items.contains(name));
    if named.is_empty() {
        return String::new();
    }
    let qualifier = if unnamed.is_empty() { "" } else { "among others " };
    format!(", {qualifier}in {}", format_quoted_list(named, MAX_NAME_LIST_LENGTH))
}

pub fn format_pull_source_change_warning(old: &Metadata, new: &Metadata) -> Option<String> {
    let old_source = old.annotations.get(REPLICATE_FROM)?;
    (!new.annotations.has_value(REPLICATE_FROM, &old_source)).then(|| {
        format!(
            "the replicator still tracks the old source {}: it keeps copying that source's values \
             to this object. Outside enforce mode, it also empties this object when that source is \
             deleted. To fix this, restart the replicator",
            format_quoted_list([old_source.as_str()], MAX_NAME_LIST_LENGTH)
        )
    })
}

/// Warns if `new` revokes the permission of any of the source's `pull_targets`. The pull targets
/// belong to other tenants, so the warning gives only counts.
pub fn format_revoked_pull_warning(
    kind: Kind,
    old: &Metadata,
    new: &Metadata,
    pull_targets: &Consumers,
    replicator: &ReplicatorConfig,
) -> Option<String> {
    let allow_lists = [AllowList::from_metadata(old), AllowList::from_metadata(new)];
    let mut without_allow_all = replicator.clone();
    without_allow_all.flags.allow_all = Some(false);
    let [old_permission, new_permission] =
        allow_lists.each_ref().map(|list| list.build_authorizer(kind, &without_allow_all));
    let namespaces = || pull_targets.references.keys().map(|target| target.namespace.as_str());
    let is_revoked = |namespace: &&str| {
        old_permission.allows(namespace) != Match::No
            && new_permission.allows(namespace) == Match::No
    };
    let revoked_count = namespaces().filter(is_revoked).count();
    if revoked_count == 0 {
        return None;
    }
    if replicator.flags.allow_all == Some(true) {
        return Some(
            "this write revokes nothing, because the replicator runs with -allow-all".into(),
        );
    }
    let allowed_targets_clause = match namespaces()
        .filter(|namespace| new_permission.allows(namespace) != Match::No)
        .count()
    {
        0 => String::new(),
        count => format!(
            ", or the replicator may stop at a denied target and skip {}",
            format_count(count, "allowed target")
        ),
    };
    Some(format!(
        "this write stops the updates to {}, but the replicator leaves the current values. Delete \
         the denied pull targets before a rotation{allowed_targets_clause}. See: {}",
        format_count(revoked_count, "pull target"),
        ObjectName::from_metadata(kind.name(), old).format_steward_command("verify")
    ))
}
