//! Finds out whether Consul's ACLs have left anything out of a list.
//!
//! Consul answers a list with what the token may read, and with no error. It says so in a header since 1.11, but never
//! to an anonymous request. So an empty list is believed only if the token could have seen what it lacks.

use std::time::Duration;

use drover_http::{Method, StatusCode};
use drover_model::input::{ConsulQuery, Topic};
use serde_json::{Value, json};

use crate::client::success_body;
use crate::{Consul, ConsulError};

pub(crate) const FILTERED_HEADER: &str = "x-consul-results-filtered-by-acls";

/// The error for a filtered answer about `topic`.
pub(crate) fn filtered(topic: Topic) -> ConsulError {
    let needs = match topic {
        Topic::Key | Topic::Tree => "`key:read` on every key in it",
        Topic::Service => "`service:read` on the service, and `node:read` on its nodes",
        Topic::Services => "`service:read` on every service, and `node:read` on their nodes",
        Topic::Node => "`node:read` on the node, and `service:read` on its services",
        Topic::Nodes | Topic::Datacenters => "`node:read` on every node",
    };
    ConsulError::Filtered { needs }
}

impl Consul {
    /// Whether the token would get an empty answer to `query` even if there were something to list.
    pub(crate) async fn hides(&self, query: &ConsulQuery) -> Result<bool, ConsulError> {
        let name = &*query.name;
        let is_visible = match query.topic {
            // Consul refuses the read of a single key outright.
            Topic::Key | Topic::Datacenters => true,
            Topic::Tree if name.is_empty() || name.ends_with('/') => self.may_read(query, "key", name).await?,
            Topic::Tree => self.may_read(query, "key", &format!("{name}/")).await?,
            Topic::Services => self.may_read(query, "service", "").await?,
            Topic::Node | Topic::Nodes => self.may_read(query, "node", name).await?,
            // A token may read just the nodes that matter. Then the list of services tells whether there are instances.
            Topic::Service => {
                self.may_read(query, "service", name).await?
                    && (self.may_read(query, "node", "").await? || !self.lists_service(query).await?)
            }
        };
        Ok(!is_visible)
    }

    /// True unless Consul says no. It has no answer with ACLs off, and a proxy may not pass the question on.
    async fn may_read(&self, query: &ConsulQuery, resource: &str, segment: &str) -> Result<bool, ConsulError> {
        let mut question = json!({"Resource": resource, "Segment": segment, "Access": "read"});
        for (parameter, value) in &query.parameters {
            match &**parameter {
                "ns" => question["Namespace"] = json!(value),
                "partition" => question["Partition"] = json!(value),
                _ => {}
            }
        }
        let datacenter = query.parameters.iter().filter(|(parameter, _)| parameter == "dc");
        let parameters = form_urlencoded::Serializer::new(String::new()).extend_pairs(datacenter).finish();
        let path = format!("/v1/internal/acl/authorize?{parameters}");
        let response = self.send(Method::POST, &path, json!([question]).to_string().into(), Duration::ZERO).await?;
        if response.status().is_client_error() || response.status() == StatusCode::NOT_IMPLEMENTED {
            return Ok(true);
        }
        Ok(serde_json::from_slice::<Value>(&success_body(response)?).unwrap_or_default()[0]["Allow"] != false)
    }

    async fn lists_service(&self, query: &ConsulQuery) -> Result<bool, ConsulError> {
        let all = ConsulQuery { topic: Topic::Services, name: String::new(), parameters: query.parameters.clone() };
        Ok(self.fetch(&all, None).await?.body.get(&query.name).is_some())
    }
}
