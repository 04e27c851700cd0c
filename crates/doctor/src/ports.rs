//! Whether the ports that groups' own networks publish answer.

use anyhow::Result;
use drover_client::Client;
use drover_command::ports::{SilentPort, probe};
use drover_model::alloc::port::PortFault;
use drover_terminal::counted;
use drover_wire::alloc::AllocListQuery;

use crate::{Check, Finding};

const PORTS: Check = Check("ports");
const SHOWN_MAX: usize = 10;

pub(crate) fn check(client: &Client) -> Vec<Finding> {
    findings(client).unwrap_or_else(|error| {
        vec![
            PORTS.note(format_args!("published ports are not checked: {error}"), "That needs a token with `read-job`."),
        ]
    })
}

fn findings(client: &Client) -> Result<Vec<Finding>> {
    let query = AllocListQuery { resources: true, task_states: Some(false) };
    let mut allocs = client.in_namespace("*").allocs().with(query).send()?;
    allocs.retain(|alloc| {
        let mut resources = alloc.allocated_resources.iter();
        resources.any(|all| !all.shared.ports.is_empty() || all.tasks.values().any(|task| !task.networks.is_empty()))
    });
    let mut report = probe(client, &allocs);
    report.silent.sort_by_key(|port| !is_nodes_fault(port));
    let mut findings: Vec<_> = report.silent.iter().take(SHOWN_MAX).map(finding).collect();
    if let Some(more @ 1..) = report.silent.len().checked_sub(SHOWN_MAX) {
        findings.push(PORTS.warning(format_args!("and {more} more"), "`drover why JOB` lists those of one job."));
    }
    if report.answering > 0 {
        findings.push(PORTS.ok(counted(report.answering, "published port answers", "published ports answer")));
    }
    if report.unchecked > 0 {
        let found = format!("the ports of {} are not checked", counted(report.unchecked, "allocation", "allocations"));
        findings.push(PORTS.note(found, "`drover why JOB` checks those of one job, if their nodes answer."));
    }
    Ok(findings)
}

fn is_nodes_fault(silent: &SilentPort) -> bool {
    matches!(silent.port.fault, Some(PortFault::RulesMissing | PortFault::Blocked(_)))
}

fn finding(silent: &SilentPort) -> Finding {
    if is_nodes_fault(silent) {
        PORTS.fault(silent, "Read `iptables-save` and the agent's log on that node.")
    } else {
        PORTS.warning(silent, "Have the task listen at 0.0.0.0 on the port's `to`, or remove the port.")
    }
}
