//! Forks a task's first process and holds it at a gate, so that it can be recorded before its program runs.

use std::ffi::{CString, OsStr, c_char};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit};

use crate::entry::{Entry, Step};
use crate::run::{Command, Exit};
use crate::sandbox::{self, Bounds};
use crate::tracker::ProcessTracker;

/// Where the child keeps its end of the gate.
const GATE_FD: i32 = 3;

pub(crate) struct Forked {
    pub pid: i32,
    pub process: OwnedFd,
    pub gate: Gate,
}

/// The child runs its program when this is opened, and exits if it is dropped first, as it is when the supervisor dies.
pub(crate) struct Gate {
    socket: UnixStream,
}

impl Gate {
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

impl AsFd for Gate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// `streams` must all be above descriptor 2. `files` is the limit on open files that the task gets.
pub(crate) fn fork(
    command: &Command,
    fence: &ProcessTracker,
    bounds: &Bounds,
    streams: [BorrowedFd<'_>; 3],
    files: Rlimit,
) -> io::Result<Forked> {
    let entry = Entry::new(command, fence, bounds)?;
    let called = command.called.as_deref().unwrap_or(command.program.as_os_str());
    let args = [called].into_iter().chain(command.args.iter().map(AsRef::as_ref));
    let args = Strings::new(args.map(|arg| arg.as_bytes().to_vec()))?;
    let env = Strings::new(command.env.iter().map(|(name, value)| pair(name, value)))?;
    // A rehearsal runs no program, and every agent's start waits for one.
    if command.sandbox.is_some() && !command.program.as_os_str().is_empty() {
        sandbox::find_private_files();
    }
    let (socket, childs_end) = UnixStream::pair()?;
    let (pid, inside) = clone(fence, command.sandbox.as_ref().is_some_and(|sandbox| sandbox.own_pids))?;
    let Some(pid) = Pid::from_raw(pid) else {
        take_descriptors(streams, childs_end.as_fd());
        rustix::process::setrlimit(Resource::Nofile, files).ok();
        let ready = get_ready(command, &entry, inside, &bounds.with_fence(fence));
        become_task(command, ready, &args, &env)
    };
    let gate = Gate { socket };
    match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => Ok(Forked { pid: pid.as_raw_pid(), process, gate }),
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
struct Strings {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    fn new(items: impl Iterator<Item = Vec<u8>>) -> io::Result<Self> {
        let owned = items.map(CString::new).collect::<Result<Vec<_>, _>>();
        let owned = owned.map_err(|_| io::Error::other("an argument or variable holds a NUL character"))?;
        let pointers = owned.iter().map(|item| item.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { _owned: owned, pointers })
    }
}

/// Forks, and tells whether the child is inside its fence already. To be born into a cgroup is far quicker than to
/// move there, which waits for every processor to pass through the scheduler.
fn clone(fence: &ProcessTracker, own_pids: bool) -> io::Result<(i32, bool)> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let flags = if own_pids { libc::CLONE_NEWPID as u64 } else { 0 };
    if let ProcessTracker::CgroupV2(dir) = fence {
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
    // SAFETY: as above.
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

fn become_task(command: &Command, ready: Result<(), Exit>, args: &Strings, env: &Strings) -> ! {
    // SAFETY: `take_descriptors` put it there, and it stays open until `exec`.
    let gate = unsafe { BorrowedFd::borrow_raw(GATE_FD) };
    let mut code = 127;
    if rustix::io::retry_on_intr(|| rustix::io::read(gate, &mut [0])) == Ok(1) {
        match ready.and_then(|()| run_program(command, args, env)) {
            Ok(()) => code = 0,
            Err(exit) => drop(rustix::io::write(gate, &rmp_serde::to_vec(&exit).unwrap_or_default())),
        }
    }
    // SAFETY: it ends the process without running the supervisor's destructors.
    unsafe { libc::_exit(code) }
}

fn get_ready(command: &Command, entry: &Entry, inside: bool, own_cgroups: &[PathBuf]) -> Result<(), Exit> {
    let failed = |(step, errno): (Step, Errno)| failure(command, step, &errno.into());
    if inside { Ok(()) } else { entry.join() }.and_then(|()| entry.attach()).map_err(failed)?;
    command.sandbox.iter().try_for_each(|sandbox| sandbox.build(command, own_cgroups)).map_err(Exit::NotStarted)?;
    entry.settle().map_err(failed)
}

/// Returns without an error only from a rehearsal.
fn run_program(command: &Command, args: &Strings, env: &Strings) -> Result<(), Exit> {
    let path = match &command.sandbox {
        _ if command.program.as_os_str().is_empty() => return Ok(()),
        Some(sandbox) => sandbox::find_program(command, sandbox),
        None => Some(command.program.clone()),
    };
    let path = path.and_then(|path| CString::new(path.as_os_str().as_bytes()).ok());
    let path = path.ok_or_else(|| Exit::NoProgram(command.program_name().into()))?;
    // SAFETY: the path and both arrays are null-terminated, and outlive the call.
    unsafe { libc::execve(path.as_ptr(), args.pointers.as_ptr(), env.pointers.as_ptr()) };
    Err(failure(command, Step::Exec, &io::Error::last_os_error()))
}

fn failure(command: &Command, step: Step, error: &io::Error) -> Exit {
    Exit::NotStarted(format!("{}: {error}", step.describe(command)))
}
