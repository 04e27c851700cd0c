//! A group's own network: a namespace that a mount keeps alive, and what connects it to the world.

mod bridge;
mod cni;
mod firewall;
mod tool;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use drover_model::AllocId;
use drover_model::isolation::Isolation;
use drover_model::job::{BRIDGE_MODE, CNI_PREFIX, NONE_MODE, Network, Port};
use drover_model::node::DriverHealth;
use rustix::mount::UnmountFlags;
use rustix::thread::{CapabilitySet, UnshareFlags};
use serde::{Deserialize, Serialize};

use self::bridge::Bridge;
use super::record;
use crate::allocation::Allocation;
use crate::blocking::blocking;
use crate::site::Site;

/// What a group's tasks know their link by.
pub(crate) const INTERFACE: &str = "eth0";
/// Starts the name of the bridge of each Docker network that the node makes for a namespace.
pub(crate) const DOCKER_BRIDGE_PREFIX: &str = "drd";

/// The modes that a node offers, or why it cannot.
pub(crate) fn modes(config: &Isolation) -> BTreeMap<String, DriverHealth> {
    let needed = CapabilitySet::NET_ADMIN | CapabilitySet::SYS_ADMIN;
    let is_able = rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(needed));
    let health = |programs: &[&str], also: Result<(), String>| {
        let able = if is_able { Ok(()) } else { Err("the agent does not run as root".to_owned()) };
        let usable = able.and(also).and_then(|()| programs.iter().try_for_each(|name| tool::find(name).map(drop)));
        usable.map_or_else(DriverHealth::Unusable, |()| DriverHealth::Healthy)
    };
    let own = [(NONE_MODE, &["ip"][..]), (BRIDGE_MODE, &["ip", firewall::SAVE, firewall::RESTORE])];
    let own = own.map(|(mode, programs)| (mode.to_owned(), health(programs, Ok(()))));
    let plugged = cni::Chain::all(config).into_iter();
    plugged.map(|chain| (format!("{CNI_PREFIX}{}", chain.name), health(&["ip"], chain.check()))).chain(own).collect()
}

/// A port of the node, and the one in the group's network that it leads to.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Mapping {
    ip: IpAddr,
    /// Whether it is open on the node's other addresses too.
    everywhere: bool,
    outer: u16,
    inner: u16,
}

/// All that is needed to take a network down, whatever the settings say by then. It is stored before anything is made.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    wiring: Wiring,
    address: Option<IpAddr>,
    is_whole: bool,
    /// That of the job.
    #[serde(default)]
    job_namespace: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
enum Wiring {
    None,
    Bridge(Bridge),
    Cni(cni::Attachment),
}

/// The folder in which the node keeps what concerns one allocation's network.
#[derive(Debug, Clone)]
pub(crate) struct NetworkNamespace {
    pub id: AllocId,
    pub dir: PathBuf,
}

impl NetworkNamespace {
    pub(crate) fn namespace(&self) -> PathBuf {
        self.dir.join("namespace")
    }

    pub(crate) fn address(&self) -> Option<IpAddr> {
        self.record().ok()??.address
    }

    /// Its address, and the namespace of the job whose group has it.
    pub(super) fn owner(&self) -> Option<(IpAddr, String)> {
        let record = self.record().ok()?.filter(|_| self.has_namespace())?;
        record.address.zip(record.job_namespace)
    }

    fn record(&self) -> io::Result<Option<Record>> {
        record::read(&self.dir.join("record.json"))
    }

    async fn save(&self, record: &Record) -> Result<(), String> {
        let (dir, record) = (self.dir.clone(), record.clone());
        let saved =
            blocking(move || fs::create_dir_all(&dir).and_then(|()| record::write(&dir.join("record.json"), &record)));
        saved.await.map_err(|error| format!("cannot write to {}: {error}", self.dir.display()))
    }

    /// No mount outlives a restart of the machine.
    fn has_namespace(&self) -> bool {
        matches!((self.namespace().metadata(), self.dir.metadata()), (Ok(file), Ok(dir)) if file.dev() != dir.dev())
    }

    pub(super) async fn make(&self, site: &Arc<Site>, work: &Arc<Allocation>, network: &Network) -> Result<(), String> {
        if self.has_namespace() && self.record().is_ok_and(|record| record.is_some_and(|record| record.is_whole)) {
            return Ok(());
        }
        self.remove().await?;
        let (config, mappings) = (&site.config.isolation, mappings(work, &site.config.isolation));
        let wiring = match network.mode.strip_prefix(CNI_PREFIX) {
            Some(name) => Wiring::Cni(cni::Attachment::new(site, work, name, mappings.clone()).await?),
            None if network.mode == BRIDGE_MODE => Wiring::Bridge(Bridge::new(config, &work.job.namespace)),
            None => Wiring::None,
        };
        let mut record =
            Record { wiring, address: None, is_whole: false, job_namespace: Some(work.job.namespace.clone()) };
        self.save(&record).await?;
        let path = self.namespace();
        blocking(move || make_namespace(&path)).await.map_err(|error| format!("cannot make a namespace: {error}"))?;
        tool::ip(Some(&self.namespace()), "link set lo up").await?;
        record.address = match &mut record.wiring {
            Wiring::None => None,
            Wiring::Bridge(bridge) => Some(bridge.connect(self, &mappings).await?.into()),
            Wiring::Cni(attachment) => attachment.add(self).await?,
        };
        self.save(&Record { is_whole: true, ..record }).await
    }

    /// If it fails, the record stays for another try.
    pub(super) async fn remove(&self) -> Result<(), String> {
        if !self.dir.exists() {
            return Ok(());
        }
        match self.record().map_err(|error| error.to_string())?.map(|record| record.wiring) {
            Some(Wiring::Bridge(bridge)) => bridge.disconnect(self).await?,
            Some(Wiring::Cni(attachment)) => attachment.delete(self).await?,
            Some(Wiring::None) | None => {}
        }
        let plot = self.clone();
        let removed = blocking(move || {
            rustix::mount::unmount(plot.namespace(), UnmountFlags::DETACH).ok();
            fs::remove_dir_all(plot.dir)
        });
        removed.await.map_err(|error| format!("cannot remove {}: {error}", self.dir.display()))
    }
}

fn mappings(work: &Allocation, config: &Isolation) -> Vec<Mapping> {
    let mappings = work.placement.resources.ports.iter().map(|port| Mapping {
        ip: port.ip,
        everywhere: config.ports_everywhere && !port.ip.is_loopback(),
        outer: port.number,
        inner: work.group().port(port.task.as_deref(), &port.label).and_then(Port::mapped_to).unwrap_or(port.number),
    });
    mappings.collect()
}

/// A thread that ends at once makes it, so that none of the agent's stays inside.
fn make_namespace(path: &Path) -> io::Result<()> {
    File::create(path)?;
    let make = || {
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        Ok(rustix::mount::mount_bind("/proc/thread-self/ns/net", path)?)
    };
    std::thread::scope(|scope| scope.spawn(make).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
