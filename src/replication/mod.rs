//! The replication model, in six pure directories, and the code that reads its input from the
//! cluster.

pub mod cache;
pub mod discovery;
pub mod dry_run;
pub mod dry_run_evaluator;
pub mod evaluate;
pub mod legacy;
pub mod objects;
pub mod read;
pub mod replicator;
pub mod secret_types;
pub mod state;

#[cfg(test)]
pub mod testing;
