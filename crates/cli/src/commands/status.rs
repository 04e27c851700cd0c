//! `drover status`, which works out what kind of thing it was given.

use clap::Args;
use drover_command::{Context, Detail, Format, Outcome, find};

use super::{alloc, deployment, eval, job, node};

#[derive(Args)]
pub(crate) struct Status {
    /// A job or node, or the start of any id
    name: Option<String>,
    #[command(flatten)]
    detail: Detail,
    #[command(flatten)]
    format: Format,
}

impl Status {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let Self { name, detail, format } = self;
        let client = cx.client()?;
        let Some(name) = name else { return job::Status::new(None, detail, format).run(cx) };
        let job = find::maybe_job(&client, &name)?;
        if job.as_ref().is_none_or(|job| job.id != name) {
            if let Some(found) = find::maybe_alloc(&client, &name)? {
                return alloc::Status::new(detail, format).show(cx, &client.in_namespace(&found.namespace), found.id);
            }
            if let Some(found) = find::maybe_eval(&client, &name)? {
                return eval::show(cx, &client.in_namespace(&found.namespace), found.id, detail, &format);
            }
            if let Some(found) = find::maybe_deployment(&client, &name)? {
                return deployment::show(cx, &client.in_namespace(&found.namespace), found.id, detail, &format);
            }
            // A token that covers only jobs still finds a job by the start of its name.
            match find::maybe_node(&client, &name) {
                Ok(Some(found)) => return node::Status::new(detail, format).show(cx, &client, found.id),
                Err(error) if job.is_none() => return Err(error),
                _ => {}
            }
        }
        job::Status::new(Some(name), detail, format).run(cx)
    }
}
