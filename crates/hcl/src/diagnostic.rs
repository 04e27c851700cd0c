//! Errors and warnings about a text, and how they are shown.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::{Sources, Span};

/// The most diagnostics that are shown; the rest are counted.
const SHOWN_MAX: usize = 100;
/// How much of a very long line is shown on either side of a span.
const CONTEXT_BYTES_MAX: usize = 200;
/// Longer words get no suggestion, since comparing two words costs the product of their lengths.
const SUGGESTION_BYTES_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Severity {
    Error,
    Warning,
}

/// Whether diagnostics are rendered with terminal colours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Colour {
    Plain,
    Ansi,
}

/// One error or warning: what it is, where, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{message}")]
pub struct Diagnostic {
    pub severity: Severity,
    pub message: String,
    pub span: Option<Span>,
    pub help: Option<String>,
    related: Vec<(Span, String)>,
}

impl Diagnostic {
    pub fn error(span: Span, message: impl Into<String>) -> Self {
        Self { span: Some(span), ..Self::general(message) }
    }

    pub fn warning(span: Span, message: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(span, message) }
    }

    /// An error without a span.
    pub fn general(message: impl Into<String>) -> Self {
        Self { severity: Severity::Error, message: message.into(), span: None, help: None, related: Vec::new() }
    }

    /// Sets the advice that is shown under the message.
    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Adds a second, labelled span that has a part in the error.
    pub fn also(mut self, span: Span, label: impl Into<String>) -> Self {
        self.related.push((span, label.into()));
        self
    }

    /// Offers the candidate that `word` is most likely a misspelling of, if there is one.
    pub fn suggest<'a>(self, word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        match closest(word, candidates) {
            Some(meant) => self.help(format!("did you mean `{meant}`?")),
            None => self,
        }
    }

    pub(crate) fn moved_to(self, span: Span) -> Self {
        Self { span: Some(span), ..self }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if word.len() > SUGGESTION_BYTES_MAX {
        return None;
    }
    let word = word.to_lowercase();
    let tolerance = word.len().div_ceil(3);
    candidates
        .into_iter()
        .filter(|candidate| candidate.len().abs_diff(word.len()) <= tolerance)
        .map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate))
        .filter(|&(distance, candidate)| distance <= tolerance && distance < candidate.len())
        .min()
        .map(|(_, candidate)| candidate)
}

impl Sources {
    /// Shows each diagnostic with its file, line and offending text.
    pub fn render(&self, diagnostics: &[Diagnostic], colour: Colour) -> String {
        let renderer = match colour {
            Colour::Plain => Renderer::plain(),
            Colour::Ansi => Renderer::styled(),
        };
        let mut shown: Vec<String> =
            diagnostics.iter().take(SHOWN_MAX).map(|diagnostic| renderer.render(&[self.group(diagnostic)])).collect();
        if diagnostics.len() > SHOWN_MAX {
            shown.push(format!("... and {} more", diagnostics.len() - SHOWN_MAX));
        }
        shown.join("\n\n")
    }

    fn group<'a>(&'a self, diagnostic: &'a Diagnostic) -> Group<'a> {
        let level = match diagnostic.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
        };
        let primary = diagnostic.span.map(|span| self.excerpt(span, AnnotationKind::Primary, None));
        let related =
            diagnostic.related.iter().map(|(span, label)| self.excerpt(*span, AnnotationKind::Context, Some(label)));
        // The renderer escapes control characters in titles and sources, but not in help.
        let help = diagnostic.help.as_ref().map(|help| Level::HELP.message(help.replace(char::is_control, " ")));
        Group::with_title(level.primary_title(&diagnostic.message)).elements(primary).elements(related).elements(help)
    }

    /// An excerpt of the first line of `span`, with the span marked.
    fn excerpt<'a>(
        &'a self,
        span: Span,
        kind: AnnotationKind,
        label: Option<&'a str>,
    ) -> Snippet<'a, annotate_snippets::Annotation<'a>> {
        let text = self.text(span.file);
        let start = text.floor_char_boundary(span.start);
        let (number, line) = self.line_at(span.file, start);
        let end = text.floor_char_boundary(span.end.clamp(start, line.end.min(start + CONTEXT_BYTES_MAX)));
        let from = text.floor_char_boundary(line.start.max(start.saturating_sub(CONTEXT_BYTES_MAX)));
        let to = text.floor_char_boundary(line.end.min(end + CONTEXT_BYTES_MAX));
        Snippet::source(&text[from..to])
            .line_start(number)
            .path(self.name(span.file).replace(char::is_control, " "))
            .annotation(kind.span(start - from..end - from).label(label))
    }
}
