//! Tests `explain -f` on Helm output, files and directories.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::api::{encode_base64, get_metadata, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox};
use crate::support::control_plane::ControlPlane;
use crate::support::doubles::fault_proxy::FaultProxy;
use crate::support::doubles::replicator::{Generation, get_default_generation};
use crate::support::fixtures::{UNMATCHED_PATTERN, UsageFixture};
use crate::support::git::{
    Commit, build_consumer_deployment, build_namespace_manifest, build_source_manifest,
    with_annotations, with_namespace,
};
use crate::support::inventory::wait_until_in_inventory;
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_named_secret, build_service_account,
    join_names,
};
use crate::support::parallel::run_in_parallel;
use crate::support::process::{TempDir, capture_output, run_command};
use crate::support::programs::chart::{create_empty_chart, remove_protected_secret_from_release};
use crate::support::programs::cli::{
    assert_contains_in_order, assert_exit_code, build_steward_command, collapse_spaces,
};
use crate::support::steward::{get_binary_path, get_chart_path};
use crate::support::wait::wait_until;
use crate::support::{
    APPROVE, IGNORE, PROTECT, REPLICATE_FROM, REPLICATE_TO, REPLICATE_TO_MATCHING,
    REPLICATION_ALLOWED, REPLICATION_ALLOWED_NAMESPACES, manual,
};

#[track_caller]
fn assert_preview(expected_code: i32, base: &[&Value], new: &[&Value]) -> String {
    Commit::new(base, new).assert_preview(&CURRENT_CLUSTER, expected_code)
}

fn read_kubeconfig(control_plane: &ControlPlane) -> Value {
    let config_json =
        run_command(control_plane.kubectl().args(["config", "view", "--flatten", "-ojson"])).stdout;
    serde_json::from_str(&config_json).unwrap()
}

#[test]
fn helm_output_fails_only_on_breaking_change() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    let [new, owner] = ["new", "owner"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    owner.create("secrets", &build_login_secret(json!({})));
    let stored = platform.find_secret();
    let chart = create_empty_chart();
    chart.write(
        "templates/login.yaml",
        build_login_secret(json!({REPLICATE_TO: "{{ join `,` .Values.to }}"})).to_string(),
    );
    chart.write("templates/other.yaml", "apiVersion: v1\nkind: Service\nmetadata: {name: web}\n");
    let preview_chart = |expected_code, targets: &[&Namespace]| {
        let values = format!("--set=to={{{}}}", join_names(targets));
        let rendered =
            run_command(CURRENT_CLUSTER.helm().args(["template", &chart.path(""), &values])).stdout;
        let result = capture_output(
            build_steward_command(&CURRENT_CLUSTER).args([
                "explain",
                "-n",
                &platform.name,
                "-f",
                "-",
            ]),
            &rendered,
        );
        assert_eq!(result.code, Some(expected_code), "{}{}", result.stdout, result.stderr);
        collapse_spaces(&result.stdout)
    };
    assert_contains_in_order(
        &preview_chart(0, &[used, &new]),
        &[&format!(r#"Loses 1 due: "{unused}""#), &format!(r#"Gains namespace "{new}""#)],
    );
    assert_contains_in_order(
        &preview_chart(1, &[unused]),
        &[&format!(r#"1 held (1 in use): "{used}""#)],
    );
    assert_contains_in_order(&preview_chart(1, &[]), &[&format!(r#"1 held (1 in use): "{used}""#)]);
    assert_contains_in_order(&preview_chart(1, &[used, unused, &owner]), &["Result", &owner.name]);
    assert_eq!(platform.find_secret(), stored);
}

#[test]
fn directory_adds_source_and_selected_namespace() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let temp_dir = TempDir::new();
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "planned", "labels": {&platform.name: "yes"}}});
    temp_dir.write("namespace.json", namespace.to_string());
    temp_dir.write(
        "source.yml",
        json!({"kind": "List", "items": [build_named_secret("new", json!({REPLICATE_TO_MATCHING: platform.name}))]})
            .to_string(),
    );
    temp_dir.write("README.md", "Not a manifest: {");
    let explain_path = |expected_code, path: &str| {
        assert_exit_code(
            expected_code,
            &CURRENT_CLUSTER,
            &["explain", "-n", &platform.name, "-ojson", "-f", path],
        )
    };
    let report: Value = serde_json::from_str(&explain_path(0, &temp_dir.path(""))).unwrap();
    let source = &report["sources"][0];
    assert_eq!(
        (&source["exists"], &source["preview"]["gains"]),
        (&json!(false), &json!(["planned"]))
    );

    assert_contains_in_order(
        &explain_path(2, &temp_dir.write("bad.yaml", "data: {password: fake-password")),
        &["bad.yaml: the document at line 1: line"],
    );
    let mistyped_arguments = ["explain", "-n", "hoem", "-f", &temp_dir.path("source.yml")];
    assert_contains_in_order(
        &assert_exit_code(2, &CURRENT_CLUSTER, &mistyped_arguments),
        &[r#""hoem" does not exist"#],
    );
    assert_contains_in_order(
        &explain_path(2, &temp_dir.write("empty.yaml", "")),
        &["no Kubernetes object"],
    );
    let source = temp_dir.path("source.yml");
    let empty_base_arguments = ["explain", "-f", &source, "--base", &temp_dir.path("empty.yaml")];
    assert_contains_in_order(
        &assert_exit_code(2, &CURRENT_CLUSTER, &empty_base_arguments),
        &["--base contains no Kubernetes object"],
    );
    let base_only_arguments = ["explain", "secret/new", "--base", &source];
    assert_contains_in_order(
        &assert_exit_code(2, &CURRENT_CLUSTER, &base_only_arguments),
        &["cannot be used with"],
    );
    assert_contains_in_order(&explain_path(2, &temp_dir.path("absent.yaml")), &["cannot read"]);
}

#[test]
fn removing_selected_namespace_label_drops_copy() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let team = Namespace::new(&CURRENT_CLUSTER, "team");
    let [unlabelled, selected, other] =
        [json!({}), json!({&platform.name: "yes"}), json!({&platform.name: "no"})]
            .map(|labels| build_namespace_manifest(&team.name, labels));
    platform.create(
        "secrets",
        &build_login_secret(json!({REPLICATE_TO_MATCHING: format!("{platform}=yes")})),
    );
    assert_contains_in_order(
        &assert_preview(0, &[&unlabelled], &[&selected]),
        &[&format!(r#"Gains namespace "{team}""#)],
    );

    team.set_labels(json!({&platform.name: "yes"})).assert_ok();
    wait_until("the copy to be created", || team.find_secret().is_some());
    team.create_consumer("Deployment");
    assert_preview(0, &[], &[&selected]);
    for (base, new) in [(&[&selected][..], &other), (&[&selected], &unlabelled), (&[], &unlabelled)]
    {
        let expected_message = format!(
            "Result Secret {platform}/{LOGIN_SECRET} would lose its copy in {team}, in use by"
        );
        assert_contains_in_order(
            &assert_preview(1, base, &[new]),
            &["1 held (1 in use)", &expected_message],
        );
    }
    // A label that is in neither manifest is unchanged, and deleting a namespace also deletes its
    // consumers.
    assert_preview(0, &[&unlabelled], &[&unlabelled]);
    let platform_manifest = build_namespace_manifest(&platform.name, json!({}));
    assert_preview(0, &[&selected, &platform_manifest], &[&platform_manifest]);
    assert_contains_in_order(
        &assert_preview(1, &[&selected, &platform_manifest], &[&selected]),
        &["is removed", "1 held (1 in use)"],
    );
}

#[test]
fn approved_change_passes_and_prints_only_changes() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    let base = build_source_manifest(platform);
    let unchanged_report = assert_preview(0, &[&base], &[&base]);
    assert_eq!(
        unchanged_report,
        "Result no source gains or loses a copy, and no harmful change was found\n"
    );
    assert_contains_in_order(
        &assert_preview(0, &[], &[&base]),
        &["No --base removed objects are not detected"],
    );

    let revoked = with_annotations(&base, json!({REPLICATE_TO: unused.name}));
    let expected_message = format!(
        r#"Secret {platform}/{LOGIN_SECRET} would lose its copy in {used}, in use by pod "{used}""#
    );
    assert_contains_in_order(
        &assert_preview(1, &[&base], &[&revoked]),
        &[&format!("Result {expected_message}. The copy is held")],
    );
    let approved = with_annotations(&revoked, json!({APPROVE: "OPS-1"}));
    assert_contains_in_order(
        &assert_preview(0, &[&base], &[&approved]),
        &[&format!("Approved {expected_message}"), "no harmful change"],
    );
    let mistyped =
        with_annotations(&base, json!({REPLICATE_TO: format!("{used},{UNMATCHED_PATTERN}")}));
    assert_contains_in_order(
        &assert_preview(1, &[&base], &[&mistyped]),
        &["1 held", "Result", "a new target matches no namespace"],
    );

    platform.annotate_secret(json!({APPROVE: "OPS-1"}));
    platform.annotate_secret(json!({APPROVE: "OPS-2"}));
    assert_contains_in_order(&assert_preview(1, &[&base], &[&approved]), &["gets a new value"]);

    // An existing hold does not fail the preview of a later commit, and a later commit can approve
    // the deletion.
    platform.set_targets(&[unused]);
    platform.wait_for_event_with_reason("CopiesHeld", &used.name);
    assert_preview(0, &[&revoked], &[&revoked]);
    let reapproved = with_annotations(&revoked, json!({APPROVE: "OPS-3"}));
    assert_contains_in_order(
        &assert_preview(0, &[&revoked], &[&reapproved]),
        &[&format!("Approved {expected_message}")],
    );
}

#[test]
fn renaming_or_emptying_referenced_key_fails() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    used.api.delete(&used.path(&format!("pods/{used}?gracePeriodSeconds=0"))).assert_ok();
    let web = build_consumer_deployment(unused, LOGIN_SECRET, "password");
    let base = build_source_manifest(platform);
    Commit::new(&[], &[&web]).apply(&CURRENT_CLUSTER);
    let with_data = |data: Value| merge_json(&base, &json!({"data": data}));
    let renamed = with_data(json!({"password": null, "pass": encode_base64("fake-password")}));
    let expected_message = format!(
        r#"{unused}/{LOGIN_SECRET} would lose the key "password", in use by Deployment "web""#
    );
    for changed in [&renamed, &with_data(json!({"password": ""}))] {
        assert_contains_in_order(
            &assert_preview(1, &[&base], &[changed]),
            &["Result", &expected_message],
        );
        assert_contains_in_order(
            &assert_preview(1, &[], &[changed]),
            &["Result", &expected_message],
        );
    }
    assert_preview(
        0,
        &[&base],
        &[&with_data(json!({"username": null, "password": encode_base64("fake-new")}))],
    );
    assert_preview(
        0,
        &[&base, &web],
        &[&renamed, &build_consumer_deployment(unused, LOGIN_SECRET, "pass")],
    );
    let approved = with_annotations(&renamed, json!({APPROVE: "OPS-1"}));
    assert_contains_in_order(
        &assert_preview(0, &[&base], &[&approved]),
        &["Approved", &expected_message],
    );

    let plain = with_namespace(platform, &build_named_secret("plain", json!({})));
    Commit::new(&[], &[&plain, &build_consumer_deployment(platform, "plain", "password")])
        .apply(&CURRENT_CLUSTER);
    let emptied = merge_json(&plain, &json!({"stringData": {"password": ""}}));
    assert_contains_in_order(
        &assert_preview(1, &[&plain], &[&emptied]),
        &[r#"plain would lose the key "password""#],
    );
    assert_contains_in_order(
        &assert_preview(1, &[&plain, &base], &[&base]),
        &["plain would be deleted, in use by"],
    );
}

#[test]
fn write_denied_by_protect_fails_despite_approval() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    let protected_secret =
        with_namespace(&team, &build_named_secret("guarded", json!({PROTECT: "true"})));
    let protected_account = with_namespace(
        &team,
        &with_annotations(&build_service_account("robot"), json!({PROTECT: "true"})),
    );
    Commit::new(&[], &[&protected_secret, &protected_account]).apply(&CURRENT_CLUSTER);
    let without_key = merge_json(&protected_secret, &json!({"data": {"username": null}}));
    let without_key = with_annotations(&without_key, json!({PROTECT: null, APPROVE: "OPS-1"}));
    let source =
        with_namespace(&platform, &build_named_secret("guarded", json!({REPLICATE_TO: team.name})));
    assert_preview(1, &[&protected_secret], &[&source, &protected_secret]);
    for (new, expected_denial) in [
        (
            &[&without_key, &protected_account][..],
            r#"denies the request to drop the key "username""#,
        ),
        (
            &[&protected_account],
            "guarded is protected, so secret-steward denies the request to delete it",
        ),
        (
            &[&protected_secret],
            "robot is protected, so secret-steward denies the request to delete it",
        ),
    ] {
        assert_contains_in_order(
            &assert_preview(1, &[&protected_secret, &protected_account], new),
            &[expected_denial],
        );
        assert_contains_in_order(
            &Commit::new(&[&protected_secret, &protected_account], new).apply(&CURRENT_CLUSTER),
            &[expected_denial],
        );
    }
}

#[test]
fn helm_4_fails_upgrade_that_removes_protected_secret() {
    let team = Namespace::new_enforced(&CURRENT_CLUSTER, "team");
    let upgrade = remove_protected_secret_from_release(|| CURRENT_CLUSTER.helm(), &team);
    assert!(upgrade.code == Some(1) && upgrade.stderr.contains(LOGIN_SECRET), "{}", upgrade.stderr);
    assert!(team.find_secret().is_some());
}

#[test]
fn stalled_pull_target_fails() {
    let [platform, team, other] = ["platform", "team", "other"]
        .map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    let source = with_namespace(
        &platform,
        &build_login_secret(
            json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: team.name}),
        ),
    );
    let target =
        build_named_secret("pulled", json!({REPLICATE_FROM: format!("{platform}/{LOGIN_SECRET}")}));
    let target = merge_json(&target, &json!({"data": null}));
    let [allowed, denied] = [&team, &other].map(|namespace| with_namespace(namespace, &target));
    assert_preview(0, &[], &[&source, &allowed]);
    Commit::new(&[], &[&source, &allowed, &build_consumer_deployment(&team, "pulled", "username")])
        .apply(&CURRENT_CLUSTER);
    wait_until("the pull target to be filled", || {
        team.api.get(&team.path("secrets/pulled"))["data"].is_object()
    });
    assert_preview(0, &[], &[&source, &allowed]);

    // The replicator does not refill the pull target, which still has its source's version.
    let placeholder = merge_json(&allowed, &json!({"data": {"username": ""}}));
    assert_contains_in_order(
        &assert_preview(1, &[], &[&placeholder]),
        &[r#"pulled would lose the key "username""#],
    );

    let format_stalled_message =
        |namespace| format!("the pull target Secret {namespace}/pulled would no longer be updated");
    assert_contains_in_order(
        &assert_preview(1, &[], &[&denied]),
        &[&format_stalled_message(&other), "do not allow this namespace"],
    );
    let narrowed = with_annotations(&source, json!({REPLICATION_ALLOWED_NAMESPACES: other.name}));
    assert_contains_in_order(
        &assert_preview(1, &[&source], &[&narrowed, &denied]),
        &[&format_stalled_message(&team)],
    );
    assert_preview(0, &[&source], &[&with_annotations(&narrowed, json!({APPROVE: "OPS-1"}))]);
    assert_contains_in_order(
        &assert_preview(1, &[&source, &allowed], &[&allowed]),
        &["the source does not exist"],
    );
    let without_key = merge_json(&source, &json!({"data": {"username": null}}));
    assert_contains_in_order(
        &assert_preview(1, &[&source], &[&without_key]),
        &[r#"pulled would lose the key "username""#],
    );
}

#[test]
fn removing_ignore_resumes_deletions_and_adopted_copy_is_foreign() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    let with_both_targets = build_source_manifest(platform);
    let helm_annotations = json!({"meta.helm.sh/release-name": "app"});
    unused.annotate_secret(helm_annotations);
    platform.annotate_secret(json!({IGNORE: "true", REPLICATE_TO: "^$"}));
    let resumed = with_annotations(&with_both_targets, json!({REPLICATE_TO: "^$"}));
    let paused = with_annotations(&resumed, json!({IGNORE: "true"}));
    assert_preview(0, &[&resumed], &[&resumed]);
    for base in [&[&paused][..], &[]] {
        assert_contains_in_order(
            &assert_preview(1, base, &[&resumed]),
            &[&format!("would lose its copy in {used}")],
        );
    }
    let expected_message = format!("would overwrite Secret {unused}/{LOGIN_SECRET}");
    assert_contains_in_order(
        &assert_preview(1, &[&paused], &[&with_both_targets]),
        &[&expected_message],
    );
}

#[test]
fn evaluates_changes_together() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    let base = build_source_manifest(platform);
    let narrowed = with_annotations(&base, json!({REPLICATE_TO: used.name}));
    let web = build_consumer_deployment(unused, LOGIN_SECRET, "password");
    assert_preview(0, &[&base], &[&narrowed]);
    assert_preview(0, &[&base], &[&base, &web]);
    let expected_message =
        format!(r#"would lose its copy in {unused}, in use by Deployment "web""#);
    assert_contains_in_order(
        &assert_preview(1, &[&base], &[&narrowed, &web]),
        &[&expected_message],
    );

    Commit::new(&[], &[&web]).apply(&CURRENT_CLUSTER);
    assert_preview(0, &[&base, &web], &[&narrowed]);
    let adopted = with_namespace(unused, &build_login_secret(json!({})));
    assert_contains_in_order(&assert_preview(0, &[&base], &[&narrowed, &adopted]), &["1 kept"]);
}

#[test]
fn source_rename_drops_copies_and_stepwise_move_keeps_them() {
    let UsageFixture { platform, used, .. } = &UsageFixture::new(&CURRENT_CLUSTER);
    let base = build_source_manifest(platform);
    let renamed = merge_json(&base, &json!({"metadata": {"name": "orders-login"}}));
    let expected_message =
        format!("Secret {platform}/{LOGIN_SECRET} would lose its copy in {used}, in use by");
    assert_contains_in_order(
        &assert_preview(1, &[&base], &[&renamed]),
        &["is removed", "is new", &expected_message],
    );

    let moved = with_namespace(&Namespace::new_enforced(&CURRENT_CLUSTER, "new"), &base);
    // The legacy replicator lets the new source overwrite the retained copies.
    let (expected_code, outcome) = match get_default_generation() {
        Generation::Legacy => (0, "another source targets its namespace"),
        Generation::Current => (1, expected_message.as_str()),
    };
    assert_contains_in_order(&assert_preview(expected_code, &[&base], &[&moved]), &[outcome]);
    assert_preview(0, &[&base], &[&base, &moved]);
    let conflicting =
        merge_json(&moved, &json!({"data": {"password": encode_base64("fake-other")}}));
    assert_contains_in_order(
        &assert_preview(1, &[&base], &[&base, &conflicting]),
        &["Result", &used.name],
    );
    let encrypted = merge_json(&moved, &json!({"data": {"password": "ENC[AES256_GCM,data:x]"}}));
    assert_contains_in_order(
        &assert_preview(2, &[&base], &[&base, &encrypted]),
        &["cannot determine whether", "has the values of"],
    );

    // The manifest has no targets, as if they had been set with `kubectl annotate`.
    let untargeted = with_annotations(&base, json!({REPLICATE_TO: null}));
    assert_preview(0, &[&untargeted], &[&untargeted]);
    assert_contains_in_order(&assert_preview(1, &[], &[&untargeted]), &["1 held", "No --base"]);
}

#[test]
fn previews_operator_generated_source() {
    let UsageFixture { platform, used, unused } = &UsageFixture::new(&CURRENT_CLUSTER);
    let build_resources = |annotations: Value| {
        let template = json!({"metadata": {"annotations": annotations}});
        let data = json!([{"secretKey": "password"}, {"secretKey": "username"}]);
        let sealed = json!({"password": "AgB", "username": "AgC"});
        [
            (
                "cert-manager.io/v1",
                "Certificate",
                json!({"secretName": LOGIN_SECRET, "secretTemplate": template["metadata"]}),
            ),
            (
                "external-secrets.io/v1",
                "ExternalSecret",
                json!({"target": {"template": template}, "data": data}),
            ),
            (
                "bitnami.com/v1alpha1",
                "SealedSecret",
                json!({"template": template, "encryptedData": sealed}),
            ),
        ]
        .map(|(version, kind, spec)| {
            let metadata = json!({"namespace": platform.name, "name": LOGIN_SECRET});
            json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
        })
    };
    let base = build_resources(json!({REPLICATE_TO: join_names(&[used, unused])}));
    let narrowed = build_resources(json!({REPLICATE_TO: unused.name}));
    let approved = build_resources(json!({REPLICATE_TO: unused.name, APPROVE: "OPS-1"}));
    let expected_message = format!("would lose its copy in {used}");
    let other = with_namespace(platform, &build_service_account("other"));
    for ((base, narrowed), approved) in base.iter().zip(&narrowed).zip(&approved) {
        assert_preview(0, &[base], &[base]);
        assert_contains_in_order(&assert_preview(1, &[base], &[narrowed]), &[&expected_message]);
        assert_contains_in_order(
            &assert_preview(0, &[base], &[approved]),
            &["Approved", &expected_message],
        );
        assert_preview(0, &[base], &[&other]);
    }
    // The targets are in the Secret's own manifest, and the operator writes only the data.
    let data_only_certificate = merge_json(&base[0], &json!({"spec": {"secretTemplate": null}}));
    let plain = build_source_manifest(platform);
    let narrowed = with_annotations(&plain, json!({REPLICATE_TO: unused.name}));
    assert_preview(0, &[], &[&plain, &data_only_certificate]);
    assert_contains_in_order(
        &assert_preview(1, &[&plain, &data_only_certificate], &[&narrowed, &data_only_certificate]),
        &[&expected_message],
    );
    assert_contains_in_order(
        &assert_preview(1, &[&data_only_certificate, &plain], &[&data_only_certificate, &narrowed]),
        &[&expected_message],
    );

    let renamed = merge_json(
        &base[2],
        &json!({"spec": {"encryptedData": {"password": null, "pass": "AgB"}}}),
    );
    assert_contains_in_order(
        &assert_preview(1, &[], &[&renamed]),
        &[r#"would lose the key "password""#],
    );

    // The garbage collector cannot resolve this kind, so it does not delete the Secret.
    let uid = get_metadata(&platform.find_secret().unwrap(), "uid").to_string();
    let owner = json!({"apiVersion": "bitnami.com/v1alpha1", "kind": "SealedSecret", "name": LOGIN_SECRET, "uid": uid});
    platform
        .api
        .merge_patch(&platform.secret_path(), &json!({"metadata": {"ownerReferences": [owner]}}))
        .assert_ok();
    assert_contains_in_order(
        &assert_preview(1, &[&base[2]], &[&other]),
        &["is removed", &expected_message],
    );

    let encrypted =
        json!({"data": {"password": "ENC[AES256_GCM,data:x]"}, "sops": {"version": "3"}});
    let encrypted = merge_json(&build_source_manifest(platform), &encrypted);
    assert_preview(0, &[], &[&encrypted]);
    assert_contains_in_order(
        &assert_preview(
            1,
            &[],
            &[&with_annotations(&encrypted, json!({REPLICATE_TO: unused.name}))],
        ),
        &[&expected_message],
    );
}

#[test]
fn rejects_unsupported_input_and_accepts_own_chart() {
    let temp_dir = TempDir::new();
    let assert_rejected = |name: &str, text: &str, cause: &str| {
        let arguments = ["explain", "-f", &temp_dir.write(name, text)];
        assert_contains_in_order(
            &assert_exit_code(2, &CURRENT_CLUSTER, &arguments),
            &[name, cause],
        );
    };
    assert_rejected("kustomization.yaml", "resources: [db.yaml]", "kustomization");
    assert_rejected("db.enc.yaml", "kind: ENC[AES256_GCM,data:x]\nsops: {}", "SOPS");
    let release = "apiVersion: helm.toolkit.fluxcd.io/v2\nkind: HelmRelease\nmetadata: {name: app}";
    let text = format!(
        "{}\n---\n{release}\nspec: {{values: {{{REPLICATE_TO}: a}}}}",
        build_service_account("a")
    );
    assert_rejected("all.yaml", &text, "line 3: HelmRelease app: the document contains");

    let template = ["template", "secret-steward", "-nsecret-steward", "--kube-version=1.34.0"];
    let rendered_chart = temp_dir.write(
        "own.yaml",
        run_command(CURRENT_CLUSTER.helm().args(template).arg(get_chart_path())).stdout,
    );
    assert_exit_code(0, &CURRENT_CLUSTER, &["explain", "-nsecret-steward", "-f", &rendered_chart]);
}

#[test]
fn parses_same_sources_as_kubectl() {
    let platform = Namespace::new(&CURRENT_CLUSTER, "platform");
    let build_source_yaml = |name: &str| {
        format!(
            "apiVersion: v1\nkind: Secret\nmetadata:\n  name: {name}\n  annotations:\n    {REPLICATE_TO}: nowhere\n"
        )
    };
    let text = [
        build_source_yaml("first"),
        "---# Source: x\n".into(),
        build_source_yaml("second") + "    commit: 12e03456\n---\n\u{feff}",
        build_source_yaml("third").replace("metadata:\n", "metadata:\n  <<: {name: merged}\n"),
        "...\n---\n".into(),
        build_named_secret("fourth", json!({REPLICATE_TO: "nowhere"})).to_string(),
    ];
    let temp_dir = TempDir::new();
    let file = temp_dir.write("all.yaml", text.concat());
    let create_arguments =
        ["create", "-n", &platform.name, "--dry-run=server", "-oname", "-f", &file];
    let created = run_command(CURRENT_CLUSTER.kubectl().args(create_arguments)).stdout;
    let mut expected = Vec::from_iter(created.lines().map(|line| line.replace("secret/", "")));
    expected.sort();
    let report = assert_exit_code(
        0,
        &CURRENT_CLUSTER,
        &["explain", "-n", &platform.name, "-ojson", "-f", &file],
    );
    let report: Value = serde_json::from_str(&report).unwrap();
    let names =
        report["sources"].as_array().unwrap().iter().map(|source| source["name"].as_str().unwrap());
    assert_eq!(
        (Vec::from_iter(names), expected.len()),
        (expected.iter().map(|name| &**name).collect(), 4)
    );
}

#[test]
fn reads_stdin_before_running_exec_plugin() {
    let UsageFixture { platform, unused, .. } = &UsageFixture::new(&CURRENT_CLUSTER);
    let version = "client.authentication.k8s.io/v1";
    let mut config = read_kubeconfig(&CURRENT_CLUSTER);
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": config["users"][0]["user"]});
    let script = format!("cat >/dev/null; echo '{credential}'");
    let exec = json!({"apiVersion": version, "command": "sh", "args": ["-c", script], "interactiveMode": "IfAvailable"});
    config["users"][0]["user"] = json!({"exec": exec});
    let temp_dir = TempDir::new();
    let config = temp_dir.write("config", config.to_string());
    let narrowed =
        with_annotations(&build_source_manifest(platform), json!({REPLICATE_TO: unused.name}))
            .to_string();
    let result = capture_output(
        build_steward_command(&CURRENT_CLUSTER).args(["explain", "-f-", "--kubeconfig", &config]),
        &narrowed,
    );
    assert_eq!(result.code, Some(1), "{}", result.stderr);
}

#[test]
fn documented_ci_job_previews_with_verifier_role() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new_enforced(&CURRENT_CLUSTER, prefix));
    platform.replicate_to(&[&team]);
    team.create_consumer("Deployment");
    wait_until_in_inventory(&[&team]);
    let role = "--clusterrole=secret-steward-verifier";
    let bind_arguments =
        ["create", "clusterrolebinding", &platform.name, role, "--user", &platform.name];
    run_command(CURRENT_CLUSTER.kubectl().args(bind_arguments));
    let temp_dir = TempDir::new();
    temp_dir.write("base.yaml", build_source_manifest(&platform).to_string());
    temp_dir
        .write("new.yaml", with_namespace(&platform, &build_service_account("other")).to_string());
    let job =
        manual::read_yaml_example("gitops.md", "download-artifact")["preview"]["steps"].take();
    let step = job.as_array().unwrap().last().unwrap()["run"].as_str().unwrap();
    let mut shell = CURRENT_CLUSTER.with_kubeconfig(Command::new("/bin/sh"));
    shell.env("PATH", get_binary_path().with_file_name("")).current_dir(temp_dir.path(""));
    shell.args(["-c", &format!("{step} --as {platform}")]);
    wait_until("the job to fail", || capture_output(&mut shell, "").code == Some(1));
    assert_contains_in_order(
        &capture_output(&mut shell, "").stdout,
        &["in use by Deployment", "The copy is held", "remove the source in a later commit"],
    );
}

#[test]
fn request_count_is_independent_of_unchanged_sources() {
    let control_plane = Sandbox::current();
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&control_plane, prefix));
    let admin_config = read_kubeconfig(&control_plane);
    let proxy = FaultProxy::start(&control_plane);
    let temp_dir = TempDir::new();
    let count_requests = |source_count: usize| {
        let sources = (0..source_count).map(|index| {
            build_named_secret(&format!("s{index}"), json!({REPLICATE_TO: team.name}))
        });
        let sources = Vec::from_iter(sources);
        run_in_parallel(source_count, |index| {
            drop(platform.api.post(&platform.path("secrets"), &sources[index]))
        });
        let file =
            temp_dir.write("all.json", json!({"kind": "List", "items": sources}).to_string());
        let flag = proxy.kubeconfig_flag(
            &control_plane,
            admin_config["users"][0]["user"]["token"].as_str().unwrap(),
        );
        let text = assert_exit_code(
            0,
            &control_plane,
            &["explain", "-n", &platform.name, "-f", &file, &flag],
        );
        assert_contains_in_order(&text, &["no source gains or loses a copy"]);
        proxy.take_requests().len()
    };
    let (small_count, large_count) = (count_requests(25), count_requests(200));
    platform.api.delete(&platform.path("secrets")).assert_ok();
    // With 200 sources, two list requests for Secrets each need a second page.
    assert!(
        large_count <= small_count + 2 && large_count < 70,
        "{small_count} requests for 25 sources, {large_count} for 200"
    );
}
