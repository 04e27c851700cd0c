//! Finds out whether the node can isolate tasks.
//!
//! Only a start that goes through every step shows that the kernel allows them all, so the probe is a task with a
//! sandbox and no program.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_fs::blocking;
use drover_supervisor::{Command, Exit, Launch, Limits, Sandbox, Supervisor};

use crate::sandbox::SystemView;

const TIMEOUT: Duration = Duration::from_secs(20);
const LIMITS: Limits =
    Limits { cpu_mhz: Some(100), is_cpu_optional: false, memory_bytes: 64 << 20, reserved_bytes: 64 << 20 };

#[derive(Debug, thiserror::Error)]
pub(crate) enum ProbeError {
    #[error("cannot make {}: {cause}", path.display())]
    CreateRoot { path: PathBuf, cause: io::Error },
    #[error("tasks cannot be isolated here: {reason}")]
    NotStarted { reason: String },
    #[error("a trial of its isolation did not end well")]
    Failed,
}

/// Starts an empty sandbox, whose root is a new directory in `dir`.
pub(crate) async fn probe(supervisor: &Supervisor, system: &SystemView, dir: &Path) -> Result<(), ProbeError> {
    let key = format!("probe-{:x}", fastrand::u64(..));
    let root = dir.join(&key);
    std::fs::create_dir_all(&root).map_err(|cause| ProbeError::CreateRoot { path: root.clone(), cause })?;
    let exit = tokio::time::timeout(TIMEOUT, run(supervisor, &key, system.sandbox(root.clone()))).await;
    blocking(move || std::fs::remove_dir_all(root)).await.ok();
    match exit {
        Ok(Some(Exit::Code(0))) => Ok(()),
        Ok(Some(Exit::NotStarted(reason))) => Err(ProbeError::NotStarted { reason }),
        _ => Err(ProbeError::Failed),
    }
}

async fn run(supervisor: &Supervisor, key: &str, sandbox: Sandbox) -> Option<Exit> {
    let command = Command { dir: "/".into(), sandbox: Some(sandbox), limits: Some(LIMITS), ..Command::default() };
    supervisor.start(Launch { key: key.to_owned(), attempt: 1, command, logs: None }).await;
    let mut runs = supervisor.watch(key).await;
    let run = runs.wait_for(|run| run.as_ref().is_some_and(|run| run.ended.is_some())).await.ok()?.clone();
    supervisor.forget(key).await;
    Some(run?.ended?.exit)
}
