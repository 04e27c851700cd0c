//! Opens connections. Every address is checked here, after its lookup and before it is dialled.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use hyper::Uri;
use hyper_util::client::legacy::connect::{self, Connected, proxy::Tunnel};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsConnector;
use tower_service::Service;

use crate::access::is_cloud_metadata;
use crate::client::is_https;
use crate::{ClientTlsError, Error, NetworkAccess, Options, host_and_port};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Direct,
    /// Plain HTTP goes to the proxy as requests, and HTTPS through a tunnel.
    Proxy,
    /// Through a `CONNECT` tunnel, whatever the scheme.
    Tunnel,
}

pub(crate) struct Dialer {
    pub options: Options,
    tls: OnceLock<Arc<ClientConfig>>,
}

impl Dialer {
    pub(crate) fn new(options: Options) -> Self {
        Self { options, tls: OnceLock::new() }
    }

    /// Blocks the first time, to read files.
    pub(crate) fn load_tls(&self) -> Result<Arc<ClientConfig>, ClientTlsError> {
        if let Some(config) = self.tls.get() {
            return Ok(config.clone());
        }
        let config = self.options.tls.config()?;
        Ok(self.tls.get_or_init(|| Arc::new(config)).clone())
    }

    pub(crate) fn proxy_for(&self, url: &Uri) -> Option<Intercept> {
        let may_use_proxy = self.options.access == NetworkAccess::Node && self.options.unix_socket.is_none();
        self.options.proxies.for_url(url).filter(|_| may_use_proxy)
    }

    pub(crate) async fn resolve(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, Error> {
        let found = tokio::net::lookup_host((host, port)).await.map_err(|cause| Error::Resolve(cause.into()))?;
        let addresses: Vec<_> = found.collect();
        if self.options.deny_cloud_metadata && addresses.iter().any(|address| is_cloud_metadata(address.ip())) {
            return Err(Error::CloudMetadata);
        }
        self.options.access.check(&addresses).await.map_err(|cause| Error::Forbidden(cause.into()))?;
        Ok(addresses)
    }

    pub(crate) async fn connect(self: &Arc<Self>, url: &Uri, route: Route) -> Result<Connection, Error> {
        let connecting = async {
            let connection = match self.proxy_for(url).filter(|_| route != Route::Direct) {
                Some(proxy) => through_proxy(&proxy, url, route).await?,
                None => self.dial(url).await?,
            };
            if is_https(url) { self.handshake(connection, url).await } else { Ok(connection) }
        };
        match self.options.connect_timeout {
            Some(limit) => tokio::time::timeout(limit, connecting).await.map_err(|_| Error::ConnectTimeout)?,
            None => connecting.await,
        }
    }

    async fn dial(&self, url: &Uri) -> Result<Connection, Error> {
        if let Some(path) = &self.options.unix_socket {
            return dial_unix(path).await.map_err(Error::connect);
        }
        let (host, port) = host_and_port(url)?;
        let addresses = self.resolve(host, port).await?;
        let stream = self.options.access.connect(&addresses).await.map_err(Error::connect)?;
        stream.set_nodelay(true).map_err(Error::connect)?;
        Ok(Connection::new(stream))
    }

    async fn handshake(self: &Arc<Self>, connection: Connection, url: &Uri) -> Result<Connection, Error> {
        let (host, _) = host_and_port(url)?;
        let name = self.options.server_name.as_deref().unwrap_or(host).to_owned();
        let name = ServerName::try_from(name).map_err(|_| Error::BadHost)?;
        let connector = TlsConnector::from(self.tls_config().await?);
        let stream = connector.connect(name, connection).await.map_err(Error::connect)?;
        let peer_certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
        Ok(Connection { peer_certificate, ..Connection::new(stream) })
    }

    async fn tls_config(self: &Arc<Self>) -> Result<Arc<ClientConfig>, Error> {
        if let Some(config) = self.tls.get() {
            return Ok(config.clone());
        }
        let dialer = self.clone();
        let loaded = tokio::task::spawn_blocking(move || dialer.load_tls()).await.map_err(Error::exchange)?;
        loaded.map_err(|cause| Error::TlsConfig(cause.into()))
    }
}

#[cfg(unix)]
async fn dial_unix(path: &std::path::Path) -> io::Result<Connection> {
    tokio::net::UnixStream::connect(path).await.map(Connection::new)
}

#[cfg(not(unix))]
async fn dial_unix(_: &std::path::Path) -> io::Result<Connection> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this system has no Unix sockets"))
}

async fn through_proxy(proxy: &Intercept, url: &Uri, route: Route) -> Result<Connection, Error> {
    let address = proxy.uri().authority().map(ToString::to_string).unwrap_or_default();
    let failed = |cause| Error::Proxy { proxy: address.clone(), cause };
    if !matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
        return Err(failed(Arc::new(io::Error::other("only HTTP and HTTPS proxies can be used"))));
    }
    // The proxy is the operator's, so it gets neither the server's TLS settings nor the checks on a job's addresses.
    let dialer = Arc::new(Dialer::new(Options::default()));
    let mut connector = Connector { dialer, route: Route::Direct };
    if route == Route::Proxy && !is_https(url) {
        let connection = connector.call(proxy.uri().clone()).await.map_err(|cause| failed(Arc::new(cause)))?;
        return Ok(Connection { is_to_proxy: true, ..connection.into_inner() });
    }
    let mut tunnel = Tunnel::new(proxy.uri().clone(), connector);
    if let Some(password) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(password.clone());
    }
    // The library would take port 443 for any URL without one.
    let (_, port) = host_and_port(url)?;
    let target = format!("{}:{port}", url.host().unwrap_or_default()).parse().map_err(|_| Error::BadHost)?;
    let connection = tunnel.call(target).await.map_err(|cause| failed(Arc::new(cause)))?;
    Ok(Connection::new(connection.into_inner()))
}

/// A [`Dialer`] in the form that the pool takes.
#[derive(Clone)]
pub(crate) struct Connector {
    pub dialer: Arc<Dialer>,
    pub route: Route,
}

impl Service<Uri> for Connector {
    type Response = TokioIo<Connection>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let Self { dialer, route } = self.clone();
        Box::pin(async move { dialer.connect(&url, route).await.map(TokioIo::new) })
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A byte stream to a server, with any TLS handshake done.
pub struct Connection {
    stream: Box<dyn Stream>,
    peer_certificate: Option<CertificateDer<'static>>,
    /// Whether a proxy reads the requests, which must then name their whole URL.
    is_to_proxy: bool,
}

impl Connection {
    fn new(stream: impl Stream + 'static) -> Self {
        Self { stream: Box::new(stream), peer_certificate: None, is_to_proxy: false }
    }

    /// The server's own certificate, or `None` without TLS.
    pub fn peer_certificate(&self) -> Option<&CertificateDer<'static>> {
        self.peer_certificate.as_ref()
    }
}

impl connect::Connection for Connection {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_to_proxy)
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{InternalSubnets, Proxies};

    #[test]
    fn only_the_nodes_own_access_may_use_a_proxy() {
        let has_proxy = |access| {
            let dialer = Dialer::new(Options { access, proxies: Proxies::new("p.test", "", ""), ..Options::default() });
            dialer.proxy_for(&Uri::from_static("http://a.test/")).is_some()
        };
        assert!(has_proxy(NetworkAccess::Node));
        assert!(!has_proxy(NetworkAccess::Container(InternalSubnets::fixed(Vec::new()))));
        #[cfg(target_os = "linux")]
        assert!(!has_proxy(NetworkAccess::Group("namespace".into())));
    }
}
