//! The agent's side: starts a supervisor when there is none, and hides its deaths and upgrades from the caller.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc, watch};

use crate::deadline::{Deadline, StopCommands};
use crate::run::{Ended, Exit, Launch, Run};
use crate::wire::{self, Build, Hello, HelloReply, Notice, Program, Request};

const REQUESTS_QUEUED_MAX: usize = 64;
const RETRY_MIN: Duration = Duration::from_millis(2);
const RETRY_MAX: Duration = Duration::from_secs(5);
/// Failures are not reported until the delay is past this, since there is always a gap between two supervisors.
const RETRY_QUIET: Duration = Duration::from_millis(500);

/// The state of the connection to the supervisor.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ConnectionState {
    Connecting,
    /// Every run on record is known. The number differs for each connection.
    Up(u64),
    /// No supervisor can be started or reached, for this reason. The agent keeps trying.
    Failing(String),
}

/// A node's supervisor. Calls wait while there is none. When the last clone is dropped the tasks carry on.
#[derive(Clone)]
pub struct Supervisor {
    requests: mpsc::Sender<Vec<u8>>,
    state: watch::Receiver<ConnectionState>,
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
    /// The keys whose entries the supervisor has yet to be sent.
    unsent: BTreeSet<String>,
}

impl Deadlines {
    fn edit(&self, edit: impl FnOnce(&mut DeadlineTable)) {
        let mut table = self.table.lock();
        edit(&mut table);
        if !table.unsent.is_empty() {
            self.changed.notify_one();
        }
    }

    /// The requests that bring the supervisor up to date.
    fn take_unsent(&self) -> io::Result<Vec<u8>> {
        let mut table = self.table.lock();
        let mut bytes = Vec::new();
        while let Some(key) = table.unsent.pop_first() {
            let deadline = table.deadlines.get(&key).copied();
            let commands = table.commands.get(&key).cloned();
            wire::encode(&mut bytes, &Request::Deadline { key, deadline, commands })?;
        }
        Ok(bytes)
    }
}

/// The latest run of each task, by its key.
#[derive(Clone, Default)]
struct Runs(Arc<Mutex<HashMap<String, watch::Sender<Option<Run>>>>>);

impl Runs {
    fn sender(&self, key: &str) -> watch::Sender<Option<Run>> {
        self.0.lock().entry(key.to_owned()).or_default().clone()
    }
}

impl Supervisor {
    /// Connects in the background to the supervisor of `dir`, which is made private to this user if it is new.
    pub fn attach(dir: &Path, program: Program) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let (requests, queue) = mpsc::channel(REQUESTS_QUEUED_MAX);
        let (state_sender, state) = watch::channel(ConnectionState::Connecting);
        let runs = Runs::default();
        let deadlines = Arc::<Deadlines>::default();
        let connector = Connector {
            dir: dir.canonicalize()?,
            program,
            state: state_sender,
            runs: runs.clone(),
            deadlines: deadlines.clone(),
            upgrade_asked: false,
        };
        tokio::spawn(connector.run(queue));
        Ok(Self { requests, state, runs, deadlines })
    }

    /// Follows the state of the connection.
    pub fn connection_state(&self) -> watch::Receiver<ConnectionState> {
        self.state.clone()
    }

    /// The keys of all runs on record.
    pub async fn keys(&self) -> Vec<String> {
        self.connected().await;
        self.runs.0.lock().iter().filter(|(_, run)| run.borrow().is_some()).map(|(key, _)| key.clone()).collect()
    }

    /// Follows the latest run of a task; `None` while there has been none.
    pub async fn watch(&self, key: &str) -> watch::Receiver<Option<Run>> {
        self.connected().await;
        self.runs.sender(key).subscribe()
    }

    /// Makes the attempt unless it, or a later one, has been made, or an earlier one still runs. Returns the task's
    /// latest run, once that has started or ended.
    pub async fn start(&self, launch: Launch) -> Run {
        let attempt = launch.attempt;
        let mut run = self.watch(&launch.key).await;
        let request = match encoded(&Request::Start(Box::new(launch))) {
            Ok(request) => request,
            Err(error) => {
                let ended = Ended::now(Exit::NotStarted(error.to_string()));
                return Run { attempt, started: None, ended: Some(ended), log_error: None, limit_error: None };
            }
        };
        let is_decided = |run: &Run| match run.ended {
            Some(_) => run.attempt >= attempt,
            None => run.started.is_some(),
        };
        self.send_until(&request, &mut run, is_decided).await
    }

    /// Signals the main process of an attempt. A supervisor that dies at this moment may not pass it on.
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
            if before != deadline {
                table.unsent.insert(key.to_owned());
            }
        });
    }

    /// Says how to stop a task that is not the supervisor's child, should it have a deadline.
    pub fn set_stop_commands(&self, key: &str, commands: Option<StopCommands>) {
        self.deadlines.edit(|table| {
            match commands {
                Some(commands) => table.commands.insert(key.to_owned(), Box::new(commands)),
                None => table.commands.remove(key),
            };
            if table.deadlines.contains_key(key) {
                table.unsent.insert(key.to_owned());
            }
        });
    }

    /// Kills every process of a task, and returns once they are gone.
    pub async fn kill(&self, key: &str) {
        let mut run = self.watch(key).await;
        let Some(attempt) = run.borrow().as_ref().map(|run| run.attempt) else { return };
        if let Ok(request) = encoded(&Request::Signal { key: key.to_owned(), attempt, signal: libc::SIGKILL }) {
            self.send_until(&request, &mut run, |run| run.ended.is_some() || run.attempt > attempt).await;
        }
    }

    /// Kills what is left of a task and drops its record. After this, any attempt of it can be made again.
    pub async fn forget(&self, key: &str) {
        self.kill(key).await;
        self.runs.0.lock().remove(key);
        self.send(&Request::Forget { key: key.to_owned() }).await;
    }

    async fn connected(&self) -> watch::Receiver<ConnectionState> {
        let mut state = self.connection_state();
        state.wait_for(|state| matches!(state, ConnectionState::Up(_))).await.ok();
        state
    }

    async fn send(&self, request: &Request) {
        if let Ok(request) = encoded(request) {
            self.requests.send(request).await.ok();
        }
    }

    /// Sends a request, and again to each new supervisor, until the run is `done`.
    async fn send_until(
        &self,
        request: &[u8],
        run: &mut watch::Receiver<Option<Run>>,
        done: impl Fn(&Run) -> bool,
    ) -> Run {
        let repeat = async {
            loop {
                let mut state = self.connected().await;
                if self.requests.send(request.to_vec()).await.is_err() || state.changed().await.is_err() {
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

async fn receive<T: DeserializeOwned>(
    socket: &mut (impl AsyncRead + Unpin),
    buffer: &mut Vec<u8>,
) -> Result<T, ConnectionError> {
    loop {
        if let Some(message) = wire::decode(buffer)? {
            return Ok(message);
        }
        buffer.reserve(4096);
        if socket.read_buf(buffer).await? == 0 {
            return Err(ConnectionError::Closed);
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum ConnectionError {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The new process has given up, and said why.
    #[error("{stderr}")]
    NotStarted { stderr: String },
    #[error("it speaks version {found}, and this agent speaks {}", wire::VERSION)]
    Version { found: u32 },
    #[error("the keeper went away")]
    Closed,
}

/// Keeps a connection to a supervisor, and starts one when there is none.
struct Connector {
    dir: PathBuf,
    program: Program,
    state: watch::Sender<ConnectionState>,
    runs: Runs,
    deadlines: Arc<Deadlines>,
    upgrade_asked: bool,
}

impl Connector {
    async fn run(mut self, mut queue: mpsc::Receiver<Vec<u8>>) {
        let mut delay = RETRY_MIN;
        for connection in 0.. {
            let Err(error) = self.serve_connection(connection, &mut queue).await else { return };
            if matches!(*self.state.borrow(), ConnectionState::Up(_)) {
                tracing::warn!("lost the keeper, and is starting another: {error}");
                delay = RETRY_MIN;
            }
            let state = if delay > RETRY_QUIET {
                ConnectionState::Failing(error.to_string())
            } else {
                ConnectionState::Connecting
            };
            if self.state.send_replace(state.clone()) != state && state != ConnectionState::Connecting {
                tracing::error!("cannot start the keeper in {}: {error}", self.dir.display());
            }
            tokio::time::sleep(delay).await;
            delay = RETRY_MAX.min(delay * 2);
            if queue.is_closed() {
                return;
            }
        }
    }

    /// Serves one connection. Returns without an error once every handle has been dropped.
    async fn serve_connection(
        &mut self,
        connection: u64,
        queue: &mut mpsc::Receiver<Vec<u8>>,
    ) -> Result<(), ConnectionError> {
        let (mut reader, mut writer) = self.connect().await?.into_split();
        let mut buffer = Vec::new();
        let hello: Hello = receive(&mut reader, &mut buffer).await?;
        writer.write_all(&encoded(&self.reply_to(&hello)?)?).await?;
        self.deadlines.edit(|table| table.unsent.extend(table.deadlines.keys().cloned()));
        let send_requests = async {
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
        let receive_notices = async {
            loop {
                match receive(&mut reader, &mut buffer).await? {
                    Notice::Run(key, run) => drop(self.runs.sender(&key).send_replace(Some(run))),
                    Notice::CaughtUp => drop(self.state.send_replace(ConnectionState::Up(connection))),
                    Notice::Warning(text) => tracing::warn!("the keeper says: {text}"),
                }
            }
        };
        tokio::select! {
            outcome = send_requests => outcome,
            outcome = receive_notices => outcome,
        }
    }

    fn reply_to(&mut self, hello: &Hello) -> Result<HelloReply, ConnectionError> {
        let differs = fs::metadata(&self.program.path).is_ok_and(|file| Build::from(file) != hello.build);
        // Ask only once: the program may be a wrapper, and an older supervisor that speaks this version will do.
        if differs && !std::mem::replace(&mut self.upgrade_asked, true) {
            return Ok(HelloReply::Upgrade(self.program.clone()));
        }
        if hello.version != wire::VERSION {
            self.upgrade_asked = false;
            return Err(ConnectionError::Version { found: hello.version });
        }
        Ok(HelloReply::Attach)
    }

    async fn connect(&self) -> Result<UnixStream, ConnectionError> {
        let dir = File::open(&self.dir)?;
        if let Ok(socket) = UnixStream::connect(wire::socket_path(&dir)).await {
            return Ok(socket);
        }
        let stderr = self.spawn().await?;
        let socket = UnixStream::connect(wire::socket_path(&dir)).await;
        socket.map_err(|error| if stderr.is_empty() { error.into() } else { ConnectionError::NotStarted { stderr } })
    }

    /// Returns when the new supervisor listens or has given up, with what it wrote to its standard error.
    async fn spawn(&self) -> io::Result<String> {
        let mut command = tokio::process::Command::new(&self.program.path);
        command.args(&self.program.args).arg(&self.dir).env_clear();
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let mut stderr_text = String::new();
        if let Some(stderr) = child.stderr.take() {
            stderr.take(4096).read_to_string(&mut stderr_text).await?;
        }
        tokio::spawn(async move { child.wait().await });
        Ok(stderr_text.trim().to_owned())
    }
}
