//! What to fetch, and where to put it.

use std::io;
use std::os::fd::OwnedFd;

use drover_http::{NetworkAccess, Proxies};
use drover_model::artifact::{Limits, Source};
use drover_model::job::{ArtifactMode, Texts};

use crate::{AgentS3, Netrc};

/// An `artifact` block with its `${...}` filled in, and the node's settings for it.
pub struct Request {
    pub source: Source,
    pub headers: Texts,
    /// Whether to skip the check of the server's certificate.
    pub insecure: bool,
    pub mode: ArtifactMode,
    pub destination: Destination,
    pub limits: Limits,
    pub access: NetworkAccess,
    /// For HTTP and S3. git uses no proxy.
    pub proxies: Proxies,
    pub agent_s3: AgentS3,
    /// For HTTP, and for git over HTTP.
    pub netrc: Netrc,
}

/// Where in the task's directory an artifact goes.
pub struct Destination {
    /// Creates and opens the directory. It is called only once the artifact is known to be sound, and may block.
    pub open_dir: Box<dyn Fn() -> io::Result<OwnedFd> + Send + Sync>,
    /// The artifact's name in that directory, if it must be one file.
    pub file_name: Option<String>,
    pub owner: Owner,
}

/// Who gets the files. `None` leaves them the agent's.
#[derive(Debug, Clone, Copy, Default)]
pub struct Owner {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

/// Splits a block's `destination` into a directory and, for `mode = "file"`, a [`Destination::file_name`].
pub fn split_destination<'a>(destination: &'a str, mode: ArtifactMode, source: &Source) -> (&'a str, Option<String>) {
    if mode != ArtifactMode::File {
        return (destination, None);
    }
    match destination.rsplit_once('/').unwrap_or((".", destination)) {
        (_, "" | "." | "..") => (destination, Some(source.name.clone())),
        (dir, name) => (dir, Some(name.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_keeps_its_own_name_only_if_the_destination_is_a_directory() {
        let source = Source::parse("https://a.test/tool", &Texts::new()).unwrap();
        let split = |destination, mode| split_destination(destination, mode, &source);
        assert_eq!(split("local/", ArtifactMode::File), ("local/", Some("tool".into())));
        assert_eq!(split("local/run", ArtifactMode::File), ("local", Some("run".into())));
        assert_eq!(split("run", ArtifactMode::File), (".", Some("run".into())));
        assert_eq!(split("local/run", ArtifactMode::Any), ("local/run", None));
    }
}
