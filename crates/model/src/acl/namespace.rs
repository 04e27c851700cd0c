//! Namespaces, and the limits that they put on their jobs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::glob_matches;
use crate::{ALL_POOL, DEFAULT_POOL, Format};

/// A set of jobs and variables that access is granted on, with limits on what its jobs may use.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Namespace {
    pub name: String,
    pub description: String,
    pub meta: BTreeMap<String, String>,
    pub drivers: AllowDenyList,
    pub network_modes: AllowDenyList,
    #[serde(default, skip_serializing_if = "NodePoolConfig::is_unset")]
    pub node_pools: NodePoolConfig,
    /// The highest priority that its jobs may have, which bounds whose allocations they can preempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<u32>,
}

impl Namespace {
    /// The format that every server must read before this is stored. An older one would drop the limits.
    pub fn format(&self) -> Format {
        Format::three_if(!self.node_pools.is_unset() || self.max_priority.is_some())
    }
}

/// Nomad's `node_pool_config`: which node pools the jobs and dynamic host volumes of a namespace may use.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodePoolConfig {
    /// The pool of a job or volume that names none.
    pub default: Option<String>,
    /// Globs for the pools that are allowed besides the default one. `None` allows every pool.
    pub allowed: Option<Vec<String>>,
    /// Globs for the pools that are not allowed.
    pub denied: Vec<String>,
}

impl NodePoolConfig {
    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    /// The pool of a job that names none.
    pub fn default_pool(&self) -> &str {
        self.default.as_deref().unwrap_or(DEFAULT_POOL)
    }

    pub fn allows(&self, pool: &str) -> bool {
        // `all` holds the nodes of every pool, so any denial covers it, and a glob such as `a*` does not grant it.
        let is_all = pool == ALL_POOL;
        let denies = |glob: &String| is_all || glob_matches(glob, pool);
        let grants = |glob: &String| if is_all { glob == ALL_POOL || glob == "*" } else { glob_matches(glob, pool) };
        let is_granted =
            pool == self.default_pool() || self.allowed.as_ref().is_none_or(|globs| globs.iter().any(grants));
        is_granted && !self.denied.iter().any(denies)
    }
}

/// Which drivers, or which network modes, the jobs of a namespace may use.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AllowDenyList {
    /// If not empty, only these are allowed.
    pub enabled: Vec<String>,
    pub disabled: Vec<String>,
}

impl AllowDenyList {
    /// Whether `name` is allowed.
    pub fn allows(&self, name: &str) -> bool {
        let is_among = |names: &[String]| names.iter().any(|listed| listed == name);
        let is_enabled = self.enabled.is_empty() || is_among(&self.enabled);
        is_enabled && !is_among(&self.disabled)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn allowed_pools(config: serde_json::Value) -> Vec<&'static str> {
        let config: NodePoolConfig = serde_json::from_value(config).unwrap();
        ["all", "api", "default", "gpu-1", "red"].into_iter().filter(|pool| config.allows(pool)).collect()
    }

    #[test]
    fn a_list_of_allowed_pools_adds_to_the_default_pool() {
        assert_eq!(allowed_pools(json!({"default": "red", "denied": []})), ["all", "api", "default", "gpu-1", "red"]);
        assert_eq!(allowed_pools(json!({"allowed": [], "denied": []})), ["default"]);
        assert_eq!(allowed_pools(json!({"default": "red", "allowed": ["gpu-*"], "denied": []})), ["gpu-1", "red"]);
    }

    #[test]
    fn the_pool_of_all_nodes_is_no_way_around_a_limit() {
        assert_eq!(allowed_pools(json!({"denied": ["gpu-*"]})), ["api", "default", "red"]);
        assert_eq!(allowed_pools(json!({"allowed": ["a*"], "denied": []})), ["api", "default"]);
        assert_eq!(allowed_pools(json!({"allowed": ["all"], "denied": []})), ["all", "default"]);
    }

    #[test]
    fn limits_are_stored_and_need_format_3_only_when_they_are_set() {
        let plain = Namespace::default();
        assert_eq!(plain.format(), Format::One);
        assert_eq!(json!(plain).as_object().unwrap().len(), 5);
        let node_pools = NodePoolConfig { allowed: Some(Vec::new()), ..NodePoolConfig::default() };
        for limited in [Namespace { node_pools, ..plain.clone() }, Namespace { max_priority: Some(50), ..plain }] {
            assert_eq!(limited.format(), Format::Three);
            assert_eq!(serde_json::from_value::<Namespace>(json!(limited)).unwrap(), limited);
        }
    }
}
