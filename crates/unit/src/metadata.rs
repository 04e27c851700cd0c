//! `MachineMetadata`: lists of pairs, and expressions. Both become the expressions of `match` constraints.

use drover_model::job::{Selector, Target};

use crate::UnitName;
use crate::placement::expand;

const KEYWORDS: [&str; 3] = ["AND", "OR", "NOT"];
/// Longer signs come before their prefixes.
const SIGNS: [&str; 7] = ["!=", "<=", ">=", "==", "=", "<", ">"];
const SIGN_CHARACTERS: [char; 3] = ['=', '<', '>'];
const QUOTES: [char; 2] = ['"', '\''];

/// Clauses that must all hold.
#[derive(Debug, Clone, Default)]
pub(crate) struct Metadata(Vec<Clause>);

#[derive(Debug, Clone)]
struct Clause {
    line: u32,
    /// The key that more values may be added for.
    key: Option<String>,
    /// Any one of these is enough.
    choices: Vec<String>,
}

struct Pair<'a> {
    key: &'a str,
    sign: &'static str,
    value: &'a str,
}

impl Metadata {
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|clause| clause.choices.len()).sum()
    }

    pub(crate) fn expressions(&self) -> impl Iterator<Item = (u32, String)> {
        self.0.iter().map(|clause| (clause.line, clause.choices.join(" OR ")))
    }

    pub(crate) fn add(&mut self, value: &str, name: &UnitName, line: u32) -> Result<(), String> {
        let words = words(value);
        if words.iter().any(|word| word.starts_with(['#', ';'])) {
            return Err("a comment needs a line of its own; a value with such a word needs quotes".into());
        }
        if words.iter().any(|word| word.starts_with('(') || word.split(['(', ')']).any(|part| KEYWORDS.contains(&part)))
        {
            let expression = expand(value, name)?;
            Selector::parse(&expression).map_err(|error| error.to_string())?;
            self.0.push(Clause { line, key: None, choices: vec![expression] });
            return Ok(());
        }
        let listed: Option<Vec<_>> = words.into_iter().map(Pair::read).collect();
        let pairs = listed.or_else(|| Pair::read_line(value).map(|pair| vec![pair])).ok_or_else(|| {
            format!("cannot tell what {value:?} asks for; write key=value, or several as \"a=1\" \"b=2\"")
        })?;
        pairs.into_iter().try_for_each(|pair| self.add_pair(&pair, name, line))
    }

    fn add_pair(&mut self, pair: &Pair<'_>, name: &UnitName, line: u32) -> Result<(), String> {
        let key = expand(pair.key, name)?;
        let term = term(&key, pair.sign, &expand(pair.value, name)?);
        Selector::parse(&term).map_err(|error| error.to_string())?;
        let key = (pair.sign == "=").then_some(key);
        match self.0.iter_mut().find(|clause| key.is_some() && clause.key == key) {
            Some(clause) => clause.choices.push(term),
            None => self.0.push(Clause { line, key, choices: vec![term] }),
        }
        Ok(())
    }
}

impl<'a> Pair<'a> {
    /// A line that is one pair, with spaces or commas in it. Only `=` takes them in a value without quotes: were
    /// `a!=1,2` meant as a list, it would let in the very machines that it names.
    fn read_line(line: &'a str) -> Option<Self> {
        let is_one_value = |value| !line.ends_with(value) || words(value).len() == 1;
        Self::read(line).filter(|pair| pair.sign == "=" || is_one_value(pair.value))
    }

    fn read(word: &'a str) -> Option<Self> {
        let word = unquoted(word);
        let signs = SIGNS.into_iter().filter_map(|sign| Some((word.find(sign)?, sign)));
        let (at, sign) = signs.min_by_key(|&(at, _)| at)?;
        let (key, written) = (word[..at].trim(), word[at + sign.len()..].trim());
        let value = unquoted(written);
        let is_clear = value != written || !(value.contains(SIGN_CHARACTERS) || value.contains('"'));
        let is_key = !key.is_empty() && !key.contains(|c: char| c.is_whitespace() || "\"'()!~".contains(c));
        (is_key && is_clear && !value.is_empty()).then_some(Self {
            key,
            sign: if sign == "==" { "=" } else { sign },
            value,
        })
    }
}

/// What is between the quotes, if one pair of them is around all of it.
fn unquoted(word: &str) -> &str {
    let inside = |quote| word.strip_prefix(quote)?.strip_suffix(quote).filter(|inside| !inside.contains(quote));
    QUOTES.into_iter().find_map(inside).unwrap_or(word)
}

/// Cuts at the spaces and commas that are outside quotes.
fn words(value: &str) -> Vec<&str> {
    let mut open = None;
    let separates = |c: char| {
        if QUOTES.contains(&c) && open.is_none_or(|quote| quote == c) {
            open = open.xor(Some(c));
        }
        open.is_none() && (c.is_whitespace() || c == ',')
    };
    value.split(separates).filter(|word| !word.is_empty()).collect()
}

/// A pair's key is always the node's meta, and its value always plain text.
fn term(key: &str, sign: &str, value: &str) -> String {
    let family = if Target::named(key).is_some() { "meta." } else { "" };
    let is_bare = value.chars().all(|c| c.is_alphanumeric() || "._-/:@".contains(c)) && !KEYWORDS.contains(&value);
    let quote = match () {
        () if is_bare => "",
        () if value.contains('"') => "'",
        () => "\"",
    };
    format!("{family}{key}{sign}{quote}{}{quote}", value.replace("${", "$${"))
}
