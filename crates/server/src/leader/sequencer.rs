//! The single writer: it orders every command, runs the scheduler, and commits both together.
//!
//! Commands are applied at once to a state that runs ahead of the log, and the scheduler plans against that, so a job
//! and its placement share one fsync. While one batch is being committed the next fills up. No reader sees that state,
//! and no writer gets an answer, until its batch is committed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use drover_model::{Format, JobKey, Timestamp};
use drover_scheduler::SchedulerPanic;
use drover_state::{BadPlan, Change, Command, Event, LaunchCommand, Rejection, State};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::LeaderState;
use super::planner::Planner;
use crate::raft::{Applied, Proposal, Step};
use crate::store::{PreappliedBatch, replay, report_violations};
use crate::{Server, ServerError, run_blocking};

/// A batch takes no more commands once it is this big, so that with the last one it stays under a megabyte.
const BATCH_BYTES: usize = 512 << 10;
/// How many requests, and then how many plans, are handled in a row, so that neither starves the other.
const TURN_MAX: usize = 32;
const REPROPOSE_DELAY: Duration = Duration::from_millis(20);
/// The longest single sleep. Timers are wall-clock times, and the clock can be set meanwhile.
const SLEEP_MAX: Duration = Duration::from_secs(30);

/// The state just after a command, or why it was not committed.
pub(crate) type WriteResult = Result<Arc<State>, ServerError>;
type Decide = Box<dyn FnOnce(&State, Timestamp) -> Option<Command> + Send>;

pub(super) enum Request {
    Write { decide: Decide, reply: oneshot::Sender<WriteResult> },
    Restore { backup: Bytes, reply: oneshot::Sender<WriteResult> },
}

#[derive(Default)]
struct Batch {
    commands: Vec<u8>,
    changes: Vec<Change>,
    events: Vec<Event>,
    /// Rejections wait here too, since they depend on earlier commands that might never be committed.
    replies: Vec<(oneshot::Sender<WriteResult>, WriteResult)>,
}

impl Batch {
    fn is_empty(&self) -> bool {
        self.commands.is_empty() && self.replies.is_empty()
    }

    fn has_space(&self) -> bool {
        self.commands.len() < BATCH_BYTES && self.replies.len() < super::REQUESTS_MAX
    }
}

/// Why a command was not added to the open batch.
#[derive(Debug, thiserror::Error)]
enum NotApplied {
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error(transparent)]
    BadPlan(#[from] BadPlan),
    #[error("cannot encode the command: {0}")]
    Encode(#[from] io::Error),
    #[error(transparent)]
    Panicked(#[from] SchedulerPanic),
}

pub(super) struct Sequencer<'a> {
    server: &'a Server,
    leader: &'a LeaderState,
    term: u64,
    queue: mpsc::Receiver<Request>,
    /// The committed state, plus the batch in flight and the open batch.
    state: State,
    planner: Planner<'a>,
    open: Batch,
    /// The state before the open batch.
    base: Arc<State>,
    in_flight: Option<BoxFuture<'a, Result<(), ServerError>>>,
    restore: Option<(Bytes, oneshot::Sender<WriteResult>)>,
}

impl<'a> Sequencer<'a> {
    pub(super) fn new(
        server: &'a Server,
        leader: &'a LeaderState,
        term: u64,
        state: &State,
        queue: mpsc::Receiver<Request>,
    ) -> Self {
        Self {
            server,
            leader,
            term,
            queue,
            state: state.clone(),
            planner: Planner::new(server, leader),
            open: Batch::default(),
            base: Arc::new(state.clone()),
            in_flight: None,
            restore: None,
        }
    }

    /// Returns `Ok` only after a restore. When it ends, uncommitted commands are dropped and their writers get an
    /// error.
    pub(super) async fn run(mut self) -> Result<(), ServerError> {
        loop {
            for _ in 0..TURN_MAX {
                let Some(request) = self.takes_requests().then(|| self.queue.try_recv().ok()).flatten() else { break };
                self.handle_request(request)?;
            }
            let more_to_plan = self.plan()?;
            if self.in_flight.is_none() {
                if !self.open.is_empty() {
                    self.in_flight = Some(self.seal());
                } else if let Some((backup, reply)) = self.restore.take() {
                    match run_blocking(|| self.server.with_current_root_keys(backup, &self.state)) {
                        Ok(backup) => return self.restore(&backup, reply).await,
                        Err(error) => drop(reply.send(Err(error))),
                    }
                    continue;
                }
            }
            let takes_requests = self.takes_requests();
            let has_space = self.open.has_space();
            let timer = self.next_wake().map(|at| sleep(at.since(self.server.now()).min(SLEEP_MAX)));
            tokio::select! {
                biased;
                Some(committed) = OptionFuture::from(self.in_flight.as_mut()) => {
                    self.in_flight = None;
                    committed?;
                }
                () = tokio::task::yield_now(), if more_to_plan && has_space => {}
                Some(request) = self.queue.recv(), if takes_requests => self.handle_request(request)?,
                Some(()) = OptionFuture::from(timer), if has_space => {}
            }
        }
    }

    fn takes_requests(&self) -> bool {
        self.open.has_space() && self.restore.is_none()
    }

    fn handle_request(&mut self, request: Request) -> Result<(), ServerError> {
        match request {
            Request::Write { decide, reply } => {
                let result = self.write(decide)?;
                self.open.replies.push((reply, result));
            }
            Request::Restore { backup, reply } => self.restore = Some((backup, reply)),
        }
        Ok(())
    }

    /// Applies the command that `decide` returns. The outer error ends the sequencer, and the inner one is the writer's.
    fn write(&mut self, decide: Decide) -> Result<WriteResult, ServerError> {
        let now = self.server.now();
        let applied = match SchedulerPanic::catch(|| decide(&self.state, now)) {
            Ok(Some(command)) => self.apply(now, &command)?,
            Ok(None) => Ok(()),
            Err(panic) => Err(panic.into()),
        };
        Ok(match applied {
            Ok(()) => Ok(Arc::new(self.state.clone())),
            Err(NotApplied::Rejected(rejection)) => Err(rejection.into()),
            Err(bug) => {
                tracing::error!("a change was dropped, after a fault in drover: {bug}");
                Err(ServerError::Failed(
                    "drover failed on this change, which is a bug, and made none: the log says where".into(),
                ))
            }
        })
    }

    /// Adds `command` to the open batch, or leaves everything as it was. The outer error ends the sequencer.
    fn apply(&mut self, now: Timestamp, command: &Command) -> Result<Result<(), NotApplied>, ServerError> {
        match SchedulerPanic::catch(|| self.apply_to_state(now, command)) {
            Ok(Ok(changes)) => {
                report_violations(&changes);
                self.planner.observe(&self.state, &changes);
                self.open.changes.extend(changes);
                Ok(Ok(()))
            }
            Ok(Err(error)) => Ok(Err(error)),
            // The command has not reached the log, where it would crash every server that applied it.
            Err(panic) => self.roll_back().map(|()| Err(panic.into())),
        }
    }

    fn apply_to_state(&mut self, now: Timestamp, command: &Command) -> Result<Vec<Change>, NotApplied> {
        if let Command::Plan(plan) = command {
            self.state.check_plan(plan)?;
        }
        self.state.admit(command)?;
        let encoded = drover_protocol::encode(&(now, command))?;
        let changes = self.state.apply_with_events(now, command, &mut self.open.events)?;
        #[cfg(test)]
        crate::simulation::bugs::inject_in_apply(&self.state, command);
        self.open.commands.extend(encoded);
        Ok(changes)
    }

    /// Undoes a command that panicked half way, by replaying the open batch without it. A snapshot before each command
    /// would be simpler, but would make every plan copy the pages that it changes.
    fn roll_back(&mut self) -> Result<(), ServerError> {
        let (state, events) =
            replay(&self.base, &self.open.commands).map_err(|error| ServerError::Failed(error.to_string()))?;
        self.state = Arc::unwrap_or_clone(state);
        self.open.events = events;
        Ok(())
    }

    /// Applies up to [`TURN_MAX`] of the scheduler's commands, and returns whether there may be more.
    fn plan(&mut self) -> Result<bool, ServerError> {
        let now = self.server.now();
        self.planner.resume(&self.state, now);
        for _ in 0..TURN_MAX {
            if !self.open.has_space() || self.restore.is_some() {
                return Ok(self.restore.is_none());
            }
            let Some(command) = self.planner.next_command(&self.state, now) else { return Ok(false) };
            if let Err(error) = self.apply(now, &command)? {
                self.planner.fault(job_of(&command), &error);
            }
        }
        Ok(true)
    }

    fn next_wake(&self) -> Option<Timestamp> {
        self.planner.next_wake().filter(|_| self.restore.is_none())
    }

    fn proposal(&self, step: Step, bytes: Bytes) -> Proposal {
        let format = self.state.cluster().map_or(Format::One, |_| self.state.format()).number();
        Proposal { format, term: self.term, base: self.base.index(), step, bytes }
    }

    /// Closes the open batch. The future commits it, and then notifies its nodes and writers.
    fn seal(&mut self) -> BoxFuture<'a, Result<(), ServerError>> {
        let Batch { commands, changes, events, replies } = std::mem::take(&mut self.open);
        let proposal = self.proposal(Step::Commands, commands.into_boxed_slice().into());
        self.base = Arc::new(self.state.clone());
        let server = self.server;
        let leader = self.leader;
        let state = self.base.clone();
        async move {
            if proposal.bytes.is_empty() {
                confirm(server, &proposal).await?;
            } else {
                server.fsm.set_preapplied(PreappliedBatch { proposal: proposal.clone(), state, events });
                commit(server, proposal).await?;
            }
            leader.heartbeats.lock().notify_nodes(&changes);
            leader.prefetching.observe(&changes);
            for (reply, written) in replies {
                let _ = reply.send(written);
            }
            Ok(())
        }
        .boxed()
    }

    async fn restore(self, backup: &Bytes, reply: oneshot::Sender<WriteResult>) -> Result<(), ServerError> {
        for (number, part) in backup.chunks(BATCH_BYTES).enumerate() {
            commit(self.server, self.proposal(Step::BackupPart { number }, backup.slice_ref(part))).await?;
        }
        commit(self.server, self.proposal(Step::Restore { at: self.server.now() }, Bytes::new())).await?;
        let _ = reply.send(Ok(self.server.fsm.state()));
        Ok(())
    }
}

/// The job that a command of the scheduler's is for.
fn job_of(command: &Command) -> Option<&JobKey> {
    match command {
        Command::Plan(plan) => Some(&plan.job),
        Command::Launch(LaunchCommand::Scheduled { parent: job, .. } | LaunchCommand::Release(job))
        | Command::StopJob { job, .. } => Some(job),
        _ => None,
    }
}

/// Answers the requests that were never proposed with `NotLeader`, which tells their writers that a retry is safe.
impl Drop for Sequencer<'_> {
    fn drop(&mut self) {
        self.queue.close();
        let queued = std::iter::from_fn(|| self.queue.try_recv().ok());
        let queued = queued.map(|(Request::Write { reply, .. } | Request::Restore { reply, .. })| reply);
        for reply in queued.chain(self.open.replies.drain(..).map(|(reply, _)| reply)) {
            let _ = reply.send(Err(ServerError::NotLeader));
        }
    }
}

/// Proposes until it succeeds or leadership ends, since Raft refuses entries while the leader's lease has lapsed, as
/// after a short pause. Retrying is safe: a proposal takes effect only once.
async fn commit(server: &Server, proposal: Proposal) -> Result<(), ServerError> {
    loop {
        match server.raft.client_write(proposal.clone()).await {
            Ok(response) if response.data == Applied::Yes => return Ok(()),
            Err(error) if error.forward_to_leader().is_some() => sleep(REPROPOSE_DELAY).await,
            Ok(_) | Err(_) => return Err(ServerError::Interrupted),
        }
    }
}

/// Confirms that the state is still the latest, for a batch that changes nothing and so needs no log entry.
async fn confirm(server: &Server, proposal: &Proposal) -> Result<(), ServerError> {
    loop {
        match server.confirm_leadership().await {
            Ok(state) if state.index() == proposal.base => return Ok(()),
            Ok(_) => return Err(ServerError::Interrupted),
            Err(_) => sleep(REPROPOSE_DELAY).await,
        }
    }
}
