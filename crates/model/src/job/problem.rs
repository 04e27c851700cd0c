//! What is wrong with a job, and where.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::FieldPath;

/// Problems past this many get no "did you mean", since each suggestion compares a word with every candidate.
const MAX_SUGGESTIONS: usize = 100;

/// An error or warning about one field of a job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub severity: Severity,
    pub path: FieldPath,
    pub message: String,
    /// What to do about it.
    pub suggestion: Option<String>,
}

/// Whether a problem refuses the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Severity {
    /// The job is refused.
    Error,
    /// The job runs, but perhaps not as its author thinks.
    Warning,
}

impl Problem {
    pub fn error(path: FieldPath, message: impl fmt::Display) -> Self {
        Self { severity: Severity::Error, path, message: message.to_string(), suggestion: None }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path, self.message)?;
        match &self.suggestion {
            Some(suggestion) => write!(f, "; {suggestion}"),
            None => Ok(()),
        }
    }
}

/// Gathers problems, so that all are reported at once.
#[derive(Default)]
pub(super) struct Problems(pub(super) Vec<Problem>);

/// The problem that was just added, which can still be given a suggestion.
pub(super) struct NewProblem<'a> {
    problem: &'a mut Problem,
    may_suggest: bool,
}

impl Problems {
    pub(super) fn add(&mut self, severity: Severity, path: FieldPath, message: impl fmt::Display) -> NewProblem<'_> {
        let may_suggest = self.0.len() < MAX_SUGGESTIONS;
        NewProblem { problem: self.0.push_mut(Problem { severity, ..Problem::error(path, message) }), may_suggest }
    }

    pub(super) fn error(&mut self, path: FieldPath, message: impl fmt::Display) -> NewProblem<'_> {
        self.add(Severity::Error, path, message)
    }

    pub(super) fn warning(&mut self, path: FieldPath, message: impl fmt::Display) -> NewProblem<'_> {
        self.add(Severity::Warning, path, message)
    }

    /// Adds an error unless `holds`.
    pub(super) fn require(&mut self, holds: bool, path: FieldPath, message: impl fmt::Display) {
        if !holds {
            self.error(path, message);
        }
    }

    /// The problems without duplicates, which arise because inherited blocks are checked once for each task.
    pub(super) fn finish(mut self) -> Vec<Problem> {
        let mut seen = std::collections::HashSet::new();
        self.0.retain(|problem| seen.insert((problem.path.clone(), problem.message.clone())));
        self.0
    }
}

impl NewProblem<'_> {
    pub(super) fn help(self, suggestion: impl fmt::Display) -> Self {
        self.problem.suggestion = Some(suggestion.to_string());
        self
    }

    /// Suggests the candidate that `word` is a typo for, if there is one.
    pub(super) fn suggest<'a>(self, word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        self.suggest_after("", word, candidates)
    }

    /// Like [`Self::suggest`], for a word that is written after `prefix`.
    pub(super) fn suggest_after<'a>(
        self,
        prefix: &str,
        word: &str,
        candidates: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        match self.may_suggest.then(|| closest(word, candidates)).flatten() {
            Some(meant) => self.help(format_args!("did you mean `{prefix}{meant}`?")),
            None => self,
        }
    }
}

/// The candidate that `word` is most likely a typo for.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    /// Longer words get no suggestion, since an edit distance costs the square of the length.
    const LONGEST_WORD: usize = 64;

    let word = Some(word).filter(|word| word.len() <= LONGEST_WORD)?.to_lowercase();
    let allowed = word.len().div_ceil(3);
    let near = candidates.into_iter().filter(|candidate| candidate.len().abs_diff(word.len()) <= allowed);
    let distances = near.map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate));
    distances.min().filter(|(distance, _)| *distance <= allowed).map(|(_, candidate)| candidate)
}
