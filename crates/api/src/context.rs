//! An authorized request, and what its handler has to work with.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use drover_model::EvalId;
use drover_model::alloc::Alloc;
use drover_model::deployment::Deployment;
use drover_model::eval::Eval;
use drover_model::node::Node;
use drover_scheduler::Explainer;
use drover_server::Server;
use drover_state::{Command, JobRecord, State, Table};
use futures_util::{Stream, TryStreamExt, stream};
use tokio::time::timeout;

use crate::agent::Agent;
use crate::audit;
use crate::auth::admission::Admission;
use crate::auth::{Caller, Rule, Scope};
use crate::error::{Error, Result};
use crate::http::answer::{Answer, Empty};
use crate::http::{Request, WorkerPool};

/// A stream is checked again this often, for the rarer ends of access: a session expires, or a root key is removed.
const RECHECK_EVERY: Duration = Duration::from_secs(5);

/// An authorized request that the agent which was asked answers about itself, even if it is only a client.
pub(crate) struct AgentContext {
    pub agent: Arc<Agent>,
    pub request: Arc<Request>,
}

impl Deref for AgentContext {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}

/// An authorized request on a server.
pub(crate) struct Context {
    pub agent: Arc<Agent>,
    pub server: Server,
    /// The snapshot in which the request was authorized.
    pub state: Arc<State>,
    pub caller: Caller,
    /// The namespaces that a list may cover. Empty unless the route's rule gives a scope.
    pub scope: Scope,
    pub rule: &'static Rule,
    /// Where the request's slow work runs.
    pub workers: &'static WorkerPool,
    request: Arc<Request>,
}

impl Deref for Context {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}

/// A request that is yet to be checked against a state. It holds no snapshot, so a stream can keep it.
#[derive(Clone)]
pub(crate) struct Authorizer {
    pub agent: Arc<Agent>,
    pub server: Server,
    pub request: Arc<Request>,
    pub rule: &'static Rule,
    pub workers: &'static WorkerPool,
}

impl Authorizer {
    /// The only way to a [`Context`]: the rule allows the request in `state`.
    pub(crate) fn authorize(self, state: Arc<State>) -> Result<Context> {
        let Self { agent, server, request, rule, workers } = self;
        let tokens = agent.config.tokens;
        let rule = match rule {
            Rule::WithTokens(inner) if tokens => inner,
            Rule::BeforeBootstrap(_) if tokens && state.cluster().is_none() => &Rule::ServersMachine,
            Rule::BeforeBootstrap(inner) => inner,
            rule => rule,
        };
        let caller = match rule {
            // A task may have no other way to the API, so its socket is never simply open.
            _ if !tokens && request.provenance.from_task => {
                let Caller { alloc, expires, .. } = Caller::identify(&state, request.secret(), server.now())?;
                Caller { alloc, expires, ..Caller::unchecked() }
            }
            _ if !tokens => Caller::unchecked(),
            Rule::Open | Rule::ServersMachine => Caller::default(),
            _ => Caller::of(&state, &request, server.now())?,
        };
        let scope = rule.check(&caller, &state, &request)?;
        Ok(Context { agent, server, state, caller, scope, rule, workers, request })
    }

    /// Authorizes the request in the server's newest state.
    pub(crate) fn authorize_now(&self) -> Result<Context> {
        let state = self.server.watch().borrow().clone();
        self.clone().authorize(state)
    }
}

impl Context {
    /// For checking the same request again later.
    pub(crate) fn authorizer(&self) -> Authorizer {
        let Self { agent, server, request, rule, workers, .. } = self;
        Authorizer { agent: agent.clone(), server: server.clone(), request: request.clone(), rule, workers }
    }

    /// Resolves once the request would be refused: its token is deleted or expires, say, or the allocation whose
    /// identity it has ends.
    pub(crate) fn revoked(&self) -> impl Future<Output = Error> + use<> {
        self.revoked_or(|_| Ok(()))
    }

    /// Like [`Self::revoked`], for a handler that has required `more` than its route's rule.
    pub(crate) fn revoked_or<F>(&self, more: F) -> impl Future<Output = Error> + use<F>
    where
        F: Fn(&Self) -> Result<()>,
    {
        let authorizer = self.authorizer();
        let Caller { alloc, expires, .. } = self.caller;
        let access_inputs = move |state: &State| {
            let is_running = alloc.and_then(|id| state.alloc(id)).is_some_and(|alloc| !alloc.has_ended());
            (state.modified(Table::Access), state.modified(Table::Namespaces), is_running)
        };
        let mut checked = access_inputs(&self.state);
        async move {
            let mut states = authorizer.server.watch();
            loop {
                let time_left = expires.map_or(RECHECK_EVERY, |expires| expires.since(authorizer.server.now()));
                let changed = states.wait_for(|state| access_inputs(state) != checked);
                // The server that we hold keeps the channel open, so this ends by a change or by the clock.
                let _ = timeout(time_left.min(RECHECK_EVERY), changed).await;
                let state = states.borrow().clone();
                checked = access_inputs(&state);
                if let Err(refusal) = authorizer.clone().authorize(state).and_then(|cx| more(&cx)) {
                    return refusal;
                }
            }
        }
    }

    /// Ends `items` with an error as soon as the caller's access is revoked.
    pub(crate) fn until_revoked<T, S>(&self, items: S) -> impl Stream<Item = Result<T>> + use<T, S>
    where
        S: Stream<Item = Result<T>>,
    {
        let start = (Box::pin(items), Box::pin(self.revoked()));
        stream::try_unfold(start, |(mut items, mut revoked)| async move {
            tokio::select! {
                biased;
                refusal = &mut revoked => Err(refusal),
                item = items.try_next() => Ok(item?.map(|item| (item, (items, revoked)))),
            }
        })
    }

    /// The job that the path names.
    pub(crate) fn job(&self) -> Result<&Arc<JobRecord>> {
        let key = self.job_key();
        self.state.job(&key).ok_or_else(|| Error::not_found(format_args!("job {key}")))
    }

    pub(crate) fn alloc(&self) -> Result<&Arc<Alloc>> {
        self.found("allocation", self.state.alloc(self.id()?))
    }

    pub(crate) fn eval(&self) -> Result<&Arc<Eval>> {
        self.found("evaluation", self.state.eval(self.id()?))
    }

    pub(crate) fn deployment(&self) -> Result<&Arc<Deployment>> {
        self.found("deployment", self.state.deployment(self.id()?))
    }

    pub(crate) fn node(&self) -> Result<&Arc<Node>> {
        self.found("node", self.state.node(self.id()?))
    }

    /// The record that the path names, or an error that says what `kind` of thing is missing.
    pub(crate) fn found<T>(&self, kind: &str, record: Option<T>) -> Result<T> {
        record.ok_or_else(|| Error::not_found(format_args!("{kind} {:?}", self.subject)))
    }

    /// Runs `work`, which may take long, on a worker thread, and hands the context back.
    pub(crate) async fn on_worker<T: Send + 'static>(
        self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<(Self, T)> {
        self.workers.run(move || work(&self).map(|value| (self, value))).await
    }

    /// Call this from a worker thread: the scheduler may take long.
    pub(crate) fn ask_scheduler<T>(&self, ask: impl FnOnce(&mut Explainer) -> T) -> T {
        self.agent.explainer.lend(|explainer| {
            explainer.set_quarantine(self.server.quarantine());
            ask(explainer)
        })
    }

    pub(crate) fn new_eval_id(&self) -> EvalId {
        EvalId::from_bits(self.server.random_bits())
    }

    /// Admits `command` and applies it durably. `answer` is given the state just after it.
    pub(crate) async fn write<K>(
        &self,
        command: Command,
        answer: impl FnOnce(&State) -> Result<Answer<K>>,
    ) -> Result<Answer<K>> {
        if let Some(object) = audit::object_of(&command) {
            self.audit_object.get_or_init(|| object);
        }
        let command = match self.caller.display_name() {
            Some(author) => Command::By { author: author.into(), command: Box::new(command) },
            None => command,
        };
        let admission = Admission::prepare(&self.caller, &self.state, &command).await?;
        let state = self.server.write_if(command, |state, command| admission.check(state, command)).await?;
        Ok(answer(&state)?.with_index(state.index()))
    }

    /// A write whose answer has no body.
    pub(crate) async fn apply(&self, command: Command) -> Result<Empty> {
        self.write(command, |_| Ok(Empty::ok())).await
    }
}
