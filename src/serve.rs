//! `secret-steward serve`: validates the configuration, starts every task, and stops the tasks in
//! order.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::info;

use crate::canary::check::Canary;
use crate::cleanup::controller::CleanupController;
use crate::cluster::config::connect;
use crate::cluster::flags::{ClusterArgs, parse_duration, parse_namespace};
use crate::cluster::layer::RequestSettings;
use crate::consumers::cache::UsageCache;
use crate::consumers::rules::groups::{ConsumerGroups, DEFAULT_CONSUMER_GROUPS};
use crate::k8s::enrolment::{Enrolment, EnrolmentRules};
use crate::k8s::kind::Kind;
use crate::k8s::names::{APP, is_subdomain};
use crate::replication::cache::Cache;
use crate::replication::discovery::controller::DiscoveryController;
use crate::replication::discovery::rules::overrides::{ReplicatorOverrides, parse_kinds};
use crate::replication::replicator::config::ReplicatorConfig;
use crate::replication::replicator::namespace_patterns::NamespacePatterns;
use crate::replication::replicator::version::ReplicatorVersion;
use crate::replication::state::policy::{CleanupPolicy, HoldInUse, RetentionScope};
use crate::service_accounts::rules::annotations::KeyPattern;
use crate::service_accounts::rules::carry_over::CarryOverPolicy;
use crate::stale_pods::context::{RepairContext, StalePodAction};
use crate::stale_pods::controller::run_controller;
use crate::telemetry::logging::{self, LogFormat};
use crate::telemetry::metrics::Metrics;
use crate::tls::identity::ServingIdentity;
use crate::tls::issue::CertificateLifetimes;
use crate::tls::{directory, self_managed};
use crate::webhook::address::ListenAddress;
use crate::webhook::admin::{self, AdminState};
use crate::webhook::recorder::EventRecorder;
use crate::webhook::review::{ReviewSettings, Reviewer};
use crate::webhook::routes;
use crate::webhook::server::{HttpServer, ShutdownTokens};

/// The time after which an unanswered read is sent again. It is short enough for the second attempt
/// to finish within the review deadline.
const REVIEW_RESEND_TIMEOUT: Duration = Duration::from_millis(400);

#[derive(Args)]
pub struct ServeArgs {
    /// Address for admission reviews, over HTTPS; :PORT means every interface
    #[arg(
        long,
        env = "SECRET_STEWARD_LISTEN",
        value_name = "IP:PORT",
        default_value = "127.0.0.1:8443"
    )]
    listen: ListenAddress,
    /// Address for /livez, /readyz and /metrics, over HTTP
    #[arg(
        long,
        env = "SECRET_STEWARD_ADMIN_LISTEN",
        value_name = "IP:PORT",
        default_value = "127.0.0.1:8081"
    )]
    admin_listen: ListenAddress,
    /// Namespace of the Helm release
    #[arg(short, long, env = "SECRET_STEWARD_NAMESPACE", value_name = "NAME", default_value = APP, value_parser = parse_namespace)]
    namespace: String,
    /// Mode of the namespaces that have no mode label
    #[arg(long, env = "SECRET_STEWARD_DEFAULT_MODE", value_name = "MODE", default_value = "off")]
    default_mode: Enrolment,
    /// Additional matchExpressions that a namespace must satisfy to be enrolled, as a JSON list
    #[arg(long, env = "SECRET_STEWARD_EXTRA_NAMESPACE_TERMS", value_name = "JSON", default_value = "[]", value_parser = parse_namespace_terms)]
    extra_namespace_terms: std::vec::Vec<LabelSelectorRequirement>,
    /// How long a copy must stay untargeted before it is deleted
    #[arg(long, env = "SECRET_STEWARD_CLEANUP_DELAY", value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    cleanup_delay: Duration,
    /// Kinds whose dropped copies are deleted, separated by commas; an empty list disables the cleanup
    #[arg(long, env = "SECRET_STEWARD_REPLICATION_KINDS", value_name = "KINDS", default_value = "secrets,configmaps", value_parser = parse_list::<Kind, BTreeSet<_>>)]
    replication_kinds: BTreeSet<Kind>,
    /// Whether a dropped copy is held while it is in use: always or never
    #[arg(long, env = "SECRET_STEWARD_HOLD_IN_USE", value_name = "WHEN", default_value = "always")]
    hold_in_use: HoldInUse,
    /// API groups whose custom resources hold a dropped copy that they name, separated by commas
    #[arg(long, env = "SECRET_STEWARD_CONSUMER_GROUPS", value_name = "GROUPS", default_value = DEFAULT_CONSUMER_GROUPS)]
    consumer_groups: ConsumerGroups,
    /// Require approval for a change that drops more than this number of copies [default: no limit]
    #[arg(long, env = "SECRET_STEWARD_HOLD_ABOVE", value_name = "COPIES")]
    hold_above: Option<usize>,
    /// Namespaces in which the replicator's deletes of copies are denied; must match the webhook configuration
    #[arg(long, env = "SECRET_STEWARD_RETENTION", value_name = "SCOPE", default_value = "all")]
    retention: RetentionScope,
    /// Do not annotate a source to resync a missing or outdated copy
    #[arg(long, env = "SECRET_STEWARD_NO_RESYNC")]
    no_resync: bool,
    /// Keep only `ignore`, `protect` and a protected cloud identity on a ServiceAccount
    #[arg(long, env = "SECRET_STEWARD_NO_CARRY_OVER")]
    no_carry_over: bool,
    #[command(flatten)]
    replicator: ReplicatorArgs,
    /// ServiceAccount annotations to keep when a replace omits them: keys or PREFIX/*, separated by commas
    #[arg(long, env = "SECRET_STEWARD_KEEP_ANNOTATIONS", value_name = "KEYS", default_value = "", hide_default_value = true, value_parser = parse_list::<KeyPattern, Vec<_>>)]
    // The fully qualified `Vec` prevents clap from treating the flag as repeatable.
    keep_annotations: std::vec::Vec<KeyPattern>,
    /// Action for pods that hold an invalid ServiceAccount token
    #[arg(long, env = "SECRET_STEWARD_STALE_PODS", value_name = "ACTION", default_value = "evict")]
    stale_pods: StalePodAction,
    /// Directory with tls.crt and tls.key, reloaded when they change [default: issue a certificate]
    #[arg(long, env = "SECRET_STEWARD_TLS_DIR", value_name = "DIR")]
    tls_dir: Option<PathBuf>,
    /// Require a client certificate signed by a CA in this PEM file
    #[arg(long, env = "SECRET_STEWARD_CLIENT_CA", value_name = "FILE")]
    client_ca: Option<PathBuf>,
    /// Lifetime of an issued certificate; it is renewed when a third remains
    #[arg(long, env = "SECRET_STEWARD_CERT_LIFETIME", value_name = "DURATION", default_value = "90d", value_parser = parse_duration)]
    cert_lifetime: Duration,
    /// Lifetime of the self-managed CA; it is replaced when a third remains
    #[arg(long, env = "SECRET_STEWARD_CA_LIFETIME", value_name = "DURATION", default_value = "1095d", value_parser = parse_duration)]
    ca_lifetime: Duration,
    /// Interval of the check that the API server calls the webhook; 0 disables the check
    #[arg(long, env = "SECRET_STEWARD_CANARY_INTERVAL", value_name = "DURATION", default_value = "1m", value_parser = parse_duration)]
    canary_interval: Duration,
    /// Deadline for the API requests of one review; keep it below the webhook's timeoutSeconds
    #[arg(long, env = "SECRET_STEWARD_REVIEW_DEADLINE", value_name = "DURATION", default_value = "1500ms", value_parser = parse_duration)]
    review_deadline: Duration,

    /// Timeout for idle connections; keep it above the API server's 90s
    #[arg(long, env = "SECRET_STEWARD_IDLE_TIMEOUT", value_name = "DURATION", default_value = "100s", value_parser = parse_duration)]
    idle_timeout: Duration,
    /// Time to keep serving after SIGTERM, while the pod is removed from the Service's endpoints
    #[arg(long, env = "SECRET_STEWARD_SHUTDOWN_DELAY", value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    shutdown_delay: Duration,
    /// Log format; RUST_LOG sets the log level
    #[arg(long, env = "SECRET_STEWARD_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

/// Each flag that is given overrides one field of what is discovered.
#[derive(Args)]
struct ReplicatorArgs {
    /// Do not watch the replicator's Deployment, or publish its configuration for the commands
    #[arg(long, env = "SECRET_STEWARD_NO_REPLICATOR_DISCOVERY")]
    no_replicator_discovery: bool,
    /// The replicator's version, such as 2.12.6 [default: discover]
    #[arg(long, env = "SECRET_STEWARD_REPLICATOR_VERSION", value_name = "VERSION")]
    replicator_version: Option<ReplicatorVersion>,
    /// The replicator's -push-allowed-source-namespaces: patterns, separated by commas [default: discover]
    #[arg(
        long,
        env = "SECRET_STEWARD_REPLICATOR_PUSH_ALLOWED_SOURCE_NAMESPACES",
        value_name = "PATTERNS"
    )]
    replicator_push_allowed_source_namespaces: Option<NamespacePatterns>,
    /// Whether the replicator runs with -allow-all [default: discover]
    #[arg(long, env = "SECRET_STEWARD_REPLICATOR_ALLOW_ALL", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    replicator_allow_all: Option<bool>,
    /// The replicator's -exclude-namespaces: patterns, separated by commas [default: discover]
    #[arg(long, env = "SECRET_STEWARD_REPLICATOR_EXCLUDE_NAMESPACES", value_name = "PATTERNS")]
    replicator_exclude_namespaces: Option<NamespacePatterns>,
    /// Kinds that are disabled in the replicator, separated by commas [default: discover]
    #[arg(long, env = "SECRET_STEWARD_REPLICATOR_DISABLED_KINDS", value_name = "KINDS", value_parser = parse_kinds)]
    replicator_disabled_kinds: Option<BTreeSet<Kind>>,
    /// The replicator's ServiceAccount [default: discover]
    #[arg(long, env = "SECRET_STEWARD_REPLICATOR_SERVICE_ACCOUNT", value_name = "NAMESPACE/NAME", value_parser = parse_service_account)]
    replicator_service_account: Option<String>,
}

impl From<ReplicatorArgs> for ReplicatorOverrides {
    fn from(args: ReplicatorArgs) -> Self {
        Self {
            version: args.replicator_version,
            allow_all: args.replicator_allow_all,
            exclude_namespaces: args.replicator_exclude_namespaces,
            push_allowed_source_namespaces: args.replicator_push_allowed_source_namespaces,
            disabled_kinds: args.replicator_disabled_kinds,
            service_account: args.replicator_service_account,
        }
    }
}

fn parse_service_account(text: &str) -> Result<String, &'static str> {
    match text.split_once('/') {
        Some((namespace, name)) if is_subdomain(namespace) && is_subdomain(name) => Ok(text.into()),
        _ => Err("expected NAMESPACE/NAME, such as kube-system/kubernetes-replicator"),
    }
}

/// Parses a comma-separated list, which may be empty.
fn parse_list<T: FromStr, L: FromIterator<T>>(text: &str) -> Result<L, T::Err> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::parse).collect()
}

fn parse_namespace_terms(json: &str) -> serde_json::Result<Vec<LabelSelectorRequirement>> {
    serde_json::from_str(json)
}

pub fn run(cluster: &ClusterArgs, args: ServeArgs) -> Result<()> {
    logging::init(args.log_format)?;
    // Admission reviews and the controllers each get a dedicated thread. One thread handles more
    // reviews than an API server can send, and a thread pool would add wake-up latency to each
    // review.
    let review_runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let controller_runtime = Builder::new_current_thread().enable_all().build()?;
    // Reconciles match tenants' regular expressions, which must not delay the watches.
    let reconcile_runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = controller_runtime.block_on(serve(
        cluster,
        args,
        review_runtime.handle(),
        reconcile_runtime.handle(),
    ));
    reconcile_runtime.shutdown_background();
    review_runtime.shutdown_background();
    controller_runtime.shutdown_background();
    result
}

async fn serve(
    cluster: &ClusterArgs,
    args: ServeArgs,
    review_runtime: &Handle,
    reconcile_runtime: &Handle,
) -> Result<()> {
    ensure!(!args.idle_timeout.is_zero(), "--idle-timeout must be above 0");
    let lifetimes = CertificateLifetimes::new(args.cert_lifetime, args.ca_lifetime)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let metrics = Arc::new(Metrics::new());
    let identity = Arc::new(ServingIdentity::new(metrics.clone()));
    let tls = identity.build_server_config(args.client_ca.as_deref())?;
    let reloader = args
        .tls_dir
        .map(|dir| directory::CertificateReloader::start(dir, identity.clone()))
        .transpose()?;
    let config = cluster.load_config()?;
    let unauthorized_message = format!(
        "the API server rejects secret-steward's own token, which happens after the ServiceAccount \
         is deleted or re-created. To refresh the token, run: kubectl -n {} rollout restart \
         deployment/{APP}",
        args.namespace
    );
    let request_settings = RequestSettings {
        unauthorized_message: unauthorized_message.into(),
        ..RequestSettings::new(metrics.clone())
    };
    let api = connect(config.clone(), request_settings.clone())?;
    let review_request_settings =
        RequestSettings { resend_timeout: REVIEW_RESEND_TIMEOUT, ..request_settings };
    // A client or a socket is driven by the runtime that created it.
    let review_api =
        review_runtime.spawn(async { connect(config, review_request_settings) }).await??;
    let bind = |address: ListenAddress| review_runtime.spawn(async move { address.bind().await });
    let review_listener = bind(args.listen).await?.context("cannot use --listen")?;
    let admin_listener = bind(args.admin_listen).await?.context("cannot use --admin-listen")?;
    info!(
        version = env!("CARGO_PKG_VERSION"),
        listen = %review_listener.local_addr()?,
        admin_listen = %admin_listener.local_addr()?,
        "starting"
    );

    let shutdown = ShutdownTokens::default();
    let namespace = args.namespace;
    let policy = CleanupPolicy {
        delay: args.cleanup_delay,
        hold_in_use: args.hold_in_use,
        hold_above: args.hold_above,
        no_resync: args.no_resync,
        retention: args.retention,
    };
    let enrolment = EnrolmentRules {
        own_namespace: namespace.clone(),
        default_mode: args.default_mode,
        extra_terms: args.extra_namespace_terms,
    };
    let cache = Arc::new(Cache::new(&args.replication_kinds, enrolment.clone()));
    // Shutdown waits for `graceful_tasks`, and aborts `background_tasks`.
    let mut graceful_tasks = JoinSet::new();
    let mut background_tasks = JoinSet::new();

    let discovers_replicator = !args.replicator.no_replicator_discovery;
    let overrides = ReplicatorOverrides::from(args.replicator);
    if discovers_replicator {
        background_tasks
            .spawn(DiscoveryController::new(api.clone(), cache.clone(), overrides).run());
    } else {
        cache.set_replicator(overrides.apply(ReplicatorConfig::default()));
    }

    let server = HttpServer {
        idle_timeout: args.idle_timeout,
        shutdown: shutdown.clone(),
        metrics: metrics.clone(),
    };
    let carry_over = if args.no_carry_over {
        CarryOverPolicy::Disabled
    } else {
        CarryOverPolicy::Enabled(args.keep_annotations)
    };
    let settings = ReviewSettings {
        own_namespace: namespace.clone(),
        policy,
        carry_over,
        lookup_timeout: args.review_deadline,
    };
    let usage_cache = Arc::new(
        UsageCache::new(api.clone(), Handle::current())
            .with_consumer_groups(args.consumer_groups.clone()),
    );
    let (recorder, pending_events) = EventRecorder::new(api.clone());
    background_tasks.spawn(recorder.run());
    let reviewer =
        Reviewer::new(review_api, usage_cache.clone(), cache.clone(), pending_events, settings);
    let webhook_router = routes::build_router(reviewer, metrics.clone());
    let admin = AdminState {
        identity: identity.clone(),
        shutdown: shutdown.clone(),
        metrics: metrics.clone(),
    };
    graceful_tasks
        .spawn_on(server.clone().run(review_listener, Some(tls), webhook_router), review_runtime);
    // The probes share the review thread, so that they fail if reviews are blocked.
    graceful_tasks
        .spawn_on(server.run(admin_listener, None, admin::build_router(admin)), review_runtime);
    match reloader {
        Some(reloader) => background_tasks.spawn(reloader.run()),
        None => background_tasks.spawn(self_managed::run(
            api.clone(),
            namespace.clone(),
            lifetimes,
            identity.clone(),
        )),
    };
    if !args.canary_interval.is_zero() {
        let canary = Canary {
            api: api.clone(),
            namespace: namespace.clone(),
            identity,
            metrics: metrics.clone(),
        };
        background_tasks.spawn(canary.run(args.canary_interval));
    }
    if args.stale_pods != StalePodAction::None {
        let repair = RepairContext {
            api: api.clone(),
            enrolment,
            action: args.stale_pods,
            metrics: metrics.clone(),
            shutdown: shutdown.started.clone(),
        };
        background_tasks.spawn(run_controller(repair));
    }
    if !args.replication_kinds.is_empty() {
        let stopping = shutdown.started.clone();
        let runtime = reconcile_runtime.clone();
        graceful_tasks.spawn(
            CleanupController {
                api,
                cache,
                usage_cache,
                consumer_groups: args.consumer_groups,
                policy,
                metrics,
                shutdown: stopping,
                runtime,
            }
            .run(),
        );
    }

    let shutdown_delay = tokio::select! {
        _ = terminate.recv() => args.shutdown_delay,
        // SIGINT comes from a terminal, where no Service routes traffic to the server.
        _ = interrupt.recv() => Duration::ZERO,
        // If a task ends, exit so that the pod restarts instead of appearing healthy.
        Some(ended) = graceful_tasks.join_next() => bail!("a task exited unexpectedly: {ended:?}"),
        Some(ended) = background_tasks.join_next() => bail!("a task exited unexpectedly: {ended:?}"),
    };
    info!("shutting down");
    let drain = async {
        shutdown.started.cancel();
        tokio::time::sleep(shutdown_delay).await;
        shutdown.draining.cancel();
        while graceful_tasks.join_next().await.is_some() {}
    };
    tokio::select! {
        () = drain => Ok(()),
        _ = terminate.recv() => bail!("stopped by a second signal"),
        _ = interrupt.recv() => bail!("stopped by a second signal"),
    }
}
