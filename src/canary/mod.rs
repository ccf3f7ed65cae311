//! Checks that the API server really calls the webhook, which `failurePolicy: Ignore` would hide.

pub mod check;
pub mod rules;
