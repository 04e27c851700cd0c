//! Follows variables, all on one connection.
//!
//! Each task joins the leader's one watch of a variable as a reader, since only the leader knows what it may read. A
//! change comes once, with the readers that it is for, and they share it.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use drover_model::input::{Input, InputAnswer};
use drover_protocol::uplink::Uplink;
use drover_protocol::workload::{Watch, WatchRequest, WatchUpdate};
use drover_protocol::{Receiver, Sender};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Publisher;
use super::catalog::LeaderWatchError;
use crate::env::TaskRef;

const PING_EVERY: Duration = Duration::from_secs(5);
const SILENCE_MAX: Duration = Duration::from_secs(20);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
/// No variable's path is nearly this long, and the leader hangs up on a longer message.
const INPUT_BYTES_MAX: usize = 1024;

/// Each reader's watch and the channel for its answers, by the id that the leader knows the reader by.
type Readers = BTreeMap<u64, (Watch, watch::Sender<Arc<InputAnswer>>)>;

#[derive(Default)]
pub(super) struct VariableWatches {
    readers: watch::Sender<Readers>,
    next_id: AtomicU64,
    /// Started with the first watch.
    connection: OnceLock<AbortOnDropHandle<()>>,
}

/// Removes a reader when its watch is dropped.
struct ReaderGuard<'a> {
    readers: &'a watch::Sender<Readers>,
    id: u64,
}

impl Drop for ReaderGuard<'_> {
    fn drop(&mut self) {
        self.readers.send_modify(|readers| drop(readers.remove(&self.id)));
    }
}

impl VariableWatches {
    pub(super) async fn follow(&self, uplink: &Uplink, input: &Input, task: &TaskRef, mut publisher: Publisher) {
        if input.to_string().len() > INPUT_BYTES_MAX {
            return publisher.publish(InputAnswer::Absent);
        }
        let connect = || AbortOnDropHandle::new(tokio::spawn(stay_connected(uplink.clone(), self.readers.clone())));
        self.connection.get_or_init(connect);
        let guard = ReaderGuard { readers: &self.readers, id: self.next_id.fetch_add(1, Ordering::Relaxed) };
        let (sender, mut answers) = watch::channel(Arc::new(InputAnswer::Absent));
        let watch = Watch { alloc: task.alloc.id(), task: task.name.to_string(), input: input.clone(), shares: true };
        self.readers.send_modify(|readers| drop(readers.insert(guard.id, (watch, sender))));
        while answers.changed().await.is_ok() {
            let answer = answers.borrow_and_update().clone();
            match *answer {
                InputAnswer::Unreachable(_) => publisher.fail(answer).await,
                _ => publisher.publish(answer),
            }
        }
    }
}

async fn stay_connected(uplink: Uplink, readers: watch::Sender<Readers>) {
    loop {
        readers.subscribe().wait_for(|readers| !readers.is_empty()).await.map(drop).ok();
        let error = match uplink.watch_variables().await.map(|link| link.split()) {
            Ok((sender, receiver)) => tokio::select! {
                _ = send_requests(sender, readers.subscribe()) => LeaderWatchError::Lost,
                _ = receive_updates(receiver, &readers) => LeaderWatchError::Lost,
            },
            Err(error) => error.into(),
        };
        for (_, answers) in readers.borrow().values() {
            answers.send_replace(Arc::new(InputAnswer::Unreachable(error.to_string())));
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

/// Tells the leader of each reader that comes or goes, until the connection fails.
async fn send_requests(mut sender: Sender<WatchRequest>, mut readers: watch::Receiver<Readers>) -> Option<Infallible> {
    let mut begun = BTreeSet::new();
    let mut ping_at = Instant::now() + PING_EVERY;
    loop {
        let requests = requests_for(&readers.borrow_and_update(), &mut begun);
        for request in requests {
            sender.send(&request).await.ok()?;
        }
        tokio::select! {
            changed = readers.changed() => changed.ok()?,
            () = sleep_until(ping_at) => {
                sender.send(&WatchRequest::Ping).await.ok()?;
                ping_at = Instant::now() + PING_EVERY;
            }
        }
    }
}

/// Makes `begun` equal to the ids of `readers`, and returns the requests that do the same on the leader.
fn requests_for(readers: &Readers, begun: &mut BTreeSet<u64>) -> Vec<WatchRequest> {
    let mut requests: Vec<_> = begun.extract_if(.., |id| !readers.contains_key(id)).map(WatchRequest::End).collect();
    for (&id, (watch, _)) in readers {
        if begun.insert(id) {
            requests.push(WatchRequest::Begin(id, watch.clone()));
        }
    }
    requests
}

async fn receive_updates(mut receiver: Receiver<WatchUpdate>, readers: &watch::Sender<Readers>) -> Option<Infallible> {
    loop {
        let (ids, answer) = match timeout(SILENCE_MAX, receiver.recv()).await.ok()?.ok()? {
            WatchUpdate::Of(id, answer) => (vec![id], Arc::new(answer)),
            WatchUpdate::OfAll(ids, answer) => (ids, Arc::new(answer)),
            WatchUpdate::Pong => continue,
        };
        let readers = readers.borrow();
        for (_, answers) in ids.iter().filter_map(|id| readers.get(id)) {
            answers.send_replace(answer.clone());
        }
    }
}
