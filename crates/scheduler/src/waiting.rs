//! Blocked jobs, and the openings that could help them.
//!
//! Jobs that need the same thing stand in one line. An opening is checked once for each line, and is offered down the
//! line only for as long as it is still there, so the cost of a change does not grow with the length of the lines.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use drover_model::JobKey;

use crate::cluster::{Cluster, NodeSet, Rank, Slot};
use crate::demand::Demand;
use crate::rules::Filter;

/// What a waiting copy waits for. It may promise too much, which costs a needless pass, but never too little.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Need {
    pub(crate) filters: Vec<Filter>,
    pub(crate) demand: Demand,
    pub(crate) priority: u32,
    pub(crate) preempts: bool,
    /// Whether a node that it could claim is news too.
    pub(crate) seeks_claim: bool,
    /// The nodes that lacked only room.
    pub(crate) nodes: NodeSet,
    /// The nodes where it would give up room of its own, so that any opening may be enough.
    pub(crate) homes: NodeSet,
}

struct Line {
    need: Arc<Need>,
    jobs: BTreeSet<Rank>,
    /// The nodes of `need`, and those that have changed since and pass its filters.
    nodes: NodeSet,
    openings: NodeSet,
    /// The job that is offered the openings next.
    turn: Option<Rank>,
}

impl Line {
    fn is_helped_by(&self, cluster: &Cluster, slot: Slot) -> bool {
        if !self.nodes.contains(slot) {
            return false;
        }
        let (need, row) = (&*self.need, cluster.row(slot));
        need.homes.contains(slot)
            || row.fits(&need.demand)
            || need.seeks_claim && row.will_fit(&need.demand)
            || need.preempts && row.preemption_level(&need.demand, need.priority).is_some()
    }

    /// Whether an opening is left for the job of `rank`. What is closed to it is closed to those behind it too.
    fn has_opening_for(&mut self, cluster: &Cluster, rank: &Rank) -> bool {
        let kept = cluster.kept_from(rank).map(|(_, slot)| slot);
        let is_closed = |slot: Slot| {
            let may_claim = self.need.seeks_claim && cluster.row(slot).will_fit(&self.need.demand);
            !self.is_helped_by(cluster, slot) || kept == Some(slot) && !may_claim && !self.need.homes.contains(slot)
        };
        let first_open = self.openings.ones().find(|&slot| !is_closed(slot));
        self.openings.remove_range(..first_open.unwrap_or(self.openings.len()));
        first_open.is_some()
    }
}

type LineId = u64;

#[derive(Default)]
pub(crate) struct Waiting {
    lines: BTreeMap<LineId, Line>,
    line_for: HashMap<Arc<Need>, LineId>,
    lines_made: LineId,
    places: BTreeMap<JobKey, (Rank, Vec<LineId>)>,
    /// The turn of each line that has openings.
    turns: BTreeSet<(Rank, LineId)>,
}

impl Waiting {
    pub(crate) fn contains(&self, job: &JobKey) -> bool {
        self.places.contains_key(job)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub(crate) fn join(&mut self, rank: &Rank, needs: Vec<Need>) {
        if !needs.is_empty() {
            let lines = needs.into_iter().map(|need| self.join_line(rank, need)).collect();
            self.places.insert(rank.job.clone(), (rank.clone(), lines));
        }
    }

    fn join_line(&mut self, rank: &Rank, need: Need) -> LineId {
        let need = Arc::new(need);
        let id = *self.line_for.entry(need.clone()).or_insert_with(|| {
            self.lines_made += 1;
            self.lines_made
        });
        let new = || Line {
            need: need.clone(),
            jobs: BTreeSet::new(),
            nodes: NodeSet::new(),
            openings: NodeSet::new(),
            turn: None,
        };
        let line = self.lines.entry(id).or_insert_with(new);
        line.nodes.union_with(&need.nodes);
        line.jobs.insert(rank.clone());
        id
    }

    pub(crate) fn leave(&mut self, job: &JobKey) {
        let Some((rank, lines)) = self.places.remove(job) else { return };
        for id in lines {
            let Some(line) = self.lines.get_mut(&id) else { continue };
            line.jobs.remove(&rank);
            if line.turn.as_ref() == Some(&rank) {
                self.pass_turn(id);
            }
            if let Some(line) = self.lines.get(&id).filter(|line| line.jobs.is_empty()) {
                self.line_for.remove(&line.need);
                self.lines.remove(&id);
            }
        }
    }

    /// Room has been freed on `freed`. `changed` are new, or describe themselves anew, or take work again or no more.
    pub(crate) fn offer(&mut self, cluster: &Cluster, freed: &BTreeSet<Slot>, changed: &BTreeSet<Slot>) {
        let mut helped = Vec::new();
        for (&id, line) in &mut self.lines {
            for &slot in changed {
                let row = cluster.row(slot);
                let takes_work = cluster.up.contains(slot) && cluster.eligible.contains(slot);
                line.nodes.grow(slot + 1);
                line.nodes.set(slot, takes_work && line.need.filters.iter().all(|filter| filter.admits(row.profile())));
            }
            let mut is_helped = false;
            for &slot in freed.iter().chain(changed) {
                if line.is_helped_by(cluster, slot) {
                    line.openings.grow_and_insert(slot);
                    is_helped = true;
                }
            }
            helped.extend(is_helped.then(|| (id, line.jobs.first().cloned())));
        }
        for (id, first) in helped {
            self.set_turn(id, first);
        }
    }

    /// The foremost job that an opening could help, unless `rival` goes first. Its turn passes when it leaves.
    pub(crate) fn next_hopeful(&mut self, cluster: &Cluster, rival: Option<&Rank>) -> Option<Rank> {
        while let Some((rank, id)) =
            self.turns.first().filter(|(rank, _)| rival.is_none_or(|rival| rank < rival)).cloned()
        {
            if self.lines.get_mut(&id).is_some_and(|line| line.has_opening_for(cluster, &rank)) {
                return Some(rank);
            }
            self.set_turn(id, None);
        }
        None
    }

    fn pass_turn(&mut self, id: LineId) {
        let behind = |line: &Line| line.jobs.range((Excluded(line.turn.as_ref()?), Unbounded)).next().cloned();
        self.set_turn(id, self.lines.get(&id).and_then(behind));
    }

    fn set_turn(&mut self, id: LineId, turn: Option<Rank>) {
        let Some(line) = self.lines.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut line.turn, turn.clone()) {
            self.turns.remove(&(old, id));
        }
        if turn.is_none() {
            line.openings.clear();
        }
        self.turns.extend(turn.map(|rank| (rank, id)));
    }
}
