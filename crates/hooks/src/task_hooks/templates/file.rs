//! One template, and the file that is made from it. Every call here may block.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use drover_driver::FsIsolation;
use drover_model::input::{Input, MissingInput};
use drover_model::job::interpolate::{self, Scope};
use drover_model::job::{Template, Texts};
use drover_model::trust::Digest;
use drover_protocol::secret::digest;
use drover_storage::{FileAccess, OutsideTaskDir, TaskFile};
use drover_template::{BadEnvFile, Rendering, read_env_file};
use serde::{Deserialize, Serialize};

use super::render_context::{Reads, TaskRenderContext};
use crate::env::TaskEnv;

#[derive(Debug, thiserror::Error)]
pub(crate) enum FileError {
    #[error(transparent)]
    Interpolation(#[from] interpolate::Error),
    #[error(transparent)]
    Outside(#[from] OutsideTaskDir),
    #[error("cannot read its source {path:?}: {cause}")]
    Source { path: String, cause: io::Error },
    #[error("its `perms` are not valid")]
    Permissions,
    #[error("another template has the same destination")]
    SameDestination,
    #[error("`{0}` is in this node's `function_denylist`")]
    DeniedFunction(String),
    #[error(transparent)]
    Template(#[from] drover_template::Error),
    #[error(transparent)]
    EnvFile(#[from] BadEnvFile),
    #[error("cannot write it: {0}")]
    Write(io::Error),
}

/// The result of a template's latest render.
pub(super) enum RenderState {
    Untried,
    /// The render waits for a store's first answer, or for the variables of an `env` template.
    Pending,
    Missing(Vec<MissingInput>),
    Failed(Arc<FileError>),
    Rendered,
}

/// What a file was made from and what it holds. The next agent compares these to see whether anything has changed.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Digests {
    #[serde(rename = "seen")]
    reads: Digest,
    text: Digest,
}

pub(super) struct TemplateFile {
    pub spec: Template,
    pub state: RenderState,
    /// Whether the file is there, as it was written.
    pub is_written: bool,
    /// If the latest render replaced a secret, how long a process may go on with the old one.
    pub grace_period: Option<Duration>,
    pub parsed: drover_template::Template,
    pub destination: TaskFile,
    pub digests: Option<Digests>,
    /// What an `env` template sets.
    pub variables: Texts,
    /// What the latest render has read.
    pub reads: Reads,
    /// What the file was made from. Those watches go on, since a secret's lease may depend on one.
    written_from: BTreeSet<Input>,
    access: FileAccess,
    /// Whether a task of the group mounts the file itself, and not its directory.
    is_mounted: bool,
}

impl TemplateFile {
    /// With `digests` from an earlier agent, a file that matches them counts as written.
    pub(super) fn new(
        env: &TaskEnv,
        spec: &Template,
        digests: Option<Digests>,
        mounted: &[TaskFile],
    ) -> Result<Self, FileError> {
        let mut scope = env.scope()?;
        let destination = env.file(&fill_path(env, &mut scope, &spec.destination)?)?;
        let text = match spec.source.as_ref().filter(|source| !source.is_empty()) {
            Some(source) => read_source(env, &fill_path(env, &mut scope, source)?)
                .map_err(|cause| FileError::Source { path: source.clone(), cause })?,
            None => spec.data.clone().unwrap_or_default(),
        };
        let usual = env.file_access(spec.mode().ok_or(FileError::Permissions)?);
        let id = |given: Option<i32>| given.and_then(|id| id.try_into().ok());
        let access = FileAccess { uid: id(spec.uid).or(usual.uid), gid: id(spec.gid).or(usual.gid), ..usual };
        let written = digests.and_then(|digests| destination.read().ok().filter(|bytes| digest(bytes) == digests.text));
        let variables = written.as_ref().filter(|_| spec.env).and_then(|bytes| read_env_file(bytes).ok());
        Ok(Self {
            spec: spec.clone(),
            state: RenderState::Untried,
            is_written: written.is_some(),
            grace_period: None,
            parsed: drover_template::Template::parse(&text, &spec.left_delimiter, &spec.right_delimiter)?,
            is_mounted: mounted.contains(&destination),
            destination,
            digests,
            variables: variables.unwrap_or_default(),
            reads: Reads::default(),
            written_from: BTreeSet::new(),
            access,
        })
    }

    pub(super) fn is_unanswered(&self) -> bool {
        self.reads.inputs.values().any(Option::is_none)
    }

    pub(super) fn error(&self) -> Option<&Arc<FileError>> {
        if let RenderState::Failed(error) = &self.state { Some(error) } else { None }
    }

    pub(super) fn missing(&self) -> &[MissingInput] {
        if let RenderState::Missing(missing) = &self.state { missing } else { &[] }
    }

    pub(super) fn inputs_in_use(&self) -> impl Iterator<Item = &Input> {
        self.reads.inputs.keys().chain(&self.written_from)
    }

    /// Returns whether the file that the task had has changed.
    pub(super) fn render(&mut self, mut context: TaskRenderContext<'_>, has_all_variables: bool) -> bool {
        if self.spec.once && self.is_written {
            self.state = RenderState::Rendered;
            return false;
        }
        let rendering = self.parsed.render(&mut context);
        self.grace_period = self.reads.grace_period(&context.reads, context.task.alloc.now());
        self.reads = context.reads;
        let awaits_variable = !has_all_variables && self.reads.variables.values().any(Option::is_none);
        let mut has_changed = false;
        self.state = match rendering {
            _ if awaits_variable => RenderState::Pending,
            Ok(Rendering::Unanswered) => RenderState::Pending,
            Ok(Rendering::Missing(missing)) => RenderState::Missing(missing),
            Ok(Rendering::Text(text)) => match self.write(&text) {
                Ok(is_different) => {
                    has_changed = is_different;
                    RenderState::Rendered
                }
                Err(error) => RenderState::Failed(error.into()),
            },
            Err(error) => RenderState::Failed(FileError::from(error).into()),
        };
        has_changed
    }

    /// Returns whether this changes what the task had. The same reads never do, even if the text prints the time.
    fn write(&mut self, text: &[u8]) -> Result<bool, FileError> {
        let reads = serde_json::json!([self.reads.inputs.values().collect::<Vec<_>>(), self.reads.variables]);
        let new = Digests { reads: digest(reads.to_string().as_bytes()), text: digest(text) };
        let old = self.digests;
        let has_same_reads = old.is_some_and(|old| old.reads == new.reads);
        let has_same_text = old.is_some_and(|old| old.text == new.text);
        if !self.is_written || !has_same_reads {
            let variables = if self.spec.env { read_env_file(text)? } else { Texts::new() };
            if !self.is_written || !has_same_text {
                let write = if self.is_mounted { TaskFile::write_in_place } else { TaskFile::write };
                write(&self.destination, text, self.access).map_err(FileError::Write)?;
            }
            self.digests = Some(new);
            self.variables = variables;
            self.is_written = true;
        }
        self.written_from = self.reads.inputs.keys().cloned().collect();
        if self.spec.once {
            self.reads = Reads::default();
            self.written_from.retain(|input| matches!(input, Input::Secret { .. }));
        }
        Ok(old.is_some() && !has_same_reads && !has_same_text && !self.spec.once)
    }
}

/// A task in a chroot has the shared directory at `alloc`, below its own.
fn fill_path(env: &TaskEnv, scope: &mut Scope<'_>, written: &str) -> Result<String, interpolate::Error> {
    let path = scope.fill_strict(written)?.into_exposed();
    let is_shared = env.isolation == FsIsolation::Chroot && path.trim_start_matches("./").starts_with("alloc/");
    Ok(if is_shared { format!("../{path}") } else { path })
}

/// The paths in a task's directory, or the shared one, that the group's tasks mount.
pub(super) fn mounted_files(env: &TaskEnv) -> Vec<TaskFile> {
    // `TemplateFile::new` reports this error.
    let Ok(mut scope) = env.scope() else { return Vec::new() };
    let mut files = Vec::new();
    for task in &env.alloc.group().tasks {
        let sources = task.mount_sources().into_iter().filter_map(|source| scope.fill_strict(&source).ok());
        files.extend(sources.filter_map(|source| TaskFile::new(&env.dir, &task.name, source.expose()).ok()));
    }
    files
}

fn read_source(env: &TaskEnv, path: &str) -> io::Result<String> {
    let file = TaskFile::to_read(&env.dir, &env.task.name, path).map_err(io::Error::other)?;
    String::from_utf8(file.read()?).map_err(io::Error::other)
}
