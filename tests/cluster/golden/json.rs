//! Golden test of the commands' JSON output: key paths, JSON types and enumerated values.
//!
//! A golden file is the union of one command's outputs over the whole scenario. The scenario sets
//! each serialized field at least once. `enum-values.txt` has the enum values that it doesn't reach.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::compare::diff_golden;
use crate::support::api::{encode_base64, get_metadata, merge_json};
use crate::support::cluster::install_and_start;
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::mock_webhook::MockWebhook;
use crate::support::doubles::replicator::deployment::DEPLOYMENT_PATH;
use crate::support::doubles::replicator::{Generation, Replicator};
use crate::support::doubles::workloads::start_fake_kubelet;
use crate::support::inventory::{INVENTORIES_PATH, wait_until_in_inventory};
use crate::support::namespace::{LOGIN_SECRET, Namespace, build_login_secret, build_named_secret};
use crate::support::process::capture_output;
use crate::support::programs::cli::{build_steward_command, create_tenant_kubeconfig};
use crate::support::programs::tools::get_current_version;
use crate::support::steward::{CERTIFICATE_SECRET_PATH, Steward};
use crate::support::wait::wait_until;
use crate::support::{
    APPROVE, MODE, PRIOR_TARGETS, PROTECT, REPAIR, REPLICATE_FROM, REPLICATE_TO,
    REPLICATE_TO_MATCHING, REPLICATION_ALLOWED, REPLICATION_ALLOWED_NAMESPACES,
};

/// The keys whose string values are recorded. Other strings are names, timestamps or messages.
const ENUMERATED_KEYS: [&str; 9] =
    ["apiVersion", "generation", "kind", "list", "mode", "outcome", "problem", "state", "type"];

/// The JSON types and enumerated values at each key path.
#[derive(Default)]
struct Schema(BTreeMap<String, BTreeSet<String>>);

impl Schema {
    fn add_value(&mut self, path: &str, value: &Value) {
        let key = path.rsplit('.').next().unwrap();
        let description = match value {
            Value::Null => "null".into(),
            Value::Bool(_) => "boolean".into(),
            Value::Number(_) => "number".into(),
            Value::String(_) if ENUMERATED_KEYS.contains(&key) => value.to_string(),
            Value::String(_) => "string".into(),
            Value::Array(items) => {
                items.iter().for_each(|item| self.add_value(&format!("{path}[]"), item));
                "array".into()
            }
            Value::Object(fields) => {
                fields
                    .iter()
                    .for_each(|(key, field)| self.add_value(&format!("{path}.{key}"), field));
                "object".into()
            }
        };
        self.0.entry(path.into()).or_default().insert(description);
    }

    fn into_lines(self) -> impl Iterator<Item = String> {
        let paths = self.0.into_iter().filter(|(path, _)| !path.is_empty());
        paths.map(|(path, types)| format!("{path}: {}", Vec::from_iter(types).join(" | ")))
    }
}

struct Scenario<'a> {
    control_plane: &'a ControlPlane,
    namespaces: &'a BTreeMap<&'static str, Namespace>,
    /// By the golden file's stem.
    schemas: BTreeMap<&'static str, Schema>,
    failures: Vec<String>,
}

impl Scenario<'_> {
    fn record_value(&mut self, file_stem: &'static str, value: &Value) {
        self.schemas.entry(file_stem).or_default().add_value("", value);
    }

    fn record_command(&mut self, file_stem: &'static str, arguments: &str) {
        let mut command = build_steward_command(self.control_plane);
        let result = capture_output(command.args(arguments.split(' ')).arg("-ojson"), "");
        let origin = format!("the output of `{arguments}`, with stderr {:?},", result.stderr);
        self.record_json(file_stem, &result.stdout, &origin);
    }

    fn record_json(&mut self, file_stem: &'static str, text: &str, origin: &str) {
        match serde_json::from_str(text) {
            Ok(value) => self.record_value(file_stem, &value),
            Err(error) => self.failures.push(format!("{origin} is not JSON: {error}\n")),
        }
    }

    fn record_preview(&mut self, base: &[Value], manifests: &[Value]) {
        let [base_path, path] =
            [("base.json", base), ("new.json", manifests)].map(|(name, items)| {
                let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
                self.control_plane.dir.write(name, list.to_string())
            });
        self.record_command(
            "explain-files",
            &format!("explain -n platform -f {path} --base {base_path}"),
        );
    }
}

/// Each is named after the state of its copy of `platform/db-login` at the end of the scenario.
const TARGETS: [&str; 6] = ["current", "missing", "edited", "held", "due", "kept"];
const ORPHANS: [&str; 4] = ["deleted", "skipped", "failed", "referenced"];

fn build_source(targets: &str) -> Value {
    let annotations = json!({REPLICATE_TO: targets, REPLICATE_TO_MATCHING: "tier=web", REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: "pull"});
    merge_json(&build_login_secret(annotations), &json!({"data": {"pin": encode_base64("1234")}}))
}

fn build_config_map(name: &str, annotations: Value) -> Value {
    let metadata = json!({"name": name, "annotations": annotations});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"level": "1"}})
}

fn create_namespaces(control_plane: &ControlPlane) -> BTreeMap<&'static str, Namespace> {
    let labelled = [
        ("platform", json!({MODE: "enforce", REPAIR: "true"})),
        ("observed", json!({MODE: "observe"})),
        ("mislabelled", json!({MODE: "Enforce"})),
        ("selected", json!({"tier": "web"})),
    ];
    let others = ["blocked", "pull", "stalled", "duplicate", "unenrolled", "orphans"];
    let unlabelled = TARGETS.into_iter().chain(others).map(|name| (name, json!({})));
    let all = labelled.into_iter().chain(unlabelled);
    all.map(|(name, labels)| (name, Namespace::with_name(control_plane, name, labels))).collect()
}

/// Creates a running pod that reads the password of [`LOGIN`] once, at its start.
fn start_consumer(namespace: &Namespace) {
    let _kubelet = start_fake_kubelet(namespace, Duration::ZERO);
    let reference = json!({"secretKeyRef": {"name": LOGIN_SECRET, "key": "password"}});
    let container =
        json!({"name": "main", "image": "app", "env": [{"name": "P", "valueFrom": reference}]});
    let spec = json!({"serviceAccountName": "default", "containers": [container]});
    namespace.create_pod(json!({"name": "consumer"}), spec);
    namespace.wait_for_ready_pods(1);
}

impl Scenario<'_> {
    /// Returns once the legacy replicator has written every copy and pull target.
    fn create_sources(&self) {
        let namespaces = self.namespaces;
        let (platform, pull) = (&namespaces["platform"], &namespaces["pull"]);
        start_consumer(&namespaces["current"]);
        start_consumer(&namespaces["held"]);
        let other_password = json!({"data": {"password": encode_base64("unrelated-password")}});
        namespaces["blocked"]
            .create("secrets", &merge_json(&build_login_secret(json!({})), &other_password));
        platform.create("secrets", &build_source(&TARGETS.join(",")));
        platform.create("configmaps", &build_config_map("settings", json!({})));
        pull.create("secrets", &build_login_secret(json!({REPLICATE_FROM: "platform/db-login"})));
        let pull_target =
            build_config_map("settings", json!({REPLICATE_FROM: "platform/settings"}));
        pull.create("configmaps", &merge_json(&pull_target, &json!({"data": null})));
        for name in ORPHANS {
            namespaces["unenrolled"]
                .create("secrets", &build_named_secret(name, json!({REPLICATE_TO: "orphans"})));
            let path = namespaces["orphans"].path(&format!("secrets/{name}"));
            wait_until(&path, || self.control_plane.api.find(&path).is_some());
        }
        self.wait_for_rotation();
        self.wait_for_pull("configmaps/settings");
    }

    fn wait_for_rotation(&self) {
        let targets =
            Vec::from_iter(TARGETS.iter().chain(&["selected"]).map(|name| &self.namespaces[name]));
        self.namespaces["platform"].wait_for_copies(&targets);
        wait_until_in_inventory(&targets);
        self.wait_for_pull("secrets/db-login");
    }

    fn wait_for_pull(&self, path: &str) {
        let get_data = |namespace: &str| {
            self.control_plane.api.get(&self.namespaces[namespace].path(path))["data"].take()
        };
        wait_until(&format!("{path} to be pulled"), || get_data("pull") == get_data("platform"));
    }

    /// Records an overwrite and the upgrade check, which both need the legacy replicator.
    fn record_legacy_previews(&mut self) {
        self.record_command("status", "status");
        self.record_command("status-replicator-version", "status --replicator-version 2.12.6");
        self.record_command(
            "explain",
            "explain secret/db-login -n platform --replicate-to current,blocked,team-*",
        );
        let deployment = self.control_plane.api.get(DEPLOYMENT_PATH);
        let metadata = json!({"name": get_metadata(&deployment, "name"), "namespace": get_metadata(&deployment, "namespace")});
        let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment["spec"]});
        let upgraded = deployment
            .to_string()
            .replace(Generation::Legacy.version(), Generation::Current.version());
        self.record_preview(&[deployment], &[serde_json::from_str(&upgraded).unwrap()]);
        self.record_preview(
            &[build_source(&TARGETS.join(","))],
            &[build_source("current,blocked,team-*")],
        );
    }

    /// Records a hold, an approval, a blocked copy and a removed source.
    fn record_current_previews(&mut self) {
        self.record_command("status", "status");
        self.record_command(
            "explain",
            "explain secret/db-login -n platform --replicate-to current,blocked",
        );
        let base = [build_source(&TARGETS.join(",")), build_config_map("settings", json!({}))];
        let narrowed = build_source("current,blocked");
        let approved =
            merge_json(&narrowed, &json!({"metadata": {"annotations": {APPROVE: "OPS-1"}}}));
        self.record_preview(&base, &[narrowed]);
        self.record_preview(&base, &[approved]);
    }

    /// Stops `server` and `replicator` after the last edit that needs them, so that no state changes
    /// while the commands run.
    fn drop_targets(&self, server: &mut Steward, replicator: &mut Replicator) {
        let namespaces = self.namespaces;
        let platform = &namespaces["platform"];
        namespaces["kept"].annotate_secret(json!({PROTECT: "true"}));
        platform.annotate_secret(json!({REPLICATE_TO: "current,missing,edited,blocked"}));
        let remaining = ["current", "missing", "edited", "selected"];
        platform.wait_for_copies(&remaining.map(|name| &namespaces[name]));
        platform.wait_for_event_with_reason("CopiesPending", "");
        wait_until("the inventory to record the edit", || {
            self.control_plane.api.get_response(INVENTORIES_PATH).text.contains("droppedBy")
        });
        server.process.kill();
        replicator.stop();
    }

    fn create_faults(&self) {
        let (api, namespaces) = (&self.control_plane.api, self.namespaces);
        let (platform, orphans) = (&namespaces["platform"], &namespaces["orphans"]);
        api.delete(&namespaces["missing"].secret_path()).assert_ok();
        namespaces["edited"].set_password("edited-password");
        namespaces["stalled"]
            .create("secrets", &build_login_secret(json!({REPLICATE_FROM: "platform/db-login"})));
        let duplicate = json!({"metadata": {"name": LOGIN_SECRET}, "data": platform.find_secret().unwrap()["data"]});
        namespaces["duplicate"].create("secrets", &duplicate);
        for name in ORPHANS {
            let path = namespaces["unenrolled"].path(&format!("secrets/{name}"));
            api.merge_patch(&path, &json!({"metadata": {"annotations": {REPLICATE_TO: ""}}}))
                .assert_ok();
        }

        // A finished pod is only a possible user.
        let mount = |name: &str| json!({"serviceAccountName": "default", "volumes": [{"name": "v", "secret": {"secretName": name}}]});
        orphans.create_pod(json!({"name": "finished"}), mount("referenced"));
        api.merge_patch(
            &orphans.path("pods/finished/status"),
            &json!({"status": {"phase": "Succeeded"}}),
        )
        .assert_ok();
        orphans.create_pod(json!({"name": "pending"}), mount("absent"));

        let unmatched = namespaces["observed"]
            .create("secrets", &build_named_secret("unmatched", json!({REPLICATE_TO: "team-*"})));
        let versions = json!([{"resourceVersion": "1", "replacedAt": jiff::Timestamp::now()}]);
        let set = json!({"replicateTo": "current", "abridged": true, "versions": versions});
        let record = json!({"format": 1, "uid": get_metadata(&unmatched, "uid"), "sets": [set]});
        let patch = json!({"metadata": {"annotations": {PRIOR_TARGETS: record.to_string()}}});
        api.merge_patch(&namespaces["observed"].path("secrets/unmatched"), &patch).assert_ok();

        // The server reports a real stall only after ten seconds of failures.
        let stall = json!({
            "metadata": {"name": "stall"},
            "involvedObject": {"kind": "Secret", "namespace": "platform", "name": LOGIN_SECRET},
            "reason": "CleanupStalled",
            "source": {"component": "secret-steward"},
        });
        platform.create("events", &stall);
    }

    fn record_service_account(&mut self) {
        let namespace = &self.namespaces["current"];
        let service_account = json!({
            "metadata": {"name": "app", "annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/app"}},
            "secrets": [{"name": LOGIN_SECRET}],
            "imagePullSecrets": [{"name": "absent"}],
        });
        namespace
            .api
            .with_field_manager("terraform")
            .post(&namespace.path("serviceaccounts"), &service_account)
            .assert_ok();
        let metadata = json!({"name": "app-token", "annotations": {"kubernetes.io/service-account.name": "app"}});
        namespace.create(
            "secrets",
            &json!({"metadata": metadata, "type": "kubernetes.io/service-account-token"}),
        );
        self.record_command("explain", "explain sa/app -n current");
    }

    fn record_reports(&mut self) {
        self.record_command("version", "version");
        self.record_command("status", "status");
        self.record_command("list", "list -A");
        self.record_command("audit", "audit -A");
        self.record_command("verify", "verify secret/db-login -n platform");
        self.record_command("verify", "verify secret/db-login -n platform --only-in edited --key password --search --restarted");
        self.record_command("explain", "explain secret/unmatched -n observed");
        self.record_command("explain", "explain secret/unmatched -n current");
        for namespace in ["platform", "current", "held", "blocked", "stalled", "unenrolled"] {
            self.record_command("explain", &format!("explain secret/db-login -n {namespace}"));
        }
        self.record_command("explain", "explain configmap/settings -n pull");
    }

    /// A user with rights in one namespace gets `null` and `unknown` for the rest.
    fn record_reports_as_tenant(&mut self) {
        let kubeconfig = create_tenant_kubeconfig(
            self.control_plane,
            &self.namespaces["platform"],
            &["secrets"],
        );
        let explain = "explain secret/db-login --replicate-to current";
        for (file_stem, arguments) in [("status", "status"), ("explain", explain)] {
            self.record_command(
                file_stem,
                &format!("{arguments} -n platform --kubeconfig {kubeconfig}"),
            );
        }
    }

    fn record_reports_after_rotation(&mut self) {
        self.namespaces["platform"].set_password("undelivered-password");
        self.record_command("list", "list -n platform");
        self.record_command("verify", "verify secret/db-login -n platform");
    }

    fn record_prune(&mut self) {
        let _webhook = MockWebhook::start(
            self.control_plane,
            &self.namespaces["orphans"],
            "DELETE",
            |request| match get_metadata(&request["oldObject"], "name") {
                "skipped" => {
                    json!({"allowed": false, "status": {"code": 409, "reason": "Conflict"}})
                }
                "failed" => json!({"allowed": false}),
                _ => json!({}),
            },
        );
        let backup_path = self.control_plane.dir.path("backup.json");
        self.record_command("prune", &format!("prune -n orphans --yes --backup {backup_path}"));
        let backup = fs::read_to_string(backup_path).unwrap_or_default();
        self.record_json("prune-backup", &backup, "the backup");
    }
}

#[test]
fn json_output_matches_golden_files() {
    // `status` and `-A` would report the objects that earlier tests have left in a `Sandbox`.
    let control_plane = ControlPlane::start(get_current_version());
    let namespaces = create_namespaces(&control_plane);
    let mut scenario = Scenario {
        control_plane: &control_plane,
        namespaces: &namespaces,
        schemas: BTreeMap::new(),
        failures: Vec::new(),
    };
    scenario.record_command("version", "version");
    scenario.record_command("status", "status");

    let mut server = install_and_start(
        &control_plane,
        &[
            "--set=replication.cleanupDelay=1h,replication.holdAbove=100,webhook.timeoutSeconds=30",
            "--set=replicator.serviceAccount=kubernetes-replicator/kubernetes-replicator",
        ],
        &[
            "--cleanup-delay=1h",
            "--hold-above=100",
            "--replicator-service-account=kubernetes-replicator/kubernetes-replicator",
        ],
    );
    let certificate = control_plane.api.get(CERTIFICATE_SECRET_PATH);
    scenario.record_value(
        "certificate-secret",
        &json!({"type": certificate["type"], "data": certificate["data"]}),
    );
    let mut replicator = Replicator::start_double(&control_plane, Generation::Legacy, &[]);
    scenario.create_sources();
    scenario.record_legacy_previews();

    let flags = [
        "-push-allowed-source-namespaces=.*",
        "-exclude-namespaces=^kube-",
        "-replicate-roles=false",
    ];
    replicator.upgrade(Generation::Current, &flags);
    namespaces["platform"].set_password("rotated-password");
    scenario.wait_for_rotation();
    scenario.record_current_previews();

    scenario.drop_targets(&mut server, &mut replicator);
    scenario.create_faults();
    scenario.record_service_account();
    scenario.record_reports();
    scenario.record_reports_as_tenant();
    scenario.record_reports_after_rotation();
    scenario.record_prune();

    let Scenario { schemas, mut failures, .. } = scenario;
    for (file_stem, schema) in schemas {
        failures.push(diff_golden(&format!("json/{file_stem}.txt"), schema.into_lines()));
    }
    assert!(failures.iter().all(String::is_empty), "{}", failures.concat());
}
