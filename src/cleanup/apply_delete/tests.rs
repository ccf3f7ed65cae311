use std::sync::Arc;

use hyper::{Method, Request, Response};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::*;
use crate::cleanup::context::ReconcileContext;
use crate::cluster::api::Api;
use crate::cluster::layer::RequestSettings;
use crate::consumers::cache::UsageCache;
use crate::k8s::kind::Kind;
use crate::replication::cache::{Cache, CacheSnapshot, WatchedResource};
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::replicator::version::ReplicatorGeneration;
use crate::replication::testing::build_config;
use crate::telemetry::metrics::Metrics;

/// A fake API server with no objects. A real API server can't be made to fail between two reads.
#[derive(Default)]
struct FakeApiServer {
    denies_lists: bool,
    delete_count: usize,
}

impl FakeApiServer {
    fn handle_request<B>(&mut self, request: &Request<B>) -> Response<String> {
        self.delete_count += usize::from(request.method() == Method::DELETE);
        let code = if request.uri().path().ends_with("/login") {
            404
        } else if self.denies_lists {
            403
        } else {
            200
        };
        Response::builder().status(code).body(r#"{"metadata": {}, "items": []}"#.into()).unwrap()
    }
}

/// One reconcile with one due copy.
struct Fixture {
    server: Arc<Mutex<FakeApiServer>>,
    context: ReconcileContext,
    key: ReconcileKey,
    snapshot: CacheSnapshot,
    deleter: CopyDeleter,
}

impl Fixture {
    fn new() -> Self {
        let server = Arc::new(Mutex::new(FakeApiServer::default()));
        let shared_server = server.clone();
        let service = tower::service_fn(move |request| {
            std::future::ready(Ok::<_, !>(shared_server.lock().handle_request(&request)))
        });
        let metrics = Arc::new(Metrics::new());
        let api =
            Api::new(kube::Client::new(service, "default"), RequestSettings::new(metrics.clone()));
        let cache = Arc::new(Cache::new(&BTreeSet::new(), crate::testing::build_enrolment_rules()));
        cache.set_replicator(build_config(ReplicatorGeneration::Legacy));
        cache.set_synced(WatchedResource::Namespaces, true);
        cache.set_synced(WatchedResource::Inventories, true);
        let key = ReconcileKey::new(Kind::Secret, "login");
        let snapshot = cache.snapshot(&key).unwrap();
        let context = ReconcileContext {
            earlier_event_names: tokio::sync::OnceCell::new(),
            usage_cache: Arc::new(UsageCache::new(api.clone(), Handle::current())),
            api,
            cache,
            metrics,
            policy: Default::default(),
            shutdown: Default::default(),
            usage_scanner: Default::default(),
            namespace_reads: Default::default(),
            delete_permits: Semaphore::new(1),
        };
        Self { server, context, key, snapshot, deleter: CopyDeleter::default() }
    }

    /// Runs one batch, and returns whether it sent the delete request.
    async fn run_batch(&mut self, planned_at: Instant) -> bool {
        let source = SourceId::from_replication_set(&self.snapshot.set, "home");
        let due = vec![PlannedDeletion {
            source,
            namespace: "team".into(),
            revision: Default::default(),
            approval: None,
        }];
        let checker = PreconditionChecker {
            context: &self.context,
            key: &self.key,
            snapshot: &self.snapshot,
        };
        let result = self
            .deleter
            .delete_batch(checker, "home", due, planned_at, &mut ReconcilePlanner::default())
            .await;
        let has_deleted = std::mem::take(&mut self.server.lock().delete_count) > 0;
        assert_eq!(result.is_ok(), has_deleted, "{result:?}");
        has_deleted
    }
}

#[tokio::test(start_paused = true)]
async fn repeats_failed_precondition_check_in_next_batch() {
    let mut fixture = Fixture::new();
    for denies_lists in [true, true, false] {
        fixture.server.lock().denies_lists = denies_lists;
        assert_eq!(fixture.run_batch(Instant::now()).await, !denies_lists);
    }
}

#[tokio::test(start_paused = true)]
async fn skips_delete_when_plan_is_expired_or_watch_is_disconnected() {
    let mut fixture = Fixture::new();
    let planned_at = Instant::now();
    assert!(fixture.run_batch(planned_at).await);
    tokio::time::advance(MAX_PLAN_AGE).await;
    assert!(!fixture.run_batch(planned_at).await);
    fixture.context.cache.set_synced(WatchedResource::Namespaces, false);
    assert!(!fixture.run_batch(Instant::now()).await);
}
