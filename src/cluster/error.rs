//! Errors from API server requests. Their messages never contain a Secret's value.

use std::error::Error;
use std::time::Duration;

use kube::client::{AuthError, RustlsTlsError};
use kube::core::Status;

use crate::k8s::text::sanitize_line;

const MAX_MESSAGE_LENGTH: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("cannot {request}: {cause}")]
pub struct ApiError {
    /// The RBAC verb and resource of the request, such as `delete secrets team-a/login`.
    pub request: String,
    pub cause: ApiErrorKind,
}

#[derive(Debug, thiserror::Error)]
pub enum ApiErrorKind {
    #[error("{message} (HTTP {code})")]
    Status {
        code: u16,
        message: String,
        /// The `reason` of each entry in the status's `details.causes`.
        reasons: Vec<String>,
        retry_after: Duration,
    },
    #[error("{0}")]
    Transport(String),
    #[error("the request timed out")]
    Timeout,
    #[error("the object is missing: upgrade the Helm release to restore it")]
    NotInstalled,
    #[error("the response exceeds 10 MiB")]
    TooLarge,
    #[error("the name is invalid")]
    InvalidName,
    /// Stores only the column, because serde's error message can quote the input.
    #[error("unexpected JSON at column {0}")]
    Decode(usize),
    #[error("{0} cannot be decoded")]
    Undecodable(String),
}

impl ApiErrorKind {
    pub fn from_status(status: Status, retry_after: Duration) -> Self {
        let causes = status.details.into_iter().flat_map(|details| details.causes);
        Self::Status {
            code: status.code,
            message: sanitize_line(&status.message, MAX_MESSAGE_LENGTH),
            reasons: causes.map(|cause| cause.reason).collect(),
            retry_after,
        }
    }
}

impl From<serde_json::Error> for ApiErrorKind {
    fn from(error: serde_json::Error) -> Self {
        Self::Decode(error.column())
    }
}

impl From<kube::Error> for ApiErrorKind {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::from_status(*status, Duration::ZERO),
            kube::Error::BuildRequest(_) => Self::InvalidName,
            kube::Error::SerdeError(error) => error.into(),
            kube::Error::FromUtf8(error) => Self::Decode(error.utf8_error().valid_up_to()),
            other => Self::Transport(format_root_cause(&other)),
        }
    }
}

/// Unwraps an error from the request layer, or converts an error that kube raised.
impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        let cause = match error {
            kube::Error::Service(error) => match error.downcast() {
                Ok(api_error) => return *api_error,
                Err(other) => ApiErrorKind::Transport(format_root_cause(&*other)),
            },
            other => other.into(),
        };
        Self { request: "complete a request to the API server".into(), cause }
    }
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        match self.cause {
            ApiErrorKind::Status { code, .. } => Some(code),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    pub fn is_namespace_terminating(&self) -> bool {
        self.has_reason("NamespaceTerminating")
    }

    /// Returns whether a PodDisruptionBudget denied an eviction. The status code is 429, which is
    /// also the code for throttling.
    pub fn is_disruption_budget(&self) -> bool {
        self.has_reason("DisruptionBudget")
    }

    /// Returns whether the object already exists, or has changed since it was read.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// Returns whether the `resourceVersion` of a list or a watch is too old to resume from.
    pub fn is_expired(&self) -> bool {
        self.code() == Some(410)
    }

    /// Returns whether a healthy cluster also produces this error. The `api_errors` metric doesn't
    /// count such errors.
    pub(super) fn is_expected(&self) -> bool {
        matches!(
            self.cause,
            ApiErrorKind::Status { code: 404 | 409 | 410, .. } | ApiErrorKind::TooLarge
        ) || self.is_disruption_budget()
            || self.is_namespace_terminating()
    }

    fn has_reason(&self, expected: &str) -> bool {
        let ApiErrorKind::Status { reasons, .. } = &self.cause else { return false };
        reasons.iter().any(|reason| reason == expected)
    }
}

/// Maps a 403 Forbidden error to `Ok(None)`.
pub fn ignore_forbidden<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(error) if error.is_forbidden() => Ok(None),
        result => result.map(Some),
    }
}

/// Formats the innermost source of `error`, which is the most specific.
pub fn format_root_cause(error: &(dyn Error + 'static)) -> String {
    if let Some(RustlsTlsError::InvalidPrivateKey(error)) = error.downcast_ref() {
        return match error {
            rustls::Error::InvalidCertificate(_) => "the client certificate is invalid: X.509 v3 is required. openssl issues v1 certificates unless an extension is specified".into(),
            rustls::Error::InconsistentKeys(_) => "the client key does not match the client certificate".into(),
            _ => "the client key is invalid: it must be RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519".into(),
        };
    }
    if let Some(error) = error.downcast_ref() {
        return format_auth_error(error);
    }
    match error.source() {
        Some(source) => format_root_cause(source),
        None => error
            .to_string()
            .replace("UnsupportedCertVersion", "the certificate is X.509 v1, and must be v3"),
    }
}

/// Formats `error` without an exec plugin's standard output. kube's message includes that output,
/// which contains a credential.
fn format_auth_error(error: &AuthError) -> String {
    match error {
        AuthError::AuthExecRun { out, .. } => {
            let stderr =
                sanitize_line(String::from_utf8_lossy(&out.stderr).trim(), MAX_MESSAGE_LENGTH);
            let text = format!("the kubeconfig's exec plugin failed with {}. {stderr}", out.status);
            text.trim_end().into()
        }
        AuthError::AuthExecParse(_) => "the kubeconfig's exec plugin printed no credential".into(),
        other => other.to_string(),
    }
}
