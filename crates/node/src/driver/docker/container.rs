//! The second half of an attempt: starts a container that is on record, follows it to its end, and removes it.
//!
//! Every step begins by asking Docker how the container stands, so a restart of the agent or of Docker needs no path
//! of its own.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::event::Exit;
use drover_supervisor::{LogPosition, Logs};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::engine::{self, Error, RETRY};
use super::logs::{self, Bookmark, Copier};
use super::order::Order;
use super::output::timestamp;
use super::records::Record;
use super::reference::Reference;
use super::supervision::Helpers;
use super::{Failure, Live, Shared, Slot};
use crate::lifecycle::{End, TaskStatus};
use crate::site::now;

/// How long the end of a container's log may come before word that it has exited.
const EXIT_LAG: Duration = Duration::from_secs(2);
/// How long word of a kill for memory may come after word of the exit.
const OOM_LAG: Duration = Duration::from_secs(1);

/// The latest attempt of a task that got as far as a container.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Container {
    pub attempt: u64,
    pub id: String,
    pub anchor: Option<String>,
    pub image: Reference,
    pub tty: bool,
    pub advertise_ipv6: bool,
    pub logs: Option<Logs>,
    /// The boot of the machine in which it was made.
    pub boot: String,
    /// Whether its mounts have pins, which go with the agent.
    pub is_pinned: bool,
    pub started: Option<Timestamp>,
    pub ended: Option<(Timestamp, Result<Exit, Failure>)>,
    /// Whether the supervisor stopped or refused it at its deadline.
    #[serde(default)]
    pub is_expired: bool,
    /// Where its stdout and stderr begin in the task's files, while a relay carries them. Otherwise the agent copies
    /// them from Docker's log, as it does for a container that release 0.2 started.
    #[serde(default)]
    pub relayed_from: Option<[Option<LogPosition>; 2]>,
}

impl Record for Container {
    const PREFIX: &str = "task/";
}

impl Container {
    pub(super) fn sighting(&self) -> TaskStatus {
        let ended = self.ended.clone().map(|(at, end)| match end {
            end if self.is_expired => (at, End::Expired(end.ok())),
            end => (at, end.map_or_else(End::from, End::Exited)),
        });
        TaskStatus { attempt: self.attempt, started: self.started, ended, dropping: None }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Inspection {
    pub id: String,
    pub config: Configured,
    state: State,
    network_settings: Networks,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Configured {
    pub labels: Value,
    stop_signal: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    running: bool,
    #[serde(rename = "OOMKilled")]
    oom_killed: bool,
    exit_code: i32,
    started_at: String,
    finished_at: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Networks {
    networks: Option<BTreeMap<String, Value>>,
}

impl State {
    fn exit(&self) -> Exit {
        match self.exit_code {
            // The kernel may have killed only a child, which the task has outlived.
            code if self.oom_killed && code != 0 => Exit::OutOfMemory,
            // Docker forgets to say how a container ended if it was not there to see it.
            0 if timestamp(&self.finished_at).is_none() => Exit::Unknown,
            code => Exit::Code(code),
        }
    }
}

impl Inspection {
    pub(super) fn has_exited(&self) -> bool {
        !self.state.running && timestamp(&self.state.started_at).is_some()
    }

    fn address(&self, ipv6: bool) -> Option<IpAddr> {
        let key = if ipv6 { "GlobalIPv6Address" } else { "IPAddress" };
        self.network_settings.networks.iter().flatten().find_map(|(_, network)| network[key].as_str()?.parse().ok())
    }
}

pub(super) struct Watch<'a> {
    pub shared: &'a Shared,
    pub slot: &'a Slot,
    pub container: Container,
    pub bookmark: Bookmark,
    /// `None` for a container that an earlier agent made.
    pub order: Option<&'a Order>,
}

impl Watch<'_> {
    /// Returns the last sighting once the container's output is in the files, and the container is gone.
    pub(super) async fn run(mut self) -> TaskStatus {
        self.container.ended = loop {
            match self.step().await {
                Ok(None) => {}
                Ok(ended) => break ended,
                Err(error) => {
                    tracing::debug!("container {}: {error}", self.container.id);
                    tokio::time::sleep(RETRY).await;
                }
            }
        };
        self.helpers().release().await;
        let Self { shared, slot, container, .. } = self;
        shared.records.note(&slot.key, container.clone()).await;
        shared.records.remove::<Bookmark>(&container.id).await;
        let spent = container.anchor.iter().chain(shared.plugin.gc.containers.then_some(&container.id));
        futures_util::future::join_all(spent.map(|id| shared.remove_container(id))).await;
        container.sighting()
    }

    fn helpers(&self) -> Helpers<'_> {
        Helpers { shared: self.shared, slot: self.slot, container: &self.container }
    }

    async fn step(&mut self) -> Result<Option<(Timestamp, Result<Exit, Failure>)>, Error> {
        let (engine, path) = (&self.shared.engine, format!("/containers/{}", self.container.id));
        let Some(found) = engine.get(format!("{path}/json")).find::<Inspection>().await? else {
            return Ok(Some((now(), Ok(Exit::Unknown))));
        };
        let Some(started) = timestamp(&found.state.started_at) else {
            return Ok(self.start(&path).await?.map(|failure| (now(), Err(failure))));
        };
        let (address, stop_signal) = (found.address(self.container.advertise_ipv6), found.config.stop_signal);
        self.slot.live.send_replace(found.state.running.then_some(Live { id: found.id, address, stop_signal }));
        if self.container.started.is_none() {
            self.container.started = Some(started);
            self.slot.seen.send_replace(Some(self.container.sighting()));
            self.shared.records.note(&self.slot.key, self.container.clone()).await;
        }
        if found.state.running {
            return self.follow(&path).await.map(|()| None);
        }
        if self.container.relayed_from.is_some() && !self.helpers().finish_relay().await {
            self.take_over_from_relay().await?;
        }
        if self.container.relayed_from.is_none() {
            self.copy_logs(None::<std::future::Pending<()>>).await?;
        }
        self.container.is_expired = self.helpers().has_expired().await;
        let (at, mut exit) = (timestamp(&found.state.finished_at).unwrap_or_else(now), found.state.exit());
        if exit == Exit::Code(Exit::OutOfMemory.code())
            && !self.container.is_expired
            && self.hears_of_oom(started).await
        {
            exit = Exit::OutOfMemory;
        }
        Ok(Some((at, Ok(exit))))
    }

    /// If Docker learns of an exit before it learns of the kill for memory behind it, only its events tell of that.
    async fn hears_of_oom(&self, started: Timestamp) -> bool {
        let filters = json!({ "container": [self.container.id], "event": ["oom"] });
        let events =
            self.shared.engine.get("/events").with("since", started.0 / 1_000_000_000).with("filters", filters);
        let heard = async { engine::chunk(&mut events.open().await.ok()?).await.ok()? };
        let was_killed_here = *self.slot.abandon.borrow();
        !was_killed_here && matches!(tokio::time::timeout(OOM_LAG, heard).await, Ok(Some(_)))
    }

    /// Returns why it cannot start, if it cannot.
    async fn start(&mut self, path: &str) -> Result<Option<Failure>, Error> {
        if self.container.is_pinned && self.order.is_none() {
            return Ok(Some(Failure::Passing("the agent restarted at that moment".into())));
        }
        if let Some(logs) = self.container.logs.clone() {
            self.container.relayed_from = Some(logs::positions(logs.clone()).await);
            self.shared.records.note(&self.slot.key, self.container.clone()).await;
            let ended = tokio::select! {
                ended = async { self.helpers().start_relay(&logs).await } => ended,
                () = self.slot.abandoned() => return Ok(Some(Failure::Passing("the task was stopped".into()))),
            };
            if ended.is_some_and(|ended| ended.expired) {
                self.container.is_expired = true;
                return Ok(Some(Failure::Passing("its deadline has passed".into())));
            }
        }
        let as_written = |why: &str| self.order.map_or(why.into(), |order| order.redactor.as_written(why));
        match self.shared.engine.post(format!("{path}/start")).send().await {
            Err(refusal @ Error::Refused { .. }) => Ok(Some(Failure::from(refusal).reworded(as_written))),
            outcome => outcome.map(|()| None),
        }
    }

    /// Returns when the container has exited, or it is time to look again.
    async fn follow(&mut self, path: &str) -> Result<(), Error> {
        let wait = self.shared.engine.post(format!("{path}/wait"));
        let exit = async { engine::chunk(&mut wait.open().await?).await.map(drop) };
        let mut exit = std::pin::pin!(futures_util::future::maybe_done(exit));
        if self.container.relayed_from.is_some() {
            let has_broken = tokio::select! {
                is_whole = async { self.helpers().relay_end().await } => !is_whole,
                () = &mut exit => false,
            };
            if has_broken {
                return self.take_over_from_relay().await;
            }
        } else {
            self.copy_logs(Some(&mut exit)).await?;
        }
        match self.container.logs {
            Some(_) => drop(tokio::time::timeout(EXIT_LAG, &mut exit).await),
            None => (&mut exit).await,
        }
        exit.take_output().unwrap_or(Ok(()))
    }

    /// Has the rest of the output copied from Docker's log, which alone has what came while no relay was attached.
    async fn take_over_from_relay(&mut self) -> Result<(), Error> {
        let Self { shared: Shared { engine, records, .. }, slot, container, bookmark, .. } = self;
        if let (Some(logs), Some(from)) = (&container.logs, container.relayed_from) {
            *bookmark = Bookmark::after_relay(engine, container, logs, from).await?;
            records.note(&container.id, *bookmark).await;
        }
        container.relayed_from = None;
        records.note(&slot.key, container.clone()).await;
        Ok(())
    }

    async fn copy_logs(&mut self, follow: Option<impl Future>) -> Result<(), Error> {
        let Self { shared: Shared { engine, records, .. }, slot, container, bookmark, .. } = self;
        let Some(logs) = &container.logs else { return Ok(()) };
        let (report, is_last) = (|dropping| slot.drops(dropping), follow.is_none());
        let copier =
            Copier { engine, records, container: &container.id, tty: container.tty, logs, bookmark, report: &report };
        match copier.copy(follow).await {
            // Its log driver cannot be read, somebody is removing the container, or an exit would never be reported.
            Err(error @ Error::Refused { status, .. }) if is_last || status != StatusCode::INTERNAL_SERVER_ERROR => {
                slot.drops(Some(error.to_string()));
                container.logs = None;
                Ok(())
            }
            outcome => outcome,
        }
    }
}
