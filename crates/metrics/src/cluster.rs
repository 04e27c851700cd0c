//! The metrics of the whole cluster: its jobs, what waits and why, its nodes and services.

use drover_model::JobKey;
use drover_model::alloc::Alloc;
use drover_model::alloc::progress::{AllocStatus, StartBlocker};
use drover_model::alloc::service::Health;
use drover_model::deployment::DeploymentPhase;
use drover_model::launch::LaunchGate;
use drover_model::node::NodeStatus;
use drover_model::reason::{Requirement, Unplaced};
use drover_state::{JobRecord, JobStatus, State};

use crate::gauges::Gauges;

/// Adds the metrics of the whole cluster.
pub fn measure_cluster(gauges: &mut Gauges, state: &State) {
    let jobs = |counts: &dyn Fn(&JobRecord) -> bool| state.jobs().filter(|(_, record)| counts(record)).count();
    let with = |status| jobs(&|record| record.status() == status);
    let ready = state.nodes(..).filter(|node| node.status == NodeStatus::Ready).count();
    for (name, help, value) in [
        ("nomad.nomad.job_status.pending", "Jobs of which no task runs yet.", with(JobStatus::Pending)),
        ("nomad.nomad.job_status.running", "Jobs of which a task runs.", with(JobStatus::Running)),
        ("nomad.nomad.job_status.dead", "Jobs that have ended or were stopped.", with(JobStatus::Dead)),
        (
            "nomad.nomad.blocked_evals.total_blocked",
            "Jobs that wait for a node.",
            jobs(&|job| job.backlog.blocked.is_some()),
        ),
        ("nomad.nomad.broker.total_ready", "Jobs that wait for the scheduler.", jobs(&|job| job.unplanned)),
        ("nomad.nomad.heartbeat.active", "Nodes that are up.", ready),
    ] {
        gauges.gauge(name, help).add(&[], value as f64);
    }
    for (key, record) in state.jobs() {
        summarize_job(gauges, key, record);
        count_waiting(gauges, state, key, record);
        let deployments =
            gauges.gauge("drover.job.deployment", "1 for a job's latest rollout, if it is open or has failed.");
        if let Some(latest) = state.latest_deployment(key)
            && (latest.is_active() || matches!(latest.phase, DeploymentPhase::Failed(_)))
        {
            deployments.add(&[("job", &key.id), ("namespace", &key.namespace), ("status", latest.status())], 1);
        }
    }
    let nodes = gauges.gauge("drover.nodes", "Nodes by status.");
    for node in state.nodes(..) {
        let status = match node.status {
            NodeStatus::Down => "down",
            NodeStatus::Ready if node.draining().is_some() => "draining",
            NodeStatus::Ready if node.eligible => "ready",
            NodeStatus::Ready => "ineligible",
        };
        nodes.add(&[("datacenter", &node.info.datacenter), ("node_pool", &node.info.pool), ("status", status)], 1);
    }
    let instances = gauges.gauge("drover.service.instances", "Instances in drover's own catalog, healthy or not.");
    for instance in state.instances() {
        let service = &instance.registration;
        let is_healthy = service.health() == Health::Passing;
        for (healthy, counts) in [("true", is_healthy), ("false", !is_healthy)] {
            let labels = [("healthy", healthy), ("namespace", &instance.job.namespace), ("service", &service.name)];
            instances.add(&labels, counts);
        }
    }
}

fn summarize_job(gauges: &mut Gauges, key: &JobKey, record: &JobRecord) {
    for group in &record.job().groups {
        let counts = record.counts.get(group.name.as_str()).copied().unwrap_or_default();
        let queued = record
            .backlog
            .unplaced
            .iter()
            .filter(|unplaced| *unplaced.group == *group.name)
            .map(|unplaced| unplaced.count);
        let labels = [("job", &*key.id), ("namespace", &key.namespace), ("task_group", &group.name)];
        for (name, help, value) in [
            ("nomad.nomad.job_summary.queued", "A group's copies that have no node.", queued.sum()),
            ("nomad.nomad.job_summary.starting", "A group's allocations that have not started.", counts.starting),
            ("nomad.nomad.job_summary.running", "A group's allocations that run.", counts.running),
            ("nomad.nomad.job_summary.unknown", "A group's allocations that are kept on a lost node.", counts.unknown),
            ("nomad.nomad.job_summary.complete", "A group's allocations that ended well.", counts.complete),
            ("nomad.nomad.job_summary.failed", "A group's allocations that failed.", counts.failed),
            ("nomad.nomad.job_summary.lost", "A group's allocations that were lost with their node.", counts.lost),
        ] {
            gauges.gauge(name, help).add(&labels, value);
        }
    }
}

fn count_waiting(gauges: &mut Gauges, state: &State, key: &JobKey, record: &JobRecord) {
    let waiting =
        gauges.gauge("drover.waiting_copies", "Copies that are wanted and do not run, by what they wait for.");
    let mut add = |group: &str, reason, count: u32| {
        let labels = [("job", &*key.id), ("namespace", &key.namespace), ("reason", reason), ("task_group", group)];
        waiting.add(&labels, count);
    };
    for unplaced in &record.backlog.unplaced {
        add(&unplaced.group, unplaced_reason(unplaced), unplaced.count);
    }
    if let Some(gate) = record.gate {
        let reason = match gate {
            LaunchGate::After => "after",
            LaunchGate::Turn => "max_concurrent",
        };
        for group in &record.job().groups {
            add(&group.name, reason, group.count);
        }
    }
    let retries = record.backlog.retry_at.is_some();
    if retries || record.counts.values().any(|counts| counts.starting > 0) {
        for alloc in state.allocs_of_job(key).filter(|alloc| record.owns(alloc) && alloc.stop.is_none()) {
            match alloc.progress.status {
                AllocStatus::Pending => add(&alloc.group, pending_reason(alloc), 1),
                AllocStatus::Failed if retries && alloc.next.is_none() && record.is_alike(alloc) => {
                    add(&alloc.group, "reschedule", 1)
                }
                _ => {}
            }
        }
    }
}

/// The last filter that ruled out a node, which is what stops the nodes that come nearest.
fn unplaced_reason(unplaced: &Unplaced) -> &'static str {
    let Some(last) = unplaced.filters.iter().rfind(|step| step.ruled_out > 0) else { return "no_node" };
    match &last.condition.requirement {
        Requirement::Up | Requirement::Eligible | Requirement::Pool(_) | Requirement::Datacenters(_) => "no_node",
        Requirement::Driver(_) | Requirement::Privilege { .. } | Requirement::Network(_) | Requirement::Consul => {
            "driver"
        }
        Requirement::Volume(_) | Requirement::SameVolume { .. } | Requirement::SoleWriter(_) => "volume",
        Requirement::Port { .. } => "port",
        Requirement::NoRecentRefusal => "refused",
        Requirement::NotReservedFor(_) => "queue",
        other => other.dimension().unwrap_or("constraint"),
    }
}

/// What an allocation that has its node waits for.
fn pending_reason(alloc: &Alloc) -> &'static str {
    match (alloc.progress.blocker.as_deref(), &alloc.progress.input_wait) {
        _ if alloc.awaits_previous => "predecessor",
        (Some(StartBlocker::PortTaken { .. }), _) => "port",
        (Some(StartBlocker::Mismatch { .. }), _) => "constraint",
        (Some(_), _) => "predecessor",
        (None, Some(wait)) if wait.ready => "queue",
        (None, Some(_)) => "template_input",
        (None, None) => "starting",
    }
}
