//! Isolates a task: namespaces, a root of its own, and fewer capabilities.

mod kernel;
mod mount_table;
mod root;
mod system;

use std::os::fd::BorrowedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions};
use rustix::thread::{CapabilitySet, CapabilitySets, ThreadNameSpaceType, UnshareFlags};
use serde::{Deserialize, Serialize};

pub(crate) use kernel::find_private_files;

use crate::run::Command;

/// What a task sees of its machine. The paths of its [`Command`] are inside `root`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sandbox {
    /// The directory that becomes `/`.
    pub root: PathBuf,
    /// Read-only directories of the machine. What `root` has at the same place lies on top of each.
    pub system: Vec<Bind>,
    pub binds: Vec<Bind>,
    /// Paths of the machine that stay out of sight, even inside a directory of `system`.
    pub hidden: Vec<PathBuf>,
    /// Whether the task gets a PID namespace of its own.
    pub own_pids: bool,
    pub own_ipc: bool,
    pub hostname: Option<String>,
    /// The capabilities that the task keeps: one bit for each, by its number.
    pub capabilities: u64,
}

/// A file or directory of the machine, and where the task finds it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    /// What messages call `target`, which may have had a secret filled in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shown: Option<String>,
    pub read_only: bool,
    /// Whether what the machine later mounts below `source` shows too.
    pub follows_mounts: bool,
}

/// Why a sandbox cannot be built.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SandboxError {
    #[error("cannot make namespaces: {0}")]
    Unshare(Errno),
    #[error("cannot set the hostname: {0}")]
    Hostname(Errno),
    #[error("cannot list the mounts: {0}")]
    MountTable(io::Error),
    #[error("cannot mount {}: {cause}", path.display())]
    Mount { path: PathBuf, cause: io::Error },
    #[error("cannot mount /proc and /sys: {0}")]
    KernelMounts(io::Error),
    #[error("cannot change the root: {0}")]
    PivotRoot(Errno),
}

impl Sandbox {
    /// Moves the calling process in. This allocates, so it is only for a child of the supervisor, which has one thread.
    pub(crate) fn build(&self, command: &Command, own_cgroups: &[PathBuf]) -> Result<(), SandboxError> {
        let mut own = UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWCGROUP;
        own.set(UnshareFlags::NEWIPC, self.own_ipc);
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { rustix::thread::unshare_unsafe(own) }.map_err(SandboxError::Unshare)?;
        if let Some(name) = &self.hostname {
            rustix::system::sethostname(name.as_bytes()).map_err(SandboxError::Hostname)?;
        }
        root::enter(self, own_cgroups, command.user.as_ref())
    }
}

/// Looks for the program in `/local`, in `/`, and for a bare name in the `binds` and on the task's `PATH`. This is called
/// inside the sandbox, as the task's user, so it can reach nothing that the task cannot.
pub(crate) fn find_program(command: &Command, sandbox: &Sandbox) -> Option<PathBuf> {
    let name = &command.program;
    let is_bare = name.components().count() == 1;
    let path = command.env.iter().find(|(name, _)| name == "PATH").map(|(_, path)| std::env::split_paths(path));
    let elsewhere = sandbox.binds.iter().map(|bind| bind.target.clone()).chain(path.into_iter().flatten());
    let dirs = ["/local", "/"].map(PathBuf::from).into_iter().chain(elsewhere.filter(|_| is_bare));
    dirs.map(|dir| dir.join(name)).find(|path| path.is_file()).inspect(|path| make_runnable(path))
}

/// Sets the executable bits of a file that has none, as an artifact does not.
fn make_runnable(path: &Path) {
    if let Some(mode) = path.metadata().ok().map(|file| file.permissions().mode()).filter(|mode| mode & 0o111 == 0) {
        fs::set_permissions(path, fs::Permissions::from_mode(mode | 0o111)).ok();
    }
}

/// Joins the namespaces of a running task. Only a child can be in its PID namespace, so this forks and returns in the
/// child. The parent stays behind to pass on its exit status. This makes only system calls.
pub(crate) fn enter_running(task_process: BorrowedFd<'_>) -> Result<(), Errno> {
    use ThreadNameSpaceType as Space;
    let spaces = Space::MOUNT
        | Space::CONTROL_GROUP
        | Space::PROCESS_ID
        | Space::INTER_PROCESS_COMMUNICATION
        | Space::HOST_NAME_AND_NIS_DOMAIN_NAME;
    rustix::thread::move_into_thread_name_spaces(task_process, spaces)?;
    rustix::process::setsid()?;
    // SAFETY: the caller has just been forked, so has one thread, and both sides make only system calls.
    match unsafe { libc::fork() } {
        -1 => return Err(Errno::AGAIN),
        0 => return Ok(()),
        _ => {}
    }
    // SAFETY: this process never returns to the owners of its descriptors.
    unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) };
    let status = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).ok().flatten();
    let code =
        status.and_then(|(_, status)| status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)));
    // SAFETY: `_exit` ends the process without running the agent's destructors.
    unsafe { libc::_exit(code.unwrap_or(127)) }
}

/// Leaves the process with only the `wanted` capabilities, for good, whichever user `switch_user` makes it. This makes only system calls.
pub(crate) fn keep_only_capabilities(
    wanted: u64,
    switch_user: impl FnOnce() -> Result<(), Errno>,
) -> Result<(), Errno> {
    let kept = CapabilitySet::from_bits_retain(wanted) & rustix::thread::capabilities(None)?.permitted;
    let each = || (0..u64::BITS).map(|number| CapabilitySet::from_bits_retain(1 << number));
    for capability in each().filter(|&capability| !kept.contains(capability)) {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // The number is past the last capability that this kernel has.
            Err(Errno::INVAL) => break,
            outcome => outcome?,
        }
    }
    rustix::thread::set_keep_capabilities(true)?;
    switch_user()?;
    rustix::thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: kept })?;
    for capability in each().filter(|&capability| kept.contains(capability)) {
        rustix::thread::configure_capability_in_ambient_set(capability, true)?;
    }
    rustix::thread::set_no_new_privs(true)
}

/// Whether a signal that would end any other process would do nothing to this one. The kernel drops a signal for the
/// init of a PID namespace unless that handles it.
pub(crate) fn would_ignore(pid: i32, signal: Signal) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    ignores(&String::from_utf8_lossy(&status), signal)
}

fn ignores(status: &str, signal: Signal) -> bool {
    use Signal as S;
    const NOT_FATAL: [Signal; 8] = [S::CHILD, S::CONT, S::STOP, S::TSTP, S::TTIN, S::TTOU, S::URG, S::WINCH];
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let is_absent_from = |name| {
        let mask = field(name).and_then(|mask| u64::from_str_radix(mask, 16).ok());
        mask.is_some_and(|mask| mask & 1 << (signal.as_raw() - 1) == 0)
    };
    field("NSpid:").is_some_and(|pids| pids.ends_with("\t1"))
        && !NOT_FATAL.contains(&signal)
        && ["SigBlk:", "SigIgn:", "SigCgt:"].into_iter().all(is_absent_from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fatal_signal_that_a_namespaces_init_does_not_handle_is_ignored() {
        let status = |pids| format!("NSpid:\t{pids}\nSigBlk:\t0000\nSigIgn:\t0001\nSigCgt:\t4000\n");
        assert!(ignores(&status("731\t1"), Signal::INT));
        assert!(!ignores(&status("731"), Signal::INT));
        for signal in [Signal::HUP, Signal::TERM, Signal::WINCH] {
            assert!(!ignores(&status("731\t1"), signal), "{signal:?}");
        }
    }
}
