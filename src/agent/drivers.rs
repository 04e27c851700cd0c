//! The drivers that an agent's node has. A new driver is one more line in [`all`].

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use drover_driver::Driver;
use drover_driver::process::RawExecPolicy;
use drover_driver_docker::{DockerDriver, DockerSettings};
use drover_driver_exec::{ExecDriver, ExecSettings, RawExecDriver};
use drover_driver_systemd::{UnitSettings, unit_drivers};
use drover_model::NodeId;
use drover_settings::{Client, RawExec, Settings};
use drover_storage::VolumeStore;
use drover_supervisor::{Program, Supervisor};

/// Where agents usually have their settings, which may hold keys and tokens.
const SETTINGS_DIRS: [&str; 4] = ["/etc/drover", "/etc/drover.d", "/etc/nomad", "/etc/nomad.d"];

/// A driver that the settings turn off is here too, to stop what it started before.
pub(super) fn all(
    settings: &Settings,
    client: &Client,
    dirs: &VolumeStore,
    node_id: NodeId,
) -> Result<Vec<Arc<dyn Driver>>> {
    let state_dir = &*dirs.state_dir;
    let supervisor = attach_supervisor(settings, client, state_dir.join("keeper"))?;
    let raw_exec = client.raw_exec().cloned().map(|RawExec { denied_uids, denied_gids, denied_envvars }| {
        RawExecPolicy { denied_uids, denied_gids, denied_envvars }
    });
    let isolation = client.isolation();
    let hidden = hidden_paths(settings, dirs);
    let exec = ExecSettings { isolation: &isolation, hidden: &hidden, state_dir };
    let docker = DockerSettings {
        plugin: client.docker(),
        state_dir,
        node_id,
        node_name: &settings.name,
        bridge_subnet: isolation.bridge_subnet,
    };
    let units =
        UnitSettings { raw_exec: raw_exec.clone().filter(|_| client.units()), allows_systemd: client.systemd() };
    let units_dir = state_dir.join("units");

    let mut drivers: Vec<Arc<dyn Driver>> = vec![
        Arc::new(DockerDriver::new(supervisor.clone(), docker)?),
        Arc::new(ExecDriver::exec(supervisor.clone(), exec)),
        Arc::new(ExecDriver::java(supervisor.clone(), exec)),
        Arc::new(RawExecDriver::new(supervisor.clone(), raw_exec)),
    ];
    let units = unit_drivers(&units_dir, supervisor, units);
    drivers.extend(units.with_context(|| format!("cannot use the folder {}", units_dir.display()))?);
    Ok(drivers)
}

/// Tasks outlive the agent, unless its data is temporary and so no later agent could adopt them.
fn attach_supervisor(settings: &Settings, client: &Client, dir: PathBuf) -> Result<Supervisor> {
    let is_temporary = settings.data_dir.is_none() && client.state_dir.is_none();
    let args: &[&str] = if is_temporary { &["keeper", "--kill-orphans"] } else { &["keeper"] };
    let program = Program { path: std::env::current_exe()?, args: args.iter().map(Into::into).collect() };
    Supervisor::attach(&dir, program).with_context(|| format!("cannot use the folder {}", dir.display()))
}

/// What no isolated task may see.
fn hidden_paths(settings: &Settings, dirs: &VolumeStore) -> Vec<PathBuf> {
    let of_node = [&dirs.state_dir, &dirs.alloc_dir, &dirs.volumes_dir];
    let key_file = settings.certificate.iter().map(|certificate| &certificate.key_file);
    of_node
        .into_iter()
        .chain(&settings.data_dir)
        .chain(key_file)
        .cloned()
        .chain(SETTINGS_DIRS.map(PathBuf::from))
        .collect()
}
