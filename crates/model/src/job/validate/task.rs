//! A task's resources, logs and driver settings.

use crate::Mib;
use crate::job::problem::Problems;
use crate::job::{DriverSpec, ExecConfig, FieldPath, Group, Hook, MemoryMax, RAW_EXEC, RawExecConfig, Resources, Task};

const MIN_MEMORY: Mib = Mib(10);

pub(super) fn check(group: &Group, task: &Task, path: &FieldPath, problems: &mut Problems) {
    if task.driver.is_empty() {
        problems
            .error(path.field("Driver"), format_args!("task {:?} has no `driver`", task.name))
            .help(format_args!("add `driver = \"{RAW_EXEC}\"`"));
    } else if let Some(check_config) = DriverSpec::find(&task.driver).and_then(|spec| spec.check_config) {
        check_config(group, task, &path.field("Config"), problems);
    }
    if task.lifecycle.as_ref().is_some_and(|lifecycle| lifecycle.hook == Hook::Poststop && lifecycle.sidecar) {
        let message = "`sidecar` has no effect here: a poststop task has nothing to run beside";
        problems.warning(path.field("Lifecycle").field("Sidecar"), message);
    }
    problems.require(
        task.capabilities().allows_unlimited_memory || task.resources.memory_max != Some(MemoryMax::UNLIMITED),
        path.field("Resources").field("MemoryMaxMB"),
        format_args!("only a {RAW_EXEC} task can go without a memory limit; give `memory_max` a size"),
    );
    check_resources(&task.resources, &path.field("Resources"), problems);
    check_logs(group, task, &path.field("LogConfig"), problems);
}

fn check_resources(resources: &Resources, path: &FieldPath, problems: &mut Problems) {
    let has_cpu = resources.cpu.0 > 0;
    let has_cores = resources.cores > 0;
    problems.require(has_cpu || has_cores, path.field("CPU"), "`cpu` must be at least 1");
    problems.require(!(has_cpu && has_cores), path.field("Cores"), "give `cpu` or `cores`, not both");
    let memory = resources.memory;
    problems.require(
        memory >= MIN_MEMORY,
        path.field("MemoryMB"),
        format_args!("`memory` must be at least {MIN_MEMORY}"),
    );
    problems.require(
        resources.memory_ceiling().is_none_or(|max| max >= memory),
        path.field("MemoryMaxMB"),
        format_args!("`memory_max` must be at least `memory`, which is {memory}"),
    );
    problems.require(
        resources.secrets.is_none_or(|secrets| secrets < memory),
        path.field("SecretsMB"),
        format_args!("`secrets` is kept in memory, so it must be less than `memory`, which is {memory}"),
    );
    if resources.disk != Mib(0) {
        problems
            .warning(path.field("DiskMB"), "a task's `disk` is retired: nothing is reserved")
            .help("write `ephemeral_disk { size = ... }` in the group");
    }
    if resources.iops != 0 {
        problems.warning(path.field("IOPS"), "`iops` is retired: nothing is reserved").help("remove it");
    }
}

fn check_logs(group: &Group, task: &Task, path: &FieldPath, problems: &mut Problems) {
    let logs = &task.logs;
    problems.require(logs.max_files > 0, path.field("MaxFiles"), "`max_files` must be at least 1");
    problems.require(logs.max_file_size > Mib(0), path.field("MaxFileSizeMB"), "`max_file_size` must be at least 1");
    problems.require(logs.enabled != Some(logs.disabled), path.field("Enabled"), "`enabled` contradicts `disabled`");
    let total = Mib(logs.max_file_size.0.saturating_mul(logs.max_files.into()));
    let disk = group.ephemeral_disk.size;
    if !logs.disabled && total >= disk {
        problems
            .error(path.clone(), format_args!("logs of up to {total} would fill the group's disk of {disk}"))
            .help("lower `max_files` or `max_file_size` in `logs`, or raise `size` in `ephemeral_disk`");
    }
}

pub(in crate::job) fn check_raw_exec(_group: &Group, task: &Task, path: &FieldPath, problems: &mut Problems) {
    let config = match RawExecConfig::read_at(&task.config, path) {
        Ok(config) => config,
        Err(errors) => return problems.0.extend(errors),
    };
    check_work_dir(config.work_dir, path, problems);
    problems.require(
        (0..=1000).contains(&config.oom_score_adj),
        path.field("oom_score_adj"),
        "`oom_score_adj` must be from 0 to 1000",
    );
}

pub(in crate::job) fn check_exec(_group: &Group, task: &Task, path: &FieldPath, problems: &mut Problems) {
    let config = match ExecConfig::of(task, path) {
        Ok(config) => config,
        Err(errors) => return problems.0.extend(errors),
    };
    check_work_dir(config.work_dir, path, problems);
    super::docker::check_capabilities("cap_add", &config.cap_add, path, problems);
    super::docker::check_capabilities("cap_drop", &config.cap_drop, path, problems);
}

fn check_work_dir(work_dir: Option<String>, path: &FieldPath, problems: &mut Problems) {
    problems.require(
        work_dir.is_none_or(|dir| dir.starts_with('/') || dir.starts_with("${")),
        path.field("work_dir"),
        "`work_dir` must be an absolute path",
    );
}
