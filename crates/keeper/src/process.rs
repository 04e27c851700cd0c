//! Knows a process by more than its number, which the kernel reuses.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};

use crate::run::Exit;

/// The keeper does nothing else meanwhile. A working init takes a small part of this.
const REAPING_WAIT_MAX: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Names one process among all that ever ran on a machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub boot: String,
    pub pid: i32,
    start_ticks: u64,
}

impl Identity {
    pub(crate) fn of(pid: i32, boot: &str) -> io::Result<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        // The second field is the program's name, which may hold anything, brackets included.
        let after_name = stat.rsplit(|&byte| byte == b')').next().and_then(|fields| str::from_utf8(fields).ok());
        let ticks = after_name.and_then(|fields| fields.split_whitespace().nth(19)?.parse().ok());
        let start_ticks = ticks.ok_or_else(|| io::Error::other(format!("/proc/{pid}/stat has no start time")))?;
        Ok(Self { boot: boot.to_owned(), pid, start_ticks })
    }

    /// A descriptor for the process, unless it is gone.
    pub(crate) fn open(&self, boot: &str) -> Option<OwnedFd> {
        let process = rustix::process::pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok()?;
        (Self::of(self.pid, boot).ok()? == *self).then_some(process)
    }
}

pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

pub(crate) fn has_exited(process: &OwnedFd) -> bool {
    let mut polled = [PollFd::new(process, PollFlags::IN)];
    rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Waits for a process that is known to be ending, and tells how it did.
pub(crate) fn reap(process: &OwnedFd) -> Exit {
    let status =
        rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::PidFd(process.as_fd()), WaitIdOptions::EXITED));
    let exit = status.ok().flatten().and_then(|status| {
        status.exit_status().map(Exit::Code).or_else(|| status.terminating_signal().map(Exit::Signal))
    });
    exit.or_else(|| orphans_exit(process)).unwrap_or(Exit::Orphaned)
}

/// From Linux 6.15 on, whoever holds a pidfd can read the exit status once the real parent has reaped the process.
fn orphans_exit(process: &OwnedFd) -> Option<Exit> {
    let ask = || {
        // SAFETY: all zeros is a valid `pidfd_info`, which is the type that this request writes.
        unsafe {
            let mut info: libc::pidfd_info = std::mem::zeroed();
            info.mask = libc::PIDFD_INFO_EXIT.into();
            (libc::ioctl(process.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) == 0).then_some(info)
        }
    };
    ask()?;
    // Asking for no event waits for the hang-up that follows reaping.
    rustix::event::poll(&mut [PollFd::new(process, PollFlags::empty())], Some(&REAPING_WAIT_MAX)).ok();
    let status =
        ExitStatus::from_raw(ask().filter(|info| info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0)?.exit_code);
    status.code().map(Exit::Code).or(status.signal().map(Exit::Signal))
}
