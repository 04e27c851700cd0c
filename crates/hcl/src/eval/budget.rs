//! The limits on what a file may expand to, and the ways that evaluation fails.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::{Diagnostic, NESTING_MAX, Node, Span, Value};

/// The most bytes that evaluating one file may produce, discarded values included. This bounds time as well as memory.
pub const EXPANSION_BYTES_MAX: usize = 128 << 20;

/// The most time for all of a file's regular expression searches.
const SEARCH_TIME_MAX: Duration = Duration::from_secs(5);

/// The cost in bytes of one value or one evaluation step, apart from its text.
pub(crate) const NODE_BYTES: usize = 64;

/// Reading a value costs this many times less than making it.
const READS_PER_WRITE: usize = 16;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Why an expression has no value.
pub(crate) enum Failure {
    /// A value did not suit its use. `try` and `can` recover from this.
    Recoverable(Diagnostic),
    /// The expression is wrong whatever the values are, or a limit is reached. Nothing recovers from this.
    Fatal(Diagnostic),
    /// The failure follows from an error that is already reported.
    Reported,
}

impl From<Diagnostic> for Failure {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::Recoverable(diagnostic)
    }
}

/// What one file may still spend on evaluation.
pub(crate) struct Budget {
    /// The bytes left; `None` once the budget has run out.
    left: Cell<Option<usize>>,
    searched: Cell<Duration>,
}

impl Budget {
    pub(crate) fn new() -> Self {
        Self { left: Cell::new(Some(EXPANSION_BYTES_MAX)), searched: Cell::default() }
    }

    pub(crate) fn spend(&self, bytes: usize, span: Span) -> Result<()> {
        let left = self.left.get().ok_or(Failure::Reported)?.checked_sub(bytes);
        self.left.set(left);
        left.map(drop).ok_or_else(|| {
            let message = format!("the file expands to more than the limit of {} MiB", EXPANSION_BYTES_MAX >> 20);
            Failure::Fatal(Diagnostic::error(span, message).help("make the loops or the repeated text smaller"))
        })
    }

    /// Runs one search and charges its time. A search may scan to the end of its text for each match, and only its
    /// duration shows that.
    pub(crate) fn search<T>(&self, span: Span, search: impl FnOnce() -> T) -> Result<T> {
        let began = Instant::now();
        let found = search();
        self.searched.update(|searched| searched + began.elapsed());
        if self.searched.get() <= SEARCH_TIME_MAX {
            return Ok(found);
        }
        self.left.set(None);
        let message = format!("the file's regular expressions take longer than the limit of {SEARCH_TIME_MAX:?}");
        Err(Failure::Fatal(Diagnostic::error(span, message).help("search less text, or with a simpler pattern")))
    }

    pub(crate) fn spend_on_making(&self, node: &Node, span: Span) -> Result<()> {
        self.spend(size(node, span)?, span)
    }

    pub(crate) fn spend_on_reading(&self, node: &Node, span: Span) -> Result<()> {
        self.spend(size(node, span)? / READS_PER_WRITE, span)
    }
}

/// The cost of a value. Every copy is measured here, so this also enforces the limit on nesting.
pub(crate) fn size(node: &Node, span: Span) -> Result<usize> {
    size_within(node, NESTING_MAX).ok_or_else(|| {
        Failure::Fatal(Diagnostic::error(span, format!("this value nests more than {NESTING_MAX} deep")))
    })
}

fn size_within(node: &Node, depth: usize) -> Option<usize> {
    let inner = |node| size_within(node, depth.checked_sub(1)?);
    let contents = match &node.value {
        Value::String(text) => text.0.len(),
        Value::List(items) => items.iter().map(inner).sum::<Option<usize>>()?,
        Value::Object(attributes) => attributes
            .iter()
            .map(|attribute| Some(NODE_BYTES + attribute.name.text.len() + inner(&attribute.value)?))
            .sum::<Option<usize>>()?,
        _ => 0,
    };
    Some(NODE_BYTES + contents)
}
