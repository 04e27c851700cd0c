//! Every condition on a new copy, each with the nodes that meet it: the source of all reasons for waiting.

use std::cmp::Reverse;

use drover_model::job::{FieldPath, NodeFacts, Resources, Target};
use drover_model::node::DriverHealth;
use drover_model::reason::{
    Condition, FilterStep, NearMiss, PropertyValues, Remedy, Requirement, UnknownKey, UnmetCondition,
};

use super::hints::{hint, port_holder, pre_release, rival};
use crate::cluster::{Cluster, NodeSet, Row, Slot};
use crate::demand::{Demand, Room};
use crate::place::Site;
use crate::rules::{Filter, Rule, Test, locate, quoted};
use crate::survey::{Subject, Survey};

/// How many values, nodes and remedies a reason names.
const NAMED_MAX: usize = 3;
/// A node that fails on more conditions than this is no near miss.
const LACKS_MAX: usize = 3;

pub(crate) struct Sieve<'s> {
    subject: &'s Subject<'s>,
    /// The first steps are these, in their order.
    rules: &'s [(Rule, NodeSet)],
    cluster: &'s Cluster,
    demand: &'s Demand,
    steps: Vec<Step>,
    either_key: Option<Remedy>,
}

struct Step {
    condition: Condition,
    /// The facts that it reads.
    targets: Vec<Target>,
    passes: NodeSet,
}

impl Step {
    /// Whether it is about an amount, so that more of that would help.
    fn is_amount(&self) -> bool {
        matches!(self.condition.requirement, Requirement::Cpu(_) | Requirement::Memory(_) | Requirement::Disk(_))
    }

    /// Whether a user can do away with it, by an edit or by mending nodes.
    fn can_be_lifted(&self) -> bool {
        use Requirement::{Constraint, Consul, Datacenters, Driver, Eligible, Network, Permit, Pool, Up, Volume};
        matches!(
            self.condition.requirement,
            Up | Eligible
                | Pool(_)
                | Datacenters(_)
                | Driver(_)
                | Consul
                | Permit { .. }
                | Network(_)
                | Volume(_)
                | Constraint(_)
        )
    }
}

impl<'s> Sieve<'s> {
    /// `homes` are the nodes that the copies in question have already, which are not kept from them.
    pub(crate) fn new(
        subject: &'s Subject,
        survey: &'s Survey,
        site: &'s Site,
        cluster: &'s Cluster,
        homes: &NodeSet,
    ) -> Self {
        let either_key = crate::units::either_key(subject.record.job(), cluster);
        let mut sieve =
            Self { subject, rules: &survey.rules, cluster, demand: &site.demand, steps: Vec::new(), either_key };
        for (position, (rule, nodes)) in survey.rules.iter().enumerate() {
            let passes = match site.limits.iter().find(|(rule, ..)| *rule == position) {
                Some((_, limit, tally)) => cluster.those(|slot| {
                    let own = u32::from(subject.record.job().kind.is_system() && homes.contains(slot));
                    tally.key(slot).is_some_and(|key| tally.count(key).saturating_sub(own) < limit.most)
                }),
                None => nodes.clone(),
            };
            sieve.steps.push(Step { condition: rule.condition.clone(), targets: rule.test.targets(), passes });
        }
        let mut add = |requirement, path: Option<FieldPath>, passes| {
            let at = path.and_then(|path| locate(survey.scope.version, &path));
            sieve.steps.push(Step { condition: Condition { requirement, at }, targets: Vec::new(), passes });
        };
        add(Requirement::Up, None, cluster.up.clone());
        add(Requirement::Eligible, None, cluster.eligible.clone());
        for (requirement, passes) in shunning_steps(site, cluster) {
            add(requirement, None, passes);
        }
        add(Requirement::Willing, None, cluster.all_but(&site.unwilling));
        for (requirement, path, passes) in room_steps(survey, &site.demand, cluster) {
            add(requirement, Some(path), passes);
        }
        if let Some((job, slot)) = site.kept.as_ref().filter(|(_, slot)| !homes.contains(*slot)) {
            add(Requirement::NotKeptFor(job.clone()), None, cluster.those(|other| other != *slot));
        }
        sieve
    }

    /// Adds conditions on the one copy in question.
    pub(crate) fn add(&mut self, ties: Vec<(Condition, NodeSet)>) {
        self.steps.extend(ties.into_iter().map(|(condition, passes)| Step { condition, targets: Vec::new(), passes }));
    }

    pub(crate) fn hurdles(&self, scope: &NodeSet) -> Vec<FilterStep> {
        let mut left = scope.clone();
        let hurdle = |(position, step): (usize, &Step)| {
            let mut stopped = left.clone();
            stopped.difference_with(&step.passes);
            left.intersect_with(&step.passes);
            (!stopped.is_clear()).then(|| FilterStep {
                condition: step.condition.clone(),
                ruled_out: stopped.count_ones(..) as u32,
                found: <&[Target; 1]>::try_from(&step.targets[..]).ok().map(|[target]| self.found(target, &stopped)),
                unknown_keys: step
                    .targets
                    .iter()
                    .filter_map(|target| self.unknown_key(target))
                    .take(NAMED_MAX)
                    .collect(),
                hint: self
                    .rules
                    .get(position)
                    .filter(|(_, nodes)| nodes.is_clear())
                    .and_then(|(rule, _)| hint(self.subject, self.cluster, &rule.test)),
            })
        };
        self.steps.iter().enumerate().filter_map(hurdle).collect()
    }

    fn found(&self, target: &Target, nodes: &NodeSet) -> PropertyValues {
        let column = self.cluster.column(target);
        let (mut counts, mut unset) = (vec![0; column.values.len()], 0);
        for slot in nodes.ones() {
            *column.get(slot).map_or(&mut unset, |value| &mut counts[value]) += 1;
        }
        let seen = column.values.iter().zip(counts).filter(|&(_, nodes)| nodes > 0);
        let commonest = least(seen.map(|(value, nodes)| (Reverse(nodes), value)));
        let values = commonest.into_iter().map(|(Reverse(nodes), value)| (quoted(value), nodes)).collect();
        PropertyValues { key: target.name(), values, unset }
    }

    fn unknown_key(&self, target: &Target) -> Option<UnknownKey> {
        let (Target::Attr(key) | Target::Meta(key)) = target else { return None };
        if !self.cluster.column(target).values.is_empty() {
            return None;
        }
        let key = quoted(key).to_lowercase();
        let keys = self.cluster.keys();
        let distances = keys.iter().filter_map(|known| match known {
            Target::Attr(name) | Target::Meta(name) => {
                Some((strsim::osa_distance(&key, &quoted(name).to_lowercase()), known))
            }
            _ => None,
        });
        let near = distances.min().filter(|&(distance, _)| distance <= key.len().div_ceil(3));
        Some(UnknownKey { key: target.name(), suggestion: near.map(|(_, known)| known.name()) })
    }

    /// The nodes that fail on the fewest conditions, and of those the ones that are least short of room.
    pub(crate) fn nearest(&self, scope: &NodeSet) -> Vec<NearMiss> {
        // `within[n]` are the nodes that fail on at most `n` of the conditions so far.
        let mut within = vec![scope.clone(); LACKS_MAX + 1];
        for step in &self.steps {
            for lacks in (0..=LACKS_MAX).rev() {
                let (fewer, these) = within.split_at_mut(lacks);
                these[0].intersect_with(&step.passes);
                fewer.last().into_iter().for_each(|fewer| these[0].union_with(fewer));
            }
        }
        let Some(nodes) = within.into_iter().skip(1).find(|nodes| !nodes.is_clear()) else { return Vec::new() };
        let lacking_only_room = self.passing(&nodes, |step| step.condition.requirement.dimension().is_none());
        let nodes = if lacking_only_room.is_clear() { nodes } else { lacking_only_room };
        self.least_short(&nodes).into_iter().map(|slot| self.miss(slot)).filter(|miss| !miss.lacks.is_empty()).collect()
    }

    pub(crate) fn miss(&self, slot: Slot) -> NearMiss {
        let row = self.cluster.row(slot);
        let describe = |(position, step): (usize, &Step)| {
            let particular = match (self.rules.get(position).map(|(rule, _)| &rule.test), &step.condition.requirement) {
                (Some(Test::AwayFrom(peer)), _) => rival(self.subject, row, peer),
                (Some(Test::Filter(Filter::Select(selector))), _) => pre_release(row, selector),
                (_, &Requirement::Port { number: Some(number), .. }) => port_holder(self.subject, row, number),
                _ => None,
            };
            let lack = lack(&step.condition, &step.targets, row, self.demand);
            UnmetCondition { has: particular.or(lack.has), ..lack }
        };
        let failed = self.steps.iter().enumerate().filter(|(_, step)| !step.passes.contains(slot));
        NearMiss { node: row.reference(), lacks: failed.map(describe).collect() }
    }

    pub(crate) fn remedies(&self, scope: &NodeSet) -> Vec<Remedy> {
        let cramped = self.passing(scope, |step| !step.is_amount());
        let more_room = self.least_short(&cramped).first().and_then(|&slot| {
            let row = self.cluster.row(slot);
            let Room { cpu, memory, disk } = Some(row.shortfall(self.demand)).filter(|room| !room.is_empty())?;
            Some(Remedy::MoreRoom { node: row.reference(), cpu, memory, disk })
        });
        let without =
            self.steps.iter().filter(|step| step.can_be_lifted() && !scope.is_subset(&step.passes)).filter_map(
                |step| {
                    let nodes = self.passing(scope, |other| !std::ptr::eq(step, other)).count_ones(..) as u32;
                    (nodes > 0).then(|| Remedy::Without { condition: step.condition.clone(), nodes })
                },
            );
        more_room.into_iter().chain(without).take(NAMED_MAX).chain(self.either_key.clone()).collect()
    }

    /// Those of `scope` that pass each step that `counts`.
    fn passing(&self, scope: &NodeSet, counts: impl Fn(&Step) -> bool) -> NodeSet {
        let mut nodes = scope.clone();
        self.steps.iter().filter(|step| counts(step)).for_each(|step| nodes.intersect_with(&step.passes));
        nodes
    }

    fn least_short(&self, nodes: &NodeSet) -> Vec<Slot> {
        let distance = |slot| (self.cluster.row(slot).shortfall(self.demand).size_beside(self.demand.room), slot);
        let mut nearest = least(nodes.ones().map(distance));
        nearest.sort_by_key(|&(distance, slot)| (distance, &self.cluster.row(slot).node.info.name));
        nearest.into_iter().map(|(_, slot)| slot).collect()
    }
}

/// The few least of `items`, in order.
fn least<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut least = Vec::with_capacity(NAMED_MAX + 1);
    for item in items {
        if least.get(NAMED_MAX - 1).is_none_or(|last| item < *last) {
            least.insert(least.partition_point(|other| *other < item), item);
            least.truncate(NAMED_MAX);
        }
    }
    least
}

/// What the `away_from` rules of other jobs ask. There may be thousands, so only the first few are named.
fn shunning_steps(site: &Site, cluster: &Cluster) -> Vec<(Requirement, NodeSet)> {
    let mut placed = site.shunned.iter().filter(|(_, nodes)| !nodes.is_clear());
    let named = placed.by_ref().take(NAMED_MAX);
    let mut steps: Vec<_> =
        named.map(|(job, nodes)| (Requirement::Shunned(job.clone()), cluster.all_but(nodes))).collect();
    let mut passes = cluster.present.clone();
    let more = placed.inspect(|(_, nodes)| passes.difference_with(nodes)).count() as u32;
    steps.extend((more > 0).then_some((Requirement::ShunnedByMore(more), passes)));
    steps
}

/// What `demand` asks of a node, part by part, with the place in the job that asks most of it.
fn room_steps(survey: &Survey, demand: &Demand, cluster: &Cluster) -> Vec<(Requirement, FieldPath, NodeSet)> {
    let (group, Room { cpu, memory, disk }, none) =
        (FieldPath::group(survey.scope.position), demand.room, Room::default());
    let greediest = |field: &str, amount: fn(&Resources) -> u64| {
        let task = group.each("Tasks", &survey.group.tasks).min_by_key(|(_, task)| Reverse(amount(&task.resources)));
        task.map_or_else(|| group.clone(), |(path, _)| path.field("Resources").field(field))
    };
    let with = |room| cluster.with_room(&cluster.present, room);
    let mut steps = vec![
        (Requirement::Cpu(cpu), greediest("CPU", |resources| resources.cpu.0), with(Room { cpu, ..none })),
        (
            Requirement::Memory(memory),
            greediest("MemoryMB", |resources| resources.memory.0),
            with(Room { memory, ..none }),
        ),
        (Requirement::Disk(disk), group.field("EphemeralDisk").field("SizeMB"), with(Room { disk, ..none })),
    ];
    if demand.cores > 0 {
        let has_cores = |row: &Row| {
            row.ledger.free_cores(&row.supply).count() >= demand.cores as usize && row.shortfall(demand).cpu.0 == 0
        };
        let path = greediest("Cores", |resources| resources.cores.into());
        steps.push((Requirement::Cores(demand.cores), path, cluster.those(|slot| has_cores(cluster.row(slot)))));
    }
    let mut passes = vec![cluster.present.clone(); demand.ports.len()];
    for slot in cluster.present.ones().filter(|_| !demand.ports.is_empty()) {
        let row = cluster.row(slot);
        row.ledger.port_lacking(&row.supply, demand).into_iter().for_each(|port| passes[port].remove(slot));
    }
    for (port, passes) in demand.ports.iter().zip(passes) {
        let mut written = group.each("Networks", &survey.group.networks).flat_map(|(path, network)| {
            path.each("ReservedPorts", &network.reserved_ports).chain(path.each("DynamicPorts", &network.dynamic_ports))
        });
        let path =
            written.find(|(_, written)| written.label == *port.label).map_or_else(|| group.clone(), |(path, _)| path);
        steps.push((Requirement::Port { label: port.label.to_string(), number: port.fixed }, path, passes));
    }
    steps
}

/// How the node of `row` falls short of `rule`.
pub(super) fn broken(rule: &Rule, row: &Row) -> UnmetCondition {
    lack(&rule.condition, &rule.test.targets(), row, &Demand::default())
}

fn lack(condition: &Condition, targets: &[Target], row: &Row, demand: &Demand) -> UnmetCondition {
    let fact = |target: &Target| match row.profile().facts.fact(target) {
        Some(value) => format!("{} = {:?}", target.name(), quoted(value)),
        None => format!("no {}", target.name()),
    };
    let has = match &condition.requirement {
        Requirement::Cpu(_) => Some(format!("{} free", row.free().cpu)),
        Requirement::Memory(_) => Some(format!("{} free", row.free().memory)),
        Requirement::Disk(_) => Some(format!("{} free", row.free().disk)),
        Requirement::Cores(_) => {
            Some(format!("{} free and {} of cpu", row.ledger.free_cores(&row.supply).count(), row.free().cpu))
        }
        Requirement::Port { label, number } => {
            demand.ports.iter().find(|port| *port.label == **label).map(|port| {
                match (row.supply.addresses(port).next(), number) {
                    (None, _) => {
                        format!(
                            "{} {:?}",
                            UnmetCondition::NO_HOST_NETWORK,
                            port.network(row.profile()).unwrap_or_default()
                        )
                    }
                    (Some(_), Some(_)) => "the port in use or reserved".to_owned(),
                    (Some(_), None) => "no dynamic port left".to_owned(),
                }
            })
        }
        Requirement::Network(mode) => Some(match row.node.info.networks.get(mode) {
            Some(DriverHealth::Unusable(why)) => format!("the mode out of use ({})", quoted(why)),
            _ => "no such network".to_owned(),
        }),
        Requirement::Volume(request) => request.on(&row.node.info).err().map(|unmet| unmet.to_string()),
        Requirement::Permit { permit, .. } => Some(format!("no {} in its plugin block", permit.setting())),
        Requirement::Driver(driver) => Some(match row.node.info.drivers.get(driver) {
            Some(DriverHealth::Unusable(why)) => format!("the driver out of use ({})", quoted(why)),
            _ => "no such driver".to_owned(),
        }),
        _ => (!targets.is_empty()).then(|| targets.iter().take(NAMED_MAX).map(fact).collect::<Vec<_>>().join(", ")),
    };
    UnmetCondition { condition: condition.clone(), has }
}
