//! Storing units, and saying how far each should go.

use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use drover_model::job::{Unit, UnitOption, UnitState};
use drover_model::version::Submission;
use drover_model::{Index, Job, JobKey};
use drover_state::{Command, JobRecord, NewVersion};
use drover_unit::{UnitFile, UnitName, canonical_text, in_state};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{body, machine_id, page, sparse};
use crate::admission;
use crate::context::Context;
use crate::endpoints::submit::check_open;
use crate::error::{Error, Result};
use crate::load::CHANGES;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Body {
    name: Option<String>,
    desired_state: Option<String>,
    options: Option<Vec<WireOption>>,
    /// Ours: the file that the options were read from, so that `why` can name its lines.
    file: Option<File>,
}

#[derive(Deserialize)]
struct WireOption {
    section: String,
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
struct File {
    name: String,
    text: String,
}

/// The units of the request's namespace, by name.
pub(super) fn all(cx: &Context) -> impl Iterator<Item = (&JobRecord, &Unit)> {
    let jobs =
        cx.state.jobs_from(JobKey::new(cx.namespace(), "")).take_while(|(key, _)| *key.namespace == *cx.namespace());
    jobs.filter_map(|(_, record)| Some((&**record, record.job().unit.as_ref()?)))
}

pub(super) fn find<'a>(cx: &'a Context, name: &str) -> Option<(&'a JobRecord, &'a Unit)> {
    let record = cx.state.job(&JobKey::new(cx.namespace(), name))?;
    Some((record, record.job().unit.as_ref()?))
}

fn named(cx: &Context) -> Result<(&JobRecord, &Unit)> {
    find(cx, &cx.subject).ok_or_else(|| Error::new(StatusCode::NOT_FOUND, "unit does not exist"))
}

fn show(cx: &Context, (record, unit): (&JobRecord, &Unit)) -> Value {
    let job = record.job();
    let option =
        |option: &UnitOption| sparse(json!({ "section": option.section, "name": option.name, "value": option.value }));
    let mut view = json!({
        "name": job.id,
        "desiredState": if record.current.stopped { UnitState::Inactive } else { unit.state },
        "options": unit.options.iter().map(option).collect::<Vec<_>>(),
    });
    if !job.kind.is_system() {
        let key = job.key();
        let present = cx.state.allocs_of_job(&key).filter(|alloc| record.owns(alloc) && !alloc.has_ended());
        let alloc = present.max_by_key(|alloc| alloc.created.index);
        let status = alloc.and_then(|alloc| alloc.progress.unit());
        view["currentState"] = json!(status.map_or(UnitState::Inactive, |status| status.state));
        view["machineID"] = json!(alloc.map(|alloc| machine_id(alloc.node)));
    }
    sparse(view)
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    page(cx, "units", all(cx).map(|found| (found.0.job().id.clone(), found)), |found| show(cx, found))
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    cx.json(show(cx, named(cx)?))
}

fn purge(cx: &Context) -> Command {
    Command::StopJob { job: cx.job(), purge: true, skip_delays: false, eval: cx.new_eval() }
}

pub(super) async fn destroy(cx: Context) -> Result<Response> {
    named(&cx)?;
    cx.write(purge(&cx), |_| Ok(StatusCode::NO_CONTENT.into_response())).await
}

/// What a `PUT` comes to.
struct Edit {
    job: Job,
    source: Option<Arc<Submission>>,
    /// The version that it was made from, if it was.
    base: Option<Index>,
}

pub(super) async fn write(cx: Context) -> Result<Response> {
    let kind = cx.head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(';').next());
    if !kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json")) {
        return Err(Error::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json"));
    }
    let body = body(&cx).await?;
    let (cx, Edit { job, source, base }) = CHANGES.run(move || edit(&cx, body).map(|edit| (cx, edit))).await?;
    let job = Arc::new(job);
    // A job cannot change its type, and `Global` decides that.
    if cx.state.job(&cx.job()).is_some_and(|stored| stored.job().kind != job.kind) {
        // A refusal after the purge would lose the unit.
        admission::admit(&cx.caller, &cx.state, &NewVersion::Submitted(job.clone()))?;
        cx.server.write(purge(&cx)).await?;
    }
    let status = if base.is_some() { StatusCode::NO_CONTENT } else { StatusCode::CREATED };
    let command = Command::RegisterJob { job, source, expected: base, eval: cx.new_eval() };
    cx.write(command, |_| Ok(status.into_response())).await
}

fn edit(cx: &Context, body: Body) -> Result<Edit> {
    let conflict = |message: &str| Err(Error::new(StatusCode::CONFLICT, message));
    let name: UnitName = cx.subject.parse().map_err(Error::invalid)?;
    if let Some(other) = body.name.filter(|given| !given.is_empty() && *given != cx.subject) {
        return Err(Error::invalid(format_args!(
            "name in URL {:?} differs from unit name in request body {other:?}",
            cx.subject
        )));
    }
    let state = desired_state(body.desired_state.as_deref(), &name)?;
    let options = body.options.into_iter().flatten().map(|WireOption { section, name, value }| UnitOption {
        section,
        name,
        value,
    });
    let options: Vec<_> = options.collect();
    let edit = match (find(cx, &cx.subject), state) {
        (None, _) if cx.record().is_ok() => return conflict("a job that is no unit has this name"),
        (None, _) if options.is_empty() => return conflict("unit does not exist and options field empty"),
        (Some((record, unit)), state)
            if options.is_empty() || canonical_text(&options) == canonical_text(&unit.options) =>
        {
            let Some(state) = state else { return conflict("must provide DesiredState to update existing unit") };
            let current = &record.current;
            let edit = Edit {
                job: in_state(Job::clone(&current.job), state),
                source: current.source.clone(),
                base: Some(current.submitted.index),
            };
            // Stopping is allowed even while no job may be submitted.
            if state < unit.state {
                return Ok(edit);
            }
            edit
        }
        (_, state) => {
            let file = body.file.as_ref();
            let unit = UnitFile::from_options(name, options, file.map(|file| &*file.text)).map_err(Error::invalid)?;
            let (mut job, source) = unit.job(state.unwrap_or_default(), file.map_or(&cx.subject, |file| &file.name));
            (job.namespace, job.region) = (cx.namespace().into(), Some(cx.api.0.config.region.clone()));
            Edit { job, source: Some(Arc::new(source)), base: None }
        }
    };
    check_open(cx)?;
    Ok(edit)
}

fn desired_state(word: Option<&str>, name: &UnitName) -> Result<Option<UnitState>> {
    let unknown =
        |word| Error::invalid(format_args!("invalid desiredState {word:?}: expected inactive, loaded or launched"));
    let state = word.filter(|word| !word.is_empty()).map(|word| word.parse().map_err(|_| unknown(word))).transpose()?;
    if name.is_template() && state > Some(UnitState::Inactive) {
        return Err(Error::invalid(format_args!("cannot activate template {:?}", name.as_str())));
    }
    Ok(state)
}
