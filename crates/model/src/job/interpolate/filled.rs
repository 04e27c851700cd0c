//! Text whose `${...}` has been filled in.

use std::fmt;

use super::Error;

/// A filled-in text may hold a secret, so it prints as it was written, and cannot be serialized. Only [`Self::expose`] and
/// [`Self::into_exposed`] give its value, which must then go into no message and no record.
#[derive(Clone, PartialEq, Eq)]
pub struct Filled {
    pub(super) written: String,
    pub(super) value: String,
    /// The first plain name that was left as it is written, because nothing sets it.
    pub(super) unset: Option<String>,
}

impl Filled {
    /// A text with nothing to fill in.
    pub fn literal(text: &str) -> Self {
        Self { written: text.to_owned(), value: text.to_owned(), unset: None }
    }

    /// Fails if a plain name was left unfilled. For a text that no shell reads, such as a path or a user.
    pub fn strict(self) -> Result<Self, Error> {
        match self.unset {
            Some(name) => Err(Error::Unset(name)),
            None => Ok(self),
        }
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
