//! All that must be in place before a task starts, and kept so while it runs.
//!
//! A runner's [`Stage`] gives a task a `hand` once its turn has come. The hand gets its `credentials`,
//! `consul_token`, `socket`, `secret_blocks` and `artifacts`, and then keeps its `templates`, whose `sheets` are
//! rendered with a `sight` of the node and written to their `place`. What the hands say decides which tasks may start,
//! whether the allocation pauses, and what `change` a running task is put through.

mod artifacts;
mod change;
mod consul_token;
mod credentials;
mod hand;
mod payload;
mod place;
mod secret_blocks;
mod sheets;
mod sight;
mod socket;
mod templates;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::event::TaskEventKind;
use drover_model::job::{Signal, Texts};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use self::change::Changes;
use self::hand::{Brief, Word};
pub(crate) use self::place::{Access, Place};
use self::sheets::Sheets;
pub use self::socket::TaskApi;
use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::inputs::{Asker, Subscription};
use crate::lifecycle::{AllocLifecycle, GroupPolicy, Readiness, StartState};
use crate::site::Site;

const WORDS_QUEUED_MAX: usize = 4;
/// A restart that no server can give a turn goes ahead after between this long and twice that. It outlasts an election,
/// and keeps the copies on different nodes from going at one moment.
const SILENCE_MIN: Duration = Duration::from_secs(10);
/// How often a task that waits for its turn sees whether it must wait longer.
const TURN_CHECK: Duration = Duration::from_millis(500);

/// The variables that tasks have from their `env` templates, by the tasks' keys.
#[derive(Default)]
pub(crate) struct Rendered(Mutex<HashMap<String, Arc<Texts>>>);

impl Rendered {
    pub(crate) fn get(&self, key: &str) -> Option<Arc<Texts>> {
        self.all().get(key).cloned()
    }

    fn set(&self, key: String, variables: Texts) {
        self.all().insert(key, Arc::new(variables));
    }

    fn all(&self) -> MutexGuard<'_, HashMap<String, Arc<Texts>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Stage {
    site: Arc<Site>,
    /// The tasks that need a hand, by their place in the [`AllocLifecycle`].
    tasks: BTreeMap<usize, Asker>,
    hands: BTreeMap<usize, Hand>,
    /// When it stops waiting for a turn, unless a server answers first.
    goes_alone_at: Option<Instant>,
}

struct Hand {
    readiness: Readiness,
    has_failed: bool,
    words: (mpsc::Sender<Word>, mpsc::Receiver<Word>),
    /// What the task has yet to be put through.
    owed: Changes,
    /// Leases that only the process which is due for a restart still uses, by its attempt.
    lent: Vec<(u64, Subscription)>,
    /// The last moment at which the task was seen to have no process.
    idle_at: Option<Instant>,
    /// The task's attempt and cores when the hand began.
    attempt: u64,
    cores: Vec<u16>,
    _working: AbortOnDropHandle<()>,
    scripts: Option<AbortOnDropHandle<()>>,
}

impl Stage {
    pub(crate) fn new(site: Arc<Site>, work: &Arc<Allocation>, life: &AllocLifecycle) -> Self {
        let is_needy =
            |name: &str| work.group().task(name).is_some_and(hand::is_needed) || work.consul_identity(name).is_some();
        let needy = life.task_names().enumerate().filter(|(_, name)| is_needy(name));
        let tasks = needy.map(|(task, name)| (task, Asker { work: work.clone(), task: name.clone() })).collect();
        Self { site, tasks, hands: BTreeMap::new(), goes_alone_at: None }
    }

    /// Reads back the variables of tasks that an earlier agent started, before anything else can ask for them.
    pub(crate) async fn adopt(&mut self, life: &AllocLifecycle) {
        for (_, asker) in self.tasks.iter().filter(|&(&task, _)| life.attempt(task) > 0) {
            let (site, asker) = (self.site.clone(), asker.clone());
            blocking(move || Sheets::open(site, asker, false).map(drop)).await.ok();
        }
    }

    pub(crate) fn readiness(&self, task: usize) -> &Readiness {
        match self.hands.get(&task) {
            Some(hand) => &hand.readiness,
            None if self.tasks.contains_key(&task) => &Readiness::Unknown,
            None => &Readiness::Ready,
        }
    }

    /// Gives out and takes back hands, and puts running tasks through their changes. Returns the signals to send.
    pub(crate) fn tend(
        &mut self,
        work: &Arc<Allocation>,
        life: &mut AllocLifecycle,
        rules: &GroupPolicy,
        may_start: bool,
        now: Timestamp,
    ) -> Vec<(usize, Signal)> {
        let mut signals = Vec::new();
        if self.tasks.is_empty() {
            return signals;
        }
        let cues = life.start_states(rules, now);
        for (&task, asker) in &mut self.tasks {
            asker.work = work.clone();
            let (cue, attempt) = (cues[task], life.attempt(task));
            let afresh = attempt > 0 && work.group().task(&asker.task).is_some_and(|it| it.restart.render_templates);
            let is_spent = |hand: &Hand| {
                let has_other_cores =
                    work.placement.parking.released.is_none() && hand.cores != work.placement.resources.cores;
                cue == StartState::Due && (hand.has_failed || has_other_cores || afresh && hand.attempt < attempt)
            };
            if cue == StartState::Done || self.hands.get(&task).is_some_and(is_spent) {
                self.hands.remove(&task);
            }
            if matches!(cue, StartState::Busy | StartState::Running)
                || cue == StartState::Due && (may_start || life.is_shutting_down())
            {
                let begin = || {
                    Hand::begin(&self.site, asker, attempt, cue, afresh && cue == StartState::Due, life.parked_since())
                };
                self.hands.entry(task).or_insert_with(begin);
            }
            match (self.hands.get_mut(&task), cue) {
                (Some(hand), StartState::Running) => {
                    signals.extend(hand.apply(&self.site, asker, life, task, now).into_iter().map(|it| (task, it)));
                }
                (Some(hand), StartState::Due | StartState::Later) => {
                    hand.idle_at = Some(Instant::now());
                    change::end_leases(asker, std::mem::take(&mut hand.owed.disused));
                }
                _ => {}
            }
            if let Some(hand) = self.hands.get_mut(&task) {
                let has_gone =
                    |(user, _): &mut (u64, _)| *user < attempt || matches!(cue, StartState::Due | StartState::Later);
                change::end_leases(asker, hand.lent.extract_if(.., has_gone).map(|(_, lease)| lease).collect());
            }
        }
        let is_unheard = life.awaits_restart_turn() && !self.site.uplink.is_in_touch();
        let draw = || Instant::now() + SILENCE_MIN.mul_f64(1.0 + fastrand::f64());
        self.goes_alone_at = is_unheard.then(|| self.goes_alone_at.unwrap_or_else(draw));
        let goes_alone = self.goes_alone_at.is_some_and(|at| at <= Instant::now());
        life.restart_outdated(rules, work.restart_turn().filter(|_| !goes_alone), now);
        signals
    }

    /// How soon it must be tended again even if nothing happens.
    pub(crate) fn next_wake(life: &AllocLifecycle) -> Option<Duration> {
        life.awaits_restart_turn().then_some(TURN_CHECK)
    }

    /// Waits for a word from any hand. Nothing is lost if the future is dropped.
    pub(crate) async fn listen(&mut self) -> Heard {
        std::future::poll_fn(|cx| {
            let mut heard = self.hands.iter_mut().filter_map(|(&task, hand)| match hand.words.1.poll_recv(cx) {
                Poll::Ready(Some(word)) => Some(Heard(task, word)),
                _ => None,
            });
            heard.next().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Returns whether the servers should hear of it without waiting for the task's start.
    pub(crate) fn take(
        &mut self,
        Heard(task, word): Heard,
        life: &mut AllocLifecycle,
        rules: &GroupPolicy,
        now: Timestamp,
    ) -> bool {
        let Some(hand) = self.hands.get_mut(&task) else { return false };
        let is_news = matches!(word, Word::News(_) | Word::Lacks(_));
        match word {
            Word::News(what) => life.add_event(task, now, what),
            // Nothing can resume an allocation that is ending.
            Word::Lacks(lacking) if life.is_shutting_down() => {
                life.fail_unstarted(rules, task, lacking.to_string(), now)
            }
            Word::Lacks(lacking) => {
                life.add_event(task, now, TaskEventKind::AwaitsInputs(lacking.clone()));
                hand.readiness = Readiness::Missing(lacking);
            }
            Word::Ready => hand.readiness = Readiness::Ready,
            Word::Changed(changes) => hand.owed.merge(changes),
            Word::Failed(why) => {
                (hand.readiness, hand.has_failed) = (Readiness::Unknown, true);
                life.fail_unstarted(rules, task, why, now);
            }
            Word::Abort(why) => life.abort(rules, task, why, now),
        }
        is_news
    }

    /// Whether the servers would hear nothing of a task but that it is being got ready.
    pub(crate) fn is_busy(&self) -> bool {
        self.hands.values().any(|hand| hand.readiness == Readiness::Unknown)
    }
}

pub(crate) struct Heard(usize, Word);

impl Drop for Stage {
    fn drop(&mut self) {
        self.tasks.values().for_each(|asker| drop(self.site.rendered.all().remove(&asker.work.task_key(&asker.task))));
    }
}

impl Hand {
    fn begin(
        site: &Arc<Site>,
        asker: &Asker,
        attempt: u64,
        cue: StartState,
        afresh: bool,
        waiting_since: Option<Timestamp>,
    ) -> Self {
        let words = mpsc::channel(WORDS_QUEUED_MAX);
        let brief = Brief {
            site: site.clone(),
            asker: asker.clone(),
            is_running: cue != StartState::Due,
            afresh,
            waiting_since,
            words: words.0.clone(),
        };
        Self {
            readiness: Readiness::Unknown,
            has_failed: false,
            words,
            owed: Changes::default(),
            lent: Vec::new(),
            idle_at: None,
            attempt,
            cores: asker.work.placement.resources.cores.clone(),
            _working: AbortOnDropHandle::new(tokio::spawn(hand::work(brief))),
            scripts: None,
        }
    }

    fn apply(
        &mut self,
        site: &Arc<Site>,
        asker: &Asker,
        life: &mut AllocLifecycle,
        task: usize,
        now: Timestamp,
    ) -> Vec<Signal> {
        let Changes { at, restart, patience, signals, scripts, disused } = std::mem::take(&mut self.owed);
        if restart.is_some() && at > self.idle_at || life.is_outdated(task) {
            self.lent.extend(disused.into_iter().map(|lease| (life.attempt(task), lease)));
        } else {
            change::end_leases(asker, disused);
        }
        if at <= self.idle_at {
            return Vec::new();
        } else if let Some(why) = restart {
            life.mark_outdated(task, why, patience.map(|patience| now + patience));
            return Vec::new();
        }
        for signal in &signals {
            life.add_event(
                task,
                now,
                TaskEventKind::TemplateNews(format!("Sent {signal}, because a template or a credential has changed")),
            );
        }
        if !scripts.is_empty() {
            let (earlier, site, asker, words) =
                (self.scripts.take(), site.clone(), asker.clone(), self.words.0.clone());
            self.scripts = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                futures_util::future::OptionFuture::from(earlier).await;
                for script in scripts {
                    words.send(change::run_script(site.clone(), asker.clone(), script).await).await.ok();
                }
            })));
        }
        signals
    }
}
