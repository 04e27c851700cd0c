//! Whether an allocation's room is free yet. The servers give it away as soon as its last holder is told to stop.

use drover_model::alloc::AllocatedResources;
use drover_model::node::NodeInfo;
use drover_model::{AllocId, Mhz, Mib};

/// How many of those in the way are named.
const NAMED_MAX: usize = 5;

/// An allocation that may have processes.
#[derive(Clone, Copy)]
pub(crate) struct Holder<'a> {
    pub id: AllocId,
    pub grant: &'a AllocatedResources,
    pub stopping: bool,
}

/// Those that must exit before `wanted` may start.
pub(crate) fn in_the_way(node: &NodeInfo, wanted: &AllocatedResources, holders: &[Holder<'_>]) -> Vec<AllocId> {
    let cpu: Mhz = holders.iter().map(|holder| holder.grant.cpu).sum();
    let memory: Mib = holders.iter().map(|holder| holder.grant.memory).sum();
    let full = cpu + wanted.cpu > node.capacity.cpu - node.reserved.cpu
        || memory + wanted.memory > node.capacity.memory - node.reserved.memory;
    let clashes = |held: &AllocatedResources| {
        held.cores.iter().any(|core| wanted.cores.contains(core))
            || held
                .ports
                .iter()
                .any(|held| wanted.ports.iter().any(|port| (port.ip, port.number) == (held.ip, held.number)))
    };
    // The servers may place new work before they stop the old, and then nobody is stopping yet.
    let none_stopping = !holders.iter().any(|holder| holder.stopping);
    let blocks = |holder: &&Holder<'_>| clashes(holder.grant) || (full && (holder.stopping || none_stopping));
    holders.iter().filter(blocks).map(|holder| holder.id).take(NAMED_MAX).collect()
}

#[cfg(test)]
mod tests {
    use drover_model::alloc::AllocatedPort;

    use super::*;

    #[test]
    fn work_waits_only_for_those_that_hold_what_it_needs() {
        let mut node = NodeInfo::default();
        (node.capacity.memory, node.reserved.memory) = (Mib(1100), Mib(100));
        let port = AllocatedPort { label: "web".into(), task: None, ip: [127, 0, 0, 1].into(), number: 80 };
        let memory = |mib| AllocatedResources { memory: Mib(mib), ..AllocatedResources::default() };
        let (staying, leaving) =
            (memory(300), AllocatedResources { ports: vec![port.clone()], cores: vec![2], ..memory(400) });
        let [a, b] = [1, 2].map(AllocId::from_bits);
        let holders =
            [Holder { id: a, grant: &staying, stopping: false }, Holder { id: b, grant: &leaving, stopping: true }];
        assert_eq!(in_the_way(&node, &memory(300), &holders), []);
        assert_eq!(in_the_way(&node, &memory(301), &holders), [b]);
        assert_eq!(in_the_way(&node, &AllocatedResources { ports: vec![port], ..memory(1) }, &holders), [b]);
        assert_eq!(in_the_way(&node, &AllocatedResources { cores: vec![1, 2], ..memory(1) }, &holders), [b]);
    }
}
