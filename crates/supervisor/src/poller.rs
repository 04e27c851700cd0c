//! Waits on every descriptor of the supervisor at once.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

const EVENTS_MAX: usize = 256;
/// The serial numbers of attempts. An event's data has two bits more, for a [`TaskFd`]. A serial may also mark a task's
/// processes as their limit on file locks, so it is higher than any real one.
pub(crate) const SERIALS: std::ops::Range<u64> = 1 << 40..1 << 60;

/// What became ready.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// The agent's connection, or the listener while there is none.
    Agent,
    /// A descriptor of the attempt with this serial number.
    Task(u64, TaskFd),
}

/// One of the descriptors that the supervisor watches for a task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TaskFd {
    Stdout,
    Stderr,
    Gate,
    Process,
}

impl TaskFd {
    pub(crate) const ALL: [Self; 4] = [Self::Stdout, Self::Stderr, Self::Gate, Self::Process];
}

pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    pub(crate) fn watch(&self, fd: impl AsFd, source: Source) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, data(source), EventFlags::IN)?)
    }

    /// Sets whether a descriptor that is watched is also reported when it is writable.
    pub(crate) fn watch_writes(&self, fd: impl AsFd, source: Source, wanted: bool) -> io::Result<()> {
        let flags = if wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        Ok(epoll::modify(&self.0, fd, data(source), flags)?)
    }

    /// Closing is not enough: a child that was just forked may hold a copy of the descriptor.
    pub(crate) fn unwatch(&self, fd: impl AsFd) {
        epoll::delete(&self.0, fd).ok();
    }

    pub(crate) fn wait(&self, timeout: Option<Duration>) -> io::Result<Vec<Source>> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events = Vec::with_capacity(EVENTS_MAX);
        match epoll::wait(&self.0, rustix::buffer::spare_capacity(&mut events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(events.iter().map(|event| source(event.data)).collect()),
            Err(errno) => Err(errno.into()),
        }
    }
}

fn data(source: Source) -> EventData {
    EventData::new_u64(match source {
        Source::Agent => 0,
        Source::Task(serial, kind) => serial << 2 | kind as u64,
    })
}

fn source(data: EventData) -> Source {
    match data.u64() {
        0 => Source::Agent,
        data => Source::Task(data >> 2, TaskFd::ALL[(data & 3) as usize]),
    }
}
