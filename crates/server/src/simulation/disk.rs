//! A simulated disk that is slow, fills up, and tears or loses unsynced writes when the power fails.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::Disk;

const RESERVE_BYTES: usize = 32 << 10;

type Done<T = ()> = BoxFuture<'static, io::Result<T>>;

#[derive(Clone)]
enum Write {
    Replace(Bytes),
    Append(u64, Bytes),
    Cut(u64),
    Remove,
}

pub(super) struct DiskState {
    pub(super) files: BTreeMap<&'static str, Vec<u8>>,
    /// The free space in bytes. `None` is unlimited.
    pub(super) free: Option<usize>,
    /// The planted bug: appends are acknowledged before they are synced, and this many are always at risk.
    pub(super) unsynced_appends: usize,
    /// What each `fsync` takes on top of the usual time.
    pub(super) sync_delay: Duration,
    /// Where the appends that are at risk begin.
    at_risk: Vec<u64>,
    in_flight: BTreeMap<&'static str, Write>,
    reserved: bool,
    random: fastrand::Rng,
}

impl DiskState {
    fn apply(&mut self, file: &'static str, write: Write) {
        let contents = self.files.entry(file).or_default();
        match write {
            Write::Replace(bytes) => *contents = bytes.into(),
            Write::Append(offset, bytes) => {
                contents.resize(offset as usize, 0);
                contents.extend(bytes);
            }
            Write::Cut(length) => contents.truncate(length as usize),
            Write::Remove => drop(self.files.remove(file)),
        }
    }

    fn take_space(&mut self, bytes: usize) -> io::Result<()> {
        if let Some(free) = &mut self.free {
            *free = free.checked_sub(bytes).ok_or(io::ErrorKind::StorageFull)?;
        }
        Ok(())
    }

    /// Each write in flight is lost or completed, or for an append torn.
    pub(super) fn lose_power(&mut self) {
        for (file, write) in std::mem::take(&mut self.in_flight) {
            match (write, self.random.u8(..4)) {
                (_, 0) => {}
                (Write::Append(offset, bytes), tear @ (1 | 2)) => {
                    let mut torn = bytes.to_vec();
                    let at = (bytes.len() as f64 * self.random.f64()) as usize;
                    if tear == 1 {
                        torn.truncate(at)
                    } else {
                        torn[..=at].fill(0)
                    }
                    self.apply(file, Write::Append(offset, torn.into()));
                }
                (write, _) => self.apply(file, write),
            }
        }
        if let Some(&synced) = std::mem::take(&mut self.at_risk).iter().rev().take(self.unsynced_appends).next_back() {
            self.apply("log", Write::Cut(synced));
        }
    }
}

#[derive(Clone)]
pub(super) struct SimulatedDisk(pub(super) Arc<Mutex<DiskState>>);

impl SimulatedDisk {
    pub(super) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(DiskState {
            files: BTreeMap::new(),
            free: None,
            unsynced_appends: 0,
            sync_delay: Duration::ZERO,
            at_risk: Vec::new(),
            in_flight: BTreeMap::new(),
            reserved: false,
            random: fastrand::Rng::with_seed(seed),
        })))
    }

    fn write(&self, file: &'static str, write: Write) -> Done {
        let disk = self.0.clone();
        Box::pin(async move {
            let milliseconds = {
                let mut disk = disk.lock();
                if let Write::Replace(bytes) | Write::Append(_, bytes) = &write {
                    disk.take_space(bytes.len())?;
                }
                disk.in_flight.insert(file, write.clone());
                if disk.random.u8(..50) == 0 { disk.random.u64(..400) } else { disk.random.u64(1..15) }
            };
            // A file that is replaced is synced, and then its directory.
            let syncing = disk.lock().sync_delay * if matches!(write, Write::Replace(_)) { 2 } else { 1 };
            tokio::time::sleep(Duration::from_millis(milliseconds) + syncing).await;
            let mut disk = disk.lock();
            match &write {
                Write::Append(offset, _) => disk.at_risk.push(*offset),
                _ if file == "log" => disk.at_risk.clear(),
                _ => {}
            }
            disk.in_flight.remove(file);
            disk.apply(file, write);
            Ok(())
        })
    }
}

impl Disk for SimulatedDisk {
    fn read(&self, file: &'static str) -> Done<Option<Bytes>> {
        Box::pin(std::future::ready(Ok(self.0.lock().files.get(file).cloned().map(Bytes::from))))
    }

    fn replace(&self, file: &'static str, bytes: Bytes) -> Done {
        self.write(file, Write::Replace(bytes))
    }

    fn append(&self, file: &'static str, offset: u64, bytes: Bytes) -> Done {
        self.write(file, Write::Append(offset, bytes))
    }

    fn cut(&self, file: &'static str, length: u64) -> Done {
        self.write(file, Write::Cut(length))
    }

    fn remove(&self, file: &'static str) -> Done {
        self.write(file, Write::Remove)
    }

    fn reserve(&self, held: bool) -> Done {
        let mut disk = self.0.lock();
        if std::mem::take(&mut disk.reserved) {
            disk.free = disk.free.map(|free| free + RESERVE_BYTES);
        }
        let taken = if held { disk.take_space(RESERVE_BYTES) } else { Ok(()) };
        disk.reserved = held && taken.is_ok();
        Box::pin(std::future::ready(taken))
    }
}
