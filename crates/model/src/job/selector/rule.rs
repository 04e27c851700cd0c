//! What a `constraint`, `affinity` or `spread` means. A `${...}` in one is resolved or refused, never compared as text.

use std::fmt;

use super::version::{Dialect, Requirement};
use super::{Comparison, Operand, Pattern, Selector};
use crate::job::interpolate::{Piece, pieces};
use crate::job::{Affinity, Constraint, Glob, Operator, Spread, Target, UnknownFact};

/// A parsed `constraint`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Rule {
    /// Only on a node that passes the selector.
    Select(Selector),
    DistinctHosts,
    /// At most `limit` allocations on nodes that share a value of `target`.
    DistinctProperty {
        target: Target,
        limit: u32,
    },
    /// Only on a node that runs a job whose name matches.
    Beside(Glob),
    /// Never on a node that runs a job whose name matches.
    AwayFrom(Glob),
}

/// Why a `constraint`, `affinity` or `spread` cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    #[error(transparent)]
    UnknownFact(#[from] UnknownFact),
    #[error("{0:?} cannot be resolved when a node is chosen")]
    Unresolvable(String),
    #[error("{0:?} is plain text, not a fact about a node")]
    NotAFact(String),
    #[error("`{field}` is missing: the operator `{operator}` needs one")]
    Missing { field: &'static str, operator: Operator },
    #[error("the operator `{operator}` takes no `{field}`")]
    Unwanted { field: &'static str, operator: Operator },
    #[error("the operator `{operator}` takes {wanted}, not {value:?}")]
    BadValue { operator: Operator, wanted: &'static str, value: String },
    #[error("the regular expression cannot be used: {0}")]
    BadPattern(String),
    #[error("the operator `{0}` cannot be a preference")]
    NotAPreference(Operator),
    #[error("in the expression, expected {expected} but found {found}")]
    Expression { expected: &'static str, found: String },
    #[error("the expression nests deeper than the limit of {0}")]
    TooDeep(usize),
}

impl RuleError {
    /// The reference that is at fault, if one is.
    pub(in crate::job) fn faulty_reference(&self) -> Option<&str> {
        match self {
            Self::UnknownFact(UnknownFact(text)) | Self::Unresolvable(text) | Self::NotAFact(text) => Some(text),
            _ => None,
        }
    }

    /// What the job's author could do about the error.
    pub fn suggestion(&self) -> Option<String> {
        let whole = "write one whole reference, such as \"${meta.rack}\", \"${attr.kernel.name}\" or \"${node.class}\"";
        match self {
            Self::UnknownFact(unknown) => Some(unknown.suggestion()),
            Self::NotAFact(text) if Target::named(text).is_some() => Some(format!("did you mean \"${{{text}}}\"?")),
            Self::NotAFact(_) | Self::Unresolvable(_) => Some(whole.to_owned()),
            Self::NotAPreference(_) => Some("make it a `constraint`".to_owned()),
            _ => None,
        }
    }
}

impl Constraint {
    /// Parses the constraint. This cannot fail in a job that has been validated.
    pub fn rule(&self) -> Result<Rule, RuleError> {
        RawRule { attribute: &self.attribute, operator: self.operator, value: &self.value }.rule()
    }
}

impl Affinity {
    /// Parses the affinity. This cannot fail in a job that has been validated.
    pub fn selector(&self) -> Result<Selector, RuleError> {
        match (RawRule { attribute: &self.attribute, operator: self.operator, value: &self.value }).rule()? {
            Rule::Select(selector) if self.operator != Operator::DistinctHosts => Ok(selector),
            _ => Err(RuleError::NotAPreference(self.operator)),
        }
    }
}

impl Spread {
    /// Parses the spread's `attribute`. This cannot fail in a job that has been validated.
    pub fn target(&self) -> Result<Target, RuleError> {
        fact(&self.attribute)
    }
}

/// The three fields that a constraint and an affinity share, unparsed.
struct RawRule<'a> {
    attribute: &'a str,
    operator: Operator,
    value: &'a str,
}

impl RawRule<'_> {
    fn rule(&self) -> Result<Rule, RuleError> {
        let selector = match self.operator {
            Operator::DistinctHosts => return self.distinct_hosts(),
            Operator::DistinctProperty => return self.distinct_property(),
            Operator::Beside => return self.jobs().map(Rule::Beside),
            Operator::AwayFrom => return self.jobs().map(Rule::AwayFrom),
            Operator::Match => Selector::parse(self.only_value()?),
            Operator::IsSet => self.is_set(),
            Operator::IsNotSet => self.is_set().map(|is_set| Selector::Not(Box::new(is_set))),
            Operator::Regexp => self.regexp(),
            Operator::Equal | Operator::DoubleEqual | Operator::Is => self.compare(Comparison::Equal),
            Operator::NotEqual | Operator::Not => self.compare(Comparison::NotEqual),
            Operator::Less => self.compare(Comparison::Less),
            Operator::LessOrEqual => self.compare(Comparison::LessOrEqual),
            Operator::Greater => self.compare(Comparison::Greater),
            Operator::GreaterOrEqual => self.compare(Comparison::GreaterOrEqual),
            Operator::SetContains | Operator::SetContainsAll => self.compare(Comparison::ContainsAll),
            Operator::SetContainsAny => self.compare(Comparison::ContainsAny),
            Operator::Version => self.version(Comparison::Version, Dialect::Version),
            Operator::Semver => self.version(Comparison::Semver, Dialect::Semver),
        };
        selector.map(Rule::Select)
    }

    fn compare(&self, comparison: Comparison) -> Result<Selector, RuleError> {
        Ok(Selector::Compare(self.left()?, comparison, operand(self.required("value", self.value)?)?))
    }

    fn version(&self, comparison: Comparison, dialect: Dialect) -> Result<Selector, RuleError> {
        match self.compare(comparison)? {
            Selector::Compare(_, _, Operand::Text(text)) if Requirement::parse(&text, dialect).is_none() => {
                Err(self.bad_value("a requirement such as \">= 1.2, < 2\""))
            }
            selector => Ok(selector),
        }
    }

    fn regexp(&self) -> Result<Selector, RuleError> {
        let pattern = self.literal(self.required("value", self.value)?)?;
        Ok(Selector::Regexp(self.left()?, Pattern::new(pattern)?))
    }

    fn is_set(&self) -> Result<Selector, RuleError> {
        self.forbidden("value", self.value)?;
        fact(self.required("attribute", self.attribute)?).map(Selector::IsSet)
    }

    fn distinct_hosts(&self) -> Result<Rule, RuleError> {
        match self.value.to_lowercase().as_str() {
            "" | "true" | "1" => Ok(Rule::DistinctHosts),
            "false" | "0" => Ok(Rule::Select(Selector::All(Vec::new()))),
            _ => Err(self.bad_value("true or false")),
        }
    }

    fn distinct_property(&self) -> Result<Rule, RuleError> {
        let limit = if self.value.is_empty() { Some(1) } else { self.value.parse().ok().filter(|&limit| limit > 0) };
        Ok(Rule::DistinctProperty {
            target: fact(self.required("attribute", self.attribute)?)?,
            limit: limit.ok_or_else(|| self.bad_value("a count of 1 or more"))?,
        })
    }

    fn jobs(&self) -> Result<Glob, RuleError> {
        let name = self.literal(self.only_value()?.trim())?;
        if name.contains(|c: char| c.is_whitespace() || c == ',') {
            return Err(self.bad_value("one name or glob in each constraint"));
        }
        Ok(Glob::new(&name))
    }

    fn left(&self) -> Result<Operand, RuleError> {
        match operand(self.required("attribute", self.attribute)?)? {
            Operand::Text(text) if Target::named(&text).is_some() => Err(RuleError::NotAFact(text)),
            left => Ok(left),
        }
    }

    fn literal(&self, text: &str) -> Result<String, RuleError> {
        match operand(text)? {
            Operand::Text(text) => Ok(text),
            Operand::Fact(_) => Err(self.bad_value("plain text")),
        }
    }

    fn only_value(&self) -> Result<&str, RuleError> {
        self.forbidden("attribute", self.attribute)?;
        self.required("value", self.value)
    }

    fn required<'t>(&self, field: &'static str, text: &'t str) -> Result<&'t str, RuleError> {
        if text.is_empty() { Err(RuleError::Missing { field, operator: self.operator }) } else { Ok(text) }
    }

    fn forbidden(&self, field: &'static str, text: &str) -> Result<(), RuleError> {
        if text.is_empty() { Ok(()) } else { Err(RuleError::Unwanted { field, operator: self.operator }) }
    }

    fn bad_value(&self, wanted: &'static str) -> RuleError {
        RuleError::BadValue { operator: self.operator, wanted, value: self.value.to_owned() }
    }
}

/// Parses text that is either exactly one `${...}` or contains none.
pub(super) fn operand(text: &str) -> Result<Operand, RuleError> {
    let unresolvable = || RuleError::Unresolvable(text.to_owned());
    if let [Piece::Name { name, .. }] = pieces(text.trim()).take(2).collect::<Vec<_>>()[..] {
        return Ok(Operand::Fact(Target::named(name).ok_or_else(unresolvable)??));
    }
    let literal = pieces(text).map(|piece| if let Piece::Text(text) = piece { Some(text) } else { None });
    literal.collect::<Option<String>>().map(Operand::Text).ok_or_else(unresolvable)
}

fn fact(text: &str) -> Result<Target, RuleError> {
    match operand(text)? {
        Operand::Fact(target) => Ok(target),
        Operand::Text(text) => Err(RuleError::NotAFact(text)),
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Select(selector) => selector.fmt(f),
            Self::DistinctHosts => f.write_str("distinct_hosts"),
            Self::DistinctProperty { target, limit: 1 } => write!(f, "distinct_property {target}"),
            Self::DistinctProperty { target, limit } => write!(f, "distinct_property {target}, at most {limit}"),
            Self::Beside(jobs) => write!(f, "beside {jobs}"),
            Self::AwayFrom(jobs) => write!(f, "away_from {jobs}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::target::Facts;

    fn rule(attribute: &str, operator: &str, value: &str) -> Result<Rule, RuleError> {
        Constraint { attribute: attribute.into(), operator: operator.parse().unwrap(), value: value.into() }.rule()
    }

    #[test]
    fn each_operator_selects_as_documented() {
        let node = Facts(&[("attr.n", "10"), ("meta.set", "a, b,c"), ("meta.ten", "10"), ("meta.odd", "${x}")]);
        for (attribute, operator, value, expected) in [
            ("${attr.n}", "=", "${meta.ten}", true),
            ("${attr.n}", "is", "10.0", false),
            ("${attr.n}", ">", "9", true),
            ("${attr.n}", "<", "10.5", true),
            ("${attr.n}", "<", "9a", true),
            ("${attr.none}", "!=", "1", true),
            ("${attr.none}", "=", "${meta.none}", false),
            ("${attr.none}", "<", "1", false),
            ("${meta[\"set\"]}", "set_contains", "c,b", true),
            ("${meta.set}", "set_contains", "c,d", false),
            ("${meta.set}", "set_contains_any", "c,d", true),
            ("${meta.set}", "regexp", "b,c$", true),
            ("${attr.n}", "version", "~> 10.0", true),
            ("${attr.n}", "is_set", "", true),
            ("${attr.n}", "is_not_set", "", false),
            ("${meta.odd}", "=", "$${x}", true),
            ("", "match", "ten>9 AND NOT attr.n=9", true),
            ("", "distinct_hosts", "false", true),
        ] {
            let Ok(Rule::Select(selector)) = rule(attribute, operator, value) else { panic!("{operator} {value}") };
            assert_eq!(selector.matches(&node), expected, "{selector}");
        }
    }

    #[test]
    fn rules_about_other_allocations_are_not_selectors() {
        assert_eq!(rule("", "distinct_hosts", ""), Ok(Rule::DistinctHosts));
        let limit = Rule::DistinctProperty { target: Target::Meta("rack".into()), limit: 2 };
        assert_eq!(rule("${meta.rack}", "distinct_property", "2"), Ok(limit));
        assert_eq!(rule("", "away_from", "db-*"), Ok(Rule::AwayFrom(Glob::new("db-*"))));
    }

    #[test]
    fn a_reference_is_never_compared_as_text() {
        for value in ["${NOMAD_META_rack}", "r-${meta.rack}", "${meta.rack", "${a:-b}"] {
            assert_eq!(rule("${meta.rack}", "=", value), Err(RuleError::Unresolvable(value.into())));
        }
        let suggestion = |attribute| rule(attribute, "=", "a").unwrap_err().suggestion().unwrap();
        assert_eq!(suggestion("node.class"), "did you mean \"${node.class}\"?");
        assert_eq!(suggestion("${node.name}"), "did you mean `node.unique.name`?");
    }

    #[test]
    fn a_rule_that_could_not_work_is_refused() {
        for (attribute, operator, value) in [
            ("${meta.a}", "regexp", "("),
            ("${meta.a}", "semver", "~> 1"),
            ("${meta.a}", "is_set", "false"),
            ("${meta.a}", "distinct_property", "0"),
            ("${meta.a}", "match", "b=1"),
            ("", "=", "a"),
            ("", "beside", "a b"),
        ] {
            assert!(rule(attribute, operator, value).is_err(), "{operator} {value}");
        }
    }
}
