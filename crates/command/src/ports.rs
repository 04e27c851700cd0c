//! Has nodes try the ports that groups' own networks publish, for `why` and `doctor`.

use std::collections::BTreeSet;
use std::fmt;
use std::thread;

use drover_client::Client;
use drover_model::AllocId;
use drover_model::alloc::port::PortProbe;
use drover_model::alloc::progress::AllocStatus;
use drover_model::reason::{AllocCondition, GroupWhy, Why};
use drover_wire::alloc::{AllocStub, DesiredStatus};
use drover_wire::job::JobAllocsQuery;
use serde::Serialize;

const CONCURRENT_MAX: usize = 16;
/// One command has nodes try the ports of about this many allocations.
const ALLOCS_MAX: usize = 256;

/// A published port that does not answer.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct SilentPort {
    #[serde(rename = "AllocID")]
    pub alloc: AllocId,
    pub alloc_name: String,
    pub node_name: String,
    #[serde(flatten)]
    pub port: PortProbe,
}

/// What the nodes found.
#[derive(Default)]
pub struct PortReport {
    pub answering: usize,
    pub silent: Vec<SilentPort>,
    /// The allocations whose node gave no answer, or that were over the limit.
    pub unchecked: usize,
}

/// Tries the ports of those of `allocs` that run, and are meant to.
pub fn probe(client: &Client, allocs: &[AllocStub]) -> PortReport {
    let runs =
        |alloc: &&AllocStub| alloc.client_status == AllocStatus::Running && alloc.desired_status == DesiredStatus::Run;
    let group = |alloc: &AllocStub| {
        (alloc.namespace.clone(), alloc.job_id.clone(), alloc.job_version, alloc.task_group.clone())
    };
    let mut left: Vec<_> = allocs.iter().filter(runs).collect();
    let mut report = PortReport::default();
    let mut asked = 0;
    while !left.is_empty() && asked < ALLOCS_MAX {
        let batch = left.split_off(left.len().saturating_sub(CONCURRENT_MAX));
        let answers: Vec<_> = thread::scope(|scope| {
            let ask = |alloc: &AllocStub| client.in_namespace(&alloc.namespace).alloc(alloc.id).ports().send().ok();
            let threads: Vec<_> = batch.iter().map(|alloc| scope.spawn(move || ask(alloc))).collect();
            threads.into_iter().map(|thread| thread.join().ok().flatten()).collect()
        });
        let mut without_ports = BTreeSet::new();
        for (alloc, answer) in batch.into_iter().zip(answers) {
            match answer {
                Some(ports) if ports.is_empty() => {
                    without_ports.insert(group(alloc));
                    continue;
                }
                Some(ports) => report.add(alloc, ports),
                None => report.unchecked += 1,
            }
            asked += 1;
        }
        left.retain(|alloc| !without_ports.contains(&group(alloc)));
    }
    report.unchecked += left.len();
    report
}

/// The ports of an explained job, or of `only` that allocation, that do not answer. The explanation stands without
/// them, so a failure to ask is no error.
pub fn silent_of_job(client: &Client, why: &Why, only: Option<AllocId>) -> Vec<SilentPort> {
    // One allocation shows whether its group publishes ports, so most jobs' allocations need not be listed.
    let publishes = |group: &GroupWhy| {
        let running = group.allocs.iter().find(|alloc| matches!(alloc.condition, AllocCondition::Running { .. }));
        running.is_some_and(|alloc| !client.alloc(alloc.alloc).ports().send().is_ok_and(|ports| ports.is_empty()))
    };
    if !why.groups.iter().any(publishes) {
        return Vec::new();
    }
    let query = JobAllocsQuery { task_states: Some(false), ..JobAllocsQuery::default() };
    let mut allocs = client.job(&why.job.id).allocs().with(query).send().unwrap_or_default();
    allocs.retain(|alloc| only.is_none_or(|only| only == alloc.id));
    probe(client, &allocs).silent
}

impl PortReport {
    fn add(&mut self, alloc: &AllocStub, ports: Vec<PortProbe>) {
        for port in ports {
            if port.fault.is_none() {
                self.answering += 1;
            } else {
                let (alloc_name, node_name) = (alloc.name.clone(), alloc.node_name.clone());
                self.silent.push(SilentPort { alloc: alloc.id, alloc_name, node_name, port });
            }
        }
    }
}

/// One line, whatever the names hold.
impl fmt::Display for SilentPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { alloc, alloc_name, node_name, port } = self;
        f.write_str(&format!("{alloc_name} ({}) on {node_name}: {port}", alloc.short()).replace(char::is_control, " "))
    }
}
