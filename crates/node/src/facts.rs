//! This node, as placement rules and `${...}` see it.

use std::sync::Arc;

use drover_model::job::{NodeFacts, Target};
use drover_model::node::NodeInfo;

pub(crate) struct Facts {
    node: Arc<NodeInfo>,
    id: String,
}

impl Facts {
    pub(crate) fn new(node: Arc<NodeInfo>) -> Self {
        Self { id: node.id.to_string(), node }
    }
}

impl NodeFacts for Facts {
    fn fact(&self, target: &Target) -> Option<&str> {
        let node = &self.node;
        Some(match target {
            Target::Id => &self.id,
            Target::Name => &node.name,
            Target::Datacenter => &node.datacenter,
            Target::Class => &node.class,
            Target::Pool => &node.pool,
            Target::Region => &node.region,
            Target::Attr(key) => node.attributes.get(key)?,
            Target::Meta(key) => node.meta.get(key)?,
        })
    }
}
