//! Reads job files, in HCL or JSON, into a [`Job`], or into all of their mistakes at once.
//!
//! The crate does no I/O. What a file may see of its surroundings comes in through [`Options`].
//!
//! `hcl` and `json` each turn a file into the API's JSON, which the model decodes. `report` remembers where each field
//! was written, so that the model's problems can be shown at their lines. `templates` checks `template` blocks.

mod hcl;
mod json;
mod report;
mod templates;

use drover_hcl::{Colour, Diagnostic, FileId, Files, Inputs, Sources};
use drover_model::Job;
use drover_model::job::{FieldPath, Problem, SourceMap};

use crate::report::Report;

/// The variables and files that an HCL job may use. By default there are none, which is right for a server.
#[derive(Default)]
pub struct Options<'a> {
    /// The names and values of `-var` flags.
    pub vars: Vec<(String, String)>,
    /// The names and texts of `-var-file`s.
    pub var_files: Vec<(String, String)>,
    /// `NOMAD_VAR_*`, without that prefix.
    pub env: Vec<(String, String)>,
    /// Whether to ignore values for variables that the job does not declare.
    pub lenient: bool,
    /// What `file()` and `fileset()` may read.
    pub files: Option<&'a dyn Files>,
}

/// The syntax of a job file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Hcl,
    Json,
}

/// The result of reading a job file.
pub struct Outcome {
    /// `None` if any of the diagnostics is an error.
    pub job: Option<Job>,
    pub source_map: SourceMap,
    pub format: Format,
    /// Errors and warnings, in the order of the file.
    pub diagnostics: Vec<Diagnostic>,
    sources: Sources,
}

impl Outcome {
    /// The diagnostics with excerpts of the file; empty if there are none.
    pub fn render(&self, colour: Colour) -> String {
        self.sources.render(&self.diagnostics, colour)
    }
}

/// Reads a job without validating it.
pub fn read(name: &str, text: &str, options: &Options<'_>) -> Outcome {
    JobFile::new(name, text, options).finish()
}

/// Reads a job and finds every reason for which a server would refuse it.
pub fn check(name: &str, text: &str, options: &Options<'_>) -> Outcome {
    let mut file = JobFile::new(name, text, options);
    if let Some(job) = &file.job {
        file.report.add_problems(drover_model::job::admit(job));
        for templates::TemplateProblem { problem, line } in templates::check(job) {
            if let Some(line) = line {
                file.report.narrow(&problem.path, line, &file.sources);
            }
            file.report.add_problems(vec![problem]);
        }
    }
    file.report.add_problems(file.stopped.take().into_iter().collect());
    file.finish()
}

/// Every reason to refuse a job, and every warning.
pub fn admit(job: &Job) -> Vec<Problem> {
    let of_templates = templates::check(job).into_iter().map(|found| found.problem);
    drover_model::job::admit(job).into_iter().chain(of_templates).collect()
}

/// Reads a job in the API's JSON, with or without the `Job` wrapper. The wrapper's other keys are left to the caller.
pub fn from_json(json: &serde_json::Value) -> Result<Job, Vec<Problem>> {
    let wrapped = json.as_object().into_iter().flatten().find(|(key, _)| json::is_wrapper(key));
    Job::from_json(wrapped.map_or(json, |(_, job)| job))
}

/// The error for a job that was saved while stopped, since running it would undo the stop. `json` has no wrapper.
pub fn stopped(json: &serde_json::Value) -> Option<Problem> {
    let (key, _) = json.as_object()?.iter().find(|(key, value)| key.eq_ignore_ascii_case("Stop") && **value == true)?;
    let message = "the job says `\"Stop\": true`: remove that to run it, or use `drover job stop`";
    Some(Problem::error(FieldPath::root().field(key), message))
}

/// Whether the job names a node pool, which a [`Job`] no longer tells: there it is `default` if it names none.
pub fn names_node_pool(json: &serde_json::Value) -> bool {
    let mut fields = json.as_object().into_iter().flatten();
    fields
        .any(|(key, value)| key.eq_ignore_ascii_case("NodePool") && value.as_str().is_some_and(|pool| !pool.is_empty()))
}

/// The lines of `job` in the text that a client says it came from; none if the text describes another job.
///
/// A server sees neither the client's files nor its environment, so only the outline of the two has to agree.
pub fn source_map(job: &Job, name: &str, text: &str, options: &Options<'_>) -> SourceMap {
    let file = JobFile::new(name, text, options);
    let agrees = file.job.as_ref().is_some_and(|read| outline(read).eq(outline(job)));
    if agrees { file.finish().source_map } else { SourceMap::default() }
}

/// The name of the job and of each group and task, with how many constraints each has.
fn outline(job: &Job) -> impl Iterator<Item = (&str, usize)> {
    let groups = job.groups.iter().flat_map(|group| {
        let tasks = group.tasks.iter().map(|task| (&*task.name, task.constraints.len()));
        tasks.chain([(&*group.name, group.constraints.len())])
    });
    groups.chain([(&*job.id, job.constraints.len())])
}

/// A job file that has been read as far as its errors allow.
struct JobFile {
    sources: Sources,
    file: FileId,
    format: Format,
    report: Report,
    /// The job without its faulty parts.
    job: Option<Job>,
    stopped: Option<Problem>,
}

impl JobFile {
    fn new(name: &str, text: &str, options: &Options<'_>) -> Self {
        let mut sources = Sources::default();
        let file = sources.add(name, text);
        let format = if sources.is_json(file) { Format::Json } else { Format::Hcl };
        let mut report = Report::default();
        let json = match format {
            Format::Json => json::read(drover_hcl::read(&sources, file), name, options, &mut report),
            Format::Hcl => {
                let inputs = options.inputs(&mut sources);
                hcl::read(drover_hcl::evaluate(&mut sources, file, &inputs), name, &mut report)
            }
        };
        let stopped = json.as_ref().and_then(stopped);
        let (job, problems) = json.map(|json| Job::from_json_with_problems(&json)).unwrap_or_default();
        report.add_problems(problems);
        Self { sources, file, format, report, job, stopped }
    }

    fn finish(self) -> Outcome {
        let source_map = self.report.source_map(&self.sources, self.file);
        let diagnostics = self.report.into_diagnostics();
        let job = self.job.filter(|_| !diagnostics.iter().any(Diagnostic::is_error));
        Outcome { job, source_map, format: self.format, diagnostics, sources: self.sources }
    }
}

impl<'a> Options<'a> {
    fn inputs(&self, sources: &mut Sources) -> Inputs<'a> {
        Inputs {
            vars: self.vars.clone(),
            var_files: self.var_files.iter().map(|(name, text)| sources.add(name, text)).collect(),
            env: self.env.clone(),
            lenient: self.lenient,
            files: self.files,
        }
    }
}
