//! What the driver remembers across restarts of the agent. A node that runs no container has no such file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use drover_supervisor::{Journal, JournalError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::locked;
use crate::blocking::blocking;

const FORMAT: u32 = 1;
/// Only a sync compacts the file.
const WRITES_PER_SYNC: u32 = 4096;

/// A kind of record.
pub(super) trait Record: Serialize + DeserializeOwned + Send + 'static {
    const PREFIX: &str;
}

#[derive(Clone)]
pub(super) struct Records(Arc<Mutex<File>>);

struct File {
    path: PathBuf,
    journal: Option<Journal>,
    unsynced: u32,
}

impl Records {
    pub(super) fn open(path: PathBuf) -> Result<Self, JournalError> {
        let journal = path.exists().then(|| Journal::open(&path, FORMAT)).transpose()?;
        Ok(Self(Arc::new(Mutex::new(File { path, journal, unsynced: 0 }))))
    }

    /// It blocks.
    pub(super) fn all<T: Record>(&self) -> Result<BTreeMap<String, T>, JournalError> {
        locked(&self.0).journal.as_ref().map_or(Ok(BTreeMap::new()), |journal| journal.read(T::PREFIX))
    }

    pub(super) async fn put<T: Record>(&self, key: &str, record: T) -> Result<(), JournalError> {
        let key = format!("{}{key}", T::PREFIX);
        self.write(move |journal| journal.put(&key, &record)).await
    }

    /// For a record without which the driver can go on.
    pub(super) async fn note<T: Record>(&self, key: &str, record: T) {
        if let Err(error) = self.put(key, record).await {
            tracing::warn!("{error}");
        }
    }

    pub(super) async fn remove<T: Record>(&self, key: &str) {
        let key = format!("{}{key}", T::PREFIX);
        if let Err(error) = self.write(move |journal| journal.remove(&key)).await {
            tracing::warn!("{error}");
        }
    }

    async fn write(
        &self,
        edit: impl FnOnce(&mut Journal) -> Result<(), JournalError> + Send + 'static,
    ) -> Result<(), JournalError> {
        let file = self.0.clone();
        blocking(move || {
            let File { path, journal, unsynced } = &mut *locked(&file);
            let journal = match journal {
                Some(journal) => journal,
                None => journal.insert(Journal::open(path, FORMAT)?),
            };
            edit(journal)?;
            *unsynced = (*unsynced + 1) % WRITES_PER_SYNC;
            if *unsynced == 0 { journal.sync() } else { Ok(()) }
        })
        .await
    }
}
