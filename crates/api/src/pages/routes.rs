//! Every page, with the rule of the endpoint that shows the same. A page of lists holds only what its viewer may see.

use std::sync::LazyLock;

use axum::http::{Method, StatusCode, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use drover_model::acl::Capability::{AllocExec, Read, ReadFs, ReadJob, ReadLogs, SubmitJob};
use drover_model::acl::Resource;
use drover_protocol::secret::digest;
use drover_ui::pages::{
    alloc, editor, job, jobs, nodes, overview, search, servers, services, tokens, variables, volumes,
};
use drover_ui::{Page, PageContext, assets};

use super::{plan, session};
use crate::auth::Rule::{self, Alloc, AnyNamespace, AnyToken, Both, Namespace, On, Open, Variable, WithTokens};
use crate::context::{AgentContext, Context};
use crate::error::{Error, Result};
use crate::http::answer::{Answer, Html};
use crate::route::{self, Route, local, read, view, write};

type Render = fn(&Context) -> Result<Html>;

const JOB: Rule = Namespace(ReadJob);
const ALLOC: Rule = Alloc(ReadJob);
const LOGS: Rule = Both(&ALLOC, &Alloc(ReadLogs));
const FILES: Rule = Both(&ALLOC, &Alloc(ReadFs));
const EXEC: Rule = Both(&ALLOC, &Alloc(AllocExec));
const NODES: Rule = On(Resource::Node, Read);

const JOB_OVERVIEW: Render = |cx| show(cx, |ui| Ok(job::overview(ui, cx.job()?)));
const JOB_VERSIONS: Render = |cx| show(cx, |ui| Ok(job::versions::show(ui, cx.job()?)));
const JOB_WHY: Render = |cx| show(cx, |ui| Ok(job::why::show(ui, cx.job()?)));
const TOKENS: Render = |cx| show(cx, |ui| Ok(tokens::list(ui)));

#[rustfmt::skip]
pub(crate) static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| {
    vec![
        page("/ui", AnyToken, |cx| show(cx, |ui| Ok(overview::show(ui)))),
        page("/ui/search", AnyToken, |cx| show(cx, |ui| Ok(search::show(ui)))),

        page("/ui/jobs", AnyToken, |cx| show(cx, |ui| Ok(jobs::list(ui)))),
        page("/ui/jobs/{job}", JOB, JOB_OVERVIEW),
        page("/ui/jobs/{job}/why", JOB, JOB_WHY),
        page("/ui/jobs/{job}/versions", JOB, JOB_VERSIONS),
        page("/ui/jobs/{job}/definition", JOB, |cx| show(cx, |ui| Ok(job::source(ui, cx.job()?)))),
        page("/ui/jobs/{job}/edit", JOB, |cx| show(cx, |_| Ok(editor::edit(cx.job()?)))),
        page("/ui/run", AnyNamespace(SubmitJob), |cx| show(cx, |ui| Ok(editor::new(ui)))),
        read(Method::PUT, "/ui/plan", AnyNamespace(SubmitJob), plan::plan),

        page("/ui/allocations/{alloc}", ALLOC, |cx| show(cx, |ui| Ok(alloc::overview(ui, cx.alloc()?)))),
        page("/ui/allocations/{alloc}/logs", LOGS, |cx| show(cx, |ui| Ok(alloc::logs(ui, cx.alloc()?)))),
        page("/ui/allocations/{alloc}/fs", FILES, |cx| show(cx, |ui| Ok(alloc::files(ui, cx.alloc()?)))),
        page("/ui/allocations/{alloc}/exec", EXEC, |cx| show(cx, |ui| Ok(alloc::terminal(ui, cx.alloc()?)))),

        page("/ui/clients", NODES, |cx| show(cx, |ui| Ok(nodes::list(ui)))),
        page("/ui/clients/{node}", NODES, |cx| show(cx, |ui| Ok(nodes::show(ui, cx.node()?)))),
        page("/ui/servers", NODES, |cx| show(cx, |ui| Ok(servers::list(ui, &members(cx))))),
        page("/ui/volumes", AnyToken, |cx| show(cx, |ui| Ok(volumes::list(ui)))),
        page("/ui/services", AnyToken, |cx| show(cx, |ui| Ok(services::list(ui)))),
        page("/ui/services/{name}", JOB, |cx| show(cx, |ui| Ok(services::show(ui, cx.namespace(), &cx.subject)))),
        page("/ui/variables", AnyToken, |cx| show(cx, |ui| Ok(variables::list(ui)))),
        page("/ui/variables/var/{path}", Variable(Read), variable),
        page("/ui/tokens", AnyToken, TOKENS),

        // Nomad's names for some of the above.
        page("/ui/jobs/{job}/allocations", JOB, JOB_OVERVIEW),
        page("/ui/jobs/{job}/deployments", JOB, JOB_VERSIONS),
        page("/ui/jobs/{job}/evaluations", JOB, JOB_WHY),
        page("/ui/settings/tokens", AnyToken, TOKENS),

        write(Method::PUT, "/ui/session", WithTokens(&Open), session::sign_in),
        write(Method::DELETE, "/ui/session", WithTokens(&Open), session::sign_out),
        local("/ui/sign-in", Open, sign_in),
        local("/ui/assets/{name}", Open, asset),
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
    view(path, rule, |cx| cx.state.index(), render)
}

fn show(cx: &Context, page: impl FnOnce(&PageContext) -> Result<Page>) -> Result<Html> {
    let branding = cx.provenance.branding.as_deref().cloned().unwrap_or_default();
    cx.agent.cluster_summary.with(|summary| {
        summary.follow(&cx.state);
        summary.set_quarantine(cx.server.quarantine());
        let ui = PageContext {
            state: &cx.state,
            summary,
            now: cx.server.now(),
            viewer: &cx.caller,
            acl_enabled: cx.agent.config.tokens,
            parameters: cx.parameters(),
        };
        Ok(Html::new(page(&ui)?.framed(&ui, &branding)))
    })
}

fn members(cx: &Context) -> Vec<servers::Server> {
    let describe = |drover_server::MemberStatus { id, member, voter, leader }| servers::Server {
        name: member.name,
        address: member.address,
        datacenter: member.datacenter,
        build: member.build,
        is_leader: leader,
        is_voter: voter,
        is_alive: cx.server.is_answering(id),
    };
    let mut servers: Vec<_> = cx.server.members().into_iter().map(describe).collect();
    servers.sort_by(|a, b| a.name.cmp(&b.name));
    servers
}

fn variable(cx: &Context) -> Result<Html> {
    let key = cx.variable_key();
    show(cx, |ui| Ok(variables::show(ui, &key, cx.found("variable", cx.state.variable(&key))?)))
}

fn sign_in(_: &AgentContext) -> Result<Html> {
    Ok(Html::new(drover_ui::sign_in(None)))
}

/// A browser caches an asset, and asks by its `ETag` each time whether it is still the same.
fn asset(cx: &AgentContext) -> Result<Html> {
    let asset = assets::named(&cx.subject).ok_or_else(|| Error::not_found(cx.head.uri.path()))?;
    let tag = format!("\"{}\"", BASE64_STANDARD.encode(&digest(asset.text.as_bytes()).0[..12]));
    let headers =
        [(header::CONTENT_TYPE, asset.content_type()), (header::CACHE_CONTROL, "no-cache"), (header::ETAG, &tag)];
    let is_cached = cx.head.headers.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag);
    Ok(if is_cached {
        Answer::unchecked((StatusCode::NOT_MODIFIED, headers))
    } else {
        Answer::unchecked((headers, asset.text))
    })
}
