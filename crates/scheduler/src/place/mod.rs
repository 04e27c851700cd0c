//! Finding nodes for the copies of one group.

mod company;
mod draft;
mod picker;
mod preempt;
mod preferences;
mod resume;
mod site;
mod storage;
mod storage_format_2;

use drover_model::alloc::{Alloc, RescheduleEvent, StopCause};
use drover_model::deployment::PlacementKind;
use drover_model::job::Group;
use drover_model::plan::Placement;

use self::company::Company;
pub(crate) use self::draft::Draft;
use self::picker::{Picker, best};
use self::preempt::{Evictions, can_have_room};
pub(crate) use self::preempt::{cheapest_eviction, preempts};
pub(crate) use self::preferences::Affinities;
pub(crate) use self::site::Site;
use crate::cluster::{NodeSet, Slot};
use crate::demand::Demand;
use crate::survey::{Subject, Survey};

/// How many draws of dynamic ports in a row are kept from being repeated.
const DRAWS_REMEMBERED: usize = 16;

/// A copy that is to get a new allocation.
pub(crate) struct Want<'a> {
    pub(crate) copy: u32,
    /// The only node that will do.
    pub(crate) node: Option<Slot>,
    pub(crate) previous: Option<&'a Alloc>,
    pub(crate) purpose: Purpose,
    /// The failures that led here.
    pub(crate) attempts: &'a [RescheduleEvent],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Nothing runs the copy, as far as is known.
    Start,
    Update,
    /// Its allocation is parked, and wants its room back.
    Resume,
    /// Its allocation has to leave its node.
    Move(StopCause),
    /// The same, but the allocation stays until the new one is healthy.
    Overlap,
}

impl Purpose {
    /// Whether the job is short of a copy, or of its current version, until it is placed.
    pub(crate) fn is_pressing(self) -> bool {
        matches!(self, Self::Start | Self::Update | Self::Resume)
    }

    /// Why the previous allocation stops once the new one has its room.
    fn stops(self) -> Option<StopCause> {
        match self {
            Self::Start | Self::Overlap => None,
            Self::Update => Some(StopCause::Updated),
            Self::Resume => Some(StopCause::RoomTaken),
            Self::Move(cause) => Some(cause),
        }
    }
}

impl<'a> Want<'a> {
    /// The live allocation that it takes over from.
    pub(crate) fn incumbent(&self) -> Option<&'a Alloc> {
        self.previous.filter(|previous| previous.is_live())
    }

    /// Counts its incumbent as gone, as it will be once the copy is placed.
    pub(crate) fn step_aside(&self, draft: &mut Draft, site: &mut Site) {
        let Some(incumbent) = self.incumbent() else { return };
        site.count_alloc(draft.cluster, incumbent, -1);
        if self.purpose.stops().is_some() {
            draft.vacate(incumbent);
        }
    }

    pub(crate) fn step_back(&self, draft: &mut Draft, site: &mut Site) {
        let Some(incumbent) = self.incumbent() else { return };
        site.count_alloc(draft.cluster, incumbent, 1);
        draft.restore(incumbent);
    }
}

fn has_data_on_node(group: &Group) -> bool {
    group.ephemeral_disk.is_kept() || !group.volumes.is_empty() || !group.writable_on_node().is_empty()
}

/// A node for a copy, and what goes with the choice.
struct Choice<'a> {
    slot: Slot,
    victims: Vec<&'a Alloc>,
    /// The room that its companions will need there.
    company: Option<Demand>,
}

impl From<Slot> for Choice<'_> {
    fn from(slot: Slot) -> Self {
        Self { slot, victims: Vec::new(), company: None }
    }
}

pub(crate) struct Placer<'a, 'p, 'c> {
    subject: &'p Subject<'a>,
    draft: &'p mut Draft<'c>,
    site: Site,
    company: Option<Company>,
    cast: PlacementKind,
    sticky: bool,
    /// Once a copy has found no node: the only ones that can have room for another, besides its own. Without this, an
    /// edit that fits nowhere would have every node searched for each copy.
    hopeful: Option<NodeSet>,
}

impl<'a, 'p, 'c> Placer<'a, 'p, 'c> {
    /// `wants` are all that may be asked for.
    pub(crate) fn new(subject: &'p Subject<'a>, survey: &Survey, draft: &'p mut Draft<'c>, wants: &[Want]) -> Self {
        let site = Site::new(subject, survey, draft);
        let mut staying = site.occupied.clone();
        staying
            .difference_with(&draft.cluster.set_of(wants.iter().filter_map(Want::incumbent).map(|alloc| alloc.node)));
        let company = Company::of(subject, draft.cluster, &staying, wants.len());
        Self {
            subject,
            draft,
            site,
            company,
            cast: survey.scope.cast,
            hopeful: None,
            sticky: has_data_on_node(survey.group),
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.draft.is_full()
    }

    /// How many placements the plan has so far.
    pub(crate) fn placed(&self) -> usize {
        self.draft.placements().count()
    }

    /// Places copies that have nothing running, until the plan is full. Returns those that it has not placed.
    pub(crate) fn start_all<'w>(&mut self, wants: Vec<Want<'w>>) -> Vec<Want<'w>> {
        let (plain, particular): (Vec<_>, Vec<_>) = wants.into_iter().partition(|want| self.is_plain(want));
        let mut left = Vec::new();
        let mut no_room = false;
        for want in particular {
            if no_room || self.is_full() || !self.place(&want) {
                no_room = want.node.is_none() && want.incumbent().is_none() && !self.site.storage.is_choosy();
                left.push(want);
            }
        }
        let placed = if no_room { 0 } else { self.place_plain(&plain) };
        left.extend(plain.into_iter().skip(placed));
        left
    }

    /// Whether any node is as good for `want` as for the next, so that all such can be placed in one sweep.
    fn is_plain(&self, want: &Want) -> bool {
        let has_past =
            |previous: &Alloc| self.sticky || previous.is_live() || previous.stop == Some(StopCause::PortTaken);
        want.node.is_none()
            && want.attempts.is_empty()
            && self.company.is_none()
            && !self.site.storage.has_ties()
            && !want.previous.is_some_and(has_past)
    }

    /// Returns how many of `wants`, from the first on, it has placed.
    fn place_plain(&mut self, wants: &[Want]) -> usize {
        let wants = &wants[..wants.len().min(self.draft.placements_left())];
        if wants.is_empty() {
            return 0;
        }
        let among = self.site.candidates(None);
        let mut picker = Picker::new(self.draft.cluster, &self.site, &among, wants.len());
        let mut evictions = None;
        for (placed, want) in wants.iter().enumerate() {
            let free = if evictions.is_none() { picker.next(self.draft.cluster, &self.site) } else { None };
            let choice = free.map(Choice::from).or_else(|| self.evict(&mut evictions, among.ones()));
            if self.is_full() || !choice.is_some_and(|choice| self.commit(want, choice)) {
                return placed;
            }
        }
        wants.len()
    }

    /// Places one copy, if it can. Its incumbent is stopped only then.
    pub(crate) fn place(&mut self, want: &Want) -> bool {
        want.step_aside(self.draft, &mut self.site);
        let home = want.incumbent().and_then(|alloc| self.draft.cluster.slot(alloc.node));
        let suiting = |nodes| self.site.storage.narrow(self.subject, self.draft, want, nodes);
        let choice = match want.node {
            Some(slot) if !self.site.storage.is_empty() && suiting(NodeSet::from_iter([slot])).is_clear() => None,
            Some(slot) => self.choose_pinned(slot, home),
            None => self.choose(want, &suiting(self.candidates(home))),
        };
        let placed = choice.is_some_and(|choice| self.commit(want, choice));
        if placed {
            self.hopeful.iter_mut().for_each(|hopeful| hopeful.extend(home));
        } else {
            want.step_back(self.draft, &mut self.site);
            if self.hopeful.is_none() && want.node.is_none() {
                let open = self.site.open.ones();
                self.hopeful =
                    Some(open.filter(|&slot| can_have_room(self.subject, self.draft, &self.site, slot)).collect());
            }
        }
        placed
    }

    /// The nodes that are worth a look for a copy whose incumbent is at `home`.
    fn candidates(&self, home: Option<Slot>) -> NodeSet {
        let mut nodes = self.site.candidates(home);
        if let Some(hopeful) = &self.hopeful {
            let own = home.filter(|&slot| nodes.contains(slot));
            nodes.intersect_with(hopeful);
            nodes.extend(own);
        }
        nodes
    }

    fn has_room(&self, slot: Slot) -> bool {
        self.site.within_limits(slot) && self.draft.cluster.row(slot).fits(&self.site.demand)
    }

    fn choose_pinned(&self, slot: Slot, home: Option<Slot>) -> Option<Choice<'a>> {
        if !self.site.open.contains(slot) || self.site.kept_from(home) == Some(slot) {
            return None;
        }
        if self.has_room(slot) { Some(slot.into()) } else { self.evict(&mut None, [slot].into_iter()) }
    }

    fn choose(&mut self, want: &Want, among: &NodeSet) -> Option<Choice<'a>> {
        let last = self.site.storage.node_of_disk(self.subject, want).or(want.previous.map(|previous| previous.node));
        let last = last.and_then(|node| self.draft.cluster.slot(node));
        if let Some(slot) =
            last.filter(|&slot| among.contains(slot) && self.would_stay(want, slot) && self.has_room(slot))
        {
            return Some(slot.into());
        }
        let moved_to = self.site.storage.moved_to(self.subject, self.draft.cluster, want, among);
        if let Some(choice) = moved_to.and_then(|nodes| self.choose_free(&nodes)) {
            return Some(choice);
        }
        let mut untried = among.clone();
        untried.difference_with(&self.draft.cluster.set_of(want.attempts.iter().map(|attempt| attempt.node)));
        let free = self.choose_free(&untried).or_else(|| (untried != *among).then(|| self.choose_free(among))?);
        // A job's own copies come before those of its companions.
        if free.is_none() && self.draft.release_set_aside() {
            return self.choose(want, among);
        }
        free.or_else(|| want.purpose.is_pressing().then(|| self.evict(&mut None, among.ones()))?)
    }

    /// Whether a copy is best off on the node where it was: for its data, or because no other node would be better.
    fn would_stay(&self, want: &Want, slot: Slot) -> bool {
        let content = self.site.preferences.is_empty() && self.company.is_none() && self.site.copies_on(slot) == 0;
        self.sticky || want.purpose == Purpose::Update && (content || self.site.is_unit)
    }

    fn choose_free(&self, among: &NodeSet) -> Option<Choice<'a>> {
        let (cluster, site) = (&*self.draft.cluster, &self.site);
        let in_company = self.company.as_ref().and_then(|company| {
            let mut stranded = among.clone();
            stranded.intersect_with(&company.hosts);
            stranded.difference_with(&site.occupied);
            best(cluster, site, &site.demand, &stranded).map(Choice::from).or_else(|| {
                let (slot, extra) = company.best(cluster, site, among)?;
                Some(Choice { company: Some(extra), ..slot.into() })
            })
        });
        in_company.or_else(|| best(cluster, site, &site.demand, among).map(Choice::from))
    }

    /// The next of `evictions`, which are worked out from `among` on first use.
    fn evict(&self, evictions: &mut Option<Evictions>, among: impl Iterator<Item = Slot>) -> Option<Choice<'a>> {
        if !preempts(self.subject) {
            return None;
        }
        let evictions = evictions.get_or_insert_with(|| Evictions::new(self.subject, self.draft, &self.site, among));
        let (slot, victims) = evictions.next(self.subject, self.draft, &self.site)?;
        Some(Choice { victims, ..slot.into() })
    }

    /// The ports that the copy has just had. They are still in use, or held by another program.
    fn ports_to_shun(&self, want: &Want) -> Vec<u16> {
        let misses = |alloc: &&Alloc| {
            let previous = self.subject.state.alloc(alloc.previous?)?;
            (previous.stop == Some(StopCause::PortTaken)).then_some(&**previous)
        };
        let earlier = std::iter::successors(want.previous, misses).take(DRAWS_REMEMBERED);
        earlier.flat_map(|alloc| &alloc.resources.ports).map(|port| port.number).collect()
    }

    fn commit(&mut self, want: &Want, Choice { slot, victims, company }: Choice) -> bool {
        victims.iter().for_each(|victim| self.draft.vacate(victim));
        let Some(grant) = self.draft.grant(slot, &self.site.demand, &self.ports_to_shun(want)) else {
            victims.iter().for_each(|victim| self.draft.restore(victim));
            return false;
        };
        let id = self.draft.next_id();
        victims.iter().for_each(|victim| self.draft.stop(victim, StopCause::Preempted { by: id }));
        if let Some((incumbent, cause)) = want.incumbent().zip(want.purpose.stops()) {
            self.draft.stop(incumbent, cause);
        }
        let placement = Placement {
            id,
            group: self.site.group.clone(),
            index: want.copy,
            node: self.draft.cluster.row(slot).id,
            resources: grant,
            previous: want.previous.map(|previous| previous.id),
            awaits_previous: want
                .previous
                .is_some_and(|previous| !previous.is_live() || want.purpose.stops().is_some()),
            reschedules: want.attempts.to_vec(),
            kind: self.cast,
        };
        self.draft.place(slot, placement);
        self.site.count(true, slot, 1);
        company.iter().for_each(|extra| self.draft.set_aside(slot, extra));
        true
    }
}
