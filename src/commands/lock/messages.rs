//! What `var lock` and its supervisor say to each other, as lines of JSON on a socket pair.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// No timer of the standard library runs while the machine is suspended, so a wait reads the clock this often.
const WAIT_MAX: Duration = Duration::from_millis(250);

/// The time since boot at which the command must be killed. Unlike an `Instant` it means the same in both processes,
/// and counts the time that the machine is suspended, as the servers do.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Deadline(Duration);

impl Deadline {
    pub(super) fn after(length: Duration) -> Self {
        Self(since_boot().saturating_add(length))
    }

    /// How long to wait before asking again, or `None` once it has passed.
    pub(super) fn next_wait(self) -> Option<Duration> {
        self.0.checked_sub(since_boot()).map(|left| left.min(WAIT_MAX))
    }
}

fn since_boot() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes a `timespec`, to a pointer that is valid for it. Every Linux has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    /// The first request. Without a process `group` to join, the command leads a new one.
    Start {
        program: String,
        arguments: Vec<String>,
        group: Option<i32>,
        deadline: Deadline,
    },
    Extend(Deadline),
    Signal(i32),
}

/// The supervisor's one message, which it sends once no process of the command is left.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Report {
    /// The command ended by itself, with this exit code as a shell gives it.
    Exited(u8),
    /// The deadline passed, so the command was killed.
    Expired,
    Failed(String),
}

pub(super) fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    socket.write_all(&line)
}

/// The messages end when the other process does, however it ends.
pub(super) fn receive<T: DeserializeOwned>(socket: UnixStream) -> impl Iterator<Item = T> {
    BufReader::new(socket).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
