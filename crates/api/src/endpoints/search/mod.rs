//! Finding things by the start of their id, or by any part of their name.

mod fuzzy;
mod prefix;

use drover_model::acl::Capability;

use super::PUT;
use crate::auth::{Rule, Scope};
use crate::context::Context;
use crate::error::Result;
use crate::route::{Route, read};

pub(super) fn routes() -> Vec<Route> {
    vec![
        read(PUT, "/v1/search", Rule::AnyToken, prefix::search),
        read(PUT, "/v1/search/fuzzy", Rule::AnyToken, fuzzy::search),
    ]
}

/// The namespaces, of those that the request names, in which the caller has `capability`.
fn scope(cx: &Context, capability: Capability) -> Result<Scope> {
    cx.caller.scope(&cx.state, capability, cx.namespace())
}
