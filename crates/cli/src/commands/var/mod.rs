//! `drover var`.

mod input;
mod put;

use std::io::IsTerminal;

use anyhow::{Context as _, Result, bail};
use clap::{Args, Subcommand, ValueEnum};
use drover_client::Response;
use drover_command::{Context, DONE, Format, Listing, Outcome, Run, Template};
use drover_terminal::{Facts, Table};
use drover_wire::CasQuery;
use drover_wire::variable::Variable;

use crate::Build;
use crate::starter::{Init, Starter};

pub use self::input::VariableInput;

const STARTER: Starter = Starter {
    stem: "spec.nv",
    hcl: r#"# The tasks of the job "example" may read this path.
path = "nomad/jobs/example"

items {
  greeting = "hello"
}
"#,
    json: r#"{
  "Items": {
    "greeting": "hello"
  },
  "Path": "nomad/jobs/example"
}
"#,
    next: "var put @",
};

#[derive(Subcommand)]
pub(crate) enum Command<B: Build> {
    /// Create a variable, or with -force replace one
    Put(put::Put),
    /// Write a variable's file to start from
    Init(Init),
    /// Show a variable
    Get {
        path: String,
        /// Print only the value of this item
        #[arg(long, value_name = "KEY")]
        item: Option<String>,
        #[command(flatten)]
        out: OutputFlags,
    },
    /// List the variables, without their items
    List {
        prefix: Option<String>,
        #[command(flatten)]
        listing: Listing,
        #[command(flatten)]
        out: OutputFlags,
    },
    /// Delete a variable for good
    Purge {
        path: String,
        /// Only if this is the index of its last change
        #[arg(long, value_name = "INDEX")]
        check_index: Option<u64>,
    },
    /// Run a command while holding the lock of a variable
    Lock(B::Lock),
}

#[derive(Args)]
pub(crate) struct OutputFlags {
    /// How to print it [default: a table on a terminal, and otherwise JSON]
    #[arg(long, value_enum)]
    out: Option<Layout>,
    /// The Go template for `-out go-template`
    #[arg(id = "go_template", long = "template", value_name = "TEMPLATE", required_if_eq("out", "go-template"))]
    template: Option<Template>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layout {
    Table,
    Json,
    Hcl,
    Terse,
    GoTemplate,
    None,
}

impl OutputFlags {
    fn layout(&self) -> Layout {
        self.out.unwrap_or(if std::io::stdout().is_terminal() { Layout::Table } else { Layout::Json })
    }

    fn show(self, cx: &Context, response: &Response<Variable>) -> Outcome {
        let layout = self.layout();
        let format = Format { json: matches!(layout, Layout::Json | Layout::GoTemplate), template: self.template };
        format.show(cx, response, |variable| print(cx, variable, layout))
    }
}

impl<B: Build> Command<B> {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Put(command) => command.run(cx),
            Self::Init(init) => init.write(cx, &STARTER),
            Self::Lock(command) => command.run(cx),
            Self::Get { path, item: None, out } => out.show(cx, &client.variable(&path).get().response()?),
            Self::Get { path, item: Some(item), .. } => {
                let items = client.variable(&path).get().send()?.items.unwrap_or_default();
                let value = items.get(&item).with_context(|| format!("{path} has no item {item:?}"))?;
                if cx.out.is_terminal() {
                    cx.out.lines(value.lines()).and(DONE)
                } else {
                    cx.out.bytes(value.as_bytes()).and(DONE)
                }
            }
            Self::List { prefix, mut listing, out } => {
                let layout = out.layout();
                listing.format.json |= layout == Layout::Json;
                listing.format.template = out.template.or(listing.format.template);
                let query = prefix.iter().fold(client.variables(), |query, prefix| query.prefix(prefix));
                listing.show(cx, query, |all| print_list(cx, &all, layout))
            }
            Self::Purge { path, check_index } => {
                client.variable(&path).delete().with(CasQuery { cas: check_index }).send()?;
                cx.done(format_args!("The variable {path} is purged."))
            }
        }
    }
}

fn print_list(cx: &Context, all: &[Variable], layout: Layout) -> Result<()> {
    match layout {
        Layout::Terse => cx.out.lines(all.iter().map(|variable| &variable.path)),
        Layout::Hcl | Layout::None => bail!("a list is printed as a table, as json or terse"),
        Layout::Table | Layout::Json | Layout::GoTemplate => {
            let mut table = Table::new(["Namespace", "Path", "Index"]);
            for variable in all {
                table.row([&variable.namespace, &variable.path, &variable.modify_index.0]);
            }
            table.print(cx.out, "No variables.")
        }
    }
}

fn print(cx: &Context, Variable { namespace, path, modify_index, items, .. }: Variable, layout: Layout) -> Result<()> {
    let items = items.unwrap_or_default();
    match layout {
        Layout::None => Ok(()),
        Layout::Terse => cx.out.line(path),
        Layout::Table | Layout::Json | Layout::GoTemplate => {
            let facts = Facts::default().with("Namespace", namespace).with("Path", path);
            facts.with("Check index", modify_index.0).print(cx.out)?;
            cx.out.heading("Items")?;
            Facts::of(&items).print(cx.out)
        }
        Layout::Hcl => {
            let quoted =
                |text: &str| serde_json::Value::from(text).to_string().replace("${", "$${").replace("%{", "%%{");
            cx.out
                .line(format_args!("namespace = {namespace:?}\npath = {path:?}\nmodify_index = {}", modify_index.0))?;
            cx.out.line("items = {")?;
            cx.out.lines(items.iter().map(|(key, value)| format!("  {} = {}", quoted(key), quoted(value))))?;
            cx.out.line("}")
        }
    }
}
