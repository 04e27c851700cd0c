//! Refusals of what Nomad has and drover has not.

use std::fmt::Display;

use axum::http::{Method, StatusCode};
pub use drover_wire::unsupported::*;

use crate::error::Error;

impl Error {
    pub(crate) fn lacking(lack: Unsupported, what: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, lack.refusal(what))
    }

    /// Adds what to do instead to the refusal of a request that no route takes.
    pub(crate) fn with_advice(self, method: &Method, path: &str) -> Self {
        match endpoint(path).or((self.status == StatusCode::NOT_IMPLEMENTED).then_some(UNKNOWN_ENDPOINT)) {
            Some(lack) => Self::lacking(lack, format_args!("{method} {path}")),
            None => self,
        }
    }
}
