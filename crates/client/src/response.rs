//! Answers, whole or as they arrive.

use std::io::{self, BufRead, BufReader, Read};
use std::marker::PhantomData;

use drover_http::HeaderMap;
use drover_http::blocking::Body;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

const ANSWER_BYTES_MAX: u64 = 4 << 30;
const DOWNLOAD_BUFFER_BYTES: usize = 64 << 10;

/// A whole answer, as the agent gave it.
#[derive(Debug, Clone)]
pub struct Response<T> {
    headers: HeaderMap,
    body: Vec<u8>,
    decoded: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Response<T> {
    pub(crate) fn read(response: drover_http::Response<Body>) -> Result<Self> {
        let (head, source) = response.into_parts();
        let mut body = Vec::new();
        source.take(ANSWER_BYTES_MAX + 1).read_to_end(&mut body).map_err(Error::Interrupted)?;
        if body.len() as u64 > ANSWER_BYTES_MAX {
            return Err(Error::TooLarge(ANSWER_BYTES_MAX));
        }
        Ok(Self { headers: head.headers, body, decoded: PhantomData })
    }

    pub fn decode(&self) -> Result<T> {
        self.decode_as()
    }

    /// The JSON itself, with the fields that a newer agent has and `T` does not.
    pub fn json(&self) -> Result<serde_json::Value> {
        self.decode_as()
    }

    /// Decodes into a type of the caller's. An empty answer counts as `null`.
    pub fn decode_as<U: DeserializeOwned>(&self) -> Result<U> {
        serde_json::from_slice(if self.body.is_empty() { b"null" } else { &self.body }).map_err(Error::Decode)
    }

    /// The Raft index of the last change to what was read, for a blocking query. Zero if the endpoint has none.
    pub fn index(&self) -> u64 {
        self.header("x-nomad-index").and_then(|index| index.parse().ok()).unwrap_or(0)
    }

    /// Where the next page of a list starts, if there is one.
    pub fn next_token(&self) -> Option<&str> {
        self.header("x-nomad-nexttoken")
    }

    /// A header's value, unless it is empty.
    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.headers, name)
    }
}

/// An answer that is read as it arrives. A transfer that breaks off is an error, and never an early end.
pub struct Download {
    headers: HeaderMap,
    body: BufReader<Body>,
}

impl Download {
    pub(crate) fn new(response: drover_http::Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        Self { headers: head.headers, body: BufReader::with_capacity(DOWNLOAD_BUFFER_BYTES, body) }
    }

    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        header(&self.headers, name)
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.body.read(buffer)
    }
}

impl BufRead for Download {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.body.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.body.consume(count);
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().filter(|text| !text.is_empty())
}
