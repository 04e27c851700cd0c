//! Runs a command inside a container.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{ExecConfig, ExecInspectResponse};
use drover_driver::{DriverError, Exec, ExecInput, ExecStreams};
use futures_util::{FutureExt, StreamExt, TryFutureExt};
use rustix::process::{Pid, Signal};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::client::{Client, Error};
use crate::logs::split_output;

const CHUNK_BYTES: usize = 32 << 10;
/// Docker is polled for a command's exit, because it announces only the end of its output.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) fn prepare(client: Arc<Client>, container: String, command: Vec<String>) -> Exec {
    Exec::Remote(Box::new(|streams| run(client, container, command, streams).map_err(DriverError::program).boxed()))
}

async fn run(client: Arc<Client>, container: String, command: Vec<String>, streams: ExecStreams) -> Result<i32, Error> {
    let tty = streams.tty;
    let config = ExecConfig {
        cmd: Some(command),
        tty: Some(tty),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..ExecConfig::default()
    };
    let id = client.create_exec(&container, config).await?;
    let session = Session { client, container, id };
    let mut guard = KillOnDrop(Some(session.clone()));
    let options = StartExecOptions { detach: false, tty, output_capacity: Some(CHUNK_BYTES) };
    if let StartExecResults::Attached { mut output, input } = session.client.start_exec(&session.id, options).await? {
        let relay_output = async {
            // An error only ends the output: Docker resets the connection if the command leaves input unread.
            while let Some(Ok(part)) = output.next().await {
                if let Some(chunk) = split_output(part, tty) {
                    streams.output.send(chunk).await.ok();
                }
            }
        };
        tokio::select! {
            () = relay_output => {}
            never = session.relay_input(streams.input, input, tty) => match never {},
        }
    }
    let code = session.exit_code().await?;
    guard.0 = None;
    Ok(code)
}

/// One of Docker's exec instances.
#[derive(Clone)]
struct Session {
    client: Arc<Client>,
    container: String,
    id: String,
}

/// Kills the command, unless its session has been taken out.
struct KillOnDrop(Option<Session>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let (Some(session), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(session.kill());
        }
    }
}

impl Session {
    async fn exit_code(&self) -> Result<i32, Error> {
        loop {
            let state = self.client.inspect_exec(&self.id).await?;
            if let ExecInspectResponse { running: Some(false), exit_code: Some(code), .. } = state {
                return Ok(code as i32);
            }
            tokio::time::sleep(EXIT_POLL_INTERVAL).await;
        }
    }

    /// Input for a command that has closed its own is dropped.
    async fn relay_input(
        &self,
        mut inputs: mpsc::Receiver<ExecInput>,
        mut stdin: impl AsyncWrite + Unpin,
        tty: bool,
    ) -> Infallible {
        while let Some(input) = inputs.recv().await {
            match input {
                ExecInput::Stdin(bytes) => drop(stdin.write_all(&bytes).await),
                ExecInput::CloseStdin if tty => drop(stdin.write_all(ExecInput::END_OF_TRANSMISSION).await),
                ExecInput::CloseStdin => break,
                ExecInput::Resize { rows, columns } => drop(self.client.resize_exec(&self.id, rows, columns).await),
            }
        }
        drop(inputs);
        stdin.shutdown().await.ok();
        std::future::pending().await
    }

    /// Docker has no request for this, so the process is killed from outside, once it is seen to be the container's.
    async fn kill(self) {
        let state = self.client.inspect_exec(&self.id).await;
        let Ok(ExecInspectResponse { running: Some(true), pid: Some(pid @ 1..), .. }) = state else { return };
        let cgroups = tokio::fs::read_to_string(format!("/proc/{pid}/cgroup")).await.unwrap_or_default();
        if cgroups.contains(&self.container)
            && let Some(leader) = pid.try_into().ok().and_then(Pid::from_raw)
        {
            rustix::process::kill_process_group(leader, Signal::KILL).ok();
        }
    }
}
