//! Turning values into responses.

use std::io::Write;

use axum::body::Bytes;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::load::Text;
use crate::request::Request;

impl Request {
    pub(crate) fn json(&self, value: impl Serialize) -> Result<Response> {
        let mut text = Text::new();
        let written = match self.flag("pretty")? {
            true => serde_json::to_writer_pretty(&mut text, &value)
                .and_then(|()| text.write_all(b"\n").map_err(serde_json::Error::io)),
            false => serde_json::to_writer(&mut text, &value),
        };
        written.map_err(|error| if error.is_io() { Error::overloaded(error) } else { Error::internal(error) })?;
        Ok(([(header::CONTENT_TYPE, "application/json")], Bytes::from(text)).into_response())
    }
}

/// The answer to a write that has nothing to report.
pub(crate) fn done() -> Result<Response> {
    Ok(().into_response())
}
