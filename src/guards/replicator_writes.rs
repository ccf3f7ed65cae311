//! Checks the writes with which the replicator reacts to the deletion of a source: it deletes the
//! copies, and empties the pull targets. No other client's write is denied here.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tracing::warn;

use super::rules::pull_targets::is_emptying_patch;
use crate::cluster::api::Api;
use crate::cluster::scope::Scope;
use crate::consumers::rules::references::parse_pull_source;
use crate::k8s::kind::Kind;
use crate::k8s::object::{Metadata, Object};
use crate::replication::cache::{Cache, CacheSnapshot};
use crate::replication::evaluate::retention::should_deny_deletion;
use crate::replication::objects::copy::ReplicatedCopy;
use crate::replication::objects::replication_set::ReconcileKey;
use crate::replication::objects::source::Source;
use crate::replication::state::policy::CleanupPolicy;

pub struct ReplicatorWriteGuard {
    pub api: Api,
    pub cache: Arc<Cache>,
    pub policy: CleanupPolicy,
    pub timeout: Duration,
}

impl ReplicatorWriteGuard {
    /// Whether to deny the delete of `object` by `username`. It makes no API request, and waits for
    /// the cache only before the first list has completed.
    pub async fn retains_copy(&self, kind: Kind, object: &Metadata<'_>, username: &str) -> bool {
        if !self.cache.kinds.contains(&kind) || !ReplicatedCopy::has_replicator_annotations(object)
        {
            return false;
        }
        let key = ReconcileKey::new(kind, &object.name);
        let snapshot = self.cache.wait_until_synced(|cache| cache.last_known_snapshot(&key));
        let Ok(snapshot) = timeout(self.timeout, snapshot).await else {
            warn!("cannot check a copy's deletion, because the cache has not synced yet");
            return false;
        };
        self.is_retained_in(&snapshot, object, username)
    }

    /// Like [`retains_copy`](Self::retains_copy), but never waits.
    pub fn is_known_to_retain(&self, kind: Kind, object: &Metadata, username: &str) -> bool {
        let snapshot = self.cache.last_known_snapshot(&ReconcileKey::new(kind, &object.name));
        snapshot.is_some_and(|snapshot| self.is_retained_in(&snapshot, object, username))
    }

    /// Whether the update is the replicator emptying a pull target for a source that the target no
    /// longer names. Returns false if the named source can't be read in time.
    pub async fn empties_former_pull_target(
        &self,
        kind: Kind,
        (old, new): (&Object<'_>, &Object<'_>),
        username: &str,
    ) -> bool {
        let is_replicator =
            || self.cache.replicator().is_some_and(|config| config.has_username(username));
        if !is_emptying_patch(old, new) || !is_replicator() {
            return false;
        }
        let Some(source) = parse_pull_source(kind, &old.metadata) else { return true };
        // The UID is verified first, so that a forged review cannot probe which objects exist.
        let source_exists = async {
            let is_stored = self.api.verify_uid(kind, &old.metadata).await.ok()?;
            let source = self.api.get_metadata(Scope::from(&source), |_| ());
            Some(is_stored && source.await.ok()?.is_some())
        };
        timeout(self.timeout, source_exists).await == Ok(Some(true))
    }

    fn is_retained_in(&self, snapshot: &CacheSnapshot, object: &Metadata, username: &str) -> bool {
        if !snapshot.replicator.has_username(username) {
            return false;
        }
        // The review has the current object, whose keep reason the cache may not show yet.
        let is_source = Source::from_metadata(object).is_some();
        let observed = snapshot.to_observed_state(self.policy);
        ReplicatedCopy::from_metadata(snapshot.key.kind, object, is_source)
            .is_some_and(|copy| should_deny_deletion(&observed, &object.namespace, &copy))
    }
}
