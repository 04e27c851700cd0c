//! `drover acl policy`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use drover_command::{Context, Format, Listing, Outcome, read_text};
use drover_model::DEFAULT_NAMESPACE;
use drover_terminal::{Facts, Table};
use drover_wire::acl::{JobAcl, Policy, PolicyRequest};

#[derive(Subcommand)]
pub(crate) enum Command {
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

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let policies = client.policies();
        match self {
            Self::Apply { name, file, description, job, group, task } => {
                let namespace = client.namespace().unwrap_or(DEFAULT_NAMESPACE);
                // The environment variable alone attaches nothing, since it is set for other commands.
                let is_attached = job.is_some() || cx.connection.namespace.is_some();
                ensure!(!is_attached || namespace != "*", "a policy is attached to one namespace, and not to `*`");
                let job_acl = is_attached.then(|| JobAcl {
                    namespace: namespace.to_owned(),
                    job_id: job.unwrap_or_default(),
                    group: group.unwrap_or_default(),
                    task: task.unwrap_or_default(),
                });
                let description = description.unwrap_or_default();
                policies
                    .put(&name, &PolicyRequest { name: None, description, rules: read_text(&file)?, job_acl })
                    .send()?;
                cx.done(format_args!("The policy {name} is stored."))
            }
            Self::List(listing) => listing.show(cx, policies.list(), |all| print_list(cx, &all)),
            Self::Own(listing) => listing.show(cx, policies.own(), |own| print_list(cx, &own)),
            Self::Info { name, format } => {
                format.show(cx, &policies.get(&name).response()?, |policy| print(cx, policy))
            }
            Self::Delete { name } => {
                policies.delete(&name).send()?;
                cx.done(format_args!("The policy {name} is deleted."))
            }
        }
    }
}

fn print(cx: &Context, policy: Policy) -> Result<()> {
    let attached = policy.job_acl.unwrap_or_default();
    Facts::default()
        .with("Name", policy.name)
        .with("Description", policy.description)
        .with("Group", attached.group)
        .with("JobID", attached.job_id)
        .with("Namespace", attached.namespace)
        .with("Task", attached.task)
        .print(cx.out)?;
    cx.out.heading("Rules")?;
    cx.out.lines(policy.rules.unwrap_or_default().trim_start_matches('\u{feff}').lines())
}

fn print_list(cx: &Context, policies: &[Policy]) -> Result<()> {
    let mut table = Table::new(["Name", "Description"]);
    for policy in policies {
        table.row([&policy.name, &policy.description]);
    }
    table.print(cx.out, "No policies.")
}
