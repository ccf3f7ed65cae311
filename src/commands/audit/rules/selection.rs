//! Selects findings by the types, kinds, names and namespaces on the command line.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use super::finding::{Finding, FindingType};
use crate::k8s::kind::Kind;
use crate::k8s::names::is_subdomain;
use crate::k8s::object_key::ObjectKey;

/// A `NAME` or `KIND/NAME` argument.
#[derive(Clone, Debug, PartialEq)]
pub struct NameFilter {
    pub kind: Option<Kind>,
    pub name: String,
}

impl NameFilter {
    fn parse(text: &str) -> Result<Self, String> {
        let (kind, name) = match text.split_once('/') {
            Some((kind, name)) => (Some(Kind::from_kubectl_name(kind)?), name),
            None => (None, text),
        };
        if name.is_empty() {
            return Err("a NAME argument is empty".into());
        }
        Ok(Self { kind, name: name.into() })
    }

    /// Whether the filter matches an object. `kind` is a kind's name, such as `Secret`.
    pub fn matches(&self, kind: &str, name: &str) -> bool {
        name == self.name && self.kind.is_none_or(|filter_kind| filter_kind.name() == kind)
    }
}

impl fmt::Display for NameFilter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.kind {
            Some(kind) => write!(f, "{}/{}", kind.name().to_lowercase(), self.name),
            None => f.write_str(&self.name),
        }
    }
}

/// The value of `--source`. It has no kind, so it matches a source of any kind.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceFilter {
    pub namespace: String,
    pub name: String,
}

impl SourceFilter {
    pub fn matches(&self, source: &ObjectKey) -> bool {
        source.namespace == self.namespace && source.name == self.name
    }
}

impl FromStr for SourceFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('/') {
            Some((namespace, name))
                if is_subdomain(namespace) && !name.is_empty() && !name.contains('/') =>
            {
                Ok(Self { namespace: namespace.into(), name: name.into() })
            }
            _ => Err("expected NAMESPACE/NAME, such as platform/db-login"),
        }
    }
}

impl fmt::Display for SourceFilter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

pub struct AuditSelection {
    pub types: BTreeSet<FindingType>,
    /// The selected kinds. An empty set selects every kind.
    pub kinds: BTreeSet<Kind>,
    /// The selected names. An empty list selects every name.
    pub names: Vec<NameFilter>,
    pub excluded_namespaces: BTreeSet<String>,
    /// Selects only the copies and pull targets of this source.
    pub source: Option<SourceFilter>,
    /// Makes the held and due copies of `source` prunable, even if they are in use.
    pub include_held: bool,
}

impl AuditSelection {
    /// Parses `arguments` as kubectl does: only the first can be a list of kinds, which applies to
    /// the names after it.
    pub fn new(
        arguments: &[String],
        types: BTreeSet<FindingType>,
        excluded_namespaces: BTreeSet<String>,
    ) -> Result<Self, String> {
        let kinds =
            arguments.first().map(|first| parse_kinds(first)).transpose()?.unwrap_or_default();
        let name_arguments = arguments.iter().skip(usize::from(!kinds.is_empty()));
        let mut names = Vec::new();
        for text in name_arguments.flat_map(|argument| argument.split(',')) {
            let mut name = NameFilter::parse(text)?;
            if name.kind.is_some() && !kinds.is_empty() {
                return Err(format!(
                    "{text:?} includes a kind, so omit the preceding KIND argument"
                ));
            }
            if kinds.len() == 1 {
                name.kind = kinds.first().copied();
            }
            names.push(name);
        }
        Ok(Self { types, kinds, names, excluded_namespaces, source: None, include_held: false })
    }

    /// Whether a replication finding type is selected, which requires a list of every replicated
    /// kind.
    pub fn includes_replication(&self) -> bool {
        [FindingType::OrphanedCopy, FindingType::MissingCopy, FindingType::StalledPull]
            .iter()
            .any(|finding_type| self.types.contains(finding_type))
    }

    pub fn matches_finding(&self, finding: &Finding) -> bool {
        self.types.contains(&finding.r#type)
            && self.matches_object(finding.kind, &finding.namespace, &finding.name)
    }

    /// Whether an object of this kind can be selected.
    pub fn matches_kind(&self, kind: Kind) -> bool {
        let allows_kind =
            |name: &NameFilter| name.kind.is_none_or(|filter_kind| filter_kind == kind);
        (self.kinds.is_empty() || self.kinds.contains(&kind))
            && (self.names.is_empty() || self.names.iter().any(allows_kind))
    }

    /// Whether an argument names this object. The audit then also reports its copies and pull
    /// targets in other namespaces.
    pub fn is_named_explicitly(&self, kind: Kind, name: &str) -> bool {
        !self.names.is_empty() && self.matches_name(kind.name(), name)
    }

    pub fn matches_object(&self, kind: &str, namespace: &str, name: &str) -> bool {
        !self.excluded_namespaces.contains(namespace) && self.matches_name(kind, name)
    }

    pub fn matches_name(&self, kind: &str, name: &str) -> bool {
        (self.kinds.is_empty()
            || self.kinds.iter().any(|selected_kind| selected_kind.name() == kind))
            && (self.names.is_empty() || self.names.iter().any(|filter| filter.matches(kind, name)))
    }
}

/// Parses a list of kinds such as `secret,cm`. Returns an empty set if no item of `argument` is a
/// kind.
fn parse_kinds(argument: &str) -> Result<BTreeSet<Kind>, String> {
    let parts = argument.split(',').map(Kind::from_kubectl_name);
    if parts.clone().all(|part| part.is_err()) {
        return Ok(BTreeSet::new());
    }
    parts.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_selection(command_line: &str) -> Result<AuditSelection, String> {
        let arguments: Vec<_> = command_line.split(' ').map(String::from).collect();
        AuditSelection::new(&arguments, BTreeSet::new(), BTreeSet::new())
    }

    #[test]
    fn parses_only_first_argument_as_kinds() {
        let objects =
            [("Secret", "db"), ("Secret", "secrets"), ("ConfigMap", "db"), ("Role", "db")];
        for (command_line, expected) in [
            ("secrets", [true, true, false, false]),
            ("secret,cm", [true, true, true, false]),
            ("secret,cm db", [true, false, true, false]),
            ("secret db", [true, false, false, false]),
            ("secret secrets", [false, true, false, false]),
            ("secret cm", [false; 4]),
            ("db secrets", [true; 4]),
            ("cm/db secret/secrets", [false, true, true, false]),
            ("roles.v1.rbac.authorization.k8s.io", [false, false, false, true]),
            ("secret.yaml", [false; 4]),
            ("secrets.example.k8s.io", [false; 4]),
        ] {
            let selection = parse_selection(command_line).unwrap();
            assert_eq!(
                objects.map(|(kind, name)| selection.matches_name(kind, name)),
                expected,
                "{command_line}"
            );
        }
    }

    #[test]
    fn rejects_arguments_that_kubectl_rejects() {
        for (command_line, expected_error) in [
            ("secret,db", r#""db" is not a supported kind; expected secret"#),
            ("secrets.example.com/db", "is not a supported kind; expected secret"),
            ("secret cm/db", "includes a kind"),
            ("secret ", "is empty"),
            ("secret/", "is empty"),
        ] {
            assert!(
                parse_selection(command_line).is_err_and(|error| error.contains(expected_error)),
                "{command_line}"
            );
        }
    }
}
