//! The supervisor's tasks: each one's record on disk and, until it ends, its processes and output.

mod fds;
mod record;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::FdFlags;
use rustix::process::{Rlimit, Signal};

use self::fds::RunFds;
use self::record::{ActiveRun, RunRecord};
use crate::deadline::{Deadlines, DueAction, uptime};
use crate::exit_table::{self, ExitTable};
use crate::journal::{Journal, JournalError};
use crate::limits::{LimitCgroups, LimitError, Limiter};
use crate::output::{self, Output, STREAMS};
use crate::poller::{Poller, SERIALS, Source, TaskFd};
use crate::process::{self, ProcessIdentity};
use crate::run::{Command, Ended, Exit, Launch, Run};
use crate::tracker::{ProcessTracker, TrackerFactory};
use crate::{sandbox, spawn};

const FORMAT: u32 = 1;
/// Kernels before 6.9 do not announce that another process has reaped a child, so the supervisor looks this often.
const REAPING_POLL: Duration = Duration::from_millis(5);
/// How long another parent is given to reap a task. The init of a container may never do so.
const REAPING_WAIT_MAX: Duration = Duration::from_secs(5);
/// Deadlines are looked at this often, because a timeout stands still during a suspend and they do not.
const DEADLINE_POLL: Duration = Duration::from_secs(1);

/// Why an attempt did not get as far as a process.
#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error(transparent)]
    Limit(#[from] LimitError),
    #[error(transparent)]
    Fork(#[from] io::Error),
}

/// A main process that has exited, and whose status another parent has yet to collect.
struct Zombie {
    serial: u64,
    process: OwnedFd,
    since: Instant,
}

pub(crate) struct Tasks {
    journal: Journal,
    records: BTreeMap<String, RunRecord>,
    /// By the serial number of each run that has not ended.
    fds: HashMap<u64, RunFds>,
    trackers: TrackerFactory,
    limiter: Limiter,
    exits: ExitTable,
    has_warned_of_limits: bool,
    /// What the agent has yet to put in its log.
    pub warning: Option<String>,
    boot_id: String,
    files_limit: Rlimit,
    /// The runs whose main processes wait at their gates until their records are durable.
    gated: Vec<u64>,
    zombies: Vec<Zombie>,
    /// Children whose exits are not yet in the journal.
    unreaped: Vec<OwnedFd>,
    /// Runs whose ends are not yet in the journal. Until then the next supervisor would need their files and cgroups.
    finished: Vec<ActiveRun>,
    pub deadlines: Deadlines,
    /// Keys whose records changed since the last commit, or could not be written then.
    unsaved: BTreeSet<String>,
    /// Whether a start or an end has been written since the last sync.
    must_sync: bool,
    /// Keys whose runs changed since they were last reported to the agent.
    pub unreported: BTreeSet<String>,
}

impl Tasks {
    /// Takes over whatever an earlier supervisor left in the current directory.
    pub(crate) fn recover(poller: &Poller, files_limit: Rlimit) -> io::Result<Self> {
        let journal = Journal::open(Path::new("./journal"), FORMAT).map_err(io::Error::other)?;
        let records: BTreeMap<String, RunRecord> = journal.read("").map_err(io::Error::other)?;
        let mut tasks = Self {
            exits: ExitTable::recover(records.values().filter_map(|record| Some(&record.active.as_ref()?.main))),
            records,
            journal,
            fds: HashMap::new(),
            trackers: TrackerFactory::new(),
            limiter: Limiter::default(),
            has_warned_of_limits: false,
            warning: None,
            boot_id: process::boot_id()?,
            files_limit,
            gated: Vec::new(),
            zombies: Vec::new(),
            unreaped: Vec::new(),
            finished: Vec::new(),
            deadlines: Deadlines::default(),
            unsaved: BTreeSet::new(),
            must_sync: false,
            unreported: BTreeSet::new(),
        };
        tasks.remove_stray_fifos()?;
        for key in tasks.records.keys().cloned().collect::<Vec<_>>() {
            tasks.adopt(poller, key)?;
        }
        Ok(tasks)
    }

    /// Removes FIFOs that no run has. An earlier supervisor may have died before
    /// it recorded a start, or just after it recorded an end.
    fn remove_stray_fifos(&self) -> io::Result<()> {
        let active = self.records.values().filter_map(|record| record.active.as_ref());
        let wanted: BTreeSet<_> = active.flat_map(ActiveRun::fifos).collect();
        for entry in fs::read_dir(".")?.flatten() {
            let name = PathBuf::from(entry.file_name());
            if output::is_fifo_name(&name) && !wanted.contains(&name) {
                fs::remove_file(name).ok();
            }
        }
        Ok(())
    }

    fn adopt(&mut self, poller: &Poller, key: String) -> io::Result<()> {
        let Some(RunRecord { run, active: Some(active) }) = self.records.get_mut(&key) else { return Ok(()) };
        let serial = active.serial;
        let outputs = STREAMS.map(|stream| Output::open(serial, stream, active.logs.as_ref()?).ok());
        let process = active.main.open(&self.boot_id).filter(|_| active.exit.is_none());
        let fds = RunFds { key, gate: None, process, outputs };
        fds.watch(poller, serial)?;
        // The last supervisor may have died between opening the gate and writing that down.
        run.started.get_or_insert_with(|| active.started());
        let is_gone = fds.process.is_none();
        if is_gone {
            let unknown = if active.main.boot_id == self.boot_id { Exit::Orphaned } else { Exit::Rebooted };
            active.exit.get_or_insert_with(|| exit_table::read(&active.main).unwrap_or(unknown));
        } else {
            // A supervisor of release 0.2 kept no table of exits.
            self.exits.add(&active.main);
        }
        self.fds.insert(serial, fds);
        if is_gone {
            self.clean_up(poller, serial);
        }
        Ok(())
    }

    pub(crate) fn run(&self, key: &str) -> Option<&Run> {
        self.records.get(key).map(|record| &record.run)
    }

    pub(crate) fn report_all(&mut self) {
        self.unreported = self.records.keys().cloned().collect();
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.fds.is_empty() && !self.deadlines.has_commands_to_run()
    }

    /// Makes the attempt, unless it or a later one has been made, or an earlier one still runs.
    pub(crate) fn start(&mut self, poller: &Poller, launch: &Launch) {
        if self.run(&launch.key).is_some_and(|run| run.attempt >= launch.attempt || run.ended.is_none()) {
            self.unreported.insert(launch.key.clone());
            return;
        }
        let mut run = Run { attempt: launch.attempt, started: None, ended: None, log_error: None, limit_error: None };
        self.unsaved.insert(launch.key.clone());
        self.unreported.insert(launch.key.clone());
        if self.deadlines.has_passed(&launch.key, uptime()) {
            run.ended = Some(Ended { expired: true, ..Ended::now(Exit::NotStarted("its deadline has passed".into())) });
            self.records.insert(launch.key.clone(), RunRecord { run, active: None });
            return;
        }
        let serial = fastrand::u64(SERIALS);
        let tracker = self.trackers.create(&launch.key, serial);
        let mut limit_cgroups = LimitCgroups::default();
        let forked =
            self.limit(&launch.command, &tracker, &mut limit_cgroups).map_err(StartError::from).and_then(|skipped| {
                run.limit_error = skipped.map(|error| error.to_string());
                self.fork(poller, launch, serial, &tracker, &limit_cgroups)
            });
        let active = match forked {
            Ok(active) => Some(active),
            Err(error) => {
                self.limiter.release(&tracker);
                tracker.remove();
                limit_cgroups.remove();
                output::remove_fifos(serial);
                run.ended = Some(Ended::now(Exit::NotStarted(error.to_string())));
                None
            }
        };
        self.records.insert(launch.key.clone(), RunRecord { run, active });
    }

    /// A task without a sandbox goes without its limits if they cannot be set: an agent that is not root can seldom make
    /// cgroups. The error is then returned in `Ok`.
    fn limit(
        &mut self,
        command: &Command,
        tracker: &ProcessTracker,
        limit_cgroups: &mut LimitCgroups,
    ) -> Result<Option<LimitError>, LimitError> {
        let Some(limits) = command.limits else { return Ok(None) };
        match self.limiter.limit(tracker, limits, limit_cgroups) {
            Err(error) if command.sandbox.is_none() => {
                std::mem::take(limit_cgroups).remove();
                if !std::mem::replace(&mut self.has_warned_of_limits, true) {
                    self.warning = Some(format!("tasks that are not isolated run without a memory limit: {error}"));
                }
                Ok(Some(error))
            }
            outcome => outcome.map(|()| None),
        }
    }

    /// Leaves the main process waiting at its gate, until [`Self::commit`].
    fn fork(
        &mut self,
        poller: &Poller,
        launch: &Launch,
        serial: u64,
        tracker: &ProcessTracker,
        limit_cgroups: &LimitCgroups,
    ) -> Result<ActiveRun, StartError> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let user = launch.command.user.as_ref();
        let create = |stream| launch.logs.as_ref().map(|logs| Output::create(serial, stream, logs, user)).transpose();
        let (stdout, child_stdout) = create(STREAMS[0])?.unzip();
        let (stderr, child_stderr) = create(STREAMS[1])?.unzip();
        let streams = [&None, &child_stdout, &child_stderr].map(|stream| stream.as_ref().unwrap_or(&null).as_fd());
        let child = spawn::fork(&launch.command, tracker, limit_cgroups, streams, self.files_limit)?;
        let key = launch.key.clone();
        let fds = RunFds { key, gate: Some(child.gate), process: Some(child.process), outputs: [stdout, stderr] };
        let main = match fds.watch(poller, serial).and_then(|()| ProcessIdentity::of(child.pid, &self.boot_id)) {
            Ok(main) => main,
            Err(error) => {
                fds.abort(poller);
                return Err(error.into());
            }
        };
        self.fds.insert(serial, fds);
        self.gated.push(serial);
        self.exits.add(&main);
        Ok(ActiveRun {
            serial,
            main,
            tracker: tracker.clone(),
            limit_cgroups: limit_cgroups.clone(),
            killed_for: None,
            is_stopping: false,
            is_expired: false,
            logs: launch.logs.clone(),
            exit: None,
        })
    }

    /// Makes every change durable with one sync, and only then lets the forked children run their programs.
    pub(crate) fn commit(&mut self, poller: &Poller) -> Result<(), JournalError> {
        let saved = self.save();
        for serial in std::mem::take(&mut self.gated) {
            if let Err(error) = &saved {
                self.fail_start(poller, serial, Exit::NotStarted(format!("cannot record the start: {error}")));
            } else if let Some(gate) = self.fds.get(&serial).and_then(|fds| fds.gate.as_ref()) {
                gate.open();
            }
        }
        for child in self.unreaped.drain(..) {
            process::reap(&child);
        }
        for run in self.finished.drain(..) {
            self.limiter.release(&run.tracker);
            self.exits.remove(&run.main);
            run.remove();
        }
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
                    // Sync only starts and ends: what happens in between does not outlive the machine anyway.
                    self.must_sync |= record.run.started.is_none() || record.run.ended.is_some();
                }
                None => self.journal.remove(key)?,
            }
            self.unsaved.pop_first();
        }
        Ok(())
    }

    fn fail_start(&mut self, poller: &Poller, serial: u64, exit: Exit) {
        let Some(fds) = self.fds.remove(&serial) else { return };
        let key = fds.key.clone();
        fds.abort(poller);
        self.end(&key, exit);
    }

    pub(crate) fn signal(&mut self, key: &str, attempt: u64, signal: i32) {
        let record = self.records.get_mut(key).filter(|record| record.run.attempt == attempt);
        let Some(active) = record.and_then(|record| record.active.as_mut()) else { return };
        if signal == libc::SIGKILL && std::mem::take(&mut active.is_stopping) {
            active.tracker.kill_all();
        }
        let process =
            self.fds.get(&active.serial).and_then(|fds| fds.process.as_ref()).filter(|_| active.exit.is_none());
        let (Some(process), Some(mut signal)) = (process, Signal::from_named_raw(signal)) else { return };
        if signal == Signal::KILL || sandbox::would_ignore(active.main.pid, signal) {
            active.killed_for.get_or_insert(signal.as_raw());
            signal = Signal::KILL;
        }
        rustix::process::pidfd_send_signal(process, signal).ok();
    }

    pub(crate) fn signal_all(&mut self, key: &str, attempt: u64, signal: i32) {
        let record = self.records.get_mut(key).filter(|record| record.run.attempt == attempt);
        let active = record.and_then(|record| record.active.as_mut()).filter(|active| active.exit.is_none());
        let (Some(active), Some(signal)) = (active, Signal::from_named_raw(signal)) else { return };
        active.is_stopping = true;
        self.unsaved.insert(key.to_owned());
        for process in active.tracker.living() {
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
                DueAction::Run(launch) => self.start(poller, &launch),
                DueAction::Signal { key, signal } => {
                    signals.extend(self.expire(&key).map(|attempt| (key, attempt, signal)))
                }
            }
        }
        if !signals.is_empty() {
            // Record the expiry first: a task may exit with 0 when it is signalled, and a later supervisor must not take
            // that for a success.
            self.write_unsaved().ok();
        }
        for (key, attempt, signal) in signals {
            self.signal(&key, attempt, signal);
        }
    }

    /// Marks a task as stopped at its deadline, unless it has exited by itself. Returns the attempt that has not ended.
    fn expire(&mut self, key: &str) -> Option<u64> {
        let RunRecord { run, active } = self.records.get_mut(key)?;
        let active = active.as_mut()?;
        let main = self.fds.get(&active.serial)?.process.as_ref().filter(|_| active.exit.is_none());
        active.is_expired |= main.is_some_and(|main| !process::has_exited(main));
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

    /// Acts on a descriptor of a run that has become ready.
    pub(crate) fn ready(&mut self, poller: &Poller, serial: u64, fd_kind: TaskFd) {
        let Some(fds) = self.fds.get_mut(&serial) else { return };
        let Some(RunRecord { run, active: Some(active) }) = self.records.get_mut(&fds.key) else { return };
        if let TaskFd::Stdout | TaskFd::Stderr = fd_kind {
            if let Some(output) = &mut fds.outputs[fd_kind as usize] {
                output.copy();
            }
            if run.log_error.as_deref() != fds.log_error() {
                run.log_error = fds.log_error().map(str::to_owned);
                self.unreported.insert(fds.key.clone());
            }
            return;
        }
        // A child that has exited has also closed its gate, so this does not block.
        if let Some(gate) = fds.gate.take() {
            poller.unwatch(&gate);
            if let Err(exit) = gate.outcome() {
                return self.fail_start(poller, serial, exit);
            }
            run.started = Some(active.started());
            self.unsaved.insert(fds.key.clone());
            self.unreported.insert(fds.key.clone());
        }
        if let Some(process) = fds.process.take_if(|_| fd_kind == TaskFd::Process) {
            poller.unwatch(&process);
            if active.exit.is_some() {
                self.clean_up(poller, serial);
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
        let Some(fds) = self.fds.get(&zombie.serial) else { return };
        let Some(RunRecord { active: Some(active), .. }) = self.records.get_mut(&fds.key) else { return };
        let given_up = (zombie.since.elapsed() > REAPING_WAIT_MAX).then_some(Exit::Orphaned);
        active.exit = process::exit_of(&active.main, &zombie.process).or(given_up);
        if active.exit.is_none() {
            return self.zombies.push(zombie);
        }
        self.unsaved.insert(fds.key.clone());
        self.unreaped.push(zombie.process);
        self.clean_up(poller, zombie.serial);
    }

    /// Kills or waits for what the main process left behind, and ends the run once nothing is left.
    fn clean_up(&mut self, poller: &Poller, serial: u64) {
        let Some(mut fds) = self.fds.remove(&serial) else { return };
        let Some(RunRecord { run, active: Some(active) }) = self.records.get_mut(&fds.key) else { return };
        let awaited = active.is_stopping.then(|| active.tracker.living().next()).flatten();
        let dying = awaited.or_else(|| active.tracker.kill_all());
        fds.process = dying.filter(|process| poller.watch(process, Source::Task(serial, TaskFd::Process)).is_ok());
        if fds.process.is_some() {
            self.fds.insert(serial, fds);
            return;
        }
        for output in fds.outputs.iter_mut().flatten() {
            output.drain();
            poller.unwatch(&output.fifo);
        }
        run.log_error = fds.log_error().map(str::to_owned);
        let exit = active.final_exit();
        self.end(&fds.key, exit);
    }

    fn end(&mut self, key: &str, exit: Exit) {
        let Some(record) = self.records.get_mut(key) else { return };
        let expired = record.active.as_ref().is_some_and(|active| active.is_expired);
        self.finished.extend(record.active.take());
        record.run.ended = Some(Ended { expired, ..Ended::now(exit) });
        self.unsaved.insert(key.to_owned());
        self.unreported.insert(key.to_owned());
    }

    /// Whether every task is where a later supervisor can pick it up.
    pub(crate) fn can_hand_over(&self) -> bool {
        self.fds.values().all(|fds| fds.gate.is_none())
    }

    /// Keeps the FIFOs open through `exec`, for the last output of a task that ends meanwhile.
    pub(crate) fn keep_fifos_across_exec(&self) {
        for output in self.fds.values().flat_map(|fds| fds.outputs.iter().flatten()) {
            rustix::io::fcntl_setfd(&output.fifo, FdFlags::empty()).ok();
        }
    }
}
