//! `drover acl token`, and `drover acl bootstrap`.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::{Args, Subcommand};
use drover_client::Client;
use drover_command::{Context, Format, Listing, Outcome, find, read_text};
use drover_model::AccessorId;
use drover_model::job::Nanos;
use drover_terminal::{Facts, Table, or_empty};
use drover_wire::GoDuration;
use drover_wire::acl::{BootstrapRequest, RoleRef, Token, TokenKind, TokenRequest};

#[derive(Args)]
pub(crate) struct Bootstrap {
    /// Holds a UUID to use as the secret; - for standard input
    file: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Make a token, and show its secret once
    Create {
        #[command(flatten)]
        flags: TokenFlags,
        /// How long it lasts [default: for ever]
        #[arg(long, value_name = "DURATION")]
        ttl: Option<Nanos>,
        /// The flag is stored and shown, and with one region it changes nothing.
        #[arg(long, hide = true)]
        global: bool,
    },
    /// Change a token. Policies or roles that are given replace those that it has
    Update {
        /// The start of its accessor id
        accessor: String,
        #[command(flatten)]
        flags: TokenFlags,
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
pub(crate) struct TokenFlags {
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

impl Bootstrap {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let secret = self.file.as_deref().map(read_text).transpose()?;
        ensure!(secret.as_ref().is_none_or(|secret| !secret.trim().is_empty()), "the file holds no secret");
        let response = cx.client()?.tokens().bootstrap(&BootstrapRequest { bootstrap_secret: secret }).response()?;
        self.format.show(cx, &response, |token| print_new(cx, token))
    }
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let tokens = client.tokens();
        match self {
            Self::Create { flags, ttl, global } => {
                let expiration_ttl = GoDuration(ttl.unwrap_or_default().0);
                let request = TokenRequest { expiration_ttl, global: Some(global), ..flags.request(None)? };
                let response = tokens.create(&request).response()?;
                flags.warn_of_unknown_policies(cx, &client)?;
                flags.format.show(cx, &response, |token| print_new(cx, token))
            }
            Self::Update { accessor, flags } => {
                let id = accessor_id(&client, &accessor)?;
                let response = tokens.update(id, &flags.request(Some(tokens.get(id).send()?))?).response()?;
                flags.warn_of_unknown_policies(cx, &client)?;
                flags.format.show(cx, &response, |token| print(cx, token))
            }
            Self::List(listing) => listing.show(cx, tokens.list(), |all| {
                let mut table = Table::new(["Accessor ID", "Name", "Type", "Policies", "Roles", "Expires"]);
                for token in &all {
                    table.row([
                        &token.accessor_id,
                        &token.name,
                        &token.kind,
                        &token.policies.join(", "),
                        &role_names(token),
                        &or_empty(token.expiration_time),
                    ]);
                }
                table.print(cx.out, "No tokens.")
            }),
            Self::Info { accessor, format } => {
                format.show(cx, &tokens.get(accessor_id(&client, &accessor)?).response()?, |token| print(cx, token))
            }
            Self::Own(format) => format.show(cx, &tokens.own().response()?, |token| print(cx, token)),
            Self::Delete { accessor } => {
                tokens.delete(accessor_id(&client, &accessor)?).send()?;
                cx.done(format_args!("The token {accessor} is deleted."))
            }
        }
    }
}

impl TokenFlags {
    /// The request for `base` with these flags laid over it.
    fn request(&self, base: Option<Token>) -> Result<TokenRequest> {
        let kind = self.kind.as_deref().map(str::parse).transpose()?;
        let kind = kind.or(base.as_ref().map(|token| token.kind)).unwrap_or(TokenKind::Client);
        let name = self.name.clone().or(base.as_ref().map(|token| token.name.clone())).unwrap_or_default();
        let by_name = |name: &String| RoleRef { id: None, name: name.clone() };
        let by_id = |id: &String| RoleRef { id: Some(id.clone()), name: String::new() };
        let mut roles: Vec<_> = self.role_name.iter().map(by_name).chain(self.role_id.iter().map(by_id)).collect();
        let mut policies = self.policy.clone();
        if let Some(base) = base.filter(|_| kind == TokenKind::Client) {
            if roles.is_empty() {
                roles = base.roles.iter().map(|role| by_name(&role.name)).collect();
            }
            if policies.is_empty() {
                policies = base.policies;
            }
        }
        Ok(TokenRequest { name, kind: Some(kind), policies, roles, ..TokenRequest::default() })
    }

    /// A token may name a policy that is yet to be written, but more often that is a slip.
    fn warn_of_unknown_policies(&self, cx: &Context, client: &Client) -> Result<()> {
        for name in &self.policy {
            // The token is stored by now, and a failure here must not cost the user its secret.
            if let Ok(None) = client.policies().get(name).find() {
                cx.err.warning(format_args!("there is no policy {name:?}, so it grants nothing yet"))?;
            }
        }
        Ok(())
    }
}

/// A whole id is taken as it is, since a token may read itself but list nothing.
fn accessor_id(client: &Client, typed: &str) -> Result<AccessorId> {
    if let Ok(id) = typed.parse() {
        return Ok(id);
    }
    let mut found = client.tokens().list().prefix(typed).send()?;
    found.retain(|token| !typed.is_empty() && token.accessor_id.to_string().starts_with(typed));
    let token = find::only(found, "token", typed, |token| format!("{}  {}", token.accessor_id, token.name))?;
    let token = token.with_context(|| {
        format!("no token's accessor id starts with {typed:?}. `drover acl token list` lists them.")
    })?;
    Ok(token.accessor_id)
}

fn role_names(token: &Token) -> String {
    token.roles.iter().map(|role| role.name.as_str()).collect::<Vec<_>>().join(", ")
}

fn print_new(cx: &Context, token: Token) -> Result<()> {
    print(cx, token)?;
    cx.err.line("\nKeep the secret: it cannot be shown again. Commands take it from DROVER_TOKEN.")
}

fn print(cx: &Context, token: Token) -> Result<()> {
    Facts::default()
        .with("Accessor ID", token.accessor_id)
        .with("Secret ID", or_empty(token.secret_id.as_ref()))
        .with("Name", &token.name)
        .with("Type", token.kind)
        .with("Policies", token.policies.join(", "))
        .with("Roles", role_names(&token))
        .with("Created", token.create_time)
        .with("Expires", or_empty(token.expiration_time))
        .print(cx.out)
}
