//! Pure rules: which fields reference an object, and the types that hold its consumers.

pub mod consumers;
mod containers;
pub mod custom_resource;
pub mod groups;
pub mod kinds;
pub mod rate_limiter;
pub mod references;
pub mod usage;

#[cfg(test)]
mod tests;
