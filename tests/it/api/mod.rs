//! The HTTP API: requests, ACLs, admission, events, metrics and the audit log.

mod acl;
mod admission;
mod audit;
mod namespace_leaks;
mod observability;
mod requests;
