//! The agent's side: starts a supervisor when there is none, and hides its deaths and upgrades from the caller.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc, watch};

use crate::deadline::{Deadline, StopCommands};
use crate::run::{Ended, Exit, Launch, Run};
use crate::wire::{self, Build, Greeting, Hello, Notice, Program, Request};

const REQUESTS_QUEUED_MAX: usize = 64;
const RETRY_MIN: Duration = Duration::from_millis(2);
const RETRY_MAX: Duration = Duration::from_secs(5);
/// Failures up to this delay are the ordinary gap between two supervisors.
const RETRY_QUIET: Duration = Duration::from_millis(500);

/// The state of the connection to the supervisor.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ConnectionState {
    Connecting,
    /// Every run on record is known. The number differs for each connection.
    Up(u64),
    /// No supervisor can be had, for this reason. Attempts go on.
    Failing(String),
}

/// A node's supervisor. Calls wait while there is none. When the last clone is dropped the tasks carry on.
#[derive(Clone)]
pub struct Supervisor {
    requests: mpsc::Sender<Vec<u8>>,
    link: watch::Receiver<ConnectionState>,
    runs: Runs,
    deadlines: Arc<Deadlines>,
}

/// The latest deadline of each task. Each supervisor is sent all of them, and a change before any later request.
#[derive(Default)]
struct Deadlines {
    table: Mutex<DeadlineTable>,
    changed: Notify,
}

#[derive(Default)]
struct DeadlineTable {
    deadlines: HashMap<String, Deadline>,
    commands: HashMap<String, Box<StopCommands>>,
    unsent: BTreeSet<String>,
}

impl Deadlines {
    fn edit(&self, edit: impl FnOnce(&mut DeadlineTable)) {
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        edit(&mut table);
        if !table.unsent.is_empty() {
            self.changed.notify_one();
        }
    }

    /// The requests that bring the supervisor up to date.
    fn take_unsent(&self) -> io::Result<Vec<u8>> {
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let mut bytes = Vec::new();
        while let Some(key) = table.unsent.pop_first() {
            let deadline = table.deadlines.get(&key).copied();
            let commands = table.commands.get(&key).cloned();
            wire::encode(&mut bytes, &Request::Deadline { key, deadline, commands })?;
        }
        Ok(bytes)
    }
}

#[derive(Clone, Default)]
struct Runs(Arc<Mutex<HashMap<String, watch::Sender<Option<Run>>>>>);

impl Runs {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, watch::Sender<Option<Run>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn slot(&self, key: &str) -> watch::Sender<Option<Run>> {
        self.lock().entry(key.to_owned()).or_default().clone()
    }
}

impl Supervisor {
    /// Connects in the background to the supervisor of `dir`, which is made private to this user if it is new.
    pub fn attach(dir: &Path, program: Program) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let (requests, queue) = mpsc::channel(REQUESTS_QUEUED_MAX);
        let (announce, link) = watch::channel(ConnectionState::Connecting);
        let runs = Runs::default();
        let deadlines = Arc::<Deadlines>::default();
        let connector = Connector {
            dir: dir.canonicalize()?,
            program,
            announce,
            runs: runs.clone(),
            deadlines: deadlines.clone(),
            upgrade_asked: false,
        };
        tokio::spawn(connector.run(queue));
        Ok(Self { requests, link, runs, deadlines })
    }

    pub fn link(&self) -> watch::Receiver<ConnectionState> {
        self.link.clone()
    }

    /// The keys of all runs on record.
    pub async fn keys(&self) -> Vec<String> {
        self.connected().await;
        self.runs.lock().iter().filter(|(_, run)| run.borrow().is_some()).map(|(key, _)| key.clone()).collect()
    }

    /// Follows the latest run of a task; `None` while there has been none.
    pub async fn watch(&self, key: &str) -> watch::Receiver<Option<Run>> {
        self.connected().await;
        self.runs.slot(key).subscribe()
    }

    /// Makes the attempt unless it, or a later one, has been made, or an earlier one still runs. Returns the task's
    /// latest run, once that has started or ended.
    pub async fn start(&self, launch: Launch) -> Run {
        let (attempt, mut run) = (launch.attempt, self.watch(&launch.key).await);
        let request = match encoded(&Request::Start(Box::new(launch))) {
            Ok(request) => request,
            Err(error) => {
                let ended = Ended::now(Exit::NotStarted(error.to_string()));
                return Run { attempt, started: None, ended: Some(ended), dropping: None };
            }
        };
        let settled = |run: &Run| match run.ended {
            Some(_) => run.attempt >= attempt,
            None => run.started.is_some(),
        };
        self.insist(&request, &mut run, settled).await
    }

    /// Signals the first process of an attempt. A supervisor that dies at this moment may not pass it on.
    pub async fn signal(&self, key: &str, attempt: u64, signal: i32) {
        self.send(&Request::Signal { key: key.to_owned(), attempt, signal }).await;
    }

    /// Signals every process of an attempt, which then lasts until they have all ended or it is killed.
    pub async fn signal_all(&self, key: &str, attempt: u64, signal: i32) {
        self.send(&Request::SignalAll { key: key.to_owned(), attempt, signal }).await;
    }

    /// Has the supervisor stop a task at a time, even if this agent is gone by then. `None` takes that back.
    pub fn set_deadline(&self, key: &str, deadline: Option<Deadline>) {
        self.deadlines.edit(|table| {
            let before = match deadline {
                Some(deadline) => table.deadlines.insert(key.to_owned(), deadline),
                None => table.deadlines.remove(key),
            };
            table.unsent.extend((before != deadline).then(|| key.to_owned()));
        });
    }

    /// Says how to stop a task that is not the supervisor's child, should it have a deadline.
    pub fn set_stop_commands(&self, key: &str, commands: Option<StopCommands>) {
        self.deadlines.edit(|table| {
            match commands {
                Some(commands) => table.commands.insert(key.to_owned(), Box::new(commands)),
                None => table.commands.remove(key),
            };
            table.unsent.extend(table.deadlines.contains_key(key).then(|| key.to_owned()));
        });
    }

    /// Kills every process of a task, and returns once they are gone.
    pub async fn kill(&self, key: &str) {
        let mut run = self.watch(key).await;
        let Some(attempt) = run.borrow().as_ref().map(|run| run.attempt) else { return };
        if let Ok(request) = encoded(&Request::Signal { key: key.to_owned(), attempt, signal: libc::SIGKILL }) {
            self.insist(&request, &mut run, |run| run.ended.is_some() || run.attempt > attempt).await;
        }
    }

    /// Kills what is left of a task and drops its record. After this, any attempt of it can be made again.
    pub async fn forget(&self, key: &str) {
        self.kill(key).await;
        self.runs.lock().remove(key);
        self.send(&Request::Forget { key: key.to_owned() }).await;
    }

    async fn connected(&self) -> watch::Receiver<ConnectionState> {
        let mut link = self.link();
        link.wait_for(|link| matches!(link, ConnectionState::Up(_))).await.ok();
        link
    }

    async fn send(&self, request: &Request) {
        if let Ok(request) = encoded(request) {
            self.requests.send(request).await.ok();
        }
    }

    /// Sends a request to each supervisor in turn, until the run is `done`.
    async fn insist(&self, request: &[u8], run: &mut watch::Receiver<Option<Run>>, done: impl Fn(&Run) -> bool) -> Run {
        let repeat = async {
            loop {
                let mut link = self.connected().await;
                if self.requests.send(request.to_vec()).await.is_err() || link.changed().await.is_err() {
                    return;
                }
            }
        };
        let answer = async { run.wait_for(|run| run.as_ref().is_some_and(&done)).await.ok()?.clone() };
        tokio::select! {
            biased;
            Some(run) = answer => run,
            // The connector ends only with the runtime.
            () = repeat => std::future::pending().await,
        }
    }
}

fn encoded(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    wire::encode(&mut bytes, message).map(|()| bytes)
}

async fn receive<T: DeserializeOwned>(socket: &mut (impl AsyncRead + Unpin), buffer: &mut Vec<u8>) -> io::Result<T> {
    loop {
        if let Some(message) = wire::decode(buffer)? {
            return Ok(message);
        }
        buffer.reserve(4096);
        if socket.read_buf(buffer).await? == 0 {
            return Err(io::Error::other("the keeper went away"));
        }
    }
}

struct Connector {
    dir: PathBuf,
    program: Program,
    announce: watch::Sender<ConnectionState>,
    runs: Runs,
    deadlines: Arc<Deadlines>,
    upgrade_asked: bool,
}

impl Connector {
    async fn run(mut self, mut queue: mpsc::Receiver<Vec<u8>>) {
        let mut delay = RETRY_MIN;
        for connection in 0.. {
            let Err(error) = self.converse(connection, &mut queue).await else { return };
            if matches!(*self.announce.borrow(), ConnectionState::Up(_)) {
                tracing::warn!("lost the keeper, and is starting another: {error}");
                delay = RETRY_MIN;
            }
            let link = if delay > RETRY_QUIET {
                ConnectionState::Failing(error.to_string())
            } else {
                ConnectionState::Connecting
            };
            if self.announce.send_replace(link.clone()) != link && link != ConnectionState::Connecting {
                tracing::error!("cannot start the keeper in {}: {error}", self.dir.display());
            }
            tokio::time::sleep(delay).await;
            delay = RETRY_MAX.min(delay * 2);
            if queue.is_closed() {
                return;
            }
        }
    }

    /// Serves one connection. Returns without an error once nobody is left to serve.
    async fn converse(&mut self, connection: u64, queue: &mut mpsc::Receiver<Vec<u8>>) -> io::Result<()> {
        let (mut reader, mut writer) = self.connect().await?.into_split();
        let mut buffer = Vec::new();
        let hello: Hello = receive(&mut reader, &mut buffer).await?;
        writer.write_all(&encoded(&self.greet(&hello)?)?).await?;
        self.deadlines.edit(|table| table.unsent.extend(table.deadlines.keys().cloned()));
        let ask = async {
            loop {
                let request = tokio::select! {
                    request = queue.recv() => request,
                    () = self.deadlines.changed.notified() => Some(Vec::new()),
                };
                writer.write_all(&self.deadlines.take_unsent()?).await?;
                let Some(request) = request else { return Ok(()) };
                writer.write_all(&request).await?;
            }
        };
        let hear = async {
            loop {
                match receive(&mut reader, &mut buffer).await? {
                    Notice::Run(key, run) => drop(self.runs.slot(&key).send_replace(Some(run))),
                    Notice::CaughtUp => drop(self.announce.send_replace(ConnectionState::Up(connection))),
                    Notice::Warning(text) => tracing::warn!("the keeper says: {text}"),
                }
            }
        };
        tokio::select! {
            outcome = ask => outcome,
            outcome = hear => outcome,
        }
    }

    fn greet(&mut self, hello: &Hello) -> io::Result<Greeting> {
        let differs = fs::metadata(&self.program.path).is_ok_and(|file| Build::from(file) != hello.build);
        // Asked once only: the program may be a wrapper, and an older supervisor that speaks our version will do.
        if differs && !std::mem::replace(&mut self.upgrade_asked, true) {
            return Ok(Greeting::Upgrade(self.program.clone()));
        }
        if hello.version != wire::VERSION {
            self.upgrade_asked = false;
            let (theirs, ours) = (hello.version, wire::VERSION);
            return Err(io::Error::other(format!("it speaks version {theirs}, and this agent speaks {ours}")));
        }
        Ok(Greeting::Attach)
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        let dir = File::open(&self.dir)?;
        if let Ok(socket) = UnixStream::connect(wire::socket_path(&dir)).await {
            return Ok(socket);
        }
        let complaint = self.spawn().await?;
        let socket = UnixStream::connect(wire::socket_path(&dir)).await;
        socket.map_err(|error| if complaint.is_empty() { error } else { io::Error::other(complaint) })
    }

    /// Returns when the new supervisor listens or has given up, with what it said.
    async fn spawn(&self) -> io::Result<String> {
        let mut command = tokio::process::Command::new(&self.program.path);
        command.args(&self.program.args).arg(&self.dir).env_clear();
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let mut complaint = String::new();
        if let Some(stderr) = child.stderr.take() {
            stderr.take(4096).read_to_string(&mut complaint).await?;
        }
        tokio::spawn(async move { child.wait().await });
        Ok(complaint.trim().to_owned())
    }
}
