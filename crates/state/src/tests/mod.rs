//! Jobs, plans, allocations and evaluations, with plans written by hand.

mod allocs;
mod garbage;
mod jobs;
mod namespaces;
mod plans;
mod scaling_and_tags;

use std::sync::Arc;

use drover_model::alloc::progress::{AllocReport, AllocStatus, Progress};
use drover_model::alloc::{Alloc, AllocatedResources, StopCause};
use drover_model::job::Job;
use drover_model::node::NodeInfo;
use drover_model::plan::{Backlog, Placement, Plan};
use drover_model::{AllocId, EvalId, JobKey, NodeId, Timestamp};
use serde_json::json;

use crate::{Change, Command, JobRecord, Rejection, State};

const NODE: NodeId = NodeId::from_bits(1);

fn key() -> JobKey {
    JobKey::new("default", "web")
}

fn id(number: u128) -> AllocId {
    AllocId::from_bits(number)
}

/// The job `web`, whose group `g` has two allocations that run `command`.
fn job(kind: &str, command: &str) -> Job {
    let task = json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": command}});
    Job::from_json(&json!({"ID": "web", "Type": kind, "TaskGroups": [{"Name": "g", "Count": 2, "Tasks": [task]}]}))
        .unwrap()
}

fn placement(number: u128, previous: Option<u128>) -> Placement {
    Placement {
        id: id(number),
        group: "g".into(),
        index: 0,
        node: NODE,
        resources: AllocatedResources::default(),
        previous: previous.map(id),
        awaits_previous: previous.is_some(),
        reschedules: Vec::new(),
        kind: Default::default(),
    }
}

/// A state with one node and the job `web`.
struct Fixture {
    state: State,
    now: Timestamp,
}

impl Fixture {
    fn new(kind: &str) -> Self {
        let mut fixture = Self { state: State::default(), now: Timestamp(0) };
        fixture.apply(Command::NodesUp(vec![Arc::new(NodeInfo {
            id: NODE,
            pool: "default".into(),
            ..NodeInfo::default()
        })]));
        fixture.register(job(kind, "first"));
        fixture
    }

    /// A fixture with allocation 1 running.
    fn running(kind: &str) -> Self {
        let mut fixture = Self::new(kind);
        fixture.place(1, None);
        fixture.report(1, AllocStatus::Running);
        fixture
    }

    /// Checks that a rejected command has changed nothing.
    fn try_apply(&mut self, command: Command) -> Result<Vec<Change>, Rejection> {
        let before = self.state.clone();
        self.state.apply(self.now, &command).inspect_err(|_| assert_eq!(self.state, before))
    }

    fn apply(&mut self, command: Command) -> Vec<Change> {
        let changes = self.try_apply(command).unwrap();
        assert!(!changes.iter().any(|change| matches!(change, Change::Violation(_))), "{changes:?}");
        changes
    }

    fn next_eval(&self) -> EvalId {
        EvalId::from_bits(self.state.index().0.into())
    }

    fn register(&mut self, job: Job) -> EvalId {
        let eval = self.next_eval();
        self.apply(Command::RegisterJob { job: Arc::new(job), source: None, expected: None, eval });
        eval
    }

    fn stop_job(&mut self, purge: bool) {
        self.apply(Command::StopJob { job: key(), purge, skip_delays: false, eval: self.next_eval() });
    }

    /// A plan that changes nothing and leaves nothing to do.
    fn plan(&self) -> Plan {
        Plan { backlog: Some(Backlog::default()), ..Plan::empty(key(), self.record().current.revision()) }
    }

    fn place(&mut self, number: u128, previous: Option<u128>) {
        self.apply(Command::Plan(Plan { place: vec![placement(number, previous)], ..self.plan() }));
    }

    fn stop(&mut self, number: u128, cause: StopCause) {
        self.apply(Command::Plan(Plan { stop: vec![(id(number), cause)], ..self.plan() }));
    }

    fn report(&mut self, number: u128, status: AllocStatus) -> Vec<Change> {
        let progress = Progress { status, ..Progress::default() };
        self.apply(Command::Reports(vec![AllocReport { alloc: id(number), progress }]))
    }

    fn record(&self) -> &JobRecord {
        self.state.job(&key()).unwrap()
    }

    fn alloc(&self, number: u128) -> &Alloc {
        self.state.alloc(id(number)).unwrap()
    }
}
