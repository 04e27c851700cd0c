//! The small programs that the supervisor runs for a container, so that they do their work while the agent is away.
//!
//! A supervisor runs them from its own binary, which after an upgrade is newer than the agent that gave the arguments. So
//! those must keep their meaning from one release to the next.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use bytes::BytesMut;
use drover_protocol::call::Output;
use drover_supervisor::Command;
use hyper::StatusCode;
use hyper_util::rt::TokioIo;
use rustix::process::{Pid, PidfdFlags, Signal};
use tokio::io::AsyncReadExt;

use super::container::Inspection;
use super::engine::{Engine, Error, RETRY};
use super::output;

/// The hidden command of the `drover` program that calls [`main`].
const COMMAND: &str = "docker-helper";
const CHUNK_BYTES: usize = 64 << 10;
/// How long Docker may take over a kill before the processes are killed directly.
const KILL_PATIENCE: Duration = Duration::from_millis(500);

/// The exit code of a helper that has relayed all output, or has stopped the container.
pub(super) const DONE: u8 = 0;
const FAILED: u8 = 1;
/// The exit code of a helper that has sent no signal, or none that counts.
pub(super) const NOT_SIGNALLED: u8 = 3;

#[derive(Debug, Clone, Copy)]
pub(super) enum Action<'a> {
    /// Copies the container's output to the helper's own. It creates the file once the container may start.
    Relay {
        ready: &'a Path,
        tty: bool,
    },
    /// Sends the container its stop signal.
    Stop,
    Kill,
}

#[derive(Debug, thiserror::Error)]
enum RelayError {
    #[error(transparent)]
    Engine(#[from] Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the stream has ended before the container")]
    Broken,
}

/// How the supervisor runs a helper.
pub(super) fn command(socket: &Path, container: &str, action: Action<'_>) -> Command {
    let words: Vec<OsString> = match action {
        Action::Relay { ready, tty: false } => vec!["relay".into(), ready.into()],
        Action::Relay { ready, tty: true } => vec!["relay-tty".into(), ready.into()],
        Action::Stop => vec!["stop".into()],
        Action::Kill => vec!["kill".into()],
    };
    let socket = std::path::absolute(socket).unwrap_or_else(|_| socket.into());
    Command {
        program: "/proc/self/exe".into(),
        called: Some("drover".into()),
        args: [COMMAND.into(), socket.into(), container.into()].into_iter().chain(words).collect(),
        dir: "/".into(),
        ..Command::default()
    }
}

/// Runs a helper. It says nothing but its exit code, since its streams are the container's.
pub fn main(socket: PathBuf, container: &str, action: &str, ready: Option<&Path>) -> ExitCode {
    let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() else { return FAILED.into() };
    let helper = Helper { engine: Engine::new(socket), container };
    let code = runtime.block_on(async {
        match (action, ready) {
            ("relay" | "relay-tty", Some(ready)) => {
                helper.relay(ready, action == "relay-tty").await.map_or(FAILED, |()| DONE)
            }
            ("stop", None) => helper.stop().await,
            ("kill", None) => helper.kill().await,
            _ => FAILED,
        }
    });
    code.into()
}

struct Helper<'a> {
    engine: Engine,
    container: &'a str,
}

impl Helper<'_> {
    fn path(&self, request: &str) -> String {
        format!("/containers/{}/{request}", self.container)
    }

    /// An attached stream has the bytes as they were written, and Docker holds the container back if it is read slowly.
    async fn relay(&self, ready: &Path, tty: bool) -> Result<(), RelayError> {
        // The standard library's own handle would hold back a line until its end.
        let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut stream = TokioIo::new(self.attach().await?);
        File::create(ready)?;
        let mut unread = BytesMut::with_capacity(CHUNK_BYTES);
        while stream.read_buf(&mut unread).await? > 0 {
            let plain = tty.then(|| (Output::Stdout, unread.split().freeze()));
            for (output, bytes) in plain.into_iter().chain(std::iter::from_fn(|| output::frame(&mut unread))) {
                match output {
                    Output::Stdout => stdout.write_all(&bytes)?,
                    Output::Stderr => io::stderr().write_all(&bytes)?,
                }
            }
            unread.reserve(CHUNK_BYTES);
        }
        // The stream also ends if the daemon restarts, which a container may outlive.
        let found: Inspection = self.engine.get(self.path("json")).read().await?;
        if found.has_exited() && unread.is_empty() { Ok(()) } else { Err(RelayError::Broken) }
    }

    async fn attach(&self) -> Result<hyper::upgrade::Upgraded, Error> {
        let request = self.engine.post(self.path("attach"));
        let request = ["stream", "stdout", "stderr"].into_iter().fold(request, |it, name| it.with(name, true));
        let answer = request.header("Connection", "Upgrade").header("Upgrade", "tcp").open().await?;
        hyper::upgrade::on(answer).await.map_err(Error::unreachable)
    }

    /// Docker knows the signal, and is told to wait for ever, because the kill has its own time.
    async fn stop(&self) -> u8 {
        if self.engine.negotiate().await.is_err() {
            return NOT_SIGNALLED;
        }
        match self.engine.post(self.path("stop")).with("t", -1).open().await {
            Ok(answer) if answer.status() == StatusCode::NOT_MODIFIED => NOT_SIGNALLED,
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => NOT_SIGNALLED,
            Ok(_) => DONE,
            Err(_) => FAILED,
        }
    }

    /// Returns once the container is known to be dead. It does not depend on Docker if it may signal the processes.
    async fn kill(&self) -> u8 {
        let mut code = NOT_SIGNALLED;
        loop {
            let request = self.engine.post(self.path("kill")).with("signal", "KILL").send();
            match tokio::time::timeout(KILL_PATIENCE, request).await {
                Ok(Ok(())) => return DONE,
                Ok(Err(error)) if matches!(error.status(), Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT)) => {
                    return code;
                }
                Ok(Err(_)) => {}
                // Docker may be at it.
                Err(_) => code = DONE,
            }
            let processes = self.processes();
            if processes.is_empty() {
                return code;
            }
            code = DONE;
            for process in processes {
                rustix::process::pidfd_send_signal(process, Signal::KILL).ok();
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Those whose cgroup is named after the container. Each is checked again once pinned, since numbers are reused.
    fn processes(&self) -> Vec<std::os::fd::OwnedFd> {
        let is_inside = |pid: Pid| {
            let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
            is_in_container(&cgroups, self.container)
        };
        let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
        let pids = names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?)).filter(|&pid| is_inside(pid));
        pids.filter_map(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok().filter(|_| is_inside(pid)))
            .collect()
    }
}

/// Only a whole id counts, as a folder of Docker's or Podman's own naming, so that no other process can match.
fn is_in_container(cgroups: &str, id: &str) -> bool {
    const ID_CHARS: usize = 64;
    let is_its_folder = |name: &str| {
        let name = name.strip_suffix(".scope").unwrap_or(name);
        matches!(name.strip_suffix(id), Some("" | "docker-" | "libpod-"))
    };
    id.len() == ID_CHARS && cgroups.split(['/', '\n']).any(is_its_folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_containers_own_cgroup_counts() {
        let id = "ab".repeat(32);
        assert!(is_in_container(&format!("4:pids:/docker/{id}\n0::/\n"), &id));
        assert!(is_in_container(&format!("0::/system.slice/docker-{id}.scope/init\n"), &id));
        assert!(!is_in_container(&format!("0::/machine.slice/libpod-conmon-{id}.scope\n"), &id));
        assert!(!is_in_container("0::/\n", ""));
    }
}
