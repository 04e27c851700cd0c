//! Reads `platform.*` attributes from the metadata service of each cloud that a node's settings ask for.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_http::{Client, Method, Options, Request, StatusCode};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// The service may not answer yet while the machine boots.
const TRIES: u32 = 3;
const RETRY: Duration = Duration::from_millis(500);
const VALUE_BYTES_MAX: usize = 8 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Provider {
    Aws,
    Gce,
    Azure,
    DigitalOcean,
}

/// A cloud's metadata service, under Nomad's names.
struct Cloud {
    provider: Provider,
    /// As in `env_aws` and `platform.aws.`.
    name: &'static str,
    /// The variable that replaces `url`.
    variable: &'static str,
    url: &'static str,
    header: Option<(&'static str, &'static str)>,
    query: &'static str,
    /// Each attribute's name and its path. A name with `unique.` keeps that in front. The first exists on any machine.
    attributes: &'static [(&'static str, &'static str)],
}

const CLOUDS: [Cloud; 4] = [
    Cloud {
        provider: Provider::Aws,
        name: "aws",
        variable: "AWS_ENV_URL",
        url: "http://169.254.169.254/latest",
        header: None,
        query: "",
        attributes: &[
            ("ami-id", "meta-data/ami-id"),
            ("instance-life-cycle", "meta-data/instance-life-cycle"),
            ("instance-type", "meta-data/instance-type"),
            ("placement.availability-zone", "meta-data/placement/availability-zone"),
            ("unique.hostname", "meta-data/hostname"),
            ("unique.instance-id", "meta-data/instance-id"),
            ("unique.local-hostname", "meta-data/local-hostname"),
            ("unique.local-ipv4", "meta-data/local-ipv4"),
            ("unique.mac", "meta-data/mac"),
            ("unique.public-hostname", "meta-data/public-hostname"),
            ("unique.public-ipv4", "meta-data/public-ipv4"),
        ],
    },
    Cloud {
        provider: Provider::Gce,
        name: "gce",
        variable: "GCE_ENV_URL",
        url: "http://169.254.169.254/computeMetadata/v1/instance",
        header: Some(("Metadata-Flavor", "Google")),
        query: "",
        attributes: &[
            ("machine-type", "machine-type"),
            ("zone", "zone"),
            ("cpu-platform", "cpu-platform"),
            ("scheduling.automatic-restart", "scheduling/automatic-restart"),
            ("scheduling.on-host-maintenance", "scheduling/on-host-maintenance"),
            ("scheduling.preemptible", "scheduling/preemptible"),
            ("tag", "tags"),
            ("unique.hostname", "hostname"),
            ("unique.id", "id"),
        ],
    },
    Cloud {
        provider: Provider::Azure,
        name: "azure",
        variable: "AZURE_ENV_URL",
        url: "http://169.254.169.254/metadata/instance",
        header: Some(("Metadata", "true")),
        query: "?api-version=2019-06-04&format=text",
        attributes: &[
            ("unique.id", "compute/vmId"),
            ("location", "compute/location"),
            ("resource-group", "compute/resourceGroupName"),
            ("scale-set", "compute/vmScaleSetName"),
            ("vm-size", "compute/vmSize"),
            ("zone", "compute/zone"),
            ("tag", "compute/tags"),
            ("unique.name", "compute/name"),
            ("unique.local-ipv4", "network/interface/0/ipv4/ipAddress/0/privateIpAddress"),
            ("unique.public-ipv4", "network/interface/0/ipv4/ipAddress/0/publicIpAddress"),
            ("unique.mac", "network/interface/0/macAddress"),
        ],
    },
    Cloud {
        provider: Provider::DigitalOcean,
        name: "digitalocean",
        variable: "DO_ENV_URL",
        url: "http://169.254.169.254/metadata/v1",
        header: None,
        query: "",
        attributes: &[
            ("region", "region"),
            ("unique.id", "id"),
            ("unique.hostname", "hostname"),
            ("unique.private-ipv4", "interfaces/private/0/ipv4/address"),
            ("unique.public-ipv4", "interfaces/public/0/ipv4/address"),
            ("unique.public-ipv6", "interfaces/public/0/ipv6/address"),
            ("unique.mac", "interfaces/public/0/mac"),
        ],
    },
];

#[derive(Debug, thiserror::Error)]
enum MetadataError {
    #[error(transparent)]
    Url(#[from] drover_http::http::Error),
    #[error(transparent)]
    Http(#[from] drover_http::Error),
    #[error("it answers {0}")]
    Status(StatusCode),
    #[error("what answers there is not that cloud's metadata service")]
    AnotherService,
}

/// The attributes of the clouds that the settings name. With none named, nothing is contacted.
pub(super) async fn attributes(settings: &drover_settings::Client) -> BTreeMap<String, String> {
    let wanted = CLOUDS.iter().filter(|cloud| settings.asks_for_fingerprint(&format!("env_{}", cloud.name)));
    join_all(wanted.map(Cloud::fingerprint)).await.into_iter().flatten().collect()
}

impl Cloud {
    async fn fingerprint(&self) -> Vec<(String, String)> {
        let url = std::env::var(self.variable).ok().filter(|url| !url.is_empty()).unwrap_or_else(|| self.url.into());
        let client = Client::new(Options::default());
        let mut tries_left = TRIES;
        loop {
            tries_left -= 1;
            match self.read(&client, url.trim_end_matches('/')).await {
                Ok(attributes) => return attributes,
                Err(MetadataError::Http(_) | MetadataError::Status(_)) if tries_left > 0 => sleep(RETRY).await,
                Err(error) => {
                    tracing::warn!("the node has no `platform.{}` attributes: {url}: {error}", self.name);
                    return Vec::new();
                }
            }
        }
    }

    async fn read(&self, client: &Client, url: &str) -> Result<Vec<(String, String)>, MetadataError> {
        let mut token = None;
        if self.provider == Provider::Aws {
            // Where IMDSv2 gives no token, as two hops away, IMDSv1 may still answer without one.
            let lifetime = Some(("X-aws-ec2-metadata-token-ttl-seconds", "60"));
            token = request(client, Method::PUT, &format!("{url}/api/token"), lifetime).await.ok().flatten();
        }
        let header = token.as_deref().map(|token| ("X-aws-ec2-metadata-token", token)).or(self.header);
        let mut attributes = Vec::new();
        for (position, (name, path)) in self.attributes.iter().enumerate() {
            match request(client, Method::GET, &format!("{url}/{path}{}", self.query), header).await? {
                Some(value) => attributes.extend(self.named(name, &value)),
                None if position == 0 => return Err(MetadataError::AnotherService),
                None => {}
            }
        }
        Ok(attributes)
    }

    /// The attributes that one value stands for.
    fn named(&self, name: &str, value: &str) -> Vec<(String, String)> {
        let full = match name.strip_prefix("unique.") {
            Some(name) => format!("unique.platform.{}.{name}", self.name),
            None => format!("platform.{}.{name}", self.name),
        };
        let tag = |(tag, value): (&str, &str)| (format!("{full}.{tag}"), value.to_owned());
        match (self.provider, name) {
            (Provider::Gce, "tag") => {
                let tags: Vec<String> = serde_json::from_str(value).unwrap_or_default();
                tags.iter().map(|name| tag((name, "true"))).collect()
            }
            (Provider::Azure, "tag") => value.split(';').filter_map(|pair| pair.split_once(':')).map(tag).collect(),
            // These come as paths, such as `projects/1/zones/us-east1-b`.
            (Provider::Gce, "machine-type" | "zone") => vec![(full, value.rsplit('/').next().unwrap_or(value).into())],
            _ => vec![(full, value.into())],
        }
    }
}

/// `None` if the machine has no such value.
async fn request(
    client: &Client,
    method: Method,
    url: &str,
    header: Option<(&str, &str)>,
) -> Result<Option<String>, MetadataError> {
    let request = Request::builder().method(method).uri(url);
    let request = header.into_iter().fold(request, |request, (name, value)| request.header(name, value));
    let response = timeout(REQUEST_TIMEOUT, client.fetch(request.body(Default::default())?, VALUE_BYTES_MAX)).await;
    let response = response.unwrap_or(Err(drover_http::Error::Timeout))?;
    match response.status() {
        StatusCode::OK => {
            Ok(Some(String::from_utf8_lossy(response.body()).trim().to_owned()).filter(|text| !text.is_empty()))
        }
        StatusCode::NOT_FOUND => Ok(None),
        status => Err(MetadataError::Status(status)),
    }
}
