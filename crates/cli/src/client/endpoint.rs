//! An agent's address, and connections to it.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use ureq::http::Uri;

use super::tls::Trust;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const UNIX: &str = "unix://";

#[derive(Debug)]
pub(crate) struct Endpoint {
    /// With its scheme and port, and no `/` at the end.
    pub url: String,
    /// `url` without its scheme.
    pub base: String,
    host: String,
    port: u16,
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
}

impl Endpoint {
    pub(crate) fn new(address: &str, trust: &Trust) -> Result<Self> {
        const EXAMPLE: &str = "the agent's address should look like http://127.0.0.1:4646";
        if address.trim().starts_with(UNIX) {
            let host = "localhost".to_owned();
            return Ok(Self { url: address.trim().into(), base: host.clone(), host, port: 0, tls: None });
        }
        let uri: Uri = address.trim().parse().context(EXAMPLE)?;
        let (scheme, default_port) = match uri.scheme_str() {
            Some("http") => ("http", 80),
            Some("https") => ("https", 443),
            _ => bail!("{EXAMPLE}, with http:// or https://"),
        };
        let authority = uri.authority().context(EXAMPLE)?;
        ensure!(!authority.as_str().contains('@'), "the agent's address cannot hold a user name; use DROVER_TOKEN");
        ensure!(authority.port().is_some() || authority.as_str() == authority.host(), "{EXAMPLE}, with a valid port");
        let port = authority.port_u16().unwrap_or(default_port);
        let base = format!("{}:{port}{}", authority.host(), uri.path().trim_end_matches('/'));
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let tls = (scheme == "https").then(|| trust.settings(&host)).transpose()?;
        Ok(Self { url: format!("{scheme}://{base}"), base, host, port, tls })
    }

    /// The same scheme and port at another host.
    pub(crate) fn url_at(&self, host: &str) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        format!("{scheme}://{host}:{}", self.port)
    }

    pub(crate) fn connect(&self) -> io::Result<Stream> {
        if let Some(path) = self.url.strip_prefix(UNIX) {
            // Reading, writing and time-outs are the same calls for both kinds of socket.
            return Ok(Stream::Plain(OwnedFd::from(UnixStream::connect(path)?).into()));
        }
        let mut attempt = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in (self.host.as_str(), self.port).to_socket_addrs()? {
            attempt = attempt.or_else(|_: io::Error| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let mut socket = attempt?;
        socket.set_nodelay(true)?;
        let Some((config, name)) = self.tls.clone() else { return Ok(Stream::Plain(socket)) };
        let mut session = ClientConnection::new(config, name).map_err(io::Error::other)?;
        socket.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        session.complete_io(&mut socket)?;
        Ok(Stream::Tls(Box::new(StreamOwned::new(session, socket))))
    }

    /// Says what to do about a failed exchange.
    pub(crate) fn unreachable(&self, error: io::Error) -> anyhow::Error {
        let advice = match (error.get_ref().and_then(|inner| inner.downcast_ref()), error.kind()) {
            (Some(rustls::Error::InvalidCertificate(_)), _) => {
                "Set DROVER_CACERT to the file of the cluster's certificate authority, and use a name that its certificate has."
            }
            (Some(_), _) => "If the agent does not use TLS on that address, write http:// in DROVER_ADDR.",
            (_, io::ErrorKind::ConnectionRefused) => {
                "Start one with `drover agent -dev`, or set DROVER_ADDR to where yours listens."
            }
            (_, io::ErrorKind::Other) if self.tls.is_none() => {
                "Check DROVER_ADDR. Beyond loopback, agents want https://."
            }
            _ => "Check DROVER_ADDR, and that the agent is running.",
        };
        anyhow!("no answer from an agent at {}: {error}\n{advice}", self.url)
    }
}

#[derive(Debug)]
pub enum Stream {
    Plain(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
}

impl Stream {
    pub fn socket(&self) -> &TcpStream {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(stream) => stream.get_ref(),
        }
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.read(buffer),
            Self::Tls(stream) => stream.read(buffer),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.write(bytes),
            Self::Tls(stream) => stream.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Plain(socket) => socket.flush(),
            Self::Tls(stream) => stream.flush(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(address: &str) -> Option<String> {
        Endpoint::new(address, &Trust::default()).ok().map(|endpoint| endpoint.url)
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
