//! What is known about a job while it is read: where each part was written, and which parts are at fault.

use std::collections::{HashMap, HashSet};

use drover_hcl::{Attribute, Diagnostic, FileId, Node, Sources, Span, Value};
use drover_model::job::{FieldPath, Problem, SourceMap};

#[derive(Default)]
pub(crate) struct Draft {
    diagnostics: Vec<Diagnostic>,
    /// Blocks and their fields.
    fields: HashMap<FieldPath, Span>,
    /// What is inside the value of a field. Messages point at these, but they are too many to store with a job.
    details: HashMap<FieldPath, Span>,
    /// Parts that could not be read.
    faulty: HashSet<FieldPath>,
    /// Blocks that hold such a part.
    incomplete: HashSet<FieldPath>,
}

impl Draft {
    pub(crate) fn note(&mut self, diagnostics: impl IntoIterator<Item = Diagnostic>) {
        self.diagnostics.extend(diagnostics);
    }

    pub(crate) fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }

    /// Records a mistake that keeps the part at `path` from being read.
    pub(crate) fn fail(&mut self, path: &FieldPath, mistake: Diagnostic) {
        self.diagnostics.push(mistake);
        self.mark_faulty(path);
    }

    pub(crate) fn mark_faulty(&mut self, path: &FieldPath) {
        self.incomplete.extend(path.ancestors().nth(1));
        self.faulty.insert(path.clone());
    }

    pub(crate) fn place(&mut self, path: &FieldPath, span: Span) {
        self.fields.entry(path.clone()).or_insert(span);
    }

    /// Records where a value and all that is in it were written. A part that came from elsewhere counts as `span`.
    pub(crate) fn place_value(&mut self, path: &FieldPath, node: &Node, span: Span) {
        let within = |inner: Span| {
            if inner.file == span.file && inner.start >= span.start && inner.end <= span.end { inner } else { span }
        };
        self.details.insert(path.clone(), span);
        match &node.value {
            Value::Invalid => self.mark_faulty(path),
            Value::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.place_value(&path.index(index), item, within(item.span));
                }
            }
            Value::Object(entries) => {
                for entry in entries {
                    self.place_value(&path.field(&entry.name.text), &entry.value, within(span_of(entry)));
                }
            }
            _ => {}
        }
    }

    /// Shows problems at their lines, except those that only follow from a part that could not be read.
    pub(crate) fn report(&mut self, problems: Vec<Problem>) {
        let fresh: Vec<_> = problems.into_iter().filter(|problem| !self.is_consequence(&problem.path)).collect();
        for problem in fresh {
            let (is_error, message) = (problem.is_error(), problem.message);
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

    /// Points a field at one line of its text, if that is a heredoc which has kept its number of lines.
    pub(crate) fn narrow(&mut self, path: &FieldPath, (line, lines): (usize, usize), sources: &Sources) {
        let Some(span) = self.fields.get_mut(path) else { return };
        let written: Vec<_> = sources.snippet(*span).split_inclusive('\n').collect();
        if written.len() == lines + 2 && written[0].contains("<<") && line <= lines {
            let start = span.start + written[..line].iter().map(|line| line.len()).sum::<usize>();
            let indent = written[line].len() - written[line].trim_start().len();
            (span.start, span.end) = (start + indent, start + written[line].trim_end().len().max(indent));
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

    /// Each diagnostic once, although a `dynamic` block repeats its mistakes, in the order of the file.
    pub(crate) fn into_diagnostics(mut self) -> Vec<Diagnostic> {
        let mut seen = HashSet::new();
        self.diagnostics.retain(|diagnostic| seen.insert(diagnostic.clone()));
        self.diagnostics.sort_by_key(|diagnostic| diagnostic.span);
        self.diagnostics
    }
}

/// From an attribute's name to the end of its value.
pub(crate) fn span_of(Attribute { name, value }: &Attribute) -> Span {
    if value.span.file == name.span.file && value.span.start >= name.span.end {
        name.span.to(value.span)
    } else {
        name.span
    }
}
