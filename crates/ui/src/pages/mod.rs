//! The pages. Whoever calls one has checked that the viewer may read its subject; each checks for all else it shows.

pub mod alloc;
mod copies;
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
