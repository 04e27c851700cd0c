//! One HTTP request on a connection of its own, for checks and for Consul.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use drover_protocol::net::Stream;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use crate::network_access::NetworkAccess;

#[derive(Debug, Clone)]
pub(crate) struct Target {
    /// A name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
    /// With the name that the certificate must have.
    pub tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    pub access: NetworkAccess,
}

impl Target {
    /// `host:port`.
    pub(crate) fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    pub(crate) fn origin(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.authority())
    }

    pub(crate) async fn connect(&self) -> io::Result<Stream> {
        let addresses: Vec<_> = tokio::net::lookup_host((&*self.host, self.port)).await?.collect();
        let stream = self.access.connect(&addresses).await?;
        stream.set_nodelay(true)?;
        Ok(match self.tls.clone() {
            Some((config, name)) => Box::new(TlsConnector::from(config).connect(name, stream).await?),
            None => Box::new(stream),
        })
    }
}

/// The answer, with no more than `bytes_max` of its body.
pub(crate) async fn exchange(
    stream: Stream,
    request: Request<Bytes>,
    bytes_max: usize,
) -> io::Result<Response<Vec<u8>>> {
    let talk = async {
        let mut builder = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) = builder.title_case_headers(true).handshake(TokioIo::new(stream)).await?;
        let answer = async {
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
        driven(answer, connection).await
    };
    talk.await.map_err(|error: hyper::Error| io::Error::other(error))
}

/// Runs `work` beside the connection that it uses. If that fails, `work` hears of it.
pub(crate) async fn driven<T>(work: impl Future<Output = T>, connection: impl Future) -> T {
    tokio::pin!(work);
    tokio::select! {
        outcome = &mut work => return outcome,
        _ = connection => {}
    }
    work.await
}
