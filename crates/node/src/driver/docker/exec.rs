//! Runs a command inside a container.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use drover_protocol::call::{Input, Output};
use hyper_util::rt::TokioIo;
use rustix::process::{Pid, Signal};
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use super::engine::{Engine, Error, Identified};
use super::output;
use crate::driver::Wires;

const CHUNK_BYTES: usize = 32 << 10;
/// Nothing announces the end of a command that has closed its output.
const EXIT_POLL: Duration = Duration::from_millis(20);

#[derive(Clone)]
struct Session {
    engine: Arc<Engine>,
    container: String,
    id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    running: bool,
    exit_code: Option<i32>,
    #[serde(default)]
    pid: i32,
}

/// Kills the command, unless it is emptied first.
struct Leash(Option<Session>);

impl Drop for Leash {
    fn drop(&mut self) {
        if let (Some(session), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(session.kill());
        }
    }
}

pub(super) async fn run(
    engine: Arc<Engine>,
    container: String,
    words: Vec<String>,
    wires: Wires,
) -> Result<i32, Error> {
    let Wires { tty, input, output } = wires;
    let wish = json!({ "Cmd": words, "Tty": tty, "AttachStdin": true, "AttachStdout": true, "AttachStderr": true });
    let Identified { id } = engine.post(format!("/containers/{container}/exec")).json(&wish).read().await?;
    let session = Session { engine, container, id };
    let mut leash = Leash(Some(session.clone()));
    let start = session.engine.post(format!("/exec/{}/start", session.id)).json(&json!({ "Tty": tty }));
    let answer = start.header("Connection", "Upgrade").header("Upgrade", "tcp").open().await?;
    let stream = hyper::upgrade::on(answer).await.map_err(Error::unreachable)?;
    let (mut reader, writer) = tokio::io::split(TokioIo::new(stream));
    let relay = async {
        let mut unread = BytesMut::new();
        // Docker resets the connection if the command leaves input unread.
        while let Ok(1..) = reader.read_buf(&mut unread).await {
            let plain = tty.then(|| (Output::Stdout, unread.split().freeze()));
            for part in plain.into_iter().chain(std::iter::from_fn(|| output::frame(&mut unread))) {
                output.send(part).await.ok();
            }
            unread.reserve(CHUNK_BYTES);
        }
    };
    tokio::select! {
        () = relay => {}
        () = session.feed(input, writer, tty) => {}
    }
    let code = session.exit_code().await?;
    leash.0 = None;
    Ok(code)
}

impl Session {
    async fn state(&self) -> Result<State, Error> {
        self.engine.get(format!("/exec/{}/json", self.id)).read().await
    }

    async fn exit_code(&self) -> Result<i32, Error> {
        loop {
            if let State { running: false, exit_code: Some(code), .. } = self.state().await? {
                return Ok(code);
            }
            tokio::time::sleep(EXIT_POLL).await;
        }
    }

    /// It never returns. Input for a command that has closed its own is dropped.
    async fn feed(&self, mut inputs: mpsc::Receiver<Input>, mut stdin: impl AsyncWrite + Unpin, tty: bool) {
        while let Some(input) = inputs.recv().await {
            match input {
                Input::Stdin(bytes) => drop(stdin.write_all(&bytes).await),
                // A terminal cannot be half closed. Its user would press Ctrl-D.
                Input::CloseStdin if tty => drop(stdin.write_all(&[4]).await),
                Input::CloseStdin => break,
                Input::Commit => {}
                Input::Resize { rows, columns } => {
                    let resize = self.engine.post(format!("/exec/{}/resize", self.id));
                    resize.with("h", rows).with("w", columns).send().await.ok();
                }
            }
        }
        stdin.shutdown().await.ok();
        std::future::pending().await
    }

    /// Docker has no request for this, so the process is killed from outside, once it is seen to be the container's.
    async fn kill(self) {
        let Ok(State { running: true, pid: pid @ 1.., .. }) = self.state().await else { return };
        let cgroups = tokio::fs::read_to_string(format!("/proc/{pid}/cgroup")).await.unwrap_or_default();
        if let Some(leader) = Pid::from_raw(pid).filter(|_| cgroups.contains(&self.container)) {
            rustix::process::kill_process_group(leader, Signal::KILL).ok();
        }
    }
}
