//! The cleanup controller: deletes the copies that their source no longer targets, and resyncs the
//! sources whose copies are missing or outdated.
//!
//! # When a copy is deleted
//!
//! A copy is *dropped* once its source no longer targets its namespace: the source was edited or
//! deleted, or the namespace's labels changed. In the last two cases the replicator sends its own
//! delete, which the webhook denies: see `replication::evaluate::retention`. The controller deletes a
//! dropped copy only if all of these conditions are true:
//!
//! 1. The source's namespace is in `enforce` mode, and the source's stored inventory lists the copy
//!    together with the change that dropped it. An inventory that exceeds the size limits is not
//!    stored, and the source's target history is used instead.
//! 2. The copy has no keep reason. For example, it is not protected, ignored, edited, adopted by
//!    another tool or pulled from.
//! 3. The copy is not held. It is held while a consumer references it, while its consumers can't be
//!    listed, and for 10 × `replication.cleanupDelay` after its last consumer has gone, unless
//!    `replication.holdInUse` is `never`. It is also held while its source has a new target that
//!    matches no namespace, if it was re-created and has had no push since, and if the change
//!    dropped more copies than `replication.holdAbove`. Approving the change ends every hold,
//!    except the one for an unmatched target that the approving write adds.
//! 4. The grace period, `replication.cleanupDelay` (30 s by default), has expired. If consumers can
//!    hold the copy, a usage scan that started after the expiry has found none.
//! 5. Every watch is connected, and uncached reads of the sources and the namespace labels match
//!    the cache. The delete request has the copy's UID and `resourceVersion` as preconditions.
//!
//! `replication::evaluate` decides conditions 1 to 3, `rules::action` decides condition 4, and
//! `preconditions` and `apply_delete` check condition 5.
//!
//! # From a watch event to a deletion
//!
//! `controller` queues one key for each replication set (all objects of one kind and name), and
//! `reconcile` runs the last three stages for that key.
//!
//! 1. **Observe.** `observe` applies the watch events to the cache, and
//!    `usage_scanner` lists the consumers of dropped copies.
//! 2. **Evaluate.** `replication::evaluate` gives each copy a `CopyStatus` from the observed state.
//! 3. **Plan.** `rules::plan` combines the statuses with grace periods and backoff into a
//!    `ReconcilePlan`.
//! 4. **Apply.** `apply_inventory`, `apply_resync` and `apply_delete` check their preconditions and
//!    send the planned writes. `publish` then publishes the Events.

mod apply_delete;
mod apply_inventory;
mod apply_resync;
mod context;
pub mod controller;
mod observe;
mod preconditions;
mod publish;
mod reconcile;
mod rules;
mod usage_scanner;

#[cfg(test)]
mod simulation;
