//! Namespaces, policies, roles and tokens.

use drover_model::JobKey;
use drover_model::acl::{Namespace, Permissions, Policy, Role, Token};
use drover_state::{Stamped, State};
use drover_wire as wire;
use drover_wire::Time;
use drover_wire::acl::{JobAcl, NamespaceCapabilities, NamespaceReceipt, PolicyLink, RoleLink, TokenKind, Violation};

const VIOLATIONS_MAX: usize = 100;

/// The live jobs of the namespace `name` that break its rules.
pub fn namespace_receipt(state: &State, name: &str) -> NamespaceReceipt {
    let jobs = state.jobs_from(JobKey::new(name, "")).take_while(|(key, _)| *key.namespace == *name);
    let mut broken = jobs.filter_map(|(key, record)| Some((key, state.violation(record)?)));
    let listed = broken.by_ref().take(VIOLATIONS_MAX);
    let violations =
        listed.map(|(key, rule)| Violation { job_id: key.id.to_string(), rule: rule.to_string() }).collect();
    NamespaceReceipt { violations, unlisted: broken.count() }
}

pub fn namespace(record: &Stamped<Namespace>) -> wire::acl::Namespace {
    let Namespace { name, description, meta, drivers, network_modes, node_pools, max_priority } = record.value.clone();
    let node_pool_configuration = (!node_pools.is_unset()).then(|| wire::acl::NodePoolConfiguration {
        default: node_pools.default.unwrap_or_default(),
        allowed: node_pools.allowed,
        denied: node_pools.denied,
    });
    let capabilities = NamespaceCapabilities {
        enabled_task_drivers: drivers.enabled,
        disabled_task_drivers: drivers.disabled,
        enabled_network_modes: network_modes.enabled,
        disabled_network_modes: network_modes.disabled,
    };
    wire::acl::Namespace {
        name,
        description,
        meta,
        capabilities,
        node_pool_configuration,
        max_priority,
        create_index: record.created.index,
        modify_index: record.modified.index,
    }
}

pub fn policy_stub(policy: &Stamped<Policy>) -> wire::acl::Policy {
    let job_acl = policy.attachment.clone().map(|attachment| JobAcl {
        namespace: attachment.namespace,
        job_id: attachment.job.unwrap_or_default(),
        group: attachment.group.unwrap_or_default(),
        task: attachment.task.unwrap_or_default(),
    });
    wire::acl::Policy {
        name: policy.name.clone(),
        description: policy.description.clone(),
        rules: None,
        job_acl,
        create_index: policy.created.index,
        modify_index: policy.modified.index,
    }
}

pub fn policy(policy: &Stamped<Policy>) -> wire::acl::Policy {
    wire::acl::Policy { rules: Some(policy.source.clone()), ..policy_stub(policy) }
}

pub fn role(role: &Stamped<Role>) -> wire::acl::Role {
    wire::acl::Role {
        id: role.id,
        name: role.name.clone(),
        description: role.description.clone(),
        policies: role.policies.iter().map(|name| PolicyLink { name: name.clone() }).collect(),
        create_index: role.created.index,
        modify_index: role.modified.index,
    }
}

pub fn token(state: &State, token: &Stamped<Token>, secret: Option<&str>) -> wire::acl::Token {
    let (kind, policies, roles) = match &token.permissions {
        Permissions::Management => (TokenKind::Management, Vec::new(), &[][..]),
        Permissions::Client { policies, roles } => (TokenKind::Client, policies.clone(), &roles[..]),
    };
    wire::acl::Token {
        accessor_id: token.accessor,
        secret_id: secret.map(str::to_owned),
        name: token.name.clone(),
        kind,
        policies,
        roles: roles.iter().filter_map(|&id| Some(RoleLink { id, name: state.role(id)?.name.clone() })).collect(),
        global: token.global,
        create_time: Time(token.created.at),
        expiration_time: token.expires.map(Time),
        create_index: token.created.index,
        modify_index: token.modified.index,
    }
}
