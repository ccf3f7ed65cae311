//! `secret-steward explain`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;

use super::load::explain_object;
use super::preview::preview_manifests;
use super::print;
use crate::cluster::flags::ClusterArgs;
use crate::commands::common::{ExitStatus, parse_object_arguments};
use crate::commands::connection::Connection;
use crate::commands::describe::{self, DescribeFormat};
use crate::commands::manifests::files;
use crate::k8s::object_key::ObjectKey;

#[derive(Args)]
pub struct ExplainArgs {
    /// The object, such as secret/db-login, cm/settings or sa/app. It does not have to exist
    #[arg(value_name = "KIND/NAME", num_args = 1..=2, required_unless_present = "filename")]
    object: Vec<String>,
    /// Preview this replicate-to value without setting it
    #[arg(long, value_name = "VALUE")]
    replicate_to: Option<String>,
    /// Preview applying this file, directory or - for standard input; exit 1 if the change is harmful
    #[arg(short, long, value_name = "FILE", value_delimiter = ',', conflicts_with_all = ["object", "replicate_to"])]
    filename: Vec<PathBuf>,
    /// With -f, the manifests from before the change. Objects that only they contain count as deleted
    #[arg(long, value_name = "FILE", value_delimiter = ',', conflicts_with = "object")]
    base: Vec<PathBuf>,
    /// With -f, read directories recursively
    #[arg(short = 'R', long, requires = "filename")]
    recursive: bool,
    /// Output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: DescribeFormat,
}

pub async fn run(cluster: &ClusterArgs, args: &ExplainArgs) -> Result<ExitStatus> {
    if !args.filename.is_empty() {
        return preview_files(cluster, args).await;
    }
    let (kind, name) = parse_object_arguments(&args.object)?;
    let connection = Connection::open(cluster)?;
    let key = ObjectKey::new(kind, &connection.namespace, name);
    let replicate_to = args.replicate_to.as_deref();
    let explanation = connection
        .read_with_spinner(async |_| explain_object(&connection, key, replicate_to).await)
        .await?;
    if !explanation.exists && explanation.mode.is_none() {
        connection.ensure_namespace_exists(&connection.namespace).await?;
    }
    describe::print_report(args.output, &explanation, print::describe_explanation)?;
    Ok(ExitStatus::Success)
}

async fn preview_files(cluster: &ClusterArgs, args: &ExplainArgs) -> Result<ExitStatus> {
    let stdin_paths = args.filename.iter().chain(&args.base).filter(|path| *path == "-");
    ensure!(
        stdin_paths.count() < 2,
        "- is specified twice, but standard input can be read only once"
    );
    let config = cluster.load_config()?;
    let namespace = cluster.namespace.as_ref().unwrap_or(&config.default_namespace);
    let manifests = files::read_manifests(&args.filename, args.recursive, namespace)?;
    let base = files::read_manifests(&args.base, args.recursive, namespace)?;
    let mut warnings = manifests.check_errors(&base)?;
    warnings.extend(manifests.describe_unmodelled_changes(&base));
    // Empty input is an error, so that a `helm template` that failed earlier in the pipeline is not
    // reported as harmless.
    ensure!(manifests.object_count > 0, "-f contains no Kubernetes object");
    ensure!(
        base.object_count > 0 || args.base.is_empty(),
        "--base contains no Kubernetes object. If all objects are new, omit --base"
    );
    let base = (base.object_count > 0).then_some(base);
    let connection = Connection::from_config(config, cluster)?;
    let mut previews = connection
        .read_with_spinner(async |_| preview_manifests(&connection, manifests, base).await)
        .await?;
    previews.warnings.splice(..0, warnings);
    describe::print_report(args.output, &previews, print::describe_previews)?;
    if previews.harmful {
        return Ok(ExitStatus::ProblemsFound);
    }
    if let Some(unknown_fact) = previews.unknown_facts().next() {
        bail!("found no harmful change, but cannot determine {unknown_fact}");
    }
    Ok(ExitStatus::Success)
}
