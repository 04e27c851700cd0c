//! The parts of the API's answers that commands show.

use std::collections::BTreeMap;

use drover_model::reason::Unplaced;

/// Declares structs whose fields have Nomad's names, and may each be left out.
macro_rules! records {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Default, serde::Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        pub(in crate::cli) struct $name { $($(#[$field_meta])* pub(in crate::cli) $field: $type,)* }
    )*};
}
pub(super) use records;

pub(super) type Texts = BTreeMap<String, String>;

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
        outcome: Option<String>,
        version: u64,
        submit_time: i64,
        job_summary: Summary,
    }

    struct Summary {
        summary: BTreeMap<String, Counts>,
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
        task_states: BTreeMap<String, TaskState>,
        create_index: u64,
        create_time: i64,
        modify_time: i64,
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

impl Job {
    /// Nomad's status, and what `dead` means in this case.
    pub(super) fn standing(&self) -> String {
        match &self.outcome {
            Some(outcome) => outcome.clone(),
            None if self.stop => format!("{} (stopped)", self.status),
            None => self.status.clone(),
        }
    }
}

impl Alloc {
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.client_status.as_str(), "complete" | "failed" | "lost")
    }
}
