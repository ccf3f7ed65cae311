//! Control planes that tests share, because each takes seconds to start.

use std::ops::Deref;
use std::sync::{LazyLock, Mutex, PoisonError};

use super::api::get_metadata;
use super::control_plane::ControlPlane;
use super::doubles::consumers::{GATEWAY_KINDS, create_gateway_crd};
use super::doubles::replicator::publication::PUBLICATION_PATH;
use super::doubles::replicator::{Generation, Replicator, get_default_generation};
use super::inventory::INVENTORIES_PATH;
use super::namespace::{LOGIN_SECRET, register_shared_cluster};
use super::programs::tools::get_current_version;
use super::release::{install_release, uninstall_release};
use super::steward::{CERTIFICATE_SECRET_PATH, Steward, wait_until_webhooks_active};

/// A control plane with secret-steward and the replicator running.
pub struct Cluster {
    pub steward: Steward,
    _replicator: Replicator,
    control_plane: ControlPlane,
}

impl Cluster {
    pub fn start(version: &str) -> Self {
        Self::start_on(ControlPlane::start(version), get_default_generation())
    }

    /// Also creates the CRDs that any test may use, before the first test runs.
    fn start_shared(version: &str, generation: Generation) -> Self {
        // API Priority and Fairness takes a quarter of the API server's CPU time on Kubernetes 1.23.
        // It stays enabled on every other control plane.
        let flags = ["--enable-priority-and-fairness=false"];
        let cluster = Self::start_on(ControlPlane::start_with_flags(version, &flags), generation);
        register_shared_cluster(&cluster);
        for kind in GATEWAY_KINDS {
            create_gateway_crd(&cluster.api, kind);
        }
        cluster
    }

    fn start_on(control_plane: ControlPlane, generation: Generation) -> Self {
        // The timeout is long because many tests share this server on few cores, and none of them
        // measures review latency.
        let values = ["--set=replication.cleanupDelay=1s,webhook.timeoutSeconds=30"];
        Self {
            steward: install_and_start(&control_plane, &values, &[]),
            _replicator: Replicator::start_with(
                &control_plane,
                generation,
                generation.permissive_flags(),
            ),
            control_plane,
        }
    }
}

impl Deref for Cluster {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.control_plane
    }
}

/// A shared cluster on 1.23, the last version that generates token Secrets, with the legacy
/// replicator. Each test uses only its own namespaces.
pub static LEGACY_CLUSTER: LazyLock<Cluster> =
    LazyLock::new(|| Cluster::start_shared("1.23", Generation::Legacy));
/// A shared cluster on the version from `get_current_version`. Each test uses only its own
/// namespaces.
pub static CURRENT_CLUSTER: LazyLock<Cluster> =
    LazyLock::new(|| Cluster::start_shared(get_current_version(), get_default_generation()));

pub fn install_and_start(
    control_plane: &ControlPlane,
    helm_args: &[&str],
    serve_args: &[&str],
) -> Steward {
    let port = install_release(control_plane, helm_args);
    let steward = Steward::start(control_plane, port, serve_args);
    wait_until_webhooks_active(control_plane);
    steward
}

/// A control plane with nothing installed, for the exclusive use of one test. It comes from a pool.
/// If the pool has no idle control plane of the requested version, a new one is started.
pub struct Sandbox(&'static ControlPlane);

static IDLE_POOL: Mutex<Vec<&ControlPlane>> = Mutex::new(Vec::new());

impl Sandbox {
    /// Acquires a sandbox on Kubernetes 1.18, where pods mount a token Secret.
    pub fn oldest() -> Self {
        Self::acquire("1.18")
    }

    /// Acquires a sandbox on Kubernetes 1.23, the last version that generates token Secrets.
    pub fn legacy() -> Self {
        Self::acquire("1.23")
    }

    pub fn current() -> Self {
        Self::acquire(get_current_version())
    }

    fn acquire(version: &str) -> Self {
        let take_idle = || {
            let mut pool = IDLE_POOL.lock().unwrap();
            // Paused processes can be terminated when the shell that started the tests exits.
            pool.retain(|control_plane| control_plane.is_running());
            pool.extract_if(.., |control_plane| control_plane.version == version).next()
        };
        let control_plane = match take_idle() {
            Some(control_plane) => control_plane,
            None => {
                // A control plane may become idle while this thread waits for another to start.
                static GROWTH_LOCK: Mutex<()> = Mutex::new(());
                let _guard = GROWTH_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
                let Some(control_plane) = take_idle() else {
                    return Self(Box::leak(Box::new(ControlPlane::start(version))));
                };
                control_plane
            }
        };
        control_plane.resume();
        uninstall_release(control_plane);
        // The garbage collector would not delete this ConfigMap until the next test is running.
        control_plane.api.delete(PUBLICATION_PATH);
        control_plane.api.delete(CERTIFICATE_SECRET_PATH);
        control_plane.api.delete(INVENTORIES_PATH);
        // Each new replicator would otherwise push the sources of all earlier tests again.
        for secret in control_plane
            .api
            .list(&format!("/api/v1/secrets?fieldSelector=metadata.name%3D{LOGIN_SECRET}"))
        {
            let namespace = get_metadata(&secret, "namespace");
            control_plane
                .api
                .delete(&format!("/api/v1/namespaces/{namespace}/secrets/{LOGIN_SECRET}"));
        }
        // `verify --restarted` would report an earlier test's running pods, whose Secret is now gone.
        for pod in control_plane.api.list("/api/v1/pods?fieldSelector=status.phase%3DRunning") {
            let [namespace, name] = ["namespace", "name"].map(|field| get_metadata(&pod, field));
            let path = format!("/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0");
            control_plane.api.delete(&path);
        }
        Self(control_plane)
    }
}

impl Drop for Sandbox {
    /// Pauses the control plane and returns it to the pool, unless the test failed and may have left
    /// it unusable.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.pause();
            IDLE_POOL.lock().unwrap().push(self.0);
        }
    }
}

impl Deref for Sandbox {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        self.0
    }
}
