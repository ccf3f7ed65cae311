//! The mittwald replicator of either generation: a binary from `REPLICATOR_BIN`, or else a double.
//!
//! `tests/cluster/replication/contract.rs` runs the same assertions against both.

mod binary;
mod config;
mod controller;
pub mod deployment;
mod double;
pub mod fixture;
mod matching;
mod objects;
mod policy;
pub mod publication;

use self::binary::{BinaryLauncher, FIELD_MANAGER};
pub use self::binary::{find_binary, get_default_generation};
use self::config::Config;
pub use self::config::Generation;
pub use self::deployment::ReplicatorDeployment;
use self::double::ReplicatorDouble;
use crate::support::api::ApiClient;
use crate::support::control_plane::ControlPlane;
use crate::support::process::Process;

/// A replicator, and the Deployment that describes it. Dropping it removes both.
pub struct Replicator {
    /// `None` while stopped.
    instance: Option<RunningReplicator>,
    deployment: ReplicatorDeployment,
    generation: Generation,
    flags: Vec<String>,
    /// Authenticates as the Deployment's ServiceAccount.
    pub api: ApiClient,
    /// `None` if `REPLICATOR_BIN` is ignored.
    launcher: Option<BinaryLauncher>,
}

enum RunningReplicator {
    Binary(Process),
    Double(ReplicatorDouble),
}

impl Replicator {
    /// Starts the default generation, with every namespace allowed to push.
    pub fn start(control_plane: &ControlPlane) -> Self {
        Self::with_flags(control_plane, &[])
    }

    /// Like `start`, with additional `flags`.
    pub fn with_flags(control_plane: &ControlPlane, flags: &[&str]) -> Self {
        let generation = get_default_generation();
        Self::start_with(
            control_plane,
            generation,
            &[generation.permissive_flags(), flags].concat(),
        )
    }

    /// Starts `generation` with exactly `flags`: its binary if there is one, or else the double.
    pub fn start_with(
        control_plane: &ControlPlane,
        generation: Generation,
        flags: &[&str],
    ) -> Self {
        let mut replicator = Self::install(control_plane, generation, flags);
        replicator.launcher = Some(BinaryLauncher::new(control_plane, &replicator.api.token));
        replicator.restart();
        replicator
    }

    /// Like `start_with`, but ignores `REPLICATOR_BIN`, also in `upgrade`.
    pub fn start_double(
        control_plane: &ControlPlane,
        generation: Generation,
        flags: &[&str],
    ) -> Self {
        let mut replicator = Self::install(control_plane, generation, flags);
        replicator.restart();
        replicator
    }

    fn install(control_plane: &ControlPlane, generation: Generation, flags: &[&str]) -> Self {
        let deployment = ReplicatorDeployment::create(control_plane, generation, flags);
        Self {
            instance: None,
            api: control_plane.api.with_token(&deployment.token).with_field_manager(FIELD_MANAGER),
            deployment,
            generation,
            flags: flags.iter().map(ToString::to_string).collect(),
            launcher: None,
        }
    }

    /// Rolls out `generation` with exactly `flags`, which may also be a rollback. Returns once any
    /// running server has published the new configuration.
    pub fn upgrade(&mut self, generation: Generation, flags: &[&str]) {
        self.roll_out(generation, flags);
        self.deployment.wait_until_published();
    }

    /// Like `upgrade`, but doesn't wait for secret-steward.
    pub fn roll_out(&mut self, generation: Generation, flags: &[&str]) {
        self.stop();
        self.deployment.roll_out(generation, flags);
        self.generation = generation;
        self.flags = flags.iter().map(ToString::to_string).collect();
        self.restart();
    }

    /// Kills the replicator, and leaves its Deployment.
    pub fn stop(&mut self) {
        self.instance = None;
    }

    /// Restarts the replicator with the same configuration and empty caches.
    pub fn restart(&mut self) {
        self.stop();
        let flags = Vec::from_iter(self.flags.iter().map(String::as_str));
        self.instance = Some(match self.launcher.as_ref().zip(find_binary(self.generation)) {
            Some((launcher, binary)) => RunningReplicator::Binary(launcher.start(binary, &flags)),
            None => RunningReplicator::Double(ReplicatorDouble::start(
                &self.api,
                Config::parse(self.generation, &flags),
            )),
        });
    }

    /// Runs `action` while the replicator's watch events are queued. The replicator then handles
    /// them in order.
    pub fn while_paused<T>(&self, action: impl FnOnce() -> T) -> T {
        match self.instance.as_ref().expect("the replicator is stopped") {
            RunningReplicator::Binary(process) => process.while_paused(action),
            RunningReplicator::Double(double) => double.while_paused(action),
        }
    }
}
