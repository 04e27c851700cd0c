//! `drover events`: what happens in the cluster, as it happens.

use std::collections::HashMap;
use std::io::BufRead;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use clap::Args;
use clap::builder::styling::Style;
use serde_json::Value;

use super::client::{Client, Refusal};
use super::output::{BAD, Format, GOOD, PLAIN, WARY, WriteError, short};
use super::{Context, Outcome, find};

const OF_WORK: [&str; 4] = ["Job", "Deployment", "Allocation", "Evaluation"];
const RECONNECT_DELAY: Duration = Duration::from_secs(1);
const RECONNECTS_MAX: u32 = 60;
/// How many records are remembered, so that an event with nothing new to say is left out.
const REMEMBERED_MAX: usize = 100_000;

#[derive(Args)]
pub struct Events {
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
#[derive(Clone, Copy, Default, PartialEq)]
struct Place {
    index: u64,
    events: usize,
}

struct Follower<'a> {
    cx: &'a Context,
    format: &'a Format,
    client: Client,
    topics: Vec<String>,
    place: Place,
    has_connected: bool,
    /// Whether an evaluation is told even if it leaves nothing waiting.
    tells_all: bool,
    said: HashMap<String, String>,
}

impl Events {
    pub fn run(self, cx: &Context) -> Outcome {
        let mut client = cx.client()?;
        match &self.job {
            // It may be about to be submitted.
            Some(job) if find::maybe_job(&client, job).is_ok_and(|found| found.is_none_or(|it| it.id != *job)) => {
                cx.err.warning(format_args!("there is no job {job:?} at present"))?;
            }
            Some(_) => {}
            None => client.namespace = client.namespace.or(Some("*".into())),
        }
        let topics = match &self.job {
            Some(job) => OF_WORK.map(|topic| format!("{topic}:{job}")).into(),
            None if !self.topic.is_empty() => self.topic.clone(),
            None => {
                let reads_nodes = client.get("/v1/nodes").query("per_page", 1).send().is_ok();
                OF_WORK.into_iter().chain(reads_nodes.then_some("Node")).map(String::from).collect()
            }
        };
        let place = Place { index: if self.new { u64::MAX } else { self.index.unwrap_or(0) }, events: 0 };
        let (format, said, tells_all) = (&self.format, HashMap::new(), !self.topic.is_empty());
        let mut follower = Follower { cx, format, client, topics, place, has_connected: false, tells_all, said };
        let mut failures = 0;
        loop {
            let Err(error) = follower.read(&mut failures);
            let is_refused =
                error.downcast_ref::<Refusal>().is_some_and(|it| it.status.is_client_error() && it.status != 429);
            if !follower.has_connected || is_refused || error.is::<WriteError>() || failures == RECONNECTS_MAX {
                return Err(error);
            }
            if failures == 0 {
                cx.err.warning(format_args!("{error:#}; connecting again"))?;
            }
            failures += 1;
            std::thread::sleep(RECONNECT_DELAY);
        }
    }
}

impl Follower<'_> {
    fn read(&mut self, failures: &mut u32) -> Result<std::convert::Infallible> {
        let request = self.client.get("/v1/event/stream").query("index", self.place.index);
        let request = self.topics.iter().fold(request, |request, topic| request.query("topic", topic));
        let (from, lines) = request.stream_with("x-drover-events-from")?;
        (self.has_connected, *failures) = (true, 0);
        let mut place = Place { index: from.and_then(|from| from.parse().ok()).unwrap_or(self.place.index), events: 0 };
        if 0 < self.place.index && self.place.index < place.index {
            let (first, last) = (self.place.index, place.index - 1);
            self.cx.err.warning(format_args!("the events of indexes {first} to {last} are no longer kept"))?;
        }
        if place.index != self.place.index {
            self.place = place;
        }
        for line in lines.lines() {
            let frame: Value = serde_json::from_str(&line.context("the stream broke off")?)?;
            if let Some(reason) = frame["Error"].as_str() {
                bail!("{reason}");
            }
            for event in frame["Events"].as_array().into_iter().flatten() {
                let index = event["Index"].as_u64().unwrap_or_default();
                place = Place { index, events: if index == place.index { place.events + 1 } else { 1 } };
                if (place.index, place.events) > (self.place.index, self.place.events) {
                    self.place = place;
                    self.show(event)?;
                }
            }
        }
        bail!("the stream ended")
    }

    fn show(&mut self, event: &Value) -> Result<()> {
        if self.format.template.is_some() {
            return self.format.print(self.cx, event);
        } else if self.format.json {
            return self.cx.out.json_line(event);
        }
        if !self.tells_all && event["Payload"]["Evaluation"]["Status"].as_str().is_some_and(|it| it != "blocked") {
            return Ok(());
        }
        let (style, sentence) = describe(event);
        if self.said.len() == REMEMBERED_MAX {
            self.said.clear();
        }
        let repeats = ["Allocation", "Deployment", "Evaluation", "Node"].contains(&text(&event["Topic"]))
            && event["Type"] != "AllocationUpdateDesiredStatus"
            && self.said.insert(text(&event["Key"]).to_owned(), sentence.clone()).as_ref() == Some(&sentence);
        if repeats {
            return Ok(());
        }
        let time = jiff::Timestamp::from_nanosecond(event["Time"].as_i64().unwrap_or_default().into())?;
        let time = time.to_zoned(jiff::tz::TimeZone::system());
        let namespace = Some(text(&event["Namespace"])).filter(|name| !["", "default"].contains(name));
        let namespace = namespace.map(|name| format!(" [{name}]")).unwrap_or_default();
        let label = format!("{} {:<10}", time.strftime("%T"), text(&event["Topic"]));
        self.cx.out.labelled(style, &label, format_args!("{}{namespace}", sentence.replace('\n', " ")))
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn describe(event: &Value) -> (Style, String) {
    let (topic, kind) = (text(&event["Topic"]), text(&event["Type"]));
    let record = &event["Payload"][topic];
    let field = |name: &str| text(&record[name]);
    let (id, name, status) = (field("ID"), field("Name"), field("Status"));
    let by = record["Submitter"].as_str().map(|submitter| format!(" by {submitter}")).unwrap_or_default();
    match (topic, kind) {
        (_, "JobRegistered") => (PLAIN, format!("{id} version {} was submitted{by}", record["Version"])),
        (_, "JobDeregistered") if event["Payload"]["Deleted"] == true => (PLAIN, format!("{id} was removed")),
        (_, "JobDeregistered") => (PLAIN, format!("{id} was stopped{by}")),
        ("Job", _) => match record["Outcome"].as_str() {
            Some(outcome) => (style(outcome), format!("{id} has ended: {outcome}")),
            None => (style(status), format!("{id} is {status}")),
        },
        ("Allocation", _) => describe_alloc(kind, record),
        ("Deployment", _) => {
            let (job, version, note) = (field("JobID"), &record["JobVersion"], field("StatusDescription"));
            let note = if note == format!("Deployment is {status}") { String::new() } else { format!(": {note}") };
            (style(status), format!("{job} version {version} ({}) is {status}{note}", short(id)))
        }
        ("Evaluation", _) if status == "blocked" => {
            (WARY, format!("{0} has copies that no node can take. `drover why {0}` says why", field("JobID")))
        }
        (_, "HostVolumeRegistered" | "HostVolumeDeleted") => {
            let fate = if kind == "HostVolumeDeleted" { "was deleted" } else { "is ready" };
            (PLAIN, format!("{} ({}) {fate}", text(&event["Payload"]["Volume"]["Name"]), short(text(&event["Key"]))))
        }
        ("Evaluation", _) => (style(status), format!("{} of {} is {status}", short(id), field("JobID"))),
        (_, "NodeRegistration") => (GOOD, format!("{name} has joined")),
        (_, "NodeDeregistration") => (PLAIN, format!("{name} was removed")),
        (_, "NodeEligibility") => (PLAIN, format!("{name} is {}", field("SchedulingEligibility"))),
        (_, "NodeDrain") if record["Drain"] == true => (WARY, format!("{name} is draining")),
        (_, "NodeDrain") => (PLAIN, format!("{name} is no longer draining")),
        ("Node", _) => (style(status), format!("{name} is {status}")),
        ("Service", _) => {
            let health = if kind == "ServiceRegistration" { field("Health") } else { "gone" };
            (style(health), format!("{} at {}:{} is {health}", field("ServiceName"), field("Address"), record["Port"]))
        }
        _ => (PLAIN, format!("{}: {kind}", text(&event["Key"]))),
    }
}

fn describe_alloc(kind: &str, alloc: &Value) -> (Style, String) {
    let field = |name: &str| text(&alloc[name]);
    let (subject, status) = (format!("{} ({})", field("Name"), short(field("ID"))), field("ClientStatus"));
    let tasks = alloc["TaskStates"].as_object().into_iter().flat_map(|tasks| tasks.values());
    let mut events: Vec<_> = tasks.flat_map(|task| task["Events"].as_array()).flatten().collect();
    events.sort_by_key(|event| event["Time"].as_i64());
    let message = |event: &Value| text(&event["DisplayMessage"]).to_owned();
    let note = match events[..] {
        [] => field("ClientDescription").to_owned(),
        // What the restart policy makes of an exit does not say what the exit was.
        [.., exit, latest] if exit["Type"] == "Terminated" && text(&latest["Type"]).ends_with("Restarting") => {
            format!("{}. {}", message(exit), message(latest))
        }
        [.., latest] => message(latest),
    };
    match kind {
        "PlanResult" => (PLAIN, format!("{subject} is placed on {}", field("NodeName"))),
        "AllocationUpdateDesiredStatus" => (PLAIN, format!("{subject} is to stop: {}", field("DesiredDescription"))),
        _ if note.is_empty() => (style(status), format!("{subject} is {status}")),
        _ => (style(status), format!("{subject} is {status}: {note}")),
    }
}

fn style(status: &str) -> Style {
    match status {
        "running" | "ready" | "successful" | "succeeded" | "passing" => GOOD,
        "blocked" | "unknown" | "paused" | "interrupted" | "warning" => WARY,
        "failed" | "lost" | "down" | "failing" => BAD,
        _ => PLAIN,
    }
}
