//! drover's web pages: a snapshot of the state, and who is looking, to HTML. There is no I/O here.
//!
//! Each of the `pages` is a function of a [`PageContext`], built from `parts` and set in the `frame`. Figures about the whole
//! cluster come from the `census`, so no page scans it. Text is escaped by `maud`, and never bypasses that.
//!
//! A page only describes its actions. The scripts in `assets/` carry them out by calling the API, which is also where
//! logs, files and variables' values come from.

pub mod assets;
mod census;
mod condition;
mod frame;
pub mod link;
pub mod pages;
mod parts;
mod visit;

pub use census::ClusterSummary;
pub use frame::{Branding, Label, Page, failure, forward, loader, sign_in};
pub use visit::PageContext;
