//! Holds a unit under systemd: installs its file, starts and stops it, and follows its state.

use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use drover_model::job::{Signal, UnitOption, UnitState, UnitStatus};
use drover_unit::canonical_text;
use tokio::fs;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use crate::bus::{Bus, Manager, UnitProperties};
use crate::handle::UnitHandle;
use crate::record::{Backend, LastRequest, RecordDir, SaveError, UnitRecord};

const RECONNECT_DELAY: Duration = Duration::from_secs(2);
/// The `LoadState` of a unit that has no file.
const NOT_FOUND: &str = "not-found";

/// Why a unit cannot be given to systemd.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ClaimError {
    #[error("systemd cannot load {name}: {cause}")]
    Load { name: Arc<str>, cause: zbus::Error },
    #[error("this machine has a {name} of its own, which drover leaves alone: give the unit another name")]
    NameTaken { name: Arc<str> },
    #[error(transparent)]
    Record(#[from] SaveError),
    #[error("cannot write {}: {cause}", path.display())]
    Install { path: PathBuf, cause: io::Error },
}

/// The machine's systemd, as all of a node's units share it.
pub(crate) struct Systemd {
    pub bus: Bus,
    /// Marked as changed whenever a unit has been given to systemd, since another may have failed for lack of it.
    unit_loaded: watch::Sender<()>,
}

impl Systemd {
    pub(crate) fn new(allows_new_units: bool) -> Self {
        Self { bus: Bus::new(allows_new_units), unit_loaded: watch::Sender::default() }
    }

    pub(crate) async fn signal(&self, record: &UnitRecord, signal: Signal) {
        if let Ok(manager) = self.bus.manager().await
            && let Err(error) = manager.kill_unit(&record.job.id, signal.number()).await
        {
            tracing::warn!("cannot send {signal} to {}: {error}", record.job);
        }
    }

    /// Returns once the unit is unloaded. It keeps trying while systemd cannot be reached, since the unit may still run.
    pub(crate) async fn run(&self, records: &RecordDir, handle: &UnitHandle, record: UnitRecord, request: LastRequest) {
        let mut unit = SystemdUnit { systemd: self, records, handle, record, request };
        loop {
            let trouble = match self.bus.manager().await {
                Ok(manager) => match unit.run(&manager).await {
                    Ok(()) => return,
                    Err(error) => error.to_string(),
                },
                Err(error) => error.to_string(),
            };
            let unknown = UnitProperties {
                load_state: "unknown".into(),
                active_state: "unknown".into(),
                sub_state: "unknown".into(),
                ..UnitProperties::default()
            };
            unit.report(unknown, Some(trouble));
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
    }
}

fn unit_file(manager: &Manager, record: &UnitRecord) -> PathBuf {
    manager.unit_dir.join(&*record.job.id)
}

/// Records the unit as drover's and installs its file, unless the machine has a unit of that name. drover never touches
/// a unit that it has no record of.
pub(crate) async fn claim(manager: &Manager, records: &RecordDir, record: &UnitRecord) -> Result<(), ClaimError> {
    let name = record.job.id.clone();
    let _name_lock = manager.name_lock.lock().await;
    let found = async { manager.properties(&manager.load_unit(&name).await?).await };
    let found = found.await.map_err(|cause| ClaimError::Load { name: name.clone(), cause })?;
    let is_known = found.load_state != NOT_FOUND || found.active_state != "inactive";
    let path = unit_file(manager, record);
    if is_known || fs::symlink_metadata(&path).await.is_ok() {
        return Err(ClaimError::NameTaken { name });
    }
    records.save(record).await?;
    if let Err(cause) = install(manager, record).await {
        records.remove(&record.key).await;
        return Err(ClaimError::Install { path, cause });
    }
    Ok(())
}

/// Writes the unit's file. A stricter mode would hide nothing, since systemd shows a unit to any user, and systemd
/// would warn of it at each reload.
async fn install(manager: &Manager, record: &UnitRecord) -> io::Result<()> {
    fs::create_dir_all(&manager.unit_dir).await?;
    let temp = manager.unit_dir.join(format!(".drover-{}", record.key.replace('/', "-")));
    let mut file = fs::File::options().write(true).create(true).truncate(true).open(&temp).await?;
    file.set_permissions(Permissions::from_mode(0o644)).await?;
    file.write_all(canonical_text(&record.options).as_bytes()).await?;
    file.flush().await?;
    fs::rename(temp, unit_file(manager, record)).await
}

/// The loop of one unit. Its methods take the unit's object path as `path`.
struct SystemdUnit<'a> {
    systemd: &'a Systemd,
    records: &'a RecordDir,
    handle: &'a UnitHandle,
    record: UnitRecord,
    request: LastRequest,
}

impl SystemdUnit<'_> {
    /// Takes the unit from loading to unloading. After an error it is called again, so each step can be repeated.
    async fn run(&mut self, manager: &Manager) -> zbus::Result<()> {
        let path = manager.load_unit(&self.record.job.id).await?;
        if !self.is_uninstalled(manager, &path).await? {
            self.load(manager, &path).await?;
            self.reconcile(manager, &path).await?;
            self.stop(manager, &path).await?;
            match fs::remove_file(unit_file(manager, &self.record)).await {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                _ => {}
            }
        }
        manager.call_unit(&path, "ResetFailed").await?;
        manager.release(&path).await?;
        manager.reload().await
    }

    /// Whether an earlier attempt has stopped the unit and removed its file, which must not be written again.
    async fn is_uninstalled(&self, manager: &Manager, path: &str) -> zbus::Result<bool> {
        if !self.record.is_unloading || fs::try_exists(unit_file(manager, &self.record)).await? {
            return Ok(false);
        }
        Ok(matches!(manager.properties(path).await?.active_state.as_str(), "inactive" | "failed"))
    }

    async fn load(&self, manager: &Manager, path: &str) -> zbus::Result<()> {
        if !fs::try_exists(unit_file(manager, &self.record)).await? {
            install(manager, &self.record).await?;
        }
        // systemd forgets a unit that is not active, and how it ended, unless somebody holds a reference to it.
        manager.call_unit(path, "Ref").await?;
        if manager.properties(path).await?.load_state == NOT_FOUND {
            manager.reload().await?;
        }
        self.systemd.unit_loaded.send_replace(());
        Ok(())
    }

    /// Starts and stops the unit as its job asks, and reports its state, until it is to be unloaded.
    async fn reconcile(&mut self, manager: &Manager, path: &str) -> zbus::Result<()> {
        let mut desired = self.handle.desired.subscribe();
        let mut unit_loaded = self.systemd.unit_loaded.subscribe();
        let mut changes = manager.watch(path);
        let mut retries_start = self.request.refusal.is_some();
        loop {
            let should_launch = self.record.should_launch(*desired.borrow_and_update());
            if self.record.is_unloading {
                return Ok(());
            }
            if let Some(is_start) = should_launch {
                let is_retry = is_start && retries_start;
                if is_retry || is_start != self.request.is_start {
                    self.queue_job(manager, path, is_start).await?;
                }
            }
            let properties = manager.properties(path).await?;
            let may_lack_a_unit = self.may_lack_a_unit(&properties);
            let trouble = self.trouble(manager, path, &properties).await?;
            self.report(properties, trouble);
            retries_start = tokio::select! {
                _ = desired.changed() => false,
                _ = changes.changed() => false,
                _ = unit_loaded.changed(), if may_lack_a_unit => true,
                () = manager.closed() => false,
            };
        }
    }

    /// Whether the start may have failed because a unit that this one needs is not loaded yet. Units arrive in any order.
    fn may_lack_a_unit(&self, properties: &UnitProperties) -> bool {
        // systemd does not refuse a timer or socket whose service is missing: the start just fails.
        let is_down = !properties.has_job && properties.active_state != "active";
        let may_lack_its_service = is_down && !self.record.job.id.ends_with(".service");
        self.request.refusal.is_some() || may_lack_its_service
    }

    async fn queue_job(&mut self, manager: &Manager, path: &str, is_start: bool) -> zbus::Result<()> {
        if is_start {
            manager.call_unit(path, "ResetFailed").await?;
        }
        self.request = LastRequest { is_start, refusal: manager.queue_job(path, is_start).await? };
        self.records.update(&mut self.record, Backend::Systemd(self.request.clone())).await;
        Ok(())
    }

    /// Stops the unit, and again if a timer or a unit that needs it starts it meanwhile.
    async fn stop(&mut self, manager: &Manager, path: &str) -> zbus::Result<()> {
        let mut changes = manager.watch(path);
        self.queue_job(manager, path, false).await?;
        if self.request.refusal.is_some() {
            self.allow_manual_stop(manager).await?;
            self.queue_job(manager, path, false).await?;
        }
        while self.request.refusal.is_none() {
            let properties = manager.properties(path).await?;
            match (properties.has_job, properties.active_state.as_str()) {
                (false, "inactive" | "failed") => break,
                (false, "active" | "activating") => self.queue_job(manager, path, false).await?,
                _ => self.report(properties, None),
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = manager.closed() => {}
            }
        }
        if let Some(refusal) = &self.request.refusal {
            tracing::warn!("systemd does not stop {}: {refusal}", self.record.job);
        }
        Ok(())
    }

    /// Overrides `RefuseManualStop`: a unit that leaves the machine must not run on unseen, beside its successor.
    async fn allow_manual_stop(&self, manager: &Manager) -> zbus::Result<()> {
        let mut record = self.record.clone();
        record.options.push(UnitOption { section: "Unit".into(), name: "RefuseManualStop".into(), value: "no".into() });
        install(manager, &record).await?;
        manager.reload().await
    }

    /// Why the unit has failed or has not started, if so.
    async fn trouble(
        &self,
        manager: &Manager,
        path: &str,
        properties: &UnitProperties,
    ) -> zbus::Result<Option<String>> {
        let is_as_requested = (properties.active_state == "active") == self.request.is_start;
        if self.request.refusal.is_some() && !is_as_requested {
            return Ok(self.request.refusal.clone());
        }
        if properties.active_state == "failed" || properties.sub_state == "auto-restart" {
            let result = manager.result(path).await?;
            return Ok((result != "success").then(|| format!("systemd gives its result as {result}")));
        }
        let is_idle_after_start = self.request.is_start && !properties.has_job && properties.active_state == "inactive";
        Ok(is_idle_after_start.then(|| why_idle(&self.record.job.id, properties)).flatten().map(str::to_owned))
    }

    fn report(&self, properties: UnitProperties, trouble: Option<String>) {
        self.handle.report(UnitStatus {
            state: if self.request.is_start { UnitState::Launched } else { UnitState::Loaded },
            load: properties.load_state,
            active: properties.active_state,
            sub: properties.sub_state,
            busy: properties.has_job,
            failure: trouble,
            under_systemd: true,
        });
    }
}

/// Why a unit is inactive though it was started. `None` if it has simply run to its end.
fn why_idle(name: &str, properties: &UnitProperties) -> Option<&'static str> {
    if properties.has_failed_condition {
        Some("one of its Condition lines is not met")
    } else if properties.has_run {
        None
    } else if name.ends_with(".socket") {
        Some("a unit that it needs did not start, or its service is missing or was started before it")
    } else {
        Some("a unit that it needs did not start")
    }
}
