//! The API's description in OpenAPI 3.1, derived from the routes' rules and their handlers' types.

use std::collections::BTreeMap;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Serialize;
use serde_json::{Map, Value};

use super::input::Source;
use super::{Handler, Route};
use crate::auth::Rule;
use crate::http::answer::Content;

/// The parameters that many endpoints share: name, type and meaning.
const SHARED_PARAMETERS: [[&str; 3]; 9] = [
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

const JSON: &str = "application/json";
const BYTES: &str = "application/octet-stream";

/// An OpenAPI document.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OpenApiDocument", with = "BTreeMap<String, Value>")]
pub(crate) struct Document {
    openapi: &'static str,
    info: Info,
    security: Vec<SecurityRequirement>,
    paths: BTreeMap<String, BTreeMap<String, Operation>>,
    components: Components,
}

type SecurityRequirement = BTreeMap<&'static str, [(); 0]>;
type MediaTypes = BTreeMap<&'static str, MediaType>;

#[derive(Serialize)]
struct Info {
    title: &'static str,
    version: &'static str,
    description: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Components {
    schemas: Map<String, Value>,
    parameters: BTreeMap<&'static str, Parameter>,
    security_schemes: BTreeMap<&'static str, BTreeMap<&'static str, &'static str>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Operation {
    operation_id: String,
    tags: Vec<String>,
    description: String,
    parameters: Vec<Parameter>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_body: Option<RequestBody>,
    responses: BTreeMap<&'static str, ResponseObject>,
    /// An empty list says that no token is needed.
    #[serde(skip_serializing_if = "Option::is_none")]
    security: Option<Vec<SecurityRequirement>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Parameter {
    Shared {
        #[serde(rename = "$ref")]
        reference: String,
    },
    Own {
        name: String,
        r#in: &'static str,
        required: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        description: Option<String>,
        schema: Value,
    },
}

#[derive(Serialize)]
struct RequestBody {
    content: MediaTypes,
}

#[derive(Default, Serialize)]
struct ResponseObject {
    description: &'static str,
    content: MediaTypes,
    /// For a websocket: the frames that the client sends.
    #[serde(rename = "x-client-frames", skip_serializing_if = "Option::is_none")]
    client_frames: Option<Schema>,
    /// For a websocket, or a stream with one frame to a line: the frames that the server sends.
    #[serde(rename = "x-server-frames", skip_serializing_if = "Option::is_none")]
    server_frames: Option<Schema>,
}

#[derive(Serialize)]
struct MediaType {
    schema: Schema,
}

/// Requests and answers each need their own generator, because a field with a default is optional only when read.
struct Generators {
    requests: SchemaGenerator,
    answers: SchemaGenerator,
}

impl Generators {
    fn new() -> Self {
        let settings =
            SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
        Self {
            requests: settings.clone().for_deserialize().into_generator(),
            answers: settings.for_serialize().into_generator(),
        }
    }

    /// A type that goes both ways keeps its schema as a request, which is the more lenient.
    fn into_definitions(mut self) -> Map<String, Value> {
        let mut definitions = self.answers.take_definitions(true);
        definitions.extend(self.requests.take_definitions(true));
        definitions
    }
}

pub(crate) fn document<'a>(routes: impl Iterator<Item = &'a Route>) -> Document {
    let mut generators = Generators::new();
    let mut paths = BTreeMap::<_, BTreeMap<_, _>>::new();
    for route in routes {
        let path = template(route.path);
        let operation = operation(route, &path, &mut generators);
        paths.entry(path).or_default().insert(route.method.as_str().to_lowercase(), operation);
    }
    let parameters = SHARED_PARAMETERS.map(|[name, kind, meaning]| {
        let schema = json_schema!({ "type": kind }).into();
        (
            name,
            Parameter::Own {
                name: name.into(),
                r#in: "query",
                required: false,
                description: Some(meaning.into()),
                schema,
            },
        )
    });
    let security_schemes = BTreeMap::from([
        ("token", [("type", "apiKey"), ("in", "header"), ("name", "X-Nomad-Token")].into()),
        ("bearer", [("type", "http"), ("scheme", "bearer")].into()),
    ]);
    Document {
        openapi: "3.1.0",
        info: Info {
            title: "drover",
            version: env!("CARGO_PKG_VERSION"),
            description: "Nomad's API and fleet's, as drover serves them. Under /v1, POST means the same as PUT.",
        },
        security: vec![[("token", [])].into(), [("bearer", [])].into()],
        paths,
        components: Components {
            schemas: generators.into_definitions(),
            parameters: parameters.into(),
            security_schemes,
        },
    }
}

/// A route's path as OpenAPI writes it. The subject `{job/versions/tag}` becomes `{job}/versions/{tag}`.
fn template(path: &str) -> String {
    let split_subject = || {
        let (before, rest) = path.split_once('{')?;
        let (subject, after) = rest.split_once('}')?;
        let first = subject.find('/')?;
        let last = subject.rfind('/')? + 1;
        Some(format!("{before}{{{}}}{}{{{}}}{after}", &subject[..first], &subject[first..last], &subject[last..]))
    };
    split_subject().unwrap_or_else(|| path.to_owned())
}

fn operation(route: &Route, path: &str, generators: &mut Generators) -> Operation {
    let words: Vec<_> = path.split(|c: char| !c.is_alphanumeric()).filter(|word| !["", "v1"].contains(word)).collect();
    let mut parameters: Vec<_> = path_parameters(path).chain(shared_parameters(route)).collect();
    let mut request_body = None;
    for input in route.signature.inputs {
        match input {
            Source::Parameters(schema) => parameters.extend(query_parameters(&schema(&mut generators.requests))),
            Source::Json(schema) => request_body = Some(media_type(JSON, schema(&mut generators.requests))),
            Source::Bytes | Source::Upload => request_body = Some(bytes()),
        }
    }
    let success = if route.is_websocket() { "101" } else { "2XX" };
    let failure =
        ResponseObject { description: "A refusal or a failure, with its cause.", ..ResponseObject::default() };
    let needs_no_token = matches!(route.rule, Rule::Open | Rule::WithTokens(Rule::ServersMachine));
    Operation {
        operation_id: format!("{}_{}", route.method.as_str().to_lowercase(), words.join("_")),
        tags: words.iter().take(1).map(|&word| word.to_owned()).collect(),
        description: format!("Needs {}.", route.rule),
        parameters,
        request_body: request_body.map(|content| RequestBody { content }),
        responses: [(success, response(route.signature.answer, generators)), ("default", failure)].into(),
        security: needs_no_token.then(Vec::new),
    }
}

fn path_parameters(path: &str) -> impl Iterator<Item = Parameter> {
    let names = path.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    names.map(|name| {
        let schema = json_schema!({ "type": "string" }).into();
        Parameter::Own { name: name.into(), r#in: "path", required: true, description: None, schema }
    })
}

fn shared_parameters(route: &Route) -> impl Iterator<Item = Parameter> {
    let groups = [
        (route.rule.is_namespaced(), &["namespace"][..]),
        (matches!(route.handler, Handler::View(..)), &OF_VIEWS),
        (matches!(route.signature.answer, Content::Page(_)), &OF_PAGES),
        (matches!(route.signature.answer, Content::Filtered(_)), &["filter"]),
    ];
    let names = groups.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, names)| names);
    names.map(|name| Parameter::Shared { reference: format!("#/components/parameters/{name}") })
}

/// One parameter for each field of a query's struct.
fn query_parameters(query: &Schema) -> Vec<Parameter> {
    let required = query.get("required").and_then(Value::as_array);
    let fields = query.get("properties").and_then(Value::as_object).into_iter().flatten();
    let parameter = |(name, schema): (&String, &Value)| Parameter::Own {
        name: name.clone(),
        r#in: "query",
        required: required.is_some_and(|names| names.iter().any(|required| required == name)),
        description: schema["description"].as_str().map(str::to_owned),
        schema: schema.clone(),
    };
    fields.map(parameter).collect()
}

fn response(content: Content, generators: &mut Generators) -> ResponseObject {
    let plain = |content| ResponseObject { description: "Done.", content, ..ResponseObject::default() };
    match content {
        Content::Empty => plain(MediaTypes::new()),
        Content::Json(schema) | Content::Filtered(schema) | Content::Page(schema) => {
            plain(media_type(JSON, schema(&mut generators.answers)))
        }
        Content::Text => plain(text("text/plain")),
        Content::Html => plain(text("text/html")),
        Content::Archive => plain(bytes()),
        Content::OrText(&other) => {
            let mut response = response(other, generators);
            response.content.extend(text("text/plain"));
            response
        }
        Content::Frames(schema) => ResponseObject {
            description: "A stream, with one frame to a line.",
            content: media_type(JSON, schema(&mut generators.answers)),
            client_frames: None,
            server_frames: Some(schema(&mut generators.answers)),
        },
        Content::Websocket { input, output } => ResponseObject {
            description: "A websocket.",
            content: MediaTypes::new(),
            client_frames: Some(input(&mut generators.requests)),
            server_frames: Some(output(&mut generators.answers)),
        },
    }
}

fn media_type(name: &'static str, schema: Schema) -> MediaTypes {
    [(name, MediaType { schema })].into()
}

fn text(name: &'static str) -> MediaTypes {
    media_type(name, json_schema!({ "type": "string" }))
}

fn bytes() -> MediaTypes {
    media_type(BYTES, json_schema!({ "type": "string", "format": "binary" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_of_several_parts_is_two_parameters() {
        assert_eq!(template("/v1/job/{job/versions/tag}/tag"), "/v1/job/{job}/versions/{tag}/tag");
        assert_eq!(template("/v1/service/{name/id}"), "/v1/service/{name}/{id}");
        assert_eq!(template("/v1/job/{job}/plan"), "/v1/job/{job}/plan");
    }
}
