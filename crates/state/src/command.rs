//! The commands that change the state, the changes that they cause, and their rejections.

use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::alloc::progress::AllocReport;
use drover_model::deployment::Deployment;
use drover_model::launch::SkipCause;
use drover_model::node::{Node, NodeInfo, NodePool};
use drover_model::plan::{Plan, SchedulerConfig};
use drover_model::version::Submission;
use drover_model::{AllocId, EvalId, Format, Index, Job, JobKey, NodeId};
use serde::{Deserialize, Serialize};

use crate::{
    AccessCommand, AccessRejection, DrainCommand, Garbage, ScaleCommand, TagCommand, TrustCommand, VariableCommand,
    VariableRejection,
};

/// One entry of the cluster's history. Its serde form is part of the log's format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Stores a valid job. `expected` is the revision that it must replace, 0 meaning none.
    RegisterJob {
        job: Arc<Job>,
        source: Option<Arc<Submission>>,
        expected: Option<Index>,
        eval: EvalId,
    },
    /// Stores a valid job as stopped, so that no allocation starts. It can replace only a job that is also stopped.
    StoreJob {
        job: Arc<Job>,
        source: Option<Arc<Submission>>,
        expected: Option<Index>,
        eval: EvalId,
    },
    StopJob {
        job: JobKey,
        purge: bool,
        #[serde(default)]
        skip_delays: bool,
        eval: EvalId,
    },
    StopAlloc {
        alloc: AllocId,
        #[serde(default)]
        skip_delays: bool,
        eval: EvalId,
    },
    /// Has a job planned again, unchanged.
    EvaluateJob {
        job: JobKey,
        /// Whether failed allocations are replaced at once, whatever `reschedule` allows.
        force_reschedule: bool,
        eval: EvalId,
    },
    ScaleJob(ScaleCommand),
    TagVersion(TagCommand),
    Launch(crate::LaunchCommand),
    Plan(Plan),
    /// Nodes' reports on their own allocations.
    Reports(Vec<AllocReport>),
    /// Marks these nodes as up, with these descriptions.
    NodesUp(Vec<Arc<NodeInfo>>),
    NodesDown(Vec<NodeId>),
    SetEligibility {
        node: NodeId,
        eligible: bool,
    },
    Drain(DrainCommand),
    PurgeNode(NodeId),
    PutPool(NodePool),
    DeletePool(String),
    SetSchedulerConfig {
        config: SchedulerConfig,
        expected: Option<Index>,
    },
    /// Takes one instance of a service out of the catalog.
    DeleteInstance {
        namespace: String,
        name: String,
        id: String,
    },
    Collect(Garbage),
    /// A command and its author. The job versions that it makes record the author.
    By {
        author: Arc<str>,
        command: Box<Command>,
    },
    Deployment(crate::DeploymentCommand),
    Trust(TrustCommand),
    Access(AccessCommand),
    #[serde(rename = "Pass")]
    Session(crate::SessionCommand),
    Variables(VariableCommand),
    Volume(crate::VolumeCommand),
    Prefetched(crate::PrefetchReport),
}

impl Command {
    /// The format that every server must read before this command goes into the log.
    pub fn format(&self) -> Format {
        match self {
            Self::RegisterJob { job, .. } => job.format(),
            Self::Plan(plan) => plan.format(),
            Self::Volume(_) | Self::Prefetched(_) | Self::Launch(crate::LaunchCommand::Refresh(_)) => Format::Three,
            Self::Access(AccessCommand::PutNamespace(namespace)) => namespace.format(),
            Self::Drain(DrainCommand { action: crate::DrainAction::Start(spec), .. }) if spec.move_volumes => {
                Format::Three
            }
            Self::Deployment(crate::DeploymentCommand::Resubmit { job, .. }) => job.format().max(Format::Two),
            Self::Launch(crate::LaunchCommand::Scheduled {
                skip: Some(SkipCause::NotAllowed | SkipCause::NodePoolNotAllowed | SkipCause::PriorityNotAllowed),
                ..
            }) => Format::Three,
            Self::Launch(_) | Self::Deployment(_) => Format::Two,
            Self::Session(_) => Format::Two,
            Self::StoreJob { job, .. } => job.format().max(Format::Two),
            Self::EvaluateJob { .. } | Self::ScaleJob(_) | Self::TagVersion(_) | Self::Drain(_) => Format::Two,
            Self::By { command, .. } => command.format().max(Format::Two),
            Self::StopJob { .. }
            | Self::StopAlloc { .. }
            | Self::Reports(_)
            | Self::NodesUp(_)
            | Self::NodesDown(_)
            | Self::SetEligibility { .. }
            | Self::PurgeNode(_)
            | Self::PutPool(_)
            | Self::DeletePool(_)
            | Self::SetSchedulerConfig { .. }
            | Self::DeleteInstance { .. }
            | Self::Collect(_)
            | Self::Trust(_)
            | Self::Access(_)
            | Self::Variables(_) => Format::One,
        }
    }
}

/// One effect of a command, for code that keeps an index in step with the state.
#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    /// A job was submitted, stopped or removed, or has a new evaluation to complete.
    Job(JobKey),
    /// A batch job has become dead.
    Ended(JobKey),
    Alloc {
        before: Option<Arc<Alloc>>,
        after: Option<Arc<Alloc>>,
    },
    Node {
        before: Option<Arc<Node>>,
        after: Option<Arc<Node>>,
    },
    Deployment {
        before: Option<Arc<Deployment>>,
        after: Option<Arc<Deployment>>,
    },
    /// A volume has a new status. This is its record from before the change.
    Volume(Arc<drover_model::volume::VolumeRecord>),
    /// A job has another list of prefetches.
    PrefetchesOrdered(JobKey),
    /// One of a job's prefetches has a new status.
    PrefetchReported(JobKey),
    SchedulerConfig,
    /// The command broke an invariant, and was applied all the same.
    Violation(crate::Violation),
}

/// Why a command was not applied.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("job {0} not found")]
    NoSuchJob(JobKey),
    #[error("job {job} has no group {group:?}")]
    NoSuchGroup { job: JobKey, group: String },
    #[error("job {job} has no version {version}")]
    NoSuchVersion { job: JobKey, version: u64 },
    #[error("job {job} has no version with the tag {name:?}")]
    NoSuchTag { job: JobKey, name: String },
    #[error("version {version} has the tag {name:?} already: unset it first")]
    TagTaken { name: String, version: u64 },
    #[error("job {0} is at the limit of {max} tagged versions", max = crate::tags::TAGS_MAX)]
    TooManyTags(JobKey),
    #[error("a count of {count} is outside the group's `scaling` bounds, {min} to {max}")]
    OutOfScale { count: u32, min: u32, max: u32 },
    /// Autoscalers match on the first words of this message.
    #[error("job scaling blocked due to active deployment: wait for the rollout of {0} to end, or fail it")]
    ScaleBlocked(JobKey),
    #[error("job {0} is stopped: `drover job start` starts it again")]
    Stopped(JobKey),
    #[error("node {0} is draining, so it cannot be made eligible: `drover node drain -disable` does both")]
    Draining(String),
    #[error("allocation {0} not found")]
    NoSuchAlloc(AllocId),
    #[error("node {0} not found")]
    NoSuchNode(NodeId),
    #[error("node pool {0:?} not found")]
    NoSuchPool(String),
    #[error("namespace {0:?} not found")]
    NoSuchNamespace(String),
    #[error("instance {id:?} of service {service:?} not found")]
    NoSuchInstance { service: String, id: String },
    #[error("expected index {expected}, but it is {actual}: somebody has changed it since")]
    WrongIndex { expected: Index, actual: Index },
    #[error("job {job} is a {old} job and cannot become a {new} job: purge it first")]
    KindChanged { job: JobKey, old: String, new: String },
    #[error("job {0} is not stopped, and a stopped one cannot take its place: stop it first")]
    NotStopped(JobKey),
    #[error("node pool {0:?} is built in and cannot be changed")]
    BuiltInPool(String),
    #[error("node pool {pool:?} is used by {user}")]
    PoolInUse { pool: String, user: String },
    #[error("the plan for job {0} assumed a job, node or allocation that has changed")]
    StalePlan(JobKey),
    /// Only a preview gives this.
    #[error("the scheduler failed on job {0}, which is a bug in drover: the server's log says where")]
    SchedulerFault(JobKey),
    #[error("the servers belong to another cluster already")]
    OtherCluster,
    #[error("this needs format {0}, and a server is too old to read it: finish upgrading the servers, then try again")]
    TooNew(Format),
    #[error("introduction token not found")]
    NoSuchIntroduction,
    #[error("this link has been used, or has expired: `drover ui` makes another")]
    SpentLink,
    #[error(transparent)]
    Deployment(#[from] crate::DeploymentRejection),
    #[error(transparent)]
    Access(#[from] AccessRejection),
    #[error(transparent)]
    Launch(#[from] crate::LaunchRejection),
    #[error(transparent)]
    Variable(#[from] VariableRejection),
    #[error(transparent)]
    Volume(#[from] crate::VolumeRejection),
}

impl Rejection {
    /// The check of a check-and-set.
    pub(crate) fn unless_index(expected: Option<Index>, actual: Index) -> Result<(), Rejection> {
        match expected {
            Some(expected) if expected != actual => Err(Rejection::WrongIndex { expected, actual }),
            _ => Ok(()),
        }
    }
}
