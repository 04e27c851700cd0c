//! `beside` and `away_from`: which jobs name which others, and where those run.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use drover_model::JobKey;
use drover_model::alloc::Alloc;
use drover_model::deployment::DeploymentPhase;
use drover_model::job::{Glob, Job, Operator, Rule};
use drover_model::version::JobVersion;
use drover_state::{JobRecord, State};

/// The peer rules of every job that is not stopped.
#[derive(Default)]
pub(crate) struct Peers {
    pub(crate) beside: PeerIndex,
    pub(crate) away_from: PeerIndex,
    pub(crate) replaces: PeerIndex,
    /// The `beside` and `away_from` rules that only earlier versions have. Allocations run those versions until a
    /// rollout reaches them, and are replaced in them while it is held. A rule may stay here after its last allocation.
    pub(crate) earlier: PeerIndex,
}

impl Peers {
    pub(crate) fn update(&mut self, state: &State, key: &JobKey) {
        let record = state.job(key).filter(|record| !record.current.stopped);
        let job = record.map(|record| record.job());
        self.beside.update(key, job.map(|job| links(job, Operator::Beside)).unwrap_or_default());
        self.away_from.update(key, job.map(|job| links(job, Operator::AwayFrom)).unwrap_or_default());
        let replaced = job.into_iter().flat_map(|job| &job.unit).flat_map(|unit| &unit.replaces);
        self.replaces.update(key, replaced.map(|glob| PeerRule { group: 0, peer: Glob::new(glob) }).collect());

        let mut earlier = Vec::new();
        for version in record.into_iter().flat_map(|record| earlier_versions(state, key, record)) {
            for (operator, current) in [(Operator::Beside, &self.beside), (Operator::AwayFrom, &self.away_from)] {
                let is_dropped = |old: &PeerRule| current.links_of(key).iter().all(|link| link.peer != old.peer);
                earlier.extend(links(&version.job, operator).into_iter().filter(is_dropped));
            }
        }
        self.earlier.update(key, earlier);
    }

    /// The jobs that the `away_from` rules of `job` name, and those that any rule of its earlier versions names.
    pub(crate) fn excluded_jobs<'a>(&'a self, state: &'a State, job: &'a JobKey) -> impl Iterator<Item = &'a JobKey> {
        let links = self.away_from.links_of(job).iter().chain(self.earlier.links_of(job));
        links.flat_map(|link| named(state, job, &link.peer)).map(|(other, _)| other)
    }

    pub(crate) fn is_empty(&self) -> bool {
        [&self.beside, &self.away_from, &self.replaces, &self.earlier].iter().all(|index| index.links.is_empty())
    }
}

/// The versions besides the current one that the job's allocations run, or that they may be placed in.
fn earlier_versions<'a>(
    state: &'a State,
    key: &JobKey,
    record: &JobRecord,
) -> impl Iterator<Item = &'a Arc<JobVersion>> + use<'a> {
    let current = record.current.revision();
    let deployments =
        [current].into_iter().chain(record.released).filter_map(|revision| state.deployment_for(revision));
    let established = deployments
        .filter(|deployment| deployment.phase != DeploymentPhase::Successful)
        .flat_map(|deployment| deployment.groups.values().filter_map(|rollout| rollout.previous_revision));
    let running = state.allocs_of_job(key).filter(|alloc| !alloc.has_ended()).map(|alloc| alloc.revision);
    let revisions: BTreeSet<_> =
        running.chain(established).chain(record.released).filter(|&revision| revision != current).collect();
    revisions.into_iter().filter_map(|revision| state.version(revision))
}

/// The names of the groups of `job` that must stay away from the job `other`.
pub(crate) fn groups_away_from<'a>(job: &'a Job, other: &str) -> Vec<&'a str> {
    let links = links(job, Operator::AwayFrom).into_iter().filter(|link| link.peer.matches(other));
    links.map(|link| job.groups[link.group].name.as_str()).collect()
}

/// One group's rule about the jobs that match `peer`.
pub(crate) struct PeerRule {
    pub(crate) group: usize,
    pub(crate) peer: Glob,
}

#[derive(Default)]
pub(crate) struct PeerIndex {
    links: BTreeMap<JobKey, Vec<PeerRule>>,
    /// For each literal job name, the jobs with a rule that names it.
    to_name: BTreeMap<JobKey, BTreeSet<JobKey>>,
    /// The same for each glob, which is stored in place of the job id.
    to_glob: BTreeMap<JobKey, BTreeSet<JobKey>>,
}

impl PeerIndex {
    fn update(&mut self, job: &JobKey, links: Vec<PeerRule>) {
        for link in self.links.remove(job).unwrap_or_default() {
            let (index, peer) = self.index_for(job, &link);
            if index.get_mut(&peer).is_some_and(|jobs| jobs.remove(job) && jobs.is_empty()) {
                index.remove(&peer);
            }
        }
        for link in &links {
            let (index, peer) = self.index_for(job, link);
            index.entry(peer).or_default().insert(job.clone());
        }
        if !links.is_empty() {
            self.links.insert(job.clone(), links);
        }
    }

    fn index_for(&mut self, job: &JobKey, link: &PeerRule) -> (&mut BTreeMap<JobKey, BTreeSet<JobKey>>, JobKey) {
        let index = if is_plain(&link.peer) { &mut self.to_name } else { &mut self.to_glob };
        (index, JobKey::new(&job.namespace, link.peer.as_str()))
    }

    pub(crate) fn links_of(&self, job: &JobKey) -> &[PeerRule] {
        self.links.get(job).map_or(&[], Vec::as_slice)
    }

    /// The other jobs with a rule that names `job`.
    pub(crate) fn naming(&self, job: &JobKey) -> BTreeSet<&JobKey> {
        let fits = |glob: &JobKey| glob.namespace == job.namespace && Glob::new(&glob.id).matches(&job.id);
        let by_glob = self.to_glob.iter().filter(|(glob, _)| fits(glob)).map(|(_, jobs)| jobs);
        self.to_name.get(job).into_iter().chain(by_glob).flatten().filter(|&other| other != job).collect()
    }
}

fn links(job: &Job, operator: Operator) -> Vec<PeerRule> {
    let of_group = |group: usize| {
        let of_tasks = job.groups[group].tasks.iter().flat_map(|task| &task.constraints);
        let written = job.constraints.iter().chain(&job.groups[group].constraints).chain(of_tasks);
        written.filter(move |constraint| constraint.operator == operator).filter_map(move |constraint| match constraint
            .rule()
        {
            Ok(Rule::Beside(peer) | Rule::AwayFrom(peer)) => Some(PeerRule { group, peer }),
            _ => None,
        })
    };
    (0..job.groups.len()).flat_map(of_group).collect()
}

fn plain_start(glob: &Glob) -> &str {
    glob.as_str().split(['*', '?', '[']).next().unwrap_or_default()
}

pub(crate) fn is_plain(glob: &Glob) -> bool {
    plain_start(glob) == glob.as_str()
}

/// The jobs that match `peer` in a rule of `job`. A job never matches its own rule.
pub(crate) fn named<'a>(state: &'a State, job: &JobKey, peer: &Glob) -> Vec<(&'a JobKey, &'a Arc<JobRecord>)> {
    let start = plain_start(peer);
    let near = state.jobs_from(JobKey::new(&job.namespace, start));
    near.take_while(|(other, _)| other.namespace == job.namespace && other.id.starts_with(start))
        .take(if is_plain(peer) { 1 } else { usize::MAX })
        .filter(|(other, _)| *other != job && peer.matches(&other.id))
        .collect()
}

/// The allocations of the jobs that match `peer` in a rule of `job`.
pub(crate) fn allocs_named<'a>(
    state: &'a State,
    job: &JobKey,
    peer: &Glob,
) -> impl Iterator<Item = &'a Arc<Alloc>> + use<'a> {
    named(state, job, peer).into_iter().flat_map(|(other, _)| state.allocs_of_job(other))
}

/// Jobs that would each wait for the next to be placed. The first name is repeated at the end.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`beside` rules may not form a cycle, and these would: {}. Take the rule out of one of the jobs", .0.join(" beside "))]
pub struct BesideCycle(pub Vec<String>);

/// Checks that storing `job` would not create a cycle of `beside` rules.
pub fn admit(state: &State, job: &Job) -> Result<(), BesideCycle> {
    let key = job.key();
    let mut reached_from: BTreeMap<&JobKey, &JobKey> = BTreeMap::new();
    let mut queue = VecDeque::from([(&key, job)]);
    while let Some((at, follower)) = queue.pop_front() {
        for PeerRule { peer, .. } in links(follower, Operator::Beside) {
            // A glob that also matches its own job refers only to the others.
            if peer.matches(&key.id) && (*at != key || is_plain(&peer)) {
                let back = std::iter::successors(Some(at), |job| reached_from.get(job).copied());
                let mut cycle: Vec<_> = std::iter::once(&key).chain(back).map(|job| job.id.to_string()).collect();
                cycle.reverse();
                return Err(BesideCycle(cycle));
            }
            for (next, record) in named(state, at, &peer) {
                if !record.current.stopped && !reached_from.contains_key(next) {
                    reached_from.insert(next, at);
                    queue.push_back((next, record.job()));
                }
            }
        }
    }
    Ok(())
}
