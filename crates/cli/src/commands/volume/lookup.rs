//! From a typed name, or the start of an id, to one volume. Several nodes may offer the same name.

use anyhow::{Context as _, Result};
use drover_client::Client;
use drover_command::find;
use drover_model::DEFAULT_NAMESPACE;
use drover_model::volume::VolumeStatus;
use drover_terminal::or_empty;
use drover_wire::volume::{ClaimListQuery, HostVolume, VolumeListQuery, VolumeState};

/// The volume that is in use, as against one that a move has left behind or is still filling.
pub(super) fn current(client: &Client, typed: &str) -> Result<(HostVolume, Client)> {
    let mut found = matching(client, typed)?;
    prefer(&mut found, is_current);
    only(client, found, typed)
}

/// The volume, whatever its state.
pub(super) fn any(client: &Client, typed: &str) -> Result<(HostVolume, Client)> {
    only(client, matching(client, typed)?, typed)
}

/// Like [`current`], and of several the one that has a job's data.
pub(super) fn with_data(client: &Client, typed: &str) -> Result<(HostVolume, Client)> {
    let mut found = matching(client, typed)?;
    prefer(&mut found, is_current);
    if found.len() > 1 {
        let query = ClaimListQuery { volume_name: Some(typed.to_owned()), ..ClaimListQuery::default() };
        let claims = client.volumes().claims().with(query).send()?;
        prefer(&mut found, |volume| claims.iter().any(|claim| claim.volume_id == Some(volume.id)));
    }
    only(client, found, typed)
}

/// A volume's state, and why it is not ready.
pub(super) fn state(volume: &HostVolume) -> String {
    match volume.state_description.as_str() {
        "" => volume.state.to_string(),
        description => format!("{}: {description}", volume.state),
    }
}

fn is_current(volume: &HostVolume) -> bool {
    volume.state != VolumeState::Pending && volume.state_description != VolumeStatus::Stale.to_string()
}

fn matching(client: &Client, typed: &str) -> Result<Vec<HostVolume>> {
    let mut found =
        client.volumes().list(VolumeListQuery { with_static: true, ..VolumeListQuery::default() }).send()?;
    if found.iter().any(|volume| volume.name == typed) {
        found.retain(|volume| volume.name == typed);
    } else {
        found.retain(|volume| typed.len() >= 2 && volume.id.to_string().starts_with(typed));
    }
    Ok(found)
}

/// Keeps only the `preferred` volumes, if there are any.
fn prefer(found: &mut Vec<HostVolume>, preferred: impl Fn(&HostVolume) -> bool) {
    if found.iter().any(&preferred) {
        found.retain(preferred);
    }
}

/// The one volume, and a client in its namespace.
fn only(client: &Client, found: Vec<HostVolume>, typed: &str) -> Result<(HostVolume, Client)> {
    let line = |volume: &HostVolume| {
        format!("{}  {} on node {}, {}", volume.id, volume.name, or_empty(volume.node_id), state(volume))
    };
    let found = find::only(found, "volume", typed, line)?
        .with_context(|| format!("there is no volume {typed:?}. `drover volume status` lists them."))?;
    // A static volume has no namespace, and `*` names none.
    let own = client.namespace().filter(|&own| own != "*").unwrap_or(DEFAULT_NAMESPACE);
    let client = client.in_namespace(if found.namespace.is_empty() { own } else { &found.namespace });
    Ok((found, client))
}
