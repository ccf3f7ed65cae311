//! Pure functions that build an explanation or a preview from a cluster snapshot.

pub mod account_change;
pub mod apply;
mod blocked;
mod compare;
mod effects;
pub mod explanation;
mod immutable;
mod legacy;
pub mod protection;
pub mod replication;
mod replicator;
pub mod replicator_change;
pub mod scenarios;
pub mod service_account;
pub mod target_list;
