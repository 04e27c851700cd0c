//! The names of images.

use std::fmt;

use drover_model::NodeId;

/// How credential files name Docker Hub.
pub(crate) const DOCKER_HUB: &str = "index.docker.io";

/// An image's name with its tag or digest. It holds nothing that has a meaning in a URL's path.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct ImageName(String);

impl ImageName {
    /// Adds the tag `latest` to a name that has none.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let name = text.trim().trim_start_matches("https://").trim_start_matches("http://");
        let may_start_part = |c: char| c.is_ascii_alphanumeric() || c == '[';
        let may_be_in_part = |c: char| c.is_ascii_alphanumeric() || "._-:@[]".contains(c);
        let is_part = |part: &str| part.starts_with(may_start_part) && part.chars().all(may_be_in_part);
        let is_tagged = name.rsplit('/').next()?.contains(':');
        name.split('/').all(is_part).then(|| Self(if is_tagged { name.into() } else { format!("{name}:latest") }))
    }

    /// The image of a node's pause containers. Release 0.2 named it so, and its containers may still be running.
    pub(crate) fn of_pause(node: NodeId) -> Self {
        Self(format!("drover-anchor:{node}"))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the tag is `latest`, so that the image on the node may be out of date.
    pub(crate) fn is_latest(&self) -> bool {
        self.0.ends_with(":latest")
    }

    /// The host of the registry, as credential files name it.
    pub(crate) fn registry(&self) -> &str {
        match self.0.split_once('/') {
            Some((host, _)) if is_host(host) => registry_of(host),
            _ => DOCKER_HUB,
        }
    }
}

/// Whether Docker takes the first part of a name for a registry. A repository's name has no capital letter.
fn is_host(part: &str) -> bool {
    part == "localhost" || part.contains(['.', ':']) || part.contains(char::is_uppercase)
}

/// The host in a key of a credential file, which may be a whole URL.
pub(crate) fn registry_of(address: &str) -> &str {
    match address.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default() {
        "docker.io" | "registry-1.docker.io" => DOCKER_HUB,
        host => host,
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gets_its_tag_and_tells_its_registry() {
        let read = |text| ImageName::parse(text).map(|name| format!("{name} from {}", name.registry()));
        assert_eq!(read("team/app").unwrap(), "team/app:latest from index.docker.io");
        assert_eq!(
            read("https://hub.internal:5000/app").unwrap(),
            "hub.internal:5000/app:latest from hub.internal:5000"
        );
        assert_eq!(read(" docker.io/app@sha256:ab ").unwrap(), "docker.io/app@sha256:ab from index.docker.io");
        assert_eq!(read("LOCALHOST/app").unwrap(), "LOCALHOST/app:latest from LOCALHOST");
        assert_eq!([read("a/../b"), read("a?b"), read("")], [None, None, None]);
    }
}
