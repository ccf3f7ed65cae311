//! Installs the real chart, and runs the real binary under the chart's ServiceAccount.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use super::api::{ApiClient, decode_base64};
use super::control_plane::{ControlPlane, write_kubeconfig};
use super::namespace::{Namespace, build_service_account};
use super::process::{Output, Process, find_free_port, run_command};
use super::wait::wait_until;
use super::{REPLICATE_TO, cache, get_repo_path};

pub const WEBHOOK_CONFIGURATION_PATH: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/secret-steward";
pub const CERTIFICATE_SECRET_PATH: &str =
    "/api/v1/namespaces/secret-steward/secrets/secret-steward-tls";
const REVIEW_DEADLINE_VARIABLE: &str = "SECRET_STEWARD_REVIEW_DEADLINE";

pub fn get_binary_path() -> PathBuf {
    // Cargo sets `CARGO_BIN_EXE_*` for tests and benchmarks. For an example, the binary is in the
    // parent of the example's directory.
    let get_example_path =
        || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("secret-steward");
    let get_default_path =
        || option_env!("CARGO_BIN_EXE_secret-steward").map_or_else(get_example_path, PathBuf::from);
    std::env::var_os("STEWARD_BIN").map_or_else(get_default_path, PathBuf::from)
}

pub fn get_chart_path() -> PathBuf {
    std::env::var_os("STEWARD_CHART")
        .map_or_else(|| get_repo_path("charts/secret-steward"), PathBuf::from)
}

/// Installs or upgrades the release.
pub fn install_chart(control_plane: &ControlPlane, helm_args: &[&str]) -> Output {
    let mut helm = control_plane.helm();
    helm.args(["upgrade", "--install", "secret-steward"]).arg(get_chart_path());
    run_command(helm.args(["--namespace=secret-steward", "--create-namespace"]).args(helm_args))
}

/// Like `install_chart`, with the webhooks' URL set to `port` on loopback.
pub fn install_chart_with_port(
    control_plane: &ControlPlane,
    port: u16,
    helm_args: &[&str],
) -> Output {
    install_chart(
        control_plane,
        &[&[format!("--set=webhook.url=https://127.0.0.1:{port}").as_str()], helm_args].concat(),
    )
}

pub fn get_ca_bundle(control_plane: &ControlPlane) -> String {
    decode_base64(
        &control_plane.api.get(WEBHOOK_CONFIGURATION_PATH)["webhooks"][0]["clientConfig"]["caBundle"],
    )
}

/// Waits until the API server calls both webhooks. It loads a webhook configuration asynchronously
/// after the write.
pub fn wait_until_webhooks_active(control_plane: &ControlPlane) {
    let probe = Namespace::new_enforced(control_plane, "probe");
    probe.create(
        "serviceaccounts",
        &json!({"metadata": {"name": "probe"}, "imagePullSecrets": [{"name": "x"}]}),
    );
    let unmatched_source =
        json!({"metadata": {"name": "probe", "annotations": {REPLICATE_TO: "probe-*"}}});
    wait_until("the API server to call both webhooks", || {
        let replaced = control_plane
            .api
            .put(&probe.path("serviceaccounts/probe?dryRun=All"), &build_service_account("probe"));
        let created = control_plane.api.post(&probe.path("secrets?dryRun=All"), &unmatched_source);
        // Kubernetes 1.18 doesn't return admission warnings, so the validating webhook can't be
        // detected there.
        let is_validated =
            !created.warnings.is_empty() || control_plane.api.get("/version")["minor"] == "18";
        replaced.code == 200 && replaced.json()["imagePullSecrets"].is_array() && is_validated
    });
    // `audit` would otherwise report the dangling `imagePullSecrets` reference.
    control_plane.api.delete(&probe.service_account_path("probe")).assert_ok();
}

/// Returns 80% of the installed webhook's `timeoutSeconds`. On a busy machine, the default deadline
/// of 1.5 s can expire and suppress a warning.
fn compute_review_deadline(control_plane: &ControlPlane) -> String {
    let configuration = control_plane.api.find(WEBHOOK_CONFIGURATION_PATH).unwrap_or_default();
    let timeout_seconds = configuration["webhooks"][0]["timeoutSeconds"].as_u64().unwrap_or(5);
    format!("{}ms", timeout_seconds * 800)
}

pub struct Steward {
    pub process: Process,
    pub port: u16,
    pub admin: ApiClient,
}

impl Steward {
    /// Starts `serve` with `args` at the `trace` log level, and waits until the server is ready.
    pub fn start(control_plane: &ControlPlane, port: u16, args: &[&str]) -> Self {
        Self::spawn(control_plane, port, args).wait_until_ready()
    }

    /// Like `start`, with the default log level and review deadline, as in production.
    #[allow(dead_code, reason = "the benchmarks use it")]
    pub fn start_with_default_log_level(
        control_plane: &ControlPlane,
        port: u16,
        args: &[&str],
    ) -> Self {
        let mut command = Command::new(get_binary_path());
        command.arg("serve").args(args).env_remove("RUST_LOG").env_remove(REVIEW_DEADLINE_VARIABLE);
        Self::spawn_command(control_plane, &mut command, port, find_free_port()).wait_until_ready()
    }

    pub fn spawn(control_plane: &ControlPlane, port: u16, args: &[&str]) -> Self {
        let mut command = Command::new(get_binary_path());
        command.arg("serve").args(args).env("RUST_LOG", "trace");
        Self::spawn_command(control_plane, &mut command, port, find_free_port())
    }

    /// Spawns `command` with the harness's settings in its environment, so that flags override
    /// them.
    pub fn spawn_command(
        control_plane: &ControlPlane,
        command: &mut Command,
        port: u16,
        admin_port: u16,
    ) -> Self {
        let name = format!("steward-{admin_port}");
        // The chart passes this value, because it depends on the Kubernetes version.
        if control_plane.api.get("/version")["minor"].as_str() < Some("28") {
            command.env("SECRET_STEWARD_RETENTION", "enrolled");
        }
        if command.get_envs().all(|(variable, _)| variable != REVIEW_DEADLINE_VARIABLE) {
            command.env(REVIEW_DEADLINE_VARIABLE, compute_review_deadline(control_plane));
        }
        command
            .env(
                "KUBECONFIG",
                write_kubeconfig(
                    &control_plane.dir,
                    &name,
                    &control_plane.api.url,
                    &control_plane.create_steward_token(),
                ),
            )
            .env("SECRET_STEWARD_LISTEN", format!("127.0.0.1:{port}"))
            .env("SECRET_STEWARD_ADMIN_LISTEN", format!("127.0.0.1:{admin_port}"))
            .env("SECRET_STEWARD_CLEANUP_DELAY", "1s");
        let log = control_plane.dir.path(&format!("{name}.log"));
        let process = Process::start(command, &log);
        cache::register_server(&control_plane.api.url, process.id(), &log);
        Self {
            process,
            port,
            admin: ApiClient::new(format!("http://127.0.0.1:{admin_port}"), "", ""),
        }
    }

    pub fn wait_until_ready(mut self) -> Self {
        wait_until("secret-steward to be ready", || {
            self.process.assert_running();
            self.is_ready()
        });
        self
    }

    pub fn is_ready(&self) -> bool {
        self.admin.get_response("/readyz").code == 200
    }

    /// Returns a client for the server's HTTPS port that trusts `ca_pem`.
    pub fn build_client(&self, ca_pem: &str) -> ApiClient {
        ApiClient::new(format!("https://127.0.0.1:{}", self.port), ca_pem, "")
    }

    pub fn scrape_metrics(&self) -> String {
        self.admin.get_response("/metrics").assert_ok().text
    }

    /// Returns the sum of all series of the metric `name`, or one series if `name` includes labels.
    /// Panics if no series matches.
    #[track_caller]
    pub fn get_metric(&self, name: &str) -> f64 {
        self.find_metric(name).unwrap_or_else(|| panic!("no {name} in:\n{}", self.scrape_metrics()))
    }

    /// Like `get_metric`, but returns `None` for a series that is absent until its first increment.
    pub fn find_metric(&self, name: &str) -> Option<f64> {
        let text = self.scrape_metrics();
        let name = format!("secret_steward_{name}");
        let series = text.lines().filter_map(|line| line.strip_prefix(&name));
        let series = series.filter(|rest| rest.starts_with([' ', '{']));
        series
            .map(|rest| rest.rsplit(' ').next().unwrap().parse().unwrap())
            .reduce(|sum, value| sum + value)
    }

    pub fn find_log_lines(&self, text: &str) -> Vec<String> {
        self.process
            .read_log()
            .lines()
            .filter(|line| line.contains(text))
            .map(String::from)
            .collect()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        let mut log = self.process.open_log();
        wait_until(&format!("the log to contain {text:?}"), || log.read_new_lines().contains(text));
    }
}

impl Drop for Steward {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.process.read_log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- secret-steward on {}\n{}",
                self.port,
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}

/// Builds an AdmissionReview for an update, as the API server sends it, to post directly to the
/// webhook.
pub fn build_admission_review(resource: &str, old: &Value, new: &Value) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "705ab4f5-6393-11e8-b7cc-42010a800002",
        "resource": {"group": "", "version": "v1", "resource": resource},
        "namespace": "team-a",
        "operation": "UPDATE",
        "oldObject": old,
        "object": new,
    }})
}
