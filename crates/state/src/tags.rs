//! Tags on job versions. A tagged version, and its job, are never garbage-collected.

use drover_model::JobKey;
use drover_model::version::{Revision, Tag};
use serde::{Deserialize, Serialize};

use crate::{JobRecord, Rejection, Txn};

/// How many versions of one job may be tagged.
pub(crate) const TAGS_MAX: usize = 100;

/// Sets or removes a tag on a job version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TagCommand {
    /// Tags the version with this number, or else the current one, replacing any tag that it has.
    Apply {
        job: JobKey,
        version: Option<u64>,
        name: String,
        description: String,
    },
    Unset {
        job: JobKey,
        name: String,
    },
}

impl JobRecord {
    /// The version that has the tag `name`.
    pub fn tagged(&self, name: &str) -> Option<Revision> {
        self.tags.iter().find(|(_, tag)| tag.name == name).map(|(&revision, _)| revision)
    }
}

impl Txn<'_> {
    pub(crate) fn tag(&mut self, command: &TagCommand) -> Result<(), Rejection> {
        let (TagCommand::Apply { job, name, .. } | TagCommand::Unset { job, name }) = command;
        let record = self.state.job(job).ok_or_else(|| Rejection::NoSuchJob(job.clone()))?;
        let holder = record.tagged(name).and_then(|revision| self.state.version(revision));
        let mut tags = record.tags.clone();
        match command {
            TagCommand::Apply { version, description, .. } => {
                let number = version.unwrap_or(record.current.number);
                let found = self.state.history(record).find(|version| version.number == number);
                let version = found.ok_or_else(|| Rejection::NoSuchVersion { job: job.clone(), version: number })?;
                if let Some(holder) = holder.filter(|holder| holder.number != number) {
                    return Err(Rejection::TagTaken { name: name.clone(), version: holder.number });
                }
                let tag = Tag { name: name.clone(), description: description.clone(), tagged: self.now.at };
                tags.insert(version.revision(), tag);
            }
            TagCommand::Unset { .. } => {
                let missing = || Rejection::NoSuchTag { job: job.clone(), name: name.clone() };
                tags.remove(&holder.ok_or_else(missing)?.revision());
            }
        }
        if tags.len() > TAGS_MAX {
            return Err(Rejection::TooManyTags(job.clone()));
        }
        if let Some(record) = self.touch_job(job) {
            record.tags = tags;
        }
        Ok(())
    }
}
