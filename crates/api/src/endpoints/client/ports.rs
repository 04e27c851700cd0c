//! Whether the ports that an allocation's own network publishes answer.

use drover_model::Format;
use drover_model::alloc::port::PortProbe;
use drover_protocol::call::{Call, Reply};

use crate::context::Context;
use crate::endpoints::node_calls::{call_about_alloc, unexpected_reply};
use crate::error::Result;
use crate::http::answer::Json;

/// The node is not asked if the allocation can have no such port, or if the node is too old to say.
pub(super) async fn probe(cx: Context) -> Result<Json<Vec<PortProbe>>> {
    let alloc = cx.alloc()?;
    let group = cx.state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group));
    let publishes = group.is_some_and(|group| group.own_network().is_some()) && !alloc.resources.ports.is_empty();
    if !publishes || cx.state.node(alloc.node).is_none_or(|node| node.info.format() < Format::Three) {
        return cx.json(Vec::new());
    }
    let Reply::Ports(ports) = call_about_alloc(&cx, Call::Ports { alloc: alloc.id }).await? else {
        return Err(unexpected_reply());
    };
    cx.json(ports)
}
