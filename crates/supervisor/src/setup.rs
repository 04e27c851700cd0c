//! Turns a freshly forked process into one of a task's: its cgroups, namespaces, session, user, directory and signals.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{CpuSet, LinkNameSpaceType};

use crate::limits::LimitCgroups;
use crate::run::{Command, Started};
use crate::sandbox;
use crate::tracker::ProcessTracker;

/// The part of a start that failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SetupStep {
    Tracker,
    Network,
    Session,
    Cores,
    OomScore,
    User,
    Dir,
    Exec,
}

/// A step that failed in a forked process. It holds no text, because that process may not allocate.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SetupError {
    pub step: SetupStep,
    pub errno: Errno,
}

impl From<SetupError> for io::Error {
    fn from(error: SetupError) -> Self {
        error.errno.into()
    }
}

impl SetupStep {
    pub(crate) fn describe(self, command: &Command) -> String {
        match self {
            Self::Tracker => "cannot keep track of the task's processes".into(),
            Self::Network => "cannot join the group's network".into(),
            Self::Session => "cannot start a session".into(),
            Self::Cores => format!("cannot run on cores {:?}", command.cores),
            Self::OomScore => "cannot set oom_score_adj".into(),
            Self::User => "cannot switch to the task's user".into(),
            Self::Dir => format!("cannot enter {}", command.dir_name()),
            Self::Exec => format!("cannot run {}", command.program_name()),
        }
    }
}

/// All that it takes to make a process one of a task's, worked out before the fork, since nothing may be allocated after it.
pub struct ProcessSetup {
    tracker_entry: TrackerEntry,
    limit_cgroups: Vec<CString>,
    network: Option<CString>,
    /// The main process of a running task, whose sandbox the new process is to enter.
    task_process: Option<OwnedFd>,
    capabilities: Option<u64>,
    cores: Option<CpuSet>,
    oom_score_adj: Option<String>,
    user: Option<(Uid, Gid, Vec<Gid>)>,
    dir: CString,
}

/// How a process comes under its task's tracker.
enum TrackerEntry {
    /// Write to this file of a cgroup.
    Cgroup(CString),
    Mark(u64),
}

impl ProcessSetup {
    /// For one more process in a task that is running.
    pub fn for_exec(command: &Command, task: &Started) -> io::Result<Self> {
        let open = |_| {
            let pid = Pid::from_raw(task.pid).ok_or(Errno::SRCH)?;
            task.tracker.open_member(pid).ok_or(Errno::SRCH)
        };
        Ok(Self {
            task_process: command.sandbox.as_ref().map(open).transpose()?,
            ..Self::new(command, &task.tracker, &task.limit_cgroups)?
        })
    }

    pub(crate) fn new(command: &Command, tracker: &ProcessTracker, limit_cgroups: &LimitCgroups) -> io::Result<Self> {
        let path = |path: &std::path::Path| CString::new(path.as_os_str().as_bytes());
        let tracker_entry = match tracker {
            ProcessTracker::CgroupV2(dir) => TrackerEntry::Cgroup(path(&dir.join("cgroup.procs"))?),
            // Moving only the calling thread spares the kernel a machine-wide lock.
            ProcessTracker::CgroupV1(dir) => TrackerEntry::Cgroup(path(&dir.join("tasks"))?),
            ProcessTracker::Mark(mark) => TrackerEntry::Mark(*mark),
        };
        let mut cores = CpuSet::new();
        for core in command.cores.iter().map(|&core| usize::from(core)).filter(|&core| core < CpuSet::MAX_CPU) {
            cores.set(core);
        }
        // The kernel reads an id of all ones as "leave unchanged", which would keep the supervisor's own.
        let id = |id: u32| if id == u32::MAX { Err(io::Error::other("4294967295 is not an id")) } else { Ok(id) };
        let user = command.user.as_ref().map(|user| {
            let groups = user.groups.iter().map(|&group| id(group).map(Gid::from_raw)).collect::<io::Result<_>>()?;
            io::Result::Ok((Uid::from_raw(id(user.uid)?), Gid::from_raw(id(user.gid)?), groups))
        });
        Ok(Self {
            tracker_entry,
            limit_cgroups: limit_cgroups.0.iter().map(|dir| path(&dir.join("tasks"))).collect::<Result<_, _>>()?,
            network: command.network.as_deref().map(path).transpose()?,
            task_process: None,
            capabilities: command.sandbox.as_ref().map(|sandbox| sandbox.capabilities),
            cores: (!command.cores.is_empty()).then_some(cores),
            oom_score_adj: command.oom_score_adj.map(|score| score.to_string()),
            user: user.transpose()?,
            dir: path(&command.dir)?,
        })
    }

    /// Takes every step, with system calls only, as `pre_exec` requires. The process then ends with the task, and execs
    /// with only its standard streams open.
    pub fn enter(&self) -> io::Result<()> {
        // SAFETY: the call only sets close-on-exec, so no descriptor is pulled from under its owner.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        self.join_tracker()?;
        self.apply_limits_and_network()?;
        if let Some(task_process) = &self.task_process {
            sandbox::enter_running(task_process.as_fd())?;
        }
        self.finish()?;
        if self.task_process.is_some() {
            // Die with the parent that stayed outside the sandbox: that is the only process that the agent can kill.
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        }
        Ok(())
    }

    pub(crate) fn join_tracker(&self) -> Result<(), SetupError> {
        let joined = match &self.tracker_entry {
            TrackerEntry::Cgroup(file) => write(file, "0"),
            TrackerEntry::Mark(mark) => {
                let limit = Rlimit { current: Some(*mark), ..rustix::process::getrlimit(Resource::Locks) };
                rustix::process::setrlimit(Resource::Locks, limit)
            }
        };
        joined.map_err(at(SetupStep::Tracker))
    }

    /// Takes on the task's limits and network, which must be done before the machine's files are out of sight.
    pub(crate) fn apply_limits_and_network(&self) -> Result<(), SetupError> {
        self.limit_cgroups.iter().try_for_each(|file| write(file, "0")).map_err(at(SetupStep::Tracker))?;
        let Some(path) = &self.network else { return Ok(()) };
        let network = rustix::fs::open(&**path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        let join = |network: OwnedFd| {
            rustix::thread::move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))
        };
        network.and_then(join).map_err(at(SetupStep::Network))
    }

    /// The steps that are taken inside the sandbox, if there is one.
    pub(crate) fn finish(&self) -> Result<(), SetupError> {
        reset_signals();
        // A command inside a sandbox stays in its parent's process group, to be killed with it, unless it must lead a
        // terminal's session.
        if self.task_process.is_none() || rustix::termios::isatty(rustix::stdio::stdin()) {
            rustix::process::setsid().map_err(at(SetupStep::Session))?;
        }
        if let Some(cores) = &self.cores {
            rustix::thread::sched_setaffinity(None, cores).map_err(at(SetupStep::Cores))?;
        }
        if let Some(score) = &self.oom_score_adj {
            write(c"/proc/self/oom_score_adj", score).map_err(at(SetupStep::OomScore))?;
        }
        let switched = match self.capabilities {
            Some(wanted) => sandbox::keep_only_capabilities(wanted, || self.switch_user()),
            None => self.switch_user(),
        };
        switched.map_err(at(SetupStep::User))?;
        rustix::process::chdir(&*self.dir).map_err(at(SetupStep::Dir))
    }

    fn switch_user(&self) -> Result<(), Errno> {
        let Some((uid, gid, groups)) = &self.user else { return Ok(()) };
        rustix::thread::set_thread_groups(groups)?;
        rustix::thread::set_thread_res_gid(*gid, *gid, *gid)?;
        rustix::thread::set_thread_res_uid(*uid, *uid, *uid)
    }
}

fn at(step: SetupStep) -> impl Fn(Errno) -> SetupError {
    move |errno| SetupError { step, errno }
}

fn write(path: &std::ffi::CStr, text: &str) -> Result<(), Errno> {
    let file = File::from(rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?);
    rustix::io::write(file, text.as_bytes()).map(drop)
}

/// Ignored and blocked signals pass through `exec`. A task that inherited them could not be asked to stop.
pub(crate) fn reset_signals() {
    // SAFETY: these calls are async-signal-safe, an all-zero set is the empty one, and no handler is installed.
    unsafe {
        for signal in 1..=64 {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
    }
}
