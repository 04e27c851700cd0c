//! Commands that run inside a task.

mod local;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::process::Command;
use tokio::sync::mpsc;

use crate::{DriverError, TaskConfig, TaskKey};

/// Asks for a command to be run inside a task.
pub struct ExecRequest {
    pub key: TaskKey,
    /// The program, and then its arguments.
    pub command: Vec<String>,
    /// The task as the node resolves it now. That can fail for a task that still runs, for instance after a key of the
    /// node's meta is removed, so a driver that does not need it ignores the error.
    pub task: Result<TaskConfig, DriverError>,
}

/// Runs a command and resolves to its exit code, after all its output has been sent. Dropping it kills the command.
pub type ExecFuture = BoxFuture<'static, Result<i32, DriverError>>;

/// A command that is ready to run inside a task.
pub enum Exec {
    /// A child of the agent. Its `pre_exec` step must start a new session.
    Local(Box<Command>),
    /// A command that a daemon runs.
    Remote(Box<dyn FnOnce(ExecStreams) -> ExecFuture + Send>),
}

/// Connects a command to its caller.
pub struct ExecStreams {
    /// Whether the command gets a terminal. All of its output then counts as standard output.
    pub tty: bool,
    /// Closing this channel closes the command's input.
    pub input: mpsc::Receiver<ExecInput>,
    pub output: mpsc::Sender<(OutputStream, Bytes)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ExecInput {
    Stdin(Bytes),
    CloseStdin,
    Resize { rows: u16, columns: u16 },
}

impl ExecInput {
    /// Ctrl-D, which stands for [`Self::CloseStdin`] on a terminal, since a terminal cannot be half closed.
    pub const END_OF_TRANSMISSION: &[u8] = &[4];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl Exec {
    /// Starts the command. The caller must read `streams.output` while it polls the future.
    pub fn start(self, streams: ExecStreams) -> Result<ExecFuture, DriverError> {
        match self {
            Self::Local(command) => local::start(*command, streams),
            Self::Remote(run) => Ok(run(streams)),
        }
    }

    /// Runs the command with no input, and returns its exit code and the start of what it wrote to either stream.
    /// Dropping the future kills the command.
    pub async fn capture(self, bytes_max: usize) -> Result<(i32, Vec<u8>), DriverError> {
        let mut kept = Vec::new();
        let mut keep = |bytes: &[u8]| kept.extend(bytes.iter().take(bytes_max - kept.len()));
        let code = match self {
            Self::Local(command) => local::capture(*command, keep).await.map_err(DriverError::program)?,
            Self::Remote(run) => {
                let (_, input) = mpsc::channel(1);
                let (output, mut written) = mpsc::channel::<(OutputStream, Bytes)>(1);
                let gather = async {
                    while let Some((_, bytes)) = written.recv().await {
                        keep(&bytes);
                    }
                };
                tokio::join!(run(ExecStreams { tty: false, input, output }), gather).0?
            }
        };
        Ok((code, kept))
    }
}
