//! `drover job logs`: the output of all of a job's allocations together.

use std::collections::{HashMap, HashSet};
use std::io::BufRead;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use drover_client::{Client, Optional, RemoteFile, StatusCode};
use drover_command::{Context, DONE, Outcome, api_error, describe, find, with_advice};
use drover_model::AllocId;
use drover_terminal::{DIM, Output, Style, WriteError, label_style};
use drover_wire::alloc::AllocStub;
use drover_wire::fs::LogStream;
use drover_wire::job::JobStatus;

use super::parent;
use crate::commands::alloc::FileRange;

/// Each stream takes a connection, and an agent allows a hundred from one address.
const STREAMS_MAX: usize = 90;
const OPEN_RETRY_DELAY: Duration = Duration::from_secs(1);
const OPEN_RETRIES_MAX: usize = 60;
/// A blocking query reports a change of allocations at once. This wakes a stream that has had to wait its turn.
const POLL_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Args, Clone)]
pub(crate) struct Logs {
    /// The job, or the start of its name. A periodic or parameterized job stands for its latest run
    job: String,
    /// Only this group
    #[arg(long)]
    group: Option<String>,
    /// Only tasks of this name
    #[arg(long)]
    task: Option<String>,
    /// Only standard output
    #[arg(long)]
    stdout: bool,
    /// Only standard error
    #[arg(long, conflicts_with = "stdout")]
    stderr: bool,
    /// Also the allocations that have been replaced
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    range: FileRange,
}

/// One stream of one task.
struct Log {
    file: RemoteFile,
    stream: LogStream,
    label: String,
    style: Style,
    out: Output,
}

impl Log {
    /// A log that is disabled or collected, or whose task never started, is empty.
    fn print(&self, opened: drover_client::Result<impl BufRead>) -> Result<()> {
        let Some(source) = opened.optional()? else { return Ok(()) };
        self.out.copy_lines(source, self.style, &format!("{} | ", self.label))
    }

    /// Prints until the task is dead. Opening is retried, since the node may be away for the moment.
    fn follow(&self, range: FileRange, err: Output) -> Result<()> {
        let may_pass = |error: &drover_client::Error| {
            !matches!(error.status(), Some(StatusCode::FORBIDDEN | StatusCode::NOT_FOUND))
        };
        let mut opened = range.open_resuming(&self.file);
        for _ in 0..OPEN_RETRIES_MAX {
            if !opened.as_ref().is_err_and(may_pass) {
                break;
            }
            thread::sleep(OPEN_RETRY_DELAY);
            opened = range.open_resuming(&self.file);
        }
        let Err(error) = self.print(opened) else { return Ok(()) };
        let is_forbidden = api_error(&error).and_then(drover_client::Error::status) == Some(StatusCode::FORBIDDEN);
        if is_forbidden || error.is::<WriteError>() { Err(error) } else { self.warn(err, &error) }
    }

    fn warn(&self, err: Output, error: &anyhow::Error) -> Result<()> {
        err.warning(format_args!("some of the {} of {} is not shown: {}", self.stream, self.label, with_advice(error)))
    }
}

impl Logs {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let found = find::job(&cx.client()?, &self.job)?;
        let job = if found.job_type.is_parent() { parent::latest_run(&found)? } else { found.read()? }.spec;
        self.check_names(&job)?;
        let streams = [
            (!self.stderr).then_some((LogStream::Stdout, cx.out)),
            (!self.stdout).then_some((LogStream::Stderr, cx.err)),
        ];
        let (results, result) = sync_channel(1);
        let mut merger = Merger {
            streams: streams.into_iter().flatten().collect(),
            err: cx.err,
            flags: self,
            client: found.client,
            job,
            seen: HashSet::new(),
            styles: HashMap::new(),
            results,
        };
        if !merger.flags.range.follow {
            return merger.print();
        }
        // No thread is joined: when one fails, the others may never end.
        thread::spawn(move || merger.results.clone().send(merger.follow()));
        result.recv()?.and(DONE)
    }

    fn check_names(&self, job: &drover_model::Job) -> Result<()> {
        let groups: Vec<_> = job.groups.iter().filter(|group| is_wanted(&self.group, &group.name)).collect();
        ensure!(!groups.is_empty(), "{} has no group {:?}", job.id, self.group.as_deref().unwrap_or_default());
        let has_task = groups.iter().flat_map(|group| &group.tasks).any(|task| is_wanted(&self.task, &task.name));
        ensure!(has_task, "{} has no task {:?}", job.id, self.task.as_deref().unwrap_or_default());
        Ok(())
    }
}

fn is_wanted(flag: &Option<String>, name: &str) -> bool {
    flag.as_ref().is_none_or(|wanted| wanted == name)
}

struct Merger {
    flags: Logs,
    client: Client,
    job: Arc<drover_model::Job>,
    streams: Vec<(LogStream, Output)>,
    err: Output,
    /// The tasks that are being shown, or have been, or are not to be.
    seen: HashSet<(AllocId, String)>,
    /// By the name of an allocation, which a replacement keeps.
    styles: HashMap<String, Style>,
    /// The first result ends the command.
    results: SyncSender<Result<()>>,
}

impl Merger {
    /// The job's allocations now, with the replaced ones marked as seen unless they are asked for.
    fn start(&mut self, index: &mut u64) -> Result<Vec<AllocStub>> {
        let allocs = self.allocs(index)?;
        // The allocations of a system job all have one name.
        let slot = |alloc: &AllocStub| (alloc.name.clone(), self.job.kind.is_system().then_some(alloc.node_id));
        let newest: HashMap<_, _> = allocs.iter().map(|alloc| (slot(alloc), alloc.id)).collect();
        let is_replaced = |alloc: &&AllocStub| describe::has_ended(alloc) && newest[&slot(alloc)] != alloc.id;
        if !self.flags.all {
            for alloc in allocs.iter().filter(is_replaced) {
                self.seen.extend(alloc.tasks().map(|(task, _)| (alloc.id, task.to_owned())));
            }
        }
        Ok(allocs)
    }

    /// The job's allocations after their next change, oldest first.
    fn allocs(&self, index: &mut u64) -> Result<Vec<AllocStub>> {
        let mut allocs = self.client.job(&self.job.id).allocs().next_change(index, POLL_INTERVAL)?;
        allocs.sort_by(|a, b| (a.create_index, &a.name).cmp(&(b.create_index, &b.name)));
        Ok(allocs)
    }

    /// The logs of at most `limit` wanted tasks that have started and are not yet seen, and how many more tasks there are.
    fn unseen(&mut self, allocs: &[AllocStub], limit: usize) -> (Vec<Log>, usize) {
        let mut tasks = Vec::new();
        for alloc in allocs.iter().filter(|alloc| is_wanted(&self.flags.group, &alloc.task_group)) {
            for (task, state) in alloc.tasks().filter(|(task, _)| is_wanted(&self.flags.task, task)) {
                if describe::has_started(state) && !self.seen.contains(&(alloc.id, task.to_owned())) {
                    tasks.push((alloc, task));
                }
            }
        }
        let mut logs = Vec::new();
        for &(alloc, task) in tasks.iter().take(limit) {
            self.seen.insert((alloc.id, task.to_owned()));
            let name = describe::task_label(alloc, task);
            let label = format!("{name} {}", alloc.id.short());
            let next_style = label_style(self.styles.len());
            let style = *self.styles.entry(name).or_insert(next_style);
            for &(stream, out) in &self.streams {
                let file = self.client.alloc(alloc.id).log(task, stream);
                logs.push(Log { file, stream, label: label.clone(), style, out });
            }
        }
        (logs, tasks.len().saturating_sub(limit))
    }

    fn print(&mut self) -> Outcome {
        let allocs = self.start(&mut 0)?;
        let (logs, _) = self.unseen(&allocs, usize::MAX);
        if logs.is_empty() {
            self.err.line(format_args!("No task of {0} has started. `drover why {0}` says why.", self.job.id))?;
        }
        let mut code = ExitCode::SUCCESS;
        for log in logs {
            match log.print(self.flags.range.open(&log.file)) {
                Err(error) if error.is::<WriteError>() => return Err(error),
                Err(error) => {
                    log.warn(self.err, &error)?;
                    code = ExitCode::FAILURE;
                }
                Ok(()) => {}
            }
        }
        Ok(code)
    }

    /// Prints until the job is dead, and all of its output is shown.
    fn follow(&mut self) -> Result<()> {
        let mut index = 0;
        let mut threads = Vec::<JoinHandle<()>>::new();
        let mut has_warned = false;
        let mut allocs = self.start(&mut index)?;
        let mut range = self.flags.range;
        loop {
            threads.retain(|thread| !thread.is_finished());
            let (logs, more) = self.unseen(&allocs, STREAMS_MAX.saturating_sub(threads.len()) / self.streams.len());
            if more > 0 && !std::mem::replace(&mut has_warned, true) {
                let advice = "choose some with -group, -task, -stdout or -stderr";
                self.err.warning(format_args!(
                    "only {STREAMS_MAX} logs are followed at once, so {more} tasks wait: {advice}"
                ))?;
            }
            for log in logs {
                let results = self.results.clone();
                let err = self.err;
                threads.push(thread::spawn(move || {
                    if let Err(error) = log.follow(range, err) {
                        results.try_send(Err(error)).ok();
                    }
                }));
            }
            // What starts from now on is shown from its first line.
            range = FileRange::FOLLOW_FROM_START;
            if allocs.iter().all(describe::has_ended) && self.has_ended(index)? {
                for thread in threads.drain(..) {
                    thread.join().ok();
                }
                if more == 0 {
                    return self.err.styled(DIM, format_args!("{} has ended.", self.job.id));
                }
                continue;
            }
            allocs = self.allocs(&mut index)?;
        }
    }

    /// Whether the job is dead, with no change since its allocations were read at `index`.
    fn has_ended(&self, index: u64) -> Result<bool> {
        let Some(response) = self.client.job(&self.job.id).get().response().optional()? else { return Ok(true) };
        Ok(response.index() == index && response.decode()?.state.status == JobStatus::Dead)
    }
}
