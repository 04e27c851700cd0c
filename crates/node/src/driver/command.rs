//! A command that is ready to run inside a task.

use std::process::Stdio;

use bytes::Bytes;
use drover_model::event::Exit;
use drover_protocol::call::{Input, Output};
use futures_util::future::BoxFuture;
use rustix::process::{Pid, Signal};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

pub(crate) enum Exec {
    /// A child of the agent, in a session of its own.
    Local(Box<Command>),
    Remote(Remote),
}

/// Has a daemon run the command, and resolves to its exit code. Dropping the future kills the command.
pub(crate) type Remote = Box<dyn FnOnce(Wires) -> BoxFuture<'static, Result<i32, String>> + Send>;

pub(crate) struct Wires {
    pub tty: bool,
    pub input: mpsc::Receiver<Input>,
    pub output: mpsc::Sender<(Output, Bytes)>,
}

impl From<Command> for Exec {
    fn from(command: Command) -> Self {
        Self::Local(Box::new(command))
    }
}

/// Kills the command's process group if it is dropped before the command has ended.
pub(crate) struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            rustix::process::kill_process_group(leader, Signal::KILL).ok();
        }
    }
}

impl Exec {
    /// Runs it with no input, and returns its exit code and the start of what it wrote to either stream. Dropping the
    /// future kills it.
    pub(crate) async fn capture(self, bytes_max: usize) -> Result<(i32, Vec<u8>), String> {
        let mut kept = Vec::new();
        let mut keep = |bytes: &[u8]| kept.extend(bytes.iter().take(bytes_max - kept.len()));
        let code = match self {
            Self::Local(command) => capture_child(*command, keep).await.map_err(|error| error.to_string())?,
            Self::Remote(run) => {
                let (output, mut written) = mpsc::channel::<(Output, Bytes)>(1);
                let gather = async {
                    while let Some((_, bytes)) = written.recv().await {
                        keep(&bytes);
                    }
                };
                let wires = Wires { tty: false, input: mpsc::channel(1).1, output };
                tokio::join!(run(wires), gather).0?
            }
        };
        Ok((code, kept))
    }
}

async fn capture_child(mut command: Command, mut keep: impl FnMut(&[u8])) -> std::io::Result<i32> {
    use std::os::unix::process::ExitStatusExt;

    let (reader, writer) = std::io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = Running(command.spawn()?);
    drop(command);
    let (mut reader, mut chunk) = (pipe::Receiver::from_owned_fd(reader.into())?, vec![0; 64 << 10]);
    let status = loop {
        tokio::select! {
            status = child.0.wait() => break status?,
            Ok(length @ 1..) = reader.read(&mut chunk) => keep(&chunk[..length]),
        }
    };
    // What it left in the background may hold the pipe, so only what is there already is read.
    keep(rustix::io::read(&reader, &mut chunk[..]).map_or(&[], |length| &chunk[..length]));
    Ok(status.code().or(status.signal().map(|signal| Exit::Signal(signal).code())).unwrap_or(Exit::Unknown.code()))
}
