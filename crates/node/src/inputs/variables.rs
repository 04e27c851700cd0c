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

use super::Teller;
use crate::site::Site;

const PING_EVERY: Duration = Duration::from_secs(5);
const SILENCE_MAX: Duration = Duration::from_secs(20);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
/// No variable's path is near this, and the leader hangs up on a longer message.
const NAME_BYTES_MAX: usize = 1024;
const LOST: &str = "the connection to the leader was lost";

type Table = BTreeMap<u64, (Watch, watch::Sender<Arc<InputAnswer>>)>;

#[derive(Default)]
pub(super) struct Line {
    table: Arc<watch::Sender<Table>>,
    watches_made: AtomicU64,
    connection: OnceLock<AbortOnDropHandle<()>>,
}

struct Entry<'a>(&'a Line, u64);

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.0.table.send_modify(|table| drop(table.remove(&self.1)));
    }
}

pub(super) async fn follow(site: &Site, input: &Input, mut teller: Teller) {
    let (line, Some(asker)) = (&site.inputs.variables, teller.asker()) else { return };
    if input.to_string().len() > NAME_BYTES_MAX {
        return teller.tell(InputAnswer::Absent);
    }
    line.connection.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(keep(site.uplink.clone(), line.table.clone()))));
    let (entry, (told, mut answers)) =
        (Entry(line, line.watches_made.fetch_add(1, Ordering::Relaxed)), watch::channel(Arc::new(InputAnswer::Absent)));
    let wanted = Watch { alloc: asker.work.id(), task: asker.task.to_string(), input: input.clone(), shares: true };
    line.table.send_modify(|table| drop(table.insert(entry.1, (wanted, told))));
    while answers.changed().await.is_ok() {
        let answer = answers.borrow_and_update().clone();
        match *answer {
            InputAnswer::Unreachable(_) => teller.fail(answer).await,
            _ => teller.tell(answer),
        }
    }
}

async fn keep(uplink: Uplink, table: Arc<watch::Sender<Table>>) {
    loop {
        table.subscribe().wait_for(|table| !table.is_empty()).await.map(drop).ok();
        let why = match uplink.watch_variables().await.map(|link| link.split()) {
            Ok((sender, receiver)) => tokio::select! {
                _ = speak(sender, table.subscribe()) => LOST.to_owned(),
                _ = listen(receiver, &table) => LOST.to_owned(),
            },
            Err(error) => error.to_string(),
        };
        for (_, told) in table.borrow().values() {
            told.send_replace(Arc::new(InputAnswer::Unreachable(why.clone())));
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

async fn speak(mut sender: Sender<WatchRequest>, mut table: watch::Receiver<Table>) -> Option<Infallible> {
    let (mut begun, mut ping_at) = (BTreeSet::new(), Instant::now() + PING_EVERY);
    loop {
        let mut news = Vec::new();
        {
            let table = table.borrow_and_update();
            news.extend(begun.extract_if(.., |id| !table.contains_key(id)).map(WatchRequest::End));
            let fresh = table.iter().filter(|&(&id, _)| begun.insert(id));
            news.extend(fresh.map(|(&id, (wanted, _))| WatchRequest::Begin(id, wanted.clone())));
        }
        for interest in news {
            sender.send(&interest).await.ok()?;
        }
        tokio::select! {
            changed = table.changed() => changed.ok()?,
            () = sleep_until(ping_at) => {
                sender.send(&WatchRequest::Ping).await.ok()?;
                ping_at = Instant::now() + PING_EVERY;
            }
        }
    }
}

async fn listen(mut receiver: Receiver<WatchUpdate>, table: &watch::Sender<Table>) -> Option<Infallible> {
    loop {
        let (readers, answer) = match timeout(SILENCE_MAX, receiver.recv()).await.ok()?.ok()? {
            WatchUpdate::Of(id, answer) => (vec![id], Arc::new(answer)),
            WatchUpdate::OfAll(readers, answer) => (readers, Arc::new(answer)),
            WatchUpdate::Pong => continue,
        };
        let table = table.borrow();
        for (_, told) in readers.iter().filter_map(|id| table.get(id)) {
            told.send_replace(answer.clone());
        }
    }
}
