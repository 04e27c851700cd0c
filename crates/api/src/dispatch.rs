//! The way of a request: past the guards, to its route, and on to whichever server can answer it.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use drover_model::acl::Capability;
use drover_server::Server;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use crate::caller::{EVERY_NAMESPACE, Scope};
use crate::context::{Context, Rule};
use crate::endpoints::{self, fleet, tokens};
use crate::error::{Error, Result};
use crate::guard::{self, Provenance};
use crate::load::{CHANGES, READS};
use crate::request::Request;
use crate::route::{Handler, Place, Route};
use crate::{Api, Peer, lacks, query};

/// How long a request waits for a leader.
const ELECTION_WAIT: Duration = Duration::from_secs(5);
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(100)];
const SCOPE_BYTES_MAX: usize = 16 << 20;

impl Api {
    pub(crate) async fn answer(&self, request: hyper::Request<Body>, peer: Peer) -> Response {
        let (head, body) = request.into_parts();
        let provenance = Provenance::of(&head.headers, peer, &self.0.config, self.server().is_some(), self.node());
        match crate::pages::is_ours(head.uri.path()) {
            true => self.answer_browser(head, body, provenance, peer).await,
            false => self.answer_api(head, body, provenance, peer).await,
        }
    }

    pub(crate) async fn answer_api(&self, head: Parts, body: Body, provenance: Provenance, peer: Peer) -> Response {
        let is_fleets = fleet::below_prefix(head.uri.path()).is_some();
        // Boxed, since the futures below nest deeper than the compiler will lay out in one.
        let response = self.dispatch(Request::new(head, body, provenance), peer).boxed().await.into_response();
        if is_fleets { fleet::in_its_form(response) } else { response }
    }

    async fn dispatch(&self, mut request: Request, peer: Peer) -> Result<Response> {
        if let Err(refusal) = guard::check(&request.head.headers, &request.provenance, &self.0.config) {
            return self.audited(None, &request, async { Err(refusal) }).await;
        }
        let (route, subject) = endpoints::find(&request.head.method, request.head.uri.path())?;
        request.subject = subject;
        request.lane = if route.changes_something() { &CHANGES } else { &READS };
        self.check_parameters(&request)?;
        if request.text("filter").is_some() && !matches!(route.handler, Handler::View(..)) {
            return Err(query::no_list());
        }
        let is_direct = matches!(peer, Peer::Direct { .. } | Peer::Socket | Peer::Task);
        if is_direct
            && request.provenance.servers_machine
            && matches!(route.rule, Rule::WithTokens(Rule::ServersMachine))
        {
            request.provenance.reset = tokens::reset_index(&self.0.config).await?;
        }
        request.provenance.asks_leave |= self.server().is_none() && matches!(route.handler, Handler::Measure(_));
        let request = Arc::new(request);
        if !is_direct {
            // The agent that relayed it does the waiting, and a request is never passed on twice.
            let server = self.server().ok_or_else(|| Error::new(Error::NOT_LEADER, "this agent is no server"))?;
            return self.answer_here(server, route, &request).await;
        }
        let ([mut delay, delay_max], mut deadline) = (RETRY_DELAYS, None);
        loop {
            let error = match self.attempt(route, &request).await {
                Err(error) if error.status == Error::NOT_LEADER => error,
                result => return result,
            };
            // Counted from the first failure, which for a blocking query may come after minutes.
            if Instant::now() >= *deadline.get_or_insert(Instant::now() + ELECTION_WAIT) {
                return Err(Error::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("No cluster leader: {error}")));
            }
            sleep(delay).await;
            delay = (delay + delay / 4).min(delay_max);
        }
    }

    fn check_parameters(&self, request: &Request) -> Result<()> {
        if request.text("eval_priority").is_some_and(|priority| priority != "0") {
            return Err(Error::lacking(lacks::PRIORITY, "the parameter `eval_priority`"));
        }
        // Read now, so that a mistake in it cannot spoil the answer to a write that has been done.
        request.flag("pretty")?;
        self.check_region(request.text("region").unwrap_or_default())
    }

    /// `global` is what a client sends when nobody has named a region.
    pub(crate) fn check_region(&self, asked: &str) -> Result<()> {
        match self.0.config.region.as_str() {
            ours if ["", "global", ours].contains(&asked) => Ok(()),
            ours => Err(Error::unsupported(format_args!("other regions: this is {ours:?}, not {asked:?}"))),
        }
    }

    async fn attempt(&self, route: &'static Route, request: &Arc<Request>) -> Result<Response> {
        let stale = self.any_server_will_do(route, request)?;
        match (self.server(), &route.handler) {
            (Some(server), _) if stale || server.is_leader() => self.answer_here(server, route, request).await,
            (None, Handler::Agent(answer)) => match self.ask_permission(route, request).await? {
                Some(refusal) if !refusal.status().is_success() => Ok(refusal),
                _ => answer(self, request),
            },
            (None, Handler::Measure(measure)) => match self.ask_permission(route, request).await? {
                Some(refusal) if !refusal.status().is_success() => Ok(refusal),
                Some(permission) => measure(self.clone(), request.clone(), scope_in(permission).await).await,
                None => measure(self.clone(), request.clone(), Scope::All).await,
            },
            (None, _) if route.place == Place::ThisServer => Err(Error::invalid("this agent is no server")),
            _ => self.relay(route, request, stale).await,
        }
    }

    /// A client holds no tokens. If a server would tell the caller about itself, so will the client. `None` if
    /// no token is needed.
    async fn ask_permission(&self, route: &Route, request: &Request) -> Result<Option<Response>> {
        if !(self.0.config.tokens || request.provenance.from_task) || matches!(route.rule, Rule::Open) {
            return Ok(None);
        }
        self.relay(route, request, true).await.map(Some)
    }

    async fn answer_here(&self, server: &Server, route: &'static Route, request: &Arc<Request>) -> Result<Response> {
        match request.flag("ws_handshake")? {
            true if endpoints::exec::SOCKETS.contains(&route.path) => self.shake_hands(server, route, request).await,
            true => Err(Error::unsupported("the parameter `ws_handshake` on what is not a websocket")),
            false => self.check_and_answer(server, route, request).await,
        }
    }

    pub(crate) async fn check_and_answer(
        &self,
        server: &Server,
        route: &'static Route,
        request: &Arc<Request>,
    ) -> Result<Response> {
        self.audited(Some(route), request, self.handle(server, route, request).boxed()).await
    }

    async fn handle(&self, server: &Server, route: &'static Route, request: &Arc<Request>) -> Result<Response> {
        let state = match self.any_server_will_do(route, request)? {
            true => server.watch().borrow().clone(),
            false => server.read().await?,
        };
        let cx = Context::allow(self, server, state, request, &route.rule)?;
        match &route.handler {
            Handler::View(changed, render) => query::view(cx, *changed, *render).await,
            Handler::Action(act) => act(cx).await,
            Handler::Agent(answer) => answer(self, request),
            Handler::Measure(measure) => {
                let scope = cx.caller.scope(&cx.state, Capability::ListJobs, EVERY_NAMESPACE).unwrap_or(Scope::NONE);
                if request.provenance.asks_leave {
                    return request.json(scope);
                }
                measure(self.clone(), request.clone(), scope).await
            }
        }
    }

    fn any_server_will_do(&self, route: &Route, request: &Request) -> Result<bool> {
        Ok(match route.handler {
            Handler::Agent(_) | Handler::Measure(_) => true,
            Handler::View(..) => request.flag("stale")?,
            Handler::Action(_) if route.place == Place::NamedAgent => {
                endpoints::monitor::names_this_server(self, request)
            }
            Handler::Action(_) => route.place != Place::Leader,
        })
    }
}

/// The namespaces that a server has named in its permission. One that is older than this agent names none.
async fn scope_in(permission: Response) -> Scope {
    let body = axum::body::to_bytes(permission.into_body(), SCOPE_BYTES_MAX).await;
    body.ok().and_then(|body| serde_json::from_slice(&body).ok()).unwrap_or(Scope::NONE)
}
