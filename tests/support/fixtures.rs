//! Fixtures that the tests of several features share.

use std::time::Duration;

use serde_json::{Value, json};

use super::api::{WatchGuard, get_annotation};
use super::cluster::install_and_start;
use super::control_plane::ControlPlane;
use super::doubles::fault_proxy::FaultProxy;
use super::doubles::replicator::{Generation, Replicator, get_default_generation};
use super::doubles::workloads::{POD_SERVICE_ACCOUNT, start_fake_kubelet};
use super::inventory::wait_until_in_inventory;
use super::namespace::{Namespace, build_service_account, join_names};
use super::process::run_command;
use super::release::install_release;
use super::steward::{Steward, wait_until_webhooks_active};
use super::wait::wait_until_eq;
use super::{MODE, PRIOR_TARGETS, REPAIR, REPLICATE_TO, REPLICATE_TO_MATCHING};

/// A source in `platform` with copies in `team_a` and `team_b`, a server and a replicator.
pub struct TwoCopiesFixture {
    pub platform: Namespace,
    pub team_a: Namespace,
    pub team_b: Namespace,
    pub steward: Steward,
    pub replicator: Replicator,
}

impl TwoCopiesFixture {
    pub fn new(control_plane: &ControlPlane, cleanup_delay: &str) -> Self {
        Self::with_generation(control_plane, cleanup_delay, get_default_generation())
    }

    pub fn with_generation(
        control_plane: &ControlPlane,
        cleanup_delay: &str,
        generation: Generation,
    ) -> Self {
        let steward = install_and_start(control_plane, &[], &["--cleanup-delay", cleanup_delay]);
        let replicator =
            Replicator::start_with(control_plane, generation, generation.permissive_flags());
        let [team_a, team_b] = ["b", "c"].map(|prefix| Namespace::new(control_plane, prefix));
        let platform = Namespace::new_enforced(control_plane, "platform");
        platform.replicate_to(&[&team_a, &team_b]);
        wait_until_in_inventory(&[&team_a, &team_b]);
        Self { platform, team_a, team_b, steward, replicator }
    }

    /// Kills the server, runs `action`, and restarts the server with a cleanup delay of 1 second.
    pub fn while_server_stopped(
        &mut self,
        control_plane: &ControlPlane,
        action: impl FnOnce(&Self),
    ) {
        self.steward.process.kill();
        action(self);
        self.steward = Steward::start(control_plane, self.steward.port, &[]);
        wait_until_eq(|| self.steward.get_metric("cleanup_synced"), 1.0);
    }
}

/// Installs the release with `helm_args`, and starts a server whose API requests go through a
/// fault-injecting proxy.
pub fn start_with_fault_proxy(
    control_plane: &ControlPlane,
    helm_args: &[&str],
) -> (Steward, FaultProxy) {
    let proxy = FaultProxy::start(control_plane);
    let port = install_release(control_plane, helm_args);
    let steward = Steward::start(
        control_plane,
        port,
        &[&proxy.kubeconfig_flag(control_plane, &control_plane.create_steward_token())],
    );
    wait_until_webhooks_active(control_plane);
    wait_until_eq(|| steward.get_metric("cleanup_synced"), 1.0);
    (steward, proxy)
}

/// Creates a namespace in `enforce` mode with the `repair` label, and starts a kubelet double that
/// marks its pods as ready immediately.
pub fn create_repair_namespace(control_plane: &ControlPlane) -> (Namespace, WatchGuard) {
    let namespace =
        Namespace::with_labels(control_plane, "storage", json!({MODE: "enforce", REPAIR: "true"}));
    namespace.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
    let kubelet = start_fake_kubelet(&namespace, Duration::ZERO);
    (namespace, kubelet)
}

/// A pattern that matches no namespace.
pub const UNMATCHED_PATTERN: &str = "teams-.*";

/// A source with two copies: a pod mounts the copy in `used`, and the copy in `unused` has no
/// consumer.
pub struct UsageFixture {
    pub platform: Namespace,
    pub used: Namespace,
    pub unused: Namespace,
}

impl UsageFixture {
    pub fn new(control_plane: &ControlPlane) -> Self {
        let [used, unused] = ["used", "unused"].map(|prefix| Namespace::new(control_plane, prefix));
        let platform = Namespace::new_enforced(control_plane, "platform");
        platform.replicate_to(&[&used, &unused]);
        used.create_consumer("Pod");
        wait_until_in_inventory(&[&used, &unused]);
        Self { platform, used, unused }
    }

    /// Resets the source's targets, and waits until both copies exist and are in the inventory.
    pub fn restore_targets(&self) {
        self.platform.annotate_secret(json!({REPLICATE_TO: join_names(&[&self.used, &self.unused]), REPLICATE_TO_MATCHING: null}));
        self.platform.wait_for_copies(&[&self.used, &self.unused]);
        wait_until_in_inventory(&[&self.used, &self.unused]);
    }

    /// Asserts that the copy in `used` is held and the copy in `unused` is deleted. Returns the
    /// source's `CopiesHeld` Event for the last edit.
    #[track_caller]
    pub fn assert_used_copy_held(&self) -> String {
        let source = self.platform.find_secret().unwrap();
        let history: Value =
            serde_json::from_str(get_annotation(&source, PRIOR_TARGETS).unwrap()).unwrap();
        let edit = &history["sets"].as_array().unwrap().last().unwrap()["versions"][0];
        let approval_suffix = format!("-{} --overwrite", edit["resourceVersion"].as_str().unwrap());
        let event = self.platform.wait_for_event_with_reason("CopiesHeld", &approval_suffix);
        assert!(event.contains(": 1 in use."), "{event}");
        self.unused.wait_until_copy_deleted();
        assert!(self.used.find_secret().is_some());
        event
    }

    /// Runs kubectl with `arguments` in the source's namespace, and returns the warnings on stderr.
    pub fn run_kubectl(&self, control_plane: &ControlPlane, arguments: &[&str]) -> String {
        run_command(control_plane.kubectl().args(["-n", &self.platform.name]).args(arguments))
            .stderr
    }
}
