//! Installs and uninstalls the Helm release, and runs helm only once per Kubernetes version and set
//! of values.
//!
//! A run of helm takes more CPU time than most tests. The first installation is therefore recorded,
//! and later ones apply the same objects and Helm's release Secret. Helm can upgrade or uninstall
//! the result. The release Secret keeps the recorded `webhook.url`, so an upgrade must not reuse
//! values.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::api::{get_metadata, merge_json, parse_json};
use super::control_plane::ControlPlane;
use super::process::{find_free_port, run_command};
use super::steward::install_chart_with_port;

const RELEASE: [&str; 2] = ["secret-steward", "--namespace=secret-steward"];
const SECRETS_PATH: &str = "/api/v1/namespaces/secret-steward/secrets";

static SNAPSHOTS: Mutex<Vec<Arc<Snapshot>>> = Mutex::new(Vec::new());

/// The objects that `helm install` created on one Kubernetes version.
struct Snapshot {
    kubernetes_version: String,
    helm_args: Vec<String>,
    /// The release's objects, in the order in which Helm creates them.
    objects: Vec<Value>,
    webhook_port: u16,
    release_secret: Value,
}

/// Installs or upgrades the release with `helm_args`. Returns the port of its webhooks' URL.
pub fn install_release(control_plane: &ControlPlane, helm_args: &[&str]) -> u16 {
    let webhook_port = find_free_port();
    let secrets = list_release_secrets(control_plane);
    let snapshot = find_snapshot(control_plane, |snapshot| {
        snapshot.helm_args == helm_args && (secrets.is_empty() || snapshot.is_installed(&secrets))
    });
    if let Some(snapshot) = snapshot {
        snapshot.restore(control_plane, webhook_port);
        return webhook_port;
    }
    install_chart_with_port(control_plane, webhook_port, helm_args);
    if secrets.is_empty() {
        let snapshot = Snapshot::record(control_plane, helm_args, webhook_port);
        SNAPSHOTS.lock().unwrap().push(Arc::new(snapshot));
    }
    webhook_port
}

/// Uninstalls the release, if there is one.
pub fn uninstall_release(control_plane: &ControlPlane) {
    let secrets = list_release_secrets(control_plane);
    if secrets.is_empty() {
        return;
    }
    match find_snapshot(control_plane, |snapshot| snapshot.is_installed(&secrets)) {
        Some(snapshot) => snapshot.delete_objects(control_plane),
        None => drop(run_command(control_plane.helm().arg("uninstall").args(RELEASE))),
    }
}

impl Snapshot {
    fn record(control_plane: &ControlPlane, helm_args: &[&str], webhook_port: u16) -> Self {
        let manifest =
            run_command(control_plane.helm().args(["get", "manifest"]).args(RELEASE)).stdout;
        let objects: Vec<Value> = serde_saphyr::from_multiple(&manifest).unwrap();
        let ownership = json!({"metadata": {"annotations": {
            "meta.helm.sh/release-name": "secret-steward",
            "meta.helm.sh/release-namespace": "secret-steward",
        }}});
        // The items of a list have no kind.
        let secret_patch = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {
            "uid": null, "resourceVersion": null, "creationTimestamp": null, "managedFields": null,
        }});
        Self {
            kubernetes_version: control_plane.version.clone(),
            helm_args: helm_args.iter().map(ToString::to_string).collect(),
            webhook_port,
            objects: objects.iter().map(|object| merge_json(object, &ownership)).collect(),
            release_secret: merge_json(&list_release_secrets(control_plane)[0], &secret_patch),
        }
    }

    /// Whether `release_secrets` has only this snapshot's revision.
    fn is_installed(&self, release_secrets: &[Value]) -> bool {
        matches!(release_secrets, [only] if only["data"] == self.release_secret["data"])
    }

    /// Applies the objects, with `webhook_port` in the webhooks' URL.
    fn restore(&self, control_plane: &ControlPlane, webhook_port: u16) {
        let api = control_plane.api.with_field_manager("helm");
        let metadata = json!({"name": "secret-steward", "labels": {"name": "secret-steward"}});
        let response = api.post("/api/v1/namespaces", &json!({"metadata": metadata}));
        assert!(matches!(response.code, 201 | 409), "{response:?}");
        let [recorded_url, url] =
            [self.webhook_port, webhook_port].map(|port| format!("https://127.0.0.1:{port}"));
        for object in self.objects.iter().chain([&self.release_secret]) {
            let object = parse_json(&object.to_string().replace(&recorded_url, &url)).unwrap();
            api.apply(&build_path(&object), &object).assert_ok();
        }
    }

    fn delete_objects(&self, control_plane: &ControlPlane) {
        for object in self.objects.iter().rev().chain([&self.release_secret]) {
            let reply = control_plane.api.delete(&build_path(object));
            // A test may have deleted the object already.
            assert!(matches!(reply.code, 200 | 404), "{reply:?}");
        }
    }
}

fn find_snapshot(
    control_plane: &ControlPlane,
    predicate: impl Fn(&Snapshot) -> bool,
) -> Option<Arc<Snapshot>> {
    let snapshots = SNAPSHOTS.lock().unwrap();
    snapshots
        .iter()
        .find(|snapshot| {
            snapshot.kubernetes_version == control_plane.version && predicate(snapshot)
        })
        .cloned()
}

/// Returns Helm's release Secrets, of which there is one per revision.
fn list_release_secrets(control_plane: &ControlPlane) -> Vec<Value> {
    control_plane
        .api
        .list(&format!("{SECRETS_PATH}?labelSelector=owner%3Dhelm,name%3Dsecret-steward"))
}

fn build_path(object: &Value) -> String {
    let api_version = object["apiVersion"].as_str().unwrap();
    let root = if api_version == "v1" { "api" } else { "apis" };
    let namespace = object["metadata"]["namespace"].as_str();
    let scope = namespace.map_or_default(|name| format!("/namespaces/{name}"));
    let kind = object["kind"].as_str().unwrap().to_lowercase();
    let resource = kind.strip_suffix('y').map_or(format!("{kind}s"), |stem| format!("{stem}ies"));
    format!("/{root}/{api_version}{scope}/{resource}/{}", get_metadata(object, "name"))
}
