//! The pod fields that `audit` and the stale pod controller use.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, ContainerStatus, PodSpec, PodStatus, Volume};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;

use super::generated::has_generated_name_format;
use super::names::{IGNORE, is_subdomain};
use super::object::{Labels, Metadata};

const TOKEN_MOUNT_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    pub controller: Option<OwnerReference>,
    pub created_at: Timestamp,
    /// `status.startTime`, by the node's clock. It is `None` until a container has run.
    pub started_at: Option<Timestamp>,
    /// An upper bound on when the volumes were mounted, by the node's clock. It is `None` if the
    /// status no longer shows that time, as can happen after container restarts.
    pub latest_mount_time: Option<Timestamp>,
    /// The end of the deletion grace period, if the pod is being deleted.
    pub deletion_timestamp: Option<Timestamp>,
    pub is_ignored: bool,
    pub is_ready: bool,
    /// True if the pod has neither finished nor started terminating.
    pub is_active: bool,
    pub service_account: String,
    /// The mounted Secrets whose name or mount path indicates a ServiceAccount token.
    pub token_secrets: BTreeSet<String>,
    /// The longest lifetime among the pod's projected tokens for the API server.
    pub token_lifetime: Option<Duration>,
    /// The longest lifetime among the pod's projected tokens that have an `audience`.
    pub audience_token_lifetime: Option<Duration>,
}

impl Pod {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct PodFields<'a> {
            #[serde(borrow)]
            metadata: Metadata<'a>,
            spec: PodSpec,
            #[serde(default)]
            status: PodStatus,
        }

        let PodFields { metadata, mut spec, status } = serde_json::from_str(json)?;
        let containers = take_containers(&mut spec);
        let service_account = spec.service_account_name.clone().unwrap_or_else(|| "default".into());
        let volumes = spec.volumes.as_deref().unwrap_or_default();
        let statuses =
            || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let first_start_time = statuses().filter_map(find_first_start_time).min();
        let phase = status.phase.as_deref().unwrap_or_default();
        let has_run = phase == "Running"
            || first_start_time.is_some()
            || statuses().any(|container| container.restart_count > 0);
        // A container status records only the last two runs.
        let has_complete_history = statuses().all(|container| container.restart_count <= 1);
        let first_start_time = if has_complete_history { first_start_time } else { None };
        let find_true_condition = |name| {
            status
                .conditions
                .iter()
                .flatten()
                .find(|condition| condition.type_ == name && condition.status == "True")
        };
        let sandbox_ready_time = find_true_condition("PodReadyToStartContainers")
            .and_then(|condition| Some(condition.last_transition_time.as_ref()?.0));
        Ok(Self {
            labels: metadata.labels(),
            controller: metadata.controller(),
            created_at: metadata.creation_timestamp(),
            started_at: status.start_time.as_ref().filter(|_| has_run).map(|time| time.0),
            latest_mount_time: first_start_time.into_iter().chain(sandbox_ready_time).min(),
            deletion_timestamp: metadata.deletion_timestamp(),
            is_ignored: metadata.annotations.is_true(IGNORE),
            is_ready: find_true_condition("Ready").is_some(),
            is_active: !metadata.is_terminating() && !matches!(phase, "Succeeded" | "Failed"),
            token_secrets: volumes
                .iter()
                .filter_map(|volume| find_token_secret(volume, &service_account, &containers))
                .collect(),
            token_lifetime: find_longest_lifetime(volumes, |audience| audience.is_empty()),
            audience_token_lifetime: find_longest_lifetime(volumes, |audience| {
                !audience.is_empty()
            }),
            service_account,
            name: metadata.name,
            uid: metadata.uid,
        })
    }

    pub fn has_token_volume(&self) -> bool {
        self.token_lifetime.is_some()
            || self.audience_token_lifetime.is_some()
            || !self.token_secrets.is_empty()
    }
}

fn find_first_start_time(container: &ContainerStatus) -> Option<Timestamp> {
    let states = container.state.iter().chain(&container.last_state);
    let start_times = states.filter_map(|state| {
        let running = state.running.as_ref().map(|running| &running.started_at);
        running.or(state.terminated.as_ref().map(|terminated| &terminated.started_at))?.as_ref()
    });
    start_times.map(|time| time.0).min()
}

/// Removes the regular, init and ephemeral containers from `spec`, and returns them.
fn take_containers(spec: &mut PodSpec) -> Vec<Container> {
    let ephemeral = spec.ephemeral_containers.take().into_iter().flatten().map(|container| {
        Container { volume_mounts: container.volume_mounts, ..Container::default() }
    });
    spec.containers
        .drain(..)
        .chain(spec.init_containers.take().into_iter().flatten())
        .chain(ephemeral)
        .collect()
}

/// Returns the name of the Secret in `volume` if its mount path or name indicates a token. After
/// the Secret is deleted, nothing else shows that it was a token.
fn find_token_secret(
    volume: &Volume,
    service_account: &str,
    containers: &[Container],
) -> Option<String> {
    let secret = volume.secret.as_ref()?.secret_name.clone().filter(|name| is_subdomain(name))?;
    let mut mounts =
        containers.iter().flat_map(|container| container.volume_mounts.iter().flatten());
    let is_at_token_path = mounts.any(|mount| {
        mount.name == volume.name && mount.mount_path.trim_end_matches('/') == TOKEN_MOUNT_PATH
    });
    (is_at_token_path || has_generated_name_format(service_account, &secret)).then_some(secret)
}

/// Returns the longest lifetime among the projected tokens whose audience satisfies `predicate`. The
/// audience of a token for the API server is empty.
fn find_longest_lifetime(volumes: &[Volume], predicate: fn(&str) -> bool) -> Option<Duration> {
    let projections =
        volumes.iter().filter_map(|volume| volume.projected.as_ref()?.sources.as_ref()).flatten();
    projections
        .filter_map(|projection| projection.service_account_token.as_ref())
        .filter(|token| predicate(token.audience.as_deref().unwrap_or_default()))
        .map(|token| Duration::from_secs(token.expiration_seconds.unwrap_or(3600).unsigned_abs()))
        .max()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn separates_token_lifetimes_by_audience() {
        let parse_lifetimes = |tokens: &[&serde_json::Value]| {
            let sources =
                Vec::from_iter(tokens.iter().map(|token| json!({"serviceAccountToken": token})));
            let volumes = json!([{"name": "v", "projected": {"sources": sources}}]);
            let pod = json!({"metadata": {}, "spec": {"containers": [], "volumes": volumes}});
            let pod = Pod::parse(&pod.to_string()).unwrap();
            [pod.token_lifetime, pod.audience_token_lifetime]
                .map(|lifetime| lifetime.map(|lifetime| lifetime.as_secs()))
        };
        let api_token = json!({"path": "token", "expirationSeconds": 3607});
        let mesh_token =
            json!({"path": "mesh", "expirationSeconds": 43200, "audience": "istio-ca"});
        assert_eq!(parse_lifetimes(&[&api_token, &mesh_token]), [Some(3607), Some(43200)]);
        assert_eq!(parse_lifetimes(&[&mesh_token]), [None, Some(43200)]);
    }
}
