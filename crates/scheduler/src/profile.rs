//! A node's `NodeInfo`, together with the attribute lookup that selectors use.

use std::sync::Arc;

use drover_model::Facts;
use drover_model::node::NodeInfo;

pub(crate) struct NodeProfile {
    pub(crate) info: Arc<NodeInfo>,
    pub(crate) facts: Facts<Arc<NodeInfo>>,
}

impl NodeProfile {
    pub(crate) fn new(info: &Arc<NodeInfo>) -> Self {
        Self { info: info.clone(), facts: Facts::new(info.clone()) }
    }
}
