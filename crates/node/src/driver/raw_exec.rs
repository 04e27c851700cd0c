//! The `raw_exec` driver: a plain process, held by the supervisor.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use drover_model::event::{Exit, TaskEventKind};
use drover_model::job::interpolate::{Filled, Scope};
use drover_model::job::{Glob, MemoryMax, Problem, RawExecConfig, Signal, Texts};
use drover_model::node::DriverHealth;
use drover_supervisor::{Command, ConnectionState, Entry, Launch, Limits, Run, Supervisor, User};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};

use super::{Driver, Exec, Setup, Usage, values};
use crate::blocking::blocking;
use crate::config;
use crate::lifecycle::{End, TaskStatus};

const DISABLED: &str = r#"the node's settings do not enable it: add plugin "raw_exec" { config { enabled = true } }"#;
/// For a task whose environment has no `PATH`.
pub(super) const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone)]
pub(super) struct RawExec {
    pub supervisor: Supervisor,
    pub settings: Option<config::RawExec>,
}

impl RawExec {
    /// The task's process, still without its program and arguments.
    fn context(&self, setup: &Setup, scope: &mut Scope<'_>, config: &RawExecConfig) -> Result<Command, String> {
        let settings = self.settings.as_ref().ok_or_else(|| format!("raw_exec is off: {DISABLED}"))?;
        check_user(&settings.denied_uids, &settings.denied_gids, setup.user.as_ref())?;
        let dir = match &config.work_dir {
            Some(dir) => PathBuf::from(scope.fill_strict(dir).map_err(|error| format!("work_dir: {error}"))?.expose()),
            None => setup.folders.task(&setup.task.name),
        };
        if !dir.is_absolute() {
            return Err("work_dir must be an absolute path".into());
        }
        let denied: Vec<_> =
            settings.denied_envvars.iter().chain(&config.denied_envvars).map(|name| Glob::new(name)).collect();
        let env = scope.environment().iter().filter(|(name, _)| !denied.iter().any(|glob| glob.matches(name)));
        let is_limited = setup.task.resources.memory_max != Some(MemoryMax::UNLIMITED);
        Ok(Command {
            env: env.map(|(name, value)| (name.into(), value.into())).collect(),
            dir,
            shown_dir: config.work_dir.clone(),
            limits: is_limited.then(|| Limits { cpu_mhz: None, ..setup.limits() }),
            user: setup.user.clone(),
            cores: setup.work.cores(&setup.task),
            oom_score_adj: Some(config.oom_score_adj).filter(|&score| score > 0),
            network: setup.netns(),
            ..Command::default()
        })
    }

    pub(super) fn launch(&self, setup: &Setup, command: Command, attempt: u64) -> BoxFuture<'static, TaskStatus> {
        let launch = Launch { key: setup.key(), attempt, command, logs: setup.logs() };
        self.with_supervisor(|supervisor| async move { sighting(supervisor.start(launch).await) })
    }

    /// One more process for a task that is running.
    pub(super) async fn beside(&self, setup: &Setup, context: Command, args: &[String]) -> Result<Exec, String> {
        let run = self.supervisor.watch(&setup.key()).await.borrow().clone();
        let running = run.filter(|run| run.ended.is_none()).and_then(|run| run.started);
        let started = running.ok_or_else(|| format!("task {:?} is not running", setup.task.name))?;
        let entry = Entry::beside(&context, &started).map_err(|error| error.to_string())?;
        let mut command = tokio::process::Command::new(context.program);
        command.args(args).env_clear().envs(context.env);
        // SAFETY: `enter` makes only system calls.
        unsafe { command.pre_exec(move || entry.enter()) };
        Ok(command.into())
    }

    fn with_supervisor<T, F>(&self, call: impl FnOnce(Supervisor) -> F) -> BoxFuture<'static, T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        call(self.supervisor.clone()).boxed()
    }
}

impl Driver for RawExec {
    fn health(&self) -> BoxStream<'static, DriverHealth> {
        if self.settings.is_none() {
            return stream::iter([DriverHealth::Unusable(DISABLED.into())]).boxed();
        }
        let health = |link| match link {
            ConnectionState::Failing(why) => DriverHealth::Unusable(format!("the keeper does not start: {why}")),
            ConnectionState::Connecting | ConnectionState::Up(_) => DriverHealth::Healthy,
        };
        values(self.supervisor.link()).map(health).boxed()
    }

    fn plan(
        &self,
        setup: &Setup,
        scope: &mut Scope<'_>,
        attempt: u64,
    ) -> Result<BoxFuture<'static, TaskStatus>, TaskEventKind> {
        let config = read_config(setup).map_err(TaskEventKind::SetupFailed)?;
        let context = self.context(setup, scope, &config).map_err(TaskEventKind::SetupFailed)?;
        let (program, args) = fill_words(scope, &config.command, &config.args)?;
        setup.make_folders().map_err(TaskEventKind::SetupFailed)?;
        let shown_program = Some(program.to_string());
        let program = find_program(program.expose(), &setup.folders.task(&setup.task.name), scope.environment());
        let program = program.ok_or_else(|| TaskEventKind::DriverFailed(not_found(&config.command)))?;
        Ok(self.launch(setup, Command { program, shown_program, args, ..context }, attempt))
    }

    fn follow(&self, key: String) -> BoxStream<'static, Option<TaskStatus>> {
        let runs = self.with_supervisor(|supervisor| async move { values(supervisor.watch(&key).await) });
        runs.flatten_stream().map(|run| run.map(sighting)).boxed()
    }

    fn signal(&self, key: String, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.with_supervisor(|supervisor| async move { supervisor.signal(&key, attempt, signal.number()).await })
    }

    fn kill(&self, key: String) -> BoxFuture<'static, ()> {
        self.with_supervisor(|supervisor| async move { supervisor.kill(&key).await })
    }

    fn exec(&self, setup: Setup, words: Vec<String>) -> BoxFuture<'static, Result<Exec, String>> {
        let driver = self.clone();
        Box::pin(async move {
            let config = read_config(&setup)?;
            let (context, env) = {
                let mut scope = setup.scope()?;
                (driver.context(&setup, &mut scope, &config)?, scope.environment().clone())
            };
            let (name, args) = words.split_first().ok_or("no command was given")?;
            let (wanted, dir) = (name.clone(), setup.folders.task(&setup.task.name));
            let program = blocking(move || find_program(&wanted, &dir, &env)).await;
            driver.beside(&setup, Command { program: program.ok_or_else(|| not_found(name))?, ..context }, args).await
        })
    }

    fn usage(&self, key: String) -> BoxFuture<'static, Option<Usage>> {
        self.with_supervisor(|supervisor| async move {
            let run = supervisor.watch(&key).await.borrow().clone();
            let fence = run.filter(|run| run.ended.is_none())?.started?.fence;
            Some(blocking(move || Usage::within(&fence)).await)
        })
    }

    fn keys(&self) -> BoxFuture<'static, Vec<String>> {
        self.with_supervisor(|supervisor| async move { supervisor.keys().await })
    }

    fn forget(&self, key: String) -> BoxFuture<'static, ()> {
        self.with_supervisor(|supervisor| async move { supervisor.forget(&key).await })
    }
}

pub(super) fn fill_words(
    scope: &mut Scope<'_>,
    command: &str,
    args: &[String],
) -> Result<(Filled, Vec<OsString>), TaskEventKind> {
    let unfilled = |field: &'static str| move |error| TaskEventKind::SetupFailed(format!("{field}: {error}"));
    let program = scope.fill_strict(command).map_err(unfilled("command"))?;
    let args = args.iter().map(|arg| scope.fill(arg).map(|arg| arg.into_exposed().into()));
    Ok((program, args.collect::<Result<_, _>>().map_err(unfilled("args"))?))
}

pub(super) fn listed(problems: Vec<Problem>) -> String {
    problems.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
}

fn read_config(setup: &Setup) -> Result<RawExecConfig, String> {
    let config = RawExecConfig::read(&setup.task.config).map_err(listed)?;
    if config.cgroup_v2_override.is_some() || !config.cgroup_v1_override.is_empty() {
        return Err("drover does not support cgroup_v1_override or cgroup_v2_override".into());
    }
    Ok(config)
}

/// A task that names no user runs as the agent, so the agent's own ids are what is checked.
pub(super) fn check_user(
    denied_uids: &[RangeInclusive<u32>],
    denied_gids: &[RangeInclusive<u32>],
    user: Option<&User>,
) -> Result<(), String> {
    let (uid, gids) = match user {
        Some(user) => (user.uid, [&[user.gid], &user.groups[..]].concat()),
        None => (rustix::process::geteuid().as_raw(), vec![rustix::process::getegid().as_raw()]),
    };
    if denied_uids.iter().any(|denied| denied.contains(&uid)) {
        return Err(format!("user id {uid} is among this node's denied_host_uids"));
    }
    match gids.iter().find(|gid| denied_gids.iter().any(|denied| denied.contains(gid))) {
        Some(gid) => Err(format!("group id {gid} is among this node's denied_host_gids")),
        None => Ok(()),
    }
}

/// Looks in the task's `local/`, in its folder, and then, for a bare name, on its `PATH`.
pub(super) fn find_program(name: &str, task_dir: &Path, env: &Texts) -> Option<PathBuf> {
    let own = [task_dir.join("local").join(name), task_dir.join(name)].into_iter().find(|path| path.is_file());
    let path = env.get("PATH").map_or(DEFAULT_PATH, String::as_str).split(':').filter(|_| !name.contains('/'));
    let runnable =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    own.or_else(|| path.map(|dir| task_dir.join(dir).join(name)).find(runnable))
}

fn not_found(command: &str) -> String {
    match command {
        _ if command.starts_with('/') => format!("there is no file {command:?} on this node"),
        _ => format!("{command:?} is neither in the task's folder nor on its PATH"),
    }
}

fn sighting(run: Run) -> TaskStatus {
    let end = |exit| match exit {
        drover_supervisor::Exit::Code(code) => End::Exited(Exit::Code(code)),
        drover_supervisor::Exit::Signal(signal) => End::Exited(Exit::Signal(signal)),
        drover_supervisor::Exit::Orphaned | drover_supervisor::Exit::Rebooted => End::Exited(Exit::Unknown),
        drover_supervisor::Exit::OutOfMemory => End::Exited(Exit::OutOfMemory),
        drover_supervisor::Exit::NoProgram(name) => End::Hopeless(TaskEventKind::DriverFailed(format!(
            "{name:?} is neither in the task's folders nor on its PATH"
        ))),
        drover_supervisor::Exit::NotStarted(why) => End::NotStarted(why),
    };
    let ending = |ended: drover_supervisor::Ended| match end(ended.exit) {
        End::Exited(exit) if ended.expired => (ended.at.into(), End::Expired(Some(exit))),
        _ if ended.expired => (ended.at.into(), End::Expired(None)),
        end => (ended.at.into(), end),
    };
    TaskStatus {
        attempt: run.attempt,
        started: run.started.map(|started| started.at.into()),
        ended: run.ended.map(ending),
        dropping: run.dropping,
    }
}
