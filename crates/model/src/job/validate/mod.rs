//! Finds a job's mistakes before it is stored, all at once.

pub(super) mod docker;
mod launch;
mod names;
mod network;
mod no_effect;
mod operations;
mod paths;
mod placement;
mod policy;
mod references;
mod secrets;
mod service;
mod storage;
pub(super) mod task;
mod unsupported;

pub use self::references::check_printed_name;
pub use self::unsupported::unsupported;
use super::problem::Problems;
use super::{FieldPath, Group, Job, Problem, Texts};

/// The most allocations that one job may ask for, over all its groups.
pub const MAX_ALLOCS: u64 = 500_000;
/// The most tasks that one job may declare, over all its groups.
pub const MAX_TASKS: usize = 2000;
/// The most meta that a job's tasks may inherit, counted once for each task.
const MAX_INHERITED_META_BYTES: usize = 16 << 20;
/// The highest priority of a job. The lowest is 1.
pub const MAX_PRIORITY: u32 = 100;

/// Every reason to refuse a job, and every warning: its mistakes, then what it asks for that drover cannot do.
pub fn admit(job: &Job) -> Vec<Problem> {
    [validate(job), unsupported(job)].concat()
}

/// The mistakes in a job.
pub fn validate(job: &Job) -> Vec<Problem> {
    let mut problems = Problems::default();
    let root = FieldPath::root();
    let tasks: usize = job.groups.iter().map(|group| group.tasks.len()).sum();
    if tasks > MAX_TASKS {
        return vec![Problem::error(root, format_args!("{tasks} tasks are over the limit of {MAX_TASKS} for one job"))];
    }
    if inherited_meta_bytes(job) > MAX_INHERITED_META_BYTES {
        let limit = MAX_INHERITED_META_BYTES >> 20;
        return vec![Problem::error(
            root,
            format_args!("the meta that the tasks inherit is over the limit of {limit} MiB"),
        )];
    }
    if !placement::patterns_fit(job) {
        let limit = placement::MAX_PATTERN_BYTES >> 20;
        let message = format!("compiled, the job's regular expressions are over the limit of {limit} MiB");
        return vec![Problem::error(root, message)];
    }
    names::check(job, &mut problems);
    check_job(job, &mut problems);
    launch::check(job, &mut problems);
    placement::check(job, &mut problems);
    for (path, group) in root.each("TaskGroups", &job.groups) {
        check_group(job, group, &path, &mut problems);
        policy::check(job, group, &path, &mut problems);
        operations::check(job, group, &path, &mut problems);
        network::check(group, &path, &mut problems);
        storage::check(job, group, &path, &mut problems);
        service::check(job, group, &path, &mut problems);
        references::check(job, group, &path, &mut problems);
        no_effect::check(job, group, &path, &mut problems);
        for (path, task) in path.each("Tasks", &group.tasks) {
            task::check(group, task, &path, &mut problems);
            secrets::check(task, &path, &mut problems);
            paths::check(task, &path, &mut problems);
        }
    }
    problems.finish()
}

fn inherited_meta_bytes(job: &Job) -> usize {
    const ENTRY_BYTES: usize = size_of::<(String, String)>();

    let bytes = |meta: &Texts| meta.iter().map(|(key, value)| ENTRY_BYTES + key.len() + value.len()).sum::<usize>();
    let dispatched =
        job.parameterized.iter().flat_map(|parameterized| parameterized.keys()).map(|key| ENTRY_BYTES + key.len());
    let of_job = bytes(&job.meta) + dispatched.sum::<usize>();
    job.groups.iter().map(|group| (of_job + bytes(&group.meta)) * group.tasks.len()).sum()
}

fn check_job(job: &Job, problems: &mut Problems) {
    let at = |field| FieldPath::root().field(field);
    problems.require(
        (1..=MAX_PRIORITY).contains(&job.priority),
        at("Priority"),
        format_args!("`priority` must be from 1 to {MAX_PRIORITY}"),
    );
    if job.groups.is_empty() {
        problems.error(at("TaskGroups"), "the job has no group").help("add `group \"name\" { task \"name\" { ... } }`");
    }
    let allocs: u64 = job.groups.iter().map(|group| u64::from(group.count)).sum();
    if let Some((largest, _)) = largest_group(job).filter(|_| allocs > MAX_ALLOCS) {
        problems.error(largest.field("Count"), format_args!("{allocs} copies are over the limit of {MAX_ALLOCS}"));
    }
}

fn largest_group(job: &Job) -> Option<(FieldPath, &Group)> {
    FieldPath::root().each("TaskGroups", &job.groups).max_by_key(|(_, group)| group.count)
}

fn check_group(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    const MIN_DISK: crate::Mib = crate::Mib(10);

    if job.kind.is_system() && group.count > 1 {
        problems
            .error(path.field("Count"), format_args!("a {} job runs one copy on each node", job.kind))
            .help("remove `count`, or change the job's `type`");
    }
    if group.tasks.is_empty() {
        problems.error(path.field("Tasks"), format_args!("group {:?} has no task", group.name));
    } else if group.tasks.iter().all(|task| task.lifecycle.is_some()) {
        problems
            .error(path.clone(), format_args!("group {:?} has no main task", group.name))
            .help("leave at least one task without a `lifecycle` block");
    }
    for (path, _) in path.each("Tasks", &group.tasks).filter(|(_, task)| task.leader).skip(1) {
        problems.error(path.field("Leader"), "a group can have only one `leader`");
    }
    problems.require(
        group.ephemeral_disk.size >= MIN_DISK,
        path.field("EphemeralDisk").field("SizeMB"),
        format_args!("the disk's `size` must be at least {MIN_DISK}"),
    );
}

#[cfg(test)]
mod tests;
