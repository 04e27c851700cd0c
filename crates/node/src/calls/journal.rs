//! Serves the output of units under systemd, which is in its journal.

use std::process::Stdio;
use std::time::Duration;

use drover_hooks::TaskRef;
use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;
use drover_model::alloc::progress::{Progress, TaskState};
use drover_protocol::call::{CallError, Output, Reply, Start};
use tokio::io::{AsyncReadExt, copy, sink};
use tokio::process::{Child, ChildStdout, Command};

use super::reply::{CallResult, Replies};
use crate::alloc_runner::AllocHandle;

const CHUNK_BYTES: usize = 64 << 10;
/// How long the journal is followed after its unit has gone, for entries that are still on their way.
const FOLLOW_AFTER_END: Duration = Duration::from_millis(500);

/// Until a unit's driver has reported its status, it is not known where the unit's output goes.
pub(super) fn has_unit_status(task: &TaskState) -> bool {
    task.events.iter().any(|event| matches!(event.kind, TaskEventKind::Unit(_)))
}

/// When the unit was loaded, if that was into systemd.
pub(super) fn loaded_at(progress: &Progress) -> Option<Timestamp> {
    let task = progress.tasks.first()?;
    let is_under_systemd = |event: &TaskEventKind| matches!(event, TaskEventKind::Unit(status) if status.under_systemd);
    task.started.filter(|_| task.events.iter().any(|event| is_under_systemd(&event.kind)))
}

pub(super) fn journalctl(task: &TaskRef) -> Option<Command> {
    task.driver().ok()?.journalctl(&task.alloc.job.id)
}

/// The `journalctl` command for an allocation's unit.
pub(super) fn of_unit(handle: &AllocHandle) -> Result<Command, CallError> {
    let is_under_systemd = loaded_at(&handle.progress.borrow()).is_some();
    let command = handle.alloc().tasks().next().filter(|_| is_under_systemd).and_then(|task| journalctl(&task));
    command.ok_or_else(|| CallError::NotFound("this is no unit under systemd, so it has no journal".into()))
}

pub(super) async fn send_entries(
    mut journalctl: Command,
    lines: u64,
    format: &str,
    follow: bool,
    replies: &mut Replies,
) -> CallResult {
    journalctl.args([format!("--lines={lines}"), format!("--output={format}")]).args(follow.then_some("--follow"));
    replies.send(&Reply::Opened).await?;
    send(&mut journalctl, 0, replies).await
}

/// Sends the journal as a task's log. It does not tell the streams apart, so all of it counts as standard output.
pub(super) async fn send_as_log(
    mut journalctl: Command,
    since: Timestamp,
    stream: Output,
    start: Start,
    follow_until: Option<impl Future<Output = ()>>,
    replies: &mut Replies,
) -> CallResult {
    if stream == Output::Stderr {
        return Ok(Reply::Done);
    }
    let microseconds = since.0 / 1000;
    let since = format!("--since=@{}.{:06}", microseconds / 1_000_000, microseconds % 1_000_000);
    journalctl.args(["--output=cat", "--no-tail", &since]);
    let skipped = match start {
        Start::FromStart(offset) => offset,
        Start::FromEnd(offset) => {
            let (_child, mut output) = spawn(&mut journalctl)?;
            copy(&mut output, &mut sink()).await.map_err(failed)?.saturating_sub(offset)
        }
    };
    let Some(until) = follow_until else { return send(&mut journalctl, skipped, replies).await };
    tokio::select! {
        biased;
        sent = send(journalctl.arg("--follow"), skipped, replies) => sent,
        () = async { until.await; tokio::time::sleep(FOLLOW_AFTER_END).await } => Ok(Reply::Done),
    }
}

fn failed(cause: impl std::fmt::Display) -> CallError {
    CallError::Failed(format!("journalctl: {cause}"))
}

fn spawn(journalctl: &mut Command) -> Result<(Child, ChildStdout), CallError> {
    let piped = journalctl.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.kill_on_drop(true).spawn().map_err(failed)?;
    let output = child.stdout.take().ok_or_else(|| failed("it has no output"))?;
    Ok((child, output))
}

async fn send(journalctl: &mut Command, mut offset: u64, replies: &mut Replies) -> CallResult {
    let (child, mut output) = spawn(journalctl)?;
    copy(&mut (&mut output).take(offset), &mut sink()).await.map_err(failed)?;
    loop {
        let mut bytes = Vec::with_capacity(CHUNK_BYTES);
        match output.read_buf(&mut bytes).await.map_err(failed)? {
            0 => break,
            length => offset += length as u64,
        }
        replies.send(&Reply::Data { file: "journal".into(), offset, bytes: bytes.into() }).await?;
    }
    let ended = child.wait_with_output().await.map_err(failed)?;
    if ended.status.success() {
        Ok(Reply::Done)
    } else {
        Err(failed(String::from_utf8_lossy(&ended.stderr).trim()).into())
    }
}
