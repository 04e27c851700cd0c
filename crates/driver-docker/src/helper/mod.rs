//! Small programs that work for a container while the agent is away: one relays its output, and two stop it at its
//! deadline. `program` is what they do, and `supervised` has the supervisor run them.

mod action;
mod program;
mod supervised;

pub use program::helper_main;
pub(crate) use supervised::{ContainerHelpers, Helpers};
