//! Access control: namespaces, tokens, policies and roles.

mod namespaces;
mod policies;
mod roles;
pub(super) mod tokens;

use drover_state::Table;

use super::{DELETE, PUT};
use crate::auth::Rule;
use crate::auth::Rule::*;
use crate::query::Changed;
use crate::route::{Route, view, write};

const NAMESPACES: Changed = |cx| cx.state.modified(Table::Namespaces);
const ACCESS: Changed = |cx| cx.state.modified(Table::Access);
const HOLDER: Rule = WithTokens(&AnyToken);
const MANAGER: Rule = WithTokens(&Management);

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        view("/v1/namespaces", AnyToken, NAMESPACES, namespaces::list),
        write(PUT, "/v1/namespace", Management, namespaces::put),
        view("/v1/namespace/{name}", AnyToken, NAMESPACES, namespaces::read),
        write(PUT, "/v1/namespace/{name}", Management, namespaces::put),
        write(DELETE, "/v1/namespace/{name}", Management, namespaces::delete),

        write(PUT, "/v1/acl/bootstrap", WithTokens(&ServersMachine), tokens::bootstrap),
        view("/v1/acl/tokens", MANAGER, ACCESS, tokens::list),
        write(PUT, "/v1/acl/token", MANAGER, tokens::create),
        write(PUT, "/v1/acl/token/onetime", HOLDER, tokens::create_one_time),
        view("/v1/acl/token/self", HOLDER, ACCESS, tokens::own),
        view("/v1/acl/token/{token}", HOLDER, ACCESS, tokens::read),
        write(PUT, "/v1/acl/token/{token}", MANAGER, tokens::update),
        write(DELETE, "/v1/acl/token/{token}", MANAGER, tokens::delete),

        view("/v1/acl/policies", HOLDER, ACCESS, policies::list),
        view("/v1/acl/policy/self", HOLDER, ACCESS, policies::own),
        view("/v1/acl/policy/{name}", HOLDER, ACCESS, policies::read),
        write(PUT, "/v1/acl/policy/{name}", MANAGER, policies::put),
        write(DELETE, "/v1/acl/policy/{name}", MANAGER, policies::delete),

        view("/v1/acl/roles", HOLDER, ACCESS, roles::list),
        write(PUT, "/v1/acl/role", MANAGER, roles::create),
        view("/v1/acl/role/{role}", HOLDER, ACCESS, roles::read),
        view("/v1/acl/role/name/{name}", HOLDER, ACCESS, roles::read_named),
        write(PUT, "/v1/acl/role/{role}", MANAGER, roles::update),
        write(DELETE, "/v1/acl/role/{role}", MANAGER, roles::delete),
    ]
}
