//! The single writer: it orders every command, runs the scheduler, and commits both together.
//!
//! Commands are applied at once to a state that runs ahead of the log, and the scheduler plans against that, so a job
//! and its placement share one fsync. While one batch is being committed the next fills up. No reader sees that state,
//! and no writer gets an answer, until its batch is committed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use drover_model::{Format, Index, Timestamp};
use drover_scheduler::Scheduler;
use drover_state::{Change, Command, Event, State};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::LeaderState;
use crate::raft::{Applied, Proposal, Step};
use crate::store::PreappliedBatch;
use crate::{Server, ServerError, run_blocking};

/// A batch takes no more commands once it is this big, so that with the last one it stays under a megabyte.
const BATCH_BYTES: usize = 512 << 10;
/// How many requests, and then how many plans, are handled in a row, so that neither starves the other.
const TURN_MAX: usize = 32;
const REPROPOSE_DELAY: Duration = Duration::from_millis(20);
/// The longest single sleep. Timers are wall-clock times, and the clock can be set meanwhile.
const SLEEP_MAX: Duration = Duration::from_secs(30);
/// How long the scheduler is down after a fault that no single job is blamed for. Writes continue meanwhile.
const RESTART_DELAY: Duration = Duration::from_secs(5);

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

enum Planner {
    Running(Box<Scheduler>),
    Backoff { until: Timestamp },
}

pub(super) struct Sequencer<'a> {
    server: &'a Server,
    leader: &'a LeaderState,
    term: u64,
    queue: mpsc::Receiver<Request>,
    /// The committed state, plus the batch in flight and the open batch.
    state: State,
    planner: Planner,
    open: Batch,
    /// The index of the state before the open batch.
    base: Index,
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
            planner: Planner::Backoff { until: Timestamp(0) },
            open: Batch::default(),
            base: state.index(),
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
            let more_to_plan = self.plan();
            if self.in_flight.is_none() {
                if !self.open.is_empty() {
                    self.in_flight = Some(self.seal());
                } else if let Some((backup, reply)) = self.restore.take() {
                    return self.restore(&backup, reply).await;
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
                let now = self.server.now();
                let before = self.state.clone();
                let event_count = self.open.events.len();
                let attempt = || decide(&self.state, now).map_or(Ok(()), |command| self.apply(now, &command));
                let Ok(applied) = catch_unwind(AssertUnwindSafe(attempt)) else {
                    // Roll back. The command has not reached the log, where it would crash every server that applied
                    // it.
                    self.state = before;
                    self.open.events.truncate(event_count);
                    let fault = "drover failed on this change, which is a bug, and made none: the log says where";
                    self.open.replies.push((reply, Err(ServerError::Failed(fault.into()))));
                    return Ok(());
                };
                if let Err(error @ ServerError::Failed(_)) = applied {
                    return Err(error);
                }
                self.open.replies.push((reply, applied.map(|()| Arc::new(self.state.clone()))));
            }
            Request::Restore { backup, reply } => self.restore = Some((backup, reply)),
        }
        Ok(())
    }

    fn apply(&mut self, now: Timestamp, command: &Command) -> Result<(), ServerError> {
        let encoded =
            drover_protocol::encode(&(now, command)).map_err(|error| ServerError::Failed(error.to_string()))?;
        let changes = self.state.apply_with_events(now, command, &mut self.open.events)?;
        self.open.commands.extend(encoded);
        self.with_scheduler(|scheduler, state| scheduler.observe(state, &changes));
        self.open.changes.extend(changes);
        Ok(())
    }

    /// Applies up to [`TURN_MAX`] of the scheduler's commands, and returns whether there may be more.
    fn plan(&mut self) -> bool {
        let now = self.server.now();
        if matches!(self.planner, Planner::Backoff { until } if until <= now) {
            let seed = self.server.random_bits() as u64;
            match catch_unwind(AssertUnwindSafe(|| run_blocking(|| Scheduler::new(&self.state, seed)))) {
                Ok(scheduler) => self.planner = Planner::Running(Box::new(scheduler)),
                Err(_) => self.restart_scheduler("it panicked"),
            }
        }
        for _ in 0..TURN_MAX {
            if !self.open.has_space() || self.restore.is_some() {
                return self.restore.is_none();
            }
            let Some(command) = self.with_scheduler(|scheduler, state| scheduler.next_command(state, now)).flatten()
            else {
                return false;
            };
            if let Err(error) = self.apply(now, &command) {
                self.restart_scheduler(error);
            }
        }
        true
    }

    fn with_scheduler<T>(&mut self, work: impl FnOnce(&mut Scheduler, &State) -> T) -> Option<T> {
        let Planner::Running(scheduler) = &mut self.planner else { return None };
        // The scheduler is thrown away after a panic, and the state is only read.
        catch_unwind(AssertUnwindSafe(|| work(scheduler, &self.state)))
            .map_err(|_| self.restart_scheduler("it panicked"))
            .ok()
    }

    fn restart_scheduler(&mut self, cause: impl std::fmt::Display) {
        tracing::error!("the scheduler starts afresh in {RESTART_DELAY:?}, after a fault in drover: {cause}");
        self.planner = Planner::Backoff { until: self.server.now() + RESTART_DELAY };
    }

    fn next_wake(&self) -> Option<Timestamp> {
        match &self.planner {
            _ if self.restore.is_some() => None,
            Planner::Running(scheduler) => scheduler.next_wake(),
            Planner::Backoff { until } => Some(*until),
        }
    }

    fn proposal(&self, step: Step, bytes: Bytes) -> Proposal {
        let format = self.state.cluster().map_or(Format::One, |_| self.state.format()).number();
        Proposal { format, term: self.term, base: self.base, step, bytes }
    }

    /// Closes the open batch. The future commits it, and then notifies its nodes and writers.
    fn seal(&mut self) -> BoxFuture<'a, Result<(), ServerError>> {
        let Batch { commands, changes, events, replies } = std::mem::take(&mut self.open);
        let proposal = self.proposal(Step::Commands, commands.into_boxed_slice().into());
        self.base = self.state.index();
        let server = self.server;
        let leader = self.leader;
        let state = Arc::new(self.state.clone());
        async move {
            if proposal.bytes.is_empty() {
                confirm(server, &proposal).await?;
            } else {
                server.fsm.set_preapplied(PreappliedBatch { proposal: proposal.clone(), state, events });
                commit(server, proposal).await?;
            }
            leader.heartbeats.lock().notify_nodes(&changes);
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
