//! Sends requests, directly or through a proxy.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::header::PROXY_AUTHORIZATION;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::access::is_local;
use crate::connect::{Connector, Dialer, Route};
use crate::{Body, ClientTls, Connection, Error, NetworkAccess, Proxies};

/// Consul allows one client 200 connections by default, and counts idle ones.
const IDLE_PER_HOST_MAX: usize = 8;
/// Shorter than the minute after which many load balancers drop an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);

pub(crate) type RequestBody = UnsyncBoxBody<Bytes, io::Error>;
type Pool = legacy::Client<Connector, RequestBody>;

/// How a client connects. By default it goes straight to any address, and trusts the system's authorities.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub tls: ClientTls,
    /// The name to expect in the server's certificate, if not the URL's host.
    pub server_name: Option<String>,
    /// Where every connection goes, whatever the URL's host.
    pub unix_socket: Option<PathBuf>,
    /// Used only with [`NetworkAccess::Node`]: a proxy would connect from its own network, with the agent's password.
    pub proxies: Proxies,
    pub access: NetworkAccess,
    /// Refuses link-local addresses, and the others where a cloud hands out its machine's credentials.
    pub deny_cloud_metadata: bool,
    /// For looking up the host, connecting and the TLS handshake together.
    pub connect_timeout: Option<Duration>,
}

/// An HTTP client. Its clones share its connections, and no other client does, so a connection is only ever reused
/// under the [`Options`] that it was opened with.
#[derive(Clone)]
pub struct Client {
    dialer: Arc<Dialer>,
    direct: Pool,
    proxied: Pool,
}

impl Client {
    /// Reads no file and contacts nothing.
    pub fn new(options: Options) -> Self {
        let dialer = Arc::new(Dialer::new(options));
        let pool = |route| {
            legacy::Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .pool_max_idle_per_host(IDLE_PER_HOST_MAX)
                .http1_title_case_headers(true)
                .build(Connector { dialer: dialer.clone(), route })
        };
        Self { direct: pool(Route::Direct), proxied: pool(Route::Proxy), dialer }
    }

    /// Reads the TLS files now, to find a mistake in them early. Otherwise the first HTTPS request reads them.
    pub fn load_tls(&self) -> Result<(), crate::ClientTlsError> {
        self.dialer.load_tls().map(drop)
    }

    /// Sends a request with an absolute URL, and returns once the response's headers have come.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Error> {
        self.send_body(request.map(|bytes| Full::new(bytes).map_err(|never| match never {}).boxed_unsync())).await
    }

    /// Like [`Self::send`], and reads the body too, of which no more than `bytes_max` is kept.
    pub async fn fetch(&self, request: Request<Bytes>, bytes_max: usize) -> Result<Response<Vec<u8>>, Error> {
        let (head, body) = self.send(request).await?.into_parts();
        Ok(Response::from_parts(head, body.read_up_to(bytes_max).await?))
    }

    pub(crate) async fn send_body(&self, mut request: Request<RequestBody>) -> Result<Response<Body>, Error> {
        let url = request.uri().clone();
        let Some(proxy) = self.proxy_for(&url).await? else {
            return Ok(self.direct.request(request).await?.map(Body));
        };
        // In a tunnel the server reads the headers, and must not see the proxy's password.
        if let Some(password) = proxy.basic_auth().filter(|_| !is_https(&url)) {
            request.headers_mut().insert(PROXY_AUTHORIZATION, password.clone());
        }
        Ok(self.proxied.request(request).await?.map(Body))
    }

    /// Opens a connection outside the pool, as for a WebSocket. The URL's scheme is `http` or `https`.
    pub async fn connect(&self, url: &Uri) -> Result<Connection, Error> {
        let route = if self.proxy_for(url).await?.is_some() { Route::Tunnel } else { Route::Direct };
        self.dialer.connect(url, route).await
    }

    /// The addresses of a host, if this client may connect to all of them. A program that connects in its place must
    /// use these, since a second lookup may give others.
    pub async fn resolve(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, Error> {
        self.dialer.resolve(host, port).await
    }

    async fn proxy_for(&self, url: &Uri) -> Result<Option<Intercept>, Error> {
        let Some(proxy) = self.dialer.proxy_for(url) else { return Ok(None) };
        if !self.dialer.options.deny_cloud_metadata {
            return Ok(Some(proxy));
        }
        // The proxy looks the host up for itself, so check it here first.
        let (host, port) = host_and_port(url)?;
        match self.resolve(host, port).await {
            Ok(addresses) if addresses.iter().any(|address| is_local(address.ip())) => Ok(None),
            Ok(_) => Ok(Some(proxy)),
            // Often only the proxy can look up outside names. That is safe over TLS, which no metadata service speaks.
            Err(Error::Resolve(_)) if is_https(url) => Ok(Some(proxy)),
            Err(error) => Err(error),
        }
    }
}

pub(crate) fn is_https(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

/// A URL's host, without the brackets of an IPv6 address, and its port or else that of its scheme.
pub fn host_and_port(url: &Uri) -> Result<(&str, u16), Error> {
    let host = url.host().ok_or(Error::BadHost)?.trim_matches(['[', ']']);
    Ok((host, url.port_u16().unwrap_or(if is_https(url) { 443 } else { 80 })))
}
