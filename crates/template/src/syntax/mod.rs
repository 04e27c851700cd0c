//! A template's text to its tree.

mod lex;
mod parse;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use self::parse::parse;
use crate::Error;
use crate::functions::Function;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Position {
    pub line: u32,
    pub column: u32,
}

impl Position {
    pub(crate) fn error(self, message: impl ToString) -> Error {
        const CHARS_MAX: usize = 500;

        Error { line: self.line, column: self.column, message: message.to_string().chars().take(CHARS_MAX).collect() }
    }
}

pub(crate) struct Tree {
    pub body: Vec<Node>,
    pub defined: BTreeMap<String, Vec<Node>>,
    pub functions: BTreeSet<String>,
}

pub(crate) struct Node {
    pub at: Position,
    pub kind: Kind,
}

impl Node {
    /// The name in `{{ env "NAME" }}`, if that is all that the node is.
    pub(crate) fn printed_variable(&self) -> Option<&str> {
        let Kind::Action(Pipeline { targets, commands, .. }) = &self.kind else { return None };
        let ([], [Command { head, arguments }]) = (&targets[..], &commands[..]) else { return None };
        match (&head.term, &arguments[..]) {
            (Term::Function(function), [Operand { term: Term::Literal(Literal::Bytes(name)), .. }])
                if function.is_called("env") =>
            {
                str::from_utf8(name).ok()
            }
            _ => None,
        }
    }
}

pub(crate) enum Kind {
    Text(String),
    Action(Pipeline),
    /// `if` or `with`, and each `else if` or `else with` that follows.
    Choice {
        branches: Vec<Branch>,
        otherwise: Vec<Node>,
    },
    Range {
        over: Pipeline,
        body: Vec<Node>,
        otherwise: Vec<Node>,
    },
    Include {
        name: String,
        dot: Option<Pipeline>,
    },
    Break,
    Continue,
}

pub(crate) struct Branch {
    /// Whether the branch is a `with`.
    pub sets_dot: bool,
    pub test: Pipeline,
    pub body: Vec<Node>,
}

pub(crate) struct Pipeline {
    /// The variables that the pipeline's value is assigned to.
    pub targets: Vec<String>,
    /// Whether the assignment is `:=` and not `=`.
    pub declares: bool,
    pub commands: Vec<Command>,
}

pub(crate) struct Command {
    pub head: Operand,
    pub arguments: Vec<Operand>,
}

pub(crate) struct Operand {
    pub at: Position,
    pub term: Term,
    /// The `.Field`s that follow the term.
    pub fields: Vec<String>,
}

pub(crate) enum Term {
    Literal(Literal),
    Dot,
    Variable(String),
    Function(&'static Function),
    Group(Pipeline),
}

#[derive(Clone, PartialEq)]
pub(crate) enum Literal {
    Nil,
    Bool(bool),
    Int(i128),
    Float(f64),
    Bytes(Vec<u8>),
}
