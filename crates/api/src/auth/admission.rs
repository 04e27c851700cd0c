//! The one step that admits a new version of a job, whichever request asks for it.
//!
//! `Context::write` runs it inside the write, on the job as it would be stored.

use std::collections::HashSet;

use drover_model::Job;
use drover_model::acl::{Capability, Resource};
use drover_model::job::{Group, Problem};
use drover_state::{Command, NewVersion, State};

use super::caller::Caller;
use crate::error::{Error, Result};
use crate::http::WRITES;

pub(crate) struct Admission {
    caller: Caller,
    /// The version that has passed [`check_version`] already.
    checked: Option<NewVersion>,
}

impl Admission {
    /// Does the checks that may take long beforehand, so that the writer repeats them only if the job has changed.
    pub(crate) async fn prepare(caller: &Caller, state: &State, command: &Command) -> Result<Self> {
        let caller = caller.clone();
        match state.new_version(command).filter(may_take_long) {
            None => Ok(Self { caller, checked: None }),
            Some(version) => {
                let check = move || check_version(&caller, &version).map(|()| Self { caller, checked: Some(version) });
                WRITES.run(check).await
            }
        }
    }

    pub(crate) fn check(self, state: &State, command: &Command) -> Result<()> {
        let Some(version) = state.new_version(command) else { return Ok(()) };
        if self.checked.as_ref() != Some(&version) {
            check_version(&self.caller, &version)?;
        }
        check_in_cluster(state, &version)
    }
}

/// Admits `version` against a snapshot, for a request that writes nothing yet.
pub(crate) fn admit(caller: &Caller, state: &State, version: &NewVersion) -> Result<()> {
    check_version(caller, version)?;
    check_in_cluster(state, version)
}

fn may_take_long(version: &NewVersion) -> bool {
    match version {
        NewVersion::Submitted(job) => job.groups.iter().any(|group| !group.volumes.is_empty()),
        NewVersion::Scaled { .. } => true,
        NewVersion::Launched(_) => false,
    }
}

/// The checks that depend only on the version and the caller. Scaling needs the right to mount only the volumes that
/// the new count adds.
fn check_version(caller: &Caller, version: &NewVersion) -> Result<()> {
    match version {
        NewVersion::Submitted(job) => job.groups.iter().try_for_each(|group| require_mounts(caller, job, group, 0)),
        NewVersion::Scaled { stored, group, count } => {
            let scaled = stored.scaled(group, *count);
            check_no_new_errors(stored, &scaled)?;
            match stored.group(group).zip(scaled.group(group)) {
                Some((before, after)) => require_mounts(caller, stored, after, before.count.max(1)),
                None => Ok(()),
            }
        }
        NewVersion::Launched(_) => Ok(()),
    }
}

/// The checks that depend on the namespace and on other jobs. Running less of a job is always allowed.
fn check_in_cluster(state: &State, version: &NewVersion) -> Result<()> {
    match version {
        NewVersion::Submitted(job) if only_stops_unit(state, job) => Ok(()),
        NewVersion::Submitted(job) => {
            state.check_capabilities(job)?;
            drover_scheduler::admit(state, job).map_err(Error::invalid)
        }
        NewVersion::Scaled { stored, group, count }
            if stored.group(group).is_none_or(|group| *count <= group.count) =>
        {
            Ok(())
        }
        NewVersion::Scaled { stored: job, .. } | NewVersion::Launched(job) => Ok(state.check_capabilities(job)?),
    }
}

fn only_stops_unit(state: &State, job: &Job) -> bool {
    let Some((unit, stored)) = job.unit.as_ref().zip(state.job(&job.key())) else { return false };
    stored.job().unit.as_ref().is_some_and(|before| unit.state < before.state)
        && drover_unit::in_state(Job::clone(stored.job()), unit.state) == *job
}

/// The caller must be allowed to mount each volume that the group's allocations have from the index `first` on.
fn require_mounts(caller: &Caller, job: &Job, group: &Group, first: u32) -> Result<()> {
    for volume in group.volumes.values() {
        let sources = if volume.per_alloc { group.count.max(1) } else { 1 };
        for index in first..sources {
            let request = volume.request(&job.namespace, index);
            let needed = if request.writes { Capability::MountReadwrite } else { Capability::MountReadonly };
            caller.require(needed, &Resource::HostVolume, &request.source)?;
        }
    }
    Ok(())
}

/// A job that an earlier release accepted may break a newer rule. It keeps running, so its count can still be changed.
fn check_no_new_errors(stored: &Job, scaled: &Job) -> Result<()> {
    let mut problems = drover_jobspec::admit(scaled);
    if problems.iter().any(Problem::is_error) {
        let existing: HashSet<_> = error_messages(&drover_jobspec::admit(stored)).into_iter().collect();
        problems.retain(|problem| !existing.contains(&problem.to_string()));
    }
    check_no_errors(&problems)
}

pub(crate) fn check_no_errors(problems: &[Problem]) -> Result<()> {
    if problems.iter().any(Problem::is_error) { Err(refusal(problems)) } else { Ok(()) }
}

pub(crate) fn error_messages(problems: &[Problem]) -> Vec<String> {
    problems.iter().filter(|problem| problem.is_error()).map(Problem::to_string).collect()
}

pub(crate) fn refusal(problems: &[Problem]) -> Error {
    Error::invalid(error_messages(problems).join("\n"))
}
