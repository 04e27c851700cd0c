//! `drover events`: what happens in the cluster, as it happens.

use std::collections::HashMap;
use std::convert::Infallible;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use drover_client::{Client, StreamedEvent};
use drover_command::{Context, Format, Outcome, api_error, describe, find, with_advice, word};
use drover_model::DEFAULT_NAMESPACE;
use drover_model::alloc::progress::AllocStatus;
use drover_model::eval::EvalStatus;
use drover_model::node::NodeStatus;
use drover_terminal::{BAD, GOOD, PLAIN, Style, WARN, WriteError, or_empty, short_id};
use drover_wire::alloc::AllocStub;
use drover_wire::deployment::{Deployment, DeploymentStatus};
use drover_wire::eval::Evaluation;
use drover_wire::event::{Event, EventQuery, EventRecord, EventType, Topic};
use drover_wire::job::{Job, JobStatus};
use drover_wire::node::NodeStub;
use drover_wire::service::ServiceRegistration;
use jiff::tz::TimeZone;

/// The topics of jobs and of what they lead to.
const JOB_TOPICS: [Topic; 4] = [Topic::Job, Topic::Deployment, Topic::Allocation, Topic::Evaluation];
const RECONNECT_DELAY: Duration = Duration::from_secs(1);
const RECONNECTS_MAX: u32 = 60;
/// How many records are remembered, so that an event with nothing new to say is left out.
const REMEMBERED_MAX: usize = 100_000;

#[derive(Args)]
pub(crate) struct Events {
    /// Only this job, with its deployments and allocations
    job: Option<String>,
    /// A topic, or TOPIC:KEY, or * for all [default: Job, Deployment, Allocation, Evaluation and Node]
    #[arg(long, conflicts_with = "job")]
    topic: Vec<String>,
    /// Start at this index, and not with all the history that is kept
    #[arg(long)]
    index: Option<u64>,
    /// Leave history out
    #[arg(long, conflicts_with = "index")]
    new: bool,
    #[command(flatten)]
    format: Format,
}

/// How far the stream has been read: an index, and how many of its events.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Position {
    index: u64,
    events: usize,
}

struct Subscription<'a> {
    cx: &'a Context,
    format: &'a Format,
    client: Client,
    topics: Vec<String>,
    position: Position,
    has_connected: bool,
    /// Failed connections since the last good one.
    failures: u32,
    /// Whether an evaluation is shown even if it leaves nothing blocked.
    shows_all_evals: bool,
    /// The last line that was shown for each record.
    last_shown: HashMap<String, String>,
}

impl Events {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let mut client = cx.client()?;
        let topics = if let Some(job) = &self.job {
            // Only warn, since the job may be about to be submitted.
            if find::maybe_job(&client, job).is_ok_and(|found| found.is_none_or(|found| found.id != *job)) {
                cx.err.warning(format_args!("there is no job {job:?} at present"))?;
            }
            JOB_TOPICS.map(|topic| format!("{topic}:{job}")).into()
        } else {
            client = find::in_any_namespace(&client);
            if self.topic.is_empty() { default_topics(&client) } else { self.topic.clone() }
        };
        let mut subscription = Subscription {
            cx,
            format: &self.format,
            client,
            topics,
            position: Position { index: if self.new { u64::MAX } else { self.index.unwrap_or(0) }, events: 0 },
            has_connected: false,
            failures: 0,
            shows_all_evals: !self.topic.is_empty(),
            last_shown: HashMap::new(),
        };
        loop {
            let Err(error) = subscription.read();
            let is_final =
                api_error(&error).is_some_and(drover_client::Error::is_permanent) || error.is::<WriteError>();
            if is_final || !subscription.has_connected || subscription.failures == RECONNECTS_MAX {
                return Err(error);
            }
            if subscription.failures == 0 {
                cx.err.warning(format_args!("{}; connecting again", with_advice(&error)))?;
            }
            subscription.failures += 1;
            thread::sleep(RECONNECT_DELAY);
        }
    }
}

fn default_topics(client: &Client) -> Vec<String> {
    let may_read_nodes = client.nodes().list().per_page(1).response().is_ok();
    JOB_TOPICS.into_iter().chain(may_read_nodes.then_some(Topic::Node)).map(|topic| topic.to_string()).collect()
}

impl Subscription<'_> {
    /// Shows the events of one connection that have not been shown yet.
    fn read(&mut self) -> Result<Infallible> {
        let events =
            self.client.events(&EventQuery { topic: self.topics.clone(), index: Some(self.position.index) })?;
        self.has_connected = true;
        self.failures = 0;
        let mut read = Position { index: events.first_index().unwrap_or(self.position.index), events: 0 };
        if (1..read.index).contains(&self.position.index) {
            let first = self.position.index;
            self.cx
                .err
                .warning(format_args!("the events of indexes {first} to {} are no longer kept", read.index - 1))?;
        }
        if read.index != self.position.index {
            self.position = read;
        }
        for event in events {
            let event = event?;
            read = Position {
                index: event.index(),
                events: if event.index() == read.index { read.events + 1 } else { 1 },
            };
            if read > self.position {
                self.position = read;
                self.show(&event)?;
            }
        }
        bail!("the stream ended")
    }

    fn show(&mut self, event: &StreamedEvent) -> Result<()> {
        if self.format.template.is_some() {
            return self.format.print(self.cx, event.json());
        } else if self.format.json {
            return self.cx.out.json_line(event.json());
        }
        match event.decode() {
            Ok(event) => self.print(&event),
            Err(error) => self
                .cx
                .err
                .warning(format_args!("an event of index {} is shown only with -json: {error}", event.index())),
        }
    }

    fn print(&mut self, event: &Event) -> Result<()> {
        if let EventRecord::Evaluation(eval) = &event.payload.record
            && eval.status != EvalStatus::Blocked
            && !self.shows_all_evals
        {
            return Ok(());
        }
        let (style, sentence) = summarize(event);
        if self.last_shown.len() == REMEMBERED_MAX {
            self.last_shown.clear();
        }
        let may_repeat = matches!(event.topic, Topic::Allocation | Topic::Deployment | Topic::Evaluation | Topic::Node)
            && event.kind != EventType::AllocationUpdateDesiredStatus;
        if may_repeat && self.last_shown.insert(event.key.clone(), sentence.clone()).as_ref() == Some(&sentence) {
            return Ok(());
        }
        let namespace = match event.namespace.as_str() {
            "" | DEFAULT_NAMESPACE => String::new(),
            name => format!(" [{name}]"),
        };
        let label = format!("{} {:<10}", describe::zoned(event.time, TimeZone::system()).strftime("%T"), event.topic);
        self.cx.out.labelled(style, &label, format_args!("{}{namespace}", sentence.replace('\n', " ")))
    }
}

/// A sentence about an event, and its colour.
fn summarize(event: &Event) -> (Style, String) {
    match &event.payload.record {
        EventRecord::Job(job) => summarize_job(event, job),
        EventRecord::Allocation(alloc) => summarize_alloc(event.kind, alloc),
        EventRecord::Deployment(Deployment { id, job_id, job_version, status, status_description: note, .. }) => {
            let note = if *note == format!("Deployment is {status}") { String::new() } else { format!(": {note}") };
            let style = match status {
                DeploymentStatus::Running | DeploymentStatus::Successful => GOOD,
                DeploymentStatus::Paused => WARN,
                DeploymentStatus::Failed => BAD,
                DeploymentStatus::Cancelled => PLAIN,
            };
            (style, format!("{job_id} version {job_version} ({}) is {status}{note}", id.short()))
        }
        EventRecord::Evaluation(Evaluation { job_id, status: EvalStatus::Blocked, .. }) => {
            (WARN, format!("{job_id} has copies that no node can take. `drover why {job_id}` says why"))
        }
        EventRecord::Evaluation(eval) => {
            (PLAIN, format!("{} of {} is {}", eval.id.short(), eval.job_id, word(eval.status)))
        }
        EventRecord::Volume(volume) => {
            let change = if event.kind == EventType::HostVolumeDeleted { "was deleted" } else { "is ready" };
            let name = or_empty(volume.as_ref().map(|volume| &volume.name));
            (PLAIN, format!("{name} ({}) {change}", short_id(&event.key)))
        }
        EventRecord::Node(node) => summarize_node(event.kind, &node.stub),
        EventRecord::Service(ServiceRegistration { service_name, address, port, health, .. }) => {
            use drover_model::alloc::service::Health;
            let (style, health) = match health {
                _ if event.kind != EventType::ServiceRegistration => (PLAIN, "gone".to_owned()),
                Health::Passing => (GOOD, word(health)),
                Health::Pending => (PLAIN, word(health)),
                Health::Warning => (WARN, word(health)),
                Health::Failing => (BAD, word(health)),
            };
            (style, format!("{service_name} at {address}:{port} is {health}"))
        }
        EventRecord::NodePool(_) | EventRecord::AclPolicy(_) | EventRecord::AclRole(_) | EventRecord::AclToken(_) => {
            (PLAIN, format!("{}: {}", event.key, event.kind))
        }
    }
}

fn summarize_job(event: &Event, job: &Job) -> (Style, String) {
    use drover_model::launch::Outcome;
    let id = &job.spec.id;
    let by = job.submitter.as_ref().map(|submitter| format!(" by {submitter}")).unwrap_or_default();
    match (event.kind, job.state.outcome) {
        (EventType::JobRegistered, _) => (PLAIN, format!("{id} version {} was submitted{by}", job.version)),
        (EventType::JobDeregistered, _) if event.payload.deleted => (PLAIN, format!("{id} was removed")),
        (EventType::JobDeregistered, _) => (PLAIN, format!("{id} was stopped{by}")),
        (_, Some(outcome)) => {
            let style = match outcome {
                Outcome::Succeeded => GOOD,
                Outcome::Interrupted => WARN,
                Outcome::Failed => BAD,
                Outcome::TimedOut | Outcome::Skipped => PLAIN,
            };
            (style, format!("{id} has ended: {}", word(outcome)))
        }
        (_, None) => {
            let status = job.state.status;
            (if status == JobStatus::Running { GOOD } else { PLAIN }, format!("{id} is {status}"))
        }
    }
}

fn summarize_node(kind: EventType, node: &NodeStub) -> (Style, String) {
    let name = &node.name;
    match kind {
        EventType::NodeRegistration => (GOOD, format!("{name} has joined")),
        EventType::NodeDeregistration => (PLAIN, format!("{name} was removed")),
        EventType::NodeEligibility => (PLAIN, format!("{name} is {}", node.scheduling_eligibility)),
        EventType::NodeDrain if node.drain => (WARN, format!("{name} is draining")),
        EventType::NodeDrain => (PLAIN, format!("{name} is no longer draining")),
        _ => (if node.status == NodeStatus::Ready { GOOD } else { BAD }, format!("{name} is {}", word(node.status))),
    }
}

fn summarize_alloc(kind: EventType, alloc: &AllocStub) -> (Style, String) {
    let subject = format!("{} ({})", alloc.name, alloc.id.short());
    let status = word(alloc.client_status);
    let style = match alloc.client_status {
        AllocStatus::Running => GOOD,
        AllocStatus::Unknown => WARN,
        AllocStatus::Failed | AllocStatus::Lost => BAD,
        AllocStatus::Pending | AllocStatus::Complete => PLAIN,
    };
    let mut events: Vec<_> = alloc.tasks().flat_map(|(_, task)| &task.events).collect();
    events.sort_by_key(|event| event.time);
    let note = match events[..] {
        [] => alloc.client_description.clone(),
        // The restart policy's event does not say how the task exited, so the exit is shown with it.
        [.., exit, latest] if exit.kind == "Terminated" && latest.kind.ends_with("Restarting") => {
            format!("{}. {}", exit.display_message, latest.display_message)
        }
        [.., latest] => latest.display_message.clone(),
    };
    match kind {
        EventType::PlanResult => (PLAIN, format!("{subject} is placed on {}", alloc.node_name)),
        EventType::AllocationUpdateDesiredStatus => {
            (PLAIN, format!("{subject} is to stop: {}", alloc.desired_description))
        }
        _ if note.is_empty() => (style, format!("{subject} is {status}")),
        _ => (style, format!("{subject} is {status}: {note}")),
    }
}
