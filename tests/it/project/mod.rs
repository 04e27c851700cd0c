//! What ships beside the binary: the manual, the examples and the package.

mod architecture;
mod examples;
mod manual;
mod package;
