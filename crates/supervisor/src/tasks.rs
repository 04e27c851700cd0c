//! The supervisor's tasks: each one's record on disk and, until it ends, its processes and output.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::io::FdFlags;
use rustix::process::{Rlimit, Signal};
use serde::{Deserialize, Serialize};

use crate::deadline::{Deadlines, Due, uptime};
use crate::exit_file;
use crate::journal::{Journal, JournalError};
use crate::output::{self, Output, STREAMS};
use crate::poller::{Part, Poller, SERIALS, Source};
use crate::process::{self, Identity};
use crate::run::{Command, Ended, Exit, Launch, Logs, Run, Started};
use crate::sandbox::{self, Bounds, Limiter};
use crate::spawn::{self, Gate};
use crate::tracker::{Fences, ProcessTracker};

const FORMAT: u32 = 1;
/// Kernels before 6.9 do not announce that another process has reaped a child, so the supervisor looks this often.
const REAPING_POLL: Duration = Duration::from_millis(5);
/// The init of a container may never reap.
const REAPING_WAIT_MAX: Duration = Duration::from_secs(5);
/// The supervisor's waits stand still during a suspend, and deadlines do not.
const DEADLINE_POLL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Record {
    run: Run,
    /// What a later supervisor needs in order to take over. It is there until the run ends.
    held: Option<Held>,
}

#[derive(Serialize, Deserialize)]
struct Held {
    serial: u64,
    first: Identity,
    fence: ProcessTracker,
    #[serde(default)]
    bounds: Bounds,
    /// The signal in whose place it has been killed.
    #[serde(default)]
    killed_for: Option<i32>,
    /// Whether all its processes have been asked to end, so that the others are waited for and not killed.
    #[serde(default)]
    is_winding_down: bool,
    /// Whether the supervisor has signalled it at its deadline.
    #[serde(default)]
    is_expired: bool,
    logs: Option<Logs>,
    /// Set when the first process has ended, while others remain.
    exit: Option<Exit>,
}

/// The descriptors of a run that has not ended.
struct Live {
    key: String,
    gate: Option<Gate>,
    /// The first process; after it, whichever other one is being waited for.
    process: Option<OwnedFd>,
    outputs: [Option<Output>; 2],
}

/// A first process that has exited, and whose status another parent has yet to collect.
struct Zombie {
    serial: u64,
    process: OwnedFd,
    since: Instant,
}

pub(crate) struct Tasks {
    journal: Journal,
    records: BTreeMap<String, Record>,
    live: HashMap<u64, Live>,
    fences: Fences,
    limiter: Limiter,
    has_warned_of_limits: bool,
    /// What the agent has yet to put in its log.
    pub warning: Option<String>,
    boot: String,
    files_limit: Rlimit,
    /// Forked, and waiting for their records to be durable.
    gated: Vec<u64>,
    zombies: Vec<Zombie>,
    /// Children whose exits are not yet in the journal.
    unreaped: Vec<OwnedFd>,
    /// Runs whose ends are not yet in the journal. Until then the next supervisor would need their files and cgroups.
    spent: Vec<Held>,
    pub deadlines: Deadlines,
    /// Keys whose records changed since the last commit, or could not be written then.
    unsaved: BTreeSet<String>,
    /// Whether a start or an end has been written since the last sync.
    must_sync: bool,
    /// Keys whose runs changed since the agent was last told.
    pub untold: BTreeSet<String>,
}

impl Tasks {
    /// Takes over whatever an earlier supervisor left in the current folder.
    pub(crate) fn recover(poller: &Poller, files_limit: Rlimit) -> io::Result<Self> {
        let journal = Journal::open(Path::new("./journal"), FORMAT).map_err(io::Error::other)?;
        let mut tasks = Self {
            records: journal.read("").map_err(io::Error::other)?,
            journal,
            live: HashMap::new(),
            fences: Fences::new(),
            limiter: Limiter::default(),
            has_warned_of_limits: false,
            warning: None,
            boot: process::boot_id()?,
            files_limit,
            gated: Vec::new(),
            zombies: Vec::new(),
            unreaped: Vec::new(),
            spent: Vec::new(),
            deadlines: Deadlines::default(),
            unsaved: BTreeSet::new(),
            must_sync: false,
            untold: BTreeSet::new(),
        };
        tasks.remove_stray_files()?;
        for key in tasks.records.keys().cloned().collect::<Vec<_>>() {
            tasks.adopt(poller, key)?;
        }
        Ok(tasks)
    }

    /// An earlier supervisor may have died before it recorded a start, or just after it recorded an end.
    fn remove_stray_files(&self) -> io::Result<()> {
        let held = self.records.values().filter_map(|record| record.held.as_ref());
        let wanted: BTreeSet<_> = held.flat_map(Held::files).collect();
        for entry in fs::read_dir(".")?.flatten() {
            let name = PathBuf::from(entry.file_name());
            let is_of_a_task =
                output::is_fifo_name(&name) || name.extension().is_some_and(|it| it == exit_file::EXTENSION);
            if is_of_a_task && !wanted.contains(&name) {
                fs::remove_file(name).ok();
            }
        }
        Ok(())
    }

    fn adopt(&mut self, poller: &Poller, key: String) -> io::Result<()> {
        let Some(Record { run, held: Some(held) }) = self.records.get_mut(&key) else { return Ok(()) };
        let serial = held.serial;
        let outputs = STREAMS.map(|stream| Output::open(serial, stream, held.logs.as_ref()?).ok());
        let process = held.first.open(&self.boot).filter(|_| held.exit.is_none());
        let live = Live { key, gate: None, process, outputs };
        live.watch(poller, serial)?;
        // The last supervisor may have died between opening the gate and writing that down.
        run.started.get_or_insert_with(|| held.started());
        let gone = live.process.is_none();
        if gone {
            let unknown = if held.first.boot == self.boot { Exit::Orphaned } else { Exit::Rebooted };
            held.exit.get_or_insert_with(|| exit_file::read(&held.first).unwrap_or(unknown));
        } else {
            // A supervisor of release 0.2 made none.
            exit_file::create(&held.first);
        }
        self.live.insert(serial, live);
        if gone {
            self.clear_up(poller, serial);
        }
        Ok(())
    }

    pub(crate) fn run(&self, key: &str) -> Option<&Run> {
        self.records.get(key).map(|record| &record.run)
    }

    pub(crate) fn tell_all(&mut self) {
        self.untold = self.records.keys().cloned().collect();
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.live.is_empty() && !self.deadlines.has_commands_to_run()
    }

    pub(crate) fn start(&mut self, poller: &Poller, launch: &Launch) {
        if self.run(&launch.key).is_some_and(|run| run.attempt >= launch.attempt || run.ended.is_none()) {
            self.untold.insert(launch.key.clone());
            return;
        }
        let mut run = Run { attempt: launch.attempt, started: None, ended: None, dropping: None };
        self.unsaved.insert(launch.key.clone());
        self.untold.insert(launch.key.clone());
        if self.deadlines.has_passed(&launch.key, uptime()) {
            run.ended = Some(Ended { expired: true, ..Ended::now(Exit::NotStarted("its deadline has passed".into())) });
            self.records.insert(launch.key.clone(), Record { run, held: None });
            return;
        }
        let serial = fastrand::u64(SERIALS);
        let fence = self.fences.make(&launch.key, serial);
        let mut bounds = Bounds::default();
        let limited = self.limit(&launch.command, &fence, &mut bounds);
        let held = limited.and_then(|()| self.fork(poller, launch, serial, &fence, &bounds)).inspect_err(|error| {
            fence.remove();
            bounds.remove();
            output::remove_fifos(serial);
            run.ended = Some(Ended::now(Exit::NotStarted(error.to_string())));
        });
        self.records.insert(launch.key.clone(), Record { run, held: held.ok() });
    }

    /// A task without a sandbox also runs under an agent that is not root, which can seldom make cgroups.
    fn limit(&mut self, command: &Command, fence: &ProcessTracker, bounds: &mut Bounds) -> io::Result<()> {
        let Some(limits) = command.limits else { return Ok(()) };
        match self.limiter.limit(fence, limits, bounds) {
            Err(error) if command.sandbox.is_none() => {
                std::mem::take(bounds).remove();
                if !std::mem::replace(&mut self.has_warned_of_limits, true) {
                    self.warning = Some(format!("tasks that are not isolated run without a memory limit: {error}"));
                }
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn fork(
        &mut self,
        poller: &Poller,
        launch: &Launch,
        serial: u64,
        fence: &ProcessTracker,
        bounds: &Bounds,
    ) -> io::Result<Held> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let user = launch.command.user.as_ref();
        let create = |stream| launch.logs.as_ref().map(|logs| Output::create(serial, stream, logs, user)).transpose();
        let [(stdout, out), (stderr, err)] = [create(STREAMS[0])?.unzip(), create(STREAMS[1])?.unzip()];
        let streams = [&null, out.as_ref().unwrap_or(&null), err.as_ref().unwrap_or(&null)].map(AsFd::as_fd);
        let child = spawn::fork(&launch.command, fence, bounds, streams, self.files_limit)?;
        let key = launch.key.clone();
        let live = Live { key, gate: Some(child.gate), process: Some(child.process), outputs: [stdout, stderr] };
        match live.watch(poller, serial).and_then(|()| Identity::of(child.pid, &self.boot)) {
            Ok(first) => {
                self.live.insert(serial, live);
                self.gated.push(serial);
                exit_file::create(&first);
                let (fence, bounds, logs) = (fence.clone(), bounds.clone(), launch.logs.clone());
                Ok(Held {
                    serial,
                    first,
                    fence,
                    bounds,
                    killed_for: None,
                    is_winding_down: false,
                    is_expired: false,
                    logs,
                    exit: None,
                })
            }
            Err(error) => {
                live.abandon(poller);
                Err(error)
            }
        }
    }

    /// Makes every change durable with one sync, and only then lets the forked children run their programs.
    pub(crate) fn commit(&mut self, poller: &Poller) -> Result<(), JournalError> {
        let saved = self.save();
        for serial in std::mem::take(&mut self.gated) {
            match &saved {
                Ok(()) => self.live.get(&serial).iter().flat_map(|live| &live.gate).for_each(Gate::open),
                Err(error) => {
                    self.refuse(poller, serial, Exit::NotStarted(format!("cannot record the start: {error}")))
                }
            }
        }
        self.unreaped.drain(..).for_each(|child| process::reap(&child));
        self.spent.drain(..).for_each(Held::remove);
        saved
    }

    fn save(&mut self) -> Result<(), JournalError> {
        self.write_unsaved()?;
        if std::mem::take(&mut self.must_sync) { self.journal.sync() } else { Ok(()) }
    }

    fn write_unsaved(&mut self) -> Result<(), JournalError> {
        while let Some(key) = self.unsaved.first() {
            match self.records.get(key) {
                Some(record) => {
                    self.journal.put(key, record)?;
                    // What happens between the start and the end does not outlive the machine anyway.
                    self.must_sync |= record.run.started.is_none() || record.run.ended.is_some();
                }
                None => self.journal.remove(key)?,
            }
            self.unsaved.pop_first();
        }
        Ok(())
    }

    fn refuse(&mut self, poller: &Poller, serial: u64, why: Exit) {
        let Some(live) = self.live.remove(&serial) else { return };
        let key = live.key.clone();
        live.abandon(poller);
        self.end(&key, why);
    }

    pub(crate) fn signal(&mut self, key: &str, attempt: u64, signal: i32) {
        let record = self.records.get_mut(key).filter(|record| record.run.attempt == attempt);
        let Some(held) = record.and_then(|record| record.held.as_mut()) else { return };
        if signal == libc::SIGKILL && std::mem::take(&mut held.is_winding_down) {
            held.fence.kill_all();
        }
        let process =
            self.live.get(&held.serial).and_then(|live| live.process.as_ref()).filter(|_| held.exit.is_none());
        if let (Some(process), Some(mut signal)) = (process, Signal::from_named_raw(signal)) {
            if signal == Signal::KILL || sandbox::would_shrug_off(held.first.pid, signal) {
                held.killed_for.get_or_insert(std::mem::replace(&mut signal, Signal::KILL).as_raw());
            }
            rustix::process::pidfd_send_signal(process, signal).ok();
        }
    }

    pub(crate) fn signal_all(&mut self, key: &str, attempt: u64, signal: i32) {
        let record = self.records.get_mut(key).filter(|record| record.run.attempt == attempt);
        let held = record.and_then(|record| record.held.as_mut()).filter(|held| held.exit.is_none());
        let (Some(held), Some(signal)) = (held, Signal::from_named_raw(signal)) else { return };
        held.is_winding_down = true;
        self.unsaved.insert(key.to_owned());
        for process in held.fence.living() {
            rustix::process::pidfd_send_signal(process, signal).ok();
        }
    }

    pub(crate) fn kill_all(&mut self) {
        let runs: Vec<_> = self.records.iter().map(|(key, record)| (key.clone(), record.run.attempt)).collect();
        for (key, attempt) in runs {
            self.signal(&key, attempt, libc::SIGKILL);
        }
    }

    /// Stops the tasks whose deadlines have come.
    pub(crate) fn enforce_deadlines(&mut self, poller: &Poller) {
        let mut signals = Vec::new();
        for due in self.deadlines.take_due(uptime()) {
            match due {
                Due::Run(launch) => self.start(poller, &launch),
                Due::Signal { key, signal } => signals.extend(self.expire(&key).map(|attempt| (key, attempt, signal))),
            }
        }
        if !signals.is_empty() {
            // A task may exit with 0 when it is signalled, and no later supervisor must take that for a success.
            self.write_unsaved().ok();
        }
        for (key, attempt, signal) in signals {
            self.signal(&key, attempt, signal);
        }
    }

    /// Marks a task as stopped at its deadline, unless it has exited by itself. Returns the attempt that has not ended.
    fn expire(&mut self, key: &str) -> Option<u64> {
        let Record { run, held } = self.records.get_mut(key)?;
        let held = held.as_mut()?;
        let first = self.live.get(&held.serial)?.process.as_ref().filter(|_| held.exit.is_none());
        held.is_expired |= first.is_some_and(|first| !process::has_exited(first));
        self.unsaved.insert(key.to_owned());
        Some(run.attempt)
    }

    /// How soon there is something to do, though no descriptor is ready.
    pub(crate) fn next_wake(&self) -> Option<Duration> {
        let deadline = self.deadlines.next().map(|next| next.saturating_sub(uptime()).min(DEADLINE_POLL));
        deadline.into_iter().chain(self.zombies.first().map(|_| REAPING_POLL)).min()
    }

    pub(crate) fn forget(&mut self, key: String) {
        if self.run(&key).is_some_and(|run| run.ended.is_some()) {
            self.records.remove(&key);
            self.deadlines.remove(&key);
            self.unsaved.insert(key);
        }
    }

    pub(crate) fn ready(&mut self, poller: &Poller, serial: u64, part: Part) {
        let Some(live) = self.live.get_mut(&serial) else { return };
        let Some(Record { run, held: Some(held) }) = self.records.get_mut(&live.key) else { return };
        if let Part::Stdout | Part::Stderr = part {
            live.outputs[part as usize].as_mut().map(Output::copy);
            if run.dropping.as_deref() != live.dropping() {
                run.dropping = live.dropping().map(str::to_owned);
                self.untold.insert(live.key.clone());
            }
            return;
        }
        // A child that has exited has also closed its gate, so this does not block.
        if let Some(gate) = live.gate.take() {
            poller.unwatch(&gate);
            if let Err(why) = gate.outcome() {
                return self.refuse(poller, serial, why);
            }
            run.started = Some(held.started());
            self.unsaved.insert(live.key.clone());
            self.untold.insert(live.key.clone());
        }
        if let Some(process) = live.process.take_if(|_| part == Part::Process) {
            poller.unwatch(&process);
            if held.exit.is_some() {
                self.clear_up(poller, serial);
            } else {
                self.collect_exit(poller, Zombie { serial, process, since: Instant::now() });
            }
        }
    }

    /// Looks again for the exit status of each task that is another process's child.
    pub(crate) fn collect_exits(&mut self, poller: &Poller) {
        for zombie in std::mem::take(&mut self.zombies) {
            self.collect_exit(poller, zombie);
        }
    }

    fn collect_exit(&mut self, poller: &Poller, zombie: Zombie) {
        let Some(live) = self.live.get(&zombie.serial) else { return };
        let Some(Record { held: Some(held), .. }) = self.records.get_mut(&live.key) else { return };
        let given_up = (zombie.since.elapsed() > REAPING_WAIT_MAX).then_some(Exit::Orphaned);
        held.exit = process::exit_of(&held.first, &zombie.process).or(given_up);
        if held.exit.is_none() {
            return self.zombies.push(zombie);
        }
        self.unsaved.insert(live.key.clone());
        self.unreaped.push(zombie.process);
        self.clear_up(poller, zombie.serial);
    }

    /// Kills or waits for what the first process left behind, and ends the run once nothing is left.
    fn clear_up(&mut self, poller: &Poller, serial: u64) {
        let Some(mut live) = self.live.remove(&serial) else { return };
        let Some(Record { run, held: Some(held) }) = self.records.get_mut(&live.key) else { return };
        let awaited = held.is_winding_down.then(|| held.fence.living().next()).flatten();
        let dying = awaited.or_else(|| held.fence.kill_all());
        live.process = dying.filter(|process| poller.watch(process, Source::Task(serial, Part::Process)).is_ok());
        if live.process.is_some() {
            self.live.insert(serial, live);
            return;
        }
        for output in live.outputs.iter_mut().flatten() {
            output.drain();
            poller.unwatch(&output.fifo);
        }
        run.dropping = live.dropping().map(str::to_owned);
        let exit = held.verdict();
        self.end(&live.key, exit);
    }

    fn end(&mut self, key: &str, exit: Exit) {
        let Some(record) = self.records.get_mut(key) else { return };
        let expired = record.held.as_ref().is_some_and(|held| held.is_expired);
        self.spent.extend(record.held.take());
        record.run.ended = Some(Ended { expired, ..Ended::now(exit) });
        self.unsaved.insert(key.to_owned());
        self.untold.insert(key.to_owned());
    }

    /// Whether every task is where a later supervisor can pick it up.
    pub(crate) fn can_hand_over(&self) -> bool {
        self.live.values().all(|live| live.gate.is_none())
    }

    /// Keeps the FIFOs open through `exec`, for the last words of a task that ends meanwhile.
    pub(crate) fn bequeath(&self) {
        for output in self.live.values().flat_map(|live| live.outputs.iter().flatten()) {
            rustix::io::fcntl_setfd(&output.fifo, FdFlags::empty()).ok();
        }
    }
}

impl Held {
    /// What it has in the supervisor's folder.
    fn files(&self) -> [PathBuf; 3] {
        let [stdout, stderr] = STREAMS.map(|stream| output::fifo_path(self.serial, stream));
        [stdout, stderr, exit_file::name(&self.first).into()]
    }

    fn remove(self) {
        self.fence.remove();
        self.bounds.remove();
        for file in self.files() {
            fs::remove_file(file).ok();
        }
    }

    fn started(&self) -> Started {
        Started { at: SystemTime::now(), pid: self.first.pid, fence: self.fence.clone(), bounds: self.bounds.clone() }
    }

    /// How the task ended, given who killed it.
    fn verdict(&mut self) -> Exit {
        /// What a shell exits with when its command is killed.
        const KILLED: i32 = 128 + libc::SIGKILL;
        match (self.exit.take().unwrap_or(Exit::Orphaned), self.killed_for) {
            (Exit::Signal(libc::SIGKILL), Some(signal)) => Exit::Signal(signal),
            (Exit::Signal(libc::SIGKILL) | Exit::Code(KILLED) | Exit::Orphaned, None)
                if self.bounds.ran_out_of_memory(&self.fence) =>
            {
                Exit::OutOfMemory
            }
            (exit, _) => exit,
        }
    }
}

impl Live {
    fn descriptors(&self) -> impl Iterator<Item = (Part, BorrowedFd<'_>)> {
        let [stdout, stderr] = self.outputs.each_ref().map(|output| output.as_ref().map(|output| output.fifo.as_fd()));
        let all = [stdout, stderr, self.gate.as_ref().map(AsFd::as_fd), self.process.as_ref().map(AsFd::as_fd)];
        Part::ALL.into_iter().zip(all).filter_map(|(part, fd)| Some((part, fd?)))
    }

    fn watch(&self, poller: &Poller, serial: u64) -> io::Result<()> {
        self.descriptors().try_for_each(|(part, fd)| poller.watch(fd, Source::Task(serial, part)))
    }

    fn dropping(&self) -> Option<&str> {
        self.outputs.iter().flatten().find_map(|output| output.log.dropping())
    }

    /// Does away with a child that has not run its program.
    fn abandon(self, poller: &Poller) {
        self.descriptors().for_each(|(_, fd)| poller.unwatch(fd));
        if let Some(process) = &self.process {
            rustix::process::pidfd_send_signal(process, Signal::KILL).ok();
            process::reap(process);
        }
    }
}
