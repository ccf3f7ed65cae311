//! A copy that a team has exported and created again with its own value.

use serde_json::json;

use crate::support::APPROVE;
use crate::support::api::{encode_base64, merge_json};
use crate::support::cluster::CURRENT_CLUSTER;
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::Namespace;
use crate::support::programs::cli::assert_contains_in_order;

/// Replaces the copy in `team` with an export that has another password, and waits until the new
/// object is in the inventory.
fn recreate_with_own_password(team: &Namespace) {
    let changes = json!({
        "metadata": {"uid": null, "resourceVersion": null, "managedFields": null},
        "data": {"password": encode_base64("the team's own")},
    });
    let export = merge_json(&team.find_secret().unwrap(), &changes);
    CURRENT_CLUSTER.api.delete(&team.secret_path()).assert_ok();
    team.create("secrets", &export);
    wait_until_in_inventory(&[team]);
}

#[test]
fn recreated_copy_is_held_until_approval_unless_pushed_since() {
    let [pushed, unpushed] = ["a", "b"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    platform.replicate_to(&[&pushed, &unpushed]);
    recreate_with_own_password(&pushed);
    platform.set_password("rotated");
    platform.wait_for_copies(&[&pushed, &unpushed]);
    recreate_with_own_password(&unpushed);

    let warnings = platform.set_targets(&[]).warnings.concat();
    assert_contains_in_order(&warnings, &["will hold 1 copy", &unpushed.name, "re-created"]);
    pushed.wait_until_copy_deleted();
    platform.wait_for_event_with_reason("CopiesHeld", "1 re-created from a backup or an export");
    unpushed.wait_for_event_with_reason("CopyHeld", "may have values that its source lacks");
    let copy = unpushed.find_secret().unwrap();
    assert_eq!(copy["data"]["password"], encode_base64("the team's own"));

    platform.annotate_secret(json!({APPROVE: "OPS-1"}));
    unpushed.wait_until_copy_deleted();
}
