//! Names with wildcards.

use std::fmt;
use std::str::Chars;

use serde::{Deserialize, Serialize};

/// A name in which `*` stands for any text, `?` for any one character, and `[a-c]` or `[^a-c]` for one of a class.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Glob(String);

impl Glob {
    pub fn new(pattern: &str) -> Self {
        Self(pattern.to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the pattern matches the whole of `name`.
    pub fn matches(&self, name: &str) -> bool {
        let mut pattern = self.0.chars();
        let mut name = name.chars();
        // Only the latest star ever needs to take more text, so one backtracking point is enough.
        let mut last_star = None;
        loop {
            let before = name.clone();
            match (pattern.next(), name.next()) {
                (None, None) => return true,
                (Some('*'), _) => {
                    name = before;
                    last_star = Some((pattern.clone(), name.clone()));
                }
                (Some(wanted), Some(found)) if matches_char(wanted, &mut pattern, found) => {}
                _ => {
                    let Some((after_star, taken)) = &mut last_star else { return false };
                    if taken.next().is_none() {
                        return false;
                    }
                    pattern = after_star.clone();
                    name = taken.clone();
                }
            }
        }
    }
}

/// Whether the pattern element that begins with `first` matches `found`. A `[` that is never closed is a literal.
fn matches_char(first: char, rest: &mut Chars<'_>, found: char) -> bool {
    let Some((class, after)) = (first == '[').then(|| rest.as_str().split_once(']')).flatten() else {
        return first == '?' || first == found;
    };
    *rest = after.chars();
    let negated = class.starts_with(['^', '!']);
    let mut members = class[usize::from(negated)..].chars();
    while let Some(low) = members.next() {
        let is_range = members.as_str().len() > 1 && members.as_str().starts_with('-');
        let high = if is_range { members.nth(1).unwrap_or(low) } else { low };
        if (low..=high).contains(&found) {
            return !negated;
        }
    }
    negated
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_matches_one_of_its_characters() {
        let matching = |glob| {
            ["a1", "a5", "a-", "a", "a[", "ax1"]
                .into_iter()
                .filter(|name| Glob::new(glob).matches(name))
                .collect::<Vec<_>>()
        };
        assert_eq!(matching("a[1-3x-]"), ["a1", "a-"]);
        assert_eq!(matching("*[^1-3a]"), ["a5", "a-", "a["]);
        assert_eq!(matching("a["), ["a["]);
    }

    #[test]
    fn a_glob_matches_whole_names() {
        for (glob, name) in [("*", ""), ("dc*", "dc1"), ("a*b*c", "abbcbc"), ("w?b", "wéb"), ("db", "db")] {
            assert!(Glob::new(glob).matches(name), "{glob} {name}");
        }
        for (glob, name) in [("", "a"), ("db", "db2"), ("*a", "ab"), ("a?", "a"), ("a*b", "ba")] {
            assert!(!Glob::new(glob).matches(name), "{glob} {name}");
        }
    }
}
