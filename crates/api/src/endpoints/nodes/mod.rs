//! Nodes: their records, drains, meta and pools, and the tokens with which they join.

mod drains;
mod introductions;
mod meta;
mod pools;
pub(super) mod records;

use drover_model::acl::Capability::*;
use drover_model::acl::Resource::{Node, NodePool};
use drover_state::Table;

use super::{ANYTHING, DELETE, GET, JOBS, NODES, PUT};
use crate::auth::Rule;
use crate::auth::Rule::*;
use crate::query::Changed;
use crate::route::{Route, read, view, write};

pub(super) use pools::visible as visible_pools;

const POOLS: Changed = |cx| cx.state.modified(Table::Pools);
const READ_POOL: Rule = On(NodePool, Read);

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        view("/v1/nodes", On(Node, Read), NODES, records::list),
        view("/v1/nodes/collected", On(Node, Read), NODES, records::collected),
        view("/v1/node/{node}", On(Node, Read), records::changed, records::read),
        view("/v1/node/{node}/allocations", On(Node, Read), records::allocs_changed, records::allocs),
        write(PUT, "/v1/node/{node}/eligibility", On(Node, Write), records::set_eligibility),
        view("/v1/node/{node}/drain", On(Node, Read), drains::changed, drains::read),
        write(PUT, "/v1/node/{node}/drain", On(Node, Write), drains::update),
        write(PUT, "/v1/node/{node}/purge", On(Node, Write), records::purge),
        read(GET, "/v1/client/metadata", On(Node, Read), meta::read),
        write(PUT, "/v1/client/metadata", On(Node, Write), meta::apply),

        view("/v1/node/pools", AnyToken, POOLS, pools::list),
        write(PUT, "/v1/node/pools", PoolInBody, pools::put_named_in_body),
        write(PUT, "/v1/node/pool", PoolInBody, pools::put_named_in_body),
        view("/v1/node/pool/{pool}", READ_POOL, POOLS, pools::read),
        write(PUT, "/v1/node/pool/{pool}", On(NodePool, Write), pools::put),
        write(DELETE, "/v1/node/pool/{pool}", On(NodePool, Delete), pools::delete),
        view("/v1/node/pool/{pool}/nodes", Both(&READ_POOL, &On(Node, Read)), NODES, pools::nodes),
        view("/v1/node/pool/{pool}/jobs", Both(&READ_POOL, &Namespaces(ListJobs)), JOBS, pools::jobs),

        write(PUT, "/v1/acl/identity/client-introduction-token", On(Node, Write), introductions::create),
        view("/v1/acl/identity/client-introduction-tokens", On(Node, Write), ANYTHING, introductions::list),
        write(DELETE, "/v1/acl/identity/client-introduction-token/{id}", On(Node, Write), introductions::revoke),
    ]
}
