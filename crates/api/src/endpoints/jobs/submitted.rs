//! A job in a request's body: reading it, authorizing it, and finding what is wrong with it.

use std::sync::Arc;

use drover_jobspec::Options;
use drover_model::job::{Problem, Texts};
use drover_model::version::Submission;
use drover_model::{DEFAULT_NAMESPACE, Job};
use drover_wire::submit::{JobJson, JobSubmission};

use super::launches::first_launch;
use crate::auth::admission::{check_no_errors, refusal};
use crate::context::Context;
use crate::endpoints::fields::{non_blank, total_bytes};
use crate::error::{Error, Result};
use crate::route::input::Unchecked;

/// A larger file is not kept beside its job.
const SOURCE_BYTES_MAX: usize = 1 << 20;

/// The fields of a request that carry a job.
pub(super) struct JobFields {
    pub job: JobJson,
    pub submission: Option<JobSubmission>,
    pub namespace: Option<String>,
}

/// A job that the caller may submit. It can be run unless there are errors among `problems`.
pub(super) struct Submitted {
    pub job: Job,
    pub source: Option<Arc<Submission>>,
    pub problems: Vec<Problem>,
    /// Warnings that are not about any one field.
    pub notes: Vec<String>,
}

pub(super) enum ReadError {
    Refused(Error),
    /// The JSON is not a job.
    Malformed(Vec<Problem>),
}

impl From<Error> for ReadError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl Submitted {
    /// `split` parts the request into its job and whatever else the handler wants of it.
    pub(super) fn read<I, T>(
        cx: &Context,
        request: Unchecked<I>,
        split: impl FnOnce(I) -> (JobFields, T),
    ) -> Result<(Self, T), ReadError> {
        let (mut job, submission, rest) = request.authorize(cx, |request| {
            let (fields, rest) = split(request);
            let job = decode(cx, &fields)?;
            Ok::<_, ReadError>((job.namespace.clone(), (job, fields.submission, rest)))
        })?;
        cx.agent.check_region(job.region.as_deref().unwrap_or_default())?;
        let mut notes = Vec::new();
        let source = non_blank(submission).map(|submission| Arc::new(source(&job, submission, &mut notes)));
        job.region = Some(cx.agent.config.region.clone());
        job.fix_scaling_floors();
        notes.extend(ineffective_memory_max(cx, &job));
        Ok((Self { problems: drover_jobspec::admit(&job), job, source, notes }, rest))
    }

    /// Like [`Self::read`], but refuses a job that cannot be run, with all that is wrong with it.
    pub(super) fn runnable<I, T>(
        cx: &Context,
        request: Unchecked<I>,
        split: impl FnOnce(I) -> (JobFields, T),
    ) -> Result<(Self, T)> {
        let (submitted, rest) = Self::read(cx, request, split).map_err(|error| match error {
            ReadError::Refused(error) => error,
            ReadError::Malformed(problems) => refusal(&problems),
        })?;
        check_no_errors(&submitted.problems)?;
        first_launch(&submitted.job, cx.server.now())?;
        Ok((submitted, rest))
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let warnings = self.problems.iter().filter(|problem| !problem.is_error()).map(Problem::to_string);
        warnings.chain(self.notes.iter().cloned()).collect()
    }
}

/// The job, in the namespace and the node pool that it will have.
fn decode(cx: &Context, fields: &JobFields) -> Result<Job, ReadError> {
    if let Some(problem) = drover_jobspec::stopped(&fields.job.0) {
        return Err(refusal(&[problem]).into());
    }
    let mut job = drover_jobspec::from_json(&fields.job.0).map_err(ReadError::Malformed)?;
    if !cx.subject.is_empty() && cx.subject != job.id {
        return Err(
            Error::invalid(format_args!("the job's ID is {:?}, but the path says {:?}", job.id, cx.subject)).into()
        );
    }
    job.namespace = namespace(cx, &job, fields.namespace.as_deref())?;
    if !drover_jobspec::names_node_pool(&fields.job.0) {
        job.node_pool = cx.state.default_node_pool(&job.namespace).into();
    }
    Ok(job)
}

/// The job and the request may each name the namespace. Both say `default` when they do not.
fn namespace(cx: &Context, job: &Job, in_body: Option<&str>) -> Result<String> {
    match (job.namespace.as_str(), cx.parameter("namespace").or(in_body).unwrap_or(DEFAULT_NAMESPACE)) {
        (DEFAULT_NAMESPACE, name) | (name, DEFAULT_NAMESPACE) => Ok(name.to_owned()),
        (own, asked) if own == asked => Ok(own.to_owned()),
        (own, asked) => {
            Err(Error::invalid(format_args!("the job is in namespace {own:?}, but the request says {asked:?}")))
        }
    }
}

/// The options for reading a job's file with these values of `-var`, and this text of a variable file.
pub(super) fn parse_options(flags: &Texts, variables: &str) -> Options<'static> {
    let var_file = (!variables.is_empty()).then(|| ("Variables".to_owned(), variables.to_owned()));
    Options {
        vars: flags.clone().into_iter().collect(),
        var_files: var_file.into_iter().collect(),
        ..Options::default()
    }
}

fn source(job: &Job, submission: JobSubmission, notes: &mut Vec<String>) -> Submission {
    let JobSubmission { source: text, format, variable_flags, variables, name, lines } = submission;
    if text.len() + variables.len() + format.len() + total_bytes(&variable_flags) > SOURCE_BYTES_MAX {
        notes.push(format!("The job's file is over {} MiB, so its text is not kept.", SOURCE_BYTES_MAX >> 20));
        return Submission { lines: lines.unwrap_or_default(), ..Submission::default() };
    }
    let lines = lines.unwrap_or_else(|| {
        let options = Options { lenient: true, ..parse_options(&variable_flags, &variables) };
        drover_jobspec::source_map(job, name.as_deref().unwrap_or(&job.id), &text, &options)
    });
    Submission { text, format, variable_flags, variables, lines }
}

/// This is not part of validation, because only the cluster knows whether `memory_max` counts.
fn ineffective_memory_max(cx: &Context, job: &Job) -> Option<String> {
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
