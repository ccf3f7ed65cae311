//! Tests `explain` on sources, copies, ServiceAccounts, plain Secrets and absent objects.

use serde_json::json;

use crate::support::api::{get_metadata, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, LEGACY_CLUSTER, Sandbox, install_and_start};
use crate::support::doubles::replicator::{Generation, Replicator, get_default_generation};
use crate::support::doubles::workloads::POD_SERVICE_ACCOUNT;
use crate::support::namespace::{
    LOGIN_SECRET, Namespace, build_login_secret, build_service_account, join_names,
};
use crate::support::process::{capture_output, run_command};
use crate::support::programs::cli::{
    assert_contains_in_order, build_steward_command, collapse_spaces, create_tenant_kubeconfig,
    list_audit_findings, run_explain, run_explain_json,
};
use crate::support::service_accounts::build_secret_lists;
use crate::support::wait::wait_until;
use crate::support::{
    APPROVE, IGNORE, MODE, PROTECT, REPLICATE_FROM, REPLICATE_TO, REPLICATE_TO_MATCHING,
};

const SECRET: &str = "secret/db-login";

#[test]
fn source_lists_problem_copies_first_and_copies_name_source() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(
        &control_plane,
        &["--set=replication.cleanupDelay=1h"],
        &["--cleanup-delay=1h"],
    );
    let replicator = Replicator::start(&control_plane);
    let [held, due, kept, pulled, behind, missing] =
        ["held", "due", "kept", "pulled", "behind", "missing"]
            .map(|prefix| Namespace::new(&control_plane, prefix));
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let all_targets = [&held, &due, &kept, &pulled, &behind];
    platform.replicate_to(&all_targets);
    held.create_consumer("Pod");
    kept.annotate_secret(json!({PROTECT: "true"}));
    due.create("secrets", &json!({"metadata": {"name": "puller", "annotations": {REPLICATE_FROM: format!("{pulled}/{LOGIN_SECRET}")}}}));
    let healthy_report = run_explain(&control_plane, &platform, &[SECRET]);
    assert_contains_in_order(
        &healthy_report,
        &["Namespace in enforce\nCopies 5 current (2 in use): ", "\nTargets 5 namespaces"],
    );

    replicator.while_paused(|| {
        platform.set_password("fake-second");
        let warnings = platform
            .annotate_secret(json!({REPLICATE_TO: format!("{behind},missing-.*")}))
            .warnings;
        let approve_command =
            warnings.iter().find_map(|warning| Some(&warning[warning.find("kubectl")?..])).unwrap();
        assert_contains_in_order(
            &run_explain(&control_plane, &platform, &[SECRET]),
            &[
                &format!(r#"Copies 1 missing: "{missing}""#),
                "The replicator has not written the object yet",
                &format!(r#"1 behind: "{behind}""#),
                &format!(r#"1 held (1 in use): "{held}""#),
                &format!("or run: {approve_command}"),
                &format!(r#"in {held}: pod "{held}""#),
                &format!(r#"1 due: "{due}""#),
                &format!(r#"1 kept (1 in use): "{pulled}""#),
                "another object's replicate-from names the copy",
                &format!(r#"1 kept: "{kept}""#),
                "the copy has secret-steward.io/protect",
                &format!(r#""missing-.*" matches namespace "{missing}""#),
                &format!("Earlier replicate-to={} until", join_names(&all_targets)),
            ],
        );
        let source = run_explain_json(&control_plane, &platform, &[SECRET])["source"].take();
        let states =
            source["copies"].as_array().unwrap().iter().map(|copy| copy["state"].as_str().unwrap());
        assert_eq!(Vec::from_iter(states), ["missing", "behind", "held", "due", "kept", "kept"]);
        assert_eq!(
            source["copies"][2]["users"],
            json!([{"kind": "Pod", "namespace": held.name, "name": held.name}])
        );
        assert_eq!(source["earlierTargets"][0]["replicateTo"], join_names(&all_targets));

        let source_line = format!("Source {platform}/{LOGIN_SECRET}\n");
        assert_contains_in_order(
            &run_explain(&control_plane, &held, &[SECRET]),
            &[&source_line, " held: ", approve_command, &format!(r#"Consumers pod "{held}""#)],
        );
        assert_contains_in_order(
            &run_explain(&control_plane, &due, &[SECRET]),
            &[&source_line, " due: "],
        );
        assert_contains_in_order(
            &run_explain(&control_plane, &missing, &[SECRET]),
            &["does not exist", &source_line, " missing: "],
        );
        platform.set_labels(json!({MODE: "observe"})).assert_ok();
        assert_contains_in_order(
            &run_explain(&control_plane, &due, &[SECRET]),
            &[&source_line, " kept: ", "is not in enforce"],
        );
    });
}

#[test]
fn absent_object_shows_dropping_source_and_consumers() {
    let [retained, dropped] =
        ["stays", "dropped"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    platform.replicate_to(&[&retained, &dropped]);
    dropped.create_consumer("Deployment");
    platform.annotate_secret(json!({REPLICATE_TO: retained.name, APPROVE: "OPS-1"}));
    dropped.wait_until_copy_deleted();
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &dropped, &[SECRET]),
        &[
            &format!("Secret {dropped}/{LOGIN_SECRET} does not exist"),
            &format!("Source {platform}/{LOGIN_SECRET}\n dropped: an edit at 20"),
            &format!(r#"the targets are "{retained}""#),
            &format!(r#"Needed by Deployment "{dropped}""#),
        ],
    );
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &dropped, &["cm/typo"]),
        &["does not exist", "Source none: no ConfigMap with this name"],
    );
}

#[test]
fn preview_shows_added_and_dropped_targets_without_writing() {
    let [used, unused, new, owned] =
        ["used", "unused", "new", "owned"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let source = platform.replicate_to(&[&used, &unused]);
    used.create_consumer("Pod");
    owned.create("secrets", &build_login_secret(json!({})));
    let preview =
        |value: &str| run_explain(&CURRENT_CLUSTER, &platform, &[SECRET, "--replicate-to", value]);
    assert_contains_in_order(
        &preview(&join_names(&[&new, &owned])),
        &["Loses 1 held (1 in use)", &format!(r#"in {used}: pod "{used}""#)],
    );
    let expected = match get_default_generation() {
        Generation::Legacy => [
            format!(r#"Overwrites an object with this name in namespace "{owned}""#),
            format!(r#"Gains 2 namespaces ("{new}", "{owned}")"#),
        ],
        Generation::Current => {
            [format!(r#"Blocked 1 blocked: "{owned}""#), format!(r#"Gains namespace "{new}""#)]
        }
    };
    assert_contains_in_order(
        &preview(&join_names(&[&new, &owned])),
        &expected.each_ref().map(String::as_str),
    );
    assert_contains_in_order(
        &preview("used-*"),
        &[
            "matches no namespace",
            r#"Write "used-.*""#,
            "Loses 2 held (1 in use)",
            "Gains no namespace",
        ],
    );
    let new_source_report =
        run_explain_json(&CURRENT_CLUSTER, &owned, &[SECRET, "--replicate-to", &new.name]);
    assert_eq!(
        (&new_source_report["preview"]["gains"], &new_source_report["preview"]["loses"]),
        (&json!([new.name]), &json!([]))
    );
    assert_eq!(
        get_metadata(&platform.find_secret().unwrap(), "resourceVersion"),
        get_metadata(&source, "resourceVersion")
    );
}

#[test]
fn service_account_shows_entries_identity_pods_and_replace_effect() {
    const ROLE: &str = "eks.amazonaws.com/role-arn";
    let namespace = Namespace::new(&LEGACY_CLUSTER, "team");
    let token = namespace.create_service_account(POD_SERVICE_ACCOUNT);
    namespace.create("secrets", &build_login_secret(json!({})));
    let path = namespace.service_account_path(POD_SERVICE_ACCOUNT);
    LEGACY_CLUSTER
        .api
        .merge_patch(
            &path,
            &merge_json(
                &build_secret_lists(&[&token, LOGIN_SECRET], &["absent"]),
                &json!({"metadata": {"annotations": {ROLE: "arn:1"}}}),
            ),
        )
        .assert_ok();
    namespace.create_pod(json!({"name": "web"}), json!({}));
    assert_contains_in_order(
        &run_explain(&LEGACY_CLUSTER, &namespace, &["sa/driver"]),
        &[
            "Entries imagePullSecrets/absent: dangling",
            "secrets/db-login: hand-added",
            &format!("secrets/{token}: generated"),
            &format!("Identity {ROLE}: arn:1"),
            &format!(
                r#"would remove "{ROLE}", "secrets/{token}", "secrets/db-login", "imagePullSecrets/absent""#
            ),
            "in enforce mode, would remove no list entries or cloud identity annotations",
            r#"Consumers pod "web""#,
        ],
    );

    namespace.set_labels(json!({MODE: "enforce"})).assert_ok();
    assert_eq!(
        run_explain_json(&LEGACY_CLUSTER, &namespace, &["sa/driver"])["serviceAccount"]["replaceLoses"],
        json!([])
    );
    wait_until("a dry-run replace to keep the role and imagePullSecrets", || {
        let replaced = LEGACY_CLUSTER
            .api
            .put(&format!("{path}?dryRun=All"), &build_service_account(POD_SERVICE_ACCOUNT))
            .json();
        replaced["metadata"]["annotations"][ROLE] == "arn:1"
            && replaced["imagePullSecrets"].is_array()
    });
}

#[test]
fn service_account_names_field_manager_whose_replace_drops_role() {
    const ROLE: &str = "eks.amazonaws.com/role-arn";
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "team");
    let metadata = json!({"name": "app", "annotations": {ROLE: "arn:1"}});
    let helm = CURRENT_CLUSTER.api.with_field_manager("helm");
    helm.post(&namespace.path("serviceaccounts"), &json!({"metadata": metadata})).assert_ok();
    let explain_account = || run_explain(&CURRENT_CLUSTER, &namespace, &["sa/app"]);
    assert_contains_in_order(
        &explain_account(),
        &[&format!(r#"by "helm", the field manager that set the annotation, removes "{ROLE}""#)],
    );

    let protect_patch = json!({"metadata": {"annotations": {PROTECT: "true"}}});
    CURRENT_CLUSTER
        .api
        .merge_patch(&namespace.service_account_path("app"), &protect_patch)
        .assert_ok();
    assert!(!explain_account().contains("the field manager that set the annotation"));
}

#[test]
fn plain_secret_shows_consumers_and_protection() {
    let namespace = Namespace::new(&CURRENT_CLUSTER, "team");
    namespace.create("secrets", &build_login_secret(json!({PROTECT: "true"})));
    namespace.create_consumer("Ingress");
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &namespace, &["Secrets/db-login"]),
        &[&format!(r#"Consumers Ingress "{namespace}""#), "Protected no: ", "is not in enforce"],
    );
    namespace.set_labels(json!({MODE: "enforce"})).assert_ok();
    assert_eq!(
        run_explain_json(&CURRENT_CLUSTER, &namespace, &[SECRET])["protection"]["protected"],
        true
    );
    let helm_label_patch = json!({"metadata": {"labels": {"owner": "helm"}}});
    CURRENT_CLUSTER.api.merge_patch(&namespace.secret_path(), &helm_label_patch).assert_ok();
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &namespace, &[SECRET]),
        &["Protected no: ", "owner=helm"],
    );

    for (arguments, cause) in [
        (&["db-login"][..], "specify one object as KIND/NAME"),
        (&["pod/web"], r#""pod" is not a supported kind; expected secret"#),
        (&["secret/"], "the name after secret/ is missing"),
        (&["secret/Db Login"], "the name is invalid"),
        (&["secret/absent", "--replicate-to=a"], "no edit to preview"),
        (&[SECRET, "-nabsent"], r#"the namespace "absent" does not exist"#),
    ] {
        capture_output(build_steward_command(&CURRENT_CLUSTER).arg("explain").args(arguments), "")
            .assert_error(cause);
    }
}

#[test]
fn tenant_report_names_unreadable_facts() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    platform.replicate_to(&[&team]);
    let explain_as_tenant = |namespace: &Namespace| {
        let kubeconfig =
            create_tenant_kubeconfig(&CURRENT_CLUSTER, namespace, &["secrets", "pods"]);
        collapse_spaces(
            &run_command(build_steward_command(&CURRENT_CLUSTER).args([
                "explain",
                SECRET,
                "-n",
                &namespace.name,
                "--kubeconfig",
                &kubeconfig,
            ]))
            .stdout,
        )
    };
    let source_report = explain_as_tenant(&platform);
    let copy_report = explain_as_tenant(&team);
    assert_contains_in_order(
        &source_report,
        &[
            "cannot determine which namespaces it matches",
            "Unknown the location or state of the source's copies",
            "whether there are more consumers",
        ],
    );
    assert_contains_in_order(
        &copy_report,
        &["Unknown the source of this copy", "whether secret-steward is installed"],
    );
    assert!(
        !source_report.contains("missing")
            && !copy_report.contains("kept")
            && !copy_report.contains("Source"),
        "{source_report}{copy_report}"
    );
}

#[test]
fn explains_absent_secret_with_only_secret_permissions() {
    let team = Namespace::new(&CURRENT_CLUSTER, "team");
    let kubeconfig = create_tenant_kubeconfig(&CURRENT_CLUSTER, &team, &["secrets"]);
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &team, &[SECRET, "--kubeconfig", &kubeconfig]),
        &["db-login does not exist", "Unknown"],
    );
}

#[test]
fn escapes_control_characters_in_annotations() {
    let platform = Namespace::new(&CURRENT_CLUSTER, "platform");
    platform.create(
        "secrets",
        &build_login_secret(
            json!({REPLICATE_TO: "a\u{1b}[2J\nb", REPLICATE_TO_MATCHING: "\u{9b}31m\r"}),
        ),
    );
    for format in ["-otext", "-ojson"] {
        let text = run_explain(&CURRENT_CLUSTER, &platform, &[SECRET, format]);
        assert!(
            text.contains("[2J")
                && text.chars().all(|character| character == '\n' || !character.is_control()),
            "{text:?}"
        );
    }
}

#[test]
fn reports_edited_copy_and_misspelled_annotations() {
    let [platform, team] =
        ["platform", "team"].map(|prefix| Namespace::new(&CURRENT_CLUSTER, prefix));
    platform.replicate_to(&[&team]);
    CURRENT_CLUSTER
        .api
        .merge_patch(&team.secret_path(), &json!({"stringData": {"password": "mine"}}))
        .assert_ok();
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &team, &[SECRET]),
        &[" edited: since the last push, another client"],
    );

    platform
        .annotate_secret(json!({PROTECT: "True", "replicator.v1.mittwald.de/replicate_to": "a"}));
    let label_patch = json!({"metadata": {"labels": {"secret-steward.io/ignore": "true"}}});
    CURRENT_CLUSTER.api.merge_patch(&platform.secret_path(), &label_patch).assert_ok();
    platform.set_labels(json!({MODE: "enforced"})).assert_ok();
    assert_contains_in_order(
        &run_explain(&CURRENT_CLUSTER, &platform, &[SECRET]),
        &[
            "must be enforce, observe or off",
            r#"the value must be "true""#,
            r#"replicate_to" is not one of"#,
            "the label secret-steward.io/ignore has no effect",
        ],
    );
}

#[test]
fn target_added_before_its_namespace_is_not_reported_unmatched() {
    let platform = Namespace::new_enforced(&CURRENT_CLUSTER, "platform");
    let first = Namespace::new(&CURRENT_CLUSTER, "first");
    let name = format!("{platform}-later").replace("platform", "soon");
    platform.replicate_to(&[&first]);
    platform.annotate_secret(json!({REPLICATE_TO: format!("{first},{name}")}));
    let later = Namespace::with_name(&CURRENT_CLUSTER, &name, json!({}));
    platform.wait_for_copies(&[&later]);
    let report = run_explain(&CURRENT_CLUSTER, &platform, &[SECRET]);
    // The Events section is excluded because it describes earlier states.
    let current_state = report.split("\nEvents").next().unwrap();
    assert!(current_state.contains(&name) && !current_state.contains("no namespace"), "{report}");
}

#[test]
fn agrees_with_prune_on_orphan_when_unrelated_source_is_ignored() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let [platform, team, other] =
        ["platform", "team", "other"].map(|prefix| Namespace::new(&control_plane, prefix));
    team.create_copy(
        &platform.create("secrets", &build_login_secret(json!({REPLICATE_TO: team.name}))),
    );
    platform.annotate_secret(json!({REPLICATE_TO: null}));
    let get_prunability = || {
        let suggests_prune =
            run_explain(&control_plane, &team, &[SECRET]).contains("prune can delete the copy");
        (
            suggests_prune,
            list_audit_findings(&control_plane, &["-n", &team.name])[0]["prunable"] == true,
        )
    };
    assert_eq!(get_prunability(), (true, true));
    other.create("secrets", &build_login_secret(json!({REPLICATE_TO: "absent", IGNORE: "true"})));
    assert_eq!(get_prunability(), (false, false));
    control_plane.api.delete(&other.secret_path()).assert_ok();
}
