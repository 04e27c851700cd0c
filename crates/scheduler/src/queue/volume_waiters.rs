//! The blocked jobs that ask for a volume, which another job's writer or a change of its status may let in.

use std::collections::{BTreeMap, BTreeSet};

use drover_model::{Job, JobKey};

/// A job stays listed until it is woken, so it may be woken once needlessly.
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

    /// Drops a job that is gone, or has a new version.
    pub(crate) fn remove(&mut self, key: &JobKey) {
        self.0.retain(|_, jobs| !jobs.remove(key) || !jobs.is_empty());
    }

    pub(crate) fn take(&mut self, volume: &str) -> BTreeSet<JobKey> {
        self.0.remove(source_of(volume)).unwrap_or_default()
    }
}
