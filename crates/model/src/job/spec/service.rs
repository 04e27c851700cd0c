//! Services and their health checks.

use std::collections::BTreeMap;

use drover_derive::spec;

use super::{Connect, Group, Identity, Job, Task, Texts};
use crate::job::Nanos;

/// The `service` block.
#[spec(dropped = ["Id", "Namespace"])]
pub struct Service {
    /// `None` means `JOB-GROUP`, or `JOB-GROUP-TASK`.
    pub name: Option<String>,
    pub provider: Provider,
    #[spec(default = "default")]
    pub cluster: String,
    #[spec(json = "PortLabel")]
    pub port: Option<String>,
    pub address: Option<String>,
    pub address_mode: AddressMode,
    pub tags: Vec<String>,
    pub canary_tags: Vec<String>,
    pub enable_tag_override: bool,
    pub meta: Texts,
    pub canary_meta: Texts,
    pub tagged_addresses: Texts,
    #[spec(json = "TaskName")]
    pub task: Option<String>,
    pub on_update: OnUpdate,
    #[spec(hcl = "check")]
    pub checks: Vec<Check>,
    pub check_restart: Option<CheckRestart>,
    pub weights: Option<Weights>,
    pub identity: Option<Identity>,
    pub connect: Option<Box<Connect>>,
    pub kind: Option<String>,
}

/// The catalog that a service asks to be registered in.
#[spec]
pub enum Provider {
    Consul,
    Nomad,
}

/// Which of an allocation's addresses a service or check uses.
#[spec]
pub enum AddressMode {
    Auto,
    Host,
    Driver,
    Alloc,
    AllocIpv6,
}

/// How a check's result affects a deployment.
#[spec]
pub enum OnUpdate {
    RequireHealthy,
    IgnoreWarnings,
    Ignore,
}

/// The `check` block: a service's health check.
#[spec(dropped = ["Id"])]
pub struct Check {
    pub name: Option<String>,
    #[spec(hcl = "type", json = "Type")]
    pub kind: Option<CheckKind>,
    #[spec(json = "PortLabel")]
    pub port: Option<String>,
    pub address_mode: Option<AddressMode>,
    pub advertise: Option<String>,
    pub interval: Nanos,
    pub timeout: Nanos,
    pub protocol: Option<String>,
    pub method: Option<String>,
    pub path: Option<String>,
    pub header: BTreeMap<String, Vec<String>>,
    pub body: Option<String>,
    #[spec(json = "TLSServerName")]
    pub tls_server_name: Option<String>,
    #[spec(json = "TLSSkipVerify")]
    pub tls_skip_verify: bool,
    #[spec(json = "GRPCService")]
    pub grpc_service: Option<String>,
    #[spec(json = "GRPCUseTLS")]
    pub grpc_use_tls: bool,
    pub command: Option<String>,
    pub args: Vec<String>,
    #[spec(json = "TaskName")]
    pub task: Option<String>,
    pub expose: bool,
    pub initial_status: Option<String>,
    pub notes: Option<String>,
    pub success_before_passing: u32,
    pub failures_before_critical: u32,
    pub failures_before_warning: u32,
    /// `None` inherits the service's.
    pub on_update: Option<OnUpdate>,
    /// `None` inherits the service's.
    pub check_restart: Option<CheckRestart>,
}

/// A check's `type`.
#[spec]
pub enum CheckKind {
    Http,
    Tcp,
    Grpc,
    Script,
}

/// The `check_restart` block: restarting a task whose check keeps failing.
#[spec]
pub struct CheckRestart {
    pub limit: u32,
    #[spec(default = "1s")]
    pub grace: Nanos,
    pub ignore_warnings: bool,
}

/// A service's weights in Consul's DNS answers.
#[spec]
pub struct Weights {
    #[spec(zero_is_unset)]
    pub passing: Option<u32>,
    #[spec(zero_is_unset)]
    pub warning: Option<u32>,
}

/// A service's name that is not a DNS label.
#[derive(Debug, thiserror::Error)]
#[error("a service's name has up to 63 letters, digits and `-`, with no `-` at either end")]
pub struct BadServiceName;

/// Checks that `name` is a valid DNS label.
pub fn check_service_name(name: &str) -> Result<(), BadServiceName> {
    let is_plain = name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-') && name.trim_matches('-') == name;
    if is_plain && (1..=63).contains(&name.len()) { Ok(()) } else { Err(BadServiceName) }
}

impl Group {
    /// The group's own services, then those of its tasks.
    pub fn all_services(&self) -> impl Iterator<Item = (Option<&Task>, &Service)> {
        let of_tasks =
            self.tasks.iter().flat_map(|task| task.services.iter().map(move |service| (Some(task), service)));
        self.services.iter().map(|service| (None, service)).chain(of_tasks)
    }

    /// The services that are registered for as long as the group runs: all but those of tasks that end.
    pub fn lasting_services(&self) -> impl Iterator<Item = &Service> {
        let lasts = |(task, service): &(Option<&Task>, &Service)| {
            let task = task.map(|task| &*task.name).or(service.task.as_deref());
            task.is_none_or(|task| self.task(task).is_some_and(Task::keeps_running))
        };
        self.all_services().filter(lasts).map(|(_, service)| service)
    }
}

impl Task {
    /// Whether the task runs for as long as its group: it is a main task or a sidecar.
    pub fn keeps_running(&self) -> bool {
        self.lifecycle.as_ref().is_none_or(|lifecycle| lifecycle.sidecar)
    }
}

impl Service {
    /// The service's name as a block of `task`, or of the group. `${JOB}`, `${TASKGROUP}`, `${TASK}` and `${BASE}` are
    /// filled in, and other references are left.
    pub fn name_in(&self, job: &Job, group: &Group, task: Option<&str>) -> String {
        let base = [&*job.name, &*group.name].into_iter().chain(task).collect::<Vec<_>>().join("-");
        let task = task.unwrap_or("group");
        let own = [("${JOB}", &*job.name), ("${TASKGROUP}", &group.name), ("${TASK}", task), ("${BASE}", &base)];
        let written = self.name.as_ref().unwrap_or(&base).clone();
        own.into_iter().fold(written, |name, (reference, value)| name.replace(reference, value))
    }

    /// The check's `on_update`, or else the service's.
    pub fn on_update_of(&self, check: &Check) -> OnUpdate {
        check.on_update.unwrap_or(self.on_update)
    }

    /// The check's `check_restart`, with the service's values where it has left the defaults. `None` if it is off.
    pub fn restart_of(&self, check: &Check) -> Option<CheckRestart> {
        let merged = match (&check.check_restart, &self.check_restart) {
            (Some(own), Some(shared)) => CheckRestart {
                limit: if own.limit == 0 { shared.limit } else { own.limit },
                grace: if own.grace == CheckRestart::default().grace { shared.grace } else { own.grace },
                ignore_warnings: own.ignore_warnings || shared.ignore_warnings,
            },
            (own, shared) => own.as_ref().or(shared.as_ref())?.clone(),
        };
        Some(merged).filter(|restart| restart.limit > 0)
    }
}
