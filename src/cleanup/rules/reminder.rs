//! Schedules the reminders of a hold or a block. The API server deletes an Event after an hour, and
//! a hold or a block can last for days.

use std::time::Duration;

use jiff::Timestamp;

const REMINDER_INTERVAL: Duration = Duration::from_mins(50);

/// One interval of a reminder schedule. An Event is published once in each.
pub struct ReminderPeriod {
    pub index: u64,
    pub remaining: Duration,
}

impl ReminderPeriod {
    pub fn from_elapsed(elapsed: Duration) -> Self {
        let interval_seconds = REMINDER_INTERVAL.as_secs();
        Self {
            index: elapsed.as_secs() / interval_seconds,
            remaining: Duration::from_secs(interval_seconds - elapsed.as_secs() % interval_seconds),
        }
    }

    /// Counts from the creation of the involved object, so that every replica computes the same
    /// period, also after a restart.
    pub fn from_creation_time(created_at: Timestamp, now: Timestamp) -> Self {
        Self::from_elapsed(now.duration_since(created_at).try_into().unwrap_or_default())
    }
}
