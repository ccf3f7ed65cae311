//! The API groups whose custom resources hold a dropped copy.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::Deserialize;

use super::kinds::is_built_in_group;
use crate::k8s::names::is_subdomain;

/// The default of `--consumer-groups`, and of the chart's `replication.consumerGroups`.
pub const DEFAULT_CONSUMER_GROUPS: &str = "cert-manager.io,extensions.istio.io,\
    external-secrets.io,gateway.envoyproxy.io,helm.toolkit.fluxcd.io,image.toolkit.fluxcd.io,\
    k8s.nginx.org,keda.sh,kustomize.toolkit.fluxcd.io,monitoring.coreos.com,networking.istio.io,\
    notification.toolkit.fluxcd.io,postgresql.cnpg.io,projectcontour.io,source.toolkit.fluxcd.io,\
    traefik.containo.us,traefik.io";

/// The API groups in which the controller searches for consumers. The `Default` value is empty.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct ConsumerGroups(BTreeSet<String>);

impl ConsumerGroups {
    pub fn chart_default() -> Self {
        Self(DEFAULT_CONSUMER_GROUPS.split(',').map(String::from).collect())
    }

    pub fn contains(&self, group: &str) -> bool {
        self.0.contains(group)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Parses a comma-separated list, which may be empty.
impl FromStr for ConsumerGroups {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let parse_group = |group: &str| {
            if is_subdomain(group) && !is_built_in_group(group) {
                return Ok(group.into());
            }
            Err(format!(
                "{group:?} is not an API group of custom resources, such as cert-manager.io"
            ))
        };
        let groups = list.split(',').map(str::trim).filter(|group| !group.is_empty());
        groups.map(parse_group).collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn flag_default_equals_chart_default() {
        let values = include_str!("../../../charts/secret-steward/values.yaml");
        let values: Value = serde_saphyr::from_str(values).unwrap();
        let groups = ConsumerGroups::deserialize(&values["replication"]["consumerGroups"]).unwrap();
        assert_eq!(groups, ConsumerGroups::chart_default());
        assert_eq!(DEFAULT_CONSUMER_GROUPS.parse(), Ok(groups));
    }

    #[test]
    fn rejects_wildcard_built_in_group_and_version() {
        for list in ["*", "*.fluxcd.io", "apps", "keda.sh,storage.k8s.io", "keda.sh/v1"] {
            assert!(list.parse::<ConsumerGroups>().is_err(), "{list}");
        }
        assert_eq!(" , ".parse(), Ok(ConsumerGroups::default()));
    }
}
