//! An agent's server.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use drover_protocol::net::Tcp;
use drover_protocol::secret::random;
use drover_protocol::{Clock, ClusterKey};
use drover_server::{Config, DiskDir, Environment, Heartbeats, Relayed, Running, Server, StartError};
use drover_settings::Settings;
use drover_state::Retention;
use tokio::sync::mpsc;

use super::files::{self, DataDir};
use super::{Tasks, bind};

const KEY_FILE: &str = "cluster.key";
const LOG_BYTES_MAX: u64 = 32 << 20;

pub(super) struct Started {
    pub(super) server: Server,
    pub(super) relayed: mpsc::Receiver<Relayed>,
    pub(super) key: ClusterKey,
    pub(super) dir: PathBuf,
}

pub(super) async fn start(
    settings: &mut Settings,
    server_settings: &drover_settings::Server,
    data: &DataDir,
    tasks: &mut Tasks,
) -> Result<Started> {
    let dir = data.subdir("server", &server_settings.data_dir);
    let disk = DiskDir::create(dir.clone()).with_context(|| format!("cannot make {}", dir.display()))?;
    let lock = files::lock(&dir)?;
    let key = cluster_key(server_settings, &dir.join(KEY_FILE))?;
    let listener = bind(&mut settings.rpc, &mut settings.advertise_rpc, "agents").await?;
    let drover_settings::Retention { jobs, evals, batch_evals, nodes, deployments } = server_settings.retention;
    let config = Config {
        name: settings.name.clone(),
        datacenter: settings.datacenter.clone(),
        address: settings.advertise_rpc.clone(),
        key: key.clone(),
        bootstrap_expect: server_settings.bootstrap_expect,
        join: server_settings.join.addresses.clone(),
        heartbeats: Heartbeats { ttl: server_settings.min_heartbeat_ttl, grace: server_settings.heartbeat_grace },
        raft_multiplier: server_settings.raft_multiplier.into(),
        retention: Retention { jobs, evals, batch_evals, nodes, deployments },
        collect_every: server_settings.gc_interval,
        workloads: drover_server::Workloads {
            open: !settings.acl.enabled,
            region: settings.region.clone(),
            issuer: server_settings.oidc_issuer.clone(),
            vault_audience: settings.vault.audience.clone(),
            vault_ttl: settings.vault.identity_ttl.max(drover_model::job::Identity::TTL_MIN),
            vault_claims: settings.vault.extra_claims.clone(),
            consul: Some(Arc::new(settings.consul.identities.clone())).filter(|set| **set != Default::default()),
        },
        scheduler: server_settings.scheduler.clone(),
        log_bytes_max: LOG_BYTES_MAX,
    };
    let machine = Environment {
        disk: Arc::new(disk),
        network: Arc::new(Tcp),
        listener: Box::new(listener),
        clock: Clock::System,
        key_seed: random(),
        id_seed: u64::from_le_bytes(random()),
    };
    let Running { server, relayed, work } =
        Server::start(config, machine).await.map_err(|error| explain(error, &dir))?;
    let stopped_in = dir.clone();
    tasks.spawn(async move {
        let _lock = lock;
        explain(work.await, &stopped_in)
    });
    Ok(Started { server, relayed, key, dir })
}

/// A key that was generated stays accepted beside the one in the settings, which is how a server moves to that one.
fn cluster_key(server_settings: &drover_settings::Server, file: &Path) -> Result<ClusterKey> {
    let mut keys: Vec<_> = server_settings.encrypt.iter().map(|key| key.0.clone()).chain(files::read(file)?).collect();
    if keys.is_empty() {
        keys.push(ClusterKey::generate());
        files::write(file, 0o600, &format!("{}\n", keys[0]))?;
        tracing::info!(
            "made a cluster key in {}: keep a copy, since no backup can be restored without it",
            file.display()
        );
    }
    keys.join(",")
        .parse()
        .with_context(|| format!("cannot use the key in `server {{ encrypt }}` or {}", file.display()))
}

fn explain(error: StartError, dir: &Path) -> anyhow::Error {
    let dir = dir.display();
    match error {
        StartError::Format { cause: drover_server::FormatError::TooNew(_), .. }
        | StartError::Key(_)
        | StartError::NeedlessRecovery(_)
        | StartError::DuplicateId(_)
        | StartError::Retired => {
            anyhow::anyhow!("{error} (in {dir})")
        }
        StartError::Format { .. } | StartError::Incomplete { .. } => anyhow::anyhow!(
            "{error}. Move {dir} away and start again: this server then joins the others as a new one, or if it \
             is the only one is ready for `drover operator snapshot restore`"
        ),
        StartError::Disk(_) | StartError::Raft(_) => anyhow::anyhow!("{error}"),
    }
}
