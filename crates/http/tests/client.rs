//! The client against servers and proxies on loopback.

#![allow(clippy::unwrap_used)]

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use drover_http::{Client, ClientTls, Error, InternalSubnets, NetworkAccess, Options, Proxies, Request, blocking};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

/// Answers each request with the text of its head, and acts as a proxy's tunnel to `tunnel_to`.
struct Echo {
    address: SocketAddr,
    connections: Arc<AtomicUsize>,
}

#[derive(Clone, Default)]
struct EchoOptions {
    tls: Option<TlsAcceptor>,
    tunnel_to: Option<SocketAddr>,
}

impl Echo {
    async fn start(options: EchoOptions) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let echo = Self { address: listener.local_addr().unwrap(), connections: Arc::default() };
        let connections = echo.connections.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                connections.fetch_add(1, Ordering::SeqCst);
                let EchoOptions { tls, tunnel_to } = options.clone();
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => serve(tls.accept(stream).await?, tunnel_to).await,
                        None => serve(stream, tunnel_to).await,
                    }
                });
            }
        });
        echo
    }

    async fn plain() -> Self {
        Self::start(EchoOptions::default()).await
    }

    fn url(&self) -> String {
        format!("http://{}/", self.address)
    }

    fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    fn as_proxy(&self) -> Proxies {
        let url = format!("http://me:word@{}", self.address);
        Proxies::new(&url, &url, "")
    }
}

const PROXY_PASSWORD: &str = "Proxy-Authorization: Basic bWU6d29yZA==";

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, tunnel_to: Option<SocketAddr>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        if head.starts_with("CONNECT ") {
            let Some(target) = tunnel_to.filter(|_| head.contains(PROXY_PASSWORD)) else {
                return stream.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n").await;
            };
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            return tokio::io::copy_bidirectional(&mut stream, &mut TcpStream::connect(target).await?).await.map(drop);
        }
        stream.write_all(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{head}", head.len()).as_bytes()).await?;
    }
}

/// A server whose certificate is for `server.invalid`, and the settings that trust it.
async fn tls_server(dir: &tempfile::TempDir) -> (Echo, ClientTls) {
    let issued = rcgen::generate_simple_self_signed(["server.invalid".to_owned()]).unwrap();
    let ca_file = dir.path().join("ca.pem");
    std::fs::write(&ca_file, drover_http::certificate_pem(issued.cert.der())).unwrap();
    let key = PrivateKeyDer::try_from(issued.signing_key.serialize_der()).unwrap();
    let provider = ClientTls { skip_verify: true, ..ClientTls::default() }.config().unwrap().crypto_provider().clone();
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let config = builder.with_no_client_auth().with_single_cert(vec![issued.cert.der().clone()], key);
    let tls = Some(Arc::new(config.unwrap()).into());
    (
        Echo::start(EchoOptions { tls, tunnel_to: None }).await,
        ClientTls { ca_file: Some(ca_file), ..Default::default() },
    )
}

fn request(url: &str) -> Request<Bytes> {
    Request::get(url).body(Bytes::new()).unwrap()
}

async fn get(client: &Client, url: &str) -> Result<String, Error> {
    Ok(String::from_utf8(client.fetch(request(url), 4096).await?.into_body()).unwrap())
}

#[tokio::test]
async fn a_connection_is_reused_but_never_by_a_client_with_less_access() {
    let server = Echo::plain().await;
    let client = Client::new(Options::default());
    for _ in 0..20 {
        get(&client.clone(), &server.url()).await.unwrap();
    }
    // A connection goes back to the pool a moment after its response, so a second one may be opened.
    let opened = server.connections();
    assert!(opened < 10, "{opened} connections");

    let access = NetworkAccess::Container(InternalSubnets::fixed(Vec::new()));
    let proxy = Echo::plain().await;
    let guarded = Client::new(Options { access, proxies: proxy.as_proxy(), ..Options::default() });
    for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"] {
        let refusal = get(&guarded, &format!("http://{host}:{}/", server.address.port())).await.unwrap_err();
        assert!(matches!(refusal, Error::Forbidden(_)), "{host}: {refusal}");
    }
    assert_eq!(server.connections(), opened);
    assert_eq!(proxy.connections(), 0);
}

#[tokio::test]
async fn a_path_is_sent_as_it_is_written() {
    let server = Echo::plain().await;
    let head = get(&Client::new(Options::default()), &format!("{}a/../b?c='", server.url())).await.unwrap();
    assert!(head.starts_with("GET /a/../b?c=' HTTP/1.1"), "{head}");
}

#[tokio::test]
async fn plain_http_goes_to_the_proxy_unless_it_is_for_loopback() {
    let proxy = Echo::plain().await;
    let client = Client::new(Options { proxies: proxy.as_proxy(), ..Options::default() });
    let head = get(&client, "http://server.invalid/a").await.unwrap();
    assert!(head.starts_with("GET http://server.invalid/a HTTP/1.1") && head.contains(PROXY_PASSWORD), "{head}");

    let local = Echo::plain().await;
    let head = get(&client, &local.url()).await.unwrap();
    assert!(head.starts_with("GET / ") && !head.contains(PROXY_PASSWORD), "{head}");

    // Only a lookup shows that this host is loopback.
    let checking = Client::new(Options { proxies: proxy.as_proxy(), deny_cloud_metadata: true, ..Options::default() });
    get(&checking, &format!("http://2130706433:{}/", local.address.port())).await.unwrap();
    assert_eq!((proxy.connections(), local.connections()), (1, 2));
}

#[tokio::test]
async fn https_goes_through_a_tunnel_and_the_server_never_sees_the_proxys_password() {
    let dir = tempfile::tempdir().unwrap();
    let (server, tls) = tls_server(&dir).await;
    let proxy = Echo::start(EchoOptions { tls: None, tunnel_to: Some(server.address) }).await;
    let client = Client::new(Options { tls, proxies: proxy.as_proxy(), ..Options::default() });
    let head = get(&client, "https://server.invalid/a").await.unwrap();
    assert!(head.starts_with("GET /a ") && !head.contains("Proxy"), "{head}");

    let refusing = Echo::plain().await;
    let client = Client::new(Options { proxies: refusing.as_proxy(), ..Options::default() });
    let refusal = get(&client, "https://server.invalid/a").await.unwrap_err().to_string();
    assert!(refusal.starts_with(&format!("the proxy at {}: ", refusing.address)), "{refusal}");
}

#[tokio::test]
async fn a_certificate_must_have_the_expected_name() {
    let dir = tempfile::tempdir().unwrap();
    let (server, tls) = tls_server(&dir).await;
    let url = format!("https://{}/", server.address);
    let by_address = Client::new(Options { tls: tls.clone(), ..Options::default() });
    assert!(matches!(get(&by_address, &url).await.unwrap_err().tls(), Some(rustls::Error::InvalidCertificate(_))));

    let by_name = Client::new(Options { tls, server_name: Some("server.invalid".into()), ..Options::default() });
    get(&by_name, &url).await.unwrap();
    assert!(by_name.connect(&url.parse().unwrap()).await.unwrap().peer_certificate().is_some());
}

#[cfg(unix)]
#[tokio::test]
async fn a_unix_socket_takes_every_request_and_no_proxy() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    let listener = tokio::net::UnixListener::bind(&path).unwrap();
    tokio::spawn(async move { serve(listener.accept().await?.0, None).await });
    let proxy = Echo::plain().await;
    let client = Client::new(Options { unix_socket: Some(path), proxies: proxy.as_proxy(), ..Options::default() });
    assert!(get(&client, "http://server.invalid/a").await.unwrap().starts_with("GET /a "));
    assert_eq!(proxy.connections(), 0);
}

#[test]
fn the_blocking_client_reads_a_body_and_gives_up_on_a_silent_server() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let server = runtime.block_on(Echo::plain());
    let client = blocking::Client::new(Options::default()).unwrap();
    let mut head = String::new();
    client.send(request(&server.url()), None).unwrap().body_mut().read_to_string(&mut head).unwrap();
    assert!(head.starts_with("GET / "));

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", silent.local_addr().unwrap());
    assert!(matches!(client.send(request(&url), Some(Duration::from_millis(50))), Err(Error::Timeout)));
}

#[test]
fn an_upload_whose_content_fails_is_never_completed() {
    struct Broken;

    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("the disk has failed"))
        }
    }

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let request = Request::put(format!("http://{}/", listener.local_addr().unwrap())).body(()).unwrap();
    let client = blocking::Client::new(Options::default()).unwrap();
    let failure = client.upload(request, &mut b"part".chain(Broken)).err().unwrap();
    assert_eq!(failure.to_string(), "the disk has failed");
    let received = io::read_to_string(listener.accept().unwrap().0).unwrap();
    assert!(!received.ends_with("\r\n0\r\n\r\n"), "{received}");
}
