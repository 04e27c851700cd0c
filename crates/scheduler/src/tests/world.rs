//! A leader with simulated nodes, and a clock that moves only when told to.

use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::alloc::event::{Exit, TaskEvent, TaskEventKind};
use drover_model::alloc::progress::{AllocReport, AllocStatus, Progress, StartBlocker, TaskPhase, TaskState};
use drover_model::node::NodeInfo;
use drover_model::plan::{Plan, SchedulerConfig};
use drover_model::{EvalId, Timestamp};
use drover_state::{Change, Command, JobRecord, Retention, State};

use super::checker;
use super::fixtures::{Spec, key, node, node_id};
use crate::{Explainer, Scheduler};

/// More plans than this for one change are a loop.
const PLANS_MAX: usize = 1000;

pub(super) struct World {
    pub(super) state: State,
    pub(super) scheduler: Scheduler,
    pub(super) now: Timestamp,
    pub(super) plans: Vec<Plan>,
    actions: Vec<String>,
}

impl World {
    /// Each node is its name and then its meta, as in `a rack=r1`.
    pub(super) fn new(nodes: &[&str]) -> Self {
        let state = State::default();
        let scheduler = Scheduler::new(&state, 1);
        let mut world = Self { state, scheduler, now: Timestamp(1 << 60), plans: Vec::new(), actions: Vec::new() };
        for node in nodes {
            world.join(node);
        }
        world
    }

    /// Applies `command`, and does not plan.
    pub(super) fn apply(&mut self, command: &Command) {
        if let Command::Plan(plan) = command {
            self.state.check_plan(plan).unwrap();
        }
        let changes = self.state.apply(self.now, command).unwrap();
        assert!(!changes.iter().any(|change| matches!(change, Change::Violation(_))), "{changes:?}");
        self.scheduler.observe(&self.state, &changes);
    }

    pub(super) fn settle(&mut self) {
        for _ in 0..PLANS_MAX {
            let Some(command) = self.scheduler.next_command(&self.state, self.now) else { return };
            let before = self.state.clone();
            self.apply(&command);
            let Command::Plan(plan) = command else { continue };
            checker::check_plan(&before, &plan, &self.state);
            self.record_actions(&plan);
            self.plans.push(plan);
        }
        panic!("planning does not end: {:#?}", self.plans.last());
    }

    pub(super) fn command(&mut self, command: &Command) {
        self.apply(command);
        self.settle();
    }

    pub(super) fn eval(&self) -> EvalId {
        EvalId::from_bits(self.state.index().0.into())
    }

    /// Adds a node, brings it back, or changes its meta.
    pub(super) fn join(&mut self, description: &str) {
        let (name, meta) = description.split_once(' ').unwrap_or((description, ""));
        self.join_as(node(name, meta));
    }

    pub(super) fn join_as(&mut self, info: NodeInfo) {
        self.command(&Command::NodesUp(vec![Arc::new(info)]));
    }

    pub(super) fn lose(&mut self, node: &str) {
        self.command(&Command::NodesDown(vec![node_id(node)]));
    }

    pub(super) fn configure(&mut self, edit: impl FnOnce(&mut SchedulerConfig)) {
        let mut config = self.state.scheduler_config().clone();
        edit(&mut config);
        self.command(&Command::SetSchedulerConfig { config, expected: None });
    }

    /// Stores a job, and does not plan.
    pub(super) fn store(&mut self, spec: &Spec) {
        let eval = self.eval();
        self.apply(&Command::RegisterJob { job: spec.build(), source: Some(spec.source()), expected: None, eval });
    }

    pub(super) fn submit(&mut self, spec: &Spec) {
        self.store(spec);
        self.settle();
    }

    /// Submits a job, and lets the nodes start it.
    pub(super) fn run(&mut self, spec: &Spec) {
        self.submit(spec);
        self.sync_nodes();
    }

    pub(super) fn stop(&mut self, job: &str) {
        self.command(&Command::StopJob { job: key(job), purge: false, skip_delays: false, eval: self.eval() });
    }

    pub(super) fn stop_alloc(&mut self, alloc: &Alloc) {
        self.command(&Command::StopAlloc { alloc: alloc.id, skip_delays: false, eval: self.eval() });
    }

    pub(super) fn wait(&mut self, seconds: u64) {
        self.advance(Duration::from_secs(seconds));
    }

    /// Lets time pass, planning only when the scheduler asks to be woken.
    pub(super) fn advance(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(at) = self.scheduler.next_wake().filter(|&at| at <= end) {
            assert!(at > self.now, "it asks to be woken in the past");
            self.now = at;
            self.settle();
        }
        self.now = end;
    }

    pub(super) fn new_leader(&mut self) {
        self.scheduler = Scheduler::new(&self.state, self.state.index().0);
        self.settle();
    }

    pub(super) fn collect(&mut self, keep: &Retention) {
        while let Some(garbage) = self.state.garbage(self.now, keep) {
            self.command(&Command::Collect(garbage));
        }
    }

    /// The nodes that are up stop and start what they are told to, until nothing is left to do.
    pub(super) fn sync_nodes(&mut self) {
        while let reports @ [_, ..] = &self.pending_reports()[..] {
            self.command(&Command::Reports(reports.to_vec()));
        }
    }

    pub(super) fn pending_reports(&self) -> Vec<AllocReport> {
        let assigned = self
            .state
            .allocs(..)
            .filter(|alloc| self.state.node_is_up(alloc.node) && !alloc.has_ended() && !alloc.awaits_previous);
        let report = |alloc: &Arc<Alloc>| {
            let is_batch = self.state.version(alloc.revision)?.job.kind.is_batch();
            let progress = match alloc.stop {
                Some(cause) if is_batch && !cause.is_deliberate() => {
                    self.ending(alloc, AllocStatus::Failed, Exit::Signal(2))
                }
                Some(_) => self.ending(alloc, AllocStatus::Complete, Exit::Signal(2)),
                None if alloc.progress.status == AllocStatus::Running || alloc.progress.blocker.is_some() => {
                    return None;
                }
                None => self.running(alloc),
            };
            Some(AllocReport { alloc: alloc.id, progress })
        };
        assigned.filter_map(report).collect()
    }

    fn running(&self, alloc: &Alloc) -> Progress {
        let started = alloc.progress.tasks.first().and_then(|task| task.started).or(Some(self.now));
        let task = TaskState { name: "t".into(), phase: TaskPhase::Running, started, ..TaskState::default() };
        Progress { status: AllocStatus::Running, tasks: vec![task], ..Progress::default() }
    }

    fn ending(&self, alloc: &Alloc, status: AllocStatus, exit: Exit) -> Progress {
        let mut progress = Progress { status, ..self.running(alloc) };
        let task = &mut progress.tasks[0];
        task.phase = TaskPhase::Dead;
        task.failed = status == AllocStatus::Failed;
        task.finished = Some(self.now);
        task.events.push(TaskEvent { at: self.now, kind: TaskEventKind::Terminated(exit) });
        progress
    }

    pub(super) fn report(&mut self, alloc: &Alloc, progress: Progress) {
        self.command(&Command::Reports(vec![AllocReport { alloc: alloc.id, progress }]));
    }

    /// The task of `alloc` exits with `code`, and is not restarted.
    pub(super) fn exit(&mut self, alloc: &Alloc, code: i32) {
        let status = if code == 0 { AllocStatus::Complete } else { AllocStatus::Failed };
        self.report(alloc, self.ending(alloc, status, Exit::Code(code)));
    }

    pub(super) fn exit_all(&mut self, job: &str, code: i32) {
        for alloc in self.live(job).iter() {
            self.exit(alloc, code);
        }
    }

    pub(super) fn block_start(&mut self, alloc: &Alloc, hold: StartBlocker) {
        self.report(alloc, Progress { blocker: Some(Box::new(hold)), ..Progress::default() });
    }

    pub(super) fn record(&self, job: &str) -> &JobRecord {
        self.state.job(&key(job)).unwrap()
    }

    /// A job's live allocations, by group, index and node.
    pub(super) fn live(&self, job: &str) -> Vec<Arc<Alloc>> {
        let mut live: Vec<_> = self.state.allocs_of_job(&key(job)).filter(|alloc| alloc.is_live()).cloned().collect();
        live.sort_by_key(|alloc| (alloc.group.clone(), alloc.index, alloc.node));
        live
    }

    #[track_caller]
    pub(super) fn only(&self, job: &str) -> Arc<Alloc> {
        let [alloc] = self.live(job).try_into().unwrap();
        alloc
    }

    /// The nodes of a job's live allocations, as in `a a b`.
    pub(super) fn nodes_of(&self, job: &str) -> String {
        let mut names: Vec<_> = self.live(job).iter().map(|alloc| self.node_name(alloc)).collect();
        names.sort();
        names.join(" ")
    }

    pub(super) fn queued(&self, job: &str) -> u32 {
        self.record(job).backlog.unplaced.iter().map(|unplaced| unplaced.count).sum()
    }

    pub(super) fn why(&self, job: &str) -> String {
        let why = Explainer::default().explain(&self.state, &key(job), None, self.now);
        assert_eq!(serde_json::from_value(serde_json::to_value(&why).unwrap()).ok().as_ref(), Some(&why));
        self.without_ids(why.to_string())
    }

    pub(super) fn without_ids(&self, text: String) -> String {
        let ids = self
            .state
            .allocs(..)
            .map(|alloc| alloc.id.short())
            .chain(self.state.deployments(..).map(|deployment| deployment.id.short()));
        ids.fold(text, |text, id| text.replace(&id, "ID"))
    }

    /// What plans have done since the last call.
    pub(super) fn take_actions(&mut self) -> Vec<String> {
        std::mem::take(&mut self.actions)
    }

    fn node_name(&self, alloc: &Alloc) -> String {
        self.state.node(alloc.node).map_or("nowhere".into(), |node| node.info.name.clone())
    }

    fn record_actions(&mut self, plan: &Plan) {
        let stops = plan
            .stop
            .iter()
            .map(|(id, cause)| (*id, format!("stop ({})", format!("{cause:?}").split(' ').next().unwrap())));
        let others = [(&plan.update, "update"), (&plan.disconnect, "disconnect"), (&plan.reconnect, "reconnect")];
        let others = others.into_iter().flat_map(|(ids, verb)| ids.iter().map(move |&id| (id, verb.to_owned())));
        for (id, verb) in stops.chain(others).chain(plan.place.iter().map(|new| (new.id, "place".to_owned()))) {
            let alloc = self.state.alloc(id).unwrap();
            let waits = if verb == "place" && alloc.awaits_previous { ", to follow" } else { "" };
            self.actions.push(format!("{verb} {} on {}{waits}", alloc.name(), self.node_name(alloc)));
        }
    }
}
