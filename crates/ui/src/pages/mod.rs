//! The pages. The caller checks that the viewer may read a page's subject, and the page checks all else that it shows.

pub mod alloc;
mod alloc_table;
pub mod editor;
pub mod job;
pub mod jobs;
mod map;
pub mod nodes;
pub mod overview;
pub mod search;
pub mod servers;
pub mod services;
pub mod tokens;
pub mod variables;
pub mod volumes;
