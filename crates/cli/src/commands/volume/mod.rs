//! `drover volume`.

mod claim;
mod data;
mod lookup;
mod spec;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use drover_client::Client;
use drover_command::{Context, Detail, Format, Outcome, read_spec, word};
use drover_terminal::{Facts, Table, or_empty};
use drover_wire::volume::{
    DeleteVolumeQuery, HostVolume, HostVolumeDetail, VolumeKind, VolumeListQuery, VolumeReceipt, VolumeRequest,
};

use crate::starter::{Init, Starter};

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
    json: r#"{
  "capability": [
    {
      "access_mode": "single-node-writer",
      "attachment_mode": "file-system"
    }
  ],
  "name": "example",
  "plugin_id": "mkdir",
  "type": "host"
}
"#,
    next: "volume create ",
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write a volume's file to start from
    Init {
        #[command(flatten)]
        init: Init,
        #[command(flatten)]
        kind: TypeFlag,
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
        kind: TypeFlag,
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
        kind: TypeFlag,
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
pub(crate) struct Put {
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
pub(crate) struct TypeFlag {
    /// The only type there is
    #[arg(long = "type", value_parser = ["host"])]
    kind: Option<String>,
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Init { init, .. } => init.write(cx, &STARTER),
            Self::Create(put) => {
                let request = put.request(cx, &client)?;
                ensure!(request.volume.host_path.is_none(), "`host_path` is for `drover volume register`");
                put.report(cx, client.volumes().create(&request).send()?)
            }
            Self::Register(put) => put.report(cx, client.volumes().register(&put.request(cx, &client)?).send()?),
            Self::Status { volume: None, detail, format, .. } => {
                // Nomad's own list, which `-json` gives, has no static volumes.
                let query = VolumeListQuery { with_static: !format.is_set(), ..VolumeListQuery::default() };
                format.show(cx, &client.volumes().list(query).response()?, |volumes| print_list(cx, volumes, detail))
            }
            Self::Status { volume: Some(typed), short, detail, format, .. } => {
                let (found, client) = lookup::current(&client, &typed)?;
                format.show(cx, &client.volume(found.id).get().response()?, |volume| print(cx, volume, short, detail))
            }
            Self::Delete { volume, force, .. } => {
                let (HostVolume { id, name, kind, .. }, client) = lookup::any(&client, &volume)?;
                client.volume(id).delete().with(DeleteVolumeQuery { force }).send()?;
                match kind {
                    VolumeKind::Dynamic => cx.done(format_args!("The volume {name} is deleted.")),
                    VolumeKind::Registered => {
                        cx.done(format_args!("The volume {name} is deleted. Its folder stays as it is."))
                    }
                    VolumeKind::Static | VolumeKind::Shared => {
                        cx.done(format_args!("The old data of the volume {name} is deleted."))
                    }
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
    fn request(&self, cx: &Context, client: &Client) -> Result<VolumeRequest> {
        let mut volume = read_spec(cx, &self.file, spec::read)?;
        if let Some(typed) = &self.id {
            volume.id = Some(lookup::current(client, typed)?.0.id);
        }
        Ok(VolumeRequest { volume, ..VolumeRequest::default() })
    }

    fn report(&self, cx: &Context, VolumeReceipt { volume, warnings, changed }: VolumeReceipt) -> Outcome {
        let node = self.detail.optional_id(volume.node_id);
        let state = if changed == Some(false) { "is there already" } else { "is ready" };
        let line =
            format!("The volume {} {state} on node {node}. It has the id {}. {warnings}", volume.name, volume.id);
        cx.done(line.trim_end())
    }
}

fn print_list(cx: &Context, mut volumes: Vec<HostVolume>, detail: Detail) -> Result<()> {
    volumes.sort_by(|a, b| a.name.cmp(&b.name));
    let mut table = Table::new(["ID", "Name", "Kind", "Namespace", "Node ID", "Node Pool", "State"]);
    for volume @ HostVolume { id, name, kind, namespace, node_id, node_pool, .. } in &volumes {
        table.row([
            &detail.id(id),
            name,
            kind,
            namespace,
            &detail.optional_id(*node_id),
            node_pool,
            &lookup::state(volume),
        ]);
    }
    table.print(cx.out, "No volumes.")
}

fn print(
    cx: &Context,
    HostVolumeDetail { volume, allocations, claims }: HostVolumeDetail,
    short: bool,
    detail: Detail,
) -> Result<()> {
    Facts::default()
        .with("ID", volume.id)
        .with("Name", &volume.name)
        .with("Kind", volume.kind)
        .with("Namespace", &volume.namespace)
        .with("Node ID", or_empty(volume.node_id))
        .with("State", lookup::state(&volume))
        .with("Host Path", volume.host_path.display())
        .print(cx.out)?;
    if short {
        return Ok(());
    }
    cx.out.heading("Claims")?;
    claim::print_list(cx, claims, detail)?;
    cx.out.heading("Allocations")?;
    let mut table = Table::new(["ID", "Name", "Status"]);
    for alloc in &allocations {
        table.row([&detail.id(alloc.id), &alloc.name, &word(alloc.client_status)]);
    }
    table.print(cx.out, "Nothing that you may see uses it.")
}
