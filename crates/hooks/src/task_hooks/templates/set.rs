//! All templates of one task, and the watches on what they read. Every call here may block.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use drover_model::input::Input;
use drover_model::job::{Glob, Template, Texts};
use drover_storage::{FileAccess, TaskFile};

use super::TemplateError;
use super::file::{Digests, FileError, RenderState, TemplateFile, mounted_files};
use super::render_context::{Reads, TaskRenderContext};
use crate::env::{EnvError, TaskEnv, TaskRef};
use crate::inputs::{InputWatcher, Subscription};

/// Tells the next agent what has been rendered, so that its start changes nothing for the task.
const RECORD_FILE: &str = "private/templates.v1.json";

pub(crate) struct TemplateSet {
    inputs: Arc<InputWatcher>,
    task: TaskRef,
    /// Those with `env` come first, since the others may use their variables.
    pub(super) files: Vec<TemplateFile>,
    pub(super) subscriptions: BTreeMap<Input, Subscription>,
    /// Subscriptions with leases that no template uses any more, though the task still may.
    pub(super) unused_leases: Vec<Subscription>,
}

impl TemplateSet {
    /// Goes on with the files that are there already, unless it `rerenders`.
    pub(super) fn open(
        inputs: Arc<InputWatcher>,
        task: TaskRef,
        function_denylist: &[String],
        rerenders: bool,
    ) -> Result<Self, TemplateError> {
        let env = task.env_without_templates()?;
        let record = record_file(&task).and_then(|file| file.read()).ok().filter(|_| !rerenders);
        let record: Vec<Option<Digests>> =
            record.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        let is_denied = |name: &&str| function_denylist.iter().any(|glob| Glob::new(glob).matches(name));
        let mounted = mounted_files(&env);
        let mut files = Vec::<TemplateFile>::new();
        for (position, spec) in env.task.templates.iter().enumerate() {
            let digests = record.get(position).copied().flatten();
            let file =
                TemplateFile::new(&env, spec, digests, &mounted).map_err(|cause| TemplateError::of(spec, cause))?;
            if files.iter().any(|other| other.destination == file.destination) {
                return Err(TemplateError::of(spec, FileError::SameDestination));
            }
            if let Some(name) = file.parsed.functions().find(is_denied) {
                return Err(TemplateError::of(spec, FileError::DeniedFunction(name.into())));
            }
            files.push(file);
        }
        files.sort_by_key(|file| !file.spec.env);
        let set = Self { inputs, task, files, subscriptions: BTreeMap::new(), unused_leases: Vec::new() };
        set.publish_variables();
        Ok(set)
    }

    pub(super) fn unwritten(&self) -> impl Iterator<Item = &TemplateFile> {
        self.files.iter().filter(|file| !file.is_written)
    }

    /// Answers are compared by address: a subscription gives the same `Arc` for as long as its answer is the same.
    pub(super) fn is_stale(&self, file: &TemplateFile) -> bool {
        let address = |answer: &Option<Arc<_>>| answer.as_ref().map(Arc::as_ptr);
        let current = |input| self.subscriptions.get(input).and_then(Subscription::answer);
        matches!(file.state, RenderState::Untried)
            || file.reads.inputs.iter().any(|(input, read)| address(read) != address(&current(input)))
    }

    /// Makes stale the templates that have read a token or a secret of the task which has since been replaced.
    pub(super) fn check_variables(&mut self) -> Result<(), EnvError> {
        let without_templates = self.task.env_without_templates()?;
        let with_templates = self.task.env()?.without_unset();
        let mut without_templates = without_templates.scope()?;
        let mut with_templates = with_templates.scope()?;
        for file in &mut self.files {
            let scope = if file.spec.env { &mut without_templates } else { &mut with_templates };
            if file.reads.has_other_variables(scope) {
                file.state = RenderState::Untried;
            }
        }
        Ok(())
    }

    /// Renders the `due` templates, and any whose variables that changes. Returns those whose text has changed.
    pub(super) fn render(&mut self, due: &BTreeSet<usize>) -> Result<Vec<usize>, EnvError> {
        let mut changed = Vec::new();
        let env_count = self.files.partition_point(|file| file.spec.env);
        let env = self.task.env_without_templates()?;
        for &position in due.range(..env_count) {
            changed.extend(self.render_one(position, &env, true)?.then_some(position));
        }
        let has_all_variables = self.publish_variables();
        let env = env.with_template_variables(&self.variables()).without_unset();
        let mut scope = env.scope()?;
        for position in env_count..self.files.len() {
            let TemplateFile { reads, state, .. } = &self.files[position];
            let awaits_variables = reads.has_other_variables(&mut scope) || matches!(state, RenderState::Pending);
            let follows_env_template = env_count > 0 && awaits_variables;
            if due.contains(&position) || follows_env_template {
                changed.extend(self.render_one(position, &env, has_all_variables)?.then_some(position));
            }
        }
        let used: BTreeSet<_> = self.files.iter().flat_map(TemplateFile::inputs_in_use).collect();
        let unused = self.subscriptions.extract_if(.., |input, _| !used.contains(input));
        self.unused_leases.extend(unused.map(|(_, subscription)| subscription).filter(Subscription::has_lease));
        Ok(changed)
    }

    /// Returns whether the file that the task had has changed.
    fn render_one(&mut self, position: usize, env: &TaskEnv, has_all_variables: bool) -> Result<bool, EnvError> {
        let Self { inputs, task, subscriptions, files, .. } = self;
        let context =
            TaskRenderContext { inputs, task, subscriptions, env, scope: env.scope()?, reads: Reads::default() };
        Ok(files[position].render(context, has_all_variables))
    }

    fn variables(&self) -> Texts {
        self.files.iter().flat_map(|file| file.variables.clone()).collect()
    }

    /// Gives the task the variables of its `env` templates once all are known, and returns whether they are.
    fn publish_variables(&self) -> bool {
        let has_all = self.unwritten().all(|file| !file.spec.env);
        if has_all && self.files.iter().any(|file| file.spec.env) {
            self.task.set_template_variables(self.variables());
        }
        has_all
    }

    /// Records the digests in the job's order of templates.
    pub(super) fn save_record(&self) -> io::Result<()> {
        let specs = self.task.spec().into_iter().flat_map(|task| &task.templates);
        let digests =
            |spec: &Template| self.files.iter().find(|file| file.spec.destination == spec.destination)?.digests;
        let record = serde_json::to_vec(&specs.map(digests).collect::<Vec<_>>())?;
        record_file(&self.task)?.write(&record, FileAccess::AGENT_ONLY)
    }
}

fn record_file(task: &TaskRef) -> io::Result<TaskFile> {
    TaskFile::new(&task.alloc.dir(), &task.name, RECORD_FILE).map_err(io::Error::other)
}
