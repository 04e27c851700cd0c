//! Access control: namespaces, policies, roles and tokens, and what a set of rules allows.

mod namespace;
pub(crate) mod viewer;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::namespace::{AllowDenyList, Namespace, NodePoolConfig};
use crate::trust::Digest;
use crate::variable::{Attachment, VariableKey, Workload};
use crate::{AccessorId, RoleId, Timestamp};

/// The policy of requests that carry no token.
pub const ANONYMOUS_POLICY: &str = "anonymous";

/// A named set of rules.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub name: String,
    pub description: String,
    /// The HCL text that `rules` were parsed from.
    pub source: String,
    pub rules: Vec<Rule>,
    /// The workloads whose identities get this policy: Nomad's `JobACL`.
    #[serde(default)]
    pub attachment: Option<Attachment>,
}

/// A named set of policies.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Role {
    pub id: RoleId,
    pub name: String,
    pub description: String,
    pub policies: Vec<String>,
}

/// An ACL token, as the servers store it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub accessor: AccessorId,
    /// The hash of the secret. The secret itself is not stored.
    pub secret: Digest,
    pub name: String,
    #[serde(rename = "powers")]
    pub permissions: Permissions,
    pub global: bool,
    pub expires: Option<Timestamp>,
}

impl Token {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }
}

/// What a token may do.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Permissions {
    /// Everything.
    Management,
    /// What these policies and roles grant. One that does not exist grants nothing.
    Client { policies: Vec<String>, roles: Vec<RoleId> },
}

/// Capabilities on the resources of one kind whose names match `pattern`, in which `*` is any run of characters.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub resource: Resource,
    /// Empty for a resource of which there is only one.
    pub pattern: String,
    pub capabilities: BTreeSet<Capability>,
}

/// The kind of thing that a rule is about.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    Namespace,
    /// The paths of variables, in the namespaces that match this pattern.
    Variables(String),
    NodePool,
    HostVolume,
    Node,
    Agent,
    Operator,
    Quota,
    Plugin,
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Namespace => "namespace",
            Self::Variables(_) => "path",
            Self::NodePool => "node_pool",
            Self::HostVolume => "host_volume",
            Self::Node => "node",
            Self::Agent => "agent",
            Self::Operator => "operator",
            Self::Quota => "quota",
            Self::Plugin => "plugin",
        })
    }
}

/// One thing that a rule allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Capability {
    /// Overrides every other capability on the same resource.
    Deny,
    List,
    Read,
    Write,
    Delete,
    Destroy,
    MountReadonly,
    MountReadwrite,
    ListJobs,
    ParseJob,
    ReadJob,
    SubmitJob,
    DispatchJob,
    ReadLogs,
    ReadFs,
    AllocExec,
    AllocNodeExec,
    AllocLifecycle,
    CsiRegisterPlugin,
    CsiWriteVolume,
    CsiReadVolume,
    CsiListVolume,
    CsiMountVolume,
    HostVolumeCreate,
    HostVolumeDelete,
    HostVolumeRead,
    HostVolumeRegister,
    HostVolumeWrite,
    ListScalingPolicies,
    ReadScalingPolicy,
    ReadJobScaling,
    ScaleJob,
    SentinelOverride,
    SubmitRecommendation,
}

/// The spelling that a policy uses.
impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What `rules`, all of one kind of resource, together allow on the one called `name`.
///
/// Only the rules with the closest pattern count: the name itself, or else the glob that spells out most of it.
/// Between globs that are equally close, one that denies wins.
pub fn granted<'a>(rules: impl Iterator<Item = &'a Rule> + Clone, name: &str) -> BTreeSet<Capability> {
    let capabilities = closest_capabilities(rules, name);
    if capabilities.contains(&Capability::Deny) { BTreeSet::new() } else { capabilities }
}

/// Whether `rules`, of any kinds, allow `capability` on `variable`. A `workload` may also read its own variables,
/// unless a rule denies that.
pub fn allows_variable(
    rules: &[&Rule],
    workload: Option<&Workload>,
    capability: Capability,
    variable: &VariableKey,
) -> bool {
    let VariableKey { namespace, path } = variable;
    let rules = rules.iter().copied();
    let namespace_closeness = |rule: &Rule| match &rule.resource {
        Resource::Variables(pattern) if glob_matches(pattern, namespace) => Some(closeness(pattern, namespace)),
        _ => None,
    };
    let closest = rules.clone().filter_map(namespace_closeness).max();
    let is_closest = |rule: &&Rule| closest.is_some() && namespace_closeness(rule) == closest;
    let mut allowed = closest_capabilities(rules.clone().filter(is_closest), path);
    if workload.is_some_and(|workload| workload.owns(variable)) || allowed.contains(&Capability::Read) {
        allowed.extend([Capability::Read, Capability::List]);
    }
    let on_namespace = closest_capabilities(rules.filter(|rule| rule.resource == Resource::Namespace), namespace);
    allowed.contains(&capability) && !allowed.contains(&Capability::Deny) && !on_namespace.contains(&Capability::Deny)
}

/// Orders the patterns that match `name`: the name itself is closest, then the glob with the most literal characters.
fn closeness(pattern: &str, name: &str) -> (bool, usize) {
    (pattern == name, pattern.chars().filter(|&c| c != '*').count())
}

/// The capabilities of the rules with the closest pattern, `Deny` included.
fn closest_capabilities<'a>(rules: impl Iterator<Item = &'a Rule> + Clone, name: &str) -> BTreeSet<Capability> {
    let rank = |rule: &&'a Rule| {
        (closeness(&rule.pattern, name), rule.capabilities.contains(&Capability::Deny), Reverse(rule.pattern.as_str()))
    };
    let closest = rules.clone().filter(|rule| glob_matches(&rule.pattern, name)).max_by_key(rank);
    let with_same_pattern = rules.filter(|rule| closest.is_some_and(|closest| closest.pattern == rule.pattern));
    with_same_pattern.flat_map(|rule| &rule.capabilities).copied().collect()
}

/// Only `*` is a wildcard here. In a job's [`Glob`](crate::job::Glob), `?` is one too.
fn glob_matches(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = parts.next().and_then(|first| name.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let middle = rest.strip_suffix(last);
    middle.and_then(|middle| parts.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::Capability::{Deny, ListJobs, ReadJob, SubmitJob};
    use super::*;

    fn allowed(rules: &[(&str, Capability)], name: &str) -> Vec<Capability> {
        let rule = |&(pattern, capability): &(&str, Capability)| Rule {
            resource: Resource::Namespace,
            pattern: pattern.into(),
            capabilities: [capability].into(),
        };
        granted(rules.iter().map(rule).collect::<Vec<_>>().iter(), name).into_iter().collect()
    }

    #[test]
    fn only_the_closest_pattern_counts() {
        let rules = [("*", ListJobs), ("prod-*", ReadJob), ("prod-web*", Deny), ("prod-web", SubmitJob)];
        assert_eq!(allowed(&rules, "dev"), [ListJobs]);
        assert_eq!(allowed(&rules, "prod-db"), [ReadJob]);
        assert_eq!(allowed(&rules, "prod-web"), [SubmitJob]);
        assert_eq!(allowed(&rules, "prod-web2"), []);
        assert_eq!(allowed(&rules[1..], "dev"), []);
    }

    #[test]
    fn rules_with_one_pattern_add_up_unless_one_denies() {
        assert_eq!(allowed(&[("shop", ReadJob), ("shop", SubmitJob)], "shop"), [ReadJob, SubmitJob]);
        assert_eq!(allowed(&[("shop", ReadJob), ("shop", Deny), ("shop", SubmitJob)], "shop"), []);
    }

    #[test]
    fn a_denial_wins_between_globs_that_are_equally_close() {
        assert_eq!(allowed(&[("*-db", ReadJob), ("eu-*", Deny)], "eu-db"), []);
        assert_eq!(allowed(&[("*-db", Deny), ("eu-*", ReadJob)], "eu-db"), []);
    }

    #[test]
    fn a_glob_matches_the_whole_name_and_uses_no_character_twice() {
        assert!(glob_matches("a*b*c", "abc") && glob_matches("a*b*c", "a-c-b-c") && glob_matches("*", ""));
        assert!(!glob_matches("ab*ba", "aba") && !glob_matches("a*b*b", "ab") && !glob_matches("web", "web2"));
    }
}
