//! ACL policies.

use drover_model::acl::{ANONYMOUS_POLICY, Policy};
use drover_model::variable::Attachment;
use drover_state::{AccessCommand, Command};
use drover_views as views;
use drover_wire as wire;
use drover_wire::acl::{JobAcl, PolicyRequest};

use crate::context::Context;
use crate::endpoints::fields;
use crate::error::{Error, Result};
use crate::http::WRITES;
use crate::http::answer::{Empty, Json, Page};
use crate::route::input::Body;

const RULES_BYTES_MAX: usize = 256 << 10;

fn has_policy(cx: &Context, name: &str) -> bool {
    cx.caller.is_management || cx.caller.policies.iter().any(|policy| policy.name == name)
}

pub(super) fn list(cx: &Context) -> Result<Page<wire::acl::Policy>> {
    let policies =
        cx.state.policies().filter(|policy| policy.name.starts_with(cx.prefix()) && has_policy(cx, &policy.name));
    cx.page(policies, |policy| policy.name.clone(), |policy| views::acl::policy_stub(policy))
}

pub(super) fn own(cx: &Context) -> Result<Json<Vec<wire::acl::Policy>>> {
    cx.json(cx.caller.policies.iter().map(|policy| views::acl::policy_stub(policy)).collect())
}

pub(super) fn read(cx: &Context) -> Result<Json<wire::acl::Policy>> {
    if !has_policy(cx, &cx.subject) && cx.subject != ANONYMOUS_POLICY {
        return Err(Error::denied("a token may read only its own policies"));
    }
    cx.json(views::acl::policy(cx.found("ACL policy", cx.state.policy(&cx.subject))?))
}

pub(super) async fn put(cx: Context, Body(request): Body<PolicyRequest>) -> Result<Empty> {
    let name = fields::plain_name(request.name, &cx.subject)?;
    let description = fields::short_text("Description", request.description)?;
    let attachment = fields::non_blank(request.job_acl).map(attachment).transpose()?;
    // Whoever later made a namespace of that name would get the policy without knowing.
    if let Some(Attachment { namespace, .. }) = &attachment
        && cx.state.namespace(namespace).is_none()
    {
        return Err(Error::invalid(format_args!("there is no namespace {namespace:?} to attach the policy to")));
    }
    let source = request.rules;
    if source.len() > RULES_BYTES_MAX {
        return Err(Error::invalid(format_args!("the rules are over {} KiB", RULES_BYTES_MAX >> 10)));
    }
    let parse = move || {
        let rules = drover_policy::parse(&name, &source).map_err(Error::invalid)?;
        Ok(Policy { name, description, source, rules, attachment })
    };
    cx.apply(Command::Access(AccessCommand::PutPolicy(WRITES.run(parse).await?))).await
}

fn attachment(JobAcl { namespace, job_id, group, task }: JobAcl) -> Result<Attachment> {
    let levels = [namespace, job_id, group, task].map(|name| Some(name).filter(|name| !name.is_empty()));
    let has_gap = levels.windows(2).any(|pair| pair[0].is_none() && pair[1].is_some());
    match levels {
        [Some(namespace), job, group, task] if !has_gap => Ok(Attachment { namespace, job, group, task }),
        _ => Err(Error::invalid("in `JobACL`, a task needs its group, a group its job, and a job its namespace")),
    }
}

pub(super) async fn delete(cx: Context) -> Result<Empty> {
    cx.apply(Command::Access(AccessCommand::DeletePolicy(cx.subject.clone()))).await
}
