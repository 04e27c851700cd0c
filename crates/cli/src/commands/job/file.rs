//! Reading a job file with its variables, and handing it to the API.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use drover_client::Client;
use drover_command::{Context, Reported, Switch, key_and_value, read_text};
use drover_jobspec::{Format, Options};
use drover_model::job::FieldPath;
use drover_model::{DEFAULT_NAMESPACE, DEFAULT_POOL, Job};
use drover_wire::submit::{JobJson, JobSubmission, RegisterRequest};

use super::local_files::LocalFiles;

#[derive(Args, Clone)]
pub struct JobFileFlags {
    /// A variable's value
    #[arg(long, value_name = "NAME=VALUE", value_parser = key_and_value)]
    var: Vec<(String, String)>,
    /// A file of variables' values
    #[arg(long, value_name = "FILE")]
    var_file: Vec<PathBuf>,
    /// Whether a value for an undeclared variable is an error [default: true]
    #[arg(long, switch())]
    hcl2_strict: Option<bool>,
    /// The format is told from the file itself.
    #[arg(long, hide = true)]
    json: bool,
    /// There are no Sentinel policies to override.
    #[arg(long, hide = true)]
    policy_override: bool,
}

impl JobFileFlags {
    /// Where one set of values serves several files, each file may leave some of them undeclared.
    pub fn shared_by_several(&self) -> Self {
        Self { hcl2_strict: self.hcl2_strict.or(Some(false)), ..self.clone() }
    }

    pub(super) fn has_values(&self) -> bool {
        !self.var.is_empty() || !self.var_file.is_empty()
    }
}

/// How much of a job file is checked.
#[derive(Clone, Copy)]
pub enum Validation {
    /// Only that the file can be read as a job.
    Syntax,
    Full,
}

/// A job, and the file that it was read from.
pub struct JobFile {
    pub job: Job,
    /// If the file names no pool, the servers choose the default one of the job's namespace.
    names_node_pool: bool,
    submission: JobSubmission,
    warnings: Vec<String>,
}

impl JobFile {
    /// Shows every error and warning on the way.
    pub fn read(cx: &Context, path: &Path, file_flags: &JobFileFlags, validation: Validation) -> Result<Self> {
        let name = if path == "-" { "stdin".to_owned() } else { path.display().to_string() };
        ensure!(
            !name.contains("://") || path.exists(),
            "drover does not fetch job files; download it, or pipe it to `-`"
        );
        let text = read_text(path)?;
        let read_values = |path: &PathBuf| Ok((path.display().to_string(), read_text(path)?));
        let options = Options {
            vars: file_flags.var.clone(),
            var_files: file_flags.var_file.iter().map(read_values).collect::<Result<_>>()?,
            env: variables_in_environment(),
            lenient: file_flags.hcl2_strict == Some(false),
            files: Some(&LocalFiles),
        };
        let outcome = match validation {
            Validation::Syntax => drover_jobspec::read(&name, &text, &options),
            Validation::Full => drover_jobspec::check(&name, &text, &options),
        };
        cx.err.diagnostics(|colour| outcome.render(colour))?;
        let submission = JobSubmission {
            name: Some(name.clone()),
            source: text,
            format: if outcome.format == Format::Json { "json" } else { "hcl2" }.into(),
            variable_flags: options.vars.iter().cloned().collect(),
            variables: options.var_files.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("\n"),
            lines: Some(outcome.source_map.clone()),
        };
        let mut job = outcome.job.ok_or(Reported)?;
        // A file's own `namespace = "default"` overrides the environment, as any other namespace in it does.
        if let Some(namespace) = cx.connection.namespace().filter(|namespace| namespace != "*")
            && job.namespace == DEFAULT_NAMESPACE
            && !outcome.source_map.has(&FieldPath::root().field("Namespace"))
        {
            job.namespace = namespace;
        }
        if let Some(flag) = cx.connection.namespace.as_ref().filter(|&flag| flag != "*" && *flag != job.namespace) {
            cx.err.warning(format_args!(
                "{name} names the namespace {:?}, which overrides -namespace={flag}",
                job.namespace
            ))?;
        }
        let names_node_pool =
            job.node_pool != DEFAULT_POOL || outcome.source_map.has(&FieldPath::root().field("NodePool"));
        Ok(Self {
            job,
            names_node_pool,
            submission,
            warnings: outcome.diagnostics.into_iter().map(|warning| warning.message).collect(),
        })
    }

    /// Shows those of a server's warnings that reading the file did not give already.
    pub(super) fn show_new_warnings(&self, cx: &Context, warnings: &str) -> Result<()> {
        for line in warnings.lines().filter(|line| !self.warnings.iter().any(|shown| line.contains(shown))) {
            cx.err.warning(line)?;
        }
        Ok(())
    }

    /// The request that submits the job. The source goes along so that `why` can name its lines.
    pub fn request(&self) -> RegisterRequest {
        let mut job = JobJson::from(&self.job);
        if !self.names_node_pool {
            job.0["NodePool"] = "".into();
        }
        RegisterRequest { job, submission: Some(self.submission.clone()), ..RegisterRequest::default() }
    }

    /// A client in the job's namespace. A region that the job names overrides the flag and the environment.
    pub fn client(&self, client: &Client) -> Client {
        let client = client.in_namespace(&self.job.namespace);
        self.job.region.as_ref().map_or_else(|| client.clone(), |region| client.in_region(region))
    }
}

/// Later ones override earlier ones, so drover's own come last.
fn variables_in_environment() -> Vec<(String, String)> {
    let with_prefix = |prefix: &'static str| {
        std::env::vars_os().filter_map(move |(name, value)| {
            Some((name.to_str()?.strip_prefix(prefix)?.to_owned(), value.into_string().ok()?))
        })
    };
    with_prefix("NOMAD_VAR_").chain(with_prefix("DROVER_VAR_")).collect()
}
