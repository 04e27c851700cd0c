//! What the node keeps across restarts of its agent.
//!
//! A write outlives the agent at once, and no start waits for the disk. After a loss of power it is the driver's own
//! record, synced before the task runs, that keeps a task from running twice.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use drover_fs::blocking;
use drover_hooks::{Allocation, Placement};
use drover_model::alloc::progress::Progress;
use drover_model::{AllocId, Job};
use drover_supervisor::JournalError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::lifecycle::AllocLifecycle;

const FORMAT: u32 = 1;
const JOB_PREFIX: &str = "job/";
const ALLOC_PREFIX: &str = "work/";
const LIFECYCLE_PREFIX: &str = "life/";
const COLLECTED_PREFIX: &str = "collected/";

/// A map whose writes survive the agent at once, and the machine after [`Journal::sync`].
pub trait Journal: Send {
    /// Every entry whose key starts with `prefix`, by the rest of its key.
    fn read(&self, prefix: &str) -> Result<BTreeMap<String, Vec<u8>>, JournalError>;
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), JournalError>;
    fn remove(&mut self, key: &str) -> Result<(), JournalError>;
    /// Blocks until every write so far is durable, and compacts the journal.
    fn sync(&mut self) -> Result<(), JournalError>;
}

impl Journal for drover_supervisor::Journal {
    fn read(&self, prefix: &str) -> Result<BTreeMap<String, Vec<u8>>, JournalError> {
        self.read_bytes(prefix)
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), JournalError> {
        self.put_bytes(key, value)
    }

    fn remove(&mut self, key: &str) -> Result<(), JournalError> {
        self.remove(key)
    }

    fn sync(&mut self) -> Result<(), JournalError> {
        self.sync()
    }
}

/// Opens or creates the journal in a node's state directory.
pub fn open_journal(state_dir: &Path) -> Result<Box<dyn Journal>, JournalError> {
    Ok(Box::new(drover_supervisor::Journal::open(&state_dir.join("allocs.journal"), FORMAT)?))
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Journal(#[from] JournalError),
    #[error("cannot read the entry {key:?} of the node's journal: {cause}")]
    Decode { key: String, cause: rmp_serde::decode::Error },
    #[error("cannot write the entry {key:?} of the node's journal: {cause}")]
    Encode { key: String, cause: rmp_serde::encode::Error },
}

/// The key of a value that the node has only one of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Meta,
    HeartbeatStop,
}

impl Key {
    fn as_str(self) -> &'static str {
        match self {
            Self::Meta => "meta",
            Self::HeartbeatStop => "heartbeat-stop",
        }
    }
}

#[derive(Clone)]
pub(crate) struct Store(Arc<Mutex<Inner>>);

struct Inner {
    journal: Box<dyn Journal>,
    /// A job is stored once, however many of its allocations run here.
    allocs_by_job: HashMap<String, HashSet<AllocId>>,
    job_by_alloc: HashMap<AllocId, String>,
}

#[derive(Serialize, Deserialize)]
struct StoredAlloc {
    job: String,
    placement: Placement,
}

/// What an earlier agent left.
pub(crate) struct Restored {
    pub allocs: Vec<(Allocation, Option<AllocLifecycle>)>,
    /// The last report of each collected allocation.
    pub collected: BTreeMap<AllocId, Progress>,
    /// Still encoded, because their types belong to their users.
    values: HashMap<Key, Vec<u8>>,
}

impl Restored {
    pub(crate) fn take<T: DeserializeOwned>(&mut self, key: Key) -> Result<Option<T>, StoreError> {
        self.values.remove(&key).map(|bytes| decode(key.as_str(), &bytes)).transpose()
    }
}

impl Store {
    pub(crate) fn open(journal: Box<dyn Journal>) -> Result<(Self, Restored), StoreError> {
        let mut inner = Inner { journal, allocs_by_job: HashMap::new(), job_by_alloc: HashMap::new() };
        let jobs = inner.read::<Arc<Job>>(JOB_PREFIX)?;
        let mut lifecycles = inner.read::<AllocLifecycle>(LIFECYCLE_PREFIX)?;
        let collected = inner.read(COLLECTED_PREFIX)?.into_iter();
        let collected = collected.filter_map(|(id, last)| Some((id.parse().ok()?, last))).collect();
        let mut restored = Restored { allocs: Vec::new(), collected, values: HashMap::new() };
        for key in [Key::Meta, Key::HeartbeatStop] {
            restored.values.extend(inner.journal.read(key.as_str())?.into_values().map(|bytes| (key, bytes)));
        }
        for (id, StoredAlloc { job, placement }) in inner.read(ALLOC_PREFIX)? {
            let alloc = jobs.get(&job).and_then(|job| Allocation::new(placement, job.clone()));
            // Both records exist if the agent died halfway through collecting the allocation.
            if let Some(alloc) = alloc.filter(|alloc| !restored.collected.contains_key(&alloc.id())) {
                inner.set_job(alloc.id(), Some(job))?;
                restored.allocs.push((alloc, lifecycles.remove(&id)));
            }
        }
        Ok((Self(Arc::new(Mutex::new(inner))), restored))
    }

    /// `None` removes the value.
    pub(crate) async fn set(&self, key: Key, value: Option<&impl Serialize>) -> Result<(), StoreError> {
        let mut inner = self.0.lock().await;
        match value {
            Some(value) => inner.put(key.as_str(), value),
            None => Ok(inner.journal.remove(key.as_str())?),
        }
    }

    pub(crate) async fn save_alloc(&self, alloc: &Allocation) -> Result<(), StoreError> {
        // The revision alone is no key, since a restored cluster may use it again for another job.
        let job = format!("{}/{}/{}", alloc.placement.revision.0, alloc.job.namespace, alloc.job.id);
        let mut inner = self.0.lock().await;
        if !inner.allocs_by_job.contains_key(&job) {
            inner.put(&format!("{JOB_PREFIX}{job}"), &alloc.job)?;
        }
        let stored = StoredAlloc { job, placement: alloc.placement.clone() };
        inner.put(&format!("{ALLOC_PREFIX}{}", alloc.id()), &stored)?;
        inner.set_job(alloc.id(), Some(stored.job))
    }

    pub(crate) async fn save_lifecycle(&self, id: AllocId, lifecycle: &AllocLifecycle) -> Result<(), StoreError> {
        self.0.lock().await.put(&format!("{LIFECYCLE_PREFIX}{id}"), lifecycle)
    }

    /// Keeps only an allocation's last report, so that the allocation is never taken for a new one.
    pub(crate) async fn collect(&self, id: AllocId, last: &Progress) -> Result<(), StoreError> {
        let mut inner = self.0.lock().await;
        inner.put(&format!("{COLLECTED_PREFIX}{id}"), last)?;
        inner.journal.remove(&format!("{ALLOC_PREFIX}{id}"))?;
        inner.journal.remove(&format!("{LIFECYCLE_PREFIX}{id}"))?;
        inner.set_job(id, None)
    }

    /// Removes the last record of a collected allocation.
    pub(crate) async fn forget(&self, id: AllocId) -> Result<(), StoreError> {
        let mut inner = self.0.lock().await;
        for prefix in [ALLOC_PREFIX, LIFECYCLE_PREFIX, COLLECTED_PREFIX] {
            inner.journal.remove(&format!("{prefix}{id}"))?;
        }
        Ok(())
    }

    pub(crate) async fn sync(&self) -> Result<(), StoreError> {
        let mut inner = self.0.clone().lock_owned().await;
        Ok(blocking(move || inner.journal.sync()).await?)
    }
}

impl Inner {
    fn read<T: DeserializeOwned>(&self, prefix: &str) -> Result<BTreeMap<String, T>, StoreError> {
        let entry = |(rest, bytes): (String, Vec<u8>)| Ok((rest.clone(), decode(&format!("{prefix}{rest}"), &bytes)?));
        self.journal.read(prefix)?.into_iter().map(entry).collect()
    }

    fn put(&mut self, key: &str, value: &impl Serialize) -> Result<(), StoreError> {
        let bytes = rmp_serde::to_vec_named(value).map_err(|cause| StoreError::Encode { key: key.into(), cause })?;
        Ok(self.journal.put(key, &bytes)?)
    }

    /// Points an allocation at a job, or at none, and removes the job that this leaves unused.
    fn set_job(&mut self, id: AllocId, job: Option<String>) -> Result<(), StoreError> {
        let previous = self.job_by_alloc.remove(&id).filter(|previous| Some(previous) != job.as_ref());
        if let Some(job) = job {
            self.allocs_by_job.entry(job.clone()).or_default().insert(id);
            self.job_by_alloc.insert(id, job);
        }
        let Some(previous) = previous else { return Ok(()) };
        if self.allocs_by_job.get_mut(&previous).is_some_and(|allocs| allocs.remove(&id) && allocs.is_empty()) {
            self.allocs_by_job.remove(&previous);
            self.journal.remove(&format!("{JOB_PREFIX}{previous}"))?;
        }
        Ok(())
    }
}

fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T, StoreError> {
    rmp_serde::from_slice(bytes).map_err(|cause| StoreError::Decode { key: key.into(), cause })
}
