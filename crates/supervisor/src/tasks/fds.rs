//! The descriptors that the supervisor has open for a run.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::Signal;

use crate::output::Output;
use crate::poller::{Poller, Source, TaskFd};
use crate::process;
use crate::spawn::StartGate;

pub(super) struct RunFds {
    /// The key of the run's task.
    pub key: String,
    /// Set until the main process has run its program, or failed to.
    pub gate: Option<StartGate>,
    /// A pidfd for the main process, and after its exit for whichever other process is being waited for.
    pub process: Option<OwnedFd>,
    pub outputs: [Option<Output>; 2],
}

impl RunFds {
    fn all(&self) -> impl Iterator<Item = (TaskFd, BorrowedFd<'_>)> {
        let [stdout, stderr] = self.outputs.each_ref().map(|output| output.as_ref().map(|output| output.fifo.as_fd()));
        let all = [stdout, stderr, self.gate.as_ref().map(AsFd::as_fd), self.process.as_ref().map(AsFd::as_fd)];
        TaskFd::ALL.into_iter().zip(all).filter_map(|(kind, fd)| Some((kind, fd?)))
    }

    pub(super) fn watch(&self, poller: &Poller, serial: u64) -> io::Result<()> {
        self.all().try_for_each(|(kind, fd)| poller.watch(fd, Source::Task(serial, kind)))
    }

    /// Why output is being dropped, while it is.
    pub(super) fn log_error(&self) -> Option<&str> {
        self.outputs.iter().flatten().find_map(|output| output.log.error())
    }

    /// Kills and reaps a child that has not run its program.
    pub(super) fn abort(self, poller: &Poller) {
        for (_, fd) in self.all() {
            poller.unwatch(fd);
        }
        if let Some(process) = &self.process {
            rustix::process::pidfd_send_signal(process, Signal::KILL).ok();
            process::reap(process);
        }
    }
}
