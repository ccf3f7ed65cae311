//! The API server model for one replica, with injected latency, errors, and watch stalls and
//! disconnects.

use std::time::Duration;

use futures_util::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame};
use hyper::{Request, Response};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::blocking::can_push;
use super::cluster_model::{CACHE_LAG, ClusterModel, SharedModel, WatchClient, parse_inventory};
use super::objects::{
    ISSUER_NAMESPACE, NAMESPACES, NamespaceName, RELEASE_UID, SECRET_NAME, Secret, build_issuer,
    build_pod, build_pull_target,
};
use super::state::WatchStream;
use super::{oracle, user_actions};
use crate::k8s::names::{CANARY_CONFIG_MAP, RESYNC_COUNT};
use crate::testing::build_enrolment_rules;

type ResponseBody = UnsyncBoxBody<Bytes, !>;

pub fn build_client(model: SharedModel, replica_index: usize) -> kube::Client {
    let service =
        tower::service_fn(move |request| handle_request(model.clone(), replica_index, request));
    kube::Client::new(service, "default")
}

struct ApiRequest<'a> {
    replica_index: usize,
    sent_at: Instant,
    query: &'a str,
    body: Value,
}

impl ApiRequest<'_> {
    fn parameter(&self, key: &str) -> Option<&str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    /// Whether the `uid` or `resourceVersion` in `body[part]` differs from that of `object`.
    fn conflicts_with(&self, part: &str, object: &Value) -> bool {
        let differs = |field: &str| {
            let expected = &self.body[part][field];
            !expected.is_null() && *expected != object["metadata"][field]
        };
        differs("uid") || differs("resourceVersion")
    }
}

async fn handle_request(
    model: SharedModel,
    replica_index: usize,
    http_request: Request<kube::client::Body>,
) -> Result<Response<ResponseBody>, !> {
    let (head, body) = http_request.into_parts();
    let body = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
    let request = ApiRequest {
        replica_index,
        sent_at: Instant::now(),
        query: head.uri.query().unwrap_or(""),
        body,
    };
    if let Some(document) = build_discovery_document(head.uri.path()) {
        return Ok(build_response(Ok(document)));
    }
    let path: Vec<_> = head.uri.path().split('/').skip(3).collect();
    // Pods and Issuers are the only consumers in the model. Lists of other kinds return empty without
    // faults, because otherwise almost no usage scan would complete.
    let resource = if path.len() == 3 { path[2] } else { path[path.len() - 1] };
    let is_issuer_list = resource == "issuers";
    let is_modelled = ["namespaces", "secrets", "pods", SECRET_NAME].contains(&resource)
        || is_issuer_list
        || path.starts_with(&["namespaces", "secret-steward", "configmaps"]);
    if head.method == "GET" && !is_modelled {
        return Ok(build_response(Ok(json!({"metadata": {}, "items": []}))));
    }
    // All Secrets in the model have the same type.
    if request.parameter("fieldSelector").is_some_and(|selector| selector.contains("type")) {
        return Ok(build_response(Ok(json!({"metadata": {}, "items": []}))));
    }
    // Report a large cluster, so that the controller has to use the API server's watch cache.
    if path == ["secrets"] && request.parameter("limit") == Some("1") {
        let version = (model.lock().states.len() - 1).to_string();
        return Ok(build_response(Ok(
            json!({"metadata": {"resourceVersion": version, "remainingItemCount": 100_000}, "items": []}),
        )));
    }
    // Record the Event before the network hop, because a lost Event still counts as sent.
    if resource == "events" && request.body["reason"] == "CopiesBlocked" {
        record_blocked_event(&mut model.lock(), intern_namespace(path[1]), &request);
    }
    if !simulate_network_hop(&model).await {
        return Ok(build_response(Err(503)));
    }
    let stream = match resource {
        "secrets" => WatchStream::Secrets,
        "configmaps" => WatchStream::Inventories,
        _ => WatchStream::Namespaces,
    };
    let accept = head.headers.get("accept").and_then(|value| value.to_str().ok());
    let is_table_request = accept.is_some_and(|accept| accept.contains("as=Table"));
    let result = match (head.method.as_str(), path.as_slice()) {
        _ if is_issuer_list => list_consumers(&mut model.lock(), &request, build_issuer, |name| {
            name == ISSUER_NAMESPACE
        }),
        ("GET", ["pods"]) => list_pods(&mut model.lock(), None, &request),
        ("GET", [_, namespace, "pods"]) => {
            list_pods(&mut model.lock(), Some(intern_namespace(namespace)), &request)
        }
        ("GET", [_] | [_, _, "configmaps"]) if request.parameter("watch").is_some() => {
            return Ok(start_watch(model, stream, &request));
        }
        ("GET", [_] | [_, _, "configmaps"]) => {
            Ok(list_objects(&mut model.lock(), stream, &request))
        }
        ("GET", [_, _, "configmaps", name]) => {
            find_inventory(&model.lock(), name).map(|(_, config_map)| config_map)
        }
        ("POST" | "PUT", [_, _, "configmaps", ..]) => save_inventory(&mut model.lock(), &request),
        ("DELETE", [_, _, "configmaps", name]) => {
            delete_inventory(&mut model.lock(), name, &request)
        }
        ("GET", [_, namespace, "secrets", _]) if is_table_request => {
            get_secret_table(&model.lock(), intern_namespace(namespace))
        }
        ("GET", [_, namespace, "secrets", _]) => {
            get_secret(&mut model.lock(), intern_namespace(namespace))
        }
        ("DELETE", [_, namespace, "secrets", _]) => {
            delete_secret(&mut model.lock(), intern_namespace(namespace), &request)
        }
        ("PATCH", [_, namespace, "secrets", _]) => {
            resync_source(&mut model.lock(), intern_namespace(namespace), &request)
        }
        ("POST", [_, namespace, "events"]) => {
            record_event(&mut model.lock(), namespace, &request.body);
            Ok(request.body.clone())
        }
        other => panic!("the model has no {other:?}"),
    };
    // A response can be lost after the request has taken effect.
    Ok(build_response(if simulate_network_hop(&model).await { result } else { Err(504) }))
}

/// Returns the discovery document at `path`. cert-manager's is the only group of custom resources.
fn build_discovery_document(path: &str) -> Option<Value> {
    let version = json!({"groupVersion": "cert-manager.io/v1", "version": "v1"});
    let issuers = json!({"name": "issuers", "singularName": "issuer", "kind": "Issuer", "namespaced": true, "verbs": ["list"]});
    match path {
        "/apis" => Some(json!({"groups": [{"name": "cert-manager.io", "versions": [version]}]})),
        "/apis/cert-manager.io/v1" => {
            Some(json!({"groupVersion": version["groupVersion"], "resources": [issuers]}))
        }
        _ => None,
    }
}

fn intern_namespace(namespace: &str) -> NamespaceName {
    NAMESPACES.into_iter().find(|name| *name == namespace).unwrap()
}

/// Sleeps for a random latency, and returns whether the message is delivered.
async fn simulate_network_hop(model: &SharedModel) -> bool {
    let faults = model.lock().faults;
    let is_slow = faults.slow_calls && model.lock().sample_probability(15);
    model.sleep_random(if is_slow { 300..=2500 } else { 1..=20 }).await;
    !(faults.failed_calls && model.lock().sample_probability(4))
}

fn build_response(result: Result<Value, u16>) -> Response<ResponseBody> {
    let (code, body) = result.map_or_else(|code| (code, json!({"code": code})), |body| (200, body));
    Response::builder().status(code).body(Full::from(body.to_string()).boxed_unsync()).unwrap()
}

fn list_objects(model: &mut ClusterModel, stream: WatchStream, request: &ApiRequest) -> Value {
    let min_version = request.parameter("resourceVersion").map(|version| version.parse().unwrap());
    let snapshot_time =
        Instant::now() - CACHE_LAG.mul_f64(min_version.map_or(0.0, |_| model.rng.f64()));
    let version =
        model.states.partition_point(|state| state.committed_at <= snapshot_time).saturating_sub(1);
    let version = version.max(min_version.unwrap_or(0));
    let state = &model.states[version];
    let items: Vec<_> = match stream {
        WatchStream::Secrets => {
            let pulled = state
                .pulled_namespaces
                .iter()
                .filter(|_| request.parameter("fieldSelector").is_none());
            let pull_targets = pulled.map(|name| build_pull_target(name, version as u64));
            state
                .secrets
                .iter()
                .map(|(name, secret)| secret.to_json(name))
                .chain(pull_targets)
                .collect()
        }
        WatchStream::Inventories => {
            let namespace = build_enrolment_rules().own_namespace;
            let canary = json!({"metadata": {"namespace": namespace, "name": CANARY_CONFIG_MAP, "uid": RELEASE_UID}});
            state
                .inventories
                .values()
                .map(|inventory| inventory.json.clone())
                .chain([canary])
                .collect()
        }
        _ => {
            let is_selected = |name| {
                request.parameter("fieldSelector").is_none_or(|selector| selector.ends_with(name))
            };
            let selected = state.labels.iter().filter(|(name, _)| is_selected(**name));
            selected.map(|(name, labels)| labels.to_json(name, version as u64)).collect()
        }
    };
    let mut list = json!({"metadata": {"resourceVersion": version.to_string()}});
    list["items"] = items.into();
    list
}

fn list_pods(
    model: &mut ClusterModel,
    namespace: Option<NamespaceName>,
    request: &ApiRequest,
) -> Result<Value, u16> {
    list_consumers(model, request, build_pod, |name| {
        name != ISSUER_NAMESPACE && namespace.is_none_or(|requested| requested == name)
    })
}

fn list_consumers(
    model: &mut ClusterModel,
    request: &ApiRequest,
    build_consumer: fn(NamespaceName) -> Value,
    is_selected: impl Fn(NamespaceName) -> bool,
) -> Result<Value, u16> {
    // The client doesn't retry HTTP 403.
    if model.faults.failed_calls && model.sample_probability(5) {
        return Err(403);
    }
    let used = model.state().used_namespaces.iter().filter(|name| is_selected(name));
    let used: Vec<_> = used.copied().collect();
    model
        .consumer_observations
        .extend(used.iter().map(|name| (Instant::now(), request.replica_index, *name)));
    Ok(json!({"metadata": {}, "items": used.into_iter().map(build_consumer).collect::<Value>()}))
}

fn get_secret_table(model: &ClusterModel, namespace: NamespaceName) -> Result<Value, u16> {
    let secret = model.secret(namespace).ok_or(404_u16)?.to_json(namespace);
    Ok(json!({"rows": [{"cells": [SECRET_NAME, "Opaque", 1, "1m"], "object": secret}]}))
}

fn get_secret(model: &mut ClusterModel, namespace: NamespaceName) -> Result<Value, u16> {
    let secret = model.secret(namespace).map(|secret| secret.to_json(namespace)).ok_or(404);
    if model.faults.races && model.sample_probability(if model.faults.slow_calls { 12 } else { 5 })
    {
        // Stall the replicator. Otherwise its push would change the copy, and the delete would fail
        // on its precondition alone.
        if model.faults.slow_calls {
            model.stall_stream(WatchClient::Replicator, WatchStream::Secrets);
        }
        user_actions::revert_targets(model, namespace);
    }
    secret
}

fn delete_secret(
    model: &mut ClusterModel,
    namespace: NamespaceName,
    request: &ApiRequest,
) -> Result<Value, u16> {
    // The copy gets a consumer while the replica retries the delete.
    let is_unused = model.has_hold_scenarios && !model.state().used_namespaces.contains(namespace);
    if is_unused && model.faults.failed_calls && model.sample_probability(60) {
        model.deletes_fail_until = Instant::now() + Duration::from_secs(30);
        model.toggle_consumer(namespace);
    }
    if Instant::now() < model.deletes_fail_until {
        return Err(503);
    }
    if model.faults.races && model.sample_probability(30) {
        if model.faults.stalls && model.sample_probability(50) {
            model.stall_random_stream(WatchClient::Replica(request.replica_index));
        }
        user_actions::reclaim_copy(model, namespace);
        model.has_raced = true;
    }
    let secret = model.secret(namespace).ok_or(404u16)?.to_json(namespace);
    if request.conflicts_with("preconditions", &secret) {
        return Err(409);
    }
    model.record_violation(oracle::check_deletion(
        model,
        namespace,
        request.replica_index,
        request.sent_at,
    ));
    model.delete_secret(namespace);
    model.deletion_count += 1;
    let successors = NAMESPACES
        .into_iter()
        .filter(|source_namespace| can_push(model.state(), source_namespace, namespace));
    model.resync_count_resets.extend(Vec::from_iter(successors));
    record_write(model, request, format!("deletes the copy in {namespace}"));
    Ok(secret)
}

fn resync_source(
    model: &mut ClusterModel,
    source_namespace: NamespaceName,
    request: &ApiRequest,
) -> Result<Value, u16> {
    let source = model.secret(source_namespace).ok_or(404u16)?.to_json(source_namespace);
    if request.conflicts_with("metadata", &source) {
        return Err(409);
    }
    model.record_violation(oracle::check_resync(model, source_namespace, request.sent_at));
    let count = request.body["metadata"]["annotations"][RESYNC_COUNT].as_str();
    model.resync_source(source_namespace, count.map(String::from));
    record_write(model, request, format!("sets resync in {source_namespace}"));
    Ok(source)
}

/// Returns the source namespace and the content of the inventory ConfigMap `name`.
fn find_inventory(model: &ClusterModel, name: &str) -> Result<(NamespaceName, Value), u16> {
    let mut inventories = model.state().inventories.iter();
    let (source_namespace, stored) =
        inventories.find(|(_, stored)| stored.json["metadata"]["name"] == name).ok_or(404u16)?;
    Ok((source_namespace, stored.json.clone()))
}

fn save_inventory(model: &mut ClusterModel, request: &ApiRequest) -> Result<Value, u16> {
    let document = parse_inventory(&request.body);
    let source_namespace = intern_namespace(document["namespace"].as_str().unwrap());
    let stored = model.state().inventories.get(source_namespace);
    let stored_version = stored.map(|inventory| &inventory.json["metadata"]["resourceVersion"]);
    if stored_version != request.body["metadata"].get("resourceVersion") {
        return Err(if stored.is_some() { 409 } else { 404 });
    }
    let mut config_map = request.body.clone();
    config_map["metadata"]["namespace"] = build_enrolment_rules().own_namespace.into();
    model.store_inventory(source_namespace, Some(config_map));
    let description =
        format!("stores for {source_namespace}: {} {}", document["copies"], document["changes"]);
    record_write(model, request, description);
    Ok(request.body.clone())
}

fn delete_inventory(
    model: &mut ClusterModel,
    name: &str,
    request: &ApiRequest,
) -> Result<Value, u16> {
    let (source_namespace, stored) = find_inventory(model, name)?;
    if request.conflicts_with("preconditions", &stored) {
        return Err(409);
    }
    model.store_inventory(source_namespace, None);
    record_write(model, request, format!("deletes the inventory of {source_namespace}"));
    Ok(stored)
}

fn record_write(model: &mut ClusterModel, request: &ApiRequest, description: String) {
    model.last_write_at = Instant::now();
    model.append_trace(format_args!("REPLICA {} {description}", request.replica_index));
}

fn record_event(model: &mut ClusterModel, namespace: &str, event: &Value) {
    model.hold_count += usize::from(event["reason"] == "CopiesHeld");
    if event["reason"] == "CopyMissing" {
        model.reported_missing.insert(intern_namespace(namespace), Instant::now());
    }
}

fn record_blocked_event(
    model: &mut ClusterModel,
    source_namespace: NamespaceName,
    request: &ApiRequest,
) {
    let message = request.body["message"].as_str().unwrap();
    let source_uid = request.body["involvedObject"]["uid"].as_str().unwrap();
    // The cause follows the colon, and can name other namespaces.
    let (objects, _) = message.split_once(':').unwrap();
    model.append_trace(format_args!(
        "REPLICA {} reports in {source_namespace}: {message}",
        request.replica_index
    ));
    for target in NAMESPACES.into_iter().filter(|name| objects.contains(&format!("{name:?}"))) {
        model.record_violation(oracle::check_blocked_event(
            model,
            source_namespace,
            target,
            request.sent_at,
        ));
        model.reported_blocked.insert((source_uid.into(), target));
    }
}

fn start_watch(
    model: SharedModel,
    stream: WatchStream,
    request: &ApiRequest,
) -> Response<ResponseBody> {
    let parse_parameter = |key| request.parameter(key).unwrap().parse::<u64>().unwrap();
    let start_version = parse_parameter("resourceVersion");
    let disconnect_count = Some(model.lock().watch_disconnect_count);
    if start_version < model.lock().compacted_version {
        return build_response(Err(410));
    }
    let subscription = (WatchClient::Replica(request.replica_index), stream);
    let deadline = Instant::now() + Duration::from_secs(parse_parameter("timeoutSeconds"));
    let lines = stream::unfold((model, start_version), move |(model, last_version)| async move {
        let version = timeout_at(
            deadline,
            model.wait_for_change(subscription, last_version, disconnect_count),
        )
        .await
        .ok()??;
        let line = format!("{}\n", build_watch_event(&model.lock(), version));
        Some((Ok(Frame::data(Bytes::from(line))), (model, version)))
    });
    Response::new(StreamBody::new(lines).boxed_unsync())
}

fn build_watch_event(model: &ClusterModel, version: u64) -> Value {
    let [before, state] = [version - 1, version].map(|index| &model.states[index as usize]);
    let (r#type, object) = match state.change {
        (WatchStream::Namespaces, name) => ("MODIFIED", state.labels[name].to_json(name, version)),
        (WatchStream::PullTargets, name) => (
            if state.pulled_namespaces.contains(name) { "ADDED" } else { "DELETED" },
            build_pull_target(name, version),
        ),
        (WatchStream::Inventories, source_namespace) => {
            match state.inventories.get(source_namespace) {
                Some(stored) => ("MODIFIED", stored.json.clone()),
                None => {
                    let mut last = before.inventories[source_namespace].json.clone();
                    last["metadata"]["resourceVersion"] = json!(version.to_string());
                    ("DELETED", last)
                }
            }
        }
        (WatchStream::Pods | WatchStream::Deployment, _) => {
            unreachable!("the controller watches neither pods nor the Deployment")
        }
        (WatchStream::Secrets, name) => match state.secrets.get(name) {
            Some(secret) => ("MODIFIED", secret.to_json(name)),
            None => (
                "DELETED",
                Secret { version, ..Secret::clone(&before.secrets[name]) }.to_json(name),
            ),
        },
    };
    let mut event = json!({"type": r#type});
    event["object"] = object;
    event
}
