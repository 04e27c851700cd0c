//! Namespaces.

use axum::response::Response;
use drover_model::acl::{AllowDenyList, Namespace};
use drover_state::{AccessCommand, Command};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::views::access::NamespaceView;

pub(super) fn list(cx: &Context) -> Result<Response> {
    let named = cx.state.namespaces().filter(|namespace| namespace.name.starts_with(cx.prefix()));
    let known = named.filter(|namespace| cx.caller.knows_namespace(&namespace.name));
    cx.page(known, |namespace| namespace.name.clone(), |&namespace| NamespaceView::new(namespace))
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    if !cx.caller.knows_namespace(&cx.subject) {
        return Err(Error::denied(format_args!("the token has no capability in namespace {:?}", cx.subject)));
    }
    cx.json(NamespaceView::new(cx.found("namespace", cx.state.namespace(&cx.subject))?))
}

pub(super) async fn put(cx: Context) -> Result<Response> {
    let choices = |fields: &mut Fields, of: &str| {
        Ok::<_, Error>(AllowDenyList {
            enabled: fields.take(&format!("Enabled{of}"))?,
            disabled: fields.take(&format!("Disabled{of}"))?,
        })
    };
    let namespace = cx.fields().await?.read(|fields| {
        let capabilities = fields
            .object("Capabilities", |fields| Ok((choices(fields, "TaskDrivers")?, choices(fields, "NetworkModes")?)))?;
        let (drivers, network_modes) = capabilities.unwrap_or_default();
        let (name, description) = (fields.plain_name(&cx.subject)?, fields.remark("Description")?);
        Ok(Namespace { name, description, meta: fields.meta()?, drivers, network_modes })
    })?;
    cx.apply(Command::Access(AccessCommand::PutNamespace(namespace))).await
}

pub(super) async fn delete(cx: Context) -> Result<Response> {
    cx.apply(Command::Access(AccessCommand::DeleteNamespace(cx.subject.clone()))).await
}
