//! ACL tokens, from the first one on.

use std::io;

use axum::response::Response;
use drover_model::acl::{Permissions, Token};
use drover_model::job::Nanos;
use drover_model::{AccessorId, Index, RoleId, Timestamp};
use drover_protocol::secret::{digest, random};
use drover_server::{Server, ServerError};
use drover_state::{AccessCommand, Command, State};
use uuid::Uuid;

use crate::Config;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::views::access::TokenView;

/// How many policies and roles one token may name.
const LINKS_MAX: usize = 1_000;

/// A management token, and its secret.
fn mint(server: &Server, name: &str, secret: Option<String>) -> (Token, String) {
    let secret = secret.unwrap_or_else(|| Uuid::from_bytes(random()).to_string());
    let token = Token {
        accessor: AccessorId::from_bits(server.random_bits()),
        secret: digest(secret.as_bytes()),
        name: name.to_owned(),
        powers: Permissions::Management,
        global: true,
        expires: None,
    };
    (token, secret)
}

/// Makes a management token for whoever started this server, and returns its secret.
///
/// It counts as the bootstrap, so that no other user of the machine can make one too.
pub async fn owner_token(server: &Server) -> Result<String, ServerError> {
    let (token, secret) = mint(server, "Owner Token", None);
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

pub(super) async fn bootstrap(cx: Context) -> Result<Response> {
    let given = cx.fields().await?.read(|fields| fields.text("BootstrapSecret"))?;
    let given = given.map(|secret| secret.trim_start_matches('\u{feff}').trim().to_owned());
    if given.as_ref().is_some_and(|secret| Uuid::try_parse(secret).is_err()) {
        return Err(Error::invalid("the bootstrap secret must be a UUID"));
    }
    let (token, secret) = mint(&cx.server, "Bootstrap Token", given);
    let resets = cx.provenance.reset.into_iter().chain(reset_index(&cx.api.0.config).await?).collect();
    store(&cx, token.accessor, AccessCommand::Bootstrap { token, resets }, Some(&secret)).await
}

async fn store(cx: &Context, id: AccessorId, command: AccessCommand, secret: Option<&str>) -> Result<Response> {
    let tell = |state: &State| cx.json(state.token(id).map(|token| TokenView::new(state, token, secret)));
    cx.write(Command::Access(command), tell).await
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    let (ids, global_only) = (AccessorId::with_prefix(cx.prefix()), cx.flag("global")?);
    let tokens = cx.state.tokens().filter(|token| ids.as_ref().is_some_and(|ids| ids.contains(&token.accessor)));
    cx.page(
        tokens.filter(|token| token.global || !global_only),
        |token| cx.by_age(token.created.index, token.accessor),
        |&token| TokenView::new(&cx.state, token, None),
    )
}

pub(super) fn own(cx: &Context) -> Result<Response> {
    let token = cx.caller.token.as_ref().ok_or_else(|| Error::denied("no token was given"))?;
    cx.json(TokenView::new(&cx.state, token, cx.secret().and_then(|secret| str::from_utf8(secret).ok())))
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    if cx.caller.token.as_ref().is_some_and(|token| cx.id() == Ok(token.accessor)) {
        return own(cx);
    }
    cx.caller.require_management()?;
    cx.json(TokenView::new(&cx.state, cx.found("ACL token", cx.state.token(cx.id()?))?, None))
}

pub(super) async fn create(cx: Context) -> Result<Response> {
    let (token, secret) = cx.fields().await?.read(|fields| {
        if fields.text("SecretID")?.is_some() {
            return Err(Error::invalid("a token's secret cannot be chosen"));
        }
        let (token, secret) = mint(&cx.server, &fields.remark("Name")?, None);
        let (powers, global) = (powers(&cx.state, fields)?, fields.take("Global")?);
        Ok((Token { powers, global, expires: expiry(&cx, fields)?, ..token }, secret))
    })?;
    store(&cx, token.accessor, AccessCommand::CreateToken(token), Some(&secret)).await
}

pub(super) async fn update(cx: Context) -> Result<Response> {
    let known = cx.found("ACL token", cx.state.token(cx.id()?))?;
    let command = cx.fields().await?.read(|fields| {
        fields.name("AccessorID", &cx.subject)?;
        let lifetime = fields.duration("ExpirationTTL")?.map(|lifetime| known.created.at + lifetime);
        let other_end = moment(fields)?.or(lifetime).is_some_and(|end| Some(end) != known.expires);
        if other_end || fields.optional("Global")?.is_some_and(|global: bool| global != known.global) {
            return Err(Error::invalid("a token's expiry and `Global` cannot be changed: make another token"));
        }
        let (name, powers) = (fields.remark("Name")?, powers(&cx.state, fields)?);
        Ok(AccessCommand::UpdateToken { accessor: known.accessor, name, powers })
    })?;
    store(&cx, known.accessor, command, None).await
}

pub(super) async fn delete(cx: Context) -> Result<Response> {
    cx.apply(Command::Access(AccessCommand::DeleteToken(cx.id()?))).await
}

fn powers(state: &State, fields: &mut Fields) -> Result<Permissions> {
    let policies: Vec<String> = fields.take("Policies")?;
    let roles = fields.objects("Roles", |link| role(state, link))?;
    match (fields.take::<String>("Type")?.as_str(), policies.len() + roles.len()) {
        ("management", 0) => Ok(Permissions::Management),
        ("management", _) => Err(Error::invalid("a management token may do everything, so it takes no policy or role")),
        ("client", 1..=LINKS_MAX) => Ok(Permissions::Client { policies, roles }),
        ("client", _) => {
            Err(Error::invalid(format_args!("a client token needs from 1 to {LINKS_MAX} policies or roles")))
        }
        (other, _) => Err(Error::invalid(format_args!("`Type` must be \"client\" or \"management\", not {other:?}"))),
    }
}

fn role(state: &State, link: &mut Fields) -> Result<RoleId> {
    let (role, asked) = match (link.text("ID")?, link.take::<String>("Name")?) {
        (Some(id), _) => (id.parse().ok().and_then(|id| state.role(id)), id),
        (None, name) => (state.role_named(&name), name),
    };
    Ok(role.ok_or_else(|| Error::not_found(format_args!("ACL role {asked:?}")))?.id)
}

fn moment(fields: &mut Fields) -> Result<Option<Timestamp>> {
    let Some(text) = fields.text("ExpirationTime")? else { return Ok(None) };
    let nanoseconds = text.parse().ok().and_then(|time: jiff::Timestamp| time.as_nanosecond().try_into().ok());
    let bad = || Error::invalid(format_args!("`ExpirationTime` must be like \"2030-01-31T12:00:00Z\", not {text:?}"));
    Ok(Some(Timestamp(nanoseconds.ok_or_else(bad)?)))
}

fn expiry(cx: &Context, fields: &mut Fields) -> Result<Option<Timestamp>> {
    let (now, allowed) = (cx.server.now(), &cx.api.0.config.token_lifetimes);
    let lifetime = fields.duration("ExpirationTTL")?;
    match moment(fields)?.map(|end| end.since(now)).or(lifetime) {
        Some(lifetime) if !allowed.contains(&lifetime) => Err(Error::invalid(format_args!(
            "a token may last from {} to {}: see `acl {{ token_min_expiration_ttl, token_max_expiration_ttl }}`",
            Nanos(*allowed.start()),
            Nanos(*allowed.end())
        ))),
        lifetime => Ok(lifetime.map(|lifetime| now + lifetime)),
    }
}
