//! Go templates with consul-template's and Nomad's functions: a template and its inputs to text, or to all the inputs
//! that are still missing.
//!
//! The crate does no I/O: all that a template sees comes through a [`RenderContext`]. `syntax` reads the text, `execute` walks
//! it with the `functions`, and `run` keeps account of what is missing and what has been spent. No error quotes a value,
//! since any value may be a secret, and `secrecy` hides the names that are made from one.

mod env_file;
mod execute;
mod functions;
mod run;
mod secrecy;
mod syntax;
#[cfg(test)]
mod tests;
mod value;

use std::sync::Arc;

use drover_model::Timestamp;
use drover_model::input::{Input, InputAnswer, MissingInput};

pub use env_file::{BadEnvFile, read_env_file};

/// The most text that a template may be, produce, or hold in one value.
pub const BYTES_MAX: usize = 16 << 20;

/// What a template can see.
pub trait RenderContext {
    /// `None` while its store has yet to answer.
    fn input(&mut self, input: &Input) -> Option<Arc<InputAnswer>>;
    /// A variable of the task, or a `node.`, `attr.` or `meta.` name.
    fn env(&mut self, name: &str) -> Option<String>;
    /// Whether the value of such a variable may have a secret in it.
    fn is_secret(&mut self, name: &str) -> bool;
    /// The job's namespace.
    fn namespace(&self) -> &str;
    fn now(&self) -> Timestamp;
    /// A number that is fit for a password.
    fn random(&mut self) -> u64;
    /// The name and address of each of the machine's network interfaces, those of the default route first.
    fn interfaces(&mut self) -> Vec<(String, std::net::IpAddr)>;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Rendering {
    Text(Vec<u8>),
    /// Some input has no answer yet. More may be asked for once it has.
    Unanswered,
    Lacks(Vec<MissingInput>),
}

/// Lines and columns count from 1.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {message}")]
pub struct Error {
    pub line: u32,
    pub column: u32,
    pub message: String,
}

pub struct Template(syntax::Tree);

impl Template {
    /// Checks the syntax, the variables, and the name and number of arguments of each function.
    pub fn parse(text: &str, left_delimiter: &str, right_delimiter: &str) -> Result<Self, Error> {
        let or = |delimiter, usual| if str::is_empty(delimiter) { usual } else { delimiter };
        syntax::parse(text, or(left_delimiter, "{{"), or(right_delimiter, "}}")).map(Self)
    }

    /// The names of the functions that it calls.
    pub fn functions(&self) -> impl Iterator<Item = &str> {
        self.0.functions.iter().map(String::as_str)
    }

    pub fn render(&self, world: &mut dyn RenderContext) -> Result<Rendering, Error> {
        execute::render(&self.0, value::Value::Nil, world)
    }

    /// Renders with one of the API's answers as `.`.
    pub fn render_over(&self, answer: &serde_json::Value, world: &mut dyn RenderContext) -> Result<Rendering, Error> {
        execute::render(&self.0, value::Value::from_answer("", answer), world)
    }
}

/// The candidate that `word` is most likely a slip for, as the end of a message.
fn did_you_mean<'a>(word: &str, candidates: impl Iterator<Item = &'a str>) -> String {
    const WORD_BYTES_MAX: usize = 64;

    let near = candidates.filter(|_| word.len() <= WORD_BYTES_MAX);
    let distances = near.map(|other| (strsim::osa_distance(&word.to_lowercase(), &other.to_lowercase()), other));
    let meant = distances.min().filter(|(distance, _)| *distance <= word.len().div_ceil(3));
    meant.map(|(_, meant)| format!("; did you mean `{meant}`?")).unwrap_or_default()
}
