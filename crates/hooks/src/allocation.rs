//! An allocation as a node runs it: one group of one version of a job, and its share of the machine.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_model::alloc::AllocatedResources;
use drover_model::alloc::input_wait::Parking;
use drover_model::consul::DefaultIdentities;
use drover_model::job::{Group, Identity, Task};
use drover_model::launch::Origin;
use drover_model::node::NodeInfo;
use drover_model::version::Revision;
use drover_model::volume::{AccessMode, VolumeRequest};
use drover_model::{AllocId, Index, Job, Mhz, NodeId};
use drover_protocol::session::Assignment;
use serde::{Deserialize, Serialize};

/// An allocation with its job. The job always has the allocation's group.
#[derive(Debug, Clone, PartialEq)]
pub struct Allocation {
    pub placement: Placement,
    pub job: Arc<Job>,
}

/// What the servers have decided for an allocation. A node stores it apart from the job, which allocations share.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub id: AllocId,
    pub revision: Revision,
    /// The group's position in the job.
    pub group: usize,
    #[serde(rename = "copy")]
    pub index: u32,
    #[serde(rename = "grant")]
    pub resources: AllocatedResources,
    #[serde(default)]
    pub parking: Parking,
    /// The number of the last turn to restart in place that the leader gave the allocation.
    #[serde(rename = "turns", default)]
    pub restart_turn: u32,
    /// Whether its services take their `canary_tags` and `canary_meta`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub canary: bool,
    /// The allocations that may hold the data which it takes over, the latest first.
    #[serde(rename = "forebears", default)]
    pub previous_allocs: Vec<(AllocId, NodeId)>,
    /// For each of its volumes that is on a network file system, where the servers expect it there.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub network_volumes: BTreeMap<String, String>,
    /// The index of the servers' latest restore of a backup, as of when they last listed the allocation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored: Option<Index>,
    pub memory_oversubscription: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consul_identities: Option<Arc<DefaultIdentities>>,
    /// Where its job came from, if another launched it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Arc<Origin>>,
}

impl Allocation {
    /// `None` if the job has no such group.
    pub fn new(placement: Placement, job: Arc<Job>) -> Option<Self> {
        (placement.group < job.groups.len()).then_some(Self { placement, job })
    }

    /// `None` if the job has no such group.
    pub fn from_assignment(assignment: Assignment) -> Option<Self> {
        let version = assignment.version;
        let placement = Placement {
            id: assignment.id,
            revision: version.revision,
            group: version.job.groups.iter().position(|group| *group.name == *assignment.group)?,
            index: assignment.index,
            resources: assignment.resources,
            parking: assignment.parking,
            restart_turn: assignment.restart_turn,
            canary: assignment.canary,
            previous_allocs: assignment.previous_allocs,
            network_volumes: assignment.network_volumes,
            restored: None,
            memory_oversubscription: assignment.memory_oversubscription,
            consul_identities: assignment.consul_identities,
            origin: version.origin,
        };
        Self::new(placement, version.job)
    }

    pub fn id(&self) -> AllocId {
        self.placement.id
    }

    pub fn group(&self) -> &Group {
        &self.job.groups[self.placement.group]
    }

    pub fn consul_identities(&self) -> &DefaultIdentities {
        self.placement.consul_identities.as_deref().unwrap_or(DefaultIdentities::NONE)
    }

    /// The identity with which a task logs in to Consul, if it does.
    pub fn consul_identity(&self, task: &str) -> Option<&Identity> {
        self.consul_identities().of_task(self.group(), self.group().task(task)?)
    }

    /// The last turn to restart that the leader gave it. `None` if its `update` limits never make it wait for one.
    pub fn restart_turn(&self) -> Option<u32> {
        let kind = self.job.kind;
        let max_parallel = self.group().update.max_parallel;
        let may_exceed_limit = kind.is_system() || self.group().count > max_parallel;
        (!kind.is_batch() && max_parallel > 0 && may_exceed_limit).then_some(self.placement.restart_turn)
    }

    /// A task's own cores. The allocation's are handed to its tasks in the job's order.
    pub fn cores(&self, task: &Task) -> Vec<u16> {
        let earlier = self.group().tasks.iter().take_while(|other| other.name != task.name);
        let taken = earlier.map(|other| other.resources.cores as usize).sum();
        self.placement.resources.cores.iter().copied().skip(taken).take(task.resources.cores as usize).collect()
    }

    /// A task's CPU, with each of its cores as an equal share of the node's.
    pub fn cpu(&self, task: &Task, node: &NodeInfo) -> Mhz {
        match self.cores(task).len() as u64 {
            0 => task.resources.cpu,
            cores => Mhz(node.capacity.cpu.0 / node.capacity.cores.len().max(1) as u64 * cores),
        }
    }

    pub fn volume_requests(&self) -> impl Iterator<Item = VolumeRequest> {
        self.group().volumes.values().map(|volume| volume.request(&self.job.namespace, self.placement.index))
    }

    /// Whether this allocation must wait until `other` has exited: for its data, or for a volume that takes one writer.
    pub fn must_wait_for(&self, other: &Self, node: &NodeInfo) -> bool {
        let excludes = |own: &VolumeRequest, held: VolumeRequest| {
            let is_single_writer = [own.mode, held.mode].contains(&Some(AccessMode::SingleWriter));
            own.source == held.source && own.writes && held.writes && is_single_writer
        };
        let mut offered = self.volume_requests().filter(|request| request.on(node).is_ok());
        self.placement.previous_allocs.iter().any(|&(id, _)| id == other.id())
            || offered.any(|own| other.volume_requests().any(|held| excludes(&own, held)))
    }

    /// Whether both keep a sticky disk for the same index of the same group.
    pub fn has_disk_of(&self, other: &Self) -> bool {
        let is_same_index = self.group().name == other.group().name && self.placement.index == other.placement.index;
        self.group().ephemeral_disk.is_kept() && self.job.key() == other.job.key() && is_same_index
    }

    /// The first group of a job, as allocation 1 with index 3. It is for tests and examples.
    pub fn example(job: Job, resources: AllocatedResources) -> Self {
        assert!(!job.groups.is_empty(), "an allocation needs a group");
        let placement = Placement {
            id: AllocId::from_bits(1),
            revision: Revision(Index(1)),
            group: 0,
            index: 3,
            resources,
            parking: Parking::default(),
            restart_turn: 0,
            canary: false,
            previous_allocs: Vec::new(),
            network_volumes: BTreeMap::new(),
            restored: None,
            memory_oversubscription: false,
            consul_identities: None,
            origin: None,
        };
        Self { placement, job: Arc::new(job) }
    }
}
