//! The file in which the reaper leaves the exit status of a task's main process, for the next supervisor.
//!
//! The supervisor makes the file with the task. So the reaper can tell main processes from the other orphans that it gets, and
//! needs no free space to record an exit.

use std::fs::{self, File};
use std::io::Write;

use crate::process::ProcessIdentity;
use crate::run::Exit;

pub(crate) const EXTENSION: &str = "exit";
/// The file's content until the process has ended. The first byte is then one of the two below, the second a number.
const BLANK: [u8; 2] = [0; 2];
const CODE: u8 = b'c';
const SIGNAL: u8 = b's';

/// The file's path, relative to the supervisor's directory.
pub(crate) fn name(process: &ProcessIdentity) -> String {
    format!("{}-{}.{EXTENSION}", process.pid, process.start_ticks)
}

/// Leaves an existing file as it is. A failure is ignored: the task then only loses its exit status if its supervisor dies.
pub(crate) fn create(process: &ProcessIdentity) {
    File::create_new(name(process)).and_then(|mut file| file.write_all(&BLANK)).ok();
}

/// Does nothing for a process that has no file.
pub(crate) fn write(process: &ProcessIdentity, exit: &Exit) {
    let content = match *exit {
        Exit::Code(code) => [CODE, code as u8],
        Exit::Signal(signal) => [SIGNAL, signal as u8],
        _ => return,
    };
    File::options().write(true).open(name(process)).and_then(|mut file| file.write_all(&content)).ok();
}

pub(crate) fn read(process: &ProcessIdentity) -> Option<Exit> {
    match fs::read(name(process)).ok()?[..] {
        [CODE, code] => Some(Exit::Code(code.into())),
        [SIGNAL, signal] => Some(Exit::Signal(signal.into())),
        _ => None,
    }
}
