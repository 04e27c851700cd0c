//! The `exec` and `java` drivers: a process of the supervisor's, in a sandbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_model::event::TaskEventKind;
use drover_model::isolation::ExecPlugin;
use drover_model::job::interpolate::Scope;
use drover_model::job::{ExecConfig, FieldPath, NamespaceMode, Propagation, Signal};
use drover_model::node::DriverHealth;
use drover_model::privilege::{Capabilities, Privilege};
use drover_supervisor::{Bind, Command, ConnectionState, Exit, Launch, Limits, Sandbox, Supervisor};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};

use super::java::Java;
use super::raw_exec::{self, RawExec};
use super::{Driver, Exec, Isolation, Offer, Setup, Usage};
use crate::account::Account;
use crate::blocking::blocking;
use crate::config::Config;
use crate::ground::Names;
use crate::lifecycle::TaskStatus;

const REHEARSAL_TIME_MAX: Duration = Duration::from_secs(20);
const REHEARSAL_LIMITS: Limits = Limits { cpu_mhz: Some(100), memory_bytes: 64 << 20, reserved_bytes: 64 << 20 };
/// They may be mounts of their own, or links that lead out of the system's folders.
const NETWORK_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

#[derive(Clone)]
pub(super) struct Isolated {
    /// Once a task has started, it is a process like any other.
    processes: RawExec,
    /// Or why the driver is off.
    rules: Result<Rules, String>,
    java: Option<Java>,
}

#[derive(Clone)]
struct Rules {
    plugin: ExecPlugin,
    system: BTreeMap<PathBuf, PathBuf>,
    hidden: Vec<PathBuf>,
    denied_users: Vec<String>,
    /// Where the roots of rehearsals go.
    rehearsals: PathBuf,
}

impl Isolated {
    pub(super) fn exec(supervisor: Supervisor, config: &Config) -> Self {
        Self::new(supervisor, config, &config.isolation.exec)
    }

    fn new(supervisor: Supervisor, config: &Config, plugin: &Option<ExecPlugin>) -> Self {
        let own = [&config.state_dir, &config.alloc_dir, &config.volumes_dir];
        let rules = match plugin.clone() {
            None => Err("the node's driver.allowlist or driver.denylist leaves it out".into()),
            Some(_) if !rustix::process::geteuid().is_root() => Err("the agent does not run as root".into()),
            Some(plugin) => Ok(Rules {
                plugin,
                system: config.isolation.system.clone(),
                hidden: config.private.iter().chain(own).cloned().collect(),
                denied_users: config.isolation.denied_users.clone(),
                rehearsals: config.state_dir.join("rehearsals"),
            }),
        };
        Self { processes: RawExec { supervisor, settings: None }, rules, java: None }
    }

    pub(super) fn java(supervisor: Supervisor, config: &Config) -> Self {
        let mut driver = Self::new(supervisor, config, &config.isolation.java);
        driver.java = driver.rules.is_ok().then(Java::find).flatten();
        match (&mut driver.rules, &driver.java) {
            (Ok(_), None) => driver.rules = Err("there is no `java` on the agent's PATH".into()),
            (Ok(rules), Some(java)) if !rules.system.keys().any(|folder| java.home.starts_with(folder)) => {
                rules.system.insert(java.home.clone(), java.home.clone());
            }
            _ => {}
        }
        driver
    }

    /// The task's process, still without its program and arguments.
    fn context(&self, setup: &Setup, scope: &mut Scope<'_>, config: &ExecConfig) -> Result<Command, String> {
        let rules = self.rules.as_ref().map_err(|why| format!("{} is off: {why}", setup.task.driver))?;
        raw_exec::check_user(&rules.plugin.denied_uids, &rules.plugin.denied_gids, setup.user.as_ref())?;
        if let Some(name) = rules
            .denied_users
            .iter()
            .find(|name| Account::find(name).map(|it| it.user.uid) == setup.user.as_ref().map(|it| it.uid))
        {
            return Err(format!("the user {name} is in this node's user.denylist"));
        }
        let granted = self.offer().permits;
        if let Some((_, permit)) = setup.task.privileges().iter().find(|(_, permit)| !granted.contains(permit)) {
            return Err(format!("this node does not allow {permit}"));
        }
        let capabilities = Capabilities::new(&config.cap_add, &config.cap_drop).map_err(|error| error.to_string())?;
        let dir = scope
            .fill_strict(config.work_dir.as_deref().unwrap_or("/"))
            .map_err(|error| format!("work_dir: {error}"))?;
        let is_own = |mode: Option<NamespaceMode>, default| mode.unwrap_or(default) == NamespaceMode::Private;
        let sandbox = Sandbox {
            binds: binds(setup, scope)?,
            own_pids: is_own(config.pid_mode, rules.plugin.pid_mode),
            own_ipc: is_own(config.ipc_mode, rules.plugin.ipc_mode),
            hostname: setup.hostname(scope)?,
            capabilities: capabilities.effective(&granted).iter().map(|capability| 1 << capability.number()).sum(),
            ..sandbox(rules, setup.folders.task(&setup.task.name))
        };
        Ok(Command {
            env: scope.environment().iter().map(|(name, value)| (name.into(), value.into())).collect(),
            dir: Path::new("/").join(dir.expose()),
            shown_dir: config.work_dir.as_ref().map(|_| dir.to_string()),
            limits: Some(setup.limits()),
            user: setup.user.clone(),
            cores: setup.work.cores(&setup.task),
            network: setup.netns(),
            sandbox: Some(sandbox),
            ..Command::default()
        })
    }

    /// Only a start that goes through every step can tell whether the machine allows them all.
    async fn rehearse(supervisor: Supervisor, rules: Rules) -> Result<(), String> {
        let key = format!("rehearsal-{:x}", fastrand::u64(..));
        let root = rules.rehearsals.join(&key);
        std::fs::create_dir_all(&root).map_err(|error| format!("cannot make {}: {error}", root.display()))?;
        let sandbox = Some(sandbox(&rules, root.clone()));
        let command = Command { dir: "/".into(), sandbox, limits: Some(REHEARSAL_LIMITS), ..Command::default() };
        let ended = tokio::time::timeout(REHEARSAL_TIME_MAX, async {
            supervisor.start(Launch { key: key.clone(), attempt: 1, command, logs: None }).await;
            let mut runs = supervisor.watch(&key).await;
            let ended =
                runs.wait_for(|run| run.as_ref().is_some_and(|run| run.ended.is_some())).await.ok()?.clone()?.ended;
            supervisor.forget(&key).await;
            ended
        });
        let exit = ended.await.ok().flatten().map(|ended| ended.exit);
        blocking(move || std::fs::remove_dir_all(root)).await.ok();
        match exit {
            Some(Exit::Code(0)) => Ok(()),
            Some(Exit::NotStarted(why)) => Err(format!("tasks cannot be isolated here: {why}")),
            _ => Err("a trial of its isolation did not end well".into()),
        }
    }
}

fn sandbox(rules: &Rules, root: PathBuf) -> Sandbox {
    let system = rules.system.iter().filter(|(source, _)| source.exists());
    Sandbox {
        root,
        system: system.map(|(source, target)| read_only(source, target)).collect(),
        binds: Vec::new(),
        hidden: rules.hidden.iter().flat_map(|path| path.canonicalize()).collect(),
        own_pids: true,
        own_ipc: true,
        hostname: None,
        capabilities: 0,
    }
}

fn read_only(source: &Path, target: &Path) -> Bind {
    Bind { source: source.into(), target: target.into(), shown: None, read_only: true, follows_mounts: false }
}

fn binds(setup: &Setup, scope: &mut Scope<'_>) -> Result<Vec<Bind>, String> {
    let mut binds = vec![Bind { read_only: false, ..read_only(&setup.folders.shared(), Path::new("/alloc")) }];
    binds.extend(setup.mounts(scope, &Names::default())?.into_iter().map(|mount| Bind {
        source: mount.source,
        target: mount.target,
        shown: mount.written_target,
        read_only: mount.read_only,
        follows_mounts: mount.propagation != Propagation::Private,
    }));
    for file in NETWORK_FILES.map(Path::new) {
        if file.exists() && !binds.iter().any(|bind| file.starts_with(&bind.target)) {
            binds.push(read_only(file, file));
        }
    }
    Ok(binds)
}

fn read_config(setup: &Setup) -> Result<ExecConfig, String> {
    ExecConfig::of(&setup.task, &FieldPath::root()).map_err(raw_exec::listed)
}

impl Driver for Isolated {
    fn health(&self) -> BoxStream<'static, DriverHealth> {
        let (supervisor, rules) = match &self.rules {
            Ok(rules) => (self.processes.supervisor.clone(), rules.clone()),
            Err(why) => return stream::iter([DriverHealth::Unusable(why.clone())]).boxed(),
        };
        let links = super::values(supervisor.link());
        let verdicts = links.filter_map(move |link| match link {
            ConnectionState::Connecting => async { None }.boxed(),
            ConnectionState::Failing(why) => {
                async move { Some(Err(format!("the keeper does not start: {why}"))) }.boxed()
            }
            ConnectionState::Up(_) => Self::rehearse(supervisor.clone(), rules.clone()).map(Some).boxed(),
        });
        verdicts.map(|verdict| verdict.map_or_else(DriverHealth::Unusable, |()| DriverHealth::Healthy)).boxed()
    }

    fn offer(&self) -> Offer {
        let Ok(Rules { plugin: rules, .. }) = &self.rules else { return Offer::default() };
        let shares = rules.privileged || [rules.pid_mode, rules.ipc_mode] == [NamespaceMode::Host; 2];
        let permits = rules
            .capabilities
            .iter()
            .copied()
            .map(Privilege::Capability)
            .chain(shares.then_some(Privilege::Privileged));
        Offer { attributes: self.java.iter().flat_map(Java::attributes).collect(), permits: permits.collect() }
    }

    fn isolation(&self) -> Isolation {
        Isolation::Root
    }

    fn plan(
        &self,
        setup: &Setup,
        scope: &mut Scope<'_>,
        attempt: u64,
    ) -> Result<BoxFuture<'static, TaskStatus>, TaskEventKind> {
        let config = read_config(setup).map_err(TaskEventKind::SetupFailed)?;
        let context = self.context(setup, scope, &config).map_err(TaskEventKind::SetupFailed)?;
        let (program, args) = raw_exec::fill_words(scope, &config.command, &config.args)?;
        if program.expose().is_empty() {
            return Err(TaskEventKind::SetupFailed("its command is empty".into()));
        }
        setup.make_folders().map_err(TaskEventKind::SetupFailed)?;
        let shown_program = Some(program.to_string());
        let program = self.java.as_ref().map_or(program.into_exposed().into(), |java| java.program.clone());
        Ok(self.processes.launch(setup, Command { program, shown_program, args, ..context }, attempt))
    }

    fn follow(&self, key: String) -> BoxStream<'static, Option<TaskStatus>> {
        self.processes.follow(key)
    }

    fn signal(&self, key: String, attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        self.processes.signal(key, attempt, signal)
    }

    fn usage(&self, key: String) -> BoxFuture<'static, Option<Usage>> {
        self.processes.usage(key)
    }

    fn kill(&self, key: String) -> BoxFuture<'static, ()> {
        self.processes.kill(key)
    }

    fn exec(&self, setup: Setup, words: Vec<String>) -> BoxFuture<'static, Result<Exec, String>> {
        let driver = self.clone();
        Box::pin(async move {
            let (driver, setup, context) = blocking(move || {
                let context = driver.context(&setup, &mut setup.scope()?, &read_config(&setup)?)?;
                Ok::<_, String>((driver, setup, context))
            })
            .await?;
            let (program, args) = words.split_first().ok_or("no command was given")?;
            driver.processes.beside(&setup, Command { program: program.into(), ..context }, args).await
        })
    }

    /// The supervisor's tasks are all listed as `raw_exec`'s.
    fn keys(&self) -> BoxFuture<'static, Vec<String>> {
        Box::pin(async { Vec::new() })
    }

    fn forget(&self, key: String) -> BoxFuture<'static, ()> {
        self.processes.forget(key)
    }
}
