//! Jobs, and their scaling policies.

use drover_model::reason::Why;
use drover_model::{AllocId, PolicyId};
use drover_wire::alloc::AllocStub;
use drover_wire::deployment::Deployment;
use drover_wire::eval::Evaluation;
use drover_wire::job;
use drover_wire::job::{
    JobAction, JobAllocsQuery, JobHistoryQuery, JobListQuery, JobSource, JobStub, JobSummary, JobVersions,
    SubmissionQuery, TagRequest, VersionsQuery, WhyQuery,
};
use drover_wire::launch::{DispatchQuery, DispatchRequest, LaunchReceipt, Launches};
use drover_wire::scaling::{ScaleRequest, ScaleStatus, ScalingPolicy, ScalingPolicyQuery, ScalingPolicyStub};
use drover_wire::search::{FuzzySearchRequest, FuzzySearchResults, SearchRequest, SearchResults};
use drover_wire::service::ServiceRegistration;
use drover_wire::submit::{
    EvaluateRequest, JobJson, JobPlan, JobReceipt, ParseRequest, PlanRequest, RegisterRequest, RevertRequest,
    StabilityReceipt, StabilityRequest, StopJobQuery, ValidateRequest, Validation,
};

use super::{Ack, Base, join};
use crate::request::{Call, OCTET_STREAM};
use crate::{Client, ExecRequest, Method, Query, WriteRequest};

impl Client {
    /// The `scaling` blocks of jobs.
    pub fn scaling_policies(&self) -> Query<Vec<ScalingPolicyStub>, ScalingPolicyQuery> {
        Base::new(self, "").get("/v1/scaling/policies")
    }

    /// One `scaling` block, in full.
    pub fn scaling_policy(&self, id: PolicyId) -> Query<ScalingPolicy> {
        Base::new(self, "").get(&join("/v1/scaling/policy", id))
    }

    /// Finds things by the start of their ids.
    pub fn search(&self, request: &SearchRequest) -> Query<SearchResults> {
        Query::new(Call::new(self, Method::PUT, "/v1/search").json(request))
    }

    /// Finds things by any part of their names.
    pub fn fuzzy_search(&self, request: &FuzzySearchRequest) -> Query<FuzzySearchResults> {
        Query::new(Call::new(self, Method::PUT, "/v1/search/fuzzy").json(request))
    }

    /// The jobs of the client's namespace.
    pub fn jobs(&self) -> Jobs<'_> {
        Jobs(Base::new(self, "/v1"))
    }

    /// One job, in the client's namespace.
    pub fn job(&self, id: &str) -> Job<'_> {
        Job(Base::new(self, join("/v1/job", id)))
    }
}

/// The jobs of the client's namespace.
#[derive(Debug, Clone)]
pub struct Jobs<'a>(Base<'a>);

impl Jobs<'_> {
    /// Lists the jobs, by id.
    pub fn list(&self) -> Query<Vec<JobStub>, JobListQuery> {
        self.0.get("/jobs")
    }

    /// Stores a job, or a new version of one.
    pub fn register(&self, request: &RegisterRequest) -> WriteRequest<JobReceipt> {
        self.0.put("/jobs", request)
    }

    /// Turns a job file into JSON, and stores nothing.
    pub fn parse(&self, request: &ParseRequest) -> WriteRequest<JobJson> {
        self.0.put("/jobs/parse", request)
    }

    /// Checks a job, and stores nothing.
    pub fn validate(&self, request: &ValidateRequest) -> WriteRequest<Validation> {
        self.0.put("/validate/job", request)
    }
}

/// One job, in the client's namespace.
#[derive(Debug, Clone)]
pub struct Job<'a>(Base<'a>);

impl Job<'_> {
    /// The newest version.
    pub fn get(&self) -> Query<job::Job> {
        self.0.get("")
    }

    /// How many allocations are in each status.
    pub fn summary(&self) -> Query<JobSummary> {
        self.0.get("/summary")
    }

    /// The versions that are kept, newest first.
    pub fn versions(&self) -> Query<JobVersions, VersionsQuery> {
        self.0.get("/versions")
    }

    /// The file that a version was read from.
    pub fn source(&self, version: u64) -> Query<JobSource> {
        self.0.get("/submission").with(SubmissionQuery { version })
    }

    /// The job's allocations.
    pub fn allocs(&self) -> Query<Vec<AllocStub>, JobAllocsQuery> {
        self.0.get("/allocations")
    }

    /// The job's evaluations.
    pub fn evals(&self) -> Query<Vec<Evaluation>> {
        self.0.get("/evaluations")
    }

    /// The job's deployments.
    pub fn deployments(&self) -> Query<Vec<Deployment>, JobHistoryQuery> {
        self.0.get("/deployments")
    }

    /// The newest deployment, if there is any.
    pub fn latest_deployment(&self) -> Query<Option<Deployment>> {
        self.0.get("/deployment")
    }

    /// The service instances of the job's allocations.
    pub fn services(&self) -> Query<Vec<ServiceRegistration>> {
        self.0.get("/services")
    }

    /// Explains what of the job is not running.
    pub fn why(&self) -> Query<Why, WhyQuery> {
        self.0.get("/why")
    }

    /// The recent launches of a periodic or parameterized job.
    pub fn launches(&self) -> Query<Launches> {
        self.0.get("/launches")
    }

    /// Each group's count, and its scaling events.
    pub fn scale_status(&self) -> Query<ScaleStatus> {
        self.0.get("/scale")
    }

    /// The job's `action` blocks.
    pub fn actions(&self) -> Query<Vec<JobAction>> {
        self.0.get("/actions")
    }

    /// The command of an `action` block, to run in one allocation.
    pub fn run_action(&self, action: &str, alloc: AllocId, task: &str) -> ExecRequest {
        ExecRequest(
            self.0.call(Method::GET, "/action").param("action", action).param("allocID", alloc).param("task", task),
        )
    }

    /// Works out what registering a job would do, and stores nothing.
    pub fn plan(&self, request: &PlanRequest) -> WriteRequest<JobPlan> {
        self.0.put("/plan", request)
    }

    /// Stops the job, or purges it.
    pub fn stop(&self) -> WriteRequest<JobReceipt, StopJobQuery> {
        self.0.delete("")
    }

    /// Starts a stopped job.
    pub fn start(&self) -> WriteRequest<JobReceipt> {
        self.0.trigger("/start")
    }

    /// Has the scheduler look at the job again.
    pub fn evaluate(&self, request: &EvaluateRequest) -> WriteRequest<JobReceipt> {
        self.0.put("/evaluate", request)
    }

    /// Stores an earlier version as the newest.
    pub fn revert(&self, request: &RevertRequest) -> WriteRequest<JobReceipt> {
        self.0.put("/revert", request)
    }

    /// Marks a version as one that `auto_revert` may go back to, or not.
    pub fn set_stability(&self, request: &StabilityRequest) -> WriteRequest<StabilityReceipt> {
        self.0.put("/stable", request)
    }

    /// Changes a group's count, or records a scaling event.
    pub fn scale(&self, request: &ScaleRequest) -> WriteRequest<JobReceipt> {
        self.0.put("/scale", request)
    }

    /// Launches a run of a parameterized job.
    pub fn dispatch(&self, request: &DispatchRequest) -> WriteRequest<LaunchReceipt> {
        self.0.put("/dispatch", request)
    }

    /// Launches a run that has only a payload.
    pub fn dispatch_payload(&self, payload: Vec<u8>) -> WriteRequest<LaunchReceipt, DispatchQuery> {
        WriteRequest::new(self.0.call(Method::PUT, "/dispatch/payload").content(OCTET_STREAM, payload))
    }

    /// Launches a run of a periodic job now.
    pub fn force_periodic(&self) -> WriteRequest<LaunchReceipt> {
        self.0.trigger("/periodic/force")
    }

    /// Names a version.
    pub fn tag(&self, name: &str, request: &TagRequest) -> WriteRequest<Ack> {
        self.0.put(&(join("/versions", name) + "/tag"), request)
    }

    /// Removes a version's name.
    pub fn untag(&self, name: &str) -> WriteRequest<Ack> {
        self.0.delete(&(join("/versions", name) + "/tag"))
    }
}
