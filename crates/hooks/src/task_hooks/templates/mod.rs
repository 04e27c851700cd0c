//! `template` blocks: renders a task's files before it starts, and again when their inputs change.
//!
//! This module decides when to render, when to give up and when to notify the task. `set` renders a task's templates
//! together, `file` holds one of them, and `render_context` is what a template sees of the node.

mod file;
mod render_context;
mod set;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use drover_driver::runtime::sleep_or_forever;
use drover_fs::blocking;
use drover_model::Timestamp;
use drover_model::alloc::event::TaskEventKind;
use drover_model::input::{MissingInput, MissingInputs};
use drover_model::job::{ChangeMode, Task, Template};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::Instant;

use self::file::{FileError, RenderState, TemplateFile};
use self::set::TemplateSet;
use super::BATCH_WAIT_MAX;
use crate::allocation::Allocation;
use crate::changes::Changes;
use crate::env::{EnvError, TaskAdditions, TaskRef};
use crate::hook::{HookEvent, TaskContext, TaskHook};
use crate::inputs::{InputWatcher, Subscription};

/// How long inputs must stay unchanged before a render, unless `wait` says.
const DEFAULT_WAIT_MIN: Duration = Duration::from_secs(1);
/// Without `wait.max`, inputs that keep changing delay a render by this many times `wait.min`.
const DEFAULT_WAIT_FACTOR: u32 = 4;
/// Longer waits are cut to this, so that adding one to a time cannot overflow.
const WAIT_LIMIT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How many templates that cannot be rendered a task's state names.
const STALE_REPORTED_MAX: usize = 5;

pub(crate) struct TemplatesHook {
    pub inputs: Arc<InputWatcher>,
    pub function_denylist: Arc<[String]>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TemplateError {
    #[error(transparent)]
    Env(#[from] EnvError),
    /// `destination` is as the job writes it, with nothing filled in.
    #[error("template {destination:?}: {cause}")]
    File { destination: String, cause: Arc<FileError> },
    #[error("a template has `error_on_missing_key`, and {0}")]
    MissingKey(MissingInputs),
    #[error("a template's `missing_key_timeout` has run out, and {0}")]
    TimedOut(MissingInputs),
}

impl TemplateError {
    fn of(spec: &Template, cause: impl Into<Arc<FileError>>) -> Self {
        Self::File { destination: spec.destination.clone(), cause: cause.into() }
    }
}

impl TemplatesHook {
    async fn open(&self, task: &TaskRef, rerenders: bool) -> Result<TemplateSet, TemplateError> {
        let inputs = self.inputs.clone();
        let denylist = self.function_denylist.clone();
        let task = task.clone();
        blocking(move || TemplateSet::open(inputs, task, &denylist, rerenders)).await
    }
}

impl TaskHook for TemplatesHook {
    type State = (TemplateSet, Schedule);
    type Error = TemplateError;

    fn applies(&self, _: &Allocation, task: &Task) -> bool {
        !task.templates.is_empty()
    }

    /// Opening the files publishes the variables of the `env` templates.
    async fn restore(&self, task: &TaskRef) {
        self.open(task, false).await.ok();
    }

    async fn start(&self, context: &TaskContext) -> Result<Self::State, TemplateError> {
        // The time that earlier hooks have taken, as for a download, is not time spent waiting for a key.
        let waiting_since = context.options.parked_since.unwrap_or_else(|| context.task.alloc.now());
        let mut schedule = Schedule::new(context.task.watch_additions(), waiting_since);
        let mut set = self.open(&context.task, context.options.rerenders).await?;
        loop {
            set = schedule.render_due(context, set).await?;
            let time_left = schedule.check_readiness(context, &set).await?;
            if schedule.is_ready {
                return Ok((set, schedule));
            }
            set = schedule.wait(set, time_left).await?;
        }
    }

    async fn reconcile(&self, context: &TaskContext, state: Self::State) -> Result<Infallible, TemplateError> {
        let (mut set, mut schedule) = state;
        loop {
            set = schedule.wait(set, None).await?;
            set = schedule.render_due(context, set).await?;
        }
    }
}

/// When one task's templates are rendered, and when the task is notified. The set is passed by value because rendering
/// moves it to a thread that may block.
pub(crate) struct Schedule {
    additions: watch::Receiver<TaskAdditions>,
    /// When `missing_key_timeout` began to count.
    waiting_since: Timestamp,
    /// Whether every file has been written once.
    is_ready: bool,
    /// Whether an input or a credential has changed since the timers were set.
    has_changes: bool,
    is_record_saved: bool,
    /// By the position of each stale template.
    timers: BTreeMap<usize, RenderTimer>,
    /// What the task has yet to be notified of, and when it will be.
    unreported: Option<(Changes, Instant)>,
    reported_missing: Option<MissingInputs>,
    /// `None` before the first report, which replaces whatever an earlier run of the hook has said.
    reported_problems: Option<BTreeSet<String>>,
}

struct RenderTimer {
    stale_since: Instant,
    due: Instant,
}

impl Schedule {
    fn new(additions: watch::Receiver<TaskAdditions>, waiting_since: Timestamp) -> Self {
        Self {
            additions,
            waiting_since,
            is_ready: false,
            has_changes: true,
            is_record_saved: true,
            timers: BTreeMap::new(),
            unreported: None,
            reported_missing: None,
            reported_problems: None,
        }
    }

    /// Renders what is due, and reports what is due to be reported.
    async fn render_due(&mut self, context: &TaskContext, mut set: TemplateSet) -> Result<TemplateSet, TemplateError> {
        let due = self.take_due(&set);
        if !due.is_empty() {
            let changed;
            (changed, set) = blocking(move || (set.render(&due), set)).await;
            self.queue_changes(&set, &changed?, context.task.alloc.random().fraction());
            self.queue_unused_leases(std::mem::take(&mut set.unused_leases));
            self.is_record_saved = false;
        }
        if let Some((changes, _)) = self.unreported.take_if(|(_, at)| *at <= Instant::now()) {
            context.report(HookEvent::Changed(changes)).await;
        }
        // The record waits for the notification, so that after a crash the next agent makes up for one that was not sent.
        if !self.is_record_saved && self.unreported.is_none() && set.files.iter().any(|file| file.is_written) {
            // Without the record the next agent renders again, so a failure here need not fail the task.
            (self.is_record_saved, set) = blocking(move || (set.save_record().is_ok(), set)).await;
        }
        if let Some((spec, cause)) = set.unwritten().find_map(|file| Some((&file.spec, file.error()?))) {
            return Err(TemplateError::of(spec, cause.clone()));
        }
        self.report_problems(context, &set).await;
        Ok(set)
    }

    /// Waits for a change or a timer, and no longer than `limit`.
    async fn wait(&mut self, mut set: TemplateSet, limit: Option<Duration>) -> Result<TemplateSet, TemplateError> {
        let times = self.timers.values().map(|timer| timer.due).chain(self.unreported.as_ref().map(|(_, at)| *at));
        let wake = times.map(|at| at.saturating_duration_since(Instant::now())).chain(limit).min();
        let mut inputs: FuturesUnordered<_> = set.subscriptions.values_mut().map(Subscription::changed).collect();
        let mut has_new_credentials = false;
        self.has_changes = tokio::select! {
            Some(()) = inputs.next() => true,
            Ok(()) = self.additions.changed() => {
                has_new_credentials = true;
                true
            }
            () = sleep_or_forever(wake) => false,
        };
        drop(inputs);
        if has_new_credentials {
            return Ok(blocking(move || set.check_variables().map(|()| set)).await?);
        }
        Ok(set)
    }

    /// Sets the timers of stale templates, and returns those whose time has come. `wait` delays neither a task that has
    /// yet to start, nor a render that is half done.
    fn take_due(&mut self, set: &TemplateSet) -> BTreeSet<usize> {
        let now = Instant::now();
        for (position, file) in set.files.iter().enumerate().filter(|(_, file)| self.has_changes && set.is_stale(file))
        {
            let is_urgent = !self.is_ready || matches!(file.state, RenderState::Pending);
            let (min, max) = if is_urgent { Default::default() } else { wait_bounds(&file.spec) };
            let timer = self.timers.entry(position).or_insert(RenderTimer { stale_since: now, due: now });
            timer.due = (now + min).min(timer.stale_since + max);
        }
        self.timers.extract_if(.., |_, timer| timer.due <= now).map(|(position, _)| position).collect()
    }

    /// Templates that went stale together are reported together, so that they cause one restart.
    fn queue_changes(&mut self, set: &TemplateSet, changed: &[usize], jitter: f64) {
        let notifies = |file: &&TemplateFile| file.spec.change_mode != ChangeMode::Noop;
        let changed = || changed.iter().map(|&position| &set.files[position]).filter(notifies);
        let Some(splay) = changed().map(|file| file.spec.splay.0.min(WAIT_LIMIT)).max() else { return };
        let still_stale = self.timers.iter().filter(|&(&position, _)| notifies(&&set.files[position]));
        let at = still_stale.map(|(_, timer)| timer.due).fold(Instant::now() + splay.mul_f64(jitter), Instant::max);
        let (changes, _) = self.unreported.get_or_insert_with(|| (Changes::default(), at));
        for file in changed() {
            changes.merge(Changes::of_template(&file.spec, file.grace_period));
        }
    }

    /// Leases go with the change that has made them needless, or by themselves if the task is notified of none.
    fn queue_unused_leases(&mut self, unused: Vec<Subscription>) {
        if !unused.is_empty() {
            let (changes, _) = self.unreported.get_or_insert_with(|| (Changes::default(), Instant::now()));
            changes.unused_leases.extend(unused.into_iter().map(Subscription::into_lease));
        }
    }

    /// Notes whether every file is written, or reports what is missing. Returns how much longer the task may wait.
    async fn check_readiness(
        &mut self,
        context: &TaskContext,
        set: &TemplateSet,
    ) -> Result<Option<Duration>, TemplateError> {
        if set.files.iter().any(TemplateFile::is_unanswered) {
            return Ok(None);
        }
        if set.unwritten().next().is_none() {
            self.is_ready = true;
            return Ok(None);
        }
        let missing = MissingInputs::new(set.unwritten().flat_map(TemplateFile::missing).cloned().collect());
        let lacks_required_key =
            |file: &TemplateFile| file.spec.error_on_missing_key && file.missing().iter().any(MissingInput::is_absent);
        if set.unwritten().any(lacks_required_key) {
            return Err(TemplateError::MissingKey(missing));
        }
        let alloc = &context.task.alloc;
        let default_limit = alloc.job.kind.is_batch().then_some(BATCH_WAIT_MAX);
        let limit_of = |file: &TemplateFile| file.spec.missing_key_timeout.map(|limit| limit.0).or(default_limit);
        let limit = set.unwritten().filter(|file| !file.missing().is_empty()).filter_map(limit_of).min();
        let waited = alloc.now().since(self.waiting_since);
        if limit.is_some_and(|limit| limit <= waited) {
            return Err(TemplateError::TimedOut(missing));
        }
        if self.reported_missing.replace(missing.clone()).is_none_or(|reported| reported != missing) {
            context.report(HookEvent::Missing(missing)).await;
        }
        Ok(limit.map(|limit| limit - waited))
    }

    /// Reports which of the files that the task has can no longer be rendered, with one event for each.
    async fn report_problems(&mut self, context: &TaskContext, set: &TemplateSet) {
        let problem = |file: &TemplateFile| {
            let why = match &file.state {
                RenderState::Missing(missing) => MissingInputs::new(missing.clone()).to_string(),
                _ => file.error()?.to_string(),
            };
            Some(format!("The template {:?} keeps its last text: {why}", file.spec.destination))
        };
        // A task that an earlier agent started may have changed its file, which then does not count as written.
        let files = || set.files.iter().filter(|file| file.is_written || context.options.is_running);
        let problems: BTreeSet<_> = files().filter_map(problem).collect();
        let is_undecided = files().any(|file| matches!(file.state, RenderState::Untried | RenderState::Pending));
        if (problems.is_empty() && is_undecided) || self.reported_problems.as_ref() == Some(&problems) {
            return;
        }
        for message in problems.difference(&self.reported_problems.take().unwrap_or_default()) {
            context.report(HookEvent::Task(TaskEventKind::TemplateMessage(message.clone()))).await;
        }
        context.report(HookEvent::StaleTemplates(problems.iter().take(STALE_REPORTED_MAX).cloned().collect())).await;
        self.reported_problems = Some(problems);
    }
}

/// A template's `wait.min` and `wait.max`.
fn wait_bounds(spec: &Template) -> (Duration, Duration) {
    let min = spec.wait.as_ref().and_then(|wait| wait.min).map_or(DEFAULT_WAIT_MIN, |min| min.0.min(WAIT_LIMIT));
    let max = spec.wait.as_ref().and_then(|wait| wait.max).map(|max| max.0.min(WAIT_LIMIT));
    (min, max.filter(|max| !max.is_zero()).unwrap_or(min * DEFAULT_WAIT_FACTOR))
}
