//! Runs a command as a child of the agent, on pipes or on a terminal.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use bytes::Bytes;
use drover_model::alloc::event::Exit;
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, Signal};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use super::{ExecFuture, ExecInput, ExecStreams, OutputStream};
use crate::DriverError;

const CHUNK_BYTES: usize = 32 << 10;
/// The default size of a pipe's buffer.
const PIPE_BYTES: usize = 64 << 10;
/// How long output is waited for after the command has exited. What it left in the background may hold its streams.
const LINGER: Duration = Duration::from_millis(50);
/// More than the command's streams can have held when it exited.
const CHUNKS_AFTER_EXIT_MAX: usize = 256;

#[derive(Debug, thiserror::Error)]
#[error("cannot run {}: {cause}", program.display())]
struct RunError {
    program: PathBuf,
    cause: io::Error,
}

/// Kills the command's process group if it is dropped before the command has ended.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            rustix::process::kill_process_group(leader, Signal::KILL).ok();
        }
    }
}

/// The agent's end of a pipe or terminal.
struct Endpoint(AsyncFd<OwnedFd>);

impl Endpoint {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as its holder keeps it.
        Ok(Self(unsafe { AsyncFd::register(fd) }?))
    }

    /// Never resolves once the stream has ended.
    async fn read(&self) -> Bytes {
        let mut bytes = vec![0; CHUNK_BYTES];
        match self.0.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut bytes[..])?)).await {
            Ok(length @ 1..) => Bytes::from(bytes).slice(..length),
            _ => std::future::pending().await,
        }
    }

    /// Drops the bytes if the command has closed its input.
    async fn write(&self, mut bytes: &[u8]) {
        while !bytes.is_empty()
            && let Ok(length) = self.0.async_io(Interest::WRITABLE, |fd| Ok(rustix::io::write(fd, bytes)?)).await
        {
            bytes = &bytes[length..];
        }
    }
}

struct Outputs {
    stdout: Endpoint,
    /// A terminal has none of its own.
    stderr: Option<Endpoint>,
}

impl Outputs {
    async fn read(&self) -> (OutputStream, Bytes) {
        let stderr = async { Some(self.stderr.as_ref()?.read().await) };
        tokio::select! {
            bytes = self.stdout.read() => (OutputStream::Stdout, bytes),
            Some(bytes) = stderr => (OutputStream::Stderr, bytes),
        }
    }
}

fn connect_pipes(command: &mut Command) -> io::Result<(Endpoint, Outputs)> {
    let pipe = || rustix::pipe::pipe_with(PipeFlags::CLOEXEC);
    let (child_stdin, stdin) = pipe()?;
    let (stdout, child_stdout) = pipe()?;
    let (stderr, child_stderr) = pipe()?;
    command.stdin(child_stdin).stdout(child_stdout).stderr(child_stderr);
    Ok((Endpoint::new(stdin)?, Outputs { stdout: Endpoint::new(stdout)?, stderr: Some(Endpoint::new(stderr)?) }))
}

fn connect_terminal(command: &mut Command) -> io::Result<(Endpoint, Outputs)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let peer = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    command.stdin(peer.try_clone()?).stdout(peer.try_clone()?).stderr(Stdio::from(peer));
    // Docker sets it too. Without it, shells do not edit lines and pagers do not run.
    if !command.as_std().get_envs().any(|(name, _)| name == "TERM") {
        command.env("TERM", "xterm");
    }
    // SAFETY: the closure makes one system call. The driver's own step comes before it, and has started a session.
    unsafe { command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
    Ok((Endpoint::new(master.try_clone()?)?, Outputs { stdout: Endpoint::new(master)?, stderr: None }))
}

pub(super) fn start(mut command: Command, streams: ExecStreams) -> Result<ExecFuture, DriverError> {
    let ExecStreams { tty, input, output } = streams;
    let program = PathBuf::from(command.as_std().get_program());
    let cannot_run = move |cause| DriverError::program(RunError { program: program.clone(), cause });
    let connected = if tty { connect_terminal(&mut command) } else { connect_pipes(&mut command) };
    let (stdin, outputs) = connected.map_err(&cannot_run)?;
    let child = KillOnDrop(command.spawn().map_err(&cannot_run)?);
    Ok(Box::pin(async move {
        tokio::select! {
            status = relay_output(child, outputs, output) => status.map(exit_code).map_err(cannot_run),
            never = relay_input(input, stdin, tty) => match never {},
        }
    }))
}

async fn relay_output(
    mut child: KillOnDrop,
    outputs: Outputs,
    sink: mpsc::Sender<(OutputStream, Bytes)>,
) -> io::Result<ExitStatus> {
    let status = loop {
        tokio::select! {
            status = child.0.wait() => break status?,
            chunk = outputs.read() => drop(sink.send(chunk).await),
        }
    };
    for _ in 0..CHUNKS_AFTER_EXIT_MAX {
        let Ok(chunk) = tokio::time::timeout(LINGER, outputs.read()).await else { break };
        sink.send(chunk).await.ok();
    }
    Ok(status)
}

async fn relay_input(mut inputs: mpsc::Receiver<ExecInput>, stdin: Endpoint, tty: bool) -> std::convert::Infallible {
    while let Some(input) = inputs.recv().await {
        match input {
            ExecInput::Stdin(bytes) => stdin.write(&bytes).await,
            ExecInput::CloseStdin if tty => stdin.write(ExecInput::END_OF_TRANSMISSION).await,
            ExecInput::CloseStdin => break,
            ExecInput::Resize { rows, columns } => {
                let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
                rustix::termios::tcsetwinsize(&stdin.0, size).ok();
            }
        }
    }
    // Close the queue too, so that a caller who sends more is not held up.
    drop(inputs);
    drop(stdin);
    std::future::pending().await
}

/// Runs the command with both output streams on one pipe, and passes what it writes to `keep`.
pub(super) async fn capture(mut command: Command, mut keep: impl FnMut(&[u8])) -> io::Result<i32> {
    let (reader, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = KillOnDrop(command.spawn()?);
    drop(command);
    let mut reader = pipe::Receiver::from_owned_fd(reader.into())?;
    let mut chunk = vec![0; PIPE_BYTES];
    let status = loop {
        tokio::select! {
            status = child.0.wait() => break status?,
            Ok(length @ 1..) = reader.read(&mut chunk) => keep(&chunk[..length]),
        }
    };
    // Read only what is there already: a process that the command left in the background may hold the pipe open.
    if let Ok(length) = rustix::io::read(&reader, &mut chunk[..]) {
        keep(&chunk[..length]);
    }
    Ok(exit_code(status))
}

fn exit_code(status: ExitStatus) -> i32 {
    status.code().map(Exit::Code).or(status.signal().map(Exit::Signal)).unwrap_or(Exit::Unknown).code()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Exec;

    fn shell(script: &str) -> Exec {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]);
        Exec::Local(Box::new(command))
    }

    #[tokio::test]
    async fn a_command_reads_its_input_and_keeps_its_streams_apart() {
        let (feed, input) = mpsc::channel(2);
        let (output, mut written) = mpsc::channel(4);
        feed.send(ExecInput::Stdin("in".into())).await.unwrap();
        feed.send(ExecInput::CloseStdin).await.unwrap();
        let running = shell("cat >&2; exit 3").start(ExecStreams { tty: false, input, output }).unwrap();
        assert_eq!(running.await.unwrap(), 3);
        assert_eq!(written.recv().await, Some((OutputStream::Stderr, "in".into())));
        assert_eq!(written.recv().await, None);
    }

    #[tokio::test]
    async fn capturing_keeps_the_start_of_the_output() {
        assert_eq!(shell("printf ab; printf cd >&2").capture(3).await.unwrap(), (0, b"abc".to_vec()));
    }
}
