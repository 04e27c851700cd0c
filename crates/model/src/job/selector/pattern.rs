//! Regular expressions, with the meaning that they have in Nomad.

use std::hash::{Hash, Hasher};

use regex::{Regex, RegexBuilder};

use super::RuleError;

/// The most memory that one compiled regular expression may take.
const MAX_COMPILED_BYTES: usize = 1 << 20;

/// A regular expression, equal to another with the same text.
#[derive(Debug, Clone)]
pub struct Pattern {
    text: String,
    regex: Regex,
}

impl Pattern {
    pub(super) fn new(text: String) -> Result<Self, RuleError> {
        let regex = RegexBuilder::new(&with_ascii_classes(&text)).size_limit(MAX_COMPILED_BYTES).build();
        let regex = regex.map_err(|error| {
            // The lines before the last draw the pattern again.
            RuleError::BadPattern(error.to_string().lines().last().unwrap_or("").trim_start_matches("error: ").into())
        })?;
        Ok(Self { text, regex })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub(super) fn is_match(&self, value: &str) -> bool {
        self.regex.is_match(value)
    }
}

/// In RE2 `\w`, `\d` and `\s` are ASCII. Here they would span Unicode, and `\w{1,63}` alone would take megabytes.
fn with_ascii_classes(pattern: &str) -> String {
    let mut rewritten = String::with_capacity(pattern.len());
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        let escaped = if character == '\\' { characters.next() } else { None };
        match escaped {
            Some('w') => rewritten.push_str("[[:word:]]"),
            Some('W') => rewritten.push_str("[[:^word:]]"),
            Some('d') => rewritten.push_str("[[:digit:]]"),
            Some('D') => rewritten.push_str("[[:^digit:]]"),
            Some('s') => rewritten.push_str("[[:space:]]"),
            Some('S') => rewritten.push_str("[[:^space:]]"),
            _ => rewritten.extend([character].into_iter().chain(escaped)),
        }
    }
    rewritten
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Pattern {}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_ascii_inside_and_outside_brackets() {
        let matches = |pattern: &str, value| Pattern::new(pattern.into()).unwrap().is_match(value);
        assert!(matches(r"^[\w-]{1,63}\.\d+\S$", "web-1.22\u{e9}"));
        assert!(matches(r"^\\w[^\d]$", r"\wx"));
        assert!(!matches(r"\w|\d", "\u{e9}\u{663}"));
    }
}
