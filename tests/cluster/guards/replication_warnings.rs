//! Tests the warnings for writes that lose a credential by adding or removing a reference between
//! objects. Each warning is also published as an Event.

use serde_json::json;

use crate::support::api::{build_references, encode_base64, get_annotation, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER};
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_named_secret, build_service_account,
    join_names,
};
use crate::support::process::run_command;
use crate::support::programs::cli::{assert_contains_in_order, run_explain};
use crate::support::wait::wait_until;
use crate::support::{
    PROTECT, REPLICATE_FROM, REPLICATE_TO, REPLICATED_FROM_VERSION, REPLICATION_ALLOWED,
    REPLICATION_ALLOWED_NAMESPACES,
};

#[test]
fn warns_about_overwrite_and_protect_denies_first_push() {
    let [platform, conflicting, protected, unprotected] =
        ["platform", "other", "guarded", "exposed"]
            .map(|prefix| Namespace::new_enforced(&LEGACY_CLUSTER, prefix));
    let shared = Namespace::new(&LEGACY_CLUSTER, "shared");
    let build_team_secret = |annotations| {
        merge_json(
            &build_login_secret(annotations),
            &json!({"data": {"password": encode_base64("own")}}),
        )
    };
    protected.create("secrets", &build_team_secret(json!({PROTECT: "true"})));
    unprotected.create("secrets", &build_team_secret(json!({})));
    platform.replicate_to(&[&shared]);
    wait_until_in_inventory(&[&shared]);

    let conflict_reply = LEGACY_CLUSTER.api.post(
        &conflicting.path("secrets?dryRun=All"),
        &build_login_secret(json!({REPLICATE_TO: shared.name})),
    );
    assert_contains_in_order(
        &conflict_reply.assert_ok().warnings.concat(),
        &[&format!(r#"overwrite 1 copy of another source, in "{shared}""#)],
    );
    let add_targets_reply = platform
        .annotate_secret(json!({REPLICATE_TO: format!("{},{unprotected}.*,typo", join_names(&[&shared, &protected]))}));
    let warning = add_targets_reply.warnings.concat();
    assert_contains_in_order(
        &warning,
        &[&format!(
            r#"2 Secrets that the replicator did not create, among others in "{protected}""#
        )],
    );
    assert!(!warning.contains(&unprotected.name), "{warning}");
    platform.wait_for_event_with_reason("WriteWarning", "will overwrite 2 Secrets");
    platform.wait_for_event_with_reason("WriteWarning", r#""typo" matches no namespace"#);
    unprotected.wait_for_event_with_reason("WriteWarning", "the replicator overwrites this Secret");
    let denial = protected.wait_for_event_with_reason(
        "WriteRefused",
        "denies the request to let the replicator overwrite the object",
    );
    assert!(!denial.contains(&platform.name));
    assert_eq!(get_annotation(&protected.find_secret().unwrap(), REPLICATED_FROM_VERSION), None);

    unprotected.annotate_secret(json!({PROTECT: "true"}));
    assert_eq!(platform.set_password("rotated").warnings, [""; 0]);
    platform.wait_for_copies(&[&unprotected]);
    LEGACY_CLUSTER.api.delete(&platform.secret_path()).assert_ok();
}

#[test]
fn warns_when_pull_target_changes_source_or_loses_authorization() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    platform.create(
        "secrets",
        &build_login_secret(
            json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: team.name}),
        ),
    );
    let metadata = json!({"name": LOGIN_SECRET, "annotations": {REPLICATE_FROM: format!("{platform}/{LOGIN_SECRET}"), PROTECT: "true"}});
    team.create("secrets", &json!({"metadata": metadata}));
    wait_until("the pull target to be populated", || {
        team.find_secret().unwrap()["data"].is_object()
    });
    platform.set_password("rotated");
    wait_until("the pull target to have the rotated password", || {
        team.find_secret().unwrap()["data"]["password"] == encode_base64("rotated")
    });

    let dry_run = |namespace: &Namespace, annotations| {
        let patch = json!({"metadata": {"annotations": annotations}});
        CURRENT_CLUSTER
            .api
            .merge_patch(&(namespace.secret_path() + "?dryRun=All"), &patch)
            .assert_ok()
            .warnings
            .concat()
    };
    for from in [json!("other/source"), json!(null)] {
        assert_contains_in_order(
            &dry_run(&team, json!({REPLICATE_FROM: from})),
            &["still tracks the old source", "restart the replicator"],
        );
    }
    assert_eq!(
        dry_run(&platform, json!({REPLICATION_ALLOWED_NAMESPACES: format!("{team},more")})),
        ""
    );
    for narrowed in
        [json!({REPLICATION_ALLOWED_NAMESPACES: "nobody"}), json!({REPLICATION_ALLOWED: null})]
    {
        assert_contains_in_order(
            &dry_run(&platform, narrowed),
            &["stops the updates to 1 pull target", "leaves the current values"],
        );
    }
}

#[test]
fn warns_when_patch_replaces_pull_secrets_but_not_on_removal() {
    let team = Namespace::new_enforced(&CURRENT_CLUSTER, "team");
    team.create(
        "serviceaccounts",
        &merge_json(
            &build_service_account("app"),
            &json!({"imagePullSecrets": build_references(&["a"])}),
        ),
    );
    let patch = |names: &[&str]| {
        let patch = json!({"imagePullSecrets": build_references(names)}).to_string();
        run_command(
            CURRENT_CLUSTER.kubectl().args(["patch", "sa/app", "-n", &team.name, "-p", &patch]),
        )
        .stderr
    };
    assert_contains_in_order(
        &patch(&["b"]),
        &[r#"replaces all of imagePullSecrets, which removes "a""#],
    );
    team.wait_for_event_with_reason("WriteWarning", r#"removes "a""#);
    assert_eq!([patch(&["b", "c"]), patch(&["c"])], ["", ""]);
}

#[test]
fn account_delete_warning_names_unlisted_long_lived_token() {
    let team = Namespace::new_enforced(&LEGACY_CLUSTER, "team");
    let generated_token = team.create_service_account("app");
    let metadata =
        json!({"name": "for-ci", "annotations": {"kubernetes.io/service-account.name": "app"}});
    team.create(
        "secrets",
        &json!({"metadata": metadata, "type": "kubernetes.io/service-account-token"}),
    );
    assert_contains_in_order(
        &run_explain(&LEGACY_CLUSTER, &team, &["sa/app"]),
        &["Tokens Secret for-ci: long-lived"],
    );
    let warning =
        LEGACY_CLUSTER.api.delete(&team.service_account_path("app")).assert_ok().warnings.concat();
    assert!(
        warning.contains(r#"its long-lived token "for-ci""#) && !warning.contains(&generated_token),
        "{warning}"
    );
    team.wait_for_event_with_reason("WriteWarning", "for-ci");
}

#[test]
fn lints_annotations_on_create_and_publishes_event_on_denial() {
    let team = Namespace::new_enforced(&CURRENT_CLUSTER, "team");
    let invalid_key = json!({"replicator.v1.mittwald.de/replicate_to": "a"});
    let invalid_value = json!({"metadata": {"annotations": {PROTECT: "yes"}}});
    for (resource, object, expected) in [
        (
            "secrets",
            build_named_secret("a", invalid_key.clone()),
            "is not one of the replicator's annotations",
        ),
        (
            "secrets",
            merge_json(&build_named_secret("b", json!({})), &invalid_value),
            r#"the value must be "true""#,
        ),
        (
            "configmaps",
            json!({"metadata": {"name": "c", "annotations": invalid_key}}),
            "is not one of",
        ),
        (
            "serviceaccounts",
            merge_json(&build_service_account("d"), &invalid_value),
            r#"the value must be "true""#,
        ),
    ] {
        assert_contains_in_order(
            &CURRENT_CLUSTER.api.post(&team.path(resource), &object).assert_ok().warnings.concat(),
            &[expected],
        );
    }
    wait_until("an Event on each object", || {
        team.list_events_with_reason("WriteWarning").len() == 4
    });

    team.create("secrets", &build_login_secret(json!({PROTECT: "true"})));
    assert_eq!(CURRENT_CLUSTER.api.delete(&team.secret_path()).code, 403);
    assert_contains_in_order(
        &team.wait_for_event_with_reason("WriteRefused", "is protected"),
        &[r#"by "admin""#, "To allow this"],
    );
}

#[test]
fn warns_about_pattern_size_limit_but_not_ordinary_writes() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    let patterns = Vec::from_iter((0..200).map(|index| format!("team-{index}-.{{8}}"))).join(",");
    let reply = CURRENT_CLUSTER.api.post(
        &platform.path("secrets?dryRun=All"),
        &build_named_secret("large", json!({REPLICATE_TO: patterns})),
    );
    let [warning] = &reply.warnings[..] else { panic!("{reply:?}") };
    assert_contains_in_order(warning, &["compile to at least", "over the limit of 16 KiB"]);

    let source = build_login_secret(
        json!({REPLICATE_TO: team.name, "cert-manager.io/certificate-name": "db"}),
    );
    let apply =
        |object| CURRENT_CLUSTER.api.apply(&platform.secret_path(), object).assert_ok().warnings;
    let renewed = merge_json(&source, &json!({"data": {"password": encode_base64("renewed")}}));
    for object in [&source, &source, &renewed, &renewed] {
        assert_eq!(apply(object), [""; 0]);
        platform.wait_for_copies(&[&team]);
    }
    assert_eq!([platform.list_event_messages(), team.list_event_messages()].concat(), [""; 0]);
}
