//! Sets up a control plane with many Secrets, and measures processes that run against it.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::statistics::Samples;
use crate::support::api::encode_base64;
use crate::support::control_plane::ControlPlane;
use crate::support::namespace::Namespace;
use crate::support::parallel::run_in_parallel;
use crate::support::process::{Process, capture_output};
use crate::support::steward::{
    Steward, get_binary_path, install_chart_with_port, wait_until_webhooks_active,
};
use crate::support::wait::{wait_until, wait_until_eq};

pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
pub const UNRELATED_SECRET_COUNT: usize = 10_000;
pub const TARGET_COUNT: usize = 1_000;

/// Starts a control plane with the chart, the unrelated Secrets, and the namespaces `target-0` to
/// `target-999`.
pub fn start_cluster(port: u16) -> ControlPlane {
    let control_plane = ControlPlane::start("1.34");
    install_chart_with_port(&control_plane, port, &[]);
    let unrelated = Namespace::new_enforced(&control_plane, "unrelated");
    run_in_parallel(UNRELATED_SECRET_COUNT, |index| {
        drop(unrelated.create("secrets", &build_applied_secret(&format!("s{index}"))))
    });
    run_in_parallel(TARGET_COUNT, |index| {
        drop(Namespace::with_name(&control_plane, &format!("target-{index}"), json!({})))
    });
    control_plane
}

pub fn format_secrets_path(target_index: usize) -> String {
    format!("/api/v1/namespaces/target-{target_index}/secrets")
}

/// Builds a Secret as `kubectl apply` stores it: the metadata, which is all that the server reads,
/// repeats the data in the last-applied annotation.
pub fn build_applied_secret(name: &str) -> Value {
    let value = encode_base64("x".repeat(4096));
    let annotations = json!({LAST_APPLIED: value});
    json!({"metadata": {"name": name, "annotations": annotations}, "data": {"k": value}})
}

pub fn start_synced_server(control_plane: &ControlPlane, port: u16, args: &[&str]) -> Steward {
    let steward = Steward::start_with_default_log_level(control_plane, port, args);
    wait_until_eq(|| steward.get_metric("cleanup_synced"), 1.0);
    wait_until_webhooks_active(control_plane);
    steward
}

pub fn measure_peak_memory(control_plane: &ControlPlane, port: u16, start_count: usize) -> Samples {
    let measure_start = |_| {
        let steward = start_synced_server(control_plane, port, &["--canary-interval=2s"]);
        // Every source has been reconciled by the time of the second canary check.
        wait_until("two canary checks", || steward.find_metric("canary_checks_total") >= Some(2.0));
        steward.process.peak_memory_mib()
    };
    (0..start_count).map(measure_start).collect()
}

pub struct CommandCost {
    pub seconds: f64,
    /// The peak resident memory in MiB.
    pub peak_memory: f64,
}

/// Runs `command` to completion and returns its cost. Panics unless its output contains `expected`.
pub fn measure_command(
    control_plane: &ControlPlane,
    command: &mut Command,
    expected: &str,
) -> CommandCost {
    let started = Instant::now();
    let process =
        Process::start(command, control_plane.dir.path(&format!("{}.out", fastrand::u32(..))));
    let mut peak = 0.0;
    while let Some(current_peak) = process.try_peak_memory_mib() {
        assert!(started.elapsed().as_secs() < 600, "{command:?} did not exit within 600 s");
        peak = current_peak;
        sleep(Duration::from_millis(2));
    }
    let seconds = started.elapsed().as_secs_f64();
    assert!(process.read_log().contains(expected), "{:.2000}", process.read_log());
    CommandCost { seconds, peak_memory: peak }
}

/// Returns the CPU time of secret-steward with `arguments`. Panics unless its output contains
/// `expected`.
pub fn measure_cpu_seconds(
    control_plane: &ControlPlane,
    arguments: &[&str],
    expected: &str,
) -> f64 {
    let mut shell = control_plane.with_kubeconfig(Command::new("bash"));
    shell.args(["-c", r#"TIMEFORMAT='%U %S'; time "$0" "$@""#]).arg(get_binary_path());
    let result = capture_output(shell.args(arguments), "");
    assert!(result.stdout.contains(expected), "{:.2000}{}", result.stdout, result.stderr);
    let times = result.stderr.lines().last().unwrap().split(' ');
    times.map(|seconds| seconds.parse::<f64>().unwrap()).sum()
}
