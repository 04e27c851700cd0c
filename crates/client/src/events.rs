//! The event stream.

use std::io::{BufRead, Lines};

use drover_wire::event::{EVENTS_FROM_HEADER, Event, EventQuery};
use serde::Deserialize;
use serde_json::Value;

use crate::request::Call;
use crate::{Client, Download, Error, Result};

impl Client {
    /// Opens the event stream.
    ///
    /// ```no_run
    /// use drover_client::wire::event::EventQuery;
    ///
    /// # let client = drover_client::Client::new(Default::default())?;
    /// for event in client.events(&EventQuery { topic: vec!["Job:web".into()], index: None })? {
    ///     let event = event?.decode()?;
    ///     println!("{}: {}", event.key, event.kind);
    /// }
    /// # Ok::<(), drover_client::Error>(())
    /// ```
    pub fn events(&self, query: &EventQuery) -> Result<EventStream> {
        let download = Call::get(self, "/v1/event/stream").params(query).download()?;
        let first_index = download.header(EVENTS_FROM_HEADER).and_then(|index| index.parse().ok());
        Ok(EventStream { first_index, lines: download.lines(), pending: Vec::new().into_iter() })
    }
}

/// Events in the order in which they happened. The iterator blocks until the next one, and ends with the connection.
pub struct EventStream {
    first_index: Option<u64>,
    lines: Lines<Download>,
    pending: std::vec::IntoIter<Value>,
}

/// [`drover_wire::event::EventFrame`] with its events left as JSON, so that one which a newer agent has added costs
/// the reader only that event.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Frame {
    events: Option<Vec<Value>>,
    error: Option<String>,
}

impl EventStream {
    /// The index from which the stream is complete. It is above the one asked for if older events are no longer kept.
    pub fn first_index(&self) -> Option<u64> {
        self.first_index
    }

    fn read(&mut self) -> Result<Option<StreamedEvent>> {
        loop {
            if let Some(json) = self.pending.next() {
                return Ok(Some(StreamedEvent(json)));
            }
            let Some(line) = self.lines.next().transpose().map_err(Error::StreamInterrupted)? else { return Ok(None) };
            let frame: Frame = serde_json::from_str(&line).map_err(Error::Decode)?;
            if let Some(reason) = frame.error {
                return Err(Error::Closed(reason));
            }
            self.pending = frame.events.unwrap_or_default().into_iter();
        }
    }
}

impl Iterator for EventStream {
    type Item = Result<StreamedEvent>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

/// One event, as the agent gave it.
#[derive(Debug, Clone)]
pub struct StreamedEvent(Value);

impl StreamedEvent {
    /// The Raft index of the change. Several events may share one.
    pub fn index(&self) -> u64 {
        self.0["Index"].as_u64().unwrap_or_default()
    }

    pub fn decode(&self) -> Result<Event> {
        Event::deserialize(&self.0).map_err(Error::Decode)
    }

    pub fn json(&self) -> &Value {
        &self.0
    }
}
