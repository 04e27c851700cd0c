//! What endpoints take and give. An endpoint that is not here is described all the same, with any JSON for a body.

use std::collections::BTreeMap;

use drover_model::job::Texts;
use drover_model::{EvalId, Index, Job, NodeId, Timestamp};
use serde_json::Value;

use crate::form::{Described, Form, Member, Presence};
use crate::views::access::{NamespaceView, PolicyView, RoleView, TokenView};
use crate::views::alloc::{AllocStub, AllocView};
use crate::views::deployment::DeploymentView;
use crate::views::drain::DrainView;
use crate::views::eval::EvalView;
use crate::views::job::{JobStub, JobView, SummaryView, TagView, UpdatesView};
use crate::views::launch::{LaunchedView, LaunchesView};
use crate::views::node::{NodeStub, NodeView, PoolView};
use crate::views::scaling::{ScaleStatusView, ScalingPolicyStub, ScalingPolicyView};
use crate::views::service::{CheckView, InstanceView};
use crate::views::usage::{HostView, UsageView};
use crate::views::volume::{HostVolumeView, VolumeClaimView, VolumeMoveView};

#[derive(Default)]
pub(super) struct Operation {
    /// Each is `METHOD PATH`.
    pub names: &'static [&'static str],
    pub query: Vec<Member>,
    pub body: Option<Form>,
    pub answer: Answer,
}

#[derive(Default)]
pub(super) enum Answer {
    #[default]
    Unknown,
    Nothing,
    Bytes,
    Json(Form),
    /// A list of these, that can be filtered and paged.
    Page(Form),
}

fn on(names: &'static [&'static str]) -> Operation {
    Operation { names, ..Operation::default() }
}

impl Operation {
    fn query(self, query: Vec<Member>) -> Self {
        Self { query, ..self }
    }

    fn takes<T: Described>(self) -> Self {
        Self { body: Some(T::form()), ..self }
    }

    fn gives<T: Described>(self) -> Self {
        Self { answer: Answer::Json(T::form()), ..self }
    }

    fn lists<T: Described>(self) -> Self {
        Self { answer: Answer::Page(T::form()), ..self }
    }

    fn answers(self, answer: Answer) -> Self {
        Self { answer, ..self }
    }
}

macro_rules! members {
    ($($name:tt: $type:ty),* $(,)?) => {
        vec![$(Member { name: stringify!($name), presence: Presence::Sometimes, form: <$type>::form() }),*]
    };
}

/// Declares the objects that handlers read or write field by field, and that so have no type to derive a form from.
macro_rules! objects {
    ($($name:ident { $($members:tt)* })*) => {$(
        enum $name {}

        impl Described for $name {
            fn form() -> Form {
                Form::Object(stringify!($name), || members![$($members)*])
            }
        }
    )*};
}

objects! {
    Registration {
        Job: Job, Submission: Option<Submission>, EnforceIndex: bool, JobModifyIndex: Index, PreserveCounts: bool,
        PreserveResources: bool, Stopped: bool,
    }
    Submission { Source: String, Format: String, VariableFlags: Option<Texts>, Variables: String }
    Receipt { EvalID: String, EvalCreateIndex: Index, JobModifyIndex: Index, Index: Index, Warnings: String }
    ParseRequest { JobHCL: String, Variables: String, Canonicalize: bool }
    ValidateRequest { Job: Job }
    Validation { Error: String, ValidationErrors: Vec<String>, Warnings: String }
    PlanRequest { Job: Job, Diff: bool, Submission: Option<Submission> }
    Plan { Diff: Value, Annotations: Annotations, FailedTGAllocs: Value, JobModifyIndex: Index, Warnings: String }
    Annotations { DesiredTGUpdates: BTreeMap<String, UpdatesView>, PreemptedAllocs: Vec<AllocStub> }
    Versions { Versions: Vec<JobView>, Diffs: Value, Index: Index }
    RevertRequest { JobVersion: u64, TaggedVersion: String, EnforcePriorVersion: u64 }
    StabilityRequest { JobVersion: u64, Stable: bool }
    TagRequest { Version: u64, Description: String }
    ScaleRequest { Target: Texts, Count: u32, Message: String, Error: bool, Meta: BTreeMap<String, Value> }
    DispatchRequest { Meta: Texts, Payload: String, IdempotencyToken: String, IdPrefixTemplate: String, Priority: u32 }
    PromoteRequest { All: bool, Groups: Vec<String> }
    PauseRequest { Pause: bool }
    HealthRequest { HealthyAllocationIDs: Vec<String>, UnhealthyAllocationIDs: Vec<String> }
    DrainRequest { DrainSpec: Option<DrainSpec>, MarkEligible: bool, Meta: Texts }
    VolumeMoveRequest { NodeID: String }
    DrainSpec { Deadline: i64, IgnoreSystemJobs: bool, MoveVolumes: bool }
    AllocReceipt { EvalID: EvalId, Index: Index }
    SignalRequest { Signal: String, Task: String }
    RestartRequest { TaskName: String, AllTasks: bool }
    Count { Count: u64 }
    SearchRequest { Prefix: String, Context: String }
    Matches { Matches: BTreeMap<String, Option<Vec<String>>>, Truncations: BTreeMap<String, bool> }
    Catalog { Namespace: String, Services: Vec<CatalogEntry> }
    CatalogEntry { ServiceName: String, Tags: Vec<String> }
    EligibilityRequest { Eligibility: String }
    MetaRequest { NodeID: NodeId, Meta: BTreeMap<String, Option<String>> }
    NodeMeta { Meta: Texts, Static: Texts, Dynamic: BTreeMap<String, Option<String>> }
    PoolRequest { Name: String, Description: String, Meta: Texts }
    NamespaceRequest { Name: String, Description: String, Meta: Texts, Capabilities: BTreeMap<String, Vec<String>> }
    PolicyRequest { Description: String, Rules: String, JobACL: Texts }
    RoleRequest { Name: String, Description: String, Policies: Vec<Named> }
    Named { Name: String }
    TokenRequest {
        Name: String, Type: String, Policies: Vec<String>, Roles: Vec<Named>, Global: bool, ExpirationTTL: String,
    }
    BootstrapRequest { BootstrapSecret: String }
    IntroductionRequest { NodePool: String, NodeName: String, TTL: String }
    Introduction { JWT: String }
    VariableRequest { Items: Texts, Lock: Lock }
    Variable {
        Namespace: String, Path: String, Items: Texts, Lock: Lock, CreateIndex: Index, CreateTime: Timestamp,
        ModifyIndex: Index, ModifyTime: Timestamp,
    }
    Lock { ID: String, TTL: String, LockDelay: String }
}

pub(super) fn all() -> Vec<Operation> {
    [work(), changes(), machines(), access()].into_iter().flatten().collect()
}

#[rustfmt::skip]
fn work() -> Vec<Operation> {
    vec![
        on(&["GET /v1/jobs", "GET /v1/node/pool/{pool}/jobs"]).query(members![meta: bool]).lists::<JobStub>(),
        on(&["PUT /v1/jobs", "PUT /v1/job/{job}"]).takes::<Registration>().gives::<Receipt>(),
        on(&["PUT /v1/jobs/parse"]).takes::<ParseRequest>().gives::<Job>(),
        on(&["PUT /v1/validate/job"]).takes::<ValidateRequest>().gives::<Validation>(),
        on(&["GET /v1/job/{job}"]).gives::<JobView>(),
        on(&["DELETE /v1/job/{job}"]).query(members![purge: bool, no_shutdown_delay: bool]).gives::<Receipt>(),
        on(&["PUT /v1/job/{job}/plan"]).takes::<PlanRequest>().gives::<Plan>(),
        on(&["PUT /v1/job/{job}/evaluate", "PUT /v1/job/{job}/start"]).gives::<Receipt>(),
        on(&["GET /v1/job/{job}/summary"]).gives::<SummaryView>(),
        on(&["GET /v1/job/{job}/versions"]).query(members![diffs: bool, diff_version: u64, diff_tag: str]).gives::<Versions>(),
        on(&["GET /v1/job/{job}/submission"]).query(members![version: u64]).gives::<Submission>(),
        on(&["GET /v1/job/{job}/allocations"]).query(members![all: bool]).lists::<AllocStub>(),
        on(&["GET /v1/job/{job}/evaluations"]).lists::<EvalView>(),

        on(&["GET /v1/allocations", "GET /v1/evaluation/{eval}/allocations"])
            .query(members![resources: bool, task_states: bool]).lists::<AllocStub>(),
        on(&["GET /v1/allocation/{alloc}"]).gives::<AllocView>(),
        on(&["PUT /v1/allocation/{alloc}/stop"]).query(members![no_shutdown_delay: bool]).gives::<AllocReceipt>(),
        on(&["PUT /v1/client/allocation/{alloc}/signal"]).takes::<SignalRequest>(),
        on(&["PUT /v1/client/allocation/{alloc}/restart"]).takes::<RestartRequest>(),
        on(&["GET /v1/client/allocation/{alloc}/exec"]).query(members![task: str, command: str, tty: bool]),
        on(&["GET /v1/job/{job}/action"]).query(members![action: str, allocID: str, task: str, tty: bool]),
        on(&["GET /v1/job/{job}/why"]).query(members![node: str]),
        on(&["GET /v1/client/fs/logs/{alloc}"])
            .query(members![task: str, type: str, follow: bool, origin: str, offset: u64, plain: bool]),
        on(&["GET /v1/client/fs/ls/{alloc}", "GET /v1/client/fs/stat/{alloc}"]).query(members![path: str]),
        on(&["GET /v1/client/fs/cat/{alloc}", "GET /v1/client/fs/readat/{alloc}"])
            .query(members![path: str, offset: u64, limit: u64]),
        on(&["GET /v1/client/fs/stream/{alloc}"]).query(members![path: str, follow: bool, origin: str, offset: u64]),

        on(&["GET /v1/evaluations"]).query(members![job: str, status: str]).lists::<EvalView>(),
        on(&["GET /v1/evaluations/count"]).gives::<Count>(),
        on(&["GET /v1/evaluation/{eval}"]).query(members![related: bool]).gives::<EvalView>(),

        on(&["GET /v1/services"]).gives::<Vec<Catalog>>(),
        on(&["GET /v1/service/{name}"]).query(members![health: str, choose: str]).lists::<InstanceView>(),
        on(&["GET /v1/job/{job}/services", "GET /v1/allocation/{alloc}/services"]).lists::<InstanceView>(),
        on(&["GET /v1/allocation/{alloc}/checks", "GET /v1/client/allocation/{alloc}/checks"])
            .gives::<BTreeMap<String, CheckView>>(),
        on(&["PUT /v1/search"]).takes::<SearchRequest>().gives::<Matches>(),
    ]
}

#[rustfmt::skip]
fn changes() -> Vec<Operation> {
    vec![
        on(&["PUT /v1/job/{job}/revert"]).takes::<RevertRequest>().gives::<Receipt>(),
        on(&["PUT /v1/job/{job}/stable"]).takes::<StabilityRequest>(),
        on(&["PUT /v1/job/{job/versions/tag}/tag"]).takes::<TagRequest>().gives::<TagView>(),
        on(&["GET /v1/job/{job}/scale"]).gives::<ScaleStatusView>(),
        on(&["PUT /v1/job/{job}/scale"]).takes::<ScaleRequest>().gives::<Receipt>(),
        on(&["GET /v1/scaling/policies"]).query(members![job: str, type: str]).lists::<ScalingPolicyStub>(),
        on(&["GET /v1/scaling/policy/{policy}"]).gives::<ScalingPolicyView>(),

        on(&["PUT /v1/job/{job}/dispatch"])
            .query(members![idempotency_token: str]).takes::<DispatchRequest>().gives::<LaunchedView>(),
        on(&["PUT /v1/job/{job}/periodic/force"]).gives::<LaunchedView>(),
        on(&["GET /v1/job/{job}/launches"]).gives::<LaunchesView>(),

        on(&["GET /v1/deployments"]).lists::<DeploymentView>(),
        on(&["GET /v1/job/{job}/deployments"]).query(members![all: bool]).lists::<DeploymentView>(),
        on(&["GET /v1/job/{job}/deployment"]).gives::<Option<DeploymentView>>(),
        on(&["GET /v1/deployment/{deployment}"]).gives::<DeploymentView>(),
        on(&["GET /v1/deployment/allocations/{deployment}"]).lists::<AllocStub>(),
        on(&["PUT /v1/deployment/promote/{deployment}"]).takes::<PromoteRequest>(),
        on(&["PUT /v1/deployment/pause/{deployment}"]).takes::<PauseRequest>(),
        on(&["PUT /v1/deployment/allocation-health/{deployment}"]).takes::<HealthRequest>(),
    ]
}

#[rustfmt::skip]
fn machines() -> Vec<Operation> {
    vec![
        on(&["GET /v1/nodes", "GET /v1/node/pool/{pool}/nodes"])
            .query(members![resources: bool, os: bool]).lists::<NodeStub>(),
        on(&["GET /v1/node/{node}"]).gives::<NodeView>(),
        on(&["GET /v1/node/{node}/allocations"]).lists::<AllocView>(),
        on(&["PUT /v1/node/{node}/eligibility"]).takes::<EligibilityRequest>(),
        on(&["GET /v1/client/metadata"]).query(members![node_id: NodeId]).gives::<NodeMeta>(),
        on(&["PUT /v1/client/metadata"]).takes::<MetaRequest>().gives::<NodeMeta>(),
        on(&["GET /v1/volumes"]).gives::<Vec<HostVolumeView>>(),
        on(&["GET /v1/volumes/claims"]).gives::<Vec<VolumeClaimView>>(),
        on(&["GET /v1/volume/host/{id}/move", "DELETE /v1/volume/host/{id}/move"]).gives::<VolumeMoveView>(),
        on(&["PUT /v1/volume/host/{id}/move"]).takes::<VolumeMoveRequest>().gives::<VolumeMoveView>(),
        on(&["GET /v1/node/{node}/drain"]).gives::<DrainView>(),
        on(&["PUT /v1/node/{node}/drain"]).takes::<DrainRequest>(),
        on(&["GET /v1/client/stats"]).query(members![node_id: NodeId]).gives::<HostView>(),
        on(&["GET /v1/usage"]).query(members![job: str, node_id: NodeId]).gives::<UsageView>(),
        on(&["GET /v1/node/pools"]).lists::<PoolView>(),
        on(&["GET /v1/node/pool/{pool}"]).gives::<PoolView>(),
        on(&["PUT /v1/node/pools", "PUT /v1/node/pool", "PUT /v1/node/pool/{pool}"])
            .takes::<PoolRequest>().answers(Answer::Nothing),
        on(&["PUT /v1/acl/identity/client-introduction-token"]).takes::<IntroductionRequest>().gives::<Introduction>(),

        on(&["GET /v1/status/leader"]).gives::<String>(),
        on(&["GET /v1/status/peers", "GET /v1/regions"]).gives::<Vec<String>>(),
        on(&["PUT /v1/agent/join"]).query(members![address: str]),
        on(&["PUT /v1/agent/force-leave"]).query(members![node: str]),
        on(&["GET /v1/agent/monitor"]).query(members![
            log_level: str, log_json: bool, log_include_location: bool, plain: bool, node_id: str, server_id: str,
        ]),
        on(&["GET /v1/event/stream"]).query(members![topic: str]),
        on(&["GET /v1/metrics"]).query(members![format: str]),
        on(&["DELETE /v1/operator/raft/peer", "PUT /v1/operator/raft/transfer-leadership"])
            .query(members![id: str, address: str]),
        on(&["PUT /v1/operator/keyring/rotate"]).query(members![full: bool]),
        on(&["GET /v1/operator/snapshot"]).answers(Answer::Bytes),
        on(&["PUT /v1/system/gc"]).answers(Answer::Nothing),
    ]
}

#[rustfmt::skip]
fn access() -> Vec<Operation> {
    vec![
        on(&["GET /v1/namespaces"]).lists::<NamespaceView>(),
        on(&["GET /v1/namespace/{name}"]).gives::<NamespaceView>(),
        on(&["PUT /v1/namespace", "PUT /v1/namespace/{name}"]).takes::<NamespaceRequest>().answers(Answer::Nothing),

        on(&["PUT /v1/acl/bootstrap"]).takes::<BootstrapRequest>().gives::<TokenView>(),
        on(&["GET /v1/acl/tokens"]).query(members![global: bool]).lists::<TokenView>(),
        on(&["GET /v1/acl/token/self", "GET /v1/acl/token/{token}"]).gives::<TokenView>(),
        on(&["PUT /v1/acl/token", "PUT /v1/acl/token/{token}"]).takes::<TokenRequest>().gives::<TokenView>(),
        on(&["GET /v1/acl/policies"]).lists::<PolicyView>(),
        on(&["GET /v1/acl/policy/self"]).gives::<Vec<PolicyView>>(),
        on(&["GET /v1/acl/policy/{name}"]).gives::<PolicyView>(),
        on(&["PUT /v1/acl/policy/{name}"]).takes::<PolicyRequest>().answers(Answer::Nothing),
        on(&["GET /v1/acl/roles"]).lists::<RoleView>(),
        on(&["GET /v1/acl/role/{role}", "GET /v1/acl/role/name/{name}"]).gives::<RoleView>(),
        on(&["PUT /v1/acl/role", "PUT /v1/acl/role/{role}"]).takes::<RoleRequest>().gives::<RoleView>(),

        on(&["GET /v1/vars"]).lists::<Variable>(),
        on(&["GET /v1/var/{path}"]).gives::<Variable>(),
        on(&["PUT /v1/var/{path}"]).query(members![cas: Index]).takes::<VariableRequest>().gives::<Variable>(),
        on(&["DELETE /v1/var/{path}"]).query(members![cas: Index]).answers(Answer::Nothing),
    ]
}
