//! An allocation as the node runs it: one group of one version of a job, and its share of the machine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_model::alloc::AllocatedResources;
use drover_model::consul::DefaultIdentities;
use drover_model::job::{DOCKER, Group, Hook, Identity, RestartMode, Signal, Task};
use drover_model::launch::Origin;
use drover_model::node::NodeInfo;
use drover_model::parking::Parking;
use drover_model::version::Revision;
use drover_model::volume::{AccessMode, VolumeRequest};
use drover_model::{AllocId, Job, Mhz, NodeId};
use drover_protocol::session::Assignment;
use serde::{Deserialize, Serialize};

use crate::lifecycle::restart::RestartPolicy;
use crate::lifecycle::{GroupPolicy, LifecycleRole, TaskPolicy};

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Allocation {
    pub placement: Placement,
    pub job: Arc<Job>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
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
    /// The number of the last turn that it was given to restart in place.
    #[serde(default)]
    #[serde(rename = "turns")]
    pub restart_turn: u32,
    /// Whether its services take their `canary_tags` and `canary_meta`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub canary: bool,
    /// The allocations that may hold the data which it takes over, the latest first.
    #[serde(default)]
    #[serde(rename = "forebears")]
    pub previous_allocs: Vec<(AllocId, NodeId)>,
    /// Where on a network file system each of those volumes is that it was given as such, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub network_volumes: BTreeMap<String, String>,
    /// The servers' latest restore of a backup when they last listed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored: Option<drover_model::Index>,
    pub memory_oversubscription: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub consul_identities: Option<Arc<DefaultIdentities>>,
    /// Where its job came from, if another launched it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Arc<Origin>>,
}

impl Allocation {
    /// `None` if the job has no such group.
    pub(crate) fn new(placement: Placement, job: Arc<Job>) -> Option<Self> {
        (placement.group < job.groups.len()).then_some(Self { placement, job })
    }

    pub(crate) fn assigned(assignment: Assignment) -> Option<Self> {
        let Assignment {
            id,
            version,
            group,
            index: copy,
            resources: grant,
            parking,
            restart_turn: turns,
            canary,
            previous_allocs: forebears,
            network_volumes,
            memory_oversubscription,
            consul_identities,
            ..
        } = assignment;
        let group = version.job.groups.iter().position(|found| *found.name == *group)?;
        Self::new(
            Placement {
                id,
                revision: version.revision,
                origin: version.origin,
                group,
                index: copy,
                resources: grant,
                parking,
                restart_turn: turns,
                canary,
                previous_allocs: forebears,
                network_volumes,
                restored: None,
                memory_oversubscription,
                consul_identities,
            },
            version.job,
        )
    }

    pub(crate) fn id(&self) -> AllocId {
        self.placement.id
    }

    pub(crate) fn group(&self) -> &Group {
        &self.job.groups[self.placement.group]
    }

    pub(crate) fn consul_identities(&self) -> &DefaultIdentities {
        self.placement.consul_identities.as_deref().unwrap_or(DefaultIdentities::NONE)
    }

    /// The identity with which a task logs in to Consul, if it does.
    pub(crate) fn consul_identity(&self, task: &str) -> Option<&Identity> {
        self.consul_identities().of_task(self.group(), self.group().task(task)?)
    }

    /// Names a task to its driver.
    pub(crate) fn task_key(&self, task: &str) -> String {
        format!("{}/{task}", self.id())
    }

    /// The last turn to restart that it was given; `None` if its `update` limits could never make it wait for one.
    pub(crate) fn restart_turn(&self) -> Option<u32> {
        let (kind, limit) = (self.job.kind, self.group().update.max_parallel);
        (!kind.is_batch() && limit > 0 && (kind.is_system() || self.group().count > limit))
            .then_some(self.placement.restart_turn)
    }

    /// The granted cores are handed to the tasks in the order in which they are written.
    pub(crate) fn cores(&self, task: &Task) -> Vec<u16> {
        let earlier = self.group().tasks.iter().take_while(|other| other.name != task.name);
        let taken = earlier.map(|other| other.resources.cores as usize).sum();
        self.placement.resources.cores.iter().copied().skip(taken).take(task.resources.cores as usize).collect()
    }

    /// A task's processor time, with each of its cores as an equal share of the node's.
    pub(crate) fn cpu(&self, task: &Task, node: &NodeInfo) -> Mhz {
        match self.cores(task).len() as u64 {
            0 => task.resources.cpu,
            cores => Mhz(node.capacity.cpu.0 / node.capacity.cores.len().max(1) as u64 * cores),
        }
    }

    pub(crate) fn volume_requests(&self) -> impl Iterator<Item = VolumeRequest> {
        self.group().volumes.values().map(|volume| volume.request(&self.job.namespace, self.placement.index))
    }

    /// Whether it must wait until `other` has exited: for its data, or for a volume that takes one writer.
    pub(crate) fn must_wait_for(&self, other: &Self, node: &NodeInfo) -> bool {
        let excludes = |own: &VolumeRequest, held: VolumeRequest| {
            let is_sole = [own.mode, held.mode].contains(&Some(AccessMode::SingleWriter));
            own.source == held.source && own.writes && held.writes && is_sole
        };
        let mut offered = self.volume_requests().filter(|request| request.on(node).is_ok());
        self.placement.previous_allocs.iter().any(|&(id, _)| id == other.id())
            || offered.any(|own| other.volume_requests().any(|held| excludes(&own, held)))
    }

    /// Whether both keep a sticky disk for the same index of the same group.
    pub(crate) fn has_disk_of(&self, other: &Self) -> bool {
        let is_same_index = self.group().name == other.group().name && self.placement.index == other.placement.index;
        self.group().ephemeral_disk.is_kept() && self.job.key() == other.job.key() && is_same_index
    }

    /// The rules for these tasks; `None` unless the group has them all.
    pub(crate) fn policy<'a>(
        &self,
        tasks: impl Iterator<Item = &'a Arc<str>>,
        kill_timeout_max: Duration,
    ) -> Option<GroupPolicy> {
        let (group, batch) = (self.group(), self.job.kind.is_batch());
        let tasks = tasks.map(|name| Some(task_rule(group.task(name)?, batch, kill_timeout_max)));
        let max_run = group.max_run_duration.map(|limit| limit.0);
        Some(GroupPolicy {
            batch,
            max_run,
            shutdown_delay: group.shutdown_delay.0,
            tasks: tasks.collect::<Option<_>>()?,
        })
    }
}

/// The allocation that a driver's key belongs to.
pub(crate) fn alloc_of(key: &str) -> Option<AllocId> {
    key.split_once('/')?.0.parse().ok()
}

pub(crate) fn kill_signal(task: &Task) -> Signal {
    task.kill_signal.unwrap_or(if task.driver == DOCKER { Signal::SigTerm } else { Signal::SigInt })
}

fn task_rule(task: &Task, batch: bool, kill_timeout_max: Duration) -> TaskPolicy {
    let role = task.lifecycle.as_ref().map_or(LifecycleRole::Main, |lifecycle| match lifecycle.hook {
        Hook::Prestart => LifecycleRole::Prestart,
        Hook::Poststart => LifecycleRole::Poststart,
        Hook::Poststop => LifecycleRole::Poststop,
    });
    let sidecar = role != LifecycleRole::Poststop && task.lifecycle.as_ref().is_some_and(|lifecycle| lifecycle.sidecar);
    let restart = &task.restart;
    TaskPolicy {
        role,
        sidecar,
        leader: task.leader,
        keeps_running: sidecar || (role == LifecycleRole::Main && !batch),
        restart: RestartPolicy {
            attempts: restart.attempts,
            interval: restart.interval.0,
            delay: restart.delay.0,
            gives_up: restart.mode == RestartMode::Fail,
        },
        shutdown_delay: task.shutdown_delay.0,
        kill_signal: kill_signal(task),
        kill_timeout: task.kill_timeout.0.min(kill_timeout_max),
        cpu: task.resources.cpu,
        memory: task.resources.memory,
    }
}

#[cfg(test)]
impl Allocation {
    /// The first group of a job in the API's form, as allocation 1.
    pub(crate) fn example(job: &serde_json::Value, grant: AllocatedResources) -> Self {
        let revision = Revision(drover_model::Index(1));
        let id = AllocId::from_bits(1);
        let placement = Placement {
            restored: None,
            id,
            revision,
            group: 0,
            index: 3,
            resources: grant,
            parking: Parking::default(),
            restart_turn: 0,
            canary: false,
            previous_allocs: Vec::new(),
            network_volumes: BTreeMap::new(),
            memory_oversubscription: false,
            consul_identities: None,
            origin: None,
        };
        Self::new(placement, Arc::new(Job::from_json(job).unwrap())).unwrap()
    }
}
