//! Downloads an object from S3, or all those under a prefix.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use drover_http::StatusCode;
use drover_model::artifact::unescape;
use drover_model::job::{ArtifactMode, Texts};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use quick_xml::events::Event;
use url::Url;

use crate::http::{Downloader, Target, authority};
use crate::sigv4::{self, Keys};
use crate::tree::{Budget, Dir};
use crate::{ArtifactError, Request};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');
const DEFAULT_REGION: &str = "us-east-1";

/// What the agent offers a job that has no S3 keys or region of its own. The default offers nothing.
#[derive(Clone, Default)]
pub struct AgentS3 {
    keys: Option<Keys>,
    region: Option<String>,
    is_job_trusted: bool,
    endpoints: Vec<String>,
}

/// Why a request is not signed.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum NoKeys {
    #[error("neither the job nor the agent's environment has keys")]
    Unset,
    #[error("the job has no keys, and the agent's are only for the node's `trusted_namespaces`")]
    Untrusted,
    #[error("the job has no keys, and the agent's go only to Amazon over HTTPS, or to the node's `s3_endpoints`")]
    ForeignHost,
    #[error("the job has no keys, and the agent's are not sent with `insecure`")]
    Insecure,
}

impl AgentS3 {
    /// Reads the `AWS_` variables. Their keys are used only for a trusted job, and go only to S3's own hosts and to the
    /// origins in `endpoints`.
    pub fn from_env(is_job_trusted: bool, endpoints: &[String]) -> Self {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let pair = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY"));
        let keys = pair.map(|(id, secret)| Keys { id, secret, session_token: variable("AWS_SESSION_TOKEN") });
        Self { keys, region: variable("AWS_REGION"), is_job_trusted, endpoints: endpoints.to_vec() }
    }

    fn keys_for(&self, url: &Url, insecure: bool) -> Result<Keys, NoKeys> {
        let keys = self.keys.as_ref().ok_or(NoKeys::Unset)?;
        let is_named =
            self.endpoints.iter().any(|named| Url::parse(named).is_ok_and(|named| named.origin() == url.origin()));
        let is_amazons = url.scheme() == "https" && is_run_by_amazon(authority(url));
        if !self.is_job_trusted {
            Err(NoKeys::Untrusted)
        } else if !is_named && !is_amazons {
            Err(NoKeys::ForeignHost)
        } else if insecure {
            Err(NoKeys::Insecure)
        } else {
            Ok(keys.clone())
        }
    }
}

pub(crate) async fn fetch(downloader: &Downloader<'_>) -> Result<(), ArtifactError> {
    let Request { source, mode, .. } = downloader.request;
    let download = downloader.staging.download();
    let (bucket, key) = Bucket::and_key(downloader)?;
    let must_be_object = *mode == ArtifactMode::File || source.archive.is_some();
    let may_be_object = *mode == ArtifactMode::Any && !key.is_empty() && !key.ends_with('/');
    if must_be_object || may_be_object {
        let version = source.options.get("version").map(|version| ("versionId", version.as_str()));
        match bucket.download(&key, version.as_slice()).await {
            Err(ArtifactError::Status(StatusCode::NOT_FOUND)) if !must_be_object => {}
            // Some servers give a directory as an empty object.
            Ok(()) if !must_be_object && download.metadata()?.len() == 0 => {}
            outcome => return outcome,
        }
    }
    let prefix = if key.is_empty() { key } else { format!("{}/", key.trim_end_matches('/')) };
    let has_empty_object = download.exists();
    match bucket.list(&prefix).await {
        Ok(keys) if !keys.is_empty() => bucket.download_all(&prefix, &keys).await,
        Ok(_) | Err(ArtifactError::Status(StatusCode::FORBIDDEN)) if has_empty_object => Ok(()),
        Ok(_) => Err(ArtifactError::Status(StatusCode::NOT_FOUND)),
        Err(error) => Err(bucket.with_hint(error)),
    }
}

struct Bucket<'a> {
    downloader: &'a Downloader<'a>,
    /// Without a user, since the keys stand in for one.
    url: Url,
    /// What comes before a key in a path: nothing, if the host names the bucket.
    root: String,
    region: String,
    keys: Result<Keys, NoKeys>,
}

impl<'a> Bucket<'a> {
    fn and_key(downloader: &'a Downloader<'a>) -> Result<(Self, String), ArtifactError> {
        let Request { source, insecure, agent_s3, .. } = downloader.request;
        let option =
            |name| source.options.get(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let keys = match (option("aws_access_key_id"), option("aws_access_key_secret")) {
            (Some(id), Some(secret)) => Ok(Keys { id, secret, session_token: option("aws_access_token") }),
            (None, None) => agent_s3.keys_for(&source.url, *insecure),
            _ => return Err(ArtifactError::HalfOfKeys),
        };
        let host = AmazonHost::parse(authority(&source.url)).unwrap_or_default();
        let region = option("region").or(host.region.map(str::to_owned)).or_else(|| agent_s3.region.clone());
        let path = unescape(source.raw_path.trim_start_matches('/'));
        let (root, key) = match path.split_once('/').unwrap_or((&path, "")) {
            _ if host.names_bucket => (String::new(), path.as_str()),
            (bucket, key) => (format!("/{bucket}"), key),
        };
        let url = Url::parse(&source.url.origin().ascii_serialization()).map_err(|_| ArtifactError::BadUrl)?;
        let region = region.unwrap_or_else(|| DEFAULT_REGION.into());
        Ok((Self { downloader, url, root, region, keys }, key.to_owned()))
    }

    async fn download(&self, key: &str, query: &[(&str, &str)]) -> Result<(), ArtifactError> {
        let (target, headers) = self.sign(key, query);
        self.downloader.download(&target, &headers).await.map_err(|error| self.with_hint(error))
    }

    async fn download_all(&self, prefix: &str, keys: &[String]) -> Result<(), ArtifactError> {
        let tree = Dir::open(&self.downloader.staging.tree())?;
        let download = self.downloader.staging.download();
        let mut budget = self.budget();
        for key in keys {
            self.download(key, &[]).await?;
            fs::set_permissions(&download, Permissions::from_mode(0o644))?;
            let name = key.strip_prefix(prefix).unwrap_or(key);
            tree.add(name.as_ref(), &mut budget, |path, _| fs::rename(&download, path))?;
        }
        Ok(())
    }

    /// The keys under a prefix, without those that stand for directories.
    async fn list(&self, prefix: &str) -> Result<Vec<String>, ArtifactError> {
        let mut budget = self.budget();
        let mut keys = Vec::new();
        let mut next_token = None::<String>;
        loop {
            let resume = next_token.as_deref().map(|token| ("continuation-token", token));
            let query: Vec<_> = resume.into_iter().chain([("list-type", "2"), ("prefix", prefix)]).collect();
            let (target, headers) = self.sign("", &query);
            let text = self.downloader.text(&target, &headers).await?;
            let page = ListingPage::parse(&text).ok_or(ArtifactError::BadListing)?;
            for key in page.keys.into_iter().filter(|key| !key.ends_with('/')) {
                budget.spend(1, 0)?;
                keys.push(key);
            }
            next_token = page.next_token;
            if next_token.is_none() {
                return Ok(keys);
            }
        }
    }

    /// Nothing cancels it, since these loops stop when their future is dropped.
    fn budget(&self) -> Budget {
        Budget::new(&self.downloader.request.limits, Default::default())
    }

    fn with_hint(&self, error: ArtifactError) -> ArtifactError {
        match (error, &self.keys) {
            (ArtifactError::Status(StatusCode::FORBIDDEN), &Err(reason)) => ArtifactError::Unsigned { reason },
            (ArtifactError::Status(status @ (StatusCode::MOVED_PERMANENTLY | StatusCode::BAD_REQUEST)), _) => {
                ArtifactError::WrongRegion { status, region: self.region.clone() }
            }
            (error, _) => error,
        }
    }

    /// `query` must be sorted by name. Without keys there are no headers.
    fn sign(&self, key: &str, query: &[(&str, &str)]) -> (Target, Texts) {
        let path = utf8_percent_encode(&format!("{}/{key}", self.root), ESCAPED_IN_PATH).to_string();
        let pairs: Vec<_> =
            query.iter().map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, ESCAPED))).collect();
        let target = Target { url: self.url.clone(), path, query: pairs.join("&") };
        let headers = self.keys.as_ref().map(|keys| sigv4::sign(&target, keys, &self.region, jiff::Timestamp::now()));
        (target, headers.unwrap_or_default())
    }
}

/// One answer to `ListObjectsV2`.
#[derive(Debug, Default, PartialEq)]
struct ListingPage {
    keys: Vec<String>,
    next_token: Option<String>,
}

impl ListingPage {
    fn parse(xml: &str) -> Option<Self> {
        let mut page = Self::default();
        let mut reader = quick_xml::Reader::from_str(xml);
        loop {
            let element = match reader.read_event().ok()? {
                Event::Start(element) => element,
                Event::Eof => return Some(page),
                _ => continue,
            };
            let mut text = || {
                let escaped = reader.read_text(element.name()).ok()?;
                Some(quick_xml::escape::unescape(&escaped).ok()?.into_owned())
            };
            match element.name().as_ref() {
                "Key" => page.keys.push(text()?),
                "NextContinuationToken" => page.next_token = Some(text()?).filter(|token| !token.is_empty()),
                _ => {}
            }
        }
    }
}

/// Whether `host` is one of S3's own.
///
/// Customers get names under `amazonaws.com` too, and choose part of them, as in `s3-x.eu-west-1.elb.amazonaws.com`.
/// Only `dualstack` and a region follow the service in a name of S3's own.
fn is_run_by_amazon(host: &str) -> bool {
    let Some(name) = host.strip_suffix(".amazonaws.com").or(host.strip_suffix(".amazonaws.com.cn")) else {
        return false;
    };
    let is_region = |label: &str| label.split('-').count() >= 3 && label.ends_with(|c: char| c.is_ascii_digit());
    let mut labels = name.rsplit('.').peekable();
    labels.next_if(|label| is_region(label) && !is_s3_label(label));
    labels.next_if_eq(&"dualstack");
    labels.next().is_some_and(is_s3_label)
}

fn is_s3_label(label: &str) -> bool {
    label == "s3" || label.starts_with("s3-")
}

/// What the name of one of Amazon's hosts says.
#[derive(Debug, Default, PartialEq)]
struct AmazonHost<'a> {
    names_bucket: bool,
    region: Option<&'a str>,
}

impl<'a> AmazonHost<'a> {
    fn parse(host: &'a str) -> Option<Self> {
        let labels: Vec<_> = host.trim_end_matches(".cn").strip_suffix(".amazonaws.com")?.split('.').collect();
        let service = labels.iter().rposition(|label| is_s3_label(label))?;
        let region = labels[service + 1..].last().copied().or(labels[service].strip_prefix("s3-"));
        let region = region.filter(|region| region.ends_with(|c: char| c.is_ascii_digit()));
        Some(Self { names_bucket: service > 0, region })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amazons_hosts_give_the_bucket_and_region() {
        let parse = |host| AmazonHost::parse(host).map(|host| (host.names_bucket, host.region));
        assert_eq!(parse("s3.amazonaws.com"), Some((false, None)));
        assert_eq!(parse("s3-eu-west-1.amazonaws.com"), Some((false, Some("eu-west-1"))));
        assert_eq!(parse("s3-files.s3.dualstack.eu-west-2.amazonaws.com"), Some((true, Some("eu-west-2"))));
        assert_eq!(parse("files.test:9000"), None);
    }

    #[test]
    fn a_listings_keys_are_read_exactly() {
        let xml = "<?xml version=\"1.0\"?><ListBucketResult xmlns=\"x\"><KeyCount>2</KeyCount>\
            <Contents><Key> a&#43;&#x9;&amp;lt; </Key></Contents><NextContinuationToken>t&#61;</NextContinuationToken>\
            <Contents><Key>b</Key></Contents></ListBucketResult>";
        let expected = ListingPage { keys: vec![" a+\t&lt; ".into(), "b".into()], next_token: Some("t=".into()) };
        assert_eq!(ListingPage::parse(xml), Some(expected));
        assert_eq!(ListingPage::parse("<Contents><Key>cut"), None);
    }

    #[test]
    fn the_agents_keys_go_only_to_s3_itself_or_a_named_endpoint_and_only_for_a_trusted_job() {
        let keys = Some(Keys { id: "id".into(), secret: "secret".into(), session_token: None });
        let endpoints = vec!["http://store.test:9000".into(), "https://other.test:443".into()];
        let agent = AgentS3 { keys, region: None, is_job_trusted: true, endpoints };
        let refusal = |agent: &AgentS3, url: &str, insecure| agent.keys_for(&Url::parse(url).unwrap(), insecure).err();
        for url in [
            "https://s3.amazonaws.com",
            "https://s3-eu-west-1.amazonaws.com",
            "https://files.s3.dualstack.eu-west-2.amazonaws.com",
            "https://s3.cn-north-1.amazonaws.com.cn",
            "http://store.test:9000/bucket/key",
            "https://other.test/bucket/key",
        ] {
            assert_eq!(refusal(&agent, url, false), None, "{url}");
        }
        for url in [
            "http://s3.amazonaws.com",
            "https://s3-x.eu-west-1.elb.amazonaws.com",
            "https://s3-x.elb.eu-west-1.amazonaws.com",
            "https://s3.amazonaws.com.example.test",
            "http://store.test:9001",
        ] {
            assert_eq!(refusal(&agent, url, false), Some(NoKeys::ForeignHost), "{url}");
        }
        assert_eq!(refusal(&agent, "https://s3.amazonaws.com", true), Some(NoKeys::Insecure));
        let untrusted = AgentS3 { is_job_trusted: false, ..agent };
        assert_eq!(refusal(&untrusted, "https://s3.amazonaws.com", false), Some(NoKeys::Untrusted));
    }
}
