//! Downloads over HTTP. Each redirect is a new request, which the client checks as it checked the first.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use drover_http::header::{ACCEPT, AUTHORIZATION, LOCATION, USER_AGENT};
use drover_http::{Body, Client, ClientTls, HeaderName, HeaderValue, Options};
use drover_model::artifact::unescape;
use drover_model::job::{ArtifactMode, Texts};
use tokio::io::AsyncWriteExt;
use url::{Position, Url};

use crate::{ArtifactError, Request, Staging};

const REDIRECTS_MAX: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const TEXT_BYTES_MAX: u64 = 8 << 20;

pub(crate) async fn fetch(downloader: &Downloader<'_>) -> Result<(), ArtifactError> {
    let Request { source, mode, headers, netrc, .. } = downloader.request;
    if *mode == ArtifactMode::Dir && source.archive.is_none() {
        return Err(ArtifactError::DirOverHttp);
    }
    let target =
        Target { url: netrc.with_login(&source.url), path: source.raw_path.clone(), query: source.raw_query.clone() };
    downloader.download(&target, headers).await
}

/// What to ask for. The path and query are apart from the URL because they may be signed, and `Url` would tidy them.
#[derive(Clone)]
pub(crate) struct Target {
    /// Gives the scheme, user, host and port.
    pub url: Url,
    /// Escaped.
    pub path: String,
    /// Escaped, and without its `?`.
    pub query: String,
}

impl From<Url> for Target {
    fn from(url: Url) -> Self {
        Self { path: url.path().to_owned(), query: url.query().unwrap_or_default().to_owned(), url }
    }
}

impl Target {
    /// A redirect never drops TLS, and keeps the URL's password only on the same site.
    fn redirect(&self, location: &str) -> Result<Self, ArtifactError> {
        let from = &self.url;
        let mut to = from.join(location).map_err(|_| ArtifactError::BadUrl)?;
        if to.scheme() != "https" && to.scheme() != from.scheme() {
            return Err(ArtifactError::UnsafeRedirect);
        }
        if user_info(&to).is_none() && is_same_site(from, &to) {
            let kept = to.set_username(from.username()).and_then(|()| to.set_password(from.password()));
            kept.map_err(|()| ArtifactError::BadUrl)?;
        }
        let mut target = Self::from(to);
        // `Url` escapes each `'` in a query, which would break a signature over the server's own text.
        if !location.contains("%27") {
            target.query = target.query.replace("%27", "'");
        }
        Ok(target)
    }

    fn request(&self, headers: &Texts) -> Result<drover_http::Request<Bytes>, ArtifactError> {
        let path = if self.path.is_empty() { "/" } else { &self.path };
        let separator = if self.query.is_empty() { "" } else { "?" };
        let url = format!("{}://{}{path}{separator}{}", self.url.scheme(), authority(&self.url), self.query);
        let mut request = drover_http::Request::get(url)
            .header(USER_AGENT, concat!("drover/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, "*/*");
        if let Some(credentials) = basic_authorization(&self.url) {
            request = request.header(AUTHORIZATION, credentials);
        }
        let mut request = request.body(Bytes::new()).map_err(|_| ArtifactError::BadUrl)?;
        for (name, value) in headers {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value.trim()).ok());
            let (name, value) = header.ok_or_else(|| ArtifactError::BadHeader(name.clone()))?;
            request.headers_mut().insert(name, value);
        }
        Ok(request)
    }
}

/// The host, with its port unless that is the scheme's own.
pub(crate) fn authority(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

/// Whether credentials for `from` may go to `to`: it has the same host and port, and is no less encrypted.
pub(crate) fn is_same_site(from: &Url, to: &Url) -> bool {
    let is_as_safe = to.scheme() == from.scheme() || to.scheme() == "https";
    authority(from) == authority(to) && is_as_safe
}

/// `user` or `user:password`, unescaped.
pub(crate) fn user_info(url: &Url) -> Option<String> {
    let password = url.password().map(|password| format!(":{password}")).unwrap_or_default();
    Some(unescape(&format!("{}{password}", url.username()))).filter(|text| !text.is_empty())
}

pub(crate) fn basic_authorization(url: &Url) -> Option<String> {
    let user = user_info(url)?;
    let colon = if user.contains(':') { "" } else { ":" };
    Some(format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(format!("{user}{colon}"))))
}

/// Makes the requests of one attempt. It has a client of its own, so no connection is shared with another job.
pub(crate) struct Downloader<'a> {
    pub request: &'a Request,
    pub staging: &'a Staging,
    pub client: Client,
}

/// A limit on the bytes of one or more bodies.
struct Quota<'a> {
    used: &'a AtomicU64,
    bytes_max: u64,
    name: &'static str,
}

impl<'a> Downloader<'a> {
    pub(crate) fn new(request: &'a Request, staging: &'a Staging) -> Self {
        let client = Client::new(Options {
            tls: ClientTls { skip_verify: request.insecure, ..ClientTls::default() },
            proxies: request.proxies.clone(),
            access: request.access.clone(),
            deny_cloud_metadata: true,
            connect_timeout: Some(CONNECT_TIMEOUT),
            ..Options::default()
        });
        Self { request, staging, client }
    }

    /// Saves a body as [`Staging::download`]. All the downloads of one attempt share the node's limit.
    pub(crate) async fn download(&self, target: &Target, headers: &Texts) -> Result<(), ArtifactError> {
        let bytes_max = self.request.limits.download_bytes;
        let quota = Quota { used: &self.staging.downloaded_bytes, bytes_max, name: "the node's `http_max_size`" };
        save(self.get(target, headers).await?, &self.staging.download(), quota).await
    }

    /// Reads a list of checksums or of a bucket's keys.
    pub(crate) async fn text(&self, target: &Target, headers: &Texts) -> Result<String, ArtifactError> {
        let file = self.staging.path().join("text");
        let quota = Quota { used: &AtomicU64::new(0), bytes_max: TEXT_BYTES_MAX, name: "the limit for a list" };
        save(self.get(target, headers).await?, &file, quota).await?;
        Ok(tokio::fs::read_to_string(file).await?)
    }

    /// `headers` go only to the site that the job names, and not to one that it redirects to.
    async fn get(&self, first: &Target, headers: &Texts) -> Result<Body, ArtifactError> {
        let no_headers = Texts::new();
        let mut target = first.clone();
        for _ in 0..=REDIRECTS_MAX {
            let headers = if is_same_site(&first.url, &target.url) { headers } else { &no_headers };
            let response = self.client.send(target.request(headers)?).await?;
            let status = response.status();
            match response.headers().get(LOCATION).and_then(|location| location.to_str().ok()) {
                Some(location) if status.is_redirection() => target = target.redirect(location)?,
                _ if status.is_success() => return Ok(response.into_body()),
                _ => return Err(ArtifactError::Status(status)),
            }
        }
        Err(ArtifactError::TooManyRedirects(REDIRECTS_MAX))
    }
}

async fn save(mut body: Body, path: &Path, quota: Quota<'_>) -> Result<(), ArtifactError> {
    let too_large = ArtifactError::TooLarge { bytes_max: quota.bytes_max, limit: quota.name };
    let mut file = tokio::fs::File::create(path).await?;
    if body.announced_bytes() > quota.bytes_max {
        return Err(too_large);
    }
    while let Some(chunk) = body.chunk().await.map_err(|_| ArtifactError::Truncated)? {
        let length = chunk.len() as u64;
        if quota.used.fetch_add(length, Ordering::Relaxed) + length > quota.bytes_max {
            return Err(too_large);
        }
        file.write_all(&chunk).await?;
    }
    Ok(file.flush().await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_keeps_a_password_only_on_its_own_site_and_never_drops_tls() {
        let from = Target::from(Url::parse("https://me:w%40rd@a.test/x/y").unwrap());
        let follow = |location| {
            let to = from.redirect(location).ok()?;
            Some((to.request(&Texts::new()).unwrap().uri().to_string(), user_info(&to.url)))
        };
        let password = Some("me:w@rd".to_owned());
        assert_eq!(follow("z?a='"), Some(("https://a.test/x/z?a='".into(), password.clone())));
        assert_eq!(follow("https://a.test/z"), Some(("https://a.test/z".into(), password)));
        assert_eq!(follow("//b.test/z"), Some(("https://b.test/z".into(), None)));
        assert_eq!(follow("https://a.test:444/z"), Some(("https://a.test:444/z".into(), None)));
        assert_eq!(follow("http://a.test/z"), None);
    }
}
