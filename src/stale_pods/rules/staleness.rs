//! Determines whether a pod has a ServiceAccount token that is no longer valid.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::renewal::{StaleToken, StalenessConfidence, detect_stale_token};
use crate::k8s::names::{SERVICE_ACCOUNT_NAME, SERVICE_ACCOUNT_UID};
use crate::k8s::object::Metadata;
use crate::k8s::pod::Pod;
use crate::k8s::service_account::ServiceAccountSummary;

const RELOAD_HINT: &str = "Renewal helps only a client that reloads its token. To recover any other \
                           client, replace the pod.";

/// An existing Secret that was read because it may be a ServiceAccount token.
#[derive(Clone, Debug)]
pub struct TokenSecret {
    /// The name and UID of the token's ServiceAccount, or `None` if the Secret is not a token.
    pub account: Option<(String, String)>,
}

impl TokenSecret {
    pub fn from_metadata(secret: &Metadata) -> Self {
        Self {
            account: secret
                .annotations
                .get(SERVICE_ACCOUNT_NAME)
                .zip(secret.annotations.get(SERVICE_ACCOUNT_UID)),
        }
    }
}

/// The ServiceAccounts and token Secrets that the pods of one namespace depend on, keyed by name. A
/// `None` value means that the object does not exist. An absent key means that the object was not
/// read.
#[derive(Clone, Debug, Default)]
pub struct IdentitySnapshot {
    pub accounts: BTreeMap<String, Option<ServiceAccountSummary>>,
    pub tokens: BTreeMap<String, Option<TokenSecret>>,
}

/// The reason why a pod's token is invalid.
#[derive(Clone, Debug, PartialEq)]
pub enum StaleReason {
    /// The mounted token Secret does not exist.
    TokenSecretDeleted { secret: String },
    /// The mounted token Secret belongs to a deleted ServiceAccount with the same name.
    AccountUidMismatch { secret: String },
    /// The pod has a projected token, and its ServiceAccount does not exist.
    AccountDeleted,
    /// The pod's projected token for the API server may predate the re-creation of its
    /// ServiceAccount. `renewed_by` also covers the pod's tokens that have an audience.
    AccountRecreated(StaleToken),
    /// Only a projected token with an audience may predate the re-creation of the ServiceAccount.
    /// TokenReview rejects such a token, but a service that checks only the signature accepts it.
    AudienceTokenOutdated(StaleToken),
}

impl IdentitySnapshot {
    pub fn account(&self, name: &str) -> Option<&ServiceAccountSummary> {
        self.accounts.get(name)?.as_ref()
    }

    /// Whether the ServiceAccount and all token Secrets of `pod` have been read.
    pub fn has_read_dependencies(&self, pod: &Pod) -> bool {
        self.accounts.contains_key(&pod.service_account)
            && pod.token_secrets.iter().all(|name| self.tokens.contains_key(name))
    }

    pub fn find_stale_reason(&self, pod: &Pod, now: Timestamp) -> Option<StaleReason> {
        if !pod.is_active {
            return None;
        }
        let mut secrets = pod.token_secrets.iter();
        if let Some(reason) = secrets.find_map(|secret| self.check_token_secret(pod, secret)) {
            return Some(reason);
        }
        let lifetimes = [pod.token_lifetime, pod.audience_token_lifetime];
        let Some(account) = self.accounts.get(&pod.service_account)? else {
            let has_projected_token = pod.started_at.is_some() && lifetimes != [None, None];
            return has_projected_token.then_some(StaleReason::AccountDeleted);
        };
        match lifetimes.map(|lifetime| detect_stale_token(pod, lifetime?, account.created_at, now))
        {
            [Some(api_token), audience_token] => {
                let renewed_by = audience_token.unwrap_or(api_token).renewed_by;
                let renewed_by = renewed_by.max(api_token.renewed_by);
                Some(StaleReason::AccountRecreated(StaleToken { renewed_by, ..api_token }))
            }
            [None, audience_token] => audience_token.map(StaleReason::AudienceTokenOutdated),
        }
    }

    fn check_token_secret(&self, pod: &Pod, secret: &str) -> Option<StaleReason> {
        let Some(token) = self.tokens.get(secret)? else {
            return Some(StaleReason::TokenSecretDeleted { secret: secret.into() });
        };
        let (account_name, account_uid) = token.account.as_ref()?;
        let current = self.account(&pod.service_account)?;
        let has_uid_mismatch = *account_name == pod.service_account && *account_uid != current.uid;
        has_uid_mismatch.then(|| StaleReason::AccountUidMismatch { secret: secret.into() })
    }

    /// Whether `account` lists a token Secret with its current UID, which a new pod could mount.
    pub fn has_valid_token(&self, account: &ServiceAccountSummary) -> bool {
        let mut listed = account.secrets.iter().filter_map(|name| self.tokens.get(name)?.as_ref());
        listed.any(|token| token.account.as_ref().is_some_and(|(_, uid)| *uid == account.uid))
    }
}

impl StaleReason {
    pub fn secret(&self) -> Option<&str> {
        match self {
            Self::TokenSecretDeleted { secret } | Self::AccountUidMismatch { secret } => {
                Some(secret)
            }
            Self::AccountDeleted | Self::AccountRecreated(_) | Self::AudienceTokenOutdated(_) => {
                None
            }
        }
    }

    /// Returns when the kubelet will have renewed all stale tokens, or `None` if it never will.
    pub fn recovery_time(&self) -> Option<Timestamp> {
        match self {
            Self::AccountRecreated(token) | Self::AudienceTokenOutdated(token) => {
                Some(token.renewed_by)
            }
            _ => None,
        }
    }

    pub fn format_summary(&self) -> String {
        match self {
            Self::TokenSecretDeleted { secret } => {
                format!("the pod's token Secret {secret:?} was deleted")
            }
            Self::AccountUidMismatch { secret } => {
                format!(
                    "the pod's token Secret {secret:?} belongs to a ServiceAccount that was deleted"
                )
            }
            Self::AccountDeleted => {
                "the ServiceAccount was deleted, so the pod's token gets 401".into()
            }
            Self::AccountRecreated(token) => format!(
                "the ServiceAccount was re-created, so the pod's token {} 401 until it is renewed",
                format_confidence_verb(token)
            ),
            Self::AudienceTokenOutdated(token) => format!(
                "the ServiceAccount was re-created, so the pod's token with an audience {} \
                 rejected by TokenReview until it is renewed",
                format_confidence_verb(token)
            ),
        }
    }

    pub fn format_event_message(&self, account: &str) -> String {
        let remediation = format!("Replace the pod once the ServiceAccount {account:?} exists");
        match self {
            Self::TokenSecretDeleted { secret } => {
                format!(
                    "The pod mounts the token Secret {secret:?}, which was deleted. {remediation}."
                )
            }
            Self::AccountUidMismatch { secret } => {
                format!(
                    "The pod mounts the token Secret {secret:?} of a ServiceAccount that was deleted. {remediation}."
                )
            }
            Self::AccountDeleted => format!(
                "The ServiceAccount {account:?} was deleted, so the pod's token gets 401. \
                 {remediation}."
            ),
            Self::AccountRecreated(token) => format!(
                "The ServiceAccount {account:?} was re-created after the pod started, so the pod's \
                 token {} 401 until the kubelet renews it. All of the pod's tokens are renewed by \
                 about {:.0}. {RELOAD_HINT}",
                format_confidence_verb(token),
                token.renewed_by,
            ),
            Self::AudienceTokenOutdated(token) => format!(
                "The ServiceAccount {account:?} was re-created after the pod started, so the pod's \
                 token with an audience {} rejected by a service that uses TokenReview, until the \
                 kubelet renews it, by about {:.0}. {RELOAD_HINT}",
                format_confidence_verb(token),
                token.renewed_by,
            ),
        }
    }
}

fn format_confidence_verb(token: &StaleToken) -> &'static str {
    if token.confidence == StalenessConfidence::Certain { "gets" } else { "may get" }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::stale_pods::rules::testing::build_identities;
    use crate::testing::{NOW, build_running_pod};

    #[test]
    fn started_pod_is_stale_when_account_is_deleted() {
        let without_account = IdentitySnapshot {
            accounts: [("app".into(), None)].into(),
            ..IdentitySnapshot::default()
        };
        let pod = build_running_pod("p");
        assert_eq!(without_account.find_stale_reason(&pod, NOW), Some(StaleReason::AccountDeleted));
        assert_eq!(IdentitySnapshot::default().find_stale_reason(&pod, NOW), None);
        for valid_pod in [
            Pod { started_at: None, ..pod.clone() },
            Pod { token_lifetime: None, ..pod.clone() },
            Pod { is_active: false, ..pod },
        ] {
            assert_eq!(without_account.find_stale_reason(&valid_pod, NOW), None, "{valid_pod:?}");
        }
    }

    #[test]
    fn recovery_time_covers_token_with_audience() {
        let identities = build_identities(NOW);
        let api_only = build_running_pod("p");
        let both =
            Pod { audience_token_lifetime: Some(Duration::from_hours(12)), ..api_only.clone() };
        let audience_only = Pod { token_lifetime: None, ..both.clone() };
        let find_reason =
            |pod, minutes| identities.find_stale_reason(pod, NOW + Duration::from_mins(minutes));
        let get_recovery_minutes =
            |reason: &StaleReason| reason.recovery_time().unwrap().duration_since(NOW).as_mins();

        assert_eq!(get_recovery_minutes(&find_reason(&api_only, 0).unwrap()), 39);
        let reason = find_reason(&both, 0).unwrap();
        assert!(matches!(reason, StaleReason::AccountRecreated(_)), "{reason:?}");
        assert_eq!(get_recovery_minutes(&reason), 517);
        for reason in [find_reason(&both, 60), find_reason(&audience_only, 0)] {
            let reason = reason.unwrap();
            assert!(matches!(reason, StaleReason::AudienceTokenOutdated(_)), "{reason:?}");
            assert_eq!(get_recovery_minutes(&reason), 517);
        }
        assert_eq!([find_reason(&api_only, 60), find_reason(&both, 518)], [None, None]);
    }

    #[test]
    fn token_secret_is_stale_when_deleted_or_account_is_recreated() {
        let pod = Pod {
            token_lifetime: None,
            token_secrets: ["t".into()].into(),
            ..build_running_pod("p")
        };
        let find_reason = |token: Option<Option<(&str, &str)>>| {
            let mut identities = build_identities(NOW);
            let token = token.map(|account| TokenSecret {
                account: account.map(|(name, uid)| (name.into(), uid.into())),
            });
            identities.tokens.insert("t".into(), token);
            identities.find_stale_reason(&pod, NOW)
        };
        assert_eq!(find_reason(None), Some(StaleReason::TokenSecretDeleted { secret: "t".into() }));
        assert_eq!(
            find_reason(Some(Some(("app", "old")))),
            Some(StaleReason::AccountUidMismatch { secret: "t".into() })
        );
        assert_eq!(
            [Some(("app", "new")), Some(("other", "x")), None]
                .map(|account| find_reason(Some(account))),
            [None, None, None]
        );
        assert_eq!(
            build_identities(NOW).find_stale_reason(&pod, NOW),
            None,
            "an unread Secret must not make the pod stale"
        );
    }
}
