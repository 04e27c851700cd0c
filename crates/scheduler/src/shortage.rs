//! The copies of one group that a pass could not place: what they wait for, and which node they may claim.

use drover_model::alloc::AllocatedResources;
use drover_model::job::Group;
use drover_model::reason::{Remedy, Unplaced};

use crate::cluster::{Cluster, NodeSet, Slot};
use crate::explain::Sieve;
use crate::place::{Draft, Purpose, Site, Want, cheapest_eviction, preempts};
use crate::rules::Test;
use crate::survey::{Fate, Share, Subject, Survey};
use crate::waiting::Need;

pub(crate) struct Shortage<'s> {
    survey: &'s Survey<'s>,
    pub(crate) site: Site,
    /// The pressing ones first. There are none for a system job that no node matches.
    pub(crate) wants: Vec<Want<'s>>,
    /// How many copies the job is short of. Those that only have nowhere to move are not among them.
    pub(crate) copies: u32,
    /// The nodes in question.
    scope: NodeSet,
}

impl<'s> Shortage<'s> {
    pub(crate) fn new(
        subject: &Subject,
        survey: &'s Survey<'s>,
        mut wants: Vec<Want<'s>>,
        draft: &Draft,
    ) -> Option<Self> {
        let is_system = subject.record.job().kind.is_system();
        let site = (is_system || !wants.is_empty()).then(|| Site::new(subject, survey, draft))?;
        // A limit does not leave a system job short of copies: it says on which nodes they belong.
        wants.retain(|want| want.purpose != Purpose::Start || want.node.is_none_or(|slot| site.within_limits(slot)));
        let nowhere = is_system
            && wants.is_empty()
            && survey.group.count > 0
            && survey.scope.share == Share::All
            && survey.copies.iter().all(|copy| copy.fate == Fate::Vacant)
            && !draft.placements().any(|(placement, _)| *placement.group == survey.group.name);
        if wants.is_empty() && !nowhere {
            return None;
        }
        wants.sort_by_key(|want| !want.purpose.is_pressing());
        let pinned: NodeSet = wants.iter().filter_map(|want| want.node).collect();
        Some(Self {
            survey,
            site,
            copies: wants.iter().map(|want| u32::from(want.purpose.is_pressing())).sum::<u32>() + u32::from(nowhere),
            scope: if pinned.is_clear() { draft.cluster.present.clone() } else { pinned },
            wants,
        })
    }

    pub(crate) fn group(&self) -> &str {
        &self.survey.group.name
    }

    pub(crate) fn spec(&self) -> &'s Group {
        self.survey.group
    }

    pub(crate) fn may_claim(&self, cluster: &Cluster, slot: Slot) -> bool {
        let site = &self.site;
        self.copies > 0
            && !site.storage.is_choosy()
            && self.scope.contains(slot)
            && site.open.contains(slot)
            && site.within_limits(slot)
            && cluster.row(slot).will_fit(&site.demand)
    }

    pub(crate) fn nearest_claim(&self, cluster: &Cluster) -> Option<Slot> {
        let demand = &self.site.demand;
        let claimable = self.site.open.ones().filter(|&slot| self.may_claim(cluster, slot));
        claimable.min_by_key(|&slot| cluster.row(slot).shortfall(demand).size_beside(demand.room))
    }

    pub(crate) fn need(&self, subject: &Subject, cluster: &Cluster, has_claim: bool) -> Need {
        let mut filters = Vec::new();
        let mut ruled_out = cluster.all_but(&self.site.open);
        ruled_out.union_with(&cluster.all_but(&self.scope));
        let homes = cluster.set_of(self.wants.iter().filter_map(Want::incumbent).map(|alloc| alloc.node));
        // A copy that leaves its node may bring others back under a limit.
        if homes.is_clear() && !self.site.limits.is_empty() {
            ruled_out.union_with(&cluster.those(|slot| !self.site.within_limits(slot)));
        }
        for (rule, _) in &self.survey.rules {
            if let Test::Filter(filter) = &rule.test {
                filters.push(filter.clone());
            }
        }
        // A parked copy may go on where it is, even if the node takes no new work. It has little to give up there.
        let incumbents = || self.wants.iter().filter_map(Want::incumbent);
        ruled_out.difference_with(&cluster.set_of(incumbents().filter(|it| it.is_parked()).map(|it| it.node)));
        let homes =
            cluster.set_of(incumbents().filter(|it| it.resources != AllocatedResources::default()).map(|it| it.node));
        Need {
            filters,
            demand: self.site.demand.clone(),
            priority: subject.record.job().priority,
            preempts: preempts(subject) && self.copies > 0,
            seeks_claim: !has_claim && self.copies > 0,
            nodes: cluster.all_but(&ruled_out),
            homes,
        }
    }

    pub(crate) fn in_brief(&self) -> Unplaced {
        Unplaced {
            group: self.group().into(),
            copies: self.copies,
            nodes: self.scope.count_ones(..) as u32,
            hurdles: Vec::new(),
            nearest: Vec::new(),
            remedies: Vec::new(),
            data: Vec::new(),
        }
    }

    /// The remedy of letting jobs of its kind preempt, if only the cluster's settings are in the way.
    fn preemption(&self, subject: &Subject, draft: &Draft) -> Option<Remedy> {
        if self.copies == 0 || preempts(subject) || self.site.storage.is_choosy() {
            return None;
        }
        let mut among = self.site.candidates(None);
        among.intersect_with(&self.scope);
        let node = draft.cluster.row(cheapest_eviction(subject, draft, &self.site, &among)?).reference();
        Some(Remedy::Preemption { kind: subject.record.job().kind, node })
    }

    /// Why the first of its copies has no node or, in a system job, why each has not its own.
    pub(crate) fn diagnose(&mut self, subject: &Subject, draft: &mut Draft) -> Unplaced {
        let asking = if subject.record.job().kind.is_system() { &self.wants[..] } else { &self.wants[..1] };
        asking.iter().for_each(|want| want.step_aside(draft, &mut self.site));
        // A system job's copies are replaced one by one, so each still counts against the limits of the others.
        let pinned = || asking.iter().filter(|want| want.node.is_some()).filter_map(Want::incumbent);
        pinned().for_each(|alloc| self.site.count_alloc(draft.cluster, alloc, 1));
        let homes = draft.cluster.set_of(asking.iter().filter_map(Want::incumbent).map(|alloc| alloc.node));
        let mut sieve = Sieve::new(subject, self.survey, &self.site, draft.cluster, &homes);
        asking.iter().take(1).for_each(|want| sieve.add(self.site.storage.ties(subject, draft, want, &self.scope)));
        let unplaced = Unplaced {
            hurdles: sieve.hurdles(&self.scope),
            nearest: sieve.nearest(&self.scope),
            remedies: sieve.remedies(&self.scope).into_iter().chain(self.preemption(subject, draft)).collect(),
            data: asking.iter().take(1).flat_map(|want| self.site.storage.notes(subject, want)).collect(),
            ..self.in_brief()
        };
        pinned().for_each(|alloc| self.site.count_alloc(draft.cluster, alloc, -1));
        asking.iter().for_each(|want| want.step_back(draft, &mut self.site));
        unplaced
    }
}
