//! Service discovery and health checks.

mod catalog;
mod integrations;
