//! The API's listeners, and their TLS.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use drover_api::{Api, Backend, Peer};
use drover_protocol::net::{FdPressure, Stream};
use drover_settings::Settings;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::files::DataDir;
use super::{Tasks, bind, certificate, local_address};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The most TLS handshakes at once. More connections wait in the kernel's queue.
const HANDSHAKES_MAX: usize = 1024;
/// The pause after a failure to accept, which is mostly a lack of file descriptors.
pub(super) const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// One listener for each of `settings.http`.
pub(super) async fn listen(settings: &mut Settings) -> Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for wanted in &mut settings.http {
        listeners.push(bind(&mut wanted.address, &mut settings.advertise_http, "HTTP").await?);
    }
    Ok(listeners)
}

pub(super) fn local_url(settings: &Settings) -> String {
    let url = |listener: &drover_settings::HttpListener| {
        format!("{}://{}", if listener.tls { "https" } else { "http" }, local_address(listener.address))
    };
    settings.http.iter().min_by_key(|listener| listener.tls).map(url).unwrap_or_default()
}

pub(super) fn serve(
    listeners: Vec<TcpListener>,
    settings: &Settings,
    api: &Api,
    backend: Backend,
    data: &DataDir,
    tasks: &mut Tasks,
) -> Result<()> {
    let hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
    let mut acceptor = None;
    if settings.http.iter().any(|listener| listener.tls) {
        let certificate = match &settings.certificate {
            Some(files) => certificate::from_files(files.clone(), hangups, tasks)?,
            None => certificate::from_cluster(settings, backend, data.authority_file(), tasks),
        };
        let config = rustls::ServerConfig::builder_with_provider(drover_protocol::crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(certificate);
        acceptor = Some(TlsAcceptor::from(Arc::new(config)));
    }
    for (listener, wanted) in listeners.into_iter().zip(&settings.http) {
        tasks.spawn(accept(listener, acceptor.clone().filter(|_| wanted.tls), api.clone()));
    }
    Ok(())
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, api: Api) -> anyhow::Error {
    let handshakes = Arc::new(Semaphore::new(HANDSHAKES_MAX));
    loop {
        let permit = handshakes.clone().acquire_owned().await;
        match listener.accept().await {
            Ok((stream, remote)) => {
                let pressure = FdPressure::at(&stream);
                let tls = tls.clone();
                let api = api.clone();
                if pressure == FdPressure::Full {
                    continue;
                }
                tokio::spawn(async move {
                    let opened = open(stream, tls).await;
                    drop(permit);
                    match opened {
                        Ok((stream, _)) if pressure == FdPressure::Tight => {
                            Api::refuse(stream, FdPressure::ADVICE).await
                        }
                        Ok((stream, local)) => api.serve(stream, Peer::Direct { remote, local }).await,
                        Err(error) => tracing::debug!("HTTP connection from {remote}: {error:#}"),
                    }
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept an HTTP connection: {error}");
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn open(stream: TcpStream, tls: Option<TlsAcceptor>) -> Result<(Stream, std::net::SocketAddr)> {
    stream.set_nodelay(true)?;
    let local = stream.local_addr()?;
    let Some(tls) = tls else { return Ok((Box::new(stream), local)) };
    let secured = timeout(HANDSHAKE_TIMEOUT, secure(stream, tls)).await.context("it was too slow to start TLS")??;
    Ok((secured, local))
}

/// Plain HTTP sent to a TLS port is told so in words, as clients show no more than "connection reset" otherwise.
async fn secure(mut stream: TcpStream, tls: TlsAcceptor) -> Result<Stream> {
    use tokio::io::AsyncWriteExt;
    const TLS_HANDSHAKE: u8 = 0x16;
    const REFUSAL: &str = "HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\n\
        This address speaks HTTPS: use https://, with DROVER_CACERT naming ca.pem from the agent's data folder.\n";
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first != [TLS_HANDSHAKE] {
        stream.write_all(REFUSAL.as_bytes()).await?;
        stream.shutdown().await?;
        // Closing with the request unread would reset the connection, and lose the answer.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
        anyhow::bail!("it spoke plain HTTP");
    }
    Ok(Box::new(tls.accept(stream).await?))
}
