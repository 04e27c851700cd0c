//! Follows Consul's keys and catalog with blocking queries.

use std::time::Duration;

use drover_model::input::{ConsulQuery, Input, InputAnswer, Topic};
use futures_util::StreamExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};
use tokio::time::sleep;

use super::{Asker, Teller, catalog};
use crate::consul::{Consul, ConsulError};
use crate::site::Site;

const WAIT: Duration = Duration::from_secs(60);
/// Between two queries, since any write to Consul's keys wakes those that wait for an absent one.
const BREATH: Duration = Duration::from_millis(100);
/// For what Consul cannot be waited on for.
const LOOK_AGAIN: Duration = Duration::from_secs(30);
const NOT_IN_A_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
const SWITCHED_OFF: &str = "this node's settings switch Consul off";

/// A watch is shared only by tasks that ask with the same token. Where no Consul answered, `consul` services are in
/// drover's own catalog, which has namespaces.
pub(super) fn audience(site: &Site, query: &ConsulQuery, asker: &Asker) -> String {
    let namespace = &asker.work.job.namespace;
    let may_be_own = matches!(query.topic, Topic::Service | Topic::Services) && !site.services.is_known_to_use_consul();
    if own_token(site, asker).is_some() {
        asker.work.task_key(&asker.task)
    } else if may_be_own || !site.config.trusts(namespace) {
        namespace.clone()
    } else {
        String::new()
    }
}

/// A task that logs in to Consul has done so before any of its templates is rendered.
fn own_token(site: &Site, asker: &Asker) -> Option<String> {
    site.held.get(asker.work.id(), &asker.task)?.borrow().consul_token.clone()
}

pub(super) async fn follow(site: &Site, query: &ConsulQuery, mut teller: Teller) {
    let Some(asker) = teller.asker() else { return };
    if site.services.consul().await.is_none() {
        let (namespace, name) = (asker.work.job.namespace.clone(), query.name.clone());
        match query.topic {
            Topic::Service => {
                return catalog::follow(site, &Input::Service { namespace, name }, teller, as_health).await;
            }
            Topic::Services => return catalog::follow(site, &Input::Services { namespace }, teller, as_names).await,
            _ => {}
        }
    }
    let Some(consul) = site.services.consul_client() else {
        return teller.tell(InputAnswer::Unreachable(SWITCHED_OFF.into()));
    };
    let mut index = None;
    loop {
        let client = match own_token(site, &asker) {
            Some(token) => consul.with_token(&token),
            None => match consul.for_job(site.config.trusts(&asker.work.job.namespace)) {
                Ok(client) => client,
                Err(why) => return teller.tell(InputAnswer::Denied(why.to_string())),
            },
        };
        match ask(&client, query, index).await {
            Ok((answer, reached)) => {
                teller.tell(answer);
                // An index that goes back is that of a restored Consul.
                index = reached.filter(|reached| Some(*reached) >= index).map(|reached| reached.max(1));
                sleep(if reached.is_some() { BREATH } else { LOOK_AGAIN }).await;
            }
            Err(error) => {
                index = None;
                teller.fail(failure(&error)).await;
            }
        }
    }
}

/// What Consul says now, for the plan of a job in `namespace`. There are no answers if the job would need its own token.
pub(crate) async fn ask_once(site: &Site, namespace: Option<&str>, queries: Vec<ConsulQuery>) -> Vec<InputAnswer> {
    const AT_ONCE_MAX: usize = 8;

    let Some(consul) = site.services.consul_client() else {
        return vec![InputAnswer::Unreachable(SWITCHED_OFF.into()); queries.len()];
    };
    let Ok(consul) = &consul.for_job(namespace.is_some_and(|name| site.config.trusts(name))) else { return Vec::new() };
    let answer = |query: ConsulQuery| async move {
        ask(consul, &query, None).await.map_or_else(|error| failure(&error), |(answer, _)| answer)
    };
    futures_util::stream::iter(queries).map(answer).buffered(AT_ONCE_MAX).collect().await
}

fn failure(error: &ConsulError) -> InputAnswer {
    if error.is_denial() { InputAnswer::Denied(error.to_string()) } else { InputAnswer::Unreachable(error.to_string()) }
}

async fn ask(
    consul: &Consul,
    query: &ConsulQuery,
    index: Option<u64>,
) -> Result<(InputAnswer, Option<u64>), ConsulError> {
    let mut query = query.clone();
    if query.topic == Topic::Node && query.name.is_empty() {
        query.name =
            consul.get::<Value>("/v1/agent/self").await?["Config"]["NodeName"].as_str().unwrap_or_default().into();
    }
    let (body, reached) =
        consul.wait_for(&path(&query, index), index.map_or(Duration::ZERO, |_| WAIT + WAIT / 16)).await?;
    Ok((if body.is_null() { InputAnswer::Absent } else { InputAnswer::Found(body) }, reached))
}

fn path(query: &ConsulQuery, index: Option<u64>) -> String {
    let name = utf8_percent_encode(&query.name, NOT_IN_A_NAME);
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

/// drover's instances of a service, as Consul lists them.
fn as_health(instances: Value) -> Value {
    let entry = |it: &Value| {
        let status =
            if it["Health"] == "passing" || it["Health"] == "warning" { &it["Health"] } else { &json!("critical") };
        json!({
            "Node": {"ID": it["NodeID"], "Node": it["NodeName"], "Address": it["Address"]},
            "Service": {"ID": it["ID"], "Service": it["ServiceName"], "Address": it["Address"], "Port": it["Port"], "Tags": it["Tags"]},
            "Checks": [{"Status": status}],
        })
    };
    instances.as_array().into_iter().flatten().map(entry).collect()
}

fn as_names(namespaces: Value) -> Value {
    let entry = |it: &Value| Some((it["ServiceName"].as_str()?.to_owned(), it["Tags"].clone()));
    namespaces[0]["Services"].as_array().into_iter().flatten().filter_map(entry).collect::<Map<_, _>>().into()
}
