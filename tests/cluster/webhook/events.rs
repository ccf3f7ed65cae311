//! Tests the Events that admission reviews publish for clients that do not display warnings.

use serde_json::{Value, json};

use crate::support::ROLE_ARN;
use crate::support::api::{get_metadata, merge_json};
use crate::support::cluster::CURRENT_CLUSTER;
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_service_account,
};
use crate::support::programs::cli::assert_contains_in_order;
use crate::support::service_accounts::build_secret_lists;
use crate::support::steward::{build_admission_review, get_ca_bundle};
use crate::support::wait::{wait_until, wait_until_eq};
use crate::support::{MODE, PROTECT};

fn create_observed_namespace() -> Namespace {
    let namespace = Namespace::with_labels(&CURRENT_CLUSTER, "observed", json!({MODE: "observe"}));
    namespace.create("secrets", &build_login_secret(json!({PROTECT: "true"})));
    wait_until("the mode label to take effect", || {
        !CURRENT_CLUSTER
            .api
            .delete(&format!("{}?dryRun=All", namespace.secret_path()))
            .warnings
            .is_empty()
    });
    namespace
}

/// Adds a pull secret to the ServiceAccount `app`, and returns the stored ServiceAccount.
fn add_pull_secret(namespace: &Namespace) -> Value {
    CURRENT_CLUSTER
        .api
        .merge_patch(
            &namespace.service_account_path("app"),
            &build_secret_lists(&[], &["registry"]),
        )
        .json()
}

#[test]
fn observe_mode_publishes_event_with_username() {
    let namespace = create_observed_namespace();
    let plain = Namespace::new(&CURRENT_CLUSTER, "plain");
    namespace.create("serviceaccounts", &build_service_account("app"));
    let stored = add_pull_secret(&namespace);
    CURRENT_CLUSTER
        .api
        .put(&namespace.service_account_path("app"), &build_service_account("app"))
        .assert_ok();
    assert_contains_in_order(
        &namespace.wait_for_event_with_reason("EnforceWouldAct", "registry"),
        &[r#"Warning On a write by "admin": "#, r#"would keep "registry""#],
    );
    assert_eq!(
        namespace.list_events_with_reason("EnforceWouldAct")[0]["involvedObject"]["uid"],
        get_metadata(&stored, "uid")
    );

    CURRENT_CLUSTER.api.delete(&namespace.secret_path()).assert_ok();
    assert_contains_in_order(
        &namespace.wait_for_event_with_reason("EnforceWouldRefuse", LOGIN_SECRET),
        &[r#""admin""#, "would deny the request to delete it"],
    );
    namespace.replicate_to(&[&plain]);
    namespace.set_targets(&[]);
    namespace.wait_for_event_with_reason("EnforceWouldAct", "would delete 1 copy");
}

#[test]
fn replace_without_cloud_identity_publishes_event_in_both_modes() {
    for (mode, reason) in [("observe", "CloudIdentityLost"), ("enforce", "CloudIdentityKept")] {
        let namespace = Namespace::with_labels(&CURRENT_CLUSTER, mode, json!({MODE: mode}));
        namespace.create(
            "serviceaccounts",
            &merge_json(
                &build_service_account("app"),
                &json!({"metadata": {"annotations": {ROLE_ARN: "arn:1"}}}),
            ),
        );
        CURRENT_CLUSTER
            .api
            .put(&namespace.service_account_path("app"), &build_service_account("app"))
            .assert_ok();
        assert_contains_in_order(
            &namespace.wait_for_event_with_reason(reason, ROLE_ARN),
            &[r#"by "admin""#],
        );
    }
}

#[test]
fn skips_events_for_dry_run_and_forged_review_and_aggregates_repeats() {
    const ROUNDS: usize = 60;
    let namespace = create_observed_namespace();
    namespace.create("serviceaccounts", &build_service_account("app"));
    let path = namespace.service_account_path("app");
    let stored = add_pull_secret(&namespace);
    assert_ne!(
        CURRENT_CLUSTER
            .api
            .put(&format!("{path}?dryRun=All"), &build_service_account("app"))
            .assert_ok()
            .warnings,
        [""; 0]
    );

    let client = CURRENT_CLUSTER.steward.build_client(&get_ca_bundle(&CURRENT_CLUSTER));
    let wrong_uid = json!({"metadata": {"uid": "guessed"}});
    let post_forged_review = |route: &str,
                              resource: &str,
                              operation: &str,
                              old: &Value,
                              new: &Value| {
        let request = json!({"request": {"namespace": namespace.name, "operation": operation, "userInfo": {"username": "forger"}}});
        client
            .post(
                route,
                &merge_json(
                    &build_admission_review(resource, &merge_json(old, &wrong_uid), new),
                    &request,
                ),
            )
            .assert_ok()
            .text
    };
    assert!(
        post_forged_review(
            "/mutate/observe",
            "serviceaccounts",
            "UPDATE",
            &stored,
            &build_service_account("app")
        )
        .contains("would keep")
    );
    post_forged_review(
        "/mutate/observe",
        "serviceaccounts",
        "DELETE",
        &stored,
        &build_service_account("app"),
    );
    assert!(
        post_forged_review(
            "/validate/observe",
            "secrets",
            "DELETE",
            &namespace.find_secret().unwrap(),
            &Value::Null
        )
        .contains("would deny")
    );

    for _ in 0..ROUNDS {
        CURRENT_CLUSTER.api.put(&path, &build_service_account("app")).assert_ok();
        add_pull_secret(&namespace);
    }
    // Events are published in order, so an Event from the dry run or from a forged review would
    // exist before this count is reached.
    wait_until_eq(
        || {
            Value::from_iter(
                namespace
                    .list_events_with_reason("EnforceWouldAct")
                    .iter()
                    .map(|event| event["count"].clone()),
            )
        },
        json!([ROUNDS]),
    );
    assert_eq!(namespace.list_event_messages().len(), 1);
    let requests = CURRENT_CLUSTER
        .list_steward_requests()
        .into_iter()
        .map(|mut audit_event| audit_event["objectRef"].take());
    let event_write_count = requests
        .filter(|object_ref| {
            object_ref["namespace"] == namespace.name && object_ref["resource"] == "events"
        })
        .count();
    assert!(event_write_count <= 6, "{event_write_count}");
}
