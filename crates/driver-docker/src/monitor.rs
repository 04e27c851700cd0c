//! The second half of an attempt: starts a container that is on record, follows it to its end, and removes it.
//!
//! Every step begins by asking Docker for the container's state, so a restart of the agent or of Docker needs no path
//! of its own.

use std::pin::pin;
use std::time::Duration;

use drover_driver::TaskStatus;
use drover_driver::runtime::now;
use drover_model::Timestamp;
use drover_model::alloc::event::Exit;
use futures_util::{FutureExt, StreamExt, future};

use crate::client::{Error, RETRY_DELAY, status};
use crate::context::Context;
use crate::handle::{RunningContainer, TaskHandle};
use crate::helper::ContainerHelpers;
use crate::logs::{self, Bookmark, LogCopier};
use crate::record::{ContainerRecord, Outcome, StartFailure};
use crate::spec::ContainerSpec;
use crate::state::{self, Phase};

/// How long the end of a container's log may come before Docker reports its exit.
const EXIT_LAG: Duration = Duration::from_secs(2);
/// How long Docker's report of a kill for memory may come after that of the exit.
const OOM_LAG: Duration = Duration::from_secs(1);

const RELAY_BROKEN: &str =
    "The relay of its output has broken off. The rest is copied from Docker's own log, which may drop or change lines";

pub(crate) struct Monitor<'a> {
    pub context: &'a Context,
    pub handle: &'a TaskHandle,
    pub record: ContainerRecord,
    pub bookmark: Bookmark,
    /// `None` for a container that an earlier agent made.
    pub spec: Option<&'a ContainerSpec>,
}

impl Monitor<'_> {
    /// Returns the attempt's last status, once the container's output is in the task's files and the container is gone.
    pub(crate) async fn run(mut self) -> TaskStatus {
        while self.record.ended.is_none() {
            match self.step().await {
                Ok(ended) => self.record.ended = ended,
                Err(error) => {
                    tracing::debug!("container {}: {error}", self.record.id);
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
        }
        self.helpers().release().await;
        self.save().await;
        self.context.store.remove::<Bookmark>(&self.record.id).await;
        self.remove_containers().await;
        self.record.status()
    }

    /// Removes the pause container last, because Podman refuses to while another container is in its network.
    async fn remove_containers(&self) {
        let Self { context, record, .. } = self;
        let remove_task = async {
            if context.plugin.gc.containers {
                context.client.remove_container(&record.id).await;
            }
        };
        let Some(pause_id) = &record.pause_id else { return remove_task.await };
        // Kill it meanwhile, since that is the slow part. A failure leaves the kill to the removal.
        tokio::join!(remove_task, context.client.kill_container(pause_id, "KILL").map(drop));
        context.client.remove_container(pause_id).await;
    }

    fn helpers(&self) -> ContainerHelpers<'_> {
        self.context.helpers.of(self.handle, &self.record)
    }

    async fn save(&self) {
        self.context.store.put_or_warn(self.handle.key.as_str(), self.record.clone()).await;
    }

    /// Takes the container one phase further. Returns when and how the attempt ended, once it has.
    async fn step(&mut self) -> Result<Option<(Timestamp, Outcome)>, Error> {
        let Some(container) = self.context.client.inspect_container(&self.record.id).await? else {
            return Ok(Some((now(), Ok(Exit::Unknown))));
        };
        match Phase::of(&container) {
            Phase::Created => Ok(self.start().await?.map(|failure| (now(), Err(failure)))),
            Phase::Running { started } => {
                self.handle.container.send_replace(Some(RunningContainer {
                    id: self.record.id.clone(),
                    address: state::address(&container, self.record.advertise_ipv6),
                    stop_signal: container.config.and_then(|config| config.stop_signal),
                }));
                self.report_start(started).await;
                self.follow().await?;
                Ok(None)
            }
            Phase::Exited { started, finished, exit } => {
                self.handle.container.send_replace(None);
                self.report_start(started).await;
                let exit = self.conclude(started, exit).await?;
                Ok(Some((finished.unwrap_or_else(now), Ok(exit))))
            }
        }
    }

    /// Attaches the relay and starts the container. Returns why it cannot start, if it cannot.
    async fn start(&mut self) -> Result<Option<StartFailure>, Error> {
        let transient = |reason: &str| Ok(Some(StartFailure::Transient(reason.to_owned())));
        if self.record.is_pinned && self.spec.is_none() {
            return transient("the agent restarted at that moment");
        }
        if let Some(logs) = self.record.logs.clone() {
            self.record.relayed_from = Some(logs::end_positions(logs.clone()).await);
            self.save().await;
            let helpers = self.helpers();
            let relay_end = tokio::select! {
                ended = helpers.start_relay(&logs) => ended,
                () = self.handle.cancelled() => return transient("the task was stopped"),
            };
            if relay_end.is_some_and(|ended| ended.expired) {
                self.record.is_expired = true;
                return transient("its deadline has passed");
            }
        }
        match self.context.client.start_container(&self.record.id).await {
            Ok(()) => Ok(None),
            Err(refusal @ Error::Refused { .. }) => {
                let reason = refusal.to_string();
                let reason = self.spec.map_or(reason.clone(), |spec| spec.redactor.as_written(&reason));
                Ok(Some(StartFailure::new(refusal.is_bad_request(), reason)))
            }
            Err(unreachable) => Err(unreachable),
        }
    }

    async fn report_start(&mut self, started: Timestamp) {
        if self.record.started.is_none() {
            self.record.started = Some(started);
            self.handle.status.send_replace(Some(self.record.status()));
            self.save().await;
        }
    }

    /// Returns when the container has exited, or when it is time to inspect it again.
    async fn follow(&mut self) -> Result<(), Error> {
        let id = self.record.id.clone();
        let mut exit = pin!(future::maybe_done(self.context.client.wait_container(&id)));
        if self.record.relayed_from.is_some() {
            let helpers = self.helpers();
            let has_relay_broken = tokio::select! {
                is_complete = helpers.relay_end() => !is_complete,
                () = &mut exit => false,
            };
            if has_relay_broken {
                return self.take_over_from_relay().await;
            }
        } else {
            self.copy_logs(Some(&mut exit)).await?;
        }
        if self.record.logs.is_some() {
            tokio::time::timeout(EXIT_LAG, &mut exit).await.ok();
        } else {
            (&mut exit).await;
        }
        exit.take_output().unwrap_or(Ok(()))
    }

    /// Gets the last output of a container that has exited, and finds out whether something else caused that exit.
    async fn conclude(&mut self, started: Timestamp, exit: Exit) -> Result<Exit, Error> {
        if self.record.relayed_from.is_some() && !self.helpers().finish_relay().await {
            self.take_over_from_relay().await?;
        }
        if self.record.relayed_from.is_none() {
            self.copy_logs(None::<future::Pending<()>>).await?;
        }
        self.record.is_expired = self.helpers().has_expired().await;
        let was_killed_by_drover = self.record.is_expired || *self.handle.is_cancelled.borrow();
        let may_be_oom = exit == Exit::Code(Exit::OutOfMemory.code()) && !was_killed_by_drover;
        Ok(if may_be_oom && self.has_oom_event(started).await { Exit::OutOfMemory } else { exit })
    }

    /// If Docker learns of an exit before it learns of the kill for memory behind it, only its events show that kill.
    async fn has_oom_event(&self, since: Timestamp) -> bool {
        let matching = [("container", self.record.id.as_str()), ("event", "oom")];
        let mut events = self.context.client.events(matching, Some(since.0 / 1_000_000_000));
        matches!(tokio::time::timeout(OOM_LAG, events.next()).await, Ok(Some(Ok(()))))
    }

    /// Has the rest of the output copied from Docker's log, which alone has what came while no relay was attached.
    async fn take_over_from_relay(&mut self) -> Result<(), Error> {
        if let (Some(logs), Some(from)) = (&self.record.logs, self.record.relayed_from) {
            self.bookmark = logs::bookmark_after_relay(&self.context.client, &self.record, logs, from).await?;
            self.context.store.put_or_warn(&self.record.id, self.bookmark).await;
            self.handle.notify(RELAY_BROKEN.to_owned());
        }
        self.record.relayed_from = None;
        self.save().await;
        Ok(())
    }

    /// Copies what Docker's log has, and with `follow_until` also what comes until that resolves.
    async fn copy_logs(&mut self, follow_until: Option<impl Future>) -> Result<(), Error> {
        let Self { context, handle, record, bookmark, .. } = self;
        let Some(logs) = &record.logs else { return Ok(()) };
        let has_exited = follow_until.is_none();
        let copier = LogCopier { client: &context.client, store: &context.store, handle, record, logs, bookmark };
        match copier.copy(follow_until).await {
            // Give up on the log if its driver cannot be read or the container is being removed. After the exit, give up
            // on an internal error too, or the exit would never be reported.
            Err(error @ Error::Refused { status, .. }) if has_exited || status != status::INTERNAL_SERVER_ERROR => {
                handle.set_log_error(Some(error.to_string()));
                record.logs = None;
                Ok(())
            }
            outcome => outcome,
        }
    }
}
