//! Who is calling, and what they may do.

pub(crate) mod admission;
mod caller;
mod rule;
pub(crate) mod session;

pub(crate) use caller::{Caller, EVERY_NAMESPACE, NO_TOKEN, Scope};
pub(crate) use rule::Rule;
