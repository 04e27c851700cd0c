//! What a helper does, in a process of its own.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use bollard::container::StopContainerResult;
use drover_driver::OutputStream;
use futures_util::TryStreamExt;
use rustix::process::{Pid, PidfdFlags, Signal};

use super::action::{Action, DONE, FAILED, NOT_SIGNALLED};
use crate::client::{self, Client, RETRY_DELAY, status};
use crate::logs::split_output;
use crate::pause;
use crate::state::Phase;

/// How long Docker may take over a kill before the container's processes are killed directly.
const KILL_TIMEOUT: Duration = Duration::from_millis(500);
/// The length of a container's whole id.
const ID_CHARS: usize = 64;

#[derive(Debug, thiserror::Error)]
enum RelayError {
    #[error(transparent)]
    Docker(#[from] client::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the stream has ended before the container")]
    Broken,
}

/// Runs `drover docker-helper` with the arguments after that name: `SOCKET CONTAINER ACTION...`, or `pause`.
///
/// No thread may have started before this call. A helper says nothing but its exit code, since its output is the task's.
pub fn helper_main(args: &[OsString]) -> ExitCode {
    let code = match args {
        [action] if action == pause::ACTION => {
            let Err(error) = pause::run();
            eprintln!("{error}");
            None
        }
        [socket, container, action @ ..] => {
            let helper = container.to_str().map(|container| Helper { client: Client::new(socket.into()), container });
            helper.zip(Action::parse(action)).and_then(|(helper, action)| helper.run(action))
        }
        _ => None,
    };
    code.unwrap_or(FAILED).into()
}

struct Helper<'a> {
    client: Client,
    container: &'a str,
}

impl Helper<'_> {
    /// Returns the exit code.
    fn run(&self, action: Action) -> Option<u8> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
        match action {
            Action::Relay { ready_file, tty } => runtime.block_on(self.relay(&ready_file, tty)).ok().map(|()| DONE),
            Action::Stop => Some(runtime.block_on(self.stop())),
            Action::Kill => Some(runtime.block_on(self.kill())),
        }
    }

    /// An attached stream has the bytes as they were written, and Docker holds the container back if it is read slowly.
    async fn relay(&self, ready_file: &Path, tty: bool) -> Result<(), RelayError> {
        // The standard library's own handle would hold back a line until its end.
        let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut output = self.client.attach_container(self.container).await?;
        File::create(ready_file)?;
        while let Some(part) = output.try_next().await? {
            match split_output(part, tty).ok_or(RelayError::Broken)? {
                (OutputStream::Stdout, bytes) => stdout.write_all(&bytes)?,
                (OutputStream::Stderr, bytes) => io::stderr().write_all(&bytes)?,
            }
        }
        // The stream also ends if the daemon restarts, which a container may outlive.
        match self.client.inspect_container(self.container).await?.as_ref().map(Phase::of) {
            Some(Phase::Exited { .. }) => Ok(()),
            _ => Err(RelayError::Broken),
        }
    }

    /// Docker knows the container's stop signal. It does not kill afterwards, because the kill has its own deadline.
    async fn stop(&self) -> u8 {
        if self.client.negotiate().await.is_err() {
            return NOT_SIGNALLED;
        }
        match self.client.stop_container(self.container).await {
            Ok(StopContainerResult::Stopped) => DONE,
            Ok(StopContainerResult::AlreadyStopped) => NOT_SIGNALLED,
            Err(error) if error.status() == Some(status::NOT_FOUND) => NOT_SIGNALLED,
            Err(_) => FAILED,
        }
    }

    /// Returns once the container is known to be dead. It does not depend on Docker if it may signal the processes.
    async fn kill(&self) -> u8 {
        let mut code = NOT_SIGNALLED;
        loop {
            match tokio::time::timeout(KILL_TIMEOUT, self.client.kill_container(self.container, "KILL")).await {
                Ok(Ok(())) => return DONE,
                Ok(Err(error)) if matches!(error.status(), Some(status::NOT_FOUND | status::CONFLICT)) => return code,
                Ok(Err(_)) => {}
                // Docker may still carry out a request that it has not answered.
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
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// A pidfd for each process whose cgroup is named after the container.
    fn processes(&self) -> Vec<OwnedFd> {
        let is_inside = |pid: Pid| {
            let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
            is_in_container(&cgroups, self.container)
        };
        let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
        let pids = names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?)).filter(|&pid| is_inside(pid));
        // Check again once the pidfd is open, because the number may have gone to another process meanwhile.
        pids.filter_map(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok().filter(|_| is_inside(pid)))
            .collect()
    }
}

/// Only a whole id counts, in a cgroup of Docker's or Podman's own naming, so that no other process can match.
fn is_in_container(cgroups: &str, id: &str) -> bool {
    let is_its_cgroup = |name: &str| {
        let name = name.strip_suffix(".scope").unwrap_or(name);
        matches!(name.strip_suffix(id), Some("" | "docker-" | "libpod-"))
    };
    id.len() == ID_CHARS && cgroups.split(['/', '\n']).any(is_its_cgroup)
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
