//! One allocation's network: its namespace, and the record by which it is taken down.

use std::fs::{self, File};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use drover_fs::{blocking, record};
use drover_model::AllocId;
use drover_model::alloc::port::PortFault;
use drover_model::isolation::Isolation;
use drover_model::job::{BRIDGE_MODE, CNI_PREFIX, Dns};
use futures_util::future::join_all;
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::bridge::{Bridge, BridgeGroup};
use crate::cni::Attachment;
use crate::firewall::{Family, RuleCounts};
use crate::netlink::Netlink;
use crate::probe::Listeners;
use crate::spec::Published;
use crate::{NetworkError, NetworkSpec, PortMapping, metadata};

const RECORD_FILE: &str = "record.json";
/// What Docker sets in the networks that it creates, and images count on: any user may listen on any port, and ping.
const SYSCTLS: [(&str, &str); 2] = [("ip_unprivileged_port_start", "0"), ("ping_group_range", "0 2147483647")];

/// All that is needed to take a network down, whatever the settings say by then. It is stored before anything is made.
#[derive(Clone, Serialize, Deserialize)]
struct NetworkRecord {
    #[serde(rename = "wiring")]
    mode: Mode,
    address: Option<IpAddr>,
    #[serde(rename = "is_whole")]
    is_complete: bool,
    #[serde(default)]
    job_namespace: Option<String>,
    /// For a bridge group. Release 0.2 did not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    published: Option<Published>,
}

#[derive(Clone, Serialize, Deserialize)]
enum Mode {
    None,
    Bridge(Bridge),
    Cni(Attachment),
}

/// A handle on one allocation's network, which need not exist. Get it from [`Networks`](crate::Networks).
#[derive(Debug, Clone)]
pub struct NetworkNamespace {
    alloc: AllocId,
    dir: PathBuf,
}

impl NetworkNamespace {
    pub(crate) fn new(alloc: AllocId, dir: PathBuf) -> Self {
        Self { alloc, dir }
    }

    /// The directory that the node keeps for this network. Drivers put their tasks' `hosts` and `resolv.conf` in
    /// it, and it is removed with the network.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Where the namespace is mounted, for `setns`.
    pub fn path(&self) -> PathBuf {
        self.dir.join("namespace")
    }

    /// The group's address in its network. It reads a file.
    pub fn address(&self) -> Option<IpAddr> {
        self.record().ok()??.address
    }

    /// Whether the network is there and fully set up. It reads a file.
    pub fn is_complete(&self) -> bool {
        self.complete_record().is_some()
    }

    /// The resolver settings that the group's CNI plugins gave. It reads a file.
    pub fn dns(&self) -> Option<Dns> {
        let Mode::Cni(attachment) = self.record().ok()??.mode else { return None };
        attachment.dns()
    }

    /// Tries each port that the network publishes. Returns its address on the node, and its fault if it has one.
    pub async fn probe_ports(&self) -> Result<Vec<(PortMapping, Option<PortFault>)>, NetworkError> {
        let network = self.clone();
        let Some(record) = blocking(move || network.complete_record()).await else { return Ok(Vec::new()) };
        let group = self.bridge_group(&record);
        let ports = match &record.mode {
            Mode::None => &[],
            Mode::Bridge(_) => record.published.as_ref().map_or(&[][..], |published| &published.ports),
            Mode::Cni(attachment) => attachment.published_ports(),
        };
        if ports.is_empty() {
            return Ok(Vec::new());
        }
        let mut has_rules = true;
        if let Some(group) = group {
            let counts = RuleCounts::read(Family::V4).await?;
            has_rules = group.rule_sets().iter().all(|set| counts.has_all(set));
        }
        let path = self.path();
        let listeners = blocking(move || Listeners::inside(&path)).await;
        let listeners = listeners.map_err(NetworkError::file("enter", self.path()))?;
        let mut probes = Vec::new();
        for port in ports {
            let listeners = &listeners;
            let mapping =
                PortMapping { host_ip: port.host_ip, host_port: port.host_port, container_port: port.container_port };
            probes.push(async move {
                (mapping, if has_rules { listeners.probe(port).await } else { Some(PortFault::RulesMissing) })
            });
        }
        Ok(join_all(probes).await)
    }

    /// The group, if it is on a bridge and its ports are on record. It reads a file.
    pub(crate) fn as_bridge_group(&self) -> Option<BridgeGroup> {
        self.bridge_group(&self.complete_record()?)
    }

    /// Completes the record of a bridge group that release 0.2 connected, and returns that group. It blocks.
    pub(crate) fn adopt_ports(&self, published: Published) -> Option<BridgeGroup> {
        let record = self.complete_record().filter(|record| record.published.is_none())?;
        let record = NetworkRecord { published: Some(published), ..record };
        let group = self.bridge_group(&record)?;
        if let Err(error) = record::write(&self.dir.join(RECORD_FILE), &record) {
            tracing::warn!("cannot record the ports of allocation {}: {error}", self.alloc.short());
        }
        Some(group)
    }

    fn bridge_group(&self, record: &NetworkRecord) -> Option<BridgeGroup> {
        let (Mode::Bridge(bridge), Some(IpAddr::V4(address))) = (&record.mode, record.address) else { return None };
        Some(BridgeGroup { alloc: self.alloc, bridge: bridge.clone(), address, published: record.published.clone()? })
    }

    fn complete_record(&self) -> Option<NetworkRecord> {
        self.record().ok()?.filter(|record| record.is_complete && self.is_mounted())
    }

    pub(crate) fn address_and_job_namespace(&self) -> Option<(IpAddr, String)> {
        let record = self.record().ok()?.filter(|_| self.is_mounted())?;
        record.address.zip(record.job_namespace)
    }

    pub(crate) async fn create(&self, spec: &NetworkSpec, config: &Isolation) -> Result<(), NetworkError> {
        if self.is_complete() {
            return Ok(());
        }
        self.remove().await?;
        let mode = match spec.mode.strip_prefix(CNI_PREFIX) {
            Some(name) => {
                // To a plugin, all addresses include the node's loopback, where an untrusted job must take no port.
                let ports =
                    spec.ports.iter().map(|port| port.publish(config.bind_wildcard && spec.is_trusted)).collect();
                Mode::Cni(Attachment::new(config, name, self.alloc, spec, ports).await?)
            }
            None if spec.mode == BRIDGE_MODE => Mode::Bridge(Bridge::new(config, &spec.job_namespace, spec.is_trusted)),
            None => Mode::None,
        };
        let job_namespace = Some(spec.job_namespace.clone());
        let mut record = NetworkRecord { mode, address: None, is_complete: false, job_namespace, published: None };
        self.save(&record).await?;

        let path = self.path();
        blocking(move || create_namespace(&path)).await.map_err(NetworkError::CreateNamespace)?;
        let path = self.path();
        Netlink::inside(&path).await?.set_up("lo").await?;
        record.address = match &mut record.mode {
            Mode::None => None,
            Mode::Bridge(bridge) => {
                let published = record.published.insert(Published::new(&spec.ports, spec.is_trusted, config));
                Some(bridge.connect(self.alloc, &path, published).await?.into())
            }
            Mode::Cni(attachment) => {
                if !spec.is_trusted {
                    metadata::block_inside(&path).await?;
                }
                attachment.add(self.alloc, &path).await?
            }
        };
        self.save(&NetworkRecord { is_complete: true, ..record }).await
    }

    /// After a failure the record stays, for another try.
    pub(crate) async fn remove(&self) -> Result<(), NetworkError> {
        if !self.dir.exists() {
            return Ok(());
        }
        if let Some(record) = self.record().map_err(NetworkError::ReadRecord)? {
            let path = self.is_mounted().then(|| self.path());
            match record.mode {
                Mode::None => {}
                Mode::Bridge(bridge) => bridge.disconnect(self.alloc, path.as_deref(), record.address).await?,
                Mode::Cni(attachment) => attachment.delete(self.alloc, path.as_deref()).await?,
            }
        }
        let network = self.clone();
        let removed = blocking(move || {
            drover_fs::unmount(&network.path());
            fs::remove_dir_all(network.dir)
        });
        removed.await.map_err(NetworkError::file("remove", &self.dir))
    }

    /// False after a reboot, which leaves only the empty file that the namespace was mounted on.
    fn is_mounted(&self) -> bool {
        matches!((self.path().metadata(), self.dir.metadata()), (Ok(file), Ok(dir)) if file.dev() != dir.dev())
    }

    fn record(&self) -> io::Result<Option<NetworkRecord>> {
        record::read(&self.dir.join(RECORD_FILE))
    }

    async fn save(&self, record: &NetworkRecord) -> Result<(), NetworkError> {
        let dir = self.dir.clone();
        let record = record.clone();
        let saved = blocking(move || {
            fs::create_dir_all(&dir)?;
            record::write(&dir.join(RECORD_FILE), &record)
        });
        saved.await.map_err(NetworkError::file("write to", &self.dir))
    }
}

/// A short-lived thread creates the namespace, so that none of the agent's threads is left inside.
fn create_namespace(path: &Path) -> io::Result<()> {
    File::create(path)?;
    let create = || {
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        for (setting, value) in SYSCTLS {
            // `/proc/sys` is read-only in some containers, and most tasks need neither setting.
            fs::write(format!("/proc/sys/net/ipv4/{setting}"), value).ok();
        }
        Ok(rustix::mount::mount_bind("/proc/thread-self/ns/net", path)?)
    };
    std::thread::scope(|scope| scope.spawn(create).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn records_keep_the_names_that_release_0_2_stored() {
        let chain = json!({"name": "lan", "cniVersion": "1.0.0", "plugins": [{"type": "ptp"}], "folders": ["/cni"]});
        let port = json!({"ip": "192.0.2.1", "everywhere": true, "outer": 8080, "inner": 80});
        for wiring in [
            json!("None"),
            json!({"Bridge": {"name": "drn01", "base": "172.26.64.0", "prefix": 20, "default_bridge": "drover"}}),
            json!({"Cni": {"chain": chain, "args": "A=b", "mappings": [port], "result": {"ips": []}}}),
        ] {
            let stored = json!({"wiring": wiring, "address": "172.26.64.2", "is_whole": true, "job_namespace": "a"});
            assert_eq!(json!(serde_json::from_value::<NetworkRecord>(stored.clone()).unwrap()), stored);
        }
    }
}
