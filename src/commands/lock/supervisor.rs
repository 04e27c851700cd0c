//! The process between `var lock` and its command, which kills the command when `var lock` is dead or frozen.
//!
//! It has a process group and a name of its own, so that Ctrl-Z, a signal to the shell's job and `killall drover` all
//! miss it. It never contacts a server: it only keeps the deadline that it was last given.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use drover_command::{DONE, Outcome};
use rustix::io::{Errno, FdFlags};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::messages::{self, Deadline, Report, Request};
use super::processes::{self, KillError, Process};

const NAME: &str = "lock-supervisor";
/// How long the processes that the command leaves behind have between SIGTERM and SIGKILL. The lock is held meanwhile.
const GRACE: Duration = Duration::from_secs(5);

enum Event {
    Requested(Request),
    HolderGone,
    Signalled,
}

/// Starts a supervisor, and returns the socket to it. Call it before any thread could start another program.
pub(super) fn spawn() -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    rustix::io::fcntl_setfd(&theirs, FdFlags::empty())?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0(NAME).arg(NAME).arg(theirs.as_raw_fd().to_string()).process_group(0).spawn()?;
    Ok(ours)
}

/// The supervisor's `main`.
pub(in crate::commands) fn supervise(socket: RawFd) -> Outcome {
    let is_open = std::fs::exists(format!("/proc/self/fd/{socket}"))?;
    ensure!(socket > 2 && is_open, "only `drover var lock` starts this command");
    // SAFETY: the descriptor is open and is no standard stream, and this process has opened none that could own it.
    let socket = unsafe { UnixStream::from_raw_fd(socket) };
    rustix::io::fcntl_setfd(&socket, FdFlags::CLOEXEC)?;
    let report = run(&socket).unwrap_or_else(|error| Report::Failed(format!("{error:#}")));
    // `var lock` renews the lock until it has the report, so a process that cannot be killed keeps the lock held.
    while let Err(error) = processes::kill_descendants(&[]) {
        if let KillError::List(_) = error {
            return Err(error.into());
        }
    }
    // The write fails only if `var lock` is dead.
    messages::send(&socket, &report).ok();
    DONE
}

fn run(socket: &UnixStream) -> Result<Report> {
    rustix::thread::set_name(&std::ffi::CString::new(NAME)?)?;
    set_child_subreaper(Some(getpid()))?;
    let events = listen(socket)?;
    let Event::Requested(Request::Start { program, arguments, group, deadline }) = events.recv()? else {
        bail!("the command was interrupted before it started");
    };
    if deadline.next_wait().is_none() {
        return Ok(Report::Expired);
    }
    let command = start(&program, &arguments, group).with_context(|| format!("cannot run {program}"))?;
    Ok(Supervisor { command, deadline, exit: None, terminated: HashSet::new() }.watch(&events)?)
}

/// The signals that end a process are caught and dropped: `var lock` passes on those that are meant for the command.
fn listen(socket: &UnixStream) -> io::Result<Receiver<Event>> {
    let (sender, events) = mpsc::sync_channel(1);
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    let signal_sender = sender.clone();
    thread::spawn(move || signals.forever().try_for_each(|_| signal_sender.send(Event::Signalled).ok()));
    let requests = messages::receive(socket.try_clone()?).map(Event::Requested);
    thread::spawn(move || requests.chain([Event::HolderGone]).try_for_each(|event| sender.send(event).ok()));
    Ok(events)
}

fn start(program: &str, arguments: &[String], group: Option<i32>) -> io::Result<Pid> {
    let mut command = Command::new(program);
    command.args(arguments).process_group(group.unwrap_or(0));
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe {
        // This is all that is left to end the command if `var lock` and the supervisor are killed together.
        command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?));
    }
    Ok(Pid::from_child(&command.spawn()?))
}

struct Supervisor {
    command: Pid,
    deadline: Deadline,
    /// The command's exit code, and when it exited.
    exit: Option<(u8, Instant)>,
    /// The processes that have had SIGTERM. Many programs take a second one as an order to skip their cleanup.
    terminated: HashSet<Pid>,
}

impl Supervisor {
    /// Returns when whatever is left of the command must be killed.
    fn watch(mut self, events: &Receiver<Event>) -> io::Result<Report> {
        while let Some(wait) = self.deadline.next_wait() {
            match events.recv_timeout(wait) {
                Ok(Event::Requested(Request::Extend(deadline))) => self.deadline = deadline,
                Ok(Event::Requested(Request::Signal(signal))) => self.forward(signal)?,
                Ok(Event::HolderGone) => break,
                Ok(Event::Requested(Request::Start { .. }) | Event::Signalled) | Err(_) => {}
            }
            let has_children = self.reap()?;
            if let Some((code, _)) = self.exit.filter(|(_, at)| !has_children || at.elapsed() >= GRACE) {
                return Ok(Report::Exited(code));
            }
        }
        Ok(Report::Expired)
    }

    /// Signals the descendants in the command's process group. The group itself may hold `var lock` and its caller.
    fn forward(&mut self, signal: i32) -> io::Result<()> {
        let Some(signal) = Signal::from_named_raw(signal) else { return Ok(()) };
        let all = processes::descendants(&[])?;
        let group = all.iter().find(|process| process.pid == self.command).map(|command| command.group);
        for process in all.iter().filter(|process| group.is_none_or(|group| process.group == group)) {
            self.signal(process, signal);
        }
        Ok(())
    }

    fn signal(&mut self, process: &Process, signal: Signal) {
        if kill_process(process.pid, signal).is_ok() && signal == Signal::TERM {
            self.terminated.insert(process.pid);
        }
    }

    /// Reaps the children that have exited, and returns whether any other is left.
    fn reap(&mut self) -> io::Result<bool> {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.command && self.exit.is_none() => {
                    let code = status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0));
                    self.exit = Some((code as u8, Instant::now()));
                    self.terminate_the_rest()?;
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => return Ok(true),
                Err(Errno::CHILD) => return Ok(false),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn terminate_the_rest(&mut self) -> io::Result<()> {
        for process in processes::descendants(&[])? {
            if !self.terminated.contains(&process.pid) {
                self.signal(&process, Signal::TERM);
            }
        }
        Ok(())
    }
}
