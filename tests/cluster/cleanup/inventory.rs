//! A lost inventory deletes nothing, a forged inventory is ignored, and an unchanged inventory is
//! not written.

use serde_json::{Value, json};

use crate::support::api::{get_annotation, get_metadata};
use crate::support::cluster::Sandbox;
use crate::support::doubles::replicator::Generation;
use crate::support::fixtures::TwoCopiesFixture;
use crate::support::inventory::{
    INVENTORIES_PATH, STEWARD_CONFIG_MAPS_PATH, find_inventory, wait_until_in_inventory,
};
use crate::support::namespace::Namespace;
use crate::support::process::find_free_port;
use crate::support::programs::cli::list_audit_findings;
use crate::support::steward::Steward;
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{REPLICATE_TO, REPLICATED_FROM_VERSION};

#[test]
fn rewrites_lost_inventory_and_deletes_nothing() {
    let control_plane = Sandbox::current();
    let mut fixture = TwoCopiesFixture::new(&control_plane, "1s");
    fixture.while_server_stopped(
        &control_plane,
        |TwoCopiesFixture { platform, team_b, .. }| {
            control_plane.api.delete(INVENTORIES_PATH).assert_ok();
            platform.set_targets(&[team_b]);
        },
    );
    wait_until_in_inventory(&[&fixture.team_b]);
    assert_eq!(fixture.steward.get_metric("cleanup_backlog"), 0.0);
    assert_eq!(
        list_audit_findings(&control_plane, &["-n", &fixture.team_a.name])[0]["prunable"],
        true
    );
}

#[test]
fn ignores_inventory_forged_through_replicator() {
    let control_plane = Sandbox::current();
    let mut fixture = TwoCopiesFixture::with_generation(&control_plane, "1s", Generation::Legacy);
    let tenant = Namespace::new(&control_plane, "tenant");
    let inventory = find_inventory(
        &control_plane.api,
        get_metadata(&fixture.team_a.find_secret().unwrap(), "uid"),
    )
    .unwrap();
    let name = get_metadata(&inventory, "name");
    let path = format!("{STEWARD_CONFIG_MAPS_PATH}/{name}");
    let is_forged = || {
        control_plane.api.find(&path).is_some_and(|config_map| {
            get_annotation(&config_map, REPLICATED_FROM_VERSION).is_some()
        })
    };
    // The forged inventory lists the copy in `team_a`, which the source is about to drop.
    fixture.while_server_stopped(&control_plane, |TwoCopiesFixture { platform, team_b, .. }| {
        let labels = &inventory["metadata"]["labels"];
        let metadata =
            json!({"name": name, "labels": labels, "annotations": {REPLICATE_TO: "secret-steward"}});
        tenant.create("configmaps", &json!({"metadata": metadata, "data": inventory["data"]}));
        wait_until("the forged inventory to be pushed", is_forged);
        platform.set_targets(&[team_b]);
    });
    wait_until("the forged inventory to be replaced", || !is_forged());
    wait_until_in_inventory(&[&fixture.team_b]);
    assert_eq!(
        find_inventory(
            &control_plane.api,
            get_metadata(&fixture.team_a.find_secret().unwrap(), "uid")
        ),
        None
    );
    let remove_targets = json!({"metadata": {"annotations": {REPLICATE_TO: null}}});
    control_plane
        .api
        .merge_patch(&tenant.path(&format!("configmaps/{name}")), &remove_targets)
        .assert_ok();
}

#[test]
fn rotation_and_second_replica_cause_no_writes() {
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a, team_b, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    let since = jiff::Timestamp::now();
    let second_replica = Steward::start(&control_plane, find_free_port(), &[]);
    wait_until_eq(|| second_replica.get_metric("cleanup_synced"), 1.0);
    for password in ["one", "two", "three"] {
        platform.set_password(password);
        platform.wait_for_copies(&[team_a, team_b]);
    }
    wait_until_eq(|| second_replica.get_metric("copies_missing"), 0.0);
    let is_cleanup_write = |request: &Value| {
        let is_dry_run = request["requestURI"].as_str().unwrap().contains("dryRun");
        let resource = request["objectRef"]["resource"].as_str().unwrap_or_default();
        !["get", "list", "watch"].contains(&request["verb"].as_str().unwrap())
            && ["configmaps", "secrets"].contains(&resource)
            && !is_dry_run
    };
    let mut requests = control_plane.list_steward_requests_since(since);
    requests.retain(is_cleanup_write);
    assert_eq!(requests, [Value::Null; 0]);
}
