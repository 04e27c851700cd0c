//! The supervisor's process: how it takes over its directory, serves one agent at a time, upgrades and ends.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit};

use crate::poller::{Poller, Source};
use crate::reaper;
use crate::tasks::Tasks;
use crate::wire::{self, Hello, HelloReply, Notice, Program, Request};

/// How long a supervisor without tasks waits for the agent that started it.
const AGENT_TIMEOUT: Duration = Duration::from_secs(10);
/// Starts that share one sync. The number bounds how long the first of them, and all output, is kept waiting.
const REQUESTS_PER_TURN_MAX: usize = 32;
const BUFFER_BYTES: usize = 64 << 10;

/// What becomes of the tasks when their agent is gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Orphans {
    /// They run on, for the next agent to adopt.
    Kept,
    /// For an agent whose data is temporary, after which no other could find them.
    Killed,
}

/// Runs the supervisor of `dir`. It forks, so call it before the process has a second thread.
///
/// The supervisor closes its standard error once it listens, or else writes the reason there.
pub fn main(dir: &Path, orphans: Orphans) -> ExitCode {
    match Server::open(dir, orphans).and_then(Server::run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            writeln!(io::stderr(), "{error}").ok();
            ExitCode::FAILURE
        }
    }
}

struct Server {
    dir: PathBuf,
    poller: Poller,
    listener: UnixListener,
    agent: Option<Agent>,
    /// Until when the first agent is waited for.
    agent_deadline: Option<Instant>,
    tasks: Tasks,
    /// The limit on open files that the supervisor was started with.
    files_limit: Rlimit,
    is_disk_failing: bool,
    orphans: Orphans,
}

/// The connection to the agent.
struct Agent {
    socket: UnixStream,
    phase: Phase,
    received: Vec<u8>,
    /// Whether `received` may hold a whole request.
    has_backlog: bool,
    unsent: Vec<u8>,
}

/// How far the connection to an agent has come.
enum Phase {
    AwaitingReply,
    Upgrading(Program),
    /// The agent is being sent every run on record.
    CatchingUp,
    Attached,
}

impl Server {
    fn open(dir: &Path, orphans: Orphans) -> io::Result<Self> {
        // After an upgrade the supervisor leads its session already.
        rustix::process::setsid().ok();
        crate::setup::reset_signals();
        // SAFETY: ignoring a signal installs no handler. With these ignored, a failed write is an error.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_IGN);
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        }
        let inherited = inherited_descriptors()?;
        let dir = dir.canonicalize()?;
        std::env::set_current_dir(&dir)?;
        lock()?;
        let files_limit = rustix::process::getrlimit(Resource::Nofile);
        raise_files_limit(files_limit);
        let poller = Poller::new()?;
        let tasks = Tasks::recover(&poller, files_limit)?;
        drop(inherited);
        fs::remove_file("socket").ok();
        let listener = UnixListener::bind("socket")?;
        listener.set_nonblocking(true)?;
        poller.watch(&listener, Source::Agent)?;
        let null = File::options().write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
        // Tasks can be held without a reaper, which is better than not holding them.
        reaper::interpose(&dir).ok();
        let agent_deadline = Some(Instant::now() + AGENT_TIMEOUT);
        Ok(Self {
            dir,
            poller,
            listener,
            agent: None,
            agent_deadline,
            tasks,
            files_limit,
            is_disk_failing: false,
            orphans,
        })
    }

    fn run(mut self) -> io::Result<()> {
        loop {
            self.commit();
            if self.report().is_err() {
                self.hang_up()?;
            }
            let is_idle = self.agent.is_none() && self.tasks.is_idle();
            let time_left = self.agent_deadline.and_then(|until| until.checked_duration_since(Instant::now()));
            if is_idle && time_left.is_none() {
                return Ok(());
            }
            let has_backlog = self.agent.as_ref().is_some_and(|agent| agent.has_backlog);
            let waits = [has_backlog.then_some(Duration::ZERO), time_left.filter(|_| is_idle), self.tasks.next_wake()];
            let ready = self.poller.wait(waits.into_iter().flatten().min())?;
            for source in &ready {
                if let &Source::Task(serial, kind) = source {
                    self.tasks.ready(&self.poller, serial, kind);
                }
            }
            self.tasks.collect_exits(&self.poller);
            if !has_backlog && !ready.contains(&Source::Agent) {
                // Enforce deadlines only once all that the agent has sent is read: it may have postponed one.
                self.tasks.enforce_deadlines(&self.poller);
            } else if self.handle_requests().is_err() {
                self.hang_up()?;
            }
        }
    }

    fn commit(&mut self) {
        let saved = self.tasks.commit(&self.poller);
        if let Err(error) = &saved
            && !self.is_disk_failing
            && let Some(agent) = &mut self.agent
            && matches!(agent.phase, Phase::Attached)
        {
            wire::encode(&mut agent.unsent, &Notice::Warning(error.to_string())).ok();
        }
        self.is_disk_failing = saved.is_err();
    }

    /// Takes one agent. The next waits in the listener's queue, and so learns the outcome of all this one's requests.
    fn accept(&mut self) -> io::Result<()> {
        let (socket, _) = self.listener.accept()?;
        if rustix::net::sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
            return Ok(());
        }
        socket.set_nonblocking(true)?;
        let mut unsent = Vec::new();
        wire::encode(&mut unsent, &Hello { version: wire::VERSION, build: fs::metadata("/proc/self/exe")?.into() })?;
        self.poller.watch(&socket, Source::Agent)?;
        self.poller.unwatch(&self.listener);
        self.agent =
            Some(Agent { socket, phase: Phase::AwaitingReply, received: Vec::new(), has_backlog: false, unsent });
        self.agent_deadline = None;
        Ok(())
    }

    fn hang_up(&mut self) -> io::Result<()> {
        let Some(agent) = self.agent.take() else { return Ok(()) };
        self.poller.unwatch(&agent.socket);
        if self.orphans == Orphans::Killed && matches!(agent.phase, Phase::Attached) {
            self.tasks.kill_all();
        }
        self.poller.watch(&self.listener, Source::Agent)
    }

    fn handle_requests(&mut self) -> io::Result<()> {
        let Some(agent) = &mut self.agent else { return self.accept() };
        if !std::mem::take(&mut agent.has_backlog) {
            agent.receive()?;
        }
        if let Phase::AwaitingReply = agent.phase {
            match wire::decode(&mut agent.received)? {
                None => return Ok(()),
                Some(HelloReply::Upgrade(program)) => agent.phase = Phase::Upgrading(program),
                Some(HelloReply::Attach) => {
                    agent.phase = Phase::CatchingUp;
                    self.tasks.report_all();
                }
            }
        }
        for _ in 0..REQUESTS_PER_TURN_MAX {
            match wire::decode(&mut agent.received)? {
                None => return Ok(()),
                Some(Request::Start(launch)) => self.tasks.start(&self.poller, &launch),
                Some(Request::Signal { key, attempt, signal }) => self.tasks.signal(&key, attempt, signal),
                Some(Request::SignalAll { key, attempt, signal }) => self.tasks.signal_all(&key, attempt, signal),
                Some(Request::Deadline { key, deadline: Some(deadline), commands }) => {
                    self.tasks.deadlines.set(key, deadline, commands);
                }
                Some(Request::Deadline { key, deadline: None, .. }) => self.tasks.deadlines.remove(&key),
                Some(Request::Forget { key }) => self.tasks.forget(key),
            }
        }
        agent.has_backlog = true;
        Ok(())
    }

    /// Reports each run that has changed. Changes merge while the agent is slow, so nothing piles up.
    fn report(&mut self) -> io::Result<()> {
        let Some(agent) = &mut self.agent else { return Ok(()) };
        match &agent.phase {
            Phase::Upgrading(program) if self.tasks.can_hand_over() => {
                let program = program.clone();
                return self.upgrade(&program).map(|never| match never {});
            }
            Phase::AwaitingReply | Phase::Upgrading(_) => {}
            Phase::CatchingUp | Phase::Attached => {
                if let Some(warning) = self.tasks.warning.take() {
                    wire::encode(&mut agent.unsent, &Notice::Warning(warning))?;
                }
                while agent.unsent.len() < BUFFER_BYTES
                    && let Some(key) = self.tasks.unreported.pop_first()
                {
                    if let Some(run) = self.tasks.run(&key).cloned() {
                        wire::encode(&mut agent.unsent, &Notice::Run(key, run))?;
                    }
                }
            }
        }
        if matches!(agent.phase, Phase::CatchingUp) && self.tasks.unreported.is_empty() {
            wire::encode(&mut agent.unsent, &Notice::CaughtUp)?;
            agent.phase = Phase::Attached;
        }
        agent.send()?;
        let has_more = matches!(agent.phase, Phase::CatchingUp | Phase::Attached) && !self.tasks.unreported.is_empty();
        self.poller.watch_writes(&agent.socket, Source::Agent, has_more || !agent.unsent.is_empty())
    }

    /// Replaces the program by `exec`, so that the tasks stay this process's children. Returns only if that fails.
    fn upgrade(&mut self, program: &Program) -> io::Result<Infallible> {
        self.agent_deadline = Some(Instant::now() + AGENT_TIMEOUT);
        if self.is_disk_failing {
            return Err(io::Error::other("what could not be recorded would be lost"));
        }
        self.tasks.keep_fifos_across_exec();
        rustix::process::setrlimit(Resource::Nofile, self.files_limit).ok();
        let error = Command::new(&program.path).args(&program.args).arg(&self.dir).exec();
        raise_files_limit(self.files_limit);
        // SAFETY: ignoring a signal installs no handler. The failed `exec` has put the default back.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        Err(error)
    }
}

impl Agent {
    fn receive(&mut self) -> io::Result<()> {
        let mut chunk = [0; BUFFER_BYTES];
        match self.socket.read(&mut chunk) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(length) => self.received.extend(&chunk[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        if !self.unsent.is_empty() {
            match self.socket.write(&self.unsent) {
                Ok(length) => drop(self.unsent.drain(..length)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Raises the limit as far as it goes, since each task takes five descriptors.
fn raise_files_limit(limit: Rlimit) {
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

/// Makes this the only supervisor of the current directory. The lock is kept as standard input, to last through an upgrade.
fn lock() -> io::Result<()> {
    let file = File::options().create(true).append(true).mode(0o600).open("lock")?;
    let lock = file.metadata()?;
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata()?;
    let is_held_already = lock.dev() == stdin.dev() && lock.ino() == stdin.ino();
    if !is_held_already {
        file.try_lock().map_err(|error| io::Error::other(format!("another keeper holds the folder: {error}")))?;
        rustix::stdio::dup2_stdin(&file)?;
    }
    Ok(())
}

/// What the agent's own parent left open, or the FIFOs of the supervisor that this one replaces.
fn inherited_descriptors() -> io::Result<Vec<OwnedFd>> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let numbers: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).filter(|&fd| fd > 2).collect();
    // The listing's own descriptor is among them, and is closed by now.
    let open = numbers.into_iter().filter(|fd| fs::symlink_metadata(format!("/proc/self/fd/{fd}")).is_ok());
    // SAFETY: these descriptors are open, and nothing in this process has opened a descriptor yet, so they have no other owner.
    Ok(open.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect())
}
