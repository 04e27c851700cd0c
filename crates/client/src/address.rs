//! An agent's address.

use std::fmt::{self, Display};
use std::path::Path;
use std::str::FromStr;

use drover_http::Uri;

/// Where an agent listens unless its settings say otherwise.
pub const DEFAULT_ADDRESS: &str = "http://127.0.0.1:4646";

const UNIX_SCHEME: &str = "unix://";
const EXAMPLE: &str = "the agent's address should look like http://127.0.0.1:4646";

/// An `http://`, `https://` or `unix://` URL. It is displayed with its port, and with no `/` at the end.
///
/// ```
/// let address: drover_client::Address = "https://drover.example/".parse()?;
/// assert_eq!(address.to_string(), "https://drover.example:443");
/// # Ok::<(), drover_client::AddressError>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address(Kind);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Kind {
    /// An IPv6 `host` has its brackets.
    Tcp {
        is_tls: bool,
        host: String,
        port: u16,
        path_prefix: String,
    },
    Unix(String),
}

/// Why a text is not an [`Address`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("{EXAMPLE}")]
    Malformed,
    #[error("{EXAMPLE}, with http:// or https://")]
    Scheme,
    #[error("{EXAMPLE}, with a valid port")]
    Port,
    #[error("the agent's address cannot hold a user name")]
    UserName,
}

impl Address {
    pub fn is_tls(&self) -> bool {
        matches!(self.0, Kind::Tcp { is_tls: true, .. })
    }

    /// The same scheme and port at another host. `None` for a Unix socket.
    pub fn at_host(&self, host: &str) -> Option<Self> {
        let Kind::Tcp { is_tls, port, .. } = self.0 else { return None };
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        Some(Self(Kind::Tcp { is_tls, host, port, path_prefix: String::new() }))
    }

    pub(crate) fn unix_socket(&self) -> Option<&Path> {
        match &self.0 {
            Kind::Unix(path) => Some(Path::new(path)),
            Kind::Tcp { .. } => None,
        }
    }

    /// The HTTP URL of `target`, which is a path and a query.
    pub(crate) fn url_of(&self, target: &str) -> String {
        match self.0 {
            Kind::Unix(_) => format!("http://localhost{target}"),
            Kind::Tcp { .. } => format!("{self}{target}"),
        }
    }
}

impl Default for Address {
    /// [`DEFAULT_ADDRESS`].
    fn default() -> Self {
        Self(Kind::Tcp { is_tls: false, host: "127.0.0.1".into(), port: 4646, path_prefix: String::new() })
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if let Some(path) = text.trim().strip_prefix(UNIX_SCHEME) {
            return Ok(Self(Kind::Unix(path.to_owned())));
        }
        let uri: Uri = text.trim().parse().map_err(|_| AddressError::Malformed)?;
        let (is_tls, default_port) = match uri.scheme_str() {
            Some("http") => (false, 80),
            Some("https") => (true, 443),
            _ => return Err(AddressError::Scheme),
        };
        let authority = uri.authority().ok_or(AddressError::Malformed)?;
        if authority.as_str().contains('@') {
            return Err(AddressError::UserName);
        }
        let port = match authority.port_u16() {
            Some(port) => port,
            None if authority.as_str() == authority.host() => default_port,
            None => return Err(AddressError::Port),
        };
        let path_prefix = uri.path().trim_end_matches('/').to_owned();
        Ok(Self(Kind::Tcp { is_tls, host: authority.host().to_owned(), port, path_prefix }))
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Unix(path) => write!(f, "{UNIX_SCHEME}{path}"),
            Kind::Tcp { is_tls, host, port, path_prefix } => {
                write!(f, "{}://{host}:{port}{path_prefix}", if *is_tls { "https" } else { "http" })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(address: &str) -> Option<String> {
        address.parse::<Address>().ok().map(|address| address.to_string())
    }

    #[test]
    fn the_default_is_the_documented_one() {
        assert_eq!(DEFAULT_ADDRESS.parse(), Ok(Address::default()));
    }

    #[test]
    fn an_address_is_read_as_typed_and_never_guessed_at() {
        assert_eq!(url(" http://[::1]:4646/ ").as_deref(), Some("http://[::1]:4646"));
        assert_eq!(url("http://localhost/under/").as_deref(), Some("http://localhost:80/under"));
        for unclear in ["localhost:4646", "http://localhost:99999", "http://me:pass@localhost", "ftp://localhost"] {
            assert_eq!(url(unclear), None, "{unclear}");
        }
    }
}
