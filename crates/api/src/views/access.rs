//! Namespaces, policies, roles and tokens.

use std::collections::BTreeMap;

use drover_model::acl::{Namespace, Permissions, Policy, Role, Token};
use drover_model::{AccessorId, RoleId};
use drover_state::{Stamped, State};
use serde::Serialize;

use super::{Indexes, Time};
use crate::form::Described;

fn indexes<T>(record: &Stamped<T>) -> Indexes {
    Indexes::new(record.created, record.modified)
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NamespaceView<'a> {
    name: &'a str,
    description: &'a str,
    meta: &'a BTreeMap<String, String>,
    capabilities: Capabilities<'a>,
    #[serde(flatten)]
    indexes: Indexes,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct Capabilities<'a> {
    enabled_task_drivers: &'a [String],
    disabled_task_drivers: &'a [String],
    enabled_network_modes: &'a [String],
    disabled_network_modes: &'a [String],
}

impl<'a> NamespaceView<'a> {
    pub(crate) fn new(record: &'a Stamped<Namespace>) -> Self {
        let Namespace { name, description, meta, drivers, network_modes } = &record.value;
        let capabilities = Capabilities {
            enabled_task_drivers: &drivers.enabled,
            disabled_task_drivers: &drivers.disabled,
            enabled_network_modes: &network_modes.enabled,
            disabled_network_modes: &network_modes.disabled,
        };
        Self { name, description, meta, capabilities, indexes: indexes(record) }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct PolicyView<'a> {
    name: &'a str,
    description: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<&'a str>,
    #[serde(rename = "JobACL")]
    job_acl: Option<BTreeMap<&'static str, &'a str>>,
    #[serde(flatten)]
    indexes: Indexes,
}

impl<'a> PolicyView<'a> {
    pub(crate) fn stub(policy: &'a Stamped<Policy>) -> Self {
        let job_acl = policy.attachment.as_ref().map(|to| {
            let parts = [("JobID", &to.job), ("Group", &to.group), ("Task", &to.task)];
            let parts = parts.map(|(field, name)| (field, name.as_deref().unwrap_or_default()));
            parts.into_iter().chain([("Namespace", &*to.namespace)]).collect()
        });
        Self { name: &policy.name, description: &policy.description, rules: None, job_acl, indexes: indexes(policy) }
    }

    pub(crate) fn full(policy: &'a Stamped<Policy>) -> Self {
        Self { rules: Some(&policy.source), ..Self::stub(policy) }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
struct Link<'a> {
    #[serde(rename = "ID", skip_serializing_if = "Option::is_none")]
    id: Option<RoleId>,
    name: &'a str,
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct RoleView<'a> {
    #[serde(rename = "ID")]
    id: RoleId,
    name: &'a str,
    description: &'a str,
    policies: Vec<Link<'a>>,
    #[serde(flatten)]
    indexes: Indexes,
}

impl<'a> RoleView<'a> {
    pub(crate) fn new(role: &'a Stamped<Role>) -> Self {
        let policies = role.policies.iter().map(|name| Link { id: None, name }).collect();
        Self { id: role.id, name: &role.name, description: &role.description, policies, indexes: indexes(role) }
    }
}

#[derive(Serialize, Described)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct TokenView<'a> {
    #[serde(rename = "AccessorID")]
    accessor: AccessorId,
    /// Known only to the request that makes the token, or that carries it.
    #[serde(rename = "SecretID", skip_serializing_if = "Option::is_none")]
    secret: Option<&'a str>,
    name: &'a str,
    r#type: &'static str,
    policies: &'a [String],
    roles: Vec<Link<'a>>,
    global: bool,
    create_time: Time,
    expiration_time: Option<Time>,
    #[serde(flatten)]
    indexes: Indexes,
}

impl<'a> TokenView<'a> {
    pub(crate) fn new(state: &'a State, token: &'a Stamped<Token>, secret: Option<&'a str>) -> Self {
        let (r#type, policies, roles) = match &token.powers {
            Permissions::Management => ("management", &[][..], &[][..]),
            Permissions::Client { policies, roles } => ("client", &policies[..], &roles[..]),
        };
        let roles = roles.iter().filter_map(|&id| Some(Link { id: Some(id), name: &state.role(id)?.name }));
        Self {
            accessor: token.accessor,
            secret,
            name: &token.name,
            r#type,
            policies,
            roles: roles.collect(),
            global: token.global,
            create_time: Time(token.created.at),
            expiration_time: token.expires.map(Time),
            indexes: indexes(token),
        }
    }
}
