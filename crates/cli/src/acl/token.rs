//! `drover acl token`, and `drover acl bootstrap`.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::{Args, Subcommand};
use drover_model::AccessorId;
use drover_model::job::Nanos;
use serde_json::{Value, json};

use super::{Link, names};
use crate::client::{Client, path};
use crate::output::{Facts, Format, Listing, Table};
use crate::records::records;
use crate::{Context, Outcome, find, read_text};

#[derive(Args)]
pub struct Bootstrap {
    /// Holds a UUID to use as the secret; - for standard input
    file: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a token, and show its secret once
    Create {
        #[command(flatten)]
        terms: Terms,
        /// How long it lasts [default: for ever]
        #[arg(long, value_name = "DURATION")]
        ttl: Option<Nanos>,
        /// It is stored and shown; with one region it changes nothing.
        #[arg(long, hide = true)]
        global: bool,
    },
    /// Change a token. Policies or roles that are given replace those that it has
    Update {
        /// The start of its accessor id
        accessor: String,
        #[command(flatten)]
        terms: Terms,
    },
    /// List the tokens
    List(Listing),
    /// Show a token
    Info {
        /// The start of its accessor id
        accessor: String,
        #[command(flatten)]
        format: Format,
    },
    /// Show the token in use
    #[command(name = "self")]
    Own(Format),
    /// Delete a token
    Delete {
        /// The start of its accessor id
        accessor: String,
    },
}

#[derive(Args)]
pub struct Terms {
    /// Whose it is, or what it is for
    #[arg(long)]
    name: Option<String>,
    /// A management token may do everything [default: client]
    #[arg(long = "type", value_parser = ["client", "management"])]
    kind: Option<String>,
    /// A policy that it has; may be repeated
    #[arg(long, value_name = "NAME")]
    policy: Vec<String>,
    /// A role that it has; may be repeated
    #[arg(long, value_name = "NAME")]
    role_name: Vec<String>,
    /// The same, by id
    #[arg(long, value_name = "ID")]
    role_id: Vec<String>,
    #[command(flatten)]
    format: Format,
}

records! {
    struct Token {
        #[serde(rename = "AccessorID")]
        accessor: String,
        #[serde(rename = "SecretID")]
        secret: String,
        name: String,
        #[serde(rename = "Type")]
        kind: String,
        policies: Vec<String>,
        roles: Vec<Link>,
        create_time: String,
        expiration_time: String,
    }
}

impl Bootstrap {
    pub fn run(self, cx: &Context) -> Outcome {
        let secret = self.file.as_deref().map(read_text).transpose()?;
        ensure!(secret.as_ref().is_none_or(|secret| !secret.trim().is_empty()), "the file holds no secret");
        let answer = cx.client()?.put("/v1/acl/bootstrap", json!({ "BootstrapSecret": secret })).value()?;
        self.format.show(cx, answer, |token| print_new(cx, token))
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        match self {
            Self::Create { terms, ttl, global } => {
                let mut token = terms.over(Token { kind: "client".into(), ..Token::default() });
                (token["ExpirationTTL"], token["Global"]) = (json!(ttl), global.into());
                let answer = client.put("/v1/acl/token", token).value()?;
                terms.warn_of_unknown_policies(cx, &client)?;
                terms.format.show(cx, answer, |token| print_new(cx, token))
            }
            Self::Update { accessor, terms } => {
                let path = path_of(&client, &accessor)?;
                let answer = client.put(&path, terms.over(client.get(&path).read()?)).value()?;
                terms.warn_of_unknown_policies(cx, &client)?;
                terms.format.show(cx, answer, |token| print(cx, token))
            }
            Self::List(listing) => listing.show(cx, client.get("/v1/acl/tokens"), |tokens: Vec<Token>| {
                let mut table = Table::new(["Accessor ID", "Name", "Type", "Policies", "Roles", "Expires"]);
                for it in &tokens {
                    table.row([
                        &it.accessor,
                        &it.name,
                        &it.kind,
                        &it.policies.join(", "),
                        &names(&it.roles),
                        &it.expiration_time,
                    ]);
                }
                table.print(cx.out, "No tokens.")
            }),
            Self::Info { accessor, format } => {
                format.show(cx, client.get(path_of(&client, &accessor)?).value()?, |token| print(cx, token))
            }
            Self::Own(format) => format.show(cx, client.get("/v1/acl/token/self").value()?, |token| print(cx, token)),
            Self::Delete { accessor } => {
                client.delete(path_of(&client, &accessor)?).send()?;
                cx.done(format_args!("The token {accessor} is deleted."))
            }
        }
    }
}

impl Terms {
    /// The request for `base` with these terms laid over it.
    fn over(&self, base: Token) -> Value {
        let kind = self.kind.as_ref().unwrap_or(&base.kind);
        let named = |name: &String| json!({ "Name": name });
        let mut roles: Vec<_> =
            self.role_name.iter().map(named).chain(self.role_id.iter().map(|id| json!({ "ID": id }))).collect();
        let mut policies = &self.policy;
        if kind == "client" && roles.is_empty() {
            roles = base.roles.iter().map(|role| named(&role.name)).collect();
        }
        if kind == "client" && policies.is_empty() {
            policies = &base.policies;
        }
        json!({ "Name": self.name.as_ref().unwrap_or(&base.name), "Type": kind, "Policies": policies, "Roles": roles })
    }

    /// A token may name a policy that is yet to be written, but more often that is a slip.
    fn warn_of_unknown_policies(&self, cx: &Context, client: &Client) -> Result<()> {
        // The token is stored by now, and a failure here must not cost the user its secret.
        let is_unknown =
            |name: &&String| matches!(client.get(path!("/v1/acl/policy/{}", name)).find::<Link>(), Ok(None));
        let mut unknown = self.policy.iter().filter(is_unknown);
        unknown
            .try_for_each(|name| cx.err.warning(format_args!("there is no policy {name:?}, so it grants nothing yet")))
    }
}

/// A whole id is taken as it is, since a token may read itself but list nothing.
fn path_of(client: &Client, typed: &str) -> Result<String> {
    if typed.parse::<AccessorId>().is_ok() {
        return Ok(path!("/v1/acl/token/{}", typed));
    }
    let mut found: Vec<Token> = client.get("/v1/acl/tokens").query("prefix", typed).read()?;
    found.retain(|token| !typed.is_empty() && token.accessor.starts_with(typed));
    let token = find::only(found, "token", typed, |token| format!("{}  {}", token.accessor, token.name))?;
    let token = token.with_context(|| {
        format!("no token's accessor id starts with {typed:?}. `drover acl token list` lists them.")
    })?;
    Ok(path!("/v1/acl/token/{}", token.accessor))
}

fn print_new(cx: &Context, token: Token) -> Result<()> {
    print(cx, token)?;
    cx.err.line("\nKeep the secret: it cannot be shown again. Commands take it from DROVER_TOKEN.")
}

fn print(cx: &Context, token: Token) -> Result<()> {
    Facts::default()
        .with("Accessor ID", token.accessor)
        .with("Secret ID", token.secret)
        .with("Name", token.name)
        .with("Type", token.kind)
        .with("Policies", token.policies.join(", "))
        .with("Roles", names(&token.roles))
        .with("Created", token.create_time)
        .with("Expires", token.expiration_time)
        .print(cx.out)
}
