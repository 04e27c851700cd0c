//! What a route is made of, and how a path finds one.

use axum::http::{Method, StatusCode};
use axum::response::Response;
use drover_model::Index;
use futures_util::future::BoxFuture;
use percent_encoding::percent_decode_str;

use crate::Api;
use crate::caller::Scope;
use crate::context::{Context, Rule};
use crate::error::{Error, Result};
use crate::request::Request;

/// Endpoints that take a body and change nothing.
const ONLY_READING: [&str; 6] =
    ["/ui/plan", "/v1/jobs/parse", "/v1/validate/job", "/v1/job/{job}/plan", "/v1/search", "/v1/search/fuzzy"];
/// Endpoints that are reached with `GET`, and do more than tell.
const MORE_THAN_READING: [&str; 6] = [
    "/v1/client/allocation/{alloc}/exec",
    "/v1/client/allocation/{alloc}/gc",
    "/v1/client/gc",
    "/v1/job/{job}/action",
    "/v1/operator/snapshot",
    "/v1/volume/host/{id}/export",
];

/// An endpoint. It cannot be made without a rule, which is checked before its handler runs.
pub(crate) struct Route {
    /// `PUT` stands for `POST` too, and `GET` for `HEAD`.
    pub method: Method,
    /// It may have one `{subject}`. A `{job}` or `{path}` may hold a slash, a `{name/id}` must, and no other may.
    pub path: &'static str,
    pub rule: Rule,
    pub handler: Handler,
    pub place: Place,
    /// Whether its body is too large to keep, so is passed on as it comes.
    pub is_upload: bool,
    /// `path`, split at its braces.
    around_subject: Option<[&'static str; 3]>,
}

/// Where a request is answered.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    /// Unless it is a view, and asks for `stale`.
    Leader,
    /// On the server that is asked, or on any if a client is.
    AnyServer,
    /// On the server that is asked. A client refuses it.
    ThisServer,
    /// On the server that is asked, if it is about that one, and otherwise on the leader.
    NamedAgent,
}

pub(crate) type Render = fn(&Context) -> Result<Response>;
/// The index of the latest change to what a [`Render`] shows. It runs on every write, so must be quick.
pub(crate) type Changed = fn(&Context) -> Index;

pub(crate) enum Handler {
    /// A blocking query: a function of the state.
    View(Changed, Render),
    Action(Box<dyn Fn(Context) -> BoxFuture<'static, Result<Response>> + Send + Sync>),
    /// Answered by the agent that is asked, about itself.
    Agent(fn(&Api, &Request) -> Result<Response>),
    /// Likewise, but it takes a while, and keeps to the namespaces whose jobs the caller may list.
    Measure(fn(Api, std::sync::Arc<Request>, Scope) -> BoxFuture<'static, Result<Response>>),
}

impl Route {
    pub(crate) fn new(method: Method, path: &'static str, rule: Rule, handler: Handler) -> Self {
        let around_subject = path.split(['{', '}']).collect::<Vec<_>>().try_into().ok();
        Self { method, path, rule, handler, place: Place::Leader, is_upload: false, around_subject }
    }

    pub(crate) fn at(self, place: Place) -> Self {
        Self { place, ..self }
    }

    pub(crate) fn with_upload(self) -> Self {
        Self { is_upload: true, ..self }
    }

    pub(crate) fn changes_something(&self) -> bool {
        if self.method == Method::GET {
            MORE_THAN_READING.contains(&self.path)
        } else {
            !ONLY_READING.contains(&self.path)
        }
    }

    /// How much of `path` is spelt out before and after its subject, and the text of that.
    fn fit<'a>(&self, path: &'a str) -> Option<((usize, usize), &'a str)> {
        let Some([before, name, after]) = self.around_subject else {
            return (self.path == path).then_some(((usize::MAX, 0), ""));
        };
        let subject = path.strip_prefix(before)?.strip_suffix(after)?;
        (!subject.is_empty() && (matches!(name, "job" | "path") || subject.contains('/') == name.contains('/')))
            .then_some(((before.len(), after.len()), subject))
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
