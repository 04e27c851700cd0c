//! The stream of events. Each is rendered for a reader that wants it, at that reader's own pace.

use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use drover_model::Index;
use drover_model::acl::{Capability, Resource};
use drover_server::{EventReader, Events, Server};
use drover_state::{Event, State};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::calls::HEARTBEAT;
use crate::caller::{Caller, Scope};
use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::views::event::{EventView, Keys, Topic};

/// The index from which on the stream lacks nothing.
const WHOLE_FROM: &str = "x-drover-events-from";
/// So much is rendered at a time. The events of one index take several frames if they are more.
const CHUNK_BYTES: usize = 64 << 10;
const ANY: &str = "*";
const QUIET: &str = "{}\n";

const TOPICS: [(&str, Topic); 13] = [
    ("Job", Topic::Job),
    ("Allocation", Topic::Allocation),
    ("Evaluation", Topic::Evaluation),
    ("Deployment", Topic::Deployment),
    ("Service", Topic::Service),
    ("Node", Topic::Node),
    ("NodeDrain", Topic::Node),
    ("NodePool", Topic::NodePool),
    ("HostVolume", Topic::HostVolume),
    ("ACLPolicy", Topic::Policy),
    ("ACLRole", Topic::Role),
    ("ACLRoles", Topic::Role),
    ("ACLToken", Topic::Token),
];
/// Topics of Nomad's about things that never happen here.
const SILENT_TOPICS: [&str; 3] = ["CSIPlugin", "CSIVolume", "Operator"];

/// One `topic` parameter. `None` stands for any.
#[derive(Debug, PartialEq)]
struct Interest {
    topic: Option<Topic>,
    key: Option<String>,
}

impl Interest {
    fn parse(text: &str) -> Result<Option<Self>> {
        let (name, key) = text.split_once(':').unwrap_or((text, ANY));
        let (name, key) = (name.trim(), Some(key.trim().to_owned()).filter(|key| !["", ANY].contains(&key.as_str())));
        match TOPICS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            Some(&(_, topic)) => Ok(Some(Self { topic: Some(topic), key })),
            None if ["", ANY].contains(&name) => Ok(Some(Self { topic: None, key })),
            None if SILENT_TOPICS.iter().any(|known| known.eq_ignore_ascii_case(name)) => Ok(None),
            None => {
                let known = TOPICS.map(|(name, _)| name).join(", ");
                Err(Error::invalid(format_args!("there is no topic {name:?}: expected one of {known}, or *")))
            }
        }
    }

    /// The namespaces in which the caller may follow it.
    fn scope(&self, cx: &Context) -> Result<Scope> {
        let within = |caller: &Caller, capability| caller.scope(&cx.state, capability, cx.namespace());
        match self.topic {
            Some(Topic::Job | Topic::Allocation | Topic::Evaluation | Topic::Deployment | Topic::Service) => {
                within(&cx.caller, Capability::ReadJob)
            }
            Some(Topic::HostVolume) => within(&cx.caller, Capability::HostVolumeRead),
            Some(Topic::Node) => cx.caller.require(Capability::Read, &Resource::Node, "").map(|()| Scope::NONE),
            Some(Topic::NodePool | Topic::Policy | Topic::Role | Topic::Token) => {
                cx.caller.require_management().map(|()| Scope::NONE)
            }
            None if cx.caller.is_management => within(&cx.caller, Capability::ReadJob),
            None => Err(Error::denied("every topic at once needs a management token: name some, as in `topic=Job`")),
        }
    }

    fn admits(&self, state: &State, scope: &Scope, event: &Event) -> bool {
        let (topic, namespace) = Topic::of(&event.subject);
        self.topic.is_none_or(|wanted| wanted == topic)
            && namespace.is_none_or(|namespace| scope.covers(namespace))
            && self.key.as_ref().is_none_or(|key| Keys::of(state, &event.subject).contain(key))
    }
}

fn scopes(interests: &[Interest], cx: &Context) -> Result<Vec<Scope>> {
    interests.iter().map(|interest| interest.scope(cx)).collect()
}

pub(super) async fn stream(cx: Context) -> Result<Response> {
    let asked = cx.all("topic").chain(cx.all("topic").next().is_none().then_some(ANY));
    let interests: Vec<_> = asked.filter_map(|text| Interest::parse(text).transpose()).collect::<Result<_>>()?;
    scopes(&interests, &cx)?;
    // An index that is yet to come is how Nomad's clients ask for no history.
    let from = Index(cx.parsed("index")?.unwrap_or(0)).min(cx.state.index().next());
    let reader = cx.server.events(from);
    let from = reader.whole_from();
    let (server, recheck) = (cx.server.clone(), Box::new(cx.recheck()));
    let follower = Follower { server, recheck, interests, reader, batch: None, from };
    let chunks = stream::unfold(Some(follower), async |follower| {
        let mut follower = follower?;
        Some(match follower.next_chunk().await {
            Ok(chunk) => (chunk, Some(follower)),
            Err(error) => (format!("{}\n", json!({ "Error": error.message, "ResumeAt": follower.from })).into(), None),
        })
    });
    let body = Body::from_stream(stream::iter([Bytes::from(QUIET)]).chain(chunks).map(Ok::<_, Infallible>));
    let response = ([(header::CONTENT_TYPE, "application/json")], [(WHOLE_FROM, from.to_string())], body);
    Ok(with_index(response.into_response(), cx.state.index()))
}

struct Follower {
    server: Server,
    recheck: Box<dyn Fn(Arc<State>) -> Result<Context> + Send + Sync>,
    interests: Vec<Interest>,
    reader: EventReader,
    /// The batch in hand, and how many of its events are dealt with.
    batch: Option<(Events, usize)>,
    /// All events before this index are dealt with.
    from: Index,
}

impl Follower {
    /// Whole lines, or why there are no more.
    async fn next_chunk(&mut self) -> Result<Bytes> {
        let heartbeat = Instant::now() + HEARTBEAT;
        loop {
            tokio::task::yield_now().await;
            if self.batch.is_none()
                && let Ok(next) = timeout_at(heartbeat, self.reader.next()).await
            {
                self.batch = Some((next.map_err(Error::internal)?, 0));
            }
            // Its token may have been deleted or changed meanwhile.
            let state = self.server.watch().borrow().clone();
            let cx = (self.recheck)(state)?;
            match self.render(&cx, &scopes(&self.interests, &cx)?)? {
                chunk if !chunk.is_empty() => return Ok(chunk.into()),
                _ if Instant::now() < heartbeat => {}
                _ if self.server.leader().is_some() => return Ok(QUIET.into()),
                _ => return Err(Error::internal("this server has no leader, so may be missing events")),
            }
        }
    }

    fn render(&mut self, cx: &Context, scopes: &[Scope]) -> Result<Vec<u8>> {
        let state = &*cx.state;
        let Some((events, done)) = self.batch.take() else { return Ok(Vec::new()) };
        let (mut frames, first) = (Frames::default(), self.from);
        let is_wanted =
            |event| self.interests.iter().zip(scopes).any(|(interest, scope)| interest.admits(state, scope, event));
        for (position, event) in events.iter().enumerate().skip(done).filter(|(_, event)| event.index >= first) {
            if frames.text.len() >= CHUNK_BYTES {
                (self.batch, self.from) = (Some((events.clone(), position)), event.index);
                break;
            }
            if is_wanted(event) {
                frames.add(event.index, &EventView::new(state, event, &cx.caller)).map_err(Error::internal)?;
            }
            self.from = event.index.next();
        }
        frames.close();
        Ok(frames.text)
    }
}

/// Lines of `{"Index": N, "Events": [...]}`.
#[derive(Default)]
struct Frames {
    text: Vec<u8>,
    open: Option<Index>,
}

impl Frames {
    fn add(&mut self, index: Index, event: &impl serde::Serialize) -> std::io::Result<()> {
        if self.open == Some(index) {
            self.text.push(b',');
        } else {
            self.close();
            self.open = Some(index);
            write!(self.text, r#"{{"Index":{index},"Events":["#)?;
        }
        Ok(serde_json::to_writer(&mut self.text, event)?)
    }

    fn close(&mut self) {
        if self.open.take().is_some() {
            self.text.extend(b"]}\n");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_may_have_a_key_and_must_be_known() {
        let parsed = |text| Interest::parse(text).unwrap().map(|interest| (interest.topic, interest.key));
        assert_eq!(parsed("job:a:b"), Some((Some(Topic::Job), Some("a:b".into()))));
        assert_eq!(
            [parsed("Node:*"), parsed("*"), parsed("CSIPlugin")],
            [Some((Some(Topic::Node), None)), Some((None, None)), None]
        );
        assert!(Interest::parse("Jobs").unwrap_err().message.contains("no topic \"Jobs\""));
    }

    #[test]
    fn the_events_of_one_index_share_a_line() {
        let mut frames = Frames::default();
        [(1, "a"), (1, "b"), (2, "c")].iter().for_each(|(index, event)| frames.add(Index(*index), event).unwrap());
        frames.close();
        assert_eq!(frames.text, b"{\"Index\":1,\"Events\":[\"a\",\"b\"]}\n{\"Index\":2,\"Events\":[\"c\"]}\n");
    }
}
