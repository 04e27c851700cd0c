//! What is collected while a job is read: its diagnostics, where each part was written, and which parts are at fault.

use std::collections::{HashMap, HashSet};

use drover_hcl::{Attribute, Diagnostic, FileId, Node, Sources, Span, Value};
use drover_model::job::{FieldPath, Problem, SourceMap};

#[derive(Default)]
pub(crate) struct Report {
    diagnostics: Vec<Diagnostic>,
    /// The spans of blocks and their fields.
    fields: HashMap<FieldPath, Span>,
    /// The spans inside a field's value. Messages point at these, but they are too many to store with a job.
    details: HashMap<FieldPath, Span>,
    /// Parts that could not be read.
    faulty: HashSet<FieldPath>,
    /// Blocks that directly hold a faulty part.
    incomplete: HashSet<FieldPath>,
}

impl Report {
    pub(crate) fn extend(&mut self, diagnostics: impl IntoIterator<Item = Diagnostic>) {
        self.diagnostics.extend(diagnostics);
    }

    pub(crate) fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }

    /// Records an error that keeps the part at `path` from being read.
    pub(crate) fn fail(&mut self, path: &FieldPath, error: Diagnostic) {
        self.diagnostics.push(error);
        self.mark_faulty(path);
    }

    pub(crate) fn mark_faulty(&mut self, path: &FieldPath) {
        self.incomplete.extend(path.ancestors().nth(1));
        self.faulty.insert(path.clone());
    }

    /// Records where the block or field at `path` was first written.
    pub(crate) fn record_span(&mut self, path: &FieldPath, span: Span) {
        self.fields.entry(path.clone()).or_insert(span);
    }

    /// Records where a value and everything in it were written. A part from elsewhere, such as a variable, gets `span`.
    pub(crate) fn record_value_spans(&mut self, path: &FieldPath, node: &Node, span: Span) {
        let within = |inner: Span| {
            if inner.file == span.file && inner.start >= span.start && inner.end <= span.end { inner } else { span }
        };
        self.details.insert(path.clone(), span);
        match &node.value {
            Value::Invalid => self.mark_faulty(path),
            Value::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.record_value_spans(&path.index(index), item, within(item.span));
                }
            }
            Value::Object(entries) => {
                for entry in entries {
                    self.record_value_spans(&path.field(&entry.name.text), &entry.value, within(span_of(entry)));
                }
            }
            _ => {}
        }
    }

    /// Turns problems into diagnostics at their lines, except those that only follow from a part that could not be
    /// read.
    pub(crate) fn add_problems(&mut self, problems: Vec<Problem>) {
        let fresh: Vec<_> = problems.into_iter().filter(|problem| !self.is_consequence(&problem.path)).collect();
        for problem in fresh {
            let is_error = problem.is_error();
            let message = problem.message;
            let mut diagnostic = match self.nearest(&problem.path) {
                Some((_, span)) if is_error => Diagnostic::error(span, message),
                Some((_, span)) => Diagnostic::warning(span, message),
                None => Diagnostic::general(message),
            };
            diagnostic.help = problem.suggestion;
            self.diagnostics.push(diagnostic);
            if is_error {
                self.mark_faulty(&problem.path);
            }
        }
    }

    /// Narrows a field's span to line `line` of its text's `lines`, if it is a heredoc that still has that many.
    pub(crate) fn narrow(&mut self, path: &FieldPath, (line, lines): (usize, usize), sources: &Sources) {
        let Some(span) = self.fields.get_mut(path) else { return };
        let written: Vec<_> = sources.snippet(*span).split_inclusive('\n').collect();
        if written.len() == lines + 2 && written[0].contains("<<") && line <= lines {
            let start = span.start + written[..line].iter().map(|line| line.len()).sum::<usize>();
            let indent = written[line].len() - written[line].trim_start().len();
            span.start = start + indent;
            span.end = start + written[line].trim_end().len().max(indent);
        }
    }

    fn is_consequence(&self, path: &FieldPath) -> bool {
        let in_incomplete_block = self.nearest(path).is_some_and(|(nearest, _)| self.incomplete.contains(&nearest));
        in_incomplete_block || path.ancestors().any(|path| self.faulty.contains(&path))
    }

    /// The part at `path` or, if that was not written, the nearest around it that was.
    fn nearest(&self, path: &FieldPath) -> Option<(FieldPath, Span)> {
        path.ancestors().find_map(|path| {
            let span = *self.fields.get(&path).or_else(|| self.details.get(&path))?;
            Some((path, span))
        })
    }

    pub(crate) fn source_map(&self, sources: &Sources, file: FileId) -> SourceMap {
        let line = |span: &Span| u32::try_from(sources.line(*span)).ok().filter(|_| span.file == file);
        SourceMap::new(
            sources.name(file),
            self.fields.iter().filter_map(|(path, span)| Some((path.clone(), line(span)?))),
        )
    }

    /// The diagnostics in the order of the file, without the duplicates that a `dynamic` block makes.
    pub(crate) fn into_diagnostics(mut self) -> Vec<Diagnostic> {
        let mut seen = HashSet::new();
        self.diagnostics.retain(|diagnostic| seen.insert(diagnostic.clone()));
        self.diagnostics.sort_by_key(|diagnostic| diagnostic.span);
        self.diagnostics
    }
}

/// The span from an attribute's name to the end of its value.
pub(crate) fn span_of(Attribute { name, value }: &Attribute) -> Span {
    if value.span.file == name.span.file && value.span.start >= name.span.end {
        name.span.to(value.span)
    } else {
        name.span
    }
}
