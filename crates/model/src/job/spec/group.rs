//! The `group` block: tasks that are placed together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drover_derive::spec;

use super::{
    Affinity, Constraint, Consul, DOCKER, Disconnect, DockerConfig, EphemeralDisk, Migrate, Network, Port, Reschedule,
    Restart, Scaling, Service, Spread, Task, Texts, Update, Volume,
};
use crate::job::Nanos;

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
    /// Kept to be shown. What applies is each task's.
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
    /// An older spelling, kept to be shown. What applies is `disconnect`.
    #[spec(zero_is_unset, in_place)]
    pub max_client_disconnect: Option<Nanos>,
    /// An older spelling, kept to be shown. What applies is `disconnect`.
    #[spec(zero_is_unset, in_place)]
    pub stop_after_client_disconnect: Option<Nanos>,
    /// An older spelling, kept to be shown. What applies is `disconnect`.
    #[spec(in_place)]
    pub prevent_reschedule_on_lost: bool,
}

impl Group {
    pub fn task(&self, name: &str) -> Option<&Task> {
        self.tasks.iter().find(|task| task.name == name)
    }

    /// The longest that an allocation can take to stop, which is when its tasks stop one after another.
    pub fn time_to_stop(&self) -> Duration {
        let of_tasks = self.tasks.iter().flat_map(|task| [*task.shutdown_delay, *task.kill_timeout]);
        of_tasks.fold(*self.shutdown_delay, Duration::saturating_add)
    }

    /// The paths and Docker volumes of their node that its containers can write to. They do not move with it.
    pub fn writable_on_node(&self) -> BTreeSet<String> {
        let containers = self.tasks.iter().filter(|task| task.driver == DOCKER);
        let configs = containers.filter_map(|task| DockerConfig::read(&task.config).ok());
        configs.flat_map(|config| config.writable_on_node()).collect()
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

    /// The network that its tasks share in place of their node's, if there is one.
    pub fn own_network(&self) -> Option<&Network> {
        self.networks.first().filter(|network| network.mode != super::HOST_MODE)
    }

    /// Every port, including those in the older networks of tasks. Those of different tasks may share a label.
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
