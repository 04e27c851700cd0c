//! Carries one stream of a task's output from its FIFO to its log.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;
use rustix::pipe::SpliceFlags;

use crate::logs::LogRotator;
use crate::run::{Logs, User};

pub(crate) const STREAMS: [&str; 2] = ["stdout", "stderr"];
/// How much a task can write while no supervisor runs, before it blocks. A pipe takes memory only when used.
const PIPE_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 64 << 10;

/// One stream of a running task.
pub(crate) struct Output {
    pub fifo: File,
    pub log: LogRotator,
}

impl Output {
    /// Makes the FIFO. Also returns the task's end, which reads as well as writes: a FIFO with no reader would lose
    /// what is in it and kill its writer, and the supervisor may die.
    pub(crate) fn create(serial: u64, stream: &str, logs: &Logs, user: Option<&User>) -> io::Result<(Self, File)> {
        let path = fifo_path(serial, stream);
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::from(0o600), 0)?;
        let output = Self::open(serial, stream, logs)?;
        if let Some(user) = user {
            // Let the task open `/dev/stdout`. If this is refused, so is the change of user, with a better message.
            std::os::unix::fs::fchown(&output.fifo, Some(user.uid), Some(user.gid)).ok();
        }
        // An ordinary user who holds many large pipes is given only tiny ones from then on.
        if rustix::process::geteuid().is_root() {
            rustix::pipe::fcntl_setpipe_size(&output.fifo, PIPE_BYTES).ok();
        }
        Ok((output, File::options().read(true).write(true).open(path)?))
    }

    /// Opens a FIFO that exists.
    pub(crate) fn open(serial: u64, stream: &str, logs: &Logs) -> io::Result<Self> {
        let path = fifo_path(serial, stream);
        // Open for writing too, so that it never reads as ended: a task ends when its processes do.
        let fifo = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        Ok(Self { fifo, log: LogRotator::new(logs, stream) })
    }

    /// Copies one chunk, so that a loud task cannot starve the others, and returns its length.
    ///
    /// The chunk is only looked at, for its line ends, and the kernel then moves it from the FIFO to the file. So no
    /// byte is ever in the supervisor's memory alone, and a supervisor that is killed loses none.
    pub(crate) fn copy(&mut self) -> usize {
        let mut chunk = [0; CHUNK_BYTES];
        let mut fifo = &self.fifo;
        let Ok(length) = peek(fifo, &mut chunk) else {
            let length = fifo.read(&mut chunk).unwrap_or(0);
            self.log.write(&chunk[..length]);
            return length;
        };
        let dropped = self.log.write_by(&chunk[..length], |file, bytes| move_to(file, fifo, bytes));
        fifo.read_exact(&mut chunk[..dropped]).ok();
        length
    }

    /// Copies what the FIFO holds now. A process outside the task may have been handed it and keep writing.
    pub(crate) fn drain(&mut self) {
        let mut waiting = rustix::io::ioctl_fionread(&self.fifo).map_or(PIPE_BYTES, |bytes| bytes as usize);
        while waiting > 0
            && let copied @ 1.. = self.copy()
        {
            waiting = waiting.saturating_sub(copied);
        }
    }
}

/// Reads from a FIFO without taking anything out of it.
fn peek(fifo: &File, chunk: &mut [u8]) -> io::Result<usize> {
    let (mut reader, writer) = io::pipe()?;
    let length = rustix::pipe::tee(fifo, &writer, chunk.len(), SpliceFlags::NONBLOCK)?;
    reader.read_exact(&mut chunk[..length]).map(|()| length)
}

/// Moves some of `bytes`, with which the FIFO begins, to a file, and returns how many.
fn move_to(mut file: &File, mut fifo: &File, bytes: &[u8]) -> io::Result<usize> {
    match rustix::pipe::splice(fifo, None, file, None, bytes.len(), SpliceFlags::NONBLOCK) {
        // The file system cannot splice.
        Err(Errno::INVAL) => {
            let written = file.write(bytes)?;
            fifo.read_exact(&mut vec![0; written]).map(|()| written)
        }
        moved => Ok(moved?),
    }
}

pub(crate) fn remove_fifos(serial: u64) {
    for stream in STREAMS {
        fs::remove_file(fifo_path(serial, stream)).ok();
    }
}

pub(crate) fn is_fifo_name(name: &Path) -> bool {
    name.extension().is_some_and(|extension| STREAMS.iter().any(|&stream| extension == stream))
}

/// The FIFO's path, relative to the supervisor's directory.
pub(crate) fn fifo_path(serial: u64, stream: &str) -> PathBuf {
    format!("{serial:x}.{stream}").into()
}
