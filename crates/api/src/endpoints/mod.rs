//! Every endpoint, with the rule that says who may call it.

mod actions;
mod agent;
mod allocs;
mod calls;
mod deployments;
mod drains;
mod evals;
mod events;
pub(crate) mod exec;
mod files;
pub(crate) mod fleet;
mod fuzzy;
mod introductions;
mod jobs;
mod keyring;
mod launches;
pub(crate) mod monitor;
mod names;
mod namespaces;
mod nodes;
mod openapi;
mod operator;
mod policies;
mod pools;
mod rehearsal;
mod scaling;
mod search;
mod services;
mod stats;
mod submit;
mod tags;
pub(crate) mod tokens;
mod usage;
mod variables;
mod volumes;

use std::sync::LazyLock;

use axum::http::Method;
use axum::response::Response;
use drover_model::acl::Capability::*;
use drover_model::acl::Resource::{Agent, Node, NodePool, Operator};
use drover_state::Table;

use crate::context::Context;
use crate::context::Rule::{self, *};
use crate::error::Result;
use crate::route::{self, Changed, Handler, Place, Render, Route};

pub(crate) static ROUTES: LazyLock<Vec<Route>> =
    LazyLock::new(|| [work(), machines(), cluster(), signals(), access(), secrets()].into_iter().flatten().collect());

pub(crate) fn find(method: &Method, path: &str) -> Result<(&'static Route, String)> {
    if crate::pages::is_ours(path) {
        return crate::pages::find(method, path);
    }
    match fleet::below_prefix(path) {
        Some(rest) => fleet::find(method, rest),
        None => route::find(&ROUTES, method, path).map_err(|refusal| refusal.with_advice(method, path)),
    }
}

fn view(path: &'static str, rule: Rule, changed: Changed, render: Render) -> Route {
    Route::new(Method::GET, path, rule, Handler::View(changed, render))
}

pub(crate) fn action<F>(method: Method, path: &'static str, rule: Rule, act: fn(Context) -> F) -> Route
where
    F: Future<Output = Result<Response>> + Send + 'static,
{
    Route::new(method, path, rule, Handler::Action(Box::new(move |cx| Box::pin(act(cx)))))
}

const GET: Method = Method::GET;
const PUT: Method = Method::PUT;
const DELETE: Method = Method::DELETE;

const ANYTHING: Changed = |cx| cx.state.index();
const JOBS: Changed = |cx| cx.state.modified(Table::Jobs);
const ALLOCS: Changed = |cx| cx.state.modified(Table::Allocs);
const EVALS: Changed = |cx| cx.state.modified(Table::Evals);
const DEPLOYMENTS: Changed = |cx| cx.state.modified(Table::Deployments);
const NODES: Changed = |cx| cx.state.modified(Table::Nodes);
const SERVICES: Changed = |cx| cx.state.modified(Table::Services);
const POOLS: Changed = |cx| cx.state.modified(Table::Pools);
const SCALING: Changed = |cx| cx.state.modified(Table::ScalingPolicies);
const SCHEDULER: Changed = |cx| cx.state.modified(Table::SchedulerConfig);
const NAMESPACES: Changed = |cx| cx.state.modified(Table::Namespaces);
const ACCESS: Changed = |cx| cx.state.modified(Table::Access);

#[rustfmt::skip]
fn work() -> Vec<Route> {
    vec![
        view("/v1/jobs", Namespaces(ListJobs), JOBS, jobs::list),
        action(PUT, "/v1/jobs", JobInBody(SubmitJob), submit::register),
        action(PUT, "/v1/jobs/parse", Namespace(ParseJob), submit::parse),
        action(PUT, "/v1/validate/job", JobInBody(ReadJob), submit::validate),
        view("/v1/job/{job}", Namespace(ReadJob), jobs::changed, jobs::read),
        action(PUT, "/v1/job/{job}", JobInBody(SubmitJob), submit::register),
        action(DELETE, "/v1/job/{job}", Namespace(SubmitJob), submit::stop),
        action(PUT, "/v1/job/{job}/plan", JobInBody(SubmitJob), submit::plan),
        action(PUT, "/v1/job/{job}/evaluate", Namespace(SubmitJob), submit::evaluate),
        action(PUT, "/v1/job/{job}/dispatch", Namespace(DispatchJob), launches::dispatch),
        action(PUT, "/v1/job/{job}/dispatch/payload", Namespace(DispatchJob), launches::dispatch_payload),
        action(PUT, "/v1/job/{job}/periodic/force", Either(&Namespace(SubmitJob), &Namespace(DispatchJob)), launches::force),
        view("/v1/job/{job}/launches", Namespace(ReadJob), jobs::changed, launches::list),
        view("/v1/job/{job}/summary", Namespace(ReadJob), jobs::changed, jobs::summary),
        view("/v1/job/{job}/versions", Namespace(ReadJob), jobs::changed, jobs::versions),
        view("/v1/job/{job}/submission", Namespace(ReadJob), jobs::changed, jobs::submission),
        view("/v1/job/{job}/allocations", Namespace(ReadJob), jobs::changed, jobs::allocs),
        view("/v1/job/{job}/evaluations", Namespace(ReadJob), jobs::changed, jobs::evals),
        view("/v1/job/{job}/deployment", Namespace(ReadJob), jobs::changed, deployments::latest_of_job),
        view("/v1/job/{job}/deployments", Namespace(ReadJob), jobs::changed, deployments::of_job),
        action(PUT, "/v1/job/{job}/revert", Namespace(SubmitJob), deployments::revert),
        action(PUT, "/v1/job/{job}/stable", Namespace(SubmitJob), deployments::set_stable),
        view("/v1/job/{job}/why", Namespace(ReadJob), jobs::changed, jobs::why),

        action(PUT, "/v1/job/{job}/start", Namespace(SubmitJob), submit::start),
        action(PUT, "/v1/job/{job/versions/tag}/tag", Namespace(SubmitJob), tags::apply),
        action(DELETE, "/v1/job/{job/versions/tag}/tag", Namespace(SubmitJob), tags::unset),
        view("/v1/job/{job}/actions", Namespace(ReadJob), jobs::changed, actions::list),
        action(GET, "/v1/job/{job}/action", Namespace(AllocExec), actions::run),

        view("/v1/job/{job}/scale", NamespaceEither(ReadJobScaling, ReadJob), jobs::changed, scaling::status),
        action(PUT, "/v1/job/{job}/scale", NamespaceEither(ScaleJob, SubmitJob), scaling::scale),
        view("/v1/scaling/policies", Namespaces(ListScalingPolicies), SCALING, scaling::list),
        view("/v1/scaling/policy/{policy}", Policy(ReadScalingPolicy), scaling::changed, scaling::read),

        view("/v1/allocations", Namespaces(ReadJob), ALLOCS, allocs::list),
        view("/v1/allocation/{alloc}", Alloc(ReadJob), allocs::changed, allocs::read),
        action(PUT, "/v1/allocation/{alloc}/stop", Alloc(AllocLifecycle), allocs::stop),
        action(PUT, "/v1/client/allocation/{alloc}/signal", Alloc(AllocLifecycle), calls::signal),
        action(PUT, "/v1/client/allocation/{alloc}/restart", Alloc(AllocLifecycle), calls::restart),
        action(GET, "/v1/client/allocation/{alloc}/stats", Alloc(ReadJob), stats::read),
        action(GET, "/v1/client/allocation/{alloc}/gc", Alloc(SubmitJob), calls::collect_alloc),
        action(GET, "/v1/client/allocation/{alloc}/exec", Alloc(AllocExec), exec::exec),
        action(GET, "/v1/client/fs/logs/{alloc}", Alloc(ReadLogs), files::logs),
        action(GET, "/v1/client/fs/ls/{alloc}", Alloc(ReadFs), files::list),
        action(GET, "/v1/client/fs/stat/{alloc}", Alloc(ReadFs), files::stat),
        action(GET, "/v1/client/fs/cat/{alloc}", Alloc(ReadFs), files::read),
        action(GET, "/v1/client/fs/readat/{alloc}", Alloc(ReadFs), files::read),
        action(GET, "/v1/client/fs/stream/{alloc}", Alloc(ReadFs), files::stream),

        view("/v1/evaluations", Namespaces(ReadJob), EVALS, evals::list),
        view("/v1/evaluations/count", Namespaces(ReadJob), EVALS, evals::count),
        view("/v1/evaluation/{eval}", Eval(ReadJob), evals::changed, evals::read),
        view("/v1/evaluation/{eval}/allocations", Eval(ReadJob), evals::allocs_changed, evals::allocs),

        view("/v1/deployments", Namespaces(ReadJob), DEPLOYMENTS, deployments::list),
        view("/v1/deployment/{deployment}", Deployment(ReadJob), deployments::changed, deployments::read),
        view("/v1/deployment/allocations/{deployment}", Deployment(ReadJob), deployments::allocs_changed, deployments::allocs),
        action(PUT, "/v1/deployment/promote/{deployment}", Deployment(SubmitJob), deployments::promote),
        action(PUT, "/v1/deployment/fail/{deployment}", Deployment(SubmitJob), deployments::fail),
        action(PUT, "/v1/deployment/pause/{deployment}", Deployment(SubmitJob), deployments::pause),
        action(PUT, "/v1/deployment/allocation-health/{deployment}", Deployment(SubmitJob), deployments::set_health),

        view("/v1/services", Catalog, SERVICES, services::list),
        view("/v1/service/{name}", Catalog, services::changed, services::read),
        action(DELETE, "/v1/service/{name/id}", Namespace(SubmitJob), services::delete),
        view("/v1/job/{job}/services", Namespace(ReadJob), SERVICES, services::of_job),
        view("/v1/allocation/{alloc}/services", Alloc(ReadJob), SERVICES, services::of_alloc),
        view("/v1/allocation/{alloc}/checks", Alloc(ReadJob), allocs::changed, services::reported_checks),
        action(GET, "/v1/client/allocation/{alloc}/checks", Alloc(ReadJob), services::checks),

        action(PUT, "/v1/search", AnyToken, search::search),
        action(PUT, "/v1/search/fuzzy", AnyToken, fuzzy::search),
    ]
}

#[rustfmt::skip]
fn machines() -> Vec<Route> {
    const READ_POOL: Rule = On(NodePool, Read);
    vec![
        view("/v1/nodes", On(Node, Read), NODES, nodes::list),
        view("/v1/nodes/collected", On(Node, Read), NODES, nodes::collected),
        view("/v1/node/{node}", On(Node, Read), nodes::changed, nodes::read),
        view("/v1/node/{node}/allocations", On(Node, Read), nodes::allocs_changed, nodes::allocs),
        action(PUT, "/v1/node/{node}/eligibility", On(Node, Write), nodes::set_eligibility),
        view("/v1/node/{node}/drain", On(Node, Read), drains::changed, drains::read),
        action(PUT, "/v1/node/{node}/drain", On(Node, Write), drains::update),
        action(PUT, "/v1/node/{node}/purge", On(Node, Write), nodes::purge),
        action(GET, "/v1/client/metadata", On(Node, Read), calls::read_meta),
        action(PUT, "/v1/client/metadata", On(Node, Write), calls::apply_meta),
        action(GET, "/v1/client/gc", On(Node, Write), calls::collect_all),

        view("/v1/node/pools", AnyToken, POOLS, pools::list),
        action(PUT, "/v1/node/pools", PoolInBody, pools::put),
        action(PUT, "/v1/node/pool", PoolInBody, pools::put),
        view("/v1/node/pool/{pool}", READ_POOL, POOLS, pools::read),
        action(PUT, "/v1/node/pool/{pool}", On(NodePool, Write), pools::put),
        action(DELETE, "/v1/node/pool/{pool}", On(NodePool, Delete), pools::delete),
        view("/v1/node/pool/{pool}/nodes", Both(&READ_POOL, &On(Node, Read)), NODES, pools::nodes),
        view("/v1/node/pool/{pool}/jobs", Both(&READ_POOL, &Namespaces(ListJobs)), JOBS, pools::jobs),

        view("/v1/volumes", Namespaces(HostVolumeRead), volumes::changed, volumes::list),
        view("/v1/volumes/claims", Namespaces(HostVolumeRead), volumes::changed, volumes::claims::list),
        action(DELETE, "/v1/volumes/claim/{id}", Namespace(HostVolumeWrite), volumes::claims::delete),
        action(PUT, "/v1/volume/host/create", JobInBody(HostVolumeCreate), volumes::create::create),
        action(PUT, "/v1/volume/host/register", Both(&JobInBody(HostVolumeRegister), &On(Node, Write)), volumes::create::register),
        action(GET, "/v1/volume/host/{id}/move", Namespace(HostVolumeRead), volumes::data::read_move),
        action(PUT, "/v1/volume/host/{id}/move", Namespace(HostVolumeWrite), volumes::data::start_move),
        action(DELETE, "/v1/volume/host/{id}/move", Namespace(HostVolumeWrite), volumes::data::cancel_move),
        action(GET, "/v1/volume/host/{id}/export", Namespace(HostVolumeWrite), volumes::data::export),
        action(PUT, "/v1/volume/host/{id}/import", Namespace(HostVolumeWrite), volumes::data::import).with_upload(),
        view("/v1/volume/host/{id}", Namespace(HostVolumeRead), ANYTHING, volumes::read),
        action(DELETE, "/v1/volume/host/{id}", Namespace(HostVolumeDelete), volumes::delete),
        action(DELETE, "/v1/volume/host/{id}/delete", Namespace(HostVolumeDelete), volumes::delete),

        action(PUT, "/v1/acl/identity/client-introduction-token", On(Node, Write), introductions::create),
        view("/v1/acl/identity/client-introduction-tokens", On(Node, Write), ANYTHING, introductions::list),
        action(DELETE, "/v1/acl/identity/client-introduction-token/{id}", On(Node, Write), introductions::revoke),
    ]
}

#[rustfmt::skip]
fn cluster() -> Vec<Route> {
    vec![
        action(GET, "/v1/status/leader", Open, agent::leader).at(Place::AnyServer),
        action(GET, "/v1/status/peers", AnyToken, agent::peers).at(Place::AnyServer),
        action(GET, "/v1/regions", AnyToken, agent::regions).at(Place::AnyServer),
        Route::new(GET, "/v1/agent/health", Open, Handler::Agent(agent::health)),
        Route::new(GET, "/v1/agent/self", On(Agent, Read), Handler::Agent(agent::describe)),
        Route::new(GET, "/v1/agent/servers", On(Agent, Read), Handler::Agent(agent::servers)),
        Route::new(GET, "/v1/openapi.json", AnyToken, Handler::Agent(openapi::serve)),
        action(GET, "/v1/agent/ca", Open, agent::authority).at(Place::AnyServer),
        action(GET, "/v1/agent/members", On(Node, Read), agent::members).at(Place::AnyServer),
        action(PUT, "/v1/agent/join", Founding(&On(Agent, Write)), agent::join).at(Place::ThisServer),
        action(PUT, "/v1/agent/force-leave", On(Agent, Write), agent::force_leave),

        view("/v1/operator/scheduler/configuration", On(Operator, Read), SCHEDULER, operator::scheduler),
        action(PUT, "/v1/operator/scheduler/configuration", On(Operator, Write), operator::set_scheduler),
        action(GET, "/v1/operator/autopilot/health", On(Operator, Read), operator::health),
        view("/v1/operator/raft/configuration", Management, ANYTHING, operator::raft_configuration),
        action(DELETE, "/v1/operator/raft/peer", Management, operator::remove_peer),
        action(PUT, "/v1/operator/raft/transfer-leadership", Management, operator::transfer_leadership),
        view("/v1/operator/snapshot", Management, ANYTHING, operator::save_snapshot),
        action(PUT, "/v1/operator/snapshot", Management, operator::restore_snapshot).with_upload(),
        action(PUT, "/v1/operator/authority/rotate", Management, operator::rotate_authority),
        action(PUT, "/v1/system/gc", Management, operator::collect_garbage),
        action(PUT, "/v1/system/reconcile/summaries", Management, operator::reconcile_summaries),
    ]
}

#[rustfmt::skip]
fn signals() -> Vec<Route> {
    vec![
        action(GET, "/v1/event/stream", AnyToken, events::stream),
        Route::new(GET, "/v1/metrics", On(Agent, Read), Handler::Measure(|api, request, scope| Box::pin(crate::metrics::read(api, request, scope)))),
        action(GET, "/v1/agent/monitor", Both(&On(Agent, Read), &Everywhere(ListJobs)), monitor::monitor).at(Place::NamedAgent),
        action(GET, "/v1/client/stats", On(Node, Read), usage::of_host),
        action(GET, "/v1/usage", Namespaces(ReadJob), usage::of_cluster),
    ]
}

#[rustfmt::skip]
fn access() -> Vec<Route> {
    const HOLDER: Rule = WithTokens(&AnyToken);
    const MANAGER: Rule = WithTokens(&Management);
    vec![
        view("/v1/namespaces", AnyToken, NAMESPACES, namespaces::list),
        action(PUT, "/v1/namespace", Management, namespaces::put),
        view("/v1/namespace/{name}", AnyToken, NAMESPACES, namespaces::read),
        action(PUT, "/v1/namespace/{name}", Management, namespaces::put),
        action(DELETE, "/v1/namespace/{name}", Management, namespaces::delete),

        action(PUT, "/v1/acl/bootstrap", WithTokens(&ServersMachine), tokens::bootstrap),
        view("/v1/acl/tokens", MANAGER, ACCESS, tokens::list),
        action(PUT, "/v1/acl/token", MANAGER, tokens::create),
        action(PUT, "/v1/acl/token/onetime", HOLDER, crate::pages::session::one_time_token),
        view("/v1/acl/token/self", HOLDER, ACCESS, tokens::own),
        view("/v1/acl/token/{token}", HOLDER, ACCESS, tokens::read),
        action(PUT, "/v1/acl/token/{token}", MANAGER, tokens::update),
        action(DELETE, "/v1/acl/token/{token}", MANAGER, tokens::delete),

        view("/v1/acl/policies", HOLDER, ACCESS, policies::list),
        view("/v1/acl/policy/self", HOLDER, ACCESS, policies::own),
        view("/v1/acl/policy/{name}", HOLDER, ACCESS, policies::read),
        action(PUT, "/v1/acl/policy/{name}", MANAGER, policies::put),
        action(DELETE, "/v1/acl/policy/{name}", MANAGER, policies::delete),

        view("/v1/acl/roles", HOLDER, ACCESS, policies::list_roles),
        action(PUT, "/v1/acl/role", MANAGER, policies::put_role),
        view("/v1/acl/role/{role}", HOLDER, ACCESS, policies::read_role),
        view("/v1/acl/role/name/{name}", HOLDER, ACCESS, policies::read_role_named),
        action(PUT, "/v1/acl/role/{role}", MANAGER, policies::put_role),
        action(DELETE, "/v1/acl/role/{role}", MANAGER, policies::delete_role),
    ]
}

#[rustfmt::skip]
fn secrets() -> Vec<Route> {
    vec![
        view("/v1/vars", AnyToken, |cx| cx.state.modified(Table::Variables), variables::list),
        view("/v1/var/{path}", Variable(Read), variables::changed, variables::read),
        action(PUT, "/v1/var/{path}", Variable(Write), variables::put),
        action(DELETE, "/v1/var/{path}", Variable(Destroy), variables::delete),

        action(GET, "/v1/operator/keyring/keys", Management, keyring::list),
        action(PUT, "/v1/operator/keyring/rotate", Management, keyring::rotate),
        action(DELETE, "/v1/operator/keyring/key/{id}", Management, keyring::remove),
        action(GET, "/.well-known/jwks.json", Open, keyring::public_keys),
        action(GET, "/.well-known/openid-configuration", Open, keyring::discovery),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(method: Method, path: &str) -> Result<(&'static str, String), u16> {
        find(&method, path).map(|(route, subject)| (route.path, subject)).map_err(|error| error.status.as_u16())
    }

    /// The tests of access walk the manual's tables, so this makes them walk every route.
    #[test]
    fn the_manual_lists_every_endpoint_with_its_rule() {
        let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/api.md")).unwrap();
        let rows: Vec<_> = manual
            .lines()
            .filter(|line| {
                line.starts_with("| `") && [" /v1/", " /.well-known/"].iter().any(|start| line.contains(start))
            })
            .collect();
        for route in ROUTES.iter() {
            let row = format!("| `{} {}` | {} |", route.method, route.path, route.rule);
            assert!(rows.iter().any(|line| line.starts_with(&row)), "docs/api.md lacks {row}");
        }
        assert_eq!(rows.len(), ROUTES.len());
    }

    #[test]
    fn a_jobs_id_may_hold_slashes_escaped_or_not() {
        for path in ["/v1/job/backup/periodic-1/summary", "/v1/job/backup%2Fperiodic-1/summary"] {
            assert_eq!(found(GET, path), Ok(("/v1/job/{job}/summary", "backup/periodic-1".into())));
        }
        assert_eq!(found(GET, "/v1/job/backup%2Fsummary"), Ok(("/v1/job/{job}", "backup/summary".into())));
        assert_eq!(found(GET, "/v1/job/summary"), Ok(("/v1/job/{job}", "summary".into())));
    }

    #[test]
    fn the_route_that_spells_out_most_of_a_path_takes_it() {
        assert_eq!(found(GET, "/v1/node/pools"), Ok(("/v1/node/pools", String::new())));
        assert_eq!(found(GET, "/v1/node/pool/allocations"), Ok(("/v1/node/pool/{pool}", "allocations".into())));
        assert_eq!(found(GET, "/v1/node/pool/gpu/nodes"), Ok(("/v1/node/pool/{pool}/nodes", "gpu".into())));
    }

    #[test]
    fn post_is_put_and_what_is_lacking_is_refused() {
        assert_eq!(found(Method::POST, "/v1/jobs"), found(PUT, "/v1/jobs"));
        assert_eq!(found(DELETE, "/v1/jobs"), Err(405));
        assert_eq!(found(PUT, "/v1/volumes/snapshot"), Err(501));
        assert_eq!(found(GET, "/v1/plugins"), Err(501));
    }
}
