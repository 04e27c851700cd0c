//! What only a node can answer: an allocation's files, logs, commands and signals, and what is being used now.

mod exec;
pub(super) mod files;
mod lifecycle;
mod ports;
mod stats;
mod usage;

use drover_model::acl::Capability::*;
use drover_model::acl::Resource::Node;

use super::{GET, PUT};
use crate::auth::Rule::*;
use crate::route::{Route, read, write};

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        write(GET, "/v1/job/{job}/action", Namespace(AllocExec), exec::action),

        write(PUT, "/v1/client/allocation/{alloc}/signal", Alloc(AllocLifecycle), lifecycle::signal),
        write(PUT, "/v1/client/allocation/{alloc}/restart", Alloc(AllocLifecycle), lifecycle::restart),
        read(GET, "/v1/client/allocation/{alloc}/stats", Alloc(ReadJob), stats::read),
        read(GET, "/v1/client/allocation/{alloc}/ports", Alloc(ReadJob), ports::probe),
        write(GET, "/v1/client/allocation/{alloc}/gc", Alloc(SubmitJob), lifecycle::collect_alloc),
        write(GET, "/v1/client/allocation/{alloc}/exec", Alloc(AllocExec), exec::exec),
        read(GET, "/v1/client/fs/logs/{alloc}", Alloc(ReadLogs), files::logs),
        read(GET, "/v1/client/fs/ls/{alloc}", Alloc(ReadFs), files::list),
        read(GET, "/v1/client/fs/stat/{alloc}", Alloc(ReadFs), files::stat),
        read(GET, "/v1/client/fs/cat/{alloc}", Alloc(ReadFs), files::read),
        read(GET, "/v1/client/fs/readat/{alloc}", Alloc(ReadFs), files::read),
        read(GET, "/v1/client/fs/stream/{alloc}", Alloc(ReadFs), files::stream),

        write(GET, "/v1/client/gc", On(Node, Write), lifecycle::collect_all),

        read(GET, "/v1/client/stats", On(Node, Read), usage::of_host),
        read(GET, "/v1/usage", Namespaces(ReadJob), usage::of_cluster),
    ]
}
