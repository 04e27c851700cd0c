//! A task's variables and its user, as they are at one moment.

use std::path::Path;
use std::sync::Arc;

use drover_driver::process::DEFAULT_PATH;
use drover_driver::{Account, FsIsolation, Redactor, User};
use drover_model::job::interpolate::{self, Filled, Inputs, Scope, Secrets};
use drover_model::job::{Task, Texts};
use drover_model::node::NodeInfo;
use drover_model::{Facts, Mib};
use drover_storage::{AllocDir, FileAccess, OutsideTaskDir, Owner, TaskFile, TaskUsers};

use super::{AllocAdditions, AllocRef, EnvError, TaskAdditions, TaskRef, variables};

/// Where an isolated task finds its directories.
const ISOLATED_DIRS: [(&str, &str); 3] =
    [("NOMAD_ALLOC_DIR", "/alloc"), ("NOMAD_TASK_DIR", "/local"), ("NOMAD_SECRETS_DIR", "/secrets")];
/// The user of a task in a chroot that names none.
const DEFAULT_USER: &str = "nobody";
const DEFAULT_SECRETS_SIZE: Mib = Mib(1);

/// A snapshot of a task's environment. It has no `Debug`, because it holds secrets.
pub struct TaskEnv {
    pub alloc: AllocRef,
    /// The task's block, less those of its `env` that are overridden or cannot be filled in yet.
    pub task: Task,
    pub dir: AllocDir,
    /// The user to switch to. `None` if the task runs as the agent does, or from an image.
    pub user: Option<User>,
    pub isolation: FsIsolation,
    pub(super) alloc_additions: AllocAdditions,
    pub(super) node: Arc<NodeInfo>,
    facts: Facts<Arc<NodeInfo>>,
    /// From the agent and the user's account.
    inherited: Texts,
    /// From drover, hooks and `env` templates. These are taken literally.
    given: Texts,
    meta: Texts,
    /// The names in `given` that `env` templates set.
    from_templates: Vec<String>,
    additions: TaskAdditions,
}

impl TaskEnv {
    pub(super) fn new(task_ref: &TaskRef, inherited: Texts) -> Result<Self, EnvError> {
        let driver = task_ref.driver()?;
        let alloc = &task_ref.alloc;
        let task = task_ref.spec().ok_or_else(|| EnvError::NoTask(task_ref.name.clone()))?;
        let node = alloc.node();
        let dir = alloc.dir();
        let mut env = Self {
            given: variables::given(alloc, task, &node, &dir),
            meta: alloc.job.meta_of(alloc.group(), task),
            alloc: alloc.clone(),
            task: task.clone(),
            dir,
            user: None,
            isolation: driver.capabilities().fs_isolation,
            alloc_additions: alloc.additions(),
            facts: Facts::new(node.clone()),
            node,
            inherited,
            from_templates: Vec::new(),
            additions: TaskAdditions::default(),
        };
        if env.isolation != FsIsolation::None {
            env.inherited.clear();
            env.given.extend(ISOLATED_DIRS.map(|(name, path)| (name.into(), path.into())));
        }
        env.given.extend(driver.env_overrides(&task.config));
        if env.isolation == FsIsolation::Chroot {
            env.inherited.insert("PATH".into(), DEFAULT_PATH.into());
        }
        if let Some(address) = env.alloc_additions.network.as_ref().and_then(|network| network.address) {
            env.given.extend(variables::in_own_network(&env.given, address));
        }
        if task.templates.iter().any(|template| template.env) {
            env = env.without_unset();
        }
        if let Some(name) = env.user_name()? {
            let account = Account::for_task(&name)?;
            env.inherited.extend(account.env());
            env.user = account.user_to_switch_to();
        }
        Ok(env)
    }

    /// The user of the node that the task runs as, if that need not be the agent's.
    fn user_name(&self) -> Result<Option<Filled>, EnvError> {
        match (self.task.user.as_deref().filter(|name| !name.is_empty()), self.isolation) {
            (_, FsIsolation::Image) | (None, FsIsolation::None) => Ok(None),
            (None, FsIsolation::Chroot) => Ok(Some(Filled::literal(DEFAULT_USER))),
            (Some(name), _) => self.scope()?.fill_strict(name).map(Some).map_err(EnvError::in_field("user")),
        }
    }

    /// Without the task's own variables, for what belongs to its group.
    pub fn for_group(mut self) -> Self {
        self.meta = self.alloc.job.meta_of(self.alloc.group(), &Task::default());
        self.task.env.clear();
        self.given
            .retain(|name, _| !self.from_templates.contains(name) && !self.additions.variables.contains_key(name));
        self.task.secrets.clear();
        self.inherited.clear();
        self
    }

    pub(super) fn with_additions(mut self, additions: TaskAdditions) -> Self {
        self.given.extend(additions.variables.clone());
        Self { additions, ..self }
    }

    /// With the variables of the task's `env` templates, which override those of its `env` block.
    pub(crate) fn with_template_variables(mut self, variables: &Texts) -> Self {
        let written = self.alloc.group().task(&self.task.name).into_iter().flat_map(|task| task.env.clone());
        self.task.env = written.filter(|(name, _)| !variables.contains_key(name)).collect();
        self.from_templates = variables.keys().cloned().collect();
        self.given.extend(variables.clone());
        self
    }

    /// Without those of the task's `env` that stand for a name which a template may yet set.
    pub(crate) fn without_unset(mut self) -> Self {
        while let Some(interpolate::Error::Unset(name)) = self.scope().err() {
            let reference = format!("${{{name}}}");
            if self.task.env.extract_if(.., |_, value| *value == reference).count() == 0 {
                break;
            }
        }
        self
    }

    /// Resolves the variables, so that `${...}` can be filled in.
    pub fn scope(&self) -> Result<Scope<'_>, interpolate::Error> {
        let Self { facts, inherited, given, meta, task, .. } = self;
        let secrets = match &self.additions.secrets {
            _ if task.secrets.is_empty() => Secrets::None,
            Some(known) => Secrets::Known(known),
            None => Secrets::Awaited,
        };
        Scope::with_secrets(Inputs { node: facts, inherited, given, meta, env: &task.env }, secrets)
    }

    /// The task's tokens, its secrets and the variables of its `env` templates, by name.
    fn secrets(&self) -> impl Iterator<Item = (&String, &String)> {
        let from_templates = self.from_templates.iter().filter_map(|name| self.given.get_key_value(name));
        self.additions.secrets.iter().flat_map(|all| &**all).chain(&self.additions.variables).chain(from_templates)
    }

    /// Takes the task's secrets out of what other programs say about it.
    pub fn redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        for (name, value) in self.secrets() {
            redactor.add(value, &format!("${{{name}}}"));
        }
        redactor
    }

    /// Whether a variable with this value is one of the task's secrets, or has had one filled into it.
    pub(crate) fn is_secret(&self, name: &str, value: &str) -> bool {
        let has_reference = |written: &String| written.contains("${");
        let is_filled_meta = name.starts_with("NOMAD_META_") && self.meta.values().any(has_reference);
        let is_filled = is_filled_meta || self.task.env.get(name).is_some_and(has_reference);
        let holds = |secret: &str| is_filled && !secret.is_empty() && value.contains(secret);
        self.secrets().any(|(secret_name, secret)| secret_name == name || holds(secret))
    }

    pub(crate) fn secrets_size(&self) -> Mib {
        self.task.resources.secrets.unwrap_or(DEFAULT_SECRETS_SIZE)
    }

    /// A file in the task's directory or the shared one, by the path that the job gives.
    pub(crate) fn file(&self, path: &str) -> Result<TaskFile, OutsideTaskDir> {
        // A chroot has the shared directory mounted at `alloc`, which would hide a file in the task's own.
        let is_shared = self.isolation == FsIsolation::Chroot && Path::new(".").join(path).starts_with("./alloc");
        TaskFile::new(&self.dir, &self.task.name, &if is_shared { format!("/{path}") } else { path.to_owned() })
    }

    /// For a file that belongs to the task's user.
    pub(crate) fn file_access(&self, mode: u32) -> FileAccess {
        let (uid, gid) = self.user.as_ref().map_or_else(|| self.image_ids(), |user| (Some(user.uid), Some(user.gid)));
        FileAccess { mode, uid, gid }
    }

    /// The numbers in a container's `user`, as in `1500` or `1500:1500`. Only its image knows what a name stands for, and
    /// only root can give a file away.
    fn image_ids(&self) -> (Option<u32>, Option<u32>) {
        if self.task.user.is_none() || !rustix::process::geteuid().is_root() {
            return (None, None);
        }
        let user = self.scope().ok().and_then(|mut scope| self.image_user(&mut scope).ok()?);
        let mut ids = user.iter().flat_map(|user| user.split(':')).map(|id| id.parse().ok());
        (ids.next().flatten(), ids.next().flatten())
    }

    /// Makes the task's directories, unless they are there. This call blocks.
    pub fn make_dirs(&self) -> Result<(), EnvError> {
        let tasks = || self.alloc.group().tasks.iter();
        let users = if tasks().all(|task| task.capabilities().fs_isolation == FsIsolation::Chroot) {
            TaskUsers::Isolated
        } else if tasks().any(|task| task.user.is_some() || task.capabilities().is_isolated()) {
            TaskUsers::Many
        } else {
            TaskUsers::One
        };
        let failed = |cause| EnvError::Dirs { path: self.dir.root.clone(), cause };
        let owner = self.user.as_ref().map(|user| Owner { uid: user.uid, gid: user.gid });
        self.dir.create(&self.task.name, owner, users).map_err(failed)?;
        self.dir.mount_secrets(&self.task.name, self.secrets_size()).map_err(failed)
    }
}
