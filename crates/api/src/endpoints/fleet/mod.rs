//! fleet's API. Its units are the jobs that were made from unit files, and its machines are the nodes.

mod discovery;
mod machines;
mod states;
mod units;

use std::sync::LazyLock;

use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use drover_model::NodeId;
use drover_model::acl::Capability::{Read, ReadJob, ReadLogs, SubmitJob, Write};
use drover_model::acl::Resource::Node;
use drover_state::Table;
use drover_wire::fleet::{FleetError, FleetErrorBody};

use super::client::files;
use super::{DELETE, GET, NODES, PUT};
use crate::auth::Rule::{Alloc, AnyToken, Namespace, On};
use crate::error::{Error, Result};
use crate::http::FLEET_PREFIX;
use crate::query::Changed;
use crate::route::{self, Route, read, view, write};

const SERVER: &str = concat!("fleetd/1.0.0 drover/", env!("CARGO_PKG_VERSION"));
const PAGE_SIZE: usize = 100;

const UNITS: Changed = |cx| cx.state.modified(Table::Jobs).max(cx.state.modified(Table::Allocs));

#[rustfmt::skip]
pub(super) static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| {
    vec![
        view("/fleet/v1/units", Namespace(ReadJob), UNITS, units::list),
        view("/fleet/v1/units/{unit}", Namespace(ReadJob), UNITS, units::read),
        write(PUT, "/fleet/v1/units/{unit}", Namespace(SubmitJob), units::write),
        write(DELETE, "/fleet/v1/units/{unit}", Namespace(SubmitJob), units::destroy),
        view("/fleet/v1/state", Namespace(ReadJob), UNITS, states::list),
        view("/fleet/v1/state/{unit}", Namespace(ReadJob), UNITS, states::read),
        view("/fleet/v1/machines", On(Node, Read), NODES, machines::list),
        write(Method::PATCH, "/fleet/v1/machines", On(Node, Write), machines::patch),
        read(GET, "/fleet/v1/discovery", AnyToken, discovery::document),
        read(GET, "/fleet/v1/journal/{alloc}", Alloc(ReadLogs), files::journal),
    ]
});

/// Finds the route for `rest`, the path after the prefix, or refuses as fleet does. `POST` is not `PUT` here.
pub(super) fn find(method: &Method, rest: &str) -> Result<(&'static Route, String)> {
    let not_allowed = || Error::new(StatusCode::METHOD_NOT_ALLOWED, format_args!("{method} is not allowed here"));
    match route::find(&ROUTES, method, &format!("{FLEET_PREFIX}{rest}")) {
        _ if rest.is_empty() => Err(not_allowed()),
        _ if rest == "/discovery" && method != GET => Err(Error::invalid("only GET is allowed here")),
        Err(error) if error.status == StatusCode::NOT_IMPLEMENTED => Err(Error::not_found(rest)),
        Ok(_) if method == Method::POST => Err(not_allowed()),
        found => found,
    }
}

/// Gives an answer fleet's `Server` header, and turns an error into fleet's JSON.
pub(crate) fn in_fleet_form(mut response: Response) -> Response {
    response.headers_mut().insert(header::SERVER, HeaderValue::from_static(SERVER));
    if let Some(Error { status, message }) = response.extensions_mut().remove()
        && let Ok(body) = serde_json::to_vec(&FleetErrorBody { error: FleetError { code: status.as_u16(), message } })
    {
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        *response.body_mut() = body.into();
    }
    response
}

fn machine_id(node: NodeId) -> String {
    format!("{:032x}", node.bits())
}

/// One page of `items`, which come in the order of their positions, and the token for the next page.
///
/// A token is the name of the list and the page's last position, so that no list takes another's.
fn page<T>(
    list: &str,
    token: Option<String>,
    items: impl Iterator<Item = (String, T)>,
) -> Result<(Vec<T>, Option<String>)> {
    let position_in = |token| {
        String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?.strip_prefix(list).map(str::to_owned)
    };
    let after = token.map(|token| position_in(token).ok_or_else(|| Error::invalid("invalid nextPageToken")));
    let after = after.transpose()?.unwrap_or_default();
    let (positions, items): (Vec<_>, Vec<_>) = items.filter(|(position, _)| *position > after).take(PAGE_SIZE).unzip();
    let next_token = positions.get(PAGE_SIZE - 1).map(|last| BASE64_URL_SAFE_NO_PAD.encode(format!("{list}{last}")));
    Ok((items, next_token))
}
