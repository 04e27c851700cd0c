//! An agent's node, and the file that holds its key and its place in the cluster.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use drover_node::{Node, TaskApi};
use drover_protocol::net::Tcp;
use drover_protocol::secret::{IntroToken, random};
use drover_protocol::uplink::{self, Credential, Membership, Uplink};
use drover_protocol::{Clock, Identity};
use drover_settings::{Client, Settings};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::files::{self, DataDir};
use super::{Tasks, from_here, server};

const PASSPORT_FILE: &str = "identity.json";
const PASSPORT_FORMAT: u32 = 1;
/// Nomad's name for a file in the client's folder that holds an introduction token.
const TOKEN_FILE: &str = "intro_token.jwt";

/// Where agents usually have their settings, which may hold keys and tokens.
const SETTINGS_FOLDERS: [&str; 4] = ["/etc/drover", "/etc/drover.d", "/etc/nomad", "/etc/nomad.d"];

/// Who a node is. Whoever has a copy can be that node.
#[derive(Serialize, Deserialize)]
struct Passport {
    format: u32,
    key: [u8; 32],
    membership: Option<Membership>,
}

impl Passport {
    fn open(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Some(text) = files::read(path)? else {
            let new = Self { format: PASSPORT_FORMAT, key: random(), membership: None };
            return new.save(path).map(|()| new);
        };
        let read = || {
            let Versioned { format } = serde_json::from_str(&text)?;
            ensure!(format <= PASSPORT_FORMAT, "it has format {format}: run a newer drover");
            Ok(serde_json::from_str(&text)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn save(&self, path: &Path) -> Result<()> {
        files::write(path, 0o600, &serde_json::to_string(self)?)
    }
}

pub(super) fn start(
    settings: &Settings,
    own: &Client,
    server: Option<&server::Started>,
    data: &DataDir,
    task_api: TaskApi,
    tasks: &mut Tasks,
) -> Result<(Node, Uplink)> {
    let folder = data.folder("client", &own.state_dir);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
        .with_context(|| format!("cannot make {}", folder.display()))?;
    let lock = files::lock(&folder)?;
    let passport = Passport::open(&folder.join(PASSPORT_FILE))?;
    let credential = match server {
        Some(server) => Some(Credential::Key(server.key.clone())),
        None if passport.membership.is_some() => {
            intro_token(Some((own, &folder))).unwrap_or(None).map(Credential::Token)
        }
        None => intro_token(Some((own, &folder)))?.map(Credential::Token),
    };
    let own_server = server.map(|_| from_here(settings.rpc).to_string());
    let (uplink, events, connection) = Uplink::new(uplink::Config {
        network: Arc::new(Tcp),
        clock: Clock::System,
        identity: Identity::from_seed(&passport.key),
        servers: own_server.into_iter().chain(own.join.addresses.iter().cloned()).collect(),
        membership: passport.membership.clone(),
        credential,
        name: settings.name.clone(),
        pool: own.pool.clone(),
        node_count: 1,
        run: u64::from_le_bytes(random()),
    });
    let config = node_config(settings, own, folder.clone(), data, task_api)?;
    let (node, work) = drover_node::start(config, uplink.clone(), events)?;
    let remembering = remember(passport, folder.join(PASSPORT_FILE), uplink.membership());
    tasks.spawn(async move {
        let _lock = lock;
        tokio::select! {
            ended = tokio::spawn(work) => ended.map_or_else(Into::into, |()| anyhow!("the node has stopped")),
            () = remembering => anyhow!("the node has stopped"),
        }
    });
    tasks.spawn(async {
        connection.await.map_or_else(|error| anyhow!("{error}"), |()| anyhow!("the node has stopped"))
    });
    Ok((node, uplink))
}

/// From a client's settings, the environment, or a client's folder, in that order.
pub(super) fn intro_token(client: Option<(&Client, &Path)>) -> Result<Option<IntroToken>> {
    let in_settings = client.and_then(|(own, _)| Some(own.intro_token.as_ref()?.0.clone()));
    let in_environment =
        ["DROVER_CLIENT_INTRO_TOKEN", "NOMAD_CLIENT_INTRO_TOKEN"].map(std::env::var).into_iter().flatten();
    let in_file = client.map(|(_, folder)| files::read(&folder.join(TOKEN_FILE))).transpose()?.flatten();
    let text = in_settings.into_iter().chain(in_environment).chain(in_file).find(|text| !text.trim().is_empty());
    Ok(text.map(|text| text.parse()).transpose()?)
}

/// A membership that cannot be saved is not worth stopping for: the cluster knows the key, and issues another.
async fn remember(mut passport: Passport, path: PathBuf, mut membership: watch::Receiver<Option<Membership>>) {
    while membership.changed().await.is_ok() {
        passport.membership = membership.borrow_and_update().clone();
        if let Err(error) = tokio::task::block_in_place(|| passport.save(&path)) {
            tracing::error!("{error:#}");
        }
    }
}

fn node_config(
    settings: &Settings,
    own: &Client,
    state_dir: PathBuf,
    data: &DataDir,
    task_api: TaskApi,
) -> Result<drover_node::Config> {
    let host_network = |network: &drover_settings::HostNetwork| {
        let drover_settings::HostNetwork { name, interface, cidr, reserved_ports } = network.clone();
        drover_node::HostNetwork { name, interface, cidr, reserved_ports }
    };
    let raw_exec =
        own.raw_exec().cloned().map(|drover_settings::RawExec { denied_uids, denied_gids, denied_envvars }| {
            drover_node::RawExec { denied_uids, denied_gids, denied_envvars }
        });
    let drover_settings::Gc { allocs_max, disk_percent_max, inode_percent_max, interval } = own.gc;
    let is_temporary = settings.data_dir.is_none() && own.state_dir.is_none();
    let supervisor_args: &[&str] = if is_temporary { &["keeper", "--kill-orphans"] } else { &["keeper"] };
    let isolation = own.isolation();
    let secret = settings.data_dir.iter().chain(settings.certificate.iter().map(|certificate| &certificate.key_file));
    Ok(drover_node::Config {
        state_dir,
        alloc_dir: data.folder("alloc", &own.alloc_dir),
        volumes_dir: data.folder("host_volumes", &isolation.volumes_dir),
        private: secret.cloned().chain(SETTINGS_FOLDERS.map(PathBuf::from)).collect(),
        isolation,
        supervisor: drover_supervisor::Program {
            path: std::env::current_exe()?,
            args: supervisor_args.iter().map(Into::into).collect(),
        },
        name: settings.name.clone(),
        region: settings.region.clone(),
        datacenter: settings.datacenter.clone(),
        class: own.class.clone(),
        pool: own.pool.clone(),
        http_address: settings.advertise_http.clone(),
        http_tls: settings.http.iter().any(|listener| listener.tls),
        meta: own.meta.clone(),
        machine: drover_node::Machine {
            cpu: own.cpu,
            memory: own.memory,
            disk: own.disk,
            reservable_cores: own.reservable_cores.clone().map(Vec::from_iter),
            reserved: own.reserved.clone(),
            network_interface: own.network_interface.clone(),
            prefer_ipv6: own.prefer_ipv6,
            host_networks: own.host_networks.iter().map(host_network).collect(),
            dynamic_ports: own.dynamic_ports.clone(),
        },
        tasks: drover_node::TaskRules {
            raw_exec,
            docker: own.docker().cloned(),
            systemd: own.systemd(),
            env_denylist: own.env_denylist.clone(),
            function_denylist: own.function_denylist.clone(),
            kill_timeout_max: own.kill_timeout_max,
            exec_disabled: own.exec_disabled,
        },
        consul: super::consul::config(settings)?,
        vault: super::vault::config(&settings.vault)?,
        artifacts: own.artifacts,
        s3_endpoints: own.s3_endpoints.clone(),
        trusted_namespaces: own.trusted_namespaces.clone(),
        task_api,
        gc: drover_node::Gc { allocs_max, disk_percent_max, inode_percent_max, interval },
    })
}
