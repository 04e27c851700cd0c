//! drover's web pages: a snapshot of the state, and who is looking, to HTML. There is no I/O here.
//!
//! Each of the [`pages`] is a function of a [`PageContext`], built from `parts` and put in the `layout`. Figures about
//! the whole cluster come from the `summary`, so no page scans it, and `condition` turns states into `badge`s. Text is
//! always escaped by `maud`, and addresses by [`link`].
//!
//! A page only describes its actions. The scripts in `assets/` carry them out by calling the API, which is also where
//! logs, files and variables' values come from.

pub mod assets;
mod badge;
mod condition;
mod context;
mod layout;
pub mod link;
pub mod pages;
mod parts;
mod summary;

pub use context::PageContext;
pub use layout::{Branding, Label, Page, failure, loader, sign_in};
pub use summary::ClusterSummary;
