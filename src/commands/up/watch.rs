//! Reports what becomes of `up`'s jobs, and streams their tasks' output.
//!
//! What tasks write goes to the stream that they wrote it to. All that drover says goes to standard error.

use std::collections::{HashMap, HashSet};
use std::io::BufRead;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use drover_client::{Client, Optional};
use drover_command::{Context, DONE, NOT_RUNNING, Outcome, describe, explain};
use drover_model::alloc::progress::TaskPhase;
use drover_model::reason::{AllocCondition, AllocWhy, DependencyState, NextLaunch, Obstacle, Why};
use drover_model::{AllocId, JobKey, Timestamp};
use drover_terminal::{DIM, Output, WriteError, label_style};
use drover_wire::alloc::{AllocStub, TaskState};
use drover_wire::fs::LogStream;
use drover_wire::job::{JobStatus, JobStub};

use super::Exit;

/// The longest wait before polling for what a change of allocations does not announce.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Events that every task has, and that say nothing when all goes well.
const ROUTINE_EVENTS: [&str; 2] = ["Received", "Task Setup"];

/// An allocation, and the name of one of its tasks.
type TaskKey = (AllocId, String);

struct Watch {
    /// Writes everything to standard error.
    cx: Context,
    stdout: Output,
    client: Client,
    exits: SyncSender<Exit>,
    placed: HashSet<AllocId>,
    /// The time of the last event that was shown.
    last_event: HashMap<TaskKey, Timestamp>,
    streamed: HashSet<TaskKey>,
    streams: Vec<JoinHandle<()>>,
    /// The jobs whose problem has been explained, and is not over.
    explained: HashSet<JobKey>,
    /// Each job, with each dependency that it has been said to wait for.
    awaited: HashSet<(JobKey, Arc<str>)>,
}

/// Starts a thread that is never joined: it ends with the process, or when the agent stops answering.
pub(super) fn start(cx: &Context, client: Client, exits: SyncSender<Exit>) {
    let mut watch = Watch {
        cx: Context { connection: Default::default(), out: cx.err, err: cx.err },
        stdout: cx.out,
        client: client.in_namespace("*"),
        exits,
        placed: HashSet::new(),
        last_event: HashMap::new(),
        streamed: HashSet::new(),
        streams: Vec::new(),
        explained: HashSet::new(),
        awaited: HashSet::new(),
    };
    thread::spawn(move || {
        let outcome = watch.run();
        // If nobody listens any more, another exit came first.
        let _ = watch.exits.send(Exit::Result(outcome));
    });
}

impl Watch {
    fn run(&mut self) -> Outcome {
        let mut index = 0;
        loop {
            let allocs = self.client.allocs().next_change(&mut index, POLL_INTERVAL)?;
            for alloc in &allocs {
                self.report(alloc)?;
            }
            let jobs = self.client.jobs().list().send()?;
            let mut is_idle = allocs.iter().all(describe::has_ended);
            for job in jobs.iter().filter(|job| job.state.status != JobStatus::Dead) {
                is_idle &= self.is_stuck(job)?;
            }
            // Anything that happened while the jobs were being asked about is shown before the end.
            let is_unchanged = || self.client.allocs().response().is_ok_and(|now| now.index().max(1) == index);
            if is_idle && is_unchanged() {
                return self.finish(&jobs);
            }
        }
    }

    fn report(&mut self, alloc: &AllocStub) -> Result<()> {
        if self.placed.insert(alloc.id) {
            self.cx.out.styled(DIM, format_args!("{} is placed on {}.", alloc.name, alloc.node_name))?;
        }
        for (task, state) in alloc.tasks() {
            let key = (alloc.id, task.to_owned());
            let label = describe::task_label(alloc, task);
            self.report_events(&key, &label, state)?;
            if describe::has_started(state) || state.events.iter().any(|event| event.kind == "Started") {
                self.stream(key, &alloc.namespace, &label);
            }
        }
        Ok(())
    }

    fn report_events(&mut self, key: &TaskKey, label: &str, state: &TaskState) -> Result<()> {
        let last = self.last_event.entry(key.clone()).or_default();
        let before = *last;
        for event in state.events.iter().filter(|event| event.time > before) {
            *last = event.time;
            // A task that ends well is covered by the job's result, which comes after all of its output.
            let ended_well = event.kind == "Terminated" && state.state == TaskPhase::Dead && !state.failed;
            if !ROUTINE_EVENTS.contains(&&*event.kind) && !ended_well {
                self.cx.out.styled(DIM, format_args!("{label}: {}", event.display_message))?;
            }
        }
        Ok(())
    }

    /// Follows both of a task's streams until it is dead.
    fn stream(&mut self, key: TaskKey, namespace: &str, label: &str) {
        if !self.streamed.insert(key.clone()) {
            return;
        }
        self.streams.retain(|stream| !stream.is_finished());
        let style = label_style(self.streamed.len() - 1);
        for (stream, out) in [(LogStream::Stdout, self.stdout), (LogStream::Stderr, self.cx.err)] {
            let client = self.client.in_namespace(namespace);
            let (id, task) = key.clone();
            let label = format!("{label} | ");
            let exits = self.exits.clone();
            let err = self.cx.err;
            self.streams.push(thread::spawn(move || {
                let copied = open_log(&client, id, &task, stream)
                    .and_then(|source| source.map_or(Ok(()), |source| out.copy_lines(source, style, &label)));
                match copied {
                    Err(error) if error.is::<WriteError>() => _ = exits.try_send(Exit::Result(Err(error))),
                    Err(error) => _ = err.warning(format_args!("some of {task}'s {stream} is not shown: {error:#}")),
                    Ok(()) => {}
                }
            }));
        }
    }

    /// Explains a job's problem once. Returns whether only something from outside could make more of it run.
    fn is_stuck(&mut self, job: &JobStub) -> Result<bool> {
        let client = self.client.in_namespace(&job.namespace);
        let why = client.job(&job.id).why().send()?;
        explain::unless_faulty(&why)?;
        let key = JobKey::new(&job.namespace, &job.id);
        let is_waiting = match &why.obstacle {
            Some(Obstacle::After(chain)) => {
                for link in chain.direct().filter(|link| self.awaited.insert((key.clone(), link.on.clone()))) {
                    self.cx.out.styled(DIM, format_args!("{} waits for {}.", link.job, link.on))?;
                }
                chain.direct().any(|link| link.actual.is_failure() || link.actual == DependencyState::Missing)
            }
            Some(Obstacle::Parent(parent)) => parent.latest.is_none(),
            _ => explain::has_unplaced(&why),
        };
        let is_delayed = |condition: &AllocCondition| {
            matches!(
                condition,
                AllocCondition::StartBlocked(_)
                    | AllocCondition::Parked(_)
                    | AllocCondition::Failed { retry_in: Some(_), .. }
            )
        };
        if !is_waiting && !explain::any_alloc(&why, is_delayed) {
            self.explained.remove(&key);
        } else if self.explained.insert(key) {
            explain::show(&self.cx, &client, &why)?;
        }
        Ok(has_no_next_step(&why))
    }

    fn finish(&mut self, jobs: &[JobStub]) -> Outcome {
        for stream in self.streams.drain(..) {
            stream.join().ok();
        }
        let mut failed = false;
        let mut unplaced = false;
        for JobStub { id, namespace, state, .. } in
            jobs.iter().filter(|job| !job.state.stop || job.state.outcome.is_some())
        {
            let is_waiting = self.explained.contains(&JobKey::new(namespace, id)) || state.waits_for.is_some();
            if is_waiting && state.status != JobStatus::Dead {
                unplaced = true;
            } else {
                failed |= !explain::report_end(&self.cx, &self.client.in_namespace(namespace), id, state)?;
            }
        }
        match (failed, unplaced) {
            (true, _) => Ok(ExitCode::FAILURE),
            (false, true) => Ok(NOT_RUNNING.into()),
            (false, false) => DONE,
        }
    }
}

/// Follows a log. A node can follow only so many at once, so one that it refuses is read when the allocation has
/// ended. A task that never started has no log.
fn open_log(client: &Client, alloc: AllocId, task: &str, stream: LogStream) -> Result<Option<impl BufRead + use<>>> {
    let log = client.alloc(alloc).log(task, stream);
    if let Ok(source) = log.read(None, true) {
        return Ok(Some(source));
    }
    let mut index = 0;
    while !describe::has_ended(&client.alloc(alloc).get().next_change(&mut index, Duration::from_mins(1))?.stub) {}
    Ok(log.read(None, false).optional()?)
}

/// Whether each group has finished, has failed for good, or has allocations that fit nowhere. A job that waits for
/// others has no step of its own, and one that launches others always has.
fn has_no_next_step(why: &Why) -> bool {
    if let Some(Obstacle::Parent(parent)) = &why.obstacle {
        return matches!(parent.next, NextLaunch::Disabled | NextLaunch::Never);
    }
    let is_final = |alloc: &AllocWhy| {
        matches!(alloc.condition, AllocCondition::Succeeded | AllocCondition::Failed { retry_in: None, .. })
    };
    why.groups.iter().all(|group| {
        let has_finished = group.placed >= group.wanted && group.allocs.iter().all(is_final);
        has_finished || group.unplaced.is_some()
    })
}
