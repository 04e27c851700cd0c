//! An allowed request on a server: the rules that allow it, and what its handler has to work with.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderValue;
use axum::response::Response;
use drover_model::acl::{Capability, Resource};
use drover_model::alloc::Alloc;
use drover_model::deployment::Deployment;
use drover_model::eval::Eval;
use drover_model::node::Node;
use drover_model::{EvalId, Index};
use drover_scheduler::Explainer;
use drover_server::Server;
use drover_state::{Command, JobRecord, State, Table};
use tokio::time::timeout;

use crate::Api;
use crate::admission::Admission;
use crate::answer::done;
use crate::caller::{Caller, EVERY_NAMESPACE, Scope};
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::request::Request;

/// A stream is checked again this often, for the rarer ends of access: a session expires, or a root key is removed.
const RECHECK_EVERY: Duration = Duration::from_secs(5);

/// Who may call an endpoint. With tokens off, anybody may.
#[derive(Debug, Clone)]
pub(crate) enum Rule {
    Open,
    /// The rule within, and nobody at all with tokens off: what is made then would open the cluster later.
    WithTokens(&'static Rule),
    /// The rule within; but a server that has no cluster yet has no tokens, and heeds its own machine.
    Founding(&'static Rule),
    /// Any token, or none if there is an anonymous policy. The answer holds only what the caller may see.
    AnyToken,
    /// No token, but a caller on a server's own machine.
    ServersMachine,
    Management,
    /// On a resource of which there is one, or on the one that the path names.
    On(Resource, Capability),
    /// In the namespace that the request names.
    Namespace(Capability),
    /// Likewise, but that may be `*`: the handler keeps to [`Context::scope`].
    Namespaces(Capability),
    /// Likewise for reading jobs, or a task's identity for its own namespace.
    Catalog,
    /// In every namespace that there is.
    Everywhere(Capability),
    /// On the variable that the path names.
    Variable(Capability),
    /// In the namespace of the allocation that the path names.
    Alloc(Capability),
    Eval(Capability),
    Deployment(Capability),
    /// In the namespace of the job or volume in the body, which the handler checks once it has read that.
    JobInBody(Capability),
    /// On the pool that the path or body names, which the handler checks likewise.
    PoolInBody,
    Both(&'static Rule, &'static Rule),
    Either(&'static Rule, &'static Rule),
    /// The second capability will do too.
    NamespaceEither(Capability, Capability),
    /// In the namespace of the scaling policy that the path names, which the handler checks.
    Policy(Capability),
}

/// What a caller needs, in the manual's words.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Rule::*;
        match self {
            Open => f.write_str("nothing"),
            AnyToken => f.write_str("any token"),
            ServersMachine => f.write_str("a server's machine"),
            Management => f.write_str("management"),
            WithTokens(inner) | Founding(inner) => inner.fmt(f),
            On(resource, capability) => write!(f, "`{resource}:{capability}`"),
            Namespace(needed) | Namespaces(needed) | Alloc(needed) | Eval(needed) | Deployment(needed)
            | Policy(needed) | JobInBody(needed) => {
                write!(f, "`{needed}`")
            }
            Catalog => Namespaces(Capability::ReadJob).fmt(f),
            Everywhere(needed) => write!(f, "`{needed}` in every namespace"),
            Variable(needed) => write!(f, "`variables:{needed}`"),
            PoolInBody => On(Resource::NodePool, Capability::Write).fmt(f),
            NamespaceEither(first, second) => write!(f, "`{first}` or `{second}`"),
            Both(first, second) => write!(f, "{first}, {second}"),
            Either(first, second) => write!(f, "{first} or {second}"),
        }
    }
}

pub(crate) struct Context {
    pub api: Api,
    pub server: Server,
    pub state: Arc<State>,
    pub caller: Caller,
    pub scope: Scope,
    request: Arc<Request>,
    rule: &'static Rule,
}

impl Deref for Context {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}

impl Context {
    /// The only way to a context: `rule` allows the request in `state`.
    pub(crate) fn allow(
        api: &Api,
        server: &Server,
        state: Arc<State>,
        request: &Arc<Request>,
        rule: &'static Rule,
    ) -> Result<Self> {
        let rule = match rule {
            Rule::WithTokens(inner) if api.0.config.tokens => inner,
            Rule::Founding(_) if api.0.config.tokens && state.cluster().is_none() => &Rule::ServersMachine,
            Rule::Founding(inner) => inner,
            rule => rule,
        };
        let caller = match rule {
            // A task may have no other way to the API, so its socket is never simply open.
            _ if !api.0.config.tokens && request.provenance.from_task => {
                let Caller { alloc, expires, .. } = Caller::identify(&state, request.secret(), server.now())?;
                Caller { alloc, expires, ..Caller::unchecked() }
            }
            _ if !api.0.config.tokens => Caller::unchecked(),
            Rule::Open | Rule::ServersMachine => Caller::default(),
            _ => Caller::of(&state, request, server.now())?,
        };
        let (api, server, request) = (api.clone(), server.clone(), request.clone());
        let mut context = Self { api, server, state, caller, scope: Scope::NONE, request, rule };
        context.check(rule)?;
        Ok(context)
    }

    /// Checks the same request in a later state. It keeps no hold on this one.
    pub(crate) fn recheck(&self) -> impl Fn(Arc<State>) -> Result<Self> + use<> {
        let (api, server, request, rule) = (self.api.clone(), self.server.clone(), self.request.clone(), self.rule);
        move |state| Self::allow(&api, &server, state, &request, rule)
    }

    /// Resolves once the request would be refused: its token is deleted or expires, say, or the allocation whose
    /// identity it has ends. Streams end then.
    pub(crate) fn withdrawn(&self) -> impl Future<Output = Error> + use<> {
        self.withdrawn_or(|_| Ok(()))
    }

    /// The same for a handler that has asked for `more` than its route's rule.
    pub(crate) fn withdrawn_or<F>(&self, more: F) -> impl Future<Output = Error> + use<F>
    where
        F: Fn(&Self) -> Result<()>,
    {
        let recheck = self.recheck();
        let server = self.server.clone();
        let Caller { alloc, expires, .. } = self.caller;
        let grounds = move |state: &State| {
            let is_running = alloc.and_then(|id| state.alloc(id)).is_some_and(|alloc| !alloc.has_ended());
            (state.modified(Table::Access), state.modified(Table::Namespaces), is_running)
        };
        let mut checked = grounds(&self.state);
        async move {
            let mut states = server.watch();
            loop {
                let life_left = expires.map_or(RECHECK_EVERY, |expires| expires.since(server.now()));
                let changed = states.wait_for(|state| grounds(state) != checked);
                // The server that we hold keeps the channel open, so this ends by a change or by the clock.
                let _ = timeout(life_left.min(RECHECK_EVERY), changed).await;
                let state = states.borrow().clone();
                checked = grounds(&state);
                if let Err(refusal) = recheck(state).and_then(|cx| more(&cx)) {
                    return refusal;
                }
            }
        }
    }

    fn check(&mut self, rule: &Rule) -> Result<()> {
        let somewhere = |capability| self.caller.scope(&self.state, capability, EVERY_NAMESPACE);
        match *rule {
            Rule::Open | Rule::AnyToken | Rule::PoolInBody => Ok(()),
            Rule::WithTokens(_) => {
                Err(Error::invalid("ACL support disabled: the settings say `acl { enabled = false }`"))
            }
            Rule::Founding(inner) => self.check(inner),
            Rule::ServersMachine if self.provenance.servers_machine => Ok(()),
            Rule::ServersMachine => Err(Error::denied(
                "this works only on a server's own machine, straight to that server, and not through a proxy or client",
            )),
            Rule::Management => self.caller.require_management(),
            Rule::On(Resource::NodePool, capability) => {
                self.caller.require(capability, &Resource::NodePool, &self.subject)
            }
            Rule::On(ref resource, capability) => self.caller.require(capability, resource, ""),
            Rule::Namespace(capability) => self.require(capability, self.namespace()),
            Rule::Namespaces(capability) => {
                self.scope = self.caller.scope(&self.state, capability, self.namespace())?;
                Ok(())
            }
            Rule::Catalog => {
                self.scope = self.caller.catalog_scope(&self.state, self.namespace())?;
                Ok(())
            }
            Rule::Everywhere(capability) => self.caller.require_everywhere(&self.state, capability),
            Rule::Variable(capability) => self.caller.require_on_variable(capability, &self.variable_key()),
            Rule::Alloc(capability) => match self.alloc() {
                Ok(alloc) => self.caller.require_on_record(capability, &alloc.job.namespace),
                Err(_) => somewhere(capability).map(drop),
            },
            Rule::Deployment(capability) => match self.deployment() {
                Ok(deployment) => self.caller.require_on_record(capability, &deployment.job.namespace),
                Err(_) => somewhere(capability).map(drop),
            },
            Rule::Eval(capability) => match self.eval() {
                Ok(eval) => self.caller.require_on_record(capability, &eval.job.namespace),
                Err(_) => somewhere(capability).map(drop),
            },
            Rule::JobInBody(capability) | Rule::Policy(capability) => somewhere(capability).map(drop),
            Rule::NamespaceEither(first, second) => {
                self.require(second, self.namespace()).or_else(|_| self.require(first, self.namespace()))
            }
            Rule::Both(first, second) => self.check(first).and_then(|()| self.check(second)),
            Rule::Either(first, second) => self.check(first).or_else(|refusal| self.check(second).or(Err(refusal))),
        }
    }

    pub(crate) fn require(&self, capability: Capability, namespace: &str) -> Result<()> {
        self.caller.require(capability, &Resource::Namespace, namespace)
    }

    pub(crate) fn record(&self) -> Result<&Arc<JobRecord>> {
        let job = self.job();
        self.state.job(&job).ok_or_else(|| Error::not_found(format_args!("job {job}")))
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

    /// Reads the body with `read`, for which a large one may take long, and hands the context back.
    pub(crate) async fn digest<T: Send + 'static>(
        self,
        read: impl FnOnce(&Self, &mut Fields) -> Result<T> + Send + 'static,
    ) -> Result<(Self, T)> {
        let body = self.bytes().await?;
        self.lane.run(move || Fields::parse(&body)?.read(|fields| read(&self, fields)).map(|value| (self, value))).await
    }

    /// It may take long, so is not for the runtime's own threads.
    pub(crate) fn ask_scheduler<T>(&self, ask: impl FnOnce(&mut Explainer) -> T) -> T {
        self.api.0.explainer.lend(ask)
    }

    pub(crate) fn new_eval(&self) -> EvalId {
        EvalId::from_bits(self.server.random_bits())
    }

    /// Applies `command` durably, and answers with what `tell` makes of the state just after it.
    pub(crate) async fn write(
        &self,
        command: Command,
        tell: impl FnOnce(&State) -> Result<Response>,
    ) -> Result<Response> {
        if let Some(object) = crate::audit::Object::of(&command) {
            self.object.get_or_init(|| object);
        }
        let command = match self.caller.in_words().filter(|_| self.state.format() >= drover_model::Format::Two) {
            Some(author) => Command::By { author: author.into(), command: Box::new(command) },
            None => command,
        };
        let admission = Admission::prepare(&self.caller, &self.state, &command).await?;
        let state = self.server.write_if(command, |state, command| admission.check(state, command)).await?;
        Ok(with_index(tell(&state)?, state.index()))
    }

    /// A write with nothing to tell.
    pub(crate) async fn apply(&self, command: Command) -> Result<Response> {
        self.write(command, |_| done()).await
    }
}

pub(crate) fn with_index(mut response: Response, index: Index) -> Response {
    response.headers_mut().insert("x-nomad-index", HeaderValue::from(index.0));
    response
}
