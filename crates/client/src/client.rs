//! A client's configuration, and the sending of one HTTP request.

use std::fmt;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use drover_http::blocking::{self, Body};
use drover_http::header::CONTENT_TYPE;
use drover_http::{ClientTls, HeaderMap, HeaderValue, Options, Proxies, Request, Response, Uri};

use crate::request::Call;
use crate::{Address, Error, Result};

pub(crate) const TOKEN_HEADER: &str = "x-nomad-token";
/// Longer than an agent takes to answer or to give up.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Large, since a conflict comes with the variable that is in the way.
const REFUSAL_BYTES_MAX: u64 = 1 << 20;

/// Where the agent is, and how to talk to it. Nothing is taken from the environment unless the caller does so, as
/// with [`Proxies::from_env`].
#[derive(Clone, Default)]
pub struct Config {
    pub address: Address,
    /// The secret of an ACL token, or a workload identity.
    pub token: Option<String>,
    /// `default` if absent. In lists, `*` is every namespace that the token may see.
    pub namespace: Option<String>,
    pub region: Option<String>,
    /// Used, and its files read, only with an `https://` address.
    pub tls: ClientTls,
    /// The name to expect in the agent's certificate, if not the address's host.
    pub tls_server_name: Option<String>,
    pub proxies: Proxies,
}

/// A client of one agent. Its clones share a pool of connections. It follows no redirect, since that would hand the
/// token to another host.
#[derive(Clone)]
pub struct Client {
    pub(crate) transport: Arc<Transport>,
    namespace: Option<String>,
    region: Option<String>,
}

pub(crate) struct Transport {
    http: blocking::Client,
    pub(crate) options: Options,
    pub(crate) address: Address,
    pub(crate) token: Option<HeaderValue>,
}

impl Client {
    /// Reads the TLS files, if the address needs them, and does not contact the agent.
    pub fn new(config: Config) -> Result<Self> {
        let Config { address, token, namespace, region, tls, tls_server_name, proxies } = config;
        let mut token = token.map(|token| HeaderValue::from_str(&token)).transpose().map_err(|_| Error::BadToken)?;
        if let Some(token) = &mut token {
            token.set_sensitive(true);
        }
        let unix_socket = address.unix_socket().map(Into::into);
        let options = Options {
            tls,
            server_name: tls_server_name,
            proxies: if unix_socket.is_some() { Proxies::none() } else { proxies },
            unix_socket,
            connect_timeout: Some(CONNECT_TIMEOUT),
            ..Options::default()
        };
        let http = blocking::Client::new(options.clone()).map_err(Error::Runtime)?;
        if address.is_tls() {
            http.load_tls()?;
            if options.server_name.as_deref().is_some_and(|name| !drover_http::is_server_name(name)) {
                return Err(Error::BadServerName);
            }
        }
        Ok(Self { transport: Arc::new(Transport { http, options, address, token }), namespace, region })
    }

    pub fn address(&self) -> &Address {
        &self.transport.address
    }

    pub fn has_token(&self) -> bool {
        self.transport.token.is_some()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    pub fn region(&self) -> Option<&str> {
        self.region.as_deref()
    }

    /// A clone whose requests are about `namespace`.
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.to_owned()), ..self.clone() }
    }

    /// A clone whose requests are for `region`.
    pub fn in_region(&self, region: &str) -> Self {
        Self { region: Some(region.to_owned()), ..self.clone() }
    }

    /// The certificate that the agent presents, in DER. `None` without TLS.
    pub fn peer_certificate(&self) -> Result<Option<Vec<u8>>> {
        let transport = &self.transport;
        let connection = transport.http.connect(&transport.uri("/")?).map_err(|cause| transport.unreachable(cause))?;
        Ok(connection.peer_certificate().map(|certificate| certificate.to_vec()))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Client");
        fields.field("address", self.address()).field("namespace", &self.namespace).finish_non_exhaustive()
    }
}

impl Transport {
    pub(crate) fn uri(&self, target: &str) -> Result<Uri> {
        self.address.url_of(target).parse().map_err(|_| Error::BadPath)
    }

    pub(crate) fn unreachable(&self, cause: drover_http::Error) -> Error {
        Error::Unreachable { url: self.address.to_string(), cause }
    }

    /// Returns the answer whatever its status. `headers` replace those that would be sent.
    pub(crate) fn exchange(&self, call: &Call, headers: HeaderMap) -> Result<Response<Body>> {
        let mut request = self.head(call)?;
        if let Some(body) = &call.body {
            request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(body.content_type));
        }
        request.headers_mut().extend(headers);
        let request = request.map(|()| call.body.as_ref().map_or_else(Bytes::new, |body| body.bytes.clone()));
        let timeout = ANSWER_TIMEOUT.saturating_add(call.blocks_for);
        self.http.send(request, Some(timeout)).map_err(|cause| self.unreachable(cause))
    }

    /// Sends content of any length as it is read, and waits for as long as the agent takes over it.
    pub(crate) fn upload(&self, call: &Call, content: &mut dyn Read) -> Result<Response<Body>> {
        let mut request = self.head(call)?;
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(crate::request::OCTET_STREAM));
        require_success(self.http.upload(request, content).map_err(|cause| self.unreachable(cause))?)
    }

    fn head(&self, call: &Call) -> Result<Request<()>> {
        let mut request = Request::new(());
        *request.method_mut() = call.method.clone();
        *request.uri_mut() = self.uri(call.target()?)?;
        if let Some(token) = &self.token {
            request.headers_mut().insert(TOKEN_HEADER, token.clone());
        }
        Ok(request)
    }
}

pub(crate) fn require_success(response: Response<Body>) -> Result<Response<Body>> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let mut body = Vec::new();
    response.into_body().take(REFUSAL_BYTES_MAX).read_to_end(&mut body).map_err(Error::Interrupted)?;
    Err(Error::refused(status, &body))
}
