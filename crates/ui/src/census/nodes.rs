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

use crate::condition::Fitness;

/// How many ways of grouping are kept up. Past that, all are dropped.
const GROUPINGS_MAX: usize = 8;

#[derive(Default)]
pub(crate) struct Nodes {
    members: HashMap<NodeId, Member>,
    pub all: Group,
    /// How many nodes have each meta key.
    pub meta_keys: BTreeMap<String, usize>,
    groupings: RefCell<HashMap<Target, Grouping>>,
}

/// By the value that the nodes share. Those without one are under the empty name.
pub(crate) type Grouping = BTreeMap<Name, Group>;

pub(crate) struct Member {
    pub node: Arc<Node>,
    pub used: Load,
    facts: Facts<Arc<NodeInfo>>,
    place: Place,
}

/// Where a node stands in a list.
type Place = (Fitness, Name, NodeId);

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Group {
    places: BTreeSet<Place>,
    /// Of the nodes that are up, as is `used`.
    pub capacity: Load,
    pub used: Load,
    /// How many nodes have each [`Fitness`].
    fitness: [usize; 4],
    /// How many of the ready ones are so many tenths full.
    pub tenths: [usize; 11],
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Load {
    pub cpu: Mhz,
    pub memory: Mib,
    pub disk: Mib,
    pub copies: u64,
}

/// A name that sorts as people expect: `r2` before `r10`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name {
    stem: Arc<str>,
    digits: usize,
    pub text: Arc<str>,
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        let stem = text.trim_end_matches(|c: char| c.is_ascii_digit());
        Self { stem: stem.into(), digits: text.len() - stem.len(), text: text.into() }
    }
}

impl Load {
    fn of(alloc: &Alloc) -> Self {
        let grant = &alloc.resources;
        let load = Self { cpu: grant.cpu, memory: grant.memory, disk: grant.disk, copies: 1 };
        if alloc.is_live() { load } else { Self::default() }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.cpu += other.cpu;
        self.memory += other.memory;
        self.disk += other.disk;
        self.copies += other.copies;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        self.cpu -= other.cpu;
        self.memory -= other.memory;
        self.disk -= other.disk;
        self.copies -= other.copies;
    }
}

impl Member {
    fn new(state: &State, node: &Arc<Node>) -> Self {
        let mut used = Load::default();
        state.allocs_on_node(node.id()).for_each(|alloc| used += Load::of(alloc));
        let place = (Fitness::of(node), node.info.name.as_str().into(), node.id());
        Self { node: node.clone(), used, facts: Facts::new(node.info.clone()), place }
    }

    pub(crate) fn fitness(&self) -> Fitness {
        self.place.0
    }

    /// What it offers to tasks.
    pub(crate) fn capacity(&self) -> Load {
        let NodeInfo { capacity, reserved, .. } = &*self.node.info;
        let kept_cores = capacity.cores.intersection(&reserved.cores).count() as u64;
        let cpu = capacity.cpu - reserved.cpu - Mhz(capacity.cpu.0 / capacity.cores.len().max(1) as u64 * kept_cores);
        Load { cpu, memory: capacity.memory - reserved.memory, disk: capacity.disk - reserved.disk, copies: 0 }
    }

    /// How full it is of whichever runs out first. Only an empty node has none.
    pub(crate) fn tenths(&self) -> usize {
        let tenths = |used: u64, all: u64| used.saturating_mul(10).div_ceil(all.max(1)).min(10) as usize;
        let capacity = self.capacity();
        tenths(self.used.cpu.0, capacity.cpu.0).max(tenths(self.used.memory.0, capacity.memory.0))
    }

    fn value(&self, target: &Target) -> Name {
        self.facts.fact(target).unwrap_or_default().into()
    }
}

impl Group {
    pub(crate) fn len(&self) -> usize {
        self.places.len()
    }

    pub(crate) fn count(&self, fitness: Fitness) -> usize {
        self.fitness[fitness as usize]
    }

    fn add(&mut self, member: &Member) {
        self.places.insert(member.place.clone());
        self.fitness[member.fitness() as usize] += 1;
        self.tenths[member.tenths()] += usize::from(member.fitness() == Fitness::Ready);
        if member.fitness() != Fitness::Down {
            self.capacity += member.capacity();
            self.used += member.used;
        }
    }

    fn remove(&mut self, member: &Member) {
        self.places.remove(&member.place);
        self.fitness[member.fitness() as usize] -= 1;
        self.tenths[member.tenths()] -= usize::from(member.fitness() == Fitness::Ready);
        if member.fitness() != Fitness::Down {
            self.capacity -= member.capacity();
            self.used -= member.used;
        }
    }
}

impl Nodes {
    pub(crate) fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.get(&id)
    }

    /// Those that are not ready first, and then by name.
    pub(crate) fn members<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = &'a Member> {
        self.members_named(group, |_| true)
    }

    pub(crate) fn members_named<'a>(
        &'a self,
        group: &'a Group,
        is_wanted: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = &'a Member> {
        group.places.iter().filter(move |(_, name, _)| is_wanted(&name.text)).filter_map(|(.., id)| self.member(*id))
    }

    pub(crate) fn grouped_by(&self, target: &Target) -> Ref<'_, Grouping> {
        if !self.groupings.borrow().contains_key(target) {
            let (mut groupings, mut grouping) = (self.groupings.borrow_mut(), Grouping::new());
            self.members.values().for_each(|member| grouping.entry(member.value(target)).or_default().add(member));
            if groupings.len() >= GROUPINGS_MAX {
                groupings.clear();
            }
            groupings.insert(target.clone(), grouping);
        }
        Ref::map(self.groupings.borrow(), |groupings| &groupings[target])
    }

    /// Each node that any of `changes` concerns is counted afresh.
    pub(super) fn follow(&mut self, state: &State, changes: &[Change]) {
        let concerned = changes.iter().filter_map(|change| match change {
            Change::Node { before, after } => Some(after.as_ref().or(before.as_ref())?.id()),
            Change::Alloc { before, after } => Some(after.as_ref().or(before.as_ref())?.node),
            _ => None,
        });
        for id in concerned.collect::<BTreeSet<_>>() {
            if let Some(member) = self.members.remove(&id) {
                self.strike(&member);
            }
            if let Some(node) = state.node(id) {
                self.enter(Member::new(state, node));
            }
        }
    }

    fn enter(&mut self, member: Member) {
        self.all.add(&member);
        for (target, grouping) in self.groupings.get_mut() {
            grouping.entry(member.value(target)).or_default().add(&member);
        }
        for key in member.node.info.meta.keys() {
            *self.meta_keys.entry(key.clone()).or_default() += 1;
        }
        self.members.insert(member.node.id(), member);
    }

    fn strike(&mut self, member: &Member) {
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
