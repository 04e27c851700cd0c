//! The editor's plan: the file is read as the command line would, and the API's own endpoint plans it.

use std::collections::BTreeMap;

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::Response;
use drover_hcl::Colour;
use drover_jobspec::{Format, Options};
use drover_model::acl::Capability;
use drover_model::job::FieldPath;
use drover_model::{DEFAULT_NAMESPACE, JobKey};
use drover_ui::pages::editor;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::html;
use crate::Peer;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::guard::PROVENANCE;
use crate::load::READS;

const FILE_NAME: &str = "job.nomad.hcl";
const PLAN_BYTES_MAX: usize = 64 << 20;

pub(super) async fn plan(cx: Context) -> Result<Response> {
    let mut form: BTreeMap<_, _> = form_urlencoded::parse(&cx.bytes().await?).into_owned().collect();
    let namespace = form.remove("namespace").unwrap_or_else(|| DEFAULT_NAMESPACE.into());
    cx.require(Capability::ParseJob, &namespace)?;
    let (job, request) = match READS.run(move || Ok(read(form, namespace))).await? {
        Ok(read) => read,
        Err(mistakes) => return Ok(html(editor::mistakes(&mistakes))),
    };
    let mut asked = request.clone();
    asked["Diff"] = true.into();
    let path = format!("/v1/job/{}/plan", utf8_percent_encode(&job.id, NON_ALPHANUMERIC));
    let answer = match put(&cx, &path, &asked).await {
        Err(Error { status: StatusCode::BAD_REQUEST, message }) => return Ok(html(editor::mistakes(&message))),
        answer => answer?,
    };
    READS
        .run(move || Ok(html(editor::plan(&job, &serde_json::from_slice(&answer).map_err(Error::internal)?, request))))
        .await
}

/// The job and the body that submits it, or else the file's mistakes.
fn read(mut form: BTreeMap<String, String>, namespace: String) -> Result<(JobKey, Value), String> {
    let [text, variables] = ["source", "variables"].map(|name| form.remove(name).unwrap_or_default());
    let flag = |(name, value): (String, _)| Some((name.strip_prefix(editor::FLAG_PREFIX)?.to_owned(), value));
    let flags: BTreeMap<_, _> = form.into_iter().filter_map(flag).collect();
    let options = Options {
        vars: flags.clone().into_iter().collect(),
        var_files: Vec::from_iter((!variables.trim().is_empty()).then(|| ("Variables".to_owned(), variables.clone()))),
        ..Options::default()
    };
    let mut outcome = drover_jobspec::check(FILE_NAME, &text, &options);
    let mut job = outcome.job.take().ok_or_else(|| outcome.render(Colour::Plain))?;
    if job.namespace == DEFAULT_NAMESPACE && !outcome.source_map.has(&FieldPath::root().field("Namespace")) {
        job.namespace = namespace;
    }
    let submission = json!({
        "Name": FILE_NAME,
        "Source": text,
        "Format": if outcome.format == Format::Json { "json" } else { "hcl2" },
        "VariableFlags": flags,
        "Variables": variables,
        "Lines": outcome.source_map,
    });
    Ok((job.key(), json!({ "Job": job, "Submission": submission })))
}

/// Asks the API as the caller, and as a server that relays would.
async fn put(cx: &Context, path: &str, body: &Value) -> Result<Bytes> {
    let mut request = hyper::Request::put(path).body(Body::from(body.to_string())).map_err(Error::internal)?;
    *request.headers_mut() = cx.head.headers.clone();
    request.headers_mut().remove(header::CONTENT_LENGTH);
    request.headers_mut().insert(PROVENANCE, cx.provenance.header()?);
    let mut answer = cx.api.answer(request, Peer::Server).await;
    match answer.extensions_mut().remove::<Error>() {
        Some(error) => Err(error),
        None => axum::body::to_bytes(answer.into_body(), PLAN_BYTES_MAX).await.map_err(Error::internal),
    }
}
