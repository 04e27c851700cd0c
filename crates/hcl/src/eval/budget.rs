//! The limits on what a file may expand to, and the ways that evaluation fails.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::{Diagnostic, NESTING_MAX, Node, Span, Value};

/// All that evaluating one file may make, values thrown away included. It bounds time as well as memory.
pub const EXPANSION_BYTES_MAX: usize = 128 << 20;

/// For all of a file's searches with regular expressions.
const SEARCH_TIME_MAX: Duration = Duration::from_secs(5);

/// What a value or one step of evaluation counts for, apart from its text.
pub(crate) const NODE_BYTES: usize = 64;

/// Reading a value is counted at this fraction of making it.
const READS_PER_WRITE: usize = 16;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) enum Failure {
    /// A value did not suit its use; `try` and `can` get past this.
    Mistake(Diagnostic),
    /// Wrong whatever the values are.
    Certain(Diagnostic),
    /// Follows from a mistake that is already reported.
    Reported,
}

impl From<Diagnostic> for Failure {
    fn from(mistake: Diagnostic) -> Self {
        Self::Mistake(mistake)
    }
}

pub(crate) struct Budget {
    /// `None` once it has run out.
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
            Failure::Certain(Diagnostic::error(span, message).help("make the loops or the repeated text smaller"))
        })
    }

    /// A search may read to the end of its text for each match, and does not say so. Only its time shows that.
    pub(crate) fn search<T>(&self, span: Span, search: impl FnOnce() -> T) -> Result<T> {
        let began = Instant::now();
        let found = search();
        self.searched.update(|searched| searched + began.elapsed());
        if self.searched.get() <= SEARCH_TIME_MAX {
            return Ok(found);
        }
        self.left.set(None);
        let message = format!("the file's regular expressions take longer than the limit of {SEARCH_TIME_MAX:?}");
        Err(Failure::Certain(Diagnostic::error(span, message).help("search less text, or with a simpler pattern")))
    }

    pub(crate) fn spend_on_making(&self, node: &Node, span: Span) -> Result<()> {
        self.spend(size(node, span)?, span)
    }

    pub(crate) fn spend_on_reading(&self, node: &Node, span: Span) -> Result<()> {
        self.spend(size(node, span)? / READS_PER_WRITE, span)
    }
}

/// What a value counts for. Every copy is measured, so this is also where values are kept from nesting without end.
pub(crate) fn size(node: &Node, span: Span) -> Result<usize> {
    size_within(node, NESTING_MAX).ok_or_else(|| {
        Failure::Certain(Diagnostic::error(span, format!("this value nests more than {NESTING_MAX} deep")))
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
