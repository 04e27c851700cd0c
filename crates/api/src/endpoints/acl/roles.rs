//! ACL roles, which bundle policies.

use std::sync::Arc;

use drover_model::RoleId;
use drover_model::acl::{Permissions, Role};
use drover_state::{AccessCommand, Command, Stamped, State};
use drover_views as views;
use drover_wire as wire;
use drover_wire::acl::RoleRequest;
use drover_wire::decode::DecodeError;

use crate::context::Context;
use crate::endpoints::fields;
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json, Page};
use crate::route::input::Body;

fn has_role(cx: &Context, id: RoleId) -> bool {
    let permissions = cx.caller.token.as_ref().map(|token| &token.permissions);
    cx.caller.is_management || matches!(permissions, Some(Permissions::Client { roles, .. }) if roles.contains(&id))
}

pub(super) fn list(cx: &Context) -> Result<Page<wire::acl::Role>> {
    let ids = RoleId::with_prefix(cx.prefix());
    let roles =
        cx.state.roles().filter(|role| ids.as_ref().is_some_and(|ids| ids.contains(&role.id)) && has_role(cx, role.id));
    cx.page(roles, |role| role.id, |role| views::acl::role(role))
}

pub(super) fn read(cx: &Context) -> Result<Json<wire::acl::Role>> {
    show(cx, cx.state.role(cx.id()?))
}

pub(super) fn read_named(cx: &Context) -> Result<Json<wire::acl::Role>> {
    show(cx, cx.state.role_named(&cx.subject))
}

fn show(cx: &Context, role: Option<&Arc<Stamped<Role>>>) -> Result<Json<wire::acl::Role>> {
    if !cx.caller.is_management && !role.is_some_and(|role| has_role(cx, role.id)) {
        return Err(Error::denied("a token may read only its own roles"));
    }
    cx.json(views::acl::role(cx.found("ACL role", role)?))
}

pub(super) async fn create(cx: Context, Body(request): Body<RoleRequest>) -> Result<Json<wire::acl::Role>> {
    if request.id.is_some() {
        return Err(DecodeError::UnsupportedField("ID".into()).into());
    }
    store(&cx, RoleId::from_bits(cx.server.random_bits()), request).await
}

pub(super) async fn update(cx: Context, Body(request): Body<RoleRequest>) -> Result<Json<wire::acl::Role>> {
    fields::check_matches_path("ID", request.id.as_deref(), &cx.subject)?;
    store(&cx, cx.found("ACL role", cx.state.role(cx.id()?))?.id, request).await
}

async fn store(cx: &Context, id: RoleId, request: RoleRequest) -> Result<Json<wire::acl::Role>> {
    let role = Role {
        id,
        name: fields::plain_name(request.name, "")?,
        description: fields::short_text("Description", request.description)?,
        policies: request.policies.into_iter().map(|link| link.name).collect(),
    };
    if role.policies.is_empty() {
        return Err(Error::invalid("a role needs at least one policy"));
    }
    let answer = |state: &State| cx.json(views::acl::role(cx.found("ACL role", state.role(id))?));
    cx.write(Command::Access(AccessCommand::PutRole(role)), answer).await
}

pub(super) async fn delete(cx: Context) -> Result<Empty> {
    cx.apply(Command::Access(AccessCommand::DeleteRole(cx.id()?))).await
}
