//! Parses a document into the objects, namespace labels and consumers that it declares.

pub mod account;
pub mod document;
pub mod manifest;
pub mod operators;
pub mod prune_exemption;
pub mod replicator;
pub mod set;
