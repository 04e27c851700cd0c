//! Submitting jobs: reading, checking, planning, running and stopping them.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use drover_hcl::Colour;
use drover_jobspec::Options;
use drover_model::acl::Capability;
use drover_model::job::{self, Problem};
use drover_model::version::{JobVersion, Submission};
use drover_model::{DEFAULT_NAMESPACE, EvalId, Format, Index, Job};
use drover_state::{Command, NewVersion, State};
use serde_json::{Value, json};

use crate::admission::{self, check_no_errors, errors, refusal};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::load::READS;
use crate::views::alloc::{AllocStub, Extras};
use crate::views::eval::Waiting;
use crate::views::job::UpdatesView;

/// A larger file is not kept beside its job.
const SOURCE_BYTES_MAX: usize = 1 << 20;

/// A job from a request's body, that the caller may submit. Without errors among `problems`, it can be run.
struct Submitted {
    job: Job,
    source: Option<Arc<Submission>>,
    problems: Vec<Problem>,
    notes: Vec<String>,
}

impl Submitted {
    /// The inner error is for a job that cannot even be read.
    fn read(cx: &Context, fields: &mut Fields, capability: Capability) -> Result<Result<Self, Vec<Problem>>> {
        let json: Value = fields.required("Job")?;
        if let Some(problem) = drover_jobspec::stopped(&json) {
            return Err(refusal(&[problem]));
        }
        let mut job = match drover_jobspec::from_json(&json) {
            Ok(job) => job,
            Err(problems) => return Ok(Err(problems)),
        };
        if !cx.subject.is_empty() && cx.subject != job.id {
            return Err(Error::invalid(format_args!(
                "the job's ID is {:?}, but the path says {:?}",
                job.id, cx.subject
            )));
        }
        let mut notes = Vec::new();
        let source = fields.object("Submission", |fields| source(&job, fields, &mut notes))?.map(Arc::new);
        job.namespace = namespace(cx, &job, fields.text("Namespace")?)?;
        cx.require(capability, &job.namespace)?;
        cx.api.check_region(job.region.as_deref().unwrap_or_default())?;
        job.region = Some(cx.api.0.config.region.clone());
        job.fix_scaling_floors();
        notes.extend(idle_memory_max(cx, &job));
        Ok(Ok(Self { problems: drover_jobspec::admit(&job), job, source, notes }))
    }

    /// The same, or else an error that lists all that is wrong with it.
    fn runnable(cx: &Context, fields: &mut Fields) -> Result<Self> {
        let submitted = Self::read(cx, fields, Capability::SubmitJob)?.map_err(|problems| refusal(&problems))?;
        // Sentinel's policies are what this overrides, and there are none.
        fields.take::<bool>("PolicyOverride")?;
        if submitted.problems.iter().any(Problem::is_error) {
            return Err(refusal(&submitted.problems));
        }
        super::launches::first_launch(&submitted.job, cx.server.now())?;
        Ok(submitted)
    }

    fn warnings(&self) -> String {
        let warnings = self.problems.iter().filter(|problem| !problem.is_error()).map(Problem::to_string);
        warnings.chain(self.notes.iter().cloned()).collect::<Vec<_>>().join("\n")
    }
}

/// A stored version may break a rule that is newer than it, or name only dates that have passed.
pub(super) fn check_runnable(cx: &Context, job: &Job) -> Result<()> {
    check_no_errors(&drover_jobspec::admit(job))?;
    super::launches::first_launch(job, cx.server.now()).map(drop)
}

/// The job and the request may each name it. `default` is what both say when they do not.
fn namespace(cx: &Context, job: &Job, in_body: Option<String>) -> Result<String> {
    match (job.namespace.as_str(), cx.text("namespace").or(in_body.as_deref()).unwrap_or(DEFAULT_NAMESPACE)) {
        (DEFAULT_NAMESPACE, name) | (name, DEFAULT_NAMESPACE) => Ok(name.to_owned()),
        (own, asked) if own == asked => Ok(own.to_owned()),
        (own, asked) => {
            Err(Error::invalid(format_args!("the job is in namespace {own:?}, but the request says {asked:?}")))
        }
    }
}

fn options(flags: &BTreeMap<String, String>, file: &str) -> Options<'static> {
    let var_files = (!file.is_empty()).then(|| ("Variables".to_owned(), file.to_owned()));
    Options {
        vars: flags.clone().into_iter().collect(),
        var_files: var_files.into_iter().collect(),
        ..Options::default()
    }
}

fn source(job: &Job, fields: &mut Fields, notes: &mut Vec<String>) -> Result<Submission> {
    let (text, variables): (String, String) = (fields.take("Source")?, fields.take("Variables")?);
    let (format, variable_flags): (String, BTreeMap<String, String>) =
        (fields.take("Format")?, fields.take("VariableFlags")?);
    let (name, lines) = (fields.text("Name")?, fields.optional("Lines")?);
    let flag_bytes: usize = variable_flags.iter().map(|(name, value)| name.len() + value.len()).sum();
    if text.len() + variables.len() + format.len() + flag_bytes > SOURCE_BYTES_MAX {
        notes.push(format!("The job's file is over {} MiB, so its text is not kept.", SOURCE_BYTES_MAX >> 20));
        return Ok(Submission { lines: lines.unwrap_or_default(), ..Submission::default() });
    }
    let lines = lines.unwrap_or_else(|| {
        let options = Options { lenient: true, ..options(&variable_flags, &variables) };
        drover_jobspec::source_map(job, name.as_deref().unwrap_or(&job.id), &text, &options)
    });
    Ok(Submission { text, format, variable_flags, variables, lines })
}

/// Carries over from the stored job what the request asks to keep.
fn preserve(job: &mut Job, stored: &Job, counts: bool, resources: bool) {
    for group in &mut job.groups {
        let Some(old) = stored.group(&group.name) else { continue };
        if counts {
            group.count = old.count;
        }
        for task in group.tasks.iter_mut().filter(|_| resources) {
            if let Some(old) = old.task(&task.name) {
                task.resources = old.resources.clone();
            }
        }
    }
}

/// Only the cluster can tell whether `memory_max` counts.
fn idle_memory_max(cx: &Context, job: &Job) -> Option<String> {
    let mut tasks = job.groups.iter().flat_map(|group| &group.tasks);
    let task = tasks.find(|task| task.resources.memory_ceiling().is_some_and(|max| max > task.resources.memory))?;
    (!cx.state.scheduler_config().memory_oversubscription).then(|| {
        format!(
            "The `memory_max` of task {:?} has no effect, since memory oversubscription is off. To turn it on, run \
             `drover operator scheduler set-config -memory-oversubscription=true`.",
            task.name
        )
    })
}

/// Finished batch work does not run again unless it changes, and its old result must not pass for a new one.
fn ended_already(cx: &Context, job: &Job) -> Option<String> {
    let has_ended = match cx.state.job(&job.key()) {
        Some(stored) => !stored.current.stopped && stored.outcome().is_some() && !stored.counts.is_empty(),
        None => cx.state.has_finished_work(&job.key()),
    };
    if !has_ended {
        return None;
    }
    let preview =
        cx.ask_scheduler(|it| it.preview(&cx.state, &Arc::new(job.clone()), None, false, cx.server.now())).ok()?;
    let starts_nothing = preview.groups.values().all(|group| group.place == 0 && group.destructive == 0);
    let id = &job.id;
    starts_nothing
        .then(|| format!("{id} has ended already, and is not run again. For that, first `drover job stop {id}`."))
}

fn registration(cx: &Context, fields: &mut Fields, eval: EvalId) -> Result<(Command, String)> {
    let mut submitted = Submitted::runnable(cx, fields)?;
    let index: Index = fields.take("JobModifyIndex")?;
    let mut expected = fields.take::<bool>("EnforceIndex")?.then_some(index);
    let (counts, resources) = (fields.take("PreserveCounts")?, fields.take("PreserveResources")?);
    if let Some(stored) = cx.state.job(&submitted.job.key()).filter(|_| counts || resources) {
        preserve(&mut submitted.job, stored.job(), counts, resources);
        // What was carried over must still be current when the job is stored, and must suit the new job.
        expected.get_or_insert(stored.current.submitted.index);
        submitted.problems = drover_jobspec::admit(&submitted.job);
        if submitted.problems.iter().any(Problem::is_error) {
            return Err(refusal(&submitted.problems));
        }
    }
    if fields.take("Stopped")? {
        let (warnings, Submitted { job, source, .. }) = (submitted.warnings(), submitted);
        return Ok((Command::StoreJob { job: Arc::new(job), source, expected, eval }, warnings));
    }
    let redeploy: bool = fields.take("Redeploy")?;
    submitted.notes.extend(if redeploy { None } else { ended_already(cx, &submitted.job) });
    let warnings = submitted.warnings();
    Ok((cx.state.submission(Arc::new(submitted.job), submitted.source, expected, redeploy, eval), warnings))
}

pub(super) fn check_open(cx: &Context) -> Result<()> {
    if cx.state.scheduler_config().reject_job_registration && !(cx.api.0.config.tokens && cx.caller.is_management) {
        return Err(Error::denied("job registration is off: see `drover operator scheduler get-config`"));
    }
    Ok(())
}

pub(super) fn receipt(state: &State, eval: EvalId, warnings: &str) -> Value {
    let record = state.eval(eval).and_then(|eval| state.job(&eval.job));
    json!({
        // A job that only launches others has nothing to place, and Nomad's clients expect no evaluation for it.
        "EvalID": if record.is_some_and(|it| it.current.is_parent()) { String::new() } else { eval.to_string() },
        "EvalCreateIndex": state.index(),
        "JobModifyIndex": record.map_or(state.index(), |record| record.current.submitted.index),
        "Index": state.index(),
        "Warnings": warnings,
    })
}

pub(super) async fn register(cx: Context) -> Result<Response> {
    check_open(&cx)?;
    let eval = cx.new_eval();
    let (cx, (command, warnings)) = cx.digest(move |cx, fields| registration(cx, fields, eval)).await?;
    let stored = cx.write(command, |state| cx.json(receipt(state, eval, &warnings))).await;
    // Nomad's command line knows a failed check by these words.
    stored.map_err(|error| match error.status {
        StatusCode::CONFLICT => Error::new(error.status, format_args!("Enforcing job modify index: {error}")),
        _ => error,
    })
}

/// Has the job planned again, as it is.
pub(super) async fn evaluate(cx: Context) -> Result<Response> {
    let force_reschedule = cx.fields().await?.read(|fields| {
        fields.name("JobID", &cx.subject)?;
        Ok(fields.object("EvalOptions", |options| options.take("ForceReschedule"))?.unwrap_or(false))
    })?;
    let (current, eval) = (&cx.record()?.current, cx.new_eval());
    let command = if cx.state.format() >= Format::Two || force_reschedule || current.stopped {
        Command::EvaluateJob { job: cx.job(), force_reschedule, eval }
    } else {
        Command::RegisterJob { job: current.job.clone(), source: None, expected: Some(current.submitted.index), eval }
    };
    cx.write(command, |state| cx.json(receipt(state, eval, ""))).await
}

/// Submits a stopped job again, as it was.
pub(super) async fn start(cx: Context) -> Result<Response> {
    check_open(&cx)?;
    let eval = cx.new_eval();
    let read = move |cx: &Context, _: &mut Fields| {
        let JobVersion { job, source, stopped, submitted, .. } = &*cx.record()?.current;
        if !stopped {
            return Err(Error::invalid(format_args!("job {} is not stopped", cx.job())));
        }
        check_runnable(cx, job)?;
        Ok(Command::RegisterJob { job: job.clone(), source: source.clone(), expected: Some(submitted.index), eval })
    };
    let (cx, command) = cx.digest(read).await?;
    cx.write(command, |state| cx.json(receipt(state, eval, ""))).await
}

pub(super) async fn stop(cx: Context) -> Result<Response> {
    let (job, purge, eval) = (cx.job(), cx.flag("purge")?, cx.new_eval());
    let is_gone = cx.state.job(&job).is_none();
    let was_collected = is_gone && cx.state.has_remains(&job);
    let command = Command::StopJob { job, purge, skip_delays: cx.flag("no_shutdown_delay")?, eval };
    let no_eval = |state: &State| {
        let index = state.index();
        cx.json(json!({ "EvalID": "", "EvalCreateIndex": 0, "JobModifyIndex": 0, "Index": index, "WasCollected": was_collected }))
    };
    if was_collected {
        return cx.write(command, no_eval).await;
    } else if is_gone {
        return no_eval(&cx.state);
    }
    cx.write(command, |state| cx.json(receipt(state, eval, ""))).await
}

pub(super) async fn plan(cx: Context) -> Result<Response> {
    let (cx, (job, mut plan, warnings)) = cx.digest(show_plan).await?;
    let waits = super::rehearsal::waits(&cx, &job).await?;
    plan["Warnings"] =
        [warnings].iter().chain(&waits).filter(|it| !it.is_empty()).cloned().collect::<Vec<_>>().join("\n").into();
    plan["MissingInputs"] = waits.into();
    cx.json(plan)
}

/// Also returns the job and its warnings.
fn show_plan(cx: &Context, fields: &mut Fields) -> Result<(Arc<Job>, Value, String)> {
    let submitted = Submitted::runnable(cx, fields)?;
    let (mut warnings, job) = (submitted.warnings(), Arc::new(submitted.job));
    admission::admit(&cx.caller, &cx.state, &NewVersion::Submitted(job.clone()))?;
    let stored = cx.state.job(&job.key());
    let redeploy = fields.take("Redeploy")?;
    let preview = cx.ask_scheduler(|it| it.preview(&cx.state, &job, submitted.source, redeploy, cx.server.now()))?;
    for note in &preview.paths_left {
        warnings += &format!("{}{note}", if warnings.is_empty() { "" } else { "\n" });
    }
    let updates: BTreeMap<_, _> =
        preview.groups.iter().map(|(group, updates)| (&**group, UpdatesView::new(updates))).collect();

    let mut diff = fields.take::<bool>("Diff")?.then(|| job::diff(stored.map(|stored| &**stored.job()), &job));
    for group in diff.iter_mut().flat_map(|diff| &mut diff.groups) {
        group.updates = updates.get(&*group.own.name).map(UpdatesView::in_words).unwrap_or_default();
    }
    let preempted =
        preview.preempted.iter().filter(|alloc| cx.require(Capability::ReadJob, &alloc.job.namespace).is_ok());
    let extras = Extras { resources: false, task_states: false };
    let preempted: Vec<_> = preempted.map(|alloc| AllocStub::new(&cx.state, alloc, extras)).collect();

    let mut plan = json!(Waiting::new(&preview.unplaced, &cx.caller));
    plan["Diff"] = json!(diff);
    plan["PathsLeft"] = preview.paths_left.iter().map(ToString::to_string).collect();
    plan["After"] = json!(drover_scheduler::unmet(&cx.state, &job, None));
    if let Some(next) = super::launches::first_launch(&job, cx.server.now())? {
        plan["NextPeriodicLaunch"] = next.to_string().into();
    }
    plan["Annotations"] = json!({ "DesiredTGUpdates": updates, "PreemptedAllocs": preempted });
    plan["JobModifyIndex"] = json!(stored.map_or(Index(0), |stored| stored.current.submitted.index));
    Ok((job, plan, warnings))
}

pub(super) async fn validate(cx: Context) -> Result<Response> {
    let verdict = |cx: &Context, fields: &mut Fields| {
        let (errors, warnings) = match Submitted::read(cx, fields, Capability::ReadJob)? {
            Ok(submitted) => (errors(&submitted.problems), submitted.warnings()),
            Err(problems) => (errors(&problems), String::new()),
        };
        let error = errors.join("\n");
        cx.json(
            json!({ "DriverConfigValidated": true, "Error": error, "ValidationErrors": errors, "Warnings": warnings }),
        )
    };
    // A job that cannot be read leaves fields untaken, and is no reason to refuse the request.
    let mut fields = cx.fields().await?;
    READS.run(move || verdict(&cx, &mut fields)).await
}

/// No file and no environment can be read here. The result always has its defaults filled in.
pub(super) async fn parse(cx: Context) -> Result<Response> {
    let read = |cx: &Context, fields: &mut Fields| {
        fields.take::<bool>("Canonicalize")?;
        let options = options(&BTreeMap::new(), &fields.take::<String>("Variables")?);
        let outcome = drover_jobspec::read("JobHCL", &fields.required::<String>("JobHCL")?, &options);
        cx.json(outcome.job.as_ref().ok_or_else(|| Error::invalid(outcome.render(Colour::Plain)))?)
    };
    Ok(cx.digest(read).await?.1)
}
