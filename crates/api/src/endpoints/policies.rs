//! ACL policies, and the roles that bundle them.

use axum::response::Response;
use drover_model::RoleId;
use drover_model::acl::{ANONYMOUS_POLICY, Permissions, Policy, Role};
use drover_model::variable::Attachment;
use drover_state::{AccessCommand, Command, Stamped};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::load::CHANGES;
use crate::views::Each;
use crate::views::access::{PolicyView, RoleView};

const RULES_BYTES_MAX: usize = 256 << 10;

fn has_policy(cx: &Context, name: &str) -> bool {
    cx.caller.is_management || cx.caller.policies.iter().any(|policy| policy.name == name)
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    let policies =
        cx.state.policies().filter(|policy| policy.name.starts_with(cx.prefix()) && has_policy(cx, &policy.name));
    cx.page(policies, |policy| policy.name.clone(), |&policy| PolicyView::stub(policy))
}

pub(super) fn own(cx: &Context) -> Result<Response> {
    cx.json(Each(cx.caller.policies.iter().map(|policy| PolicyView::stub(policy))))
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    if !has_policy(cx, &cx.subject) && cx.subject != ANONYMOUS_POLICY {
        return Err(Error::denied("a token may read only its own policies"));
    }
    cx.json(PolicyView::full(cx.found("ACL policy", cx.state.policy(&cx.subject))?))
}

pub(super) async fn put(cx: Context) -> Result<Response> {
    let (name, description, source, attachment) = cx.fields().await?.read(|fields| {
        let (name, description) = (fields.plain_name(&cx.subject)?, fields.remark("Description")?);
        Ok((name, description, fields.required::<String>("Rules")?, fields.object("JobACL", attachment)?))
    })?;
    if source.len() > RULES_BYTES_MAX {
        return Err(Error::invalid(format_args!("the rules are over {} KiB", RULES_BYTES_MAX >> 10)));
    }
    let policy = CHANGES
        .run(move || {
            Ok(Policy {
                rules: drover_policy::parse(&name, &source).map_err(Error::invalid)?,
                name,
                description,
                source,
                attachment,
            })
        })
        .await?;
    cx.apply(Command::Access(AccessCommand::PutPolicy(policy))).await
}

fn attachment(fields: &mut Fields) -> Result<Attachment> {
    let [namespace, job, group, task] = ["Namespace", "JobID", "Group", "Task"].map(|name| fields.text(name));
    match (namespace?, job?, group?, task?) {
        (Some(namespace), job, group, task)
            if job.is_some() >= group.is_some() && group.is_some() >= task.is_some() =>
        {
            Ok(Attachment { namespace, job, group, task })
        }
        _ => Err(Error::invalid("in `JobACL`, a task needs its group, a group its job, and a job its namespace")),
    }
}

pub(super) async fn delete(cx: Context) -> Result<Response> {
    cx.apply(Command::Access(AccessCommand::DeletePolicy(cx.subject.clone()))).await
}

fn has_role(cx: &Context, id: RoleId) -> bool {
    let powers = cx.caller.token.as_ref().map(|token| &token.powers);
    cx.caller.is_management || matches!(powers, Some(Permissions::Client { roles, .. }) if roles.contains(&id))
}

pub(super) fn list_roles(cx: &Context) -> Result<Response> {
    let ids = RoleId::with_prefix(cx.prefix());
    let roles =
        cx.state.roles().filter(|role| ids.as_ref().is_some_and(|ids| ids.contains(&role.id)) && has_role(cx, role.id));
    cx.page(roles, |role| role.id, |&role| RoleView::new(role))
}

pub(super) fn read_role(cx: &Context) -> Result<Response> {
    show_role(cx, cx.state.role(cx.id()?).map(|role| &**role))
}

pub(super) fn read_role_named(cx: &Context) -> Result<Response> {
    show_role(cx, cx.state.role_named(&cx.subject).map(|role| &**role))
}

fn show_role(cx: &Context, role: Option<&Stamped<Role>>) -> Result<Response> {
    if !cx.caller.is_management && !role.is_some_and(|role| has_role(cx, role.id)) {
        return Err(Error::denied("a token may read only its own roles"));
    }
    cx.json(RoleView::new(cx.found("ACL role", role)?))
}

pub(super) async fn put_role(cx: Context) -> Result<Response> {
    let role = cx.fields().await?.read(|fields| {
        let id = match cx.subject.as_str() {
            "" => RoleId::from_bits(cx.server.random_bits()),
            id => fields.name("ID", id).and_then(|_| cx.found("ACL role", cx.state.role(cx.id()?)))?.id,
        };
        let policies = fields.objects("Policies", |link| link.required("Name"))?;
        Ok(Role { id, name: fields.plain_name("")?, description: fields.remark("Description")?, policies })
    })?;
    if role.policies.is_empty() {
        return Err(Error::invalid("a role needs at least one policy"));
    }
    let id = role.id;
    let command = Command::Access(AccessCommand::PutRole(role));
    cx.write(command, |state| cx.json(state.role(id).map(|role| RoleView::new(role)))).await
}

pub(super) async fn delete_role(cx: Context) -> Result<Response> {
    cx.apply(Command::Access(AccessCommand::DeleteRole(cx.id()?))).await
}
