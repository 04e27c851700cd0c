//! The editor's plan: the file is read as the command line would read it, and planned as the API would plan it.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use drover_hcl::Colour;
use drover_jobspec::{Format, Options};
use drover_model::acl::Capability;
use drover_model::job::FieldPath;
use drover_model::{DEFAULT_NAMESPACE, JobKey};
use drover_ui::pages::editor;
use drover_wire::submit::{JobJson, JobSubmission, PlanRequest, RegisterRequest};

use crate::context::Context;
use crate::endpoints::make_plan;
use crate::error::{Error, Result};
use crate::http::READS;
use crate::http::answer::Html;
use crate::route::input::{Body, RawBody, Unchecked};

const FILE_NAME: &str = "job.nomad.hcl";

pub(super) async fn plan(cx: Context, RawBody(body): RawBody) -> Result<Html> {
    let mut form: BTreeMap<_, _> = form_urlencoded::parse(&body).into_owned().collect();
    let namespace = form.remove("namespace").unwrap_or_else(|| DEFAULT_NAMESPACE.into());
    cx.caller.require_in(&namespace, Capability::ParseJob)?;
    match plan_file(cx, form, namespace).await {
        Err(Error { status: StatusCode::BAD_REQUEST, message }) => Ok(Html::new(editor::errors(&message))),
        answer => answer,
    }
}

async fn plan_file(cx: Context, form: BTreeMap<String, String>, namespace: String) -> Result<Html> {
    let (key, job, submission) = READS.run(move || read_file(form, namespace)).await?;
    let request =
        PlanRequest { job: job.clone(), submission: Some(submission.clone()), diff: true, ..PlanRequest::default() };
    let (_, plan) = make_plan(cx, Unchecked::in_namespace(Body(request), Capability::SubmitJob)).await?;
    let render = move || {
        let register = RegisterRequest { job, submission: Some(submission), ..RegisterRequest::default() };
        let plan = serde_json::to_value(plan).and_then(serde_json::from_value).map_err(Error::internal)?;
        Ok(Html::new(editor::plan(&key, &plan, serde_json::to_value(register).map_err(Error::internal)?)))
    };
    READS.run(render).await
}

/// The job in the form's file, which goes into `namespace` unless it names its own.
fn read_file(mut form: BTreeMap<String, String>, namespace: String) -> Result<(JobKey, JobJson, JobSubmission)> {
    let [text, variables] = ["source", "variables"].map(|name| form.remove(name).unwrap_or_default());
    let flag = |(name, value): (String, _)| Some((name.strip_prefix(editor::FLAG_PREFIX)?.to_owned(), value));
    let flags: BTreeMap<_, _> = form.into_iter().filter_map(flag).collect();
    let options = Options {
        vars: flags.clone().into_iter().collect(),
        var_files: Vec::from_iter((!variables.trim().is_empty()).then(|| ("Variables".to_owned(), variables.clone()))),
        ..Options::default()
    };
    let mut outcome = drover_jobspec::check(FILE_NAME, &text, &options);
    let mut job = outcome.job.take().ok_or_else(|| Error::invalid(outcome.render(Colour::Plain)))?;
    if job.namespace == DEFAULT_NAMESPACE && !outcome.source_map.has(&FieldPath::root().field("Namespace")) {
        job.namespace = namespace;
    }

    let submission = JobSubmission {
        name: Some(FILE_NAME.into()),
        source: text,
        format: if outcome.format == Format::Json { "json" } else { "hcl2" }.into(),
        variable_flags: flags,
        variables,
        lines: Some(outcome.source_map),
    };
    Ok((job.key(), JobJson::from(&job), submission))
}
