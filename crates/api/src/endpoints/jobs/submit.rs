//! Parsing, validating, registering, starting and stopping jobs.

use std::sync::Arc;

use axum::http::StatusCode;
use drover_hcl::Colour;
use drover_model::job::Texts;
use drover_model::version::JobVersion;
use drover_model::{EvalId, Index, Job};
use drover_state::{Command, State};
use drover_wire::EmptyObject;
use drover_wire::decode::DecodeError;
use drover_wire::submit::{
    EvaluateRequest, JobReceipt, ParseRequest, RegisterRequest, StopJobQuery, ValidateRequest, Validation,
};

use super::launches::first_launch;
use super::submitted::{JobFields, ReadError, Submitted, parse_options};
use crate::auth::admission::{check_no_errors, error_messages};
use crate::context::Context;
use crate::endpoints::fields::check_matches_path;
use crate::error::{Error, Result};
use crate::http::READS;
use crate::http::answer::Json;
use crate::route::input::{Body, LooseBody, Query, Unchecked};

/// A stored version may break a rule that is newer than it, or name only dates that have passed.
pub(super) fn check_runnable(cx: &Context, job: &Job) -> Result<()> {
    check_no_errors(&drover_jobspec::admit(job))?;
    first_launch(job, cx.server.now()).map(drop)
}

/// While the scheduler's configuration rejects registrations, only a management token may add work.
pub(crate) fn check_registration_open(cx: &Context) -> Result<()> {
    let is_exempt = cx.agent.config.tokens && cx.caller.is_management;
    if cx.state.scheduler_config().reject_job_registration && !is_exempt {
        return Err(Error::denied("job registration is off: see `drover operator scheduler get-config`"));
    }
    Ok(())
}

pub(super) fn receipt(state: &State, eval: EvalId, warnings: String) -> JobReceipt {
    let record = state.eval(eval).and_then(|eval| state.job(&eval.job));
    // A job that only launches others has nothing to place, and Nomad's clients expect no evaluation for it.
    let is_parent = record.is_some_and(|record| record.current.is_parent());
    JobReceipt {
        eval_id: (!is_parent).then_some(eval),
        eval_create_index: state.index(),
        job_modify_index: record.map_or(state.index(), |record| record.current.submitted.index),
        index: state.index(),
        warnings: Some(warnings),
        was_collected: None,
    }
}

/// For a request that opens no evaluation.
pub(super) fn receipt_without_eval(state: &State, job_modify_index: Index) -> JobReceipt {
    JobReceipt {
        eval_id: None,
        eval_create_index: Index(0),
        job_modify_index,
        index: state.index(),
        warnings: None,
        was_collected: None,
    }
}

pub(super) async fn register(cx: Context, request: Unchecked<Body<RegisterRequest>>) -> Result<Json<JobReceipt>> {
    check_registration_open(&cx)?;
    let eval = cx.new_eval_id();
    let (cx, (command, warnings)) = cx.on_worker(move |cx| register_command(cx, request, eval)).await?;
    let stored = cx.write(command, |state| cx.json(receipt(state, eval, warnings.join("\n")))).await;
    // Nomad's command line knows a failed check by these words.
    stored.map_err(|error| match error.status {
        StatusCode::CONFLICT => Error::new(error.status, format_args!("Enforcing job modify index: {error}")),
        _ => error,
    })
}

/// Also returns the warnings.
fn register_command(
    cx: &Context,
    request: Unchecked<Body<RegisterRequest>>,
    eval: EvalId,
) -> Result<(Command, Vec<String>)> {
    let (mut submitted, request) = Submitted::runnable(cx, request, |Body(mut request)| {
        let job = std::mem::take(&mut request.job);
        (JobFields { job, submission: request.submission.take(), namespace: request.namespace.take() }, request)
    })?;
    let mut expected = request.enforce_index.then_some(request.job_modify_index);
    if (request.preserve_counts || request.preserve_resources)
        && let Some(stored) = cx.state.job(&submitted.job.key())
    {
        preserve(&mut submitted.job, stored.job(), &request);
        // What was carried over must still be current when the job is stored, and must suit the new job.
        expected.get_or_insert(stored.current.submitted.index);
        submitted.problems = drover_jobspec::admit(&submitted.job);
        check_no_errors(&submitted.problems)?;
    }
    let mut warnings = submitted.warnings();
    let job = Arc::new(submitted.job);
    let source = submitted.source;
    let command = match (request.stopped, request.redeploy) {
        (true, true) => return Err(DecodeError::UnsupportedField("Redeploy".into()).into()),
        (true, false) => Command::StoreJob { job, source, expected, eval },
        (false, true) => cx.state.submission(job, source, expected, true, eval),
        (false, false) => {
            warnings.extend(already_ended(cx, &job));
            cx.state.submission(job, source, expected, false, eval)
        }
    };
    Ok((command, warnings))
}

/// Carries over from the stored job what the request asks to keep.
fn preserve(job: &mut Job, stored: &Job, request: &RegisterRequest) {
    for group in &mut job.groups {
        let Some(old) = stored.group(&group.name) else { continue };
        if request.preserve_counts {
            group.count = old.count;
        }
        if request.preserve_resources {
            for task in &mut group.tasks {
                if let Some(old) = old.task(&task.name) {
                    task.resources = old.resources.clone();
                }
            }
        }
    }
}

/// Warns that finished batch work does not run again unless it changes, lest its old result pass for a new one.
fn already_ended(cx: &Context, job: &Arc<Job>) -> Option<String> {
    let has_ended = match cx.state.job(&job.key()) {
        Some(stored) => !stored.current.stopped && stored.outcome().is_some() && !stored.counts.is_empty(),
        None => cx.state.has_finished_work(&job.key()),
    };
    if !has_ended {
        return None;
    }
    let preview = cx.ask_scheduler(|scheduler| scheduler.preview(&cx.state, job, None, false, cx.server.now())).ok()?;
    let starts_nothing = preview.groups.values().all(|group| group.place == 0 && group.destructive == 0);
    let id = &job.id;
    starts_nothing
        .then(|| format!("{id} has ended already, and is not run again. For that, first `drover job stop {id}`."))
}

/// Has the job planned again, as it is.
pub(super) async fn evaluate(cx: Context, Body(request): Body<EvaluateRequest>) -> Result<Json<JobReceipt>> {
    check_matches_path("JobID", request.job_id.as_deref(), &cx.subject)?;
    cx.job()?;
    let eval = cx.new_eval_id();
    let command =
        Command::EvaluateJob { job: cx.job_key(), force_reschedule: request.eval_options.force_reschedule, eval };
    cx.write(command, |state| cx.json(receipt(state, eval, String::new()))).await
}

/// Submits a stopped job again, as it was.
pub(super) async fn start(cx: Context, _: Body<EmptyObject>) -> Result<Json<JobReceipt>> {
    check_registration_open(&cx)?;
    let eval = cx.new_eval_id();
    let start_command = move |cx: &Context| {
        let JobVersion { job, source, stopped, submitted, .. } = &*cx.job()?.current;
        if !stopped {
            return Err(Error::invalid(format_args!("job {} is not stopped", cx.job_key())));
        }
        check_runnable(cx, job)?;
        Ok(Command::RegisterJob { job: job.clone(), source: source.clone(), expected: Some(submitted.index), eval })
    };
    let (cx, command) = cx.on_worker(start_command).await?;
    cx.write(command, |state| cx.json(receipt(state, eval, String::new()))).await
}

pub(super) async fn stop(cx: Context, Query(query): Query<StopJobQuery>) -> Result<Json<JobReceipt>> {
    let job = cx.job_key();
    let eval = cx.new_eval_id();
    let is_stored = cx.state.job(&job).is_some();
    let was_collected = !is_stored && cx.state.has_remains(&job);
    let command = Command::StopJob { job, purge: query.purge, skip_delays: query.no_shutdown_delay, eval };
    let not_stored = |state: &State| {
        cx.json(JobReceipt { was_collected: Some(was_collected), ..receipt_without_eval(state, Index(0)) })
    };
    if is_stored {
        cx.write(command, |state| cx.json(receipt(state, eval, String::new()))).await
    } else if was_collected {
        cx.write(command, not_stored).await
    } else {
        not_stored(&cx.state)
    }
}

pub(super) async fn validate(cx: Context, request: Unchecked<LooseBody<ValidateRequest>>) -> Result<Json<Validation>> {
    let validate = move || {
        let split =
            |LooseBody(ValidateRequest { job, submission, namespace })| (JobFields { job, submission, namespace }, ());
        let (validation_errors, warnings) = match Submitted::read(&cx, request, split) {
            Ok((submitted, ())) => (error_messages(&submitted.problems), submitted.warnings().join("\n")),
            Err(ReadError::Malformed(problems)) => (error_messages(&problems), String::new()),
            Err(ReadError::Refused(error)) => return Err(error),
        };
        cx.json(Validation {
            driver_config_validated: true,
            error: validation_errors.join("\n"),
            validation_errors,
            warnings,
        })
    };
    READS.run(validate).await
}

/// The text can read no file and no environment. The job always has its defaults filled in.
pub(super) async fn parse(cx: Context, Body(request): Body<ParseRequest>) -> Result<Json<Job>> {
    let parse = move || {
        let options = parse_options(&Texts::new(), &request.variables);
        let mut outcome = drover_jobspec::read("JobHCL", &request.job_hcl, &options);
        cx.json(outcome.job.take().ok_or_else(|| Error::invalid(outcome.render(Colour::Plain)))?)
    };
    READS.run(parse).await
}
