//! The web pages under `/ui`: their routes, and what makes a request for one differ from one for the API.
//!
//! A page is a view like any other, with a rule, so it is relayed, waits for changes and is refused in the same way.
//! What its script does, it does through the API, which it reaches under [`link::API`].

mod plan;
mod routes;
pub(crate) mod session;

use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use drover_ui::link;

pub(crate) use self::routes::{ROUTES, find};
use crate::caller::NO_TOKEN;
use crate::context::Rule;
use crate::error::Error;
use crate::guard::Provenance;
use crate::{Api, Peer};

/// Nothing is loaded from elsewhere, nothing inline runs, and no other site may frame a page.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

const HEADERS: [(HeaderName, &str); 3] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

pub(crate) fn is_ours(path: &str) -> bool {
    matches!(path, "/" | "/ui") || path.starts_with("/ui/")
}

/// Whether a browser would show the answer as a whole page.
fn is_page(head: &Parts) -> bool {
    head.method == Method::GET && is_ours(head.uri.path())
}

fn needs_session(head: &Parts) -> bool {
    is_page(head) && find(&head.method, head.uri.path()).is_ok_and(|(route, _)| !matches!(route.rule, Rule::Open))
}

fn html(text: String) -> Response {
    ([(header::CONTENT_TYPE, "text/html; charset=utf-8")], text).into_response()
}

impl Api {
    /// For a request that [`is_ours`]. The agent that a browser asks has the say on whether there are pages.
    pub(crate) async fn answer_browser(
        &self,
        mut head: Parts,
        body: axum::body::Body,
        mut provenance: Provenance,
        peer: Peer,
    ) -> Response {
        if !matches!(peer, Peer::Server | Peer::Client) {
            let Some(look) = &self.0.config.pages else {
                let off = "this agent serves no pages: its settings say `ui { enabled = false }`";
                return Error::new(StatusCode::NOT_FOUND, off).into_response();
            };
            provenance.look = Some(Box::new(look.clone()));
        }
        let (path, query) = (head.uri.path(), head.uri.query());
        let mut parameters = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
        let mut response = if let Some(address) = in_the_api(&head) {
            head.uri = address;
            self.answer_api(head, body, provenance, peer).await
        } else if let Some(address) = proper_address(path, query) {
            Redirect::temporary(&address).into_response()
        } else if parameters.any(|(name, _)| name == session::LINK_PARAMETER) {
            // Its script uses the link, so a program that only previews it does not.
            html(drover_ui::sign_in(None))
        } else if self.0.config.tokens && needs_session(&head) && session::has_only_cookie(&head.headers) {
            html(drover_ui::loader())
        } else if is_page(&head) {
            in_place_of_page(self.answer_api(head, body, provenance, peer).await)
        } else {
            self.answer_api(head, body, provenance, peer).await
        };
        for (name, value) in HEADERS {
            response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
        }
        response
    }
}

fn in_the_api(head: &Parts) -> Option<axum::http::Uri> {
    let address = head.uri.path_and_query()?.as_str().strip_prefix(link::API)?;
    ["/v1/", "/fleet/v1/"].iter().any(|start| address.starts_with(start)).then(|| address.parse().ok())?
}

/// Where to send a browser that has asked for the root, or has spelt an address as Nomad does.
fn proper_address(path: &str, query: Option<&str>) -> Option<String> {
    let asked = query.map(|query| format!("?{query}")).unwrap_or_default();
    match path.strip_suffix('/') {
        Some("") => Some(format!("/ui{asked}")),
        Some(path) => Some(format!("{path}{asked}")),
        None => link::from_nomads(path, query),
    }
}

/// Turns an error into a page. It keeps its status.
fn in_place_of_page(mut response: Response) -> Response {
    let Some(error) = response.extensions_mut().remove::<Error>() else { return response };
    let page = match error.status {
        _ if error == Error::denied(NO_TOKEN) => drover_ui::sign_in(None),
        StatusCode::FORBIDDEN => drover_ui::sign_in(Some(&error.message)),
        StatusCode::NOT_FOUND => drover_ui::failure("Not found", &error.message),
        _ => drover_ui::failure("This cannot be shown", &error.message),
    };
    (error.status, html(page)).into_response()
}
