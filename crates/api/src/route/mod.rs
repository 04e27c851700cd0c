//! What a route is made of, and how a path finds one.

mod handler;
pub(crate) mod input;
pub(crate) mod openapi;

use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use percent_encoding::percent_decode_str;

use self::handler::{AsyncHandler, Signature, SyncHandler};
use self::input::{Input, Query, Readable, Source};
use crate::agent::Agent;
use crate::auth::{Rule, Scope};
use crate::context::{AgentContext, Context};
use crate::error::{Error, Result};
use crate::http::Request;
use crate::http::answer::{Answer, AnswerKind, Content};
use crate::query::Changed;

/// An endpoint. It cannot be made without a rule, which is checked before its handler runs.
pub(crate) struct Route {
    /// `PUT` stands for `POST` too, and `GET` for `HEAD`.
    pub method: Method,
    /// The path may have one `{subject}`. A `{job}` or `{path}` may hold a slash, a `{name/id}` must, and no other may.
    pub path: &'static str,
    pub rule: Rule,
    /// Whether the route changes something, runs a command or hands out bulk data, whatever its method. Such a request
    /// is audited, and does its slow work on the threads for writes.
    pub writes: bool,
    pub answered_by: AnsweredBy,
    pub handler: Handler,
    pub signature: Signature,
    /// `path`, split at its braces.
    around_subject: Option<[&'static str; 3]>,
}

/// Which server runs a route's handler.
#[derive(Clone, Copy)]
pub(crate) enum AnsweredBy {
    /// The leader, or any server for a view that is asked with `stale`.
    Leader,
    /// The server that is asked, or any server if a client is asked.
    AnyServer,
    /// The server that is asked. A client refuses the request.
    ThisServer,
    /// The server that is asked if the request passes this test, and otherwise the leader.
    ThisServerIf(fn(&Agent, &Request) -> bool),
}

type ResponseFuture = BoxFuture<'static, Result<Response>>;
type SyncFn<C> = Box<dyn Fn(&C) -> Result<Response> + Send + Sync>;

pub(crate) enum Handler {
    /// A function of the state, and so a blocking query.
    View(Changed, SyncFn<Context>),
    Action(Box<dyn Fn(Context) -> ResponseFuture + Send + Sync>),
    /// Answered by the agent that is asked, about itself.
    Local(SyncFn<AgentContext>),
    /// Like `Local`, but it keeps to the namespaces whose jobs the caller may list, which only a server can tell.
    LocalScoped(Box<dyn Fn(AgentContext, Scope) -> ResponseFuture + Send + Sync>),
}

/// A blocking query.
pub(crate) fn view<I, H: SyncHandler<Context, I>>(
    path: &'static str,
    rule: Rule,
    changed: Changed,
    handler: H,
) -> Route {
    Route::new(Method::GET, path, rule, Handler::View(changed, Box::new(move |cx| handler.call(cx))), H::SIGNATURE)
}

/// A route that changes nothing, and is no blocking query.
pub(crate) fn read<I, H: AsyncHandler<I>>(method: Method, path: &'static str, rule: Rule, handler: H) -> Route {
    Route::new(method, path, rule, Handler::Action(Box::new(move |cx| handler.call(cx))), H::SIGNATURE)
}

/// A route that [writes](Route::writes).
pub(crate) fn write<I, H: AsyncHandler<I>>(method: Method, path: &'static str, rule: Rule, handler: H) -> Route {
    read(method, path, rule, handler).counted_as_write()
}

/// A [`Handler::Local`] route.
pub(crate) fn local<I, H: SyncHandler<AgentContext, I>>(path: &'static str, rule: Rule, handler: H) -> Route {
    Route::new(Method::GET, path, rule, Handler::Local(Box::new(move |cx| handler.call(cx))), H::SIGNATURE)
}

/// A [`Handler::LocalScoped`] route.
pub(crate) fn local_scoped<Q: Readable, K: AnswerKind, F>(
    path: &'static str,
    rule: Rule,
    handler: fn(AgentContext, Scope, Query<Q>) -> F,
) -> Route
where
    F: Future<Output = Result<Answer<K>>> + Send + 'static,
{
    let call = move |cx: AgentContext, scope| -> ResponseFuture {
        Box::pin(async move {
            let query = Query::of(&cx)?;
            handler(cx, scope, query).await.map(IntoResponse::into_response)
        })
    };
    let signature = Signature { inputs: const { &[Query::<Q>::SOURCE] }, finishes_check: false, answer: K::CONTENT };
    Route::new(Method::GET, path, rule, Handler::LocalScoped(Box::new(call)), signature)
}

impl Route {
    fn new(method: Method, path: &'static str, rule: Rule, handler: Handler, signature: Signature) -> Self {
        assert_eq!(
            rule.deferred().is_some(),
            signature.finishes_check,
            "{method} {path}: a rule about the body and an `Unchecked` input go together"
        );
        let around_subject = path.split(['{', '}']).collect::<Vec<_>>().try_into().ok();
        Self { method, path, rule, writes: false, answered_by: AnsweredBy::Leader, handler, signature, around_subject }
    }

    pub(crate) fn counted_as_write(self) -> Self {
        Self { writes: true, ..self }
    }

    pub(crate) fn answered_by(self, answered_by: AnsweredBy) -> Self {
        Self { answered_by, ..self }
    }

    pub(crate) fn is_upload(&self) -> bool {
        self.signature.inputs.iter().any(|input| matches!(input, Source::Upload))
    }

    pub(crate) fn is_websocket(&self) -> bool {
        matches!(self.signature.answer, Content::Websocket { .. })
    }

    /// If `path` fits the route: how many of its bytes are literal before and after the subject, and the subject.
    fn fit<'a>(&self, path: &'a str) -> Option<((usize, usize), &'a str)> {
        let Some([before, name, after]) = self.around_subject else {
            return (self.path == path).then_some(((usize::MAX, 0), ""));
        };
        let subject = path.strip_prefix(before)?.strip_suffix(after)?;
        let slashes_fit = matches!(name, "job" | "path") || subject.contains('/') == name.contains('/');
        (!subject.is_empty() && slashes_fit).then_some(((before.len(), after.len()), subject))
    }
}

/// The route whose path spells out most of `path`, and the decoded subject.
pub(crate) fn find<'a>(routes: &'a [Route], method: &Method, path: &str) -> Result<(&'a Route, String)> {
    let method = match *method {
        Method::POST => &Method::PUT,
        Method::HEAD => &Method::GET,
        _ => method,
    };
    let best = routes.iter().filter_map(|route| Some((route.fit(path)?, route.path))).max_by_key(|((fit, _), _)| *fit);
    let Some(((_, subject), pattern)) = best else {
        return Err(Error::unsupported(format_args!("the endpoint {path}")));
    };
    let route = routes.iter().find(|route| route.path == pattern && route.method == method);
    let route = route.ok_or_else(|| {
        Error::new(StatusCode::METHOD_NOT_ALLOWED, format_args!("drover does not support {method} on {pattern}"))
    })?;
    let subject = percent_decode_str(subject).decode_utf8().map_err(|_| Error::invalid("the path is not UTF-8"))?;
    Ok((route, subject.into_owned()))
}

#[cfg(test)]
mod tests {
    use drover_wire::node::NodePoolRequest;

    use super::*;
    use crate::http::answer::Empty;

    #[test]
    #[should_panic(expected = "go together")]
    fn a_route_cannot_leave_its_rule_unfinished() {
        async fn forgetful(_: Context, _: input::Body<NodePoolRequest>) -> Result<Empty> {
            Ok(Empty::ok())
        }
        write(Method::PUT, "/v1/node/pool", Rule::PoolInBody, forgetful);
    }
}
