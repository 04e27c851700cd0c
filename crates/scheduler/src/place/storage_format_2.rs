//! `sticky` volumes and single-writer modes under format 2, while a server is too old for the cluster to keep claims.

use drover_model::alloc::Alloc;
use drover_model::job::{Group, Volume};
use drover_model::reason::Requirement;
use drover_model::volume::{AccessMode, VolumeRequest};

use super::{PlacementRequest, PlanBuilder};
use crate::cluster::{NodeSet, Slot};
use crate::reconcile::JobContext;

/// Each requirement that `volume` puts on the node, with the subset of `nodes` that meets it.
pub(super) fn conditions(
    ctx: &JobContext,
    builder: &PlanBuilder,
    request: &PlacementRequest,
    volume: &Volume,
    nodes: &NodeSet,
) -> Vec<(Requirement, NodeSet)> {
    let volume_request = volume.request(&ctx.key.namespace, request.index);
    let offered = |slot| volume_request.on(&builder.cluster.row(slot).node.info).ok();
    let passing = |test: &dyn Fn(Slot) -> bool| builder.cluster.nodes_where(|slot| nodes.contains(slot) && test(slot));
    let mut conditions = Vec::new();
    if volume.per_alloc {
        conditions.push((Requirement::Volume(volume_request.clone()), passing(&|slot| offered(slot).is_some())));
    }
    let last = request.previous.filter(|_| volume.sticky).and_then(|previous| last_run(ctx, previous));
    let current_node = last.and_then(|last| builder.cluster.slot(last.node));
    if let Some(current_node) = current_node.filter(|&current_node| offered(current_node).is_some()) {
        let node = builder.cluster.row(current_node).reference();
        conditions.push((
            Requirement::SameVolume { source: volume_request.source.clone(), node },
            passing(&|slot| slot == current_node),
        ));
    }
    if volume_request.writes {
        let is_dynamic = |slot| offered(slot).is_some_and(|volume| volume.dynamic.is_some());
        let is_free = |slot| !is_dynamic(slot) || !has_rival(ctx, builder, &volume_request, slot);
        conditions.push((Requirement::SoleWriter(volume_request.source.clone()), passing(&is_free)));
    }
    conditions
}

fn last_run<'a>(ctx: &JobContext<'a>, previous: &'a Alloc) -> Option<&'a Alloc> {
    let chain = std::iter::successors(Some(previous), |alloc| Some(&**ctx.state.alloc(alloc.previous?)?));
    { chain }.find(|alloc| alloc.has_started())
}

/// Whether an allocation on the node, or one that this plan puts there, cannot share the volume with `volume_request`.
fn has_rival(ctx: &JobContext, builder: &PlanBuilder, volume_request: &VolumeRequest, slot: Slot) -> bool {
    let excludes = |group: Option<&Group>, index| {
        let mut volumes = group.into_iter().flat_map(|group| group.volumes.values());
        volumes.any(|volume| {
            let other = volume.request(&volume_request.namespace, index);
            let is_sole = [other.mode, volume_request.mode].contains(&Some(AccessMode::SingleWriter));
            other.source == volume_request.source && other.writes && is_sole
        })
    };
    let present = ctx.state.allocs_on_node(builder.cluster.row(slot).node.id());
    let mut staying = present.filter(|alloc| alloc.is_live() && !builder.is_vacated(alloc));
    let mut planned = builder.placements().filter(|&(_, at)| at == slot);
    staying.any(|alloc| {
        excludes(ctx.state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group)), alloc.index)
    }) || planned.any(|(new, _)| excludes(ctx.record.job().group(&new.group), new.index))
}
