//! Jobs, their summaries and their plans.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use drover_model::job::{Group, JobKind};
use drover_model::launch::{self, JobRole, LaunchGate};
use drover_model::version::{JobVersion, Revision, Tag};
use drover_model::{Job, Timestamp};
use drover_scheduler::Updates;
use drover_state::{JobRecord, JobStatus, Outcome};
use serde::Serialize;

use super::Indexes;
use super::launch::LaunchView;
use crate::form::Described;

/// What the servers know of a version, beyond what was submitted.
#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Standing<'a> {
    status: JobStatus,
    status_description: String,
    outcome: Option<Outcome>,
    /// `after`, `turn`, `room` that batch work will give up, or else a `node` that fits.
    #[serde(skip_serializing_if = "Option::is_none")]
    waits_for: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_launch: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    latest_launch: Option<LaunchView<'a>>,
    stop: bool,
    #[serde(rename = "ParentID")]
    parent: &'a str,
    submit_time: Timestamp,
    job_modify_index: Revision,
    #[serde(flatten)]
    indexes: Indexes,
}

fn waits_for(record: &JobRecord) -> Option<&'static str> {
    match record.gate {
        Some(LaunchGate::After) => Some("after"),
        Some(LaunchGate::Turn) => Some("turn"),
        None if record.backlog.unplaced.is_empty() => None,
        None => Some(if record.backlog.claim.is_some() { "room" } else { "node" }),
    }
}

fn held_by(record: &JobRecord) -> String {
    match record.gate {
        Some(LaunchGate::After) => {
            let names: Vec<_> = record.job().after.iter().map(|after| after.name.as_str()).collect();
            format!("after {}", names.join(", "))
        }
        Some(LaunchGate::Turn) => "queued".into(),
        None => String::new(),
    }
}

impl<'a> Standing<'a> {
    /// A purged job has no record, but its allocations may still name its versions.
    fn new(version: &'a JobVersion, record: Option<&'a JobRecord>) -> Self {
        let current = record.filter(|record| record.current.revision() == version.revision());
        Self {
            status: record.map_or(JobStatus::Dead, JobRecord::status),
            status_description: current.map(held_by).unwrap_or_default(),
            waits_for: current.and_then(waits_for),
            next_launch: current.and_then(JobRecord::next_launch),
            latest_launch: current.and_then(|record| record.launches.as_ref()?.recent.front()).map(LaunchView::new),
            outcome: current.and_then(JobRecord::outcome),
            stop: version.stopped,
            parent: version.origin.as_ref().map_or("", |origin| &origin.parent.id),
            submit_time: version.submitted.at,
            job_modify_index: version.revision(),
            indexes: Indexes::new(
                record.map_or(version.submitted, |record| record.created),
                current.map_or(version.submitted, |record| record.modified),
            ),
        }
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct JobView<'a> {
    #[serde(flatten)]
    job: &'a Job,
    version: u64,
    stable: bool,
    dispatched: bool,
    dispatch_idempotency_token: &'a str,
    /// In base64.
    payload: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    submitter: Option<&'a str>,
    version_tag: Option<TagView>,
    #[serde(flatten)]
    standing: Standing<'a>,
}

impl<'a> JobView<'a> {
    pub(crate) fn new(version: &'a JobVersion, record: Option<&'a JobRecord>) -> Self {
        let origin = version.origin.as_deref();
        let standing = Standing::new(version, record);
        Self {
            job: &version.job,
            version: version.number,
            submitter: version.submitter.as_deref(),
            version_tag: record.and_then(|record| record.tags.get(&version.revision())).map(TagView::new),
            stable: record.is_some_and(|record| record.is_stable(version.revision())),
            dispatched: origin.is_some() && version.job.parameterized.is_some(),
            dispatch_idempotency_token: origin.and_then(|origin| origin.token.as_deref()).unwrap_or_default(),
            payload: origin.filter(|origin| !origin.payload.is_empty()).map(|origin| STANDARD.encode(&origin.payload)),
            standing,
        }
    }
}

#[derive(Described, Serialize)]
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
    standing: Standing<'a>,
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
            parameterized_job: record.current.role() == JobRole::Parameterized,
            job_summary: SummaryView::new(record),
            meta: with_meta.then_some(&job.meta),
            standing: Standing::new(&record.current, Some(record)),
        }
    }
}

#[derive(Described, Serialize)]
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

#[derive(Described, Serialize)]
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

#[derive(Described, Serialize)]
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
            let is_held = |_: &&Group| record.gate.is_some() && !job.kind.is_system() && starting + running == 0;
            let queued = job.group(group).filter(is_held).map_or(queued, |group| group.count);
            (group, GroupSummary { queued, starting, running, unknown, complete, failed, lost })
        };
        let launch::Children { pending, running, dead } =
            record.launches.as_ref().map(|it| it.children).unwrap_or_default();
        let groups =
            job.groups.iter().map(|group| group.name.as_str()).chain(record.counts.keys().map(|group| &**group));
        Self {
            job: &job.id,
            namespace: &job.namespace,
            summary: groups.map(summarise).collect(),
            children: Children { pending, running, dead },
            indexes: Indexes::new(record.created, record.modified),
        }
    }
}

#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct TagView {
    name: String,
    description: String,
    tagged_time: Timestamp,
}

impl TagView {
    pub(crate) fn new(tag: &Tag) -> Self {
        Self { name: tag.name.clone(), description: tag.description.clone(), tagged_time: tag.tagged }
    }
}

/// What a plan would do to one group.
#[derive(Described, Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct UpdatesView {
    place: u32,
    stop: u32,
    migrate: u32,
    in_place_update: u32,
    destructive_update: u32,
    canary: u32,
    ignore: u32,
    preemptions: u32,
}

impl UpdatesView {
    pub(crate) fn new(
        &Updates { place, stop, migrate, in_place, destructive, canary, ignore, preemptions }: &Updates,
    ) -> Self {
        Self {
            place,
            stop,
            migrate,
            in_place_update: in_place,
            destructive_update: destructive,
            canary,
            ignore,
            preemptions,
        }
    }

    /// The same, as a group's diff says it.
    pub(crate) fn in_words(&self) -> BTreeMap<String, u64> {
        let counts = [
            ("create", self.place),
            ("destroy", self.stop),
            ("migrate", self.migrate),
            ("in-place update", self.in_place_update),
            ("create/destroy update", self.destructive_update),
            ("canary", self.canary),
            ("ignore", self.ignore),
        ];
        counts.into_iter().filter(|&(_, count)| count > 0).map(|(fate, count)| (fate.into(), count.into())).collect()
    }
}
