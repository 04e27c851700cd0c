//! `drover acl policy`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use serde_json::json;

use crate::client::path;
use crate::output::{Facts, Format, Listing, Table};
use crate::records::records;
use crate::{Context, Outcome, read_text};

#[derive(Subcommand)]
pub enum Command {
    /// Create or change a policy. With -namespace, every task of that namespace has it
    Apply {
        name: String,
        /// Its rules in HCL or JSON, or - for standard input
        file: PathBuf,
        /// What it is for
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
        /// Give it to the tasks of this job, in the namespace in use
        #[arg(long)]
        job: Option<String>,
        /// Only to those of this group
        #[arg(long, requires = "job")]
        group: Option<String>,
        /// Only to this task
        #[arg(long, requires = "group")]
        task: Option<String>,
    },
    /// List the policies
    List(Listing),
    /// List the policies of the token in use
    #[command(name = "self")]
    Own(Listing),
    /// Show a policy and its rules
    Info {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a policy. Tokens that name it lose what it granted
    Delete { name: String },
}

records! {
    struct Policy {
        name: String,
        description: String,
        rules: String,
        #[serde(rename = "JobACL")]
        job_acl: crate::records::Texts,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Apply { name, file, description, job, group, task } => {
                let namespace = client.namespace.as_deref().unwrap_or(drover_model::DEFAULT_NAMESPACE);
                // The variable alone attaches nothing: it is set for other commands' sake.
                let is_attached = job.is_some() || cx.connection.namespace.is_some();
                ensure!(!is_attached || namespace != "*", "a policy is attached to one namespace, and not to `*`");
                let to =
                    is_attached.then(|| json!({ "Namespace": namespace, "JobID": job, "Group": group, "Task": task }));
                let policy = json!({ "Description": description, "Rules": read_text(&file)?, "JobACL": to });
                client.put(path!("/v1/acl/policy/{}", name), policy).send()?;
                cx.done(format_args!("The policy {name} is stored."))
            }
            Self::List(listing) => listing.show(cx, client.get("/v1/acl/policies"), |all| print_list(cx, &all)),
            Self::Own(listing) => listing.show(cx, client.get("/v1/acl/policy/self"), |own| print_list(cx, &own)),
            Self::Info { name, format } => {
                format.show(cx, client.get(path!("/v1/acl/policy/{}", name)).value()?, |policy: Policy| {
                    let facts = Facts::default().with("Name", policy.name).with("Description", policy.description);
                    policy.job_acl.iter().fold(facts, |facts, (part, name)| facts.with(part, name)).print(cx.out)?;
                    cx.out.heading("Rules")?;
                    policy.rules.trim_start_matches('\u{feff}').lines().try_for_each(|line| cx.out.line(line))
                })
            }
            Self::Delete { name } => {
                client.delete(path!("/v1/acl/policy/{}", name)).send()?;
                cx.done(format_args!("The policy {name} is deleted."))
            }
        }
    }
}

fn print_list(cx: &Context, policies: &[Policy]) -> Result<()> {
    let mut table = Table::new(["Name", "Description"]);
    policies.iter().for_each(|policy| table.row([&policy.name, &policy.description]));
    table.print(cx.out, "No policies.")
}
