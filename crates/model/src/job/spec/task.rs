//! The `task` block: one process or container.

use std::iter::Sum;

use drover_derive::spec;

use super::{
    Affinity, Artifact, Constraint, Consul, CsiPlugin, DispatchPayload, Identity, Resources, Restart, Scaling,
    Schedule, Secret, Service, Settings, Signal, Template, Texts, Vault, VolumeMount,
};
use crate::job::Nanos;

/// A task: what one driver runs.
#[spec]
pub struct Task {
    #[spec(label)]
    pub name: String,
    pub driver: String,
    #[spec(run_time)]
    pub config: Settings,
    #[spec(run_time)]
    pub user: Option<String>,
    #[spec(run_time)]
    pub env: Texts,
    #[spec(run_time)]
    pub meta: Texts,
    pub resources: Resources,
    /// `None` for a main task.
    pub lifecycle: Option<Lifecycle>,
    pub leader: bool,
    #[spec(hcl = "constraint", in_place)]
    pub constraints: Vec<Constraint>,
    #[spec(hcl = "affinity")]
    pub affinities: Vec<Affinity>,
    #[spec(json = "RestartPolicy", in_place)]
    pub restart: Restart,
    /// `None` leaves the choice to the driver.
    #[spec(in_place)]
    pub kill_signal: Option<Signal>,
    #[spec(default = "5s", in_place)]
    pub kill_timeout: Nanos,
    #[spec(in_place)]
    pub shutdown_delay: Nanos,
    #[spec(json = "LogConfig")]
    pub logs: Logs,
    #[spec(hcl = "service", in_place, run_time)]
    pub services: Vec<Service>,
    #[spec(hcl = "artifact")]
    pub artifacts: Vec<Artifact>,
    #[spec(hcl = "template")]
    pub templates: Vec<Template>,
    pub dispatch_payload: Option<DispatchPayload>,
    #[spec(hcl = "volume_mount", run_time)]
    pub volume_mounts: Vec<VolumeMount>,
    #[spec(json = "CSIPluginConfig")]
    pub csi_plugin: Option<CsiPlugin>,
    pub vault: Option<Vault>,
    pub consul: Option<Consul>,
    #[spec(hcl = "secret")]
    pub secrets: Vec<Secret>,
    /// The `identity` block that has no name, or the name `default`.
    #[spec(json_only)]
    pub identity: Option<Identity>,
    #[spec(hcl = "identity")]
    pub identities: Vec<Identity>,
    #[spec(hcl = "action", in_place)]
    pub actions: Vec<Action>,
    #[spec(hcl = "scaling", in_place)]
    pub scaling_policies: Vec<Scaling>,
    pub schedule: Option<Schedule>,
    /// Marks the tasks of a service mesh.
    pub kind: Option<String>,
}

/// When a task runs, relative to the main tasks of its group.
#[spec]
pub struct Lifecycle {
    #[spec(required)]
    pub hook: Hook,
    pub sidecar: bool,
}

/// The phase of an allocation in which a task with a `lifecycle` block starts.
#[spec]
pub enum Hook {
    Prestart,
    Poststart,
    Poststop,
}

/// A stretch of an allocation's life. Tasks that share no phase never run at the same time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Prestart,
    Main,
    Poststop,
}

impl Phase {
    /// The most that tasks need at any one time, given each one's phases and what it needs.
    pub fn peak<'a, T: Ord + Sum + Default>(tasks: impl Iterator<Item = (&'a [Self], T)> + Clone) -> T {
        let sum_in = |phase| tasks.clone().filter(|(phases, _)| phases.contains(&phase)).map(|(_, needs)| needs).sum();
        [Self::Prestart, Self::Main, Self::Poststop].into_iter().map(sum_in).max().unwrap_or_default()
    }
}

impl Task {
    /// The phases in which the task may run.
    pub fn phases(&self) -> &'static [Phase] {
        match self.lifecycle {
            Some(Lifecycle { hook: Hook::Prestart, sidecar: true }) => &[Phase::Prestart, Phase::Main],
            Some(Lifecycle { hook: Hook::Prestart, sidecar: false }) => &[Phase::Prestart],
            Some(Lifecycle { hook: Hook::Poststop, .. }) => &[Phase::Poststop],
            Some(Lifecycle { hook: Hook::Poststart, .. }) | None => &[Phase::Main],
        }
    }
}

/// The `logs` block: the rotation of a task's output.
#[spec]
pub struct Logs {
    #[spec(default = 10)]
    pub max_files: u32,
    #[spec(json = "MaxFileSizeMB", default = crate::Mib(10))]
    pub max_file_size: crate::Mib,
    pub disabled: bool,
    /// A deprecated spelling, kept only to be shown: it has been merged into `disabled`.
    pub enabled: Option<bool>,
}

/// A command that operators may run inside the task.
#[spec]
pub struct Action {
    #[spec(label)]
    pub name: String,
    #[spec(required)]
    pub command: String,
    pub args: Vec<String>,
}
