//! Decides from `managedFields` whether the replicator created a copy and still owns all its
//! content.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::keep_reason::KeepReason;
use crate::k8s::kind::Kind;
use crate::k8s::managed_fields::{FieldManager, parse_managers};
use crate::k8s::names::{
    LAST_APPLIED, REPLICATED_AT, REPLICATED_FROM_SOURCE, REPLICATED_FROM_VERSION, REPLICATED_KEYS,
};
use crate::k8s::object::Metadata;

/// The API server sets `creationTimestamp` and the manager's `time` in one request, each in whole
/// seconds, so they can differ by this much.
const CREATION_TIME_TOLERANCE: SignedDuration = SignedDuration::from_secs(1);

/// The file names of the executable in upstream's two images.
const UPSTREAM_MANAGERS: [&str; 2] = ["replicator", "kubernetes-replicator"];

/// Annotations that tools set on the objects that they manage. Labels prove nothing, because a copy
/// inherits its source's labels. It inherits no annotation.
const OWNERSHIP_ANNOTATIONS: [&str; 10] = [
    "argocd.argoproj.io/tracking-id",
    "cert-manager.io/certificate-name",
    "config.k8s.io/owning-inventory",
    "kapp.k14s.io/identity",
    "meta.helm.sh/release-name",
    "objectset.rio.cattle.io/id",
    "operator-sdk/primary-resource",
    "reconcile.external-secrets.io/data-hash",
    "resources.gardener.cloud/origin",
    "sealedsecrets.bitnami.com/managed",
];

/// The field managers of a copy, by role.
pub struct CopyOwnership<'a> {
    kind: Kind,
    copy: &'a Metadata<'a>,
    /// One manager per executable name that has pushed the copy. Empty unless the replicator made
    /// the last push.
    replicator: Vec<FieldManager>,
    /// The manager that created the object, unless that is the replicator.
    creator: Option<FieldManager>,
    others: Vec<FieldManager>,
}

impl<'a> CopyOwnership<'a> {
    pub fn from_metadata(kind: Kind, copy: &'a Metadata<'a>) -> Self {
        let mut others = parse_managers(copy);
        // A copy that was created from a backup has the annotations too, but their manager is the
        // tool that restored it.
        let mut version_owners =
            others.iter().filter(|manager| manager.owns_annotation(REPLICATED_FROM_VERSION));
        let was_pushed =
            version_owners.next().is_some_and(is_replicator) && version_owners.next().is_none();
        let replicator =
            others.extract_if(.., |manager| was_pushed && is_replicator(manager)).collect();
        let is_creator = |manager: &FieldManager| {
            !manager.name.contains("replicator") && has_created_object(kind, manager)
        };
        let creator = others.iter().position(is_creator).map(|index| others.remove(index));
        Self { kind, copy, replicator, creator, others }
    }

    /// Returns why the object doesn't belong to the replicator alone.
    pub fn keep_reason(&self) -> Option<KeepReason> {
        match self.check_origin() {
            origin @ (None | Some(KeepReason::Restored)) => self.find_alteration().or(origin),
            origin => origin,
        }
    }

    /// Returns `Edited` or `Adopted` if the object was altered after its creation, whoever created
    /// it.
    pub fn find_alteration(&self) -> Option<KeepReason> {
        if self.is_edited() {
            Some(KeepReason::Edited)
        } else if self.is_adopted() {
            Some(KeepReason::Adopted)
        } else {
            None
        }
    }

    /// Whether the content may differ from what was pushed, so that a push could overwrite a user's
    /// data.
    pub fn may_have_foreign_data(&self) -> bool {
        match self.check_origin() {
            None | Some(KeepReason::Restored) => self.is_edited(),
            Some(KeepReason::NotPushed) => true,
            Some(_) => self.is_edited() || self.creator.as_ref().is_some_and(owns_content),
        }
    }

    /// Whether the replicator has pushed since the object's creator last wrote content. A push sets
    /// every key, but owns only those whose value it changed, so the times decide.
    pub fn has_pushed_data(&self) -> bool {
        let content_creator = self.creator.as_ref().filter(|creator| owns_content(creator));
        !self.replicator.is_empty()
            && !self.was_created_after_push()
            && content_creator.is_none_or(|creator| creator.time <= self.last_push_time())
    }

    fn last_push_time(&self) -> Option<Timestamp> {
        self.replicator.iter().filter_map(|manager| manager.time).max()
    }

    /// Returns the keep reason that follows from the object's creation. `None` if the replicator
    /// created it.
    fn check_origin(&self) -> Option<KeepReason> {
        if self.creator.as_ref().is_some_and(owns_replicator_annotation) {
            return Some(KeepReason::Restored);
        }
        if self.replicator.is_empty() {
            return Some(KeepReason::NotPushed);
        }
        match self.was_created_by_replicator() {
            None => Some(KeepReason::Unprovable),
            Some(false) => Some(KeepReason::TakenOver),
            Some(true) if self.was_created_after_push() => Some(KeepReason::Restored),
            Some(true) => None,
        }
    }

    /// `None` if `managedFields` can't show the creator.
    fn was_created_by_replicator(&self) -> Option<bool> {
        let replicator = || self.replicator.iter();
        match self.kind {
            // The replicator sets `type` only when it creates the Secret.
            Kind::Secret => Some(replicator().any(FieldManager::owns_type)),
            Kind::RoleBinding => Some(replicator().any(FieldManager::owns_role_ref)),
            Kind::ConfigMap if !replicator().any(owns_any_key) => None,
            // A manager that created the ConfigMap without data still owns the labels or
            // annotations map.
            Kind::ConfigMap => {
                let mut others = self.creator.iter().chain(&self.others);
                Some(
                    replicator().any(FieldManager::created_all_written_maps)
                        && !others.any(FieldManager::created_any_map),
                )
            }
            // The lists of these kinds are atomic, and a creator that loses its last field also
            // loses its `managedFields` entry.
            Kind::ServiceAccount | Kind::Role => None,
        }
    }

    /// Detects a Velero restore, which gives an object a new UID and its old `managedFields`.
    fn was_created_after_push(&self) -> bool {
        let created = self.copy.creation_timestamp();
        self.last_push_time()
            .is_some_and(|pushed| created.duration_since(pushed) > CREATION_TIME_TOLERANCE)
    }

    fn is_edited(&self) -> bool {
        let has_expected_keys = !self.kind.has_keys() || self.has_only_listed_keys();
        !has_expected_keys || self.others.iter().any(owns_content)
    }

    fn has_only_listed_keys(&self) -> bool {
        let Some(listed) = self.copy.annotations.get(REPLICATED_KEYS) else { return false };
        let listed: BTreeSet<_> = listed.split(',').filter(|key| !key.is_empty()).collect();
        let mut keys = BTreeSet::new();
        for manager in self.replicator.iter().chain(&self.creator) {
            keys.extend(manager.data_keys());
        }
        keys.extend(self.creator.iter().flat_map(FieldManager::binary_keys));
        // A binary key that the source has dropped stays in the copy, unlisted.
        let pushed = self.replicator.iter().flat_map(FieldManager::binary_keys);
        keys.extend(pushed.filter(|key| listed.contains(key)));
        keys == listed
    }

    fn is_adopted(&self) -> bool {
        let annotations = &self.copy.annotations;
        // `kubectl apply` also adopts a copy, unless the apply created the object from a backup.
        let was_created_by_apply =
            self.creator.as_ref().is_some_and(|creator| creator.owns_annotation(LAST_APPLIED));
        OWNERSHIP_ANNOTATIONS.iter().any(|key| annotations.contains_key(key))
            || (annotations.contains_key(LAST_APPLIED) && !was_created_by_apply)
            || self.creator.iter().chain(&self.others).any(FieldManager::owns_any_owner_reference)
    }
}

/// A manager's name is the executable's file name, which can change at an upgrade. Another tool can
/// have a similar name, so a name other than upstream's must also own a replicator annotation.
fn is_replicator(manager: &FieldManager) -> bool {
    let annotations =
        [REPLICATED_AT, REPLICATED_FROM_SOURCE, REPLICATED_FROM_VERSION, REPLICATED_KEYS];
    UPSTREAM_MANAGERS.contains(&manager.name.as_str())
        || (manager.name.contains("replicator")
            && annotations.iter().any(|key| manager.owns_annotation(key)))
}

fn has_created_object(kind: Kind, manager: &FieldManager) -> bool {
    match kind {
        Kind::Secret => manager.owns_type(),
        Kind::RoleBinding => manager.owns_role_ref(),
        // A manager that uses server-side apply owns individual keys, and never the map itself.
        Kind::ConfigMap => {
            manager.created_all_written_maps()
                || (owns_replicator_annotation(manager) && owns_any_key(manager))
        }
        Kind::ServiceAccount | Kind::Role => false,
    }
}

/// A push takes ownership of `replicated-from-version`, but of `replicated-keys` only if its value
/// changes.
fn owns_replicator_annotation(manager: &FieldManager) -> bool {
    manager.owns_annotation(REPLICATED_FROM_VERSION) || manager.owns_annotation(REPLICATED_KEYS)
}

fn owns_any_key(manager: &FieldManager) -> bool {
    manager.data_keys().chain(manager.binary_keys()).next().is_some()
}

fn owns_content(manager: &FieldManager) -> bool {
    manager.owns_subjects() || owns_any_key(manager)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{load_fixture, with_annotation, with_metadata};

    fn check_ownership(copy: &Value) -> Result<(), KeepReason> {
        with_metadata(copy, |copy| CopyOwnership::from_metadata(Kind::Secret, copy).keep_reason())
            .map_or(Ok(()), Err)
    }

    #[test]
    fn classifies_recorded_replicator_fixtures() {
        for (name, expected) in [
            ("copies/secret-copy", Ok(())),
            ("copies/secret-matching-copy", Ok(())),
            ("copies/secret-tls-copy", Ok(())),
            ("copies/secret-dockerconfigjson-copy", Ok(())),
            ("copies/secret-strip-labels-copy", Ok(())),
            ("copies/secret-keep-owner-references-copy", Ok(())),
            ("copies/secret-other-manager-name-copy", Ok(())),
            ("copies/secret-edited-copy-added-annotation", Ok(())),
            ("copies/secret-edited-copy-added-annotation-and-key", Err(KeepReason::Edited)),
            ("taken-over/secret-taken-over-after", Err(KeepReason::TakenOver)),
            ("taken-over/secret-taken-over-same-keys-after", Err(KeepReason::TakenOver)),
            ("taken-over/secret-applied-taken-over-after", Err(KeepReason::TakenOver)),
            ("taken-over/secret-taken-over-after-source-deleted", Err(KeepReason::TakenOver)),
            ("current/secret-copy", Ok(())),
            ("current/secret-upgraded-copy", Ok(())),
            ("current/secret-two-managers-copy", Ok(())),
            ("current/secret-handed-over-copy-before-push", Ok(())),
            ("current/secret-handed-over-copy", Ok(())),
            ("current/secret-rolled-back-copy", Ok(())),
            ("current/secret-taken-over-stamped", Err(KeepReason::TakenOver)),
            ("current/secret-taken-over-same-keys-stamped", Err(KeepReason::TakenOver)),
            ("copies/secret-pull-target", Err(KeepReason::TakenOver)),
            ("sources/secret-matching-source-pushed-onto-itself", Err(KeepReason::TakenOver)),
        ] {
            assert_eq!(
                check_ownership(&load_fixture(&format!("replicator/{name}.json"))),
                expected,
                "{name}"
            );
        }
    }

    #[test]
    fn renamed_executable_is_not_a_takeover() {
        for (earlier_name, expected) in [
            ("replicator", Ok(())),
            ("kubernetes-replicator", Ok(())),
            ("other-secret-replicator", Err(KeepReason::TakenOver)),
        ] {
            let mut copy = load_fixture("replicator/copies/secret-copy.json");
            let managers = copy["metadata"]["managedFields"].as_array_mut().unwrap();
            let annotations = managers[0]["fieldsV1"]["f:metadata"]["f:annotations"].take();
            managers[0]["manager"] = json!(earlier_name);
            let fields = json!({"f:metadata": {"f:annotations": annotations}});
            managers.push(json!({"manager": "replicator-v2", "fieldsV1": fields}));
            assert_eq!(check_ownership(&copy), expected, "{earlier_name}");
        }
    }

    #[test]
    fn clone_is_restored_and_missing_managers_is_not_pushed() {
        let mut copy = load_fixture("replicator/copies/secret-copy.json");
        copy["metadata"]["managedFields"][0]["manager"] = json!("kubectl-create");
        assert_eq!(check_ownership(&copy), Err(KeepReason::Restored));
        copy["metadata"]["managedFields"] = Value::Null;
        assert_eq!(check_ownership(&copy), Err(KeepReason::NotPushed));
    }

    #[test]
    fn annotation_or_owner_reference_adopts_copy_but_label_does_not() {
        let mut copy = load_fixture("replicator/copies/secret-copy.json");
        copy["metadata"]["labels"] = json!({"app.kubernetes.io/managed-by": "Helm"});
        assert_eq!(check_ownership(&copy), Ok(()));
        let adopted = with_annotation(&copy, "meta.helm.sh/release-name", "web");
        assert_eq!(check_ownership(&adopted), Err(KeepReason::Adopted));

        let fields = json!({"f:metadata": {"f:ownerReferences": {r#"k:{"uid":"u"}"#: {}}}});
        let managers = copy["metadata"]["managedFields"].as_array_mut().unwrap();
        managers.push(json!({"manager": "operator", "fieldsV1": fields}));
        assert_eq!(check_ownership(&copy), Err(KeepReason::Adopted));
    }

    #[test]
    fn creation_after_push_counts_as_restore() {
        let mut copy = load_fixture("replicator/copies/secret-copy.json");
        copy["metadata"]["managedFields"][0]["time"] = json!("2027-01-15T08:00:00Z");
        for (created, expected) in [
            ("2027-01-14T08:00:00Z", Ok(())),
            ("2027-01-15T08:00:01Z", Ok(())),
            ("2027-01-15T08:00:02Z", Err(KeepReason::Restored)),
        ] {
            copy["metadata"]["creationTimestamp"] = json!(created);
            assert_eq!(check_ownership(&copy), expected, "{created}");
        }
    }

    #[test]
    fn clone_has_pushed_data_only_if_push_follows_last_write_of_creator() {
        let mut copy = load_fixture("replicator/copies/secret-copy.json");
        let has_pushed_data = |copy: &Value| {
            with_metadata(copy, |copy| {
                CopyOwnership::from_metadata(Kind::Secret, copy).has_pushed_data()
            })
        };
        assert!(has_pushed_data(&copy));
        copy["metadata"]["creationTimestamp"] = json!("2027-01-15T08:00:00Z");
        let creator = &mut copy["metadata"]["managedFields"][0];
        creator["manager"] = json!("kubectl-client-side-apply");
        assert!(!has_pushed_data(&copy));

        let version_field = format!("f:{REPLICATED_FROM_VERSION}");
        let managers = copy["metadata"]["managedFields"].as_array_mut().unwrap();
        let annotations = &mut managers[0]["fieldsV1"]["f:metadata"]["f:annotations"];
        annotations.as_object_mut().unwrap().remove(&version_field).unwrap();
        let fields = json!({"f:metadata": {"f:annotations": {version_field: {}}}});
        managers.push(
            json!({"manager": "replicator", "time": "2027-01-15T09:00:00Z", "fieldsV1": fields}),
        );
        for (written_at, expected) in
            [("2027-01-15T08:00:00Z", true), ("2027-01-15T09:00:01Z", false)]
        {
            copy["metadata"]["managedFields"][0]["time"] = json!(written_at);
            assert_eq!(has_pushed_data(&copy), expected, "{written_at}");
        }
    }

    #[test]
    fn removed_key_counts_as_edit() {
        let mut copy = load_fixture("replicator/copies/secret-copy.json");
        copy["metadata"]["managedFields"][0]["fieldsV1"]["f:data"] = json!({"f:username": {}});
        assert_eq!(check_ownership(&copy), Err(KeepReason::Edited));
    }
}
