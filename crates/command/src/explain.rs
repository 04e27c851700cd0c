//! Prints why a job is not running.

use anyhow::{Result, ensure};
use drover_client::{Client, RemoteFile};
use drover_model::reason::{AllocCondition, AllocWhy, Why};
use drover_terminal::{BAD, DIM, GOOD};
use drover_wire::fs::LogStream;
use drover_wire::job::JobState;

use crate::{Context, describe};

/// How many failed tasks have their output shown.
pub const FAILURES_SHOWN_MAX: usize = 3;
const LAST_LINES: usize = 5;
/// Bounds the output that is read for each line that is shown.
const LINE_BYTES_MAX: u64 = 256;

/// Prints the explanation, and the end of the output of the tasks that have failed.
pub fn show(cx: &Context, client: &Client, why: &Why) -> Result<()> {
    cx.out.line(why)?;
    show_failed_output(cx, client, why.root().failures().map(|(alloc, _)| alloc))
}

/// Asks about a job in the client's namespace, and prints the answer as [`show`] does.
pub fn job(cx: &Context, client: &Client, id: &str) -> Result<()> {
    show(cx, client, &client.job(id).why().send()?)
}

/// Prints the end of the output of the tasks that have failed among `allocs`.
pub fn show_failed_output<'a>(cx: &Context, client: &Client, allocs: impl Iterator<Item = &'a AllocWhy>) -> Result<()> {
    let failures = allocs.filter_map(|alloc| Some((alloc.alloc, alloc.condition.failure()?)));
    for (id, failure) in failures.take(FAILURES_SHOWN_MAX) {
        // The token may not cover logs, or the node may be gone. The explanation stands without them.
        let read = |stream| {
            let lines = last_lines(&client.alloc(id).log(&failure.task, stream), LAST_LINES).ok()?;
            (!lines.is_empty()).then_some((stream, lines))
        };
        if let Some((stream, lines)) = [LogStream::Stderr, LogStream::Stdout].into_iter().find_map(read) {
            cx.out.line(format_args!("\nThe end of {}'s {stream} in {}:", failure.task, id.short()))?;
            cx.out.copy_lines(lines.as_slice(), DIM, "  | ")?;
        }
    }
    Ok(())
}

/// The last `count` lines of a log, or fewer if they are long.
pub fn last_lines(log: &RemoteFile, count: usize) -> Result<Vec<u8>> {
    Ok(log.last_lines(count, (count as u64).saturating_mul(LINE_BYTES_MAX))?)
}

/// Fails with the explanation if the scheduler has set the job aside, since waiting for the job would then be in vain.
pub fn unless_faulty(why: &Why) -> Result<&Why> {
    ensure!(why.fault.is_none(), "{why}");
    Ok(why)
}

/// Whether any allocation of the job is in a condition that passes `test`.
pub fn any_alloc(why: &Why, test: impl Fn(&AllocCondition) -> bool) -> bool {
    why.groups.iter().flat_map(|group| &group.allocs).any(|alloc| test(&alloc.condition))
}

/// Whether any group has allocations that fit on no node.
pub fn has_unplaced(why: &Why) -> bool {
    why.groups.iter().any(|group| group.unplaced.is_some())
}

/// Says how a dead job ended, and why if it did not succeed. Returns whether it succeeded.
pub fn report_end(cx: &Context, client: &Client, id: &str, state: &JobState) -> Result<bool> {
    let succeeded = state.outcome == Some(drover_model::launch::Outcome::Succeeded);
    if succeeded {
        cx.out.styled(GOOD, format_args!("{id} succeeded."))?;
    } else {
        job(cx, client, id)?;
        cx.out.styled(BAD, format_args!("\n{id} did not succeed: {}.", describe::job_status(state)))?;
    }
    Ok(succeeded)
}
