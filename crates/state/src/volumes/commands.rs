//! Commands on volumes and claims, from users and from the leader's mover.

use drover_model::alloc::Alloc;
use drover_model::plan::MoveOrder;
use drover_model::volume::{MoveStage, VolumeRecord, VolumeStatus};
use drover_model::{ClaimId, JobKey, MoveId, VolumeId};
use serde::{Deserialize, Serialize};

use crate::{JobStatus, Rejection, State, Txn};

/// A change to a volume, a claim or a move.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum VolumeCommand {
    DeleteClaim(ClaimId),
    /// Ends the claims on a volume whose data is deleted or given up. Its record goes too, unless a node still offers
    /// it.
    Forget(VolumeId),
    /// Keeps allocations off a volume while its files are exported or imported.
    Lock(VolumeId, Transfer),
    Unlock(VolumeId),
    StartMove(MoveOrder),
    /// The targets are ready, so the volumes' users are stopped.
    BeginCopy(MoveId),
    /// The copies are verified, so the claims pass to them.
    CompleteMove(MoveId),
    FailMove(MoveId, String),
    CancelMove(MoveId),
    /// The target of a failed move has been cleaned up. It is not empty if a complete copy was already in place.
    Discarded {
        volume: VolumeId,
        is_empty: bool,
    },
}

/// Why a volume is locked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer {
    Export,
    Import,
}

/// Why a command on a volume was rejected. No message names a job in a namespace other than the volume's.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum VolumeRejection {
    #[error("volume {0} not found")]
    NoSuchVolume(VolumeId),
    #[error("volume claim {0} not found")]
    NoSuchClaim(ClaimId),
    #[error("volume {name:?} is {status}")]
    NotReady { name: String, status: VolumeStatus },
    #[error("volume {name:?} is in use by {user}: stop that first")]
    InUse { name: String, user: String },
    #[error("volume {name:?} is claimed by {user}: stop the job first, or run `drover volume claim delete {}`", .claim.short())]
    Claimed { name: String, user: String, claim: ClaimId },
    #[error("volume {name:?} cannot be moved: {why}")]
    Unmovable { name: String, why: super::Unmovable },
    #[error(
        "the edit does not show which group takes over the data of group {0:?}: rename groups in an edit that leaves \
         their tasks as they are, or one at a time"
    )]
    UnclearRename(String),
    #[error("that move has ended")]
    MoveEnded,
    #[error("namespace {namespace:?} has the volume {name:?}: delete that first")]
    NamespaceHasVolume { namespace: String, name: String },
    #[error("job {0} still has a sticky disk: `drover job stop -purge` deletes it")]
    NamespaceHasDisk(JobKey),
}

impl VolumeRejection {
    pub(super) fn in_use(volume: &VolumeRecord, alloc: &Alloc) -> Self {
        let user = match volume.namespace() {
            Some(_) => format!("allocation {} of job {}", alloc.id.short(), alloc.job),
            None => format!("allocation {}", alloc.id.short()),
        };
        Self::InUse { name: volume.name.clone(), user }
    }
}

impl State {
    pub(super) fn ready_volume(&self, id: VolumeId) -> Result<&VolumeRecord, VolumeRejection> {
        let volume = self.volume(id).ok_or(VolumeRejection::NoSuchVolume(id))?;
        match volume.status {
            VolumeStatus::Ready => Ok(volume),
            status => Err(VolumeRejection::NotReady { name: volume.name.clone(), status }),
        }
    }

    /// Checks that a volume's data may be deleted: nothing runs on it, and no active job will come back to it.
    pub fn check_volume_deletion(&self, id: VolumeId) -> Result<(), VolumeRejection> {
        let volume = self.volume(id).ok_or(VolumeRejection::NoSuchVolume(id))?;
        let is_wanted = |job: &JobKey| self.job(job).is_some_and(|record| !record.current.stopped);
        let is_between_attempts = |alloc: &Alloc| {
            let record = self.job(&alloc.job).filter(|record| record.owns(alloc) && is_wanted(&alloc.job));
            // Services are covered by their claims, which are checked below.
            let makes_no_claim = |record: &&std::sync::Arc<crate::JobRecord>| {
                record.job().kind != drover_model::job::JobKind::Service && record.status() != JobStatus::Dead
            };
            record.filter(makes_no_claim).is_some_and(|record| record.is_unreplaced_failure(alloc))
        };
        let is_stale = volume.status == VolumeStatus::Stale;
        if !is_stale {
            self.ready_volume(id)?;
        }
        let will_return = |alloc: &Alloc| !is_stale && is_between_attempts(alloc);
        if let Some(user) = self.allocs_using(id).find(|alloc| !alloc.has_ended() || will_return(alloc)) {
            return Err(VolumeRejection::in_use(volume, user));
        }
        match self.claims_on(id).find(|claim| is_wanted(&claim.owner.job)) {
            Some(claim) => {
                let user = volume.namespace().map_or_else(|| "a job".into(), |_| format!("job {}", claim.owner.job));
                Err(VolumeRejection::Claimed { name: volume.name.clone(), user, claim: claim.id })
            }
            None => Ok(()),
        }
    }

    /// Checks that deleting a namespace would delete no data.
    pub(crate) fn check_namespace_data(&self, namespace: &str) -> Result<(), VolumeRejection> {
        if let Some(volume) = self.volumes(..).find(|volume| volume.namespace() == Some(namespace)) {
            return Err(VolumeRejection::NamespaceHasVolume { namespace: namespace.into(), name: volume.name.clone() });
        }
        match self.claims(..).find(|claim| *claim.owner.job.namespace == *namespace && claim.volume().is_none()) {
            Some(claim) => Err(VolumeRejection::NamespaceHasDisk(claim.owner.job.clone())),
            None => Ok(()),
        }
    }
}

impl Txn<'_> {
    pub(crate) fn volume(&mut self, command: &VolumeCommand) -> Result<(), Rejection> {
        match *command {
            VolumeCommand::DeleteClaim(id) => {
                let job = self.state.claim(id).ok_or(VolumeRejection::NoSuchClaim(id))?.owner.job.clone();
                self.remove_claim(id);
                self.replan(&job);
            }
            VolumeCommand::Forget(id) => self.forget_volume(id),
            VolumeCommand::Lock(id, transfer) => self.lock_volume(id, transfer)?,
            VolumeCommand::Unlock(id) => {
                let status = self.state.volume(id).map(|volume| volume.status);
                if matches!(status, Some(VolumeStatus::Exporting | VolumeStatus::Importing)) {
                    self.set_volume_status(id, VolumeStatus::Ready);
                }
            }
            VolumeCommand::StartMove(order) => self.start_move(order)?,
            VolumeCommand::BeginCopy(id) => self.begin_copy(id)?,
            VolumeCommand::CompleteMove(id) => self.complete_move(id)?,
            VolumeCommand::FailMove(id, ref why) => self.abort_move(id, MoveStage::Failed(why.clone()))?,
            VolumeCommand::CancelMove(id) => self.abort_move(id, MoveStage::Canceled)?,
            VolumeCommand::Discarded { volume, is_empty } => self.discarded(volume, is_empty),
        }
        Ok(())
    }

    fn forget_volume(&mut self, id: VolumeId) {
        for claim in self.state.claims_on(id).cloned().collect::<Vec<_>>() {
            self.remove_claim(claim.id);
            self.replan(&claim.owner.job);
        }
        self.edit_volume(id, |volume| {
            volume.status = VolumeStatus::Ready;
            volume.moved_to = None;
            volume.has_arrived = false;
        });
        self.drop_if_abandoned(id);
    }

    fn lock_volume(&mut self, id: VolumeId, transfer: Transfer) -> Result<(), VolumeRejection> {
        let volume = self.state.ready_volume(id)?;
        let is_conflicting = |alloc: &&std::sync::Arc<Alloc>| {
            let writes = alloc.volumes.iter().any(|used| used.volume == id && used.writes);
            !alloc.has_stopped() && (writes || transfer == Transfer::Import)
        };
        if let Some(user) = self.state.allocs_using(id).find(is_conflicting) {
            return Err(VolumeRejection::in_use(volume, user));
        }
        let status = match transfer {
            Transfer::Export => VolumeStatus::Exporting,
            Transfer::Import => VolumeStatus::Importing,
        };
        self.set_volume_status(id, status);
        Ok(())
    }
}
