//! Follows Consul's keys and catalog with blocking queries.

use drover_consul::{QueryCursor, instances_as_health, services_as_catalog};
use drover_model::input::{ConsulQuery, Input, InputAnswer, Topic};
use drover_protocol::uplink::Uplink;
use tokio::time::sleep;

use super::{Publisher, catalog};
use crate::consul::{ConsulAgent, DISABLED};
use crate::env::TaskRef;

/// A watch is shared only by tasks that ask with the same token. Where no Consul answered, `consul` services are in
/// drover's own catalog, which has namespaces.
pub(super) fn audience(agent: &ConsulAgent, query: &ConsulQuery, task: &TaskRef) -> String {
    let may_use_own_catalog = matches!(query.topic, Topic::Service | Topic::Services) && !agent.is_known_to_be_in_use();
    // A task that logs in to Consul has done so before any of its templates is rendered.
    if task.additions().consul_token.is_some() {
        task.key().to_string()
    } else if may_use_own_catalog || !task.alloc.is_trusted() {
        task.alloc.job.namespace.clone()
    } else {
        String::new()
    }
}

pub(super) async fn follow(
    agent: &ConsulAgent,
    uplink: &Uplink,
    query: &ConsulQuery,
    task: &TaskRef,
    mut publisher: Publisher,
) {
    if agent.client_if_in_use().await.is_none() {
        let namespace = task.alloc.job.namespace.clone();
        match query.topic {
            Topic::Service => {
                let input = Input::Service { namespace, name: query.name.clone() };
                return catalog::follow(uplink, &input, publisher, instances_as_health).await;
            }
            Topic::Services => {
                return catalog::follow(uplink, &Input::Services { namespace }, publisher, services_as_catalog).await;
            }
            _ => {}
        }
    }
    let Some(consul) = agent.client() else { return publisher.publish(InputAnswer::Unreachable(DISABLED.into())) };
    let mut cursor = QueryCursor::default();
    loop {
        let client = match task.additions().consul_token {
            Some(token) => consul.with_token(&token),
            None => match consul.for_job(task.alloc.is_trusted()) {
                Ok(client) => client,
                Err(why) => return publisher.publish(InputAnswer::Denied(why.to_string())),
            },
        };
        match client.query(query, &mut cursor).await {
            Ok(answer) => {
                publisher.publish(answer);
                sleep(cursor.pause()).await;
            }
            Err(error) => publisher.fail(error.to_answer()).await,
        }
    }
}
