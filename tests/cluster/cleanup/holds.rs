//! A dropped copy is held while a consumer references it, or while a new target matches no
//! namespace.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::api::get_metadata;
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER, Sandbox, install_and_start};
use crate::support::doubles::consumers::CONSUMER_KINDS;
use crate::support::doubles::replicator::Replicator;
use crate::support::fixtures::{UNMATCHED_PATTERN, UsageFixture};
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_named_secret, join_names,
};
use crate::support::process::{capture_output, find_free_port, run_command, run_with_input};
use crate::support::programs::chart::create_empty_chart;
use crate::support::programs::cli::{
    assert_contains_in_order, build_steward_command as steward_command, list_audit_findings,
    parse_approval_id,
};
use crate::support::steward::Steward;
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{APPROVE, MODE, REPLICATE_FROM, REPLICATE_TO, REPLICATE_TO_MATCHING};

#[test]
fn reports_hold_and_suggested_command_approves_it() {
    let fixture = UsageFixture::new(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, unused } = &fixture;
    let clear_targets =
        ["annotate", "secret", LOGIN_SECRET, &format!("{REPLICATE_TO}="), "--overwrite"];
    let dry_run = fixture
        .run_kubectl(&CURRENT_CLUSTER, &[&clear_targets[..], &["--dry-run=server"]].concat());
    let warning = fixture.run_kubectl(&CURRENT_CLUSTER, &clear_targets);
    assert_eq!(dry_run, warning);
    assert_contains_in_order(
        &warning,
        &[&format!(r#"will hold 1 copy created for "{used}"; 1 is in use"#)],
    );
    assert_contains_in_order(
        &warning,
        &[&format!(r#"delete 1 copy created for "{unused}" in 1s; no consumer was found"#)],
    );

    let event = fixture.assert_used_copy_held();
    assert!(event.starts_with("Warning Holding 1 copy no longer targeted"), "{event}");
    let git_instruction = format!(r#"in Git with {APPROVE}: "{}""#, parse_approval_id(&event));
    assert!(event.contains(&git_instruction) && warning.contains(&git_instruction), "{event}");
    assert_eq!(parse_approval_id(&event), parse_approval_id(&warning));
    let copy_event =
        used.wait_for_event_with_reason("CopyHeld", &format!(r#"It is used by pod "{used}"."#));
    assert!(!copy_event.contains(&platform.name));
    assert_eq!(
        used.list_events_with_reason("CopyHeld")[0]["involvedObject"]["uid"],
        get_metadata(&used.find_secret().unwrap(), "uid")
    );

    let finding = &list_audit_findings(&CURRENT_CLUSTER, &["-n", &used.name])[0];
    assert_eq!((&finding["state"], &finding["prunable"]), (&json!("held"), &json!(false)));

    CURRENT_CLUSTER.run_suggested_command(&event);
    used.wait_until_copy_deleted();
    let approved = format!(r#"Approved by "{}""#, parse_approval_id(&event));
    platform.wait_for_event_with_reason("CopiesDeleted", &approved);
    used.wait_for_event_with_reason("CopyDeleted", &approved);
    CURRENT_CLUSTER.steward.wait_for_log(&format!(r#"approval="{}""#, parse_approval_id(&event)));
}

#[test]
fn holds_copy_in_use_for_every_kind_of_target_edit() {
    let fixture = UsageFixture::new(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, unused } = &fixture;
    let ci = Namespace::new(&CURRENT_CLUSTER, "ci");
    let uid = get_metadata(&used.find_secret().unwrap(), "uid").to_string();
    let build_selector = |namespace: &Namespace| format!("kubernetes.io/metadata.name={namespace}");
    for (before, after) in [
        (format!("{used}.*,{unused}.*,{ci}"), json!({REPLICATE_TO: ci.name})),
        (join_names(&[used, unused]), json!({REPLICATE_TO: ci.name})),
        (join_names(&[used, unused]), json!({REPLICATE_TO: null})),
        (
            join_names(&[used, unused]),
            json!({REPLICATE_TO: null, REPLICATE_TO_MATCHING: build_selector(&ci)}),
        ),
    ] {
        platform.annotate_secret(json!({REPLICATE_TO: before, REPLICATE_TO_MATCHING: null}));
        platform.wait_for_copies(&[used, unused]);
        wait_until_in_inventory(&[used, unused]);
        platform.annotate_secret(after);
        fixture.assert_used_copy_held();
    }
    assert_eq!(get_metadata(&used.find_secret().unwrap(), "uid"), uid);
}

#[test]
fn mistyped_target_holds_unused_copy_until_namespace_exists() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let [ci, monitoring] =
        ["ci", "monitoring"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    platform.replicate_to(&[&ci, &monitoring]);
    wait_until_in_inventory(&[&monitoring]);
    let typo = monitoring.name.replace("ring", "rng");
    let warning =
        platform.annotate_secret(json!({REPLICATE_TO: format!("{ci},{typo}")})).warnings.concat();
    let unmatched_message = format!(r#"the item "{typo}" matches no namespace"#);
    assert_contains_in_order(
        &warning,
        &[&unmatched_message, "will hold 1 copy", "a new target matches no namespace"],
    );
    platform.wait_for_event_with_reason("CopiesHeld", &unmatched_message);
    let copy_event = monitoring.wait_for_event_with_reason("CopyHeld", "No consumer was found.");
    assert!(!copy_event.contains(&typo) && monitoring.find_secret().is_some(), "{copy_event}");

    let _created = Namespace::with_name(&CURRENT_CLUSTER, &typo, json!({}));
    monitoring.wait_until_copy_deleted();
}

#[test]
fn earlier_approval_does_not_cover_another_sources_edit() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&LEGACY_CLUSTER);
    let other = Namespace::new(&LEGACY_CLUSTER, "other");
    other.replicate_to(&[used, unused]);
    platform.set_password("pushed last");
    platform.wait_for_copies(&[used, unused]);
    platform.annotate_secret(json!({REPLICATE_TO: "", APPROVE: "OPS-1"}));
    platform.wait_for_event_with_reason("CopiesKept", "another source targets its namespace");

    other.annotate_secret(json!({REPLICATE_TO: UNMATCHED_PATTERN}));
    platform.wait_for_event_with_reason("CopiesHeld", "Holding 2 copies");
    other.annotate_secret(json!({REPLICATE_TO: ""}));
    unused.wait_until_copy_deleted();
    platform.wait_for_event_with_reason("CopiesHeld", ": 1 in use.");
    assert!(used.find_secret().is_some());
}

#[test]
fn holds_copy_until_ten_delays_after_terminating_pod_is_deleted() {
    let fixture = UsageFixture::new(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, .. } = &fixture;
    let pod = used.path(&format!("pods/{used}"));
    CURRENT_CLUSTER
        .api
        .merge_patch(&pod, &json!({"metadata": {"finalizers": ["example.com/wait"]}}))
        .assert_ok();
    CURRENT_CLUSTER.api.delete(&pod).assert_ok();
    platform.set_targets(&[]);
    fixture.assert_used_copy_held();

    let pod_deleted_at = Instant::now();
    CURRENT_CLUSTER.api.merge_patch(&pod, &json!({"metadata": {"finalizers": null}})).assert_ok();
    used.wait_for_event_with_reason(
        "CopyHeld",
        "until it has had no consumer for 10 times replication.cleanupDelay",
    );
    used.wait_until_copy_deleted();
    assert!(pod_deleted_at.elapsed() >= Duration::from_secs(10));
}

#[test]
fn mistyped_annotation_key_warns_once_and_holds_copy() {
    let fixture = UsageFixture::new(&CURRENT_CLUSTER);
    let mistyped = format!("replicator.v1.mittwald.de/replicate_to={}", fixture.used);
    let annotate_args =
        ["annotate", "secret", LOGIN_SECRET, &format!("{REPLICATE_TO}-"), &mistyped];
    let warning = fixture.run_kubectl(&CURRENT_CLUSTER, &annotate_args);
    assert_eq!(
        warning.matches("is not one of the replicator's annotations").count(),
        1,
        "{warning}"
    );
    fixture.assert_used_copy_held();
}

#[test]
fn storage_class_with_pvc_namespace_template_holds_copy() {
    const NAME: &str = "per-claim";
    // A new server has no cached StorageClasses from earlier tests.
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let team = Namespace::new_enforced(&control_plane, "team");
    let key = "csi.storage.k8s.io/node-stage-secret-name";
    let parameters = json!({key: NAME, format!("{key}space"): "${pvc.namespace}"});
    let class = json!({"metadata": {"name": NAME}, "provisioner": "d", "parameters": parameters});
    control_plane.api.post("/apis/storage.k8s.io/v1/storageclasses", &class).assert_ok();
    platform.create("secrets", &build_named_secret(NAME, json!({REPLICATE_TO: team.name})));
    let [source, copy] =
        [&platform, &team].map(|namespace| namespace.path(&format!("secrets/{NAME}")));
    wait_until("the copy", || control_plane.api.find(&copy).is_some());

    control_plane
        .api
        .merge_patch(&source, &json!({"metadata": {"annotations": {REPLICATE_TO: ""}}}))
        .assert_ok();
    platform.wait_for_event_with_reason("CopiesHeld", ": 1 in use.");
    let finding = &list_audit_findings(&control_plane, &["-n", &team.name])[0];
    assert_eq!((&finding["prunable"], &finding["users"][0]["name"]), (&json!(false), &json!(NAME)));
    wait_until("the guard to warn", || {
        let reply = control_plane.api.delete(&format!("{copy}?dryRun=All"));
        reply.warnings.concat().contains("is used by StorageClass")
    });
}

#[test]
fn helm_upgrade_without_targets_holds_copy_as_dry_run_predicted() {
    let [used, unused] = ["used", "unused"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let fixture = UsageFixture {
        platform: Namespace::new_enforced(&CURRENT_CLUSTER, "platform"),
        used,
        unused,
    };
    let chart = create_empty_chart();
    chart.write(
        "templates/login.yaml",
        build_login_secret(json!({REPLICATE_TO: "{{ join `,` .Values.to }}"})).to_string(),
    );
    let run_helm_upgrade = |values: &[&str]| {
        let arguments = ["upgrade", "--install", "--reset-values", "app", &chart.path("")];
        run_command(
            CURRENT_CLUSTER
                .helm()
                .args(arguments)
                .args(["-n", &fixture.platform.name])
                .args(values),
        )
        .stderr
    };
    run_helm_upgrade(&[&format!("--set=to={{{},{}}}", fixture.used, fixture.unused)]);
    fixture.used.create_consumer("Pod");
    wait_until_in_inventory(&[&fixture.used, &fixture.unused]);
    let clear_targets =
        ["annotate", "secret", LOGIN_SECRET, &format!("{REPLICATE_TO}="), "--overwrite"];
    let dry_run = fixture
        .run_kubectl(&CURRENT_CLUSTER, &[&clear_targets[..], &["--dry-run=server"]].concat());
    assert_contains_in_order(&dry_run, &["will hold 1 copy"]);
    assert_contains_in_order(&run_helm_upgrade(&[]), &["will hold 1 copy"]);
    fixture.assert_used_copy_held();
}

#[test]
fn hold_survives_later_edit_and_source_deletion() {
    let fixture = UsageFixture::new(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, unused } = &fixture;
    let other = Namespace::new(&CURRENT_CLUSTER, "other");
    platform.annotate_secret(json!({REPLICATE_TO: ""}));
    fixture.assert_used_copy_held();
    platform.set_targets(&[unused]);
    platform.wait_for_copies(&[unused]);
    platform.set_targets(&[&other]);
    unused.wait_until_copy_deleted();
    assert!(used.find_secret().is_some());

    CURRENT_CLUSTER.api.delete(&platform.secret_path()).assert_ok();
    CURRENT_CLUSTER.run_suggested_command(
        &used.wait_for_event_with_reason("CopyHeld", "To delete the copy now"),
    );
    assert!(used.find_secret().is_none());
}

#[test]
fn revert_by_force_replace_keeps_held_copy() {
    let fixture = UsageFixture::new(&CURRENT_CLUSTER);
    let UsageFixture { platform, used, unused } = &fixture;
    let uid = get_metadata(&used.find_secret().unwrap(), "uid").to_string();
    platform.annotate_secret(json!({REPLICATE_TO: null}));
    fixture.assert_used_copy_held();
    let reverted =
        build_login_secret(json!({REPLICATE_TO: join_names(&[used, unused])})).to_string();
    run_with_input(
        CURRENT_CLUSTER.kubectl().args(["replace", "--force", "-f-", "-n", &platform.name]),
        &reverted,
    );
    platform.wait_for_copies(&[used, unused]);
    assert_eq!(get_metadata(&used.find_secret().unwrap(), "uid"), uid);
}

#[test]
fn equivalent_target_rewrite_causes_no_warning() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    for annotations in [
        json!({REPLICATE_TO: format!("({unused}|{used})")}),
        json!({REPLICATE_TO: format!("{used}.*,{unused}.*")}),
        json!({REPLICATE_TO: null, REPLICATE_TO_MATCHING: format!("kubernetes.io/metadata.name in ({used},{unused})")}),
    ] {
        assert_eq!(platform.annotate_secret(annotations).warnings, [""; 0]);
        platform.wait_for_copies(&[used, unused]);
    }
    let widened = platform.annotate_secret(json!({REPLICATE_TO: "not-yet"})).warnings;
    assert_eq!(widened, [r#"secret-steward: the item "not-yet" matches no namespace"#]);
}

#[test]
fn each_consumer_kind_holds_copy_until_removed() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let targets = CONSUMER_KINDS.map(|kind| Namespace::new(&CURRENT_CLUSTER, &kind.to_lowercase()));
    platform.replicate_to(&targets.each_ref());
    let consumer_paths: Vec<_> = targets
        .iter()
        .zip(CONSUMER_KINDS)
        .map(|(target, kind)| target.create_consumer(kind))
        .collect();
    platform.annotate_secret(json!({REPLICATE_TO: ""}));
    platform.wait_for_event_with_reason("CopiesHeld", ": 15 in use.");
    for (target, kind) in targets.iter().zip(CONSUMER_KINDS) {
        let event = target.wait_for_event_with_reason("CopyHeld", "It is used by").to_lowercase();
        assert!(event.contains(&format!(r#"{} "{target}""#, kind.to_lowercase())), "{event}");
    }

    // A pod that has terminated is no longer a consumer.
    CURRENT_CLUSTER
        .api
        .merge_patch(
            &format!("{}/status", consumer_paths[0]),
            &json!({"status": {"phase": "Succeeded"}}),
        )
        .assert_ok();
    for path in &consumer_paths[2..] {
        CURRENT_CLUSTER.api.delete(&format!("{path}?propagationPolicy=Background")).assert_ok();
        CURRENT_CLUSTER.api.merge_patch(path, &json!({"metadata": {"finalizers": null}}));
    }
    wait_until_eq(
        || {
            Vec::from_iter(
                targets
                    .iter()
                    .filter(|target| target.find_secret().is_some())
                    .map(|target| &target.name),
            )
        },
        [&targets[1].name],
    );
}

#[test]
fn mention_in_annotation_or_role_holds_copy_without_delete_warning() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let [by_name, cross_namespace, by_volume, by_role, unused] =
        ["named", "afar", "volume", "role", "unused"]
            .map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    let mentioned = [&by_name, &cross_namespace, &by_volume, &by_role];
    // A cluster-scoped consumer applies to every namespace, so no other test may use this name.
    const NAME: &str = "only-mentioned";
    let create_source = |name, targets: &[&Namespace]| {
        platform.create(
            "secrets",
            &build_named_secret(name, json!({REPLICATE_TO: join_names(targets)})),
        )
    };
    create_source(LOGIN_SECRET, &[&by_name, &cross_namespace, &by_role, &unused]);
    create_source(NAME, &[&by_volume]);
    let create_service = |namespace: &Namespace, value: String| {
        let metadata = json!({"name": "s", "annotations": {"haproxy.org/server-ca": value}});
        namespace.create("services", &json!({"metadata": metadata, "spec": {"clusterIP": "None"}}));
    };
    create_service(&by_name, LOGIN_SECRET.into());
    create_service(&platform, format!("{cross_namespace}/{LOGIN_SECRET}"));
    let rules = json!([{"apiGroups": [""], "resources": ["secrets"], "resourceNames": [LOGIN_SECRET], "verbs": ["get"]}]);
    by_role.create("roles", &json!({"metadata": {"name": "reader"}, "rules": rules}));
    let key = "volume.kubernetes.io/provisioner-deletion-secret-name";
    let spec = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/v"}});
    let volume = json!({"metadata": {"name": NAME, "annotations": {key: NAME}}, "spec": spec});
    CURRENT_CLUSTER.api.post("/api/v1/persistentvolumes", &volume).assert_ok();
    let volume_copy_path = by_volume.path(&format!("secrets/{NAME}"));
    wait_until("the volume's copy", || CURRENT_CLUSTER.api.find(&volume_copy_path).is_some());
    platform.wait_for_copies(&[&by_name, &cross_namespace, &by_role, &unused]);
    assert_eq!(
        CURRENT_CLUSTER.api.delete(&(by_name.secret_path() + "?dryRun=All")).assert_ok().warnings,
        [""; 0]
    );

    let clear_targets = json!({"metadata": {"annotations": {REPLICATE_TO: ""}}});
    for name in [LOGIN_SECRET, NAME] {
        CURRENT_CLUSTER
            .api
            .merge_patch(&platform.path(&format!("secrets/{name}")), &clear_targets)
            .assert_ok();
    }
    unused.wait_until_copy_deleted();
    for namespace in mentioned {
        namespace.wait_for_event_with_reason("CopyHeld", "It is used by");
    }
    platform.set_labels(json!({MODE: null})).assert_ok();
    for namespace in mentioned {
        assert_eq!(
            list_audit_findings(&CURRENT_CLUSTER, &["-n", &namespace.name])[0]["prunable"],
            false
        );
    }
}

#[test]
fn keeps_copy_with_pull_target_despite_approval() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    let metadata = json!({"name": "pulled", "annotations": {REPLICATE_FROM: format!("{unused}/{LOGIN_SECRET}")}});
    used.create("secrets", &json!({"metadata": metadata}));
    let other = Namespace::new(&CURRENT_CLUSTER, "other");
    platform.annotate_secret(json!({REPLICATE_TO: other.name, APPROVE: "OPS-1"}));
    platform.wait_for_event("another object's replicate-from names the copy");
    used.wait_until_copy_deleted();
    assert!(unused.find_secret().is_some());
    CURRENT_CLUSTER.api.delete(&used.path("secrets/pulled")).assert_ok();
    unused.wait_until_copy_deleted();
}

#[test]
fn hold_survives_restart_and_reinstall_on_all_replicas() {
    let control_plane = Sandbox::current();
    let mut first_replica = install_and_start(&control_plane, &[], &[]);
    let _replicator = Replicator::start(&control_plane);
    let fixture = UsageFixture::new(&control_plane);
    fixture.platform.annotate_secret(json!({REPLICATE_TO: ""}));
    let event = fixture.assert_used_copy_held();
    first_replica.process.kill();

    let replicas = [first_replica.port, find_free_port()]
        .map(|port| Steward::start(&control_plane, port, &[]));
    for replica in &replicas {
        wait_until_eq(
            || {
                ["copies_held", "cleanup_backlog"]
                    .map(|metric_name| replica.get_metric(metric_name))
            },
            [1.0, 0.0],
        );
    }
    assert!(fixture.used.find_secret().is_some());
    assert_eq!(fixture.platform.list_events_with_reason("CopiesHeld").len(), 1);

    drop(replicas);
    run_command(control_plane.helm().args([
        "uninstall",
        "secret-steward",
        "--namespace=secret-steward",
    ]));
    let restarted = install_and_start(&control_plane, &[], &["--hold-in-use=never"]);
    wait_until_eq(|| restarted.get_metric("copies_held"), 1.0);
    control_plane.run_suggested_command(&event);
    fixture.used.wait_until_copy_deleted();
    wait_until_eq(|| restarted.get_metric("copies_held"), 0.0);
}

#[test]
fn applies_hold_in_use_never_and_hold_above() {
    let control_plane = Sandbox::current();
    let mut steward =
        install_and_start(&control_plane, &[], &["--hold-in-use=never", "--hold-above=2"]);
    let _replicator = Replicator::start(&control_plane);
    let mut restart_steward = |flags: &[&str]| {
        steward.process.kill();
        steward = Steward::start(&control_plane, steward.port, flags);
        wait_until_eq(|| steward.get_metric("cleanup_synced"), 1.0);
    };
    let fixture = UsageFixture::new(&control_plane);
    let UsageFixture { platform, used, unused } = &fixture;
    let other = Namespace::new(&control_plane, "other");
    platform.annotate_secret(json!({REPLICATE_TO: "no-such-namespace"}));
    platform.wait_for_event_with_reason("CopiesHeld", "Holding 2 copies");
    platform.set_targets(&[&other]);
    [used, unused].into_iter().for_each(Namespace::wait_until_copy_deleted);
    fixture.restore_targets();

    restart_steward(&["--hold-above=1"]);
    let warning = platform.set_targets(&[&other]).warnings.concat();
    assert_contains_in_order(
        &warning,
        &["will hold 2 copies", "more copies than replication.holdAbove (1)", "1 is in use"],
    );
    let event = platform.wait_for_event_with_reason(
        "CopiesHeld",
        "a change that drops more copies than replication.holdAbove (1) needs approval",
    );
    unused.wait_for_event_with_reason("CopyHeld", "No consumer was found");
    // After one copy is deleted, the other copy is still held.
    control_plane.api.delete(&used.secret_path()).assert_ok();
    restart_steward(&["--hold-above=1"]);
    platform.wait_for_event_with_reason("CopiesHeld", "Holding 1 copy no longer targeted");
    let backup = control_plane.dir.path("held.json");
    capture_output(
        steward_command(&control_plane).args([
            "prune",
            "-n",
            &unused.name,
            "--yes",
            "--backup",
            &backup,
        ]),
        "",
    );
    assert!(unused.find_secret().is_some());
    control_plane.run_suggested_command(&event);
    unused.wait_until_copy_deleted();
}

#[test]
fn holds_copy_when_consumers_cannot_be_listed() {
    let control_plane = Sandbox::current();
    let kinds = [
        "--set=replication.kinds={secrets,rolebindings}",
        "--replication-kinds=secrets,rolebindings",
    ];
    let _steward = install_and_start(&control_plane, &kinds[..1], &kinds[1..]);
    let _replicator = Replicator::start(&control_plane);
    let UsageFixture { platform, unused, .. } = &UsageFixture::new(&control_plane);
    let role =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"});
    let binding = json!({"metadata": {"name": "viewers", "annotations": {REPLICATE_TO: unused.name}}, "roleRef": role});
    platform.create("rolebindings", &binding);
    wait_until("the RoleBinding's copy", || {
        control_plane.api.find(&unused.path("rolebindings/viewers")).is_some()
    });
    control_plane
        .api
        .merge_patch(
            &platform.path("rolebindings/viewers"),
            &json!({"metadata": {"annotations": {REPLICATE_TO: ""}}}),
        )
        .assert_ok();
    unused.wait_for_event_with_reason("CopyHeld", "Cannot list the consumers of a RoleBinding");

    control_plane.revoke_permission("ingresses");
    let warning = platform.annotate_secret(json!({REPLICATE_TO: ""})).warnings.concat();
    assert_contains_in_order(
        &warning,
        &["will hold 2 copies", "any that is found to be unused; usage is unknown"],
    );
    platform.wait_for_event_with_reason("CopiesHeld", "1 in use and 1 with unknown usage");
    unused.wait_for_event_with_reason("CopyHeld", "Cannot list ingresses");
    assert!(unused.find_secret().is_some());
}

#[test]
fn usage_scans_share_lists_and_skip_approved_edit() {
    let control_plane = Sandbox::current();
    let flags = ["--stale-pods=none", "--canary-interval=0"];
    let steward = install_and_start(&control_plane, &[], &flags);
    let _replicator = Replicator::start(&control_plane);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let targets: Vec<_> = (0..20).map(|_| Namespace::new(&control_plane, "team")).collect();
    let target_refs: Vec<_> = targets.iter().collect();
    platform.replicate_to(&target_refs);
    targets.iter().for_each(|target| drop(target.create_consumer("CronJob")));
    let count_lists_after = |edit: Value, wait_for_outcome: &dyn Fn()| {
        platform.annotate_secret(edit);
        let since = jiff::Timestamp::now();
        wait_for_outcome();
        let requests = control_plane.list_steward_requests_since(since);
        let is_consumer_request = |request: &&Value| {
            !["secrets", "namespaces", "events"]
                .contains(&request["objectRef"]["resource"].as_str().unwrap())
        };
        requests
            .iter()
            .filter(|request| request["verb"] == "list")
            .filter(is_consumer_request)
            .count()
    };

    assert_eq!(
        count_lists_after(
            json!({REPLICATE_TO: join_names(&target_refs[1..]), APPROVE: "OPS-1"}),
            &|| target_refs[0].wait_until_copy_deleted()
        ),
        0
    );
    let wait_for_hold_events = || {
        target_refs[1..]
            .iter()
            .for_each(|target| drop(target.wait_for_event_with_reason("CopyHeld", "CronJob")))
    };
    let started_at = Instant::now();
    let list_count = count_lists_after(json!({REPLICATE_TO: ""}), &wait_for_hold_events);
    // A usage scan sends 19 lists: one for each of the 17 kinds, and two for earlier versions of
    // the Gateway API. One scan runs at the edit, one after the delay, and then one every 2 s.
    assert!(list_count <= 19 * (2 + started_at.elapsed().as_secs() as usize / 2), "{list_count}");
    assert_eq!(steward.get_metric("copies_held"), 19.0);
}
