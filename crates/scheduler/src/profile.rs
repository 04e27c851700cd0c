//! A node's description of itself, in both the forms that rules ask for.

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
