//! Fills in `${...}` on the node. Known names are filled in once; all others reach the task untouched.

mod filled;
mod order;
mod redact;
mod scan;

use std::collections::BTreeSet;

pub use self::filled::Filled;
pub(super) use self::order::{Definition, Definitions, META_PREFIX};
pub use self::redact::{Redacted, Redactor};
pub(super) use self::scan::{Piece, names, pieces};
use super::target::split_name;
use super::{NodeFacts, Target, Texts};

/// The most text that `${...}` may add to one task, since a few values that repeat each other can double many times.
pub const MAX_FILLED_BYTES: usize = 8 << 20;

/// What follows `NOMAD_` and comes before a port's label.
pub(super) const PORT_PREFIXES: [&str; 10] = [
    "PORT_",
    "IP_",
    "ADDR_",
    "HOST_PORT_",
    "HOST_IP_",
    "HOST_ADDR_",
    "ALLOC_PORT_",
    "ALLOC_IP_",
    "ALLOC_ADDR_",
    "ALLOC_INTERFACE_",
];

/// What a task's names can stand for. Of the variables, later fields override earlier ones.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub node: &'a dyn NodeFacts,
    /// The environment that the task inherits from its node, taken literally.
    pub inherited: &'a Texts,
    /// The `NOMAD_*` variables other than meta, taken literally.
    pub given: &'a Texts,
    /// The task's meta, from [`crate::Job::meta_of`].
    pub meta: &'a Texts,
    pub env: &'a Texts,
}

/// What `${secret.NAME.KEY}` stands for. These are no part of the environment.
#[derive(Clone, Copy)]
pub enum Secrets<'a> {
    /// The task has no `secret` block, so such a name is like any other.
    None,
    /// The secrets are not known yet, and count as empty. The task does not start before they are.
    Awaited,
    /// The secrets, by their whole names.
    Known(&'a Texts),
}

/// Why a `${...}` cannot be filled in. The text names references and never quotes values, so it is safe to log.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("${{{0}}} is not set on this node")]
    UnsetFact(String),
    #[error("${{{0}}} is not set, and no shell reads the place where it is used")]
    Unset(String),
    #[error("${{{0}}} is in none of the task's secrets")]
    UnsetSecret(String),
    #[error("values refer to each other in a cycle: {}", .0.join(" -> "))]
    Cycle(Vec<String>),
    #[error("filling in ${{...}} adds more than the limit of {} MiB", MAX_FILLED_BYTES >> 20)]
    TooLarge,
}

/// The names of one task, resolved.
pub struct Scope<'a> {
    node: &'a dyn NodeFacts,
    secrets: Secrets<'a>,
    definitions: Definitions<'a>,
    environment: Texts,
    unknown: BTreeSet<String>,
    filled_bytes: usize,
}

impl<'a> Scope<'a> {
    /// Fills in the task's `env` and meta, for a task without `secret` blocks.
    pub fn resolve(inputs: Inputs<'a>) -> Result<Self, Error> {
        Self::with_secrets(inputs, Secrets::None)
    }

    /// Fills in the task's `env` and meta.
    pub fn with_secrets(inputs: Inputs<'a>, secrets: Secrets<'a>) -> Result<Self, Error> {
        let given = inputs.given.iter().map(|(name, value)| (env_name(name), value.clone()));
        let mut scope = Self {
            node: inputs.node,
            secrets,
            definitions: Definitions::new(inputs.meta, inputs.env),
            environment: inputs.inherited.clone().into_iter().chain(given).collect(),
            unknown: BTreeSet::new(),
            filled_bytes: 0,
        };
        let order: Vec<_> =
            scope.definitions.in_order()?.into_iter().map(|(name, definition)| (name.to_owned(), definition)).collect();
        for (variable, Definition { is_meta, text, .. }) in order {
            // An `env` value that is one reference and nothing else cannot be meant for a shell.
            let is_one_reference = pieces(text).nth(1).is_none();
            let value = scope.fill_text(text, is_one_reference && !is_meta)?;
            scope.environment.insert(variable, value.into_exposed());
        }
        Ok(scope)
    }

    /// The task's whole environment.
    pub fn environment(&self) -> &Texts {
        &self.environment
    }

    /// The references, as written, that have been left untouched so far.
    pub fn unknown(&self) -> &BTreeSet<String> {
        &self.unknown
    }

    /// Fills in a text that a shell may go on to read, such as an argument.
    pub fn fill(&mut self, text: &str) -> Result<Filled, Error> {
        self.fill_text(text, false)
    }

    /// Fills in a text that no shell reads, such as a path or a user. An unset plain name is an error.
    pub fn fill_strict(&mut self, text: &str) -> Result<Filled, Error> {
        self.fill_text(text, true)
    }

    fn fill_text(&mut self, text: &str, strict: bool) -> Result<Filled, Error> {
        let mut filled = String::with_capacity(text.len());
        let mut unset = None;
        for piece in pieces(text) {
            match piece {
                Piece::Text(text) => filled.push_str(text),
                Piece::Opening { shown } => {
                    filled.push_str("${");
                    self.unknown.insert(shown.to_owned());
                }
                Piece::Name { name, written } => match self.value(name)? {
                    Some(value) if self.filled_bytes + value.len() > MAX_FILLED_BYTES => return Err(Error::TooLarge),
                    Some(value) => {
                        filled.push_str(value);
                        self.filled_bytes += value.len();
                    }
                    None if strict => return Err(Error::Unset(name.to_owned())),
                    None => {
                        filled.push_str(written);
                        unset.get_or_insert_with(|| name.to_owned());
                        self.unknown.insert(written.to_owned());
                    }
                },
            }
        }
        Ok(Filled { written: text.to_owned(), value: filled, unset })
    }

    fn value(&self, name: &str) -> Result<Option<&str>, Error> {
        match self.secrets {
            Secrets::Awaited if name.starts_with("secret.") => return Ok(Some("")),
            Secrets::Known(all) if name.starts_with("secret.") => {
                return all.get(name).map(|value| Some(&**value)).ok_or_else(|| Error::UnsetSecret(name.to_owned()));
            }
            _ => {}
        }
        match Target::named(name) {
            Some(target) => {
                let fact = target.ok().and_then(|target| self.node.fact(&target));
                fact.map(Some).ok_or_else(|| Error::UnsetFact(name.to_owned()))
            }
            None => Ok(self.environment.get(&*self.definitions.variable(name)).map(String::as_str)),
        }
    }
}

/// Whether a name is a port's variable or a fact about the node. Nobody else sets those, so an unset one is a mistake.
pub fn must_be_set(name: &str) -> bool {
    let is_port = |rest: &str| PORT_PREFIXES.iter().any(|family| rest.starts_with(family));
    name.strip_prefix("NOMAD_").is_some_and(is_port) || Target::named(name).is_some()
}

/// A label or key as it appears in the name of a variable: all but letters, digits, `_` and `.` becomes `_`.
pub fn env_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "_")
}

/// `env["a..b"]` is a way to write the variable `a..b`.
fn variable_of(name: &str) -> &str {
    match split_name(name) {
        Some(("env", variable)) if name.ends_with(']') => variable,
        _ => name,
    }
}

#[cfg(test)]
mod tests;
