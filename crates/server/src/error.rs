//! Why a server cannot start, or cannot serve a request.

use std::io;

use drover_model::NodeId;
use drover_protocol::WrongClusterKey;
use drover_protocol::authority::AuthorityError;
use drover_protocol::handshake::Refusal;
use drover_state::Rejection;
use openraft::errors::Fatal;

use crate::raft::Types;
use crate::{FormatError, RECOVERY_FILE};

#[derive(Debug, Clone, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Rejected(#[from] Rejection),
    /// Nothing was done, so the request may be sent again to the leader.
    #[error("this server is not the leader")]
    NotLeader,
    /// Nothing was done.
    #[error("the cluster has no leader: most of its servers must be up and in touch")]
    NoLeader,
    #[error("the leader lost touch with the other servers while writing: the change may or may not take effect")]
    Interrupted,
    /// Nothing was done.
    #[error("the leader has too many changes waiting: try again shortly")]
    Busy,
    /// Nothing was done.
    #[error("a server's disk is full, so nothing was changed: free some space in its data folder")]
    DiskFull,
    #[error("node {} is not connected to the servers", .0.short())]
    NodeAway(NodeId),
    #[error("no server has the name, address or id {0:?}")]
    NoSuchServer(String),
    /// The request is invalid, and retrying will not help.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
}

impl From<AuthorityError> for ServerError {
    fn from(error: AuthorityError) -> Self {
        match error {
            AuthorityError::ReservedName(_) => Self::Invalid(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<ServerError> for Refusal {
    fn from(error: ServerError) -> Self {
        match error {
            ServerError::NotLeader | ServerError::NoLeader | ServerError::Interrupted => {
                Self::NotLeader { leader: None }
            }
            _ => Self::Unable(error.to_string()),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot use the server's data: {0}")]
    Disk(#[from] io::Error),
    #[error("the server's file {file:?} {cause}")]
    Format { file: &'static str, cause: FormatError },
    #[error("the server's file {missing:?} is missing, though {present:?} is there")]
    Incomplete { missing: &'static str, present: &'static str },
    #[error("cannot open the cluster: {0}")]
    Key(#[from] WrongClusterKey),
    #[error("{RECOVERY_FILE:?} is in the server's folder, but {0}: remove that file")]
    NeedlessRecovery(String),
    #[error("this server's folder is a copy of that of the server at {0}, which is running: start with an empty one")]
    DuplicateId(String),
    #[error("this server was removed from its cluster: to join again, start with an empty folder")]
    Retired,
    #[error("Raft has stopped: {0}")]
    Raft(String),
}

impl From<Fatal<Types>> for StartError {
    fn from(fatal: Fatal<Types>) -> Self {
        Self::Raft(fatal.to_string())
    }
}
