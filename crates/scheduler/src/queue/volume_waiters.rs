//! Blocked jobs by the volumes that they ask for, to be queued when a writer stops or a volume's status changes.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::{Job, JobKey};

/// A job stays listed until it is queued from here, so it may get one needless pass.
#[derive(Default)]
pub(crate) struct VolumeWaiters(BTreeMap<String, BTreeSet<JobKey>>);

/// The volumes of a `per_alloc` source, such as `data[2]`, count as that source.
fn source_of(name: &str) -> &str {
    name.split_once('[').map_or(name, |(source, _)| source)
}

impl VolumeWaiters {
    pub(crate) fn add(&mut self, key: &JobKey, job: &Job) {
        for volume in job.groups.iter().flat_map(|group| group.volumes.values()) {
            self.0.entry(source_of(&volume.source).to_owned()).or_default().insert(key.clone());
        }
    }

    /// Removes a job that no longer exists.
    pub(crate) fn remove(&mut self, key: &JobKey) {
        self.0.retain(|_, jobs| !jobs.remove(key) || !jobs.is_empty());
    }

    pub(crate) fn take(&mut self, volume: &str) -> BTreeSet<JobKey> {
        self.0.remove(source_of(volume)).unwrap_or_default()
    }
}
