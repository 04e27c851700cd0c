//! The connection of one probe. Each probe has its own, because a pooled one would pass after the task stopped listening.

use std::io;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use drover_http::{ClientTls, ClientTlsError, NetworkAccess, connection_failure};
use drover_protocol::net::Stream;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

#[derive(Debug, Clone)]
pub(super) struct Target {
    /// A name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
    /// The TLS settings, and the name that the certificate must have.
    pub tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    pub access: NetworkAccess,
}

impl Target {
    /// `host:port`.
    pub(super) fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    pub(super) fn origin(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.authority())
    }

    pub(super) async fn connect(&self) -> io::Result<Stream> {
        let addresses: Vec<_> = tokio::net::lookup_host((&*self.host, self.port)).await?.collect();
        let stream = self.access.connect(&addresses).await?;
        stream.set_nodelay(true)?;
        Ok(match self.tls.clone() {
            Some((config, name)) => {
                let in_words = |error| io::Error::other(connection_failure(&error));
                Box::new(TlsConnector::from(config).connect(name, stream).await.map_err(in_words)?)
            }
            None => Box::new(stream),
        })
    }
}

/// Reads the system's authorities when they are first needed, and so may block.
pub(super) fn tls_config(skip_verify: bool, alpn: &str) -> Result<Arc<ClientConfig>, ClientTlsError> {
    static CONFIGS: [OnceLock<ClientConfig>; 2] = [const { OnceLock::new() }; 2];
    let cached = &CONFIGS[usize::from(skip_verify)];
    let mut config = match cached.get() {
        Some(config) => config.clone(),
        None => {
            let config = ClientTls { skip_verify, ..ClientTls::default() }.config()?;
            cached.get_or_init(|| config).clone()
        }
    };
    config.alpn_protocols = vec![alpn.into()];
    // A resumed session would go on passing after the certificate has expired.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}

/// Sends one request, and returns the response with no more than `bytes_max` of its body.
pub(super) async fn exchange(
    stream: Stream,
    request: Request<Bytes>,
    bytes_max: usize,
) -> io::Result<Response<Vec<u8>>> {
    let exchange = async {
        let mut builder = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) = builder.title_case_headers(true).handshake(TokioIo::new(stream)).await?;
        let response = async {
            let (head, mut body) = sender.send_request(request.map(Full::new)).await?.into_parts();
            let mut bytes = Vec::new();
            while bytes.len() < bytes_max
                && let Some(frame) = body.frame().await
            {
                bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
            }
            bytes.truncate(bytes_max);
            Ok(Response::from_parts(head, bytes))
        };
        with_connection(response, connection).await
    };
    exchange.await.map_err(|error: hyper::Error| io::Error::other(error))
}

/// Polls `work` together with the connection that it uses. If the connection fails, `work` returns the error.
pub(super) async fn with_connection<T>(work: impl Future<Output = T>, connection: impl Future) -> T {
    tokio::pin!(work);
    tokio::select! {
        outcome = &mut work => return outcome,
        _ = connection => {}
    }
    work.await
}
