//! HCL text to values, with spans.
//!
//! [`evaluate`] reads a file with variables and [`read`] one without. Both give a tree of plain values, and every
//! error that they found. [`format()`] lays a file out. The crate opens nothing: texts come in through [`Sources`], and
//! files through [`Files`].
//!
//! `syntax` parses, `eval` evaluates with the built-in `functions`, and `tree`, `number` and `text` are the result.
//! `source` and `diagnostic` locate and show errors, and `foreign` recognises files in other formats. `layout` formats.

mod diagnostic;
mod eval;
mod foreign;
mod functions;
mod layout;
mod number;
mod source;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod tree;

pub use diagnostic::{Colour, Diagnostic, Severity, closest};
pub use eval::budget::EXPANSION_BYTES_MAX;
pub use eval::{Inputs, Parsed, evaluate, read};
pub use foreign::ForeignFormat;
pub use functions::Files;
pub use layout::format;
pub use number::Number;
pub use source::{FILE_BYTES_MAX, FileId, Sources, Span, read_text};
pub use syntax::NESTING_MAX;
pub use text::Text;
pub use tree::{Attribute, Block, Body, Name, Node, Value};
