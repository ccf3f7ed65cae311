//! etcd, kube-apiserver and kube-controller-manager on loopback. `node.rs` adds a kubelet.

use std::hash::{BuildHasher, RandomState};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};

use super::api::{ApiClient, parse_json};
use super::log_reader::LogReader;
use super::pki::{CertificateAuthority, generate_key};
use super::process::{Process, TempDir, capture_output, find_free_port, run_command};
use super::programs::tools::{build_server_command, build_tool_command, get_tool_path};
use super::wait::wait_until;

pub const STEWARD_USER: &str = "system:serviceaccount:secret-steward:secret-steward";

const CONTROLLER_USER: &str = "system:kube-controller-manager";
const CONTROLLERS: &str = "serviceaccount,serviceaccount-token,namespace,garbagecollector,disruption,\
    deployment,replicaset,replicationcontroller,daemonset,statefulset,job";

pub struct ControlPlane {
    /// A client that authenticates as a cluster admin.
    pub api: ApiClient,
    pub kubeconfig: String,
    /// The Kubernetes minor version, such as `1.34`.
    pub version: String,
    /// The CA of the API server's certificate, which is also its client certificate for webhooks.
    pub authority: CertificateAuthority,
    api_server: Mutex<(Command, Process)>,
    controller_manager: Process,
    etcd: Mutex<(Command, Process)>,
    /// The audit log, and the events that have been read from it.
    audit: Mutex<(LogReader, Vec<Value>)>,
    pub dir: TempDir,
}

impl ControlPlane {
    pub fn start(version: &str) -> Self {
        Self::start_with_options(version, CONTROLLER_USER, &[], CONTROLLERS)
    }

    /// Like `start`, with additional API server `flags`, which override the harness's defaults.
    pub fn start_with_flags(version: &str, flags: &[&str]) -> Self {
        Self::start_with_options(version, CONTROLLER_USER, flags, CONTROLLERS)
    }

    /// Runs kube-controller-manager as `user`. Unless `user` is `CONTROLLER_USER`, all controllers
    /// share that identity, as in some distributions.
    pub fn start_with_controllers_as(version: &str, user: &str) -> Self {
        Self::start_with_options(version, user, &[], CONTROLLERS)
    }

    /// Starts all controllers, and an API server that is reachable from the pods of a node at
    /// `address`. Use it only in a network namespace that the test has created.
    pub fn start_for_node(address: &str) -> Self {
        let advertised = format!("--advertise-address={address}");
        let flags = [
            "--bind-address=0.0.0.0",
            &advertised,
            "--endpoint-reconciler-type=lease",
            "--kubelet-preferred-address-types=InternalIP",
        ];
        Self::start_with_options("1.34", CONTROLLER_USER, &flags, "*")
    }

    fn start_with_options(version: &str, user: &str, flags: &[&str], controllers: &str) -> Self {
        let group = if user == CONTROLLER_USER { "none" } else { "system:masters" };
        // Control planes start one at a time, so that those already in use keep their share of the
        // CPU.
        static START_LOCK: Mutex<()> = Mutex::new(());
        let _guard = START_LOCK.lock().unwrap_or_else(PoisonError::into_inner);

        let dir = TempDir::new();
        let authority = CertificateAuthority::new();
        let port = find_free_port();
        let [admin_token, controller_token] =
            ["admin", "controller"].map(|name| format!("{:x}", RandomState::new().hash_one(name)));
        dir.write(
            "tokens.csv",
            format!("{admin_token},admin,1,system:masters\n{controller_token},{user},2,{group}\n"),
        );
        write_keys(&dir, &authority);
        let url = format!("https://127.0.0.1:{port}");
        let api = ApiClient::new(url.clone(), &authority.to_pem().certificate, &admin_token);

        let (etcd, etcd_url) = start_etcd(&dir);
        let mut command = build_api_server_command(version, &dir, port, &etcd_url);
        let process = start_api_server(command.args(flags), &dir, &api);
        let controllers = start_controllers(
            version,
            &dir,
            &write_kubeconfig(&dir, "controller", &url, &controller_token),
            (user, controllers),
            &api,
        );
        Self {
            kubeconfig: write_kubeconfig(&dir, "admin", &url, &admin_token),
            version: version.into(),
            api,
            authority,
            api_server: Mutex::new((command, process)),
            controller_manager: controllers,
            etcd: Mutex::new(etcd),
            audit: Mutex::new((LogReader::new(dir.path("audit.log")), Vec::new())),
            dir,
        }
    }

    pub fn restart_api_server(&self) {
        let (command, process) = &mut *self.api_server.lock().unwrap();
        process.kill();
        *process = start_api_server(command, &self.dir, &self.api);
    }

    /// Backs up etcd, runs `action`, and restores the backup, including its revision.
    pub fn restore_etcd_after(&self, action: impl FnOnce()) {
        let (command, etcd) = &mut *self.etcd.lock().unwrap();
        let [data, backup] = ["etcd", "backup"].map(|name| self.dir.path(name));
        etcd.while_paused(|| run_command(Command::new("cp").args(["-R", &data, &backup])));
        action();
        self.api_server.lock().unwrap().1.kill();
        etcd.kill();
        std::fs::remove_dir_all(&data).and(std::fs::rename(&backup, &data)).unwrap();
        *etcd = Process::start(command, self.dir.path("etcd.log"));
        self.restart_api_server();
    }

    /// Stops all processes with SIGSTOP, so that an unused control plane takes no CPU time.
    pub fn pause(&self) {
        self.send_signal("STOP");
    }

    pub fn resume(&self) {
        self.send_signal("CONT");
        // The API server now closes the connections whose idle timeout expired during the pause.
        wait_until("the API server to resume", || self.api.get_response("/readyz").code == 200);
    }

    /// Whether neither etcd nor the API server has exited.
    pub fn is_running(&self) -> bool {
        [&self.etcd, &self.api_server]
            .iter()
            .all(|slot| slot.lock().unwrap().1.try_wait().is_none())
    }

    fn send_signal(&self, name: &str) {
        self.etcd.lock().unwrap().1.send_signal(name);
        self.api_server.lock().unwrap().1.send_signal(name);
        self.controller_manager.send_signal(name);
    }

    pub fn while_controllers_paused(&self, action: impl FnOnce()) {
        self.controller_manager.while_paused(action);
    }

    pub fn kubectl(&self) -> Command {
        self.with_kubeconfig(build_tool_command("kubectl"))
    }

    /// Runs the kubectl command at the end of `message` in a shell, as an admin would.
    #[track_caller]
    pub fn run_suggested_command(&self, message: &str) {
        // Finds the last kubectl command, including the commands that `&&` chains before it.
        let mut starts = message.rmatch_indices("kubectl ").map(|(start, _)| start);
        let start = starts.find(|start| !message[..*start].ends_with("&& ")).expect(message);
        let command = &message[start..];
        let mut shell = Command::new("/bin/sh");
        let kubectl = self.kubectl();
        shell.envs(kubectl.get_envs().map(|(name, value)| (name, value.unwrap())));
        run_command(
            shell.env("PATH", get_tool_path("kubectl").with_file_name("")).args(["-c", command]),
        );
    }

    pub fn helm(&self) -> Command {
        self.with_kubeconfig(build_tool_command("helm"))
    }

    pub fn with_kubeconfig(&self, mut command: Command) -> Command {
        command.env("KUBECONFIG", &self.kubeconfig).env("KUBECACHEDIR", self.dir.path("cache"));
        command
    }

    /// Creates a token for the chart's ServiceAccount, so that a missing RBAC rule fails a test.
    pub fn create_steward_token(&self) -> String {
        let path = "/api/v1/namespaces/secret-steward/serviceaccounts/secret-steward/token";
        let request = json!({"spec": {"expirationSeconds": 7 * 24 * 3600}});
        self.api.post(path, &request).json()["status"]["token"].as_str().unwrap().into()
    }

    /// Removes `resource` from the chart's ClusterRole, and waits until the change takes effect.
    pub fn revoke_permission(&self, resource: &str) {
        let role_path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/secret-steward";
        let mut rules = self.api.get(role_path)["rules"].take();
        rules.as_array_mut().unwrap().retain_mut(|rule| {
            let resources = rule["resources"].as_array_mut().unwrap();
            resources.retain(|name| name != resource);
            !resources.is_empty()
        });
        self.api.merge_patch(role_path, &json!({"rules": rules})).assert_ok();
        let can_list = ["auth", "can-i", "list", resource, "-A", "--as", STEWARD_USER];
        wait_until("the permission to be revoked", || {
            capture_output(self.kubectl().args(can_list), "").stdout.starts_with("no")
        });
    }

    /// Returns the audit events of every request by the chart's ServiceAccount, and of every update
    /// or patch of a ServiceAccount.
    pub fn list_audit_events(&self) -> Vec<Value> {
        self.filter_audit_events(|_| true)
    }

    pub fn list_steward_requests(&self) -> Vec<Value> {
        self.list_steward_requests_since(jiff::Timestamp::MIN)
    }

    pub fn list_steward_requests_since(&self, since: jiff::Timestamp) -> Vec<Value> {
        self.filter_audit_events(|event| {
            event["user"]["username"] == STEWARD_USER && get_request_time(event) >= since
        })
    }

    fn filter_audit_events(&self, predicate: impl Fn(&Value) -> bool) -> Vec<Value> {
        let (log, events) = &mut *self.audit.lock().unwrap();
        // A killed API server may leave a truncated line.
        events.extend(log.read_new_lines().lines().filter_map(|line| parse_json(line).ok()));
        events.iter().filter(|event| predicate(event)).cloned().collect()
    }
}

/// Returns the time at which the API server received the request of the audit `event`.
pub fn get_request_time(event: &Value) -> jiff::Timestamp {
    event["requestReceivedTimestamp"].as_str().unwrap().parse().unwrap()
}

/// Writes a kubeconfig for the server at `url` with `token`, and returns its path.
pub fn write_kubeconfig(dir: &TempDir, name: &str, url: &str, token: &str) -> String {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": name}}],
        "clusters": [{"name": "local", "cluster": {"server": url, "certificate-authority": dir.path("ca.crt")}}],
        "users": [{"name": name, "user": {"token": token}}],
    });
    let path = dir.write(&format!("{name}.kubeconfig"), config.to_string());
    std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    path
}

fn write_keys(dir: &TempDir, authority: &CertificateAuthority) {
    // 10.0.0.1 is the ClusterIP of the `kubernetes` Service.
    let serving = authority.issue_certificate_for(&["127.0.0.1", "localhost", "10.0.0.1"]);
    let signing_key = generate_key();
    dir.write("ca.crt", authority.to_pem().certificate);
    dir.write("server.crt", serving.certificate);
    dir.write("server.key", serving.key);
    dir.write("tokens.key", signing_key.serialize_pem());
    dir.write("tokens.pub", signing_key.public_key_pem());
}

fn start_etcd(dir: &TempDir) -> ((Command, Process), String) {
    let [client_url, peer_url] = [(); 2].map(|()| format!("http://127.0.0.1:{}", find_free_port()));
    let mut etcd = build_tool_command("etcd");
    etcd.args(["--unsafe-no-fsync", "--quota-backend-bytes=4000000000"])
        .args(["--data-dir", &dir.path("etcd")])
        .args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url])
        .args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
        .arg(format!("--initial-cluster=default={peer_url}"));
    let process = Process::start(&mut etcd, dir.path("etcd.log"));
    ((etcd, process), client_url)
}

fn build_api_server_command(version: &str, dir: &TempDir, port: u16, etcd_url: &str) -> Command {
    let audit = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [
        {"level": "Metadata", "users": [STEWARD_USER]},
        {"level": "Metadata", "verbs": ["update", "patch"], "resources": [{"resources": ["serviceaccounts"]}]},
    ]});
    // The API server presents this certificate to a webhook that requests a client certificate.
    let user =
        json!({"client-certificate": dir.path("server.crt"), "client-key": dir.path("server.key")});
    let users =
        json!({"apiVersion": "v1", "kind": "Config", "users": [{"name": "*", "user": user}]});
    let configuration = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "WebhookAdmissionConfiguration",
        "kubeConfigFile": dir.write("webhooks.kubeconfig", users.to_string()),
    });
    let plugins = ["MutatingAdmissionWebhook", "ValidatingAdmissionWebhook"]
        .map(|name| json!({"name": name, "configuration": configuration}));
    let admission = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins});
    let mut command = build_server_command("kube-apiserver", version);
    command
        .args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
        ])
        .args(["--secure-port", &port.to_string(), "--etcd-servers", etcd_url])
        .args(["--authorization-mode=RBAC", "--token-auth-file", &dir.path("tokens.csv")])
        .args([
            "--tls-cert-file",
            &dir.path("server.crt"),
            "--tls-private-key-file",
            &dir.path("server.key"),
        ])
        .args([
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.0.0.0/24",
        ])
        .args(["--service-account-key-file", &dir.path("tokens.pub")])
        .args(["--service-account-signing-key-file", &dir.path("tokens.key")])
        .args(["--audit-policy-file", &dir.write("audit.json", audit.to_string())])
        // Rotation would hide events from the tests.
        .args(["--audit-log-path", &dir.path("audit.log"), "--audit-log-maxsize=100000"])
        .args([
            "--admission-control-config-file",
            &dir.write("admission.json", admission.to_string()),
        ])
        .args((version == "1.18").then_some("--insecure-port=0"));
    command
}

fn start_api_server(command: &mut Command, dir: &TempDir, api: &ApiClient) -> Process {
    let mut process = Process::start(command, dir.path("kube-apiserver.log"));
    wait_until("the API server to be ready", || {
        process.assert_running();
        api.get_response("/readyz").code == 200
    });
    process
}

fn start_controllers(
    version: &str,
    dir: &TempDir,
    kubeconfig: &str,
    (user, controllers): (&str, &str),
    api: &ApiClient,
) -> Process {
    let mut command = build_server_command("kube-controller-manager", version);
    command
        .args(["--kubeconfig", kubeconfig, "--secure-port=0", "--leader-elect=false"])
        .args(["--kube-api-qps=200", "--kube-api-burst=200"])
        .args([
            "--service-account-private-key-file",
            &dir.path("tokens.key"),
            "--root-ca-file",
            &dir.path("ca.crt"),
        ])
        .args((user == CONTROLLER_USER).then_some("--use-service-account-credentials"))
        .arg(format!("--controllers={controllers}"))
        .args(["--flex-volume-plugin-dir", &dir.path("volume-plugins")])
        .args((version <= "1.20").then_some("--port=0"));
    let mut process = Process::start(&mut command, dir.path("kube-controller-manager.log"));
    wait_until("the controllers to start", || {
        process.assert_running();
        api.find("/api/v1/namespaces/default/serviceaccounts/default").is_some()
    });
    process
}
