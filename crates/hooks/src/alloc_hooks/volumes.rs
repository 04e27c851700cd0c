//! `volume` blocks: finds each host volume on the node.

use drover_fs::blocking;
use drover_model::alloc::event::TaskEventKind;
use drover_model::job::Volume;
use futures_util::future::BoxFuture;

use crate::allocation::Allocation;
use crate::env::{AllocRef, UnavailableVolume, VolumeSource};
use crate::hook::{AllocHook, HookError};

pub(crate) struct VolumesHook;

impl AllocHook for VolumesHook {
    fn applies(&self, alloc: &Allocation) -> bool {
        !alloc.group().volumes.is_empty()
    }

    fn restore(&self, alloc: &AllocRef) {
        let node = alloc.node();
        let source_of = |volume: &Volume| {
            let request = volume.request(&alloc.job.namespace, alloc.placement.index);
            match request.on(&node) {
                Ok(found) => Ok(VolumeSource { path: found.path.clone(), is_writable: request.writes }),
                Err(unmet) => Err(UnavailableVolume { name: request.source.clone(), unmet }),
            }
        };
        let volumes = alloc.group().volumes.iter().map(|(name, volume)| (name.clone(), source_of(volume)));
        // Entries that another hook has added stay.
        alloc.add(|additions| additions.volumes.extend(volumes));
    }

    /// The node's volumes may have changed since the last start.
    fn start<'a>(&'a self, alloc: &'a AllocRef) -> BoxFuture<'a, Result<Option<TaskEventKind>, HookError>> {
        Box::pin(async move {
            if !alloc.placement.network_volumes.is_empty() {
                let alloc = alloc.clone();
                blocking(move || drover_storage::check_mounted(&alloc.node(), &alloc.placement.network_volumes))
                    .await?;
            }
            self.restore(alloc);
            Ok(None)
        })
    }
}
