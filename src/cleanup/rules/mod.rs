//! The plan stage: pure logic that turns an evaluation into writes, Events and a requeue time.

mod action;
mod blocked;
pub mod custom_resource_scan;
pub mod events;
pub mod inventory_writes;
pub mod plan;
pub mod reminder;
pub mod resync;
pub mod retry;
pub mod usage_scan;
