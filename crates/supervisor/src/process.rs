//! Knows a process by more than its number, which the kernel reuses.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};

use crate::exit_table;
use crate::run::Exit;

const START_TIME_FIELD: usize = 22;

/// Names one process among all that ever ran on a machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProcessIdentity {
    #[serde(rename = "boot")]
    pub boot_id: String,
    pub pid: i32,
    pub start_ticks: u64,
}

impl ProcessIdentity {
    pub(crate) fn of(pid: i32, boot_id: &str) -> io::Result<Self> {
        Ok(Self { boot_id: boot_id.to_owned(), pid, start_ticks: stat_field(pid, START_TIME_FIELD)? })
    }

    /// A pidfd for the process, unless it is gone.
    pub(crate) fn open(&self, boot_id: &str) -> Option<OwnedFd> {
        let process = rustix::process::pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok()?;
        (Self::of(self.pid, boot_id).ok()? == *self).then_some(process)
    }
}

/// A number in `/proc/PID/stat`, by its position as proc(5) counts it.
pub(crate) fn stat_field(pid: i32, field: usize) -> io::Result<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat"))?;
    // The second field is the program's name, which may hold anything, brackets included.
    let after_name = stat.rsplit(|&byte| byte == b')').next().and_then(|fields| str::from_utf8(fields).ok());
    let number = after_name.and_then(|fields| fields.split_whitespace().nth(field - 3)?.parse().ok());
    number.ok_or_else(|| io::Error::other(format!("/proc/{pid}/stat has no field {field}")))
}

/// An id that the kernel chooses anew at each boot.
pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

pub(crate) fn has_exited(process: &OwnedFd) -> bool {
    let mut polled = [PollFd::new(process, PollFlags::IN)];
    rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Waits for a child that is known to be ending. This does nothing for another process's child.
pub(crate) fn reap(process: &OwnedFd) {
    rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::PidFd(process.as_fd()), WaitIdOptions::EXITED)).ok();
}

/// How a process that has exited did so. `None` while it waits for another parent to reap it.
///
/// A child is left to [`reap`], so that its status passes to the reaper if the supervisor dies before recording it.
pub(crate) fn exit_of(identity: &ProcessIdentity, process: &OwnedFd) -> Option<Exit> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    if let Ok(Some(status)) =
        rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::PidFd(process.as_fd()), options))
    {
        return status.exit_status().map(Exit::Code).or_else(|| status.terminating_signal().map(Exit::Signal));
    }
    // A zombie still takes signals. Ask this first: both sources below are written before the zombie is gone.
    let is_reaped = rustix::process::pidfd_send_signal(process, Signal::KILL) == Err(Errno::SRCH);
    exit_table::read(identity).or_else(|| exit_from_pidfd(process)).or(is_reaped.then_some(Exit::Orphaned))
}

/// From Linux 6.15 on, whoever holds a pidfd can read the exit status once the real parent has reaped the process.
fn exit_from_pidfd(process: &OwnedFd) -> Option<Exit> {
    // SAFETY: all zeros is a valid `pidfd_info`, which is the type that this request writes.
    let info = unsafe {
        let mut info: libc::pidfd_info = std::mem::zeroed();
        info.mask = libc::PIDFD_INFO_EXIT.into();
        (libc::ioctl(process.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) == 0).then_some(info)
    };
    let status = ExitStatus::from_raw(info.filter(|info| info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0)?.exit_code);
    status.code().map(Exit::Code).or(status.signal().map(Exit::Signal))
}
