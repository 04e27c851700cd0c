//! drover's HTTP API: Nomad's `/v1`, fleet's API and the web pages, and who may call them.
//!
//! The types on the wire are in `drover-wire`, and `drover-views` makes them from the state. Each module here uses only
//! those that come before it:
//!
//! | Module | Its job |
//! |---|---|
//! | `config`, `error`, `cache` | What an agent passes in; refusals with their statuses; values kept between requests |
//! | `http` | Connections, requests, typed answers, load limits, and relaying to the leader |
//! | `auth` | Who is calling, the rules that routes state, and admission of a job's new version |
//! | `agent`, `audit` | What all requests share; recording a request in the audit trail |
//! | `context` | An authorized request, and what its handler works with |
//! | `query` | Blocking queries, filters and pages of lists |
//! | `route` | A route, its handler's typed inputs, and the OpenAPI description derived from those |
//! | `endpoints`, `pages` | The route tables and their handlers, for the API and for `/ui` |
//! | `dispatch` | Takes a request to its route, on this agent or on the leader |

mod agent;
mod audit;
mod auth;
mod cache;
mod config;
mod context;
mod dispatch;
mod endpoints;
mod error;
mod http;
mod pages;
mod query;
mod route;

use std::sync::Arc;

use drover_protocol::net::Stream;
use futures_util::future::BoxFuture;

use crate::agent::Agent;

pub use auth::session::owner_link;
pub use config::{Backend, Config, Meter, Peer};
pub use drover_wire::acl::ONE_TIME_TOKEN_PARAMETER as LINK_PARAMETER;
pub use endpoints::owner_token;

/// The method and path of every route: Nomad's, fleet's and the pages'. A path may have one `{subject}`.
pub fn routes() -> impl Iterator<Item = (&'static str, &'static str)> {
    endpoints::routes().chain(&*pages::ROUTES).map(|route| (route.method.as_str(), route.path))
}

/// One agent's HTTP API. Clones share it.
#[derive(Clone)]
pub struct Api {
    agent: Arc<Agent>,
    connections: http::connection::ConnectionCounts,
}

impl Api {
    pub fn new(config: Config, backend: Backend) -> Self {
        Self { agent: Arc::new(Agent::new(config, backend)), connections: Default::default() }
    }

    /// Answers HTTP on `stream` until either side closes it.
    pub fn serve(&self, stream: Stream, peer: Peer) -> BoxFuture<'_, ()> {
        let limit = self.agent.config.connections_per_client;
        let permit = match peer {
            Peer::Direct { remote, .. } if limit > 0 => {
                let Some(permit) = self.connections.acquire(remote.ip(), limit) else {
                    let cause = format!(
                        "this address has {limit} connections open: see `limits {{ http_max_conns_per_client }}`"
                    );
                    return Box::pin(async move { Self::refuse(stream, &cause).await });
                };
                Some(permit)
            }
            _ => None,
        };
        let answer = move |request| dispatch::answer(self.agent.clone(), request, peer);
        Box::pin(http::connection::serve(stream, permit, answer))
    }

    /// Answers one request on `stream` with 429, and closes it.
    pub fn refuse(stream: Stream, cause: &str) -> BoxFuture<'_, ()> {
        Box::pin(http::connection::refuse(stream, cause))
    }
}
