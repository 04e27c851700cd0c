//! Queries of Consul's keys and catalog, which can block until the answer changes.

use std::time::Duration;

use bytes::Bytes;
use drover_http::{Method, Response, StatusCode};
use drover_model::input::{ConsulQuery, InputAnswer, Topic};
use futures_util::StreamExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};

use crate::client::success_body;
use crate::filtering::{FILTERED_HEADER, filtered};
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
    /// Whether a tree's name is taken as the start of its keys, and not as their folder.
    is_by_prefix: bool,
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
        let response = self.follow(query, cursor).await.inspect_err(|_| *cursor = QueryCursor::default())?;
        cursor.advance(response.index);
        Ok(if response.body.is_null() { InputAnswer::Absent } else { InputAnswer::Found(response.body) })
    }

    /// The present answer to each query, in order.
    pub async fn query_all(&self, queries: Vec<ConsulQuery>) -> Vec<InputAnswer> {
        let answer = |query: ConsulQuery| async move {
            self.query(&query, &mut QueryCursor::default()).await.unwrap_or_else(|error| error.to_answer())
        };
        futures_util::stream::iter(queries).map(answer).buffered(CONCURRENT_QUERIES_MAX).collect().await
    }

    async fn follow(&self, query: &ConsulQuery, cursor: &mut QueryCursor) -> Result<QueryResponse, ConsulError> {
        let mut query = query.clone();
        if query.topic == Topic::Node && query.name.is_empty() {
            query.name = self.node_name().await?;
        }
        let response = if query.topic == Topic::Tree && !query.name.is_empty() && !query.name.ends_with('/') {
            self.fetch_folder_or_prefix(&query, cursor).await?
        } else {
            self.fetch(&query, cursor.index).await?
        };
        // Beside a folder that is empty, what a prefix hides may be only the keys of other folders.
        let is_marked = response.is_filtered && !(cursor.is_by_prefix && response.is_empty());
        if is_marked || (response.is_empty() && self.hides(&query).await?) {
            return Err(filtered(query.topic));
        }
        Ok(response)
    }

    /// Lists the folder of this name, so that `app` does not take in `apple`. While there is no such folder, it lists
    /// the keys that begin with the name.
    async fn fetch_folder_or_prefix(
        &self,
        prefix: &ConsulQuery,
        cursor: &mut QueryCursor,
    ) -> Result<QueryResponse, ConsulError> {
        let folder = ConsulQuery { name: format!("{}/", prefix.name), ..prefix.clone() };
        let chosen = |is_by_prefix| if is_by_prefix { prefix } else { &folder };
        let response = self.fetch(chosen(cursor.is_by_prefix), cursor.index).await?;
        let mut keys = response.body.as_array().into_iter().flatten().filter_map(|pair| pair["Key"].as_str());
        let has_folder =
            keys.any(|key| key.starts_with(&folder.name)) || (response.is_filtered && !cursor.is_by_prefix);
        if has_folder != cursor.is_by_prefix {
            return Ok(response);
        }
        *cursor = QueryCursor { is_by_prefix: !has_folder, ..QueryCursor::default() };
        self.fetch(chosen(cursor.is_by_prefix), None).await
    }

    /// Any server may answer, so that a query neither needs nor loads the leader, unless that server is too far behind.
    pub(crate) async fn fetch(&self, query: &ConsulQuery, index: Option<u64>) -> Result<QueryResponse, ConsulError> {
        // Consul adds up to a sixteenth to the wait, at random.
        let wait = if index.is_some() { WAIT + WAIT / 16 } else { Duration::ZERO };
        let allows_stale = !self.max_stale.is_zero();
        let mut response = self.send(Method::GET, &path(query, index, allows_stale), Bytes::new(), wait).await?;
        if number(&response, "x-consul-lastcontact")
            .is_some_and(|millis| Duration::from_millis(millis) > self.max_stale)
        {
            response = self.send(Method::GET, &path(query, None, false), Bytes::new(), Duration::ZERO).await?;
        }
        let index = number(&response, "x-consul-index");
        let is_filtered = response.headers().get(FILTERED_HEADER).is_some_and(|value| value == "true");
        // A 404 without an index is from something else, such as a proxy, and says nothing of the key.
        let is_absent = response.status() == StatusCode::NOT_FOUND && index.is_some();
        let body = if is_absent { Value::Null } else { serde_json::from_slice(&success_body(response)?)? };
        Ok(QueryResponse { body, index, is_filtered })
    }
}

pub(crate) struct QueryResponse {
    /// Null if there is no such thing.
    pub body: Value,
    index: Option<u64>,
    /// Whether Consul says that it has left something out.
    is_filtered: bool,
}

impl QueryResponse {
    fn is_empty(&self) -> bool {
        match &self.body {
            Value::Array(items) => items.is_empty(),
            Value::Object(entries) => entries.is_empty(),
            other => other.is_null(),
        }
    }
}

fn number(response: &Response<Vec<u8>>, header: &str) -> Option<u64> {
    response.headers().get(header)?.to_str().ok()?.parse().ok()
}

fn path(query: &ConsulQuery, index: Option<u64>, allows_stale: bool) -> String {
    let name = utf8_percent_encode(&query.name, ESCAPED_IN_NAME);
    let mut parameters = form_urlencoded::Serializer::new(String::new());
    parameters.extend_pairs(&query.parameters);
    if allows_stale {
        parameters.append_key_only("stale");
    }
    if let Some(index) = index {
        parameters.append_pair("index", &index.to_string()).append_pair("wait", &format!("{}s", WAIT.as_secs()));
    }
    let path = match query.topic {
        Topic::Key => format!("kv/{name}?"),
        Topic::Tree => format!("kv/{name}?recurse&"),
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
    fn a_tree_is_asked_of_any_server_with_its_name_escaped() {
        let query =
            ConsulQuery { topic: Topic::Tree, name: "a b?".into(), parameters: vec![("dc".into(), "x".into())] };
        assert_eq!(path(&query, Some(4), true), "/v1/kv/a%20b%3F?recurse&dc=x&stale&index=4&wait=60s");
    }
}
