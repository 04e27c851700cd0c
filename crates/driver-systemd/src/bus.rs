//! systemd's manager, over D-Bus: the system's for root, and otherwise the user's own.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::error::Elapsed;
use tokio::time::{Instant, sleep_until};
use zbus::{Connection, MatchRule, Message, MessageStream, OwnedObjectPath, OwnedVariant};

const SYSTEM_SOCKET: &str = "/run/dbus/system_bus_socket";
const SERVICE: &str = "org.freedesktop.systemd1";
const MANAGER_PATH: &str = "/org/freedesktop/systemd1";
const MANAGER: &str = "org.freedesktop.systemd1.Manager";
const UNIT: &str = "org.freedesktop.systemd1.Unit";
const PROPERTIES: &str = "org.freedesktop.DBus.Properties";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A reload of a busy machine can take this long.
const CALL_TIMEOUT: Duration = Duration::from_secs(90);
/// The system bus refuses a connection's call while 128 others await their replies.
const CALLS_MAX: usize = 64;
/// The errors by which the bus says that a call did not get through. systemd itself has refused nothing then.
const BUS_FAILURES: [&str; 8] = [
    "Disconnected",
    "LimitsExceeded",
    "NameHasNoOwner",
    "NoMemory",
    "NoReply",
    "ServiceUnknown",
    "TimedOut",
    "Timeout",
];

/// Why there is no systemd to give a unit to.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error(
        "the node's settings do not allow units under systemd: enable raw_exec, with no denied ids, and leave systemd \
         on any driver.allowlist"
    )]
    NotAllowed,
    #[error("the agent is not root, and has no XDG_RUNTIME_DIR in which to find a systemd")]
    NoRuntimeDir,
    #[error("no systemd answers at {}: {cause}", socket.display())]
    Timeout { socket: PathBuf, cause: Elapsed },
    #[error("no systemd answers at {}: {cause}", socket.display())]
    Failed { socket: PathBuf, cause: zbus::Error },
}

/// Connects to the manager when it is first needed, and again after the connection has closed.
pub(crate) struct Bus {
    allows_new_units: bool,
    manager: tokio::sync::Mutex<Option<Arc<Manager>>>,
}

/// One connection to systemd.
pub(crate) struct Manager {
    /// Where systemd looks for units that last until the machine restarts.
    pub unit_dir: PathBuf,
    /// Held while a unit's name is checked and taken.
    pub name_lock: tokio::sync::Mutex<()>,
    connection: Connection,
    watchers: Watchers,
    calls: Semaphore,
    /// When the last reload began and ended. It is locked during one.
    last_reload: tokio::sync::Mutex<Option<Range<Instant>>>,
}

/// Those who wait for a unit to change, by the unit's object path.
type Watchers = Arc<Mutex<HashMap<String, watch::Sender<()>>>>;

/// The properties that give a unit's state.
#[derive(Debug, Default)]
pub(crate) struct UnitProperties {
    pub load_state: String,
    pub active_state: String,
    pub sub_state: String,
    /// Whether a start or stop is queued or under way.
    pub has_job: bool,
    pub has_run: bool,
    pub has_failed_condition: bool,
}

/// The runtime directory of the user whose manager is meant, or `None` for the system's.
pub(crate) fn user_runtime_dir() -> Option<PathBuf> {
    let is_system = rustix::process::geteuid().is_root() && Path::new(SYSTEM_SOCKET).exists();
    std::env::var_os("XDG_RUNTIME_DIR").filter(|_| !is_system).map(PathBuf::from)
}

impl Bus {
    pub(crate) fn new(allows_new_units: bool) -> Self {
        Self { allows_new_units, manager: Default::default() }
    }

    /// The manager, if new units may be given to it.
    pub(crate) async fn manager_for_new_unit(&self) -> Result<Arc<Manager>, ConnectError> {
        if self.allows_new_units { self.manager().await } else { Err(ConnectError::NotAllowed) }
    }

    pub(crate) async fn manager(&self) -> Result<Arc<Manager>, ConnectError> {
        let mut cached = self.manager.lock().await;
        if let Some(manager) = cached.as_ref().filter(|manager| !manager.connection.is_closed()) {
            return Ok(manager.clone());
        }
        let (socket, unit_dir) = match user_runtime_dir() {
            Some(dir) => (dir.join("bus"), dir.join("systemd/user")),
            None if rustix::process::geteuid().is_root() => (SYSTEM_SOCKET.into(), "/run/systemd/system".into()),
            None => return Err(ConnectError::NoRuntimeDir),
        };
        match tokio::time::timeout(CONNECT_TIMEOUT, Manager::connect(&socket, unit_dir)).await {
            Ok(Ok(manager)) => Ok(cached.insert(Arc::new(manager)).clone()),
            Ok(Err(cause)) => Err(ConnectError::Failed { socket, cause }),
            Err(cause) => Err(ConnectError::Timeout { socket, cause }),
        }
    }
}

macro_rules! call {
    ($manager:expr, $path:expr, $interface:expr, $method:expr, $body:expr) => {{
        let _permit = $manager.calls.acquire().await;
        $manager.connection.call_method(Some(SERVICE), $path, Some($interface), $method, &$body).await
    }};
}

impl Manager {
    async fn connect(socket: &Path, unit_dir: PathBuf) -> zbus::Result<Self> {
        let stream = tokio::net::UnixStream::connect(socket).await?.into_std()?;
        let connection = zbus::connection::Builder::unix_stream(stream).method_timeout(CALL_TIMEOUT).build().await?;
        let manager = Self {
            unit_dir,
            name_lock: Default::default(),
            connection,
            watchers: Watchers::default(),
            calls: Semaphore::new(CALLS_MAX),
            last_reload: Default::default(),
        };
        call!(manager, MANAGER_PATH, MANAGER, "Subscribe", ())?;
        let rule = MatchRule::builder().msg_type(zbus::message::Type::Signal).interface(PROPERTIES);
        let rule = rule.path_namespace(MANAGER_PATH).build()?;
        let signals = MessageStream::for_match_rule(rule, &manager.connection, None).await?;
        tokio::spawn(notify_watchers(signals, manager.watchers.clone()));
        Ok(manager)
    }

    /// Resolves when the connection has closed.
    pub(crate) async fn closed(&self) {
        self.connection.closed().await;
    }

    /// A channel that is marked as changed whenever the unit at `path` changes.
    pub(crate) fn watch(&self, path: &str) -> watch::Receiver<()> {
        let mut watchers = self.watchers.lock();
        watchers.retain(|_, watcher| !watcher.is_closed());
        watchers.entry(path.to_owned()).or_default().subscribe()
    }

    /// Returns after a reload that began after this call. systemd serves nobody during one, so callers share it, and
    /// systemd is then left alone for as long as it took.
    pub(crate) async fn reload(&self) -> zbus::Result<()> {
        let asked = Instant::now();
        let mut last = self.last_reload.lock().await;
        match &*last {
            Some(last) if last.start > asked => return Ok(()),
            Some(last) => sleep_until(last.end + (last.end - last.start)).await,
            None => {}
        }
        let began = Instant::now();
        call!(self, MANAGER_PATH, MANAGER, "Reload", ())?;
        *last = Some(began..Instant::now());
        Ok(())
    }

    /// Drops all of this connection's references to a unit. Each attempt to load it has taken one.
    pub(crate) async fn release(&self, path: &str) -> zbus::Result<()> {
        while refusal(self.call_unit(path, "Unref").await)?.is_none() {}
        Ok(())
    }

    /// The object path of a unit, whether or not the unit has a file.
    pub(crate) async fn load_unit(&self, name: &str) -> zbus::Result<String> {
        let reply = call!(self, MANAGER_PATH, MANAGER, "LoadUnit", (name,))?;
        Ok(reply.body().deserialize::<OwnedObjectPath>()?.to_string())
    }

    /// Calls a method of a unit that has no arguments, such as `Ref`.
    pub(crate) async fn call_unit(&self, path: &str, method: &str) -> zbus::Result<()> {
        call!(self, path, UNIT, method, ()).map(drop)
    }

    /// Queues a job to start or stop a unit. Returns systemd's reason if it refuses.
    pub(crate) async fn queue_job(&self, path: &str, is_start: bool) -> zbus::Result<Option<String>> {
        refusal(call!(self, path, UNIT, if is_start { "Start" } else { "Stop" }, ("replace",)).map(drop))
    }

    /// Sends a signal to a unit's main process.
    pub(crate) async fn kill_unit(&self, name: &str, signal: i32) -> zbus::Result<()> {
        call!(self, MANAGER_PATH, MANAGER, "KillUnit", (name, "main", signal)).map(drop)
    }

    pub(crate) async fn properties(&self, path: &str) -> zbus::Result<UnitProperties> {
        let mut all = PropertyMap::of(&call!(self, path, PROPERTIES, "GetAll", (UNIT,))?)?;
        let has_checked_conditions = all.take::<u64>("ConditionTimestamp") != 0;
        Ok(UnitProperties {
            load_state: all.take("LoadState"),
            active_state: all.take("ActiveState"),
            sub_state: all.take("SubState"),
            has_job: all.take::<(u32, OwnedObjectPath)>("Job").0 != 0,
            has_run: all.take::<u64>("InactiveExitTimestamp") != 0,
            has_failed_condition: has_checked_conditions && !all.take::<bool>("ConditionResult"),
        })
    }

    /// How a unit last ended, as in `exit-code (status 3)`.
    pub(crate) async fn result(&self, path: &str) -> zbus::Result<String> {
        let mut all = PropertyMap::of(&call!(self, path, PROPERTIES, "GetAll", ("",))?)?;
        let result: String = all.take("Result");
        Ok(match all.take::<i32>("ExecMainStatus") {
            0 => result,
            status => format!("{result} (status {status})"),
        })
    }
}

/// Sets systemd's reason for refusing a call apart from a failure to reach it.
fn refusal(outcome: zbus::Result<()>) -> zbus::Result<Option<String>> {
    match outcome {
        Err(zbus::Error::MethodError(name, reason, _)) if !is_bus_failure(name.as_str()) => {
            Ok(Some(reason.unwrap_or_else(|| name.to_string())))
        }
        outcome => outcome.map(|()| None),
    }
}

fn is_bus_failure(error_name: &str) -> bool {
    error_name.strip_prefix("org.freedesktop.DBus.Error.").is_some_and(|name| BUS_FAILURES.contains(&name))
}

/// The reply to `GetAll`.
struct PropertyMap(HashMap<String, OwnedVariant>);

impl PropertyMap {
    fn of(reply: &Message) -> zbus::Result<Self> {
        reply.body().deserialize().map(Self)
    }

    /// A property that this kind of unit lacks has its type's default.
    fn take<T: TryFrom<OwnedVariant> + Default>(&mut self, name: &str) -> T {
        self.0.remove(name).and_then(|value| value.try_into().ok()).unwrap_or_default()
    }
}

/// This loop must wait for nothing else: a stream of signals that is not read holds up the connection's replies too.
async fn notify_watchers(mut signals: MessageStream, watchers: Watchers) {
    while let Some(Ok(signal)) = signals.next().await {
        if let Some(watcher) = signal.header().path().and_then(|path| watchers.lock().get(path.as_str()).cloned()) {
            watcher.send_replace(());
        }
    }
}
