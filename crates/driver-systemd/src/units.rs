//! Loads and unloads a node's units, and adopts those that an earlier agent loaded.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};

use drover_driver::process::{RawExecPolicy, Supervisor};
use drover_driver::runtime::now;
use drover_driver::{TaskEnd, TaskKey, TaskStatus};
use drover_model::JobKey;
use drover_model::alloc::event::Exit;
use drover_model::job::Signal;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::bus::ConnectError;
use crate::handle::UnitHandle;
use crate::native::{Native, NotNative};
use crate::record::{Backend, NativeState, RecordDir, SaveError, UnitRecord};
use crate::systemd::{self, ClaimError, Systemd};

/// What the drivers of units take from their node's settings.
#[derive(Debug, Clone, Default)]
pub struct UnitSettings {
    /// The settings of `raw_exec`. Without them, no unit runs natively.
    pub raw_exec: Option<RawExecPolicy>,
    /// Whether units may be given to systemd, where there is one.
    pub allows_systemd: bool,
}

#[derive(Debug, thiserror::Error)]
enum LoadError {
    #[error(transparent)]
    Claim(#[from] ClaimError),
    #[error(transparent)]
    Record(#[from] SaveError),
    #[error("{not_native}, and {no_systemd}")]
    NoBackend { not_native: NotNative, no_systemd: Box<ConnectError> },
}

/// All the units of a node.
pub(crate) struct Units {
    pub systemd: Systemd,
    pub native: Native,
    records: RecordDir,
    handles: Mutex<HashMap<TaskKey, Arc<UnitHandle>>>,
    /// Each is held while its unit is loaded, so that a unit which is destroyed and started again waits for its old self.
    job_locks: Mutex<HashMap<JobKey, Weak<tokio::sync::Mutex<()>>>>,
}

impl Units {
    /// Adopts the units that have a record in `dir`.
    pub(crate) fn open(dir: &Path, supervisor: Supervisor, settings: UnitSettings) -> io::Result<Arc<Self>> {
        let (records, adopted) = RecordDir::open(dir, drover_supervisor::boot_id().unwrap_or_default())?;
        let units = Arc::new(Self {
            systemd: Systemd::new(settings.allows_systemd),
            native: Native { supervisor, policy: settings.raw_exec },
            records,
            handles: Mutex::default(),
            job_locks: Mutex::default(),
        });
        for record in adopted {
            let job_lock = units.job_lock(&record.job).try_lock_owned().ok();
            units.clone().spawn_loop(record, job_lock);
        }
        Ok(units)
    }

    pub(crate) fn handle(&self, key: &TaskKey) -> Arc<UnitHandle> {
        self.handles.lock().entry(key.clone()).or_default().clone()
    }

    /// The keys of the units that have been loaded.
    pub(crate) fn keys(&self) -> Vec<TaskKey> {
        let handles = self.handles.lock();
        handles.iter().filter(|(_, handle)| handle.task_status.borrow().is_some()).map(|(key, _)| key.clone()).collect()
    }

    fn job_lock(&self, job: &JobKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.job_locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(job).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(job.clone(), Arc::downgrade(&lock));
        lock
    }

    /// Loads a unit, unless this attempt has been made. `native` is how to run it if there is no systemd.
    pub(crate) async fn load(
        self: Arc<Self>,
        mut record: UnitRecord,
        native: Result<NativeState, NotNative>,
    ) -> TaskStatus {
        let latest = self.handle(&TaskKey::from_stored(&record.key)).task_status.borrow().clone();
        if let Some(status) = latest.filter(|status| status.attempt >= record.attempt) {
            return status;
        }
        let job_lock = self.job_lock(&record.job).lock_owned().await;
        match self.choose_backend(&mut record, native).await {
            Ok(()) => self.spawn_loop(record, Some(job_lock)),
            Err(error) => TaskStatus::failed(record.attempt, now(), TaskEnd::NotStarted(error.to_string())),
        }
    }

    /// Gives the unit to systemd if possible, and saves its record.
    async fn choose_backend(
        &self,
        record: &mut UnitRecord,
        native: Result<NativeState, NotNative>,
    ) -> Result<(), LoadError> {
        match (self.systemd.bus.manager_for_new_unit().await, native) {
            (Ok(manager), _) => Ok(systemd::claim(&manager, &self.records, record).await?),
            (Err(_), Ok(state)) => {
                record.backend = Backend::Native(Box::new(state));
                Ok(self.records.save(record).await?)
            }
            (Err(no_systemd), Err(not_native)) => {
                Err(LoadError::NoBackend { not_native, no_systemd: no_systemd.into() })
            }
        }
    }

    /// Starts the loop of a unit that is on record, and returns the status of its task.
    fn spawn_loop(self: Arc<Self>, record: UnitRecord, job_lock: Option<OwnedMutexGuard<()>>) -> TaskStatus {
        let key = TaskKey::from_stored(&record.key);
        let handle = self.handle(&key);
        let loaded = TaskStatus { started: Some(record.started), ..TaskStatus::starting(record.attempt) };
        handle.task_status.send_replace(Some(loaded.clone()));
        let mut status = loaded.clone();
        tokio::spawn(async move {
            match record.backend.clone() {
                Backend::Systemd(request) => self.systemd.run(&self.records, &handle, record, request).await,
                Backend::Native(state) => self.native.run(&self.records, &handle, record, *state).await,
            }
            self.records.remove(key.as_str()).await;
            drop(job_lock);
            handle.unit_status.send_replace(None);
            status.ended = Some((now(), TaskEnd::Exited(Exit::Code(0))));
            handle.task_status.send_replace(Some(status));
        });
        loaded
    }

    /// Sends a signal to a unit's main process.
    pub(crate) async fn signal(&self, key: &TaskKey, signal: Signal) {
        if !self.handle(key).is_under_systemd() {
            self.native.signal(key.as_str(), signal).await;
        } else if let Some(record) = self.records.read(key.as_str()).await {
            self.systemd.signal(&record, signal).await;
        }
    }

    /// Resolves once the unit has stopped, which its own timeouts bound.
    pub(crate) async fn unload(&self, key: &TaskKey) {
        let handle = self.handle(key);
        let Some(attempt) = handle.task_status.borrow().as_ref().map(|status| status.attempt) else { return };
        handle.desired.send_modify(|desired| desired.unload_through = attempt);
        let is_gone = |status: &TaskStatus| status.ended.is_some() || status.attempt > attempt;
        handle.task_status.subscribe().wait_for(|status| status.as_ref().is_none_or(is_gone)).await.ok();
    }

    pub(crate) async fn destroy(&self, key: &TaskKey) {
        self.unload(key).await;
        self.handles.lock().remove(key);
    }
}
