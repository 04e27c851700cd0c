//! What every driver needs of a task before it starts: its variables, its user and its folders.

use std::path::PathBuf;
use std::sync::Arc;

use drover_model::Facts;
use drover_model::job::interpolate::{self, Filled, Inputs, Scope, Secrets};
use drover_model::job::{DOCKER, EXEC, JAVA, Task, Texts};
use drover_model::node::NodeInfo;
use drover_supervisor::{Limits, Logs, User};

use super::Isolation;
use crate::account::Account;
use crate::allocation::Allocation;
use crate::environment;
use crate::folders::{Folders, Users};
use crate::ground::{self, Mount, Names, NetworkNamespace};
use crate::redact::Redactor;

/// Where a task with a root of its own finds its folders.
const INNER_FOLDERS: [(&str, &str); 3] =
    [("NOMAD_ALLOC_DIR", "/alloc"), ("NOMAD_TASK_DIR", "/local"), ("NOMAD_SECRETS_DIR", "/secrets")];

/// Whom a task with a root of its own runs as, unless it says.
const UNPRIVILEGED: &str = "nobody";
/// The kernel's limit.
const HOSTNAME_BYTES_MAX: usize = 64;
const SECRETS_SIZE: drover_model::Mib = drover_model::Mib(1);

/// Errors are for the task's events, and hold no filled-in value.
pub(crate) struct Setup {
    pub work: Arc<Allocation>,
    pub task: Task,
    pub folders: Folders,
    pub plot: NetworkNamespace,
    pub info: Arc<NodeInfo>,
    /// Whom to switch to; `None` when the task runs as the agent does.
    pub user: Option<User>,
    /// Whether its job may use the node's own credentials.
    pub is_trusted: bool,
    node: Facts<Arc<NodeInfo>>,
    inherited: Texts,
    given: Texts,
    meta: Texts,
    /// Those of `given` that its `env` templates set.
    rendered: Vec<String>,
    held: crate::held::TaskSecrets,
}

impl Setup {
    /// It may block.
    pub(crate) fn new(
        work: Arc<Allocation>,
        task: &str,
        node: Arc<NodeInfo>,
        inherited: Texts,
        folders: Folders,
        plot: NetworkNamespace,
        isolation: Isolation,
    ) -> Result<Self, String> {
        let task = work.group().task(task).ok_or_else(|| format!("the group has no task {task:?}"))?.clone();
        let (given, meta) = (environment::given(&work, &task, &node, &folders), work.job.meta_of(work.group(), &task));
        let mut setup = Self {
            work,
            task,
            folders,
            plot,
            info: node.clone(),
            user: None,
            is_trusted: false,
            node: Facts::new(node),
            inherited,
            given,
            meta,
            rendered: Vec::new(),
            held: Default::default(),
        };
        if isolation != Isolation::None {
            setup.inherited.clear();
            setup.given.extend(INNER_FOLDERS.map(|(name, path)| (name.into(), path.into())));
        }
        if setup.task.driver == DOCKER {
            setup.given.extend(super::docker::mapped_ports(&setup.task));
        }
        if isolation == Isolation::Root {
            setup.inherited.insert("PATH".into(), super::raw_exec::DEFAULT_PATH.into());
        }
        if let Some(address) = setup.netns().and_then(|_| setup.plot.address()) {
            setup.given.extend(environment::inside(&setup.given, address));
        }
        if setup.task.templates.iter().any(|template| template.env) {
            setup = setup.provisional();
        }
        if let Some(name) = setup.task.user.as_ref().filter(|name| !name.is_empty() && isolation != Isolation::Image) {
            let name = setup.scope()?.fill_strict(name).map_err(|error| format!("user: {error}"))?;
            setup.run_as(&name)?;
        } else if isolation == Isolation::Root {
            setup.run_as(&Filled::literal(UNPRIVILEGED))?;
        }
        Ok(setup)
    }

    fn run_as(&mut self, name: &Filled) -> Result<(), String> {
        let account = Account::find(name.expose()).ok_or_else(|| format!("this node has no user {name:?}"))?;
        let agent = rustix::process::geteuid();
        if account.user.uid != agent.as_raw() && !agent.is_root() {
            return Err(format!("only an agent that runs as root can run a task as {name:?}"));
        }
        let own = [("HOME", &account.home), ("USER", &account.name), ("LOGNAME", &account.name)];
        self.inherited.extend(own.map(|(name, value)| (name.into(), value.clone())));
        self.user = agent.is_root().then_some(account.user);
        Ok(())
    }

    /// Without the task's own variables, for what belongs to its group.
    pub(crate) fn for_group(mut self) -> Self {
        self.meta = self.work.job.meta_of(self.work.group(), &Task::default());
        self.task.env.clear();
        self.given.retain(|name, _| !self.rendered.contains(name) && !self.held.variables.contains_key(name));
        self.task.secrets.clear();
        self.inherited.clear();
        self
    }

    /// With its tokens and secrets.
    pub(crate) fn holding(mut self, held: crate::held::TaskSecrets) -> Self {
        self.given.extend(held.variables.clone());
        Self { held, ..self }
    }

    /// With the variables of its `env` templates, which are taken literally and override those of its `env` block.
    pub(crate) fn with_rendered(mut self, variables: &Texts) -> Self {
        let written = self.work.group().task(&self.task.name).into_iter().flat_map(|task| task.env.clone());
        self.task.env = written.filter(|(name, _)| !variables.contains_key(name)).collect();
        self.rendered = variables.keys().cloned().collect();
        self.given.extend(variables.clone());
        self
    }

    /// Without those of its `env` that stand for a name which a template may yet set.
    pub(crate) fn provisional(mut self) -> Self {
        while let Some(interpolate::Error::Unset(name)) = self.resolve().err() {
            let reference = format!("${{{name}}}");
            if self.task.env.extract_if(.., |_, value| *value == reference).count() == 0 {
                break;
            }
        }
        self
    }

    pub(crate) fn scope(&self) -> Result<Scope<'_>, String> {
        self.resolve().map_err(|error| error.to_string())
    }

    fn resolve(&self) -> Result<Scope<'_>, interpolate::Error> {
        let Self { node, inherited, given, meta, task, .. } = self;
        let secrets = match &self.held.secrets {
            _ if task.secrets.is_empty() => Secrets::None,
            Some(known) => Secrets::Known(known),
            None => Secrets::Awaited,
        };
        Scope::with_secrets(Inputs { node, inherited, given, meta, env: &task.env }, secrets)
    }

    /// Its tokens, its secrets and the variables of its `env` templates, by name.
    fn secrets(&self) -> impl Iterator<Item = (&String, &String)> {
        let rendered = self.rendered.iter().filter_map(|name| self.given.get_key_value(name));
        self.held.secrets.iter().flat_map(|all| &**all).chain(&self.held.variables).chain(rendered)
    }

    /// For what other programs say about the task.
    pub(crate) fn redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        self.secrets().for_each(|(name, value)| redactor.add(value, &format!("${{{name}}}")));
        redactor
    }

    /// Its limit on memory and its share of the processors.
    pub(crate) fn limits(&self) -> Limits {
        let resources = &self.task.resources;
        let bytes = |size: drover_model::Mib| size.0.saturating_mul(1 << 20);
        let most = resources.memory_ceiling().filter(|_| self.work.placement.memory_oversubscription);
        Limits {
            cpu_mhz: Some(self.work.cpu(&self.task, &self.info).0),
            memory_bytes: bytes(most.unwrap_or(resources.memory)),
            reserved_bytes: bytes(resources.memory),
        }
    }

    /// Whether a name with this value is a token, a secret or from an `env` template, or has had one filled into it.
    pub(crate) fn is_secret(&self, name: &str, value: &str) -> bool {
        let has_reference = |written: &String| written.contains("${");
        let is_filled_in = self.task.env.get(name).is_some_and(has_reference)
            || (name.starts_with("NOMAD_META_") && self.meta.values().any(has_reference));
        self.secrets().any(|(own, secret)| own == name || is_filled_in && !secret.is_empty() && value.contains(secret))
    }

    pub(crate) fn key(&self) -> String {
        self.work.task_key(&self.task.name)
    }

    /// Where its output goes, if anywhere.
    pub(crate) fn logs(&self) -> Option<Logs> {
        let logs = &self.task.logs;
        (!logs.disabled).then(|| Logs {
            dir: self.folders.logs(),
            name: self.task.name.clone(),
            max_files: logs.max_files.into(),
            max_file_bytes: logs.max_file_size.0.saturating_mul(1 << 20),
        })
    }

    /// The namespace of its group's own network.
    pub(crate) fn netns(&self) -> Option<PathBuf> {
        self.work.group().own_network().map(|_| self.plot.namespace())
    }

    /// Its name in its group's own network.
    pub(crate) fn hostname(&self, scope: &mut Scope<'_>) -> Result<Option<String>, String> {
        let Some(network) = self.work.group().own_network() else { return Ok(None) };
        let Some(written) = &network.hostname else { return Ok(Some(self.work.id().short())) };
        let name = scope.fill_strict(written).map_err(|error| format!("hostname: {error}"))?.into_exposed();
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        if is_plain && (1..=HOSTNAME_BYTES_MAX).contains(&name.len()) {
            return Ok(Some(name));
        }
        Err(format!("hostname: {written:?} must come to 1 to {HOSTNAME_BYTES_MAX} letters, digits, `-`, `_` and `.`"))
    }

    /// Its volumes, and its own `/etc/hosts` and `/etc/resolv.conf` if it is to have them.
    pub(crate) fn mounts(&self, scope: &mut Scope<'_>, names: &Names) -> Result<Vec<Mount>, String> {
        ground::mounts(self, scope, names)
    }

    pub(crate) fn secrets_size(&self) -> drover_model::Mib {
        self.task.resources.secrets.unwrap_or(SECRETS_SIZE)
    }

    pub(crate) fn make_folders(&self) -> Result<(), String> {
        let tasks = || self.work.group().tasks.iter();
        let users = if tasks().all(|task| [EXEC, JAVA].contains(&&*task.driver)) {
            Users::Isolated
        } else if tasks().any(|task| task.user.is_some() || [DOCKER, EXEC, JAVA].contains(&&*task.driver)) {
            Users::Many
        } else {
            Users::One
        };
        let made = self.folders.make(&self.task.name, self.user.as_ref(), users);
        let made = made.and_then(|()| self.folders.keep_secrets_in_memory(&self.task.name, self.secrets_size()));
        made.map_err(|error| format!("cannot make its folders in {}: {error}", self.folders.root.display()))
    }
}
