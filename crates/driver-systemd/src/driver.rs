//! The `unit` and `systemd` drivers. They differ only in when they are healthy, which decides where units are placed.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use drover_driver::process::{Processes, Supervisor};
use drover_driver::runtime::{now, watch_stream};
use drover_driver::{
    Driver, DriverError, Exec, ExecRequest, Fingerprint, StartFuture, TaskConfig, TaskKey, TaskStatus, TaskUpdate,
    Usage,
};
use drover_model::alloc::event::TaskEventKind;
use drover_model::job::{SYSTEMD, Signal, UNIT, UnitState};
use drover_unit::UnitName;
use futures_util::future::{self, BoxFuture};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};

use crate::bus::user_runtime_dir;
use crate::record::{Backend, LastRequest, UnitRecord};
use crate::units::{UnitSettings, Units};

/// How often a node looks whether systemd has come or gone.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
enum Unsupported {
    #[error("this driver runs only unit files")]
    NotAUnit,
    #[error("drover does not run commands inside units: `drover fleet ssh` reaches the machine")]
    Exec,
}

/// Makes both drivers, and adopts the units that have a record in `dir`. It must be called on a tokio runtime.
pub fn unit_drivers(dir: &Path, supervisor: Supervisor, settings: UnitSettings) -> io::Result<[Arc<dyn Driver>; 2]> {
    let units = Units::open(dir, supervisor.clone(), settings)?;
    let processes = Processes { supervisor };
    let driver = |needs_systemd| UnitDriver { units: units.clone(), processes: processes.clone(), needs_systemd };
    Ok([Arc::new(driver(false)), Arc::new(driver(true))])
}

struct UnitDriver {
    units: Arc<Units>,
    processes: Processes,
    /// Whether this is the driver of the units that cannot run natively.
    needs_systemd: bool,
}

impl UnitDriver {
    fn call<F>(&self, key: &TaskKey, call: impl FnOnce(Arc<Units>, TaskKey) -> F) -> BoxFuture<'static, ()>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        call(self.units.clone(), key.clone()).boxed()
    }
}

impl Driver for UnitDriver {
    fn name(&self) -> &'static str {
        if self.needs_systemd { SYSTEMD } else { UNIT }
    }

    fn fingerprint(&self) -> BoxStream<'static, Fingerprint> {
        if self.units.native.policy.is_some() && !self.needs_systemd {
            return self.processes.fingerprint();
        }
        let probes = stream::unfold((self.units.clone(), Duration::ZERO), |(units, delay)| async move {
            tokio::time::sleep(delay).await;
            let manager = units.systemd.bus.manager_for_new_unit().await;
            let fingerprint = manager.map_or_else(Fingerprint::unusable, |_| Fingerprint::healthy());
            Some((fingerprint, (units, PROBE_INTERVAL)))
        });
        probes.boxed()
    }

    fn prepare(&self, task: &TaskConfig, attempt: u64) -> Result<StartFuture, DriverError> {
        let unit = task.unit.as_ref().ok_or_else(|| DriverError::setup(Unsupported::NotAUnit))?;
        // Check the name again here, because it becomes the name of a file among systemd's own.
        task.job.id.parse::<UnitName>().map_err(DriverError::setup)?;
        let record = UnitRecord {
            key: task.key().to_string(),
            job: task.job.clone(),
            options: unit.options.clone(),
            attempt,
            started: now(),
            is_unloading: false,
            backend: Backend::Systemd(LastRequest::default()),
        };
        let native = self.units.native.prepare(&record, task);
        Ok(self.units.clone().load(record, native).boxed())
    }

    fn watch(&self, key: &TaskKey) -> BoxStream<'static, Option<TaskStatus>> {
        watch_stream(self.units.handle(key).task_status.subscribe()).boxed()
    }

    fn events(&self, key: &TaskKey) -> BoxStream<'static, TaskEventKind> {
        let statuses = watch_stream(self.units.handle(key).unit_status.subscribe());
        statuses.filter_map(|status| async { Some(TaskEventKind::Unit(Box::new(status?))) }).boxed()
    }

    fn update(&self, key: &TaskKey, update: TaskUpdate) {
        let Some(state) = update.unit_state else { return };
        let launched = state == UnitState::Launched;
        self.units.handle(key).desired.send_if_modified(|desired| desired.launched.replace(launched) != Some(launched));
    }

    fn signal(&self, key: &TaskKey, _attempt: u64, signal: Signal) -> BoxFuture<'static, ()> {
        // Report the unit's status again: a task keeps few events, and those of signals must not push it out.
        self.units.handle(key).unit_status.send_modify(|_| {});
        self.call(key, |units, key| async move { units.signal(&key, signal).await })
    }

    /// A unit has its own way to stop, so the signal is not used.
    fn stop(&self, key: &TaskKey, _attempt: u64, _signal: Signal) -> BoxFuture<'static, ()> {
        self.kill(key)
    }

    fn kill(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        self.call(key, |units, key| async move { units.unload(&key).await })
    }

    fn destroy(&self, key: &TaskKey) -> BoxFuture<'static, ()> {
        self.call(key, |units, key| async move { units.destroy(&key).await })
    }

    fn task_keys(&self) -> BoxFuture<'static, Vec<TaskKey>> {
        future::ready(self.units.keys()).boxed()
    }

    /// Only the main process of a unit that runs natively is measured.
    fn usage(&self, key: &TaskKey) -> BoxFuture<'static, Option<Usage>> {
        self.processes.usage(key)
    }

    fn exec(&self, _request: ExecRequest) -> BoxFuture<'static, Result<Exec, DriverError>> {
        future::ready(Err(DriverError::setup(Unsupported::Exec))).boxed()
    }

    fn journalctl(&self, job_id: &str) -> Option<tokio::process::Command> {
        let flag = if user_runtime_dir().is_some() { "--user-unit" } else { "--unit" };
        let mut command = tokio::process::Command::new("journalctl");
        command.args(["--no-pager", "--quiet", &format!("{flag}={job_id}")]);
        Some(command)
    }
}
