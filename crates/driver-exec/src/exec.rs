//! The `exec` and `java` drivers: a process of the supervisor's, in a sandbox.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use drover_driver::process::{Command, DeniedUser, Processes, Supervisor, check_user, command_env, supervisor_down};
use drover_driver::runtime::watch_stream;
use drover_driver::{
    Account, ConfigError, Deadline, Driver, DriverError, Exec, ExecRequest, Fingerprint, NetworkFileError, StartFuture,
    TaskConfig, TaskKey, TaskStatus, Usage,
};
use drover_model::isolation::{ExecPlugin, Isolation};
use drover_model::job::{EXEC, ExecConfig, FieldPath, JAVA, NamespaceMode, Signal};
use drover_model::privilege::{CapabilityRequest, Privilege, UnknownCapability};
use drover_supervisor::{ConnectionState, Sandbox};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};

use crate::java::Java;
use crate::probe::probe;
use crate::sandbox::{SystemView, task_binds};

/// The directory of the node's state that holds the roots of probes.
const PROBE_DIR: &str = "rehearsals";

/// What the `exec` and `java` drivers take from their node's settings.
#[derive(Debug, Clone, Copy)]
pub struct ExecSettings<'a> {
    pub isolation: &'a Isolation,
    /// What no task may see: the node's state, its allocations and volumes, and the agent's other private files.
    pub hidden: &'a [PathBuf],
    /// The directory for the node's own records.
    pub state_dir: &'a Path,
}

/// Why the driver starts nothing on this node.
#[derive(Debug, Clone, Copy, thiserror::Error)]
enum Disabled {
    #[error("the node's driver.allowlist or driver.denylist leaves it out")]
    NotAllowed,
    #[error("the agent does not run as root")]
    NotRoot,
    #[error("there is no `java` on the agent's PATH")]
    NoJava,
}

#[derive(Debug, thiserror::Error)]
enum SetupError {
    #[error("{driver} is off: {reason}")]
    Disabled { driver: &'static str, reason: Disabled },
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    DeniedId(#[from] DeniedUser),
    #[error("the user {name} is in this node's user.denylist")]
    DeniedUser { name: String },
    #[error("this node does not allow {0}")]
    NotGranted(Privilege),
    #[error(transparent)]
    Capability(#[from] UnknownCapability),
    #[error(transparent)]
    NetworkFile(#[from] NetworkFileError),
    #[error("its command is empty")]
    EmptyCommand,
}

/// Runs a task as a process in a sandbox, whose root is the task's directory.
#[derive(Clone)]
pub struct ExecDriver {
    name: &'static str,
    processes: Processes,
    policy: Result<Arc<Policy>, Disabled>,
}

/// How a driver that is on runs its tasks.
struct Policy {
    plugin: ExecPlugin,
    system: SystemView,
    denied_users: Vec<String>,
    probe_dir: PathBuf,
    /// Set for the `java` driver.
    java: Option<Java>,
}

impl ExecDriver {
    /// The `exec` driver.
    pub fn exec(supervisor: Supervisor, settings: ExecSettings<'_>) -> Self {
        let policy = Policy::new(settings, settings.isolation.exec.as_ref());
        Self { name: EXEC, processes: Processes { supervisor }, policy: policy.map(Arc::new) }
    }

    /// The `java` driver.
    pub fn java(supervisor: Supervisor, settings: ExecSettings<'_>) -> Self {
        let policy = Policy::new(settings, settings.isolation.java.as_ref()).and_then(Policy::with_java);
        Self { name: JAVA, processes: Processes { supervisor }, policy: policy.map(Arc::new) }
    }

    fn policy(&self) -> Result<&Policy, SetupError> {
        self.policy.as_deref().map_err(|&reason| SetupError::Disabled { driver: self.name, reason })
    }
}

impl Policy {
    fn new(settings: ExecSettings<'_>, plugin: Option<&ExecPlugin>) -> Result<Self, Disabled> {
        let plugin = plugin.ok_or(Disabled::NotAllowed)?;
        if !rustix::process::geteuid().is_root() {
            return Err(Disabled::NotRoot);
        }
        Ok(Self {
            plugin: plugin.clone(),
            system: SystemView { dirs: settings.isolation.chroot_env.clone(), hidden: settings.hidden.to_vec() },
            denied_users: settings.isolation.denied_users.clone(),
            probe_dir: settings.state_dir.join(PROBE_DIR),
            java: None,
        })
    }

    fn with_java(mut self) -> Result<Self, Disabled> {
        let java = Java::find().ok_or(Disabled::NoJava)?;
        if !self.system.dirs.keys().any(|dir| java.home.starts_with(dir)) {
            self.system.dirs.insert(java.home.clone(), java.home.clone());
        }
        Ok(Self { java: Some(java), ..self })
    }

    fn privileges(&self) -> BTreeSet<Privilege> {
        let plugin = &self.plugin;
        let may_share_namespaces = plugin.privileged || [plugin.pid_mode, plugin.ipc_mode] == [NamespaceMode::Host; 2];
        let capabilities = plugin.capabilities.iter().copied().map(Privilege::Capability);
        capabilities.chain(may_share_namespaces.then_some(Privilege::Privileged)).collect()
    }

    /// The driver's fingerprint with the supervisor in this state. `None` while it is connecting.
    async fn fingerprint(&self, supervisor: &Supervisor, state: ConnectionState) -> Option<Fingerprint> {
        let health = match state {
            ConnectionState::Connecting => return None,
            ConnectionState::Failing(cause) => supervisor_down(&cause),
            ConnectionState::Up(_) => match probe(supervisor, &self.system, &self.probe_dir).await {
                Ok(()) => Fingerprint::healthy(),
                Err(error) => Fingerprint::unusable(error),
            },
        };
        let attributes = self.java.as_ref().map(|java| java.attributes.clone()).unwrap_or_default();
        Some(Fingerprint { attributes, privileges: self.privileges(), ..health })
    }

    fn read_config(&self, task: &TaskConfig) -> Result<ExecConfig, ConfigError> {
        let read = if self.java.is_some() { ExecConfig::read_java } else { ExecConfig::read };
        read(task.config.written(), &FieldPath::root()).map_err(ConfigError::Invalid)
    }

    /// This call may block.
    fn check_user(&self, task: &TaskConfig) -> Result<(), SetupError> {
        check_user(&self.plugin.denied_uids, &self.plugin.denied_gids, task.user.as_ref())?;
        let uid = task.user.as_ref().map(|user| user.uid);
        let is_tasks_user = |name: &&String| Account::find(name).map(|account| account.user.uid) == uid;
        match self.denied_users.iter().find(is_tasks_user) {
            Some(name) => Err(SetupError::DeniedUser { name: name.clone() }),
            None => Ok(()),
        }
    }

    /// What the task's own process has in common with a command that runs inside it: all but program and arguments.
    /// This call blocks.
    fn base_command(&self, task: &TaskConfig, config: &ExecConfig) -> Result<Command, SetupError> {
        self.check_user(task)?;
        let granted = self.privileges();
        if let Some((_, privilege)) = config.privileges().into_iter().find(|(_, asked)| !granted.contains(asked)) {
            return Err(SetupError::NotGranted(privilege));
        }
        let capabilities = CapabilityRequest::new(&config.cap_add, &config.cap_drop)?.effective(&granted);
        let dir = task.config.fill_strict("work_dir", config.work_dir.as_deref().unwrap_or("/"))?;
        let sandbox = Sandbox {
            binds: task_binds(task)?,
            own_pids: config.pid_mode.unwrap_or(self.plugin.pid_mode) == NamespaceMode::Private,
            own_ipc: config.ipc_mode.unwrap_or(self.plugin.ipc_mode) == NamespaceMode::Private,
            hostname: task.hostname().map(str::to_owned),
            capabilities: capabilities.iter().map(|capability| 1 << capability.number()).sum(),
            ..self.system.sandbox(task.dirs.task.clone())
        };
        let mut user = task.user.clone();
        if let Some(user) = &mut user {
            user.groups.extend(&task.supplementary_groups);
        }
        Ok(Command {
            env: command_env(task.env.clone()),
            dir: Path::new("/").join(dir.expose()),
            shown_dir: config.work_dir.clone(),
            limits: Some(task.resources.limits()),
            user,
            cores: task.resources.cores.clone(),
            network: task.network_namespace(),
            sandbox: Some(sandbox),
            ..Command::default()
        })
    }

    /// The task's own process. The supervisor looks for its program inside the sandbox. This call blocks.
    fn task_command(&self, task: &TaskConfig) -> Result<Command, SetupError> {
        let config = self.read_config(task)?;
        let base = self.base_command(task, &config)?;
        let program = task.config.fill_strict("command", &config.command)?;
        let args = task.config.fill_args("args", &config.args)?;
        // The supervisor would take an empty program for a probe, and report success.
        if program.expose().is_empty() {
            return Err(SetupError::EmptyCommand);
        }
        let program = self.java.as_ref().map_or_else(|| program.expose().into(), |java| java.program.clone());
        Ok(Command { program, shown_program: Some(config.command), args, ..base })
    }

    /// A command that runs inside the task. This call blocks.
    fn exec_command(&self, task: &TaskConfig, program: &str) -> Result<Command, SetupError> {
        Ok(Command { program: program.into(), ..self.base_command(task, &self.read_config(task)?)? })
    }
}

impl Driver for ExecDriver {
    fn name(&self) -> &'static str {
        self.name
    }

    fn fingerprint(&self) -> BoxStream<'static, Fingerprint> {
        let policy = match &self.policy {
            Ok(policy) => policy.clone(),
            Err(reason) => return stream::iter([Fingerprint::unusable(reason)]).boxed(),
        };
        let supervisor = self.processes.supervisor.clone();
        let fingerprints = watch_stream(supervisor.connection_state()).filter_map(move |state| {
            let policy = policy.clone();
            let supervisor = supervisor.clone();
            async move { policy.fingerprint(&supervisor, state).await }
        });
        fingerprints.boxed()
    }

    fn prepare(&self, task: &TaskConfig, attempt: u64) -> Result<StartFuture, DriverError> {
        let command = self.policy().and_then(|policy| policy.task_command(task)).map_err(DriverError::setup)?;
        Ok(self.processes.start(task, attempt, command))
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

    fn usage(&self, key: &TaskKey) -> BoxFuture<'static, Option<Usage>> {
        self.processes.usage(key)
    }

    fn exec(&self, request: ExecRequest) -> BoxFuture<'static, Result<Exec, DriverError>> {
        let driver = self.clone();
        self.processes.exec(request, move |task, program| {
            driver.policy().and_then(|policy| policy.exec_command(task, program)).map_err(DriverError::setup)
        })
    }
}

#[cfg(test)]
mod tests {
    use drover_driver::{DriverConfig, GroupNetwork, User};
    use drover_model::{AllocId, JobKey};
    use serde_json::{Value, json};

    use super::*;

    fn policy() -> Policy {
        Policy {
            plugin: ExecPlugin::default(),
            system: SystemView { dirs: Isolation::default().chroot_env, hidden: Vec::new() },
            denied_users: vec!["root".into()],
            probe_dir: PathBuf::new(),
            java: None,
        }
    }

    fn task(dir: &Path, uid: u32, config: Value) -> TaskConfig {
        let mut task = TaskConfig::new(AllocId::from_bits(1), JobKey::new("default", "j"), "t", dir);
        task.config = DriverConfig::literal(serde_json::from_value(config).unwrap());
        task.user = Some(User { uid, gid: uid, groups: Vec::new() });
        task
    }

    #[test]
    fn a_task_is_refused_what_its_node_does_not_grant() {
        let refusal =
            |uid, config| policy().task_command(&task("/nowhere".as_ref(), uid, config)).err().unwrap().to_string();
        assert_eq!(refusal(0, json!({ "command": "id" })), "the user root is in this node's user.denylist");
        assert_eq!(
            refusal(1, json!({ "command": "id", "pid_mode": "host" })),
            "this node does not allow privileged access"
        );
        assert_eq!(
            refusal(1, json!({ "command": "id", "cap_add": ["setuid"] })),
            "this node does not allow the capability setuid"
        );
    }

    #[test]
    fn a_task_in_its_groups_network_gets_its_own_hosts_file() {
        let dir = tempfile::tempdir().unwrap();
        let mut task = task(dir.path(), 1, json!({ "command": "id" }));
        let address = Some([10, 0, 0, 2].into());
        task.network =
            Some(GroupNetwork { namespace: dir.path().join("netns"), address, hostname: Some("shop".into()) });
        let sandbox = policy().task_command(&task).unwrap().sandbox.unwrap();
        let hosts: Vec<_> = sandbox.binds.iter().filter(|bind| bind.target == Path::new("/etc/hosts")).collect();
        assert_eq!(hosts.len(), 1);
        assert!(std::fs::read_to_string(&hosts[0].source).unwrap().ends_with("10.0.0.2 shop\n"));
    }
}
