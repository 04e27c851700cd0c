//! Builds an agent's node from its settings: its uplink, its hooks and its drivers.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use drover_hooks::{ArtifactConfig, ConsulAgent, EnvConfig, Random, StandardConfig, TaskApi, TrustedNamespaces};
use drover_model::NodeId;
use drover_model::node::NodeInfo;
use drover_model::node::admission::AdmissionSettings;
use drover_network::Networks;
use drover_node::{Dependencies, GcConfig, HostNetwork, MachineConfig, Node, SystemBootClock};
use drover_protocol::net::Tcp;
use drover_protocol::secret::{IntroToken, random};
use drover_protocol::uplink::{self, Credential, Uplink};
use drover_protocol::{Clock, Identity};
use drover_settings::{Client, Settings};
use drover_storage::{Space, VolumeStore};
use drover_vault::Vault;

use super::files::{self, DataDir};
use super::node_credentials::{self, NodeCredentials};
use super::{Tasks, cloud, drivers, local_address, server};

/// Nomad's name for a file in the client's directory that holds an introduction token.
const TOKEN_FILE: &str = "intro_token.jwt";

/// What the rest of the agent uses of its node.
pub(super) struct Started {
    pub node: Node,
    pub uplink: Uplink,
    pub networks: Arc<Networks>,
}

pub(super) async fn start(
    settings: &Settings,
    client: &Client,
    server: Option<&server::Started>,
    data: &DataDir,
    task_api: TaskApi,
    tasks: &mut Tasks,
) -> Result<Started> {
    let state_dir = create_dir(&data.subdir("client", &client.state_dir), 0o700)?;
    let lock = files::lock(&state_dir)?;
    let credentials_file = state_dir.join(node_credentials::FILE);
    let credentials = NodeCredentials::open(&credentials_file)?;
    let (uplink, events, connection) = Uplink::new(uplink_config(settings, client, server, &state_dir, &credentials)?);

    let isolation = client.isolation();
    let volumes = VolumeStore {
        alloc_dir: create_dir(&data.subdir("alloc", &client.alloc_dir), 0o711)?,
        volumes_dir: data.subdir("host_volumes", &isolation.volumes_dir),
        state_dir,
    };
    let mut config = node_config(settings, client, &volumes, uplink.node_id())?;
    // A task that starts again after a reboot may use these, so the node waits for them.
    config.info.attributes.extend(cloud::attributes(client).await);
    let consul = Arc::new(ConsulAgent::new(super::consul::config(settings)?)?);
    let networks = Arc::new(Networks::new(&volumes.state_dir, &isolation));
    let hooks = drover_hooks::standard(StandardConfig {
        alloc_dir: volumes.alloc_dir.clone(),
        uplink: uplink.clone(),
        networks: networks.clone(),
        isolation,
        consul: consul.clone(),
        vault: super::vault::config(&settings.vault)?.map(Vault::new).transpose()?,
        task_api,
        artifacts: ArtifactConfig { limits: client.artifacts, s3_endpoints: client.s3_endpoints.clone() },
        function_denylist: client.function_denylist.clone(),
    });
    let dependencies = Dependencies {
        uplink: uplink.clone(),
        events,
        drivers: drivers::all(settings, client, &volumes, uplink.node_id())?,
        hooks,
        consul,
        journal: drover_node::open_journal(&volumes.state_dir)?,
        volumes,
        disk_space: Space::of,
        clock: Clock::System,
        boot_clock: Box::new(SystemBootClock),
        random: Random::with_seed(u64::from_le_bytes(random())),
    };
    let (node, running) = drover_node::start(config, dependencies)?;

    let saving = credentials.keep_saved(credentials_file, uplink.membership());
    tasks.spawn(async move {
        let _lock = lock;
        tokio::select! {
            ended = tokio::spawn(running) => ended.map_or_else(Into::into, |()| anyhow!("the node has stopped")),
            () = saving => anyhow!("the node has stopped"),
        }
    });
    let watched = networks.clone();
    tasks.spawn(async move { match watched.watch_firewall().await {} });
    tasks.spawn(async {
        connection.await.map_or_else(|error| anyhow!("{error}"), |()| anyhow!("the node has stopped"))
    });
    Ok(Started { node, uplink, networks })
}

/// Creates a directory if it is missing. The path that is returned passes through no link.
fn create_dir(path: &Path, mode: u32) -> Result<PathBuf> {
    let created = DirBuilder::new().recursive(true).mode(mode).create(path);
    created.and_then(|()| path.canonicalize()).with_context(|| format!("cannot use the folder {}", path.display()))
}

fn uplink_config(
    settings: &Settings,
    client: &Client,
    server: Option<&server::Started>,
    state_dir: &Path,
    credentials: &NodeCredentials,
) -> Result<uplink::Config> {
    let token = || intro_token(Some((client, state_dir)));
    let credential = match server {
        Some(server) => Some(Credential::Key(server.key.clone())),
        // A node that has joined needs no token, so a bad one must not keep it from starting.
        None if credentials.membership.is_some() => token().unwrap_or(None).map(Credential::Token),
        None => token()?.map(Credential::Token),
    };
    let own_server = server.map(|_| local_address(settings.rpc).to_string());
    Ok(uplink::Config {
        network: Arc::new(Tcp),
        clock: Clock::System,
        identity: Identity::from_seed(&credentials.key),
        servers: own_server.into_iter().chain(client.join.addresses.iter().cloned()).collect(),
        membership: credentials.membership.clone(),
        credential,
        name: settings.name.clone(),
        pool: client.pool.clone(),
        node_count: 1,
        run: u64::from_le_bytes(random()),
    })
}

/// The introduction token in a client's settings, the environment, or a client's directory, in that order.
pub(super) fn intro_token(client: Option<(&Client, &Path)>) -> Result<Option<IntroToken>> {
    let in_settings = client.and_then(|(client, _)| Some(client.intro_token.as_ref()?.0.clone()));
    let in_environment =
        ["DROVER_CLIENT_INTRO_TOKEN", "NOMAD_CLIENT_INTRO_TOKEN"].map(std::env::var).into_iter().flatten();
    let in_file = client.map(|(_, dir)| files::read(&dir.join(TOKEN_FILE))).transpose()?.flatten();
    let text = in_settings.into_iter().chain(in_environment).chain(in_file).find(|text| !text.trim().is_empty());
    Ok(text.map(|text| text.parse()).transpose()?)
}

fn node_config(settings: &Settings, client: &Client, volumes: &VolumeStore, id: NodeId) -> Result<drover_node::Config> {
    let isolation = client.isolation();
    let admission = AdmissionSettings {
        trusted_namespaces: client.trusted_namespaces.clone(),
        allowed_namespaces: drover_network::allowed_namespaces(&isolation),
        has_vault: settings.vault.enabled,
        has_firewall: drover_network::check_firewall().is_ok(),
        ..AdmissionSettings::default()
    };
    let info = NodeInfo {
        id,
        name: settings.name.clone(),
        region: settings.region.clone(),
        datacenter: settings.datacenter.clone(),
        class: client.class.clone(),
        pool: client.pool.clone(),
        http_address: settings.advertise_http.clone(),
        http_tls: settings.http.iter().any(|listener| listener.tls),
        networks: drover_network::modes(&isolation),
        volumes: volumes.load(&isolation.volumes)?,
        admission: Some(Box::new(admission)),
        ..NodeInfo::default()
    };
    let drover_settings::Gc { allocs_max, disk_percent_max, inode_percent_max, interval } = client.gc;
    Ok(drover_node::Config {
        info: drover_node::fingerprint(info, &machine_config(client), &volumes.alloc_dir)?,
        meta: client.meta.clone(),
        env: EnvConfig {
            alloc_dir: volumes.alloc_dir.clone(),
            trusted_namespaces: TrustedNamespaces(client.trusted_namespaces.clone()),
            agent_env: agent_env(),
            env_denylist: client.env_denylist.clone(),
        },
        kill_timeout_max: client.kill_timeout_max,
        maps_ports_everywhere: isolation.bind_wildcard,
        is_exec_disabled: client.exec_disabled,
        gc: GcConfig { allocs_max, disk_percent_max, inode_percent_max, interval },
    })
}

/// The agent's variables, without those that are not UTF-8.
fn agent_env() -> BTreeMap<String, String> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect()
}

fn machine_config(client: &Client) -> MachineConfig {
    let host_network = |network: &drover_settings::HostNetwork| {
        let drover_settings::HostNetwork { name, interface, cidr, reserved_ports } = network.clone();
        HostNetwork { name, interface, cidr, reserved_ports }
    };
    MachineConfig {
        cpu: client.cpu,
        memory: client.memory,
        disk: client.disk,
        reservable_cores: client.reservable_cores.clone().map(Vec::from_iter),
        reserved: client.reserved.clone(),
        network_interface: client.network_interface.clone(),
        prefer_ipv6: client.prefer_ipv6,
        host_networks: client.host_networks.iter().map(host_network).collect(),
        dynamic_ports: client.dynamic_ports.clone(),
    }
}
