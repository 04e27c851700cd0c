//! Reads the expressions of `match`, such as `"rank=pet" AND ("role=db" OR zone!=b)`.

use super::rule::{RuleError, operand};
use super::{Comparison, Operand, Selector};
use crate::job::Target;

/// How deep brackets and `NOT`s may nest.
const MAX_DEPTH: usize = 32;

/// The first match wins, so a longer operator must come before its prefix.
const OPERATORS: [(&str, Comparison); 7] = [
    ("!=", Comparison::NotEqual),
    ("<=", Comparison::LessOrEqual),
    (">=", Comparison::GreaterOrEqual),
    ("==", Comparison::Equal),
    ("=", Comparison::Equal),
    ("<", Comparison::Less),
    (">", Comparison::Greater),
];
const OPERATOR_CHARACTERS: [char; 5] = ['=', '!', '<', '>', '~'];

impl Selector {
    /// Parses terms joined by `NOT`, `AND` and `OR`, which bind in that order. A bare key names the node's meta.
    pub fn parse(expression: &str) -> Result<Self, RuleError> {
        let mut parser = Parser { rest: expression };
        let selector = parser.any(0)?;
        if parser.rest.trim().is_empty() { Ok(selector) } else { Err(parser.expected("AND, OR or the end")) }
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn any(&mut self, depth: usize) -> Result<Selector, RuleError> {
        self.joined("OR", Selector::Any, |parser| parser.joined("AND", Selector::All, |parser| parser.single(depth)))
    }

    fn joined(
        &mut self,
        keyword: &str,
        join: fn(Vec<Selector>) -> Selector,
        part: impl Fn(&mut Self) -> Result<Selector, RuleError>,
    ) -> Result<Selector, RuleError> {
        let mut parts = vec![part(self)?];
        while self.keyword(keyword) {
            parts.push(part(self)?);
        }
        Ok(<[Selector; 1]>::try_from(parts).map_or_else(join, |[only]| only))
    }

    fn single(&mut self, depth: usize) -> Result<Selector, RuleError> {
        if depth > MAX_DEPTH {
            return Err(RuleError::TooDeep(MAX_DEPTH));
        }
        if self.keyword("NOT") {
            return Ok(Selector::Not(Box::new(self.single(depth + 1)?)));
        }
        if self.symbol("(") {
            let inner = self.any(depth + 1)?;
            return if self.symbol(")") { Ok(inner) } else { Err(self.expected("AND, OR or `)`")) };
        }
        match self.quoted()? {
            Some(term) => Parser { rest: term }.term(|inner| Ok(inner.take_until(|_| false).trim_end())),
            None => self.term(Self::bare_value),
        }
    }

    fn term(&mut self, value: fn(&mut Self) -> Result<&'a str, RuleError>) -> Result<Selector, RuleError> {
        let key = self.take_until(|c| ends_word(c) || OPERATOR_CHARACTERS.contains(&c));
        if key.is_empty() {
            return Err(self.expected("a term such as key=value"));
        }
        let operator = OPERATORS.into_iter().find(|(operator, _)| self.symbol(operator));
        let (_, comparison) = operator.ok_or_else(|| self.expected("one of =, !=, <, <=, > and >="))?;
        if self.rest.trim().is_empty() || self.rest.starts_with(OPERATOR_CHARACTERS) {
            return Err(self.expected("a value"));
        }
        let left = match operand(key)? {
            Operand::Text(key) => Operand::Fact(Target::named(&key).unwrap_or(Ok(Target::Meta(key)))?),
            fact => fact,
        };
        Ok(Selector::Compare(left, comparison, operand(value(self)?)?))
    }

    fn bare_value(&mut self) -> Result<&'a str, RuleError> {
        if let Some(quoted) = self.quoted()? {
            return Ok(quoted);
        }
        let missing = self.expected("a value");
        Some(self.take_until(ends_word)).filter(|value| !["", "AND", "OR", "NOT"].contains(value)).ok_or(missing)
    }

    fn quoted(&mut self) -> Result<Option<&'a str>, RuleError> {
        let Some(quote) = ["\"", "'"].into_iter().find(|quote| self.symbol(quote)) else { return Ok(None) };
        let (inside, rest) = self.rest.split_once(quote).ok_or_else(|| self.expected("a text with a closing quote"))?;
        self.rest = rest;
        Ok(Some(inside))
    }

    /// Consumes `keyword` if it comes next as a whole word.
    fn keyword(&mut self, keyword: &str) -> bool {
        let after = self.rest.trim_start().strip_prefix(keyword);
        let Some(after) = after.filter(|after| after.chars().next().is_none_or(ends_word)) else { return false };
        self.rest = after;
        true
    }

    /// Consumes `symbol` if it comes next.
    fn symbol(&mut self, symbol: &str) -> bool {
        let Some(after) = self.rest.trim_start().strip_prefix(symbol) else { return false };
        self.rest = after;
        true
    }

    fn take_until(&mut self, ends: impl Fn(char) -> bool) -> &'a str {
        let text = self.rest.trim_start();
        let (taken, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
        self.rest = rest;
        taken
    }

    fn expected(&self, expected: &'static str) -> RuleError {
        let found = match self.rest.trim_start() {
            "" => "the end".to_owned(),
            rest => format!("{:?}", rest.chars().take(20).collect::<String>()),
        };
        RuleError::Expression { expected, found }
    }
}

fn ends_word(c: char) -> bool {
    c.is_whitespace() || "()\"'".contains(c)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::target::Facts;

    #[test]
    fn not_binds_before_and_before_or() {
        let selector = Selector::parse(r#"a=1 OR NOT "b = two words" AND (attr.c>=3 OR node.class != 'x y')"#).unwrap();
        assert_eq!(
            selector.to_string(),
            r#"${meta.a} = 1 OR (NOT ${meta.b} = "two words" AND (${attr.c} >= 3 OR ${node.class} != "x y"))"#
        );
        assert_eq!(selector.targets().len(), 4);
    }

    #[test]
    fn a_node_without_the_key_passes_only_not_equal() {
        let node = Facts(&[("meta.NOTE", "x")]);
        let passes = |expression| Selector::parse(expression).unwrap().matches(&node);
        assert!(passes("zone!=b") && passes("NOTE=x"));
        assert!(!["zone=b", "zone<b", "zone<=b", "zone>b", "zone>=b"].into_iter().any(passes));
    }

    #[test]
    fn no_part_of_an_expression_is_dropped() {
        let deep = "(".repeat(10_000);
        for text in ["", "a", "a=", "a=1 b=2", "a=1 and b=2", "(a=1", "a=1)", "a=>1", "a= AND b=2", "\"a=1", &deep] {
            assert!(Selector::parse(text).is_err(), "{text}");
        }
        assert!(matches!(Selector::parse("node.clas=a"), Err(RuleError::UnknownFact(_))));
    }
}
