//! The reasons to refuse a unit file.

use std::fmt;

use drover_model::job::RuleError;

/// Why a unit is refused, and at which line.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct UnitError {
    /// `None` if no single line is at fault.
    pub line: Option<u32>,
    pub message: String,
}

impl UnitError {
    pub(crate) fn at(line: u32, message: impl fmt::Display) -> Self {
        Self { line: Some(line), message: message.to_string() }
    }

    pub(crate) fn overall(message: impl fmt::Display) -> Self {
        Self { line: None, message: message.to_string() }
    }
}

impl fmt::Display for UnitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&self.message)
    }
}

/// What is wrong with the characters of one line.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BadLine {
    #[error("the line is over the limit of {limit} bytes")]
    TooLong { limit: usize },
    #[error("the line holds {0:?}: save the file as UTF-8, with LF or CRLF")]
    ControlCharacter(char),
    #[error("the typographic quote {0} quotes nothing: replace it with a plain one, or put plain ones around it")]
    TypographicQuote(char),
}

/// What is wrong with an `[X-Fleet]` section. `PeerExcluded` and `Exclusive` have fleet's own wording, which scripts
/// may match on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BadPlacement {
    #[error("[{section}] has no key {name:?}; {advice}")]
    UnknownKey { section: String, name: String, advice: String },
    #[error("{name} would have no effect in [{section}]: put it under [X-Fleet]")]
    WrongSection { section: String, name: String },
    #[error("{key}: {error}")]
    Condition { key: String, error: BadCondition },
    #[error("the unit has more than the limit of {limit} conditions")]
    TooMany { limit: usize },
    #[error("unresolvable requirements: peer {peer:?} matches {kind} {glob:?}")]
    PeerExcluded { peer: String, kind: &'static str, glob: String },
    #[error("{0} cannot be used with {1}")]
    Exclusive(&'static str, &'static str),
}

/// What is wrong with the value of one condition.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BadCondition {
    #[error("no machine can meet an empty value")]
    Empty,
    #[error("expected true or false, not {0:?}")]
    NotABoolean(String),
    #[error("{0:?} is neither a machine's whole id nor its first 8 characters")]
    NotAMachineId(String),
    #[error("line {first_line} names another machine already")]
    SecondMachine { first_line: u32 },
    #[error("%i stands for nothing, since {0} is no instance")]
    NoInstance(String),
    #[error("%{0} is not filled in here: only %n, %N, %p and %i are")]
    UnknownSpecifier(char),
    #[error("{glob:?} can match no unit, because of the {character:?}")]
    BadCharacter { glob: String, character: char },
    #[error("{0:?} has a `[` that is not closed")]
    UnclosedClass(String),
    #[error("a comment needs a line of its own; a value with such a word needs quotes")]
    TrailingComment,
    #[error("cannot tell what {0:?} asks for; write key=value, or several as \"a=1\" \"b=2\"")]
    UnclearMetadata(String),
    #[error(transparent)]
    Expression(#[from] RuleError),
}
