//! `drover scaling`.

use anyhow::{Context as _, Result};
use clap::Subcommand;
use drover_client::Client;
use drover_command::{Context, Detail, Format, Listing, Outcome, find};
use drover_terminal::{Facts, Table, or_empty};
use drover_wire::scaling::{ScalingPolicy, ScalingPolicyQuery, ScalingPolicyStub};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Inspect the `scaling` blocks of jobs, as autoscalers see them
    #[command(subcommand)]
    Policy(PolicyCommand),
}

#[derive(Subcommand)]
pub(crate) enum PolicyCommand {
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

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Policy(PolicyCommand::List { job, kind, detail, listing }) => {
                let query = client.scaling_policies().with(ScalingPolicyQuery { job, kind });
                listing.show(cx, query, |policies| print_list(cx, policies, detail))
            }
            Self::Policy(PolicyCommand::Info { id, detail, format }) => {
                let found = find::by_id(&client, Client::scaling_policies, &id)?;
                let found = find::only(found, "policy", &id, |policy| format!("{}  {}", policy.id, policy.target.job))?
                    .with_context(|| {
                        format!("no policy's id starts with {id:?}. `drover scaling policy list` lists them.")
                    })?;
                let response = client.in_namespace(&found.target.namespace).scaling_policy(found.id).response()?;
                format.show(cx, &response, |policy| print(cx, &policy, detail))
            }
        }
    }
}

fn print_list(cx: &Context, mut policies: Vec<ScalingPolicyStub>, detail: Detail) -> Result<()> {
    policies.sort_by_cached_key(|ScalingPolicyStub { target, .. }| {
        [&target.namespace, &target.job, &target.group].map(String::clone)
    });
    let mut table = Table::new(["ID", "Namespace", "Job", "Group", "Task", "Type", "Enabled"]);
    for ScalingPolicyStub { id, enabled, kind, target, .. } in &policies {
        table.row([
            &detail.id(id),
            &target.namespace,
            &target.job,
            &target.group,
            &or_empty(target.task.as_ref()),
            kind,
            enabled,
        ]);
    }
    table.print(cx.out, "No job has a `scaling` block.")
}

fn print(cx: &Context, policy: &ScalingPolicy, detail: Detail) -> Result<()> {
    let ScalingPolicyStub { id, enabled, kind, target, .. } = &policy.stub;
    Facts::default()
        .with("ID", detail.id(id))
        .with("Namespace", &target.namespace)
        .with("Job", &target.job)
        .with("Group", &target.group)
        .with("Task", or_empty(target.task.as_ref()))
        .with("Type", kind)
        .with("Enabled", enabled)
        .with("Min", or_empty(policy.min))
        .with("Max", or_empty(policy.max))
        .print(cx.out)?;
    if !policy.policy.is_empty() {
        cx.out.heading("Policy")?;
        cx.out.json(&policy.policy)?;
    }
    Ok(())
}
