//! Turns a freshly forked process into one of a task's: its cgroups, namespaces, session, user, folder and signals.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, PidfdFlags, Resource, Rlimit, Signal, Uid};
use rustix::thread::{CpuSet, LinkNameSpaceType};

use crate::run::{Command, Started};
use crate::sandbox::{self, Bounds};
use crate::tracker::ProcessTracker;

/// The part of a start that failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Fence,
    Network,
    Session,
    Cores,
    OomScore,
    User,
    Dir,
    Exec,
}

impl Step {
    pub(crate) fn describe(self, command: &Command) -> String {
        match self {
            Self::Fence => "cannot keep track of the task's processes".into(),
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

/// All that entering a task takes, worked out before the fork, since nothing may be allocated after it.
pub struct Entry {
    way_in: WayIn,
    bounds: Vec<CString>,
    network: Option<CString>,
    /// The first process of a running task that has a sandbox.
    host: Option<OwnedFd>,
    capabilities: Option<u64>,
    cores: Option<CpuSet>,
    oom_score_adj: Option<String>,
    user: Option<(Uid, Gid, Vec<Gid>)>,
    dir: CString,
}

enum WayIn {
    /// Write to this file of a cgroup.
    Cgroup(CString),
    Mark(u64),
}

impl Entry {
    /// For one more process in a task that is running.
    pub fn beside(command: &Command, task: &Started) -> io::Result<Self> {
        let open = |_| {
            let pid = Pid::from_raw(task.pid).ok_or(Errno::SRCH)?;
            let first = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
            // Its number may have been reused.
            if task.fence.holds(pid) { Ok(first) } else { Err(Errno::SRCH) }
        };
        Ok(Self {
            host: command.sandbox.as_ref().map(open).transpose()?,
            ..Self::new(command, &task.fence, &task.bounds)?
        })
    }

    pub(crate) fn new(command: &Command, fence: &ProcessTracker, bounds: &Bounds) -> io::Result<Self> {
        let path = |path: &std::path::Path| CString::new(path.as_os_str().as_bytes());
        let way_in = match fence {
            ProcessTracker::CgroupV2(dir) => WayIn::Cgroup(path(&dir.join("cgroup.procs"))?),
            // Moving only the calling thread spares the kernel a machine-wide lock.
            ProcessTracker::CgroupV1(dir) => WayIn::Cgroup(path(&dir.join("tasks"))?),
            ProcessTracker::Mark(mark) => WayIn::Mark(*mark),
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
            way_in,
            bounds: bounds.0.iter().map(|dir| path(&dir.join("tasks"))).collect::<Result<_, _>>()?,
            network: command.network.as_deref().map(path).transpose()?,
            host: None,
            capabilities: command.sandbox.as_ref().map(|sandbox| sandbox.capabilities),
            cores: (!command.cores.is_empty()).then_some(cores),
            oom_score_adj: command.oom_score_adj.map(|score| score.to_string()),
            user: user.transpose()?,
            dir: path(&command.dir)?,
        })
    }

    /// For `pre_exec`: it makes only system calls. The process ends with the task, and execs with only its
    /// standard streams open.
    pub fn enter(&self) -> io::Result<()> {
        // SAFETY: it only sets close-on-exec, so no descriptor is pulled from under its owner.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        self.join().and_then(|()| self.attach()).map_err(|(_, errno)| errno)?;
        self.host.iter().try_for_each(|first| sandbox::visit(first.as_fd()))?;
        self.settle().map_err(|(_, errno)| errno)?;
        // Whoever wants it gone knows only the parent that it has left outside.
        Ok(rustix::process::set_parent_process_death_signal(self.host.as_ref().map(|_| Signal::KILL))?)
    }

    pub(crate) fn join(&self) -> Result<(), (Step, Errno)> {
        let joined = match &self.way_in {
            WayIn::Cgroup(file) => write(file, "0"),
            WayIn::Mark(mark) => {
                let limit = Rlimit { current: Some(*mark), ..rustix::process::getrlimit(Resource::Locks) };
                rustix::process::setrlimit(Resource::Locks, limit)
            }
        };
        joined.map_err(at(Step::Fence))
    }

    /// Takes on the task's limits and network, while the machine's files are still in sight.
    pub(crate) fn attach(&self) -> Result<(), (Step, Errno)> {
        self.bounds.iter().try_for_each(|file| write(file, "0")).map_err(at(Step::Fence))?;
        let join = |path: &CString| {
            let network = rustix::fs::open(&**path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::thread::move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))
        };
        self.network.iter().try_for_each(join).map_err(at(Step::Network))
    }

    pub(crate) fn settle(&self) -> Result<(), (Step, Errno)> {
        reset_signals();
        // A visitor stays in its parent's process group, to be killed with it, unless it must lead a terminal's session.
        if self.host.is_none() || rustix::termios::isatty(rustix::stdio::stdin()) {
            rustix::process::setsid().map_err(at(Step::Session))?;
        }
        if let Some(cores) = &self.cores {
            rustix::thread::sched_setaffinity(None, cores).map_err(at(Step::Cores))?;
        }
        if let Some(score) = &self.oom_score_adj {
            write(c"/proc/self/oom_score_adj", score).map_err(at(Step::OomScore))?;
        }
        let switched = match self.capabilities {
            Some(wanted) => sandbox::keep_only(wanted, || self.switch_user()),
            None => self.switch_user(),
        };
        switched.map_err(at(Step::User))?;
        rustix::process::chdir(&*self.dir).map_err(at(Step::Dir))
    }

    fn switch_user(&self) -> Result<(), Errno> {
        let Some((uid, gid, groups)) = &self.user else { return Ok(()) };
        rustix::thread::set_thread_groups(groups)?;
        rustix::thread::set_thread_res_gid(*gid, *gid, *gid)?;
        rustix::thread::set_thread_res_uid(*uid, *uid, *uid)
    }
}

fn at(step: Step) -> impl Fn(Errno) -> (Step, Errno) {
    move |errno| (step, errno)
}

fn write(path: &std::ffi::CStr, text: &str) -> Result<(), Errno> {
    let file = File::from(rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?);
    rustix::io::write(file, text.as_bytes()).map(drop)
}

/// Ignored and blocked signals pass through `exec`. A task that inherited them could not be told to stop.
pub(crate) fn reset_signals() {
    // SAFETY: these calls are async-signal-safe, an all-zero set is the empty one, and no handler is installed.
    unsafe {
        for signal in 1..=64 {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
    }
}
