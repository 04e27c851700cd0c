//! `drover namespace`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::Subcommand;
use drover_client::Optional;
use drover_command::{Context, DONE, Format, Listing, Outcome, read_spec};
use drover_hcl::{Attribute, Body, Diagnostic, Name, Node};
use drover_model::job::Texts;
use drover_terminal::{Facts, Table, WARN, or_empty};
use drover_wire::acl::{
    Namespace, NamespaceCapabilities, NamespaceReceipt, NamespaceRequest, NodePoolConfiguration, Violation,
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create or change a namespace, and list the jobs that break its rules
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

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let namespaces = client.namespaces();
        match self {
            Self::Apply { input, description, quota, .. } => {
                ensure!(quota.is_none_or(|quota| quota.is_empty()), "drover has no quotas");
                // A name has no dot or slash, so a mistyped path gives an error and not a new namespace.
                let is_file = input == "-" || input.contains(['.', '/']) || Path::new(&input).is_file();
                let stored = if is_file { None } else { namespaces.get(&input).response().optional()? };
                let mut request = match &stored {
                    Some(stored) => request_for(stored.decode()?),
                    None if is_file => read_spec(cx, Path::new(&input), read_named)?,
                    None => NamespaceRequest { name: Some(input), ..NamespaceRequest::default() },
                };
                if let Some(description) = description {
                    request.description = description;
                }
                let stored = stored.map(|stored| stored.json()).transpose()?.unwrap_or_default();
                let receipt = namespaces.put(&request).keeping_fields_of(stored).send()?;
                cx.out.line(format_args!("The namespace {} is stored.", or_empty(request.name)))?;
                print_violations(cx, &receipt.unwrap_or_default()).and(DONE)
            }
            Self::List(listing) => listing.show(cx, namespaces.list(), |all| {
                let mut table = Table::new(["Name", "Description"]);
                for namespace in &all {
                    table.row([&namespace.name, &namespace.description]);
                }
                table.print(cx.out, "No namespaces.")
            }),
            Self::Status { name, format } => {
                format.show(cx, &namespaces.get(&name).response()?, |namespace| print(cx, namespace))
            }
            Self::Inspect { name, format } => format.print(cx, &namespaces.get(&name).response()?.json()?).and(DONE),
            Self::Delete { name } => {
                namespaces.delete(&name).send()?;
                cx.done(format_args!("The namespace {name} is deleted."))
            }
        }
    }
}

fn print_violations(cx: &Context, NamespaceReceipt { violations, unlisted }: &NamespaceReceipt) -> Result<()> {
    if !violations.is_empty() {
        cx.out.styled(WARN, "These jobs break its rules. They keep running, but would now be refused:")?;
    }
    for Violation { job_id, rule } in violations {
        cx.out.line(format_args!("  {job_id}: {rule}"))?;
    }
    if *unlisted > 0 { cx.out.line(format_args!("  and {unlisted} more")) } else { Ok(()) }
}

/// The request that stores `namespace` as it is.
fn request_for(namespace: Namespace) -> NamespaceRequest {
    let Namespace { name, description, meta, capabilities, node_pool_configuration, max_priority, .. } = namespace;
    NamespaceRequest { name: Some(name), description, meta, capabilities, node_pool_configuration, max_priority }
}

fn print(cx: &Context, namespace: Namespace) -> Result<()> {
    let Namespace { name, description, meta, capabilities, node_pool_configuration, max_priority, .. } = namespace;
    let pools = node_pool_configuration.unwrap_or_default();
    let allowed_pools = match pools.allowed {
        Some(globs) if globs.is_empty() => "only the default pool".into(),
        globs => globs.unwrap_or_default().join(", "),
    };
    Facts::default()
        .with("Name", name)
        .with("Description", description)
        .with("DisabledNetworkModes", capabilities.disabled_network_modes.join(", "))
        .with("DisabledTaskDrivers", capabilities.disabled_task_drivers.join(", "))
        .with("EnabledNetworkModes", capabilities.enabled_network_modes.join(", "))
        .with("EnabledTaskDrivers", capabilities.enabled_task_drivers.join(", "))
        .with("DefaultNodePool", pools.default)
        .with("AllowedNodePools", allowed_pools)
        .with("DeniedNodePools", pools.denied.join(", "))
        .with("MaxPriority", or_empty(max_priority))
        .print(cx.out)?;
    cx.out.heading("Meta")?;
    Facts::of(&meta).print(cx.out)
}

/// The value of one key of the file, however it is written.
#[derive(Clone, Copy)]
enum Entry<'a> {
    Attribute(&'a Attribute),
    Block(&'a Name, &'a Body),
}

/// A key as HCL spells it, as the API spells it, and how its value is read into a `T`.
type Key<T> = (&'static str, &'static str, fn(&mut T, Entry<'_>) -> Result<(), Diagnostic>);

const KEYS: &[Key<NamespaceRequest>] = &[
    ("name", "Name", |namespace, entry| entry.text().map(|name| namespace.name = Some(name))),
    ("description", "Description", |namespace, entry| entry.text().map(|text| namespace.description = text)),
    ("meta", "Meta", |namespace, entry| entry.block(read_meta).map(|meta| namespace.meta = meta)),
    ("capabilities", "Capabilities", |namespace, entry| {
        namespace.capabilities = entry.block(|body| read_keys(body, CAPABILITIES))?;
        Ok(())
    }),
    ("node_pool_config", "NodePoolConfiguration", |namespace, entry| {
        namespace.node_pool_configuration = Some(entry.block(|body| read_keys(body, NODE_POOL_CONFIG))?);
        Ok(())
    }),
    ("max_priority", "MaxPriority", |namespace, entry| entry.number().map(|max| namespace.max_priority = Some(max))),
    // These are ignored, so that the output of `namespace inspect` can be applied.
    ("CreateIndex", "CreateIndex", |_, entry| entry.value().map(drop)),
    ("ModifyIndex", "ModifyIndex", |_, entry| entry.value().map(drop)),
    ("Hash", "Hash", |_, entry| entry.value().map(drop)),
];

const CAPABILITIES: &[Key<NamespaceCapabilities>] = &[
    ("enabled_task_drivers", "EnabledTaskDrivers", |limits, entry| entry.list(&mut limits.enabled_task_drivers)),
    ("disabled_task_drivers", "DisabledTaskDrivers", |limits, entry| entry.list(&mut limits.disabled_task_drivers)),
    ("enabled_network_modes", "EnabledNetworkModes", |limits, entry| entry.list(&mut limits.enabled_network_modes)),
    ("disabled_network_modes", "DisabledNetworkModes", |limits, entry| entry.list(&mut limits.disabled_network_modes)),
];

const NODE_POOL_CONFIG: &[Key<NodePoolConfiguration>] = &[
    ("default", "Default", |pools, entry| entry.text().map(|pool| pools.default = pool)),
    ("allowed", "Allowed", |pools, entry| entry.list(pools.allowed.insert(Vec::new()))),
    ("denied", "Denied", |pools, entry| entry.list(&mut pools.denied)),
];

impl<'a> Entry<'a> {
    fn value(self) -> Result<&'a Node, Diagnostic> {
        match self {
            Self::Attribute(attribute) => Ok(&attribute.value),
            Self::Block(name, _) => Err(Diagnostic::error(name.span, "this is not a block: give it a value with `=`")),
        }
    }

    fn text(self) -> Result<String, Diagnostic> {
        Ok(self.value()?.text()?.plain())
    }

    fn number(self) -> Result<u32, Diagnostic> {
        let span = self.value()?.span;
        self.text()?.parse().map_err(|_| Diagnostic::error(span, "expected a whole number"))
    }

    fn list(self, into: &mut Vec<String>) -> Result<(), Diagnostic> {
        for item in self.value()?.list()? {
            into.push(item.text()?.plain());
        }
        Ok(())
    }

    fn block<T>(self, read: impl FnOnce(&Body) -> Result<T, Diagnostic>) -> Result<T, Diagnostic> {
        match self {
            Self::Block(_, body) => read(body),
            Self::Attribute(attribute) => match &attribute.to_blocks(0)?[..] {
                [block] => read(&block.body),
                _ => Err(Diagnostic::error(attribute.value.span, "expected one object")),
            },
        }
    }
}

fn read_named(file: &Body) -> Result<NamespaceRequest, Diagnostic> {
    let namespace = read_keys(file, KEYS)?;
    if namespace.name.is_none() {
        return Err(Diagnostic::error(file.span, "a namespace needs a `name`"));
    }
    Ok(namespace)
}

fn read_keys<T: Default>(body: &Body, keys: &[Key<T>]) -> Result<T, Diagnostic> {
    let is_set = |node: &Node| !node.is_absent() && !node.text().is_ok_and(|text| text.plain().is_empty());
    let attributes = body.attributes.iter().filter(|attribute| is_set(&attribute.value));
    let attributes = attributes.map(|attribute| (&attribute.name, Entry::Attribute(attribute)));
    let blocks = body.blocks.iter().map(|block| (&block.kind, Entry::Block(&block.kind, &block.body)));
    let mut result = T::default();
    let mut seen = BTreeSet::new();
    for (name, entry) in attributes.chain(blocks) {
        let (key, _, read) = keys.iter().find(|(hcl, api, _)| name.is(hcl) || name.is(api)).ok_or_else(|| {
            let error = Diagnostic::error(name.span, format!("drover's namespaces have no `{}` here", name.text));
            error.suggest(&name.text, keys.iter().map(|(hcl, ..)| *hcl))
        })?;
        read(&mut result, entry)?;
        if !seen.insert(key) {
            return Err(Diagnostic::error(name.span, format!("`{}` is given twice", name.text)));
        }
    }
    Ok(result)
}

fn read_meta(body: &Body) -> Result<Texts, Diagnostic> {
    if let Some(inner) = body.blocks.first() {
        return Err(Diagnostic::error(inner.kind.span, "`meta` holds only `key = \"value\"` lines"));
    }
    body.attributes.iter().map(|entry| Ok((entry.name.text.clone(), entry.value.text()?.plain()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<NamespaceRequest, String> {
        let mut sources = drover_hcl::Sources::default();
        let file = sources.add("namespace", text);
        read_keys(&drover_hcl::read(&sources, file).body, KEYS).map_err(|error| error.message)
    }

    #[test]
    fn a_namespace_is_read_from_hcl_or_json_and_nothing_in_it_is_dropped() {
        let json = r#"{"Name": "shop", "Meta": {"a": "1"}, "Capabilities": {"DisabledTaskDrivers": ["raw_exec"]}}"#;
        let hcl = "name = \"shop\"\nmeta { a = 1 }\ncapabilities { disabled_task_drivers = [\"raw_exec\"] }\n";
        assert_eq!(read(hcl), Ok(serde_json::from_str(json).unwrap()));
        assert_eq!(read(json), read(hcl));
        assert!(read("quota = \"small\"").unwrap_err().contains("`quota`"));
        assert!(read(&format!("{hcl}capabilities {{}}")).unwrap_err().contains("twice"));
    }

    #[test]
    fn an_empty_list_of_allowed_pools_differs_from_none() {
        let json = r#"{"MaxPriority": 60, "NodePoolConfiguration": {"Default": "", "Allowed": [], "Denied": null}}"#;
        assert_eq!(read("max_priority = 60\nnode_pool_config { allowed = [] }\n"), read(json));
        let allowed = |text: &str| read(text).unwrap().node_pool_configuration.unwrap().allowed;
        assert_eq!(allowed(json), Some(Vec::new()));
        assert_eq!(allowed(&json.replace("[]", "null")), None);
    }
}
