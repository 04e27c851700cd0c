//! The supervisor's parent, which saves what would be lost if the supervisor were killed.
//!
//! The reaper is a child subreaper, so the tasks of a dead supervisor become its children, and it writes their exit status to the
//! [`exit_table`]. It also holds their FIFOs open, because a FIFO's content is dropped with its last descriptor. It
//! shares only the directory with its supervisor, and so needs no upgrade when the supervisor has one.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::process::{Pid, WaitOptions};

use crate::process::{self, ProcessIdentity};
use crate::run::Exit;
use crate::{exit_table, output};

/// The reaper's `comm`, by which a supervisor that has been upgraded knows that it has one.
const NAME: &CStr = c"drover-reaper";
/// The fields of `/proc/PID/stat` that say where a process has its arguments.
const ARG_START_FIELD: usize = 48;
const ARG_END_FIELD: usize = 49;

/// Gives the caller a reaper unless it has one: it forks, returns in the child, and the parent becomes the reaper.
/// The caller must have one thread. Children that it has already stay with the reaper, which records their exits.
pub(crate) fn interpose(dir: &Path) -> io::Result<()> {
    let parents_name = rustix::process::getppid().and_then(|parent| fs::read(format!("/proc/{parent}/comm")).ok());
    if parents_name.is_some_and(|name| name.trim_ascii_end() == NAME.to_bytes()) {
        return Ok(());
    }
    let own_name = rustix::thread::name()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    rustix::thread::set_name(NAME)?;
    // SAFETY: the process has one thread, so the child finds no lock held.
    let forked = unsafe { libc::fork() };
    if forked > 0 {
        // SAFETY: this process never returns to the owners of its descriptors.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
        // Let go of the lock, which is standard input, or no other supervisor could start.
        File::open("/dev/null").and_then(|null| Ok(rustix::stdio::dup2_stdin(null)?)).ok();
        set_title(dir).ok();
        let failed = run(forked).is_err();
        // SAFETY: `_exit` ends the process without running the supervisor's destructors, which would remove its cgroups.
        unsafe { libc::_exit(failed.into()) }
    }
    let outcome = if forked == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    // A session of its own keeps one signal to a process group from ending both.
    rustix::process::setsid().ok();
    rustix::thread::set_name(&own_name)?;
    rustix::process::set_child_subreaper(None)?;
    outcome
}

/// Overwrites the arguments that `ps` shows, so that whoever kills the supervisor by its name does not kill this too.
/// An `exec` would do the same, at the cost of a second copy of the program's data.
fn set_title(dir: &Path) -> io::Result<()> {
    let own = rustix::process::getpid().as_raw_pid();
    let start = process::stat_field(own, ARG_START_FIELD)?;
    let capacity = process::stat_field(own, ARG_END_FIELD)?.saturating_sub(start) as usize;
    let mut title = [b"drover\0reaper\0", dir.parent().unwrap_or(dir).as_os_str().as_bytes()].concat();
    title.truncate(capacity.saturating_sub(1));
    title.resize(capacity, 0);
    File::options().write(true).open("/proc/self/mem")?.write_all_at(&title, start)
}

/// Returns once there is no child left, and no output that a supervisor has yet to read.
fn run(supervisor: i32) -> io::Result<()> {
    let exits = child_signals()?;
    let boot = process::boot_id()?;
    // The kernel limits how many directories a user may watch. Exits can be recorded without that.
    let mut fifos = Fifos::watch().ok();
    loop {
        if let Some(fifos) = &mut fifos {
            fifos.update();
        }
        rustix::io::read(&exits, &mut [0; size_of::<libc::signalfd_siginfo>()]).ok();
        let has_children = loop {
            match exited_child() {
                Ok(Some((pid, exit))) => {
                    // The status is written first, so a supervisor that finds the process gone also finds its status.
                    if let Ok(process) = ProcessIdentity::of(pid.as_raw_pid(), &boot) {
                        exit_table::write(&process, &exit);
                    }
                    rustix::process::waitpid(Some(pid), WaitOptions::empty()).ok();
                    if let Some(fifos) = fifos.as_mut().filter(|_| pid.as_raw_pid() == supervisor) {
                        fifos.update();
                        fifos.takes_new = false;
                    }
                }
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        if !has_children && fifos.as_ref().is_none_or(Fifos::are_empty) {
            return Ok(());
        }
        let sources = fifos.iter().map(|fifos| &fifos.events).chain([&exits]);
        let mut sources: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
    }
}

/// A descriptor that is readable when a child has exited.
fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: rustix has no `signalfd`. An all-zero set is the empty one, and the new descriptor has no other owner.
    unsafe {
        let mut signals: libc::sigset_t = std::mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        match libc::signalfd(-1, &signals, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor)),
        }
    }
}

/// A child that has exited, which is left to be reaped. Fails if there is no child at all.
fn exited_child() -> io::Result<Option<(Pid, Exit)>> {
    // SAFETY: rustix's `waitid` does not tell which child it found. All zeros is a valid `siginfo_t`, and the call
    // leaves it so or fills in the fields of `SIGCHLD`.
    let (pid, kind, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        if libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT) != 0 {
            return Err(io::Error::last_os_error());
        }
        (info.si_pid(), info.si_code, info.si_status())
    };
    let exit = if kind == libc::CLD_EXITED { Exit::Code(status) } else { Exit::Signal(status) };
    Ok(Pid::from_raw(pid).map(|pid| (pid, exit)))
}

/// The FIFOs of the current directory, each held open until it is removed.
struct Fifos {
    events: OwnedFd,
    open: HashMap<OsString, File>,
    /// False once the supervisor has gone, since the next one has a reaper of its own.
    takes_new: bool,
}

impl Fifos {
    fn watch() -> io::Result<Self> {
        let events = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC)?;
        inotify::add_watch(&events, ".", WatchFlags::CREATE | WatchFlags::DELETE)?;
        let mut fifos = Self { events, open: HashMap::new(), takes_new: true };
        fifos.scan();
        Ok(fifos)
    }

    fn scan(&mut self) {
        self.open.retain(|name, _| Path::new(name).exists());
        for entry in fs::read_dir(".").into_iter().flatten().flatten() {
            self.open_fifo(entry.file_name());
        }
    }

    fn open_fifo(&mut self, name: OsString) {
        if self.takes_new
            && output::is_fifo_name(Path::new(&name))
            && let Ok(fifo) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&name)
        {
            self.open.insert(name, fifo);
        }
    }

    fn update(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        loop {
            let mut reader = inotify::Reader::new(&self.events, &mut buffer);
            let mut changes = Vec::new();
            while let Ok(event) = reader.next() {
                let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
                changes.push((event.events(), name));
                if reader.is_buffer_empty() {
                    break;
                }
            }
            if changes.is_empty() {
                return;
            }
            for (kind, name) in changes {
                match name {
                    Some(name) if kind.contains(ReadFlags::CREATE) => self.open_fifo(name),
                    Some(name) => drop(self.open.remove(&name)),
                    // The kernel's queue has overflowed.
                    None => self.scan(),
                }
            }
        }
    }

    fn are_empty(&self) -> bool {
        self.open.values().all(|fifo| rustix::io::ioctl_fionread(fifo).unwrap_or(0) == 0)
    }
}
