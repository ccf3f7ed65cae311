//! Tests the cleanup controller with a second replica, an API server restart and missing RBAC
//! permissions.

use serde_json::json;

use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::doubles::replicator::Replicator;
use crate::support::fixtures::TwoCopiesFixture;
use crate::support::namespace::Namespace;
use crate::support::process::find_free_port;
use crate::support::steward::{Steward, install_chart_with_port, wait_until_webhooks_active};
use crate::support::wait::{wait_until, wait_until_eq};

#[test]
fn concurrent_replicas_delete_each_copy_once() {
    let control_plane = Sandbox::current();
    let replicas = [
        install_and_start(&control_plane, &[], &[]),
        Steward::start(&control_plane, find_free_port(), &[]),
    ];
    let _replicator = Replicator::start(&control_plane);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let targets: Vec<_> = (0..30).map(|_| Namespace::new(&control_plane, "target")).collect();
    platform.replicate_to(&targets.iter().collect::<Vec<_>>());
    let sum_metric =
        |metric| replicas.iter().map(|replica| replica.get_metric(metric)).sum::<f64>();
    wait_until_eq(|| sum_metric("cleanup_synced"), 2.0);

    platform.set_targets(&[]);
    targets.iter().for_each(Namespace::wait_until_copy_deleted);
    wait_until_eq(|| sum_metric("cleanup_backlog"), 0.0);
    assert_eq!(sum_metric("copies_deleted_total"), 30.0);
    let parse_deleted_count =
        |event: &String| event.split(' ').nth(1).unwrap().parse::<usize>().unwrap();
    wait_until_eq(
        || platform.list_cleanup_events().iter().map(parse_deleted_count).sum::<usize>(),
        30,
    );
    assert_eq!(
        replicas
            .iter()
            .map(|replica| replica.find_log_lines("deleted a copy").len())
            .sum::<usize>(),
        30
    );
}

#[test]
fn cleanup_recovers_after_api_server_restart_and_watch_expiry() {
    let control_plane = Sandbox::legacy();
    let TwoCopiesFixture { platform, team_a: team_b, team_b: team_c, steward, mut replicator } =
        TwoCopiesFixture::new(&control_plane, "1s");
    // With the replicator stopped, only secret-steward can delete a copy.
    replicator.stop();
    let paused_replica = Steward::start(&control_plane, find_free_port(), &[]);
    wait_until_eq(|| paused_replica.get_metric("cleanup_synced"), 1.0);
    paused_replica.process.send_signal("STOP");
    platform.set_targets(&[&team_b, &team_c, &team_c]);

    control_plane.restart_api_server();
    wait_until_webhooks_active(&control_plane);
    platform.set_targets(&[&team_c]);
    team_b.wait_until_copy_deleted();

    // The paused replica resumes its watch from a `resourceVersion` that the restarted API server
    // no longer has. Only a relist can show that the source was deleted.
    platform.set_targets(&[&team_c, &team_c]);
    drop(steward);
    control_plane.api.delete(&platform.secret_path()).assert_ok();
    paused_replica.process.send_signal("CONT");
    paused_replica.wait_for_log("a watch expired");
    team_c.wait_until_copy_deleted();
}

#[test]
fn logs_missing_rbac_and_retries_with_backoff() {
    const CLUSTER_ROLE_PATH: &str =
        "/apis/rbac.authorization.k8s.io/v1/clusterroles/secret-steward";
    let control_plane = Sandbox::current();
    let TwoCopiesFixture { platform, team_a: team_b, team_b: team_c, steward, .. } =
        &TwoCopiesFixture::new(&control_plane, "1s");
    // Disables the stale pod controller and the guards, whose RBAC rules also grant `list`.
    install_chart_with_port(
        &control_plane,
        steward.port,
        &["--set=stalePods.action=none,guards.enabled=false"],
    );
    let grant_verbs = |verbs| {
        control_plane
            .api
            .json_patch(
                CLUSTER_ROLE_PATH,
                &json!([{"op": "replace", "path": "/rules/1/verbs", "value": verbs}]),
            )
            .assert_ok()
    };

    grant_verbs(["get", "list", "watch"]);
    platform.set_targets(&[team_c]);
    let list_failures =
        || steward.find_log_lines(&format!("error=cannot delete secrets {team_b}/db-login"));
    wait_until("four failed deletes", || list_failures().len() >= 4);
    for (line, min_seconds) in list_failures().iter().zip([0.25, 0.75, 2.25, 6.75]) {
        let retry_delay =
            humantime::parse_duration(line.rsplit_once("retry_in=").unwrap().1).unwrap();
        assert!(
            line.contains("forbidden")
                && (min_seconds..min_seconds * 1.25).contains(&retry_delay.as_secs_f32()),
            "{line}"
        );
    }
    assert!(steward.get_metric(r#"api_errors_total{verb="delete",resource="secrets"}"#) >= 4.0);

    grant_verbs(["get", "watch", "delete"]);
    let unsynced_replica = Steward::start(&control_plane, find_free_port(), &[]);
    unsynced_replica.wait_for_log("cannot list secrets");
    assert_eq!(unsynced_replica.get_metric("cleanup_synced"), 0.0);

    install_chart_with_port(&control_plane, steward.port, &["--reset-values", "--force-conflicts"]);
    wait_until_eq(|| unsynced_replica.get_metric("cleanup_synced"), 1.0);
    team_b.wait_until_copy_deleted();
}
