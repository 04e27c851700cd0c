//! Storing units, and setting their desired state.

use std::sync::Arc;

use axum::http::StatusCode;
use drover_model::job::{Unit, UnitOption, UnitState};
use drover_model::version::Submission;
use drover_model::{Index, Job, JobKey};
use drover_state::{Command, JobRecord, NewVersion};
use drover_unit::{UnitFile, UnitName, canonical_text, in_state};
use drover_wire as wire;
use drover_wire::fleet::{FleetPageQuery, UnitPage, UnitRequest};

use super::{machine_id, page};
use crate::auth::admission;
use crate::context::Context;
use crate::endpoints::jobs::submit::check_registration_open;
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json};
use crate::route::input::{FleetBody, Query};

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

fn view(cx: &Context, (record, unit): (&JobRecord, &Unit)) -> wire::fleet::Unit {
    let job = record.job();
    let key = job.key();
    let present = cx.state.allocs_of_job(&key).filter(|alloc| record.owns(alloc) && !alloc.has_ended());
    // A global unit has no one machine, and so no current state.
    let is_global = job.kind.is_system();
    let alloc = if is_global { None } else { present.max_by_key(|alloc| alloc.created.index) };
    let current_state =
        alloc.and_then(|alloc| alloc.progress.unit()).map_or(UnitState::Inactive, |status| status.state);
    let options = unit.options.iter().cloned().map(|UnitOption { section, name, value }| wire::fleet::UnitOption {
        section,
        name,
        value,
    });
    wire::fleet::Unit {
        name: job.id.clone(),
        desired_state: if record.current.stopped { UnitState::Inactive } else { unit.state },
        current_state: (!is_global).then_some(current_state),
        machine_id: alloc.map(|alloc| machine_id(alloc.node)),
        options: options.collect(),
    }
}

pub(super) fn list(cx: &Context, Query(query): Query<FleetPageQuery>) -> Result<Json<UnitPage>> {
    let (units, next_page_token) =
        page("units", query.next_page_token, all(cx).map(|unit| (unit.0.job().id.clone(), unit)))?;
    cx.json(UnitPage { units: units.into_iter().map(|unit| view(cx, unit)).collect(), next_page_token })
}

pub(super) fn read(cx: &Context) -> Result<Json<wire::fleet::Unit>> {
    cx.json(view(cx, named(cx)?))
}

fn purge(cx: &Context) -> Command {
    Command::StopJob { job: cx.job_key(), purge: true, skip_delays: false, eval: cx.new_eval_id() }
}

pub(super) async fn destroy(cx: Context) -> Result<Empty> {
    named(&cx)?;
    cx.write(purge(&cx), |_| Ok(Empty::no_content())).await
}

/// The version of the unit's job that a `PUT` stores.
struct Edit {
    job: Job,
    source: Option<Arc<Submission>>,
    /// The version that it was made from, if only the desired state changes.
    base: Option<Index>,
}

pub(super) async fn write(cx: Context, FleetBody(request): FleetBody<UnitRequest>) -> Result<Empty> {
    let (cx, Edit { job, source, base }) = cx.on_worker(|cx| edit(cx, request)).await?;
    let job = Arc::new(job);
    // `Global` decides the job's type, which cannot change, so the old job has to be purged.
    if cx.state.job(&cx.job_key()).is_some_and(|stored| stored.job().kind != job.kind) {
        // Admit the new job first: a refusal after the purge would lose the unit.
        admission::admit(&cx.caller, &cx.state, &NewVersion::Submitted(job.clone()))?;
        cx.server.write(purge(&cx)).await?;
    }
    let status = if base.is_some() { StatusCode::NO_CONTENT } else { StatusCode::CREATED };
    let command = Command::RegisterJob { job, source, expected: base, eval: cx.new_eval_id() };
    cx.write(command, |_| Ok(Empty::ok().with_status(status))).await
}

fn edit(cx: &Context, request: UnitRequest) -> Result<Edit> {
    let conflict = |message: &str| Err(Error::new(StatusCode::CONFLICT, message));
    let name: UnitName = cx.subject.parse().map_err(Error::invalid)?;
    if let Some(other) = request.name.filter(|given| !given.is_empty() && *given != cx.subject) {
        return Err(Error::invalid(format_args!(
            "name in URL {:?} differs from unit name in request body {other:?}",
            cx.subject
        )));
    }
    let state = desired_state(request.desired_state.as_deref(), &name)?;

    let options = request.options.into_iter().map(|wire::fleet::UnitOption { section, name, value }| UnitOption {
        section,
        name,
        value,
    });
    let options: Vec<_> = options.collect();
    let edit = match (find(cx, &cx.subject), state) {
        (None, _) if cx.job().is_ok() => return conflict("a job that is no unit has this name"),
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
            let file = request.file.as_ref();
            let unit = UnitFile::from_options(name, options, file.map(|file| &*file.text)).map_err(Error::invalid)?;
            let (mut job, source) = unit.job(state.unwrap_or_default(), file.map_or(&cx.subject, |file| &file.name));
            job.namespace = cx.namespace().into();
            job.node_pool = cx.state.default_node_pool(&job.namespace).into();
            job.region = Some(cx.agent.config.region.clone());
            Edit { job, source: Some(Arc::new(source)), base: None }
        }
    };
    check_registration_open(cx)?;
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
