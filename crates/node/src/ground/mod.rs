//! What an allocation needs of its machine besides its tasks: a network, volumes, and the data that it inherits.
//!
//! Each step may be repeated, so an agent that dies halfway leaves nothing that the next cannot finish or undo.

mod archive;
mod inherit;
mod mounts;
pub(crate) mod network;
mod record;
mod sharing;
mod stream;
pub(crate) mod transfer;
mod tree;
pub(crate) mod volumes;

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use drover_model::AllocId;
use drover_model::event::TaskEventKind;

pub(crate) use self::inherit::pack;
pub(crate) use self::mounts::{Mount, Names, mounts};
pub(crate) use self::network::NetworkNamespace;
use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::site::Site;

pub(crate) struct Ground {
    /// Holds the folder of each [`NetworkNamespace`].
    plots: PathBuf,
    /// Tasks of one allocation start side by side, and take turns here.
    turns: Mutex<HashMap<AllocId, Arc<tokio::sync::Mutex<()>>>>,
    /// The allocation that has each address, and its job's namespace.
    owners: Mutex<HashMap<IpAddr, (AllocId, String)>>,
}

impl Ground {
    pub(crate) fn new(state_dir: &Path) -> Self {
        let ground = Self { plots: state_dir.join("networks"), turns: Mutex::default(), owners: Mutex::default() };
        ground.occupants().for_each(|id| ground.note_owner(id));
        ground
    }

    fn note_owner(&self, id: AllocId) {
        if let Some((address, namespace)) = self.plot(id).owner() {
            self.owners().insert(address, (id, namespace));
        }
    }

    pub(crate) fn namespace_at(&self, address: IpAddr) -> Option<String> {
        self.owners().get(&address).map(|(_, namespace)| namespace.clone())
    }

    fn owners(&self) -> MutexGuard<'_, HashMap<IpAddr, (AllocId, String)>> {
        self.owners.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn plot(&self, id: AllocId) -> NetworkNamespace {
        NetworkNamespace { id, dir: self.plots.join(id.to_string()) }
    }

    /// The address that an allocation has in a network of its own.
    pub(crate) fn address(&self, id: AllocId) -> Option<IpAddr> {
        self.plot(id).address()
    }

    /// Comes before each start of a task, and before anything is written to its folders. It may have news for the task.
    pub(crate) async fn prepare(
        &self,
        site: &Arc<Site>,
        work: &Arc<Allocation>,
    ) -> Result<Option<TaskEventKind>, String> {
        if !work.placement.network_volumes.is_empty() {
            let info = site.info();
            let expected = work.placement.network_volumes.clone();
            blocking(move || sharing::check(&info, &expected)).await.map_err(|missing| missing.to_string())?;
        }
        let network = work.group().own_network();
        if network.is_none() && work.placement.previous_allocs.is_empty() {
            return Ok(None);
        }
        let turn = self.turns().entry(work.id()).or_default().clone();
        let _turn = turn.lock().await;
        if let Some(network) = network {
            let made = self.plot(work.id()).make(site, work, network).await;
            made.map_err(|why| format!("cannot set up its network: {why}"))?;
            self.note_owner(work.id());
        }
        let left_behind = inherit::take_over(site, work).await;
        Ok(left_behind.map_err(|why| format!("cannot take over its data: {why}"))?.map(TaskEventKind::DataLeftBehind))
    }

    /// Removes all but the allocation's files, once none of its tasks is left.
    pub(crate) async fn clear(&self, site: &Site, id: AllocId) {
        let turn = self.turns().remove(&id).unwrap_or_default();
        let _turn = turn.lock().await;
        self.owners().retain(|_, (owner, _)| *owner != id);
        if let Err(why) = self.plot(id).remove().await {
            tracing::warn!("cannot remove the network of allocation {}: {why}", id.short());
        }
        let folders = site.folders(id);
        blocking(move || folders.drop_secrets()).await;
    }

    /// The allocations that have a network, or part of one.
    pub(crate) fn occupants(&self) -> impl Iterator<Item = AllocId> + use<> {
        let entries = std::fs::read_dir(&self.plots).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    fn turns(&self) -> MutexGuard<'_, HashMap<AllocId, Arc<tokio::sync::Mutex<()>>>> {
        self.turns.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
