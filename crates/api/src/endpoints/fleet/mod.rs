//! fleet's API. Its units are the jobs that were made from unit files, and its machines are the nodes.

mod machines;
mod states;
mod units;

use std::sync::LazyLock;

use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use drover_model::NodeId;
use drover_model::acl::Capability::{Read, ReadJob, ReadLogs, SubmitJob, Write};
use drover_model::acl::Resource::Node;
use drover_state::Table;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{DELETE, GET, NODES, PUT, action, files, view};
use crate::context::Context;
use crate::context::Rule::{Alloc, AnyToken, Namespace, On};
use crate::error::{Error, Result};
use crate::route::{self, Changed, Route};

const PREFIX: &str = "/fleet/v1";
const OLD_PREFIX: &str = "/v1-alpha";
const SERVER: &str = concat!("fleetd/1.0.0 drover/", env!("CARGO_PKG_VERSION"));
const PAGE_SIZE: usize = 100;

const UNITS: Changed = |cx| cx.state.modified(Table::Jobs).max(cx.state.modified(Table::Allocs));

#[rustfmt::skip]
pub(crate) static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| {
    vec![
        view("/fleet/v1/units", Namespace(ReadJob), UNITS, units::list),
        view("/fleet/v1/units/{unit}", Namespace(ReadJob), UNITS, units::read),
        action(PUT, "/fleet/v1/units/{unit}", Namespace(SubmitJob), units::write),
        action(DELETE, "/fleet/v1/units/{unit}", Namespace(SubmitJob), units::destroy),
        view("/fleet/v1/state", Namespace(ReadJob), UNITS, states::list),
        view("/fleet/v1/state/{unit}", Namespace(ReadJob), UNITS, states::read),
        view("/fleet/v1/machines", On(Node, Read), NODES, machines::list),
        action(Method::PATCH, "/fleet/v1/machines", On(Node, Write), machines::patch),
        action(GET, "/fleet/v1/discovery", AnyToken, discovery),
        action(GET, "/fleet/v1/journal/{alloc}", Alloc(ReadLogs), files::journal),
    ]
});

/// What follows the prefix, if `path` is one of fleet's.
pub(crate) fn below_prefix(path: &str) -> Option<&str> {
    path.strip_prefix(PREFIX).or(path.strip_prefix(OLD_PREFIX)).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Refuses as fleet does. `POST` is not `PUT` here.
pub(super) fn find(method: &Method, rest: &str) -> Result<(&'static Route, String)> {
    let not_allowed = || Error::new(StatusCode::METHOD_NOT_ALLOWED, format_args!("{method} is not allowed here"));
    match route::find(&ROUTES, method, &format!("{PREFIX}{rest}")) {
        _ if rest.is_empty() => Err(not_allowed()),
        _ if rest == "/discovery" && method != GET => Err(Error::invalid("only GET is allowed here")),
        Err(error) if error.status == StatusCode::NOT_IMPLEMENTED => Err(Error::not_found(rest)),
        Ok(_) if method == Method::POST => Err(not_allowed()),
        found => found,
    }
}

/// Gives an answer fleet's `Server` header, and an error its JSON.
pub(crate) fn in_its_form(mut response: Response) -> Response {
    response.headers_mut().insert(header::SERVER, HeaderValue::from_static(SERVER));
    if let Some(Error { status, message }) = response.extensions_mut().remove() {
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        *response.body_mut() = json!({ "error": { "code": status.as_u16(), "message": message } }).to_string().into();
    }
    response
}

/// fleetctl can send a token only as the password in its endpoint's URL.
pub(crate) fn password(head: &Parts) -> Option<Vec<u8>> {
    below_prefix(head.uri.path())?;
    let (scheme, encoded) = head.headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    pair.splitn(2, |&byte| byte == b':').nth(1).map(<[u8]>::to_vec)
}

fn machine_id(node: NodeId) -> String {
    format!("{:032x}", node.bits())
}

/// fleet leaves out what is empty.
fn sparse(mut object: Value) -> Value {
    let is_empty = |value: &Value| [Value::Null, json!(""), json!([]), json!({})].contains(value);
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !is_empty(value)));
    object
}

async fn body<T: DeserializeOwned + Send + 'static>(cx: &Context) -> Result<T> {
    let bytes = cx.bytes().await?;
    let unreadable = |error| Error::invalid(format_args!("unable to decode body: {error}"));
    crate::load::CHANGES.run(move || serde_json::from_slice(&bytes).map_err(unreadable)).await
}

/// One page of `items`, which come in the order of their positions. A page's token is its last position.
fn page<T>(
    cx: &Context,
    name: &str,
    items: impl Iterator<Item = (String, T)>,
    show: impl Fn(T) -> Value,
) -> Result<Response> {
    let position = |token| {
        String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?.strip_prefix(name).map(str::to_owned)
    };
    let after =
        cx.text("nextPageToken").map(|token| position(token).ok_or_else(|| Error::invalid("invalid nextPageToken")));
    let after = after.transpose()?.unwrap_or_default();
    let (positions, items): (Vec<_>, Vec<_>) =
        items.filter(|(at, _)| *at > after).take(PAGE_SIZE).map(|(at, item)| (at, show(item))).unzip();
    let token = positions.get(PAGE_SIZE - 1).map(|last| BASE64_URL_SAFE_NO_PAD.encode(format!("{name}{last}")));
    cx.json(sparse(json!({ name: items, "nextPageToken": token })))
}

/// In the form of Google's discovery documents.
async fn discovery(cx: Context) -> Result<Response> {
    let method = |resource: &str, name: &str, verb: &str, path: &str, query: &[&str]| {
        let in_path = path
            .contains('{')
            .then(|| ("unitName".to_owned(), json!({ "type": "string", "location": "path", "required": true })));
        let in_query = query.iter().map(|&name| (name.to_owned(), json!({ "type": "string", "location": "query" })));
        let parameters: Map<_, _> = in_query.chain(in_path).collect();
        json!({ "id": format!("fleet.{resource}.{name}"), "httpMethod": verb, "path": path, "parameters": parameters })
    };
    cx.json(json!({
        "kind": "discovery#restDescription", "discoveryVersion": "v1", "protocol": "rest",
        "id": "fleet:v1", "name": "fleet", "version": "v1", "title": "fleet's API, served by drover",
        "basePath": "/fleet/v1/", "servicePath": "fleet/v1/",
        "resources": {
            "Machines": { "methods": {
                "List": method("Machine", "List", "GET", "machines", &["nextPageToken"]),
                "Patch": method("Machine", "Patch", "PATCH", "machines", &[]),
            } },
            "Units": { "methods": {
                "List": method("Unit", "List", "GET", "units", &["nextPageToken"]),
                "Get": method("Unit", "Get", "GET", "units/{unitName}", &[]),
                "Set": method("Unit", "Set", "PUT", "units/{unitName}", &[]),
                "Delete": method("Unit", "Delete", "DELETE", "units/{unitName}", &[]),
            } },
            "UnitState": { "methods": {
                "List": method("UnitState", "List", "GET", "state", &["nextPageToken", "unitName", "machineID"]),
                "Get": method("UnitState", "Get", "GET", "state/{unitName}", &[]),
            } },
        },
    }))
}
