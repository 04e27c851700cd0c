//! Regular expressions, with the meaning that they have in Nomad.

use std::hash::{Hash, Hasher};

use drover_regex::Regex;

use super::RuleError;

/// The memory that most compiled regular expressions fit in.
const USUAL_COMPILED_BYTES: usize = 16 << 10;

/// A regular expression, equal to another with the same text.
#[derive(Debug, Clone)]
pub struct Pattern {
    text: String,
    regex: Regex,
    /// An upper bound on the compiled expression's memory.
    pub(in crate::job) bytes: usize,
}

impl Pattern {
    pub(in crate::job) const MAX_BYTES: usize = 1 << 20;

    pub(super) fn new(text: String) -> Result<Self, RuleError> {
        let (regex, bytes) = drover_regex::compile(&text, &[USUAL_COMPILED_BYTES, Self::MAX_BYTES])
            .map_err(|error| RuleError::BadPattern(error.to_string()))?;
        Ok(Self { text, regex, bytes })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub(super) fn is_match(&self, value: &str) -> bool {
        self.regex.is_match(value)
    }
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
