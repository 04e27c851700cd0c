//! The conditions that a group's volumes and sticky disk put on one index's node, beyond the group's rules.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use drover_model::alloc::Alloc;
use drover_model::job::{FieldPath, Group, JobKind, SourceLine, Volume};
use drover_model::reason::{Condition, DataNote, Requirement};
use drover_model::version::JobVersion;
use drover_model::volume::{AccessMode, Claim, Owner, OwnerIndex};
use drover_model::{Format, NodeId, Timestamp, VolumeId};

use super::{PlacementRequest, PlanBuilder, storage_format_2};
use crate::claims::{DiskRule, claimed_volumes, disk_rule, notes};
use crate::cluster::{Cluster, NodeSet, Slot};
use crate::reconcile::{JobContext, Reconciler};
use crate::rules::{Filter, locate};

pub(crate) struct StorageConstraints {
    /// `None` for a group with neither volumes nor a sticky disk.
    version: Option<(std::sync::Arc<JobVersion>, usize)>,
    differs_by_index: bool,
    /// Caches what holds for every index, so that a large group reads its volumes once.
    sources: RefCell<HashMap<String, Rc<VolumeSource>>>,
    offering: RefCell<HashMap<VolumeId, NodeSet>>,
}

/// What is known of all volumes with one name.
struct VolumeSource {
    /// The nodes on which the volume takes no new users.
    unready: NodeSet,
    /// The volumes that some allocation was given in a single-writer mode.
    exclusive: Vec<VolumeId>,
    /// The volumes that any allocation was given.
    used: Vec<VolumeId>,
    /// The nodes with a local volume that an index of this job has claimed.
    claimed: NodeSet,
    /// The nodes to which one of the volumes has been moved.
    arrived: NodeSet,
}

fn is_exclusive(group: &Group, volume: &Volume) -> bool {
    volume.mode() == Some(AccessMode::SingleWriter) && group.writes(volume)
}

impl StorageConstraints {
    pub(super) fn of(ctx: &JobContext, reconciler: &Reconciler) -> Self {
        let group = reconciler.group;
        let has_data = !group.volumes.is_empty() || group.ephemeral_disk.is_kept();
        let version = ctx.state.version(reconciler.scope.version.revision()).filter(|_| has_data);
        let depends_on_index = |volume: &Volume| volume.per_alloc || volume.sticky || is_exclusive(group, volume);
        let has_claims = has_data && ctx.state.claims_of_job(ctx.key).next().is_some();
        Self {
            version: version.map(|version| (version.clone(), reconciler.scope.position)),
            differs_by_index: has_claims || group.volumes.values().any(depends_on_index),
            sources: RefCell::default(),
            offering: RefCell::default(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.version.is_none()
    }

    /// Whether storage can put any condition on the node. A first start with only a sticky disk has none.
    pub(super) fn has_conditions(&self) -> bool {
        self.differs_by_index || self.group().is_some_and(|(_, group)| !group.volumes.is_empty())
    }

    /// Whether the conditions differ between indexes, so that one failed placement says nothing about the next.
    pub(crate) fn differs_by_index(&self) -> bool {
        self.differs_by_index
    }

    fn group(&self) -> Option<(JobKind, &Group)> {
        self.version.as_ref().map(|(version, position)| (version.job.kind, &version.job.groups[*position]))
    }

    pub(crate) fn owner(&self, ctx: &JobContext, request: &PlacementRequest) -> Option<Owner> {
        let (_, group) = self.group().filter(|(kind, _)| !kind.is_system())?;
        Some(Owner {
            job: ctx.key.clone(),
            group: group.name.as_str().into(),
            index: OwnerIndex::Number(request.index),
        })
    }

    /// Notes on the claims that tie this index to some nodes.
    pub(crate) fn notes(&self, ctx: &JobContext, request: &PlacementRequest) -> Vec<DataNote> {
        let Some((owner, (kind, group))) = self.owner(ctx, request).zip(self.group()) else { return Vec::new() };
        notes(ctx.state, &owner, kind, group, ctx.now)
    }

    /// When this index stops waiting for the node that has its sticky disk.
    pub(crate) fn disk_wait_end(&self, ctx: &JobContext, request: &PlacementRequest) -> Option<Timestamp> {
        let (kind, group) = self.group()?;
        match disk_rule(ctx.state, &self.owner(ctx, request)?, kind, group, ctx.now) {
            DiskRule::Stays { until, .. } => until,
            DiskRule::Anywhere | DiskRule::Migrates => None,
        }
    }

    /// When the next fence expires, among unconfirmed writers that may keep one of `requests` off a volume.
    pub(crate) fn next_fence_end(
        &self,
        ctx: &JobContext,
        cluster: &Cluster,
        requests: &[PlacementRequest],
    ) -> Option<Timestamp> {
        let (_, group) = self.group()?;
        let volumes = group.volumes.values();
        let names: BTreeSet<_> =
            volumes.flat_map(|volume| requests.iter().map(|request| volume.source_of(request.index))).collect();
        let used = names.iter().flat_map(|name| self.source(ctx, cluster, name).used.clone());
        let unconfirmed = used.flat_map(|id| ctx.state.allocs_using(id)).filter(|alloc| alloc.unconfirmed);
        unconfirmed.filter_map(|alloc| ctx.fence_of(alloc)?.until).filter(|&until| ctx.now < until).min()
    }

    /// The node that has this index's sticky disk, where no data needs copying.
    pub(super) fn node_of_disk(&self, ctx: &JobContext, request: &PlacementRequest) -> Option<NodeId> {
        ctx.state.node_of_claim(ctx.state.disk_claim(&self.owner(ctx, request)?)?)
    }

    /// The subset of `nodes` to which an unclaimed volume of this index has moved. A directory of the same name on
    /// another node is likely to be empty.
    pub(super) fn moved_to(
        &self,
        ctx: &JobContext,
        cluster: &Cluster,
        request: &PlacementRequest,
        nodes: &NodeSet,
    ) -> Option<NodeSet> {
        let (kind, group) = self.group()?;
        let unclaimed = group.volumes.values().filter(|volume| !volume.disposable && !group.claims(kind, volume));
        let sources = unclaimed.map(|volume| self.source(ctx, cluster, &volume.source_of(request.index)));
        let mut arrived =
            sources.filter(|source| !source.arrived.is_clear()).map(|source| source.arrived.clone()).next()?;
        arrived.intersect_with(nodes);
        Some(arrived)
    }

    /// The subset of `nodes` that meets every storage condition of `request`.
    pub(super) fn narrow(
        &self,
        ctx: &JobContext,
        builder: &PlanBuilder,
        request: &PlacementRequest,
        mut nodes: NodeSet,
    ) -> NodeSet {
        for (_, passes) in self.conditions(ctx, builder, request, &nodes).iter() {
            nodes.intersect_with(passes);
        }
        nodes
    }

    /// Each storage condition of `request`, with the nodes that meet it. The sets are exact only within `nodes`.
    pub(crate) fn conditions(
        &self,
        ctx: &JobContext,
        builder: &PlanBuilder,
        request: &PlacementRequest,
        nodes: &NodeSet,
    ) -> Vec<(Condition, NodeSet)> {
        let Some((version, position)) = &self.version else { return Vec::new() };
        let group = &version.job.groups[*position];
        let path = FieldPath::group(*position);
        let line_of = |label: &str| locate(version, &path.field("Volumes").field(label));
        let mut conditions = Vec::new();
        let mut add =
            |requirement, at: Option<SourceLine>, passes| conditions.push((Condition { requirement, at }, passes));
        for (label, volume) in &group.volumes {
            let of_volume = if ctx.state.has_volume_records() {
                self.volume_conditions(ctx, builder, request, group, volume)
            } else {
                storage_format_2::conditions(ctx, builder, request, volume, nodes)
            };
            for (requirement, passes) in of_volume {
                add(requirement, line_of(label), passes);
            }
        }
        let Some(owner) = self.owner(ctx, request) else { return conditions };
        for (label, _, volume) in claimed_volumes(ctx.state, &owner, group) {
            let passes = self.offering(ctx, builder.cluster, volume.id);
            add(Requirement::ClaimedVolume(volume.name.clone()), line_of(label), passes);
        }
        let passes = match disk_rule(ctx.state, &owner, version.job.kind, group, ctx.now) {
            DiskRule::Anywhere => return conditions,
            DiskRule::Migrates => builder.cluster.matching(&Filter::Reads(Format::Three)),
            DiskRule::Stays { node, .. } => builder.cluster.set_of([node.id()]),
        };
        add(Requirement::ClaimedDisk, locate(version, &path.field("EphemeralDisk")), passes);
        conditions
    }

    fn volume_conditions(
        &self,
        ctx: &JobContext,
        builder: &PlanBuilder,
        request: &PlacementRequest,
        group: &Group,
        volume: &Volume,
    ) -> Vec<(Requirement, NodeSet)> {
        let cluster = &*builder.cluster;
        let volume_request = volume.request(&ctx.key.namespace, request.index);
        let source = self.source(ctx, cluster, &volume_request.source);
        let mut conditions = Vec::new();
        if volume.per_alloc {
            let named = ctx.state.volumes_named(&volume_request.source);
            let offering = named.flat_map(|volume| ctx.state.nodes_offering(volume.id));
            let suits = |id: &NodeId| ctx.state.node(*id).is_some_and(|node| volume_request.on(&node.info).is_ok());
            conditions.push((Requirement::Volume(volume_request.clone()), cluster.set_of(offering.filter(suits))));
        }
        if !source.unready.is_clear() {
            conditions
                .push((Requirement::VolumeReady(volume_request.source.clone()), cluster.all_but(&source.unready)));
        }
        if group.writes(volume) {
            // A new index avoids claimed volumes. Otherwise an index that is briefly down would lose its volume
            // forever.
            let lacks_claim = |owner: Owner| ctx.state.binding_claim(&owner, &volume_request.source).is_none();
            let needs_its_own = is_exclusive(group, volume) && !volume.disposable;
            let is_new = needs_its_own && self.owner(ctx, request).is_some_and(lacks_claim);
            let mut taken = if is_new { source.claimed.clone() } else { NodeSet::new() };
            for id in taken_volumes(ctx, builder, request, (group, volume), &source) {
                taken.union_with(&self.offering(ctx, cluster, id));
            }
            if !taken.is_clear() {
                conditions.push((Requirement::SoleWriter(volume_request.source), cluster.all_but(&taken)));
            }
        }
        conditions
    }

    fn offering(&self, ctx: &JobContext, cluster: &Cluster, volume: VolumeId) -> NodeSet {
        let find = || cluster.set_of(ctx.state.nodes_offering(volume));
        self.offering.borrow_mut().entry(volume).or_insert_with(find).clone()
    }

    fn source(&self, ctx: &JobContext, cluster: &Cluster, name: &str) -> Rc<VolumeSource> {
        let state = ctx.state;
        let find = || {
            let named = || state.volumes_named(name);
            let unready = named().filter(|volume| !state.takes_users(volume));
            let used: Vec<_> =
                named().map(|volume| volume.id).filter(|&id| state.allocs_using(id).next().is_some()).collect();
            let is_own = |claim: &Claim| claim.owner.job == *ctx.key;
            let binds = |claim: &Claim| state.binding_claim(&claim.owner, name).is_some();
            let claimed =
                named().filter(|volume| state.claims_on(volume.id).any(|claim| is_own(claim) && binds(claim)));
            Rc::new(VolumeSource {
                arrived: cluster.set_of(named().filter(|volume| volume.has_arrived).filter_map(|volume| volume.node())),
                claimed: cluster.set_of(claimed.filter_map(|volume| volume.node())),
                unready: cluster.set_of(unready.flat_map(|volume| state.nodes_offering(volume.id))),
                exclusive: used.iter().copied().filter(|&id| state.exclusive_writers(id).next().is_some()).collect(),
                used,
            })
        };
        self.sources.borrow_mut().entry(name.to_owned()).or_insert_with(find).clone()
    }
}

/// The volumes of `source` that have a conflicting writer, or get one in this plan.
fn taken_volumes(
    ctx: &JobContext,
    builder: &PlanBuilder,
    request: &PlacementRequest,
    (group, volume): (&Group, &Volume),
    source: &VolumeSource,
) -> BTreeSet<VolumeId> {
    let state = ctx.state;
    let name = volume.source_of(request.index);
    let is_sole_writer = is_exclusive(group, volume);
    let may_write = |alloc: &Alloc, id: VolumeId| {
        // The index's own previous allocation is waited for, not avoided.
        let is_own = alloc.job == *ctx.key && *alloc.group == group.name && alloc.index == request.index;
        let is_replaced = is_own && request.node.is_none_or(|slot| builder.cluster.row(slot).id == alloc.node);
        alloc.volumes.iter().any(|used| used.volume == id && used.writes) && !is_replaced && ctx.may_be_running(alloc)
    };
    let has_rival = |&id: &VolumeId| {
        if is_sole_writer {
            state.allocs_using(id).any(|alloc| may_write(alloc, id))
        } else {
            state.exclusive_writers(id).any(|alloc| may_write(alloc, id))
        }
    };
    let contested = if is_sole_writer { &source.used } else { &source.exclusive };
    let mut taken: BTreeSet<_> = contested.iter().copied().filter(has_rival).collect();

    let job = ctx.record.job();
    let id_at = |slot: Slot| {
        let info = &builder.cluster.row(slot).node.info;
        Some(info.volumes.get(&name)?.id(info.id, &name))
    };
    if job.groups.iter().any(|group| group.volumes.values().any(|volume| is_exclusive(group, volume))) {
        let excludes = |other: &Group, index| {
            let mut written =
                other.volumes.values().filter(|volume| volume.source_of(index) == name && other.writes(volume));
            written.any(|volume| is_sole_writer || is_exclusive(other, volume))
        };
        let planned = builder
            .placements()
            .filter(|(new, _)| job.group(&new.group).is_some_and(|group| excludes(group, new.index)));
        taken.extend(planned.filter_map(|(_, slot)| id_at(slot)));
    }

    if group.is_sole_writer(job.kind, volume) && !ctx.assumes_stops {
        // An edit has moved the volume from another group, whose allocation has not been replaced yet.
        let has_let_go = |other: &Group| !other.volumes.values().any(|theirs| theirs.source == volume.source);
        let former_users = job.groups.iter().filter(|other| has_let_go(other)).flat_map(|other| ctx.allocs_of(other));
        for former_user in former_users {
            let given = former_user.volumes.iter().map(|used| used.volume);
            taken.extend(given.filter(|id| source.used.contains(id) && may_write(former_user, *id)));
        }
    }
    taken
}
