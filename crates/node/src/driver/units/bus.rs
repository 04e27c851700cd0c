//! systemd's manager, over D-Bus: the system's for root, and otherwise the user's own.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::watch;
use zbus::{Connection, MatchRule, Message, MessageStream, OwnedObjectPath, OwnedVariant};

use super::lock;

const SYSTEM_SOCKET: &str = "/run/dbus/system_bus_socket";
const SERVICE: &str = "org.freedesktop.systemd1";
const ROOT: &str = "/org/freedesktop/systemd1";
const PROPERTIES: &str = "org.freedesktop.DBus.Properties";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A reload of a busy machine can take this long.
const CALL_TIMEOUT: Duration = Duration::from_secs(90);
const OFF: &str = "the node's settings do not allow units under systemd: enable raw_exec, with no denied ids, and leave systemd on any driver.allowlist";

pub(super) struct Bus {
    is_allowed: bool,
    manager: tokio::sync::Mutex<Option<Arc<Manager>>>,
}

pub(super) struct Manager {
    /// Where it looks for units that last until the machine restarts.
    pub unit_dir: PathBuf,
    /// Held while a unit's name is checked and taken.
    pub naming: tokio::sync::Mutex<()>,
    connection: Connection,
    watchers: Watchers,
}

/// By the path of a unit.
type Watchers = Arc<Mutex<HashMap<String, watch::Sender<()>>>>;

/// The properties of a unit that say how it stands.
#[derive(Debug, Default)]
pub(super) struct Standing {
    pub load: String,
    pub active: String,
    pub sub: String,
    pub has_job: bool,
    pub has_run: bool,
    pub failed_condition: bool,
}

/// The runtime folder of the user whose manager is meant, or `None` for the system's.
fn users_dir() -> Option<PathBuf> {
    let is_system = rustix::process::geteuid().is_root() && Path::new(SYSTEM_SOCKET).exists();
    std::env::var_os("XDG_RUNTIME_DIR").filter(|_| !is_system).map(PathBuf::from)
}

impl Bus {
    pub(super) fn new(is_allowed: bool) -> Self {
        Self { is_allowed, manager: Default::default() }
    }

    pub(super) fn is_users(&self) -> bool {
        users_dir().is_some()
    }

    /// The manager, if new units may be given to it.
    pub(super) async fn usable(&self) -> Result<Arc<Manager>, String> {
        if self.is_allowed { self.manager().await } else { Err(OFF.into()) }
    }

    pub(super) async fn manager(&self) -> Result<Arc<Manager>, String> {
        let mut kept = self.manager.lock().await;
        if let Some(manager) = kept.as_ref().filter(|manager| !manager.connection.is_closed()) {
            return Ok(manager.clone());
        }
        let (socket, unit_dir) = match users_dir() {
            Some(dir) => (dir.join("bus"), dir.join("systemd/user")),
            None if rustix::process::geteuid().is_root() => (SYSTEM_SOCKET.into(), "/run/systemd/system".into()),
            None => return Err("the agent is not root, and has no XDG_RUNTIME_DIR in which to find a systemd".into()),
        };
        let absent = |cause: String| format!("no systemd answers at {}: {cause}", socket.display());
        let manager = tokio::time::timeout(CONNECT_TIMEOUT, Manager::connect(&socket, unit_dir)).await;
        let manager = manager.map_err(|late| absent(late.to_string()))?.map_err(|error| absent(error.to_string()))?;
        Ok(kept.insert(Arc::new(manager)).clone())
    }
}

macro_rules! call {
    ($manager:expr, $path:expr, $interface:expr, $method:expr, $body:expr) => {
        $manager.connection.call_method(Some(SERVICE), $path, Some($interface), $method, &$body).await
    };
}

impl Manager {
    const INTERFACE: &str = "org.freedesktop.systemd1.Manager";
    const UNIT: &str = "org.freedesktop.systemd1.Unit";

    async fn connect(socket: &Path, unit_dir: PathBuf) -> zbus::Result<Self> {
        let stream = tokio::net::UnixStream::connect(socket).await?.into_std()?;
        let connection = zbus::connection::Builder::unix_stream(stream).method_timeout(CALL_TIMEOUT).build().await?;
        let manager = Self { unit_dir, naming: Default::default(), connection, watchers: Watchers::default() };
        call!(manager, ROOT, Self::INTERFACE, "Subscribe", ())?;
        let rule = MatchRule::builder().msg_type(zbus::message::Type::Signal).interface(PROPERTIES);
        let signals =
            MessageStream::for_match_rule(rule.path_namespace(ROOT).build()?, &manager.connection, None).await?;
        tokio::spawn(pass_on(signals, manager.watchers.clone()));
        Ok(manager)
    }

    pub(super) async fn closed(&self) {
        self.connection.closed().await;
    }

    /// Speaks whenever the unit at `path` changes.
    pub(super) fn watch(&self, path: &str) -> watch::Receiver<()> {
        let mut watchers = lock(&self.watchers);
        watchers.retain(|_, watcher| !watcher.is_closed());
        watchers.entry(path.to_owned()).or_default().subscribe()
    }

    pub(super) async fn reload(&self) -> zbus::Result<()> {
        call!(self, ROOT, Self::INTERFACE, "Reload", ()).map(drop)
    }

    /// The path of a unit, whether or not it has a file.
    pub(super) async fn load(&self, name: &str) -> zbus::Result<String> {
        let reply = call!(self, ROOT, Self::INTERFACE, "LoadUnit", (name,))?;
        Ok(reply.body().deserialize::<OwnedObjectPath>()?.to_string())
    }

    /// Calls a method of a unit that has no arguments, such as `Ref`.
    pub(super) async fn tell(&self, path: &str, method: &str) -> zbus::Result<()> {
        call!(self, path, Self::UNIT, method, ()).map(drop)
    }

    /// Queues a start or a stop. The inner error is systemd's reason for refusing.
    pub(super) async fn queue(&self, path: &str, start: bool) -> zbus::Result<Result<(), String>> {
        match call!(self, path, Self::UNIT, if start { "Start" } else { "Stop" }, ("replace",)) {
            Err(zbus::Error::MethodError(name, why, _)) => Ok(Err(why.unwrap_or_else(|| name.to_string()))),
            other => other.map(|_| Ok(())),
        }
    }

    pub(super) async fn signal(&self, name: &str, number: i32) -> zbus::Result<()> {
        call!(self, ROOT, Self::INTERFACE, "KillUnit", (name, "main", number)).map(drop)
    }

    pub(super) async fn standing(&self, path: &str) -> zbus::Result<Standing> {
        let mut all = properties(&call!(self, path, PROPERTIES, "GetAll", (Self::UNIT,))?)?;
        Ok(Standing {
            load: take(&mut all, "LoadState"),
            active: take(&mut all, "ActiveState"),
            sub: take(&mut all, "SubState"),
            has_job: take::<(u32, OwnedObjectPath)>(&mut all, "Job").0 != 0,
            has_run: take::<u64>(&mut all, "InactiveExitTimestamp") != 0,
            failed_condition: take::<u64>(&mut all, "ConditionTimestamp") != 0
                && !take::<bool>(&mut all, "ConditionResult"),
        })
    }

    /// How a unit last ended, as in `exit-code (status 3)`.
    pub(super) async fn result(&self, path: &str) -> zbus::Result<String> {
        let mut all = properties(&call!(self, path, PROPERTIES, "GetAll", ("",))?)?;
        Ok(match (take::<String>(&mut all, "Result"), take::<i32>(&mut all, "ExecMainStatus")) {
            (result, 0) => result,
            (result, status) => format!("{result} (status {status})"),
        })
    }
}

fn properties(reply: &Message) -> zbus::Result<HashMap<String, OwnedVariant>> {
    reply.body().deserialize()
}

fn take<T: TryFrom<OwnedVariant> + Default>(properties: &mut HashMap<String, OwnedVariant>, name: &str) -> T {
    properties.remove(name).and_then(|value| value.try_into().ok()).unwrap_or_default()
}

/// It never waits for anything else: a stream that is not read holds up the replies on its connection too.
async fn pass_on(mut signals: MessageStream, watchers: Watchers) {
    while let Some(Ok(signal)) = signals.next().await {
        if let Some(watcher) = signal.header().path().and_then(|path| lock(&watchers).get(path.as_str()).cloned()) {
            watcher.send_replace(());
        }
    }
}
