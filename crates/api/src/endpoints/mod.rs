//! The API's routes and their handlers. Each group's `routes` is its table, with the rule that says who may call each.

mod acl;
mod client;
mod fields;
pub(crate) mod fleet;
mod jobs;
mod node_calls;
mod nodes;
mod operator;
mod search;
mod variables;
mod volumes;

use std::sync::LazyLock;

use axum::http::{Method, StatusCode};
use drover_state::Table;
use drover_wire::unsupported;

use crate::auth::Rule;
use crate::context::AgentContext;
use crate::error::{Error, Result};
use crate::http::answer::Json;
use crate::http::fleet_path;
use crate::query::Changed;
use crate::route::{self, Route, openapi};

pub use acl::tokens::owner_token;
pub(crate) use acl::tokens::reset_index;
pub(crate) use jobs::plan::make_plan;

const GET: Method = Method::GET;
const PUT: Method = Method::PUT;
const DELETE: Method = Method::DELETE;

const ANYTHING: Changed = |cx| cx.state.index();
const JOBS: Changed = |cx| cx.state.modified(Table::Jobs);
const NODES: Changed = |cx| cx.state.modified(Table::Nodes);

/// Nomad's routes, and drover's additions to them.
static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| {
    let groups = [
        jobs::routes,
        client::routes,
        nodes::routes,
        volumes::routes,
        variables::routes,
        acl::routes,
        operator::routes,
        search::routes,
    ];
    let description = route::local("/v1/openapi.json", Rule::AnyToken, describe);
    groups.into_iter().flat_map(|routes| routes()).chain([description]).collect()
});

/// Every route of the API, including fleet's.
pub(crate) fn routes() -> impl Iterator<Item = &'static Route> {
    ROUTES.iter().chain(&*fleet::ROUTES)
}

/// The route for a request, and the subject in its path.
pub(crate) fn find(method: &Method, path: &str) -> Result<(&'static Route, String)> {
    if let Some(rest) = fleet_path(path) {
        return fleet::find(method, rest);
    }
    route::find(&ROUTES, method, path).map_err(|refusal| {
        let unknown = (refusal.status == StatusCode::NOT_IMPLEMENTED).then_some(unsupported::UNKNOWN_ENDPOINT);
        match unsupported::endpoint(path).or(unknown) {
            Some(feature) => Error::unsupported_feature(feature, format_args!("{method} {path}")),
            None => refusal,
        }
    })
}

fn describe(cx: &AgentContext) -> Result<Json<openapi::Document>> {
    cx.json(openapi::document(routes()))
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
    fn a_routes_method_says_whether_it_writes_but_for_these() {
        let exceptions = routes().filter(|route| route.writes == (route.method == GET));
        let mut exceptions: Vec<_> = exceptions.map(|route| format!("{} {}", route.method, route.path)).collect();
        exceptions.sort();
        let expected = [
            "GET /v1/client/allocation/{alloc}/exec",
            "GET /v1/client/allocation/{alloc}/gc",
            "GET /v1/client/gc",
            "GET /v1/job/{job}/action",
            "GET /v1/operator/snapshot",
            "GET /v1/volume/host/{id}/export",
            "PUT /v1/job/{job}/plan",
            "PUT /v1/jobs/parse",
            "PUT /v1/search",
            "PUT /v1/search/fuzzy",
            "PUT /v1/validate/job",
        ];
        assert_eq!(exceptions, expected);
    }

    fn description() -> serde_json::Value {
        serde_json::to_value(openapi::document(routes())).unwrap()
    }

    #[test]
    fn every_route_is_described_and_every_schema_has_a_name_of_its_own() {
        let description = description();
        let methods = description["paths"].as_object().unwrap().values().map(|path| path.as_object().unwrap().len());
        assert_eq!(methods.sum::<usize>(), routes().count());
        // The generator numbers types that share a name, separately for requests and answers.
        let names = description["components"]["schemas"].as_object().unwrap().keys();
        let numbered: Vec<_> = names.filter(|name| name.ends_with(|c: char| c.is_ascii_digit())).collect();
        assert!(numbered.is_empty(), "{numbered:?}");
    }

    #[test]
    fn the_description_follows_the_handlers_types() {
        let description = description();
        let list = &description["paths"]["/v1/jobs"]["get"];
        let items = &list["responses"]["2XX"]["content"]["application/json"]["schema"]["items"];
        assert_eq!(items["$ref"], "#/components/schemas/JobStub");
        assert!(list["parameters"].as_array().unwrap().iter().any(|parameter| parameter["name"] == "meta"));

        let schemas = &description["components"]["schemas"];
        assert_eq!(schemas["JobSpec"]["properties"]["Type"]["anyOf"][0]["enum"][1], "batch");
        let is_required = |name: &str| schemas["JobStub"]["required"].as_array().unwrap().contains(&name.into());
        assert!(is_required("JobSummary") && !is_required("Meta"));
        assert_eq!(schemas["RegisterRequest"]["required"], serde_json::Value::from(["Job"]));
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
