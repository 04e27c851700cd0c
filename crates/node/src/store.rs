//! What the node remembers across restarts of its agent.
//!
//! A write outlives the agent at once, and no start waits for the disk: what keeps a task from running twice after a
//! loss of power is the supervisor's record, which is synced before the task runs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use drover_model::progress::Progress;
use drover_model::{AllocId, Job};
use drover_supervisor::{Journal, JournalError};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::allocation::{Allocation, Placement};
use crate::blocking::blocking;
use crate::heartbeat_stop;
use crate::lifecycle::AllocLifecycle;
use crate::meta::Changes;

const FORMAT: u32 = 1;
const JOB: &str = "job/";
const WORK: &str = "work/";
const LIFE: &str = "life/";
const COLLECTED: &str = "collected/";
const META: &str = "meta";
const HEARTBEAT_STOP: &str = "heartbeat-stop";

#[derive(Clone)]
pub(crate) struct Store(Arc<Mutex<Inner>>);

struct Inner {
    journal: Journal,
    /// The allocations of each stored job. A job is stored once, however many copies run here.
    users: HashMap<String, HashSet<AllocId>>,
    job_of: HashMap<AllocId, String>,
}

#[derive(Serialize, Deserialize)]
struct StoredWork {
    job: String,
    placement: Placement,
}

pub(crate) struct Remembered {
    pub allocs: Vec<(Allocation, Option<AllocLifecycle>)>,
    pub collected: BTreeMap<AllocId, Progress>,
    pub meta: Changes,
    pub heartbeat_stop: Option<heartbeat_stop::HeartbeatRecord>,
}

impl Store {
    pub(crate) fn open(path: &Path) -> Result<(Self, Remembered), JournalError> {
        let journal = Journal::open(path, FORMAT)?;
        let jobs: BTreeMap<String, Arc<Job>> = journal.read(JOB)?;
        let mut lives: BTreeMap<String, AllocLifecycle> = journal.read(LIFE)?;
        let collected = journal.read(COLLECTED)?.into_iter().filter_map(|(id, last)| Some((id.parse().ok()?, last)));
        let meta = journal.read(META)?.into_values().next().unwrap_or_default();
        let heartbeat_stop = journal.read(HEARTBEAT_STOP)?.into_values().next();
        let mut remembered = Remembered { allocs: Vec::new(), collected: collected.collect(), meta, heartbeat_stop };
        let works: BTreeMap<String, StoredWork> = journal.read(WORK)?;
        let mut inner = Inner { journal, users: HashMap::new(), job_of: HashMap::new() };
        for (id, StoredWork { job, placement }) in works {
            let work = jobs.get(&job).and_then(|job| Allocation::new(placement, job.clone()));
            // The agent may have died halfway through collecting it.
            if let Some(work) = work.filter(|work| !remembered.collected.contains_key(&work.id())) {
                inner.refer(work.id(), Some(job))?;
                remembered.allocs.push((work, lives.remove(&id)));
            }
        }
        Ok((Self(Arc::new(Mutex::new(inner))), remembered))
    }

    pub(crate) async fn save_work(&self, work: &Allocation) -> Result<(), JournalError> {
        // A restored cluster may use a revision again, for another job.
        let job = format!("{}/{}/{}", work.placement.revision.0, work.job.namespace, work.job.id);
        let mut inner = self.0.lock().await;
        if !inner.users.contains_key(&job) {
            inner.journal.put(&format!("{JOB}{job}"), &work.job)?;
        }
        let stored = StoredWork { job, placement: work.placement.clone() };
        inner.journal.put(&format!("{WORK}{}", work.id()), &stored)?;
        inner.refer(work.id(), Some(stored.job))
    }

    pub(crate) async fn save_life(&self, id: AllocId, life: &AllocLifecycle) -> Result<(), JournalError> {
        self.0.lock().await.journal.put(&format!("{LIFE}{id}"), life)
    }

    pub(crate) async fn save_meta(&self, meta: &Changes) -> Result<(), JournalError> {
        self.0.lock().await.journal.put(META, meta)?;
        self.sync().await
    }

    pub(crate) async fn save_heartbeat_stop(
        &self,
        record: Option<&heartbeat_stop::HeartbeatRecord>,
    ) -> Result<(), JournalError> {
        let journal = &mut self.0.lock().await.journal;
        match record {
            Some(record) => journal.put(HEARTBEAT_STOP, record),
            None => journal.remove(HEARTBEAT_STOP),
        }
    }

    /// Keeps only an allocation's last report, so that it is never taken for new work.
    pub(crate) async fn collect(&self, id: AllocId, last: &Progress) -> Result<(), JournalError> {
        let mut inner = self.0.lock().await;
        inner.journal.put(&format!("{COLLECTED}{id}"), last)?;
        inner.journal.remove(&format!("{WORK}{id}"))?;
        inner.journal.remove(&format!("{LIFE}{id}"))?;
        inner.refer(id, None)
    }

    /// Drops the last trace of a collected allocation.
    pub(crate) async fn forget(&self, id: AllocId) -> Result<(), JournalError> {
        let mut inner = self.0.lock().await;
        [WORK, LIFE, COLLECTED].iter().try_for_each(|kind| inner.journal.remove(&format!("{kind}{id}")))
    }

    pub(crate) async fn sync(&self) -> Result<(), JournalError> {
        let mut inner = self.0.clone().lock_owned().await;
        blocking(move || inner.journal.sync()).await
    }
}

impl Inner {
    /// Points an allocation at a job, or at none, and drops the job that it leaves unused.
    fn refer(&mut self, id: AllocId, job: Option<String>) -> Result<(), JournalError> {
        let former = self.job_of.remove(&id).filter(|former| Some(former) != job.as_ref());
        if let Some(job) = job {
            self.users.entry(job.clone()).or_default().insert(id);
            self.job_of.insert(id, job);
        }
        let Some(former) = former else { return Ok(()) };
        if self.users.get_mut(&former).is_some_and(|users| users.remove(&id) && users.is_empty()) {
            self.users.remove(&former);
            self.journal.remove(&format!("{JOB}{former}"))?;
        }
        Ok(())
    }
}
