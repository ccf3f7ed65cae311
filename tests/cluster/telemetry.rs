//! Tests metrics and logs.

use serde_json::{Value, json};

use crate::support::api::{decode_base64, encode_base64, merge_json};
use crate::support::cluster::{CURRENT_CLUSTER, Sandbox, install_and_start};
use crate::support::doubles::mock_webhook::MockWebhook;
use crate::support::doubles::replicator::Replicator;
use crate::support::namespace::{Namespace, build_login_secret, join_names};
use crate::support::process::{capture_output, run_with_input};
use crate::support::programs::cli;
use crate::support::steward::*;
use crate::support::wait::wait_until;
use crate::support::{
    MODE, PROTECT, REPLICATE_FROM, REPLICATE_TO, REPLICATION_ALLOWED,
    REPLICATION_ALLOWED_NAMESPACES,
};

#[test]
fn secret_value_never_appears_in_any_output() {
    const SECRET_VALUE: &str = "planted-marker-value-4f9c2e7a1";
    let control_plane = Sandbox::current();
    // The test harness runs the server with `RUST_LOG=trace`.
    let steward = install_and_start(&control_plane, &[], &["--log-format=json"]);
    let _replicator = Replicator::start(&control_plane);
    let platform = Namespace::new_enforced(&control_plane, "platform");
    let [team_b, team_c, team_d] =
        ["b", "c", "d"].map(|prefix| Namespace::new(&control_plane, prefix));
    let build_source = |targets: &[&Namespace]| {
        merge_json(
            &build_login_secret(json!({REPLICATE_TO: join_names(targets)})),
            &json!({"stringData": {"password": SECRET_VALUE}}),
        )
    };
    // `kubectl apply` also copies the value into the last-applied annotation.
    let apply = |manifest: Value| {
        run_with_input(
            control_plane.kubectl().args([
                "apply",
                "--validate=false",
                "-f-",
                "-n",
                &platform.name,
            ]),
            &manifest.to_string(),
        )
        .stderr
    };
    apply(build_source(&[&team_b, &team_c, &team_d]));
    platform.wait_for_copies(&[&team_b, &team_c, &team_d]);

    team_c.annotate_secret(json!({PROTECT: "true"}));
    let _leaking_webhook = MockWebhook::start(
        &control_plane,
        &team_d,
        "DELETE",
        |request| json!({"allowed": false, "status": {"message": request["oldObject"]["data"].to_string()}}),
    );
    let mut outputs = vec![apply(build_source(&[]))];
    platform.wait_for_event("Deleted 1 copy");
    steward.wait_for_log("denied the request");

    let held = Namespace::new(&control_plane, "held");
    held.create_consumer("Pod");
    apply(build_source(&[&held]));
    platform.wait_for_copies(&[&held]);
    outputs.push(platform.annotate_secret(json!({REPLICATE_TO: "mistyped-.*"})).warnings.concat());
    held.wait_for_event_with_reason("CopyHeld", "");
    outputs.extend(
        [&platform, &held]
            .map(|namespace| cli::run_explain(&control_plane, namespace, &["secret/db-login"])),
    );

    platform.annotate_secret(
        json!({REPLICATION_ALLOWED: "true", REPLICATION_ALLOWED_NAMESPACES: team_b.name}),
    );
    team_b.create(
        "secrets",
        &merge_json(
            &build_login_secret(json!({REPLICATE_FROM: format!("{platform}/db-login")})),
            &json!({"stringData": {"own": SECRET_VALUE}}),
        ),
    );
    platform.set_labels(json!({MODE: "observe"})).assert_ok();
    outputs.push(apply(build_source(&[&team_d])));
    platform.wait_for_copies(&[&team_d]);
    outputs.push(apply(build_source(&[])));
    platform.wait_for_event_with_reason("EnforceWouldAct", "");
    let explain_commands = [&platform, &team_b, &team_c, &team_d]
        .map(|namespace| format!("explain secret/db-login -n{namespace}"));
    let other_commands = [
        "status".into(),
        "audit -A".into(),
        format!("{} --replicate-to={team_b}", explain_commands[0]),
    ];
    for (command, format) in explain_commands
        .iter()
        .chain(&other_commands)
        .flat_map(|command| [(command, None), (command, Some("-ojson"))])
        .chain([(&other_commands[1], Some("-owide"))])
    {
        let result = capture_output(
            cli::build_steward_command(&control_plane).args(command.split(' ')).args(format),
            "",
        );
        assert!(result.code < Some(2) && !result.stdout.is_empty(), "{}", result.stderr);
        outputs.extend([result.stdout, result.stderr]);
    }

    let client = steward.build_client(&get_ca_bundle(&control_plane));
    for body in [
        json!(SECRET_VALUE),
        json!({"kind": SECRET_VALUE}),
        build_admission_review("secrets", &json!({"metadata": SECRET_VALUE}), &json!(SECRET_VALUE)),
    ] {
        outputs.push(client.post("/mutate/enforce", &body).text);
    }
    let log = steward.process.read_log();
    assert!(
        log.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .all(|line| serde_json::from_str::<Value>(line).is_ok())
    );
    outputs.extend([
        log,
        steward.scrape_metrics(),
        control_plane.api.get_response("/api/v1/events").assert_ok().text,
    ]);

    let key = control_plane.api.get(CERTIFICATE_SECRET_PATH)["data"]["tls.key"].take();
    for secret in [
        SECRET_VALUE,
        &encode_base64(SECRET_VALUE),
        decode_base64(&key).lines().nth(2).unwrap(),
        key.as_str().unwrap(),
    ] {
        assert!(!outputs.concat().contains(secret));
    }
}

#[test]
fn logs_invalid_mode_label() {
    Namespace::with_name(&CURRENT_CLUSTER, "mistyped", json!({MODE: "Enforce"}));
    wait_until("the warning", || {
        let log = CURRENT_CLUSTER.steward.process.read_log();
        log.lines().any(|line| line.contains("has no effect") && line.contains("mistyped"))
    });
}

#[test]
fn review_log_line_has_request_uid_object_and_user() {
    let namespace = Namespace::new_enforced(&CURRENT_CLUSTER, "logged");
    namespace.create("secrets", &build_login_secret(json!({PROTECT: "true"})));
    assert_eq!(CURRENT_CLUSTER.api.delete(&namespace.path("secrets")).code, 403);
    let pattern = format!(
        r#"INFO reviewed a write uid="[0-9a-f-]{{36}}" resource="secrets" namespace="{namespace}" name="db-login" operation="DELETE" user="admin" .*outcome="denied""#
    );
    assert!(
        regex_lite::Regex::new(&pattern)
            .unwrap()
            .is_match(&CURRENT_CLUSTER.steward.process.read_log())
    );
}
