//! Checks that a copy in use outlasts the deletion of its source and the removal of a label, while a
//! replica is running.

use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::json;

use crate::support::api::{ApiClient, WatchGuard, encode_base64};
use crate::support::control_plane::ControlPlane;
use crate::support::namespace::Namespace;
use crate::support::wait::wait_until;
use crate::support::{ALLOW_PUSH_FROM, MODE, REPLICATE_TO_MATCHING};

pub const CONSUMER_NAMESPACE: &str = "retention-consumer";
const SOURCE_NAMESPACE: &str = "retention-source";
const NAME: &str = "retained";
const RESOURCES: [&str; 2] = ["secrets", "configmaps"];
/// A copy's source is left alone for this long after a copy was lost. A replica with an unresponsive
/// connection takes a minute to observe the next copy's inventory.
const MIN_COPY_AGE: Duration = Duration::from_secs(75);
/// Covers a review that was in flight at a kill, and the latency of the watch.
const OUTAGE_MARGIN: Duration = Duration::from_secs(3);

/// A period in which a review may have reached no working replica.
pub struct Outage {
    pub started_at: Instant,
    pub ended_at: Instant,
}

pub struct RetentionWorkload {
    api: ApiClient,
    rng: Rng,
    started_at: Instant,
    drop_count: u32,
    /// When each deletion of a copy was observed.
    deletion_times: Arc<Mutex<Vec<Instant>>>,
    _watches: [WatchGuard; 2],
    /// Dropping a namespace removes its mode label.
    _namespaces: [Namespace; 2],
}

impl RetentionWorkload {
    pub fn new(control_plane: &ControlPlane, rng: Rng) -> Self {
        let platform =
            Namespace::with_name(control_plane, SOURCE_NAMESPACE, json!({MODE: "enforce"}));
        // Before Kubernetes 1.28, copies are retained only in enrolled namespaces.
        let labels = json!({MODE: "observe", NAME: "true"});
        let consumer = Namespace::with_name(control_plane, CONSUMER_NAMESPACE, labels);
        let opt_in = json!({"metadata": {"annotations": {ALLOW_PUSH_FROM: SOURCE_NAMESPACE}}});
        consumer.api.merge_patch(&format!("/api/v1/namespaces/{consumer}"), &opt_in).assert_ok();
        let volumes = json!([
            {"name": "secret", "secret": {"secretName": NAME}},
            {"name": "config", "configMap": {"name": NAME}},
        ]);
        let spec = json!({"serviceAccountName": "default", "volumes": volumes});
        consumer.create_pod(json!({"name": NAME}), spec);

        let deletion_times = Arc::new(Mutex::new(Vec::new()));
        let watches = RESOURCES.map(|resource| {
            let deletion_times = deletion_times.clone();
            consumer.api.watch(&consumer.path(resource), move |event_type, object| {
                if event_type == "DELETED" && object["metadata"]["name"] == NAME {
                    deletion_times.lock().unwrap().push(Instant::now());
                }
            })
        });
        let workload = Self {
            api: control_plane.api.clone(),
            rng,
            started_at: Instant::now(),
            drop_count: 0,
            deletion_times,
            _watches: watches,
            _namespaces: [platform, consumer],
        };
        workload.create_sources();
        workload
    }

    /// Repeatedly drops the copies, and targets them again after a random time.
    pub fn drop_copies_until(&mut self, deadline: Instant) {
        while Instant::now() < deadline {
            sleep(Duration::from_millis(self.rng.u64(1000..4000)));
            let last_loss_at = self.deletion_times.lock().unwrap().last().copied();
            if last_loss_at.unwrap_or(self.started_at).elapsed() < MIN_COPY_AGE {
                continue;
            }
            let duration = Duration::from_millis(self.rng.u64(0..6000));
            if self.rng.bool() {
                self.delete_sources();
                sleep(duration);
                self.create_sources();
            } else {
                self.set_label(None);
                sleep(duration);
                self.set_label(Some("true"));
            }
            self.drop_count += 1;
        }
    }

    /// Checks that copies were lost only during `outages`, and that they are deleted once their
    /// sources and their consumer are gone.
    pub fn check_promise(&self, outages: &[Outage]) {
        let deletion_times = self.deletion_times.lock().unwrap().clone();
        for deleted_at in &deletion_times {
            let is_covered = |outage: &Outage| {
                (outage.started_at - OUTAGE_MARGIN..outage.ended_at + OUTAGE_MARGIN)
                    .contains(deleted_at)
            };
            assert!(
                outages.iter().any(is_covered),
                "a copy in use was deleted at {}, while a replica was running",
                jiff::Timestamp::now() - deleted_at.elapsed()
            );
        }
        assert!(self.drop_count > 0, "no copy in use was dropped: raise SOAK_SECONDS");
        println!(
            "{} drops of two copies in use; {} copies lost, each during an outage",
            self.drop_count,
            deletion_times.len()
        );

        self.delete_sources();
        let pod_path = format_path(CONSUMER_NAMESPACE, "pods");
        self.api.delete(&format!("{pod_path}/{NAME}?gracePeriodSeconds=0")).assert_ok();
        for resource in RESOURCES {
            let path = format!("{}/{NAME}", format_path(CONSUMER_NAMESPACE, resource));
            wait_until("the unused copy to be deleted", || self.api.find(&path).is_none());
        }
    }

    fn create_sources(&self) {
        let metadata = json!({"name": NAME, "annotations": {REPLICATE_TO_MATCHING: NAME}});
        let source = json!({"metadata": metadata, "data": {"token": encode_base64("fake-token")}});
        for resource in RESOURCES {
            let path = format_path(SOURCE_NAMESPACE, resource);
            wait_until("the source to be created", || {
                [201, 409].contains(&self.api.post(&path, &source).code)
            });
        }
    }

    fn delete_sources(&self) {
        for resource in RESOURCES {
            let path = format!("{}/{NAME}", format_path(SOURCE_NAMESPACE, resource));
            wait_until("the source to be deleted", || {
                [200, 404].contains(&self.api.delete(&path).code)
            });
        }
    }

    fn set_label(&self, value: Option<&str>) {
        let path = format!("/api/v1/namespaces/{CONSUMER_NAMESPACE}");
        let patch = json!({"metadata": {"labels": {NAME: value}}});
        wait_until("the label to be set", || self.api.merge_patch(&path, &patch).code == 200);
    }
}

fn format_path(namespace: &str, resource: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/{resource}")
}
