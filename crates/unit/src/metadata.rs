//! `MachineMetadata`: lists of pairs, and expressions. Both become the expressions of `match` constraints.

use drover_model::job::{Selector, Target};

use crate::UnitName;
use crate::error::BadCondition;
use crate::name::expand_specifiers;

const KEYWORDS: [&str; 3] = ["AND", "OR", "NOT"];
/// The first match wins, so a longer operator must come before its prefix.
const OPERATORS: [&str; 7] = ["!=", "<=", ">=", "==", "=", "<", ">"];
const OPERATOR_CHARACTERS: [char; 3] = ['=', '<', '>'];
const QUOTES: [char; 2] = ['"', '\''];

/// Clauses that must all hold.
#[derive(Debug, Clone, Default)]
pub(crate) struct Metadata(Vec<Clause>);

#[derive(Debug, Clone)]
struct Clause {
    line: u32,
    /// The key of a `key=value` clause, to which later values of the same key are added.
    key: Option<String>,
    /// The clause holds if any of these expressions does.
    alternatives: Vec<String>,
}

struct Pair<'a> {
    key: &'a str,
    operator: &'static str,
    value: &'a str,
}

impl Metadata {
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|clause| clause.alternatives.len()).sum()
    }

    pub(crate) fn expressions(&self) -> impl Iterator<Item = (u32, String)> {
        self.0.iter().map(|clause| (clause.line, clause.alternatives.join(" OR ")))
    }

    /// Adds the value of one `MachineMetadata=` line.
    pub(crate) fn add(&mut self, value: &str, name: &UnitName, line: u32) -> Result<(), BadCondition> {
        let words = words(value);
        if words.iter().any(|word| word.starts_with(['#', ';'])) {
            return Err(BadCondition::TrailingComment);
        }
        let has_expression_syntax =
            |word: &&str| word.starts_with('(') || word.split(['(', ')']).any(|part| KEYWORDS.contains(&part));
        if words.iter().any(has_expression_syntax) {
            let expression = expand_specifiers(value, name)?;
            Selector::parse(&expression)?;
            self.0.push(Clause { line, key: None, alternatives: vec![expression] });
            return Ok(());
        }
        let listed: Option<Vec<_>> = words.into_iter().map(Pair::read).collect();
        let pairs = listed.or_else(|| Pair::read_line(value).map(|pair| vec![pair]));
        let pairs = pairs.ok_or_else(|| BadCondition::UnclearMetadata(value.to_owned()))?;
        pairs.into_iter().try_for_each(|pair| self.add_pair(&pair, name, line))
    }

    fn add_pair(&mut self, pair: &Pair<'_>, name: &UnitName, line: u32) -> Result<(), BadCondition> {
        let key = expand_specifiers(pair.key, name)?;
        let term = term(&key, pair.operator, &expand_specifiers(pair.value, name)?);
        Selector::parse(&term)?;
        let key = (pair.operator == "=").then_some(key);
        match self.0.iter_mut().find(|clause| key.is_some() && clause.key == key) {
            Some(clause) => clause.alternatives.push(term),
            None => self.0.push(Clause { line, key, alternatives: vec![term] }),
        }
        Ok(())
    }
}

impl<'a> Pair<'a> {
    /// Reads a whole line as one pair whose value has spaces or commas. Only `=` allows that without quotes: if
    /// `a!=1,2` was meant as a list, reading it as one value would admit the very machines that it names.
    fn read_line(line: &'a str) -> Option<Self> {
        let is_one_value = |value| !line.ends_with(value) || words(value).len() == 1;
        Self::read(line).filter(|pair| pair.operator == "=" || is_one_value(pair.value))
    }

    fn read(word: &'a str) -> Option<Self> {
        let word = unquoted(word);
        let operators = OPERATORS.into_iter().filter_map(|operator| Some((word.find(operator)?, operator)));
        let (at, operator) = operators.min_by_key(|&(at, _)| at)?;
        let key = word[..at].trim();
        let written = word[at + operator.len()..].trim();
        let value = unquoted(written);
        let is_clear = value != written || !(value.contains(OPERATOR_CHARACTERS) || value.contains('"'));
        let is_key = !key.is_empty() && !key.contains(|c: char| c.is_whitespace() || "\"'()!~".contains(c));
        (is_key && is_clear && !value.is_empty()).then_some(Self {
            key,
            operator: if operator == "==" { "=" } else { operator },
            value,
        })
    }
}

/// The text between the quotes, if one pair of them encloses the whole word.
fn unquoted(word: &str) -> &str {
    let inside = |quote| word.strip_prefix(quote)?.strip_suffix(quote).filter(|inside| !inside.contains(quote));
    QUOTES.into_iter().find_map(inside).unwrap_or(word)
}

/// Splits at the spaces and commas that are outside quotes.
fn words(value: &str) -> Vec<&str> {
    let mut open = None;
    let separates = |c: char| {
        if QUOTES.contains(&c) && open.is_none_or(|quote| quote == c) {
            open = open.xor(Some(c));
        }
        let is_separator = c.is_whitespace() || c == ',';
        is_separator && open.is_none()
    };
    value.split(separates).filter(|word| !word.is_empty()).collect()
}

/// Writes a pair as a term of an expression, so that the key names the node's meta and the value is plain text.
fn term(key: &str, operator: &str, value: &str) -> String {
    let family = if Target::named(key).is_some() { "meta." } else { "" };
    let is_bare = value.chars().all(|c| c.is_alphanumeric() || "._-/:@".contains(c)) && !KEYWORDS.contains(&value);
    let quote = if is_bare {
        ""
    } else if value.contains('"') {
        "'"
    } else {
        "\""
    };
    format!("{family}{key}{operator}{quote}{}{quote}", value.replace("${", "$${"))
}
