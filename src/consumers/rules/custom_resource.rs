//! Decides which objects a custom resource references. Its schema is unknown, so any string that
//! contains an object's name counts.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use super::consumers::{Consumer, Reference, ReferenceKind};
use super::usage::{ObjectFilter, UsageIndex};
use crate::k8s::names::{REPLICATE_TO, REPLICATE_TO_MATCHING, is_subdomain};
use crate::k8s::object::Metadata;

pub struct CustomResource<'a> {
    pub kind: &'a str,
    /// The resource's API group, unless that is one of the consumer groups.
    pub unscanned_group: Option<&'a Arc<str>>,
    pub metadata: &'a Metadata<'a>,
    pub full_object: &'a Value,
}

/// The names in the `spec` of a custom resource in a consumer group, for a later search.
pub struct SpecNames {
    consumer: Arc<Consumer>,
    names: BTreeSet<Box<str>>,
}

impl CustomResource<'_> {
    /// Adds the resource to `usage` as a consumer of the objects in `filter` that it names. The
    /// reference holds a copy only if it is in the `spec` of a resource in a consumer group.
    pub fn add_references(&self, filter: &ObjectFilter, usage: &mut UsageIndex) {
        let consumer = Arc::new(Consumer::from_metadata(self.kind, self.metadata));
        let mut names = self.collect_spec_names();
        let reference = match self.unscanned_group {
            None => Reference::with_all_keys(ReferenceKind::Mention),
            group => Reference { unscanned_group: group.cloned(), ..Reference::default() },
        };
        add_named_objects(&consumer, &names, &reference, filter, usage);

        let fields = self.full_object.as_object().into_iter().flatten();
        let other_fields = fields
            .filter(|(field, _)| !["apiVersion", "kind", "metadata", "spec"].contains(&&***field))
            .map(|(_, value)| value);
        let metadata_fields = ["/metadata/labels", "/metadata/annotations"]
            .into_iter()
            .filter_map(|path| self.full_object.pointer(path));
        names.extend(collect_candidate_names(other_fields.chain(metadata_fields).collect()));
        let reference = Reference::with_all_keys(ReferenceKind::Possible);
        add_named_objects(&consumer, &names, &reference, filter, usage);
    }

    /// Returns the names in the `spec`, or `None` if none of them satisfies `is_relevant`.
    pub fn to_spec_names(&self, is_relevant: impl Fn(&str) -> bool) -> Option<SpecNames> {
        let names = self.collect_spec_names();
        names.iter().any(|name| is_relevant(name)).then(|| SpecNames {
            consumer: Arc::new(Consumer::from_metadata(self.kind, self.metadata)),
            names: names.into_iter().filter(|name| is_subdomain(name)).map(Box::from).collect(),
        })
    }

    fn collect_spec_names(&self) -> BTreeSet<&str> {
        collect_candidate_names(Vec::from_iter(self.full_object.get("spec")))
    }
}

impl SpecNames {
    /// Like [`CustomResource::add_references`], for only the references that hold a copy.
    pub fn add_references(&self, filter: &ObjectFilter, usage: &mut UsageIndex) {
        let reference = Reference::with_all_keys(ReferenceKind::Mention);
        add_named_objects(&self.consumer, &self.names, &reference, filter, usage);
    }
}

/// Adds `reference` for each object in `filter` whose name is in `names`. For an object in another
/// namespace, that namespace must be in `names` too. A cluster-scoped consumer matches every
/// namespace, because its operator's flags can select one, as for a ClusterIssuer.
fn add_named_objects(
    consumer: &Arc<Consumer>,
    names: &BTreeSet<impl Borrow<str> + Ord>,
    reference: &Reference,
    filter: &ObjectFilter,
    usage: &mut UsageIndex,
) {
    for key in names.iter().flat_map(|name| filter.find_by_name(name.borrow())) {
        let namespace = key.namespace.as_str();
        if [namespace, ""].contains(&consumer.namespace.as_str()) || names.contains(namespace) {
            usage.add_reference(key, consumer.clone(), reference.clone());
        }
    }
}

/// Returns every string under the `pending` values, and every substring that could be an object's
/// name.
fn collect_candidate_names(mut pending: Vec<&Value>) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    while let Some(value) = pending.pop() {
        match value {
            Value::Array(items) => pending.extend(items),
            Value::Object(fields) => {
                // A resource that generates a source, such as a Certificate, has the source's name
                // and its targets, but uses none of the copies.
                let is_target_list =
                    |key: &str| [REPLICATE_TO, REPLICATE_TO_MATCHING].contains(&key);
                let fields = fields.iter().filter(|(key, _)| !is_target_list(key));
                pending.extend(fields.map(|(_, value)| value));
            }
            Value::String(text) => {
                names.insert(text.as_str());
                names.extend(text.split(|character: char| {
                    !character.is_ascii_alphanumeric() && !"-.".contains(character)
                }));
            }
            _ => {}
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::consumers::rules::consumers::ReferenceKind::{Mention, Possible};
    use crate::consumers::rules::consumers::{Consumers, NameVisibility};
    use crate::k8s::kind::Kind;
    use crate::k8s::object_key::ObjectKey;
    use crate::testing::with_metadata;

    /// Returns the consumers of `a/db.login`, directly and through [`SpecNames`].
    fn find_consumers(namespace: &str, fields: &Value, group: Option<&str>) -> [Consumers; 2] {
        let key = ObjectKey::new(Kind::Secret, "a", "db.login");
        let filter = ObjectFilter::from_iter([&key]);
        let mut object = json!({"metadata": {"namespace": namespace, "name": "main"}});
        json_patch::merge(&mut object, fields);
        let group = group.map(Arc::from);
        let [mut direct, mut cached] = [UsageIndex::default(), UsageIndex::default()];
        with_metadata(&object, |metadata| {
            let unscanned_group = group.as_ref();
            let resource =
                CustomResource { kind: "Db", unscanned_group, metadata, full_object: &object };
            resource.add_references(&filter, &mut direct);
            if let Some(names) = resource.to_spec_names(|name| name == key.name) {
                names.add_references(&filter, &mut cached);
            }
        });
        [direct.get_consumers(&key), cached.get_consumers(&key)]
    }

    #[test]
    fn name_in_spec_holds_copy_and_name_elsewhere_is_possible() {
        let template = json!({"annotations": {REPLICATE_TO: "a,c"}});
        for (namespace, fields, expected) in [
            ("a", json!({"spec": {"auth": [{"whatever": "db.login"}]}}), Some(Mention)),
            ("a", json!({"spec": {"url": "k8s://db.login?key=x"}}), Some(Mention)),
            ("a", json!({"status": {"url": "k8s://db.login?key=x"}}), Some(Possible)),
            ("a", json!({"metadata": {"annotations": {"x": "db.login"}}}), Some(Possible)),
            ("a", json!({"spec": {"from": "db.login-2", "db.login": 1}}), None),
            ("b", json!({"spec": {"from": "db.login"}}), None),
            ("b", json!({"spec": {"from": "a/db.login"}}), Some(Mention)),
            ("b", json!({"spec": {"from": {"name": "db.login", "in": "a"}}}), Some(Mention)),
            ("b", json!({"spec": {"from": "db.login"}, "status": {"in": "a"}}), Some(Possible)),
            ("b", json!({"spec": {"secretName": "db.login", "secretTemplate": template}}), None),
            ("", json!({"spec": {"from": "db.login"}}), Some(Mention)),
        ] {
            let [direct, cached] = find_consumers(namespace, &fields, None);
            assert_eq!(direct.max_reference_kind(), expected, "{fields}");
            assert_eq!(cached, direct.filter_active(), "{fields}");

            let [unscanned, _] = find_consumers(namespace, &fields, Some("db.example.com"));
            assert_eq!(unscanned.max_reference_kind(), expected.and(Some(Possible)), "{fields}");
            let has_group = |reference: &Reference| reference.unscanned_group.is_some();
            assert_eq!(unscanned.references.values().any(has_group), direct.is_in_use());
        }
    }

    #[test]
    fn tenant_sees_no_name_from_another_namespace() {
        let [consumers, _] = find_consumers("b", &json!({"spec": {"from": "a/db.login"}}), None);
        let description = consumers.describe(NameVisibility::RestrictedTo("a"), 80);
        assert_eq!(description, "1 Db outside this namespace");
    }
}
