//! What a node is told of its allocations.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_model::alloc::Alloc;
use drover_model::version::{JobVersion, Revision};
use drover_model::volume::{Backing, Sharing};
use drover_model::{AllocId, Format, Timestamp};
use drover_protocol::session::{Assignment, BATCH_MAX, ServerMessage, Version};
use drover_state::State;

use crate::Workloads;

/// Jobs can be large, so a message carries only this many.
const VERSIONS_PER_MESSAGE: usize = 8;

pub(super) struct Assignments<'a> {
    pub(super) state: &'a State,
    pub(super) workloads: &'a Workloads,
    pub(super) now: Timestamp,
}

impl Assignments<'_> {
    /// Takes one message's worth of `changed`, and reads those allocations from the state.
    pub(super) fn next_message(&self, changed: &mut impl Iterator<Item = AllocId>) -> ServerMessage {
        let state = self.state;
        let mut versions = BTreeMap::new();
        let mut allocs = Vec::new();
        let mut forgotten = Vec::new();
        // All nodes of a session belong to one agent, so one lookup serves the whole message.
        let mut agent_format = None;
        for id in changed.take(BATCH_MAX) {
            let Some(alloc) = state.alloc(id) else {
                forgotten.push(id);
                continue;
            };
            let Some(version) = state.version(alloc.revision).filter(|_| !alloc.awaits_previous) else { continue };
            agent_format = agent_format.or_else(|| state.node(alloc.node).map(|node| node.info.format()));
            let format = agent_format.unwrap_or(Format::Two);
            versions.entry(alloc.revision).or_insert_with(|| version_for(version, format));
            allocs.push(self.of(alloc, format));
            if versions.len() == VERSIONS_PER_MESSAGE {
                break;
            }
        }
        ServerMessage::Assign { versions: versions.into_values().collect(), allocs, forgotten }
    }

    /// An allocation's assignment, for a node that reads up to `format`.
    pub(super) fn of(&self, alloc: &Alloc, format: Format) -> Assignment<Revision> {
        let state = self.state;
        Assignment {
            id: alloc.id,
            node: alloc.node,
            version: alloc.revision,
            group: alloc.group.clone(),
            index: alloc.index,
            resources: alloc.resources.clone(),
            previous_allocs: state.disk_sources(alloc),
            network_volumes: network_volumes(state, alloc),
            parking: alloc.parking,
            restart_turn: alloc.restart_turn,
            canary: alloc.is_canary(),
            stop: alloc.stop.map(|cause| cause.as_read_by(format)),
            skips_delays: alloc.no_shutdown_delay,
            drain_time_left: self.drain_time_left(alloc).filter(|_| format >= Format::Three),
            ended: alloc.has_ended(),
            unconfirmed: alloc.unconfirmed,
            memory_oversubscription: state.scheduler_config().memory_oversubscription,
            consul_identities: self.workloads.consul.clone().filter(|_| format >= Format::Three),
        }
    }

    /// A length of time is sent, since the node's clock may differ from the leader's.
    fn drain_time_left(&self, alloc: &Alloc) -> Option<Duration> {
        let drain = self.state.node(alloc.node).filter(|_| is_stopping(alloc))?.draining()?;
        let is_ignored = drain.spec.ignore_system && self.state.is_system_service(alloc);
        drain.force_deadline.filter(|_| !is_ignored).map(|deadline| deadline.since(self.now))
    }
}

pub(super) fn is_stopping(alloc: &Alloc) -> bool {
    alloc.stop.is_some() && !alloc.has_ended()
}

pub(super) fn version_for(version: &JobVersion, format: Format) -> Version {
    Version {
        revision: version.revision(),
        number: version.number,
        job: version.job.as_read_by(format),
        origin: version.origin.clone(),
    }
}

fn network_volumes(state: &State, alloc: &Alloc) -> BTreeMap<String, String> {
    let given = alloc.volumes.iter().filter_map(|used| state.volume(used.volume));
    let locations = given.filter_map(|volume| match &volume.backing {
        Backing::Shared(Sharing::Network(location)) => Some((volume.name.clone(), location.clone())),
        Backing::Shared(Sharing::Declared) | Backing::Local { .. } => None,
    });
    locations.collect()
}
