//! Refusals and failures, each with its HTTP status.

use std::fmt::Display;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use drover_protocol::LinkError;
use drover_protocol::call::CallError;
use drover_server::{ServerError, TransferError};
use drover_state::{AccessRejection, DeploymentRejection, Rejection, VariableRejection, VolumeRejection};
use drover_wire::decode::DecodeError;
use drover_wire::unsupported::Unsupported;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A refusal or a failure. It is sent as plain text, which Nomad's clients show to the user.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    pub status: StatusCode,
    pub message: String,
}

impl Error {
    /// Promises that nothing was done, so the request may be sent to another server. Only agents ever see it.
    pub(crate) const NOT_LEADER: StatusCode = StatusCode::MISDIRECTED_REQUEST;

    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// Nomad's clients recognise a refusal by its first two words.
    pub(crate) fn denied(reason: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, format_args!("Permission denied: {reason}"))
    }

    pub(crate) fn not_found(what: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, format_args!("{what} not found"))
    }

    pub(crate) fn unsupported(what: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format_args!("drover does not support {what}"))
    }

    /// [`Self::unsupported`], with advice on what to do instead.
    pub(crate) fn unsupported_feature(feature: Unsupported, what: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, feature.refusal(what))
    }

    pub(crate) fn overloaded(cause: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format_args!("the agent is overloaded, and nothing was done: {cause}"))
    }

    pub(crate) fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }
}

impl IntoResponse for Error {
    /// Keeps the error among the response's extensions, because fleet's API and the pages show it in their own forms.
    fn into_response(self) -> Response {
        let retry_after = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry_after, axum::Extension(self.clone()), self.message).into_response()
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::invalid(error)
    }
}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        use {AccessRejection as Access, Rejection::*};
        let status = match &rejection {
            NoSuchJob(_)
            | NoSuchVersion { .. }
            | NoSuchTag { .. }
            | NoSuchAlloc(_)
            | NoSuchNode(_)
            | NoSuchPool(_)
            | NoSuchNamespace(_)
            | NoSuchInstance { .. }
            | NoSuchIntroduction => StatusCode::NOT_FOUND,
            Access(Access::NoSuchPolicy(_) | Access::NoSuchRole(_) | Access::NoSuchToken(_)) => StatusCode::NOT_FOUND,
            Variable(VariableRejection::NoSuchVariable(_) | VariableRejection::NoSuchKey(_)) => StatusCode::NOT_FOUND,
            Deployment(DeploymentRejection::NoSuchDeployment(_)) => StatusCode::NOT_FOUND,
            Volume(VolumeRejection::NoSuchVolume(_) | VolumeRejection::NoSuchClaim(_)) => StatusCode::NOT_FOUND,
            Volume(VolumeRejection::NamespaceHasVolume { .. } | VolumeRejection::NamespaceHasDisk(_)) => {
                StatusCode::CONFLICT
            }
            WrongIndex { .. } | PoolInUse { .. } | Access(Access::NamespaceInUse(_)) => StatusCode::CONFLICT,
            SchedulerFault(_) => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, rejection)
    }
}

impl From<ServerError> for Error {
    fn from(error: ServerError) -> Self {
        let status = match error {
            ServerError::Rejected(rejection) => return rejection.into(),
            ServerError::NotLeader | ServerError::NoLeader => Self::NOT_LEADER,
            ServerError::Interrupted => StatusCode::BAD_GATEWAY,
            ServerError::Busy => StatusCode::TOO_MANY_REQUESTS,
            ServerError::NodeAway(_) => StatusCode::SERVICE_UNAVAILABLE,
            ServerError::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            ServerError::NoSuchServer(_) => StatusCode::NOT_FOUND,
            ServerError::Invalid(_) => StatusCode::BAD_REQUEST,
            ServerError::Failed(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        let status = match error {
            CallError::NotFound(_) => StatusCode::NOT_FOUND,
            CallError::Forbidden(_) => StatusCode::FORBIDDEN,
            CallError::Invalid(_) => StatusCode::BAD_REQUEST,
            CallError::Failed(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<TransferError> for Error {
    fn from(error: TransferError) -> Self {
        use TransferError::{Link, NoNode, Node, Server, Silent, Unexpected};
        match error {
            Server(error) => error.into(),
            Node(error) => error.into(),
            NoNode => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            Link(_) | Silent | Unexpected => Self::new(StatusCode::BAD_GATEWAY, error),
        }
    }
}

impl From<LinkError> for Error {
    fn from(error: LinkError) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, format_args!("the connection to the node was lost: {error}"))
    }
}
