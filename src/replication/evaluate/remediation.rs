//! The commands that messages suggest.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use crate::k8s::names::{ALLOW_PUSH_FROM, REPLICATION_ALLOWED, REPLICATION_ALLOWED_IN, RESYNC};
use crate::k8s::object_key::ObjectKey;
use crate::k8s::text::{sanitize_line, shell_quote};
use crate::replication::objects::block::format_handover_arguments;
use crate::replication::replicator::mismatch::MAX_LIST_BYTES;

/// An upper bound on the length of `NAMESPACE/NAME`.
const MAX_SOURCE_LENGTH: usize = 320;

/// A command that is suggested to the user.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Remediation {
    #[serde(rename = "approveCommand")]
    Approve(String),
    #[serde(rename = "deleteCommand")]
    Delete(String),
    #[serde(rename = "command")]
    Fix(String),
}

impl Remediation {
    pub fn command(&self) -> &str {
        let (Self::Approve(command) | Self::Delete(command) | Self::Fix(command)) = self;
        command
    }
}

impl fmt::Display for Remediation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Approve(command) => write!(f, "or run: {command}"),
            Self::Delete(command) => write!(f, "to delete the object: {command}"),
            Self::Fix(command) => write!(f, "to repair the object: {command}"),
        }
    }
}

/// Formats the command that deletes every dropped copy of `source`, including the held ones.
pub fn format_prune_held_command(source: &ObjectKey) -> String {
    let ObjectKey { namespace, name, .. } = source;
    let source = shell_quote(&sanitize_line(&format!("{namespace}/{name}"), MAX_SOURCE_LENGTH));
    format!("secret-steward prune --source {source} --include-held --yes --backup copies.json")
}

/// Formats the kubectl commands of remediations.
#[derive(Clone, Default)]
pub struct KubectlFormatter {
    /// The flags that select the same cluster, each preceded by a space.
    pub flags: String,
    /// A new value for the `resync` annotation.
    pub now: Timestamp,
}

impl KubectlFormatter {
    pub fn format_delete(&self, object: &ObjectKey) -> String {
        object.display_name().format_kubectl_command("delete") + &self.flags
    }

    pub fn format_annotate(&self, object: &ObjectKey, arguments: &str) -> String {
        format!(
            "{} {arguments}{}",
            object.display_name().format_kubectl_command("annotate"),
            self.flags
        )
    }

    /// Formats the commands that make `copy` belong to `source`, which then updates it in place.
    pub fn format_handover(&self, copy: &ObjectKey, source: &ObjectKey) -> String {
        let annotate = self.format_annotate(copy, &format_handover_arguments(source));
        format!("{annotate} && {}", self.format_resync(source))
    }

    /// Formats the command that lets the namespaces in the list `sources` push into `namespace`.
    pub fn format_allow_push_from(&self, namespace: &str, sources: &str) -> String {
        let sources = shell_quote(&sanitize_line(sources, MAX_LIST_BYTES));
        format!(
            "kubectl annotate namespace {namespace} {ALLOW_PUSH_FROM}={sources} --overwrite{}",
            self.flags
        )
    }

    /// Formats the command that lets the namespaces in the list `namespaces` pull from `source`.
    pub fn format_allow_pulls(&self, source: &ObjectKey, namespaces: &str) -> String {
        let namespaces = shell_quote(&sanitize_line(namespaces, MAX_LIST_BYTES));
        let annotations =
            format!("{REPLICATION_ALLOWED}=true {REPLICATION_ALLOWED_IN}={namespaces}");
        self.format_annotate(source, &format!("{annotations} --overwrite"))
    }

    /// Formats a change to `source`, since any change makes the replicator process its targets
    /// again.
    pub fn format_resync(&self, source: &ObjectKey) -> String {
        self.format_annotate(source, &format!("{RESYNC}={:.0} --overwrite", self.now))
    }
}
