//! The evaluation: a pure function from the observed state to the status of each copy and pull
//! target.
//!
//! To see when a copy is deleted, read `membership.rs`, `dropped.rs` and `hold.rs`, in that order.

pub mod copy_state;
mod delivery;
mod dropped;
pub mod evaluation;
pub mod hold;
mod leftovers;
mod membership;
pub mod observed_state;
pub mod pulls;
pub mod remediation;
pub mod replicator_deletions;
pub mod restarts;
pub mod retention;
pub mod status;
mod tracking;

#[cfg(test)]
mod tests;
