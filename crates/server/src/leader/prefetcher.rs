//! Asks nodes for the images that plans have ordered, and writes their answers to the log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use drover_model::prefetch::{Prefetch, PrefetchStatus};
use drover_model::version::Revision;
use drover_model::{Format, JobKey, NodeId};
use drover_protocol::call::{Call, CallError, Reply};
use drover_state::{Change, Command, PrefetchReport, State};
use futures_util::StreamExt;
use futures_util::future::{AbortHandle, abortable};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::LeaderState;
use super::assignments::{Assignments, version_for};
use crate::{Server, ServerError};

/// The wait after a failure starts at the first of these, and doubles up to the second.
const RETRY_MIN: Duration = Duration::from_secs(1);
const RETRY_MAX: Duration = Duration::from_secs(60);
/// A node that is fetching sends a keep-alive well within this time.
const SILENCE_MAX: Duration = Duration::from_secs(30);
/// A node's reason goes into the log once for each allocation that waits.
const REASON_CHARS_MAX: usize = 500;

/// The jobs whose prefetches have changed since the prefetcher last looked.
#[derive(Default)]
pub(super) struct ChangedJobs {
    jobs: Mutex<BTreeSet<JobKey>>,
    added: Notify,
}

impl ChangedJobs {
    pub(super) fn observe(&self, changes: &[Change]) {
        for change in changes {
            if let Change::PrefetchesOrdered(job) = change {
                self.jobs.lock().insert(job.clone());
                self.added.notify_one();
            }
        }
    }
}

/// One call to a node. It serves every prefetch of one group and version there.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Fetch {
    job: JobKey,
    revision: Revision,
    group: Arc<str>,
    node: NodeId,
}

/// Each of a job's prefetches that has not succeeded, with the call that serves it.
fn unfinished<'a>(state: &'a State, job: &'a JobKey) -> impl Iterator<Item = (Fetch, &'a Prefetch)> {
    let all = state.job(job).into_iter().flat_map(|record| &record.backlog.prefetches);
    all.filter(|prefetch| prefetch.status != PrefetchStatus::Done).filter_map(|prefetch| {
        let group = state.alloc(prefetch.alloc)?.group.clone();
        Some((Fetch { job: job.clone(), revision: prefetch.revision, group, node: prefetch.node }, prefetch))
    })
}

/// Never returns.
pub(super) async fn run(server: &Server, leader: &LeaderState) -> Result<(), ServerError> {
    let mut changed: BTreeSet<_> = {
        let state = server.fsm.state();
        state.jobs().filter(|(_, record)| !record.backlog.prefetches.is_empty()).map(|(job, _)| job.clone()).collect()
    };
    let mut handles = BTreeMap::<JobKey, BTreeMap<Fetch, AbortHandle>>::new();
    let mut running = FuturesUnordered::new();
    loop {
        changed.append(&mut leader.prefetching.jobs.lock());
        for job in std::mem::take(&mut changed) {
            let mut earlier = handles.remove(&job).unwrap_or_default();
            let wanted: BTreeSet<_> = unfinished(&server.fsm.state(), &job).map(|(fetch, _)| fetch).collect();
            for fetch in wanted {
                let handle = earlier.remove(&fetch).unwrap_or_else(|| {
                    let (fetching, handle) = abortable(fetch.clone().run(server, leader));
                    running.push(fetching);
                    handle
                });
                handles.entry(job.clone()).or_default().insert(fetch, handle);
            }
            for unwanted in earlier.into_values() {
                unwanted.abort();
            }
        }
        tokio::select! {
            biased;
            Some(ended) = running.next() => {
                // A plan may have ordered the same again since the answer was written.
                if let Ok(fetch) = ended {
                    handles.entry(fetch.job.clone()).or_default().remove(&fetch);
                    changed.insert(fetch.job);
                }
            }
            () = leader.prefetching.added.notified() => {}
        }
    }
}

impl Fetch {
    /// Asks until the node has the images. Even a refusal ends when somebody pushes the image.
    async fn run(self, server: &Server, leader: &LeaderState) -> Self {
        let mut wait = RETRY_MIN;
        while let Some(call) = self.call(server) {
            if let Some(status) = self.ask(server, call).await {
                let is_done = status == PrefetchStatus::Done;
                let fetch = self.clone();
                if leader.decide(move |state, _| fetch.report(state, status)).await.is_ok() && is_done {
                    return self;
                }
            }
            sleep(wait).await;
            wait = RETRY_MAX.min(wait * 2);
        }
        // Without this, a prefetch whose version is gone would be taken up again in a tight loop.
        sleep(RETRY_MIN).await;
        self
    }

    /// `None` if no prefetch needs it any more.
    fn call(&self, server: &Server) -> Option<Call> {
        let state = server.fsm.state();
        let (_, prefetch) = unfinished(&state, &self.job).find(|(fetch, _)| fetch == self)?;
        let assignments = Assignments { state: &state, workloads: &server.config.workloads, now: server.now() };
        let assignment = assignments.of(state.alloc(prefetch.alloc)?, Format::Three);
        Some(Call::Prefetch(Box::new(
            assignment.with_version(version_for(state.version(self.revision)?, Format::Three)),
        )))
    }

    /// `None` if the node gave no answer.
    async fn ask(&self, server: &Server, call: Call) -> Option<PrefetchStatus> {
        let mut link = server.call(self.node, call).await.ok()?;
        let cut = |reason: String| reason.chars().take(REASON_CHARS_MAX).collect();
        loop {
            return Some(match timeout(SILENCE_MAX, link.recv()).await.ok()?.ok()? {
                Reply::Done => PrefetchStatus::Done,
                Reply::Failed(CallError::Forbidden(reason)) => PrefetchStatus::Refused(cut(reason)),
                Reply::Failed(error) => PrefetchStatus::Failing(cut(error.to_string())),
                _ => continue,
            });
        }
    }

    /// `None` if the state says that already.
    fn report(&self, state: &State, status: PrefetchStatus) -> Option<Command> {
        let waiting =
            unfinished(state, &self.job).filter(|(fetch, prefetch)| fetch == self && prefetch.status != status);
        let allocs: Vec<_> = waiting.map(|(_, prefetch)| prefetch.alloc).collect();
        let Self { job, revision, node, .. } = self.clone();
        (!allocs.is_empty()).then_some(Command::Prefetched(PrefetchReport { job, revision, node, allocs, status }))
    }
}
