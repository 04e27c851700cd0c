//! Schedules, parameters, payloads, time limits and the jobs that one comes after.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use super::names::clashes;
use crate::job::problem::Problems;
use crate::job::{FieldPath, Job, Parameterized, PayloadRule, Periodic, Task};
use crate::launch::{Cron, zone};

const MAX_CRONS: usize = 100;
const MAX_CRON_BYTES: usize = 500;
const MAX_AFTER: usize = 100;

pub(super) fn check(job: &Job, problems: &mut Problems) {
    let root = FieldPath::root();
    if let Some(periodic) = &job.periodic {
        require_batch(job, "be `periodic`", root.field("Periodic"), problems);
        check_periodic(periodic, &root.field("Periodic"), problems);
    }
    if let Some(parameterized) = &job.parameterized {
        require_batch(job, "be `parameterized`", root.field("ParameterizedJob"), problems);
        check_parameterized(job, parameterized, &root.field("ParameterizedJob"), problems);
    }
    check_after(job, problems);
    for (path, group) in root.each("TaskGroups", &job.groups) {
        if group.max_run_duration.is_some() {
            require_batch(job, "have a `max_run_duration`", path.field("MaxRunDuration"), problems);
        }
        for (path, task) in path.each("Tasks", &group.tasks) {
            check_payload(job, task, &path.field("DispatchPayload"), problems);
        }
    }
}

fn require_batch(job: &Job, what: &str, path: FieldPath, problems: &mut Problems) {
    problems.require(job.kind.is_batch(), path, format_args!("only batch work can {what}"));
}

fn check_periodic(periodic: &Periodic, path: &FieldPath, problems: &mut Problems) {
    match (&periodic.cron, periodic.crons.len()) {
        (None, 0) if periodic.enabled => {
            problems.error(path.clone(), "`periodic` has no schedule").help("add `crons = [\"@daily\"]`");
        }
        (Some(_), 1..) => problems.require(false, path.field("Spec"), "give `cron` or `crons`, not both"),
        (_, count) => problems.require(
            count <= MAX_CRONS,
            path.field("Specs"),
            format_args!("{count} schedules are over the limit of {MAX_CRONS}"),
        ),
    }
    let deprecated = periodic.cron.iter().map(|text| (path.field("Spec"), text));
    for (path, text) in deprecated.chain(path.each("Specs", &periodic.crons)).take(MAX_CRONS) {
        if text.len() > MAX_CRON_BYTES {
            problems.error(path, format_args!("a schedule is over the limit of {MAX_CRON_BYTES} bytes"));
        } else if let Err(error) = text.parse::<Cron>() {
            problems
                .error(path, format_args!("the schedule {text:?} is impossible: {error}"))
                .help("its fields are: minute, hour, day of the month, month, day of the week");
        }
    }
    if let Err(error) = zone(&periodic.time_zone) {
        problems.error(path.field("TimeZone"), error).help("name one such as \"Europe/Oslo\" or \"UTC\"");
    }
}

fn check_parameterized(job: &Job, parameterized: &Parameterized, path: &FieldPath, problems: &mut Problems) {
    let required: BTreeSet<_> = parameterized.meta_required.iter().collect();
    for key in parameterized.meta_optional.iter().filter(|key| required.contains(key)) {
        problems.error(path.field("MetaOptional"), format_args!("the meta {key:?} is both required and optional"));
    }
    problems.require(parameterized.keys().all(|key| !key.is_empty()), path.clone(), "a key of meta cannot be empty");
    if parameterized.max_concurrent.is_some() && job.periodic.is_some() {
        problems
            .error(path.field("MaxConcurrent"), "`max_concurrent` cannot queue periodic jobs, since they never end")
            .help("`prohibit_overlap` in `periodic` keeps the runs of each apart");
    }
    let keys: BTreeSet<_> = parameterized.keys().collect();
    for (path, group) in FieldPath::root().each("TaskGroups", &job.groups) {
        let of_tasks = path.each("Tasks", &group.tasks).map(|(path, task)| (path, &task.meta));
        for (path, meta) in of_tasks.chain([(path.clone(), &group.meta)]) {
            for key in meta.keys().filter(|key| keys.contains(key)) {
                problems
                    .warning(path.field("Meta").field(key), format_args!("this hides the {key:?} of every dispatch"))
                    .help("a default belongs in the job's own `meta`");
            }
        }
    }
}

fn check_after(job: &Job, problems: &mut Problems) {
    let root = FieldPath::root();
    let count = job.after.len();
    problems.require(
        count <= MAX_AFTER,
        root.field("After"),
        format_args!("{count} `after` blocks are over the limit of {MAX_AFTER}"),
    );
    let all: Vec<_> = root.each("After", &job.after).collect();
    for (path, after) in &all {
        let is_id = !after.name.is_empty() && !after.name.contains(|c: char| c.is_whitespace() || c.is_control());
        problems.require(is_id, path.clone(), format_args!("{:?} cannot be the id of a job", after.name));
        problems.require(after.name != job.id, path.clone(), "a job cannot come after itself: that is a cycle");
    }
    for (_, (path, after)) in clashes(&all, |(_, after)| &after.name) {
        problems.error(path.clone(), format_args!("there is already an `after {:?}`", after.name));
    }
}

fn check_payload(job: &Job, task: &Task, path: &FieldPath, problems: &mut Problems) {
    let Some(payload) = &task.dispatch_payload else { return };
    let steps =
        |path| Path::new(path).components().filter(|step| !matches!(step, Component::RootDir | Component::CurDir));
    let file = payload.path();
    let is_below = steps(&file).count() > 1 && steps(&file).all(|step| step != Component::ParentDir);
    problems.require(is_below, path.field("File"), "`file` must name a file in the task's `local` folder");
    if job.parameterized.as_ref().is_none_or(|parameterized| parameterized.payload == PayloadRule::Forbidden) {
        problems.warning(path.clone(), "no file is written: only a `parameterized` job that takes a payload has one");
    } else if task.templates.iter().any(|template| steps(&template.destination).eq(steps(&file))) {
        problems.error(path.field("File"), format_args!("a template is written to {file} too"));
    }
}
