//! `drover var`.

pub mod put;

use std::io::IsTerminal;

use anyhow::{Context as _, Result, bail};
use clap::{Args, Subcommand, ValueEnum};
use serde_json::{Value, json};

use super::build::{Build, Run};
use super::client::{decode, path};
use super::output::{Facts, Format, Listing, Table, Template};
use super::records::{Texts, records};
use super::starter::{Init, Starter};
use super::{Context, DONE, Outcome};

const STARTER: Starter = Starter {
    stem: "spec.nv",
    hcl: r#"# The tasks of the job "example" may read this path.
path = "nomad/jobs/example"

items {
  greeting = "hello"
}
"#,
    json: || json!({ "Path": "nomad/jobs/example", "Items": { "greeting": "hello" } }),
    next: "var put @",
};

#[derive(Subcommand)]
pub enum Command<B: Build> {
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
        out: Out,
    },
    /// List the variables, without their items
    List {
        prefix: Option<String>,
        #[command(flatten)]
        listing: Listing,
        #[command(flatten)]
        out: Out,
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
pub struct Out {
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

impl Out {
    fn layout(&self) -> Layout {
        self.out.unwrap_or(if std::io::stdout().is_terminal() { Layout::Table } else { Layout::Json })
    }

    fn show(self, cx: &Context, answer: Value) -> Outcome {
        match self.layout() {
            _ if self.template.is_some() => {
                Format { json: false, template: self.template }.print(cx, &answer).and(DONE)
            }
            layout => show(cx, answer, layout),
        }
    }
}

records! {
    struct Variable {
        namespace: String,
        path: String,
        modify_index: u64,
        items: Texts,
    }
}

pub fn address(variable: &str) -> String {
    path!("/v1/var/{}", variable.trim_matches('/')).replace("%2F", "/")
}

impl<B: Build> Command<B> {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Put(command) => command.run(cx),
            Self::Init(init) => init.write(cx, &STARTER),
            Self::Lock(command) => command.run(cx),
            Self::Get { path, item: None, out } => out.show(cx, client.get(address(&path)).value()?),
            Self::Get { path, item: Some(item), .. } => {
                let variable: Variable = client.get(address(&path)).read()?;
                let value = variable.items.get(&item).with_context(|| format!("{path} has no item {item:?}"))?;
                if std::io::stdout().is_terminal() {
                    value.lines().try_for_each(|line| cx.out.line(line)).and(DONE)
                } else {
                    cx.out.bytes(value.as_bytes()).and(DONE)
                }
            }
            Self::List { prefix, mut listing, out } => {
                let layout = out.layout();
                listing.format.json |= layout == Layout::Json;
                listing.format.template = out.template.or(listing.format.template);
                listing.show(cx, client.get("/v1/vars").maybe("prefix", prefix), |all| list(cx, all, layout))
            }
            Self::Purge { path, check_index } => {
                client.delete(address(&path)).maybe("cas", check_index).send()?;
                cx.done(format_args!("The variable {path} is purged."))
            }
        }
    }
}

fn list(cx: &Context, all: Vec<Variable>, layout: Layout) -> Result<()> {
    match layout {
        Layout::Terse => all.iter().try_for_each(|variable| cx.out.line(&variable.path)),
        Layout::Hcl | Layout::None => bail!("a list is printed as a table, as json or terse"),
        Layout::Table | Layout::Json | Layout::GoTemplate => {
            let mut table = Table::new(["Namespace", "Path", "Index"]);
            all.iter().for_each(|it| table.row([&it.namespace, &it.path, &it.modify_index]));
            table.print(cx.out, "No variables.")
        }
    }
}

fn show(cx: &Context, answer: Value, layout: Layout) -> Outcome {
    let Variable { namespace, path, modify_index, items } = decode(answer.clone())?;
    let quoted = |text: &str| Value::from(text).to_string().replace("${", "$${").replace("%{", "%%{");
    match layout {
        Layout::None => {}
        Layout::Json | Layout::GoTemplate => cx.out.json(&answer)?,
        Layout::Terse => cx.out.line(path)?,
        Layout::Table => {
            Facts::default()
                .with("Namespace", namespace)
                .with("Path", path)
                .with("Check index", modify_index)
                .print(cx.out)?;
            cx.out.heading("Items")?;
            Facts::of(&items).print(cx.out)?;
        }
        Layout::Hcl => {
            let head = [
                format!("namespace = {namespace:?}"),
                format!("path = {path:?}"),
                format!("modify_index = {modify_index}"),
            ];
            let items = items.iter().map(|(key, value)| format!("  {} = {}", quoted(key), quoted(value)));
            head.into_iter()
                .chain(["items = {".into()])
                .chain(items)
                .chain(["}".into()])
                .try_for_each(|line| cx.out.line(line))?;
        }
    }
    DONE
}
