//! Tests that the guards cover a Secret's consumers, copies, values and ServiceAccount references.

use serde_json::{Value, json};

use crate::support::api::{ApiResponse, build_references, encode_base64, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER, Sandbox, install_and_start};
use crate::support::doubles::consumers::CONSUMER_KINDS;
use crate::support::doubles::workloads::POD_SERVICE_ACCOUNT;
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_named_secret, build_service_account,
    join_names,
};
use crate::support::process::{capture_output, run_with_input};
use crate::support::wait::{wait_until, wait_until_eq, wait_until_some};
use crate::support::{
    PROTECT, REPLICATE_FROM, REPLICATE_TO, REPLICATION_ALLOWED, REPLICATION_ALLOWED_NAMESPACES,
    ROLE_ARN,
};

fn add_dry_run(path: String) -> String {
    path + "?dryRun=All"
}

/// Repeats `write` until its warnings contain `expected`, and returns them. During a burst of
/// reviews, which other tests can cause, the webhook briefly reuses a cached usage scan.
#[track_caller]
fn wait_for_warning(write: impl Fn() -> ApiResponse, expected: &str) -> String {
    wait_until_some(&format!("a warning that contains {expected:?}"), || {
        Some(write().assert_ok().warnings.concat()).filter(|warnings| warnings.contains(expected))
    })
}

#[test]
fn reapplying_placeholder_warns_and_is_denied_if_protected() {
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "placeholder");
    let data = json!({"tls.crt": encode_base64("certificate"), "tls.key": ""});
    let placeholder = merge_json(
        &build_login_secret(json!({})),
        &json!({"type": "kubernetes.io/tls", "data": null}),
    );
    let placeholder = merge_json(&placeholder, &json!({"data": data})).to_string();
    let apply = |flags: &[&str]| {
        capture_output(
            CURRENT_CLUSTER.kubectl().args(["apply", "-f-", "-n", &namespace.name]).args(flags),
            &placeholder,
        )
    };
    let set_tls_key = || {
        CURRENT_CLUSTER
            .api
            .merge_patch(
                &namespace.secret_path(),
                &json!({"data": {"tls.key": encode_base64("key")}}),
            )
            .assert_ok()
    };
    assert!(!(apply(&[]).stderr + &apply(&[]).stderr).contains("secret-steward"));
    for flags in [&[][..], &["--server-side", "--force-conflicts"]] {
        assert!(!set_tls_key().warnings.concat().contains("secret-steward"));
        let result = apply(flags);
        assert!(
            result.stderr.contains(r#"this write empties the key "tls.key""#),
            "{}",
            result.stderr
        );
    }

    set_tls_key();
    namespace.annotate_secret(json!({PROTECT: "true"}));
    let result = apply(&[]);
    assert!(
        result.code == Some(1)
            && result.stderr.contains(r#"denies the request to drop the key "tls.key""#)
    );
    assert_eq!(namespace.find_secret().unwrap()["data"]["tls.key"], encode_base64("key"));
}

#[test]
fn secret_delete_warning_names_every_consumer_kind() {
    // Consumers outside the namespace are scanned once a minute, so they must exist before the
    // first review.
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let namespaces = CONSUMER_KINDS.map(|kind| {
        let namespace = Namespace::new_enforced(&control_plane, "guarded");
        namespace.create("secrets", &build_login_secret(json!({})));
        namespace.create_consumer(kind);
        namespace
    });
    for (kind, namespace) in CONSUMER_KINDS.into_iter().zip(&namespaces) {
        let noun = if kind == "Pod" { "pod" } else { kind };
        wait_for_warning(
            || control_plane.api.delete(&add_dry_run(namespace.secret_path())),
            &format!(r#"is used by {noun} "{namespace}""#),
        );
    }
}

#[test]
fn source_delete_or_key_removal_reports_used_copies_without_consumer_names() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let [all_keys, one_key, unused] =
        ["whole", "one-key", "idle"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    platform.replicate_to(&[&all_keys, &one_key, &unused]);
    let delete = || CURRENT_CLUSTER.api.delete(&add_dry_run(platform.secret_path()));
    assert_eq!(delete().assert_ok().warnings, [""; 0]);

    all_keys.create_consumer("Deployment");
    let volumes = json!([{"name": "v", "secret": {"secretName": LOGIN_SECRET, "items": [{"key": "password", "path": "p"}]}}]);
    one_key.create_workload(
        "deployments",
        "hidden",
        json!({"template": {"spec": {"volumes": volumes}}}),
    );
    let metadata = json!({"name": "hidden", "annotations": {REPLICATE_FROM: format!("{platform}/{LOGIN_SECRET}")}});
    unused.create("secrets", &json!({"metadata": metadata}));
    let drop_key = |key: &str| {
        CURRENT_CLUSTER
            .api
            .merge_patch(&add_dry_run(platform.secret_path()), &json!({"data": {key: null}}))
    };
    wait_for_warning(delete, "is used by 1 pull target outside this namespace");
    let warnings = [
        wait_for_warning(delete, "2 copies will be held"),
        wait_for_warning(
            || drop_key("password"),
            r#"2 in use. The copies lose the key "password" too"#,
        ),
        wait_for_warning(
            || drop_key("username"),
            r#"1 in use. The copies lose the key "username" too"#,
        ),
    ];
    // Only the warning about held copies names namespaces, which the source's `replicate-to` lists anyway.
    let [hold_warning, other_warnings @ ..] = &warnings;
    for name in [&all_keys.name, &one_key.name] {
        assert!(hold_warning.contains(name), "{hold_warning}");
        assert!(!other_warnings.concat().contains(name), "{warnings:?}");
    }
    for name in [&unused.name, "hidden"] {
        assert!(!warnings.concat().contains(name), "{warnings:?}");
    }
}

#[test]
fn key_removal_counts_outdated_copy_but_not_dropped_copy() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &["--cleanup-delay=1h"]);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let [outdated, dropped] =
        ["behind", "dropped"].map(|prefix| Namespace::new(&control_plane, prefix));
    let source = platform.create(
        "secrets",
        &build_login_secret(json!({REPLICATE_TO: join_names(&[&outdated, &dropped])})),
    );
    for team in [&outdated, &dropped] {
        team.create_copy(&source);
        team.create_consumer("Deployment");
    }
    // No replicator runs in this test, so both copies keep the source's first version.
    platform.set_targets(&[&outdated]);
    let drop_key = || {
        control_plane
            .api
            .merge_patch(&add_dry_run(platform.secret_path()), &json!({"data": {"password": null}}))
    };
    wait_for_warning(drop_key, "has 1 copy in other namespaces, 1 in use");
    let key_and_targets_patch =
        json!({"data": {"password": null}, "metadata": {"annotations": {REPLICATE_TO: null}}});
    let warnings = control_plane
        .api
        .merge_patch(&add_dry_run(platform.secret_path()), &key_and_targets_patch)
        .assert_ok()
        .warnings
        .concat();
    assert!(!warnings.contains("the key"), "{warnings}");

    let delete = || control_plane.api.delete(&add_dry_run(platform.secret_path()));
    // Without a replicator's Deployment, retention is off.
    wait_for_warning(delete, "the replicator will immediately delete or empty 1 copy in use");
}

#[test]
fn warns_about_invalid_protect_value() {
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "unprotected");
    namespace.create("secrets", &build_login_secret(json!({})));
    let warnings = namespace.annotate_secret(json!({PROTECT: "yes"})).warnings;
    assert_eq!(
        warnings,
        [format!(r#"secret-steward: {PROTECT} has no effect: the value must be "true""#)]
    );
}

#[test]
fn guards_config_map_source() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let team = Namespace::new(&CURRENT_CLUSTER, "team");
    let metadata = json!({"name": "roots", "annotations": {REPLICATE_TO: join_names(&[&team])}});
    platform.create("configmaps", &json!({"metadata": metadata, "data": {"a": "1", "b": "2"}}));
    let volumes = json!([{"name": "v", "configMap": {"name": "roots"}}]);
    team.create_workload("deployments", "app", json!({"template": {"spec": {"volumes": volumes}}}));
    let path = add_dry_run(platform.path("configmaps/roots"));
    wait_for_warning(|| CURRENT_CLUSTER.api.delete(&path), "1 copy will be held");
    wait_for_warning(
        || CURRENT_CLUSTER.api.merge_patch(&path, &json!({"data": {"b": null}})),
        r#"The copy loses the key "b""#,
    );
}

#[test]
fn removing_all_keys_warns_without_consumers() {
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "emptied");
    namespace.create("secrets", &build_login_secret(json!({})));
    let warnings = CURRENT_CLUSTER
        .api
        .merge_patch(&namespace.secret_path(), &json!({"data": null}))
        .assert_ok()
        .warnings;
    let expected = r#"secret-steward: this write leaves the Secret with no values: it removes the keys "password", "username""#;
    assert_eq!(warnings, [expected]);
}

#[test]
fn forced_account_replace_names_manual_references_of_unused_account() {
    let namespace = Namespace::new_enforced(&LEGACY_CLUSTER, "linked");
    let token = namespace.create_service_account("app");
    let replace = || {
        let flags = ["replace", "--force", "--validate=false", "-f-", "-n", &namespace.name];
        run_with_input(
            LEGACY_CLUSTER.kubectl().args(flags),
            &build_service_account("app").to_string(),
        )
        .stderr
    };
    let secret_references = json!({"secrets": build_references(&[&token, "app-token-admin"]), "imagePullSecrets": [{"name": "registry"}]});
    LEGACY_CLUSTER
        .api
        .merge_patch(&namespace.service_account_path("app"), &secret_references)
        .assert_ok();
    let expected =
        r#"removes its references to the Secrets "app-token-admin", "registry". A re-created"#;
    let warning = replace();
    assert!(warning.contains(expected), "{warning}");
    namespace.wait_for_token("app");
    assert!(!replace().contains("its references"));
}

#[test]
fn deleting_secret_of_previous_revision_does_not_warn() {
    for resource in ["deployments", "statefulsets"] {
        let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "rollout");
        namespace.create("serviceaccounts", &build_service_account(POD_SERVICE_ACCOUNT));
        let create_secret_and_spec = |name: &str| {
            namespace.create("secrets", &build_named_secret(name, json!({})));
            let volumes = json!([{"name": "db", "secret": {"secretName": name}}]);
            json!({"template": {"spec": {"volumes": volumes}}})
        };
        let get_delete_warnings = |name: &str| {
            let path = namespace.path(&format!("secrets/{name}?dryRun=All"));
            CURRENT_CLUSTER.api.delete(&path).assert_ok().warnings.concat()
        };
        namespace.create_workload(resource, "web", create_secret_and_spec("db-7g4h"));
        wait_until("the workload's pod", || !namespace.list_pods().is_empty());
        wait_until("a warning for the old Secret", || {
            get_delete_warnings("db-7g4h").contains("is used by")
        });

        // No pod becomes ready, so the rollout keeps the old pod.
        let path = format!("{}/web", namespace.workload_path(resource));
        CURRENT_CLUSTER
            .api
            .merge_patch(&path, &json!({"spec": create_secret_and_spec("db-k9m2")}))
            .assert_ok();
        wait_until_eq(|| get_delete_warnings("db-7g4h"), "");
        wait_until("a warning for the new Secret", || {
            get_delete_warnings("db-k9m2").contains("is used by")
        });
    }
}

#[test]
fn replicator_may_remove_protected_keys_after_source_deletion() {
    let [platform, push_target, pull_target] = ["platform", "pushed", "pulling"]
        .map(|prefix| Namespace::new_enforced(&LEGACY_CLUSTER, prefix));
    let own_data = json!({"own": encode_base64("x")});
    push_target.create("secrets", &json!({"metadata": {"name": LOGIN_SECRET}, "data": own_data}));
    platform.create_source(
        json!({REPLICATE_TO: push_target.name, REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: pull_target.name}),
        &[&push_target],
    );
    push_target.annotate_secret(json!({PROTECT: "true"}));
    let annotations =
        json!({PROTECT: "true", REPLICATE_FROM: format!("{platform}/{LOGIN_SECRET}")});
    let metadata = json!({"name": LOGIN_SECRET, "annotations": annotations});
    pull_target.create("secrets", &json!({"metadata": metadata, "data": {"placeholder": ""}}));
    platform.wait_for_copies(&[&pull_target]);
    // While the source exists, the same patch is denied as an accidental key removal.
    assert_eq!(
        LEGACY_CLUSTER.api.merge_patch(&pull_target.secret_path(), &json!({"data": null})).code,
        403
    );

    LEGACY_CLUSTER.api.delete(&platform.secret_path()).assert_ok();
    let get_data = || {
        [&push_target, &pull_target]
            .map(|namespace| namespace.find_secret().unwrap()["data"].take())
    };
    wait_until("the replicated keys to be removed", || {
        get_data() == [own_data.clone(), Value::Null]
    });
}

#[test]
fn unused_service_account_delete_warns_about_links() {
    let team = Namespace::new_enforced(&CURRENT_CLUSTER, "team");
    let links = json!({"metadata": {"annotations": {ROLE_ARN: "role"}}, "secrets": [{"name": "git-login"}]});
    team.create("serviceaccounts", &merge_json(&build_service_account("pipeline"), &links));
    let replace = || {
        let arguments = ["replace", "--force", "-f-", "-n", &team.name];
        let manifest = build_service_account("pipeline").to_string();
        run_with_input(CURRENT_CLUSTER.kubectl().args(arguments), &manifest).stderr
    };
    let warnings = replace();
    assert!(warnings.contains("git-login") && warnings.contains(ROLE_ARN), "{warnings}");
    assert_eq!(replace(), "");
}
