//! ACL tokens, from the first one on.

use std::io;

use drover_model::acl::{Permissions, Token};
use drover_model::job::Nanos;
use drover_model::{AccessorId, Index, RoleId, Timestamp};
use drover_protocol::secret::digest;
use drover_server::{Server, ServerError};
use drover_state::{AccessCommand, Command, State};
use drover_views as views;
use drover_wire as wire;
use drover_wire::Time;
use drover_wire::acl::{
    BootstrapRequest, OneTimeToken, OneTimeTokenReceipt, RoleRef, TokenKind, TokenListQuery, TokenRequest,
};
use drover_wire::decode::DecodeError;
use uuid::Uuid;

use crate::auth::session::{NewLink, new_secret};
use crate::config::Config;
use crate::context::Context;
use crate::endpoints::fields;
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json, Page};
use crate::route::input::{Body, Query};

/// How many policies and roles one token may name.
const LINKS_MAX: usize = 1_000;

fn management_token(server: &Server, name: &str, secret: &str) -> Token {
    Token {
        accessor: AccessorId::from_bits(server.random_bits()),
        secret: digest(secret.as_bytes()),
        name: name.to_owned(),
        permissions: Permissions::Management,
        global: true,
        expires: None,
    }
}

/// Makes a management token for whoever started this server, and returns its secret.
///
/// It counts as the bootstrap, so that no other user of the machine can make one too.
pub async fn owner_token(server: &Server) -> Result<String, ServerError> {
    let secret = new_secret();
    let token = management_token(server, "Owner Token", &secret);
    let resets = server.read().await?.bootstrapped().into_iter().collect();
    server.write(Command::Access(AccessCommand::Bootstrap { token, resets })).await?;
    Ok(secret)
}

/// The index in this server's reset file, if it has one. Of several lines, the last counts.
pub(crate) async fn reset_index(config: &Config) -> Result<Option<Index>> {
    let Some(path) = &config.bootstrap_reset else { return Ok(None) };
    let text = match tokio::fs::read_to_string(path).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text.map_err(|error| Error::internal(format_args!("cannot read {}: {error}", path.display())))?,
    };
    let index = text.trim_start_matches('\u{feff}').split_whitespace().last().and_then(|last| last.parse().ok());
    let index = index.ok_or_else(|| Error::invalid(format_args!("{} does not hold a reset index", path.display())))?;
    Ok(Some(Index(index)))
}

pub(super) async fn bootstrap(cx: Context, Body(request): Body<BootstrapRequest>) -> Result<Json<wire::acl::Token>> {
    let secret = match request.bootstrap_secret {
        Some(given) => given.trim_start_matches('\u{feff}').trim().to_owned(),
        None => new_secret(),
    };
    if Uuid::try_parse(&secret).is_err() {
        return Err(Error::invalid("the bootstrap secret must be a UUID"));
    }
    let token = management_token(&cx.server, "Bootstrap Token", &secret);
    let resets = cx.provenance.reset.into_iter().chain(reset_index(&cx.agent.config).await?).collect();
    store(&cx, token.accessor, AccessCommand::Bootstrap { token, resets }, Some(&secret)).await
}

async fn store(
    cx: &Context,
    id: AccessorId,
    command: AccessCommand,
    secret: Option<&str>,
) -> Result<Json<wire::acl::Token>> {
    let answer = |state: &State| cx.json(views::acl::token(state, cx.found("ACL token", state.token(id))?, secret));
    cx.write(Command::Access(command), answer).await
}

pub(super) fn list(cx: &Context, Query(query): Query<TokenListQuery>) -> Result<Page<wire::acl::Token>> {
    let ids = AccessorId::with_prefix(cx.prefix());
    let tokens = cx.state.tokens().filter(|token| ids.as_ref().is_some_and(|ids| ids.contains(&token.accessor)));
    cx.page(
        tokens.filter(|token| token.global || !query.global),
        |token| cx.by_age(token.created.index, token.accessor),
        |token| views::acl::token(&cx.state, token, None),
    )
}

pub(super) fn own(cx: &Context) -> Result<Json<wire::acl::Token>> {
    let token = cx.caller.token.as_ref().ok_or_else(|| Error::denied("no token was given"))?;
    cx.json(views::acl::token(&cx.state, token, cx.secret().and_then(|secret| str::from_utf8(secret).ok())))
}

pub(super) fn read(cx: &Context) -> Result<Json<wire::acl::Token>> {
    if cx.caller.token.as_ref().is_some_and(|token| cx.id() == Ok(token.accessor)) {
        return own(cx);
    }
    cx.caller.require_management()?;
    cx.json(views::acl::token(&cx.state, cx.found("ACL token", cx.state.token(cx.id()?))?, None))
}

pub(super) async fn create(cx: Context, Body(request): Body<TokenRequest>) -> Result<Json<wire::acl::Token>> {
    if request.secret_id.is_some() {
        return Err(Error::invalid("a token's secret cannot be chosen"));
    }
    if request.accessor_id.is_some() {
        return Err(DecodeError::UnsupportedField("AccessorID".into()).into());
    }
    let secret = new_secret();
    let token = Token {
        accessor: AccessorId::from_bits(cx.server.random_bits()),
        secret: digest(secret.as_bytes()),
        name: fields::short_text("Name", request.name.clone())?,
        permissions: permissions(&cx.state, &request)?,
        global: request.global.unwrap_or(false),
        expires: expiry(&cx, &request)?,
    };
    store(&cx, token.accessor, AccessCommand::CreateToken(token), Some(&secret)).await
}

pub(super) async fn update(cx: Context, Body(request): Body<TokenRequest>) -> Result<Json<wire::acl::Token>> {
    let stored = cx.found("ACL token", cx.state.token(cx.id()?))?;
    fields::check_matches_path("AccessorID", request.accessor_id.as_deref(), &cx.subject)?;
    let by_ttl = request.expiration_ttl.get().map(|ttl| stored.created.at + ttl);
    let expires = request.expiration_time.map(|time| time.0).or(by_ttl);
    let changes_expiry = expires.is_some() && expires != stored.expires;
    if changes_expiry || request.global.is_some_and(|global| global != stored.global) {
        return Err(Error::invalid("a token's expiry and `Global` cannot be changed: make another token"));
    }
    let name = fields::short_text("Name", request.name.clone())?;
    let command =
        AccessCommand::UpdateToken { accessor: stored.accessor, name, permissions: permissions(&cx.state, &request)? };
    store(&cx, stored.accessor, command, None).await
}

pub(super) async fn delete(cx: Context) -> Result<Empty> {
    cx.apply(Command::Access(AccessCommand::DeleteToken(cx.id()?))).await
}

/// Only a token itself can make a one-time token, or a browser's session could prolong itself for ever.
pub(super) async fn create_one_time(cx: Context) -> Result<Json<OneTimeTokenReceipt>> {
    let token = cx.caller.token.as_ref().filter(|_| cx.secret().is_some());
    let accessor_id = token.ok_or_else(|| Error::denied("no token was given"))?.accessor;
    let NewLink { secret, expires, command } = NewLink::new(accessor_id, cx.server.now());
    let answer = |state: &State| {
        let index = state.index();
        let one_time_token = OneTimeToken {
            one_time_secret_id: secret,
            accessor_id,
            expires_at: Time(expires),
            create_index: index,
            modify_index: index,
        };
        cx.json(OneTimeTokenReceipt { one_time_token, index })
    };
    cx.write(command, answer).await
}

fn permissions(state: &State, request: &TokenRequest) -> Result<Permissions> {
    let policies = request.policies.clone();
    let roles = request.roles.iter().map(|role| find_role(state, role)).collect::<Result<Vec<_>>>()?;
    match (request.kind, policies.len() + roles.len()) {
        (Some(TokenKind::Management), 0) => Ok(Permissions::Management),
        (Some(TokenKind::Management), _) => {
            Err(Error::invalid("a management token may do everything, so it takes no policy or role"))
        }
        (Some(TokenKind::Client), 1..=LINKS_MAX) => Ok(Permissions::Client { policies, roles }),
        (Some(TokenKind::Client), _) => {
            Err(Error::invalid(format_args!("a client token needs from 1 to {LINKS_MAX} policies or roles")))
        }
        (None, _) => Err(Error::invalid(r#"`Type` must be "client" or "management", not """#)),
    }
}

fn find_role(state: &State, RoleRef { id, name }: &RoleRef) -> Result<RoleId> {
    let role = match id {
        Some(id) => id.parse().ok().and_then(|id| state.role(id)),
        None => state.role_named(name),
    };
    Ok(role.ok_or_else(|| Error::not_found(format_args!("ACL role {:?}", id.as_ref().unwrap_or(name))))?.id)
}

fn expiry(cx: &Context, request: &TokenRequest) -> Result<Option<Timestamp>> {
    let now = cx.server.now();
    let allowed = &cx.agent.config.token_lifetimes;
    match request.expiration_time.map(|time| time.0.since(now)).or(request.expiration_ttl.get()) {
        Some(lifetime) if !allowed.contains(&lifetime) => Err(Error::invalid(format_args!(
            "a token may last from {} to {}: see `acl {{ token_min_expiration_ttl, token_max_expiration_ttl }}`",
            Nanos(*allowed.start()),
            Nanos(*allowed.end())
        ))),
        lifetime => Ok(lifetime.map(|lifetime| now + lifetime)),
    }
}
