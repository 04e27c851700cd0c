//! Regular expressions, with the meaning that they have in Nomad.

use std::hash::{Hash, Hasher};

use regex::{Regex, RegexBuilder};

use super::RuleError;

/// The memory that most compiled regular expressions fit in.
const USUAL_COMPILED_BYTES: usize = 16 << 10;

/// A regular expression, equal to another with the same text.
#[derive(Debug, Clone)]
pub struct Pattern {
    text: String,
    regex: Regex,
    /// It takes no more memory than this.
    pub(in crate::job) bytes: usize,
}

impl Pattern {
    pub(in crate::job) const MAX_BYTES: usize = 1 << 20;

    pub(super) fn new(text: String) -> Result<Self, RuleError> {
        let respelt = Self::respell(&text);
        let within = |bytes| RegexBuilder::new(&respelt).size_limit(bytes).build().map(|regex| (regex, bytes));
        let (regex, bytes) = within(USUAL_COMPILED_BYTES).or_else(|_| within(Self::MAX_BYTES)).map_err(|error| {
            // The lines before the last draw the pattern again.
            RuleError::BadPattern(error.to_string().lines().last().unwrap_or("").trim_start_matches("error: ").into())
        })?;
        Ok(Self { text, regex, bytes })
    }

    /// Writes one of Go's regular expressions so that it means the same to the `regex` crate.
    pub fn respell(pattern: &str) -> String {
        let (mut respelt, mut rest, mut in_class) = (String::new(), pattern, false);
        while let Some(first) = rest.chars().next() {
            let (length, replacement) = match first {
                '\\' => escape(rest),
                '[' if in_class => named_class(rest).map_or((1, Some(r"\[".into())), |length| (length, None)),
                '[' => {
                    in_class = true;
                    (["[^]", "[]", "["].iter().find(|start| rest.starts_with(*start)).map_or(1, |it| it.len()), None)
                }
                ']' => {
                    in_class = false;
                    (1, None)
                }
                '&' | '~' if in_class => (1, Some(format!(r"\{first}"))),
                '{' if !starts_with_count(rest) => (1, Some(r"\{".into())),
                _ => (first.len_utf8(), None),
            };
            respelt += replacement.as_deref().unwrap_or(&rest[..length]);
            rest = &rest[length..];
        }
        respelt
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub(super) fn is_match(&self, value: &str) -> bool {
        self.regex.is_match(value)
    }
}

/// The length of the escape that `text` starts with, and what to write instead.
///
/// In Go `\w` and its kin are ASCII. Here they would span Unicode, and `\w{1,63}` alone would take megabytes.
fn escape(text: &str) -> (usize, Option<String>) {
    let Some(escaped) = text[1..].chars().next() else { return (1, None) };
    let replacement = match escaped {
        'w' => "[[:word:]]",
        'W' => "[[:^word:]]",
        'd' => "[[:digit:]]",
        'D' => "[[:^digit:]]",
        's' => "[[:space:]]",
        'S' => "[[:^space:]]",
        'b' => r"(?-u:\b)",
        '<' => "<",
        '>' => ">",
        'Q' => {
            let end = text.find(r"\E");
            let literal = &text[2..end.unwrap_or(text.len())];
            return (end.map_or(text.len(), |end| end + 2), Some(regex::escape(literal)));
        }
        'p' | 'P' | 'x' if text[2..].starts_with('{') => {
            return (text.find('}').map_or(text.len(), |end| end + 1), None);
        }
        _ => return (1 + escaped.len_utf8(), None),
    };
    (2, Some(replacement.into()))
}

/// The length of the `[:alpha:]` or the like that `text` starts with.
fn named_class(text: &str) -> Option<usize> {
    let rest = text.strip_prefix("[:")?.trim_start_matches(|c: char| c == '^' || c.is_ascii_lowercase());
    Some(text.len() - rest.strip_prefix(":]")?.len())
}

/// Any brace that does not open `{2}`, `{2,}` or `{2,5}` stands for itself.
fn starts_with_count(text: &str) -> bool {
    let rest = text[1..].strip_prefix(|c: char| c.is_ascii_digit());
    rest.is_some_and(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',').starts_with('}'))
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
        assert!(matches(r"^\${a}\<[[&&]$", "${a}<&"));
        assert!(!matches(r"\w|\d", "\u{e9}\u{663}"));
    }
}
