//! Admission warnings for writes that remove a credential, the enforcement of `protect`, and the
//! denial of the replicator's destructive writes.

pub mod check;
pub mod replication_checks;
pub mod replicator_writes;
pub mod rules;
