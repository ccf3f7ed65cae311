//! The dry run of a write: its effect on a source's target history and on its copies.

pub mod added_targets;
pub mod affected_copies;
pub mod edit_warning;
pub mod source_deletion;
pub mod source_edit;
pub mod source_write;
