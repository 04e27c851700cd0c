//! `drover acl role`.

use anyhow::Result;
use clap::{Args, Subcommand};
use drover_client::{Client, Query};
use drover_command::{Context, Format, Listing, Outcome};
use drover_terminal::{Facts, Table};
use drover_wire::acl::{PolicyLink, Role, RoleRequest};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create a role
    Create(RoleFlags),
    /// Change a role, adding to the policies that it has
    Update {
        /// Its id or name
        role: String,
        /// Keep nothing that the flags do not say
        #[arg(long)]
        no_merge: bool,
        #[command(flatten)]
        flags: RoleFlags,
    },
    /// List the roles
    List(Listing),
    /// Show a role
    Info {
        /// Its id or name
        role: String,
        /// An id and a name are told apart without it.
        #[arg(long, hide = true)]
        by_name: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a role. Tokens that have it lose what it granted
    Delete {
        /// Its id or name
        role: String,
    },
}

#[derive(Args)]
pub(crate) struct RoleFlags {
    /// The role's name
    #[arg(long)]
    name: Option<String>,
    /// What it is for
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// A policy that it has; may be repeated
    #[arg(long, value_name = "NAME")]
    policy: Vec<String>,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let roles = client.roles();
        match self {
            Self::Create(flags) => {
                flags.format.show(cx, &roles.create(&flags.request(None)).response()?, |role| print(cx, &role))
            }
            Self::Update { role, no_merge, flags } => {
                let role = look_up(&client, &role, false).send()?;
                let request = flags.request((!no_merge).then_some(&role));
                flags.format.show(cx, &roles.update(role.id, &request).response()?, |role| print(cx, &role))
            }
            Self::List(listing) => listing.show(cx, roles.list(), |all| {
                let mut table = Table::new(["ID", "Name", "Description", "Policies"]);
                for role in &all {
                    table.row([&role.id, &role.name, &role.description, &policy_names(role)]);
                }
                table.print(cx.out, "No roles.")
            }),
            Self::Info { role, by_name, format } => {
                format.show(cx, &look_up(&client, &role, by_name).response()?, |role| print(cx, &role))
            }
            Self::Delete { role } => {
                let role = look_up(&client, &role, false).send()?;
                roles.delete(role.id).send()?;
                cx.done(format_args!("The role {} is deleted.", role.name))
            }
        }
    }
}

impl RoleFlags {
    /// The request for `base` with these flags laid over it.
    fn request(&self, base: Option<&Role>) -> RoleRequest {
        let kept = base
            .iter()
            .flat_map(|role| &role.policies)
            .map(|link| &link.name)
            .filter(|name| !self.policy.contains(name));
        RoleRequest {
            id: None,
            name: self.name.clone().or(base.map(|role| role.name.clone())),
            description: self.description.clone().or(base.map(|role| role.description.clone())).unwrap_or_default(),
            policies: kept.chain(&self.policy).map(|name| PolicyLink { name: name.clone() }).collect(),
        }
    }
}

fn look_up(client: &Client, typed: &str, by_name: bool) -> Query<Role> {
    match typed.parse() {
        Ok(id) if !by_name => client.roles().get(id),
        _ => client.roles().named(typed),
    }
}

fn policy_names(role: &Role) -> String {
    role.policies.iter().map(|link| link.name.as_str()).collect::<Vec<_>>().join(", ")
}

fn print(cx: &Context, role: &Role) -> Result<()> {
    let facts = Facts::default().with("ID", role.id).with("Name", &role.name).with("Description", &role.description);
    facts.with("Policies", policy_names(role)).print(cx.out)
}
