//! Template inputs: what templates read from outside, what a store answers, and what is missing.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One thing that a template reads, and that a node can watch for changes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Input {
    Consul(ConsulQuery),
    /// Every instance of a service in drover's catalog, whatever its health.
    Service {
        namespace: String,
        name: String,
    },
    /// The list of services in drover's catalog.
    Services {
        namespace: String,
    },
    Variable {
        namespace: String,
        path: String,
    },
    /// The list of variables under a prefix.
    Variables {
        namespace: String,
        prefix: String,
    },
    /// A read from Vault or, with `data`, a write. An entry with an empty name only makes it a write, and is not sent.
    Secret {
        path: String,
        data: Vec<(String, String)>,
    },
    /// A list from Vault.
    Secrets {
        path: String,
    },
    /// A file in the task's directory.
    File(String),
}

/// One read from Consul's catalog or key-value store.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ConsulQuery {
    pub topic: Topic,
    /// The key, prefix, service or node. Empty for a list of all, and for the Consul agent's own node.
    pub name: String,
    /// `dc`, `near`, `ns` and the like.
    pub parameters: Vec<(String, String)>,
}

/// The kind of thing that a [`ConsulQuery`] reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ConsulTopic")]
pub enum Topic {
    Key,
    /// Every key in a folder. A name with no final `/` is a prefix of keys while there is no such folder.
    Tree,
    /// Every instance, whatever its tags and health.
    Service,
    Services,
    Node,
    Nodes,
    Datacenters,
}

/// A store's answer for one input.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum InputAnswer {
    /// The body that the store's HTTP API gives for it; for a file, its bytes in base64.
    Found(serde_json::Value),
    Absent,
    Unreachable(String),
    Denied(String),
}

/// Something that a template cannot be rendered without.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum MissingInput {
    Absent(Input),
    /// A `safe` list has nothing in it.
    Empty(Input),
    /// A map has no item `name`. `of` is `None` if the template computed the map itself, at `line`.
    Item {
        name: String,
        of: Option<Input>,
        line: u32,
    },
    Unreachable {
        input: Input,
        why: String,
    },
    Denied {
        input: Input,
        why: String,
    },
}

impl MissingInput {
    /// Whether the store answered that the input does not exist, as opposed to failing to answer.
    pub fn is_absent(&self) -> bool {
        !matches!(self, Self::Unreachable { .. } | Self::Denied { .. })
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let within = |namespace: &str| match namespace {
            crate::DEFAULT_NAMESPACE => String::new(),
            other => format!(" of namespace {other:?}"),
        };
        match self {
            Self::Consul(query) => query.fmt(f),
            Self::Service { namespace, name } => write!(f, "service {name:?}{}", within(namespace)),
            Self::Services { namespace } => write!(f, "the list of services{}", within(namespace)),
            Self::Variable { namespace, path } => write!(f, "variable {path:?}{}", within(namespace)),
            Self::Variables { namespace, prefix } => write!(f, "variable list {prefix:?}{}", within(namespace)),
            Self::Secret { path, .. } => write!(f, "Vault secret {path:?}"),
            Self::Secrets { path } => write!(f, "Vault list {path:?}"),
            Self::File(path) => write!(f, "file {path:?}"),
        }
    }
}

impl fmt::Display for ConsulQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match self.topic {
            Topic::Key => write!(f, "Consul key {name:?}"),
            Topic::Tree => write!(f, "Consul folder {name:?}"),
            Topic::Service => write!(f, "Consul service {name:?}"),
            Topic::Services => f.write_str("Consul's list of services"),
            Topic::Node if name.is_empty() => f.write_str("Consul's own node"),
            Topic::Node => write!(f, "Consul node {name:?}"),
            Topic::Nodes => f.write_str("Consul's list of nodes"),
            Topic::Datacenters => f.write_str("Consul's list of datacenters"),
        }?;
        self.parameters.iter().try_for_each(|(name, value)| write!(f, " ({name} {value:?})"))
    }
}

impl fmt::Display for MissingInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent(input) => write!(f, "{input} does not exist"),
            Self::Empty(input) => write!(f, "{input} is empty"),
            Self::Item { name, of: Some(input), .. } => write!(f, "{input} has no item {name:?}"),
            Self::Item { name, of: None, line } => write!(f, "the value at line {line} has no item {name:?}"),
            Self::Unreachable { input, why } => write!(f, "{input} cannot be fetched: {why}"),
            Self::Denied { input, why } => write!(f, "access to {input} is denied: {why}"),
        }
    }
}

/// All that one task's templates are missing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MissingInputs {
    pub missing: Vec<MissingInput>,
    /// How many more are missing than `missing` lists.
    pub unlisted: u32,
}

impl MissingInputs {
    /// Keeps a node's report small, although a template may ask for thousands of inputs.
    const LISTED_MAX: usize = 25;

    /// Sorts `missing`, removes duplicates, and only counts what is past the limit.
    pub fn new(mut missing: Vec<MissingInput>) -> Self {
        missing.sort();
        missing.dedup();
        let unlisted = missing.len().saturating_sub(Self::LISTED_MAX) as u32;
        missing.truncate(Self::LISTED_MAX);
        Self { missing, unlisted }
    }
}

impl fmt::Display for MissingInputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let more = (self.unlisted > 0).then(|| format!("and {} more", self.unlisted));
        f.write_str(&self.missing.iter().map(MissingInput::to_string).chain(more).collect::<Vec<_>>().join("; "))
    }
}

/// Shows nothing, since an answer may hold secrets.
impl fmt::Debug for InputAnswer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InputAnswer").finish_non_exhaustive()
    }
}
