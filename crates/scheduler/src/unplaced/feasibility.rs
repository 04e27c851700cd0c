//! Checks every condition on a new allocation against every node. All reasons for a failed placement come from here.

use std::cmp::Reverse;

use drover_model::job::{FieldPath, NodeFacts, Resources as TaskResources, Target};
use drover_model::node::DriverHealth;
use drover_model::reason::{
    Condition, FilterStep, NearMiss, PropertyValues, Remedy, Requirement, UnknownKey, UnmetCondition,
};

use super::hints::{away_from_conflict, hint, port_holder, pre_release};
use crate::cluster::{Cluster, NodeRow, NodeSet, Slot};
use crate::place::CandidateNodes;
use crate::reconcile::{JobContext, Reconciler};
use crate::resources::{ResourceRequest, Resources};
use crate::rules::{Filter, Rule, RuleTest, locate, truncated};

/// How many values, nodes and remedies a reason names.
const NAMED_MAX: usize = 3;
/// A node that fails more conditions than this is not a near miss.
const UNMET_MAX: usize = 3;

/// Each condition on a group's next allocation, with the nodes that meet it.
pub(crate) struct FeasibilityReport<'s> {
    ctx: &'s JobContext<'s>,
    /// The first of `checks` correspond to these, in order.
    rules: &'s [(Rule, NodeSet)],
    cluster: &'s Cluster,
    required: &'s ResourceRequest,
    checks: Vec<Check>,
    either_key: Option<Remedy>,
}

struct Check {
    condition: Condition,
    /// The node attributes that the condition reads.
    targets: Vec<Target>,
    passes: NodeSet,
}

impl Check {
    /// Whether the condition is an amount of CPU, memory or disk.
    fn is_amount(&self) -> bool {
        matches!(self.condition.requirement, Requirement::Cpu(_) | Requirement::Memory(_) | Requirement::Disk(_))
    }

    /// Whether a user can remove the condition, by editing the job or repairing nodes.
    fn can_be_lifted(&self) -> bool {
        use Requirement::{
            Constraint, Consul, Datacenters, Driver, Eligible, Network, Pool, Privilege, Trust, Up, Vault, Volume,
        };
        matches!(
            self.condition.requirement,
            Up | Eligible
                | Pool(_)
                | Datacenters(_)
                | Driver(_)
                | Consul
                | Vault
                | Trust { .. }
                | Privilege { .. }
                | Network(_)
                | Volume(_)
                | Constraint(_)
        )
    }
}

impl<'s> FeasibilityReport<'s> {
    /// `current_nodes` are the nodes that the allocations are on now. A reservation does not exclude them from those.
    pub(crate) fn new(
        ctx: &'s JobContext,
        reconciler: &'s Reconciler,
        candidates: &'s CandidateNodes,
        cluster: &'s Cluster,
        current_nodes: &NodeSet,
    ) -> Self {
        let either_key = crate::reconcile::units::either_key(ctx.record.job(), cluster);
        let mut report = Self {
            ctx,
            rules: &reconciler.rules,
            cluster,
            required: &candidates.required,
            checks: Vec::new(),
            either_key,
        };
        for (position, (rule, nodes)) in reconciler.rules.iter().enumerate() {
            let passes = match candidates.limits.iter().find(|(rule, ..)| *rule == position) {
                Some((_, limit, counter)) => cluster.nodes_where(|slot| {
                    let own = u32::from(ctx.record.job().kind.is_system() && current_nodes.contains(slot));
                    counter.key(slot).is_some_and(|key| counter.count(key).saturating_sub(own) < limit.max)
                }),
                None => nodes.clone(),
            };
            report.checks.push(Check { condition: rule.condition.clone(), targets: rule.test.targets(), passes });
        }
        let mut add = |requirement, path: Option<FieldPath>, passes| {
            let at = path.and_then(|path| locate(reconciler.scope.version, &path));
            report.checks.push(Check { condition: Condition { requirement, at }, targets: Vec::new(), passes });
        };
        add(Requirement::Up, None, cluster.up.clone());
        add(Requirement::Eligible, None, cluster.eligible.clone());
        for (requirement, passes) in away_from_checks(candidates, cluster) {
            add(requirement, None, passes);
        }
        add(Requirement::NoRecentRefusal, None, cluster.all_but(&candidates.refusing));
        for (requirement, path, passes) in resource_checks(reconciler, &candidates.required, cluster) {
            add(requirement, Some(path), passes);
        }
        if let Some((job, slot)) = candidates.reserved.as_ref().filter(|(_, slot)| !current_nodes.contains(*slot)) {
            add(Requirement::NotReservedFor(job.clone()), None, cluster.nodes_where(|other| other != *slot));
        }
        report
    }

    /// Adds conditions that apply to only one index.
    pub(crate) fn add(&mut self, conditions: Vec<(Condition, NodeSet)>) {
        self.checks.extend(conditions.into_iter().map(|(condition, passes)| Check {
            condition,
            targets: Vec::new(),
            passes,
        }));
    }

    pub(crate) fn filter_steps(&self, scope: &NodeSet) -> Vec<FilterStep> {
        let mut left = scope.clone();
        let filter_step = |(position, check): (usize, &Check)| {
            let mut stopped = left.clone();
            stopped.difference_with(&check.passes);
            left.intersect_with(&check.passes);
            (!stopped.is_clear()).then(|| FilterStep {
                condition: check.condition.clone(),
                ruled_out: stopped.count_ones(..) as u32,
                found: <&[Target; 1]>::try_from(&check.targets[..])
                    .ok()
                    .map(|[target]| self.property_values(target, &stopped)),
                unknown_keys: check
                    .targets
                    .iter()
                    .filter_map(|target| self.unknown_key(target))
                    .take(NAMED_MAX)
                    .collect(),
                hint: self
                    .rules
                    .get(position)
                    .filter(|(_, nodes)| nodes.is_clear())
                    .and_then(|(rule, _)| hint(self.ctx, self.cluster, &rule.test)),
            })
        };
        self.checks.iter().enumerate().filter_map(filter_step).collect()
    }

    fn property_values(&self, target: &Target, nodes: &NodeSet) -> PropertyValues {
        let column = self.cluster.column(target);
        let mut counts = vec![0; column.values.len()];
        let mut unset = 0;
        for slot in nodes.ones() {
            *column.get(slot).map_or(&mut unset, |value| &mut counts[value]) += 1;
        }
        let seen = column.values.iter().zip(counts).filter(|&(_, nodes)| nodes > 0);
        let commonest = least(seen.map(|(value, nodes)| (Reverse(nodes), value)));
        let values = commonest.into_iter().map(|(Reverse(nodes), value)| (truncated(value), nodes)).collect();
        PropertyValues { key: target.name(), values, unset }
    }

    fn unknown_key(&self, target: &Target) -> Option<UnknownKey> {
        let (Target::Attr(key) | Target::Meta(key)) = target else { return None };
        if !self.cluster.column(target).values.is_empty() {
            return None;
        }
        let key = truncated(key).to_lowercase();
        let keys = self.cluster.keys();
        let distances = keys.iter().filter_map(|known| match known {
            Target::Attr(name) | Target::Meta(name) => {
                Some((strsim::osa_distance(&key, &truncated(name).to_lowercase()), known))
            }
            _ => None,
        });
        let near = distances.min().filter(|&(distance, _)| distance <= key.len().div_ceil(3));
        Some(UnknownKey { key: target.name(), suggestion: near.map(|(_, known)| known.name()) })
    }

    /// The nodes that fail the fewest conditions, and among those the ones with the smallest shortfall.
    pub(crate) fn nearest(&self, scope: &NodeSet) -> Vec<NearMiss> {
        // `within[n]` are the nodes that fail on at most `n` of the conditions so far.
        let mut within = vec![scope.clone(); UNMET_MAX + 1];
        for check in &self.checks {
            for unmet_count in (0..=UNMET_MAX).rev() {
                let (fewer, these) = within.split_at_mut(unmet_count);
                these[0].intersect_with(&check.passes);
                if let Some(fewer) = fewer.last() {
                    these[0].union_with(fewer);
                }
            }
        }
        let Some(nodes) = within.into_iter().skip(1).find(|nodes| !nodes.is_clear()) else { return Vec::new() };
        let lacking_only_resources = self.passing(&nodes, |check| check.condition.requirement.dimension().is_none());
        let nodes = if lacking_only_resources.is_clear() { nodes } else { lacking_only_resources };
        self.least_short(&nodes)
            .into_iter()
            .map(|slot| self.near_miss(slot))
            .filter(|miss| !miss.unmet.is_empty())
            .collect()
    }

    pub(crate) fn near_miss(&self, slot: Slot) -> NearMiss {
        let row = self.cluster.row(slot);
        let describe = |(position, check): (usize, &Check)| {
            let particular = match (self.rules.get(position).map(|(rule, _)| &rule.test), &check.condition.requirement)
            {
                (Some(RuleTest::AwayFrom(peer)), _) => away_from_conflict(self.ctx, row, peer),
                (Some(RuleTest::Filter(Filter::Select(selector))), _) => pre_release(row, selector),
                (_, &Requirement::Port { number: Some(number), .. }) => port_holder(self.ctx, row, number),
                _ => None,
            };
            let unmet = unmet_condition(&check.condition, &check.targets, row, self.required);
            UnmetCondition { has: particular.or(unmet.has), ..unmet }
        };
        let failed = self.checks.iter().enumerate().filter(|(_, check)| !check.passes.contains(slot));
        NearMiss { node: row.reference(), unmet: failed.map(describe).collect() }
    }

    pub(crate) fn remedies(&self, scope: &NodeSet) -> Vec<Remedy> {
        let otherwise_feasible = self.passing(scope, |check| !check.is_amount());
        let more_resources = self.least_short(&otherwise_feasible).first().and_then(|&slot| {
            let row = self.cluster.row(slot);
            let Resources { cpu, memory, disk } =
                Some(row.shortfall(self.required)).filter(|resources| !resources.is_empty())?;
            Some(Remedy::MoreCapacity { node: row.reference(), cpu, memory, disk })
        });
        let without =
            self.checks.iter().filter(|check| check.can_be_lifted() && !scope.is_subset(&check.passes)).filter_map(
                |check| {
                    let nodes = self.passing(scope, |other| !std::ptr::eq(check, other)).count_ones(..) as u32;
                    (nodes > 0).then(|| Remedy::Without { condition: check.condition.clone(), nodes })
                },
            );
        more_resources.into_iter().chain(without).take(NAMED_MAX).chain(self.either_key.clone()).collect()
    }

    /// The nodes of `scope` that pass every check for which `counts` is true.
    fn passing(&self, scope: &NodeSet, counts: impl Fn(&Check) -> bool) -> NodeSet {
        let mut nodes = scope.clone();
        for check in self.checks.iter().filter(|check| counts(check)) {
            nodes.intersect_with(&check.passes);
        }
        nodes
    }

    fn least_short(&self, nodes: &NodeSet) -> Vec<Slot> {
        let distance =
            |slot| (self.cluster.row(slot).shortfall(self.required).size_relative_to(self.required.resources), slot);
        let mut nearest = least(nodes.ones().map(distance));
        nearest.sort_by_key(|&(distance, slot)| (distance, &self.cluster.row(slot).node.info.name));
        nearest.into_iter().map(|(_, slot)| slot).collect()
    }
}

/// The [`NAMED_MAX`] smallest of `items`, in order.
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

/// The conditions from other jobs' `away_from` rules. There may be thousands, so only the first few are named.
fn away_from_checks(candidates: &CandidateNodes, cluster: &Cluster) -> Vec<(Requirement, NodeSet)> {
    let mut placed = candidates.excluded_by.iter().filter(|(_, nodes)| !nodes.is_clear());
    let named = placed.by_ref().take(NAMED_MAX);
    let mut checks: Vec<_> =
        named.map(|(job, nodes)| (Requirement::AvoidedBy(job.clone()), cluster.all_but(nodes))).collect();
    let mut passes = cluster.present.clone();
    let more = placed.inspect(|(_, nodes)| passes.difference_with(nodes)).count() as u32;
    checks.extend((more > 0).then_some((Requirement::AvoidedByMore(more), passes)));
    checks
}

/// A condition for each resource in `required`, with the path of the field that asks for the most of it.
fn resource_checks(
    reconciler: &Reconciler,
    required: &ResourceRequest,
    cluster: &Cluster,
) -> Vec<(Requirement, FieldPath, NodeSet)> {
    let group = FieldPath::group(reconciler.scope.position);
    let Resources { cpu, memory, disk } = required.resources;
    let none = Resources::default();
    let largest_task = |field: &str, amount: fn(&TaskResources) -> u64| {
        let task =
            group.each("Tasks", &reconciler.group.tasks).min_by_key(|(_, task)| Reverse(amount(&task.resources)));
        task.map_or_else(|| group.clone(), |(path, _)| path.field("Resources").field(field))
    };
    let with = |resources| cluster.with_capacity(&cluster.present, resources);
    let mut checks = vec![
        (Requirement::Cpu(cpu), largest_task("CPU", |resources| resources.cpu.0), with(Resources { cpu, ..none })),
        (
            Requirement::Memory(memory),
            largest_task("MemoryMB", |resources| resources.memory.0),
            with(Resources { memory, ..none }),
        ),
        (Requirement::Disk(disk), group.field("EphemeralDisk").field("SizeMB"), with(Resources { disk, ..none })),
    ];
    if required.cores > 0 {
        let has_cores = |row: &NodeRow| {
            row.ledger.free_cores(&row.capacity).count() >= required.cores as usize
                && row.shortfall(required).cpu.0 == 0
        };
        let path = largest_task("Cores", |resources| resources.cores.into());
        checks.push((
            Requirement::Cores(required.cores),
            path,
            cluster.nodes_where(|slot| has_cores(cluster.row(slot))),
        ));
    }
    let mut passes = vec![cluster.present.clone(); required.ports.len()];
    for slot in cluster.present.ones().filter(|_| !required.ports.is_empty()) {
        let row = cluster.row(slot);
        if let Some(port) = row.ledger.first_unavailable_port(&row.capacity, required) {
            passes[port].remove(slot);
        }
    }
    for (port, passes) in required.ports.iter().zip(passes) {
        let mut written = group.each("Networks", &reconciler.group.networks).flat_map(|(path, network)| {
            path.each("ReservedPorts", &network.reserved_ports).chain(path.each("DynamicPorts", &network.dynamic_ports))
        });
        let path =
            written.find(|(_, written)| written.label == *port.label).map_or_else(|| group.clone(), |(path, _)| path);
        checks.push((Requirement::Port { label: port.label.to_string(), number: port.fixed }, path, passes));
    }
    checks
}

/// Describes how the node of `row` fails `rule`.
pub(crate) fn broken(rule: &Rule, row: &NodeRow) -> UnmetCondition {
    unmet_condition(&rule.condition, &rule.test.targets(), row, &ResourceRequest::default())
}

fn unmet_condition(
    condition: &Condition,
    targets: &[Target],
    row: &NodeRow,
    required: &ResourceRequest,
) -> UnmetCondition {
    let fact = |target: &Target| match row.profile().facts.fact(target) {
        Some(value) => format!("{} = {:?}", target.name(), truncated(value)),
        None => format!("no {}", target.name()),
    };
    let has = match &condition.requirement {
        Requirement::Cpu(_) => Some(format!("{} free", row.free().cpu)),
        Requirement::Memory(_) => Some(format!("{} free", row.free().memory)),
        Requirement::Disk(_) => Some(format!("{} free", row.free().disk)),
        Requirement::Cores(_) => {
            Some(format!("{} free and {} of cpu", row.ledger.free_cores(&row.capacity).count(), row.free().cpu))
        }
        Requirement::Port { label, number } => required.ports.iter().find(|port| *port.label == **label).map(|port| {
            match (row.capacity.addresses(port).next(), number) {
                (None, _) => {
                    format!("{} {:?}", UnmetCondition::NO_HOST_NETWORK, port.network(row.profile()).unwrap_or_default())
                }
                (Some(_), Some(_)) => "the port in use or reserved".to_owned(),
                (Some(_), None) => "no dynamic port left".to_owned(),
            }
        }),
        Requirement::Network(mode) => Some(match row.node.info.networks.get(mode) {
            Some(DriverHealth::Unusable(why)) => format!("the mode out of use ({})", truncated(why)),
            _ => "no such network".to_owned(),
        }),
        Requirement::Volume(request) => request.on(&row.node.info).err().map(|unmet| unmet.to_string()),
        Requirement::Privilege { permit: privilege, .. } => {
            Some(format!("no {} in its plugin block", privilege.setting()))
        }
        Requirement::Driver(driver) => Some(match row.node.info.drivers.get(driver) {
            Some(DriverHealth::Unusable(why)) => format!("the driver out of use ({})", truncated(why)),
            _ => "no such driver".to_owned(),
        }),
        _ => (!targets.is_empty()).then(|| targets.iter().take(NAMED_MAX).map(fact).collect::<Vec<_>>().join(", ")),
    };
    UnmetCondition { condition: condition.clone(), has }
}
