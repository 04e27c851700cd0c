//! Tags on the versions of a job.

use drover_model::JobKey;
use drover_state::{Command, State, TagCommand};
use drover_views as views;
use drover_wire::IndexReceipt;
use drover_wire::job::{TagRequest, VersionTag};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::answer::Json;
use crate::route::input::Body;

const NAME_BYTES_MAX: usize = 128;
const DESCRIPTION_BYTES_MAX: usize = 1000;

/// The job and the tag that the path names.
fn named(cx: &Context) -> Result<(JobKey, String)> {
    let named = cx.subject.rsplit_once("/versions/");
    let (job, name) = named.ok_or_else(|| Error::invalid("the path of a tag is /v1/job/JOB/versions/TAG/tag"))?;
    Ok((JobKey::new(cx.namespace(), job), name.to_owned()))
}

pub(super) async fn apply(cx: Context, Body(request): Body<TagRequest>) -> Result<Json<VersionTag>> {
    let (job, name) = named(&cx)?;
    let TagRequest { version, description } = request;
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

    let answer = |state: &State| {
        let tag = state.job(&job).and_then(|record| record.tags.get(&record.tagged(&name)?));
        cx.json(views::job::tag(cx.found("tag", tag)?))
    };
    cx.write(Command::TagVersion(command), answer).await
}

pub(super) async fn unset(cx: Context) -> Result<Json<IndexReceipt>> {
    let (job, name) = named(&cx)?;
    cx.write(Command::TagVersion(TagCommand::Unset { job, name }), |state| {
        cx.json(IndexReceipt { index: state.index() })
    })
    .await
}
