//! Text whose `${...}` has been filled in.

use std::fmt;

/// It may hold a secret, so it prints as it was written, and cannot be serialized. Only [`Self::expose`] and
/// [`Self::into_exposed`] give its value, which must then go into no message and no record.
#[derive(Clone, PartialEq, Eq)]
pub struct Filled {
    pub(super) written: String,
    pub(super) value: String,
}

impl Filled {
    /// A text with nothing to fill in.
    pub fn literal(text: &str) -> Self {
        Self { written: text.to_owned(), value: text.to_owned() }
    }

    pub fn expose(&self) -> &str {
        &self.value
    }

    pub fn into_exposed(self) -> String {
        self.value
    }
}

impl fmt::Display for Filled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.written, f)
    }
}

impl fmt::Debug for Filled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.written, f)
    }
}
