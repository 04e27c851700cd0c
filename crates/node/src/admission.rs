//! The node's own check before it starts an allocation: the job's constraints, free resources and free ports.
//!
//! The servers reuse an allocation's resources as soon as it is told to stop, so its successor waits here for it to exit.

use std::net::{Ipv4Addr, SocketAddr};

use drover_hooks::Allocation;
use drover_model::alloc::progress::StartBlocker;
use drover_model::alloc::{AllocatedPort, AllocatedResources};
use drover_model::job::{Glob, Rule};
use drover_model::node::NodeInfo;
use drover_model::reason::Requirement;
use drover_model::{ALL_POOL, AllocId, Facts, Mhz, Mib};

/// How many of the allocations in the way are named.
const NAMED_MAX: usize = 5;

/// An allocation that may have processes.
#[derive(Clone, Copy)]
pub(crate) struct Holder<'a> {
    pub id: AllocId,
    pub resources: &'a AllocatedResources,
    pub is_stopping: bool,
}

/// What keeps the allocation from starting now, if anything does. `is_taken` says whether a program holds a port.
pub(crate) fn blocker(
    alloc: &Allocation,
    node: &NodeInfo,
    holders: &[Holder<'_>],
    is_taken: impl Fn(SocketAddr) -> bool,
) -> Option<StartBlocker> {
    if let Some(rule) = unmet_constraint(alloc, node) {
        return Some(StartBlocker::Mismatch { rule });
    }
    let spec_of = |port: &AllocatedPort| alloc.group().port(port.task.as_deref(), &port.label);
    let mut wanted = alloc.placement.resources.clone();
    // A port with `ignore_collision` is meant to be shared.
    wanted.ports.retain(|port| !spec_of(port).is_some_and(|spec| spec.ignore_collision));
    let holders = in_the_way(node, &wanted, holders);
    if !holders.is_empty() {
        return Some(StartBlocker::ResourcesHeld { holders });
    }
    wanted.ports.iter().find_map(|port| {
        let address = SocketAddr::new(port.ip, port.number);
        let dynamic = spec_of(port).is_some_and(|spec| spec.static_port().is_none());
        is_taken(address).then(|| StartBlocker::PortTaken { label: port.label.to_string(), address, dynamic })
    })
}

/// The address that must be free for an allocated port. A mapping on all the node's addresses would take the traffic of a
/// program that listens on any one of them, such as the agent on its loopback.
pub(crate) fn claimed(allocated: SocketAddr, is_mapped_everywhere: bool) -> SocketAddr {
    let is_wildcard = is_mapped_everywhere && allocated.is_ipv4() && !allocated.ip().is_loopback();
    if is_wildcard { (Ipv4Addr::UNSPECIFIED, allocated.port()).into() } else { allocated }
}

/// The node may have changed since the servers placed the allocation. Constraints about other allocations are theirs
/// alone to judge.
fn unmet_constraint(alloc: &Allocation, node: &NodeInfo) -> Option<String> {
    let job = &alloc.job;
    if !job.datacenters.iter().any(|pattern| Glob::new(pattern).matches(&node.datacenter)) {
        return Some(format!("datacenters = {:?}", job.datacenters));
    }
    if job.node_pool != ALL_POOL && job.node_pool != node.pool {
        return Some(format!("node_pool = {:?}", job.node_pool));
    }
    if let Some(request) = alloc.volume_requests().find(|request| request.on(node).is_err()) {
        return Some(Requirement::Volume(request).to_string());
    }
    let facts = Facts::new(node);
    job.constraints_of(alloc.placement.group).into_iter().find_map(|(_, constraint)| match constraint.rule() {
        Ok(Rule::Select(selector)) => (!selector.matches(&facts)).then(|| selector.to_string()),
        Ok(_) => None,
        Err(error) => Some(format!("that it cannot read ({error})")),
    })
}

/// The allocations that must exit before one that needs `wanted` may start.
fn in_the_way(node: &NodeInfo, wanted: &AllocatedResources, holders: &[Holder<'_>]) -> Vec<AllocId> {
    let cpu: Mhz = holders.iter().map(|holder| holder.resources.cpu).sum();
    let memory: Mib = holders.iter().map(|holder| holder.resources.memory).sum();
    let is_full = cpu + wanted.cpu > node.capacity.cpu - node.reserved.cpu
        || memory + wanted.memory > node.capacity.memory - node.reserved.memory;
    let is_wanted =
        |held: &AllocatedPort| wanted.ports.iter().any(|port| (port.ip, port.number) == (held.ip, held.number));
    let collides = |held: &AllocatedResources| {
        held.cores.iter().any(|core| wanted.cores.contains(core)) || held.ports.iter().any(is_wanted)
    };
    // The servers may place a new allocation before they stop the old one, and then none is stopping yet.
    let is_none_stopping = !holders.iter().any(|holder| holder.is_stopping);
    let fills_node = |holder: &Holder<'_>| is_full && (holder.is_stopping || is_none_stopping);
    let blocking = holders.iter().filter(|holder| collides(holder.resources) || fills_node(holder));
    blocking.map(|holder| holder.id).take(NAMED_MAX).collect()
}

#[cfg(test)]
mod tests {
    use drover_model::Job;
    use serde_json::json;

    use super::*;

    fn port(label: &str, number: u16) -> AllocatedPort {
        AllocatedPort { label: label.into(), task: None, ip: [127, 0, 0, 1].into(), number }
    }

    #[test]
    fn an_allocation_is_blocked_by_an_unmet_constraint_and_then_by_a_taken_port() {
        let group =
            json!({"Name": "g", "Networks": [{"ReservedPorts": [{"Label": "db", "Value": 5432}]}], "Tasks": []});
        let constraint = json!({"LTarget": "${meta.disk}", "Operand": "=", "RTarget": "ssd"});
        let job = Job::from_json(&json!({"ID": "store", "Constraints": [constraint], "TaskGroups": [group]})).unwrap();
        let alloc =
            Allocation::example(job, AllocatedResources { ports: vec![port("db", 5432)], ..Default::default() });
        let mut node = NodeInfo { datacenter: "dc1".into(), pool: "default".into(), ..NodeInfo::default() };
        let mismatch = blocker(&alloc, &node, &[], |_| true);
        assert!(matches!(mismatch, Some(StartBlocker::Mismatch { rule }) if rule.contains("disk")));

        node.meta.insert("disk".into(), "ssd".into());
        let taken =
            StartBlocker::PortTaken { label: "db".into(), address: ([127, 0, 0, 1], 5432).into(), dynamic: false };
        assert_eq!(blocker(&alloc, &node, &[], |_| true), Some(taken));
        assert_eq!(blocker(&alloc, &node, &[], |_| false), None);
    }

    #[test]
    fn a_port_that_is_mapped_everywhere_is_taken_by_a_listener_on_the_loopback() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let allocated = SocketAddr::from(([192, 0, 2, 1], listener.local_addr().unwrap().port()));
        assert!(crate::fingerprint::is_port_taken(claimed(allocated, true)));
        assert_eq!(claimed(allocated, false), allocated);
    }

    #[test]
    fn an_allocation_waits_only_for_those_that_hold_what_it_needs() {
        let mut node = NodeInfo::default();
        node.capacity.memory = Mib(1100);
        node.reserved.memory = Mib(100);
        let memory = |mib| AllocatedResources { memory: Mib(mib), ..AllocatedResources::default() };
        let staying = memory(300);
        let leaving = AllocatedResources { ports: vec![port("web", 80)], cores: vec![2], ..memory(400) };
        let [a, b] = [1, 2].map(AllocId::from_bits);
        let holders = [
            Holder { id: a, resources: &staying, is_stopping: false },
            Holder { id: b, resources: &leaving, is_stopping: true },
        ];
        let blocking = |wanted| in_the_way(&node, &wanted, &holders);
        assert_eq!(blocking(memory(300)), []);
        assert_eq!(blocking(memory(301)), [b]);
        assert_eq!(blocking(AllocatedResources { ports: vec![port("web", 80)], ..memory(1) }), [b]);
        assert_eq!(blocking(AllocatedResources { cores: vec![1, 2], ..memory(1) }), [b]);
    }
}
