//! The API's description in OpenAPI 3.1. Its paths and their rules are the route table's, so none can be left out.

mod bodies;
mod schemas;

use std::collections::BTreeMap;

use axum::response::Response;
use serde_json::{Value, json};

use super::{ROUTES, fleet};
use crate::Api;
use crate::context::Rule;
use crate::error::Result;
use crate::request::Request;
use crate::route::{Handler, Route};
use bodies::{Answer, Operation};
use schemas::Schemas;

/// The parameters that many endpoints share: name, type and meaning.
const SHARED: [[&str; 3]; 9] = [
    ["namespace", "string", "`default` unless given. In lists, `*` is every namespace that the token may see."],
    ["index", "integer", "Holds the answer until its `X-Nomad-Index` has passed this."],
    ["wait", "string", "How long `index` may hold it, such as `30s`."],
    ["stale", "boolean", "Any server may answer from what it has."],
    ["prefix", "string", "Only ids or names that start with this."],
    ["filter", "string", "Only the items that pass this test."],
    ["per_page", "integer", "At most this many items."],
    ["next_token", "string", "The `X-Nomad-NextToken` of the page before."],
    ["reverse", "boolean", "The list backwards."],
];
const OF_VIEWS: [&str; 3] = ["index", "wait", "stale"];
const OF_PAGES: [&str; 5] = ["prefix", "filter", "per_page", "next_token", "reverse"];

pub(super) fn serve(_: &Api, request: &Request) -> Result<Response> {
    request.json(document())
}

fn routes() -> impl Iterator<Item = &'static Route> {
    ROUTES.iter().chain(fleet::ROUTES.iter())
}

fn name_of(route: &Route) -> String {
    format!("{} {}", route.method, route.path)
}

/// In a subject of several parts, the first and the last are parameters: `{job/versions/tag}` is `{job}/versions/{tag}`.
fn template(path: &str) -> String {
    let parted = || {
        let (before, rest) = path.split_once('{')?;
        let (subject, after) = rest.split_once('}')?;
        let (first, last) = (subject.find('/')?, subject.rfind('/')? + 1);
        Some(format!("{before}{{{}}}{}{{{}}}{after}", &subject[..first], &subject[first..last], &subject[last..]))
    };
    parted().unwrap_or_else(|| path.to_owned())
}

fn document() -> Value {
    let (known, mut schemas) = (bodies::all(), Schemas::default());
    let mut paths = BTreeMap::<_, BTreeMap<_, _>>::new();
    for route in routes() {
        let (path, name, unknown) = (template(route.path), name_of(route), Operation::default());
        let known = known.iter().find(|known| known.names.contains(&&*name)).unwrap_or(&unknown);
        let described = operation(route, &path, known, &mut schemas);
        paths.entry(path).or_default().insert(route.method.as_str().to_lowercase(), described);
    }
    let parameter = |[name, kind, meaning]: [&'static str; 3]| {
        (name, json!({ "name": name, "in": "query", "description": meaning, "schema": { "type": kind } }))
    };
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "drover",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Nomad's API and fleet's, as drover serves them. Under /v1, POST means the same as PUT.",
        },
        "security": [{ "token": [] }, { "bearer": [] }],
        "paths": paths,
        "components": {
            "schemas": schemas.finish(),
            "parameters": BTreeMap::from(SHARED.map(parameter)),
            "securitySchemes": {
                "token": { "type": "apiKey", "in": "header", "name": "X-Nomad-Token" },
                "bearer": { "type": "http", "scheme": "bearer" },
            },
        },
    })
}

fn operation(route: &Route, path: &str, known: &Operation, schemas: &mut Schemas) -> Value {
    let words: Vec<_> = path.split(|c: char| !c.is_alphanumeric()).filter(|word| !["", "v1"].contains(word)).collect();
    let subjects = path.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let subjects =
        subjects.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
    let shared = [
        (is_namespaced(&route.rule), &["namespace"][..]),
        (matches!(route.handler, Handler::View(..)), &OF_VIEWS),
        (matches!(known.answer, Answer::Page(_)), &OF_PAGES),
    ];
    let shared = shared.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, names)| names);
    let shared = shared.map(|name| json!({ "$ref": format!("#/components/parameters/{name}") }));
    let own = known.query.iter().map(|own| json!({ "name": own.name, "in": "query", "schema": schemas.of(&own.form) }));
    let parameters: Vec<_> = subjects.chain(shared).chain(own).collect();

    let as_json = |schema| json!({ "application/json": { "schema": schema } });
    let content = match &known.answer {
        Answer::Unknown => json!({ "*/*": {} }),
        Answer::Nothing => json!({}),
        Answer::Bytes => json!({ "application/octet-stream": {} }),
        Answer::Json(form) => as_json(schemas.of(form)),
        Answer::Page(form) => as_json(json!({ "type": "array", "items": schemas.of(form) })),
    };
    let mut operation = json!({
        "operationId": format!("{}_{}", route.method.as_str().to_lowercase(), words.join("_")),
        "tags": words.first().map(|first| [first]),
        "description": format!("Needs {}.", route.rule),
        "parameters": parameters,
        "responses": {
            "2XX": { "description": "Done.", "content": content },
            "default": { "description": "A refusal or a failure, with its cause." },
        },
    });
    match &known.body {
        _ if route.is_upload => operation["requestBody"] = json!({ "content": { "application/octet-stream": {} } }),
        Some(form) => operation["requestBody"] = json!({ "content": as_json(schemas.of(form)) }),
        None if known.names.is_empty() && !["GET", "DELETE"].contains(&route.method.as_str()) => {
            operation["requestBody"] = json!({ "content": as_json(json!({})) });
        }
        None => {}
    }
    if matches!(route.rule, Rule::Open | Rule::WithTokens(Rule::ServersMachine)) {
        operation["security"] = json!([]);
    }
    operation
}

fn is_namespaced(rule: &Rule) -> bool {
    match rule {
        Rule::Namespace(_) | Rule::Namespaces(_) | Rule::Catalog | Rule::Variable(_) | Rule::JobInBody(_) => true,
        Rule::NamespaceEither(..) => true,
        Rule::Both(one, other) | Rule::Either(one, other) => is_namespaced(one) || is_namespaced(other),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_route_is_described_and_nothing_else_is() {
        let names: Vec<_> = routes().map(name_of).collect();
        for name in bodies::all().iter().flat_map(|known| known.names) {
            assert!(names.iter().any(|route| route == name), "{name} is no route");
        }
        let document = document();
        let methods = document["paths"].as_object().unwrap().values().map(|path| path.as_object().unwrap().len());
        assert_eq!(methods.sum::<usize>(), names.len());
    }

    #[test]
    fn a_subject_of_several_parts_is_two_parameters() {
        assert_eq!(template("/v1/job/{job/versions/tag}/tag"), "/v1/job/{job}/versions/{tag}/tag");
        assert_eq!(template("/v1/service/{name/id}"), "/v1/service/{name}/{id}");
        assert_eq!(template("/v1/job/{job}/plan"), "/v1/job/{job}/plan");
    }

    #[test]
    fn schemas_follow_the_types() {
        let schemas = &document()["components"]["schemas"];
        assert_eq!(schemas["JobSpec"]["properties"]["Type"]["anyOf"][0]["enum"][1], "batch");
        assert_eq!(schemas["JobStub"]["properties"]["ID"], json!({"type": "string"}));
        assert_eq!(
            schemas["Eval"]["properties"]["RelatedEvals"]["anyOf"][0]["items"]["$ref"],
            "#/components/schemas/Eval"
        );
        let is_required = |name: &str| schemas["JobStub"]["required"].as_array().unwrap().contains(&name.into());
        assert!(is_required("JobSummary") && !is_required("Meta"));
    }
}
