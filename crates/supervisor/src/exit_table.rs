//! The file in which the reaper leaves the exit status of tasks' main processes, for the next supervisor.
//!
//! The supervisor gives each main process a slot when it starts it. So the reaper can tell main processes from the other
//! orphans that it gets, and needs no free space to record an exit. One file serves all tasks, because making a file is
//! among the dearest steps of a start.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use crate::process::ProcessIdentity;
use crate::run::Exit;

/// In the supervisor's directory.
const FILE: &str = "exits";
/// A slot holds a [`Key`], the kind of exit and its number. All zeros is a free slot, and no slot crosses a sector.
const SLOT_BYTES: usize = 16;
const KEY_BYTES: usize = 12;
const CODE: u8 = b'c';
const SIGNAL: u8 = b's';

/// A process's number and start time.
type Key = [u8; KEY_BYTES];

fn key(process: &ProcessIdentity) -> Key {
    let mut key = [0; KEY_BYTES];
    key[..4].copy_from_slice(&process.pid.to_le_bytes());
    key[4..].copy_from_slice(&process.start_ticks.to_le_bytes());
    key
}

/// Each slot with its offset.
fn slots(table: &[u8]) -> impl Iterator<Item = (u64, &[u8; SLOT_BYTES])> {
    (0..).step_by(SLOT_BYTES).zip(table.as_chunks().0)
}

fn find(process: &ProcessIdentity) -> Option<(u64, [u8; SLOT_BYTES])> {
    let key = key(process);
    slots(&fs::read(FILE).ok()?).find(|(_, slot)| slot.starts_with(&key)).map(|(offset, slot)| (offset, *slot))
}

/// Does nothing for a process that has no slot.
pub(crate) fn write(process: &ProcessIdentity, exit: &Exit) {
    let status = match *exit {
        Exit::Code(code) => [CODE, code as u8],
        Exit::Signal(signal) => [SIGNAL, signal as u8],
        _ => return,
    };
    if let Some((offset, _)) = find(process) {
        File::options()
            .write(true)
            .open(FILE)
            .and_then(|file| file.write_all_at(&status, offset + KEY_BYTES as u64))
            .ok();
    }
}

pub(crate) fn read(process: &ProcessIdentity) -> Option<Exit> {
    match find(process)?.1[KEY_BYTES..] {
        [CODE, code, ..] => Some(Exit::Code(code.into())),
        [SIGNAL, signal, ..] => Some(Exit::Signal(signal.into())),
        _ => None,
    }
}

/// The supervisor's side. A failure to write is ignored: a task then only loses its exit status if its supervisor dies.
#[derive(Default)]
pub(crate) struct ExitTable {
    taken: HashMap<Key, u64>,
    free: Vec<u64>,
}

impl ExitTable {
    /// Keeps the slots of these processes, and frees all others.
    pub(crate) fn recover<'a>(processes: impl Iterator<Item = &'a ProcessIdentity>) -> Self {
        let mut wanted: HashSet<_> = processes.map(key).collect();
        let mut table = Self::default();
        for (offset, slot) in slots(&fs::read(FILE).unwrap_or_default()) {
            match slot.first_chunk().and_then(|key: &Key| wanted.take(key)) {
                Some(key) => drop(table.taken.insert(key, offset)),
                None if *slot == [0; SLOT_BYTES] => table.free.push(offset),
                None => table.release(offset),
            }
        }
        table
    }

    /// Leaves a slot that the process has already as it is.
    pub(crate) fn add(&mut self, process: &ProcessIdentity) {
        let key = key(process);
        if !self.taken.contains_key(&key) {
            let offset = self.free.pop().unwrap_or((self.taken.len() * SLOT_BYTES) as u64);
            self.taken.insert(key, offset);
            put(offset, &key).ok();
        }
    }

    pub(crate) fn remove(&mut self, process: &ProcessIdentity) {
        if let Some(offset) = self.taken.remove(&key(process)) {
            self.release(offset);
        }
    }

    fn release(&mut self, offset: u64) {
        put(offset, &Key::default()).ok();
        self.free.push(offset);
    }
}

fn put(offset: u64, key: &Key) -> io::Result<()> {
    let mut slot = [0; SLOT_BYTES];
    slot[..KEY_BYTES].copy_from_slice(key);
    File::options().write(true).create(true).truncate(false).open(FILE)?.write_all_at(&slot, offset)
}
