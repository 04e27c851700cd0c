//! The way of a request: past the checks of its origin, to its route, and on to whichever server can answer it.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use drover_model::acl::Capability;
use drover_server::Server;
use drover_wire::unsupported;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use crate::agent::Agent;
use crate::audit::audited;
use crate::auth::{EVERY_NAMESPACE, Rule, Scope};
use crate::config::Peer;
use crate::context::{AgentContext, Authorizer};
use crate::endpoints::{self, fleet};
use crate::error::{Error, Result};
use crate::http::relay::{self, BodyMode};
use crate::http::websocket::{self, OpenSocket};
use crate::http::{Provenance, READS, Request, WRITES, fleet_path, provenance};
use crate::pages::{self, BrowserRequest};
use crate::query;
use crate::route::{AnsweredBy, Handler, Route};

/// How long a request waits for a leader.
const ELECTION_WAIT: Duration = Duration::from_secs(5);
const RETRY_DELAY_MIN: Duration = Duration::from_millis(10);
const RETRY_DELAY_MAX: Duration = Duration::from_millis(100);
const SCOPE_BYTES_MAX: usize = 16 << 20;

pub(crate) async fn answer(agent: Arc<Agent>, request: hyper::Request<Body>, peer: Peer) -> Response {
    let (mut head, body) = request.into_parts();
    let mut provenance = Provenance::of(&head.headers, peer, &agent.config, agent.server().is_some(), agent.node());
    if !pages::is_ui_path(head.uri.path()) {
        return answer_route(&agent, Request::new(head, body, provenance), peer).await;
    }
    // The agent that a browser asks decides whether there are pages, and how they are branded.
    if !peer.is_relay() {
        let Some(branding) = &agent.config.pages else {
            let off = "this agent serves no pages: its settings say `ui { enabled = false }`";
            return Error::new(StatusCode::NOT_FOUND, off).into_response();
        };
        provenance.branding = Some(Box::new(branding.clone()));
    }
    let response = match pages::classify(&head, agent.config.tokens) {
        BrowserRequest::Answered(response) => response,
        BrowserRequest::Page => {
            pages::error_as_page(answer_route(&agent, Request::new(head, body, provenance), peer).await)
        }
        BrowserRequest::Call(uri) => {
            head.uri = uri;
            answer_route(&agent, Request::new(head, body, provenance), peer).await
        }
    };
    pages::with_security_headers(response)
}

async fn answer_route(agent: &Arc<Agent>, request: Request, peer: Peer) -> Response {
    let is_fleet = fleet_path(request.head.uri.path()).is_some();
    // Boxed, since the futures below nest deeper than the compiler will lay out in one.
    let response = dispatch(agent, request, peer).boxed().await.into_response();
    if is_fleet { fleet::in_fleet_form(response) } else { response }
}

async fn dispatch(agent: &Arc<Agent>, mut request: Request, peer: Peer) -> Result<Response> {
    if let Err(refusal) = provenance::check_site(&request.head.headers, &request.provenance, &agent.config) {
        return audited(agent, &request, false, async { Err(refusal) }).await;
    }
    let Parts { method, uri, .. } = &request.head;
    let find = if pages::is_ui_path(uri.path()) { pages::find } else { endpoints::find };
    let (route, subject) = find(method, uri.path())?;
    request.subject = subject;
    check_shared_parameters(agent, route, &request)?;
    let is_bootstrap = matches!(route.rule, Rule::WithTokens(Rule::ServersMachine));
    if is_bootstrap && request.provenance.servers_machine && !peer.is_relay() {
        request.provenance.reset = endpoints::reset_index(&agent.config).await?;
    }
    if agent.server().is_none() && matches!(route.handler, Handler::LocalScoped(_)) {
        request.provenance.permission_only = true;
    }
    let call = RouteCall { agent: agent.clone(), route, request: Arc::new(request) };
    if peer.is_relay() {
        // The agent that relayed the request waits for a leader, and a request is never passed on twice.
        let server = agent.server().ok_or_else(|| Error::new(Error::NOT_LEADER, "this agent is no server"))?;
        return call.answer_here(server).await;
    }
    call.retry_until_there_is_a_leader().await
}

fn check_shared_parameters(agent: &Agent, route: &Route, request: &Request) -> Result<()> {
    if request.parameter("eval_priority").is_some_and(|priority| priority != "0") {
        return Err(Error::unsupported_feature(unsupported::PRIORITY, "the parameter `eval_priority`"));
    }
    // Read `pretty` now, so that a mistake in it cannot spoil the answer to a write that has been done.
    request.flag("pretty")?;
    agent.check_region(request.parameter("region").unwrap_or_default())?;
    if request.parameter("filter").is_some() && !matches!(route.handler, Handler::View(..)) {
        return Err(query::filter_on_non_list());
    }
    Ok(())
}

/// A request, and the route that it has found.
struct RouteCall {
    agent: Arc<Agent>,
    route: &'static Route,
    request: Arc<Request>,
}

impl RouteCall {
    async fn retry_until_there_is_a_leader(&self) -> Result<Response> {
        let mut delay = RETRY_DELAY_MIN;
        let mut deadline = None;
        loop {
            let error = match self.attempt().await {
                Err(error) if error.status == Error::NOT_LEADER => error,
                result => return result,
            };
            // Count from the first failure, which for a blocking query may come after minutes.
            if Instant::now() >= *deadline.get_or_insert(Instant::now() + ELECTION_WAIT) {
                return Err(Error::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("No cluster leader: {error}")));
            }
            sleep(delay).await;
            delay = (delay + delay / 4).min(RETRY_DELAY_MAX);
        }
    }

    async fn attempt(&self) -> Result<Response> {
        let stale = self.any_server_will_do()?;
        match (self.agent.server(), &self.route.handler) {
            (Some(server), _) if stale || server.is_leader() => self.answer_here(server).await,
            (None, Handler::Local(handler)) => match self.ask_permission().await? {
                Some(refusal) if !refusal.status().is_success() => Ok(refusal),
                _ => handler(&self.agent_context()),
            },
            (None, Handler::LocalScoped(handler)) => match self.ask_permission().await? {
                Some(refusal) if !refusal.status().is_success() => Ok(refusal),
                Some(permission) => handler(self.agent_context(), scope_in(permission).await).await,
                None => handler(self.agent_context(), Scope::All).await,
            },
            (None, _) if matches!(self.route.answered_by, AnsweredBy::ThisServer) => {
                Err(Error::invalid("this agent is no server"))
            }
            _ => self.relay(stale).await,
        }
    }

    fn any_server_will_do(&self) -> Result<bool> {
        Ok(match (&self.route.handler, self.route.answered_by) {
            (Handler::Local(_) | Handler::LocalScoped(_), _) => true,
            (Handler::View(..), _) => self.request.flag("stale")?,
            (Handler::Action(_), AnsweredBy::Leader) => false,
            (Handler::Action(_), AnsweredBy::AnyServer | AnsweredBy::ThisServer) => true,
            (Handler::Action(_), AnsweredBy::ThisServerIf(test)) => test(&self.agent, &self.request),
        })
    }

    fn agent_context(&self) -> AgentContext {
        AgentContext { agent: self.agent.clone(), request: self.request.clone() }
    }

    async fn relay(&self, stale: bool) -> Result<Response> {
        let mode = if self.route.is_upload() { BodyMode::Streamed } else { BodyMode::Buffered };
        relay::relay(&self.agent.backend, &self.request, mode, stale).await
    }

    /// A client holds no tokens, so it answers about itself only if a server would answer the same request. Returns the
    /// server's answer, or `None` if no token is needed.
    async fn ask_permission(&self) -> Result<Option<Response>> {
        let checks_callers = self.agent.config.tokens || self.request.provenance.from_task;
        if !checks_callers || matches!(self.route.rule, Rule::Open) {
            return Ok(None);
        }
        self.relay(true).await.map(Some)
    }

    async fn answer_here(&self, server: &Server) -> Result<Response> {
        if !self.request.flag("ws_handshake")? {
            self.handle_audited(server).await
        } else if self.route.is_websocket() {
            self.handle_after_handshake(server.clone()).await
        } else {
            Err(Error::unsupported("the parameter `ws_handshake` on what is not a websocket"))
        }
    }

    /// Opens the websocket, and then answers as if the request had come with the token in its first frame. A refusal
    /// closes the socket.
    async fn handle_after_handshake(&self, server: Server) -> Result<Response> {
        let agent = self.agent.clone();
        let route = self.route;
        let mut request = Request::new(self.request.head.clone(), Body::empty(), self.request.provenance.clone());
        request.subject.clone_from(&self.request.subject);
        Ok(websocket::upgrade(&self.request).await?.on_upgrade(move |mut socket| async move {
            match websocket::read_token(&mut socket).await {
                Ok(token) if token.is_empty() => {}
                Ok(token) => drop(request.head.headers.insert("x-nomad-token", token)),
                Err(error) => return websocket::close(socket, Err(error)).await,
            }
            let socket = OpenSocket::new(socket);
            request.head.extensions.insert(socket.clone());
            let answer = Self { agent, route, request: Arc::new(request) }.handle_audited(&server).await;
            if let Some(socket) = socket.take() {
                websocket::close(socket, answer.map(drop)).await;
            }
        }))
    }

    async fn handle_audited(&self, server: &Server) -> Result<Response> {
        audited(&self.agent, &self.request, self.route.writes, self.handle(server).boxed()).await
    }

    async fn handle(&self, server: &Server) -> Result<Response> {
        let route = self.route;
        let state = if self.any_server_will_do()? { server.watch().borrow().clone() } else { server.read().await? };
        let authorizer = Authorizer {
            agent: self.agent.clone(),
            server: server.clone(),
            request: self.request.clone(),
            rule: &route.rule,
            workers: if route.writes { &WRITES } else { &READS },
        };
        let cx = authorizer.authorize(state)?;
        match &route.handler {
            Handler::View(changed, render) => {
                let (cx, index) = query::block_until_changed(cx, *changed).await?;
                let has_stray_filter = cx.parameter("filter").is_some() && !route.signature.answer.heeds_filter();
                let render = move || match render(&cx)? {
                    _ if has_stray_filter => Err(query::filter_on_non_list()),
                    response => Ok(response),
                };
                Ok(query::with_read_headers(READS.run(render).await.into_response(), server, index))
            }
            Handler::Action(handler) => handler(cx).await,
            Handler::Local(handler) => handler(&self.agent_context()),
            Handler::LocalScoped(handler) => {
                let scope = cx.caller.scope(&cx.state, Capability::ListJobs, EVERY_NAMESPACE).unwrap_or(Scope::NONE);
                if cx.provenance.permission_only {
                    return cx.json(scope).map(IntoResponse::into_response);
                }
                handler(self.agent_context(), scope).await
            }
        }
    }
}

/// The namespaces that a server has named in its permission. An older server names none.
async fn scope_in(permission: Response) -> Scope {
    let body = axum::body::to_bytes(permission.into_body(), SCOPE_BYTES_MAX).await;
    body.ok().and_then(|body| serde_json::from_slice(&body).ok()).unwrap_or(Scope::NONE)
}
