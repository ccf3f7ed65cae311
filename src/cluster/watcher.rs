//! A list-and-watch loop that reports when it connects and disconnects.
//!
//! kube's `watcher` reconnects without yielding anything when a watch is interrupted or stops
//! responding. A wrapper around it could not tell when changes are being missed, or when to check
//! for an etcd restore.

use std::pin::pin;
use std::time::Duration;

use futures_util::{AsyncBufRead, AsyncBufReadExt, StreamExt};
use kube::api::{Request, WatchParams};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::api::{Api, ListConsistency, ObjectView};
use super::error::{ApiError, ApiErrorKind, format_root_cause};
use super::scope::Scope;
use crate::backoff::Backoff;

/// The server-side timeout of a watch. A watch that lasts much longer has failed silently.
const WATCH_TIMEOUT_SECONDS: u32 = 45;
const WATCH_TIMEOUT: Duration = Duration::from_secs(WATCH_TIMEOUT_SECONDS as u64);
const WATCH_DEADLINE: Duration = WATCH_TIMEOUT.saturating_add(Duration::from_secs(10));
/// A watch that stayed connected for this long resets the backoff, however it ended.
const MIN_HEALTHY_UPTIME: Duration = Duration::from_secs(5);

pub enum WatchEvent<'a> {
    /// A list has started. A cached object that gets no `Listed` before `ListCompleted` has been
    /// deleted.
    ListStarted,
    Listed(&'a ObjectView<'a>),
    ListCompleted,
    Applied(&'a ObjectView<'a>),
    Deleted(&'a ObjectView<'a>),
    /// The watch is connected and delivers changes.
    Connected,
    /// Changes may be missed until the next `Connected`.
    Disconnected,
    /// A list or a watch has failed, and will be retried. It follows `Disconnected`.
    Failed(&'a ApiError),
}

impl WatchEvent<'_> {
    /// Whether a controller that reads the current state, and caches nothing, must reconcile.
    pub fn is_change(&self) -> bool {
        matches!(self, Self::ListCompleted | Self::Applied(_) | Self::Deleted(_))
    }
}

/// Lists and then watches `scope`, and passes each event to `on_event`. Never returns.
pub async fn list_and_watch(api: &Api, scope: Scope<'_>, on_event: impl FnMut(WatchEvent)) {
    let mut watcher =
        Watcher { api, scope, on_event, resource_version: None, was_interrupted: false };
    let mut backoff = Backoff::default();
    loop {
        let mut connected_at = None;
        let result = watcher.run_once(&mut connected_at).await;
        let uptime = connected_at.map_or_default(|since| since.elapsed());
        watcher.was_interrupted =
            result.is_err() || uptime.abs_diff(WATCH_TIMEOUT) > MIN_HEALTHY_UPTIME;
        if uptime >= MIN_HEALTHY_UPTIME {
            backoff.reset();
            if result.is_ok() {
                continue;
            }
        }
        (watcher.on_event)(WatchEvent::Disconnected);
        let retry_in = backoff.next_delay_with_jitter();
        if let Err(error) = result {
            // Relist if the `resourceVersion` has expired, or if an undecodable event or a timeout
            // may have hidden changes.
            let is_expired = error.is_expired();
            if is_expired || matches!(error.cause, ApiErrorKind::Decode(_) | ApiErrorKind::Timeout)
            {
                watcher.resource_version = None;
            }
            if is_expired {
                debug!(%error, "a watch expired; listing again");
            } else {
                warn!(%error, ?retry_in, "a watch failed");
            }
            (watcher.on_event)(WatchEvent::Failed(&error));
        }
        sleep(retry_in).await;
    }
}

struct Watcher<'a, F> {
    api: &'a Api,
    scope: Scope<'a>,
    on_event: F,
    /// The `resourceVersion` to resume from. `None` forces a list.
    resource_version: Option<String>,
    /// True if the previous watch failed, or did not end at `WATCH_TIMEOUT`.
    was_interrupted: bool,
}

impl<F: FnMut(WatchEvent)> Watcher<'_, F> {
    async fn run_once(&mut self, connected_at: &mut Option<Instant>) -> Result<(), ApiError> {
        let Self { api, scope, .. } = *self;
        if self.was_interrupted {
            self.check_for_restore().await?;
        }
        if self.resource_version.is_none() {
            (self.on_event)(WatchEvent::ListStarted);
            let on_object = |object: &ObjectView| (self.on_event)(WatchEvent::Listed(object));
            self.resource_version =
                Some(api.list_snapshot(scope, ListConsistency::Storage, on_object).await?);
            (self.on_event)(WatchEvent::ListCompleted);
        }
        let mut params = WatchParams::default().timeout(WATCH_TIMEOUT_SECONDS);
        params.field_selector = scope.field_selector();
        let version = self.resource_version.as_deref().unwrap_or_default();
        // `Api::watch` is not used, because it ends an interrupted stream and a complete stream in
        // the same way.
        let objects = api.raw_api(scope)?;
        let request = Request::new(objects.resource_url()).watch(&params, version);
        let request = request.map_err(kube::Error::BuildRequest)?;
        let body = objects.into_client().request_stream(request).await?;
        *connected_at = Some(Instant::now());
        (self.on_event)(WatchEvent::Connected);
        let result = timeout(WATCH_DEADLINE, self.read_events(body)).await;
        result
            .unwrap_or(Err(ApiErrorKind::Timeout))
            .map_err(|cause| api.record_error("watch", scope, cause))
    }

    /// Forces a list if etcd may have been restored. A restored etcd reuses resource versions, and
    /// a resumed watch would skip those changes without an error. A restore is assumed if the
    /// cluster's version is lower than `resource_version`, or if the API server is unavailable: the
    /// cluster's version may have passed `resource_version` by the time that it responds again.
    async fn check_for_restore(&mut self) -> Result<(), ApiError> {
        let parse_version = |version: &Option<String>| version.as_ref()?.parse::<u64>().ok();
        let Some(last_seen_version) = parse_version(&self.resource_version) else { return Ok(()) };
        let head = self.api.get_list_metadata(self.scope).await;
        let may_be_restored = match &head {
            Ok(head) => parse_version(&head.resource_version)
                .is_some_and(|current| current < last_seen_version),
            Err(error) => !matches!(error.code(), Some(400..500)),
        };
        if may_be_restored {
            self.resource_version = None;
            (self.on_event)(WatchEvent::Disconnected);
        }
        head.map(drop)
    }

    async fn read_events(&mut self, body: impl AsyncBufRead) -> Result<(), ApiErrorKind> {
        let mut lines = pin!(body.lines());
        while let Some(line) = lines.next().await {
            let line = line.map_err(|error| ApiErrorKind::Transport(format_root_cause(&error)))?;
            self.dispatch_event(&line)?;
        }
        Ok(())
    }

    fn dispatch_event(&mut self, line: &str) -> Result<(), ApiErrorKind> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            #[serde(borrow)]
            object: &'a RawValue,
        }

        let event: Event = serde_json::from_str(line)?;
        if event.r#type == "ERROR" {
            let status = serde_json::from_str(event.object.get())?;
            return Err(ApiErrorKind::from_status(status, Duration::ZERO));
        }
        let object = ObjectView::parse(event.object.get())?;
        match event.r#type {
            "ADDED" | "MODIFIED" => (self.on_event)(WatchEvent::Applied(&object)),
            "DELETED" => (self.on_event)(WatchEvent::Deleted(&object)),
            _ => {}
        }
        self.resource_version = Some(object.resource_version.clone());
        Ok(())
    }
}
