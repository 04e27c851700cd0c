//! Raft's state machine: committed entries applied to the cluster's state, and snapshots of it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use drover_model::{Index, Timestamp};
use drover_state::{Change, Command, Event, State};
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::envelope::{self, FormatError, Magic};
use super::{Disk, disk, writer};
use crate::events::EventLog;
use crate::raft::{Applied, LogId, Proposal, Snapshot, SnapshotMeta, Step, StoredMembership, Types};
use crate::{Backup, StartError, report_bug, run_blocking};

const FILE: &str = "snapshot";
const MAGIC: Magic = b"drvrsnap";

/// The result of applying the log up to some entry.
#[derive(Clone, Default, Serialize, Deserialize)]
struct FsmSnapshot {
    applied: Option<LogId>,
    membership: StoredMembership,
    state: Arc<State>,
    /// The parts received so far of a backup that is being restored.
    staged: Vec<Bytes>,
}

impl FsmSnapshot {
    fn meta(&self) -> SnapshotMeta {
        SnapshotMeta { last_log_id: self.applied, last_membership: self.membership.clone() }
    }
}

/// The state that the leader has already computed for its proposal in flight.
pub(crate) struct PreappliedBatch {
    pub(crate) proposal: Proposal,
    pub(crate) state: Arc<State>,
    pub(crate) events: Vec<Event>,
}

#[derive(Clone)]
pub(crate) struct StateMachine(Arc<Shared>);

struct Shared {
    disk: Arc<dyn Disk>,
    current: Mutex<FsmSnapshot>,
    preapplied: Mutex<Option<PreappliedBatch>>,
    published: watch::Sender<Arc<State>>,
    events: EventLog,
    /// Describes the snapshot file. It is locked during a write, so that a snapshot never replaces a later one.
    saved: tokio::sync::Mutex<SnapshotMeta>,
    saved_bytes: AtomicU64,
}

impl StateMachine {
    /// `expected` says whether the log has purged entries, in which case there must be a snapshot.
    pub(crate) async fn open(disk: Arc<dyn Disk>, expected: bool) -> Result<Self, StartError> {
        let file = disk.read(FILE).await?;
        if expected && file.is_none() {
            return Err(StartError::Incomplete { missing: FILE, present: writer::FILE });
        }
        let current = file.as_ref().map(|bytes| envelope::unwrap::<FsmSnapshot>(MAGIC, bytes)).transpose();
        let current = current.map_err(|cause| StartError::Format { file: FILE, cause })?.unwrap_or_default();
        Ok(Self(Arc::new(Shared {
            disk,
            preapplied: Mutex::default(),
            published: watch::Sender::new(current.state.clone()),
            events: EventLog::after(current.state.index()),
            saved: current.meta().into(),
            saved_bytes: (file.map_or(0, |bytes| bytes.len()) as u64).into(),
            current: Mutex::new(current),
        })))
    }

    pub(crate) fn watch(&self) -> watch::Receiver<Arc<State>> {
        self.0.published.subscribe()
    }

    pub(crate) fn state(&self) -> Arc<State> {
        self.0.published.borrow().clone()
    }

    pub(crate) fn events(&self) -> &EventLog {
        &self.0.events
    }

    pub(crate) fn applied(&self) -> Option<LogId> {
        self.0.current.lock().applied
    }

    pub(crate) fn verify(snapshot: &[u8]) -> Result<(), FormatError> {
        envelope::verify(MAGIC, snapshot).map(drop)
    }

    pub(crate) fn snapshot_bytes(&self) -> u64 {
        self.0.saved_bytes.load(Ordering::Relaxed)
    }

    /// Saves the leader from applying its commands twice. They are deterministic, so followers reach the same state.
    pub(crate) fn set_preapplied(&self, preapplied: PreappliedBatch) {
        *self.0.preapplied.lock() = Some(preapplied);
    }

    fn apply_entry(&self, entry: crate::raft::Entry) -> io::Result<Applied> {
        let mut current = self.0.current.lock();
        let applied = match entry.payload {
            EntryPayload::Blank => Applied::Yes,
            EntryPayload::Membership(membership) => {
                current.membership = StoredMembership::new(Some(entry.log_id), membership);
                Applied::Yes
            }
            EntryPayload::Normal(proposal) => {
                self.apply_proposal(&mut current, entry.log_id.leader_id.term, proposal)?
            }
        };
        current.applied = Some(entry.log_id);
        self.publish(&current.state);
        Ok(applied)
    }

    /// An error stops the server, which is better than serving a state that differs from the other servers'.
    fn apply_proposal(&self, current: &mut FsmSnapshot, term: u64, proposal: Proposal) -> io::Result<Applied> {
        envelope::check_format(proposal.format)?;
        if proposal.term != term || proposal.base != current.state.index() {
            return Ok(Applied::Stale);
        }
        match proposal.step {
            Step::Commands => {
                let preapplied = self.0.preapplied.lock().take().filter(|preapplied| preapplied.proposal == proposal);
                let (state, events) = match preapplied {
                    Some(preapplied) => (preapplied.state, preapplied.events),
                    None => replay(&current.state, &proposal.bytes)?,
                };
                // Publish the state first, so that a reader of an event finds its change in the state.
                self.publish(&state);
                self.0.events.push(events, proposal.bytes.len());
                current.state = state;
                current.staged.clear();
            }
            Step::BackupPart { number } => {
                current.staged.truncate(number);
                current.staged.push(proposal.bytes);
            }
            Step::Restore { at } => {
                let backup = run_blocking(|| Backup::read(&std::mem::take(&mut current.staged).concat()))?;
                let restored = State::clone(&backup.state).with_rotated_authority_of(&current.state);
                current.state = Arc::new(restored.succeeding(current.state.index(), at));
                self.0.events.skip_to(current.state.index());
            }
        }
        Ok(Applied::Yes)
    }

    fn publish(&self, state: &Arc<State>) {
        self.0
            .published
            .send_if_modified(|published| std::mem::replace(published, state.clone()).index() != state.index());
    }

    async fn save(&self, meta: &SnapshotMeta, bytes: Bytes) -> io::Result<()> {
        let mut saved = self.0.saved.lock().await;
        if meta.last_log_id < saved.last_log_id {
            return Ok(());
        }
        while let Err(error) = self.0.disk.replace(FILE, bytes.clone()).await {
            if !disk::is_full(&error) {
                return Err(error);
            }
            tokio::time::sleep(writer::FULL_DISK_RETRY * 10).await;
        }
        *saved = meta.clone();
        self.0.saved_bytes.store(bytes.len() as u64, Ordering::Relaxed);
        Ok(())
    }
}

/// The state and events after `commands`, which the leader has already applied without a rejection.
pub(crate) fn replay(state: &State, commands: &[u8]) -> io::Result<(Arc<State>, Vec<Event>)> {
    let mut state = state.clone();
    let mut events = Vec::new();
    // The decoder does not expose its position, so mark the end with a `None`.
    let commands = [commands, &drover_protocol::encode(&None::<()>)?].concat();
    let mut commands = rmp_serde::Deserializer::from_read_ref(&commands[..]);
    while let Some((at, command)) = Option::<(Timestamp, Command)>::deserialize(&mut commands)
        .map_err(|error| io::Error::other(format!("this release cannot read command {}: {error}", next(&state))))?
    {
        let index = next(&state);
        let changes = state.apply_with_events(at, &command, &mut events).map_err(|error| {
            io::Error::other(format!("this server's state differs from the leader's at command {index}: {error}"))
        })?;
        report_violations(&changes);
    }
    Ok((Arc::new(state), events))
}

/// Logs the invariants that a command has broken. The server goes on, since it would replay the command at every start.
pub(crate) fn report_violations(changes: &[Change]) {
    for change in changes {
        if let Change::Violation(violation) = change {
            report_bug(format_args!("a command broke an invariant, which is a bug in drover: {violation}"));
        }
    }
}

fn next(state: &State) -> Index {
    state.index().next()
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let current = self.0.current.lock();
        Ok((current.applied, current.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let applied = self.apply_entry(entry)?;
            if let Some(responder) = responder {
                responder.send(applied);
            }
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, bytes: Bytes) -> io::Result<()> {
        let current: FsmSnapshot = run_blocking(|| envelope::unwrap(MAGIC, &bytes))?;
        self.save(meta, bytes).await?;
        self.publish(&current.state);
        self.0.events.skip_to(current.state.index());
        *self.0.current.lock() = current;
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let saved = self.0.saved.lock().await;
        let Some(snapshot) = self.0.disk.read(FILE).await? else { return Ok(None) };
        let Err(cause) = Self::verify(&snapshot) else { return Ok(Some(Snapshot { meta: saved.clone(), snapshot })) };
        drop(saved);
        tracing::error!("the server's file {FILE:?} {cause}; writing it anew from memory, but the disk may be failing");
        self.build_snapshot().await.map(Some)
    }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let current = self.0.current.lock().clone();
        let meta = current.meta();
        let snapshot = run_blocking(|| envelope::wrap(MAGIC, current.state.format(), &current))?;
        self.save(&meta, snapshot.clone()).await?;
        Ok(Snapshot { meta, snapshot })
    }
}
