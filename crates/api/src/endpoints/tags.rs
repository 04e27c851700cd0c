//! Tags on the versions of a job.

use axum::response::Response;
use drover_model::JobKey;
use drover_state::{Command, TagCommand};
use serde_json::json;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::views::job::TagView;

const NAME_BYTES_MAX: usize = 128;
const DESCRIPTION_BYTES_MAX: usize = 1000;

/// The job and the tag that the path names.
fn named(cx: &Context) -> Result<(JobKey, String)> {
    let named = cx.subject.rsplit_once("/versions/");
    let (job, name) = named.ok_or_else(|| Error::invalid("the path of a tag is /v1/job/JOB/versions/TAG/tag"))?;
    Ok((JobKey::new(cx.namespace(), job), name.to_owned()))
}

pub(super) async fn apply(cx: Context) -> Result<Response> {
    let (job, name) = named(&cx)?;
    let (version, description): (_, String) =
        cx.fields().await?.read(|fields| Ok((fields.optional("Version")?, fields.take("Description")?)))?;
    if name.trim().is_empty() || name.len() > NAME_BYTES_MAX || name.contains(|c: char| c.is_control() || c == '/') {
        return Err(Error::invalid(format_args!(
            "a tag has 1 to {NAME_BYTES_MAX} bytes, and no slash or control character"
        )));
    } else if name.parse::<u64>().is_ok() {
        return Err(Error::invalid(format_args!("the tag {name:?} would be taken for the number of a version")));
    } else if description.len() > DESCRIPTION_BYTES_MAX {
        return Err(Error::invalid(format_args!("`Description` is over the limit of {DESCRIPTION_BYTES_MAX} bytes")));
    }
    let command = TagCommand::Apply { job: job.clone(), version, name: name.clone(), description };
    cx.write(Command::TagVersion(command), |state| {
        let tag = state.job(&job).and_then(|record| record.tags.get(&record.tagged(&name)?));
        cx.json(tag.map(TagView::new))
    })
    .await
}

pub(super) async fn unset(cx: Context) -> Result<Response> {
    let (job, name) = named(&cx)?;
    cx.write(Command::TagVersion(TagCommand::Unset { job, name }), |state| cx.json(json!({ "Index": state.index() })))
        .await
}
