//! Why a request got no answer.

use std::error::Error as StdError;
use std::io;
use std::sync::Arc;

use crate::{ClientTlsError, connection_failure};

/// The text is the bare cause, to follow the caller's own account of what it tried.
///
/// Causes are in an `Arc` because the pool hands back only a reference to its connector's error.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("its host is not well formed")]
    BadHost,
    #[error("{0}")]
    TlsConfig(Arc<ClientTlsError>),
    #[error("{0}")]
    Resolve(Arc<io::Error>),
    #[error("it is at a link-local or cloud metadata address, which drover never asks")]
    CloudMetadata,
    /// The client's [`NetworkAccess`](crate::NetworkAccess) does not reach the address.
    #[error("{0}")]
    Forbidden(Arc<io::Error>),
    /// The connection or its TLS handshake failed.
    #[error("{}", connection_failure(.0))]
    Connect(Arc<io::Error>),
    #[error("connection timed out")]
    ConnectTimeout,
    #[error("the proxy at {proxy}: {}", innermost(&**cause))]
    Proxy { proxy: String, cause: Arc<dyn StdError + Send + Sync> },
    /// The connection broke, or what came over it is not HTTP.
    #[error("{}", innermost(&**.0))]
    Exchange(Arc<dyn StdError + Send + Sync>),
    #[error("the answer did not come in time")]
    Timeout,
}

impl Error {
    pub(crate) fn connect(cause: io::Error) -> Self {
        Self::Connect(Arc::new(cause))
    }

    pub(crate) fn exchange(cause: impl StdError + Send + Sync + 'static) -> Self {
        Self::Exchange(Arc::new(cause))
    }

    /// The nearest kind of I/O error, such as `ConnectionRefused`.
    pub fn io_kind(&self) -> io::ErrorKind {
        match self {
            Self::ConnectTimeout | Self::Timeout => io::ErrorKind::TimedOut,
            _ => self.io().map_or(io::ErrorKind::Other, io::Error::kind),
        }
    }

    /// The TLS error behind this one, as when the server's certificate is not trusted.
    pub fn tls(&self) -> Option<&rustls::Error> {
        self.io()?.get_ref()?.downcast_ref()
    }

    fn io(&self) -> Option<&io::Error> {
        match self {
            Self::Resolve(cause) | Self::Forbidden(cause) | Self::Connect(cause) => Some(cause),
            Self::Exchange(cause) => chain(&**cause).find_map(|cause| cause.downcast_ref()),
            _ => None,
        }
    }
}

impl From<hyper_util::client::legacy::Error> for Error {
    fn from(error: hyper_util::client::legacy::Error) -> Self {
        let of_connector = error.source().and_then(|cause| cause.downcast_ref::<Self>()).cloned();
        of_connector.unwrap_or_else(|| Self::exchange(error))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io_kind(), error)
    }
}

fn chain<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// hyper's outer errors name only the step that failed, as in "client error (SendRequest)".
fn innermost(error: &(dyn StdError + 'static)) -> String {
    let cause = chain(error).last().unwrap_or(error);
    cause.downcast_ref().map_or_else(|| cause.to_string(), connection_failure)
}
