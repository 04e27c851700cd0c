//! The supervisor's process: how it takes up its folder, serves one agent at a time, upgrades and ends.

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
use crate::wire::{self, Greeting, Hello, Notice, Program, Request};

/// How long a supervisor without tasks waits for the agent that started it.
const PATIENCE: Duration = Duration::from_secs(10);
/// Starts that share one sync. It bounds how long the first of them, and all output, is kept waiting.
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
/// Its standard error is closed once it listens, and tells why if it cannot.
pub fn main(dir: &Path, orphans: Orphans) -> ExitCode {
    match Supervisor::open(dir, orphans).and_then(Supervisor::run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            writeln!(io::stderr(), "{error}").ok();
            ExitCode::FAILURE
        }
    }
}

struct Supervisor {
    dir: PathBuf,
    poller: Poller,
    listener: UnixListener,
    agent: Option<Agent>,
    /// Until when the first agent is waited for.
    expecting: Option<Instant>,
    tasks: Tasks,
    /// The limit on open files that the supervisor was started with.
    files_limit: Rlimit,
    disk_failing: bool,
    orphans: Orphans,
}

struct Agent {
    socket: UnixStream,
    stage: Stage,
    received: Vec<u8>,
    /// Whether `received` may hold a whole request.
    backlog: bool,
    unsent: Vec<u8>,
}

enum Stage {
    Greeting,
    Upgrading(Program),
    CatchingUp,
    Attached,
}

impl Supervisor {
    fn open(dir: &Path, orphans: Orphans) -> io::Result<Self> {
        // After an upgrade the supervisor leads its session already.
        rustix::process::setsid().ok();
        crate::entry::reset_signals();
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
        let expecting = Some(Instant::now() + PATIENCE);
        Ok(Self { dir, poller, listener, agent: None, expecting, tasks, files_limit, disk_failing: false, orphans })
    }

    fn run(mut self) -> io::Result<()> {
        loop {
            self.commit();
            if self.tell().is_err() {
                self.hang_up()?;
            }
            let alone = self.agent.is_none() && self.tasks.is_idle();
            let patience = self.expecting.and_then(|until| until.checked_duration_since(Instant::now()));
            if alone && patience.is_none() {
                return Ok(());
            }
            let backlog = self.agent.as_ref().is_some_and(|agent| agent.backlog);
            let waits = [backlog.then_some(Duration::ZERO), patience.filter(|_| alone), self.tasks.next_wake()];
            let ready = self.poller.wait(waits.into_iter().flatten().min())?;
            for source in &ready {
                if let &Source::Task(serial, part) = source {
                    self.tasks.ready(&self.poller, serial, part);
                }
            }
            self.tasks.collect_exits(&self.poller);
            if !backlog && !ready.contains(&Source::Agent) {
                // All that the agent has sent is read first, because it may postpone a deadline.
                self.tasks.enforce_deadlines(&self.poller);
            } else if self.listen().is_err() {
                self.hang_up()?;
            }
        }
    }

    fn commit(&mut self) {
        let saved = self.tasks.commit(&self.poller);
        if let (Err(error), false, Some(agent)) = (&saved, self.disk_failing, &mut self.agent)
            && matches!(agent.stage, Stage::Attached)
        {
            wire::encode(&mut agent.unsent, &Notice::Warning(error.to_string())).ok();
        }
        self.disk_failing = saved.is_err();
    }

    /// The next agent waits in the listener's queue until this one is gone, and so hears of all that it asked for.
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
        self.agent = Some(Agent { socket, stage: Stage::Greeting, received: Vec::new(), backlog: false, unsent });
        self.expecting = None;
        Ok(())
    }

    fn hang_up(&mut self) -> io::Result<()> {
        let Some(agent) = self.agent.take() else { return Ok(()) };
        self.poller.unwatch(&agent.socket);
        if self.orphans == Orphans::Killed && matches!(agent.stage, Stage::Attached) {
            self.tasks.kill_all();
        }
        self.poller.watch(&self.listener, Source::Agent)
    }

    fn listen(&mut self) -> io::Result<()> {
        let Some(agent) = &mut self.agent else { return self.accept() };
        if !std::mem::take(&mut agent.backlog) {
            agent.receive()?;
        }
        if let Stage::Greeting = agent.stage {
            match wire::decode(&mut agent.received)? {
                None => return Ok(()),
                Some(Greeting::Upgrade(program)) => agent.stage = Stage::Upgrading(program),
                Some(Greeting::Attach) => {
                    agent.stage = Stage::CatchingUp;
                    self.tasks.tell_all();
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
        agent.backlog = true;
        Ok(())
    }

    /// Tells the agent the latest of each run that changed. Changes merge while it is slow, so nothing piles up.
    fn tell(&mut self) -> io::Result<()> {
        let Some(agent) = &mut self.agent else { return Ok(()) };
        match &agent.stage {
            Stage::Upgrading(program) if self.tasks.can_hand_over() => {
                let program = program.clone();
                return self.upgrade(&program).map(|never| match never {});
            }
            Stage::Greeting | Stage::Upgrading(_) => {}
            Stage::CatchingUp | Stage::Attached => {
                if let Some(warning) = self.tasks.warning.take() {
                    wire::encode(&mut agent.unsent, &Notice::Warning(warning))?;
                }
                while agent.unsent.len() < BUFFER_BYTES
                    && let Some(key) = self.tasks.untold.pop_first()
                {
                    if let Some(run) = self.tasks.run(&key).cloned() {
                        wire::encode(&mut agent.unsent, &Notice::Run(key, run))?;
                    }
                }
            }
        }
        if matches!(agent.stage, Stage::CatchingUp) && self.tasks.untold.is_empty() {
            wire::encode(&mut agent.unsent, &Notice::CaughtUp)?;
            agent.stage = Stage::Attached;
        }
        agent.send()?;
        let telling = matches!(agent.stage, Stage::CatchingUp | Stage::Attached) && !self.tasks.untold.is_empty();
        self.poller.watch_writes(&agent.socket, Source::Agent, telling || !agent.unsent.is_empty())
    }

    /// The process stays the same, so its children stay its own. Returns only if it failed, and then carries on.
    fn upgrade(&mut self, program: &Program) -> io::Result<Infallible> {
        self.expecting = Some(Instant::now() + PATIENCE);
        if self.disk_failing {
            return Err(io::Error::other("what could not be recorded would be lost"));
        }
        self.tasks.bequeath();
        rustix::process::setrlimit(Resource::Nofile, self.files_limit).ok();
        let error = Command::new(&program.path).args(&program.args).arg(&self.dir).exec();
        raise_files_limit(self.files_limit);
        // SAFETY: as in `open`. The attempt has put the default back.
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

/// Each task takes five descriptors.
fn raise_files_limit(limit: Rlimit) {
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

/// Makes this the only supervisor of the current folder. The lock is kept as standard input, to last through an upgrade.
fn lock() -> io::Result<()> {
    let file = File::options().create(true).append(true).mode(0o600).open("lock")?;
    let (wanted, stdin) = (file.metadata()?, File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata()?);
    if (wanted.dev(), wanted.ino()) != (stdin.dev(), stdin.ino()) {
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
    // SAFETY: they are open, and nothing in this process has opened a descriptor yet, so they have no other owner.
    Ok(open.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect())
}
