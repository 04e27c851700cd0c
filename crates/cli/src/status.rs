//! `drover status`, which works out what kind of thing it was given.

use clap::Args;

use super::output::{Detail, Format};
use super::{Context, Outcome, alloc, deployment, eval, find, job, node};

#[derive(Args)]
pub struct Status {
    /// A job or node, or the start of any id
    name: Option<String>,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Status {
    pub fn run(self, cx: &Context) -> Outcome {
        let Self { name, detail, format } = self;
        let client = cx.client()?;
        let Some(name) = name else { return job::Status::of(None, detail, format).run(cx) };
        let job = find::maybe_job(&client, &name)?;
        if job.as_ref().is_none_or(|job| job.id != name) {
            if let Some(alloc) = find::maybe_alloc(&client, &name)? {
                return alloc::Status::of(alloc.id, detail, format).run(cx);
            }
            if let Some(found) = find::maybe_eval(&client, &name)? {
                return eval::Status::of(found.id, detail, format).run(cx);
            }
            if let Some(found) = find::maybe_deployment(&client, &name)? {
                return deployment::Status::of(found.id, detail, format).run(cx);
            }
            // A token that covers only jobs still finds a job by the start of its name.
            match find::maybe_node(&client, &name) {
                Ok(Some(found)) => return node::Status::of(found.id, detail, format).run(cx),
                Err(error) if job.is_none() => return Err(error),
                _ => {}
            }
        }
        job::Status::of(Some(name), detail, format).run(cx)
    }
}
