//! Strings that remember which `${` were written `$${`.

use std::cmp::Ordering;

/// Stands for the `$` of an escaped `${`, so that the escape survives joining, splitting and formatting.
/// Unicode reserves this noncharacter for a program's internal use, and input that holds it is refused.
pub(crate) const ESCAPED_DOLLAR: char = '\u{fdd0}';

/// A string whose `${...}` may be live, to be filled in at run time, or escaped.
#[derive(Clone, Debug, Default)]
pub struct Text(pub(crate) String);

impl Text {
    /// The text with each `$${` undone, for a field that nothing fills in later.
    pub fn plain(&self) -> String {
        self.0.replace(ESCAPED_DOLLAR, "$")
    }

    /// The text with each `$${` kept, for a field that is filled in at run time.
    pub fn for_run_time(&self) -> String {
        self.0.replace(&format!("{ESCAPED_DOLLAR}{{"), "$${").replace(ESCAPED_DOLLAR, "$")
    }

    pub(crate) fn has_escapes(&self) -> bool {
        self.0.contains(ESCAPED_DOLLAR)
    }

    fn characters(&self) -> impl Iterator<Item = char> {
        self.0.chars().map(|c| if c == ESCAPED_DOLLAR { '$' } else { c })
    }
}

impl Ord for Text {
    fn cmp(&self, other: &Self) -> Ordering {
        self.characters().cmp(other.characters())
    }
}

impl PartialOrd for Text {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Text {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Text {}
