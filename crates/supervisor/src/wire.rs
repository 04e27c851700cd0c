//! The protocol between an agent and its supervisor: length-prefixed MessagePack on a Unix socket.
//!
//! The supervisor speaks first, with a [`Hello`], and the agent answers with a [`HelloReply`]. Those two never change, so
//! that any agent can upgrade any supervisor. All that follows belongs to [`VERSION`].

use std::ffi::OsString;
use std::fs::Metadata;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::deadline::{Deadline, StopCommands};
use crate::run::{Launch, Run};

pub(crate) const VERSION: u32 = 5;
/// Well above the kernel's own limit on arguments and environment.
pub(crate) const MESSAGE_BYTES_MAX: usize = 32 << 20;

/// How to run a supervisor. The supervisor's directory is added as the last argument.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Program {
    pub path: PathBuf,
    pub args: Vec<OsString>,
}

/// Tells one build of the program from another at the same path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Build {
    device: u64,
    inode: u64,
}

impl From<Metadata> for Build {
    fn from(file: Metadata) -> Self {
        Self { device: file.dev(), inode: file.ino() }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: u32,
    pub build: Build,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum HelloReply {
    Attach,
    /// Become this program, and stay the parent of every task.
    Upgrade(Program),
}

/// From the agent to the supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Start(Box<Launch>),
    /// Signals the main process of an attempt, if it still runs.
    Signal {
        key: String,
        attempt: u64,
        signal: i32,
    },
    /// Signals every process of an attempt, and lets the others outlast the main one until the attempt is killed.
    SignalAll {
        key: String,
        attempt: u64,
        signal: i32,
    },
    /// Sets the deadline of all attempts of a task, or takes it away.
    Deadline {
        key: String,
        deadline: Option<Deadline>,
        commands: Option<Box<StopCommands>>,
    },
    /// Drops the record of a task that has ended.
    Forget {
        key: String,
    },
}

/// From the supervisor to the agent.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The latest run of the task with this key.
    Run(String, Run),
    /// Every run on record has been reported once.
    CaughtUp,
    /// A line for the agent's log, since the supervisor has none.
    Warning(String),
}

/// The socket in an open directory. Going through the descriptor keeps any directory within the 108 bytes of an address.
pub(crate) fn socket_path(dir: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}/socket", dir.as_fd().as_raw_fd()).into()
}

/// Appends one message to `buffer`.
pub(crate) fn encode(buffer: &mut Vec<u8>, message: &impl Serialize) -> io::Result<()> {
    let body = rmp_serde::to_vec_named(message).map_err(io::Error::other)?;
    buffer.extend(checked_length(body.len())?.to_le_bytes());
    buffer.extend(body);
    Ok(())
}

/// Takes the first message out of `buffer`, if all of it is there.
pub(crate) fn decode<T: DeserializeOwned>(buffer: &mut Vec<u8>) -> io::Result<Option<T>> {
    let Some((length, rest)) = buffer.split_first_chunk::<4>() else { return Ok(None) };
    let length = checked_length(u32::from_le_bytes(*length) as usize)? as usize;
    let Some(body) = rest.get(..length) else { return Ok(None) };
    let message = rmp_serde::from_slice(body).map_err(io::Error::other)?;
    buffer.drain(..4 + length);
    Ok(Some(message))
}

fn checked_length(length: usize) -> io::Result<u32> {
    if length > MESSAGE_BYTES_MAX {
        return Err(io::Error::other(format!("a message of {length} bytes is over the limit of {MESSAGE_BYTES_MAX}")));
    }
    Ok(length as u32)
}
