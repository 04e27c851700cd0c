//! `drover acl role`.

use anyhow::Result;
use clap::{Args, Subcommand};
use drover_model::RoleId;
use serde_json::json;

use super::{Link, names};
use crate::client::{Client, Request, path};
use crate::output::{Facts, Format, Listing, Table};
use crate::records::records;
use crate::{Context, Outcome};

#[derive(Subcommand)]
pub enum Command {
    /// Create a role
    Create(Terms),
    /// Change a role, adding to the policies that it has
    Update {
        /// Its id or name
        role: String,
        /// Keep nothing that the flags do not say
        #[arg(long)]
        no_merge: bool,
        #[command(flatten)]
        terms: Terms,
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
pub struct Terms {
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

records! {
    struct Role {
        #[serde(rename = "ID")]
        id: String,
        name: String,
        description: String,
        policies: Vec<Link>,
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Create(terms) => terms.store(cx, &client, "/v1/acl/role".into(), Role::default()),
            Self::Update { role, no_merge, terms } => {
                let role: Role = look_up(&client, &role, false).read()?;
                let path = path!("/v1/acl/role/{}", role.id);
                terms.store(cx, &client, path, if no_merge { Role::default() } else { role })
            }
            Self::List(listing) => listing.show(cx, client.get("/v1/acl/roles"), |roles: Vec<Role>| {
                let mut table = Table::new(["ID", "Name", "Description", "Policies"]);
                roles
                    .iter()
                    .for_each(|role| table.row([&role.id, &role.name, &role.description, &names(&role.policies)]));
                table.print(cx.out, "No roles.")
            }),
            Self::Info { role, by_name, format } => {
                format.show(cx, look_up(&client, &role, by_name).value()?, |role| print(cx, role))
            }
            Self::Delete { role } => {
                let role: Role = look_up(&client, &role, false).read()?;
                client.delete(path!("/v1/acl/role/{}", role.id)).send()?;
                cx.done(format_args!("The role {} is deleted.", role.name))
            }
        }
    }
}

impl Terms {
    /// Stores `base` with these terms laid over it.
    fn store(self, cx: &Context, client: &Client, path: String, base: Role) -> Outcome {
        let kept = base.policies.iter().map(|link| &link.name).filter(|name| !self.policy.contains(name));
        let role = json!({
            "Name": self.name.unwrap_or(base.name),
            "Description": self.description.unwrap_or(base.description),
            "Policies": kept.chain(&self.policy).map(|name| json!({ "Name": name })).collect::<Vec<_>>(),
        });
        self.format.show(cx, client.put(path, role).value()?, |role| print(cx, role))
    }
}

fn look_up<'a>(client: &'a Client, typed: &str, by_name: bool) -> Request<'a> {
    match typed.parse::<RoleId>() {
        Ok(id) if !by_name => client.get(path!("/v1/acl/role/{}", id)),
        _ => client.get(path!("/v1/acl/role/name/{}", typed)),
    }
}

fn print(cx: &Context, role: Role) -> Result<()> {
    let facts = Facts::default().with("ID", role.id).with("Name", role.name).with("Description", role.description);
    facts.with("Policies", names(&role.policies)).print(cx.out)
}
