//! A ring buffer of the latest events, for the event stream.
//!
//! The writer appends a batch and never waits. A short history is always kept, and more while a reader is behind, up to
//! a limit. Past the limit the reader gets [`Gap::Behind`].

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use drover_model::Index;
use drover_state::Event;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Roughly how much memory an event keeps alive, besides the data of its command.
const EVENT_BYTES: usize = 512;
const HISTORY_BYTES: usize = 2 << 20;
const LAG_BYTES_MAX: usize = 32 << 20;

/// The events of one entry of the log, in order.
pub type Events = Arc<Vec<Event>>;

/// Why a reader cannot continue without missing events.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Gap {
    #[error("this reader fell too far behind, and events were dropped: read faster, or ask for fewer topics")]
    Behind,
    #[error("the server's state was replaced by a snapshot, which makes no events")]
    Replaced,
}

#[derive(Clone)]
pub(crate) struct EventLog(Arc<Shared>);

struct Shared {
    ring: Mutex<Ring>,
    appended: Notify,
}

#[derive(Default)]
struct Ring {
    batches: VecDeque<(Events, usize)>,
    bytes: usize,
    /// The largest batch since all readers were caught up. It is exempt from the lag limit, so that a reader which
    /// keeps up gets a batch of any size.
    largest: usize,
    /// The serial number of the first of `batches`.
    first: u64,
    /// No event after this index has been dropped.
    dropped_through: Index,
    /// The serial number of the batch that each reader gets next.
    readers: BTreeMap<u64, Result<u64, Gap>>,
    last_reader: u64,
}

impl Ring {
    fn trim(&mut self) {
        while self.bytes > HISTORY_BYTES {
            for position in self.readers.values_mut().filter(|position| **position == Ok(self.first)) {
                if self.bytes <= LAG_BYTES_MAX + self.largest {
                    return;
                }
                *position = Err(Gap::Behind);
            }
            let Some((events, bytes)) = self.batches.pop_front() else { return };
            self.dropped_through = events.last().map_or(self.dropped_through, |event| event.index);
            self.bytes -= bytes;
            self.first += 1;
        }
        self.largest = 0;
    }
}

impl EventLog {
    /// An empty log for a state that has reached `index`.
    pub(crate) fn after(index: Index) -> Self {
        Self(Arc::new(Shared {
            ring: Mutex::new(Ring { dropped_through: index, ..Ring::default() }),
            appended: Notify::new(),
        }))
    }

    /// Appends a batch. `command_bytes`, the size of its commands, stands for the jobs that the events keep alive.
    pub(crate) fn push(&self, events: Vec<Event>, command_bytes: usize) {
        if events.is_empty() {
            return;
        }
        let mut ring = self.0.ring.lock();
        let bytes = command_bytes + events.len() * EVENT_BYTES;
        ring.batches.push_back((Arc::new(events), bytes));
        ring.bytes += bytes;
        ring.largest = ring.largest.max(bytes);
        ring.trim();
        self.0.appended.notify_waiters();
    }

    /// Ends every reader, because a snapshot has moved the state to `index` without events.
    pub(crate) fn skip_to(&self, index: Index) {
        let mut ring = self.0.ring.lock();
        ring.batches.clear();
        ring.bytes = 0;
        ring.dropped_through = index;
        for position in ring.readers.values_mut() {
            *position = Err(Gap::Replaced);
        }
        self.0.appended.notify_waiters();
    }

    pub(crate) fn follow(&self, from: Index) -> EventReader {
        let mut ring = self.0.ring.lock();
        let past = ring.batches.partition_point(|(events, _)| events.last().is_some_and(|last| last.index < from));
        ring.last_reader += 1;
        let id = ring.last_reader;
        let position = ring.first + past as u64;
        ring.readers.insert(id, Ok(position));
        EventReader { log: self.clone(), id, whole_from: from.max(ring.dropped_through.next()) }
    }
}

/// One reader's position in the event stream.
pub struct EventReader {
    log: EventLog,
    id: u64,
    whole_from: Index,
}

impl EventReader {
    /// The index from which no event is missed. It is later than was asked for if the history is too short.
    pub fn whole_from(&self) -> Index {
        self.whole_from
    }

    /// The next batch. The first may start before the index that was asked for. This is cancel safe.
    pub async fn next(&mut self) -> Result<Events, Gap> {
        loop {
            let appended = self.log.0.appended.notified();
            if let Some(taken) = self.take() {
                return taken;
            }
            appended.await;
        }
    }

    fn take(&self) -> Option<Result<Events, Gap>> {
        let mut ring = self.log.0.ring.lock();
        let position = match *ring.readers.get(&self.id)? {
            Ok(position) => position,
            Err(gap) => return Some(Err(gap)),
        };
        let events = ring.batches.get((position - ring.first) as usize)?.0.clone();
        ring.readers.insert(self.id, Ok(position + 1));
        ring.trim();
        Some(Ok(events))
    }
}

impl Drop for EventReader {
    fn drop(&mut self) {
        let mut ring = self.log.0.ring.lock();
        ring.readers.remove(&self.id);
        ring.trim();
    }
}

#[cfg(test)]
mod tests {
    use drover_state::{EventKind, EventSubject};

    use super::*;

    const MIB: usize = 1 << 20;

    /// Pushes a batch of one event that counts as `bytes`.
    fn push(log: &EventLog, index: u64, bytes: usize) {
        let subject = EventSubject::Pool(Arc::default());
        log.push(
            vec![Event { index: Index(index), at: Default::default(), kind: EventKind::NodePoolUpserted, subject }],
            bytes - EVENT_BYTES,
        );
    }

    fn take(reader: &EventReader) -> Option<Result<u64, Gap>> {
        Some(reader.take()?.map(|events| events[0].index.0))
    }

    fn held(log: &EventLog) -> usize {
        log.0.ring.lock().bytes
    }

    #[test]
    fn a_reader_resumes_where_it_asks_or_learns_how_far_back_history_goes() {
        let log = EventLog::after(Index(0));
        for index in 1..=9 {
            push(&log, index, MIB / 2);
        }
        let late = log.follow(Index(8));
        let early = log.follow(Index(2));
        assert_eq!([late.whole_from(), early.whole_from()], [Index(8), Index(6)]);
        assert_eq!(
            [take(&late), take(&late), take(&late), take(&early)],
            [Some(Ok(8)), Some(Ok(9)), None, Some(Ok(6))]
        );
    }

    #[test]
    fn a_stalled_reader_is_dropped_and_costs_the_others_nothing() {
        let log = EventLog::after(Index(0));
        let stalled = log.follow(Index(1));
        let quick = log.follow(Index(1));
        for index in 1..=100 {
            push(&log, index, MIB);
            assert_eq!(take(&quick), Some(Ok(index)));
            assert!(held(&log) <= LAG_BYTES_MAX + MIB);
        }
        assert_eq!((take(&stalled), held(&log)), (Some(Err(Gap::Behind)), HISTORY_BYTES));
    }

    #[test]
    fn one_huge_batch_reaches_a_reader_and_is_then_let_go() {
        let log = EventLog::after(Index(0));
        let reader = log.follow(Index(1));
        push(&log, 1, 10 * LAG_BYTES_MAX);
        push(&log, 2, MIB);
        assert_eq!((take(&reader), held(&log), take(&reader)), (Some(Ok(1)), MIB, Some(Ok(2))));
    }

    #[test]
    fn a_snapshot_ends_every_reader() {
        let log = EventLog::after(Index(0));
        push(&log, 1, MIB);
        let reader = log.follow(Index(1));
        log.skip_to(Index(50));
        assert_eq!((take(&reader), log.follow(Index(1)).whole_from()), (Some(Err(Gap::Replaced)), Index(51)));
    }
}
