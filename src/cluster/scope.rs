//! Selects the objects of a request, and whether it reads full objects or only metadata.

use crate::k8s::kind::Kind;
use crate::k8s::names::is_subdomain;
use crate::k8s::object_key::ObjectKey;

#[derive(Clone, Copy, PartialEq)]
pub struct Resource {
    pub(super) api_version: &'static str,
    pub plural: &'static str,
}

impl Resource {
    pub const CONFIG_MAPS: Self = Self::core("configmaps");
    pub const DEPLOYMENTS: Self = Self::new("apps/v1", "deployments");
    pub const EVENTS: Self = Self::core("events");
    pub const NAMESPACES: Self = Self::core("namespaces");
    pub const PODS: Self = Self::core("pods");
    pub const SECRETS: Self = Self::core("secrets");
    pub const SERVICE_ACCOUNTS: Self = Self::core("serviceaccounts");
    pub const MUTATING_WEBHOOKS: Self = Self::admission("mutatingwebhookconfigurations");
    pub const VALIDATING_WEBHOOKS: Self = Self::admission("validatingwebhookconfigurations");

    pub const fn new(api_version: &'static str, plural: &'static str) -> Self {
        Self { api_version, plural }
    }

    const fn core(plural: &'static str) -> Self {
        Self { api_version: "v1", plural }
    }

    const fn admission(plural: &'static str) -> Self {
        Self { api_version: "admissionregistration.k8s.io/v1", plural }
    }

    pub fn cluster_wide(self) -> Scope<'static> {
        Scope {
            resource: self,
            namespace: None,
            name: None,
            field_selector: None,
            is_full_object: false,
        }
    }

    pub fn in_optional_namespace(self, namespace: Option<&str>) -> Scope<'_> {
        Scope { namespace, ..self.cluster_wide() }
    }

    pub fn in_namespace(self, namespace: &str) -> Scope<'_> {
        Scope { namespace: Some(namespace), ..self.cluster_wide() }
    }
}

impl From<Kind> for Resource {
    fn from(kind: Kind) -> Self {
        Self { api_version: kind.api_version(), plural: kind.plural() }
    }
}

impl<'a> From<&'a ObjectKey> for Scope<'a> {
    fn from(key: &'a ObjectKey) -> Self {
        Resource::from(key.kind).in_namespace(&key.namespace).with_name(&key.name)
    }
}

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub(super) resource: Resource,
    pub(super) namespace: Option<&'a str>,
    pub(super) name: Option<&'a str>,
    field_selector: Option<&'a str>,
    pub(super) is_full_object: bool,
}

impl<'a> Scope<'a> {
    pub fn with_name(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }

    /// Restricts the scope with a field selector.
    pub fn with_field_selector(self, selector: &'a str) -> Self {
        Self { field_selector: Some(selector), ..self }
    }

    /// Requests full objects instead of the default, metadata only. `serve` never reads a tenant's
    /// Secret in full.
    pub fn with_full_objects(self) -> Self {
        Self { is_full_object: true, ..self }
    }

    pub(super) fn name(self) -> &'a str {
        self.name.unwrap_or_default()
    }

    pub fn field_selector(self) -> Option<String> {
        let by_name = self.name.map(|name| format!("metadata.name={}", escape_field_value(name)));
        let terms = Vec::from_iter(by_name.as_deref().into_iter().chain(self.field_selector));
        (!terms.is_empty()).then(|| terms.join(","))
    }

    /// Returns whether the namespace and name are safe to put in a URL. They can come from an
    /// admission review, which any client can send.
    pub(super) fn is_valid(self) -> bool {
        // RBAC kinds also allow names such as `system:reader`. kube rejects a name that is not a
        // valid URL path segment.
        let is_rbac = self.resource.api_version.starts_with("rbac.");
        self.namespace.is_none_or(is_subdomain) && (is_rbac || self.name.is_none_or(is_subdomain))
    }
}

pub fn escape_field_value(value: &str) -> String {
    value.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=")
}
