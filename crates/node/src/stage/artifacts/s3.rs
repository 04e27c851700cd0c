//! Downloads an object from S3, or all under a prefix. Keys come from the job or, where they may, from the agent's
//! environment.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use drover_model::job::source::{Source, Url, unescape};
use drover_model::job::{ArtifactMode, Texts};
use hyper::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::{digest, hmac};

use super::tree::{Budget, Folder};
use super::{Failure, Order, Yard, http};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

struct Bucket<'a> {
    url: &'a Url,
    /// What comes before a key in a path: nothing, if the host names the bucket.
    root: String,
    region: String,
    /// Or why there are none.
    keys: Result<Keys, NoKeys>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum NoKeys {
    #[error("neither the job nor the agent's environment has keys")]
    Unset,
    #[error("the job has no keys, and the agent's are only for the node's `trusted_namespaces`")]
    Untrusted,
    #[error("the job has no keys, and the agent's go only to Amazon over HTTPS, or to the node's `s3_endpoints`")]
    ForeignHost,
    #[error("the job has no keys, and the agent's are not sent with `insecure`")]
    Insecure,
}

struct Keys {
    id: String,
    secret: String,
    token: Option<String>,
}

pub(super) async fn fetch(order: &Order, yard: &Yard) -> Result<(), Failure> {
    let (bucket, key) = Bucket::of(order)?;
    let is_one = order.mode == ArtifactMode::File || order.source.archive.is_some();
    if is_one || order.mode == ArtifactMode::Any && !key.is_empty() && !key.ends_with('/') {
        let version = order.source.options.get("version").map(|version| ("versionId", &**version));
        let (url, headers) = bucket.request(&key, version.as_slice());
        match http::download(order, &url, &headers, &yard.download(), yard).await {
            Err(Failure::Status(StatusCode::NOT_FOUND)) if !is_one => {}
            // Some servers give a folder as an empty object.
            Ok(()) if !is_one && yard.download().metadata()?.len() == 0 => {}
            outcome => return outcome.map_err(|failure| bucket.explain(failure)),
        }
    }
    let prefix = if key.is_empty() { key } else { format!("{}/", key.trim_end_matches('/')) };
    match (list(order, yard, &bucket, &prefix).await, yard.download().exists()) {
        (Ok(keys), _) if !keys.is_empty() => fetch_folder(order, yard, &bucket, &prefix, &keys).await,
        (Ok(_) | Err(Failure::Status(StatusCode::FORBIDDEN)), true) => Ok(()),
        (Ok(_), false) => Err(Failure::Status(StatusCode::NOT_FOUND)),
        (Err(failure), _) => Err(bucket.explain(failure)),
    }
}

async fn list(order: &Order, yard: &Yard, bucket: &Bucket<'_>, prefix: &str) -> Result<Vec<String>, Failure> {
    let (mut budget, mut keys, mut next) = (Budget::new(&order.limits, Default::default()), Vec::new(), None::<String>);
    loop {
        let resume = next.as_deref().map(|token| ("continuation-token", token));
        let query: Vec<_> = resume.into_iter().chain([("list-type", "2"), ("prefix", prefix)]).collect();
        let (url, headers) = bucket.request("", &query);
        let page = http::text(order, &url, &headers, yard).await?;
        for key in elements(&page, "Key").filter(|key| !key.ends_with('/')) {
            budget.spend(1, 0)?;
            keys.push(key);
        }
        next = elements(&page, "NextContinuationToken").find(|token| !token.is_empty());
        if next.is_none() {
            return Ok(keys);
        }
    }
}

async fn fetch_folder(
    order: &Order,
    yard: &Yard,
    bucket: &Bucket<'_>,
    prefix: &str,
    keys: &[String],
) -> Result<(), Failure> {
    let (tree, mut budget) = (Folder::open(&yard.tree())?, Budget::new(&order.limits, Default::default()));
    for key in keys {
        let ((url, headers), part) = (bucket.request(key, &[]), yard.download());
        http::download(order, &url, &headers, &part, yard).await.map_err(|failure| bucket.explain(failure))?;
        fs::set_permissions(&part, Permissions::from_mode(0o644))?;
        tree.add(key.strip_prefix(prefix).unwrap_or(key).as_ref(), &mut budget, |path, _| fs::rename(&part, path))?;
    }
    Ok(())
}

/// The texts of a listing's elements of one name.
fn elements(xml: &str, name: &str) -> impl Iterator<Item = String> {
    const ENTITIES: [(&str, &str); 7] = [
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&quot;", "\""),
        ("&#34;", "\""),
        ("&apos;", "'"),
        ("&#39;", "'"),
        ("&amp;", "&"),
    ];
    let texts = xml.split('<').filter_map(move |element| element.strip_prefix(name)?.strip_prefix('>'));
    texts.map(|text| ENTITIES.iter().fold(text.to_owned(), |text, (entity, plain)| text.replace(entity, plain)))
}

impl<'a> Bucket<'a> {
    /// Also returns the key.
    fn of(order: &'a Order) -> Result<(Self, String), Failure> {
        let Source { url, options, .. } = &order.source;
        let option =
            |name: &str| options.get(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let keys = match (option("aws_access_key_id"), option("aws_access_key_secret")) {
            (Some(id), Some(secret)) => Ok(Keys { id, secret, token: option("aws_access_token") }),
            (None, None) => {
                let pair = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY"));
                pair.ok_or(NoKeys::Unset).and_then(|(id, secret)| {
                    may_have_agents_keys(url, order.insecure, order.s3_endpoints.as_deref())?;
                    Ok(Keys { id, secret, token: variable("AWS_SESSION_TOKEN") })
                })
            }
            _ => return Err(Failure::lasting("give both `aws_access_key_id` and `aws_access_key_secret`, or neither")),
        };
        let (names_bucket, region) = amazon(&url.host).unwrap_or_default();
        let region =
            option("region").or(region.map(str::to_owned)).or(variable("AWS_REGION")).unwrap_or("us-east-1".into());
        let path = unescape(url.path.trim_start_matches('/'));
        let (root, key) = match path.split_once('/').unwrap_or((&path, "")) {
            _ if names_bucket => (String::new(), &*path),
            (bucket, key) => (format!("/{bucket}"), key),
        };
        Ok((Self { url, root, region, keys }, key.to_owned()))
    }

    fn explain(&self, failure: Failure) -> Failure {
        let hint = match (&failure, &self.keys) {
            (Failure::Status(StatusCode::FORBIDDEN), Err(why)) => why.to_string(),
            (Failure::Status(StatusCode::MOVED_PERMANENTLY | StatusCode::BAD_REQUEST), _) => {
                format!("is the bucket in the region {}?", self.region)
            }
            _ => return failure,
        };
        Failure::Passing(format!("{failure}: {hint}"))
    }

    /// `query` is in the order of its names.
    fn request(&self, key: &str, query: &[(&str, &str)]) -> (Url, Texts) {
        let path = utf8_percent_encode(&format!("{}/{key}", self.root), RESERVED_IN_PATH).to_string();
        let query: Vec<_> =
            query.iter().map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, RESERVED))).collect();
        let url = Url { path, query: query.join("&"), user: None, ..self.url.clone() };
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
        let headers = self.keys.as_ref().map(|keys| sign(&url, keys, &self.region, &time));
        (url, headers.unwrap_or_default())
    }
}

/// `endpoints` is `None` for a job that the node does not trust.
fn may_have_agents_keys(url: &Url, insecure: bool, endpoints: Option<&[String]>) -> Result<(), NoKeys> {
    let is_named = endpoints.ok_or(NoKeys::Untrusted)?.contains(&format!("{}://{}", url.scheme, url.host));
    let is_amazons = url.scheme == "https" && is_run_by_amazon(&url.host);
    if !is_named && !is_amazons {
        return Err(NoKeys::ForeignHost);
    }
    if insecure { Err(NoKeys::Insecure) } else { Ok(()) }
}

/// Customers get names under `amazonaws.com` too, and choose part of them, as in `s3-x.eu-west-1.elb.amazonaws.com`.
/// Only `dualstack` and a region follow the service in a name of S3's own.
fn is_run_by_amazon(host: &str) -> bool {
    let Some(name) = host.strip_suffix(".amazonaws.com").or(host.strip_suffix(".amazonaws.com.cn")) else {
        return false;
    };
    let is_region = |label: &&str| label.split('-').count() >= 3 && label.ends_with(|c: char| c.is_ascii_digit());
    let is_service = |label: &str| label == "s3" || label.starts_with("s3-");
    let mut labels = name.rsplit('.').peekable();
    labels.next_if(|label| is_region(label) && !is_service(label));
    labels.next_if_eq(&"dualstack");
    labels.next().is_some_and(is_service)
}

/// For one of Amazon's hosts: whether it names a bucket, and its region.
fn amazon(host: &str) -> Option<(bool, Option<&str>)> {
    let labels: Vec<_> = host.trim_end_matches(".cn").strip_suffix(".amazonaws.com")?.split('.').collect();
    let service = labels.iter().rposition(|label| *label == "s3" || label.starts_with("s3-"))?;
    let region = labels[service + 1..].last().copied().or(labels[service].strip_prefix("s3-"));
    Some((service > 0, region.filter(|region| region.ends_with(|c: char| c.is_ascii_digit()))))
}

/// The headers of a GET, by Signature Version 4.
fn sign(url: &Url, keys: &Keys, region: &str, time: &str) -> Texts {
    let hash = |text: &str| hex::encode(digest::digest(&digest::SHA256, text.as_bytes()));
    let mac = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let headers = [("host", url.host.clone()), ("x-amz-content-sha256", hash("")), ("x-amz-date", time.to_owned())];
    let token = keys.token.clone().map(|token| ("x-amz-security-token", token));
    let mut headers: Texts = headers.into_iter().chain(token).map(|(name, value)| (name.into(), value)).collect();
    let names = headers.keys().map(String::as_str).collect::<Vec<_>>().join(";");
    let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let request = format!("GET\n{}\n{}\n{lines}\n{names}\n{}", url.path, url.query, hash(""));
    let scope = [&time[.."YYYYMMDD".len()], region, "s3", "aws4_request"];
    let (key, scope) = (scope.into_iter().fold(format!("AWS4{}", keys.secret).into_bytes(), mac), scope.join("/"));
    let signature = hex::encode(mac(key, &format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", hash(&request))));
    let proof = format!("AWS4-HMAC-SHA256 Credential={}/{scope},SignedHeaders={names},Signature={signature}", keys.id);
    headers.insert("authorization".into(), proof);
    headers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amazons_hosts_tell_the_bucket_and_region() {
        assert_eq!(amazon("s3.amazonaws.com"), Some((false, None)));
        assert_eq!(amazon("s3-eu-west-1.amazonaws.com"), Some((false, Some("eu-west-1"))));
        assert_eq!(amazon("s3-files.s3.dualstack.eu-west-2.amazonaws.com"), Some((true, Some("eu-west-2"))));
        assert_eq!(amazon("files.test:9000"), None);
    }

    #[test]
    fn the_agents_keys_go_only_to_s3_itself_or_a_named_endpoint_and_only_for_a_trusted_job() {
        let named = ["http://store.test:9000".to_owned()];
        let judge = |url: &str| may_have_agents_keys(&Url::parse(url).unwrap(), false, Some(&named));
        for url in [
            "https://s3.amazonaws.com",
            "https://s3-eu-west-1.amazonaws.com",
            "https://files.s3.dualstack.eu-west-2.amazonaws.com",
            "https://s3.cn-north-1.amazonaws.com.cn",
            "http://store.test:9000/bucket/key",
        ] {
            assert_eq!(judge(url), Ok(()), "{url}");
        }
        for url in [
            "http://s3.amazonaws.com",
            "https://s3-x.eu-west-1.elb.amazonaws.com",
            "https://s3-x.elb.eu-west-1.amazonaws.com",
            "https://s3.amazonaws.com.example.test",
            "http://store.test:9001",
        ] {
            assert_eq!(judge(url), Err(NoKeys::ForeignHost), "{url}");
        }
        let amazon = Url::parse("https://s3.amazonaws.com").unwrap();
        assert_eq!(may_have_agents_keys(&amazon, true, Some(&[])), Err(NoKeys::Insecure));
        assert_eq!(may_have_agents_keys(&amazon, false, None), Err(NoKeys::Untrusted));
    }
}
