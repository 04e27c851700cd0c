//! Jobs, their summaries and their plans.

use std::collections::BTreeMap;

use drover_model::job::JobKind;
use drover_model::version::{JobVersion, Revision};
use drover_model::{Job, Timestamp};
use drover_scheduler::Updates;
use drover_state::{JobRecord, JobStatus, Outcome};
use serde::Serialize;

use super::Indexes;

/// What the servers know of a version, beyond what was submitted.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Standing {
    status: JobStatus,
    status_description: &'static str,
    outcome: Option<Outcome>,
    stop: bool,
    #[serde(rename = "ParentID")]
    parent: &'static str,
    submit_time: Timestamp,
    job_modify_index: Revision,
    #[serde(flatten)]
    indexes: Indexes,
}

impl Standing {
    /// A purged job has no record, but its allocations may still name its versions.
    fn new(version: &JobVersion, record: Option<&JobRecord>) -> Self {
        let current = record.filter(|record| record.current.revision() == version.revision());
        Self {
            status: record.map_or(JobStatus::Dead, JobRecord::status),
            status_description: "",
            outcome: current.and_then(JobRecord::outcome),
            stop: version.stopped,
            parent: "",
            submit_time: version.submitted.at,
            job_modify_index: version.revision(),
            indexes: Indexes::new(
                record.map_or(version.submitted, |record| record.created),
                current.map_or(version.submitted, |record| record.modified),
            ),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct JobView<'a> {
    #[serde(flatten)]
    job: &'a Job,
    version: u64,
    stable: bool,
    dispatched: bool,
    #[serde(flatten)]
    standing: Standing,
}

impl<'a> JobView<'a> {
    pub(crate) fn new(version: &'a JobVersion, record: Option<&JobRecord>) -> Self {
        let standing = Standing::new(version, record);
        Self { job: &version.job, version: version.number, stable: false, dispatched: false, standing }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct JobStub<'a> {
    #[serde(rename = "ID")]
    id: &'a str,
    name: &'a str,
    namespace: &'a str,
    r#type: JobKind,
    priority: u32,
    datacenters: &'a [String],
    node_pool: &'a str,
    periodic: bool,
    parameterized_job: bool,
    job_summary: SummaryView<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    meta: Option<&'a BTreeMap<String, String>>,
    #[serde(flatten)]
    standing: Standing,
}

impl<'a> JobStub<'a> {
    pub(crate) fn new(record: &'a JobRecord, with_meta: bool) -> Self {
        let job = record.job();
        Self {
            id: &job.id,
            name: &job.name,
            namespace: &job.namespace,
            r#type: job.kind,
            priority: job.priority,
            datacenters: &job.datacenters,
            node_pool: &job.node_pool,
            periodic: job.periodic.is_some(),
            parameterized_job: job.parameterized.is_some(),
            job_summary: SummaryView::new(record),
            meta: with_meta.then_some(&job.meta),
            standing: Standing::new(&record.current, Some(record)),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct SummaryView<'a> {
    #[serde(rename = "JobID")]
    job: &'a str,
    namespace: &'a str,
    summary: BTreeMap<&'a str, GroupSummary>,
    children: Children,
    #[serde(flatten)]
    indexes: Indexes,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct GroupSummary {
    queued: u32,
    starting: u32,
    running: u32,
    unknown: u32,
    complete: u32,
    failed: u32,
    lost: u32,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Children {
    pending: u32,
    running: u32,
    dead: u32,
}

impl<'a> SummaryView<'a> {
    pub(crate) fn new(record: &'a JobRecord) -> Self {
        let job = record.job();
        let summarise = |group: &'a str| {
            let drover_state::Counts { starting, running, unknown, complete, failed, lost } =
                record.counts.get(group).copied().unwrap_or_default();
            let queued =
                record.backlog.unplaced.iter().filter(|rest| *rest.group == *group).map(|rest| rest.copies).sum();
            (group, GroupSummary { queued, starting, running, unknown, complete, failed, lost })
        };
        let groups =
            job.groups.iter().map(|group| group.name.as_str()).chain(record.counts.keys().map(|group| &**group));
        Self {
            job: &job.id,
            namespace: &job.namespace,
            summary: groups.map(summarise).collect(),
            children: Children::default(),
            indexes: Indexes::new(record.created, record.modified),
        }
    }
}

/// What a plan would do to one group.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct UpdatesView {
    place: u32,
    stop: u32,
    migrate: u32,
    in_place_update: u32,
    destructive_update: u32,
    ignore: u32,
    preemptions: u32,
}

impl UpdatesView {
    pub(crate) fn new(&Updates { place, stop, migrate, in_place, destructive, ignore, preemptions }: &Updates) -> Self {
        Self { place, stop, migrate, in_place_update: in_place, destructive_update: destructive, ignore, preemptions }
    }

    /// The same, as a group's diff says it.
    pub(crate) fn in_words(&self) -> BTreeMap<String, u64> {
        let counts = [
            ("create", self.place),
            ("destroy", self.stop),
            ("migrate", self.migrate),
            ("in-place update", self.in_place_update),
            ("create/destroy update", self.destructive_update),
            ("ignore", self.ignore),
        ];
        counts.into_iter().filter(|&(_, count)| count > 0).map(|(fate, count)| (fate.into(), count.into())).collect()
    }
}
