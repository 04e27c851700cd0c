//! `drover volume`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};
use drover_hcl::{Attribute, Body, Diagnostic, Name};
use serde_json::{Value, json};

use super::client::{Client, path};
use super::output::{Detail, Facts, Format, Table};
use super::records::{Alloc, Texts, records};
use super::starter::{Init, Starter};
use super::{Context, Outcome, find, read_spec};

/// The keys of a volume's file, each with its name in the API.
type Keys = [(&'static str, &'static str)];

const VOLUME: &Keys = &[
    ("id", "ID"),
    ("name", "Name"),
    ("namespace", "Namespace"),
    ("plugin_id", "PluginID"),
    ("node_id", "NodeID"),
    ("node_pool", "NodePool"),
];
const CAPABILITY: &Keys = &[("access_mode", "AccessMode"), ("attachment_mode", "AttachmentMode")];
const CONSTRAINT: &Keys = &[("attribute", "LTarget"), ("operator", "Operand"), ("value", "RTarget")];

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
pub(super) enum Command {
    /// Write a volume's file to start from
    Init {
        #[command(flatten)]
        init: Init,
        #[command(flatten)]
        kind: Kind,
    },
    /// Make a host volume on a node, or change one
    Create {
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
    },
    /// List the host volumes that were made on request, or show one
    Status {
        /// Its name, or the start of its id
        volume: Option<String>,
        /// Leave out its allocations
        #[arg(long)]
        short: bool,
        #[command(flatten)]
        kind: Kind,
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a host volume that nothing uses, with all its data
    Delete {
        /// Its name, or the start of its id
        volume: String,
        #[command(flatten)]
        kind: Kind,
    },
}

#[derive(Args)]
pub(super) struct Kind {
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
        state: String,
        host_path: String,
        allocations: Vec<Alloc>,
    }

    struct Created {
        volume: Volume,
        warnings: String,
    }
}

impl Command {
    pub(super) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Init { init, .. } => init.write(cx, &STARTER),
            Self::Create { file, id, detail, .. } => {
                let mut wanted = read_spec(cx, &file, read)?;
                if let Some(typed) = id {
                    wanted["ID"] = named(&client, &typed)?.0.id.into();
                }
                let Created { volume, warnings } =
                    client.put("/v1/volume/host/create", json!({ "Volume": wanted })).read()?;
                let (node, said) = (detail.id(&volume.node_id), format!("It has the id {}. {warnings}", volume.id));
                cx.done(format_args!("The volume {} is ready on node {node}. {}", volume.name, said.trim_end()))
            }
            Self::Status { volume: None, detail, format, .. } => {
                format.show(cx, client.get("/v1/volumes").query("type", "host").value()?, |volumes: Vec<Volume>| {
                    let mut table = Table::new(["ID", "Name", "Namespace", "Node ID", "Node Pool", "State"]);
                    for it in &volumes {
                        table.row([
                            &detail.id(&it.id),
                            &it.name,
                            &it.namespace,
                            &detail.id(&it.node_id),
                            &it.node_pool,
                            &it.state,
                        ]);
                    }
                    table.print(cx.out, "No volumes.")
                })
            }
            Self::Status { volume: Some(typed), short, detail, format, .. } => {
                let (found, client) = named(&client, &typed)?;
                format.show(cx, client.get(path!("/v1/volume/host/{}", found.id)).value()?, |volume| {
                    show(cx, volume, short, detail)
                })
            }
            Self::Delete { volume, .. } => {
                let (found, client) = named(&client, &volume)?;
                client.delete(path!("/v1/volume/host/{}", found.id)).send()?;
                cx.done(format_args!("The volume {} is deleted.", found.name))
            }
        }
    }
}

fn show(cx: &Context, volume: Volume, short: bool, detail: Detail) -> Result<()> {
    let facts = Facts::default().with("ID", volume.id).with("Name", volume.name).with("Namespace", volume.namespace);
    facts
        .with("Node ID", volume.node_id)
        .with("State", volume.state)
        .with("Host Path", volume.host_path)
        .print(cx.out)?;
    if short {
        return Ok(());
    }
    cx.out.heading("Allocations")?;
    let mut table = Table::new(["ID", "Name", "Status"]);
    volume.allocations.iter().for_each(|alloc| table.row([&detail.id(&alloc.id), &alloc.name, &alloc.client_status]));
    table.print(cx.out, "Nothing uses it.")
}

/// The volume, and a client in its namespace.
fn named(client: &Client, typed: &str) -> Result<(Volume, Client)> {
    let mut found: Vec<Volume> = client.get("/v1/volumes").query("type", "host").read()?;
    let is_name = found.iter().any(|volume| volume.name == typed);
    found
        .retain(|volume| if is_name { volume.name == typed } else { typed.len() >= 2 && volume.id.starts_with(typed) });
    let found = find::only(found, "volume", typed, |it| format!("{}  {} on node {}", it.id, it.name, it.node_id))?;
    let found = found.ok_or_else(|| anyhow!("there is no volume {typed:?}. `drover volume status` lists them."))?;
    let client = client.in_namespace(&found.namespace);
    Ok((found, client))
}

fn read(file: &Body) -> Result<Value, Diagnostic> {
    const BLOCKS: [&str; 3] = ["capability", "constraint", "parameters"];
    let mut file = file.clone();
    for attribute in file.attributes.extract_if(.., |each| BLOCKS.iter().any(|kind| each.name.is(kind))) {
        file.blocks.extend(attribute.to_blocks(0)?);
    }
    let mut take = |key: &str| file.attributes.extract_if(.., |each| each.name.is(key)).last().map(|each| each.value);
    if let Some(kind) = take("type")
        && kind.text()?.plain() != "host"
    {
        return Err(Diagnostic::error(kind.span, "drover supports only volumes of the type \"host\""));
    }
    // No plugin heeds a size, so the server is told only that there is one, and warns of it.
    let sized = [take("capacity_min"), take("capacity_max")].iter().any(Option::is_some);
    let mut parameters = Vec::new();
    let (mut volume, mut capabilities, mut constraints) = (object(&file.attributes, VOLUME)?, Vec::new(), Vec::new());
    for block in &file.blocks {
        match (block.kind.text.to_ascii_lowercase().as_str(), block.body.blocks.first()) {
            (_, Some(inner)) => return Err(unknown(&inner.kind, [])),
            ("capability", _) => capabilities.push(object(&block.body.attributes, CAPABILITY)?),
            ("constraint", _) => constraints.push(object(&block.body.attributes, CONSTRAINT)?),
            ("parameters", _) => parameters.extend(block.body.attributes.iter().cloned()),
            _ => return Err(unknown(&block.kind, BLOCKS)),
        }
    }
    let parameters = parameters.iter().map(|each| Ok((each.name.text.clone(), each.value.text()?.plain())));
    volume["Parameters"] = json!(parameters.collect::<Result<Texts, Diagnostic>>()?);
    (volume["RequestedCapabilities"], volume["Constraints"]) = (capabilities.into(), constraints.into());
    volume["RequestedCapacityMinBytes"] = u8::from(sized).into();
    Ok(volume)
}

fn object(attributes: &[Attribute], keys: &Keys) -> Result<Value, Diagnostic> {
    let mut object = json!({});
    for Attribute { name, value } in attributes {
        let field = keys.iter().find(|(key, _)| name.is(key));
        let (_, field) = field.ok_or_else(|| unknown(name, keys.iter().map(|(key, _)| *key)))?;
        object[field] = value.text()?.plain().into();
    }
    Ok(object)
}

fn unknown(name: &Name, known: impl IntoIterator<Item = &'static str>) -> Diagnostic {
    Diagnostic::error(name.span, format!("a volume has no `{}` here", name.text)).suggest(&name.text, known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_read_from_hcl_or_json() {
        for text in [
            "name = \"a\"\ncapability { access_mode = \"b\" }\nparameters = { Mode = 1 }",
            r#"{"Name": "a", "capability": [{"ACCESS_MODE": "b"}], "Parameters": {"Mode": "1"}}"#,
        ] {
            let mut sources = drover_hcl::Sources::default();
            let file = sources.add("volume", text);
            let volume = read(&drover_hcl::read(&sources, file).body).unwrap();
            let parts = [&volume["Name"], &volume["RequestedCapabilities"], &volume["Parameters"]];
            assert_eq!(json!(parts), json!(["a", [{"AccessMode": "b"}], {"Mode": "1"}]));
        }
    }
}
