//! Gives each service block and each check of an allocation an identity of its own, which edits do not change.
//!
//! No field of a block can serve as its identity: blocks may share any field, and an edit may change any. So each
//! block gets a serial number, which passes to the block that the plan's diff pairs it with.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::diff::origins;
use super::{Group, Service};
use crate::{AllocId, NodeId};

/// The serial numbers of one allocation's services and checks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceSerials {
    pub entries: Vec<NumberedService>,
    /// The highest serial given so far, so that none is used twice.
    last_serial: u32,
}

/// One `service` block with its serials.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NumberedService {
    pub serial: u32,
    /// The task that declares the service; `None` for a service of the group.
    pub task: Option<Arc<str>>,
    pub service: Arc<Service>,
    /// The serial of each of the service's checks.
    pub checks: Vec<u32>,
}

impl ServiceSerials {
    /// The serials after the allocation is updated to run `group`.
    pub fn updated(&self, group: &Group) -> Self {
        let mut next = Self { entries: Vec::new(), last_serial: self.last_serial };
        let of_tasks = group.tasks.iter().map(|task| (Some(&*task.name), &task.services));
        for (task, services) in [(None, &group.services)].into_iter().chain(of_tasks) {
            let old: Vec<_> = self.entries.iter().filter(|entry| entry.task.as_deref() == task).collect();
            for (service, origin) in services.iter().zip(pair(old.iter().map(|entry| &entry.service), services)) {
                next.push(task, service, origin.map(|position| old[position]));
            }
        }
        next
    }

    fn push(&mut self, task: Option<&str>, service: &Service, origin: Option<&NumberedService>) {
        let mut serial = |kept: Option<u32>| {
            self.last_serial += u32::from(kept.is_none());
            kept.unwrap_or(self.last_serial)
        };
        let own = serial(origin.map(|origin| origin.serial));
        let origins = pair(origin.iter().flat_map(|origin| &origin.service.checks), &service.checks);
        let checks = origins.into_iter().map(|at| serial(origin.zip(at).map(|(origin, at)| origin.checks[at])));
        let task = task.map(Into::into);
        let service = Arc::new(service.clone());
        let entry = NumberedService { serial: own, task, service, checks: checks.collect() };
        self.entries.push(entry);
    }
}

fn pair(old: impl IntoIterator<Item: Serialize>, new: &[impl Serialize]) -> Vec<Option<usize>> {
    let old: Vec<_> = old.into_iter().map(|block| json!(block)).collect();
    let new: Vec<_> = new.iter().map(|block| json!(block)).collect();
    origins(&Vec::from_iter(&old), &Vec::from_iter(&new))
}

/// The prefix of every id that one node registers. It names the node, since several may share a Consul agent.
pub fn registration_prefix(node: NodeId) -> String {
    format!("_drover-{}-", node.short())
}

/// The id of the service or check with this serial.
pub fn registration_id(node: NodeId, alloc: AllocId, serial: u32) -> String {
    format!("{}{alloc}-{serial}", registration_prefix(node))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::job::{Check, DiffKind, Job, Task, diff};

    fn service() -> impl Strategy<Value = Service> {
        let check = "[ab]".prop_map(|path| Check { path: Some(path), ..Check::default() });
        let tags = prop::collection::vec("[ab]", 0..2);
        let checks = prop::collection::vec(check, 0..3);
        ("a|a-b", "b|b-c|c", tags, checks).prop_map(|(name, port, tags, checks)| Service {
            name: Some(name),
            port: Some(port),
            tags,
            checks,
            ..Service::default()
        })
    }

    fn job(services: &[Service]) -> Job {
        let task = Task { name: "t".into(), services: services.into(), ..Task::default() };
        let group = Group { name: "g".into(), services: services.into(), tasks: vec![task], ..Group::default() };
        Job { groups: vec![group], ..Job::default() }
    }

    /// What each serial stands for.
    fn meanings(numbered: &ServiceSerials) -> BTreeSet<(u32, String)> {
        let meanings = numbered.entries.iter().flat_map(|NumberedService { serial, task, service, checks }| {
            let own = (*serial, format!("{task:?} {:?} {:?} {:?}", service.name, service.port, service.tags));
            let of_checks = service.checks.iter().map(move |check| format!("{serial} {:?}", check.path));
            checks.iter().copied().zip(of_checks).chain([own])
        });
        meanings.collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn blocks_that_share_anything_stay_apart_and_a_reordering_changes_nothing(
            (services, mut shuffled) in prop::collection::vec(service(), 1..8)
                .prop_flat_map(|services| (Just(services.clone()), Just(services).prop_shuffle())),
        ) {
            for service in shuffled.iter_mut() { service.checks.reverse(); }
            let before = job(&services);
            let after = job(&shuffled);
            let numbered = ServiceSerials::default().updated(&before.groups[0]);
            let serials: BTreeSet<_> = meanings(&numbered).into_iter().map(|(serial, _)| serial).collect();
            prop_assert_eq!(serials.len(), 2 * services.iter().map(|service| 1 + service.checks.len()).sum::<usize>());
            prop_assert_eq!(meanings(&numbered.updated(&after.groups[0])), meanings(&numbered));
            prop_assert_eq!(diff(Some(&before), &after).kind, DiffKind::None);
        }

        #[test]
        fn new_tags_touch_one_registration_alone(
            services in prop::collection::vec(service(), 1..8),
            chosen: prop::sample::Index,
        ) {
            let mut edited = job(&services).groups.remove(0);
            let numbered = ServiceSerials::default().updated(&edited);
            edited.services[chosen.index(services.len())].tags = vec!["new".into()];
            edited.services.reverse();
            let before = meanings(&numbered);
            let after = meanings(&numbered.updated(&edited));
            let touched: Vec<_> = before.symmetric_difference(&after).map(|(serial, _)| serial).collect();
            prop_assert!(matches!(touched[..], [old, new] if old == new), "{touched:?}");
        }
    }
}
