//! The web pages under `/ui`: their routes, and what makes a request for one differ from one for the API.
//!
//! A page is a view like any other, with a rule, so it is relayed, waits for changes and is refused in the same way.
//! What its script does, it does through the API, which it reaches under [`link::API`].

mod plan;
mod routes;
mod session;

use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Redirect, Response};
use drover_ui::link;
use drover_wire::acl::ONE_TIME_TOKEN_PARAMETER;

use crate::auth::session::has_only_cookie;
use crate::auth::{NO_TOKEN, Rule};
use crate::error::Error;
use crate::http::answer::Html;

pub(crate) use self::routes::{ROUTES, find};

/// Nothing is loaded from elsewhere, nothing inline runs, and no other site may frame a page.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

const SECURITY_HEADERS: [(HeaderName, &str); 3] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

pub(crate) fn is_ui_path(path: &str) -> bool {
    matches!(path, "/" | "/ui") || path.starts_with("/ui/")
}

/// What a browser wants of a path under `/ui`.
pub(crate) enum BrowserRequest {
    /// No route is needed.
    Answered(Response),
    /// A whole page, so an error has to become one too.
    Page,
    /// A script's request, for the route at this address.
    Call(Uri),
}

pub(crate) fn classify(head: &Parts, tokens: bool) -> BrowserRequest {
    let page = |text| BrowserRequest::Answered(Html::new(text).into_response());
    let path = head.uri.path();
    let query = head.uri.query();
    let mut parameters = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
    let needs_token = || find(&head.method, path).is_ok_and(|(route, _)| !matches!(route.rule, Rule::Open));
    if let Some(address) = api_address(&head.uri) {
        BrowserRequest::Call(address)
    } else if let Some(address) = canonical_address(path, query) {
        BrowserRequest::Answered(Redirect::temporary(&address).into_response())
    } else if parameters.any(|(name, _)| name == ONE_TIME_TOKEN_PARAMETER) {
        // The page's script spends the one-time token, so a program that only previews the link does not.
        page(drover_ui::sign_in(None))
    } else if head.method != Method::GET {
        BrowserRequest::Call(head.uri.clone())
    } else if tokens && needs_token() && has_only_cookie(&head.headers) {
        page(drover_ui::loader())
    } else {
        BrowserRequest::Page
    }
}

pub(crate) fn with_security_headers(mut response: Response) -> Response {
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

/// The API's own address for one under [`link::API`].
fn api_address(uri: &Uri) -> Option<Uri> {
    let address = uri.path_and_query()?.as_str().strip_prefix(link::API)?;
    ["/v1/", "/fleet/v1/"].iter().any(|start| address.starts_with(start)).then(|| address.parse().ok())?
}

/// Where to send a browser that has asked for the root, or has spelt an address as Nomad does.
fn canonical_address(path: &str, query: Option<&str>) -> Option<String> {
    let asked = query.map(|query| format!("?{query}")).unwrap_or_default();
    match path.strip_suffix('/') {
        Some("") => Some(format!("/ui{asked}")),
        Some(path) => Some(format!("{path}{asked}")),
        None => link::from_nomads(path, query),
    }
}

/// Turns an error into a page with the same status.
pub(crate) fn error_as_page(mut response: Response) -> Response {
    let Some(error) = response.extensions_mut().remove::<Error>() else { return response };
    let page = match error.status {
        _ if error == Error::denied(NO_TOKEN) => drover_ui::sign_in(None),
        StatusCode::FORBIDDEN => drover_ui::sign_in(Some(&error.message)),
        StatusCode::NOT_FOUND => drover_ui::failure("Not found", &error.message),
        _ => drover_ui::failure("This cannot be shown", &error.message),
    };
    (error.status, Html::new(page)).into_response()
}
