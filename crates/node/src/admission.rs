//! The node's own check before it starts an allocation: the job's rules, free room and free ports.

use std::net::SocketAddr;

use drover_model::alloc::AllocatedPort;
use drover_model::job::{Glob, Rule};
use drover_model::node::NodeInfo;
use drover_model::progress::StartBlocker;
use drover_model::reason::Requirement;
use drover_model::{ALL_POOL, Facts};

use crate::allocation::Allocation;
use crate::room::{self, Holder};

/// What keeps `work` from starting now, if anything does.
pub(crate) fn hold(
    work: &Allocation,
    node: &NodeInfo,
    holders: &[Holder<'_>],
    is_taken: impl Fn(SocketAddr) -> bool,
) -> Option<StartBlocker> {
    if let Some(rule) = broken_rule(work, node) {
        return Some(StartBlocker::Mismatch { rule });
    }
    // A port with `ignore_collision` is meant to be shared.
    let asked = |port: &AllocatedPort| work.group().port(port.task.as_deref(), &port.label);
    let mut grant = work.placement.resources.clone();
    grant.ports.retain(|port| !asked(port).is_some_and(|port| port.ignore_collision));
    let holders = room::in_the_way(node, &grant, holders);
    if !holders.is_empty() {
        return Some(StartBlocker::Room { holders });
    }
    grant.ports.iter().find_map(|port| {
        let address = SocketAddr::new(port.ip, port.number);
        let dynamic = asked(port).is_some_and(|port| port.fixed().is_none());
        is_taken(address).then(|| StartBlocker::PortTaken { label: port.label.to_string(), address, dynamic })
    })
}

/// The node may have changed since the servers placed the work. Rules about other work are theirs alone to judge.
fn broken_rule(work: &Allocation, node: &NodeInfo) -> Option<String> {
    let job = &work.job;
    if !job.datacenters.iter().any(|pattern| Glob::new(pattern).matches(&node.datacenter)) {
        return Some(format!("datacenters = {:?}", job.datacenters));
    }
    if job.node_pool != ALL_POOL && job.node_pool != node.pool {
        return Some(format!("node_pool = {:?}", job.node_pool));
    }
    if let Some(request) = work.volume_requests().find(|request| request.on(node).is_err()) {
        return Some(Requirement::Volume(request).to_string());
    }
    let facts = Facts::new(node);
    job.constraints_of(work.placement.group).into_iter().find_map(|(_, constraint)| match constraint.rule() {
        Ok(Rule::Select(selector)) => (!selector.matches(&facts)).then(|| selector.to_string()),
        Ok(_) => None,
        Err(error) => Some(format!("that it cannot read ({error})")),
    })
}

#[cfg(test)]
mod tests {
    use drover_model::alloc::AllocatedResources;
    use serde_json::json;

    use super::*;

    #[test]
    fn work_is_held_by_a_broken_rule_and_then_by_a_taken_port() {
        let group =
            json!({"Name": "g", "Networks": [{"ReservedPorts": [{"Label": "db", "Value": 5432}]}], "Tasks": []});
        let constraint = json!({"LTarget": "${meta.disk}", "Operand": "=", "RTarget": "ssd"});
        let port = AllocatedPort { label: "db".into(), task: None, ip: [127, 0, 0, 1].into(), number: 5432 };
        let job = json!({"ID": "store", "Constraints": [constraint], "TaskGroups": [group]});
        let work = Allocation::example(&job, AllocatedResources { ports: vec![port], ..AllocatedResources::default() });
        let mut node = NodeInfo { datacenter: "dc1".into(), pool: "default".into(), ..NodeInfo::default() };
        assert!(
            matches!(hold(&work, &node, &[], |_| true), Some(StartBlocker::Mismatch { rule }) if rule.contains("disk"))
        );
        node.meta.insert("disk".into(), "ssd".into());
        let taken =
            StartBlocker::PortTaken { label: "db".into(), address: ([127, 0, 0, 1], 5432).into(), dynamic: false };
        assert_eq!(hold(&work, &node, &[], |_| true), Some(taken));
        assert_eq!(hold(&work, &node, &[], |_| false), None);
    }
}
