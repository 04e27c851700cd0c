//! What drivers share whose tasks are processes of the supervisor.
//!
//! Such a driver turns a [`TaskConfig`] into a [`Command`], and leaves the rest to [`Processes`].

mod policy;
mod usage;

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use drover_fs::blocking;
use drover_model::alloc::event::{Exit, TaskEventKind};
use drover_model::job::{Signal, Texts};
pub use drover_supervisor::{Command, Supervisor};
use drover_supervisor::{ConnectionState, Deadline, Ended, Launch, ProcessSetup, Run, Started};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};

pub use self::policy::{DeniedUser, RawExecPolicy, check_user};
use crate::runtime::watch_stream;
use crate::{
    DriverError, Exec, ExecRequest, Fingerprint, StartFuture, TaskConfig, TaskEnd, TaskKey, TaskStatus, Usage,
};

/// The `PATH` of a task whose environment has none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Runs tasks as processes of the supervisor. Each method does the work of the [`crate::Driver`] method of its name.
#[derive(Clone)]
pub struct Processes {
    pub supervisor: Supervisor,
}

impl Processes {
    /// Healthy unless the supervisor cannot be started.
    pub fn fingerprint(&self) -> BoxStream<'static, Fingerprint> {
        let fingerprint = |state| match state {
            ConnectionState::Failing(cause) => supervisor_down(&cause),
            ConnectionState::Connecting | ConnectionState::Up(_) => Fingerprint::healthy(),
        };
        watch_stream(self.supervisor.connection_state()).map(fingerprint).boxed()
    }

    /// The future for [`crate::Driver::prepare`] to return.
    pub fn start(&self, task: &TaskConfig, attempt: u64, command: Command) -> StartFuture {
        let launch = Launch { key: task.key().to_string(), attempt, command, logs: task.log_files() };
        let supervisor = self.supervisor.clone();
        Box::pin(async move { task_status(supervisor.start(launch).await) })
    }

    pub fn watch(&self, key: &TaskKey) -> BoxStream<'static, Option<TaskStatus>> {
        let runs = self.call(key, |supervisor, key| async move { watch_stream(supervisor.watch(key.as_str()).await) });
        runs.flatten_stream().map(|run| run.map(task_status)).boxed()
    }

    pub fn signal(&self, key: &TaskKey, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.call(key, |supervisor, key| async move { supervisor.signal(key.as_str(), attempt, signal.number()).await })
    }

    pub fn kill(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        self.call(key, |supervisor, key| async move { supervisor.kill(key.as_str()).await })
    }

    pub fn set_deadline(&self, key: &TaskKey, deadline: Option<Deadline>) {
        self.supervisor.set_deadline(key.as_str(), deadline);
    }

    pub fn destroy(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        self.call(key, |supervisor, key| async move { supervisor.forget(key.as_str()).await })
    }

    /// The keys of all the supervisor's processes, whichever driver started them. So one driver lists them for all.
    pub fn task_keys(&self) -> BoxFuture<'static, Vec<TaskKey>> {
        let supervisor = self.supervisor.clone();
        Box::pin(async move { supervisor.keys().await.iter().map(|key| TaskKey::from_stored(key)).collect() })
    }

    pub fn usage(&self, key: &TaskKey) -> BoxFuture<'static, Option<Usage>> {
        self.call(key, |supervisor, key| async move {
            let started = running(&supervisor, &key).await?;
            Some(blocking(move || usage::measure(&started.tracker)).await)
        })
    }

    /// Prepares one more process for a running task, in the task's namespaces and cgroups.
    ///
    /// `command_for` gets the task and the name of the requested program, and may block. It returns what the task itself
    /// would be started with, but for that program and without arguments.
    pub fn exec(
        &self,
        request: ExecRequest,
        command_for: impl FnOnce(&TaskConfig, &str) -> Result<Command, DriverError> + Send + 'static,
    ) -> BoxFuture<'static, Result<Exec, DriverError>> {
        let ExecRequest { key, command: words, task } = request;
        self.call(&key, |supervisor, key| async move {
            let task = task?;
            let (program, args) = words.split_first().ok_or(DriverError::NoCommand)?;
            let program = program.clone();
            let command = blocking(move || command_for(&task, &program)).await?;
            let started = running(&supervisor, &key).await;
            let started = started.ok_or_else(|| DriverError::NotRunning { task: key.task_name().to_owned() })?;
            let setup = ProcessSetup::for_exec(&command, &started).map_err(DriverError::setup)?;
            let mut child = tokio::process::Command::new(command.program);
            child.args(args).env_clear().envs(command.env);
            // SAFETY: `enter` makes only system calls, as a child between fork and exec must.
            unsafe { child.pre_exec(move || setup.enter()) };
            Ok(Exec::Local(Box::new(child)))
        })
    }

    fn call<T, F>(&self, key: &TaskKey, call: impl FnOnce(Supervisor, TaskKey) -> F) -> BoxFuture<'static, T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        call(self.supervisor.clone(), key.clone()).boxed()
    }
}

/// The fingerprint of a driver whose supervisor cannot be started.
pub fn supervisor_down(cause: &dyn std::fmt::Display) -> Fingerprint {
    Fingerprint::unusable(format_args!("the supervisor (`drover keeper`) does not start: {cause}"))
}

async fn running(supervisor: &Supervisor, key: &TaskKey) -> Option<Started> {
    let run = supervisor.watch(key.as_str()).await.borrow().clone();
    run.filter(|run| run.ended.is_none())?.started
}

/// Variables in the form that a [`Command`] takes.
pub fn command_env(env: Texts) -> Vec<(OsString, OsString)> {
    env.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// Looks for a program in the task's `local/`, then in its directory, and then, for a bare name, on its `PATH`.
/// This call blocks.
pub fn find_program(name: &str, task_dir: &Path, env: &Texts) -> Option<PathBuf> {
    let own = [task_dir.join("local").join(name), task_dir.join(name)].into_iter().find(|path| path.is_file());
    if own.is_some() || name.contains('/') {
        return own;
    }
    let is_executable =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    let search_path = env.get("PATH").map_or(DEFAULT_PATH, String::as_str);
    search_path.split(':').map(|dir| task_dir.join(dir).join(name)).find(is_executable)
}

fn task_status(run: Run) -> TaskStatus {
    TaskStatus {
        attempt: run.attempt,
        started: run.started.map(|started| started.at.into()),
        ended: run.ended.map(|ended| (ended.at.into(), task_end(ended))),
        log_error: run.log_error,
        limit_error: run.limit_error,
    }
}

fn task_end(ended: Ended) -> TaskEnd {
    use drover_supervisor::Exit as ProcessExit;

    let end = match ended.exit {
        ProcessExit::Code(code) => TaskEnd::Exited(Exit::Code(code)),
        ProcessExit::Signal(signal) => TaskEnd::Exited(Exit::Signal(signal)),
        ProcessExit::Orphaned | ProcessExit::Rebooted => TaskEnd::Exited(Exit::Unknown),
        ProcessExit::OutOfMemory => TaskEnd::Exited(Exit::OutOfMemory),
        ProcessExit::NoProgram(name) => TaskEnd::Unrecoverable(TaskEventKind::DriverFailed(format!(
            "{name:?} is neither in the task's folders nor on its PATH"
        ))),
        ProcessExit::NotStarted(reason) => TaskEnd::NotStarted(reason),
    };
    match end {
        TaskEnd::Exited(exit) if ended.expired => TaskEnd::Expired(Some(exit)),
        _ if ended.expired => TaskEnd::Expired(None),
        end => end,
    }
}
