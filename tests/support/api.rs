//! A minimal HTTP client, so that a test sends exactly the request that its code shows.

use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use ureq::tls::{PemItem, RootCerts, TlsConfig, TlsConfigBuilder};

use super::pki::build_crypto_provider;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// The API server must end a watch before `REQUEST_TIMEOUT` fails it.
const WATCH_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct ApiClient {
    agent: ureq::Agent,
    pub url: String,
    pub token: String,
    /// The API server uses the user agent as the default field manager.
    user_agent: &'static str,
}

#[derive(Debug)]
pub struct ApiResponse {
    pub code: u16,
    pub text: String,
    pub warnings: Vec<String>,
}

impl ApiResponse {
    #[track_caller]
    pub fn assert_ok(self) -> Self {
        assert!((200..300).contains(&self.code), "{self:?}");
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        parse_json(&self.assert_ok().text).unwrap()
    }
}

impl ApiClient {
    /// Creates a client that trusts only the CAs in `ca_pem`.
    pub fn new(url: String, ca_pem: &str, token: &str) -> Self {
        let roots = ureq::tls::parse_pem(ca_pem.as_bytes()).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        Self::with_tls(url, TlsConfig::builder().root_certs(RootCerts::from(roots)), token)
    }

    /// Creates a client that skips certificate verification, for a pod IP that the certificate
    /// doesn't include.
    pub fn new_insecure(url: String) -> Self {
        Self::with_tls(url, TlsConfig::builder().disable_verification(true), "")
    }

    fn with_tls(url: String, tls: TlsConfigBuilder, token: &str) -> Self {
        let config = ureq::Agent::config_builder()
            .tls_config(tls.unversioned_rustls_crypto_provider(build_crypto_provider()).build())
            .proxy(None)
            .http_status_as_error(false)
            .max_idle_connections(32)
            .max_idle_connections_per_host(32)
            .timeout_global(Some(REQUEST_TIMEOUT));
        Self { agent: config.build().into(), url, token: token.into(), user_agent: "test" }
    }

    pub fn with_field_manager(&self, user_agent: &'static str) -> Self {
        Self { user_agent, ..self.clone() }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.into(), ..self.clone() }
    }

    fn start_request(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &str,
    ) -> Result<ureq::http::Response<ureq::Body>, ureq::Error> {
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            .header("content-type", content_type)
            .header("user-agent", self.user_agent);
        let request = match self.token.as_str() {
            "" => request,
            token => request.header("authorization", format!("Bearer {token}")),
        };
        if body.is_empty() {
            self.agent.run(request.body(())?)
        } else {
            self.agent.run(request.body(body)?)
        }
    }

    /// Sends a request. If the connection fails, the response has code 0 and the error as its text.
    pub fn send(&self, method: &str, path: &str, content_type: &str, body: &str) -> ApiResponse {
        let exchange = || {
            let (head, mut body) =
                self.start_request(method, path, content_type, body)?.into_parts();
            let warnings = head.headers.get_all("warning").iter();
            // The header's format is `299 - "text"`, and its quoting is close enough to parse as
            // JSON.
            let warnings = warnings
                .map(|header| serde_json::from_slice(&header.as_bytes()[6..]).unwrap())
                .collect();
            let text = body.with_config().limit(1 << 30).read_to_string()?;
            Ok(ApiResponse { code: head.status.as_u16(), text, warnings })
        };
        exchange().unwrap_or_else(|error: ureq::Error| ApiResponse {
            code: 0,
            text: error.to_string(),
            warnings: vec![],
        })
    }

    pub fn get_response(&self, path: &str) -> ApiResponse {
        self.send("GET", path, "application/json", "")
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.get_response(path).json()
    }

    #[track_caller]
    pub fn find(&self, path: &str) -> Option<Value> {
        let reply = self.get_response(path);
        if reply.code == 404 { None } else { Some(reply.json()) }
    }

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        self.get(path)["items"].as_array_mut().map_or_default(std::mem::take)
    }

    pub fn post(&self, path: &str, object: &Value) -> ApiResponse {
        self.send("POST", path, "application/json", &object.to_string())
    }

    pub fn put(&self, path: &str, object: &Value) -> ApiResponse {
        self.send("PUT", path, "application/json", &object.to_string())
    }

    pub fn merge_patch(&self, path: &str, patch: &Value) -> ApiResponse {
        self.send("PATCH", path, "application/merge-patch+json", &patch.to_string())
    }

    /// Like `merge_patch`, with an explicit `fieldManager` parameter. A webhook receives the field
    /// manager only if the request sets that parameter.
    pub fn merge_patch_with_manager(&self, path: &str, patch: &Value) -> ApiResponse {
        self.merge_patch(&format!("{path}?fieldManager={}", self.user_agent), patch)
    }

    pub fn json_patch(&self, path: &str, patch: &Value) -> ApiResponse {
        self.send("PATCH", path, "application/json-patch+json", &patch.to_string())
    }

    pub fn apply(&self, path: &str, object: &Value) -> ApiResponse {
        let path = format!("{path}?force=true&fieldManager={}", self.user_agent);
        self.send("PATCH", &path, "application/apply-patch+yaml", &object.to_string())
    }

    pub fn delete(&self, path: &str) -> ApiResponse {
        self.send("DELETE", path, "application/json", "")
    }

    /// Lists and watches `path` on a thread, across restarts of the API server, until the returned
    /// guard is dropped.
    pub fn watch(
        &self,
        path: &str,
        mut handler: impl FnMut(&str, Value) + Send + 'static,
    ) -> WatchGuard {
        let stopped = Arc::new(AtomicBool::new(false));
        let api = self.clone();
        let path = path.to_string();
        let guard = WatchGuard(stopped.clone());
        let is_running = move || !stopped.load(Ordering::SeqCst);
        std::thread::spawn(move || {
            while is_running() {
                api.list_and_watch(&path, &is_running, &mut handler);
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        guard
    }

    /// Returns `None` after an error, which requires a new list.
    ///
    /// Like an informer, it resumes a watch that the API server has ended. A new list would replay
    /// every object, and the replicator's double would then overwrite copies in a running test.
    fn list_and_watch(
        &self,
        path: &str,
        is_running: &impl Fn() -> bool,
        handler: &mut impl FnMut(&str, Value),
    ) -> Option<()> {
        let list = parse_json(&self.get_response(path).text).ok()?;
        list["items"].as_array()?.iter().for_each(|item| handler("ADDED", item.clone()));
        let mut version = get_metadata(&list, "resourceVersion").to_string();
        let separator = if path.contains('?') { '&' } else { '?' };
        while is_running() {
            let query =
                format!("timeoutSeconds={}&resourceVersion={version}", WATCH_TIMEOUT.as_secs());
            let response = self.start_request(
                "GET",
                &format!("{path}{separator}watch=true&{query}"),
                "application/json",
                "",
            );
            let body = response.ok().filter(|response| response.status() == 200)?.into_body();
            for line in BufReader::new(body.into_reader()).lines().take_while(|_| is_running()) {
                let mut event = parse_json(&line.ok()?).ok()?;
                let object = event["object"].take();
                let event_type = event["type"].as_str().filter(|name| *name != "ERROR")?;
                version = get_metadata(&object, "resourceVersion").into();
                handler(event_type, object);
            }
        }
        Some(())
    }
}

pub struct WatchGuard(Arc<AtomicBool>);

impl Drop for WatchGuard {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// Parses `text`. Unlike the generic `serde_json::from_str`, this function runs serde_json's
/// optimized code in a debug build.
pub fn parse_json(text: &str) -> serde_json::Result<Value> {
    text.parse()
}

/// Returns the string `field` of the metadata of `object`. Panics if the field is missing.
#[track_caller]
pub fn get_metadata<'a>(object: &'a Value, field: &str) -> &'a str {
    object["metadata"][field].as_str().unwrap()
}

pub fn get_annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

/// Returns the names in `list`, an array of object references.
pub fn extract_names(list: &Value) -> Vec<String> {
    list.as_array()
        .into_iter()
        .flatten()
        .map(|entry| entry["name"].as_str().unwrap().into())
        .collect()
}

pub fn build_references(names: &[impl AsRef<str>]) -> Value {
    names.iter().map(|name| serde_json::json!({"name": name.as_ref()})).collect()
}

/// Returns a clone of `object` with the JSON merge patch `patch` applied.
pub fn merge_json(object: &Value, patch: &Value) -> Value {
    let mut object = object.clone();
    json_patch::merge(&mut object, patch);
    object
}

pub fn encode_base64(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

pub fn decode_base64(value: &Value) -> String {
    String::from_utf8(STANDARD.decode(value.as_str().unwrap_or_default()).unwrap()).unwrap()
}
