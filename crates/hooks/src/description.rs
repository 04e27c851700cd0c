//! The node's description, which drivers, Consul, Vault, volumes and meta each edit a part of.

use std::sync::Arc;

use drover_model::node::NodeInfo;
use drover_protocol::uplink::Uplink;
use tokio::sync::watch;

/// Clones share one description.
#[derive(Clone)]
pub struct NodeDescription {
    info: watch::Sender<Arc<NodeInfo>>,
    uplink: Uplink,
}

impl NodeDescription {
    /// The servers hear nothing until the first [`Self::update`].
    pub fn new(info: NodeInfo, uplink: Uplink) -> Self {
        Self { info: watch::Sender::new(Arc::new(info)), uplink }
    }

    pub fn get(&self) -> Arc<NodeInfo> {
        self.info.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<NodeInfo>> {
        self.info.subscribe()
    }

    /// Edits the description, and tells the servers if that changed it.
    pub fn update(&self, edit: impl FnOnce(&mut NodeInfo)) {
        // Editing under the channel's lock keeps two edits at once from losing one.
        self.info.send_if_modified(|current| {
            let mut info = NodeInfo::clone(current);
            edit(&mut info);
            let has_changed = info != **current;
            if has_changed {
                *current = Arc::new(info);
                self.uplink.describe(current.clone());
            }
            has_changed
        });
    }
}
