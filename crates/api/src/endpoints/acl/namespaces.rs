//! Namespaces.

use drover_model::acl::{AllowDenyList, Namespace, NodePoolConfig};
use drover_model::job::MAX_PRIORITY;
use drover_state::{AccessCommand, Command};
use drover_views as views;
use drover_wire as wire;
use drover_wire::acl::{NamespaceReceipt, NamespaceRequest, NodePoolConfiguration};

use crate::context::Context;
use crate::endpoints::fields;
use crate::error::{Error, Result};
use crate::http::answer::{Empty, Json, Page};
use crate::route::input::Body;

pub(super) fn list(cx: &Context) -> Result<Page<wire::acl::Namespace>> {
    let named = cx.state.namespaces().filter(|namespace| namespace.name.starts_with(cx.prefix()));
    let known = named.filter(|namespace| cx.caller.knows_namespace(&namespace.name));
    cx.page(known, |namespace| namespace.name.clone(), |namespace| views::acl::namespace(namespace))
}

pub(super) fn read(cx: &Context) -> Result<Json<wire::acl::Namespace>> {
    if !cx.caller.knows_namespace(&cx.subject) {
        return Err(Error::denied(format_args!("the token has no capability in namespace {:?}", cx.subject)));
    }
    cx.json(views::acl::namespace(cx.found("namespace", cx.state.namespace(&cx.subject))?))
}

pub(super) async fn put(cx: Context, Body(request): Body<NamespaceRequest>) -> Result<Json<NamespaceReceipt>> {
    if request.max_priority.is_some_and(|max| !(1..=MAX_PRIORITY).contains(&max)) {
        return Err(Error::invalid(format_args!("`max_priority` must be from 1 to {MAX_PRIORITY}")));
    }
    let capabilities = request.capabilities;
    let namespace = Namespace {
        name: fields::plain_name(request.name, &cx.subject)?,
        description: fields::short_text("Description", request.description)?,
        meta: fields::meta(request.meta)?,
        drivers: AllowDenyList {
            enabled: capabilities.enabled_task_drivers,
            disabled: capabilities.disabled_task_drivers,
        },
        network_modes: AllowDenyList {
            enabled: capabilities.enabled_network_modes,
            disabled: capabilities.disabled_network_modes,
        },
        node_pools: node_pools(request.node_pool_configuration.unwrap_or_default())?,
        max_priority: request.max_priority,
    };
    let name = namespace.name.clone();
    let command = Command::Access(AccessCommand::PutNamespace(namespace));
    cx.write(command, |state| cx.json(views::acl::namespace_receipt(state, &name))).await
}

fn node_pools(NodePoolConfiguration { default, allowed, denied }: NodePoolConfiguration) -> Result<NodePoolConfig> {
    if allowed.is_some() && !denied.is_empty() {
        return Err(Error::invalid("a `node_pool_config` takes `allowed` or `denied`, not both"));
    }
    Ok(NodePoolConfig { default: (!default.is_empty()).then_some(default), allowed, denied })
}

pub(super) async fn delete(cx: Context) -> Result<Empty> {
    cx.apply(Command::Access(AccessCommand::DeleteNamespace(cx.subject.clone()))).await
}
