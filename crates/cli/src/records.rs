//! The parts of the API's answers that commands show.

use std::collections::BTreeMap;

use drover_model::Timestamp;
use drover_model::job::{Parameterized, Periodic};
use drover_model::launch::Outcome;
use drover_model::reason::Unplaced;
use serde::Deserialize;
use serde_json::Value;

/// Declares structs whose fields have Nomad's names, and may each be left out.
macro_rules! records {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Default, serde::Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        #[allow(unreachable_pub)] pub struct $name { $($(#[$field_meta])* pub $field: $type,)* }
    )*};
}
pub(crate) use records;

pub type Texts = BTreeMap<String, String>;

records! {
    /// A job, or its entry in a list.
    struct Job {
        #[serde(rename = "ID")]
        id: String,
        name: String,
        namespace: String,
        #[serde(rename = "Type")]
        kind: String,
        priority: u32,
        datacenters: Vec<String>,
        node_pool: String,
        status: String,
        stop: bool,
        outcome: Option<Outcome>,
        status_description: String,
        waits_for: Option<WaitsFor>,
        #[serde(rename = "ParentID")]
        parent_id: String,
        /// A block in a job, and a flag in a list.
        periodic: Value,
        parameterized_job: Value,
        next_launch: Option<Timestamp>,
        latest_launch: Option<Launch>,
        task_groups: Value,
        version: u64,
        submit_time: i64,
        job_summary: Summary,
    }

    struct Summary {
        summary: BTreeMap<String, Counts>,
        children: Children,
    }

    struct Children {
        pending: u64,
        running: u64,
        dead: u64,
    }

    /// A run, or launches that were skipped.
    struct Launch {
        #[serde(rename = "JobID")]
        job: Option<String>,
        time: i64,
        status: String,
        start_time: Option<Timestamp>,
        end_time: Option<Timestamp>,
        cause: String,
    }

    struct Counts {
        queued: u64,
        starting: u64,
        running: u64,
        failed: u64,
        complete: u64,
        lost: u64,
        unknown: u64,
    }

    /// An allocation, or its entry in a list.
    struct Alloc {
        #[serde(rename = "ID")]
        id: String,
        name: String,
        namespace: String,
        #[serde(rename = "JobID")]
        job_id: String,
        job_version: u64,
        task_group: String,
        #[serde(rename = "NodeID")]
        node_id: String,
        node_name: String,
        desired_status: String,
        client_status: String,
        #[serde(rename = "DeploymentID")]
        deployment_id: String,
        deployment_status: Trial,
        task_states: BTreeMap<String, TaskState>,
        create_index: u64,
        create_time: i64,
        modify_time: i64,
    }

    struct Trial {
        healthy: Option<bool>,
        canary: bool,
    }

    struct TaskState {
        state: String,
        failed: bool,
        restarts: u32,
        events: Vec<TaskEvent>,
    }

    struct TaskEvent {
        #[serde(rename = "Type")]
        kind: String,
        time: i64,
        display_message: String,
    }

    struct Eval {
        #[serde(rename = "ID")]
        id: String,
        namespace: String,
        #[serde(rename = "JobID")]
        job_id: String,
        priority: u32,
        triggered_by: String,
        status: String,
        status_description: String,
        blocked_eval: String,
        #[serde(rename = "DeploymentID")]
        deployment_id: String,
        unplaced: Vec<Unplaced>,
        create_time: i64,
    }

    /// A node's entry in a list.
    struct Node {
        #[serde(rename = "ID")]
        id: String,
        name: String,
        address: String,
        datacenter: String,
        node_class: String,
        node_pool: String,
        version: String,
        status: String,
        status_description: String,
        scheduling_eligibility: String,
        drain: bool,
        attributes: Texts,
    }

    /// What a write that needs planning returns.
    struct Receipt {
        #[serde(rename = "EvalID")]
        eval_id: String,
        warnings: String,
    }

    /// What a node has or keeps, or what a task is given.
    struct Resources {
        cpu: Cpu,
        memory: Memory,
        disk: Disk,
    }

    struct Cpu {
        cpu_shares: u64,
    }

    struct Memory {
        #[serde(rename = "MemoryMB")]
        mib: u64,
    }

    struct Disk {
        #[serde(rename = "DiskMB")]
        mib: u64,
    }

    struct Allocated {
        tasks: BTreeMap<String, Resources>,
        shared: Shared,
    }

    struct Shared {
        #[serde(rename = "DiskMB")]
        disk: u64,
        ports: Vec<Port>,
    }

    struct Port {
        label: String,
        value: u16,
        to: i32,
        #[serde(rename = "HostIP")]
        ip: String,
    }

    struct FullAlloc {
        #[serde(flatten)]
        entry: Alloc,
        job: Job,
        allocated_resources: Allocated,
        client_description: String,
        desired_description: String,
        previous_allocation: String,
        next_allocation: String,
    }
}

/// What a job's copies wait for before they are placed.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WaitsFor {
    After,
    Turn,
    Room,
    #[serde(other)]
    Node,
}

impl Job {
    /// `None` in a list, which has only flags.
    pub fn schedule(&self) -> Option<Periodic> {
        Periodic::deserialize(&self.periodic).ok()
    }

    /// Likewise, and for a job that was dispatched itself.
    pub fn parameters(&self) -> Option<Parameterized> {
        Parameterized::deserialize(&self.parameterized_job).ok().filter(|_| self.parent_id.is_empty())
    }

    /// Its type, and how it launches others if it does.
    pub fn role(&self) -> String {
        let is_set = |block: &Value| block.is_object() || block == true;
        let periodic = if is_set(&self.periodic) { "/periodic" } else { "" };
        let parameterized = is_set(&self.parameterized_job) && self.parent_id.is_empty();
        format!("{}{periodic}{}", self.kind, if parameterized { "/parameterized" } else { "" })
    }

    pub fn is_parent(&self) -> bool {
        self.role() != self.kind
    }

    pub fn has_templates(&self) -> bool {
        let groups = self.task_groups.as_array().into_iter().flatten();
        groups.filter_map(|group| group["Tasks"].as_array()).flatten().any(|task| !task["Templates"][0].is_null())
    }

    /// Nomad's status, and what `dead` means in this case.
    pub fn standing(&self) -> String {
        match (self.outcome, &self.latest_launch) {
            (Some(outcome), _) => outcome.to_string(),
            _ if self.stop => format!("{} (stopped)", self.status),
            (_, Some(latest)) => format!("{} (latest: {})", self.status, latest.status),
            _ if !self.status_description.is_empty() => format!("{} ({})", self.status, self.status_description),
            _ => self.status.clone(),
        }
    }
}

impl Alloc {
    /// How it fares in its deployment, if it has one.
    pub fn trial(&self, detail: super::output::Detail) -> String {
        let verdict = match self.deployment_status.healthy {
            _ if self.deployment_id.is_empty() => return String::new(),
            Some(true) => "healthy",
            Some(false) => "unhealthy",
            None => "not yet judged",
        };
        let canary = if self.deployment_status.canary { "a canary, " } else { "" };
        format!("{} ({canary}{verdict})", detail.id(&self.deployment_id))
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.client_status.as_str(), "complete" | "failed" | "lost")
    }
}
