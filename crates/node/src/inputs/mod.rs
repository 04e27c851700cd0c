//! Watches what templates read: each input once, however many tasks use it.
//!
//! A kind of input has an arm in [`audience`], which says who may share its watch, and one in [`follow`], which keeps
//! a [`Teller`] informed until the last [`Subscription`] is dropped. What depends on a task's identity is told to
//! that task alone, and `variables` and `vault` share the watching underneath.

mod catalog;
mod consul;
mod file;
mod lease;
mod variables;
mod vault;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use drover_model::input::{Input, InputAnswer};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::consul::ask_once;
pub(crate) use self::lease::{is_dynamic, patience};
use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::site::Site;

const RETRY_MIN: Duration = Duration::from_millis(250);
const RETRY_MAX: Duration = Duration::from_secs(8);
/// A store that has answered before may fail so often in a row before anybody is told, as it does in an election.
const FAILURES_FORGIVEN: u32 = 3;

/// A task that reads an input.
#[derive(Clone)]
pub(crate) struct Asker {
    pub work: Arc<Allocation>,
    pub task: Arc<str>,
}

/// An input, and its audience.
type Key = (Input, String);

#[derive(Default)]
pub(crate) struct Inputs {
    watches: Mutex<Watches>,
    variables: variables::Line,
    lookouts: vault::Lookouts,
}

#[derive(Default)]
struct Watches {
    by_key: HashMap<Key, Watch>,
    subscriptions_made: u64,
}

struct Watch {
    answer: watch::Receiver<Option<Arc<InputAnswer>>>,
    askers: BTreeMap<u64, Asker>,
    _following: AbortOnDropHandle<()>,
}

/// Tasks are told the same of an input only if this is the same for them.
fn audience(site: &Site, input: &Input, asker: &Asker) -> String {
    match input {
        Input::Consul(query) => consul::audience(site, query, asker),
        Input::Service { .. } | Input::Services { .. } => String::new(),
        Input::Variable { .. }
        | Input::Variables { .. }
        | Input::Secret { .. }
        | Input::Secrets { .. }
        | Input::File(_) => asker.work.task_key(&asker.task),
    }
}

async fn follow(teller: Teller) {
    let (site, input) = (teller.site.clone(), teller.key.0.clone());
    match &input {
        Input::Consul(query) => consul::follow(&site, query, teller).await,
        Input::Service { .. } | Input::Services { .. } => catalog::follow(&site, &input, teller, |json| json).await,
        Input::File(path) => file::follow(&site, path, teller).await,
        Input::Variable { .. } | Input::Variables { .. } => variables::follow(&site, &input, teller).await,
        Input::Secret { .. } | Input::Secrets { .. } => vault::follow(&site, &input, teller).await,
    }
}

/// After so many tries that came to nothing.
fn retry_pause(earlier: u32) -> Duration {
    RETRY_MIN.saturating_mul(2_u32.saturating_pow(earlier)).min(RETRY_MAX).mul_f64(0.75 + fastrand::f64() / 4.0)
}

impl Inputs {
    fn watches(&self) -> MutexGuard<'_, Watches> {
        self.watches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One task's share in a watch.
pub(crate) struct Subscription {
    site: Arc<Site>,
    key: Key,
    number: u64,
    answer: watch::Receiver<Option<Arc<InputAnswer>>>,
}

impl Subscription {
    pub(crate) fn new(site: &Arc<Site>, input: &Input, asker: &Asker) -> Self {
        let key = (input.clone(), audience(site, input, asker));
        let mut watches = site.inputs.watches();
        watches.subscriptions_made += 1;
        let number = watches.subscriptions_made;
        let watch = watches.by_key.entry(key.clone()).or_insert_with(|| {
            let (told, answer) = watch::channel(None);
            let following = tokio::spawn(follow(Teller { site: site.clone(), key: key.clone(), told, failures: 0 }));
            Watch { answer, askers: BTreeMap::new(), _following: AbortOnDropHandle::new(following) }
        });
        watch.askers.insert(number, asker.clone());
        let mut answer = watch.answer.clone();
        answer.mark_unchanged();
        Self { site: site.clone(), key, number, answer }
    }

    /// `None` until the store has answered. It is the same `Arc` for as long as it is the same answer.
    pub(crate) fn answer(&self) -> Option<Arc<InputAnswer>> {
        self.answer.borrow().clone()
    }

    /// Whether Vault has made something for it, which [`Self::give_up`] would end.
    pub(crate) fn has_lease(&self) -> bool {
        let is_leased =
            matches!(self.answer().as_deref(), Some(InputAnswer::Found(secret)) if lease::is_dynamic(secret));
        is_leased && matches!(self.key.0, Input::Secret { .. })
    }

    /// Ends its lease, unless the task has come to use it again. To drop it leaves the lease for the next agent.
    pub(crate) async fn give_up(self) {
        let answer = self.answer();
        let forget = move || {
            let site = &self.site;
            // Under the lock, so that no new watch takes up the record of a lease that is about to end.
            let mut watches = site.inputs.watches();
            let asker = watches.by_key.get(&self.key).filter(|it| it.askers.len() == 1)?.askers.get(&self.number)?;
            let session = site.held.get(asker.work.id(), &asker.task)?.borrow().vault.clone()?;
            lease::Record::new(site, asker, &self.key.0, &session).forget();
            Some((session, watches.by_key.remove(&self.key)))
        };
        if let (Some((session, _)), Some(InputAnswer::Found(secret))) = (blocking(forget).await, answer.as_deref()) {
            lease::end(session, secret.clone()).await;
        }
    }

    pub(crate) async fn changed(&mut self) {
        if self.answer.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut watches = self.site.inputs.watches();
        let Some(watch) = watches.by_key.get_mut(&self.key) else { return };
        watch.askers.remove(&self.number);
        if watch.askers.is_empty() {
            let ended = watches.by_key.remove(&self.key);
            drop((watches, ended));
        }
    }
}

/// The store's end of a watch.
struct Teller {
    site: Arc<Site>,
    key: Key,
    told: watch::Sender<Option<Arc<InputAnswer>>>,
    failures: u32,
}

impl Teller {
    /// One of those who want it now. The first may be long gone.
    fn asker(&self) -> Option<Asker> {
        self.site.inputs.watches().by_key.get(&self.key)?.askers.values().next_back().cloned()
    }

    fn tell(&mut self, answer: impl Into<Arc<InputAnswer>>) {
        self.failures = 0;
        self.publish(answer.into());
    }

    /// Tells of a failure unless it may be a passing one, and waits for longer each time.
    async fn fail(&mut self, answer: impl Into<Arc<InputAnswer>>) {
        if self.failures >= FAILURES_FORGIVEN || self.told.borrow().is_none() {
            self.publish(answer.into());
        }
        self.failures = self.failures.saturating_add(1);
        tokio::time::sleep(retry_pause(self.failures - 1)).await;
    }

    fn publish(&self, answer: Arc<InputAnswer>) {
        self.told.send_if_modified(|told| {
            let is_news = told.as_ref() != Some(&answer);
            if is_news {
                *told = Some(answer);
            }
            is_news
        });
    }
}
