//! Finds and kills the descendants of this process.
//!
//! The caller is a child subreaper, so a process that leaves its group or its session, or loses its parent, stays one.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

/// A process that outlasts SIGKILL for this long belongs to another user, or waits for a device.
const KILL_WAIT_MAX: Duration = Duration::from_secs(5);
const KILL_RETRY: Duration = Duration::from_millis(5);

#[derive(Debug, thiserror::Error)]
pub(super) enum KillError {
    #[error("cannot list the command's processes: {0}")]
    List(#[from] io::Error),
    #[error("process {0} of the command cannot be killed")]
    Survivor(i32),
}

/// The fields of `/proc/PID/stat` that place a process among the others.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Process {
    pub pid: Pid,
    parent: i32,
    pub group: i32,
    /// Whether it has a controlling terminal.
    pub has_terminal: bool,
}

impl Process {
    pub(super) fn read(pid: Pid) -> Option<Self> {
        Self::parse(pid, &fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?)
    }

    fn parse(pid: Pid, stat: &[u8]) -> Option<Self> {
        // The program's name comes first, and may hold any byte, brackets included.
        let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let field = |index| after_name.split_whitespace().nth(index)?.parse::<i32>().ok();
        Some(Self { pid, parent: field(1)?, group: field(2)?, has_terminal: field(4)? != 0 })
    }
}

/// Lists parents before their children, zombies included. The `spared` and their own descendants are left out.
pub(super) fn descendants(spared: &[Pid]) -> io::Result<Vec<Process>> {
    let pids = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let mut children: HashMap<i32, Vec<Process>> = HashMap::new();
    for process in pids.filter_map(Pid::from_raw).filter(|pid| !spared.contains(pid)).filter_map(Process::read) {
        children.entry(process.parent).or_default().push(process);
    }
    let mut found = children.remove(&getpid().as_raw_pid()).unwrap_or_default();
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children.remove(&process.pid.as_raw_pid()).unwrap_or_default());
        next += 1;
    }
    Ok(found)
}

/// Kills and reaps until no descendant is left. One that forks and exits between two listings cannot hide its child,
/// since it stays in the list as a zombie until it is reaped here.
pub(super) fn kill_descendants(spared: &[Pid]) -> Result<(), KillError> {
    let started = Instant::now();
    loop {
        let left = descendants(spared)?;
        let Some(first) = left.first() else { return Ok(()) };
        if started.elapsed() > KILL_WAIT_MAX {
            return Err(KillError::Survivor(first.pid.as_raw_pid()));
        }
        for process in &left {
            // Both calls fail for a process that has gone, and the next listing shows any that has not.
            kill_process(process.pid, Signal::KILL).ok();
            waitpid(Some(process.pid), WaitOptions::NOHANG).ok();
        }
        thread::sleep(KILL_RETRY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_cannot_pass_for_its_fields() {
        let parsed = Process::parse(Pid::INIT, b"1 (a) S 5 6 7 0 \xff) R 20 30 40 34816 30 0");
        assert_eq!(parsed, Some(Process { pid: Pid::INIT, parent: 20, group: 30, has_terminal: true }));
    }
}
