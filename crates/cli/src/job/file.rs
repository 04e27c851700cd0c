//! Reading a job file with its variables, and handing it to the API.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use drover_jobspec::{Format, Options};
use drover_model::job::FieldPath;
use drover_model::{DEFAULT_NAMESPACE, Job};
use serde_json::{Value, json};

use super::disk::Disk;
use crate::flags::Switch;
use crate::{Context, Reported, key_and_value, read_text};

#[derive(Args, Clone)]
pub struct Reading {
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

impl Reading {
    /// Where one set of values serves several files, each file may leave some of them undeclared.
    pub fn shared_by_several(&self) -> Self {
        Self { hcl2_strict: self.hcl2_strict.or(Some(false)), ..self.clone() }
    }

    pub fn has_values(&self) -> bool {
        !self.var.is_empty() || !self.var_file.is_empty()
    }
}

#[derive(Clone, Copy)]
pub enum Checks {
    /// Only that the file can be read as a job.
    None,
    All,
}

pub struct JobFile {
    pub job: Job,
    submission: Value,
    warnings: Vec<String>,
}

impl JobFile {
    /// Shows every mistake and warning on the way.
    pub fn read(cx: &Context, path: &Path, reading: &Reading, checks: Checks) -> Result<Self> {
        let name = if path == "-" { "stdin".to_owned() } else { path.display().to_string() };
        ensure!(
            !name.contains("://") || path.exists(),
            "drover does not fetch job files; download it, or pipe it to `-`"
        );
        let text = read_text(path)?;
        let read_values = |path: &PathBuf| Ok((path.display().to_string(), read_text(path)?));
        let options = Options {
            vars: reading.var.clone(),
            var_files: reading.var_file.iter().map(read_values).collect::<Result<_>>()?,
            env: variables_in_environment(),
            lenient: reading.hcl2_strict == Some(false),
            files: Some(&Disk),
        };
        let outcome = match checks {
            Checks::None => drover_jobspec::read(&name, &text, &options),
            Checks::All => drover_jobspec::check(&name, &text, &options),
        };
        cx.err.diagnostics(|colour| outcome.render(colour))?;
        let submission = json!({
            "Name": name,
            "Source": text,
            "Format": if outcome.format == Format::Json { "json" } else { "hcl2" },
            "VariableFlags": options.vars.iter().cloned().collect::<BTreeMap<_, _>>(),
            "Variables": options.var_files.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("\n"),
            "Lines": outcome.source_map,
        });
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
        Ok(Self { job, submission, warnings: outcome.diagnostics.into_iter().map(|each| each.message).collect() })
    }

    /// Shows those of a server's warnings that reading the file did not give already.
    pub fn show_new_warnings(&self, cx: &Context, warnings: &str) -> Result<()> {
        let mut new = warnings.lines().filter(|line| !self.warnings.iter().any(|shown| line.contains(shown)));
        new.try_for_each(|line| cx.err.warning(line))
    }

    /// The body that submits or plans the job. The source goes along so that `why` can name its lines.
    pub fn request(&self) -> Value {
        json!({ "Job": self.job, "Submission": self.submission })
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
