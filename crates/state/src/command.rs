//! What can be asked of the state, and what comes of it.

use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::node::{Node, NodeInfo, NodePool};
use drover_model::plan::{Plan, SchedulerConfig};
use drover_model::progress::Report;
use drover_model::version::Source;
use drover_model::{AllocId, EvalId, Index, Job, JobKey, NodeId};
use serde::{Deserialize, Serialize};

use crate::{AccessCommand, AccessRejection, Garbage, TrustCommand, VariableCommand, VariableRejection};

/// One entry of the cluster's history. Its serde form is part of the log's format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Stores a valid job. `expected` is the revision that it must replace, 0 meaning none.
    RegisterJob {
        job: Arc<Job>,
        source: Option<Arc<Source>>,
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
    Plan(Plan),
    /// What nodes say of their own allocations.
    Reports(Vec<Report>),
    /// These nodes are in touch, and describe themselves so.
    NodesUp(Vec<Arc<NodeInfo>>),
    NodesDown(Vec<NodeId>),
    SetEligibility {
        node: NodeId,
        eligible: bool,
    },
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
    Trust(TrustCommand),
    Access(AccessCommand),
    Variables(VariableCommand),
}

/// One effect of a command, for those who keep something in step with the state.
#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    /// A job was submitted, stopped or removed, or has a new evaluation to complete.
    Job(JobKey),
    Alloc {
        before: Option<Arc<Alloc>>,
        after: Option<Arc<Alloc>>,
    },
    Node {
        before: Option<Arc<Node>>,
        after: Option<Arc<Node>>,
    },
    SchedulerConfig,
}

/// Why a command was not applied.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("job {0} not found")]
    NoSuchJob(JobKey),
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
    #[error("node pool {0:?} is built in and cannot be changed")]
    BuiltInPool(String),
    #[error("node pool {pool:?} is used by {user}")]
    PoolInUse { pool: String, user: String },
    #[error("the plan for job {0} assumed a job, node or allocation that has changed")]
    StalePlan(JobKey),
    #[error("the servers belong to another cluster already")]
    OtherCluster,
    #[error("introduction token not found")]
    NoSuchIntroduction,
    #[error(transparent)]
    Access(#[from] AccessRejection),
    #[error(transparent)]
    Variable(#[from] VariableRejection),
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
