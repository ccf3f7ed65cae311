//! Measures how the cost of the guards, the stale pod controller and the cleanup controller grows
//! when the input is ten times larger.

use std::thread::sleep;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::statistics::Samples;
use crate::statistics::Target::AtMost;
use crate::support::REPLICATE_TO;
use crate::support::api::get_metadata;
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::workloads::POD_SERVICE_ACCOUNT;
use crate::support::namespace::{
    Namespace, build_login_secret, build_named_secret, build_service_account,
};
use crate::support::parallel::run_in_parallel;
use crate::support::process::find_free_port;
use crate::support::steward::{Steward, install_chart_with_port, wait_until_webhooks_active};
use crate::support::wait::wait_until_eq;

const SCALE_FACTOR: usize = 10;

/// The request count, the CPU time in milliseconds, and the peak memory in MiB.
type Cost = [f64; 3];

struct Fixture {
    control_plane: ControlPlane,
    port: u16,
}

pub fn run_benchmark() {
    let fixture = Fixture { control_plane: ControlPlane::start("1.34"), port: find_free_port() };
    install_chart_with_port(&fixture.control_plane, fixture.port, &[]);
    fixture.measure_many_keys();
    compare_scales("A collection delete of 50 unused Secrets beside 100 pods", |scale| {
        fixture.measure_guards(scale)
    });
    compare_scales("Finding 100 stale pods in 25 namespaces", |scale| {
        fixture.measure_stale_pod_scan(scale)
    });
    compare_scales("40 edits among 125 sources of one name, each with a copy", |scale| {
        fixture.measure_cleanup(scale)
    });
}

fn compare_scales(title: &str, measure_at_scale: impl Fn(usize) -> Cost) {
    println!("\n{title}, and {SCALE_FACTOR} times that");
    let [small, large] = [1, SCALE_FACTOR].map(measure_at_scale);
    for (index, label) in ["requests", "CPU in ms", "peak memory in MiB"].into_iter().enumerate() {
        let label = format!("{label}: {:.0}, then {:.0}", small[index], large[index]);
        Samples(vec![large[index] / small[index]])
            .print_with_target(&label, AtMost(SCALE_FACTOR as f64));
    }
}

impl Fixture {
    fn start_server(&self, args: &[&str]) -> Steward {
        let steward = Steward::start_with_default_log_level(
            &self.control_plane,
            self.port,
            &[args, &["--canary-interval=0"]].concat(),
        );
        wait_until_eq(|| steward.get_metric("cleanup_synced"), 1.0);
        steward
    }

    /// Returns the cost since `started_at`, at which time `steward` had used `cpu_before` seconds
    /// of CPU.
    fn compute_cost(&self, steward: &Steward, started_at: Timestamp, cpu_before: f64) -> Cost {
        let requests = self
            .control_plane
            .list_steward_requests_since(started_at)
            .into_iter()
            .filter(|request| request["verb"] != "watch");
        [
            requests.count() as f64,
            (steward.process.cpu_seconds() - cpu_before) * 1000.0,
            steward.process.peak_memory_mib(),
        ]
    }

    fn measure_many_keys(&self) {
        println!(
            "\nA label patch to a Secret with many keys, against the same in a plain namespace"
        );
        let _steward = self.start_server(&[]);
        wait_until_webhooks_active(&self.control_plane);
        let namespaces = [
            Namespace::new(&self.control_plane, "keys"),
            Namespace::new_enforced(&self.control_plane, "keys"),
        ];
        for key_count in [10_000, 40_000] {
            let data: Value = (0..key_count).map(|index| (format!("k{index}"), "dg==")).collect();
            let [plain, measured] = namespaces.each_ref().map(|namespace| {
                namespace.create("secrets", &json!({"metadata": {"name": "many"}, "data": data}));
                let path = namespace.path("secrets/many");
                let api = &namespace.api;
                let time_patch = |index: u32| {
                    measure_seconds(|| {
                        drop(
                            api.merge_patch(
                                &path,
                                &json!({"metadata": {"labels": {"n": index.to_string()}}}),
                            )
                            .assert_ok(),
                        )
                    })
                };
                let times: Samples = (0..5).map(time_patch).collect();
                api.delete(&path).assert_ok();
                times
            });
            measured.print(&format!("{key_count} keys, in seconds"));
            measured.divide_by(&plain).print("ratio");
        }
    }

    fn measure_guards(&self, scale: usize) -> Cost {
        let steward = self.start_server(&["--stale-pods=none"]);
        wait_until_webhooks_active(&self.control_plane);
        let plain = Namespace::new(&self.control_plane, "plain");
        let enforced = Namespace::new_enforced(&self.control_plane, "crowded");
        enforced.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
        run_in_parallel(100 * scale, |index| {
            enforced.create_pod(json!({"name": format!("p{index}")}), json!({}))
        });
        let delete_all = |namespace: &Namespace| {
            run_in_parallel(50 * scale, |index| {
                drop(
                    namespace
                        .create("secrets", &build_named_secret(&format!("s{index}"), json!({}))),
                )
            });
            // Waits for the cached usage scan to expire. Otherwise small rounds would share one
            // scan, and large rounds would not.
            sleep(Duration::from_secs(2));
            measure_seconds(|| drop(namespace.api.delete(&namespace.path("secrets")).assert_ok()))
        };
        let started_at = Timestamp::now();
        let cpu_before = steward.process.cpu_seconds();
        let (baseline, measured): (Vec<_>, Vec<_>) =
            (0..3).map(|_| (delete_all(&plain), delete_all(&enforced))).unzip();
        let cost = self.compute_cost(&steward, started_at, cpu_before);
        if scale == SCALE_FACTOR {
            Samples(measured.clone()).print("the larger, in seconds");
            Samples(measured)
                .divide_by(&Samples(baseline))
                .print_with_target("against a plain namespace", AtMost(5.0));
        }
        self.control_plane.api.delete(&enforced.path("pods")).assert_ok();
        cost
    }

    fn measure_stale_pod_scan(&self, scale: usize) -> Cost {
        let namespaces: Vec<_> = (0..25 * scale)
            .map(|_| Namespace::new_enforced(&self.control_plane, "stale"))
            .collect();
        run_in_parallel(namespaces.len(), |index| {
            let namespace = &namespaces[index];
            namespace.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
            for name in ["a", "b", "c", "d"] {
                namespace.create_pod(json!({"name": name}), json!({}));
                let path = namespace.path(&format!("pods/{name}"));
                let status = json!({"phase": "Running", "startTime": get_metadata(&namespace.api.get(&path), "creationTimestamp")});
                namespace
                    .api
                    .merge_patch(&format!("{path}/status"), &json!({"status": status}))
                    .assert_ok();
            }
            namespace.api.delete(&namespace.service_account_path(POD_SERVICE_ACCOUNT)).assert_ok();
        });
        let started_at = Timestamp::now();
        let steward = self.start_server(&[]);
        wait_until_eq(|| steward.get_metric("stale_pods"), (100 * scale) as f64);
        self.compute_cost(&steward, started_at, 0.0)
    }

    fn measure_cleanup(&self, scale: usize) -> Cost {
        let create_pair = |_| {
            (
                Namespace::new_enforced(&self.control_plane, "platform"),
                Namespace::new(&self.control_plane, "team"),
            )
        };
        let pairs: Vec<_> = (0..125 * scale).map(create_pair).collect();
        run_in_parallel(pairs.len(), |index| {
            let (platform, team) = &pairs[index];
            team.create_copy(
                &platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: team.name}))),
            );
        });
        let steward = self.start_server(&["--stale-pods=none", "--cleanup-delay=0s"]);
        wait_until_webhooks_active(&self.control_plane);
        let started_at = Timestamp::now();
        let cpu_before = steward.process.cpu_seconds();
        for (platform, team) in &pairs[..40] {
            platform.annotate_secret(json!({REPLICATE_TO: ""}));
            team.wait_until_copy_deleted();
            // Without this delay, consecutive edits would share one reconcile.
            sleep(Duration::from_millis(100));
        }
        let cost = self.compute_cost(&steward, started_at, cpu_before);
        drop(steward);
        run_in_parallel(pairs.len(), |index| {
            drop(
                [&pairs[index].0, &pairs[index].1]
                    .map(|namespace| namespace.api.delete(&namespace.secret_path())),
            )
        });
        cost
    }
}

fn measure_seconds(operation: impl FnOnce()) -> f64 {
    let started = Instant::now();
    operation();
    started.elapsed().as_secs_f64()
}
