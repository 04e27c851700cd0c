//! `drover scaling`.

use anyhow::{Result, anyhow};
use clap::Subcommand;
use serde_json::Value;

use super::client::path;
use super::output::{Detail, Facts, Format, Listing, Table};
use super::records::records;
use super::{Context, Outcome, find};

#[derive(Subcommand)]
pub enum Command {
    /// Inspect the `scaling` blocks of jobs, as autoscalers see them
    #[command(subcommand)]
    Policy(PolicyCommand),
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// List the policies
    List {
        /// Only those of this job
        #[arg(long)]
        job: Option<String>,
        /// Only those of this type
        #[arg(long = "type", value_name = "TYPE")]
        kind: Option<String>,
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        listing: Listing,
    },
    /// Show one policy
    Info {
        /// The start of the policy's id
        id: String,
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        format: Format,
    },
}

records! {
    struct Policy {
        #[serde(rename = "ID")]
        id: String,
        enabled: bool,
        #[serde(rename = "Type")]
        kind: String,
        target: Target,
        min: Option<u32>,
        max: Option<u32>,
        policy: serde_json::Map<String, Value>,
    }

    struct Target {
        namespace: String,
        job: String,
        group: String,
        task: String,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Policy(PolicyCommand::List { job, kind, detail, listing }) => {
                let request = client.get("/v1/scaling/policies").maybe("job", job).maybe("type", kind);
                listing.show(cx, request, |policies| print_list(cx, policies, detail))
            }
            Self::Policy(PolicyCommand::Info { id, detail, format }) => {
                let found = find::by_id(&client, "/v1/scaling/policies", &id)?;
                let found = find::only(found, "policy", &id, |it: &Policy| format!("{}  {}", it.id, it.target.job))?;
                let missing = || anyhow!("no policy's id starts with {id:?}. `drover scaling policy list` lists them.");
                let Policy { id, target, .. } = found.ok_or_else(missing)?;
                let answer = client.in_namespace(&target.namespace).get(path!("/v1/scaling/policy/{}", id)).value()?;
                format.show(cx, answer, |policy| print(cx, &policy, detail))
            }
        }
    }
}

fn print_list(cx: &Context, mut policies: Vec<Policy>, detail: Detail) -> Result<()> {
    policies
        .sort_by_cached_key(|Policy { target, .. }| [&target.namespace, &target.job, &target.group].map(String::clone));
    let mut table = Table::new(["ID", "Namespace", "Job", "Group", "Task", "Type", "Enabled"]);
    for Policy { id, enabled, kind, target, .. } in &policies {
        table.row([&detail.id(id), &target.namespace, &target.job, &target.group, &target.task, kind, enabled]);
    }
    table.print(cx.out, "No job has a `scaling` block.")
}

fn print(cx: &Context, policy: &Policy, detail: Detail) -> Result<()> {
    let bound = |bound: Option<u32>| bound.map(|bound| bound.to_string()).unwrap_or_default();
    Facts::default()
        .with("ID", detail.id(&policy.id))
        .with("Namespace", &policy.target.namespace)
        .with("Job", &policy.target.job)
        .with("Group", &policy.target.group)
        .with("Task", &policy.target.task)
        .with("Type", &policy.kind)
        .with("Enabled", policy.enabled)
        .with("Min", bound(policy.min))
        .with("Max", bound(policy.max))
        .print(cx.out)?;
    if !policy.policy.is_empty() {
        cx.out.heading("Policy")?;
        cx.out.json(&policy.policy)?;
    }
    Ok(())
}
