//! Regular expressions in Go's syntax, so that one means the same in a rule, a job file, a template and a filter.

pub use regex::Regex;
use regex::RegexBuilder;

/// Size limits in rising order, for a caller that charges each search by the size of the expression.
pub const SIZES: [usize; 5] = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];

/// Why a regular expression cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("it compiles to more than the limit of {} KiB", .0 >> 10)]
    TooLarge(usize),
}

/// Compiles `pattern`, and also returns the first of `sizes`, in bytes, that it fits in.
pub fn compile(pattern: &str, sizes: &[usize]) -> Result<(Regex, usize), Error> {
    let pattern = translate(pattern);
    for &size in sizes {
        match RegexBuilder::new(&pattern).size_limit(size).build() {
            Ok(regex) => return Ok((regex, size)),
            Err(regex::Error::CompiledTooBig(_)) => {}
            Err(error) => {
                // Keep only the last line: the ones before it quote the pattern.
                let error = error.to_string();
                return Err(Error::Invalid(error.lines().last().unwrap_or("").trim_start_matches("error: ").into()));
            }
        }
    }
    Err(Error::TooLarge(sizes.last().copied().unwrap_or_default()))
}

/// Rewrites a regular expression in Go's syntax so that it means the same to the `regex` crate.
fn translate(pattern: &str) -> String {
    let mut translated = String::new();
    let mut rest = pattern;
    let mut in_class = false;
    while let Some(first) = rest.chars().next() {
        let (length, replacement) = match first {
            '\\' => escape(rest),
            '[' if in_class => named_class(rest).map_or((1, Some(r"\[".into())), |length| (length, None)),
            '[' => {
                in_class = true;
                (["[^]", "[]", "["].iter().find(|start| rest.starts_with(*start)).map_or(1, |start| start.len()), None)
            }
            ']' => {
                in_class = false;
                (1, None)
            }
            '&' | '~' if in_class => (1, Some(format!(r"\{first}"))),
            '{' if !starts_with_count(rest) => (1, Some(r"\{".into())),
            _ => (first.len_utf8(), None),
        };
        translated += replacement.as_deref().unwrap_or(&rest[..length]);
        rest = &rest[length..];
    }
    translated
}

/// The length of the escape that `text` starts with, and what to write instead.
///
/// In Go `\w`, `\d` and `\s` are ASCII. In the `regex` crate they span Unicode, and `\w{1,63}` alone takes megabytes.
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

/// Whether `text` starts with `{2}`, `{2,}` or `{2,5}`. In Go any other brace is a literal.
fn starts_with_count(text: &str) -> bool {
    let rest = text[1..].strip_prefix(|c: char| c.is_ascii_digit());
    rest.is_some_and(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',').starts_with('}'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_ascii_inside_and_outside_brackets() {
        let matches = |pattern: &str, value| compile(pattern, &SIZES).unwrap().0.is_match(value);
        assert!(matches(r"^[\w-]{1,63}\.\d+\S$", "web-1.22\u{e9}"));
        assert!(matches(r"^\\w[^\d]$", r"\wx"));
        assert!(matches(r"^\${a}\<[[&&]$", "${a}<&"));
        assert!(!matches(r"\w|\d", "\u{e9}\u{663}"));
    }

    #[test]
    fn an_expression_gets_the_least_size_that_it_fits_in() {
        let size = |pattern| compile(pattern, &SIZES).map(|(_, size)| size);
        assert_eq!(size("a+"), Ok(SIZES[0]));
        assert!(size("[a-z]{999}").unwrap() > SIZES[1]);
        assert_eq!(size("((a{100}){100}){100}"), Err(Error::TooLarge(1 << 20)));
        assert_eq!(size("("), Err(Error::Invalid("unclosed group".into())));
    }
}
