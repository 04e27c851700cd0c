//! Parses text into a syntax tree, which `eval` then evaluates.

mod cursor;
mod expression;
pub(crate) mod json;
mod structure;
mod template;
pub(crate) mod tokens;

use crate::text::ESCAPED_DOLLAR;
use crate::{Diagnostic, FILE_BYTES_MAX, FileId, ForeignFormat, Name, Sources, Span, Value};
use cursor::Parser;

/// How deep blocks, brackets, templates and values may nest.
pub const NESTING_MAX: usize = 64;

type Result<T> = std::result::Result<T, Diagnostic>;

pub(crate) enum Item {
    Attribute { key: Expr, value: Expr },
    Block(Block),
}

pub(crate) struct Block {
    pub(crate) kind: Name,
    pub(crate) labels: Vec<Name>,
    pub(crate) items: Vec<Item>,
    pub(crate) span: Span,
}

pub(crate) struct Expr {
    pub(crate) kind: ExprKind,
    pub(crate) span: Span,
}

pub(crate) enum ExprKind {
    Literal(Value),
    Template(Vec<Part>),
    /// A string that is one `${...}` and nothing else, and so keeps the type of what is in it.
    Wrapped(Box<Interpolation>),
    Name(String),
    List(Vec<Expr>),
    Object(Vec<(Expr, Expr)>),
    Call {
        function: Name,
        arguments: Vec<Expr>,
        spread_last: bool,
    },
    Traversal(Box<Expr>, Vec<Step>),
    Not(Box<Expr>),
    Negate(Box<Expr>),
    /// Applied from left to right. Kept flat, so that a long sum does not make a deep tree.
    Operations(Box<Expr>, Vec<(Operator, Expr)>),
    Conditional(Box<[Expr; 3]>),
    For(Box<Comprehension>),
}

pub(crate) enum Step {
    Attribute(Name),
    Index(Expr),
    /// `[*]`, which applies every later step to each item, or `.*`, which applies only the attributes that follow it.
    Splat {
        attributes_only: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

/// `for key, value in collection`.
pub(crate) struct Loop {
    pub(crate) key: Option<String>,
    pub(crate) value: String,
    pub(crate) collection: Expr,
}

pub(crate) struct Comprehension {
    pub(crate) over: Loop,
    /// Present when the result is an object.
    pub(crate) key: Option<Expr>,
    pub(crate) value: Expr,
    pub(crate) grouped: bool,
    pub(crate) condition: Option<Expr>,
}

pub(crate) enum Part {
    Literal(String),
    Interpolation(Interpolation),
    /// Marks a `${` that opens no HCL expression. That is an error only if `root` turns out to be a loop variable.
    Foreign {
        root: String,
        diagnostic: Box<Diagnostic>,
    },
    If {
        condition: Expr,
        then: Vec<Part>,
        otherwise: Vec<Part>,
    },
    For {
        over: Loop,
        body: Vec<Part>,
    },
}

pub(crate) struct Interpolation {
    pub(crate) expression: Expr,
    /// The text between the braces, which is passed on unchanged if it is for run time.
    pub(crate) inner: Span,
}

/// The items of a file, or `None` if an error left its structure in doubt.
pub(crate) fn parse_file(sources: &Sources, file: FileId, diagnostics: &mut Vec<Diagnostic>) -> Option<Vec<Item>> {
    let mut parser = Parser::new(sources.text(file), file);
    let items = check_text(sources, file).and_then(|()| parser.file());
    if items.is_err()
        && let Some(foreign) = ForeignFormat::of_text(sources.text(file))
    {
        diagnostics.push(foreign.error(sources.name(file)));
        return None;
    }
    // After an earlier error, a broken structure is most likely a consequence of it.
    let is_first_error = parser.diagnostics.is_empty();
    diagnostics.append(&mut parser.diagnostics);
    match items {
        Ok(items) => Some(items),
        Err(diagnostic) => {
            diagnostics.extend(is_first_error.then_some(diagnostic));
            None
        }
    }
}

/// Parses a text that is one expression.
pub(crate) fn parse_expression(sources: &Sources, file: FileId) -> Result<Expr> {
    check_text(sources, file)?;
    let mut parser = Parser::new(sources.text(file), file);
    let expression = parser.nested(cursor::Newlines::Ignored, Parser::expression)?;
    parser.skip_lines()?;
    if parser.rest().is_empty() { Ok(expression) } else { Err(parser.unexpected("the end of the value")) }
}

/// Refuses a text that is too large, or that holds the marker [`ESCAPED_DOLLAR`].
pub(crate) fn check_text(sources: &Sources, file: FileId) -> Result<()> {
    let text = sources.text(file);
    if text.len() > FILE_BYTES_MAX {
        let name = sources.name(file);
        let limit = FILE_BYTES_MAX >> 20;
        return Err(Diagnostic::general(format!("{name} is larger than the limit of {limit} MiB")));
    }
    text.find(ESCAPED_DOLLAR).map_or(Ok(()), |start| Err(noncharacter(Span { file, start, end: start })))
}

pub(crate) fn noncharacter(span: Span) -> Diagnostic {
    Diagnostic::error(span, "U+FDD0 is not a character, and text cannot hold it")
}

impl Expr {
    /// Calls `visitor` on this expression and, where it returns true, on the expressions within.
    pub(crate) fn visit<'a>(&'a self, visitor: &mut impl FnMut(&'a Expr) -> bool) {
        if !visitor(self) {
            return;
        }
        let mut visit = |expression: &'a Expr| expression.visit(visitor);
        match &self.kind {
            ExprKind::Literal(_) | ExprKind::Name(_) => {}
            ExprKind::Template(parts) => visit_parts(parts, &mut visit),
            ExprKind::Wrapped(interpolation) => visit(&interpolation.expression),
            ExprKind::List(items) | ExprKind::Call { arguments: items, .. } => {
                for item in items {
                    visit(item);
                }
            }
            ExprKind::Object(pairs) => {
                for (key, value) in pairs {
                    visit(key);
                    visit(value);
                }
            }
            ExprKind::Traversal(root, steps) => {
                visit(root);
                for step in steps {
                    if let Step::Index(index) = step {
                        visit(index);
                    }
                }
            }
            ExprKind::Not(operand) | ExprKind::Negate(operand) => visit(operand),
            ExprKind::Operations(first, rest) => {
                visit(first);
                for (_, operand) in rest {
                    visit(operand);
                }
            }
            ExprKind::Conditional(parts) => {
                for part in parts.iter() {
                    visit(part);
                }
            }
            ExprKind::For(each) => {
                for part in [&each.over.collection, &each.value].into_iter().chain(&each.key).chain(&each.condition) {
                    visit(part);
                }
            }
        }
    }

    /// The text of a string that has nothing to evaluate.
    pub(crate) fn literal(&self) -> Option<Name> {
        match &self.kind {
            ExprKind::Literal(Value::String(text)) => Some(Name { text: text.plain(), span: self.span }),
            _ => None,
        }
    }
}

fn visit_parts<'a>(parts: &'a [Part], visit: &mut dyn FnMut(&'a Expr)) {
    for part in parts {
        match part {
            Part::Literal(_) | Part::Foreign { .. } => {}
            Part::Interpolation(interpolation) => visit(&interpolation.expression),
            Part::If { condition, then, otherwise } => {
                visit(condition);
                visit_parts(then, visit);
                visit_parts(otherwise, visit);
            }
            Part::For { over, body } => {
                visit(&over.collection);
                visit_parts(body, visit);
            }
        }
    }
}
