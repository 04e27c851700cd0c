//! Admission: the checks that come before the log. Applying a command cannot make them, since old entries must keep
//! their effect.

use std::sync::Arc;

use drover_model::job::{BRIDGE_MODE, Group, HOST_MODE, NONE_MODE, RAW_EXEC, Task};
use drover_model::{ALL_POOL, DEFAULT_NAMESPACE, DEFAULT_POOL, Format, Job};

use crate::{
    AccessCommand, AccessRejection, Command, DeploymentCommand, JobRecord, JobStatus, LaunchCommand, Rejection,
    ScaleCommand, State,
};

/// A version of a job that a command would add.
#[derive(Debug, Clone, PartialEq)]
pub enum NewVersion {
    /// The caller supplied the whole job.
    Submitted(Arc<Job>),
    /// The caller supplied only one group's count.
    Scaled { stored: Arc<Job>, group: String, count: u32 },
    /// A run of this periodic or parameterized job, with the priority that the run will have.
    Launched(Arc<Job>),
}

impl State {
    /// The leader's last check of any command, on the state that the command would be applied to.
    pub fn admit(&self, command: &Command) -> Result<(), Rejection> {
        match command {
            Command::By { command, .. } => self.admit(command),
            Command::Access(AccessCommand::DeleteNamespace(name))
                if name != DEFAULT_NAMESPACE && self.namespace(name).is_some() =>
            {
                Ok(self.check_no_attached_policies(name)?)
            }
            _ => Ok(()),
        }
    }

    /// The version that `command` would add if it were applied now. The match lists every command, so that a new one
    /// cannot skip admission by default.
    pub fn new_version(&self, command: &Command) -> Option<NewVersion> {
        use LaunchCommand::{Dispatch, Force, Refresh, Release, Scheduled};
        match command {
            Command::By { command, .. } => self.new_version(command),
            Command::RegisterJob { job, .. }
            | Command::StoreJob { job, .. }
            | Command::Deployment(DeploymentCommand::Resubmit { job, .. }) => Some(NewVersion::Submitted(job.clone())),
            Command::ScaleJob(ScaleCommand { job, group, request, .. }) => {
                let stored = self.job(job)?.job().clone();
                Some(NewVersion::Scaled { stored, group: group.clone(), count: request.count? })
            }
            Command::Launch(Dispatch { parent, dispatch, .. }) => {
                let mut job = self.job(parent)?.job().clone();
                if let Some(priority) = dispatch.priority {
                    Arc::make_mut(&mut job).priority = priority;
                }
                Some(NewVersion::Launched(job))
            }
            Command::Launch(Force { parent, .. } | Scheduled { parent, .. }) => {
                Some(NewVersion::Launched(self.job(parent)?.job().clone()))
            }
            // These store no job from a caller. `auto_revert` and a refresh skip a version that `check_capabilities` refuses.
            Command::Deployment(DeploymentCommand::Order { .. } | DeploymentCommand::SetStable { .. })
            | Command::Launch(Release(_) | Refresh(_))
            | Command::StopJob { .. }
            | Command::StopAlloc { .. }
            | Command::EvaluateJob { .. }
            | Command::TagVersion(_)
            | Command::Plan(_)
            | Command::Reports(_)
            | Command::NodesUp(_)
            | Command::NodesDown(_)
            | Command::SetEligibility { .. }
            | Command::Drain(_)
            | Command::PurgeNode(_)
            | Command::PutPool(_)
            | Command::DeletePool(_)
            | Command::SetSchedulerConfig { .. }
            | Command::DeleteInstance { .. }
            | Command::Collect(_)
            | Command::Trust(_)
            | Command::Access(_)
            | Command::Session(_)
            | Command::Variables(_)
            | Command::Prefetched(_)
            | Command::Volume(_) => None,
        }
    }

    /// Whether its namespace allows the job's drivers, node pool and priority, and the networks that its tasks will be
    /// in. Applying a command checks only the drivers and the modes that are written, since old entries must keep their
    /// effect.
    pub fn check_capabilities(&self, job: &Job) -> Result<(), Rejection> {
        self.check_namespace(job)?;
        let Some(namespace) = self.namespace(&job.namespace) else { return Ok(()) };
        // Any driver without isolation gives a job all that `raw_exec` would.
        if namespace.drivers.disabled.iter().any(|driver| driver == RAW_EXEC)
            && let Some(task) =
                job.groups.iter().flat_map(|group| &group.tasks).find(|task| !task.capabilities().is_isolated())
        {
            let namespace = job.namespace.clone();
            return Err(AccessRejection::UnisolatedDriver { namespace, driver: task.driver.clone() }.into());
        }
        self.check_node_pool(&job.namespace, &job.node_pool)?;
        if let Some(max) = namespace.max_priority.filter(|&max| job.priority > max) {
            let namespace = job.namespace.clone();
            return Err(AccessRejection::PriorityNotAllowed { namespace, priority: job.priority, max }.into());
        }
        let modes = &namespace.network_modes;
        if modes.enabled.is_empty() && modes.disabled.is_empty() {
            return Ok(());
        }
        for group in &job.groups {
            for task in &group.tasks {
                let (mode, cause) = self.network_of(group, task);
                if !mode.is_some_and(|mode| modes.allows(mode)) {
                    let rejection = AccessRejection::NetworkNotAllowed {
                        namespace: job.namespace.clone(),
                        task: task.name.clone(),
                        mode: mode.map(str::to_owned),
                        cause,
                    };
                    return Err(rejection.into());
                }
            }
        }
        Ok(())
    }

    /// Why a stored job would not be admitted now. That no longer matters once it has finished.
    pub fn violation(&self, record: &JobRecord) -> Option<Rejection> {
        (record.status() != JobStatus::Dead).then(|| self.check_capabilities(record.job()).err())?
    }

    /// Whether a volume of `namespace` may be on a node in `pool`: its jobs must be able to run there.
    pub fn check_volume_pool(&self, namespace: &str, pool: &str) -> Result<(), Rejection> {
        self.check_node_pool(namespace, ALL_POOL).or_else(|_| self.check_node_pool(namespace, pool))
    }

    fn check_node_pool(&self, namespace: &str, pool: &str) -> Result<(), Rejection> {
        if self.namespace(namespace).is_none_or(|namespace| namespace.node_pools.allows(pool)) {
            return Ok(());
        }
        Err(AccessRejection::NodePoolNotAllowed { namespace: namespace.into(), pool: pool.into() }.into())
    }

    /// The pool of a job in `namespace` that names none.
    pub fn default_node_pool(&self, namespace: &str) -> &str {
        self.namespace(namespace).map_or(DEFAULT_POOL, |namespace| namespace.node_pools.default_pool())
    }

    /// Whether a `network` block of `group` says `host`, although every task is a container with a network of its own.
    /// A server on format 2 would refuse such a job where `host` is disabled, and its state would then differ.
    pub(crate) fn only_publishes_ports(&self, group: &Group, mode: &str) -> bool {
        mode == HOST_MODE && self.format() >= Format::Three && !group.tasks.iter().any(Task::shares_host_network)
    }

    /// The network mode that `task` will run in (`None` if only its node can tell), and the setting that causes it.
    fn network_of<'a>(&self, group: &'a Group, task: &'a Task) -> (Option<&'a str>, &'static str) {
        let is_container = task.capabilities().has_own_network;
        match (task.network_mode(), group.networks.first()) {
            (Some(mode), _) => (mode.as_str().and_then(docker_mode), "its `network_mode`"),
            (None, Some(network)) if self.only_publishes_ports(group, &network.mode) => {
                (Some(BRIDGE_MODE), "being a container with no `network_mode`")
            }
            (None, Some(network)) => (Some(&network.mode), "its group's `network` block"),
            (None, None) if is_container => (Some(BRIDGE_MODE), "having no `network` block in its group"),
            (None, None) => (Some(HOST_MODE), "having no `network` block in its group"),
        }
    }
}

fn docker_mode(name: &str) -> Option<&'static str> {
    // Docker also accepts a prefix of a network's id, which may be the host network's.
    let may_be_id = !name.is_empty() && name.chars().all(|c| c.is_ascii_hexdigit());
    match name {
        HOST_MODE => Some(HOST_MODE),
        NONE_MODE => Some(NONE_MODE),
        _ if may_be_id || name.contains("${") || name.contains(':') => None,
        _ => Some(BRIDGE_MODE),
    }
}
