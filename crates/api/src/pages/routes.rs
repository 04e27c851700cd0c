//! Every page, with the rule of the endpoint that tells the same. A page of lists holds only what its viewer may see.

use std::sync::LazyLock;

use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use drover_model::acl::Capability::{AllocExec, Read, ReadFs, ReadJob, ReadLogs, SubmitJob};
use drover_model::acl::Resource;
use drover_protocol::secret::digest;
use drover_ui::pages::{
    alloc, editor, job, jobs, nodes, overview, search, servers, services, tokens, variables, volumes,
};
use drover_ui::{Page, PageContext, assets};

use super::{html, plan, session};
use crate::Api;
use crate::context::Context;
use crate::context::Rule::{self, Alloc, AnyToken, Both, JobInBody, Namespace, On, Open, Variable, WithTokens};
use crate::endpoints::action;
use crate::error::{Error, Result};
use crate::request::Request;
use crate::route::{self, Handler, Render, Route};

const JOB: Rule = Namespace(ReadJob);
const ALLOC: Rule = Alloc(ReadJob);
const LOGS: Rule = Both(&ALLOC, &Alloc(ReadLogs));
const FILES: Rule = Both(&ALLOC, &Alloc(ReadFs));
const EXEC: Rule = Both(&ALLOC, &Alloc(AllocExec));
const NODES: Rule = On(Resource::Node, Read);

const JOB_OVERVIEW: Render = |cx| show(cx, |visit| Ok(job::overview(visit, cx.record()?)));
const JOB_VERSIONS: Render = |cx| show(cx, |visit| Ok(job::versions::show(visit, cx.record()?)));
const JOB_WHY: Render = |cx| show(cx, |visit| Ok(job::why::show(visit, cx.record()?)));
const TOKENS: Render = |cx| show(cx, |visit| Ok(tokens::list(visit)));

#[rustfmt::skip]
pub(crate) static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| {
    vec![
        page("/ui", AnyToken, |cx| show(cx, |visit| Ok(overview::show(visit)))),
        page("/ui/search", AnyToken, |cx| show(cx, |visit| Ok(search::show(visit)))),

        page("/ui/jobs", AnyToken, |cx| show(cx, |visit| Ok(jobs::list(visit)))),
        page("/ui/jobs/{job}", JOB, JOB_OVERVIEW),
        page("/ui/jobs/{job}/why", JOB, JOB_WHY),
        page("/ui/jobs/{job}/versions", JOB, JOB_VERSIONS),
        page("/ui/jobs/{job}/definition", JOB, |cx| show(cx, |visit| Ok(job::source(visit, cx.record()?)))),
        page("/ui/jobs/{job}/edit", JOB, |cx| show(cx, |_| Ok(editor::edit(cx.record()?)))),
        page("/ui/run", JobInBody(SubmitJob), |cx| show(cx, |visit| Ok(editor::new(visit)))),
        action(Method::PUT, "/ui/plan", JobInBody(SubmitJob), plan::plan),

        page("/ui/allocations/{alloc}", ALLOC, |cx| show(cx, |visit| Ok(alloc::overview(visit, cx.alloc()?)))),
        page("/ui/allocations/{alloc}/logs", LOGS, |cx| show(cx, |visit| Ok(alloc::logs(visit, cx.alloc()?)))),
        page("/ui/allocations/{alloc}/fs", FILES, |cx| show(cx, |visit| Ok(alloc::files(visit, cx.alloc()?)))),
        page("/ui/allocations/{alloc}/exec", EXEC, |cx| show(cx, |visit| Ok(alloc::terminal(visit, cx.alloc()?)))),

        page("/ui/clients", NODES, |cx| show(cx, |visit| Ok(nodes::list(visit)))),
        page("/ui/clients/{node}", NODES, |cx| show(cx, |visit| Ok(nodes::show(visit, cx.node()?)))),
        page("/ui/servers", NODES, |cx| show(cx, |visit| Ok(servers::list(visit, &members(cx))))),
        page("/ui/volumes", AnyToken, |cx| show(cx, |visit| Ok(volumes::list(visit)))),
        page("/ui/services", AnyToken, |cx| show(cx, |visit| Ok(services::list(visit)))),
        page("/ui/services/{name}", JOB, |cx| show(cx, |visit| Ok(services::show(visit, cx.namespace(), &cx.subject)))),
        page("/ui/variables", AnyToken, |cx| show(cx, |visit| Ok(variables::list(visit)))),
        page("/ui/variables/var/{path}", Variable(Read), variable),
        page("/ui/tokens", AnyToken, TOKENS),

        // Nomad's names for some of the above.
        page("/ui/jobs/{job}/allocations", JOB, JOB_OVERVIEW),
        page("/ui/jobs/{job}/deployments", JOB, JOB_VERSIONS),
        page("/ui/jobs/{job}/evaluations", JOB, JOB_WHY),
        page("/ui/settings/tokens", AnyToken, TOKENS),

        action(Method::PUT, "/ui/session", WithTokens(&Open), session::sign_in),
        action(Method::DELETE, "/ui/session", WithTokens(&Open), session::sign_out),
        Route::new(Method::GET, "/ui/sign-in", Open, Handler::Agent(|_, _| Ok(html(drover_ui::sign_in(None))))),
        Route::new(Method::GET, "/ui/assets/{name}", Open, Handler::Agent(asset)),
    ]
});

pub(crate) fn find(method: &Method, path: &str) -> Result<(&'static Route, String)> {
    route::find(&ROUTES, method, path).map_err(|error| match error.status {
        StatusCode::NOT_IMPLEMENTED => Error::not_found(format_args!("page {path}")),
        _ => error,
    })
}

/// Any change may show in the frame, so any ends the wait of a page that is open.
fn page(path: &'static str, rule: Rule, render: Render) -> Route {
    Route::new(Method::GET, path, rule, Handler::View(|cx| cx.state.index(), render))
}

fn show(cx: &Context, page: impl FnOnce(&PageContext) -> Result<Page>) -> Result<Response> {
    let look = cx.provenance.look.as_deref().cloned().unwrap_or_default();
    cx.api.0.census.with(|census| {
        census.follow(&cx.state);
        let (state, viewer, tokens) = (&*cx.state, &cx.caller, cx.api.0.config.tokens);
        let visit = PageContext { state, census, now: cx.server.now(), viewer, tokens, parameters: cx.parameters() };
        Ok(html(page(&visit)?.framed(&visit, &look)))
    })
}

fn members(cx: &Context) -> Vec<servers::Server> {
    let describe = |drover_server::MemberStatus { id, member, voter, leader }| servers::Server {
        name: member.name,
        address: member.address,
        datacenter: member.datacenter,
        build: member.build,
        leads: leader,
        votes: voter,
        answers: cx.server.is_answering(id),
    };
    let mut servers: Vec<_> = cx.server.members().into_iter().map(describe).collect();
    servers.sort_by(|a, b| a.name.cmp(&b.name));
    servers
}

fn variable(cx: &Context) -> Result<Response> {
    let key = cx.variable_key();
    show(cx, |visit| Ok(variables::show(visit, &key, cx.found("variable", cx.state.variable(&key))?)))
}

/// A browser keeps it, and asks each time whether it is still the same.
fn asset(_: &Api, request: &Request) -> Result<Response> {
    let asset = assets::named(&request.subject).ok_or_else(|| Error::not_found(request.head.uri.path()))?;
    let tag = format!("\"{}\"", BASE64_STANDARD.encode(&digest(asset.text.as_bytes()).0[..12]));
    let headers =
        [(header::CONTENT_TYPE, asset.content_type()), (header::CACHE_CONTROL, "no-cache"), (header::ETAG, &tag)];
    Ok(match request.head.headers.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, asset.text).into_response(),
    })
}
