//! Evaluates a parsed file to values.

mod body;
pub(crate) mod budget;
mod expression;
mod locals;
mod reference;
mod run_time_names;
mod template;
mod types;
mod variables;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};

use crate::syntax::{self, Item};
use crate::{Body, Diagnostic, FileId, Files, Node, Severity, Sources, Span, Value};
use budget::{Budget, Failure, Result};

/// Diagnostics past this many are dropped.
const DIAGNOSTICS_MAX: usize = 1000;

/// Where a file's variables get their values. A later source overrides an earlier: `env`, `var_files`, `vars`.
#[derive(Clone, Default)]
pub struct Inputs<'a> {
    /// Names and values as typed on a command line.
    pub vars: Vec<(String, String)>,
    pub var_files: Vec<FileId>,
    /// Names, without their prefix, and values from the environment. Undeclared ones are ignored.
    pub env: Vec<(String, String)>,
    /// Whether a value for an undeclared variable is only a warning.
    pub lenient: bool,
    /// What the file functions can see. With `None` they fail.
    pub files: Option<&'a dyn Files>,
}

/// A file's contents, as far as its errors allowed.
#[derive(Clone, Debug)]
pub struct Parsed {
    pub body: Body,
    pub diagnostics: Vec<Diagnostic>,
}

/// Reads a file that may declare variables and locals. The result holds neither, and no `dynamic` block.
pub fn evaluate(sources: &mut Sources, file: FileId, inputs: &Inputs<'_>) -> Parsed {
    let external = variables::add_external_values(sources, inputs);
    let mut evaluator = Evaluator::new(sources, inputs.files, Severity::Warning);
    let body = evaluator.parse(file).map(|items| {
        let (declarations, items): (Vec<_>, Vec<_>) = items.into_iter().partition(
            |item| matches!(item, Item::Block(block) if matches!(&*block.kind.text, "variable" | "variables" | "locals")),
        );
        evaluator.define_variables(&declarations, &external, inputs);
        evaluator.define_locals(&declarations);
        evaluator.body(&items, file_span(sources, file), Scope::EMPTY)
    });
    evaluator.finish(file, body)
}

/// Reads a file that has no variables: HCL, or JSON if it starts with `{`.
pub fn read(sources: &Sources, file: FileId) -> Parsed {
    let evaluator = Evaluator::new(sources, None, Severity::Error);
    let body = evaluator.plain_file(file);
    evaluator.finish(file, body)
}

fn file_span(sources: &Sources, file: FileId) -> Span {
    Span { file, start: 0, end: sources.text(file).len() }
}

struct Evaluator<'a> {
    sources: &'a Sources,
    files: Option<&'a dyn Files>,
    /// The severity of a repeated key in an object. Job files that do so are in use, so there it is only a warning.
    repeated_key: Severity,
    variables: BTreeMap<String, Node>,
    locals: BTreeMap<String, Node>,
    budget: Budget,
    diagnostics: RefCell<Vec<Diagnostic>>,
    /// The diagnostics so far, since the body of a loop repeats its error on each iteration.
    seen: RefCell<HashSet<Diagnostic>>,
}

/// The loop variables in scope, innermost first.
#[derive(Clone, Copy)]
struct Scope<'a>(Option<&'a Binding<'a>>);

struct Binding<'a> {
    name: &'a str,
    value: &'a Node,
    outer: Scope<'a>,
}

impl<'a> Scope<'a> {
    const EMPTY: Self = Self(None);

    fn get(self, name: &str) -> Option<&'a Node> {
        std::iter::successors(self.0, |binding| binding.outer.0)
            .find(|binding| binding.name == name)
            .map(|binding| binding.value)
    }
}

impl<'a> Evaluator<'a> {
    fn new(sources: &'a Sources, files: Option<&'a dyn Files>, repeated_key: Severity) -> Self {
        Self {
            sources,
            files,
            repeated_key,
            variables: BTreeMap::new(),
            locals: BTreeMap::new(),
            budget: Budget::new(),
            diagnostics: RefCell::default(),
            seen: RefCell::default(),
        }
    }

    fn parse(&self, file: FileId) -> Option<Vec<Item>> {
        syntax::parse_file(self.sources, file, &mut self.diagnostics.borrow_mut())
    }

    fn plain_file(&self, file: FileId) -> Option<Body> {
        let span = file_span(self.sources, file);
        if !self.sources.is_json(file) {
            return Some(self.body(&self.parse(file)?, span, Scope::EMPTY));
        }
        let root = self.ok(syntax::json::parse(self.sources, file).map_err(Failure::from))?;
        let Value::Object(mut attributes) = root.value else { return None };
        attributes.sort_by_key(|attribute| attribute.name.span);
        Some(Body { attributes, blocks: Vec::new(), span })
    }

    fn finish(self, file: FileId, body: Option<Body>) -> Parsed {
        let mut diagnostics = self.diagnostics.into_inner();
        diagnostics.sort_by_key(|diagnostic| diagnostic.span);
        Parsed { body: body.unwrap_or(Body { span: file_span(self.sources, file), ..Body::default() }), diagnostics }
    }

    fn report(&self, diagnostic: Diagnostic) {
        let mut diagnostics = self.diagnostics.borrow_mut();
        // Warnings may use only half of the limit, so that they can never crowd out every error.
        let limit = if diagnostic.is_error() { DIAGNOSTICS_MAX } else { DIAGNOSTICS_MAX / 2 };
        if diagnostics.len() < limit && self.seen.borrow_mut().insert(diagnostic.clone()) {
            diagnostics.push(diagnostic);
        }
    }

    /// Reports a failure, so that the caller can go on to find others.
    fn ok<T>(&self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(Failure::Recoverable(diagnostic) | Failure::Fatal(diagnostic)) => self.report(diagnostic),
            Err(Failure::Reported) => {}
        }
        None
    }

    fn or_invalid(&self, result: Result<Node>, span: Span) -> Node {
        self.ok(result).unwrap_or(Value::Invalid.at(span))
    }

    /// Adds a suggestion and charges the budget for it, since a loop may fail again and again under `try`.
    fn suggest<'c>(
        &self,
        diagnostic: Diagnostic,
        word: &str,
        candidates: impl ExactSizeIterator<Item = &'c str>,
    ) -> Failure {
        let cost = candidates.len().saturating_mul(budget::NODE_BYTES);
        match self.budget.spend(cost, diagnostic.span.unwrap_or_default()) {
            Ok(()) => diagnostic.suggest(word, candidates).into(),
            Err(failure) => failure,
        }
    }
}
