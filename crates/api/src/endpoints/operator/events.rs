//! The stream of events. Each is rendered for a reader that wants it, at that reader's own pace.

use std::io::Write;

use axum::body::Bytes;
use drover_model::Index;
use drover_model::acl::{Capability, Resource};
use drover_server::{EventReader, Events};
use drover_state::{Event, State};
use drover_views as views;
use drover_views::event::Keys;
use drover_wire::event::{EVENTS_FROM_HEADER, EventFrame, EventQuery, Topic};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use crate::auth::Scope;
use crate::context::{Authorizer, Context};
use crate::error::{Error, Result};
use crate::http::HEARTBEAT;
use crate::http::answer::{Frames, json_line};
use crate::route::input::Query;

/// About this much is rendered at a time. The events of one index take several frames if they are more.
const CHUNK_BYTES: usize = 64 << 10;
const ANY: &str = "*";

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
    ("ACLPolicy", Topic::AclPolicy),
    ("ACLRole", Topic::AclRole),
    ("ACLRoles", Topic::AclRole),
    ("ACLToken", Topic::AclToken),
];
/// Topics of Nomad's about things that never happen here.
const SILENT_TOPICS: [&str; 3] = ["CSIPlugin", "CSIVolume", "Operator"];

/// One `topic` parameter. `None` stands for any.
#[derive(Debug, PartialEq)]
struct Subscription {
    topic: Option<Topic>,
    key: Option<String>,
}

impl Subscription {
    /// `None` for a topic that never has events.
    fn parse(text: &str) -> Result<Option<Self>> {
        let (name, key) = text.split_once(':').unwrap_or((text, ANY));
        let name = name.trim();
        let key = Some(key.trim()).filter(|key| !["", ANY].contains(key)).map(str::to_owned);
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

    /// The namespaces in which the caller may follow the topic.
    fn scope(&self, cx: &Context) -> Result<Scope> {
        let within = |capability| cx.caller.scope(&cx.state, capability, cx.namespace());
        match self.topic {
            Some(Topic::Job | Topic::Allocation | Topic::Evaluation | Topic::Deployment | Topic::Service) => {
                within(Capability::ReadJob)
            }
            Some(Topic::HostVolume) => within(Capability::HostVolumeRead),
            Some(Topic::Node) => cx.caller.require(Capability::Read, &Resource::Node, "").map(|()| Scope::NONE),
            Some(Topic::NodePool | Topic::AclPolicy | Topic::AclRole | Topic::AclToken) => {
                cx.caller.require_management().map(|()| Scope::NONE)
            }
            None if cx.caller.is_management => within(Capability::ReadJob),
            None => Err(Error::denied("every topic at once needs a management token: name some, as in `topic=Job`")),
        }
    }

    fn matches(&self, state: &State, scope: &Scope, event: &Event) -> bool {
        let (topic, namespace) = views::event::topic(&event.subject);
        // An earlier namespace of the same name may have belonged to somebody else.
        let is_current = |name| state.namespace(name).is_none_or(|namespace| namespace.created.index <= event.index);
        self.topic.is_none_or(|wanted| wanted == topic)
            && namespace.is_none_or(|namespace| scope.covers(namespace) && is_current(namespace))
            && self.key.as_ref().is_none_or(|key| Keys::of(state, &event.subject).contain(key))
    }
}

fn scopes(subscriptions: &[Subscription], cx: &Context) -> Result<Vec<Scope>> {
    subscriptions.iter().map(|subscription| subscription.scope(cx)).collect()
}

pub(super) async fn stream(cx: Context, Query(mut query): Query<EventQuery>) -> Result<Frames<EventFrame>> {
    if query.topic.is_empty() {
        query.topic.push(ANY.into());
    }
    let subscriptions: Vec<_> =
        query.topic.iter().filter_map(|text| Subscription::parse(text).transpose()).collect::<Result<_>>()?;
    scopes(&subscriptions, &cx)?;
    // An index that is yet to come is how Nomad's clients ask for no history.
    let reader = cx.server.events(Index(query.index.unwrap_or(0)).min(cx.state.index().next()));
    let from = reader.whole_from();
    let subscriber = Subscriber { authorizer: cx.authorizer(), subscriptions, reader, batch: None, next_index: from };
    let chunks = stream::unfold(Some(subscriber), async |subscriber| {
        let mut subscriber = subscriber?;
        Some(match subscriber.next_chunk().await {
            Ok(chunk) => (Ok(chunk), Some(subscriber)),
            Err(error) => {
                let last = EventFrame {
                    error: Some(error.message),
                    resume_at: Some(subscriber.next_index),
                    ..EventFrame::default()
                };
                (json_line(&last), None)
            }
        })
    });
    let answer = Frames::<EventFrame>::lines(stream::iter([heartbeat()]).chain(chunks));
    Ok(answer.with_header(EVENTS_FROM_HEADER, from.0.into()).with_index(cx.state.index()))
}

fn heartbeat() -> Result<Bytes> {
    json_line(&EventFrame::default())
}

struct Subscriber {
    authorizer: Authorizer,
    subscriptions: Vec<Subscription>,
    reader: EventReader,
    /// The batch in hand, and how many of its events are dealt with.
    batch: Option<(Events, usize)>,
    /// All events before this index are dealt with.
    next_index: Index,
}

impl Subscriber {
    /// Whole lines, or why there are no more.
    async fn next_chunk(&mut self) -> Result<Bytes> {
        let heartbeat_due = Instant::now() + HEARTBEAT;
        loop {
            tokio::task::yield_now().await;
            if self.batch.is_none()
                && let Ok(next) = timeout_at(heartbeat_due, self.reader.next()).await
            {
                self.batch = Some((next.map_err(Error::internal)?, 0));
            }
            // The caller's token may have been deleted or changed meanwhile.
            let cx = self.authorizer.authorize_now()?;
            match self.render(&cx, &scopes(&self.subscriptions, &cx)?)? {
                chunk if !chunk.is_empty() => return Ok(chunk.into()),
                _ if Instant::now() < heartbeat_due => {}
                _ if cx.server.leader().is_some() => return heartbeat(),
                _ => return Err(Error::internal("this server has no leader, so may be missing events")),
            }
        }
    }

    fn render(&mut self, cx: &Context, scopes: &[Scope]) -> Result<Vec<u8>> {
        let Some((events, done)) = self.batch.take() else { return Ok(Vec::new()) };
        let first = self.next_index;
        let mut writer = FrameWriter::default();
        let is_wanted = |event| {
            self.subscriptions
                .iter()
                .zip(scopes)
                .any(|(subscription, scope)| subscription.matches(&cx.state, scope, event))
        };
        for (position, event) in events.iter().enumerate().skip(done).filter(|(_, event)| event.index >= first) {
            if writer.text.len() >= CHUNK_BYTES {
                self.batch = Some((events.clone(), position));
                self.next_index = event.index;
                break;
            }
            if is_wanted(event) {
                writer.add(event.index, &views::event::full(&cx.state, event, &cx.caller)).map_err(Error::internal)?;
            }
            self.next_index = event.index.next();
        }
        writer.close();
        Ok(writer.text)
    }
}

/// Writes [`EventFrame`]s an event at a time, so that their size is known as they grow.
#[derive(Default)]
struct FrameWriter {
    text: Vec<u8>,
    open: Option<Index>,
}

impl FrameWriter {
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
        let parsed =
            |text| Subscription::parse(text).unwrap().map(|subscription| (subscription.topic, subscription.key));
        assert_eq!(parsed("job:a:b"), Some((Some(Topic::Job), Some("a:b".into()))));
        assert_eq!(
            [parsed("Node:*"), parsed("*"), parsed("CSIPlugin")],
            [Some((Some(Topic::Node), None)), Some((None, None)), None]
        );
        assert!(Subscription::parse("Jobs").unwrap_err().message.contains("no topic \"Jobs\""));
    }

    #[test]
    fn the_events_of_one_index_share_a_line() {
        let mut frames = FrameWriter::default();
        for (index, event) in [(1, "a"), (1, "b"), (2, "c")] {
            frames.add(Index(index), &event).unwrap();
        }
        frames.close();
        assert_eq!(frames.text, b"{\"Index\":1,\"Events\":[\"a\",\"b\"]}\n{\"Index\":2,\"Events\":[\"c\"]}\n");
    }
}
