//! Tests that `explain -f` judges only the change, and judges it for every kind that the webhook
//! guards.

use serde_json::{Value, json};

use crate::support::api::{build_references, encode_base64, merge_json};
use crate::support::cluster::CURRENT_CLUSTER;
use crate::support::doubles::workloads::POD_SERVICE_ACCOUNT;
use crate::support::fixtures::UsageFixture;
use crate::support::git::{
    Commit, build_consumer_deployment, build_source_manifest, with_annotations, with_namespace,
};
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_named_secret, build_service_account,
    join_names,
};
use crate::support::programs::cli::assert_contains_in_order;
use crate::support::{REPLICATE_TO, ROLE_ARN};

const ROLE: &str = "arn:aws:iam::111122223333:role/reader";

/// Asserts the preview's exit code, and that its output contains `expected_parts` in order.
#[track_caller]
fn assert_preview(expected_code: i32, base: &[&Value], new: &[&Value], expected_parts: &[&str]) {
    let output = Commit::new(base, new).assert_preview(&CURRENT_CLUSTER, expected_code);
    assert_contains_in_order(&output, expected_parts);
}

fn build_resource(namespace: &Namespace, api_version: &str, kind: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": namespace.name, "name": LOGIN_SECRET});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

#[test]
fn unchanged_document_only_warns() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    let source = build_source_manifest(platform);
    let narrowed = with_annotations(&source, json!({REPLICATE_TO: unused.name}));
    let inherited = json!({"inheritedMetadata": {"annotations": {REPLICATE_TO: "a"}}});
    let database = build_resource(platform, "postgresql.cnpg.io/v1", "Cluster", inherited);
    let scaled_database = merge_json(&database, &json!({"spec": {"instances": 3}}));
    let misplaced = merge_json(&source, &json!({"metadata": {"namespace": "absent"}}));
    let other = with_namespace(platform, &build_service_account("other"));

    let base = [&source, &database, &misplaced];
    assert_preview(
        0,
        &base,
        &[&other, &source, &database, &misplaced],
        &["skipped an unchanged document", "Cluster db-login", "its namespace does not exist"],
    );
    let loss = format!("would lose its copy in {used}");
    assert_preview(1, &base, &[&narrowed, &database], &["skipped an unchanged", "Result", &loss]);
    for new in [&[&source, &scaled_database][..], &[&source]] {
        assert_preview(2, &base, new, &["cannot use", "whose effect is unknown"]);
    }
    assert_preview(2, &[], &[&database], &["cannot use"]);
    let plain_database = merge_json(&database, &json!({"spec": {"inheritedMetadata": null}}));
    assert_preview(0, &[&source, &plain_database], &[&source], &["did not evaluate", "Cluster"]);

    // The cluster has a target that neither revision has.
    assert_preview(0, &[&narrowed], &[&narrowed, &other], &["also without this change", &loss]);
    let rotated =
        merge_json(&narrowed, &json!({"data": {"password": encode_base64("fake-second")}}));
    assert_preview(1, &[&narrowed], &[&rotated], &["Result", &loss]);
}

#[test]
fn removing_link_of_used_service_account_fails() {
    let team = Namespace::new_enforced(&CURRENT_CLUSTER, "team");
    let bare = with_namespace(&team, &build_service_account(POD_SERVICE_ACCOUNT));
    let links = json!({
        "metadata": {"annotations": {ROLE_ARN: ROLE}},
        "secrets": build_references(&["git-login"]),
        "imagePullSecrets": build_references(&["registry"]),
    });
    let account = merge_json(&bare, &links);
    let deployment = build_consumer_deployment(&team, LOGIN_SECRET, "password");
    let base = [&account, &deployment];
    assert_eq!(Commit::new(&[], &base).apply(&CURRENT_CLUSTER), "");
    assert_preview(0, &base, &base, &[]);

    let in_use = r#"in use by Deployment "web""#;
    for (patch, lost) in [
        (json!({"metadata": {"annotations": null}}), ROLE),
        (json!({"metadata": {"annotations": {ROLE_ARN: ""}}}), ROLE),
        (json!({"secrets": null}), "git-login"),
        (json!({"imagePullSecrets": build_references(&["mirror"])}), "registry"),
    ] {
        let changed = merge_json(&account, &patch);
        assert_preview(1, &base, &[&changed, &deployment], &["Result", lost, in_use]);
        assert_preview(1, &[], &[&changed], &["Result", lost, in_use]);
    }
    assert_preview(0, &base, &[&bare], &["Warning", ROLE]);
    assert_preview(1, &base, &[&deployment], &["Result", "would be deleted", ROLE]);

    // An apply leaves the fields that another client set.
    let other_identity =
        json!({"metadata": {"annotations": {"iam.gke.io/gcp-service-account": "x"}}});
    let path = team.service_account_path(POD_SERVICE_ACCOUNT);
    team.api.with_field_manager("terraform").merge_patch(&path, &other_identity).assert_ok();
    assert_preview(0, &[], &base, &[]);

    let owner = json!({"kubernetes.io/service-account.name": POD_SERVICE_ACCOUNT});
    let token = merge_json(
        &with_namespace(&team, &build_named_secret("ci-token", owner)),
        &json!({"type": "kubernetes.io/service-account-token", "data": null}),
    );
    team.create("secrets", &token);
    let other = with_namespace(&team, &build_service_account("other"));
    assert_preview(1, &base, &[&other], &["revokes its long-lived", "ci-token"]);
    assert_preview(0, &[&account, &deployment, &token], &[&other], &[]);
}

#[test]
fn operator_options_decide_which_keys_stay() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    let metadata = json!({"annotations": {REPLICATE_TO: join_names(&[used, unused])}});
    let with_spec = |resource: &Value, spec: Value| merge_json(resource, &json!({"spec": spec}));

    let spec = json!({"template": {"metadata": metadata}, "encryptedData": {"password": "AgB", "username": "AgC"}});
    let sealed = build_resource(platform, "bitnami.com/v1alpha1", "SealedSecret", spec);
    let mut nulled = sealed.clone();
    nulled["spec"]["template"]["data"] = json!({"password": null});
    assert_preview(1, &[&sealed], &[&nulled], &[r#"would lose the key "password""#]);

    let spec =
        json!({"target": {"template": {"metadata": metadata}}, "data": [{"secretKey": "token"}]});
    let external = build_resource(platform, "external-secrets.io/v1", "ExternalSecret", spec);
    assert_preview(1, &[], &[&external], &[r#"would lose the keys "password", "username""#]);
    for spec in [
        json!({"target": {"creationPolicy": "CreateOrMerge"}}),
        json!({"refreshPolicy": "CreatedOnce"}),
        json!({"refreshInterval": "0s"}),
    ] {
        assert_preview(0, &[], &[&with_spec(&external, spec)], &[]);
    }
    for (target, option) in [
        (json!({"creationPolicy": "Replace"}), "creationPolicy"),
        (json!({"manifest": {"apiVersion": "v1", "kind": "ConfigMap"}}), "spec.target.manifest"),
        (json!({"template": {"templateFrom": [{"target": "Annotations"}]}}), "templateFrom"),
    ] {
        let changed = with_spec(&external, json!({"target": target}));
        assert_preview(2, &[&external], &[&changed], &[option, "does not model"]);
    }
}

#[test]
fn prune_exempt_source_stays() {
    let UsageFixture { platform, .. } = &UsageFixture::new(&CURRENT_CLUSTER);
    let source = build_source_manifest(platform);
    let other = with_namespace(platform, &build_service_account("other"));
    assert_preview(1, &[&source], &[&other], &["is removed"]);
    for (key, value) in [
        ("helm.sh/resource-policy", "keep"),
        ("argocd.argoproj.io/sync-options", "Prune=false"),
        ("kustomize.toolkit.fluxcd.io/prune", "disabled"),
    ] {
        platform.annotate_secret(json!({key: value}));
        let base = with_annotations(&source, json!({key: value}));
        assert_preview(0, &[&base], &[&other], &["stays in the cluster", key]);
        platform.annotate_secret(json!({key: null}));
    }
}

#[test]
fn update_that_api_server_rejects_fails() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let team = Namespace::new(&CURRENT_CLUSTER, "team");
    let source = with_namespace(&platform, &build_login_secret(json!({REPLICATE_TO: team.name})));
    let base = merge_json(&source, &json!({"immutable": true}));
    assert_eq!(Commit::new(&[], &[&base]).apply(&CURRENT_CLUSTER), "");
    assert_preview(0, &[&base], &[&with_annotations(&base, json!({"note": "x"}))], &[]);
    for (patch, cause) in [
        (json!({"data": {"password": encode_base64("fake-second")}}), "its data would change"),
        (json!({"immutable": null}), "that field cannot change"),
        (json!({"type": "kubernetes.io/basic-auth"}), "its type cannot change"),
    ] {
        let changed = merge_json(&base, &patch);
        assert_preview(1, &[&base], &[&changed], &["would reject the update", cause]);
        let errors = Commit::new(&[&base], &[&changed]).apply(&CURRENT_CLUSTER);
        assert!(errors.contains("immutable"), "{errors}");
    }
    let encrypt =
        |text: &str| merge_json(&base, &json!({"data": {"password": format!("ENC[{text}]")}}));
    assert_preview(2, &[&encrypt("a")], &[&encrypt("b")], &["whether the data of the immutable"]);
}
