//! What ships beside the binary: the manual, the examples and the package.

mod examples;
mod manual;
mod package;
