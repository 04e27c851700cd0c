//! The drivers of fleet's units. A unit's task runs for as long as the unit is loaded on this node.
//!
//! Each loaded unit has a loop that holds it: `systemd` hands it to the machine's manager, and `native` runs a plain
//! service through the supervisor. A loop follows its [`Wish`], and keeps a `record` from which the next agent goes on.

mod bus;
mod native;
mod record;
mod systemd;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use drover_model::JobKey;
use drover_model::event::{Exit, TaskEventKind};
use drover_model::job::interpolate::Scope;
use drover_model::job::{SYSTEMD, Signal, UNIT, UnitState, UnitStatus};
use drover_model::node::DriverHealth;
use drover_supervisor::Supervisor;
use drover_unit::TASK;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{OwnedMutexGuard, watch};

use self::bus::Bus;
use self::record::{Holder, Record};
use super::raw_exec::RawExec;
use super::{Driver, Exec, Setup, Usage, values};
use crate::allocation::Allocation;
use crate::config::TaskRules;
use crate::lifecycle::{End, TaskStatus};
use crate::site::now;

/// How often a node looks whether systemd has come or gone.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Units(Arc<Shared>);

struct Shared {
    raw_exec: RawExec,
    bus: Bus,
    /// Holds the records.
    dir: PathBuf,
    slots: Mutex<HashMap<String, Arc<Slot>>>,
    /// A unit that is destroyed and started again must wait for its earlier self to stop.
    turns: Mutex<HashMap<JobKey, Weak<tokio::sync::Mutex<()>>>>,
    /// Speaks whenever a unit has been given to systemd.
    loads: watch::Sender<()>,
}

/// What passes between a task's runner and the loop that holds its unit.
#[derive(Default)]
struct Slot {
    wish: watch::Sender<Wish>,
    seen: watch::Sender<Option<TaskStatus>>,
    status: watch::Sender<Option<UnitStatus>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Wish {
    /// `None` until the runner has spoken.
    launched: Option<bool>,
    /// Attempts up to this one are to stop and unload.
    unload: u64,
}

impl Slot {
    fn tell(&self, status: UnitStatus) {
        self.status.send_if_modified(|told| told.replace(status.clone()) != Some(status));
    }

    fn is_under_systemd(&self) -> bool {
        self.status.borrow().as_ref().is_some_and(|status| status.under_systemd)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Units {
    /// Adopts the units that an earlier agent loaded.
    pub(crate) fn open(dir: &Path, supervisor: Supervisor, rules: &TaskRules) -> io::Result<Self> {
        let (raw_exec, bus) = (RawExec { supervisor, settings: rules.raw_exec.clone() }, Bus::new(rules.systemd));
        let (slots, turns, loads) = Default::default();
        let units = Self(Arc::new(Shared { raw_exec, bus, dir: dir.into(), slots, turns, loads }));
        for record in Record::all_in(dir)? {
            let turn = units.turn(&record.job).try_lock_owned().ok();
            units.hold(record, turn);
        }
        Ok(units)
    }

    pub(crate) fn drivers(&self) -> [(&'static str, Arc<dyn Driver>); 2] {
        let driver = |only_systemd| Arc::new(UnitDriver { units: self.clone(), only_systemd }) as Arc<dyn Driver>;
        [(UNIT, driver(false)), (SYSTEMD, driver(true))]
    }

    /// Starts or stops the unit of `work`, if it has one, as its job says now.
    pub(crate) fn heed(&self, work: &Allocation) {
        let Some(unit) = &work.job.unit else { return };
        let launched = Some(unit.state == UnitState::Launched);
        self.slot(&work.task_key(TASK))
            .wish
            .send_if_modified(|wish| std::mem::replace(&mut wish.launched, launched) != launched);
    }

    /// Prints the journal of a unit that is, or was, under systemd.
    pub(crate) fn journalctl(&self, unit: &str) -> tokio::process::Command {
        let mut command = tokio::process::Command::new("journalctl");
        let flag = if self.0.bus.is_users() { "--user-unit" } else { "--unit" };
        command.args(["--no-pager", "--quiet", &format!("{flag}={unit}")]);
        command
    }

    fn slot(&self, key: &str) -> Arc<Slot> {
        lock(&self.0.slots).entry(key.to_owned()).or_default().clone()
    }

    fn turn(&self, job: &JobKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = lock(&self.0.turns);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(job).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(job.clone(), Arc::downgrade(&turn));
        turn
    }

    /// `native` is how to run it if there is no systemd.
    async fn load(self, mut record: Record, native: Result<native::Plan, String>) -> TaskStatus {
        let (slot, attempt) = (self.slot(&record.key), record.attempt);
        if let Some(seen) = slot.seen.borrow().clone().filter(|seen| seen.attempt >= attempt) {
            return seen;
        }
        let turn = self.turn(&record.job).lock_owned().await;
        let recorded = match (self.0.bus.usable().await, native) {
            (Ok(manager), _) => systemd::claim(&manager, &record, &self.0.dir).await,
            (Err(_), Ok(plan)) => {
                record.holder = Holder::Native(Box::new(plan));
                record.save(&self.0.dir).await
            }
            (Err(no_systemd), Err(why)) => Err(format!("{why}, and {no_systemd}")),
        };
        match recorded {
            Ok(()) => self.hold(record, Some(turn)),
            Err(why) => {
                TaskStatus { attempt, started: None, ended: Some((now(), End::NotStarted(why))), dropping: None }
            }
        }
    }

    fn hold(&self, record: Record, turn: Option<OwnedMutexGuard<()>>) -> TaskStatus {
        let (shared, slot) = (self.0.clone(), self.slot(&record.key));
        let seen = TaskStatus { attempt: record.attempt, started: Some(record.started), ended: None, dropping: None };
        slot.seen.send_replace(Some(seen.clone()));
        let loaded = seen.clone();
        tokio::spawn(async move {
            let path = record.path(&shared.dir);
            match record.holder.clone() {
                Holder::Systemd(asked) => systemd::hold(&shared, &slot, record, asked).await,
                Holder::Native(plan) => native::hold(&shared, &slot, record, *plan).await,
            }
            tokio::fs::remove_file(path).await.ok();
            drop(turn);
            slot.status.send_replace(None);
            slot.seen.send_replace(Some(TaskStatus { ended: Some((now(), End::Exited(Exit::Code(0)))), ..loaded }));
        });
        seen
    }

    /// Resolves once it has stopped, which its own time-outs bound.
    async fn unload(self, key: String) {
        let slot = self.slot(&key);
        let Some(attempt) = slot.seen.borrow().as_ref().map(|seen| seen.attempt) else { return };
        slot.wish.send_modify(|wish| wish.unload = attempt);
        let is_gone = |seen: &TaskStatus| seen.ended.is_some() || seen.attempt > attempt;
        slot.seen.subscribe().wait_for(|seen| seen.as_ref().is_none_or(is_gone)).await.ok();
    }
}

struct UnitDriver {
    units: Units,
    only_systemd: bool,
}

impl Driver for UnitDriver {
    fn health(&self) -> BoxStream<'static, DriverHealth> {
        let Shared { raw_exec, .. } = &*self.units.0;
        if raw_exec.settings.is_some() && !self.only_systemd {
            return raw_exec.health();
        }
        let probes = stream::unfold((self.units.clone(), Duration::ZERO), |(units, wait)| async move {
            tokio::time::sleep(wait).await;
            let health = units.0.bus.usable().await.map_or_else(DriverHealth::Unusable, |_| DriverHealth::Healthy);
            Some((health, (units, PROBE_INTERVAL)))
        });
        probes.boxed()
    }

    fn plan(
        &self,
        setup: &Setup,
        scope: &mut Scope<'_>,
        attempt: u64,
    ) -> Result<BoxFuture<'static, TaskStatus>, TaskEventKind> {
        let record = Record::new(&setup.work, attempt).map_err(TaskEventKind::SetupFailed)?;
        setup.make_folders().map_err(TaskEventKind::SetupFailed)?;
        let native = native::Plan::new(&record, setup, scope, &self.units.0.raw_exec);
        Ok(self.units.clone().load(record, native).boxed())
    }

    fn follow(&self, key: String) -> BoxStream<'static, Option<TaskStatus>> {
        values(self.units.slot(&key).seen.subscribe()).boxed()
    }

    fn news(&self, key: String) -> BoxStream<'static, TaskEventKind> {
        let statuses = values(self.units.slot(&key).status.subscribe());
        statuses.filter_map(|status| async { Some(TaskEventKind::Unit(Box::new(status?))) }).boxed()
    }

    fn signal(&self, key: String, _attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        let (shared, slot) = (self.units.0.clone(), self.units.slot(&key));
        // Signals are events too, and must not push the unit's status out of the few that are kept.
        slot.status.send_modify(|_| {});
        Box::pin(async move {
            match slot.is_under_systemd() {
                true => systemd::signal(&shared, &key, signal).await,
                false => native::signal(&shared.raw_exec.supervisor, &key, signal).await,
            }
        })
    }

    fn stop(&self, key: String, _attempt: u64, _signal: Signal) -> BoxFuture<'static, ()> {
        self.kill(key)
    }

    fn usage(&self, key: String) -> BoxFuture<'static, Option<Usage>> {
        self.units.0.raw_exec.usage(key)
    }

    fn kill(&self, key: String) -> BoxFuture<'static, ()> {
        self.units.clone().unload(key).boxed()
    }

    fn exec(&self, _setup: Setup, _words: Vec<String>) -> BoxFuture<'static, Result<Exec, String>> {
        Box::pin(async {
            Err("drover does not run commands inside units: `drover fleet ssh` reaches the machine".into())
        })
    }

    fn keys(&self) -> BoxFuture<'static, Vec<String>> {
        let slots = lock(&self.units.0.slots);
        let held = slots.iter().filter(|(_, slot)| slot.seen.borrow().is_some()).map(|(key, _)| key.clone());
        std::future::ready(held.collect()).boxed()
    }

    fn forget(&self, key: String) -> BoxFuture<'static, ()> {
        let units = self.units.clone();
        Box::pin(async move {
            units.clone().unload(key.clone()).await;
            lock(&units.0.slots).remove(&key);
        })
    }
}
