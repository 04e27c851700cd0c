//! What all of the driver's tasks share.

use std::collections::HashMap;
use std::sync::Arc;

use drover_driver::TaskKey;
use drover_model::NodeId;
use drover_model::plugin::DockerPlugin;
use ipnet::Ipv4Net;
use parking_lot::Mutex;

use crate::client::Client;
use crate::handle::TaskHandle;
use crate::helper::Helpers;
use crate::image::Images;
use crate::networks::Networks;
use crate::pause::PauseProgram;
use crate::store::Store;

pub(crate) struct Context {
    pub plugin: Arc<DockerPlugin>,
    pub node_id: NodeId,
    pub boot_id: String,
    /// The subnet of the node's own bridges, on which groups have their networks.
    pub group_subnet: Ipv4Net,
    pub client: Arc<Client>,
    pub store: Store,
    pub images: Arc<Images>,
    pub networks: Networks,
    pub helpers: Helpers,
    pub pause_program: PauseProgram,
    pub handles: Mutex<HashMap<TaskKey, Arc<TaskHandle>>>,
}

impl Context {
    /// A task's handle, which is made if there is none.
    pub(crate) fn handle(&self, key: &TaskKey) -> Arc<TaskHandle> {
        self.handles.lock().entry(key.clone()).or_insert_with(|| Arc::new(TaskHandle::new(key.clone()))).clone()
    }

    pub(crate) fn find_handle(&self, key: &TaskKey) -> Option<Arc<TaskHandle>> {
        self.handles.lock().get(key).cloned()
    }
}
