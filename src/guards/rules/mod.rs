//! Pure rules: what a write removes, which consumers it affects, and the resulting warnings and
//! denials.

pub mod annotation_lint;
pub mod control_annotations;
pub mod destructive_change;
pub mod protect;
pub mod pull_targets;
pub mod replication_warnings;
pub mod warnings;

#[cfg(test)]
mod tests;
