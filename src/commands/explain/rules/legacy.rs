//! Preview logic for replicator 2.12.4 and earlier, which overwrite and delete objects that are not
//! the source's copies.

use std::collections::{BTreeMap, BTreeSet};

use super::effects::PreviewEffects;
use crate::commands::installation::rules::Installation;
use crate::guards::rules::protect::format_action_denial;
use crate::k8s::mutation::AdmissionMode;
use crate::k8s::object_key::ObjectKey;
use crate::replication::legacy::foreign_objects::{find_unanchored_matches, has_foreign_object};
use crate::replication::objects::replication_set::ReplicationSet;
use crate::replication::objects::targeting::Targeting;
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::replicator::matching::{Match, Targets};

/// Lists the namespaces outside `targets` in which the deletion of `source` also deletes objects.
pub fn list_unanchored_matches<'a>(
    source: &ObjectKey,
    targets: &Targets,
    installation: &'a Installation,
) -> BTreeSet<&'a str> {
    if installation.replicator.deletes_foreign_objects() != Match::Yes {
        return BTreeSet::new();
    }
    find_unanchored_matches(&source.namespace, targets, &installation.namespaces)
}

/// The replicator deletes any Role, RoleBinding or ServiceAccount with the source's name, even if
/// the object is not a copy.
pub fn deletes_unmanaged_object(
    object: &ObjectKey,
    replication_set: &ReplicationSet,
    replicator: &ReplicatorConfig,
) -> Match {
    let is_candidate =
        !object.kind.has_keys() && replication_set.occupied.contains(&object.namespace);
    replicator.deletes_foreign_objects().and(is_candidate.into())
}

/// Reports the overwrites of each push that the change triggers. After a rollback from `running`,
/// every source is pushed again.
pub fn report_overwrites(effects: &mut PreviewEffects, running: &ReplicatorConfig) {
    let installation = effects.after.installation.clone();
    if installation.replicator.overwrites_foreign_objects() != Match::Yes {
        return;
    }
    let is_rollback = running.overwrites_foreign_objects() == Match::No;
    let (before, after) = (&effects.before.installation.namespaces, &installation.namespaces);
    let relabelled = effects.list_relabelled(after);
    for source in effects.list_sources() {
        let is_pushed_again = is_rollback || effects.written.contains_key(&source);
        if !is_pushed_again && relabelled.is_empty() {
            continue;
        }
        let [old, new] =
            [effects.before, &effects.after].map(|snapshot| snapshot.get_targets(&source));
        let match_namespaces = |targets, namespaces| effects.match_namespaces(targets, namespaces);
        let mut pushed =
            &(&match_namespaces(&old, after) | &match_namespaces(&new, after)) & &relabelled;
        if is_pushed_again {
            pushed.extend(&match_namespaces(&new, before) | &match_namespaces(&new, after));
        }
        let already_pushed =
            if is_rollback { BTreeSet::new() } else { match_namespaces(&old, before) };
        let sources_by_target = list_conflicting_sources(effects, &source);
        for namespace in pushed {
            let was_pushed = already_pushed.contains(namespace);
            let sources = sources_by_target.get(namespace).map_or_default(Vec::as_slice);
            report_overwrite(effects, &source, namespace, was_pushed, sources);
        }
    }
}

/// Maps each target namespace to the sources that push to it, if `source` shares its name with
/// another source.
fn list_conflicting_sources(
    effects: &PreviewEffects,
    source: &ObjectKey,
) -> BTreeMap<String, Vec<ObjectKey>> {
    let replication_set = effects.after.get_set(source);
    if replication_set.sources.len() < 2 {
        return BTreeMap::new();
    }
    let Installation { replicator, namespaces, .. } = &*effects.after.installation;
    let targeting = Targeting::new(replication_set, namespaces, replicator);
    let entries = targeting.sources_by_target.iter().map(|(target, source_namespaces)| {
        let sources = source_namespaces.iter().map(|namespace| source.with_namespace(namespace));
        (target.to_string(), sources.collect())
    });
    entries.collect()
}

/// `conflicting_sources` are the sources that push to `namespace`.
fn report_overwrite(
    effects: &mut PreviewEffects,
    source: &ObjectKey,
    namespace: &str,
    was_pushed: bool,
    conflicting_sources: &[ObjectKey],
) {
    let object = source.with_namespace(namespace);
    let replicator = &effects.after.installation.replicator;
    let replication_set = effects.after.get_set(source);
    let is_skipped = object == *source
        || effects.is_in_terminating_namespace(&object)
        || replication_set
            .sources
            .get(&source.namespace)
            .is_some_and(|source| source.is_pull_target)
        || replicator.is_kind_disabled(source.kind) == Match::Yes
        || replicator.excludes_pushes(source.kind, namespace) == Match::Yes;
    if is_skipped {
        return;
    }
    let is_unmanaged = replication_set.occupied.contains(namespace);
    let harm = if is_unmanaged && source.kind.has_keys() && effects.is_protected(&object) {
        format_action_denial(
            "let the replicator overwrite the object",
            object.display_name(),
            AdmissionMode::Enforce,
        )
    } else if is_unmanaged || (!was_pushed && has_foreign_object(replication_set, namespace)) {
        return effects.report_overwrite(source, &object);
    } else if was_pushed {
        return;
    } else {
        // During a move, two sources with the same content overwrite each other's copies, which
        // changes no value.
        let compared = conflicting_sources
            .iter()
            .map(|other| (effects.has_same_content(source, other), other));
        let differing = compared.filter(|(is_same, _)| *is_same != Match::Yes);
        // A certain difference takes precedence over an unknown one.
        match differing.min_by_key(|(is_same, _)| *is_same == Match::Unknown) {
            None => return,
            Some((Match::Unknown, other)) => {
                let fact = format!(
                    "whether {} has the values of {}, whose copies would be overwritten",
                    source.display_name(),
                    other.display_name()
                );
                return effects.preview_mut(source).unknown.push(fact);
            }
            Some((_, other)) => format!(
                "{} would overwrite the copy of {} in {namespace}",
                source.display_name(),
                other.display_name()
            ),
        }
    };
    effects.preview_mut(source).overwrites.push(namespace.into());
    effects.add_breaking_change(source, harm);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::commands::manifests::rules::manifest::UNKNOWN_FINGERPRINT;
    use crate::commands::snapshot::rules::ClusterSnapshot;
    use crate::commands::snapshot::testing::build_login_key;
    use crate::k8s::digest::compute_fingerprint;
    use crate::k8s::names::REPLICATE_TO;
    use crate::replication::testing::{FakeCluster, SOURCE_NAMESPACE};

    /// Returns the harms and the unknown facts of a new push into `a`, which the sources in `b` and
    /// `c` also target. Each argument is the fingerprint of that source's only value.
    fn preview_conflict(own: &str, in_b: &str, in_c: &str) -> (Vec<String>, Vec<String>) {
        let sources = [(SOURCE_NAMESPACE, own), ("b", in_b), ("c", in_c)];
        let mut cluster = FakeCluster::default();
        for (namespace, _) in sources {
            cluster.create(namespace, json!({REPLICATE_TO: "a"}));
        }
        let snapshot = ClusterSnapshot::from_model(&cluster);
        let mut effects = PreviewEffects::new(&snapshot, true);
        for (namespace, fingerprint) in sources {
            let keys = [("password".into(), fingerprint.into())].into();
            effects.written.insert(build_login_key(namespace), keys);
        }
        let source = build_login_key(SOURCE_NAMESPACE);
        let sources_by_target = list_conflicting_sources(&effects, &source);
        report_overwrite(&mut effects, &source, "a", false, &sources_by_target["a"]);
        let preview = effects.preview_mut(&source);
        (preview.harms.clone(), preview.unknown.clone())
    }

    #[test]
    fn differing_source_is_a_harm_despite_encrypted_source() {
        let [own, different] = [b"one", b"two"].map(|value| compute_fingerprint(value));
        for (in_b, in_c, overwritten) in [
            (UNKNOWN_FINGERPRINT, different.as_str(), "c/db-login"),
            (different.as_str(), UNKNOWN_FINGERPRINT, "b/db-login"),
        ] {
            let (harms, unknown) = preview_conflict(&own, in_b, in_c);
            assert!(matches!(&harms[..], [harm] if harm.contains(overwritten)), "{harms:?}");
            assert!(unknown.is_empty(), "{unknown:?}");
        }

        let (harms, unknown) = preview_conflict(&own, UNKNOWN_FINGERPRINT, &own);
        assert_eq!((harms.len(), unknown.len()), (0, 1));
        assert_eq!(preview_conflict(&own, &own, &own), (vec![], vec![]));
    }
}
