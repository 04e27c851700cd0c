//! The `group` block: tasks that are placed together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drover_derive::spec;

use super::{
    Affinity, Constraint, Consul, Disconnect, EphemeralDisk, Migrate, Network, Phase, Port, Reschedule, Restart,
    Scaling, Service, Spread, Task, Texts, Update, Volume,
};
use crate::job::Nanos;
use crate::{Mhz, Mib};

/// A task group: the unit of scheduling. Each of its `count` allocations runs all of its tasks on one node.
#[spec]
pub struct Group {
    #[spec(label)]
    pub name: String,
    #[spec(default = 1, in_place)]
    pub count: u32,
    #[spec(hcl = "constraint", in_place)]
    pub constraints: Vec<Constraint>,
    #[spec(hcl = "affinity")]
    pub affinities: Vec<Affinity>,
    #[spec(hcl = "spread")]
    pub spreads: Vec<Spread>,
    #[spec(run_time)]
    pub meta: Texts,
    #[spec(hcl = "task")]
    pub tasks: Vec<Task>,
    #[spec(hcl = "network")]
    pub networks: Vec<Network>,
    #[spec(hcl = "service", in_place, run_time)]
    pub services: Vec<Service>,
    #[spec(hcl = "volume")]
    pub volumes: BTreeMap<String, Volume>,
    pub ephemeral_disk: EphemeralDisk,
    /// Kept only to be shown: it has been merged into each task's `restart`.
    #[spec(json = "RestartPolicy", in_place)]
    pub restart: Restart,
    #[spec(json = "ReschedulePolicy", in_place)]
    pub reschedule: Reschedule,
    #[spec(in_place)]
    pub update: Update,
    #[spec(in_place)]
    pub migrate: Migrate,
    #[spec(in_place)]
    pub disconnect: Disconnect,
    #[spec(in_place)]
    pub shutdown_delay: Nanos,
    #[spec(zero_is_unset, in_place)]
    pub max_run_duration: Option<Nanos>,
    #[spec(in_place)]
    pub scaling: Option<Scaling>,
    pub consul: Option<Consul>,
    /// A deprecated spelling, kept only to be shown: it has been merged into `disconnect`.
    #[spec(zero_is_unset, in_place)]
    pub max_client_disconnect: Option<Nanos>,
    /// A deprecated spelling, kept only to be shown: it has been merged into `disconnect`.
    #[spec(zero_is_unset, in_place)]
    pub stop_after_client_disconnect: Option<Nanos>,
    /// A deprecated spelling, kept only to be shown: it has been merged into `disconnect`.
    #[spec(in_place)]
    pub prevent_reschedule_on_lost: bool,
}

impl Group {
    pub fn task(&self, name: &str) -> Option<&Task> {
        self.tasks.iter().find(|task| task.name == name)
    }

    /// The most CPU that the group's tasks need at any one time, without their `cores`.
    pub fn cpu(&self) -> Mhz {
        Phase::peak(self.tasks.iter().map(|task| (task.phases(), task.resources.cpu)))
    }

    /// The most memory that the group's tasks need at any one time.
    pub fn memory(&self) -> Mib {
        Phase::peak(self.tasks.iter().map(|task| (task.phases(), task.resources.memory)))
    }

    /// The longest that an allocation can take to stop, which is when its tasks stop one after another.
    pub fn time_to_stop(&self) -> Duration {
        let of_tasks = self.tasks.iter().flat_map(|task| [*task.shutdown_delay, *task.kill_timeout]);
        of_tasks.fold(*self.shutdown_delay, Duration::saturating_add)
    }

    /// The host paths and Docker volumes that the group's tasks can write to. They stay behind when it moves.
    pub fn writable_on_node(&self) -> BTreeSet<String> {
        self.tasks.iter().flat_map(Task::writable_on_node).collect()
    }

    /// The group as a canary runs it: each service has its `canary_tags` and `canary_meta`, if it names any.
    pub fn as_canary(&self) -> Self {
        let mut group = self.clone();
        for service in group.services.iter_mut().chain(group.tasks.iter_mut().flat_map(|task| &mut task.services)) {
            if !service.canary_tags.is_empty() {
                service.tags.clone_from(&service.canary_tags);
            }
            if !service.canary_meta.is_empty() {
                service.meta.clone_from(&service.canary_meta);
            }
        }
        group
    }

    /// The network that the group's tasks share in place of the host's, if there is one.
    pub fn own_network(&self) -> Option<&Network> {
        self.networks.first().filter(|network| network.mode != super::HOST_MODE)
    }

    /// Every port, including those in tasks' deprecated `network` blocks. Ports of different tasks may share a label.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        let of_tasks = self.tasks.iter().flat_map(|task| &task.resources.networks);
        self.networks.iter().chain(of_tasks).flat_map(Network::ports)
    }

    /// The port with this label in the group's own networks or, given a task, in that task's.
    pub fn port(&self, task: Option<&str>, label: &str) -> Option<&Port> {
        let networks = match task {
            Some(task) => &self.task(task)?.resources.networks,
            None => &self.networks,
        };
        networks.iter().flat_map(Network::ports).find(|port| port.label == label)
    }
}
