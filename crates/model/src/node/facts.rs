//! A node, as placement rules and `${...}` see it.

use crate::job::{NodeFacts, Target};
use crate::node::NodeInfo;

/// A node's attributes by [`Target`]. The scheduler and the node both use this, so they cannot disagree about a rule.
pub struct Facts<N> {
    node: N,
    /// The node's id as text, formatted once.
    id: String,
}

impl<N: std::borrow::Borrow<NodeInfo>> Facts<N> {
    pub fn new(node: N) -> Self {
        Self { id: node.borrow().id.to_string(), node }
    }
}

impl<N: std::borrow::Borrow<NodeInfo>> NodeFacts for Facts<N> {
    fn fact(&self, target: &Target) -> Option<&str> {
        let node = self.node.borrow();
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
