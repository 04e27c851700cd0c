//! Versions, and requirements on them such as `>= 1.2, < 2` and `~> 1.2`.

use std::cmp::Ordering;

/// Which of the operators `version` and `semver` a requirement is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    /// Has `~>`, and keeps pre-releases out of a range unless the range names one.
    Version,
    /// Only orders versions, as Semantic Versioning does.
    Semver,
}

pub(super) struct Requirement<'a> {
    dialect: Dialect,
    bounds: Vec<(Relation, Version<'a>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Relation {
    Equal,
    NotEqual,
    Ordered(Ordering),
    OrderedOrEqual(Ordering),
    /// `~>`: at least this, with only the last given number free to grow.
    Compatible,
}

/// The first match wins, so a longer operator must come before its prefix.
const RELATIONS: [(&str, Relation); 8] = [
    ("~>", Relation::Compatible),
    (">=", Relation::OrderedOrEqual(Ordering::Greater)),
    ("<=", Relation::OrderedOrEqual(Ordering::Less)),
    ("!=", Relation::NotEqual),
    (">", Relation::Ordered(Ordering::Greater)),
    ("<", Relation::Ordered(Ordering::Less)),
    ("=", Relation::Equal),
    ("", Relation::Equal),
];

struct Version<'a> {
    numbers: Vec<u64>,
    pre_release: Option<&'a str>,
}

impl<'a> Requirement<'a> {
    pub(super) fn parse(text: &'a str, dialect: Dialect) -> Option<Self> {
        let bound = |text: &'a str| {
            let (relation, rest) = RELATIONS
                .iter()
                .find_map(|(operator, relation)| Some((*relation, text.trim().strip_prefix(operator)?)))?;
            let allowed = relation != Relation::Compatible || dialect == Dialect::Version;
            Some((relation, Version::parse(rest).filter(|_| allowed)?))
        };
        Some(Self { dialect, bounds: text.split(',').map(bound).collect::<Option<_>>()? })
    }

    pub(super) fn is_met_by(&self, version: &str) -> bool {
        Version::parse(version)
            .is_some_and(|version| self.bounds.iter().all(|(relation, bound)| self.holds(&version, *relation, bound)))
    }

    fn holds(&self, version: &Version<'_>, relation: Relation, bound: &Version<'_>) -> bool {
        let order = version.order(bound);
        let names_this_pre_release = bound.pre_release.is_some() && version.order_of_numbers(bound).is_eq();
        let in_range = self.dialect == Dialect::Semver || version.pre_release.is_none() || names_this_pre_release;
        match relation {
            Relation::Equal => order.is_eq(),
            Relation::NotEqual => order.is_ne(),
            Relation::Ordered(wanted) => in_range && order == wanted,
            Relation::OrderedOrEqual(wanted) => in_range && order != wanted.reverse(),
            Relation::Compatible => {
                let same_line = (0..bound.numbers.len() - 1).all(|at| version.number(at) == bound.number(at));
                in_range && order.is_ge() && same_line && version.pre_release.is_some() == bound.pre_release.is_some()
            }
        }
    }
}

impl<'a> Version<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let text = text.trim();
        let text = text.strip_prefix('v').unwrap_or(text).split('+').next()?;
        let (numbers, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let numbers = numbers.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?;
        let pre_release = Some(rest.strip_prefix('-').unwrap_or(rest)).filter(|rest| !rest.is_empty());
        let well_formed = rest.chars().all(|c| c.is_ascii_alphanumeric() || "-.~_".contains(c));
        well_formed.then_some(Self { numbers, pre_release })
    }

    fn number(&self, position: usize) -> u64 {
        self.numbers.get(position).copied().unwrap_or(0)
    }

    fn order_of_numbers(&self, other: &Self) -> Ordering {
        let positions = 0..self.numbers.len().max(other.numbers.len());
        positions.clone().map(|at| self.number(at)).cmp(positions.map(|at| other.number(at)))
    }

    fn order(&self, other: &Self) -> Ordering {
        // `Ok` sorts before `Err`, as numeric identifiers do before the others.
        let identifiers = |text: &'a str| text.split('.').map(|part| part.parse::<u64>().map_err(|_| part));
        self.order_of_numbers(other).then_with(|| match (self.pre_release, other.pre_release) {
            (Some(left), Some(right)) => identifiers(left).cmp(identifiers(right)),
            (left, right) => left.is_none().cmp(&right.is_none()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_dialect_accepts_the_versions_that_it_should() {
        for (requirement, version, as_version, as_semver) in [
            (">= 1.2, < 2", "1.10.0", true, Some(true)),
            (">= 1.2, < 2", "2.0.0", false, Some(false)),
            ("1.2", "v1.2.0+build", true, Some(true)),
            (">= 1.0", "1.6.0-beta", false, Some(true)),
            ("> 1.6.0-beta.2", "1.6.0-beta.10", true, Some(true)),
            ("< 1.6.0", "1.6.0-rc1", false, Some(true)),
            ("~> 1.2", "1.9.1", true, None),
            ("~> 1.2", "2.0", false, None),
            ("~> 1.2.3", "1.3.0", false, None),
            ("!= 1", "unknown", false, Some(false)),
        ] {
            let is_met_by =
                |dialect| Requirement::parse(requirement, dialect).map(|requirement| requirement.is_met_by(version));
            assert_eq!(is_met_by(Dialect::Version), Some(as_version), "{version} {requirement}");
            assert_eq!(is_met_by(Dialect::Semver), as_semver, "{version} {requirement}");
        }
    }
}
