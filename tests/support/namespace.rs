//! A namespace that belongs to one test, with helpers for the objects in it.

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::api::{
    ApiClient, ApiResponse, encode_base64, extract_names, get_annotation, get_metadata, merge_json,
};
use super::control_plane::ControlPlane;
use super::wait::{wait_until, wait_until_some};
use super::{MODE, REPLICATE_TO, REPLICATED_FROM_VERSION, REPLICATED_KEYS, cache};

/// The name of the replicated Secret in most tests. `secret_path`, `find_secret` and the other
/// helpers that take no Secret name operate on this Secret.
pub const LOGIN_SECRET: &str = "db-login";

static SHARED_CLUSTER_URLS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Makes each `Namespace` of `control_plane` delete its `LOGIN_SECRET` on drop.
pub fn register_shared_cluster(control_plane: &ControlPlane) {
    SHARED_CLUSTER_URLS.lock().unwrap().push(control_plane.api.url.clone());
}

pub struct Namespace {
    pub api: ApiClient,
    pub name: String,
}

impl Namespace {
    pub fn with_name(control_plane: &ControlPlane, name: &str, labels: Value) -> Self {
        control_plane
            .api
            .post("/api/v1/namespaces", &json!({"metadata": {"name": name, "labels": labels}}))
            .assert_ok();
        Self { api: control_plane.api.clone(), name: name.into() }
    }

    /// Creates a namespace whose name is `prefix` and a unique number. No name is a substring of
    /// another, because the legacy replicator doesn't anchor its patterns when it deletes copies.
    pub fn with_labels(control_plane: &ControlPlane, prefix: &str, labels: Value) -> Self {
        static NEXT_SUFFIX: AtomicU32 = AtomicU32::new(1000);
        Self::with_name(
            control_plane,
            &format!("{prefix}-{}", NEXT_SUFFIX.fetch_add(1, Ordering::Relaxed)),
            labels,
        )
    }

    /// Creates a namespace with no labels.
    pub fn new(control_plane: &ControlPlane, prefix: &str) -> Self {
        Self::with_labels(control_plane, prefix, json!({}))
    }

    /// Creates a namespace in `enforce` mode.
    pub fn new_enforced(control_plane: &ControlPlane, prefix: &str) -> Self {
        Self::with_labels(control_plane, prefix, json!({MODE: "enforce"}))
    }

    pub fn set_labels(&self, labels: Value) -> ApiResponse {
        self.api.merge_patch(
            &format!("/api/v1/namespaces/{self}"),
            &json!({"metadata": {"labels": labels}}),
        )
    }

    pub fn path(&self, subpath: &str) -> String {
        format!("{}/namespaces/{self}/{subpath}", get_api_root(subpath))
    }

    #[track_caller]
    pub fn create(&self, resource: &str, object: &Value) -> Value {
        self.api.post(&self.path(resource), object).json()
    }

    /// Creates a ResourceQuota with a limit of 0 for `resource`, and returns its path. The harness
    /// runs no quota controller, so this method also writes the quota's status.
    pub fn exhaust_quota(&self, resource: &str) -> String {
        let zero_quota = json!({resource: "0"});
        self.create(
            "resourcequotas",
            &json!({"metadata": {"name": "full"}, "spec": {"hard": zero_quota}}),
        );
        let path = self.path("resourcequotas/full");
        self.api
            .merge_patch(
                &format!("{path}/status"),
                &json!({"status": {"hard": zero_quota, "used": zero_quota}}),
            )
            .assert_ok();
        let probe = json!({"metadata": {"name": "probe"}});
        wait_until("the quota to apply", || {
            self.api.post(&self.path(&format!("{resource}?dryRun=All")), &probe).code == 403
        });
        path
    }

    pub fn service_account_path(&self, name: &str) -> String {
        self.path(&format!("serviceaccounts/{name}"))
    }

    #[track_caller]
    pub fn get_service_account(&self, name: &str) -> Value {
        self.api.get(&self.service_account_path(name))
    }

    /// Creates the ServiceAccount `name`, and returns the name of its token Secret. Requires a
    /// Kubernetes version that generates token Secrets.
    pub fn create_service_account(&self, name: &str) -> String {
        self.create("serviceaccounts", &build_service_account(name));
        self.wait_for_token(name)
    }

    /// Waits until the ServiceAccount `account` has an entry in `secrets`, and returns its name.
    pub fn wait_for_token(&self, account: &str) -> String {
        let find_token = || {
            extract_names(&self.api.find(&self.service_account_path(account))?["secrets"])
                .into_iter()
                .next()
        };
        wait_until_some("a token to be listed", find_token)
    }

    /// Replaces the ServiceAccount `name` from its manifest `count` times, with a PUT that has no
    /// UID. Waits for the token controller after each request.
    pub fn replace_service_account(&self, name: &str, count: usize) {
        for _ in 0..count {
            self.api
                .put(&self.service_account_path(name), &build_service_account(name))
                .assert_ok();
            self.wait_for_token(name);
        }
    }

    /// Returns the names of the token Secrets of `account`, including those that its `secrets`
    /// field doesn't reference.
    pub fn list_tokens(&self, account: &str) -> Vec<String> {
        let tokens = self
            .api
            .list(&self.path("secrets?fieldSelector=type%3Dkubernetes.io%2Fservice-account-token"));
        let tokens = tokens.iter().filter(|token| {
            get_annotation(token, "kubernetes.io/service-account.name") == Some(account)
        });
        tokens.map(|token| get_metadata(token, "name").into()).collect()
    }

    pub fn secret_path(&self) -> String {
        self.path(&format!("secrets/{LOGIN_SECRET}"))
    }

    pub fn find_secret(&self) -> Option<Value> {
        self.api.find(&self.secret_path())
    }

    /// Creates the source Secret with `annotations`, and waits for a copy in each of `targets`.
    pub fn create_source(&self, annotations: Value, targets: &[&Namespace]) -> Value {
        let source = self.create("secrets", &build_login_secret(annotations));
        self.wait_for_copies(targets);
        source
    }

    pub fn replicate_to(&self, targets: &[&Namespace]) -> Value {
        self.create_source(json!({REPLICATE_TO: join_names(targets)}), targets)
    }

    /// Creates the copy of `source` that the replicator would push to this namespace, for a test
    /// that can't wait for the replicator.
    pub fn create_copy(&self, source: &Value) {
        let keys = Vec::from_iter(source["data"].as_object().unwrap().keys().map(String::as_str))
            .join(",");
        let annotations = json!({REPLICATED_FROM_VERSION: get_metadata(source, "resourceVersion"), REPLICATED_KEYS: keys});
        let copy = json!({"metadata": {"name": get_metadata(source, "name"), "annotations": annotations}, "data": source["data"]});
        self.api.with_field_manager("replicator").post(&self.path("secrets"), &copy).assert_ok();
    }

    /// Waits until each of `targets` has a copy of the source's current resourceVersion, and that
    /// copy is in the watch cache of every running server.
    #[track_caller]
    pub fn wait_for_copies(&self, targets: &[&Namespace]) {
        for target in targets {
            wait_until(&format!("a current copy in {target}"), || {
                let source = self.find_secret().unwrap();
                let copy = target.find_secret().unwrap_or_default();
                get_annotation(&copy, REPLICATED_FROM_VERSION)
                    == Some(get_metadata(&source, "resourceVersion"))
                    && cache::is_indexed_by_all_servers(
                        &self.api.url,
                        get_metadata(&copy, "resourceVersion"),
                    )
            });
        }
    }

    #[track_caller]
    pub fn annotate_secret(&self, annotations: Value) -> ApiResponse {
        let patch = json!({"metadata": {"annotations": annotations}});
        self.api.merge_patch_with_manager(&self.secret_path(), &patch).assert_ok()
    }

    #[track_caller]
    pub fn set_password(&self, password: &str) -> ApiResponse {
        self.api
            .merge_patch(
                &self.secret_path(),
                &json!({"data": {"password": encode_base64(password)}}),
            )
            .assert_ok()
    }

    #[track_caller]
    pub fn set_targets(&self, targets: &[&Namespace]) -> ApiResponse {
        self.annotate_secret(json!({REPLICATE_TO: join_names(targets)}))
    }

    #[track_caller]
    pub fn wait_until_copy_deleted(&self) {
        wait_until(&format!("the copy in {self} to be deleted"), || self.find_secret().is_none());
    }

    /// Returns the messages of secret-steward's Events in this namespace.
    pub fn list_event_messages(&self) -> Vec<String> {
        let events = self.api.list(&self.path("events?fieldSelector=source%3Dsecret-steward"));
        events.iter().map(|event| event["message"].as_str().unwrap().into()).collect()
    }

    /// Returns the messages of the `CopiesDeleted` and `CopiesKept` Events.
    pub fn list_cleanup_events(&self) -> Vec<String> {
        let events = ["CopiesDeleted", "CopiesKept"]
            .into_iter()
            .flat_map(|reason| self.list_events_with_reason(reason));
        events.map(|event| event["message"].as_str().unwrap().into()).collect()
    }

    /// Returns secret-steward's Events with `reason`.
    pub fn list_events_with_reason(&self, reason: &str) -> Vec<Value> {
        self.api.list(
            &self.path(&format!("events?fieldSelector=source%3Dsecret-steward,reason%3D{reason}")),
        )
    }

    /// Waits for an Event with `reason` that contains `text`, and returns its type and message.
    #[track_caller]
    pub fn wait_for_event_with_reason(&self, reason: &str, text: &str) -> String {
        wait_until_some(&format!("a {reason} Event in {self} that contains {text:?}"), || {
            let format_event = |event: Value| {
                ["type", "message"].map(|field| event[field].as_str().unwrap()).join(" ")
            };
            self.list_events_with_reason(reason)
                .into_iter()
                .map(format_event)
                .find(|line| line.contains(text))
        })
    }

    #[track_caller]
    pub fn wait_for_event(&self, text: &str) {
        wait_until(&format!("an Event in {self} that contains {text:?}"), || {
            self.list_event_messages().concat().contains(text)
        });
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Drop for Namespace {
    /// Removes the mode label, so that the server of a later test ignores the namespace. Deleting
    /// the namespace would be slow.
    ///
    /// On a shared cluster, also deletes `LOGIN_SECRET`. All Secrets with one name are listed and
    /// evaluated together, so each one that remains would slow down every later test.
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- {self}: {}", self.api.get_response(&self.secret_path()).text);
            // `ApiClient::list` could panic, and a second panic would hide the first.
            let events = self.api.get_response(&self.path("events")).text;
            let events: Value = serde_json::from_str(&events).unwrap_or_default();
            for event in events["items"].as_array().into_iter().flatten() {
                eprintln!("{} {} {}", event["lastTimestamp"], event["reason"], event["message"]);
            }
        }
        self.set_labels(json!({MODE: null}));
        let is_shared = SHARED_CLUSTER_URLS.lock().unwrap().contains(&self.api.url);
        if is_shared {
            // If a deleted source has an empty `replicate-to`, the legacy replicator deletes the
            // Secrets of all other tests.
            let no_targets = json!({"metadata": {"annotations": {REPLICATE_TO: null}}});
            self.api.merge_patch(&self.secret_path(), &no_targets);
            self.api.delete(&self.secret_path());
        }
    }
}

/// Returns the API path prefix for `resource`, which must start with a core or RBAC resource name.
pub fn get_api_root(resource: &str) -> &'static str {
    if resource.starts_with("role") { "/apis/rbac.authorization.k8s.io/v1" } else { "/api/v1" }
}

pub fn join_names(namespaces: &[&Namespace]) -> String {
    namespaces.iter().map(|namespace| namespace.name.as_str()).collect::<Vec<_>>().join(",")
}

/// Builds a ServiceAccount manifest with no UID, resourceVersion or Secret references.
pub fn build_service_account(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
}

pub fn build_named_secret(name: &str, annotations: Value) -> Value {
    merge_json(&build_login_secret(annotations), &json!({"metadata": {"name": name}}))
}

pub fn build_login_secret(annotations: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": LOGIN_SECRET, "annotations": annotations},
        "data": {"password": encode_base64("fake-password"), "username": encode_base64("fake-user")},
    })
}
