//! The invariants of a simulated cluster: those that hold at every step, and those that hold once it has converged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::alloc::progress::AllocStatus;
use drover_model::node::NodeStatus;
use drover_model::{Index, Job, Mib};
use drover_state::State;
use serde_json::json;

use super::network::HostId;
use super::node::MEMORY;
use super::world::World;

/// A job for the simulation. Its meta repeats its rules, so that the checker can read them without the scheduler.
pub(super) struct JobSpec {
    pub(super) name: String,
    pub(super) batch: bool,
    pub(super) count: u32,
    pub(super) memory: u64,
    pub(super) rack: Option<&'static str>,
    pub(super) distinct: bool,
    /// Changing this replaces every allocation.
    pub(super) release: u32,
    /// Canaries are promoted as soon as they are healthy.
    pub(super) canaries: u32,
}

impl JobSpec {
    pub(super) fn service(name: &str, count: u32) -> Self {
        Self {
            name: name.into(),
            batch: false,
            count,
            memory: 64,
            rack: None,
            distinct: false,
            release: 0,
            canaries: 0,
        }
    }

    pub(super) fn job(&self) -> Arc<Job> {
        let rack = self.rack.map(|rack| json!({"LTarget": "${meta.rack}", "Operand": "=", "RTarget": rack}));
        let distinct = self.distinct.then(|| json!({"Operand": "distinct_hosts", "RTarget": "true"}));
        let config = json!({"command": "/bin/true", "args": [self.release.to_string()]});
        let task = json!({"Name": "t", "Driver": "raw_exec", "Config": config, "Resources": {"MemoryMB": self.memory}});
        let update = (!self.batch).then(|| json!({"MaxParallel": 2, "MinHealthyTime": 500_000_000, "Canary": self.canaries, "AutoPromote": self.canaries > 0}));
        let migrate = (!self.batch).then(|| json!({"MinHealthyTime": 500_000_000}));
        let job = json!({
            "ID": self.name,
            "Type": if self.batch { "batch" } else { "service" },
            "Meta": {"rack": self.rack.unwrap_or_default(), "distinct": self.distinct.to_string()},
            "Constraints": rack.into_iter().chain(distinct).collect::<Vec<_>>(),
            "TaskGroups": [{"Name": "g", "Count": self.count, "Update": update, "Migrate": migrate, "Tasks": [task]}],
        });
        Arc::new(Job::from_json(&job).unwrap())
    }
}

#[derive(Default)]
pub(super) struct Checker {
    /// Every state that any server has shown, or acknowledged a write with.
    pub(super) history: BTreeMap<Index, Arc<State>>,
    /// Each server's last state, so that an unchanged state is not checked again.
    last_shown: BTreeMap<HostId, Arc<State>>,
    pub(super) saw_a_node_down: bool,
    /// Tasks on real nodes restart and reboot, so a rollout's pace is judged from their processes instead.
    pub(super) has_real_nodes: bool,
}

impl Checker {
    pub(super) fn observe(&mut self, server: HostId, state: &Arc<State>) {
        if self.last_shown.insert(server, state.clone()).is_none_or(|last| !Arc::ptr_eq(&last, state)) {
            self.record(state);
        }
    }

    pub(super) fn record(&mut self, state: &Arc<State>) {
        if tracing::enabled!(tracing::Level::DEBUG) && state.index() > self.latest() {
            log_changes(state, self.latest());
        }
        match self.history.insert(state.index(), state.clone()) {
            Some(before) => assert!(before == *state, "history was rewritten: two states have index {}", state.index()),
            None => {
                check_placements(state);
                super::drains::check(state);
                super::rollouts::check_canaries(state);
                if !self.has_real_nodes {
                    super::rollouts::check_pace(state);
                }
            }
        }
        self.saw_a_node_down |= state.nodes(..).any(|node| node.status == NodeStatus::Down);
    }

    /// The index of the latest state that anybody has seen.
    pub(super) fn latest(&self) -> Index {
        self.history.last_key_value().map_or(Index(0), |(&index, _)| index)
    }
}

/// Logs what has changed, for the replay of one seed.
fn log_changes(state: &State, since: Index) {
    let name = |node| state.node(node).map_or("", |node| &*node.info.name);
    for node in state.nodes(..).filter(|node| node.modified.index > since) {
        let drain = node.draining().map(|drain| drain.spec);
        tracing::debug!("{} is {:?}, eligible {}, drain {drain:?}", node.info.name, node.status, node.eligible);
    }
    for alloc in state.allocs(..).filter(|alloc| alloc.modified.index > since) {
        let flags = [
            (alloc.awaits_previous, " waiting"),
            (alloc.disconnected, " disconnected"),
            (alloc.unconfirmed, " unconfirmed"),
            (alloc.is_canary(), " canary"),
        ];
        let flags: String = flags.into_iter().filter_map(|(is_set, word)| is_set.then_some(word)).collect();
        let previous = alloc.previous.map(|id| id.short());
        let place = format!("{} {} on {}", alloc.name(), alloc.id.short(), name(alloc.node));
        tracing::debug!("{place} is {:?}{flags}, stop {:?}, after {previous:?}", alloc.progress.status, alloc.stop);
    }
    for claim in state.claims(..).filter(|claim| claim.modified.index > since) {
        tracing::debug!("{} claims {:?}", claim.owner.name(), claim.data);
    }
    for volume in state.volumes(..).filter(|volume| volume.modified.index > since) {
        let node = volume.node().map(name);
        tracing::debug!("volume {} {} on {node:?} is {}", volume.name, volume.id.short(), volume.status);
    }
}

fn check_placements(state: &State) {
    let mut indexes = BTreeSet::new();
    for node in state.nodes(..) {
        let live: Vec<&Arc<Alloc>> = state.allocs_on_node(node.id()).filter(|alloc| alloc.is_live()).collect();
        let job = |alloc: &Alloc| &state.version(alloc.revision).expect("an allocation's version is kept").job;
        let memory: Mib = live.iter().map(|alloc| alloc.resources.memory).sum();
        assert!(memory <= MEMORY, "{} is over-committed, with {memory}", node.info.name);
        for alloc in &live {
            let rules = &job(alloc).meta;
            assert!(["", &node.info.meta["rack"]].contains(&&*rules["rack"]), "{} is on the wrong rack", alloc.name());
            let siblings = live.iter().filter(|other| other.job == alloc.job).count();
            assert!(rules["distinct"] == "false" || siblings == 1, "{} shares its node", alloc.name());
            let hands_over = alloc.next.is_some()
                && state.job(&alloc.job).is_some_and(|record| record.job().groups[0].update.canary > 0);
            let is_first = hands_over
                || job(alloc).kind.is_system()
                || alloc.disconnected
                || indexes.insert((&alloc.job, alloc.index, alloc.is_canary()));
            assert!(is_first, "{} is placed twice", alloc.name());
        }
    }
}

/// Why the cluster has not converged, or `None` if it has.
pub(super) fn why_unsettled(world: &World) -> Option<String> {
    let state = world.state();
    let expected = world.server_ids().len();
    let Some(leader) = world.leader().and_then(|id| world.server(id)) else { return Some("there is no leader".into()) };
    let members = leader.members();
    if members.len() != expected || members.iter().any(|member| !member.voter) {
        return Some(format!("the members are {members:?}"));
    }
    if world.servers().filter(|(_, server)| server.fsm.state().index() == state.index()).count() != expected {
        return Some("a server is behind".into());
    }
    if state.nodes(..).filter(|node| node.status == NodeStatus::Ready).count() != world.node_states().count() {
        return Some("a node is down".into());
    }
    for (key, record) in state.jobs() {
        let wanted = if record.current.stopped || record.current.is_parent() {
            0
        } else {
            record.job().groups[0].count as usize
        };
        let is_settled = |alloc: &&Arc<Alloc>| match alloc.progress.status {
            AllocStatus::Running => alloc.stop.is_none() && alloc.revision == record.current.revision(),
            // A batch allocation that has run the same task need not run again after a change of count.
            AllocStatus::Complete if record.job().kind.is_batch() => {
                let ran = &state.version(alloc.revision).unwrap().job;
                (alloc.index as usize) < wanted && ran.groups[0].tasks == record.job().groups[0].tasks
            }
            _ => false,
        };
        let settled: BTreeSet<_> = state.allocs_of_job(key).filter(is_settled).map(|alloc| alloc.index).collect();
        let settled = settled.len();
        if settled != wanted || record.unplanned {
            return Some(format!("{key} has {settled} of {wanted} copies: {:?}", record.backlog));
        }
    }
    let running: BTreeSet<_> =
        world.node_states().flat_map(|node_state| node_state.lock().running().collect::<Vec<_>>()).collect();
    let unended: BTreeSet<_> = state.allocs(..).filter(|alloc| !alloc.has_ended()).map(|alloc| alloc.id).collect();
    let strays: Vec<_> = running.symmetric_difference(&unended).collect();
    (!strays.is_empty()).then(|| format!("the nodes and the servers disagree about {strays:?}"))
}

impl World {
    #[track_caller]
    pub(super) fn settle(&mut self) {
        let deadline = self.now + std::time::Duration::from_secs(180);
        while let Some(why_unsettled) = why_unsettled(self) {
            let fatal: Vec<_> = self.hosts.iter().filter_map(|host| host.fatal.as_ref()).collect();
            assert!(
                self.now < deadline,
                "the cluster does not converge: {why_unsettled}; agents that gave up: {fatal:?}"
            );
            self.run_for(super::world::TICK * 20);
        }
    }
}
