//! What can go wrong with a request.

use std::io;

use drover_http::{ClientTlsError, StatusCode};
use serde::Deserialize;
use tokio_tungstenite::tungstenite;

use crate::AddressError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a client could not be made, or a request did not succeed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error("the token is not well formed")]
    BadToken,
    #[error(transparent)]
    Tls(#[from] ClientTlsError),
    #[error("the agent's name cannot be in a certificate")]
    BadServerName,
    #[error("cannot start the client's thread")]
    Runtime(#[source] io::Error),
    #[error("the request's path is not well formed")]
    BadPath,
    #[error("the request cannot be written as JSON")]
    Encode(#[source] serde_json::Error),
    /// No answer came, so a write may or may not have taken effect.
    #[error("no answer from an agent at {url}: {cause}")]
    Unreachable { url: String, cause: drover_http::Error },
    /// The agent understood the request, and would not or could not carry it out.
    #[error("{message}")]
    Refused { status: StatusCode, message: String },
    #[error("the answer broke off")]
    Interrupted(#[source] io::Error),
    #[error("the answer is larger than the limit of {0} bytes")]
    TooLarge(u64),
    #[error("the answer is not what a drover agent of this version gives")]
    Decode(#[source] serde_json::Error),
    #[error("its checksum is missing, or does not match")]
    Checksum,
    /// The writer that the caller gave has failed.
    #[error(transparent)]
    Output(io::Error),
    #[error("the stream broke off")]
    StreamInterrupted(#[source] io::Error),
    /// The agent ended a stream or a session, for this reason.
    #[error("{0}")]
    Closed(String),
    #[error("{url} did not open a session: {cause}")]
    Handshake { url: String, cause: Box<tungstenite::Error> },
    #[error("the session broke off: {0}")]
    SessionInterrupted(Box<tungstenite::Error>),
    #[error("the session ended before the command did")]
    SessionEnded,
}

impl Error {
    /// The status with which the agent refused the request, if it did.
    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Refused { status, .. } => Some(*status),
            _ => None,
        }
    }

    /// Whether the agent found fault with the request itself, so that sending it again would not help.
    pub fn is_permanent(&self) -> bool {
        self.status().is_some_and(|status| status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS)
    }

    /// Whether this is what an election, an overload or a restart of the agent looks like.
    pub fn is_transient(&self) -> bool {
        const BUSY: [StatusCode; 3] =
            [StatusCode::TOO_MANY_REQUESTS, StatusCode::BAD_GATEWAY, StatusCode::SERVICE_UNAVAILABLE];
        match self {
            Self::Unreachable { .. } | Self::Interrupted(_) => true,
            Self::Refused { status, .. } => BUSY.contains(status),
            _ => false,
        }
    }

    pub(crate) fn refused(status: StatusCode, body: &[u8]) -> Self {
        /// Most refusals are plain text. fleet's API and conflicts over a variable are JSON.
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum JsonRefusal {
            Fleet(drover_wire::fleet::FleetErrorBody),
            Variable(drover_wire::variable::VariableConflict),
        }
        let message = match serde_json::from_slice(body) {
            Ok(JsonRefusal::Fleet(body)) => body.error.message,
            Ok(JsonRefusal::Variable(variable)) => variable.conflict,
            Err(_) => String::from_utf8_lossy(body).trim().to_owned(),
        };
        Self::Refused {
            status,
            message: if message.is_empty() { format!("the agent answered {status}") } else { message },
        }
    }
}

/// Treats a 404 as an answer.
pub trait Optional<T> {
    /// `None` if what was asked for does not exist.
    fn optional(self) -> Result<Option<T>>;
}

impl<T> Optional<T> for Result<T> {
    fn optional(self) -> Result<Option<T>> {
        match self {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            other => other.map(Some),
        }
    }
}
