//! What drover reads but cannot run. Each such feature is refused by name, never ignored.

use super::service::services;
use crate::job::problem::Problems;
use crate::job::{
    AddressMode, Check, Consul, FieldPath, Group, HealthCheck, Job, NumaAffinity, Problem, Service, Task, VolumeKind,
    job_driver_names,
};

/// Each feature's name in messages, its path below the block, and whether a block uses it.
type Table<T> = &'static [(&'static str, &'static str, fn(&T) -> bool)];

const IN_JOB: Table<Job> = &[("`multiregion`", "Multiregion", |job| job.multiregion.is_some())];

const IN_GROUP: Table<Group> = &[
    ("CSI volumes", "Volumes", |group| group.volumes.values().any(|volume| volume.kind == VolumeKind::Csi)),
    ("`health_check = \"manual\"`", "Migrate/HealthCheck", |group| group.migrate.health_check == HealthCheck::Manual),
    ("a Consul `cluster`, `namespace` or `partition`", "Consul", |group| has_settings(&group.consul)),
];

const IN_SERVICE: Table<Service> = &[
    ("`connect`", "Connect", |service| service.connect.is_some()),
    ("a service's `kind`", "Kind", |service| service.kind.is_some()),
    ("a second Consul `cluster`", "Cluster", |service| service.cluster != "default"),
    ("`alloc_ipv6`", "AddressMode", |service| service.address_mode == AddressMode::AllocIpv6),
];

const IN_CHECK: Table<Check> = &[
    ("Connect's `expose`", "Expose", |check| check.expose),
    ("a check's `advertise`", "Advertise", |check| check.advertise.is_some()),
    ("`alloc_ipv6`", "AddressMode", |check| check.address_mode == Some(AddressMode::AllocIpv6)),
];

const IN_TASK: Table<Task> = &[
    ("`csi_plugin`", "CSIPluginConfig", |task| task.csi_plugin.is_some()),
    ("a second Vault `cluster`", "Vault/Cluster", |task| {
        task.vault.as_ref().is_some_and(|vault| vault.cluster != "default")
    }),
    ("a Consul `cluster`, `namespace` or `partition`", "Consul", |task| has_settings(&task.consul)),
    ("`schedule`", "Schedule", |task| task.schedule.is_some()),
    ("a task's `kind`", "Kind", |task| task.kind.is_some()),
    ("`device`", "Resources/Devices/0", |task| !task.resources.devices.is_empty()),
    ("`numa`", "Resources/NUMA", |task| {
        task.resources.numa.as_ref().is_some_and(|numa| numa.affinity != NumaAffinity::None)
    }),
    ("`cgroup_v1_override`", "Config/cgroup_v1_override", |task| task.config.contains_key("cgroup_v1_override")),
    ("`cgroup_v2_override`", "Config/cgroup_v2_override", |task| task.config.contains_key("cgroup_v2_override")),
];

/// An error for each thing that the job asks for and drover cannot do.
pub fn unsupported(job: &Job) -> Vec<Problem> {
    let mut problems = Problems::default();
    if job.unit.is_some() {
        return vec![Problem::error(
            FieldPath::root().field("Unit"),
            "a unit is changed with `drover fleet`, not as a job",
        )];
    }
    refuse(IN_JOB, job, &FieldPath::root(), &mut problems);
    for (path, group) in FieldPath::root().each("TaskGroups", &job.groups) {
        refuse(IN_GROUP, group, &path, &mut problems);
        for (path, _, service) in services(group, &path) {
            refuse(IN_SERVICE, service, &path, &mut problems);
            for (path, check) in path.each("Checks", &service.checks) {
                refuse(IN_CHECK, check, &path, &mut problems);
            }
        }
        for (path, task) in path.each("Tasks", &group.tasks) {
            if !task.driver.is_empty() && !job_driver_names().any(|name| name == task.driver) {
                problems
                    .error(path.field("Driver"), format_args!("drover does not support the driver {:?}", task.driver))
                    .help(format_args!("its drivers are: {}", Vec::from_iter(job_driver_names()).join(", ")))
                    .suggest(&task.driver, job_driver_names());
            }
            refuse(IN_TASK, task, &path, &mut problems);
        }
    }
    problems.finish()
}

fn refuse<T>(table: Table<T>, block: &T, path: &FieldPath, problems: &mut Problems) {
    for (name, below, _) in table.iter().filter(|(_, _, is_used)| is_used(block)) {
        let path = below.split('/').fold(path.clone(), |path, step| path.field(step));
        problems.error(path, format_args!("drover does not support {name} yet"));
    }
}

/// Whether a `consul` block sets anything. An empty one only asks for a token.
fn has_settings(consul: &Option<Consul>) -> bool {
    consul.as_ref().is_some_and(|consul| *consul != Consul::default())
}
