//! Tests self-managed certificates (`tls.mode: self`).

use serde_json::{Value, json};

use crate::support::api::{decode_base64, encode_base64, get_metadata};
use crate::support::cluster::{Sandbox, install_and_start};
use crate::support::control_plane::ControlPlane;
use crate::support::process::{capture_output, find_free_port};
use crate::support::steward::*;
use crate::support::wait::{wait_until, wait_until_eq};

fn get_certificate_data(control_plane: &ControlPlane) -> Value {
    control_plane.api.find(CERTIFICATE_SECRET_PATH).unwrap_or_default()["data"].take()
}

fn is_trusted(steward: &Steward, ca_pem: &str) -> bool {
    steward.build_client(ca_pem).get_response("/").code == 404
}

#[test]
fn concurrent_replicas_agree_on_one_ca() {
    let control_plane = Sandbox::current();
    let ports = [(); 4].map(|()| find_free_port());
    install_chart_with_port(&control_plane, ports[0], &[]);
    let replicas =
        ports.map(|port| Steward::spawn(&control_plane, port, &[])).map(Steward::wait_until_ready);
    let ca_pem = decode_base64(&get_certificate_data(&control_plane)["ca.crt"]);
    assert_eq!(get_ca_bundle(&control_plane), ca_pem);
    assert!(replicas.iter().all(|replica| is_trusted(replica, &ca_pem)));
    assert_eq!(
        replicas
            .iter()
            .map(|replica| replica.find_log_lines("wrote the certificate Secret").len())
            .sum::<usize>(),
        1
    );
}

#[test]
fn restores_cleared_ca_bundle_and_deleted_secret() {
    let control_plane = Sandbox::current();
    let _steward = install_and_start(&control_plane, &[], &[]);
    let secret = get_certificate_data(&control_plane);
    let mut webhooks = control_plane.api.get(WEBHOOK_CONFIGURATION_PATH)["webhooks"].take();

    // The repair of `caBundle` must preserve an administrator's change to another field.
    webhooks[1]["timeoutSeconds"] = json!(9);
    let mut corrupted = webhooks.clone();
    corrupted[0]["clientConfig"]["caBundle"] = Value::Null;
    corrupted[2]["clientConfig"]["caBundle"] = json!(encode_base64("not a certificate"));
    control_plane
        .api
        .merge_patch(WEBHOOK_CONFIGURATION_PATH, &json!({"webhooks": corrupted}))
        .assert_ok();
    wait_until_eq(
        || control_plane.api.get(WEBHOOK_CONFIGURATION_PATH)["webhooks"].take(),
        webhooks,
    );

    control_plane.api.delete(CERTIFICATE_SECRET_PATH).assert_ok();
    wait_until_eq(|| get_certificate_data(&control_plane), secret);
}

#[test]
fn removing_ca_key_rotates_ca_with_overlap() {
    let control_plane = Sandbox::current();
    let steward = install_and_start(&control_plane, &[], &[]);
    let old_bundle = get_ca_bundle(&control_plane);
    control_plane
        .api
        .merge_patch(CERTIFICATE_SECRET_PATH, &json!({"data": {"ca.key": null}}))
        .assert_ok();
    wait_until("a certificate from the new CA to be served", || !is_trusted(&steward, &old_bundle));
    assert_eq!(
        get_ca_bundle(&control_plane),
        old_bundle + &decode_base64(&get_certificate_data(&control_plane)["ca.crt"])
    );
    wait_until_webhooks_active(&control_plane);
}

/// Pins the released format of the certificate Secret, which is four PEM keys. Never change this
/// test's data or assertions.
#[test]
fn reuses_stored_certificate_secret_unchanged() {
    let control_plane = Sandbox::current();
    let port = find_free_port();
    install_chart_with_port(&control_plane, port, &[]);
    let ca = control_plane.authority.to_pem();
    let tls = control_plane.authority.issue_certificate();
    let data = [
        ("ca.crt", &ca.certificate),
        ("ca.key", &ca.key),
        ("tls.crt", &tls.certificate),
        ("tls.key", &tls.key),
    ];
    let data: Value = data.into_iter().map(|(key, pem)| (key, encode_base64(pem))).collect();
    let secret = json!({"metadata": {"name": "secret-steward-tls"}, "data": data});
    let secret =
        control_plane.api.post("/api/v1/namespaces/secret-steward/secrets", &secret).json();

    let steward = Steward::start(&control_plane, port, &[]);
    assert!(is_trusted(&steward, &ca.certificate));
    assert_eq!(
        get_metadata(&control_plane.api.get(CERTIFICATE_SECRET_PATH), "resourceVersion"),
        get_metadata(&secret, "resourceVersion")
    );
}

#[test]
fn stays_unready_and_logs_cause_without_webhook_configuration() {
    let control_plane = Sandbox::current();
    let port = find_free_port();
    install_chart_with_port(&control_plane, port, &[]);
    control_plane.api.delete(WEBHOOK_CONFIGURATION_PATH).assert_ok();
    let steward = Steward::spawn(&control_plane, port, &[]);
    steward.wait_for_log("the MutatingWebhookConfiguration secret-steward is missing");
    assert_eq!(["/livez", "/readyz"].map(|path| steward.admin.get_response(path).code), [200, 503]);
    install_chart_with_port(&control_plane, port, &[]);
    let _steward = steward.wait_until_ready();
    wait_until_webhooks_active(&control_plane);
}

#[test]
fn rbac_grants_access_to_own_objects_only_by_name() {
    let control_plane = &crate::support::cluster::CURRENT_CLUSTER;
    let is_allowed = |verb, object| {
        let flags = [
            "auth",
            "can-i",
            verb,
            object,
            "-n",
            "secret-steward",
            "--as",
            crate::support::control_plane::STEWARD_USER,
        ];
        capture_output(control_plane.kubectl().args(flags), "").stdout.starts_with("yes")
    };
    for (verb, own_object, other_object) in [
        ("create", "secrets/secret-steward-tls", "secrets/other"),
        ("update", "secrets/secret-steward-tls", "secrets/other"),
        (
            "patch",
            "mutatingwebhookconfigurations/secret-steward",
            "mutatingwebhookconfigurations/other",
        ),
    ] {
        assert_eq!(
            (is_allowed(verb, own_object), is_allowed(verb, other_object)),
            (true, false),
            "{verb} {own_object}"
        );
    }
}
