//! What a group's volumes and sticky disk ask of a node for one copy, beyond the rules that hold for all of them.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use drover_model::alloc::Alloc;
use drover_model::job::{FieldPath, Group, JobKind, SourceLine, Volume};
use drover_model::reason::{Condition, DataNote, Requirement};
use drover_model::version::JobVersion;
use drover_model::volume::{AccessMode, Claim, Owner, OwnerIndex};
use drover_model::{Format, NodeId, Timestamp, VolumeId};

use super::{Draft, Want, storage_format_2};
use crate::cluster::{Cluster, NodeSet, Slot};
use crate::data::{DiskRule, claimed_volumes, disk_rule, notes};
use crate::rules::{Filter, locate};
use crate::survey::{Subject, Survey};

pub(crate) struct Storage {
    /// `None` for a group with neither volumes nor a sticky disk.
    version: Option<(std::sync::Arc<JobVersion>, usize)>,
    is_choosy: bool,
    /// What is true of a source for every copy, so that a large group looks at its volumes once.
    sources: RefCell<HashMap<String, Rc<Source>>>,
    offering: RefCell<HashMap<VolumeId, NodeSet>>,
}

/// The volumes of one name.
struct Source {
    /// The nodes on which it takes no new users.
    unready: NodeSet,
    /// Those that some allocation was given in a single-writer mode.
    exclusive: Vec<VolumeId>,
    /// Those that some allocation was given at all.
    used: Vec<VolumeId>,
    /// The nodes that have a local one which some index of this job has claimed.
    claimed: NodeSet,
    /// The nodes to which a move has brought one.
    arrived: NodeSet,
}

fn is_exclusive(group: &Group, volume: &Volume) -> bool {
    volume.mode() == Some(AccessMode::SingleWriter) && group.writes(volume)
}

impl Storage {
    pub(super) fn of(subject: &Subject, survey: &Survey) -> Self {
        let group = survey.group;
        let has_data = !group.volumes.is_empty() || group.ephemeral_disk.is_kept();
        let version = subject.state.version(survey.scope.version.revision()).filter(|_| has_data);
        let differs_by_copy = |volume: &Volume| volume.per_alloc || volume.sticky || is_exclusive(group, volume);
        let has_claims = has_data && subject.state.claims_of_job(subject.key).next().is_some();
        Self {
            version: version.map(|version| (version.clone(), survey.scope.position)),
            is_choosy: has_claims || group.volumes.values().any(differs_by_copy),
            sources: RefCell::default(),
            offering: RefCell::default(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.version.is_none()
    }

    /// Whether there can be any condition on a copy's node. A first start with only a sticky disk has none.
    pub(super) fn has_ties(&self) -> bool {
        self.is_choosy || self.group().is_some_and(|(_, group)| !group.volumes.is_empty())
    }

    /// Whether a copy may be kept off a node that meets the group's rules and has room.
    pub(crate) fn is_choosy(&self) -> bool {
        self.is_choosy
    }

    fn group(&self) -> Option<(JobKind, &Group)> {
        self.version.as_ref().map(|(version, position)| (version.job.kind, &version.job.groups[*position]))
    }

    pub(crate) fn owner(&self, subject: &Subject, want: &Want) -> Option<Owner> {
        let (_, group) = self.group().filter(|(kind, _)| !kind.is_system())?;
        Some(Owner {
            job: subject.key.clone(),
            group: group.name.as_str().into(),
            index: OwnerIndex::Number(want.copy),
        })
    }

    /// The claims that tie the copy to some nodes.
    pub(crate) fn notes(&self, subject: &Subject, want: &Want) -> Vec<DataNote> {
        let Some((owner, (kind, group))) = self.owner(subject, want).zip(self.group()) else { return Vec::new() };
        notes(subject.state, &owner, kind, group, subject.now)
    }

    /// When the copy gives up waiting for the node that has its sticky disk.
    pub(crate) fn disk_wait_end(&self, subject: &Subject, want: &Want) -> Option<Timestamp> {
        let (kind, group) = self.group()?;
        match disk_rule(subject.state, &self.owner(subject, want)?, kind, group, subject.now) {
            DiskRule::Stays { until, .. } => until,
            DiskRule::Anywhere | DiskRule::Carried => None,
        }
    }

    /// When a writer that may keep one of `wants` off a volume will next be taken to have stopped by itself.
    pub(crate) fn next_fence_end(&self, subject: &Subject, cluster: &Cluster, wants: &[Want]) -> Option<Timestamp> {
        let (_, group) = self.group()?;
        let volumes = group.volumes.values();
        let names: BTreeSet<_> = volumes.flat_map(|it| wants.iter().map(|want| it.source_of(want.copy))).collect();
        let used = names.iter().flat_map(|name| self.source(subject, cluster, name).used.clone());
        let unconfirmed = used.flat_map(|id| subject.state.allocs_using(id)).filter(|alloc| alloc.unconfirmed);
        unconfirmed.filter_map(|alloc| subject.fence_of(alloc)?.until).filter(|&until| subject.now < until).min()
    }

    /// The node that has the copy's sticky disk, where nothing need be copied.
    pub(super) fn node_of_disk(&self, subject: &Subject, want: &Want) -> Option<NodeId> {
        subject.state.node_of_claim(subject.state.disk_claim(&self.owner(subject, want)?)?)
    }

    /// Those of `nodes` to which a volume has moved that the copy uses without a claim. Another folder of the same
    /// name is likely to be empty.
    pub(super) fn moved_to(
        &self,
        subject: &Subject,
        cluster: &Cluster,
        want: &Want,
        nodes: &NodeSet,
    ) -> Option<NodeSet> {
        let (kind, group) = self.group()?;
        let unclaimed = group.volumes.values().filter(|volume| !volume.disposable && !group.claims(kind, volume));
        let sources = unclaimed.map(|volume| self.source(subject, cluster, &volume.source_of(want.copy)));
        let mut arrived = sources.filter(|source| !source.arrived.is_clear()).map(|it| it.arrived.clone()).next()?;
        arrived.intersect_with(nodes);
        Some(arrived)
    }

    /// Those of `nodes` that suit the copy.
    pub(super) fn narrow(&self, subject: &Subject, draft: &Draft, want: &Want, mut nodes: NodeSet) -> NodeSet {
        self.ties(subject, draft, want, &nodes).iter().for_each(|(_, passes)| nodes.intersect_with(passes));
        nodes
    }

    /// Each condition on the copy, with nodes that meet it, among them all those of `nodes` that do.
    pub(crate) fn ties(
        &self,
        subject: &Subject,
        draft: &Draft,
        want: &Want,
        nodes: &NodeSet,
    ) -> Vec<(Condition, NodeSet)> {
        let Some((version, position)) = &self.version else { return Vec::new() };
        let group = &version.job.groups[*position];
        let path = FieldPath::group(*position);
        let line_of = |label: &str| locate(version, &path.field("Volumes").field(label));
        let mut ties = Vec::new();
        let mut tie = |requirement, at: Option<SourceLine>, passes| ties.push((Condition { requirement, at }, passes));
        for (label, volume) in &group.volumes {
            let of_volume = if subject.state.has_volume_records() {
                self.ties_of_volume(subject, draft, want, group, volume)
            } else {
                storage_format_2::ties(subject, draft, want, volume, nodes)
            };
            of_volume.into_iter().for_each(|(requirement, passes)| tie(requirement, line_of(label), passes));
        }
        let Some(owner) = self.owner(subject, want) else { return ties };
        for (label, _, volume) in claimed_volumes(subject.state, &owner, group) {
            let passes = self.offering(subject, draft.cluster, volume.id);
            tie(Requirement::ClaimedVolume(volume.name.clone()), line_of(label), passes);
        }
        let passes = match disk_rule(subject.state, &owner, version.job.kind, group, subject.now) {
            DiskRule::Anywhere => return ties,
            DiskRule::Carried => draft.cluster.matching(&Filter::Reads(Format::Three)),
            DiskRule::Stays { node, .. } => draft.cluster.set_of([node.id()]),
        };
        tie(Requirement::ClaimedDisk, locate(version, &path.field("EphemeralDisk")), passes);
        ties
    }

    fn ties_of_volume(
        &self,
        subject: &Subject,
        draft: &Draft,
        want: &Want,
        group: &Group,
        volume: &Volume,
    ) -> Vec<(Requirement, NodeSet)> {
        let cluster = &*draft.cluster;
        let request = volume.request(&subject.key.namespace, want.copy);
        let source = self.source(subject, cluster, &request.source);
        let mut ties = Vec::new();
        if volume.per_alloc {
            let named = subject.state.volumes_named(&request.source);
            let offering = named.flat_map(|volume| subject.state.nodes_offering(volume.id));
            let suits = |id: &NodeId| subject.state.node(*id).is_some_and(|node| request.on(&node.info).is_ok());
            ties.push((Requirement::Volume(request.clone()), cluster.set_of(offering.filter(suits))));
        }
        if !source.unready.is_clear() {
            ties.push((Requirement::VolumeReady(request.source.clone()), cluster.all_but(&source.unready)));
        }
        if group.writes(volume) {
            // An index that is down for a while would otherwise lose its volume to a new one, and wait for good.
            let lacks_claim = |owner: Owner| subject.state.binding_claim(&owner, &request.source).is_none();
            let needs_its_own = is_exclusive(group, volume) && !volume.disposable;
            let is_new = needs_its_own && self.owner(subject, want).is_some_and(lacks_claim);
            let mut taken = if is_new { source.claimed.clone() } else { NodeSet::new() };
            for id in taken_volumes(subject, draft, want, (group, volume), &source) {
                taken.union_with(&self.offering(subject, cluster, id));
            }
            if !taken.is_clear() {
                ties.push((Requirement::SoleWriter(request.source), cluster.all_but(&taken)));
            }
        }
        ties
    }

    fn offering(&self, subject: &Subject, cluster: &Cluster, volume: VolumeId) -> NodeSet {
        let find = || cluster.set_of(subject.state.nodes_offering(volume));
        self.offering.borrow_mut().entry(volume).or_insert_with(find).clone()
    }

    fn source(&self, subject: &Subject, cluster: &Cluster, name: &str) -> Rc<Source> {
        let state = subject.state;
        let find = || {
            let named = || state.volumes_named(name);
            let unready = named().filter(|volume| !state.takes_users(volume));
            let used: Vec<_> = named().map(|it| it.id).filter(|&id| state.allocs_using(id).next().is_some()).collect();
            let is_own = |claim: &Claim| claim.owner.job == *subject.key;
            let binds = |claim: &Claim| state.binding_claim(&claim.owner, name).is_some();
            let claimed = named().filter(|it| state.claims_on(it.id).any(|claim| is_own(claim) && binds(claim)));
            Rc::new(Source {
                arrived: cluster.set_of(named().filter(|it| it.has_arrived).filter_map(|volume| volume.node())),
                claimed: cluster.set_of(claimed.filter_map(|volume| volume.node())),
                unready: cluster.set_of(unready.flat_map(|volume| state.nodes_offering(volume.id))),
                exclusive: used.iter().copied().filter(|&id| state.exclusive_writers(id).next().is_some()).collect(),
                used,
            })
        };
        self.sources.borrow_mut().entry(name.to_owned()).or_insert_with(find).clone()
    }
}

/// The volumes of the source that have a writer, or get one in this plan, which the copy may not write beside.
fn taken_volumes(
    subject: &Subject,
    draft: &Draft,
    want: &Want,
    (group, volume): (&Group, &Volume),
    source: &Source,
) -> BTreeSet<VolumeId> {
    let state = subject.state;
    let name = volume.source_of(want.copy);
    let wants_it_alone = is_exclusive(group, volume);
    let may_write = |alloc: &Alloc, id: VolumeId| {
        let may_run = || !alloc.has_ended() || alloc.unconfirmed && subject.is_fenced(alloc);
        // The copy's own last allocation is waited for, and not avoided.
        let is_own = alloc.job == *subject.key && *alloc.group == group.name && alloc.index == want.copy;
        let is_replaced = is_own && want.node.is_none_or(|slot| draft.cluster.row(slot).id == alloc.node);
        alloc.volumes.iter().any(|it| it.volume == id && it.writes) && !is_replaced && may_run()
    };
    let has_rival = |&id: &VolumeId| match wants_it_alone {
        true => state.allocs_using(id).any(|alloc| may_write(alloc, id)),
        false => state.exclusive_writers(id).any(|alloc| may_write(alloc, id)),
    };
    let contested = if wants_it_alone { &source.used } else { &source.exclusive };
    let mut taken: BTreeSet<_> = contested.iter().copied().filter(has_rival).collect();

    let job = subject.record.job();
    let id_at = |slot: Slot| {
        let info = &draft.cluster.row(slot).node.info;
        Some(info.volumes.get(&name)?.id(info.id, &name))
    };
    if job.groups.iter().any(|group| group.volumes.values().any(|it| is_exclusive(group, it))) {
        let excludes = |other: &Group, copy| {
            let mut written = other.volumes.values().filter(|it| it.source_of(copy) == name && other.writes(it));
            written.any(|it| wants_it_alone || is_exclusive(other, it))
        };
        let planned =
            draft.placements().filter(|(new, _)| job.group(&new.group).is_some_and(|it| excludes(it, new.index)));
        taken.extend(planned.filter_map(|(_, slot)| id_at(slot)));
    }

    if group.is_sole_writer(job.kind, volume) && !subject.assumes_stops {
        // An edit has taken the volume from another group, whose allocation has yet to be replaced.
        let has_let_go = |other: &Group| !other.volumes.values().any(|it| it.source == volume.source);
        let givers = job.groups.iter().filter(|other| has_let_go(other)).flat_map(|other| subject.allocs_of(other));
        for giver in givers {
            let given = giver.volumes.iter().map(|it| it.volume);
            taken.extend(given.filter(|id| source.used.contains(id) && may_write(giver, *id)));
        }
    }
    taken
}
