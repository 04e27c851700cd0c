//! `drover job logs`: the output of all of a job's copies together.

use std::collections::{HashMap, HashSet};
use std::io::BufRead;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::styling::Style;

use super::parent;
use crate::alloc::{Part, log_request};
use crate::client::{Client, Refusal, Request, path, unless_missing};
use crate::output::{DIM, Output, WriteError, label_style, short};
use crate::records::{Alloc, Job};
use crate::{Context, DONE, Outcome, find};

/// Each takes a connection, and an agent allows a hundred from one address.
const STREAMS_MAX: usize = 90;
const OPENING_DELAY: Duration = Duration::from_secs(1);
const OPENINGS_MAX: usize = 60;
/// A change of allocations is heard at once. This is for a stream that has had to wait its turn.
const LOOK_AGAIN: Duration = Duration::from_secs(10);

#[derive(Args, Clone)]
pub struct Logs {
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
    part: Part,
}

/// One stream of one task.
struct Log {
    alloc: String,
    task: String,
    stream: &'static str,
    label: String,
    style: Style,
    out: Output,
}

impl Log {
    fn request<'a>(&self, client: &'a Client) -> Request<'a> {
        log_request(client, &self.alloc, &self.task, self.stream)
    }

    /// A log that is disabled or collected, or whose task never started, is empty.
    fn print(&self, opened: Result<impl BufRead>) -> Result<()> {
        let Some(source) = unless_missing(opened)? else { return Ok(()) };
        self.out.copy_lines(source, self.style, &format!("{} | ", self.label))
    }

    /// Prints until the task is dead. Its node may be away for the moment.
    fn follow(&self, client: &Client, part: Part, err: Output) -> Result<()> {
        let status = |error: &anyhow::Error| error.downcast_ref::<Refusal>().map(|refusal| refusal.status.as_u16());
        let request = self.request(client);
        let mut opened = part.of_log(&request);
        for _ in 0..OPENINGS_MAX {
            if !opened.as_ref().is_err_and(|error| !matches!(status(error), Some(403 | 404))) {
                break;
            }
            thread::sleep(OPENING_DELAY);
            opened = part.of_log(&request);
        }
        match self.print(opened) {
            Err(error) if !error.is::<WriteError>() && status(&error) != Some(403) => self.warn(err, &error),
            printed => printed,
        }
    }

    fn warn(&self, err: Output, error: &anyhow::Error) -> Result<()> {
        err.warning(format_args!("some of the {} of {} is not shown: {error:#}", self.stream, self.label))
    }
}

impl Logs {
    pub fn run(self, cx: &Context) -> Outcome {
        let (job, client) = find::job(&cx.client()?, &self.job)?;
        let job = if job.is_parent() { parent::latest_run(&client, &job)? } else { job };
        self.check_names(&client, &job)?;
        let streams = [("stdout", cx.out), ("stderr", cx.err)];
        let streams =
            streams.into_iter().filter(|&(name, _)| if name == "stdout" { !self.stderr } else { !self.stdout });
        let (endings, ending) = sync_channel(1);
        let mut merger = Merger {
            streams: streams.collect(),
            err: cx.err,
            asked: self,
            client,
            job,
            seen: HashSet::new(),
            styles: HashMap::new(),
            endings,
        };
        if !merger.asked.part.follow {
            return merger.print();
        }
        // No thread is joined: when one fails, the others may never end.
        thread::spawn(move || merger.endings.clone().send(merger.follow()));
        ending.recv()?.and(DONE)
    }

    fn check_names(&self, client: &Client, job: &Job) -> Result<()> {
        let stored = client.get(path!("/v1/job/{}", job.id)).value()?;
        let named = |list: &serde_json::Value, wanted: &Option<String>| -> Vec<serde_json::Value> {
            let all = list.as_array().into_iter().flatten();
            all.filter(|it| wanted.as_ref().is_none_or(|wanted| it["Name"] == **wanted)).cloned().collect()
        };
        let groups = named(&stored["TaskGroups"], &self.group);
        ensure!(!groups.is_empty(), "{} has no group {:?}", job.id, self.group.as_deref().unwrap_or_default());
        let has_task = groups.iter().any(|group| !named(&group["Tasks"], &self.task).is_empty());
        ensure!(has_task, "{} has no task {:?}", job.id, self.task.as_deref().unwrap_or_default());
        Ok(())
    }
}

struct Merger {
    asked: Logs,
    client: Client,
    job: Job,
    streams: Vec<(&'static str, Output)>,
    err: Output,
    /// The allocations and tasks that are being shown, or have been, or are not to be.
    seen: HashSet<(String, String)>,
    /// By the name of a copy, which a replacement keeps.
    styles: HashMap<String, Style>,
    endings: SyncSender<Result<()>>,
}

impl Merger {
    /// The job's allocations now, with the replaced ones marked as seen unless they are asked for.
    fn start(&mut self, index: &mut u64) -> Result<Vec<Alloc>> {
        let allocs = self.allocs(index)?;
        let is_per_node = matches!(self.job.kind.as_str(), "system" | "sysbatch");
        let copy = |alloc: &Alloc| (alloc.name.clone(), is_per_node.then(|| alloc.node_id.clone()));
        let newest: HashMap<_, _> = allocs.iter().map(|alloc| (copy(alloc), &alloc.id)).collect();
        for alloc in
            allocs.iter().filter(|alloc| !self.asked.all && alloc.has_ended() && *newest[&copy(alloc)] != alloc.id)
        {
            self.seen.extend(alloc.task_states.keys().map(|task| (alloc.id.clone(), task.clone())));
        }
        Ok(allocs)
    }

    /// Oldest first.
    fn allocs(&self, index: &mut u64) -> Result<Vec<Alloc>> {
        let request = self.client.get(path!("/v1/job/{}/allocations", self.job.id));
        let mut allocs: Vec<Alloc> = request.changed(index, LOOK_AGAIN)?;
        allocs.sort_by(|a, b| (a.create_index, &a.name).cmp(&(b.create_index, &b.name)));
        Ok(allocs)
    }

    /// The logs of the wanted tasks that have begun and are not yet seen, of at most `limit` tasks; and how many more.
    fn unseen(&mut self, allocs: &[Alloc], limit: usize) -> (Vec<Log>, usize) {
        let is_wanted = |wanted: &Option<String>, name: &String| wanted.as_ref().is_none_or(|wanted| wanted == name);
        let allocs = allocs.iter().filter(|alloc| is_wanted(&self.asked.group, &alloc.task_group));
        let tasks = allocs.flat_map(|alloc| alloc.task_states.iter().map(move |(task, state)| (alloc, task, state)));
        let tasks = tasks.filter(|(alloc, task, state)| {
            (state.state != "pending" || state.restarts > 0)
                && is_wanted(&self.asked.task, task)
                && !self.seen.contains(&(alloc.id.clone(), task.to_string()))
        });
        let (tasks, mut logs): (Vec<_>, _) = (tasks.collect(), Vec::new());
        for &(alloc, task, _) in tasks.iter().take(limit) {
            self.seen.insert((alloc.id.clone(), task.clone()));
            let name = if alloc.task_states.len() == 1 { alloc.name.clone() } else { format!("{}.{task}", alloc.name) };
            let (label, next_style) = (format!("{name} {}", short(&alloc.id)), label_style(self.styles.len()));
            let style = *self.styles.entry(name).or_insert(next_style);
            logs.extend(self.streams.iter().map(|&(stream, out)| Log {
                alloc: alloc.id.clone(),
                task: task.clone(),
                label: label.clone(),
                stream,
                style,
                out,
            }));
        }
        (logs, tasks.len().saturating_sub(limit))
    }

    fn print(&mut self) -> Outcome {
        let allocs = self.start(&mut 0)?;
        let (logs, _) = self.unseen(&allocs, usize::MAX);
        if logs.is_empty() {
            self.err.line(format_args!("No task of {0} has started. `drover why {0}` says why.", self.job.id))?;
        }
        let mut outcome = DONE;
        for log in logs {
            let request = log.request(&self.client);
            match log.print(self.asked.part.of_log(&request)) {
                Err(error) if error.is::<WriteError>() => return Err(error),
                Err(error) => outcome = log.warn(self.err, &error).map(|()| std::process::ExitCode::FAILURE),
                Ok(()) => {}
            }
        }
        outcome
    }

    /// Until the job is dead, and all of its output is shown.
    fn follow(&mut self) -> Result<()> {
        let (mut index, mut threads, mut has_warned) = (0, Vec::<JoinHandle<()>>::new(), false);
        let (mut allocs, mut part) = (self.start(&mut index)?, self.asked.part);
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
                let (client, endings, err) = (self.client.clone(), self.endings.clone(), self.err);
                threads.push(thread::spawn(move || {
                    if let Err(error) = log.follow(&client, part, err) {
                        endings.try_send(Err(error)).ok();
                    }
                }));
            }
            // What starts from now on is shown from its first line.
            part = Part::WHOLE;
            if allocs.iter().all(Alloc::has_ended) && self.has_ended(index)? {
                threads.drain(..).for_each(|thread| drop(thread.join()));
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
        let mut now = 0;
        let job =
            unless_missing(self.client.get(path!("/v1/job/{}", self.job.id)).changed::<Job>(&mut now, Duration::ZERO))?;
        Ok(job.is_none_or(|job| job.status == "dead" && now == index))
    }
}
