//! Jobs and their summaries.

use std::collections::BTreeSet;

use drover_model::launch::{JobRole, LaunchGate};
use drover_model::version::{JobVersion, Tag};
use drover_state::JobRecord;
use drover_wire as wire;
use drover_wire::Base64;
use drover_wire::job::{ChildrenSummary, GroupSummary, JobState, JobStatus, JobStub, JobSummary, VersionTag, WaitsFor};

/// One version of a job. A purged job has no `record`, but its allocations may still name its versions.
pub fn version(version: &JobVersion, record: Option<&JobRecord>) -> wire::job::Job {
    let origin = version.origin.as_deref();
    wire::job::Job {
        spec: version.job.clone(),
        version: version.number,
        stable: record.is_some_and(|record| record.is_stable(version.revision())),
        dispatched: origin.is_some() && version.job.parameterized.is_some(),
        dispatch_idempotency_token: origin.and_then(|origin| origin.token.as_deref()).unwrap_or_default().to_owned(),
        payload: origin.filter(|origin| !origin.payload.is_empty()).map(|origin| Base64(origin.payload.clone())),
        submitter: version.submitter.as_deref().map(str::to_owned),
        version_tag: record.and_then(|record| record.tags.get(&version.revision())).map(tag),
        state: job_state(version, record),
    }
}

pub fn current(record: &JobRecord) -> wire::job::Job {
    version(&record.current, Some(record))
}

pub fn stub(record: &JobRecord, with_meta: bool) -> JobStub {
    let job = record.job();
    JobStub {
        id: job.id.clone(),
        name: job.name.clone(),
        namespace: job.namespace.clone(),
        kind: job.kind,
        priority: job.priority,
        datacenters: job.datacenters.clone(),
        node_pool: job.node_pool.clone(),
        periodic: job.periodic.is_some(),
        parameterized_job: record.current.role() == JobRole::Parameterized,
        job_summary: summary(record),
        meta: with_meta.then(|| job.meta.clone()),
        state: job_state(&record.current, Some(record)),
    }
}

fn job_state(version: &JobVersion, record: Option<&JobRecord>) -> JobState {
    let current = record.filter(|record| record.current.revision() == version.revision());
    JobState {
        status: match record.map(JobRecord::status) {
            Some(drover_state::JobStatus::Pending) => JobStatus::Pending,
            Some(drover_state::JobStatus::Running) => JobStatus::Running,
            Some(drover_state::JobStatus::Dead) | None => JobStatus::Dead,
        },
        status_description: current.map(describe_gate).unwrap_or_default(),
        outcome: current.and_then(JobRecord::outcome),
        waits_for: current.and_then(waits_for),
        next_launch: current.and_then(JobRecord::next_launch),
        latest_launch: current.and_then(|record| record.launches.as_ref()?.recent.front()).map(crate::launch::one),
        stop: version.stopped,
        parent_id: version.origin.as_ref().map(|origin| origin.parent.id.to_string()),
        submit_time: version.submitted.at,
        job_modify_index: version.revision(),
        create_index: record.map_or(version.submitted, |record| record.created).index,
        modify_index: current.map_or(version.submitted, |record| record.modified).index,
    }
}

fn waits_for(record: &JobRecord) -> Option<WaitsFor> {
    match record.gate {
        Some(LaunchGate::After) => Some(WaitsFor::After),
        Some(LaunchGate::Turn) => Some(WaitsFor::Turn),
        None if record.backlog.unplaced.is_empty() => None,
        None if record.backlog.reservation.is_some() => Some(WaitsFor::Capacity),
        None => Some(WaitsFor::Node),
    }
}

fn describe_gate(record: &JobRecord) -> String {
    match record.gate {
        Some(LaunchGate::After) => {
            let names: Vec<_> = record.job().after.iter().map(|after| after.name.as_str()).collect();
            format!("after {}", names.join(", "))
        }
        Some(LaunchGate::Turn) => "queued".into(),
        None => String::new(),
    }
}

pub fn summary(record: &JobRecord) -> JobSummary {
    let job = record.job();
    // A group that was removed from the job stays in the summary while it has allocations.
    let groups = job.groups.iter().map(|group| group.name.as_str()).chain(record.counts.keys().map(|name| &**name));
    let children = record.launches.as_ref().map(|launches| launches.children).unwrap_or_default();
    JobSummary {
        job_id: job.id.clone(),
        namespace: job.namespace.clone(),
        summary: BTreeSet::from_iter(groups)
            .into_iter()
            .map(|name| (name.to_owned(), group_summary(record, name)))
            .collect(),
        children: ChildrenSummary { pending: children.pending, running: children.running, dead: children.dead },
        create_index: record.created.index,
        modify_index: record.modified.index,
    }
}

fn group_summary(record: &JobRecord, name: &str) -> GroupSummary {
    let job = record.job();
    let drover_state::Counts { starting, running, unknown, complete, failed, lost } =
        record.counts.get(name).copied().unwrap_or_default();
    let is_gated = record.gate.is_some() && !job.kind.is_system() && starting + running == 0;
    let queued = match job.group(name) {
        Some(group) if is_gated => group.count,
        _ => record
            .backlog
            .unplaced
            .iter()
            .filter(|unplaced| *unplaced.group == *name)
            .map(|unplaced| unplaced.count)
            .sum(),
    };
    GroupSummary { queued, starting, running, unknown, complete, failed, lost }
}

pub fn tag(tag: &Tag) -> VersionTag {
    VersionTag { name: tag.name.clone(), description: tag.description.clone(), tagged_time: tag.tagged }
}
