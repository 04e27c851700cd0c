//! Tells what becomes of `up`'s jobs, and streams their tasks' output.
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
use drover_model::reason::{AllocCondition, DependencyState, NextLaunch, Obstacle, Why};

use super::Ending;
use drover_cli::client::{Client, path, unless_missing};
use drover_cli::output::{DIM, Output, WriteError, label_style};
use drover_cli::records::{Alloc, Job, TaskState};
use drover_cli::{Context, DONE, NOT_RUNNING, Outcome, alloc, follow, why};

/// The longest wait before looking again at what a change of allocations does not announce.
const LOOK_AGAIN: Duration = Duration::from_millis(250);
/// Events that every task has, and that say nothing when all goes well.
const ROUTINE: [&str; 2] = ["Received", "Task Setup"];

struct Watch {
    /// Writes everything to standard error.
    cx: Context,
    stdout: Output,
    client: Client,
    endings: SyncSender<Ending>,
    placed: HashSet<String>,
    /// The time of the last event shown, for each allocation and task.
    told: HashMap<(String, String), i64>,
    streamed: HashSet<(String, String)>,
    streams: Vec<JoinHandle<()>>,
    /// The jobs whose trouble has been explained, and is not over.
    explained: HashSet<(String, String)>,
    /// Each job with each that it has been said to wait for.
    awaited: HashSet<((String, String), Arc<str>)>,
}

/// The thread is never joined: it ends with the process, or when the agent stops answering.
pub(super) fn start(cx: &Context, client: Client, endings: SyncSender<Ending>) {
    let mut watch = Watch {
        cx: Context { connection: Default::default(), out: cx.err, err: cx.err },
        stdout: cx.out,
        client: client.in_namespace("*"),
        endings,
        placed: HashSet::new(),
        told: HashMap::new(),
        streamed: HashSet::new(),
        streams: Vec::new(),
        explained: HashSet::new(),
        awaited: HashSet::new(),
    };
    thread::spawn(move || {
        let outcome = watch.run();
        // If nobody listens any more, another ending came first.
        let _ = watch.endings.send(Ending::Result(outcome));
    });
}

impl Watch {
    fn run(&mut self) -> Outcome {
        let mut index = 0;
        loop {
            let allocs: Vec<Alloc> = self.client.get("/v1/allocations").changed(&mut index, LOOK_AGAIN)?;
            allocs.iter().try_for_each(|alloc| self.tell(alloc))?;
            let jobs: Vec<Job> = self.client.get("/v1/jobs").read()?;
            let mut settled = allocs.iter().all(Alloc::has_ended);
            for job in jobs.iter().filter(|job| job.status != "dead") {
                settled &= self.is_stuck(job)?;
            }
            // Anything that happened while the jobs were being asked about is shown before the end.
            let seen = index;
            if settled
                && self
                    .client
                    .get("/v1/allocations")
                    .changed::<Vec<Alloc>>(&mut index, Duration::from_millis(1))
                    .is_ok()
            {
                if index == seen {
                    return self.finish(&jobs);
                }
                index = seen;
            }
        }
    }

    fn tell(&mut self, alloc: &Alloc) -> Result<()> {
        if self.placed.insert(alloc.id.clone()) {
            self.cx.out.styled(DIM, format_args!("{} is placed on {}.", alloc.name, alloc.node_name))?;
        }
        for (task, state) in &alloc.task_states {
            let key = (alloc.id.clone(), task.clone());
            let label =
                if alloc.task_states.len() == 1 { alloc.name.clone() } else { format!("{}.{task}", alloc.name) };
            self.tell_events(&key, &label, state)?;
            if state.events.iter().any(|event| event.kind == "Started")
                || state.state != "pending"
                || state.restarts > 0
            {
                self.stream(key, &alloc.namespace, &label);
            }
        }
        Ok(())
    }

    fn tell_events(&mut self, key: &(String, String), label: &str, state: &TaskState) -> Result<()> {
        let told = self.told.entry(key.clone()).or_default();
        let before = *told;
        for event in state.events.iter().filter(|event| event.time > before) {
            *told = event.time;
            // A task that ends well is covered by the job's result, which comes after all of its output.
            let ended_well = event.kind == "Terminated" && state.state == "dead" && !state.failed;
            if !ROUTINE.contains(&event.kind.as_str()) && !ended_well {
                self.cx.out.styled(DIM, format_args!("{label}: {}", event.display_message))?;
            }
        }
        Ok(())
    }

    /// Follows both of a task's streams until it is dead.
    fn stream(&mut self, key: (String, String), namespace: &str, label: &str) {
        if !self.streamed.insert(key.clone()) {
            return;
        }
        self.streams.retain(|stream| !stream.is_finished());
        let style = label_style(self.streamed.len() - 1);
        for (stream, out) in [("stdout", self.stdout), ("stderr", self.cx.err)] {
            let (client, (id, task), label) = (self.client.in_namespace(namespace), key.clone(), format!("{label} | "));
            let (endings, err) = (self.endings.clone(), self.cx.err);
            self.streams.push(thread::spawn(move || {
                let copied = open_log(&client, &id, &task, stream)
                    .and_then(|source| source.map_or(Ok(()), |source| out.copy_lines(source, style, &label)));
                match copied {
                    Err(error) if error.is::<WriteError>() => drop(endings.try_send(Ending::Result(Err(error)))),
                    Err(error) => drop(err.warning(format_args!("some of {task}'s {stream} is not shown: {error:#}"))),
                    Ok(()) => {}
                }
            }));
        }
    }

    /// Explains a job's trouble once. True if only something from outside could make more of it run.
    fn is_stuck(&mut self, job: &Job) -> Result<bool> {
        let client = self.client.in_namespace(&job.namespace);
        let why = why::ask(&client, &job.id)?;
        let key = (job.namespace.clone(), job.id.clone());
        let waiting = match &why.obstacle {
            Some(Obstacle::After(chain)) => {
                for link in chain.direct().filter(|link| self.awaited.insert((key.clone(), link.on.clone()))) {
                    self.cx.out.styled(DIM, format_args!("{} waits for {}.", link.job, link.on))?;
                }
                chain.direct().any(|link| link.lag.is_failure() || link.lag == DependencyState::Missing)
            }
            Some(Obstacle::Parent(launching)) => launching.latest.is_none(),
            _ => why.groups.iter().any(|group| group.unplaced.is_some()),
        };
        if !waiting
            && !follow::any_copy(&why, |copy| {
                matches!(
                    copy,
                    AllocCondition::Held(_)
                        | AllocCondition::Parked(_)
                        | AllocCondition::Failed { retry_in: Some(_), .. }
                )
            })
        {
            self.explained.remove(&key);
        } else if self.explained.insert(key) {
            why::show(&self.cx, &client, &why)?;
        }
        Ok(has_no_next_step(&why))
    }

    fn finish(&mut self, jobs: &[Job]) -> Outcome {
        self.streams.drain(..).for_each(|stream| drop(stream.join()));
        let (mut failed, mut unplaced) = (false, false);
        for job in jobs.iter().filter(|job| !job.stop || job.outcome.is_some()) {
            let is_explained = self.explained.contains(&(job.namespace.clone(), job.id.clone()));
            if (is_explained || job.waits_for.is_some()) && job.status != "dead" {
                unplaced = true;
            } else {
                failed |= !follow::report_end(&self.cx, &self.client.in_namespace(&job.namespace), job)?;
            }
        }
        match (failed, unplaced) {
            (true, _) => Ok(ExitCode::FAILURE),
            (false, true) => Ok(NOT_RUNNING.into()),
            (false, false) => DONE,
        }
    }
}

/// A node can follow only so many logs at once. One that it cannot is read when the task has ended.
/// A task that never started has none.
fn open_log(client: &Client, alloc: &str, task: &str, stream: &str) -> Result<Option<impl BufRead + use<>>> {
    let request = alloc::log_request(client, alloc, task, stream).flag("plain", true);
    if let Ok(source) = request.clone().flag("follow", true).stream() {
        return Ok(Some(source));
    }
    let mut index = 0;
    loop {
        let now: Alloc = client.get(path!("/v1/allocation/{}", alloc)).changed(&mut index, Duration::from_mins(1))?;
        if now.has_ended() {
            return unless_missing(request.stream());
        }
    }
}

/// Whether each group has finished, has failed for good, or has copies that fit nowhere. A job that waits for
/// others has no step of its own, and one that launches others always has.
fn has_no_next_step(why: &Why) -> bool {
    if let Some(Obstacle::Parent(launching)) = &why.obstacle {
        return matches!(launching.next, NextLaunch::Disabled | NextLaunch::Never);
    }
    let given_up = |standing: &AllocCondition| matches!(standing, AllocCondition::Failed { retry_in: None, .. });
    let at_rest = |standing: &AllocCondition| given_up(standing) || *standing == AllocCondition::Succeeded;
    why.groups.iter().all(|group| {
        group.unplaced.is_some()
            || (group.placed >= group.wanted && group.copies.iter().all(|copy| at_rest(&copy.standing)))
    })
}
