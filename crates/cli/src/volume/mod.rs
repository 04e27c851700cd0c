//! `drover volume`.

mod claim;
mod data;
mod spec;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, Subcommand};
use serde_json::json;

use super::client::{Client, path};
use super::output::{Detail, Facts, Format, Table};
use super::records::{Alloc, records};
use super::starter::{Init, Starter};
use super::{Context, Outcome, find, read_spec};

const STARTER: Starter = Starter {
    stem: "volume",
    hcl: r#"type      = "host"
name      = "example"
plugin_id = "mkdir"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
"#,
    json: || {
        let capability = json!({ "access_mode": "single-node-writer", "attachment_mode": "file-system" });
        json!({ "type": "host", "name": "example", "plugin_id": "mkdir", "capability": [capability] })
    },
    next: "volume create ",
};

#[derive(Subcommand)]
pub enum Command {
    /// Write a volume's file to start from
    Init {
        #[command(flatten)]
        init: Init,
        #[command(flatten)]
        kind: Kind,
    },
    /// Make a host volume on a node, or change one. The same file again changes nothing
    Create(Put),
    /// Offer a folder that a node has already as a host volume
    Register(Put),
    /// List the host volumes, or show one
    Status {
        /// Its name, or the start of its id
        volume: Option<String>,
        /// Leave out its claims and allocations
        #[arg(long)]
        short: bool,
        #[command(flatten)]
        kind: Kind,
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a host volume that nothing uses or will come back to, with all its data
    Delete {
        /// Its name, or the start of its id
        volume: String,
        /// Forget a volume whose node is gone
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        kind: Kind,
    },
    /// See or end the ties between groups and their data
    #[command(subcommand)]
    Claim(claim::Command),
    /// Stop a volume's users, copy it to another node, and start them there
    Move(data::Move),
    /// Write a volume's files as a tar archive
    Export(data::Export),
    /// Fill an empty volume from a tar archive
    Import(data::Import),
}

#[derive(Args)]
pub struct Put {
    /// A volume's file, or - for standard input
    file: PathBuf,
    /// The volume to change
    #[arg(long)]
    id: Option<String>,
    /// The command always returns as soon as the volume is there.
    #[arg(long, hide = true)]
    detach: bool,
    /// There are no Sentinel policies to override.
    #[arg(long, hide = true)]
    policy_override: bool,
    #[command(flatten)]
    detail: Detail,
}

#[derive(Args)]
pub struct Kind {
    /// The only type there is
    #[arg(long = "type", value_parser = ["host"])]
    kind: Option<String>,
}

records! {
    struct Volume {
        #[serde(rename = "ID")]
        id: String,
        name: String,
        namespace: String,
        #[serde(rename = "NodeID")]
        node_id: String,
        node_pool: String,
        kind: String,
        state: String,
        state_description: String,
        host_path: String,
        allocations: Vec<Alloc>,
        claims: Vec<claim::Claim>,
    }

    struct Created {
        volume: Volume,
        warnings: String,
        changed: Option<bool>,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Init { init, .. } => init.write(cx, &STARTER),
            Self::Create(put) => put.run(cx, &client, "create"),
            Self::Register(put) => put.run(cx, &client, "register"),
            Self::Status { volume: None, detail, format, .. } => {
                // Nomad's own list, which `-json` gives, has no static volumes.
                let list = client.get("/v1/volumes").query("type", "host").flag("static", !format.is_set());
                format.show(cx, list.value()?, |volumes: Vec<Volume>| print_list(cx, volumes, detail))
            }
            Self::Status { volume: Some(typed), short, detail, format, .. } => {
                let (found, client) = named(&client, &typed, Volume::is_current)?;
                format.show(cx, client.get(path!("/v1/volume/host/{}", found.id)).value()?, |volume| {
                    show(cx, volume, short, detail)
                })
            }
            Self::Delete { volume, force, .. } => {
                let (found, client) = named(&client, &volume, |_| true)?;
                client.delete(path!("/v1/volume/host/{}", found.id)).flag("force", force).send()?;
                let name = &found.name;
                match found.kind.as_str() {
                    "dynamic" => cx.done(format_args!("The volume {name} is deleted.")),
                    "registered" => cx.done(format_args!("The volume {name} is deleted. Its folder stays as it is.")),
                    _ => cx.done(format_args!("The old data of the volume {name} is deleted.")),
                }
            }
            Self::Claim(command) => command.run(cx, &client),
            Self::Move(command) => command.run(cx, &client),
            Self::Export(command) => command.run(cx, &client),
            Self::Import(command) => command.run(cx, &client),
        }
    }
}

impl Put {
    fn run(self, cx: &Context, client: &Client, verb: &str) -> Outcome {
        let mut wanted = read_spec(cx, &self.file, spec::read)?;
        ensure!(verb == "register" || wanted["HostPath"].is_null(), "`host_path` is for `drover volume register`");
        if let Some(typed) = self.id {
            wanted["ID"] = named(client, &typed, Volume::is_current)?.0.id.into();
        }
        let Created { volume, warnings, changed } =
            client.put(path!("/v1/volume/host/{}", verb), json!({ "Volume": wanted })).read()?;
        let node = self.detail.id(&volume.node_id);
        let state = if changed == Some(false) { "is there already" } else { "is ready" };
        let said = format!("It has the id {}. {warnings}", volume.id);
        cx.done(format_args!("The volume {} {state} on node {node}. {}", volume.name, said.trim_end()))
    }
}

impl Volume {
    /// Whether it is no copy that a move has left behind, or is still making.
    fn is_current(&self) -> bool {
        self.state != "pending" && self.state_description != drover_model::volume::VolumeStatus::Stale.to_string()
    }

    fn standing(&self) -> String {
        match self.state_description.as_str() {
            "" => self.state.clone(),
            description => format!("{}: {description}", self.state),
        }
    }
}

fn print_list(cx: &Context, mut volumes: Vec<Volume>, detail: Detail) -> Result<()> {
    volumes.sort_by(|one, other| one.name.cmp(&other.name));
    let mut table = Table::new(["ID", "Name", "Kind", "Namespace", "Node ID", "Node Pool", "State"]);
    for it in &volumes {
        let node = detail.id(&it.node_id);
        table.row([&detail.id(&it.id), &it.name, &it.kind, &it.namespace, &node, &it.node_pool, &it.standing()]);
    }
    table.print(cx.out, "No volumes.")
}

fn show(cx: &Context, volume: Volume, short: bool, detail: Detail) -> Result<()> {
    Facts::default()
        .with("ID", &volume.id)
        .with("Name", &volume.name)
        .with("Kind", &volume.kind)
        .with("Namespace", &volume.namespace)
        .with("Node ID", &volume.node_id)
        .with("State", volume.standing())
        .with("Host Path", &volume.host_path)
        .print(cx.out)?;
    if short {
        return Ok(());
    }
    cx.out.heading("Claims")?;
    claim::print_list(cx, volume.claims, detail)?;
    cx.out.heading("Allocations")?;
    let mut table = Table::new(["ID", "Name", "Status"]);
    volume.allocations.iter().for_each(|alloc| table.row([&detail.id(&alloc.id), &alloc.name, &alloc.client_status]));
    table.print(cx.out, "Nothing that you may see uses it.")
}

/// The volume, and a client in its namespace. Of several with the name, those that are `preferred` count, if any is.
fn named(client: &Client, typed: &str, preferred: impl Fn(&Volume) -> bool) -> Result<(Volume, Client)> {
    only(client, matching(client, typed, preferred)?, typed)
}

fn matching(client: &Client, typed: &str, preferred: impl Fn(&Volume) -> bool) -> Result<Vec<Volume>> {
    let mut found: Vec<Volume> = client.get("/v1/volumes").query("type", "host").flag("static", true).read()?;
    let is_name = found.iter().any(|volume| volume.name == typed);
    found
        .retain(|volume| if is_name { volume.name == typed } else { typed.len() >= 2 && volume.id.starts_with(typed) });
    prefer(&mut found, preferred);
    Ok(found)
}

fn prefer(found: &mut Vec<Volume>, preferred: impl Fn(&Volume) -> bool) {
    if found.iter().any(&preferred) {
        found.retain(preferred);
    }
}

fn only(client: &Client, found: Vec<Volume>, typed: &str) -> Result<(Volume, Client)> {
    let describe = |it: &Volume| format!("{}  {} on node {}, {}", it.id, it.name, it.node_id, it.standing());
    let found = find::only(found, "volume", typed, describe)?;
    let found = found.ok_or_else(|| anyhow!("there is no volume {typed:?}. `drover volume status` lists them."))?;
    // A static volume has no namespace, and `*` names none.
    let own = client.namespace.as_deref().filter(|&own| own != "*").unwrap_or(drover_model::DEFAULT_NAMESPACE);
    let client = client.in_namespace(if found.namespace.is_empty() { own } else { &found.namespace });
    Ok((found, client))
}
