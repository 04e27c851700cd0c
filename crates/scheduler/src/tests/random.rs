//! Random histories, verified by the checker. A failure names its seed, and `DROVER_SEEDS=FROM..TO` runs others.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::alloc::progress::{AllocStatus, StartBlocker};
use drover_model::node::drain::{DrainDeadline, DrainSpec};
use drover_model::node::{DriverHealth, NodeInfo};
use drover_model::plan::{Algorithm, Plan};
use drover_model::{Job, Mhz, Mib};
use drover_state::{Command, DeploymentAction, DeploymentCommand, DrainAction, DrainCommand, Retention};
use fastrand::Rng;
use serde_json::json;

use super::checker;
use super::fixtures::{Spec, job, key, node, node_id};
use super::world::World;
use crate::{Explainer, Scheduler, admit};

const STEPS: usize = 80;
const NODES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
/// Each job keeps its kind, which cannot be edited.
const JOBS: [(&str, &str); 8] = [
    ("web1", "service"),
    ("web2", "service"),
    ("db", "service"),
    ("crunch1", "batch"),
    ("crunch2", "batch"),
    ("crunch3", "batch"),
    ("agent", "system"),
    ("sweep", "sysbatch"),
];

struct Run {
    world: World,
    rng: Rng,
    specs: [Option<Spec>; JOBS.len()],
}

impl Run {
    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())]
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    fn node(&mut self) -> NodeInfo {
        let name = self.pick(&NODES);
        let meta =
            format!("{} {}", self.pick(&["rack=r1", "rack=r2", "rack=r3", ""]), self.pick(&["disk=ssd", "disk=hdd"]));
        let mut info = node(name, &meta);
        // Capacity depends only on the name, so that a node never shrinks under its allocations.
        info.capacity.memory = Mib(600 + 200 * u64::from(name.as_bytes()[0] % 4));
        info.capacity.cpu = Mhz(8000);
        info.reserved.cpu = Mhz(3000);
        info.capacity.dynamic_ports = 20_000..=20_002;
        info.datacenter = self.pick(&["dc1", "dc1", "dc2"]).into();
        if self.one_in(10) {
            info.drivers.insert("raw_exec".into(), DriverHealth::Unusable("switched off".into()));
        }
        info
    }

    fn edit(&mut self, spec: Spec) -> Spec {
        let peer = self.pick(&["web1", "web*", "db", "crunch1", "agent"]);
        let is_service = spec.0["Type"] == "service";
        match self.rng.u32(..24) {
            0..=2 if !spec.0["Type"].as_str().unwrap().starts_with("sys") => spec.count(self.rng.u32(..6)),
            3 | 4 => spec.memory(self.pick(&[100, 300, 500, 700, 1300])),
            5 => spec.priority(self.pick(&[20, 50, 55, 80])),
            6 => spec.command(&format!("v{}", self.rng.u32(..3))),
            7 => spec.port(self.pick(&[0, 0, 80, 20_001])),
            8 => spec.task("Resources", json!({"Cores": self.rng.u32(1..3), "MemoryMB": 100})),
            9 => spec.set("Datacenters", json!([self.pick(&["dc1", "dc*"])])),
            10 => spec.set("Spreads", json!([{"Attribute": "${meta.rack}"}])),
            11 => spec.set("Affinities", json!([{"LTarget": "${meta.disk}", "RTarget": "ssd"}])),
            12 if is_service => {
                spec.group("Migrate", json!({"Overlap": self.rng.bool(), "MaxParallel": self.rng.u32(1..3)}))
            }
            13 => spec.group("Disconnect", json!({"LostAfter": 60_000_000_000_u64, "Replace": !self.one_in(3)})),
            21.. if !spec.0["Type"].as_str().unwrap().ends_with("batch") => {
                let canary = self.pick(&[0, 1, 2]) * if is_service { 1 } else { 50 };
                let update = json!({
                    "MaxParallel": self.rng.u32(1..3),
                    "Canary": canary,
                    "AutoPromote": canary > 0 && self.rng.bool(),
                    "AutoRevert": self.rng.bool(),
                    "HealthyDeadline": 30_000_000_000_u64,
                    "ProgressDeadline": self.pick(&[0, 60_000_000_000_u64]),
                });
                spec.group("Update", update).command(&format!("v{}", self.rng.u32(..3)))
            }
            14 if spec.0["TaskGroups"][1].is_null() => spec.clone_group("h"),
            _ if spec.0["Constraints"][2].is_object() => spec.set("Constraints", json!([])),
            15 => spec.on("disk", "ssd"),
            16 => spec.rule("${meta.rack}", "!=", "r1"),
            17 => spec.rule("", "distinct_hosts", "true"),
            18 => spec.rule("${meta.rack}", "distinct_property", self.pick(&["1", "2"])),
            19 => spec.beside(peer),
            20 => spec.rule("", "away_from", peer),
            _ => spec,
        }
    }

    fn submit(&mut self) {
        let nth = self.rng.usize(..JOBS.len());
        let (name, kind) = JOBS[nth];
        let old = self.specs[nth].clone().filter(|_| !self.one_in(4));
        let edits = if old.is_some() { 1 } else { 4 };
        let spec = (0..edits).fold(old.unwrap_or_else(|| job(name, kind)), |spec, _| self.edit(spec));
        if admit(&self.world.state, &spec.build()).is_ok() {
            Explainer::default().preview(&self.world.state, &spec.build(), None, false, self.world.now).unwrap();
            self.world.store(&spec);
            self.specs[nth] = Some(spec);
        }
    }

    /// An allocation that its node knows of and has not ended.
    fn alloc(&mut self, status: AllocStatus) -> Option<Arc<Alloc>> {
        let state = &self.world.state;
        let assigned = state
            .allocs(..)
            .filter(|alloc| alloc.progress.status == status && !alloc.awaits_previous && state.node_is_up(alloc.node));
        self.rng.choice(assigned.filter(|alloc| alloc.stop.is_none()).cloned().collect::<Vec<_>>())
    }

    /// Applies a random user action to a deployment, unless it would be rejected.
    fn action(&mut self) {
        let active = self
            .world
            .state
            .deployments(..)
            .filter(|deployment| deployment.is_active())
            .map(|deployment| deployment.id);
        let Some(deployment) = self.rng.choice(active.collect::<Vec<_>>()) else { return };
        let actions = [
            DeploymentAction::Promote(vec![]),
            DeploymentAction::Promote(vec![]),
            DeploymentAction::Fail,
            DeploymentAction::Pause,
            DeploymentAction::Resume,
        ];
        let action = self.rng.choice(actions).unwrap();
        let command =
            Command::Deployment(DeploymentCommand::Order { deployment, order: action, eval: self.world.eval() });
        if self.world.state.clone().apply(self.world.now, &command).is_ok() {
            self.world.apply(&command);
        }
    }

    fn step(&mut self) {
        let node = node_id(self.pick(&NODES));
        let job = key(self.pick(&JOBS).0);
        let has_node = self.world.state.node(node).is_some();
        let has_job = self.world.state.job(&job).is_some();
        let roll = self.rng.u32(..100);
        let coin = self.rng.bool();
        match roll {
            0..25 => self.submit(),
            25..40 => {
                let info = self.node();
                self.world.apply(&Command::NodesUp(vec![Arc::new(info)]));
            }
            40..45 => self.world.apply(&Command::NodesDown(vec![node])),
            45..48 if has_node => {
                let action = DrainAction::Cancel { make_eligible: coin };
                self.world.apply(&Command::Drain(DrainCommand { node, action, accessor: None, meta: [].into() }));
                self.world.apply(&Command::SetEligibility { node, eligible: coin });
            }
            88..91 if has_node => {
                let deadline = self.pick(&[
                    DrainDeadline::Never,
                    DrainDeadline::Now,
                    DrainDeadline::After(Duration::from_secs(30)),
                ]);
                let action = DrainAction::Start(DrainSpec { deadline, ignore_system: coin, move_volumes: false });
                self.world.apply(&Command::Drain(DrainCommand { node, action, accessor: None, meta: [].into() }));
            }
            48 if has_node => self.world.apply(&Command::PurgeNode(node)),
            49..53 if has_job => {
                self.world.apply(&Command::StopJob { job, purge: coin, skip_delays: false, eval: self.world.eval() })
            }
            53..63 => {
                if let Some(alloc) = self.alloc(AllocStatus::Running) {
                    self.world.exit(&alloc, i32::from(roll < 56));
                }
            }
            63..65 => {
                if let Some(alloc) = self.alloc(AllocStatus::Running) {
                    self.world.stop_alloc(&alloc);
                }
            }
            65..67 => {
                if let Some(alloc) = self.alloc(AllocStatus::Pending) {
                    let address = ([10, 0, 0, 1], 20_000).into();
                    self.world
                        .block_start(&alloc, StartBlocker::PortTaken { label: "http".into(), address, dynamic: true });
                }
            }
            67..75 => {
                self.world.settle();
                self.world.wait(self.rng.u64(1..40));
            }
            75..77 => self.world.new_leader(),
            77..80 => self.world.collect(&Retention { jobs: Duration::from_secs(60), ..Retention::default() }),
            80..83 => self.world.configure(|config| {
                config.preemption.service = coin;
                config.preemption.batch = roll == 80;
                config.algorithm = if roll == 81 { Algorithm::Spread } else { Algorithm::Binpack };
            }),
            91..95 => self.action(),
            83..88 => self.world.apply(&Command::Reports(self.world.pending_reports())),
            _ => self.world.sync_nodes(),
        }
    }

    fn check(&mut self) {
        self.world.settle();
        let World { state, now, .. } = &self.world;
        checker::check_waiting(state);
        if let Some(plan) = Scheduler::new(state, 0).next_plan(state, *now) {
            let why = Explainer::default().explain(state, &plan.job, None, *now);
            panic!(
                "planning again changes something: {plan:?}\nfrom {:?}\n{why}",
                state.job(&plan.job).unwrap().backlog
            );
        }
        for (job, _) in state.jobs() {
            let why = Explainer::default().explain(state, job, None, *now);
            for unplaced in why.groups.iter().filter_map(|group| group.unplaced.as_ref()) {
                assert_eq!(
                    unplaced.filters.iter().map(|filter_step| filter_step.ruled_out).sum::<u32>(),
                    unplaced.nodes,
                    "{why}"
                );
                for remedy in &unplaced.remedies {
                    assert!(
                        checker::is_unblocked_by(state, job, &unplaced.group, remedy),
                        "{remedy} does not help:\n{why}"
                    );
                }
            }
        }
    }
}

fn history(seed: u64) -> Vec<Plan> {
    let mut run = Run { world: World::new(&[]), rng: Rng::with_seed(seed), specs: Default::default() };
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        for _ in 0..STEPS {
            run.step();
            // Changes also come in bursts, with no plan between them.
            if !run.one_in(3) {
                run.check();
            }
        }
        run.world.settle();
        for _ in 0..12 {
            run.world.sync_nodes();
            run.world.wait(400);
        }
        run.world.sync_nodes();
        run.check();
        checker::check_moved(&run.world.state);
        checker::check_drained(&run.world.state, run.world.now);
    }));
    assert!(outcome.is_ok(), "with seed {seed}, after:\n{}", run.world.take_actions().join("\n"));
    run.world.plans
}

#[test]
fn no_history_breaks_a_rule_overcommits_a_node_or_leaves_work_waiting_that_fits() {
    let seeds = std::env::var("DROVER_SEEDS").unwrap_or_else(|_| "0..30".into());
    let (from, to) = seeds.split_once("..").unwrap();
    let placements: usize =
        (from.parse().unwrap()..to.parse().unwrap()).flat_map(history).map(|plan| plan.place.len()).sum();
    assert!(placements > 0);
}

#[test]
fn an_explainer_that_follows_the_changes_says_what_a_fresh_one_does() {
    for seed in 0..6 {
        let mut run = Run { world: World::new(&NODES), rng: Rng::with_seed(seed), specs: Default::default() };
        let mut kept = Explainer::default();
        for _ in 0..STEPS / 4 {
            for _ in 0..4 {
                run.step();
                run.world.settle();
            }
            let World { state, now, .. } = &run.world;
            let fresh = Explainer::default;
            for (job, record) in state.jobs() {
                assert_eq!(
                    kept.explain(state, job, None, *now),
                    fresh().explain(state, job, None, *now),
                    "seed {seed}"
                );
                // A preview leaves the index on a scratch state, from which the next question must bring it back.
                let mut edited = Job::clone(record.job());
                edited.groups[0].tasks[0].resources.memory.0 += 1;
                let preview =
                    |explainer: &mut Explainer| explainer.preview(state, &Arc::new(edited.clone()), None, false, *now);
                assert_eq!(preview(&mut kept), preview(&mut fresh()), "seed {seed}");
            }
        }
    }
}

#[test]
fn the_same_history_gives_the_same_plans() {
    assert_eq!(history(7), history(7));
}
