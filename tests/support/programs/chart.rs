//! Renders secret-steward's chart with `helm template`, and creates the charts of test applications.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::PROTECT;
use crate::support::namespace::{Namespace, build_login_secret, build_service_account};
use crate::support::process::{Output, TempDir, capture_output};
use crate::support::programs::tools::build_tool_command;
use crate::support::steward::get_chart_path;

pub fn run_helm_template(flags: &[&str]) -> Output {
    let mut helm = build_tool_command("helm");
    helm.args(["template", "secret-steward", "--namespace=secret-steward"]).arg(get_chart_path());
    capture_output(helm.args(flags), "")
}

pub fn render_chart(flags: &[&str]) -> Vec<Value> {
    let result = run_helm_template(flags);
    assert_eq!(result.code, Some(0), "{}", result.stderr);
    serde_saphyr::from_multiple(&result.stdout).unwrap()
}

pub fn find_by_kind(objects: &[Value], kind: &str) -> Value {
    objects
        .iter()
        .find(|object| object["kind"] == kind)
        .unwrap_or_else(|| panic!("no {kind}"))
        .clone()
}

/// Creates the directory of a chart named `app` that has no templates.
pub fn create_empty_chart() -> TempDir {
    let chart = TempDir::new();
    chart.write("Chart.yaml", "{apiVersion: v2, name: app, version: 1.0.0}");
    chart
}

/// Installs the release `app` with a protected Secret in `namespace`, and upgrades the release to a
/// chart without that Secret. Returns the output of the upgrade.
pub fn remove_protected_secret_from_release(
    build_helm_command: impl Fn() -> Command,
    namespace: &Namespace,
) -> Output {
    let chart = create_empty_chart();
    chart.write("templates/account.yaml", build_service_account("app").to_string());
    let [install, upgrade] =
        [build_login_secret(json!({PROTECT: "true"})).to_string(), String::new()].map(|template| {
            chart.write("templates/login.yaml", template);
            let arguments = ["upgrade", "--install", "app", &chart.path(""), "-n", &namespace.name];
            capture_output(build_helm_command().args(arguments), "")
        });
    assert_eq!(install.code, Some(0), "{}", install.stderr);
    upgrade
}
