//! An allocation or a task, with the means to build its environment.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use drover_driver::{Driver, DriverError, Exec, ExecRequest, TaskKey};
use drover_fs::blocking;
use drover_model::Timestamp;
use drover_model::job::Task;
use drover_model::node::NodeInfo;
use drover_storage::AllocDir;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{AllocAdditions, EnvBuilder, EnvError, TaskAdditions, TaskEnv, variables};
use crate::allocation::Allocation;
use crate::time::Random;

/// One version of an allocation. All clones and later versions share what its hooks have added.
#[derive(Clone)]
pub struct AllocRef {
    alloc: Arc<Allocation>,
    shared: Arc<Shared>,
}

struct Shared {
    builder: Arc<EnvBuilder>,
    additions: Mutex<AllocAdditions>,
    /// By the task's name. A task without hooks has no entry.
    task_additions: Mutex<BTreeMap<Arc<str>, watch::Sender<TaskAdditions>>>,
}

impl Deref for AllocRef {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        &self.alloc
    }
}

impl AllocRef {
    pub fn new(alloc: Arc<Allocation>, builder: Arc<EnvBuilder>) -> Self {
        Self {
            alloc,
            shared: Arc::new(Shared { builder, additions: Mutex::default(), task_additions: Mutex::default() }),
        }
    }

    /// The same allocation after an update in place.
    pub fn updated(&self, alloc: Arc<Allocation>) -> Self {
        assert_eq!(alloc.id(), self.id(), "an update keeps an allocation's id");
        Self { alloc, shared: self.shared.clone() }
    }

    pub fn is_same_version(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.alloc, &other.alloc)
    }

    /// The group need not have such a task. Calls that need it then fail.
    pub fn task(&self, name: impl Into<Arc<str>>) -> TaskRef {
        TaskRef { alloc: self.clone(), name: name.into() }
    }

    pub fn tasks(&self) -> impl Iterator<Item = TaskRef> {
        self.group().tasks.iter().map(|task| self.task(task.name.as_str()))
    }

    pub fn dir(&self) -> AllocDir {
        AllocDir::new(&self.shared.builder.alloc_dir, self.id())
    }

    /// The node as it is now.
    pub fn node(&self) -> Arc<NodeInfo> {
        self.shared.builder.node.get()
    }

    /// The time by the node's clock.
    pub fn now(&self) -> Timestamp {
        self.shared.builder.now()
    }

    pub fn random(&self) -> &Random {
        &self.shared.builder.random
    }

    /// Whether the job may use the node's own credentials and network.
    pub fn is_trusted(&self) -> bool {
        self.shared.builder.trusted_namespaces.contains(&self.job.namespace)
    }

    pub fn additions(&self) -> AllocAdditions {
        self.shared.additions.lock().clone()
    }

    /// Lets a hook add to the allocation. Tasks see it from their next start.
    pub fn add(&self, edit: impl FnOnce(&mut AllocAdditions)) {
        edit(&mut self.shared.additions.lock());
    }

    /// Drops the tasks' secrets from memory, once the allocation has ended.
    pub(crate) fn clear_task_additions(&self) {
        self.shared.task_additions.lock().clear();
    }

    /// Where the allocation may have data for its replacement. Only a sticky or migrating disk has any.
    pub fn sticky_paths(&self) -> Vec<PathBuf> {
        let group = self.group();
        if !group.ephemeral_disk.is_kept() {
            return Vec::new();
        }
        self.dir().sticky_paths(group.tasks.iter().map(|task| task.name.as_str()))
    }

    /// Whether such data is still there, and so must not be deleted merely to free space. A directory that cannot be
    /// read may have some.
    pub fn has_sticky_data(&self) -> bool {
        self.sticky_paths().iter().any(|path| match path.symlink_metadata() {
            Ok(found) => found.is_dir(),
            Err(error) => !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
        })
    }
}

/// One task of one version of an allocation.
#[derive(Clone)]
pub struct TaskRef {
    pub alloc: AllocRef,
    pub name: Arc<str>,
}

impl TaskRef {
    pub fn key(&self) -> TaskKey {
        TaskKey::new(self.alloc.id(), &self.name)
    }

    /// The task's block in the job.
    pub fn spec(&self) -> Option<&Task> {
        self.alloc.group().task(&self.name)
    }

    pub fn driver(&self) -> Result<Arc<dyn Driver>, EnvError> {
        let name = self.spec().map_or("", |task| &task.driver);
        self.alloc.shared.builder.drivers.get(name).cloned().ok_or_else(|| EnvError::NoDriver(name.into()))
    }

    pub fn additions(&self) -> TaskAdditions {
        let all = self.alloc.shared.task_additions.lock();
        all.get(&self.name).map(|additions| additions.borrow().clone()).unwrap_or_default()
    }

    /// Follows the task's tokens and secrets. The channel closes when the allocation ends.
    pub fn watch_additions(&self) -> watch::Receiver<TaskAdditions> {
        self.channel().subscribe()
    }

    /// Lets a hook add to the task. A running process keeps the variables that it was started with.
    pub fn add(&self, edit: impl FnOnce(&mut TaskAdditions)) {
        self.channel().send_modify(edit);
    }

    /// Wakes nobody, because the templates that follow the additions are the ones that have made these variables.
    pub(crate) fn set_template_variables(&self, variables: drover_model::job::Texts) {
        self.channel().send_if_modified(|additions| {
            additions.template_variables = Some(Arc::new(variables));
            false
        });
    }

    fn channel(&self) -> watch::Sender<TaskAdditions> {
        self.alloc.shared.task_additions.lock().entry(self.name.clone()).or_default().clone()
    }

    /// The task's environment as it is now. This call may block.
    pub fn env(&self) -> Result<TaskEnv, EnvError> {
        let env = self.env_without_templates()?;
        Ok(match self.additions().template_variables {
            Some(variables) => env.with_template_variables(&variables),
            None => env,
        })
    }

    /// The same without the variables of the task's `env` templates. This call may block.
    pub fn env_without_templates(&self) -> Result<TaskEnv, EnvError> {
        let all = &self.alloc.shared.builder.inherited;
        let inherited = if self.alloc.is_trusted() { all.clone() } else { variables::basic(all) };
        Ok(TaskEnv::new(self, inherited)?.with_additions(self.additions()))
    }

    /// Prepares a command that runs inside the task.
    pub async fn exec(&self, command: Vec<String>) -> Result<Exec, DriverError> {
        let driver = self.driver().map_err(DriverError::setup)?;
        let task = self.clone();
        let config = blocking(move || {
            let env = task.env()?;
            env.task_config(&mut env.scope()?)
        });
        let task = config.await.map_err(DriverError::setup);
        driver.exec(ExecRequest { key: self.key(), command, task }).await
    }
}
