//! `make soak`: makes random edits on a real control plane, while components are killed and
//! secret-steward's requests are throttled or dropped.
//!
//! One replica is killed repeatedly. The other runs for the first two thirds of the soak, to expose
//! memory leaks. After that, each kill leaves the cluster without a replica.
//!
//! `SOAK_REPLICATOR` is `legacy`, `current` or `upgrade`. The last is the default: it replaces the
//! legacy replicator with the current one after the first third.

mod authorization;
mod final_invariants;
mod oracle;
mod owners;
mod retention;
mod rollouts;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/support/mod.rs"]
mod support;
mod workload;

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use owners::OwnerLog;
use retention::{Outage, RetentionWorkload};
use rollouts::RolloutSchedule;
use serde_json::json;
use support::control_plane::ControlPlane;
use support::doubles::fault_proxy::{Fault, FaultProxy};
use support::doubles::proxy::TcpProxy;
use support::namespace::build_login_secret;
use support::process::find_free_port;
use support::steward::{
    Steward, build_admission_review, get_ca_bundle, install_chart_with_port,
    wait_until_webhooks_active,
};
use support::wait::wait_until_eq;
use support::{REPLICATE_TO, REPLICATED_FROM_VERSION};
use workload::Workload;

const FLAGS: [&str; 2] = ["--cleanup-delay=2s", "--canary-interval=5s"];

fn read_env_number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| {
        value.parse().unwrap_or_else(|_| panic!("{name} must be a number"))
    })
}

fn main() {
    let seconds = read_env_number("SOAK_SECONDS", 600);
    let seed = read_env_number("SOAK_SEED", fastrand::u64(..1_000_000));
    let mode = std::env::var("SOAK_REPLICATOR").unwrap_or_else(|_| "upgrade".into());
    println!("SOAK_SEED={seed} SOAK_SECONDS={seconds} SOAK_REPLICATOR={mode}, on Kubernetes 1.23");
    let mut rng = Rng::with_seed(seed);
    let control_plane = ControlPlane::start("1.23");
    let ports = [find_free_port(), find_free_port()];
    let service = TcpProxy::start(&ports);
    install_chart_with_port(&control_plane, service.port, &[]);
    let network = FaultProxy::start(&control_plane);
    let proxy_flag = network.kubeconfig_flag(&control_plane, &control_plane.create_steward_token());
    let flags = [FLAGS[0], FLAGS[1], &proxy_flag];
    let stable_replica = Steward::start_with_default_log_level(&control_plane, ports[0], &flags);
    let rollouts = RolloutSchedule::start(&control_plane, &mode, Duration::from_secs(seconds / 3));
    let mut kill_targets = KillTargets {
        control_plane: &control_plane,
        service: &service,
        stable_port: Some(ports[0]),
        port: ports[1],
        flags,
        replica: None,
        rollouts,
        outages: Vec::new(),
    };
    kill_targets.restart_components();
    wait_until_webhooks_active(&control_plane);
    let owner_log = OwnerLog::start(&control_plane.api);
    let mut workload = Workload::new(&control_plane, rng.fork());
    let mut retention = RetentionWorkload::new(&control_plane, rng.fork());

    let ca_pem = get_ca_bundle(&control_plane);
    let deadline = Instant::now() + Duration::from_secs(seconds * 2 / 3);
    let mut check_counts = oracle::CheckCounts::new();
    let memory_samples = std::thread::scope(|scope| {
        scope.spawn(|| oracle::check_sources_until(deadline, &control_plane, &mut check_counts));
        scope.spawn(|| workload.edit_until(deadline));
        scope.spawn(|| retention.drop_copies_until(deadline));
        let memory_samples = scope.spawn(|| send_reviews_until(deadline, &stable_replica, &ca_pem));
        scope.spawn(|| churn_copies_until(deadline, &control_plane));
        let network = &network;
        let mut network_rng = rng.fork();
        scope.spawn(move || {
            println!(
                "network faults: {:?}",
                inject_network_faults_until(deadline, network, &mut network_rng)
            )
        });
        println!("killed: {:?}", kill_targets.kill_components_until(deadline, &mut rng));
        memory_samples.join().unwrap()
    });

    // Remove the stable replica's endpoint, as a Service would. Otherwise every second connection
    // would fail, even while the other replica is running.
    service.set_backends(&ports[1..]);
    kill_targets.stable_port = None;
    kill_targets.outages.push(Outage { started_at: Instant::now(), ended_at: Instant::now() });
    drop(stable_replica);
    let deadline = Instant::now() + Duration::from_secs(seconds / 3);
    std::thread::scope(|scope| {
        scope.spawn(|| oracle::check_sources_until(deadline, &control_plane, &mut check_counts));
        scope.spawn(|| workload.edit_until(deadline));
        scope.spawn(|| retention.drop_copies_until(deadline));
        println!(
            "killed, with no other replica: {:?}",
            kill_targets.kill_components_until(deadline, &mut rng)
        );
    });

    final_invariants::check_end_state(&control_plane, &workload);
    oracle::check_each_source(&control_plane, &mut check_counts);
    println!("verify agreed with the oracle each time: {check_counts:?}");
    final_invariants::check_deletions(&control_plane, &workload, &owner_log);
    wait_until_webhooks_active(&control_plane);
    retention.check_promise(&kill_targets.outages);
    final_invariants::check_tokens(&workload);
    final_invariants::check_memory(&memory_samples);
    for result in ["yes", "no"] {
        assert!(
            check_counts.keys().any(|checked| checked.starts_with(result)),
            "the oracle never checked the verdict {result:?}: raise SOAK_SECONDS from {seconds}"
        );
    }
    println!("The soak passed.");
}

struct KillTargets<'a> {
    control_plane: &'a ControlPlane,
    service: &'a TcpProxy,
    /// The port of the replica that is not killed, while it runs.
    stable_port: Option<u16>,
    port: u16,
    flags: [&'a str; 3],
    replica: Option<Steward>,
    rollouts: RolloutSchedule,
    outages: Vec<Outage>,
}

impl KillTargets<'_> {
    fn restart_components(&mut self) {
        if self.replica.is_none() {
            let replica =
                Steward::start_with_default_log_level(self.control_plane, self.port, &self.flags);
            wait_until_eq(|| replica.get_metric("cleanup_synced"), 1.0);
            // A replica retains copies only once it has discovered the replicator's ServiceAccount.
            replica.wait_for_log(r#""serviceAccount":"kubernetes-replicator/"#);
            self.replica = Some(replica);
            self.service
                .set_backends(&Vec::from_iter(self.stable_port.into_iter().chain([self.port])));
            if let Some(outage) = self.outages.last_mut().filter(|_| self.stable_port.is_none()) {
                outage.ended_at = Instant::now();
            }
        }
        self.rollouts.reconcile_replicator();
    }

    /// Also removes the replica's endpoint, as a Service would.
    fn kill_replica(&mut self) {
        self.service.set_backends(self.stable_port.as_slice());
        self.outages.push(Outage { started_at: Instant::now(), ended_at: Instant::now() });
        self.replica = None;
    }

    /// Kills one or more components at a time with SIGKILL until `deadline`. Returns the kill count
    /// of each component.
    fn kill_components_until(
        &mut self,
        deadline: Instant,
        rng: &mut Rng,
    ) -> BTreeMap<&'static str, u32> {
        let mut kills = BTreeMap::new();
        while Instant::now() < deadline {
            sleep(Duration::from_millis(rng.u64(2000..15_000)));
            let mut is_selected = |name, percent| {
                let is_selected = rng.u8(0..100) < percent;
                *kills.entry(name).or_default() += u32::from(is_selected);
                is_selected
            };
            if is_selected("secret-steward", 60) {
                self.kill_replica();
            }
            if is_selected("replicator", 40) {
                self.rollouts.stop_replicator();
            }
            self.rollouts.set_push_flag(!is_selected("push flag", 25));
            if is_selected("kube-apiserver", 25) {
                self.control_plane.restart_api_server();
            }
            sleep(Duration::from_millis(rng.u64(0..6000)));
            self.restart_components();
        }
        kills
    }
}

/// Injects throttling and unresponsive connections until `deadline`. Returns the count of each
/// fault.
fn inject_network_faults_until(
    deadline: Instant,
    network: &FaultProxy,
    rng: &mut Rng,
) -> BTreeMap<&'static str, u32> {
    let mut faults = BTreeMap::new();
    // Stop early, because a watch takes a minute to detect an unresponsive connection.
    while Instant::now() + Duration::from_secs(80) < deadline {
        let is_silence = rng.u8(0..100) < 15;
        *faults.entry(if is_silence { "silence" } else { "throttling" }).or_default() += 1;
        if is_silence {
            network.blackhole_connections();
        } else {
            let mut request_rng = rng.fork();
            let percent = rng.u8(10..=100);
            network.set_rule(move |_| {
                (request_rng.u8(0..100) < percent).then_some(Fault::Reject(429))
            });
            sleep(Duration::from_millis(rng.u64(500..5000)));
            network.set_rule(|_| None);
        }
        network.take_requests();
        sleep(Duration::from_millis(rng.u64(5000..15_000)));
    }
    faults
}

/// Creates and deletes copies with unique names, so that any state leaked per name accumulates.
fn churn_copies_until(deadline: Instant, control_plane: &ControlPlane) {
    for name in
        (0..).map(|index| format!("brief-{index}")).take_while(|_| Instant::now() < deadline)
    {
        let copy =
            json!({"metadata": {"name": name, "annotations": {REPLICATED_FROM_VERSION: "1"}}});
        control_plane.api.post("/api/v1/namespaces/default/secrets", &copy);
        control_plane.api.delete(&workload::format_secret_path("default", &name));
        sleep(Duration::from_millis(50));
    }
}

/// Posts about 100 reviews a second, which must all succeed regardless of which other components
/// are down. Returns the replica's memory usage in MiB after each 100 reviews.
fn send_reviews_until(deadline: Instant, replica: &Steward, ca_pem: &str) -> Vec<f64> {
    let client = replica.build_client(ca_pem);
    let mut memory_samples = Vec::new();
    while Instant::now() < deadline {
        for number in 0..100 {
            let old = build_login_secret(
                json!({REPLICATE_TO: format!("a,team-{}-{number}.*", memory_samples.len())}),
            );
            let narrowing = build_admission_review(
                "secrets",
                &old,
                &build_login_secret(json!({REPLICATE_TO: "a"})),
            );
            assert!(
                client.post("/mutate/enforce", &narrowing).assert_ok().text.contains("JSONPatch")
            );
            sleep(Duration::from_millis(10));
        }
        memory_samples.push(replica.process.resident_memory_mib());
    }
    memory_samples
}
