//! `drover namespace`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::Subcommand;
use drover_hcl::{Body, Diagnostic, Name, Node};
use serde_json::{Map, Value, json};

use super::client::path;
use super::output::{Facts, Format, Listing, Table};
use super::records::{Texts, records};
use super::{Context, DONE, Outcome, read_spec};

#[derive(Subcommand)]
pub enum Command {
    /// Create or change a namespace
    Apply {
        /// A name; or a file in HCL or JSON, or - for standard input
        input: String,
        /// What it is for
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
        #[arg(long, hide = true)]
        quota: Option<String>,
        /// The format is told from the file itself.
        #[arg(long, hide = true)]
        json: bool,
    },
    /// List the namespaces
    List(Listing),
    /// Show a namespace
    Status {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print a namespace as JSON
    Inspect {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a namespace, and its dead jobs with it
    Delete { name: String },
}

records! {
    struct Namespace {
        name: String,
        description: String,
        meta: Texts,
        capabilities: BTreeMap<String, Vec<String>>,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let read = |name: &str| client.get(path!("/v1/namespace/{}", name));
        match self {
            Self::Apply { input, description, quota, .. } => {
                ensure!(quota.is_none_or(|quota| quota.is_empty()), "drover has no quotas");
                // No name holds a dot or a slash, so a file that is missing is not taken for one.
                let mut namespace = match input == "-" || input.contains(['.', '/']) || Path::new(&input).is_file() {
                    true => read_spec(cx, Path::new(&input), named)?,
                    false => read(&input).find()?.unwrap_or_else(|| json!({ "Name": input })),
                };
                if let Some(description) = description {
                    namespace["Description"] = description.into();
                }
                client.put("/v1/namespace", namespace.clone()).send()?;
                cx.done(format_args!("The namespace {} is stored.", namespace["Name"].as_str().unwrap_or_default()))
            }
            Self::List(listing) => listing.show(cx, client.get("/v1/namespaces"), |namespaces: Vec<Namespace>| {
                let mut table = Table::new(["Name", "Description"]);
                namespaces.iter().for_each(|namespace| table.row([&namespace.name, &namespace.description]));
                table.print(cx.out, "No namespaces.")
            }),
            Self::Status { name, format } => format.show(cx, read(&name).value()?, |namespace| print(cx, namespace)),
            Self::Inspect { name, format } => format.print(cx, &read(&name).value()?).and(DONE),
            Self::Delete { name } => {
                client.delete(path!("/v1/namespace/{}", name)).send()?;
                cx.done(format_args!("The namespace {name} is deleted."))
            }
        }
    }
}

fn print(cx: &Context, namespace: Namespace) -> Result<()> {
    let facts = Facts::default().with("Name", namespace.name).with("Description", namespace.description);
    namespace
        .capabilities
        .iter()
        .fold(facts, |facts, (limit, names)| facts.with(limit, names.join(", ")))
        .print(cx.out)?;
    cx.out.heading("Meta")?;
    Facts::of(&namespace.meta).print(cx.out)
}

/// The keys of one level of the file, as HCL and as the API spell them.
type Keys = &'static [(&'static str, &'static str, Shape)];

enum Shape {
    Text,
    Texts,
    /// Any keys, each with a text.
    Meta,
    Section(Keys),
    /// The API adds it to what it gives.
    Dropped,
}

const KEYS: Keys = &[
    ("name", "Name", Shape::Text),
    ("description", "Description", Shape::Text),
    ("meta", "Meta", Shape::Meta),
    ("capabilities", "Capabilities", Shape::Section(CAPABILITIES)),
    ("CreateIndex", "CreateIndex", Shape::Dropped),
    ("ModifyIndex", "ModifyIndex", Shape::Dropped),
    ("Hash", "Hash", Shape::Dropped),
];

const CAPABILITIES: Keys = &[
    ("enabled_task_drivers", "EnabledTaskDrivers", Shape::Texts),
    ("disabled_task_drivers", "DisabledTaskDrivers", Shape::Texts),
    ("enabled_network_modes", "EnabledNetworkModes", Shape::Texts),
    ("disabled_network_modes", "DisabledNetworkModes", Shape::Texts),
];

fn named(file: &Body) -> Result<Value, Diagnostic> {
    let namespace = section(file, KEYS)?;
    namespace.get("Name").ok_or_else(|| Diagnostic::error(file.span, "a namespace needs a `name`"))?;
    Ok(namespace)
}

/// A body in the API's form.
fn section(body: &Body, keys: Keys) -> Result<Value, Diagnostic> {
    let mut fields = Map::new();
    let mut put = |name: &Name, read: &dyn Fn(&Shape) -> Result<Value, Diagnostic>| {
        let (_, key, shape) = keys.iter().find(|(hcl, api, _)| name.is(hcl) || name.is(api)).ok_or_else(|| {
            let mistake = Diagnostic::error(name.span, format!("drover's namespaces have no `{}` here", name.text));
            mistake.suggest(&name.text, keys.iter().map(|(hcl, ..)| *hcl))
        })?;
        match fields.insert((*key).to_owned(), read(shape)?) {
            Some(_) => Err(Diagnostic::error(name.span, format!("`{}` is given twice", name.text))),
            None => Ok(()),
        }
    };
    let is_set = |node: &Node| !node.is_absent() && !node.text().is_ok_and(|text| text.plain().is_empty());
    for attribute in body.attributes.iter().filter(|attribute| is_set(&attribute.value)) {
        put(&attribute.name, &|shape| match shape {
            Shape::Text => text(&attribute.value),
            Shape::Texts => attribute.value.list()?.iter().map(text).collect(),
            Shape::Dropped => Ok(Value::Null),
            _ => match &attribute.to_blocks(0)?[..] {
                [block] => nested(&attribute.name, &block.body, shape),
                _ => Err(Diagnostic::error(attribute.value.span, "expected one object")),
            },
        })?;
    }
    body.blocks.iter().try_for_each(|block| put(&block.kind, &|shape| nested(&block.kind, &block.body, shape)))?;
    Ok(fields.into())
}

fn nested(name: &Name, body: &Body, shape: &Shape) -> Result<Value, Diagnostic> {
    match (shape, body.blocks.first()) {
        (Shape::Section(keys), _) => section(body, keys),
        (Shape::Meta, None) => {
            body.attributes.iter().map(|each| Ok((each.name.text.clone(), text(&each.value)?))).collect()
        }
        (Shape::Meta, Some(inner)) => {
            Err(Diagnostic::error(inner.kind.span, "`meta` holds only `key = \"value\"` lines"))
        }
        _ => Err(Diagnostic::error(name.span, "this is not a block: give it a value with `=`")),
    }
}

fn text(node: &Node) -> Result<Value, Diagnostic> {
    Ok(node.text()?.plain().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Value, String> {
        let mut sources = drover_hcl::Sources::default();
        let file = sources.add("namespace", text);
        section(&drover_hcl::read(&sources, file).body, KEYS).map_err(|mistake| mistake.message)
    }

    #[test]
    fn a_namespace_is_read_from_hcl_or_json_and_nothing_in_it_is_dropped() {
        let api = json!({"Name": "shop", "Meta": {"a": "1"}, "Capabilities": {"DisabledTaskDrivers": ["raw_exec"]}});
        let hcl = "name = \"shop\"\nmeta { a = 1 }\ncapabilities { disabled_task_drivers = [\"raw_exec\"] }\n";
        assert_eq!(read(hcl), Ok(api.clone()));
        assert_eq!(read(&api.to_string()), Ok(api));
        assert!(read("quota = \"small\"").unwrap_err().contains("`quota`"));
        assert!(read(&format!("{hcl}capabilities {{}}")).unwrap_err().contains("twice"));
    }
}
