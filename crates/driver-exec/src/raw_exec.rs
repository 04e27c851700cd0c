//! The `raw_exec` driver: a plain process, held by the supervisor.

use std::path::PathBuf;

use drover_driver::process::{Command, DeniedUser, Processes, RawExecPolicy, Supervisor, command_env, find_program};
use drover_driver::{
    ConfigError, Deadline, Driver, DriverError, Exec, ExecRequest, Fingerprint, StartFuture, TaskConfig, TaskKey,
    TaskStatus, Usage,
};
use drover_model::job::{RAW_EXEC, RawExecConfig, Signal};
use drover_supervisor::Limits;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};

const DISABLED: &str = r#"the node's settings do not enable it: add plugin "raw_exec" { config { enabled = true } }"#;

#[derive(Debug, thiserror::Error)]
enum SetupError {
    #[error("raw_exec is off: {DISABLED}")]
    Disabled,
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    DeniedUser(#[from] DeniedUser),
    #[error("drover does not support cgroup_v1_override or cgroup_v2_override")]
    CgroupOverride,
    #[error("work_dir must be an absolute path")]
    RelativeWorkDir,
}

/// Each variant names the program as the job writes it.
#[derive(Debug, thiserror::Error)]
enum ProgramNotFound {
    #[error("there is no file {0:?} on this node")]
    Absolute(String),
    #[error("{0:?} is neither in the task's folder nor on its PATH")]
    Relative(String),
}

/// Runs a task as a plain process, with no isolation.
#[derive(Clone)]
pub struct RawExecDriver {
    processes: Processes,
    policy: Option<RawExecPolicy>,
}

impl RawExecDriver {
    /// Without a policy the driver is off: it starts nothing, and only looks after the tasks that it has.
    pub fn new(supervisor: Supervisor, policy: Option<RawExecPolicy>) -> Self {
        Self { processes: Processes { supervisor }, policy }
    }
}

fn read_config(task: &TaskConfig) -> Result<RawExecConfig, SetupError> {
    let config = RawExecConfig::read(task.config.written()).map_err(ConfigError::Invalid)?;
    if config.cgroup_v2_override.is_some() || !config.cgroup_v1_override.is_empty() {
        return Err(SetupError::CgroupOverride);
    }
    Ok(config)
}

/// What the task's own process has in common with a command that runs inside it: all but program and arguments.
fn base_command(
    policy: Option<&RawExecPolicy>,
    task: &TaskConfig,
    config: &RawExecConfig,
) -> Result<Command, SetupError> {
    let policy = policy.ok_or(SetupError::Disabled)?;
    policy.check_user(task.user.as_ref())?;
    let dir = match &config.work_dir {
        Some(dir) => PathBuf::from(task.config.fill_strict("work_dir", dir)?.expose()),
        None => task.dirs.task.clone(),
    };
    if !dir.is_absolute() {
        return Err(SetupError::RelativeWorkDir);
    }
    let resources = &task.resources;
    let mut limits = Limits { is_cpu_optional: true, ..resources.limits() };
    if resources.is_memory_unlimited {
        limits.memory_bytes = Limits::NO_MEMORY_LIMIT;
    }
    Ok(Command {
        env: command_env(policy.allowed_env(&task.env, &config.denied_envvars)),
        dir,
        shown_dir: config.work_dir.clone(),
        limits: Some(limits),
        user: task.user.clone(),
        cores: resources.cores.clone(),
        oom_score_adj: Some(config.oom_score_adj).filter(|&score| score > 0),
        network: task.network_namespace(),
        ..Command::default()
    })
}

/// The task's own process. This call blocks.
fn task_command(policy: Option<&RawExecPolicy>, task: &TaskConfig) -> Result<Command, DriverError> {
    let config = read_config(task).map_err(DriverError::setup)?;
    let base = base_command(policy, task, &config).map_err(DriverError::setup)?;
    let program = task.config.fill_strict("command", &config.command)?;
    let args = task.config.fill_args("args", &config.args)?;
    let path = locate(task, program.expose(), &config.command)?;
    Ok(Command { program: path, shown_program: Some(config.command), args, ..base })
}

/// The path of a program. An error calls it by its `written` name. This call blocks.
fn locate(task: &TaskConfig, name: &str, written: &str) -> Result<PathBuf, DriverError> {
    let not_found = if written.starts_with('/') { ProgramNotFound::Absolute } else { ProgramNotFound::Relative };
    find_program(name, &task.dirs.task, &task.env).ok_or_else(|| DriverError::program(not_found(written.to_owned())))
}

impl Driver for RawExecDriver {
    fn name(&self) -> &'static str {
        RAW_EXEC
    }

    fn fingerprint(&self) -> BoxStream<'static, Fingerprint> {
        match self.policy {
            Some(_) => self.processes.fingerprint(),
            None => stream::iter([Fingerprint::unusable(DISABLED)]).boxed(),
        }
    }

    fn prepare(&self, task: &TaskConfig, attempt: u64) -> Result<StartFuture, DriverError> {
        Ok(self.processes.start(task, attempt, task_command(self.policy.as_ref(), task)?))
    }

    fn watch(&self, key: &TaskKey) -> BoxStream<'static, Option<TaskStatus>> {
        self.processes.watch(key)
    }

    fn signal(&self, key: &TaskKey, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.processes.signal(key, attempt, signal)
    }

    fn kill(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        self.processes.kill(key)
    }

    fn set_deadline(&self, key: &TaskKey, deadline: Option<Deadline>) {
        self.processes.set_deadline(key, deadline);
    }

    fn destroy(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        self.processes.destroy(key)
    }

    /// Lists the supervisor's processes on behalf of all drivers.
    fn task_keys(&self) -> BoxFuture<'static, Vec<TaskKey>> {
        self.processes.task_keys()
    }

    fn usage(&self, key: &TaskKey) -> BoxFuture<'static, Option<Usage>> {
        self.processes.usage(key)
    }

    fn exec(&self, request: ExecRequest) -> BoxFuture<'static, Result<Exec, DriverError>> {
        let policy = self.policy.clone();
        self.processes.exec(request, move |task, program| {
            let config = read_config(task).map_err(DriverError::setup)?;
            let base = base_command(policy.as_ref(), task, &config).map_err(DriverError::setup)?;
            Ok(Command { program: locate(task, program, program)?, ..base })
        })
    }
}

#[cfg(test)]
mod tests {
    use drover_driver::DriverConfig;
    use drover_model::alloc::event::TaskEventKind;
    use drover_model::{AllocId, JobKey};
    use serde_json::{Value, json};

    use super::*;

    fn task(config: Value) -> TaskConfig {
        let mut task = TaskConfig::new(AllocId::from_bits(1), JobKey::new("default", "j"), "t", "/nowhere".as_ref());
        task.config = DriverConfig::literal(serde_json::from_value(config).unwrap());
        task
    }

    #[test]
    fn variables_that_the_node_or_the_task_denies_are_left_out() {
        let mut task = task(json!({ "command": "sh", "denied_envvars": ["OWN"] }));
        task.env = ["KEPT", "OWN", "SITE_KEY"].map(|name| (name.into(), "x".into())).into();
        let policy = RawExecPolicy { denied_envvars: vec!["SITE_*".into()], ..RawExecPolicy::default() };
        let command = task_command(Some(&policy), &task).unwrap();
        assert_eq!(command.env, [("KEPT".into(), "x".into())]);
        assert!(command.program.ends_with("bin/sh"));
    }

    #[test]
    fn a_missing_program_is_the_drivers_failure_and_a_disabled_driver_the_setups() {
        let task = task(json!({ "command": "/no/such" }));
        let event = |policy: Option<&RawExecPolicy>| task_command(policy, &task).err().unwrap().to_event();
        let missing = TaskEventKind::DriverFailed(r#"there is no file "/no/such" on this node"#.into());
        assert_eq!(event(Some(&RawExecPolicy::default())), missing);
        assert!(matches!(event(None), TaskEventKind::SetupFailed(why) if why.starts_with("raw_exec is off")));
    }
}
