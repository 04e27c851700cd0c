//! What a placement costs, and that the cost does not grow with the cluster: `cargo bench -p drover-scheduler`.

#![expect(clippy::unwrap_used, reason = "in a benchmark, a panic is the way to fail")]

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_model::alloc::progress::{AllocReport, AllocStatus, Progress};
use drover_model::job::Job;
use drover_model::node::{Capacity, DriverHealth, HostAddress, NodeInfo};
use drover_model::{EvalId, JobKey, Mhz, Mib, NodeId, Timestamp};
use drover_scheduler::{Explainer, Scheduler};
use drover_state::{Command, State};
use serde_json::{Value, json};

const NOW: Timestamp = Timestamp(0);
/// By how much ten times the nodes and work may raise the cost of each placement.
const GROWTH_MAX: f64 = 2.0;
/// Other work on the machine can only add time, so each job's best of this many runs counts.
const RUNS: usize = 3;

#[derive(Clone, Copy, Default)]
struct Cost {
    scheduler: Duration,
    state: Duration,
}

struct Leader {
    state: State,
    scheduler: Scheduler,
    now: Timestamp,
    cost: Cost,
    placed: usize,
}

impl Leader {
    fn new(nodes: u32) -> Self {
        let mut state = State::default();
        state.apply(NOW, &Command::NodesUp((0..nodes).map(node).collect())).unwrap();
        Self { scheduler: Scheduler::new(&state, 1), state, now: NOW, cost: Cost::default(), placed: 0 }
    }

    fn apply(&mut self, command: &Command) {
        // A reader's snapshot makes the state copy what it changes, as it does in a server.
        let snapshot = self.state.clone();
        let began = Instant::now();
        let changes = self.state.apply(self.now, command).unwrap();
        let applied = Instant::now();
        self.scheduler.observe(&self.state, &changes);
        let observing = applied.elapsed();
        drop((snapshot, changes));
        self.cost.scheduler += observing;
        self.cost.state += began.elapsed() - observing;
    }

    fn settle(&mut self) {
        loop {
            let began = Instant::now();
            let plan = self.scheduler.next_plan(&self.state, self.now);
            self.cost.scheduler += began.elapsed();
            let Some(plan) = plan else { return };
            self.placed += plan.place.len();
            self.apply(&Command::Plan(plan));
        }
    }

    /// The cost of submitting and planning `jobs`, which must result in `placements`.
    fn run(&mut self, jobs: impl IntoIterator<Item = Arc<Job>>, placements: u32) -> Cost {
        let before = self.placed;
        self.cost = Cost::default();
        for job in jobs {
            let eval = EvalId::from_bits(self.state.index().0.into());
            self.apply(&Command::RegisterJob { job, source: None, expected: None, eval });
            self.settle();
        }
        assert_eq!(self.placed - before, placements as usize);
        self.cost
    }

    fn report_all_running(&mut self) -> Cost {
        let progress = Progress { status: AllocStatus::Running, ..Progress::default() };
        let reports: Vec<_> =
            self.state.allocs(..).map(|alloc| AllocReport { alloc: alloc.id, progress: progress.clone() }).collect();
        self.cost = Cost::default();
        for batch in reports.chunks(500) {
            self.apply(&Command::Reports(batch.to_vec()));
            self.settle();
        }
        self.cost
    }

    /// Lets time pass until every deployment has succeeded.
    fn judge_all(&mut self) -> Cost {
        self.cost = Cost::default();
        while self.state.deployments(..).any(|deployment| deployment.is_active()) {
            self.now = self.scheduler.next_wake().unwrap();
            self.settle();
        }
        assert!(self.state.deployments(..).all(|deployment| deployment.status() == "successful"));
        self.cost
    }
}

fn node(index: u32) -> Arc<NodeInfo> {
    let address = HostAddress {
        network: "default".into(),
        device: "lo".into(),
        ip: [127, 0, 0, 1].into(),
        reserved_ports: vec![],
    };
    Arc::new(NodeInfo {
        id: NodeId::from_bits(u128::from(index).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)),
        name: format!("node-{index}"),
        datacenter: "dc1".into(),
        pool: "default".into(),
        attributes: [("kernel.name".into(), "linux".into())].into(),
        meta: [("rack".into(), format!("r{}", index % 50))].into(),
        drivers: [("raw_exec".into(), DriverHealth::Healthy)].into(),
        capacity: Capacity {
            cpu: Mhz(16_000),
            memory: Mib(32_768),
            disk: Mib(500_000),
            addresses: vec![address],
            ..Capacity::default()
        },
        ..NodeInfo::default()
    })
}

/// Each allocation takes a thirty-second of a node and a dynamic port.
fn job(name: String, count: u32, edit: impl Fn(&mut Value)) -> Arc<Job> {
    let task = json!({"Name": "t", "Driver": "raw_exec", "Resources": {"CPU": 500, "MemoryMB": 1024}});
    let mut job = json!({
        "ID": name,
        "Constraints": [{"LTarget": "${attr.kernel.name}", "Operand": "=", "RTarget": "linux"}],
        "TaskGroups": [{"Name": "g", "Count": count, "Tasks": [task], "Networks": [{"DynamicPorts": [{"Label": "http"}]}]}],
    });
    edit(&mut job);
    Arc::new(Job::from_json(&job).unwrap())
}

fn jobs(prefix: &str, jobs: u32, count: u32, edit: impl Fn(&mut Value)) -> Vec<Arc<Job>> {
    (0..jobs).map(|number| job(format!("{prefix}{number}"), count, &edit)).collect()
}

fn micros_each(time: Duration, items: u32) -> f64 {
    time.as_secs_f64() * 1e6 / f64::from(items)
}

fn show(what: &str, items: u32, cost: Cost) {
    println!("{what:58}{:10.2}{:10.2}", micros_each(cost.scheduler, items), micros_each(cost.state, items));
}

/// Ten allocations for each node, in jobs of 1,000. Returns the scheduler's microseconds for each.
fn bulk(nodes: u32) -> f64 {
    let jobs = jobs("bulk", nodes / 100, 1000, |_| {});
    let mut best = vec![Cost { scheduler: Duration::MAX, state: Duration::MAX }; jobs.len()];
    for _ in 0..RUNS {
        let mut leader = Leader::new(nodes);
        for (job, best) in jobs.iter().zip(&mut best) {
            let cost = leader.run([job.clone()], 1000);
            *best = Cost { scheduler: best.scheduler.min(cost.scheduler), state: best.state.min(cost.state) };
        }
    }
    let cost = Cost {
        scheduler: best.iter().map(|cost| cost.scheduler).sum(),
        state: best.iter().map(|cost| cost.state).sum(),
    };
    show(&format!("{} allocations on {nodes} nodes", nodes * 10), nodes * 10, cost);
    micros_each(cost.scheduler, nodes * 10)
}

fn other_shapes() {
    let spread = |job: &mut Value| job["Spreads"] = json!([{"Attribute": "${meta.rack}"}]);
    show("4 jobs of 500, spread over 50 racks", 2000, Leader::new(5000).run(jobs("spread", 4, 500, spread), 2000));
    let system = |job: &mut Value| job["Type"] = json!("system");
    show("a system job", 5000, Leader::new(5000).run(jobs("system", 1, 1, system), 5000));
    show("one job of 50000", 50_000, Leader::new(5000).run(jobs("huge", 1, 50_000, |_| {}), 50_000));

    let mut leader = Leader::new(5000);
    leader.run(jobs("bulk", 50, 1000, |_| {}), 50_000);
    show("a report that an allocation runs", 50_000, leader.report_all_running());
    show("finding it healthy, and ending its deployment", 50_000, leader.judge_all());
    show("a job of one", 1000, leader.run(jobs("small", 1000, 1, |_| {}), 1000));
    let too_big = |job: &mut Value| job["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = json!(65_536);
    show("a job that fits nowhere, with its reasons", 10_000, leader.run(jobs("blocked", 10_000, 1, too_big), 0));
    show("a job of one, behind 10000 blocked jobs", 1000, leader.run(jobs("later", 1000, 1, |_| {}), 1000));

    let time = |what: &str, work: &dyn Fn()| {
        let began = Instant::now();
        work();
        println!("{what:58}{:10.1} ms", began.elapsed().as_secs_f64() * 1e3);
    };
    time("why, among 52000 allocations and 12050 jobs", &|| {
        drop(Explainer::default().explain(&leader.state, &JobKey::new("default", "blocked0"), None, leader.now))
    });
    let edited = job("bulk0".into(), 1000, |job| job["Meta"] = json!({"edition": "second"}));
    time("job plan that replaces 1000 copies, there too", &|| {
        drop(Explainer::default().preview(&leader.state, &edited, None, false, leader.now))
    });
    time("a new leader's look at every job, there too", &|| {
        assert_eq!(Scheduler::new(&leader.state, 2).next_plan(&leader.state, leader.now), None)
    });
}

fn main() -> ExitCode {
    println!("{:58}{:>10}{:>10}", "microseconds for each", "scheduler", "state");
    let small = bulk(5000);
    let large = bulk(50_000);
    println!(
        "the scheduler's cost for each grew {:.2} times (at most {GROWTH_MAX} is promised)\n\non 5000 nodes:",
        large / small
    );
    other_shapes();
    if large / small <= GROWTH_MAX { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
