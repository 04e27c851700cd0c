//! Allocations, and the evaluations and deployments that make them.

use std::collections::BTreeMap;

use drover_model::alloc::port::PortProbe;
use drover_model::{AllocId, DeploymentId, EvalId};
use drover_wire::alloc::{
    AllocListQuery, AllocStub, Allocation, RestartRequest, SignalRequest, StopAllocQuery, StopAllocReceipt,
};
use drover_wire::deployment;
use drover_wire::deployment::{AllocHealthRequest, DeploymentReceipt, PauseRequest, PromoteRequest};
use drover_wire::eval::{EvalCount, EvalListQuery, EvalQuery, Evaluation};
use drover_wire::fs::{FileInfo, LogStream, ReadQuery};
use drover_wire::service::{Check, ServiceRegistration};
use drover_wire::usage::{AllocStats, AllocStatsQuery};

use super::{Ack, Base, join};
use crate::{Client, Download, ExecRequest, Method, Query, RemoteFile, Result, WriteRequest};

impl Client {
    /// Lists allocations, oldest first.
    pub fn allocs(&self) -> Query<Vec<AllocStub>, AllocListQuery> {
        Base::new(self, "").get("/v1/allocations")
    }

    /// Lists evaluations, oldest first.
    pub fn evals(&self) -> Query<Vec<Evaluation>, EvalListQuery> {
        Base::new(self, "").get("/v1/evaluations")
    }

    /// Counts evaluations.
    pub fn eval_count(&self) -> Query<EvalCount> {
        Base::new(self, "").get("/v1/evaluations/count")
    }

    /// Lists deployments.
    pub fn deployments(&self) -> Query<Vec<deployment::Deployment>> {
        Base::new(self, "").get("/v1/deployments")
    }

    /// One allocation.
    pub fn alloc(&self, id: AllocId) -> Alloc<'_> {
        Alloc(Base::new(self, "/v1"), id)
    }

    /// One evaluation.
    pub fn eval(&self, id: EvalId) -> Eval<'_> {
        Eval(Base::new(self, join("/v1/evaluation", id)))
    }

    /// One deployment.
    pub fn deployment(&self, id: DeploymentId) -> Deployment<'_> {
        Deployment(Base::new(self, "/v1/deployment"), id)
    }
}

/// One allocation.
#[derive(Debug, Clone)]
pub struct Alloc<'a>(Base<'a>, AllocId);

impl Alloc<'_> {
    /// The allocation, with its job and resources.
    pub fn get(&self) -> Query<Allocation> {
        self.0.get(&format!("/allocation/{}", self.1))
    }

    /// The allocation's service instances.
    pub fn services(&self) -> Query<Vec<ServiceRegistration>> {
        self.0.get(&format!("/allocation/{}/services", self.1))
    }

    /// The checks by id, as the node last reported them to the servers.
    pub fn reported_checks(&self) -> Query<BTreeMap<String, Check>> {
        self.0.get(&format!("/allocation/{}/checks", self.1))
    }

    /// The checks by id, from the node, with their latest output.
    pub fn checks(&self) -> Query<BTreeMap<String, Check>> {
        self.0.get(&self.on_node("checks"))
    }

    /// Has the node try each port that the allocation's own network publishes.
    pub fn ports(&self) -> Query<Vec<PortProbe>> {
        self.0.get(&self.on_node("ports"))
    }

    /// What the tasks are using now.
    pub fn stats(&self) -> Query<AllocStats, AllocStatsQuery> {
        self.0.get(&self.on_node("stats"))
    }

    /// Stops the allocation, and has it replaced.
    pub fn stop(&self) -> WriteRequest<StopAllocReceipt, StopAllocQuery> {
        self.0.trigger(&format!("/allocation/{}/stop", self.1))
    }

    /// Sends a signal to tasks.
    pub fn signal(&self, request: &SignalRequest) -> WriteRequest<Ack> {
        self.0.put(&self.on_node("signal"), request)
    }

    /// Restarts tasks in place.
    pub fn restart(&self, request: &RestartRequest) -> WriteRequest<Ack> {
        self.0.put(&self.on_node("restart"), request)
    }

    /// Has the node delete the directory of an allocation that has ended.
    pub fn gc(&self) -> WriteRequest<Ack> {
        WriteRequest::new(self.0.call(Method::GET, &self.on_node("gc")))
    }

    /// A command to run in a task.
    pub fn exec(&self, task: &str, command: &[String]) -> ExecRequest {
        let call = self.0.call(Method::GET, &self.on_node("exec"));
        ExecRequest(call.param("task", task).param("command", serde_json::Value::from(command)))
    }

    /// A task's standard output or standard error.
    pub fn log(&self, task: &str, stream: LogStream) -> RemoteFile {
        RemoteFile(self.fs("logs").param("task", task).param("type", stream))
    }

    /// A file in the allocation's directory.
    pub fn file(&self, path: &str) -> RemoteFile {
        RemoteFile(self.fs("stream").param("path", path))
    }

    /// Reads a file, or a range of it.
    pub fn read_file(&self, query: &ReadQuery) -> Result<Download> {
        self.fs("readat").params(query).download()
    }

    /// Lists a directory.
    pub fn list_dir(&self, path: &str) -> Query<Vec<FileInfo>> {
        Query::new(self.fs("ls").param("path", path))
    }

    /// Describes a file or a directory.
    pub fn stat(&self, path: &str) -> Query<FileInfo> {
        Query::new(self.fs("stat").param("path", path))
    }

    fn on_node(&self, ending: &str) -> String {
        format!("/client/allocation/{}/{ending}", self.1)
    }

    fn fs(&self, operation: &str) -> crate::request::Call {
        self.0.call(Method::GET, &format!("/client/fs/{operation}/{}", self.1))
    }
}

/// One evaluation.
#[derive(Debug, Clone)]
pub struct Eval<'a>(Base<'a>);

impl Eval<'_> {
    /// The evaluation, with what it could not place.
    pub fn get(&self) -> Query<Evaluation, EvalQuery> {
        self.0.get("")
    }

    /// The allocations that the evaluation placed or changed.
    pub fn allocs(&self) -> Query<Vec<AllocStub>, AllocListQuery> {
        self.0.get("/allocations")
    }
}

/// One deployment.
#[derive(Debug, Clone)]
pub struct Deployment<'a>(Base<'a>, DeploymentId);

impl Deployment<'_> {
    /// The deployment, with each group's progress.
    pub fn get(&self) -> Query<deployment::Deployment> {
        self.0.get(&join("", self.1))
    }

    /// The allocations that the deployment has placed.
    pub fn allocs(&self) -> Query<Vec<AllocStub>> {
        self.0.get(&join("/allocations", self.1))
    }

    /// Promotes canaries.
    pub fn promote(&self, request: &PromoteRequest) -> WriteRequest<DeploymentReceipt> {
        self.0.put(&join("/promote", self.1), request)
    }

    /// Ends the deployment as failed.
    pub fn fail(&self) -> WriteRequest<DeploymentReceipt> {
        self.0.trigger(&join("/fail", self.1))
    }

    /// Pauses the deployment, or resumes it.
    pub fn set_paused(&self, pause: bool) -> WriteRequest<DeploymentReceipt> {
        self.0.put(&join("/pause", self.1), &PauseRequest { pause, ..Default::default() })
    }

    /// Sets allocations' health by hand.
    pub fn set_alloc_health(&self, request: &AllocHealthRequest) -> WriteRequest<DeploymentReceipt> {
        self.0.put(&join("/allocation-health", self.1), request)
    }
}
