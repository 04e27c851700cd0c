//! Downloads over HTTP, from any address but those where a cloud hands out its machine's credentials.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use drover_model::job::source::{Sum, Url};
use drover_model::job::{ArtifactMode, Texts};
use drover_protocol::net::Stream;
use drover_protocol::outside::ClientTls;
use http_body_util::{BodyExt, Empty};
use hyper::header::{HeaderName, HeaderValue, LOCATION};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::{Failure, Order, Yard};
use crate::blocking::blocking;
use crate::network_access::NetworkAccess;
use crate::web::driven;

const REDIRECTS_MAX: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const LIST_BYTES_MAX: u64 = 8 << 20;

pub(super) async fn fetch(order: &Order, yard: &Yard) -> Result<(), Failure> {
    if order.mode == ArtifactMode::Dir && order.source.archive.is_none() {
        return Err(Failure::lasting("over HTTP, only an archive can be a folder: remove `mode`"));
    }
    download(order, &order.source.url, &order.headers, &yard.download(), yard).await
}

/// The sum that a list, in the manner of `sha256sum` or of BSD's tools, gives for the artifact.
pub(super) async fn listed_sum(order: &Order, list: &Url, yard: &Yard) -> Result<Sum, Failure> {
    let headers = if is_same_site(list, &order.source.url) { order.headers.clone() } else { Texts::new() };
    let fetched = text(order, list, &headers, yard).await;
    let list = fetched.map_err(|why| match why {
        Failure::Lasting(why) => Failure::Lasting(format!("its list of checksums: {why}")),
        why => Failure::Passing(format!("its list of checksums: {why}")),
    })?;
    sum_in(&list, &order.source.url.file_name())
        .ok_or_else(|| Failure::lasting("its list of checksums has none for it"))
}

fn sum_in(list: &str, name: &str) -> Option<Sum> {
    let lines = list.trim_start_matches('\u{feff}').lines();
    lines.into_iter().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [sum] => Sum::parse(sum),
        [sum, file] | [_, file, "=", sum] if file.trim_matches(['*', '(', ')']).rsplit('/').next() == Some(name) => {
            Sum::parse(sum)
        }
        _ => None,
    })
}

pub(super) async fn text(order: &Order, url: &Url, headers: &Texts, yard: &Yard) -> Result<String, Failure> {
    let file = yard.path.join("text");
    let limit = Limit { bytes: LIST_BYTES_MAX, name: "the limit for a list" };
    receive(order, url, headers, Sink { file: &file, count: &AtomicU64::new(0), limit }).await?;
    Ok(tokio::fs::read_to_string(file).await?)
}

/// All the downloads of one yard share the node's limit.
pub(super) async fn download(order: &Order, url: &Url, headers: &Texts, to: &Path, yard: &Yard) -> Result<(), Failure> {
    let limit = Limit { bytes: order.limits.download_bytes, name: "the node's `http_max_size`" };
    receive(order, url, headers, Sink { file: to, count: &yard.downloaded, limit }).await
}

/// Where a body goes, and what it counts against.
struct Sink<'a> {
    file: &'a Path,
    count: &'a AtomicU64,
    limit: Limit,
}

struct Limit {
    bytes: u64,
    name: &'static str,
}

/// Headers and passwords go only to the site that the job names, and not to one that it redirects to.
async fn receive(order: &Order, first: &Url, headers: &Texts, sink: Sink<'_>) -> Result<(), Failure> {
    let mut url = first.clone();
    for _ in 0..=REDIRECTS_MAX {
        let request = request(&url, headers.iter().filter(|_| is_same_site(first, &url)))?;
        let stream = timeout(CONNECT_TIMEOUT, connect(&url, order)).await;
        let stream = stream.map_err(|_| Failure::passing("its server does not answer"))??;
        let mut builder = hyper::client::conn::http1::Builder::new();
        let opened = builder.title_case_headers(true).handshake(TokioIo::new(stream)).await;
        let (mut sender, connection) = opened.map_err(Failure::passing)?;
        let talk = async {
            let (head, body) = sender.send_request(request).await.map_err(Failure::passing)?.into_parts();
            match head.headers.get(LOCATION).and_then(|place| place.to_str().ok()) {
                Some(place) if head.status.is_redirection() => redirected(&url, place).map(Some),
                _ if head.status.is_success() => save(body, &sink).await.map(|()| None),
                _ => Err(Failure::Status(head.status)),
            }
        };
        match driven(talk, connection).await? {
            Some(next) => url = next,
            None => return Ok(()),
        }
    }
    Err(Failure::Lasting(format!("it is redirected over {REDIRECTS_MAX} times")))
}

fn is_same_site(one: &Url, other: &Url) -> bool {
    one.host == other.host && (one.scheme == other.scheme || other.scheme == "https")
}

pub(super) fn basic_authorization(user: &str) -> String {
    let colon = if user.contains(':') { "" } else { ":" };
    format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(format!("{user}{colon}")))
}

fn request<'a>(
    url: &Url,
    headers: impl Iterator<Item = (&'a String, &'a String)>,
) -> Result<Request<Empty<Bytes>>, Failure> {
    let (path, mark) = (if url.path.is_empty() { "/" } else { &url.path }, if url.query.is_empty() { "" } else { "?" });
    let request = Request::get(format!("{path}{mark}{}", url.query)).header("host", &url.host);
    let request = request.header("user-agent", concat!("drover/", env!("CARGO_PKG_VERSION"))).header("accept", "*/*");
    let request =
        url.user.iter().fold(request, |request, user| request.header("authorization", basic_authorization(user)));
    let mut request = request.body(Empty::new()).map_err(|_| Failure::lasting("its URL is not well formed"))?;
    for (name, value) in headers {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value.trim()).ok());
        let (name, value) = header.ok_or_else(|| Failure::Lasting(format!("the header {name:?} cannot be sent")))?;
        request.headers_mut().insert(name, value);
    }
    Ok(request)
}

fn redirected(from: &Url, place: &str) -> Result<Url, Failure> {
    let Url { scheme, host, path, .. } = from;
    let whole = match Url::parse(place) {
        Some(_) => place.to_owned(),
        None if place.starts_with("//") => format!("{scheme}:{place}"),
        None if place.starts_with('/') => format!("{scheme}://{host}{place}"),
        None if place.starts_with('?') => format!("{scheme}://{host}{path}{place}"),
        None => format!("{scheme}://{host}{}/{place}", path.rsplit_once('/').unwrap_or_default().0),
    };
    let to = Url::parse(&whole).filter(|to| to.scheme == "https" || to.scheme == *scheme);
    let to = to.ok_or_else(|| Failure::lasting("it is redirected to a less safe protocol"))?;
    Ok(Url { user: to.user.clone().or(from.user.clone().filter(|_| is_same_site(from, &to))), ..to })
}

async fn save(mut body: hyper::body::Incoming, sink: &Sink<'_>) -> Result<(), Failure> {
    let Limit { bytes: bytes_max, name } = sink.limit;
    let mut file = tokio::fs::File::create(sink.file).await?;
    let too_large = || Failure::Lasting(format!("it is over {bytes_max} bytes, {name}"));
    if hyper::body::Body::size_hint(&body).lower() > bytes_max {
        return Err(too_large());
    }
    while let Some(frame) = body.frame().await {
        let bytes = frame.map_err(|_| Failure::passing("the download broke off"))?.into_data().unwrap_or_default();
        if sink.count.fetch_add(bytes.len() as u64, Ordering::Relaxed) + bytes.len() as u64 > bytes_max {
            return Err(too_large());
        }
        file.write_all(&bytes).await?;
    }
    Ok(file.flush().await?)
}

/// The host's bare name, and its addresses. Whoever connects must use these, and not ask again.
pub(super) async fn resolve(url: &Url, access: &NetworkAccess) -> Result<(String, Vec<SocketAddr>), Failure> {
    let uri: Uri =
        format!("http://{}", url.host).parse().map_err(|_| Failure::lasting("its host is not well formed"))?;
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let port = uri.port_u16().unwrap_or(if url.scheme == "https" { 443 } else { 80 });
    let found = tokio::net::lookup_host((&*host, port)).await;
    let addresses: Vec<_> =
        found.map_err(|error| Failure::Passing(format!("its host cannot be found: {error}")))?.collect();
    if addresses.iter().any(|address| is_metadata(address.ip())) {
        return Err(Failure::lasting("it is at a link-local or cloud metadata address, which drover never asks"));
    }
    access.check(&addresses).map_err(Failure::lasting)?;
    Ok((host, addresses))
}

/// Most clouds use a link-local address. The others are Alibaba's, Azure's, Oracle's, Amazon's and Google's.
fn is_metadata(address: IpAddr) -> bool {
    const OTHERS: [Ipv6Addr; 3] = [
        Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254),
        Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23),
        Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254),
    ];
    match address.to_canonical() {
        IpAddr::V4(ip) => {
            ip.is_link_local() || matches!(ip.octets(), [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, 192])
        }
        IpAddr::V6(ip) => ip.is_unicast_link_local() || OTHERS.contains(&ip),
    }
}

async fn connect(url: &Url, order: &Order) -> Result<Stream, Failure> {
    let (host, addresses) = resolve(url, &order.access).await?;
    let unreachable = |error| Failure::Passing(format!("its server cannot be reached: {error}"));
    let stream = order.access.connect(&addresses).await.map_err(unreachable)?;
    if url.scheme != "https" {
        return Ok(Box::new(stream));
    }
    let insecure = order.insecure;
    let tls = blocking(move || ClientTls { skip_verify: insecure, ..ClientTls::default() }.config())
        .await
        .map_err(Failure::lasting)?;
    let name = ServerName::try_from(host).map_err(Failure::lasting)?;
    Ok(Box::new(TlsConnector::from(Arc::new(tls)).connect(name, stream).await.map_err(unreachable)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_addresses_are_told_from_others() {
        let judge = |text: &str| is_metadata(text.parse().unwrap());
        assert!(["169.254.0.1", "::ffff:169.254.0.1", "fe80::1"].into_iter().all(judge));
        assert!(!["127.0.0.1", "10.0.0.1", "::1"].into_iter().any(judge));
    }

    #[test]
    fn a_redirect_keeps_a_password_only_on_its_own_site_and_never_drops_tls() {
        let from = Url::parse("https://me:word@a.test/x/y").unwrap();
        let follow = |place| redirected(&from, place).ok().map(|to| (to.host + &to.path, to.user.is_some()));
        assert_eq!(follow("z"), Some(("a.test/x/z".into(), true)));
        assert_eq!(follow("//b.test/z"), Some(("b.test/z".into(), false)));
        assert_eq!(follow("http://a.test/z"), None);
    }

    #[test]
    fn a_sum_is_found_in_either_kind_of_list() {
        let (one, two) = ("1".repeat(32), "2".repeat(32));
        let list = format!("\u{feff}{one} *./a.zip\r\n\r\nMD5 (b.zip) = {two}\r\n");
        assert_eq!(
            ["a.zip", "b.zip", "c.zip"].map(|name| Some(sum_in(&list, name)?.hex)),
            [Some(one), Some(two), None]
        );
    }
}
