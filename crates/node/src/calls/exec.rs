//! Runs a user's command inside a task, on pipes or on a terminal.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use drover_model::event::Exit;
use drover_protocol::Receiver;
use drover_protocol::call::{CallError, Input, Output, Reply};
use rustix::pipe::PipeFlags;
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::Command;
use tokio::sync::mpsc;

use super::{Ended, Replies};
use crate::driver::{Exec, Remote, Running, Wires};

const CHUNK_BYTES: usize = 32 << 10;
/// Input that is held for a command that does not read it. Until then the caller's hang-up is still noticed.
const INPUTS_QUEUED_MAX: usize = 64;
/// How long output is waited for after the command has exited. What it left in the background may hold its streams.
const LINGER: Duration = Duration::from_millis(50);
/// More than its streams can have held when the command exited.
const CHUNKS_AFTER_EXIT_MAX: usize = 256;

/// Our end of a pipe or terminal.
struct End(AsyncFd<OwnedFd>);

impl End {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        super::pollable(fd).map(Self)
    }

    /// Never resolves once the stream has ended.
    async fn read(&self) -> Bytes {
        let mut bytes = vec![0; CHUNK_BYTES];
        match self.0.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut bytes[..])?)).await {
            Ok(length @ 1..) => Bytes::from(bytes).slice(..length),
            _ => std::future::pending().await,
        }
    }

    /// Input for a command that has closed its own is dropped.
    async fn write(&self, mut bytes: &[u8]) {
        while !bytes.is_empty()
            && let Ok(length) = self.0.async_io(Interest::WRITABLE, |fd| Ok(rustix::io::write(fd, bytes)?)).await
        {
            bytes = &bytes[length..];
        }
    }
}

struct Streams {
    stdin: End,
    stdout: End,
    /// A terminal has none of its own.
    stderr: Option<End>,
}

fn pipes(command: &mut Command) -> io::Result<Streams> {
    let pipe = || rustix::pipe::pipe_with(PipeFlags::CLOEXEC);
    let [(its_in, stdin), (stdout, its_out), (stderr, its_err)] = [pipe()?, pipe()?, pipe()?];
    command.stdin(its_in).stdout(its_out).stderr(its_err);
    Ok(Streams { stdin: End::new(stdin)?, stdout: End::new(stdout)?, stderr: Some(End::new(stderr)?) })
}

fn terminal(command: &mut Command) -> io::Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&ours)?;
    let its = rustix::pty::ioctl_tiocgptpeer(&ours, flags)?;
    command.stdin(its.try_clone()?).stdout(its.try_clone()?).stderr(Stdio::from(its));
    // As Docker does. Without it, shells do not edit lines and pagers do not run.
    if !command.as_std().get_envs().any(|(name, _)| name == "TERM") {
        command.env("TERM", "xterm");
    }
    // SAFETY: it makes one system call. The driver's own step comes before it, and has started a session.
    unsafe { command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
    Ok(Streams { stdin: End::new(ours.try_clone()?)?, stdout: End::new(ours)?, stderr: None })
}

pub(super) async fn run(exec: Exec, tty: bool, inputs: Receiver<Input>, replies: &mut Replies) -> Result<Reply, Ended> {
    match exec {
        Exec::Local(command) => run_child(*command, tty, inputs, replies).await,
        Exec::Remote(remote) => run_remote(remote, tty, inputs, replies).await,
    }
}

async fn run_remote(remote: Remote, tty: bool, inputs: Receiver<Input>, replies: &mut Replies) -> Result<Reply, Ended> {
    let ((queue, input), (output, mut written)) = (mpsc::channel(INPUTS_QUEUED_MAX), mpsc::channel(1));
    replies.send(&Reply::Opened).await?;
    let command = async { Ok(remote(Wires { tty, input, output }).await.map_err(CallError::Failed)?) };
    let relay = async {
        while let Some((stream, bytes)) = written.recv().await {
            replies.send(&Reply::Output(stream, bytes)).await?;
        }
        Ok::<_, Ended>(())
    };
    tokio::select! {
        outcome = async { tokio::try_join!(command, relay) } => outcome.map(|(code, ())| Reply::Exited(code)),
        () = receive(inputs, queue) => Err(Ended::HungUp),
    }
}

/// Queues input until the caller hangs up.
async fn receive(mut inputs: Receiver<Input>, queue: mpsc::Sender<Input>) {
    while let Ok(input) = inputs.recv().await {
        queue.send(input).await.ok();
    }
}

async fn run_child(
    mut command: Command,
    tty: bool,
    inputs: Receiver<Input>,
    replies: &mut Replies,
) -> Result<Reply, Ended> {
    let program = command.as_std().get_program().to_owned();
    let cannot = |error: io::Error| CallError::Failed(format!("cannot run {}: {error}", program.display()));
    let Streams { stdin, stdout, stderr } =
        if tty { terminal(&mut command) } else { pipes(&mut command) }.map_err(cannot)?;
    let mut child = Running(command.spawn().map_err(cannot)?);
    drop(command);
    replies.send(&Reply::Opened).await?;
    let output = async || {
        tokio::select! {
            bytes = stdout.read() => Reply::Output(Output::Stdout, bytes),
            Some(bytes) = async { Some(stderr.as_ref()?.read().await) } => Reply::Output(Output::Stderr, bytes),
        }
    };
    let relay = async {
        let status = loop {
            tokio::select! {
                status = child.0.wait() => break status.map_err(cannot)?,
                reply = output() => replies.send(&reply).await?,
            }
        };
        for _ in 0..CHUNKS_AFTER_EXIT_MAX {
            let Ok(reply) = tokio::time::timeout(LINGER, output()).await else { break };
            replies.send(&reply).await?;
        }
        let exit = status.code().map(Exit::Code).or(status.signal().map(Exit::Signal)).unwrap_or(Exit::Unknown);
        Ok(Reply::Exited(exit.code()))
    };
    tokio::select! {
        outcome = relay => outcome,
        () = feed(inputs, stdin, tty) => Err(Ended::HungUp),
    }
}

/// Passes input on until the caller hangs up.
async fn feed(inputs: Receiver<Input>, stdin: End, tty: bool) {
    let (queue, mut queued) = mpsc::channel(INPUTS_QUEUED_MAX);
    let deliver = async move {
        while let Some(input) = queued.recv().await {
            match input {
                Input::Stdin(bytes) => stdin.write(&bytes).await,
                // A terminal cannot be half closed. Its user would press Ctrl-D.
                Input::CloseStdin if tty => stdin.write(&[4]).await,
                Input::CloseStdin => break,
                Input::Commit => {}
                Input::Resize { rows, columns } => {
                    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
                    rustix::termios::tcsetwinsize(stdin.0.as_fd(), size).ok();
                }
            }
        }
        drop((stdin, queued));
        std::future::pending().await
    };
    tokio::select! {
        () = receive(inputs, queue) => {}
        () = deliver => {}
    }
}
