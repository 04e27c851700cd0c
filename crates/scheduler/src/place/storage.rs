//! What a group's volumes ask of a node for one copy, beyond the rules that hold for all of them.

use drover_model::alloc::Alloc;
use drover_model::job::{FieldPath, Group, SourceLine, Volume};
use drover_model::reason::{Condition, Requirement};
use drover_model::volume::{AccessMode, Claim};

use super::{Draft, Want};
use crate::cluster::{NodeSet, Slot};
use crate::rules::locate;
use crate::survey::{Subject, Survey};

pub(crate) struct Storage(Vec<(Volume, Option<SourceLine>)>);

impl Storage {
    pub(super) fn of(survey: &Survey) -> Self {
        let path = FieldPath::group(survey.scope.position).field("Volumes");
        let at = |name: &str| locate(survey.scope.version, &path.field(name));
        Self(survey.group.volumes.iter().map(|(name, volume)| (volume.clone(), at(name))).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a copy may be kept off a node that meets the group's rules and has room.
    pub(crate) fn is_choosy(&self) -> bool {
        let is_sole = |volume: &Volume| volume.claim("", 0).mode == Some(AccessMode::SingleWriter);
        self.0.iter().any(|(volume, _)| volume.per_alloc || volume.sticky || is_sole(volume))
    }

    /// Those of `nodes` that suit the copy.
    pub(super) fn narrow(&self, subject: &Subject, draft: &Draft, want: &Want, mut nodes: NodeSet) -> NodeSet {
        self.ties(subject, draft, want, &nodes).iter().for_each(|(_, passes)| nodes.intersect_with(passes));
        nodes
    }

    /// Each condition on the copy, with those of `nodes` that meet it.
    pub(crate) fn ties(
        &self,
        subject: &Subject,
        draft: &Draft,
        want: &Want,
        nodes: &NodeSet,
    ) -> Vec<(Condition, NodeSet)> {
        let mut ties = Vec::new();
        let offered = |claim: &Claim, slot| claim.on(&draft.cluster.row(slot).node.info).ok();
        for (volume, at) in &self.0 {
            let claim = volume.claim(&subject.key.namespace, want.copy);
            let mut tie = |requirement, test: &dyn Fn(Slot) -> bool| {
                let mut passes = NodeSet::with_capacity(nodes.len());
                passes.extend(nodes.ones().filter(|&slot| test(slot)));
                ties.push((Condition { requirement, at: at.clone() }, passes));
            };
            if volume.per_alloc {
                tie(Requirement::Volume(claim.clone()), &|slot| offered(&claim, slot).is_some());
            }
            let last = want.previous.filter(|_| volume.sticky).and_then(|previous| last_run(subject, previous));
            let home = last.and_then(|last| draft.cluster.slot(last.node));
            if let Some(home) = home.filter(|&home| offered(&claim, home).is_some()) {
                let node = draft.cluster.row(home).reference();
                tie(Requirement::SameVolume { source: claim.source.clone(), node }, &|slot| slot == home);
            }
            let is_dynamic = |slot| offered(&claim, slot).is_some_and(|volume| volume.dynamic.is_some());
            if claim.writes {
                let is_free = |slot| !is_dynamic(slot) || !has_rival(subject, draft, &claim, slot);
                tie(Requirement::SoleWriter(claim.source.clone()), &is_free);
            }
        }
        ties
    }
}

fn last_run<'a>(subject: &Subject<'a>, previous: &'a Alloc) -> Option<&'a Alloc> {
    let lineage = std::iter::successors(Some(previous), |alloc| Some(&**subject.state.alloc(alloc.previous?)?));
    { lineage }.find(|alloc| alloc.has_started())
}

/// Whether work that is on the node, or that this plan puts there, cannot share the volume with `claim`.
fn has_rival(subject: &Subject, draft: &Draft, claim: &Claim, slot: Slot) -> bool {
    let excludes = |group: Option<&Group>, copy| {
        let mut volumes = group.into_iter().flat_map(|group| group.volumes.values());
        volumes.any(|volume| volume.claim(&claim.namespace, copy).excludes(claim))
    };
    let present = subject.state.allocs_on_node(draft.cluster.row(slot).node.id());
    let mut staying = present.filter(|alloc| alloc.is_live() && !draft.is_vacated(alloc));
    let mut planned = draft.placements().filter(|&(_, at)| at == slot);
    staying.any(|alloc| {
        excludes(subject.state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group)), alloc.copy)
    }) || planned.any(|(new, _)| excludes(subject.record.job().group(&new.group), new.copy))
}
