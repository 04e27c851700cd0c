//! Selectors: the tests on a node's attributes that constraints, affinities and `match` expressions all compile to.

mod expression;
mod pattern;
mod rule;
mod version;

use std::cmp::Ordering;
use std::fmt;

pub use self::pattern::Pattern;
pub use self::rule::{Rule, RuleError};
use self::version::{Dialect, Requirement};
use super::{NodeFacts, Target};

/// A test that a node passes or fails.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Selector {
    Compare(Operand, Comparison, Operand),
    Regexp(Operand, Pattern),
    IsSet(Target),
    Not(Box<Selector>),
    /// With no parts, matches every node.
    All(Vec<Selector>),
    Any(Vec<Selector>),
}

/// One side of a comparison.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Operand {
    Fact(Target),
    Text(String),
}

/// How two operands are compared. A node that lacks the attribute passes only `NotEqual`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    ContainsAll,
    ContainsAny,
    Version,
    Semver,
}

impl Selector {
    pub fn matches(&self, node: &(impl NodeFacts + ?Sized)) -> bool {
        match self {
            Self::Compare(left, comparison, right) => match (left.value(node), right.value(node)) {
                (Some(left), Some(right)) => comparison.holds(left, right),
                (left, right) => *comparison == Comparison::NotEqual && left != right,
            },
            Self::Regexp(operand, pattern) => operand.value(node).is_some_and(|value| pattern.is_match(value)),
            Self::IsSet(target) => node.fact(target).is_some(),
            Self::Not(inner) => !inner.matches(node),
            Self::All(parts) => parts.iter().all(|part| part.matches(node)),
            Self::Any(parts) => parts.iter().any(|part| part.matches(node)),
        }
    }

    /// The node attributes that the selector reads, without duplicates.
    pub fn targets(&self) -> Vec<&Target> {
        let mut targets: Vec<_> = match self {
            Self::Compare(left, _, right) => left.target().into_iter().chain(right.target()).collect(),
            Self::Regexp(operand, _) => operand.target().into_iter().collect(),
            Self::IsSet(target) => vec![target],
            Self::Not(inner) => inner.targets(),
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::targets).collect(),
        };
        targets.sort();
        targets.dedup();
        targets
    }
}

impl Operand {
    fn target(&self) -> Option<&Target> {
        match self {
            Self::Fact(target) => Some(target),
            Self::Text(_) => None,
        }
    }

    fn value<'a>(&'a self, node: &'a (impl NodeFacts + ?Sized)) -> Option<&'a str> {
        match self {
            Self::Fact(target) => node.fact(target),
            Self::Text(text) => Some(text),
        }
    }
}

impl Comparison {
    fn holds(self, left: &str, right: &str) -> bool {
        let contained = |wanted: &str| left.split(',').any(|member| member.trim() == wanted.trim());
        let satisfies =
            |dialect| Requirement::parse(right, dialect).is_some_and(|requirement| requirement.is_met_by(left));
        match self {
            Self::Equal => left == right,
            Self::NotEqual => left != right,
            Self::Less => order(left, right).is_lt(),
            Self::LessOrEqual => order(left, right).is_le(),
            Self::Greater => order(left, right).is_gt(),
            Self::GreaterOrEqual => order(left, right).is_ge(),
            Self::ContainsAll => right.split(',').all(contained),
            Self::ContainsAny => right.split(',').any(contained),
            Self::Version => satisfies(Dialect::Version),
            Self::Semver => satisfies(Dialect::Semver),
        }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Equal => "=",
            Self::NotEqual => "!=",
            Self::Less => "<",
            Self::LessOrEqual => "<=",
            Self::Greater => ">",
            Self::GreaterOrEqual => ">=",
            Self::ContainsAll => "set_contains",
            Self::ContainsAny => "set_contains_any",
            Self::Version => "version",
            Self::Semver => "semver",
        }
    }
}

/// Compares as numbers if both are, and else as text. Integers are tried first, since floats round large ones.
fn order(left: &str, right: &str) -> Ordering {
    let as_integers = || Some(left.parse::<i128>().ok()?.cmp(&right.parse().ok()?));
    let finite = |text: &str| text.parse::<f64>().ok().filter(|number| number.is_finite());
    as_integers().or_else(|| finite(left)?.partial_cmp(&finite(right)?)).unwrap_or_else(|| left.cmp(right))
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain = |c: char| c.is_alphanumeric() || "._-/:".contains(c);
        match self {
            Self::Fact(target) => target.fmt(f),
            Self::Text(text) if !text.is_empty() && text.chars().all(plain) => f.write_str(text),
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nested = |part: &Self| match part {
            Self::All(_) | Self::Any(_) => format!("({part})"),
            _ => part.to_string(),
        };
        let joined = |parts: &[Self], word| parts.iter().map(nested).collect::<Vec<_>>().join(word);
        match self {
            Self::Compare(left, comparison, right) => write!(f, "{left} {} {right}", comparison.as_str()),
            Self::Regexp(operand, pattern) => write!(f, "{operand} regexp {:?}", pattern.as_str()),
            Self::IsSet(target) => write!(f, "{target} is_set"),
            Self::Not(inner) => match &**inner {
                Self::IsSet(target) => write!(f, "{target} is_not_set"),
                inner => write!(f, "NOT {}", nested(inner)),
            },
            Self::All(parts) if parts.is_empty() => f.write_str("any node"),
            Self::All(parts) => f.write_str(&joined(parts, " AND ")),
            Self::Any(parts) => f.write_str(&joined(parts, " OR ")),
        }
    }
}
