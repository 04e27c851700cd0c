//! A slow, simple checker of plans and of what is left unplaced. It shares no code with the scheduler, and reads rules
//! from the job as written.

use std::collections::BTreeSet;

use drover_model::alloc::progress::AllocStatus;
use drover_model::alloc::{Alloc, StopCause};
use drover_model::job::{Constraint, Group, Job, JobKind, Operator};
use drover_model::node::{DriverHealth, Node, NodeInfo, NodeStatus};
use drover_model::plan::Plan;
use drover_model::reason::{Remedy, Requirement};
use drover_model::{AllocId, JobKey, NodeId};
use drover_state::{JobRecord, JobStatus, State};

use super::checker_rollouts::{self as rollouts, held_version};
use super::fixtures::FIRST_RULE_LINE;

/// The question whether a node may take an allocation of one group.
pub(super) struct FitCheck<'a> {
    state: &'a State,
    job: Job,
    group: Group,
    /// Allocations to ignore.
    absent: Vec<AllocId>,
}

fn fact<'a>(node: &'a NodeInfo, reference: &str) -> Option<&'a String> {
    match reference.trim_matches(['$', '{', '}']).split_once('.') {
        Some(("meta", key)) => node.meta.get(key),
        Some(("attr", key)) => node.attributes.get(key),
        Some(("node", "unique.name")) => Some(&node.name),
        _ => panic!("the checker does not know {reference}"),
    }
}

fn is_named(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
}

fn constraints<'a>(job: &'a Job, group: &'a Group) -> impl Iterator<Item = (bool, &'a Constraint)> {
    let own = group.constraints.iter().chain(group.tasks.iter().flat_map(|task| &task.constraints));
    job.constraints.iter().map(|rule| (true, rule)).chain(own.map(|rule| (false, rule)))
}

impl<'a> FitCheck<'a> {
    fn new(state: &'a State, job: &JobKey, group: &str) -> Self {
        Self::of_version(state, state.job(job).unwrap().job(), group)
    }

    fn of_version(state: &'a State, job: &Job, group: &str) -> Self {
        Self { state, group: job.group(group).unwrap().clone(), job: job.clone(), absent: Vec::new() }
    }

    fn allocs(&self) -> impl Iterator<Item = &Alloc> {
        self.state.allocs(..).map(|alloc| &**alloc).filter(|alloc| !self.absent.contains(&alloc.id))
    }

    /// How many of the job's own allocations are on nodes that pass `near`.
    fn count_allocs(&self, whole_job: bool, near: impl Fn(&NodeInfo) -> bool) -> usize {
        let record = self.state.job(&self.job.key()).unwrap();
        let ran = |alloc: &Alloc| self.job.kind == JobKind::Sysbatch && alloc.has_succeeded() && record.is_alike(alloc);
        self.allocs()
            .filter(|alloc| *alloc.job.id == self.job.id && (whole_job || *alloc.group == self.group.name))
            .filter(|alloc| alloc.next.is_none() && (alloc.is_live() || ran(alloc)))
            .filter(|alloc| self.state.node(alloc.node).is_some_and(|node| near(&node.info)))
            .count()
    }

    fn passes(&self, node: &NodeInfo, whole_job: bool, rule: &Constraint) -> bool {
        let peers = || {
            let others = self.allocs().filter(|alloc| alloc.node == node.id && *alloc.job.id != self.job.id);
            others.filter(|alloc| is_named(&rule.value, &alloc.job.id) && self.state.job(&alloc.job).is_some())
        };
        match rule.operator {
            Operator::Equal => fact(node, &rule.attribute) == Some(&rule.value),
            Operator::NotEqual => fact(node, &rule.attribute) != Some(&rule.value),
            Operator::DistinctHosts => self.count_allocs(whole_job, |other| other.id == node.id) == 0,
            Operator::DistinctProperty => fact(node, &rule.attribute).is_some_and(|value| {
                self.count_allocs(whole_job, |other| fact(other, &rule.attribute) == Some(value))
                    < rule.value.parse().unwrap_or(1)
            }),
            Operator::Beside => peers().any(Alloc::is_live),
            Operator::AwayFrom => peers().all(Alloc::has_ended),
            // What the other operators mean is tested with the selectors.
            _ => true,
        }
    }

    fn is_excluded(&self, node: &NodeInfo) -> bool {
        let others =
            self.allocs().filter(|alloc| alloc.node == node.id && *alloc.job.id != self.job.id && !alloc.has_ended());
        others.into_iter().any(|alloc| {
            let Some(record) = self.state.job(&alloc.job).filter(|record| !record.current.stopped) else {
                return false;
            };
            let own = self.state.version(alloc.revision).map(|version| &version.job);
            own.into_iter().chain([record.job()]).filter_map(|job| Some((job, job.group(&alloc.group)?))).any(
                |(job, group)| {
                    constraints(job, group)
                        .any(|(_, rule)| rule.operator == Operator::AwayFrom && is_named(&rule.value, &self.job.id))
                },
            )
        })
    }

    fn meets_rules(&self, node: &Node) -> bool {
        let info = &node.info;
        node.status == NodeStatus::Ready
            && node.eligible
            && (self.job.node_pool == "all" || self.job.node_pool == info.pool)
            && self.job.datacenters.iter().any(|name| is_named(name, &info.datacenter))
            && self.group.tasks.iter().all(|task| info.drivers.get(&task.driver) == Some(&DriverHealth::Healthy))
            && constraints(&self.job, &self.group).all(|(whole_job, rule)| self.passes(info, whole_job, rule))
            && !self.is_excluded(info)
    }

    /// Whether the group fits. This handles only nodes with one address and no reserved cores.
    fn has_capacity(&self, node: &NodeInfo) -> bool {
        let resources_held: Vec<_> = self
            .allocs()
            .filter(|alloc| alloc.node == node.id && alloc.is_live())
            .map(|alloc| &alloc.resources)
            .collect();
        let asked = |amount: fn(&drover_model::job::Resources) -> u64| {
            self.group.tasks.iter().map(|task| amount(&task.resources)).sum::<u64>()
        };
        let held = |amount: fn(&drover_model::alloc::AllocatedResources) -> u64| {
            resources_held.iter().map(|resources| amount(resources)).sum::<u64>()
        };
        let capacity = &node.capacity;
        let cores = asked(|resources| resources.cores.into());
        let cpu = asked(|resources| resources.cpu.0) + cores * (capacity.cpu.0 / capacity.cores.len() as u64);
        let mut taken: BTreeSet<_> =
            resources_held.iter().flat_map(|resources| &resources.ports).map(|port| port.number).collect();
        let statics_free = self.group.ports().filter_map(|port| port.static_port()).all(|number| taken.insert(number));
        let dynamic = self.group.ports().filter(|port| port.static_port().is_none()).count();
        held(|resources| resources.cpu.0) + cpu + node.reserved.cpu.0 <= capacity.cpu.0
            && held(|resources| resources.memory.0) + asked(|resources| resources.memory.0) + node.reserved.memory.0
                <= capacity.memory.0
            && held(|resources| resources.disk.0) + self.group.ephemeral_disk.size.0 <= capacity.disk.0
            && held(|resources| resources.cores.len() as u64) + cores <= capacity.cores.len() as u64
            && statics_free
            && capacity.dynamic_ports.clone().filter(|port| !taken.contains(port)).take(dynamic).count() == dynamic
    }

    fn fits(&self, node: &Node) -> bool {
        self.meets_rules(node)
            && self.has_capacity(&node.info)
            && !is_reserved_against(self.state, &self.job.key(), node.id())
    }
}

/// Whether the active reservation keeps `job` off `node`.
fn is_reserved_against(state: &State, job: &JobKey, node: NodeId) -> bool {
    let order = |record: &JobRecord| (u32::MAX - record.job().priority, record.wanted_since);
    let claimants = state.jobs().map(|(_, record)| record).filter(|record| record.backlog.reservation.is_some());
    let own = state.job(job).unwrap();
    claimants.min_by_key(|record| order(record)).is_some_and(|holder| {
        holder.backlog.reservation == Some(node)
            && own.wanted_since > holder.wanted_since
            && own.job().priority <= holder.job().priority
    })
}

pub(super) fn check_plan(before: &State, plan: &Plan, after: &State) {
    assert!(rmp_serde::to_vec_named(plan).unwrap().len() < 512 * 1024, "the plan is too large");
    let record = before.job(&plan.job).unwrap();
    let changes_nothing =
        *plan == Plan { backlog: Some(record.backlog.clone()), ..Plan::empty(plan.job.clone(), plan.revision) };
    assert!(!changes_nothing || record.unplanned, "a needless plan for {}", plan.job);
    check_preemptions(before, plan);
    rollouts::check_plan(before, plan, after);
    // Check only the first placements, since each takes time in proportion to the whole cluster.
    for (nth, new) in plan.place.iter().enumerate().take(50) {
        let later = plan.place[nth..].iter().map(|later| later.id);
        let version = after.version(after.alloc(new.id).unwrap().revision).unwrap();
        let case = FitCheck { absent: later.collect(), ..FitCheck::of_version(after, &version.job, &new.group) };
        let node = before.node(new.node).unwrap();

        assert!(case.meets_rules(node), "{} breaks a rule on {}", plan.job, node.info.name);
        let previous = new.previous.map(|id| before.alloc(id).unwrap());
        let stays = previous.is_some_and(|previous| previous.is_live() && previous.node == new.node);
        assert!(stays || !is_reserved_against(before, &plan.job, new.node), "{} took a reserved node", plan.job);
        check_alloc(after, after.alloc(new.id).unwrap());
    }
    for node in plan.place.iter().map(|new| new.node).collect::<BTreeSet<_>>() {
        check_capacity(after, node);
    }
}

fn check_preemptions(before: &State, plan: &Plan) {
    let job = before.job(&plan.job).unwrap().job();
    let allowed = before.scheduler_config().preemption;
    for (victim, cause) in plan.stop.iter().map(|(id, cause)| (before.alloc(*id).unwrap(), cause)) {
        let StopCause::Preempted { by } = cause else {
            assert_eq!(victim.job, plan.job, "a plan stops another job's work");
            continue;
        };
        assert!(plan.place.iter().any(|new| new.id == *by && new.node == victim.node));
        assert!(before.version(victim.revision).unwrap().job.priority + 10 <= job.priority);
        assert!(match job.kind {
            JobKind::Service => allowed.service,
            JobKind::Batch => allowed.batch,
            JobKind::System => allowed.system,
            JobKind::Sysbatch => allowed.sysbatch,
        });
    }
}

/// Checks that an index never runs twice unless its job allows that, and that finished work does not run again.
fn check_alloc(state: &State, new: &Alloc) {
    let record = state.job(&new.job).unwrap();
    let kind = record.job().kind;
    let group = record.job().group(&new.group).unwrap();
    assert!(new.index < group.count || new.is_canary());
    let same_index = |other: &Alloc| {
        let same_place = if kind.is_system() { other.node == new.node } else { other.is_canary() == new.is_canary() };
        other.group == new.group && other.index == new.index && same_place
    };
    for other in state.allocs_of_job(&new.job).filter(|other| other.id != new.id && same_index(other)) {
        let earlier = state.version(other.revision).unwrap().job.group(&new.group).unwrap();
        let either_has = |test: fn(&Group) -> bool| test(group) || test(earlier);
        let yields_to_canary =
            either_has(|group| group.update.canary > 0) && other.next.is_some_and(|next| next != new.id);
        let may_overlap = either_has(|group| group.migrate.overlap)
            || other.disconnected
            || yields_to_canary
            || other.stop == Some(StopCause::Duplicate);
        assert!(other.has_ended() || new.awaits_previous || may_overlap, "{} runs twice", new.name());
        let done = kind.is_batch()
            && other.has_succeeded()
            && record.is_alike(other)
            && other.next.is_none_or(|next| next == new.id);
        assert!(!done || other.stop == Some(StopCause::Duplicate), "{} runs again after it succeeded", new.name());
    }
}

fn check_capacity(state: &State, node: NodeId) {
    let info = &state.node(node).unwrap().info;
    let resources_held: Vec<_> =
        state.allocs_on_node(node).filter(|alloc| alloc.is_live()).map(|alloc| &alloc.resources).collect();
    assert!(resources_held.iter().map(|held| held.cpu.0).sum::<u64>() + info.reserved.cpu.0 <= info.capacity.cpu.0);
    assert!(
        resources_held.iter().map(|held| held.memory.0).sum::<u64>() + info.reserved.memory.0 <= info.capacity.memory.0
    );
    assert!(resources_held.iter().map(|held| held.disk.0).sum::<u64>() + info.reserved.disk.0 <= info.capacity.disk.0);
    let mut cores = info.reserved.cores.clone();
    let mut ports = BTreeSet::new();
    for resources in resources_held {
        assert!(
            resources.cores.iter().all(|core| info.capacity.cores.contains(core) && cores.insert(*core)),
            "a core is given twice"
        );
        for port in &resources.ports {
            assert!(ports.insert((port.ip, port.number)) || &*port.label == "shared", "a port is given twice");
            assert!(!info.reserved.ports.iter().any(|range| range.contains(&port.number)), "a reserved port is given");
        }
    }
}

/// Whether an index whose latest allocation is `last` should clearly have a new one by now.
fn is_missing(record: &JobRecord, last: Option<&Alloc>) -> bool {
    let Some(last) = last else { return true };
    let is_batch = record.job().kind.is_batch();

    match last.stop {
        _ if last.is_live() => false,
        Some(StopCause::NodeLost) => {
            !is_batch && record.job().groups.iter().all(|group| group.disconnect.stop_on_client_after.is_none())
        }
        _ if !record.is_alike(last) => true,
        None | Some(StopCause::Refused) => false,
        Some(_) if is_batch => last.has_ended() && !last.has_succeeded(),
        Some(_) => true,
    }
}

/// Checks, once planning has settled, that each missing allocation is in the backlog and fits nowhere.
pub(super) fn check_waiting(state: &State) {
    rollouts::check_settled(state);
    for (key, record) in state.jobs() {
        assert!(!record.unplanned, "{key} is left unplanned");
        let job = record.job();
        if record.current.stopped {
            assert!(state.allocs_of_job(key).all(|alloc| !alloc.is_live()));
            continue;
        }
        let is_of_removed_group = |alloc: &Alloc| job.group(&alloc.group).is_none() && !alloc.has_stopped();
        if record.backlog.deferred {
            assert!(state.allocs_of_job(key).any(|alloc| is_of_removed_group(alloc)), "{key} waits for nothing");
            continue;
        }
        for group in &job.groups {
            // While a rollout is held, an index is surely wanted only if both versions have it, and fits only if both
            // fit.
            let held = held_version(state, record, &group.name);
            let cases: Vec<_> = held
                .into_iter()
                .chain([&**job])
                .map(|version| FitCheck::of_version(state, version, &group.name))
                .collect();
            let fits = |node: &Node| cases.iter().all(|case| case.fits(node));
            let count = cases.iter().map(|case| case.group.count).min().unwrap();
            let is_missing = |record, last: Option<&Alloc>| {
                is_missing(record, last)
                    && (held.is_none() || last.is_none_or(|last| last.stop == Some(StopCause::Requested)))
            };
            let last = |is_member: &dyn Fn(&Alloc) -> bool| {
                let allocs = state.allocs_of_job(key).filter(|alloc| *alloc.group == group.name && is_member(alloc));
                let latest = allocs.filter(|alloc| {
                    let is_member = job.kind.is_system() || !alloc.is_canary();
                    is_member && alloc.next.is_none() && alloc.stop != Some(StopCause::Duplicate) && record.owns(alloc)
                });
                latest.max_by_key(|alloc| alloc.created.index).map(|alloc| &**alloc)
            };
            let queued = record
                .backlog
                .unplaced
                .iter()
                .filter(|unplaced| *unplaced.group == group.name)
                .map(|unplaced| unplaced.count)
                .sum::<u32>();
            if !job.kind.is_system() {
                let missing = (0..count).filter(|&index| !record.has_succeeded_before(&group.name, index, None));
                let missing = missing.filter(|&index| is_missing(record, last(&|alloc| alloc.index == index))).count();
                assert!(missing <= queued as usize, "{key} is short of {missing}, and says {queued}");
                assert!(
                    missing == 0 || !state.nodes(..).any(|node| fits(node)),
                    "{key} waits although it fits: {:?}",
                    record.backlog
                );
            } else if group.count > 0 && !(job.kind.is_batch() && record.status() == JobStatus::Dead) {
                let mut missing =
                    state.nodes(..).filter(|node| is_missing(record, last(&|alloc| alloc.node == node.id())));
                assert!(!missing.any(|node| fits(node)), "{key} leaves out a node where it fits");
            }
        }
        for alloc in state.allocs_of_job(key).filter(|alloc| alloc.is_live()) {
            assert!(
                job.group(&alloc.group).is_some_and(|group| alloc.index < group.count || alloc.is_canary()),
                "{} is not wanted",
                alloc.name()
            );
            assert!(state.node_is_up(alloc.node) || alloc.progress.status == AllocStatus::Unknown);
        }
    }
}

/// Checks, once nodes have caught up, that no service which could move runs on a node whose meta it rules out.
pub(super) fn check_moved(state: &State) {
    for alloc in
        state.allocs(..).filter(|alloc| alloc.is_live() && alloc.next.is_none() && state.node_is_up(alloc.node))
    {
        let case = FitCheck { absent: vec![alloc.id], ..FitCheck::new(state, &alloc.job, &alloc.group) };
        let node = &state.node(alloc.node).unwrap().info;
        let on_meta = constraints(&case.job, &case.group)
            .filter(|(_, rule)| matches!(rule.operator, Operator::Equal | Operator::NotEqual));
        let misplaced =
            on_meta.into_iter().any(|(_, rule)| rule.attribute.contains("meta.") && !case.passes(node, true, rule));
        let is_current = alloc.revision == state.job(&alloc.job).unwrap().current.revision();
        if misplaced && is_current && !case.job.kind.is_batch() && !case.group.ephemeral_disk.sticky {
            assert!(!case.job.kind.is_system(), "{} was not stopped", alloc.name());
            assert!(!state.nodes(..).any(|node| case.fits(node)), "{} was not moved", alloc.name());
        }
    }
}

/// Checks, once nodes have caught up, that an unfinished drain has no deadline, and says what it waits for.
pub(super) fn check_drained(state: &State, now: drover_model::Timestamp) {
    for (node, drain) in state.nodes(..).filter_map(|node| Some((node, node.draining()?))) {
        let waits = crate::Explainer::default().drain_waits(state, node.id(), now);
        assert!(!waits.is_empty(), "the drain of {} waits for nothing", node.info.name);
        assert!(
            drain.force_deadline.is_none() || node.status == NodeStatus::Down,
            "a deadline was not kept: {waits:?}"
        );
    }
}

/// Whether some node could take an allocation after `remedy`: a new one, or one that replaces a live one.
pub(super) fn is_unblocked_by(state: &State, job: &JobKey, group: &str, remedy: &Remedy) -> bool {
    // The reasons do not say which of its two versions they are about.
    if held_version(state, state.job(job).unwrap(), group).is_some() {
        return true;
    }
    let unblocked = |absent: Vec<AllocId>| {
        let mut case = FitCheck { absent, ..FitCheck::new(state, job, group) };
        if let Remedy::Preemption { node, .. } = remedy {
            let node = state.node(node.id).unwrap();
            let priority = case.job.priority;
            let allowed = case.meets_rules(node) && !is_reserved_against(state, job, node.id());
            let is_weaker = |alloc: &Alloc| state.version(alloc.revision).unwrap().job.priority + 10 <= priority;
            case.absent.extend(state.allocs_on_node(node.id()).filter(|alloc| is_weaker(alloc)).map(|alloc| alloc.id));
            return allowed && case.has_capacity(&node.info);
        }
        let mut nodes: Vec<_> = state.nodes(..).map(|node| Node::clone(node)).collect();
        for node in &mut nodes {
            apply_remedy(&mut case, node, remedy);
        }
        let is_current_node = |node: &Node| case.absent.iter().any(|&id| state.alloc(id).unwrap().node == node.id());
        let fits_where_it_is =
            |node: &Node| is_current_node(node) && case.meets_rules(node) && case.has_capacity(&node.info);
        nodes.iter().any(|node| case.fits(node) || fits_where_it_is(node))
    };
    let own = state.allocs_of_job(job).filter(|alloc| alloc.is_live() && *alloc.group == *group);

    unblocked(Vec::new()) || own.filter(|alloc| alloc.next.is_none()).any(|alloc| unblocked(vec![alloc.id]))
}

fn apply_remedy(case: &mut FitCheck, node: &mut Node, remedy: &Remedy) {
    let info = std::sync::Arc::make_mut(&mut node.info);
    match remedy {
        // Cores count as shares of the total CPU, so add CPU by lowering the reservation.
        Remedy::MoreCapacity { node, cpu, memory, disk } if node.id == info.id => {
            info.reserved.cpu -= *cpu;
            info.capacity.memory += *memory;
            info.capacity.disk += *disk;
        }
        Remedy::MoreCapacity { .. } | Remedy::Preemption { .. } | Remedy::EitherKey { .. } => {}
        Remedy::Without { condition, .. } => match &condition.requirement {
            Requirement::Up => node.status = NodeStatus::Ready,
            Requirement::Eligible => node.eligible = true,
            Requirement::Pool(_) => case.job.node_pool = "all".into(),
            Requirement::Datacenters(_) => case.job.datacenters = vec!["*".into()],
            Requirement::Driver(driver) => drop(info.drivers.insert(driver.clone(), DriverHealth::Healthy)),
            Requirement::Constraint(_) => {
                let rule = &case.state.job(&case.job.key()).unwrap().job().constraints
                    [(condition.at.as_ref().unwrap().line - FIRST_RULE_LINE) as usize];
                case.job.constraints.retain(|other| other != rule);
            }
            other => panic!("{other} is no remedy"),
        },
    }
}
