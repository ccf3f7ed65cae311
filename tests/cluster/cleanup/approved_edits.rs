//! An approval that is written together with a mistyped target.

use serde_json::json;

use crate::support::cluster::CURRENT_CLUSTER;
use crate::support::fixtures::UsageFixture;
use crate::support::programs::cli::assert_contains_in_order;
use crate::support::{APPROVE, REPLICATE_TO};

#[test]
fn unmatched_target_needs_approval_in_later_write() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    let edit = json!({REPLICATE_TO: format!("{used}x"), APPROVE: "OPS-1"});
    let warnings = platform.annotate_secret(edit).warnings.concat();
    assert_contains_in_order(&warnings, &["will hold 2 copies", "approval in a later write"]);
    let event = platform.wait_for_event_with_reason("CopiesHeld", "Holding 2 copies");
    assert!(event.contains("matches no namespace"), "{event}");
    assert!(used.find_secret().is_some() && unused.find_secret().is_some());

    CURRENT_CLUSTER.run_suggested_command(&event);
    used.wait_until_copy_deleted();
    unused.wait_until_copy_deleted();
}
