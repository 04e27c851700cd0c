//! Two hooks that only stop: what they remove is made on demand, by tasks and by services.

use std::path::PathBuf;
use std::sync::Arc;

use drover_fs::blocking;
use drover_model::AllocId;
use drover_storage::AllocDir;
use futures_util::future::BoxFuture;

use crate::allocation::Allocation;
use crate::consul::ConsulAgent;
use crate::hook::AllocHook;

/// Unmounts the directories that hold an allocation's secrets in memory.
pub(crate) struct SecretDirsHook {
    pub alloc_dir: PathBuf,
}

impl AllocHook for SecretDirsHook {
    fn applies(&self, _: &Allocation) -> bool {
        false
    }

    fn stop(&self, alloc: AllocId) -> BoxFuture<'_, ()> {
        let dir = AllocDir::new(&self.alloc_dir, alloc);
        Box::pin(blocking(move || dir.unmount_secrets()))
    }
}

/// Ends the Consul tokens of an allocation's tasks and services.
pub(crate) struct ConsulLogoutHook {
    pub alloc_dir: PathBuf,
    pub consul: Arc<ConsulAgent>,
}

impl AllocHook for ConsulLogoutHook {
    fn applies(&self, _: &Allocation) -> bool {
        false
    }

    fn stop(&self, alloc: AllocId) -> BoxFuture<'_, ()> {
        Box::pin(self.consul.log_out_all(alloc, AllocDir::new(&self.alloc_dir, alloc)))
    }
}
