//! Queries of Consul's keys and catalog, which can block until the answer changes.

use std::time::Duration;

use bytes::Bytes;
use drover_http::{Method, StatusCode};
use drover_model::input::{ConsulQuery, InputAnswer, Topic};
use futures_util::StreamExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};

use crate::client::success_body;
use crate::{Consul, ConsulError};

const WAIT: Duration = Duration::from_secs(60);
/// Between two blocking queries, since any write to Consul's keys wakes those that wait for an absent one.
const BLOCKING_PAUSE: Duration = Duration::from_millis(100);
/// Between two queries of an endpoint that cannot block.
const POLL_PAUSE: Duration = Duration::from_secs(30);
const CONCURRENT_QUERIES_MAX: usize = 8;
const ESCAPED_IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

/// How far a watcher has followed one query. The default has seen nothing.
#[derive(Debug, Default)]
pub struct QueryCursor {
    index: Option<u64>,
    can_block: bool,
}

impl QueryCursor {
    /// How long to wait after an answer, before the next [`Consul::query`].
    pub fn pause(&self) -> Duration {
        if self.can_block { BLOCKING_PAUSE } else { POLL_PAUSE }
    }

    fn advance(&mut self, reached: Option<u64>) {
        self.can_block = reached.is_some();
        // An index goes back when Consul is restored, and waiting on it would miss changes. An index of 0 never blocks.
        self.index = reached.filter(|&reached| Some(reached) >= self.index).map(|reached| reached.max(1));
    }
}

impl Consul {
    /// Answers at once with a new cursor, and otherwise when the answer may have changed or a minute has passed. An
    /// error resets the cursor.
    pub async fn query(&self, query: &ConsulQuery, cursor: &mut QueryCursor) -> Result<InputAnswer, ConsulError> {
        let (body, reached) = self.query_from(query, cursor.index).await.inspect_err(|_| cursor.index = None)?;
        cursor.advance(reached);
        Ok(if body.is_null() { InputAnswer::Absent } else { InputAnswer::Found(body) })
    }

    /// The present answer to each query, in order.
    pub async fn query_all(&self, queries: Vec<ConsulQuery>) -> Vec<InputAnswer> {
        let answer = |query: ConsulQuery| async move {
            self.query(&query, &mut QueryCursor::default()).await.unwrap_or_else(|error| error.to_answer())
        };
        futures_util::stream::iter(queries).map(answer).buffered(CONCURRENT_QUERIES_MAX).collect().await
    }

    /// Returns the body, which is null if there is no such thing, and Consul's index.
    async fn query_from(&self, query: &ConsulQuery, index: Option<u64>) -> Result<(Value, Option<u64>), ConsulError> {
        let mut query = query.clone();
        if query.topic == Topic::Node && query.name.is_empty() {
            query.name = self.node_name().await?;
        }
        // Consul adds up to a sixteenth to the wait, at random.
        let wait = if index.is_some() { WAIT + WAIT / 16 } else { Duration::ZERO };
        let response = self.send(Method::GET, &path(&query, index), Bytes::new(), wait).await?;
        let reached = response.headers().get("x-consul-index").and_then(|index| index.to_str().ok()?.parse().ok());
        // A 404 without an index is from something else, such as a proxy, and says nothing of the key.
        if response.status() == StatusCode::NOT_FOUND && reached.is_some() {
            return Ok((Value::Null, reached));
        }
        Ok((serde_json::from_slice(&success_body(response)?)?, reached))
    }
}

fn path(query: &ConsulQuery, index: Option<u64>) -> String {
    let name = utf8_percent_encode(&query.name, ESCAPED_IN_NAME);
    let mut parameters = form_urlencoded::Serializer::new(String::new());
    parameters.extend_pairs(&query.parameters);
    if let Some(index) = index {
        parameters.append_pair("index", &index.to_string()).append_pair("wait", &format!("{}s", WAIT.as_secs()));
    }
    let path = match query.topic {
        Topic::Key => format!("kv/{name}?"),
        // Without the slash, `app` would take in `apple` too.
        Topic::Tree => format!("kv/{name}{}?recurse&", if query.name.is_empty() { "" } else { "/" }),
        Topic::Service => format!("health/service/{name}?"),
        Topic::Services => "catalog/services?".into(),
        Topic::Node => format!("catalog/node/{name}?"),
        Topic::Nodes => "catalog/nodes?".into(),
        Topic::Datacenters => "catalog/datacenters?".into(),
    };
    format!("/v1/{path}{}", parameters.finish())
}

/// Turns drover's own instances of a service into the body of Consul's `/v1/health/service/NAME`.
pub fn instances_as_health(instances: Value) -> Value {
    let entry = |instance: &Value| {
        let status = instance["Health"].as_str().filter(|health| matches!(*health, "passing" | "warning"));
        json!({
            "Node": {"ID": instance["NodeID"], "Node": instance["NodeName"], "Address": instance["Address"]},
            "Service": {
                "ID": instance["ID"],
                "Service": instance["ServiceName"],
                "Address": instance["Address"],
                "Port": instance["Port"],
                "Tags": instance["Tags"],
            },
            "Checks": [{"Status": status.unwrap_or("critical")}],
        })
    };
    instances.as_array().into_iter().flatten().map(entry).collect()
}

/// Turns drover's own list of a namespace's services into the body of Consul's `/v1/catalog/services`.
pub fn services_as_catalog(namespaces: Value) -> Value {
    let entry = |service: &Value| Some((service["ServiceName"].as_str()?.to_owned(), service["Tags"].clone()));
    namespaces[0]["Services"].as_array().into_iter().flatten().filter_map(entry).collect::<Map<_, _>>().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_starts_over_when_the_index_goes_back() {
        let mut cursor = QueryCursor::default();
        for (reached, expected) in [(Some(0), Some(1)), (Some(7), Some(7)), (Some(3), None), (Some(3), Some(3))] {
            cursor.advance(reached);
            assert_eq!((cursor.index, cursor.pause()), (expected, BLOCKING_PAUSE));
        }
        cursor.advance(None);
        assert_eq!((cursor.index, cursor.pause()), (None, POLL_PAUSE));
    }

    #[test]
    fn a_tree_is_asked_for_with_its_slash_and_its_name_escaped() {
        let query =
            ConsulQuery { topic: Topic::Tree, name: "a b?".into(), parameters: vec![("dc".into(), "x".into())] };
        assert_eq!(path(&query, Some(4)), "/v1/kv/a%20b%3F/?recurse&dc=x&index=4&wait=60s");
    }
}
