//! One reason why a verification fails.

use serde::Serialize;

use crate::commands::snapshot::rules::ClusterSnapshot;
use crate::consumers::rules::consumers::{Consumer, Consumers};
use crate::k8s::object_key::ObjectKey;
use crate::replication::evaluate::copy_state::{CopyState, PullProblem, UndeliveredReason};
use crate::replication::evaluate::hold::HoldReason;
use crate::replication::evaluate::remediation::Remediation;
use crate::replication::evaluate::status::CopyStatus;
use crate::replication::objects::block::BlockReason;

#[derive(Serialize)]
pub struct VerifyException {
    #[serde(flatten)]
    pub object: Consumer,
    /// The name of a copy status's state, or `not-allowed` or `not-restarted`.
    pub state: &'static str,
    /// Equal to `state`, except that it is `pull-behind` or `pull-revoked` for a pull target that
    /// is neither `blocked` nor `differs`.
    pub problem: &'static str,
    pub reason: String,
    #[serde(rename = "users")]
    pub consumers: Consumers,
    #[serde(rename = "command", skip_serializing_if = "Option::is_none")]
    #[serde(serialize_with = "serialize_command")]
    pub remediation: Option<Remediation>,
    /// Whether the replicator, the cleanup controller or a rollout will resolve the exception
    /// without manual action.
    #[serde(skip)]
    pub is_transient: bool,
}

fn serialize_command<S: serde::Serializer>(
    remediation: &Option<Remediation>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    remediation.as_ref().map(Remediation::command).serialize(serializer)
}

impl VerifyException {
    pub fn new(object: &ObjectKey, state: &'static str, reason: String) -> Self {
        let (consumers, remediation) = (Consumers::default(), None);
        Self {
            object: object.into(),
            state,
            problem: state,
            reason,
            consumers,
            remediation,
            is_transient: false,
        }
    }

    pub fn from_status(status: &CopyStatus, snapshot: &ClusterSnapshot) -> Self {
        let problem = match status.state {
            CopyState::Stalled(PullProblem::NotAllowed) => "pull-revoked",
            CopyState::Blocked(_) | CopyState::Differs => status.state.name(),
            _ if status.is_pull() => "pull-behind",
            state => state.name(),
        };
        let is_transient = matches!(
            status.state,
            CopyState::Due
                | CopyState::Blocked(BlockReason::AwaitingDeletion)
                | CopyState::Held(HoldReason::RecentlyUsed)
                | CopyState::Missing(
                    UndeliveredReason::NotPushedYet
                        | UndeliveredReason::Undecided(_)
                        | UndeliveredReason::Occupied
                        | UndeliveredReason::PrunedByArgoCd
                )
                | CopyState::Behind(
                    UndeliveredReason::NotPushedYet
                        | UndeliveredReason::Undecided(_)
                        | UndeliveredReason::SourceIsBehind
                )
        );
        let reason = status.format_reason(&snapshot.kubectl);
        let exception = Self::new(&status.object, status.state.name(), reason);
        Self {
            problem,
            is_transient,
            consumers: snapshot.get_scanned_consumers(&status.object).filter_active(),
            remediation: status.build_remediation(&snapshot.kubectl),
            ..exception
        }
    }
}
