//! The body of a response, read as it arrives.

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};

use crate::Error;

/// The connection goes back to the pool once the body has been read to its end, and is closed if it is dropped sooner.
#[derive(Debug)]
pub struct Body(pub(crate) Incoming);

impl Body {
    /// The length that the server has announced, or 0.
    pub fn announced_bytes(&self) -> u64 {
        self.0.size_hint().lower()
    }

    /// The next bytes, which are never empty, or `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        while let Some(frame) = self.0.frame().await {
            let bytes = frame.map_err(Error::exchange)?.into_data().unwrap_or_default();
            if !bytes.is_empty() {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    /// The whole body, or its first `bytes_max` bytes if it is longer.
    pub async fn read_up_to(mut self, bytes_max: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        while bytes.len() < bytes_max
            && let Some(chunk) = self.chunk().await?
        {
            bytes.extend_from_slice(&chunk);
        }
        bytes.truncate(bytes_max);
        Ok(bytes)
    }
}
