//! `template` blocks.

mod consul;
mod local;
