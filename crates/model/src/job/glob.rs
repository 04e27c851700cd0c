//! Names with wildcards.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A name in which `*` stands for any text and `?` for any one character.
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

    pub fn matches(&self, name: &str) -> bool {
        let (mut pattern, mut name) = (self.0.chars(), name.chars());
        // Only the latest star need ever take more text, so one point to go back to is enough.
        let mut last_star = None;
        loop {
            let before = name.clone();
            match (pattern.next(), name.next()) {
                (None, None) => return true,
                (Some('*'), _) => {
                    name = before;
                    last_star = Some((pattern.clone(), name.clone()));
                }
                (Some(wanted), Some(found)) if wanted == '?' || wanted == found => {}
                _ => {
                    let Some((after_star, taken)) = &mut last_star else { return false };
                    if taken.next().is_none() {
                        return false;
                    }
                    (pattern, name) = (after_star.clone(), taken.clone());
                }
            }
        }
    }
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
    fn a_glob_matches_whole_names() {
        for (glob, name) in [("*", ""), ("dc*", "dc1"), ("a*b*c", "abbcbc"), ("w?b", "wéb"), ("db", "db")] {
            assert!(Glob::new(glob).matches(name), "{glob} {name}");
        }
        for (glob, name) in [("", "a"), ("db", "db2"), ("*a", "ab"), ("a?", "a"), ("a*b", "ba")] {
            assert!(!Glob::new(glob).matches(name), "{glob} {name}");
        }
    }
}
