//! What all parts of a running node share.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use drover_model::job::Texts;
use drover_model::node::NodeInfo;
use drover_model::{AllocId, Timestamp};
use drover_protocol::uplink::Uplink;
use tokio::sync::watch;

use crate::Config;
use crate::allocation::Allocation;
use crate::driver::{Driver, Drivers, Setup};
use crate::environment;
use crate::folders::Folders;
use crate::ground::Ground;
use crate::heartbeat_stop::HeartbeatStop;
use crate::inputs::Inputs;
use crate::services::Registry;
use crate::stage::Rendered;
use crate::store::Store;

pub(crate) struct Site {
    pub config: Config,
    pub info: watch::Sender<Arc<NodeInfo>>,
    /// The part of the agent's environment that tasks get.
    pub inherited: Texts,
    pub drivers: Drivers,
    pub ground: Ground,
    pub services: Registry,
    pub heartbeat_stop: HeartbeatStop,
    pub held: crate::held::SecretStore,
    pub vault: Option<Arc<crate::vault::Vault>>,
    pub inputs: Inputs,
    pub rendered: Rendered,
    pub units: crate::driver::Units,
    pub store: Store,
    pub uplink: Uplink,
}

impl Site {
    pub(crate) fn info(&self) -> Arc<NodeInfo> {
        self.info.borrow().clone()
    }

    /// Edits the node's description, and tells the servers if that changed it.
    pub(crate) fn redescribe(&self, edit: impl FnOnce(&mut NodeInfo)) {
        // Under the channel's lock, so that of two edits at once neither is lost.
        self.info.send_if_modified(|current| {
            let mut info = NodeInfo::clone(current);
            edit(&mut info);
            let changed = info != **current;
            if changed {
                *current = Arc::new(info);
                self.uplink.describe(current.clone());
            }
            changed
        });
    }

    pub(crate) fn folders(&self, id: AllocId) -> Folders {
        Folders::new(&self.config.alloc_dir, id)
    }

    pub(crate) fn driver(&self, work: &Allocation, task: &str) -> Result<Arc<dyn Driver>, String> {
        let name = work.group().task(task).map_or("", |task| &task.driver);
        self.drivers.get(name).cloned().ok_or_else(|| format!("this node has no driver {name:?}"))
    }

    /// It may block.
    pub(crate) fn setup(&self, work: Arc<Allocation>, task: &str) -> Result<Setup, String> {
        let setup = self.bare_setup(work, task)?;
        Ok(match self.rendered.get(&setup.key()) {
            Some(variables) => setup.with_rendered(&variables),
            None => setup,
        })
    }

    /// Without the variables of its `env` templates. It may block.
    pub(crate) fn bare_setup(&self, work: Arc<Allocation>, task: &str) -> Result<Setup, String> {
        let (folders, plot) = (self.folders(work.id()), self.ground.plot(work.id()));
        let isolation = self.driver(&work, task)?.isolation();
        let held = self.held.get(work.id(), task).map(|held| held.borrow().clone()).unwrap_or_default();
        let is_trusted = self.config.trusts(&work.job.namespace);
        let inherited = if is_trusted { self.inherited.clone() } else { environment::basic(&self.inherited) };
        let mut setup = Setup::new(work, task, self.info(), inherited, folders, plot, isolation)?.holding(held);
        setup.is_trusted = is_trusted;
        Ok(setup)
    }
}

pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}

/// For ever, without a length.
pub(crate) async fn sleep(length: Option<Duration>) {
    match length {
        Some(length) => tokio::time::sleep(length).await,
        None => std::future::pending().await,
    }
}
