//! How full each node is, and the sums of that over all nodes and over groups of them.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::job::{NodeFacts, Target};
use drover_model::node::{Node, NodeInfo};
use drover_model::{Facts, Mhz, Mib, NodeId};
use drover_state::{Change, State};

use crate::condition::NodeCondition;

/// How many groupings are kept up to date. Past that, all are dropped.
const GROUPINGS_MAX: usize = 8;

#[derive(Default)]
pub(crate) struct Nodes {
    members: HashMap<NodeId, Member>,
    pub all: Group,
    /// How many nodes have each meta key.
    pub meta_keys: BTreeMap<String, usize>,
    groupings: RefCell<HashMap<Target, Grouping>>,
}

/// Nodes grouped by their value of one attribute. Those without it are under the empty name.
pub(crate) type Grouping = BTreeMap<NaturalName, Group>;

/// A node with what its live allocations have reserved.
pub(crate) struct Member {
    pub node: Arc<Node>,
    pub used: Load,
    facts: Facts<Arc<NodeInfo>>,
    sort_key: SortKey,
}

/// Orders the nodes in a list.
type SortKey = (NodeCondition, NaturalName, NodeId);

/// A set of nodes, with its sums.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Group {
    sort_keys: BTreeSet<SortKey>,
    /// The capacity of the nodes that are up. `used` counts the same nodes.
    pub capacity: Load,
    pub used: Load,
    /// How many nodes have each [`NodeCondition`].
    conditions: [usize; 4],
    /// How many of the ready nodes are 0, 1, ... 10 tenths full.
    pub tenths: [usize; 11],
}

/// An amount of resources, and a number of allocations.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Load {
    pub cpu: Mhz,
    pub memory: Mib,
    pub disk: Mib,
    pub allocs: u64,
}

/// A name that sorts as people expect: `r2` before `r10`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NaturalName {
    stem: Arc<str>,
    digits: usize,
    pub text: Arc<str>,
}

impl From<&str> for NaturalName {
    fn from(text: &str) -> Self {
        let stem = text.trim_end_matches(|c: char| c.is_ascii_digit());
        Self { stem: stem.into(), digits: text.len() - stem.len(), text: text.into() }
    }
}

impl Load {
    fn of(alloc: &Alloc) -> Self {
        let resources = &alloc.resources;
        let load = Self { cpu: resources.cpu, memory: resources.memory, disk: resources.disk, allocs: 1 };
        if alloc.is_live() { load } else { Self::default() }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.cpu += other.cpu;
        self.memory += other.memory;
        self.disk += other.disk;
        self.allocs += other.allocs;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        self.cpu -= other.cpu;
        self.memory -= other.memory;
        self.disk -= other.disk;
        self.allocs -= other.allocs;
    }
}

impl Member {
    fn new(state: &State, node: &Arc<Node>) -> Self {
        let mut used = Load::default();
        for alloc in state.allocs_on_node(node.id()) {
            used += Load::of(alloc);
        }
        let sort_key = (NodeCondition::of(node), node.info.name.as_str().into(), node.id());
        Self { node: node.clone(), used, facts: Facts::new(node.info.clone()), sort_key }
    }

    pub(crate) fn condition(&self) -> NodeCondition {
        self.sort_key.0
    }

    /// The node's capacity for tasks, after its reservations.
    pub(crate) fn capacity(&self) -> Load {
        let NodeInfo { capacity, reserved, .. } = &*self.node.info;
        let reserved_cores = capacity.cores.intersection(&reserved.cores).count() as u64;
        let cpu =
            capacity.cpu - reserved.cpu - Mhz(capacity.cpu.0 / capacity.cores.len().max(1) as u64 * reserved_cores);
        Load { cpu, memory: capacity.memory - reserved.memory, disk: capacity.disk - reserved.disk, allocs: 0 }
    }

    /// How many tenths are used of CPU or memory, whichever is more. This rounds up, so only an empty node has 0.
    pub(crate) fn tenths(&self) -> usize {
        let tenths = |used: u64, all: u64| used.saturating_mul(10).div_ceil(all.max(1)).min(10) as usize;
        let capacity = self.capacity();
        tenths(self.used.cpu.0, capacity.cpu.0).max(tenths(self.used.memory.0, capacity.memory.0))
    }

    fn value(&self, target: &Target) -> NaturalName {
        self.facts.fact(target).unwrap_or_default().into()
    }
}

impl Group {
    pub(crate) fn len(&self) -> usize {
        self.sort_keys.len()
    }

    pub(crate) fn count(&self, condition: NodeCondition) -> usize {
        self.conditions[condition as usize]
    }

    fn add(&mut self, member: &Member) {
        self.sort_keys.insert(member.sort_key.clone());
        self.conditions[member.condition() as usize] += 1;
        self.tenths[member.tenths()] += usize::from(member.condition() == NodeCondition::Ready);
        if member.condition() != NodeCondition::Down {
            self.capacity += member.capacity();
            self.used += member.used;
        }
    }

    fn remove(&mut self, member: &Member) {
        self.sort_keys.remove(&member.sort_key);
        self.conditions[member.condition() as usize] -= 1;
        self.tenths[member.tenths()] -= usize::from(member.condition() == NodeCondition::Ready);
        if member.condition() != NodeCondition::Down {
            self.capacity -= member.capacity();
            self.used -= member.used;
        }
    }
}

impl Nodes {
    pub(crate) fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.get(&id)
    }

    /// The nodes of a group: those that are not ready first, and then by name.
    pub(crate) fn members<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = &'a Member> {
        self.members_named(group, |_| true)
    }

    pub(crate) fn members_named<'a>(
        &'a self,
        group: &'a Group,
        is_wanted: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = &'a Member> {
        group.sort_keys.iter().filter(move |(_, name, _)| is_wanted(&name.text)).filter_map(|(.., id)| self.member(*id))
    }

    pub(crate) fn grouped_by(&self, target: &Target) -> Ref<'_, Grouping> {
        if !self.groupings.borrow().contains_key(target) {
            let mut groupings = self.groupings.borrow_mut();
            let mut grouping = Grouping::new();
            for member in self.members.values() {
                grouping.entry(member.value(target)).or_default().add(member);
            }
            if groupings.len() >= GROUPINGS_MAX {
                groupings.clear();
            }
            groupings.insert(target.clone(), grouping);
        }
        Ref::map(self.groupings.borrow(), |groupings| &groupings[target])
    }

    /// Recounts each node that `changes` touch.
    pub(super) fn follow(&mut self, state: &State, changes: &[Change]) {
        let changed = changes.iter().filter_map(|change| match change {
            Change::Node { before, after } => Some(after.as_ref().or(before.as_ref())?.id()),
            Change::Alloc { before, after } => Some(after.as_ref().or(before.as_ref())?.node),
            _ => None,
        });
        for id in changed.collect::<BTreeSet<_>>() {
            if let Some(member) = self.members.remove(&id) {
                self.remove(&member);
            }
            if let Some(node) = state.node(id) {
                self.insert(Member::new(state, node));
            }
        }
    }

    fn insert(&mut self, member: Member) {
        self.all.add(&member);
        for (target, grouping) in self.groupings.get_mut() {
            grouping.entry(member.value(target)).or_default().add(&member);
        }
        for key in member.node.info.meta.keys() {
            *self.meta_keys.entry(key.clone()).or_default() += 1;
        }
        self.members.insert(member.node.id(), member);
    }

    fn remove(&mut self, member: &Member) {
        self.all.remove(member);
        for (target, grouping) in self.groupings.get_mut() {
            let value = member.value(target);
            if let Some(mut group) = grouping.remove(&value).filter(|group| group.len() > 1) {
                group.remove(member);
                grouping.insert(value, group);
            }
        }
        for key in member.node.info.meta.keys() {
            if let Some((key, nodes @ 2..)) = self.meta_keys.remove_entry(key) {
                self.meta_keys.insert(key, nodes - 1);
            }
        }
    }
}
