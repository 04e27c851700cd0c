//! Go templates with consul-template's and Nomad's functions: a template and its inputs to text, or to all the inputs
//! that are still missing.
//!
//! The crate does no I/O: all that a template sees comes through a [`RenderContext`]. `syntax` parses the text,
//! `execute` walks it with the `functions` and their `value`s, and `state` tracks what is missing and what has been
//! spent. No error quotes a value, since any value may be a secret, and `secrecy` hides the names that are made from
//! one. `env_file` parses the output of a template with `env = true`.

mod env_file;
mod execute;
mod functions;
mod secrecy;
mod state;
mod syntax;
#[cfg(test)]
mod tests;
mod value;

use std::sync::Arc;

use drover_model::Timestamp;
use drover_model::input::{Input, InputAnswer, MissingInput};
use drover_model::job::closest;

pub use env_file::{BadEnvFile, read_env_file};

/// The most text that a template may be, produce, or hold in one value.
pub const BYTES_MAX: usize = 16 << 20;

/// What a template can see.
pub trait RenderContext {
    /// The store's answer for `input`; `None` while there is none yet.
    fn input(&mut self, input: &Input) -> Option<Arc<InputAnswer>>;
    /// A variable of the task, or a `node.`, `attr.` or `meta.` name.
    fn env(&mut self, name: &str) -> Option<String>;
    /// Whether the value of such a variable may have a secret in it.
    fn is_secret(&mut self, name: &str) -> bool;
    /// The job's namespace.
    fn namespace(&self) -> &str;
    fn now(&self) -> Timestamp;
    /// A random number from a source that is fit for passwords.
    fn random(&mut self) -> u64;
    /// The name and address of each of the machine's network interfaces, those of the default route first.
    fn interfaces(&mut self) -> Vec<(String, std::net::IpAddr)>;
}

/// The result of rendering a template that has no error.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Rendering {
    /// The rendered text.
    Text(Vec<u8>),
    /// Some input has no answer yet. Once it has, rendering again may ask for more.
    Unanswered,
    /// Every input has an answer, and these are missing.
    Missing(Vec<MissingInput>),
}

/// An error in a template. Lines and columns count from 1.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {message}")]
pub struct Error {
    pub line: u32,
    pub column: u32,
    pub message: String,
}

/// A parsed template.
pub struct Template(syntax::Tree);

impl Template {
    /// Checks the syntax, the variables, and the name and number of arguments of each function.
    pub fn parse(text: &str, left_delimiter: &str, right_delimiter: &str) -> Result<Self, Error> {
        let or = |delimiter, default| if str::is_empty(delimiter) { default } else { delimiter };
        syntax::parse(text, or(left_delimiter, "{{"), or(right_delimiter, "}}")).map(Self)
    }

    /// The names of the functions that the template calls.
    pub fn functions(&self) -> impl Iterator<Item = &str> {
        self.0.functions.iter().map(String::as_str)
    }

    /// The name and line of each `{{ env "NAME" }}` that is outside every block, and so is always printed.
    pub fn printed_variables(&self) -> impl Iterator<Item = (&str, u32)> {
        self.0.body.iter().filter_map(|node| Some((node.printed_variable()?, node.at.line)))
    }

    /// Renders with nothing as `.`.
    pub fn render(&self, context: &mut dyn RenderContext) -> Result<Rendering, Error> {
        execute::render(&self.0, value::Value::Nil, context)
    }

    /// Renders with one of the API's answers as `.`.
    pub fn render_over(&self, answer: &serde_json::Value, context: &mut dyn RenderContext) -> Result<Rendering, Error> {
        execute::render(&self.0, value::Value::from_answer("", answer), context)
    }
}

/// A suggestion to append to a message: the candidate that `word` is most likely a typo for, or nothing.
fn did_you_mean<'a>(word: &str, candidates: impl Iterator<Item = &'a str>) -> String {
    closest(word, candidates).map(|meant| format!("; did you mean `{meant}`?")).unwrap_or_default()
}
