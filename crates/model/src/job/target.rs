//! The facts about a node that a job can refer to.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::problem::closest;

/// One fact about a node: the meaning of `${node.class}`, `${attr.kernel.name}` or `${meta.rack}`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Target {
    Id,
    Name,
    Datacenter,
    Class,
    Pool,
    Region,
    Attr(String),
    Meta(String),
}

/// A node, as placement rules and `${...}` see it.
pub trait NodeFacts {
    fn fact(&self, target: &Target) -> Option<&str>;
}

/// A name under `node.` that no node has.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{}` is not a fact about a node", .0.escape_debug())]
pub struct UnknownFact(pub(super) String);

const NODE_NAMES: [(&str, Target); 6] = [
    ("node.unique.id", Target::Id),
    ("node.unique.name", Target::Name),
    ("node.datacenter", Target::Datacenter),
    ("node.class", Target::Class),
    ("node.pool", Target::Pool),
    ("node.region", Target::Region),
];

impl Target {
    /// The fact with this name, such as `meta.rack` or `meta["rack"]`.
    ///
    /// A name outside `node`, `attr` and `meta` is `None`.
    pub fn named(name: &str) -> Option<Result<Self, UnknownFact>> {
        let (family, key) = split_name(name)?;
        match family {
            "attr" => Some(Ok(Self::Attr(key.to_owned()))),
            "meta" => Some(Ok(Self::Meta(key.to_owned()))),
            "node" => {
                let known = NODE_NAMES.into_iter().find(|(known, _)| known.strip_prefix("node.") == Some(key));
                Some(known.map(|(_, target)| target).ok_or_else(|| UnknownFact(name.to_owned())))
            }
            _ => None,
        }
    }

    /// The target's name, without `${}`.
    pub fn name(&self) -> String {
        match self {
            Self::Attr(key) => format!("attr.{key}"),
            Self::Meta(key) => format!("meta.{key}"),
            _ => NODE_NAMES.into_iter().filter(|(_, target)| target == self).map(|(name, _)| name).collect(),
        }
    }
}

/// Splits `a.b.c`, or `a["b.c"]`, into `a` and `b.c`.
pub(super) fn split_name(name: &str) -> Option<(&str, &str)> {
    let (family, rest) = name.split_at(name.find(['.', '['])?);
    let key = rest.strip_prefix('.').or_else(|| rest.strip_prefix("[\"")?.strip_suffix("\"]"))?;
    (!key.is_empty()).then_some((family, key))
}

impl UnknownFact {
    /// The name that was probably meant, or else the list of names.
    pub fn suggestion(&self) -> String {
        let names = NODE_NAMES.map(|(name, _)| name);
        let key = split_name(&self.0).map_or("", |(_, key)| key);
        let by_last_word = names.into_iter().find(|name| name.rsplit('.').next() == key.rsplit('.').next());
        let by_spelling = || closest(key, names.map(|name| &name["node.".len()..])).map(|key| format!("node.{key}"));
        match by_last_word.map(str::to_owned).or_else(by_spelling) {
            Some(name) => format!("did you mean `{name}`?"),
            None => format!("the names are {}, and those under attr. and meta.", names.join(", ")),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "${{{}}}", self.name())
    }
}

/// A node for tests: names such as `meta.rack`, with their values.
#[cfg(test)]
pub(super) struct Facts<'a>(pub(super) &'a [(&'a str, &'a str)]);

#[cfg(test)]
impl NodeFacts for Facts<'_> {
    fn fact(&self, target: &Target) -> Option<&str> {
        self.0.iter().find(|(name, _)| *name == target.name()).map(|(_, value)| *value)
    }
}
