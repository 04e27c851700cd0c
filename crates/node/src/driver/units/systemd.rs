//! Holds a unit under systemd: gives it the file, starts and stops the unit, and follows its state.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_model::job::{Signal, UnitOption, UnitState, UnitStatus};
use drover_unit::canonical_text;
use serde::{Deserialize, Serialize};
use tokio::fs;
use tokio::io::AsyncWriteExt;

use super::bus::{Manager, Standing};
use super::record::{Holder, Record};
use super::{Shared, Slot};

const RETRY: Duration = Duration::from_secs(2);
const NOT_FOUND: &str = "not-found";

/// What systemd was last asked to do.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Asked {
    to_start: bool,
    refusal: Option<String>,
}

fn file(manager: &Manager, record: &Record) -> PathBuf {
    manager.unit_dir.join(&*record.job.id)
}

/// Records the unit as drover's, unless the machine has one of that name. Only what is recorded is ever touched.
pub(super) async fn claim(manager: &Manager, record: &Record, dir: &Path) -> Result<(), String> {
    let (name, _naming) = (&record.job.id, manager.naming.lock().await);
    let is_known = async {
        let state = manager.standing(&manager.load(name).await?).await?;
        zbus::Result::Ok(state.load != NOT_FOUND || state.active != "inactive")
    };
    let is_known = is_known.await.map_err(|error| format!("systemd cannot load {name}: {error}"))?;
    if is_known || fs::symlink_metadata(file(manager, record)).await.is_ok() {
        return Err(format!(
            "this machine has a {name} of its own, which drover leaves alone: give the unit another name"
        ));
    }
    record.save(dir).await?;
    if let Err(error) = install(manager, record).await {
        fs::remove_file(record.path(dir)).await.ok();
        return Err(format!("cannot write {}: {error}", file(manager, record).display()));
    }
    Ok(())
}

/// Only its owner may read the file, since units often hold secrets.
async fn install(manager: &Manager, record: &Record) -> std::io::Result<()> {
    fs::create_dir_all(&manager.unit_dir).await?;
    let draft = manager.unit_dir.join(format!(".drover-{}", record.key.replace('/', "-")));
    let mut written = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft).await?;
    written.write_all(canonical_text(&record.options).as_bytes()).await?;
    written.flush().await?;
    fs::rename(draft, file(manager, record)).await
}

pub(super) async fn signal(shared: &Shared, key: &str, signal: Signal) {
    if let (Some(record), Ok(manager)) = (Record::read(&shared.dir, key).await, shared.bus.manager().await)
        && let Err(error) = manager.signal(&record.job.id, signal.number()).await
    {
        tracing::warn!("cannot send {signal} to {}: {error}", record.job);
    }
}

/// Returns once the unit is unloaded. While systemd cannot be reached, it is not known to have stopped.
pub(super) async fn hold(shared: &Shared, slot: &Slot, record: Record, asked: Asked) {
    let mut held = Held { shared, slot, record, asked };
    loop {
        let outcome = match shared.bus.manager().await {
            Ok(manager) => held.under(&manager).await.map_err(|error| error.to_string()),
            Err(why) => Err(why),
        };
        let Err(why) = outcome else { return };
        let unknown = || "unknown".to_owned();
        let state = Standing { load: unknown(), active: unknown(), sub: unknown(), ..Standing::default() };
        slot.tell(held.status(state, Some(why)));
        tokio::time::sleep(RETRY).await;
    }
}

struct Held<'a> {
    shared: &'a Shared,
    slot: &'a Slot,
    record: Record,
    asked: Asked,
}

impl Held<'_> {
    async fn under(&mut self, manager: &Manager) -> zbus::Result<()> {
        let path = self.load(manager).await?;
        self.follow(manager, &path).await?;
        self.stop(manager, &path).await?;
        match fs::remove_file(file(manager, &self.record)).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        manager.tell(&path, "ResetFailed").await?;
        manager.tell(&path, "Unref").await?;
        manager.reload().await
    }

    async fn load(&self, manager: &Manager) -> zbus::Result<String> {
        if !fs::try_exists(file(manager, &self.record)).await? {
            install(manager, &self.record).await?;
        }
        let path = manager.load(&self.record.job.id).await?;
        // systemd forgets a unit that is not active, and how it ended, unless somebody holds it.
        manager.tell(&path, "Ref").await?;
        if manager.standing(&path).await?.load == NOT_FOUND {
            manager.reload().await?;
        }
        self.shared.loads.send_replace(());
        Ok(path)
    }

    /// Returns when the unit is to leave.
    async fn follow(&mut self, manager: &Manager, path: &str) -> zbus::Result<()> {
        let (mut wishes, mut loads, mut changes) =
            (self.slot.wish.subscribe(), self.shared.loads.subscribe(), manager.watch(path));
        let mut tries_again = self.asked.refusal.is_some();
        loop {
            let wanted = self.record.heed(*wishes.borrow_and_update());
            if self.record.is_leaving {
                return Ok(());
            }
            if let Some(start) = wanted.filter(|&start| start != self.asked.to_start || (start && tries_again)) {
                self.ask(manager, path, start).await?;
            }
            let state = manager.standing(path).await?;
            // Units come in any order. A timer or socket whose service is missing fails, and is not refused.
            let may_lack_a_unit = self.asked.refusal.is_some()
                || (!state.has_job && state.active != "active" && !self.record.job.id.ends_with(".service"));
            let trouble = self.trouble(manager, path, &state).await?;
            self.slot.tell(self.status(state, trouble));
            tries_again = tokio::select! {
                _ = wishes.changed() => false,
                _ = changes.changed() => false,
                _ = loads.changed(), if may_lack_a_unit => true,
                () = manager.closed() => false,
            };
        }
    }

    async fn ask(&mut self, manager: &Manager, path: &str, start: bool) -> zbus::Result<()> {
        if start {
            manager.tell(path, "ResetFailed").await?;
        }
        self.asked = Asked { to_start: start, refusal: manager.queue(path, start).await?.err() };
        self.record.update(&self.shared.dir, Holder::Systemd(self.asked.clone())).await;
        Ok(())
    }

    /// A timer, or a unit that needs this one, may start it again meanwhile.
    async fn stop(&mut self, manager: &Manager, path: &str) -> zbus::Result<()> {
        let mut changes = manager.watch(path);
        self.ask(manager, path, false).await?;
        if self.asked.refusal.is_some() {
            self.allow_stop(manager).await?;
            self.ask(manager, path, false).await?;
        }
        while self.asked.refusal.is_none() {
            let state = manager.standing(path).await?;
            match (state.has_job, state.active.as_str()) {
                (false, "inactive" | "failed") => break,
                (false, "active" | "activating") => self.ask(manager, path, false).await?,
                _ => self.slot.tell(self.status(state, None)),
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = manager.closed() => {}
            }
        }
        if let Some(refusal) = &self.asked.refusal {
            tracing::warn!("systemd does not stop {}: {refusal}", self.record.job);
        }
        Ok(())
    }

    /// A unit that leaves the machine must not run on there unseen, beside its successor elsewhere.
    async fn allow_stop(&self, manager: &Manager) -> zbus::Result<()> {
        let mut record = self.record.clone();
        record.options.push(UnitOption { section: "Unit".into(), name: "RefuseManualStop".into(), value: "no".into() });
        install(manager, &record).await?;
        manager.reload().await
    }

    async fn trouble(&self, manager: &Manager, path: &str, state: &Standing) -> zbus::Result<Option<String>> {
        let is_idle = self.asked.to_start && !state.has_job && state.active == "inactive";
        let is_as_asked = (state.active == "active") == self.asked.to_start;
        Ok(match () {
            () if self.asked.refusal.is_some() && !is_as_asked => self.asked.refusal.clone(),
            () if state.active == "failed" || state.sub == "auto-restart" => {
                let result = manager.result(path).await?;
                (result != "success").then(|| format!("systemd gives its result as {result}"))
            }
            () if is_idle && state.failed_condition => Some("one of its Condition lines is not met".into()),
            () if is_idle && !state.has_run && self.record.job.id.ends_with(".socket") => {
                Some("a unit that it needs did not start, or its service is missing or was started before it".into())
            }
            () if is_idle && !state.has_run => Some("a unit that it needs did not start".into()),
            () => None,
        })
    }

    fn status(&self, Standing { load, active, sub, has_job, .. }: Standing, trouble: Option<String>) -> UnitStatus {
        let state = if self.asked.to_start { UnitState::Launched } else { UnitState::Loaded };
        UnitStatus { state, load, active, sub, busy: has_job, trouble, under_systemd: true }
    }
}
