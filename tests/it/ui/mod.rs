//! The web UI.

mod browser;
mod pages;
