//! Forks a task's main process and holds it at a gate, so that it can be recorded before its program runs.

use std::ffi::{CString, OsStr, c_char};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::process::{Pid, PidfdFlags, Resource, Rlimit};

use crate::limits::LimitCgroups;
use crate::run::{Command, Exit};
use crate::sandbox;
use crate::setup::{ProcessSetup, SetupError, SetupStep};
use crate::tracker::ProcessTracker;

/// Where the child keeps its end of the gate.
const GATE_FD: i32 = 3;

pub(crate) struct ForkedChild {
    pub pid: i32,
    /// A pidfd.
    pub process: OwnedFd,
    pub gate: StartGate,
}

/// The child runs its program when this is opened, and exits if it is dropped first, as it is when the supervisor dies.
pub(crate) struct StartGate {
    socket: UnixStream,
}

impl StartGate {
    pub(crate) fn open(&self) {
        // A child that has died is noticed through its pidfd.
        (&self.socket).write_all(&[1]).ok();
    }

    /// Why the program could not be run, if it could not. Blocks until the gate is readable.
    pub(crate) fn outcome(mut self) -> Result<(), Exit> {
        let mut report = Vec::new();
        self.socket.read_to_end(&mut report).ok();
        rmp_serde::from_slice(&report).map_or(Ok(()), Err)
    }
}

impl AsFd for StartGate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Forks the main process of an attempt. `streams` must all be above descriptor 2.
/// `files` is the limit on open files that the task gets.
pub(crate) fn fork(
    command: &Command,
    tracker: &ProcessTracker,
    limit_cgroups: &LimitCgroups,
    streams: [BorrowedFd<'_>; 3],
    files: Rlimit,
) -> io::Result<ForkedChild> {
    let setup = ProcessSetup::new(command, tracker, limit_cgroups)?;
    let arg0 = command.arg0.as_deref().unwrap_or(command.program.as_os_str());
    let args = [arg0].into_iter().chain(command.args.iter().map(AsRef::as_ref));
    let args = CStringArray::new(args.map(|arg| arg.as_bytes().to_vec()))?;
    let env = CStringArray::new(command.env.iter().map(|(name, value)| pair(name, value)))?;
    // Skip the walk for a probe, which runs no program, because every agent's start waits for one.
    if command.sandbox.is_some() && !command.is_probe() {
        sandbox::find_private_files();
    }
    let (socket, childs_end) = UnixStream::pair()?;
    let (pid, is_tracked) = clone(tracker, command.sandbox.as_ref().is_some_and(|sandbox| sandbox.own_pids))?;
    let Some(pid) = Pid::from_raw(pid) else {
        take_descriptors(streams, childs_end.as_fd());
        rustix::process::setrlimit(Resource::Nofile, files).ok();
        let ready = set_up(command, &setup, is_tracked, &limit_cgroups.with_tracker(tracker));
        become_task(command, ready, &args, &env)
    };
    let gate = StartGate { socket };
    match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => Ok(ForkedChild { pid: pid.as_raw_pid(), process, gate }),
        Err(errno) => {
            drop(gate);
            rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty()).ok();
            Err(errno.into())
        }
    }
}

fn pair(name: &OsStr, value: &OsStr) -> Vec<u8> {
    [name.as_bytes(), b"=", value.as_bytes()].concat()
}

/// A null-terminated array of C strings.
struct CStringArray {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStringArray {
    fn new(items: impl Iterator<Item = Vec<u8>>) -> io::Result<Self> {
        let owned = items.map(CString::new).collect::<Result<Vec<_>, _>>();
        let owned = owned.map_err(|_| io::Error::other("an argument or variable holds a NUL character"))?;
        let pointers = owned.iter().map(|item| item.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { _owned: owned, pointers })
    }
}

/// Forks, and returns also whether the child is in its tracker's cgroup already. To be born into a cgroup is far quicker than to
/// move there, which waits for every CPU to pass through the scheduler.
fn clone(tracker: &ProcessTracker, own_pids: bool) -> io::Result<(i32, bool)> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let flags = if own_pids { libc::CLONE_NEWPID as u64 } else { 0 };
    if let ProcessTracker::CgroupV2(dir) = tracker {
        let cgroup = File::open(dir)?;
        // `struct clone_args`, of which only `flags`, `exit_signal` and `cgroup` are set.
        let args: [u64; 11] =
            [flags | CLONE_INTO_CGROUP, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, 0, 0, cgroup.as_raw_fd() as u64];
        // SAFETY: without a stack or shared memory this is a fork. The supervisor has one thread, so the child finds no
        // lock held.
        let pid = unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) };
        if pid >= 0 {
            return Ok((pid as i32, true));
        }
        // The system-call filters of container runtimes hide `clone3`.
    }
    // SAFETY: this is a fork too, of a process with one thread.
    match unsafe { libc::syscall(libc::SYS_clone, flags | libc::SIGCHLD as u64, 0, 0, 0, 0) } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok((pid as i32, false)),
    }
}

/// Leaves the child with its three streams and the gate.
fn take_descriptors(streams: [BorrowedFd<'_>; 3], gate: BorrowedFd<'_>) {
    // SAFETY: the child never returns to the code that owns the descriptors closed here.
    unsafe {
        let moved = (0..).zip(streams).all(|(number, stream)| libc::dup2(stream.as_raw_fd(), number) == number)
            && libc::dup2(gate.as_raw_fd(), GATE_FD) == GATE_FD
            && libc::fcntl(GATE_FD, libc::F_SETFD, libc::FD_CLOEXEC) == 0
            && libc::syscall(libc::SYS_close_range, GATE_FD + 1, u32::MAX, 0) == 0;
        if !moved {
            libc::_exit(127);
        }
    }
}

/// Waits at the gate, and then runs the program or reports through the gate why it cannot.
fn become_task(command: &Command, ready: Result<(), Exit>, args: &CStringArray, env: &CStringArray) -> ! {
    // SAFETY: `take_descriptors` put the gate there, and it stays open until `exec`.
    let gate = unsafe { BorrowedFd::borrow_raw(GATE_FD) };
    let mut code = 127;
    if rustix::io::retry_on_intr(|| rustix::io::read(gate, &mut [0])) == Ok(1) {
        match ready.and_then(|()| run_program(command, args, env)) {
            Ok(()) => code = 0,
            Err(exit) => drop(rustix::io::write(gate, &rmp_serde::to_vec(&exit).unwrap_or_default())),
        }
    }
    // SAFETY: `_exit` ends the process without running the supervisor's destructors.
    unsafe { libc::_exit(code) }
}

fn set_up(command: &Command, setup: &ProcessSetup, is_tracked: bool, own_cgroups: &[PathBuf]) -> Result<(), Exit> {
    let failed = |error: SetupError| failure(command, error.step, &error.into());
    if !is_tracked {
        setup.join_tracker().map_err(failed)?;
    }
    setup.apply_limits_and_network().map_err(failed)?;
    if let Some(sandbox) = &command.sandbox {
        sandbox.build(command, own_cgroups).map_err(|error| Exit::NotStarted(error.to_string()))?;
    }
    setup.finish().map_err(failed)
}

/// Returns without an error only from a probe.
fn run_program(command: &Command, args: &CStringArray, env: &CStringArray) -> Result<(), Exit> {
    let path = match &command.sandbox {
        _ if command.is_probe() => return Ok(()),
        Some(sandbox) => sandbox::find_program(command, sandbox),
        None => Some(command.program.clone()),
    };
    let path = path.and_then(|path| CString::new(path.as_os_str().as_bytes()).ok());
    let path = path.ok_or_else(|| Exit::NoProgram(command.program_name().into()))?;
    // SAFETY: the path and both arrays are null-terminated, and outlive the call.
    unsafe { libc::execve(path.as_ptr(), args.pointers.as_ptr(), env.pointers.as_ptr()) };
    Err(failure(command, SetupStep::Exec, &io::Error::last_os_error()))
}

fn failure(command: &Command, step: SetupStep, error: &io::Error) -> Exit {
    Exit::NotStarted(format!("{}: {error}", step.describe(command)))
}
