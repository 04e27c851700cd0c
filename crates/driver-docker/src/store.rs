//! The driver's journal. A node that has never run a container has no such file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use drover_fs::blocking;
use drover_supervisor::{Journal, JournalError};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

const FORMAT: u32 = 1;
/// The journal is synced this often, because only a sync compacts it.
const WRITES_PER_SYNC: u32 = 4096;

/// A kind of record.
pub(crate) trait Record: Serialize + DeserializeOwned + Send + 'static {
    /// Starts the journal's key of each record of this kind.
    const PREFIX: &str;
}

#[derive(Clone)]
pub(crate) struct Store(Arc<Mutex<LazyJournal>>);

struct LazyJournal {
    path: PathBuf,
    journal: Option<Journal>,
    unsynced_writes: u32,
}

impl Store {
    pub(crate) fn open(path: PathBuf) -> Result<Self, JournalError> {
        let journal = path.exists().then(|| Journal::open(&path, FORMAT)).transpose()?;
        Ok(Self(Arc::new(Mutex::new(LazyJournal { path, journal, unsynced_writes: 0 }))))
    }

    /// All records of one kind, by key. This call blocks.
    pub(crate) fn all<T: Record>(&self) -> Result<BTreeMap<String, T>, JournalError> {
        self.0.lock().journal.as_ref().map_or(Ok(BTreeMap::new()), |journal| journal.read(T::PREFIX))
    }

    pub(crate) async fn put<T: Record>(&self, key: &str, record: T) -> Result<(), JournalError> {
        let key = format!("{}{key}", T::PREFIX);
        self.write(move |journal| journal.put(&key, &record)).await
    }

    /// For a record without which the driver can go on.
    pub(crate) async fn put_or_warn<T: Record>(&self, key: &str, record: T) {
        if let Err(error) = self.put(key, record).await {
            tracing::warn!("{error}");
        }
    }

    pub(crate) async fn remove<T: Record>(&self, key: &str) {
        let key = format!("{}{key}", T::PREFIX);
        if let Err(error) = self.write(move |journal| journal.remove(&key)).await {
            tracing::warn!("{error}");
        }
    }

    async fn write(
        &self,
        edit: impl FnOnce(&mut Journal) -> Result<(), JournalError> + Send + 'static,
    ) -> Result<(), JournalError> {
        let lazy = self.0.clone();
        blocking(move || {
            let LazyJournal { path, journal, unsynced_writes } = &mut *lazy.lock();
            let journal = match journal {
                Some(journal) => journal,
                None => journal.insert(Journal::open(path, FORMAT)?),
            };
            edit(journal)?;
            *unsynced_writes = (*unsynced_writes + 1) % WRITES_PER_SYNC;
            if *unsynced_writes == 0 { journal.sync() } else { Ok(()) }
        })
        .await
    }
}
