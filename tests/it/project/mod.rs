//! What ships beside the binary: the manual, the examples and the package, and the table of job fields.

mod architecture;
mod examples;
mod job_fields;
mod manual;
mod package;
