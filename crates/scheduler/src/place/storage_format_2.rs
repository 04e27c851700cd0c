//! The rules of `sticky` and of single-writer modes while a server is too old for the cluster to keep claims.

use drover_model::alloc::Alloc;
use drover_model::job::{Group, Volume};
use drover_model::reason::Requirement;
use drover_model::volume::{AccessMode, VolumeRequest};

use super::{Draft, Want};
use crate::cluster::{NodeSet, Slot};
use crate::survey::Subject;

/// Each requirement that `volume` makes of the copy's node, with those of `nodes` that meet it.
pub(super) fn ties(
    subject: &Subject,
    draft: &Draft,
    want: &Want,
    volume: &Volume,
    nodes: &NodeSet,
) -> Vec<(Requirement, NodeSet)> {
    let request = volume.request(&subject.key.namespace, want.copy);
    let offered = |slot| request.on(&draft.cluster.row(slot).node.info).ok();
    let passing = |test: &dyn Fn(Slot) -> bool| draft.cluster.those(|slot| nodes.contains(slot) && test(slot));
    let mut ties = Vec::new();
    if volume.per_alloc {
        ties.push((Requirement::Volume(request.clone()), passing(&|slot| offered(slot).is_some())));
    }
    let last = want.previous.filter(|_| volume.sticky).and_then(|previous| last_run(subject, previous));
    let home = last.and_then(|last| draft.cluster.slot(last.node));
    if let Some(home) = home.filter(|&home| offered(home).is_some()) {
        let node = draft.cluster.row(home).reference();
        ties.push((Requirement::SameVolume { source: request.source.clone(), node }, passing(&|slot| slot == home)));
    }
    if request.writes {
        let is_dynamic = |slot| offered(slot).is_some_and(|volume| volume.dynamic.is_some());
        let is_free = |slot| !is_dynamic(slot) || !has_rival(subject, draft, &request, slot);
        ties.push((Requirement::SoleWriter(request.source.clone()), passing(&is_free)));
    }
    ties
}

fn last_run<'a>(subject: &Subject<'a>, previous: &'a Alloc) -> Option<&'a Alloc> {
    let lineage = std::iter::successors(Some(previous), |alloc| Some(&**subject.state.alloc(alloc.previous?)?));
    { lineage }.find(|alloc| alloc.has_started())
}

/// Whether work that is on the node, or that this plan puts there, cannot share the volume with `request`.
fn has_rival(subject: &Subject, draft: &Draft, request: &VolumeRequest, slot: Slot) -> bool {
    let excludes = |group: Option<&Group>, copy| {
        let mut volumes = group.into_iter().flat_map(|group| group.volumes.values());
        volumes.any(|volume| {
            let other = volume.request(&request.namespace, copy);
            let is_sole = [other.mode, request.mode].contains(&Some(AccessMode::SingleWriter));
            other.source == request.source && other.writes && is_sole
        })
    };
    let present = subject.state.allocs_on_node(draft.cluster.row(slot).node.id());
    let mut staying = present.filter(|alloc| alloc.is_live() && !draft.is_vacated(alloc));
    let mut planned = draft.placements().filter(|&(_, at)| at == slot);
    staying.any(|alloc| {
        excludes(subject.state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group)), alloc.index)
    }) || planned.any(|(new, _)| excludes(subject.record.job().group(&new.group), new.index))
}
